"""Draw the report's figures with Matplotlib: as SVG that follows the page's theme, or as files of their own.

A plotting script would add megabytes to every report, and show nothing in a mail.
"""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, BinaryIO, NamedTuple

import matplotlib
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from rolleval.report.cells import Estimate
from rolleval.results import BITS_PER_BYTE, Calibration, LetterResult
from rolleval.text import dollars, excerpt, shortened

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

SERIES = 8

_MARKERS = "osD^vPX*"
_ROW_HEIGHT = 22
_MEMORISED = "memorised keys"
_RING: dict[str, Any] = {
    "marker": "o",
    "markersize": 14,
    "fillstyle": "none",
    "linestyle": "none",
    "color": COLOURS["ink"],
    "clip_on": False,
}

Series = Mapping[str, Mapping[str, Estimate | None]]
"""The estimates to draw, by the series' name and then by their label on the axis."""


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


class Bounds(NamedTuple):
    chance: float | None
    ceiling: float | None


def intervals(
    title: str, series: Series, bounds: Mapping[str, Bounds] = {}, *, is_change: bool = False, spans_all: bool = False
) -> Markup:
    """Draw a row for each label, with each series' value and interval."""
    labels = list(dict.fromkeys(label for estimates in series.values() for label in estimates))
    ticks = shortened(labels, 23)

    def draw(axes: Axes) -> None:
        for number, (name, estimates) in enumerate(series.items()):
            shift = (number - (len(series) - 1) / 2) * 0.75 / len(series)
            points = _shifted([estimates.get(label) for label in labels], shift)
            _plot(axes, number, name, points, is_vertical=False)
        for side, marker in (("chance", "|"), ("ceiling", "<")):
            marks = [(getattr(bounds[label], side), row) for row, label in enumerate(labels) if label in bounds]
            marks = [(100 * value, row) for value, row in marks if value is not None]
            if marks:
                style: dict[str, Any] = {
                    "color": COLOURS["muted"],
                    "markersize": 14 if marker == "|" else 7,
                    "markeredgewidth": 1.4,
                }
                axes.plot(*zip(*marks, strict=True), marker, fillstyle="none", label=side, clip_on=False, **style)
        axes.set_yticks(range(len(labels)), ticks)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.grid(axis="x")
        axes.xaxis.set_major_locator(_ticks(5))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:+g}" if is_change and value else f"{value:g}")
        )
        axes.set_xlabel("percentage points" if is_change else "percent")
        if is_change:
            axes.axvline(0, color=COLOURS["muted"], linewidth=1)
        elif spans_all:
            axes.set_xlim(0, 100)

    legend = _legend(series, None) + [
        side for side in Bounds._fields if any(getattr(of_label, side) for of_label in bounds.values())
    ]
    height = len(labels) * max(_ROW_HEIGHT, 11 * len(series) + 6)
    return _svg(title, draw, height, CHAR_WIDTH * max(map(len, ticks)) + 14, legend)


def trend(
    title: str,
    series: Series,
    chance: float | None = None,
    cutoffs: Mapping[str, float] = {},
    memorised: Mapping[str, Sequence[str]] = {},
) -> Markup:
    """Draw each series over time.

    `cutoffs` has a series' cutoff, counted in steps of the axis, and `memorised` its steps whose keys the model knows.
    """
    steps = sorted({step for estimates in series.values() for step in estimates})
    has_one_cutoff = cutoffs.keys() == series.keys() and len(set(cutoffs.values())) == 1

    def draw(axes: Axes) -> None:
        for number, (name, estimates) in enumerate(series.items()):
            shift = (number - (len(series) - 1) / 2) * min(0.05, 0.3 / len(series))
            points = _shifted([estimates.get(step) for step in steps], shift)
            _plot(axes, number, name, points, is_vertical=True)
            flagged = [estimates.get(step) if step in memorised.get(name, ()) else None for step in steps]
            for position, estimate in _shifted(flagged, shift):
                axes.plot(position, 100 * estimate.value, label=_MEMORISED, **_RING)
            if name in cutoffs and not has_one_cutoff:
                colour = COLOURS[f"s{number % SERIES}"]
                axes.axvline(cutoffs[name] + shift / 2, color=colour, linewidth=1.6, linestyle=":")
        if chance is not None:
            axes.axhline(100 * chance, color=COLOURS["muted"], linewidth=1, linestyle="--", label="chance")
        cutoff_style: dict[str, Any] = {
            "color": COLOURS["muted"],
            "linewidth": 1.6,
            "linestyle": ":",
            "label": "cutoff",
        }
        if has_one_cutoff:
            axes.axvline(max(cutoffs.values()), **cutoff_style)
        elif cutoffs:
            # Each series has a line in its own colour, and this empty one stands for them in the legend.
            axes.plot([], [], **cutoff_style)
        every = -(-len(steps) // 4)
        axes.set_xticks(range(0, len(steps), every), [excerpt(step, 10) for step in steps[::every]])
        axes.set_xlim(-0.55, len(steps) - 0.45)
        _percent_axis(axes, "acc, percent")

    legend = _legend(series, chance)
    if cutoffs:
        legend.append("cutoff")
    if any(memorised.values()):
        legend.append(_MEMORISED)
    return _svg(title, draw, 170, 58, legend)


def by_step(
    title: str,
    metric: str,
    series: Mapping[str, Sequence[tuple[int, Estimate]]],
    best: int,
    chance: float | None = None,
) -> Markup:
    """Draw a metric over a training run, with a line at the step whose `acc` is best."""
    steps = [step for points in series.values() for step, _ in points]

    def draw(axes: Axes) -> None:
        for number, (name, points) in enumerate(series.items()):
            shift = (number - (len(series) - 1) / 2) * (max(steps) - min(steps)) / 100
            _plot(axes, number, name, [(step + shift, estimate) for step, estimate in points], is_vertical=True)
        if chance is not None:
            axes.axhline(100 * chance, color=COLOURS["muted"], linewidth=1, linestyle="--", label="chance")
        axes.axvline(best, color=COLOURS["muted"], linewidth=1.2, linestyle=":", label="best acc")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
        axes.set_xlabel("step")
        _percent_axis(axes, "bits per byte" if metric == BITS_PER_BYTE else "acc, percent")
        if metric == BITS_PER_BYTE:
            # The points were drawn as percentages.
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / 100:g}"))

    return _svg(title, draw, 170, 64, [*_legend(series, chance), "best acc"])


def letters(title: str, counts: Mapping[str, LetterResult]) -> Markup:
    total = sum(letter.keyed for letter in counts.values())

    def draw(axes: Axes) -> None:
        for shift, side, is_filled in ((-0.2, "chosen", True), (0.2, "keyed", False)):
            shares = [100 * getattr(letter, side) / total for letter in counts.values()]
            positions = [index + shift for index in range(len(counts))]
            colour = COLOURS["s0" if is_filled else "muted"]
            axes.bar(positions, shares, 0.36, label=side, color=colour, edgecolor=colour, linewidth=1.4, fill=is_filled)
        axes.set_xticks(range(len(counts)), list(counts))
        _percent_axis(axes, "percent of answers")

    return _svg(title, draw, 130, 58, ["chosen", "keyed"])


def calibration(title: str, figures: Calibration) -> Markup:
    def draw(axes: Axes) -> None:
        axes.plot([0, 100], [0, 100], color=COLOURS["muted"], linewidth=1, linestyle="--", label="calibrated")
        _plot(axes, 0, "this model", [(100 * one.confidence, one.acc) for one in figures.bins], is_vertical=True)
        axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="probability of its choice, percent")
        _percent_axis(axes, "acc, percent")

    return _svg(title, draw, 170, 58, ["this model", "calibrated"])


def against_cost(title: str, unit: str, points: Mapping[str, tuple[float, Estimate]]) -> Markup:
    """Draw each run's accuracy against its cost, whose `unit` is "dollars" or "tokens"."""

    def draw(axes: Axes) -> None:
        for number, (name, point) in enumerate(points.items()):
            _plot(axes, number, name, [point], is_vertical=True)
        costs = [cost for cost, _ in points.values()]
        if min(costs) > 0 and max(costs) > 20 * min(costs):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(numticks=5))
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.set_xlim(0, 1.15 * max(costs) or 1)
            axes.xaxis.set_major_locator(_ticks(4))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda cost, _: dollars(cost) if unit == "dollars" else f"{cost:,.0f}")
        )
        axes.set_xlabel(f"{unit} for 1,000 answers")
        _percent_axis(axes, "acc, percent")

    return _svg(title, draw, 170, 58, list(points))


def heat(share: float) -> Markup:
    """Return a heat map cell's CSS, on a scale that is even in lightness and safe for colour-blind readers."""
    return Markup("background:{};color:{}").format(*_heat_colours(share))


def heat_map(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[Estimate | None]]) -> Drawing:
    def draw(axes: Axes) -> None:
        for row, cells in enumerate(rows.values()):
            for column, estimate in enumerate(cells):
                if estimate:
                    fill, ink = _heat_colours(estimate.value)
                    axes.bar(column, 0.94, 0.98, bottom=row - 0.47, color=fill)
                    axes.text(column, row, f"{100 * estimate.value:.1f}", color=ink, ha="center", va="center")
        axes.set_xticks(range(len(columns)), columns)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel="acc, percent")

    return Drawing(title, draw, 26 * len(rows), 70, [])


def _heat_colours(share: float) -> tuple[str, str]:
    red, green, blue, _ = matplotlib.colormaps["viridis"](share)
    is_light = 0.2126 * red**2.2 + 0.7152 * green**2.2 + 0.0722 * blue**2.2 > 0.18
    return matplotlib.colors.to_hex((red, green, blue)), "#000" if is_light else "#fff"


def _plot(axes: Axes, number: int, name: str, points: Sequence[tuple[float, Estimate]], *, is_vertical: bool) -> None:
    positions = [position for position, _ in points]
    values, lows, highs = ([100 * getattr(estimate, end) for _, estimate in points] for end in ("value", "low", "high"))
    colour = COLOURS[f"s{number % SERIES}"]
    marker = _MARKERS[(number + number // SERIES) % SERIES]
    (axes.vlines if is_vertical else axes.hlines)(positions, lows, highs, color=colour, linewidth=1.8)
    line = "-" if is_vertical and len(points) > 1 else "none"
    both = (positions, values) if is_vertical else (values, positions)
    axes.plot(
        *both, marker=marker, markersize=5.5, linestyle=line, linewidth=1.2, color=colour, label=name, clip_on=False
    )


def _ticks(most: int) -> MaxNLocator:
    return MaxNLocator(most, steps=[1, 2, 2.5, 5, 10])


def _percent_axis(axes: Axes, label: str) -> None:
    axes.grid(axis="y")
    axes.yaxis.set_major_locator(_ticks(4))
    axes.set_ylabel(label)


def _svg(title: str, draw: Callable[[Axes], None], height: float, left: float, legend: Sequence[str]) -> Markup:
    return for_page(Drawing(title, draw, height, left, legend))


def _shifted(estimates: Sequence[Estimate | None], shift: float) -> list[tuple[float, Estimate]]:
    """Place each known estimate a little beside its position, so that the series do not hide each other."""
    return [(position + shift, estimate) for position, estimate in enumerate(estimates) if estimate]


def _legend(series: Mapping[str, object], chance: float | None) -> list[str]:
    """A single series needs no name."""
    names = list(series) if len(series) > 1 else []
    if chance is not None:
        names.append("chance")
    return names
