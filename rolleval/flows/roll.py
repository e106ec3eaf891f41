"""The `roll` flow: build finished months, look at the sources, evaluate the models, and update the leaderboard."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

from prefect import flow, get_run_logger
from prefect.exceptions import Pause

from rolleval.advice import StoppedError, failure_in_a_roll, reason_of
from rolleval.budget import Portion
from rolleval.command_results import Notice, RollResult
from rolleval.control import Stop
from rolleval.errors import RollevalError, StoreError
from rolleval.flows.endings import Ending, ending_of, record_outcome, run_flow
from rolleval.flows.prefect_api import has_ui
from rolleval.flows.roll_children import CapLedger, attempt_at, evaluate_as_child, keeping_rest_of_cap
from rolleval.flows.snapshot import build_as_flow
from rolleval.flows.ui import page_link, show_card, viewer_address, watch_for_cancellation
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.prepare import join_run
from rolleval.pipeline.side_by_side import (
    Entry,
    evaluate_side_by_side,
    has_stopped_at_a_shared_cap,
    with_earlier_attempt,
)
from rolleval.report.rankings import leaderboard_blocks, roll_blocks, table_of_board
from rolleval.report.tables import Heading
from rolleval.report.viewer.routes import leaderboard_link
from rolleval.service.leaderboard import begin_roll, end_roll
from rolleval.service.roll import Roll
from rolleval.service.roll_plan import ModelJob, Month, claim_run
from rolleval.snapshots.generator.building import Build
from rolleval.snapshots.harvesting import FILE_NAME, harvest, work_folder
from rolleval.store.files import Store, open_store
from rolleval.tasks.base import pipeline_task
from rolleval.tasks.notifying import notify
from rolleval.tasks.secrets import config_with_keys
from rolleval.text import counted, dollars, excerpt, tallied

log = logging.getLogger(__name__)


class FailedRollError(RollevalError):
    """The error with which a roll's flow run fails, once every model has been tried."""


_roll: ContextVar[Roll] = ContextVar("roll")


@pipeline_task("harvest {release}")
def harvest_month(release: str) -> None:
    roll = _roll.get()
    _harvest(next(month for month in roll.months if month.build.release == release), roll.stop)


@pipeline_task("look at the sources")
def pin_rows() -> None:
    """Pin the rows that are new, and find the models that lack their answers."""
    roll = _roll.get()
    due = [job.model.name for job in roll.plan.jobs if job.was_due]
    get_run_logger().info("To evaluate: %s.", ", ".join(due) or "nothing")
    begin_roll(roll.watch, roll.plan)
    roll.check_up_to_date_models(config_with_keys)


@pipeline_task("update the leaderboard")
def publish(link: str | None) -> list[Notice]:
    roll = _roll.get()
    return end_roll(roll.watch, roll.plan, lambda notification: notify(roll.watch, notification, link))


def roll_as_flow(roll: Roll) -> RollResult:
    """Carry a roll out as a flow run of this process, rather than of a worker."""

    @flow(name="roll", flow_run_name=f"roll {roll.watch.name}", persist_result=False)
    def roll_flow() -> Ending[RollResult]:
        return record_outcome(partial(run_roll, roll), partial(ending, roll))

    return run_flow(roll_flow)


def run_roll(roll: Roll) -> RollResult:
    _roll.set(roll)
    link = page_link() if has_ui() else None
    notifications: list[Notice] = []
    try:
        with watch_for_cancellation(roll.stop), keeping_rest_of_cap(roll.runner, roll.watch) as ledger:
            for month in roll.months:
                _build_month(roll, month)
            pin_rows()
            _evaluate_models(roll, ledger)
            notifications = publish(link)
    except Pause:
        # In a paused flow run Prefect refuses every task.
        roll.stop.pause()
    result = roll.result(notifications)
    if has_ui():
        _show_on_the_page(roll, result)
    return result


def _show_on_the_page(roll: Roll, result: RollResult) -> None:
    viewer = viewer_address(roll.store.uri)
    links = {}
    if viewer:
        if result.leaderboard:
            links["Leaderboard"] = viewer + leaderboard_link(roll.watch.name)
        links["All runs"] = f"{viewer}/"
        # The link takes the place of the files' path.
        result = result.model_copy(update={"leaderboard": None})
    blocks = [Heading(f"Roll of {roll.watch.name}"), *roll_blocks(result)]
    board = roll.board
    if board:
        blocks += leaderboard_blocks(board, table_of_board(roll.store, board))
    show_card(blocks, links)


def ending(roll: Roll, result: RollResult) -> Ending[RollResult]:
    reasons = filter(None, [roll.stop.reason, *result.failures])
    return ending_of(result, roll.stop, None if result.complete else FailedRollError(" ".join(reasons)))


def _build_month(roll: Roll, month: Month) -> None:
    stop = roll.stop
    try:
        harvest_month(month.build.release)
        with Build(month.papers, month.build, month.rows) as build:
            build.read_papers()
            build_as_flow(build, stop)
    except RollevalError as error:
        if not stop.is_set:
            roll.snapshot_failures.append(f"snapshot {month.build.release}: {error}")


def _evaluate_models(roll: Roll, ledger: CapLedger | None) -> None:
    entries = []
    for job in roll.plan.jobs:
        if job.was_due and job.manifest:
            with _noting_failure(roll, job):
                run = join_run(open_store(job.model.config.store), job.manifest, job.model.config)
                evaluate = partial(_evaluate_model, roll, job, ledger)
                entries.append(Entry(run, evaluate, series=job.model.series, is_elsewhere=bool(job.model.pool)))
    if entries:
        evaluate_side_by_side(roll.runner, entries)


def _evaluate_model(
    roll: Roll, job: ModelJob, ledger: CapLedger | None, portion: Portion | None, takes_gpus: bool
) -> Attempt | None:
    assert job.manifest
    with _noting_failure(roll, job):
        job.manifest = claim_run(open_store(job.model.config.store), job.manifest)
        model = roll.plan.within_its_cap(job)
        with attempt_at(
            roll.runner, roll.watch, model, job.manifest, ledger, portion, takes_gpus=takes_gpus
        ) as attempt:
            log.info("%s: run %s.", job.model.name, attempt.run.id)
            evaluate_as_child(roll.runner, attempt, roll.watch, job.model)
        job.result = with_earlier_attempt(attempt.outcome, job.result if job.failure else None)
        job.failure = None
        if has_stopped_at_a_shared_cap(attempt):
            job.failure = f"The roll has reached its cap of {dollars(roll.max_cost)}. The next roll goes on from here."
        elif not job.result.complete and not roll.stop.is_set:
            job.failure = failure_in_a_roll(reason_of(job.result))
        return attempt
    return None


@contextmanager
def _noting_failure(roll: Roll, job: ModelJob) -> Iterator[None]:
    try:
        yield
    except Pause:
        roll.stop.pause()
    except StoppedError as error:
        job.failure = failure_in_a_roll(error.reason)
    except RollevalError as error:
        job.failure = str(error)
    except Exception as error:  # Even a bug in rolleval must not stop the other models.
        job.failure = excerpt(repr(error))


def _harvest(month: Month, stop: Stop) -> None:
    if FILE_NAME not in Store(month.papers).list(""):
        harvested = harvest(month.harvest, month.papers, stop)
        log.info("Harvested %s. Skipped: %s.", counted(harvested.papers, "paper"), tallied(harvested.skipped) or "none")
    work = work_folder(month.papers)
    # The harvest's notes only take up room from here on, so they may stay in a bucket that refuses deletes.
    with suppress(StoreError):
        work.delete(work.walk())
