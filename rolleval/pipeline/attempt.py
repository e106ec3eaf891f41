"""What lives only as long as one process works on a run: the key, the stop request, and progress."""

import threading
import time
from dataclasses import dataclass, field
from typing import Literal

from rolleval.config import RunConfig
from rolleval.inference.stop import Stop

Phase = Literal["starting", "planning", "loading", "asking", "scoring"]


@dataclass
class Progress:
    phase: Phase = "starting"
    to_ask: int = 0
    asked: int = 0
    retries: int = 0
    scored: int = 0
    correct: int = 0
    asking_since: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin_asking(self, to_ask: int) -> None:
        self.to_ask, self.asking_since, self.phase = to_ask, time.monotonic(), "asking"

    def add(self, scores: list[bool | None], retries: int) -> None:
        with self._lock:
            self.asked += len(scores)
            self.scored += sum(score is not None for score in scores)
            self.correct += sum(score is True for score in scores)
            self.retries = max(self.retries, retries)


@dataclass
class Attempt:
    """Never a Prefect parameter, since its config may hold the key."""

    config: RunConfig
    stop: Stop = field(default_factory=Stop)
    progress: Progress = field(default_factory=Progress)
    started: float = field(default_factory=time.monotonic)
