"""What a solver gets who does not understand the text. Each measure is tried both ways: the most, and the least."""

import re
from collections.abc import Callable, Sequence, Set
from functools import cache
from itertools import pairwise, permutations
from operator import attrgetter

from rolleval.snapshots.build.drafts import Order, Piece, Way, overlap

UNBALANCED = "long word overlap"
"""The generator does not steer this one, so it shows what a measure of someone else's may still find."""

_Features = Callable[[Piece], Set[object]]
_OVERLAPS: dict[str, _Features] = {
    "word overlap": attrgetter("all_words"),
    "content word overlap": attrgetter("words"),
    "word pair overlap": attrgetter("word_pairs"),
    "letter trigram overlap": attrgetter("trigrams"),
}
_PUNCTUATION = re.compile(r"[,;:()\[\]$]")
_SIZES: dict[str, Callable[[Piece], int]] = {
    "length": lambda piece: len(piece.text),
    "punctuation": lambda piece: len(_PUNCTUATION.findall(piece.text)),
}
_MEASURES = (*_OVERLAPS, *_SIZES, "likeness to the other options")
_ORDERS = list(permutations(range(3)))

BALANCED = [f"{side} {name}" for name in _MEASURES for side in ("most", "least")]


class Baselines:
    """For the ways of one draft, which share most of their options. Each gives the chances of picking the right one."""

    def __init__(self) -> None:
        self._of_option = cache(_measures_of_option)
        self._of_orders = cache(_measures_of_orders)

    def balanced(self, way: Way) -> list[float]:
        """In the order of `BALANCED`."""
        if way.orders:
            by_order = self._of_orders(way.pieces, way.around)
            options, likeness = [by_order[order] for order in way.orders], _agreements(way.orders)
        else:
            options = [self._of_option(piece, way.around[0]) for piece in way.pieces]
            likeness = [sum(overlap(own.words, o.words) for o in way.pieces if o is not own) for own in way.pieces]
        return [credit for scores in (*zip(*options, strict=True), likeness) for credit in _credits(scores)]

    def unbalanced(self, way: Way) -> dict[str, float]:
        features = attrgetter("long_words")
        if way.orders:
            by_order = _coherence(way.pieces, way.around, features)
            scores = [by_order[_ORDERS.index(order)] for order in way.orders]
        else:
            scores = [overlap(features(piece), features(way.around[0])) for piece in way.pieces]
        return dict(zip((f"most {UNBALANCED}", f"least {UNBALANCED}"), _credits(scores), strict=True))


def _measures_of_option(option: Piece, context: Piece) -> list[float]:
    overlaps = [overlap(features(option), features(context)) for features in _OVERLAPS.values()]
    return [*overlaps, *(size(option) for size in _SIZES.values())]


def _measures_of_orders(pieces: Sequence[Piece], around: Sequence[Piece]) -> dict[Order, Sequence[float]]:
    """An order's size is how much larger its last piece is than its first."""
    measures = [_coherence(pieces, around, features) for features in _OVERLAPS.values()]
    for size in _SIZES.values():
        sizes = [size(piece) for piece in pieces]
        measures.append([sizes[order[2]] - sizes[order[0]] for order in _ORDERS])
    return dict(zip(_ORDERS, zip(*measures, strict=True), strict=True))


def _coherence(pieces: Sequence[Piece], around: Sequence[Piece], features: _Features) -> list[float]:
    """For each order: how alike the texts are that it puts side by side."""
    alike = [[overlap(features(own), features(other)) for other in around or pieces] for own in pieces]
    if around:
        return [sum(alike[own][hole] + alike[own][hole + 1] for hole, own in enumerate(order)) for order in _ORDERS]
    return [sum(alike[first][second] for first, second in pairwise(order)) for order in _ORDERS]


@cache
def _agreements(orders: Sequence[Order]) -> Sequence[float]:
    return [sum(own[place] == other[place] for other in orders for place in range(3)) for own in orders]


def _credits(scores: Sequence[float]) -> tuple[float, float]:
    """For the highest and for the lowest. A tie is broken at random."""
    right = scores[0]
    share = 1 / scores.count(right)
    return share * (right == max(scores)), share * (right == min(scores))
