"""A run: a store and a manifest, with the models that they describe. It is immutable, and opened in one way."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import SecretStr

from rolleval.config import JUDGE_KEY_VARIABLE, Limits, RunConfig, ServerOptions, flag_of, validated
from rolleval.errors import InputError
from rolleval.models.local.server_args import split_words
from rolleval.models.model import Model, share_of_limits
from rolleval.models.prices import stated_price
from rolleval.providers import KEY_HEADERS
from rolleval.results import RunResult
from rolleval.secrets import (
    hidden_header,
    hidden_url,
    is_same_url,
    is_secret_field,
    secrets_by_field,
    secrets_in,
    variables_in,
)
from rolleval.store import runs
from rolleval.store.answers import RetriedPrompt
from rolleval.store.attempts import current_result
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, ScoringConfig, Settings

_SETTINGS = ("extra_body", "judge_extra_body", "server_args", "server_command")


@dataclass(frozen=True)
class Run:
    store: Store
    manifest: Manifest
    scoring_config: ScoringConfig
    """The judge, late targets and cutoff: the manifest's, unless a rescoring has replaced them."""
    result: RunResult
    """The result that the store held when the run was opened. It has no scores if there was none."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The options that this attempt sets anew, such as API keys and limits. None of them changes an answer."""
    resume_verb: Literal["resume", "rescore"] = "resume"
    """The command that goes on with this attempt if it is cut short."""
    sends_stored_headers: bool = True
    """A stored header may name any environment variable, so an attempt that has a whole config does without them."""

    @property
    def id(self) -> str:
        return self.manifest.run_id

    @cached_property
    def config(self) -> RunConfig:
        return without_secrets(
            validated(RunConfig, {**self.manifest.config, **self.options}), known=self.manifest.config["api_url"]
        )

    @cached_property
    def model(self) -> Model:
        manifest = self.manifest
        config = self.config
        limits = Limits.of(config)
        share = config.share if config.api_url else None
        headers = self._headers(manifest.config, "header") if config.api_url else ()
        key_command = _text_of(config.api_key_command) if config.api_url else None
        # The key in the environment is not meant for an endpoint that has been given other credentials.
        has_other_key = manifest.sends_no_key or key_command or has_credential(headers) or not config.api_url
        return Model(
            record=manifest.model,
            settings=manifest.settings,
            epoch=manifest.epoch,
            kind=manifest.kind,
            price=stated_price(config.price) or manifest.price,
            api_url=config.api_url,
            api_key=_api_key(config.api_key, "" if has_other_key else openai_api_key()),
            key_command=key_command,
            headers=headers,
            variables=_variables_of(manifest.settings),
            streams=config.stream,
            server=ServerOptions.of(config),
            # Each job part of a local model has a server of its own, and so the whole of the limits.
            limits=share_of_limits(limits, share) if share else limits,
            sharers=share.count if share else 1,
            retry_max_tokens=manifest.retry_max_tokens,
            batch=config.batch,
            ray=config.ray,
        )

    @cached_property
    def judge(self) -> Model | None:
        judge = self.scoring_config.judge
        if not judge:
            return None
        config = self.config
        api_url = judge.config["api_url"] and hidden_url(judge.config["api_url"], known_api_keys(config))
        limits = Limits.of(self.config)
        if bool(api_url) != bool(config.api_url):
            # What suits an API does not suit a local server, or the other way round.
            limits = limits.model_copy(update={"concurrency": None, "timeout": None})
        is_beside = bool(api_url) and api_url == config.api_url
        headers = self._headers(judge.config, "judge_header") if api_url else ()
        has_other_key = judge.sends_no_key or config.judge_api_key_command or has_credential(headers)
        usual_api_key = "" if has_other_key else usual_judge_api_key(api_url, config.api_url, self.model.api_key)
        shares_key = is_beside and not (has_other_key or usual_api_key) and config.judge_api_key is None
        return Model(
            record=judge.model,
            settings=judge.settings,
            epoch=judge.epoch,
            role="judge",
            price=stated_price(config.judge_price) or judge.price,
            api_url=api_url,
            api_key=_api_key(config.judge_api_key, usual_api_key) if api_url else None,
            key_command=_text_of(config.judge_api_key_command) or (self.model.key_command if shares_key else None),
            headers=_merged_headers(self.model.headers, headers) if is_beside else headers,
            variables=_variables_of(judge.settings),
            streams=config.judge_stream or judge.config.get("stream", False) or (is_beside and config.stream),
            server=validated(
                ServerOptions, {name: judge.config[name] for name in ServerOptions.model_fields if name in judge.config}
            ),
            limits=limits,
            batch=config.batch and api_url == config.api_url,
        )

    @cached_property
    def retried(self) -> Mapping[str, RetriedPrompt]:
        """The prompts that `retry` has given other cache keys, by their usual ones."""
        # Commands that only read a result start faster without PyArrow.
        from rolleval.store.run_tables import read_retried

        return read_retried(self.store, self.id) if self.manifest.retry else {}

    @property
    def models(self) -> list[Model]:
        return [self.model, self.judge] if self.judge else [self.model]

    @property
    def is_free(self) -> bool:
        """Whether all its models are local and have no price, so that no cap applies to it."""
        return all(model.is_local and not model.price for model in self.models)

    @property
    def capped_models(self) -> list[Model]:
        """The models whose cost `--max-cost` covers. The cap of a rescoring is for the judge alone."""
        return self.models[1:] if self.resume_verb == "rescore" else self.models

    @property
    def accepts_failed(self) -> bool:
        return self.config.accept_failed or self.result.accepts_failed

    @property
    def resume_command(self) -> str:
        """The command that goes on with this attempt. It repeats any cap or price that the manifest does not have."""
        if self.manifest.resuming_pick and self.resume_verb == "resume":
            return self.manifest.resuming_pick
        words = [runs.command_for(self.resume_verb, self.id, self.store.uri)]
        for name, value in self.config.model_dump(
            mode="json", include={"price", "max_cost", "batch", "stream", "accept_failed"}
        ).items():
            if value is True and not self.manifest.config.get(name):
                words.append(flag_of(name))
            elif not isinstance(value, bool) and value not in (None, self.manifest.config.get(name)):
                amounts = value if isinstance(value, list) else [value]
                words += [flag_of(name), ",".join(f"{amount:.15g}" for amount in amounts)]
        return " ".join(words)

    def _headers(self, stored: Mapping[str, Any], option: str) -> tuple[str, ...]:
        stated = getattr(self.config, option) if option in self.options else []
        return _merged_headers(stored.get("header", []) if self.sends_stored_headers else [], stated)

    def without_options(self) -> Self:
        """Return the run without its options and API keys, for a process that needs only its prompts and answers."""
        return replace(self, options={"accept_failed": self.config.accept_failed})


def open_run(store: Store, which: str | Manifest, options: Mapping[str, Any] = {}, scoring: str = "") -> Run:
    """Open a run by its manifest, or by a reference as `find_runs` takes it, in which case it has its present state.

    It comes with its newest scoring whose id starts with `scoring`.
    """
    manifest = runs.find_run(store, which) if isinstance(which, str) else which
    store = store.as_seen_by(manifest.run_id if manifest.bundled_scoring else None)
    is_current = isinstance(which, str) and not scoring
    result = current_result(store, manifest) if is_current else runs.read_result(store, manifest, scoring)
    return Run(store, manifest, runs.read_scoring_config(store, result) or manifest.marking, result, options)


def openai_api_key() -> str:
    return os.environ.get("OPENAI_API_KEY", "")


def usual_judge_api_key(judge_url: str | None, model_url: str | None, model_api_key: str | None) -> str:
    """Choose the API key for a judge that was given none. The model's key never goes to another endpoint."""
    api_key = os.environ.get(JUDGE_KEY_VARIABLE)
    if api_key:
        return api_key
    if judge_url == model_url:
        return model_api_key or ""
    # If the model is behind an API, OPENAI_API_KEY may hold that API's key, so only a judge at OpenAI gets it.
    return openai_api_key() if not model_url or urlsplit(judge_url or "").hostname == "api.openai.com" else ""


def known_api_keys(config: RunConfig) -> list[str]:
    return [openai_api_key(), *filter(None, map(_text_of, (config.api_key, config.judge_api_key)))]


def _variables_of(settings: Settings) -> dict[str, str]:
    """Read the variables that request fields name. A command that asks nothing does not need them to be set."""
    return {name: os.environ.get(name, "").strip() for name in variables_in(settings.extra_body)}


def without_secrets(config: RunConfig, known: str | None = None) -> RunConfig:
    """Replace the secrets in a config's URLs and headers by references.

    `known` is the run's stored URL. Its references are used again, though this attempt may not know the same API keys.
    """
    api_keys = known_api_keys(config)
    urls = {name: getattr(config, name) for name in ("api_url", "judge_api_url")}
    changes: dict[str, Any] = {name: hidden_url(url, api_keys) for name, url in urls.items() if url}
    if known and config.api_url and is_same_url(config.api_url, known):
        changes["api_url"] = hidden_url(known, api_keys)
    for name in ("header", "judge_header"):
        changes[name] = [hidden_header(header, api_keys) for header in getattr(config, name)]
    return config.model_copy(update={name: value for name, value in changes.items() if value != getattr(config, name)})


def _merged_headers(*lists: Iterable[str]) -> tuple[str, ...]:
    """Join lists of headers, where a later one replaces an earlier one of the same name."""
    return tuple({header.partition("=")[0].lower(): header for headers in lists for header in headers}.values())


def has_credential(headers: Iterable[str]) -> bool:
    return any(header.partition("=")[0].lower() in KEY_HEADERS for header in headers)


def _text_of(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() or None if secret else None


def _api_key(stated: SecretStr | None, usual: str) -> str | None:
    return (usual if stated is None else stated.get_secret_value()).strip() or None


def refuse_stated_secrets(config: RunConfig, labels: Mapping[str, str] = {}, only: Sequence[str] = _SETTINGS) -> None:
    """Raise a message that says how to pass the secret. It names a setting by its flag, or as `labels` does."""
    api_keys = known_api_keys(config)
    for name in only:
        label = labels.get(name, flag_of(name))
        value = getattr(config, name)
        if isinstance(value, dict):
            for field_name, _ in secrets_by_field(value, api_keys):
                raise InputError(
                    f"{label} has a key in its field {field_name}, and would be stored. Put the field's whole value in "
                    'an environment variable, and write "env:VARIABLE" in its place.'
                )
        elif value and (secrets_in(value, api_keys) or (name == "server_args" and _has_secret_flag(value))):
            raise InputError(
                f"{label} holds a key, and would be stored and show in the process list. Put the key in the "
                "environment variable that the server reads it from, such as HF_TOKEN: the server inherits it."
            )


def _has_secret_flag(server_args: str) -> bool:
    flags = (word.partition("=")[0] for word in split_words(server_args, "--server-args") if word.startswith("--"))
    return any(is_secret_field(flag.removeprefix("--")) for flag in flags)
