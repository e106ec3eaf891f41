"""The process of a Prefect server that rolleval starts: `python -m rolleval.flows.server_process HOST PORT`.

Prefect's own temporary server gives up after 20 s, prints tracebacks at exit and survives `kill -9`.
"""

import asyncio
import gc
import json
import os
import random
import socket
import sys
from base64 import b64encode
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rolleval.flows.prefect_api import LOGIN_FILE_VARIABLE
from rolleval.flows.prefect_internals import UI_LOGIN_KEY, lock_before_reading, server_app
from rolleval.processes.logins import STATED_VARIABLE, private_file

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_ENTRY_PATH = "/enter"
_TRIES = 30
_LONGEST_PAUSE_SECONDS = 0.5
_BUSY = 503

_is_retry: ContextVar[bool] = ContextVar("is_retry", default=False)


def retrying_when_busy(app: App) -> App:
    """Wrap the app so that a request which gets a 503 is tried again.

    SQLite refuses a write if another came after its read. Prefect's client then tries again, but its UI does not.
    """

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        _is_retry.set(False)
        received: list[Message] = []
        for tries in range(1, _TRIES):
            if await _answer_unless_busy(app, scope, _replaying(received, receive), send):
                return
            _is_retry.set(True)
            await asyncio.sleep(random.uniform(0, min(0.02 * tries, _LONGEST_PAUSE_SECONDS)))
        await app(scope, _replaying(received, receive), send)

    return serve


def _replaying(received: list[Message], receive: Receive) -> Receive:
    earlier = iter(received.copy())

    async def replay() -> Message:
        message = next(earlier, None)
        if message is None:
            message = await receive()
            received.append(message)
        return message

    return replay


async def _answer_unless_busy(app: App, scope: Message, receive: Receive, send: Send) -> bool:
    """Pass the app's response on and return True, unless the response is a 503."""
    is_withheld = False

    async def send_or_withhold(message: Message) -> None:
        nonlocal is_withheld
        is_withheld = is_withheld or message.get("status") == _BUSY
        if not is_withheld:
            await send(message)

    try:
        await app(dict(scope), receive, send_or_withhold)
    except Exception:  # Starlette raises an error again after it has sent the response for it.
        if not is_withheld:
            raise
    return not is_withheld


def entry_link(origin: str, login: str) -> str:
    """Return a link that logs a browser in to Prefect's UI. The login is in the fragment, which no request carries."""
    return f"{origin}{_ENTRY_PATH}#{b64encode(login.encode()).decode()}"


def with_entry_page(app: App, ui_path: str) -> App:
    """Wrap the app with the page behind `entry_link`, which holds no secret. It does what the UI's login form does."""
    script = f'localStorage.setItem("{UI_LOGIN_KEY}", location.hash.slice(1)); location.replace({json.dumps(ui_path)})'
    page = f"<!doctype html><title>rolleval</title><script>{script}</script>"

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] == _ENTRY_PATH:
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/html")]})
            await send({"type": "http.response.body", "body": page.encode()})
        else:
            await app(scope, receive, send)

    return serve


def _keep_database_private(url: str) -> None:
    """Close an existing SQLite database to other users. It holds the Secret blocks, and the key that decrypts them."""
    from sqlalchemy import make_url

    database = make_url(url)
    if database.get_backend_name() != "sqlite" or not database.database:
        return
    for suffix in ("", "-wal", "-shm", "-journal"):
        with suppress(FileNotFoundError):
            Path(database.database + suffix).chmod(0o600)


def main(host: str, port: str) -> None:
    # PREFECT_HOME may be a folder that others can enter, so each new file in it must be private by itself.
    os.umask(0o077)
    # The start is nearly all imports, whose objects live on. Collecting garbage would take a third of its time.
    gc.disable()
    import uvicorn
    from prefect.settings import get_current_settings

    settings = get_current_settings().server
    if not settings.api.auth_string:
        raise SystemExit(f"This server does not start without a login. Set {STATED_VARIABLE}=user:password.")
    if settings.database.connection_url:
        _keep_database_private(settings.database.connection_url.get_secret_value())
    lock_before_reading(_is_retry.get)
    app = with_entry_page(retrying_when_busy(server_app()), settings.ui.serve_base)
    gc.freeze()
    gc.enable()
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", interface="asgi3"))
    listener = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Connections inherit this option. asyncio sets it only on sockets of its own making.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    login_file = os.environ.get(LOGIN_FILE_VARIABLE)
    login = settings.api.auth_string.get_secret_value()
    with listener, private_file(Path(login_file), login) if login_file else nullcontext():
        # uvicorn closes its copy of the socket early, and the port must stay ours while the file is locked.
        server.run([listener.dup()])


if __name__ == "__main__":
    main(*sys.argv[1:])
