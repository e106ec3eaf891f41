"""Divide a model's benchmarks among runs, since a run has one method, one protocol and one number of shots.

Benchmarks that are asked alike share a run, so a model has several only where `[benchmarks.NAME]` tables differ.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from typing import Any, get_args

from rolleval.config import WAYS_OF_ASKING, BenchmarkOptions, JudgeOptions, RunConfig
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.catalog import DATASETS, SAMPLE, benchmark_named, dataset_names
from rolleval.datasets.instructions import sends_instructions
from rolleval.datasets.mera import Mera
from rolleval.datasets.own.benchmark import OwnSet
from rolleval.datasets.protocols import protocol_named, under_protocol
from rolleval.datasets.sources import is_own_set
from rolleval.errors import InputError, did_you_mean
from rolleval.results import TableMetric
from rolleval.runs.methods import ONLY_FOR_REPLIES, check_method


def divided(config: RunConfig) -> list[RunConfig]:
    """Return a config for each run, with the settings of its benchmarks' tables in place of the model's."""
    if not config.benchmarks:
        return [config]
    datasets = _with_each_sample(config.datasets) if _has_a_table_for_a_sample(config) else config.datasets
    alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for dataset in datasets:
        asked = resolved(_with_table_of(config, dataset))
        alike[tuple(getattr(asked, name) for name in WAYS_OF_ASKING)].append(dataset)
    # Each run knows all the command's datasets, in their order, which a protocol file and the table of models need.
    tables = {dataset: config.options_of(dataset) for dataset in datasets}
    tables |= config.benchmarks
    if set(datasets) < set(config.benchmarks):
        # A run of a card is divided once more when it is drafted, which must not put its own datasets first.
        tables = config.benchmarks
    runs = []
    for group in alike.values():
        run = _with_table_of(config, group[0]).model_copy(update={"datasets": group, "benchmarks": tables})
        if len(alike) > 1:
            run = run.with_data_of_its_datasets()
        if len(alike) > 1 or resolved(run).method != config.method:
            run = without_what_does_not_apply(run)
        runs.append(run)
    return runs


def as_one_run(config: RunConfig) -> RunConfig:
    """Apply a config's tables, for a command that makes a single run of a model."""
    runs = divided(config)
    if len(runs) > 1:
        first, second = (run.datasets[0] for run in runs[:2])
        raise InputError(
            f"{first} and {second} differ in their shots, method or protocol, so each needs a run of its own. Choose "
            "datasets that are asked alike, or give the file to `rolleval run --config` or `rolleval roll`."
        )
    return runs[0]


def without_own_ways(config: RunConfig, overridden: Collection[str]) -> RunConfig:
    """Take those settings out of the benchmarks' tables that a form gives for the whole run."""
    unset = dict.fromkeys(WAYS_OF_ASKING.intersection(overridden))
    tables = {name: table.model_copy(update=unset) for name, table in config.benchmarks.items()}
    return config.model_copy(update={"benchmarks": tables})


def resolved(config: RunConfig) -> RunConfig:
    """Return a config with what its protocol sets."""
    return under_protocol(config, protocol_named(config.protocol))


def without_what_does_not_apply(config: RunConfig, kept: Container[str] = ()) -> RunConfig:
    """Drop the settings that were meant for other datasets or another method. Those in `kept` stay, to be refused."""
    benchmarks = _benchmarks_of(config.datasets)
    protocol = protocol_named(config.protocol)
    method = under_protocol(config, protocol).method
    unfit: list[str] = []
    if not any(benchmark.layout.has_subsets for benchmark in benchmarks):
        unfit.append("subsets")
    if not any(config.split in benchmark.layout.splits for benchmark in benchmarks):
        unfit.append("split")
    if not any(isinstance(benchmark, OwnSet) for benchmark in benchmarks):
        unfit.append("columns")
    if not any(sends_instructions(benchmark, protocol, method) for benchmark in benchmarks):
        unfit.append("all_prompts")
    if method != "generate":
        unfit += [*ONLY_FOR_REPLIES, "batch"]
    if method == "text" and protocol.lm_eval_task != "mmlu":
        unfit.append("rotate")
    if method == "text" or (method == "letters" and config.thinking == "on"):
        unfit.append("thinking")
    if method != "generate" or not any(benchmark.judge_scale for benchmark in benchmarks):
        unfit += JudgeOptions.model_fields
    stated = [name for name in unfit if name in config.model_fields_set and name not in kept]
    return config.model_copy(update={name: RunConfig.model_fields[name].default for name in stated})


def check_tables(config: RunConfig) -> None:
    """Refuse a table that cannot hold, before anything is downloaded or paid for. The message names its key."""
    for name, table in config.benchmarks.items():
        if name in config.datasets:
            _check_table(config, name, table)
    for run in divided(config):
        asked = resolved(run)
        for benchmark in _benchmarks_of(run.datasets):
            table = run.options_of(benchmark.name)
            try:
                if table.method:
                    check_method(asked, [benchmark])
            except InputError as error:
                raise InputError(f"benchmarks.{benchmark.name}.method: {error}") from None
            lack = _what_a_metric_lacks(table.metric, benchmark, asked)
            if lack:
                raise InputError(f"benchmarks.{benchmark.name}.metric: {table.metric} needs {lack}")


def _check_table(config: RunConfig, name: str, table: BenchmarkOptions) -> None:
    is_built_in = name in dataset_names()
    if not is_built_in and not is_own_set(config, name):
        hint = did_you_mean(name, dataset_names())
        raise InputError(f'benchmarks.{name} is no built-in dataset{hint}. A set of your own needs data = "FILE"')
    if table.columns and is_built_in:
        raise InputError(f"benchmarks.{name}.columns applies only to a set of your own")
    metrics = get_args(TableMetric)
    if table.metric not in metrics:
        hint = did_you_mean(table.metric.replace("accuracy", "acc"), metrics)
        raise InputError(f"benchmarks.{name}.metric is not {table.metric!r}{hint}, but one of {', '.join(metrics)}")
    try:
        protocol_named(table.protocol or config.protocol)
    except InputError as error:
        if not table.protocol:
            raise
        raise InputError(f"benchmarks.{name}.protocol: {error}") from None


def _what_a_metric_lacks(metric: str, benchmark: Benchmark, config: RunConfig) -> str | None:
    if metric in ("acc_norm", "acc_raw") and config.method != "text":
        return 'method = "text"'
    if metric == "right_probability" and config.method == "generate":
        return 'method = "letters" or "text"'
    if metric == "exact_match" and (config.method != "generate" or not isinstance(benchmark, Mera)):
        return 'method = "generate", and a MERA set'
    if metric == "judge_score" and not (config.judge_model and benchmark.judge_scale):
        return 'a judge_model, method = "generate", and a MERA set or one of your own'
    if metric == "protocol_score" and protocol_named(config.protocol).aggregation == "rows":
        return "a protocol with an aggregation of its own"
    return None


def _with_table_of(config: RunConfig, dataset: str) -> RunConfig:
    return config.model_copy(update=config.options_of(dataset).model_dump(include=WAYS_OF_ASKING, exclude_none=True))


def _has_a_table_for_a_sample(config: RunConfig) -> bool:
    return any(benchmark.name in config.benchmarks for benchmark in DATASETS[SAMPLE])


def _with_each_sample(datasets: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(benchmark.name for benchmark in _benchmarks_of(datasets)))


def _benchmarks_of(datasets: Sequence[str]) -> list[Benchmark]:
    return [benchmark for name in datasets for benchmark in DATASETS.get(name) or [benchmark_named(name)]]
