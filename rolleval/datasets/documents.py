"""Read the small files that a user writes, such as configs, protocols and prompts."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from rolleval.config import BUILT_IN_PROTOCOLS
from rolleval.datasets.encoding import open_text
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
    """Read a TOML or JSON file. An opening brace marks JSON, since no TOML file begins with one."""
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


def resolve_beside(path: Path, location: Any) -> Any:
    """Resolve a location against the folder of `path`, so that it means the same from any working folder."""
    if not isinstance(location, str) or not location or "://" in location:
        return location
    return str(path.parent / os.path.expanduser(location))  # noqa: PTH111 (Path's raises on an unknown user)


def with_paths_beside(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    values = dict(settings)
    for name in ("store", "judge_prompt", "protocol"):
        if name in values and not (name == "protocol" and str(values[name]).lower() in BUILT_IN_PROTOCOLS):
            values[name] = resolve_beside(path, values[name])
    if isinstance(values.get("data"), dict):
        values["data"] = {name: resolve_beside(path, location) for name, location in values["data"].items()}
    return values
