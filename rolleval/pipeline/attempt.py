"""What lives only as long as one process works on a run: the key, the stop request, and progress."""

import threading
import time
from dataclasses import dataclass, field
from typing import Literal

from rolleval.config import RunConfig
from rolleval.inference.stop import Stop
from rolleval.results import RunResult
from rolleval.scoring.grading import Grade

Phase = Literal["starting", "planning", "joining", "loading", "asking", "scoring"]


@dataclass
class Progress:
    phase: Phase = "starting"
    to_ask: int = 0
    asked: int = 0
    failed: int = 0
    retries: int = 0
    scored: int = 0
    correct: int = 0
    asking_since: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin_asking(self, to_ask: int) -> None:
        self.to_ask, self.asking_since, self.phase = to_ask, time.monotonic(), "asking"

    def add(self, grades: list[Grade], retries: int) -> None:
        with self._lock:
            self.asked += len(grades)
            self.failed += sum(grade.status == "failed" for grade in grades)
            self.scored += sum(grade.acc is not None for grade in grades)
            self.correct += sum(grade.acc is True for grade in grades)
            self.retries = max(self.retries, retries)


@dataclass
class Attempt:
    """Never a Prefect parameter, since its config may hold the key."""

    config: RunConfig
    only_merges: bool = False
    stop: Stop = field(default_factory=Stop)
    progress: Progress = field(default_factory=Progress)
    result: RunResult | None = None
    """Set as soon as it is known, which may be long before Prefect has been told."""
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 2)
