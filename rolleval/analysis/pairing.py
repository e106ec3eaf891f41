"""Pair the rows of runs and test their differences, or say why the runs cannot be compared.

`compare`, the report and the viewer all get their p here.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import hypot
from typing import Literal, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolleval.advice import how_to_finish
from rolleval.datasets.benchmark import PAPER
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import InputError, NotComparableError
from rolleval.results import (
    CONTINUOUS_METRICS,
    INSTRUCTION,
    TEXT_METRICS,
    ProtocolName,
    Record,
    better_sign,
    bounded_interval,
    is_continuous,
)
from rolleval.runs.run import Run, open_run
from rolleval.scoring.statistics import SIGNIFICANT, Cluster, continuous_difference, difference, holm, mcnemar
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, run_digest
from rolleval.store.run_tables import sample_tables, slots_of
from rolleval.store.runs import command_for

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


class OldChange(Record):
    """A clear gain or loss on older releases, which the newest release does not show."""

    direction: Literal["gain", "loss"]
    releases: list[str]
    is_only_there: bool
    """The newest release clearly differs from these. Otherwise it has too few rows to tell."""


class NewestRelease(Difference):
    """The difference on the newest release, which is the least likely to have been trained on.

    Its `p_holm` is corrected among the differences that lead, of which each run has one on each benchmark.
    """

    release: str
    old_change: OldChange | None = None


class OverallDifference(Difference):
    newest: NewestRelease | None = None
    """This is set if the shared rows are of several releases, and the verdict then goes by it."""

    @property
    def leading(self) -> Difference:
        return self.newest or self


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


@dataclass(frozen=True, eq=False)
class SharedRows:
    """The rows that two runs share, in the baseline's order. `before` and `after` index the two runs' scores.

    It holds no score, so all runs that have the same rows in the same order can use the same one.
    """

    before: Numbers
    after: Numbers
    cluster: Numbers
    """Each row's cluster in the baseline."""

    def where(self, wanted: NDArray[np.bool_]) -> "SharedRows":
        indices = np.flatnonzero(wanted)
        return SharedRows(self.before[indices], self.after[indices], self.cluster[indices])

    def by(self, dimension: str, baseline: Scores) -> Iterator[tuple[str, "SharedRows"]]:
        values = sorted({groups[dimension] for groups in baseline.groupings if dimension in groups})
        numbers = {value: number for number, value in enumerate(values)}
        of_grouping = np.array([numbers.get(groups.get(dimension), -1) for groups in baseline.groupings])  # type: ignore[arg-type]
        of_row = of_grouping[baseline.grouping[self.before]]
        for number, value in enumerate(values):
            is_member = of_row == number
            if is_member.any():
                yield value, self.where(is_member)

    def cluster_sums(self, amounts: NDArray[np.float64]) -> NDArray[np.float64]:
        """Add up one amount for each row by cluster, in the order of `cluster_sizes`."""
        return np.asarray(np.bincount(self._cluster_numbers, amounts), np.float64)

    @cached_property
    def cluster_sizes(self) -> Numbers:
        return np.bincount(self._cluster_numbers)

    @cached_property
    def clusters_by_size(self) -> dict[int, Numbers]:
        sizes = self.cluster_sizes
        return {size: np.flatnonzero(sizes == size) for size in np.flatnonzero(np.bincount(sizes)).tolist()}

    @cached_property
    def _cluster_numbers(self) -> Numbers:
        return np.unique(self.cluster, return_inverse=True)[1]


@dataclass(frozen=True)
class Pairs:
    """Two runs' scores on the rows that they share."""

    baseline: Scores
    candidate: Scores
    shared: SharedRows
    share_answers: bool
    """The runs rest on the same stored answers, in whole or in part."""
    has_other_rules: bool = False
    """The runs' protocols have sent some rows other prompts, or read their replies in another way."""

    @property
    def before(self) -> Numbers:
        return self.shared.before

    @property
    def after(self) -> Numbers:
        return self.shared.after

    @property
    def is_self_comparison(self) -> bool:
        """Whether the runs differ only by second chances. Those can hardly lose a row, so a test would be fooled."""
        is_asked_alike = self.baseline.manifest.prompting == self.candidate.manifest.prompting
        return self.share_answers and is_asked_alike and not self.has_other_rules

    @property
    def gains(self) -> NDArray[np.float64]:
        return self.candidate.score[self.after] - self.baseline.score[self.before]

    def where(self, is_wanted: NDArray[np.bool_]) -> "Pairs":
        return replace(self, shared=self.shared.where(is_wanted))

    def difference(self) -> Difference:
        baseline = self.baseline.score[self.before]
        candidate = self.candidate.score[self.after]
        gains = candidate - baseline
        sums = self.shared.cluster_sums(gains)
        metric = self.baseline.metric
        if is_continuous(metric):
            value, margin, p = continuous_difference(self.shared.cluster_sizes, sums)
            low, high = bounded_interval(metric, value, margin)
        else:
            alike = []
            for size, clusters in self.shared.clusters_by_size.items():
                kinds, times = np.unique(sums[clusters], return_counts=True)
                alike += [Cluster(size, gain, n) for gain, n in zip(kinds.tolist(), times.tolist(), strict=True)]
            value, low, high = difference(alike)
            p = mcnemar(alike)
        if self.is_self_comparison:
            p = 1.0
        return Difference(
            rows=len(gains),
            baseline=baseline.mean(),
            candidate=candidate.mean(),
            value=value,
            low=low,
            high=high,
            gained=np.count_nonzero(better_sign(metric) * gains > 0),
            lost=np.count_nonzero(better_sign(metric) * gains < 0),
            p=p,
            p_holm=p,
            is_self_comparison=self.is_self_comparison,
        )


def check_comparable(
    baseline: Run,
    candidate: Run,
    metric: str,
    only: str | None = None,
    left_out: Container[str] = (),
    *,
    any_protocol: bool = False,
) -> None:
    """Raise if the runs differ in method, protocol, judge or rows.

    The rows are checked on the benchmark `only`, or else on all, but for the subsets that are `left_out`. With
    `any_protocol`, the caller goes by the prompts themselves instead.
    """
    first = baseline.result
    second = candidate.result
    both = (first.run_id, second.run_id)
    if first.method != second.method:
        raise NotComparableError(*both, f"their methods are {first.method} and {second.method}")
    if first.protocol != second.protocol and not any_protocol:
        raise NotComparableError(*both, different_protocols(first.protocol, second.protocol))
    judges = {judge and (judge.model, judge.prompt_digest, judge.scale) for judge in (first.judge, second.judge)}
    if metric == "judge_score" and len(judges - {None}) > 1:
        raise NotComparableError(*both, "their judges, prompts or scales differ, and with them their judge_score")
    known = {(b.name, s.name): (b.split, s.revision) for b in baseline.manifest.benchmarks for s in b.subsets}
    for benchmark in candidate.manifest.benchmarks:
        if only not in (None, benchmark.name):
            continue
        for subset in benchmark.subsets:
            base_split, base_revision = known.get((benchmark.name, subset.name), (benchmark.split, subset.revision))
            if base_revision != subset.revision and subset.name not in left_out:
                raise NotComparableError(
                    *both,
                    f"they have different revisions of {benchmark.name} {subset.name}, "
                    f"{base_revision} of the split {base_split} and {subset.revision} of the split {benchmark.split}",
                )


def different_protocols(first: ProtocolName, second: ProtocolName) -> str:
    if first.title == second.title:
        return f"their protocols are different definitions of {first.title}"
    return f"their protocols are {first.title} and {second.title}"


def check_targets(name: str, pairs: Pairs, baseline: Run, candidate: Run) -> None:
    first = pairs.baseline.rows["target"].take(pairs.before)
    second = pairs.candidate.rows["target"].take(pairs.after)
    if not first.equals(second):
        index = pairs.before[np.flatnonzero(first.to_numpy() != second.to_numpy())[0]]
        raise NotComparableError(
            baseline.id,
            candidate.id,
            f"they have different keys for {name} row {pairs.baseline.rows['row_id'][index].as_py()}. "
            + _how_to_share_keys(name, baseline, candidate),
        )


def _how_to_share_keys(name: str, first: Run, second: Run) -> str:
    fewer, more = sorted((first, second), key=lambda run: len(run.scoring_config.keys.get(name, ())))
    command = command_for("rescore", fewer.id, fewer.store.uri)
    if fewer.store.uri != more.store.uri:
        return f"Give both the file of keys that run {more.id} has got: {command} --keys FILE"
    return f"Give both the keys of run {more.id}, which asks their models nothing: {command} --keys {more.id}"


def scores_of(run: Run, metric: str, left_out: Container[str] = ()) -> dict[str, Scores]:
    """Read a run's scored rows by benchmark, but for the subsets that are `left_out`."""
    tables: dict[str, list[pa.Table]] = defaultdict(list)
    for table in sample_tables(run.store, run.result, ["benchmark", *_ROW_COLUMNS, "groups", "key", metric]):
        scored = table.filter(table[metric].is_valid())
        if len(scored) and scored["subset"][0].as_py() not in left_out:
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
        shared = match_rows(baseline[name], candidate[name])
        if len(shared.before):
            share_answers = _share_answers(baseline[name], candidate[name], shared.before, shared.after)
            pairs[name] = Pairs(baseline[name], candidate[name], shared, share_answers)
    return pairs


def match_rows(baseline: Scores, candidate: Scores) -> SharedRows:
    _, before, after = np.intersect1d(baseline.slot, candidate.slot, True, return_indices=True)
    order = before.argsort()
    return SharedRows(before[order], after[order], baseline.cluster[before[order]])


def _share_answers(baseline: Scores, candidate: Scores, before: Numbers, after: Numbers) -> bool:
    is_same = pc.equal(baseline.rows["answer_id"].take(before), candidate.rows["answer_id"].take(after))
    return bool(pc.any(is_same).as_py()) or is_retry_of_the_same(baseline.manifest, candidate.manifest)


def is_retry_of_the_same(first: Manifest, second: Manifest) -> bool:
    """Tell whether two runs began with the same answers, although a retry may have replaced every one."""
    return bool(first.retry or second.retry) and _source_of_answers(first) == _source_of_answers(second)


def _source_of_answers(manifest: Manifest) -> str:
    of_rows = {"benchmarks", "sampling", "retry", "retry_max_tokens", "step"}
    of_scoring = {"protocol", "cutoff", "judge", "keys"}
    return run_digest(manifest, without=of_rows | of_scoring)


def shared_rows(
    name: str,
    first: Run,
    second: Run,
    first_scores: dict[str, Scores],
    second_scores: dict[str, Scores],
    *,
    any_protocol: bool = False,
) -> Pairs:
    """Pair two runs' rows of one benchmark, or raise with the reason why they do not compare."""
    check_comparable(first, second, "acc", only=name, any_protocol=any_protocol)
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
    if metric in TEXT_METRICS:
        methods = ["text"]
    if methods and run.result.method not in methods:
        raise InputError(f"{metric} needs --method {' or '.join(methods)}, and run {run.id} used {run.result.method}")
    if metric in TEXT_METRICS and not any(metric in figures.metrics for figures in run.result.benchmarks.values()):
        raise InputError(f"run {run.id} was scored without {metric}. Try: {command_for('rescore', run.id, store.uri)}")
    return run


class Scope(NamedTuple):
    """The run and the rows that one difference is about. `dimension` is None for a whole benchmark."""

    run: int
    benchmark: str
    dimension: str | None = None
    value: str = ""


def differences_from(baseline: Run, paired: Mapping[tuple[int, str], Pairs]) -> dict[Scope, Difference]:
    """Test each run's rows against the baseline's. `paired` has them by the run's number and the benchmark.

    Holm's correction is made among the overall differences, and among those of all groups, whichever are shown. The
    difference on a whole benchmark is an `OverallDifference`.
    """
    overall = {}
    by_group = {}
    # Runs that share the same rows with the baseline have their groups worked out once.
    alike: dict[tuple[str, SharedRows], dict[int, Pairs]] = defaultdict(dict)
    for (number, name), pairs in paired.items():
        overall[Scope(number, name)] = pairs.difference()
        alike[name, pairs.shared][number] = pairs
    for (name, shared), of_runs in alike.items():
        scores = next(iter(of_runs.values())).baseline
        for dimension in baseline.result.benchmarks[name].groups:
            for value, group in shared.by(dimension, scores):
                for number, pairs in of_runs.items():
                    # A row's mean over all prompts belongs to none of them.
                    sides = (pairs.baseline.manifest, pairs.candidate.manifest)
                    if dimension == INSTRUCTION and any(side.prompting.all_prompts for side in sides):
                        continue
                    by_group[Scope(number, name, dimension, value)] = replace(pairs, shared=group).difference()
    return _led_by_newest(_corrected(overall), by_group, paired) | _corrected(by_group)


def _led_by_newest(
    overall: Mapping[Scope, Difference], by_group: Mapping[Scope, Difference], paired: Mapping[tuple[int, str], Pairs]
) -> dict[Scope, Difference]:
    """Add the newest release's difference to each overall one that spans several releases."""
    releases: dict[Scope, dict[str, Difference]] = defaultdict(dict)
    for scope, change in by_group.items():
        if scope.dimension == "release" and benchmark_named(scope.benchmark).tasks:
            releases[Scope(scope.run, scope.benchmark)][scope.value] = change
    several = {scope: changes for scope, changes in releases.items() if len(changes) > 1}
    leading = _corrected({**overall, **{scope: changes[max(changes)] for scope, changes in several.items()}})
    led: dict[Scope, Difference] = {}
    for scope, change in overall.items():
        newest = None
        if scope in several:
            older = dict(several[scope])
            release = max(older)
            del older[release]
            sign = better_sign(paired[scope.run, scope.benchmark].baseline.metric)
            old_change = _old_change(leading[scope], older, sign)
            newest = NewestRelease(**dict(leading[scope]), release=release, old_change=old_change)
        led[scope] = OverallDifference(**dict(change), newest=newest)
    return led


def _old_change(newest: Difference, older: Mapping[str, Difference], sign: int) -> OldChange | None:
    """Find the older releases with a clear gain, or else with a clear loss, that the newest release lacks.

    That one test is significant and another is not proves no difference between them, so that is tested by itself.
    """
    corrected = holm([change.p for change in older.values()])
    clear = [release for release, p in zip(older, corrected, strict=True) if p < SIGNIFICANT]
    for towards in (sign, -sign):
        if newest.p_holm < SIGNIFICANT and towards * newest.value > 0:
            continue
        releases = [release for release in clear if towards * older[release].value > 0]
        if releases:
            return OldChange(
                direction="gain" if towards == sign else "loss",
                releases=releases,
                is_only_there=any(_exceeds(older[release], newest, towards) for release in releases),
            )
    return None


def _exceeds(first: Difference, second: Difference, towards: int) -> bool:
    """Tell whether a difference clearly goes further up than an independent one, or down if `towards` is -1."""
    margin = hypot(first.high - first.low, second.high - second.low) / 2
    return towards * (first.value - second.value) > margin


def _corrected(family: Mapping[Scope, Difference]) -> dict[Scope, Difference]:
    adjusted = holm([difference.p for difference in family.values()])
    return {scope: family[scope].model_copy(update={"p_holm": p}) for scope, p in zip(family, adjusted, strict=True)}
