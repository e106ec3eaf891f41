"""Read an answer by a protocol's own regular expression."""

import re
from collections import deque
from dataclasses import dataclass

from rolleval.scoring.markup import without_thinking
from rolleval.scoring.reader import Reading


@dataclass(frozen=True)
class AnswerPattern:
    pattern: re.Pattern[str]
    takes_last: bool

    def read(self, reply: str | None, finish_reason: str | None, offered: str, *, multiple: bool = False) -> Reading:
        text = without_thinking(reply or "")
        match = (
            next(iter(deque(self.pattern.finditer(text), 1)), None) if self.takes_last else self.pattern.search(text)
        )
        captures = (match.groups("") or [match[0]]) if match else ()
        letters = next((found for text in captures if (found := self._letters_in(text, offered))), None)
        if letters and letters <= set(offered) and (multiple or len(letters) == 1):
            return Reading("answered", "; ".join(letter for letter in offered if letter in letters))
        return Reading("truncated" if finish_reason == "length" else "unparsed")

    def _letters_in(self, captured: str, offered: str) -> set[str]:
        """A number counts the options from 1, as in `Selection 2`."""
        if numbers := re.findall(r"[0-9]+", captured):
            by_number = {str(number): letter for number, letter in enumerate(offered, 1)}
            return {by_number.get(number, number) for number in numbers}
        return set(re.findall(r"\b[^\W\d_]\b", captured.upper() if self.pattern.flags & re.I else captured))
