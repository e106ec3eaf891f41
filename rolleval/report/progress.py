"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rolleval.pipeline.attempt import Phase, Progress
from rolleval.report.terminal import say

_PHASES: dict[Phase, str] = {
    "starting": "Starting Prefect",
    "planning": "Finding the missing answers",
    "joining": "Joining Ray",
    "loading": "Loading the model",
    "asking": "Asking",
    "scoring": "Scoring",
}
_RATE_SECONDS = 60
_FIRST_LINE_SECONDS = 2
_LONGEST_LINE_SECONDS = 30


class Meter:
    """The rate is that of the last minute, so the time left follows a change of pace."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()

    def describe(self, progress: Progress, now: float) -> str:
        if not self._readings:
            self._readings.append((progress.asking_since, 0))
        if progress.asked != self._readings[-1][1]:
            self._readings.append((now, progress.asked))
        while len(self._readings) > 2 and now - self._readings[1][0] > _RATE_SECONDS:
            self._readings.popleft()
        since, asked_then = self._readings[0]
        rate = (progress.asked - asked_then) / max(now - since, 1e-3)
        left = _clock((progress.to_ask - progress.asked) / rate) if rate else "?"
        accuracy = f"{progress.correct / progress.scored:.1%}" if progress.scored else "-"
        return (
            f"{progress.asked:,}/{progress.to_ask:,}  {rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 2}f} rows/s  "
            f"{left} left  retries {progress.retries:,}  acc {accuracy}"
        )


@contextmanager
def progress_display(console: Console) -> Iterator[Callable[[Progress], None]]:
    if console.is_terminal and not console.is_dumb_terminal:
        bar = _Bar()
        with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
            yield lambda progress: live.update(bar.render(progress), refresh=True)
    else:
        yield _Lines(console).show


class _Bar:
    def __init__(self) -> None:
        self._meter = Meter()
        self._spinner = Spinner("dots")

    def render(self, progress: Progress) -> RenderableType:
        if progress.phase != "asking":
            self._spinner.update(text=Text(_PHASES[progress.phase]))
            return self._spinner
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(ratio=1)
        line.add_column(no_wrap=True)
        figures = Text(self._meter.describe(progress, time.monotonic()))
        line.add_row(ProgressBar(total=progress.to_ask, completed=progress.asked), figures)
        return line


class _Lines:
    """Often at first, then rarely: a job's log should not grow by a line a second."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._meter = Meter()
        self._phase: Phase | None = None
        self._interval: float = _FIRST_LINE_SECONDS
        self._due = 0.0
        self._has_ended = False

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.to_ask and not self._has_ended:
            figures = self._meter.describe(progress, now)
            self._has_ended = progress.phase != "asking"
            if now >= self._due or self._has_ended:
                say(self._console, f"Asked {figures}")
                self._due = now + self._interval
                self._interval = min(1.5 * self._interval, _LONGEST_LINE_SECONDS)
        if progress.phase not in (self._phase, "asking"):
            say(self._console, f"{_PHASES[progress.phase]}…")
        self._phase = progress.phase


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02d}:{second:02d}"
