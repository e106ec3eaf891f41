"""Parquet parts, built in memory and put with one write."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rolleval.errors import StoreError
from rolleval.store.files import Store
from rolleval.text import excerpt

# Below this size one request for the whole part is cheaper than several for its footer and columns.
_RANGED_READ_BYTES = 512 * 1024


def table_of(records: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Each record holds its values in the schema's order."""
    columns = zip(*records, strict=True) if records else [[]] * len(schema)
    return pa.table([pa.array(*pair) for pair in zip(columns, schema.types, strict=True)], schema=schema)


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_statistics=False, write_page_checksum=True)
    return bytes(sink.getvalue().to_pybytes())


def read_part(store: Store, path: str, columns: Sequence[str] | None = None, size: int = 0) -> pa.Table:
    """Given the part's `size`, only the wanted columns of a large part are fetched."""
    if columns and size > _RANGED_READ_BYTES:
        with store.open(path) as file:
            return _decode(file, columns, store.locate(path))
    content = store.get(path)
    if content is None:
        raise StoreError(f"{store.locate(path)} is missing from the store")
    return _decode(pa.BufferReader(content), columns, store.locate(path))


def _decode(source: Any, columns: Sequence[str] | None, location: str) -> pa.Table:
    try:
        return pq.ParquetFile(source, page_checksum_verification=True).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise StoreError(
            f"cannot read {location} as Parquet ({excerpt(str(error), 160)}). If it holds answers, "
            "move it out of the store and they will be asked again."
        ) from error
