"""Read the one kind of file, which lists models and their benchmarks.

`run` calls it a config file, and `roll` a watch file. One without `[[models]]` has a single model, at its top.
"""

import glob
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from rolleval.config import (
    BenchmarkOptions,
    CostOptions,
    RunConfig,
    ServerOptions,
    default_store,
    validated,
    with_files_named,
)
from rolleval.datasets.catalog import HOME_BUILT, SAMPLE
from rolleval.datasets.sources import chosen_benchmarks
from rolleval.datasets.text_files import read_document, resolve_beside, with_paths_beside
from rolleval.errors import InputError, did_you_mean
from rolleval.models.local.checkpoints import check_pattern_options, is_pattern
from rolleval.runs.division import check_tables
from rolleval.runs.run import refuse_stated_secrets, without_secrets
from rolleval.service.matrix import MODEL_SETTINGS, expand_matrix
from rolleval.service.watch import Watch, WatchedModel, run_name_setting, without_a_file
from rolleval.service.watch_fields import MOST_MODELS, ModelFields, Snapshots, WatchFields
from rolleval.store.files import absolute_location
from rolleval.text import excerpt

FILE_VARIABLE = "ROLLEVAL_WATCH"
"""This variable tells a worker's flow runs where the file is. A parameter would let a form change the path."""

_OF_AN_API = ("header", "api_key_command")
_IN_A_CACHE_KEY = {
    "model",
    "api_url",
    "store",
    "method",
    "completions",
    "temperature",
    "max_tokens",
    "extra_body",
    "thinking",
}
_SWITCHES = ("json", "dry_run")
_NOT_FOR_A_ROLL = {
    "dry_run": "is for `rolleval run`. Give --dry-run to this command",
    "json": "is for `rolleval run`. Give --json to this command",
    "fresh": 'would pay for every row at every roll. Use refresh = "30d"',
    "judge_fresh": "would pay for every verdict at every roll. Give --judge-fresh to one `rolleval run`",
    "same_model": "would switch the check of the model off for good. Give --same-model to one `rolleval run`",
    "part": 'is for one job of an array. Use pool = "NAME" and parts = N',
}


def watch_of_worker() -> Watch:
    path = os.environ.get(FILE_VARIABLE)
    return read_watch(Path(path)) if path else without_a_file()


def read_watch(path: Path) -> Watch:
    """Read a file for work that is repeated, or done by a worker in a folder of its own, as a roll is."""
    path = path.expanduser().absolute()
    return _Reader(path, read_document(path, "watch file"), {}, is_for_rolls=True).watch()


def read_file(path: Path | None, flags: Mapping[str, Any] = {}, *, needs_a_model: bool = True) -> Watch:
    """Read a file as `run` does. The flags win over all that it says, and without a file they are all there is.

    A command that asks nothing does not need a model or a dataset, which the file may leave to the flags of `run`.
    """
    document = read_document(path, "config file") if path else {}
    if not needs_a_model:
        left_to_flags = {"datasets": [SAMPLE]} if "benchmarks" not in document and "snapshot" not in document else {}
        document = left_to_flags | ({} if "models" in document else {"model": "any"}) | document
    return _Reader(path, document, flags, is_for_rolls=False).watch()


class _Reader:
    """Combines the top of a file, its `[[models]]` tables and the flags, each of which overrides the one before."""

    def __init__(
        self, path: Path | None, document: dict[str, Any], flags: Mapping[str, Any], *, is_for_rolls: bool
    ) -> None:
        self._path = path
        self._top = document
        self._is_for_rolls = is_for_rolls
        self._lists_models = "models" in document
        self._where = f"{path}: " if path else ""
        self._listed: list[dict[str, Any]] = []
        """The [[models]] tables as the file has them, with each matrix expanded."""
        self._flags = with_files_named(flags)
        self._chosen = _as_list(self._flags.pop("model", None))
        for model in self._chosen or ["any"]:
            # An empty value takes a setting back in a file, but as a flag it is more likely an unset variable.
            validated(RunConfig, {"datasets": "any", **self._flags, "model": model})
        self._chosen = list(dict.fromkeys(map(os.fspath, self._chosen)))
        self._run_name = self._flags.pop("name", None)

    def watch(self) -> Watch:
        if self._is_for_rolls:
            _refuse_in_a_roll(self._top, self._where)
        _check_setting_names(self._top, {*WatchFields.model_fields, "timezone", *_SWITCHES}, self._where)
        if any(isinstance(model, dict) for model in _as_list(self._top.get("model"))):
            raise InputError(f"{self._where}each model needs a table [[models]], with an s")
        switches = self._take_switches()
        given = self._take_fields()
        shared = {"store": self._default_store(), **self._read_level(self._top, self._where)}
        if not isinstance(shared["store"], str) or not shared["store"]:
            raise InputError(f"{self._where}store should be a folder or an s3:// URI")
        fields = self._fields(given, shared["store"])
        if fields.snapshot:
            shared = _with_home_built_rows(self._where, shared, fields.snapshot.rows)
        shared = self._with_flags(_with_datasets_of_its_tables(shared), fields)
        tables = self._listed_tables(fields, shared) if self._lists_models else self._only_table(shared)
        tables = self._chosen_tables(tables)
        self._check_shared_access([table for table, _ in tables], shared)
        models = [self._model(shared, table, where, fields.snapshot) for table, where in tables]
        models = [self._with_run_name(model, is_alone=len(models) == 1) for model in models]
        self._check_names([model.name for model in models])
        _refuse_shared_answers(self._where, models)
        return Watch(self._path, fields, shared, models, switches)

    @property
    def _is_self_contained(self) -> bool:
        """Whether even the default store and a model's folder lie beside the file, and not in the working folder."""
        return self._is_for_rolls or self._lists_models

    def _default_store(self) -> str:
        if self._path and self._is_self_contained:
            return str(resolve_beside(self._path, default_store()))
        return default_store()

    def _take_switches(self) -> set[str]:
        switches = {name: self._top.pop(name) for name in _SWITCHES if name in self._top}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise InputError(f"{self._where}{name} must be true or false")
        return {name for name, value in switches.items() if value}

    def _take_fields(self) -> dict[str, Any]:
        # Without [[models]], the name at the top is the one model's.
        names = [name for name in WatchFields.model_fields if name != "name" or self._lists_models]
        given = {name: self._top.pop(name) for name in names if name in self._top}
        if isinstance(given.get("schedule"), str):
            given["schedule"] = {"cron": given["schedule"]}
        if "timezone" in self._top:
            if not isinstance(given.get("schedule"), dict):
                raise InputError(f"{self._where}timezone needs a schedule")
            given["schedule"].setdefault("timezone", self._top.pop("timezone"))
        return given

    def _fields(self, given: dict[str, Any], store: str) -> WatchFields:
        path = self._path
        if not path:
            return WatchFields(name="local")
        stem = re.sub(r"[^a-z0-9]+", "-", path.stem.lower())[:40].strip("-") or "watch"
        table = given.get("snapshot")
        if isinstance(table, dict):
            output = table.get("output", f"{absolute_location(store)}/snapshots/{given.get('name', stem)}")
            is_a_location = output and isinstance(output, str)
            table["output"] = absolute_location(resolve_beside(path, output)) if is_a_location else output
        listed = given.get("models", [])
        if not isinstance(listed, list) or not all(isinstance(model, dict) for model in listed):
            raise InputError(
                f'{path}: each model needs a table [[models]], with two brackets, and model = "NAME" in it'
            )
        return validated(WatchFields, {"name": stem, **given}, in_file=str(path))

    def _read_level(self, table: Mapping[str, Any], where: str) -> dict[str, Any]:
        """Read the top of the file or a model's table: list each file in `data`, and make its paths start there."""
        if not self._path:
            return dict(table)
        values = with_files_named(table, str(self._path.parent))
        if "benchmarks" in values:
            tables = _benchmark_tables(values["benchmarks"], where)
            for name, own in tables.items():
                values = _with_data(values, name, own.pop("data", None), where)
            values["benchmarks"] = {name: with_paths_beside(self._path, own) for name, own in tables.items()}
        return with_paths_beside(self._path, values)

    def _with_flags(self, shared: dict[str, Any], fields: WatchFields) -> dict[str, Any]:
        if not self._is_for_rolls and fields.roll_max_cost is not None:
            stated = validated(CostOptions, {"max_cost": shared.get("max_cost")}, in_file=str(self._path)).max_cost
            shared = shared | {"max_cost": min(fields.roll_max_cost, math.inf if stated is None else stated)}
        flags = self._flags
        if isinstance(shared.get("data"), dict):
            flags = flags | {"data": _folded(shared["data"]) | _folded(flags.get("data", {}))}
        if "benchmarks" in flags:
            # Only Python can give these.
            tables = _benchmark_tables(flags["benchmarks"], "")
            for name, own in tables.items():
                flags = _with_data(flags, name, own.pop("data", None), "")
            flags = flags | {"benchmarks": _merged_tables(shared.get("benchmarks", {}), tables)}
            return _with_datasets_of_its_tables(shared | flags)
        return self._without_overridden(shared) | flags

    def _without_overridden(self, level: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: value for name, value in level.items() if name not in self._flags}
        if isinstance(level.get("data"), dict):
            of_flags = _folded(self._flags.get("data", {}))
            values["data"] = {name: where for name, where in _folded(level["data"]).items() if name not in of_flags}
        if "benchmarks" in values:
            values["benchmarks"] = {
                name: {key: value for key, value in table.items() if key not in self._flags}
                for name, table in values["benchmarks"].items()
            }
        return values

    def _listed_tables(self, fields: WatchFields, shared: Mapping[str, Any]) -> list[tuple[dict[str, Any], str]]:
        """Return each model's table, with the words that say where it is."""
        tables = []
        for number, listed in enumerate(fields.models, 1):
            where = f"{self._path}, model {number}: "
            for table in expand_matrix(listed, shared, where):
                if self._is_for_rolls:
                    _refuse_in_a_roll(table, where)
                _check_setting_names(table, set(), where)
                self._listed.append(table)
                own = self._without_overridden(self._read_level(table, where))
                if own.get("benchmarks") and "datasets" not in self._flags:
                    own = _with_datasets_of_its_tables({"datasets": shared.get("datasets")} | own)
                tables.append((own, where))
        return tables

    def _only_table(self, shared: Mapping[str, Any]) -> list[tuple[dict[str, Any], str]]:
        """Make the table of a file without [[models]]. What stands in a model's own table is never passed over."""
        table = {name: shared[name] for name in (*ServerOptions.model_fields, *_OF_AN_API) if name in shared}
        models = self._chosen or _as_list(shared.get("model"))
        if len(models) > 1 and "name" in shared:
            self._run_name = self._run_name or shared["name"]
            table["name"] = ""
        if not models and not self._is_for_rolls:
            return [(table, self._where)]
        return [(table | {"model": model}, self._where) for model in models]

    def _chosen_tables(self, tables: list[tuple[dict[str, Any], str]]) -> list[tuple[dict[str, Any], str]]:
        """Keep the models that `--model` names. One that is not listed gets the settings at the top."""
        chosen = [] if self._chosen else tables
        for name in self._chosen:
            named = [pair for pair in tables if pair[0].get("name") == name]
            listed = named or [pair for pair in tables if pair[0].get("model") == name]
            chosen += [pair for pair in listed or [({"model": name}, self._where)] if pair not in chosen]
        if not chosen:
            raise InputError(f"{self._path} lists no model: add a [[models]] table")
        if len(chosen) > MOST_MODELS:
            raise InputError(f"{self._where}there are {len(chosen):,} models, and the limit is {MOST_MODELS:,}")
        return chosen

    def _check_shared_access(self, tables: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]) -> None:
        """Refuse a setting for all that would mix up the models' answers, or send a key to the wrong endpoint."""
        with_one_id = {str(table.get("model")) for table in tables if "model_id" not in table}
        if shared.get("model_id") and len(with_one_id) > 1:
            place = "--model-id" if "model_id" in self._flags else f"{self._where}model_id at the top"
            raise InputError(f"{place} would give all the models the same answers. Give each its own in its table")
        urls = {str(table.get("api_url", shared.get("api_url", ""))) for table in tables} - {""}
        has_own_keys = any("api_key" in table for table in self._listed)
        if self._flags.get("api_key") and has_own_keys and len(urls) > 1:
            raise InputError(
                f"--api-key (or ROLLEVAL_API_KEY) would replace the keys in {self._path} at {len(urls)} endpoints. "
                "Leave it out, or choose models with --model"
            )

    def _model(
        self, shared: Mapping[str, Any], table: dict[str, Any], where: str, snapshot: Snapshots | None
    ) -> WatchedModel:
        labels = {}
        for name in MODEL_SETTINGS:
            if name in shared and name not in table:
                labels[name] = self._where + name
            elif self._is_self_contained or name in table:
                labels[name] = where + name
        labels = {name: label for name, label in labels.items() if self._path and name not in self._flags}
        model = _combined(shared, table, labels)
        config = without_secrets(model.config) if self._is_for_rolls else model.config
        if "datasets" in self._flags:
            config = config.with_data_of_its_datasets(also=_folded(self._flags.get("data", {})))
        if snapshot and "datasets" not in self._flags:
            datasets = list(dict.fromkeys([*config.datasets, HOME_BUILT]))
            data = {**config.data, HOME_BUILT: snapshot.rows}
            config = config.model_copy(update={"datasets": datasets, "data": data})
        if self._path and self._is_self_contained:
            is_from_a_flag = config.model in self._chosen and not self._is_listed(config.model)
            given_here = {*self._flags, *(["model"] if is_from_a_flag else [])}
            config = _with_folders_beside(self._path, config, given_here)
        try:
            if config.benchmarks:
                check_tables(config)
            if self._is_self_contained:
                chosen_benchmarks(config)
            if model.pool and self._is_for_rolls:
                config = _for_a_pool(config)
            elif model.fields.parts > 1 and not model.pool and table.get("pool") != "":
                raise InputError('parts needs pool = "NAME", the Prefect work pool that is to run them')
            if is_pattern(config.model, config.api_url):
                check_pattern_options(config)
        except InputError as error:
            raise InputError(f"{where}{error}") from None
        return replace(model, config=config)

    def _is_listed(self, model: str) -> bool:
        return any(table.get("model") == model for table in self._listed)

    def _with_run_name(self, model: WatchedModel, *, is_alone: bool) -> WatchedModel:
        """Apply `--name`. With several models, each one's runs are called NAME/MODEL."""
        if not self._run_name:
            return model
        name = self._run_name if is_alone else f"{self._run_name[:120]}/{model.name[-70:]}"
        return replace(model, config=model.config.model_copy(update={"name": name}))

    def _check_names(self, names: Sequence[str]) -> None:
        twice = next((name for name, count in Counter(names).items() if count > 1), None)
        if twice:
            raise InputError(f"{self._path} lists {twice} twice: give one of them a name of its own")
        bracketed = next((name for name in names if name.startswith("(")), None)
        if bracketed and self._is_for_rolls:
            raise InputError(
                f"{self._where}the name {bracketed} must not start with a bracket, as the forms' own choices do"
            )


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _folded(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in table.items()}


def _benchmark_tables(tables: Any, where: str) -> dict[str, dict[str, Any]]:
    """Check the `[benchmarks.NAME]` tables one by one, so that a message can name its table."""
    if not isinstance(tables, dict):
        raise InputError(f"{where}benchmarks takes a table for each, as in [benchmarks.rubin]")
    checked = {}
    for name, table in tables.items():
        place = f"{where}benchmarks.{excerpt(name, 80)}"
        folded = name.strip().lower()
        if not isinstance(table, dict):
            raise InputError(f"{place} must be a table, as in [benchmarks.rubin]")
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", folded):
            raise InputError(f'{place}: a name has Latin letters, digits, _ and -. A file goes into data = "FILE"')
        if folded in ("model", "overall"):
            raise InputError(f"{place} has the name of another column in the table of models. Give it another")
        if folded in checked:
            raise InputError(f"{place} is there twice")
        for key in table:
            if key not in BenchmarkOptions.model_fields and key in (*MODEL_SETTINGS, *WatchFields.model_fields):
                raise InputError(
                    f"{place}.{key} belongs above every table, or in a [[models]] table. A benchmark takes "
                    f"{', '.join(BenchmarkOptions.model_fields)}"
                )
        validated(BenchmarkOptions, table, {key: f"{place}.{key}" for key in table})
        checked[folded] = dict(table)
    return checked


def _with_data(values: dict[str, Any], name: str, location: Any, where: str) -> dict[str, Any]:
    """Enter a benchmark's own `data` among that of all datasets."""
    data = values.get("data", {})
    if location is None or not isinstance(data, dict):
        return values
    if _folded(data).get(name, location) != location:
        raise InputError(f"{where}benchmarks.{name}.data is not the only place that says where {name} is. Keep one")
    return values | {"data": _folded(data) | {name: location}}


def _merged_tables(general: Mapping[str, Any], special: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {**general.get(name, {}), **special.get(name, {})} for name in (*general, *special)}


def _with_datasets_of_its_tables(values: dict[str, Any]) -> dict[str, Any]:
    tables = values.get("benchmarks")
    return values | {"datasets": [*_as_list(values.get("datasets")), *tables]} if tables else values


def model_from(shared: Mapping[str, Any], table: Mapping[str, Any], field_labels: Mapping[str, str]) -> WatchedModel:
    """Make a model that the file does not list, from a table and the shared settings."""
    model = _combined(shared, table, field_labels)
    return replace(model, config=without_secrets(model.config))


def _combined(shared: Mapping[str, Any], table: Mapping[str, Any], field_labels: Mapping[str, str]) -> WatchedModel:
    """Make a model from its table and the shared settings. An empty string in the table unsets a shared setting."""
    values = {name: value for name, value in {**shared, **table}.items() if value != "" or name.endswith("api_key")}
    if values.get("api_url") and not (values.get("judge_model") and not values.get("judge_api_url")):
        values = {
            name: value for name, value in values.items() if name in table or name not in ServerOptions.model_fields
        }
    if isinstance(shared.get("data"), dict) and isinstance(table.get("data"), dict):
        values["data"] = shared["data"] | table["data"]
    if table.get("benchmarks"):
        values["benchmarks"] = _merged_tables(shared.get("benchmarks", {}), table["benchmarks"])
    fields = validated(
        ModelFields, {name: values.pop(name) for name in ModelFields.model_fields if name in values}, field_labels
    )
    if not values.get("api_url"):
        values = {name: value for name, value in values.items() if name in table or name not in _OF_AN_API}
    config = validated(RunConfig, values | run_name_setting(fields.name), field_labels)
    refuse_stated_secrets(config, field_labels)
    if "datasets" in table:
        config = config.with_data_of_its_datasets()
    return WatchedModel(fields.name or str(table.get("model") or config.model), config, fields)


def _refuse_shared_answers(where: str, models: Sequence[WatchedModel]) -> None:
    """Refuse two models that would share their answers, although a header or a key may send them to other weights."""
    alike: dict[str, list[WatchedModel]] = defaultdict(list)
    for model in models:
        if model.config.api_url and not model.config.model_id:
            alike[model.config.model_dump_json(include=_IN_A_CACHE_KEY)].append(model)
    for group in alike.values():
        for first, second in combinations(group, 2):
            difference = _difference_in_access(first, second)
            if difference and set(first.config.datasets) & set(second.config.datasets):
                raise InputError(
                    f"{where}{first.name} and {second.name} have the same model and api_url, and differ in "
                    f"{difference}, so one would get the other's answers. Give each a model_id of its own."
                )


def _difference_in_access(first: WatchedModel, second: WatchedModel) -> str | None:
    if sorted(first.config.header) != sorted(second.config.header):
        return "a header"
    if (first.fields.api_key, first.config.api_key_command) != (second.fields.api_key, second.config.api_key_command):
        return "their API key"
    return None


def _with_home_built_rows(where: str, shared: dict[str, Any], folder: str) -> dict[str, Any]:
    data = shared.get("data", {})
    if not isinstance(data, dict) or HOME_BUILT in data:
        raise InputError(f"{where}data must be a table, and [snapshot] supplies {HOME_BUILT} itself")
    return {"datasets": [HOME_BUILT], **shared, "data": {**data, HOME_BUILT: folder}}


def _with_folders_beside(path: Path, config: RunConfig, from_flags: Collection[str]) -> RunConfig:
    """Look for local models beside the file. What a flag names is in the working folder."""
    changes: dict[str, Any] = {}
    for name, url in (("model", config.api_url), ("judge_model", config.judge_api_url)):
        value = getattr(config, name)
        if not url and value and os.path.isdir(path.parent / value):  # noqa: PTH112
            changes[name] = os.path.normpath(path.parent / value)
    if not is_pattern(changes.get("model", config.model), config.api_url):
        # These may stand at the top of a file that also lists other models.
        changes |= {"tensorboard": None, "wandb": False}
    else:
        changes["model"] = os.path.normpath(Path(glob.escape(str(path.parent))) / Path(config.model).expanduser())
        if config.tensorboard:
            changes["tensorboard"] = str(path.parent / Path(config.tensorboard).expanduser())
    elsewhere = {"model", "judge_model", "tensorboard"}.intersection(from_flags)
    return config.model_copy(
        update={name: value for name, value in changes.items() if name not in elsewhere or not value}
    )


def _for_a_pool(config: RunConfig) -> RunConfig:
    """Refuse what cannot go to a work pool, and settle the backend, which the planning machine's GPUs must not do."""
    if config.batch:
        raise InputError('batch leaves the work to the provider, and needs no pool. Give this model pool = ""')
    if config.ray:
        raise InputError('ray and pool are two ways to divide a run. Give this model pool = "" or ray = ""')
    has_local_model = not config.api_url or (config.judge_model and not config.judge_api_url)
    if has_local_model and config.backend == "auto":
        return config.model_copy(update={"backend": "vllm"})
    return config


def _refuse_in_a_roll(table: Mapping[str, Any], where: str) -> None:
    for name, reason in _NOT_FOR_A_ROLL.items():
        if table.get(name, False) is not False:
            raise InputError(f"{where}{name} {reason}")


def _check_setting_names(table: Mapping[str, Any], also_allowed: set[str], where: str) -> None:
    known = {*RunConfig.model_fields, *ModelFields.model_fields, *also_allowed}
    for name in table:
        if name == "matrix":
            raise InputError(f"{where}matrix belongs in a [[models]] table")
        if name not in known:
            if name in (*WatchFields.model_fields, "timezone"):
                raise InputError(f"{where}{name} belongs at the top, above every table")
            raise InputError(f"{where}{name} is not a setting{did_you_mean(name, known)}")
