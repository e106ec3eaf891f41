"""Find the protocol that `--protocol` names, which is a built-in one or a file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from rolleval.advice import option_name
from rolleval.config import BUILT_IN_PROTOCOLS, Options, RunConfig, validated
from rolleval.datasets.arxivroll import EVALSCOPE
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.lm_eval import LIKE_ARC, LIKE_MMLU, lm_eval_task_of
from rolleval.datasets.text_files import read_document
from rolleval.errors import InputError, did_you_mean
from rolleval.results import ProtocolName
from rolleval.store.manifest import Aggregation, Normalisation, Protocol, TaskRules

# A version goes up whenever the same rows would give other prompts or targets.
_BUILT_IN = {
    "standard": Protocol(name="standard", version=1),
    "evalscope": EVALSCOPE,
    "repaired": Protocol(name="repaired", version=1, repairs_rows=True),
    "lm-eval": LIKE_ARC,
    "lm-eval-mmlu": LIKE_MMLU,
}
GENERATION_DEFAULTS = ("temperature", "max_tokens", "extra_body")
"""Those of a protocol's settings that a method of likelihood has no use for."""


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def _aggregation(value: Any) -> Any:
    """Accept the ArxivRoll authors' file, which describes each level of the aggregation in words."""
    levels = [str(value.get(level)) for level in ("task_type", "overall")] if isinstance(value, dict) else [""]
    return "tasks" if all(words.startswith("unweighted mean") for words in levels) else value


class _Task(Options):
    prompt_template: Annotated[str, StringConstraints(min_length=1)] | None = None
    answer_regex: Annotated[str, StringConstraints(min_length=1), AfterValidator(_pattern)] | None = None
    text_template: Annotated[str, StringConstraints(min_length=1)] | None = None
    normalisation: Normalisation | None = None
    name: str = ""
    target_field: Literal["label"] = "label"


class _Extraction(Options):
    match: Literal["first", "last"] = "first"
    case_sensitive: bool = True
    no_match: str = ""


class _File(Options):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=60)] | None = None
    version: int = Field(default=1, ge=1, lt=10**9)
    rows: Literal["published", "repaired"] = "published"
    system_prompt: str | None = None
    num_fewshot: int = 0
    generation: dict[str, Any] = {}
    tasks: dict[str, _Task] = {}
    extraction: _Extraction = _Extraction()
    aggregation: Annotated[Aggregation, BeforeValidator(_aggregation)] = "rows"
    split: Literal["train"] = "train"
    source: Any = None
    notes: Any = None


def protocol_named(reference: str) -> Protocol:
    built_in = _BUILT_IN.get(reference.strip().lower())
    if built_in:
        return built_in
    path = Path(reference).expanduser()
    if not path.suffix and not path.exists():
        raise InputError(
            f"--protocol {reference!r}{did_you_mean(reference, BUILT_IN_PROTOCOLS)} is neither a file "
            f"nor one of {', '.join(BUILT_IN_PROTOCOLS)}"
        )
    document = read_document(path, "protocol")
    if not document:
        raise InputError(f"{path} is empty")
    file = validated(_File, document, in_file=str(path))
    name = file.name or path.stem
    if name.lower() in _BUILT_IN:
        raise InputError(f"{path}: {name} is a built-in protocol, so this one needs another name")
    return Protocol(
        name=name,
        version=file.version,
        tasks={
            task.lower(): TaskRules(
                template=rules.prompt_template,
                answer_pattern=rules.answer_regex,
                text_template=rules.text_template,
                normalisation=rules.normalisation,
            )
            for task, rules in file.tasks.items()
        },
        repairs_rows=file.rows == "repaired",
        takes_last_match=file.extraction.match == "last",
        is_case_sensitive=file.extraction.case_sensitive,
        aggregation=file.aggregation,
        defaults=_defaults(file, path),
    )


def _defaults(file: _File, path: Path) -> dict[str, Any]:
    # An API has no do_sample: a temperature of 0 says the same.
    body = {name: value for name, value in file.generation.items() if name != "do_sample"}
    values: dict[str, Any] = {name: body.pop(name) for name in ("temperature", "max_tokens") if name in body}
    values |= {"extra_body": body, "system_prompt": file.system_prompt, "shots": file.num_fewshot}
    values = {name: value for name, value in values.items() if value or name in ("temperature", "max_tokens")}
    labels = {name: f"{path}: generation.{name}" for name in values}
    labels |= {"extra_body": f"{path}: generation", "shots": f"{path}: num_fewshot"}
    checked = validated(RunConfig, {"model": "any", "datasets": "any", **values}, labels)
    return checked.model_dump(include=set(values))


def touches(protocol: ProtocolName, benchmark: Benchmark) -> bool:
    """Tell whether a protocol may change a benchmark's prompts or scores, as any file may.

    lm-eval's touch only a user's own sets, and the other built-in ones only ArxivRollBench.
    """
    built_in = _BUILT_IN.get(protocol.name)
    if not built_in:
        return True
    if built_in.lm_eval_task:
        return bool(lm_eval_task_of(benchmark, built_in))
    return bool(benchmark.faults)


def under_protocol(config: RunConfig, protocol: Protocol) -> RunConfig:
    """Give a config the protocol's settings, wherever the user has given none."""
    changes = {name: value for name, value in protocol.defaults.items() if name not in config.model_fields_set}
    if protocol.lm_eval_task and changes.get("method", config.method) != "text":
        raise InputError(
            f"the protocol {protocol.name} scores by likelihood, as lm-eval does, so it needs "
            f"{option_name('method')} text, not {config.method}"
        )
    changes["extra_body"] = protocol.defaults.get("extra_body", {}) | config.extra_body
    if config.method != "generate":
        changes = {name: value for name, value in changes.items() if name not in GENERATION_DEFAULTS}
    return config.model_copy(update=changes)
