"""Write a run's scores in the schema and the folders of Every Eval Ever, github.com/evaleval/every_eval_ever."""

import hashlib
import json
import re
import time
from pathlib import Path
from typing import Any
from uuid import UUID

from rolleval.advice import how_to_finish
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import InputError
from rolleval.report.cells import METRIC_TITLES
from rolleval.report.output_files import sink
from rolleval.report.run_result import extent_note, ways_of_asking
from rolleval.results import BITS_PER_BYTE, GroupResult, Metric, better_sign
from rolleval.runs.run import Run
from rolleval.store.manifest import SelectedBenchmark

SCHEMA_VERSION = "0.3.0"

_SHARED_METRIC_IDS = {"acc": "accuracy"}
_UNFIT_IN_A_NAME = re.compile(r"[^\w.+-]+|^\.|\.$")

_Document = dict[str, Any]


def write_records(run: Run, folder: str, developer: str | None, organization: str | None) -> list[Path]:
    """Write a record for each of a run's scored benchmarks, and return their paths. No record quotes a row."""
    result = run.result
    if folder == "-" or folder.endswith(".json"):
        raise InputError("--format eee writes a tree of files, so give --output FOLDER")
    if not result.complete:
        raise InputError(f"run {run.id} is incomplete, so it has no score. {how_to_finish(result)}")
    scored = [selected for selected in run.manifest.benchmarks if result.benchmarks[selected.name].scored]
    if not scored:
        raise InputError(f"run {run.id} has no score to export, since its rows have no keys")
    owner, model = _owner_and_name(run, developer)
    paths = []
    for selected in scored:
        # The file's name follows from the scoring, so a second export replaces the first.
        digest = hashlib.sha256(f"{run.id} {result.scoring_id} {selected.name}".encode()).digest()
        relative = f"data/{_folder_name(selected.name)}/{owner}/{model}/{UUID(bytes=digest[:16], version=4)}.json"
        record = _record(run, selected, owner, model, organization)
        with sink(f"{folder}/{relative}", "--output") as file:
            file.write(json.dumps(record, ensure_ascii=False, indent=2).encode() + b"\n")
        paths.append(Path(folder, relative).expanduser())
    return paths


def _owner_and_name(run: Run, developer: str | None) -> tuple[str, str]:
    """Split the model's name as a hub would. A folder's path names no developer."""
    weights = run.manifest.model.weights
    name = run.result.model
    owner, _, model = name.partition("/")
    if not model or name.startswith(("/", ".", "~")) or (weights and (weights.in_folder or weights.adapter)):
        owner = ""
        model = Path(name).name
    owner = (developer or "").strip() or owner
    if not owner:
        raise InputError(f"Every Eval Ever files a model under its developer, and {name} names none: give --developer")
    return _folder_name(owner), _folder_name(model)


def _folder_name(name: str) -> str:
    fit = _UNFIT_IN_A_NAME.sub("_", name)
    # Every Eval Ever keeps these two words for itself.
    return f"{fit}_" if fit.lower() in ("data", "unknown") else fit


def _record(run: Run, selected: SelectedBenchmark, owner: str, model: str, organization: str | None) -> _Document:
    result = run.result
    figures = result.benchmarks[selected.name]
    retrieved = str(time.time())
    relationship = "other"
    if organization:
        relationship = "first_party" if _folder_name(organization).lower() == owner.lower() else "third_party"
    groups: dict[str, GroupResult] = {selected.name: figures}
    if benchmark_named(selected.name).tasks:
        groups |= {f"{selected.name}/{release}": group for release, group in figures.groups["release"].items()}
    return {
        "schema_version": SCHEMA_VERSION,
        "evaluation_id": f"{selected.name}/{owner}_{model}/{retrieved}",
        "evaluation_timestamp": str((result.finished_at or run.manifest.created_at).timestamp()),
        "retrieved_timestamp": retrieved,
        "source_metadata": {
            "source_name": "rolleval",
            "source_type": "evaluation_run",
            "source_organization_name": organization or "unknown",
            "evaluator_relationship": relationship,
            "additional_details": {"run_id": run.id},
        },
        "eval_library": {"name": "rolleval", "version": run.manifest.versions["rolleval"]},
        "model_info": _model_info(run, owner, model),
        "evaluation_results": [
            _evaluation(run, selected, title, group, metric, estimate)
            for title, group in groups.items()
            for metric, estimate in group.metrics.items()
            if estimate
        ],
    }


def _model_info(run: Run, owner: str, model: str) -> _Document:
    weights = run.manifest.model.weights
    # An address does not tell who runs the server behind it, nor a folder whether its weights are published.
    details = {
        "deployment_type": "self_deployed" if weights else "unknown",
        "model_availability": "open_weights" if weights and not (weights.in_folder or weights.adapter) else "unknown",
    }
    info: _Document = {"name": model, "id": f"{owner}/{model}", "developer": owner, "additional_details": details}
    if weights:
        details["revision"] = weights.revision
        info["inference_engine"] = {"name": run.manifest.config["backend"]}
    return info


def _evaluation(
    run: Run, selected: SelectedBenchmark, title: str, group: GroupResult, metric: str, estimate: Metric
) -> _Document:
    figures = run.result.benchmarks[selected.name]
    is_share = metric != BITS_PER_BYTE
    details = {
        "extent": extent_note(run.result, figures),
        "memorised_releases": ", ".join(figures.memorised_releases),
        "judge": run.result.judge.model if run.result.judge and metric == "judge_score" else "",
    }
    return {
        "evaluation_result_id": f"{title}/{metric}",
        "evaluation_name": title,
        "source_data": {
            "dataset_name": selected.name,
            "source_type": "other",
            "additional_details": {"split": selected.split, "subsets": ", ".join(own.name for own in selected.subsets)},
        },
        "metric_config": {
            "metric_id": _SHARED_METRIC_IDS.get(metric, f"rolleval.{metric}"),
            "metric_name": METRIC_TITLES.get(metric, metric),
            "metric_unit": "proportion" if is_share else "bits per byte",
            "lower_is_better": better_sign(metric) < 0,
            "score_type": "continuous",
            "min_score": 0,
            "max_score": 1 if is_share else "Infinity",
        },
        "score_details": {
            "score": estimate.value,
            "details": {name: text for name, text in details.items() if text},
            "uncertainty": {
                "confidence_interval": {"lower": estimate.low, "upper": estimate.high, "confidence_level": 0.95},
                "num_samples": group.scored,
            },
        },
        "generation_config": _generation_config(run),
    }


def _generation_config(run: Run) -> _Document:
    result = run.result
    settings = run.manifest.settings
    arguments: _Document = {}
    if result.method == "generate":
        arguments["temperature"] = None if result.has_default_temperature else settings.temperature
        arguments["max_tokens"] = settings.max_tokens
        arguments |= {name: settings.extra_body[name] for name in ("top_p", "top_k") if name in settings.extra_body}
    if result.thinking:
        arguments["reasoning"] = result.thinking == "on"
    details = {
        "protocol": result.protocol.title,
        "protocol_digest": result.protocol.digest,
        "method": result.method,
        "shots": str(result.prompting.shots),
        "notes": " ".join(ways_of_asking(result)),
    }
    return {"generation_args": arguments, "additional_details": {name: text for name, text in details.items() if text}}
