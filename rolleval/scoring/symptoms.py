"""Gather the signs that an endpoint, rather than the model, is the cause of bad replies."""

import zlib
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from rolleval.store.answers import Answer, is_blank

_MOST_TEXTS = 1000
_TEXT_CHARS = 200
_FEWEST_CASES = 3
_FEWEST_CUT_TOKENS = 100
_NEIGHBOURS = 20
# The end of a reply that goes round in circles shrinks to less than this share, and prose to about twice that.
_LOOP_CHARS = 2000
_LOOP_SHARE = 0.2
_PILE_UP = 5
_SPREAD = 1.1


class CutPrompts(NamedTuple):
    prompts: int
    tokens: int


@dataclass
class Symptoms:
    """Counts of one benchmark's replies, in 16 bytes a row."""

    empty: int = 0
    only_reasoning: int = 0
    looping: int = 0
    """The number of truncated replies that end by repeating themselves."""
    cut_texts: int = 0
    """The number of rows whose text was too long for the model's context, and so was scored in windows."""
    plain_verdicts: Counter[bool] = field(default_factory=Counter)
    """The number of verdicts on replies with a readable answer, by whether they are the opposite of its `acc`."""
    unparsed_texts: Counter[str] = field(default_factory=Counter)
    flaws: Counter[str] = field(default_factory=Counter)
    """The number of replies in each form that `exact_match` fails."""
    fingerprints: Counter[tuple[str, bool]] = field(default_factory=Counter)
    """The number of replies by their `system_fingerprint`, and by whether an answer was read from them."""
    prompt_tokens: "array[int]" = field(default_factory=lambda: array("q"))
    prompt_bytes: "array[int]" = field(default_factory=lambda: array("q"))
    """Each prompt's length as the endpoint reported it, and its size."""

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        total = cls()
        for part in parts:
            total.empty += part.empty
            total.only_reasoning += part.only_reasoning
            total.looping += part.looping
            total.cut_texts += part.cut_texts
            total.plain_verdicts += part.plain_verdicts
            total.unparsed_texts += part.unparsed_texts
            total.flaws += part.flaws
            total.fingerprints += part.fingerprints
            total.prompt_tokens += part.prompt_tokens
            total.prompt_bytes += part.prompt_bytes
        return total

    def add_reply(self, answer: Answer, status: str) -> None:
        if answer.system_fingerprint and len(self.fingerprints) < _MOST_TEXTS:
            self.fingerprints[answer.system_fingerprint, status == "answered"] += 1
        if status == "truncated":
            end = (answer.reply or answer.reasoning or "")[-_LOOP_CHARS:].encode()
            if len(zlib.compress(end)) < _LOOP_SHARE * len(end):
                self.looping += 1
        if status != "unparsed":
            return
        if is_blank(answer.reply):
            if is_blank(answer.reasoning):
                self.empty += 1
            else:
                self.only_reasoning += 1
            return
        text = (answer.reply or "")[:_TEXT_CHARS]
        if text in self.unparsed_texts or len(self.unparsed_texts) < _MOST_TEXTS:
            self.unparsed_texts[text] += 1

    def add_prompt(self, size: int, tokens: int) -> None:
        self.prompt_tokens.append(tokens)
        self.prompt_bytes.append(size)

    def canned_text(self) -> tuple[str, int] | None:
        """Return a text that many of the unparsed replies consist of, with their number."""
        text, count = max(self.unparsed_texts.items(), key=lambda pair: pair[1], default=("", 0))
        return (text, count) if count >= max(_FEWEST_CASES, self.unparsed_texts.total() / 5) else None

    def cut_prompts(self) -> CutPrompts | None:
        """Find a server that cuts prompts to its context: the longest, of many sizes, pile up at one token count."""
        if not self.prompt_bytes:
            return None
        lengths = np.asarray(self.prompt_tokens)
        sizes = np.asarray(self.prompt_bytes)
        tokens = int(lengths[sizes.argmax()])
        if tokens < _FEWEST_CUT_TOKENS:
            return None
        pile = sizes[lengths == tokens]
        nearby = int(np.count_nonzero((tokens - _NEIGHBOURS <= lengths) & (lengths < tokens))) / _NEIGHBOURS
        above = int(np.count_nonzero(lengths > tokens))
        is_pile = len(pile) >= max(_FEWEST_CASES, _PILE_UP * nearby, above)
        return CutPrompts(len(pile), tokens) if is_pile and pile.max() >= _SPREAD * pile.min() else None
