"""Parquet parts, built in memory and put with one write."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rolleval.errors import DamagedFileError, MissingFileError, StoreError
from rolleval.store.files import Store
from rolleval.text import excerpt

# Below this size one request for the whole part is cheaper than several for its footer and columns.
RANGED_READ_BYTES = 4 << 20

_DISTINCT_COLUMNS = {"row_id", "row_hash", "inputs", "prompt", "key", "answer_id", "created_at", "seconds", "place"}


def table_of(records: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Each record holds its values in the schema's order."""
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


def read_part(store: Store, path: str, columns: Sequence[str] | None = None, size: int = 0) -> pa.Table:
    """Given the part's `size`, only the wanted columns of a large part are fetched."""
    if columns and size > RANGED_READ_BYTES:
        # Here damage and a lost connection look alike. Reading the part whole tells them apart.
        with suppress(StoreError), store.open(path) as file:
            return decode(file, columns, store.locate(path))
    return decode(content_of(store, path), columns, store.locate(path))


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
        # The footer has no checksum.
        lacking = set(columns or ()) - set(table.column_names)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DamagedFileError(location, excerpt(str(error), 160).rstrip(".")) from error
    if lacking:
        raise DamagedFileError(location, f"it lacks the column {min(lacking)}")
    if len(table) != file.metadata.num_rows:
        raise DamagedFileError(location, "it has another number of rows than its footer says")
    return table
