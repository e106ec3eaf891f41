"""The folder `datasets/` holds the pinned rows, the sources that they came from, and what a hub last offered."""

from contextlib import AbstractContextManager
from datetime import UTC, datetime

from rolleval.results import Record
from rolleval.store import leases
from rolleval.store.files import Store, unique_name
from rolleval.store.manifest import PinnedSubset

UNUSED_FILE = "unused.json"


class Listing(Record):
    """The subsets that a source offered, and those that are pinned. A run without `--data` uses the newest listing."""

    origin: str
    listed_at: datetime
    offered: list[str]
    pinned: dict[str, PinnedSubset]
    store: str | None = None
    follows: str | None = None
    """Where it was written, and the newest listing there. By these, `verify` sees a store copied over another."""


class Unused(Record):
    """The mark that `prune` leaves in the folder of a revision that no run uses."""

    since: datetime


def lock_unused_rows(store: Store) -> AbstractContextManager[object]:
    """Admit either `prune`, which frees marked rows, or a process that takes them into use again."""
    return leases.lease(store, "unused-rows", waits=lambda _: True, on_loss=lambda: None)


def mark_unused(store: Store, folder: str) -> None:
    """Begin a revision's wait for being freed, or begin it anew."""
    store.put_record(f"{folder}/{UNUSED_FILE}", Unused(since=datetime.now(UTC)))


def keep_rows(store: Store, benchmark: str, revision: str) -> set[str]:
    """Return the names of a revision's stored files, which no `prune` will free within the next day."""
    folder = f"datasets/{benchmark}/{revision}"
    names = store.list(folder)
    if UNUSED_FILE not in names:
        return set(names)
    with lock_unused_rows(store):
        mark_unused(store, folder)
        return set(store.list(folder))


def rows_path(benchmark: str, revision: str, subset: str, file_number: int) -> str:
    return f"datasets/{benchmark}/{revision}/{subset}-{file_number:05d}.parquet"


def read_pin(store: Store, benchmark: str, source_digest: str) -> PinnedSubset | None:
    return store.get_record(f"datasets/{benchmark}/pins/{source_digest}.json", PinnedSubset)


def save_pin(store: Store, benchmark: str, source_digest: str, pin: PinnedSubset) -> None:
    """Record which pinned rows a source gave. Call this only after those rows are stored."""
    store.put_record(f"datasets/{benchmark}/pins/{source_digest}.json", pin)


def _newest_listing(store: Store, benchmark: str, split: str) -> str | None:
    folder = f"datasets/{benchmark}/listings"
    names = [name for name in store.list(folder) if name.startswith(f"{split}-")]
    return f"{folder}/{names[-1]}" if names else None


def read_listing(store: Store, benchmark: str, split: str) -> Listing | None:
    path = _newest_listing(store, benchmark, split)
    return store.get_record(path, Listing) if path else None


def save_listing(store: Store, benchmark: str, split: str, listing: Listing) -> None:
    path = f"datasets/{benchmark}/listings/{split}-{unique_name()}.json"
    origin = {"store": store.uri, "follows": _newest_listing(store, benchmark, split)}
    store.put_record(path, listing.model_copy(update=origin))
