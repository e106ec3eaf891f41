"""Sum up the runs of a card, and lay them out. The table of models comes last, where the eye is."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rolleval.advice import reason_of, with_remedy
from rolleval.analysis.score_table import table_of
from rolleval.command_results import CardResult
from rolleval.report.run_result import costs_by_benchmark
from rolleval.report.score_table import score_table_blocks
from rolleval.report.tables import Block, Gap, Line, Table, warning_lines
from rolleval.results import RunResult
from rolleval.runs.cards import weightings_of
from rolleval.runs.run import Run
from rolleval.store.runs import command_for
from rolleval.text import counted, dollars, dollars_or_dash, excerpt

_NOT_BEGUN = "A run of it has not begun."


def card_result(
    rows: Mapping[str, Sequence[Run]], errors: Mapping[str, str] = {}, warnings: Sequence[str] = ()
) -> CardResult:
    """Make the table of some models' runs. `errors` has what kept a model's run from having any result."""
    listed = [run for of_row in rows.values() for run in of_row]
    scores = table_of(rows, weightings_of(run.config for run in listed))
    failed: dict[str, list[str]] = defaultdict(list)
    for name, of_row in rows.items():
        for text in _failures(of_row, errors.get(name)):
            failed[text].append(name)
    failures = [f"{', '.join(names)}: {text}" for text, names in failed.items()]
    bills = [run.result.dollars for run in listed if run.result.dollars is not None]
    return CardResult(
        columns=scores.columns,
        table=scores.table,
        warnings=[*warnings, *scores.warnings],
        complete=not failures,
        runs=[run.result for run in listed],
        failures=failures,
        asked=sum(run.result.asked for run in listed),
        dollars=sum(bills) if bills else None,
    )


def _failures(of_row: Sequence[Run], error: str | None) -> list[str]:
    if error:
        return [error]
    reasons = [_why_incomplete(run) for run in of_row if not run.result.complete]
    # What has stopped a model's first run has also kept its further ones from beginning.
    reasons = [reason for reason in reasons if reason != _NOT_BEGUN] or reasons
    card = of_row[0].manifest.card if of_row else None
    expected = list(card.models.values()).count(of_row[0].manifest.row or "") if card else 1
    if len(of_row) < expected:
        reasons.append("A run of it could not begin, or has been deleted. The command that began it says why.")
    return list(dict.fromkeys(reasons))


def _why_incomplete(run: Run) -> str:
    result = run.result
    if result.state in ("running", "queued"):
        return f"It is {result.state}."
    if result.part:
        return "Its parts have yet to be merged."
    if not (result.stopped or result.scoring_id):
        return _NOT_BEGUN
    return with_remedy(reason_of(result))


def card_blocks(card: CardResult) -> Iterator[Block]:
    names = {asked.run_id: row.name for row in card.table for asked in row.asked.values()}
    datasets = {
        run_id: [name for row in card.table for name, asked in row.asked.items() if asked.run_id == run_id]
        for run_id in names
    }
    rows = []
    for result in card.runs:
        words = [excerpt(names[result.run_id], 40), result.run_id, excerpt(", ".join(datasets[result.run_id]), 40)]
        rows.append([*words, f"{result.asked:,}", f"{result.reused:,}", dollars_or_dash(result.dollars)])
    yield Table(["model", "run", "benchmarks", "asked", "reused", "cost"], rows, left=3)
    yield from warning_lines(_warnings_of(card.runs, names))
    cost = "" if card.dollars is None else f" The runs have cost {dollars(card.dollars)} in all."
    judged = sum(result.judge.asked for result in card.runs if result.judge)
    to_judge = f", and {judged:,} to the judge" if judged else ""
    yield Line(f"Sent {counted(card.asked, 'request')}{to_judge}.{cost}")
    yield from costs_by_benchmark(card.runs)
    if any(result.scoring_id for result in card.runs):
        yield Line(f"For the details: {command_for('show', 'RUN', card.runs[0].store)}", "dim")
    yield Gap()
    yield from score_table_blocks(card)


def advice_on_a_card(card: CardResult, reference: str, location: str) -> str:
    """Say how to finish a card whose command is not at hand."""
    unfinished = [result for result in card.runs if not result.complete]
    if not unfinished:
        return "The command that began these runs asks only what is missing."
    if any(result.state in ("running", "queued") for result in unfinished):
        return f"To watch it: {command_for('show', reference, location)} --follow"
    is_at_a_cap = any(reason_of(result).kind == "cap" for result in unfinished)
    purpose = (
        "To ask only what is missing, run this with a higher --max-cost"
        if is_at_a_cap
        else "To ask only what is missing"
    )
    return f"{purpose}: {command_for('resume', reference, location)}"


def _warnings_of(results: Sequence[RunResult], names: Mapping[str, str]) -> list[str]:
    """Give each warning once, after the names of the models that have it, unless all do.

    Warnings that differ only in their own run's id are one, with RUN in its place.
    """
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for result in results:
        for warning in result.warnings:
            alike[warning.replace(result.run_id, "RUN")][result.run_id] = warning
    warnings = []
    for general, of_runs in alike.items():
        text = general if len(of_runs) > 1 else next(iter(of_runs.values()))
        models = dict.fromkeys(names[run_id] for run_id in of_runs)
        warnings.append(text if set(models) == set(names.values()) else f"{', '.join(models)}: {text}")
    return warnings
