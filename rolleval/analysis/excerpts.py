"""Choose the samples that a report embeds: some of every kind, by a hash, in memory that does not grow with a run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from rolleval.analysis.pairing import Numbers
from rolleval.analysis.standings import FINE_DIMENSIONS, Standings
from rolleval.datasets.catalog import is_built_in
from rolleval.datasets.pinning import FILE_ROWS
from rolleval.errors import DamagedFileError, MissingFileError
from rolleval.results import SUBJECT
from rolleval.runs.run import Run
from rolleval.scoring.metrics import MISSING_GROUP, side_of_cutoff
from rolleval.store.parquet import slices
from rolleval.store.run_tables import read_samples, sample_files, slots_of
from rolleval.text import counted

MOST_ROWS = 1000

Sample = dict[str, Any]
SHOWN = (
    *("benchmark", "subset", "place", "repeat", "rotation", "rewording", "row_id", "row_hash", "status", "acc"),
    *("exact_match", "answer", "target", "prompt", "reasoning", "reply", "error", "judge_status", "judge_score"),
    *("judge_reply", "option_logprobs", "option_probabilities", "groups"),
)


class SampleId(NamedTuple):
    """What identifies a sample, and is the same in every run."""

    benchmark: str
    subset: str
    repeat: int
    rotation: int
    rewording: int
    place: int
    """The row's position in its subset. The field is named after the samples' column."""


_Shard = tuple[str, str, int, int, int]
_Strata = dict[tuple[Any, ...], list[tuple[int, SampleId]]]
"""The samples drawn so far from each kind, each with its rank."""


def groups_of(run: Run, benchmark: str, stored: str) -> dict[str, str]:
    """Return a sample's value in each dimension that the run's scores are broken down by, from its column `groups`."""
    groups = orjson.loads(stored)
    dimensions = run.result.benchmarks[benchmark].groups
    cutoff = run.scoring_config.cutoff
    if cutoff and "cutoff" in dimensions and "cutoff" not in groups:
        groups["cutoff"] = side_of_cutoff(groups, cutoff)
    return {name: groups.get(name, MISSING_GROUP) for name in dimensions if name not in FINE_DIMENSIONS}


def without_quotations(run: Run) -> Run:
    """Take out of a run's result whatever may quote a row, a key or a reply, for `--no-samples`.

    Warnings and the reason of a stop quote replies and an endpoint's errors. Any column of an own set may have become
    a group, a passage or the answer's text too. The counts by letter tell how the keys are spread.
    """
    result = run.result
    benchmarks = {}
    for name, figures in result.benchmarks.items():
        groups = {key: own for key, own in figures.groups.items() if is_built_in(name) or key.casefold() == SUBJECT}
        benchmarks[name] = figures.model_copy(update={"groups": groups, "letters": {}, "position_bias": None})
    warnings = []
    if result.warnings:
        number = counted(len(result.warnings), "warning")
        warnings.append(f"The run has {number}. Warnings may quote rows, so --no-samples leaves them out.")
    changes = {
        "benchmarks": benchmarks,
        "warnings": warnings,
        "stopped": None,
        "stop_reason": result.stop_reason and result.stop_reason.model_copy(update={"text": ""}),
        "processes": [],
    }
    return replace(run, result=result.model_copy(update=changes))


class Excerpts:
    def __init__(self, runs: Sequence[Run], standings: Sequence[Standings]) -> None:
        self._runs = runs
        self.problems: list[str] = []
        """Why samples are lacking. A report still shows the scores, and the samples that can be read."""
        self._files: list[dict[_Shard, list[tuple[str, int, int]]]] = []
        """For each run, the path of each Parquet file of samples, with the first and last position in it."""
        self._wrong_in_group: dict[tuple[str, str, str], tuple[int, SampleId]] = {}
        """The report of a single run leads from each group to its wrong answers, so it must have one of each."""
        strata: _Strata = defaultdict(list)
        for table in standings:
            _add_differing(table, strata)
        for number, run in enumerate(runs):
            self._files.append(defaultdict(list))
            try:
                self._draw_from_run(number, run, strata)
            except (MissingFileError, DamagedFileError) as error:
                self.problems.append(str(error))
        of_groups = [sample_id for _, sample_id in sorted(self._wrong_in_group.values())]
        # Each round takes a sample from every stratum. The strata are ordered by hash, in case a round is cut short.
        ordered = sorted(strata.values(), key=lambda drawn: drawn[0][0] & 0xFFFFFFFF)
        rounds = (entry[1] for drawn in zip_longest(*ordered) for entry in drawn if entry)
        self.ids = list(dict.fromkeys(chain(islice(rounds, len(ordered)), of_groups, rounds)))[:MOST_ROWS]

    def samples(self, number: int, ids: Sequence[SampleId]) -> Iterator[tuple[SampleId, Sample]]:
        run = self._runs[number]
        positions: dict[_Shard, list[int]] = defaultdict(list)
        for sample_id in ids:
            positions[sample_id[:-1]].append(sample_id.place)
        for shard, wanted in positions.items():
            for path, first, last in self._files[number].get(shard, ()):
                if any(first <= position <= last for position in wanted):
                    table = read_samples(run.store, run.result, path, SHOWN)
                    for piece in slices(table):
                        for sample in piece.filter(pc.is_in(piece["place"], pa.array(wanted))).to_pylist():
                            yield SampleId(*shard, sample["place"]), sample

    def _draw_from_run(self, number: int, run: Run, strata: _Strata) -> None:
        """Add a run's samples to `strata`, by subset, status and score, and note the files that hold them."""
        for path, table in sample_files(run.store, run.result, [*SampleId._fields, "status", "acc", "groups"]):
            shard: _Shard = tuple(table[name][0].as_py() for name in SampleId._fields[:-1])
            positions = table["place"].to_numpy()
            self._files[number][shard].append((path, int(positions.min()), int(positions.max())))
            statuses = table["status"].combine_chunks().dictionary_encode()
            kinds = 3 * statuses.indices.to_numpy() + table["acc"].fill_null(2).to_numpy().astype(int)
            ranks = _ranks(slots_of(shard[1], table["place"]), sum(shard[2:]))
            for kind in np.unique(kinds).tolist():
                stratum = (number, *shard[:2], statuses.dictionary[kind // 3].as_py(), kind % 3)
                _draw(strata, stratum, shard, positions[kinds == kind], ranks[kinds == kind])
            if len(self._runs) == 1:
                is_wrong = kinds % 3 == 0
                self._draw_from_groups(shard, table["groups"].filter(is_wrong), positions[is_wrong], ranks[is_wrong])

    def _draw_from_groups(self, shard: _Shard, groups: pa.ChunkedArray, positions: Numbers, ranks: Numbers) -> None:
        order = ranks.argsort()
        encoded = groups.take(order).combine_chunks().dictionary_encode()
        firsts = order[np.unique(encoded.indices.to_numpy(), return_index=True)[1]]
        for stored, first in zip(encoded.dictionary.to_pylist(), firsts.tolist(), strict=True):
            drawn = (int(ranks[first]), SampleId(*shard, int(positions[first])))
            for dimension, value in groups_of(self._runs[0], shard[0], stored).items():
                group = (shard[0], dimension, value)
                self._wrong_in_group[group] = min(drawn, self._wrong_in_group.get(group, drawn))


def _add_differing(table: Standings, strata: _Strata) -> None:
    for change in table.changes:
        for sign in (1, -1):
            rows = change.pairs.baseline.rows.take(change.pairs.before[sign * change.pairs.gains > 0])
            for subset in rows["subset"].unique().to_pylist():
                positions = rows.filter(pc.equal(rows["subset"], subset))["place"]
                shard = (table.benchmark, subset, 0, 0, 0)
                _draw(
                    strata,
                    (change.number, *shard[:2], sign),
                    shard,
                    positions.to_numpy(),
                    _ranks(slots_of(subset, positions), 0),
                )


def _ranks(slots: Numbers, variant: int) -> Numbers:
    """Rank rows by a hash, keeping each block of rows together so that few files must be read for their text."""
    blocks = (slots >> 31 << 31) + (slots & (1 << 31) - 1) // FILE_ROWS
    return (_mixed(blocks + (variant << 24)) >> 2 << 32) + _mixed(slots)


def _mixed(numbers: Numbers) -> Numbers:
    """Hash each number to 32 bits of SplitMix64's output."""
    state = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return (state >> np.uint64(32)).astype(np.int64)


def _draw(strata: _Strata, stratum: tuple[Any, ...], shard: _Shard, positions: Numbers, ranks: Numbers) -> None:
    """Keep the lowest-ranked samples of a stratum. The more strata there are, the fewer of each can be shown."""
    most = max(8, 4 * MOST_ROWS // max(4, len(strata)))
    first = ranks.argsort()[:most]
    drawn = [
        (rank, SampleId(*shard, position))
        for rank, position in zip(ranks[first].tolist(), positions[first].tolist(), strict=True)
    ]
    strata[stratum] = sorted([*strata[stratum], *drawn])[:most]
