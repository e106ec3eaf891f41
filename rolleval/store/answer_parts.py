"""Read one shelf's parts while others write and compact them, and set damaged ones aside."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

from rolleval.errors import DamagedFileError
from rolleval.store import parquet, schemas
from rolleval.store.answers import Shelf
from rolleval.store.files import Store, is_remote

log = logging.getLogger(__name__)

_READERS = 8
_KEPT_BYTES = 16 << 20

T = TypeVar("T")


def check_types(table: pa.Table, location: str) -> None:
    for field in table.schema:
        if field.name in schemas.ANSWERS.names and field.type != schemas.ANSWERS.field(field.name).type:
            raise DamagedFileError(location, f"the column {field.name} has another type")


class AnswerParts:
    """One listing of a shelf. A part that has vanished since raises `MissingFileError`: list again."""

    def __init__(self, store: Store, shelf: Shelf, *, read_only: bool = False) -> None:
        self.store = store
        self.shelf = shelf
        self.sizes = {
            f"{shelf.folder}/{name}": size
            for name, size in store.list(shelf.folder).items()
            if name.startswith(f"{shelf.variant}-") and name.endswith(".parquet")
        }
        self._read_only = read_only
        self._kept: dict[str, bytes] = {}
        self._room = _KEPT_BYTES
        self._lock = threading.Lock()

    def each(self, read: Callable[[str], T], paths: Iterable[str]) -> list[T]:
        if not is_remote(self.store.uri):
            return [read(path) for path in paths]
        with ThreadPoolExecutor(_READERS) as pool:
            return list(pool.map(read, paths))

    def read(self, path: str, columns: Sequence[str] | None, convert: Callable[[pa.Table], T]) -> T | None:
        """None for a damaged part. `convert` raises `ValueError` or `TypeError` for values that cannot be."""
        location = self.store.locate(path)
        for is_second_look in (False, True):
            try:
                table = self._table(path, columns)
                check_types(table, location)
                return convert(table)
            except (DamagedFileError, ValueError, TypeError, OverflowError) as error:
                # The first reading may have been spoilt on its way here.
                self._kept.pop(path, None)
                if is_second_look:
                    self._put_away(path, getattr(error, "reason", None) or str(error))
        return None

    def _table(self, path: str, columns: Sequence[str] | None) -> pa.Table:
        if self.sizes[path] > parquet.RANGED_READ_BYTES:
            return parquet.read_part(self.store, path, columns, self.sizes[path])
        # Kept, so that scoring and compacting cost no second and third request.
        if (content := self._kept.get(path)) is None:
            content = parquet.content_of(self.store, path)
            with self._lock:
                if len(content) <= self._room:
                    self._kept[path] = content
                    self._room -= len(content)
        return parquet.decode(content, columns, self.store.locate(path))

    def _put_away(self, path: str, reason: str) -> None:
        if not self._read_only:
            self.store.set_aside(path)
        fate = "will be set aside" if self._read_only else "has been moved to damaged/"
        log.warning("%s is damaged (%s), and %s. Its rows count as unasked.", self.store.locate(path), reason, fate)
