"""Print messages and tables on a terminal, which must never obey a character in them."""

import logging
import sys
from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from rolleval.report.tables import Block, Gap, Heading, Line, Table
from rolleval.text import printable

_WIDTH_IN_A_FILE = 120


def make_console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _WIDTH_IN_A_FILE
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(console: Console, message: str, style: str = "") -> None:
    """Print a message and leave its wrapping to the terminal, so that a command in it can be copied whole."""
    console.print(Text(printable(message), style), soft_wrap=True)


def print_blocks(console: Console, blocks: Iterable[Block]) -> None:
    for block in blocks:
        match block:
            case Heading(text):
                say(console, text, "bold")
            case Line(text, style):
                say(console, text, style)
            case Table():
                console.print(terminal_table(block))
            case Gap():
                console.print()


def terminal_table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    drawn.header_style = "dim"
    header, *rows = table.texts(printable)
    for index, title in enumerate(header):
        drawn.add_column(Text(title), justify="left" if index < table.left else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*map(Text, row))
    return drawn


class NoticeHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(self._console, record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")
        except (OSError, SystemExit):  # rich exits on a closed pipe, and a lost log line must not end a run.
            self._console.quiet = True
