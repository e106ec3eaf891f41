"""One process's work on one run. Its methods are the pipeline's steps, which `flows/evaluate.py` calls as tasks."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

from tenacity import Retrying, retry_if_exception, stop_after_attempt

from rolleval.advice import StoppedError
from rolleval.control import Control
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import RollevalError, StoreError, WorkerLostError
from rolleval.pipeline.answering.exclusive_plans import exclusive_planner
from rolleval.pipeline.answering.parts import end_part, missing_answers, note_plan
from rolleval.pipeline.answering.plan import Plan, Planner, copy_answers, make_plan, warn_of_reuse, without_failures
from rolleval.pipeline.answering.preflight import (
    check_before_asking,
    check_letters,
    check_stored_weights,
    note_loaded_weights,
)
from rolleval.pipeline.answering.spending import open_budget
from rolleval.pipeline.cluster.ray_pool import RayPool
from rolleval.pipeline.evaluator import Askers, Evaluator
from rolleval.pipeline.run_result import save_result, unscored_result
from rolleval.pipeline.selection import Selection, after_trial, first_selection
from rolleval.pipeline.unit import Turns, Unit, UnitResult, units_of
from rolleval.processes.pool import is_worth_helpers, shared_pool
from rolleval.results import RunResult
from rolleval.runs.prompts import Prompts, Shard, shards_of
from rolleval.runs.run import Run
from rolleval.scoring.judge import TRIES, JudgePrompts
from rolleval.scoring.samples import PartialScores, benchmark_results
from rolleval.store import runs
from rolleval.store.files import unique_name

Purpose = Literal["evaluate", "merge", "rescore"]
"""Only `evaluate` asks the model under test. `merge` scores nothing while answers are missing."""

OPEN_UNITS = 64
"""With this many units at work, even small subsets fill an endpoint that takes 2,048 requests at a time."""
UNIT_RETRIES = 3

_current: ContextVar["Attempt"] = ContextVar("attempt")
"""A task finds its attempt here rather than in a parameter, since an attempt holds API keys and the request loops."""


@contextmanager
def as_current(attempt: "Attempt") -> Iterator[None]:
    """Let the tasks that start inside this context find the attempt."""
    token = _current.set(attempt)
    try:
        yield
    finally:
        _current.reset(token)


def current_attempt(run_id: str | None = None) -> "Attempt":
    """Return the attempt that a task belongs to. It holds API keys, and so must not be among the task's arguments."""
    attempt = _current.get(None)
    if not attempt or run_id not in (None, attempt.run.id):
        raise RollevalError("rolleval's flows are started by its commands, its deployments and `rolleval.run`")
    return attempt


@dataclass(frozen=True)
class Placement:
    """The Prefect work pool on which a listed model is asked."""

    pool: str
    parts: int
    wait_seconds: float
    """How long a pool that can start nothing is waited for."""
    watch: str
    model: str
    """The name by which a worker finds the model in the watch file."""
    deploy_command: str


class Attempt:
    """Takes a run through plan, units and merge. `Runner.attempt` makes it, and ends it however the work ends."""

    def __init__(self, run: Run, control: Control, purpose: Purpose = "evaluate", *, is_recorded: bool = True) -> None:
        self.run = run
        self.control = control
        self.result: RunResult | None = None
        self.placement: Placement | None = None
        self._purpose = purpose
        self._is_recorded = is_recorded
        self._stop = control.stop
        self._askers = Askers(control, self._before_first_request)
        self._evaluator = Evaluator(run, self._askers, control)
        self._ray: RayPool | None = None
        self._lease = ExitStack()
        self._planner: Planner | None = None
        self._is_budget_open = False

        self._plan: Plan | None = None
        self._units: list[Unit] = []
        """The selection's units, each with all that it is to do."""
        self._has_judge_pass = False
        self._scoring_id: str | None = None
        self._scores: dict[int, PartialScores] = {}
        self._lost_answers = 0

        self._turns = Turns(self._stop)
        self._tries: Counter[int] = Counter()
        self._lock = threading.Lock()

    def send_to(self, placement: Placement | None) -> None:
        """Leave the asking to a work pool, if the model has one, so that this process only merges."""
        if placement:
            self.placement = placement
            self._purpose = "merge"

    def first_selection(self) -> Selection:
        return first_selection(self.run, asks=self._purpose == "evaluate")

    def next_selection(self, done: Selection) -> Selection | None:
        """Under `--precision`, choose the sample that follows a trial. Any other selection is the last."""
        if done.scoring != "trial" or self._stop.skips_scoring or not self._plan:
            return None
        results = None if self._stop.is_set else benchmark_results(self.run, self._scores_in_order())
        return after_trial(self.run, done, results)

    def plan(self, selection: Selection) -> list[Unit]:
        """Look the selection's cache keys up in the store, and return the units that can begin at once."""
        run = self.run
        prompts = Prompts(run)
        shards = shards_of(run.manifest, dict(selection.sizes))
        self._units = []
        self._scores = {}
        if selection.asks:
            self._plan = self._exclusive_planner()(prompts, shards)
        else:
            self._stop_asking()
            # A stop between two trials must not keep the sample from being scored.
            control = self.control if self._plan is None or self._stop.skips_scoring else Control()
            self._plan = make_plan(prompts, shards, replace(control, started_at=self.control.started_at), to_ask=False)
        plan = self._plan
        if not plan:
            self._raise_bad_input()
            return []
        self._announce(plan, selection)
        jobs = plan.jobs if selection.asks else []
        if not jobs:
            copy_answers(plan)
        if self._purpose == "merge" and selection.scoring == "final" and self._lacks_answers(plan):
            return []

        pool = shared_pool()
        if pool and is_worth_helpers(sum(len(shard.rows) for shard in shards)):
            self._evaluator.score_on(pool)
        self._scoring_id = runs.new_scoring_id(self.run.store, self.run.id) if selection.scoring == "final" else None
        self._units = [self._with_steps(unit, selection) for unit in units_of(plan)]
        self._has_judge_pass = any(unit.judges for unit in self._units) and self._needs_judge_pass(plan)
        self._askers.expect(plan.prompts, plan.workload())
        if jobs:
            self._start_asking(plan)
        if not jobs or not run.model.batch:
            return self._new_wave([self._first_steps(unit, plan, has_jobs=bool(jobs)) for unit in self._units])
        return []

    def evaluate(self, unit: Unit) -> UnitResult:
        """Evaluate a unit here or on a Ray worker, and keep its scores for the merge. Any thread may call this."""
        with self._lock:
            self._tries[unit.number] += 1
            is_repeat = self._tries[unit.number] > 1
        pass_on = partial(self._turns.pass_on, unit.place)
        try:
            self._turns.wait_for(unit.place)
            result = self._ray.evaluate(unit, is_repeat, pass_on) if self._ray else None
            result = result or self._evaluator.evaluate(unit, is_repeat=is_repeat, on_queued=pass_on)
        except BaseException as error:
            if not self.is_worth_retrying(error) or self._tries[unit.number] > UNIT_RETRIES:
                self._stop.fail(f"The task for {unit.title} failed.")
            raise
        finally:
            pass_on()
        with self._lock:
            self._lost_answers += result.lost_answers
            if result.scores:
                self._scores[unit.number] = result.scores
        return replace(result, scores=None)

    def is_worth_retrying(self, error: BaseException) -> bool:
        """Tell whether a unit has failed for a reason that may pass: a lost worker, or a store that let it down."""
        if isinstance(error, WorkerLostError):
            return not self._stop.skips_scoring
        return isinstance(error, StoreError) and not self._stop.is_set

    def settle(self) -> list[Unit]:
        """Do what had to wait for all units, and return those that are still to be scored.

        The Batch API, and a judge that cannot work beside the model, fill the store here. Rows that repeat another's
        prompt get its answer. Rejections that have turned out to be the endpoint's fault are withdrawn.
        """
        plan = self._plan
        if not plan or not self._units:
            return []
        has_asked = any(unit.jobs for unit in self._units)
        if has_asked and self.run.model.batch:
            self._askers.for_a_pass(plan).ask(plan)
        if self._review_answers():
            self._scores = {}
        if has_asked:
            note_loaded_weights(plan, self.control)
            copy_answers(plan)
        if self._has_judge_pass and not self._stop.is_set:
            self._stop_asking()
            self._judge_in_a_pass(plan)
        self._raise_bad_input()
        if self._stop.skips_scoring:
            return []
        if self._scoring_id and runs.has_later_scoring(self.run.store, self.run.id, self._scoring_id):
            # The newest id is the run's result, and another process has finished a scoring while this one was asking.
            self._discard_samples()
            self._scoring_id = runs.new_scoring_id(self.run.store, self.run.id)
            self._scores = {}
        unscored = (unit for unit in self._units if unit.scores and unit.number not in self._scores)
        judges = not self._has_judge_pass
        return self._new_wave(
            [
                replace(unit, jobs=(), may_ask=False, judges=unit.judges and judges, scoring_id=self._scoring_id)
                for unit in unscored
            ]
        )

    def merge(self) -> RunResult:
        """Add the units' scores up and store the result, or describe why the attempt has none."""
        if self.result:
            return self.result
        self.pause()
        self._raise_bad_input()
        plan = self._plan
        has_all_scores = bool(self._units) and len(self._scores) == len(self._units)
        if plan and self.run.config.part and self._purpose == "evaluate":
            self.result = end_part(plan, self.control, unscored_result(self.run, self.control))
        elif plan and self._scoring_id and has_all_scores and not self._stop.skips_scoring:
            self.control.progress.phase = "scoring"
            check_letters(plan, is_finished=True)
            scores = self._scores_in_order()
            self.result = save_result(plan, self._scoring_id, scores, self.control, self._lost_answers)
        else:
            self.result = unscored_result(self.run, self.control)
        return self.result

    def evaluate_selection(self, selection: Selection) -> None:
        """Take a selection through its steps on plain threads, for work that is too small for a task a unit."""
        self._evaluate_all(self.plan(selection))
        self._evaluate_all(self.settle())

    def fill_store(self, prompts: Prompts, shards: list[Shard]) -> Plan | None:
        """Ask for some prompts' missing answers in one pass, and score nothing. Returns None after a stop."""
        plan = self._exclusive_planner()(prompts, shards)
        if plan:
            check_stored_weights(plan, self.control)
            if plan.jobs:
                self._askers.for_a_pass(plan).ask(plan)
                note_loaded_weights(plan, self.control)
            copy_answers(plan)
        self._raise_bad_input()
        return plan

    def pause(self) -> None:
        """Give up the model's server and the lease on its answers. Another selection takes them again."""
        self._stop_asking()
        self._planner = None
        self._lease.close()

    def give_up(self, reason: str) -> None:
        """End without scores, since the store has failed."""
        self.result = unscored_result(self.run, self.control, reason)

    @property
    def outcome(self) -> RunResult:
        return self.result or unscored_result(self.run, self.control)

    @property
    def reused_and_to_ask(self) -> tuple[int, int]:
        """The numbers of prompts in the latest plan."""
        reused = self._plan.reused.total() if self._plan else 0
        return reused, sum(unit.prompts_to_ask for unit in self._units)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """Release all that is held. Samples that no result rests on are deleted."""
        try:
            self._stop_asking()
        finally:
            self._lease.__exit__(*error)
        if not (self.result and self.result.scoring_id):
            self._discard_samples()

    def _exclusive_planner(self) -> Planner:
        if not self._planner:
            self._planner = self._lease.enter_context(
                exclusive_planner(self.run, self.control, is_recorded=self._is_recorded)
            )
        return self._planner

    def _announce(self, plan: Plan, selection: Selection) -> None:
        note_plan(plan, self.control)
        if selection.asks:
            check_stored_weights(plan, self.control)
        # How much a sample reuses is known only when it has its final size.
        if self._purpose == "evaluate" and (self.run.config.part or selection.scoring == "final"):
            warn_of_reuse(plan)

    def _lacks_answers(self, plan: Plan) -> bool:
        lacking = without_failures(plan) if self.run.accepts_failed else plan
        if lacking.jobs:
            self.result = missing_answers(lacking, unscored_result(self.run, self.control))
        return bool(lacking.jobs)

    def _with_steps(self, unit: Unit, selection: Selection) -> Unit:
        is_judged = bool(self.run.judge and benchmark_named(unit.shards[0].benchmark).judge_scale)
        return replace(
            unit,
            jobs=unit.jobs if selection.asks else (),
            may_ask=selection.asks and not self.run.model.batch,
            judges=is_judged and selection.scoring == "final",
            scores=selection.scoring != "none",
            scoring_id=self._scoring_id,
        )

    def _needs_judge_pass(self, plan: Plan) -> bool:
        """Tell whether the judge has to wait for all replies. Otherwise prepare it to be asked by the units."""
        judge = self.run.judge
        assert judge
        judged = [unit for unit in self._units if unit.judges]
        # Two units with the same prompt would each pay for the verdict on its reply.
        if judge.is_local or judge.batch or any(unit.shards[0].file in plan.linked_files for unit in judged):
            return True
        # This plan checks the judge's identity, and tells its circuit breaker how much is coming.
        verdicts = self._exclusive_planner()(JudgePrompts(self.run), plan.shards)
        if not verdicts or verdicts.shared_keys:
            return True
        workload = verdicts.workload()
        to_ask = workload.to_ask + sum(unit.prompts_to_ask for unit in judged)
        prompt_bytes = workload.mean_prompt_bytes or plan.workload().mean_prompt_bytes
        self._askers.expect(verdicts.prompts, workload._replace(to_ask=to_ask, mean_prompt_bytes=prompt_bytes))
        return False

    def _first_steps(self, unit: Unit, plan: Plan, *, has_jobs: bool) -> Unit:
        """Leave a unit's judging and scoring to the second wave if they depend on other units."""
        borrows = has_jobs and unit.shards[0].file in plan.borrowing_files
        if borrows or (unit.judges and self._has_judge_pass):
            return replace(unit, judges=False, scores=False)
        return unit

    def _new_wave(self, units: Sequence[Unit]) -> list[Unit]:
        wave = unique_name()
        self._turns = Turns(self._stop)
        self._tries.clear()
        wanted = [unit for unit in units if unit.jobs or unit.scores]
        if wanted and not any(unit.jobs for unit in wanted):
            self.control.progress.phase = "scoring"
        return [replace(unit, wave=wave, place=place) for place, unit in enumerate(wanted)]

    def _evaluate_all(self, units: Sequence[Unit]) -> None:
        retrying = Retrying(
            retry=retry_if_exception(self.is_worth_retrying), stop=stop_after_attempt(UNIT_RETRIES + 1), reraise=True
        )
        with ThreadPoolExecutor(OPEN_UNITS) as pool:
            futures = [pool.submit(copy_context().run, retrying.copy(), self.evaluate, unit) for unit in units]
        for future in futures:
            future.result()

    def _start_asking(self, plan: Plan) -> None:
        """Have the model ready before the first unit begins, so that what is wrong with it is said once."""
        check_letters(plan, is_finished=False)
        model = plan.prompts.model
        if model.batch:
            return
        if model.ray and not self._ray:
            self._before_first_request(plan.prompts)
            self._ray = RayPool(self.run, self.control)
            self._ray.start(model.ray, self._askers.workloads, most_workers=sum(bool(u.jobs) for u in self._units))
        elif not model.ray:
            self._askers.direct("model")
        self.control.progress.expect("model", plan.to_ask, is_priced=bool(model.price))

    def _before_first_request(self, prompts: Prompts) -> None:
        check_before_asking(self.run.store, prompts.model)
        if not self._is_budget_open:
            open_budget(self.run, self.control, self._plan)
            self._is_budget_open = True

    def _review_answers(self) -> bool:
        """Return True if the store now has other outcomes for some prompts than the units have scored."""
        is_revised_on_ray = bool(self._ray and self._ray.review_answers())
        return self._askers.review_answers() or is_revised_on_ray

    def _stop_asking(self) -> None:
        ray = self._ray
        self._ray = None
        try:
            self._askers.close()
        finally:
            if ray:
                ray.close()

    def _judge_in_a_pass(self, plan: Plan) -> None:
        """Fill the store with verdicts. An unreadable one adds a prompt, which the next plan lacks."""
        for _ in range(TRIES):
            replies_before = self._verdicts_so_far()
            verdicts = self.fill_store(JudgePrompts(self.run), plan.shards)
            if not verdicts or (self._verdicts_so_far() == replies_before and not verdicts.copies):
                return

    def _verdicts_so_far(self) -> int:
        counts = self.control.progress.by_role["judge"]
        return counts.asked - counts.failed

    def _scores_in_order(self) -> list[PartialScores]:
        return [self._scores[number] for number in sorted(self._scores)]

    def _raise_bad_input(self) -> None:
        if self._stop.is_bad_input and self._stop.cause:
            raise StoppedError(self._stop.cause)

    def _discard_samples(self) -> None:
        if self._scoring_id and self._scores:
            # What stays behind does no harm, and `prune` frees it.
            with suppress(StoreError):
                folder = runs.scores_folder(self.run.id, self._scoring_id)
                self.run.store.delete_with_folders(list(self.run.store.sizes(folder)))
