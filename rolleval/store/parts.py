"""Runs that several jobs share: how the jobs find one manifest, and what each says of its share."""

from rolleval.results import PartResult
from rolleval.store.files import Store, unique_name
from rolleval.store.manifest import Manifest


def latest_claim(store: Store, digest: str) -> tuple[int, Manifest | None]:
    """How many runs there have been of the command with this digest, and the newest of them."""
    names = list(store.list(f"claims/{digest}"))
    return len(names), store.get_record(f"claims/{digest}/{names[-1]}", Manifest) if names else None


def claim(store: Store, digest: str, number: int, manifest: Manifest) -> Manifest:
    """The first job to claim a number wins, and every job gets the winner's manifest."""
    path = f"claims/{digest}/{number:06d}.json"
    store.put(path, manifest.model_dump_json().encode(), only_if_absent=True)
    return store.get_record(path, Manifest) or manifest


def save_receipt(store: Store, run_id: str, receipt: PartResult) -> None:
    store.put_record(f"runs/{run_id}/parts/{unique_name()}.json", receipt)


def latest_receipts(store: Store, run_id: str) -> dict[int, PartResult]:
    """By part, for the number of parts that was used last."""
    folder = f"runs/{run_id}/parts"
    receipts = [found for name in store.list(folder) if (found := store.get_record(f"{folder}/{name}", PartResult))]
    return {receipt.index: receipt for receipt in receipts if receipt.count == receipts[-1].count}
