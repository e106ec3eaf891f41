"""The datasets that a user can name."""

from dataclasses import replace

from rolleval.benchmarks.arxivroll import ArxivRoll
from rolleval.benchmarks.base import Benchmark
from rolleval.benchmarks.mera import ALPHABET, Mera
from rolleval.errors import InputError, did_you_mean

SAMPLE = "sample"
SAMPLE_SUMMARY = "Model-written rows in the layout of all three benchmarks. Not a real score."

_COMPACT = ArxivRoll(
    name="arxivrollbench",
    title="ArxivRollBench, compact",
    family="arxivrollbench",
    summary="ArxivRollBench's compact sets: at most 50 rows a subset.",
    modelscope_repo="liangzid/arxivrollbench",
    compact=True,
)
_FULL = ArxivRoll(
    name="arxivrollbench_full",
    title="ArxivRollBench, full",
    family="arxivrollbench",
    summary="Sequencing, cloze and prediction questions from recent arXiv papers.",
    modelscope_repo="liangzid/arxivrollbench-full",
    compact=False,
)
_RUBIN = Mera(
    name="rubin",
    title="RUBIN",
    family="rubin",
    summary="MERA: Russian memes, slang, songs and proverbs. Test keys are withheld.",
    task="RUBIN",
    alphabet=ALPHABET[:4],
)
_NEW_REASONING = Mera(
    name="newreasoning",
    title="NewReasoning",
    family="newreasoning",
    summary="MERA: short Russian reasoning problems with traps. Test keys are withheld.",
    task="NewReasoning",
    alphabet=ALPHABET,
)


def _sample_of(benchmark: Benchmark) -> Benchmark:
    return replace(
        benchmark,
        name=f"sample_{benchmark.name}",
        title=f"Sample in the style of {benchmark.title.partition(',')[0]} (not a real score)",
        family=f"sample_{benchmark.family}",
        is_sample=True,
    )


DATASETS: dict[str, tuple[Benchmark, ...]] = {
    **{benchmark.name: (benchmark,) for benchmark in (_COMPACT, _FULL, _RUBIN, _NEW_REASONING)},
    SAMPLE: tuple(map(_sample_of, (_COMPACT, _RUBIN, _NEW_REASONING))),
}
_BENCHMARKS = {benchmark.name: benchmark for benchmarks in DATASETS.values() for benchmark in benchmarks}


def benchmarks_of(dataset: str) -> tuple[Benchmark, ...]:
    if dataset not in DATASETS:
        raise InputError(
            f"there is no dataset {dataset!r}{did_you_mean(dataset, DATASETS)}. The datasets are: {', '.join(DATASETS)}"
        )
    return DATASETS[dataset]


def benchmark_named(name: str) -> Benchmark:
    """For a name that a manifest holds."""
    if name not in _BENCHMARKS:
        raise InputError(f"the run uses the benchmark {name!r}, which this rolleval does not have")
    return _BENCHMARKS[name]
