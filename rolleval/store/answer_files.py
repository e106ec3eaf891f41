"""Write, read and compact the append-only Parquet files under `answers/`, and look answers up by their cache keys."""

import json
import logging
import os
import pickle
import tempfile
import threading
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import IO, Literal, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from rolleval.errors import DamagedFileError, MissingFileError, StoreError
from rolleval.providers import Finish, finish_of
from rolleval.store import parquet
from rolleval.store.answers import BY_CONTEXT, Answer, Charge, Partition, State, lowered_limit
from rolleval.store.files import Store, is_remote
from rolleval.store.legacy import is_miscounted
from rolleval.store.parquet import in_chunks, slices, text_bytes

log = logging.getLogger(__name__)

Keys = NDArray[np.bytes_]
"""An array of cache keys, of 16 bytes each."""
OnDamage = Literal["set aside", "report", "raise"]
"""What to do with a damaged file. A dry run only reports it, and a second process leaves it to the first."""
T = TypeVar("T")

_READERS = 8
_KEPT_BYTES = 16 << 20
_INDEXED_COLUMNS = (
    *("key", "outcome", "run_id", "created_at", "finish_reason", "prompt_tokens", "completion_tokens"),
    *("settings", "sent", "limiting_context"),
)
_ENTRY = np.dtype(
    [
        ("key", "S16"),
        ("rank", "i1"),
        ("cut_at", "i4"),
        ("context", "i4"),
        ("time", "i8"),
        ("file", "i4"),
        ("row", "i4"),
        ("state", "i1"),
        ("by_run", "?"),
    ]
)

_FEWEST_TO_COMPACT = 4
_SMALL_BYTES = 1 << 20
_REPLACES = b"replaces"

# A compaction may remove a file between its listing and its reading.
_listing_again = retry(retry=retry_if_exception_type(MissingFileError), stop=stop_after_attempt(20), reraise=True)

# Shards come in the order of their partitions, so only the last few indexes are needed again.
_KEPT_INDEXES = 3
_FRESH_BYTES_IN_MEMORY = 1 << 20


class AnswerSpool(Mapping[str, Answer]):
    """Answers by their cache keys. The first chunk of them stays in memory, and the rest go to a temporary file.

    The store has answers in the order of their arrival, and they are used in the order of their rows. Without the
    temporary file, each chunk of rows would have to read all of its shard's files again.
    """

    def __init__(self, bytes_in_memory: int | None = None) -> None:
        self._entries: dict[str, Answer | range] = {}
        """Each is an answer, or the positions of its bytes in the file."""
        self._room = min(parquet.CHUNK_BYTES, bytes_in_memory or parquet.CHUNK_BYTES)
        self._file: IO[bytes] | None = None

    def __getitem__(self, key: str) -> Answer:
        entry = self._entries[key]
        if not isinstance(entry, range):
            return entry
        assert self._file
        answer: Answer = pickle.loads(os.pread(self._file.fileno(), len(entry), entry.start))
        return answer

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_in_memory(self) -> bool:
        return self._file is None

    def add(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._room -= parquet.text_bytes(answer)
            self._entries[answer.key] = answer if self._room >= 0 else self._write(answer)

    def _write(self, answer: Answer) -> range:
        try:
            if not self._file:
                # Without a buffer, a full disk shows here rather than when the file is closed.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with the spool)
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            content = pickle.dumps(answer)
            while content:
                content = content[self._file.write(content) :]
            return range(start, self._file.tell())
        except OSError as error:
            raise StoreError(
                f"cannot keep long replies in a temporary file: {error.strerror}. Set TMPDIR to a folder with room"
            ) from error


def key_array(keys: Iterable[str]) -> Keys:
    return np.frombuffer(bytes.fromhex("".join(keys)), dtype="S16")


def write_answers(store: Store, partition: Partition, answers: Iterable[Answer]) -> None:
    """Write a file for each chunk of the answers, since a file is built and read whole."""
    for chunk in in_chunks(answers, text_bytes):
        store.put(partition.new_file_path(), parquet.encode(parquet.table_of(chunk, parquet.ANSWERS)))


def check_types(table: pa.Table, location: str) -> None:
    for field in table.schema:
        if field.name in parquet.ANSWERS.names and field.type != parquet.ANSWERS.field(field.name).type:
            raise DamagedFileError(location, f"the column {field.name} has another type")


class AnswerFiles:
    """The files of a partition, as listed once. Reading one that has vanished since raises `MissingFileError`."""

    def __init__(self, store: Store, partition: Partition, on_damage: OnDamage = "set aside") -> None:
        self.store = store
        self.partition = partition
        self.sizes = {
            f"{partition.folder}/{name}": size
            for name, size in store.list(partition.folder).items()
            if name.startswith(f"{partition.variant}-") and name.endswith(".parquet")
        }
        self._on_damage = on_damage
        self._kept: dict[str, bytes] = {}
        self._room = _KEPT_BYTES
        self._lock = threading.Lock()

    def each(self, read: Callable[[str], T], paths: Iterable[str]) -> Iterator[T]:
        """Read files in their order. In a remote store, several are read at once, up to a chunk of stored bytes."""
        if not is_remote(self.store.uri):
            yield from map(read, paths)
            return
        with ThreadPoolExecutor(_READERS) as pool:
            for chunk in in_chunks(paths, self.sizes.__getitem__):
                yield from pool.map(read, chunk)

    def read(self, path: str, columns: Sequence[str] | None, convert: Callable[[pa.Table], T]) -> T | None:
        """Read and convert a file, or return None if it is damaged.

        `convert` reports impossible values as damage by raising `ValueError` or `TypeError`.
        """
        location = self.store.locate(path)
        for is_second_try in (False, True):
            try:
                table = self.table(path, columns)
                check_types(table, location)
                return convert(table)
            except (DamagedFileError, ValueError, TypeError, OverflowError) as error:
                # A file is read twice before it counts as damaged, since the first copy may have been spoilt in
                # transit.
                self._kept.pop(path, None)
                if is_second_try:
                    self._handle_damage(path, getattr(error, "reason", None) or str(error))
        return None

    def table(self, path: str, columns: Sequence[str] | None) -> pa.Table:
        if self.sizes[path] > parquet.RANGED_READ_BYTES:
            return parquet.read_file(self.store, path, columns, self.sizes[path])
        # The content is kept, so that scoring and compacting cost no second and third request.
        content = self._kept.get(path)
        if content is None:
            content = parquet.content_of(self.store, path)
            with self._lock:
                if len(content) <= self._room:
                    self._kept[path] = content
                    self._room -= len(content)
        return parquet.decode(content, columns, self.store.locate(path))

    def _handle_damage(self, path: str, reason: str) -> None:
        if self._on_damage == "raise":
            raise DamagedFileError(self.store.locate(path), reason, self.store.uri)
        if self._on_damage == "set aside":
            self.store.set_aside(path, blank=parquet.encode(parquet.ANSWERS.empty_table()))
        fate = "will be set aside" if self._on_damage == "report" else "has been moved to damaged/"
        log.warning("%s is damaged (%s), and %s. Its rows count as unasked.", self.store.locate(path), reason, fate)


class LostAnswersError(StoreError):
    """A file that looked sound when the run was planned has been set aside, so its rows must be asked again."""


class AnswerIndex:
    """Finds the one answer that counts for each cache key in a partition.

    The earliest reply wins, but one that a lowered limit has cut gives way to one that had more room. Without a reply,
    this run's latest rejection or failure wins. Another run's rejection counts only if a local model's context had no
    room for the prompt. What an earlier release took for a reply, and was a fault, is ignored.
    """

    def __init__(self, store: Store, partition: Partition, run_id: str, on_damage: OnDamage = "set aside") -> None:
        self._store = store
        self._partition = partition
        self._run_id = run_id
        self._on_damage = on_damage
        self._last_read: tuple[str, pa.Table] | None = None
        self._build()

    def find(self, keys: Keys) -> NDArray[np.void]:
        """Return each cache key's `state`, the `time` of its answer, and whether this run asked for it (`by_run`).

        `cut_at` is the lowered limit that has cut the reply, or 0. `context` is the context that has limited the
        answer, or 0.
        """
        positions = np.searchsorted(self._keys, keys)
        return self._winners[np.where(self._winners["key"][positions] == keys, positions, -1)]

    def states(self, keys: Keys) -> NDArray[np.int8]:
        return self.find(keys)["state"].copy()

    @_listing_again
    def load(self, keys: Keys) -> Mapping[str, Answer]:
        """Load the replies, and this run's rejections and failures, for those of `keys` that have one."""
        try:
            return self._load(keys)
        except MissingFileError:
            self._build()
            raise

    @_listing_again
    def charges(self, since: int = 0) -> Iterable[Charge]:
        """Return what each answer that the run has put into this partition cost, whether or not that answer counts."""

        def of_run(table: pa.Table) -> list[Charge]:
            is_ours = _flags(pc.equal(table["run_id"], self._run_id)) & (_numbers(table["created_at"]) >= since)
            columns = table.filter(is_ours).select(Charge._fields).to_pydict().values()
            return list(map(Charge._make, zip(*columns, strict=True)))

        read = partial(self.files.read, columns=(*Charge._fields, "run_id", "created_at"), convert=of_run)
        try:
            by_file = list(self.files.each(read, self._paths_of_run))
        except MissingFileError:
            self._build()
            raise
        # During a compaction, or after a kill in one, an answer may be in two files.
        return {
            (charge.answer_id, charge.copied_from): charge for charges in by_file for charge in charges or ()
        }.values()

    @_listing_again
    def _build(self) -> None:
        self.files = AnswerFiles(self._store, self._partition, self._on_damage)
        self._paths = list(self.files.sizes)
        found = list(
            self.files.each(
                lambda path: self.files.read(path, _INDEXED_COLUMNS, partial(self._entries, path)), self._paths
            )
        )
        self._paths_of_run = [
            path
            for path, entries in zip(self._paths, found, strict=True)
            if entries is not None and entries["by_run"].any()
        ]
        for number, entries in enumerate(found):
            if entries is not None:
                entries["file"] = number
        entries = np.concatenate([np.empty(0, _ENTRY), *(entries for entries in found if entries is not None)])
        is_reply = entries["state"] == State.REPLIED
        order = np.where(is_reply, entries["time"], -entries["time"])
        context = np.where(is_reply, entries["context"], 0)
        entries = entries[np.lexsort((order, -context, -entries["cut_at"], entries["rank"], entries["key"]))]
        self._keys, first = np.unique(entries["key"], return_index=True)
        # The extra entry at the end stands for every cache key that is not in the partition.
        self._winners = np.concatenate([entries[first], np.zeros(1, _ENTRY)])

    def _load(self, keys: Keys) -> AnswerSpool:
        found = self.find(np.unique(keys))
        found = found[found["state"] >= State.FAILED]
        rows = {self._paths[file]: found["row"][found["file"] == file] for file in np.unique(found["file"])}
        # The last file is remembered, since a compacted one holds the answers of several shards, which are loaded in
        # turn.
        known = {path: table for path, table in filter(None, [self._last_read]) if path in rows}
        answers, self._last_read, adding = AnswerSpool(), None, threading.Lock()
        damaged: list[str] = []

        def add_from(path: str) -> None:
            table = known.pop(path) if path in known else self.files.read(path, Answer._fields, lambda table: table)
            if table is None:
                damaged.append(path)
                return
            if path == max(rows):
                self._last_read = (path, table)
            with adding:
                answers.add(answers_in(table, rows[path]))

        # Every file is read before the error is raised, so that one more try mends all the damage.
        list(self.files.each(add_from, rows))
        if damaged:
            raise LostAnswersError(f"{self._store.locate(damaged[0])} was damaged, and has been set aside")
        return answers

    def _entries(self, path: str, table: pa.Table) -> NDArray[np.void]:
        replied, rejected, failed, by_run = (
            _flags(pc.equal(table[column], value))
            for column, value in (
                *(("outcome", name) for name in ("reply", "rejected", "failed")),
                ("run_id", self._run_id),
            )
        )
        is_cut = _has_finish(table, Finish.CUT)
        replied &= is_cut | _has_finish(table, Finish.GOOD)
        # Text is decoded only where it has to be, which is for replies without tokens.
        doubtful = np.flatnonzero(replied & ~is_cut & (_numbers(table["completion_tokens"]) == 0))
        if len(doubtful):
            replied[doubtful] = ~_are_blank(self.files.table(path, ("reply", "reasoning")))[doubtful]
        if _flags(pc.match_substring(table["settings"], '"method":"letters"')).any():
            columns = self.files.table(path, ("logprobs", "sent")).to_pydict()
            replied &= ~np.array(list(map(is_miscounted, columns["logprobs"], columns["sent"])), np.bool_)
        entries = np.zeros(len(table), _ENTRY)
        entries["key"] = key_array(table["key"].to_pylist())
        cut = np.flatnonzero(replied & is_cut)
        if len(cut):
            requests = table.select(["settings", "sent"]).take(cut).to_pydict().values()
            entries["cut_at"][cut] = list(map(lowered_limit, *requests))
        # A reply that was cut without a limit has filled the context, so its tokens stand in for the column.
        tokens = _numbers(table["prompt_tokens"]) + _numbers(table["completion_tokens"])
        stated = _numbers(table["limiting_context"])
        entries["context"] = np.select([stated != 0, entries["cut_at"] == BY_CONTEXT], [stated, tokens], 0)
        entries["cut_at"][replied & (stated != 0)] = BY_CONTEXT
        entries["rank"] = np.select(
            [entries["cut_at"] != 0, replied, by_run & (rejected | failed), rejected | failed], [1, 0, 2, 3], 4
        )
        entries["row"] = np.arange(len(table))
        entries["state"] = np.select(
            [replied, (by_run | (stated != 0)) & rejected, by_run & failed, rejected],
            [State.REPLIED, State.REJECTED, State.FAILED, State.REJECTED_EARLIER],
            State.MISSING,
        )
        entries["time"] = _numbers(table["created_at"])
        entries["by_run"] = by_run
        return entries


def answers_in(table: pa.Table, rows: NDArray[np.int32]) -> Iterator[Answer]:
    start = 0
    for piece in slices(table):
        wanted = piece.take(rows[(rows >= start) & (rows < start + len(piece))] - start)
        columns = (c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c for c in wanted)
        yield from map(Answer._make, zip(*(c.to_pylist() for c in columns), strict=True))
        start += len(piece)


def _has_finish(table: pa.Table, finish: Finish) -> NDArray[np.bool_]:
    reasons = [reason for reason in table["finish_reason"].unique().to_pylist() if finish_of(reason) is finish]
    return _flags(pc.is_in(table["finish_reason"], pa.array(reasons, pa.string())))


def _are_blank(texts: pa.Table) -> NDArray[np.bool_]:
    has_text = np.array([_flags(pc.match_substring_regex(column, r"\S")) for column in texts.columns], np.bool_)
    return np.asarray(~has_text.any(axis=0))


def _numbers(column: pa.ChunkedArray) -> NDArray[np.int64]:
    return np.from_dlpack(column.cast(pa.int64()).fill_null(0).combine_chunks()).astype(np.int64, copy=False)


def _flags(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    return _numbers(column).astype(bool)


def compact(files: AnswerFiles) -> None:
    """Merge a partition's small files, so that later runs read a few files instead of thousands.

    The merged file is written and read back before any of its sources is deleted. So at every moment, and after a kill
    at any point, each answer is in at least one file. One that is in two is still one answer.
    """
    small = [path for path, size in files.sizes.items() if size < _SMALL_BYTES]
    if len(small) < _FEWEST_TO_COMPACT:
        return
    try:
        _merge_all(files, small)
    except MissingFileError:
        log.debug("Another process is compacting %s.", files.partition.folder)
    except StoreError as error:
        # The scores do not depend on compaction, and a bucket may well forbid deleting.
        log.debug("%s stays as it is: %s", files.partition.folder, error)


def replaced_names(table: pa.Table) -> list[str]:
    """Return the names of the files that a merged file replaces."""
    return [str(name) for name in json.loads((table.schema.metadata or {}).get(_REPLACES, b"[]"))]


def _merge_all(files: AnswerFiles, small: list[str]) -> None:
    # Files that an interrupted merge failed to delete go first. Their replacement is read whole to prove it sound.
    naming = [path for path in files.sizes if files.read(path, ["key"], replaced_names)]
    named = {name for path in naming for name in files.read(path, None, replaced_names) or ()}
    left_over = [path for path in small if _name(path) in named]
    files.store.delete(left_over)
    tables = ((path, files.read(path, None, lambda table: table)) for path in sorted(set(small) - set(left_over)))
    readable = ((path, table) for path, table in tables if table is not None)
    for group in in_chunks(readable, lambda pair: pair[1].nbytes):
        _merge(files, dict(group))


def _merge(files: AnswerFiles, group: dict[str, pa.Table]) -> None:
    if len(group) < 2:
        return
    # A newer release's files may have more columns.
    table = pa.concat_tables(group.values(), promote_options="default")
    records = zip(*(table[name].to_pylist() for name in ("answer_id", "key", "outcome")), strict=True)
    positions = sorted({record: position for position, record in enumerate(records)}.values())
    table = table.take(positions).replace_schema_metadata({_REPLACES: json.dumps([_name(path) for path in group])})
    path = files.partition.new_file_path()
    content = parquet.encode(table)
    files.store.put(path, content)
    if files.store.get(path) == content:
        files.store.delete(list(group))


def _name(path: str) -> str:
    return path.rpartition("/")[2]


class AnswerSource(Protocol):
    def load(self, partition: Partition, keys: Sequence[str]) -> Mapping[str, Answer]:
        """Return the answer that counts for each of these cache keys that has one."""


class StoredAnswers:
    """Reads a run's view of the store, building a partition's index once for all of its shards.

    It does not see what is stored after it has built an index. Threads may share it.
    """

    def __init__(self, store: Store, run_id: str, on_damage: OnDamage = "set aside") -> None:
        self._lock = threading.Lock()
        self._index = lru_cache(_KEPT_INDEXES)(lambda partition: AnswerIndex(store, partition, run_id, on_damage))

    def load(self, partition: Partition, keys: Sequence[str]) -> Mapping[str, Answer]:
        with self._lock:
            return self._index(partition).load(key_array(keys))

    def find(self, partition: Partition, keys: Keys) -> NDArray[np.void]:
        """Return what `AnswerIndex.find` does."""
        with self._lock:
            return self._index(partition).find(keys)

    def forget(self) -> None:
        """See the store as it is now."""
        with self._lock:
            self._index.cache_clear()


class FreshAnswers:
    """The answers that one unit has received, in front of the stored ones. Scoring them needs no read of the store."""

    def __init__(self, stored: StoredAnswers) -> None:
        self.arrived = AnswerSpool(_FRESH_BYTES_IN_MEMORY)
        self._stored = stored
        self._lock = threading.Lock()

    def add(self, answers: Iterable[Answer]) -> None:
        with self._lock:
            self.arrived.add(answers)

    def load(self, partition: Partition, keys: Sequence[str]) -> Mapping[str, Answer]:
        lacking = [key for key in keys if key not in self.arrived]
        if not lacking:
            return self.arrived
        stored = self._stored.load(partition, lacking)
        if not self.arrived:
            return stored
        return ChainMap(self.arrived, stored)  # type: ignore[arg-type]
