"""Choose the Prefect API that a run reports to: the user's, that of `rolleval serve`, or a temporary server.

Prefect takes seconds to import, so it is imported only once the temporary server has begun to start.
"""

import base64
import fcntl
import os
import secrets
import shlex
import socket
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from importlib.metadata import version
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rolleval.control import Stop
from rolleval.errors import InputError, RollevalError
from rolleval.flows.prefect_internals import TEMPORARY_SERVER_VARIABLES, quiet_console, send_pending_events
from rolleval.processes.children import HOST, ChildServer, environment_without_keys
from rolleval.processes.logins import host_and_port, live_login, login_file, new_login
from rolleval.processes.runtime import cache_path, changed_environment
from rolleval.text import excerpt

TAG = "rolleval"
"""The tag of the flow runs whose heartbeats the server watches."""
HEARTBEAT_SECONDS = 30
"""The shortest interval between heartbeats that Prefect allows."""
LOGIN_FILE_VARIABLE = "ROLLEVAL_LOGIN_FILE"
"""A server that rolleval starts keeps its login in this file while it has the port."""

_STARTUP_SECONDS = 600
# Nobody reads a temporary server's database, and recording a task in it takes five times the CPU of running one.
_UNUSED_SERVICES = ("TASK_RUN_RECORDER", "EVENT_PERSISTER", "TRIGGERS")

_has_ui = ContextVar("has_ui", default=True)

_CHUNK_BYTES = 64 << 10


def server_command(host: str, port: int) -> list[str]:
    return [sys.executable, "-m", "rolleval.flows.server_process", host, str(port)]


class OwnServer(NamedTuple):
    """The Prefect server of this user's `rolleval serve`."""

    api_url: str
    login: str


class TemporaryServer(ExitStack):
    """A Prefect server for one run. Prefect's own gives up after 20 s, prints tracebacks, and survives `kill -9`."""

    def __init__(self) -> None:
        super().__init__()
        self.is_started = False

    def start_if_likely_needed(self) -> None:
        """Start unless another API seems to be set. Only Prefect knows for sure, and importing it takes seconds."""
        home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
        profiles = Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml")
        with suppress(OSError, RuntimeError):
            if b"PREFECT_API_URL" in profiles.expanduser().read_bytes():
                return
        if not os.environ.get("PREFECT_API_URL") and "prefect.settings" not in sys.modules and not announced_server():
            self.start()

    def start(self) -> None:
        if self.is_started:
            return
        self._process = self.enter_context(ChildServer())
        self.callback(setattr, self, "is_started", False)
        self.is_started = True
        self.api_url = f"http://{HOST}:{self._process.port}/api"
        self.auth_string = new_login()
        self._login_file = self._process.scratch / "login"
        # The server gets a database of its own, so that jobs which share a home folder share no SQLite file.
        self._database = self._process.scratch / "prefect.db"
        # Creating the tables is half of the server's start, so an empty database is kept for the next run.
        self._template = cache_path(f"prefect-{version('prefect')}.db")
        self._is_from_template = _copy_database(self._template, self._database)
        inherited = {name: value for name, value in environment_without_keys().items() if "PREFECT_" not in name}
        self._process.start(
            server_command(HOST, self._process.port),
            {
                **inherited,
                "PREFECT_HOME": str(self._process.scratch),
                "PREFECT_PROFILES_PATH": str(self._process.scratch / "profiles.toml"),
                "PREFECT_SERVER_API_AUTH_STRING": self.auth_string,
                LOGIN_FILE_VARIABLE: str(self._login_file),
                "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
                "PREFECT_UI_ENABLED": "false",
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
                "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
                **{f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _UNUSED_SERVICES},
                **TEMPORARY_SERVER_VARIABLES,
                "DO_NOT_TRACK": "1",
            },
        )

    def wait_until_ready(self, stop: Stop) -> None:
        deadline = time.monotonic() + _STARTUP_SECONDS
        # Until the server has written its file, what answers on the port may be another user's.
        while not (live_login(self._login_file) and self._process.answers("/api/health")):
            if stop.wait(0.05):
                return
            if self._process.has_exited or time.monotonic() > deadline:
                with suppress(OSError):
                    self._template.unlink()
                raise RollevalError(f"the temporary Prefect server did not start. {self._process.why_it_exited()}")
        if not self._is_from_template:
            _copy_database(self._database, self._template)


def _copy_database(source: Path, target: Path) -> bool:
    """Copy an SQLite database, whole or not at all. Return False if the source or the target cannot be used."""
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as original,
            closing(sqlite3.connect(draft)) as copy,
        ):
            original.backup(copy)
            # Write-ahead logging needs shared memory, which a network file system lacks.
            copy.execute("PRAGMA journal_mode=DELETE")
        draft.replace(target)
    except (OSError, sqlite3.Error):
        with suppress(OSError):
            draft.unlink()
        return False
    return True


@contextmanager
def prefect_api(server: TemporaryServer, stop: Stop) -> Iterator[None]:
    """Point Prefect at an API that is up, starting the temporary server if there is no other."""
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.settings import (
        PREFECT_API_AUTH_STRING,
        PREFECT_API_URL,
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY,
        get_current_settings,
        temporary_settings,
    )

    if FlowRunContext.get() or TaskRunContext.get():
        # Inside a user's own flow, ours is a subflow, with that flow's server and logging.
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(quiet_console())
        url = get_current_settings().api.url
        service = None if url or server.is_started else announced_server()
        if url:
            server.close()
            stack.enter_context(configured_api(url))
        elif service:
            stack.enter_context(logged_in(service))
        else:
            server.start()
            server.wait_until_ready(stop)
            stack.enter_context(bypassing_proxy(HOST))
            stack.enter_context(
                temporary_settings({PREFECT_API_URL: server.api_url, PREFECT_API_AUTH_STRING: server.auth_string})
            )
        if not server.is_started:
            stack.enter_context(temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT_SECONDS}))
        stack.callback(_has_ui.reset, _has_ui.set(not server.is_started))
        stack.callback(send_pending_events)
        yield


def has_ui() -> bool:
    """Tell whether anybody can see the current flow run's page, which on a temporary server nobody can."""
    return _has_ui.get()


def bypassing_proxy(host: str) -> AbstractContextManager[None]:
    """Add a host to `no_proxy`, since a proxy cannot reach this machine's loopback."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return changed_environment({"no_proxy": f"{direct},{host}" if direct else host})


@contextmanager
def logged_in(server: OwnServer) -> Iterator[None]:
    """Point Prefect at this user's own server, with its login."""
    from prefect.settings import (
        PREFECT_API_AUTH_STRING,
        PREFECT_API_URL,
        PREFECT_UI_URL,
        get_current_settings,
        temporary_settings,
    )

    settings: dict[Any, Any] = {
        PREFECT_API_URL: start_relay(server.api_url, server.login),
        PREFECT_API_AUTH_STRING: server.login,
        # Prefect would derive its links from the relay's address, which ends with this process.
        PREFECT_UI_URL: _by_address(get_current_settings().ui_url or server.api_url.removesuffix("/api")),
    }
    with bypassing_proxy(HOST), temporary_settings(settings):
        yield


@contextmanager
def configured_api(
    url: str, advice: str = "Start that server, or unset PREFECT_API_URL to do without it."
) -> Iterator[None]:
    """Check that the API in Prefect's settings can be used. If it is this user's own server, log in to it."""
    server = own_server_at(url)
    with logged_in(server) if server else nullcontext():
        _check_reachable(url, advice)
        yield


def _check_reachable(url: str, advice: str) -> None:
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    try:
        with get_client(sync_client=True) as client:
            client.api_version()
    except Exception as error:  # httpx raises its own errors, and Prefect others when the versions do not match.
        parts = urlsplit(url)
        shown = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        cause = error.__cause__ or error
        reason = excerpt(str(cause).replace(url, shown), 200).rstrip(".")
        if isinstance(error, PrefectHTTPStatusError) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
            reason = "it did not let us in"
            advice = "Put its login in PREFECT_API_AUTH_STRING, or Prefect Cloud's key in PREFECT_API_KEY."
        raise InputError(f"the Prefect API at {shown} (PREFECT_API_URL) cannot be used: {reason}. {advice}") from error


@contextmanager
def announce_api(api_url: str) -> Iterator[None]:
    """Write the API address of `rolleval serve` to a file, where other commands on this machine find it.

    The lock keeps a second service from replacing the address. Whether it still counts, the login's file tells.
    """
    with suppress(OSError):
        _address_file().parent.mkdir(parents=True, exist_ok=True)
    try:
        file = _address_file().open("a")
    except OSError:
        yield
        return
    with file:
        # Another service may have announced itself already.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            print(api_url, file=file, flush=True)
        yield


def announced_server() -> OwnServer | None:
    """Return the server of a running `rolleval serve`, if it is this user's and answers."""
    with suppress(OSError, UnicodeError):
        server = own_server_at(_address_file().read_text().strip())
        if server and accepts_our_login(server):
            return server
    return None


def own_server_at(api_url: str) -> OwnServer | None:
    """Return the server at this address with its login, if this user's `rolleval serve` is running there."""
    with suppress(ValueError):
        login = live_login(login_file(api_url)) if urlsplit(api_url).scheme == "http" else None
        if login:
            return OwnServer(_by_address(api_url).rstrip("/"), login)
    return None


def worker_command(pool_name: str) -> str:
    """Return the shell command for a pool's worker. For this user's own `serve`, it reads the login from its file."""
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    command = shlex.join(["prefect", "worker", "start", "--pool", pool_name])
    server = own_server_at(api.url or "")
    if not server and api.auth_string:
        # A process that has logged in to that server has a relay's address in its settings.
        announced = announced_server()
        if announced and announced.login == api.auth_string.get_secret_value():
            server = announced
    if not server:
        return command
    path = shlex.quote(str(login_file(server.api_url)))
    return f'PREFECT_API_URL={shlex.quote(server.api_url)} PREFECT_API_AUTH_STRING="$(cat {path})" {command}'


def _by_address(url: str) -> str:
    # Under the name localhost, a client might reach another user's server at ::1.
    return url.replace("//localhost:", f"//{HOST}:", 1)


def accepts_our_login(server: OwnServer) -> bool:
    parts = urlsplit(start_relay(server.api_url, server.login))
    headers = {"Authorization": f"Basic {base64.b64encode(server.login.encode()).decode()}"}
    with suppress(OSError, HTTPException), closing(HTTPConnection(parts.netloc, timeout=5)) as connection:
        connection.request("GET", f"{parts.path}/admin/version", headers=headers)
        return connection.getresponse().status == HTTPStatus.OK
    return False


def _address_file() -> Path:
    # The name includes the host's, since machines may share a home folder.
    return cache_path(f"service-{socket.gethostname()}")


class _Relay(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN


@cache
def start_relay(url: str, login: str) -> str:
    """Return a URL that leads to `url` as long as this user's server with this login is there.

    The relay keeps its own port until this process ends, since a client's background threads may call at any time.

    Prefect's client sends the login with every request, and connects again by itself. Given the server's own address, a
    run that outlives `rolleval serve` would hand the login and its log to whoever listens there next.
    """
    address = host_and_port(url)
    path = login_file(url)

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection(address) as server:
                # The check comes after connecting, or the port could change hands between the two.
                if live_login(path) == login:
                    _exchange(self.request, server)

    relay = _Relay((HOST, 0), Handler)
    threading.Thread(target=relay.serve_forever, name="rolleval-relay", daemon=True).start()
    return f"http://{HOST}:{relay.server_address[1]}{urlsplit(url).path}"


def _exchange(client: socket.socket, server: socket.socket) -> None:
    requests = threading.Thread(target=_copy, args=(client, server), name="rolleval-relay", daemon=True)
    requests.start()
    _copy(server, client)
    requests.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for chunk in iter(lambda: source.recv(_CHUNK_BYTES), b""):
            target.sendall(chunk)
    # This also ends the copying in the other direction.
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
