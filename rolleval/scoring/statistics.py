"""Compute 95% intervals, and paired tests between two runs.

The distributions are scipy's. It is imported where it is used, since a run's first request must not wait for it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import comb, erfc, fsum, hypot, inf, prod, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolleval.results import Metric

Z = NormalDist().inv_cdf(0.975)
SIGNIFICANT = 0.05

_ROUNDING_DIGITS = 9
_SAME_SUM = 1e-5
"""Sums of scores that are closer than this differ only by rounding."""
_MOST_EXACT_SUMS = 50_000


class Rows(NamedTuple):
    """A `number` of rows that have the same score."""

    value: float
    number: int
    samples_each: int = 1
    cluster: str | None = None
    """Rows that name the same cluster are not independent. A row that names none is a cluster of its own."""
    variance: float = 0.0
    """For a continuous metric, `value` is the mean of these rows, and this is their variance around it."""


def share(hits: float, total: float, sampled_share: float = 0.0) -> Metric:
    """Return a share with Wilson's score interval. `sampled_share` is how much of a finite set was drawn, if any."""
    return _wilson(hits / total, total / (1 - sampled_share))


def gap_between(first: Metric, second: Metric) -> Metric:
    """Return the gap between two independent shares, with Newcombe's interval, which is made from their intervals."""
    gap = first.value - second.value
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return Metric(value=gap, low=gap - below, high=gap + above)


def weighted_mean(estimates: Sequence[Metric], weights: Sequence[float]) -> Metric:
    """Return the weighted mean of independent estimates. Its interval is made from theirs, as Newcombe's is."""
    shares = [(estimate, weight / fsum(weights)) for estimate, weight in zip(estimates, weights, strict=True)]
    mean = fsum(part * estimate.value for estimate, part in shares)
    below = hypot(*(part * (estimate.value - estimate.low) for estimate, part in shares))
    above = hypot(*(part * (estimate.high - estimate.value) for estimate, part in shares))
    return Metric(value=mean, low=mean - below, high=mean + above)


def mean_gap(pairs: Sequence[tuple[Metric, Metric]], weights: Sequence[float]) -> Metric:
    """Return the weighted mean of first less second, over pairs of independent shares with Wilson's intervals."""
    total = fsum(weights)
    gaps = []
    variances = []
    for (first, second), weight in zip(pairs, weights, strict=True):
        gaps.append(weight * (first.value - second.value))
        variances += [weight**2 * _steadied_variance(side.value, _size_behind(side)) for side in (first, second)]
    gap = fsum(gaps) / total
    margin = Z * sqrt(fsum(variances)) / total
    return Metric(value=gap, low=max(-1.0, gap - margin), high=min(1.0, gap + margin))


def pooled(shares: Sequence[Metric], weights: Sequence[float]) -> Metric:
    """Return the weighted mean of independent shares with Wilson's intervals, with such an interval of its own."""
    parts = list(zip(shares, weights, strict=True))
    total = fsum(weights)
    size = total**2 / fsum(weight**2 / _size_behind(one) for one, weight in parts)
    return _wilson(fsum(weight * one.value for one, weight in parts) / total, size)


def mean_of_rows(rows: Sequence[Rows], sampled_share: float = 0.0) -> Metric:
    """Return the rows' mean, with Wilson's interval for the number of independent rows that they are worth."""
    size = effective_size(rows)
    least = _least_size(rows)
    if size > least > 1:
        # A variance from a few clusters is itself unsure, so the size is reduced as Korn and Graubard propose.
        size = max(least, size * (Z / _t_quantile(_freedom(least))) ** 2)
    if sampled_share:
        # `--precision` stops by the width that independent rows would give, which is never less than the true one.
        size = max(size, sum(group.number for group in rows)) / (1 - sampled_share)
    return _wilson(_mean(rows), size)


def continuous_mean(rows: Sequence[Rows], sampled_share: float = 0.0) -> tuple[float, float]:
    """Return the mean of a continuous metric, and its cluster-robust 95% margin, which is infinite for one cluster."""
    mean = _mean(rows)
    count = sum(group.number for group in rows)
    alone = [group for group in rows if not group.cluster]
    residuals = _residuals(rows)
    clusters = len(residuals) + sum(group.number for group in alone)
    if clusters < 2:
        return mean, inf
    squares = fsum(group.number * ((group.value - mean) ** 2 + group.variance) for group in alone)
    squares += fsum(residual**2 for residual in residuals.values())
    error = sqrt(squares * clusters / (clusters - 1) * (1 - sampled_share)) / count
    return mean, _t_quantile(_freedom(_least_size(rows))) * error


def continuous_difference(sizes: NDArray[np.int64], gains: NDArray[np.float64]) -> tuple[float, float, float]:
    """Return the mean difference in a continuous metric, its 95% margin and its p-value, by a paired t-test.

    `sizes` has each cluster's number of rows, and `gains` the sum of their differences. Where all rows have changed
    by the same amount, t is not defined, and the sign test stands in for it.
    """
    from scipy.special import stdtr

    mean = float(gains.sum() / sizes.sum())
    clusters = len(sizes)
    if clusters < 2:
        return mean, inf, 1.0
    if not gains.any():
        return 0.0, 0.0, 1.0
    error = float(sqrt(((gains - sizes * mean) ** 2).sum() * clusters / (clusters - 1)) / sizes.sum())
    if error <= abs(mean) * 10**-_ROUNDING_DIGITS:
        p = sign_test(clusters, 0)
        return mean, 0.0 if p < SIGNIFICANT else inf, p
    freedom = _freedom(float(sizes.sum() ** 2 / (sizes**2).sum()))
    return mean, _t_quantile(freedom) * error, float(2 * stdtr(freedom, -abs(mean) / error))


def effective_size(rows: Sequence[Rows]) -> float:
    """Return how many independent answers, each right or wrong, would give the mean its cluster-robust variance."""
    count = sum(group.number for group in rows)
    samples = sum(group.number * group.samples_each for group in rows)
    mean = _mean(rows)
    sizes = _sum_by_cluster(rows, [group.number for group in rows])
    if samples == count and all(size == 1 for size in sizes.values()):
        return count
    alone = [group for group in rows if not group.cluster]
    clusters = len(sizes) + sum(group.number for group in alone)
    least = _least_size(rows)
    if clusters == 1 or mean in (0, 1):
        return least
    squares = fsum(group.number * (group.value - mean) ** 2 for group in alone)
    squares += fsum(residual**2 for residual in _residuals(rows).values())
    variance = squares / count**2 * clusters / (clusters - 1)
    # The size is capped, since a few clusters may agree by luck.
    most = min(samples, least**2)
    return min(most, mean * (1 - mean) / variance) if variance else most


def mean_of_subsets(subsets: Sequence[Sequence[Rows]], weights: Sequence[float]) -> Metric:
    """Return a weighted mean of the subsets' means, with an interval from its standard error."""
    total = fsum(weights)
    mean = fsum(weight * _mean(rows) for rows, weight in zip(subsets, weights, strict=True)) / total
    variances = []
    spread = defaultdict(list)
    for rows, weight in zip(subsets, weights, strict=True):
        variances.append(weight**2 * _steadied_variance(_mean(rows), effective_size(rows)))
        count = sum(group.number for group in rows)
        for cluster, residual in _residuals(rows).items():
            spread[cluster].append(weight * residual / count)
    # Subsets that share answers err together.
    covariance = fsum(fsum(terms) ** 2 - fsum(term**2 for term in terms) for terms in spread.values())
    margin = Z * sqrt(fsum(variances) + max(0.0, covariance)) / total
    return Metric(value=mean, low=max(0.0, mean - margin), high=min(1.0, mean + margin))


def _least_size(rows: Sequence[Rows]) -> float:
    """Return Kish's effective size, which is what the rows are worth if each cluster is all right or all wrong."""
    sizes = _sum_by_cluster(rows, [group.number for group in rows]).values()
    alone = sum(group.number for group in rows if not group.cluster)
    return (alone + fsum(sizes)) ** 2 / (alone + fsum(size**2 for size in sizes))


def _steadied_variance(value: float, size: float) -> float:
    """Return the variance of a share, taken with two hits and two misses added.

    Otherwise a few rows that are all right or all wrong would count as known exactly, and `--limit 1` would give an
    interval of no width.
    """
    steadied = (value * size + 2) / (size + 4)
    return steadied * (1 - steadied) / size


def _freedom(clusters: float) -> float:
    """Return the degrees of freedom of a variance from this effective number of clusters."""
    return max(1.0, clusters - 1)


def _t_quantile(freedom: float) -> float:
    """Return the 97.5% point of Student's t."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def _size_behind(estimate: Metric) -> float:
    """Return the number of independent rows that gives a share its Wilson interval."""
    # The product of the interval's ends is value² · n / (n + Z²), and the same holds for their complements.
    products = estimate.low * estimate.high + (1 - estimate.low) * (1 - estimate.high)
    ratio = products / (estimate.value**2 + (1 - estimate.value) ** 2)
    return Z**2 * ratio / (1 - ratio)


def _wilson(value: float, size: float) -> Metric:
    centre = (value * size + Z**2 / 2) / (size + Z**2)
    margin = Z * sqrt(value * (1 - value) * size + Z**2 / 4) / (size + Z**2)
    return Metric(value=value, low=0.0 if value == 0 else centre - margin, high=1.0 if value == 1 else centre + margin)


def _mean(rows: Sequence[Rows]) -> float:
    return fsum(group.value * group.number for group in rows) / sum(group.number for group in rows)


def _residuals(rows: Sequence[Rows]) -> dict[str, float]:
    mean = _mean(rows)
    return _sum_by_cluster(rows, [group.number * (group.value - mean) for group in rows])


def _sum_by_cluster(rows: Sequence[Rows], amounts: Sequence[float]) -> dict[str, float]:
    by_cluster = defaultdict(list)
    for group, amount in zip(rows, amounts, strict=True):
        if group.cluster:
            by_cluster[group.cluster].append(amount)
    return {cluster: fsum(of_cluster) for cluster, of_cluster in by_cluster.items()}


class Cluster(NamedTuple):
    """A kind of cluster in a comparison of two runs: its `rows` stand or fall together, and it occurs `times` times."""

    rows: int
    gain: float
    """The sum over the cluster's rows of the difference between the two runs' scores."""
    times: int


def difference(clusters: Sequence[Cluster]) -> tuple[float, float, float]:
    """Return the mean difference with Agresti and Min's interval, which adds half a row to each kind of pair.

    Where rows are clustered, the variance rests on the clusters alone, so Student's t takes the normal's place.
    """
    rows = sum(cluster.rows * cluster.times for cluster in clusters)
    count = sum(cluster.times for cluster in clusters)
    gain = fsum(cluster.gain * cluster.times for cluster in clusters)
    mean = gain / rows
    centre = gain / (rows + 2)
    if count == rows:
        quantile = Z
    elif count == 1:
        return mean, -1.0, 1.0
    else:
        least_size = rows**2 / sum(cluster.rows**2 * cluster.times for cluster in clusters)
        quantile = _t_quantile(_freedom(least_size)) * sqrt(count / (count - 1))
    squares = fsum(cluster.times * (cluster.gain - cluster.rows * centre) ** 2 for cluster in clusters)
    margin = quantile * sqrt(squares + 1 + 2 * centre**2) / (rows + 2)
    return mean, max(-1.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin))


def mcnemar(clusters: Sequence[Cluster]) -> float:
    """Return the chance of so large a total gain or loss if each cluster's change had been given its sign by lot.

    For changes of one size, that is McNemar's exact test. For several sizes it is the exact permutation test, or its
    normal form where there are too many possible totals to count.
    """
    changed = [cluster for cluster in clusters if cluster.times and round(cluster.gain, _ROUNDING_DIGITS)]
    times_by_size: Counter[float] = Counter()
    for cluster in changed:
        times_by_size[round(abs(cluster.gain), _ROUNDING_DIGITS)] += cluster.times
    if len(times_by_size) <= 1:
        gained = sum(cluster.times for cluster in changed if cluster.gain > 0)
        return sign_test(gained, times_by_size.total() - gained)
    total = abs(fsum(cluster.gain * cluster.times for cluster in changed))
    exact = _permutation_p(total, times_by_size)
    if exact is not None:
        return exact
    normal = erfc(total / sqrt(2 * fsum(cluster.gain**2 * cluster.times for cluster in changed)))
    # No test of signs can do better than all of them agreeing.
    return max(normal, sign_test(times_by_size.total(), 0))


def _permutation_p(total: float, times_by_size: Counter[float]) -> float | None:
    """Return the chance that changes of these sizes, with random signs, add up to at least ±`total`.

    Returns None if there are too many possible sums.
    """
    from scipy.special import gammaln

    counts = [times + 1 for _, times in sorted(times_by_size.items())]
    # The sums of the smallest size all differ, so the second step's work is known before the first is done.
    if prod(counts[:2]) > _MOST_EXACT_SUMS:
        return None
    sums = np.zeros(1)
    chances = np.ones(1)
    for size, times in sorted(times_by_size.items()):
        if len(sums) * (times + 1) > _MOST_EXACT_SUMS:
            return None
        gained = np.arange(times + 1)
        log_ways = gammaln(times + 1) - gammaln(gained + 1) - gammaln(times - gained + 1)
        binomial = np.exp(log_ways - times * np.log(2))
        every_sum = np.add.outer(sums, size * (2 * gained - times)).ravel()
        _, firsts, kinds = np.unique(np.rint(every_sum / _SAME_SUM), return_index=True, return_inverse=True)
        sums = every_sum[firsts]
        chances = np.bincount(kinds, np.outer(chances, binomial).ravel()).astype(np.float64)
    return min(1.0, float(chances[np.abs(sums) >= total - _SAME_SUM].sum()))


def sign_test(first: int, second: int) -> float:
    """Return the two-sided p-value of two counts under a fair coin."""
    from scipy.special import betainc

    if first == second:
        return 1.0
    # This is the binomial distribution function at the smaller count.
    return min(1.0, 2 * float(betainc(max(first, second), min(first, second) + 1, 0.5)))


def sequential_p(values: Sequence[float]) -> float:
    """Test whether values between -1 and 1 have a mean of zero, in a way that allows a look after every new value.

    This is a test by betting: the mean of the products of 1 + stake * value, over twenty fixed stakes, is a martingale
    if the values' mean is zero. By Ville's inequality, it then ever reaches 1/p with a chance of at most p.
    """
    stakes = np.linspace(-0.95, 0.95, 20)
    return min(1.0, 1 / float(np.prod(1 + np.outer(stakes, values), axis=1).mean()))


def holm(values: Sequence[float]) -> list[float]:
    """Adjust p-values for multiple tests by Holm's method."""
    adjusted = [1.0] * len(values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        highest = max(highest, min(1.0, (len(values) - rank) * values[index]))
        adjusted[index] = highest
    return adjusted


def among_all_pairs(p: float, runs: int) -> float:
    """Adjust the p-value of two runs that were chosen by their scores, by Bonferroni's method over all the pairs."""
    return min(1.0, p * comb(runs, 2))
