"""Counts that add up across shards, and the metrics that follow from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rolleval.benchmarks.base import Benchmark
from rolleval.results import STATUSES, BenchmarkResult, GroupResult, Sample
from rolleval.scoring.grading import Grade
from rolleval.scoring.intervals import mean_of_shares, share

MISSING_GROUP = "(missing)"


class _Cell(NamedTuple):
    """Rows that no metric and no group tells apart."""

    subset: str
    groups: tuple[tuple[str, str], ...]
    status: str
    acc: bool | None
    exact_match: bool | None


_Cells = list[tuple[_Cell, int]]


@dataclass
class Tally:
    """One benchmark's rows. Its size follows the number of groups, not of rows."""

    cells: Counter[_Cell] = field(default_factory=Counter)

    def add(self, subset: str, groups: dict[str, str], grade: Grade) -> None:
        self.cells[_Cell(subset, tuple(groups.items()), grade.status, grade.acc, grade.exact_match)] += 1


def summarise(benchmark: Benchmark, tallies: Iterable[Tally], sample: Sample | None = None) -> BenchmarkResult:
    cells = [cell for tally in tallies for cell in tally.cells.items()]
    taken = sum(count for _, count in cells) / sample.population if sample else 0.0
    groups: dict[str, dict[str, GroupResult]] = {}
    for dimension in dict.fromkeys(name for cell, _ in cells for name, _ in cell.groups):
        members: dict[str, _Cells] = defaultdict(list)
        for cell, count in cells:
            members[dict(cell.groups).get(dimension, MISSING_GROUP)].append((cell, count))
        by_subset = benchmark.has_subsets and dimension != "subset"
        groups[dimension] = {
            value: GroupResult(**_figures(benchmark, members[value], by_subset, taken)) for value in sorted(members)
        }
    figures = _figures(benchmark, cells, benchmark.has_subsets, taken)
    return BenchmarkResult(title=benchmark.title, sample=sample, groups=groups, **figures)


def _figures(benchmark: Benchmark, cells: _Cells, by_subset: bool, taken: float) -> dict[str, Any]:
    counts = {status: sum(count for cell, count in cells if cell.status == status) for status in STATUSES}
    keyed = [(cell, count) for cell, count in cells if cell.acc is not None]
    metrics = {name: share(*_hits(keyed, name), taken) if keyed else None for name in benchmark.metrics}
    if by_subset:
        subsets: dict[str, _Cells] = defaultdict(list)
        for cell, count in keyed:
            subsets[cell.subset].append((cell, count))
        shares = [_hits(members, "acc") for members in subsets.values()]
        metrics["acc_subset_mean"] = mean_of_shares(shares) if shares else None
    return {"rows": sum(counts.values()), **counts, "scored": sum(count for _, count in keyed), "metrics": metrics}


def _hits(cells: _Cells, metric: str) -> tuple[int, int]:
    return sum(count for cell, count in cells if getattr(cell, metric)), sum(count for _, count in cells)
