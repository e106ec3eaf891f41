"""Build a snapshot from papers that `harvest` has stored, in steps that the `build` flow runs as tasks."""

import hashlib
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import date
from functools import partial
from io import BufferedRandom
from itertools import islice, tee
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson
from pydantic_core import PydanticSerializationError

from rolleval.datasets.arxivroll import SOUND_KEYS
from rolleval.datasets.benchmark import BrokenRowError
from rolleval.datasets.fields import HALF_A_PAIR
from rolleval.datasets.file_formats import LocalFile, open_rows
from rolleval.datasets.seeded import number_from
from rolleval.errors import InputError
from rolleval.processes.pool import ProcessPool
from rolleval.processes.runtime import usable_cores
from rolleval.snapshots.generator.balance import Balancer
from rolleval.snapshots.generator.baselines import MeasuredDraft, first_drafts, seed_of, with_further_drafts
from rolleval.snapshots.generator.card import GENERATOR_NAME, MARK, SnapshotManifest, SubsetFile, card_of, credit_of
from rolleval.snapshots.harvesting import papers_file
from rolleval.snapshots.papers import Paper, read_paper
from rolleval.snapshots.settings import BuildSettings, Cutting
from rolleval.store.files import Store, describe_failure, filesystem_of, is_remote
from rolleval.text import tallied

MANIFEST_FILE = "manifest.json"

_CARD_FILE = "README.md"
# A process takes about as long to start as this many papers take to draft.
_PAPERS_A_PROCESS = 20

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE papers (id TEXT PRIMARY KEY, turn INTEGER, paper TEXT);
CREATE INDEX turns ON papers (turn, id);
CREATE TABLE sentences (gist BLOB PRIMARY KEY, paper TEXT) WITHOUT ROWID;
CREATE TABLE credits (id TEXT PRIMARY KEY, line TEXT) WITHOUT ROWID;
"""


class Build(ExitStack):
    def __init__(self, papers: str, settings: BuildSettings, output: str) -> None:
        super().__init__()
        self.source = papers_file(papers)
        self.settings = settings
        self.target = Store(output)
        self._check_output()
        self._scratch = Path(self.enter_context(TemporaryDirectory(prefix="rolleval-")))
        self.pile = self.enter_context(closing(PaperDatabase(self._scratch)))
        self._papers = self.pile.papers()
        self._balancer = Balancer()
        self._pool: ProcessPool | None = None
        self._files: dict[str, BufferedRandom] = {}
        self._licences: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._dates = (date.max, date.min)

    def read_papers(self) -> None:
        self.pile.fill(self.source, self.settings.seed)

    def cut(self, count: int) -> int:
        """Make the rows of the next `count` papers, and return the number of rows."""
        if not self._pool:
            processes = min(usable_cores(), self.pile.size // _PAPERS_A_PROCESS)
            self._pool = self.enter_context(closing(ProcessPool(processes)))
        papers, to_draft = tee(islice(self._papers, count))
        drafted = self._pool.map(partial(first_drafts, Cutting.of(self.settings)), to_draft)
        return sum(self._cut(paper, drafts) for paper, drafts in zip(papers, drafted, strict=True))

    def write(self) -> SnapshotManifest:
        """Write the snapshot's files. The manifest comes last, so a folder without one is unfinished."""
        if not self._files:
            raise InputError(f"no paper in {self.source} gives a row: {tallied(self._skipped)}")
        manifest = self._manifest()
        card = self._scratch / _CARD_FILE
        with card.open("w", encoding="utf-8") as file:
            file.write(card_of(manifest))
            file.writelines(self.pile.credits())
        self.target.put_file(_CARD_FILE, card)
        # Only files that exist are deleted, so that a first build works in a bucket that refuses deletes.
        earlier_manifest = self.target.list("").keys() & {MANIFEST_FILE}
        self.target.delete(
            [*earlier_manifest, *(name for name in self._earlier_rows() if name[:-6] not in self._files)]
        )
        for subset in manifest.subsets:
            self.target.put_file(f"{subset}.jsonl", self._scratch / subset)
        self.target.put_record(MANIFEST_FILE, manifest)
        return manifest

    def _cut(self, paper: Paper, drafted: dict[str, list[MeasuredDraft]]) -> int:
        if not paper.domain:
            self._skipped["in no known domain"] += 1
            return 0
        seed = seed_of(paper, self.settings)
        count = 0
        for task, first in drafted.items():
            drafts = with_further_drafts(first, task, self.settings, paper)
            subset = f"{self.settings.release}_{paper.domain}_{task}"
            for row in islice(self._rows(paper, subset, drafts, f"{seed} {task}"), self.settings.per_paper):
                origin = {"paper": paper.id, "date": str(paper.date), "generator": GENERATOR_NAME, SOUND_KEYS: True}
                if subset not in self._files:
                    self._files[subset] = self.enter_context((self._scratch / subset).open("w+b"))
                self._files[subset].write(orjson.dumps({**row, **origin}, option=orjson.OPT_APPEND_NEWLINE))
                count += 1
        if count:
            self._licences[paper.license] += 1
            self._dates = (min(self._dates[0], paper.date), max(self._dates[1], paper.date))
            self.pile.add_credit(paper, credit_of(paper))
        else:
            self._skipped["no usable passage"] += 1
        return count

    def _rows(self, paper: Paper, subset: str, drafts: Iterator[MeasuredDraft], seed: str) -> Iterator[dict[str, str]]:
        for number, draft in enumerate(drafts):
            if self.pile.is_used_by_another(paper, draft.gists):
                continue
            row = self._balancer.row(draft, subset, f"{seed} {number}")
            if row:
                self.pile.mark_used(paper, draft.gists)
                yield row

    def _manifest(self) -> SnapshotManifest:
        subsets = {}
        for subset, file in sorted(self._files.items()):
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            subsets[subset] = SubsetFile(rows=self._balancer.subsets[subset].rows, sha256=digest)
        return SnapshotManifest(
            **dict(self.settings),
            generator=GENERATOR_NAME,
            papers=self._licences.total(),
            skipped=dict(sorted((self._skipped + Counter({"listed twice": self.pile.listed_twice})).items())),
            first_date=self._dates[0],
            last_date=self._dates[1],
            licences=dict(sorted(self._licences.items())),
            rows=sum(file.rows for file in subsets.values()),
            subsets=subsets,
            baselines={task: tally.baselines() for task, tally in sorted(self._balancer.tasks.items()) if tally.rows},
        )

    def _earlier_rows(self) -> list[str]:
        return [
            name for name in self.target.list("") if re.fullmatch(rf"{self.settings.release}_\w+_[scp]\.jsonl", name)
        ]

    def _check_output(self) -> None:
        """Refuse to overwrite any file, unless the folder holds an earlier build of the same release."""
        card = self.target.get(_CARD_FILE) or b""
        if MARK.encode() in card and f"## {self.settings.release}:".encode() in card:
            return
        taken = [*{_CARD_FILE, MANIFEST_FILE} & set(self.target.list("")), *self._earlier_rows()]
        if taken:
            raise InputError(
                f"{self.target.locate(min(taken))} exists, and is not from a build of {self.settings.release}. "
                "Give each release a folder of its own."
            )


class PaperDatabase:
    """Check a build's papers and keep them in SQLite on disk, so that memory does not grow with their number."""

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
