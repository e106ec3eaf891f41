"""The `evaluate` flow, which is the pipeline. Start reading here.

A run's rows are pinned before its flow run begins, since that is named after the run. The flow plans what the store
lacks, maps the units, merges their scores and writes the report.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from prefect import flow, get_run_logger
from prefect.exceptions import CancelledRun, FailedRun, Pause
from prefect.runtime import deployment, flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from rolleval.advice import is_for_a_form, reason_of
from rolleval.errors import RollevalError, StoreError
from rolleval.flows.dispatch import ask_on_pool
from rolleval.flows.endings import Ending, IncompleteRunError, end_as_paused, ending_of, record_outcome, run_flow
from rolleval.flows.prefect_api import has_ui
from rolleval.flows.prefect_internals import untagged_tasks
from rolleval.flows.ui import RunPage, page_link, watch_for_cancellation
from rolleval.pipeline.attempt import OPEN_UNITS, Attempt, as_current, current_attempt
from rolleval.pipeline.selection import Selection
from rolleval.pipeline.side_by_side import has_stopped_at_a_shared_cap
from rolleval.pipeline.unit import Unit
from rolleval.results import RunResult
from rolleval.service.leaderboard import note_result
from rolleval.tasks.evaluation import evaluate_unit, merge_results, plan_units, settle_answers, write_report

log = logging.getLogger(__name__)


def unit_threads() -> ThreadPoolTaskRunner[object]:
    return ThreadPoolTaskRunner(max_workers=OPEN_UNITS)


def run_pipeline(attempt: Attempt) -> None:
    """Take a run from its pinned rows to its report. There is more than one selection only under `--precision`."""
    if attempt.placement and not ask_on_pool(attempt):
        return
    run_id = attempt.run.id
    selection: Selection | None = attempt.first_selection()
    while selection:
        map_units(plan_units(run_id, selection))
        map_units(settle_answers(run_id))
        selection = attempt.next_selection(selection)
    result = merge_results(run_id)
    if result.scoring_id:
        write_report(run_id)


def map_units(units: list[Unit]) -> None:
    """Evaluate units side by side, and wait for them all. One with unanswered rows is failed, but is no error."""
    if not units:
        return
    errors: list[BaseException] = []
    for future in evaluate_unit.map(units):
        try:
            future.result()
        except (FailedRun, CancelledRun):
            continue
        except Pause as pause:
            current_attempt().control.stop.pause()
            errors.append(pause)
        except Exception as error:
            current_attempt().control.stop.fail("A task has failed.")
            errors.append(error)
    if errors:
        raise errors[0]


@flow(name="evaluate", flow_run_name="{model} {run_id}", task_runner=unit_threads(), persist_result=False)
def evaluate(store: str, run_id: str, model: str) -> Ending[RunResult]:
    """The parameters only name the run, since anyone can read them in Prefect's UI."""
    attempt = current_attempt(run_id)
    ending = record_outcome(lambda: run_on_its_page(attempt), lambda result: ending_for(result, attempt))
    # A worker goes on with a roll's child when that is resumed.
    if attempt.control.stop.is_paused and flow_run.parent_flow_run_id and deployment.id:
        end_as_paused()
    return ending


def run_as_flow(attempt: Attempt, on_result: Callable[[], None] = lambda: None) -> None:
    """Carry an attempt out as a flow run of this process, or as a subflow inside another flow."""
    run = attempt.run
    if not attempt.control.stop.is_set:
        with as_current(attempt):
            run_flow(evaluate, run.store.uri, run.id, run.result.label, tags=run.result.tags, on_result=on_result)


def run_on_its_page(attempt: Attempt) -> RunResult:
    """Run the pipeline inside the current flow run, and show its progress and its result on that one's page."""
    stop = attempt.control.stop
    page = RunPage(attempt.run, attempt.control.progress) if has_ui() else None
    if page:
        page.begin()
        link = page_link()
        if link and not is_for_a_form():
            log.info("Follow %s at %s", attempt.run.result.label if flow_run.parent_flow_run_id else "it", link)
    try:
        with ExitStack() as stack:
            stack.enter_context(as_current(attempt))
            stack.enter_context(untagged_tasks())
            if page:
                stack.enter_context(watch_for_cancellation(stop, page.update))
            run_pipeline(attempt)
    except Pause:
        # In a paused flow run Prefect refuses every task.
        stop.pause()
    except StoreError as error:
        attempt.give_up(f"{error}.")
    except RollevalError as error:
        if page:
            page.fail(str(error))
        raise
    result = attempt.merge()
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    if page:
        page.finish(result)
    note_result(attempt.run, result)
    return result


def ending_for(result: RunResult, attempt: Attempt) -> Ending[RunResult]:
    failure: RollevalError | None = None
    if has_stopped_at_a_shared_cap(attempt):
        failure = RollevalError(f"{reason_of(result).text} Other runs share that cap. What is answered is saved.")
    elif not (result.part or result).complete:
        failure = IncompleteRunError(result)
    return ending_of(result, attempt.control.stop, failure)
