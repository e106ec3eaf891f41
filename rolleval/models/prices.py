"""What tokens cost: a model's price, the bill for answers and lost replies, and the most that a request can cost."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import urlsplit

from rolleval import providers
from rolleval.budget import Budget, Role
from rolleval.control import Control
from rolleval.models.model import Model
from rolleval.models.responses import Cause, Completion, Fault
from rolleval.results import Price, Usage
from rolleval.store.answers import Answer, Charge
from rolleval.store.files import unique_name
from rolleval.text import dollars

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice, PriceCalculation

# Only their makers host these models, so an unknown URL is a gateway, and the maker's price applies.
_CLOSED_MODELS = re.compile(r"(gpt-(?!oss)|chatgpt-|o\d\b|claude-|gemini-|grok-)")
_PROBE_TOKENS = 1000
# Hours with a price of their own begin on the hour or the half hour.
_HALF_HOURS_A_DAY = 48

_ENOUGH_REPLIES = 20
_GATEWAY_TIMEOUTS = (504, 524)

_STATED = "--price"
# No token is shorter than a byte, and a chat template adds a few tokens to the prompt.
_TEMPLATE_TOKENS = 64
_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
# A gateway passes each request to one of several hosts, whose prices differ up to about this many times.
_SPREAD_OF_HOSTS = 5


class ListEntry:
    """What the list says of one model, for requests with the given further fields."""

    def __init__(self, found: "PriceCalculation", extra_body: Mapping[str, Any]) -> None:
        self._found = found
        self._context = {name: value for name, value in extra_body.items() if isinstance(value, str)}
        """The list selects some rates by a field of the request, such as `service_tier`."""

    @classmethod
    def find(cls, model: str, api_url: str | None, extra_body: Mapping[str, Any] = {}) -> Self | None:
        if not api_url:
            return None
        urls: list[str | None] = []
        # Every provider on the list is behind https.
        if api_url.startswith("https:"):
            host = urlsplit(api_url).hostname or ""
            urls.append(api_url)
            if host in providers.FORMER_HOSTS:
                urls.append(f"https://{providers.FORMER_HOSTS[host]}")
        if _CLOSED_MODELS.match(model.lower()):
            urls.append(None)
        for url in urls:
            with suppress(LookupError):
                return cls(_look_up(model, url), extra_body)
        return None

    def usual_price(self) -> Price:
        """Return the price of a short prompt at this moment, without any surcharge."""
        from genai_prices import Usage, __version__

        found = self._found
        cached = found.model_price.calc_price(Usage(input_tokens=_PROBE_TOKENS, cache_read_tokens=_PROBE_TOKENS))
        millions = 1_000_000 // _PROBE_TOKENS
        return Price(
            input=float(found.input_price * millions),
            cached_input=float(cached["input_price"] * millions),
            output=float(found.output_price * millions),
            source=f"{found.provider.id}'s list price for {found.model.id}, from genai-prices {__version__}",
        )

    def dollars(self, completion: Completion, at: datetime, *, is_batched: bool = False) -> float:
        """Return what a completion costs that arrives at this time."""
        if is_batched:
            rates, share = self._batch_rates(at)
            return share * _cost(rates, completion)
        context = self._context
        # A provider may serve another tier than was asked for, and bills the one that it served.
        if completion.service_tier:
            context = context | {"service_tier": completion.service_tier}
        return _cost(self._found.model.get_prices(at, context), completion)

    def most_dollars(self, prompt_tokens: int, reply_tokens: int, *, is_batched: bool = False) -> float:
        """Return what these tokens cost at the highest rate that may apply within a day from now."""
        plain = Completion(prompt_tokens=prompt_tokens, completion_tokens=reply_tokens)
        written = plain._replace(cache_write_tokens=prompt_tokens)
        possible = self._possible_batch_rates if is_batched else self._possible_rates
        return max(share * _cost(rates, completion) for rates, share in possible for completion in (plain, written))

    def dollars_at_peak(self, completion: Completion, *, is_batched: bool = False) -> float:
        """Return what a completion costs at the dearest hour of the next day, in the tier that is asked for."""
        return max(self.dollars(completion, at, is_batched=is_batched) for at in _day())

    @cached_property
    def _possible_rates(self) -> list[tuple["ModelPrice", float]]:
        tiers = [self._context.get("service_tier", "auto"), "default"]
        if tiers[0] == "auto":
            tiers.append(providers.DEAREST_ACCOUNT_TIER)
        contexts = [self._context | {"service_tier": tier} for tier in tiers]
        return _distinct([(self._found.model.get_prices(at, context), 1.0) for at in _day() for context in contexts])

    @cached_property
    def _possible_batch_rates(self) -> list[tuple["ModelPrice", float]]:
        return _distinct([self._batch_rates(at) for at in _day()])

    def _batch_rates(self, at: datetime) -> tuple["ModelPrice", float]:
        """Return the rates of a batch, and the share of them that is billed: half, if they are the usual ones."""
        rates = self._found.model.get_prices(at, {"processing": "batch"})
        if rates == self._found.model.get_prices(at):
            return rates, 0.5
        return rates, 1.0


def _look_up(model: str, api_url: str | None) -> "PriceCalculation":
    # The import is put off, since the price list takes 0.4 s to load.
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=_PROBE_TOKENS, output_tokens=_PROBE_TOKENS)
    found = calc_price(usage, model, provider_api_url=api_url)
    if not found.total_price:
        raise LookupError("an entry without prices says nothing")
    return found


def _cost(rates: "ModelPrice", completion: Completion) -> float:
    from genai_prices import Usage

    prompt_tokens = completion.prompt_tokens or 0
    reply_tokens = completion.completion_tokens or 0
    # The library refuses parts that add up to more than their whole, which endpoints do report.
    cached_tokens = min(completion.cached_tokens or 0, prompt_tokens)
    usage = Usage(
        input_tokens=prompt_tokens,
        cache_read_tokens=cached_tokens,
        cache_write_tokens=min(completion.cache_write_tokens or 0, prompt_tokens - cached_tokens),
        output_tokens=reply_tokens,
        output_reasoning_tokens=min(completion.reasoning_tokens or 0, reply_tokens),
    )
    return float(rates.calc_price(usage)["total_price"])


def _day() -> list[datetime]:
    now = datetime.now(UTC)
    return [now + timedelta(minutes=30 * step) for step in range(_HALF_HOURS_A_DAY + 1)]


def _distinct(rates: list[tuple["ModelPrice", float]]) -> list[tuple["ModelPrice", float]]:
    # The library's rates cannot be hashed.
    return [entry for position, entry in enumerate(rates) if rates.index(entry) == position]


class Tokens(NamedTuple):
    prompt: int = 0
    reply: int = 0


class Losses:
    """Counts the requests whose replies were lost, and those that would be if this process ended now.

    A lost reply is taken to be as long as the longest so far, or as `max_tokens` until there have been enough to go by.
    """

    def __init__(self, max_tokens: int) -> None:
        self.lost_requests = 0
        self.lost_tokens = Tokens()
        self.recorded = 0
        """The requests that the store's record of this attempt covers, lost ones included."""
        self._max_tokens = max_tokens
        self._sent = self._sent_bytes = self._settled = self._saved = 0
        self._replies = self._longest_reply = 0
        self._tokens_a_byte = 0.0
        self._lock = threading.Lock()

    @property
    def at_risk(self) -> int:
        """The requests that are in flight, or whose answers are not saved yet."""
        return self._sent - self._settled - self._saved

    @property
    def is_covered(self) -> bool:
        """Whether the record would cover one more request."""
        return self.lost_requests + self.at_risk < self.recorded

    def usual_tokens(self, mean_prompt_bytes: float) -> Tokens:
        """Estimate one request's tokens. `mean_prompt_bytes` serves until a request has been sent."""
        return self._likely(self._sent_bytes / self._sent if self._sent else mean_prompt_bytes)

    def on_send(self, prompt_bytes: int) -> None:
        self._sent += 1
        self._sent_bytes += prompt_bytes

    def on_outcome(self, prompt_bytes: int, outcome: Completion | Fault, records: int) -> Tokens:
        """Note that a request has ended with this many records to save, and return the tokens that it lost."""
        self._settled += 1 - records
        if isinstance(outcome, Completion) and not outcome.error:
            if outcome.completion_tokens is not None and outcome.prompt_tokens is not None:
                self._replies += 1
                self._longest_reply = max(self._longest_reply, outcome.completion_tokens)
                self._tokens_a_byte += (
                    outcome.prompt_tokens / max(1, prompt_bytes) - self._tokens_a_byte
                ) / self._replies
            return Tokens()
        lost = self._likely(prompt_bytes)
        if isinstance(outcome, Completion) or outcome.cause in (Cause.TIMEOUT, Cause.OVERSIZED):
            lost = lost._replace(reply=self._max_tokens)
        elif outcome.cause is not Cause.CUT and outcome.status not in _GATEWAY_TIMEOUTS:
            return Tokens()
        self.lost_requests += 1
        self.lost_tokens = Tokens(self.lost_tokens.prompt + lost.prompt, self.lost_tokens.reply + lost.reply)
        return lost

    def on_saved(self, records: int) -> None:
        with self._lock:
            self._saved += records

    def _likely(self, prompt_bytes: float) -> Tokens:
        # No token is shorter than a byte.
        prompt_tokens = round(prompt_bytes * (self._tokens_a_byte if self._replies else 1))
        return Tokens(prompt_tokens, self._longest_reply if self._replies >= _ENOUGH_REPLIES else self._max_tokens)


def stated_price(stated: tuple[float, float] | None) -> Price | None:
    return Price(input=stated[0], cached_input=stated[0], output=stated[1], source=_STATED) if stated else None


def is_stated(price: Price | None) -> bool:
    return price is not None and price.source == _STATED


def listed_price(model: str, api_url: str | None) -> Price | None:
    entry = ListEntry.find(model, api_url)
    return entry.usual_price() if entry else None


def list_entry_of(model: Model) -> ListEntry | None:
    """Return the list's entry for a model that is priced by the list."""
    if not model.price or is_stated(model.price):
        return None
    return ListEntry.find(model.record.name, model.api_url, model.settings.extra_body)


def own_dollars(answer: Answer | Charge) -> float | None:
    """Return the cost that is stored with an answer."""
    return answer.listed_dollars if answer.reported_dollars is None else answer.reported_dollars


def _has_token_counts(answer: Answer | Charge) -> bool:
    return answer.prompt_tokens is not None and answer.completion_tokens is not None


def markup_of(answers: Iterable[Answer | Charge], price: Price | None) -> float:
    """Return the most that any of these answers has cost, as a multiple of the usual price. It is at least 1."""
    markup = 1.0
    if not price or is_stated(price):
        return markup
    for answer in answers:
        usual = price.of(answer.prompt_tokens or 0, 0, answer.completion_tokens or 0, is_batched=bool(answer.batch_id))
        if usual:
            markup = max(markup, (own_dollars(answer) or 0) / usual)
    return markup


def learn_markup(budget: Budget, model: Model, answers: Iterable[Answer | Charge]) -> None:
    budget.markups[model.role] = max(budget.markups[model.role], markup_of(answers, model.price))


class Bill:
    """The tokens and costs of some answers. The cap, the progress line and the result all get their dollars from it.

    A stated price applies to all tokens. Otherwise an answer costs what is stored with it, so that a bill is the same
    whenever it is added up. The usual price is left for answers that have no cost of their own.
    """

    def __init__(self, answers: Iterable[Answer | Charge] = ()) -> None:
        self._sums: dict[tuple[bool, bool], Counter[str]] = defaultdict(Counter)
        """The answers' figures, by whether they came in a batch and by whether they have a cost of their own."""
        self._own_dollars = 0.0
        self.add(answers)

    @classmethod
    def total(cls, bills: Iterable[Self]) -> Self:
        total = cls()
        for bill in bills:
            total._own_dollars += bill._own_dollars
            for kind, sums in bill._sums.items():
                total._sums[kind].update(sums)
        return total

    def add(self, answers: Iterable[Answer | Charge]) -> None:
        """Add answers. A copy was not paid for, and neither was a fault that came without token counts or a cost."""
        by_kind: dict[tuple[bool, bool], list[Answer | Charge]] = defaultdict(list)
        for answer in answers:
            cost = own_dollars(answer)
            is_reply = answer.outcome == "reply" and not answer.error
            if not answer.copied_from and (is_reply or cost or _has_token_counts(answer)):
                self._own_dollars += cost or 0
                by_kind[answer.batch_id is not None, cost is not None].append(answer)
        for kind, billed in by_kind.items():
            sums = self._sums[kind]
            for name in _TOKEN_COUNTS:
                sums[name] += sum(filter(None, map(attrgetter(name), billed)))
            sums["answers"] += sum(answer.outcome != "discarded" for answer in billed)
            sums["uncounted"] += len(billed) - sum(map(_has_token_counts, billed))
            sums["reported"] += sum(answer.reported_dollars is not None for answer in billed)

    def dollars(self, price: Price | None) -> float:
        """Return the part of the cost that is known."""
        total = 0.0 if is_stated(price) else self._own_dollars
        if price:
            for is_batched, sums in self._to_price(price):
                tokens = (sums["prompt_tokens"], sums["cached_tokens"], sums["completion_tokens"])
                total += price.of(*tokens, is_batched=is_batched)
        return total

    def usage(self, price: Price | None) -> Usage:
        totals = sum(self._sums.values(), Counter[str]())
        to_price = self._to_price(price)
        lacks_counts = any(sums["uncounted"] for _, sums in to_price)
        has_only_own_costs = bool(self._sums) and not to_price
        is_known = not lacks_counts if price else has_only_own_costs
        return Usage(
            answers=totals["answers"],
            prompt_tokens=totals["prompt_tokens"],
            cached_tokens=totals["cached_tokens"],
            completion_tokens=totals["completion_tokens"],
            reasoning_tokens=totals["reasoning_tokens"],
            dollars=round(self.dollars(price), 10) if is_known else None,
            is_reported=totals["reported"] > 0 and not is_stated(price),
        )

    def _to_price(self, price: Price | None) -> list[tuple[bool, Counter[str]]]:
        """List the sums that `price` applies to, each with whether its answers came in a batch."""
        return [
            (is_batched, sums)
            for (is_batched, has_own_cost), sums in self._sums.items()
            if is_stated(price) or not has_own_cost
        ]


class CostCap:
    """Lets a request start only if `--max-cost` holds even when it, and all in flight, cost the most they can."""

    def __init__(
        self, price: Price, max_tokens: int, control: Control, entry: ListEntry | None = None, role: Role = "model"
    ) -> None:
        self._price = price
        self._role = role
        self._holder = unique_name()
        self._budget = control.budget
        self._stop = control.stop
        self._max_tokens = max_tokens
        self._longest_reply = 0
        self._most_added_tokens = _TEMPLATE_TOKENS
        self._most_by_list = lru_cache(maxsize=1 << 14)(entry.most_dollars) if entry else None
        self._knows_the_rates = is_stated(price)
        """Only a reply shows whether the endpoint bills by the list, or names a cost of its own."""
        self._has_reported_costs = False

    @classmethod
    def of(cls, model: Model, control: Control) -> Self | None:
        """Return the cap for one model, or None if there is none or the model is free."""
        if not model.price or not control.budget.is_capped:
            return None
        return cls(model.price, model.settings.max_tokens, control, list_entry_of(model), model.role)

    def most_for(self, prompt_bytes: int, max_tokens: int = 0, *, is_batched: bool = False) -> float:
        """Return a request's cost at the highest rate that the list has, or that an answer has been billed at."""
        prompt_tokens = prompt_bytes + self._most_added_tokens
        reply_tokens = max(max_tokens or self._max_tokens, self._longest_reply)
        most = self._markup * self._price.of(prompt_tokens, 0, reply_tokens, is_batched=is_batched)
        if self._most_by_list:
            return max(most, self._most_by_list(prompt_tokens, reply_tokens, is_batched=is_batched))
        return most

    def reserve(self, most: float, *, is_alone: bool) -> float | None:
        """Set dollars aside for a request and return them, or return None if it may not start.

        Where the endpoint names each cost, the next may be higher than any so far. So requests fly side by side only
        while the cap has room for that, and one at a time near it.
        """
        if not (is_alone or self._knows_the_rates):
            return None
        roomy = most * _SPREAD_OF_HOSTS if self._has_reported_costs else most
        return self._budget.reserve(self._holder, roomy, least=most if is_alone else roomy)

    def is_exhausted(self, most: float) -> bool:
        """Tell whether a request will never fit. Another model's requests in flight may yet make room for it."""
        return self._budget.is_exhausted(most)

    def abandon_reservations(self) -> None:
        self._budget.abandon(self._holder)

    def settle(
        self, reserved: float, prompt_bytes: int, outcome: Completion | Fault, records: Sequence[Answer], lost: Tokens
    ) -> None:
        """Give back what a request has not used of its reservation.

        `records` are what is stored of the request, and `lost` is what it may have cost unseen.
        """
        billed = outcome.aborted if isinstance(outcome, Fault) else outcome
        lost_dollars = self._markup * self._price.of(lost.prompt, 0, lost.reply)
        cost = Bill(records).dollars(self._price) + lost_dollars
        if billed and billed.prompt_tokens is not None and billed.completion_tokens is not None:
            # Some servers add a system prompt, or ignore the limit on a reply.
            self._most_added_tokens = max(self._most_added_tokens, billed.prompt_tokens - prompt_bytes)
            self._longest_reply = max(self._longest_reply, billed.completion_tokens)
            self._knows_the_rates = True
            if billed.reported_dollars is not None and not is_stated(self._price):
                self._has_reported_costs = True
        elif isinstance(outcome, Completion) and not outcome.error:
            cost = max(cost, reserved)
            if not outcome.is_filtered:
                self.stop_without_usage()
        self._budget.settle(self._holder, reserved, cost, lost_dollars)

    def stop_the_run(self, most: float) -> None:
        budget = self._budget.tightest
        left = max(0, budget.left)
        budget.is_spent = True
        budget.refused = most
        lost = f" Replies that were lost on the way count as {dollars(budget.lost)}." if budget.lost else ""
        self._stop.request(
            f"Stopped at the cap of {dollars(budget.cap)}: one more request could cost up to {dollars(most)}, "
            f"and {dollars(left)} is left.{lost}",
            kind="cap",
        )

    def stop_without_usage(self) -> None:
        self._stop.request("The endpoint reports no token counts, so the cap cannot be kept.", kind="no_usage")

    @property
    def _markup(self) -> float:
        return self._budget.markups[self._role]
