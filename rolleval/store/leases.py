"""One process at a time, among machines that share only the store. No two clocks are compared."""

import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rolleval.errors import StoreError
from rolleval.results import Record
from rolleval.store.files import Store, unique_name

log = logging.getLogger(__name__)

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 45.0


class Lease(Record):
    holder: str
    machine: str
    beat: int = 0
    is_released: bool = False


@contextmanager
def lease(
    store: Store, name: str, *, waits: Callable[[Lease], bool], on_loss: Callable[[], None]
) -> Iterator[Lease | None]:
    """Yields None once it is held, or the other holder's lease if `waits` gives up on one that is seen alive."""
    own = Lease(holder=unique_name(), machine=socket.gethostname())
    folder = f"leases/{name}"
    taken = _take(store, folder, own, waits)
    if isinstance(taken, Lease):
        yield taken
        return
    path, is_over = _path(folder, taken), threading.Event()

    def renew() -> None:
        beat = 0
        while not is_over.wait(RENEW_SECONDS):
            with suppress(StoreError):
                if max(_turns(store, folder), default=taken) > taken:
                    on_loss()
                    return
                store.put_record(path, own.model_copy(update={"beat": (beat := beat + 1)}))

    renewer = threading.Thread(target=renew, name="rolleval-lease", daemon=True)
    renewer.start()
    try:
        yield None
    finally:
        is_over.set()
        renewer.join(RENEW_SECONDS)
        with suppress(StoreError):
            store.put_record(path, own.model_copy(update={"is_released": True}))


def _take(store: Store, folder: str, own: Lease, waits: Callable[[Lease], bool]) -> int | Lease:
    """Each turn is a file that only one process can create."""
    seen, since = None, time.monotonic()
    while True:
        turns = _turns(store, folder)
        latest = max(turns, default=0)
        current = store.get_record(_path(folder, latest), Lease) if turns else None
        if current and not current.is_released:
            if seen is None:
                log.info("Seeing whether a process on %s is still at work on this.", current.machine)
            if current != seen:
                if seen and not waits(current):
                    return current
                seen, since = current, time.monotonic()
            if time.monotonic() - since < EXPIRY_SECONDS:
                time.sleep(RENEW_SECONDS / 3)
                continue
        path = _path(folder, latest + 1)
        store.put(path, own.model_dump_json().encode(), only_if_absent=True)
        if store.get_record(path, Lease) == own and max(_turns(store, folder)) == latest + 1:
            store.delete([_path(folder, turn) for turn in turns])
            return latest + 1


def _turns(store: Store, folder: str) -> list[int]:
    return [int(name[:-5]) for name in store.list(folder) if re.fullmatch(r"\d+\.json", name)]


def _path(folder: str, turn: int) -> str:
    return f"{folder}/{turn:09d}.json"
