import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from testkit.clusters import prefect_worker, slurm_cluster
from tests.support import FULL, finish, missing_program, prefect_call, prefect_records, start, toml, wait_until

pytestmark = pytest.mark.slow

AWKWARD = "a b; touch hacked $(touch hacked) 'q' %j"


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(scope="module")
def slurm():
    if not shutil.which("slurmd") or os.geteuid():
        missing_program("Slurm, run as root,")
    with slurm_cluster() as configuration, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", configuration)
        yield


@pytest.mark.longest
def test_a_gpu_array_survives_its_time_limit_and_pre_emption_on_a_real_slurm(
    slurm, prefect, vllm, rows, tmp_path, monkeypatch
):
    store, logs = tmp_path / AWKWARD / "store", tmp_path / AWKWARD / "logs"
    monkeypatch.setenv("STAND_IN_DELAY", "1.5")
    submitted = finish(
        start(
            *(
                "submit",
                "slurm",
                "--model",
                vllm.settings["model"],
                "--server-command",
                vllm.settings["server_command"],
            ),
            *("--datasets", FULL, "--data", f"{FULL}={rows}", "--concurrency", 1, "--store", store),
            *("--parts", 2, "--logs", logs, "--json"),
        )
    )
    assert submitted.returncode == 0, submitted.stderr
    job = json.loads(submitted.stdout)
    shutil.rmtree(rows)
    wait_until(lambda: len(vllm.starts()) == 2 and len(list(store.glob("answers/**/*.parquet"))) >= 4, timeout=240)
    assert {started["environment"]["CUDA_VISIBLE_DEVICES"] for started in vllm.starts()} == {"0", "1"}

    # What Slurm sends before the time limit; then a job of higher priority takes the whole node.
    output("scancel", "--batch", "--signal=USR1", f"{job['array_job']}_1")
    wait_until(lambda: "Restarts=1" in output("scontrol", "show", "job", f"{job['array_job']}_1"))
    output("sbatch", "--partition=urgent", "--gres=gpu:2", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: not output("squeue", "--noheader"), timeout=400)

    report = "\n".join(path.read_text() for path in sorted(logs.iterdir()))
    shown = finish(start("show", job["run_id"], "--store", store, "--json"))
    assert shown.returncode == 0, report
    result = json.loads(shown.stdout)
    assert (result["benchmarks"][FULL]["answered"], result["billed"]["answers"]) == (60, 60)
    assert report.count("Interrupted by SIGTERM") >= 2
    assert "PREEMPTION" in report
    assert "Traceback" not in report
    assert not list(tmp_path.rglob("hacked"))


def test_a_pools_parts_are_slurm_jobs_which_end_when_they_are_cancelled(slurm, prefect, cli, endpoint, rows, store):
    key = "sk-only-on-the-worker"
    keys_sent = set()
    endpoint.behaviour = lambda call: keys_sent.add(call.headers["Authorization"])
    endpoint.delay = 3
    model = {"model": "m", "api_url": endpoint.url, "api_key": {"env": "TEAM_KEY"}, "concurrency": 3}
    settings = {"store": store, "datasets": [FULL], "data": {FULL: rows}, "settle": "0s", "models": [model]}
    watch = Path("cluster.toml").resolve()
    watch.write_text(toml(settings | {"pool": "slurm", "parts": 3}))
    assert cli("deploy", watch).returncode == 0

    def jobs(state):
        return output("squeue", "--noheader", "--sort=i", f"--states={state}", "--format=%j").split()

    def cancel(job):
        address = f"{prefect}/flow_runs/{job.removeprefix('rolleval-')}/set_state"
        prefect_call("POST", address, {"state": {"type": "CANCELLING"}}).raise_for_status()

    def states():
        parts = prefect_records(prefect, "flow_runs", work_pools={"name": {"any_": ["slurm"]}})
        return [part["state_type"] for part in parts]

    with prefect_worker("slurm", {"TEAM_KEY": key, "PREFECT_WORKER_QUERY_SECONDS": "1"}) as worker:
        roll = start("roll", watch)
        try:
            # The node has two GPUs, so the third part waits in the queue.
            wait_until(lambda: endpoint.reply_times and len(jobs("RUNNING")) == 2 and jobs("PENDING"), every=0.2)
            first, second = jobs("RUNNING")
            (queued,) = jobs("PENDING")
            command_lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
            job_records = output("scontrol", "show", "job")
            cancel(queued)
            wait_until(lambda: not jobs("PENDING"), 40, every=0.2)
            cancel(first)
            wait_until(lambda: jobs("RUNNING") in ([second], []), 40, every=0.2)
            endpoint.delay = 0
            ended = finish(roll, timeout=120)
            wait_until(lambda: not output("squeue", "--noheader"), 40, every=0.2)
            wait_until(lambda: sorted(states()) == ["CANCELLED", "CANCELLED", "COMPLETED"], 40, every=0.5)
        finally:
            roll.kill()
            print("\n".join(worker.log_lines()))
    assert ended.returncode == 1
    assert keys_sent == {f"Bearer {key}"}
    assert key not in f"{command_lines} {job_records}"
    # The cancelled part has saved every reply that it got.
    assert cli("verify", "--store", store, "--json").json()["answers"] == len(endpoint.reply_times)


def test_a_dry_run_prints_sound_scripts_and_records_nothing(cli, flags, store, tmp_path):
    setup = tmp_path / f"{AWKWARD}.sh"
    setup.touch()
    more = ["--parts", 4, "--gpus", 2, "--sbatch", "qos=high", "--setup", setup, "--api-key", "sk-not-in-a-script"]
    done = cli("submit", "slurm", *flags, *more, "--dry-run", "--json")
    job = done.json()
    assert all(f"#SBATCH --{line}\n" in job["part_script"] for line in ('array="1-4"', 'gres="gpu:2"', 'qos="high"'))
    assert "gres" not in job["merge_script"]
    assert "sk-not" not in done.stdout
    assert not (store / "runs").exists()
    shellcheck = shutil.which("shellcheck") or missing_program("shellcheck")
    for script in (job["part_script"], job["merge_script"]):
        checked = subprocess.run(
            [shellcheck, "--severity=warning", "-"], input=script, capture_output=True, text=True, check=False
        )
        assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--partition", "a\ntouch hacked"], "cannot hold a quotation mark, a backslash or a line break"),
        (["--sbatch", "x y"], "--sbatch takes one of sbatch's long options"),
        (["--parts", "0"], "--parts"),
        (["--parts", "8", "--concurrency", "4"], "cannot be divided"),
    ],
)
def test_bad_values_reach_no_script(cli, flags, more, message):
    done = cli("submit", "slurm", *flags, *more, "--dry-run")
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


@pytest.mark.parametrize("has_local_model", [False, True])
def test_the_job_that_asks_a_local_judge_gets_what_a_model_server_needs(cli, endpoint, folder, store, has_local_model):
    model = ["--model", folder] if has_local_model else ["--model", "m", "--api-url", endpoint.url]
    command = ["submit", "slurm", *model, "--datasets", "sample", "--store", store, "--judge-model", folder]
    job = cli(
        *command, "--tensor-parallel", 2, "--mem", "64G", "--sbatch", "constraint=h100", "--dry-run", "--json"
    ).json()
    wanted = ('gres="gpu:2"', 'mem="64G"', 'cpus-per-task="8"', 'time="4:00:00"', 'constraint="h100"')
    assert all(f"#SBATCH --{line}\n" in job["merge_script"] for line in wanted)
    assert ("gres" in job["part_script"]) == has_local_model
    job = cli(*command, "--gpus", 3, "--sbatch", "array=1-8%2", "--dry-run", "--json").json()
    assert ("gpu:3" in job["merge_script"], "--array" in job["merge_script"]) == (True, False)
    assert ("gpu:3" in job["part_script"]) == has_local_model
