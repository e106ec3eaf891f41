"""Put a run's state, and the progress of its processes, into words and tables."""

from rolleval.control import PHASES
from rolleval.report.tables import Table
from rolleval.results import Heartbeat, RunResult
from rolleval.text import clock, counted, dollars, dollars_or_dash, excerpt, rows_a_second


def state_line(result: RunResult) -> str:
    done = f"{result.done:,} of {counted(result.rows, 'row')} done"
    cost = f", {dollars(result.dollars)} spent" if result.dollars is not None else ""
    if result.state == "running" and result.complete:
        return "The run is being scored again. These are its scores so far."
    if result.state == "running":
        left = [process.seconds_left for process in result.processes if process.seconds_left is not None]
        return f"The run is running: {done}{cost}{f', about {clock(max(left))} left' if left else ''}."
    if result.state == "queued":
        return f"The run is queued, and waits for its jobs to start: {done}{cost}."
    if result.state == "complete":
        return "The run is complete."
    progress = f", with {done}{cost}" if result.done else ""
    return f"The run has {result.state}{progress}. {result.stopped or ''}".rstrip()


def process_table(result: RunResult) -> Table:
    """Make a table with a row for each job part and each Ray worker."""
    rows = []
    for process in result.processes:
        has_parts = any(other.part for other in result.processes)
        name = "run"
        if process.part:
            name = f"part {process.part}"
        elif has_parts and not process.to_ask:
            name = "merge"
        asked = f"{process.asked:,}/{process.to_ask:,}" if process.to_ask else "-"
        left = "-" if process.seconds_left is None else clock(process.seconds_left)
        figures = [asked, _rate(process.rate), dollars_or_dash(process.dollars), left]
        rows.append([name, excerpt(process.machine, 40) or "-", _doing(process), *figures])
        for worker in process.workers:
            figures = [f"{worker.asked:,}", _rate(worker.rate), dollars_or_dash(worker.dollars), ""]
            rows.append(["worker", excerpt(worker.name, 40), "", *figures])
    return Table(["process", "machine", "doing", "asked", "rows/s", "cost", "time left"], rows, left=3)


def _doing(process: Heartbeat) -> str:
    if process.state != "running":
        return "done" if process.state == "complete" else process.state
    if process.phase in ("asking", "queueing") and process.waits_for:
        return f"waiting for {process.waits_for}"
    if process.phase == "asking" and process.role == "judge":
        return "asking the judge"
    words = next((words for phase, words in PHASES.items() if phase == process.phase), process.phase)
    return words[0].lower() + words[1:]


def _rate(rate: float | None) -> str:
    return "-" if rate is None else rows_a_second(rate)
