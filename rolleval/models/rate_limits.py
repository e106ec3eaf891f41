"""Keep to limits a minute: `--rpm`, `--tpm`, and those that an endpoint's headers state. Nothing here reads a clock."""

import math
import re
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from rolleval.models.pacing import LATE_SECONDS
from rolleval.providers import RATE_HEADERS

# This is close to what common tokenizers give for English and, at two bytes a letter, for Russian.
_BYTES_A_TOKEN = 4
_MEMORY = 50
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_HEADER_NAMES = [
    [[template.format(part) for part in ("limit", "remaining", "reset")] for template in (known.requests, known.tokens)]
    for known in RATE_HEADERS
]


def tokens_in(size: int) -> int:
    """Guess the tokens in a text of `size` bytes, for when no endpoint has counted them."""
    return size // _BYTES_A_TOKEN


class Allowance(NamedTuple):
    """What a response's headers say about one limit."""

    limit: float
    remaining: float | None
    reset_seconds: float | None


class Allowances(NamedTuple):
    requests: Allowance | None = None
    tokens: Allowance | None = None


def allowances_in(headers: Mapping[str, str]) -> Allowances:
    for of_requests, of_tokens in _HEADER_NAMES:
        if of_requests[0] in headers or of_tokens[0] in headers:
            return Allowances(_allowance(headers, *of_requests), _allowance(headers, *of_tokens))
    return Allowances()


def _allowance(headers: Mapping[str, str], *names: str) -> Allowance | None:
    limit, remaining, reset = (headers.get(name, "").strip() for name in names)
    stated = _amount(limit)
    if not stated:
        return None
    return Allowance(stated, _amount(remaining), _seconds(reset))


def _amount(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", text) else None


def _seconds(text: str) -> float | None:
    """Read a duration such as `6m0s` or `11.3`, or the time until a date."""
    if "T" in text:
        with suppress(ValueError, OverflowError):
            return max(0.0, datetime.fromisoformat(text).timestamp() - time.time())
    parts = re.findall(r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|s|m|h|)", text)
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts) if parts else None


@dataclass
class Gate:
    """When the next request may start under a limit a minute. The models behind one account pass the same gate."""

    opens_at: float = -math.inf


class Pace:
    """Spaces requests evenly under a limit a minute, which stays within a provider's window however short it is.

    Paces that share a gate each take their time from the same minute, so together they keep to the highest limit.
    """

    def __init__(self, name: str, limit: float | None, gate: Gate | None = None) -> None:
        self.name = name
        self._gate = gate if gate and limit else Gate()
        self._seconds_a_unit = 60 / limit if limit else 0.0

    @property
    def opens_at(self) -> float:
        return self._gate.opens_at

    def seconds_for(self, units: float) -> float:
        return units * self._seconds_a_unit

    def on_send(self, now: float, units: float) -> None:
        self._gate.opens_at = max(self.opens_at, now - LATE_SECONDS) + units * self._seconds_a_unit

    def correct(self, units: float) -> None:
        """Count more units, or fewer, for a request that has been sent."""
        self._gate.opens_at += units * self._seconds_a_unit


_USUAL_SHARE = 0.98
_LEAST_SHARE = 0.02
_CUT = 0.9
_CUT_ABOVE_THE_LIMIT = 0.7
_RECOVERY_A_REPLY = 1.003
_GROWTH = 1.5
_AMPLE = 0.6


class StatedPace(Pace):
    """A pace that follows an endpoint's headers.

    It slows down when it is throttled all the same, since others may share the API key. It speeds up while most of the
    allowance stays unused, since the limit may be for less than a minute, or count less than we think.
    """

    def __init__(self, unit: str, sharers: int) -> None:
        super().__init__("", None)
        self.held_until = -math.inf
        self._unit = unit
        self._limit = 0.0
        self._share = self._target = self._usual = _USUAL_SHARE / sharers
        self._changed_at = self._ample_since = -math.inf
        self._longest_reset: float | None = None
        self._may_grow = True
        self._throttled_in_a_row = 0
        self._first_sent_at = math.inf
        self._early_units = 0.0
        """What was sent before the first response stated the limit. It counts against the first minute all the same."""

    def on_send(self, now: float, units: float) -> None:
        self._first_sent_at = min(self._first_sent_at, now)
        self._early_units += units
        super().on_send(now, units)

    def correct(self, units: float) -> None:
        self._early_units += units
        super().correct(units)

    def on_reply(self, sent_at: float, now: float, allowance: Allowance) -> None:
        if not self._limit:
            self._ample_since = now
        self._note(allowance)
        self._throttled_in_a_row = 0
        self._set(min(self._target, self._share * _RECOVERY_A_REPLY))
        is_held_back = self.opens_at > now - 1
        if not is_held_back or (allowance.remaining or 0) < _AMPLE * allowance.limit:
            self._ample_since = now
        elif self._may_grow and sent_at - self._ample_since > 1 + (
            60 if self._longest_reset is None else self._longest_reset
        ):
            self._target = self._share * _GROWTH
            self._ample_since = now
            self._set(self._target)

    def on_throttle(self, sent_at: float, now: float, allowance: Allowance, units: float, wait: float | None) -> bool:
        """Heed a 429, and return whether this limit explains it."""
        self._note(allowance)
        is_used_up = allowance.remaining is not None and allowance.remaining < units
        self._ample_since = now
        if sent_at < self._changed_at:
            return is_used_up
        if self._share > self._usual:
            # A 429 with allowance to spare shows a limit on bursts, which the headers do not tell of.
            self._may_grow &= is_used_up
            self._target = max(self._usual, self._share * _CUT_ABOVE_THE_LIMIT)
            self._changed_at = now
            self._set(self._target)
        elif is_used_up and not self._throttled_in_a_row:
            self._set(max(_LEAST_SHARE * self._usual, self._share * _CUT))
        if is_used_up:
            # The time to the reset may be that until the whole allowance is back, so shorter waits are tried first.
            guess = self.seconds_for(units) * 2.0 ** min(self._throttled_in_a_row, 16)
            self.held_until = now + (wait or min(guess, allowance.reset_seconds or 60, 60))
            self._changed_at = now
            self._throttled_in_a_row = self._throttled_in_a_row + 1
        return is_used_up

    def _note(self, allowance: Allowance) -> None:
        if allowance.reset_seconds is not None:
            self._longest_reset = min(60, max(self._longest_reset or 0, allowance.reset_seconds))
        if allowance.limit != self._limit:
            is_first = not self._limit
            self._limit = allowance.limit
            self.name = f"the endpoint's limit of {allowance.limit:,.0f} {self._unit} a minute"
            self._set(self._share)
            if is_first:
                self._gate.opens_at = self._first_sent_at + self.seconds_for(self._early_units)

    def _set(self, share: float) -> None:
        self._share = share
        self._seconds_a_unit = 60 / (self._limit * share)


class Sending(NamedTuple):
    """What was counted for one request when it was sent."""

    at: float
    prompt_bytes: int
    prompt_tokens: float
    reply_tokens: float
    """The tokens that the reply was expected to have."""
    reply_limit: int
    is_charged_in_full: bool

    @property
    def charged(self) -> float:
        return self.prompt_tokens + (self.reply_limit if self.is_charged_in_full else self.reply_tokens)


@dataclass
class AccountRates:
    """What the models behind one account have in common of their limits a minute."""

    rpm: Gate = field(default_factory=Gate)
    tpm: Gate = field(default_factory=Gate)
    stated: dict[str, tuple[StatedPace, StatedPace]] = field(default_factory=dict)
    """The paces for requests and tokens by the model's name, since providers state limits for each model."""
    held_until: float = -math.inf
    """All models wait this long, after one has been throttled for a limit that its headers state."""


class Rates:
    """Says when the next request may start under all limits a minute."""

    def __init__(
        self,
        rpm: float | None,
        tpm: float | None,
        max_tokens: int,
        sharers: int = 1,
        account: AccountRates | None = None,
        model_name: str = "",
    ) -> None:
        """`sharers` is the number of job parts or Ray workers that all see the same limits in their headers."""
        self._account = account or AccountRates()
        self._rpm = Pace("--rpm", rpm, self._account.rpm)
        self._tpm = Pace("--tpm", tpm, self._account.tpm)
        stated = (StatedPace("requests", sharers), StatedPace("tokens", sharers))
        self._requests, self._tokens = self._account.stated.setdefault(model_name, stated)
        self._tokens_a_byte = 1 / _BYTES_A_TOKEN
        self._reply_tokens = float(max_tokens)
        """The expected length of a reply is the longest allowed, until the first reply gives a better guess."""
        self._replies = 0
        self._charges_in_full: bool | None = None
        """Whether the endpoint counts `max_tokens` against its limit, rather than the tokens of the reply."""
        self._is_sure = self._is_short_of_tokens = False

    @property
    def opens_at(self) -> float:
        return max(self._rpm.opens_at, self._tpm.opens_at, self._account.held_until, self.stated_opens_at)

    @property
    def stated_opens_at(self) -> float:
        """When the next request may start under the limits that the endpoint states for this model."""
        requests = self._requests
        tokens = self._tokens
        return max(requests.opens_at, requests.held_until, tokens.opens_at, tokens.held_until)

    @property
    def tightest(self) -> str:
        """The name of the limit that the next request waits for."""
        times = [(pace.opens_at, pace.name) for pace in (self._rpm, self._tpm, self._requests, self._tokens)]
        opens_at, name = max(times + [(pace.held_until, pace.name) for pace in (self._requests, self._tokens)])
        return name if opens_at >= self._account.held_until else "the throttling (429) of another model to end"

    @property
    def gains_by_a_lower_limit(self) -> bool:
        """Whether a lower `max_tokens` would let more requests through."""
        return bool(self._charges_in_full and self._is_short_of_tokens)

    def on_wait(self, now: float) -> None:
        self._is_short_of_tokens |= max(self._tokens.opens_at, self._tokens.held_until) > now

    def on_send(self, now: float, prompt_bytes: int, reply_limit: int | None) -> Sending:
        prompt_tokens = prompt_bytes * self._tokens_a_byte
        is_in_full = bool(self._charges_in_full and reply_limit)
        sending = Sending(now, prompt_bytes, prompt_tokens, self._reply_tokens, reply_limit or 0, is_in_full)
        self._rpm.on_send(now, 1)
        self._requests.on_send(now, 1)
        self._tpm.on_send(now, prompt_tokens + self._reply_tokens)
        self._tokens.on_send(now, sending.charged)
        return sending

    def on_reply(self, sending: Sending, now: float, prompt_tokens: int, reply_tokens: int, stated: Allowances) -> None:
        used = prompt_tokens + reply_tokens
        self._tpm.correct(used - sending.prompt_tokens - sending.reply_tokens)
        if not sending.is_charged_in_full or not self._charges_in_full:
            self._tokens.correct(used - sending.charged)
        self._replies += 1
        weight = 1 / min(self._replies, _MEMORY)
        self._tokens_a_byte += weight * (prompt_tokens / max(1, sending.prompt_bytes) - self._tokens_a_byte)
        self._reply_tokens += weight * (reply_tokens - self._reply_tokens)
        if stated.requests:
            self._requests.on_reply(sending.at, now, stated.requests)
        if stated.tokens:
            self._tokens.on_reply(sending.at, now, stated.tokens)
            if stated.tokens.remaining is not None and not self._is_sure and sending.reply_limit > 2 * used:
                # One response with less taken than its `max_tokens` shows that those are not what counts.
                self._charges_in_full = stated.tokens.limit - stated.tokens.remaining >= 0.9 * sending.reply_limit
                self._is_sure = not self._charges_in_full

    def on_fault(self, sending: Sending) -> None:
        self._tpm.correct(-sending.reply_tokens)
        self._tokens.correct(sending.prompt_tokens - sending.charged)

    def on_throttle(self, sending: Sending, now: float, stated: Allowances, retry_after: float | None) -> bool:
        """Heed a 429, and return whether a limit in its headers explains it."""
        is_explained = self._slow_down(sending, now, stated, retry_after)
        held_until = max(self._requests.held_until, self._tokens.held_until)
        # A longer wait is for one model's quota, such as a daily one.
        if held_until <= now + 60:
            self._account.held_until = max(self._account.held_until, held_until)
        return is_explained

    def _slow_down(self, sending: Sending, now: float, stated: Allowances, retry_after: float | None) -> bool:
        self._tpm.correct(-sending.reply_tokens)
        self._tokens.correct(-sending.charged)
        requests, tokens = stated
        if requests and self._requests.on_throttle(sending.at, now, requests, 1, retry_after):
            return True
        is_by_use = self._is_sure and not self._charges_in_full
        # The margin allows for a reply that is longer than usual, or a prompt with more tokens than we guessed.
        needed = 2 * sending.charged if is_by_use else sending.prompt_tokens + sending.reply_limit
        if not (tokens and self._tokens.on_throttle(sending.at, now, tokens, needed, retry_after)):
            return False
        if self._replies and (tokens.remaining or 0) > 4 * (sending.prompt_tokens + self._reply_tokens):
            # There was room for the request as it would have turned out, so it was refused for its `max_tokens`.
            self._charges_in_full = self._is_sure = True
        return True


_FEWEST_REPLIES = 3
_ENOUGH_REPLIES = 20
_RECENT_REPLIES = 200
_SMALLEST_LIMIT = 64
_FITTING_SHARE = 0.95


class PacedLimit:
    """Finds a `max_tokens` that nearly all replies fit into, for an endpoint that counts it against a limit a minute.

    At temperature 0 a reply that ends within the lower limit is the one that the full limit would have given.
    """

    def __init__(self) -> None:
        self._lengths: deque[int] = deque(maxlen=_RECENT_REPLIES)
        self._tokens: int | None = None
        self._is_ruled_out = False

    def below(self, full_limit: int | None) -> int | None:
        """Return the lower limit, or None if there is none that is worth the risk of asking twice."""
        is_worth_it = self._tokens and full_limit and 2 * self._tokens <= full_limit and not self._is_ruled_out
        return self._tokens if is_worth_it else None

    def on_reply(self, tokens: int, *, is_repeatable: bool) -> None:
        """Note a reply's length. One that was sampled, or whose thinking may follow the limit, is not repeatable."""
        self._is_ruled_out |= not is_repeatable
        self._lengths.append(tokens)
        if len(self._lengths) >= _FEWEST_REPLIES:
            ordered = sorted(self._lengths)
            room = (2 if len(ordered) >= _ENOUGH_REPLIES else 4) * ordered[int(_FITTING_SHARE * len(ordered))]
            self._tokens = max(_SMALLEST_LIMIT, 1 << room.bit_length())
