"""Hold a shard's answers in little memory, however long its replies are."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

from rolleval.errors import StoreError
from rolleval.store import chunks
from rolleval.store.answers import Answer


class AnswerSpool(Mapping[str, Answer]):
    """Answers by their cache keys. The first chunk of them stays in memory, and the rest go to a temporary file.

    The store has answers in the order of their arrival, and they are used in the order of their rows. Without the
    temporary file, each chunk of rows would have to read all of its shard's files again.
    """

    def __init__(self, bytes_in_memory: int | None = None) -> None:
        self._entries: dict[str, Answer | range] = {}
        """Each is an answer, or the positions of its bytes in the file."""
        self._room = min(chunks.CHUNK_BYTES, bytes_in_memory or chunks.CHUNK_BYTES)
        self._file: IO[bytes] | None = None

    def __getitem__(self, key: str) -> Answer:
        entry = self._entries[key]
        if not isinstance(entry, range):
            return entry
        assert self._file
        answer: Answer = pickle.loads(os.pread(self._file.fileno(), len(entry), entry.start))
        return answer

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_in_memory(self) -> bool:
        return self._file is None

    def add(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._room -= chunks.text_bytes(answer)
            self._entries[answer.key] = answer if self._room >= 0 else self._write(answer)

    def _write(self, answer: Answer) -> range:
        try:
            if not self._file:
                # Without a buffer, a full disk shows here rather than when the file is closed.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with the spool)
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            content = pickle.dumps(answer)
            while content:
                content = content[self._file.write(content) :]
            return range(start, self._file.tell())
        except OSError as error:
            raise StoreError(
                f"cannot keep long replies in a temporary file: {error.strerror}. Set TMPDIR to a folder with room"
            ) from error
