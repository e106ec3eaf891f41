"""A shard is one pinned part of a subset: the unit that is asked, scored and held in memory."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from rolleval.benchmarks.base import Message, Row
from rolleval.benchmarks.catalog import benchmark_named
from rolleval.benchmarks.stored_rows import load_rows
from rolleval.inference.keys import AnswerKeys
from rolleval.store.answers import Shelf
from rolleval.store.datasets import rows_path
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest


@dataclass(frozen=True)
class Shard:
    number: int
    """Its place in the run, which is also the order of the samples."""
    benchmark: str
    subset: str
    shelf: Shelf
    path: str
    first_row: int
    """The place of its first row in the subset."""
    run_row: int
    """And in the whole run."""
    rows: int

    @property
    def title(self) -> str:
        name = self.benchmark if self.benchmark.endswith(self.subset) else f"{self.benchmark} {self.subset}"
        return f"{name} rows {self.first_row}-{self.first_row + self.rows - 1}"


class Question(NamedTuple):
    row: Row
    row_hash: str
    messages: list[Message]
    key: str


def shards_by_shelf(manifest: Manifest) -> dict[Shelf, list[Shard]]:
    """A shelf has shards of two benchmarks where a run takes the compact set and the full one."""
    keys = AnswerKeys(manifest)
    shelves: dict[Shelf, list[Shard]] = defaultdict(list)
    number = run_row = 0
    for benchmark in manifest.benchmarks:
        for subset in benchmark.subsets:
            shelf = keys.shelf(benchmark.family, subset.name)
            first_row = 0
            for part, part_rows in enumerate(subset.part_rows):
                if rows := min(part_rows, subset.selected - first_row):
                    path = rows_path(benchmark.name, subset.revision, subset.name, part)
                    shelves[shelf].append(
                        Shard(number, benchmark.name, subset.name, shelf, path, first_row, run_row, rows)
                    )
                    first_row += rows
                    run_row += rows
                    number += 1
    return dict(shelves)


def load_questions(store: Store, shard: Shard, keys: AnswerKeys) -> list[Question]:
    benchmark = benchmark_named(shard.benchmark)
    questions = []
    for row, row_hash in load_rows(store, shard.path, shard.rows):
        messages = benchmark.messages(shard.subset, row)
        questions.append(Question(row, row_hash, messages, keys.of(messages)))
    return questions
