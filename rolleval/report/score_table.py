"""Lay out the table of models by benchmarks, for each format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from rolleval.command_results import Asked, ScoreTable, TableColumn, TableRow, TableScore
from rolleval.report.cells import finding_note, interval_cells, plain_percent
from rolleval.report.tables import (
    Block,
    Cell,
    Figure,
    Heading,
    Line,
    Table,
)
from rolleval.text import shortened

TITLE = "Scores of the models"

_NAME_CHARS = 40
_NO_FIGURE = "-"

_Mark = Literal["best", "tied", ""]


def score_table_blocks(scores: ScoreTable, title: str = TITLE) -> Iterator[Block]:
    """Lay the table out for people. Each column's foot says how its benchmark was asked."""
    yield Heading(title)
    header = ["model", *(column.name for column in scores.columns), "overall"]
    names = shortened([row.name for row in scores.table], _NAME_CHARS)
    rows = [
        [name, *(cell_of(scores, row, column) for column in scores.columns), overall_cell(scores, row)]
        for name, row in zip(names, scores.table, strict=True)
    ]
    footer = [[title, *cells, ""] for title, cells in footer_of(scores).items()]
    notes = [Line(legend_of(scores), "dim"), *(Line(warning, "yellow") for warning in scores.warnings)]
    yield Table(header, rows, left=len(header), footer=footer, notes=notes)


def legend_of(scores: ScoreTable) -> str:
    legend = "Scores are percentages, with their 95% intervals. Overall is the benchmarks' weighted mean."
    if len(scores.table) > 1:
        legend += " Tied: no paired test tells the model from the best."
    return legend


def cell_of(scores: ScoreTable, row: TableRow, column: TableColumn) -> Figure | str:
    score = row.scores[column.name]
    asked = row.asked.get(column.name)
    if not asked:
        return _NO_FIGURE
    if not score:
        return "unscored" if asked.complete else "incomplete"
    notes = [*own_ways(scores, row, column), finding_note(asked.memorised_releases)]
    return _figure(score, mark_of(scores, row, column), notes)


def own_ways(scores: ScoreTable, row: TableRow, column: TableColumn) -> list[str]:
    """Say what sets a score apart from most in its column: how it was asked for, and that it has no rank."""
    asked = row.asked[column.name]
    score = row.scores[column.name]
    times = Counter(words for other in _asked_in(scores, column) for words in other.in_words)
    half = len(_asked_in(scores, column)) / 2
    ways = [words for words in asked.in_words if times[words] <= half]
    if asked.is_behind:
        ways.append("behind")
    elif score and score.standing == "not ranked":
        ways.append(score.standing)
    return ways


def overall_cell(scores: ScoreTable, row: TableRow) -> Figure | str:
    if not row.overall:
        return _NO_FIGURE if row.asked else "unfinished"
    is_contaminated = any(row.asked[column.name].memorised_releases for column in scores.columns if column.weight)
    return _figure(row.overall, mark_of(scores, row), ["contaminated"] if is_contaminated else [])


def mark_of(scores: ScoreTable, row: TableRow, column: TableColumn | None = None) -> _Mark:
    """Mark a model's score in a column, or else its overall figure. The only one that is ranked is not the best."""
    figures = {other.name: other.scores[column.name] if column else other.overall for other in scores.table}
    ranked = [figure for figure in figures.values() if figure and figure.ranks]
    score = figures[row.name]
    if len(ranked) > 1 and score and (score.standing == "best" or score.standing == "tied"):
        return score.standing
    return ""


def footer_of(scores: ScoreTable) -> dict[str, list[str]]:
    """Return what each column's models have in common, by its title. Where they differ, it names all that occur."""
    columns = scores.columns
    asked = [_asked_in(scores, column) for column in columns]
    footer: dict[str, list[str]] = {
        "metric": [column.metric for column in columns],
        "shots": [_any_of(str(own.shots) for own in of_column) + "-shot" for of_column in asked],
        "method": [_any_of(own.method for own in of_column) for of_column in asked],
        "protocol": [_any_of(own.protocol.title for own in of_column) for of_column in asked],
        "also": [", ".join(_shared_ways(of_column)) for of_column in asked],
        "rows": [_rows(of_column) for of_column in asked],
        "weight": [f"{column.weight:g}" for column in columns],
    }
    return {title: cells for title, cells in footer.items() if any(cells)}


def _figure(score: TableScore, mark: _Mark, notes: Iterable[str]) -> Figure:
    interval = f"[{plain_percent(score.low)}, {plain_percent(score.high)}]"
    return Figure(plain_percent(score.value), interval, mark, ", ".join(filter(None, notes)))


def _asked_in(scores: ScoreTable, column: TableColumn) -> list[Asked]:
    """Return how a column's scores were asked for or, if it has none, how its runs were."""
    rows = [row for row in scores.table if row.scores[column.name]] or scores.table
    return [row.asked[column.name] for row in rows if column.name in row.asked]


def _any_of(values: Iterable[str]) -> str:
    return " or ".join(sorted(set(values)))


def _shared_ways(asked: Sequence[Asked]) -> list[str]:
    return [way for way in asked[0].ways if all(way in other.ways for other in asked)]


def _rows(asked: Sequence[Asked]) -> str:
    fewest = min(own.rows for own in asked)
    most = max(own.rows for own in asked)
    return f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"


def score_table_figures(scores: ScoreTable) -> Table:
    """Lay the table out for CSV, with a row for each model and its figures as unrounded shares."""
    of_a_score = ("", " low", " high", " standing")
    of_a_run = ("metric", "weight", "shots", "method", "protocol", "also", "rows", "memorised_releases", "run_id")
    header = ["model", "state", *(f"overall{ending}" for ending in of_a_score)]
    for column in scores.columns:
        header += [f"{column.name}{ending}" for ending in of_a_score]
        header += [f"{column.name} {title}" for title in of_a_run]
    rows = []
    for row in scores.table:
        cells: list[Cell] = [row.name, _state(row), *_score_cells(row.overall)]
        for column in scores.columns:
            cells += _score_cells(row.scores[column.name])
            cells += [column.metric, column.weight, *_run_cells(row.asked.get(column.name))]
        rows.append(cells)
    return Table(header, rows)


def _state(row: TableRow) -> str:
    if not row.asked or not all(asked.complete for asked in row.asked.values()):
        return "unfinished"
    return "behind" if any(asked.is_behind for asked in row.asked.values()) else "current"


def _score_cells(score: TableScore | None) -> list[Cell]:
    return [*interval_cells(score), score.standing if score else None]


def _run_cells(asked: Asked | None) -> list[Cell]:
    if not asked:
        return [None] * 7
    ways = [asked.shots, asked.method, asked.protocol.title, ", ".join(asked.ways)]
    return [*ways, asked.rows, " ".join(asked.memorised_releases), asked.run_id]
