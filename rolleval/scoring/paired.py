"""Two runs on the same rows: the difference, its interval, and whether it could be chance."""

from collections.abc import Sequence
from math import erfc, exp, fsum, lgamma, log, sqrt
from typing import NamedTuple

from rolleval.scoring.intervals import Z

SIGNIFICANT = 0.05


class Cluster(NamedTuple):
    """Rows that stand or fall together, and how many such clusters there are."""

    rows: int
    gain: float
    """The sum of their differences."""
    times: int


def difference(clusters: Sequence[Cluster]) -> tuple[float, float, float]:
    """The mean, and Agresti and Min's interval: half a row is added to each of the four kinds of pair."""
    rows = sum(cluster.rows * cluster.times for cluster in clusters)
    gain = fsum(cluster.gain * cluster.times for cluster in clusters)
    centre = gain / (rows + 2)
    squares = fsum(cluster.times * (cluster.gain - cluster.rows * centre) ** 2 for cluster in clusters)
    margin = Z * sqrt(squares + 1 + 2 * centre**2) / (rows + 2)
    return gain / rows, max(-1.0, min(gain / rows, centre - margin)), min(1.0, max(gain / rows, centre + margin))


def mcnemar(clusters: Sequence[Cluster]) -> float:
    """Exact where all gains and losses have one size. Otherwise the normal form, over clusters."""
    changed = [cluster for cluster in clusters if abs(cluster.gain) > 1e-9]
    if len({round(abs(cluster.gain), 9) for cluster in changed}) <= 1:
        return sign_test(*(sum(c.times for c in changed if c.gain * sign > 0) for sign in (1, -1)))
    gain = fsum(cluster.gain * cluster.times for cluster in changed)
    normal = erfc(abs(gain) / sqrt(2 * fsum(cluster.gain**2 * cluster.times for cluster in changed)))
    # No test of signs can do better than all of them agreeing.
    return max(normal, sign_test(sum(cluster.times for cluster in changed), 0))


def sign_test(first: int, second: int) -> float:
    """Two-sided, for a fair coin."""
    total = first + second
    logs = (lgamma(total + 1) - lgamma(k + 1) - lgamma(total - k + 1) for k in range(min(first, second) + 1))
    return min(1.0, 2 * fsum(exp(value - total * log(2)) for value in logs))


def holm(values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(values), 0.0
    for rank, place in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        adjusted[place] = highest = max(highest, min(1.0, (len(values) - rank) * values[place]))
    return adjusted
