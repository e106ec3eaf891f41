"""Turn stored log-probabilities into a choice among a row's options, for the methods `letters` and `text`."""

from collections.abc import Mapping, Sequence
from math import exp, fsum, inf, log
from statistics import fmean
from typing import NamedTuple

from rolleval.datasets.benchmark import OptionTexts, Row
from rolleval.datasets.seeded import shuffled
from rolleval.models.letter_mass import letter_logprobs, mass_of


class Likelihoods(NamedTuple):
    logprobs: dict[str, float | None]
    """Each option's log-probability by its letter, or None for a letter that the endpoint did not list."""
    probabilities: dict[str, float]
    """How a model's belief is divided among the options. They add up to 1, unless no letter was listed."""
    continuous: dict[str, float]
    """The row's values of the metrics that are not shares of right answers."""
    choice: str | None


def letter_likelihoods(row: Row, tokens: Mapping[str, float]) -> Likelihoods:
    logprobs = letter_logprobs(row.letters, tokens)
    scores = {letter: -inf if logprob is None else logprob for letter, logprob in logprobs.items()}
    return _likelihoods(row, logprobs, scores, {"letter_mass": mass_of(logprobs)})


def text_likelihoods(row: Row, texts: OptionTexts, sums: Sequence[float]) -> Likelihoods:
    """Score the options' texts. `sums` has each distinct one's log-probability, and then any without the context."""
    distinct = texts.distinct
    logprobs = dict(zip(distinct, sums, strict=False))
    scores = logprobs
    if texts.normalisation == "unconditional":
        scores = {text: logprobs[text] - alone for text, alone in zip(distinct, sums[len(distinct) :], strict=True)}
    elif texts.normalisation == "characters":
        # Scaling to the options' mean length keeps their order, and gives their probabilities a text's usual spread.
        mean_length = fmean(map(len, distinct))
        scores = {text: logprob / len(text) * mean_length for text, logprob in logprobs.items()}
    options = dict(zip(row.letters, texts.options, strict=True))
    continuous = {}
    right = options.get(row.target or "")
    if right:
        continuous["bits_per_byte"] = -logprobs[right] / log(2) / len(texts.continuation(right).encode())
    by_letter = {letter: scores[text] for letter, text in options.items()}
    copies = {letter: texts.options.count(text) for letter, text in options.items()}
    logprobs_by_letter: dict[str, float | None] = {letter: logprobs[text] for letter, text in options.items()}
    return _likelihoods(row, logprobs_by_letter, by_letter, continuous, copies)


def _likelihoods(
    row: Row,
    logprobs: dict[str, float | None],
    scores: dict[str, float],
    continuous: dict[str, float],
    copies: Mapping[str, int] = {},
) -> Likelihoods:
    """Choose the best option. Equal options count as one, whose probability is divided among their letters."""
    best = max(scores.values())
    if best == -inf:
        return Likelihoods(logprobs, {}, continuous, None)
    weights = {letter: exp(score - best) / copies.get(letter, 1) for letter, score in scores.items()}
    total = fsum(weights.values())
    tied = [letter for letter, score in scores.items() if score == best]
    # A tie is drawn by lot, since taking the first would let the position of the key decide.
    choice = shuffled(tied, repr(sorted(row.inputs.items())))[0] if len(tied) > 1 else tied[0]
    return Likelihoods(logprobs, {letter: weight / total for letter, weight in weights.items()}, continuous, choice)
