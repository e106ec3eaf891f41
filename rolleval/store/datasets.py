"""`datasets/`: normalised rows, the sources that they came from, and what a hub last offered."""

from datetime import datetime

from rolleval.results import Record
from rolleval.store.files import Store, unique_name
from rolleval.store.manifest import PinnedSubset


class Listing(Record):
    """What a run uses when it is given no `--data`."""

    origin: str
    listed_at: datetime
    offered: list[str]
    pinned: dict[str, PinnedSubset]


def rows_path(benchmark: str, revision: str, subset: str, part: int) -> str:
    return f"datasets/{benchmark}/{revision}/{subset}-{part:05d}.parquet"


def read_pin(store: Store, benchmark: str, source_digest: str) -> PinnedSubset | None:
    return store.get_record(f"datasets/{benchmark}/pins/{source_digest}.json", PinnedSubset)


def save_pin(store: Store, benchmark: str, source_digest: str, pin: PinnedSubset) -> None:
    """Written after the rows that it names."""
    store.put_record(f"datasets/{benchmark}/pins/{source_digest}.json", pin)


def read_listing(store: Store, benchmark: str, split: str) -> Listing | None:
    folder = f"datasets/{benchmark}/listings"
    names = [name for name in store.list(folder) if name.startswith(f"{split}-")]
    return store.get_record(f"{folder}/{names[-1]}", Listing) if names else None


def save_listing(store: Store, benchmark: str, split: str, listing: Listing) -> None:
    store.put_record(f"datasets/{benchmark}/listings/{split}-{unique_name()}.json", listing)
