"""Divide one run among the job parts of `--part I/N`, which need no coordinator, and wait for them to merge it.

Parts cannot reach one another, so each gets an equal share of a cap.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rolleval.advice import NEEDS_A_NEW_RUN, for_a_terminal
from rolleval.config import Part, RunConfig
from rolleval.control import Control
from rolleval.errors import InputError
from rolleval.models.prices import Bill
from rolleval.pipeline.answering.lost_answers import lost_usage
from rolleval.pipeline.answering.plan import Job, Plan, mask_of
from rolleval.pipeline.prepare import check_definitions, check_models, draft_run, join_run, latest_shared_run
from rolleval.results import MissingRows, PartResult, RunResult
from rolleval.runs.prompts import Prompts, Shard, shards_of
from rolleval.runs.run import Run, open_run
from rolleval.store import attempts, runs
from rolleval.store.attempts import job_parts
from rolleval.store.files import open_store
from rolleval.text import counted

log = logging.getLogger(__name__)

# Rows are dealt out in blocks. Each part gets several, and so a mix of tasks, and they are large, so that each part
# writes to few subsets.
_BLOCKS_A_PART = 8
_LARGEST_BLOCK = 500

_POLL_SECONDS = 5


def share_of(plan: Plan) -> Plan:
    """Narrow a plan to the rows of this process's job part, if it is one."""
    part = plan.prompts.run.config.share
    if not part or part.count == 1:
        return plan
    owner = _owners(plan.shards, part.count)
    masks = (
        mask_of(index for index in job.missing_indices() if owner(job.shard, index) == part.index) for job in plan.jobs
    )
    jobs = [
        replace(job, missing=mask, prompt_bytes=job.prompt_bytes * mask.bit_count() // job.size)
        for job, mask in zip(plan.jobs, masks, strict=True)
        if mask
    ]
    # The original of a copy may be another part's, so `merge` makes the copies.
    return replace(plan, jobs=jobs, copies=[])


def note_plan(plan: Plan, control: Control) -> None:
    """Tell the progress how much of this process's share of the rows has been answered before."""
    if plan.prompts.model.role != "model":
        return
    shards = plan.shards
    part = plan.prompts.run.config.share
    prompts = sum(len(shard.rows) for shard in shards)
    share = prompts
    if part:
        owner = _owners(shards, part.count)
        share = sum(owner(shard, index) == part.index for shard in shards for index in range(len(shard.rows)))
    rows = sum(len(shard.rows) for shard in shards if shard.is_plain)
    control.progress.on_plan(share - plan.to_ask, rows / prompts)


def share_of_cap(plan: Plan, cap: float) -> float:
    """Return what is left of a job part's equal share of the cap, which needs no word from the other parts."""
    run = plan.prompts.run
    part = _part_of(plan)
    billed = _bills(plan.prompts, plan.shards, part.count)[part.index].dollars(run.model.price)
    return cap / part.count - billed - (lost_usage(run, [run.model], run.config.part).dollars or 0)


def missing_by_part(plan: Plan, part_count: int) -> dict[int, int]:
    """Count the prompts that each job part has to ask. One that has none is left out."""
    owner = _owners(plan.shards, part_count)
    counts = Counter(owner(job.shard, index) for job in plan.jobs for index in job.missing_indices())
    return dict(sorted(counts.items()))


def spent_by_part(run: Run, part_count: int) -> dict[str, float]:
    """Return the dollars that each job part, by its `I/N`, has spent or may have lost in all its attempts."""
    bills = _bills(Prompts(run), shards_of(run.manifest), part_count)
    records = attempts.loss_records(run.store, run.id)
    spent = {}
    for index in range(1, part_count + 1):
        part = f"{index}/{part_count}"
        lost = lost_usage(run, [run.model], part, records)
        spent[part] = bills[index].dollars(run.model.price) + (lost.dollars or 0)
    return spent


def end_part(share: Plan, control: Control, unscored: RunResult) -> RunResult:
    """Return a job part's result, which says whether its share is done."""
    run = share.prompts.run
    part = _part_of(share)
    counts = control.progress.counts
    unaccepted = 0 if run.accepts_failed and not control.stop.is_set else counts.failed
    is_done = counts.done - unaccepted == share.to_ask
    return unscored.model_copy(
        update={
            "part": PartResult(index=part.index, count=part.count, complete=is_done),
            "reused": share.count_reused(control),
            "stopped": None if is_done else unscored.stopped,
            "stop_reason": None if is_done else unscored.stop_reason,
            "resume_command": f"{unscored.resume_command} --part {part.index}/{part.count}",
        }
    )


def missing_answers(plan: Plan, unscored: RunResult) -> RunResult:
    """Say which rows lack an answer, and whose share they are. A row that repeats another is not listed."""
    run = plan.prompts.run
    part_count = next((part.count for part in job_parts(run.store, run.id)), None)
    by_subset: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in sorted(plan.jobs, key=lambda job: job.shard.number):
        by_subset[job.shard.benchmark, job.shard.subset].append(job)
    owner = _owners(plan.shards, part_count or 1)
    missing = []
    for (benchmark, subset), jobs in by_subset.items():
        rows = [(job.shard, index) for job in jobs for index in job.missing_indices()]
        positions = sorted({shard.position(index) for shard, index in rows})
        owners = sorted({owner(shard, index) for shard, index in rows if part_count})
        missing.append(
            MissingRows(
                benchmark=benchmark, subset=subset, rows=len(positions), ranges=_ranges(positions), parts=owners
            )
        )
    reason = f"{counted(plan.to_ask, 'answer')} missing."
    unfinished = sorted({part for of_subset in missing for part in of_subset.parts})
    if unfinished:
        reason += f" Unfinished: {', '.join(f'--part {part}/{part_count}' for part in unfinished)}."
    result = unscored.model_copy(update={"missing": missing, "reused": plan.reused.total(), "stopped": reason})
    cause = run.result.stop_reason
    if cause and cause.kind in NEEDS_A_NEW_RUN:
        return result.model_copy(update={"stopped": f"{reason} {for_a_terminal(cause)}", "stop_reason": cause})
    return result


def _part_of(plan: Plan) -> Part:
    return plan.prompts.run.config.share or Part(1, 1)


def _owners(shards: list[Shard], part_count: int) -> Callable[[Shard, int], int]:
    """Return a function that names the part which asks a row.

    It depends on the manifest alone, so the shares are disjoint at any time.
    """
    rows = shards[-1].run_row + len(shards[-1].rows) if shards else 0
    block = max(1, min(_LARGEST_BLOCK, rows // (part_count * _BLOCKS_A_PART)))
    return lambda shard, index: (shard.run_row + index) // block % part_count + 1


def _bills(prompts: Prompts, shards: list[Shard], part_count: int) -> dict[int, Bill]:
    """Add up the run's answers to each part's rows. A prompt that several rows have belongs to the first of them."""
    owner = _owners(shards, part_count)
    bills: dict[int, Bill] = defaultdict(Bill)
    for partition, of_partition in prompts.by_partition(shards).items():
        charges = prompts.index(partition).charges()
        if not charges:
            continue
        owners: dict[str, int] = {}
        for shard in of_partition:
            for prompt in prompts.load(shard):
                owners.setdefault(prompt.key, owner(shard, prompt.index))
        for charge in charges:
            if charge.key in owners:
                bills[owners[charge.key]].add([charge])
    return bills


def _ranges(positions: list[int]) -> list[tuple[int, int]]:
    """Join sorted positions into ranges, each given by its first and its last position."""
    ranges: list[tuple[int, int]] = []
    for position in positions:
        if ranges and ranges[-1][1] == position - 1:
            ranges[-1] = (ranges[-1][0], position)
        else:
            ranges.append((position, position))
    return ranges


def run_to_merge(location: str, wanted: str | RunConfig, options: Mapping[str, Any], wait_seconds: float) -> Run:
    """Open the `wanted` run, which is named by its id or by the config that its job parts were started with."""
    deadline = time.monotonic() + wait_seconds
    if isinstance(wanted, str):
        run = open_run(open_store(location), wanted, options)
    else:
        run = _wait_for_first_part(wanted, deadline)
    if not run.result.complete and wait_seconds:
        log.info("Waiting for the parts of run %s.", run.id)
        _wait_until(lambda: _all_parts_are_done(run), deadline)
    check_definitions(run.manifest)
    check_models(run, [run.judge] if run.judge else [])
    run.store.check_bucket()
    # A part may have stopped during the wait, and its reason chooses the advice.
    return replace(run, result=attempts.current_result(run.store, run.manifest))


def _wait_for_first_part(config: RunConfig, deadline: float) -> Run:
    draft = draft_run(config, will_ask=False)
    store = draft.store

    def has_begun() -> bool:
        manifest = latest_shared_run(draft, config)[1]
        # A complete run may be left from an earlier launch of these job parts, while the new ones have not started yet.
        # Its answers still hold, so it serves as the result, unless --fresh asks for new ones.
        return manifest is not None and not (config.fresh and runs.read_result(store, manifest).complete)

    _wait_until(has_begun, deadline)
    manifest = latest_shared_run(draft, config)[1]
    if not manifest:
        raise InputError(f"no part with this config has started in {store.uri}")
    return join_run(store, manifest, config)


def _all_parts_are_done(run: Run) -> bool:
    parts = attempts.job_parts(run.store, run.id)
    return bool(parts) and all(part.complete and part.count == len(parts) for part in parts)


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    started = time.monotonic()
    while not condition():
        left = deadline - time.monotonic()
        if left <= 0:
            return
        # The pauses grow, since each check reads every job part's status file.
        time.sleep(min(left, 120, _POLL_SECONDS + (time.monotonic() - started) / 20))
