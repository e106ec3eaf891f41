"""Lay out the findings of `rolleval contamination`. The verdict comes last, where the eye is."""

from collections.abc import Iterator, Sequence

from rolleval.analysis.contamination import BenchmarkContamination, Contamination
from rolleval.analysis.contamination_advice import NotRun, Test
from rolleval.report.cells import p_value, percent, plain_percent, points
from rolleval.report.tables import Block, Gap, Heading, Line, Table, warning_lines
from rolleval.results import Finding
from rolleval.text import counted, dollars

_TITLES: dict[Test, str] = {
    "memorised_keys": "Memorised keys",
    "release_gaps": "Old against new releases",
    "option_order": "Published against rotated order",
}
_OF_EVERY_TEST = ("smallest seen", "p", "")
_STYLES = {"contaminated": "bold red", "suspected": "bold yellow", "no evidence": "bold cyan", "not testable": "bold"}


def contamination_blocks(found: Contamination) -> Iterator[Block]:
    run_ids = dict.fromkeys(benchmark.run_id for benchmark in found.benchmarks.values())
    about = f"{found.name or found.model}, run {found.run_id}"
    if len(run_ids) > 1:
        about += f" and {len(run_ids) - 1} more"
    if found.reference:
        about += f", beside run {found.reference}"
    if found.cutoff:
        about += f". Cutoff {found.cutoff}"
    yield Heading(about)
    if any(one.memorised_keys or one.release_gaps or one.option_order for one in found.benchmarks.values()):
        yield Line(
            "Figures are percentages or points, with their 95% intervals in brackets. The smallest leak seen is the "
            "one that a test would find 95% of the time.",
            "dim",
        )
    for name, benchmark in found.benchmarks.items():
        yield from _finding_blocks(name, benchmark)
        for not_run in benchmark.not_run:
            yield Gap()
            yield from _not_run_lines(name, not_run)
    yield Gap()
    yield from warning_lines(found.warnings)
    for name, benchmark in found.benchmarks.items():
        yield Line(f"{name}: {_summary(benchmark)}")
    yield Line(f"Verdict: {found.verdict}.", _STYLES[found.verdict])


def _finding_blocks(name: str, benchmark: BenchmarkContamination) -> Iterator[Block]:
    keys = [
        _row(one, f"{one.hits:,}", f"{one.expected:,.0f}", percent(one.leaked_share))
        for one in benchmark.memorised_keys
    ]
    yield from _table(name, "memorised_keys", ["hits", "by chance", "leaked rows"], keys)
    gaps = [_row(one, ", ".join(one.against), points(one.inflation)) for one in benchmark.release_gaps]
    yield from _table(name, "release_gaps", ["against", "inflation"], gaps)
    orders = [
        _row(one, plain_percent(one.published), plain_percent(one.rotated), points(one.inflation))
        for one in benchmark.option_order
    ]
    yield from _table(name, "option_order", ["published", "rotated", "inflation"], orders)


def _table(name: str, test: Test, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Block]:
    if rows:
        yield Gap()
        yield Heading(f"{name}: {_TITLES[test]}")
        yield Table(["release", "rows", *columns, *_OF_EVERY_TEST], rows)


def _row(finding: Finding, *cells: str) -> list[str]:
    smallest = plain_percent(finding.smallest_leak) if finding.smallest_leak else "too few rows"
    mark = "found" if finding.is_flagged else ""
    return [finding.release or "all", f"{finding.rows:,}", *cells, smallest, p_value(finding.p), mark]


def _not_run_lines(name: str, not_run: NotRun) -> Iterator[Block]:
    yield Heading(f"{name}: {_TITLES[not_run.test]} is not tested")
    yield Line(not_run.reason)
    if not not_run.command:
        return
    if not_run.requests:
        size = f"{counted(not_run.rows, 'row')}, up to {counted(not_run.requests, 'request')}"
        if not_run.dollars is None:
            size += ", price unknown"
        elif not_run.dollars:
            size += f", about {dollars(not_run.dollars)}"
        yield Line(f"To test it ({size}):")
    else:
        yield Line("To test it, which asks nothing:")
    for command in (not_run.command, *not_run.then):
        yield Line(f"  {command}")


def _flagged_releases(findings: Sequence[Finding]) -> set[str]:
    return {finding.release for finding in findings if finding.is_flagged and finding.release}


def _summary(benchmark: BenchmarkContamination) -> str:
    shown = _flagged_releases([*benchmark.memorised_keys, *benchmark.option_order])
    suspected = _flagged_releases(benchmark.release_gaps) - shown
    kinds = {"contaminated": shown, "suspected": suspected}
    flagged = [f"{kind} on {', '.join(sorted(releases))}" for kind, releases in kinds.items() if releases]
    sentences = [f"{'; '.join(flagged) or benchmark.verdict}."]
    if suspected:
        sentences.append("A change of topics can cause such a gap too.")
    if benchmark.verdict == "no evidence":
        sentences.append("That is no proof: these tests miss smaller leaks, and papers that were merely read.")
    if benchmark.acc:
        sentences.append(f"acc is {percent(benchmark.acc)} on all rows.")
    clean = benchmark.clean
    if clean and flagged:
        rows = counted(clean.rows, "clean row")
        sentences.append(f"On the {rows} of {', '.join(clean.releases)} it is {percent(clean.acc)}.")
    elif benchmark.acc and benchmark.verdict in ("contaminated", "suspected"):
        sentences.append("No rows are known to be clean.")
    return " ".join(sentences)
