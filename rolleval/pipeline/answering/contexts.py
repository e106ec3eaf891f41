"""Tell which answers a local model's context has limited, and whether its next server will have a larger one."""

import math
import os
from functools import cached_property

import numpy as np
import orjson
from numpy.typing import NDArray

from rolleval import providers
from rolleval.models.local.server_args import options_of
from rolleval.models.local.sizing import gpu_gibibytes, visible_gpus
from rolleval.models.local.weights import count_in, model_config
from rolleval.models.model import Model
from rolleval.store.answers import Answer, ContextRecord, ServerReport, lowered_limit, reply_limit_in
from rolleval.store.files import Store
from rolleval.store.manifest import digest_of


def with_server_report(answers: list[Answer], report: ServerReport) -> list[Answer]:
    """Write into a local model's new answers what its server was like, so that every run that uses them knows it."""
    context = report.context_tokens
    if not (context or report.warnings):
        return answers
    stored = report.model_dump_json()
    return [
        answer._replace(server_report=stored, limiting_context=context if _is_limited(answer, context) else None)
        for answer in answers
    ]


def _is_limited(answer: Answer, context: int | None) -> bool:
    if not context:
        return False
    if answer.outcome == "rejected":
        return bool(providers.TOO_LONG.search(answer.error or ""))
    if answer.logprobs:
        return '"is_cut":true' in answer.logprobs
    if answer.outcome != "reply" or providers.finish_of(answer.finish_reason) is not providers.Finish.CUT:
        return False
    reply_tokens = answer.completion_tokens or 0
    if reply_tokens >= (reply_limit_in(orjson.loads(answer.settings)) or math.inf):
        return False
    return bool(lowered_limit(answer.settings, answer.sent)) or (answer.prompt_tokens or 0) + reply_tokens >= context


class KnownContext:
    """The context that a model's server has with these options on these GPUs.

    vLLM takes as much as fits in memory, which only a start shows. So the store remembers it for later plans.
    """

    def __init__(self, store: Store, model: Model) -> None:
        self._store = store
        self._model = model

    def may_exceed(self, contexts: NDArray[np.int32]) -> NDArray[np.bool_]:
        """Tell for each earlier context whether the next server's is larger, or could be for all that is known."""
        if self._recorded:
            return contexts < self._recorded
        return np.not_equal(contexts, self._whole)

    def record(self, tokens: int) -> None:
        if tokens != self._recorded:
            self._store.put_record(self._path, ContextRecord(tokens=tokens))
            self._recorded = tokens

    @cached_property
    def _recorded(self) -> int | None:
        record = self._store.get_record(self._path, ContextRecord)
        return record.tokens if record else None

    @cached_property
    def _whole(self) -> int:
        """The context that no amount of memory would enlarge, or 0 if that is unknown."""
        stated = "".join(options_of(self._model.server.server_args).get("--max-model-len", []))
        if stated.isdecimal():
            return int(stated)
        assert self._model.record.weights
        return count_in(model_config(self._model.record.weights), "max_position_embeddings")

    @cached_property
    def _path(self) -> str:
        model = self._model
        # A Ray driver plans without seeing its workers' GPUs, so the cluster's address stands for them.
        machine = model.ray or [visible_gpus(), gpu_gibibytes(), os.environ.get("VLLM_CPU_KVCACHE_SPACE")]
        setup = digest_of([model.server.model_dump(), model.settings.method, machine])
        return f"answers/{model.record.folder}/context-{setup}.json"
