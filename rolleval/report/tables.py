"""A table and the lines around it as plain values, and their writers for Markdown, HTML, LaTeX and CSV.

Blocks hold unescaped text, and each writer escapes it for its format. The writer for text is in `terminal.py`.
"""

import codecs
import csv
import html
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from rolleval.text import printable

_MARKDOWN_CODE = re.compile(r"((?<!`)`[^`]+`(?!`))")
_MARKUP = re.compile(r"[\\`*<>&~$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|:(?=//)|(?<=www)\.")
_OPENS_A_BLOCK = re.compile(r"^(\d+(?=[.)])|(?=[-+=\[]))")
_LATEX_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "…": r"\ldots{}", "–": "--", "·": r"\textperiodcentered{}"},
}
_FIGURE_WITH_INTERVAL = re.compile(r"([-+]?[\d.]+) (\[[-+]?[\d.]+, [-+]?[\d.]+\])")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")

Cell = str | float | None


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    left: int = 1
    """So many of the first columns hold words, and are aligned left. The others hold figures."""

    def texts(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Return the header and then each row, with every cell as escaped text."""
        return [[escape("" if cell is None else str(cell)) for cell in row] for row in (self.header, *self.rows)]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Line:
    text: str
    style: str = ""
    """A terminal's style, such as "bold cyan". Other formats take what they can show of it."""


class Gap:
    """An empty line, for the formats that do not set blocks apart by themselves."""


Block = Table | Heading | Line | Gap


def warning_lines(warnings: Iterable[str]) -> list[Line]:
    return [Line(f"Warning: {warning}", "yellow") for warning in warnings]


def failure_lines(failures: Iterable[str]) -> list[Line]:
    return [Line(f"Failed: {failure}", "red") for failure in failures]


def as_markdown(blocks: Iterable[Block]) -> str:
    parts: list[str] = []
    for block in blocks:
        match block:
            case Heading(text):
                parts.append(f"{'###' if parts else '##'} {_markdown_line(text)}")
            case Line(text, style) if "bold" in style:
                parts.append(f"**{_markdown_line(text)}**")
            case Line(text, style) if "yellow" in style:
                parts.append(f"> {_markdown_line(text)}")
            case Line(text):
                parts.append(_markdown_line(text))
            case Table():
                header, *rows = block.texts(markdown_cell)
                rule = ["---"] * block.left + ["---:"] * (len(header) - block.left)
                parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)))
    return "\n\n".join(parts) + "\n"


def markdown_cell(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _one_line(text)).replace("|", r"\|")


def _markdown_line(text: str) -> str:
    """Make a text one line that Markdown shows as it is. Code between backticks is left alone."""
    pieces = _MARKDOWN_CODE.split(_one_line(text.replace("   ", " · ")))
    # The split leaves code at the odd places.
    pieces[::2] = [_MARKUP.sub(r"\\\g<0>", piece) for piece in pieces[::2]]
    return _OPENS_A_BLOCK.sub(r"\1\\", "".join(pieces))


def as_html(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case Heading(text):
                parts.append(f"<h4>{_html_text(text)}</h4>")
            case Line(text, style):
                tag = "span"
                if "bold" in style:
                    tag = "b"
                elif "dim" in style:
                    tag = "small"
                parts.append(f"<p><{tag}>{_html_text(text.replace('   ', ' · '))}</{tag}></p>")
            case Table():
                header, *rows = block.texts(_html_text)
                body = "".join(_html_row(row, block.left) for row in rows)
                parts.append(f"<table><thead>{_html_row(header, len(header))}</thead><tbody>{body}</tbody></table>")
    # Notebooks would take what stands between two dollar signs for TeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_row(cells: list[str], left: int) -> str:
    words = "".join(f"<th>{cell}</th>" for cell in cells[:left])
    figures = "".join(f"<td>{cell}</td>" for cell in cells[left:])
    return f"<tr>{words}{figures}</tr>"


def _html_text(text: str) -> str:
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def as_latex(blocks: Iterable[Block]) -> str:
    """Each table gets the last heading as its caption. Lines of text become comments, so that no warning is lost."""
    lines = [r"% These tables need \usepackage{booktabs}."]
    caption = ""
    for block in blocks:
        if isinstance(block, Heading):
            caption = _latex_text(block.text)
        match block:
            case Heading(text) | Line(text):
                lines.append(f"% {_latex_line(text)}")
            case Table():
                header, *rows = [_latex_row(row, block.left) for row in block.texts(_latex_text)]
                alignment = "l" * block.left + "r" * (len(block.header) - block.left)
                lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
                lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
                lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
            case Gap():
                lines.append("")
    return "\n".join(lines) + "\n"


def _latex_row(texts: list[str], left: int) -> str:
    cells = []
    for index, text in enumerate(texts):
        figure = _FIGURE_WITH_INTERVAL.fullmatch(text)
        if figure and index >= left:
            cells.append(rf"{figure[1]} {{\scriptsize {figure[2]}}}".replace("-", "$-$"))
        elif text.startswith(("[", "*", "(")):
            # After the end of a row, LaTeX would take a bracket or a star for an argument.
            cells.append("{}" + text)
        else:
            cells.append(text)
    return " & ".join(cells) + r" \\"


def _latex_text(text: str) -> str:
    return "".join(_LATEX_COMMANDS.get(character, character) for character in _latex_line(text))


def _latex_line(text: str) -> str:
    # TeX reads ^^M as a line's end, even where that ends a comment.
    return _one_line(text).replace("^^", "^ ^")


def as_csv(table: Table) -> bytes:
    """A row that is shorter than the header ends in empty cells."""
    content = io.BytesIO()
    write_rows = csv_writer(content, table.header)
    for row in table.rows:
        empty_cells = [None] * (len(table.header) - len(row))
        write_rows([[*row, *empty_cells]])
    return content.getvalue()


def csv_writer(sink: BinaryIO, header: Iterable[str]) -> Callable[[Iterable[Iterable[Cell]]], None]:
    """Write the header, and return a function that adds rows, for tables that are too large to hold."""

    def write(rows: Iterable[Iterable[Cell]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(map(_csv_cell, row) for row in rows)
        sink.write(text.getvalue().encode())

    # Without the byte order mark, Excel reads Cyrillic in the system's legacy encoding.
    sink.write(codecs.BOM_UTF8)
    write([header])
    return write


def _csv_cell(value: Cell) -> Cell:
    """Make a value safe for a spreadsheet. A leading apostrophe keeps text from being run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value.replace("\r\n", "\n"))
    return f"'{text}" if text.startswith("\t") or text.lstrip().startswith(_FORMULA_STARTS) else text


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
