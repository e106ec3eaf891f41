"""What runs on a Ray cluster: workers that evaluate whole units, and the one budget that they all draw on."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from rolleval.budget import Budget, Role
from rolleval.control import Control, Counts, Wait
from rolleval.errors import RollevalError, WorkerLostError
from rolleval.models.model import Model
from rolleval.models.retries import Workload
from rolleval.pipeline.evaluator import Askers, Evaluator
from rolleval.pipeline.unit import Unit, UnitResult
from rolleval.processes.pool import CapturedLog
from rolleval.processes.runtime import on_a_thread
from rolleval.results import StopReason
from rolleval.runs.prompts import Prompts
from rolleval.runs.run import Run
from rolleval.scoring.judge import JudgePrompts
from rolleval.store import runs
from rolleval.store.files import Store, unique_name


@dataclass(frozen=True)
class WorkerStatus:
    process: str
    """A name for the worker's process. It changes on a restart, when the counts begin again from zero."""
    is_ready: bool
    counts: dict[Role, Counts]
    verdicts_to_ask: int
    in_flight: int
    wait: Wait | None
    notices: list[tuple[int, str]]
    stop_reason: StopReason | None
    is_bad_input: bool
    is_cap_spent: bool

    @property
    def is_server_gone(self) -> bool:
        return self.stop_reason is not None and self.stop_reason.kind == "server_gone"


class BudgetKeeper(Budget):
    """The Ray actor that holds what is left of the cap."""

    def balance(self) -> tuple[float, float]:
        """Return the dollars that are left, and those that were lost."""
        return self.left, self.lost


class _RemoteBudget(Budget):
    """A worker's view of the keeper's budget. Its reservations go under the name of its process and its role."""

    def __init__(self, keeper: Any, cap: float, process: str) -> None:
        super().__init__(cap)
        self._keeper = keeper
        self._process = process

    @property
    def left(self) -> float:
        left, self.lost = self._call("balance")
        return float(left)

    def reserve(self, holder: str, wanted: float, least: float) -> float | None:
        reserved: float | None = self._call("reserve", self._process, wanted, least)
        return reserved

    def settle(self, holder: str, reserved: float, cost: float, lost: float = 0.0) -> None:
        self._call("settle", self._process, reserved, cost, lost)

    def abandon(self, holder: str) -> None:
        """The driver does this for the whole process, when that has ended."""

    def is_exhausted(self, least: float) -> bool:
        return bool(self._call("is_exhausted", least))

    def _call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._keeper, method).remote(*arguments).future().result()


class Worker:
    """A threaded Ray actor. `evaluate` runs once for each open unit, beside the calls that watch and stop it.

    It keeps its request loops, and with them its model server, for as long as the run lasts.
    """

    def __init__(
        self,
        run: Run,
        shares: list[tuple[Model, Workload]],
        driver: tuple[int, float | None, dict[Role, float]],
        keeper: Any,
    ) -> None:
        """`shares` has each model with this worker's share of its limits. `driver` has its start, cap and markups."""
        started_at, cap, markups = driver
        self._process = unique_name()
        budget = Budget() if cap is None else _RemoteBudget(keeper, cap, self._process)
        budget.markups = markups
        self._control = Control(budget=budget, started_at=started_at)
        self._stop = self._control.stop
        self._log = CapturedLog()
        self._askers = Askers(self._control)
        for model, workload in shares:
            prompts = Prompts(run, model) if model.role == "model" else JudgePrompts(run, model=model)
            self._askers.expect(prompts, workload)
        self._evaluator = Evaluator(run, self._askers, self._control)
        self._opening = on_a_thread(self._open)

    def evaluate(self, unit: Unit, is_repeat: bool) -> UnitResult | Exception:
        """Return an error rather than raise it, since Ray would wrap it in a class of its own."""
        self._opening.result()
        try:
            result = self._evaluator.evaluate(unit, is_repeat=is_repeat)
        except RollevalError as error:
            return error
        if self._stop.is_server_gone:
            return WorkerLostError(self._stop.reason)
        return result

    def report(
        self, stop_reason: StopReason | None = None, grace: float = 0, skips_scoring: bool = False
    ) -> WorkerStatus:
        """Return this worker's status. If the driver gives a reason to stop, stop the worker first."""
        if stop_reason:
            self._stop.request(stop_reason, grace=grace)
            if skips_scoring:
                self._stop.cancel(stop_reason.text)
        progress = self._control.progress
        return WorkerStatus(
            process=self._process,
            is_ready=self._opening.done() and not self._stop.is_server_gone,
            counts=dict(progress.by_role),
            verdicts_to_ask=progress.to_ask_by_role["judge"],
            in_flight=progress.in_flight,
            wait=progress.wait,
            notices=[(record.levelno, record.getMessage()) for record in self._log.take()],
            stop_reason=self._stop.cause,
            is_bad_input=self._stop.is_bad_input,
            is_cap_spent=self._control.budget.is_spent,
        )

    def review_answers(self) -> bool:
        return self._askers.review_answers()

    def close(self) -> None:
        self._stop.request("The run is over.", grace=0)
        self._opening.result()
        self._askers.close()

    def _open(self) -> None:
        try:
            self._askers.direct("model")
        except Exception as error:  # Whatever keeps the asker from opening has to reach the driver, which waits for it.
            reason = str(error) if isinstance(error, RollevalError) else repr(error)
            self._stop.request(reason, is_bad_input=True, kind="server_gone")


def what_a_node_lacks(wanted_version: str, location: str, run_id: str) -> str | None:
    """Say why this node cannot work on a run, or return None if it can."""
    installed = version("rolleval")
    if installed != wanted_version:
        return f"has rolleval {installed}, not {wanted_version}"
    advice = "Use an s3:// store or a shared folder, and give every node the credentials."
    try:
        store = Store(location)
        if not runs.read_manifest(store, run_id):
            return f"does not see this run in {location}. {advice}"
        store.put(f"runs/{run_id}/.write-check", b"")
    except RollevalError as error:
        return f"{error}. {advice}"
    return None
