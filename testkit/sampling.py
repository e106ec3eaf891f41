"""`--precision` on a set whose right and wrong rows are known, by the functions that a run uses."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from rolleval.pipeline.selection import first_size, next_size
from rolleval.results import Metric
from rolleval.runs.prompts import draw
from rolleval.scoring.statistics import share

Rights = Mapping[str, NDArray[np.bool_]]


def made_up_model(counts: Mapping[str, int], score: float, spread: float) -> Rights:
    """Subsets differ by up to `spread`. The right rows come first, which only a shuffled sample gets past."""
    scores = score + spread * np.random.default_rng(0).uniform(-1, 1, len(counts))
    return {name: np.arange(count) < own * count for (name, count), own in zip(counts.items(), scores, strict=True)}


def full_score(rights: Rights) -> float:
    return float(np.concatenate(list(rights.values())).mean())


def sample_until(rights: Rights, precision: float, seed: int) -> tuple[int, Metric]:
    counts = {name: len(rows) for name, rows in rights.items()}
    population = sum(counts.values())
    size = first_size(population, precision)
    while True:
        hits = sum(int(rights[name][places].sum()) for name, places in draw(counts, size, seed).items())
        larger = next_size(size, hits / size, population, precision)
        if larger == size:
            return size, share(hits, size, size / population)
        size = larger
