"""95% intervals."""

from collections.abc import Sequence
from math import fsum, sqrt
from statistics import NormalDist

from rolleval.results import Metric

_Z = NormalDist().inv_cdf(0.975)


def share(hits: float, total: int, taken: float = 0.0) -> Metric:
    """Wilson's score interval. `taken` is the share of a finite set that the rows were drawn from, if they were."""
    value, size = hits / total, total / (1 - taken)
    centre = (value * size + _Z**2 / 2) / (size + _Z**2)
    margin = _Z * sqrt(value * (1 - value) * size + _Z**2 / 4) / (size + _Z**2)
    low = 0.0 if hits == 0 else centre - margin
    high = 1.0 if hits == total else centre + margin
    return Metric(value=value, low=low, high=high)


def mean_of_shares(shares: Sequence[tuple[int, int]]) -> Metric:
    """The unweighted mean of `(hits, total)` pairs, with an interval from its standard error.

    Each variance is taken at the share with two hits and two misses added. Otherwise a small subset that is
    all right or all wrong would count as known exactly, and `--limit 1` would give an interval of no width.
    """
    mean = fsum(hits / total for hits, total in shares) / len(shares)
    variances = ((hits + 2) * (total - hits + 2) / (total + 4) ** 2 / total for hits, total in shares)
    margin = _Z * sqrt(fsum(variances)) / len(shares)
    return Metric(value=mean, low=max(0.0, mean - margin), high=min(1.0, mean + margin))
