"""Stream the rows of a user's file: JSON, JSON Lines, CSV, TSV, Parquet or Arrow."""

import csv
import io
import json
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Protocol, TextIO, cast

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from rolleval.datasets.arrow_sizes import batch_sizes
from rolleval.datasets.benchmark import BrokenRowError, RawRow
from rolleval.datasets.fields import (
    HALF_A_PAIR,
    MAX_NESTING,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    check_nesting,
    fold,
    folded,
    quoted,
    unique,
)
from rolleval.datasets.text_files import open_text
from rolleval.errors import InputError
from rolleval.text import excerpt

_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "table",
    ".tsv": "table",
    ".arrow": "arrow",
    ".txt": "text",
}
ENDINGS = ".jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow"
_LISTS_OF_ROWS = ("data", "examples")
"""A JSON document may have its rows under one of these names, as MERA's and BIG-bench's do."""
_SHARED_FIELDS = ("task_prefix",)
"""What such a document says under one of these names belongs to each of its rows."""
_DECODER = json.JSONDecoder(object_pairs_hook=unique)
# Joined files leave a byte-order mark between rows, and DOS tools a Ctrl-Z at the end.
_PADDING = " \t\n\f\xa0\ufeff\x1a"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_STRINGS = re.compile(rf'(?:{_STRING}|[^"]++)*+')
# Python writes a data frame's empty cell as NaN, and people leave a comma after the last row. Neither is JSON.
_TOLERATED = re.compile(rf"({_STRING})|(NaN|-?Infinity)|,(?=\s*\])|[\xa0\ufeff\x1a]")
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]|(ud[89a-f])|.)", re.I)
_PIECE_CHARS = 1 << 16
_DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 100
_BATCH_ROWS = 64
_ARROW_FILE = b"ARROW1"
_ARROW_FILE_HEAD = 8
_MOST_ROW_BYTES = 4 * MAX_ROW_CHARS
# Real text never packs to a hundredth, and a column with few values is stored once for all its rows.
_MOST_UNPACKED_BYTES = 64 << 20
_MOST_INFLATION = 100
_MOST_LIST_ITEMS = 30_000_000


class RowReader(Protocol):
    @property
    def location(self) -> str:
        """Where the row starts that is being read, or that was returned last, such as `line 3`."""

    def __iter__(self) -> Iterator[RawRow]: ...


OnBrokenLine = Callable[[BrokenRowError], None]
"""Such a function is told of a line that is no row. If it returns, reading goes on with the next line."""


def refuse(error: BrokenRowError) -> None:
    raise error


@dataclass(frozen=True)
class LocalFile:
    path: Path
    label: str
    """The name that the user knows the file by, which for a download is not its path."""


def format_of(path: PurePosixPath) -> str | None:
    return _FORMATS.get(path.suffix.lower().replace(" ", ""))


def is_table(file: LocalFile, encoding: str | None) -> bool:
    """Tell whether a file is CSV or TSV. One that ends in .txt is, unless it begins like JSON."""
    kind = format_of(PurePosixPath(file.label))
    if kind != "text":
        return kind == "table"
    with open_text(file.path, file.label, encoding) as text:
        return not text.read(_PIECE_CHARS).lstrip(_PADDING).startswith(("{", "["))


@contextmanager
def open_rows(
    file: LocalFile,
    required: Sequence[str],
    encoding: str | None = None,
    *,
    has_header: bool = True,
    on_broken: OnBrokenLine = refuse,
) -> Iterator[RowReader]:
    """Open a file by its name's ending. A `BrokenRowError` in the context is reported with the file and the line."""
    rows: RowReader
    try:
        with ExitStack() as stack:
            kind = format_of(PurePosixPath(file.label))
            if kind == "parquet":
                rows = ParquetRows(file.path)
            elif kind == "arrow":
                rows = ArrowRows(file.path)
            else:
                text = stack.enter_context(open_text(file.path, file.label, encoding))
                if is_table(file, encoding):
                    rows = TableRows(text, required, has_header, on_broken)
                else:
                    rows = _json_rows(text, on_broken)
            yield rows
    except BrokenRowError as error:
        raise InputError(f"{file.label}, {rows.location}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {file.label}: {error.strerror or error}") from None


def read_side_table(
    location: str, columns: Sequence[str], take: Callable[[RawRow], None], encoding: str | None
) -> None:
    """Give `take` each row of a small table that comes apart from a dataset, such as late targets."""
    if not format_of(PurePosixPath(location)):
        raise InputError(f"{location} must end in {ENDINGS}")
    path = Path(location).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {location}")
    with open_rows(LocalFile(path, location), columns, encoding) as rows:
        for raw in rows:
            take(raw)


def _json_rows(file: TextIO, on_broken: OnBrokenLine) -> RowReader:
    """Choose the reader by the first line, since either layout may have either ending."""
    start = file.tell()
    lines = (line.strip(_PADDING) for line in iter(partial(file.readline, MAX_ROW_CHARS + 1), ""))
    try:
        first = _DECODER.raw_decode(next(filter(None, lines), ""))[0]
    except (ValueError, RecursionError):
        first = None
    file.seek(start)
    if isinstance(first, dict) and not _wraps_rows(first):
        return JsonLines(file, on_broken)
    return JsonDocument(file)


def _wraps_rows(document: dict[str, Any]) -> bool:
    fields = {fold(name): value for name, value in document.items()}
    return any(_lists_rows(name, fields) for name, value in fields.items() if isinstance(value, list))


def _lists_rows(name: str, fields: Iterable[str]) -> bool:
    """Tell whether a list has a document's rows. Beside a question, `examples` are that question's own."""
    return name == "data" or (name in _LISTS_OF_ROWS and {"question", "input"}.isdisjoint(fields))


class JsonLines:
    """Reads a file with an object on each line."""

    def __init__(self, file: TextIO, on_broken: OnBrokenLine) -> None:
        self._file = file
        self._on_broken = on_broken
        self.location = "line 1"

    def __iter__(self) -> Iterator[RawRow]:
        for number, line in enumerate(iter(partial(self._file.readline, MAX_ROW_CHARS + 2), ""), 1):
            self.location = f"line {number}"
            if len(line) > MAX_ROW_CHARS + 1:
                raise BrokenRowError(TOO_LARGE)
            try:
                rows = list(_rows_on(line))
            except BrokenRowError as error:
                self._on_broken(error)
            else:
                yield from rows


def _rows_on(line: str) -> Iterator[RawRow]:
    """Joining two files puts two rows on one line if the first did not end in a line break."""
    rest = line.strip(_PADDING)
    while rest:
        try:
            value, end = _DECODER.raw_decode(rest)
        except json.JSONDecodeError as error:
            raise BrokenRowError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
        except RecursionError:
            raise BrokenRowError(TOO_DEEP) from None
        except BrokenRowError:
            raise
        except ValueError:
            raise BrokenRowError("a number has too many digits") from None
        yield _checked(value)
        rest = rest[end:].strip(_PADDING)


class JsonDocument:
    """Streams an array of rows, a document like `{"data": [...]}`, or objects that each take several lines."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._line = 1
        self._row_chars = 0
        self._has_bare_rows = False
        self._events = ijson.basic_parse(ijson.from_iter(self._pieces()), multiple_values=True)
        self.location = "line 1"

    def __iter__(self) -> Iterator[RawRow]:
        try:
            for event, value in self._events:
                if event == "start_map":
                    yield from self._row_or_wrapper()
                else:
                    yield from self._array() if event == "start_array" else [_checked(value)]
        except (ijson.JSONError, SystemError) as error:
            if self._row_chars:
                problem = re.sub(r"^\w+ error: |\.?\n.*", "", str(error), flags=re.DOTALL)
                if problem.startswith("invalid object key"):
                    problem = "a comma with nothing after it, or a name without double quotes"
                where = "" if self.location == f"line {self._line}" else f" on line {self._line}"
                raise BrokenRowError(f"not valid JSON: {excerpt(problem, 100)}{where}") from None

    def _pieces(self) -> Iterator[bytes]:
        """Feed the parser at most a line at a time, so that the line of each of its events is known."""
        is_new_line = False
        rest = ""
        for piece in iter(partial(self._file.readline, _PIECE_CHARS), ""):
            self._line += is_new_line
            self._row_chars += 0 if piece.isspace() and not self._row_chars else len(piece)
            if self._row_chars > MAX_ROW_CHARS + _PIECE_CHARS:
                raise BrokenRowError(TOO_LARGE)
            is_new_line = piece.endswith("\n")
            # A string or a word that may go on, and a comma that may be the last, wait for the next piece.
            text = rest + piece
            whole = text if is_new_line else cast("re.Match[str]", _WHOLE_STRINGS.match(text))[0]
            whole = whole.rstrip(f"{string.ascii_letters}-, \t\n")
            rest = text[len(whole) :]
            rest = rest if rest.strip() else rest[:1]
            if whole:
                yield _as_strict_json(whole)
        yield _as_strict_json(rest)

    def _start_row(self) -> None:
        self.location = f"line {self._line}"
        self._row_chars = 1

    def _row_or_wrapper(self) -> Iterator[RawRow]:
        self._start_row()
        fields: list[tuple[str, Any]] = []
        is_wrapper = False
        for _, name in self._until("end_map"):
            event, value = next(self._events)
            may_list_rows = event == "start_array" and not self._has_bare_rows
            if may_list_rows and _lists_rows(fold(name), (fold(earlier) for earlier, _ in fields)):
                is_wrapper = True
                shared = {earlier: text for earlier, text in fields if earlier in _SHARED_FIELDS}
                yield from ({**shared, **row} for row in self._array())
            else:
                fields.append((name, self._value(event, value, 2)))
        if not is_wrapper:
            self._has_bare_rows = True
            yield folded(fields)

    def _array(self) -> Iterator[RawRow]:
        for event, value in self._until("end_array"):
            self._start_row()
            yield _checked(self._value(event, value, 1))

    def _value(self, event: str, value: Any, depth: int) -> Any:
        if event not in ("start_map", "start_array"):
            return float(value) if isinstance(value, Decimal) else value
        if depth > MAX_NESTING:
            raise BrokenRowError(TOO_DEEP)
        if event == "start_array":
            return [self._value(*item, depth + 1) for item in self._until("end_array")]
        return unique([(name, self._value(*next(self._events), depth + 1)) for _, name in self._until("end_map")])  # type: ignore[call-arg]

    def _until(self, end: str) -> Iterator[tuple[str, Any]]:
        return takewhile(lambda pair: pair[0] != end, self._events)


def _as_strict_json(text: str) -> bytes:
    def replacement(match: re.Match[str]) -> str:
        # The parser would turn half a surrogate pair into some other character.
        if match[1] and any(escape[1] for escape in _ESCAPE.finditer(match[1])):
            raise BrokenRowError(HALF_A_PAIR)
        return match[1] or ("null" if match[2] else " ")

    return _TOLERATED.sub(replacement, text).encode()


def _checked(value: Any) -> RawRow:
    if not isinstance(value, dict):
        raise BrokenRowError(f"a row must be a JSON object, not {quoted(value)}")
    check_nesting(value)
    return folded(value.items())


class TableRows:
    """Reads CSV or TSV. The header is the first line that names all `required` fields, and settles the delimiter.

    Without a header, the columns are called 1, 2 and so on.
    """

    def __init__(self, file: TextIO, required: Sequence[str], has_header: bool, on_broken: OnBrokenLine) -> None:
        self._on_broken = on_broken
        self._has_header = has_header
        self._file = file
        self._required = required
        self._line = 0
        self._row_chars = 0
        self.location = "line 1"

    def __iter__(self) -> Iterator[RawRow]:
        # The limit is global to the process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        lines = self._lines()
        header_line, delimiter = self._find_header(lines) if self._required else self._first_line(lines)
        # Spaces after the delimiters are layout only if the header has them throughout; otherwise they are text.
        spaced = all(cell.startswith(" ") for cell in header_line.split(delimiter)[1:])
        reader = csv.reader(chain([header_line], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            first = next(reader, [])
            header = [fold(name) if self._has_header else str(number) for number, name in enumerate(first, 1)]
            width = max((number for number, name in enumerate(header, 1) if name), default=0)
            if first and not self._has_header:
                yield dict(zip(header, first, strict=True))
            self._start_row()
            for cells in reader:
                if any(cell.strip(" \t\n\xa0\x1a") for cell in cells) and not _same_names(cells, header):
                    if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                        problem = (
                            f"the row has {len(cells)} cells and the header {width}. "
                            f"Text that holds {delimiter!r} or a line break must be in double quotes"
                        )
                        self._on_broken(BrokenRowError(problem))
                    else:
                        yield folded((name, cell) for name, cell in zip(header, cells, strict=False) if name)
                self._start_row()
        except csv.Error as error:
            raise BrokenRowError(f"the double quotes do not pair up ({error})") from None

    def _start_row(self) -> None:
        self._row_chars = 0
        self.location = f"line {self._line + 1}"

    def _lines(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW_CHARS + 1):
            self._line += 1
            self._row_chars += len(line)
            if self._row_chars > MAX_ROW_CHARS:
                raise BrokenRowError(TOO_LARGE)
            yield line

    def _first_line(self, lines: Iterator[str]) -> tuple[str, str]:
        """Return the first line that has text, and the delimiter that gives the first rows the most cells, evenly."""
        start = self._file.tell()
        head = self._file.read(_PIECE_CHARS).lstrip()
        self._file.seek(start)

        def cells(delimiter: str) -> int:
            with suppress(csv.Error):
                rows = filter(None, csv.reader(io.StringIO(head), delimiter=delimiter))
                return min(map(len, islice(rows, 3)), default=0)
            return 0

        return next((line for line in lines if line.strip()), ""), max(_DELIMITERS, key=cells)

    def _find_header(self, lines: Iterator[str]) -> tuple[str, str]:
        fewest_missing = list(self._required)
        closest = self.location
        for line in lines:
            for delimiter in _DELIMITERS:
                names = {fold(name.strip().strip('"')) for name in line[:10_000].split(delimiter)}
                missing = [name for name in self._required if names.isdisjoint(map(fold, name.split("|")))]
                if not missing:
                    return line, delimiter
                if len(missing) < len(fewest_missing):
                    fewest_missing = missing
                    closest = self.location
            if self._line >= MAX_TITLE_LINES:
                break
            self._start_row()
        self.location = closest
        raise BrokenRowError(f"no header names the columns {excerpt(', '.join(fewest_missing).replace('|', ' or '))}")


def _same_names(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and all(
        len(cell) < 100 and fold(cell) == name for cell, name in zip(cells, header, strict=True)
    )


class _ColumnarRows(ABC):
    title: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self._path = path
        self.location = "row 1"

    @abstractmethod
    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows, `_BATCH_ROWS` at a time."""

    def __iter__(self) -> Iterator[RawRow]:
        number = 0
        try:
            for batch in self._batches():
                may_be_too_large = batch.nbytes > MAX_ROW_CHARS
                # Turning a cell into Python's objects takes many times its size.
                for index in range(len(batch)) if may_be_too_large else ():
                    if batch.slice(index, 1).nbytes > _MOST_ROW_BYTES:
                        self.location = f"row {number + index + 1}"
                        raise BrokenRowError(TOO_LARGE)
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    self.location = f"row {number}"
                    check_nesting(row)
                    if may_be_too_large and sum(len(str(value)) for value in row.values()) > MAX_ROW_CHARS:
                        raise BrokenRowError(TOO_LARGE)
                    yield folded(row.items())
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError, OverflowError) as error:
            self.location = f"row {number + 1}"
            raise BrokenRowError(f"not readable as {self.title}: {excerpt(str(error), 200)}") from None


class ArrowRows(_ColumnarRows):
    """Reads Arrow's format for streams, in which Hugging Face saves datasets, and that for files."""

    title = "Arrow"

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._path)) as file:
            is_stream = file.read(len(_ARROW_FILE)) != _ARROW_FILE
            self._check_sizes(0 if is_stream else _ARROW_FILE_HEAD)
            file.seek(0)
            reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
            for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                # Arrow trusts a file's offsets, so a damaged one would be read out of bounds.
                batch.validate(full=True)
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield batch.slice(start, _BATCH_ROWS)

    def _check_sizes(self, start: int) -> None:
        """Refuse an enormous batch by its header, since merely unpacking it could fill the memory."""
        for size in batch_sizes(self._path, start):
            is_inflated = size.unpacked > _MOST_UNPACKED_BYTES and size.unpacked > _MOST_INFLATION * size.packed
            if is_inflated or size.most_items > _MOST_LIST_ITEMS:
                raise BrokenRowError(
                    f"a batch of the file would unpack to {size.unpacked:,} bytes and {size.most_items:,} values, "
                    "which is too much to read at once"
                )


class ParquetRows(_ColumnarRows):
    title = "Parquet"

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self._path, buffer_size=1 << 20, pre_buffer=False) as file:
            self._check_sizes(file.metadata)
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)

    def _check_sizes(self, metadata: pq.FileMetaData) -> None:
        """Refuse an enormous cell by the file's footer, since merely unpacking it could fill the memory."""
        first_row = 1
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                size = column.total_uncompressed_size
                is_inflated = size > _MOST_UNPACKED_BYTES and size > _MOST_INFLATION * column.total_compressed_size
                items = column.num_values - group.num_rows
                if is_inflated or size > _MOST_ROW_BYTES * max(1, group.num_rows) or items > _MOST_LIST_ITEMS:
                    self.location = f"row {first_row}" + f" to {first_row + group.num_rows - 1}" * (group.num_rows > 1)
                    raise BrokenRowError(f"{TOO_LARGE}, in the column {quoted(column.path_in_schema)}")
            first_row += group.num_rows


def cell(raw: RawRow, column: str) -> Any:
    """Return a row's value in a column, for which `column` may list several names, as in `id|row_id`."""
    for name in column.split("|"):
        if name in raw:
            return raw[name]
    raise BrokenRowError(
        f"the field {column.replace('|', ' or ')} is missing (the row has: {excerpt(', '.join(raw), 120)})"
    )
