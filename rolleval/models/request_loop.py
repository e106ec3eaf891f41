"""Feed an endpoint from all open shards in one event loop, so that it never waits between two of them."""

import asyncio
import heapq
import itertools
import math
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, Self

import uvloop

from rolleval.control import Control, Counts, Wait
from rolleval.models.accounts import Account, account_of
from rolleval.models.client import ChatClient, Exchange
from rolleval.models.likelihood_client import client_for
from rolleval.models.model import Model, Prompt
from rolleval.models.pacing import MOST_LIMIT, Ticket
from rolleval.models.prices import CostCap, Losses, learn_markup
from rolleval.models.rate_limits import PacedLimit, Rates, Sending, tokens_in
from rolleval.models.responses import Cause, Completion, Fault
from rolleval.models.retries import LONGEST_RETRY_AFTER, AnswerMaker, CircuitBreaker, Outage, RetryPolicy, Tries
from rolleval.store.answers import Answer

# A row that is backing off leaves its slot to another. Without a bound, a broken endpoint would get every row.
_BACKING_OFF_BEFORE_A_REPLY = 32
_BACKING_OFF = 512
_LOAD_SIGNS = (Cause.OVERLOADED, Cause.TIMEOUT)
_THROTTLING = "the endpoint's throttling (429) to end"
_SLOW_SAVE_SECONDS = 2
_MOST_UNSAVED_CHARS = 8 << 20
_TICK_SECONDS = 0.02
_OTHER_OPEN_FILES = 512
# Models that go on side by side have a loop each, as have their judges.
_MOST_LOOPS = 16


class ResultQueue:
    """The answers to one shard's prompts. The request loop puts them in, and the shard's thread takes them out."""

    def __init__(self, size: int) -> None:
        self.done = threading.Event()
        self._arrived: deque[Answer] = deque()
        self._remaining = size
        # Each count has one thread that writes it, so neither needs a lock.
        self._put_chars = self._saved_chars = 0
        if not size:
            self.done.set()

    @property
    def unsaved_chars(self) -> int:
        return self._put_chars - self._saved_chars

    def put(self, answer: Answer) -> None:
        self._put_chars += _chars(answer)
        self._arrived.append(answer)
        if answer.outcome != "discarded":
            self.skip()

    def skip(self) -> None:
        """Count a prompt as done."""
        self._remaining -= 1
        if not self._remaining:
            self.done.set()

    def take(self) -> list[Answer]:
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def on_saved(self, answers: Iterable[Answer]) -> None:
        self._saved_chars += sum(map(_chars, answers))


def _chars(answer: Answer) -> int:
    return len(answer.reply or "") + len(answer.reasoning or "")


class RequestLoop:
    """Runs the dispatcher on a thread of its own, for as long as it is entered."""

    def __init__(
        self, model: Model, run_id: str, breaker: CircuitBreaker, control: Control, is_down: Callable[[], bool]
    ) -> None:
        """`is_down` says whether a local server is being restarted, during which no request starts."""
        self._model = model
        self._stop = control.stop
        self._progress = control.progress
        self._is_down = is_down
        self._client = client_for(model)
        self._dispatcher = Dispatcher(self._client, model, run_id, breaker, control, account_of(model))
        self.losses = self._dispatcher.losses
        self._saves: dict[object, float] = {}
        self._queues: list[ResultQueue] = []
        self._is_closing = False
        self._ending: Future[None] = Future()

    def __enter__(self) -> Self:
        _allow_open_files(_MOST_LOOPS * (self._model.limits.concurrency or MOST_LIMIT) + _OTHER_OPEN_FILES)
        threading.Thread(target=self._run, name="rolleval-loop", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._ending.result()

    @property
    def backlog(self) -> int:
        return len(self._dispatcher.waiting)

    @property
    def concurrency(self) -> int:
        return self._dispatcher.limiter.limit

    @property
    def first_outage_at(self) -> float:
        return self._dispatcher.first_outage_at

    @property
    def is_full(self) -> bool:
        """Whether so much text waits to be saved that no request starts. Long replies can outrun their scoring."""
        return sum(queue.unsaved_chars for queue in self._queues) > _MOST_UNSAVED_CHARS

    @property
    def has_halted(self) -> bool:
        """Whether the loop has ended, so that no more answers will arrive."""
        return self._ending.done()

    def submit(self, prompts: Collection[Prompt], rejected_earlier: int) -> ResultQueue:
        """Queue one shard's prompts. Bit `n` of the mask is set if another run's prompt `n` was rejected."""
        results = ResultQueue(len(prompts))
        self._queues = [*(queue for queue in self._queues if queue.unsaved_chars or not queue.done.is_set()), results]
        entries = [(Tries(prompt, bool(rejected_earlier >> prompt.index & 1)), results) for prompt in prompts]
        self._dispatcher.waiting.extend(entries)
        return results

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Mark a save as under way. No request starts while one is overdue, so unsaved answers cannot pile up."""
        token = object()
        self._saves[token] = time.monotonic()
        try:
            yield
        finally:
            del self._saves[token]

    def _reason_to_hold(self) -> str | None:
        if self._is_down():
            return "the model server to restart"
        starts = list(self._saves.values())
        if starts and time.monotonic() - min(starts) > _SLOW_SAVE_SECONDS:
            return "the store"
        return "long replies to be saved" if self.is_full else None

    def _run(self) -> None:
        try:
            uvloop.run(self._serve())
        except BaseException as error:
            self._stop.request(f"The request loop failed: {error!r}")
            self._ending.set_exception(error)
        else:
            self._ending.set_result(None)

    async def _serve(self) -> None:
        dispatcher = self._dispatcher
        stop = self._stop
        progress = self._progress
        role = self._model.role
        async with self._client, dispatcher:
            while not (self._is_closing or stop.is_set or dispatcher.failure):
                reason = self._reason_to_hold()
                dispatcher.is_held = bool(reason)
                dispatcher.dispatch()
                progress.in_flight_by_role[role] = len(dispatcher.tasks)
                progress.waits[role] = Wait(reason, None) if reason else dispatcher.wait()
                await asyncio.sleep(_TICK_SECONDS)
            dispatcher.is_held = True
            dispatcher.dispatch()
            progress.waits[role] = None
            progress.is_stopping = stop.is_set
            while dispatcher.tasks and stop.is_set and time.monotonic() < stop.waits_until and not stop.is_urgent:
                progress.in_flight_by_role[role] = len(dispatcher.tasks)
                await asyncio.sleep(_TICK_SECONDS)
            progress.in_flight_by_role[role] = 0
            for task in dispatcher.tasks:
                task.cancel()
            await asyncio.gather(*dispatcher.tasks, return_exceptions=True)
        if dispatcher.failure:
            raise dispatcher.failure


Entry = tuple[Tries, ResultQueue]


class _Request(NamedTuple):
    """What was set aside for a request when it started."""

    number: int
    """The request's position among those of its own loop. The ticket counts those of the whole account."""
    ticket: Ticket
    sending: Sending
    reserved_dollars: float
    paced_limit: int | None


class Dispatcher:
    """Starts each request the moment that the limiter, the rates and the cap allow it.

    Other threads append to `waiting`, and all else happens in the event loop. The limiter and the rates are the
    account's, which other loops use too, so they change only under its lock.
    """

    def __init__(
        self,
        client: ChatClient,
        model: Model,
        run_id: str,
        breaker: CircuitBreaker,
        control: Control,
        account: Account | None = None,
    ) -> None:
        limits = model.limits
        account = account or Account()
        self._lock = account.lock
        self._slots = account.slots_for(limits)
        self._line = account.line_for(limits)
        self.waiting: deque[Entry] = deque()
        self.limiter = self._slots.limiter
        self.tasks: set[asyncio.Task[None]] = set()
        self.failure: BaseException | None = None
        self.is_held = False
        self.losses = Losses(model.most_reply_tokens)
        self._client = client
        self._breaker = breaker
        self._answers = AnswerMaker(model, run_id)
        self._cap = CostCap.of(model, control)
        self._learn_markup = partial(learn_markup, control.budget, model)
        self._stop = control.stop
        self._count = partial(control.progress.add, model.role)
        self._rates = Rates(limits.rpm, limits.tpm, model.settings.max_tokens, model.sharers, account.rates, model.name)
        self._paced_limit = PacedLimit()
        self._next_retries: list[tuple[float, str]] = []
        """A heap of when each row that is backing off is due, with what it waits for."""
        self._outage = Outage()
        self.first_outage_at = math.inf
        """When the endpoint was first away, in microseconds since 1970."""
        self._policy = RetryPolicy(limits.max_retries, breaker, self._outage)
        self._due_again: deque[Entry] = deque()
        self._kept_slots = 0
        self._in_flight = 0
        self._numbers = itertools.count(1)
        self._waits_for_the_cap = False
        self._has_fixed_limit = limits.concurrency is not None
        self._timer: asyncio.TimerHandle | None = None

    def dispatch(self) -> None:
        with self._lock:
            if self._start_requests():
                self._line.join(self, asyncio.get_running_loop())
            else:
                self._line.leave(self)
            if self._slots.has_room:
                self._line.call_the_first(unless=self)

    def _start_requests(self) -> bool:
        """Start all requests that may start now. Returns True if the next waits for the account's limits alone."""
        while not (self.is_held or self._stop.is_set):
            queue = self._next_queue()
            if not queue:
                return False
            if not self._client.dialect.is_worth_sending(queue[0][0].prompt):
                self._keep_stored_reply(queue.popleft())
                continue
            now = time.monotonic()
            own_opens_at = max(self._rates.stated_opens_at, self._outage.opens_at)
            if not self._slots.has_room:
                return own_opens_at <= now
            wait = max(self.limiter.opens_at, self._rates.opens_at, own_opens_at) - now
            if wait > 0:
                self._rates.on_wait(now)
                self._timer = self._timer or asyncio.get_running_loop().call_later(min(wait, 1), self._wake)
                return own_opens_at <= now
            if not self._line.is_turn_of(self):
                return True
            # Under a cap, a request waits until the store would know of its loss.
            if self._cap and not self.losses.is_covered:
                return False
            # Neighbouring rows may share a fault, so an outage is tested with the farthest one.
            is_probe = self._outage.since is not None
            entry = queue.pop() if is_probe else queue.popleft()
            reserved = self._reserve(entry[0].prompt)
            if reserved is None:
                queue.appendleft(entry)
                return False
            self._start(entry, reserved, now)
            self._line.leave(self)
        return False

    def _reserve(self, prompt: Prompt) -> float | None:
        """Return the dollars that are set aside for a request, or None if the cap does not let it start."""
        if not self._cap:
            return 0.0
        most = self._cap.most_for(prompt.size, prompt.max_tokens)
        is_alone = not self._in_flight
        reserved = self._cap.reserve(most, is_alone=is_alone)
        self._waits_for_the_cap = reserved is None and is_alone
        # The requests in flight will mostly cost less than is reserved for them, which may make room.
        if self._waits_for_the_cap and self._cap.is_exhausted(most):
            self._cap.stop_the_run(most)
        return reserved

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *error: object) -> None:
        """Give up what the abandoned requests hold, however the loop ends, since other loops would wait for it."""
        with self._lock:
            self.is_held = True
            self._line.leave(self)
            for _ in range(self._in_flight):
                self.limiter.on_fault(time.monotonic())
            self._slots.kept -= self._kept_slots
            self._kept_slots = 0
        if self._cap:
            self._cap.abandon_reservations()

    def wait(self) -> Wait | None:
        """Say what the next request waits for, unless that is a free slot."""
        now = time.monotonic()
        has_work = self.waiting or self._due_again
        if self._outage.since is not None:
            return Wait("the endpoint to come back", self._outage.since + self._policy.longest_outage - now)
        if has_work and max(self._rates.opens_at, self.limiter.opens_at) > now:
            opens_at, cause = max((self._rates.opens_at, self._rates.tightest), (self.limiter.opens_at, _THROTTLING))
            return Wait(cause, opens_at - now)
        if has_work and self._waits_for_the_cap:
            return Wait("what other models leave of the cap", None)
        if self._next_retries and not self.tasks:
            return Wait(self._next_retries[0][1], self._next_retries[0][0] - now)
        return None

    def _start(self, entry: Entry, reserved: float, now: float) -> None:
        prompt = entry[0].prompt
        limit = self._client.dialect.limit_for(prompt)
        paced_limit = None
        # A prompt with a limit of its own, or whose reply has been cut before, is known to need room.
        if self._rates.gains_by_a_lower_limit and not (entry[0].needs_full_limit or prompt.cut_at or prompt.max_tokens):
            paced_limit = self._paced_limit.below(limit)
        self._outage.on_send(now)
        self.losses.on_send(prompt.size)
        sending = self._rates.on_send(now, prompt.size, paced_limit or limit)
        request = _Request(next(self._numbers), self.limiter.on_send(now), sending, reserved, paced_limit)
        self._in_flight += 1
        task = asyncio.create_task(self._try(entry, request))
        self.tasks.add(task)
        task.add_done_callback(self._forget)

    def _keep_stored_reply(self, entry: Entry) -> None:
        self._count(Counts(kept=1))
        entry[1].skip()

    def _next_queue(self) -> deque[Entry] | None:
        most = 3 * self.limiter.limit + (_BACKING_OFF if self._breaker.replies else _BACKING_OFF_BEFORE_A_REPLY)
        may_begin = self.waiting and len(self._next_retries) < most
        # An untried row is the better test of an outage: the failed ones may be at fault themselves.
        if may_begin and (not self._due_again or self._outage.since is not None):
            return self.waiting
        return self._due_again or None

    def _wake(self) -> None:
        self._timer = None
        self.dispatch()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            self.failure = self.failure or task.exception()

    async def _try(self, entry: Entry, request: _Request) -> None:
        tries, results = entry
        prompt = tries.prompt
        if tries.count:
            self._count(Counts(retries=1))
        tries.count += 1
        exchange = await self._client.ask(prompt, request.paced_limit)
        outcome = exchange.outcome
        sent = exchange.sent
        now = time.monotonic()
        records = []
        was_away = self._outage.since is not None
        with self._lock:
            self._account(request, exchange, now)
        named = (prompt.key, prompt.repeat, prompt.max_tokens)
        outcome = self._policy.reviewed(tries, request.number, outcome)
        if request.paced_limit and isinstance(outcome, Completion) and outcome.finish_reason == "length":
            outcome = Fault(Cause.TRANSIENT, "cut by the limit that was lowered for pacing", aborted=outcome)
            tries.needs_full_limit = True
            self._due_again.append(entry)
        elif isinstance(outcome, Fault) and outcome.cause is Cause.SAME_LIMIT:
            self._keep_stored_reply(entry)
        elif (wait := self._policy.after(tries, request.number, outcome, now)) is None:
            answer = self._answers.answer(*named, outcome, sent, tries.count, now - request.sending.at)
            records.append(answer._replace(is_limit_paced=True) if request.paced_limit else answer)
        else:
            self._back_off(entry, wait, is_throttled=isinstance(outcome, Fault) and outcome.cause is Cause.THROTTLED)
        discarded = self._answers.discarded(*named, outcome, sent) if isinstance(outcome, Fault) else None
        if discarded:
            records.insert(0, discarded)
        if not was_away and self._outage.since is not None:
            self._count(Counts(outages=1))
            self.first_outage_at = min(self.first_outage_at, time.time_ns() // 1000)
        lost = self.losses.on_outcome(prompt.size, outcome, len(records))
        self._learn_markup(records)
        if self._cap:
            self._cap.settle(request.reserved_dollars, prompt.size, outcome, records, lost)
        for record in records:
            results.put(record)
        self.dispatch()

    def _back_off(self, entry: Entry, seconds: float, *, is_throttled: bool) -> None:
        # A fixed limit does not give way to throttling, so a throttled row must not hand its slot on.
        keeps_slot = self._has_fixed_limit and is_throttled
        if keeps_slot:
            self._keep_slots(1)
        cause = _THROTTLING if is_throttled else "the next try after a fault"
        heapq.heappush(self._next_retries, (time.monotonic() + seconds, cause))
        asyncio.get_running_loop().call_later(seconds, self._make_due, entry, keeps_slot)

    def _make_due(self, entry: Entry, kept_slot: bool) -> None:
        heapq.heappop(self._next_retries)
        if kept_slot and self._kept_slots:
            self._keep_slots(-1)
        self._due_again.append(entry)
        self.dispatch()

    def _keep_slots(self, change: int) -> None:
        with self._lock:
            self._kept_slots += change
            self._slots.kept += change

    def _account(self, request: _Request, exchange: Exchange, now: float) -> None:
        outcome = exchange.outcome
        sending = request.sending
        self._in_flight -= 1
        if isinstance(outcome, Completion):
            self.limiter.on_reply(now)
            reply_tokens = outcome.completion_tokens or tokens_in(
                len(outcome.reply or "") + len(outcome.reasoning or "")
            )
            prompt_tokens = outcome.prompt_tokens or tokens_in(sending.prompt_bytes)
            self._rates.on_reply(sending, now, prompt_tokens, reply_tokens, exchange.allowances)
            if exchange.allowances.tokens:
                has_thought = outcome.reasoning or outcome.reasoning_tokens
                is_repeatable = exchange.sent.get("temperature") == 0 and not has_thought
                self._paced_limit.on_reply(reply_tokens, is_repeatable=is_repeatable)
            return
        retry_after = outcome.retry_after
        if retry_after and retry_after > LONGEST_RETRY_AFTER:
            # So long a wait ends this run, and must not hold the account's other models after that.
            retry_after = None
        if outcome.cause is Cause.THROTTLED:
            # A limit a minute says nothing about how many requests the endpoint takes at a time.
            is_overload = not self._rates.on_throttle(sending, now, exchange.allowances, retry_after)
        else:
            self._rates.on_fault(sending)
            is_overload = outcome.cause in _LOAD_SIGNS and self._outage.since is None
        if is_overload:
            self.limiter.on_refusal(request.ticket, now, retry_after)
        else:
            self.limiter.on_fault(now)


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files. Each request holds a socket, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
