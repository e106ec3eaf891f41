"""Keys that are in a file of their own beside the questions, as with PIQA's `valid-labels.lst`."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

from rolleval.datasets.benchmark import BrokenRowError, RawRow, UnclearFileError
from rolleval.datasets.fields import MAX_ROW_CHARS, fold, quoted, scalar_text
from rolleval.datasets.file_formats import LocalFile, RowReader, cell, format_of, open_rows
from rolleval.datasets.own.layouts import USUAL
from rolleval.datasets.text_files import open_text
from rolleval.errors import InputError
from rolleval.text import counted

LABEL = "label"
"""The column under which a row gets its line of the file."""

_OF_LINES = (".lst", ".labels")
_LABELS = re.compile(r"(?:^|[_.])labels?$|^labels?_")
_QUESTIONS = re.compile(r"(?:^|[_.])(?:questions|inputs|data)$")
_KEY_COLUMNS = "|".join(USUAL["answer"])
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
        if format_of(PurePosixPath(file.label)) in ("parquet", "arrow") or not self._read_lines(file, encoding):
            self._read_table(file, encoding)

    def _read_lines(self, file: LocalFile, encoding: str | None) -> bool:
        """Read a label from each line, unless the first line shows that the file is a table."""
        with open_text(file.path, file.label, encoding) as text:
            lines = [line.strip(' \t\n\xa0\x1a"') for line in iter(lambda: text.readline(MAX_ROW_CHARS), "")]
        while lines and not lines[-1]:
            lines.pop()
        names = [fold(name.strip('"')) for name in re.split("[,;\t|]", lines[0])] if lines else [""]
        has_header = not set(names).isdisjoint(USUAL["answer"])
        if names[0].startswith(("{", "[")) or (has_header and len(names) > 1):
            return False
        self.in_order = lines[1:] if has_header else lines
        return True

    def _read_table(self, file: LocalFile, encoding: str | None) -> None:
        with open_rows(file, (_KEY_COLUMNS,), encoding) as rows:
            for raw in rows:
                label = cell(raw, _KEY_COLUMNS)
                self.in_order.append(label)
                if "id" in raw and self.by_id.setdefault(_id_of(raw), label) != label:
                    raise BrokenRowError(f"the id {quoted(_id_of(raw))} has another label already")


class LabelledRows:
    """Gives each row of a file its label."""

    def __init__(self, rows: RowReader, labels: Labels) -> None:
        self._rows = rows
        self._labels = labels

    @property
    def location(self) -> str:
        return self._rows.location

    def __iter__(self) -> Iterator[RawRow]:
        labels = self._labels
        count = 0
        is_by_id = False
        for count, raw in enumerate(self._rows, 1):
            is_by_id = bool(labels.by_id) and "id" in raw
            if is_by_id and _id_of(raw) not in labels.by_id:
                raise UnclearFileError(f"{labels.name} has no label for the id {quoted(_id_of(raw))}. {_WAY_OUT}")
            if is_by_id:
                yield {**raw, LABEL: labels.by_id[_id_of(raw)]}
            elif count <= len(labels.in_order):
                yield {**raw, LABEL: labels.in_order[count - 1]}
        if not is_by_id and count != len(labels.in_order):
            raise InputError(
                f"{labels.name} has {counted(len(labels.in_order), 'label')} for {counted(count, 'row')}. "
                f"Give it a line for each row, or else {_WAY_OUT}"
            )


def _id_of(raw: RawRow) -> str:
    return scalar_text(raw["id"], "the id").strip()
