"""See one row through to a reply, a rejection, or the end of its retries."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rolleval.benchmarks.base import Message, prompt_bytes
from rolleval.inference.client import ChatClient
from rolleval.inference.endpoint import Endpoint
from rolleval.inference.guard import Guard
from rolleval.inference.responses import Cause, Completion, Fault
from rolleval.inference.stop import Stop
from rolleval.store.answers import Outcome

# A request that ran into its deadline may have been billed, so it gets fewer tries than other faults.
_MAX_TIMEOUTS = 3
_FIRST_WAIT_SECONDS = 0.05
_THROTTLED_SECONDS_A_RETRY = 12


@dataclass(frozen=True, slots=True)
class Request:
    key: str
    messages: list[Message]
    choices: tuple[str, ...] = ()
    """If any, the only replies that the model may give."""
    was_rejected_earlier: bool = False


@dataclass(frozen=True, slots=True)
class Resolution:
    key: str
    outcome: Outcome
    completion: Completion
    error: str | None
    sent: dict[str, Any]
    attempts: int
    seconds: float
    finished_at: int
    """Microseconds since 1970, UTC."""


class Retrier:
    """Holds the endpoint's concurrency limit. A row that is backing off leaves its place to another."""

    def __init__(
        self, client: ChatClient, endpoint: Endpoint, guard: Guard, stop: Stop, is_held: Callable[[], bool]
    ) -> None:
        self._client = client
        self._max_retries = endpoint.max_retries
        self._slots = asyncio.Semaphore(endpoint.concurrency)
        self._guard = guard
        self._stop = stop
        self._is_held = is_held
        self.in_flight = 0
        self.retries = 0

    async def resolve(self, request: Request) -> Resolution | None:
        """None if the run was stopped first."""
        attempts = failures = timeouts = 0
        while True:
            async with self._slots:
                while self._is_held():  # noqa: ASYNC110 (the state belongs to other threads)
                    await asyncio.sleep(0.05)
                if self._stop.is_set:
                    return None
                self.retries += attempts > 0
                attempts += 1
                started = time.monotonic()
                self.in_flight += 1
                try:
                    outcome, sent = await self._client.ask(request.messages, request.choices)
                finally:
                    self.in_flight -= 1
                facts = (sent, attempts, time.monotonic() - started, time.time_ns() // 1000)
                if isinstance(outcome, Completion) or outcome.is_refusal:
                    verdict, completion, error = self._settle(request, outcome)
                    return Resolution(request.key, verdict, completion, error, *facts)

                is_throttled = outcome.cause is Cause.THROTTLED
                failures += not is_throttled
                timeouts += outcome.cause is Cause.TIMEOUT
                self._guard.on_fault(outcome, failures)
                if self._stop.is_set:
                    return None
                # Throttling is not held against a row for as long as other rows get through now and then.
                patience = self._max_retries * (_THROTTLED_SECONDS_A_RETRY + (outcome.retry_after or 0))
                is_starved = is_throttled and self._guard.seconds_without_reply >= patience
                if is_starved or failures > self._max_retries or timeouts >= _MAX_TIMEOUTS:
                    self._guard.on_giving_up(outcome)
                    return Resolution(request.key, "failed", Completion(), outcome.message, *facts)
                pause = max(outcome.retry_after or 0, backoff(attempts, outcome.cause))
                if outcome.retry_after or (is_throttled and attempts > 2):
                    # The place is kept, or another row would knock at once.
                    await asyncio.sleep(pause)
                    continue
            await asyncio.sleep(pause)

    def _settle(self, request: Request, outcome: Completion | Fault) -> tuple[Outcome, Completion, str | None]:
        size = prompt_bytes(request.messages)
        if isinstance(outcome, Fault):
            completion, fault = Completion(), outcome
        elif outcome.finish_reason == "content_filter":
            completion, fault = outcome, Fault(Cause.FILTERED, "the provider's content filter stopped the reply")
        else:
            self._guard.on_reply(size)
            return "reply", outcome, None
        self._guard.on_rejection(fault, size, was_rejected_earlier=request.was_rejected_earlier)
        return "rejected", completion, fault.message


def backoff(attempts: int, cause: Cause) -> float:
    """Ten waits after faults add up to about 20 s."""
    growth, longest = (2.5, 20.0) if cause is Cause.THROTTLED else (2.0, 8.0)
    return min(longest, _FIRST_WAIT_SECONDS * growth ** min(attempts - 1, 20)) * random.uniform(0.5, 1)
