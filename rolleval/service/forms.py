"""Define the forms of the three deployments. They choose among what the watch file offers, and hold no secret."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from rolleval.config import BUILT_IN_PROTOCOLS, Options, RunConfig, flag_of, validated
from rolleval.datasets.catalog import dataset_names
from rolleval.errors import InputError
from rolleval.service.watch import Watch
from rolleval.service.watch_fields import NamedSecret

ANOTHER_MODEL = "(another model)"
AS_LISTED = "(as in the watch file)"
AS_BEFORE = "(as before)"
NO_JUDGE = "(no judge)"
NO_KEY = "(no key)"

_LISTED = "Empty: as in the watch file."
_OF_ANOTHER_MODEL = ("other_model", "api_url", "secret")

FormT = TypeVar("FormT", bound=Options)


def _field(title: str, words: str, default: Any = None, **limits: Any) -> Any:
    return Field(default=default, title=title, description=words, **limits)


def _left_empty_by_default(option: FieldInfo) -> tuple[Any, Any]:
    """Make a form's field of a run's option, with its type, bounds and help. A checkbox cannot be left empty."""
    kind = Annotated[option.annotation, *option.metadata] if option.metadata else option.annotation
    if option.annotation is bool:
        return kind, _field(option.title or "", option.description or "", False)
    return kind | None, _field(option.title or "", f"{option.description} {_LISTED}")  # type: ignore[operator]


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
        **_text_like(r"^([A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,199})?$", "A name without spaces (such as gpt-4o)"),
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
        if name in RunConfig.model_fields:
            field["description"] += f" Messages call it {flag_of(name)}."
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
