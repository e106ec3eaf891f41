"""Open a user's text file in whichever encoding it was saved, and read configs, protocols and prompts."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TextIO

from rolleval.config import BUILT_IN_PROTOCOLS
from rolleval.errors import InputError

log = logging.getLogger(__name__)

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1251", "cp1252"),
)
_DETECTED_BYTES = 64 << 20
_LONG_ASCII = re.compile(rb"(?<=[\t-~]{16})[\t-~]+(?=[\t-~]{16})")
_LEAST_CONFIDENCE = {"windows-1251": 0.03, "windows-1252": 0.012}
"""chardet must be this sure of a code page. Text in another one, such as KOI8-R, mostly scores less.

The floor for Windows-1252 is lower, since English with a single accent or curly quote gives chardet little to go by.
"""
_LINE_BYTES = 1 << 16
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}

_MAX_CHARS = 1_000_000


@contextmanager
def open_text(path: Path, label: str, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file as text, without a byte-order mark. `label` is the file's name in messages."""
    with path.open("rb") as binary:
        head = binary.read(64)
    for signature, description in _BINARY_FORMATS.items():
        if head.startswith(signature):
            raise InputError(f"{label} is {description}, not the text that its name promises")
    encoding = _encoding_of(path, label, encoding, path.stat().st_size, path.stat().st_ctime_ns)
    try:
        with path.open(encoding=encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeEncodeError:
        raise
    except UnicodeError:
        raise InputError(
            f"{label}, line {_first_damaged_line(path, encoding)}: the bytes are not valid {encoding}. "
            "Save the file as UTF-8."
        ) from None


@lru_cache(maxsize=64)
def _encoding_of(path: Path, label: str, stated: str | None, size: int, changed_at: int) -> str:
    """Name a file's encoding. `changed_at` keeps the cached answer from outliving a change to the file."""
    # The library is slow to import, and many commands read no file.
    import chardet

    with path.open("rb") as file:
        # Pages of plain ASCII would drown out the few words that tell code pages apart.
        content = _LONG_ASCII.sub(b"", file.read(min(size, _DETECTED_BYTES)))
    found = chardet.detect(content, max_bytes=_DETECTED_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None)
    encoding = (found["encoding"] or "ascii").lower()
    # One command may read several files, of which only some need the stated encoding.
    if stated and not encoding.startswith("utf-8"):
        return stated
    if encoding == "ascii" or found["confidence"] < _LEAST_CONFIDENCE.get(encoding, 0):
        # A wrong code page garbles text in silence, while UTF-8 refuses it and names the line.
        return "utf-8"
    if encoding.startswith("windows"):
        log.warning("%s is read as %s. If that is wrong, save it as UTF-8.", label, found["encoding"])
    return encoding


def _first_damaged_line(path: Path, encoding: str) -> int:
    number = 1
    # The file is read in pieces, since one line may not fit in memory.
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        for piece in iter(partial(file.readline, _LINE_BYTES), ""):
            if "\ufffd" in piece:
                return number
            number += piece.count("\n")
    return 1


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
