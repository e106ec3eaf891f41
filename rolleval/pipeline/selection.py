"""Which of a run's rows are evaluated next: all of them, or for `--precision` a sample that grows in stages."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rolleval.results import BenchmarkResult, lack_answers
from rolleval.runs.run import Run
from rolleval.scoring.statistics import share
from rolleval.store import attempts

Scoring = Literal["none", "trial", "final"]
"""A trial's scores only choose the next selection. Final ones are judged, and their samples are written."""

_FEWEST_ROWS = 30
_FIRST_STAGE = 1 / 6
_LEAST_GROWTH = 1.02


@dataclass(frozen=True)
class Selection:
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The size of the random sample by benchmark. Without any, all of the run's rows are taken."""
    asks: bool = True
    """Whether the model under test is asked for the answers that the store lacks."""
    scoring: Scoring = "final"


def first_selection(run: Run, *, asks: bool) -> Selection:
    if run.config.part and asks:
        return Selection(scoring="none")
    sizes = first_stage(run)
    return Selection(sizes, asks, "trial" if sizes else "final")


def after_trial(run: Run, trial: Selection, results: Mapping[str, BenchmarkResult] | None) -> Selection:
    """Grow the sample, or score it finally if it is large enough or has no `results`."""
    sizes = next_stage(run, results) if results else {}
    if sizes:
        return Selection(sizes, trial.asks, "trial")
    return Selection(trial.sizes, asks=False)


def first_stage(run: Run) -> dict[str, int]:
    """Return the first sample's size by benchmark, or nothing for a run that takes all its rows at once.

    A complete run keeps its sample, and so do its retry and its bundle. Job parts cannot wait for one another between
    stages. So they ask the largest sample, and all of that is scored.
    """
    sampling = run.manifest.sampling
    if not sampling or run.manifest.retry or run.manifest.bundled_scoring:
        return {}
    if run.result.complete:
        return {name: result.rows for name, result in run.result.benchmarks.items()}
    if attempts.job_parts(run.store, run.id):
        return {}
    return {
        benchmark.name: first_size(benchmark.population, sampling.precision) for benchmark in run.manifest.benchmarks
    }


def next_stage(run: Run, results: Mapping[str, BenchmarkResult]) -> dict[str, int]:
    """Return the next sample's size by benchmark, or nothing if this one is large enough or lacks answers."""
    manifest = run.manifest
    if not manifest.sampling or manifest.sampling.is_of_a_pick or manifest.retry or manifest.bundled_scoring:
        return {}
    if lack_answers(results, accepts_failed=run.accepts_failed):
        return {}
    sizes = {}
    for benchmark in manifest.benchmarks:
        result = results[benchmark.name]
        acc = result.metrics["acc"]
        score = acc.value if acc else 0.5
        sizes[benchmark.name] = next_size(result.rows, score, benchmark.population, manifest.sampling.precision)
    return sizes if any(size > results[name].rows for name, size in sizes.items()) else {}


def most_rows(population: int, precision: float) -> int:
    """Return the size of the largest sample that can be needed, which is that for a score of one half."""
    return max(min(_FEWEST_ROWS, population), _rows_needed(0.5, population, precision))


def first_size(population: int, precision: float) -> int:
    most = most_rows(population, precision)
    # A set that a sample would all but exhaust is taken whole.
    return most if most == population else max(_FEWEST_ROWS, int(_FIRST_STAGE * most))


def next_size(size: int, score: float, population: int, precision: float) -> int:
    """Return a larger size, or the same one if the interval is narrow enough."""
    needed = _rows_needed(score, population, precision)
    if needed <= size:
        return size
    return min(most_rows(population, precision), max(needed, int(_LEAST_GROWTH * size)))


def _rows_needed(score: float, population: int, precision: float) -> int:
    def is_enough(size: int) -> bool:
        interval = share(score * size, size, size / population)
        return interval.high - interval.low <= 2 * precision

    return 1 + bisect_left(range(1, population), True, key=is_enough)
