"""Work out for `--dry-run` what a run would ask, without asking it."""

from dataclasses import replace

from rolleval.command_results import BenchmarkPreview, Preview
from rolleval.control import Control
from rolleval.datasets.benchmark import Message
from rolleval.datasets.catalog import benchmark_named
from rolleval.models.model import Model
from rolleval.models.prices import list_entry_of
from rolleval.models.rate_limits import tokens_in
from rolleval.models.responses import Completion
from rolleval.pipeline.answering.plan import make_plan, reuse_notice
from rolleval.pipeline.answering.preflight import spelling_notice
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run
from rolleval.scoring.score_warnings import protocol_warnings


def preview(run: Run) -> Preview:
    manifest = run.manifest
    plan = make_plan(Prompts(run), shards_of(manifest), Control(), read_only=True)
    assert plan, "nothing can stop it"
    prompts: dict[str, str] = {}
    for shard in (shards[0] for shards in plan.prompts.by_partition(plan.shards).values()):
        benchmark = benchmark_named(shard.benchmark)
        task = benchmark.tasks.get(benchmark.task_of(shard.subset))
        kind = f"{benchmark.family} {task}" if task else benchmark.name
        if kind not in prompts:
            prompts[kind] = _shown(plan.prompts.load(replace(shard, rows=shard.rows[:1]))[0].messages)
    benchmarks = {}
    for selected in manifest.benchmarks:
        jobs = [job for job in plan.jobs if job.shard.benchmark == selected.name]
        to_ask = sum(job.size for job in jobs)
        prompt_tokens = tokens_in(sum(job.prompt_bytes for job in jobs))
        reply_tokens = to_ask * manifest.settings.max_tokens
        prompt_dollars, reply_dollars = _costs(run.model, to_ask, prompt_tokens)
        benchmarks[selected.name] = BenchmarkPreview(
            subsets=len(selected.subsets),
            rows=selected.sampled or selected.population,
            cached=plan.reused[selected.name],
            to_ask=to_ask,
            columns=selected.subsets[0].columns,
            estimated_prompt_tokens=prompt_tokens,
            max_completion_tokens=reply_tokens,
            estimated_prompt_dollars=prompt_dollars,
            max_completion_dollars=reply_dollars,
        )
    warnings = [warning for b in manifest.benchmarks for subset in b.subsets for warning in subset.warnings]
    if manifest.sampling:
        warnings.append("These are the most rows that --precision can need. A score far from 50% needs fewer.")
    if run.judge:
        warnings.append("The judge comes on top: a request for each reply to a row with a key, holding its prompt.")
    warnings += protocol_warnings(run)
    notices = [spelling_notice(run.store, run.model)] if plan.jobs else []
    warnings += filter(None, [reuse_notice(plan), *notices])
    return Preview(
        model=manifest.model.name,
        protocol=manifest.protocol_name,
        method=manifest.settings.method,
        price=run.model.price,
        is_local=run.model.is_local,
        benchmarks=benchmarks,
        prompts=prompts,
        warnings=warnings,
    )


def _costs(model: Model, requests: int, prompt_tokens: int) -> tuple[float | None, float | None]:
    """Return the cost of some requests' prompts, and that of their longest replies, at the dearest hour."""
    if not model.price:
        return None, None
    entry = list_entry_of(model)
    if not entry or not requests:
        of_prompts = model.price.of(prompt_tokens, 0, 0, is_batched=model.batch)
        return of_prompts, model.price.of(0, 0, requests * model.settings.max_tokens, is_batched=model.batch)
    # A prompt's length chooses the rates, so one request is priced, and not all their tokens at once.
    prompt = Completion(prompt_tokens=max(1, prompt_tokens // requests))
    of_prompt = entry.dollars_at_peak(prompt, is_batched=model.batch)
    whole = entry.dollars_at_peak(prompt._replace(completion_tokens=model.settings.max_tokens), is_batched=model.batch)
    return of_prompt * prompt_tokens / (prompt.prompt_tokens or 1), (whole - of_prompt) * requests


def _shown(messages: list[Message]) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)
