"""A model's epochs. `--fresh` opens one, and answers from earlier epochs are then never reused."""

import re
from typing import Any

from rolleval.results import Record
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, canonical_json


class EpochRecord(Record):
    epoch: int
    identity: dict[str, Any]


def current_epoch(store: Store, model_folder: str) -> int:
    matches = (re.fullmatch(r"epoch-(\d+)\.json", name) for name in store.list(f"answers/{model_folder}"))
    return max((int(match[1]) for match in matches if match), default=0)


def record_epoch(store: Store, manifest: Manifest) -> None:
    """Called before a run's first reply or batch is stored: a `--fresh` run that gets neither sets nothing aside.

    The file also says whose answers the folder holds. Two writers of one epoch write the same bytes.
    """
    path = f"answers/{manifest.model.folder}/epoch-{manifest.epoch}.json"
    if store.get(path) is None:
        content = canonical_json(EpochRecord(epoch=manifest.epoch, identity=manifest.model.identity).model_dump())
        store.put(path, content.encode() + b"\n")
