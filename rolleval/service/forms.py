"""Define the forms of the three deployments, and turn a filled one into a config.

They choose among what the watch file offers. API keys and commands only ever come from that file.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field, SecretStr, create_model
from pydantic.fields import FieldInfo

from rolleval.config import BUILT_IN_PROTOCOLS, Options, RunConfig, ServerOptions, flag_of, validated
from rolleval.datasets.benchmark import has_shots
from rolleval.datasets.catalog import benchmark_named, dataset_names
from rolleval.datasets.sources import chosen_benchmarks
from rolleval.errors import InputError
from rolleval.models.local.checkpoints import require_checkpoints
from rolleval.models.model import Model
from rolleval.pipeline.dry_run import preview
from rolleval.runs.division import as_one_run, without_own_ways, without_what_does_not_apply
from rolleval.runs.run import Run, has_credential, openai_api_key
from rolleval.service.watch import Watch, WatchedModel
from rolleval.service.watch_fields import NamedSecret, Secret
from rolleval.service.watch_file import model_from
from rolleval.store.manifest import JudgeRecord
from rolleval.text import dollars, excerpt

ANOTHER_MODEL = "(another model)"
AS_LISTED = "(as in the watch file)"
AS_BEFORE = "(as before)"
NO_JUDGE = "(no judge)"
NO_KEY = "(no key)"

_LISTED = "Empty: as in the watch file."
_OF_ANOTHER_MODEL = ("other_model", "api_url", "secret")

FormT = TypeVar("FormT", bound=Options)

MOST_UNCONFIRMED_REQUESTS = 1000
_WHAT_A_SERVER_RUNS = ("server_command", "server_args", "trust_remote_code")
_OF_A_LISTED_MODEL = (
    "model",
    "api_url",
    "api_key",
    "api_key_command",
    "header",
    "stream",
    "model_id",
    "price",
    "thinking",
    "extra_body",
    "server_args",
    "trust_remote_code",
    "pool",
    "parts",
)
_ACCESS = ("api_key_command", "header", "stream")


def _field(title: str, words: str, default: Any = None, **limits: Any) -> Any:
    return Field(default=default, title=title, description=words, **limits)


def _left_empty_by_default(option: FieldInfo) -> tuple[Any, Any]:
    """Make a form's field of a run's option, with its type, bounds and help."""
    kind = Annotated[option.annotation, *option.metadata] if option.metadata else option.annotation
    choices: dict[str, Any] = {}
    if option.annotation is bool:
        # A checkbox cannot be left empty, and a list of choices can.
        choices["json_schema_extra"] = {"enum": [True, False]}
    return kind | None, _field(option.title or "", f"{option.description} {_LISTED}", **choices)  # type: ignore[operator]


RUN_OPTIONS = {name: _left_empty_by_default(option) for name, option in RunConfig.model_fields.items() if option.title}

if TYPE_CHECKING:
    _RunOptions = Options
else:
    _RunOptions = create_model("_RunOptions", __base__=Options, **RUN_OPTIONS)


def _text_like(pattern: str, plain_words: str) -> dict[str, Any]:
    """Restrict a text. With JSON Schema's own `pattern`, the server's refusal would show the regular expression."""
    return {"json_schema_extra": {"if": {"not": {"pattern": pattern}}, "then": {"const": plain_words}}}


def _without_cap() -> Any:
    words = "A run of over 1,000 requests to an API needs a cap, or this tick."
    return _field("Allow a large run without a cap", words, False)


class EvaluateForm(_RunOptions):
    """The fields written out here take less than the flags do, so that a form cannot name a file or raise a cap."""

    model: str = _field("Model", "A listed model comes with its endpoint, key and settings.", ANOTHER_MODEL)
    datasets: list[str] | None = _field(
        "Datasets", f"What to evaluate on. sample is 30 rows for a quick try. {_LISTED}"
    )
    subsets: str | None = _field(
        "Subsets",
        f"Globs for ArxivRollBench's subsets, such as 2026a_* or *_cs_p. {_LISTED}",
        **_text_like(r"^[A-Za-z0-9_*?, !\[\]-]*$", "A list of subsets (such as 2024b_cs_p or 2026a_*)"),
    )
    limit: int | None = _field("Rows for each subset", f"The first N of each. {_LISTED}", ge=1, le=10**9)
    protocol: str = _field("Protocol", "standard takes the published rows; repaired mends their faults.", AS_LISTED)
    max_cost: float | None = _field("Cost cap, in dollars", "It can only lower the watch file's cap.", ge=0)
    without_cap: bool = _without_cap()
    other_model: str | None = _field(
        "Another model: name",
        f"With {ANOTHER_MODEL}: the API's name for it, or without a URL its name on Hugging Face.",
        **_text_like(r"^([A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,199})?$", "A name without spaces (such as gpt-6-luna)"),
    )
    api_url: str | None = _field(
        "Another model: API URL",
        "An OpenAI-compatible base URL, such as http://localhost:8000/v1.",
        **_text_like(
            r"^(https?://[^\s@?#]+(\?api-version=[\w.-]+)?)?$",
            "A URL with no user or query (such as http://localhost:8000/v1)",
        ),
    )
    secret: str = _field(
        "Another model: key", "A secret's name. It is sent only to a URL that the watch file uses it for.", NO_KEY
    )


class RescoreForm(Options):
    run: str = _field("Run", "A run's id or name, its title or id in Prefect, or latest.", "latest", max_length=500)
    judge: str = _field("Judge", "A listed model, which marks the replies to the MERA sets and your own.", AS_BEFORE)
    max_cost: float | None = _field("Cost cap, in dollars", "For the judge. It can only lower the file's cap.", ge=0)
    without_cap: bool = _without_cap()


class RollForm(Options):
    models: list[str] | None = _field("Models", "Empty: all that the watch file lists.")


def key_urls(watch: Watch) -> dict[str, set[str]]:
    """Map the name of each secret API key to the URLs that the watch file sends it to."""
    urls: dict[str, set[str]] = {}
    for model in watch.models:
        api_key = (
            NamedSecret(kind="env", name="OPENAI_API_KEY") if model.fields.api_key is None else model.fields.api_key
        )
        if model.config.api_url and isinstance(api_key, NamedSecret):
            urls.setdefault(str(api_key), set()).add(model.config.api_url)
    return urls


def schema_of(form: type[Options], watch: Watch) -> dict[str, Any]:
    """Make the JSON schema that Prefect's server checks a form against before it creates a flow run."""
    schema = form.model_json_schema()
    choices = _choices(watch)
    defaults = _shown_defaults(form, watch)
    order = sorted(schema["properties"], key=lambda name: (name in _OF_ANOTHER_MODEL, name in RUN_OPTIONS))
    schema["properties"] = {name: schema["properties"][name] for name in order}
    schema.pop("description", None)
    for position, (name, field) in enumerate(schema["properties"].items()):
        # An optional field is one that is left empty. As a union, the UI would offer a tab for each type.
        field.update(field.pop("anyOf", [{}])[0], position=position)
        field.pop("default")
        if form is EvaluateForm and name in RUN_OPTIONS:
            field["description"] += _as_listed(name, watch)
        if name in RunConfig.model_fields:
            field["description"] += f" Its flag is {flag_of(name)}."
        if name in defaults:
            field["default"] = defaults[name]
        if name in choices:
            field.get("items", field)["enum"] = choices[name]
    if form is EvaluateForm and not watch.fields.other_models:
        for name in _OF_ANOTHER_MODEL:
            del schema["properties"][name]
    elif form is EvaluateForm:
        schema["allOf"] = [
            _rule({"model": ANOTHER_MODEL}, {"other_model": {"minLength": 1}}),
            *(
                _rule({"model": ANOTHER_MODEL, "secret": name}, {"api_url": {"enum": sorted(urls)}})
                for name, urls in key_urls(watch).items()
            ),
        ]
    return {**schema, "title": "Parameters"}


def _as_listed(option: str, watch: Watch) -> str:
    """Say what the watch file sets an option to, since the form cannot fill its field in as a model is chosen."""
    names_by_value: dict[str, list[str]] = {}
    for model in watch.models:
        if option in model.config.model_fields_set:
            names_by_value.setdefault(json.dumps(getattr(model.config, option)), []).append(model.name)
    settings = []
    for value, names in names_by_value.items():
        whom = "every model" if len(names) == len(watch.models) else ", ".join(names)
        settings.append(f"{value} for {excerpt(whom, 60)}")
    return f" That has {'; '.join(settings)}." if settings else ""


def parameters_of(form: type[Options], watch: Watch) -> dict[str, Any]:
    """Return a deployment's default parameters.

    The server checks these against the schema too, and would refuse `ANOTHER_MODEL` without that model's name.
    """
    defaults = _shown_defaults(form, watch)
    offered = schema_of(form, watch)["properties"]
    return {name: value for name, value in defaults.items() if name in offered and value != ANOTHER_MODEL}


def _shown_defaults(form: type[Options], watch: Watch) -> dict[str, Any]:
    # A dataset that is picked would be added to those that are filled in, so none is.
    return {name: value for name, value in defaults_of(form, watch).items() if name != "datasets"}


def defaults_of(form: type[Options], watch: Watch) -> dict[str, Any]:
    defaults = form().model_dump(exclude_none=True)
    if form is EvaluateForm:
        defaults["model"] = _choices(watch)["model"][0]
        alike = {tuple(model.config.datasets) for model in watch.models} or {("sample",)}
        if len(alike) == 1:
            defaults["datasets"] = list(alike.pop())
    return defaults


def validate_form(form: type[FormT], values: Mapping[str, Any], watch: Watch) -> FormT:
    """Check a form's values again on the worker, against the watch file as it is now."""
    titles = titles_of(form)
    given = {name: value for name, value in values.items() if value not in (None, "", [])}
    checked = validated(form, defaults_of(form, watch) | given, titles)
    for name, field in form.model_json_schema()["properties"].items():
        if "if" in field and not re.fullmatch(field["if"]["not"]["pattern"], getattr(checked, name) or ""):
            raise InputError(f"{field['then']['const']} was expected in {titles[name]}")
    for name, allowed in _choices(watch).items():
        value = getattr(checked, name, None) or []
        chosen = [value] if isinstance(value, str) else value
        unknown = [choice for choice in chosen if choice not in allowed]
        if unknown:
            raise InputError(f"{titles[name]} offers {', '.join(allowed)}, and not {unknown[0]!r}")
    return checked


def titles_of(form: type[Options]) -> dict[str, str]:
    return {name: f"the field “{field.title}”" for name, field in form.model_fields.items()}


def _choices(watch: Watch) -> dict[str, list[str]]:
    names = [model.name for model in watch.models]
    listed = (name for model in watch.models for name in model.config.datasets)
    return {
        "model": [*names, ANOTHER_MODEL] if watch.fields.other_models else names,
        "models": names or [AS_LISTED],
        "judge": [AS_BEFORE, NO_JUDGE, *names],
        "datasets": list(dict.fromkeys([*listed, *dataset_names()])),
        "protocol": [AS_LISTED, *BUILT_IN_PROTOCOLS],
        "secret": [NO_KEY, *key_urls(watch)],
    }


def _rule(when: Mapping[str, str], needs: Mapping[str, Any]) -> dict[str, Any]:
    condition = {"properties": {name: {"const": value} for name, value in when.items()}, "required": list(when)}
    return {"if": condition, "then": {"properties": needs, "required": list(needs)}}


_SETTINGS = {"datasets", "subsets", "limit", *RUN_OPTIONS}
_FIELD_LABELS = titles_of(EvaluateForm)


def model_for(form: EvaluateForm, watch: Watch) -> WatchedModel:
    if form.model == ANOTHER_MODEL:
        model = _unlisted(form, watch)
    elif form.other_model or form.api_url or form.secret != NO_KEY:
        raise InputError(f"{form.model} has its own endpoint. For the fields of another, choose {ANOTHER_MODEL}.")
    else:
        model = _listed(watch, form.model)
    if model.is_pattern:
        model = model.at(require_checkpoints(model.config.model, watch.fields.settle.total_seconds()).whole[0])
    changes = form.model_dump(include=_SETTINGS, exclude_defaults=True)
    changes |= {} if form.protocol == AS_LISTED else {"protocol": form.protocol}
    changes["max_cost"] = _lower_cap(form.max_cost, model.config.max_cost)
    values = {name: getattr(model.config, name) for name in model.config.model_fields_set} | changes
    values |= {"data": {**watch.shared.get("data", {}), **model.config.data}}
    # A form's run is no part of a roll, which alone logs by step.
    values |= {"tensorboard": None, "wandb": False}
    config = validated(RunConfig, values, _FIELD_LABELS).with_data_of_its_datasets()
    return replace(model, config=_fitted(config, changes))


def judge_for(form: RescoreForm, watch: Watch, stored: JudgeRecord | None) -> tuple[dict[str, Any], Secret | None]:
    """Return the changes that the form's choice of judge makes to the run's config, and the judge's API key."""
    if form.judge == NO_JUDGE or (form.judge == AS_BEFORE and not stored):
        return {"judge_model": None}, None
    if stored and form.judge == AS_BEFORE:
        model, access, api_key = _listed_model_for_judge(watch, stored)
        return access | {"max_cost": _lower_cap(form.max_cost, model.config.max_cost)}, api_key
    model = _listed(watch, form.judge)
    config = model.config
    changes = {"judge_model": config.model, "judge_api_url": config.api_url, "judge_price": config.price}
    changes |= config.model_dump(include=set(ServerOptions.model_fields)) | _access_to_model(config)
    return changes | {"max_cost": _lower_cap(form.max_cost, config.max_cost)}, _api_key_of(model)


def check_size(run: Run, asked: Sequence[Model], *, is_confirmed: bool) -> None:
    """Refuse to send many requests to an API with neither a cap nor a confirmation, since a slip in a form is easy."""
    paid = [model for model in asked if not model.is_local and (not model.price or model.price.of(1, 0, 1))]
    if is_confirmed or run.config.max_cost is not None or not paid:
        return
    manifest = run.manifest
    requests = 0
    cost = ""
    if any(model.role == "model" for model in paid):
        planned = preview(run).benchmarks.values()
        requests = sum(benchmark.to_ask for benchmark in planned)
        estimate = sum(benchmark.estimated_prompt_dollars or 0 for benchmark in planned)
        if estimate:
            cost = f", whose prompts alone cost about {dollars(estimate)}"
    if any(model.role == "judge" for model in paid):
        judged = (b for b in manifest.benchmarks if benchmark_named(b.name).judge_scale)
        prompts = sum((b.sampled or b.population) * b.rewordings * b.rotations for b in judged)
        requests += manifest.prompting.repeats * prompts
    if requests > MOST_UNCONFIRMED_REQUESTS:
        remedy = f"Fill in {_FIELD_LABELS['max_cost']}, or tick {_FIELD_LABELS['without_cap']}."
        if not all(model.price for model in paid):
            remedy = f"Tick {_FIELD_LABELS['without_cap']}. A cap would need a `price` in the watch file."
        raise InputError(
            f"This run on {', '.join(run.config.datasets)} would send {requests:,} requests to an API{cost}. Nothing "
            f"was sent. {remedy}"
        )


def _listed(watch: Watch, name: str) -> WatchedModel:
    return next(model for model in watch.models if model.name == name)


def _unlisted(form: EvaluateForm, watch: Watch) -> WatchedModel:
    if not form.other_model:
        raise InputError(f"{_FIELD_LABELS['other_model']} is required with {ANOTHER_MODEL}")
    shared = {name: value for name, value in watch.shared.items() if name not in _OF_A_LISTED_MODEL}
    kind, _, name = form.secret.partition(":")
    table = {"model": form.other_model, "api_url": form.api_url, "datasets": form.datasets or ["sample"]}
    model = model_from(shared, table | {"api_key": "" if form.secret == NO_KEY else {kind: name}}, _FIELD_LABELS)
    if form.secret != NO_KEY:
        urls = key_urls(watch)[form.secret]
        if model.config.api_url not in urls:
            raise InputError(f"the secret {form.secret} is sent only to {', '.join(sorted(urls))}")
    return model


def _fitted(config: RunConfig, changes: dict[str, Any]) -> RunConfig:
    """Apply the benchmarks' tables, and drop the file's settings that the chosen datasets or method have no use for.

    Values that the form gives are kept, so that they are still checked.
    """
    benchmarks = chosen_benchmarks(config.model_copy(update={"subsets": [], "split": "test", "columns": {}}))
    unfit: dict[str, Any] = {}
    if not any(benchmark.layout.has_subsets and not benchmark.is_sample for benchmark in benchmarks):
        unfit |= {"subsets": []}
    if not any(has_shots(benchmark) for benchmark in benchmarks):
        unfit |= {"shots": 0}
    config = config.model_copy(update={name: value for name, value in unfit.items() if name not in changes})
    return without_what_does_not_apply(as_one_run(without_own_ways(config, changes)), kept=changes)


def _listed_model_for_judge(watch: Watch, judge: JudgeRecord) -> tuple[WatchedModel, dict[str, Any], Secret | None]:
    """Find the listed model that has a stored judge's endpoint, or its model and server, with its access and API key.

    Anyone may have put the judge in the store, so it is asked only if the watch file has it too.
    """
    url = judge.config["api_url"]
    for model in watch.models:
        config = model.config
        is_same_server = all(judge.config[name] == getattr(config, name) for name in _WHAT_A_SERVER_RUNS)
        if (
            config.judge_model
            and config.judge_api_url == url
            and (url or (is_same_server and config.judge_model == judge.model.name))
        ):
            model_api_key = _api_key_of(model) if url == config.api_url else None
            api_key = model_api_key if model.fields.judge_api_key is None else model.fields.judge_api_key
            return model, _access_to_judge(config), api_key
        if config.api_url == url and (url or (is_same_server and config.model == judge.model.name)):
            return model, _access_to_model(config), _api_key_of(model)
    raise InputError(
        f"the run's judge, {judge.model.name}, is not in the watch file. "
        "Choose a listed one, or use `rolleval rescore`."
    )


def _access_to_model(config: RunConfig) -> dict[str, Any]:
    """Return the options with which a listed model is reached when it serves as the judge."""
    return {f"judge_{name}": getattr(config, name) for name in _ACCESS}


def _access_to_judge(config: RunConfig) -> dict[str, Any]:
    access = {f"judge_{name}": getattr(config, f"judge_{name}") for name in _ACCESS}
    if config.judge_api_url != config.api_url:
        return access
    shared = {name: access[name] or value for name, value in _access_to_model(config).items()}
    return shared | {"judge_header": [*config.header, *config.judge_header]}


def _api_key_of(model: WatchedModel) -> Secret:
    if model.fields.api_key is not None:
        return model.fields.api_key
    has_other_key = model.config.api_key_command or has_credential(model.config.header)
    return SecretStr("" if has_other_key else openai_api_key())


def _lower_cap(first: float | None, second: float | None) -> float | None:
    return min((cap for cap in (first, second) if cap is not None), default=None)
