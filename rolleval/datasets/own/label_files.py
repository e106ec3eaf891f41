"""Keys that are in a file of their own beside the questions, as with PIQA's `valid-labels.lst`."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

from rolleval.datasets.benchmark import BrokenRowError, RawRow, UnclearFileError
from rolleval.datasets.fields import MAX_ROW_CHARS, fold, quoted, scalar_text
from rolleval.datasets.file_formats import MAX_TITLE_LINES, LocalFile, RowReader, cell, format_of, open_rows
from rolleval.datasets.own.layouts import OTHER_IDS, USUAL
from rolleval.datasets.text_files import open_text
from rolleval.errors import InputError
from rolleval.text import counted

LABEL = "label"
"""The column under which a row gets its line of the file."""

_OF_LINES = (".lst", ".labels")
_LABELS = re.compile(r"(?:^|[_.])labels?$|^labels?_")
_QUESTIONS = re.compile(r"(?:^|[_.])(?:questions|inputs|data)$")
_KEY_COLUMNS = "|".join(USUAL["answer"])
_ID = re.compile(r"_id$|^id_|^u?uid$")
_ROW_NUMBERS = ("idx", "index", "ind")
_WAY_OUT = "`--columns answer=` leaves the labels out"


def holds_labels(path: str) -> bool:
    file = PurePosixPath(path)
    return file.suffix.lower() in _OF_LINES or bool(format_of(file) and _LABELS.search(fold(file.stem)))


def labels_beside(path: str, paths: Collection[str], files_of_rows: Collection[str]) -> str | None:
    """Find the labels of a file of rows among `paths`. A plain `labels.txt` belongs to a folder's only such file."""
    file = PurePosixPath(path)
    by_name = {
        _LABELS.sub("", fold(other.stem)): str(other)
        for other in map(PurePosixPath, sorted(paths))
        if other.parent == file.parent and other != file and holds_labels(other.name)
    }
    if not by_name:
        return None
    stem = fold(file.stem)
    names = [stem, _QUESTIONS.sub("", stem)]
    if sum(1 for other in files_of_rows if PurePosixPath(other).parent == file.parent) == 1:
        names.append("")
    return next((by_name[name] for name in names if name in by_name), None)


class Labels:
    """A file's labels: one a line, or in a table. Where the table has ids, they say whose each label is."""

    def __init__(self, file: LocalFile, encoding: str | None) -> None:
        self.name = file.label
        self.in_order: list[Any] = []
        self.by_id: dict[str, Any] = {}
        self._id_column = ""
        if format_of(PurePosixPath(file.label)) in ("parquet", "arrow") or not self._read_lines(file, encoding):
            self._read_table(file, encoding)

    def _read_lines(self, file: LocalFile, encoding: str | None) -> bool:
        """Read a label from each line, unless the first lines show that the file is a table."""
        with open_text(file.path, file.label, encoding) as text:
            lines = [line.strip(' \t\n\xa0\x1a"') for line in iter(lambda: text.readline(MAX_ROW_CHARS), "")]
        while lines and not lines[-1]:
            lines.pop()
        # In a CSV file, the header may stand below some lines of title.
        looked_at = MAX_TITLE_LINES if format_of(PurePosixPath(file.label)) == "table" else 1
        heads = [[fold(name.strip('"')) for name in re.split("[,;\t|]", line)] for line in lines[:looked_at]]
        headers = [names for names in heads if not set(names).isdisjoint(USUAL["answer"])]
        if any(len(names) > 1 for names in headers) or (lines and lines[0].startswith(("{", "["))):
            return False
        self.in_order = lines[1:] if headers and heads[0] in headers else lines
        return True

    def _read_table(self, file: LocalFile, encoding: str | None) -> None:
        with open_rows(file, (_KEY_COLUMNS,), encoding) as rows:
            for raw in rows:
                label = cell(raw, _KEY_COLUMNS)
                self.in_order.append(label)
                self._id_column = self._id_column or _id_column_of(raw.keys())
                row_id = self.id_of(raw)
                if row_id is not None and self.by_id.setdefault(row_id, label) != label:
                    raise BrokenRowError(f"the id {quoted(row_id)} has another label already")

    def id_of(self, raw: RawRow) -> str | None:
        """Return the id that links a question and its label. One file may call `id` what the other calls `qid`."""
        name = self._id_column
        # An `idx` may be no more than the row's number, so it is compared only with another `idx`.
        if name and name not in raw and name not in _ROW_NUMBERS:
            name = _id_column_of(raw.keys() - set(_ROW_NUMBERS))
        return scalar_text(raw[name], "the id").strip() if name in raw else None


class LabelledRows:
    """Gives each row of a file its label."""

    def __init__(self, rows: RowReader, labels: Labels) -> None:
        self._rows = rows
        self._labels = labels

    @property
    def location(self) -> str:
        return f"{self._rows.location}, with its label from {PurePosixPath(self._labels.name).name}"

    def __iter__(self) -> Iterator[RawRow]:
        labels = self._labels
        count = 0
        is_by_id = False
        for count, raw in enumerate(self._rows, 1):
            row_id = labels.id_of(raw)
            is_by_id = row_id is not None
            if row_id is not None:
                if row_id not in labels.by_id:
                    raise UnclearFileError(f"{labels.name} has no label for the id {quoted(row_id)}. {_WAY_OUT}")
                yield {**raw, LABEL: labels.by_id[row_id]}
            elif count <= len(labels.in_order):
                yield {**raw, LABEL: labels.in_order[count - 1]}
        if not is_by_id and count != len(labels.in_order):
            raise InputError(
                f"{labels.name} has {counted(len(labels.in_order), 'label')} for {counted(count, 'row')}. "
                f"Give it a line for each row, or else {_WAY_OUT}"
            )


def _id_column_of(names: Collection[str]) -> str:
    others = sorted(name for name in names if _ID.search(name))
    return next((name for name in ("id", *OTHER_IDS, *others, *_ROW_NUMBERS) if name in names), "")
