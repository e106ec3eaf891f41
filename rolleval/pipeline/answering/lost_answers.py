"""Add up what a run's attempts may have been billed for without keeping it."""

from collections.abc import Iterable

from rolleval.models.model import Model
from rolleval.models.prices import is_stated
from rolleval.results import Usage
from rolleval.runs.run import Run
from rolleval.store.attempts import LossRecord, loss_records


def lost_usage(
    run: Run, models: Iterable[Model], part: str | None = None, records: list[LossRecord] | None = None
) -> Usage:
    """Estimate what the run, or one job part, may have been billed for replies that never reached the store."""
    requests = 0
    prompt_tokens = 0
    completion_tokens = 0
    cost = 0.0
    if records is None:
        records = loss_records(run.store, run.id)
    for model in models:
        since = run.scoring_config.judge_since if model.role == "judge" else 0
        for record in records:
            is_of_model = (record.role, record.model) == (model.role, model.record.folder) and record.began_at >= since
            if is_of_model and part in (None, record.part):
                requests += record.requests
                prompt_tokens += record.prompt_tokens
                completion_tokens += record.completion_tokens
                if model.price:
                    markup = 1.0 if is_stated(model.price) else record.markup
                    cost += markup * model.price.of(record.prompt_tokens, 0, record.completion_tokens)
    return Usage(
        answers=requests, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, dollars=cost or None
    )
