"""Move answers that are stored under a former identity of their model, when that model is next used.

A cache key is a hash of the identity and the prompt, so the prompts of the store's runs are built again to find the
new keys. `store/legacy.py` says which identities those are, and moves the files.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rolleval.config import ServerOptions
from rolleval.errors import DamagedFileError, InputError
from rolleval.models.local.server_args import options_of
from rolleval.models.model import CacheKeys
from rolleval.runs.prompts import Prompts, Shard, shards_of
from rolleval.runs.run import Run, known_api_keys, open_run
from rolleval.scoring.judge import JudgePrompts
from rolleval.store import legacy, runs
from rolleval.store.answers import Partition
from rolleval.store.files import Store
from rolleval.store.manifest import ModelRecord, ScoringConfig
from rolleval.store.run_tables import save_retried

log = logging.getLogger(__name__)

_EVERY_PROMPT = -1
"""A mask with all bits set."""


class _RunPrompts(NamedTuple):
    """Prompts of a run whose answers may be in one partition, with their cache keys under both identities."""

    prompts: Prompts
    shards: list[Shard]
    former_keys: CacheKeys
    present_keys: CacheKeys


def migrate_model(store: Store, model: ModelRecord, server: ServerOptions, draft: Run | None = None) -> None:
    """Bring a model's answers under its present identity. A `draft` also finds those of runs that were deleted."""
    stages = options_of(server.server_args).get("--pipeline-parallel-size", [])
    former = legacy.former_record(model, " ".join(stages))
    # Some S3 servers go on listing the empty folders that a move leaves, so only files count.
    if former == model or not store.sizes(f"answers/{former.folder}"):
        return
    waiting = legacy.run_with_open_batch(store, former)
    if waiting:
        raise InputError(
            f"the answers of {model.name} must move to a place without the key of its URL, but a batch is still open. "
            f"First run: {runs.command_for('resume', waiting, store.uri)}"
        )
    _move(store, former, model, draft)


def migrated_run(run: Run) -> Run:
    """Return a stored run with the present identities of its models. One with an open batch keeps its former one."""
    if run.manifest.bundled_scoring:
        return run
    records = [run.manifest.model]
    records += [config.judge.model for config in (run.manifest.marking, run.scoring_config) if config.judge]
    has_moved = legacy.hide_url_of_stated_model(run.store, run.manifest, known_api_keys(run.config))
    for former in {record.folder: record for record in records}.values():
        present = legacy.present_record(former, known_api_keys(run.config))
        if present != former and not legacy.run_with_open_batch(run.store, former):
            _move(run.store, former, present)
            has_moved = True
    return open_run(run.store, run.id, run.options) if has_moved else run


def _move(store: Store, former: ModelRecord, present: ModelRecord, draft: Run | None = None) -> None:
    move = legacy.Move.begin(store, former, present)
    sources: dict[tuple[Partition, Partition], list[_RunPrompts]] = defaultdict(list)
    for run in [*_every_scoring(store), *filter(None, [draft])]:
        for prompts in _prompts_for(run, {former.folder, present.folder}):
            epoch = prompts.model.epoch
            if prompts.model.record.folder == present.folder:
                epoch -= move.epoch_shift
            former_keys = CacheKeys(replace(prompts.model, record=former, epoch=epoch))
            present_keys = CacheKeys(replace(prompts.model, record=present, epoch=epoch + move.epoch_shift))
            for partition, shards in prompts.by_partition(shards_of(run.manifest)).items():
                place = (partition.family, partition.subset)
                source = _RunPrompts(prompts, shards, former_keys, present_keys)
                sources[former_keys.partition(*place), present_keys.partition(*place)].append(source)
            if run.manifest.retry and prompts.model.role == "model":
                _add_retried_keys(_RunPrompts(prompts, shards_of(run.manifest), former_keys, present_keys))
    copied = []
    for (old, new), of_partition in sources.items():
        copied += move.copy_answers(old, new, partial(_new_keys, of_partition))
    move.rewrite_records()
    move.finish(copied)
    if copied:
        log.info("The answers of %s have moved to answers/%s.", present.name, present.folder)
    if copied and "base_url" in former.identity:
        log.warning("This store has held the whole of %s. If that has a key, replace it.", present.identity["base_url"])


def _every_scoring(store: Store) -> Iterator[Run]:
    """Yield each of the store's runs, newest first, and again with each other judge or targets that it has had."""
    for run_id in runs.own_run_ids(store):
        with suppress(DamagedFileError):
            manifest = runs.read_manifest(store, run_id)
            if not manifest:
                continue
            run = open_run(store, manifest)
            configs = [manifest.marking]
            for scoring_id in store.list(f"runs/{run_id}/scores"):
                config = store.get_record(f"{runs.scores_folder(run_id, scoring_id)}/marking.json", ScoringConfig)
                if config and config not in configs:
                    configs.append(config)
            for config in configs:
                yield replace(run, scoring_config=config)


def _prompts_for(run: Run, folders: Set[str]) -> Iterator[Prompts]:
    if run.manifest.model.folder in folders:
        yield Prompts(run)
    if run.scoring_config.judge and run.scoring_config.judge.model.folder in folders:
        yield JudgePrompts(run)


def _key_pairs(source: _RunPrompts) -> Iterator[tuple[str, str]]:
    """Yield the former and the present cache key of each prompt, apart from any retry."""
    for shard in source.shards:
        for prompt in source.prompts.chosen(shard, _EVERY_PROMPT):
            former = source.former_keys.of(prompt.messages, prompt.repeat)
            yield former, source.present_keys.of(prompt.messages, prompt.repeat)


def _new_keys(sources: Sequence[_RunPrompts], stored: Set[str]) -> dict[str, str]:
    """Map stored cache keys to their present ones, building the prompts of no more runs than that takes."""
    keys: dict[str, str] = {}
    for source in sources:
        if stored <= keys.keys():
            break
        for former, present in _key_pairs(source):
            keys[former] = present
            retry = source.prompts.run.retried.get(former)
            if retry:
                keys[CacheKeys.of_retry(former, retry)] = CacheKeys.of_retry(present, retry)
    return keys


def _add_retried_keys(source: _RunPrompts) -> None:
    """List a retry's prompts under both identities, so that the list holds before and after its manifest changes."""
    run = source.prompts.run
    added = {present: run.retried[former] for former, present in _key_pairs(source) if former in run.retried}
    save_retried(run.store, run.id, {**run.retried, **added})
