"""Ask the missing rows of each shard, and checkpoint what arrives."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from rolleval.benchmarks.base import Row
from rolleval.benchmarks.catalog import benchmark_named
from rolleval.errors import StoreError
from rolleval.inference.endpoint import API_CONCURRENCY, API_TIMEOUT_SECONDS, Endpoint
from rolleval.inference.guard import Guard
from rolleval.inference.keys import AnswerKeys
from rolleval.inference.local.server import local_endpoint
from rolleval.inference.pump import Batch, Pump
from rolleval.inference.retries import Request, Resolution
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.plan import Job, Plan
from rolleval.pipeline.prepare import api_key_of
from rolleval.pipeline.shards import load_questions
from rolleval.scoring.grading import grade
from rolleval.store.answers import Answer, Shelf, new_answer_id, write_answers
from rolleval.store.epochs import record_epoch
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, canonical_json

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 2.0
MAX_OPEN_JOBS = 64

_TICK_SECONDS = 0.25
_STORE_PATIENCE_SECONDS = 90
_QUEUED_ROWS = 1000
_WITHDRAWN_ROWS = 10_000


@contextmanager
def open_asker(store: Store, manifest: Manifest, plan: Plan, attempt: Attempt) -> Iterator["Asker"]:
    """A local model's server runs for as long as this is open."""
    config = attempt.config
    with ExitStack() as stack:
        if manifest.model.weights:
            attempt.progress.phase = "loading"
            server = local_endpoint(manifest.model.weights, config, plan.longest_prompt_bytes, attempt.stop)
            endpoint = stack.enter_context(server)
        else:
            endpoint = Endpoint(
                base_url=config.api_url or "",
                model=config.model,
                api_key=api_key_of(config),
                concurrency=config.concurrency or API_CONCURRENCY,
                timeout=config.timeout or API_TIMEOUT_SECONDS,
                max_retries=config.max_retries,
            )
        endpoint = replace(endpoint, is_chat=manifest.kind == "chat")
        guard = Guard(
            endpoint,
            attempt.stop,
            reused=plan.reused.total(),
            reused_bytes=plan.reused_prompt_bytes,
            to_ask=plan.to_ask,
        )
        pump = stack.enter_context(Pump(endpoint, manifest.settings, guard, attempt.stop))
        asker = Asker(store, manifest, attempt, pump, queued_rows=_QUEUED_ROWS + endpoint.concurrency)
        attempt.progress.begin_asking(plan.to_ask)
        yield asker
    guard.on_finish()
    if attempt.stop.has_withdrawn_rows:
        asker.withdraw_rejections()


class Asker:
    """`ask` runs in one thread for each open job, which also writes that job's checkpoints."""

    def __init__(self, store: Store, manifest: Manifest, attempt: Attempt, pump: Pump, queued_rows: int) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = AnswerKeys(manifest)
        self._settings = canonical_json(manifest.settings.as_request())
        self._stop = attempt.stop
        self._progress = attempt.progress
        self._pump = pump
        self._queued_rows = queued_rows
        self._open_jobs = threading.Semaphore(MAX_OPEN_JOBS)
        self._turn = threading.Semaphore(1)
        self._has_epoch = False
        self._done: set[int] = set()
        self._recent: deque[tuple[Shelf, Answer]] = deque(maxlen=_WITHDRAWN_ROWS)

    @property
    def is_running_low(self) -> bool:
        return self._pump.backlog < self._queued_rows

    def wait_for_room(self) -> bool:
        """Call before each `ask`. Jobs open in order, and only as the queue runs low. False after a stop."""
        for semaphore in (self._open_jobs, self._turn):
            while not semaphore.acquire(timeout=_TICK_SECONDS):
                if self._stop.is_set:
                    return False
        while not self.is_running_low and not self._stop.wait(0.01):
            pass
        return not self._stop.is_set

    def ask(self, job: Job) -> int:
        """Returns how many rows came to an end. All of them are in the store by then."""
        try:
            batch, rows = self._submit(job)
            asked = self._collect(job, batch, rows)
            self._done.add(job.shard.number)
            return asked
        finally:
            self._open_jobs.release()

    def stop_unless_done(self, job: Job, _: object) -> None:
        """For when a job's task has ended. Asking Prefect how it ended may cost a request."""
        if job.shard.number not in self._done:
            self._stop.request(f"The task for {job.shard.title} failed.")

    def withdraw_rejections(self) -> None:
        """Record the latest rejections again as failures, so that a resume asks those rows."""
        by_shelf: dict[Shelf, list[Answer]] = defaultdict(list)
        for shelf, answer in self._recent:
            later = answer.created_at + 1
            by_shelf[shelf].append(answer._replace(answer_id=new_answer_id(), outcome="failed", created_at=later))
        for shelf, answers in by_shelf.items():
            self._save(shelf, answers)

    def _submit(self, job: Job) -> tuple[Batch, dict[str, Row]]:
        questions = load_questions(self._store, job.shard, self._keys)
        missing = [(place, questions[place]) for place in job.missing_rows()]
        # In this order, prompts that start alike follow one another and hit the server's prefix cache.
        missing.sort(key=lambda entry: [message["content"] for message in entry[1].messages])
        benchmark = benchmark_named(job.shard.benchmark)
        batch = self._pump.submit(
            [
                Request(
                    question.key,
                    question.messages,
                    choices=benchmark.valid_replies(question.row.letters) if self._manifest.settings.constrain else (),
                    was_rejected_earlier=bool(job.rejected_earlier >> place & 1),
                )
                for place, question in missing
            ]
        )
        self._turn.release()
        return batch, {question.key: question.row for _, question in missing}

    def _collect(self, job: Job, batch: Batch, rows: dict[str, Row]) -> int:
        benchmark, shelf = benchmark_named(job.shard.benchmark), job.shard.shelf
        unsaved: list[Answer] = []
        is_over = False
        while not is_over:
            is_over = batch.done.wait(_TICK_SECONDS) or self._pump.has_halted
            arrived = [self._answer(batch.arrived.popleft()) for _ in range(len(batch.arrived))]
            unsaved += arrived
            is_due = unsaved and time.time() - unsaved[0].created_at / 1e6 >= CHECKPOINT_SECONDS
            if unsaved and (is_due or is_over or self._stop.is_set):
                self._save(shelf, unsaved)
                unsaved = []
            self._recent.extend((shelf, answer) for answer in arrived if answer.outcome == "rejected")
            self._progress.add([grade(benchmark, rows.pop(a.key), a) for a in arrived], self._pump.retries)
        return job.size - len(rows)

    def _answer(self, resolution: Resolution) -> Answer:
        return Answer(
            key=resolution.key,
            answer_id=new_answer_id(),
            outcome=resolution.outcome,
            error=resolution.error,
            **vars(resolution.completion),
            kind=self._manifest.kind,
            settings=self._settings,
            sent=canonical_json(resolution.sent),
            repeat=0,
            epoch=self._manifest.epoch,
            run_id=self._manifest.run_id,
            created_at=resolution.finished_at,
            seconds=resolution.seconds,
            attempts=resolution.attempts,
        )

    def _save(self, shelf: Shelf, answers: list[Answer]) -> None:
        """These answers are paid for, so a store that is away is waited for. No new row is asked meanwhile."""
        deadline = time.monotonic() + _STORE_PATIENCE_SECONDS
        has_warned = False
        with self._pump.saving():
            while True:
                try:
                    if not self._has_epoch and any(answer.outcome == "reply" for answer in answers):
                        record_epoch(self._store, self._manifest)
                        self._has_epoch = True
                    return write_answers(self._store, shelf, answers)
                except StoreError as error:
                    if time.monotonic() > deadline or self._stop.is_urgent:
                        raise
                    if not has_warned:
                        log.warning("%s. Trying again for %d s.", error, _STORE_PATIENCE_SECONDS)
                        has_warned = True
                    time.sleep(1)
