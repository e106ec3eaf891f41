"""`--config FILE.toml`: the flags' names with underscores. Flags override it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rolleval.benchmarks.sources.documents import read_document
from rolleval.config import BUILT_IN_PROTOCOLS, RunConfig, validated
from rolleval.errors import InputError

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
    values = read_document(path, "config file")
    # So that a scheduled job finds the same files from any working folder.
    for name in ("store", "judge_prompt", "protocol"):
        if name in values and not (name == "protocol" and str(values[name]).lower() in BUILT_IN_PROTOCOLS):
            values[name] = _beside(path, values[name])
    if isinstance(values.get("data"), dict):
        values["data"] = {name: _beside(path, place) for name, place in values["data"].items()}
    return values


def _beside(config_path: Path, location: Any) -> Any:
    if not isinstance(location, str) or not location or "://" in location:
        return location
    return str(config_path.parent / Path(location).expanduser())
