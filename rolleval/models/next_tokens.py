"""Ask an endpoint for its likeliest next tokens, read its list, and find how much falls on the options' letters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import exp, fsum, isfinite, log
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rolleval.models.model import Model
from rolleval.models.responses import field_of, first_of
from rolleval.models.thinking_switch import advice_under_letters
from rolleval.text import excerpt

# OpenAI lists up to 20 tokens, and some providers only 5.
_LENGTHS = (20, 5)
_TOGETHER_HOSTS = ("api.together.ai", "api.together.xyz")

FIRST_ROWS = 10
"""A run is stopped once this many rows have put almost nothing on the letters."""

_LEAST_MASS = 0.01
# OpenAI, DeepSeek and vLLM write this in place of minus infinity.
_NOT_LISTED = -9999
_AROUND_A_LETTER = " \t\r\n()[]*.:▁"
_OPENS_THINKING = re.compile(r"think|thought|<\|channel", re.I)

# A byte-level vocabulary writes each byte as a visible character, such as Ġ for a space.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN_BYTES = [byte for byte in range(0x100) if byte not in _VISIBLE_BYTES]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE_BYTES}
_BYTE_OF |= {chr(0x100 + place): byte for place, byte in enumerate(_HIDDEN_BYTES)}


class ListRequest(NamedTuple):
    """One way to ask for the likeliest tokens."""

    length: int
    is_a_number: bool
    """The length goes into `logprobs` itself, as on `/completions` and on Together's chat route."""

    def fields(self) -> dict[str, Any]:
        if self.is_a_number:
            return {"logprobs": self.length}
        return {"logprobs": True, "top_logprobs": self.length}


def list_requests(kind: str, api_url: str | None) -> list[ListRequest]:
    """Return the ways to ask an endpoint, in the order in which they are tried."""
    by_number = [ListRequest(length, is_a_number=True) for length in _LENGTHS]
    if kind != "chat" or urlsplit(api_url or "").hostname in _TOGETHER_HOSTS:
        return by_number
    return [*(ListRequest(length, is_a_number=False) for length in _LENGTHS), *by_number]


def has_flat_layout(choice: Any) -> bool:
    """Tell whether a choice has the layout of `/completions`, which on a chat route is Together's."""
    logprobs = field_of(choice, "logprobs")
    return bool(field_of(logprobs, "token_logprobs")) and not field_of(logprobs, "content")


def next_tokens(choice: Any) -> list[tuple[str, float]]:
    """Return the candidates for a choice's first token with their values, or nothing if it has no list of them."""
    tokens = [(token, float(value)) for token, value in _listed(choice) if _is_entry(token, value)]
    sampled, value = _sampled(field_of(choice, "logprobs"))
    # LMDeploy leaves the sampled token out of its list.
    if tokens and _is_entry(sampled, value) and all(sampled != token for token, _ in tokens):
        tokens.append((sampled, float(value)))
    return tokens


def _listed(choice: Any) -> Iterator[tuple[Any, Any]]:
    logprobs = field_of(choice, "logprobs")
    entries = field_of(first_of(field_of(logprobs, "content")), "top_logprobs")
    if isinstance(entries, list):
        yield from ((field_of(entry, "token"), field_of(entry, "logprob")) for entry in entries)
        return
    # Together has one table in place of a table for each token, in `logprobs` or beside it.
    tables = field_of(logprobs, "top_logprobs") or field_of(choice, "top_logprobs")
    table = tables if isinstance(tables, dict) else first_of(tables)
    if isinstance(table, dict):
        yield from table.items()


def _sampled(logprobs: Any) -> tuple[Any, Any]:
    first = first_of(field_of(logprobs, "content"))
    if first:
        return field_of(first, "token"), field_of(first, "logprob")
    return first_of(field_of(logprobs, "tokens")), first_of(field_of(logprobs, "token_logprobs"))


def _is_entry(token: Any, value: Any) -> bool:
    return isinstance(token, str) and type(value) in (int, float) and isfinite(value)


def letter_logprobs(letters: str, tokens: Mapping[str, float]) -> dict[str, float | None]:
    """Add up the probabilities of each letter's spellings, such as `B`, ` B` and `b`. An unlisted letter has None."""
    spellings = defaultdict(list)
    for token, logprob in tokens.items():
        if logprob > _NOT_LISTED:
            spellings[_as_text(token).strip(_AROUND_A_LETTER).upper()].append(logprob)
    return {letter: _log_sum(spellings[letter]) if letter in spellings else None for letter in letters}


def mass_of(logprobs: Mapping[str, float | None]) -> float:
    return min(1.0, fsum(exp(logprob) for logprob in logprobs.values() if logprob is not None))


class LetterMass:
    """The probability on the letters, over the rows that have been added."""

    def __init__(self) -> None:
        self.rows = 0
        self._total = 0.0
        self._has_a_letter = False
        self._replies: Counter[str] = Counter()

    def add(self, letters: str, tokens: Mapping[str, float], reply: str | None) -> None:
        logprobs = letter_logprobs(letters, tokens)
        self.rows += 1
        self._total += mass_of(logprobs)
        self._has_a_letter |= any(logprob is not None for logprob in logprobs.values())
        self._replies[reply or ""] += 1

    @property
    def is_enough(self) -> bool:
        """Whether the mean is high enough, even if those of the first rows that are still to come add nothing."""
        return self._total >= _LEAST_MASS * max(self.rows, FIRST_ROWS)

    def is_too_little(self, *, is_finished: bool) -> bool:
        """Tell whether the rows show that the model does not begin with a letter."""
        if self._total >= _LEAST_MASS * self.rows:
            return False
        if self.rows >= FIRST_ROWS:
            return True
        # A few rows that list no letter at all get no choice, and show as unparsed.
        return is_finished and (self._has_a_letter or any(map(_OPENS_THINKING.search, self._replies)))

    def refusal(self, model: Model) -> str:
        ((reply, _),) = self._replies.most_common(1)
        beginning = f", and would rather begin with “{excerpt(reply, 40)}”" if reply.strip() else ""
        return (
            f"{model.record.name} puts only {self._total / self.rows:.2%} of its probability on the options' letters"
            f"{beginning}, so --method letters cannot score it. It may think before it answers. "
            f"{advice_under_letters(model)}. For a base model, use --method text."
        )


def _as_text(token: str) -> str:
    """Decode a token that is spelt as a byte-level vocabulary has it. Any other token stays as it is."""
    with suppress(KeyError, UnicodeDecodeError):
        return bytes(_BYTE_OF[character] for character in token).decode()
    return token


def _log_sum(logprobs: list[float]) -> float:
    most = max(logprobs)
    return most + log(fsum(exp(logprob - most) for logprob in logprobs))
