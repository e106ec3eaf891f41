"""Index one run's samples, and select those that a page's filters ask for.

Texts stay in the store, and are read from there. `samples.js` applies the same rules to embedded samples.

A copy of the texts would take 30 GB for a reasoning model.
"""

import re
import time
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from rolleval.analysis.excerpts import SHOWN, Sample, groups_of
from rolleval.config import Options
from rolleval.report.html.page import row_of, side_of
from rolleval.runs.run import Run
from rolleval.store import parquet
from rolleval.store.run_tables import read_samples, sample_files

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

_IDENTITY = ("benchmark", "subset", "place", "repeat", "rotation", "rewording", "row_hash", "target")
_SEARCHED = ("prompt", "reasoning", "reply", "error", "judge_reply")
_SAMPLE_NAME = r"^([^/]+)/(.+)/([0-9]{1,9})/([0-9]{1,9})/([0-9]{1,9})(?:/w([0-9]{1,9}))?(?:/h([0-9a-f]+))?$"
_READERS = 4
_REMEMBERED_SEARCHES = 8


class SampleIndex:
    def __init__(self, run: Run) -> None:
        self.run = run
        files = list(sample_files(run.store, run.result, [*_IDENTITY, "status", "acc", "answer", "groups"]))
        self._paths = [path for path, _ in files]
        self._starts = np.cumsum([0, *(len(table) for _, table in files)])
        table = pa.concat_tables(table for _, table in files)
        self._groups = table["groups"].combine_chunks().dictionary_encode()
        self.table = table.drop("groups").combine_chunks()
        self._matches_of = lru_cache(_REMEMBERED_SEARCHES)(lambda _: dict[int, Mask]())
        """For each recent search, which samples match in each of the files that have been read so far."""

    @cached_property
    def identities(self) -> pa.ChunkedArray:
        columns = (self.table[name].cast(pa.string()).fill_null("") for name in _IDENTITY)
        return pc.binary_join_element_wise(*columns, "/")

    def in_group(self, dimension: str, value: str) -> Mask:
        is_member = np.zeros(len(self.table), bool)
        texts = self._groups.dictionary.to_pylist()
        for name in self.run.result.benchmarks:
            of_benchmark = pc.equal(self.table["benchmark"], name).to_numpy()
            kinds = self._groups.indices.to_numpy()[of_benchmark]
            present = np.unique(kinds).tolist()
            wanted = [kind for kind in present if groups_of(self.run, name, texts[kind]).get(dimension) == value]
            is_member[of_benchmark] = np.isin(kinds, wanted)
        return is_member

    def named(self, name: str) -> Indices:
        """Find the sample that a link names, as BENCHMARK/SUBSET/PLACE/REPEAT/ROTATION/hHASH, or return no index.

        The start of the row's hash decides, since a new revision may move the row. Its place chooses among rows that
        are alike, and is all that a link without a hash has. A rewording other than 0 precedes the hash, as `/w2`.
        """
        match = re.match(_SAMPLE_NAME, name)
        if not match:
            return np.array([], np.int64)
        benchmark, subset, place, repeat, rotation, rewording, row_hash = match.groups()
        wanted = {"benchmark": benchmark, "subset": subset, "repeat": int(repeat), "rotation": int(rotation)}
        wanted["rewording"] = int(rewording or 0)
        is_candidate = pc.starts_with(self.table["row_hash"], row_hash or "").to_numpy().copy()
        for column, value in wanted.items():
            is_candidate &= pc.equal(self.table[column], value).to_numpy()
        is_in_place = is_candidate & (self.table["place"].to_numpy() == int(place))
        if is_in_place.any() or not row_hash:
            return np.flatnonzero(is_in_place)
        return np.flatnonzero(is_candidate)[:1]

    def search_steps(self, indices: Indices) -> list[Indices]:
        """Divide the positions in ascending `indices` into stretches, each of which lies in a few files."""
        steps = np.split(np.arange(len(indices)), indices.searchsorted(self._starts[_READERS:-1:_READERS]))
        return [step for step in steps if len(step)]

    def containing(self, indices: Indices, text: str) -> tuple[Mask, float]:
        """Return which samples hold a text, and the seconds spent on files that had not been searched for it yet."""
        pattern = _pattern(text)
        matches = self._matches_of(pattern)
        groups = list(self._by_file(indices))

        def search(number: int) -> None:
            table = parquet.read_file(self.run.store, self._paths[number], _SEARCHED)
            found = (pc.match_substring_regex(column, pattern).fill_null(False).to_numpy() for column in table.columns)
            matches[number] = np.logical_or.reduce(list(found))

        began = time.monotonic()
        new = [number for number, _, _ in groups if number not in matches]
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(search, new))
        has_text = np.zeros(len(indices), bool)
        for number, positions, rows in groups:
            has_text[positions] = matches[number][rows]
        return has_text, time.monotonic() - began if new else 0.0

    def samples(self, indices: Indices) -> list[Sample]:
        def read(group: tuple[int, Indices, Indices]) -> list[tuple[int, Sample]]:
            number, positions, rows = group
            table = read_samples(self.run.store, self.run.result, self._paths[number], SHOWN)
            return list(zip(positions.tolist(), table.take(rows).to_pylist(), strict=True))

        with ThreadPoolExecutor(_READERS) as pool:
            found = dict(pair for pairs in pool.map(read, self._by_file(indices)) for pair in pairs)
        return [found[position] for position in range(len(indices))]

    def _by_file(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Group samples by their file. Yield its number, their positions in `indices`, and their rows in it."""
        files = self._starts.searchsorted(indices, side="right") - 1
        for number in np.unique(files).tolist():
            positions = np.flatnonzero(files == number)
            yield number, positions, indices[positions] - self._starts[number]


def _pattern(text: str) -> str:
    """Match a text in any letter case. Russian is often written with е for ё, so each of the two finds both."""
    letters = unicodedata.normalize("NFC", text)
    return "(?i)" + "".join(r"[её]\x{308}?" if own in "еёЕЁ" else rf"\x{{{ord(own):x}}}" for own in letters)


class Query(Options):
    run: int = Field(default=0, ge=0)
    versus: int | None = Field(default=None, ge=0)
    """The run to compare with. Like `run`, it is an index into the report's runs."""
    sample: str = ""
    """The name of one sample, which is then returned whatever the filters say."""
    subset: str = "/"
    """The form is BENCHMARK/SUBSET, or BENCHMARK/ for all of a benchmark's subsets."""
    dimension: str = ""
    value: str = ""
    """The two name a group, such as the domain `cs`."""
    status: str = ""
    outcome: Literal["", "right", "wrong", "unscored"] = ""
    search: str = Field(default="", max_length=2000)
    seconds: float | None = Field(default=None, gt=0)
    """A search returns what it has after this long, and goes on from there when it is asked for again."""
    offset: int = Field(default=0, ge=0, lt=2**62)
    count: int = Field(default=20, ge=1, le=200)


def page_of(query: Query, first: SampleIndex, second: SampleIndex | None) -> dict[str, Any]:
    if query.sample:
        return _page_of_one(query.sample, first, second)
    sides = [(first, _filtered(first, query))]
    if second:
        sides = list(zip((first, second), _differing(first, sides[0][1], second), strict=True))
    searched = 1.0
    if query.search:
        has_text, searched = _searched(query, sides)
        sides = [(side, indices[has_text]) for side, indices in sides]
    shown = (side.samples(indices[query.offset : query.offset + query.count]) for side, indices in sides)
    rows = [{**row_of(first.run, own[0]), "sides": list(map(side_of, own))} for own in zip(*shown, strict=True)]
    return {"total": len(sides[0][1]), "rows": rows, "searched": searched}


def _page_of_one(name: str, first: SampleIndex, second: SampleIndex | None) -> dict[str, Any]:
    samples = first.samples(first.named(name))
    if not samples:
        return {"total": 0, "rows": [], "searched": 1.0}
    if second:
        samples += [own for own in second.samples(second.named(name)) if own["row_hash"] == samples[0]["row_hash"]]
    row = {**row_of(first.run, samples[0]), "sides": list(map(side_of, samples))}
    return {"total": 1, "rows": [row], "searched": 1.0}


def _searched(query: Query, sides: list[tuple[SampleIndex, Indices]]) -> tuple[Mask, float]:
    """Return which of the samples are known to hold the text, and the share that there was time to search."""
    (first, candidates) = sides[0]
    seconds = 0.0
    has_text = np.zeros(len(candidates), bool)
    for step in first.search_steps(candidates):
        for side, indices in sides:
            found, spent = side.containing(indices[step], query.search)
            has_text[step] |= found
            seconds += spent
        if query.seconds and seconds > query.seconds:
            return has_text, (int(step[-1]) + 1) / len(candidates)
    return has_text, 1.0


def _filtered(index: SampleIndex, query: Query) -> Indices:
    table = index.table
    (benchmark, _, subset) = query.subset.partition("/")
    is_wanted = index.in_group(query.dimension, query.value) if query.dimension else np.ones(len(table), bool)
    for name, value in (("benchmark", benchmark), ("subset", subset), ("status", query.status)):
        if value:
            is_wanted &= pc.equal(table[name], value).to_numpy()
    if query.outcome:
        is_wanted &= table["acc"].fill_null(2).to_numpy() == ("wrong", "right", "unscored").index(query.outcome)
    return np.flatnonzero(is_wanted)


def _differing(first: SampleIndex, indices: Indices, second: SampleIndex) -> tuple[Indices, Indices]:
    """Pair the samples that are right in one run and wrong in the other or, without a target, whose answers differ."""
    matches = pc.index_in(first.identities.take(indices), second.identities.combine_chunks()).fill_null(-1).to_numpy()
    indices = indices[matches >= 0]
    matches = matches[matches >= 0].astype(np.int64)
    outcomes = [
        pc.coalesce(side.table["acc"].take(chosen).cast(pa.string()), side.table["answer"].take(chosen), "")
        for side, chosen in ((first, indices), (second, matches))
    ]
    differs = pc.not_equal(*outcomes).to_numpy() & ~_lacks_reply(first, indices) & ~_lacks_reply(second, matches)
    return indices[differs], matches[differs]


def _lacks_reply(index: SampleIndex, indices: Indices) -> Mask:
    """Tell which samples have neither a reply nor a score, so that there is nothing to set against another run's."""
    samples = index.table.select(["status", "acc"]).take(indices)
    return np.asarray(pc.and_(pc.equal(samples["status"], "failed"), samples["acc"].is_null()).to_numpy())
