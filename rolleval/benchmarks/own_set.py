"""A user's own file of questions, options and answers."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from string import ascii_lowercase
from typing import Any

from rolleval.benchmarks.base import Benchmark, BrokenRowError, RawRow
from rolleval.benchmarks.fields import quoted, scalar_text
from rolleval.benchmarks.multiple_choice import Item, MultipleChoice, place_of
from rolleval.text import excerpt

_QUESTIONS = ("question", "вопрос")
_OPTION_LISTS = ("options", "choices", "варианты")
_ANSWERS = ("answer", "key", "label", "ответ")
_FIRST_NUMBERS = {"answer_index": 0, "answer_number": 1}
_SERIES: tuple[Sequence[str], ...] = (
    ascii_lowercase,
    "абвгдежзик",
    [str(number) for number in range(27)],
    [str(number) for number in range(1, 27)],
)
_PREFIXES = ("", "option_", "choice_", "option", "choice", "вариант_")
_LONGEST_GROUP = 100


@cache
def own_set(name: str) -> Benchmark:
    columns = ("|".join(_QUESTIONS), "|".join((*_ANSWERS, *_FIRST_NUMBERS)))
    return MultipleChoice(title="Your own set", read=_read, columns=columns).as_benchmark(name, f"own.{name}")


def _read(raw: RawRow) -> Item:
    rest = dict(raw)
    question = scalar_text(rest.pop(_first(raw, _QUESTIONS)), "the question")
    labels, options = _take_options(rest)
    while options and not options[-1].strip():
        options.pop()
    column = _first(raw, (*_FIRST_NUMBERS, *_ANSWERS))
    answer = scalar_text(rest.pop(column), "the answer")
    if column not in _FIRST_NUMBERS or not answer.strip():
        place = place_of(answer, options, labels[: len(options)])
    elif re.fullmatch(r"\s*[0-9]{1,3}\s*", answer):
        place = int(answer) - _FIRST_NUMBERS[column]
    else:
        raise BrokenRowError(f"{column} must be a whole number, not {quoted(answer)}")
    row_id = scalar_text(rest.pop("id", None), "id").strip()
    groups = {name: value for name, value in rest.items() if name not in _ANSWERS and _is_group(value)}
    is_number = re.fullmatch(r"-?[0-9]{1,18}", row_id)
    return Item(question=question, options=options, answer=place, groups=groups, id=int(row_id) if is_number else None)


def _first(raw: RawRow, names: Sequence[str]) -> str:
    if found := next((name for name in names if name in raw), None):
        return found
    wanted = next(name for name in names if name not in _FIRST_NUMBERS)
    raise BrokenRowError(f"the field {wanted} is missing (the row has: {excerpt(', '.join(raw), 120)})")


def _take_options(fields: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The labels that an answer may name, and the options."""
    for name in _OPTION_LISTS:
        if name in fields:
            return _listed(fields.pop(name))
    for prefix in _PREFIXES:
        for series in _SERIES:
            count = next((place for place, label in enumerate(series) if prefix + label not in fields), len(series))
            if count >= 2:
                options = [scalar_text(fields.pop(prefix + label), "an option") for label in series[:count]]
                return list(series[:count]), options
    raise BrokenRowError(
        "the row has no options: give columns A, B, C… or a list in a column named options "
        f"(the row has: {excerpt(', '.join(fields), 120)})"
    )


def _listed(value: Any) -> tuple[list[str], list[str]]:
    if isinstance(value, str):
        text, value = value.strip(), None
        with suppress(ValueError, RecursionError):
            value = json.loads(text, strict=False) if text.startswith(("[", "{")) else None
        if value is None:
            value = [option.strip() for option in text.split(next((mark for mark in "\n|" if mark in text), ";"))]
    if isinstance(value, dict):
        return list(value), [scalar_text(option, "an option") for option in value.values()]
    if not isinstance(value, list):
        raise BrokenRowError(f"options must be a list, not {quoted(value)}")
    return [], [scalar_text(option, "an option") for option in value]


def _is_group(value: Any) -> bool:
    return not isinstance(value, dict | list | bytes) and len(str(value)) <= _LONGEST_GROUP
