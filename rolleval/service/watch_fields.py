"""The settings that a file of models has besides a run's, each with its check."""

import os
import re
from datetime import UTC, datetime, timedelta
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
    validated,
)
from rolleval.errors import InputError
from rolleval.snapshots.settings import ANNOUNCED_WITHIN, Cutting, PaperSelection

Event = Literal["failure", "snapshot", "drop"]
MOST_MODELS = 1000
MOST_PARTS = 1000

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_SLUG = r"[a-z0-9][a-z0-9-]*"


class NamedSecret(Options):
    """This names the environment variable or the Prefect block that holds a secret."""

    kind: Literal["env", "block"]
    name: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"


Secret = SecretStr | NamedSecret


def _secret(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return value
    if isinstance(value, str):
        return SecretStr(value)
    for kind, pattern in (("env", r"[A-Za-z_]\w*"), ("block", _SLUG)):
        if isinstance(value, dict) and list(value) == [kind] and re.fullmatch(pattern, str(value[kind]), re.ASCII):
            return NamedSecret(kind=kind, name=str(value[kind]))
    raise ValueError('must name a secret, as { env = "VARIABLE" } or { block = "a-secret-block" }')


def secret_at_hand(secret: Secret) -> SecretStr:
    """Read a secret that needs no Prefect server."""
    if not isinstance(secret, NamedSecret):
        return secret
    if secret.kind == "block":
        raise InputError(f"this command cannot read the Secret block {secret.name}. Give the key as a flag")
    value = os.environ.get(secret.name)
    if not value:
        raise InputError(f"the environment variable {secret.name} is not set")
    return SecretStr(value)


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
