"""The statistics of a pick: how large each round is, which models are behind, and when the rest count as tied."""

import math
from itertools import combinations, permutations

import numpy as np
from numpy.typing import NDArray

from rolleval.scoring.statistics import SIGNIFICANT, Z

Scores = NDArray[np.float64]
"""A model's score on each row so far, from 0 to 1. All models have the same rows in the same order.

A row that the endpoint has refused or failed is NaN. It says nothing about the model, and is left out of its gaps.
"""

# A gap of g between two models that differ on a share d of the rows is found soonest by a stake of g / d.
_STAKES = np.geomspace(0.03, 0.9, 8)
_FIRST_ROUND = 48
_GROWTH = 1.4
# A local model is loaded anew for each round, which takes longer than thousands of rows.
_FIRST_LOCAL_ROUND = 512
_LOCAL_GROWTH = 4


def most_rows(population: int, precision: float) -> int:
    """Return the size at which a gap is known to the precision, even between models that differ on half the rows."""
    return min(population, math.ceil((Z / precision) ** 2 / 2))


def next_size(size: int, most: int, *, has_local_model: bool = False) -> int:
    """Return the first size above `size`, of a fixed series, so that a pick which is resumed takes the same rounds."""
    step = _FIRST_LOCAL_ROUND if has_local_model else _FIRST_ROUND
    growth = _LOCAL_GROWTH if has_local_model else _GROWTH
    while step <= size:
        step = math.ceil(step * growth)
    return min(step, most)


def models_behind(scores: dict[str, Scores], contestants: int) -> dict[str, str]:
    """Return the models that are shown to be worse than another, each with the best of those that beat it.

    This is a test by betting, on each row, that the other model gains. Unless it truly does, the wealth ever reaches
    1/p with a chance of at most p, however often we look. The best model can be beaten by any of the others, so they
    share the 5% among them.
    """
    enough = math.log((contestants - 1) / SIGNIFICANT)
    found: dict[str, str] = {}
    best_first = sorted(scores, key=lambda name: -_mean(scores[name]))
    for better, worse in permutations(best_first, 2):
        # Gaps on different rows can form a circle, which must leave one model standing.
        if worse not in found and better not in found and _log_wealth(_gains(scores[better], scores[worse])) >= enough:
            found[worse] = better
    return found


def are_within(scores: dict[str, Scores], precision: float, population: int) -> bool:
    """Tell whether every gap between two of the models is at most the precision, and is known to that precision."""
    if not are_known(scores, precision, population):
        return False
    return all(abs(_gains(first, second).mean()) <= precision for first, second in combinations(scores.values(), 2))


def are_known(scores: dict[str, Scores], precision: float, population: int) -> bool:
    """Tell whether every gap between two of the models is known to the precision."""
    for first, second in combinations(scores.values(), 2):
        gains = _gains(first, second)
        rows = len(gains)
        if not rows:
            return False
        # A row is added for each side, so that models which have agreed so far do not count as known to be equal.
        error = math.sqrt((np.square(gains - gains.mean()).sum() + 2) * (1 - rows / population)) / rows
        if Z * error > precision:
            return False
    return True


def _gains(first: Scores, second: Scores) -> Scores:
    gains = first - second
    return gains[~np.isnan(gains)]


def _mean(scores: Scores) -> float:
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if len(known) else 0.0


def _log_wealth(gains: Scores) -> float:
    values, counts = np.unique(gains, return_counts=True)
    return float(np.logaddexp.reduce(np.log1p(np.outer(_STAKES, values)) @ counts) - math.log(len(_STAKES)))
