"""Start a flow in this process, under a command's runner and with a Prefect API to report to.

Prefect takes seconds to import, so it is imported only on the runner's thread, while its temporary server starts.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rolleval.advice import StoppedError, reason_of, with_remedy
from rolleval.analysis.standings import curves_of
from rolleval.command_results import CheckpointResults, Curve
from rolleval.config import RunConfig
from rolleval.errors import InputError, RollevalError
from rolleval.flows.prefect_api import TemporaryServer, prefect_api
from rolleval.flows.prefect_internals import import_prefect
from rolleval.models.local.checkpoints import (
    SETTLE_SECONDS,
    Checkpoint,
    check_pattern_options,
    matched_part,
    require_checkpoints,
)
from rolleval.models.local.server import keeping_servers
from rolleval.pipeline.attempt import Attempt, Purpose
from rolleval.pipeline.prepare import new_run
from rolleval.pipeline.runner import Runner
from rolleval.processes.pool import process_pool
from rolleval.report.step_logs import log_by_step
from rolleval.results import RunResult
from rolleval.runs.run import Run, open_run
from rolleval.store.files import open_store, unique_name

T = TypeVar("T")


def launch_run(runner: Runner, prepare: Callable[[], Run], purpose: Purpose = "evaluate") -> RunResult:
    """Pin a run's rows while Prefect's server starts, and take the run through the flow `evaluate`."""
    attempts: list[Attempt] = []

    def work() -> RunResult:
        with runner.attempt(run, purpose) as attempt:
            attempts.append(attempt)
            import_prefect()
            with prefect_api(server, attempt.control.stop):
                from rolleval.flows.evaluate import run_as_flow

                run_as_flow(attempt, on_result=runner.wind_up)
        return attempt.outcome

    # The helpers that pin the rows stay for planning and scoring them.
    with TemporaryServer() as server, process_pool():
        server.start_if_likely_needed()
        run = prepare()
        return runner.supervise(work, instead=lambda: attempts[0].outcome if attempts else run.result)


def launch_flow(
    runner: Runner,
    start: Callable[[], T],
    instead: Callable[[], T] | None = None,
    prepare: Callable[[], None] = lambda: None,
) -> T:
    """Call `start`, which starts one or more flow runs. `instead` gives the result if they have to be abandoned.

    `prepare` is called first, while Prefect's server starts.
    """

    def work() -> T:
        import_prefect()
        with prefect_api(server, runner.stop):
            if runner.stop.is_set:
                raise RollevalError(runner.stop.reason)
            return start()

    with TemporaryServer() as server, process_pool():
        server.start_if_likely_needed()
        prepare()
        return runner.supervise(work, instead=instead)


def launch_rescorings(runner: Runner, runs: Sequence[Run]) -> list[RunResult]:
    """Score runs again in turn, with one Prefect API and under one cap. A stop leaves the rest as they are."""
    runner.set_cap(runs[0].config.max_cost)
    results: list[RunResult] = []

    def rescore_all() -> None:
        from rolleval.flows.evaluate import run_as_flow

        for run in runs:
            if runner.stop.is_set:
                return
            with runner.attempt(run, "rescore") as attempt:
                run_as_flow(attempt)
            results.append(attempt.outcome)

    launch_flow(runner, rescore_all, instead=lambda: None)
    return results


def run_checkpoints(config: RunConfig, runner: Runner) -> CheckpointResults:
    """`rolleval run` on a pattern: evaluate each checkpoint in turn, newest first, on one server."""
    check_pattern_options(config)
    listing = require_checkpoints(config.model, SETTLE_SECONDS)
    runner.set_cap(config.max_cost)
    results: list[RunResult] = []
    failures: dict[str, str] = {}

    def evaluate_one(checkpoint: Checkpoint) -> None:
        from rolleval.flows.evaluate import run_as_flow

        try:
            changes = {"model": checkpoint.folder}
            if config.name:
                changes["name"] = f"{config.name[:120]}/{matched_part(config.model, checkpoint.folder)[-70:]}"
            run = new_run(config.model_copy(update=changes), checkpoint.training_step)
            with runner.attempt(run) as attempt:
                run_as_flow(attempt)
            result = attempt.outcome
            results.append(result)
            if not result.complete:
                failures[checkpoint.folder] = with_remedy(reason_of(result))
        except RollevalError as error:
            if not results and _concerns_every_checkpoint(error):
                raise
            failures[checkpoint.folder] = str(error)

    def evaluate_all() -> None:
        with keeping_servers(between_runs=len(listing.whole) > 1):
            for checkpoint in listing.whole:
                if runner.stop.is_set:
                    failures[checkpoint.folder] = "It was not begun."
                else:
                    evaluate_one(checkpoint)

    launch_flow(runner, evaluate_all)
    if not results:
        raise InputError(next(iter(failures.values())))
    runs = [open_run(open_store(config.store), result.run_id) for result in results if result.complete]
    curves = curves_of(runs)
    log_by_step(config, curves)
    return CheckpointResults(
        complete=not failures,
        runs=results,
        curves=curves,
        failures=[f"{folder}: {reason}" for folder, reason in failures.items()],
        warnings=[*listing.warnings, *runner.warnings],
        report=_save_report(config.model, runs, curves) if runs else None,
    )


def _concerns_every_checkpoint(error: RollevalError) -> bool:
    """Tell whether an error lies in the command, so that loading the other checkpoints would be in vain."""
    if not isinstance(error, StoppedError):
        return False
    kinds = ("no_price", "no_chat_template", "no_logprobs", "rejections")
    return error.reason.role == "judge" or error.reason.kind in kinds


def _save_report(pattern: str, runs: list[Run], curves: list[Curve]) -> str:
    """Store a page with the curves, which sets the newest checkpoint against the best. It lies with the newest run."""
    from rolleval.report.html.page import report_page

    best = {curve.best.run_id for curve in curves}
    shown = sorted((run for run in runs if run.id in {*best, runs[0].id}), key=lambda run: run.id not in best)
    store = runs[0].store
    path = f"runs/{runs[0].id}/curve-{unique_name()}.html"
    store.put(path, report_page(shown, title=pattern, curves=curves).encode())
    return store.locate(path)
