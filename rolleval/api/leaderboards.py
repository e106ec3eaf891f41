"""The public function `leaderboard`, which gives the table of a file's models, or of some runs."""

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field
from rich.console import Console

from rolleval.analysis.score_table import rows_by_label, table_of
from rolleval.api.reading import Location, store_at
from rolleval.command_results import ScoreTable
from rolleval.datasets.catalog import SAMPLE
from rolleval.errors import InputError, NoSuchRunError, did_you_mean
from rolleval.report.rankings import leaderboard_blocks, leaderboard_figures, table_of_board
from rolleval.report.score_table import TITLE, score_table_blocks, score_table_figures
from rolleval.report.tables import Block, Table, as_csv, as_html, as_html_page, as_latex, as_markdown
from rolleval.report.terminal import WIDTH_IN_A_FILE, print_blocks
from rolleval.runs.cards import card_of, manifests_named, rows_of_file, weightings_of
from rolleval.runs.run import Run, open_run
from rolleval.store.files import Store
from rolleval.store.leaderboards import Leaderboard, read_leaderboard

PageFormat = Literal["text", "markdown", "csv", "latex", "html"]


class ModelTable(ScoreTable):
    """Models by benchmarks, as `--json` prints them. It shows itself in a notebook, and has every format."""

    board: Leaderboard | None = Field(default=None, exclude=True, repr=False)
    """The leaderboard that the table is of, if rolls keep one."""

    def render(self, format: PageFormat = "text") -> str:
        """Return what `rolleval leaderboard --format` prints."""
        if format == "markdown":
            return as_markdown(self.blocks())
        if format == "latex":
            return as_latex(self.blocks())
        if format == "html":
            return as_html_page(TITLE, self.blocks())
        if format == "csv":
            return as_csv(self._figures()).decode()
        if format != "text":
            raise InputError(f"the format must be one of {', '.join(get_args(PageFormat))}, not {format!r}")
        text = io.StringIO()
        print_blocks(Console(file=text, width=WIDTH_IN_A_FILE, force_jupyter=False), self.blocks())
        return text.getvalue()

    def blocks(self) -> Iterator[Block]:
        return leaderboard_blocks(self.board, self) if self.board else score_table_blocks(self)

    def _figures(self) -> Table:
        return leaderboard_figures(self.board, self) if self.board else score_table_figures(self)

    def __str__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return as_html(self.blocks())


def leaderboard(*what: Location, store: Location | None = None) -> ModelTable:
    """Return the table of a file's models, of a leaderboard in the store, or of some runs. It asks no model.

    A model's or a run's name stands for its newest run on each benchmark. The default is the latest run.
    """
    references = [os.fspath(reference) for reference in what] or ["latest"]
    files = [reference for reference in references if _is_a_file(reference)]
    if files and len(references) > 1:
        raise InputError(f"give one file or some runs, but not {files[0]} and more")
    if files:
        return _table_of_file(Path(files[0]), store)
    opened = store_at(store)
    names = opened.list("leaderboards")
    if len(references) == 1 and references[0] in names:
        return _table_of_board(opened, references[0])
    card = card_of(opened, "latest") if references == ["latest"] else {}
    if card:
        weightings = weightings_of(run.config for of_model in card.values() for run in of_model)
        return ModelTable(**dict(table_of(card, weightings)))
    try:
        found = [_newest_runs(opened, reference, references) for reference in references]
    except NoSuchRunError as error:
        suggestion = did_you_mean(references[0], names) if len(references) == 1 else ""
        if not suggestion:
            raise
        raise InputError(f"{opened.uri} has no run or leaderboard {references[0]}{suggestion}") from error
    return ModelTable(**dict(table_of(rows_by_label(found))))


def _is_a_file(reference: str) -> bool:
    # A model's name often has a dot, and may be the path of its folder.
    return reference.lower().endswith((".toml", ".json")) or os.path.isfile(reference)  # noqa: PTH113 (Path's raises on a long name)


def _table_of_file(path: Path, location: Location | None) -> ModelTable:
    """Return the table of a file's last `run` or of its rolls, whichever is newer, with the weights that it has now."""
    from rolleval.service.watch_file import read_file

    file = read_file(path, {} if location is None else {"store": location}, needs_a_model=False)
    store = store_at(file.store)
    # The sample stands in for the datasets of a file that leaves them to the flags.
    stated = [model.config for model in file.divided if model.config.benchmarks or model.config.datasets != [SAMPLE]]
    weightings = weightings_of(stated)
    board = read_leaderboard(store, file.name)
    rolled_at = board.updated_at if board else None
    rows = rows_of_file(file.stores, file.name, [model.name for model in file.models], rolled_at)
    if rows:
        return ModelTable(**dict(table_of(rows, weightings)))
    if not board:
        raise InputError(
            f"{store.uri} has no leaderboard {file.name}. `rolleval run --config` or `rolleval roll` makes one"
        )
    if any(model.config.benchmarks for model in file.models):
        board = board.model_copy(update={"weightings": weightings})
    return ModelTable(**dict(table_of_board(store, board)), board=board)


def _table_of_board(store: Store, name: str) -> ModelTable:
    board = read_leaderboard(store, name)
    if not board:
        raise InputError(f"{store.uri} has no leaderboard {name}. `rolleval roll` makes one")
    return ModelTable(**dict(table_of_board(store, board)), board=board)


def _newest_runs(store: Store, reference: str, beside: Sequence[str]) -> Sequence[Run]:
    """Open the newest run that a reference names, and the older ones of that name that have further benchmarks."""
    manifests = list(manifests_named(store, reference, beside))
    newest = open_run(store, manifests[0].run_id)
    found = [newest]
    covered = {selected.name for selected in newest.manifest.benchmarks}
    for manifest in manifests:
        benchmarks = {selected.name for selected in manifest.benchmarks}
        if manifest.name == newest.manifest.name and not benchmarks <= covered:
            found.append(open_run(store, manifest))
            covered |= benchmarks
    return found
