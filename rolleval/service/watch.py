"""Read the watch file, which lists the models that a team follows and all that only the operator may decide."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from rolleval.config import RunConfig, ServerOptions, default_store, is_run_name, validated
from rolleval.datasets.catalog import HOME_BUILT
from rolleval.datasets.documents import read_document, resolve_beside, with_paths_beside
from rolleval.datasets.sources import chosen_benchmarks
from rolleval.errors import InputError, did_you_mean
from rolleval.models.local.checkpoints import Checkpoint, TrainingStep, check_pattern_options, is_pattern
from rolleval.runs.run import without_secrets
from rolleval.runs.stated_secrets import refuse_stated_secrets
from rolleval.service.matrix import expand_matrix
from rolleval.service.watch_fields import ModelFields, Snapshots, WatchFields
from rolleval.store.files import absolute_location

FILE_VARIABLE = "ROLLEVAL_WATCH"
"""This variable tells a worker's flow runs where the file is. A parameter would let a form change the path."""

_OF_AN_API = ("header", "api_key_command")
_IN_A_CACHE_KEY = {"model", "api_url", "store", "method", "completions", "temperature", "max_tokens", "extra_body"}
_REFUSED = {
    "fresh": 'would pay for every row at every roll. Use refresh = "30d"',
    "judge_fresh": "would pay for every verdict at every roll. Give --judge-fresh to one `rolleval run`",
    "same_model": "would switch the check of the model off for good. Give --same-model to one `rolleval run`",
    "part": "is for one job of an array",
}


@dataclass(frozen=True)
class WatchedModel:
    name: str
    config: RunConfig
    """This config holds no API keys, which are among the `ModelFields`."""
    fields: ModelFields
    pattern: str | None = None
    """For a checkpoint, the name of the listed model that it is one of."""
    training_step: TrainingStep | None = None

    @property
    def is_pattern(self) -> bool:
        return is_pattern(self.config.model, self.config.api_url)

    def at(self, checkpoint: Checkpoint) -> "WatchedModel":
        """Return one of the checkpoints that this model's pattern stands for."""
        matched = checkpoint.folder.removeprefix(_before_wildcards(self.config.model))
        name = f"{self.name}/{matched}" if self.fields.name else _before_wildcards(self.name) + matched
        config = self.config.model_copy(update={"model": checkpoint.folder} | _named(self.fields.name and name))
        return WatchedModel(name, config, self.fields, self.name, checkpoint.training_step)


@dataclass(frozen=True)
class Watch:
    path: Path | None
    fields: WatchFields
    shared: Mapping[str, Any]
    """These settings stand at the top of the file, and the models inherit them."""
    models: list[WatchedModel]

    @property
    def name(self) -> str:
        return self.fields.name

    @property
    def store(self) -> str:
        return absolute_location(self.shared["store"])

    @property
    def stores(self) -> list[str]:
        """The file's store, and those that some models have of their own."""
        return list(dict.fromkeys([self.store, *(absolute_location(model.config.store) for model in self.models)]))

    def chosen(self, names: Sequence[str]) -> list[WatchedModel]:
        """Return the models with these names, or all if none is named."""
        listed = [model.name for model in self.models]
        unknown = [name for name in names if name not in listed]
        if unknown:
            raise InputError(f"{self.path} lists no model {unknown[0]!r}{did_you_mean(unknown[0], listed)}")
        return [model for model in self.models if not names or model.name in names]


def without_a_file() -> Watch:
    return Watch(None, WatchFields(name="local"), {"store": default_store(), "datasets": ["sample"]}, [])


def watch_of_worker() -> Watch:
    path = os.environ.get(FILE_VARIABLE)
    return read_watch(Path(path)) if path else without_a_file()


def read_watch(path: Path) -> Watch:
    path = path.expanduser().absolute()
    document = read_document(path, "watch file")
    _check_setting_names(document, {*WatchFields.model_fields, "timezone"}, f"{path}: ")
    given = {name: document.pop(name) for name in WatchFields.model_fields if name in document}
    if isinstance(given.get("schedule"), str):
        given["schedule"] = {"cron": given["schedule"]}
    if "timezone" in document:
        if not isinstance(given.get("schedule"), dict):
            raise InputError(f"{path}: timezone needs a schedule")
        given["schedule"].setdefault("timezone", document.pop("timezone"))
    stem = re.sub(r"[^a-z0-9]+", "-", path.stem.lower())[:40].strip("-") or "watch"
    # A worker's folder is a temporary one, so even the default store lies beside the file.
    shared = with_paths_beside(path, {"store": default_store(), **document})
    if not isinstance(shared["store"], str) or not shared["store"]:
        raise InputError(f"{path}: store should be a folder or an s3:// URI")
    table = given.get("snapshot")
    if isinstance(table, dict):
        output = table.get("output", f"{shared['store']}/snapshots/{given.get('name', stem)}")
        table["output"] = (
            absolute_location(resolve_beside(path, output)) if output and isinstance(output, str) else output
        )
    fields = validated(WatchFields, {"name": stem, **given}, in_file=str(path))
    if not fields.models:
        raise InputError(f"{path} lists no model: add a [[models]] table")
    if fields.snapshot:
        shared = _with_home_built_rows(path, shared, fields.snapshot.rows)
    models = [
        _model(path, shared, one, number, fields.snapshot)
        for number, table in enumerate(fields.models, 1)
        for one in expand_matrix(table, shared, f"{path}, model {number}: ")
    ]
    names = [model.name for model in models]
    twice = next((name for name in names if names.count(name) > 1), None)
    if twice:
        raise InputError(f"{path} lists {twice} twice: give one of them a name of its own")
    _refuse_shared_answers(path, models)
    bracketed = next((name for name in names if name.startswith("(")), None)
    if bracketed:
        raise InputError(f"{path}: the name {bracketed} must not start with a bracket, as the forms' own choices do")
    return Watch(path, fields, shared, models)


def model_from(shared: Mapping[str, Any], table: Mapping[str, Any], field_labels: Mapping[str, str]) -> WatchedModel:
    """Make a model from its table and the shared settings. An empty string in the table unsets a shared setting."""
    values = {name: value for name, value in {**shared, **table}.items() if value != "" or name.endswith("api_key")}
    if values.get("api_url") and not (values.get("judge_model") and not values.get("judge_api_url")):
        values = {
            name: value for name, value in values.items() if name in table or name not in ServerOptions.model_fields
        }
    if isinstance(shared.get("data"), dict) and isinstance(table.get("data"), dict):
        values["data"] = shared["data"] | table["data"]
    fields = validated(
        ModelFields, {name: values.pop(name) for name in ModelFields.model_fields if name in values}, field_labels
    )
    if not values.get("api_url"):
        values = {name: value for name, value in values.items() if name in table or name not in _OF_AN_API}
    config = without_secrets(validated(RunConfig, values | _named(fields.name), field_labels))
    refuse_stated_secrets(config, field_labels)
    if "datasets" in table:
        config = config.with_data_of_its_datasets()
    return WatchedModel(fields.name or str(table.get("model") or config.model), config, fields)


def _refuse_shared_answers(path: Path, models: Sequence[WatchedModel]) -> None:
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
                    f"{path}: {first.name} and {second.name} have the same model and api_url, and differ in "
                    f"{difference}, so one would get the other's answers. Give each a model_id of its own."
                )


def _difference_in_access(first: WatchedModel, second: WatchedModel) -> str | None:
    if sorted(first.config.header) != sorted(second.config.header):
        return "a header"
    if (first.fields.api_key, first.config.api_key_command) != (second.fields.api_key, second.config.api_key_command):
        return "their API key"
    return None


def _named(name: str | None) -> dict[str, str | None]:
    """Return the setting that gives runs a model's name, unless commands would take that for `latest` or an id."""
    return {"name": name if name and is_run_name(name) else None}


def _before_wildcards(pattern: str) -> str:
    """Return the folders with which a pattern begins, such as `out/` for `out/checkpoint-*`."""
    return re.sub(r"[^/]*[*?\[].*", "", pattern)


def _with_home_built_rows(path: Path, shared: dict[str, Any], folder: str) -> dict[str, Any]:
    data = shared.get("data", {})
    if not isinstance(data, dict) or HOME_BUILT in data:
        raise InputError(f"{path}: data must be a table, and [snapshot] supplies {HOME_BUILT} itself")
    return {"datasets": [HOME_BUILT], **shared, "data": {**data, HOME_BUILT: folder}}


def _model(
    path: Path, shared: Mapping[str, Any], table: dict[str, Any], number: int, snapshot: Snapshots | None
) -> WatchedModel:
    where = f"{path}, model {number}: "
    _check_setting_names(table, set(), where)
    names = (*RunConfig.model_fields, *ModelFields.model_fields)
    field_labels = {name: (f"{path}: " if name in shared and name not in table else where) + name for name in names}
    model = model_from(shared, with_paths_beside(path, table), field_labels)
    config = model.config
    if snapshot:
        datasets = list(dict.fromkeys([*config.datasets, HOME_BUILT]))
        config = config.model_copy(update={"datasets": datasets, "data": {**config.data, HOME_BUILT: snapshot.rows}})
    for name, url in (("model", config.api_url), ("judge_model", config.judge_api_url)):
        value = getattr(config, name)
        if not url and value and os.path.isdir(path.parent / value):  # noqa: PTH112
            config = config.model_copy(update={name: os.path.normpath(path.parent / value)})
    if is_pattern(config.model, config.api_url):
        pattern = Path(glob.escape(str(path.parent))) / Path(config.model).expanduser()
        config = config.model_copy(update={"model": os.path.normpath(pattern)})
    else:
        # These may stand at the top of a file that also lists other models.
        config = config.model_copy(update={"tensorboard": None, "wandb": False})
    if config.tensorboard:
        config = config.model_copy(update={"tensorboard": str(path.parent / Path(config.tensorboard).expanduser())})
    try:
        chosen_benchmarks(config)
        if is_pattern(config.model, config.api_url):
            check_pattern_options(config)
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    return WatchedModel(model.name, config, model.fields)


def _check_setting_names(table: Mapping[str, Any], also_allowed: set[str], where: str) -> None:
    known = {*RunConfig.model_fields, *ModelFields.model_fields, *also_allowed}
    for name, value in table.items():
        if name in _REFUSED and value is not False:
            raise InputError(f"{where}{name} {_REFUSED[name]}")
        if name == "matrix":
            raise InputError(f"{where}matrix belongs in a [[models]] table")
        if name not in known:
            if name in (*WatchFields.model_fields, "timezone"):
                raise InputError(f"{where}{name} belongs at the top, above every table")
            raise InputError(f"{where}{name} is not a setting{did_you_mean(name, known)}")
