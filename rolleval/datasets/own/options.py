"""Find a row's options, also where the right one stands apart, and the labels by which a key may name them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from rolleval.datasets.benchmark import BrokenRowError, RawRow
from rolleval.datasets.fields import fold, quoted, scalar_text
from rolleval.datasets.own.layouts import OPTION_FIELDS, OPTION_PREFIXES, SCORE_LISTS

LABEL_SERIES: tuple[Sequence[str], ...] = (
    list(ascii_lowercase),
    list("абвгдежзик"),
    list("абвгдеёжзик"),
    [str(number) for number in range(27)],
    [str(number) for number in range(1, 27)],
)

_PYTHON_TEXT = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LABEL_IN_FRONT = re.compile(r"\s*(?:[(（](\w)[)）]|(\w)[.):．、](?!\d))\s*(?=\S)")

_LABELS_IN_A_TEXT = (
    re.compile(r"^[ \t]*(?:[(\[](\w)[)\]]|(\w)[.):](?=\s))", re.M),
    re.compile(r"(?<!\S)\((\w)\)(?=\s)"),
    re.compile(r"(?<!\S)(\w) ?\)(?=\s)"),
)
"""The ways in which a text may list options: a line each, or one after the other."""
_HEADING = re.compile(r"(?:^|\s)(?:options|(?:answer )?choices|варианты(?: ответа)?):\s*\Z", re.I)
_BULLETS = re.compile(r"(?:^[ \t]*[-*•] .++\n?){2,26}+\Z", re.M)
_CUE = re.compile(r"\n[ \t]*(?:answer|ответ):\s*\Z", re.I)
_LONGEST_LIST = 20_000

_WRITTEN_LIST = "["
SEPARATORS = ("\n", "|", ";", "；")
_COMMA = ", "
_PLURAL = re.compile(r"(?:[^sioua]s|ы|ые)$")


class RowOptions(NamedTuple):
    texts: list[str]
    labels: list[str]
    """The list is empty if the file gives the options no labels."""
    right: tuple[int, ...] | None = None
    """The positions of the right options, where the options come with scores."""
    question: str | None = None
    """What is left of the question, where the options were inside it."""
    is_fixed: bool = False
    """The row lists no options, and its key is one of the labels, such as `yes`."""
    has_null_scores: bool = False
    """Options whose score is null have been left out."""

    def without_trailing_blanks(self) -> "RowOptions":
        count = max((number for number, text in enumerate(self.texts, 1) if text.strip()), default=0)
        return self._replace(texts=self.texts[:count], labels=self.labels[:count])

    def without_labels_in_front(self) -> "RowOptions | None":
        """Turn `(A)cat` into `cat`, if every option begins with its label."""
        matches = [match for match in map(_LABEL_IN_FRONT.match, self.texts) if match]
        labels = [fold(match[1] or match[2]) for match in matches]
        if len(matches) < max(2, len(self.texts)) or not any(labels == own[: len(labels)] for own in LABEL_SERIES[:3]):
            return None
        return RowOptions([match.string[match.end() :] for match in matches], labels)


def option_columns(names: Collection[str]) -> list[tuple[str, str]]:
    """Return the columns that hold an option each, with their labels, or nothing if there are not two."""
    for prefix in OPTION_PREFIXES:
        labels = max((list(takewhile(lambda own: prefix + own in names, series)) for series in LABEL_SERIES), key=len)  # noqa: B023
        if len(labels) >= 2:
            near = (label for series in LABEL_SERIES for label in series[: len(labels) + 2] if label not in labels)
            stray = next((prefix + label for label in near if prefix + label in names), None)
            if stray:
                raise BrokenRowError(
                    f"the column {stray} looks like an option, but does not follow {prefix}{labels[-1]}"
                )
            return [(prefix + label, label) for label in labels]
    return []


def listed_options(value: Any) -> RowOptions:
    """Read the options that one cell holds."""
    value = _parsed(value) if isinstance(value, str) else value
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {name: [_field(item, OPTION_FIELDS[name]) for item in value] for name in ("label", "text")}
    if isinstance(value, dict):
        labels = _field(value, OPTION_FIELDS["label"])
        texts = _field(value, OPTION_FIELDS["text"])
        if not (isinstance(labels, list) and isinstance(texts, list)):
            labels = list(value)
            texts = list(value.values())
        if len(labels) != len(texts):
            raise BrokenRowError(f"the options have {len(labels)} labels and {len(texts)} texts")
        return _in_order([fold(scalar_text(label, "a label")) for label in labels], texts)
    if not isinstance(value, list):
        raise BrokenRowError(f"options must be a list, not {quoted(value)}")
    return RowOptions([scalar_text(option, "an option") for option in value], [])


def _field(table: dict[str, Any], names: Sequence[str]) -> Any:
    fields = {fold(str(name)): value for name, value in table.items()}
    return next((fields[name] for name in names if name in fields), None)


def has_scores(value: Any) -> bool:
    """Tell whether a cell's options say which is right: as objects with a score, or as texts mapped to 0 and 1."""
    if isinstance(value, dict):
        labels = {fold(str(name)) for name in value}
        is_by_label = any(labels <= set(series) for series in LABEL_SERIES)
        return not is_by_label and all(score in (0, 1, None) for score in value.values())
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and _field(first, OPTION_FIELDS["score"]) is not None


def scored_options(row: RawRow, column: str) -> RowOptions:
    """Read options that come with scores. Those with the highest are right, and a blank wrong one is left out."""
    value = _parsed_if_text(row.get(column))
    scores: object
    has_null_scores = False
    if isinstance(value, list) and has_scores(value) and all(isinstance(item, dict) for item in value):
        texts = [_field(item, OPTION_FIELDS["text"]) for item in value]
        scores = [_field(item, OPTION_FIELDS["score"]) or 0 for item in value]
    elif isinstance(value, list):
        texts = value
        scores = _parsed_if_text(row.get(SCORE_LISTS.get(column, "")))
    elif isinstance(value, dict):
        lists = next((pair for pair in SCORE_LISTS.items() if isinstance(value.get(pair[0]), list)), None)
        # In Parquet, each row has a field for every option of the whole file.
        stated = {text: score for text, score in value.items() if score is not None}
        has_null_scores = not lists and len(stated) < len(value)
        texts = value[lists[0]] if lists else list(stated)
        scores = value.get(lists[1]) if lists else list(stated.values())
    else:
        raise BrokenRowError(f"{column} must have options with their scores, and not {quoted(value)}")
    if not isinstance(scores, list) or len(scores) != len(texts):
        raise BrokenRowError(f"each option in {column} needs a score")
    numbers = [_score(score) for score in scores]
    pairs = zip((scalar_text(text, "an option") for text in texts), numbers, strict=True)
    kept = [(text, number) for text, number in pairs if text.strip() or number > 0]
    best = max(numbers, default=0)
    right = tuple(place for place, (_, number) in enumerate(kept) if number == best and number > 0)
    return RowOptions([text for text, _ in kept], [], right, has_null_scores=has_null_scores)


def _score(value: Any) -> float:
    text = scalar_text(value, "a score").strip().lower()
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        raise BrokenRowError(f"the score {quoted(value)} is no number") from None


def _parsed_if_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # pandas writes an array of numbers without commas.
    return _parsed(re.sub(r"(?<=\d)\s+(?=\d)", ",", value) if re.fullmatch(r"\[[\d\s.]*\]", value) else value)


def options_inside(text: str) -> RowOptions | None:
    """Find the options that a text ends in: under labels that count from the first, or as bullets under a heading."""
    text = _CUE.sub("", text).rstrip()
    bullets = _BULLETS.search(text, max(0, len(text) - _LONGEST_LIST))
    if bullets and _HEADING.search(text[: bullets.start()]):
        texts = [line.strip()[1:].strip() for line in bullets[0].splitlines()]
        return RowOptions(texts, [], question=_HEADING.sub("", text[: bullets.start()]).strip())
    for pattern in _LABELS_IN_A_TEXT:
        marks = list(pattern.finditer(text, max(0, len(text) - _LONGEST_LIST)))
        labels = [fold(mark[mark.lastindex or 1]) for mark in marks]
        for series in LABEL_SERIES:
            count = series.index(labels[-1]) + 1 if labels and labels[-1] in series else 0
            if count < 2 or labels[-count:] != series[:count]:
                continue
            starts = [mark.start() for mark in marks[-count:]]
            ends = [*starts[1:], len(text)]
            texts = [text[mark.end() : end].strip() for mark, end in zip(marks[-count:], ends, strict=True)]
            # A further line after options of one line each is no part of the last, so the list does not end the text.
            if "\n" in texts[-1] and not any("\n" in option for option in texts[:-1]):
                continue
            return RowOptions(texts, labels[-count:], question=_HEADING.sub("", text[: starts[0]]).strip())
    return None


def _in_order(labels: list[str], texts: list[Any]) -> RowOptions:
    """Put labelled options in the order of their labels, in whatever order the file has them."""
    if any(labels) and len(set(labels)) < len(labels):
        raise BrokenRowError("two options have the same label")
    pairs = list(zip(labels, texts, strict=True))
    series = next((series for series in LABEL_SERIES if set(labels) <= set(series)), None)
    if series:
        pairs.sort(key=lambda pair: series.index(pair[0]))
    ordered_texts = [scalar_text(text, "an option") for _, text in pairs]
    ordered_labels = [label for label, _ in pairs] if any(labels) else []
    return RowOptions(ordered_texts, ordered_labels)


def _parsed(cell: str) -> Any:
    text = cell.strip()
    with suppress(ValueError, RecursionError):
        if text.startswith(("[", "{")):
            return json.loads(text, strict=False)
    if re.match(r"""\[\s*['"]""", text):
        return _python_list(text)
    if re.match(r"""\[?\s*\{\s*['"]""", text):
        # pandas writes a cell's object as Python shows it, with `array(…)` around each list.
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"array\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", r"\1", text, flags=re.S))
        raise BrokenRowError(f"options begins like an object, but is not one: {quoted(text)}")
    separator = next((mark for mark in "\n|;" if mark in text), None)
    if not separator:
        # MathQA has `a ) 38 , b ) 27`, and OpenBookQA's table `(A) cat (B) dog`.
        inside = options_inside(text)
        return [option.removesuffix(" ,") for option in inside.texts] if inside and not inside.question else [text]
    return [option.strip() for option in text.split(separator)]


def _python_list(text: str) -> list[str]:
    """Read a list as pandas writes it into a cell: the way that Python shows it, or without commas for an array."""
    if re.fullmatch(r"\[[\s,]*\]", _PYTHON_TEXT.sub("", text)):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in _PYTHON_TEXT.findall(text)]
    raise BrokenRowError(f"options begins like a list, but is not one: {quoted(text)}")


class RightAndWrong:
    """Call `add` with every row, and then `options`. One cell cannot say whether its semicolon parts two options."""

    def __init__(self, correct: Sequence[str], incorrect: Sequence[str]) -> None:
        self._correct = correct
        self._incorrect = incorrect
        self._filled: Counter[str] = Counter()
        self._marked: Counter[tuple[str, str]] = Counter()

    def add(self, row: RawRow) -> None:
        for name in (*self._correct, *self._incorrect):
            value = row.get(name)
            if isinstance(value, str) and value.strip():
                self._filled[name] += 1
                self._marked.update((name, mark) for mark in _marks_in(value.strip()))

    def options(self, row: RawRow) -> list[str]:
        """Return the right option, and then the wrong ones."""
        right = [self._right_option(row.get(name), name) for name in self._correct]
        texts = [right[0], *filter(None, right[1:])]
        for name in self._incorrect:
            value = row.get(name)
            if isinstance(value, list) or self._separator(name):
                for text in self._items(value, name):
                    if text not in texts:
                        texts.append(text)
            else:
                texts += self._items(value, name)
        return texts

    @property
    def doubtful_columns(self) -> list[str]:
        """The lone column of wrong options, if it is read as one option although some cells may hold several."""
        if len(self._incorrect) != 1 or self._separator(self._incorrect[0]):
            return []
        name = self._incorrect[0]
        is_doubtful = any(self._marked[name, mark] > self._marked[self._correct[0], mark] for mark in SEPARATORS)
        return [name] if is_doubtful else []

    def _right_option(self, value: Any, name: str) -> str:
        items = self._items(value, name)
        if len(items) > 1:
            raise BrokenRowError(
                f"the column {name} holds {len(items)} right answers, such as {quoted(items[0])}. "
                "Name a column that holds one with --columns correct=COLUMN"
            )
        return items[0] if items else ""

    def _items(self, value: Any, name: str) -> list[str]:
        if isinstance(value, list):
            texts = [scalar_text(item, "an option") for item in value]
        else:
            text = scalar_text(value, "an option").strip()
            separator = self._separator(name)
            if separator == _WRITTEN_LIST:
                texts = listed_options(text).texts if text.startswith(_WRITTEN_LIST) else [text]
            else:
                texts = text.split(separator) if separator else [text]
        return [text.strip() for text in texts if text.strip()]

    def _separator(self, name: str) -> str | None:
        """Return what parts the options in a column's cells, or None if each cell is one option."""
        is_plural = bool(_PLURAL.search(name))
        if not is_plural and (name in self._correct or len(self._incorrect) > 1):
            return None
        # A mark that the right answers have too belongs to the texts, as a semicolon does in code.
        right = self._correct[0]
        for mark in (_WRITTEN_LIST, *SEPARATORS):
            in_right = 0 if name in self._correct or _PLURAL.search(right) else self._marked[right, mark]
            is_usual = 2 * self._marked[name, mark] >= self._filled[name]
            if is_usual and self._marked[name, mark] > 2 * in_right:
                return mark
        if not is_plural:
            return None
        for mark in SEPARATORS:
            if self._marked[name, mark] > self._marked[right, mark]:
                return mark
        has_commas = 2 * self._marked[name, _COMMA] > self._filled[name]
        return _COMMA if has_commas and not self._marked[right, _COMMA] else None


def _marks_in(text: str) -> list[str]:
    marks = [mark for mark in (*SEPARATORS, _COMMA) if mark in text]
    if text.startswith(_WRITTEN_LIST) and text.endswith("]"):
        marks.append(_WRITTEN_LIST)
    return marks
