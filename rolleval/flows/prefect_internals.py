"""Every use of what Prefect does not document, each with its reason. `pyproject.toml` bounds Prefect for this file.

Prefect takes seconds to import, so each function imports what it needs.
"""

import logging
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from importlib import import_module
from typing import Any

from rolleval.errors import RollevalError

TEMPORARY_SERVER_VARIABLES = {"PREFECT__SERVER_EPHEMERAL": "1"}
"""This variable keeps a server from starting its background services, which a single run does not need."""

FLOW_RUN_ARGUMENTS = ["-m", "prefect.engine"]
"""These start a worker's flow run in one process. The documented command takes three, and so more time and memory."""
FLOW_RUN_ID_VARIABLE = "PREFECT__FLOW_RUN_ID"

WORKER_ARGUMENTS = ["-c", f"from {__name__} import run_worker; run_worker()", "worker", "start"]

UI_LOGIN_KEY = "prefect-password"
"""Both of Prefect's UIs keep the login in the browser's local storage under this key. They take none from a link."""

_DRAIN_SECONDS = 15
# The server names a flow run with two of coolname's words, and the UI's form suggests one of these and an animal.
_FORM_ADJECTIVES = {
    *("Awesome", "Ergonomic", "Fantastic", "Generic", "Gorgeous", "Handcrafted", "Handmade", "Incredible"),
    *("Intelligent", "Licensed", "Practical", "Refined", "Rustic", "Sleek", "Small", "Tasty", "Unbranded"),
}
_FORM_ANIMAL = re.compile(r"[A-Z][A-Za-z '-]{1,5}")
_QUICK_RUN_MESSAGE = "Run from the Prefect UI"


def import_prefect() -> None:
    """Import Prefect without harm to the caller's logging.

    Its import calls `dictConfig`, which closes every handler that the logging module knows of, and may replace the
    root logger's handlers and level.
    """
    if "prefect.main" in sys.modules:
        return
    root = logging.getLogger()
    root_handlers = list(root.handlers)
    root_level = root.level
    known_handlers: list[Any] = logging._handlerList  # type: ignore[attr-defined]
    hidden_handlers = list(known_handlers)
    known_handlers.clear()
    try:
        import_module("prefect.main")
    finally:
        known_handlers[:0] = hidden_handlers
        root.setLevel(root_level)
        if root_handlers:
            root.handlers = root_handlers


def server_app() -> Any:
    """Return the server as an ASGI application, so that it can be wrapped. `prefect server start` takes no wrapper."""
    from prefect.server.api.server import create_app

    return create_app(final=True)


def run_worker() -> None:
    """Run Prefect's command line, with a process worker that lets a flow run be retried right after Cancel.

    For each flow run that it starts, the worker subscribes to cancellations. The server replays those of the last
    minute, and the worker kills the new process for the old one's. This one heeds only those that came after Retry.
    """
    from prefect._internal.observers import FlowRunCancellingObserver
    from prefect.runner import _flow_run_executor
    from prefect.workers import process

    class Observer(FlowRunCancellingObserver):
        scheduled_at: datetime | None = None

        def _handle_event(self, event: Any) -> None:
            if not self.scheduled_at or event.occurred > self.scheduled_at:
                super()._handle_event(event)

    class Context(_flow_run_executor.FlowRunExecutorContext):
        def create_executor(self, flow_run: Any, *arguments: Any, **options: Any) -> Any:
            assert isinstance(self._observer, Observer)
            self._observer.scheduled_at = flow_run.state.timestamp
            return super().create_executor(flow_run, *arguments, **options)

    vars(_flow_run_executor)["FlowRunCancellingObserver"] = Observer
    vars(process)["FlowRunExecutorContext"] = Context
    runpy.run_module("prefect", run_name="__main__")


def is_from_the_form(first_message: str | None) -> bool:
    """Tell by the message of a flow run's first state whether the UI's form has made it.

    The form always sends a message, if only an empty one. The button “Quick run” has its own, and clients send none.
    """
    return first_message is not None and not is_quick_run(first_message)


def is_quick_run(first_message: str | None) -> bool:
    return (first_message or "").startswith(_QUICK_RUN_MESSAGE)


def lock_before_reading(is_retry: Callable[[], bool]) -> None:
    """Have a request that is tried again take SQLite's write lock first, for which it can wait its turn.

    While several flow runs write their logs, a request that reads before it writes would else be refused every time.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration

    begin = AioSqliteConfiguration.begin_transaction

    def begin_transaction(self: AioSqliteConfiguration, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update or is_retry())

    AioSqliteConfiguration.begin_transaction = begin_transaction  # type: ignore[method-assign]


def is_generated_name(name: str, first_message: str | None) -> bool:
    """Tell whether Prefect has made a flow run's name up. Nothing else shows that nobody has typed it."""
    from coolname.data import config

    first, _, second = name.partition("-")
    if is_from_the_form(first_message):
        return first in _FORM_ADJECTIVES and bool(_FORM_ANIMAL.fullmatch(second))
    parts: list[Any] = list(config.values())
    words = {word for part in parts for word in part.get("words", ())}
    return {first, second} <= words


def leave_out_closing_traceback() -> None:
    """Keep a worker's flow run that returns as failed or cancelled from adding a traceback to its message."""
    logging.getLogger("prefect.flow_runs").addFilter(_is_no_closing_traceback)


def _is_no_closing_traceback(record: logging.LogRecord) -> bool:
    from prefect.exceptions import CancelledRun, FailedRun

    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, FailedRun | CancelledRun | RollevalError)


def run_as_child(flow: Any, flow_run: Any, parameters: Mapping[str, Any]) -> Any:
    """Carry out a deployment's flow run in this process, as a worker would in a new one, and return its last state.

    Its heartbeats name the deployment under another role. So an automation marks it as crashed if this process dies,
    and none resumes it, which is left to its parent. Leaving the deployment out would make Prefect add it again.
    """
    from prefect.flow_engine import FlowRunEngine

    class ChildEngine(FlowRunEngine[Any, Any]):
        def _build_heartbeat_event_template(self) -> Any:
            resource, related = super()._build_heartbeat_event_template()
            for other in related:
                if other.role == "deployment":
                    other["prefect.resource.role"] = "origin"
            return resource, related

    engine = ChildEngine(flow=flow, flow_run=flow_run, parameters=dict(parameters))
    with engine.start():
        while engine.is_running():
            with engine.run_context():
                engine.call_flow_fn()
    return engine.state


def untagged_tasks() -> AbstractContextManager[Any]:
    """Keep the flow's tag from its tasks, since a task with a tag asks the server for a slot before it starts."""
    from prefect.context import TagsContext

    return TagsContext(current_tags=set())


def send_pending_events() -> None:
    """Wait for task states and logs, which travel in the background and are lost if the server stops first."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
    APILogWorker.drain_all(timeout=_DRAIN_SECONDS)


@contextmanager
def quiet_console() -> Iterator[None]:
    """Keep Prefect's log off the terminal, where it would repeat each error with a traceback. Its UI still gets it."""
    # The import is what gives the root logger Prefect's handler.
    import_prefect()
    from prefect.logging.handlers import PrefectConsoleHandler

    def is_not_prefects(record: logging.LogRecord) -> bool:
        return not record.name.startswith("prefect")

    consoles: list[logging.Handler] = [
        handler for handler in logging.getLogger().handlers if isinstance(handler, PrefectConsoleHandler)
    ]
    consoles += logging.getLogger("prefect._internal").handlers
    for console in consoles:
        console.addFilter(is_not_prefects)
    try:
        yield
    finally:
        for console in consoles:
            console.removeFilter(is_not_prefects)
