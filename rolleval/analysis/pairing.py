"""Line two runs' rows up, or say why they do not compare."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rolleval.errors import InputError
from rolleval.results import RunResult
from rolleval.store import runs
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest
from rolleval.store.samples import sample_tables

_COLUMNS = ("benchmark", "subset", "place", "row_id", "groups", "key", "target", "answer")


class Run(NamedTuple):
    manifest: Manifest
    result: RunResult


@dataclass(slots=True)
class Scored:
    """A row as its first sample has it, with the metric over all its samples."""

    row_id: int
    groups: str
    request: str
    target: str
    answer: str | None
    total: float = 0.0
    samples: int = 0

    @property
    def score(self) -> float:
        return self.total / self.samples


Scores = dict[tuple[str, str], dict[int, Scored]]
"""By benchmark and subset, then by place."""


class Pair(NamedTuple):
    benchmark: str
    subset: str
    baseline: Scored
    candidate: Scored


def finished_run(store: Store, reference: str, metric: str) -> Run:
    manifest = runs.find_run(store, reference)
    result = runs.read_result(store, manifest)
    has_every_answer = result.judge and result.benchmarks and not any(b.failed for b in result.benchmarks.values())
    if not result.complete and (metric == "judge_score" or not has_every_answer):
        raise InputError(
            f"run {manifest.run_id} is incomplete, and what it lacks would bend the scores. "
            f"To finish it: {result.resume_command}"
        )
    return Run(manifest, result)


def check_comparable(baseline: Run, candidate: Run, metric: str) -> None:
    first, second = baseline.result, candidate.result
    both = f"runs {first.run_id} and {second.run_id}"
    if first.protocol != second.protocol:
        titles = [first.protocol.title, second.protocol.title]
        reason = f"different definitions of {titles[0]}" if len(set(titles)) == 1 else " and ".join(titles)
        raise InputError(f"{both} do not compare: their protocols are {reason}")
    judges = {judge and (judge.model, judge.prompt_digest, judge.scale) for judge in (first.judge, second.judge)}
    if metric == "judge_score" and len(judges - {None}) > 1:
        raise InputError(f"{both} do not compare on judge_score: their judges, prompts or scales differ")
    known = {(b.name, s.name): (b.split, s.revision) for b in baseline.manifest.benchmarks for s in b.subsets}
    for benchmark in candidate.manifest.benchmarks:
        for subset in benchmark.subsets:
            own = (benchmark.split, subset.revision)
            if (theirs := known.get((benchmark.name, subset.name), own))[1] != own[1]:
                raise InputError(
                    f"{both} do not compare: they have different revisions of {benchmark.name} {subset.name}, "
                    f"{theirs[1]} of the split {theirs[0]} and {own[1]} of the split {own[0]}"
                )


def scores_of(store: Store, run: Run, metric: str) -> Scores:
    scores: Scores = {}
    for table in sample_tables(store, run.result, [*_COLUMNS, metric]):
        for name, subset, place, row_id, groups, key, target, answer, mark in zip(
            *table.to_pydict().values(), strict=True
        ):
            if mark is not None:
                rows = scores.setdefault((name, subset), {})
                row = rows.get(place) or rows.setdefault(place, Scored(row_id, sys.intern(groups), key, target, answer))
                row.total += mark
                row.samples += 1
    return scores


def pairs_of(baseline: Scores, candidate: Scores) -> Iterator[Pair]:
    for (benchmark, subset), rows in baseline.items():
        others = candidate.get((benchmark, subset), {})
        for place, row in rows.items():
            if other := others.get(place):
                yield Pair(benchmark, subset, row, other)
