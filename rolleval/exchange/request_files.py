"""`rolleval prompts`: write the requests whose answers the store lacks, as a batch file."""

import logging
import re
from typing import Any, BinaryIO, NamedTuple, Self

from rolleval.command_results import WrittenPrompts
from rolleval.config import RunConfig
from rolleval.control import Control
from rolleval.errors import InputError
from rolleval.models.batch_format import request_line
from rolleval.models.dialect import Dialect
from rolleval.models.identity import without_endpoint
from rolleval.pipeline.answering.open_batches import open_orders_for
from rolleval.pipeline.answering.parts import share_of
from rolleval.pipeline.answering.plan import make_plan, prompts_to_ask
from rolleval.pipeline.prepare import draft_run
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run
from rolleval.text import counted

log = logging.getLogger(__name__)

# These are the o-series, Codex and GPT from version 5 on, also behind a gateway's prefix or as a fine-tune.
_REASONING_MODEL = re.compile(r"(.*[/:])?(o\d\b|codex-|gpt-[5-9]\b(?!-chat))", re.I)


class RequestId(NamedTuple):
    """A request's `custom_id`. A reply comes back without its request, and this alone says what it answers."""

    variant: str
    key: str
    is_for_reasoning_model: bool

    def __str__(self) -> str:
        suffix = "-r" if self.is_for_reasoning_model else ""
        return f"{self.variant}-{self.key}{suffix}"

    @classmethod
    def parse(cls, custom_id: str) -> Self | None:
        match = re.fullmatch(r"([0-9a-f]{12})-([0-9a-f]{32})(-r)?", custom_id)
        return cls(match[1], match[2], bool(match[3])) if match else None


def draft_for_files(config: RunConfig) -> Run:
    """Draft a run whose model is not asked. Without a URL nothing is known of its server, so it goes by its name."""
    if config.method != "generate":
        raise InputError(f"files hold written replies, so this needs --method generate, not {config.method}")
    config = config.model_copy(update={"ray": None, "batch": False})
    if config.api_url:
        return draft_run(config)
    model_id = config.model_id or config.model
    return draft_run(config.model_copy(update={"model_id": model_id}), model=without_endpoint(config.model, model_id))


def for_reasoning_model(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a request's settings as OpenAI's reasoning models accept them."""
    accepted = dict(settings)
    accepted["max_completion_tokens"] = accepted.pop("max_tokens")
    # These models take a temperature only when they are told not to reason.
    if accepted.get("reasoning_effort") != "none":
        accepted.pop("temperature", None)
    return accepted


def write_requests(run: Run, sink: BinaryIO, *, reasoning_model: bool | None = None) -> WrittenPrompts:
    """Write the requests that neither the store nor an open batch has.

    `reasoning_model` says whether they are for one of OpenAI's reasoning models. By default, the model's name tells.
    """
    model = run.model
    if reasoning_model is None:
        reasoning_model = bool(_REASONING_MODEL.match(model.name)) and model.kind == "chat"
    prompts = Prompts(run)
    plan = make_plan(prompts, shards_of(run.manifest), Control(), read_only=True, to_ask=False)
    assert plan, "nothing can stop it"
    plan = share_of(plan)
    in_batches = {key for order in open_orders_for(plan).values() for key in order.cache_keys}
    dialect = Dialect(model.settings, model.kind, streams=False)
    written = 0
    size = 0
    for job in plan.jobs:
        variant = prompts.partition(job.shard).variant
        for prompt in prompts_to_ask(prompts, job):
            if prompt.key in in_batches:
                continue
            settings = dialect.settings_for(prompt)
            if reasoning_model:
                settings = for_reasoning_model(settings)
            request_id = RequestId(variant, prompt.key, reasoning_model)
            size += sink.write(request_line(model, str(request_id), model.request_body(prompt.messages, settings)))
            written += 1
    if reasoning_model and written:
        log.info(
            "The requests are as OpenAI's reasoning models take them: with max_completion_tokens, and with no "
            "temperature while the model reasons."
        )
    if written < plan.to_ask:
        log.warning(
            "Left out %s that an open batch has. `rolleval run --batch` collects them.",
            counted(plan.to_ask - written, "request"),
        )
    return WrittenPrompts(model=model.name, requests=written, reused=plan.reused.total(), bytes=size)
