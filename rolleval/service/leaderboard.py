"""Keep a watch file's leaderboard up to date, whichever process finishes a model's run.

A roll or a form first enters the run that a model needs as unfinished. The process that finishes such a run then finds
it there, and needs no watch file. Every change is made to the stored leaderboard under a lease, so none is lost.
Only a roll sends notifications, at its end, about all that has changed since the last roll sent any.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar

from rolleval.advice import reason_of
from rolleval.analysis.standings import curves_of
from rolleval.command_results import Curve, Notice
from rolleval.config import DataConfig
from rolleval.datasets.pinning import PinnedBenchmark
from rolleval.errors import RollevalError
from rolleval.pipeline.prepare import draft_run
from rolleval.report.rankings import leaderboard_blocks, leaderboard_figures, leaderboard_runs, table_of_board
from rolleval.report.step_logs import log_by_step
from rolleval.report.tables import as_csv, as_markdown
from rolleval.results import BenchmarkResult, RunResult, accs_of
from rolleval.runs.cards import weightings_of
from rolleval.runs.run import Run
from rolleval.service.notifications import notifications_of
from rolleval.service.roll_plan import ModelJob, RollPlan, answers_since
from rolleval.service.watch import Watch, WatchedModel
from rolleval.store import runs
from rolleval.store.files import Store, absolute_location, open_store
from rolleval.store.leaderboards import (
    Entry,
    Leaderboard,
    LeaderboardLink,
    Score,
    Standing,
    Unfinished,
    leaderboard_path,
    read_leaderboard,
    read_links,
    save_link,
)
from rolleval.store.leases import turn
from rolleval.store.manifest import Manifest, digest_of, run_digest

log = logging.getLogger(__name__)

_Listed = TypeVar("_Listed", Entry, Unfinished)

_NOT_FINISHED = "Its run has not ended yet, or was interrupted."
_THREADS = {"leaderboard": threading.Lock(), "leaderboard-page": threading.Lock()}


def begin_roll(watch: Watch, plan: RollPlan) -> None:
    """Enter the runs that a roll is about to work on, which puts their models behind."""
    _enter(watch, plan.jobs)


def enter_run(watch: Watch, model: WatchedModel, manifest: Manifest, pinned: list[PinnedBenchmark]) -> None:
    """Enter a run that was started by hand on the newest rows, if a roll would run just that for a listed model."""
    parts = (own for own in watch.divided if own.listed_name == model.listed_name)
    listed = next((own for own in parts if own.config.datasets == model.config.datasets), None)
    if not listed:
        return
    pattern = model.pattern and listed.name
    model = replace(model, name=model.row + listed.suffix, pattern=pattern, suffix=listed.suffix)
    config = listed.config.model_copy(update={"model": model.config.model}) if model.pattern else listed.config
    # A form cannot change `data`, but adds the locations of datasets that it could have chosen.
    choice_of_rows = set(DataConfig.model_fields) - {"data", "benchmarks"}
    if config.model_dump(include=choice_of_rows) != model.config.model_dump(include=choice_of_rows):
        return
    with _stopping_nothing():
        draft = draft_run(config, will_ask=not model.pool, pinned=pinned, checkpoint=model.training_step)
        if run_digest(draft.manifest) == run_digest(manifest):
            _enter(watch, [ModelJob(replace(model, config=config), manifest, was_due=True)])


def note_result(run: Run, result: RunResult) -> None:
    """Bring the leaderboards that wait for a run up to date, once an attempt at it has ended with `result`."""
    if run.config.part:
        return
    with _stopping_nothing():
        for store, watch in _leaderboards_of(run.store):
            with _stopping_nothing():
                _note_result(store, watch, run, result)


def end_roll(watch: Watch, plan: RollPlan, send: Callable[[Notice], None]) -> list[Notice]:
    """Enter how a roll's jobs have ended, and send the notifications that are due. Only one roll runs at a time."""
    store = open_store(watch.store)
    board = _update(store, watch.name, lambda stored: _with_endings(stored, watch, plan.jobs))
    _log_curves(watch, board)
    announced = _as_announced(board, plan)
    notifications = notifications_of(board, announced)
    for notification in notifications:
        send(notification)
    # This is stored last, so that a killed roll repeats its notifications rather than losing them.
    sent = {"announced": announced.announced, "finished": announced.finished, "failures": announced.failures}
    _update(store, watch.name, lambda stored: stored.model_copy(update=sent))
    return notifications


def is_up_to_date(watch: Watch, plan: RollPlan) -> bool:
    """Tell whether a roll that evaluates nothing would also change nothing, and send nothing."""
    stored = _read(open_store(watch.store), watch.name)
    board = _with_marks(_with_jobs(stored, watch, plan.jobs))
    return _as_announced(_with_endings(board, watch, plan.jobs), plan) == stored


def _enter(watch: Watch, jobs: Sequence[ModelJob]) -> None:
    for location in {absolute_location(job.model.config.store) for job in jobs if job.was_due} - {watch.store}:
        save_link(open_store(location), LeaderboardLink(store=watch.store, watch=watch.name))
    store = open_store(watch.store, create=True)
    _update(store, watch.name, lambda stored: _with_jobs(stored, watch, jobs), draws_unscored=False)


def _leaderboards_of(store: Store) -> Iterator[tuple[Store, str]]:
    for watch in store.list("leaderboards"):
        yield store, watch
    for link in read_links(store):
        yield open_store(link.store), link.watch


def _note_result(store: Store, watch: str, run: Run, ending: RunResult) -> None:
    digest = run_digest(run.manifest)

    def concerned(board: Leaderboard) -> list[Entry | Unfinished]:
        # The leaderboard's own store may have been moved since it recorded a model's.
        is_home = store.uri == run.store.uri
        waiting = [
            model
            for model in board.unfinished
            if model.run_id == run.id or (model.run_digest == digest and (is_home or model.store == run.store.uri))
        ]
        return [*waiting, *(entry for entry in board.entries if entry.run_id == run.id)]

    def change(board: Leaderboard) -> Leaderboard:
        for model in concerned(board):
            if result.complete:
                board = _with_scores(board, model.name, model.pattern, run.manifest, result)
            elif isinstance(model, Unfinished):
                board = _with_reason(board, model.name, reason_of(ending).text, ending)
        return board

    if not concerned(_read(store, watch)):
        return
    result = runs.read_result(run.store, run.manifest)
    if result.complete:
        _claim_for_rolls(run)
    _update(store, watch, change)


def _claim_for_rolls(run: Run) -> None:
    """Make a finished run the one that rolls find for its rows and settings, unless they have a finished one."""
    digest = run_digest(run.manifest)
    number, claimed = runs.latest_claim(run.store, digest)
    if not (claimed and runs.read_result(run.store, claimed).complete):
        runs.claim(run.store, digest, number, run.manifest)


@contextmanager
def _stopping_nothing() -> Iterator[None]:
    try:
        yield
    except RollevalError as error:
        log.warning("A leaderboard was not updated, which the next roll makes up for: %s", error)


@contextmanager
def _alone(store: Store, work: str, watch: str) -> Iterator[None]:
    # Threads queue at a lock, since those that wait for a lease only poll it.
    with _THREADS[work], turn(store, f"{work}.{watch}", is_done=lambda: False, on_wait=lambda _: None):
        yield


def _read(store: Store, watch: str) -> Leaderboard:
    board = read_leaderboard(store, watch) or Leaderboard(watch=watch, updated_at=datetime.now(UTC), entries=[])
    return board.model_copy(update={"announced": board.announced_runs})


def _update(
    store: Store, watch: str, change: Callable[[Leaderboard], Leaderboard], *, draws_unscored: bool = True
) -> Leaderboard:
    """Change the stored leaderboard, and write its pages anew if what they show has changed.

    Without `draws_unscored`, the report is not made while no model has a score, since that takes seconds.
    """
    with _alone(store, "leaderboard", watch):
        before = _read(store, watch)
        board = _with_marks(change(before))
        if _scorings_of_checkpoints(board) != _scorings_of_checkpoints(before):
            board = board.model_copy(update={"curves": _curves(store, board.entries)})
        if _shown(board) != _shown(before):
            board = board.model_copy(update={"updated_at": datetime.now(UTC)})
        if board != before:
            store.put_record(leaderboard_path(watch, "json"), board)
    _save_tables(store, watch)
    if board.entries or (board.unfinished and draws_unscored):
        _save_report(store, watch)
    return board


def _shown(board: Leaderboard) -> object:
    return board.entries, board.unfinished, board.weightings


def _scorings_of_checkpoints(board: Leaderboard) -> set[tuple[str, str]]:
    return {(entry.name, entry.scoring_id) for entry in board.entries if entry.pattern}


def _with_jobs(board: Leaderboard, watch: Watch, jobs: Sequence[ModelJob]) -> Leaderboard:
    """Enter jobs that were planned just now, so their rows are the newest and their runs are the ones to wait for."""
    planned = {job.model.name for job in jobs}
    unfinished = [model for model in board.unfinished if model.name not in planned]
    entries = [_with_digests(entry) for entry in board.entries]
    scored = {(entry.name, entry.run_digest) for entry in entries}
    for job in jobs:
        digest = run_digest(job.manifest) if job.manifest else None
        is_waiting = job.was_due and (job.model.name, digest) not in scored
        if not job.is_done and (is_waiting or job.failure):
            unfinished.append(_unfinished(job, digest))
    rows_of_source = {_source_of(job.model): _rows_digest(job.manifest) for job in jobs if job.manifest}
    newest_rows = {}
    for model in watch.divided:
        rows = rows_of_source.get(_source_of(model)) or board.newest_rows.get(model.name)
        if rows:
            newest_rows[model.name] = rows
    board = board.model_copy(update={"entries": entries, "unfinished": unfinished, "newest_rows": newest_rows})
    for job in jobs:
        if job.manifest and job.result and job.is_done:
            board = _with_scores(board, job.model.name, job.model.pattern, job.manifest, job.result)
    return _as_listed(board, watch)


def _with_endings(board: Leaderboard, watch: Watch, jobs: Sequence[ModelJob]) -> Leaderboard:
    """Enter how a roll's jobs have ended, except where another process has entered a later run meanwhile."""
    planned = {job.model.name for job in jobs}
    patterns = {job.model.pattern for job in jobs if job.model.pattern}
    # A checkpoint that the trainer has deleted will never be finished.
    unfinished = [model for model in board.unfinished if model.name in planned or model.pattern not in patterns]
    board = board.model_copy(update={"unfinished": unfinished})
    for job in jobs:
        if not job.manifest:
            continue
        name = job.model.name
        digest = run_digest(job.manifest)
        is_awaited = any(model.name == name and model.run_digest == digest for model in board.unfinished)
        is_entered = any(entry.name == name and entry.run_digest == digest for entry in board.entries)
        if job.result and job.is_done and (is_awaited or (is_entered and job.was_due)):
            board = _with_scores(board, name, job.model.pattern, job.manifest, job.result)
        elif is_awaited:
            board = _with_reason(board, name, job.failure or "The roll was stopped.", job.result)
    return _as_listed(board, watch)


def _as_listed(board: Leaderboard, watch: Watch) -> Leaderboard:
    """Keep the listed models, in their order. A checkpoint keeps its entry after the trainer has deleted it."""
    entries = []
    unfinished = []
    for model in watch.divided:
        entries += _of_model(board.entries, model)
        unfinished += _of_model(board.unfinished, model)
    weightings = weightings_of(model.config for model in watch.divided if model.config.benchmarks)
    return board.model_copy(update={"entries": entries, "unfinished": unfinished, "weightings": weightings})


def _of_model(listed: Sequence[_Listed], model: WatchedModel) -> list[_Listed]:
    """Return what is listed for one of a model's runs, with the name of the row that it shares with the others."""
    own = [one for one in listed if model.name == (one.pattern or one.name)]
    if not model.suffix:
        return own
    return [one.model_copy(update={"row": one.name.removesuffix(model.suffix)}) for one in own]


def _with_scores(
    board: Leaderboard, name: str, pattern: str | None, manifest: Manifest, result: RunResult
) -> Leaderboard:
    earlier = next((entry for entry in board.entries if entry.name == name), None)
    standing = _standing(manifest, result)
    past = [*earlier.history, Standing.model_validate(earlier.model_dump())] if earlier else []
    digest = run_digest(manifest)
    new = Entry(
        **dict(standing),
        name=name,
        pattern=pattern,
        row=earlier.row if earlier else next((model.row for model in board.unfinished if model.name == name), None),
        run_digest=digest,
        rows_digest=_rows_digest(manifest),
        history=[older for older in past if older.run_id != standing.run_id],
    )
    entries = [new if entry is earlier else entry for entry in board.entries] if earlier else [*board.entries, new]
    unfinished = [
        model
        for model in board.unfinished
        if model.name != name or (model.run_digest != digest and model.run_id != result.run_id)
    ]
    return board.model_copy(update={"entries": entries, "unfinished": unfinished})


def _with_reason(board: Leaderboard, name: str, reason: str, result: RunResult | None) -> Leaderboard:
    changes: dict[str, object] = {"reason": reason}
    if result:
        changes |= {"run_id": result.run_id, "done": result.done, "rows": result.rows}
    unfinished = [model.model_copy(update=changes) if model.name == name else model for model in board.unfinished]
    return board.model_copy(update={"unfinished": unfinished})


def _with_marks(board: Leaderboard) -> Leaderboard:
    """Mark the entries that are behind. One whose rows are not known keeps its mark."""
    with_a_later_run = {model.name for model in board.unfinished if model.run_digest or model.run_id}
    entries = []
    for entry in board.entries:
        newest_rows = board.newest_rows.get(entry.pattern or entry.name)
        lacks_rows = entry.rows_digest != newest_rows if entry.rows_digest and newest_rows else entry.is_behind
        entries.append(entry.model_copy(update={"is_behind": lacks_rows or entry.name in with_a_later_run}))
    return board.model_copy(update={"entries": entries})


def _with_digests(entry: Entry) -> Entry:
    """Fill in the digests that the entries of earlier releases lack."""
    if entry.run_digest:
        return entry
    with _stopping_nothing():
        manifest = runs.read_manifest(open_store(entry.store), entry.run_id)
        if manifest:
            return entry.model_copy(update={"run_digest": run_digest(manifest), "rows_digest": _rows_digest(manifest)})
    return entry


def _as_announced(board: Leaderboard, plan: RollPlan) -> Leaderboard:
    """Return the leaderboard as it is stored once a roll has sent its notifications."""
    finished = board.finished
    if plan.has_every_model and all(job.is_done or job.failure for job in plan.jobs):
        finished = finished | _revisions([job.manifest for job in plan.jobs if job.manifest and job.is_done])
    announced = [entry.run_id for entry in board.entries]
    return board.model_copy(update={"announced": announced, "finished": finished, "failures": plan.failures})


def _unfinished(job: ModelJob, digest: str | None) -> Unfinished:
    return Unfinished(
        name=job.model.name,
        pattern=job.model.pattern,
        reason=job.failure or _NOT_FINISHED,
        run_id=job.result and job.result.run_id,
        run_digest=digest,
        store=absolute_location(job.model.config.store),
        done=job.result.done if job.result else 0,
        rows=job.result.rows if job.result else 0,
    )


def _source_of(model: WatchedModel) -> str:
    """Return what two models share if they get the same rows."""
    return model.config.model_dump_json(include=set(DataConfig.model_fields))


def _rows_digest(manifest: Manifest) -> str:
    return digest_of(_revisions([manifest]))


def _log_curves(watch: Watch, board: Leaderboard) -> None:
    for model in watch.divided:
        run_ids = {entry.run_id for entry in board.entries if entry.pattern == model.name}
        if run_ids.difference(board.announced_runs):
            curves = [curve for curve in board.curves if curve.best.run_id in run_ids]
            log_by_step(model.config, curves, board.announced_runs)


def _curves(store: Store, entries: list[Entry]) -> list[Curve]:
    curves = []
    for pattern in dict.fromkeys(entry.pattern for entry in entries if entry.pattern):
        opened, _ = leaderboard_runs(store, [entry for entry in entries if entry.pattern == pattern])
        of_pattern = curves_of(list(opened.values()))
        # A pattern may match several training runs, and then each curve keeps its own name.
        if len({curve.series for curve in of_pattern}) == 1:
            of_pattern = [curve.model_copy(update={"series": pattern}) for curve in of_pattern]
        curves += of_pattern
    return curves


def _save_tables(store: Store, watch: str) -> None:
    """Write the newest leaderboard's tables, unless that has been done. Their tests read every model's samples."""
    with _alone(store, "leaderboard-page", watch):
        board = read_leaderboard(store, watch)
        # The CSV file is written last, and has the leaderboard's exact time.
        if not board or board.updated_at.isoformat().encode() in (store.get(leaderboard_path(watch, "csv")) or b""):
            return
        scores = table_of_board(store, board)
        markdown = as_markdown(leaderboard_blocks(board, scores, most_releases=None))
        store.put(leaderboard_path(watch, "md"), markdown.encode())
        store.put(leaderboard_path(watch, "csv"), as_csv(leaderboard_figures(board, scores)))


def _save_report(store: Store, watch: str) -> None:
    """Make the report of the newest leaderboard, unless that has been done. Changes that come meanwhile share one."""
    path = leaderboard_path(watch, "html")
    with _alone(store, "leaderboard-page", watch):
        board = _read(store, watch)
        # The page has the leaderboard's exact time in its `time` element.
        if board.updated_at.isoformat().encode() in (store.get(path) or b""):
            return
        # Matplotlib is slow to import, and most rolls find nothing new.
        from rolleval.report.html.page import leaderboard_page

        try:
            page = leaderboard_page(store, board)
        except Exception as error:  # A fault in the page must not hold up the scores and the notifications.
            log.warning("The leaderboard's report was not updated: %s", error)
        else:
            store.put(path, page.encode())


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
    return Score(
        title=figures.title,
        rows=figures.rows,
        acc=figures.metrics["acc"],
        releases=releases,
        memorised_releases=figures.memorised_releases,
    )


def _revisions(manifests: list[Manifest]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for benchmark in (benchmark for manifest in manifests for benchmark in manifest.benchmarks):
        found[benchmark.name].update(f"{subset.name}@{subset.revision}" for subset in benchmark.subsets)
    return {name: sorted(revisions) for name, revisions in found.items()}
