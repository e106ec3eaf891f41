"""Measure a paper's drafts by baselines that do not understand the text, such as the most or least word overlap.

That is most of a build, and any process can do it.
"""

import re
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from itertools import islice, pairwise, permutations
from operator import attrgetter
from typing import NamedTuple

from rolleval.snapshots.generator import drafts, sentences
from rolleval.snapshots.generator.drafts import Draft, Order, Piece, Way, overlap
from rolleval.snapshots.papers import Paper
from rolleval.snapshots.settings import Cutting

UNBALANCED = "long word overlap"
"""The generator does not balance this measure, so it shows what somebody else's measure may still find."""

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
_CONNECTIVE = re.compile(
    r"(This|These|That|Those|It|Its|They|Their|Such|However|Thus|Hence|Therefore|Moreover|Furthermore|Also|Then|Next"
    r"|Finally|Additionally|Consequently|Similarly|Instead|But|So|In (addition|contrast|particular)"
    r"|For (example|instance))\b"
)
_ORDERS = list(permutations(range(3)))

_ENDS = {"most": 0, "least": 3}
_RANKS = {name: {"most": 0, "second most": 1, "least": 3} if "word overlap" in name else _ENDS for name in _OVERLAPS}
_RANKS |= dict.fromkeys([*_SIZES, "opening connective", "likeness to the other options"], _ENDS)
_RANKS_OF_ORDERS = {**_RANKS, "reverse on offer": _ENDS}


@cache
def balanced_names(has_orders: bool) -> list[str]:
    ranks = _RANKS_OF_ORDERS if has_orders else _RANKS
    return [f"{side} {name}" for name, sides in ranks.items() for side in sides]


class Baselines:
    """This scores the ways of one draft. It caches their measures, since the ways share most of their options."""

    def __init__(self) -> None:
        self._of_option = cache(_measures_of_option)
        self._of_orders = cache(_measures_of_orders)

    def balanced(self, way: Way) -> list[float]:
        """Return each balanced baseline's chance of picking the right option, in the order of `balanced_names`."""
        if way.orders:
            by_order = self._of_orders(way.pieces, way.around)
            options = [by_order[order] for order in way.orders]
            of_the_set = _measures_of_offer(way.orders)
        else:
            options = [self._of_option(piece, way.around[0]) for piece in way.pieces]
            likeness = [
                sum(overlap(piece.words, other.words) for other in way.pieces if other is not piece)
                for piece in way.pieces
            ]
            of_the_set = [likeness]
        measures = zip((*zip(*options, strict=True), *of_the_set), _RANKS_OF_ORDERS.values(), strict=False)
        return [credit for scores, sides in measures for credit in _credits(scores, sides)]

    def unbalanced(self, way: Way) -> dict[str, float]:
        features = attrgetter("long_words")
        if way.orders:
            by_order = _coherence(way.pieces, way.around, features)
            scores = [by_order[_ORDERS.index(order)] for order in way.orders]
        else:
            scores = [overlap(features(piece), features(way.around[0])) for piece in way.pieces]
        return dict(zip((f"most {UNBALANCED}", f"least {UNBALANCED}"), _credits(scores, _ENDS), strict=True))


def opening_credits(way: Way, is_marked: Callable[[Piece], bool]) -> list[float]:
    """Return the chances of a solver who takes an option that opens with a marked piece, and of one who shuns it."""
    firsts = [way.pieces[order[0]] for order in way.orders] or way.pieces
    return _credits([is_marked(piece) for piece in firsts], _ENDS)


def _measures_of_option(option: Piece, context: Piece) -> list[float]:
    overlaps = [overlap(features(option), features(context)) for features in _OVERLAPS.values()]
    return [*overlaps, *(size(option) for size in _SIZES.values()), _opens_with_connective(option)]


def _measures_of_orders(pieces: Sequence[Piece], around: Sequence[Piece]) -> dict[Order, Sequence[float]]:
    """Measure every order of the pieces. An order's size is how much larger its last piece is than its first."""
    measures = [_coherence(pieces, around, features) for features in _OVERLAPS.values()]
    for size in _SIZES.values():
        sizes = [size(piece) for piece in pieces]
        measures.append([sizes[order[2]] - sizes[order[0]] for order in _ORDERS])
    opens = [_opens_with_connective(piece) for piece in pieces]
    measures.append([opens[order[0]] for order in _ORDERS])
    return dict(zip(_ORDERS, zip(*measures, strict=True), strict=True))


def _opens_with_connective(piece: Piece) -> float:
    return float(bool(_CONNECTIVE.match(piece.text)))


def _coherence(pieces: Sequence[Piece], around: Sequence[Piece], features: _Features) -> list[float]:
    """Return, for each order, how alike the texts are that it puts side by side."""
    alike = [[overlap(features(piece), features(other)) for other in around or pieces] for piece in pieces]
    if around:
        return [sum(alike[piece][gap] + alike[piece][gap + 1] for gap, piece in enumerate(order)) for order in _ORDERS]
    return [sum(alike[first][second] for first, second in pairwise(order)) for order in _ORDERS]


@cache
def _measures_of_offer(orders: Sequence[Order]) -> Sequence[Sequence[float]]:
    agreements = [sum(order[index] == other[index] for other in orders for index in range(3)) for order in orders]
    return agreements, [order[::-1] in orders for order in orders]


def _credits(scores: Sequence[float], ranks: dict[str, int]) -> list[float]:
    """Return the chance that the right option, which is the first, has each rank. Ties are broken at random."""
    right = scores[0]
    above = (scores[1] > right) + (scores[2] > right) + (scores[3] > right)
    tied = scores.count(right)
    return [(above <= rank < above + tied) / tied for rank in ranks.values()]


class MeasuredWay(NamedTuple):
    """A `Way` with its texts alone, and with each baseline's chance of getting it right."""

    pieces: list[str]
    around: list[str]
    orders: Sequence[Order]
    balanced: list[float]
    unbalanced: dict[str, float]


class MeasuredDraft(NamedTuple):
    task: str
    names: list[str]
    """The names of the balanced baselines."""
    ways: list[MeasuredWay]
    gists: list[str]
    """The gist of each sentence of the passage."""


def seed_of(paper: Paper, settings: Cutting) -> str:
    return f"{settings.seed} {paper.id}"


def first_drafts(settings: Cutting, paper: Paper) -> dict[str, list[MeasuredDraft]]:
    """Return, by task, as many drafts as a paper usually needs."""
    return {
        task: list(map(_measured, islice(own, _usual_count(settings))))
        for task, own in _drafts(settings, paper).items()
    }


def with_further_drafts(
    first: list[MeasuredDraft], task: str, settings: Cutting, paper: Paper
) -> Iterator[MeasuredDraft]:
    """Yield the first drafts, and then the paper's others for as long as they are asked for."""
    yield from first
    if len(first) == _usual_count(settings):
        yield from map(_measured, islice(_drafts(settings, paper)[task], len(first), None))


def _usual_count(settings: Cutting) -> int:
    return 2 * settings.per_paper


def _drafts(settings: Cutting, paper: Paper) -> dict[str, Iterator[Draft]]:
    if not paper.domain:
        return {}
    return drafts.drafts_of(paper.paragraphs, seed_of(paper, settings))


def _measured(draft: Draft) -> MeasuredDraft:
    @cache
    def has_a_cue(piece: Piece) -> bool:
        return sentences.has_a_cue(piece.sentences[0])

    # Passages are chosen for their cues, so the balance must keep those from giving the answer away.
    baselines = Baselines()
    names = [*balanced_names(bool(draft.ways[0].orders)), "most opening cue", "least opening cue"]
    ways = [
        MeasuredWay(
            pieces=[piece.text for piece in way.pieces],
            around=[piece.text for piece in way.around],
            orders=way.orders,
            balanced=baselines.balanced(way) + opening_credits(way, has_a_cue),
            unbalanced=baselines.unbalanced(way),
        )
        for way in draft.ways
    ]
    return MeasuredDraft(draft.task, names, ways, [sentence.gist for sentence in draft.passage])
