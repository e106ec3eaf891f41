"""Start what `rolleval serve` consists of: a Prefect server that keeps its history, and a worker."""

import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import psutil
from prefect import get_client
from prefect.settings import get_current_settings
from prefect.states import AwaitingRetry, Failed
from pydantic import SecretStr

from rolleval.errors import InputError, RollevalError
from rolleval.flows.prefect_api import (
    LOGIN_FILE_VARIABLE,
    OwnServer,
    accepts_our_login,
    announce_api,
    configured_api,
    logged_in,
    server_command,
)
from rolleval.flows.prefect_internals import FLOW_RUN_ARGUMENTS, FLOW_RUN_ID_VARIABLE, WORKER_ARGUMENTS
from rolleval.flows.server_process import entry_link
from rolleval.processes import logins
from rolleval.processes.children import HOST, ChildServer, environment_without_keys, is_loopback
from rolleval.processes.logins import STATED_VARIABLE, Login
from rolleval.service.pools import Pool, read_pool

DEFAULT_PORT = 4200

_SERVICE_STOPPED = "The service was stopped. The run goes on when it is started again."
_STARTUP_SECONDS = 600
_POLL_SECONDS = 2
# A flow run that is told to stop waits for its requests in flight, and saves them.
_SAVING_SECONDS = 25


class Server(NamedTuple):
    """The Prefect server that `serve` has started or joined."""

    process: ChildServer | None
    login: Login | None
    """The viewer asks for this login too. A server that was joined may have none."""
    entry_link: str | None = None
    """This link logs a browser in to Prefect's UI."""


@contextmanager
def service_server(host: str | None, port: int | None) -> Iterator[Server]:
    """Start a Prefect server, or join the one that Prefect's settings name, and point Prefect at it."""
    settings = get_current_settings()
    stated = _stated_login(settings.server.api.auth_string)
    if not settings.api.url:
        with _started_server(host or HOST, port or DEFAULT_PORT, stated) as server:
            yield server
        return
    if host or port:
        raise InputError("PREFECT_API_URL names a server to join, so --host and --port do not apply")
    with configured_api(settings.api.url):
        yield Server(None, _stated_login(settings.api.auth_string) or stated)


def _stated_login(secret: SecretStr | None) -> Login | None:
    return Login(secret.get_secret_value()) if secret else None


@contextmanager
def _started_server(host: str, port: int, stated: Login | None) -> Iterator[Server]:
    if not stated and not is_loopback(host):
        raise InputError(
            f"--host {host} is for other machines, which need a login that lasts. "
            f"Set {STATED_VARIABLE}=user:password first."
        )
    _check_free(host, port)
    reached_at = {"0.0.0.0": HOST, "localhost": HOST, "::": "::1"}.get(host, host)
    origin = f"http://{f'[{reached_at}]' if ':' in reached_at else reached_at}:{port}"
    login_file = logins.login_file(origin)
    logins.check_writable(login_file)
    login = stated or Login(logins.new_login(), login_file)
    own = OwnServer(f"{origin}/api", login.text)
    with ExitStack() as stack:
        stack.callback(logins.delete_if_dead, login_file)
        process = stack.enter_context(ChildServer(port))
        process.start(server_command(host, port), _server_environment(origin, login.text, login_file))
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not accepts_our_login(own):
            if process.has_exited or time.monotonic() > deadline:
                raise RollevalError(f"the Prefect server did not start. {process.why_it_exited()}")
            time.sleep(0.2)
        stack.enter_context(logged_in(own))
        stack.enter_context(announce_api(own.api_url))
        yield Server(process, login, None if stated else entry_link(origin, login.text))


def local_pool() -> Pool:
    """Return the process pool with a command that starts each flow run in one process instead of three."""
    pool = read_pool("process")
    command = {"command": shlex.join([sys.executable, *FLOW_RUN_ARGUMENTS]), "stream_output": False}
    return pool.model_copy(update={"job_configuration": pool.job_configuration | command})


@contextmanager
def worker(pool_name: str) -> Iterator[ChildServer]:
    settings = get_current_settings()
    api = settings.api
    secrets = {"PREFECT_API_AUTH_STRING": api.auth_string, "PREFECT_API_KEY": api.key}
    environment = {"PREFECT_WORKER_QUERY_SECONDS": str(_POLL_SECONDS), **os.environ, "PREFECT_API_URL": api.url or ""}
    if settings.ui_url:
        environment["PREFECT_UI_URL"] = settings.ui_url
    environment |= {name: secret.get_secret_value() for name, secret in secrets.items() if secret}
    interrupted: list[UUID] = []
    with ExitStack() as stack:
        # Interrupted flow runs are scheduled again only once the worker has gone, or it would start them at once.
        stack.callback(_schedule_again, interrupted)
        child = stack.enter_context(ChildServer())
        child.start([sys.executable, *WORKER_ARGUMENTS, "--pool", pool_name], environment)
        stack.callback(lambda: interrupted.extend(_let_flow_runs_save(child)))
        yield child


def _let_flow_runs_save(worker: ChildServer) -> list[UUID]:
    """Stop the worker's flow runs gently and return their ids. Stopping the worker would kill them outright."""
    flow_runs = {}
    with suppress(psutil.Error):
        for process in psutil.Process(worker.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[1:] == FLOW_RUN_ARGUMENTS:
                    flow_runs[process] = UUID(process.environ()[FLOW_RUN_ID_VARIABLE])
                    process.terminate()
    psutil.wait_procs(flow_runs, _SAVING_SECONDS)
    return list(flow_runs.values())


def _schedule_again(flow_runs: list[UUID]) -> None:
    # If the server has gone, an automation resumes these flow runs later, when it misses their heartbeats.
    with suppress(Exception), get_client(sync_client=True) as client:
        for flow_id in flow_runs:
            state = client.read_flow_run(flow_id).state
            if state and (state.is_crashed() or state.is_running() or state.is_pending()):
                # Ending as Failed first keeps this stop from counting toward the limit on crashes in a row.
                client.set_flow_run_state(flow_id, Failed(message=_SERVICE_STOPPED), force=True)
                client.set_flow_run_state(flow_id, AwaitingRetry(message=_SERVICE_STOPPED), force=True)


def _server_environment(origin: str, login: str, login_file: Path) -> dict[str, str]:
    home = Path(os.environ.get("PREFECT_HOME") or logins.state_path("prefect")).expanduser().absolute()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {home} for Prefect's database: {error.strerror}. Set PREFECT_HOME.") from None
    defaults = {
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Prefect's own default lets any page in the user's browser call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        # A relative address lets the UI work under any name of this machine.
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
    }
    # A stated login may come from a Prefect profile, which the server would not see under another PREFECT_HOME.
    fixed = {"PREFECT_HOME": str(home), STATED_VARIABLE: login, LOGIN_FILE_VARIABLE: str(login_file)}
    return defaults | environment_without_keys() | fixed


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}:{port}: {reason}. Give another --port, or set PREFECT_API_URL to join a server."
        ) from None
