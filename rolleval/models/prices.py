"""What tokens cost: a model's price, the bill for some answers, and the most that a request can cost under a cap."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Self

from rolleval.budget import Budget, Role
from rolleval.control import Control
from rolleval.models.losses import Tokens
from rolleval.models.model import Model
from rolleval.models.price_list import ListEntry
from rolleval.models.responses import Completion, Fault
from rolleval.results import Price, Usage
from rolleval.store.answers import Answer, Charge
from rolleval.store.files import unique_name
from rolleval.text import dollars

_STATED = "--price"
# No token is shorter than a byte, and a chat template adds a few tokens to the prompt.
_TEMPLATE_TOKENS = 64
_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
# A gateway passes each request to one of several hosts, whose prices differ up to about this many times.
_SPREAD_OF_HOSTS = 5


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
