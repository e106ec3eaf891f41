"""Scorers, which turn a row and its reply or log-probabilities into a score. A benchmark names one of `SCORERS`."""

import re
import string
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import exp, fsum, inf, log
from statistics import fmean
from typing import NamedTuple

import orjson

from rolleval.datasets.benchmark import Benchmark, OptionTexts, Row
from rolleval.datasets.seeded import shuffled
from rolleval.datasets.wording import option_texts
from rolleval.models.next_tokens import letter_logprobs, mass_of
from rolleval.results import TEXT_METRICS, Method
from rolleval.scoring.reply_reader import read_answer
from rolleval.scoring.thinking import reply_proper, without_thinking
from rolleval.store.answers import Answer
from rolleval.store.manifest import Protocol, Settings

_MERA_MARKER = "Ответ:"
_START_CHARS = 200
_TYPOGRAPHIC = str.maketrans("", "", "«»‹›„“”‟‘’‚‛—–‒―‐‑−…")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_METRICS_BY_NORMALISATION = {"characters": "acc_norm", "none": "acc_raw", "unconditional": "neither"}
_LATIN_LETTER = re.compile(r"\W{0,20}[A-I]\b")
_FLAWS_BY_PATTERN = {
    re.compile(r"Ответ[*_]{1,3} ?:"): "`**Ответ**:`, with the colon outside the bold",
    re.compile(r"(?:ответ|ОТВЕТ)[*_ ]{0,4}:"): "`ответ:` or `ОТВЕТ:`, in another letter case",
    re.compile(r"answer[*_ ]{0,4}:", re.I): "`Answer:` in place of `Ответ:`",
    re.compile(r"\\boxed"): "`\\boxed{…}` around the letters",
}


class Likelihoods(NamedTuple):
    logprobs: dict[str, float | None]
    """Each option's log-probability by its letter, or None for a letter that the endpoint did not list."""
    probabilities: dict[str, float]
    """How a model's belief is divided among the options. They add up to 1, unless no letter was listed."""
    continuous: dict[str, float]
    """The row's values of the metrics that are not shares of right answers."""
    choice: str | None
    text_choices: Mapping[str, str] = {}
    """Under `text`, the option that each of `results.TEXT_METRICS` takes for the model's."""
    acc_is: str | None = None
    """Under `text`, the one of those metrics whose way has given `choice`, or `neither`."""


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
    raw = {letter: logprobs[text] for letter, text in options.items()}
    # Where the scored text is the ending, it has the same length after every option.
    per_character = {letter: logprobs[text] / len(texts.ending or text) for letter, text in options.items()}
    text_choices = {"acc_norm": _best_of(row, per_character), "acc_raw": _best_of(row, raw)}
    found = _likelihoods(row, dict(raw), by_letter, continuous, copies)
    acc_is = _METRICS_BY_NORMALISATION[texts.normalisation]
    if acc_is in text_choices and found.choice:
        # Scaling to the mean length may round a near tie away, and the two metrics must still be one.
        text_choices[acc_is] = found.choice
    return found._replace(text_choices=text_choices, acc_is=acc_is)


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
    probabilities = {letter: weight / total for letter, weight in weights.items()}
    return Likelihoods(logprobs, probabilities, continuous, _best_of(row, scores))


def _best_of(row: Row, scores: Mapping[str, float]) -> str:
    best = max(scores.values())
    tied = [letter for letter, score in scores.items() if score == best]
    # A tie is drawn by lot, since taking the first would let the position of the key decide.
    return shuffled(tied, repr(sorted(row.inputs.items())))[0] if len(tied) > 1 else tied[0]


class SampleScore(NamedTuple):
    """The score of one answer to a row."""

    status: str
    """The status is one of `results.STATUSES`."""
    answer: str | None
    """The letters that were read from the reply."""
    values: Mapping[str, float]
    """Each metric's value from 0 to 1. A row whose target is withheld has none."""
    continuous: Mapping[str, float] = {}
    """The values of the method's `results.CONTINUOUS_METRICS`."""
    likelihoods: Likelihoods | None = None
    is_well_formed: bool = False
    """The scorer has `exact_match`, which would accept the reply if `answer` were the target."""
    flaw: str | None = None
    """What keeps a reply from being well formed, unless it was cut before its answer."""


Scorer = Callable[[Row, Answer | None], SampleScore]


def acc(reply: str, letters: str | None, target: str) -> float:
    return float(letters == target)


def exact_match(reply: str, letters: str | None, target: str) -> float:
    """Compute MERA's official metric. It also measures formatting, which is why `acc` stands beside it."""
    wanted = _normalised(target)
    return float(_normalises_to(reply, wanted) or _normalises_to(reply.rpartition(_MERA_MARKER)[2], wanted))


def flaw_of(reply: str, letters: str | None) -> str:
    """Name the form for which `exact_match` fails a reply whatever its target. Of several, one is named."""
    _, marker, ending = reply.rpartition(_MERA_MARKER)
    if not letters:
        is_latin = marker and _LATIN_LETTER.match(ending)
        return "a Latin letter" if is_latin else "no single answer that can be read"
    for pattern, flaw in _FLAWS_BY_PATTERN.items():
        if pattern.search(ending):
            return flaw
    wanted = _normalised(letters).split()
    words = _normalised(ending[:_START_CHARS]).split()
    if sorted(words) == sorted(wanted) and words != wanted:
        return "letters out of the alphabet's order"
    if sorted("".join(words)) == sorted(wanted) and len(words) < len(wanted):
        return "letters without a space between them, as in `А;Б`"
    if _LATIN_LETTER.match(ending):
        return "a Latin letter"
    if not marker:
        return "no `Ответ:` before the letters"
    if words[: len(wanted)] == wanted:
        return "more text after the letters, as in `Ответ: Б. …`"
    return "other words among the letters, as in `Ответ: вариант Б`"


SCORERS: dict[str, dict[str, Callable[[str, str | None, str], float]]] = {
    "letters": {"acc": acc},
    "mera": {"acc": acc, "exact_match": exact_match},
}
"""Each scorer's metrics by name. A metric gets the reply, the letters read from it, and the target."""


def share_metrics(benchmark: Benchmark, method: Method) -> list[str]:
    """Name the metrics that are shares of right answers. Without a written reply, there is no format to match."""
    if method == "text":
        return ["acc", *TEXT_METRICS]
    return list(SCORERS[benchmark.scorer]) if method == "generate" else ["acc"]


def scorer_for(benchmark: Benchmark, subset: str, protocol: Protocol, settings: Settings) -> Scorer:
    """Return the function that scores a subset's rows. A row without a readable reply is wrong, and still counts."""
    if settings.method != "generate":
        return partial(_score_likelihoods, benchmark, subset, protocol, settings.method)
    metrics = SCORERS[benchmark.scorer]
    read = read_answer
    pattern = protocol.rules_for(benchmark.task_of(subset)).answer_pattern
    if pattern:
        flags = re.NOFLAG if protocol.is_case_sensitive else re.I
        read = AnswerPattern(re.compile(pattern, flags), protocol.takes_last_match).read

    def score(row: Row, answer: Answer | None) -> SampleScore:
        status: str
        if answer and answer.outcome == "reply":
            reply = answer.reply or ""
            is_cut = answer.finish_reason == "length"
            text = reply
            if settings.has_cue:
                # The answer follows the cue at once, and a base model may go on to make up a further question.
                reply, line_break, _ = without_thinking(reply).lstrip().partition("\n")
                text = f"{benchmark.answer_marker} {reply}"
                is_cut = is_cut and not line_break
            reader = _read_number if row.letters.isdecimal() and not pattern else read
            letters = reader(text, row.letters, is_cut=is_cut, multiple=benchmark.takes_several(row))
            if letters:
                status = "answered"
            elif is_cut:
                status = "truncated"
            else:
                status = "unparsed"
            # Only `exact_match` looks at the reply's text, and finding the thinking takes a pass over it.
            if "exact_match" in metrics:
                reply = reply_proper(reply, is_truncated=status == "truncated")
        else:
            status = answer.outcome if answer else "failed"
            letters = None
            reply = ""
        values = {name: metric(reply, letters, row.target) for name, metric in metrics.items()} if row.target else {}
        if "exact_match" not in metrics or status not in ("answered", "unparsed"):
            return SampleScore(status, letters, values)
        if letters and exact_match(reply, letters, letters):
            return SampleScore(status, letters, values, is_well_formed=True)
        return SampleScore(status, letters, values, flaw=flaw_of(reply, letters))

    return score


def _read_number(text: str, numbers: str, *, is_cut: bool, multiple: bool) -> str | None:
    """Read an answer to options that are numbered, by turning the numbers into letters and reading those."""
    # Unlike A and I, none of these letters can be mistaken for a word in the reply.
    letters = "QRSTUVWXY"[: len(numbers)]
    lettered = re.sub(rf"(?<![\w.,])[{numbers}](?!\w|[.,]\d)", lambda match: letters[numbers.index(match[0])], text)
    answer = read_answer(lettered, letters, is_cut=is_cut, multiple=multiple)
    return answer and answer.translate(str.maketrans(letters, numbers))


def _score_likelihoods(
    benchmark: Benchmark, subset: str, protocol: Protocol, method: Method, row: Row, answer: Answer | None
) -> SampleScore:
    found = None
    status = str(answer.outcome if answer else "failed")
    if answer and answer.outcome == "reply":
        stored = orjson.loads(answer.logprobs or "{}")
        texts = option_texts(benchmark, subset, protocol, row) if "texts" in stored else None
        found = (
            text_likelihoods(row, texts, stored["texts"])
            if texts
            else letter_likelihoods(row, stored.get("tokens", {}))
        )
        status = "answered" if found.choice else "unparsed"
    choice = found.choice if found else None
    continuous = dict(found.continuous) if found else {}
    if not row.target:
        return SampleScore(status, choice, {}, continuous, found)
    continuous["right_probability"] = found.probabilities.get(row.target, 0.0) if found else 0.0
    choices = {"acc": choice, **(found.text_choices if found else {})}
    values = {name: float(choices.get(name) == row.target) for name in share_metrics(benchmark, method)}
    return SampleScore(status, choice, values, continuous, found)


@dataclass(frozen=True)
class AnswerPattern:
    """Reads a reply by a protocol's own regular expression, in place of `read_answer`."""

    pattern: re.Pattern[str]
    takes_last: bool

    def read(self, reply: str, offered: str, *, is_cut: bool = False, multiple: bool = False) -> str | None:
        text = without_thinking(reply)
        matches = self.pattern.finditer(text)
        match = next(iter(deque(matches, 1)) if self.takes_last else matches, None)
        if not match:
            return None
        captures = match.groups("") or [match[0]]
        letters = next(filter(None, (self._letters_in(captured, offered) for captured in captures)), None)
        if letters and letters <= set(offered) and (multiple or len(letters) == 1):
            return "; ".join(letter for letter in offered if letter in letters)
        return None

    def _letters_in(self, captured: str, offered: str) -> set[str]:
        # A number counts the options from 1, as in `Selection 2`.
        numbers = re.findall(r"[0-9]+", captured)
        if numbers:
            by_number = {str(number): letter for number, letter in enumerate(offered, 1)}
            return {by_number.get(number, number) for number in numbers}
        return set(re.findall(r"\b[^\W\d_]\b", captured.upper() if self.pattern.flags & re.I else captured))


def _normalises_to(text: str, wanted: str) -> bool:
    # The start of a long text mostly settles it. Only its last word can yet vanish, as the start of an article.
    if len(text) > _START_CHARS and len(_normalised(text[:_START_CHARS])) > len(f"{wanted} the"):
        return False
    return _normalised(text) == wanted


def _normalised(text: str) -> str:
    text = text.translate(_TYPOGRAPHIC).lower().translate(_PUNCTUATION)
    return " ".join(_ARTICLES.sub(" ", text).split())
