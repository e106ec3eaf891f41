"""Show progress on standard error, as a bar on a terminal and as plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rolleval.control import PHASES, Phase, Progress, RateMeter
from rolleval.report.terminal import say
from rolleval.text import clock, dollars, duration, excerpt, rows_a_second

_FIRST_LINE_SECONDS = 2
_LONGEST_LINE_SECONDS = 30
_MOST_RUNS_SHOWN = 12
_ANNOUNCED_ONCE = ("starting", "planning", "scoring", "reporting")
"""Each of a command's runs passes through these phases, and they are short."""


class Meter:
    """Describes progress in a line."""

    def __init__(self) -> None:
        self._meter = RateMeter()
        self._progress: Progress | None = None

    def describe(self, progress: Progress, now: float) -> str:
        counts = progress.counts
        if progress is not self._progress:
            self._progress = progress
            self._meter = RateMeter()
        rate = self._meter.rate(counts.done, progress.asking_since, now)
        done, to_ask = progress.of_role
        who = "the judge " if progress.role == "judge" else ""
        figures = [
            f"{who}{done:,}/{to_ask:,}",
            f"{rows_a_second(rate)} rows/s" if rate else "",
            f"{clock(max(0, progress.to_ask - counts.done) / rate)} left" if rate else "",
            f"retries {counts.retries:,}" if counts.retries else "",
            f"acc {counts.correct / counts.scored:.1%}" if counts.scored and progress.role == "model" else "",
            f"{_rounded(counts.tokens)} tokens" if counts.tokens else "",
            f"cost {dollars(counts.dollars)}" if counts.done and progress.is_priced else "",
            f"up to {progress.concurrency:,} at a time" if progress.concurrency else "",
            _wait_in_words(progress),
        ]
        return "  ".join(filter(None, figures))


@contextmanager
def progress_display(console: Console) -> Iterator[Callable[[Progress], None]]:
    if console.is_terminal and not console.is_dumb_terminal:
        bar = _Bar()
        with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
            yield lambda progress: live.update(bar.render(progress), refresh=True)
    else:
        yield ProgressLines(partial(say, console)).show


class _Bar:
    def __init__(self) -> None:
        self._meter = Meter()
        self._spinner = Spinner("dots")

    def render(self, progress: Progress) -> RenderableType:
        if progress.phase != "asking":
            self._spinner.update(text=Text(PHASES[progress.phase]))
            return self._spinner
        figures = Text("Asked " + self._meter.describe(progress, time.monotonic()))
        if progress.runs:
            return Group(figures, _bar_for_each_run(progress))
        return Group(figures, ProgressBar(total=progress.to_ask, completed=progress.counts.done))


def _bar_for_each_run(progress: Progress) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, max_width=30)
    table.add_column()
    table.add_column(no_wrap=True)
    for label, own in progress.runs[:_MOST_RUNS_SHOWN]:
        bar = ProgressBar(total=max(1, own.to_ask), completed=own.counts.done, width=20)
        table.add_row(Text(excerpt(label)), bar, Text(_in_short(own)))
    hidden = progress.runs[_MOST_RUNS_SHOWN:]
    if hidden:
        table.add_row(f"and {len(hidden):,} more")
    return table


def _in_short(progress: Progress) -> str:
    """Describe one of several runs."""
    if progress.phase != "asking":
        return PHASES[progress.phase]
    done, to_ask = progress.of_role
    who = "the judge " if progress.role == "judge" else ""
    return f"{who}{done:,}/{to_ask:,} {_wait_in_words(progress)}".strip()


class ProgressLines:
    """Writes progress often at first and then rarely, so that a job's log does not grow by a line a second."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._meter = Meter()
        self._phase: Phase | None = None
        self._announced: set[Phase] = set()
        self._interval: float = _FIRST_LINE_SECONDS
        self._due = 0.0
        self._has_ended = False

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.phase == "asking" or (progress.to_ask and not self._has_ended):
            figures = self._meter.describe(progress, now)
            self._has_ended = progress.phase != "asking"
            if now >= self._due or self._has_ended:
                self._write(f"Asked {figures}")
                for label, own in progress.runs[:_MOST_RUNS_SHOWN]:
                    self._write(f"  {label}: {_in_short(own)}")
                self._due = now + self._interval
                self._interval = min(1.5 * self._interval, _LONGEST_LINE_SECONDS)
        is_repeated = progress.phase in self._announced and progress.phase in _ANNOUNCED_ONCE
        if progress.phase not in (self._phase, "asking") and not is_repeated:
            self._write(f"{PHASES[progress.phase]}…")
            self._announced.add(progress.phase)
        self._phase = progress.phase


def _wait_in_words(progress: Progress) -> str:
    if progress.is_stopping and progress.in_flight:
        return f"stopping: {progress.in_flight:,} in flight"
    wait = progress.wait
    if not wait:
        return ""
    if wait.seconds is None:
        return f"waiting for {wait.cause}"
    return f"waiting {duration(wait.seconds) if wait.seconds >= 10 else f'{wait.seconds:.1f} s'} for {wait.cause}"


def _rounded(count: int) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= size), (1, ""))
    return f"{count / size:.1f}{unit}" if unit else str(count)
