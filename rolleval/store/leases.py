"""A lease admits one process at a time to some work, among machines that share only the store.

A process writes a file of its own into the lease's folder, and then reads the others'. It goes ahead only if none of
those overlaps its own, so of two that write at once at least one sees the other. That needs neither create-only writes
nor hard links nor deletes.

The holder counts up a beat in its file. A process that has watched the beat stand still for `EXPIRY_SECONDS` takes the
holder for dead, so no two clocks are compared. On the holder's own machine, a file lock shows its death at once.
"""

import fcntl
import logging
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from rolleval.config import Part
from rolleval.errors import StoreError
from rolleval.results import Record
from rolleval.store.files import Store, unique_name
from rolleval.store.legacy import is_released_lease

log = logging.getLogger(__name__)

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 45.0

_CONTEST_POLL_SECONDS = 0.05


class Holder(Record):
    """What a process that holds a lease, or is trying for it, says in its file."""

    machine: str = ""
    beat: int = 0
    subsets: list[str] | None = None
    """The subsets that it needs to itself, or None if it needs the whole lease."""
    run_id: str | None = None
    part: str | None = None

    def overlaps(self, other: "Holder") -> bool:
        if self.subsets is None or other.subsets is None:
            return True
        if self._is_fellow_part_of(other):
            return False
        return not set(self.subsets).isdisjoint(other.subsets)

    def _is_fellow_part_of(self, other: "Holder") -> bool:
        """Tell whether the two are job parts that divide one run's rows between them."""
        if self.run_id != other.run_id or not self.part or not other.part:
            return False
        return self.part != other.part and Part.parse(self.part).count == Part.parse(other.part).count


@dataclass
class Rival:
    """Another process's file, and what has been seen of it."""

    holder: Holder
    content: bytes
    silent_seconds: float = 0.0
    has_beaten: bool = False
    """The file has changed while it was watched, so its process was alive then."""


class Lease:
    """One process's side of one lease."""

    def __init__(self, store: Store, name: str, on_loss: Callable[[], None], wanted: Holder | None = None) -> None:
        """`on_loss` is called if another process takes this one for dead. `wanted` narrows the lease to some rows."""
        self.is_held = False
        self._store = store
        self._folder = f"leases/{name}"
        self._on_loss = on_loss
        self._holder = (wanted or Holder()).model_copy(update={"machine": socket.gethostname()})
        self._own_name = ""
        self._published = ExitStack()
        self._rivals: dict[str, Rival] = {}
        self._looked_at = time.monotonic()

    def take(self) -> bool:
        """Try once to take the lease, without waiting for a process that holds it."""
        if self.is_held or self.rivals():
            return self.is_held
        try:
            self._publish()
            self.is_held = self._wins_contest()
        finally:
            if not self.is_held:
                self.release()
        return self.is_held

    def release(self) -> None:
        self.is_held = False
        self._published.close()

    def rivals(self) -> list[Rival]:
        """Return the processes that are in this one's way, and clear the files of those that are dead."""
        found = self._read_others()
        # Time in which this process has not seen the store is not held against the others.
        watched = min(RENEW_SECONDS, time.monotonic() - self._looked_at)
        self._looked_at = time.monotonic()
        earlier = self._rivals
        self._rivals = {}
        for name, rival in found.items():
            before = earlier.get(name)
            if before and before.content == rival.content:
                rival.silent_seconds = before.silent_seconds + watched
                rival.has_beaten = before.has_beaten
            elif before:
                rival.has_beaten = True
            has_died_here = rival.holder.machine == self._holder.machine and _is_unlocked(name)
            if has_died_here or rival.silent_seconds >= EXPIRY_SECONDS:
                self._clear(name)
            else:
                self._rivals[name] = rival
        return list(self._rivals.values())

    def _wins_contest(self) -> bool:
        """Of processes that have published at once, the one with the first name waits for the others to give way."""
        deadline = time.monotonic() + RENEW_SECONDS
        while self.rivals():
            if min(self._rivals) < self._own_name or time.monotonic() > deadline:
                return False
            time.sleep(_CONTEST_POLL_SECONDS)
        return True

    def _read_others(self) -> dict[str, Rival]:
        others = {}
        for name, size in self._store.list(self._folder).items():
            if not size or name == self._own_name:
                continue
            content = self._store.get(f"{self._folder}/{name}") or b""
            # A file that has been cleared meanwhile, or is damaged, holds nothing.
            with suppress(ValidationError):
                holder = Holder.model_validate_json(content)
                if holder.overlaps(self._holder) and not is_released_lease(content):
                    others[name] = Rival(holder, content)
        return others

    def _publish(self) -> None:
        # Each try has a new name, so that what a rival has concluded about an earlier one cannot hit it.
        name = f"{unique_name()}.json"
        self._own_name = name
        # The system drops this lock when the process dies. Without it, the lease passes on as it does elsewhere.
        with suppress(OSError):
            lock = self._published.enter_context(_lock_path(name).open("x"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        self._published.callback(self._clear, name)
        self._store.put_record(f"{self._folder}/{name}", self._holder)
        is_over = threading.Event()
        renewer = threading.Thread(target=self._keep_alive, args=(name, is_over), name="rolleval-lease", daemon=True)
        renewer.start()
        self._published.callback(renewer.join, RENEW_SECONDS)
        self._published.callback(is_over.set)

    def _keep_alive(self, name: str, is_over: threading.Event) -> None:
        path = f"{self._folder}/{name}"
        beat = 0
        renewed_at = time.monotonic()
        while not is_over.wait(RENEW_SECONDS):
            beat += 1
            with suppress(StoreError):
                is_lost = not self._store.get(path)
                if not is_lost and not is_over.is_set():
                    self._store.put_record(path, self._holder.model_copy(update={"beat": beat}))
                    # A write that an outage has held up may bring the file back after a rival has taken over.
                    is_late = time.monotonic() - renewed_at > EXPIRY_SECONDS / 2
                    is_lost = is_late and self.is_held and bool(self._read_others())
                    renewed_at = time.monotonic()
                if is_lost and not is_over.is_set():
                    self._on_loss()
                    return

    def _clear(self, name: str) -> None:
        """Delete a process's file, or empty it in a store that refuses deletes."""
        path = f"{self._folder}/{name}"
        with suppress(StoreError):
            try:
                self._store.delete([path])
            except StoreError:
                self._store.put(path, b"")
        with suppress(OSError):
            _lock_path(name).unlink()


@contextmanager
def lease(
    store: Store,
    name: str,
    *,
    waits: Callable[[Holder], bool],
    on_loss: Callable[[], None],
    is_stopped: Callable[[], bool] = lambda: False,
    run_id: str | None = None,
) -> Iterator[Holder | None]:
    """Hold the lease `name` for the length of the context, after waiting for it if need be.

    Args:
        waits: Is asked again and again whether to wait for a holder that has shown itself to be alive.
        on_loss: Is called, on another thread, if another process takes the lease over.
        is_stopped: Ends the wait even for a holder that may be dead.
        run_id: Tells those who wait for this process which run they are waiting for.

    Yields:
        None if the lease is held, or else the holder that was not waited for.
    """
    ours = Lease(store, name, on_loss, Holder(run_id=run_id))
    has_announced = False
    try:
        while not ours.take():
            rivals = ours.rivals()
            if rivals and not has_announced:
                log.info("Seeing whether a process on %s is still at work on this.", rivals[0].holder.machine)
                has_announced = True
            for rival in rivals:
                if is_stopped() or (rival.has_beaten and not waits(rival.holder)):
                    yield rival.holder
                    return
            _pause()
        yield None
    finally:
        ours.release()


@contextmanager
def turn(store: Store, name: str, *, is_done: Callable[[], bool], on_wait: Callable[[Holder], None]) -> Iterator[None]:
    """Wait until this process holds a lease, or until an earlier holder has done the work that it guards.

    This is for work that is only wasteful to do twice, so the work also goes on if no lease can be written.
    """
    ours = Lease(store, name, on_loss=lambda: None)
    has_announced = False
    try:
        try:
            while not ours.take():
                rivals = ours.rivals()
                if rivals and not has_announced:
                    on_wait(rivals[0].holder)
                    has_announced = True
                _pause()
                if is_done():
                    break
            if ours.is_held and is_done():
                ours.release()
        except StoreError as error:
            log.debug("Going on without the lease %s: %s", name, error)
        yield
    finally:
        ours.release()


def _pause() -> None:
    time.sleep(RENEW_SECONDS / 6)


def _is_unlocked(name: str) -> bool:
    """Tell whether this machine has the lock file that goes with a lease's file, and no process has it locked."""
    with suppress(OSError), _lock_path(name).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _lock_path(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"rolleval-lease-{name.removesuffix('.json')}.lock")
