"""Read a row's key in each of the ways that it may be meant, such as by a label in an option's own text."""

import re
from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any, Literal, NamedTuple

from rolleval.datasets.benchmark import BrokenRowError
from rolleval.datasets.fields import fold, quoted, scalar_text
from rolleval.datasets.multiple_choice import index_by_label, index_by_text
from rolleval.datasets.own.options import LABEL_SERIES, RowOptions

Way = Literal["answer_letter", "answer_text", "answer_index", "answer_number"]
Key = tuple[int, ...]
"""The positions of the right options, from 0."""

WAYS: dict[Way, str] = {
    "answer_letter": "a label",
    "answer_text": "an option's text",
    "answer_index": "a position, from 0",
    "answer_number": "a position, from 1",
}

KEY_LABELS: dict[Way, str] = {way: f"key ({words})" for way, words in WAYS.items()}
ROLE_LABELS = {
    "ignore": "left out",
    "correct": "the right option",
    "incorrect": "wrong option",
    "scored": "options with scores",
    "groups": "group",
}
"""A pin's `columns` says in these words, and in `KEY_LABELS`, what each column has become. They are read back."""

COUNTS: tuple[Way, ...] = ("answer_index", "answer_number")
WITHHELD = "-1"
"""Hugging Face's datasets have this in place of a key that is withheld."""

_LABEL = re.compile(r"\s*(?:[(（\[](\w|\d\d)[)）\]]|(\w|\d\d)(?:[):）：]|(?P<dot>[.．、]| [-–—](?= )))(?!\d))\s*(?=\S)")
# After such a start, the label is part of what the option says, as in `(B)(A)(C)`, `(B) and (C)` and `(E)-butene`.
_GOES_ON = re.compile(r"[(（\[]\w[)）\]]|[,;→>&]|-(?![\d.])|(?:and|or|и|или) [(\[]?\w\b|only$", re.I)
_SURE_FROM = 4


def is_filled(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_filled, value))
    return bool(value) if isinstance(value, dict | bytes) else scalar_text(value, "").strip() not in ("", "[]")


def readings(value: Any, options: RowOptions) -> dict[Way, Key]:
    """Return what a key names in each way that fits this row."""
    if isinstance(value, list):
        return _of_all([scalar_text(item, "the answer") for item in value if is_filled(item)], options)
    text = scalar_text(value, "the answer").strip()
    found = _of_all([text], options)
    if found:
        return found
    # Several keys are written as `A, C`, as a list in a cell, or run together as `AC`.
    is_run_together = re.fullmatch("[A-Z]{2,}", text) and list(text) == sorted(set(text))
    items = list(text) if is_run_together else re.findall(r"""[^\s,;|\[\]'"]+""", text[:200])
    return {way: key for way, key in _of_all(items, options).items() if way != "answer_text"}


def _of_all(items: list[str], options: RowOptions) -> dict[Way, Key]:
    """Read several keys in each way that fits them all."""
    found = [_of_one(item, options) for item in items]
    shared = (way for way in WAYS if found and all(way in of_item for of_item in found))
    return {way: tuple(sorted({of_item[way] for of_item in found})) for way in shared}


def _of_one(text: str, options: RowOptions) -> dict[Way, int]:
    match = re.fullmatch(r"\s*([0-9]{1,3})(\.0+)?\s*", text)
    number = int(match[1]) if match else None
    by_text = index_by_text(text, options.texts)
    # A key may repeat both the label and the text, as in `(B) dog`.
    labelled = re.fullmatch(r"\(?(\w)[.):]\s*(\S.*)", text, re.S)
    if by_text is None and labelled:
        index = _by_label(labelled[1], options)
        if index == index_by_text(labelled[2], options.texts):
            by_text = index
    positions: dict[Way, int | None] = {
        "answer_letter": _by_label(text if number is None else str(number), options),
        "answer_text": by_text,
        "answer_index": number,
        "answer_number": None if number is None else number - 1,
    }
    return {way: index for way, index in positions.items() if index is not None and 0 <= index < len(options.texts)}


def _by_label(text: str, options: RowOptions) -> int | None:
    index = index_by_label(text, options.labels)
    if index is not None:
        return index
    # Without Latin labels, a Latin letter counts the options. But beside Cyrillic ones, B and E look like В and Е.
    lookalikes = "be" if "б" in options.labels else ""
    if any(label in ascii_lowercase for label in options.labels) or index_by_label(text, lookalikes) is not None:
        return None
    return index_by_label(text, ascii_lowercase[: len(options.texts)])


class InnerLabels(NamedTuple):
    """The labels in front of a row's options, in the order of the file."""

    labels: list[str]
    texts: list[str]
    """These are the options without their labels."""
    series: Sequence[str]
    has_dots: bool

    @property
    def order(self) -> list[int]:
        """The options' places in the file, in the order of their labels."""
        return sorted(range(len(self.labels)), key=lambda place: self.series.index(self.labels[place]))

    @property
    def are_in_place(self) -> bool:
        return self.labels == self.series[: len(self.labels)]

    @property
    def have_gaps(self) -> bool:
        return set(self.labels) != set(self.series[: len(self.labels)])

    @property
    def are_numbers(self) -> bool:
        return self.labels[0].isdecimal()

    @property
    def are_unmistakable(self) -> bool:
        """Whether one row is enough to tell. `B. subtilis` and `2. Mai` only look as if they had labels."""
        if self.are_numbers:
            return False
        return not self.has_dots or (len(self.labels) >= _SURE_FROM and not self.have_gaps)

    def sorted_options(self, options: RowOptions) -> RowOptions:
        # With a gap, the labels would contradict the letters of the prompt.
        texts = self.texts if self.have_gaps else options.texts
        return RowOptions([texts[place] for place in self.order], [])

    def corrected(self, found: dict[Way, Key], value: Any, options: RowOptions) -> dict[Way, Key]:
        """Make a key's readings go by these labels. The positions in them stay those of the file."""
        order = self.order
        by_label = RowOptions([self.texts[place] for place in order], [self.labels[place] for place in order])
        inner = {way: tuple(sorted(order[index] for index in key)) for way, key in readings(value, by_label).items()}
        labelled = inner.get("answer_letter")
        has_outer_labels = bool(options.labels) and options.labels[0].isdecimal() == self.are_numbers
        if has_outer_labels and labelled != found.get("answer_letter"):
            raise BrokenRowError(
                f"the answer {quoted(value)} names one option by its column or its name, and another by the label in "
                "its text. Make the two agree, or take the labels out of the texts"
            )
        way: Way = "answer_letter"
        if self.are_numbers:
            way = "answer_index" if self.series[0] == "0" else "answer_number"
        corrected = {other: key for other, key in found.items() if other != way}
        if labelled and (way in found or not self.are_numbers):
            corrected[way] = labelled
        if "answer_text" in inner:
            corrected.setdefault("answer_text", inner["answer_text"])
        return corrected


def inner_labels(options: RowOptions) -> InnerLabels | None:
    """Return the labels if each option has one of its own. A single missing label is the one that is left over."""
    matches = [_label_of(text) for text in options.texts]
    labels = [fold(match[1] or match[2]) if match else "" for match in matches]
    stated = set(labels) - {""}
    if len(set(labels)) < len(labels) or len(stated) < 2:
        return None
    texts = [text[match.end() :] if match else text for text, match in zip(options.texts, matches, strict=True)]
    has_dots = any(match and match["dot"] for match in matches)
    for series in LABEL_SERIES:
        left_over = [label for label in series[: len(labels)] if label not in stated]
        if not left_over or ("" in labels and len(left_over) == 1 and len(stated) > 2):
            return InnerLabels([label or left_over[0] for label in labels], texts, series, has_dots)
    for series in LABEL_SERIES[:3]:
        if set(labels) <= set(series[: len(labels) + 2]):
            return InnerLabels(labels, texts, series, has_dots)
    return None


def check_irregular_labels(options: RowOptions, value: Any, key: Key, *, is_labelled: bool) -> None:
    """Refuse a row with repeated or missing labels, if the key's label is on another option than that in its place."""
    label = fold(str(value)).strip("().")
    matches = [_label_of(text) for text in options.texts]
    found = [match for match in matches if match]
    if len(found) < 2 or (not is_labelled and any(match["dot"] for match in found)):
        return
    places = [place for place, match in enumerate(matches) if match and fold(match[1] or match[2]) == label]
    if label.isalpha() and places and len(key) == 1 and key[0] not in places:
        raise BrokenRowError(
            f"the answer {quoted(value)} is the label of option {places[0] + 1} but the place of option {key[0] + 1}, "
            "and the row's labels repeat or are missing. Give each option a label of its own"
        )


def has_misplaced_label(texts: list[str]) -> bool:
    """Tell whether the options seem to have labels, of which some differ from their places."""
    options = RowOptions(texts, [])
    inner = inner_labels(options)
    if inner:
        return not inner.are_in_place
    letters = [fold(match[1] or match[2]) for match in map(_label_of, texts) if match and not match["dot"]]
    return len(letters) == len(texts) and all(map(str.isalpha, letters)) and letters != sorted(letters)


def _label_of(text: str) -> re.Match[str] | None:
    match = _LABEL.match(text)
    if not match or _GOES_ON.match(text, match.end()):
        return None
    return match
