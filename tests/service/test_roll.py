import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from rolleval.flows.prefect_internals import FLOW_RUN_ARGUMENTS, FLOW_RUN_ID_VARIABLE
from rolleval.flows.serving import worker
from rolleval.models.fingerprints import PROBES
from testkit.endpoint import completion, error
from testkit.hubs import HuggingFaceStandIn
from testkit.paid import PRICE, REPLY_TOKENS, PaidStandIn
from testkit.rows import generate, write_rows
from tests.support import FULL, files_in, finish, parquet, prefect_call, prefect_records, start, wait_until, write_jsonl

pytestmark = pytest.mark.slow

KEY = "sk-a-key-that-must-stay-secret"


@pytest.fixture
def roll(cli, prefect):
    def roll(path, *flags, status=0):
        done = cli("roll", path, "--json", *flags)
        assert done.returncode == status, done.stdout + done.stderr
        return done.json()

    return roll


def outcomes(result):
    return {model["name"]: (model["status"], model["asked"]) for model in result["models"]}


def board_of(store):
    return json.loads((store / "leaderboards" / "team" / "leaderboard.json").read_text())


def solver(rows, is_right):
    keys = {row["context"]: row["label"] for row in rows}

    def reply(call):
        key = keys[call.prompt.split("Context:\n")[1].split("\n\nA) ")[0]]
        return completion(f"ANSWER: {key if is_right(call) else 'B' if key == 'A' else 'A'}")

    return reply


def test_only_new_rows_and_new_models_are_asked(roll, watch, rows, store, endpoint, prefect):
    assert outcomes(roll(watch("a"))) == {"a": ("evaluated", 60)}
    write_rows(rows, {"2026a_cs_p": 7})
    result = roll(watch("a", "b"))
    assert outcomes(result) == {"a": ("evaluated", 7), "b": ("evaluated", 67)}
    write_rows(rows, {"2026a_cs_p": 9})
    assert outcomes(roll(watch("a", "b"), "--models", "b")) == {"b": ("evaluated", 2)}
    assert endpoint.requests == 60 + 7 + 67 + 2
    first, second = board_of(store)["entries"]
    assert list(first["benchmarks"][FULL]["releases"]) == ["2024b", "2025a", "2026a"]
    assert [[past["benchmarks"][FULL]["rows"] for past in own["history"]] for own in (first, second)] == [[60], [67]]
    assert "| rows | 67 to 69 |" in (store / "leaderboards" / "team" / "leaderboard.md").read_text()
    (subflow,) = prefect_records(prefect, "flow_runs", flow_runs={"name": {"like_": result["models"][1]["run_id"]}})
    assert subflow["parent_task_run_id"]


def test_with_nothing_new_nothing_starts_and_nothing_is_added(roll, watch, vllm, store, endpoint):
    path = watch("a", {**vllm.settings, "api_url": ""})
    roll(path)
    before = {name: content for name, content in files_in(store).items() if "leases" not in name.parts}
    program = "import sys; from rolleval.cli.app import execute; execute(sys.argv[1:]); print('prefect' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program, "roll", path], capture_output=True, text=True, check=True)
    assert "Nothing is new." in done.stdout
    assert done.stdout.endswith("False\n")
    assert (endpoint.requests, len(vllm.starts())) == (60, 1)
    assert {name: content for name, content in files_in(store).items() if "leases" not in name.parts} == before


def test_one_failure_stops_no_other_and_the_next_roll_goes_on(roll, watch, endpoint, webhook, store, prefect):
    def fault(call):
        return error(500, "Down, <!channel>.") if call.body["model"] == "flaky" and "s 1]" in call.prompt else None

    endpoint.behaviour = fault
    models = ["flaky", {"model": "keyless", "api_key": {"env": "LATE_KEY"}}, "sound"]
    path = watch(*models, max_retries=0, notify={"webhook": webhook.url})
    first = roll(path, status=1)
    assert outcomes(first) == {"flaky": ("failed", 60), "keyless": ("failed", 0), "sound": ("evaluated", 60)}
    latest, *_ = prefect_records(
        prefect, "flow_runs", flow_runs={"name": {"like_": "roll team"}}, sort="START_TIME_DESC"
    )
    assert latest["state_type"] == "FAILED"
    assert outcomes(roll(path, status=1))["flaky"] == ("failed", 1)
    assert "LATE_KEY is not set" in webhook.received[0]["text"]
    endpoint.behaviour = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATE_KEY", KEY)
        second = roll(path)
    assert outcomes(second) == {"flaky": ("evaluated", 1), "keyless": ("evaluated", 60), "sound": ("up_to_date", 0)}
    assert second["models"][0]["run_id"] == first["models"][0]["run_id"]
    assert [notice["event"] for notice in webhook.received] == ["failure", "snapshot"]
    assert not any(secret.encode() in own for own in files_in(store).values() for secret in (KEY, webhook.url))


def test_a_release_in_pieces_is_completed_and_no_half_written_file_is_pinned(roll, watch, rows, store):
    path = watch()
    roll(path)
    whole = "".join(json.dumps(row) + "\n" for row in generate("2026a_cs_s", 10))
    (rows / "2026a_cs_s.jsonl").write_text(whole[:-100])
    (rows / "2026a_cs_c.parquet").write_bytes(parquet(generate("2026a_cs_c", 10))[:-20])
    pieces = list(generate("2026a_math_p", 10))
    write_jsonl(rows / "2026a_math_p-00000-of-00002.jsonl", pieces[:5])
    write_rows(rows, {"2026a_cs_p": 4})
    (rows / "2025a_cs_p.jsonl").write_text("")
    with (rows / "2026a_stat_s.jsonl").open("w") as stalled:
        print(whole.splitlines()[0], file=stalled, flush=True)
        result = roll(path)
    assert (outcomes(result), result["models"][0]["reused"]) == ({"m": ("evaluated", 4)}, 60)
    left = {warning.split()[1] for warning in result["warnings"]}
    assert left == {"2025a_cs_p", "2026a_cs_c", "2026a_cs_s", "2026a_math_p", "2026a_stat_s"}
    assert not any(name.name.startswith(tuple(left - {"2025a_cs_p"})) for name in (store / "datasets").rglob("*"))
    (rows / "2026a_cs_s.jsonl").write_text(whole)
    write_jsonl(rows / "2026a_math_p-00001-of-00002.jsonl", pieces[5:])
    assert outcomes(roll(path)) == {"m": ("evaluated", 20)}


def test_a_file_that_grows_while_it_settles_is_left(roll, watch, rows, monkeypatch):
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        write_rows(rows, {"2025a_cs_p": 25})

    monkeypatch.setattr("rolleval.datasets.folders.time", SimpleNamespace(time=time.time, sleep=sleep))
    result = roll(watch(settle="1h"))
    assert waits == [pytest.approx(3600, abs=120)]
    assert outcomes(result) == {"m": ("evaluated", 40)}
    assert "2025a_cs_p.jsonl is still being written" in result["warnings"][0]


def test_a_hub_is_looked_at_anew_and_its_outage_loses_nothing(prefect, watch):
    def publish(release, count):
        repo = f"liangzid/robench{release}_test_all_category_setcsSCP-p"
        hub.repos[repo] = {"data/train-00000-of-00001.parquet": parquet(generate(f"{release}_cs_p", count))}

    def roll():
        return json.loads(finish(start("roll", watch(data={}), "--json", env={"HF_ENDPOINT": hub.address})).stdout)

    with HuggingFaceStandIn({}) as hub:
        publish("2026a", 5)
        assert outcomes(roll()) == {"m": ("evaluated", 5)}
        publish("2026a", 6)
        publish("2026b", 3)
        assert outcomes(roll()) == {"m": ("evaluated", 4)}
    result = roll()
    assert (outcomes(result), len(result["failures"]), result["complete"]) == ({"m": ("up_to_date", 0)}, 1, False)


def test_refresh_asks_again_keeps_the_history_and_tells_of_a_drop(roll, watch, tmp_path, endpoint, webhook, store):
    folder = write_rows(tmp_path / "own", {"2025a_cs_p": 40})
    known = [*generate("2025a_cs_p", 40), *generate("2026a_cs_p", 5)]
    endpoint.behaviour = solver(known, lambda _: True)
    settings = {"data": {FULL: folder}, "notify": {"webhook": webhook.url, "on": ["drop"]}}
    roll(watch(refresh="30d", **settings))
    assert outcomes(roll(watch(refresh="30d", **settings))) == {"m": ("up_to_date", 0)}
    endpoint.behaviour = solver(known, lambda call: "cs_p 1" not in call.prompt)
    write_rows(folder, {"2026a_cs_p": 5})
    assert outcomes(roll(watch(refresh="0s", **settings))) == {"m": ("evaluated", 45)}
    assert outcomes(roll(watch(refresh="30d", **settings))) == {"m": ("up_to_date", 0)}
    (entry,) = board_of(store)["entries"]
    assert (entry["epoch"], entry["history"][0]["benchmarks"][FULL]["acc"]["value"]) == (1, 1)
    (notice,) = webhook.received
    assert (notice["event"], "-27.5" in notice["text"]) == ("drop", True)


def test_a_drop_on_a_release_is_told_to_a_block_unless_it_is_only_a_harder_mix(
    roll, watch, tmp_path, endpoint, webhook, prefect
):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    block = CustomWebhookNotificationBlock(name="hook", url=webhook.url, json_data={"text": "{{subject}}: {{body}}"})
    block.save("evals", overwrite=True)
    names = ("2025a_cs_p", "2025a_math_p", "2026a_math_p", "2026a_cs_p")
    is_right = lambda call: "[2025a_cs_p" in call.prompt  # noqa: E731
    endpoint.behaviour = solver([row for name in names for row in generate(name, 30)], is_right)
    path = watch(data={FULL: tmp_path / "own"}, notify={"block": "custom-webhook/evals", "on": ["drop"]})
    for arrived, notices in ((2, 0), (3, 0), (4, 1)):
        write_rows(tmp_path / "own", dict.fromkeys(names[:arrived], 30))
        roll(path)
        assert len(webhook.received) == notices
    assert "m has dropped: arxivrollbench_full: -50.0" in webhook.received[0]["text"]


def test_a_dead_webhook_fails_nothing_and_its_url_stays_secret(cli, prefect, watch, webhook, monkeypatch):
    monkeypatch.setattr("rolleval.tasks.notifying._RETRYING.sleep", lambda _: None)
    monkeypatch.setenv("HOOK", webhook.url)
    webhook.status = 500
    done = cli("roll", watch(notify={"webhook": {"env": "HOOK"}}))
    assert (done.returncode, len(webhook.received)) == (0, 3)
    assert "did not reach the webhook: status 500" in done.stderr
    assert "a-secret-path" not in done.stdout + done.stderr


def test_overlapping_rolls_never_ask_twice(roll, watch, endpoint, tmp_path):
    release = threading.Event()

    async def held(_):
        while not release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    endpoint.behaviour = held
    path = watch(concurrency=1, subsets=["*_c"])
    other = tmp_path / "other.toml"
    other.write_text(path.read_text())
    first = start("roll", path)
    wait_until(lambda: endpoint.requests)
    assert roll(path)["skipped"]
    threading.Timer(4, release.set).start()
    assert outcomes(roll(other)) == {"m": ("evaluated", 0)}
    assert (finish(first).returncode, endpoint.requests) == (0, 10)


def test_a_corrected_key_and_name_reach_the_run_that_was_begun(roll, watch, endpoint, store, monkeypatch):
    def serve(call):
        is_right = (call.headers["Authorization"], call.body["model"]) == (f"Bearer {KEY}", "m")
        return None if is_right else error(401, "No.")

    endpoint.behaviour = serve
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OLD_KEY", "sk-an-old-key")
    model = {"name": "m", "model_id": "one"}
    roll(watch(model | {"model": "typo", "api_key": {"env": "OLD_KEY"}}), status=1)
    ended = roll(watch(model | {"model": "m"}))
    assert [path.name for path in (store / "runs").iterdir()] == [ended["models"][0]["run_id"]]


def weights(name):
    """Answer the probes as a model does, in words that depend on its weights."""
    return lambda call: completion(f"{name} {len(call.prompt)}")


@pytest.mark.parametrize("choice", ["--fresh", "--same-model", "model_id"])
def test_with_nothing_new_other_weights_fail_the_roll_and_each_choice_works(roll, watch, endpoint, cli, flags, choice):
    endpoint.probe_behaviour = weights("first")
    path = watch()
    roll(path)
    assert outcomes(roll(path)) == {"m": ("up_to_date", 0)}

    endpoint.probe_behaviour = weights("second")
    (failure,) = roll(path, status=1)["failures"]
    assert "no longer the model" in failure
    assert choice in failure
    assert endpoint.requests == 60

    if choice == "model_id":
        path = watch({"model": "m", "model_id": "second"})
    else:
        assert cli("run", *flags, choice).returncode == 0
    roll(path)
    assert endpoint.requests == (60 if choice == "--same-model" else 120)


def test_the_probes_of_an_idle_roll_are_billed_capped_and_stopped(roll, watch, endpoint):
    endpoint.probe_behaviour = weights("first")
    path = watch({"model": "m", "price": [1, 1]})
    roll(path)
    endpoint.probes = 0
    (checked,) = roll(path)["models"]
    assert checked["probes"] == endpoint.probes == len(PROBES)
    assert checked["probe_dollars"] > 0

    endpoint.probes = 0
    roll(path, "--max-cost", 0)
    assert endpoint.probes == 0

    def interrupt(call):
        os.kill(os.getpid(), signal.SIGINT)
        return error(503, "Loading.")

    endpoint.probe_behaviour = interrupt
    assert not roll(path, status=1)["complete"]
    assert endpoint.probes == 1


def test_other_weights_are_found_with_a_key_from_a_secret_block(roll, watch, endpoint, prefect):
    from prefect.blocks.system import Secret

    def behind_the_key(name):
        return lambda call: weights(name)(call) if KEY in call.headers["Authorization"] else error(401, "No.")

    Secret(value=KEY).save("probed-key", overwrite=True)
    path = watch({"model": "m", "api_key": {"block": "probed-key"}})
    endpoint.probe_behaviour = behind_the_key("first")
    roll(path)
    assert outcomes(roll(path)) == {"m": ("up_to_date", 0)}
    endpoint.probe_behaviour = behind_the_key("second")
    (failure,) = roll(path, status=1)["failures"]
    assert "no longer the model" in failure


def test_one_model_is_cancelled_alone_and_its_retry_spends_what_the_roll_has_left(cli, watch, prefect):
    def children():
        runs = prefect_records(prefect, "flow_runs", deployments={"name": {"any_": ["pair-evaluate"]}})
        return {run["parameters"]["model"]: run for run in runs}

    def set_state(flow_run, kind):
        body = {"state": {"type": kind}, "force": True}
        prefect_call("POST", f"{prefect}/flow_runs/{flow_run['id']}/set_state", body).raise_for_status()

    with PaidStandIn() as paid:
        price = {"api_url": paid.url, "price": PRICE, "max_tokens": REPLY_TOKENS}
        models = [{"model": "a", "concurrency": 1, **price}, {"model": "b", "concurrency": 2, "limit": 2, **price}]
        path = watch(*models, name="pair", roll_max_cost=20)
        assert cli("deploy", path).returncode == 0
        paid.holds_after = 0
        rolling = start("roll", path)
        wait_until(lambda: paid.held == 3)
        set_state(children()["a"], "CANCELLING")
        time.sleep(4)
        paid.release()
        assert finish(rolling).returncode == 1
        assert children()["a"]["state_type"] == "CANCELLED"
        assert children()["b"]["state_type"] == "COMPLETED"
        assert paid.dollars == 1 + 6

        # Within a minute of Cancel, the server replays that to the worker.
        set_state(children()["a"], "SCHEDULED")
        with worker("rolleval-pair"):
            wait_until(lambda: children()["a"]["state_type"] in ("FAILED", "CANCELLED", "CRASHED"), 120, every=1)
    assert "Stopped at the cap of $20" in children()["a"]["state"]["message"]
    assert paid.dollars == 20
    assert paid.paid_twice == 0


def test_a_flow_run_has_one_cap_over_a_kill_and_a_retry_and_the_next_has_its_own(cli, watch, prefect):
    def new_flow_run():
        deployment = prefect_call("GET", f"{prefect}/deployments/name/roll/capped-roll").json()["id"]
        return prefect_call("POST", f"{prefect}/deployments/{deployment}/create_flow_run", {}).json()["id"]

    def take_up(flow_run):
        body = {"state": {"type": "PENDING"}, "force": True}
        prefect_call("POST", f"{prefect}/flow_runs/{flow_run}/set_state", body).raise_for_status()
        variables = {FLOW_RUN_ID_VARIABLE: flow_run, "ROLLEVAL_WATCH": str(path)}
        return subprocess.Popen([sys.executable, *FLOW_RUN_ARGUMENTS], env=os.environ | variables)

    with PaidStandIn() as paid:
        price = {"api_url": paid.url, "price": PRICE, "max_tokens": REPLY_TOKENS, "concurrency": 1}
        path = watch({"model": "a", **price}, {"model": "b", **price}, name="capped", roll_max_cost=40)
        assert cli("deploy", path).returncode == 0
        flow_run = new_flow_run()
        paid.holds_after = 10
        with take_up(flow_run) as process:
            try:
                wait_until(lambda: paid.held)
            finally:
                process.kill()
        paid.release()
        take_up(flow_run).wait(240)
        spent = paid.dollars
        assert 12 < spent <= 40
        take_up(flow_run).wait(240)
        assert paid.dollars == spent
        take_up(new_flow_run()).wait(240)
        assert paid.dollars == spent + 40
