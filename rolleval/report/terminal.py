"""Print messages and tables on a terminal, which must never obey a character in them."""

import logging
import sys
from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from rolleval.report.tables import Block, Cell, Figure, Gap, Heading, Line, Table, text_of, with_notes
from rolleval.text import printable

WIDTH_IN_A_FILE = 120


def make_console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else WIDTH_IN_A_FILE
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(console: Console, message: str, style: str = "") -> None:
    """Print a message and leave its wrapping to the terminal, so that a command in it can be copied whole."""
    console.print(Text(printable(message), style), soft_wrap=True)


def print_blocks(console: Console, blocks: Iterable[Block]) -> None:
    for block in with_notes(blocks):
        match block:
            case Heading(text):
                say(console, text, "bold")
            case Line(text, style):
                say(console, text, style)
            case Table() if block.has_figures and sum(block.widths(is_stacked=False)) > console.width:
                for part in block.split(console.width):
                    console.print(terminal_table(part, is_stacked=True))
                    console.print()
            case Table():
                console.print(terminal_table(block))
            case Gap():
                console.print()


def terminal_table(table: Table, *, is_stacked: bool = False) -> rich.table.Table:
    lines = box.HORIZONTALS if table.footer else box.SIMPLE_HEAD
    drawn = rich.table.Table(box=lines, show_edge=False, pad_edge=False, collapse_padding=True)
    drawn.header_style = "dim"
    for index, title in enumerate(table.header):
        drawn.add_column(Text(printable(title)), justify="left" if index < table.left else "right", overflow="fold")
    if is_stacked:
        for column, width in zip(drawn.columns, table.widths(is_stacked=True), strict=True):
            column.max_width = width - 2
    for row in table.rows:
        drawn.add_row(*(_text(cell, is_stacked) for cell in row))
    if table.footer:
        drawn.add_section()
    for titles in table.footer:
        drawn.add_row(*(Text(printable(title)) for title in titles), style="dim")
    return drawn


def _text(cell: Cell, is_stacked: bool) -> Text:
    if not isinstance(cell, Figure):
        return Text(printable(text_of(cell)))
    return Text(printable("\n".join(cell.stacked) if is_stacked else str(cell)), "bold" if cell.mark else "")


class NoticeHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(self._console, record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")
        except (OSError, SystemExit):  # rich exits on a closed pipe, and a lost log line must not end a run.
            self._console.quiet = True
