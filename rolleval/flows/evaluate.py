"""The `evaluate` flow: plan, one task a shard, score, merge."""

import logging
from functools import partial
from typing import Any

from prefect import flow, get_run_logger
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import opaque

from rolleval.errors import InputError, RollevalError, StoreError
from rolleval.flows.ray_cluster import ray_cluster
from rolleval.pipeline.advice import reuse_notice
from rolleval.pipeline.asking import MAX_OPEN_JOBS, open_asker
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.parts import begin_part, end_part, what_is_missing
from rolleval.pipeline.plan import Plan
from rolleval.pipeline.prepare import config_to_resume
from rolleval.pipeline.shards import shards_by_shelf
from rolleval.results import RunResult
from rolleval.store import runs
from rolleval.store.files import open_store, unique_name
from rolleval.tasks.context import CURRENT, RunContext, entered
from rolleval.tasks.steps import ask_shard, merge_scores, plan_run, score_subset, share_answers

log = logging.getLogger(__name__)


class IncompleteRunError(RollevalError):
    """Makes Prefect show an incomplete run as failed, and carries its result to the caller."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(f"{result.stopped or 'Some rows got no reply.'} To go on: {result.resume_command}")
        self.result = result


@flow(
    name="evaluate",
    flow_run_name="{model} {run_id}",
    task_runner=ThreadPoolTaskRunner(max_workers=MAX_OPEN_JOBS + 1),
    persist_result=False,
)
def evaluate(store: str, run_id: str, model: str) -> RunResult:
    """Bring a recorded run to its scores, asking only what the store lacks. `model` only names the flow run."""
    # Ray pickles this function with the globals that it names, so it must not name CURRENT itself.
    with entered(_context_for(store, run_id)) as run:
        try:
            result = _evaluate(run)
        except StoreError as error:
            result = runs.unscored_result(run.store, run.manifest, stopped=f"{error}.")
    run.attempt.result = result
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    if not (result.part or result).complete:
        raise IncompleteRunError(result)
    return result


def _context_for(location: str, run_id: str) -> RunContext:
    """A flow run that Prefect starts itself has no launcher, and takes its key from the environment."""
    if launched := CURRENT.get(None):
        return launched
    store = open_store(location)
    manifest = runs.find_run(store, run_id)
    return RunContext(store, manifest, Attempt(config_to_resume(manifest, {})))


def _evaluate(run: RunContext) -> RunResult:
    stop, part = run.attempt.stop, run.attempt.config.share
    run.attempt.progress.phase = "planning"
    plan: Plan = plan_run()
    if stop.is_set:
        return runs.unscored_result(run.store, run.manifest, stop.reason)
    if run.attempt.only_merges:
        return what_is_missing(run.store, run.manifest, plan) if plan.jobs else _score(run, plan)
    if notice := reuse_notice(run.manifest, plan):
        log.warning("%s", notice)
    if part:
        share = begin_part(run.store, run.manifest, plan, run.attempt, part)
        _ask(run, share)
        return end_part(run.store, run.manifest, share, run.attempt, part)
    _ask(run, plan)
    return _score(run, plan)


def _ask(run: RunContext, plan: Plan) -> None:
    if plan.jobs and (address := run.attempt.config.ray):
        run.attempt.progress.phase = "joining"
        with ray_cluster(address):
            # Ray is an extra, and reads some settings when it is imported.
            from rolleval.flows.ray_fan_out import fan_out_on_ray

            fan_out_on_ray(run, plan)
    elif plan.jobs:
        _fan_out(run, plan)
    if run.attempt.stop.is_bad_input:
        raise InputError(run.attempt.stop.reason)


def _score(run: RunContext, plan: Plan) -> RunResult:
    run.attempt.progress.phase = "scoring"
    if plan.copies:
        share_answers(_as_is(plan))
    scoring_id, findings = unique_name(), []
    for shards in shards_by_shelf(run.manifest).values():
        if run.attempt.stop.is_urgent:
            return runs.unscored_result(run.store, run.manifest, run.attempt.stop.reason)
        findings.append(score_subset(scoring_id, _as_is(shards)))
    result: RunResult = merge_scores(scoring_id, _as_is(findings), _as_is(plan))
    return result


def _fan_out(run: RunContext, plan: Plan) -> None:
    with open_asker(run.store, run.manifest, plan, run.attempt) as run.asker:
        futures = []
        for job in plan.jobs:
            if not run.asker.wait_for_room():
                break
            futures.append(ask_shard.submit(_as_is(job)))
            futures[-1].add_done_callback(partial(run.asker.stop_unless_done, job))
        for future in futures:
            future.wait()
        for future in futures:
            future.result()


def _as_is(value: Any) -> Any:
    """Keeps Prefect from searching a parameter's every field for futures."""
    return opaque(value)
