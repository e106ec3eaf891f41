"""The `part` flow, which a worker runs for `flows/dispatch.py`: one job part of a run, or its judging and scoring.

Its parameters are references. The store, the endpoints, the keys and the commands come from the worker's watch file.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from prefect import State, flow
from prefect.states import Cancelled, Completed, Crashed, Failed

from rolleval.advice import reason_of
from rolleval.config import RunConfig, ServerOptions, validated
from rolleval.control import Stop
from rolleval.errors import InputError, RollevalError, StoreError
from rolleval.flows.evaluate import run_on_its_page, unit_threads
from rolleval.flows.prefect_internals import leave_out_closing_traceback
from rolleval.flows.ui import copy_log_to_prefect
from rolleval.models.identity import has_identity, identity_of
from rolleval.models.thinking_switch import has_only_a_switch_added
from rolleval.pipeline.answering.parts import spent_by_part
from rolleval.pipeline.answering.spending import spent_or_lost
from rolleval.pipeline.prepare import check_resumable, join_run
from rolleval.pipeline.runner import Runner
from rolleval.processes.runtime import on_a_thread, use_one_heap
from rolleval.runs.run import Run, known_api_keys
from rolleval.secrets import is_same_url
from rolleval.service.watch_fields import PartJob
from rolleval.service.watch_file import FILE_VARIABLE, watch_of_worker
from rolleval.store import attempts, legacy, runs
from rolleval.store.files import open_store
from rolleval.store.manifest import Manifest
from rolleval.tasks.secrets import config_with_keys

_CUT_OFF = "It was cut off from the store."


@flow(name="part", task_runner=unit_threads(), persist_result=False)
def part(
    model: str,
    run_id: str,
    part: str,
    scores: bool = False,
    max_cost: float | None = None,
    allowance: float | None = None,
) -> State[Any]:
    """Ask for one job part's missing answers. `PartJob` explains the parameters."""
    use_one_heap()
    given = {"model": model, "run_id": run_id, "part": part, "scores": scores}
    given |= {"max_cost": max_cost, "allowance": allowance}
    runner = Runner()
    with copy_log_to_prefect():
        # Prefect's engine has handlers of its own, and what they raise cancels the work.
        ending = runner.supervise(partial(_work, given, runner), catches_signals=False)
    leave_out_closing_traceback()
    return ending


def _work(given: dict[str, Any], runner: Runner) -> State[Any]:
    """Return the state to end in. The parent starts a crashed part again, and gives up on a failed one."""
    try:
        job = validated(PartJob, given, in_file="the flow run's parameters")
        run = open_part(job)
        if job.allowance is not None:
            runner.set_cap(job.allowance, spent_or_lost(run) if job.scores else _spent(run))
        with ExitStack() as stack:
            attempt = stack.enter_context(runner.attempt(run, "merge" if job.scores else "evaluate"))
            is_cut_off = stack.enter_context(_stopping_if_cut_off(run, attempt.control.stop))
            asked = run.judge if job.scores else run.model
            if asked and asked.is_local:
                stack.enter_context(runner.holding_gpus(run.store, attempt.control))
            run_on_its_page(attempt)
    except StoreError as error:
        return Crashed(message=f"{error}.")
    except RollevalError as error:
        return Failed(message=f"{str(error).rstrip('.')}.")
    result = attempt.outcome
    stop = attempt.control.stop
    if (result.part or result).complete:
        return Completed(message=f"Asked {result.asked:,}.")
    if is_cut_off.is_set():
        return Crashed(message=_CUT_OFF)
    if stop.is_cancelled or stop.kind == "command":
        return Cancelled(message=f"{stop.reason} The answers so far are saved.")
    return Failed(message=reason_of(result).text)


def open_part(job: PartJob) -> Run:
    """Open the run with the settings and the keys of the worker's watch file."""
    watch = watch_of_worker()
    if not watch.path:
        raise InputError(f"the worker has no watch file. Set {FILE_VARIABLE} to its path there")
    [model] = watch.without_pools().chosen([job.model])
    store = open_store(model.config.store, create=True)
    manifest = runs.read_manifest(store, job.run_id)
    if not manifest:
        raise InputError(
            f"the worker finds no run {job.run_id} in {store.uri}. The store must be one that all machines share, such "
            "as a bucket"
        )
    config = config_with_keys(model)
    if not _is_of_model(manifest, config):
        raise InputError(
            f"the worker's {watch.path} has another model or judge for {job.model} than run {job.run_id}. Give all "
            "machines the same file"
        )
    caps = [cap for cap in (job.max_cost, config.max_cost) if cap is not None]
    config = config.model_copy(update={"part": job.part, "max_cost": min(caps, default=None)})
    run = join_run(store, manifest, config)
    check_resumable(run)
    return run


def _is_of_model(manifest: Manifest, config: RunConfig) -> bool:
    """Tell whether a run asks whom the config names, so that no other run gets its keys, or stores its answers."""
    record = legacy.present_record(manifest.model, known_api_keys(config))
    if bool(record.weights) == bool(config.api_url):
        return False
    identity = identity_of(config.model, config.api_url, config.model_id, ServerOptions.of(config), record.weights)
    if not has_identity(record, identity) or not has_only_a_switch_added(manifest.settings, config.extra_body):
        return False
    judge = manifest.marking.judge
    if not judge:
        return True
    return (
        judge.config["model"] == config.judge_model
        and is_same_url(judge.config["api_url"] or "", config.judge_api_url or "")
        and judge.config.get("server_command") in (None, config.server_command)
        and judge.settings.extra_body == config.judge_extra_body
    )


def _spent(run: Run) -> float:
    assert run.config.share and run.config.part
    return spent_by_part(run, run.config.share.count)[run.config.part]


@contextmanager
def _stopping_if_cut_off(run: Run, stop: Stop) -> Iterator[threading.Event]:
    """Stop asking once the store has been out of reach for nearly as long as makes the parent start the part again.

    Yields an event that says whether that has happened.
    """
    is_cut_off = threading.Event()
    is_over = threading.Event()
    pause = attempts.SILENT_SECONDS / 5
    reached_at = time.monotonic()

    def reach() -> None:
        nonlocal reached_at
        while not is_over.wait(pause):
            with suppress(StoreError):
                attempts.read_heartbeat(run.store, run.id, run.config.part)
                reached_at = time.monotonic()

    # A read is retried for minutes, so another thread has to keep the time.
    def keep_time() -> None:
        while not is_over.wait(pause / 5):
            if time.monotonic() - reached_at > attempts.SILENT_SECONDS - pause:
                is_cut_off.set()
                stop.cancel(_CUT_OFF)
                return

    on_a_thread(reach)
    on_a_thread(keep_time)
    try:
        yield is_cut_off
    finally:
        is_over.set()
