"""Render a drawing with Matplotlib: as SVG that follows the page's light and dark themes, or as a file of its own."""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, BinaryIO, NamedTuple

import matplotlib
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rolleval.text import shortened

COLOURS = {
    **{"ink": "#1b1f24", "muted": "#58616d", "line": "#dde1e6", "s0": "#0072b2", "s1": "#d55e00", "s2": "#009e73"},
    **{"s3": "#cc79a7", "s4": "#e69f00", "s5": "#56b4e9", "s6": "#1b1f25", "s7": "#8a8000"},
}
"""The light theme's colours. No two are the same, since in the page each is replaced by the variable of its name."""
CHAR_WIDTH = 7.2

_WIDTH = 380
_LEGEND_ROW_HEIGHT = 19
_STYLE: dict[str, Any] = {
    **{name: value for name, value in dict.items(matplotlib.rcParamsDefault) if name != "backend"},
    "svg.fonttype": "none",
    # Publishers refuse PDFs with Matplotlib's usual Type 3 fonts.
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "font.size": 12.5,
    "ytick.major.pad": 7,
    "text.color": COLOURS["ink"],
    "axes.edgecolor": COLOURS["line"],
    "axes.labelcolor": COLOURS["muted"],
    "axes.axisbelow": True,
    "grid.color": COLOURS["line"],
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.{name}": value for axis in "xy" for name, value in (("color", COLOURS["ink"]), ("major.size", 0))},
}
# Matplotlib's settings are global, and the viewer draws on several threads.
_LOCK = threading.Lock()
_FIGURE_NUMBERS = count()


class Drawing(NamedTuple):
    title: str
    draw: Callable[[Axes], None]
    height: float
    left: float
    """The height of the axes, and the room to their left, are in points."""
    legend: Sequence[str]


_collected: ContextVar[list[Drawing] | None] = ContextVar("collected", default=None)


@contextmanager
def collected_figures() -> Iterator[list[Drawing]]:
    """Yield a list that gets every drawing which a page takes meanwhile."""
    drawings: list[Drawing] = []
    token = _collected.set(drawings)
    try:
        yield drawings
    finally:
        _collected.reset(token)


def for_page(drawing: Drawing) -> Markup:
    drawings = _collected.get()
    if drawings is not None:
        drawings.append(drawing)
    with _figure(drawing) as figure:
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    box = f"0 0 {_WIDTH} {figure.get_figheight() * 72:g}"
    opening = f'<svg role="img" aria-label="{escape(drawing.title)}" viewBox="{box}">'
    return Markup(opening + _themed(text.getvalue().partition("</defs>")[2]))


def save_figure(drawing: Drawing, file: BinaryIO, format: str) -> None:
    with _figure(drawing) as figure:
        figure.savefig(file, format=format, dpi=300, bbox_inches="tight", facecolor="white")


@contextmanager
def _figure(drawing: Drawing) -> Iterator[Figure]:
    """Draw a figure. The margins are computed here, since Matplotlib's layout would take most of the time."""
    _, draw, height, left, legend = drawing
    names = shortened(legend, 44)
    columns = max(1, int(_WIDTH // (CHAR_WIDTH * max(map(len, names), default=0) + 30)))
    top = 8
    if names:
        top += 6 + _LEGEND_ROW_HEIGHT * math.ceil(len(names) / columns)
    bottom = 40
    whole = top + height + bottom
    style = {**_STYLE, "svg.hashsalt": str(next(_FIGURE_NUMBERS))}
    with _LOCK, matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        # In SVG, a glyph that Matplotlib lacks does no harm, since the browser draws the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(_WIDTH / 72, whole / 72), dpi=72)
        axes = figure.add_axes((left / _WIDTH, bottom / whole, 1 - (left + 16) / _WIDTH, height / whole))
        draw(axes)
        drawn: list[Any] = [*axes.lines, *axes.containers]
        handles = {artist.get_label(): artist for artist in drawn}
        shown = [(handles[name], label) for name, label in zip(legend, names, strict=True) if name in handles]
        if shown:
            spacing = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1, "borderaxespad": 0}
            figure.legend(*zip(*shown, strict=True), loc="upper left", ncols=columns, frameon=False, **spacing)
        yield figure


def _themed(svg: str) -> str:
    def restyled(tag: re.Match[str]) -> str:
        text = re.sub(r' id="[a-z][\w.]*_\d+"| *font-family:[^;"]*;?', "", tag[0], flags=re.I)
        for name, colour in COLOURS.items():
            text = text.replace(colour, f"var(--{name})")
        return text

    return re.sub(r"<[^<>]*>", restyled, svg)
