"""Turn the options of an ArxivRollBench row back into running text, for `--method text`.

The authors' pieces lack their last full stop, except the one that ends the passage, and the one that opens it may keep
its line break. Either would give the order away, so every piece gets single spaces and exactly one full stop.
"""

import re
from collections.abc import Sequence
from itertools import chain, zip_longest

_PIECES = re.compile(r"(.*?)\*\*A\*\*:(.*?)\*\*B\*\*:(.*?)\*\*C\*\*:(.*)", re.DOTALL)
# The benchmark spells its mask so.
_MASK = "<|MaskedSetence|>"


def plain_text(text: str) -> str:
    return " ".join(text.split())


def as_sentences(text: str) -> str:
    return plain_text(text).rstrip(" .,;:!?…") + "."


def fill_holes(marked_pieces: str, orders: Sequence[str], text_with_holes: str = _MASK * 3) -> list[str] | None:
    """Put three pieces into the holes of a text, once for each order. Returns None if they do not fit."""
    match = _PIECES.fullmatch(marked_pieces)
    around = text_with_holes.split(_MASK)
    if not match or len(around) != 4 or any(sorted(order) != ["A", "B", "C"] for order in orders):
        return None
    pieces = dict(zip("ABC", map(as_sentences, match.groups()[1:]), strict=True))
    around[0] = f"{match[1]} {around[0]}"
    # A full stop that follows a hole belongs to the piece, which has its own by now.
    around[1:] = [re.sub(r"\A\s*\.+(?=\s|\Z)", "", text) for text in around[1:]]
    return [
        plain_text(" ".join(chain(*zip_longest(around, [pieces[name] for name in order], fillvalue=""))))
        for order in orders
    ]
