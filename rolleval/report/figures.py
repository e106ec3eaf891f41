"""How figures are written in every table."""

from typing import Protocol

from rolleval.results import Metric

METRIC_TITLES = {
    "acc_subset_mean": "mean over subsets",
    "acc_all_rotations": "right under all rotations",
    "protocol_score": "the protocol's score",
}


class Estimate(Protocol):
    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


def percent(metric: Metric | None) -> str:
    if metric is None:
        return "unscored"
    return f"{100 * metric.value:.1f} [{100 * metric.low:.1f}, {100 * metric.high:.1f}]"


def points(change: Estimate) -> str:
    return f"{100 * change.value:+.1f} [{100 * change.low:+.1f}, {100 * change.high:+.1f}]"


def plain_percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def chance_of(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
