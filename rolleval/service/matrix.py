"""Expand a `[[models]]` table with a `matrix` into several models."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from rolleval.config import (
    RunConfig,
)
from rolleval.errors import InputError
from rolleval.secrets import secrets_in
from rolleval.service.watch_fields import MOST_MODELS, ModelFields

_Path = tuple[str, ...]
# A name is stored and shown, so it is never made from something that may be a secret.
_NOT_IN_A_NAME = re.compile("key|header|url|command")


MODEL_SETTINGS = {*RunConfig.model_fields, *ModelFields.model_fields}


def expand_matrix(table: Mapping[str, Any], shared: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
    """Expand a `[[models]]` table with a `matrix` into a table for each combination of its values."""
    base = {name: value for name, value in table.items() if name != "matrix"}
    if "matrix" not in table:
        return [base]
    axes = dict(_axes(table["matrix"], ("matrix",), where))
    count = math.prod(map(len, axes.values()))
    if count > MOST_MODELS:
        raise InputError(f"{where}matrix has {count:,} combinations, and the limit is {MOST_MODELS:,}")
    return [
        _combination(base, shared, dict(zip(axes, values, strict=True)), where) for values in product(*axes.values())
    ]


def _axes(value: Any, path: _Path, where: str) -> Iterator[tuple[_Path, list[Any]]]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _axes(inner, (*path, name), where)
    elif isinstance(value, list) and value and len(path) > 1:
        yield path[1:], value
    else:
        kind = "a list of values" if len(path) > 1 else 'a table of lists, such as matrix.model = ["a", "b"]'
        raise InputError(f"{where}{'.'.join(path)} must be {kind}")


def _combination(
    base: dict[str, Any], shared: Mapping[str, Any], chosen: dict[_Path, Any], where: str
) -> dict[str, Any]:
    table = dict(base)
    labels: dict[str, str] = {}
    label = None
    # Whole tables of settings go first, so that single values are set inside them.
    for path, value in sorted(chosen.items(), key=lambda pair: not _is_settings_table(*pair)):
        if _is_settings_table(path, value):
            table |= {name: own for name, own in value.items() if name != "name"}
            label = " ".join(filter(None, [label, str(value.get("name", ""))]))
            labels |= {path[0]: str(value.get("name") or value.get("model") or "")}
        else:
            table[path[0]] = _with(table.get(path[0], shared.get(path[0])), path[1:], value)
            if not _NOT_IN_A_NAME.search(path[0]) and not secrets_in({path[-1]: value}):
                labels[path[-1]] = value if isinstance(value, str) else json.dumps(value, default=str)
    model = str(table.get("model", shared.get("model", "")))
    bundles = {path[0] for path, value in chosen.items() if _is_settings_table(path, value)}
    settings = [f"{name}={text}" for name, text in labels.items() if name not in (*bundles, "model")]
    name = base.get("name")
    fields = re.findall(r"\{(\w+)\}", name) if isinstance(name, str) else []
    if isinstance(name, str) and fields:
        unknown = set(fields) - {"model", *labels}
        if unknown:
            raise InputError(f"{where}name has {{{min(unknown)}}}, and the matrix has only {', '.join(labels)}")
        return table | {"name": re.sub(r"\{(\w+)\}", lambda match: {"model": model, **labels}[match[1]], name)}
    names_model = not name or any(path == ("model",) or path[0] in bundles for path in chosen)
    words = [*filter(None, [name and str(name), label or (model if names_model else None)]), *settings]
    return table | {"name": " ".join(words)} if words != [model] else table


def _is_settings_table(path: _Path, value: Any) -> bool:
    """Tell whether a value is a table of settings that belong together, such as a model with its URL."""
    return len(path) == 1 and isinstance(value, dict) and (path[0] == "model" or path[0] not in MODEL_SETTINGS)


def _with(table: Any, path: _Path, value: Any) -> Any:
    if not path:
        return value
    inner = table if isinstance(table, dict) else {}
    return inner | {path[0]: _with(inner.get(path[0]), path[1:], value)}
