"""Find how large an Arrow file's batches are without unpacking them, for which pyarrow has no call.

A batch's header is a FlatBuffers table. The fields' numbers are those of Arrow's `Message.fbs`.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_NODES = 1
_BATCH_BUFFERS = 2
_BATCH_COMPRESSION = 3
_PAIR = struct.Struct("<qq")


class BatchSize(NamedTuple):
    packed: int
    unpacked: int
    most_items: int
    """The most values in a column, or in all of a column's lists together."""


def batch_sizes(path: Path, start: int) -> Iterator[BatchSize]:
    """Go through the batches from the byte `start` on. Damage ends this quietly, since the reader reports it."""
    with suppress(pa.ArrowException, OSError, struct.error), pa.memory_map(str(path)) as file:
        file.seek(start)
        for message in pa.ipc.MessageReader.open_stream(file):
            if message.type in ("record batch", "dictionary"):
                yield _size_of(message)


def _size_of(message: pa.ipc.Message) -> BatchSize:
    header = message.metadata.to_pybytes()
    body = message.body or b""
    batch = _field(header, _number(header, "<I", 0), _MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = _field(header, batch, _DICTIONARY_DATA)
    most_items = max((length for length, _ in _pairs(header, batch, _BATCH_NODES)), default=0)
    if not _field(header, batch, _BATCH_COMPRESSION):
        return BatchSize(len(body), len(body), most_items)
    # A packed buffer begins with its unpacked length, or with -1 if packing it gained nothing.
    buffers = _pairs(header, batch, _BATCH_BUFFERS)
    unpacked = sum(max(length, _number(body, "<q", offset)) for offset, length in buffers if length)
    return BatchSize(len(body), unpacked, most_items)


def _field(header: bytes, table: int, number: int) -> int:
    """Return the position of the table or the list that a field points to, or 0 if the field is absent."""
    directory = table - _number(header, "<i", table)
    entry = 4 + 2 * number
    offset = _number(header, "<H", directory + entry) if entry < _number(header, "<H", directory) else 0
    if not offset:
        return 0
    return table + offset + _number(header, "<I", table + offset)


def _pairs(header: bytes, table: int, number: int) -> Iterator[tuple[int, int]]:
    start = _field(header, table, number)
    count = _number(header, "<I", start) if start else 0
    return _PAIR.iter_unpack(header[start + 4 : start + 4 + count * _PAIR.size])


def _number(content: bytes, form: str, position: int) -> int:
    return int(struct.unpack_from(form, content, position)[0])
