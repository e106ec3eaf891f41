"""The flows that a worker starts. Their parameters are the forms' fields, and all else comes from the watch file."""

import inspect
import logging
import re
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from prefect import Flow, State, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Crashed, Failed

from rolleval.advice import StoppedError, advising_on_form, failure_on_a_form
from rolleval.command_results import Notice
from rolleval.config import Options, RunConfig, is_run_name
from rolleval.control import Stop
from rolleval.errors import InputError, NoSuchRunError, RollevalError
from rolleval.flows import evaluate as evaluating
from rolleval.flows import roll as rolling
from rolleval.flows.endings import IncompleteRunError, end_as_paused, restore_lost_pause
from rolleval.flows.prefect_api import TAG
from rolleval.flows.prefect_internals import is_generated_name, leave_out_closing_traceback
from rolleval.flows.roll_children import is_a_rolls_model, retry_model
from rolleval.flows.ui import (
    copy_log_to_prefect,
    end_abandoned_tasks,
    flow_run_id,
    page_link,
    show_card,
    show_failure,
    stop_if_told_to,
    ui_link,
    watch_for_cancellation,
)
from rolleval.models.model import Model
from rolleval.pipeline.attempt import Placement, Purpose
from rolleval.pipeline.prepare import check_resumable, draft_run, join_run, record_run, run_to_rescore
from rolleval.pipeline.runner import Runner
from rolleval.processes.runtime import on_a_thread, use_one_heap
from rolleval.report.cells import finding_note, percent
from rolleval.report.run_result import extent_note
from rolleval.runs.run import Run, open_run
from rolleval.secrets import is_same_url
from rolleval.service import forms
from rolleval.service.leaderboard import enter_run
from rolleval.service.roll import Roll
from rolleval.service.roll_plan import rows_for
from rolleval.service.watch import Watch
from rolleval.service.watch_file import watch_of_worker
from rolleval.store import runs
from rolleval.store.files import open_store
from rolleval.store.manifest import digest_of
from rolleval.tasks.notifying import notify
from rolleval.tasks.secrets import config_with_keys, read_secret

log = logging.getLogger(__name__)

FormT = TypeVar("FormT", bound=Options)

MOST_CRASHES = 5

_DOUBLE_CLICK = timedelta(seconds=3)
_LOOK_SECONDS = 2
_FLOW_RUN_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_RUN_ID_AT_THE_END = re.compile(r" \d{8}-\d{6}-[0-9a-f]{9}$")


def _flow(name: str, form: type[FormT], body: Callable[[Watch, FormT, Runner], Any]) -> Flow[..., Any]:
    def start(**fields: Any) -> Any:
        use_one_heap()
        runner: Runner = Runner(on_interrupt=lambda: _find_reason_for_signal(runner.stop))

        def with_the_form(watch: Watch) -> Any:
            return body(watch, forms.validate_form(form, fields, watch), runner)

        titles = {option: field.title or option for option, field in form.model_fields.items()}
        with advising_on_form(titles), copy_log_to_prefect():
            # Prefect's engine has handlers of its own, and what they raise cancels the work.
            ending = runner.supervise(partial(_guarded, with_the_form, runner.stop), catches_signals=False)
        leave_out_closing_traceback()
        return end_as_paused() if runner.stop.is_paused else ending

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(field, keyword, default=None) for field in form.model_fields]
    start.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    start.__name__ = start.__qualname__ = name
    return Flow(start, name=name, task_runner=evaluating.unit_threads(), persist_result=False)


def _find_reason_for_signal(stop: Stop) -> None:
    """A worker passes Cancel on as a signal, which comes before the next look at the flow run's state."""
    flow_id = flow_run_id()

    def look() -> None:
        with get_client(sync_client=True) as client:
            stop_if_told_to(stop, flow_id, client)

    # The client retries a lost server for longer than the process has left to save its answers.
    wait([on_a_thread(look)], _LOOK_SECONDS)


def _states() -> list[State[Any]]:
    with get_client(sync_client=True) as client:
        return sorted(client.read_flow_run_states(flow_run_id()), key=lambda state: state.timestamp)


def _first_click(states: list[State[Any]]) -> FlowRun | None:
    """Find the flow run of which this one is a double. Prefect's form makes one for each click on Submit."""
    is_from_the_ui = states[0].message is not None
    if not is_from_the_ui or any(state.is_final() for state in states):
        return None
    with get_client(sync_client=True) as client:
        own = client.read_flow_run(flow_run_id())
        if not (own.deployment_id and own.created and own.expected_start_time):
            return None
        times = {"after_": own.expected_start_time - _DOUBLE_CLICK, "before_": own.expected_start_time + _DOUBLE_CLICK}
        wanted = {"deployment_id": {"any_": [own.deployment_id]}, "expected_start_time": times}
        others = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted))
    for other in others:
        is_just_before = other.created and own.created - _DOUBLE_CLICK < other.created < own.created
        # Whoever sees two flow runs may cancel either.
        is_given_up = other.state and (other.state.is_cancelling() or other.state.is_cancelled())
        if is_just_before and not is_given_up and other.parameters == own.parameters:
            return other
    return None


def _guarded(body: Callable[[Watch], Any], stop: Stop) -> Any:
    """Run a flow's body, ending the flow run with one message on bad input, and sending a failure as a notification."""
    watch = None
    try:
        watch = watch_of_worker()
        states = _states()
        first = _first_click(states)
        if first:
            message = "The form was sent twice, as by a double click. The first flow run does the work."
            link = ui_link("flow-run", first.id)
            show_card([], {"The first flow run": link} if link else {}, message)
            return Cancelled(message=message)
        stop.is_paused = restore_lost_pause(states)
        if stop.is_paused:
            return None
        _note_crashes(watch, states)
        with watch_for_cancellation(stop):
            return body(watch)
    except Exception as error:
        message = str(error) if isinstance(error, RollevalError) else repr(error)
        if isinstance(error, StoppedError):
            message = failure_on_a_form(error)
        if watch:
            notify(watch, Notice(event="failure", subject=f"{flow_run.flow_name} failed", text=message), page_link())
        if not isinstance(error, RollevalError):
            raise
        log.error("%s", message)
        if not isinstance(error, IncompleteRunError):
            # An incomplete run's card has its reason already, above its results.
            show_failure(message, may_name_flags=not isinstance(error, StoppedError))
        return Failed(message=message)


def _note_crashes(watch: Watch, states: list[State[Any]]) -> None:
    endings = [state for state in states if state.is_final() or state.is_paused()]
    if endings:
        end_abandoned_tasks(Crashed(message="Its process ended."))
    crashes = next((count for count, state in enumerate(reversed(endings)) if not state.is_crashed()), len(endings))
    if crashes >= MOST_CRASHES:
        raise RollevalError(f"The flow run has crashed {crashes} times in a row, so it is not resumed again.")
    if crashes:
        text = f"{endings[-1].message} It is being resumed."
        notify(watch, Notice(event="failure", subject=f"{flow_run.flow_name} crashed", text=text), page_link())


def _evaluate(watch: Watch, form: forms.EvaluateForm, runner: Runner) -> Any:
    if is_a_rolls_model():
        return retry_model(watch, runner)
    model = forms.model_for(form, watch)
    config = _with_typed_labels(config_with_keys(model))
    # The run is claimed under the flow run's id, so that Prefect's Retry button resumes the same run.
    store = open_store(config.store, create=True)
    claim = digest_of(["flow run", str(flow_run_id())], 32)
    manifest = runs.latest_claim(store, claim)[1]
    if manifest:
        if not is_same_url(manifest.config["api_url"] or "", config.api_url or ""):
            raise InputError(f"the watch file has another endpoint than run {manifest.run_id} had. Start a new run.")
        run = join_run(store, manifest, config)
        if not model.pool:
            check_resumable(run)
    else:
        pinned = rows_for(config, watch)
        draft = draft_run(config, will_ask=not model.pool, pinned=pinned, checkpoint=model.training_step)
        forms.check_size(draft, draft.models, is_confirmed=form.without_cap)
        run = join_run(store, runs.claim(store, claim, 0, draft.manifest), config)
        enter_run(watch, model, run.manifest, pinned)
    record_run(run)
    return _run_attempt("evaluate", run, run.models, runner, watch.placement_of(model))


def _with_typed_labels(config: RunConfig) -> RunConfig:
    """Give a run the name and the tags that were typed into Prefect's own fields of the form."""
    # After a first try, the flow run's name ends in the id of that try's run.
    name = _RUN_ID_AT_THE_END.sub("", flow_run.name or "").strip()
    is_typed = is_run_name(name) and name != config.model and not is_generated_name(name, _states()[0].message)
    tags = [tag[:200] for tag in flow_run.tags or () if tag.strip() not in ("", TAG, "auto-scheduled")]
    return config.model_copy(update={"name": name if is_typed else config.name, "tag": sorted({*config.tag, *tags})})


def _rescore(watch: Watch, form: forms.RescoreForm, runner: Runner) -> Any:
    stored = replace(_run_named(form.run, watch), sends_stored_headers=False)
    changes, api_key = forms.judge_for(form, watch, stored.scoring_config.judge)
    run = run_to_rescore(
        stored, changes | {"header": [], "judge_api_key": None if api_key is None else read_secret(api_key)}
    )
    judges = [run.judge] if run.judge else []
    if form.judge != forms.AS_BEFORE:
        forms.check_size(run, judges, is_confirmed=form.without_cap)
    return _run_attempt("rescore", run, judges, runner)


def _run_named(reference: str, watch: Watch) -> Run:
    """Find a run in any of the watch file's stores. The id or the address of its flow run stands for it too."""
    wanted = reference
    match = _FLOW_RUN_ID.search(reference.lower())
    if match:
        with suppress(ObjectNotFound), get_client(sync_client=True) as client:
            wanted = client.read_flow_run(UUID(match[0])).name
    found = []
    for location in watch.stores:
        with suppress(NoSuchRunError):
            found.append(open_run(open_store(location), wanted))
    if not found:
        raise InputError(f"no run is known as {reference!r}. Give its id, its name, or its title or id in Prefect.")
    return max(found, key=lambda run: run.id)


def _run_attempt(
    purpose: Purpose, run: Run, asked: list[Model], runner: Runner, placement: Placement | None = None
) -> Any:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(flow_run_id(), f"{run.result.label} {run.id}")
    with runner.attempt(run, purpose) as attempt, runner.in_turn(attempt, asked, takes_gpus=not placement):
        attempt.send_to(placement)
        evaluating.run_on_its_page(attempt)
    result = attempt.outcome
    runner.stop.is_paused |= attempt.control.stop.is_paused
    if not result.complete and not attempt.control.stop.is_cancelled:
        raise IncompleteRunError(result)
    if not result.complete:
        return evaluating.ending_for(result, attempt)
    scores = []
    for name, figures in result.benchmarks.items():
        notes = ", ".join(
            filter(None, [result.method, extent_note(result, figures), finding_note(figures.memorised_releases)])
        )
        scores.append(f"{name}: acc {percent(figures.metrics['acc'])} ({notes})")
    return Completed(message=". ".join(scores))


def _roll(watch: Watch, form: forms.RollForm, runner: Runner) -> Any:
    this_roll = Roll(watch, form.models or [], runner)
    with this_roll.alone() as skipped:
        if skipped:
            return Cancelled(message=skipped.warnings[0])
        result = rolling.run_roll(this_roll)
    for warning in result.warnings:
        log.warning("%s", warning)
    if result.complete and not any(job.was_due for job in this_roll.plan.jobs):
        return Completed(message="Nothing is new.")
    return rolling.ending(this_roll, result)


evaluate = _flow("evaluate", forms.EvaluateForm, _evaluate)
rescore = _flow("rescore", forms.RescoreForm, _rescore)
roll = _flow("roll", forms.RollForm, _roll)
