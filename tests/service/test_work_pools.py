"""`pool` and `parts` in a watch file, with a real Prefect server and a real process worker."""

import asyncio
import json
import os
import shlex
import signal
import sys
import threading
import uuid
from contextlib import contextmanager

import psutil
import pytest

from rolleval.errors import InputError
from rolleval.flows.prefect_internals import FLOW_RUN_ARGUMENTS, FLOW_RUN_ID_VARIABLE
from rolleval.processes.children import ChildServer
from rolleval.service.watch_file import read_watch
from rolleval.store.files import open_store
from rolleval.store.leaderboards import read_leaderboard
from testkit.endpoint import StandIn, completion
from testkit.vllm_stand_in import write_checkpoint
from tests.support import finish, prefect_call, prefect_records, start, wait_until, write_mera

KEY = "a-key-of-the-worker"
KEYED = {"model": "m", "api_key": {"env": "KEY_ON_THE_WORKER"}}


@pytest.fixture
def pool(tmp_path):
    """The name of a pool whose definition lies beside the watch file, and starts a flow run in one process."""
    name = f"pool-{uuid.uuid4().hex[:8]}"
    command = shlex.join([sys.executable, *FLOW_RUN_ARGUMENTS])
    (tmp_path / f"{name}.yaml").write_text(json.dumps({"type": "process", "job_configuration": {"command": command}}))
    return name


@contextmanager
def worker(pool):
    with ChildServer() as process:
        variables = {"KEY_ON_THE_WORKER": KEY, "PREFECT_WORKER_QUERY_SECONDS": "0.5"}
        process.start([sys.executable, "-m", "prefect", "worker", "start", "--pool", pool], os.environ | variables)
        yield process


def jobs(url, pool):
    found = prefect_records(url, "flow_runs", work_pools={"name": {"any_": [pool]}})
    return sorted(found, key=lambda job: job["idempotency_key"])


def states(url, pool):
    return [job["state_type"] for job in jobs(url, pool)]


def process_of(job, worker_process):
    for process in psutil.Process(worker_process.pid).children(recursive=True):
        if process.cmdline()[1:] == FLOW_RUN_ARGUMENTS and process.environ()[FLOW_RUN_ID_VARIABLE] == job["id"]:
            return process
    raise AssertionError("the job has no process")


class Gate:
    """Lets some requests through, and holds the others until it is opened."""

    def __init__(self, passing):
        self.passing = passing
        self.held = 0
        self.keys = set()
        self.is_open = threading.Event()

    async def __call__(self, call):
        self.keys.add(call.headers.get("Authorization"))
        self.passing -= 1
        if self.passing < 0:
            self.held += 1
            await asyncio.to_thread(self.is_open.wait, 120)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parts": 2}, "parts needs pool"),
        ({"pool": "a/b"}, "must be the name of a Prefect work pool"),
        ({"pool": "Prefect-gpus"}, "keeps for itself"),
        ({"pool": "gpus", "parts": 0}, "parts"),
        ({"pool": "gpus", "batch": True}, "batch leaves the work to the provider"),
        ({"pool": "gpus", "ray": "auto"}, "two ways to divide"),
    ],
)
def test_what_cannot_go_to_a_pool_is_refused_when_the_file_is_read(watch, settings, message):
    with pytest.raises(InputError, match=message):
        read_watch(watch(**settings))


def test_a_model_may_leave_the_pool_and_a_local_one_gets_vllm_whatever_this_machine_has(watch):
    local, api = read_watch(
        watch({"model": "org/m", "api_url": ""}, {"model": "m", "pool": ""}, pool="p", parts=4)
    ).models
    assert local.config.backend == "vllm"
    assert api.pool is None


def test_a_dry_run_needs_no_key_and_no_server(watch, cli):
    done = cli("roll", watch(KEYED, pool="gpus", parts=2), "--dry-run", "--json")
    assert done.json()["models"]["m"]["benchmarks"]["arxivrollbench_full"]["to_ask"] == 60


def test_parts_outlive_their_parent_and_a_dead_one_is_run_again(watch, cli, prefect, endpoint, pool):
    endpoint.behaviour = gate = Gate(passing=10)
    file = watch(KEYED, name=pool, pool=pool, parts=2, concurrency=2)
    assert cli("deploy", file).returncode == 0
    with worker(pool) as working:
        first = start("roll", file)
        wait_until(lambda: gate.held == 2)
        first.kill()
        first.communicate()
        second = start("roll", file, "--json")
        assert any("going on with 2 jobs" in line for line in second.stderr)
        dead = jobs(prefect, pool)[0]
        process_of(dead, working).kill()
        wait_until(lambda: len(jobs(prefect, pool)) == 3)
        # A job that is slow to begin says that it is running after it has been replaced.
        revived = {"state": {"type": "RUNNING"}, "force": True}
        prefect_call("POST", f"{prefect}/flow_runs/{dead['id']}/set_state", revived).raise_for_status()
        gate.is_open.set()
        done = finish(second)
    [model] = json.loads(done.stdout)["models"]
    assert model["status"] == "evaluated", done.stdout
    # The parts had got 10 answers before the second roll took them over.
    assert model["asked"] < 60
    assert states(prefect, pool) == ["CRASHED", "COMPLETED", "COMPLETED"]
    assert len(endpoint.asked) == 60
    # Only the killed part's request in flight is sent again.
    assert endpoint.requests == 61
    assert gate.keys == {f"Bearer {KEY}"}
    assert KEY not in json.dumps(jobs(prefect, pool))

    probes = endpoint.probes
    assert cli("roll", file, "--json").json()["models"][0]["status"] == "up_to_date"
    assert len(jobs(prefect, pool)) == 3
    assert endpoint.probes == probes


def test_a_pool_that_cannot_start_a_part_is_named_and_a_stop_reaches_the_parts(watch, cli, prefect, endpoint, pool):
    file = watch(name=pool, pool=pool, parts=2, pool_wait="0s", concurrency=2)

    def failure():
        return cli("roll", file, "--json").json()["failures"][0]

    assert f"rolleval deploy {file}" in failure()
    cli("deploy", file)
    assert f"prefect worker start --pool {pool}" in failure()
    assert states(prefect, pool) == ["CANCELLED"] * 2
    prefect_call("PATCH", f"{prefect}/work_pools/{pool}", {"is_paused": True}).raise_for_status()
    assert f"prefect work-pool resume {pool}" in failure()
    prefect_call("PATCH", f"{prefect}/work_pools/{pool}", {"is_paused": False}).raise_for_status()

    endpoint.delay = 1
    with worker(pool):
        roll = start("roll", watch(name=pool, pool=pool, parts=2, concurrency=2))
        wait_until(lambda: endpoint.most_at_once == 2)
        roll.send_signal(signal.SIGINT)
        assert finish(roll).returncode == 1
        assert states(prefect, pool) == ["CANCELLED"] * 6
    assert endpoint.requests < 60


def test_the_rolls_cap_holds_over_all_parts_and_the_judge_is_asked_on_the_pool(
    watch, cli, prefect, endpoint, pool, tmp_path
):
    spent = []

    def at_a_dollar(call):
        spent.append(1)
        return completion("Ответ: А", completion_tokens=1)

    endpoint.behaviour = at_a_dollar
    judge_keys = set()

    def mark(call):
        judge_keys.add(call.headers.get("Authorization"))
        return completion("1")

    with StandIn(mark) as judge, worker(pool):
        judging = {"judge_model": "j", "judge_api_url": judge.url, "judge_api_key": KEYED["api_key"]}
        costs = {"price": [0, 1_000_000], "judge_price": [0, 0], "max_tokens": 1}
        rubin = write_mera(tmp_path / "mera") | {"datasets": ["rubin"]}
        file = watch(judging | costs | {"model": "m"}, name=pool, pool=pool, parts=2, **rubin)
        cli("deploy", file)
        capped = cli("roll", file, "--max-cost", "4.5", "--json").json()
        assert "cap" in capped["failures"][0]
        assert 0 < len(spent) <= 4
        assert read_leaderboard(open_store(read_watch(file).store), pool).unfinished[0].done == len(spent)
        done = cli("roll", file, "--json").json()
    assert done["complete"], done["failures"]
    assert len(spent) == 6
    assert judge_keys == {f"Bearer {KEY}"}


def test_deploy_leaves_anothers_pool_as_it_is_and_refuses_the_pool_of_the_rolls(watch, cli, prefect, pool):
    template = {
        "job_configuration": {"env": "{{ env }}", "command": "theirs"},
        "variables": {"type": "object", "properties": {"env": {"type": "object"}}},
    }
    theirs = {"name": pool, "type": "process", "base_job_template": template}
    prefect_call("POST", f"{prefect}/work_pools/", theirs).raise_for_status()
    file = watch(name=pool, pool=pool)
    assert cli("deploy", file, "--worker-file", "/config/w.toml").returncode == 0
    assert prefect_call("GET", f"{prefect}/work_pools/{pool}").json()["base_job_template"] == template
    deployment = prefect_call("GET", f"{prefect}/deployments/name/part/{pool}-part-{pool}").json()
    assert deployment["job_variables"]["env"]["ROLLEVAL_WATCH"] == "/config/w.toml"
    assert "is that of the rolls" in cli("deploy", file, "--pool-name", pool).stderr


def test_a_parts_parameters_cannot_lend_a_key_to_another_run_or_lift_the_cap(watch, evaluate, monkeypatch):
    from rolleval.flows.part import open_part
    from rolleval.service.watch_fields import PartJob
    from rolleval.service.watch_file import FILE_VARIABLE

    monkeypatch.setenv(FILE_VARIABLE, str(watch(pool="gpus", max_cost=1, price=[1, 1])))
    ours = evaluate(limit=1)
    job = PartJob(model="m", run_id=ours.run_id, part="1/2", max_cost=100)
    assert open_part(job).config.max_cost == 1
    with StandIn() as elsewhere:
        for other in (evaluate(limit=1, api_url=elsewhere.url), evaluate(limit=1, model="another")):
            with pytest.raises(InputError, match="another model or judge"):
                open_part(job.model_copy(update={"run_id": other.run_id}))


def test_the_form_sends_a_checkpoint_to_the_pool_and_cancel_reaches_its_part(watch, cli, prefect, pool, tmp_path, vllm):
    write_checkpoint(tmp_path / "out" / "checkpoint-1", 1, 50)
    local = {"model": "out/checkpoint-*", "api_url": "", "server_command": vllm.settings["server_command"]}
    file = watch(local, name=pool, pool=pool, precision=0.2)
    cli("deploy", file, "--pool", tmp_path / f"{pool}.yaml")
    form = prefect_call("GET", f"{prefect}/deployments/name/evaluate/{pool}-evaluate").json()

    def send_the_form():
        parent = prefect_call("POST", f"{prefect}/deployments/{form['id']}/create_flow_run", {}).json()
        return f"{prefect}/flow_runs/{parent['id']}"

    def ending(address):
        state = prefect_call("GET", address).json()["state"]
        return state if state["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED") else None

    first = send_the_form()
    with worker(f"rolleval-{pool}"):
        wait_until(lambda: jobs(prefect, pool) or ending(first), every=0.5)
        prefect_call("POST", f"{first}/set_state", {"state": {"type": "CANCELLING"}})
        assert wait_until(lambda: ending(first), every=0.5)["type"] == "CANCELLED"
        wait_until(lambda: states(prefect, pool) == ["CANCELLED"], every=0.5)
        assert not vllm.starts()
        with worker(pool):
            # Prefect's own worker may take a Retry within a minute for the cancelled flow run, and end it.
            second = send_the_form()
            last = wait_until(lambda: ending(second), every=0.5)
    assert last["type"] == "COMPLETED", last["message"]
    assert len(vllm.starts()) == 1
