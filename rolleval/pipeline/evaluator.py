"""Evaluate units in this process: ask what the store lacks, have the judge mark the replies, and score them."""

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Protocol

from rolleval.budget import Role
from rolleval.control import Control
from rolleval.errors import StoreError
from rolleval.models.model import Model, Prompt
from rolleval.models.retries import Workload
from rolleval.pipeline.answering.direct_asker import DirectAsker, open_direct_asker
from rolleval.pipeline.answering.plan import Job, Plan, jobs_for, prompts_to_ask, still_missing
from rolleval.pipeline.unit import Unit, UnitResult
from rolleval.processes.pool import ProcessPool
from rolleval.runs.prompts import Prompts, Shard
from rolleval.runs.run import Run
from rolleval.scoring.judge import TRIES, JudgePrompts
from rolleval.scoring.samples import PartialScores, score_shards
from rolleval.store.answer_files import FreshAnswers, StoredAnswers
from rolleval.store.answers import Answer

# Scoring holds several copies of a chunk of text, and one process cannot use more cores for it anyway.
_SCORING_AT_ONCE = 2
# A unit keeps its prompts until it is scored, so an endpoint that outruns the scoring must be held back.
_MOST_AWAITING_SCORES = 3
_TICK_SECONDS = 0.01
# Runs that go on side by side share the helpers.
_RUNS_IN_A_HELPER = 8


class Asker(Protocol):
    """A way to fill the store with a model's answers: directly, or through a Batch API."""

    def ask(self, plan: Plan) -> None:
        """Ask the plan's jobs until they are done or the run is stopped. Whatever arrived is in the store by then."""


class Askers:
    """A process's request loops, one for each role. Each starts when it is first needed, and runs until `close`."""

    def __init__(self, control: Control, before_opening: Callable[[Prompts], None] = lambda _: None) -> None:
        self.workloads: dict[Role, Workload] = {}
        self._control = control
        self._before_opening = before_opening
        self._prompts: dict[Role, Prompts] = {}
        self._direct: dict[Role, DirectAsker] = {}
        self._batch: dict[Role, Asker] = {}
        self._stack = ExitStack()
        self._lock = threading.Lock()

    def expect(self, prompts: Prompts, workload: Workload) -> None:
        """Say which model may be asked, and about how much."""
        self._prompts[prompts.model.role] = prompts
        self.workloads[prompts.model.role] = workload

    def direct(self, role: Role) -> DirectAsker:
        with self._lock:
            if role not in self._direct:
                self._before_opening(self._prompts[role])
                opening = open_direct_asker(self._prompts[role], self.workloads[role], self._control)
                self._direct[role] = self._stack.enter_context(opening)
            return self._direct[role]

    def for_a_pass(self, plan: Plan) -> Asker:
        """Return the asker that fills the store with a whole plan's answers."""
        model = plan.prompts.model
        self.expect(plan.prompts, plan.workload())
        if not model.batch:
            return self.direct(model.role)
        if model.role not in self._batch:
            # The `openai` package is slow to import.
            from rolleval.pipeline.answering.batch_asker import open_batch_asker

            self._before_opening(plan.prompts)
            self._batch[model.role] = self._stack.enter_context(open_batch_asker(plan, self._control))
        return self._batch[model.role]

    def review_answers(self) -> bool:
        """Have each request loop review its answers. Returns True if any has changed an outcome in the store."""
        revised = [asker.review_answers() for asker in self._direct.values()]
        return any(revised)

    def close(self) -> None:
        with self._stack:
            # Work that was cut short has not come to its review.
            with suppress(StoreError):
                self.review_answers()
            self._direct = {}
            self._batch = {}


def _nothing() -> None:
    pass


class _PromptsOfAUnit(Prompts):
    """Builds a shard's prompts once, for asking, judging and scoring it."""

    def __init__(self, run: Run, model: Model) -> None:
        super().__init__(run, model)
        self._last: tuple[Shard, list[Prompt]] | None = None

    def load(self, shard: Shard) -> list[Prompt]:
        if not self._last or self._last[0] != shard:
            self._last = (shard, super().load(shard))
        return self._last[1]


class Evaluator:
    """Works on many units at once, each on a thread of its own. They all feed the same request loops."""

    def __init__(self, run: Run, askers: Askers, control: Control) -> None:
        self._run = run
        self._askers = askers
        self._control = control
        self._stop = control.stop
        self._answers = StoredAnswers(run.store, run.id)
        self._verdicts = StoredAnswers(run.store, run.id)
        self._wave = ""
        self._pool: ProcessPool | None = None
        self._pickled_run = b""
        self._scoring_places = threading.Semaphore(_SCORING_AT_ONCE)
        self._awaiting_scores: set[int] = set()

    def evaluate(self, unit: Unit, *, is_repeat: bool = False, on_queued: Callable[[], None] = _nothing) -> UnitResult:
        """Do all that a unit calls for. Each answer is in the store within seconds, so this is safe to repeat.

        `is_repeat` says that an earlier try may have got some way. `on_queued` is called once the unit's prompts are in
        the request loop's queue, so that the next unit may follow.
        """
        if is_repeat or unit.wave != self._wave:
            self._answers.forget()
            self._verdicts.forget()
            self._wave = unit.wave
        prompts = _PromptsOfAUnit(self._run, self._run.model)
        answers = FreshAnswers(self._answers)
        verdicts = FreshAnswers(self._verdicts)
        judge = JudgePrompts(self._run, judged=prompts, answers=answers, verdicts=verdicts) if self._run.judge else None
        jobs = self._planned_again(unit, prompts) if is_repeat else list(unit.jobs)
        result = UnitResult(lost_answers=_count_unplanned(jobs, unit))

        while jobs and len(self._awaiting_scores) > _MOST_AWAITING_SCORES and not self._stop.wait(_TICK_SECONDS):
            pass
        unanswered = self._ask(prompts, jobs, answers, on_queued)
        if judge and unit.judges:
            unanswered += self._judge(unit, judge, verdicts)
        result = replace(result, unanswered=unanswered)
        if not unit.scores:
            return result

        score_here = partial(score_shards, prompts, judge, answers, unit.shards, unit.shared_keys, unit.scoring_id)
        pool = None if is_repeat else self._pool
        with self._place_to_score(unit, holds_prompts=bool(jobs)):
            if self._stop.skips_scoring or self._stop.is_bad_input:
                return result
            if pool and answers.arrived.is_in_memory and verdicts.arrived.is_in_memory:
                arrived = (list(answers.arrived.values()), list(verdicts.arrived.values()))
                scores = pool.run(partial(_score_in_a_helper, self._pickled_run, unit, *arrived), score_here)
            else:
                scores = score_here()
        return replace(result, scores=scores)

    def score_on(self, pool: ProcessPool) -> None:
        """Score on every core, which leaves this one to the request loop. Call this before the first unit.

        A unit with long replies is scored here in any case, since they would be held twice on their way to a helper.
        """
        self._pool = pool
        self._pickled_run = pickle.dumps(self._run.without_options())
        self._scoring_places = threading.Semaphore(max(_SCORING_AT_ONCE, pool.size))

    def _planned_again(self, unit: Unit, prompts: Prompts) -> list[Job]:
        if unit.may_ask and unit.scores:
            # Damage in a reply's text shows only when it is scored, so even an answer that the plan saw may be gone.
            return jobs_for(prompts, unit.shards, self._answers, self._control.started_at)
        narrowed = (still_missing(prompts, job) for job in unit.jobs)
        return [job for job in narrowed if job.size]

    def _ask(self, prompts: Prompts, jobs: list[Job], answers: FreshAnswers, on_queued: Callable[[], None]) -> int:
        """Return how many of the jobs' prompts have got no answer."""
        if not jobs or self._stop.is_set:
            on_queued()
            return sum(job.size for job in jobs)
        asker = self._askers.direct(prompts.model.role)
        return asker.ask_jobs(jobs, lambda job: prompts_to_ask(prompts, job), answers.add, on_queued)

    def _judge(self, unit: Unit, judge: JudgePrompts, verdicts: FreshAnswers) -> int:
        """Ask for the verdicts that are missing. An unreadable one adds a prompt, which the next round asks."""
        unanswered = 0
        for _ in range(TRIES):
            if self._stop.is_set:
                break
            with self._scoring_places:
                jobs = jobs_for(judge, unit.shards, self._verdicts, self._control.started_at, verdicts.arrived)
            if not jobs:
                break
            verdicts_before = len(verdicts.arrived)
            self._control.progress.expect("judge", sum(job.size for job in jobs), is_priced=bool(judge.model.price))
            unanswered += self._ask(judge, jobs, verdicts, _nothing)
            if len(verdicts.arrived) == verdicts_before:
                break
        return unanswered

    @contextmanager
    def _place_to_score(self, unit: Unit, *, holds_prompts: bool) -> Iterator[None]:
        if holds_prompts:
            self._awaiting_scores.add(unit.number)
        try:
            with self._scoring_places:
                yield
        finally:
            self._awaiting_scores.discard(unit.number)


def _score_in_a_helper(
    pickled_run: bytes, unit: Unit, new_answers: list[Answer], new_verdicts: list[Answer]
) -> PartialScores:
    run, stored_answers, stored_verdicts = _view_of_a_helper(pickled_run, unit.wave)
    answers = FreshAnswers(stored_answers)
    answers.add(new_answers)
    verdicts = FreshAnswers(stored_verdicts)
    verdicts.add(new_verdicts)
    judge = JudgePrompts(run, answers=answers, verdicts=verdicts) if run.judge else None
    return score_shards(Prompts(run), judge, answers, unit.shards, unit.shared_keys, unit.scoring_id)


@lru_cache(maxsize=_RUNS_IN_A_HELPER)
def _view_of_a_helper(pickled_run: bytes, wave: str) -> tuple[Run, StoredAnswers, StoredAnswers]:
    """Keep a run and its indexes for the units of a wave. Damage is left to the first process."""
    run: Run = pickle.loads(pickled_run)
    return run, StoredAnswers(run.store, run.id, "raise"), StoredAnswers(run.store, run.id, "raise")


def _count_unplanned(jobs: list[Job], unit: Unit) -> int:
    """Count the prompts of `jobs` that the unit was not planned to ask."""
    planned: dict[int, int] = {}
    for job in unit.jobs:
        planned[job.shard.number] = planned.get(job.shard.number, 0) | job.missing
    return sum((job.missing & ~planned.get(job.shard.number, 0)).bit_count() for job in jobs)
