"""A run's samples as JSON lines, CSV or Parquet, streamed a shard at a time."""

import codecs
import csv
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from rolleval.errors import InputError
from rolleval.results import RunResult
from rolleval.store import parquet, runs, schemas
from rolleval.store.files import Store
from rolleval.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def sample_tables(store: Store, result: RunResult) -> Iterator[pa.Table]:
    if not result.scoring_id:
        raise InputError(f"run {result.run_id} has no scores to export yet. To finish it: {result.resume_command}")
    folder = runs.scores_folder(result.run_id, result.scoring_id)
    names = [name for name in store.list(folder) if name.endswith(".parquet")]
    return (parquet.read_part(store, f"{folder}/{name}") for name in names)


def write_jsonl(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    for table in tables:
        samples = (sample | {"groups": orjson.loads(sample["groups"])} for sample in table.to_pylist())
        lines = b"".join(orjson.dumps(sample, option=orjson.OPT_APPEND_NEWLINE) for sample in samples)
        # JSON allows these raw, but some readers end a line at them, and a terminal obeys the last.
        for character in "\u2028\u2029\x85\x9b":
            lines = lines.replace(character.encode(), b"\\u%04x" % ord(character))
        sink.write(lines)


def write_csv(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    def write(rows: Any) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        sink.write(text.getvalue().encode())

    # Without the mark, Excel reads Cyrillic in the system's legacy encoding.
    sink.write(codecs.BOM_UTF8)
    write([schemas.SAMPLES.names])
    for table in tables:
        write([_as_cell(sample.get(name)) for name in schemas.SAMPLES.names] for sample in table.to_pylist())


def write_parquet(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    with pq.ParquetWriter(sink, schemas.SAMPLES, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)


def _as_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value.replace("\r\n", "\n"))
    return f"'{text}" if text.startswith("\t") or text.lstrip().startswith(_FORMULA_STARTS) else text
