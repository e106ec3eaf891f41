"""The tasks of the `evaluate` flow. The store is their cache, so Prefect's own is off."""

from functools import partial

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from rolleval.pipeline.merge import merge, summaries
from rolleval.pipeline.plan import Job, Plan, copy_answers, make_plan
from rolleval.pipeline.samples import Findings, score_shards
from rolleval.pipeline.second_scorer import SecondScorer
from rolleval.pipeline.shards import Shard, shards_by_shelf
from rolleval.results import BenchmarkResult, RunResult
from rolleval.tasks.context import CURRENT

step = partial(task, cache_policy=NO_CACHE, persist_result=False)


@step(name="plan", task_run_name="plan the missing answers")
def plan_run() -> Plan:
    run = CURRENT.get()
    plan, run.early_plan = run.early_plan or make_plan(run.store, run.manifest, run.attempt), None
    get_run_logger().info("%d answers reused, %d to ask.", plan.reused.total(), plan.to_ask)
    return plan


@step(name="ask", task_run_name="ask {job.shard.title}")
def ask_shard(job: Job) -> int:
    asker = CURRENT.get().asker
    assert asker, "the flow opens the asker before it fans out"
    return asker.ask(job)


@step(name="submit", task_run_name="submit batches")
def submit_batches(plan: Plan) -> None:
    batcher = CURRENT.get().batcher
    assert batcher, "the flow opens the batcher first"
    batcher.submit(plan)


@step(name="collect", task_run_name="wait for the batches")
def collect_batches() -> None:
    batcher = CURRENT.get().batcher
    assert batcher, "the flow opens the batcher first"
    batcher.collect()


@step(name="look", task_run_name="score the sample so far")
def score_look(plan: Plan) -> dict[str, BenchmarkResult]:
    run = CURRENT.get()
    copy_answers(run.store, run.manifest.run_id, plan.copies)
    plan.copies.clear()
    shelves = shards_by_shelf(run.manifest).values()
    return summaries(run.manifest, [score_shards(run.store, run.manifest, None, shards, set()) for shards in shelves])


@step(name="share", task_run_name="share the answers of repeated rows")
def share_answers(plan: Plan) -> None:
    run = CURRENT.get()
    copy_answers(run.store, run.manifest.run_id, plan.copies)


@step(name="score", task_run_name="score {shards[0].shelf.family} {shards[0].subset}")
def score_subset(scoring_id: str, shards: list[Shard], plan: Plan, second: SecondScorer | None) -> Findings:
    run = CURRENT.get()
    score = second.score if second else score_shards
    return score(run.store, run.manifest, scoring_id, shards, plan.shared_keys)


@step(name="merge", task_run_name="merge the scores")
def merge_scores(scoring_id: str, findings: list[Findings], plan: Plan) -> RunResult:
    run = CURRENT.get()
    return merge(run.store, run.manifest, scoring_id, findings, plan, run.attempt)
