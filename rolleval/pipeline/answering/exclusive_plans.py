"""Wait for other processes that are asking for the same answers, so that each is paid for once.

A second process waits rather than shares the rows, since one already fills an endpoint.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rolleval.control import Control
from rolleval.models.model import CacheKeys
from rolleval.pipeline.answering.model_check import ModelChecker
from rolleval.pipeline.answering.open_batches import plan_after_batches
from rolleval.pipeline.answering.parts import share_of
from rolleval.pipeline.answering.plan import Plan, Planner, make_plan
from rolleval.runs.prompts import Prompts, Shard
from rolleval.runs.run import Run
from rolleval.store.leases import Holder, Lease

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 3
# A long run may have answered this one's rows long before it ends, so a waiting process plans again now and then.
_FIRST_REPLAN_SECONDS = 30
_LONGEST_REPLAN_SECONDS = 600


@contextmanager
def exclusive_planner(run: Run, control: Control, *, is_recorded: bool = True) -> Iterator[Planner]:
    """Yield a planner whose plans no other process is asking. Its lease lasts until the context ends.

    The lease is on the answers of the model under test, and on the verdicts about them. So a run of another model
    never waits, even if it has the same judge. Before a plan is handed out, an API's model is checked to be the one
    whose answers are stored.
    """
    partition = CacheKeys(run.model).partition("", "")
    subsets = [f"{b.family}/{subset.name}" for b in run.manifest.benchmarks for subset in b.subsets]
    lease = Lease(
        run.store,
        f"answers-{partition.model}-{partition.variant}",
        on_loss=lambda: control.stop.request("Another process took this one for dead, and has taken its rows over."),
        wanted=Holder(run_id=run.id, part=run.config.part, subsets=subsets),
    )
    checkers = {model.role: ModelChecker(run, model, control, is_recorded=is_recorded) for model in run.models}

    def plan_alone(prompts: Prompts, shards: list[Shard]) -> Plan | None:
        seconds = _FIRST_REPLAN_SECONDS
        while True:
            # The lease comes first, since a plan that was made before it may be out of date.
            is_alone = lease.take()
            planner = plan_after_batches if is_alone else make_plan
            plan = planner(prompts, shards, control)
            if plan:
                plan = share_of(plan)
            if is_alone or not (plan and plan.jobs):
                if plan:
                    checkers[prompts.model.role].before_asking(plan)
                return plan
            _wait_for_rivals(lease, seconds, control, announces=seconds == _FIRST_REPLAN_SECONDS)
            seconds = min(2 * seconds, _LONGEST_REPLAN_SECONDS)

    try:
        yield plan_alone
        for checker in checkers.values():
            checker.after_asking()
    finally:
        lease.release()


def _wait_for_rivals(lease: Lease, seconds: float, control: Control, *, announces: bool) -> None:
    """Return once no other process is in the way, after `seconds`, or at a stop."""
    control.progress.phase = "sharing"
    began = time.monotonic()
    rivals = lease.rivals()
    if announces and rivals:
        log.info(
            "Another process, on %s, is asking for the same answers (run %s). Waiting for it, to reuse them.",
            rivals[0].holder.machine,
            rivals[0].holder.run_id,
        )
    while rivals:
        waited = time.monotonic() - began
        if waited >= seconds or control.stop.wait(min(_LONGEST_POLL_SECONDS, _POLL_SECONDS + waited / 20)):
            return
        rivals = lease.rivals()
