"""Fetch the secrets that a watch file names. They live in memory only."""

import os

from prefect.blocks.system import Secret as SecretBlock
from pydantic import SecretStr

from rolleval.config import RunConfig
from rolleval.errors import InputError
from rolleval.service.watch import NamedSecret, Secret, WatchedModel


def read_secret(secret: Secret) -> SecretStr:
    if not isinstance(secret, NamedSecret):
        return secret
    if secret.kind == "env":
        value = os.environ.get(secret.name)
        if not value:
            raise InputError(f"the environment variable {secret.name} is not set")
        return SecretStr(value)
    try:
        content = SecretBlock.load(secret.name).get()  # type: ignore[union-attr]
    except ValueError:
        raise InputError(f"the Prefect server has no Secret block {secret.name}") from None
    if not isinstance(content, str) or not content:
        raise InputError(f"the Secret block {secret.name} must hold a text")
    return SecretStr(content)


def config_with_keys(model: WatchedModel) -> RunConfig:
    """Add a model's keys to its config. Those of a model on a work pool are read by its workers alone."""
    if model.pool:
        return model.config
    api_keys = {"api_key": model.fields.api_key if model.config.api_url else None}
    api_keys["judge_api_key"] = model.fields.judge_api_key if model.config.judge_api_url else None
    return model.config.model_copy(update={name: read_secret(key) for name, key in api_keys.items() if key is not None})
