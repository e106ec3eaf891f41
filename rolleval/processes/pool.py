"""Share work with further Python processes, since a single one cannot use two cores for it.

`multiprocessing` would import the user's script again, and its workers outlive `kill -9`. A helper here ends when its
input closes. If anything goes wrong in it, the first process does that work again and meets the fault itself.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, TypeVar

from rolleval.processes.runtime import rare_garbage_collection, usable_cores

Item = TypeVar("Item")
T = TypeVar("T")

# For fewer rows in all, a helper would not be ready before the work is done.
FEWEST_ROWS = 40_000
# Each helper takes some 100 MB, and more of them would only wait for the store.
_MOST_HELPERS = 7
_ITEMS_AHEAD = 4


class _NotDoneError(Exception):
    pass


class CapturedLog:
    """Collects rolleval's messages in a process without a terminal, for the first process to show."""

    def __init__(self) -> None:
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        self._lock = threading.Lock()
        log = logging.getLogger("rolleval")
        log.handlers = [QueueHandler(self._records)]
        log.propagate = False
        log.setLevel(logging.INFO)

    def take(self) -> list[logging.LogRecord]:
        with self._lock:
            return [self._records.get() for _ in range(self._records.qsize())]


class _Helper:
    def __init__(self) -> None:
        # A session of its own keeps the terminal's Ctrl-C away from the process.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, work: Callable[[], T]) -> T:
        """Do the work in the helper, and repeat here what it has logged."""
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(work))
            process.stdin.flush()
            outcome: tuple[T, list[logging.LogRecord]] | None = pickle.load(process.stdout)
        except Exception:  # A closed pipe or a cut pickle can raise almost anything.
            self.close()
            raise _NotDoneError from None
        if outcome is None:
            raise _NotDoneError
        result, records = outcome
        for record in records:
            logging.getLogger(record.name).log(record.levelno, "%s", record.getMessage())
        return result

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError, ValueError):
            self._process.communicate()


class ProcessPool:
    """This process and some helpers, which start when there is first work for them. Threads may share it."""

    def __init__(self, processes: int) -> None:
        self.size = max(1, processes)
        self._unstarted = self.size - 1
        self._helpers: list[_Helper] = []
        self._idle: list[_Helper] = []
        self._is_busy_here = False
        self._changed = threading.Condition()

    @property
    def has_started(self) -> bool:
        return bool(self._helpers)

    def run(self, there: Callable[[], T], here: Callable[[], T]) -> T:
        """Wait for a free process, and call `there` in a helper or `here` in this one. Both give the same result."""
        with self._free_helper() as helper:
            if helper:
                with suppress(_NotDoneError):
                    return helper.call(there)
            return here()

    def map(
        self, here: Callable[[Item], T], items: Iterable[Item], there: Callable[[Item], T] | None = None
    ) -> Iterator[T]:
        """Yield each item's result in their order, working only a little ahead of the caller."""
        if self.size == 1:
            return map(here, items)
        return self.on_threads(lambda item: self.run(partial(there or here, item), partial(here, item)), items)

    def on_threads(self, function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        """Do what `map` does with a thread for each process, for a function that calls `run` itself."""
        pending: deque[Future[T]] = deque()
        threads = ThreadPoolExecutor(self.size)
        try:
            for item in items:
                pending.append(threads.submit(copy_context().run, function, item))
                if len(pending) > _ITEMS_AHEAD * self.size:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)

    def close(self) -> None:
        self._unstarted = 0
        for helper in self._helpers:
            helper.close()

    @contextmanager
    def _free_helper(self) -> Iterator[_Helper | None]:
        """Lend a helper out, or else this process. That comes last, since it may have a request loop to run."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._unstarted or not self._is_busy_here)
            if not self._idle and self._unstarted:
                self._unstarted -= 1
                self._helpers.append(_Helper())
                self._idle.append(self._helpers[-1])
            helper = self._idle.pop() if self._idle else None
            if not helper:
                self._is_busy_here = True
        try:
            yield helper
        finally:
            with self._changed:
                if not helper:
                    self._is_busy_here = False
                elif helper.is_alive:
                    self._idle.append(helper)
                self._changed.notify_all()


_shared: ContextVar[ProcessPool | None] = ContextVar("process pool", default=None)


def shared_pool() -> ProcessPool | None:
    """Return the pool of the enclosing `process_pool`, if there is one."""
    return _shared.get()


@contextmanager
def process_pool() -> Iterator[ProcessPool]:
    """Yield a pool for all cores. Contexts inside this one get the same, so a command starts its helpers once."""
    pool = _shared.get()
    if pool:
        yield pool
        return
    with closing(ProcessPool(min(usable_cores(), _MOST_HELPERS + 1))) as pool:
        token = _shared.set(pool)
        try:
            yield pool
        finally:
            _shared.reset(token)


def is_worth_helpers(rows: int) -> bool:
    return rows >= FEWEST_ROWS


def map_subsets(
    here: Callable[[Item], T],
    there: Callable[[Item], T],
    items: Sequence[Item],
    rows: int,
    is_stopped: Callable[[], bool] = lambda: False,
) -> list[T]:
    """Work through a run's subsets, on every core if it has many rows. After a stop, the rest are left out."""
    wanted = (item for item in items if not is_stopped())
    if not is_worth_helpers(rows) or len(items) < 2:
        return list(map(here, wanted))
    with process_pool() as pool:
        return list(pool.map(here, wanted, there))


def _serve() -> None:
    results = sys.stdout.buffer
    # A plug-in may print, and standard output is for the results.
    sys.stdout = sys.stderr
    captured = CapturedLog()
    with rare_garbage_collection(), suppress(EOFError):
        while True:
            work: Callable[[], Any] = pickle.load(sys.stdin.buffer)
            try:
                outcome = (work(), captured.take())
            except Exception:  # The first process meets the same fault, and says what it is.
                outcome = None
                captured.take()
            results.write(pickle.dumps(outcome))
            results.flush()


if __name__ == "__main__":
    _serve()
