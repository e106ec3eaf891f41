"""Start rolleval in a process of its own, forked from a server that has already imported it and Prefect.

Such a process takes real signals and runs the code that ships, without seconds of imports for each start. It leaves
out a run's HTML report and the events that Prefect's UI shows, which take much of the CPU time.
"""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from functools import cache
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from prefect.settings import PREFECT_API_URL, temporary_settings

import rolleval
from rolleval.cli import entry
from rolleval.flows import form_flows
from rolleval.processes.runtime import changed_environment
from testkit.without_prefect import without_prefect

_PRELOADED = [
    __name__,
    # Prefect and PyArrow import these when they are first used.
    "fastapi",
    "graphviz",
    "httpcore2",
    "pandas",
    "prefect.utilities.visualization",
    "prefect.flow_engine",
    "prefect.task_engine",
    "rolleval.api.running",
    "rolleval.cli.app",
    "rolleval.flows.pick",
    "rolleval.report.html.page",
]


def command(*arguments: object) -> None:
    sys.argv = ["rolleval", *map(str, arguments)]
    entry.main()


def with_no_engine(body: Callable[..., None], *arguments: object) -> None:
    with without_prefect():
        body(*arguments)


def python_run(settings: dict[str, Any]) -> None:
    """Call `rolleval.run` as a script would, and exit as the command does."""
    logging.basicConfig(level=logging.INFO, force=True)
    try:
        result = rolleval.run(rolleval.RunConfig(**settings))
    except KeyboardInterrupt:
        sys.exit("KeyboardInterrupt")
    except rolleval.InputError as error:
        sys.exit(str(error))
    print(result.stopped, *result.warnings)
    sys.exit(0 if result.complete else 1)


def form(watch_file: Path, fields: dict[str, Any]) -> None:
    """Run the flow of the form `evaluate`, as a worker's process does."""
    os.environ["ROLLEVAL_WATCH"] = str(watch_file)
    try:
        state = form_flows.evaluate(**fields, return_state=True)
    except KeyboardInterrupt:
        sys.exit("KeyboardInterrupt")
    print(state.message)
    sys.exit(0 if state.is_completed() else 1)


class Forked:
    """A running child, whose standard output and error both go to the file `log`."""

    def __init__(self, log: Path, body: Callable[..., None], *arguments: object) -> None:
        self._log = log
        log.touch()
        self._process = _context().Process(target=_run, args=(log, dict(os.environ), body, arguments))
        self._process.start()

    @property
    def output(self) -> str:
        """What it has printed so far, on one line, since the terminal wraps long messages."""
        return " ".join(self._log.read_text(errors="replace").split())

    @property
    def is_running(self) -> bool:
        return self._process.is_alive()

    def send_signal(self, number: signal.Signals) -> None:
        assert self._process.pid
        os.kill(self._process.pid, number)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def wait(self, timeout: float = 180) -> int:
        """Return its exit status."""
        self._process.join(timeout)
        assert self._process.exitcode is not None, f"It has not ended: {self.output}"
        return self._process.exitcode


@cache
def _context() -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    # The server does not inherit this process's import path.
    import_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    with changed_environment({"PYTHONPATH": os.pathsep.join(filter(None, import_path))}):
        forkserver.ensure_running()
    return context


def _run(log: Path, environment: dict[str, str], body: Callable[..., None], arguments: tuple[object, ...]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    # A shell starts background jobs, and so perhaps the tests, with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Prefect read its settings when the server imported it.
    server = temporary_settings({PREFECT_API_URL: environment["PREFECT_API_URL"]})
    no_events = patch("prefect.events.utilities.should_emit_events", return_value=False)
    with server, no_events, patch("rolleval.report.publishing._publish"):
        body(*arguments)
