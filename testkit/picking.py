"""Simulate picks by the product's own rules and order of rows, on models whose scores are known."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import norm

from rolleval.runs.prompts import draw
from rolleval.service import pick

_SUBSETS = 8


class Outcome(NamedTuple):
    keeps_the_best: bool
    requests: int


@cache
def _drawn(size: int, subset_rows: int) -> NDArray[np.intp]:
    by_subset = draw({str(number): subset_rows for number in range(_SUBSETS)}, size, seed=0)
    return np.concatenate([rows + int(name) * subset_rows for name, rows in by_subset.items()])


def simulate(skills: Sequence[float], likeness: float, seed: int, precision: float, subset_rows: int) -> Outcome:
    """`likeness` is how much of a row's difficulty all models share. The eight subsets differ in it too."""
    random = np.random.default_rng(seed)
    population = subset_rows * _SUBSETS
    difficulty = (random.normal(size=population) + np.repeat(np.linspace(-1, 1, _SUBSETS), subset_rows)) / 1.2
    luck = likeness**0.5 * difficulty + (1 - likeness) ** 0.5 * random.normal(size=(len(skills), population))
    right = {str(number): (luck[number] < norm.ppf(skill)).astype(float) for number, skill in enumerate(skills)}
    best = max(right, key=lambda name: right[name].sum())
    left = list(right)
    most = pick.most_rows(population, precision)
    size = 0
    requests = 0
    while True:
        before = size
        size = pick.next_size(size, most)
        requests = requests + len(left) * (size - before)
        drawn = _drawn(size, subset_rows)
        beaten = pick.models_behind({name: right[name][drawn] for name in left}, len(right))
        left = [name for name in left if name not in beaten]
        if len(left) == 1 or size == most or pick.are_within({n: right[n][drawn] for n in left}, precision, population):
            return Outcome(best in left, requests)
