"""`rolleval compare`: compare each run with the first, on the rows that both have scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rolleval.analysis.arxivroll_scores import PublicScores, Robustness, robustness_of
from rolleval.analysis.excerpts import without_quotations
from rolleval.analysis.pairing import (
    Difference,
    OverallDifference,
    Pairs,
    Scope,
    check_comparable,
    check_targets,
    differences_from,
    finished_run,
    pairs_of,
    scores_of,
)
from rolleval.analysis.protocol_changes import ProtocolChange, protocol_change
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.sources import matching, no_such_subset
from rolleval.errors import InputError, NotComparableError
from rolleval.results import Method, ProtocolName, Record, Retry, better_sign
from rolleval.runs.run import Run
from rolleval.store.files import Store
from rolleval.store.runs import command_for
from rolleval.text import counted

_FLIPS_SHOWN = 5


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


class BenchmarkDifference(OverallDifference):
    run_id: str
    """The run that has this benchmark. A card may have made several of one model."""
    groups: dict[str, dict[str, Difference]]
    flipped: list[Flip]
    """The first few rows that were lost, then the first few that were gained."""
    protocol_change: ProtocolChange | None = None
    """This is set if the run's protocol is not the baseline's."""


class ComparedRun(Record):
    run_id: str
    model: str
    name: str | None = None
    protocol: ProtocolName
    rows: dict[str, int]
    """The run's own scored rows in the subsets that are compared, by benchmark, even one that the baseline lacks."""
    retry: Retry | None = None
    shares_answers: bool = False
    """On every benchmark, the run rests on the baseline's own stored answers, in whole or in part."""
    differences: dict[str, BenchmarkDifference]
    """The difference from the baseline on each benchmark. It is empty for the baseline itself."""
    unshared: dict[str, int]
    """The baseline's scored rows that this run lacks, by benchmark."""
    memorised_releases: dict[str, list[str]] = {}
    """The releases whose keys the model has memorised, by benchmark. Those that are not compared are listed too."""
    robustness: dict[str, Robustness]


class Gate(Record):
    """What `--fail-if-worse` has found."""

    delta: float
    passed: bool
    failures: list[str]


class Comparison(Record):
    metric: str
    protocol: ProtocolName
    """This is the baseline's."""
    method: Method = "generate"
    subsets: list[str] = []
    """The globs of the subsets that were compared, if not all were."""
    has_public_scores: bool = False
    runs: list[ComparedRun]
    further_runs: list[str] = []
    """Where a card has made several runs of the baseline, a sentence on each but the first."""
    gate: Gate | None = None
    warnings: list[str]


def compare(
    store: Store,
    references: Sequence[str],
    metric: str,
    public: PublicScores | None,
    on_flip: Callable[[Flip], None],
    subsets: Sequence[str] = (),
    *,
    no_samples: bool = False,
) -> Comparison:
    compared = [finished_run(store, reference, metric) for reference in references]
    if no_samples:
        compared = [without_quotations(run) for run in compared]
    baseline, *candidates = compared
    left_out = _subsets_left_out(baseline, subsets)
    for candidate in candidates:
        check_comparable(baseline, candidate, metric, left_out=left_out, any_protocol=True)
    flips: dict[tuple[int, str, bool], list[Flip]] = defaultdict(list)
    base_scores = scores_of(baseline, metric, left_out) if candidates else {}
    base_rows = {name: len(scores.score) for name, scores in base_scores.items()}
    paired: dict[tuple[int, str], Pairs] = {}
    changes: dict[tuple[int, str], ProtocolChange] = {}
    rows_of_runs = [base_rows]
    sharing_answers = set()
    for number, candidate in enumerate(candidates, 1):
        own_scores = scores_of(candidate, metric, left_out)
        rows_of_runs.append({name: len(scores.score) for name, scores in own_scores.items()})
        by_benchmark = pairs_of(base_scores, own_scores)
        if not by_benchmark:
            raise NotComparableError(baseline.id, candidate.id, f"there is no row on which both have {metric}")
        if candidate.result.protocol != baseline.result.protocol:
            for name, pairs in by_benchmark.items():
                change = protocol_change(name, baseline, candidate, pairs)
                changes[number, name] = change
                by_benchmark[name] = replace(pairs, has_other_rules=bool(change.other_prompts or change.other_reading))
        if all(pairs.share_answers and not pairs.has_other_rules for pairs in by_benchmark.values()):
            sharing_answers.add(number)
        for name, pairs in by_benchmark.items():
            check_targets(name, pairs, baseline, candidate)
            paired[number, name] = pairs
            if no_samples:
                continue
            for flip in _flips(candidate.result.run_id, name, pairs):
                on_flip(flip)
                shown = flips[number, name, better_sign(metric) * (flip.candidate - flip.baseline) > 0]
                shown += [flip] if len(shown) < _FLIPS_SHOWN else []
    differences = differences_from(baseline, paired)
    shared = Counter({scope: len(pairs.before) for scope, pairs in paired.items()})
    described = [
        ComparedRun(
            run_id=run.result.run_id,
            model=run.result.model,
            name=run.result.name,
            protocol=run.result.protocol,
            rows=rows_of_runs[number],
            retry=run.result.retry,
            shares_answers=number in sharing_answers,
            differences=_by_benchmark(number, run.id, differences, flips, changes),
            unshared={
                name: rows - shared[number, name]
                for name, rows in base_rows.items()
                if number and rows != shared[number, name]
            },
            memorised_releases={
                name: figures.memorised_releases
                for name, figures in run.result.benchmarks.items()
                if figures.memorised_releases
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
        *_signs_of_contamination(described, store),
        *_retries(described),
        *_unshared_rows(described),
        *_differing_settings(baseline, candidates),
        *(_without_public_scores(described) if public else ()),
    ]
    return Comparison(
        metric=metric,
        protocol=baseline.result.protocol,
        method=baseline.result.method,
        subsets=list(subsets),
        has_public_scores=public is not None,
        runs=described,
        warnings=warnings,
    )


def _subsets_left_out(baseline: Run, patterns: Sequence[str]) -> set[str]:
    """Return the subsets that match no pattern. As in a run, a benchmark without subsets stays whole."""
    offered = {
        subset.name
        for benchmark in baseline.manifest.benchmarks
        for subset in benchmark.subsets
        if benchmark_named(benchmark.name).layout.has_subsets
    }
    if patterns and not offered:
        raise InputError(f"--subsets chooses among ArxivRollBench's subsets, and run {baseline.id} has none")
    for pattern in patterns:
        if not matching(offered, [pattern]):
            raise no_such_subset(pattern, sorted(offered))
    return offered.difference(matching(offered, patterns))


def with_gate(comparison: Comparison, delta: float, min_shared: float) -> Comparison:
    """Add the verdict of `--fail-if-worse`. `min_shared` is a number of rows or, below 1, a share of them."""
    _check_gate(comparison)
    failures = [*_too_few_rows(comparison, min_shared), *_losses_beyond(comparison, delta)]
    return comparison.model_copy(update={"gate": Gate(delta=delta, passed=not failures, failures=failures)})


def _too_few_rows(comparison: Comparison, min_shared: float) -> Iterator[str]:
    baseline, *candidates = comparison.runs
    for run in candidates:
        for name, rows in run.rows.items():
            if min_shared and name not in run.differences:
                yield (
                    f"The baseline has none of the {counted(rows, 'row')} of {name} that {run.name or run.model} has. "
                    "Make the baseline anew with them, or give --min-shared 0."
                )
        for name, overall in run.differences.items():
            # The larger run counts, since a baseline of a few rows checks as little as a candidate of a few.
            most = max(baseline.rows[name], run.rows[name])
            is_share = min_shared < 1
            if (overall.rows / most if is_share else overall.rows) < min_shared:
                needed = f"{min_shared:.0%} of them" if is_share else f"{min_shared:,.0f}"
                yield (
                    f"Run {overall.run_id} and the baseline share only {overall.rows:,} of {counted(most, 'row')} of "
                    f"{name}, and the gate needs {needed}. Run both on the same rows, or lower --min-shared."
                )


def _losses_beyond(comparison: Comparison, delta: float) -> Iterator[str]:
    """Describe each loss of more than `delta`, on which a gate fails.

    A gain on old releases must not hide a loss on the newest. But that has fewer rows and so more noise, and counts
    by itself only if its whole interval lies beyond `delta`, or if the overall figure has such a gain in it.
    """
    sign = better_sign(comparison.metric)
    # The margin is for rounding: 3 rows of 100 are not more than 0.03.
    limit = delta + 1e-12
    for run in comparison.runs:
        for name, overall in run.differences.items():
            changes: dict[str, Difference] = {name: overall}
            newest = overall.newest
            if newest:
                has_old_gain = newest.old_change is not None and newest.old_change.direction == "gain"
                if has_old_gain or min(-sign * newest.low, -sign * newest.high) > limit:
                    changes[f"release {newest.release} of {name}"] = newest
            for rows, change in changes.items():
                if -sign * change.value > limit:
                    yield f"Run {overall.run_id} is worse on {rows} by {abs(change.value):.4f}, more than {delta:g}."


def _check_gate(comparison: Comparison) -> None:
    """Refuse a comparison that `--fail-if-worse` would pass whatever the model had lost."""
    baseline, *candidates = comparison.runs
    for run in candidates:
        absent = run.unshared.keys() - run.differences.keys()
        if absent:
            raise InputError(f"--fail-if-worse cannot check {min(absent)}: run {run.run_id} has none of its rows")
        if run.shares_answers:
            raise InputError(
                f"--fail-if-worse cannot check run {run.run_id}: it rests on the same answers as the baseline, run "
                f"{baseline.run_id}. Run the model to be checked with --fresh, or under a --model-id of its own"
            )


def _flips(run_id: str, benchmark: str, pairs: Pairs) -> Iterator[Flip]:
    flipped = pairs.where(pairs.gains != 0)
    for row, answer, before, after in zip(
        pairs.baseline.rows.take(flipped.before).to_pylist(),
        pairs.candidate.rows["answer"].take(flipped.after).to_pylist(),
        pairs.baseline.score[flipped.before].tolist(),
        pairs.candidate.score[flipped.after].tolist(),
        strict=True,
    ):
        yield Flip(
            run_id=run_id,
            benchmark=benchmark,
            subset=row["subset"],
            row_id=row["row_id"],
            target=row["target"],
            baseline_answer=row["answer"],
            candidate_answer=answer,
            baseline=before,
            candidate=after,
        )


def _by_benchmark(
    run: int,
    run_id: str,
    differences: dict[Scope, Difference],
    flips: dict[tuple[int, str, bool], list[Flip]],
    changes: dict[tuple[int, str], ProtocolChange],
) -> dict[str, BenchmarkDifference]:
    groups: dict[str, dict[str, dict[str, Difference]]] = defaultdict(lambda: defaultdict(dict))
    for scope in sorted(differences, key=lambda scope: scope.value):
        if scope.run == run and scope.dimension is not None:
            groups[scope.benchmark][scope.dimension][scope.value] = differences[scope]
    return {
        scope.benchmark: BenchmarkDifference(
            **dict(overall),
            run_id=run_id,
            groups=dict(sorted(groups[scope.benchmark].items())),
            flipped=flips[run, scope.benchmark, False] + flips[run, scope.benchmark, True],
            protocol_change=changes.get((run, scope.benchmark)),
        )
        for scope, overall in differences.items()
        if scope.run == run and scope.dimension is None
    }


def _signs_of_contamination(described: Sequence[ComparedRun], store: Store) -> Iterator[str]:
    for run in described:
        for name, releases in run.memorised_releases.items():
            yield (
                f"Run {run.run_id} is contaminated: its model has memorised keys of {', '.join(releases)} in {name}. "
                f"`{command_for('contamination', run.run_id, store.uri)}` has the evidence."
            )
    baseline, *candidates = described
    for run in candidates:
        for name, overall in run.differences.items():
            change = overall.newest.old_change if overall.newest else None
            if not change or not change.is_only_there:
                continue
            suspect = run if change.direction == "gain" else baseline
            reference = baseline if change.direction == "gain" else run
            if name not in suspect.memorised_releases:
                command = f"{command_for('contamination', suspect.run_id, store.uri)} --reference {reference.run_id}"
                yield f"Run {suspect.run_id} leads only on older releases of {name}. `{command}` tests for a leak."


def _retries(described: Sequence[ComparedRun]) -> Iterator[str]:
    retries = {run.run_id: run.retry for run in described if run.retry}
    for run_id, retry in retries.items():
        yield f"Run {run_id} is a retry: {counted(retry.all_samples, 'row')} had a second chance, which favours it."


def _unshared_rows(described: Sequence[ComparedRun]) -> Iterator[str]:
    for run in described:
        lacking = [f"{rows:,} of {name}" for name, rows in run.unshared.items()]
        if lacking:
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
        differing = [name for name, value in settings(candidate).items() if value != settings(baseline)[name]]
        if differing:
            yield f"Run {candidate.result.run_id} also differs from the baseline in {', '.join(differing)}."


def _without_public_scores(described: Sequence[ComparedRun]) -> Iterator[str]:
    for run in described:
        lacking = sorted({d for r in run.robustness.values() for d in r.domains if d not in r.rs_i_domains})
        if lacking:
            yield f"--public has no score of {run.model} in {', '.join(lacking)}, which RS-I leaves out."
