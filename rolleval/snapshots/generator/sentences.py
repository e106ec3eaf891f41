"""Cut a paragraph into sentences, keep those that are clean prose, and tell which refer back to the text before."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

_FORMULA = re.compile(r"(?<!\\)\$\$?(?:[^$\\]|\\.)+\$\$?|\\\(.*?\\\)")
# Some journals cite after the full stop.
_STOP = r"""[.?!]["”’')]*(?:\[[\d, –-]{1,40}\])*"""
_END = re.compile(_STOP + r""" (?=["“‘(]?(?:[^\W\d_]|\0|\[\d))""")
_ABBREVIATION = re.compile(
    r"(?:^|[ (\[~\-/])(?:al|figs?|eqn?s?|refs?|secs?|sects?|tabs?|ch|chap|app|thm|prop|def|lem|cor|alg|ex|nos?|vols?|pp"
    r"|cf|vs|viz|resp|approx|ca|dr|prof|mr|mrs|ms|st|inc|ltd|co|jr|suppl?|(?:[^\W\d_]\.)+[^\W\d_]|ph\.d|appx|exp|algo|phys|rev|lett"
    r"|(?-i:Tables?|Figures?|Sections?|Appendix|Equations?))$",
    re.I,
)
_INITIAL = re.compile(r"(?:^|[ (\-])[A-Z]$")
_WHOLE_SENTENCE = re.compile(r"""["“‘]?[^\W\d_].*""" + _STOP)
_NOT_PROSE = re.compile(
    r"[\\{}$|=^_\x01-\x1f\ufffd\ud800-\udfff]|\*\*| [,.;:)]|[(\[] ?[)\],]|://|^REF\b|\b[a-z]{2,7}:[a-zA-Z]"  # markup
    r"|\b(?:doi|arXiv):|\bpp\. ?\d|\b\d+ ?\(\d+\)[:,] ?\d|^(?:Table|Figure|Fig\.) \S+[:.] "  # references, captions
    r"|\bWe (?:would like to |also )?thank\b|\b(?:was|is) (?:partially |partly )?(?:supported|funded) (?:in part )?by\b"
)
_WORD = re.compile(r"[^\W\d_]{2,}")
_COMMON_WORDS = frozenset(
    [
        "about",
        "also",
        "an",
        "and",
        "are",
        "as",
        "at",
        "be",
        "been",
        "between",
        "both",
        "but",
        "by",
        "can",
        "each",
        "for",
        "from",
        "has",
        "have",
        "if",
        "in",
        "into",
        "is",
        "it",
        "its",
        "may",
        "more",
        "not",
        "of",
        "on",
        "one",
        "only",
        "or",
        "other",
        "our",
        "ref",
        "such",
        "than",
        "that",
        "the",
        "their",
        "then",
        "there",
        "these",
        "they",
        "this",
        "those",
        "to",
        "two",
        "use",
        "used",
        "using",
        "was",
        "we",
        "were",
        "when",
        "where",
        "which",
        "while",
        "will",
        "with",
    ]
)

_LEAST_WORDS = 6
_MOST_CHARS = 500
_MOST_FORMULA_SHARE = 0.25
_LEAST_LETTER_SHARE = 0.65

_OF_A_LETTER = re.compile(
    r"\b(?:the|this|both) (?:anonymous )?(?:reviewer|referee|editor)s?\b.{0,80}\b(?:comment|suggest|point|concern|rais)"
    r"|\b(?:thank|agree with|response to|reply to) (?:the )?(?:reviewer|referee|editor)"
    r"|\brevised (?:manuscript|version|paper)\b|^Dear\b|\bSincerely\b"
    r"|^(?:Response|Reply|Comment|Reviewer|Referee)s? ?#?[\d.]*:",
    re.I,
)
_LIST_ITEM = re.compile(r"\s*(?:[-–•*·]|\(?(?:\d{1,2}|[a-zA-Z]|[ivx]{1,4})[.)])\s")
_UNFIT = re.compile(
    # A reference has lost its number, or has left two small words side by side.
    r"\bREF\b|\?\?|\b(?:Fig(?:ure)?s?|Tab(?:le)?s?|Sec(?:tion)?s?|Eqn?s?|Equations?|Appendix|Theorem|Lemma)\b\.?+"
    r"(?! ?[(\[$]?(?:\d|[A-Z]\b|[A-Z][\d.]|[IVX]+\b))|\b(?:[Ii]n|by|see|of|from|to) (?:in|by|and|we|is|are)\b"
    # A list's item stands inside a paragraph, or a heading has run into its text.
    r"|(?:^|\s)\(?(?:\d|[a-e]|i{1,3}|iv)\)\s|^[A-Z][\w -]{0,40}[:.] [A-Z]|•"
)
_FEWEST_LETTER_PARAGRAPHS = 2

_STEM_CHARS = 5
_ITSELF = r"(?:paper|work|study|article|(?:sub)?section|chapter|thesis|manuscript|appendix|letter|research|end)\b"
_POINTING = re.compile(
    rf"\b(?:this|these|those|such(?! as| that)|the (?:same|latter|former|resulting)) "
    rf"(?!{_ITSELF})((?:[\w-]+ ?){{1,2}})",
    re.I,
)
_PRONOUN = re.compile(
    rf"(?:This(?! {_ITSELF})|These|That|Those|Such|It(?! is| can| has| should| was)|Its|They|Their|Both|Here)\b"
)
_ADVERB = re.compile(
    r"(?:However|Thus|Hence|Therefore|Consequently|Instead|But|So|Then|Next|Second(?:ly)?|Third(?:ly)?|Finally|Yet"
    r"|Nevertheless|Nonetheless|Conversely|Otherwise|Specifically|Indeed|As a (?:result|consequence)|To this end"
    r"|In (?:contrast|particular|other words|turn)|On the other hand|For (?:example|instance))\b"
)
_LATER_CUE = re.compile(r"\b(?:however|therefore|thus|hence|instead|then|in turn|also)\b")
_DEFINITE = re.compile(r"\b[Tt]he ((?:[\w-]+ ?){1,2})")


class Sentence:
    def __init__(self, text: str, opens_paragraph: bool) -> None:
        self.text = text
        self.opens_paragraph = opens_paragraph
        self._prose = _FORMULA.sub("\0", text) if "$" in text or "\\" in text else text
        self._all_words = _WORD.findall(self._prose.lower())

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self._all_words) - _COMMON_WORDS

    @cached_property
    def gist(self) -> str:
        """Sentences that differ only in their numbers, formulas or punctuation have the same gist."""
        return " ".join(self._all_words)

    @property
    def is_prose(self) -> bool:
        text = self.text
        prose = self._prose
        return (
            len(self._all_words) >= _LEAST_WORDS
            and len(text) <= _MOST_CHARS
            and len(prose) >= (1 - _MOST_FORMULA_SHARE) * len(text)
            and sum(map(len, self._all_words)) >= _LEAST_LETTER_SHARE * len(prose)
            and text.lstrip('"“‘')[0].isupper()
            and bool(_WHOLE_SENTENCE.fullmatch(prose))
            and prose.count("(") == prose.count(")")
            and not (_NOT_PROSE.search(prose) or "<|" in text or "**" in text)
        )


def content_words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.lower())) - _COMMON_WORDS


def split_sentences(paragraph: str) -> list[str]:
    """Split a paragraph into sentences that join up again with single spaces. A doubtful end is not cut."""
    text = " ".join(paragraph.split())
    masked = _FORMULA.sub(lambda formula: "\0" * len(formula[0]), text) if "$" in text or "\\" in text else text
    sentences = []
    start = 0
    for end in _END.finditer(masked):
        before = masked[max(0, end.start() - 12) : end.start()]
        opening = masked[end.end() :][:2].lstrip('"“‘(')
        is_shortened = end[0][0] == "." and (_ABBREVIATION.search(before) or _INITIAL.search(before))
        is_in_brackets = masked.count("(", start, end.end()) > masked.count(")", start, end.end())
        if not (is_shortened or is_in_brackets or opening[:1].islower()):
            sentences.append(text[start : end.end() - 1])
            start = end.end()
    return [*sentences, text[start:]] if text else []


def stretches_of(
    paragraphs: Iterable[str], is_fit: Callable[[Sentence], bool] = attrgetter("is_prose")
) -> list[list[Sentence]]:
    """Find the stretches of prose sentences that follow one another in a paragraph and occur only once in the paper."""
    cut = [
        [Sentence(text, not index) for index, text in enumerate(split_sentences(paragraph))] for paragraph in paragraphs
    ]
    occurrences = Counter(sentence.gist for sentences in cut for sentence in sentences)

    def stretches(sentences: list[Sentence]) -> Iterator[list[Sentence]]:
        runs = groupby(sentences, lambda sentence: occurrences[sentence.gist] == 1 and is_fit(sentence))
        return (list(run) for is_kept, run in runs if is_kept)

    return [stretch for sentences in cut for stretch in stretches(sentences)]


def without_letters_and_lists(paragraphs: Sequence[str]) -> list[str]:
    """Leave out list items, and all from the first to the last paragraph of a letter to an editor or a reviewer."""
    marked = [number for number, text in enumerate(paragraphs) if _OF_A_LETTER.search(text)]
    letter = range(marked[0], marked[-1] + 1) if len(marked) >= _FEWEST_LETTER_PARAGRAPHS else marked
    return [text for number, text in enumerate(paragraphs) if number not in letter and not _LIST_ITEM.match(text)]


def is_clean(sentence: Sentence) -> bool:
    return sentence.is_prose and not _UNFIT.search(sentence.text)


def stems(sentences: Iterable[Sentence]) -> frozenset[str]:
    return frozenset(word[:_STEM_CHARS] for sentence in sentences for word in sentence.words)


def pointed_at(sentence: Sentence) -> list[frozenset[str]]:
    """Return the stems of each phrase such as "these errors", for which the text before must have an antecedent."""
    return _phrases(_POINTING, sentence)


def taken_as_known(sentence: Sentence) -> list[frozenset[str]]:
    """Return the stems of each phrase such as "the second stage"."""
    return _phrases(_DEFINITE, sentence)


def has_a_cue(sentence: Sentence) -> bool:
    """Tell whether a sentence shows that it follows something: by a pronoun, or by a word such as "however"."""
    text = sentence.text
    return bool(
        _PRONOUN.match(text) or _ADVERB.match(text) or _POINTING.search(text[:120]) or _LATER_CUE.search(text[:80])
    )


def _phrases(pattern: re.Pattern[str], sentence: Sentence) -> list[frozenset[str]]:
    found = (frozenset(word[:_STEM_CHARS] for word in content_words(text)) for text in pattern.findall(sentence.text))
    return [phrase for phrase in found if phrase]
