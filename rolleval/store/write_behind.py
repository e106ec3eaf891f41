"""Compress and write one part while the next is prepared. Neither holds the GIL, so a second core does both."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa

from rolleval.store import parquet

Write = Callable[[pa.Table, Callable[[bytes], object]], None]


@contextmanager
def writing_behind() -> Iterator[Write]:
    """Every part is written, or its error raised, by the time that this ends."""
    pending: list[Future[object]] = []

    def wait() -> None:
        while pending:
            pending.pop().result()

    def write(table: pa.Table, put: Callable[[bytes], object]) -> None:
        wait()
        pending.append(pool.submit(lambda: put(parquet.encode(table))))

    with ThreadPoolExecutor(1) as pool:
        yield write
        wait()
