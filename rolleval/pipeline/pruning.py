"""`rolleval prune`: say what takes a store's space, and free what nothing needs or what can be rebuilt."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from rolleval.command_results import Pruning, Space
from rolleval.errors import DamagedFileError, InputError, RollevalError, StoreError
from rolleval.pipeline.deleting import model_names
from rolleval.pipeline.prepare import check_definitions
from rolleval.results import BenchmarkResult, Record, RunResult
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run, open_run
from rolleval.scoring.reply_reader import READER_VERSION
from rolleval.scoring.samples import benchmark_results, score_stored
from rolleval.store import attempts, runs
from rolleval.store.datasets import UNUSED_FILE, Listing, Unused, lock_unused_rows, mark_unused
from rolleval.store.files import Store
from rolleval.store.leaderboards import read_leaderboard
from rolleval.store.manifest import (
    Manifest,
    PinnedSubset,
    ScoringConfig,
    SelectedBenchmark,
    SelectedSubset,
    digest_of,
    run_digest,
)

ROWS_WAIT = timedelta(hours=24)
"""A process may pin rows long before its manifest names them, so rows go only when they have lain unused this long."""

_SUPERSEDED = "samples of superseded runs"
_UNFINISHED = "samples of interrupted attempts"
_ROWS = "unused rows"
_KINDS = {
    r"runs/[^/]+/scores/[^/]+/.+\.parquet": "samples",
    r"runs/.+\.html|leaderboards/.+|listed/.+": "reports",
    r"runs/.+|claims/.+": "manifests and metrics",
    r"datasets/.+": "pinned rows",
    r"imported/.+": "rows and answers of imported runs",
    r"snapshots/.+": "snapshots",
    r"damaged/.+": "damaged files",
}


def prune(store: Store, *, dry_run: bool) -> Pruning:
    # The files are listed first, so that nothing which a run writes from here on can be taken for a leftover.
    sizes = store.sizes("")
    if "format.json" not in sizes:
        raise InputError(f"there is no store at {store.uri}. Is --store right?")
    pruner = _Pruner(store, sizes, dry_run)
    pruner.prune_samples()
    pruner.prune_rows()
    return Pruning(
        store=store.uri,
        dry_run=dry_run,
        space=_space(store, sizes),
        freed=[Space(what=what, bytes=size) for what, size in pruner.freed.items() if size],
        freed_bytes=pruner.freed.total(),
        waiting_bytes=pruner.waiting_bytes,
    )


def _space(store: Store, sizes: Mapping[str, int]) -> list[Space]:
    names = model_names(store)
    totals: Counter[tuple[str, str | None]] = Counter()
    for path, size in sizes.items():
        if path.startswith("answers/"):
            folder = path.split("/")[1]
            totals[f"answers of {names.get(folder, folder)}", folder] += size
        else:
            kind = next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, path)), "other")
            totals[kind, None] += size
    return [Space(what=what, folder=folder, bytes=size) for (what, folder), size in totals.most_common()]


class _Pruner:
    def __init__(self, store: Store, sizes: Mapping[str, int], dry_run: bool) -> None:
        self.freed: Counter[str] = Counter()
        self.waiting_bytes = 0
        self._store = store
        self._sizes = sizes
        self._dry_run = dry_run
        self._by_folder: dict[str, list[str]] = defaultdict(list)
        for path in sizes:
            self._by_folder[path.rpartition("/")[0]].append(path)

    def prune_samples(self) -> None:
        store = self._store
        opened: list[Run] = []
        for run_id in runs.own_run_ids(store):
            # A damaged run is for `verify`, or for `delete`.
            with suppress(StoreError):
                manifest = runs.read_manifest(store, run_id)
                if manifest:
                    opened.append(open_run(store, manifest))
        superseded = _superseded(store, opened)
        for run in opened:
            doomed = self._samples_to_free(run, is_superseded=run.id in superseded)
            if doomed and not attempts.active_heartbeats(store, run.id):
                for folder, why in doomed.items():
                    if not self._dry_run and f"{folder}/metrics.json" in self._sizes:
                        store.put(f"{folder}/{runs.PRUNED_FILE}", b"{}\n")
                    self._free(why, self._samples_in(folder))

    def prune_rows(self) -> None:
        # The marks are read before the files are listed again. So a run that begins meanwhile either shows in that
        # listing, or changes the mark of its rows.
        marks = {folder: self._mark_in(folder) for folder in self._by_folder}
        paths = list(self._store.sizes(""))
        try:
            used = set(self._revisions_in_use(paths))
        except DamagedFileError:
            # A manifest that cannot be read may name any rows.
            return
        pins: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            if re.fullmatch(r"datasets/[^/]+/pins/.+", path):
                with suppress(DamagedFileError):
                    for revision in _revisions_in(self._store.get_record(path, PinnedSubset)):
                        pins[revision].append(path)
        for folder in self._by_folder:
            match = re.fullmatch(r"datasets/[^/]+/([0-9a-f]{16})", folder)
            if match and match[1] in used:
                self._unmark(folder)
            elif match:
                self._prune_revision(folder, pins[match[1]], marks[folder])

    def _samples_to_free(self, run: Run, *, is_superseded: bool) -> dict[str, str]:
        """Return the folders of a run's scorings whose samples can go, each with the reason."""
        is_rebuildable = is_superseded and run.result.complete and self._has_samples(run) and can_be_rebuilt(run)
        doomed = {}
        for name in self._store.list(f"runs/{run.id}/scores"):
            folder = runs.scores_folder(run.id, name)
            if not self._samples_in(folder):
                continue
            if is_rebuildable and self._equals_newest(run, folder):
                doomed[folder] = _SUPERSEDED
            elif self._is_left_over(run, name):
                doomed[folder] = _UNFINISHED
        return doomed

    def _has_samples(self, run: Run) -> bool:
        return bool(self._samples_in(runs.require_scores(run.result)))

    def _equals_newest(self, run: Run, folder: str) -> bool:
        """Tell whether a scoring is like the run's newest, which is the only one that `rescore` writes again."""
        with suppress(DamagedFileError):
            result = self._store.get_record(f"{folder}/metrics.json", RunResult)
            config = self._store.get_record(f"{folder}/marking.json", ScoringConfig) or run.manifest.marking
            return result is not None and result.benchmarks == run.result.benchmarks and config == run.scoring_config
        return False

    def _unmark(self, folder: str) -> None:
        marker = f"{folder}/{UNUSED_FILE}"
        if marker in self._sizes and not self._dry_run:
            self._store.delete([marker])

    def _prune_revision(self, folder: str, pins: list[str], mark: Unused | None) -> None:
        """Take the pins of unused rows away, so that no new process finds the rows, and free them some time later."""
        unused = None if pins else mark
        if unused and datetime.now(UTC) - unused.since >= ROWS_WAIT:
            self._free_rows(folder, unused)
            return
        self.waiting_bytes += sum(self._sizes[path] for path in self._by_folder[folder])
        if not (unused or self._dry_run):
            mark_unused(self._store, folder)
            self._store.delete(pins)

    def _free_rows(self, folder: str, unused: Unused) -> None:
        """Free a revision's rows, unless a process has pinned them again since their mark was read."""
        marker = f"{folder}/{UNUSED_FILE}"
        with nullcontext() if self._dry_run else lock_unused_rows(self._store):
            if self._mark_in(folder) == unused:
                self._free(_ROWS, [path for path in self._by_folder[folder] if path != marker])
                # The mark goes last, since it is what makes a process that pins these rows wait for the lock.
                self._free(_ROWS, [marker])

    def _mark_in(self, folder: str) -> Unused | None:
        marker = f"{folder}/{UNUSED_FILE}"
        with suppress(DamagedFileError):
            return self._store.get_record(marker, Unused) if marker in self._sizes else None
        return None

    def _revisions_in_use(self, paths: list[str]) -> Iterator[str]:
        listings = {}
        for path in paths:
            if re.fullmatch(r"runs/[^/]+/manifest\.json|claims/.+", path):
                yield from _revisions_in(self._store.get_record(path, Manifest))
            match = re.fullmatch(r"(datasets/[^/]+/listings/.+)-\d{8}-\d{6}-\w+\.json", path)
            if match:
                # The paths are sorted, so the newest listing of each kind is the one that stays in this table.
                listings[match[1]] = path
        for path in listings.values():
            yield from _revisions_in(self._store.get_record(path, Listing))

    def _is_left_over(self, run: Run, scoring_id: str) -> bool:
        """Tell whether a scoring is that of an interrupted attempt, and a later one has taken its place."""
        if scoring_id >= (run.result.scoring_id or ""):
            return False
        with suppress(DamagedFileError):
            result = self._store.get_record(f"{runs.scores_folder(run.id, scoring_id)}/metrics.json", RunResult)
            return not (result and result.complete)
        return False

    def _samples_in(self, folder: str) -> list[str]:
        return [path for path in self._by_folder.get(folder, ()) if path.endswith(".parquet")]

    def _free(self, what: str, paths: list[str]) -> None:
        self.freed[what] += sum(self._sizes[path] for path in paths)
        if not self._dry_run:
            self._store.delete_with_folders(paths)


def _revisions_in(value: object) -> Iterator[str]:
    """Yield the revisions of all the pinned rows that a record names, be they questions or shots."""
    if isinstance(value, PinnedSubset):
        yield value.revision
    if isinstance(value, Record):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _revisions_in(item)


def _superseded(store: Store, newest_first: list[Run]) -> set[str]:
    """Find the complete runs that a later roll has replaced, or all of whose samples a later run has too."""
    boards = [read_leaderboard(store, name) for name in store.list("leaderboards")]
    entries = [entry for board in boards if board for entry in board.entries]
    superseded = {standing.run_id for entry in entries for standing in entry.history}
    kept: dict[str, list[dict[Any, int]]] = defaultdict(list)
    for run in newest_first:
        if not run.result.complete or run.id in superseded or runs.is_pruned(store, run.result):
            continue
        rows = {_rows_digest(b, subset): subset.selected for b in run.manifest.benchmarks for subset in b.subsets}
        alike = kept[_samples_digest(run)]
        if any(all(later.get(subset, 0) >= count for subset, count in rows.items()) for later in alike):
            superseded.add(run.id)
        else:
            alike.append(rows)
    return superseded - {entry.run_id for entry in entries}


def _rows_digest(benchmark: SelectedBenchmark, subset: SelectedSubset) -> str:
    """Hash a subset's rows and shots, so that of two runs with the same digest the larger has the other's rows."""
    shots = benchmark.shots and benchmark.shots.revision
    return digest_of([benchmark.name, subset.name, subset.revision, shots, subset.shot_rows, subset.spans])


def _samples_digest(run: Run) -> str:
    """Hash all that a row's sample depends on. A retry and a random sample are like no other run."""
    if run.manifest.retry or run.manifest.sampling:
        return run.id
    manifest = run.manifest.model_copy(update={"marking": run.scoring_config})
    return run_digest(manifest, without={"benchmarks", "cutoff"})


def can_be_rebuilt(run: Run) -> bool:
    """Score a complete run again in memory, and tell whether that gives its result from answers that are final.

    A reply is final. A rejection, a failure and a reply that a lowered limit has cut are not, since each gives way to
    the reply that a later run gets.
    """
    stored = run.result.benchmarks
    if run.result.reader_version != READER_VERSION or any(map(_lacks_replies, stored.values())):
        return False
    sample_sizes = {name: figures.rows for name, figures in stored.items() if figures.sample}
    try:
        check_definitions(run.manifest)
        subsets = Prompts(run).by_partition(shards_of(run.manifest, sample_sizes)).values()
        scores = [score_stored(run, shards, on_damage="raise") for shards in subsets]
    except RollevalError:
        return False
    has_lowered_limit = any(of_subset.seen.get("lowered_limit") for of_subset in scores)
    if has_lowered_limit and any(figures.truncated for figures in stored.values()):
        return False
    rebuilt = benchmark_results(run, scores)
    return all(_outcome(rebuilt[name], figures) == _outcome(figures, figures) for name, figures in stored.items())


def _lacks_replies(figures: BenchmarkResult) -> bool:
    verdicts = figures.verdicts
    return bool(figures.rejected or figures.failed or (verdicts and (verdicts.judge_failed or verdicts.missing)))


def _outcome(figures: BenchmarkResult, stored: BenchmarkResult) -> object:
    """Return the figures that follow from the samples alone, without intervals and metrics that `stored` lacks."""
    counts = figures.model_dump(include={"samples", "answered", "unparsed", "truncated", "rejected", "failed"})
    values = {
        name: round(metric.value, 9) for name, metric in figures.metrics.items() if metric and name in stored.metrics
    }
    return counts, values, figures.verdicts
