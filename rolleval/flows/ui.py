"""What rolleval shows in Prefect's UI: links, and a flow run's page with its log, progress, tables and buttons."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any
from uuid import UUID

import httpx2
from prefect import State, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Paused
from prefect.utilities.urls import url_for
from prefect.variables import Variable

from rolleval.advice import how_to_go_on, note_on_flags, reason_of, with_remedy
from rolleval.control import PHASES, Progress, Stop
from rolleval.flows.prefect_api import has_ui
from rolleval.processes.runtime import on_a_thread
from rolleval.report.progress import Meter, ProgressLines
from rolleval.report.run_result import result_blocks
from rolleval.report.tables import Block, Heading, Line, as_markdown, markdown_cell
from rolleval.report.viewer.routes import report_link, run_link, wrong_answers_link
from rolleval.results import RunResult
from rolleval.runs.run import Run
from rolleval.store.manifest import digest_of

log = logging.getLogger(__name__)

PAUSE_MESSAGE = "It stays paused until Resume is pressed, whatever timeout the dialog had."

_POLL_SECONDS = 1.5
_PROGRESS_SECONDS = 4


def ui_address() -> str:
    """Return the address of Prefect's UI, or of the newer one where a server has two."""
    settings = get_current_settings()
    address = (settings.ui_url or "").rstrip("/")
    path = _path_of_newer_ui(settings.api.url or "")
    return address and address.removesuffix(path) + path


def ui_link(kind: str, identifier: UUID) -> str | None:
    link = url_for(kind, obj_id=identifier)
    return link and ui_address() + link.removeprefix((get_current_settings().ui_url or "").rstrip("/"))


def announce_viewer(store: str, address: str) -> None:
    """Tell the Prefect server where a store's viewer is, so that any flow run on that store can link to it."""
    Variable.set(_variable(store), address.rstrip("/"), overwrite=True)


def withdraw_viewer(store: str) -> None:
    with suppress(Exception):  # The server may have gone first.
        Variable.unset(_variable(store))


def viewer_address(store: str) -> str | None:
    with suppress(Exception):  # A run goes on even if Prefect cannot be reached.
        address = Variable.get(_variable(store))
        if isinstance(address, str):
            return address
    return None


def _variable(store: str) -> str:
    return f"rolleval_viewer_{digest_of(store, 12)}"


@cache
def _path_of_newer_ui(api_url: str) -> str:
    # Prefect Cloud's addresses do not end in /api, and it has one UI.
    if api_url.rstrip("/").endswith("/api"):
        with suppress(httpx2.HTTPError, ValueError, AttributeError):
            settings = httpx2.get(f"{api_url.rstrip('/').removesuffix('/api')}/ui-settings", timeout=10).json()
            older = settings.get("v1_base_url") or ""
            newer = settings.get("v2_base_url") or ""
            return str(newer.removeprefix(older.rstrip("/")).rstrip("/"))
    return ""


def flow_run_id() -> UUID:
    return UUID(flow_run.id)


def page_link() -> str | None:
    return ui_link("flow-run", flow_run_id())


def stop_if_told_to(stop: Stop, flow_id: UUID, client: SyncPrefectClient) -> None:
    """Cancel `stop` if the flow run has been cancelled, paused or deleted."""
    try:
        state = client.read_flow_run(flow_id).state
    except ObjectNotFound:
        # A proxy whose server is down may answer every request with 404.
        if client.api_healthcheck() is None:
            stop.cancel("Its flow run was deleted in Prefect.")
        return
    if state and (state.is_cancelling() or state.is_cancelled()):
        stop.cancel("Cancelled in Prefect.")
    elif state and state.is_paused():
        stop.pause()
        if state.state_details.pause_timeout:
            # The dialog insists on a timeout, at which the server would fail the flow run.
            is_suspended = state.state_details.pause_reschedule
            lasting: State[Any] = Paused(name=state.name, message=PAUSE_MESSAGE, reschedule=is_suspended)
            client.set_flow_run_state(flow_id, lasting, force=True)


@contextmanager
def watch_for_cancellation(stop: Stop, tick: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Poll the flow run's state, calling `tick` each time, and cancel `stop` once it is cancelled, paused or deleted.

    A worker signals only its own flow runs: not a subflow, one started from a terminal, or one that outlived it.
    """
    if not has_ui():
        yield
        return
    flow_id = flow_run_id()
    is_over = threading.Event()

    def watch() -> None:
        with get_client(sync_client=True) as client:
            while not is_over.wait(_POLL_SECONDS):
                with suppress(Exception):  # A run goes on even if Prefect cannot be reached.
                    stop_if_told_to(stop, flow_id, client)
                    tick()

    on_a_thread(watch)
    try:
        yield
    finally:
        is_over.set()


@contextmanager
def copy_log_to_prefect() -> Iterator[None]:
    """Copy rolleval's log into the flow run's, since no terminal shows it."""
    run_log = get_run_logger()
    package_log = logging.getLogger("rolleval")

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_log.log(record.levelno, "%s", record.getMessage())

    level = package_log.level
    package_log.setLevel(logging.INFO)
    forwarder = Forwarder()
    package_log.addHandler(forwarder)
    try:
        yield
    finally:
        package_log.removeHandler(forwarder)
        package_log.setLevel(level)


def end_abandoned_tasks(state: State[Any]) -> None:
    """End the tasks and subflows that an attempt has left behind, or they would show as running for ever."""
    flow_id = flow_run_id()
    running = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    with suppress(Exception), get_client(sync_client=True) as client:  # A run goes on even if this fails.
        subflows = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [flow_id]}, **running})
        for subflow in client.read_flow_runs(flow_run_filter=subflows):
            client.set_flow_run_state(subflow.id, state.fresh_copy(), force=True)
        for field in ("id", "parent_flow_run_id"):
            flow_runs = FlowRunFilter.model_validate({field: {"any_": [flow_id]}})
            tasks = TaskRunFilter.model_validate(running)
            for task in client.read_task_runs(flow_run_filter=flow_runs, task_run_filter=tasks):
                client.set_task_run_state(task.id, state.fresh_copy(), force=True)


def show_card(blocks: Iterable[Block], links: Mapping[str, str] | None = None, notice: str = "") -> None:
    """Fill a flow run's card “Results” with a notice, a row of links and the blocks, in this order."""
    parts = []
    if notice:
        parts.append(as_markdown([Line(notice, "yellow")]))
    if links:
        parts.append(" · ".join(f"[{markdown_cell(title)}](<{address}>)" for title, address in links.items()) + "\n")
        # The log is the tab that a flow run's page opens with.
        for title, address in links.items():
            get_run_logger().info("%s: %s", title, address)
    parts.append(as_markdown(blocks))
    with suppress(Exception):  # A run goes on even if its page cannot be updated.
        _Artifact("markdown").show("\n".join(parts), "Results")


def _explain_flags() -> list[Line]:
    """Log what the flags in a message stand for on a form, and return the same words for its card."""
    note = note_on_flags()
    if not note:
        return []
    get_run_logger().info("%s", note)
    return [Line(note, "dim")]


class _Artifact:
    """A flow run's one artifact of a type. After a retry, the new attempt takes over that of the earlier one."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._flow_run_id = flow_run_id()
        self._id: UUID | None = None

    def show(self, data: str | float, description: str) -> None:
        with get_client(sync_client=True) as client:
            if not self._id:
                wanted = {"flow_run_id": {"any_": [self._flow_run_id]}, "type": {"any_": [self._kind]}}
                known = client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(wanted))
                self._id = known[0].id if known else None
            if self._id:
                client.update_artifact(self._id, ArtifactUpdate(data=data, description=description))
            else:
                new = ArtifactCreate(type=self._kind, description=description, data=data, flow_run_id=self._flow_run_id)
                self._id = client.create_artifact(new).id


class RunPage:
    """Shows a run's progress in the flow run's log and in an artifact, and its links and results on a card."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self._run = run
        self._progress = progress
        self._meter = Meter()
        self._bar = _Artifact("progress")
        self._log = get_run_logger()
        self._lines = ProgressLines(partial(self._log.info, "%s"))
        self._viewer = viewer_address(run.store.uri)
        self._due = 0.0
        self._is_finished = False
        self._lock = threading.Lock()

    def begin(self) -> None:
        heading = Heading(f"{self._run.result.title}, run {self._run.id}")
        notice = Line("The run is under way, and its results will appear here.")
        show_card([heading, notice], self._links({"Live progress": run_link(self._run.id)}))

    def update(self) -> None:
        progress = self._progress
        now = time.monotonic()
        with self._lock:
            if self._is_finished:
                return
            self._lines.show(progress)
            if now >= self._due:
                self._due = now + _PROGRESS_SECONDS
                is_asking = progress.phase == "asking"
                words = f"Asked {self._meter.describe(progress, now)}" if is_asking else PHASES[progress.phase]
                self._bar.show(self._share(), words)

    def finish(self, result: RunResult) -> None:
        is_complete = (result.part or result).complete
        words = f"{'Done' if is_complete else 'Stopped'}: asked {result.asked:,}, reused {result.reused:,}."
        self._end(100.0 if is_complete else self._share(), words)
        links = {"Report": report_link(result.run_id)} if result.scoring_id else {}
        accs = [figures.metrics["acc"] for figures in result.benchmarks.values()]
        if any(acc and acc.value < 1 for acc in accs):
            links["Wrong answers"] = wrong_answers_link(result.run_id)
        links["State and progress"] = run_link(result.run_id)
        notice = ""
        if not is_complete:
            notice = f"The run is incomplete. {with_remedy(reason_of(result))} {how_to_go_on(result)}"
        blocks = list(result_blocks(result, with_paths=not self._viewer))
        show_card(blocks, self._links(links), notice)

    def fail(self, message: str) -> None:
        self._end(self._share(), "Failed.")
        show_failure(message)

    def _end(self, percent: float, words: str) -> None:
        with self._lock, suppress(Exception):  # A run goes on even if its page cannot be updated.
            self._is_finished = True
            self._log.info("%s", words)
            self._bar.show(percent, words)

    def _links(self, routes: Mapping[str, str]) -> dict[str, str]:
        if not self._viewer:
            return {}
        return {title: self._viewer + route for title, route in routes.items()}

    def _share(self) -> float:
        return round(min(100.0, 100 * self._progress.counts.done / max(1, self._progress.to_ask)), 1)


def show_failure(message: str, *, may_name_flags: bool = False) -> None:
    """Make the reason why a flow run has failed the text of its card."""
    show_card(_explain_flags() if may_name_flags else [], notice=message)
