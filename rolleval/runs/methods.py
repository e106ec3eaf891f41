"""What each `--method` asks with, and which options, models and rows it cannot take."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from rolleval import providers
from rolleval.advice import StoppedError, option_name
from rolleval.config import RunConfig
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.lm_eval import lm_eval_task_of
from rolleval.datasets.pinning import pinned_rows
from rolleval.datasets.protocols import protocol_named
from rolleval.errors import InputError
from rolleval.models.model import Model
from rolleval.models.thinking_switch import must_think, with_thinking
from rolleval.results import Method, StopReason
from rolleval.runs.run import Run
from rolleval.store import runs
from rolleval.store.files import Store
from rolleval.store.manifest import Protocol, SelectedBenchmark, Settings

ONLY_FOR_REPLIES = ("temperature", "max_tokens", "repeats", "constrain", "bare_prompt")


def settings_for(config: RunConfig, protocol: Protocol) -> Settings:
    if config.method == "generate":
        # A protocol with patterns of its own for the answer also defines how its prompts end.
        has_patterns = any(rules.answer_pattern for rules in protocol.tasks.values())
        has_cue = config.completions and not (config.bare_prompt or has_patterns)
        stated = config.model_dump(include={"temperature", "max_tokens", "extra_body", "constrain"})
        return Settings(**stated, has_cue=has_cue)
    # Some endpoints give the probabilities after the temperature has scaled them, and 1 leaves them as they are.
    has_cue = config.completions and config.method == "letters"
    return Settings(temperature=1, max_tokens=1, extra_body=config.extra_body, method=config.method, has_cue=has_cue)


def fitted_to_its_model(draft: Run) -> Run:
    """Give a draft its model's own fields for `--thinking`, or refuse what the model cannot do."""
    for model in draft.models:
        _refuse_unaskable(model)
    if not draft.config.thinking:
        return draft
    settings = with_thinking(draft.model, draft.config.thinking, _earlier_settings(draft))
    return replace(draft, manifest=draft.manifest.model_copy(update={"settings": settings}))


def _refuse_unaskable(model: Model) -> None:
    """Refuse what an API is known to refuse, which a batch would show only hours later."""
    is_at_openai = re.fullmatch(providers.OPENAI_HOSTS, urlsplit(model.api_url or "").netloc)
    if is_at_openai and providers.RESPONSES_API_MODELS.fullmatch(model.name):
        text = f"{model.name} answers only through OpenAI's Responses API."
        raise StoppedError(StopReason(kind="responses_only", text=text, role=model.role))
    if model.settings.method == "letters" and must_think(model):
        text = f"{model.name} cannot stop thinking, so no letter comes first."
        raise StoppedError(StopReason(kind="no_logprobs", text=text))


def _earlier_settings(draft: Run) -> Iterator[Settings]:
    for manifest in runs.readable_manifests(draft.store, runs.own_run_ids(draft.store)):
        if manifest.model.identity == draft.manifest.model.identity:
            yield manifest.settings


def check_method(config: RunConfig, benchmarks: Sequence[Benchmark]) -> None:
    if config.bare_prompt and not config.completions:
        raise InputError("--bare-prompt needs --completions")
    if config.method == "generate":
        return
    for name in ONLY_FOR_REPLIES:
        if getattr(config, name) != RunConfig.model_fields[name].default:
            raise InputError(f"{option_name(name)} needs {_generate()}: under {config.method}, no reply is written")
    if config.rotate and config.method == "text" and not _lists_options(config, benchmarks):
        raise InputError(
            f"{option_name('rotate')} changes nothing under {option_name('method')} text, where the model never sees "
            "the options' order"
        )
    for benchmark in benchmarks:
        if benchmark.multiple_answers:
            others = (
                f" For the sample, take {option_name('datasets')} sample_arxivrollbench." if benchmark.is_sample else ""
            )
            raise InputError(
                f"{benchmark.name} needs {_generate()}: its rows may have several keys, and the method "
                f"{config.method} picks one option.{others}"
            )


def _lists_options(config: RunConfig, benchmarks: Sequence[Benchmark]) -> bool:
    """Tell whether the contexts of `--method text` show the options, as MMLU's do in lm-eval."""
    protocol = protocol_named(config.protocol)
    return all(lm_eval_task_of(benchmark, protocol) == "mmlu" for benchmark in benchmarks)


def check_rows(store: Store, method: Method, chosen: Sequence[SelectedBenchmark]) -> None:
    if method == "generate":
        return
    for selected in chosen:
        rows = (row for subset in selected.subsets for row in pinned_rows(store, selected.name, subset))
        first = next(pinned_rows(store, selected.name, selected.subsets[0]))
        if benchmark_named(selected.name).takes_several(first):
            raise InputError(f"{selected.name} needs {_generate()}: its rows may have several keys")
        if benchmark_named(selected.name).submission_name and not all(row.target for row in rows):
            raise InputError(
                f"{selected.name} needs {_generate()}: MERA withholds its keys, and scores only written replies. "
                f"The rows of {option_name('split')} shots have keys."
            )


def _generate() -> str:
    return f"{option_name('method')} generate"
