"""The keys that `rescore --keys` gives to stored rows: those that were withheld, and corrections."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

from rolleval.datasets.benchmark import TEXT_ID, Benchmark, BrokenRowError, RawRow, Row, options_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.fields import WHOLE_NUMBER, fold, nested, quoted, scalar_text
from rolleval.datasets.file_formats import cell, format_of, read_side_table
from rolleval.datasets.own.keys import KEY_LABELS, ROLE_LABELS, readings
from rolleval.datasets.own.options import RowOptions, option_columns
from rolleval.datasets.pinning import pinned_rows
from rolleval.errors import InputError, NoSuchRunError
from rolleval.store import runs
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, PinnedSubset
from rolleval.text import counted, printable

log = logging.getLogger(__name__)

_ID_COLUMN = "id|row_id|meta.id|meta"
_TARGET_COLUMN = "key|outputs|target|answer"
_DATASET_COLUMNS = ("dataset", "benchmark")

Targets = dict[str, dict[int, str]]
"""Targets by `scope_of` their rows, and then by row id."""


class LateTargets(NamedTuple):
    targets: Targets
    corrected: dict[str, int]
    """How many of each benchmark's targets replace one that the row has."""


def scope_of(benchmark: Benchmark, subset: str) -> str:
    """Name the rows among which a row id is unique."""
    return benchmark.name if benchmark.has_row_ids else f"{benchmark.name}/{subset}"


def id_of(benchmark: Benchmark, subset: str, row: Row) -> str:
    """Return the id that a row has in the user's file or, if it has none there, its position from 0."""
    if not benchmark.has_row_ids:
        return f"{subset}/{row.row_id}"
    return row.meta.get(TEXT_ID, str(row.row_id))


def with_late_target(benchmark: Benchmark, row: Row, pinned: Row, target: str) -> Row:
    """Give `row` a target that names options of `pinned`. The two differ where a protocol has replaced options."""
    offered = options_of(benchmark, row)
    original = options_of(benchmark, pinned)
    if offered == original:
        return row._replace(target=target)
    text = original[pinned.letters.index(target)]
    if text not in offered:
        return row
    return row._replace(target=row.letters[offered.index(text)])


class KeyNotation:
    """How a set's own file writes a key: as a label, as a position, or as the option's text."""

    def __init__(self, benchmark: Benchmark, subset: PinnedSubset) -> None:
        self._benchmark = benchmark
        roles = subset.columns.values()
        self._way = next((way for way, label in KEY_LABELS.items() if label in roles), None)
        if ROLE_LABELS["correct"] in roles or ROLE_LABELS["scored"] in roles:
            # Such options have no labels and may be shuffled, so their letters mean nothing in the file.
            self._way = "answer_text"
        self._labels = []
        if "instruction" not in roles:
            names = [name for name, role in subset.columns.items() if role == "options"]
            self._labels = [label for _, label in option_columns(names)]

    def written(self, row: Row, target: str) -> str:
        """Write a target as the file would, or as letters where that could not be read back."""
        if not (self._way and set(target.split("; ")) <= set(row.letters)):
            return target
        options = self._options(row)
        cells = {
            "answer_letter": [label.upper() for label in options.labels] or list(row.letters),
            "answer_text": options.texts,
            "answer_index": [str(place) for place in range(len(row.letters))],
            "answer_number": [str(place + 1) for place in range(len(row.letters))],
        }[self._way]
        text = "; ".join(cells[row.letters.index(letter)] for letter in target.split("; "))
        if printable(text) == text and self._as_the_file_means(row, text) == target:
            return text
        return target

    def read(self, row: Row, value: Any) -> str | None:
        """Read a key that is written as the file would write it, or else as letters. A blank one gives None."""
        # The apostrophe is what keeps a spreadsheet from taking `-1` for a formula.
        unguarded = value.removeprefix("'") if isinstance(value, str) else value
        target = self._as_the_file_means(row, value) or self._as_the_file_means(row, unguarded)
        return target or self._benchmark.read_target(row, value)

    def _as_the_file_means(self, row: Row, value: Any) -> str | None:
        key = readings(value, self._options(row)).get(self._way) if self._way else None
        if not key or (len(key) > 1 and not self._benchmark.takes_several(row)):
            return None
        return "; ".join(row.letters[place] for place in key)

    def _options(self, row: Row) -> RowOptions:
        labels = self._labels[: len(row.letters)] if len(self._labels) >= len(row.letters) else []
        return RowOptions(options_of(self._benchmark, row), labels)


class _KnownRow(NamedTuple):
    scope: str
    row: Row
    notation: KeyNotation


class _KeyReader:
    """Collects the targets of one run from files, and from other runs."""

    def __init__(self, store: Store, manifest: Manifest, earlier: Targets) -> None:
        self._store = store
        self._manifest = manifest
        self._targets: Targets = defaultdict(dict, {scope: dict(by_id) for scope, by_id in earlier.items()})
        self._given: dict[tuple[str, int], str] = {}
        self._lines_with_keys = 0
        self._foreign: list[str] = []
        """The ids, or the datasets, of the lines that are about rows which the run's sets do not have."""
        self._rows: dict[str, dict[str, list[_KnownRow]]] = {}
        for selected in manifest.benchmarks:
            benchmark = benchmark_named(selected.name)
            by_id = defaultdict(list)
            for subset in selected.subsets:
                scope = scope_of(benchmark, subset.name)
                notation = KeyNotation(benchmark, subset)
                for row in pinned_rows(store, selected.name, subset):
                    # A set without ids may be very large, and its keys are letters, which need no texts.
                    kept = row if benchmark.has_row_ids else row._replace(inputs={})
                    by_id[id_of(benchmark, subset.name, row)].append(_KnownRow(scope, kept, notation))
            self._rows[selected.name] = dict(by_id)

    def add_file(self, reference: str, encoding: str | None) -> None:
        name, location = self._dataset_and_file(reference)
        self._lines_with_keys = 0
        self._foreign = []
        read_side_table(location, (_ID_COLUMN, _TARGET_COLUMN), partial(self._add_line, name), encoding)
        if self._foreign:
            lines = counted(len(self._foreign), "line")
            left_out = f"{lines} for rows that run {self._manifest.run_id} lacks, as of {quoted(self._foreign[0])}"
            if not self._lines_with_keys:
                raise InputError(f"{location} has only {left_out}. The run has: {', '.join(self._rows)}")
            log.warning("%s has %s. They are left out.", location, left_out)
        if not self._lines_with_keys:
            raise InputError(f"{location} has no key")

    def add_run(self, reference: str) -> None:
        """Take over another run's targets, in place of this run's, for the rows that both have."""
        try:
            other = runs.find_run(self._store, reference)
        except NoSuchRunError:
            raise InputError(f"--keys: there is no file {reference}, and no such run") from None
        config = runs.read_scoring_config(self._store, runs.read_result(self._store, other)) or other.marking
        shared = _revisions(self._manifest).items() & _revisions(other).items()
        if not shared:
            raise InputError(f"--keys: runs {other.run_id} and {self._manifest.run_id} have no rows in common")
        for scope, _ in shared:
            self._targets[scope] = dict(config.keys.get(scope, {}))

    def collected(self) -> LateTargets:
        corrected = {}
        for name, by_id in self._rows.items():
            keyed = {(known.scope, known.row.row_id) for rows in by_id.values() for known in rows if known.row.target}
            count = sum(1 for scope, row_id in keyed if row_id in self._targets.get(scope, ()))
            if count:
                corrected[name] = count
        targets = {scope: dict(sorted(by_id.items())) for scope, by_id in self._targets.items() if by_id}
        return LateTargets(targets, corrected)

    def _dataset_and_file(self, reference: str) -> tuple[str | None, str]:
        named = re.fullmatch(r"([\w-]+)=(.+)", reference)
        if named:
            return named[1].lower(), named[2]
        path = "/".join(map(fold, PurePath(reference).parts[-2:]))
        hinted = [name for name in self._rows if name in path]
        withheld = [
            name for name, by_id in self._rows.items() if not all(rows[0].row.target for rows in by_id.values())
        ]
        for candidates in (list(self._rows), hinted, withheld):
            if len(candidates) == 1:
                return candidates[0], reference
        return None, reference

    def _add_line(self, name: str | None, raw: RawRow) -> None:
        """Add one line of a file of keys. `name` is its dataset, unless the line names one itself."""
        for column in _DATASET_COLUMNS:
            if column in raw:
                name = scalar_text(raw[column], column).strip().lower()
                break
        if not name:
            raise BrokenRowError(
                "ids repeat between datasets. Give --keys NAME=FILE, or a column dataset, with one of: "
                + ", ".join(self._rows)
            )
        if name not in self._rows:
            self._foreign.append(name)
            return
        given = nested(raw, "meta").get("id") if "meta" in raw and "id" not in raw else cell(raw, _ID_COLUMN)
        row_id = scalar_text(given, "id").strip()
        if self._is_of_another_subset(name, row_id):
            self._foreign.append(row_id)
            return
        scope, row, notation = self._row(name, row_id, raw)
        target = notation.read(row, cell(raw, _TARGET_COLUMN))
        if not target:
            return
        self._lines_with_keys += 1
        known = self._given.setdefault((scope, row.row_id), target)
        if known != target:
            raise BrokenRowError(f"row {row_id} of {name} has the key {known} already, and not {target}")
        if target == row.target:
            self._targets[scope].pop(row.row_id, None)
        else:
            self._targets[scope][row.row_id] = target

    def _is_of_another_subset(self, name: str, row_id: str) -> bool:
        subset, slash, _ = row_id.partition("/")
        return bool(slash) and not benchmark_named(name).has_row_ids and f"{subset}/0" not in self._rows[name]

    def _row(self, name: str, row_id: str, raw: RawRow) -> _KnownRow:
        by_id = self._rows[name]
        found = by_id.get(row_id) or by_id.get(_as_whole_number(row_id.removeprefix("'")))
        if not found:
            raise BrokenRowError(
                f"{name} has no row with the id {quoted(row_id)}. Its first id is {quoted(next(iter(by_id)))}"
            )
        distinct = {str(known.row.row_id): known for known in found}
        if len(distinct) == 1:
            return found[0]
        chosen = distinct.get(_as_whole_number(scalar_text(raw.get("row_id"), "row_id").strip()))
        if not chosen:
            raise BrokenRowError(
                f"{len(distinct)} rows of {name} have the id {quoted(row_id)}. Add a column row_id, with one of: "
                + ", ".join(list(distinct)[:10])
            )
        return chosen


def read_late_targets(
    store: Store, manifest: Manifest, earlier: Targets, references: Sequence[str], encoding: str | None
) -> LateTargets:
    """Read targets from references of the form FILE, NAME=FILE or RUN. The `earlier` targets stay, unless replaced."""
    reader = _KeyReader(store, manifest, earlier)
    for reference in references:
        if "=" in reference or format_of(PurePosixPath(reference)) or Path(reference).is_file():
            reader.add_file(reference, encoding)
        else:
            reader.add_run(reference)
    return reader.collected()


def _as_whole_number(text: str) -> str:
    """Turn `1.0`, as a data frame writes it, into `1`. Any other text stays."""
    number = re.fullmatch(rf"({WHOLE_NUMBER})(?:[.,]0+)?", text)
    return str(int(number[1])) if number else text


def _revisions(manifest: Manifest) -> dict[str, str]:
    return {
        scope_of(benchmark_named(selected.name), subset.name): subset.revision
        for selected in manifest.benchmarks
        for subset in selected.subsets
    }
