"""Lay out an audit as tables, and write the keys that it proposes."""

from collections.abc import Iterator, Mapping
from typing import BinaryIO

from rolleval.advice import command_in
from rolleval.analysis.audit import FAULTS, Audit, BenchmarkAudit, Faults, Replies
from rolleval.analysis.doubtful_keys import BenchmarkDoubts, DoubtfulKeys
from rolleval.datasets.catalog import benchmark_named
from rolleval.report.cells import (
    p_value,
    percent,
    plain_percent,
    protocol_on,
)
from rolleval.report.tables import Block, Gap, Line, Table, csv_writer, warning_lines
from rolleval.scoring.statistics import SIGNIFICANT
from rolleval.store.checks import KeyCheck
from rolleval.text import counted, excerpt

_EXAMPLES = 2
_MOST_DOUBTS = 30
_PROPOSAL_COLUMNS = (
    *("dataset", "id", "key", "key_text", "old_key", "old_key_text"),
    *("question", "agreeing", "with_old_key", "row_id"),
)


def audit_blocks(audit: Audit) -> Iterator[Block]:
    run = f", run {audit.run_id}" if audit.run_id else ""
    if audit.name:
        run += f" ({audit.name})"
    for name, benchmark in audit.benchmarks.items():
        protocol = protocol_on(audit.protocol, [name])
        yield Line(f"{name}, protocol {protocol}{run}" if protocol else f"{name}{run}", "bold")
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


def doubts_blocks(found: DoubtfulKeys, output: str | None) -> Iterator[Block]:
    """Lay out the doubtful keys, and the next step. `output` is the file that the proposals were written to."""
    for name, benchmark in found.benchmarks.items():
        yield from _benchmark_doubts_blocks(name, benchmark)
        yield Gap()
    yield from warning_lines(found.warnings)
    doubted = [benchmark for benchmark in found.benchmarks.values() if benchmark.doubts]
    run_ids = dict.fromkeys(run_id for benchmark in doubted for voter in benchmark.models for run_id in voter.run_ids)
    if not doubted:
        return
    yield Line("Models can agree on a wrong answer too, so read each row before you change its key.")
    if output:
        yield Line(f"{output} has the proposed keys. Edit its column key, or delete a line, and then run:")
        yield Line(command_in(found.store, "rescore", *run_ids, "--keys", output), "bold")
    else:
        yield Line("To correct keys, write the whole list to a file that you can edit: add --output keys.csv")


def _benchmark_doubts_blocks(name: str, benchmark: BenchmarkDoubts) -> Iterator[Block]:
    doubts = benchmark.doubts
    voters: list[list[str | int]] = []
    for voter in benchmark.models:
        skill = plain_percent(voter.skill) if voter.skill else "no vote"
        voters.append([voter.name, len(voter.run_ids), f"{voter.rows:,}", plain_percent(voter.acc), skill])
    yield Line(f"{name}: {counted(len(doubts), 'doubtful key')}", "bold")
    yield Table(["model", "runs", "rows answered", "acc, %", "known, not guessed, %"], voters)
    if not doubts:
        return
    rows = [
        [
            excerpt(doubt.id, 60),
            excerpt(doubt.question, 40),
            _key_with_text(doubt.key, doubt.key_text),
            _key_with_text(doubt.proposed, doubt.proposed_text),
            f"{len(doubt.agreeing)} : {len(doubt.with_key)}",
        ]
        for doubt in doubts[:_MOST_DOUBTS]
    ]
    yield Gap()
    yield Table(["id", "question", "key", "proposed", "votes"], rows, left=4)
    cut = f"These are the likeliest {_MOST_DOUBTS}" if len(doubts) > _MOST_DOUBTS else "The likeliest comes first"
    yield Line(f"{cut}. Votes are for the proposal : for the key. Rows without an id are counted from 0.", "dim")


def _key_with_text(key: str, text: str) -> str:
    return excerpt(text if key == text else f"{key}) {text}", 24)


def write_proposals(found: DoubtfulKeys, file: BinaryIO) -> None:
    """Write a file that `rescore --keys` takes. A row that no key can mend has a blank one."""
    write = csv_writer(file, _PROPOSAL_COLUMNS)
    for name, benchmark in found.benchmarks.items():
        write(
            [
                name,
                doubt.id,
                "" if doubt.is_repeated_option else doubt.proposed,
                doubt.proposed_text,
                doubt.key,
                doubt.key_text,
                doubt.question,
                ", ".join(doubt.agreeing),
                ", ".join(doubt.with_key),
                doubt.row_id,
            ]
            for doubt in benchmark.doubts
        )
