"""One event loop that feeds the endpoint from all open shards, so that it never waits at a boundary."""

import asyncio
import resource
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Self

from rolleval.inference.client import ChatClient
from rolleval.inference.endpoint import Endpoint
from rolleval.inference.guard import Guard
from rolleval.inference.retries import Request, Resolution, Retrier
from rolleval.inference.stop import Stop
from rolleval.store.manifest import Settings

GRACE_SECONDS = 3
"""After a stop, requests in flight are paid for already, so they get this long to arrive."""

_SLOW_SAVE_SECONDS = 2
_TICK_SECONDS = 0.02
_OTHER_OPEN_FILES = 512


class Batch:
    """One shard's requests. The pump appends to `arrived`, and the shard's thread takes from it."""

    def __init__(self, size: int) -> None:
        self.arrived: deque[Resolution] = deque()
        self.done = threading.Event()
        self._remaining = size

    def deliver(self, resolution: Resolution) -> None:
        self.arrived.append(resolution)
        self._remaining -= 1
        if not self._remaining:
            self.done.set()


class Pump:
    def __init__(self, endpoint: Endpoint, settings: Settings, guard: Guard, stop: Stop) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._guard = guard
        self._stop = stop
        self._waiting: deque[tuple[Request, Batch]] = deque()
        self._saves: dict[object, float] = {}
        self._retrier: Retrier | None = None
        self._is_closing = False
        self._ending: Future[None] = Future()

    def __enter__(self) -> Self:
        _allow_open_files(self._endpoint.concurrency + _OTHER_OPEN_FILES)
        threading.Thread(target=self._run, name="rolleval-pump", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._ending.result()

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    @property
    def retries(self) -> int:
        return self._retrier.retries if self._retrier else 0

    @property
    def has_halted(self) -> bool:
        """Nothing more will arrive."""
        return self._ending.done()

    def submit(self, requests: Sequence[Request]) -> Batch:
        batch = Batch(len(requests))
        self._waiting.extend([(request, batch) for request in requests])
        return batch

    @contextmanager
    def saving(self) -> Iterator[None]:
        """No request starts while a checkpoint is overdue, so a slow store cannot pile up unsaved answers."""
        token = object()
        self._saves[token] = time.monotonic()
        try:
            yield
        finally:
            del self._saves[token]

    def _is_held(self) -> bool:
        starts = list(self._saves.values())
        return self._endpoint.is_down() or (bool(starts) and time.monotonic() - min(starts) > _SLOW_SAVE_SECONDS)

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            self._stop.request(f"The request loop failed: {error!r}")
            self._ending.set_exception(error)
        else:
            self._ending.set_result(None)

    async def _serve(self) -> None:
        client = ChatClient(self._endpoint, self._settings)
        retrier = self._retrier = Retrier(client, self._endpoint, self._guard, self._stop, self._is_held)
        has_work = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as group:
                # More rows than places are under way, since some of them are backing off.
                count = 4 * self._endpoint.concurrency + 32
                workers = [group.create_task(self._work(retrier, has_work)) for _ in range(count)]
                while not (self._is_closing or self._stop.is_set):
                    if self._waiting:
                        has_work.set()
                    await asyncio.sleep(_TICK_SECONDS)
                deadline = time.monotonic() + GRACE_SECONDS
                while retrier.in_flight and time.monotonic() < deadline and not self._stop.is_urgent:  # noqa: ASYNC110
                    await asyncio.sleep(_TICK_SECONDS)
                for worker in workers:
                    worker.cancel()
        finally:
            await client.close()

    async def _work(self, retrier: Retrier, has_work: asyncio.Event) -> None:
        while not self._stop.is_set:
            if not self._waiting:
                has_work.clear()
                await has_work.wait()
                continue
            request, batch = self._waiting.popleft()
            if resolution := await retrier.resolve(request):
                batch.deliver(resolution)


def _allow_open_files(count: int) -> None:
    """Each request holds a socket, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
