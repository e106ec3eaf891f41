"""`rolleval compare`: each run against the first, on the rows that both have scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import fsum
from typing import NamedTuple

import orjson

from rolleval.analysis.pairing import Pair, Run, check_comparable, finished_run, pairs_of, scores_of
from rolleval.analysis.robustness import PublicScores, Robustness, robustness_of
from rolleval.errors import InputError
from rolleval.results import ProtocolName, Record
from rolleval.scoring.paired import Cluster, difference, holm, mcnemar
from rolleval.store.files import Store

_FLIPS_SHOWN = 5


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
    """McNemar's."""
    p_holm: float
    """Corrected among all the overall differences, or among all the groups'."""


class Flip(Record):
    run_id: str
    benchmark: str
    subset: str
    row_id: int
    target: str
    baseline_answer: str | None
    candidate_answer: str | None
    baseline: float
    candidate: float


class BenchmarkDifference(Difference):
    groups: dict[str, dict[str, Difference]]
    flipped: list[Flip]
    """The first few of each direction."""


class ComparedRun(Record):
    run_id: str
    model: str
    differences: dict[str, BenchmarkDifference]
    """By benchmark. The baseline has none."""
    unshared: dict[str, int]
    """The baseline's scored rows that this run lacks, by benchmark."""
    robustness: dict[str, Robustness]


class Comparison(Record):
    metric: str
    protocol: ProtocolName
    runs: list[ComparedRun]
    warnings: list[str]


class _Place(NamedTuple):
    """Of one difference. The dimension of an overall one is None."""

    run: int
    benchmark: str
    dimension: str | None
    value: str


def compare(
    store: Store, references: Sequence[str], metric: str, public: PublicScores | None, on_flip: Callable[[Flip], None]
) -> Comparison:
    baseline, *candidates = compared = [finished_run(store, reference, metric) for reference in references]
    for candidate in candidates:
        check_comparable(baseline, candidate, metric)
    differences: dict[_Place, Difference] = {}
    flips: dict[tuple[int, str, bool], list[Flip]] = defaultdict(list)
    base_scores = scores_of(store, baseline, metric) if candidates else {}
    base_rows, shared = Counter[str](), Counter[tuple[int, str]]()
    for (name, _), rows in base_scores.items():
        base_rows[name] += len(rows)
    for number, candidate in enumerate(candidates, 1):
        pairs = list(pairs_of(base_scores, scores_of(store, candidate, metric)))
        _check_pairs(pairs, baseline, candidate, metric)
        shared.update((number, pair.benchmark) for pair in pairs)
        differences |= {place: _difference(own) for place, own in _grouped(number, pairs, baseline).items()}
        for flip in _flips(candidate.result.run_id, pairs):
            on_flip(flip)
            shown = flips[number, flip.benchmark, flip.candidate > flip.baseline]
            shown += [flip] if len(shown) < _FLIPS_SHOWN else []
    for is_overall in (True, False):
        family = [place for place in differences if (place.dimension is None) == is_overall]
        for place, corrected in zip(family, holm([differences[place].p for place in family]), strict=True):
            differences[place] = differences[place].model_copy(update={"p_holm": corrected})
    described = [
        ComparedRun(
            run_id=run.result.run_id,
            model=run.result.model,
            differences=_by_benchmark(number, differences, flips),
            unshared={
                name: lacking for name, rows in base_rows.items() if number and (lacking := rows - shared[number, name])
            },
            robustness={
                name: robustness_of(figures, (public or {}).get(run.result.model.lower(), {}))
                for name, figures in run.result.benchmarks.items()
                if {"release", "domain", "release_task"} <= figures.groups.keys()
            },
        )
        for number, run in enumerate(compared)
    ]
    warnings = [
        *_unshared_rows(described),
        *_differing_settings(baseline, candidates),
        *(_without_public_scores(described) if public else ()),
    ]
    return Comparison(metric=metric, protocol=baseline.result.protocol, runs=described, warnings=warnings)


def _check_pairs(pairs: list[Pair], baseline: Run, candidate: Run, metric: str) -> None:
    both = f"runs {baseline.result.run_id} and {candidate.result.run_id}"
    if not pairs:
        raise InputError(f"{both} do not compare: there is no row on which both have {metric}")
    if odd := next((pair for pair in pairs if pair.baseline.target != pair.candidate.target), None):
        raise InputError(
            f"{both} do not compare: they were given different keys for {odd.benchmark} row {odd.baseline.row_id}"
        )


def _grouped(run: int, pairs: list[Pair], baseline: Run) -> dict[_Place, list[Pair]]:
    alike: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for pair in pairs:
        alike[pair.benchmark, pair.baseline.groups].append(pair)
    grouped: dict[_Place, list[Pair]] = defaultdict(list)
    for (benchmark, groups), own in alike.items():
        grouped[_Place(run, benchmark, None, "")] += own
        for dimension, value in orjson.loads(groups).items():
            if dimension in baseline.result.benchmarks[benchmark].groups:
                grouped[_Place(run, benchmark, dimension, value)] += own
    return grouped


def _difference(pairs: list[Pair]) -> Difference:
    gains = [pair.candidate.score - pair.baseline.score for pair in pairs]
    by_request: dict[str, list[float]] = defaultdict(list)
    for pair, gain in zip(pairs, gains, strict=True):
        by_request[pair.baseline.request].append(gain)
    kinds = Counter((len(own), fsum(own)) for own in by_request.values())
    clusters = [Cluster(rows, gain, times) for (rows, gain), times in kinds.items()]
    value, low, high = difference(clusters)
    return Difference(
        rows=len(pairs),
        baseline=fsum(pair.baseline.score for pair in pairs) / len(pairs),
        candidate=fsum(pair.candidate.score for pair in pairs) / len(pairs),
        value=value,
        low=low,
        high=high,
        gained=sum(gain > 0 for gain in gains),
        lost=sum(gain < 0 for gain in gains),
        p=(p := mcnemar(clusters)),
        p_holm=p,
    )


def _flips(run_id: str, pairs: list[Pair]) -> Iterator[Flip]:
    for benchmark, subset, before, after in pairs:
        if before.score != after.score:
            yield Flip(
                run_id=run_id,
                benchmark=benchmark,
                subset=subset,
                row_id=before.row_id,
                target=before.target,
                baseline_answer=before.answer,
                candidate_answer=after.answer,
                baseline=before.score,
                candidate=after.score,
            )


def _by_benchmark(
    run: int, differences: dict[_Place, Difference], flips: dict[tuple[int, str, bool], list[Flip]]
) -> dict[str, BenchmarkDifference]:
    groups: dict[str, dict[str, dict[str, Difference]]] = defaultdict(lambda: defaultdict(dict))
    for place in sorted(differences, key=lambda place: place.value):
        if place.run == run and place.dimension is not None:
            groups[place.benchmark][place.dimension][place.value] = differences[place]
    return {
        place.benchmark: BenchmarkDifference(
            **dict(overall),
            groups=dict(sorted(groups[place.benchmark].items())),
            flipped=flips[run, place.benchmark, False] + flips[run, place.benchmark, True],
        )
        for place, overall in differences.items()
        if place.run == run and place.dimension is None
    }


def _unshared_rows(described: Sequence[ComparedRun]) -> Iterator[str]:
    for run in described:
        if lacking := [f"{rows:,} of {name}" for name, rows in run.unshared.items()]:
            yield f"Run {run.run_id} lacks rows that the baseline has, which are left out: {', '.join(lacking)}."


def _differing_settings(baseline: Run, candidates: Sequence[Run]) -> Iterator[str]:
    def settings(run: Run) -> dict[str, object]:
        judge = run.result.judge and run.result.judge.model
        return {
            **dict(run.manifest.settings),
            **dict(run.manifest.prompting),
            "kind": run.manifest.kind,
            "judge": judge,
        }

    for candidate in candidates:
        if differing := [name for name, value in settings(candidate).items() if value != settings(baseline)[name]]:
            yield f"Run {candidate.result.run_id} also differs from the baseline in {', '.join(differing)}."


def _without_public_scores(described: Sequence[ComparedRun]) -> Iterator[str]:
    for run in described:
        if lacking := sorted({d for own in run.robustness.values() for d in own.domains if d not in own.rs_i_domains}):
            yield f"--public has no score of {run.model} in {', '.join(lacking)}, which RS-I leaves out."
