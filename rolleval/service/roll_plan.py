"""Find out which months a roll has to build, and what it has to evaluate.

Planning needs no Prefect, asks no model and records no run.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta

from rolleval.config import DataConfig, RunConfig
from rolleval.datasets.pinning import PinnedBenchmark
from rolleval.datasets.source_checks import SourceCheck, check_sources
from rolleval.datasets.sources import no_such_subset
from rolleval.errors import InputError, RollevalError
from rolleval.models.local.checkpoints import list_checkpoints
from rolleval.pipeline.answering.spending import spent_or_lost
from rolleval.pipeline.prepare import draft_run
from rolleval.results import RunResult
from rolleval.runs.run import Run, open_run
from rolleval.service.watch import Watch, WatchedModel
from rolleval.service.watch_fields import Snapshots
from rolleval.snapshots.settings import BuildSettings, Cutting, HarvestSettings, PaperSelection
from rolleval.store import legacy, runs
from rolleval.store.checks import CheckRecord
from rolleval.store.files import Store, open_store
from rolleval.store.leaderboards import Entry, Leaderboard
from rolleval.store.manifest import Manifest, run_digest

log = logging.getLogger(__name__)

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Month:
    harvest: HarvestSettings
    build: BuildSettings
    papers: str
    rows: str


def months_due(settings: Snapshots) -> list[Month]:
    """List the months to build. Without `from`, start at the earliest month ever begun, or else the last finished."""
    store = Store(settings.output)
    open_month = (datetime.now(UTC) - settings.lag).date().replace(day=1)
    begun = [
        date(int(m[1]), int(m[2]), 1) for name in store.list("papers") if (m := re.fullmatch(r"(\d{4})m(\d\d)", name))
    ]
    first = (settings.first or min(begun, default=open_month - _DAY)).replace(day=1)
    due = []
    while first < open_month:
        following = (first + 31 * _DAY).replace(day=1)
        release = f"{first:%Ym%m}"
        if store.get(f"rows/{release}/manifest.json") is None:
            selection = settings.model_dump(include=set(PaperSelection.model_fields))
            cutting = settings.model_dump(include=set(Cutting.model_fields))
            harvest = HarvestSettings(first=first, last=following - _DAY, **selection)
            build = BuildSettings(release=release, **cutting)
            due.append(Month(harvest, build, store.locate(f"papers/{release}"), store.locate(f"rows/{release}")))
        first = following
    return due


@dataclass
class ModelJob:
    """A model job is the work on one model in one roll."""

    model: WatchedModel
    manifest: Manifest | None = None
    """This describes the run with the model's current rows and settings, which may not be recorded yet."""
    result: RunResult | None = None
    failure: str | None = None
    was_due: bool = False
    check: CheckRecord | None = None
    """The check for other weights, if the model had nothing new to answer."""

    @property
    def is_done(self) -> bool:
        return bool(self.result and self.result.complete)


@dataclass
class RollPlan:
    jobs: list[ModelJob] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    source_failures: list[str] = field(default_factory=list)
    has_every_model: bool = True

    def within_its_cap(self, job: ModelJob) -> WatchedModel:
        """Return a job's model with what its other runs have left of its cap."""
        store = open_store(job.model.config.store)
        others = [other.manifest for other in self.jobs if other is not job and other.model.row == job.model.row]
        if not others:
            return job.model
        max_cost = left_of_cap(job.model.config, (open_run(store, manifest) for manifest in others if manifest))
        return replace(job.model, config=job.model.config.model_copy(update={"max_cost": max_cost}))

    @property
    def failures(self) -> list[str]:
        return [*self.source_failures, *(f"{job.model.name}: {job.failure}" for job in self.jobs if job.failure)]


def make_roll_plan(
    watch: Watch, models: Sequence[WatchedModel], board: Leaderboard | None, snapshot_failures: list[str]
) -> RollPlan:
    """Look at the sources of rows, and find each model's run and whether it is due."""
    plan = RollPlan(has_every_model=len(models) == len(watch.divided))
    sightings: dict[str, SourceCheck] = {}
    models, warnings = with_checkpoints(models, watch.fields.settle.total_seconds())
    entries = {entry.name: entry for entry in board.entries} if board else {}
    for model in models:
        job = ModelJob(model)
        plan.jobs.append(job)
        try:
            store = open_store(model.config.store, create=True)
            source = model.config.model_dump_json(include=set(DataConfig.model_fields))
            if source not in sightings:
                sightings[source] = _current_rows(store, model.config, watch)
            pinned = sightings[source].benchmarks
            if pinned:
                _find_run(store, job, pinned, entries.get(model.name))
        except RollevalError as error:
            job.failure = str(error)
    plan.warnings = [*warnings, *dict.fromkeys(text for seen in sightings.values() for text in seen.warnings)]
    plan.source_failures = [
        *snapshot_failures,
        *dict.fromkeys(text for seen in sightings.values() for text in seen.failures),
    ]
    return plan


def rows_for(config: RunConfig, watch: Watch) -> list[PinnedBenchmark]:
    """Pin the rows that a roll would take now, for a run that is started by hand."""
    sighting = _current_rows(open_store(config.store, create=True), config, watch)
    unmatched = sighting.unmatched(config.subsets)
    if unmatched:
        raise no_such_subset(unmatched[0], sorted(sighting.offered))
    if sighting.failures or not sighting.benchmarks:
        raise InputError(" ".join(sighting.failures or sighting.warnings))
    for warning in sighting.warnings:
        log.warning("%s", warning)
    return sighting.benchmarks


def claim_run(store: Store, draft: Manifest) -> Manifest:
    """Return the one run of these rows and settings, which is `draft` unless another process claimed one first."""
    return _claim_of(store, draft) or runs.claim(store, run_digest(draft), 0, draft)


def _claim_of(store: Store, draft: Manifest) -> Manifest | None:
    return runs.latest_claim(store, run_digest(draft))[1] or legacy.roll_claim(store, draft)


def answers_since(manifest: Manifest, result: RunResult) -> datetime:
    return min(manifest.created_at, result.reused_oldest or manifest.created_at)


def with_checkpoints(models: Sequence[WatchedModel], settle_seconds: float) -> tuple[list[WatchedModel], list[str]]:
    """Replace each pattern by its whole checkpoints, newest first, and return the warnings about the others."""
    expanded: list[WatchedModel] = []
    warnings: list[str] = []
    for model in models:
        if not model.is_pattern:
            expanded.append(model)
            continue
        listing = list_checkpoints(model.config.model, settle_seconds)
        expanded += map(model.at, listing.whole)
        warnings += listing.warnings
        if not listing.whole and not listing.warnings:
            warnings.append(f"{model.row} matches no folder yet.")
    # A checkpoint's runs follow one another, so that its weights are loaded once.
    places = {row: place for place, row in enumerate(dict.fromkeys(model.row for model in expanded))}
    return sorted(expanded, key=lambda model: places[model.row]), list(dict.fromkeys(warnings))


def left_of_cap(config: RunConfig, other_runs: Iterable[Run]) -> float | None:
    """Return what one of a model's runs may spend, since its `max_cost` holds for all of them together."""
    if config.max_cost is None:
        return None
    return max(0.0, config.max_cost - sum(map(spent_or_lost, other_runs)))


def _current_rows(store: Store, config: RunConfig, watch: Watch) -> SourceCheck:
    snapshot_folder = watch.fields.snapshot.rows if watch.fields.snapshot else None
    return check_sources(store, config, watch.fields.settle.total_seconds(), snapshot_folder)


def _find_run(store: Store, job: ModelJob, pinned: list[PinnedBenchmark], entry: Entry | None) -> None:
    model = job.model

    def match_run(config: RunConfig) -> Manifest:
        draft = draft_run(config, will_ask=not model.pool, pinned=pinned, checkpoint=model.training_step).manifest
        begun = _claim_of(store, draft)
        job.manifest = begun or draft
        job.result = runs.read_result(store, begun) if begun else None
        # A run whose samples were pruned is scored again, which asks nothing, since the leaderboard needs them.
        if job.result and job.is_done and runs.is_pruned(store, job.result):
            job.result = None
        job.was_due = not job.is_done
        return job.manifest

    manifest = match_run(job.model.config)
    since = None
    if job.result and job.is_done:
        since = answers_since(manifest, job.result)
    elif entry and (entry.model_folder, entry.epoch) == (manifest.model.folder, manifest.epoch):
        # Asking for a new release first, and for everything at the next roll, would pay for its rows twice.
        since = entry.answers_since
    refresh = job.model.fields.refresh
    if refresh is not None and since and datetime.now(UTC) - since > refresh:
        log.info("%s: its answers are older than its refresh, so all are asked again.", job.model.name)
        match_run(job.model.config.model_copy(update={"fresh": True}))
