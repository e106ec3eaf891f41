"""The one runner of a command. It owns the signals, the stop, the cap, the leases, the status files and the warnings.

Every way of asking a model goes through it, so that none can lose a guarantee that another has.
"""

import logging
import math
import os
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from rolleval.advice import StoppedError, for_a_terminal, reason_of
from rolleval.budget import Budget
from rolleval.control import GRACE_SECONDS, Control, Phase, Progress, RateMeter, Stop, Wait, combine_progress
from rolleval.errors import InputError, RollevalError, StoreError
from rolleval.models.accounts import sharing_accounts
from rolleval.models.model import Model
from rolleval.pipeline.attempt import Attempt, Purpose
from rolleval.pipeline.deleting import discard_if_unanswered
from rolleval.pipeline.prepare import record_run
from rolleval.processes.pool import process_pool
from rolleval.processes.runtime import abandon_threads, on_a_thread, rare_garbage_collection
from rolleval.results import RunResult, StopReason, WorkerProgress
from rolleval.runs.run import Run
from rolleval.store import attempts
from rolleval.store.files import Store, unique_name
from rolleval.store.leases import Holder, lease
from rolleval.store.manifest import digest_of
from rolleval.text import counted, excerpt

log = logging.getLogger(__name__)

T = TypeVar("T")
Show = Callable[[Progress], None]

_TICK_SECONDS = 0.1
_SAVING_SECONDS = 20
_PREFECT_SECONDS = 20
_URGENT_SECONDS = 5
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_LAST_WRITE_SECONDS = 10


class Runner:
    def __init__(self, show: Show | None = None, *, on_interrupt: Callable[[], None] = lambda: None) -> None:
        """`show` is called ten times a second with the progress of whatever is under way.

        `on_interrupt` may give the stop a better reason when an exception, as from a signal's handler, ends the
        supervision.
        """
        self.on_interrupt = on_interrupt
        self.stop = Stop()
        self.budget = Budget()
        """The cap of the whole command. Each run may have one of its own too."""
        self._show = show
        self._progress = Progress()
        """The progress between attempts."""
        self._open: dict[Attempt, Reporter | None] = {}
        self._results: list[RunResult] = []
        self._caught: list[int] = []
        self._has_heeded_a_signal = False
        self._gives_up_at = math.inf

    def set_cap(self, max_cost: float | None, spent: float = 0.0) -> None:
        """Cap all that the command's runs spend together, of which earlier tries at it have `spent` some."""
        if max_cost is not None:
            self.budget.open(max_cost, max_cost - spent)

    def supervise(
        self, work: Callable[[], T], *, instead: Callable[[], T] | None = None, catches_signals: bool = True
    ) -> T:
        """Do `work` on a thread of its own, while this thread takes signals and shows the progress.

        A first signal stops the asking, and waits for the replies in flight. After a second, the work is abandoned
        within seconds, and `instead` gives the result. The thread also keeps Prefect away from a notebook's event loop.
        """
        with ExitStack() as stack:
            stack.enter_context(rare_garbage_collection())
            stack.enter_context(process_pool())
            stack.enter_context(sharing_accounts())
            if catches_signals:
                stack.enter_context(self._catching_signals())
            outcome = on_a_thread(work)
            try:
                while not wait([outcome], _TICK_SECONDS).done and time.monotonic() < self._gives_up_at:
                    self._tick()
            except BaseException:
                self.on_interrupt()
                self.stop.cancel("Stopped by a signal, or by a closed terminal.")
                wait([outcome], _SAVING_SECONDS)
                raise
        if outcome.done():
            return outcome.result()
        abandon_threads()
        for attempt in list(self._open):
            self._end_report(attempt, None)
        if not instead:
            raise KeyboardInterrupt
        return instead()

    def begin_with(self, phase: Phase) -> None:
        """Show this phase until the first attempt, for a command that does not start Prefect."""
        self._progress.phase = phase

    def wind_up(self) -> None:
        """Say that the result is known. Prefect retries a lost API for minutes, which must not hold the command up."""
        self._gives_up_at = min(self._gives_up_at, time.monotonic() + _PREFECT_SECONDS)

    def raise_caught_signal(self) -> None:
        """Let the signal that has stopped the work take its usual course, now that the answers are saved."""
        if self._caught:
            signal.raise_signal(self._caught[0])

    @contextmanager
    def attempt(
        self, run: Run, purpose: Purpose = "evaluate", *, is_recorded: bool = True, portion: Budget | None = None
    ) -> Iterator[Attempt]:
        """Work on a run under the command's stop and cap, or a `portion` of the cap, while it shows as running.

        A store that fails ends the attempt with an incomplete result. A run that bad input ends before its first
        reply is removed. A run that is not `is_recorded` has neither a manifest nor a status file.
        """
        control = Control(self.stop.dependent(), budget=(portion or self.budget).share())
        if self._progress.phase != "starting":
            control.progress.phase = "planning"
        attempt = Attempt(run, control, purpose, is_recorded=is_recorded)
        self._open[attempt] = Reporter(run, control) if is_recorded else None
        try:
            with attempt:
                yield attempt
        except StoreError as error:
            attempt.give_up(f"{error}.")
            self._end_report(attempt, None)
            if not is_recorded:
                raise
        except BaseException as error:
            self._end_report(attempt, error)
            if is_recorded and isinstance(error, InputError) and not control.progress.has_had_a_reply:
                with suppress(StoreError):
                    discard_if_unanswered(run)
            raise
        else:
            self._end_report(attempt, None)
        self._progress.phase = "reporting"
        self._heed_stop_command(attempt)
        if attempt.result:
            self._results.append(attempt.result)

    @contextmanager
    def exclusively(
        self, store: Store, name: str, guarded: str, control: Control | None = None, run_id: str | None = None
    ) -> Iterator[None]:
        """Wait for a lease and hold it. After a stop, the context is entered without it, so nothing may be asked.

        `guarded` tells the user what the lease's holder has, such as "the same model".
        """
        stop = control.stop if control else self.stop
        progress = control.progress if control else self._progress

        def waits(holder: Holder) -> bool:
            progress.phase = "queueing"
            whom = f"run {holder.run_id}" if holder.run_id else "another process"
            waiting = Wait(f"{whom} on {holder.machine}", None)
            if progress.wait != waiting:
                progress.waits["model"] = waiting
                log.info("Waiting for %s, which has %s.", waiting.cause, guarded)
            return not stop.is_set

        on_loss = partial(give_way, stop)
        with lease(store, name, waits=waits, on_loss=on_loss, is_stopped=lambda: stop.is_set, run_id=run_id):
            progress.waits.pop("model", None)
            yield

    @contextmanager
    def in_turn(self, attempt: Attempt, models: Sequence[Model], *, takes_gpus: bool = True) -> Iterator[None]:
        """Keep scheduled work from testing one model twice at once, or from putting two models on the same GPUs.

        A run `takes_gpus` for its local models, unless its caller holds them, or it is asked on other machines.
        """
        run = attempt.run
        with ExitStack() as stack:
            # A series of checkpoints holds the GPUs while it waits for each model, so any other order could deadlock.
            if takes_gpus and any(model.is_local and not model.ray for model in models):
                stack.enter_context(self.holding_gpus(run.store, attempt.control, run.id))
            for model in models:
                if model.role == "model":
                    name = f"model-{model.record.folder}"
                    stack.enter_context(self.exclusively(run.store, name, "the same model", attempt.control, run.id))
            attempt.control.budget.begin()
            yield

    def holding_gpus(
        self, store: Store, control: Control | None = None, run_id: str | None = None
    ) -> AbstractContextManager[None]:
        gpus = [socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")]
        return self.exclusively(store, f"machine-{digest_of(gpus)}", "the same GPUs", control, run_id)

    @property
    def warnings(self) -> list[str]:
        """The warnings of all runs. One that only some runs have is given with the run's name."""
        warnings = []
        for result in self._results:
            for warning in result.warnings:
                is_common = all(warning in other.warnings for other in self._results)
                warnings.append(warning if is_common else f"{result.label}: {warning}")
        return list(dict.fromkeys(warnings))

    def _progress_now(self) -> Progress:
        every = [(attempt.run.result.label, attempt.control.progress) for attempt in list(self._open)]
        return combine_progress(every) if every else self._progress

    def _tick(self) -> None:
        progress = self._progress_now()
        if self._show:
            self._show(progress)
        for attempt in list(self._open):
            self._heed_stop_command(attempt)
        if self._caught and not self._has_heeded_a_signal:
            self._has_heeded_a_signal = True
            self._stop_for(signal.Signals(self._caught[0]), progress.in_flight)
        if len(self._caught) > 1:
            self.stop.make_urgent()
            self._gives_up_at = min(self._gives_up_at, time.monotonic() + _URGENT_SECONDS)

    def _heed_stop_command(self, attempt: Attempt) -> None:
        """`rolleval stop` on one run stops its whole command, which would otherwise go on spending on the next."""
        stop = attempt.control.stop
        if stop.kind == "command" and stop.cause:
            self.stop.request(stop.cause, grace=math.inf)

    def _stop_for(self, caught: signal.Signals, in_flight: int) -> None:
        """A person can interrupt again, while whoever sends another signal soon kills the process."""
        is_ctrl_c = caught == signal.SIGINT
        self.stop.request(f"Interrupted by {caught.name}.", grace=math.inf if is_ctrl_c else GRACE_SECONDS)
        if not in_flight:
            log.warning("Stopping: saving the answers that have arrived. Interrupt again to skip the scores.")
            return
        limit = "" if is_ctrl_c else f"up to {GRACE_SECONDS} s "
        is_free = all(attempt.run.is_free for attempt in list(self._open))
        log.warning(
            "Stopping: waiting %sfor %s in flight. Interrupt again to abandon them%s.",
            limit,
            counted(in_flight, "request"),
            "" if is_free else ", though they may be billed",
        )

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # nohup sets SIGHUP to be ignored, and that setting is kept.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    previous[number] = signal.signal(number, lambda number, _: self._caught.append(number))
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _end_report(self, attempt: Attempt, error: BaseException | None) -> None:
        """Write to the run's status file how the attempt has ended."""
        reporter = self._open.pop(attempt, None)
        if not reporter:
            return
        result = attempt.result
        reason = attempt.control.stop.cause
        if isinstance(error, StoppedError):
            reporter.end(error.reason)
        elif isinstance(error, RollevalError):
            reporter.end(str(error))
        elif error:
            reporter.end(reason or f"It failed: {excerpt(repr(error))}")
        elif not result:
            reporter.end(reason or "It was not scored.")
        elif (result.part or result).complete:
            reporter.end(None)
        else:
            reporter.end(reason_of(result))


def give_way(stop: Stop) -> None:
    stop.cancel("Another process has taken this work over.")


class Reporter:
    """Writes heartbeats from the moment that it is made until `end`."""

    def __init__(self, run: Run, control: Control) -> None:
        self._run = run
        self._control = control
        self._meters: dict[str, RateMeter] = defaultdict(RateMeter)
        self._is_over = threading.Event()
        self._ending: dict[str, Any] = {}
        now = datetime.now(UTC)
        earlier = attempts.read_heartbeat(run.store, run.id, run.config.part)
        # A job that was told to stop while it waited in Slurm's queue is known by the id that it had there.
        queued = earlier if earlier and earlier.state == "queued" and "SLURM_JOB_ID" in os.environ else None
        self._first = attempts.AttemptStatus(
            attempt=queued.attempt if queued else unique_name(),
            sequence=attempts.next_sequence(run.store, run.id, run.config.part),
            state="running",
            part=run.config.part,
            machine=socket.gethostname(),
            began_at=now,
            updated_at=now,
            done=earlier.done if earlier else 0,
            dollars=earlier and earlier.dollars,
        )
        self._has_begun = threading.Event()
        self._thread = on_a_thread(self._keep_reporting)
        self._has_begun.wait(_LAST_WRITE_SECONDS)

    def end(self, reason: StopReason | str | None) -> None:
        """Write the last heartbeat. Without a reason, it says that the process has done its share."""
        if isinstance(reason, str):
            reason = StopReason(kind="other", text=reason)
        self._ending = {
            "state": "stopped" if reason else "complete",
            "reason": for_a_terminal(reason) if reason else None,
            "stop_reason": reason,
            "rate": None,
            "seconds_left": None,
            "workers": [],
        }
        self._is_over.set()
        if self._first.part and not reason:
            # `merge --wait` learns only from this write that the job part is done.
            wait([self._thread])
        else:
            # A store that is away is retried for minutes, which must not hold up the end of the command.
            wait([self._thread], _LAST_WRITE_SECONDS)

    def _keep_reporting(self) -> None:
        self._report(restores_manifest=True)
        self._has_begun.set()
        while not self._is_over.wait(attempts.BEAT_SECONDS):
            self._report()
        self._report(restores_manifest=self._control.progress.has_had_a_reply)

    def _report(self, *, restores_manifest: bool = False) -> None:
        store = self._run.store
        run_id = self._run.id
        # If the store fails, the code that saves the answers tells the user, so a lost heartbeat needs no message.
        with suppress(StoreError):
            attempts.save_heartbeat(store, run_id, self._heartbeat().model_copy(update=self._ending))
            if restores_manifest:
                # Another process may have deleted the run just before it could see this one's first heartbeat.
                record_run(self._run)
            stop = self._control.stop
            if not (stop.is_set or self._ending) and self._first.attempt in attempts.attempts_to_stop(store, run_id):
                log.warning("Stopping, as `rolleval stop` has asked. The replies in flight are waited for.")
                stop.request(attempts.STOPPED_BY_COMMAND, kind="command", grace=math.inf)

    def _heartbeat(self) -> attempts.AttemptStatus:
        progress = self._control.progress
        now = time.monotonic()
        counts = progress.counts
        is_asking = progress.phase in ("asking", "waiting")

        def rate_of(name: str, done: int) -> float | None:
            return self._meters[name].rate(done, progress.asking_since, now) if is_asking else None

        rate = rate_of("", counts.done)
        rows_done = progress.rows_done
        has_dollars = progress.is_priced or counts.dollars or self._first.dollars is not None
        workers = [
            WorkerProgress(
                name=name,
                asked=of_worker.done,
                rate=rate_of(name, of_worker.done),
                dollars=of_worker.dollars if progress.is_priced else None,
            )
            for name, of_worker in progress.workers.items()
        ]
        return self._first.model_copy(
            update={
                "updated_at": datetime.now(UTC),
                "phase": "stopping" if self._control.stop.is_set else progress.phase,
                "role": progress.role,
                "done": self._first.done if rows_done is None else rows_done,
                "asked": progress.of_role[0],
                "to_ask": progress.of_role[1],
                "failed": counts.failed,
                "rate": rate,
                "seconds_left": max(0, progress.to_ask - counts.done) / rate if rate else None,
                "dollars": (self._first.dollars or 0) + counts.dollars if has_dollars else None,
                "waits_for": progress.wait and progress.wait.cause,
                "workers": workers,
            }
        )
