"""The deployments on a real server, with their flows run in this process as a worker would."""

import json
import threading
import uuid
from contextlib import suppress

import psutil
import pytest

from testkit.endpoint import StandIn, completion, error
from tests.runs.test_model_check import Weights
from tests.support import FULL, files_in, is_gone, mera_rows, prefect_call, prefect_records, wait_until, write_mera

pytestmark = pytest.mark.slow

KEY = "sk-a-key-that-must-stay-secret"
ANOTHER = {"model": "(another model)", "other_model": "x"}


@pytest.fixture
def desk(cli, prefect, watch, monkeypatch):
    from prefect import get_client
    from prefect.flow_engine import run_flow

    from rolleval.flows import form_flows as deployed

    class Desk:
        name = f"team-{uuid.uuid4().hex[:8]}"

        def deploy(self, *models, **top):
            path = watch(*models, name=self.name, **top)
            monkeypatch.setenv("ROLLEVAL_WATCH", str(path))
            done = cli("deploy", path, "--json")
            assert done.returncode == 0, done.stderr
            return done.json()

        def deployment(self, flow):
            return prefect_call("GET", f"{prefect}/deployments/name/{flow}/{self.name}-{flow}").json()

        def submit(self, flow="evaluate", more=None, **parameters):
            url = f"{prefect}/deployments/{self.deployment(flow)['id']}/create_flow_run"
            return prefect_call("POST", url, {"parameters": parameters, **(more or {})})

        def set_state(self, flow_run, state, details=None, **more):
            new = {"type": state, "state_details": details or {}}
            prefect_call("POST", f"{prefect}/flow_runs/{flow_run}/set_state", {"state": new, **more})

        def work(self, flow_run, flow="evaluate"):
            self.set_state(flow_run, "PENDING")
            with get_client(sync_client=True) as client:
                own = client.read_flow_run(flow_run)
            run_flow(getattr(deployed, flow), flow_run=own, parameters=own.parameters, return_type="state")
            return prefect_call("GET", f"{prefect}/flow_runs/{flow_run}").json()["state"]

        def run(self, flow="evaluate", more=None, **parameters):
            return self.work(self.submit(flow, more, **parameters).raise_for_status().json()["id"], flow)

        def artifacts(self, flow_run):
            found = prefect_records(prefect, "artifacts", artifacts={"flow_run_id": {"any_": [flow_run]}})
            return {artifact["type"]: artifact for artifact in sorted(found, key=lambda own: own["created"])}

    return Desk()


def keys_seen_by(endpoint):
    seen = set()
    endpoint.behaviour = lambda call: seen.add(call.headers.get("Authorization"))
    return seen


def test_deploying_twice_changes_nothing_and_keeps_a_pause(desk, prefect):
    first = desk.deploy(schedule="0 6 * * *", timezone="Europe/Berlin")
    roll, automations = desk.deployment("roll"), prefect_records(prefect, "automations")
    url = f"{prefect}/deployments/{roll['id']}/schedules/{roll['schedules'][0]['id']}"
    prefect_call("PATCH", url, {"active": False})
    assert desk.deploy(schedule="0 6 * * *", timezone="Europe/Berlin") == first
    (schedule,) = desk.deployment("roll")["schedules"]
    assert (schedule["active"], schedule["schedule"]["timezone"]) == (False, "Europe/Berlin")
    assert (len(automations), prefect_records(prefect, "automations")) == (2, automations)
    desk.deploy()
    assert desk.deployment("roll")["schedules"] == []
    for flow in ("evaluate", "roll", "rescore"):
        fields = desk.deployment(flow)["parameter_openapi_schema"]["properties"].values()
        assert all(field["title"] and field["description"] and field["type"] for field in fields)


def test_without_a_file_the_form_takes_any_keyless_endpoint(desk, endpoint, store, monkeypatch):
    from rolleval.flows.deployments import deploy
    from rolleval.service.pools import read_pool
    from rolleval.service.watch import without_a_file

    monkeypatch.setenv("ROLLEVAL_STORE", str(store))
    deploy(without_a_file(), read_pool("process"), "rolleval-local")
    desk.name = "local"
    assert (desk.run(other_model="x", api_url=endpoint.url)["type"], endpoint.requests) == ("COMPLETED", 30)
    assert "no watch file" in desk.run("roll")["message"]


@pytest.mark.parametrize(
    ("schedule", "pool", "message"),
    [
        ("0 0 LW * *", "type: process", "Prefect does not take the schedule"),
        ("@daily", "type: process\njob_configuration: {a: !!binary /w==}", "must hold only what JSON can"),
        ("@daily", "- process", "must be a YAML mapping"),
        ("@daily", "type: [", "is not valid YAML"),
    ],
)
def test_deploy_refuses_what_prefect_would(cli, prefect, watch, tmp_path, schedule, pool, message):
    (tmp_path / "pool.yaml").write_text(pool)
    done = cli("deploy", watch(schedule=schedule), "--pool", "pool.yaml")
    assert (done.returncode, message in done.stderr) == (2, True)


def test_the_server_refuses_bad_values_and_job_variables(desk, endpoint):
    desk.deploy({"model": "m", "api_key": {"env": "TEAM_KEY"}})
    assert desk.submit(limit=5, **ANOTHER, api_url=endpoint.url, secret="env:TEAM_KEY").status_code == 201
    for bad in (
        {"limit": 0},
        {"model": "unlisted"},
        {"datasets": ["unlisted"]},
        {"protocol": "/etc/passwd"},
        {"server_command": "touch made"},
        {"api_key": KEY},
        {"model": "(another model)"},
        {**ANOTHER, "other_model": "--help"},
        {**ANOTHER, "api_url": "http://127.0.0.1:9/v1", "secret": "env:TEAM_KEY"},
        {**ANOTHER, "api_url": endpoint.url, "secret": "env:AWS_SECRET_ACCESS_KEY"},
    ):
        assert desk.submit(**bad).status_code == 409, bad
    for variables in ({"command": "touch made"}, {"env": {"HTTP_PROXY": "x"}}, {"env.HTTP_PROXY": "x"}):
        assert desk.submit(more={"job_variables": variables}).status_code == 422, variables


def test_no_key_goes_to_a_url_from_the_form(desk, cli, endpoint, monkeypatch, store):
    for variable in ("OPENAI_API_KEY", "TEAM_KEY"):
        monkeypatch.setenv(variable, KEY)
    desk.deploy("m", api_key={"env": "TEAM_KEY"}, max_retries=0)
    unchecked = {"enforce_parameter_schema": False}
    with StandIn() as foreign:
        for fields, message in (
            ({**ANOTHER, "secret": "env:TEAM_KEY"}, f"is sent only to {endpoint.url}"),
            ({**ANOTHER, "secret": "env:OPENAI_API_KEY"}, "and not 'env:OPENAI_API_KEY'"),
            ({"model": "m"}, "m has its own endpoint"),
        ):
            state = desk.run(more=unchecked, api_url=foreign.url, **fields)
            assert (state["type"], message in state["message"], foreign.requests) == ("FAILED", True, 0)
        foreign.behaviour = lambda call: error(500, "Down.") if "s 1]" in call.prompt else None
        assert desk.run(api_url=foreign.url, **ANOTHER)["type"] == "FAILED"
        seen = keys_seen_by(foreign)
        assert cli("resume", "latest", "--store", store).returncode == 0
        assert desk.run(api_url=foreign.url, **ANOTHER, max_tokens=7)["type"] == "COMPLETED"
    assert seen
    assert KEY not in str(seen)


def test_the_file_can_keep_the_form_to_its_own_models(desk, endpoint):
    desk.deploy(other_models=False)
    assert "api_url" not in desk.deployment("evaluate")["parameter_openapi_schema"]["properties"]
    assert desk.submit(**ANOTHER, api_url=endpoint.url).status_code == 409
    state = desk.run(more={"enforce_parameter_schema": False}, **ANOTHER, api_url=endpoint.url)
    assert ("offers m, and not '(another model)'" in state["message"], endpoint.requests) == (True, 0)
    assert (desk.run(limit=1)["type"], endpoint.requests) == ("COMPLETED", 3)


def test_another_local_model_gets_none_of_the_files_trust(desk, vllm):
    from rolleval.service import forms
    from rolleval.service.watch_file import watch_of_worker

    desk.deploy({**vllm.settings, "api_url": ""}, trust_remote_code=True, server_args="--trust-remote-code", max_cost=3)
    watch = watch_of_worker()
    config = forms.model_for(forms.validate_form(forms.EvaluateForm, {**ANOTHER, "max_cost": 9}, watch), watch).config
    assert (config.model, config.trust_remote_code, config.server_args, config.max_cost) == ("x", False, None, 3)


def test_a_run_has_its_page_and_retry_resumes_it(desk, endpoint, prefect, store, webhook):
    from prefect.blocks.system import Secret

    Secret(value=KEY).save("team-key", overwrite=True)
    desk.deploy({"model": "<b>m</b>", "api_key": {"block": "team-key"}}, max_retries=0, notify={"webhook": webhook.url})
    endpoint.behaviour = lambda call: error(500, "Down.") if "s 1]" in call.prompt else None
    flow_run = desk.submit(limit=5).json()["id"]
    assert desk.work(flow_run)["type"] == "FAILED"
    assert [(notice["event"], flow_run in notice["url"]) for notice in webhook.received] == [("failure", True)]
    seen = keys_seen_by(endpoint)
    desk.set_state(flow_run, "SCHEDULED")
    state = desk.work(flow_run)
    assert (state["type"], endpoint.requests, seen) == ("COMPLETED", 16, {f"Bearer {KEY}"})
    assert state["message"].startswith(f"{FULL}: acc ")
    (run,) = (store / "runs").iterdir()
    page = desk.artifacts(flow_run)
    assert page["progress"]["data"] == 100
    assert all(words in page["markdown"]["data"] for words in (r"\<b\>m\</b\>", "| 2024b |", f"Files: {run}"))
    logs = prefect_records(prefect, "logs", logs={"flow_run_id": {"any_": [flow_run]}})
    assert KEY not in json.dumps([logs, page, desk.deployment("evaluate")])
    assert not any(KEY.encode() in content for content in files_in(store).values())


def logs_of(prefect, flow_run):
    found = prefect_records(prefect, "logs", logs={"flow_run_id": {"any_": [flow_run]}})
    return "\n".join(entry["message"] for entry in found)


def test_a_paused_run_stays_paused_and_a_resumed_one_has_one_card(desk, endpoint, prefect, store, cli):
    from prefect.exceptions import Pause

    desk.deploy(concurrency=1)
    flow_run, endpoint.delay = desk.submit(more={"name": "my try", "tags": ["nightly"]}).json()["id"], 0.3

    def pause():
        wait_until(lambda: endpoint.requests > 2)
        desk.set_state(flow_run, "PAUSED", {"pause_timeout": "2099-01-01T00:00:00Z"})

    threading.Thread(target=pause).start()
    with suppress(Pause):
        desk.work(flow_run)
    state = prefect_call("GET", f"{prefect}/flow_runs/{flow_run}").json()["state"]
    assert state["name"] == "Suspended"
    assert state["state_details"]["pause_timeout"] is None
    (run,) = cli("runs", "--store", store, "--json").json()
    assert (run["state"], run["reason"], run["done"]) == ("stopped", "Paused in Prefect.", endpoint.requests)
    # A worker that dies just then leaves a crash behind, which an automation follows with another try.
    asked, endpoint.delay = endpoint.requests, 0
    for state in ("CRASHED", "SCHEDULED"):
        desk.set_state(flow_run, state, force=True)
    with suppress(Pause):
        desk.work(flow_run)
    assert endpoint.requests == asked
    prefect_call("POST", f"{prefect}/flow_runs/{flow_run}/resume", {}).raise_for_status()
    assert (desk.work(flow_run)["type"], endpoint.requests) == ("COMPLETED", 60)
    cards = prefect_records(prefect, "artifacts", artifacts={"flow_run_id": {"any_": [flow_run]}})
    assert sorted(card["type"] for card in cards) == ["markdown", "progress"]
    assert "stopped" not in desk.artifacts(flow_run)["markdown"]["data"]
    assert cli("show", "my try", "--store", store, "--json").json()["tags"] == ["nightly"]
    for reference in (flow_run, f"my try {run['run_id']}"):
        assert desk.run("rescore", run=reference)["type"] == "COMPLETED"


def test_bad_input_gets_one_message_in_the_forms_words(desk, endpoint, prefect, store):
    desk.deploy()
    state = desk.run(subsets="2025a_cs_p, 2024b_phisics_p")
    assert (state["type"], "2024b_phisics_p" in state["message"], "--" in state["message"]) == ("FAILED", True, False)
    refusal = desk.submit(subsets="a;b").text
    assert ("A list of subsets" in refusal, "A-Za-z" in refusal) == (True, False)
    assert "datasets" not in desk.deployment("evaluate")["parameters"]
    state = desk.run(repeats=20)
    assert ("would send 1,200 requests" in state["message"], endpoint.requests) == (True, 0)
    endpoint.behaviour = lambda _: error(401, "Incorrect API key provided.")
    flow_run = desk.submit(repeats=20, without_cap=True).json()["id"]
    state = desk.work(flow_run)
    assert (state["type"], "Incorrect API key" in state["message"], "--" in state["message"]) == ("FAILED", True, False)
    wait_until(lambda: "Finished in state" in logs_of(prefect, flow_run), every=0.5)
    assert "Traceback" not in logs_of(prefect, flow_run)
    assert not any((store / "runs").glob("*"))


def test_a_rescore_finds_a_run_in_a_models_own_store(desk, tmp_path):
    desk.deploy({"model": "m", "name": "apart", "store": tmp_path / "own"})
    assert desk.run(limit=1)["type"] == desk.run("rescore", run="apart")["type"] == "COMPLETED"
    assert len(list((tmp_path / "own").glob("runs/*/scores/*"))) == 2


def test_cancel_saves_and_ends_the_local_server(desk, vllm, store, cli):
    desk.deploy({**vllm.settings, "api_url": ""}, concurrency=1)
    flow_run, servers = desk.submit(repeats=1000).json()["id"], []

    def cancel():
        wait_until(lambda: any((store / "answers").rglob("*.parquet")))
        servers.extend(own for own in psutil.Process().children(True) if "testkit.vllm_stand_in" in own.cmdline())
        desk.set_state(flow_run, "CANCELLING")

    threading.Thread(target=cancel).start()
    state = desk.work(flow_run)
    assert (state["type"], bool(servers), all(map(is_gone, servers))) == ("CANCELLED", True, True)
    asked = int(desk.artifacts(flow_run)["progress"]["description"].split()[2].replace(",", ""))
    assert 0 < asked == cli("verify", "--store", store, "--json").json()["answers"] < 60_000


def test_rescore_asks_only_a_judge_of_the_file(desk, evaluate, endpoint, tmp_path, store, cli):
    desk.deploy("judge")
    with StandIn(lambda _: completion("1")) as foreign:
        rubin = write_mera(tmp_path, rows=mera_rows("rubin"))
        evaluate(**rubin, judge_model="theirs", judge_api_url=foreign.url)
    assert "theirs, is not in the watch file" in desk.run("rescore")["message"]
    endpoint.behaviour = lambda _: completion("1")
    assert desk.run("rescore", judge="judge")["type"] == "COMPLETED"
    assert cli("show", "latest", "--store", store, "--json").json()["judge"]["model"] == "judge"
    assert desk.run("rescore")["type"] == "COMPLETED"
    assert desk.run("rescore", judge="(no judge)")["type"] == "COMPLETED"
    assert cli("show", "latest", "--store", store, "--json").json()["judge"] is None


def test_a_run_that_keeps_crashing_is_given_up(desk, endpoint):
    desk.deploy()
    flow_run = desk.submit().json()["id"]
    for state in ("RUNNING", "CRASHED", "SCHEDULED") * 5:
        desk.set_state(flow_run, state, force=True)
    assert ("crashed 5 times in a row" in desk.work(flow_run)["message"], endpoint.requests) == (True, 0)


def test_headers_and_a_key_command_come_only_from_the_watch_file(desk, endpoint, prefect, store, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", KEY)
    access = {"header": {"X-Team": "evals"}, "api_key_command": "printenv TEAM_KEY"}
    desk.deploy("m", **access)
    seen = set()
    endpoint.behaviour = lambda call: seen.add(
        (call.body["model"], *map(call.headers.get, ("X-Team", "Authorization")))
    )
    assert desk.run(model="m")["type"] == desk.run(**ANOTHER, api_url=endpoint.url)["type"] == "COMPLETED"
    assert seen == {("m", "evals", f"Bearer {KEY}"), ("x", None, "Bearer EMPTY")}
    for flow in ("evaluate", "roll", "rescore"):
        fields = desk.deployment(flow)["parameter_openapi_schema"]["properties"]
        assert not [name for name in fields if "header" in name or "command" in name]
    assert not any(KEY.encode() in content or b"printenv" in content for content in files_in(store).values())


def failure_of(desk, flow="evaluate", **parameters):
    """Start a flow run that fails. Returns its id and its message, which has no flag and is on its card too."""
    flow_run = desk.submit(flow, **parameters).json()["id"]
    state = desk.work(flow_run, flow)
    assert state["type"] == "FAILED"
    assert "--" not in state["message"]
    first_block = desk.artifacts(flow_run)["markdown"]["data"].split("\n\n")[0]
    assert state["message"] in first_block.replace("\\", "")
    return flow_run, state["message"]


def test_the_advice_at_the_cap_and_after_a_rescoring_can_be_followed(desk, endpoint):
    desk.deploy(price=[0, 1e6], max_tokens=4, limit=5)
    _, message = failure_of(desk, max_cost=10)
    assert "start a new run from the same form, with a higher amount in the field “Cost cap, in dollars”" in message
    _, message = failure_of(desk, "rescore")
    assert "start the flow “evaluate” with the same choices, and with a higher cap" in message
    assert desk.run(max_cost=100)["type"] == "COMPLETED"
    assert endpoint.requests == 15
    assert desk.run("rescore")["type"] == "COMPLETED"


def test_the_advice_for_a_model_without_a_price_can_be_followed(desk):
    desk.deploy()
    _, message = failure_of(desk, repeats=20)
    assert "Fill in" not in message
    flow_run, message = failure_of(desk, max_cost=1, limit=1)
    assert "`price = [IN, OUT]` in the watch file" in message
    desk.deploy(price=[1, 1])
    desk.set_state(flow_run, "SCHEDULED")
    assert desk.work(flow_run)["type"] == "COMPLETED"


def test_the_advice_after_a_refused_key_can_be_followed(desk, endpoint, prefect):
    desk.deploy({"model": "m", "api_key": "sk-an-expired-key"}, limit=2)
    right = f"Bearer {KEY}"
    endpoint.behaviour = lambda call: None if call.headers["Authorization"] == right else error(401, "Incorrect key.")
    flow_run, message = failure_of(desk)
    assert "Check the model's key in the watch file" in message
    assert "press Retry" in message
    desk.deploy({"model": "m", "api_key": KEY}, limit=2)
    desk.set_state(flow_run, "SCHEDULED")
    assert desk.work(flow_run)["type"] == "COMPLETED"


def test_the_advice_for_a_changed_model_can_be_followed(desk, endpoint):
    desk.deploy(limit=1)
    endpoint.probe_behaviour = Weights("first")
    assert desk.run()["type"] == "COMPLETED"
    endpoint.probe_behaviour = Weights("second")
    _, message = failure_of(desk)
    assert "a new `model_id` in the watch file" in message
    desk.deploy({"model": "m", "model_id": "second"}, limit=1)
    assert desk.run()["type"] == "COMPLETED"
    assert endpoint.requests == 6


def test_the_log_of_a_failed_flow_run_has_its_reason_and_no_empty_traceback(desk, endpoint, prefect):
    desk.deploy(max_retries=0, limit=5)
    endpoint.behaviour = lambda call: error(500, "Down.") if "s 1]" in call.prompt else None
    flow_run, message = failure_of(desk)
    wait_until(lambda: message in logs_of(prefect, flow_run), every=0.5)
    logs = logs_of(prefect, flow_run)
    assert "NoneType: None" not in logs
    assert "Traceback" not in logs
    errors = prefect_records(prefect, "logs", logs={"flow_run_id": {"any_": [flow_run]}, "level": {"ge_": 40}})
    assert [entry["message"] for entry in errors] == [message]
    assert "`accept_failed = true` in the watch file" in logs
    assert "--" not in logs


def test_a_deleted_flow_run_stops_asking(desk, endpoint, prefect, store, cli):
    from prefect.exceptions import ObjectNotFound

    desk.deploy(concurrency=1)
    endpoint.delay = 0.3
    flow_run = desk.submit().json()["id"]

    def delete():
        wait_until(lambda: endpoint.requests > 2)
        prefect_call("DELETE", f"{prefect}/flow_runs/{flow_run}")

    threading.Thread(target=delete).start()
    with pytest.raises(ObjectNotFound):
        desk.work(flow_run)
    (run,) = cli("runs", "--store", store, "--json").json()
    assert run["reason"] == "Its flow run was deleted in Prefect."
    assert run["done"] == endpoint.requests < 60


def test_of_a_double_click_only_the_first_flow_run_works(desk, store):
    desk.deploy(limit=1)
    as_the_form_sends = {"state": {"type": "SCHEDULED", "message": ""}}
    first, second = (desk.submit(more=as_the_form_sends).json()["id"] for _ in range(2))
    other_choices = desk.submit(more=as_the_form_sends, limit=2).json()["id"]
    assert desk.work(second)["type"] == "CANCELLED"
    assert not any((store / "runs").glob("*"))
    assert desk.work(first)["type"] == "COMPLETED"
    assert desk.work(other_choices)["type"] == "COMPLETED"
