"""Build a snapshot from papers that `harvest` has stored, in steps that the `build` flow runs as tasks."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import date
from functools import partial
from io import BufferedRandom
from itertools import islice, tee
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from rolleval.datasets.arxivroll import SOUND_KEYS
from rolleval.errors import InputError
from rolleval.processes.cores import usable_cores
from rolleval.processes.pool import ProcessPool
from rolleval.snapshots.generator.balance import Balancer
from rolleval.snapshots.generator.card import GENERATOR_NAME, MARK, SnapshotManifest, SubsetFile, card_of, credit_of
from rolleval.snapshots.generator.measuring import MeasuredDraft, first_drafts, seed_of, with_further_drafts
from rolleval.snapshots.generator.pile import PaperDatabase
from rolleval.snapshots.harvest.harvesting import papers_file
from rolleval.snapshots.papers import Paper
from rolleval.snapshots.settings import BuildSettings, Cutting
from rolleval.store.files import Store
from rolleval.text import tallied

MANIFEST_FILE = "manifest.json"

_CARD_FILE = "README.md"
# A process takes about as long to start as this many papers take to draft.
_PAPERS_A_PROCESS = 20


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
