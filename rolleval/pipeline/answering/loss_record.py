"""Keep the store's record of what this attempt may lose ahead of its requests, so that it holds after `kill -9`."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rolleval.budget import Budget
from rolleval.errors import StoreError
from rolleval.models.losses import Losses
from rolleval.processes.runtime import on_a_thread
from rolleval.runs.prompts import Prompts
from rolleval.store.attempts import LossRecord, new_loss_path

_LOSS_TICK_SECONDS = 0.02
_REVISION_SECONDS = 3
# The record is raised before the requests reach it, so that they seldom wait for the store.
_NEARLY_FULL = 0.9
_HEADROOM = 1.25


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
                    # The checkpoints report a store that fails.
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
