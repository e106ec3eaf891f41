"""Fetch the secrets that a watch file names. They live in memory only."""

from prefect.blocks.system import Secret as SecretBlock
from pydantic import SecretStr

from rolleval.config import RunConfig
from rolleval.errors import InputError
from rolleval.service.watch import WatchedModel
from rolleval.service.watch_fields import NamedSecret, Secret, secret_at_hand


def read_secret(secret: Secret) -> SecretStr:
    if not (isinstance(secret, NamedSecret) and secret.kind == "block"):
        return secret_at_hand(secret)
    try:
        content = SecretBlock.load(secret.name).get()  # type: ignore[union-attr]
    except ValueError:
        raise InputError(f"the Prefect server has no Secret block {secret.name}") from None
    if not isinstance(content, str) or not content:
        raise InputError(f"the Secret block {secret.name} must hold a text")
    return SecretStr(content)


def config_with_keys(model: WatchedModel) -> RunConfig:
    """Add a model's keys to its config. Those of a model on a work pool are read by its workers alone."""
    return model.config if model.pool else model.config_with_keys(read_secret)
