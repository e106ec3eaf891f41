"""Lay out an audit as tables."""

from collections.abc import Iterator, Mapping

from rolleval.analysis.audit import FAULTS, Audit, BenchmarkAudit, Faults, Replies
from rolleval.datasets.catalog import benchmark_named
from rolleval.report.cells import (
    p_value,
    percent,
    plain_percent,
)
from rolleval.report.tables import Block, Gap, Line, Table, warning_lines
from rolleval.scoring.statistics import SIGNIFICANT
from rolleval.store.checks import KeyCheck
from rolleval.text import counted

_EXAMPLES = 2


def audit_blocks(audit: Audit) -> Iterator[Block]:
    run = f", run {audit.run_id}" if audit.run_id else ""
    if audit.name:
        run += f" ({audit.name})"
    for name, benchmark in audit.benchmarks.items():
        yield Line(f"{name}, protocol {audit.protocol.title}{run}", "bold")
        task_names = benchmark_named(name).tasks
        yield from _faults_blocks(benchmark, task_names)
        if benchmark.replies:
            yield from _replies_blocks(benchmark.replies, task_names)
        yield Gap()
    for check in audit.key_checks:
        yield from _key_check_blocks(check)
    yield from warning_lines(audit.warnings)


def _key_check_blocks(check: KeyCheck) -> Iterator[Block]:
    verdict = "unknown" if check.verdict == "unknown" else f"keys {check.verdict}"
    yield Line(f"Sequencing in {check.release}: {verdict}", "bold")
    yield Line(
        f"  Of {counted(check.rows, 'row')} keyed BCA or CAB, {check.model} found the key's order likelier on "
        f"{check.with_key:,} and its inverse on {check.with_inverse:,} (p {p_value(check.p)}, "
        f"{check.checked_at:%Y-%m-%d}).",
    )
    if check.contradicts_repair:
        yield Line("  This contradicts --protocol repaired. Do not use it on these rows.", "bold red")
    elif check.verdict == "unknown":
        yield Line("  A stronger model, or more rows, may settle it.")


def _faults_blocks(audit: BenchmarkAudit, task_names: Mapping[str, str]) -> Iterator[Block]:
    found = [fault for fault, count in audit.counts.items() if count]
    tasks = {name: audit.tasks[task] for task, name in task_names.items() if task in audit.tasks}
    rows = [_row(label, faults, found) for label, faults in (audit.subsets if tasks else {}).items()]
    rows += [_row(label, faults, found) for label, faults in (*tasks.items(), ("all", audit))]
    letters = " ".join(audit.key_letters)
    yield Line("Figures are percentages of the rows. The ceiling is what a perfect solver can expect.", "dim")
    yield Table(["", "rows", "chance", "ceiling", *map(FAULTS.__getitem__, found), f"keys {letters}"], rows)
    yield Gap()
    absent = [title for fault, title in FAULTS.items() if fault not in found]
    if absent:
        yield Line(f"Not found: {', '.join(absent)}.")
    if "inverted_key" in found:
        yield Line("Inverted keys are inferred from the authors' generator: it keys BCA for CAB, and CAB for BCA.")
    for fault, examples in audit.examples.items():
        yield Line(f"{FAULTS[fault].capitalize()}: {counted(audit.counts[fault], 'row')}", "bold")
        for example in examples[:_EXAMPLES]:
            yield Line(f"  {example.subset} row {example.row_id}: {example.detail}")


def _row(label: str, faults: Faults, shown: list[str]) -> list[str]:
    shares = (plain_percent(faults.counts[fault] / faults.rows) if faults.counts[fault] else "-" for fault in shown)
    targets = (
        " ".join(f"{100 * count / faults.keyed:2.0f}" for count in faults.key_letters.values()) if faults.keyed else "-"
    )
    return [label, f"{faults.rows:,}", plain_percent(faults.chance), plain_percent(faults.ceiling), *shares, targets]


def _replies_blocks(replies: Replies, task_names: Mapping[str, str]) -> Iterator[Block]:
    total = sum(bias.keyed for bias in replies.letters.values())
    if total:
        yield Gap()
        yield Line(f"Letter bias: {plain_percent(replies.position_bias)}% of the answers would have to move.", "bold")
        rows = []
        for letter, bias in replies.letters.items():
            shares = [bias.chosen / total, bias.keyed / total, bias.right / bias.keyed if bias.keyed else None]
            rows.append([letter, *map(plain_percent, shares), p_value(bias.p)])
        yield Table(["letter", "chosen", "keyed", "acc where keyed", "p, Holm"], rows)
    for task, siding in replies.sidings.items():
        side = "the inverse" if siding.with_inverse > siding.with_key else "the key"
        verdict = f"sides with {side}" if siding.p < SIGNIFICANT else "shows no clear side"
        yield Gap()
        yield Line(f"On {task_names[task]} rows keyed BCA or CAB, the model {verdict}.", "bold")
        yield Line(
            f"Of {counted(siding.samples, 'answer')} where both were offered, {siding.with_key:,} chose the key and "
            f"{siding.with_inverse:,} its inverse. The inverse's share: {percent(siding.inverse_share)}, "
            f"p {p_value(siding.p)}.",
        )
