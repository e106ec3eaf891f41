"""The Prefect API that a run reports to: the user's own, or a temporary server."""

import logging
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from rolleval.errors import InputError, RollevalError
from rolleval.inference.stop import Stop
from rolleval.processes.server import HOST, ChildServer, environment_without_keys
from rolleval.text import excerpt

# Prefect's own temporary server gives up after 20 s, prints tracebacks at exit and survives `kill -9`.
_STARTUP_SECONDS = 600
_DRAIN_SECONDS = 15


@contextmanager
def prefect_api(stop: Stop) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_quiet_console())
        if url := get_current_settings().api.url:
            _check_reachable(url)
        else:
            stack.enter_context(_temporary_server(stop))
        try:
            yield
        finally:
            # Task states and logs travel in the background, and must arrive while the server is up.
            EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
            APILogWorker.drain_all(timeout=_DRAIN_SECONDS)


def _check_reachable(url: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except Exception as error:  # httpx's errors, and Prefect's for a version that does not match
        parts = urlsplit(url)
        shown = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        reason = excerpt(str(error.__cause__ or error).replace(url, shown), 200).rstrip(".")
        raise InputError(
            f"the Prefect API at {shown} (PREFECT_API_URL) cannot be used: {reason}. "
            "Start that server, or unset PREFECT_API_URL to use a temporary one."
        ) from error


@contextmanager
def _temporary_server(stop: Stop) -> Iterator[None]:
    password = f"rolleval:{secrets.token_urlsafe(24)}"
    with ChildServer() as server:
        inherited = {name: value for name, value in environment_without_keys().items() if "PREFECT_" not in name}
        server.start(
            [
                *(sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"),
                *("--host", HOST, "--port", str(server.port), "--log-level", "error"),
            ],
            {
                **inherited,
                # A database of its own, so that jobs which share a home folder share no SQLite file.
                "PREFECT_HOME": str(server.scratch),
                "PREFECT_PROFILES_PATH": str(server.scratch / "profiles.toml"),
                "PREFECT_SERVER_API_AUTH_STRING": password,
                "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
                "PREFECT_UI_ENABLED": "false",
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
                "PREFECT__SERVER_EPHEMERAL": "1",
                "PREFECT__SERVER_FINAL": "1",
                "DO_NOT_TRACK": "1",
            },
        )
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not server.answers("/api/health") and not stop.wait(0.05):
            if server.has_exited or time.monotonic() > deadline:
                raise RollevalError(f"the temporary Prefect server did not start. {server.last_words()}")
        url = f"http://{HOST}:{server.port}/api"
        with _loopback_without_proxy(), temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}):
            yield


@contextmanager
def _loopback_without_proxy() -> Iterator[None]:
    """Prefect's clients take proxies from the environment only, and a proxy cannot reach our loopback."""
    before = os.environ.get("no_proxy")
    os.environ["no_proxy"] = ",".join(filter(None, [before or os.environ.get("NO_PROXY"), HOST]))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("no_proxy", None)
        else:
            os.environ["no_proxy"] = before


@contextmanager
def _quiet_console() -> Iterator[None]:
    """Prefect's log still goes to its UI. Errors reach the user once, from the caller."""

    def is_not_prefects(record: logging.LogRecord) -> bool:
        return not record.name.startswith("prefect")

    consoles = [handler for handler in logging.getLogger().handlers if isinstance(handler, PrefectConsoleHandler)]
    for console in consoles:
        console.addFilter(is_not_prefects)
    try:
        yield
    finally:
        for console in consoles:
            console.removeFilter(is_not_prefects)
