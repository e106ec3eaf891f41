"""Choose the solved examples that `--shots` puts before a row, and pin the split that they come from."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain, zip_longest

from rolleval.config import DataConfig
from rolleval.datasets import folders
from rolleval.datasets.benchmark import SHOTS_SPLIT, Benchmark, Row
from rolleval.datasets.folders import usual_settle_seconds
from rolleval.datasets.own.layouts import SUBJECT_GROUPS
from rolleval.datasets.pinning import pin
from rolleval.datasets.seeded import shuffled
from rolleval.errors import InputError
from rolleval.store import datasets
from rolleval.store.files import Store
from rolleval.store.manifest import PinnedSubset

log = logging.getLogger(__name__)

_TYPE_FIELDS = ("task_type", "type")
_SPARE_SHOTS = 3


def usable_shots(pool: Sequence[Row], row: Row) -> list[Row]:
    """Return the shots that have a target and are not the row itself, under another id or order of its options."""
    return [shot for shot in pool if shot.target and _content(shot) != _content(row)]


def shots_for(pool: Sequence[Row], row: Row, count: int, seed: str) -> list[Row]:
    """Draw a row's shots from the task types in turn, so that the types stay even for as long as each has any left."""
    by_type: dict[str, list[Row]] = defaultdict(list)
    for shot in shuffled(usable_shots(pool, row), f"{seed} draw"):
        task_type = next((shot.meta[name] for name in _TYPE_FIELDS if name in shot.meta), "")
        by_type[task_type].append(shot)
    in_turns = [shot for shot in chain.from_iterable(zip_longest(*by_type.values())) if shot]
    return shuffled(in_turns[:count], f"{seed} order")


def count_questions(benchmark: Benchmark, rows: Iterable[Row]) -> Counter[int]:
    return Counter(_question(benchmark, row) for row in rows)


def can_be_spared(benchmark: Benchmark, row: Row, questions: Counter[int]) -> bool:
    """Tell whether a row can be a shot. Were its question in the run twice, a scored row would come with its answer."""
    return bool(row.target) and questions[_question(benchmark, row)] == 1


class SubjectShots:
    """Gives each row of a user's set the first rows of its own subject in the split for shots.

    `group` is the field of `meta` that names the subject, if both splits come in subjects. Otherwise a column
    such as `subject` is only a preference, and other rows make up for what it lacks.
    """

    def __init__(self, pool: Iterable[Row], group: str | None, count: int) -> None:
        self._groups = (group,) if group else SUBJECT_GROUPS
        self._count = count
        self._by_subject: dict[str, list[Row]] = defaultdict(list)
        self._first: list[Row] = []
        # A training split may be large, so only enough is kept to replace the shots that are the scored row itself.
        most = count + _SPARE_SHOTS
        for shot in pool:
            if not shot.target:
                continue
            of_subject = self._by_subject[self.subject_of(shot)]
            if len(of_subject) < most:
                of_subject.append(shot)
            if len(self._first) < most:
                self._first.append(shot)
        self._is_shared = group is None

    def subject_of(self, row: Row) -> str:
        return next((row.meta[group] for group in self._groups if group in row.meta), "")

    def first_of_subject(self, row: Row) -> list[Row]:
        """Return the first rows of a row's subject, even if the row itself is among them."""
        return self._candidates(row)[: self._count]

    def for_row(self, row: Row) -> list[Row]:
        """Return a row's shots, which are fewer than were asked for if the split has no more besides the row."""
        return usable_shots(self._candidates(row), row)[: self._count]

    def _candidates(self, row: Row) -> list[Row]:
        shots = self._by_subject.get(self.subject_of(row), [])
        if self._is_shared:
            return shots + [shot for shot in self._first if shot not in shots]
        return shots


def _question(benchmark: Benchmark, row: Row) -> int:
    # Rows of a user's set may share a stem such as "Which is true?", so there the options belong to the question.
    options = set(map(benchmark.option_field, row.letters)) if benchmark.tasks else set()
    return hash(tuple(sorted(text.strip() for name, text in row.inputs.items() if name not in options)))


def _content(row: Row) -> list[str]:
    return sorted(filter(None, map(str.strip, row.inputs.values())))


def own_shots(store: Store, config: DataConfig, benchmark: Benchmark) -> PinnedSubset | None:
    """Return the pinned split, or None if the set has none. Without `--data`, it is the one that `fetch` found."""
    name = benchmark.name
    if name in config.data:
        return _pin_from(store, config, benchmark, config.data[name])
    scored = datasets.read_listing(store, name, "test")
    if scored is None:
        return None
    shots = datasets.read_listing(store, name, SHOTS_SPLIT)
    if shots and shots.listed_at >= scored.listed_at:
        return shots.pinned.get(name)
    return _pin_from(store, config, benchmark, scored.origin)


def fetch_own_shots(store: Store, config: DataConfig, benchmark: Benchmark, location: str) -> None:
    """Keep the split for runs without `--data`. A fault in it must not hold up the runs that take no shots."""
    try:
        shots = _pin_from(store, config, benchmark, location)
    except InputError as error:
        log.warning("%s cannot be run with --shots: %s", benchmark.name, error)
        return
    pinned = {benchmark.name: shots} if shots else {}
    listing = datasets.Listing(origin=location, listed_at=datetime.now(UTC), offered=list(pinned), pinned=pinned)
    datasets.save_listing(store, benchmark.name, SHOTS_SPLIT, listing)


def _pin_from(store: Store, config: DataConfig, benchmark: Benchmark, location: str) -> PinnedSubset | None:
    if location.startswith(folders.ON_THE_HUB):
        # The hub's client is slow to import.
        from rolleval.datasets import huggingface

        snapshot = huggingface.snapshot_of_shots(benchmark, location)
    else:
        snapshot = folders.snapshot_of_shots(location, usual_settle_seconds())
    if snapshot is None:
        return None
    return pin(store, benchmark, SHOTS_SPLIT, benchmark.name, snapshot, config)
