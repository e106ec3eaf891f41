"""An account with limits a minute, which it states in OpenAI's headers. It serves in real or in simulated time."""

import asyncio
import math
import random
import selectors
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, cast
from unittest.mock import patch

from aiohttp import web

from rolleval.control import Control
from rolleval.models import request_loop, retries
from rolleval.models.client import ChatClient
from rolleval.models.model import Model, Prompt
from rolleval.models.rate_limits import Allowances, allowances_in
from rolleval.models.responses import Completion, Fault, interpret
from rolleval.store.answers import Answer
from rolleval.store.manifest import ModelRecord, Settings
from testkit.endpoint import Call, completion_document, error, reply_to

Window = Literal["bucket", "fixed", "sliding"]
"""A bucket refills steadily, a fixed window all at once, and a sliding one a minute after each request."""


class Limit:
    def __init__(self, size: int, window: Window = "bucket") -> None:
        self.size = size
        self._window = window
        self._taken_by_minute: Counter[int] = Counter()
        self._used = self._now = 0.0
        self._recent: deque[tuple[float, int]] = deque()

    def remaining(self, now: float) -> int:
        if self._window == "bucket":
            self._used = max(0, self._used - (now - self._now) * self.size / 60)
        elif self._window == "fixed" and now // 60 != self._now // 60:
            self._used = 0
        while self._recent and self._recent[0][0] <= now - 60:
            self._used -= self._recent.popleft()[1]
        self._now = now
        return int(self.size - self._used)

    def take(self, units: int) -> None:
        self._used += units
        self._taken_by_minute[int(self._now // 60)] += units
        if self._window == "sliding":
            self._recent.append((self._now, units))

    def used(self, minutes: range) -> float:
        """Return the share of the limit that was taken in these minutes."""
        return sum(self._taken_by_minute[minute] for minute in minutes) / (len(minutes) * self.size)

    def headers(self, unit: str) -> dict[str, str]:
        resets = {"bucket": 60 * self._used / self.size, "fixed": 60 - self._now % 60, "sliding": 60}
        values = {"limit": self.size, "remaining": self.remaining(self._now), "reset": f"{resets[self._window]:.3f}s"}
        return {f"x-ratelimit-{name}-{unit}": str(value) for name, value in values.items()}


@dataclass
class Account:
    """A behaviour for the stand-in endpoint."""

    limits: dict[str, Limit]
    """The limits on `requests` and on `tokens`."""
    charges_max_tokens: bool = True
    reply_seconds: float = 1.0
    long_share: float = 0.0
    """The share of prompts whose reply has 2,000 tokens, where the others have 20."""
    arrived: int = 0
    throttled: int = 0
    max_tokens_seen: set[int] = field(default_factory=set)

    async def __call__(self, call: Call) -> web.Response:
        return await self.serve(call.body, time.monotonic())

    async def serve(self, body: dict[str, Any], now: float) -> web.Response:
        prompt = body["messages"][-1]["content"]
        max_tokens = body["max_tokens"]
        chance = random.Random(prompt)
        wanted = 2000 if chance.random() < self.long_share else 20
        prompt_tokens = len(prompt) // 4
        reply_tokens = min(wanted, max_tokens)
        units = {"requests": 1, "tokens": prompt_tokens + (max_tokens if self.charges_max_tokens else reply_tokens)}
        self.arrived += 1
        self.max_tokens_seen.add(max_tokens)
        has_room = min(limit.remaining(now) - units[unit] for unit, limit in self.limits.items()) >= 0
        headers: dict[str, str] = {}
        for unit, limit in self.limits.items():
            limit.take(units[unit] * has_room)
            headers |= limit.headers(unit)
        if not has_room:
            self.throttled += 1
            await asyncio.sleep(0.02)
            return error(429, "Rate limit reached.", "rate_limit_exceeded", headers)
        await asyncio.sleep(self.reply_seconds * math.exp(chance.gauss(0, 0.3)))
        reply, finish = (reply_to(prompt), "stop") if wanted <= max_tokens else ("Let me see", "length")
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": reply_tokens}
        return web.json_response(completion_document(reply, finish, prompt=prompt) | {"usage": usage}, headers=headers)


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer."""

    def __init__(self) -> None:
        self._now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._skip  # type: ignore[method-assign]
        super().__init__(selector)

    def _skip(self, timeout: float | None = None) -> list[Any]:
        self._now += (timeout or 0) + 1e-6
        return []

    def time(self) -> float:
        return self._now


def ask_in_simulated_time(
    account: Account, rows: int, minutes: int, temperature: float = 0, seed: int = 0
) -> list[Answer]:
    """Let the real dispatcher ask the account for this long, and return the answers that have arrived by then.

    The prompts have 250 to 750 tokens, and `max_tokens` is the default. `seed` fixes the jitter of retries.
    """
    settings = Settings(temperature=temperature, max_tokens=8192, extra_body={})
    record = ModelRecord(name="m", folder="m", identity={})
    model = Model(record=record, settings=settings, api_url="http://127.0.0.1/v1")
    texts = (f"{number} {'word' * (250 + number * 37 % 500)}" for number in range(rows))
    no_row = cast(Any, None)
    prompts = [Prompt(0, no_row, "", [{"role": "user", "content": text}], len(text), 0, text[:9]) for text in texts]
    loop = _SimulatedLoop()
    control = Control()

    class Client(ChatClient):
        async def post(self, body: dict[str, Any], *_: Any, **__: Any) -> tuple[Completion | Fault, Allowances]:
            response = await account.serve(body, loop.time())
            headers = response.headers
            return interpret(response.status, headers, cast(bytes, response.body)), allowances_in(headers)

    async def ask() -> list[Answer]:
        breaker = retries.CircuitBreaker(model, retries.Workload(len(prompts), 0, 0, 0), control.stop)
        dispatcher = request_loop.Dispatcher(Client(model), model, "run", breaker, control)
        results = request_loop.ResultQueue(len(prompts))
        dispatcher.waiting.extend((retries.Tries(prompt), results) for prompt in prompts)
        dispatcher.dispatch()
        await asyncio.sleep(60 * minutes)
        return results.take()

    clock = SimpleNamespace(monotonic=loop.time, time_ns=time.time_ns)
    with (
        patch.object(request_loop, "time", clock),
        patch.object(retries, "time", clock),
        patch.object(retries, "random", random.Random(seed)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(ask())
