"""End a flow run in the right state, and get its outcome back to the command whatever that state is."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NoReturn, TypeAlias, TypeVar

import prefect
from prefect import State, get_client
from prefect.events import emit_event
from prefect.exceptions import Pause
from prefect.states import Cancelled, Failed, Suspended

from rolleval.advice import how_to_go_on, reason_of, with_remedy
from rolleval.control import Stop
from rolleval.errors import RollevalError
from rolleval.flows.prefect_api import TAG
from rolleval.flows.ui import PAUSE_MESSAGE, end_abandoned_tasks, flow_run_id
from rolleval.results import RunResult

T = TypeVar("T")
Ending: TypeAlias = T | State[Any]

_outcome: ContextVar[Future[Any]] = ContextVar("outcome")

PAUSED_EVENT = "rolleval.flow-run.paused"


class IncompleteRunError(RollevalError):
    """The error with which the flow run of an incomplete run fails."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(f"{why_incomplete(result)} {how_to_go_on(result)}")


def run_flow(
    flow: Callable[..., Ending[T]],
    *parameters: Any,
    tags: Sequence[str] = (),
    on_result: Callable[[], None] = lambda: None,
) -> T:
    """Start a flow run in this process, and return what its body has `record_outcome`, or raise its error.

    A failed or cancelled flow run has no result for Prefect, although an incomplete run has one for the command.
    `on_result` is called as soon as that is known, before Prefect has been told.
    """
    outcome: Future[T] = Future()
    outcome.add_done_callback(lambda _: on_result())
    token = _outcome.set(outcome)
    try:
        with prefect.tags(TAG, *tags), suppress(Pause):
            state: Any = flow(*parameters, return_state=True)
            if not outcome.done():
                state.result()
    finally:
        _outcome.reset(token)
    if not outcome.done():
        raise RollevalError("the flow run was ended in Prefect before it had begun")
    return outcome.result()


def record_outcome(work: Callable[[], T], ending: Callable[[T], Ending[T]]) -> Ending[T]:
    """Do a flow's work, keep its outcome for `run_flow`, and return the state in which the flow run is to end."""
    outcome = _outcome.get()
    try:
        result = work()
    except RollevalError as error:
        outcome.set_exception(error)
        return failed_state(error)
    except BaseException as error:
        outcome.set_exception(error)
        raise
    outcome.set_result(result)
    return ending(result)


def ending_of(result: T, stop: Stop, failure: RollevalError | None) -> Ending[T]:
    """End a flow run as completed, cancelled or failed."""
    if failure and stop.is_cancelled:
        return Cancelled(message=f"{stop.reason} The answers so far are saved.")
    return failed_state(failure) if failure else result


def failed_state(error: RollevalError) -> State[Any]:
    """End a flow run with an error's message. Raising the error would put a traceback on its page."""
    return Failed(message=str(error), data=error)


def why_incomplete(result: RunResult) -> str:
    return with_remedy(reason_of(result))


def end_as_paused() -> NoReturn:
    """End this process's work on a flow run, and leave the flow run's state to whoever has paused it."""
    state = None
    with suppress(Exception), get_client(sync_client=True) as client:  # The answers are saved in any case.
        state = client.read_flow_run(flow_run_id()).state
        if state and state.is_paused():
            end_abandoned_tasks(Cancelled(message="Paused in Prefect."))
            # Only a suspended flow run gets a new process when it is resumed.
            if not state.state_details.pause_reschedule or state.state_details.pause_timeout:
                client.set_flow_run_state(flow_run_id(), Suspended(message=PAUSE_MESSAGE), force=True)
        # Heartbeats have gone on since the pause, and the automations must not take their end for a crash.
        emit_event(PAUSED_EVENT, {"prefect.resource.id": f"prefect.flow-run.{flow_run_id()}"})
    raise Pause(state=state)


def restore_lost_pause(states: list[State[Any]]) -> bool:
    """Pause a flow run again if it was taken for crashed while paused, as when its worker died just then."""
    endings = [(pause, after) for pause, after in pairwise(states) if pause.is_paused()]
    if not (endings and endings[-1][1].is_crashed()):
        return False
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run_id(), Suspended(message=PAUSE_MESSAGE), force=True)
    return True
