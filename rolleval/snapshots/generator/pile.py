"""Check a build's papers and keep them in SQLite on disk, so that memory does not grow with their number."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic_core import PydanticSerializationError

from rolleval.datasets.benchmark import BrokenRowError
from rolleval.datasets.fields import HALF_A_PAIR
from rolleval.datasets.file_formats import LocalFile, open_rows
from rolleval.datasets.seeded import number_from
from rolleval.errors import InputError
from rolleval.snapshots.papers import Paper, read_paper
from rolleval.store.files import describe_failure, filesystem_of, is_remote

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE papers (id TEXT PRIMARY KEY, turn INTEGER, paper TEXT);
CREATE INDEX turns ON papers (turn, id);
CREATE TABLE sentences (gist BLOB PRIMARY KEY, paper TEXT) WITHOUT ROWID;
CREATE TABLE credits (id TEXT PRIMARY KEY, line TEXT) WITHOUT ROWID;
"""


class PaperDatabase:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._database = sqlite3.connect(scratch / "papers.db", check_same_thread=False)
        self._database.executescript(_TABLES)
        self.size = 0
        self.listed_twice = 0

    def close(self) -> None:
        self._database.close()

    def fill(self, location: str, seed: int) -> None:
        with open_rows(LocalFile(self._local_copy(location), location), ()) as rows:
            for raw in rows:
                self._add(read_paper(raw), seed)
        if not self.size:
            raise InputError(f"{location} has no papers")

    def papers(self) -> Iterator[Paper]:
        """Yield the papers in an order that only the seed fixes, so that a subset's first rows are a random sample."""
        for (text,) in self._database.execute("SELECT paper FROM papers ORDER BY turn, id"):
            yield Paper.model_validate_json(text)

    def is_used_by_another(self, paper: Paper, gists: Sequence[str]) -> bool:
        """Tell whether a row of another paper has a sentence with one of these gists."""
        query = f"SELECT 1 FROM sentences WHERE paper != ? AND gist IN ({','.join('?' * len(gists))})"
        return bool(self._database.execute(query, [paper.id, *map(_digest, gists)]).fetchone())

    def mark_used(self, paper: Paper, gists: Sequence[str]) -> None:
        self._database.executemany(
            "INSERT OR IGNORE INTO sentences VALUES (?, ?)", [(_digest(gist), paper.id) for gist in gists]
        )

    def add_credit(self, paper: Paper, line: str) -> None:
        self._database.execute("INSERT INTO credits VALUES (?, ?)", (paper.id, line))

    def credits(self) -> Iterator[str]:
        return (line for (line,) in self._database.execute("SELECT line FROM credits ORDER BY id"))

    def _add(self, paper: Paper, seed: int) -> None:
        try:
            text = paper.model_dump_json()
        except PydanticSerializationError:
            raise BrokenRowError(HALF_A_PAIR) from None
        known = self._database.execute("SELECT paper FROM papers WHERE id = ?", [paper.id]).fetchone()
        if known:
            if known[0] != text:
                raise BrokenRowError(f"an earlier, different paper has the same id, {paper.id[:40]}")
            self.listed_twice += 1
            return
        sort_key = number_from(f"{seed} {paper.id}", 1 << 62)
        self._database.execute("INSERT INTO papers VALUES (?, ?, ?)", (paper.id, sort_key, text))
        self.size += 1

    def _local_copy(self, location: str) -> Path:
        if not is_remote(location):
            return Path(location)
        copy = self._scratch / "papers"
        try:
            filesystem_of(location).get_file(location, str(copy))
        except Exception as error:  # The errors of botocore and aiohttp share no narrower base class.
            raise InputError(f"cannot read the papers at {location}: {describe_failure(error, location)}") from error
        return copy


def _digest(gist: str) -> bytes:
    return hashlib.blake2b(gist.encode(), digest_size=12).digest()
