"""What an answer is, and where it belongs: a model's folder, its epoch, and a partition for each subset."""

import json
import os
import random
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from math import exp, fsum
from typing import Any, Literal, NamedTuple

import orjson

from rolleval.results import Record
from rolleval.store.files import Store, unique_name
from rolleval.store.manifest import ModelRecord, canonical_json

Outcome = Literal["reply", "rejected", "failed", "discarded"]
"""A discarded try was billed, and is stored for its tokens alone."""

BY_CONTEXT = -1
"""This stands for the limit of a reply that was asked without one, and so was limited by the context."""

# The ids have a generator of their own, since a program may seed the shared one. The system's generator would cost a
# system call for each id, which hands the GIL to another thread.
_IDS = random.Random()
os.register_at_fork(after_in_child=_IDS.seed)

_VERSION = 2
# Rounding to 16 bits lets true probabilities add up to a little over 1.
_MOST_TOTAL = 1.1
_MOST_LOGPROB = 0.01


class Answer(NamedTuple):
    """What finally came of one prompt. The fields are the columns of `parquet.ANSWERS`, in their order."""

    key: str
    answer_id: str
    outcome: Outcome
    reply: str | None
    reasoning: str | None
    finish_reason: str | None
    error: str | None
    served_model: str | None
    system_fingerprint: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    reasoning_tokens: int | None
    cached_tokens: int | None
    kind: str
    settings: str
    sent: str
    repeat: int
    epoch: int
    run_id: str
    created_at: int
    """When the answer arrived, in microseconds since 1970, UTC."""
    seconds: float
    attempts: int
    batch_id: str | None = None
    copied_from: str | None = None
    is_limit_paced: bool | None = None
    logprobs: str | None = None
    """Under a method of likelihood, what the endpoint gave, as JSON. See docs/store.md."""
    imported_from: str | None = None
    """The harness and the file that `rolleval import` has taken the answer from."""
    cache_write_tokens: int | None = None
    service_tier: str | None = None
    reported_dollars: float | None = None
    """What the endpoint said that the answer cost."""
    listed_dollars: float | None = None
    """Failing that, what the list of prices made of it when it arrived."""
    server_report: str | None = None
    """The `ServerReport` of the local server that gave the answer, as JSON."""
    limiting_context: int | None = None
    """That server's context in tokens, if it has cut the reply, split a text, or had no room for the prompt."""


class ServerReport(Record):
    """What bears on the scores of a local server's answers."""

    context_tokens: int | None = None
    whole_context_tokens: int | None = None
    """The context that the server would have had with enough memory."""
    warnings: tuple[str, ...] = ()


class ContextRecord(Record):
    """The context that a local model's server had at its last start with some options and GPUs."""

    tokens: int


class Charge(NamedTuple):
    """The columns of an answer that say what it cost."""

    key: str
    answer_id: str
    outcome: Outcome
    error: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    reasoning_tokens: int | None
    cached_tokens: int | None
    batch_id: str | None
    copied_from: str | None
    reported_dollars: float | None
    listed_dollars: float | None


class RetriedPrompt(NamedTuple):
    """How `retry` asks a prompt again."""

    number: int
    """This is 1 for the prompt's first retry."""
    max_tokens: int


class State(IntEnum):
    """What the store knows of a cache key, as one run sees it."""

    MISSING = 0
    REJECTED_EARLIER = 1
    """Another run's request was rejected, so this run asks again."""
    FAILED = 2
    REJECTED = 3
    REPLIED = 4


@dataclass(frozen=True)
class Partition:
    """The files that hold the answers of one model, in one epoch and with one set of settings, to one subset."""

    model: str
    family: str
    subset: str
    variant: str

    @property
    def folder(self) -> str:
        return f"answers/{self.model}/{self.family}/{self.subset}"

    def new_file_path(self) -> str:
        """Make the path for a new file, whose name sorts after those of the files that are there."""
        return f"{self.folder}/{self.variant}-{unique_name()}.parquet"


def without_cost(answer: Answer) -> Answer:
    """Return a record of an answer that adds nothing to a bill."""
    return answer._replace(prompt_tokens=None, completion_tokens=None, reported_dollars=None, listed_dollars=None)


def is_blank(*texts: str | None) -> bool:
    return not any(text and not text.isspace() for text in texts)


def reply_limit_in(settings: Mapping[str, Any]) -> int | None:
    return settings.get("max_tokens") or settings.get("max_completion_tokens")


@lru_cache(maxsize=256)
def lowered_limit(settings: str | None, sent: str | None) -> int:
    """Return the limit that an answer was asked with if that was below the requested one, and otherwise 0."""
    requested = reply_limit_in(json.loads(settings or "{}"))
    limit = reply_limit_in(json.loads(sent or "{}"))
    if not requested or (limit and limit >= requested):
        return 0
    return limit or BY_CONTEXT


def new_answer_id() -> str:
    return _IDS.randbytes(8).hex()


class EpochRecord(Record):
    epoch: int
    identity: dict[str, Any]
    store: str | None = None
    known_runs: list[str] = []
    """Where `--fresh` opened it, and the runs that were there. By these, `verify` sees a store copied over another."""


def current_epoch(store: Store, model_folder: str) -> int:
    matches = (re.fullmatch(r"epoch-(\d+)\.json", name) for name in store.list(f"answers/{model_folder}"))
    return max((int(match[1]) for match in matches if match), default=0)


def namesakes(store: Store, model: ModelRecord) -> Iterator[dict[str, Any]]:
    """Yield the other identities under which the store has answers of a model with this name."""
    label = model.folder.rpartition("-")[0]
    for folder in store.list("answers"):
        if folder != model.folder and folder.rpartition("-")[0] == label:
            record = store.get_record(f"answers/{folder}/epoch-{current_epoch(store, folder)}.json", EpochRecord)
            if record and record.identity.get("name") == model.name:
                yield record.identity


def record_epoch(store: Store, model: ModelRecord, epoch: int) -> None:
    """Open an epoch by writing its file, which also says whose answers the folder holds.

    This is called only just before a run's first reply or batch is stored, so a `--fresh` run that gets neither leaves
    the older answers in use.
    """
    path = f"answers/{model.folder}/epoch-{epoch}.json"
    if store.get(path) is None:
        origin = {"store": store.uri, "known_runs": list(store.list("runs"))} if epoch else {}
        content = canonical_json({"epoch": epoch, "identity": model.identity, **origin})
        store.put(path, content.encode() + b"\n")


def stored_tokens(tokens: Mapping[str, float]) -> str:
    return orjson.dumps({"version": _VERSION, "tokens": tokens}).decode()


def spellings_of(letter: str) -> list[str]:
    return list(dict.fromkeys([letter, f" {letter}", letter.lower(), f" {letter.lower()}"]))


def are_logprobs(values: Collection[float]) -> bool:
    """Tell whether these can be the log-probabilities of different next tokens, and are not probabilities or logits."""
    highest = max(values, default=-1.0)
    if highest > _MOST_LOGPROB:
        return False
    return highest < 0 or fsum(map(exp, values)) <= _MOST_TOTAL
