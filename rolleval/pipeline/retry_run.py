"""Make a new run that asks some rows of a complete one again, and keeps its other answers."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rolleval.advice import command_in, how_to_finish
from rolleval.config import RETRY_KINDS, RetryOptions
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import InputError
from rolleval.models.model import CacheKeys, Prompt
from rolleval.pipeline.migration import migrated_run
from rolleval.pipeline.prepare import (
    check_definitions,
    check_resumable,
    installed_versions,
    record_run,
    require_endpoint,
)
from rolleval.pipeline.selection import first_stage
from rolleval.results import Retry
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run, open_run
from rolleval.scoring.scorers import scorer_for
from rolleval.store.answer_files import key_array, write_answers
from rolleval.store.answers import Answer, Partition, RetriedPrompt, current_epoch, is_blank, new_answer_id
from rolleval.store.files import unique_name
from rolleval.store.manifest import Manifest
from rolleval.store.run_tables import save_retried
from rolleval.text import counted

log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    partition: Partition
    prompt: Prompt
    answer: Answer | None
    status: str


def run_to_retry(earlier: Run, wanted: RetryOptions, options: Mapping[str, Any]) -> Run | None:
    """Record the new run, or return None if no row is of the wanted kinds."""
    if not (wanted.only or wanted.matching):
        raise InputError(
            f"say which rows to ask again: --only with some of {', '.join(RETRY_KINDS)}, or --matching TEXT"
        )
    method = earlier.manifest.settings.method
    if wanted.max_tokens and method != "generate":
        raise InputError(f"--max-tokens does not apply to run {earlier.id}, whose method is {method}")
    if not earlier.result.complete:
        raise InputError(f"run {earlier.id} is incomplete. {how_to_finish(earlier.result)}")
    earlier = migrated_run(earlier)
    if earlier.manifest.epoch < current_epoch(earlier.store, earlier.manifest.model.folder):
        raise InputError(
            f"{earlier.result.model} has been asked anew with --fresh since run {earlier.id}, so a retry would mix "
            f"replies from before and after. Retry a later run: `{command_in(earlier.store.uri, 'runs')}` lists them"
        )
    check_definitions(earlier.manifest)
    run_id = unique_name()
    usual_limit = earlier.manifest.settings.max_tokens
    retried = dict(earlier.retried)
    samples = 0
    usual_keys = {CacheKeys.of_retry(key, retry): key for key, retry in retried.items()}
    kept: dict[Partition, dict[str, Answer]] = defaultdict(dict)
    for partition, prompt, answer, status in _samples_of(earlier):
        if answer and not _is_picked(wanted, status, answer):
            # A rejection or a failure holds only for the run that got it, so the new run needs a copy of its own.
            if answer.outcome != "reply":
                copy = answer._replace(run_id=run_id, answer_id=new_answer_id(), copied_from=partition.folder)
                kept[partition][answer.key] = copy
            continue
        samples += 1
        key = usual_keys.get(prompt.key, prompt.key)
        before = earlier.retried.get(key, RetriedPrompt(0, usual_limit))
        limit = wanted.max_tokens or before.max_tokens
        # A prompt without a reply keeps its cache key if it can, so that other runs reuse the new reply.
        if (answer and answer.outcome == "reply") or limit != before.max_tokens:
            retried[key] = RetriedPrompt(before.number + 1, limit)
    if not samples:
        return None
    manifest = _manifest_for(earlier, run_id, wanted, samples, retried, options)
    run = open_run(earlier.store, manifest, options)
    check_resumable(run)
    require_endpoint(run)
    if "truncated" in wanted.only and not wanted.max_tokens and not manifest.settings.temperature:
        log.warning("At temperature 0, a truncated reply is likely to be truncated again. --max-tokens gives it room.")
    for partition, answers in kept.items():
        write_answers(run.store, partition, answers.values())
    save_retried(run.store, run_id, retried)
    record_run(run)
    log.info("Run %s: asking %s of run %s again.", run_id, counted(samples, "prompt"), earlier.id)
    return run


def _is_picked(wanted: RetryOptions, status: str, answer: Answer) -> bool:
    if status in wanted.only or ("empty" in wanted.only and status == "unparsed" and is_blank(answer.reply)):
        return True
    texts = (text.casefold() for text in (answer.reply, answer.error) if text)
    return wanted.matching is not None and any(wanted.matching.casefold() in text for text in texts)


def _samples_of(run: Run) -> Iterator[_Sample]:
    prompts = Prompts(run)
    for partition, shards in prompts.by_partition(shards_of(run.manifest, first_stage(run))).items():
        index = prompts.index(partition)
        for shard in shards:
            score = scorer_for(
                benchmark_named(shard.benchmark), shard.subset, run.manifest.protocol, run.manifest.settings
            )
            loaded = prompts.load(shard)
            answers = index.load(key_array(prompt.key for prompt in loaded))
            for prompt in loaded:
                answer = answers.get(prompt.key)
                yield _Sample(partition, prompt, answer, score(prompt.row, answer).status)


def _manifest_for(
    earlier: Run,
    run_id: str,
    wanted: RetryOptions,
    samples: int,
    retried: Mapping[str, RetriedPrompt],
    options: Mapping[str, Any],
) -> Manifest:
    """Copy the earlier run's manifest, with its sample and its newest scoring config."""
    manifest = earlier.manifest
    sizes = first_stage(earlier)
    anew = open_run(earlier.store, earlier.manifest, options)
    stated = anew.config.model_dump(mode="json", include=set(options))
    retry = Retry(
        run_id=earlier.id,
        only=wanted.only,
        matching=wanted.matching,
        max_tokens=wanted.max_tokens,
        samples=samples,
        earlier_samples=manifest.retry.all_samples if manifest.retry else 0,
    )
    return manifest.model_copy(
        update={
            "run_id": run_id,
            "created_at": datetime.now(UTC),
            "versions": manifest.versions | installed_versions(),
            "marking": earlier.scoring_config.model_copy(update={"judge_since": 0}),
            "benchmarks": [b.model_copy(update={"sampled": sizes.get(b.name, b.sampled)}) for b in manifest.benchmarks],
            "price": anew.model.price,
            "config": manifest.config
            | stated
            | {"header": list(anew.model.headers), "accept_failed": anew.accepts_failed},
            "retry": retry,
            "retry_max_tokens": max((prompt.max_tokens for prompt in retried.values()), default=0),
        }
    )
