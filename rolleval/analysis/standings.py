"""Set several runs against a baseline, and rank a training run's checkpoints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

from rolleval.analysis.all_pairs import ScoresOfRuns, protocol_for
from rolleval.analysis.pairing import (
    Difference,
    Pairs,
    Scope,
    Scores,
    differences_from,
    scores_of,
    shared_rows,
)
from rolleval.analysis.protocol_changes import is_one_model, protocol_change
from rolleval.command_results import Curve, CurvePoint, Drop
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import RollevalError
from rolleval.results import CONTINUOUS_METRICS, BenchmarkResult, Method, Metric, ProtocolName, accs_of
from rolleval.runs.run import Run
from rolleval.scoring.statistics import SIGNIFICANT, among_all_pairs

FINE_DIMENSIONS = ("subset", "release_task")
MOST_GROUPS = 24


@dataclass
class Placing:
    number: int
    """The run's index among those given to `standings_of`."""
    figures: BenchmarkResult

    @property
    def acc(self) -> float:
        acc = self.figures.metrics["acc"]
        return acc.value if acc else 0.0


@dataclass
class Change:
    """How one run differs from the baseline."""

    number: int
    overall: Difference
    groups: dict[tuple[str, str], Difference]
    pairs: Pairs


@dataclass
class Standings:
    """The scored runs that have one benchmark under one protocol and method, with the highest `acc` first."""

    benchmark: str
    protocol: ProtocolName
    method: Method
    placings: list[Placing] = field(default_factory=list)
    baseline: int | None = None
    changes: list[Change] = field(default_factory=list)


def standings_of(
    runs: Sequence[Run], scores: ScoresOfRuns | None = None, *, against_leader: bool = False
) -> list[Standings]:
    """Order the runs on each benchmark. `scores` has those to take, which by default are all that are complete.

    The baseline is the first run given or, with `against_leader`, the best.
    """
    tables: dict[tuple[str, ProtocolName, Method], Standings] = {}
    scores = scores or ScoresOfRuns({number: run for number, run in enumerate(runs) if run.result.complete})
    for number, run in scores.runs.items():
        for name, figures in run.result.benchmarks.items():
            kind = (name, protocol_for(run, name), run.result.method)
            if figures.scored:
                tables.setdefault(kind, Standings(*kind)).placings.append(Placing(number, figures))
    for table in tables.values():
        given_first = table.placings[0].number
        table.placings.sort(key=lambda placing: -placing.acc)
        table.baseline = table.placings[0].number if against_leader else given_first
    for baseline in {table.baseline for table in tables.values() if table.baseline is not None}:
        paired = scores.paired_with(baseline)
        if not against_leader:
            paired |= _under_other_protocols(scores.runs, baseline)
        differences = differences_from(runs[baseline], paired)
        for table in tables.values():
            if table.baseline == baseline:
                table.changes = _changes(table, paired, differences)
    return list(tables.values())


def _under_other_protocols(runs: Mapping[int, Run], baseline: int) -> dict[tuple[int, str], Pairs]:
    """Pair the baseline with its own model's later runs under other protocols, where `compare` would."""
    first = runs[baseline]
    paired = {}
    for number, run in runs.items():
        if number <= baseline or not is_one_model(first, run):
            continue
        for name, figures in first.result.benchmarks.items():
            is_in_both = figures.scored and name in run.result.benchmarks
            if not is_in_both or protocol_for(first, name) == protocol_for(run, name):
                continue
            with suppress(RollevalError):
                pairs = shared_rows(name, first, run, scores_of(first, "acc"), scores_of(run, "acc"), any_protocol=True)
                change = protocol_change(name, first, run, pairs)
                paired[number, name] = replace(
                    pairs, has_other_rules=bool(change.other_prompts or change.other_reading)
                )
    return paired


def _changes(
    table: Standings, paired: Mapping[tuple[int, str], Pairs], differences: Mapping[Scope, Difference]
) -> list[Change]:
    """Select a table's differences from its baseline, with the groups of the dimensions that fit on a page."""
    figures = next(placing.figures for placing in table.placings if placing.number == table.baseline)
    dimensions = [
        dimension
        for dimension, groups in figures.groups.items()
        if dimension not in FINE_DIMENSIONS and 1 < len(groups) <= MOST_GROUPS
    ]
    # Runs under other protocols are placed in other tables, and come last here.
    numbers = dict.fromkeys([*(placing.number for placing in table.placings), *(number for number, _ in paired)])
    changes = {
        number: Change(number, differences[Scope(number, table.benchmark)], {}, paired[number, table.benchmark])
        for number in numbers
        if (number, table.benchmark) in paired
    }
    for scope, difference in differences.items():
        if scope.benchmark == table.benchmark and scope.dimension in dimensions:
            changes[scope.run].groups[scope.dimension, scope.value] = difference
    return list(changes.values())


def curves_of(runs: Sequence[Run]) -> list[Curve]:
    """Make a curve for each training run and benchmark. Of two runs at one step, the later one counts."""
    groups: dict[tuple[str, str, ProtocolName, Method], dict[int, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.id):
        result = run.result
        # A retry is the later run, and must not take over its checkpoint's point.
        if not result.complete or result.retry:
            continue
        for name, figures in result.benchmarks.items():
            if result.series and result.step is not None and figures.metrics["acc"]:
                groups[result.series, name, result.protocol, result.method][result.step] = run
    return [
        Curve(
            series=series,
            benchmark=name,
            protocol=protocol,
            method=method,
            chance=by_step[max(by_step)].result.benchmarks[name].chance,
            points=_points(name, by_step),
        )
        for (series, name, protocol, method), by_step in groups.items()
    ]


def _points(name: str, runs: dict[int, Run]) -> list[CurvePoint]:
    # Only the checkpoint at hand and the two that it is set against are held in memory.
    @lru_cache(maxsize=3)
    def scores(step: int) -> dict[str, Scores]:
        return scores_of(runs[step], "acc")

    def change(baseline: int, step: int) -> Difference | None:
        with suppress(RollevalError):
            return shared_rows(name, runs[baseline], runs[step], scores(baseline), scores(step)).difference()
        return None

    steps = sorted(runs)
    accs = accs_of({step: runs[step].result.benchmarks[name] for step in steps})
    # A deleted checkpoint may lack the newest rows, and a score on other rows cannot be the best.
    newest_rows = runs[steps[-1]].result.benchmarks[name].population
    best = max(steps, key=lambda step: (runs[step].result.benchmarks[name].population == newest_rows, accs[step].value))
    changes: dict[int, Difference] = {}
    drops: dict[int, Drop] = {}
    for earlier, step in enumerate(steps):
        from_best = None if step == best else change(best, step)
        if from_best:
            changes[step] = from_best
        best_so_far = max(steps[:earlier], key=lambda step: accs[step].value, default=None)
        # The best of many is lucky in part, so the test is corrected for every pair that could have been chosen.
        found = None if best_so_far is None else change(best_so_far, step)
        if found and found.value < 0 and among_all_pairs(found.p, len(steps)) < SIGNIFICANT:
            drops[step] = Drop(value=found.value, low=found.low, high=found.high, from_step=best_so_far)
    corrected = {step: among_all_pairs(found.p, len(steps)) for step, found in changes.items()}
    standings = {
        step: "worse" if p < SIGNIFICANT and changes[step].value < 0 else "tied" for step, p in corrected.items()
    }
    return [
        CurvePoint(
            step=step,
            run_id=runs[step].id,
            acc=accs[step],
            tasks=_by_task(name, runs[step]),
            continuous=_continuous_metrics(name, runs[step]),
            standing="best" if step == best else standings.get(step, "not comparable"),
            drop=drops.get(step),
            memorised_releases=runs[step].result.benchmarks[name].memorised_releases,
        )
        for step in steps
    ]


def _by_task(name: str, run: Run) -> dict[str, Metric]:
    titles = benchmark_named(name).tasks
    groups = run.result.benchmarks[name].groups.get("task", {})
    accs = accs_of({title: groups[task] for task, title in titles.items() if task in groups})
    return accs if len(accs) > 1 else {}


def _continuous_metrics(name: str, run: Run) -> dict[str, Metric]:
    metrics = run.result.benchmarks[name].metrics
    values = {metric: metrics[metric] for metric in CONTINUOUS_METRICS[run.result.method]}
    return {metric: value for metric, value in values.items() if value}
