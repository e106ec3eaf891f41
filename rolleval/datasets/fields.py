"""Read the fields of a raw row, whichever file format it came from."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any

from rolleval.datasets.benchmark import BrokenRowError, RawRow
from rolleval.text import excerpt

MAX_ROW_CHARS = 2_000_000
MAX_NESTING = 32
WHOLE_NUMBER = r"-?[0-9]{1,18}"
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
HALF_A_PAIR = "the text has half of a UTF-16 surrogate pair, which is no character"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

_CONTAINERS = (dict, list)


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Give a field's or a file's name one spelling, whatever its letter case, spaces and hyphens."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s_\-‐-―]+", "_", name.strip().lower())


def folded(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Collect a row's fields under their folded names."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        first = fields.setdefault(fold(name), value)
        if first is not value and first != value:
            raise BrokenRowError(f"the field {quoted(name)} appears twice, with different values")
    return fields


def unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Collect an object's fields under their names as they are written, since those may be the texts of options."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] is not value and fields[name] != value:
                raise BrokenRowError(f"the field {quoted(name)} appears twice, with different values")
    return fields


def check_nesting(value: Any, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise BrokenRowError(TOO_DEEP)
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        if isinstance(item, _CONTAINERS):
            check_nesting(item, depth + 1)


def quoted(value: Any) -> str:
    return f"'{excerpt(str(value), 40)}'"


def scalar_text(value: Any, name: str) -> str:
    """Return a cell as text. Spreadsheets and data frames turn `2017` into a number and an empty cell into NaN."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list | bytes):
        raise BrokenRowError(f"{name} must be text, not {type(value).__name__} {quoted(value)}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def required_text(raw: RawRow, name: str) -> str:
    try:
        value = raw[fold(name)]
    except KeyError:
        raise BrokenRowError(f"the field {name} is missing (the row has: {excerpt(', '.join(raw), 120)})") from None
    text = value if type(value) is str else scalar_text(value, name)
    if not text or text.isspace():
        raise BrokenRowError(f"the field {name} is empty")
    return text


def required_day(raw: RawRow, name: str) -> date:
    text = required_text(raw, name).strip()
    with suppress(ValueError):
        match = re.fullmatch(r"(\d{4}-\d\d-\d\d)([T ].*)?", text)
        if match:
            return date.fromisoformat(match[1])
    raise BrokenRowError(f"the {name} {quoted(text)} is not one like 2026-11-30")


def nested(raw: RawRow, name: str) -> dict[str, Any]:
    """Read a field that is an object. A table holds it as JSON in one cell, or in columns named `name.field`."""
    value = raw.get(name)
    if value is None:
        return {field.partition(".")[2]: raw[field] for field in raw if field.startswith(f"{name}.")}
    if isinstance(value, str):
        try:
            value = json.loads(value, object_pairs_hook=folded, strict=False)
        except (ValueError, RecursionError):
            raise BrokenRowError(f"{name} is not a JSON object: {quoted(value)}") from None
    if not isinstance(value, dict):
        raise BrokenRowError(f"{name} must be an object, not {quoted(value)}")
    check_nesting(value, 2)
    return folded(value.items())
