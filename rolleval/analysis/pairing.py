"""Pair the rows of runs and test their differences, or say why the runs cannot be compared.

`compare`, the report and the viewer all get their p here.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolleval.advice import how_to_finish
from rolleval.datasets.benchmark import PAPER
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import InputError, NotComparableError
from rolleval.results import CONTINUOUS_METRICS, Record, better_sign, bounded_interval, is_continuous
from rolleval.runs.run import Run, open_run
from rolleval.scoring.statistics import Cluster, continuous_difference, difference, holm, mcnemar
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, run_digest
from rolleval.store.run_tables import sample_tables, slots_of

Numbers = NDArray[np.int64]

_ROW_COLUMNS = ("subset", "place", "row_id", "target", "answer", "answer_id")


class Difference(Record):
    """The candidate's score less the baseline's, with its 95% interval."""

    rows: int
    baseline: float
    candidate: float
    value: float
    low: float
    high: float
    gained: int
    lost: int
    p: float
    """The p-value of McNemar's test or, for a continuous metric, of a paired t-test."""
    p_holm: float
    """`p` after Holm's correction, either among all overall differences or among those of all groups."""
    is_self_comparison: bool = False
    """Both runs have one model's same answers, but for some that were asked again. Nothing is tested, and `p` is 1."""


@dataclass(frozen=True)
class Scores:
    """One benchmark's scored rows. `rows` has each row's first sample, and `score` the mean over all its samples."""

    metric: str
    manifest: Manifest
    rows: pa.Table
    score: NDArray[np.float64]
    slot: Numbers
    """A number that identifies a row, and is the same in every run."""
    cluster: Numbers
    """A number shared by rows that are not independent: those with the same prompt, or from the same paper."""
    grouping: Numbers
    """Each row's index into `groupings`."""
    groupings: list[dict[str, str]]


@dataclass(frozen=True)
class Pairs:
    """The rows that two runs share, in the baseline's order. `before` and `after` index the two runs' scores."""

    baseline: Scores
    candidate: Scores
    before: Numbers
    after: Numbers
    share_answers: bool
    """The runs rest on the same stored answers, in whole or in part."""

    @property
    def is_self_comparison(self) -> bool:
        """Whether the runs differ only by second chances. Those can hardly lose a row, so a test would be fooled."""
        return self.share_answers and self.baseline.manifest.prompting == self.candidate.manifest.prompting

    @property
    def gains(self) -> NDArray[np.float64]:
        return self.candidate.score[self.after] - self.baseline.score[self.before]

    def where(self, is_wanted: NDArray[np.bool_]) -> "Pairs":
        return replace(self, before=self.before[is_wanted], after=self.after[is_wanted])

    def by(self, dimension: str) -> Iterator[tuple[str, "Pairs"]]:
        values = sorted({groups[dimension] for groups in self.baseline.groupings if dimension in groups})
        numbers = {value: number for number, value in enumerate(values)}
        of_grouping = np.array([numbers.get(groups.get(dimension), -1) for groups in self.baseline.groupings])  # type: ignore[arg-type]
        of_pair = of_grouping[self.baseline.grouping[self.before]]
        for number, value in enumerate(values):
            is_member = of_pair == number
            if is_member.any():
                yield value, self.where(is_member)

    def difference(self) -> Difference:
        gains = self.gains
        clusters = self.baseline.cluster[self.before]
        sizes = np.bincount(clusters)
        sums = np.bincount(clusters, gains)[sizes > 0]
        sizes = sizes[sizes > 0]
        metric = self.baseline.metric
        if is_continuous(metric):
            value, margin, p = continuous_difference(sizes, sums.astype(float))
            low, high = bounded_interval(metric, value, margin)
        else:
            # A complex number holds a cluster's size and gain, so that one `unique` counts the clusters that are alike.
            kinds, times = np.unique(sizes + 1j * sums, return_counts=True)
            alike = [
                Cluster(int(kind.real), kind.imag, n) for kind, n in zip(kinds.tolist(), times.tolist(), strict=True)
            ]
            value, low, high = difference(alike)
            p = mcnemar(alike)
        if self.is_self_comparison:
            p = 1.0
        return Difference(
            rows=len(gains),
            baseline=self.baseline.score[self.before].mean(),
            candidate=self.candidate.score[self.after].mean(),
            value=value,
            low=low,
            high=high,
            gained=int((better_sign(metric) * gains > 0).sum()),
            lost=int((better_sign(metric) * gains < 0).sum()),
            p=p,
            p_holm=p,
            is_self_comparison=self.is_self_comparison,
        )


def check_comparable(baseline: Run, candidate: Run, metric: str, only: str | None = None) -> None:
    """Raise if the runs differ in method, protocol, judge or rows. `only` limits the last to one benchmark."""
    first = baseline.result
    second = candidate.result
    both = (first.run_id, second.run_id)
    if first.method != second.method:
        raise NotComparableError(*both, f"their methods are {first.method} and {second.method}")
    if first.protocol != second.protocol:
        titles = [first.protocol.title, second.protocol.title]
        reason = f"different definitions of {titles[0]}" if len(set(titles)) == 1 else " and ".join(titles)
        raise NotComparableError(*both, f"their protocols are {reason}")
    judges = {judge and (judge.model, judge.prompt_digest, judge.scale) for judge in (first.judge, second.judge)}
    if metric == "judge_score" and len(judges - {None}) > 1:
        raise NotComparableError(*both, "their judges, prompts or scales differ, and with them their judge_score")
    known = {(b.name, s.name): (b.split, s.revision) for b in baseline.manifest.benchmarks for s in b.subsets}
    for benchmark in candidate.manifest.benchmarks:
        if only not in (None, benchmark.name):
            continue
        for subset in benchmark.subsets:
            base_split, base_revision = known.get((benchmark.name, subset.name), (benchmark.split, subset.revision))
            if base_revision != subset.revision:
                raise NotComparableError(
                    *both,
                    f"they have different revisions of {benchmark.name} {subset.name}, "
                    f"{base_revision} of the split {base_split} and {subset.revision} of the split {benchmark.split}",
                )


def check_targets(name: str, pairs: Pairs, baseline: Run, candidate: Run) -> None:
    first = pairs.baseline.rows["target"].take(pairs.before)
    second = pairs.candidate.rows["target"].take(pairs.after)
    if not first.equals(second):
        index = pairs.before[np.flatnonzero(first.to_numpy() != second.to_numpy())[0]]
        raise NotComparableError(
            baseline.id,
            candidate.id,
            f"they were given different keys for {name} row {pairs.baseline.rows['row_id'][index].as_py()}",
        )


def scores_of(run: Run, metric: str) -> dict[str, Scores]:
    """Read a run's scored rows, by benchmark."""
    tables: dict[str, list[pa.Table]] = defaultdict(list)
    for table in sample_tables(run.store, run.result, ["benchmark", *_ROW_COLUMNS, "groups", "key", metric]):
        scored = table.filter(table[metric].is_valid())
        if len(scored):
            slots = slots_of(scored["subset"][0].as_py(), scored["place"])
            tables[scored["benchmark"][0].as_py()].append(scored.drop("benchmark").append_column("slot", [slots]))
    return {
        name: _scores(run.manifest, name, pa.concat_tables(of_benchmark), metric)
        for name, of_benchmark in tables.items()
    }


def pairs_of(baseline: Mapping[str, Scores], candidate: Mapping[str, Scores]) -> dict[str, Pairs]:
    """Pair two runs' rows, by benchmark. A benchmark with no row in both is left out."""
    pairs = {}
    for name in (name for name in baseline if name in candidate):
        _, before, after = np.intersect1d(baseline[name].slot, candidate[name].slot, True, return_indices=True)
        order = before.argsort()
        if len(order):
            share_answers = _share_answers(baseline[name], candidate[name], before, after)
            pairs[name] = Pairs(baseline[name], candidate[name], before[order], after[order], share_answers)
    return pairs


def _share_answers(baseline: Scores, candidate: Scores, before: Numbers, after: Numbers) -> bool:
    is_same = pc.equal(baseline.rows["answer_id"].take(before), candidate.rows["answer_id"].take(after))
    if pc.any(is_same).as_py():
        return True
    # A retry may have replaced every answer of a benchmark.
    first = baseline.manifest
    second = candidate.manifest
    return bool(first.retry or second.retry) and _source_of_answers(first) == _source_of_answers(second)


def _source_of_answers(manifest: Manifest) -> str:
    of_rows = {"benchmarks", "sampling", "retry", "retry_max_tokens", "step"}
    of_scoring = {"protocol", "cutoff", "judge", "keys"}
    return run_digest(manifest, without=of_rows | of_scoring)


def shared_rows(
    name: str, first: Run, second: Run, first_scores: dict[str, Scores], second_scores: dict[str, Scores]
) -> Pairs:
    """Pair two runs' rows of one benchmark, or raise with the reason why they do not compare."""
    check_comparable(first, second, "acc", only=name)
    pairs = pairs_of({name: first_scores[name]}, second_scores).get(name)
    if not pairs:
        raise NotComparableError(first.id, second.id, "they share no row")
    check_targets(name, pairs, first, second)
    return pairs


def _scores(manifest: Manifest, benchmark: str, samples: pa.Table, metric: str) -> Scores:
    _, firsts, row_of_sample = np.unique(samples["slot"].to_numpy(), return_index=True, return_inverse=True)
    means = np.bincount(row_of_sample, samples[metric].to_numpy()) / np.bincount(row_of_sample)
    order = firsts.argsort()
    rows = samples.take(firsts[order])
    groups = rows["groups"].combine_chunks().dictionary_encode()
    groupings = [orjson.loads(text) for text in groups.dictionary.to_pylist()]
    clusters = rows["key"].combine_chunks()
    if benchmark_named(benchmark).is_home_built:
        clusters = pa.array([grouping[PAPER] for grouping in groupings]).take(groups.indices)
    return Scores(
        metric=metric,
        manifest=manifest,
        rows=rows.select(_ROW_COLUMNS),
        score=means[order],
        slot=rows["slot"].to_numpy(),
        cluster=clusters.dictionary_encode().indices.to_numpy(),
        grouping=groups.indices.to_numpy(),
        groupings=groupings,
    )


def finished_run(store: Store, reference: str, metric: str) -> Run:
    run = open_run(store, reference)
    if not run.result.complete:
        raise InputError(f"run {run.id} is incomplete, so it has no score. {how_to_finish(run.result)}")
    methods = [name for name in CONTINUOUS_METRICS if metric in CONTINUOUS_METRICS[name]]
    if (methods) and run.result.method not in methods:
        raise InputError(f"{metric} needs --method {' or '.join(methods)}, and run {run.id} used {run.result.method}")
    return run


class Scope(NamedTuple):
    """The run and the rows that one difference is about. `dimension` is None for a whole benchmark."""

    run: int
    benchmark: str
    dimension: str | None = None
    value: str = ""


def differences_from(baseline: Run, paired: Mapping[tuple[int, str], Pairs]) -> dict[Scope, Difference]:
    """Test each run's rows against the baseline's. `paired` has them by the run's number and the benchmark.

    Holm's correction is made among the overall differences, and among those of all groups, whichever are shown.
    """
    overall = {}
    by_group = {}
    for (number, name), pairs in paired.items():
        overall[Scope(number, name)] = pairs.difference()
        for dimension in baseline.result.benchmarks[name].groups:
            for value, group in pairs.by(dimension):
                by_group[Scope(number, name, dimension, value)] = group.difference()
    return _corrected(overall) | _corrected(by_group)


def _corrected(family: Mapping[Scope, Difference]) -> dict[Scope, Difference]:
    adjusted = holm([difference.p for difference in family.values()])
    return {scope: family[scope].model_copy(update={"p_holm": p}) for scope, p in zip(family, adjusted, strict=True)}
