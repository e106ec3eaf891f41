"""`answers/`: immutable checkpoints."""

import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolleval.store import parquet, schemas
from rolleval.store.files import Store, unique_name

Outcome = Literal["reply", "rejected", "failed"]
Keys = NDArray[np.bytes_]

# Of its own, since a program may seed the shared one. A system call for each id would hand the GIL to another thread.
_IDS = random.Random()
os.register_at_fork(after_in_child=_IDS.seed)


class Answer(NamedTuple):
    """One row of `schemas.ANSWERS`, in its order."""

    key: str
    answer_id: str
    outcome: Outcome
    reply: str | None
    reasoning: str | None
    finish_reason: str | None
    error: str | None
    served_model: str | None
    system_fingerprint: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    reasoning_tokens: int | None
    cached_tokens: int | None
    kind: str
    settings: str
    sent: str
    repeat: int
    epoch: int
    run_id: str
    created_at: int
    """Microseconds since 1970, UTC."""
    seconds: float
    attempts: int
    batch_id: str | None = None
    copied_from: str | None = None


class State(IntEnum):
    """What the store knows of a key, as one run sees it."""

    MISSING = 0
    REJECTED_EARLIER = 1
    """By another run, so this one asks again."""
    FAILED = 2
    REJECTED = 3
    REPLIED = 4


@dataclass(frozen=True)
class Shelf:
    """The parts of one subset that hold answers to one model, epoch and set of settings."""

    model: str
    family: str
    subset: str
    variant: str

    @property
    def folder(self) -> str:
        return f"answers/{self.model}/{self.family}/{self.subset}"

    def new_part(self) -> str:
        """Its name sorts after those of the parts that are there."""
        return f"{self.folder}/{self.variant}-{unique_name()}.parquet"


def new_answer_id() -> str:
    return _IDS.randbytes(8).hex()


def key_array(keys: Iterable[str]) -> Keys:
    return np.frombuffer(bytes.fromhex("".join(keys)), dtype="S16")


def write_answers(store: Store, shelf: Shelf, answers: Sequence[Answer]) -> None:
    content = parquet.encode(parquet.table_of(answers, schemas.ANSWERS))
    store.put(shelf.new_part(), content)
