"""Tell the refusals in imported files that are their rows' fault from those that say nothing about a row."""

from collections.abc import Mapping
from typing import NamedTuple

from rolleval.control import Stop
from rolleval.models.dialect import Dialect, PromptNeeds
from rolleval.models.model import Model
from rolleval.models.responses import Cause, Fault
from rolleval.models.retries import CircuitBreaker, Workload
from rolleval.store.answers import reply_limit_in

_OF_ERRORS = 1
_OF_REPLIES = 2


class Refusal(NamedTuple):
    fault: Fault
    prompt_bytes: int
    was_rejected_earlier: bool


def doubted_refusals(model: Model, refusals: Mapping[str, Refusal], *, stored: int, replies: int) -> set[str]:
    """Return the cache keys of the refusals that a run which asks directly would not count as wrong answers.

    `stored` is the number of the run's replies that the store had, and `replies` the number of those in the files.
    """
    if not stored and not replies:
        return set(refusals)
    breaker = CircuitBreaker(model, Workload(replies + len(refusals), stored, 0, 0), Stop())
    # A file's order means nothing, so any reply in it counts as having followed the refusals.
    for _ in range(replies):
        breaker.on_reply(0, _OF_REPLIES)
    doubted = set()
    for key, refusal in refusals.items():
        if _would_be_sent_again(model, refusal, have_others_passed=replies > 0):
            doubted.add(key)
            continue
        breaker.on_rejection(refusal.fault, refusal.prompt_bytes, was_rejected_earlier=True)
        if refusal.fault.cause is Cause.REQUEST and not refusal.was_rejected_earlier:
            breaker.on_unexplained_rejection(refusal.fault, key, _OF_ERRORS)
    breaker.on_finish()
    return doubted | {key for key in refusals if breaker.doubts(key)}


def _would_be_sent_again(model: Model, refusal: Refusal, *, have_others_passed: bool) -> bool:
    """Tell whether a refusal is of a setting, which the request loop would change."""
    dialect = Dialect(model.settings, model.kind, streams=False)
    demands = PromptNeeds(refusal.prompt_bytes)
    usual = dialect.settings_for(demands)
    if not dialect.adapt(refusal.fault.own_words, usual, demands):
        return False
    # A setting that other rows have passed with is not at fault, except for a limit that a long prompt has no room for.
    return not have_others_passed or reply_limit_in(dialect.settings_for(demands)) != reply_limit_in(usual)
