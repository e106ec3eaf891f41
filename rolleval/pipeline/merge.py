"""Add up what the scoring of each shelf found, and write `metrics.json`."""

from datetime import UTC, datetime

from rolleval.benchmarks.catalog import benchmark_named
from rolleval.inference.prices import price_for
from rolleval.pipeline.advice import warnings_for
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.bill import usage_of
from rolleval.pipeline.looks import next_look
from rolleval.pipeline.plan import Plan
from rolleval.pipeline.samples import Findings
from rolleval.results import BenchmarkResult, RunResult, Sample
from rolleval.scoring.tally import summarise
from rolleval.store import runs
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest


def summaries(manifest: Manifest, findings: list[Findings]) -> dict[str, BenchmarkResult]:
    results = {}
    for selected in manifest.benchmarks:
        sample = None
        if manifest.sampling and selected.sampled != selected.population:
            sample = Sample(population=selected.population, **manifest.sampling.model_dump())
        tallies = (found.tallies[selected.name] for found in findings if selected.name in found.tallies)
        results[selected.name] = summarise(benchmark_named(selected.name), tallies, sample)
    return results


def merge(
    store: Store, manifest: Manifest, scoring_id: str, findings: list[Findings], plan: Plan, attempt: Attempt
) -> RunResult:
    benchmarks = summaries(manifest, findings)
    price = price_for(manifest, attempt.config)
    bills = [found.bill for found in findings]
    names = {name for found in findings for name in found.seen}
    seen = {name: sorted({value for found in findings for value in found.seen.get(name, ())}) for name in names}
    complete = not any(benchmark.failed for benchmark in benchmarks.values())
    if manifest.sampling and next_look(manifest, benchmarks, manifest.sampling.precision):
        complete = False
    oldest, newest = (
        (datetime.fromtimestamp(at / 1e6, UTC) for at in plan.reply_times) if plan.reply_times else (None, None)
    )
    result = RunResult(
        run_id=manifest.run_id,
        model=manifest.model.name,
        complete=complete,
        benchmarks=benchmarks,
        constrained=manifest.settings.constrain,
        completions=manifest.kind == "completion",
        reused=plan.reused.total(),
        reused_oldest=oldest,
        reused_newest=newest,
        asked=attempt.progress.counts.asked,
        retries=attempt.progress.counts.retries,
        seconds=attempt.seconds,
        usage=usage_of(bills, price),
        billed=usage_of(bills, price, only_own=True),
        price=price,
        served_models=seen.get("served_model", []),
        system_fingerprints=seen.get("system_fingerprint", []),
        warnings=warnings_for(store, manifest, benchmarks, seen),
        stopped=None if complete else attempt.stop.reason,
        resume_command=None if complete else attempt.unscored(store, manifest).resume_command,
        store=store.uri,
        scoring_id=scoring_id,
        finished_at=datetime.now(UTC),
    )
    runs.save_result(store, scoring_id, result)
    return result
