"""What rolleval puts in front of the Prefect servers that it starts."""

import json
import os
import re
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from rolleval.flows.prefect_api import server_command
from rolleval.processes.children import HOST, ChildServer
from testkit.servers import wait_for

pytestmark = pytest.mark.slow

LOGIN = ("me", "secret")
ANY_ID = "00000000-0000-0000-0000-000000000000"
WEBSOCKETS = (
    "events/in",
    "events/out",
    "logs/out",
    "task_runs/subscriptions/scheduled",
    "work_pools/p/workers/connect",
)


@pytest.fixture(scope="module")
def server():
    with ChildServer() as child:
        settings = {"PREFECT_HOME": str(child.scratch), "PREFECT_UI_ENABLED": "false"}
        settings["PREFECT_SERVER_API_AUTH_STRING"] = ":".join(LOGIN)
        # Prefect itself leaves a database open to others.
        (child.scratch / "prefect.db").touch()
        (child.scratch / "prefect.db").chmod(0o644)
        child.start(server_command(HOST, child.port), os.environ | settings)
        wait_for(child, lambda: child.answers("/api/health"))
        yield child


def test_a_form_is_taken_once_while_the_database_is_busy(server):
    with (
        httpx.Client(base_url=f"http://{HOST}:{server.port}/api", auth=LOGIN, timeout=60) as api,
        ThreadPoolExecutor() as pool,
    ):
        flow = api.post("/flows/", json={"name": "f"}).json()["id"]
        deployment = api.post("/deployments/", json={"name": "d", "flow_id": flow}).json()["id"]
        with closing(sqlite3.connect(server.scratch / "prefect.db", timeout=60)) as other_writer:
            other_writer.execute("BEGIN IMMEDIATE")
            submitted = pool.submit(api.post, f"/deployments/{deployment}/create_flow_run", json={"name": "mine"})
            time.sleep(1)
        assert submitted.result().status_code == 201
        of_deployment = {"deployments": {"id": {"any_": [deployment]}}}
        assert [run["name"] for run in api.post("/flow_runs/filter", json=of_deployment).json()] == ["mine"]


def test_a_flow_run_is_created_while_another_writer_never_rests(server):
    with (
        httpx.Client(base_url=f"http://{HOST}:{server.port}/api", auth=LOGIN, timeout=60) as api,
        ThreadPoolExecutor() as pool,
        closing(sqlite3.connect(server.scratch / "prefect.db", timeout=60)) as other_writer,
    ):
        flow = api.post("/flows/", json={"name": "g"}).json()["id"]
        deployment = api.post("/deployments/", json={"name": "d", "flow_id": flow}).json()["id"]
        other_writer.execute("PRAGMA synchronous = OFF")
        submitted = pool.submit(api.post, f"/deployments/{deployment}/create_flow_run", json={})
        writes = 0
        while not submitted.done():
            writes += 1
            other_writer.execute(f"PRAGMA user_version = {writes}")
            time.sleep(0.0005)
        assert submitted.result().status_code == 201


def test_no_route_but_the_health_checks_answers_without_the_login(server):
    with httpx.Client(base_url=f"http://{HOST}:{server.port}/api", timeout=60) as api:
        paths = api.get("/openapi.json", auth=LOGIN).json()["paths"]
        assert "/block_documents/filter" in paths
        answering = {
            path
            for path, methods in paths.items()
            for method in methods
            if api.request(method, re.sub(r"\{.*?\}", ANY_ID, path)).status_code != 401
        }
    assert answering == {"/health", "/ready"}


@pytest.mark.parametrize("route", WEBSOCKETS)
def test_a_websocket_needs_the_login(server, route):
    def greet(token, subprotocols):
        with connect(f"ws://{HOST}:{server.port}/api/{route}", subprotocols=subprotocols, proxy=None) as socket:
            socket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(socket.recv(60))["type"]

    assert greet(":".join(LOGIN), ["prefect"]) == "auth_success"
    for token, subprotocols in ((None, ["prefect"]), ("me:other", ["prefect"]), (None, None)):
        with pytest.raises((ConnectionClosed, InvalidStatus)):
            greet(token, subprotocols)


def test_only_the_owner_reads_the_database_and_the_other_files(server):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in server.scratch.iterdir() if path.is_file()}
    assert "prefect.db" in modes
    assert set(modes.values()) == {0o600}
