"""Turn `--thinking` into the request fields that a model's API or chat template takes, or refuse it."""

import asyncio
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rolleval import providers
from rolleval.advice import StoppedError, option_name, option_with
from rolleval.config import Limits
from rolleval.errors import InputError
from rolleval.models.client import ChatClient
from rolleval.models.local.server_args import options_of
from rolleval.models.local.weights import local_folder, locate_weights
from rolleval.models.model import Model
from rolleval.models.responses import Cause, Fault, field_of
from rolleval.processes.runtime import on_a_thread
from rolleval.providers import TEMPLATE_FIELD, Switch
from rolleval.results import StopKind, StopReason, Thinking
from rolleval.store.manifest import Settings, Weights
from rolleval.text import excerpt

_MESSAGES = [{"role": "user", "content": "Hello"}]
_SECONDS = 20
_STOPS: dict[Cause, StopKind] = {
    Cause.UNREACHABLE: "address",
    Cause.TIMEOUT: "address",
    Cause.OVERLOADED: "address",
    Cause.KEY: "key",
    Cause.KEY_COMMAND: "key_command",
    Cause.MODEL: "unknown_model",
}
# This tag of transformers marks the assistant's words for training, and Jinja itself does not know it.
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")


def with_thinking(model: Model, thinking: Thinking, earlier: Iterator[Settings]) -> Settings:
    """Return a model's settings with the switch among their further fields, just as if a user had written it there.

    `earlier` yields the settings of the model's stored runs. They show the switch of a server that is away.
    """
    settings = model.settings
    _refuse_contradictions(model, thinking)
    switch = _switch_of(model, earlier)
    fields = switch.on if thinking == "on" else switch.off
    if fields is None:
        reason = "cannot stop thinking" if switch.on is not None else "does not think"
        raise _no_switch(f"{model.record.name} {reason}")
    return settings.model_copy(update={"thinking": thinking, "extra_body": _merged(settings.extra_body, fields)})


def has_only_a_switch_added(settings: Settings, stated: Mapping[str, Any]) -> bool:
    """Tell whether a run's further fields are the stated ones, but for what `--thinking` may have added."""
    if not settings.thinking:
        return settings.extra_body == stated
    return any(settings.extra_body == _merged(stated, fields) for fields in _all_fields())


def must_think(model: Model) -> bool:
    """Tell whether a model is known to think before every reply."""
    switch = None if model.is_local else _switch_at_host(model)
    return switch is not None and switch.on is not None and switch.off is None


def is_turned_off(settings: Settings) -> bool:
    """Tell whether the user has turned thinking off, with the flag or with the model's own field."""
    return settings.thinking == "off" or False in _statements(settings.extra_body).values()


def may_take_off(model: Model) -> bool:
    """Tell whether it may help to add `--thinking off`. No endpoint is asked, so an unknown one may take it."""
    if model.kind != "chat" or _statements(model.settings.extra_body):
        return False
    if not model.record.weights:
        return not must_think(model)
    try:
        _switch_of_weights(model, model.record.weights)
    except InputError:
        return False
    return True


def advice_under_letters(model: Model) -> str:
    """Say what to do about a model that may think before it gives its letter."""
    generate = option_with("method", "generate")
    if is_turned_off(model.settings):
        return f"Thinking is turned off already, so use {generate}"
    if may_take_off(model):
        return f"Add {option_with('thinking', 'off')} if it has that switch, or let the model think under {generate}"
    return f"Use {generate}"


def _all_fields() -> Iterator[Mapping[str, Any]]:
    of_apis = (switch for api in providers.THINKING_APIS for switch in api.switches)
    for switch in (*providers.TEMPLATE_SWITCHES, *of_apis):
        yield from (fields for fields in (switch.on, switch.off) if fields is not None)


def _no_switch(reason: str, remedy: str = "Leave it out.") -> InputError:
    return InputError(f"{option_name('thinking')} has nothing to switch: {reason}. {remedy}")


def _statements(body: Mapping[str, Any]) -> dict[tuple[str, ...], bool]:
    """Find the fields that say whether the model thinks, in any provider's spelling."""
    found: dict[tuple[str, ...], bool] = {}
    for path in providers.THINKING_FIELDS:
        value: Any = body
        for name in path:
            value = field_of(value, name)
        if value is not None and not isinstance(value, dict):
            found[path] = value not in providers.THINKING_OFF_VALUES
    return found


def _refuse_contradictions(model: Model, thinking: Thinking) -> None:
    stated = option_with("thinking", thinking)
    body = model.settings.extra_body
    if model.kind != "chat":
        others = f"{option_name('completions')} and the method text"
        raise _no_switch(f"{others} use no chat template")
    if thinking == "on" and model.settings.method == "letters":
        raise InputError(f"{stated} needs {option_with('method', 'generate')}: under letters, the letter comes first")
    for path, thinks in _statements(body).items():
        if thinks != (thinking == "on"):
            raise InputError(f"{stated} contradicts {'.'.join(path)} in {option_name('extra_body')}. Leave one out.")
    if not isinstance(body.get(TEMPLATE_FIELD, {}), dict):
        raise InputError(f"{option_name('extra_body')}: {TEMPLATE_FIELD} must be a JSON object")


def _merged(stated: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Add a switch's fields. Where the user has set the same field, as to a level of effort, that stays as it is."""
    already_set = {path[0] for path in _statements(stated)} - {TEMPLATE_FIELD}
    body = dict(stated)
    for name, value in fields.items():
        if name in already_set:
            continue
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            body[name] = value | {inner: own for inner, own in body[name].items() if own is not None}
        else:
            body[name] = value
    return body


def _switch_of(model: Model, earlier: Iterator[Settings]) -> Switch:
    if model.record.weights:
        return _switch_of_weights(model, model.record.weights)
    if not model.api_url:
        # Requests that go into a file are for a provider's Batch API, or for `vllm run-batch`.
        return _switch_by_name(model.name) or _switch_of_weights(model, _weights_named(model.name))
    known = _switch_at_host(model)
    if known:
        return known
    # The calling thread may have an event loop of its own, as a notebook's does.
    found = on_a_thread(lambda: asyncio.run(_switch_of_server(model))).result()
    if not isinstance(found, Fault):
        return found
    switch = _switch_by_name(model.name) or _switch_used_by(earlier)
    if switch:
        return switch
    if found.cause in _STOPS:
        text = f"{model.api_url} could not be asked for its switch for thinking: {found.message.rstrip('.')}."
        raise StoppedError(StopReason(kind=_STOPS[found.cause], text=text))
    raise _no_switch(
        f"rolleval knows no switch for {model.name} at {model.api_url}",
        f"Leave it out, and put the endpoint's own field into {option_name('extra_body')}, such as "
        "reasoning_effort or chat_template_kwargs.",
    )


def _switch_at_host(model: Model) -> Switch | None:
    host = urlsplit(model.api_url or "").netloc
    for api in providers.THINKING_APIS:
        if re.fullmatch(api.hosts, host):
            return api.switch_for(model.name)
    return None


def _switch_by_name(name: str) -> Switch | None:
    """Find the switch of a model that only its maker hosts, for a gateway that passes the maker's fields on."""
    own_name = providers.GATEWAY_PREFIX.sub("", name)
    for api in providers.THINKING_APIS:
        if api.own_models and re.fullmatch(api.own_models, own_name):
            return api.switch_for(own_name)
    return None


def _switch_used_by(earlier: Iterator[Settings]) -> Switch | None:
    for settings in earlier:
        for switch in providers.TEMPLATE_SWITCHES:
            variables = _variables(switch, settings.thinking or "off")
            if settings.thinking and variables.items() <= settings.extra_body.get(TEMPLATE_FIELD, {}).items():
                return switch
    return None


def _variables(switch: Switch, thinking: Thinking) -> dict[str, Any]:
    fields = switch.on if thinking == "on" else switch.off
    assert fields, "a template's switch has both positions"
    return dict(fields[TEMPLATE_FIELD])


def _template_without_switch(model: Model) -> InputError:
    return _no_switch(f"the chat template of {model.record.name} has no switch for thinking")


async def _switch_of_server(model: Model) -> Switch | Fault:
    """Have a server apply its chat template with each switch in both positions. That costs nothing."""
    client = ChatClient(replace(model, limits=Limits(timeout=_SECONDS)))
    faults = []
    async with client:
        for route, field in providers.TEMPLATE_ROUTES:
            found = await _switch_at_route(client, model, route, field)
            if not isinstance(found, Fault) or found.cause in _STOPS:
                return found
            faults.append(found)
    return faults[0]


async def _switch_at_route(client: ChatClient, model: Model, route: str, field: str) -> Switch | Fault:
    for switch in providers.TEMPLATE_SWITCHES:
        prompts = []
        for variables in (_variables(switch, "on"), _variables(switch, "off")):
            body = {"model": model.name, "messages": _MESSAGES, TEMPLATE_FIELD: variables}
            outcome, _ = await client.post(body, partial(field_of, name=field), root_route=route)
            if isinstance(outcome, Fault):
                return outcome
            prompts.append(outcome)
        if prompts[0] != prompts[1]:
            return switch
    raise _template_without_switch(model)


def _weights_named(name: str) -> Weights:
    try:
        return locate_weights(name)
    except InputError:
        raise _no_switch(
            f"{name} is no model of a known API, and no chat template was found under that name",
            "Give its folder or its name on Hugging Face as --model, or its endpoint as --api-url.",
        ) from None


def _switch_of_weights(model: Model, weights: Weights) -> Switch:
    """Find the variable that changes what a local model's chat template writes."""
    try:
        config = json.loads(_read(weights, "config.json") or "{}")
        if any(providers.SWITCHED_BY_VLLM.fullmatch(name) for name in config.get("architectures") or ()):
            return providers.TEMPLATE_SWITCHES[0]
        source = _GENERATION_TAG.sub("", _chat_template(model, weights))
        template = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).from_string(source)
        for switch in providers.TEMPLATE_SWITCHES:
            if _rendered(template, _variables(switch, "on")) != _rendered(template, _variables(switch, "off")):
                return switch
    except InputError:
        raise
    except Exception as error:  # A template is a program, and the hub's client lets its HTTP library's errors through.
        reason = excerpt(str(error), 200)
        raise InputError(
            f"{option_name('thinking')} needs the chat template of {model.record.name}, which cannot be read: {reason}"
        ) from None
    raise _template_without_switch(model)


def _rendered(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    given_by_transformers = {"bos_token": "", "eos_token": "", "tools": None, "strftime_now": str}
    return template.render(messages=_MESSAGES, add_generation_prompt=True, **given_by_transformers, **variables)


def _chat_template(model: Model, weights: Weights) -> str:
    """Return the template that the model's server will use, or nothing if it has none."""
    options = options_of(model.server.server_args)
    stated = " ".join(options.get("--chat-template", []))
    if stated:
        return Path(stated).read_text() if os.path.isfile(stated) else stated  # noqa: PTH113 (Path raises on a long one)
    adapter = weights.adapter
    if options.get("--tokenizer"):
        name = options["--tokenizer"][0]
        weights = Weights(location=name, revision="main", in_folder=Path(name).is_dir())
    elif adapter and Path(adapter.location, "tokenizer_config.json").is_file():
        weights = Weights(location=adapter.location, revision=adapter.revision, in_folder=True)
    template = _read(weights, "chat_template.jinja")
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = template or json.loads(_read(weights, name) or "{}").get("chat_template")
    if isinstance(template, list):
        return str({named["name"]: named["template"] for named in template}.get("default", ""))
    return template or ""


def _read(weights: Weights, name: str) -> str | None:
    """Return the text of one of a model's files, or None if it has no such file."""
    folder = local_folder(weights)
    # A server fetches the weights last, so a download that has them has the template too, and needs no network.
    if folder and (weights.in_folder or any(folder.glob("*.safetensors"))):
        path = folder / name
        return path.read_text() if path.is_file() else None
    # The library is slow to import, and a run against an API never needs it.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(weights.location, name, revision=weights.revision)).read_text()
    except RemoteEntryNotFoundError:
        return None
