"""The test of memorised keys, which needs nothing but a run's answers to ArxivRollBench's cloze rows.

A published cloze row offers its true order three or four times, and a shuffle has decided which copy is the key. Such a
row is called marked. Nothing in its prompt tells the copies apart, so only a model that has seen the keys can pick the
keyed one more often than chance.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import cbrt, comb, erfc, factorial, fsum, perm, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolleval.datasets.arxivroll import ArxivRoll, split_subset
from rolleval.datasets.benchmark import Benchmark, Row
from rolleval.results import KeyFinding, Method, Metric
from rolleval.scoring.statistics import Z
from rolleval.store.manifest import Protocol
from rolleval.text import placeholders

KEYS_BUDGET = 0.006
"""The chance that this test accuses an honest model, over all the releases of a run. Two other tests share the rest."""
Z_POWER = NormalDist().inv_cdf(0.95)
"""A leak counts as one that would have been seen if it is found 95% of the time."""

_FEWEST_OF_A_STRATUM = 20
_MOST_COUNTED_EXACTLY = 60
_PASSAGE_FIELDS = {"text_with_holes", "text_candidates"}


class Pick(NamedTuple):
    """A model's answer to a marked row."""

    subset: str
    copies: str
    """The letters of the identical options, of which one is the key."""
    key: str
    answer: str


# Equal picks share one object, so that a tally holds little more than a number for each row.
_shared_pick = cache(Pick)


@dataclass
class KeyTally:
    """The answers to marked rows, by subset and then by the start of the row's hash."""

    picks: dict[str, dict[int, Pick]] = field(default_factory=dict)

    @classmethod
    def total(cls, parts: Iterable["KeyTally"]) -> "KeyTally":
        total = cls()
        for part in parts:
            for subset, picks in part.picks.items():
                total.picks[subset] = picks | total.picks.get(subset, {})
        return total

    def add(self, subset: str, row: Row, row_hash: str, answer: str | None) -> None:
        """Note the first answer to a row, which must have its published options and key. Unmarked rows are ignored."""
        copies = copies_of_key(row)
        if answer and len(copies) > 1:
            pick = _shared_pick(subset, copies, row.target or "", answer)
            self.picks.setdefault(subset, {}).setdefault(int(row_hash[:15], 16), pick)

    def counts(self) -> Counter[Pick]:
        """Count the picks. A row that a release has in several subsets is evidence only once."""
        by_release: dict[str, dict[int, Pick]] = defaultdict(dict)
        for subset in sorted(self.picks, reverse=True):
            by_release[split_subset(subset)[0]].update(self.picks[subset])
        return Counter(pick for picks in by_release.values() for pick in picks.values())


def copies_of_key(row: Row) -> str:
    """Return the letters whose option reads the same as the key's."""
    keyed = row.inputs[row.target or ""]
    return "".join(letter for letter in row.letters if row.inputs[letter] == keyed)


def is_cloze(benchmark: Benchmark, subset: str) -> bool:
    return isinstance(benchmark, ArxivRoll) and benchmark.task_of(subset) == "c"


def shows_marked_rows(benchmark: Benchmark, subset: str, protocol: Protocol, method: Method) -> bool:
    """Tell whether a subset is asked so that a model could recognise a marked row, and name its key."""
    if not is_cloze(benchmark, subset) or method == "text" or protocol.repairs_rows:
        return False
    template = protocol.rules_for("c").template
    return not template or not _PASSAGE_FIELDS.isdisjoint(placeholders(template))


def find_memorised_keys(counts: Mapping[str, Counter[Pick]]) -> dict[str, list[KeyFinding]]:
    """Test each release of each benchmark. They share one budget, so a run's benchmarks must come in one call."""
    releases: dict[tuple[str, str], Counter[Pick]] = defaultdict(Counter)
    for name, picks in counts.items():
        for pick, count in picks.items():
            if count:
                releases[name, split_subset(pick.subset)[0]][pick] = count
    findings: dict[str, list[KeyFinding]] = {name: [] for name in counts}
    for (name, release), picks in sorted(releases.items()):
        findings[name].append(_test_release(release, picks, KEYS_BUDGET / len(releases)))
    return findings


def strata_of(sizes: Mapping[str, int]) -> dict[str, str]:
    """Give each group of rows its stratum. Small groups share one, since a stratum costs a row's worth of evidence."""
    return {name: name if size >= _FEWEST_OF_A_STRATUM else "" for name, size in sizes.items()}


def z_for(level: float) -> float:
    """Return the point above which the normal distribution has this chance."""
    return -NormalDist().inv_cdf(level)


def p_above(z: float) -> float:
    return erfc(z / sqrt(2)) / 2


class _Stratum(NamedTuple):
    """Rows among which the keys can be exchanged, with how often each copy is the key and how often the answer."""

    keyed: tuple[int, ...]
    picked: tuple[int, ...]


class _Moments(NamedTuple):
    """The mean of the number of hits, and its second and third central moments."""

    mean: float
    variance: float
    third: float


def _test_release(release: str, picks: Counter[Pick], level: float) -> KeyFinding:
    """Compare the hits with those that the same answers would get if the keys were dealt out anew.

    Keys are exchanged only among rows of one subset that have their copies under the same letters. So neither uneven
    keys nor a model's taste for some letters can pass for a leak.
    """
    observed = _strata(picks, all_leaked=False)
    hits = sum(count for pick, count in picks.items() if pick.answer == pick.key)
    by_chance = _moments(observed)
    if all(sum(stratum.keyed) <= _MOST_COUNTED_EXACTLY for stratum in observed):
        p = _exact_p(hits, observed)
    else:
        p = _p_from_moments(hits, by_chance)

    rows = picks.total()
    if_all_leaked = _moments(_strata(picks, all_leaked=True))
    # The hits beyond chance grow in proportion to the share of leaked rows, up to this number.
    most_excess = rows - if_all_leaked.mean
    leaked_share = Metric(value=0.0, low=0.0, high=1.0)
    if if_all_leaked.variance:
        excess = min(max(hits - by_chance.mean, 0.0), most_excess)
        low, high = _shares_around(excess, most_excess, by_chance.variance, rows, Z)
        leaked_share = Metric(value=excess / most_excess, low=low, high=high)

    needed_excess = z_for(level) * sqrt(if_all_leaked.variance) + 1
    smallest_leak = None
    if needed_excess <= most_excess:
        _, smallest_leak = _shares_around(needed_excess, most_excess, if_all_leaked.variance, rows, Z_POWER)
    return KeyFinding(
        release=release,
        rows=rows,
        p=p,
        level=level,
        is_flagged=p <= level,
        smallest_leak=smallest_leak,
        hits=hits,
        expected=by_chance.mean,
        leaked_share=leaked_share,
    )


def _strata(picks: Counter[Pick], *, all_leaked: bool) -> list[_Stratum]:
    """Group the rows on which the model chose a copy. With `all_leaked`, it is taken to have chosen every key."""
    sizes: Counter[str] = Counter()
    for pick, count in picks.items():
        sizes[pick.subset] += count
    stratum_of = strata_of(sizes)
    margins: dict[tuple[str, str], tuple[dict[str, int], dict[str, int]]] = {}
    for (subset, copies, key, answer), count in picks.items():
        picked_letter = key if all_leaked else answer
        if picked_letter not in copies:
            continue
        place = (stratum_of[subset], copies)
        if place not in margins:
            margins[place] = (dict.fromkeys(copies, 0), dict.fromkeys(copies, 0))
        keyed, picked = margins[place]
        keyed[key] += count
        picked[picked_letter] += count
    return [_Stratum(tuple(keyed.values()), tuple(picked.values())) for keyed, picked in margins.values()]


def _rook_numbers(stratum: _Stratum, most: int) -> list[int]:
    """Count the ways to pair 0, 1, … `most` of a stratum's answers with keys of the same letter."""
    ways = [1] + [0] * most
    for keyed, picked in zip(stratum.keyed, stratum.picked, strict=True):
        earlier = ways.copy()
        for pairs in range(1, min(keyed, picked, most) + 1):
            of_letter = comb(keyed, pairs) * perm(picked, pairs)
            for total in range(pairs, most + 1):
                ways[total] += of_letter * earlier[total - pairs]
    return ways


@lru_cache(maxsize=4096)
def _moments_of(stratum: _Stratum) -> _Moments:
    rows = sum(stratum.keyed)
    ways = _rook_numbers(stratum, 3)
    # These are the factorial moments: the means of X, of X(X - 1) and of X(X - 1)(X - 2).
    first, second, third = (factorial(pairs) * ways[pairs] / (perm(rows, pairs) or 1) for pairs in (1, 2, 3))
    square = second + first
    cube = third + 3 * second + first
    return _Moments(first, max(0.0, square - first**2), cube - 3 * first * square + 2 * first**3)


def _moments(strata: Sequence[_Stratum]) -> _Moments:
    each = [_moments_of(stratum) for stratum in strata]
    return _Moments(fsum(one.mean for one in each), fsum(one.variance for one in each), fsum(one.third for one in each))


@lru_cache(maxsize=4096)
def _chances_of_hits(stratum: _Stratum) -> NDArray[np.float64]:
    """Return the chance of each number of hits, by inclusion and exclusion. Only whole numbers survive its signs."""
    rows = sum(stratum.keyed)
    deals = [ways * factorial(rows - pairs) for pairs, ways in enumerate(_rook_numbers(stratum, rows))]
    for start in range(rows):
        for hits in reversed(range(start, rows)):
            deals[hits] -= deals[hits + 1]
    all_deals = factorial(rows)
    return np.array([count / all_deals for count in deals])


def _exact_p(hits: int, strata: Sequence[_Stratum]) -> float:
    chances = np.ones(1)
    for stratum in strata:
        chances = np.convolve(chances, _chances_of_hits(stratum))
    return min(1.0, float(chances[hits:].sum()))


def _p_from_moments(hits: int, by_chance: _Moments) -> float:
    """Return the tail of a gamma distribution with the same three moments, in Wilson and Hilferty's form.

    A whole hit is taken off where half of one is usual, so that what error is left favours the model.
    """
    excess = hits - by_chance.mean - 1
    if not by_chance.variance:
        return 1.0
    z = excess / sqrt(by_chance.variance)
    skewness = by_chance.third / by_chance.variance**1.5
    if z > 0 and skewness > 1e-6:
        z = 6 / skewness * (cbrt(1 + skewness * z / 2) - 1) + skewness / 6
    return p_above(z)


def _shares_around(excess: float, most_excess: float, variance: float, rows: int, z: float) -> tuple[float, float]:
    """Return the least and the greatest share of leaked rows that is within `z` standard errors of `excess` hits.

    A share s gives s · most_excess hits beyond chance, with the variance (1 - s)(variance + s · most_excess² / rows).
    As in Wilson's interval, the two shares are the roots of a quadratic.
    """
    spread = most_excess**2 / rows
    square = most_excess**2 + z**2 * spread
    centre = (2 * excess * most_excess + z**2 * (spread - variance)) / (2 * square)
    margin = sqrt(max(0.0, centre**2 - (excess**2 - z**2 * variance) / square))
    share = excess / most_excess
    return max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin))
