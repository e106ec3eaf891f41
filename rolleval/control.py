"""The only state that changes while a run is carried out: the request to stop, the progress and the budget."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rolleval.advice import for_a_terminal
from rolleval.budget import Budget, Role
from rolleval.results import StopKind, StopReason

Phase = Literal[
    "starting",
    "queueing",
    "sharing",
    "planning",
    "joining",
    "loading",
    "asking",
    "waiting",
    "scoring",
    "reporting",
    "unpacking",
]
PHASES: dict[Phase, str] = {
    "starting": "Starting Prefect",
    "queueing": "Waiting for other runs of this model, or on these GPUs",
    "sharing": "Waiting for another process that asks for the same answers",
    "planning": "Finding the missing answers",
    "joining": "Joining Ray",
    "loading": "Loading the model",
    "asking": "Asking",
    "waiting": "Waiting for the Batch API",
    "scoring": "Scoring",
    "reporting": "Writing the report",
    "unpacking": "Unpacking the bundle",
}

GRACE_SECONDS = 25
"""Replies in flight are paid for, so a stop waits this long for them. Slurm and Kubernetes kill after 30 s."""

# After bad input no reply is to be expected, and Prefect's worker soon kills a flow run that was cancelled.
_SHORT_GRACE_SECONDS = 3
_CANCEL_GRACE_SECONDS = 15
_RATE_SECONDS = 60


class Stop:
    """A request to end work early, shared by every thread that does it. The first reason given is reported."""

    def __init__(self) -> None:
        self.cause: StopReason | None = None
        self.is_bad_input = False
        """The command is to end with an error and no result. Several kinds of stop are so before the first reply."""
        self.is_urgent = False
        """The user waits neither for the requests in flight nor for the scores."""
        self.is_cancelled = False
        """The answers that have arrived are to be saved, but not scored."""
        self.is_paused = False
        """The cancellation is a pause in Prefect, after which another process goes on."""
        self.waits_until = math.inf
        """When the replies in flight are abandoned, by `time.monotonic`."""
        self._has_failed = False
        self._dependents: list[Stop] = []
        self._event = threading.Event()
        self._lock = threading.RLock()

    @property
    def is_set(self) -> bool:
        return self._event.is_set()

    @property
    def reason(self) -> str | None:
        """The cause in words, with its remedy for a terminal."""
        return for_a_terminal(self.cause) if self.cause else None

    @property
    def kind(self) -> StopKind | None:
        return self.cause.kind if self.cause else None

    @property
    def is_server_gone(self) -> bool:
        """This machine's model server cannot be kept up, which need not stop other machines."""
        return self.kind == "server_gone"

    @property
    def skips_scoring(self) -> bool:
        return self.is_urgent or self.is_cancelled or self._has_failed

    def request(
        self,
        reason: str | StopReason,
        *,
        kind: StopKind = "other",
        is_bad_input: bool = False,
        is_server_gone: bool = False,
        grace: float | None = None,
    ) -> None:
        """Stop sending, and wait `grace` seconds for the replies in flight.

        `kind` goes with a reason that is only a text. A later request keeps the first reason, but may shorten the wait.
        """
        if isinstance(reason, str):
            reason = StopReason(kind="server_gone" if is_server_gone else kind, text=reason)
        with self._lock:
            if grace is None:
                if self.cause:
                    return
                grace = _SHORT_GRACE_SECONDS if is_bad_input or reason.kind == "server_gone" else GRACE_SECONDS
            self.waits_until = min(self.waits_until, time.monotonic() + grace)
            if not self.cause:
                self.cause = reason
                self.is_bad_input = is_bad_input
                self._event.set()
            for dependent in self._dependents:
                dependent.request(reason, grace=grace)

    def cancel(self, reason: str) -> None:
        """Stop sending, wait a little for the replies in flight, and score nothing."""
        with self._lock:
            self.is_cancelled = True
            for dependent in self._dependents:
                dependent.cancel(reason)
            self.request(reason)
            self.waits_until = min(self.waits_until, time.monotonic() + _CANCEL_GRACE_SECONDS)

    def fail(self, reason: str) -> None:
        """Stop sending, wait for the replies in flight, and score nothing, since the work will end with an error."""
        self._has_failed = True
        self.request(reason)

    def pause(self) -> None:
        self.is_paused = True
        self.cancel("Paused in Prefect.")

    def make_urgent(self) -> None:
        with self._lock:
            self.is_urgent = True
            for dependent in self._dependents:
                dependent.make_urgent()

    def dependent(self) -> "Stop":
        """Make a stop that follows this one, and whose own requests leave this one alone."""
        dependent = Stop()
        with self._lock:
            self._dependents.append(dependent)
            dependent.is_urgent = self.is_urgent
            dependent.is_cancelled = self.is_cancelled
            if self.cause:
                dependent.request(self.cause, grace=self.waits_until - time.monotonic())
        return dependent

    def wait(self, seconds: float) -> bool:
        return self._event.wait(seconds)


class Counts(NamedTuple):
    """What has arrived in one attempt at a run."""

    asked: int = 0
    failed: int = 0
    retries: int = 0
    scored: int = 0
    correct: int = 0
    tokens: int = 0
    dollars: float = 0.0
    kept: int = 0
    """The prompts that were not asked after all, since the limit that cut their stored replies still stands."""
    replies: int = 0
    outages: int = 0
    """How often the endpoint has been away."""

    @property
    def done(self) -> int:
        return self.asked + self.kept


class Wait(NamedTuple):
    """Why no request starts just now."""

    cause: str
    seconds: float | None
    """The time that is left of the wait, if it is known."""


def total_of(counts: Iterable[Counts]) -> Counts:
    return Counts._make(map(sum, zip(Counts(), *counts, strict=True)))


class RateMeter:
    """Measures the rate of the last minute, so that the time left follows a change of pace."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()

    def rate(self, done: int, started_at: float, now: float) -> float:
        readings = self._readings
        if not readings:
            readings.append((started_at, 0))
        if done != readings[-1][1]:
            readings.append((now, done))
        while len(readings) > 2 and now - readings[1][0] > _RATE_SECONDS:
            readings.popleft()
        since, done_then = readings[0]
        return (done - done_then) / max(now - since, 1e-3)


@dataclass
class Progress:
    phase: Phase = "starting"
    to_ask_by_role: dict[Role, int] = field(default_factory=lambda: {"model": 0, "judge": 0})
    by_role: dict[Role, Counts] = field(default_factory=lambda: {"model": Counts(), "judge": Counts()})
    is_priced: bool = False
    concurrency_by_role: dict[Role, int] = field(default_factory=dict)
    in_flight_by_role: dict[Role, int] = field(default_factory=dict)
    waits: dict[Role, Wait | None] = field(default_factory=dict)
    is_stopping: bool = False
    """No request starts any more, and those in flight are waited for."""
    asking_since: float = 0.0
    workers: dict[str, Counts] = field(default_factory=dict)
    """What each Ray worker has done, by a name for it."""
    runs: Sequence[tuple[str, "Progress"]] = ()
    """If this is the progress of several runs, each one's label and its own progress."""
    _answered_before: int | None = None
    _rows_a_prompt: float = 1.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def counts(self) -> Counts:
        return total_of(self.by_role.values())

    @property
    def to_ask(self) -> int:
        return sum(self.to_ask_by_role.values())

    @property
    def role(self) -> Role:
        """Who is being asked. While both are, that is the model under test."""
        is_model_done = self.by_role["model"].done >= self.to_ask_by_role["model"]
        return "judge" if is_model_done and self.to_ask_by_role["judge"] else "model"

    @property
    def concurrency(self) -> int | None:
        """How many requests may be in flight just now."""
        return self.concurrency_by_role.get(self.role)

    @property
    def in_flight(self) -> int:
        return sum(list(self.in_flight_by_role.values()))

    @property
    def wait(self) -> Wait | None:
        return self.waits.get(self.role)

    @property
    def of_role(self) -> tuple[int, int]:
        """How many requests of whoever is being asked are done, and how many there are."""
        return self.by_role[self.role].done, self.to_ask_by_role[self.role]

    @property
    def has_had_a_reply(self) -> bool:
        return self.counts.replies > 0

    @property
    def rows_done(self) -> int | None:
        """The rows of this process's share that have their answers, reused ones included. It is None until planned."""
        if self._answered_before is None:
            return None
        return int((self._answered_before + self._answered) * self._rows_a_prompt)

    @property
    def _answered(self) -> int:
        return self.by_role["model"].done - self.by_role["model"].failed

    def on_plan(self, answered_prompts: int, rows_a_prompt: float) -> None:
        self._answered_before = answered_prompts - self._answered
        self._rows_a_prompt = rows_a_prompt

    def expect(self, role: Role, prompts: int, *, is_priced: bool) -> None:
        """Say that this many more prompts are to be asked."""
        with self._lock:
            self.to_ask_by_role[role] += prompts
            self.is_priced |= is_priced
            self.phase = "asking"
            self.asking_since = self.asking_since or time.monotonic()

    def add(self, role: Role, counts: Counts) -> None:
        with self._lock:
            self.by_role[role] = total_of([self.by_role[role], counts])
            # An endpoint may name costs where no price is known.
            if counts.dollars:
                self.is_priced = True


def combine_progress(runs: Sequence[tuple[str, Progress]]) -> Progress:
    """Return the progress of several runs that go on side by side, each of which is given with its label."""
    every = [progress for _, progress in runs]
    asking = [progress for progress in every if progress.asking_since]
    if len(every) == 1 or not asking:
        return every[0]
    return Progress(
        phase="asking",
        to_ask_by_role={"model": sum(progress.to_ask for progress in every), "judge": 0},
        # The accuracy of several models together would mean nothing.
        by_role={"model": total_of(progress.counts for progress in every)._replace(scored=0), "judge": Counts()},
        is_priced=any(progress.is_priced for progress in every),
        in_flight_by_role={"model": sum(progress.in_flight for progress in every)},
        is_stopping=any(progress.is_stopping for progress in every),
        asking_since=min(progress.asking_since for progress in asking),
        runs=runs,
    )


@dataclass
class Control:
    stop: Stop = field(default_factory=Stop)
    progress: Progress = field(default_factory=Progress)
    budget: Budget = field(default_factory=Budget)
    started_at: int = field(default_factory=lambda: time.time_ns() // 1000)
    """When this attempt began, in microseconds since 1970, UTC."""

    @property
    def seconds(self) -> float:
        return round(time.time() - self.started_at / 1e6, 2)
