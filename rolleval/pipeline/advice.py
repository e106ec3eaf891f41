"""What a reader of the scores must know, and what to do about it."""

import json
import time
from collections.abc import Iterator, Mapping

from rolleval.benchmarks.catalog import benchmark_named
from rolleval.config import RunConfig
from rolleval.pipeline.plan import Plan
from rolleval.results import BenchmarkResult
from rolleval.store.batches import BatchLedger
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest
from rolleval.store.runs import command_for
from rolleval.text import counted, duration, excerpt

_MANY = 0.05


def notices_before_asking(store: Store, manifest: Manifest, plan: Plan, config: RunConfig) -> Iterator[str]:
    # How much a sample reuses is known only at its end.
    if (config.part or not manifest.sampling) and (notice := reuse_notice(manifest, plan)):
        yield notice
    if plan.jobs and not config.batch and (orders := BatchLedger(store, plan.jobs[0].shard.shelf).open_orders()):
        yield (
            f"Batches for this model have not been collected ({len(orders)}). "
            "Their rows will be paid for again, unless you stop this run and add --batch."
        )


def reuse_notice(manifest: Manifest, plan: Plan) -> str | None:
    if not plan.reply_times:
        return None
    oldest, newest = (duration(time.time() - at / 1e6) for at in plan.reply_times)
    age = oldest if oldest == newest else f"{newest} to {oldest}"
    notice = f"Reusing {counted(plan.reused.total(), 'stored answer')}, {age} old."
    if manifest.model.weights and not manifest.config.get("model_id"):
        return notice
    return f"{notice} If the model behind this name has changed since, ask anew with --fresh or a new --model-id."


def warnings_for(
    store: Store, manifest: Manifest, results: Mapping[str, BenchmarkResult], seen: Mapping[str, list[str]]
) -> list[str]:
    export = command_for("export", manifest.run_id, store.uri)
    return [
        *_about_rows(manifest, results, export),
        *_about_replies(manifest, results, seen, export),
        *_about_the_endpoint(manifest, seen),
        *(f"{path} was damaged. It has been moved to damaged/, and was not used." for path in store.set_aside_paths),
    ]


def _about_rows(manifest: Manifest, results: Mapping[str, BenchmarkResult], export: str) -> Iterator[str]:
    if any(benchmark_named(name).is_sample for name in results):
        yield "The sample rows are model-written and only show that the pipeline works. This is not a real score."
    for selected in manifest.benchmarks:
        yield from (warning for subset in selected.subsets for warning in subset.warnings)
        if selected.sampled == selected.population:
            yield f"--precision needed every row of {selected.name}, so its intervals are those of an ordinary run."
    if withheld := [
        f"{r.rows - r.scored:,} of {r.rows:,} rows of {n}" for n, r in results.items() if r.scored < r.rows
    ]:
        yield (
            f"MERA withholds the keys of {' and '.join(withheld)}, so they are unscored. "
            f"`{export} --format mera --output submission.zip` writes the file that MERA scores. "
            "For a local score, run with --split shots, whose rows have keys."
        )


def _about_replies(
    manifest: Manifest, results: Mapping[str, BenchmarkResult], seen: Mapping[str, list[str]], export: str
) -> Iterator[str]:
    def where(status: str, least_share: float) -> str:
        counts = ((name, getattr(result, status), result.rows) for name, result in results.items())
        return ", ".join(
            f"{count:,} of {rows:,} in {name}" for name, count, rows in counts if count and count >= least_share * rows
        )

    if shares := where("truncated", _MANY):
        yield (
            f"Many replies were truncated before an answer, and count as wrong: {shares}. "
            f"Raise --max-tokens (now {manifest.settings.max_tokens}) if the model's context allows."
        )
    if shares := where("unparsed", _MANY):
        remedy = "With vLLM, --constrain limits replies to the valid answers."
        if manifest.settings.constrain:
            remedy = "The endpoint seems to ignore --constrain."
        yield (
            f"Many replies are unparsed, as they name no single answer, and count as wrong: {shares}. "
            f"Read them with `{export}`. {remedy}"
        )
    for status, meaning in (("rejected", "were rejected by the endpoint"), ("failed", "have no reply yet")):
        if shares := where(status, 0):
            example = f" For example: {excerpt(seen[status][0], 300)}" if seen.get(status) else ""
            yield f"Some rows {meaning}, and count as wrong: {shares}.{example}"


def _about_the_endpoint(manifest: Manifest, seen: Mapping[str, list[str]]) -> Iterator[str]:
    sent = [json.loads(settings) for settings in seen.get("sent", [])]
    if any("temperature" not in settings for settings in sent):
        yield "The endpoint refuses a temperature, so the replies were sampled at its own default."
    limits = [settings.get("max_tokens") or settings.get("max_completion_tokens") for settings in sent]
    if None in limits:
        yield "The model's context had no room for --max-tokens, so replies were limited by the context instead."
    if lowered := [limit for limit in limits if limit and limit < manifest.settings.max_tokens]:
        yield f"The endpoint allows {min(lowered):,} tokens a reply, so --max-tokens was lowered to that."
    if len(models := seen.get("served_model", [])) > 1 and not manifest.model.weights:
        yield (
            f"The answers came from several served models: {excerpt(', '.join(models), 200)}. "
            "If they differ, ask anew with --fresh or a new --model-id."
        )
