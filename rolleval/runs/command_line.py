"""Write the command that repeats a run, as it was or with some changes."""

import json
from collections.abc import Mapping
from typing import Any

from rolleval.advice import command_in
from rolleval.config import RunConfig, flag_of
from rolleval.runs.run import Run
from rolleval.secrets import hidden_url, masked
from rolleval.store.legacy import stated_config
from rolleval.store.runs import command_for

_NOT_FOR_A_RERUN = {"fresh", "store", "mlflow", "tensorboard", "wandb"}


def command_of(run: Run) -> str:
    """Return the command that reproduces a run. It names the run's store, so it asks nothing again."""
    retry = run.manifest.retry
    if retry and not run.manifest.bundled_scoring:
        stated = {"only": ",".join(retry.only), "matching": retry.matching, "max_tokens": retry.max_tokens}
        flags = [word for name, value in stated.items() if value for word in _flag(name, value)]
        return command_in(run.result.store, "retry", retry.run_id, *flags)
    # No flag gives one of several sets its own columns.
    needs_a_file = len(_columns_of(run)) > 1
    if not has_endpoint(run) or needs_a_file or (run.manifest.sampling and run.manifest.sampling.is_of_a_pick):
        return command_for("rescore", run.id, run.result.store)
    config = options_of_run(run)
    judge = run.scoring_config.judge
    if judge:
        config |= {f"judge_{name}": judge.config[name] for name in ("model", "api_url", "max_tokens")}
        config |= {f"judge_{name}": judge.config[name] for name in ("header", "stream") if judge.config.get(name)}
        config["judge_extra_body"] = judge.settings.extra_body
    else:
        config = without_judge(config)
    return run_command(config, run.manifest.protocol.defaults, run.result.store)


def has_endpoint(run: Run) -> bool:
    """Tell whether a run's model can be asked. That of an imported run may not be."""
    return bool(run.manifest.config["api_url"] or run.manifest.model.weights)


def options_of_run(run: Run) -> dict[str, Any]:
    """Return a run's settings by their names in a config file, with what later commands have changed."""
    later = {"cutoff": run.scoring_config.cutoff, "accept_failed": run.result.accepts_failed}
    options = stated_config(run.manifest) | later
    # The tables' other settings have become the run's own, or bear only on the table of models.
    if options.pop("benchmarks", None):
        options["columns"] = next(iter(_columns_of(run)), {})
    return options


def _columns_of(run: Run) -> list[Mapping[Any, list[str]]]:
    """Return the different columns that the run's own sets were read with."""
    found: list[Mapping[Any, list[str]]] = []
    for selected in run.manifest.benchmarks:
        columns = run.config.for_benchmark(selected.name).columns
        if selected.subsets[0].columns and columns not in found:
            found.append(columns)
    return found


def without_judge(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith("judge_")}


def run_command(settings: Mapping[str, Any], protocol_defaults: Mapping[str, Any], store: str) -> str:
    """Write `rolleval run` with a flag for each setting that is not at its default. It holds no secret."""
    config = masked(dict(settings))
    words = ["run"]
    for name in sorted(config, key=lambda name: name not in ("model", "api_url")):
        field = RunConfig.model_fields.get(name)
        is_default = field and config[name] == protocol_defaults.get(name, field.default)
        if not is_default and name not in _NOT_FOR_A_RERUN:
            words += _flag(name, config[name])
    return command_in(store, *words)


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
