"""Read the rows of a user's set. Its files are surveyed first, since one row cannot say how its key is meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import PurePosixPath
from string import ascii_uppercase
from typing import Any

from rolleval.advice import for_the_reader, option_name
from rolleval.config import ColumnRole
from rolleval.datasets.benchmark import (
    TEXT_ID,
    Benchmark,
    BrokenRowError,
    RawRow,
    Row,
    UnclearFileError,
    sums_up_other_options,
)
from rolleval.datasets.fields import WHOLE_NUMBER, fold, folded, nested, quoted, scalar_text
from rolleval.datasets.file_formats import LocalFile, OnBrokenLine, RowReader, is_table, open_rows, refuse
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
    COUNTS,
    KEY_LABELS,
    ROLE_LABELS,
    WAYS,
    WITHHELD,
    InnerLabels,
    Key,
    Way,
    check_irregular_labels,
    inner_labels,
    is_filled,
    readings,
)
from rolleval.datasets.own.label_files import LabelledRows, Labels, holds_labels, labels_beside
from rolleval.datasets.own.layouts import NEVER_A_TEXT, SCORED_OPTIONS, SEVERAL_QUESTIONS, USUAL, Roles
from rolleval.datasets.own.options import (
    RightAndWrong,
    RowOptions,
    listed_options,
    option_columns,
    options_inside,
    scored_options,
)
from rolleval.datasets.seeded import shuffled
from rolleval.errors import InputError
from rolleval.text import excerpt

FILE_NAME = "the file's name"
"""What stands for the names of the files among a set's columns."""

_MOSTLY = 0.9
_ROWS_WITH_A_ZERO = 20
"""Among this many keys that count from 0, a 0 is all but certain."""


class OwnFile:
    def __init__(self, file: LocalFile, stated: Roles, encoding: str | None, labels: LocalFile | None) -> None:
        self.label = file.label
        self._file = file
        self._encoding = encoding
        self._required: tuple[str, ...] = ()
        self.has_header = True
        self.roles: Roles = {}
        """The roles that follow from a table having no header."""
        self.labels: Labels | None = None
        if is_table(file, encoding):
            self._find_header(stated)
        if labels and not self._has_keys(stated):
            self.labels = Labels(labels, encoding)

    @contextmanager
    def open(self, on_broken: OnBrokenLine) -> Iterator[RowReader]:
        # If a line were skipped, all later rows would get the labels of others.
        on_broken = refuse if self.labels else on_broken
        with open_rows(
            self._file, self._required, self._encoding, has_header=self.has_header, on_broken=on_broken
        ) as rows:
            yield LabelledRows(rows, self.labels) if self.labels else rows

    def _has_keys(self, stated: Roles) -> bool:
        """Tell whether the file has keys of its own, or the user has said that it has none."""
        if self.roles or any(role in stated and not stated[role] for role in KEY_ROLES):
            return True
        names = {name for roles in (USUAL, stated) for role in (*KEY_ROLES, "correct") for name in roles.get(role, ())}
        first = self._first_row() or {}
        return any(is_filled(first.get(name)) and str(first[name]) != WITHHELD for name in names)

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
        if self._first_row():
            return
        self._required = ()
        if len(cells) == 1 and self.label.lower().endswith(".txt"):
            raise InputError(
                f"{self.label} is neither JSON lines nor a table, since its first line is a single cell. "
                "Write each question on one line, with its options and its key, as JSON or CSV"
            )

    def _first_row(self) -> RawRow | None:
        # Any fault of the file is met again, and reported, when all of it is read.
        with suppress(InputError), self.open(refuse) as rows:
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
        if isinstance(value, dict) and name not in SCORED_OPTIONS:
            row |= {f"{name}.{fold(str(field))}": inner for field, inner in value.items()}
    if not isinstance(row.get("questions"), list):
        yield row
        return
    if all(isinstance(question, dict) for question in row["questions"]):
        shared = {name: value for name, value in row.items() if name != "questions"}
        for question in row["questions"]:
            yield from questions_in(shared | folded(question.items()))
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
        by_name = {file.label: file for file in files}
        of_rows = [name for name in by_name if not holds_labels(name)] or list(by_name)
        of_labels = by_name.keys() - of_rows
        self._files = {
            name: OwnFile(
                by_name[name], self._stated, encoding, by_name.get(labels_beside(name, of_labels, of_rows) or "")
            )
            for name in of_rows
        }
        self.files = [by_name[name] for name in of_rows]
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
        self._ids = _Ids()
        self._has_numbers_as_labels = False
        self._readable: set[str] = set()
        """The columns that name an option in at least one row."""
        self._rows_with_the_right_one_first = 0
        self._rows_with_null_scores = 0
        self._withholding: set[str] = set()
        """The columns in which -1 is no option's text, and so stands for a withheld key."""
        self._keyed_with_minus_one: set[str] = set()
        self._each_row(self._columns.add)
        first = next(iter(self._files.values()))
        if not self._columns.cells:
            # If every line is broken, the first says more than that there are no rows.
            with first.open(refuse) as rows:
                next(iter(rows), None)
            raise InputError(f"{first.label} has no rows")
        self._columns.settle({**first.roles, **self._stated}, first.label)
        self._right_and_wrong = RightAndWrong(self._columns.of("correct"), self._columns.of("incorrect"))
        if self._columns.of("correct"):
            self._each_row(self._right_and_wrong.add)
        self._each_row(self._survey)
        for name in self._keyed_with_minus_one - self._withholding:
            self._ways[name] &= {"answer_text"}
        self._reconsider_publishers_counts()
        self._columns.take("options", list(self._option_columns))

    def open(self, file: LocalFile, on_broken: OnBrokenLine) -> AbstractContextManager[RowReader]:
        return self._files[file.label].open(on_broken)

    def questions(self, raw: RawRow) -> Iterable[RawRow]:
        return questions_in(raw)

    def row(self, file: LocalFile, question: RawRow, position: int, prompts: Sequence[str]) -> Row:
        return self._row(question, self._subjects[file.label], position, prompts)

    @property
    def columns(self) -> dict[str, str]:
        """What each column has become."""
        became = {name: ROLE_LABELS.get(role, role) for role, names in self._columns.roles.items() for name in names}
        for role in KEY_ROLES:
            for name in self._columns.of(role):
                ways = self._ways_of(name, role)
                became[name] = KEY_LABELS[min(ways)] if len(ways) == 1 else "key"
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
        if self._rows_with_null_scores:
            warnings.append(
                f"In {self._rows_with_null_scores:,} of the rows of {self._name}, options whose score is null are left "
                "out. That is right where Parquet or Arrow has filled in the options of other rows. Otherwise give "
                "each a score."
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
            # A broken row is reported when the rows are made.
            with file.open(lambda _: None) as rows:
                for raw in rows:
                    with suppress(BrokenRowError):
                        for row in questions_in(raw):
                            with suppress(BrokenRowError):
                                visit(row)

    def _survey(self, row: RawRow) -> None:
        """Note whether a row's options carry labels, and rule out the ways of reading keys that do not fit it."""
        columns = self._columns
        self._ids.add(self._stated_id(row))
        options = self._options(row)
        self._rows += 1
        self._rows_with_null_scores += options.has_null_scores
        self._has_numbers_as_labels |= any(label.isdecimal() for label in options.labels)
        if options.right and options.right[0] == 0:
            self._rows_with_the_right_one_first += 1
        if options.right and len(options.right) > 1:
            self._has_several_keys = True
        inner = inner_labels(options)
        if options.without_labels_in_front() or (inner and not inner.have_gaps):
            self._labelled_rows += 1
        keyed = [name for role in KEY_ROLES for name in columns.of(role)]
        for name in {*keyed, *self._possible_keys()} & row.keys():
            if not is_filled(row[name]):
                continue
            found = self._readings(row[name], options, is_known_key=name in keyed)
            if _is_minus_one(row[name]):
                is_a_text = found and "answer_text" in self._possible_ways(name)
                (self._keyed_with_minus_one if is_a_text else self._withholding).add(name)
            # A key that names nothing breaks its own row, and says nothing about the others.
            elif found or name not in keyed:
                self._readable.add(name)
                self._ways[name] &= found.keys()
                if name in keyed and all(len(key) > 1 for key in found.values()):
                    self._has_several_keys = True

    def _reconsider_publishers_counts(self) -> None:
        """Stop counting keys on a publisher's word, if the rows suggest that the columns' names are chance."""
        for way, other in (COUNTS, COUNTS[::-1]):
            for name in list(self._columns.of(way)):
                ways = self._ways[name]
                if name == way or name in self._stated.get(way, ()) or name not in self._readable:
                    continue
                lacks_a_zero = way == "answer_index" and self._columns.cells[name].filled >= _ROWS_WITH_A_ZERO
                counts_otherwise = bool(ways & {other, "answer_letter"}) and (lacks_a_zero or way not in ways)
                if "answer_text" in ways or counts_otherwise:
                    self._columns.reassign(name, way, "answer")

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
        if columns.has_keys or columns.of("scored") or any(role in self._stated for role in KEY_ROLES):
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
        return found

    def _options(self, row: RawRow) -> RowOptions:
        columns = self._columns
        if columns.of("correct"):
            return RowOptions(self._right_and_wrong.options(row), [])
        if columns.of("scored"):
            return scored_options(row, columns.of("scored")[0])
        named = [name for name in columns.of("options") if name not in self._option_columns]
        if len(named) > 1 and ("options" in self._stated or named[0] not in USUAL["options"]):
            return RowOptions([scalar_text(row.get(name), "an option") for name in named], []).without_trailing_blanks()
        cell = next((row[name] for name in named if row.get(name) is not None), None)
        if cell is not None:
            return listed_options(cell).without_trailing_blanks()
        taken = {name for names in columns.roles.values() for name in names} - self._option_columns.keys()
        pairs = option_columns(row.keys() - taken)
        if not pairs:
            return self._implied_options(row)
        self._option_columns |= dict.fromkeys(name for name, _ in pairs)
        texts = [scalar_text(row[name], "an option") for name, _ in pairs]
        # In MERA's layout, option_a is А in one task and A in another, as the instruction says.
        is_cyrillic = re.search(r"(?<!\w)А[.):]?\s*\{option_a\}", str(row.get("instruction")))
        labels = [label for _, label in pairs]
        if is_cyrillic:
            labels = list(cyrillic_labels(str(row["instruction"])).lower())
        return RowOptions(texts, labels).without_trailing_blanks()

    def _implied_options(self, row: RawRow) -> RowOptions:
        """Find the options of a row that has no column for them: inside its question, or by a key such as `yes`."""
        columns = self._columns
        if not (columns.may_hold_options or columns.of("instruction")):
            inside = options_inside(self._question(row))
            if inside and inside.question:
                return inside
            fixed = columns.fixed_options(row)
            if fixed:
                return RowOptions(list(fixed.values()), list(fixed), is_fixed=True)
        raise BrokenRowError("the row has no options" + ("" if self._rows else f". {columns.advice()}"))

    def _question(self, row: RawRow) -> str:
        candidates = (scalar_text(row.get(name), name) for name in self._columns.of("question"))
        return next((text for text in candidates if text.strip()), "")

    def _stated_id(self, row: RawRow) -> str:
        stated = next((scalar_text(row[name], "the id") for name in self._columns.of("id") if name in row), "")
        return re.sub(r"^(-?\d+)\.0+$", r"\1", stated.strip())

    def _row(self, row: RawRow, subject: str, position: int, prompts: Sequence[str]) -> Row:
        columns = self._columns
        options = self._options(row)
        if not columns.of("question"):
            raise UnclearFileError(f"no column is known to hold the question. {columns.advice()}")
        question = options.question or self._question(row)
        question = columns.questions.get(question.strip().lower(), question)
        passages = [_text_of(row.get(name), name) for name in columns.of("passage")]
        key: Key
        if columns.of("correct"):
            options, key = _shuffled(options, (0,), question)
        elif options.right is not None:
            key = options.right
            if self._rows_with_the_right_one_first >= _MOSTLY * self._rows:
                options, key = _shuffled(options, key, question)
        else:
            key = self._key(row, options)
            inner = self._misplaced_labels(options)
            if inner:
                key = tuple(sorted(inner.order.index(place) for place in key))
                options = inner.sorted_options(options)
        if self._is_labelled:
            options = options.without_labels_in_front() or options
        row_id = self._stated_id(row)
        item = Item(
            question="\n\n".join(filter(str.strip, [*passages, question])) if question else "",
            options=options.texts,
            answer=key[0] if key else None,
            id=f"{subject}/{row_id}" if row_id and self._has_subjects else row_id,
            groups=self._groups(row, subject),
        )
        made = row_of_item(item, position)
        if row_id and self._ids.have_a_clash and not self._has_subjects:
            made = made._replace(row_id=position, meta=made.meta | {TEXT_ID: row_id})
        if self._has_several_keys:
            made = with_several_keys(made, "; ".join(ascii_uppercase[index] for index in key) or None)
        if columns.of("instruction") and is_filled(row.get("instruction")):
            made = with_own_instruction(made, row, list(self._option_columns), prompts)
        return made

    def _key(self, row: RawRow, options: RowOptions) -> Key:
        """Return a row's key, which is empty if it has none. One that is unreadable or ambiguous is refused."""
        filled = [(name, role) for role in KEY_ROLES for name in self._columns.of(role) if self._has_key(row, name)]
        if not filled:
            name = next((name for name in self._possible_keys() if self._ways[name] and name in self._readable), None)
            if name:
                problem = (
                    f"no column is known to hold the key, but {name} could (`--columns answer=` says that none does)"
                )
                raise UnclearFileError(f"{problem}. {self._columns.advice(answer=name)}")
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

    def _has_key(self, row: RawRow, name: str) -> bool:
        return is_filled(row.get(name)) and not (name in self._withholding and _is_minus_one(row[name]))

    def _keys_in(self, name: str, role: ColumnRole, value: Any, options: RowOptions) -> set[Key]:
        """Return every key that a cell may mean. A doubtful number also gives `(-1,)`, which makes it ambiguous."""
        found = self._readings(value, options)
        ways = self._ways_of(name, role)
        if options.is_fixed:
            return {found["answer_letter"]}
        keys = {key for way, key in found.items() if way in ways}
        # Unless the whole file has shown how its numbers count, one that fits this row in one way may still be a slip.
        is_count = found.keys() & ways & set(COUNTS) and "answer_letter" not in found
        is_unsure = is_count and role == "answer" and not self._ways[name] and "answer_text" not in found
        return keys | {(-1,)} if is_unsure else keys

    def _ways_of(self, name: str, role: ColumnRole) -> set[Way]:
        stated = {way for way in WAYS if way == role}
        if stated:
            return stated
        possible = self._possible_ways(name)
        # Where the options are labelled with numbers, a number is a label, unless the file has one that is none.
        if self._has_numbers_as_labels and "answer_letter" in self._ways[name]:
            possible.difference_update(COUNTS)
        return possible & self._ways[name] or possible

    def _possible_ways(self, name: str) -> set[Way]:
        is_no_text = name in NEVER_A_TEXT or any(name in self._stated.get(way, ()) for way in COUNTS)
        return {way for way in WAYS if not (way == "answer_text" and is_no_text)}

    def _unreadable(self, name: str, value: Any, options: RowOptions) -> BrokenRowError:
        found = self._readings(value, options)
        if not found or name not in self._columns.of("answer"):
            advice = self._key_advice(name, found.keys())
            return BrokenRowError(f"the answer {quoted(value)} names none of the row's options{advice}")
        offered = found.keys() | (COUNTS if found.keys() & COUNTS else ())
        choices = ", or ".join(f"--columns {way}={name} for {words}" for way, words in WAYS.items() if way in offered)
        return UnclearFileError(f"the answer {quoted(value)} can be read in more than one way. Add {choices}")

    def _key_advice(self, name: str, fitting: Collection[Way]) -> str:
        """Say what else the key may be, where a column fits the rows in another way, or not at all."""
        if name not in self._readable:
            return f". If the column {name} does not hold the key, name the one that does with --columns answer=COLUMN"
        role = next(role for role in KEY_ROLES if name in self._columns.of(role))
        others = [way for way in fitting if way in self._ways[name] - self._ways_of(name, role)]
        if not others:
            return ""
        return f". If the column {name} holds {WAYS[others[0]]}, give it as --columns {others[0]}={name}"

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


class _Ids:
    """Finds out whether a file's whole-number ids can be the rows' numbers. Other rows are numbered by position."""

    def __init__(self) -> None:
        self.have_a_clash = False
        self._numbers: set[int] = set()

    def add(self, stated: str) -> None:
        number = int(stated) if re.fullmatch(WHOLE_NUMBER, stated) else len(self._numbers)
        self.have_a_clash |= number in self._numbers
        self._numbers.add(number)


def _shuffled(options: RowOptions, key: Key, seed: str) -> tuple[RowOptions, Key]:
    order = shuffled(range(len(options.texts)), seed)
    order.sort(key=lambda index: sums_up_other_options(options.texts[index]))
    return RowOptions([options.texts[index] for index in order], []), tuple(sorted(map(order.index, key)))


def _is_minus_one(value: Any) -> bool:
    return str(value).strip().removesuffix(".0") == WITHHELD


def _text_of(value: Any, name: str) -> str:
    return "\n".join(scalar_text(item, name) for item in value) if isinstance(value, list) else scalar_text(value, name)


def _column_role(role: str, column: str) -> str:
    return for_the_reader(f"--columns {role}={column}", f'{role} = "{column}" to `columns` in the watch file')
