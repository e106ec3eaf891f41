"""Consoles on which other people's text stays text."""

import logging
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rolleval.text import printable

_WIDTH_IN_A_FILE = 120


def make_console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _WIDTH_IN_A_FILE
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(console: Console, message: str, style: str = "") -> None:
    """Lines are left for the terminal to wrap, so that a command in one can be copied whole."""
    console.print(Text(printable(message), style), soft_wrap=True)


def print_table(console: Console, header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="dim")
    for place, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(table)


class NoticeHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(self._console, record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")
        except (OSError, SystemExit):  # rich exits on a closed pipe; a notice is not worth a run
            self._console.quiet = True
