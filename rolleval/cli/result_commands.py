"""The commands `runs`, `show`, `leaderboard` and `export`, which only read the store."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators
from rich.console import Group
from rich.live import Live
from rich.text import Text

from rolleval.api import reading
from rolleval.cli import output
from rolleval.cli.flags import FormatFlag, JsonFlag, LatestRunArgument, LeaderboardFlag, RunArgument, StoreFlag, Words
from rolleval.errors import InputError
from rolleval.pipeline.answering.lost_answers import lost_usage
from rolleval.report.cells import plain_percent, protocol_on, with_finding
from rolleval.report.run_result import incomplete_notice, result_blocks, result_figures, result_with_state
from rolleval.report.states import process_table, state_line
from rolleval.report.tables import Gap, Table
from rolleval.report.terminal import say, terminal_table
from rolleval.results import RunState, RunSummary
from rolleval.runs.cards import card_of, open_runs
from rolleval.runs.run import Run, open_run
from rolleval.store import runs as stored_runs
from rolleval.store.attempts import current_result
from rolleval.store.files import Store
from rolleval.text import dollars_or_dash, excerpt, printable

ScoringFlag = Annotated[str, Parameter(help="An earlier scoring's id, or the start of one. Default: the newest.")]

_FOLLOW_SECONDS = 1.5
_LOG_SECONDS = 10


def runs(
    *,
    model: Annotated[str | None, Parameter(help="Only runs with this model or name. It may be a glob: 'gpt*'.")] = None,
    dataset: Annotated[str | None, Parameter(help="Only runs on this dataset.")] = None,
    tag: Annotated[Words, Parameter(help="Only runs with all of these tags.")] = None,
    state: Annotated[
        list[RunState] | None, Parameter(help="Only runs in one of these states.", consume_multiple=True)
    ] = None,
    limit: Annotated[int, Parameter(help="How many to list. Default: 20.", validator=validators.Number(gte=1))] = 20,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """List the runs in a store, newest first, with their state and cost."""
    tags = [word.strip() for words in tag or () for word in words.split(",")]
    opened = reading.store_at(store)
    is_filtered = model or dataset or tags or state
    most = min(limit + 1, sys.maxsize)
    found = reading.list_runs(store=store, model=model, dataset=dataset, tags=tags, states=state or (), limit=most)
    listed = found[:limit]
    if json:
        output.print_json([run.model_dump(mode="json") for run in listed])
    elif not listed:
        say(output.results, f"No runs in {opened.uri}{' match' if is_filtered else ''}.")
    else:
        header = ["run", "name or model", "state", "acc, %", "rows", "cost"]
        output.print_tables([Table(header, list(map(_as_row, listed)), left=4)])
    for run in (run for run in listed if run.state == "damaged"):
        say(output.notices, f"Run {run.run_id} is damaged: {run.reason}", "yellow")
    if len(found) > limit:
        of_all = " matching" if is_filtered else f" of {len(stored_runs.run_ids(opened)):,}"
        say(output.notices, f"The newest {limit}{of_all} runs; --limit lists more.", "dim")


def show(
    run: LatestRunArgument = "latest",
    /,
    *,
    format: FormatFlag = "text",
    leaderboard: LeaderboardFlag = None,
    follow: Annotated[bool, Parameter(help="While the run is running or queued, watch its progress first.")] = False,
    scoring: ScoringFlag = "",
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Show a run's scores, or its state and progress.

    Exit status: 0 if the run is complete, 1 if not.
    """
    format = output.format_of(format, json)
    home = reading.store_at(store)
    if not (scoring or leaderboard) and card_of(home, run):
        return _show_card(home, run, format, follows=follow)
    opened = open_run(home, run, scoring=scoring)
    if follow:
        with suppress(KeyboardInterrupt):
            _follow(opened)
        opened = open_run(opened.store, opened.id, scoring=scoring)
    result = opened.result
    if not result.scoring_id:
        result = result.model_copy(update={"lost": lost_usage(opened, opened.models)})
    if format in ("text", "json") and not leaderboard:
        return output.present(result, as_json=format == "json")

    from rolleval.analysis.arxivroll_scores import place_among_published
    from rolleval.report.rankings import published_blocks, published_figures

    tables = place_among_published([result], leaderboard, None) if leaderboard else []
    if format == "json":
        output.print_json(result.model_dump(mode="json") | output.published_json(tables))
    else:
        blocks = [*result_with_state(result, to_publish=format != "text"), *published_blocks(tables)]
        output.print_in_format(format, blocks, published_figures(tables) if tables else result_figures(result))
    if format == "csv":
        of_tables = [text for table in tables for text in table.warnings]
        for warning in [*of_tables, *result.warnings]:
            say(output.notices, f"Warning: {warning}", "yellow")
    if format == "csv" and not result.complete:
        say(output.notices, incomplete_notice(result), "yellow")
    return output.COMPLETE if result.complete else output.INCOMPLETE


def _show_card(store: Store, reference: str, format: output.TableFormat, *, follows: bool) -> int:
    """Show the table of the runs that one command has made. For a single model, its runs come first, in full."""
    from rolleval.cli.run_commands import present_card
    from rolleval.report.card import advice_on_a_card, card_result
    from rolleval.report.score_table import score_table_blocks, score_table_figures

    with suppress(KeyboardInterrupt):
        while follows:
            running = [run for run in open_runs(store, reference) if run.result.state == "running"]
            if not running:
                break
            _follow(running[0])
            # The model's next run takes a moment to begin.
            time.sleep(_FOLLOW_SECONDS)
    card = card_result(card_of(store, reference))
    if format == "text" and len(card.table) == 1 and len(card.runs) > 1:
        for result in card.runs:
            output.print_tables([*result_blocks(result), Gap()])
    if format == "text" or format == "json":
        return present_card(card, as_json=format == "json", advice=advice_on_a_card(card, reference, store.uri))
    output.print_in_format(format, score_table_blocks(card), score_table_figures(card))
    for text in [*(card.warnings if format == "csv" else ()), *card.failures]:
        say(output.notices, f"Warning: {text}", "yellow")
    return output.COMPLETE if card.complete else output.INCOMPLETE


def leaderboard(
    *what: Annotated[
        str, Parameter(name="FILE_OR_RUN", help="A file of models or its name, or runs. Default: latest.")
    ],
    format: Annotated[
        Literal["text", "markdown", "csv", "latex", "html", "json"], Parameter(help="Default: text.")
    ] = "text",
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show one table of models by benchmarks, with an overall figure, the best and those tied with it."""
    from rolleval.api import leaderboards

    if json and format not in ("text", "json"):
        raise InputError(f"give --json or --format {format}, not both")
    scores = leaderboards.leaderboard(*what, store=store)
    if json or format == "json":
        of_board = scores.board.model_dump(mode="json") if scores.board else {}
        output.print_json(of_board | scores.model_dump(mode="json"))
    elif format == "text":
        output.print_tables(scores.blocks())
    else:
        sys.stdout.buffer.write(scores.render(format).encode())
    if format == "csv":
        for warning in scores.warnings:
            say(output.notices, f"Warning: {warning}", "yellow")


def export(
    run: RunArgument,
    /,
    *,
    format: Annotated[
        reading.ExportFormat | None,
        Parameter(
            help="mera is MERA's submission zip, and bundle the whole run, for `import`. "
            "eee is a folder for Every Eval Ever. "
            "Default: by --output's ending, else jsonl."
        ),
    ] = None,
    target: Annotated[str | None, Parameter(name="--output", help="A file. Default: standard output.")] = None,
    add_to: Annotated[
        Path | None, Parameter(help="A MERA submission of yours, whose other tasks go into the new one.")
    ] = None,
    developer: Annotated[str | None, Parameter(help="For eee: who made the model, unless its name says so.")] = None,
    organization: Annotated[str | None, Parameter(help="For eee: who ran the evaluation.")] = None,
    scoring: ScoringFlag = "",
    store: StoreFlag = None,
) -> None:
    """Write a run's samples: each row with its prompt, reply, answer, status and scores."""
    if (add_to or format in ("parquet", "mera", "bundle")) and not target and sys.stdout.isatty():
        raise InputError(f"--format {format or 'mera'} is not text: give --output FILE, or redirect standard output")
    reading.export(
        run,
        target or "-",
        store=store,
        format=format,
        scoring=scoring,
        add_to=add_to,
        developer=developer,
        organization=organization,
    )


def _follow(run: Run) -> None:
    """Show a run's progress until no process works on it or is queued for it."""
    console = output.notices
    result = run.result
    due = 0.0
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        while result.state in ("running", "queued"):
            words = Text(printable(f"{result.title}, run {result.run_id}\n{state_line(result)}"))
            shown = Group(words, terminal_table(process_table(result)))
            if console.is_terminal and not console.is_dumb_terminal:
                live.update(shown, refresh=True)
            elif time.monotonic() >= due:
                console.print(shown)
                due = time.monotonic() + _LOG_SECONDS
            time.sleep(_FOLLOW_SECONDS)
            result = current_result(run.store, run.manifest)


def _as_row(run: RunSummary) -> list[str]:
    if not (run.model and run.protocol):
        return [run.run_id, "?", run.state, "", "", ""]
    note = ""
    if run.limit:
        note = " limited"
    elif run.is_sampled:
        note = " sampled"
    # An incomplete run's missing rows count as wrong, which a bare figure would not say.
    accs = {name: metrics["acc"] for name, metrics in run.metrics.items() if run.complete}
    scores = []
    for name, acc in accs.items():
        score = f"{name} {plain_percent(acc.value) if acc else 'unscored'}{note}"
        scores.append(with_finding(score, run.memorised_releases.get(name, [])))
    protocol = protocol_on(run.protocol, run.metrics or run.datasets)
    ways = [excerpt(protocol, 30), str(run.method)] if protocol else [str(run.method)]
    if run.constrained:
        ways.append("constrained")
    if run.thinking:
        ways.append(f"thinking {run.thinking}")
    asked = f"({', '.join(ways)})"
    names = dict.fromkeys([run.name or run.model, run.model, *([f"tags: {', '.join(run.tags)}"] if run.tags else [])])
    return [
        run.run_id,
        "\n".join(excerpt(name, 40) for name in names),
        run.state + (f"\n{excerpt(run.reason, 60)}" if run.state == "stopped" and run.reason else ""),
        "\n".join([*(scores or run.datasets), asked]),
        f"{run.rows:,}" if run.complete else f"{run.done:,}/{run.rows:,}",
        dollars_or_dash(run.dollars),
    ]
