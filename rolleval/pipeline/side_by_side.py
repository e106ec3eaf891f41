"""Evaluate several runs at once under one runner: which go on together, and how they divide its cap."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from urllib.parse import urlsplit

from rolleval.budget import Portion
from rolleval.models.local.server import keeping_servers
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.runner import Runner
from rolleval.processes.runtime import on_a_thread
from rolleval.results import RunResult
from rolleval.runs.run import Run

MOST_AT_ONCE = 8
"""A run that is asked from this process takes up to some hundred threads, and keeps its queued prompts in memory."""
MOST_WAITING = 64
"""A run that is asked on other machines, or through a Batch API, takes little more here than a thread."""

_ROUNDING_DOLLARS = 1e-9


@dataclass(eq=False)
class Entry:
    """One of the runs that go on side by side."""

    run: Run
    """Only its models and its store are looked at, so it needs no API keys, and need not be recorded yet."""
    evaluate: Callable[[Portion | None, bool], Attempt | None]
    """Makes one attempt at the run and returns it, or None if it has failed. It reports its failures itself.

    It gets the run's portion of the cap for `Runner.attempt`, and `takes_gpus` for `Runner.in_turn`.
    """
    series: str | None = None
    """Neighbours in the same series keep one server. They are checkpoints, or runs of one model."""
    is_elsewhere: bool = False
    """Other machines ask its models."""


def evaluate_side_by_side(runner: Runner, entries: Sequence[Entry]) -> None:
    """Evaluate the runs on threads of this process, and return when all have ended or the runner is stopped.

    Each paid run starts with an equal portion of the runner's cap. One that has stopped at its portion gets another
    attempt if others have left some of theirs afterwards.
    """
    paid = [entry for entry in entries if _is_paid(entry.run)]
    portions = dict(zip(paid, runner.budget.divide(len(paid)), strict=True))
    while entries and not runner.stop.is_set:
        entries = _Round(runner, entries, portions).evaluate()


def has_stopped_at_a_shared_cap(attempt: Attempt) -> bool:
    """Tell whether the command's cap has stopped an attempt, rather than the run's own or anything else."""
    return attempt.control.stop.kind == "cap" and attempt.control.budget.is_spent_above


def with_earlier_attempt(result: RunResult, earlier: RunResult | None) -> RunResult:
    """Count what an earlier attempt of this command has asked as asked, although the later one has reused it."""
    if not earlier:
        return result
    return result.model_copy(update={"asked": earlier.asked + result.asked, "reused": earlier.reused})


class _Round:
    """One attempt at each run. The runs of a lane follow one another, and the lanes go on side by side."""

    def __init__(self, runner: Runner, entries: Sequence[Entry], portions: Mapping[Entry, Portion]) -> None:
        self._runner = runner
        self._entries = entries
        self._portions = portions
        self._needs: dict[Entry, float] = {}
        """The least that each run which has stopped at its portion needs to go on."""

    def evaluate(self) -> list[Entry]:
        """Return the runs for which enough of the cap is left to go on."""
        busy: deque[list[Entry]] = deque()
        waiting: deque[list[Entry]] = deque()
        for lane in _lanes(self._entries):
            only_waits = all(entry.is_elsewhere or entry.run.model.batch for entry in lane)
            (waiting if only_waits else busy).append(lane)
        queues = [busy] * min(len(busy), MOST_AT_ONCE) + [waiting] * min(len(waiting), MOST_WAITING)
        threads = [on_a_thread(partial(self._work_through, lanes)) for lanes in queues]
        wait(threads)
        for thread in threads:
            thread.result()
        going_on = []
        # The poorest give up first, since what they leave may be enough for the others.
        for entry in sorted(self._needs, key=lambda entry: self._portions[entry].left - self._needs[entry]):
            portion = self._portions[entry]
            if portion.left < self._needs[entry]:
                portion.close()
            else:
                portion.queue_again()
                going_on.append(entry)
        return [entry for entry in self._entries if entry in going_on]

    def _work_through(self, lanes: deque[list[Entry]]) -> None:
        while not self._runner.stop.is_set:
            try:
                lane = lanes.popleft()
            except IndexError:
                return
            try:
                for _, neighbours in groupby(lane, lambda entry: entry.series):
                    self._evaluate_in_order(list(neighbours))
            except BaseException:
                self._runner.stop.fail("The work on another model has failed.")
                raise

    def _evaluate_in_order(self, entries: list[Entry]) -> None:
        first = entries[0]
        keeps_server = bool(first.series) and _takes_gpus(first) and not first.run.model.ray
        with ExitStack() as stack:
            if keeps_server:
                stack.enter_context(self._runner.holding_gpus(first.run.store))
                weights = {entry.run.model.record.folder for entry in entries}
                methods = [entry.run.model.settings.method for entry in entries]
                stack.enter_context(keeping_servers(between_runs=len(weights) > 1, methods=methods))
            for entry in _with_judged_runs_last(entries):
                if not self._runner.stop.is_set:
                    self._evaluate(entry, takes_gpus=not keeps_server)

    def _evaluate(self, entry: Entry, *, takes_gpus: bool) -> None:
        portion = self._portions.get(entry)
        attempt = entry.evaluate(portion, takes_gpus)
        if not portion:
            return
        if attempt and has_stopped_at_a_shared_cap(attempt):
            self._needs[entry] = portion.refused or portion.left + _ROUNDING_DOLLARS
            portion.rest()
            return
        if attempt and _may_have_open_batches(attempt) and portion.is_capped:
            # The provider goes on with a batch that is no longer waited for, and bills it.
            portion.spend(max(0, portion.left))
        portion.close()


def _lanes(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Put the runs that would only wait for one another into one lane, and let the lanes of each host alternate.

    Thus a long list of models at one provider does not keep the other providers, or the GPUs, idle.
    """
    lanes: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if _takes_gpus(entry):
            lanes["the GPUs"].append(entry)
        elif entry.run.model.ray and not entry.is_elsewhere:
            # A process can join only one Ray cluster at a time.
            lanes["Ray"].append(entry)
        else:
            lanes[entry.run.model.record.folder].append(entry)
    seen: Counter[str] = Counter()
    places = {}
    for name, lane in lanes.items():
        host = urlsplit(lane[0].run.model.api_url or "").netloc
        places[name] = seen[host]
        seen[host] += 1
    return [lanes[name] for name in sorted(lanes, key=places.__getitem__)]


def _with_judged_runs_last(entries: Sequence[Entry]) -> list[Entry]:
    """Order each model's runs so that a local judge takes the GPUs only once the model is done with them."""
    folders = [entry.run.model.record.folder for entry in entries]
    return sorted(entries, key=lambda entry: (folders.index(entry.run.model.record.folder), bool(entry.run.judge)))


def _takes_gpus(entry: Entry) -> bool:
    return not entry.is_elsewhere and any(model.is_local and not model.ray for model in entry.run.models)


def _is_paid(run: Run) -> bool:
    return any(model.price and model.price.of(1, 0, 1) for model in run.models)


def _may_have_open_batches(attempt: Attempt) -> bool:
    return attempt.control.stop.is_set and any(model.batch for model in attempt.run.models)
