"""`answers/`: immutable checkpoints, and the index that finds a key in one subset's parts."""

import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolleval.store import parquet, schemas
from rolleval.store.files import Store, unique_name

Outcome = Literal["reply", "rejected", "failed"]
Keys = NDArray[np.bytes_]

_KEY_COLUMNS = ("key", "outcome", "run_id", "created_at")
_ENTRY = np.dtype([("key", "S16"), ("rank", "i1"), ("time", "i8"), ("part", "i4"), ("row", "i4"), ("state", "i1")])
_READERS = 8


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


def new_answer_id() -> str:
    return secrets.token_hex(8)


def key_array(keys: Iterable[str]) -> Keys:
    return np.frombuffer(bytes.fromhex("".join(keys)), dtype="S16")


def write_answers(store: Store, shelf: Shelf, answers: Sequence[Answer]) -> None:
    content = parquet.encode(parquet.table_of(answers, schemas.ANSWERS))
    store.put(f"{shelf.folder}/{shelf.variant}-{unique_name()}.parquet", content)


class AnswerIndex:
    """The one record that counts for each key on a shelf. Building it reads only the key columns.

    The earliest reply wins. Without a reply, the run's own latest rejection or failure does.
    """

    def __init__(self, store: Store, shelf: Shelf, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._parts = [
            (f"{shelf.folder}/{name}", size)
            for name, size in store.list(shelf.folder).items()
            if name.startswith(f"{shelf.variant}-") and name.endswith(".parquet")
        ]
        with ThreadPoolExecutor(_READERS) as pool:
            entries = np.concatenate([np.empty(0, _ENTRY), *pool.map(self._entries, range(len(self._parts)))])
        entries = entries[np.lexsort((entries["time"], entries["rank"], entries["key"]))]
        self._keys, first = np.unique(entries["key"], return_index=True)
        # The extra entry at the end stands for every key that is not on the shelf.
        self._winners = np.concatenate([entries[first], np.zeros(1, _ENTRY)])
        self._used = np.zeros(len(self._winners), dtype=bool)

    def states(self, keys: Keys) -> NDArray[np.int8]:
        return self._find(keys)["state"].copy()

    def reply_times(self, keys: Keys) -> NDArray[np.int64]:
        found = self._find(keys)
        return np.compress(found["state"] == State.REPLIED, found["time"])

    def load(self, keys: Keys) -> dict[str, Answer]:
        """The replies, and this run's rejections and failures, for those of `keys` that have one."""
        found = self._find(np.unique(keys))
        found = found[found["state"] >= State.FAILED]

        def read(part: int) -> list[Answer]:
            table = parquet.read_part(self._store, self._parts[part][0], Answer._fields)
            table = table.take(found["row"][found["part"] == part])
            columns = (c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c for c in table.columns)
            return [Answer(*values) for values in zip(*(c.to_pylist() for c in columns), strict=True)]

        with ThreadPoolExecutor(_READERS) as pool:
            return {a.key: a for answers in pool.map(read, np.unique(found["part"])) for a in answers}

    def first_uses(self, keys: Keys) -> list[str]:
        """Those of `keys` that `load` finds and no earlier call was given, so that an answer counts once."""
        places = np.unique(self._places(keys))
        places = places[~self._used[places] & (self._winners["state"][places] >= State.FAILED)]
        self._used[places] = True
        digits = self._keys[places].tobytes().hex()
        return [digits[start : start + 32] for start in range(0, len(digits), 32)]

    def _places(self, keys: Keys) -> NDArray[np.intp]:
        places = np.searchsorted(self._keys, keys)
        return np.where(self._winners["key"][places] == keys, places, -1)

    def _find(self, keys: Keys) -> NDArray[np.void]:
        return self._winners[self._places(keys)]

    def _entries(self, part: int) -> NDArray[np.void]:
        path, size = self._parts[part]
        table = parquet.read_part(self._store, path, _KEY_COLUMNS, size)
        replied, rejected, own = (
            np.array(pc.equal(table[column], value).to_pylist(), dtype=bool)
            for column, value in (("outcome", "reply"), ("outcome", "rejected"), ("run_id", self._run_id))
        )
        created = np.array(table["created_at"].cast(pa.int64()).to_pylist(), dtype=np.int64)
        entries = np.empty(len(table), _ENTRY)
        entries["key"] = key_array(table["key"].to_pylist())
        entries["rank"] = np.select([replied, own], [0, 1], 2)
        entries["time"] = np.where(replied, created, -created)
        entries["part"] = part
        entries["row"] = np.arange(len(table))
        entries["state"] = np.select(
            [replied, own & rejected, own, rejected],
            [State.REPLIED, State.REJECTED, State.FAILED, State.REJECTED_EARLIER],
            State.MISSING,
        )
        return entries
