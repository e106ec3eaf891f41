"""The `pick` flow, in which each model's round is a task."""

from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar

from prefect import flow

from rolleval.command_results import PickResult
from rolleval.errors import RollevalError
from rolleval.flows.endings import Ending, ending_of, record_outcome, run_flow
from rolleval.flows.prefect_api import has_ui
from rolleval.flows.ui import show_card, watch_for_cancellation
from rolleval.pipeline.prepare import check_models, join_run
from rolleval.pipeline.runner import Runner
from rolleval.report.rankings import pick_blocks
from rolleval.runs.run import Run
from rolleval.service.pick import Contest, Contestant, PickEntry
from rolleval.service.roll_plan import claim_run
from rolleval.store.manifest import digest_of
from rolleval.tasks.base import pipeline_task
from rolleval.tasks.secrets import config_with_keys

_contestant: ContextVar[Contestant] = ContextVar("contestant")


@pipeline_task("{model} up to {rows:,} rows")
def ask_round(model: str, rows: int) -> None:
    _contestant.get().ask(rows)


def _ask_as_a_task(contestant: Contestant, rows: int) -> None:
    _contestant.set(contestant)
    ask_round(contestant.name, rows)


def pick_as_flow(runner: Runner, name: str, entries: Sequence[PickEntry], max_cost: float | None) -> PickResult:
    def work() -> PickResult:
        with ExitStack() as stack:
            stack.enter_context(watch_for_cancellation(runner.stop))
            runs = _runs_of(entries)
            # Another pick of these models would count the same spending against a cap of its own.
            store = entries[0].draft.store
            stack.enter_context(runner.exclusively(store, f"pick-{digest_of(name)}", "the same models"))
            if runner.stop.is_set:
                raise RollevalError(runner.stop.reason)
            result = Contest(runner, runs, max_cost, _ask_as_a_task).decide()
        if has_ui():
            show_card(pick_blocks(result))
        return result

    def ending(result: PickResult) -> Ending[PickResult]:
        return ending_of(result, runner.stop, None if result.complete else RollevalError(result.stopped))

    @flow(name="pick", flow_run_name=f"pick {name}", persist_result=False)
    def pick() -> Ending[PickResult]:
        return record_outcome(work, ending)

    return run_flow(pick)


def _runs_of(entries: Sequence[PickEntry]) -> dict[str, Run]:
    """Open each model's run. It is claimed under its settings, so that the same pick goes on with the same runs."""
    configs = [config_with_keys(model) for model, _ in entries]
    runs = {}
    for (model, draft), config in zip(entries, configs, strict=True):
        run = join_run(draft.store, claim_run(draft.store, draft.manifest), config)
        check_models(run, run.models)
        runs[model.name] = run
    return runs
