"""Check a subset's rows once, keep them in the store under a digest of their content, and load them again."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, NamedTuple

import orjson
import pyarrow as pa

from rolleval.advice import command_in, option_with
from rolleval.config import SourceOptions
from rolleval.datasets.benchmark import (
    SHOTS_SPLIT,
    Benchmark,
    BrokenRowError,
    RawRow,
    Row,
    UnclearFileError,
    options_of,
)
from rolleval.datasets.fields import HALF_A_PAIR, MAX_ROW_CHARS, folded
from rolleval.datasets.file_formats import LocalFile, OnBrokenLine, RowReader, open_rows
from rolleval.datasets.mera import Mera
from rolleval.datasets.own.benchmark import OwnSet
from rolleval.datasets.own.keys import KEY_LABELS, ROLE_LABELS, has_misplaced_label
from rolleval.datasets.own.options import SEPARATORS
from rolleval.datasets.own.rows import FILE_NAME, OwnReading, subject_group_of
from rolleval.datasets.text_files import open_text
from rolleval.errors import InputError
from rolleval.processes.pool import ProcessPool
from rolleval.store import datasets, parquet
from rolleval.store.datasets import rows_path
from rolleval.store.files import Store
from rolleval.store.manifest import PinnedSubset, digest_of
from rolleval.store.parquet import writing_behind
from rolleval.text import columns_in_words, counted

log = logging.getLogger(__name__)

PROMPTS_FILE = "dataset_meta.json"
WHOLE_FILE = range(1 << 30)
"""The positions that select every row of a pinned file."""

# These two limit a pinned file, which becomes a shard: the most that any step holds in memory at once.
FILE_ROWS = 1000
_FILE_BYTES = 8 << 20
_BYTES_FOR_A_HELPER = 4 << 20
_MOST_BROKEN_AT_THE_START = 1000
# MMLU's subjects share some rows, but a file that has hardly any of its own is a copy or an extract.
_REPEATED_IN_A_COPY = 0.9
# Raise this when the same file would be read differently, so that it is read again instead of its old rows being used.
_READER_VERSION = 2
OWN_READER_VERSION = 2


@dataclass(frozen=True)
class Snapshot:
    """The state of one subset's source files at one moment."""

    origin: str
    revision: str
    """The revision changes whenever the files do, and is known without downloading them."""
    download: Callable[[Path], list[LocalFile]]
    """This function makes the files readable on this machine, using the scratch folder that it is given."""
    confirm: Callable[[], None] = lambda: None
    """This function is called once the rows are read, and raises if the files are no longer those of `revision`."""
    has_subject_files: bool = False
    """Each file's name is a subject, even if there is only one. Shots must say whose they are."""


Offer = dict[str, Callable[[], Snapshot]]
"""A source's snapshots by subset. Taking one may cost a request or a pass over a file, so it is done on demand."""


@dataclass(frozen=True)
class PinnedBenchmark:
    benchmark: Benchmark
    split: str
    subsets: list[PinnedSubset]


def pin(
    store: Store,
    benchmark: Benchmark,
    split: str,
    subset: str,
    snapshot: Snapshot,
    options: SourceOptions,
    pool: ProcessPool | None = None,
) -> PinnedSubset:
    """Copy a subset's rows into the store, unless the same source has been pinned before.

    With a `pool`, large files are read in whichever of its processes is free.
    """
    of_own_set = []
    if isinstance(benchmark, OwnSet):
        of_own_set = [OWN_READER_VERSION, options.columns, snapshot.has_subject_files]
    elif benchmark.name not in options.data:
        # `--encoding` describes the user's files, and would garble a hub's or the sample's.
        options = options.model_copy(update={"encoding": None})
    source = [benchmark.version, split, subset, snapshot.origin, snapshot.revision]
    if isinstance(benchmark, Mera):
        # A pin without this mark lacks the listed prompts, so its source is read again.
        source.append("with listed prompts")
    if options.skip_broken_rows:
        source.append("without broken rows")
    source_digest = digest_of([_READER_VERSION, options.encoding, *source, *of_own_set], 32)
    known = datasets.read_pin(store, benchmark.name, source_digest)
    if known:
        return known
    with TemporaryDirectory(prefix="rolleval-") as name:
        # The files wait on disk, since their path depends on all the rows, and a broken row must leave nothing stored.
        scratch = Path(name)
        files = snapshot.download(scratch)
        convert = partial(
            _convert, benchmark, subset, files, SourceOptions.of(options), snapshot.has_subject_files, scratch
        )
        converted = pool.run(convert, convert) if pool and _is_worth_a_helper(files, pool) else convert()
        snapshot.confirm()
        revision = converted.revision
        file_rows = converted.file_rows
        present = datasets.keep_rows(store, benchmark.name, revision)
        for file_number in range(len(file_rows)):
            path = datasets.rows_path(benchmark.name, revision, subset, file_number)
            if path.rpartition("/")[2] not in present:
                store.put(path, (scratch / f"file-{file_number}").read_bytes())
    pinned = PinnedSubset(
        name=subset,
        revision=revision,
        part_rows=file_rows,
        origin=snapshot.origin,
        source_revision=snapshot.revision,
        pinned_at=datetime.now(UTC),
        warnings=converted.warnings,
        is_home_built=converted.is_home_built,
        columns=converted.columns,
        subject_group=converted.subject_group,
        skipped_rows=converted.skipped_rows,
        listed_prompts=converted.listed_prompts,
    )
    if isinstance(benchmark, OwnSet):
        pinned = pinned.model_copy(update={"own_reader_version": OWN_READER_VERSION})
    if pinned.columns and split != SHOTS_SPLIT:
        log.info("%s", columns_in_words(benchmark.name, pinned.columns))
    datasets.save_pin(store, benchmark.name, source_digest, pinned)
    return pinned


def _is_worth_a_helper(files: Sequence[LocalFile], pool: ProcessPool) -> bool:
    """A helper takes a second to start, which only large files make up for."""
    with suppress(OSError):
        return pool.has_started or sum(file.path.stat().st_size for file in files) >= _BYTES_FOR_A_HELPER
    return False


class _Converted(NamedTuple):
    """What reading a subset has found. The fields are explained in `PinnedSubset`."""

    revision: str
    file_rows: list[int]
    warnings: tuple[str, ...]
    is_home_built: bool
    columns: dict[str, str]
    subject_group: str | None
    skipped_rows: int
    listed_prompts: tuple[str, ...]


def _convert(
    benchmark: Benchmark,
    subset: str,
    files: Sequence[LocalFile],
    options: SourceOptions,
    has_subject_files: bool,
    scratch: Path,
) -> _Converted:
    """Read and check a subset's rows, and write them into `scratch` as numbered Parquet files."""
    reader = SubsetReader(benchmark, subset, files, options, has_subject_files=has_subject_files)
    content = hashlib.sha256()
    file_rows: list[int] = []
    with writing_behind() as write:
        for rows in _split_into_files(reader):
            write(parquet.table_of(rows, parquet.ROWS), (scratch / f"file-{len(file_rows)}").write_bytes)
            content.update(revision_bytes(rows))
            file_rows.append(len(rows))
    return _Converted(
        revision=content.hexdigest()[:16],
        file_rows=file_rows,
        warnings=tuple(reader.warnings),
        is_home_built=bool(reader.is_home_built),
        columns=reader.columns,
        subject_group=reader.subject_group,
        skipped_rows=reader.broken_rows,
        listed_prompts=tuple(reader.prompts) if isinstance(benchmark, Mera) else (),
    )


class StoredRow(NamedTuple):
    """A row as it is pinned. The fields are the columns of `parquet.ROWS`, in their order."""

    row_id: int
    row_hash: str
    instruction: str | None
    inputs: bytes
    letters: str
    target: str | None
    meta: bytes


def revision_bytes(rows: Sequence[StoredRow]) -> bytes:
    """Return what a revision's digest takes of these rows."""
    return b"".join(f"{row.row_id} {row.row_hash} ".encode() + row.meta for row in rows)


def to_stored_row(row: Row) -> StoredRow:
    try:
        inputs = orjson.dumps(row.inputs, option=orjson.OPT_SORT_KEYS)
        meta = orjson.dumps(row.meta, option=orjson.OPT_SORT_KEYS)
        frame = orjson.dumps([row.instruction, row.target])
    except orjson.JSONEncodeError:
        raise BrokenRowError(HALF_A_PAIR) from None
    row_hash = hashlib.sha256(frame + inputs).hexdigest()[:32]
    return StoredRow(row.row_id, row_hash, row.instruction, inputs, row.letters, row.target, meta)


def pinned_rows(store: Store, benchmark: str, subset: PinnedSubset) -> Iterator[Row]:
    for file_number in range(len(subset.part_rows)):
        for row, _ in load_rows(store, rows_path(benchmark, subset.revision, subset.name, file_number), WHOLE_FILE):
            yield row


def load_rows(store: Store, path: str, positions: Sequence[int]) -> list[tuple[Row, str]]:
    """Load the rows at these positions in a pinned file, each with its hash."""
    table = parquet.read_file(store, path, StoredRow._fields)
    table = (
        table.slice(positions.start, len(positions)) if isinstance(positions, range) else table.take(list(positions))
    )
    # The JSON parser wants bytes, so decoding them first would be work done twice.
    columns = (
        table[name].cast(pa.binary()) if name in ("inputs", "meta") else table[name] for name in StoredRow._fields
    )
    return [
        (Row(row_id, instruction, orjson.loads(inputs), letters, target, orjson.loads(meta)), row_hash)
        for row_id, row_hash, instruction, inputs, letters, target, meta in zip(
            *(column.to_pylist() for column in columns), strict=True
        )
    ]


@dataclass(frozen=True)
class _KnownReading:
    """Reads the files of a benchmark whose columns are known, as `OwnReading` does those of a user's set."""

    benchmark: Benchmark
    subset: str
    encoding: str | None

    columns: ClassVar[dict[str, str]] = {}
    warnings: ClassVar[list[str]] = []
    subject_group: ClassVar[None] = None

    def open(self, file: LocalFile, on_broken: OnBrokenLine) -> AbstractContextManager[RowReader]:
        return open_rows(file, self.benchmark.required_fields(self.subset), self.encoding, on_broken=on_broken)

    def questions(self, raw: RawRow) -> Iterable[RawRow]:
        return (raw,)

    def row(self, file: LocalFile, question: RawRow, position: int, prompts: Sequence[str]) -> Row:
        return self.benchmark.read_row(self.subset, question, position, prompts)


class SubsetReader:
    """Reads and checks a subset's rows as it is iterated. Its `warnings` are complete only afterwards."""

    def __init__(
        self,
        benchmark: Benchmark,
        subset: str,
        files: Sequence[LocalFile],
        options: SourceOptions,
        *,
        has_subject_files: bool = False,
    ) -> None:
        self._benchmark = benchmark
        self._subset = subset
        self._files = [file for file in files if not file.label.lower().endswith(PROMPTS_FILE)]
        self.prompts = [prompt for file in files if file not in self._files for prompt in _read_prompts(file)]
        self._reading: OwnReading | _KnownReading = _KnownReading(benchmark, subset, options.encoding)
        if isinstance(benchmark, OwnSet):
            self._reading = OwnReading(
                benchmark, self._files, options.columns, options.encoding, has_subject_files=has_subject_files
            )
            self._files = self._reading.files
        self._skips_broken_rows = options.skip_broken_rows
        self.broken_rows = 0
        self._first_fault = ""
        self._first_broken_place = ""
        """A warning names only the place, since a fault may quote a row of a private set."""
        self.is_home_built: bool | None = None
        self._position = 0
        self._hashes_by_id: dict[int, str] = {}
        self._oddities: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}
        self._first_unreadable_file = ""
        self._first_copied_file = ""
        self._earlier_hashes: set[str] = set()
        self._has_keys = False

    @property
    def columns(self) -> dict[str, str]:
        return self._reading.columns

    @property
    def subject_group(self) -> str | None:
        return self._reading.subject_group

    @property
    def warnings(self) -> list[str]:
        skipped = []
        if self.broken_rows:
            skipped.append(
                f"{self._subset} is scored without its broken rows, {self._broken_share}. If they counted as wrong, "
                f"its scores would shrink by {self.broken_rows / self._position:.1%}. "
                f"The first is in {self._first_broken_place}."
            )
        copies = []
        if self._first_copied_file:
            copies.append(
                f"In {self._subset}, the rows of {self._first_copied_file} are in another file too, so they count more "
                "than once and the interval is too narrow. If the files are versions of one set, name just one file "
                "or folder."
            )
        return (
            skipped
            + copies
            + self._reading.warnings
            + [
                f"In {counted(count, 'row')} of {self._subset}, {oddity} (first at {self._first_locations[oddity]})."
                for oddity, count in self._oddities.items()
            ]
        )

    def __iter__(self) -> Iterator[StoredRow]:
        """Yield the sound rows. A broken one is refused at the end, when it is known whether skipping it would help."""
        is_own = isinstance(self._benchmark, OwnSet)
        for file in self._files:
            yield from self._rows_beside_others(file) if is_own and len(self._files) > 1 else self._rows_of(file)
        if self.broken_rows == self._position:
            raise InputError(self._first_fault or f"{self._files[0].label} has no rows")
        if self.broken_rows and not self._skips_broken_rows:
            of_a_file = ""
            if self._first_unreadable_file:
                of_a_file = (
                    f"No row of {self._first_unreadable_file} can be read. If it is no part of the set, name the file "
                    "or the folder that is. "
                )
            raise InputError(
                f"{self._first_fault}. {of_a_file}To go on without the broken rows ({self._broken_share}), add "
                f"{option_with('skip_broken_rows', True)}"
            )
        if is_own and not self._has_keys:
            log.warning(
                "No row of %s has a key, so none can be scored yet. Many sets publish keys only for the split "
                "validation or dev: to score that, name its file or folder.",
                self._files[0].label,
            )

    @property
    def _broken_share(self) -> str:
        return f"{self.broken_rows:,} of {self._position:,}"

    def _rows_beside_others(self, file: LocalFile) -> Iterator[StoredRow]:
        """Yield the rows of one of a folder's files, and note if it is unreadable or a copy of earlier ones."""
        broken_before = self.broken_rows
        hashes = set()
        for row in self._rows_of(file):
            hashes.add(row.row_hash)
            yield row
        if not hashes and self.broken_rows > broken_before:
            self._first_unreadable_file = self._first_unreadable_file or file.label
        if len(hashes) > 1 and len(hashes & self._earlier_hashes) >= _REPEATED_IN_A_COPY * len(hashes):
            self._first_copied_file = self._first_copied_file or file.label
        self._earlier_hashes |= hashes

    def _rows_of(self, file: LocalFile) -> Iterator[StoredRow]:
        def note_broken(error: BrokenRowError) -> None:
            if not self.broken_rows:
                self._first_broken_place = f"{file.label}, {raw_rows.location}"
                self._first_fault = f"{self._first_broken_place}: {error}"
            self.broken_rows += 1
            self._position += 1
            if self.broken_rows == self._position == _MOST_BROKEN_AT_THE_START:
                raise InputError(self._first_fault)

        with self._reading.open(file, note_broken) as raw_rows:
            for question in self._questions_in(raw_rows, note_broken):
                try:
                    row = self._reading.row(file, question, self._position, self.prompts)
                    yield self._checked(row, f"{file.label}, {raw_rows.location}")
                except UnclearFileError:
                    raise
                except BrokenRowError as error:
                    note_broken(error)

    def _questions_in(self, raw_rows: RowReader, on_broken: OnBrokenLine) -> Iterator[RawRow]:
        for raw in raw_rows:
            try:
                yield from self._reading.questions(raw)
            except BrokenRowError as error:
                on_broken(error)

    def _checked(self, row: Row, location: str) -> StoredRow:
        record = to_stored_row(row)
        self._check(record)
        self._has_keys |= bool(row.target)
        self._check_origin(self._benchmark.is_home_built_row(row))
        for oddity in self._benchmark.row_warnings(row):
            self._oddities[oddity] += 1
            self._first_locations.setdefault(oddity, location)
        self._position += 1
        return record

    def _check_origin(self, is_home_built: bool) -> None:
        if self.is_home_built not in (None, is_home_built):
            raise UnclearFileError("home-built and published rows must not be in one subset")
        self.is_home_built = is_home_built

    def _check(self, row: StoredRow) -> None:
        # Where ids come from the file, exports and submissions name rows by them.
        if self._benchmark.has_row_ids and self._hashes_by_id.setdefault(row.row_id, row.row_hash) != row.row_hash:
            raise BrokenRowError(f"an earlier, different row has the same id, {row.row_id}")


def _read_prompts(file: LocalFile) -> list[str]:
    with open_text(file.path, file.label) as text:
        try:
            prompts = json.loads(text.read(MAX_ROW_CHARS), object_pairs_hook=folded).get("prompts", [])
        except (ValueError, RecursionError, AttributeError) as error:
            raise InputError(f"{file.label} is not a JSON object of a usual size: {error}") from None
    if not isinstance(prompts, list) or not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError(f"{file.label}: prompts must be a list of texts")
    return prompts


def _split_into_files(rows: Iterable[StoredRow]) -> Iterator[list[StoredRow]]:
    of_file: list[StoredRow] = []
    size = 0
    for row in rows:
        of_file.append(row)
        size += len(row.inputs) + len(row.meta) + len(row.instruction or "")
        if len(of_file) == FILE_ROWS or size >= _FILE_BYTES:
            yield of_file
            of_file = []
            size = 0
    if of_file:
        yield of_file


def checked_pin(store: Store, benchmark: Benchmark, subset: PinnedSubset, location: str) -> PinnedSubset:
    """Return the pin as today's reader would make it, or refuse it if its rows may have been misread.

    A run with `--data` reads the files again. One without it has only the pinned rows, so those are searched for the
    marks that each known misreading leaves.
    """
    if not isinstance(benchmark, OwnSet) or subset.own_reader_version == OWN_READER_VERSION:
        return subset
    name = benchmark.name
    if _may_be_misread(benchmark, subset, list(pinned_rows(store, name, subset))):
        command = command_in(store.uri, "fetch", name, "--data", f"{name}={location}")
        raise InputError(
            f"the stored rows of {name} were read by an earlier release, which may have got their options or keys "
            f"wrong. Read them again, with any --columns that they need: {command}"
        )
    group = subject_group_of(subset.columns, has_subject_files=FILE_NAME in subset.columns)
    return subset.model_copy(update={"subject_group": group})


def _may_be_misread(benchmark: Benchmark, subset: PinnedSubset, rows: Sequence[Row]) -> bool:
    options = [options_of(benchmark, row) for row in rows]
    if any(map(has_misplaced_label, options)):
        return True
    if ROLE_LABELS["incorrect"] in subset.columns.values():
        return _has_joined_options(rows, options)
    if subset.columns.get("answer") == KEY_LABELS["answer_index"]:
        keys = [
            (row.letters.index(row.target[0]), texts) for row, texts in zip(rows, options, strict=True) if row.target
        ]
        may_be_texts = all(str(index) in texts for index, texts in keys)
        may_count_from_one = "subject" in subset.columns and all(index for index, _ in keys)
        return may_be_texts or may_count_from_one
    return False


def _has_joined_options(rows: Sequence[Row], options: Sequence[list[str]]) -> bool:
    for row, texts in zip(rows, options, strict=True):
        wrong = [text for letter, text in zip(row.letters, texts, strict=True) if letter != row.target]
        if len(wrong) == 1 and any(mark in wrong[0] for mark in (*SEPARATORS, ", ", "[")):
            return True
    return False
