"""Put a run's audit, costs, settings and command into words for its report."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from rolleval.analysis.audit import count_faults, scored_shards, sum_counts
from rolleval.config import RunConfig, flag_of
from rolleval.datasets.benchmark import Row
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import RollevalError
from rolleval.pipeline.prepare import check_definitions
from rolleval.report.run_result import basis_of_cost, lost_in_words
from rolleval.results import RunResult
from rolleval.runs.prompts import Prompts
from rolleval.runs.run import Run
from rolleval.secrets import hidden_url, masked
from rolleval.store.legacy import stated_config
from rolleval.store.runs import command_for
from rolleval.text import counted, dollars, duration

_AUDITED_ROWS = 5000
_FAULTS_IN_WORDS = {
    "repeated_options": "offer the same option more than once, so a right choice can be marked wrong",
    "context_as_option": "offer the context itself as an option, which makes them easier",
    "inverted_key": "appear to be keyed with the inverse of the true order, so a right answer is marked wrong",
    "truth_not_offered": "do not offer the true order at all",
    "empty_key": "have a key that names an option which they lack",
    "repeated_in_release": "repeat another row",
    "repeated_across_releases": "repeat a row of an earlier release",
}
_NOT_FOR_A_RERUN = {"fresh", "store", "mlflow", "tensorboard", "wandb"}


def audit_in_words(run: Run, name: str) -> tuple[str, list[str]]:
    """Return a sentence on which rows were audited, and one for each fault that was found."""
    figures = run.result.benchmarks[name]
    try:
        check_definitions(run.manifest)
        faults = sum_counts(list(count_faults(benchmark_named(name), _first_rows(run, name)).values()))
    except RollevalError as error:
        return f"The rows could not be audited: {error}.", []
    found = [
        f"{count:,} ({count / faults.rows:.0%}) {_FAULTS_IN_WORDS[fault]}."
        for fault, count in faults.counts.items()
        if count
    ]
    which = counted(faults.rows, "row") + (", the first of each subset," if faults.rows < figures.rows else "")
    return f"The audit checked {which} and found {'these faults:' if found else 'no fault.'}", found


def _first_rows(run: Run, name: str) -> Iterator[tuple[str, Row]]:
    shards = [s for s in scored_shards(run, name) if not s.repeat and not s.rotation]
    rows_each = None
    if run.result.benchmarks[name].rows > _AUDITED_ROWS:
        shards = [next(of_subset) for _, of_subset in groupby(shards, lambda shard: shard.subset)]
        rows_each = max(1, _AUDITED_ROWS // len(shards))
    prompts = Prompts(run)
    for shard in shards:
        for prompt in prompts.load(replace(shard, rows=shard.rows[:rows_each])):
            yield shard.subset, prompt.row


def costs_of(result: RunResult) -> dict[str, str]:
    usage = result.usage
    billed = result.billed
    facts = {
        "Answers": f"{usage.answers:,}, of which this run asked for {billed.answers:,}",
        "Prompt tokens": _tokens(usage.prompt_tokens, usage.cached_tokens, "cached"),
        "Reply tokens": _tokens(usage.completion_tokens, usage.reasoning_tokens, "of them thinking"),
        "Cost of all answers": dollars(usage.dollars),
        "Billed to this run": dollars(billed.dollars),
        "Last attempt": f"{counted(result.asked, 'request')} in {duration(result.seconds)}",
        "Retries": f"{result.retries:,}",
    }
    if result.lost.answers:
        facts["Not in that bill"] = lost_in_words(result.lost)
    if result.asked and result.seconds:
        facts["Throughput"] = f"{result.asked / result.seconds:,.1f} answers a second, with start and scoring"
    basis = basis_of_cost(result)
    if basis:
        facts["Price"] = basis
    judge = result.judge
    if judge:
        tokens = f"{judge.usage.prompt_tokens:,} tokens in, {judge.usage.completion_tokens:,} out"
        facts["Judge"] = f"{judge.model}: {tokens}, cost {dollars(judge.usage.dollars)}"
    return facts


def settings_of(run: Run) -> dict[str, str]:
    manifest = run.manifest
    result = run.result
    weights = manifest.model.weights
    local = weights and f"{weights.location} at {weights.revision[:12]}, through {manifest.config['backend']}"
    adapter = weights and weights.adapter
    url = manifest.config["api_url"]
    request = masked(manifest.settings.as_request())
    if result.has_default_temperature:
        request["temperature"] = "the endpoint's default"
    facts = {
        "Model": local or manifest.model.name + (f" at {hidden_url(url)}" if url else ""),
        "Name": result.name or "",
        "Tags": ", ".join(result.tags),
        "Adapter": f"{adapter.location} at {adapter.revision[:12]}" if adapter else "",
        "Step": "" if result.step is None else f"{result.step:,}",
        "Served as": ", ".join(result.served_models) * (not weights),
        "Protocol": f"{result.protocol.title} ({result.protocol.digest})",
        "Method": result.method,
        "Reader of replies": f"version {result.reader_version}" if result.method == "generate" else "",
        "Request": json.dumps(request, ensure_ascii=False),
        "Oldest reused answer": f"{result.reused_oldest:%Y-%m-%d %H:%M} UTC" if result.reused_oldest else "",
        "Run": f"{result.run_id}, scoring {result.scoring_id}",
        "Store": result.store,
        "Versions": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
    }
    return {name: value for name, value in facts.items() if value}


def command_of(run: Run) -> str:
    """Return the command that reproduces a run. It names the run's store, so it asks nothing again."""
    retry = run.manifest.retry
    if retry:
        stated = {"only": ",".join(retry.only), "matching": retry.matching, "max_tokens": retry.max_tokens}
        flags = [word for name, value in stated.items() if value for word in _flag(name, value)]
        return shlex.join(["rolleval", "retry", retry.run_id, *flags, "--store", run.result.store])
    has_no_endpoint = not (run.manifest.config["api_url"] or run.manifest.model.weights)
    if has_no_endpoint or (run.manifest.sampling and run.manifest.sampling.is_of_a_pick):
        return command_for("rescore", run.id, run.result.store)
    config = stated_config(run.manifest)
    protocol = run.manifest.protocol
    config |= {"cutoff": run.scoring_config.cutoff, "accept_failed": run.result.accepts_failed}
    judge = run.scoring_config.judge
    if judge:
        config |= {f"judge_{name}": judge.config[name] for name in ("model", "api_url", "max_tokens")}
        config |= {f"judge_{name}": judge.config[name] for name in ("header", "stream") if judge.config.get(name)}
        config["judge_extra_body"] = judge.settings.extra_body
    else:
        config = {name: value for name, value in config.items() if not name.startswith("judge_")}
    config = masked(config)
    words = ["rolleval", "run"]
    for name in sorted(config, key=lambda name: name not in ("model", "api_url")):
        field = RunConfig.model_fields.get(name)
        is_default = field and config[name] == protocol.defaults.get(name, field.default)
        if not is_default and name not in _NOT_FOR_A_RERUN:
            words += _flag(name, config[name])
    return shlex.join([*words, "--store", run.result.store])


def _flag(name: str, value: Any) -> list[str]:
    if value is True:
        return [flag_of(name)]
    if name == "data":
        return [flag_of(name), *(f"{dataset}={path}" for dataset, path in value.items())]
    if name == "columns":
        return [flag_of(name), *(f"{role}={','.join(columns)}" for role, columns in value.items())]
    if name.endswith("header"):
        return [word for header in value for word in (flag_of(name), header)]
    if name.endswith("api_url"):
        return [flag_of(name), hidden_url(value)]
    if name in ("datasets", "subsets", "tag"):
        return [flag_of(name), *value]
    if isinstance(value, list):
        value = ",".join(f"{amount:.15g}" for amount in value)
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
    return [f"{flag_of(name)}={text}"] if text.startswith("-") else [flag_of(name), text]


def _tokens(total: int, share: int, kind_of_share: str) -> str:
    return f"{total:,}, {share:,} {kind_of_share}" if share else f"{total:,}"
