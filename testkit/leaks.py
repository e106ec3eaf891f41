"""Draw the answers of made-up models, honest or with a leak, as the counts that the tests of contamination take.

The rows have the faults of the authors' generator. A model knows a row or guesses, and the same rows are hard for all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolleval.analysis.contamination_tests import (
    GapFinding,
    OrderFinding,
    Outcome,
    Releases,
    Rotations,
    find_order_effects,
    find_release_gaps,
    verdict_of,
)
from rolleval.datasets.arxivroll import LETTERS, split_subset
from rolleval.results import KeyFinding
from rolleval.scoring.memorised_keys import Pick, find_memorised_keys
from testkit.rows import published_counts

Numbers = NDArray[np.intp]
Flags = NDArray[np.bool_]
Weights = tuple[float, float, float, float]

RELEASES = ("2024b", "2025a", "2026a")
EVEN = (0.25, 0.25, 0.25, 0.25)
UNEVEN = (0.4, 0.3, 0.2, 0.1)

# A set of options is a number with a bit for each letter.
_ALL_OPTIONS = 0b1111
_LOTS = 1024
_FOUR_COPIES = 1 / 6
_WRONG_SEQUENCING_KEYS = 1 / 3
_STEADY_GUESSES = 0.5
_SUBSETS_SPREAD = 0.3


class MadeUpModel(NamedTuple):
    skill: float
    """The log-odds that it knows a row of middling difficulty."""
    taste: Weights = EVEN
    """How it chooses among the letters that seem equally good."""
    unread: float = 0.0
    """The share of its replies that hold no answer."""


@dataclass(frozen=True)
class Scenario:
    model: MadeUpModel
    reference: MadeUpModel
    keys: Weights = EVEN
    ease: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """What each release adds to the log-odds of knowing a row. 0.4 is some 8 points of knowledge."""


class Leak(NamedTuple):
    """The model gives the key for this share of a release's rows, if their options are in the published order."""

    release: str
    share: float


NO_LEAK = Leak("", 0.0)

_STRONG = MadeUpModel(2.0)
_MIDDLING = MadeUpModel(0.0)
SCENARIOS = {
    "strong": Scenario(_STRONG, MadeUpModel(1.5)),
    "weak": Scenario(MadeUpModel(-3.0, unread=0.1), _MIDDLING, ease=(-0.4, 0.0, 0.4)),
    "weak, fond of A, uneven keys": Scenario(MadeUpModel(-2.0, (0.7, 0.15, 0.1, 0.05)), _MIDDLING, UNEVEN),
    "strong, fond of A, uneven keys": Scenario(MadeUpModel(1.0, (0.55, 0.15, 0.15, 0.15)), _STRONG, UNEVEN),
    "strong, old releases easier": Scenario(MadeUpModel(0.8), MadeUpModel(-0.8), ease=(0.4, 0.2, 0.0)),
    "weak, old releases harder": Scenario(MadeUpModel(-0.8), MadeUpModel(0.8), ease=(-0.4, -0.2, 0.0)),
}
COMPACT = dict.fromkeys(published_counts(), 45)
"""About the compact set's 3,254 rows."""


class Findings(NamedTuple):
    keys: list[KeyFinding]
    orders: list[OrderFinding]
    gaps: list[GapFinding]
    inflation: dict[str, float]
    """What the leak has truly added to each release's score."""
    acc: dict[str, float]

    @property
    def is_accused(self) -> bool:
        return verdict_of(self.keys, self.orders, self.gaps) in ("contaminated", "suspected")


class _Rows(NamedTuple):
    subset: str
    key: Numbers
    true_options: Numbers
    """What a solver would take: the copies of a cloze row's key, and another option where a key is wrong."""
    ease: NDArray[np.float64]
    is_leaked: Flags


def random_sample(rows: int, random: np.random.Generator) -> dict[str, int]:
    """Return how many rows each subset has in a random sample of the full set."""
    counts = published_counts()
    drawn = random.multivariate_hypergeometric(list(counts.values()), rows)
    return {subset: int(count) for subset, count in zip(counts, drawn, strict=True) if count}


def key_findings(
    scenario: Scenario, counts: Mapping[str, int], random: np.random.Generator, leak: Leak = NO_LEAK
) -> list[KeyFinding]:
    """Make the test of keys alone, as after a plain run."""
    picks: Counter[Pick] = Counter()
    cloze = {subset: count for subset, count in counts.items() if subset.endswith("c")}
    for rows in _draw_rows(scenario, cloze, leak, random):
        honest = _answers(scenario.model, _options_in_mind(scenario.model, rows, random), random)
        picks.update(_picks(rows, np.where(rows.is_leaked, rows.key, honest)))
    return find_memorised_keys({"set": picks})["set"]


def all_findings(
    scenario: Scenario, counts: Mapping[str, int], random: np.random.Generator, leak: Leak = NO_LEAK
) -> Findings:
    """Make all three tests on the same answers, as for a run with `--rotate` and a reference."""
    model = scenario.model
    picks: Counter[Pick] = Counter()
    rotations: dict[str | None, Counter[Rotations]] = defaultdict(Counter)
    outcomes: dict[str, Counter[Outcome]] = defaultdict(Counter)
    right: Counter[str] = Counter()
    gained: Counter[str] = Counter()
    for rows in _draw_rows(scenario, counts, leak, random):
        release = split_subset(rows.subset)[0]
        in_mind = _options_in_mind(model, rows, random)
        honest = _answers(model, in_mind, random)
        answers = np.where(rows.is_leaked, rows.key, honest)
        is_right = answers == rows.key
        of_reference = _answers(scenario.reference, _options_in_mind(scenario.reference, rows, random), random)
        if rows.subset.endswith("c"):
            picks.update(_picks(rows, answers))
        rotations[release].update(_rotations(model, rows, in_mind, is_right, random))
        outcomes[release].update(_outcomes(rows.subset, is_right, of_reference == rows.key))
        right[release] += int(is_right.sum())
        gained[release] += int((is_right & (honest != rows.key)).sum())
    sizes = {release: counted.total() for release, counted in outcomes.items()}
    newest = outcomes.pop(RELEASES[-1])
    return Findings(
        keys=find_memorised_keys({"set": picks})["set"],
        orders=find_order_effects({"set": rotations})["set"],
        gaps=find_release_gaps({"set": Releases(old=outcomes, new={RELEASES[-1]: newest})})["set"],
        inflation={release: gained[release] / size for release, size in sizes.items()},
        acc={release: right[release] / size for release, size in sizes.items()},
    )


def _draw_rows(
    scenario: Scenario, counts: Mapping[str, int], leak: Leak, random: np.random.Generator
) -> Iterator[_Rows]:
    for subset, count in counts.items():
        release, _, task = split_subset(subset)
        key = _choices(scenario.keys)[_ALL_OPTIONS, random.integers(_LOTS, size=count)]
        other_option = 1 << (key + random.integers(1, 4, size=count)) % 4
        if task == "c":
            true_options = np.where(random.random(count) < _FOUR_COPIES, _ALL_OPTIONS, _ALL_OPTIONS ^ other_option)
        elif task == "s":
            true_options = np.where(random.random(count) < _WRONG_SEQUENCING_KEYS, other_option, 1 << key)
        else:
            true_options = 1 << key
        ease_of_subset = scenario.ease[RELEASES.index(release)] + random.normal(0, _SUBSETS_SPREAD)
        is_leaked = np.zeros(count, np.bool_)
        if release == leak.release:
            is_leaked = random.random(count) < leak.share
        yield _Rows(subset, key, true_options, random.normal(ease_of_subset, 1, count), is_leaked)


@cache
def _choices(weights: Weights) -> Numbers:
    """Tabulate the letter that each lot draws from each set of options, which is far quicker than drawing anew."""
    table = np.zeros((_ALL_OPTIONS + 1, _LOTS), np.intp)
    for options in range(1, _ALL_OPTIONS + 1):
        bounds = np.cumsum([weight if options >> letter & 1 else 0 for letter, weight in enumerate(weights)])
        table[options] = np.searchsorted(bounds / bounds[-1], (np.arange(_LOTS) + 0.5) / _LOTS)
    return table


def _options_in_mind(model: MadeUpModel, rows: _Rows, random: np.random.Generator) -> Numbers:
    """Return the options that the model chooses among. Some of its guesses follow an option wherever that is moved."""
    count = len(rows.key)
    knows = random.random(count) < 1 / (1 + np.exp(-model.skill - rows.ease))
    guess = np.where(random.random(count) < _STEADY_GUESSES, 1 << random.integers(4, size=count), _ALL_OPTIONS)
    return np.where(knows, rows.true_options, guess)


def _answers(model: MadeUpModel, options: Numbers, random: np.random.Generator) -> Numbers:
    """Return the position of each answer, or -1 where the reply holds none."""
    answers = _choices(model.taste)[options, random.integers(_LOTS, size=len(options))]
    if model.unread:
        answers[random.random(len(options)) < model.unread] = -1
    return answers


def _counted(*columns: tuple[Numbers | Flags, int]) -> Iterator[tuple[list[int], int]]:
    """Count the rows by their values in these columns, each of which comes with its number of values."""
    shape = [size for _, size in columns]
    counts = np.bincount(np.ravel_multi_index([values for values, _ in columns], shape))
    cells = np.flatnonzero(counts)
    return zip(np.transpose(np.unravel_index(cells, shape)).tolist(), counts[cells].tolist(), strict=True)


@cache
def _letters_in(options: int) -> str:
    return "".join(letter for position, letter in enumerate(LETTERS) if options >> position & 1)


@cache
def _hits_in(positions: int) -> tuple[bool, ...]:
    return tuple(letter in _letters_in(positions) for letter in LETTERS)


def _picks(rows: _Rows, answers: Numbers) -> dict[Pick, int]:
    is_read = answers >= 0
    cells = _counted((rows.true_options[is_read], 16), (rows.key[is_read], 4), (answers[is_read], 4))
    return {
        Pick(rows.subset, _letters_in(copies), LETTERS[key], LETTERS[answer]): count
        for (copies, key, answer), count in cells
    }


def _rotations(
    model: MadeUpModel, rows: _Rows, in_mind: Numbers, is_right: Flags, random: np.random.Generator
) -> dict[Rotations, int]:
    right_at = np.where(is_right, 1 << rows.key, 0)
    for shift in (1, 2, 3):
        key = (rows.key + shift) % 4
        moved = (in_mind << shift | in_mind >> 4 - shift) & _ALL_OPTIONS
        right_at |= np.where(_answers(model, moved, random) == key, 1 << key, 0)
    cells = _counted((rows.key, 4), (right_at, 16))
    return {Rotations(rows.subset, key, _hits_in(positions)): count for (key, positions), count in cells}


def _outcomes(subset: str, is_right: Flags, is_reference_right: Flags) -> dict[Outcome, int]:
    _, domain, task = split_subset(subset)
    cells = _counted((is_right, 2), (is_reference_right, 2))
    return {Outcome(task, domain, bool(own), bool(other)): count for (own, other), count in cells}
