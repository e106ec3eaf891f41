"""Turn one benchmark's figures into the charts and tables that the templates show."""

from calendar import monthrange
from collections.abc import Mapping, Sequence
from datetime import date
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import urlencode

from markupsafe import Markup

from rolleval.analysis.standings import FINE_DIMENSIONS, MOST_GROUPS, Change, Placing, Standings
from rolleval.datasets.catalog import benchmark_named, is_built_in
from rolleval.report.cells import METRIC_TITLES as TERMINAL_TITLES
from rolleval.report.html import charts
from rolleval.report.html.charts import Bounds
from rolleval.results import BITS_PER_BYTE, BenchmarkResult, Curve, GroupResult, Metric
from rolleval.runs.run import Run
from rolleval.text import excerpt

METRIC_TITLES = {**TERMINAL_TITLES, "judge_score": "judge"}

_FIRST_DIMENSIONS = ("type", "year", "task_type", "instruction")
_SIDE_BY_SIDE = ("acc", "exact_match", "judge_score")
_MOST_DRAWN_GROUPS = 6
_MOST_REASONS = 2


class HeatMap(NamedTuple):
    release: str
    tasks: list[str]
    domains: dict[str, list[str | None]]
    """Each domain's subsets, by task."""


class Breakdown(NamedTuple):
    dimension: str
    title: str
    chart: Markup | None


def headline(name: str, figures: BenchmarkResult) -> Markup:
    titles = benchmark_named(name).tasks
    tasks = {title: figures.groups["task"][task] for task, title in titles.items() if task in figures.groups["task"]}
    groups: dict[str, GroupResult] = {"all rows": figures, **(tasks if len(tasks) > 1 else {})}
    bounds = {label: Bounds(group.chance, group.ceiling) for label, group in groups.items()}
    return charts.intervals(
        "Scores between chance and the ceiling", _side_by_side(figures, groups), bounds, spans_all=True
    )


def heat_maps(name: str, figures: BenchmarkResult) -> list[HeatMap]:
    """Lay each release's subsets out by domain and task, with the newest release first."""
    benchmark = benchmark_named(name)
    position = itemgetter("release", "domain", "task")
    subsets = {position(benchmark.subset_groups(subset)): subset for subset in figures.groups["subset"]}
    tasks = [task for task in benchmark.tasks if task in figures.groups["task"]]
    maps = []
    for release in sorted(figures.groups["release"], reverse=True):
        domains = sorted({domain for of_release, domain, _ in subsets if of_release == release})
        cells = {domain: [subsets.get((release, domain, task)) for task in tasks] for domain in domains}
        maps.append(HeatMap(release, tasks, cells))
    return maps


def trend_over_releases(name: str, figures: BenchmarkResult) -> Markup:
    series = {"all rows": _accs(figures.groups["release"])}
    titles = benchmark_named(name).tasks if len(figures.groups["task"]) > 1 else {}
    for task, title in titles.items():
        by_release = {
            label.rpartition("_")[0]: group
            for label, group in figures.groups["release_task"].items()
            if label[-1] == task
        }
        if by_release:
            series[title] = _accs(by_release)
    return charts.trend("Accuracy over releases", series, figures.chance)


def by_month(figures: BenchmarkResult, cutoff: date | None) -> Markup:
    """Draw accuracy by month of submission. Months without a paper keep their position on the axis."""
    known = _accs(figures.groups["month"])
    first, last = (12 * int(month[:4]) + int(month[5:]) - 1 for month in (min(known), max(known)))
    months = [f"{number // 12:04d}-{number % 12 + 1:02d}" for number in range(first, last + 1)]
    cutoff_at = None
    if cutoff and min(known) <= f"{cutoff:%Y-%m}" <= max(known):
        cutoff_at = months.index(f"{cutoff:%Y-%m}") - 0.5 + cutoff.day / monthrange(cutoff.year, cutoff.month)[1]
    series = {"all rows": {month: known.get(month) for month in months}}
    return charts.trend("Accuracy by month of submission", series, figures.chance, cutoff_at)


def breakdowns(name: str, figures: BenchmarkResult) -> list[Breakdown]:
    def rank(dimension: str) -> int:
        return _FIRST_DIMENSIONS.index(dimension) if dimension in _FIRST_DIMENSIONS else len(_FIRST_DIMENSIONS)

    found: list[Breakdown] = []
    for dimension in sorted(figures.groups, key=rank):
        groups = figures.groups[dimension]
        title = dimension_title(name, dimension)
        is_drawn = 1 < len(groups) <= MOST_GROUPS and sum(bool(earlier.chart) for earlier in found) < _MOST_DRAWN_GROUPS
        chart = charts.intervals(f"Scores by {title}", _side_by_side(figures, groups)) if is_drawn else None
        found.append(Breakdown(dimension, title, chart))
    return found


def dimension_title(benchmark: str, dimension: str) -> str:
    return benchmark_named(benchmark).group_titles.get(dimension, dimension)


def group_title(benchmark: str, dimension: str, value: str) -> str:
    return benchmark_named(benchmark).tasks.get(value, value) if dimension == "task" else value


def group_choices(runs: Sequence[Run]) -> list[tuple[str, str, str]]:
    """Return the dimension, value and title of each group that samples can be filtered by."""
    titles = {
        (dimension, value): f"{dimension_title(name, dimension)}: {excerpt(group_title(name, dimension, value), 60)}"
        for run in runs
        for name, figures in run.result.benchmarks.items()
        for dimension, groups in figures.groups.items()
        for value in groups
        if dimension not in FINE_DIMENSIONS
    }
    dimensions = list(dict.fromkeys(dimension for dimension, _ in titles))
    return [(*group, titles[group]) for group in sorted(titles, key=lambda group: dimensions.index(group[0]))]


def has_wrong_answers(group: GroupResult) -> bool:
    acc = group.metrics["acc"]
    return bool(acc and acc.value < 1)


def samples_link(benchmark: str = "", dimension: str = "", value: str = "", **filters: str) -> str:
    """Return the fragment under which a report shows the samples of a benchmark, or of one of its groups."""
    if dimension == "subset":
        return "#samples?" + urlencode(filters | {"subset": f"{benchmark}/{value}"})
    wanted = filters | {"subset": benchmark and f"{benchmark}/", "dimension": dimension, "value": value}
    return "#samples?" + urlencode({name: own for name, own in wanted.items() if own})


def not_comparable(placing: Placing, labels: Sequence[str]) -> list[str]:
    """Say with which runs one does not compare, and why. Of many reasons, the first few are given."""
    others: dict[str, list[str]] = {}
    for number, reason in placing.not_comparable.items():
        others.setdefault(reason, []).append(labels[number])
    sentences = [f"not comparable with {', '.join(names)}: {reason}" for reason, names in others.items()]
    rest = [name for names in list(others.values())[_MOST_REASONS:] for name in names]
    shown = sentences[:_MOST_REASONS]
    if rest:
        shown.append(f"not comparable with {', '.join(rest)} either")
    return shown


def benchmark_title(name: str, figures: BenchmarkResult) -> str:
    return figures.title if is_built_in(name) else f"{name}: {figures.title}"


def leaderboard(table: Standings, labels: Sequence[str]) -> Markup:
    scores = {labels[placing.number]: placing.figures.metrics["acc"] for placing in table.placings}
    bounds = {labels[placing.number]: Bounds(placing.figures.chance, None) for placing in table.placings}
    return charts.intervals("Each run's accuracy, with its interval", {"acc": scores}, bounds)


def changes_by_group(benchmark: str, change: Change, label: str) -> Markup:
    rows = {
        f"{dimension_title(benchmark, d)} {group_title(benchmark, d, value)}": difference
        for (d, value), difference in change.groups.items()
    }
    return charts.intervals(f"{label} less the baseline", {label: {"all rows": change.overall, **rows}}, is_change=True)


def trends(table: Standings, labels: Sequence[str], dimension: str) -> Markup | None:
    if not benchmark_named(table.benchmark).tasks:
        return None
    series = {
        labels[placing.number]: _accs(placing.figures.groups[dimension]) for placing in table.placings[: charts.SERIES]
    }
    if len({step for accs in series.values() for step in accs}) < 2:
        return None
    return charts.trend(f"Each run's accuracy by {dimension}", series, table.placings[0].figures.chance)


def by_step(curve: Curve) -> list[Markup]:
    tasks = dict.fromkeys(title for point in curve.points for title in point.tasks)
    accs = {"all rows": [(point.step, point.acc) for point in curve.points]}
    accs |= {title: [(p.step, p.tasks[title]) for p in curve.points if title in p.tasks] for title in tasks}
    best = curve.best.step
    drawn = [charts.by_step("Accuracy by step", "acc", accs, best, curve.chance)]
    bits = [(p.step, p.continuous[BITS_PER_BYTE]) for p in curve.points if BITS_PER_BYTE in p.continuous]
    if bits:
        drawn.append(charts.by_step("Bits per byte by step", BITS_PER_BYTE, {"all rows": bits}, best))
    return drawn


def against_cost(table: Standings, runs: Sequence[Run], labels: Sequence[str]) -> tuple[Markup | None, list[str]]:
    """Return the chart of accuracy against cost, and the labels of the runs left out because their cost is unknown.

    The cost is in dollars if at least two runs have a price, and otherwise in tokens.
    """
    usages = {placing.number: runs[placing.number].result.usage for placing in table.placings}
    unit = "dollars" if sum(usage.dollars is not None for usage in usages.values()) > 1 else "tokens"
    points = {}
    lacking = []
    for placing in table.placings:
        usage = usages[placing.number]
        cost = usage.dollars if unit == "dollars" else usage.prompt_tokens + usage.completion_tokens or None
        acc = placing.figures.metrics["acc"]
        if cost is not None and usage.answers and acc:
            points[labels[placing.number]] = (1000 * cost / usage.answers, acc)
        else:
            lacking.append(labels[placing.number])
    return charts.against_cost("Accuracy against cost", unit, points) if len(points) > 1 else None, lacking


def _accs(groups: Mapping[str, GroupResult]) -> dict[str, Metric | None]:
    return {value: group.metrics["acc"] for value, group in groups.items()}


def _side_by_side(figures: BenchmarkResult, groups: Mapping[str, GroupResult]) -> charts.Series:
    return {
        METRIC_TITLES.get(metric, metric): {label: group.metrics[metric] for label, group in groups.items()}
        for metric in _SIDE_BY_SIDE
        if figures.metrics.get(metric)
    }
