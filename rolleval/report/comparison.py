"""Lay out a comparison of runs as tables."""

from collections.abc import Iterator

from rolleval.analysis.comparison import BenchmarkDifference, Comparison, Flip
from rolleval.analysis.pairing import Difference
from rolleval.analysis.standings import FINE_DIMENSIONS
from rolleval.report.cells import (
    figure,
    interval_cells,
    p_value,
    percent,
    points,
)
from rolleval.report.tables import Block, Cell, Gap, Heading, Line, Table, warning_lines
from rolleval.results import BITS_PER_BYTE, better_sign, is_continuous
from rolleval.scoring.statistics import SIGNIFICANT
from rolleval.text import excerpt

_MOST_GROUPS = 12
_ROBUSTNESS = (
    "RS-I is how far a model's public scores exceed these, as a sign of having seen them, and RS-II is how uneven "
    "these are over domains. For both, lower is better."
)


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    baseline, *candidates = comparison.runs
    asked = f"Protocol {comparison.protocol.title}, method {comparison.method}"
    yield Heading(f"Baseline: {baseline.name or baseline.model}, run {baseline.run_id}. {asked}.")
    unit = "bits per byte, of which less is better" if comparison.metric == BITS_PER_BYTE else "percentages"
    yield Line(f"Scores are {unit}, with their 95% intervals in brackets.", "dim")
    for run in candidates:
        for name, overall in run.differences.items():
            yield Gap()
            yield Heading(f"{run.name or run.model}, run {run.run_id}: {comparison.metric} on {name}")
            yield from _differences_blocks(overall, comparison.metric)
    for name in dict.fromkeys(name for run in comparison.runs for name in run.robustness):
        yield Gap()
        yield from _robustness_blocks(comparison, name)
    yield from warning_lines(comparison.warnings)


def comparison_figures(comparison: Comparison) -> Table:
    """Lay a comparison out for CSV: one figure to a row, as a share with its interval."""
    fields = ["value", "low", "high", "rows", "baseline", "candidate", "gained", "lost", "p", "p_holm"]
    rows: list[list[Cell]] = []
    for run in comparison.runs:
        about = [run.name or run.model, run.run_id]
        for name, overall in run.differences.items():
            dimensions: dict[str, dict[str, Difference]] = {"all": {"all": overall}, **overall.groups}
            for dimension, groups in dimensions.items():
                for value, change in groups.items():
                    figures = [getattr(change, field) for field in fields]
                    rows.append([*about, name, dimension, value, f"{comparison.metric} difference", *figures])
        for name, scores in run.robustness.items():
            for release, acc in scores.releases.items():
                rows.append([*about, name, "release", release, "acc", *interval_cells(acc)])
            for metric in ("rs_i", "rs_ii", "rs_ii_normalised"):
                rows.append([*about, name, "all", "all", metric, getattr(scores, metric)])
    return Table(["model", "run_id", "benchmark", "dimension", "group", "metric", *fields], rows)


def verdict_on_change(change: Difference, metric: str) -> str:
    if change.is_self_comparison and change.gained + change.lost:
        return "The same model, with some rows asked again"
    if change.p_holm >= SIGNIFICANT:
        return "No clear difference"
    return "Better" if better_sign(metric) * change.value > 0 else "Worse"


def _differences_blocks(overall: BenchmarkDifference, metric: str) -> Iterator[Block]:
    sign = better_sign(metric)
    verdict = verdict_on_change(overall, metric)
    yield Line(f"{verdict}: {points(overall, metric)} on {overall.rows:,} shared rows.", "bold cyan")
    rows = [_row("all", overall, metric)]
    left_out = 0
    for dimension, groups in overall.groups.items():
        is_brief = len(groups) <= _MOST_GROUPS and dimension not in FINE_DIMENSIONS
        shown = {
            v: group for v, group in groups.items() if len(groups) > 1 and (is_brief or group.p_holm < SIGNIFICANT)
        }
        rows += [
            _row(f"{excerpt(dimension, 20)} {excerpt(value, 30)}", group, metric) for value, group in shown.items()
        ]
        left_out += len(groups) - len(shown)
    yield Table(["", "rows", "baseline", "this run", "difference", "gained", "lost", "p, Holm"], rows)
    if left_out:
        yield Line(f"--json has {left_out:,} more groups.", "dim")
    if overall.flipped:
        yield Gap()
        flips = []
        for flip in overall.flipped:
            direction = "gained" if sign * (flip.candidate - flip.baseline) > 0 else "lost"
            flips.append([direction, f"{flip.subset} row {flip.row_id}", flip.target, *_outcomes(flip, metric)])
        yield Table(["", "flipped", "key", "baseline", "this run"], flips, left=5)
        if overall.gained + overall.lost > len(flips):
            yield Line(f"--flipped FILE writes all {overall.gained + overall.lost:,}.", "dim")


def _outcomes(flip: Flip, metric: str) -> list[str]:
    """Show a flip as its two answers, or as its two scores where several samples or a judge decided them."""
    sides = ((flip.baseline_answer, flip.baseline), (flip.candidate_answer, flip.candidate))
    if is_continuous(metric):
        return [figure(score, metric) for _, score in sides]
    if all(score == (answer == flip.target) for answer, score in sides):
        return [answer or "none" for answer, _ in sides]
    return [f"{score:.0%}" for _, score in sides]


def _row(label: str, change: Difference, metric: str) -> list[str]:
    scores = (figure(change.baseline, metric), figure(change.candidate, metric), points(change, metric))
    return [label, f"{change.rows:,}", *scores, f"{change.gained:,}", f"{change.lost:,}", p_value(change.p_holm)]


def _robustness_blocks(comparison: Comparison, name: str) -> Iterator[Block]:
    runs = [(run, run.robustness[name]) for run in comparison.runs if name in run.robustness]
    releases = sorted({release for _, scores in runs for release in scores.releases})
    rows = []
    for run, scores in runs:
        accs = [percent(scores.releases[release]) if release in scores.releases else "-" for release in releases]
        indexes = ["-" if rs is None else f"{rs:.3f}" for rs in (scores.rs_i, scores.rs_ii, scores.rs_ii_normalised)]
        rows.append([excerpt(run.name or run.model, 30), *accs, *indexes])
    yield Heading(f"{name}: acc over releases, and robustness, on each run's own rows")
    yield Table(["model", *releases, "RS-I", "RS-II", "RS-II/mean"], rows)
    yield Line(_ROBUSTNESS, "dim")
    if all(scores.rs_i is None for _, scores in runs):
        yield Line("RS-I needs the models' public scores: --public FILE.", "dim")
