"""`--dry-run`: what a run would ask, without asking it."""

from rolleval.benchmarks.catalog import benchmark_named
from rolleval.benchmarks.stored_rows import load_rows
from rolleval.inference.stop import Stop
from rolleval.pipeline.advice import reuse_notice
from rolleval.pipeline.plan import make_plan
from rolleval.pipeline.shards import shards_by_shelf
from rolleval.results import BenchmarkPreview, Preview
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest

# Close to what common tokenizers give for English and, at two bytes a letter, for Russian.
_BYTES_A_TOKEN = 4


def preview(store: Store, manifest: Manifest) -> Preview:
    plan = make_plan(store, manifest, Stop())
    prompts: dict[str, str] = {}
    for shard in (shards[0] for shards in shards_by_shelf(manifest).values()):
        benchmark = benchmark_named(shard.benchmark)
        if (kind := benchmark.prompt_kind(shard.subset)) not in prompts:
            prompts[kind] = benchmark.prompt(shard.subset, load_rows(store, shard.path, 1)[0][0])
    benchmarks = {}
    for selected in manifest.benchmarks:
        jobs = [job for job in plan.jobs if job.shard.benchmark == selected.name]
        to_ask = sum(job.size for job in jobs)
        benchmarks[selected.name] = BenchmarkPreview(
            subsets=len(selected.subsets),
            rows=sum(subset.selected for subset in selected.subsets),
            cached=plan.reused[selected.name],
            to_ask=to_ask,
            estimated_prompt_tokens=sum(job.prompt_bytes for job in jobs) // _BYTES_A_TOKEN,
            max_completion_tokens=to_ask * manifest.settings.max_tokens,
        )
    warnings = [warning for b in manifest.benchmarks for subset in b.subsets for warning in subset.warnings]
    notice = reuse_notice(manifest, plan)
    return Preview(
        model=manifest.model.name,
        benchmarks=benchmarks,
        prompts=prompts,
        warnings=[*warnings, notice] if notice else warnings,
    )
