"""Decide what follows each try: an answer, another try, a wait for an outage to end, or a stop of the run."""

import logging
import math
import os
import random
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rolleval import providers
from rolleval.control import Stop
from rolleval.models.model import Model, Prompt
from rolleval.models.prices import ListEntry, list_entry_of
from rolleval.models.responses import Cause, Completion, Fault
from rolleval.models.thinking_only import ThinkingCheck
from rolleval.results import StopKind, StopReason
from rolleval.store.answers import Answer, Outcome, new_answer_id
from rolleval.store.manifest import canonical_json
from rolleval.text import duration, excerpt

log = logging.getLogger(__name__)

SECONDS_A_RETRY = 18

_FAILURES_IN_A_ROW = 8
_FEWEST_FAILED_ROWS = 3
_NOTICE_SECONDS = 3
_LONGEST_GAP_SECONDS = 2.0

NEARLY_ALL = 0.9
RECENT_ROWS = 100
"""Doubtful rejections are judged over this many rows, and a run opens with this many of its shortest."""

WITNESSES = 3
"""A fault of the account is believed once this many rows have got it."""

_RETRIES_AFTER_ACCOUNT_FAULT = 2
# These statuses blame the account whatever their words, so they never make a row count as wrong.
_ACCOUNT_STATUSES = (401, 402, 407, 429)
_FIRST_ROWS = 40
_FEWEST_ROWS = 5
_UNLIKELY = 1e-3
_REMEMBERED_REJECTIONS = 1000
_ACCEPTABLE_SHARE = 0.1
_FAILED_IN_A_ROW = 32
_UNREACHABLE_SECONDS = 2
_FAILING_SECONDS = 8
LONGEST_RETRY_AFTER = 900

_STOPS: dict[Cause, tuple[StopKind, str]] = {
    Cause.KEY: ("key", "refused the key"),
    Cause.KEY_COMMAND: ("key_command", "got no key"),
    Cause.QUOTA: ("quota", "says that the quota or credit is spent"),
    Cause.MODEL: ("unknown_model", "does not serve this model"),
    Cause.NO_CHAT_TEMPLATE: ("no_chat_template", "has no chat template for this model"),
    Cause.RESPONSES_ONLY: ("responses_only", "has no chat route for this model, which needs the Responses API"),
    Cause.NO_LOGPROBS: ("no_logprobs", "gives no log-probabilities for this method"),
    Cause.URL: ("no_route", "has no such route for this model"),
}
"""The faults that stop a run, each with the kind of the stop and what the endpoint is said to have done."""

# A request that ran into its deadline or its size limit may have been billed, so it gets fewer tries.
_MOST_COSTLY_FAILURES = 3
_FIRST_WAIT_SECONDS = 0.05
_NEVER = 86400.0
_THROTTLED_SECONDS_A_RETRY = 12


@dataclass(slots=True)
class Tries:
    """One prompt, and how its tries have gone so far."""

    prompt: Prompt
    was_rejected_earlier: bool = False
    count: int = 0
    failures: int = 0
    costly_failures: int = 0
    replies_at_first_failure: int | None = None
    needs_full_limit: bool = False
    account_faults: int = 0
    first_account_fault: int | None = None
    """The position, in the order of sending, of the first try that got a fault of the account."""


class RetryPolicy:
    """Decides after each try whether the prompt is tried again, and informs the circuit breaker and the outage."""

    def __init__(self, max_retries: int, breaker: "CircuitBreaker", outage: "Outage") -> None:
        self.longest_outage = SECONDS_A_RETRY * max_retries
        self._max_retries = max_retries
        self._breaker = breaker
        self._outage = outage

    def reviewed(self, tries: Tries, number: int, outcome: Completion | Fault) -> Completion | Fault:
        """Note a fault of the account. Return it as a refusal if this row keeps getting it, and others do not."""
        if not (isinstance(outcome, Fault) and outcome.is_about_account):
            return outcome
        tries.account_faults += 1
        tries.first_account_fault = tries.first_account_fault or number
        self._breaker.on_account_fault(outcome, tries.prompt, number, is_first=tries.account_faults == 1)
        if tries.account_faults > _RETRIES_AFTER_ACCOUNT_FAULT and not self._breaker.blames_account:
            return as_row_refusal(outcome) or outcome
        return outcome

    def after(self, tries: Tries, number: int, outcome: Completion | Fault, now: float) -> float | None:
        """Return the seconds to wait before the prompt's next try, or None if this one was its last."""
        if isinstance(outcome, Fault) and not outcome.is_refusal:
            return self._after_fault(tries, number, outcome, now)
        self._outage.on_reply()
        ending, error = final_outcome(outcome)
        if isinstance(outcome, Completion) and ending == "reply":
            self._breaker.on_reply(tries.prompt.size, number)
            self._breaker.thinking.on_reply(outcome)
        else:
            fault = outcome if isinstance(outcome, Fault) else Fault(Cause.FILTERED, error or "")
            self._breaker.on_rejection(fault, tries.prompt.size, was_rejected_earlier=tries.was_rejected_earlier)
            if fault.cause is Cause.REQUEST and not tries.was_rejected_earlier:
                self._breaker.on_unexplained_rejection(fault, tries.prompt.key, tries.first_account_fault or number)
        return None

    def _after_account_fault(self, tries: Tries) -> float | None:
        if self._breaker.blames_account:
            return _NEVER
        return None if tries.account_faults > _RETRIES_AFTER_ACCOUNT_FAULT else _backoff(tries.account_faults)

    def _after_fault(self, tries: Tries, number: int, fault: Fault, now: float) -> float | None:
        breaker = self._breaker
        outage = self._outage
        if fault.is_about_account:
            return self._after_account_fault(tries)
        if fault.cause in _STOPS or fault.cause is Cause.NOTHING_TO_SCORE:
            # The run stops, and the fault is not the row's.
            breaker.on_fault(fault, tries.failures)
            return _NEVER
        is_throttled = fault.cause is Cause.THROTTLED
        if tries.replies_at_first_failure is None and not is_throttled:
            tries.replies_at_first_failure = breaker.replies
        if breaker.replies and not is_throttled:
            is_suspect = tries.replies_at_first_failure != breaker.replies
            outage.on_failure(number, tries.prompt.key, fault, now, is_suspect=is_suspect)
        if outage.since is not None and now - outage.since > self.longest_outage:
            breaker.on_long_outage(fault)
        tries.failures += not is_throttled and outage.since is None
        if fault.cause in (Cause.TIMEOUT, Cause.OVERSIZED):
            tries.costly_failures += 1
        breaker.on_fault(fault, tries.failures)
        # Throttling is not held against a row for as long as other rows get through now and then.
        longest_wait = self._max_retries * (_THROTTLED_SECONDS_A_RETRY + (fault.retry_after or 0))
        is_starved = is_throttled and breaker.seconds_without_reply >= longest_wait
        if is_starved or tries.failures > self._max_retries or tries.costly_failures >= _MOST_COSTLY_FAILURES:
            breaker.on_giving_up(fault)
            return None
        return max(fault.retry_after or 0, _backoff(tries.count if is_throttled else tries.failures))


def as_row_refusal(fault: Fault) -> Fault | None:
    """Return a fault of the account as a refusal of its row, or None if its status alone speaks against that."""
    status = fault.response.status if fault.response else fault.status or 0
    if 400 <= status < 500 and status not in _ACCOUNT_STATUSES:
        return replace(fault, cause=Cause.REQUEST)
    return None


def _backoff(tries: int) -> float:
    """Return the seconds to wait after this many tries. The first ten waits add up to about 20 s."""
    return min(8.0, _FIRST_WAIT_SECONDS * 2.0 ** min(tries - 1, 20)) * random.uniform(0.5, 1)


class Outage:
    """Notices that an endpoint is away. While it is, only one request now and then tests whether it is back."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.opens_at = -math.inf
        self._failed_numbers: set[int] = set()
        self._failed_keys: set[str] = set()
        self._has_warned = False

    def on_send(self, now: float) -> None:
        if self.since is not None:
            self.opens_at = now + min(_LONGEST_GAP_SECONDS, 0.05 + (now - self.since) / 4)

    def on_reply(self) -> None:
        if self._has_warned:
            log.info("The endpoint is back.")
        self.since = None
        self.opens_at = -math.inf
        self._has_warned = False
        self._failed_numbers.clear()
        self._failed_keys.clear()

    def on_failure(self, number: int, key: str, fault: Fault, now: float, *, is_suspect: bool) -> None:
        """Count a failure, and begin an outage if enough of them came in a row.

        `number` is the request's position in the order of sending. A row is suspect if it has failed while others
        passed.
        """
        is_unreachable = fault.cause is Cause.UNREACHABLE
        if self.since is None and (is_unreachable or not is_suspect):
            self._failed_numbers.add(number)
            self._failed_keys.add(key)
            is_unbroken = all(number - back in self._failed_numbers for back in range(_FAILURES_IN_A_ROW))
            if is_unbroken and (is_unreachable or len(self._failed_keys) >= _FEWEST_FAILED_ROWS):
                self.since = now
        elif self.since is not None and now - self.since > _NOTICE_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning("The endpoint is away: %s. Waiting for it.", fault.message.rstrip("."))


class Workload(NamedTuple):
    """The size of what a model is about to be asked, and of what it has answered before."""

    to_ask: int
    reused: int
    reused_prompt_bytes: int
    mean_prompt_bytes: float


class CircuitBreaker:
    """Tells a broken endpoint from unlucky rows, and stops the run as soon as that is clear."""

    def __init__(self, model: Model, workload: Workload, stop: Stop) -> None:
        self._blames_endpoint = False
        """Nearly every row was rejected, so the rejections say nothing about the rows."""
        self.blames_account = False
        self.thinking = ThinkingCheck(model, stop, has_stored_replies=workload.reused > 0)
        self._account_faults: dict[int, tuple[Prompt, Fault] | None] = {}
        """The requests that got a fault of the account, by their position. A row's later tries are there as None."""
        self._doubted_keys: set[str] = set()
        self._last_replied = 0
        """The highest position, in the order of sending, of a request that got a reply."""
        self._unexplained: deque[tuple[int, str, Fault]] = deque(maxlen=_REMEMBERED_REJECTIONS)
        self._model = model
        self._stop = stop
        self._reused = workload.reused
        self._to_ask = workload.to_ask
        self._accepted_bytes = workload.reused_prompt_bytes
        self._last_reply = time.monotonic()
        self._last_failure: Fault | None = None
        self.replies = 0
        self._rejections = 0
        self._last_rejection: Fault | None = None
        self._recently_refused: deque[bool] = deque(maxlen=RECENT_ROWS)
        self._failed_in_a_row = 0
        self._struggling_rows = 0

    @property
    def seconds_without_reply(self) -> float:
        return time.monotonic() - self._last_reply

    def doubts(self, key: str) -> bool:
        """Tell whether a prompt's rejection is more likely the endpoint's fault than the row's."""
        return self._blames_endpoint or key in self._doubted_keys

    def on_unexplained_rejection(self, fault: Fault, key: str, number: int) -> None:
        self._unexplained.append((number, key, fault))

    def on_reply(self, prompt_bytes: int, number: int = 0) -> None:
        self.replies += 1
        self._last_replied = max(self._last_replied, number)
        self._last_reply = time.monotonic()
        self._accepted_bytes += prompt_bytes
        self._failed_in_a_row = 0
        self._recently_refused.append(False)

    def on_rejection(self, fault: Fault, prompt_bytes: int, *, was_rejected_earlier: bool) -> None:
        self._rejections += 1
        self._last_rejection = fault
        self._failed_in_a_row = 0
        accepted = self._reused + self.replies
        # "Too long" is believed of a prompt that is longer than the accepted ones' mean. And a rerun asks only
        # the rows that were rejected before. Neither says anything about the endpoint.
        is_plausible = fault.cause is Cause.TOO_LONG and prompt_bytes * accepted >= self._accepted_bytes
        if not is_plausible and not was_rejected_earlier:
            self._recently_refused.append(True)
        never_worked = accepted < _FIRST_ROWS and self._rejects_nearly_all(_FIRST_ROWS)
        if not accepted and self._refuses_the_switch(fault):
            self._stop_for_the_switch(fault)
        elif never_worked or sum(self._recently_refused) >= NEARLY_ALL * RECENT_ROWS:
            self._stop_for_rejections(fault)

    def on_account_fault(self, fault: Fault, prompt: Prompt, number: int, *, is_first: bool) -> None:
        """Believe a fault of the account once several rows have got it, with no other outcome between them.

        The order of sending counts, since errors overtake replies.
        """
        self._account_faults[number] = (prompt, fault) if is_first else None
        if self.blames_account:
            return
        first = number
        while first - 1 in self._account_faults:
            first -= 1
        rows = set()
        while first in self._account_faults:
            witness = self._account_faults[first]
            # The repeats and rotations of a row have the same words.
            if witness:
                rows.add(witness[0].row_hash or witness[0].key)
            first += 1
        if len(rows) >= WITNESSES:
            self._blame_account(fault)

    def _blame_account(self, fault: Fault, *, may_be_the_rows: bool = False) -> None:
        self.blames_account = True
        self._halt_for_cause(fault, may_be_the_rows=may_be_the_rows)

    def _check_last_account_faults(self) -> None:
        """Believe faults of the account that no later request has disproved, since no row is left to do so."""
        last = [entry for number, entry in self._account_faults.items() if entry and number > self._last_replied]
        has_answers = self.replies or self._reused
        if not last or (has_answers and self._model.limits.accept_failed and not self._stop.is_set):
            return
        self._doubted_keys |= {prompt.key for prompt, _ in last}
        self._doubted_keys |= {key for number, key, _ in self._unexplained if number > self._last_replied}
        self._blame_account(last[-1][1], may_be_the_rows=bool(has_answers))

    def on_fault(self, fault: Fault, failures_of_row: int) -> None:
        if fault.cause is Cause.NOTHING_TO_SCORE:
            self._stop.request(fault.message, is_bad_input=True)
        elif fault.cause in _STOPS:
            self._halt_for_cause(fault)
        elif (fault.retry_after or 0) > LONGEST_RETRY_AFTER:
            self._halt("long_wait", f"asks for a wait of {duration(fault.retry_after or 0)}", fault)
        elif not self.replies and not self._rejections and fault.cause is not Cause.THROTTLED:
            self._check_first_contact(fault, failures_of_row)

    def on_giving_up(self, fault: Fault) -> None:
        self._failed_in_a_row += 1
        self._last_failure = fault
        if self._failed_in_a_row >= _FAILED_IN_A_ROW and not self._accepts(fault):
            self._halt("outage", "has stopped replying", fault, is_bad_input=self._is_wrong_address(fault))

    def on_long_outage(self, fault: Fault) -> None:
        self._halt("outage", f"has been away for {duration(self.seconds_without_reply)}", fault)

    def on_finish(self) -> None:
        """Judge the endpoint at the end, for runs too small or with too few retries to have shown its fault sooner."""
        self._check_last_account_faults()
        self.thinking.on_finish()
        if self._stop.is_set and not self._blames_endpoint:
            self._check_last_rejections()
        refusal = self._last_rejection
        fault = self._last_failure
        if refusal and not self._stop.is_set:
            if self._rejects_nearly_all(1 if refusal.cause is Cause.REQUEST else _FEWEST_ROWS):
                self._stop_for_rejections(refusal)
            else:
                self._check_last_rejections()
        elif fault and not self.replies and self._is_wrong_address(fault):
            self._halt("address", "gives no replies", fault, is_bad_input=True)

    def _check_last_rejections(self) -> None:
        """Doubt rejections that no reply has followed, since a budget that runs out near the end looks just so."""
        if self._model.limits.accept_failed and not self._stop.is_set:
            return
        last = [(key, fault) for number, key, fault in self._unexplained if number > self._last_replied]
        earlier = len(self._unexplained) - len(last)
        chance = ((earlier + 1) / (earlier + self._reused + self.replies + 2)) ** len(last)
        if len(last) >= _FEWEST_FAILED_ROWS and chance < _UNLIKELY:
            self._doubted_keys |= {key for key, _ in last}
            self._halt("last_rows_rejected", f"rejected the last {len(last):,} rows", last[-1][1])

    def _is_wrong_address(self, fault: Fault) -> bool:
        """Tell whether nothing, or something that is no API, listens at an address that never answered for this run."""
        is_no_api = fault.cause is Cause.UNREACHABLE or fault.status == 200
        return is_no_api and not (self._reused or self.replies or self._model.is_local)

    def _check_first_contact(self, fault: Fault, failures_of_row: int) -> None:
        waited = self.seconds_without_reply
        if self._model.is_local and fault.cause is Cause.UNREACHABLE:
            return  # The server's watcher restarts it, or stops the run.
        if fault.cause is Cause.UNREACHABLE and waited > _UNREACHABLE_SECONDS:
            self._halt("address", "cannot be reached", fault, is_bad_input=self._is_wrong_address(fault))
        # A slow model's first reply may come long after other rows' quick faults, so faults alone are no proof.
        if failures_of_row == 5:
            self._struggling_rows += 1
        is_failing = self._struggling_rows >= min(self._to_ask, _FAILED_IN_A_ROW) and waited > _FAILING_SECONDS
        if is_failing and not self._accepts(fault):
            self._halt(
                "address",
                "has failed every request",
                fault,
                is_bad_input=self._is_wrong_address(fault),
                may_be_the_rows=self._reused > 0,
            )

    def _accepts(self, fault: Fault) -> bool:
        """Tell whether `--accept-failed` covers what is left, so that each of those rows gets all its tries."""
        answered = self._reused + self.replies
        is_little = self._to_ask - self.replies <= max(_FAILED_IN_A_ROW, _ACCEPTABLE_SHARE * answered)
        return (
            bool(self._model.limits.accept_failed and answered and is_little) and fault.cause is not Cause.UNREACHABLE
        )

    def _rejects_nearly_all(self, at_least: int) -> bool:
        seen = self._reused + self.replies + self._rejections
        return self._rejections >= max(at_least, NEARLY_ALL * seen)

    def _refuses_the_switch(self, fault: Fault) -> bool:
        settings = self._model.settings
        # Under letters, the dialect may have turned thinking off by itself.
        may_have_a_switch = settings.thinking is not None or settings.method == "letters"
        is_about_thinking = bool(providers.THINKING_REFUSED.search(fault.own_words))
        return may_have_a_switch and is_about_thinking and fault.cause is Cause.REQUEST

    def _stop_for_the_switch(self, fault: Fault) -> None:
        self._blames_endpoint = True
        settings = self._model.settings
        if settings.method == "letters" and not settings.thinking:
            self._halt("no_logprobs", "gives no log-probabilities while this model thinks", fault, is_bad_input=True)
        else:
            problem = f"refuses to turn this model's thinking {settings.thinking}"
            self._halt("thinking_refused", problem, fault, is_bad_input=True)

    def _stop_for_rejections(self, fault: Fault) -> None:
        self._blames_endpoint = True
        kind: StopKind = "rejections"
        if fault.cause is Cause.UNFIT_ROW:
            kind = "unfit_rows"
        elif fault.status == 403:
            kind = "forbidden"
        self._halt(kind, "rejects nearly every row", fault, is_bad_input=self.replies < _FIRST_ROWS)

    def _halt_for_cause(self, fault: Fault, *, may_be_the_rows: bool = False) -> None:
        kind, problem = _STOPS[fault.cause]
        if fault.cause is Cause.KEY and (self._model.key_command or self._model.headers):
            kind = "key_or_header"
        elif fault.cause is Cause.KEY and not self._model.api_key:
            problem = "wants a key, and none was given"
            if os.environ.get("OPENAI_API_KEY") and self._model.role == "model":
                kind = "key_not_sent"
        is_bad_input = fault.cause is not Cause.QUOTA and not self.replies
        self._halt(kind, problem, fault, is_bad_input=is_bad_input, may_be_the_rows=may_be_the_rows)

    def _halt(
        self, kind: StopKind, problem: str, fault: Fault, *, is_bad_input: bool = False, may_be_the_rows: bool = False
    ) -> None:
        model = self._model
        who = "The local model server" if model.is_local else model.api_url
        if model.role == "judge":
            who = "The judge's server" if model.is_local else f"The judge at {who}"
        text = f"{who} {problem}: {fault.message.rstrip('.')}."
        reason = StopReason(kind=kind, text=text, role=model.role, may_be_the_rows=may_be_the_rows)
        self._stop.request(reason, is_bad_input=is_bad_input)


def final_outcome(outcome: Completion | Fault) -> tuple[Outcome, str | None]:
    """Return how a prompt ends if this try is its last, and the error if it ends without a reply."""
    if isinstance(outcome, Fault):
        return "rejected" if outcome.is_refusal else "failed", outcome.message
    if outcome.is_filtered:
        return (
            "rejected",
            f"the provider's content filter stopped the reply ({excerpt(outcome.finish_reason or '', 60)})",
        )
    return "reply", outcome.error


class AnswerMaker:
    """Turns a try into the answer that is stored."""

    def __init__(self, model: Model, run_id: str) -> None:
        self._model = model
        self._run_id = run_id
        self._settings = {0: canonical_json(model.settings.as_request())}
        """The requested settings, by a prompt's own limit."""
        self._last_sent: tuple[dict[str, Any], str] = ({}, "{}")
        names = (urlsplit(model.api_url or "").hostname or "", model.record.name)
        self._thinks_without_temperature = not model.is_local and any(
            providers.IGNORES_TEMPERATURE_IN_THINKING.fullmatch(name) for name in names
        )

    def answer(
        self,
        key: str,
        repeat: int,
        max_tokens: int,
        outcome: Completion | Fault,
        sent: dict[str, Any],
        tries: int = 1,
        seconds: float = 0.0,
        batch_id: str | None = None,
    ) -> Answer:
        """Make the answer to a prompt whose last try this was."""
        ending, error = final_outcome(outcome)
        completion = outcome if isinstance(outcome, Completion) else Completion()
        # A batch has one result for each prompt, so a try that was billed and is not kept goes into its failure.
        if batch_id and isinstance(outcome, Fault) and outcome.aborted:
            completion = outcome.aborted._replace(reply=None, reasoning=None, logprobs=None)
        if self._thinks_without_temperature and (completion.reasoning or completion.reasoning_tokens):
            sent = {name: value for name, value in sent.items() if name != "temperature"}
        if self._last_sent[0] != sent:
            self._last_sent = (sent, canonical_json(sent))
        if max_tokens not in self._settings:
            self._settings[max_tokens] = canonical_json(self._model.settings.as_request() | {"max_tokens": max_tokens})
        created_at = time.time_ns() // 1000
        return Answer(
            key,
            new_answer_id(),
            ending,
            completion.reply,
            completion.reasoning,
            completion.finish_reason,
            error,
            completion.served_model,
            completion.system_fingerprint,
            completion.prompt_tokens,
            completion.completion_tokens,
            completion.reasoning_tokens,
            completion.cached_tokens,
            kind=self._model.kind,
            settings=self._settings[max_tokens],
            sent=self._last_sent[1],
            repeat=repeat,
            epoch=self._model.epoch,
            run_id=self._run_id,
            created_at=created_at,
            seconds=seconds,
            attempts=tries,
            batch_id=batch_id,
            logprobs=completion.logprobs,
            cache_write_tokens=completion.cache_write_tokens,
            service_tier=completion.service_tier,
            reported_dollars=completion.reported_dollars,
            listed_dollars=self._listed_dollars(completion, created_at, is_batched=batch_id is not None),
        )

    def discarded(self, key: str, repeat: int, max_tokens: int, fault: Fault, sent: dict[str, Any]) -> Answer | None:
        """Make the record of a try that was billed and is not kept, or return None if nothing says that it was."""
        billed = fault.aborted
        if not billed or not (billed.prompt_tokens or billed.completion_tokens or billed.reported_dollars):
            return None
        answer = self.answer(key, repeat, max_tokens, billed._replace(reply=None, reasoning=None), sent)
        return answer._replace(outcome="discarded", error=fault.message)

    @cached_property
    def _list_entry(self) -> ListEntry | None:
        return list_entry_of(self._model)

    def _listed_dollars(self, completion: Completion, created_at: int, *, is_batched: bool) -> float | None:
        is_counted = completion.prompt_tokens is not None and completion.completion_tokens is not None
        if not is_counted or completion.reported_dollars is not None or not self._list_entry:
            return None
        arrived = datetime.fromtimestamp(created_at / 1e6, UTC)
        return self._list_entry.dollars(completion, arrived, is_batched=is_batched)
