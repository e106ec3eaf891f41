"""Bring a watch file's leaderboard up to date with what a roll has found."""

import logging
from collections import defaultdict
from datetime import UTC, datetime

from rolleval.analysis.standings import curves_of
from rolleval.report.rankings import leaderboard_blocks, leaderboard_figures, leaderboard_runs
from rolleval.report.tables import as_csv, as_markdown
from rolleval.results import BenchmarkResult, Curve, RunResult, accs_of
from rolleval.service.roll_plan import ModelJob, RollPlan, answers_since
from rolleval.service.watch import Watch
from rolleval.store.files import Store, absolute_location, open_store
from rolleval.store.leaderboards import Entry, Leaderboard, Score, Standing, Unfinished, leaderboard_path
from rolleval.store.manifest import Manifest

log = logging.getLogger(__name__)


def update_leaderboard(watch: Watch, earlier: Leaderboard | None, plan: RollPlan) -> Leaderboard | None:
    """Return the leaderboard with the plan's results, or the very object `earlier` if nothing has changed."""
    known = {entry.name: entry for entry in earlier.entries} if earlier else {}
    for job in plan.jobs:
        updated_entry = _entry(job, known.get(job.model.name))
        if updated_entry:
            known[job.model.name] = updated_entry
    # A checkpoint keeps its entry after the trainer has deleted it.
    entries = [
        entry for model in watch.models for entry in known.values() if model.name == (entry.pattern or entry.name)
    ]
    finished = earlier.finished if earlier else {}
    if plan.has_every_model and all(job.is_done or job.failure for job in plan.jobs):
        finished = finished | _revisions([job.manifest for job in plan.jobs if job.manifest and job.is_done])
    now = datetime.now(UTC)
    before = earlier or Leaderboard(watch=watch.name, updated_at=now, entries=[])
    curves = before.curves if entries == before.entries else _curves(open_store(watch.store), entries)
    board = Leaderboard(
        watch=watch.name,
        updated_at=now,
        entries=entries,
        unfinished=_unfinished(watch, before, plan),
        curves=curves,
        finished=finished,
        failures=plan.failures,
    )
    return earlier if board == before.model_copy(update={"updated_at": now}) else board


def _unfinished(watch: Watch, before: Leaderboard, plan: RollPlan) -> list[Unfinished]:
    left_out = {model.name for model in watch.models} - {job.model.name for job in plan.jobs}
    return [model for model in before.unfinished if model.name in left_out] + [
        Unfinished(
            name=job.model.name,
            reason=job.failure or "The roll was stopped.",
            run_id=job.result and job.result.run_id,
            store=absolute_location(job.model.config.store),
            done=job.result.done if job.result else 0,
            rows=job.result.rows if job.result else 0,
        )
        for job in plan.jobs
        if not job.is_done and (job.was_due or job.failure)
    ]


def _curves(store: Store, entries: list[Entry]) -> list[Curve]:
    curves = []
    for pattern in dict.fromkeys(entry.pattern for entry in entries if entry.pattern):
        runs, _ = leaderboard_runs(store, [entry for entry in entries if entry.pattern == pattern])
        of_pattern = curves_of(list(runs.values()))
        # A pattern may match several training runs, and then each curve keeps its own name.
        if len({curve.series for curve in of_pattern}) == 1:
            of_pattern = [curve.model_copy(update={"series": pattern}) for curve in of_pattern]
        curves += of_pattern
    return curves


def save_pages(store: Store, board: Leaderboard) -> None:
    store.put(leaderboard_path(board.watch, "md"), as_markdown(leaderboard_blocks(board, most_releases=None)).encode())
    store.put(leaderboard_path(board.watch, "csv"), as_csv(leaderboard_figures(board)))
    if not (board.entries or board.unfinished):
        return
    # Matplotlib is slow to import, and most rolls find nothing new.
    from rolleval.report.html.page import leaderboard_page

    try:
        page = leaderboard_page(store, board)
    except Exception as error:  # A fault in the page must not hold up the scores and the notifications.
        log.warning("The leaderboard's report was not updated: %s", error)
    else:
        store.put(leaderboard_path(board.watch, "html"), page.encode())


def _entry(job: ModelJob, earlier: Entry | None) -> Entry | None:
    if not (job.manifest and job.result and job.is_done):
        return earlier and earlier.model_copy(update={"is_behind": job.was_due or earlier.is_behind})
    standing = _standing(job.manifest, job.result)
    past = [*earlier.history, Standing.model_validate(earlier.model_dump())] if earlier else []
    history = [older for older in past if older.run_id != standing.run_id]
    return Entry(**dict(standing), name=job.model.name, pattern=job.model.pattern, history=history)


def _standing(manifest: Manifest, result: RunResult) -> Standing:
    assert result.scoring_id and result.finished_at
    return Standing(
        run_id=result.run_id,
        scoring_id=result.scoring_id,
        store=result.store,
        model=result.model,
        model_folder=manifest.model.folder,
        epoch=manifest.epoch,
        protocol=result.protocol,
        method=result.method,
        finished_at=result.finished_at,
        answers_since=answers_since(manifest, result),
        benchmarks={name: _score(figures) for name, figures in result.benchmarks.items()},
    )


def _score(figures: BenchmarkResult) -> Score:
    releases = accs_of(figures.groups.get("release", {}))
    return Score(title=figures.title, rows=figures.rows, acc=figures.metrics["acc"], releases=releases)


def _revisions(manifests: list[Manifest]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for benchmark in (benchmark for manifest in manifests for benchmark in manifest.benchmarks):
        found[benchmark.name].update(f"{subset.name}@{subset.revision}" for subset in benchmark.subsets)
    return {name: sorted(revisions) for name, revisions in found.items()}
