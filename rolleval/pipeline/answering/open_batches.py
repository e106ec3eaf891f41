"""Keep requests that a Batch API has been given, and will bill, from being paid for a second time."""

from rolleval.control import Control
from rolleval.pipeline.answering.plan import Plan, make_plan, prompts_to_ask
from rolleval.runs.prompts import Prompts, Shard
from rolleval.secrets import is_same_url
from rolleval.store.batches import BatchLedger, Order
from rolleval.text import counted


def ledger_of(plan: Plan) -> BatchLedger:
    return BatchLedger(plan.prompts.run.store, plan.prompts.partition(plan.shards[0]))


def open_orders_for(plan: Plan) -> dict[str, Order]:
    """Return the uncollected orders that hold some of a plan's missing prompts, by name. Only the store is read."""
    if not plan.jobs:
        return {}
    orders = ledger_of(plan).open_orders()
    if not orders:
        return {}
    missing = {prompt.key for job in plan.jobs for prompt in prompts_to_ask(plan.prompts, job)}
    return {name: order for name, order in orders.items() if not missing.isdisjoint(order.cache_keys)}


def plan_after_batches(prompts: Prompts, shards: list[Shard], control: Control) -> Plan | None:
    """Plan what a model is to be asked, without repeating a request of an open batch.

    A run with `--batch` attaches to such batches by itself. Any other run first stores the results of those that have
    ended, and is stopped if one is still under way. Returns None if the run is stopped.
    """
    plan = make_plan(prompts, shards, control)
    if not plan:
        return None
    orders = open_orders_for(plan)
    for name, order in orders.items():
        if not is_same_url(order.base_url, prompts.model.api_url or ""):
            path = prompts.run.store.locate(ledger_of(plan).order_path(name))
            control.stop.request(
                f"Some rows are in a batch at {order.base_url}, which has not been collected. Collect it with that "
                f"address as {prompts.model.flag('api_url')}, or delete {path} to pay for its rows again."
            )
            return None
    if not orders or prompts.model.batch:
        return plan
    # The `openai` package is slow to import, and few runs get here.
    from rolleval.pipeline.answering.batch_asker import collect_ended_batches

    batch_ids = collect_ended_batches(plan, orders, control.stop)
    if batch_ids:
        control.stop.request(
            f"Some rows are in {counted(len(batch_ids), 'batch job')} that the provider is still working on: "
            f"{', '.join(batch_ids)}. Resume later, or with --batch to wait. To ask the rows directly, cancel the "
            "batch at the provider first."
        )
    return make_plan(prompts, shards, control)
