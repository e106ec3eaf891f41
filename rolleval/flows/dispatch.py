"""Have a run's missing answers asked on a Prefect work pool, by a child flow run for each job part that lacks some.

The parent needs neither a GPU nor a key. Prefect says which children there are and how they have ended, and their
status files in the store say how far they are, and that they are alive. The parent itself keeps nothing, so another
can take its children over. `flows/part.py` is the child.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import httpx2
from prefect import State, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, WorkerStatus
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Crashed

from rolleval.budget import Budget
from rolleval.control import Counts, Wait, total_of
from rolleval.errors import InputError, RollevalError
from rolleval.flows.prefect_api import has_ui, worker_command
from rolleval.pipeline.answering.parts import missing_by_part, note_plan, spent_by_part
from rolleval.pipeline.answering.plan import make_plan
from rolleval.pipeline.answering.spending import spent_or_lost
from rolleval.pipeline.attempt import Attempt, Placement
from rolleval.pipeline.prepare import check_prices
from rolleval.results import StopReason
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.store import attempts, runs
from rolleval.store.attempts import AttemptStatus
from rolleval.text import counted, dollars, duration

log = logging.getLogger(__name__)

PART_TAG = "rolleval-part"
MOST_TRIES = 4
"""A part is started this often in one attempt, if it crashes each time."""

_WORKER_LABEL = "prefect.worker.name"

POLL_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 10
_POOL_CHECK_SECONDS = 15
_STATUS_READS_A_SECOND = 4
_LONGEST_STATUS_SECONDS = 15
_WIND_DOWN_SECONDS = 20
_CANCELLING_TAKES = timedelta(minutes=2)
_PAGE = 200
"""Prefect's server returns at most this many flow runs at a time."""


def deployment_title(watch_name: str, pool: str) -> str:
    return f"{watch_name}-part-{pool}"


def ask_on_pool(attempt: Attempt) -> bool:
    """Fill the store through the attempt's work pool, and return whether this process is to score the run.

    It is not after a stop, or if the run has a judge. That needs the pool's keys or GPUs, so a last child scores there.
    """
    run = attempt.run
    stop = attempt.control.stop
    check_prices(run, run.models, is_capped=attempt.control.budget.is_capped and not run.is_free)
    try:
        with get_client(sync_client=True) as client:
            dispatcher = _Dispatcher(attempt, client)
            dispatcher.ask()
            if run.judge and not stop.is_set:
                dispatcher.judge_and_score()
    except httpx2.HTTPError as error:
        raise RollevalError(f"Prefect's server has failed ({type(error).__name__}) while parts were started") from None
    return not (stop.is_set or run.judge)


@dataclass
class _Child:
    """A job part, with the flow run that is at work on it."""

    part: str
    scores: bool
    flow_run: FlowRun
    earlier_attempt: str | None
    """The attempt that had written the part's status file before this flow run began."""
    tries: int = 1
    status: AttemptStatus | None = None
    heard_at: float = field(default_factory=time.monotonic)
    """When its status file last changed, or it was last seen not to have begun, by this process's clock."""
    is_over: bool = False
    taken_over_at: AttemptStatus | None = None
    """How far it had got under an earlier parent. This parent's plan has those answers as stored ones."""
    failure: StopReason | None = None

    @property
    def state(self) -> State[Any]:
        assert self.flow_run.state
        return self.flow_run.state

    @property
    def is_queued(self) -> bool:
        return not self.is_over and (self.state.is_scheduled() or self.state.is_pending())

    @property
    def title(self) -> str:
        return "The judging" if self.scores else f"Part {self.part}"


class _Dispatcher:
    """Starts one attempt's children, or takes them over, and follows them to their end."""

    def __init__(self, attempt: Attempt, client: SyncPrefectClient) -> None:
        assert attempt.placement
        self._attempt = attempt
        self._placement: Placement = attempt.placement
        self._run = attempt.run
        self._control = attempt.control
        self._stop = attempt.control.stop
        self._client = client
        self._tag = f"rolleval-run-{attempt.run.id}"
        self._deployment: DeploymentResponse | None = None
        self._children: list[_Child] = []
        self._replaced_ids: set[UUID] = set()
        self._started: Counter[str] = Counter()
        """The highest number that a flow run of each part has, whichever parent has started it."""
        self._counts: dict[str, Counts] = {}
        """What each of the children's attempts has asked."""
        self._online_workers: set[str] | None = None
        self._pool_checked_at = -math.inf
        self._unserved_since: float | None = None

    def ask(self) -> None:
        """Run the parts that lack answers. What a finished part leaves of the roll's cap gives the others a round."""
        count = self._placement.parts
        while True:
            # The children are read first, since one that ends meanwhile would else be started again for nothing.
            live = self._live_children()
            plan = make_plan(Prompts(self._run), shards_of(self._run.manifest), self._control, to_ask=False)
            if not plan:
                return
            note_plan(plan, self._control)
            missing = {f"{index}/{count}": prompts for index, prompts in missing_by_part(plan, count).items()}
            self._cancel_strays(live, missing)
            if not missing:
                return
            progress = self._control.progress
            progress.expect("model", progress.by_role["model"].done + plan.to_ask - progress.to_ask, is_priced=False)
            is_capped = self._is_under_a_cap
            spent = spent_by_part(self._run, count) if is_capped else {}
            self._run_round(missing, spent, live, scores=False)
            failures = [child.failure for child in self._children if child.failure]
            may_go_on = is_capped and len(failures) < len(self._children)
            if self._stop.is_set or not failures or not may_go_on or any(why.kind != "cap" for why in failures):
                self._stop_for_failures()
                return

    def judge_and_score(self) -> None:
        """Leave the verdicts, the scores and the report to one child, and take its result."""
        run = self._run
        self._control.progress.phase = "scoring"
        spent = {"1/1": spent_or_lost(run)} if self._is_under_a_cap else {}
        self._run_round({"1/1": 1}, spent, self._live_children(), scores=True)
        self._stop_for_failures()
        result = runs.read_result(run.store, run.manifest)
        if result.scoring_id != run.result.scoring_id:
            asked = self._control.progress.by_role["model"].asked
            self._attempt.result = result.model_copy(update={"asked": asked, "reused": max(0, result.reused - asked)})

    @property
    def _is_under_a_cap(self) -> bool:
        """Whether the command's cap applies. The run's own is kept by each part, as it is in a job array."""
        return self._control.budget.is_capped and not self._run.is_free

    def _run_round(
        self, missing: Mapping[str, int], spent: Mapping[str, float], live: list[FlowRun], *, scores: bool
    ) -> None:
        """Have a child at work on each part until all have ended, and charge what they spent to the command's cap."""
        self._check_deployment()
        budget = self._control.budget
        spent_before = spent_or_lost(self._run) if self._is_under_a_cap else 0.0
        taken_over, allowances = self._divide_cap(missing, spent, live, scores=scores)
        self._children = []
        try:
            for part in missing:
                if not self._stop.is_set:
                    self._children.append(self._child(part, taken_over.get(part), allowances.get(part), scores=scores))
            self._announce(len(taken_over))
            self._follow()
        finally:
            # Prefect cancels the children of a cancelled flow run by itself, should it be out of reach just now.
            with suppress(httpx2.HTTPError):
                self._wind_down()
                self._crash_replaced_flow_runs()
            self._control.progress.waits.pop("model", None)
        if self._is_under_a_cap:
            budget.spend(spent_or_lost(self._run) - spent_before)

    def _divide_cap(
        self, missing: Mapping[str, int], spent: Mapping[str, float], live: list[FlowRun], *, scores: bool
    ) -> tuple[dict[str, FlowRun], dict[str, float]]:
        """Choose the live children to take over, and divide the rest of the command's cap by the prompts to ask.

        An allowance counts all that its part has ever spent, so a part that is run again gets no more by that.
        A live child that may spend more than this attempt can afford is cancelled.
        """
        left = max(0.0, self._control.budget.left)
        taken_over: dict[str, FlowRun] = {}
        for flow_run in live:
            given = flow_run.parameters
            part = str(given.get("part"))
            if part not in missing or given.get("scores") != scores:
                continue
            allowance = math.inf if given.get("allowance") is None else given["allowance"]
            needs = max(0.0, allowance - spent.get(part, 0.0)) if self._is_under_a_cap else 0.0
            if part in taken_over or needs > left or given.get("max_cost") != self._run.config.max_cost:
                self._cancel(flow_run, "It is started again, under another cap.")
            else:
                taken_over[part] = flow_run
                left -= needs
        if not self._is_under_a_cap:
            return taken_over, {}
        others = {part: prompts for part, prompts in missing.items() if part not in taken_over}
        total = sum(others.values())
        return taken_over, {part: spent.get(part, 0.0) + left * prompts / total for part, prompts in others.items()}

    def _child(self, part: str, live: FlowRun | None, allowance: float | None, *, scores: bool) -> _Child:
        earlier = attempts.read_heartbeat(self._run.store, self._run.id, part)
        earlier_attempt = earlier.attempt if earlier else None
        if not live:
            return _Child(part, scores, self._start(part, allowance, scores=scores), earlier_attempt)
        if earlier and earlier.state == "running" and live.state and live.state.is_running():
            return _Child(part, scores, live, earlier_attempt=None, taken_over_at=earlier)
        return _Child(part, scores, live, earlier_attempt)

    def _start(self, part: str, allowance: float | None, *, scores: bool) -> FlowRun:
        assert self._deployment
        run = self._run
        step = _step(part, scores=scores)
        self._started[step] += 1
        parameters = {"model": self._placement.model, "run_id": run.id, "part": part, "scores": scores}
        flow_run: Any = run_deployment(
            self._deployment.id,
            parameters=parameters | {"max_cost": run.config.max_cost, "allowance": allowance},
            flow_run_name=f"{run.result.label} {step} {run.id}",
            tags=[self._tag],
            idempotency_key=f"{run.id} {step} #{self._started[step]}",
            timeout=0,
        )
        assert isinstance(flow_run, FlowRun)
        return flow_run

    def _announce(self, taken_over: int) -> None:
        pool = self._placement.pool
        name = self._run.result.label
        if taken_over:
            log.info("%s: going on with %s on the work pool %s.", name, counted(taken_over, "job"), pool)
        if len(self._children) > taken_over:
            log.info("%s: %s sent to the work pool %s.", name, counted(len(self._children) - taken_over, "job"), pool)

    def _live_children(self) -> list[FlowRun]:
        """Return this run's children that have not ended, and note the numbers of all."""
        live = []
        for flow_run in self._read_flow_runs():
            step, _, number = (flow_run.idempotency_key or "").removeprefix(f"{self._run.id} ").partition(" #")
            if number.isdigit():
                self._started[step] = max(self._started[step], int(number))
            state = flow_run.state
            if not state or state.is_final():
                continue
            if not state.is_cancelling():
                live.append(flow_run)
            elif datetime.now(UTC) - state.timestamp > _CANCELLING_TAKES:
                # Its worker is gone, and it would keep its slot for ever.
                self._set_state(flow_run, Cancelled(message=state.message))
        return live

    def _read_flow_runs(self) -> list[FlowRun]:
        wanted = FlowRunFilter.model_validate({"tags": {"all_": [self._tag]}})
        found: list[FlowRun] = []
        while True:
            page = self._client.read_flow_runs(
                flow_run_filter=wanted, sort=FlowRunSort.ID_DESC, limit=_PAGE, offset=len(found)
            )
            found += page
            if len(page) < _PAGE:
                return found

    def _cancel_strays(self, live: list[FlowRun], missing: Mapping[str, int]) -> None:
        """Cancel the children that are left from another number of parts, or have nothing more to ask."""
        for flow_run in list(live):
            is_judging = flow_run.parameters.get("scores")
            is_wanted = not missing if is_judging else flow_run.parameters.get("part") in missing
            if not is_wanted:
                self._cancel(flow_run, "The run has no more use for it.")
                live.remove(flow_run)

    def _check_deployment(self) -> None:
        placement = self._placement
        deploy = f"`{placement.deploy_command}`"
        if not has_ui():
            raise InputError(
                f"the work pool {placement.pool} needs a Prefect server that lasts. Set PREFECT_API_URL and run "
                f"{deploy}, or start `rolleval serve` with this file."
            )
        name = f"part/{deployment_title(placement.watch, placement.pool)}"
        with suppress(ObjectNotFound):
            self._deployment = self._client.read_deployment_by_name(name)
        if not self._deployment:
            raise InputError(f"Prefect has no deployment for the work pool {placement.pool}. Run {deploy}.")
        if self._deployment.work_pool_name != placement.pool:
            raise InputError(f"Prefect has no work pool {placement.pool} for the deployment {name}. Run {deploy}.")

    def _follow(self) -> None:
        """Wait until every child has ended, or a stop."""
        began = time.monotonic()
        statuses_due = began
        while not all(child.is_over for child in self._children):
            # The pauses grow, since a hundred models may be waiting like this.
            if self._stop.wait(min(_LONGEST_POLL_SECONDS, POLL_SECONDS + (time.monotonic() - began) / 60)):
                return
            reads_statuses = time.monotonic() >= statuses_due
            if reads_statuses:
                running = sum(not (child.is_over or child.is_queued) for child in self._children)
                pause = max(attempts.BEAT_SECONDS, running / _STATUS_READS_A_SECOND)
                statuses_due = time.monotonic() + min(_LONGEST_STATUS_SECONDS, pause)
            # The children go on while Prefect cannot be reached, and so does the wait for them.
            with suppress(httpx2.HTTPError):
                self._read_states()
                self._check_pool()
                for child in self._children:
                    if not child.is_over:
                        self._look_at(child, reads_status=reads_statuses)

    def _read_states(self) -> None:
        by_id = {flow_run.id: flow_run for flow_run in self._read_flow_runs()}
        for child in self._children:
            deleted = child.flow_run.model_copy(update={"state": Cancelled()})
            child.flow_run = by_id.get(child.flow_run.id, deleted)

    def _look_at(self, child: _Child, *, reads_status: bool) -> None:
        """Note how far a child is or how it has ended, and replace it if it has died."""
        state = child.state
        if child.is_queued:
            child.heard_at = time.monotonic()
            worker = child.flow_run.labels.get(_WORKER_LABEL)
            is_abandoned = worker and self._online_workers is not None and worker not in self._online_workers
            if state.is_pending() and is_abandoned:
                self._replace(child, f"Its worker {worker} went away before it began.")
            return
        if not (reads_status or state.is_final()):
            return
        self._read_status(child)
        status = child.status
        is_silent = time.monotonic() - child.heard_at > attempts.SILENT_SECONDS
        if state.is_completed() or (status and status.state == "complete" and (is_silent or state.is_final())):
            child.is_over = True
        elif state.is_failed():
            self._fail(child, (status and status.stop_reason) or StopReason(kind="other", text=state.message or ""))
        elif state.is_cancelled() or ((state.is_crashed() or is_silent) and self._was_cancelled(child)):
            self._fail(child, StopReason(kind="other", text="Its flow run was cancelled."))
        elif state.is_crashed():
            self._replace(child, state.message or "It has crashed.")
        elif is_silent:
            where = f" on {status.machine}" if status else ""
            self._replace(child, f"Its process{where} has been silent for {duration(attempts.SILENT_SECONDS)}.")
        if child.is_over and not state.is_final():
            self._set_state(child.flow_run, Crashed(message="It has not reported its end."))

    def _was_cancelled(self, child: _Child) -> bool:
        """On another machine than its worker's, a flow run takes the signal that cancels it for a crash."""
        return any(state.is_cancelling() for state in self._client.read_flow_run_states(child.flow_run.id))

    def _read_status(self, child: _Child) -> None:
        status = attempts.read_heartbeat(self._run.store, self._run.id, child.part)
        if not status or status.attempt == child.earlier_attempt or status == child.status:
            return
        child.status = status
        child.heard_at = time.monotonic()
        if status.role == "model" and not child.scores:
            asked = status.asked
            failed = status.failed
            before = child.taken_over_at
            if before and before.attempt == status.attempt and before.role == "model":
                asked -= before.asked
                failed -= before.failed
            # The dollars are left out, since the run's state adds up those of all status files.
            self._counts[status.attempt] = Counts(asked=asked, failed=failed, replies=asked)
            self._control.progress.by_role["model"] = total_of(self._counts.values())

    def _replace(self, child: _Child, reason: str) -> None:
        """Start a part again. Its lease in the store keeps the new flow run waiting while the old one is alive."""
        if not child.state.is_final():
            self._set_state(child.flow_run, Crashed(message=reason))
        if child.tries >= MOST_TRIES:
            self._fail(child, StopReason(kind="other", text=f"It has crashed {child.tries} times. {reason}"))
            return
        log.warning("%s of %s is started again. %s", child.title, self._run.result.label, reason)
        self._replaced_ids.add(child.flow_run.id)
        child.flow_run = self._start(child.part, child.flow_run.parameters.get("allowance"), scores=child.scores)
        child.tries += 1
        child.earlier_attempt = child.status.attempt if child.status else child.earlier_attempt
        child.status = None
        child.heard_at = time.monotonic()

    def _fail(self, child: _Child, reason: StopReason) -> None:
        child.is_over = True
        child.failure = reason

    def _check_pool(self) -> None:
        """Say why the queued children do not start, if the pool is at fault, and give up after its `pool_wait`."""
        now = time.monotonic()
        queued = sum(child.is_queued for child in self._children)
        progress = self._control.progress
        if queued and queued == sum(not child.is_over for child in self._children):
            progress.waits["model"] = Wait(f"the work pool {self._placement.pool}", None)
        else:
            progress.waits.pop("model", None)
        if not queued:
            self._unserved_since = None
            return
        if self._unserved_since is None and now - self._pool_checked_at < _POOL_CHECK_SECONDS:
            return
        self._pool_checked_at = now
        fault = self._pool_fault()
        if not fault:
            self._unserved_since = None
            return
        if self._unserved_since is None:
            self._unserved_since = now
            log.warning("%s Waiting up to %s for that.", fault, duration(self._placement.wait_seconds))
        if now - self._unserved_since < self._placement.wait_seconds:
            return
        for child in self._children:
            if child.is_queued:
                self._cancel(child.flow_run, fault)
                self._fail(child, StopReason(kind="other", text=fault))

    def _pool_fault(self) -> str | None:
        name = self._placement.pool
        self._online_workers = None
        try:
            pool = self._client.read_work_pool(name)
        except ObjectNotFound:
            return f"Prefect has no work pool {name}. Make it with `{self._placement.deploy_command}`."
        # A pause keeps a worker from taking a job, but not one that it has taken from starting.
        if pool.is_paused and any(child.state.is_scheduled() for child in self._children):
            return f"The work pool {name} is paused. Resume it with `prefect work-pool resume {name}`."
        if pool.is_push_pool or pool.is_managed_pool:
            return None
        workers = self._client.read_workers_for_work_pool(name)
        online = {worker.name for worker in workers if worker.status == WorkerStatus.ONLINE}
        if not online:
            return f"The work pool {name} has no worker. Start one with `{worker_command(name)}`."
        self._online_workers = online
        return None

    def _wind_down(self) -> None:
        """End the children that are still at work, and wait while they save their answers.

        After Ctrl-C or `rolleval stop`, they wait for their replies in flight, as a run on this machine does.
        """
        unfinished = [child for child in self._children if not child.is_over]
        is_gentle = self._stop.is_set and self._stop.waits_until == math.inf
        message = self._stop.reason or "Its parent has failed."
        asked_to_stop = [child.status for child in unfinished if is_gentle and child.status and not child.is_queued]
        for child in unfinished:
            if child.status not in asked_to_stop:
                self._cancel(child.flow_run, message)
        if asked_to_stop:
            attempts.request_stop(self._run.store, self._run.id, asked_to_stop)
        while unfinished and not self._stop.is_urgent and time.monotonic() < self._stop.waits_until:
            time.sleep(POLL_SECONDS)
            self._read_states()
            for child in unfinished:
                self._read_status(child)
            unfinished = [child for child in unfinished if self._is_saving(child)]
        for child in self._children:
            if not child.is_over and child.state.is_running():
                self._cancel(child.flow_run, message)

    def _crash_replaced_flow_runs(self) -> None:
        """A flow run that was slow to begin may have begun after it was replaced, and then have died unwatched."""
        if not self._replaced_ids:
            return
        for flow_run in self._read_flow_runs():
            if flow_run.id in self._replaced_ids and flow_run.state and flow_run.state.is_running():
                self._set_state(flow_run, Crashed(message="Another flow run has taken its place."))

    def _is_saving(self, child: _Child) -> bool:
        return not child.state.is_final() and time.monotonic() - child.heard_at < _WIND_DOWN_SECONDS

    def _cancel(self, flow_run: FlowRun, message: str) -> None:
        """Have a flow run's worker end its job, which may be in a cluster's queue. Prefect ends a scheduled one."""
        self._set_state(flow_run, Cancelling(message=message), force=False)

    def _set_state(self, flow_run: FlowRun, state: State[Any], *, force: bool = True) -> None:
        with suppress(ObjectNotFound):
            self._client.set_flow_run_state(flow_run.id, state, force=force)

    def _stop_for_failures(self) -> None:
        """End the attempt for the reason of a child that has failed. Any other reason says more than a cap."""
        failed = [(child, child.failure) for child in self._children if child.failure]
        if self._stop.is_set or not failed:
            return
        child, reason = min(failed, key=lambda pair: pair[1].kind == "cap")
        text = f"{child.title}: {reason.text}"
        if reason.kind == "cap":
            text = self._cap_reached(self._control.budget.tightest)
        self._stop.request(reason.model_copy(update={"text": text}))

    def _cap_reached(self, budget: Budget) -> str:
        """Name the cap that has stopped a part, which is the command's unless the run's own has less left."""
        own_cap = self._run.config.max_cost
        if own_cap is not None and own_cap - spent_or_lost(self._run) <= budget.left:
            return f"Stopped at the cap of {dollars(own_cap)}, of which each part has an equal share."
        budget.is_spent = True
        return f"Stopped at the cap of {dollars(budget.cap)}."


def _step(part: str, *, scores: bool) -> str:
    return "judging" if scores else f"part {part}"
