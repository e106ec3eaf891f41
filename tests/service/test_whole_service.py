"""Real parts only: Prefect on PostgreSQL, its worker, SeaweedFS, Chromium, and `rolleval serve`."""

import base64
import json
import os
import re
import shlex
import shutil
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import fsspec
import httpx
import psutil
import pytest

from rolleval.processes.children import ChildServer, free_port
from rolleval.report.viewer.server import entry_link
from testkit import servers
from testkit.rows import write_rows
from tests.support import FULL, files_in, finish, is_gone, missing_program, prefect_records, start, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def stack(monkeypatch):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or missing_program("PostgreSQL")
    weed = shutil.which("weed") or missing_program("SeaweedFS (weed)")
    with ExitStack() as parts:
        database = parts.enter_context(servers.postgresql_server(programs.parent))
        settings = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database, "PREFECT_UI_ENABLED": "true"}
        api = parts.enter_context(servers.prefect_server(settings))
        monkeypatch.setenv("AWS_ENDPOINT_URL", parts.enter_context(servers.seaweedfs_server(weed)))
        monkeypatch.setenv("PREFECT_API_URL", api)
        parts.enter_context(temporary_settings({PREFECT_API_URL: api}))
        parts.callback(fsspec.get_filesystem_class("s3").clear_instance_cache)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield api


@contextmanager
def worker():
    """Yields a function that kills it and all that it started, as a dead machine would."""
    with ChildServer() as child:
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "rolleval-team"]
        child.start(command, {**os.environ, "PREFECT_WORKER_QUERY_SECONDS": "1"})
        supervisor = psutil.Process(child.pid)

        def kill():
            for process in supervisor.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        try:
            yield kill
        finally:
            print("\n".join(child.log_lines()[-30:]))
            kill()


def states_of(api, flow_run):
    states = httpx.get(f"{api}/flow_run_states/", params={"flow_run_id": flow_run}).json()
    return [state["type"] for state in sorted(states, key=lambda state: state["timestamp"])]


def rolls(api, state):
    filters = {"flows": {"name": {"any_": ["roll"]}}, "flow_runs": {"state": {"type": {"any_": [state]}}}}
    return prefect_records(api, "flow_runs", **filters)


@pytest.mark.longest
def test_a_form_a_schedule_and_a_dead_worker(stack, browser, cli, watch, rows, endpoint, monkeypatch, webhook):
    monkeypatch.setattr("rolleval.flows.deployments._CRASHED_AFTER", timedelta(seconds=40))
    monkeypatch.setattr("rolleval.flows.deployments._RESUMED_AFTER", timedelta(seconds=50))
    s3 = fsspec.filesystem("s3", use_listings_cache=False)
    s3.put(str(rows), "evals/source", recursive=True)
    store = "s3://evals/rolling"
    settings = {"store": store, "data": {FULL: "s3://evals/source"}, "notify": {"webhook": webhook.url}}
    link = cli("deploy", watch("a", "b", **settings), "--json").json()["deployments"]["evaluate/team-evaluate"]
    with worker() as kill:
        page = browser.new_page()
        page.set_default_timeout(90_000)
        page.goto(f"{link}/run")
        page.get_by_role("button", name="Select Model").click()
        page.get_by_role("option", name="b", exact=True).click()
        page.get_by_label("Rows for each subset").fill("0")
        page.get_by_role("button", name="Submit").click()
        assert "greater than or equal to 1" in page.locator("input:invalid").evaluate("own => own.validationMessage")
        assert prefect_records(stack, "flow_runs") == []
        page.get_by_label("Rows for each subset").fill("30")
        page.get_by_role("button", name="Submit").click()
        page.get_by_text("View run").click()
        flow_run = prefect_records(stack, "flow_runs")[0]["id"]
        wait_until(lambda: states_of(stack, flow_run)[-1] not in ("SCHEDULED", "PENDING", "RUNNING"), 240, every=1)
        page.reload()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_role("link", name="Results").click()
        result = cli("show", "latest", "--store", store, "--json").json()
        acc = 100 * result["benchmarks"][FULL]["metrics"]["acc"]["value"]
        page.get_by_role("row", name=re.compile(rf"^all .* {acc:.1f} \[")).wait_for()
        assert (result["model"], endpoint.requests) == ("b", 60)
        page.close()

        s3.put(f"{write_rows(Path('new'), {'2026a_cs_p': 100})}/2026a_cs_p.jsonl", "evals/source/2026a_cs_p.jsonl")
        endpoint.delay = 0.1
        cli("deploy", watch("b", concurrency=1, schedule="* * * * *", **settings))
        wait_until(lambda: endpoint.requests > 60 + 50, 240)
        kill()
    (roll,) = rolls(stack, "RUNNING")
    cli("deploy", watch("b", **settings))
    with worker():
        wait_until(lambda: states_of(stack, roll["id"])[-1] == "COMPLETED", 200, every=1)
    assert roll["auto_scheduled"]
    assert re.search("RUNNING CRASHED SCHEDULED .*RUNNING COMPLETED", " ".join(states_of(stack, roll["id"])))
    assert prefect_records(stack, "flow_runs", flow_runs={"state": {"type": {"any_": ["RUNNING"]}}}) == []
    running = {"state": {"type": {"any_": ["RUNNING"]}}}
    wait_until(lambda: not prefect_records(stack, "task_runs", task_runs=running), every=1)
    # The kill loses what arrived since the last checkpoint, and no old row is asked.
    assert (len(endpoint.asked), 160 <= endpoint.requests < 200) == (160, True)
    assert [notice["event"] for notice in webhook.received] == ["failure", "snapshot"]
    assert [run["rows"] for run in cli("runs", "--store", store, "--json").json()] == [160, 60]


def press(page, action):
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=action, exact=True).click()
    page.get_by_role("button", name=f"{action} Flow Run").click()


def check_a_named_run_that_is_cancelled(page, api, endpoint, store):
    """Send the form with a typed name, and cancel the run, which a worker does by a signal."""
    ui = str(api.base_url).replace("/api/", "/v2")
    deployment = api.get("/deployments/name/evaluate/team-evaluate").json()["id"]
    asked_before = endpoint.requests
    endpoint.delay = 1.5
    page.goto(f"{ui}/deployments/deployment/{deployment}/run")
    page.get_by_label("Run Name").fill("tiny-llama")
    page.get_by_role("button", name="Submit").click()
    page.get_by_text("View run").click()
    wait_until(lambda: endpoint.requests > asked_before, 120)
    page.reload()
    press(page, "Cancel")

    def the_run():
        listed = json.loads(finish(start("runs", "--store", store, "--json")).stdout)
        return next(run for run in listed if run["name"] == "tiny-llama")

    wait_until(lambda: the_run()["state"] == "stopped", every=2)
    run = the_run()
    assert run["reason"] == "Cancelled in Prefect."
    assert run["done"] == endpoint.requests - asked_before


@pytest.mark.longest
def test_serve_is_the_whole_service_and_run_uses_it(watch, flags, endpoint, tmp_path, store, browser):
    port = free_port()
    env = {name: str(tmp_path / name) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
    env["PREFECT_HOME"] = str(tmp_path / "prefect")
    service = start("serve", watch("a", concurrency=1), "--port", port, "--viewer-port", free_port(), env=env)
    try:
        viewer = next(line for line in service.stdout if "The viewer" in line).split()[-1]
        assert f"UI is at http://127.0.0.1:{port}/v2." in next(service.stdout)
        login_file = Path(shlex.split(next(service.stdout).partition("To see it: ")[2])[1])
        login = login_file.read_text().strip()
        user, password = login.split(":")
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", auth=(user, password))
        done = finish(start("run", *flags, "--json", env=env))
        flow_run = re.search(rf"Follow it at http://127.0.0.1:{port}/v2/runs/flow-run/(\S+)", done.stderr)[1]
        assert api.get(f"/flow_runs/{flow_run}").json()["name"] == f"m {json.loads(done.stdout)['run_id']}"
        assert httpx.get(f"{api.base_url}flow_runs/{flow_run}").status_code == 401
        (card,) = (own for own in api.post("/artifacts/filter").json() if own["type"] == "markdown")
        links = re.findall(r"\]\(<?(http[^)>]+)", card["data"])
        assert [link.startswith(viewer) for link in links] == [True] * 3
        assert {httpx.get(link, timeout=60).status_code for link in links} == {401}
        assert {httpx.get(link, auth=api.auth, timeout=60).status_code for link in links} == {200}

        page = browser.new_page()
        page.set_default_timeout(90_000)
        page.goto(entry_link(viewer, login), wait_until="commit")
        page.get_by_role("link", name="Deployments").click()
        page.get_by_text("team-evaluate").first.wait_for()
        assert page.goto(links[0]).status == 200
        check_a_named_run_that_is_cancelled(page, api, endpoint, store)
        page.close()

        assert len({own["name"] for own in api.post("/deployments/filter").json()}) == 3
        assert "access-control-allow-origin" not in api.get("/health", headers={"Origin": "http://other.test"}).headers

        watch("added", concurrency=4)
        wait_until(
            lambda: api.get("/deployments/name/evaluate/team-evaluate").json()["parameters"]["model"] == "added",
            every=1,
        )
        asked_before = endpoint.requests
        roll = api.get("/deployments/name/roll/team-roll").json()["id"]
        started = api.post(f"/deployments/{roll}/create_flow_run", json={}, timeout=60)
        assert started.status_code == 201
        wait_until(lambda: endpoint.requests > asked_before + 10)
        children = psutil.Process(service.pid).children(recursive=True)
        command_lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    finally:
        service.send_signal(signal.SIGINT)
        done = finish(service)
    assert done.returncode == 0
    wait_until(lambda: all(map(is_gone, children)), 30)
    assert not login_file.exists()
    kept = b"".join([*files_in(store).values(), *files_in(tmp_path / "prefect").values()])
    for form in (password, base64.b64encode(login.encode()).decode()):
        assert form not in f"{command_lines} {done.stdout} {done.stderr}"
        assert form.encode() not in kept
    with closing(sqlite3.connect(tmp_path / "prefect" / "prefect.db")) as history:
        state = history.execute("SELECT state_name FROM flow_run WHERE id = ?", [started.json()["id"]]).fetchone()
    assert state == ("AwaitingRetry",)
    assert json.loads(finish(start("verify", "--store", store, "--json")).stdout)["answers"] == endpoint.requests
    assert endpoint.requests < asked_before + 60


def test_a_stated_login_is_the_one_that_serve_asks_for_and_deploy_finds(watch, tmp_path):
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    env = {name: str(tmp_path / name) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME", "PREFECT_HOME")}
    stated = {"PREFECT_SERVER_API_AUTH_STRING": "me:secret", "PREFECT_UI_ENABLED": "false"}
    service = start("serve", "--port", port, "--viewer-port", free_port(), env=env | stated)
    try:
        viewer = next(line for line in service.stdout if "The viewer" in line).split()[-1]
        for address in (viewer, f"{api}/admin/version"):
            assert httpx.get(address, timeout=60).status_code == 401
            assert httpx.get(address, auth=("me", "secret"), timeout=60).status_code == 200
        deployed = finish(start("deploy", watch("a"), env=env | {"PREFECT_API_URL": api}))
    finally:
        service.send_signal(signal.SIGINT)
        finish(service)
    assert deployed.returncode == 0
    assert 'PREFECT_API_AUTH_STRING="$(cat ' in deployed.stdout
    assert "me:secret" not in deployed.stdout


def test_another_address_needs_a_password(cli):
    done = cli("serve", "--host", "127.0.0.1.test")
    assert (done.returncode, "PREFECT_SERVER_API_AUTH_STRING" in done.stderr) == (2, True)
