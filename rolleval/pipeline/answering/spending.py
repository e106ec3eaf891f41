"""Sum what a run has spent, from the store. The cap and the bill both come from here."""

import logging
from collections.abc import Iterator
from functools import partial

from rolleval.advice import for_the_reader
from rolleval.budget import Role
from rolleval.control import Control
from rolleval.models.model import Model
from rolleval.models.prices import Bill, learn_markup
from rolleval.pipeline.answering.lost_answers import lost_usage
from rolleval.pipeline.answering.parts import share_of_cap
from rolleval.pipeline.answering.plan import Plan
from rolleval.processes.pool import map_subsets
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run
from rolleval.scoring.judge import JudgePrompts
from rolleval.store.answer_files import OnDamage, compact
from rolleval.store.answers import Charge, Partition
from rolleval.store.checks import read_checks
from rolleval.text import counted, dollars

log = logging.getLogger(__name__)


def spent(run: Run, model: Model) -> Bill:
    """Add up every answer that the run itself has asked of a model, in all attempts, whether or not it is scored."""
    return Bill.total(map(Bill, _charges_by_partition(run, model)))


def bill_and_compact(run: Run, model: Model) -> Bill:
    """Return what `spent` does, and merge each partition's small files while they are at hand."""
    by_partition = _prompts_for(run, model).by_partition(shards_of(run.manifest))
    close = partial(_close_partition, run.without_options(), model.role)
    rows = sum(len(shard.rows) for shards in by_partition.values() for shard in shards)
    return Bill.total(map_subsets(close, partial(close, on_damage="raise"), list(by_partition), rows))


def _close_partition(run: Run, role: Role, partition: Partition, on_damage: OnDamage = "set aside") -> Bill:
    prompts = JudgePrompts(run, on_damage) if role == "judge" else Prompts(run, on_damage=on_damage)
    index = prompts.index(partition)
    bill = Bill(prompts.charges(index))
    compact(index.files)
    return bill


def spent_or_lost(run: Run) -> float:
    """Return the dollars that count toward a run's cap."""
    models = run.capped_models
    billed = sum(spent(run, model).dollars(model.price) for model in models)
    return billed + spent_on_checks(run) + (lost_usage(run, models).dollars or 0)


def spent_on_checks(run: Run) -> float:
    """Return what the probes have cost with which the run has checked its models' identity."""
    checks = (check for model in run.capped_models for check in read_checks(run.store, run.id, model.role))
    return sum(check.dollars or 0 for check in checks)


def read_markup(run: Run, model: Model, control: Control) -> None:
    """Let a control's cap reserve at the highest rate that the run has been billed at so far."""
    for charges in _charges_by_partition(run, model):
        learn_markup(control.budget, model, charges)


def open_budget(run: Run, control: Control, plan: Plan | None) -> None:
    """Give this process what is left of the run's `--max-cost`, after what the run has spent and may have lost."""
    cap = run.config.max_cost
    if not control.budget.is_capped and cap is None:
        return
    models = run.capped_models
    left = -spent_on_checks(run)
    for model in models:
        for charges in _charges_by_partition(run, model):
            left -= Bill(charges).dollars(model.price)
            learn_markup(control.budget, model, charges)
    if cap is None:
        return
    control.budget.lost = lost_usage(run, models).dollars or 0
    left += cap - control.budget.lost
    if plan and run.config.part:
        left = min(left, share_of_cap(plan, cap))
    control.budget.open(cap, left)
    # The records of other job parts also cover requests that are still under way.
    earlier = lost_usage(run, models, run.config.part)
    if earlier.dollars:
        log.warning(
            "Earlier attempts may have been billed for up to %s that were never stored. They count as %s toward %s.",
            counted(earlier.answers, "answer"),
            dollars(earlier.dollars),
            for_the_reader("--max-cost", "the cap"),
        )


def _prompts_for(run: Run, model: Model) -> Prompts:
    return JudgePrompts(run) if model.role == "judge" else Prompts(run)


def _charges_by_partition(run: Run, model: Model) -> Iterator[list[Charge]]:
    prompts = _prompts_for(run, model)
    for partition in prompts.by_partition(shards_of(run.manifest)):
        yield list(prompts.charges(prompts.index(partition)))
