"""Carry a card out: its runs go on side by side under the command's one runner, each as a flow run of its own."""

from collections.abc import Callable
from functools import partial

from rolleval.analysis.standings import curves_of
from rolleval.budget import Portion
from rolleval.command_results import CardResult
from rolleval.errors import InputError, RollevalError
from rolleval.flows.launch import launch_flow
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.prepare import check_models, join_run
from rolleval.pipeline.runner import Runner
from rolleval.pipeline.side_by_side import Entry, evaluate_side_by_side, with_earlier_attempt
from rolleval.report.step_logs import log_by_step
from rolleval.runs.run import Run, open_run
from rolleval.service.card import CardJob, CardPlan
from rolleval.text import excerpt


def launch_card(runner: Runner, prepare: Callable[[], CardPlan]) -> CardResult:
    """Draft a card's runs while Prefect's server starts, and evaluate those that are due."""
    plan = CardPlan()

    def draft() -> None:
        nonlocal plan
        plan = prepare()
        runner.set_cap(plan.max_cost, plan.spent)

    def evaluate_all() -> None:
        entries = []
        for job in plan.jobs:
            if job.run and job.is_due:
                series = job.model.series if job.model else job.row
                entries.append(Entry(job.run, partial(_evaluate, runner, plan, job), series=series))
        evaluate_side_by_side(runner, entries)

    launch_flow(runner, evaluate_all, instead=lambda: None, prepare=draft)
    errors = [job.error for job in plan.jobs if isinstance(job.error, InputError)]
    if len(errors) == len(plan.jobs):
        raise errors[0]
    _log_curves(plan)
    return plan.result()


def _evaluate(
    runner: Runner, plan: CardPlan, job: CardJob, portion: Portion | None, takes_gpus: bool
) -> Attempt | None:
    from rolleval.flows.evaluate import run_as_flow

    try:
        run = _with_keys_from_blocks(job, plan.within_its_cap(job))
        check_models(run, run.models, is_capped=runner.budget.is_capped and not run.is_free)
        with (
            runner.attempt(run, portion=portion) as attempt,
            runner.in_turn(attempt, run.models, takes_gpus=takes_gpus),
        ):
            run_as_flow(attempt)
    except RollevalError as error:
        job.error = error
    except Exception as error:  # Even a bug in rolleval must not stop the other models.
        job.error = RollevalError(excerpt(repr(error)))
    else:
        job.result = with_earlier_attempt(attempt.outcome, job.result)
        return attempt
    return None


def _with_keys_from_blocks(job: CardJob, run: Run) -> Run:
    from rolleval.tasks.secrets import read_secret

    if not (job.model and job.model.has_a_key_in_a_block):
        return run
    config = job.model.config_with_keys(read_secret)
    return join_run(run.store, run.manifest, config.model_copy(update={"max_cost": run.config.max_cost}))


def _log_curves(plan: CardPlan) -> None:
    checkpoints: dict[str, list[Run]] = {}
    for job in plan.jobs:
        if job.model and job.model.pattern and job.run and job.result and job.result.complete:
            checkpoints.setdefault(job.model.pattern, []).append(open_run(job.run.store, job.run.id))
    for model in plan.patterns:
        log_by_step(model.config, curves_of(checkpoints.get(model.name, [])))
