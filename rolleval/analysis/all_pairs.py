"""Test every pair among many runs, with the results of `pairing` at a small part of its cost.

Runs with the same rows and prompts have the same *layout*: the same samples in the same order, with the same targets
and clusters. So only one run of a layout is read whole, and rows are matched and checked once for two layouts.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolleval.analysis.pairing import Numbers, Pairs, Scores, SharedRows, is_retry_of_the_same, scores_of, shared_rows
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.protocols import protocol_named, touches
from rolleval.errors import DamagedFileError, MissingFileError, NotComparableError
from rolleval.results import ProtocolName
from rolleval.runs.run import Run
from rolleval.scoring.metrics import subject_of
from rolleval.scoring.statistics import Cluster, mcnemar
from rolleval.store.manifest import Aggregation, canonical_json, name_of
from rolleval.store.run_tables import sample_files, slots_of

Pair = tuple[int, int]
"""The numbers of a baseline and a candidate."""

_READERS = 4
_MOST_PAIRS_OF_TOTALS = 1_000_000
_GAIN_DIGITS = 3
_NO_ANSWER = hash(None)


class PairTest(NamedTuple):
    gain: float
    """The sum over the shared rows of the candidate's score less the baseline's."""
    p: float
    rows: int
    clusters: Sequence[Cluster]
    """The gains that were tested. There are none if the two runs rest on the same answers."""


def weighted_test(tests: Sequence[PairTest], weights: Sequence[float]) -> PairTest:
    """Test the weighted mean of a pair's differences on several benchmarks.

    Each cluster's gain counts by its share in that mean, and gets its sign by lot as in McNemar's test.
    """
    if len(tests) == 1:
        return tests[0]
    shares = [weight / test.rows for test, weight in zip(tests, weights, strict=True)]
    clusters = [
        cluster._replace(gain=cluster.gain * share / min(shares))
        for test, share in zip(tests, shares, strict=True)
        for cluster in test.clusters
    ]
    gain = sum(cluster.gain * cluster.times for cluster in clusters)
    return PairTest(gain, mcnemar(clusters), sum(test.rows for test in tests), clusters)


class _Samples(NamedTuple):
    """All that is read of most runs. Each array has a value for every sample."""

    layout_digest: str
    score: NDArray[np.float64]
    answers: Numbers | None
    """The hashes of the answers' ids, if another run may have the same answers."""


class _RowSamples(NamedTuple):
    """Where one benchmark's scored samples are among all of a run's."""

    positions: Numbers
    rows: Numbers
    """The index of each one's row in the benchmark's `Scores`."""
    firsts: Numbers
    """The position of each row's first sample."""


@dataclass(frozen=True, eq=False)
class _Layout:
    run: Run
    """The run that was read whole."""
    scores: dict[str, Scores]
    samples: dict[str, _RowSamples]


class _Totals(NamedTuple):
    """A run's total score in each cluster. Few totals occur, so a cluster has only an index into them."""

    values: NDArray[np.float64]
    indices: NDArray[np.unsignedinteger]


class ScoresOfRuns:
    """One metric of many runs, in 8 bytes a row for each, or 16 if another run has the same model."""

    def __init__(self, runs: Mapping[int, Run], metric: str = "acc") -> None:
        self.runs = runs
        self._metric = metric
        self._runs_of_model = Counter(run.manifest.model.folder for run in runs.values())
        self._unreadable: dict[int, str] = {}
        self._known_layouts: dict[str, _Layout] = {}
        self._layouts: dict[int, _Layout] = {}
        self._scores: dict[int, dict[str, Scores]] = defaultdict(dict)
        self._answers: dict[tuple[int, str], Numbers] = {}
        with ThreadPoolExecutor(_READERS) as pool:
            for start in range(0, len(runs), _READERS):
                numbers = list(runs)[start : start + _READERS]
                reads = {number: pool.submit(self._read, runs[number]) for number in numbers}
                for number, read in reads.items():
                    try:
                        self._keep(number, read.result())
                    except (MissingFileError, DamagedFileError) as error:
                        self._unreadable[number] = str(error)

    def test_pairs(
        self, name: str, pairs: Iterable[Pair], aggregation: Aggregation = "rows"
    ) -> tuple[dict[Pair, PairTest], dict[Pair, str]]:
        """Test pairs on one benchmark. Returns the tests, and the reasons why the other pairs do not compare."""
        tests: dict[Pair, PairTest] = {}
        reasons = {}
        by_layouts: dict[tuple[_Layout, _Layout], list[Pair]] = defaultdict(list)
        for first, second in pairs:
            problem = self._unreadable.get(first) or self._unreadable.get(second)
            if problem:
                reasons[first, second] = problem
            else:
                by_layouts[self._layouts[first], self._layouts[second]].append((first, second))
        for layouts, alike in by_layouts.items():
            try:
                shared = _shared(name, *layouts)
            except NotComparableError as error:
                reasons |= dict.fromkeys(alike, error.reason)
            else:
                tests |= self._test_alike(name, shared, alike, aggregation)
        return tests, reasons

    def number_of(self, run: Run) -> int:
        return next(number for number, own in self.runs.items() if own is run)

    def paired_with(self, baseline: int) -> dict[tuple[int, str], Pairs]:
        """Pair each other run's rows with the baseline's, on every benchmark on which the two compare."""
        shared: dict[tuple[_Layout, str], SharedRows] = {}
        for name in self._scores[baseline]:
            for layout in self._known_layouts.values():
                with suppress(NotComparableError):
                    shared[layout, name] = _shared(name, self._layouts[baseline], layout)
        return {
            (number, name): self._pairs(name, shared[layout, name], baseline, number)
            for number, layout in self._layouts.items()
            for name in self._scores[baseline]
            if number != baseline and (layout, name) in shared
        }

    def _test_alike(
        self, name: str, shared: SharedRows, pairs: list[Pair], aggregation: Aggregation
    ) -> dict[Pair, PairTest]:
        weights = _row_weights(name, self._scores[pairs[0][0]][name], shared, aggregation)
        firsts = {first for first, _ in pairs}
        seconds = {second for _, second in pairs}
        before = {
            number: _totals(shared, weights * self._scores[number][name].score[shared.before]) for number in firsts
        }
        after = {
            number: _totals(shared, weights * self._scores[number][name].score[shared.after]) for number in seconds
        }
        tests = {}
        for first, second in pairs:
            clusters = _gains(before[first], after[second])
            gain = sum(cluster.gain * cluster.times for cluster in clusters)
            if self._pairs(name, shared, first, second).is_self_comparison:
                clusters = []
            tests[first, second] = PairTest(gain, mcnemar(clusters), len(shared.before), clusters)
        return tests

    def _pairs(self, name: str, shared: SharedRows, first: int, second: int) -> Pairs:
        baseline = self._scores[first][name]
        candidate = self._scores[second][name]
        share_answers = False
        if baseline.manifest.model.folder == candidate.manifest.model.folder:
            answers = self._answers[first, name][shared.before]
            is_same = (answers == self._answers[second, name][shared.after]) & (answers != _NO_ANSWER)
            share_answers = bool(is_same.any()) or is_retry_of_the_same(baseline.manifest, candidate.manifest)
        return Pairs(baseline, candidate, shared, share_answers)

    def _read(self, run: Run) -> _Samples:
        may_share_answers = self._runs_of_model[run.manifest.model.folder] > 1
        columns = ["place", self._metric, "answer_id"] if may_share_answers else ["place", self._metric]
        tables = [table for _, table in sample_files(run.store, run.result, columns)]
        samples = pa.concat_tables(tables)
        score = samples[self._metric].to_numpy()
        digest = hashlib.sha256(canonical_json([_layout_facts(run), list(map(len, tables))]).encode())
        digest.update(samples["place"].to_numpy().tobytes())
        digest.update(np.isnan(score).tobytes())
        answers = None
        if may_share_answers:
            answers = np.fromiter(map(hash, samples["answer_id"].to_pylist()), np.int64)
        return _Samples(digest.hexdigest(), score, answers)

    def _keep(self, number: int, samples: _Samples) -> None:
        run = self.runs[number]
        if samples.layout_digest not in self._known_layouts:
            self._known_layouts[samples.layout_digest] = _layout_of(run, samples, self._metric)
        layout = self._known_layouts[samples.layout_digest]
        self._layouts[number] = layout
        for name, scores in layout.scores.items():
            own = layout.samples[name]
            means = np.bincount(own.rows, samples.score[own.positions]) / np.bincount(own.rows)
            # The layout's answers are those of another run.
            rows = scores.rows.drop(["answer", "answer_id"])
            self._scores[number][name] = replace(scores, manifest=run.manifest, rows=rows, score=means)
            if samples.answers is not None:
                self._answers[number, name] = samples.answers[own.firsts]


def _layout_facts(run: Run) -> list[object]:
    """Return all that decides a run's rows, their targets and groups, and which of them have the same prompt."""
    manifest = run.manifest
    return [
        manifest.model_dump_json(include={"versions", "kind", "protocol", "prompting", "benchmarks", "sampling"}),
        manifest.settings.model_dump_json(include={"method", "has_cue"}),
        run.scoring_config.model_dump_json(include={"keys", "cutoff"}),
        run.id if manifest.retry else None,
    ]


def _layout_of(run: Run, samples: _Samples, metric: str) -> _Layout:
    scores = scores_of(run, metric)
    slots = []
    benchmarks = []
    for _, table in sample_files(run.store, run.result, ["benchmark", "subset", "place"]):
        slots.append(slots_of(table["subset"][0].as_py(), table["place"]))
        benchmarks.append(table["benchmark"][0].as_py())
    slot_of_sample = np.concatenate(slots)
    found = {}
    for name, own in scores.items():
        is_of_benchmark = np.repeat([benchmark == name for benchmark in benchmarks], list(map(len, slots)))
        positions = np.flatnonzero(is_of_benchmark & ~np.isnan(samples.score))
        order = own.slot.argsort()
        rows = order[np.searchsorted(own.slot, slot_of_sample[positions], sorter=order)]
        found[name] = _RowSamples(positions, rows, positions[np.unique(rows, return_index=True)[1]])
    return _Layout(run, scores, found)


def protocol_for(run: Run, benchmark: str) -> ProtocolName:
    """Return a run's protocol, or `standard` where it does not touch the benchmark."""
    if touches(run.result.protocol, benchmark_named(benchmark)):
        return run.result.protocol
    return name_of(protocol_named("standard"))


def _shared(name: str, first: _Layout, second: _Layout) -> SharedRows:
    is_asked_alike = protocol_for(first.run, name) == protocol_for(second.run, name)
    return shared_rows(name, first.run, second.run, first.scores, second.scores, any_protocol=is_asked_alike).shared


def _row_weights(name: str, scores: Scores, shared: SharedRows, aggregation: Aggregation) -> NDArray[np.float64]:
    """Return how much each shared row counts in a mean over rows, subsets or tasks. The weights' mean is 1."""
    if aggregation == "rows":
        return np.ones(len(shared.before))
    benchmark = benchmark_named(name)
    has_subsets = benchmark.layout.has_subsets
    of_grouping = [groups["subset"] if has_subsets else subject_of(groups) for groups in scores.groupings]
    subsets, of_row, sizes = np.unique(
        np.array(of_grouping)[scores.grouping[shared.before]], return_inverse=True, return_counts=True
    )
    if aggregation == "tasks" and has_subsets:
        tasks = list(map(benchmark.task_of, subsets))
        sizes = sizes * np.array([tasks.count(task) for task in tasks])
    weights = 1 / sizes[of_row]
    return np.asarray(weights / weights.mean())


def _totals(shared: SharedRows, scores: NDArray[np.float64]) -> _Totals:
    sums = shared.cluster_sums(scores)
    values = np.unique(sums)
    # The type is wide enough for the index of a pair of totals, of which this run has the larger choice.
    return _Totals(values, np.searchsorted(values, sums).astype(np.min_scalar_type(len(values) ** 2)))


def _gains(before: _Totals, after: _Totals) -> list[Cluster]:
    """McNemar's test needs only how often each gain occurs, which follows from how often each pair of totals does."""
    width = len(after.values)
    if width * len(before.values) > _MOST_PAIRS_OF_TOTALS:
        # A continuous metric's totals all differ. Rounding favours neither run, so the test stays valid.
        every_gain = after.values[after.indices] - before.values[before.indices]
        gains, times = np.unique(every_gain.round(_GAIN_DIGITS), return_counts=True)
    else:
        index_type = np.promote_types(before.indices.dtype, after.indices.dtype)
        times = np.bincount(before.indices.astype(index_type) * width + after.indices)
        occurring = np.flatnonzero(times)
        gains = after.values[occurring % width] - before.values[occurring // width]
        times = times[occurring]
    # The test does not depend on the clusters' sizes.
    return [Cluster(1, gain, n) for gain, n in zip(gains.tolist(), times.tolist(), strict=True) if gain]
