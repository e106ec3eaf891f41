"""Every option of a run, declared once with its help and its bounds.

The flags, the keys of a config file and the fields of the form in Prefect's UI are all built from these declarations.
"""

import codecs
import json
import math
import os
import re
import zlib
from calendar import monthrange
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args
from urllib.parse import parse_qsl, urlsplit, urlunsplit

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    ValidationError,
    model_validator,
)

from rolleval.errors import InputError, did_you_mean

DEFAULT_MAX_TOKENS = 8192
MODEL_KEY_VARIABLE = "ROLLEVAL_API_KEY"
JUDGE_KEY_VARIABLE = "ROLLEVAL_JUDGE_API_KEY"
BUILT_IN_PROTOCOLS = ("standard", "evalscope", "repaired", "lm-eval", "lm-eval-mmlu")
WAYS_OF_ASKING = {"shots", "method", "protocol"}
"""A benchmark may have its own value for each of these, while a run has only one."""

Hub = Literal["huggingface", "modelscope"]
ColumnRole = Literal[
    "question", "passage", "options", "answer", "answer_letter", "answer_text", "answer_index", "answer_number",
    "correct", "incorrect", "scored", "instruction", "id", "groups", "ignore",
]  # fmt: skip

_HEADER = re.compile(r" *([A-Za-z0-9_.-]+) *= *(env:[A-Za-z_][A-Za-z0-9_]*|(?!env:)[!-~](?:[ -~]*[!-~])?) *")
_OTHER_ROLE_NAMES = {"key": "answer", "choices": "options", "context": "passage", "group": "groups"}
_RESERVED_FIELDS = {
    "model": "use --model",
    "temperature": "use --temperature",
    "max_tokens": "use --max-tokens",
    "max_completion_tokens": "use --max-tokens",
    "messages": "the benchmark sets the messages",
    "prompt": "the benchmark sets the prompt",
    "stream": "use --stream",
    "n": "one reply is scored for each row",
}


def default_store() -> str:
    return os.environ.get("ROLLEVAL_STORE") or "rolleval-store"


def _split_names(value: Any) -> Any:
    """Split a list of names at spaces and commas, except inside a glob's brackets."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    names = (name for item in items for name in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", item))
    return list(dict.fromkeys(name.lower() for name in names))


def with_files_named(values: Mapping[str, Any], folder: str = "") -> dict[str, Any]:
    """Give each file among `datasets` a name, and list it in `data`. A relative path is looked for in `folder`."""
    items = values.get("datasets")
    data = values.get("data", {})
    items = [items] if isinstance(items, str | os.PathLike) else items
    if not isinstance(items, list | tuple) or not isinstance(data, dict):
        return dict(values)
    words: list[str] = []
    for item in map(_path_as_text, items):
        if not isinstance(item, str):
            return dict(values)
        is_one_path = _is_location(item, folder) and os.path.exists(os.path.join(folder, item))  # noqa: PTH110, PTH118
        words += [item] if is_one_path else re.findall(r"[^,\s]+", item)
    names = []
    for word in words:
        if word in data or not _is_location(word, folder):
            names.append(word.lower())
            continue
        name = _name_of_file(word)
        if data.get(name, word) != word:
            raise InputError(
                f"{data[name]} and {word} would both be called {name}. Name them: --datasets a b --data a=FILE b=FILE"
            )
        data = data | {name: word}
        names.append(name)
    return {**values, "datasets": names, **({"data": data} if data else {})}


def _is_location(word: str, folder: str) -> bool:
    """Tell a path from a dataset's name, which has neither a slash nor an ending."""
    is_in_a_folder = "/" in word and os.path.exists(os.path.join(folder, word))  # noqa: PTH110, PTH118 (any length)
    return is_in_a_folder or bool(re.search(r"://|^[.~]*/|/$|\.[A-Za-z]\w*$", word))


def _name_of_file(location: str) -> str:
    stem = re.split("[.@]", PurePosixPath(location).name.lstrip("."))[0].lower()
    name = re.sub(r"[^a-z0-9_-]+", "_", stem).strip("_-")[:50]
    if not stem.isascii():
        # Names are in Latin letters, so two files with Russian names would otherwise get the same one.
        name = f"{name or 'set'}_{zlib.crc32(stem.encode(errors='replace')):08x}"
    is_reserved = not name or re.match(r"sample$|sample_|verdicts_", name)
    return f"own_{name}".rstrip("_") if is_reserved else name


def _split_tags(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    return list(dict.fromkeys(tag.strip() for item in items for tag in item.split(",") if tag.strip()))


def _run_name(name: str) -> str:
    if not is_run_name(name):
        raise ValueError("must not be `latest` or look like a run's id, since commands could not tell it from those")
    return name


def is_run_name(text: str) -> bool:
    return len(text) <= 200 and not re.fullmatch(r"latest|\d{8}(-\d{0,6}(-[0-9a-f]*)?)?|\s*", text)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _on_or_off(value: Any) -> Any:
    """Take true and false too, which is also what YAML makes of a bare on and off."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return value


def _base_url(url: str) -> str:
    """Give each endpoint one spelling, since its URL is part of the model's identity."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError("is not a URL such as http://localhost:8000/v1") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url):
        raise ValueError("must be a URL that starts with http:// or https://")
    if parts.username or parts.password or {name for name, _ in parse_qsl(parts.query)} - {"api-version"}:
        raise ValueError(
            "is stored with the run, so it must hold no user, password or query (other than api-version); "
            "put the key in OPENAI_API_KEY"
        )
    host = parts.netloc.lower()
    if (parts.scheme, port) in (("http", 80), ("https", 443)):
        host = host.rpartition(":")[0]
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    return urlunsplit((parts.scheme, host, path, parts.query, ""))


@dataclass(frozen=True)
class Part:
    """One of the jobs among which `--part` divides a run."""

    index: int
    """The part's number runs from 1 to `count`."""
    count: int

    @classmethod
    def parse(cls, text: str) -> "Part":
        """Read an `I/N` that has been checked, as a config or a stored file has it."""
        index, count = text.split("/")
        return cls(int(index), int(count))


def _part(text: str) -> str:
    """Check and normalise `I/N`. Part 0 becomes part N, so that job arrays may count from 0 or from 1."""
    match = re.fullmatch(r"(\d{1,6}) ?/ ?(\d{1,6})", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise ValueError("must be I/N, with I from 1 to N or from 0 to N-1")
    return f"{int(match[1]) or int(match[2])}/{int(match[2])}"


def _amounts(value: Any) -> tuple[float, ...]:
    """Read a list of numbers from 0 up, or return nothing if any item is not one."""
    items = value.replace("$", "").split(",") if isinstance(value, str) else value
    try:
        amounts = tuple(float(_not_boolean(item)) for item in items)
    except (TypeError, ValueError, OverflowError):
        return ()
    return amounts if all(0 <= amount < math.inf for amount in amounts) else ()


def _scale(value: Any) -> Any:
    marks = set(_amounts(value))
    if len(marks) < 2:
        raise ValueError("must list the marks that the judge may give, such as 0,1,2")
    return tuple(sorted(marks))


def _price(value: Any) -> Any:
    pair = _amounts(value)
    if len(pair) != 2:
        raise ValueError("must be IN,OUT: the dollars for a million prompt and reply tokens, such as 0.15,0.60")
    return pair


def _day(value: Any, *, is_last: bool) -> date:
    """Read a day, or a month as its first or its last day."""
    match = re.fullmatch(r"(\d{4})-(\d\d)(?:-(\d\d))?", str(value).strip(), re.ASCII)
    with suppress(ValueError):
        if match:
            year = int(match[1])
            month = int(match[2])
            return date(year, month, int(match[3] or (monthrange(year, month)[1] if is_last else 1)))
    raise ValueError("must be a day such as 2026-11-30, or a month such as 2026-11")


def _row_limit(limit: Any) -> int | float | None:
    if limit is None:
        return None
    try:
        number = float(_not_boolean(limit))
    except (TypeError, ValueError, OverflowError):
        number = 0
    if 0 < number < 1:
        return number
    if 1 <= number < 2**53 and number == int(number):
        return int(number)
    raise ValueError("must be a whole number of rows from 1 up, or a share between 0 and 1")


def _request_fields(body: Any) -> Any:
    try:
        parsed = json.loads(body) if isinstance(body, str) else body
        parsed = json.loads(json.dumps(parsed, allow_nan=False))
        # The client's own encoder has further limits on numbers, text and depth.
        orjson.dumps(parsed)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError('must be a JSON object, such as {"top_p": 0.9}')
    for field, advice in _RESERVED_FIELDS.items():
        if field in parsed:
            raise ValueError(f"must not set {field}: {advice}")
    return parsed


def _headers(value: Any) -> Any:
    """Read a list of `NAME=VALUE`, or a table of them. No message quotes one, since it may be a secret."""
    if isinstance(value, dict) and all(isinstance(text, str) for text in value.values()):
        value = [f"{name}={text}" for name, text in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    pairs = [_HEADER.fullmatch(item) if isinstance(item, str) else None for item in items]
    if not all(pairs):
        raise ValueError("must be NAME=VALUE or NAME=env:VARIABLE, in ASCII and on one line")
    headers = {pair[1].lower(): f"{pair[1]}={pair[2]}" for pair in pairs if pair}
    reserved = headers.keys() & {"content-length", "transfer-encoding", "connection"}
    if reserved:
        raise ValueError(f"must not set {min(reserved)}")
    return list(headers.values())


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError("is not an encoding such as utf-8, cp1251 or cp1252") from None


def _column_roles(value: Any) -> Any:
    """Read `ROLE=COLUMN,COLUMN ROLE=COLUMN`, in one text or several, or a table of the same."""
    if isinstance(value, str | list):
        before, *rest = re.split(
            r"(?:^|[\s,;]+)(\w+)\s*=", value if isinstance(value, str) else " ".join(map(str, value))
        )
        if before.strip():
            raise ValueError("must be ROLE=COLUMN, such as question=stem options=a,b,c answer=gold")
        pairs = list(zip(rest[::2], rest[1::2], strict=True))
    else:
        pairs = list(value.items()) if isinstance(value, dict) else []
    roles: dict[str, list[str]] = {}
    known = [role for role in get_args(ColumnRole) if role != "instruction"]
    for name, columns in pairs:
        role = _OTHER_ROLE_NAMES.get(name.lower(), name.lower())
        if role not in known:
            raise ValueError(f"has no role {name!r}{did_you_mean(name, known)}. The roles are: {', '.join(known)}")
        names = columns if isinstance(columns, list) else str(columns).split(",")
        roles[role] = [*roles.get(role, []), *filter(None, (str(column).strip() for column in names))]
    return roles if pairs else value or {}


def _with_folded_names(table: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in table.items()}


FirstDay = Annotated[date, BeforeValidator(partial(_day, is_last=False))]
LastDay = Annotated[date, BeforeValidator(partial(_day, is_last=True))]
Names = Annotated[list[str], BeforeValidator(_split_names)]
Count = Annotated[int, BeforeValidator(_not_boolean)]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Label = Annotated[_Text, StringConstraints(max_length=200)]
_Location = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text), AfterValidator(_not_blank)]
_ModelName = Annotated[_Text, BeforeValidator(_path_as_text)]
_BaseUrl = Annotated[_Text, AfterValidator(_base_url)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
_Headers = Annotated[list[str], BeforeValidator(_headers)]
_RequestFields = Annotated[dict[str, Any], BeforeValidator(_request_fields)]
_Columns = Annotated[dict[ColumnRole, list[str]], BeforeValidator(_column_roles)]
_Price = Annotated[tuple[float, float], BeforeValidator(_price)]


class Options(BaseModel):
    """A group of options. A field's docstring is its help, and a field with a title is on the form in Prefect's UI."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        protected_namespaces=(),
        defer_build=True,
        use_attribute_docstrings=True,
    )

    heading: ClassVar[str] = "Parameters"
    """The title under which `--help` lists the group."""

    @classmethod
    def of(cls, config: "Options") -> Self:
        """Take this group's options out of a larger config."""
        return cls.model_validate({name: getattr(config, name) for name in cls.model_fields})


class ModelOptions(Options):
    heading = "Model"

    model: _ModelName
    """The API's name for the model; without --api-url, a Hugging Face name, a folder, or 'out/checkpoint-*'."""
    api_url: _BaseUrl | None = None
    """An OpenAI-compatible base URL, such as https://api.openai.com/v1."""
    api_key: SecretStr | None = Field(default=None, exclude=True)
    """The key for that URL. An empty one sends none. Default: OPENAI_API_KEY."""
    api_key_command: SecretStr | None = Field(default=None, exclude=True)
    """A shell command that prints the key. It is run again when the key expires, and is not stored."""
    header: _Headers = Field(default=[], repr=False)
    """NAME=VALUE: a further header, as often as needed. NAME=env:VARIABLE keeps the value out of the store."""
    stream: bool = False
    """Have replies streamed, for a gateway that drops a silent connection."""
    model_id: _Text | None = None
    """State the model's identity: runs with the same id share answers unchecked, whatever their name and URL."""
    same_model: bool = Field(default=False, exclude=True)
    """Vouch that the API still serves the model, or judge, whose answers are stored, whatever the check finds."""
    cutoff: LastDay | None = None
    """The last day or month of the model's training data. ArxivRollBench then gives the gap around it."""


class ServerOptions(Options):
    heading = "Local model"

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """The server to start. auto takes vLLM where it is installed and a GPU is visible."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number format. auto is that of the weights."""
    tensor_parallel: Count | None = Field(default=None, ge=1, le=1024)
    """GPUs for each replica; the visible GPUs are filled with replicas. Default: as many as the weights need."""
    server_command: _Text | None = None
    """A vLLM in another environment, such as /opt/vllm/bin/vllm."""
    server_args: _Text | None = None
    """Further arguments for vLLM, as one quoted string."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
    deterministic: bool = False
    """Make vLLM's replies independent of their batch, at a cost in speed."""


class SourceOptions(Options):
    heading = "Rows"

    subsets: Names = []
    """Globs for ArxivRollBench's subsets, such as '2026a_*' or '*_cs_p'."""
    data: Annotated[dict[str, _Location], AfterValidator(_with_folded_names)] = {}
    """NAME=PATH: read a dataset from a file, a folder, s3://… or hf://OWNER/SET."""
    columns: _Columns = {}
    """For a set of your own, ROLE=COLUMN, such as question=stem options=a,b,c answer=gold passage=doc."""
    encoding: Annotated[_Text, AfterValidator(_encoding)] | None = None
    """The encoding of your text files, such as cp1251. Default: detected."""
    skip_broken_rows: bool = False
    """Go on without the rows of your files that cannot be read. The result counts them."""
    hub: Hub = "huggingface"
    """Where to download from."""
    split: Literal["test", "shots"] = Field(default="test", title="MERA split")
    """For rubin and newreasoning. The keys of test are withheld; shots has a few rows with keys."""


class BenchmarkOptions(Options):
    """A `[benchmarks.NAME]` table. What it leaves out is as for the model's other benchmarks."""

    data: _Location | None = None
    columns: _Columns = {}
    shots: Count | None = Field(default=None, ge=0, le=1000)
    method: Literal["generate", "letters", "text"] | None = None
    protocol: _Location | None = None
    metric: _Text = "acc"
    """The figure that stands for the benchmark in the table of models."""
    weight: _Number = Field(default=1.0, ge=0, le=1e9)
    """How much the benchmark counts in the overall figure."""


class DataConfig(SourceOptions):
    """Which rows to take, where they come from, and the store that keeps them."""

    datasets: Names = Field(min_length=1)
    """Such as arxivrollbench, rubin or sample, or a file of your own. `rolleval datasets` lists the built-in ones."""
    benchmarks: Annotated[dict[str, BenchmarkOptions], AfterValidator(_with_folded_names)] = {}
    """The settings that some of the datasets have of their own. They have no flag."""
    store: _Location = Field(default_factory=default_store)
    """A folder or s3://bucket/prefix. Default: ROLLEVAL_STORE, else ./rolleval-store."""

    @model_validator(mode="before")
    @classmethod
    def _with_files_named(cls, values: Any) -> Any:
        return with_files_named(values) if isinstance(values, Mapping) else values

    def options_of(self, benchmark: str) -> BenchmarkOptions:
        """Return a benchmark's table, which may be empty. That of `sample` holds for each of the sample's three."""
        of_the_sample = self.benchmarks.get("sample") if benchmark.startswith("sample_") else None
        return self.benchmarks.get(benchmark) or of_the_sample or BenchmarkOptions()

    def for_benchmark(self, benchmark: str) -> Self:
        """Return the config with which one benchmark's files are read."""
        columns = self.options_of(benchmark).columns
        return self.model_copy(update={"columns": columns}) if columns else self

    def with_data_of_its_datasets(self, also: Container[str] = ()) -> Self:
        """Drop the locations of other datasets, since a file may list them all while a run picks some."""
        data = {name: path for name, path in self.data.items() if name in self.datasets or name in also}
        return self.model_copy(update={"data": data} | ({"columns": {}} if self.data and not data else {}))


class SampleOptions(Options):
    heading = "Rows"

    limit: Annotated[int | float | None, BeforeValidator(_row_limit)] = None
    """Take the first N rows of each subset, or of each subject in a folder. A share such as 0.1 works too."""
    precision: Annotated[float, Field(gt=0, lt=0.5)] | None = Field(default=None, title="Precision")
    """Ask a random sample, until the 95% interval reaches this far either way: 0.01 is one percentage point."""
    seed: Count = Field(default=0, ge=0, lt=2**63)
    """The seed for the sample and the shots."""


class PromptOptions(Options):
    heading = "Prompts"

    method: Literal["generate", "letters", "text"] = Field(default="generate", title="Method")
    """generate reads a written reply. letters and text take the option whose letter, or whose text, is likeliest."""
    protocol: _Location = "standard"
    """standard, evalscope, repaired, or a file. lm-eval and lm-eval-mmlu ask your set as lm-eval asks ARC and MMLU."""
    system_prompt: Annotated[str, StringConstraints(min_length=1)] | None = None
    """A system message before every prompt."""
    shots: Count = Field(default=0, ge=0, le=1000, title="Shots")
    """Solved examples before each row: from the set's shots, dev or train split, or else its last rows, unscored."""
    rotate: bool = Field(default=False, title="Rotate the options")
    """Ask each single-answer row under every rotation of its options, to cancel a bias toward some letters."""
    all_prompts: bool = Field(default=False, title="All of MERA's prompts")
    """Ask each row of rubin and newreasoning under all five prompts, to see how much the wording matters."""
    repeats: Count = Field(default=1, ge=1, le=1000, title="Repeats")
    """Answers to sample for each row."""


class GenerationOptions(Options):
    heading = "Generation"

    temperature: _Number = Field(default=0.0, ge=0, title="Temperature")
    """The sampling temperature."""
    max_tokens: Count = Field(default=DEFAULT_MAX_TOKENS, ge=1, le=10_000_000, title="Tokens for a reply")
    """The most tokens for a reply, thinking included."""
    thinking: Annotated[Literal["on", "off"], BeforeValidator(_on_or_off)] | None = Field(
        default=None, title="Thinking"
    )
    """Turn the model's thinking on or off. A model without such a switch is refused. Default: the model's own way."""
    extra_body: _RequestFields = {}
    """A JSON object of further request fields, such as '{"reasoning_effort": "low"}'. "env:NAME" is a secret."""
    completions: bool = False
    """Ask /completions, for a base model that has no chat template."""
    bare_prompt: bool = False
    """With --completions, send the prompt without the cue for the answer, and do not stop at the answer's end."""
    constrain: bool = False
    """Limit each reply to the row's valid answers, through vLLM's structured outputs."""
    fresh: bool = False
    """Ask anew, because the model has changed. Later runs go on from the new answers; old runs stay."""


class JudgeOptions(Options):
    heading = "Judge"

    judge_model: _ModelName | None = None
    """A model that marks the replies to rubin, newreasoning and your own sets. Without --judge-api-url, a local one."""
    judge_api_url: _BaseUrl | None = None
    """The judge's OpenAI-compatible base URL."""
    judge_api_key: SecretStr | None = Field(default=None, exclude=True)
    """The key for that URL. Default: ROLLEVAL_JUDGE_API_KEY, else the model's key if the URL is the same."""
    judge_api_key_command: SecretStr | None = Field(default=None, exclude=True)
    """As --api-key-command, which the judge shares if the URL is the same."""
    judge_header: _Headers = Field(default=[], exclude=True, repr=False)
    """As --header. If the URL is the same, the judge gets the model's headers too."""
    judge_stream: bool = Field(default=False, exclude=True)
    """As --stream, which the judge shares if the URL is the same."""
    judge_extra_body: _RequestFields = {}
    """A JSON object of further request fields for the judge."""
    judge_prompt: _Location | None = None
    """A file with another prompt, which names {instruction}, {reference_answer} and {answer}."""
    judge_scale: Annotated[tuple[float, ...], BeforeValidator(_scale)] | None = None
    """The marks of that prompt, such as 0,1,2. Default: those that its lines begin with."""
    judge_max_tokens: Count = Field(default=4096, ge=1, le=10_000_000)
    """The most tokens for a verdict, thinking included."""
    judge_fresh: bool = Field(default=False, exclude=True)
    """As --fresh: have every reply marked anew, because the judge has changed."""
    judge_price: _Price | None = Field(default=None, exclude=True)
    """IN,OUT, as for --price."""


class Limits(Options):
    heading = "Requests"

    concurrency: Count | None = Field(default=None, ge=1, le=4096)
    """Requests at a time. Default: what an API is found to take; 512 for each vLLM replica."""
    timeout: _Number | None = Field(default=None, gt=0)
    """Seconds that one request may take. Default: 600 for an API."""
    max_retries: Count = Field(default=10, ge=0, le=1000)
    """Retries before a row counts as failed."""
    rpm: _Number | None = Field(default=None, gt=0)
    """The most requests in a minute."""
    tpm: _Number | None = Field(default=None, gt=0)
    """The most tokens in a minute, prompts and replies together."""
    accept_failed: bool = False
    """Count the run as complete even if some rows fail every try. They are scored as wrong."""


class CostOptions(Options):
    heading = "Cost"

    price: _Price | None = None
    """IN,OUT: dollars for a million prompt and reply tokens. Default: the reported cost, else the list price."""
    max_cost: _Number | None = Field(default=None, ge=0)
    """Dollars that the run may spend over all its attempts, requests in flight included."""
    batch: bool = False
    """Use the OpenAI Batch API: half the price, within 24 hours."""


class ClusterOptions(Options):
    """The options that spread a run over machines. They belong to one attempt, so the manifest does not keep them."""

    heading = "More than one machine"

    part: Annotated[_Text, AfterValidator(_part)] | None = Field(default=None, exclude=True)
    """I/N: ask only one of N disjoint shares, as in a job array. `rolleval merge` then scores the run."""
    ray: _Text | None = Field(default=None, exclude=True)
    """Spread the run over a Ray cluster: local, auto, or a head's HOST:PORT."""

    @property
    def share(self) -> Part | None:
        """The job part that `part` names."""
        return Part.parse(self.part) if self.part else None


# Pydantic lists the fields of the last base first.
class RunConfig(
    ClusterOptions,
    CostOptions,
    Limits,
    JudgeOptions,
    GenerationOptions,
    PromptOptions,
    SampleOptions,
    DataConfig,
    ServerOptions,
    ModelOptions,
):
    """The settings of a run. Each field is the flag of `rolleval run` with the same name."""

    heading = "Parameters"

    name: Annotated[_Label, AfterValidator(_run_name)] | None = None
    """What to call the run in lists and reports. Commands take it in place of the run's id."""
    tag: Annotated[list[_Label], BeforeValidator(_split_tags)] = []
    """Words by which `rolleval runs --tag` finds the run."""
    mlflow: bool = False
    """Log the settings, metrics and report to the MLflow at MLFLOW_TRACKING_URI."""
    tensorboard: _Location | None = None
    """With a pattern of checkpoints, log their scores by step into this folder."""
    wandb: bool = False
    """With a pattern of checkpoints, log their scores by step to Weights & Biases."""


class TaskConfig(BaseModel):
    """EvalScope's way to describe a run, for `run_task`. Any field of `RunConfig` may be given too."""

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True, protected_namespaces=(), defer_build=True)

    model: _ModelName | None = None
    api_url: str | None = None
    api_key: SecretStr | None = None
    datasets: list[str] = []
    dataset_args: dict[str, Any] = {}
    generation_config: dict[str, Any] = {}
    limit: int | float | None = None
    eval_batch_size: int | None = None


class PickOptions(Options):
    models: list[str] = []
    """Only these of its models."""
    precision: Annotated[float, Field(gt=0, lt=0.5)] | None = None
    """Models within this of each other are tied: 0.01 is one percentage point. Default: the file's, else 0.01."""
    max_cost: _Number | None = Field(default=None, ge=0)
    """Dollars for all models together, over all attempts. All get the same rows for it."""


class RollOptions(Options):
    models: list[str] = []
    """Only these of its models."""
    max_cost: _Number | None = Field(default=None, ge=0)
    """Dollars that this roll may spend on all models together. Default: the file's roll_max_cost."""


RETRY_KINDS = ("truncated", "rejected", "empty", "unparsed", "failed")


def _known_kinds(kinds: list[str]) -> list[str]:
    unknown = [kind for kind in kinds if kind not in RETRY_KINDS]
    if unknown:
        raise ValueError(f"takes {', '.join(RETRY_KINDS)}, not {unknown[0]!r}{did_you_mean(unknown[0], RETRY_KINDS)}")
    return kinds


class RetryOptions(Options):
    heading = "Rows"

    only: Annotated[Names, AfterValidator(_known_kinds)] = []
    """The rows to ask again: truncated, rejected, empty, unparsed or failed."""
    matching: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """Also ask the rows whose reply or error holds this text, in any letter case."""
    max_tokens: Count | None = Field(default=None, ge=1, le=10_000_000)
    """The most tokens for these rows' replies. Default: as before."""


OptionsT = TypeVar("OptionsT", bound=Options)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def validated(
    kind: type[OptionsT], values: Mapping[str, Any], labels: Mapping[str, str] = {}, *, in_file: str | None = None
) -> OptionsT:
    """Build options, or raise one plain message.

    The message names a field by its flag, unless `labels` has other words for it or the values are from `in_file`.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    field = str(problem["loc"][0])
    label = f"{in_file}: {'.'.join(map(str, problem['loc']))}" if in_file else labels.get(field, flag_of(field))
    if problem["type"] == "extra_forbidden":
        known = kind.model_fields if len(problem["loc"]) == 1 else ()
        raise InputError(f"{label} is not a setting{did_you_mean(field, known)}")
    if problem["type"] in ("missing", "too_short"):
        raise InputError(f"{label} is required")
    words = "must be a table" if problem["type"] == "model_type" else problem["msg"]
    if problem["type"].startswith(("less_than", "greater_than")) and field in kind.model_fields:
        words += f". {kind.model_fields[field].description or ''}".rstrip()
    raise InputError(f"{label} {re.sub(r'^(Value error,|Input|String) ', '', words)}")
