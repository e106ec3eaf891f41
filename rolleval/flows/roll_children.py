"""Each model of a roll is a flow run of its own, which the roll's process carries out, and a worker may retry.

Prefect's UI offers Cancel and Retry only for a flow run that has a deployment. So where the watch file is deployed,
a child is created from its deployment `evaluate`, with labels that say which run it is.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect import Task, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Abort, ObjectNotFound, PrefectHTTPStatusError
from prefect.states import Pending
from pydantic import Field

from rolleval.budget import Budget, Portion
from rolleval.errors import InputError, NoSuchRunError
from rolleval.flows.endings import run_flow
from rolleval.flows.evaluate import ending_for, evaluate, run_as_flow, run_on_its_page
from rolleval.flows.prefect_api import has_ui
from rolleval.flows.prefect_internals import run_as_child
from rolleval.flows.ui import flow_run_id
from rolleval.pipeline.answering.spending import spent_or_lost
from rolleval.pipeline.attempt import Attempt, as_current
from rolleval.pipeline.prepare import check_models, join_run, record_run
from rolleval.pipeline.runner import Runner
from rolleval.results import Record
from rolleval.runs.run import Run, open_run
from rolleval.secrets import is_same_url
from rolleval.service.roll_plan import with_checkpoints
from rolleval.service.watch import Watch, WatchedModel
from rolleval.store.files import Store, open_store, unique_name
from rolleval.store.manifest import Manifest
from rolleval.tasks.secrets import config_with_keys

log = logging.getLogger(__name__)

_CAP_LABEL = "rolleval.cap"
"""The child of a roll with a cap has the id of the roll's flow run under this label."""
_MODEL_LABEL = "rolleval.model"
_RUN_LABEL = "rolleval.run"


class RunUnderWay(Record):
    """A run on which a roll's cap is being spent."""

    store: str
    run_id: str
    spent_before: float


class RestOfCap(Record):
    """What a roll's flow run has left of its cap, for its later tries and for the children that are retried."""

    cap: float
    left: float
    under_way: list[RunUnderWay] = Field(default_factory=list)
    """What these runs have spent since is not yet taken from `left`. A process that ends in order leaves none."""

    def spent(self) -> float:
        dollars = self.cap - self.left
        for run in self.under_way:
            with suppress(NoSuchRunError):
                dollars += max(0, _spent_by(run.store, run.run_id) - run.spent_before)
        return dollars


class CapLedger:
    """Keeps a roll's `RestOfCap` in the store, so that it is right even if this process is killed."""

    def __init__(self, budget: Budget, store: Store, path: str) -> None:
        self._budget = budget
        self._store = store
        self._path = path
        self._rest: RestOfCap | None = None
        self._lock = threading.Lock()

    def enter(self, run: Run) -> None:
        """Note a run before it spends anything."""
        entry = RunUnderWay(store=run.store.uri, run_id=run.id, spent_before=_spent_by(run.store.uri, run.id))
        with self._lock:
            rest = self._rest or self._rest_now()
            if all(other.run_id != run.id for other in rest.under_way):
                rest = rest.model_copy(update={"under_way": [*rest.under_way, entry]})
                self._store.put_record(self._path, rest)
                self._rest = rest

    def close(self) -> None:
        rest = self._rest_now()
        # A roll with nothing new adds nothing to the store.
        if self._rest or rest.left < rest.cap:
            self._store.put_record(self._path, rest)

    def _rest_now(self) -> RestOfCap:
        return RestOfCap(cap=self._budget.cap or 0, left=self._budget.left)


def _spent_by(store: str, run_id: str) -> float:
    return spent_or_lost(open_run(open_store(store), run_id))


@contextmanager
def attempt_at(
    runner: Runner,
    watch: Watch,
    model: WatchedModel,
    manifest: Manifest,
    ledger: CapLedger | None,
    portion: Portion | None = None,
    *,
    takes_gpus: bool = True,
) -> Iterator[Attempt]:
    """Open an attempt at a listed model's run, once it is that model's turn."""
    run = join_run(open_store(model.config.store), manifest, config_with_keys(model))
    # A pool's worker has the API keys, and checks them.
    if not model.pool:
        check_models(run, run.models, is_capped=runner.budget.is_capped and not run.is_free)
    record_run(run)
    takes_gpus = takes_gpus and not model.pool
    with runner.attempt(run, portion=portion) as attempt, runner.in_turn(attempt, run.models, takes_gpus=takes_gpus):
        if ledger:
            ledger.enter(run)
        attempt.send_to(watch.placement_of(model))
        yield attempt


def evaluate_as_child(runner: Runner, attempt: Attempt, watch: Watch, model: WatchedModel) -> None:
    """Carry an attempt out as a child of the current flow run."""
    run = attempt.run
    child = None
    if has_ui() and not attempt.control.stop.is_set:
        child = _create_child(run, watch, model, is_capped=runner.budget.is_capped)
    if not child:
        run_as_flow(attempt)
        return
    parameters = {"store": run.store.uri, "run_id": run.id, "model": run.result.label}
    # Prefect aborts a flow run that is cancelled just as it begins or ends, which must not end its siblings.
    with as_current(attempt), suppress(Abort):
        run_flow(lambda **_: run_as_child(evaluate, child, parameters))


def _create_child(run: Run, watch: Watch, model: WatchedModel, *, is_capped: bool) -> FlowRun | None:
    """Create a flow run that no worker takes, since it is pending. Returns None if this model is not deployed."""
    name = f"{run.result.label} {run.id}"
    labels: dict[str, Any] = {_MODEL_LABEL: model.name, _RUN_LABEL: run.id}
    if is_capped:
        labels[_CAP_LABEL] = str(flow_run_id())
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(f"evaluate/{watch.name}-evaluate")
        # Prefect ties a child to its parent through a task run.
        tie = client.create_task_run(Task(evaluate.fn, name="evaluate"), flow_run_id(), unique_name(), name=name)
        try:
            return client.create_flow_run_from_deployment(
                deployment.id,
                parameters={"model": model.listed_name},
                state=Pending(),
                name=name,
                tags=run.result.tags,
                parent_task_run_id=tie.id,
                labels=labels,
            )
        except PrefectHTTPStatusError:
            # The deployment's form takes only the models that the file listed when it was deployed.
            client.delete_task_run(tie.id)
    return None


@contextmanager
def keeping_rest_of_cap(runner: Runner, watch: Watch) -> Iterator[CapLedger | None]:
    """Spend what the current flow run's earlier tries have left of its cap, and leave the rest to later ones."""
    if not runner.budget.is_capped or not has_ui():
        yield None
        return
    with _spending_cap(runner, watch, str(flow_run_id())) as ledger:
        yield ledger


def is_a_rolls_model() -> bool:
    """Tell whether the current flow run, which a worker has started, is the retry of a roll's child."""
    return _RUN_LABEL in _labels()


def retry_model(watch: Watch, runner: Runner) -> Any:
    """Go on with the run of a roll's child. Under a cap, it waits for the roll, and spends what that has left."""
    labels = _labels()
    models, _ = with_checkpoints(watch.divided, watch.fields.settle.total_seconds())
    model = next((model for model in models if model.name == labels[_MODEL_LABEL]), None)
    if not model:
        raise InputError(f"the watch file no longer lists {labels[_MODEL_LABEL]}")
    manifest = open_run(open_store(model.config.store), labels[_RUN_LABEL]).manifest
    if not is_same_url(manifest.config["api_url"] or "", model.config.api_url or ""):
        raise InputError(f"the watch file has another endpoint than run {manifest.run_id} had. Start a new roll.")
    roll_id = labels.get(_CAP_LABEL)
    with (
        _under_rest_of_cap(runner, watch, roll_id) as ledger,
        attempt_at(runner, watch, model, manifest, ledger) as attempt,
    ):
        run_on_its_page(attempt)
    runner.stop.is_paused |= attempt.control.stop.is_paused
    return ending_for(attempt.outcome, attempt)


def _labels() -> dict[str, str]:
    with get_client(sync_client=True) as client:
        return {name: str(value) for name, value in client.read_flow_run(flow_run_id()).labels.items()}


@contextmanager
def _under_rest_of_cap(runner: Runner, watch: Watch, roll_id: str | None) -> Iterator[CapLedger | None]:
    if not roll_id:
        yield None
        return
    log.info("This run spends what its roll leaves of the cap, so it begins once that roll has ended.")
    with _spending_cap(runner, watch, roll_id) as ledger:
        yield ledger


@contextmanager
def _spending_cap(runner: Runner, watch: Watch, roll_id: str) -> Iterator[CapLedger | None]:
    """Wait until no other process spends a roll's cap, and give the runner what is left of it.

    A runner that has a cap keeps its amount, so that a roll can be retried with a higher one.
    """
    store = open_store(watch.store)
    path = _path_of_rest(watch, roll_id)
    with runner.exclusively(store, f"cap-{roll_id}", "the roll's cap"):
        if runner.stop.is_set:
            # A stop ends the wait without the lease, so the record is not this process's to write.
            yield None
            return
        rest = store.get_record(path, RestOfCap)
        cap = runner.budget.cap
        if rest:
            runner.set_cap(rest.cap if cap is None else cap, spent=rest.spent())
        elif cap is None:
            raise InputError("the store no longer says what the roll has left of its cap. Start a new roll.")
        ledger = CapLedger(runner.budget, store, path)
        try:
            yield ledger
        finally:
            ledger.close()


def _path_of_rest(watch: Watch, roll_id: str) -> str:
    return f"leaderboards/{watch.name}/caps/{roll_id}.json"
