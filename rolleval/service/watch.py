"""Read the watch file, which lists the models that a team follows and all that only the operator may decide."""

import glob
import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, StringConstraints, model_validator

from rolleval.config import (
    ClusterOptions,
    Count,
    FirstDay,
    Options,
    RunConfig,
    ServerOptions,
    default_store,
    is_run_name,
    validated,
)
from rolleval.datasets.catalog import HOME_BUILT
from rolleval.datasets.sources import chosen_benchmarks
from rolleval.datasets.text_files import read_document, resolve_beside, with_paths_beside
from rolleval.errors import InputError, did_you_mean
from rolleval.models.local.checkpoints import Checkpoint, TrainingStep, check_pattern_options, is_pattern
from rolleval.pipeline.attempt import Placement
from rolleval.runs.run import refuse_stated_secrets, without_secrets
from rolleval.secrets import secrets_in
from rolleval.snapshots.settings import ANNOUNCED_WITHIN, Cutting, PaperSelection
from rolleval.store.files import absolute_location

Event = Literal["failure", "snapshot", "drop"]

MOST_MODELS = 1000
MOST_PARTS = 1000

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_SLUG = r"[a-z0-9][a-z0-9-]*"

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
_REFUSED = {
    "fresh": 'would pay for every row at every roll. Use refresh = "30d"',
    "judge_fresh": "would pay for every verdict at every roll. Give --judge-fresh to one `rolleval run`",
    "same_model": "would switch the check of the model off for good. Give --same-model to one `rolleval run`",
    "part": 'is for one job of an array. Use pool = "NAME" and parts = N',
}

_Path = tuple[str, ...]
# A name is stored and shown, so it is never made from something that may be a secret.
_NOT_IN_A_NAME = re.compile("key|header|url|command")


class NamedSecret(Options):
    """This names the environment variable or the Prefect block that holds a secret."""

    kind: Literal["env", "block"]
    name: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"


Secret = SecretStr | NamedSecret


def _secret(value: Any) -> Any:
    if isinstance(value, str):
        return SecretStr(value)
    for kind, pattern in (("env", r"[A-Za-z_]\w*"), ("block", _SLUG)):
        if isinstance(value, dict) and list(value) == [kind] and re.fullmatch(pattern, str(value[kind]), re.ASCII):
            return NamedSecret(kind=kind, name=str(value[kind]))
    raise ValueError('must name a secret, as { env = "VARIABLE" } or { block = "a-secret-block" }')


def _is_web_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _webhook(secret: Secret) -> Secret:
    if isinstance(secret, SecretStr) and not _is_web_address(secret.get_secret_value()):
        raise ValueError("must be a URL that starts with http:// or https://, or name a secret that holds one")
    return secret


def _duration(value: Any) -> Any:
    match = re.fullmatch(r"\s*(\d{1,4}(?:\.\d+)?) ?([smhdw])\s*", value) if isinstance(value, str) else None
    if not match:
        raise ValueError('must be a number with s, m, h, d or w, such as "30d"')
    return timedelta(seconds=float(match[1]) * _UNIT_SECONDS[match[2]])


def _cron(text: str) -> str:
    text = _SHORTHANDS.get(text.strip().lower(), " ".join(text.split()))
    try:
        if len(text.split()) != 5:
            raise CronSimError("it takes five fields")
        next(CronSim(text, datetime.now(UTC)))
    except (CronSimError, StopIteration, ValueError) as error:
        raise ValueError(f'is not a cron line such as "0 6 * * *": {str(error).lower() or "it never fires"}') from None
    return text


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError('is not a time zone such as "Europe/Berlin"') from None
    return name


def _matching(pattern: str, meaning: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {meaning}")
        return text

    return AfterValidator(check)


_Secret = Annotated[Secret, BeforeValidator(_secret)]
_Duration = Annotated[timedelta, BeforeValidator(_duration)]


class Schedule(Options):
    cron: Annotated[str, AfterValidator(_cron)]
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"


class Notify(Options):
    block: Annotated[str, _matching(f"{_SLUG}/{_SLUG}", "a block's TYPE/NAME, such as slack-webhook/evals")] | None = (
        None
    )
    webhook: Annotated[_Secret, AfterValidator(_webhook)] | None = None
    on: list[Event] = ["failure", "snapshot", "drop"]

    @model_validator(mode="after")
    def _has_a_recipient(self) -> "Notify":
        if not self.block and not self.webhook:
            raise ValueError("needs a block or a webhook")
        return self


class Snapshots(PaperSelection, Cutting):
    first: FirstDay | None = Field(default=None, alias="from")
    per_domain: Count = Field(default=100, ge=1)
    lag: _Duration = ANNOUNCED_WITHIN
    """A month is built this long after its end, when its last papers have been announced."""
    output: Annotated[str, StringConstraints(min_length=1)]

    @property
    def rows(self) -> str:
        return f"{self.output}/rows"


class WatchFields(Options):
    name: Annotated[str, _matching(r"[a-z0-9][a-z0-9-]{0,39}", "up to 40 small Latin letters, digits and hyphens")]
    schedule: Schedule | None = None
    settle: _Duration = timedelta(seconds=15)
    other_models: bool = True
    """If this is true, the form takes a model that is not listed."""
    roll_max_cost: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)] | None = None
    notify: Notify | None = None
    snapshot: Snapshots | None = None
    models: list[dict[str, Any]] = Field(default=[], max_length=MOST_MODELS)


_PoolName = Annotated[
    str,
    _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,59}", "the name of a Prefect work pool"),
    _matching(r"(?i)(?!prefect).*", 'a name that does not start with "prefect", which Prefect keeps for itself'),
]


class ModelFields(Options):
    """A `[[models]]` table has these settings besides a run's. All but `name` may also stand at the top of the file."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)] | None = None
    api_key: _Secret | None = None
    judge_api_key: _Secret | None = None
    refresh: _Duration | None = None
    pool: _PoolName | None = None
    parts: Count = Field(default=1, ge=1, le=MOST_PARTS)
    pool_wait: _Duration = timedelta(minutes=5)


class PartJob(Options):
    """The parameters of the flow `part`. None of them can name an endpoint or a command, or lift the file's cap."""

    model: str
    """The model's name in the worker's watch file."""
    run_id: Annotated[str, _matching(r"[0-9a-f-]+", "a run's id")]
    """The run, which must be one of that model."""
    part: Annotated[str, AfterValidator(lambda text: validated(ClusterOptions, {"part": text}).part)]
    """I/N: the share of the rows to ask."""
    scores: bool = False
    """Ask the judge and score the run, which has all its answers."""
    max_cost: Annotated[float, Field(ge=0)] | None = None
    """The cap of the whole run, if that is lower than the file's."""
    allowance: Annotated[float, Field(ge=0)] | None = None
    """The dollars of the roll's cap that this part may have spent by its end."""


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
    def pool(self) -> str | None:
        """The Prefect work pool on which the model is asked, if not in the process that plans its run."""
        return self.fields.pool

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

    @property
    def pools(self) -> list[str]:
        return list(dict.fromkeys(model.pool for model in self.models if model.pool))

    def placement_of(self, model: WatchedModel) -> Placement | None:
        if not model.pool:
            return None
        return Placement(
            pool=model.pool,
            parts=model.fields.parts,
            wait_seconds=model.fields.pool_wait.total_seconds(),
            watch=self.name,
            model=model.pattern or model.name,
            deploy_command=shlex.join(["rolleval", "deploy", str(self.path)]),
        )

    def without_pools(self) -> "Watch":
        """Return the file as it is for a process that asks its models itself."""
        models = [replace(model, fields=model.fields.model_copy(update={"pool": None})) for model in self.models]
        return replace(self, models=models)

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
        if model.pool:
            config = _for_a_pool(config)
        elif model.fields.parts > 1 and table.get("pool") != "":
            raise InputError('parts needs pool = "NAME", the Prefect work pool that is to run them')
        if is_pattern(config.model, config.api_url):
            check_pattern_options(config)
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    return WatchedModel(model.name, config, model.fields)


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


_SETTINGS = {*RunConfig.model_fields, *ModelFields.model_fields}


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
    for path, value in sorted(chosen.items(), key=lambda pair: not _is_bundle(*pair)):
        if _is_bundle(path, value):
            table |= {name: own for name, own in value.items() if name != "name"}
            label = " ".join(filter(None, [label, str(value.get("name", ""))]))
            labels |= {path[0]: str(value.get("name") or value.get("model") or "")}
        else:
            table[path[0]] = _with(table.get(path[0], shared.get(path[0])), path[1:], value)
            if not _NOT_IN_A_NAME.search(path[0]) and not secrets_in({path[-1]: value}):
                labels[path[-1]] = value if isinstance(value, str) else json.dumps(value, default=str)
    model = str(table.get("model", shared.get("model", "")))
    bundles = {path[0] for path, value in chosen.items() if _is_bundle(path, value)}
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


def _is_bundle(path: _Path, value: Any) -> bool:
    """Tell whether a value is a table of settings that belong together, such as a model with its URL."""
    return len(path) == 1 and isinstance(value, dict) and (path[0] == "model" or path[0] not in _SETTINGS)


def _with(table: Any, path: _Path, value: Any) -> Any:
    if not path:
        return value
    inner = table if isinstance(table, dict) else {}
    return inner | {path[0]: _with(inner.get(path[0]), path[1:], value)}
