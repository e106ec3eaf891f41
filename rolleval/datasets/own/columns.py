"""Work out which column of a user's set has which role, from `--columns`, the known layouts and the cells."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rolleval.config import ColumnRole
from rolleval.datasets.benchmark import BrokenRowError, RawRow
from rolleval.datasets.own.keys import COUNTS, WAYS, WITHHELD, is_filled
from rolleval.datasets.own.layouts import (
    LAYOUTS,
    OPTIONS_OR_KEYS,
    OTHER_IDS,
    PASSAGES_IF_PROSE,
    RIGHT_OPTION,
    SCORE_LISTS,
    SCORED_OPTIONS,
    USUAL,
    USUAL_FIXED_OPTIONS,
    WRONG_OPTIONS,
    FixedOptions,
    PublisherLayout,
    Roles,
)
from rolleval.datasets.own.options import SEPARATORS, has_scores, option_columns
from rolleval.errors import InputError, did_you_mean
from rolleval.text import excerpt

KEY_ROLES: tuple[ColumnRole, ...] = (*WAYS, "answer")
_ROLES_WITH_A_KEY: tuple[ColumnRole, ...] = (*KEY_ROLES, "correct", "scored")
LONGEST_GROUP = 100

_PASSAGE_WORDS = 3
_SENTENCE_WORDS = 6
_MOST_WORDS_KEPT = 20
_KEY_CHARS = 3
_NO_OPTIONS = ("tags", "keywords", "topics", "categories", "facts")


@dataclass
class Cells:
    """What one column's cells are like, over all the rows."""

    filled: int = 0
    numbers: int = 0
    strings: int = 0
    questions: int = 0
    most_words: int = 0
    most_chars: int = 0
    lists: int = 0
    separated: int = 0
    """The cells that are a text which may list several things."""
    is_object: bool = False
    lists_objects: bool = False
    has_scores: bool = False
    words: set[str] = field(default_factory=set)
    """The first few distinct cells that are one word, in small letters."""

    def add(self, value: Any) -> None:
        if isinstance(value, dict):
            self.is_object = True
        if isinstance(value, list) and value and isinstance(value[0], dict):
            self.lists_objects = True
        self.has_scores |= bool(value) and has_scores(value)
        if isinstance(value, dict | bytes) or not is_filled(value):
            return
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value).strip()
        self.filled += 1
        if isinstance(value, str):
            self.strings += 1
        if isinstance(value, str) and (text.startswith("[") or any(mark in text for mark in SEPARATORS)):
            self.separated += 1
        if isinstance(value, list) and len(value) > 1:
            self.lists += 1
        if re.fullmatch(r"(-1|\d{1,3})(\.0)?", text):
            self.numbers += 1
        if len(self.words) < _MOST_WORDS_KEPT and text.removesuffix(".0").isalnum():
            self.words.add(text.lower().removesuffix(".0"))
        if text.endswith(("?", "？")):
            self.questions += 1
        # Chinese and Japanese have no spaces, and about two characters to a word.
        words = len(text[:2000].split()) + len(re.findall("[\u3040-\u9fff]", text[:2000])) // 2
        self.most_words = max(self.most_words, words)
        self.most_chars = max(self.most_chars, len(text))

    @property
    def is_prose(self) -> bool:
        return self.most_words >= _SENTENCE_WORDS or self.most_chars > LONGEST_GROUP


class Columns:
    """Call `add` with every row, and then `settle`."""

    def __init__(self) -> None:
        self.cells: dict[str, Cells] = defaultdict(Cells)
        self.roles: dict[ColumnRole, list[str]] = {}
        self.has_stated_groups = False
        self.questions: dict[str, str] = {}
        """The questions that a publisher's catchwords stand for."""
        self._fixed_options: list[FixedOptions] = []
        self._options_without_keys: FixedOptions | None = None

    def add(self, row: RawRow) -> None:
        for name, value in row.items():
            self.cells[name].add(value)

    def settle(self, stated: Roles, label: str) -> None:
        """Give the columns their roles: first the `stated` ones, then a fitting layout's, then the usual ones."""
        for role, names in stated.items():
            for name in names:
                if name not in self.cells:
                    raise InputError(
                        f"--columns {role}={name}: {label} has no such column{did_you_mean(name, self.cells)}. "
                        f"It has: {self.listed}"
                    )
        layouts = [layout for layout in LAYOUTS if self._fits(layout)]
        for layout in layouts:
            self.questions |= layout.questions
            self._fixed_options += layout.fixed_options
            if layout.is_always_fixed:
                self._options_without_keys = layout.fixed_options[0]
        # Advice adds a role such as answer_index to a command that may have `answer` for the same column.
        stated = dict(sorted(stated.items(), key=lambda pair: pair[0] == "answer"))
        prose = (
            name for name in PASSAGES_IF_PROSE if name in self.cells and self.cells[name].most_words >= _PASSAGE_WORDS
        )
        usual: Roles = {**USUAL, "passage": (*USUAL["passage"], *prose)}
        self._give_all(stated, is_stated=True)
        for layout in layouts:
            self._give_all(layout.roles)
        self._give_all(self._roles_of_unusual_options())
        self._give_all(usual)
        self._give_all({"id": tuple(name for name in OTHER_IDS if name in self.cells)[:1]})
        self.has_stated_groups = "groups" in self.roles
        listed = self.of("options")
        if len(listed) == 1 and not self.has_keys:
            scores = SCORE_LISTS.get(listed[0], "")
            if scores in self.unused() and self.cells[scores].lists:
                self.take("ignore", [scores])
                self.reassign(listed[0], "options", "scored")
            elif self.cells[listed[0]].has_scores:
                self.reassign(listed[0], "options", "scored")

    @property
    def has_keys(self) -> bool:
        return any(self.cells[name].filled for role in _ROLES_WITH_A_KEY for name in self.of(role))

    def fixed_options(self, row: RawRow) -> FixedOptions | None:
        """Return the options that a key such as `yes` implies. For a row without a key, the other rows' keys do."""
        names = [name for role in KEY_ROLES for name in self.of(role)]
        words = {word for name in names for word in self.cells[name].words}
        keys = {str(row[name]).strip().lower().removesuffix(".0") for name in names if is_filled(row.get(name))}
        keys.discard(WITHHELD)
        known = (*self._fixed_options, *USUAL_FIXED_OPTIONS)
        fitting = [options for options in known if options.keys() >= keys and options.keys() & words]
        without_keys = None if keys else self._options_without_keys
        return max(fitting, key=lambda options: len(options.keys() & words), default=without_keys)

    def _roles_of_unusual_options(self) -> Roles:
        """Find the options of a file that has none under the usual names."""
        free = [name for name in self.cells if not any(name in names for names in self.roles.values())]
        has_usual = any(
            self.cells[name].filled or self.cells[name].is_object for name in USUAL["options"] if name in free
        )
        with suppress(BrokenRowError):
            has_usual = has_usual or bool(option_columns(free))
        if has_usual or any(role in self.roles for role in ("options", "scored", "incorrect")):
            return {}
        scored = [name for name in SCORED_OPTIONS if name in free and not self.cells[name].lists]
        if scored:
            return {"scored": (scored[0],), "ignore": tuple(scored[1:])}
        wrong = tuple(name for name in free if re.fullmatch(WRONG_OPTIONS, name))
        right = [*self.of("correct"), *(name for name in RIGHT_OPTION if name in free)]
        if wrong and right:
            return {"correct": (right[0],), "incorrect": wrong}
        has_other_key = self.has_keys or any(name in USUAL["answer"] for name in free if name not in OPTIONS_OR_KEYS)
        for name in OPTIONS_OR_KEYS:
            cells = self.cells[name] if name in free else Cells()
            if cells.is_object or cells.lists_objects or (cells.lists and has_other_key):
                return {"options": (name,)}
        return {}

    def _give_all(self, roles: Roles, *, is_stated: bool = False) -> None:
        """Give the roles that no earlier call has given."""
        has_key = any(role in self.roles for role in _ROLES_WITH_A_KEY)
        for role, names in roles.items():
            if role == "ignore" or not (role in self.roles or (has_key and role in KEY_ROLES)):
                self._give(role, names, is_stated=is_stated)

    @property
    def listed(self) -> str:
        return excerpt(", ".join(name for name, cells in self.cells.items() if not cells.is_object), 200)

    def of(self, role: ColumnRole) -> list[str]:
        return self.roles.get(role, [])

    def take(self, role: ColumnRole, names: list[str]) -> None:
        self.roles[role] = list(dict.fromkeys([*self.of(role), *names]))

    def reassign(self, name: str, old: ColumnRole, new: ColumnRole) -> None:
        self.roles[old].remove(name)
        self.take(new, [name])

    def unused(self) -> list[str]:
        """Return the columns without a role. An object stands for its fields, and has a role if they do."""
        used = {name for names in self.roles.values() for name in names}
        return [
            name
            for name, cells in self.cells.items()
            if not (name in used or name.partition(".")[0] in used or cells.is_object)
        ]

    def advice(self, **known: str) -> str:
        """List the columns, and the `--columns` that seems to settle the roles which none of them has yet."""
        guesses = dict(known)
        free = {
            name: self.cells[name] for name in self.unused() if self.cells[name].filled and name not in known.values()
        }
        texts = [name for name, cells in free.items() if not cells.lists]
        if not self.of("question") and texts:
            guesses["question"] = max(texts, key=lambda name: (free[name].questions, free[name].most_words))
            del free[guesses["question"]]
        has_key = bool(known) or any(self.of(role) for role in _ROLES_WITH_A_KEY)
        short = [
            name for name, cells in free.items() if cells.most_chars <= _KEY_CHARS and name not in self._siblings(free)
        ]
        if short and not has_key:
            guesses["answer"] = short[-1]
            del free[short[-1]]
        if not (self.of("options") or self.of("incorrect") or self.of("scored") or known):
            lists = [name for name, cells in free.items() if cells.lists or cells.separated == cells.filled]
            options = lists[:1] or self._siblings(free) or (list(free) if len(free) > 1 else [])
            if not options:
                return (
                    f"Its columns are: {self.listed}. rolleval runs only multiple-choice sets, whose options are in "
                    "columns, in a list, or at the end of the question as (A), (B) and so on"
                )
            guesses["incorrect" if self.of("correct") else "options"] = ",".join(options)
        if any(name.endswith(("?", "？")) for name in self.cells):
            numbers = {name: str(number) for number, name in enumerate(self.cells, 1)}
            guesses = {
                role: ",".join(numbers.get(name, name) for name in names.split(",")) for role, names in guesses.items()
            }
            return f"Its first line reads like a row. If it is no header, give numbers, so add: {_flag(guesses)}"
        return f"Its columns are: {self.listed}. If this is right, add: {_flag(guesses)}"

    @property
    def may_hold_options(self) -> bool:
        """Whether columns without a role look like options, which must then not be taken from the question."""
        free = [name for name in self.unused() if self.cells[name].filled]
        return bool(self._siblings(free)) or any(self.cells[name].lists and name not in _NO_OPTIONS for name in free)

    @staticmethod
    def _siblings(names: Iterable[str]) -> list[str]:
        """Return the most names that differ only in their last character, if there are two."""
        by_start = defaultdict(list)
        for name in names:
            by_start[name[:-1]].append(name)
        most = max(by_start.values(), key=len, default=[])
        return most if len(most) > 1 else []

    def _fits(self, layout: PublisherLayout) -> bool:
        """A layout that says how its key counts fits only where the keys are numbers."""
        if not all(name in self.cells for name in layout.signs):
            return False
        names = [name for role in COUNTS for name in layout.roles.get(role, ())]
        keys = [self.cells[name] for name in names if name in self.cells]
        if layout.has_integer_keys and any(cells.strings for cells in keys):
            return False
        return all(cells.numbers == cells.filled for cells in keys)

    def _give(self, role: ColumnRole, names: tuple[str, ...], *, is_stated: bool) -> None:
        used = {name for of_role in self.roles.values() for name in of_role}
        free = [name for name in names if name in self.cells and name not in used]
        if role == "question":
            free = [name for name in free if not self.cells[name].is_object]
            # A second name for the question is one only in rows that lack the first.
            if free and self.cells[free[0]].filled >= max(cells.filled for cells in self.cells.values()):
                free = free[:1]
        if free or is_stated:
            self.take(role, free)


def _flag(roles: Mapping[str, str]) -> str:
    return shlex.join(["--columns", *(f"{role}={names}" for role, names in roles.items())])
