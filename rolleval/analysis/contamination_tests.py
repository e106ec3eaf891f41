"""The tests of contamination that need a second run or rotations, as pure functions of counts, and the verdict.

The third test is in `scoring/memorised_keys.py`. The three budgets add up to 1%, which by Bonferroni's inequality
bounds the chance that an honest model is accused at all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from math import exp, fsum, log, sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolleval.results import Finding, KeyFinding, Metric
from rolleval.scoring.memorised_keys import Z_POWER, p_above, strata_of, z_for
from rolleval.scoring.statistics import Z

ORDER_BUDGET = 0.002
GAP_BUDGET = 0.002

ORDER_MARGIN = 0.02
"""An author's order of options may honestly be this much easier than its rotations, as when numbers ascend."""
GAP_MARGIN = 0.15
GAP_MARGIN_SLOPE = 0.15
"""The log-odds between two honest models drift with a release's difficulty, and the more so the further apart they are.

The margin is `GAP_MARGIN`, and this share of the log-odds between the models on the new rows.
"""

Verdict = Literal["contaminated", "suspected", "no evidence", "not testable"]

_SHARES = np.linspace(0.001, 0.999, 999)


class OrderFinding(Finding):
    """The test of the published order of options against its rotations."""

    published: float
    rotated: float
    """The `acc` on these rows in the published order, and in the others."""
    inflation: Metric
    """What the published order adds to `acc`, apart from what the model gains by its taste for some letters."""
    margin: float
    """The inflation that an honest model is allowed."""


class GapFinding(Finding):
    """The test of an old release against new ones, beside a reference model."""

    against: list[str]
    inflation: Metric
    """What a leak has added to `acc` on this release, if that is what has caused the gap."""
    margin: float
    """The drift that an honest model is allowed, in the log-odds of the rows that only one of the two has right."""


class Rotations(NamedTuple):
    """One row's answers under all the rotations of its options."""

    stratum: str
    """The row's subset, or its subject."""
    key: int
    """The position of the key in the published order, from 0."""
    hits: tuple[bool, ...]
    """Whether the answer was right with the key in each position."""


class Outcome(NamedTuple):
    """What a model and its reference have made of one row."""

    task: str
    domain: str
    is_right: bool
    is_reference_right: bool


class Releases(NamedTuple):
    """A benchmark's outcomes by release. Each old release is tested against all the new ones together."""

    old: Mapping[str, Counter[Outcome]]
    new: Mapping[str, Counter[Outcome]]
    design_effect: float = 1.0
    """How many times the variance of independent rows these have, where their papers are known."""


def verdict_of(keys: Sequence[KeyFinding], orders: Sequence[OrderFinding], gaps: Sequence[GapFinding]) -> Verdict:
    if any(finding.is_flagged for finding in (*keys, *orders)):
        return "contaminated"
    if any(finding.is_flagged for finding in gaps):
        return "suspected"
    if any(finding.smallest_leak for finding in (*keys, *orders, *gaps)):
        return "no evidence"
    return "not testable"


def find_order_effects(counts: Mapping[str, Mapping[str | None, Counter[Rotations]]]) -> dict[str, list[OrderFinding]]:
    """Test each release of each benchmark. They share one budget, so a run's benchmarks must come in one call."""
    tests = sum(map(len, counts.values()))
    return {
        name: [_test_order(release, rows, ORDER_BUDGET / tests) for release, rows in releases.items()]
        for name, releases in counts.items()
    }


def find_release_gaps(benchmarks: Mapping[str, Releases]) -> dict[str, list[GapFinding]]:
    """Test each old release of each benchmark. They share one budget, so a run's benchmarks must come in one call."""
    tests = sum(len(releases.old) for releases in benchmarks.values())
    return {
        name: [_test_gap(release, releases, GAP_BUDGET / tests) for release in sorted(releases.old)]
        for name, releases in benchmarks.items()
    }


def _test_order(release: str | None, rows: Counter[Rotations], level: float) -> OrderFinding:
    """Compare the hits in the published order with those that another row's position of the key would have given.

    Each position is then the published one as often as before, so uneven keys and a favourite letter cancel.
    """
    sizes: Counter[str] = Counter()
    for row, count in rows.items():
        sizes[row.stratum] += count
    stratum_of = strata_of(sizes)
    strata: dict[tuple[str, int], list[Rotations]] = defaultdict(list)
    for row in +rows:
        strata[stratum_of[row.stratum], len(row.hits)].append(row)
    of_strata = [_order_sums(members, [rows[row] for row in members]) for members in strata.values()]
    excess, variance, most_excess = map(fsum, zip(*of_strata, strict=True))

    p = 1.0
    inflation = Metric(value=0.0, low=-1.0, high=1.0)
    smallest_leak = None
    if most_excess:
        # Which rows an honest order helps is a matter of chance too, so the margin adds to the variance.
        p = p_above((excess - ORDER_MARGIN * most_excess - 1) / sqrt(variance + ORDER_MARGIN * most_excess))
        value = excess / most_excess
        inflation = _points(value, sqrt(variance + abs(excess) * max(0.0, 1 - abs(value)) + 1) / most_excess)
        errors = np.sqrt(variance + most_excess * (ORDER_MARGIN + _SHARES * (1 - _SHARES)))
        is_seen = (_SHARES - ORDER_MARGIN) * most_excess - 1 >= (z_for(level) + Z_POWER) * errors
        smallest_leak = _first(_SHARES, is_seen)
    total = rows.total()
    published = sum(count for row, count in rows.items() if row.hits[row.key])
    rotated = fsum(count * _rotated_acc(row) for row, count in rows.items())
    return OrderFinding(
        release=release,
        rows=total,
        p=p,
        level=level,
        is_flagged=p <= level,
        smallest_leak=smallest_leak,
        published=published / total,
        rotated=rotated / total,
        inflation=inflation,
        margin=ORDER_MARGIN,
    )


def _rotated_acc(row: Rotations) -> float:
    others = row.hits[: row.key] + row.hits[row.key + 1 :]
    return others.count(True) / len(others)


def _order_sums(kinds: Sequence[Rotations], numbers: Sequence[int]) -> tuple[float, float, float]:
    """Return a stratum's hits beyond chance, their variance, and what they are if only the published order is right.

    The mean and the variance are Hoeffding's, over all ways to deal the keys' positions out among the rows.
    """
    counts = np.array(numbers)
    rows = counts.sum()
    if rows < 2:
        return 0.0, 0.0, 0.0
    hits = np.array([kind.hits for kind in kinds], float)
    keys = np.array([kind.key for kind in kinds])
    keyed = np.bincount(keys, counts, hits.shape[1])
    beyond_position = hits - counts @ hits / rows
    residuals = beyond_position - (beyond_position @ keyed / rows)[:, None]
    excess = counts @ beyond_position[np.arange(len(kinds)), keys]
    variance = counts @ residuals**2 @ keyed / (rows - 1)
    return float(excess), float(variance), float(rows - keyed @ keyed / rows)


class _Pairs(NamedTuple):
    """Some rows, by which of the two models has them right."""

    rows: int
    wins: int
    losses: int
    neither: int


class _Odds(NamedTuple):
    """The odds of a win on old rows against those on new ones, as a ratio of two terms that add up over strata."""

    for_a_leak: float
    against_it: float
    spread: float
    """Times the true odds ratio, this is the variance of `excess`."""

    def excess(self, odds_ratio: float) -> float:
        """Return a figure that is 0 on average if this is the true odds ratio, however few the rows are."""
        return self.for_a_leak - odds_ratio * self.against_it


def _pairs_by_stratum(counts: Iterable[Counter[Outcome]]) -> dict[tuple[str, str], _Pairs]:
    strata: dict[tuple[str, str], Counter[tuple[bool, bool]]] = defaultdict(Counter)
    for outcomes in counts:
        for outcome, count in (+outcomes).items():
            strata[outcome.task, outcome.domain][outcome.is_right, outcome.is_reference_right] += count
    return {
        stratum: _Pairs(kinds.total(), kinds[True, False], kinds[False, True], kinds[False, False])
        for stratum, kinds in strata.items()
    }


def _test_gap(release: str, releases: Releases, level: float) -> GapFinding:
    """Test whether the model wins more of the rows that only one model has right on an old release than on new ones.

    This is Mantel and Haenszel's test, by task and domain, against an odds ratio of exp(margin), with Sato's variance.
    """
    old = _pairs_by_stratum([releases.old[release]])
    new = _pairs_by_stratum(releases.new.values())
    strata = sorted(old.keys() & new.keys())
    all_old = _total([old[stratum] for stratum in strata])
    all_new = _total([new[stratum] for stratum in strata])
    margin = GAP_MARGIN + GAP_MARGIN_SLOPE * abs(log((all_new.wins + 0.5) / (all_new.losses + 0.5)))
    by_task: dict[str, list[_Odds]] = defaultdict(list)
    for task, domain in strata:
        odds = _odds(old[task, domain], new[task, domain])
        if odds.spread:
            by_task[task].append(odds)

    p = 1.0
    inflation = Metric(value=0.0, low=-1.0, high=1.0)
    smallest_leak = None
    if by_task:
        widening = max(1.0, releases.design_effect, _dispersion(by_task.values(), exp(margin)))
        odds = _Odds(*map(fsum, zip(*chain(*by_task.values()), strict=True)))
        p = p_above(odds.excess(exp(margin)) / sqrt(widening * odds.spread * exp(margin)))
        inflation = _inflation(all_old, odds, margin, widening)
        smallest_leak = _smallest_gap(all_old.rows, all_new, margin, widening, level)
    return GapFinding(
        release=release,
        rows=all_old.rows,
        p=p,
        level=level,
        is_flagged=p <= level,
        smallest_leak=smallest_leak,
        against=sorted(releases.new),
        inflation=inflation,
        margin=margin,
    )


def _total(strata: Sequence[_Pairs]) -> _Pairs:
    return _Pairs(*(sum(pairs[field] for pairs in strata) for field in range(len(_Pairs._fields))))


def _odds(old: _Pairs, new: _Pairs) -> _Odds:
    rows = old.wins + old.losses + new.wins + new.losses
    if not rows:
        return _Odds(0.0, 0.0, 0.0)
    for_a_leak = old.wins * new.losses
    against_it = old.losses * new.wins
    spread = (old.wins + new.losses + 1) * against_it + (old.losses + new.wins + 1) * for_a_leak
    return _Odds(for_a_leak / rows, against_it / rows, spread / rows**2)


def _inflation(old: _Pairs, odds: _Odds, margin: float, widening: float) -> Metric:
    """Turn the drift in log-odds into the share of the old rows that a leak of random ones has made right.

    The interval is wider by the margin, since so much of the drift may be honest. The small sums keep 0 out of a ratio.
    """
    for_a_leak = odds.for_a_leak + 0.25
    against_it = odds.against_it + 0.25
    error = sqrt(widening * (odds.spread + 0.25) / (for_a_leak * against_it))
    ends = np.array([-1, 0, 1])
    drifts = log(for_a_leak / against_it) + (margin + Z * error) * ends
    wins = old.wins + 0.5
    neither = old.neither + 0.5
    # These are the wins that were earned, and are not on a leaked row.
    honest_wins = wins * np.exp(-drifts)
    gained = (wins - honest_wins) * (old.losses + 0.5 + neither) / (honest_wins + neither)
    # How many rows only one model has right is a matter of chance too.
    gained += Z * sqrt(widening * (old.wins + old.losses)) * ends
    acc = 1 - (old.losses + old.neither) / old.rows
    low, value, high = np.clip(gained / old.rows, acc - 1, acc).tolist()
    return Metric(value=value, low=low, high=high)


def _dispersion(tasks: Iterable[Sequence[_Odds]], odds_ratio: float) -> float:
    """Return how many times more the domains of a task disagree than independent rows would make them.

    Published rows do not name their papers, and a domain's topics change. Both show here, and widen the variance.
    """
    squares = []
    freedom = 0
    for domains in tasks:
        effect = fsum(odds.excess(odds_ratio) for odds in domains) / fsum(odds.spread for odds in domains)
        for odds in domains:
            squares.append((odds.excess(odds_ratio) - effect * odds.spread) ** 2 / (odds_ratio * odds.spread))
        freedom += len(domains) - 1
    return fsum(squares) / freedom if freedom else 1.0


def _smallest_gap(old_rows: int, new: _Pairs, margin: float, widening: float, level: float) -> float | None:
    """Return the least inflation that is found 95% of the time, if old rows are like new ones but for a leak."""
    new_wins = new.wins + 0.5
    new_losses = new.losses + 0.5
    scale = old_rows / new.rows
    wins = scale * (new_wins + _SHARES * new.neither)
    losses = scale * new_losses * (1 - _SHARES)
    drifts = np.log(wins / losses) - log(new_wins / new_losses)
    errors = np.sqrt(widening * (1 / wins + 1 / losses + 1 / new_wins + 1 / new_losses))
    inflations = _SHARES * (new.losses + new.neither) / new.rows
    # The honest drift may run against the leak, so the margin counts twice.
    return _first(inflations, drifts - 2 * margin >= (z_for(level) + Z_POWER) * errors)


def _first(values: NDArray[np.float64], is_wanted: NDArray[np.bool_]) -> float | None:
    return float(values[is_wanted][0]) if is_wanted.any() else None


def _points(value: float, error: float) -> Metric:
    low, middle, high = np.clip([value - Z * error, value, value + Z * error], -1, 1).tolist()
    return Metric(value=middle, low=low, high=high)
