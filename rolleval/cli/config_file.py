"""`--config FILE.toml`: the flags' names with underscores. Flags override it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rolleval.benchmarks.sources.encoding import open_text
from rolleval.config import RunConfig, validated
from rolleval.errors import InputError

_MAX_CHARS = 1_000_000
_SWITCHES = ("json", "dry_run")


def merged(path: Path | None, flags: Mapping[str, Any]) -> tuple[RunConfig, set[str]]:
    """The config, and which of `json` and `dry_run` the file turns on."""
    values = _read(path) if path else {}
    switches = {name: values.pop(name) for name in _SWITCHES if name in values}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise InputError(f"{path}: {name} must be true or false")
    places = {name: f"{path}: {name}" for name in values if name not in flags}
    combined = {**values, **flags}
    if isinstance(file_data := values.get("data"), dict):
        combined["data"] = {name.strip().lower(): place for name, place in file_data.items()} | flags.get("data", {})
    config = validated(RunConfig, combined, places)
    if "datasets" in flags:
        # The file may say where every dataset is, while the flag picks some of them.
        data = {
            name: place
            for name, place in config.data.items()
            if name in config.datasets or name in flags.get("data", {})
        }
        config = config.model_copy(update={"data": data})
    return config, {name for name, value in switches.items() if value}


def _read(path: Path) -> dict[str, Any]:
    try:
        with open_text(path, str(path)) as file:
            text = file.read(_MAX_CHARS + 1)
        if len(text) > _MAX_CHARS:
            raise InputError(f"{path} is longer than the limit of {_MAX_CHARS:,} characters")
        values = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read the config file {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    # So that a scheduled job finds the same files from any working folder.
    if "store" in values:
        values["store"] = _beside(path, values["store"])
    if isinstance(values.get("data"), dict):
        values["data"] = {name: _beside(path, place) for name, place in values["data"].items()}
    return values


def _beside(config_path: Path, location: Any) -> Any:
    if not isinstance(location, str) or not location or "://" in location:
        return location
    return str(config_path.parent / Path(location).expanduser())
