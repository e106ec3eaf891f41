"""Small files that a user writes and that are read whole: configs, protocols, prompts."""

import json
import tomllib
from pathlib import Path
from typing import Any

from rolleval.benchmarks.sources.encoding import open_text
from rolleval.errors import InputError

_MAX_CHARS = 1_000_000


def read_text(path: Path, what: str) -> str:
    try:
        with open_text(path, str(path)) as file:
            text = file.read(_MAX_CHARS + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(text) > _MAX_CHARS:
        raise InputError(f"{path} is longer than the limit of {_MAX_CHARS:,} characters")
    return text


def read_document(path: Path, what: str) -> dict[str, Any]:
    """TOML, or JSON, which no TOML file begins like."""
    text = read_text(path, what)
    is_json = text.lstrip().startswith("{")
    try:
        document: dict[str, Any] = json.loads(text) if is_json else tomllib.loads(text)
        json.dumps(document, ensure_ascii=False, default=str).encode()
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    return document
