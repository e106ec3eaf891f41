"""Draft questions only from passages whose own references back fix the one right answer."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from rolleval.datasets.seeded import shuffled
from rolleval.snapshots.generator import ties
from rolleval.snapshots.generator.clean_prose import is_clean, without_letters_and_lists
from rolleval.snapshots.generator.drafts import (
    Draft,
    Piece,
    Way,
    balanced_trios,
    cloze_ways,
    is_fair_option,
    overlap,
    passage_drafts,
    with_orders,
)
from rolleval.snapshots.generator.sentences import Sentence, stretches_of

_MOST_LIKENESS_OF_OPENINGS = 0.35
_LEAST_DISTANCE = 25
"""A wrong option of a prediction lies at least this many sentences from the context, and so is about another point."""


def drafts_of(paragraphs: Sequence[str], seed: str) -> dict[str, Iterator[Draft]]:
    stretches = stretches_of(without_letters_and_lists(paragraphs), is_clean)
    return {
        "s": passage_drafts("s", stretches, (8, 7, 6, 5), _sequencing, seed),
        "c": passage_drafts("c", stretches, (7, 6), _cloze, seed),
        "p": passage_drafts("p", stretches, (6, 5), _TiedWrongOptions(stretches).prediction, seed),
    }


def _follows(piece: Sequence[Sentence], before: Sequence[Sentence], other: Sequence[Sentence]) -> bool:
    """Tell whether a piece opens by referring back to `before`: with a cue, or by taking a term of it as known."""
    taken_up = _takes_up(piece, before, other)
    is_known = any(phrase & taken_up for phrase in ties.taken_as_known(piece[0]))
    return bool(taken_up) and (ties.has_a_cue(piece[0]) or (is_known and len(taken_up) > 1))


def _takes_up(piece: Sequence[Sentence], before: Sequence[Sentence], other: Sequence[Sentence]) -> frozenset[str]:
    """Return the words that open a piece and end `before`, and that `other` lacks."""
    return ties.stems(piece[:1]) & ties.stems(before[-1:]) - ties.stems(other)


def _sequencing(passage: list[Sentence], _: str) -> list[Way]:
    ways = []
    for first, second in combinations(range(1, len(passage)), 2):
        pieces = (passage[:first], passage[first:second], passage[second:])
        one, two, three = pieces
        is_long_enough = sorted(map(len, pieces))[1] > 1
        # If the first piece could as well follow the last, the three could be turned round.
        is_a_chain = _follows(two, one, three) and _follows(three, two, one) and not _takes_up(one, three, two)
        if is_long_enough and is_a_chain and _are_unlike(pieces):
            ways += with_orders([Piece(piece) for piece in pieces])
    return ways


def _cloze(passage: list[Sentence], seed: str) -> list[Way]:
    def is_held(sentence: Sentence, masked: Sequence[Sentence]) -> bool:
        """Tell whether a sentence shares a word with a neighbour that the other masked sentences do not."""
        at = passage.index(sentence)
        others = ties.stems(own for own in masked if own is not sentence)
        return bool(
            ties.stems([sentence]) & ties.stems([*passage[max(0, at - 1) : at], *passage[at + 1 : at + 2]]) - others
        )

    def is_fixed(way: Way) -> bool:
        masked = [piece.sentences[0] for piece in way.pieces]
        return _are_unlike([[own] for own in masked]) and all(is_held(own, masked) for own in masked)

    return list(filter(is_fixed, cloze_ways(passage, seed)))


def _are_unlike(pieces: Sequence[Sequence[Sentence]]) -> bool:
    """Sentences that are built alike, as the items of an enumeration are, could change places."""
    return all(
        overlap(ties.stems(a[:1]), ties.stems(b[:1])) <= _MOST_LIKENESS_OF_OPENINGS for a, b in combinations(pieces, 2)
    )


class _TiedWrongOptions:
    """A wrong option is from far away in the same paper, and takes as known something that the context lacks."""

    def __init__(self, stretches: list[list[Sentence]]) -> None:
        self._places = {sentence: place for place, sentence in enumerate(s for stretch in stretches for s in stretch)}
        pairs = (own[start : start + 2] for own in stretches for start in range(own[0].opens_paragraph, len(own) - 1))
        # The right option opens with a cue such as "however", so the wrong ones must too.
        cued = (pair for pair in pairs if ties.has_a_cue(pair[0]))
        self._pieces = [(Piece(pair), [*ties.pointed_at(pair[0]), *ties.taken_as_known(pair[0])]) for pair in cued]

    def prediction(self, passage: list[Sentence], _: str) -> list[Way]:
        context = Piece(passage[:-2])
        right = Piece(passage[-2:])
        place = self._places[passage[-2]]
        if not (ties.has_a_cue(passage[-2]) and _takes_up(right.sentences, context.sentences, ())):
            return []
        known = ties.stems(context.sentences)
        fair = [
            piece
            for piece, phrases in self._pieces
            if abs(self._places[piece.sentences[0]] - place) >= _LEAST_DISTANCE
            and any(known.isdisjoint(phrase) for phrase in phrases)
            and is_fair_option(piece, right, context)
        ]
        return balanced_trios(right, context, shuffled(fair, right.text))
