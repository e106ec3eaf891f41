"""Plan a card: the runs that one `rolleval run` makes of several models and benchmarks, or that `resume` goes on with.

What is wrong with one model is that model's failure. What is wrong for all is bad input, and nothing is asked.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import SecretStr

from rolleval.advice import StoppedError, for_a_watch_file
from rolleval.command_results import CardResult, Previews
from rolleval.config import DataConfig, RunConfig, flag_of
from rolleval.datasets.pinning import PinnedBenchmark
from rolleval.datasets.sources import resolve
from rolleval.errors import InputError, RollevalError
from rolleval.models.local.checkpoints import SETTLE_SECONDS
from rolleval.pipeline.answering.spending import spent_or_lost
from rolleval.pipeline.dry_run import preview
from rolleval.pipeline.prepare import announce, draft_run, record_run, run_to_resume
from rolleval.report.card import card_result
from rolleval.results import RunResult
from rolleval.runs.run import Run, open_run
from rolleval.service.roll_plan import left_of_cap, with_checkpoints
from rolleval.service.watch import Watch, WatchedModel
from rolleval.service.watch_fields import NamedSecret, Secret, secret_at_hand
from rolleval.store import runs
from rolleval.store.files import open_store, unique_name
from rolleval.store.manifest import Card

log = logging.getLogger(__name__)

_OF_AN_ENDPOINT = ("api_url", "api_key", "api_key_command", "header", "price")


@dataclass(eq=False)
class CardJob:
    """The work on one run of a card."""

    row: str
    run: Run | None = None
    """There is no run if it could not even be drafted."""
    model: WatchedModel | None = None
    """A run that is resumed has no listed model."""
    result: RunResult | None = None
    error: RollevalError | None = None

    @property
    def is_due(self) -> bool:
        return bool(self.run and not self.error and not self.run.result.complete)


@dataclass
class CardPlan:
    jobs: list[CardJob] = field(default_factory=list)
    max_cost: float | None = None
    spent: float = 0.0
    """What earlier attempts have taken of the cap."""
    warnings: list[str] = field(default_factory=list)
    patterns: list[WatchedModel] = field(default_factory=list)
    """The listed models that stand for checkpoints, whose scores may be logged by step."""
    is_listed: bool = False
    """The models come from a file's [[models]] tables."""

    def within_its_cap(self, job: CardJob) -> Run:
        """Return a job's run with what its model's other runs have left of that model's own cap."""
        assert job.run
        if job.run.config.max_cost in (None, self.max_cost):
            return job.run
        others = [other.run for other in self.jobs if other is not job and other.row == job.row and other.run]
        return replace(job.run, options={**job.run.options, "max_cost": left_of_cap(job.run.config, others)})

    def result(self) -> CardResult:
        rows: dict[str, list[Run]] = {job.row: [] for job in self.jobs}
        for job in self.jobs:
            # A run that bad input has ended before its first reply is removed.
            if job.run and runs.read_manifest(job.run.store, job.run.id):
                stored = open_run(job.run.store, job.run.manifest)
                rows[job.row].append(replace(stored, result=job.result or stored.result))
        # A model's first error is the one to mend, since its later runs meet the same fault less clearly.
        errors = {job.row: self._in_words(job.error) for job in reversed(self.jobs) if job.error}
        return card_result(rows, errors, self.warnings)

    def _in_words(self, error: RollevalError) -> str:
        """A flag would change every model, so the remedy for one that a file lists is given in the file's keys."""
        if self.is_listed and isinstance(error, StoppedError):
            return for_a_watch_file(error.reason).replace("the watch file", "the config file")
        return str(error)

    def previews(self) -> Previews:
        return Previews(
            models={job.model.name: preview(job.run) for job in self.jobs if job.model and job.run},
            max_cost=self.max_cost,
            warnings=self.warnings,
            failures=list(dict.fromkeys(f"{job.row}: {self._in_words(job.error)}" for job in self.jobs if job.error)),
        )


def draft_card(watch: Watch) -> CardPlan:
    """Pin the rows and draft every run. None is recorded, so a dry run ends here."""
    models, warnings = with_checkpoints(watch.divided, SETTLE_SECONDS)
    if not models:
        raise InputError(" ".join(warnings))
    if any(model.config.part for model in models):
        raise InputError(
            f"--part divides one run, and this command has {len(models)}. Choose one with --model and --datasets"
        )
    patterns = [model for model in watch.divided if model.is_pattern]
    plan = CardPlan(max_cost=watch.max_cost, warnings=warnings, patterns=patterns, is_listed=bool(watch.fields.models))
    pinned: dict[str, list[PinnedBenchmark]] = {}
    for model in models:
        job = CardJob(model.row, model=model)
        plan.jobs.append(job)
        source = model.config.model_dump_json(include=set(DataConfig.model_fields))
        if source not in pinned:
            pinned[source] = resolve(open_store(model.config.store, create=True), model.config)
        try:
            job.run = draft_run(_config_of(model), pinned=pinned[source], checkpoint=model.training_step)
        except InputError as error:
            job.error = error
    drafted = {dataset for job in plan.jobs if job.run for dataset in job.run.config.datasets}
    for job, model in zip(plan.jobs, models, strict=True):
        if job.error and drafted.isdisjoint(model.config.datasets) and _is_for_several(model, models):
            raise job.error
    if not drafted:
        raise next(job.error for job in plan.jobs if job.error)
    return plan


def record_card(plan: CardPlan, file_name: str | None) -> None:
    """Record all the runs before any begins, so that `resume` finds those too that a stop has kept from beginning."""
    ids = {job: job.run.id if job.run else unique_name() for job in plan.jobs}
    card = Card(file=file_name, models={run_id: job.row for job, run_id in ids.items()}, max_cost=plan.max_cost)
    for job in plan.jobs:
        if job.run:
            job.run = replace(job.run, manifest=job.run.manifest.model_copy(update={"card": card}))
            record_run(job.run)
            announce(job.run, job.row)
        else:
            log.warning("%s is left out: %s", job.model.name if job.model else job.row, job.error)


def card_to_resume(rows: Mapping[str, Sequence[Run]], options: Mapping[str, Any]) -> CardPlan:
    """Go on with a card's runs, under what they have left of their one cap."""
    stored = [run for of_row in rows.values() for run in of_row]
    unfinished = [run for run in stored if not run.result.complete]
    if options.get("part"):
        raise InputError(f"--part divides one run, so it needs a run's id: {', '.join(run.id for run in stored)}")
    for name in _OF_AN_ENDPOINT:
        if options.get(name) and len({run.config.api_url for run in unfinished}) > 1:
            raise InputError(
                f"{flag_of(name)} is for one endpoint, and the unfinished runs have several. Resume each model by its "
                "name, or repeat the command that began them"
            )
    card = stored[0].manifest.card
    assert card
    plan = CardPlan(max_cost=options.get("max_cost", card.max_cost))
    if plan.max_cost is not None:
        plan.spent = sum(map(spent_or_lost, stored))
    for row, of_row in rows.items():
        plan.jobs += [_job_to_resume(row, run, options) for run in of_row] or [CardJob(row)]
    return plan


def _job_to_resume(row: str, run: Run, options: Mapping[str, Any]) -> CardJob:
    if run.result.complete:
        return CardJob(row, run, result=run.result.model_copy(update={"asked": 0}))
    if run.is_free:
        options = {name: value for name, value in options.items() if name != "max_cost"}
    try:
        return CardJob(row, run_to_resume(run.store, run.id, options))
    except InputError as error:
        return CardJob(row, run, error=error)


def _config_of(model: WatchedModel) -> RunConfig:
    config = model.config_with_keys(_key_for_a_draft)
    changes: dict[str, Any] = {}
    if not (config.api_url or config.price or config.judge_api_url):
        # The cap is for the paid models beside this one.
        changes["max_cost"] = None
    if not config.name and model.row != config.model:
        changes["name"] = model.row[-200:]
    return config.model_copy(update=changes)


def _key_for_a_draft(secret: Secret) -> SecretStr:
    """Leave a Secret block for later, since Prefect's server is still starting."""
    is_in_a_block = isinstance(secret, NamedSecret) and secret.kind == "block"
    return SecretStr("") if is_in_a_block else secret_at_hand(secret)


def _is_for_several(model: WatchedModel, models: Sequence[WatchedModel]) -> bool:
    """Tell whether other models have this one's datasets too, or there are no others."""
    others = [other for other in models if other.row != model.row]
    return not others or any(other.config.datasets == model.config.datasets for other in others)
