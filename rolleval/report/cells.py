"""Format scores for a table's cells and for sentences."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.protocols import touches
from rolleval.results import BITS_PER_BYTE, BenchmarkResult, Method, Metric, ProtocolName

METRIC_TITLES = {
    "acc_subset_mean": "mean over subsets",
    "acc_all_rotations": "right under all rotations",
    "protocol_score": "the protocol's score",
    "valid_acc": "acc over replies that are not empty",
    "right_probability": "probability of the key",
    "letter_mass": "probability on the letters",
    BITS_PER_BYTE: "bits per byte",
}


class Estimate(Protocol):
    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


def metric_title(metric: str, figures: BenchmarkResult) -> str:
    if metric == "acc_subset_mean" and not figures.has_releases:
        return "mean over subjects"
    return METRIC_TITLES.get(metric, metric)


def percent(metric: Metric | None) -> str:
    return with_interval(metric, "acc")


def figure(value: float, metric: str, sign: str = "") -> str:
    """Format a value of a metric, which is a percentage for all but one."""
    return f"{value:{sign}.3f}" if metric == BITS_PER_BYTE else f"{100 * value:{sign}.1f}"


def with_interval(estimate: Estimate | None, metric: str, sign: str = "") -> str:
    if estimate is None:
        return "unscored"
    value = figure(estimate.value, metric, sign)
    low = figure(estimate.low, metric, sign)
    high = figure(estimate.high, metric, sign)
    return f"{value} [{low}, {high}]"


def points(change: Estimate, metric: str = "acc") -> str:
    return with_interval(change, metric, "+")


def protocol_on(protocol: ProtocolName, benchmarks: Iterable[str]) -> str | None:
    """Return a protocol's title, or None if it touches none of these benchmarks."""
    is_in_effect = any(touches(protocol, benchmark_named(name)) for name in benchmarks)
    return protocol.title if is_in_effect else None


def how_asked(protocol: ProtocolName, method: Method, benchmarks: Iterable[str]) -> str:
    """Name the protocol, if it touches any of these benchmarks, and the method."""
    title = protocol_on(protocol, benchmarks)
    return f"protocol {title}, method {method}" if title else f"method {method}"


def plain_percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def finding_note(memorised_releases: Sequence[str]) -> str:
    """Say, for the place beside a score, that the model knows these releases' keys. Without any, it is empty."""
    return f"contaminated: {', '.join(memorised_releases)}" if memorised_releases else ""


def with_finding(score: str, memorised_releases: Sequence[str]) -> str:
    return f"{score} ({finding_note(memorised_releases)})" if memorised_releases else score


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def interval_cells(estimate: Estimate | None) -> list[float | None]:
    return [estimate.value, estimate.low, estimate.high] if estimate else [None, None, None]
