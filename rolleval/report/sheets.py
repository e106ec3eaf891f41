"""Lines and tables, on a terminal, as Markdown or in a notebook. In all, other people's text stays text."""

import re
from collections.abc import Sequence
from html import escape
from typing import Protocol

from rich.console import Console

from rolleval.report.terminal import print_table, say
from rolleval.text import printable

_CODE = re.compile(r"((?<!`)`[^`]+`(?!`))")
_MARKUP = re.compile(r"[\\`*<>&~$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|:(?=//)|(?<=www)\.")
_OPENS_A_BLOCK = re.compile(r"^(\d+(?=[.)])|(?=[-+=\[]))")


class Sheet(Protocol):
    def heading(self, text: str) -> None: ...

    def line(self, text: str, style: str = "") -> None: ...

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
        """The first `left` columns hold words, and the others figures."""

    def gap(self) -> None: ...


class TerminalSheet:
    def __init__(self, console: Console) -> None:
        self._console = console

    def heading(self, text: str) -> None:
        say(self._console, text, "bold")

    def line(self, text: str, style: str = "") -> None:
        say(self._console, text, style)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
        print_table(self._console, header, rows, left)

    def gap(self) -> None:
        self._console.print()


class MarkdownSheet:
    def __init__(self) -> None:
        self._blocks: list[str] = []

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"

    def heading(self, text: str) -> None:
        self._blocks.append(f"{'###' if self._blocks else '##'} {escaped(text)}")

    def line(self, text: str, style: str = "") -> None:
        words = escaped(text.replace("   ", " · "))
        self._blocks.append(f"**{words}**" if "bold" in style else f"> {words}" if "yellow" in style else words)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
        head, *body = ([escaped(cell, in_table=True) for cell in row] for row in (header, *rows))
        rule = ["---" if place < left else "---:" for place in range(len(header))]
        self._blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *body)))

    def gap(self) -> None:
        """Blocks stand apart anyway."""


class HtmlSheet:
    def __init__(self) -> None:
        self._blocks: list[str] = []

    def __str__(self) -> str:
        # Notebooks would take what stands between two dollar signs for TeX.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(self._blocks)}</div>'

    def heading(self, text: str) -> None:
        self._blocks.append(_tagged("h4", text))

    def line(self, text: str, style: str = "") -> None:
        tag = "b" if "bold" in style else "small" if "dim" in style else "span"
        self._blocks.append(f"<p>{_tagged(tag, text.replace('   ', ' · '))}</p>")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
        head = "".join(_tagged("th", cell) for cell in header)
        cells = ([_tagged("th" if place < left else "td", cell) for place, cell in enumerate(row)] for row in rows)
        body = "".join(f"<tr>{''.join(own)}</tr>" for own in cells)
        self._blocks.append(f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>")

    def gap(self) -> None:
        """Blocks stand apart anyway."""


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>{escape(printable(text)).replace('$', '<span>$</span>')}</{tag}>"


def escaped(text: str, *, in_table: bool = False) -> str:
    """What stands between backticks is text already."""
    line = " ".join(printable(text).split())
    if in_table:
        return _MARKUP.sub(r"\\\g<0>", line).replace("|", r"\|")
    pieces = (own if place % 2 else _MARKUP.sub(r"\\\g<0>", own) for place, own in enumerate(_CODE.split(line)))
    return _OPENS_A_BLOCK.sub(r"\1\\", "".join(pieces))
