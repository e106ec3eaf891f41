"""The flags, by what they govern. None stands for "not given", so that a config file can supply it."""

from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from rolleval.config import DEFAULT_MAX_TOKENS, Backend, Dtype, Hub, Split
from rolleval.errors import InputError

_MODEL, _LOCAL, _ROWS, _PROMPTS, _GENERATION, _JUDGE, _REQUESTS, _COST, _SPREAD = (
    Group(name, sort_key=place)
    for place, name in enumerate(
        ("Model", "Local model", "Rows", "Prompts", "Generation", "Judge", "Requests", "Cost", "More than one machine")
    )
)

StoreFlag = Annotated[
    str | None, Parameter(help="A folder or s3://bucket/prefix. Default: ROLLEVAL_STORE, else ./rolleval-store.")
]
JsonFlag = Annotated[bool, Parameter(help="Print only JSON on standard output.")]
ConfigFlag = Annotated[Path | None, Parameter(help="A TOML file with these flags' names as keys.")]
RunArgument = Annotated[str, Parameter(help="A run's id, the start of one, or latest.")]
Words = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]


@Parameter(name="*", group=_MODEL)
@dataclass(kw_only=True)
class ModelFlags:
    model: str | None = None
    """The API's name for the model; without --api-url, a Hugging Face name or a folder. Required."""
    api_url: str | None = None
    """An OpenAI-compatible base URL, such as https://api.openai.com/v1."""
    model_id: str | None = None
    """State the model's identity: runs with the same id share answers, whatever their name and URL."""
    cutoff: str | None = None
    """The last day or month of its training data. A home-built snapshot then gives the gap before and after it."""


@Parameter(name="*", group=_LOCAL)
@dataclass(kw_only=True)
class LocalFlags:
    backend: Backend | None = None
    """Default: auto, which takes vLLM where it is installed and a GPU is visible."""
    dtype: Dtype | None = None
    """The number format. Default: auto, the weights' own."""
    tensor_parallel: int | None = None
    """GPUs for each replica; the visible GPUs are filled with replicas. Default: 1."""
    server_command: str | None = None
    """A vLLM in another environment, such as /opt/vllm/bin/vllm."""
    server_args: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """Further arguments for the server, as one quoted string."""
    trust_remote_code: bool | None = None
    """Let the model's repository run its own code."""


@Parameter(name="*", group=_ROWS)
@dataclass(kw_only=True)
class SourceFlags:
    subsets: Words = None
    """Globs for ArxivRollBench's subsets, such as '2026a_*' or '*_cs_p'."""
    data: Words = None
    """NAME=PATH: read a dataset from a file, a folder or an s3:// URI instead of a hub."""
    hub: Hub | None = None
    """Where to download from. Default: huggingface."""
    split: Split | None = None
    """For rubin and newreasoning. The keys of test are withheld; shots has a few rows with keys."""


@Parameter(name="*", group=_ROWS)
@dataclass(kw_only=True)
class SelectionFlags:
    datasets: Words = None
    """Such as arxivrollbench, arxivrollbench_full, rubin, newreasoning or sample; `datasets` lists all. Required."""
    limit: str | None = None
    """Take the first N rows of each subset, or a share such as 0.1."""
    precision: float | None = None
    """Ask a random sample, until the 95% interval reaches this far either way, such as 0.01."""
    seed: int | None = None
    """For the sample and the shots. Default: 0."""


@Parameter(name="*", group=_PROMPTS)
@dataclass(kw_only=True)
class PromptFlags:
    protocol: str | None = None
    """standard (the default), evalscope, repaired, or a file."""
    system_prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """A system message before every prompt."""
    shots: int | None = None
    """Solved examples before each row of rubin and newreasoning. Default: 0."""
    rotate: bool | None = None
    """Ask each single-answer row under every rotation of its options."""
    repeats: int | None = None
    """Answers to sample for each row. Default: 1."""


@Parameter(name="*", group=_JUDGE)
@dataclass(kw_only=True)
class JudgeFlags:
    judge_model: str | None = None
    """A model that marks the replies to rubin, newreasoning and your own sets. Without --judge-api-url, a local one."""
    judge_api_url: str | None = None
    """The judge's OpenAI-compatible base URL."""
    judge_api_key: str | None = None
    """Default: ROLLEVAL_JUDGE_API_KEY, else the model's key if the URL is the same."""
    judge_prompt: str | None = None
    """A file with another prompt, which names {instruction}, {reference_answer} and {answer}."""
    judge_scale: str | None = None
    """The marks of that prompt, such as 0,1,2. Default: those that its lines begin with."""
    judge_max_tokens: int | None = None
    """Default: 4096."""
    judge_price: str | None = None
    """IN,OUT, as for --price."""


@Parameter(name="*", group=_GENERATION)
@dataclass(kw_only=True)
class GenerationFlags:
    temperature: float | None = None
    """Default: 0."""
    max_tokens: Annotated[
        int | None, Parameter(help=f"The most for a reply, thinking included. Default: {DEFAULT_MAX_TOKENS}.")
    ] = None
    extra_body: str | None = None
    """A JSON object of further request fields, such as '{"reasoning_effort": "low"}'."""
    completions: bool | None = None
    """Ask /completions, for a base model that has no chat template."""
    constrain: bool | None = None
    """Limit each reply to the row's valid answers, through vLLM's structured outputs."""
    fresh: bool | None = None
    """Ask anew, because the model has changed. Later runs go on from the new answers; old runs stay."""


@Parameter(name="*", group=_REQUESTS)
@dataclass(kw_only=True)
class RequestFlags:
    api_key: str | None = None
    """Default: OPENAI_API_KEY."""
    concurrency: int | None = None
    """Requests at a time. Default: what an API is found to take; 512 for each vLLM replica."""
    timeout: float | None = None
    """Seconds that one request may take. Default: 600 for an API."""
    max_retries: int | None = None
    """Retries before a row counts as failed. Default: 10."""
    rpm: float | None = None
    """The most requests in a minute."""
    tpm: float | None = None
    """The most tokens in a minute, prompts and replies together."""


@Parameter(name="*", group=_COST)
@dataclass(kw_only=True)
class CostFlags:
    price: str | None = None
    """IN,OUT: dollars for a million prompt and reply tokens. Default: the provider's list price, if known."""
    max_cost: float | None = None
    """Dollars that the run may spend over all its attempts, requests in flight included."""
    batch: bool | None = None
    """Use the OpenAI Batch API: half the price, within 24 hours."""


@Parameter(name="*", group=_SPREAD)
@dataclass(kw_only=True)
class SpreadFlags:
    part: str | None = None
    """I/N: ask only one of N disjoint shares, as in a job array. `rolleval merge` then scores the run."""
    ray: str | None = None
    """Spread the run over a Ray cluster: local, auto, or a head's HOST:PORT."""


@Parameter(name="*")
@dataclass(kw_only=True)
class RunFlags:
    """All that defines a run, wherever it is carried out."""

    model: ModelFlags | None = None
    local: LocalFlags | None = None
    selection: SelectionFlags | None = None
    sources: SourceFlags | None = None
    prompts: PromptFlags | None = None
    generation: GenerationFlags | None = None
    judge: JudgeFlags | None = None
    requests: RequestFlags | None = None
    cost: CostFlags | None = None
    store: StoreFlag = None
    mlflow: bool | None = None
    """Log the settings, metrics and report to the MLflow at MLFLOW_TRACKING_URI."""


def given_for_run(flags: RunFlags | None) -> dict[str, Any]:
    flags = flags or RunFlags()
    values = given(*(value for value in vars(flags).values() if is_dataclass(value)))
    return values | {name: value for name in ("store", "mlflow") if (value := getattr(flags, name)) is not None}


def given(*flag_sets: Any) -> dict[str, Any]:
    """The flags that were set, by their names in a config file."""
    values = {name: value for flags in flag_sets if flags for name, value in asdict(flags).items() if value is not None}
    if "data" in values:
        values["data"] = _data_table(values["data"])
    return values


def _data_table(pairs: list[str]) -> dict[str, str]:
    table: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path:
            raise InputError(f"--data takes NAME=PATH, such as arxivrollbench_full=./rows, not {pair!r}")
        if table.setdefault(name.strip().lower(), path) != path:
            raise InputError(f"--data names {name} twice")
    return table
