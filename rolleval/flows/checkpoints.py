"""`rolleval run` on a pattern: evaluate each checkpoint in turn, newest first, on one server."""

from rolleval.advice import StoppedError, reason_of, with_remedy
from rolleval.analysis.curves import curves_of
from rolleval.config import RunConfig
from rolleval.errors import InputError, RollevalError
from rolleval.flows.launch import launch_flow
from rolleval.models.local.checkpoints import (
    SETTLE_SECONDS,
    Checkpoint,
    check_pattern_options,
    matched_part,
    require_checkpoints,
)
from rolleval.models.local.server import keeping_servers
from rolleval.pipeline.prepare import new_run
from rolleval.pipeline.runner import Runner
from rolleval.report.step_logs import log_by_step
from rolleval.results import CheckpointResults, Curve, RunResult
from rolleval.runs.run import Run, open_run
from rolleval.store.files import open_store, unique_name


def run_checkpoints(config: RunConfig, runner: Runner) -> CheckpointResults:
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
