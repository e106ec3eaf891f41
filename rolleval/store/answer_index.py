"""The index that finds a key in one shelf's parts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolleval.errors import MissingFileError, StoreError
from rolleval.store.answer_parts import AnswerParts
from rolleval.store.answers import Answer, Keys, Shelf, State, key_array
from rolleval.store.files import Store

_TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_INDEXED_COLUMNS = ("key", "outcome", "run_id", "created_at", *_TOKENS, "batch_id", "copied_from")
_ENTRY = np.dtype(
    [
        *(("key", "S16"), ("rank", "i1"), ("time", "i8"), ("part", "i4"), ("row", "i4"), ("state", "i1")),
        *((name, "i8") for name in _TOKENS),
        *((name, "?") for name in ("is_own", "is_copy", "is_batched")),
    ]
)
_MOST_LISTINGS = 20


class LostAnswersError(StoreError):
    """A part that looked sound when the run was planned has been set aside, so its rows need asking."""


class AnswerIndex:
    """The one record that counts for each key on a shelf. Building it decodes none of the text.

    The earliest reply wins. Without a reply, the run's own latest rejection or failure does.
    """

    def __init__(self, store: Store, shelf: Shelf, run_id: str, *, read_only: bool = False) -> None:
        self._store = store
        self._shelf = shelf
        self._run_id = run_id
        self._read_only = read_only
        self._used: Keys = np.empty(0, "S16")
        self._last_read: tuple[str, pa.Table] | None = None
        self._build()

    def find(self, keys: Keys) -> NDArray[np.void]:
        """For each key: `state`, `time`, the token counts, `is_own`, `is_copy` and `is_batched`."""
        places = np.searchsorted(self._keys, keys)
        return self._winners[np.where(self._winners["key"][places] == keys, places, -1)]

    def states(self, keys: Keys) -> NDArray[np.int8]:
        return self.find(keys)["state"].copy()

    def load(self, keys: Keys) -> dict[str, Answer]:
        """The replies, and this run's rejections and failures, for those of `keys` that have one."""
        for _ in range(_MOST_LISTINGS):
            try:
                return self._load(keys)
            except MissingFileError:
                self._build()
        return self._load(keys)

    def first_uses(self, keys: Keys) -> list[str]:
        """Those of `keys` that `load` finds and no earlier call was given, so that an answer counts once."""
        keys = np.unique(keys)
        keys = keys[self.states(keys) >= State.FAILED]
        places = np.searchsorted(self._used, keys)
        is_new = np.searchsorted(self._used, keys, side="right") == places
        self._used = np.insert(self._used, places[is_new], keys[is_new])
        digits = keys[is_new].tobytes().hex()
        return [digits[start : start + 32] for start in range(0, len(digits), 32)]

    def _build(self) -> None:
        for listing in range(1, _MOST_LISTINGS + 1):
            self.parts = AnswerParts(self._store, self._shelf, read_only=self._read_only)
            try:
                found = self.parts.each(lambda p: self.parts.read(p, _INDEXED_COLUMNS, self._entries), self.parts.sizes)
                break
            except MissingFileError:
                if listing == _MOST_LISTINGS:
                    raise
        self._paths = list(self.parts.sizes)
        for number, entries in enumerate(found):
            if entries is not None:
                entries["part"] = number
        entries = np.concatenate([np.empty(0, _ENTRY), *(entries for entries in found if entries is not None)])
        order = np.where(entries["state"] == State.REPLIED, entries["time"], -entries["time"])
        entries = entries[np.lexsort((order, entries["rank"], entries["key"]))]
        self._keys, first = np.unique(entries["key"], return_index=True)
        # The extra entry at the end stands for every key that is not on the shelf.
        self._winners = np.concatenate([entries[first], np.zeros(1, _ENTRY)])

    def _load(self, keys: Keys) -> dict[str, Answer]:
        found = self.find(np.unique(keys))
        found = found[found["state"] >= State.FAILED]
        rows = {self._paths[part]: found["row"][found["part"] == part] for part in np.unique(found["part"])}
        # A compacted part holds several shards' answers, and they are loaded one after another.
        known = dict([self._last_read] if self._last_read else [])

        def answers_in(path: str) -> list[Answer]:
            table = known[path] if path in known else self.parts.read(path, Answer._fields, lambda table: table)
            if table is None:
                raise LostAnswersError(f"{self._store.locate(path)} was damaged, and has been set aside")
            if path == max(rows):
                self._last_read = (path, table)
            columns = (c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c for c in table.take(rows[path]))
            return list(map(Answer._make, zip(*(c.to_pylist() for c in columns), strict=True)))

        return {answer.key: answer for answers in self.parts.each(answers_in, rows) for answer in answers}

    def _entries(self, table: pa.Table) -> NDArray[np.void]:
        replied, rejected, own = (
            _flags(pc.equal(table[column], value))
            for column, value in (("outcome", "reply"), ("outcome", "rejected"), ("run_id", self._run_id))
        )
        entries = np.zeros(len(table), _ENTRY)
        entries["key"] = key_array(table["key"].to_pylist())
        entries["rank"] = np.select([replied, own], [0, 1], 2)
        entries["row"] = np.arange(len(table))
        entries["state"] = np.select(
            [replied, own & rejected, own, rejected],
            [State.REPLIED, State.REJECTED, State.FAILED, State.REJECTED_EARLIER],
            State.MISSING,
        )
        for name, column in (("time", "created_at"), *zip(_TOKENS, _TOKENS, strict=True)):
            entries[name] = _numbers(table[column])
        entries["is_own"] = own
        entries["is_copy"] = _flags(table["copied_from"].is_valid())
        entries["is_batched"] = _flags(table["batch_id"].is_valid())
        return entries


def _numbers(column: pa.ChunkedArray) -> NDArray[np.int64]:
    return np.from_dlpack(column.cast(pa.int64()).fill_null(0).combine_chunks()).astype(np.int64, copy=False)


def _flags(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    return _numbers(column).astype(bool)
