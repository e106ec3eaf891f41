"""Hold the state of one roll, which evaluates whatever is new for a watch file, from its lease to its result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Literal

from rolleval.advice import failure_in_a_roll
from rolleval.command_results import ModelRoll, Notice, Previews, RollResult
from rolleval.config import RunConfig
from rolleval.errors import InputError
from rolleval.pipeline.answering.model_check import ModelChangedError, ModelChecker
from rolleval.pipeline.dry_run import preview
from rolleval.pipeline.prepare import join_run
from rolleval.pipeline.runner import Runner, give_way
from rolleval.service import leaderboard
from rolleval.service.roll_plan import ModelJob, Month, RollPlan, make_roll_plan, months_due
from rolleval.service.watch import Watch, WatchedModel
from rolleval.store.files import open_store
from rolleval.store.leaderboards import Leaderboard, leaderboard_path, read_leaderboard
from rolleval.store.leases import lease
from rolleval.text import counted, dollars

log = logging.getLogger(__name__)


class Roll:
    def __init__(self, watch: Watch, names: Sequence[str], runner: Runner, max_cost: float | None = None) -> None:
        """Prepare a roll of the models in `names`, or of all listed models if it is empty."""
        if not watch.models:
            raise InputError("there is no watch file to roll: start `rolleval serve FILE`")
        self._models = [part for model in watch.chosen(names) for part in model.divided()]
        self.max_cost = watch.fields.roll_max_cost if max_cost is None else max_cost
        runner.set_cap(self.max_cost)
        self.watch = watch
        self.runner = runner
        self.stop = runner.stop
        self.store = open_store(watch.store, create=True)
        self._has_checked = False
        self.snapshot_failures: list[str] = []

    @contextmanager
    def alone(self) -> Iterator[RollResult | None]:
        """Hold the watch file's lease and yield None, or at once yield a skipped result if another roll holds it."""
        name = f"roll-{self.watch.name}"
        with lease(self.store, name, waits=lambda _: False, on_loss=lambda: give_way(self.stop)) as other:
            warnings = [f"Another roll of {self.watch.name} is at work, on {other.machine}."] if other else []
            skipped = RollResult(watch=self.watch.name, store=self.store.uri, skipped=True, warnings=warnings)
            yield skipped if other else None

    @cached_property
    def earlier(self) -> Leaderboard | None:
        return read_leaderboard(self.store, self.watch.name)

    @cached_property
    def months(self) -> list[Month]:
        return months_due(self.watch.fields.snapshot) if self.watch.fields.snapshot else []

    @cached_property
    def plan(self) -> RollPlan:
        """Make the roll plan. It is cached, so first read it only after the months that are due have been built."""
        return make_roll_plan(self.watch, self._models, self.earlier, self.snapshot_failures)

    @property
    def board(self) -> Leaderboard | None:
        return read_leaderboard(self.store, self.watch.name)

    @property
    def has_nothing_to_do(self) -> bool:
        """Whether the roll can end without a flow run."""
        if self.months or any(job.was_due for job in self.plan.jobs):
            return False
        # Only a flow run has a Prefect server to read a Secret block from.
        if any(job.model.has_a_key_in_a_block for job in self._jobs_to_check):
            return False
        return leaderboard.is_up_to_date(self.watch, self.plan)

    @property
    def _jobs_to_check(self) -> list[ModelJob]:
        # The key of a model on a work pool is with its workers, and a roll with nothing new starts no job.
        up_to_date = (job for job in self.plan.jobs if not (job.was_due or job.failure or job.model.pool))
        return [job for job in up_to_date if job.manifest and job.manifest.model.identity["kind"] == "api"]

    def check_up_to_date_models(self, with_keys: Callable[[WatchedModel], RunConfig]) -> None:
        """Fail each API model that has nothing new to answer, and is no longer the model that gave its score."""
        if self._has_checked:
            return
        self._has_checked = True
        for job in self._jobs_to_check:
            if self.stop.is_set:
                return
            try:
                self._check(job, with_keys(job.model))
            except ModelChangedError as error:
                job.failure = failure_in_a_roll(error.reason)
            except InputError as error:
                log.info("%s was not checked for other weights: %s.", job.model.name, error)

    def _check(self, job: ModelJob, config: RunConfig) -> None:
        """Probe a model under the roll's stop and cap. Its run is complete, so the cost goes on the roll's result."""
        assert job.manifest
        run = join_run(open_store(job.model.config.store), job.manifest, config)
        with self.runner.attempt(run, is_recorded=False) as attempt:
            checker = ModelChecker(run, run.model, attempt.control, is_recorded=False)
            try:
                checker.before_asking()
            finally:
                job.check = checker.last_check
        if job.check and job.check.dollars:
            cost = dollars(job.check.dollars)
            log.info("%s was checked with %s, for %s.", job.model.name, counted(job.check.requests, "probe"), cost)

    def previews(self) -> Previews:
        jobs = [job for job in self.plan.jobs if not job.failure]
        runs = {
            job.model.name: join_run(open_store(job.model.config.store), job.manifest, job.model.config)
            for job in jobs
            if job.manifest
        }
        months = [f"The roll would first build the snapshot {month.build.release}." for month in self.months]
        return Previews(
            models={name: preview(run) for name, run in runs.items()},
            max_cost=self.max_cost,
            warnings=[*months, *self.plan.warnings],
            failures=self.plan.failures,
        )

    def result(self, notifications: Sequence[Notice] = ()) -> RollResult:
        board = self.board
        has_board = board and (board.entries or board.unfinished)
        return RollResult(
            watch=self.watch.name,
            store=self.store.uri,
            complete=not self.plan.failures and not self.stop.is_set,
            models=[_outcome(job) for job in self.plan.jobs],
            warnings=[*self.plan.warnings, *self.runner.warnings],
            failures=self.plan.failures,
            news=list(notifications),
            leaderboard=self.store.locate(leaderboard_path(self.watch.name, "json")) if has_board else None,
        )


def _status_of(job: ModelJob) -> Literal["failed", "waiting", "evaluated", "up_to_date"]:
    if job.failure:
        return "failed"
    if not job.is_done:
        return "waiting"
    return "evaluated" if job.was_due else "up_to_date"


def _outcome(job: ModelJob) -> ModelRoll:
    result = job.result if job.was_due else None
    return ModelRoll(
        name=job.model.name,
        status=_status_of(job),
        run_id=job.result and job.result.run_id,
        asked=result.asked if result else 0,
        reused=result.reused if result else 0,
        probes=job.check.requests if job.check else 0,
        probe_dollars=job.check.dollars if job.check else None,
    )
