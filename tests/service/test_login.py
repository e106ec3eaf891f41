"""The login of `view`, the file that keeps it, and the way to an own server. `serve` is in test_whole_service.py."""

import os
import pty
import shlex
import signal
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from aiohttp import web

from rolleval.flows.prefect_api import announce_api, announced_server, own_server_at, start_relay
from rolleval.processes.logins import live_login, login_file, private_file
from rolleval.report.viewer.pages import Viewer
from rolleval.report.viewer.server import viewer_server
from rolleval.store.files import open_store
from testkit.web import LoopbackService
from tests.support import COMMAND, files_in, finish, start, wait_until

ROUTES = ("", "run?run=latest", "report?run=latest", "samples?of=latest", "enter", "no-such-page")


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "my state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def server():
    """A server that lets everyone in, and records the logins that it is sent."""

    async def record(request):
        service.received.append(request.headers.get("Authorization"))
        return web.Response(body=await request.read())

    service = LoopbackService()
    service.received = []
    service.app.router.add_route("*", "/{path:.*}", record)
    with service:
        service.url = f"{service.address}/api"
        yield service


@contextmanager
def view_on_a_terminal(*arguments, env=None):
    """Yield the three lines that it prints."""
    ours, its = pty.openpty()
    command = [*COMMAND, "view", "--port", "0", *map(str, arguments)]
    variables = {**os.environ, "TERM": "dumb", **(env or {})}
    with os.fdopen(ours) as screen, subprocess.Popen(command, stdout=its, env=variables) as process:
        os.close(its)
        try:
            yield [screen.readline() for _ in range(3)]
        finally:
            process.terminate()


def test_view_lets_in_only_who_can_read_its_file_and_logs_no_login(evaluate, store):
    evaluate()
    viewer = start("view", "--store", store, "--port", 0)
    try:
        printed = [viewer.stdout.readline(), viewer.stdout.readline()]
        address = printed[0].split()[-3]
        path = Path(shlex.split(printed[1].partition("To see it: ")[2])[1])
        user, password = path.read_text().strip().split(":")
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        for route in ROUTES:
            assert httpx.get(address + route).status_code == 401
            assert httpx.get(address + route, auth=(user, "other")).status_code == 401
        reply = httpx.get(f"{address}report?run=latest", auth=(user, password), timeout=60)
        assert reply.status_code == 200
        assert password not in reply.text
    finally:
        viewer.send_signal(signal.SIGINT)
        done = finish(viewer)
    assert password not in "".join([*printed, done.stdout, done.stderr])
    assert not any(password.encode() in content for content in files_in(store).values())
    assert list(path.parent.iterdir()) == []


def test_a_terminal_gets_a_link_and_the_browsers_command_line_gets_no_login(store, tmp_path, browser):
    open_store(str(store), create=True)
    opener = tmp_path / "opener"
    opener.write_text('#!/bin/sh\necho "$@" > "$0.tmp" && mv "$0.tmp" "$0.arguments"\n')
    opener.chmod(0o700)
    with view_on_a_terminal("--store", store, "--open", env={"BROWSER": str(opener)}) as printed:
        address = printed[0].split()[-3]
        link = printed[1].split()[-1]
        wait_until(opener.with_suffix(".arguments").exists)
        opened = opener.with_suffix(".arguments").read_text().strip()
        assert httpx.URL(link).password not in opened
        for way_in in (link, opened):
            page = browser.new_page()
            page.goto(way_in, wait_until="commit")
            page.wait_for_url(address)
            assert page.evaluate("document.URL") == address
            assert page.goto(f"{address}?page=0").status == 200
            assert page.context.cookies() == []


def test_a_stated_login_is_used_and_kept_nowhere(store, tmp_path):
    open_store(str(store), create=True)
    viewer = start("view", "--store", store, "--port", 0, env={"PREFECT_SERVER_API_AUTH_STRING": "me:secret"})
    try:
        address = viewer.stdout.readline().split()[-3]
        assert httpx.get(address).status_code == 401
        assert httpx.get(address, auth=("me", "secret")).status_code == 200
        assert not (tmp_path / "my state").exists()
    finally:
        viewer.send_signal(signal.SIGINT)
        finish(viewer)


def test_each_start_has_another_login(store):
    logins = set()
    for _ in range(2):
        with viewer_server(Viewer([str(store)]), None, 0, None) as listening:
            logins.add(listening.login.text)
    assert len(logins) == 2


def test_a_folder_that_cannot_keep_the_login_is_one_message(cli, store, tmp_path):
    open_store(str(store), create=True)
    (tmp_path / "my state").write_text("A file is in the way.")
    done = cli("view", "--store", store, "--port", 0)
    assert done.returncode == 2
    assert "Set XDG_STATE_HOME" in done.stderr


def test_an_own_server_is_found_under_either_name_of_this_machine(server):
    with private_file(login_file(server.url), "me:secret"), announce_api(server.url):
        assert announced_server() == (server.url, "me:secret")
        assert own_server_at(f"http://localhost:{server.port}/api") == (server.url, "me:secret")
        for other in (f"http://other.test:{server.port}/api", "http://127.0.0.1:9/api", "http://[", ""):
            assert own_server_at(other) is None


def test_whoever_has_the_port_of_a_killed_server_is_sent_nothing(server):
    path = login_file(server.url)
    path.parent.mkdir(parents=True)
    path.touch(mode=0o600)
    path.write_text("me:secret\n")
    with announce_api(server.url):
        assert announced_server() is None
    assert own_server_at(server.url) is None
    assert server.received == []


def test_a_file_that_others_can_reach_proves_nothing(tmp_path, monkeypatch):
    path = tmp_path / "login"
    with private_file(path, "me:secret"):
        path.chmod(0o660)
        assert live_login(path) is None
        path.chmod(0o600)
        assert live_login(path) == "me:secret"
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
        assert live_login(path) is None


def test_a_client_that_outlives_its_server_reaches_nobody_else(server):
    url = start_relay(server.url, "me:secret")
    body = bytes(range(256)) * 4096
    with private_file(login_file(server.url), "me:secret"):
        assert httpx.post(url, content=body, auth=("me", "secret")).content == body
    with pytest.raises(httpx.TransportError):
        httpx.get(url, auth=("me", "secret"))
    assert len(server.received) == 1
    with private_file(login_file(server.url), "me:secret"):
        assert httpx.get(url, auth=("me", "secret")).status_code == 200
