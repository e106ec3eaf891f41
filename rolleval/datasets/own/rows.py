"""Read the rows of a user's set. Its files are surveyed first, since one row cannot say how its key is meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import PurePosixPath
from string import ascii_uppercase
from typing import Any

from rolleval.advice import for_the_reader, option_name
from rolleval.config import ColumnRole
from rolleval.datasets.benchmark import TEXT_ID, Benchmark, BrokenRowError, RawRow, Row, sums_up_other_options
from rolleval.datasets.fields import fold, nested, quoted, scalar_text
from rolleval.datasets.file_formats import LocalFile, RowReader, format_of, open_rows
from rolleval.datasets.multiple_choice import Item, row_of_item
from rolleval.datasets.own.benchmark import (
    ALL_SUBJECTS,
    SUBJECT,
    cyrillic_labels,
    subject_of,
    with_own_instruction,
    with_several_keys,
)
from rolleval.datasets.own.columns import KEY_ROLES, LONGEST_GROUP, Columns
from rolleval.datasets.own.keys import (
    WAYS,
    InnerLabels,
    Key,
    Way,
    check_irregular_labels,
    inner_labels,
    is_filled,
    readings,
)
from rolleval.datasets.own.layouts import NEVER_A_TEXT, SEVERAL_QUESTIONS, USUAL, Roles
from rolleval.datasets.own.options import RightAndWrong, RowOptions, listed_options, option_columns
from rolleval.datasets.seeded import shuffled
from rolleval.errors import InputError
from rolleval.text import excerpt

FILE_NAME = "the file's name"
"""What stands for the names of the files among a set's columns."""

_MOSTLY = 0.9
_ROWS_WITH_A_ZERO = 20
"""Among this many keys that count from 0, a 0 is all but certain."""


class OwnFile:
    def __init__(self, file: LocalFile, stated: Roles, encoding: str | None) -> None:
        self.label = file.label
        self._file = file
        self._encoding = encoding
        self._required: tuple[str, ...] = ()
        self.has_header = True
        self.roles: Roles = {}
        """The roles that follow from a table having no header."""
        if format_of(PurePosixPath(file.label)) == "table":
            self._find_header(stated)

    def open(self) -> AbstractContextManager[RowReader]:
        return open_rows(self._file, self._required, self._encoding, has_header=self.has_header)

    def _find_header(self, stated: Roles) -> None:
        names = [name for columns in stated.values() for name in columns]
        self.has_header = False
        if "question" in stated and all(name.isdecimal() for name in names):
            return
        cells = [str(cell).strip() for cell in (self._first_row() or {}).values()]
        while cells and not cells[-1]:
            cells.pop()
        if _is_a_row_of_mmlu(cells):
            *options, answer = map(str, range(2, len(cells) + 1))
            self.roles = {"question": ("1",), "options": tuple(options), "answer_letter": (answer,)}
            return
        # The header may stand below some lines of title. If no line names a question, it is the first.
        self.has_header = True
        self._required = ("|".join(stated.get("question") or USUAL["question"]),)
        if not self._first_row():
            self._required = ()

    def _first_row(self) -> RawRow | None:
        # Any fault of the file is met again, and reported, when all of it is read.
        with suppress(InputError), self.open() as rows:
            return next(iter(rows), None)
        return None


def questions_in(raw: RawRow) -> Iterator[dict[str, Any]]:
    """Yield a row's questions. Each object's fields are also given under names with a dot, such as `question.stem`."""
    row = dict(raw)
    if "instruction" in raw:
        for name in ("inputs", "meta"):
            if name in raw:
                row[name] = nested(raw, name)
    for name, value in list(row.items()):
        if isinstance(value, dict):
            row |= {f"{name}.{fold(str(field))}": inner for field, inner in value.items()}
    if not isinstance(row.get("questions"), list):
        yield row
        return
    lists = {new: row.pop(old) for old, new in SEVERAL_QUESTIONS.items() if old in row}
    if not all(isinstance(values, list) and len(values) == len(lists["question"]) for values in lists.values()):
        raise BrokenRowError(f"{', '.join(SEVERAL_QUESTIONS)} must be lists of the same length")
    for number, values in enumerate(zip(*lists.values(), strict=True), 1):
        question = row | dict(zip(lists, values, strict=True))
        if "id" in row:
            question["id"] = f"{row['id']} #{number}"
        yield question


def _is_a_row_of_mmlu(cells: list[str]) -> bool:
    """Tell whether a table's first line is a question, its options and a letter, rather than names of columns."""
    if len(cells) < 4 or not re.fullmatch("[A-Z]", cells[-1]):
        return False
    ends_like_a_header = cells[-2] == chr(ord(cells[-1]) - 1) and len(cells[0].split()) < 2
    is_header = ends_like_a_header or fold(cells[0]) in USUAL["question"]
    return not is_header and ord(cells[-1]) - ord("A") < len(cells) - 2


def subject_group_of(columns: Collection[str], *, has_subject_files: bool) -> str | None:
    """Return the group that has the files' names. It is `subject`, unless a column is called so."""
    if not has_subject_files:
        return None
    return "file" if SUBJECT in columns else SUBJECT


class OwnReading:
    def __init__(
        self,
        benchmark: Benchmark,
        files: Sequence[LocalFile],
        stated: Mapping[ColumnRole, Sequence[str]],
        encoding: str | None,
        *,
        has_subject_files: bool = False,
    ) -> None:
        self._name = benchmark.name
        self._stated: Roles = {role: tuple(map(fold, names)) for role, names in stated.items()}
        self._files = {file.label: OwnFile(file, self._stated, encoding) for file in files}
        self._subjects = {label: subject_of(PurePosixPath(label)) for label in self._files}
        self._has_subjects = has_subject_files or len(set(self._subjects.values())) > 1
        self._columns = Columns()
        self._spellings: dict[tuple[str, str], str] = {}
        self._rows = 0
        self._labelled_rows = 0
        self._has_several_keys = False
        self._ways: dict[str, set[Way]] = defaultdict(lambda: set(WAYS))
        """For each column that is or might be the key, the ways of reading it that fit every row."""
        self._option_columns: dict[str, None] = {}
        self._disagreements: Counter[str] = Counter()
        self._each_row(self._columns.add)
        first = next(iter(self._files.values()))
        if not self._columns.cells:
            raise InputError(f"{first.label} has no rows")
        self._columns.settle({**first.roles, **self._stated}, first.label)
        self._right_and_wrong = RightAndWrong(self._columns.of("correct"), self._columns.of("incorrect"))
        if self._columns.of("correct"):
            self._each_row(self._right_and_wrong.add)
        self._each_row(self._survey)
        self._reconsider_keys_from_zero()
        self._columns.take("options", list(self._option_columns))

    def open(self, file: LocalFile) -> AbstractContextManager[RowReader]:
        return self._files[file.label].open()

    def rows(self, file: LocalFile, raw: RawRow, position: int, prompts: Sequence[str]) -> Iterator[Row]:
        for number, row in enumerate(questions_in(raw), position):
            yield self._row(row, self._subjects[file.label], number, prompts)

    @property
    def columns(self) -> dict[str, str]:
        """What each column has become."""
        words = {"ignore": "left out", "correct": "the right option", "incorrect": "wrong option", "groups": "group"}
        became = {name: words.get(role, role) for role, names in self._columns.roles.items() for name in names}
        for role in KEY_ROLES:
            for name in self._columns.of(role):
                ways = self._ways_of(name, role)
                became[name] = "key" + (f" ({WAYS[min(ways)]})" if len(ways) == 1 else "")
        became |= {name: "group" if self._is_group(name) else "left out" for name in self._columns.unused()}
        if self._columns.of("instruction"):
            became |= {
                name: "in the prompt, if that names it" for name in self._columns.unused() if name.startswith("inputs.")
            }
        if self._has_subjects:
            became[FILE_NAME] = "group"
        return became

    @property
    def subject_group(self) -> str | None:
        """The group that divides a folder's rows into subjects. In a folder `all`, a column does that."""
        if set(self._subjects.values()) == {ALL_SUBJECTS} and SUBJECT in self._columns.cells:
            return SUBJECT
        return subject_group_of(self._columns.cells, has_subject_files=self._has_subjects)

    @property
    def warnings(self) -> list[str]:
        columns = self._columns
        warnings = []
        prose = [
            name for name in columns.unused() if columns.cells[name].is_prose and name.partition(".")[0] != "inputs"
        ]
        if prose and not columns.has_stated_groups:
            warnings.append(
                f"In {self._name}, the prompts leave out the text in {excerpt(', '.join(prose), 200)}. If that is a "
                f"passage, add {_column_role('passage', prose[0])}, and otherwise "
                f"{_column_role('ignore', ','.join(prose[:5]))}."
            )
        for name, count in self._disagreements.items():
            warnings.append(
                f"In {count:,} of the rows of {self._name}, the column {name} names another option than the key does. "
                f"If it is the true key, add {_column_role('answer', name)}."
            )
        for name in self._right_and_wrong.doubtful_columns:
            warnings.append(
                f"In {self._name}, each cell of {name} is one wrong option, though some have a semicolon, a bar or a "
                f"line break. If those hold several, rename the column to wrong_options, also in "
                f"{option_name('columns')}."
            )
        return warnings

    def _each_row(self, visit: Callable[[RawRow], None]) -> None:
        for file in self._files.values():
            with file.open() as rows:
                for raw in rows:
                    for row in questions_in(raw):
                        visit(row)

    def _survey(self, row: RawRow) -> None:
        """Note whether a row's options carry labels, and rule out the ways of reading keys that do not fit it."""
        columns = self._columns
        self._rows += 1
        options = self._options(row)
        if not columns.of("question"):
            columns.take("options", list(self._option_columns))
            raise columns.refusal("no column is known to hold the question")
        inner = inner_labels(options)
        if options.without_labels_in_front() or (inner and not inner.have_gaps):
            self._labelled_rows += 1
        keyed = [name for role in KEY_ROLES for name in columns.of(role)]
        for name in {*keyed, *self._possible_keys()} & row.keys():
            if is_filled(row[name]):
                found = self._readings(row[name], options, is_known_key=name in keyed)
                self._ways[name] &= found.keys()
                if name in keyed and found and all(len(key) > 1 for key in found.values()):
                    self._has_several_keys = True

    def _reconsider_keys_from_zero(self) -> None:
        """Stop counting keys from 0 on a publisher's word, if the rows suggest that the columns' names are chance."""
        for name in list(self._columns.of("answer_index")):
            if name == "answer_index" or name in self._stated.get("answer_index", ()):
                continue
            ways = self._ways[name]
            is_long = self._columns.cells[name].filled >= _ROWS_WITH_A_ZERO
            counts_from_one = "answer_number" in ways and (is_long or "answer_index" not in ways)
            if self._columns.cells[name].filled and ("answer_text" in ways or counts_from_one):
                self._columns.reassign(name, "answer_index", "answer")

    @property
    def _is_labelled(self) -> bool:
        return self._labelled_rows >= _MOSTLY * self._rows

    def _misplaced_labels(self, options: RowOptions) -> InnerLabels | None:
        """Return the labels in a row's options, if they are labels and differ from the options' places."""
        inner = inner_labels(options)
        if inner and not inner.are_in_place and (inner.are_unmistakable or self._is_labelled):
            return inner
        return None

    def _possible_keys(self) -> list[str]:
        """Return the columns without a role, if no column that is known as a key has one and none was ruled out."""
        columns = self._columns
        has_key = any(columns.cells[name].filled for role in (*KEY_ROLES, "correct") for name in columns.of(role))
        if has_key or any(role in self._stated for role in KEY_ROLES):
            return []
        return [name for name in columns.unused() if columns.cells[name].filled and name not in self._option_columns]

    def _readings(self, value: Any, options: RowOptions, *, is_known_key: bool = True) -> dict[Way, Key]:
        try:
            bare = options.without_labels_in_front()
            found = (readings(value, bare) if bare else {}) | readings(value, options)
            inner = self._misplaced_labels(options)
            if inner:
                found = inner.corrected(found, value, options)
            elif not bare and "answer_letter" in found and not inner_labels(options):
                check_irregular_labels(options, value, found["answer_letter"], is_labelled=self._is_labelled)
        except BrokenRowError:
            if is_known_key:
                raise
            return {}
        # Where the options are labelled with numbers, a number is a label.
        has_numbers = any(label.isdecimal() for label in options.labels)
        unmeant = [way for way in ("answer_index", "answer_number") if has_numbers and way not in self._columns.roles]
        return {way: key for way, key in found.items() if way not in unmeant}

    def _options(self, row: RawRow) -> RowOptions:
        columns = self._columns
        if columns.of("correct"):
            return RowOptions(self._right_and_wrong.options(row), [])
        named = [name for name in columns.of("options") if name not in self._option_columns]
        if len(named) > 1 and ("options" in self._stated or named[0].isdecimal()):
            return RowOptions([scalar_text(row.get(name), "an option") for name in named], []).without_trailing_blanks()
        cell = next((row[name] for name in named if row.get(name) is not None), None)
        if cell is not None:
            return listed_options(cell).without_trailing_blanks()
        taken = {name for names in columns.roles.values() for name in names} - self._option_columns.keys()
        pairs = option_columns(row.keys() - taken)
        if not pairs:
            raise columns.refusal("the row has no options")
        self._option_columns |= dict.fromkeys(name for name, _ in pairs)
        texts = [scalar_text(row[name], "an option") for name, _ in pairs]
        # In MERA's layout, option_a is А in one task and A in another, as the instruction says.
        is_cyrillic = re.search(r"(?<!\w)А[.):]?\s*\{option_a\}", str(row.get("instruction")))
        labels = [label for _, label in pairs]
        if is_cyrillic:
            labels = list(cyrillic_labels(str(row["instruction"])).lower())
        return RowOptions(texts, labels).without_trailing_blanks()

    def _row(self, row: RawRow, subject: str, position: int, prompts: Sequence[str]) -> Row:
        columns = self._columns
        options = self._options(row)
        candidates = (scalar_text(row.get(name), name) for name in columns.of("question"))
        question = next((text for text in candidates if text.strip()), "")
        passages = [_text_of(row.get(name), name) for name in columns.of("passage")]
        key: Key
        if columns.of("correct"):
            order = shuffled(range(len(options.texts)), question)
            order.sort(key=lambda index: sums_up_other_options(options.texts[index]))
            options = RowOptions([options.texts[index] for index in order], [])
            key = (order.index(0),)
        else:
            key = self._key(row, options)
            inner = self._misplaced_labels(options)
            if inner:
                key = tuple(sorted(inner.order.index(place) for place in key))
                options = inner.sorted_options(options)
        if self._is_labelled:
            options = options.without_labels_in_front() or options
        stated_id = next((scalar_text(row[name], "the id") for name in columns.of("id") if name in row), "").strip()
        row_id = re.sub(r"^(-?\d+)\.0+$", r"\1", stated_id)
        item = Item(
            question="\n\n".join(filter(str.strip, [*passages, question])) if question else "",
            options=options.texts,
            answer=key[0] if key else None,
            id=f"{subject}/{row_id}" if row_id and self._has_subjects else row_id,
            groups=self._groups(row, subject),
        )
        made = row_of_item(item, position)
        if self._has_several_keys:
            made = with_several_keys(made, "; ".join(ascii_uppercase[index] for index in key) or None)
        if columns.of("instruction") and is_filled(row.get("instruction")):
            made = with_own_instruction(made, row, list(self._option_columns), prompts)
        return made

    def _key(self, row: RawRow, options: RowOptions) -> Key:
        """Return a row's key, which is empty if it has none. One that is unreadable or ambiguous is refused."""
        filled = [(name, role) for role in KEY_ROLES for name in self._columns.of(role) if is_filled(row.get(name))]
        if not filled:
            name = next((name for name in self._possible_keys() if self._ways[name]), None)
            if name:
                problem = (
                    f"no column is known to hold the key, but {name} could (`--columns answer=` says that none does)"
                )
                raise self._columns.refusal(problem, answer=name)
            return ()
        keys = {name: self._keys_in(name, role, row[name], options) for name, role in filled}
        # A column that can be read in one way only settles another that can be read in several.
        name = next((name for name, found in keys.items() if len(found) == 1), filled[0][0])
        if not keys[filled[0][0]]:
            name = filled[0][0]
        if len(keys[name]) != 1:
            raise self._unreadable(name, row[name], options)
        self._disagreements.update(other for other, found in keys.items() if found and not keys[name] <= found)
        return min(keys[name])

    def _keys_in(self, name: str, role: ColumnRole, value: Any, options: RowOptions) -> set[Key]:
        """Return every key that a cell may mean. A doubtful number also gives `(-1,)`, which makes it ambiguous."""
        found = self._readings(value, options)
        ways = self._ways_of(name, role)
        keys = {key for way, key in found.items() if way in ways}
        # Unless the whole file has shown how its numbers count, one that fits this row in one way may still be a slip.
        is_count = found.keys() & ways & {"answer_index", "answer_number"} and "answer_letter" not in found
        is_unsure = is_count and role == "answer" and not self._ways[name] and "answer_text" not in found
        return keys | {(-1,)} if is_unsure else keys

    def _ways_of(self, name: str, role: ColumnRole) -> set[Way]:
        stated = {way for way in WAYS if way == role}
        if stated:
            return stated
        possible = {way for way in WAYS if not (way == "answer_text" and name in NEVER_A_TEXT)}
        return possible & self._ways[name] or possible

    def _unreadable(self, name: str, value: Any, options: RowOptions) -> BrokenRowError:
        found = self._readings(value, options)
        if not found or name not in self._columns.of("answer"):
            return BrokenRowError(
                f"the answer {quoted(value)} names none of the row's options. If the column {name} does not hold the "
                "key, name that with --columns answer=COLUMN"
            )
        counts = {"answer_index", "answer_number"}
        offered = found.keys() | (counts if counts & found.keys() else set())
        choices = ", or ".join(f"--columns {way}={name} for {words}" for way, words in WAYS.items() if way in offered)
        return BrokenRowError(f"the answer {quoted(value)} can be read in more than one way. Add {choices}")

    def _is_group(self, name: str) -> bool:
        cells = self._columns.cells[name]
        parent, dot, _ = name.partition(".")
        is_nested = dot and parent != "meta" and parent in self._columns.cells
        is_plain = not (cells.lists or is_nested or parent == "inputs") and cells.most_chars <= LONGEST_GROUP
        return bool(is_plain and cells.filled and name != TEXT_ID and not self._columns.has_stated_groups)

    def _groups(self, row: RawRow, subject: str) -> dict[str, str]:
        names = self._columns.of("groups") or filter(self._is_group, self._columns.unused())
        groups = {name.removeprefix("meta."): row[name] for name in names if not isinstance(row.get(name), list | None)}
        group = subject_group_of(self._columns.cells, has_subject_files=self._has_subjects)
        if group and subject:
            groups[group] = subject
        texts = {name: " ".join(scalar_text(value, name).split()) for name, value in groups.items()}
        # Values that differ only in letter case or spaces are one group, which is spelt as it was first.
        return {
            name: self._spellings.setdefault((name, text.casefold().replace(" ", "")), text)
            for name, text in texts.items()
        }


def _text_of(value: Any, name: str) -> str:
    return "\n".join(scalar_text(item, name) for item in value) if isinstance(value, list) else scalar_text(value, name)


def _column_role(role: str, column: str) -> str:
    return for_the_reader(f"--columns {role}={column}", f'{role} = "{column}" to `columns` in the watch file')
