"""Lay out a comparison of runs as tables."""

from collections.abc import Iterator, Sequence

from rolleval.analysis.comparison import BenchmarkDifference, ComparedRun, Comparison, Flip, Gate
from rolleval.analysis.pairing import Difference, OverallDifference
from rolleval.analysis.standings import FINE_DIMENSIONS, Standings
from rolleval.report.cells import (
    figure,
    finding_note,
    how_asked,
    interval_cells,
    p_value,
    percent,
    points,
)
from rolleval.report.tables import Block, Cell, Gap, Heading, Line, Table, warning_lines
from rolleval.results import BITS_PER_BYTE, better_sign, is_continuous
from rolleval.scoring.statistics import SIGNIFICANT
from rolleval.text import counted, excerpt

_MOST_GROUPS = 12
_ROBUSTNESS = (
    "RS-I is how far a model's public scores exceed these, and RS-II is how uneven these are over domains. Neither "
    "shows a leak of these rows, which lowers RS-I: the command `contamination` tests for that."
)


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    baseline, *candidates = comparison.runs
    asked = how_asked(comparison.protocol, comparison.method, [*baseline.rows, *baseline.robustness])
    yield Heading(f"Baseline: {baseline.name or baseline.model}, run {baseline.run_id}, {asked}.")
    yield from map(Line, comparison.further_runs)
    if comparison.subsets:
        yield Line(f"Only the subsets {' '.join(comparison.subsets)} are compared.", "bold")
    unit = "bits per byte, of which less is better" if comparison.metric == BITS_PER_BYTE else "percentages"
    yield Line(f"Scores are {unit}, with their 95% intervals in brackets.", "dim")
    for run in candidates:
        for name, overall in run.differences.items():
            yield Gap()
            yield Heading(f"{run.name or run.model}, run {overall.run_id}: {comparison.metric} on {name}")
            yield from (Line(words, "bold") for words in _other_protocol(baseline, run, name))
            yield from _differences_blocks(overall, comparison.metric, _findings(baseline, run, name))
    for name in dict.fromkeys(name for run in comparison.runs for name in run.robustness):
        yield from _trend_blocks(comparison, name)
    yield from warning_lines(comparison.warnings)


def comment_blocks(comparison: Comparison, gate: Gate) -> Iterator[Block]:
    """Lay a gate's verdict out as a short comment for a pull request. It quotes no row."""
    baseline, *candidates = comparison.runs
    metric = comparison.metric
    yield Heading(f"rolleval: {'passed' if gate.passed else 'failed'}")
    yield from (Line(failure, "bold") for failure in gate.failures)
    rows = []
    notes = []
    for run in candidates:
        label = run.name or run.model
        for name, overall in run.differences.items():
            changes: dict[str, Difference] = {name: overall}
            if overall.newest:
                changes = {f"{name} {overall.newest.release}": overall.newest, f"{name}, all releases": overall}
            for title, change in changes.items():
                verdict = verdict_on_change(change, metric) if change is overall.leading else ""
                scores = [figure(change.baseline, metric), figure(change.candidate, metric), points(change, metric)]
                rows.append([label, title, verdict, *scores, f"{change.rows:,}"])
            sentences = [*_other_protocol(baseline, run, name), old_change_in_words(overall)]
            notes += [f"{label} on {name}: {sentence}" for sentence in sentences if sentence]
    yield Table(["run", "benchmark", "verdict", "baseline", metric, "difference", "shared rows"], rows, left=3)
    yield from map(Line, notes)
    yield from warning_lines(comparison.warnings)
    unit = "bits per byte" if metric == BITS_PER_BYTE else "points"
    subsets = f" Subsets: {' '.join(comparison.subsets)}." if comparison.subsets else ""
    further = f" and {len(comparison.further_runs)} more" if comparison.further_runs else ""
    yield Line(
        f"The baseline is {baseline.name or baseline.model}, run {baseline.run_id}{further}. A loss of more than "
        f"{figure(gate.delta, metric)} {unit} fails. Brackets hold 95% intervals.{subsets}"
    )


def _other_protocol(baseline: ComparedRun, run: ComparedRun, benchmark: str) -> Iterator[str]:
    overall = run.differences[benchmark]
    change = overall.protocol_change
    if not change:
        return
    protocol = run.protocol.title
    if protocol == baseline.protocol.title:
        protocol = f"another definition of {protocol}"
    prompts = "sent the very same prompts"
    if change.other_prompts:
        prompts = f"sent another prompt for {change.other_prompts:,} of {counted(overall.rows, 'shared row')}"
    reading = ", and found the answers by other rules" if change.other_reading else ""
    yield f"Its protocol, {protocol}, {prompts}{reading}."


def comparison_figures(comparison: Comparison) -> Table:
    """Lay a comparison out for CSV: one figure to a row, as a share with its interval."""
    fields = ["value", "low", "high", "rows", "baseline", "candidate", "gained", "lost", "p", "p_holm"]
    rows: list[list[Cell]] = []
    for run in comparison.runs:
        label = run.name or run.model
        for name, overall in run.differences.items():
            about = [label, overall.run_id]
            dimensions: dict[str, dict[str, Difference]] = {"all": {"all": overall}, **overall.groups}
            if overall.newest:
                dimensions["newest release"] = {overall.newest.release: overall.newest}
            for dimension, groups in dimensions.items():
                for value, change in groups.items():
                    figures = [getattr(change, field) for field in fields]
                    rows.append([*about, name, dimension, value, f"{comparison.metric} difference", *figures])
        for name, scores in run.robustness.items():
            about = [label, run.differences[name].run_id if name in run.differences else run.run_id]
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


def leading_change(overall: OverallDifference, metric: str) -> str:
    """Give the difference that the verdict goes by, with its rows."""
    rows = f"{points(overall.leading, metric)} on {counted(overall.leading.rows, 'shared row')}"
    return f"{rows} of the newest release, {overall.newest.release}" if overall.newest else rows


def old_change_in_words(overall: OverallDifference) -> str | None:
    if not overall.newest or not overall.newest.old_change:
        return None
    change = overall.newest.old_change
    releases = ", ".join(change.releases)
    if not change.is_only_there:
        return f"The {change.direction} is clear on older releases ({releases}), but the newest cannot confirm it."
    suspect = "this run's model" if change.direction == "gain" else "the baseline's model"
    return f"The {change.direction} lies only in older releases ({releases}), which {suspect} may have been trained on."


def leads_on_old_releases(table: Standings, labels: Sequence[str]) -> list[str]:
    """Say which ranks, which count every release, rest on a lead that the newest release does not show."""
    if table.baseline is None:
        return []
    trailing: dict[int, list[str]] = {}
    for change in table.changes:
        newest = change.overall.newest if isinstance(change.overall, OverallDifference) else None
        if not (newest and newest.old_change and newest.old_change.is_only_there):
            continue
        if newest.old_change.direction == "gain":
            trailing.setdefault(change.number, []).append(labels[table.baseline])
        else:
            trailing.setdefault(table.baseline, []).append(labels[change.number])
    return [
        f"{labels[number]} leads {', '.join(others)} only on older releases, which it may have been trained on."
        for number, others in trailing.items()
    ]


def _findings(baseline: ComparedRun, run: ComparedRun, benchmark: str) -> list[str]:
    sides = {"This run": run, "The baseline": baseline}
    return [
        f"{words} is {finding_note(side.memorised_releases[benchmark])}."
        for words, side in sides.items()
        if benchmark in side.memorised_releases
    ]


def _differences_blocks(overall: BenchmarkDifference, metric: str, findings: Sequence[str]) -> Iterator[Block]:
    sign = better_sign(metric)
    yield Line(f"{verdict_on_change(overall.leading, metric)}: {leading_change(overall, metric)}.", "bold cyan")
    yield from (Line(finding, "bold red") for finding in findings)
    old_change = old_change_in_words(overall)
    if old_change:
        yield Line(old_change, "bold yellow")
    rows = [_row("all", overall, metric)]
    if overall.newest:
        rows.insert(0, _row(f"newest release {overall.newest.release}", overall.newest, metric))
    left_out = 0
    for dimension, groups in overall.groups.items():
        is_brief = len(groups) <= _MOST_GROUPS and dimension not in FINE_DIMENSIONS
        shown = {
            v: group for v, group in groups.items() if len(groups) > 1 and (is_brief or group.p_holm < SIGNIFICANT)
        }
        left_out += len(groups) - len(shown)
        if overall.newest and dimension == "release":
            shown.pop(overall.newest.release, None)
        rows += [
            _row(f"{excerpt(dimension, 20)} {excerpt(value, 30)}", group, metric) for value, group in shown.items()
        ]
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


def _trend_blocks(comparison: Comparison, name: str) -> Iterator[Block]:
    """Lay out each run's score by release. RS-I and RS-II are added for those who gave public scores."""
    runs = [(run, run.robustness[name]) for run in comparison.runs if name in run.robustness]
    releases = sorted({release for _, scores in runs for release in scores.releases})
    header = ["model", *releases]
    if comparison.has_public_scores:
        header += ["RS-I", "RS-II", "RS-II/mean"]
    elif comparison.subsets:
        return
    rows = []
    for run, scores in runs:
        row = [excerpt(run.name or run.model, 30)]
        row += [percent(scores.releases[release]) if release in scores.releases else "-" for release in releases]
        if comparison.has_public_scores:
            row += ["-" if rs is None else f"{rs:.3f}" for rs in (scores.rs_i, scores.rs_ii, scores.rs_ii_normalised)]
        rows.append(row)
    yield Gap()
    yield Heading(f"{name}: acc over releases, on all of each run's own rows")
    yield Table(header, rows)
    if comparison.has_public_scores:
        yield Line(_ROBUSTNESS, "dim")
