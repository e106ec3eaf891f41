"""Let the request loops that use one account share its limits, and take turns at them.

An account is a host together with the credentials that are sent to it. Each loop has a thread of its own.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Protocol
from urllib.parse import urlsplit

from rolleval.config import Limits
from rolleval.models.model import Model
from rolleval.models.pacing import Limiter
from rolleval.models.rate_limits import AccountRates, Pace
from rolleval.store.manifest import digest_of

_POLL_SECONDS = 0.01


class Sender(Protocol):
    def dispatch(self) -> None:
        """Start the requests that may start now."""


class Slots:
    """The requests that may be in flight at a time."""

    def __init__(self, concurrency: int | None) -> None:
        self.limiter = Limiter(concurrency)
        self.kept = 0
        """The slots of probes, and those that throttled rows keep until their next try."""

    @property
    def has_room(self) -> bool:
        return self.limiter.in_flight + self.kept < self.limiter.limit


class Line:
    """The senders that wait for the same limits, in order. Without it, whoever has a slot would never give it up."""

    def __init__(self) -> None:
        self._loops: dict[Sender, asyncio.AbstractEventLoop] = {}

    def is_turn_of(self, sender: Sender) -> bool:
        return next(iter(self._loops), sender) is sender

    def join(self, sender: Sender, loop: asyncio.AbstractEventLoop) -> None:
        """Put a sender at the end of the line, unless it has a place already."""
        self._loops[sender] = loop

    def leave(self, sender: Sender) -> None:
        self._loops.pop(sender, None)

    def call_the_first(self, unless: Sender) -> None:
        if not self.is_turn_of(unless):
            first = next(iter(self._loops))
            self._loops[first].call_soon_threadsafe(first.dispatch)


class Account:
    """Whoever changes the slots, a line or the rates holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.rates = AccountRates()
        self._slots: dict[int | None, Slots] = {}
        self._lines: dict[tuple[float | None, ...], Line] = {}

    def slots_for(self, limits: Limits) -> Slots:
        """Return the slots of all models with this `--concurrency`. A number that one model alone has is its own."""
        return self._slots.setdefault(limits.concurrency, Slots(limits.concurrency))

    def line_for(self, limits: Limits) -> Line:
        return self._lines.setdefault((limits.concurrency, limits.rpm, limits.tpm), Line())

    @asynccontextmanager
    async def one_request(self, limits: Limits) -> AsyncIterator[None]:
        """Wait for a turn under `--rpm` and `--concurrency`, for a request that goes through no loop, as a probe."""
        slots = self.slots_for(limits)
        line = self.line_for(limits)
        pace = Pace("--rpm", limits.rpm, self.rates.rpm)
        sender = _Poller()
        try:
            while True:
                with self.lock:
                    line.join(sender, asyncio.get_running_loop())
                    if line.is_turn_of(sender) and slots.has_room and pace.opens_at <= time.monotonic():
                        pace.on_send(time.monotonic(), 1)
                        slots.kept += 1
                        break
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            with self.lock:
                line.leave(sender)
        try:
            yield
        finally:
            with self.lock:
                slots.kept -= 1


class _Poller:
    def dispatch(self) -> None:
        """It looks for its turn by itself."""


_accounts: ContextVar[dict[str, Account] | None] = ContextVar("accounts", default=None)


@contextmanager
def sharing_accounts() -> Iterator[None]:
    """Let all models that are asked in this context, on whichever thread, share their accounts."""
    token = _accounts.set({})
    try:
        yield
    finally:
        _accounts.reset(token)


def account_of(model: Model) -> Account:
    """Return the account behind a model. Outside `sharing_accounts`, or with a local server, it has one to itself."""
    accounts = _accounts.get()
    if accounts is None or model.is_local:
        return Account()
    access = model.access()
    key = digest_of([urlsplit(access.url).netloc.lower(), access.api_key, access.key_command, sorted(access.secrets)])
    return accounts.setdefault(key, Account())
