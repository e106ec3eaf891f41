"""Write a run's samples as JSON lines, CSV or Parquet, a chunk at a time."""

from collections.abc import Iterator
from typing import BinaryIO

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from rolleval.report.tables import csv_writer
from rolleval.store import parquet


def write_jsonl(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    for table in tables:
        samples = (sample | {"groups": orjson.loads(sample["groups"])} for sample in table.to_pylist())
        lines = b"".join(orjson.dumps(sample, option=orjson.OPT_APPEND_NEWLINE) for sample in samples)
        # JSON allows these unescaped, but some readers end a line at them, and a terminal obeys the last as a command.
        for character in "\u2028\u2029\x85\x9b":
            lines = lines.replace(character.encode(), b"\\u%04x" % ord(character))
        sink.write(lines)


def write_csv(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    write = csv_writer(sink, parquet.SAMPLES.names)
    for table in tables:
        write(map(sample.get, parquet.SAMPLES.names) for sample in table.to_pylist())


def write_parquet(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    with pq.ParquetWriter(sink, parquet.SAMPLES, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)
