"""The store's Parquet files: their schemas, and writing and reading them in chunks.

A chunk is bounded by its bytes, since one reply may be 10 bytes or 100 KB.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rolleval.errors import DamagedFileError, MissingFileError, StoreError
from rolleval.store.answers import Answer
from rolleval.store.files import Store, is_remote
from rolleval.text import excerpt

# Below this size one request for the whole file is cheaper than several for its footer and columns.
RANGED_READ_BYTES = 4 << 20
_RANGED_DISK_READ_BYTES = 128 << 10

_DISTINCT_COLUMNS = {"row_id", "row_hash", "inputs", "prompt", "key", "answer_id", "created_at", "seconds", "place"}

Write = Callable[[pa.Table, Callable[[bytes], object]], None]
"""Encodes a table, and gives the bytes to the function that comes with it."""

_TIME = pa.timestamp("us", tz="UTC")
_TOKENS = [
    ("prompt_tokens", pa.int64()),
    ("completion_tokens", pa.int64()),
    ("reasoning_tokens", pa.int64()),
    ("cached_tokens", pa.int64()),
]

_OF_THE_COST = {
    "cache_write_tokens": pa.int64(),
    "service_tier": pa.string(),
    "reported_dollars": pa.float64(),
    "listed_dollars": pa.float64(),
}

_OF_A_LOCAL_SERVER = {"server_report": pa.string(), "limiting_context": pa.int32()}

ROWS = pa.schema(
    [
        ("row_id", pa.int64()),
        ("row_hash", pa.string()),
        ("instruction", pa.string()),
        ("inputs", pa.string()),
        ("letters", pa.string()),
        ("target", pa.string()),
        ("meta", pa.string()),
    ]
)

ANSWERS = pa.schema(
    [
        ("key", pa.string()),
        ("answer_id", pa.string()),
        ("outcome", pa.string()),
        ("reply", pa.string()),
        ("reasoning", pa.string()),
        ("finish_reason", pa.string()),
        ("error", pa.string()),
        ("served_model", pa.string()),
        ("system_fingerprint", pa.string()),
        *_TOKENS,
        ("kind", pa.string()),
        ("settings", pa.string()),
        ("sent", pa.string()),
        ("repeat", pa.int32()),
        ("epoch", pa.int32()),
        ("run_id", pa.string()),
        ("created_at", _TIME),
        ("seconds", pa.float32()),
        ("attempts", pa.int32()),
        ("batch_id", pa.string()),
        ("copied_from", pa.string()),
        ("is_limit_paced", pa.bool_()),
        ("logprobs", pa.string()),
        ("imported_from", pa.string()),
        *_OF_THE_COST.items(),
        *_OF_A_LOCAL_SERVER.items(),
    ]
)

RETRIED = pa.schema([("key", pa.string()), ("number", pa.int32()), ("max_tokens", pa.int64())])

_OF_THE_METHOD = {
    "method": pa.string(),
    "option_logprobs": pa.string(),
    "option_probabilities": pa.string(),
    "right_probability": pa.float64(),
    "bits_per_byte": pa.float64(),
    "letter_mass": pa.float64(),
}

_ADDED_LATER = {
    "is_limit_paced": pa.bool_(),
    "logprobs": pa.string(),
    "imported_from": pa.string(),
    "rewording": pa.int32(),
    "acc_norm": pa.float64(),
    "acc_raw": pa.float64(),
    **_OF_THE_METHOD,
    **_OF_THE_COST,
    **_OF_A_LOCAL_SERVER,
}
"""Files of earlier releases lack these columns, which are read as null."""

SAMPLES = pa.schema(
    [
        ("benchmark", pa.string()),
        ("subset", pa.string()),
        ("row_id", pa.int64()),
        ("row_hash", pa.string()),
        ("repeat", pa.int32()),
        ("groups", pa.string()),
        ("prompt", pa.string()),
        ("reply", pa.string()),
        ("reasoning", pa.string()),
        ("answer", pa.string()),
        ("target", pa.string()),
        ("status", pa.string()),
        ("acc", pa.float64()),
        ("exact_match", pa.float64()),
        ("finish_reason", pa.string()),
        ("error", pa.string()),
        *_TOKENS,
        ("key", pa.string()),
        ("answer_id", pa.string()),
        ("protocol", pa.string()),
        ("place", pa.int64()),
        ("rotation", pa.int32()),
        ("judge_status", pa.string()),
        ("judge_score", pa.float64()),
        ("judge_reply", pa.string()),
        ("judge_answer_id", pa.string()),
        *_OF_THE_METHOD.items(),
        ("imported_from", pa.string()),
        ("rewording", pa.int32()),
        ("acc_norm", pa.float64()),
        ("acc_raw", pa.float64()),
    ]
)

T = TypeVar("T")

CHUNK_BYTES = 8 << 20


def table_of(records: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Build a table from records that hold their values in the schema's order."""
    columns = zip(*records, strict=True) if records else [[]] * len(schema)
    return pa.table([pa.array(*pair) for pair in zip(columns, schema.types, strict=True)], schema=schema)


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    # A dictionary only pays for columns with few values, and trying one on the others takes time.
    repetitive = [name for name in table.column_names if name not in _DISTINCT_COLUMNS]
    pq.write_table(
        table, sink, compression="zstd", use_dictionary=repetitive, write_statistics=False, write_page_checksum=True
    )
    return bytes(sink.getvalue().to_pybytes())


def read_file(store: Store, path: str, columns: Sequence[str] | None = None, size: int = 0) -> pa.Table:
    """Read a Parquet file. If its `size` is given and large, only the wanted columns are fetched."""
    if columns and size > (RANGED_READ_BYTES if is_remote(store.uri) else _RANGED_DISK_READ_BYTES):
        # In a ranged read, damage and a lost connection look alike. Reading the file whole tells them apart.
        with suppress(StoreError), store.open(path) as file:
            return decode(file, columns, store.locate(path))
    try:
        return decode(content_of(store, path), columns, store.locate(path))
    except DamagedFileError as error:
        raise DamagedFileError(store.locate(path), error.reason, store.uri) from error


def content_of(store: Store, path: str) -> bytes:
    content = store.get(path)
    if content is None:
        raise MissingFileError(f"{store.locate(path)} is missing from the store")
    return content


def decode(source: bytes | BinaryIO, columns: Sequence[str] | None, location: str) -> pa.Table:
    reader = pa.BufferReader(source) if isinstance(source, bytes) else source
    try:
        file = pq.ParquetFile(reader, page_checksum_verification=True)
        table = file.read(columns, use_threads=False)
        # The footer has no checksum, so its columns and its number of rows are checked by hand.
        lacking = set(columns or ()) - set(table.column_names)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DamagedFileError(location, excerpt(str(error), 160).rstrip(".")) from error
    required = lacking - _ADDED_LATER.keys()
    if required:
        raise DamagedFileError(location, f"it lacks the column {min(required)}")
    if len(table) != file.metadata.num_rows:
        raise DamagedFileError(location, "it has another number of rows than its footer says")
    for name in lacking:
        table = table.append_column(name, pa.nulls(len(table), _ADDED_LATER[name]))
    return table.select(columns) if lacking else table


@contextmanager
def writing_behind() -> Iterator[Write]:
    """Write tables on another thread, one at a time. When the context ends, all are written or it raises."""
    pending: list[Future[object]] = []

    def wait() -> None:
        while pending:
            pending.pop().result()

    def write(table: pa.Table, put: Callable[[bytes], object]) -> None:
        wait()
        pending.append(pool.submit(lambda: put(encode(table))))

    with ThreadPoolExecutor(1) as pool:
        yield write
        wait()


def in_chunks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items, in their order, into chunks of at most `CHUNK_BYTES`. A larger item makes a chunk of its own."""
    chunk: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if chunk and total + size > CHUNK_BYTES:
            yield chunk
            chunk = []
            total = 0
        chunk.append(item)
        total += size
    if chunk:
        yield chunk


def text_bytes(answer: Answer | None) -> int:
    """Return the size in UTF-8 of an answer's reply and reasoning, which are its only fields of any length."""
    return len((answer.reply or "").encode()) + len((answer.reasoning or "").encode()) if answer else 0


def slices(table: pa.Table) -> Iterator[pa.Table]:
    """Divide a table that is far larger than a chunk, as the files of earlier releases may be."""
    if table.nbytes <= 2 * CHUNK_BYTES:
        yield table
        return
    texts = (column for column in table.columns if pa.types.is_string(column.type))
    sizes = list(map(sum, zip(*(pc.binary_length(text).fill_null(0).to_pylist() for text in texts), strict=True)))
    for rows in in_chunks(range(len(table)), sizes.__getitem__):
        yield table.slice(rows[0], len(rows))
