"""Lay out models against each other: a leaderboard, a pick, a training run's checkpoints and a published table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rolleval.advice import how_to_repeat, reason_of
from rolleval.command_results import (
    CheckpointResults,
    Curve,
    CurvePoint,
    PickedModel,
    PickResult,
    PublishedTable,
    RollResult,
    ScoreTable,
)
from rolleval.errors import RollevalError
from rolleval.report.cells import (
    METRIC_TITLES,
    percent,
    plain_percent,
    points,
    with_finding,
    with_interval,
)
from rolleval.report.score_table import score_table_blocks, score_table_figures
from rolleval.report.tables import Block, Cell, Gap, Heading, Line, Table, failure_lines, warning_lines
from rolleval.results import BITS_PER_BYTE, StopKind
from rolleval.runs.run import Run, open_run
from rolleval.store import runs
from rolleval.store.files import Store, open_store
from rolleval.store.leaderboards import Entry, Leaderboard, Unfinished
from rolleval.text import counted, dollars, dollars_or_dash, excerpt

_MOST_RELEASES = 4
_MOST_TIES_NAMED = 8
_LEGEND = Line("Scores are acc in percent, with their 95% intervals in brackets.", "dim")


@dataclass(frozen=True)
class RankedRow:
    name: str
    cells: Mapping[str, str]
    """The figures, by their columns' titles."""
    standing: str = ""
    """How it stands among the others, such as "best" or "tied"."""


def ranking_table(subject: str, columns: Sequence[str], ranked: Sequence[RankedRow]) -> Table:
    """Make the table of any ranking. Standings get a column if there are any, and a missing figure gets a dash."""
    has_standings = any(row.standing for row in ranked)
    labels = [subject, ""] if has_standings else [subject]
    rows = []
    for row in ranked:
        words = [row.name, row.standing] if has_standings else [row.name]
        rows.append(words + [row.cells.get(column, "-") for column in columns])
    return Table([*labels, *columns], rows, left=len(labels))


def rows_of_board(board: Leaderboard, opened: Mapping[str, Run]) -> dict[str, list[Run]]:
    """Gather the runs of a leaderboard's entries by their rows in the table. An unfinished model has none."""
    rows: dict[str, list[Run]] = {}
    models: list[Entry | Unfinished] = [*board.ranked, *board.without_scores]
    for model in models:
        own = rows.setdefault(model.row or model.name, [])
        if model.name in opened:
            own.append(opened[model.name])
    return rows


def table_of_board(store: Store, board: Leaderboard) -> ScoreTable:
    # Every command imports this file, and most should not wait for NumPy and PyArrow.
    from rolleval.analysis.score_table import table_of

    opened, lost = leaderboard_runs(store, board.ranked)
    behind = {entry.run_id for entry in board.entries if entry.is_behind}
    scores = table_of(rows_of_board(board, opened), board.weightings, behind=behind)
    warnings = [*scores.warnings, *(f"{model.name}: {model.reason}" for model in lost)]
    for model in board.unfinished:
        progress = f": {model.done:,} of {model.rows:,} rows are done" if model.rows else ""
        warnings.append(f"{model.name} is unfinished{progress}.")
    return scores.model_copy(update={"warnings": warnings})


def leaderboard_blocks(
    board: Leaderboard, scores: ScoreTable, most_releases: int | None = _MOST_RELEASES
) -> Iterator[Block]:
    """Lay out a leaderboard's table, and below it what changes over time: the releases and the checkpoints."""
    # In LaTeX only a table's own heading is printed, as its caption.
    date = f", as of {board.updated_at:%Y-%m-%d %H:%M} UTC"
    yield from score_table_blocks(scores, f"Leaderboard {board.watch}{date}")
    by_run = {entry.run_id: entry for entry in board.entries}
    for column in scores.columns:
        entries = {row.name: by_run[row.asked[column.name].run_id] for row in scores.table if row.scores[column.name]}
        yield from _releases_blocks(column.name, entries, most_releases, date)
    for curve in board.curves:
        yield Gap()
        yield from curve_blocks(curve, date)


def _releases_blocks(benchmark: str, entries: Mapping[str, Entry], most: int | None, date: str) -> Iterator[Block]:
    accs = {name: entry.benchmarks[benchmark].releases for name, entry in entries.items()}
    releases = sorted({release for of_model in accs.values() for release in of_model})
    if len(releases) < 2:
        return
    shown = releases[-most:] if most else releases
    rows = [
        [excerpt(name, 60), *(percent(of_model[release]) if release in of_model else "-" for release in shown)]
        for name, of_model in accs.items()
    ]
    yield Gap()
    yield Heading(f"{benchmark}: acc by release{date}")
    yield Table(["model", *shown], rows)


def leaderboard_figures(board: Leaderboard, scores: ScoreTable) -> Table:
    """Lay a leaderboard's table out for CSV, with its time."""
    figures = score_table_figures(scores)
    return Table([*figures.header, "as_of"], [[*row, board.updated_at.isoformat()] for row in figures.rows])


def leaderboard_runs(store: Store, entries: list[Entry]) -> tuple[dict[str, Run], list[Unfinished]]:
    """Open a leaderboard's runs by their models' names, and say which of them are gone or damaged.

    Each may be in a store of its own. The leaderboard's store is tried first, since it may have been moved after an
    entry recorded its location.
    """
    opened = {}
    lost = []
    for entry in entries:
        try:
            home = store if runs.read_manifest(store, entry.run_id) else open_store(entry.store)
            run = open_run(home, entry.run_id)
            runs.require_scores(run.result)
        except RollevalError as error:
            lost.append(Unfinished(name=entry.name, reason=f"Its run cannot be read: {error}", store=entry.store))
        else:
            opened[entry.name] = run
    return opened, lost


def roll_blocks(result: RollResult) -> Iterator[Block]:
    if result.models:
        rows = []
        for model in result.models:
            words = [excerpt(model.name, 60), model.status.replace("_", " "), model.run_id or "-"]
            rows.append([*words, f"{model.asked:,}", f"{model.reused:,}"])
        yield Table(["model", "status", "run", "asked", "reused"], rows, left=3)
        if all(model.status == "up_to_date" for model in result.models):
            yield Line("Nothing is new.")
    yield from warning_lines(result.warnings)
    for notification in result.news:
        if notification.event == "drop":
            yield Line(f"{notification.subject}. {notification.text}", "yellow")
    yield from failure_lines(result.failures)
    if result.leaderboard:
        yield Line(f"Files: {result.leaderboard.rpartition('/')[0]}", "dim")


def pick_blocks(result: PickResult) -> Iterator[Block]:
    rows = []
    for model in result.models:
        cells = {
            "acc, %": percent(model.acc) if model.acc else "-",
            "rows": f"{model.rows:,}",
            "spent": dollars_or_dash(model.dollars),
            "1,000 rows cost": dollars_or_dash(model.dollars_a_thousand_rows),
        }
        rows.append(RankedRow(excerpt(model.name, 50), cells, _pick_standing(model, result)))
    yield ranking_table("model", ["acc, %", "rows", "spent", "1,000 rows cost"], rows)
    yield Line("Each score is on the model's own rows. One that was dropped early may look worse than it is.", "dim")
    yield Line(_pick_verdict(result), "bold cyan" if result.complete else "bold yellow")
    if len(result.best) > 1 and result.cheapest:
        yield Line(f"The cheapest that is not clearly worse is {result.cheapest}.", "bold cyan")
    spent = f" The pick has spent {dollars(result.dollars)} in all." if result.dollars is not None else ""
    yield Line(f"Sent {counted(result.asked, 'request')}.{spent} Its runs have the tag pick.")
    yield from warning_lines(result.warnings)


def _pick_verdict(result: PickResult) -> str:
    if not result.complete:
        kind: StopKind = "cap" if result.ending == "cap" else "other"
        return f"The pick has stopped. {result.stopped} {how_to_repeat(kind)}"
    if result.ending == "winner":
        return f"The best is {result.best[0]}."
    why = {
        "precision": f"No test tells them apart, and their gaps are known to ±{100 * result.precision:g} points.",
        "all rows": "All rows have been asked, and no test tells them apart.",
        "imprecise": (
            "No test tells them apart, but the rows that count were too few: their gaps are not known to "
            f"±{100 * result.precision:g} points. A smaller --precision asks for more rows."
        ),
        "cap": f"The cap of {dollars(result.max_cost)} is reached. {how_to_repeat('cap')}",
    }
    return f"Tied: {', '.join(result.best)}. {why[result.ending]}"


def _pick_standing(model: PickedModel, result: PickResult) -> str:
    if model.beaten_by:
        return f"behind {excerpt(model.beaten_by, 30)}"
    if not result.complete:
        return ""
    return "tied" if len(result.best) > 1 else "best"


def curve_blocks(curve: Curve, date: str = "") -> Iterator[Block]:
    asked = f"Protocol {curve.protocol.title}, method {curve.method}"
    yield Heading(f"{curve.series} on {curve.benchmark}. {asked}{date}")
    rows = []
    for point in curve.points:
        cells = {"acc": with_finding(percent(point.acc), point.memorised_releases)}
        cells |= {title: percent(acc) for title, acc in point.tasks.items()}
        if curve.method == "text":
            cells[METRIC_TITLES[BITS_PER_BYTE]] = with_interval(point.continuous.get(BITS_PER_BYTE), BITS_PER_BYTE)
        standing = f"{point.standing}, dropped" if point.drop else point.standing
        rows.append(RankedRow(f"{point.step:,}", cells, standing))
    columns = list(dict.fromkeys(title for row in rows for title in row.cells))
    yield ranking_table("step", columns, rows)
    yield Line(verdict_on(curve), "bold cyan")
    for point in curve.points:
        if point.drop:
            yield Line(f"Step {point.step:,} is {standing_in_words(point)}.", "yellow")


def verdict_on(curve: Curve) -> str:
    best = curve.best
    tied = [f"{point.step:,}" for point in curve.points if point.standing == "tied"]
    others = f"{len(tied)} others" if len(tied) > _MOST_TIES_NAMED else ", ".join(tied) or "none"
    acc = with_finding(percent(best.acc), best.memorised_releases)
    return f"The best is step {best.step:,}, with acc {acc}. Tied with it: {others}."


def standing_in_words(point: CurvePoint) -> str:
    drop = point.drop
    return point.standing + (f": {points(drop)} points from step {drop.from_step:,}" if drop else "")


def checkpoints_blocks(results: CheckpointResults) -> Iterator[Block]:
    yield _LEGEND
    for curve in results.curves:
        yield Gap()
        yield from curve_blocks(curve)
    yield Gap()
    yield from warning_lines(results.warnings)
    yield from failure_lines(results.failures)
    if any(reason_of(run).kind == "cap" for run in results.runs):
        yield Line(how_to_repeat("cap"), "yellow")
    asked = sum(run.asked for run in results.runs)
    reused = sum(run.reused for run in results.runs)
    yield Line(f"{counted(len(results.runs), 'checkpoint')}: reused {counted(reused, 'answer')} and asked {asked:,}.")
    if results.report:
        yield Line(f"Report: {results.report}", "dim")


def published_blocks(tables: Iterable[PublishedTable]) -> Iterator[Block]:
    columns = ["rank", "sequencing", "cloze", "prediction", "mean"]
    for table in tables:
        rows = []
        for line in table.lines:
            figures = [str(line.rank), *map(plain_percent, line.tasks.values()), plain_percent(line.mean)]
            name = excerpt(line.model, 60) + (" (this run)" if line.run_id else "")
            rows.append(RankedRow(name, dict(zip(columns, figures, strict=True))))
        yield Gap()
        yield Heading(f"Release {table.release} among the published scores, each a mean over domains")
        yield ranking_table("model", columns, rows)
        for line in table.lines:
            if line.run_id:
                yield Line(f"{line.model} is number {line.rank} of {len(rows)}.", "bold cyan")
        yield from warning_lines(table.warnings)


def published_figures(tables: Iterable[PublishedTable]) -> Table:
    rows: list[list[Cell]] = []
    for table in tables:
        for line in table.lines:
            rows.append([table.release, line.rank, line.model, line.run_id, *line.tasks.values(), line.mean])
    return Table(["release", "rank", "model", "run_id", "S", "C", "P", "mean"], rows)
