"""Draft the questions of the three tasks, from passages whose own references back fix the one right answer.

A draft is a passage with several ways to ask it, and `balance` picks one.

- `s` shuffles 5 to 8 sentences in three pieces, of which each later one refers back to the one before.
- `c` masks three of 6 or 7 sentences, each of which shares a word with its neighbours that the other two lack.
- `p` asks for the 2 sentences that follow 3 or 4. The distractors come from far away in the same paper.
"""

import re
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cached_property
from heapq import nlargest
from itertools import combinations, pairwise, permutations
from math import sqrt
from typing import NamedTuple

from rolleval.datasets.seeded import shuffled
from rolleval.snapshots.generator import sentences
from rolleval.snapshots.generator.sentences import Sentence, is_clean, stretches_of, without_letters_and_lists

Order = tuple[int, ...]
"""An order lists pieces by their positions in the paper, so the true order is `(0, 1, 2)`."""

_TRUE: Order = (0, 1, 2)
_WRONG: list[Order] = list(permutations(_TRUE))[1:]
_LEAST_PASSAGE_CHARS = 250
_LENGTH_RATIO = 1.35
_MOST_LIKENESS = 0.6
_LONG_WORD_CHARS = 8
_NEIGHBOURS = 3
_CLOZE_MASKINGS = 4
_MOST_WAYS = 30

_MOST_LIKENESS_OF_OPENINGS = 0.35
_LEAST_DISTANCE = 25
"""A wrong option of a prediction lies at least this many sentences from the context, and so is about another point."""


class Piece:
    def __init__(self, sentences: Sequence[Sentence]) -> None:
        self.sentences = sentences
        self.text = " ".join(sentence.text for sentence in sentences)

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset().union(*(sentence.words for sentence in self.sentences))

    @cached_property
    def tokens(self) -> list[str]:
        return re.findall(r"\w+", self.text.lower())

    @cached_property
    def all_words(self) -> frozenset[str]:
        return frozenset(self.tokens)

    @cached_property
    def long_words(self) -> frozenset[str]:
        return frozenset(word for word in self.words if len(word) >= _LONG_WORD_CHARS)

    @cached_property
    def word_pairs(self) -> frozenset[tuple[str, str]]:
        return frozenset(pairwise(self.tokens))

    @cached_property
    def trigrams(self) -> frozenset[tuple[str, ...]]:
        text = self.text.lower()
        return frozenset(zip(text, text[1:], text[2:], strict=False))


class Way(NamedTuple):
    """A way is one question that can be asked about a passage. Its first option is the right one."""

    pieces: Sequence[Piece]
    """In sequencing and cloze these are the three pieces, in their true order. In prediction they are the options."""
    around: Sequence[Piece]
    """In cloze these are the four texts around the masks, which may be empty. In prediction this is the context."""
    orders: Sequence[Order] = ()


class Draft(NamedTuple):
    task: str
    ways: list[Way]
    passage: Sequence[Sentence]


def overlap(first: Set[object], second: Set[object]) -> float:
    return len(first & second) / sqrt(len(first) * len(second) or 1)


def passage_drafts(
    task: str,
    stretches: list[list[Sentence]],
    sizes: Sequence[int],
    ways_of: Callable[[list[Sentence], str], list[Way]],
    seed: str,
) -> Iterator[Draft]:
    """Yield a task's drafts in a seeded order. No two of their passages share a sentence."""
    used: set[Sentence] = set()
    starts = [(stretch, start) for stretch in stretches for start in range(len(stretch) - min(sizes) + 1)]
    for number, (stretch, start) in enumerate(shuffled(starts, f"{seed} {task}")):
        fitting = [
            size for size in sizes if start + size <= len(stretch) and used.isdisjoint(stretch[start : start + size])
        ]
        draft_seed = f"{seed} {task} {number}"
        for size in fitting:
            passage = stretch[start : start + size]
            if sum(len(each.text) for each in passage) < _LEAST_PASSAGE_CHARS:
                continue
            ways = ways_of(passage, draft_seed)
            if ways:
                used.update(passage)
                yield Draft(task, shuffled(ways, draft_seed)[:_MOST_WAYS], passage)
                break


def with_orders(pieces: Sequence[Piece], around: Sequence[Piece] = ()) -> list[Way]:
    if any(overlap(first.words, second.words) > _MOST_LIKENESS for first, second in combinations(pieces, 2)):
        return []
    return [Way(tuple(pieces), tuple(around), (_TRUE, *wrong)) for wrong in combinations(_WRONG, 3)]


def cloze_ways(passage: list[Sentence], seed: str) -> list[Way]:
    ways = []
    apart = [trio for trio in combinations(range(len(passage)), 3) if trio[1] - trio[0] > 1 and trio[2] - trio[1] > 1]
    for masks in shuffled(apart, seed)[:_CLOZE_MASKINGS]:
        bounds = zip((-1, *masks), (*masks, len(passage)), strict=True)
        around = [Piece(passage[before + 1 : after]) for before, after in bounds]
        ways += with_orders([Piece(passage[mask : mask + 1]) for mask in masks], around)
    return ways


def is_fair_option(piece: Piece, right: Piece, context: Piece) -> bool:
    """Tell whether a wrong option is about as long as the right one, on the same topic, and no copy of it."""
    return (
        1 / _LENGTH_RATIO <= len(piece.text) / len(right.text) <= _LENGTH_RATIO
        and 0 < overlap(piece.words, context.words) <= _MOST_LIKENESS
        and overlap(piece.words, right.words) <= _MOST_LIKENESS
    )


def balanced_trios(right: Piece, context: Piece, wrong: Sequence[Piece]) -> list[Way]:
    """So that overlap gives nothing away, some wrong options share more words with the context, and some fewer."""
    right_score = overlap(right.words, context.words)
    if not right_score:
        return []
    scored = [(overlap(piece.words, context.words), piece) for piece in wrong]
    scored.sort(key=lambda entry: abs(entry[0] - right_score))
    closer = [piece for score, piece in scored if score >= right_score][:_NEIGHBOURS]
    farther = [piece for score, piece in scored if score < right_score][: 2 * _NEIGHBOURS - len(closer)]
    echoes = nlargest(2, (piece for _, piece in scored), lambda piece: overlap(piece.word_pairs, context.word_pairs))
    if not closer:
        return []
    trios = combinations(dict.fromkeys([*closer, *farther[: _NEIGHBOURS + 1], *echoes]), 3)
    return [Way((right, *trio), (context,)) for trio in trios if _are_distinct(trio)]


def _are_distinct(pieces: Sequence[Piece]) -> bool:
    return all(
        set(first.sentences).isdisjoint(second.sentences) and overlap(first.words, second.words) <= _MOST_LIKENESS
        for first, second in combinations(pieces, 2)
    )


def drafts_of(paragraphs: Sequence[str], seed: str) -> dict[str, Iterator[Draft]]:
    """Draft questions only from passages whose own references back fix the one right answer."""
    stretches = stretches_of(without_letters_and_lists(paragraphs), is_clean)
    return {
        "s": passage_drafts("s", stretches, (8, 7, 6, 5), _sequencing, seed),
        "c": passage_drafts("c", stretches, (7, 6), _cloze, seed),
        "p": passage_drafts("p", stretches, (6, 5), _TiedWrongOptions(stretches).prediction, seed),
    }


def _follows(piece: Sequence[Sentence], before: Sequence[Sentence], other: Sequence[Sentence]) -> bool:
    """Tell whether a piece opens by referring back to `before`: with a cue, or by taking a term of it as known."""
    taken_up = _takes_up(piece, before, other)
    is_known = any(phrase & taken_up for phrase in sentences.taken_as_known(piece[0]))
    return bool(taken_up) and (sentences.has_a_cue(piece[0]) or (is_known and len(taken_up) > 1))


def _takes_up(piece: Sequence[Sentence], before: Sequence[Sentence], other: Sequence[Sentence]) -> frozenset[str]:
    """Return the words that open a piece and end `before`, and that `other` lacks."""
    return sentences.stems(piece[:1]) & sentences.stems(before[-1:]) - sentences.stems(other)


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
        others = sentences.stems(own for own in masked if own is not sentence)
        return bool(
            sentences.stems([sentence])
            & sentences.stems([*passage[max(0, at - 1) : at], *passage[at + 1 : at + 2]]) - others
        )

    def is_fixed(way: Way) -> bool:
        masked = [piece.sentences[0] for piece in way.pieces]
        return _are_unlike([[own] for own in masked]) and all(is_held(own, masked) for own in masked)

    return list(filter(is_fixed, cloze_ways(passage, seed)))


def _are_unlike(pieces: Sequence[Sequence[Sentence]]) -> bool:
    """Sentences that are built alike, as the items of an enumeration are, could change places."""
    return all(
        overlap(sentences.stems(a[:1]), sentences.stems(b[:1])) <= _MOST_LIKENESS_OF_OPENINGS
        for a, b in combinations(pieces, 2)
    )


class _TiedWrongOptions:
    """A wrong option is from far away in the same paper, and takes as known something that the context lacks."""

    def __init__(self, stretches: list[list[Sentence]]) -> None:
        self._places = {sentence: place for place, sentence in enumerate(s for stretch in stretches for s in stretch)}
        pairs = (own[start : start + 2] for own in stretches for start in range(own[0].opens_paragraph, len(own) - 1))
        # The right option opens with a cue such as "however", so the wrong ones must too.
        cued = (pair for pair in pairs if sentences.has_a_cue(pair[0]))
        self._pieces = [
            (Piece(pair), [*sentences.pointed_at(pair[0]), *sentences.taken_as_known(pair[0])]) for pair in cued
        ]

    def prediction(self, passage: list[Sentence], _: str) -> list[Way]:
        context = Piece(passage[:-2])
        right = Piece(passage[-2:])
        place = self._places[passage[-2]]
        if not (sentences.has_a_cue(passage[-2]) and _takes_up(right.sentences, context.sentences, ())):
            return []
        known = sentences.stems(context.sentences)
        fair = [
            piece
            for piece, phrases in self._pieces
            if abs(self._places[piece.sentences[0]] - place) >= _LEAST_DISTANCE
            and any(known.isdisjoint(phrase) for phrase in phrases)
            and is_fair_option(piece, right, context)
        ]
        return balanced_trios(right, context, shuffled(fair, right.text))
