"""`rolleval verify`: read every file of a store, and check that they agree with one another."""

import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from statistics import fmean
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolleval.advice import command_in
from rolleval.command_results import Problem, Verification
from rolleval.datasets.pinning import WHOLE_FILE, load_rows, to_stored_row
from rolleval.errors import DamagedFileError, InputError, MissingFileError
from rolleval.results import STATUSES, PartResult, Record, RunResult
from rolleval.store import batches, datasets, parquet
from rolleval.store.answer_files import check_types, key_array
from rolleval.store.answers import Answer, ContextRecord, EpochRecord
from rolleval.store.attempts import LossRecord
from rolleval.store.checks import CheckRecord, Fingerprint, KeyCheck, OutageNote
from rolleval.store.files import IMPORTED, Store, is_remote
from rolleval.store.leaderboards import Leaderboard, LeaderboardLink
from rolleval.store.manifest import Manifest, PinnedSubset, ScoringConfig
from rolleval.store.run_tables import read_retried, retried_path
from rolleval.store.runs import PRUNED_FILE
from rolleval.text import counted

T = TypeVar("T")

_IF_COPIED = "If that store was copied over this one, delete this file. A bundle moves a run without harm"

_RECORDS: dict[str, type[Record]] = {
    r"datasets/[^/]+/pins/.+": PinnedSubset,
    r"datasets/[^/]+/listings/.+": datasets.Listing,
    r"answers/[^/]+/epoch-.+": EpochRecord,
    r"answers/[^/]+/context-.+": ContextRecord,
    r"answers/[^/]+/fingerprint-.+": Fingerprint,
    r"answers/[^/]+/outage-.+": OutageNote,
    r"runs/[^/]+/checks/.+": CheckRecord,
    r"runs/[^/]+/manifest\.json|claims/.+": Manifest,
    r"runs/[^/]+/parts/.+": PartResult,
    r"runs/[^/]+/attempts/.+": LossRecord,
    r"runs/[^/]+/scores/[^/]+/metrics\.json": RunResult,
    r"runs/[^/]+/scores/[^/]+/marking\.json": ScoringConfig,
    r"batches/.+\.order\.json": batches.Order,
    r"batches/.+\.(created|collected)\.json": batches.Receipt,
    r"audits/.+\.json": KeyCheck,
    r"leaderboards/[^/]+/leaderboard\.json": Leaderboard,
    r"listed/.+": LeaderboardLink,
}


def verify_store(store: Store, *, repair: bool) -> Verification:
    paths = store.walk()
    if "format.json" not in paths:
        raise InputError(f"there is no store at {store.uri}. Is --store right?")
    own_paths, paths_by_import = _divided(paths)
    check = _checked(store, own_paths, repair)
    problems = [*check.problems, *_epochs_from_elsewhere(check), *_listings_from_elsewhere(store, check)]
    for run_id, of_import in paths_by_import.items():
        if f"runs/{run_id}/manifest.json" in of_import:
            problems += _checked(store.as_seen_by(run_id), of_import, repair).problems
        else:
            problem = "the run has no manifest. Unless its import is under way, import its bundle again"
            problems.append(Problem(path=f"{IMPORTED}/{run_id}", problem=problem, set_aside=False))
    return Verification(
        ok=not problems,
        store=store.uri,
        files=sum(not path.startswith("damaged/") for path in paths),
        runs=sum(bool(re.fullmatch(r"runs/[^/]+/manifest\.json", path)) for path in paths),
        answers=check.replied_keys,
        answered_twice=check.replies - check.replied_keys,
        set_aside=len({*(p for p in paths if p.startswith("damaged/")), *store.set_aside_paths}),
        problems=problems,
    )


def _divided(paths: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the store's own paths, and those of each imported run as that run sees them."""
    by_import: dict[str, list[str]] = defaultdict(list)
    others = []
    for path in paths:
        match = re.fullmatch(rf"{IMPORTED}/([^/]+)/(.+)", path)
        if match:
            by_import[match[1]].append(match[2])
        else:
            others.append(path)
    own: list[str] = []
    for path in others:
        match = re.match(r"runs/([^/]+)/", path)
        owner = by_import.get(match[1], own) if match else own
        owner.append(path)
    return own, {run_id: sorted(of_import) for run_id, of_import in by_import.items()}


def _checked(store: Store, paths: Sequence[str], repair: bool) -> "_Check":
    check = _Check(store, paths, repair)
    check.rows()
    check.answers()
    check.records()
    return check


def _is_location_of(store: Store, location: str) -> bool:
    if is_remote(location) or is_remote(store.uri):
        return location == store.uri
    return os.path.realpath(location) == os.path.realpath(store.uri)


def _epochs_from_elsewhere(check: "_Check") -> Iterator[Problem]:
    """Name each epoch that sets aside the answers of runs which were not in the store when it was opened.

    Its location alone would not do, since a store may have been moved, or be mounted at two paths.
    """
    for path, record in check.epochs.items():
        if not record.store:
            continue
        known = set(record.known_runs)
        unknown = [
            manifest
            for manifest in check.manifests
            if manifest.model.folder == path.split("/")[1]
            and manifest.run_id not in known
            and manifest.config.get("store") != record.store
            and not manifest.retry
        ]
        # If both stores have opened this epoch, the copy has set nothing aside.
        is_also_ours = any(manifest.epoch == record.epoch and manifest.config.get("fresh") for manifest in unknown)
        if not is_also_ours and any(manifest.epoch < record.epoch for manifest in unknown):
            problem = (
                f"a --fresh run in {record.store} wrote it, and it sets aside this store's own answers of "
                f"{unknown[0].model.name}. {_IF_COPIED}"
            )
            yield Problem(path=path, problem=problem, set_aside=False)


def _revisions(listing: datasets.Listing) -> set[str]:
    return {subset.revision for subset in listing.pinned.values()}


def _listings_from_elsewhere(store: Store, check: "_Check") -> Iterator[Problem]:
    """Name a dataset's newest listings, if they were written in a store that lacked the one they displace."""
    for (name, _), listings in check.listings.items():
        newest = listings[-1][1]
        if not newest.store or _is_location_of(store, newest.store):
            continue
        foreign = list(takewhile(lambda pair: pair[1].store == newest.store, reversed(listings)))  # noqa: B023
        if len(foreign) == len(listings):
            continue
        displaced_path, displaced = listings[-len(foreign) - 1]
        if foreign[-1][1].follows == displaced_path or _revisions(displaced) <= _revisions(newest):
            continue
        for path, listing in foreign:
            rows = counted(sum(subset.rows for subset in listing.pinned.values()), "row")
            problem = (
                f"it gives new runs of {name} the {rows} of {newest.store}, in place of this store's own. {_IF_COPIED}"
            )
            yield Problem(path=path, problem=problem, set_aside=False)


class _Check:
    def __init__(self, store: Store, paths: Sequence[str], repair: bool) -> None:
        self.problems: list[Problem] = []
        self.manifests: list[Manifest] = []
        self.epochs: dict[str, EpochRecord] = {}
        self.listings: dict[tuple[str, str], list[tuple[str, datasets.Listing]]] = defaultdict(list)
        """The listings of each benchmark and split with their paths, oldest first."""
        self.replies = self.replied_keys = 0
        self._store = store
        self._paths = paths
        self._repair = repair
        self._damaged = [path for path in paths if path.startswith("damaged/")]
        self._row_counts: dict[str, int] = {}
        self._answer_ids: NDArray[np.bytes_] = np.empty(0, "S16")

    def rows(self) -> None:
        for path in self._parquet_files_under("datasets/"):
            count = self._read(path, self._count_rows)
            if count is not None:
                self._row_counts[path] = count

    def answers(self) -> None:
        ids = [self._answer_ids]
        for folder, _ in groupby(self._parquet_files_under("answers/"), key=lambda path: path.rpartition("/")[0]):
            partition_ids, replies = self._read_partition(folder)
            ids.append(partition_ids)
            # Each entry is a cache key followed by an answer id. Two files may hold the same one during compaction.
            distinct = np.unique(replies)
            self.replies += len(distinct)
            self.replied_keys += len(np.unique(distinct.astype("S32")))
        self._answer_ids = np.sort(np.concatenate(ids))

    def records(self) -> None:
        for path in self._paths:
            kind = next((kind for pattern, kind in _RECORDS.items() if re.fullmatch(pattern, path)), None)
            record = kind and self._read(path, lambda path: self._store.get_record(path, kind))  # noqa: B023
            if isinstance(record, PinnedSubset):
                missing = self._lacking_rows(path.split("/")[1], record)
                if missing:
                    # The pin counts as damaged: once it is set aside, the next run reads the source again.
                    self._note(path, missing, is_damaged=True)
            elif isinstance(record, EpochRecord):
                self.epochs[path] = record
            elif isinstance(record, datasets.Listing):
                _, benchmark, _, name = path.split("/", 3)
                self.listings[benchmark, name.rsplit("-", 3)[0]].append((path, record))
            elif isinstance(record, Manifest) and path.startswith("runs/"):
                self.manifests.append(record)
                lacks = (
                    self._lacking_rows(b.name, subset)
                    for b in record.benchmarks
                    for subset in (*b.subsets, b.shots)
                    if subset
                )
                lack = next(filter(None, lacks), None)
                if lack:
                    self._note(path, lack)
                if record.retry:
                    self._check_retried(path, record.run_id)
            elif isinstance(record, RunResult):
                if path.replace("metrics.json", PRUNED_FILE) not in self._paths:
                    self._check_scoring(path, record)
                manifest = f"runs/{record.run_id}/manifest.json"
                if manifest not in self._paths and f"damaged/{manifest}.damaged" not in self._damaged:
                    self._note(path, f"it needs {manifest}, which is missing")

    def _check_retried(self, manifest_path: str, run_id: str) -> None:
        path = retried_path(run_id)
        if path in self._paths:
            self._read(path, lambda _: read_retried(self._store, run_id))
        elif f"damaged/{path}.damaged" not in self._damaged:
            self._note(manifest_path, f"it needs {path}, which is missing")

    def _parquet_files_under(self, folder: str) -> list[str]:
        start = bisect_left(self._paths, folder)
        end = bisect_left(self._paths, f"{folder}\U0010ffff")
        return [path for path in self._paths[start:end] if path.endswith(".parquet")]

    def _read(self, path: str, read: Callable[[str], T]) -> T | None:
        try:
            return read(path)
        except (DamagedFileError, ValueError, TypeError) as error:
            self._note(path, f"damaged ({getattr(error, 'reason', error)})", is_damaged=True)
            return None

    def _note(self, path: str, problem: str, *, is_damaged: bool = False) -> None:
        if is_damaged:
            self._damaged.append(path)
        if path.endswith(".order.json"):
            problem += ". Without it, the rows of the batch in the .created.json beside it are submitted again"
        is_moved = is_damaged and self._repair
        if is_moved:
            self._store.set_aside(path)
            epoch = re.fullmatch(r"answers/[^/]+/epoch-(\d+)\.json", path)
            if epoch:
                # The file's name alone keeps the answers that --fresh set aside from coming back, so it is rewritten.
                self._store.put_record(path, EpochRecord(epoch=int(epoch[1]), identity={}))
        self.problems.append(Problem(path=self._store.real_path(path), problem=problem, set_aside=is_moved))

    def _count_rows(self, path: str) -> int:
        rows = load_rows(self._store, path, WHOLE_FILE)
        if any(to_stored_row(row).row_hash != row_hash for row, row_hash in rows):
            raise ValueError("a row does not match its hash")
        return len(rows)

    def _read_partition(self, folder: str) -> tuple[NDArray[np.bytes_], NDArray[np.bytes_]]:
        def read(path: str) -> pa.Table:
            table = parquet.read_file(self._store, path, Answer._fields)
            check_types(table, path)
            key_array(table["key"].to_pylist())
            return table.select(["key", "answer_id", "outcome", "copied_from"])

        tables: dict[str, pa.Table | None] = {}
        # A run may be compacting the partition, so the folder is listed again until it has no unread file.
        while True:
            listed = {f"{folder}/{name}" for name in self._store.list(folder) if name.endswith(".parquet")}
            unread = listed - set(tables)
            if not unread:
                break
            for path in sorted(unread):
                tables[path] = None
                with suppress(MissingFileError):
                    tables[path] = self._read(path, read)
        records = [
            record for table in tables.values() if table for record in zip(*table.to_pydict().values(), strict=True)
        ]
        replies = [key + answer_id for key, answer_id, outcome, source in records if outcome == "reply" and not source]
        return np.array([record[1] for record in records], "S16"), np.array(replies, "S48")

    def _lacking_rows(self, benchmark: str, subset: PinnedSubset) -> str | None:
        for part, count in enumerate(subset.part_rows):
            path = datasets.rows_path(benchmark, subset.revision, subset.name, part)
            if self._row_counts.get(path) != count:
                return f"it needs {self._store.real_path(path)}, which is missing or damaged. {self._remedy(benchmark)}"
        return None

    def _remedy(self, benchmark: str) -> str:
        if self._store.imported_run:
            return f"Run `{command_in(self._store.uri, 'delete', self._store.imported_run)}`, and import it again"
        return f"`{command_in(self._store.uri, 'fetch', benchmark)}`, with any --data of the run, restores it"

    def _check_scoring(self, metrics_path: str, result: RunResult) -> None:
        counts: Counter[tuple[str, str]] = Counter()
        lost = 0
        scores: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
        for path in self._parquet_files_under(metrics_path.removesuffix("metrics.json")):
            table = self._read(path, lambda path: parquet.read_file(self._store, path))
            if not table:
                continue
            name = table["benchmark"][0].as_py()
            counts.update((name, status) for status in table["status"].to_pylist())
            columns = table.select(["subset", "place", "acc"]).to_pydict().values()
            for subset, position, score in zip(*columns, strict=True):
                scores[name][subset, position].append(score or 0.0)
            used = np.array(table["answer_id"].drop_null().to_pylist(), "S16")
            if not self._has_lost_answers(table["subset"][0].as_py()):
                lost += int((self._answer_ids.searchsorted(used) == self._answer_ids.searchsorted(used, "right")).sum())
        for name, figures in result.benchmarks.items():
            acc = figures.metrics["acc"]
            right = figures.scored * acc.value if acc else 0
            is_same = all(counts[name, status] == getattr(figures, status) for status in STATUSES)
            if result.complete and abs(sum(map(fmean, scores[name].values())) - right) > 1e-3:
                is_same = False
            if not is_same:
                # Without its metrics the scoring does not count, and a resume scores the run again.
                self._note(metrics_path, f"its figures for {name} are not those of its samples", is_damaged=True)
                return
        if lost:
            self._note(metrics_path, f"{lost:,} of its samples name an answer that the store no longer has")

    def _has_lost_answers(self, subset: str) -> bool:
        """Say whether a subset has damaged answer files. Its samples hold their own replies, and so stay valid."""
        return any(re.fullmatch(rf"(damaged/)?answers/.+/{re.escape(subset)}/[^/]+", path) for path in self._damaged)
