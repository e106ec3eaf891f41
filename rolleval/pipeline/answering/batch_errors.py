"""Read a batch's errors in the light of their prompts, and of the batch's other results."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rolleval.models.model import Prompt, as_one_text
from rolleval.models.responses import Cause, Completion, Fault, reinterpret_without_quotes
from rolleval.models.retries import WITNESSES, as_row_refusal
from rolleval.pipeline.answering.plan import Plan, prompts_to_ask

Result = tuple[str, Completion | Fault, Prompt | None]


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
