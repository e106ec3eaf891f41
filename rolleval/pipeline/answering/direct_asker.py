"""Ask a model directly: a thread for each open shard feeds the request loop, and saves what arrives."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_fixed

from rolleval.budget import Budget
from rolleval.control import Control, Counts, Stop
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import StoreError
from rolleval.models.local.server import LocalServer, local_server
from rolleval.models.model import Model, Prompt
from rolleval.models.prices import Bill, Losses
from rolleval.models.request_loop import RequestLoop, ResultQueue
from rolleval.models.retries import CircuitBreaker, Workload
from rolleval.models.thinking_only import FIRST_REPLIES, ThinkingCheck
from rolleval.pipeline.answering.contexts import KnownContext, with_server_report
from rolleval.pipeline.answering.model_check import note_replies_after_outage
from rolleval.pipeline.answering.plan import Job, Plan, prompts_to_ask
from rolleval.processes.runtime import on_a_thread
from rolleval.runs.prompts import Prompts
from rolleval.scoring.scorers import scorer_for
from rolleval.store.answer_files import write_answers
from rolleval.store.answers import Answer, Partition, new_answer_id, record_epoch, without_cost
from rolleval.store.attempts import LossRecord, new_loss_path
from rolleval.store.files import Store

log = logging.getLogger(__name__)

SAVE_SECONDS = 2.0
SAVE_RETRY_SECONDS = 30

_MAX_OPEN_JOBS = 64
_TICK_SECONDS = 0.25
_ROOM_TICK_SECONDS = 0.01
_QUEUED_PROMPTS = 2000
_QUEUED_BYTES = 24 << 20
_REMEMBERED_REJECTIONS = 10_000

_LOSS_TICK_SECONDS = 0.02
_REVISION_SECONDS = 3
# The record is raised before the requests reach it, so that they seldom wait for the store.
_NEARLY_FULL = 0.9
_HEADROOM = 1.25


@contextmanager
def open_direct_asker(prompts: Prompts, workload: Workload, control: Control) -> Iterator["DirectAsker"]:
    """Start the request loop and, for a local model, its server. Both run until the context ends."""
    with ExitStack() as stack:
        model = prompts.model
        server = None
        if model.is_local:
            control.progress.phase = "loading"
            model, server = stack.enter_context(local_server(model, control.stop))
        breaker = CircuitBreaker(model, workload, control.stop)
        loop = RequestLoop(model, prompts.run.id, breaker, control, server.is_down if server else _never)
        if model.price or not model.is_local:
            first_requests = min(loop.concurrency, workload.to_ask)
            stack.enter_context(
                recording_losses(prompts, loop.losses, control.budget, first_requests, workload.mean_prompt_bytes)
            )
        stack.enter_context(loop)
        yield DirectAsker(prompts, loop, breaker, control, server)


def _never() -> bool:
    return False


class DirectAsker:
    """Feeds jobs to one model's request loop, and saves what arrives. Many threads may use it at once."""

    def __init__(
        self, prompts: Prompts, loop: RequestLoop, breaker: CircuitBreaker, control: Control, server: LocalServer | None
    ) -> None:
        self._server = server
        self._known_context = KnownContext(prompts.run.store, prompts.model)
        self._prompts = prompts
        self._model = prompts.model
        self._loop = loop
        self._breaker = breaker
        self._control = control
        self._stop = control.stop
        self._progress = control.progress
        self._answer_writer = AnswerWriter(prompts.run.store, prompts.model, control.stop, breaker.thinking)
        self._open_jobs = threading.Semaphore(_MAX_OPEN_JOBS)
        self._submitting = threading.Lock()
        self._mean_prompt_bytes = 0.0
        """The size of the prompts that were queued last."""
        self._needs_review = False
        self._has_noted_outage = False
        self._rejections: deque[tuple[Partition, Answer]] = deque(maxlen=_REMEMBERED_REJECTIONS)

    def ask(self, plan: Plan) -> None:
        self._progress.expect(self._model.role, plan.to_ask, is_priced=bool(self._model.price))
        self.ask_jobs(plan.jobs, partial(prompts_to_ask, plan.prompts))
        self.review_answers()

    def ask_jobs(
        self,
        jobs: Sequence[Job],
        load: Callable[[Job], list[Prompt]],
        keep: Callable[[list[Answer]], None] = lambda _: None,
        on_queued: Callable[[], None] = lambda: None,
    ) -> int:
        """Ask the jobs side by side, and return how many of their prompts have got no answer.

        `load` builds a job's prompts when the queue has room for them. `keep` gets the answers that count, as they
        arrive. `on_queued` is called when all the jobs are in the queue.
        """
        self._needs_review = True
        collecting: list[Future[int]] = []
        try:
            for job in jobs:
                if not self._submit_when_there_is_room(job, load, keep, collecting):
                    break
            on_queued()
        finally:
            wait(collecting)
        return sum(job.size for job in jobs) - sum(answered.result() for answered in collecting)

    def _submit_when_there_is_room(
        self,
        job: Job,
        load: Callable[[Job], list[Prompt]],
        keep: Callable[[list[Answer]], None],
        collecting: list[Future[int]],
    ) -> bool:
        """Wait until the queue runs low, so that few prompts are in memory. Returns False after a stop."""
        with self._submitting:
            while not self._open_jobs.acquire(timeout=_TICK_SECONDS):
                if self._stop.is_set:
                    return False
            with ExitStack() as unless_submitted:
                unless_submitted.callback(self._open_jobs.release)
                while not self._is_running_low and not self._stop.wait(_ROOM_TICK_SECONDS):
                    pass
                if self._stop.is_set:
                    return False
                waiting = {prompt.key: prompt for prompt in load(job)}
                self._mean_prompt_bytes = job.prompt_bytes / job.size
                queue = self._loop.submit(self._worth_asking(job, list(waiting.values())), job.rejected_earlier)
                collecting.append(on_a_thread(partial(self._collect, job, waiting, queue, keep)))
                unless_submitted.pop_all()
        return True

    def _worth_asking(self, job: Job, prompts: list[Prompt]) -> list[Prompt]:
        """Leave out the prompts whose stored answer had as much context as the server has."""
        context = self._server.report().context_tokens if self._server and job.contexts else None
        if not context:
            return prompts
        self._record_context()
        worth = [prompt for prompt in prompts if job.contexts.get(prompt.index, 0) < context]
        self._progress.add(self._model.role, Counts(kept=len(prompts) - len(worth)))
        return worth

    def _record_context(self) -> None:
        context = self._server.report().context_tokens if self._server else None
        if context:
            # Without the record, a later run only starts the server to find the context out.
            with suppress(StoreError):
                self._known_context.record(context)

    @property
    def _is_running_low(self) -> bool:
        backlog = self._loop.backlog
        return backlog < _QUEUED_PROMPTS + self._loop.concurrency and backlog * self._mean_prompt_bytes < _QUEUED_BYTES

    def _collect(
        self, job: Job, waiting: dict[str, Prompt], queue: ResultQueue, keep: Callable[[list[Answer]], None]
    ) -> int:
        """Store a job's answers as they arrive, and return how many of its prompts have an answer in the end."""
        partition = self._prompts.partition(job.shard)
        unsaved: list[Answer] = []
        answered = job.size - len(waiting)
        is_over = False
        try:
            while not is_over:
                is_over = queue.done.wait(_TICK_SECONDS) or self._loop.has_halted
                arrived = queue.take()
                if arrived and self._server:
                    arrived = with_server_report(arrived, self._server.report())
                unsaved += arrived
                is_due = unsaved and time.time() - unsaved[0].created_at / 1e6 >= SAVE_SECONDS
                saved: list[Answer] = []
                if unsaved and (is_due or is_over or self._stop.is_set or self._loop.is_full):
                    self._save(partition, unsaved)
                    self._loop.losses.on_saved(len(unsaved))
                    saved = unsaved
                    unsaved = []
                self._rejections.extend((partition, answer) for answer in arrived if answer.outcome == "rejected")
                pairs = [(waiting.pop(answer.key), answer) for answer in arrived if answer.outcome != "discarded"]
                # A reply that a lowered limit has cut still counts if asking again has brought no other.
                keep([new for prompt, new in pairs if new.outcome == "reply" or not job.has_cut_reply(prompt.index)])
                self._report(job, pairs, arrived)
                answered += sum(answer.outcome in ("reply", "rejected") for answer in arrived)
                # The answers take up memory until they are reported as well.
                queue.on_saved(saved)
        except StoreError as error:
            self._stop.request(f"{error}.")
            raise
        except BaseException:
            self._stop.request(f"The answers for {job.shard.title} could not be kept.")
            raise
        finally:
            self._open_jobs.release()
        if queue.done.is_set():
            # A prompt that still waits although its queue is done has kept its stored reply.
            answered += len(waiting)
        return answered

    def review_answers(self) -> bool:
        """Record the rejections that turn out to be the endpoint's fault as failures, which a resume asks again.

        Returns True if the store now has another outcome for some prompt than the one that arrived.
        """
        if not self._needs_review:
            return False
        self._needs_review = False
        self._breaker.on_finish()
        doubted_replies = self._answer_writer.settle_doubts()
        self._progress.add(self._model.role, Counts(failed=doubted_replies))
        withdrawn: dict[Partition, list[Answer]] = defaultdict(list)
        for partition, answer in [entry for entry in self._rejections if self._breaker.doubts(entry[1].key)]:
            # The cost stays with the first record, so that it is billed once.
            failure = without_cost(answer)._replace(outcome="failed")
            withdrawn[partition].append(failure._replace(answer_id=new_answer_id(), created_at=answer.created_at + 1))
        if withdrawn:
            self._rejections.clear()
        for partition, failures in withdrawn.items():
            self._save(partition, failures)
            self._progress.add(self._model.role, Counts(failed=len(failures)))
        return bool(withdrawn or doubted_replies)

    def _save(self, partition: Partition, answers: list[Answer]) -> None:
        with self._loop.saving():
            self._note_outage(answers)
            self._answer_writer.save(partition, answers)
            if any(answer.outcome == "reply" or answer.limiting_context for answer in answers):
                self._record_context()

    def _note_outage(self, answers: list[Answer]) -> None:
        later = (answer for answer in answers if answer.created_at >= self._loop.first_outage_at)
        if not self._has_noted_outage and any(answer.outcome == "reply" for answer in later):
            note_replies_after_outage(self._prompts.run, self._model, self._control)
            self._has_noted_outage = True

    def _report(self, job: Job, pairs: list[tuple[Prompt, Answer]], answers: list[Answer]) -> None:
        shard = job.shard
        protocol = self._prompts.run.manifest.protocol
        score = scorer_for(benchmark_named(shard.benchmark), shard.subset, protocol, self._model.settings)
        marks = [score(prompt.row, answer).values["acc"] for prompt, answer in pairs if prompt.row.target]
        counts = counts_of(answers, self._model)._replace(scored=len(marks), correct=int(sum(marks)))
        self._progress.add(self._model.role, counts)
        self._progress.concurrency_by_role[self._model.role] = self._loop.concurrency


def counts_of(answers: Sequence[Answer], model: Model) -> Counts:
    bill = Bill(answers)
    usage = bill.usage(None)
    failed = sum(answer.outcome == "failed" for answer in answers)
    tokens = usage.prompt_tokens + usage.completion_tokens
    asked = sum(answer.outcome != "discarded" for answer in answers)
    replies = sum(answer.outcome == "reply" for answer in answers)
    return Counts(asked=asked, failed=failed, tokens=tokens, dollars=bill.dollars(model.price), replies=replies)


class AnswerWriter:
    """Writes a model's answers to the store."""

    def __init__(self, store: Store, model: Model, stop: Stop, thinking: ThinkingCheck | None = None) -> None:
        self._store = store
        self._model = model
        self._stop = stop
        self._has_epoch = False
        self._thinking = thinking
        self._doubted: list[tuple[Partition, Answer]] = []
        """The doubted replies. With more than these, the doubt is never lifted."""
        self._doubted_count = 0
        self._lock = threading.Lock()

    def save(self, partition: Partition, answers: Sequence[Answer]) -> None:
        """Write answers. A reply of thinking alone is written as a failure for as long as it is in doubt."""
        records = []
        for answer in answers:
            if answer.outcome == "reply" and self._thinking and self._thinking.doubts(answer):
                self._note_doubt(partition, answer)
                records.append(answer._replace(outcome="failed", error="the reply has only reasoning, and no content"))
            else:
                records.append(answer)
        self._write_with_retries(partition, records)

    def settle_doubts(self) -> int:
        """Write the doubted replies as replies if the doubt is lifted, and return how many stay failures otherwise.

        Both records of an answer have its id, so it is billed once.
        """
        with self._lock:
            doubted = self._doubted
            count = self._doubted_count
            self._doubted = []
            self._doubted_count = 0
        if not (self._thinking and self._thinking.is_cleared):
            return count
        for partition, reply in doubted:
            self._write_with_retries(partition, [reply])
        return 0

    def _note_doubt(self, partition: Partition, answer: Answer) -> None:
        with self._lock:
            self._doubted_count += 1
            if len(self._doubted) < FIRST_REPLIES:
                self._doubted.append((partition, answer))

    def _write_with_retries(self, partition: Partition, answers: Sequence[Answer]) -> None:
        """Write answers, trying again for a while: they are paid for, and a full disk may yet be freed."""

        def warn_once(state: RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                log.warning("%s. Trying again for %d s.", state.outcome.exception(), SAVE_RETRY_SECONDS)

        Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, StoreError) and not self._stop.is_urgent),
            stop=stop_after_delay(SAVE_RETRY_SECONDS),
            wait=wait_fixed(1),
            before_sleep=warn_once,
            reraise=True,
        )(self._write, partition, answers)

    def _write(self, partition: Partition, answers: Sequence[Answer]) -> None:
        if not self._has_epoch and any(answer.outcome == "reply" for answer in answers):
            record_epoch(self._store, self._model.record, self._model.epoch)
            self._has_epoch = True
        write_answers(self._store, partition, answers)


@contextmanager
def recording_losses(
    prompts: Prompts, losses: Losses, budget: Budget, first_requests: int, mean_prompt_bytes: float
) -> Iterator[None]:
    """Write the record before the first request, keep it up to date, and leave it exact, or remove an empty one."""
    run = prompts.run
    model = prompts.model
    is_over = threading.Event()
    path = new_loss_path(run.id)
    began_at = time.time_ns() // 1000
    owner = LossRecord(role=model.role, model=model.record.folder, part=run.config.part, began_at=began_at)

    def record_for(at_risk: int) -> LossRecord:
        usual = losses.usual_tokens(mean_prompt_bytes)
        lost = losses.lost_tokens
        return owner.model_copy(
            update={
                "requests": losses.lost_requests + at_risk,
                "prompt_tokens": lost.prompt + at_risk * usual.prompt,
                "completion_tokens": lost.reply + at_risk * usual.reply,
                "markup": budget.markups[model.role],
            }
        )

    def write(record: LossRecord) -> LossRecord:
        losses.recorded = min(losses.recorded, record.requests)
        run.store.put_record(path, record)
        losses.recorded = record.requests
        return record

    def keep_up(written: LossRecord) -> None:
        recent: deque[int] = deque(maxlen=round(_REVISION_SECONDS / _LOSS_TICK_SECONDS))
        revised_at = time.monotonic()
        while not is_over.wait(_LOSS_TICK_SECONDS):
            recent.append(losses.at_risk)
            is_tight = recent[-1] >= _NEARLY_FULL * (written.requests - losses.lost_requests)
            is_dearer = budget.markups[model.role] > written.markup
            if is_tight or is_dearer or time.monotonic() - revised_at > _REVISION_SECONDS:
                revised_at = time.monotonic()
                wanted = record_for(math.floor(_HEADROOM * max(recent)) + 1)
                is_far_off = (
                    not 0.8 * written.completion_tokens <= wanted.completion_tokens <= written.completion_tokens
                )
                if wanted != written and (is_tight or is_dearer or is_far_off):
                    # The writer of answers reports a store that fails.
                    with suppress(StoreError):
                        written = write(wanted)

    first = write(record_for(first_requests))
    keeper = on_a_thread(lambda: keep_up(first))
    try:
        yield
    finally:
        is_over.set()
        keeper.result()
        with suppress(StoreError):
            if not write(record_for(losses.at_risk).model_copy(update={"is_final": True})).requests:
                run.store.delete([path])
