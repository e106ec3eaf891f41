"""Turn a run's figures, audit, costs and settings into the charts, tables and words that the templates show."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import urlencode

from markupsafe import Markup

from rolleval.analysis.audit import count_faults, scored_shards, sum_counts
from rolleval.analysis.lengths import ByLength, LengthBin, accuracy_by_length
from rolleval.analysis.standings import FINE_DIMENSIONS, MOST_GROUPS, Change, Standings
from rolleval.command_results import Curve
from rolleval.datasets.arxivroll import release_dates
from rolleval.datasets.benchmark import Row
from rolleval.datasets.catalog import benchmark_named, is_built_in
from rolleval.errors import RollevalError
from rolleval.pipeline.prepare import check_definitions
from rolleval.report.cells import METRIC_TITLES as TERMINAL_TITLES
from rolleval.report.html import charts
from rolleval.report.html.charts import Bounds
from rolleval.report.run_result import basis_of_cost, lost_in_words
from rolleval.results import BITS_PER_BYTE, BenchmarkResult, GroupResult, Metric, RunResult, Usage
from rolleval.runs.prompts import Prompts
from rolleval.runs.run import Run
from rolleval.secrets import hidden_url, masked
from rolleval.text import counted, dollars, duration, excerpt

METRIC_TITLES = {**TERMINAL_TITLES, "judge_score": "judge"}

_FIRST_DIMENSIONS = ("type", "year", "task_type", "instruction")
_SIDE_BY_SIDE = ("acc", "exact_match", "judge_score")
_MOST_DRAWN_GROUPS = 6

_AUDITED_ROWS = 5000
_FAULTS_IN_WORDS = {
    "repeated_options": "offer the same option more than once, so a right choice can be marked wrong",
    "context_as_option": "offer the context itself as an option, which makes them easier",
    "inverted_key": "appear to be keyed with the inverse of the true order, so a right answer is marked wrong",
    "truth_not_offered": "do not offer the true order at all",
    "empty_key": "have a key that names an option which they lack",
    "repeated_in_release": "repeat another row",
    "repeated_across_releases": "repeat a row of an earlier release",
}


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


def trend_over_releases(name: str, figures: BenchmarkResult, cutoff: date | None) -> Markup:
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
    cutoffs = dict.fromkeys(series, _position_of(cutoff, sorted(figures.groups["release"]))) if cutoff else {}
    memorised = {"all rows": figures.memorised_releases}
    return charts.trend("Accuracy over releases", series, figures.chance, cutoffs, memorised)


def _position_of(cutoff: date, steps: Sequence[str]) -> float:
    """Place a day on an axis of releases or months, where each one's days reach half a step to either side of it."""
    for index, step in enumerate(steps):
        # The month 2026-09 has the days of the release 2026m09.
        dates = release_dates(step.replace("-", "m"))
        if cutoff < dates.last:
            days_known = max(0, (cutoff - dates.first).days + 1)
            return index - 0.5 + days_known / ((dates.last - dates.first).days + 1)
    return len(steps) - 0.5


def by_month(figures: BenchmarkResult, cutoff: date | None) -> Markup:
    """Draw accuracy by month of submission. Months without a paper keep their position on the axis."""
    known = _accs(figures.groups["month"])
    first, last = (12 * int(month[:4]) + int(month[5:]) - 1 for month in (min(known), max(known)))
    months = [f"{number // 12:04d}-{number % 12 + 1:02d}" for number in range(first, last + 1)]
    cutoffs = {"all rows": _position_of(cutoff, months)} if cutoff else {}
    series = {"all rows": {month: known.get(month) for month in months}}
    return charts.trend("Accuracy by month of submission", series, figures.chance, cutoffs)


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


def trends(table: Standings, runs: Sequence[Run], labels: Sequence[str], dimension: str) -> Markup | None:
    if not benchmark_named(table.benchmark).tasks:
        return None
    drawn = {labels[placing.number]: placing for placing in table.placings[: charts.SERIES]}
    series = {label: _accs(placing.figures.groups[dimension]) for label, placing in drawn.items()}
    steps = sorted({step for accs in series.values() for step in accs})
    if len(steps) < 2:
        return None
    days = {label: runs[placing.number].scoring_config.cutoff for label, placing in drawn.items()}
    cutoffs = {label: _position_of(day, steps) for label, day in days.items() if day}
    memorised = {label: placing.figures.memorised_releases for label, placing in drawn.items()}
    chance = table.placings[0].figures.chance
    return charts.trend(f"Each run's accuracy by {dimension}", series, chance, cutoffs, memorised)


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
    usages = {placing.number: usage_of(runs[placing.number].result, table.benchmark) for placing in table.placings}
    unit = "dollars" if sum(usage.dollars is not None for usage in usages.values()) > 1 else "tokens"
    points = {}
    lacking = []
    # In the order of the runs, each has the same colour on every benchmark.
    for placing in sorted(table.placings, key=lambda placing: placing.number):
        usage = usages[placing.number]
        cost = usage.dollars if unit == "dollars" else usage.prompt_tokens + usage.completion_tokens or None
        acc = placing.figures.metrics["acc"]
        if cost is not None and usage.answers and acc:
            points[labels[placing.number]] = (1000 * cost / usage.answers, acc)
        else:
            lacking.append(labels[placing.number])
    return charts.against_cost("Accuracy against cost", unit, points) if len(points) > 1 else None, lacking


def usage_of(result: RunResult, benchmark: str) -> Usage:
    """Return what one benchmark's answers took. A stored result may have only the sum, and then this is empty."""
    return result.usage if len(result.benchmarks) == 1 else result.usage_by_benchmark.get(benchmark, Usage())


def by_length(run: Run, name: str) -> list[ByLength]:
    # The report says elsewhere why samples cannot be read.
    with suppress(RollevalError):
        return accuracy_by_length(run, name)
    return []


def span_of(lengths: LengthBin) -> str:
    return (
        f"{lengths.shortest:,}" if lengths.shortest == lengths.longest else f"{lengths.shortest:,}–{lengths.longest:,}"
    )


def length_chart(breakdown: ByLength, chance: float | None) -> Markup:
    accs = {span_of(one): one.acc for one in breakdown.bins}
    bounds = dict.fromkeys(accs, Bounds(chance, None))
    return charts.intervals(f"Accuracy by the length of the {breakdown.subject}", {"acc": accs}, bounds)


def _accs(groups: Mapping[str, GroupResult]) -> dict[str, Metric | None]:
    return {value: group.metrics["acc"] for value, group in groups.items()}


def _side_by_side(figures: BenchmarkResult, groups: Mapping[str, GroupResult]) -> charts.Series:
    return {
        METRIC_TITLES.get(metric, metric): {label: group.metrics[metric] for label, group in groups.items()}
        for metric in _SIDE_BY_SIDE
        if figures.metrics.get(metric)
    }


def audit_in_words(run: Run, name: str) -> tuple[str, list[str]]:
    """Return a sentence on which rows were audited, and one for each fault that was found."""
    figures = run.result.benchmarks[name]
    try:
        check_definitions(run.manifest)
        faults = sum_counts(list(count_faults(benchmark_named(name), _first_rows(run, name)).values()))
    except RollevalError as error:
        return f"The rows could not be audited: {error}.", []
    found = [
        f"{count:,} ({count / faults.rows:.0%}) {_FAULTS_IN_WORDS[fault]}."
        for fault, count in faults.counts.items()
        if count
    ]
    which = counted(faults.rows, "row") + (", the first of each subset," if faults.rows < figures.rows else "")
    return f"The audit checked {which} and found {'these faults:' if found else 'no fault.'}", found


def _first_rows(run: Run, name: str) -> Iterator[tuple[str, Row]]:
    shards = [s for s in scored_shards(run, name) if s.is_plain]
    rows_each = None
    if run.result.benchmarks[name].rows > _AUDITED_ROWS:
        shards = [next(of_subset) for _, of_subset in groupby(shards, lambda shard: shard.subset)]
        rows_each = max(1, _AUDITED_ROWS // len(shards))
    prompts = Prompts(run)
    for shard in shards:
        for prompt in prompts.load(replace(shard, rows=shard.rows[:rows_each])):
            yield shard.subset, prompt.row


def costs_of(result: RunResult) -> dict[str, str]:
    usage = result.usage
    billed = result.billed
    facts = {
        "Answers": f"{usage.answers:,}, of which this run asked for {billed.answers:,}",
        "Prompt tokens": _tokens(usage.prompt_tokens, usage.cached_tokens, "cached"),
        "Reply tokens": _tokens(usage.completion_tokens, usage.reasoning_tokens, "of them thinking"),
        "Cost of all answers": dollars(usage.dollars),
        "Billed to this run": dollars(billed.dollars),
        "Last attempt": f"{counted(result.asked, 'request')} in {duration(result.seconds)}",
        "Retries": f"{result.retries:,}",
    }
    if result.is_local and not result.price:
        del facts["Cost of all answers"]
        del facts["Billed to this run"]
    if result.lost.answers:
        facts["Not in that bill"] = lost_in_words(result.lost)
    if result.asked and result.seconds:
        facts["Throughput"] = f"{result.asked / result.seconds:,.1f} answers a second, with start and scoring"
    basis = basis_of_cost(result)
    if basis:
        facts["Price"] = basis
    judge = result.judge
    if judge:
        tokens = f"{judge.usage.prompt_tokens:,} tokens in, {judge.usage.completion_tokens:,} out"
        facts["Judge"] = f"{judge.model}: {tokens}, cost {dollars(judge.usage.dollars)}"
    return facts


def settings_of(run: Run) -> dict[str, str]:
    manifest = run.manifest
    result = run.result
    weights = manifest.model.weights
    local = weights and f"{weights.location} at {weights.revision[:12]}, through {manifest.config['backend']}"
    adapter = weights and weights.adapter
    url = manifest.config["api_url"]
    request = masked(manifest.settings.as_request())
    if result.has_default_temperature:
        request["temperature"] = "the endpoint's default"
    facts = {
        "Model": local or manifest.model.name + (f" at {hidden_url(url)}" if url else ""),
        "Name": result.name or "",
        "Tags": ", ".join(result.tags),
        "Adapter": f"{adapter.location} at {adapter.revision[:12]}" if adapter else "",
        "Step": "" if result.step is None else f"{result.step:,}",
        "Served as": ", ".join(result.served_models) * (not weights),
        "Protocol": f"{result.protocol.title} ({result.protocol.digest})",
        "Method": result.method,
        "Thinking": result.thinking or "",
        "Reader of replies": f"version {result.reader_version}" if result.method == "generate" else "",
        "Request": json.dumps(request, ensure_ascii=False),
        "Imported": "from a bundle, and scored here" if manifest.bundled_scoring else "",
        "Oldest reused answer": f"{result.reused_oldest:%Y-%m-%d %H:%M} UTC" if result.reused_oldest else "",
        "Run": f"{result.run_id}, scoring {result.scoring_id}",
        "Store": result.store,
        "Versions": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
    }
    return {name: value for name, value in facts.items() if value}


def _tokens(total: int, share: int, kind_of_share: str) -> str:
    return f"{total:,}, {share:,} {kind_of_share}" if share else f"{total:,}"
