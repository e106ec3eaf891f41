"""A model as a value: who answers, with which settings, at which endpoint and within which limits."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from rolleval.advice import option_name
from rolleval.budget import Role
from rolleval.config import Limits, Part, ServerOptions
from rolleval.datasets.benchmark import Message, Row
from rolleval.errors import InputError
from rolleval.models.access import Access, access_to
from rolleval.results import Price
from rolleval.secrets import secrets_in, with_variables
from rolleval.store.answers import Partition, RetriedPrompt
from rolleval.store.manifest import ModelRecord, Settings, canonical_json

CACHE_KEY_VERSION = 1


class Prompt(NamedTuple):
    """One request to a model. A row has several under `--rotate` and `--repeats`, and for a judge's tries."""

    index: int  # type: ignore[assignment]
    """The prompt's index in its shard."""
    row: Row
    """The row as the model sees it."""
    row_hash: str
    messages: list[Message]
    size: int
    """The length of the messages in bytes."""
    repeat: int
    key: str
    """The cache key under which the prompt's answer is stored."""
    choices: tuple[str, ...] = ()
    """Under `--constrain`, the only replies that the model may give."""
    max_tokens: int = 0
    """A `retry` may give a prompt a limit other than the model's."""
    cut_at: int = 0
    """If the prompt has a stored reply that a lowered limit has cut, this is that limit, or `BY_CONTEXT`."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model under test, or the judge."""

    record: ModelRecord
    settings: Settings
    epoch: int = 0
    kind: Literal["chat", "completion"] = "chat"
    role: Role = "model"
    price: Price | None = None
    api_url: str | None = None
    """A local model has no URL until its server is up."""
    api_key: str | None = field(default=None, repr=False)
    key_command: str | None = field(default=None, repr=False)
    headers: tuple[str, ...] = ()
    """Each is `NAME=VALUE` or `NAME=env:VARIABLE`."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The values of the environment variables that `--extra-body` names. They are filled in as a request is sent."""
    resolved_access: Access | None = None
    """A Ray worker gets its access from the driver, whose environment it does not share."""
    streams: bool = False
    served_name: str | None = None
    """The name by which requests address a local model."""
    server: ServerOptions = field(default_factory=ServerOptions)
    limits: Limits = field(default_factory=Limits)
    sharers: int = 1
    """The number of job parts or Ray workers that share the endpoint's limits."""
    retry_max_tokens: int = 0
    """The highest limit that a `retry` has given to some prompts."""
    batch: bool = False
    ray: str | None = None

    @property
    def is_local(self) -> bool:
        return self.record.weights is not None

    @property
    def name(self) -> str:
        """The name by which requests address the model."""
        return self.served_name or self.record.name

    @property
    def most_reply_tokens(self) -> int:
        return max(self.settings.max_tokens, self.retry_max_tokens)

    def access(self) -> Access:
        """Fill in the secrets that the URL and the headers refer to."""
        if self.resolved_access:
            return self.resolved_access
        for variable, value in self.variables.items():
            if not value:
                raise InputError(
                    f"{self.flag('extra_body')} needs the environment variable {variable}, which is not set"
                )
        access = access_to(self.api_url or "", self.api_key, self.key_command, self.headers, self.flag("header"))
        # An endpoint may quote the key inside a header's value without the rest of that value.
        inner = secrets_in(list(access.headers.values()))
        return replace(access, secrets=(*access.secrets, *inner, *self.variables.values()))

    def flag(self, option: str) -> str:
        """Name an option of this model for whoever reads the message, such as `--judge-api-url` in a terminal."""
        return option_name(f"judge_{option}" if self.role == "judge" else option)

    def request_body(self, messages: Sequence[Message], settings: dict[str, Any]) -> dict[str, Any]:
        if self.variables:
            settings = with_variables(settings, self.variables)
        if self.kind == "chat":
            return {"model": self.name, "messages": messages, **settings}
        return {"model": self.name, "prompt": as_one_text(messages), **settings}


class CacheKeys:
    """Computes where a model's answers are stored. Stored data depends on every byte of this; see docs/store.md."""

    def __init__(self, model: Model) -> None:
        self._model_folder = model.record.folder
        constants = {
            "version": CACHE_KEY_VERSION,
            "identity": model.record.identity,
            "kind": model.kind,
            "settings": model.settings.as_request(),
            "epoch": model.epoch,
        }
        self._start = hashlib.sha256(canonical_json(constants).encode())

    def of(self, messages: Sequence[Message], repeat: int = 0) -> str:
        digest = self._start.copy()
        digest.update(b"\n%d" % repeat)
        for message in messages:
            content = message["content"].encode()
            digest.update(b"\n%s %d\n" % (message["role"].encode(), len(content)))
            digest.update(content)
        return digest.hexdigest()[:32]

    @staticmethod
    def of_retry(key: str, retry: RetriedPrompt) -> str:
        """Derive the key of a prompt that `retry` asks again, which other runs never look up."""
        return hashlib.sha256(f"{key}\nretry {retry.number} {retry.max_tokens}".encode()).hexdigest()[:32]

    def partition(self, family: str, subset: str) -> Partition:
        return Partition(self._model_folder, family, subset, variant=self._start.hexdigest()[:12])


def share_of_limits(limits: Limits, part: Part) -> Limits:
    """Divide an API's limits, which hold for all job parts or Ray workers together."""
    shares: dict[str, float] = {}
    if limits.rpm:
        shares["rpm"] = limits.rpm / part.count
    if limits.tpm:
        shares["tpm"] = limits.tpm / part.count
    total = limits.concurrency
    if total:
        if total < part.count:
            raise InputError(f"--concurrency {total} cannot be divided among {part.count} parts")
        shares["concurrency"] = total // part.count + (part.index <= total % part.count)
    return limits.model_copy(update=shares)


def as_one_text(messages: Sequence[Message]) -> str:
    """Return the prompt that is sent to `/completions` for these messages."""
    return "\n\n".join(message["content"] for message in messages)
