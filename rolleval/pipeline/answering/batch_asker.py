"""Get answers through a provider's Batch API: submit what is missing, wait, and store what comes back."""

import asyncio
import hashlib
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from openai.types import Batch

from rolleval import providers
from rolleval.control import Control, Counts, Stop
from rolleval.models import batch_api, batch_format
from rolleval.models.batch_api import BatchApi, BatchApiError
from rolleval.models.batch_format import request_line
from rolleval.models.client import ChatClient, Exchange
from rolleval.models.dialect import Dialect, PromptNeeds
from rolleval.models.model import CacheKeys, Model, Prompt, as_one_text
from rolleval.models.prices import CostCap, learn_markup
from rolleval.models.rate_limits import tokens_in
from rolleval.models.responses import Cause, Completion, Fault, reinterpret_without_quotes
from rolleval.models.retries import WITNESSES, AnswerMaker, CircuitBreaker, as_row_refusal
from rolleval.pipeline.answering.direct_asker import AnswerWriter, counts_of
from rolleval.pipeline.answering.plan import Plan, make_plan, prompts_to_ask
from rolleval.processes.runtime import on_a_thread
from rolleval.secrets import is_same_url
from rolleval.store.answers import Answer, Partition, record_epoch
from rolleval.store.batches import BatchLedger, Group, Order, Receipt
from rolleval.store.manifest import canonical_json
from rolleval.text import counted, duration, excerpt

log = logging.getLogger(__name__)

# Few rounds may pass without progress, since each may take a day.
_MOST_IDLE_ROUNDS = 3
_LONGEST_POLL_SECONDS = 60
_TICK_SECONDS = 0.1
_UNSAVED_CHARS = 16 << 20
_CHARS_AN_ANSWER = 1000

_LONGEST_PAUSE_SECONDS = 300
# OpenAI's batches have ended or expired by then. Azure's never expire, so the wait goes on while one of them is open.
_LONGEST_WAIT_SECONDS = 25 * 3600

Result = tuple[str, Completion | Fault, Prompt | None]


class _BatchRequest(NamedTuple):
    partition: Partition
    prompt: Prompt
    sent: dict[str, Any]
    most_dollars: float


@contextmanager
def open_batch_asker(plan: Plan, control: Control) -> Iterator["BatchAsker"]:
    with closing(BatchApi(plan.prompts.model, control.stop)) as api:
        yield BatchAsker(plan, api, control)


def collect_ended_batches(plan: Plan, orders: dict[str, Order], stop: Stop) -> list[str]:
    """Store the results of those orders whose batches have ended, and return the ids of the other batches.

    Nothing is submitted or waited for. If the Batch API cannot tell, the run is stopped.
    """
    # What went wrong inside a batch must not stop a run that can ask those rows directly.
    control = Control()
    with closing(BatchApi(plan.prompts.model, stop)) as api:
        try:
            return BatchAsker(plan, api, control).collect_ended(orders)
        except BatchApiError as error:
            words = error.fault.message.rstrip(".")
            loss = control.stop.reason if error.fault.status == 404 else None
            stop.request(loss or f"Some rows are in a batch that cannot be collected: {words}.")
            return []


class BatchAsker:
    """Works in rounds: submit what is missing, collect the results, and plan again."""

    def __init__(self, plan: Plan, api: BatchApi, control: Control) -> None:
        self._prompts = plan.prompts
        self._api = api
        self._control = control
        self._stop = control.stop
        self._store = plan.prompts.run.store
        self._run_id = plan.prompts.run.id
        self._model = plan.prompts.model
        self._keys = CacheKeys(self._model)
        self._ledger = BatchLedger(self._store, self._keys.partition("", ""))
        self._answers = AnswerMaker(self._model, self._run_id)
        self._client = ChatClient(self._model, Dialect(self._model.settings, self._model.kind, streams=False))
        self._dialect = self._client.dialect
        self._has_probed = False
        self._breaker = CircuitBreaker(self._model, plan.workload(), self._stop)
        self._answer_writer = AnswerWriter(self._store, self._model, self._stop, self._breaker.thinking)
        self._plan = plan
        self._cap = CostCap.of(self._model, control)
        self._awaited: dict[str, tuple[Order, str]] = {}
        """The orders that are being waited for, with the ids of their batches, by the order's name."""
        self._queue = BatchQueue(api, self._stop)
        self._kept_keys: set[str] = set()
        """The prompts that are not sent, since the limit that cut their stored replies still stands."""
        self._rejected_earlier: set[str] = set()
        self._ended_batches = 0
        """A batch's results have no order, so this stands for the position of them all in the order of sending."""
        self._has_explained_rounds = False
        self._idle_rounds = 0
        """The rounds in a row that have neither answered a row nor taught us a setting or a limit."""

    def ask(self, plan: Plan) -> None:
        self._idle_rounds = 0
        most_idle = min(_MOST_IDLE_ROUNDS, self._model.limits.max_retries + 1)
        try:
            while plan.to_ask > len(self._kept_keys) and self._idle_rounds < most_idle:
                self._submit(plan)
                self._collect()
                rest = make_plan(self._prompts, plan.shards, self._control)
                if not rest:
                    return
                self._idle_rounds = 0 if rest.to_ask < plan.to_ask else self._idle_rounds + 1
                plan = rest
        except BatchApiError as error:
            is_wrong = error.fault.cause in (Cause.KEY, Cause.KEY_COMMAND, Cause.MODEL) or not self._api.has_answered
            self._stop.request(
                f"The Batch API at {self._model.api_url} failed: {error.fault.message.rstrip('.')}."
                + (" Check the key, and that this provider has a Batch API." if is_wrong else ""),
                is_bad_input=is_wrong and error.fault.cause is not Cause.QUOTA,
            )

    def collect_ended(self, orders: dict[str, Order]) -> list[str]:
        """Look once at each order's batch, and return the ids of those that have not ended."""
        batches = (self._look_at(name, *entry) for name, entry in self._with_batch_ids(orders).items())
        return [batch.id for batch in batches if batch.status not in batch_api.ENDED]

    def _submit(self, plan: Plan) -> None:
        self._plan = plan
        self._control.progress.phase = "waiting"
        under_way = self._under_way({self._prompts.partition(job.shard) for job in plan.jobs})
        answered = None if self._has_probed or under_way else self._probe(plan)
        requests = (request for request in self._requests(plan, under_way) if request.prompt.key != answered)
        for input_file in input_files(requests, self._api, self._model, self._queue.most_requests):
            order = Order(
                base_url=self._model.api_url or "",
                input_file_id=self._api.upload(input_file.file),
                run_id=self._run_id,
                most_dollars=input_file.most_dollars,
                groups=list(input_file.groups.values()),
            )
            # With the epoch recorded, the same command without --fresh goes on with this batch.
            record_epoch(self._store, self._model.record, self._model.epoch)
            name = self._ledger.add(order)
            batch = self._create(name, order)
            if not batch:
                return
            self._ledger.note_created(name, Receipt(batch_id=batch.id, status=batch.status))
            self._awaited[name] = (order, batch.id)
            log.info("Submitted %s as batch %s.", counted(input_file.requests, "request"), batch.id)
            if self._queue.takes_one_batch or self._stop.is_set:
                return

    def _probe(self, plan: Plan) -> str | None:
        """Ask one row directly, to learn the settings that the model refuses, which a batch would take a day to show.

        Returns the row's cache key if it was answered. A fault is ignored, since some deployments take only batches.
        """
        self._has_probed = True
        job = plan.jobs[0]
        prompt = prompts_to_ask(self._prompts, job)[0]
        if self._cap and self._cap.most_for(prompt.size, prompt.max_tokens) > self._control.budget.left:
            return None

        async def ask() -> Exchange:
            async with self._client:
                return await self._client.ask(prompt)

        asking = on_a_thread(lambda: asyncio.run(ask()))
        while not wait([asking], _TICK_SECONDS).done:
            if self._stop.is_urgent or time.monotonic() > self._stop.waits_until:
                return None
        outcome, sent, _ = asking.result()
        if isinstance(outcome, Fault) or outcome.is_filtered:
            return None
        self._is_final(outcome, sent, prompt)
        answer = self._answers.answer(prompt.key, prompt.repeat, prompt.max_tokens, outcome, sent)
        self._save({self._prompts.partition(job.shard): [answer]})
        return prompt.key

    def _create(self, name: str, order: Order) -> Batch | None:
        """Create a batch, or return None if the queue has no room, which Azure says at once."""
        try:
            return self._api.create(order.input_file_id)
        except BatchApiError as error:
            if not (error.fault.is_refusal and providers.BATCH_QUEUE_FULL.search(error.fault.message)):
                raise
            self._ledger.note_collected(name, Receipt(batch_id=None, status="never created"))
            self._on_full_queue(order, error.fault.message)
            return None

    def _on_full_queue(self, order: Order, words: str) -> None:
        self._idle_rounds = -1
        self._queue.on_refusal(order, words, has_our_batches=bool(self._awaited))

    def _requests(self, plan: Plan, under_way: dict[str, tuple[Order, str]]) -> Iterator[_BatchRequest]:
        """Yield the plan's prompts that are in no batch yet, for as long as the cap covers the most they can cost."""
        names = {key: name for name, (order, _) in under_way.items() for key in order.cache_keys}
        # A round ends only when all its batches have, so what is reserved here is needed for this round alone.
        left = self._control.budget.left - sum(order.most_dollars for order, _ in under_way.values())
        has_begun = False
        for job in plan.jobs:
            partition = self._prompts.partition(job.shard)
            for prompt in prompts_to_ask(self._prompts, job):
                if job.rejected_earlier >> prompt.index & 1:
                    self._rejected_earlier.add(prompt.key)
                name = names.get(prompt.key)
                if name:
                    if name not in self._awaited:
                        log.info("Re-attaching to batch %s.", under_way[name][1])
                    self._awaited[name] = under_way[name]
                    continue
                if not self._dialect.is_worth_sending(prompt):
                    self._control.progress.add(self._model.role, Counts(kept=prompt.key not in self._kept_keys))
                    self._kept_keys.add(prompt.key)
                    continue
                most = self._cap.most_for(prompt.size, prompt.max_tokens, is_batched=True) if self._cap else 0.0
                if self._cap and most > left:
                    if not has_begun and not under_way:
                        self._cap.stop_the_run(most)
                    elif not self._has_explained_rounds:
                        self._has_explained_rounds = True
                        log.warning(
                            "--max-cost covers only some rows at the most that they can cost, so the rest follow in "
                            "further rounds, each of which may take a day. A lower %s makes the rounds larger.",
                            self._model.flag("max_tokens"),
                        )
                    self._awaited |= under_way
                    return
                has_begun = True
                left = left - most
                yield _BatchRequest(partition, prompt, self._dialect.settings_for(prompt), most)

    def _store_results(self, order: Order, batch: Batch) -> None:
        self._ended_batches += 1
        groups = {key: group for group in order.groups for key in group.prompt_bytes}
        unsaved: dict[Partition, list[Answer]] = defaultdict(list)
        chars = 0
        constrains = self._model.settings.constrain
        # Only replies are paid for, so only the output file is checked for completeness.
        replies = batch.request_counts.completed if batch.request_counts else 0
        files = ((batch.output_file_id, replies), (batch.error_file_id, 0))
        results = (result for file_id, count in files if file_id for result in self._api.results(file_id, count))
        for key, outcome, prompt in review_results(results, self._plan):
            group = groups.pop(key, None)
            if not group:
                continue
            choices = tuple(group.sent.get("structured_outputs", {}).get("choice", ())) if constrains else ()
            demands = prompt or PromptNeeds(group.prompt_bytes[key], choices, group.max_tokens, key)
            if not self._is_final(outcome, group.sent, demands):
                continue
            # The id follows from the batch, so a result that is collected again after a kill is still one answer.
            answer_id = hashlib.sha256(f"{batch.id} {key}".encode()).hexdigest()[:16]
            answer = self._answers.answer(key, group.repeat, group.max_tokens, outcome, group.sent, batch_id=batch.id)
            partition = self._keys.partition(group.family, group.subset)
            unsaved[partition].append(answer._replace(answer_id=answer_id))
            # Errors are small, so they wait until the circuit breaker has judged them.
            if answer.outcome == "reply":
                chars += _CHARS_AN_ANSWER + len(answer.reply or "") + len(answer.reasoning or "")
            if chars > _UNSAVED_CHARS:
                self._save(unsaved)
                chars = 0
        self._breaker.on_finish()
        self._save(unsaved)
        self._answer_writer.settle_doubts()

    def _save(self, unsaved: dict[Partition, list[Answer]]) -> None:
        for partition, answers in unsaved.items():
            doubts = self._breaker.doubts
            answers[:] = [
                a._replace(outcome="failed") if a.outcome == "rejected" and doubts(a.key) else a for a in answers
            ]
            self._answer_writer.save(partition, answers)
            counts = counts_of(answers, self._model)
            self._control.budget.spend(counts.dollars)
            learn_markup(self._control.budget, self._model, answers)
            # A failed row goes into the next round, and is counted when it ends there.
            self._control.progress.add(self._model.role, counts._replace(asked=counts.asked - counts.failed, failed=0))
        unsaved.clear()

    def _collect(self) -> None:
        began = time.monotonic()
        reported: dict[str, str] = {}
        while self._awaited:
            for name, (order, batch_id) in list(self._awaited.items()):
                batch = self._look_at(name, order, batch_id)
                if batch.status in batch_api.ENDED:
                    del self._awaited[name]
                    self._heed_ending(order, batch, was_watched=name in reported)
                state = _state_of(batch)
                if reported.get(name) != state:
                    log.info("Batch %s is %s.", batch_id, state)
                    reported[name] = state
            if self._awaited and self._stop.wait(min(_LONGEST_POLL_SECONDS, 0.5 + (time.monotonic() - began) / 10)):
                log.warning("The provider goes on with what was submitted, and a resume collects it.")
                return

    def _look_at(self, name: str, order: Order, batch_id: str) -> Batch:
        """Fetch a batch's state. If it has ended, store its results and close its order."""
        with self._explaining_a_loss(name, batch_id):
            batch = self._api.retrieve(batch_id)
            if batch.status in batch_api.ENDED:
                self._store_results(order, batch)
                self._ledger.note_collected(name, Receipt(batch_id=batch_id, status=batch.status))
        return batch

    @contextmanager
    def _explaining_a_loss(self, name: str, batch_id: str) -> Iterator[None]:
        """Explain a missing batch. Another account's API key gets the same 404, so only the user can say it is gone."""
        try:
            yield
        except BatchApiError as error:
            if error.fault.status == 404:
                self._stop.request(
                    f"The provider does not have batch {batch_id} or its results: {error.fault.message.rstrip('.')}. "
                    "Use the key that submitted it. If it is gone for good, delete "
                    f"{self._store.locate(self._ledger.order_path(name))} to submit its rows again."
                )
            raise

    def _under_way(self, partitions: set[Partition]) -> dict[str, tuple[Order, str]]:
        orders = {}
        for name, order in self._ledger.open_orders().items():
            is_relevant = any(self._keys.partition(group.family, group.subset) in partitions for group in order.groups)
            if is_relevant and is_same_url(order.base_url, self._model.api_url or ""):
                orders[name] = order
        return self._with_batch_ids(orders)

    def _with_batch_ids(self, orders: dict[str, Order]) -> dict[str, tuple[Order, str]]:
        """Pair each order with the id of its batch. An order whose batch was never created is closed."""
        found = {}
        for name, order in orders.items():
            batch_id = self._ledger.batch_id(name)
            if not batch_id:
                batch = self._api.find(order.input_file_id)
                if not batch:
                    self._ledger.note_collected(name, Receipt(batch_id=None, status="never created"))
                    continue
                batch_id = batch.id
                self._ledger.note_created(name, Receipt(batch_id=batch_id, status=batch.status))
            found[name] = (order, batch_id)
        return found

    def _is_final(self, outcome: Completion | Fault, sent: dict[str, Any], prompt: Prompt | PromptNeeds) -> bool:
        """Tell whether to store an outcome, rather than send its prompt in the next batch with other settings."""
        if isinstance(outcome, Completion):
            self._breaker.on_reply(prompt.size, self._ended_batches)
            self._breaker.thinking.on_reply(outcome)
            self._dialect.on_reply(prompt.key, sent)
            if outcome.completion_tokens is None and self._cap:
                self._cap.stop_without_usage()
        elif not outcome.is_refusal:
            self._breaker.on_fault(outcome, 0)
        elif self._dialect.adapt(outcome.own_words, sent, prompt):
            self._idle_rounds = -1
            return False
        else:
            # An error file holds the refusals together, so their coming in a row means nothing.
            self._breaker.on_rejection(outcome, prompt.size, was_rejected_earlier=True)
            if outcome.cause is Cause.REQUEST and prompt.key not in self._rejected_earlier:
                self._breaker.on_unexplained_rejection(outcome, prompt.key, self._ended_batches)
        return True

    def _heed_ending(self, order: Order, batch: Batch, *, was_watched: bool) -> None:
        errors = (batch.errors and batch.errors.data) or []
        words = self._api.credentials.hidden(errors[0].message or "") if errors else "it gave no reason"
        if any(providers.BATCH_QUEUE_FULL.search(f"{error.code} {error.message}") for error in errors):
            self._on_full_queue(order, excerpt(words))
        elif batch.status == "failed":
            reason = f"The provider refused batch {batch.id}: {excerpt(words).rstrip('.')}."
            self._stop.request(reason, is_bad_input=not self._breaker.replies)
        elif batch.status == "cancelled" and was_watched:
            self._stop.request(f"Batch {batch.id} was cancelled. What it had finished is stored.")
        else:
            self._queue.on_accepted()


@dataclass
class InputFile:
    file: IO[bytes]
    groups: dict[tuple[Partition, str, int, int], Group] = field(default_factory=dict)
    requests: int = 0
    most_dollars: float = 0.0

    def add(self, request: _BatchRequest, line: bytes) -> None:
        name = (request.partition, canonical_json(request.sent), request.prompt.repeat, request.prompt.max_tokens)
        if name not in self.groups:
            self.groups[name] = Group(
                family=request.partition.family,
                subset=request.partition.subset,
                sent=request.sent,
                repeat=request.prompt.repeat,
                max_tokens=request.prompt.max_tokens,
                prompt_bytes={},
            )
        self.groups[name].prompt_bytes[request.prompt.key] = request.prompt.size
        self.file.write(line)
        self.requests += 1
        self.most_dollars += request.most_dollars


def input_files(
    requests: Iterable[_BatchRequest], api: BatchApi, model: Model, most_requests: int
) -> Iterator[InputFile]:
    """Pack requests into input files on disk, each valid until the next is taken. A `custom_id` is a cache key."""
    with tempfile.TemporaryFile() as file:
        current = InputFile(file)
        for request in requests:
            line = request_line(model, request.prompt.key, model.request_body(request.prompt.messages, request.sent))
            if current.requests and (
                current.requests >= most_requests or file.tell() + len(line) > batch_format.MOST_BYTES
            ):
                yield current
                file.seek(0)
                file.truncate()
                current = InputFile(file)
            current.add(request, line)
        if current.requests:
            yield current


def _state_of(batch: Batch) -> str:
    counts = batch.request_counts
    done = (
        f": {counts.completed:,} of {counts.total:,} done, {counts.failed:,} failed" if counts and counts.total else ""
    )
    return excerpt(batch.status.replace("_", " "), 40) + done


class BatchQueue:
    """Fit batches into an account's queue, which takes only so many tokens, and which other jobs may hold."""

    def __init__(self, api: BatchApi, stop: Stop) -> None:
        self.most_requests = batch_format.MOST_REQUESTS
        self.takes_one_batch = False
        """The queue has been full, so a batch is submitted only when the one before it has ended."""
        self._api = api
        self._stop = stop
        self._held_since: float | None = None

    def on_refusal(self, order: Order, words: str, *, has_our_batches: bool) -> None:
        """Make the next batch smaller if this one was too large by itself, and otherwise wait for room."""
        self.takes_one_batch = True
        sizes = [size for group in order.groups for size in group.prompt_bytes.values()]
        stated = providers.BATCH_QUEUE_TOKENS.search(words)
        # The share is a guess, so only one far from the whole queue settles the matter.
        share = tokens_in(sum(sizes)) / max(1, int(stated[1].replace(",", ""))) if stated else 1.0
        if has_our_batches:
            return
        if len(sizes) > 1 and (share > 1 or (share > 0.5 and not self._api.has_open_batches())):
            self.most_requests = max(1, int(len(sizes) / max(2, 1.25 * share)))
        else:
            self._wait(words)

    def on_accepted(self) -> None:
        if self._held_since is not None:
            # The refusals so far say nothing about the size of the queue.
            self.most_requests = batch_format.MOST_REQUESTS
            self._held_since = None
        elif self.takes_one_batch:
            self.most_requests = min(batch_format.MOST_REQUESTS, self.most_requests * 3 // 2 + 1)

    def _wait(self, words: str) -> None:
        if self._held_since is None:
            self._held_since = time.monotonic()
            log.warning("Other jobs hold the Batch API's queue. Waiting for room.")
        waited = time.monotonic() - self._held_since
        if waited > _LONGEST_WAIT_SECONDS and not self._api.has_open_batches():
            self._stop.request(f"The Batch API's queue has had no room for {duration(waited)}: {words.rstrip('.')}.")
        self._stop.wait(min(_LONGEST_PAUSE_SECONDS, 1 + waited / 2))


def review_results(results: Iterable[tuple[str, Completion | Fault]], plan: Plan) -> Iterator[Result]:
    """Yield each result with its cache key: first the replies, then the errors with their prompts if the plan has them.

    A fault of the account stays one only if several rows got it, or if no row got a reply.
    """
    errors: dict[str, Completion | Fault] = {}
    has_replies = False
    for key, outcome in results:
        if isinstance(outcome, Completion) and not outcome.error:
            has_replies = True
            yield key, outcome, None
        else:
            errors[key] = outcome
    of_account = {key: error for key, error in errors.items() if isinstance(error, Fault) and error.is_about_account}
    unquoted = list(_with_prompts(errors, plan))
    witnesses = sum(isinstance(error, Fault) and error.is_about_account for _, error, _ in unquoted)
    is_believed = witnesses >= WITNESSES or (witnesses > 0 and not has_replies)
    for key, error, prompt in unquoted:
        if is_believed:
            # A row that has the words of the real fault by chance is no more to blame than the others.
            yield key, of_account.get(key, error), prompt
        elif isinstance(error, Fault) and error.is_about_account:
            yield key, as_row_refusal(error) or replace(error, cause=Cause.TRANSIENT), prompt
        else:
            yield key, error, prompt


def _with_prompts(errors: dict[str, Completion | Fault], plan: Plan) -> Iterator[Result]:
    """Take each error out of `errors`, and interpret it anew if the plan has its prompt."""
    for job in plan.jobs:
        if not errors:
            return
        for prompt in prompts_to_ask(plan.prompts, job):
            if prompt.key in errors:
                yield (
                    prompt.key,
                    reinterpret_without_quotes(as_one_text(prompt.messages), errors.pop(prompt.key)),
                    prompt,
                )
    for key, outcome in errors.items():
        yield key, outcome, None
