"""A table and the lines around it as plain values, and their writers for Markdown, HTML, LaTeX and CSV.

Blocks hold unescaped text, and each writer escapes it for its format. The writer for text is in `terminal.py`.
"""

import codecs
import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, Literal

from rolleval.text import printable

_MARKDOWN_CODE = re.compile(r"((?<!`)`[^`]+`(?!`))")
_MARKUP = re.compile(r"[\\`*<>&~$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|:(?=//)|(?<=www)\.")
_OPENS_A_BLOCK = re.compile(r"^(\d+(?=[.)])|(?=[-+=\[]))")
_LATEX_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "…": r"\ldots{}", "–": "--", "·": r"\textperiodcentered{}"},
    **{"“": "``", "”": "''", '"': "''", "’": "'", "—": "---", "−": "$-$", "±": r"$\pm$"},
}
_LATEX_RULES = r"\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}"
_LATEX_FIT = (
    r"\providecommand{\fittable}[1]{\ifdefined\resizebox"
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}\else#1\fi}"
)
_LATEX_UNICODE = r"\providecommand{\unicodetext}[2]{\ifdefined\Umathchar#1\else#2\fi}"
_BEYOND_PDFLATEX = re.compile(r"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]+")
"""Without further packages, pdflatex stops at any of these characters."""
_LATEX_CHARS_A_LINE = 140
"""A wider table is divided, since it could not be read once it is scaled to fit."""
_FIGURE_WITH_INTERVAL = re.compile(r"([-+]?[\d.]+) (\[[-+]?[\d.]+, [-+]?[\d.]+\])")
_FOOT_CHARS = 17
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True)
class Figure:
    """A score in a ranking. Each format sets its parts out in its own way."""

    value: str
    interval: str
    mark: Literal["best", "tied", ""] = ""
    note: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.value, self.interval, self.mark, self.note and f"({self.note})"]))

    @property
    def stacked(self) -> list[str]:
        """The lines of a narrow cell."""
        return [f"{self.value} {self.mark}".strip(), self.interval, *([f"({self.note})"] if self.note else [])]


Cell = str | float | Figure | None


@dataclass(frozen=True)
class Line:
    text: str
    style: str = ""
    """A terminal's style, such as "bold cyan". Other formats take what they can show of it."""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    left: int = 1
    """So many of the first columns hold words, and are aligned left. The others hold figures."""
    footer: Sequence[Sequence[str]] = ()
    """These rows say something about the columns, and are set apart below the others."""
    notes: Sequence[Line] = ()
    """These lines are part of the table, so even LaTeX prints them."""

    @property
    def has_figures(self) -> bool:
        return any(isinstance(cell, Figure) for row in self.rows for cell in row)

    def texts(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Return the header and then each row, with every cell as escaped text."""
        return [[escape(text_of(cell)) for cell in row] for row in (self.header, *self.rows)]

    def widths(self, *, is_stacked: bool) -> list[int]:
        """Return the characters that each column needs, with the gap to the next. Stacked, notes and feet may wrap."""

        def width(cell: Cell) -> int:
            if is_stacked and isinstance(cell, Figure):
                return max(map(len, [*cell.stacked[:2], *f"({cell.note})".split()]))
            return len(text_of(cell))

        feet = [[text[:_FOOT_CHARS] if is_stacked else text for text in row] for row in self.footer]
        return [2 + max(map(width, column)) for column in zip(self.header, *self.rows, *feet, strict=True)]

    def split(self, most_chars: int) -> list["Table"]:
        """Divide the columns among tables that fit a line when their figures are stacked. Each has the first column."""
        widths = self.widths(is_stacked=True)
        groups = [[0]]
        for index in range(1, len(widths)):
            if len(groups[-1]) > 1 and sum(widths[own] for own in groups[-1]) + widths[index] > most_chars:
                groups.append([0])
            groups[-1].append(index)
        return [
            replace(
                self,
                header=[self.header[index] for index in group],
                rows=[[row[index] for index in group] for row in self.rows],
                footer=[[row[index] for index in group] for row in self.footer if any(row[own] for own in group[1:])],
                left=min(self.left, len(group)),
            )
            for group in groups
        ]


def text_of(cell: Cell) -> str:
    return "" if cell is None else str(cell)


@dataclass(frozen=True)
class Heading:
    text: str


class Gap:
    """An empty line, for the formats that do not set blocks apart by themselves."""


Block = Table | Heading | Line | Gap


def warning_lines(warnings: Iterable[str]) -> list[Line]:
    return [Line(f"Warning: {warning}", "yellow") for warning in warnings]


def failure_lines(failures: Iterable[str]) -> list[Line]:
    return [Line(f"Failed: {failure}", "red") for failure in failures]


def with_notes(blocks: Iterable[Block]) -> Iterator[Block]:
    """Put each table's notes after it, for the formats that print them like any other line."""
    for block in blocks:
        yield block
        if isinstance(block, Table):
            yield from block.notes


def as_markdown(blocks: Iterable[Block]) -> str:
    parts: list[str] = []
    for block in with_notes(blocks):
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
                header, *rows = [list(map(_markdown_of, row)) for row in (block.header, *block.rows, *block.footer)]
                rule = ["---"] * block.left + ["---:"] * (len(header) - block.left)
                parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)))
    return "\n\n".join(parts) + "\n"


def _markdown_of(cell: Cell) -> str:
    text = markdown_cell(text_of(cell))
    return text.replace(cell.value, f"**{cell.value}**", 1) if isinstance(cell, Figure) and cell.mark else text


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
    for block in with_notes(blocks):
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
                head = _html_row(block.header, len(block.header))
                words = 1 if block.footer else block.left
                body = "".join(_html_row(row, words) for row in block.rows)
                foot = "".join(_html_row(row, words) for row in block.footer)
                parts.append(
                    f"<table><thead>{head}</thead><tbody>{body}</tbody>{foot and f'<tfoot>{foot}</tfoot>'}</table>"
                )
    # Notebooks would take what stands between two dollar signs for TeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_html_page(title: str, blocks: Iterable[Block]) -> str:
    style = (
        "body{font:15px/1.5 system-ui,sans-serif;margin:1rem}table{border-collapse:collapse}"
        "th,td{padding:.2rem .6rem;text-align:left;vertical-align:top}thead,tbody{border-bottom:1px solid gray}"
        "tfoot{font-size:.85em;color:#58616d}tbody th,tfoot th{font-weight:normal}"
    )
    head = f'<meta charset="utf-8"><title>{html.escape(printable(title))}</title><style>{style}</style>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{as_html(blocks)}</body></html>\n'


def _html_of(cell: Cell) -> str:
    if not isinstance(cell, Figure):
        return _html_text(text_of(cell))
    first, *others = map(_html_text, cell.stacked)
    return " <br>".join([f"<b>{first}</b>" if cell.mark else first, *(f"<small>{line}</small>" for line in others)])


def _html_row(row: Sequence[Cell], left: int) -> str:
    cells = list(map(_html_of, row))
    words = "".join(f"<th>{cell}</th>" for cell in cells[:left])
    figures = "".join(f"<td>{cell}</td>" for cell in cells[left:])
    return f"<tr>{words}{figures}</tr>"


def _html_text(text: str) -> str:
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def as_latex(blocks: Iterable[Block]) -> str:
    """Each table gets the last heading as its caption. Lines of text become comments, so that no warning is lost."""
    lines = []
    caption = ""
    for block in blocks:
        if isinstance(block, Heading):
            caption = _latex_text(block.text)
        match block:
            case Heading(text) | Line(text):
                lines.append(f"% {_latex_line(text)}")
            case Table():
                lines += _latex_table(block, caption)
            case Gap():
                lines.append("")
    opening = [
        r"% These tables need no package, but booktabs draws their rules and graphicx makes them fit.",
        _LATEX_RULES,
        _LATEX_FIT,
    ]
    if any(r"\unicodetext{" in line for line in lines):
        opening += [
            "% For some characters here, use lualatex with a font that has them. pdflatex prints their codes.",
            _LATEX_UNICODE,
        ]
    return "\n".join([*opening, *lines]) + "\n"


def _latex_table(table: Table, caption: str) -> Iterator[str]:
    yield from (r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}", rf"\caption{{{caption}}}")
    for part in table.split(_LATEX_CHARS_A_LINE) if table.has_figures else [table]:
        alignment = "l" * part.left + "r" * (len(part.header) - part.left)
        yield from (rf"\smallskip\fittable{{\begin{{tabular}}{{{alignment}}}", r"\toprule")
        yield _latex_row(part.header, part.left)
        yield r"\midrule"
        yield from (_latex_row(row, part.left) for row in part.rows)
        if part.footer:
            yield r"\midrule"
            yield from (_latex_row(row, part.left) for row in part.footer)
        yield from (r"\bottomrule", r"\end{tabular}}\par")
    if table.notes:
        yield r"\smallskip\raggedright"
        yield from (rf"{_latex_text(note.text.replace('`', ''))}\par" for note in table.notes)
    yield r"\end{table}"


def _latex_figure(figure: Figure) -> str:
    first = _latex_text(figure.stacked[0])
    lines = [rf"\textbf{{{first}}}" if figure.mark else first, rf"{{\scriptsize {figure.interval}}}"]
    if figure.note:
        lines += [
            rf"{{\scriptsize {_latex_text(line)}}}"
            for line in textwrap.wrap(f"({figure.note})", 22, break_long_words=False)
        ]
    return r"\begin{tabular}[t]{@{}l@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _latex_row(row: Sequence[Cell], left: int) -> str:
    cells = []
    for index, cell in enumerate(row):
        text = _latex_text(text_of(cell))
        figure = _FIGURE_WITH_INTERVAL.fullmatch(text)
        if isinstance(cell, Figure):
            cells.append(_latex_figure(cell))
        elif figure and index >= left:
            cells.append(rf"{figure[1]} {{\scriptsize {figure[2]}}}".replace("-", "$-$"))
        elif text.startswith(("[", "*", "(")):
            # After the end of a row, LaTeX would take a bracket or a star for an argument.
            cells.append("{}" + text)
        else:
            cells.append(text)
    return " & ".join(cells) + r" \\"


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX_COMMANDS.get(character, character) for character in _latex_line(text))
    return _BEYOND_PDFLATEX.sub(lambda match: rf"\unicodetext{{{match[0]}}}{{{_code_points(match[0])}}}", escaped)


def _code_points(text: str) -> str:
    return f"(U+{' '.join(f'{ord(character):04X}' for character in text)})"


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
