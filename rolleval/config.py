"""What a user can ask of a run. Flags, config files and Python all end up as a `RunConfig`."""

import json
import math
import os
import re
from calendar import monthrange
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeVar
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
    field_validator,
)

from rolleval.errors import InputError, did_you_mean

DEFAULT_MAX_TOKENS = 8192
JUDGE_KEY_VARIABLE = "ROLLEVAL_JUDGE_API_KEY"
BUILT_IN_PROTOCOLS = ("standard", "evalscope", "repaired")

Hub = Literal["huggingface", "modelscope"]
Split = Literal["test", "shots"]
Backend = Literal["auto", "vllm", "transformers"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]

_RESERVED_FIELDS = {
    "model": "use --model",
    "temperature": "use --temperature",
    "max_tokens": "use --max-tokens",
    "max_completion_tokens": "use --max-tokens",
    "messages": "the benchmark sets the messages",
    "prompt": "the benchmark sets the prompt",
    "stream": "replies are read whole",
    "n": "one reply is scored for each row",
}


def default_store() -> str:
    return os.environ.get("ROLLEVAL_STORE") or "rolleval-store"


def _split_names(value: Any) -> Any:
    """Lists take spaces or commas. Commas and spaces inside a glob's brackets are kept."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    names = (name for item in items for name in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", item))
    return list(dict.fromkeys(name.lower() for name in names))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _base_url(url: str) -> str:
    """One spelling for each endpoint, since the URL is part of the model's identity."""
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
    index: int
    """From 1 to `count`."""
    count: int


def _part(text: str) -> str:
    """Part 0 is part N, so that job arrays may count from 0 or from 1."""
    match = re.fullmatch(r"(\d{1,6}) ?/ ?(\d{1,6})", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise ValueError("must be I/N, with I from 1 to N or from 0 to N-1")
    return f"{int(match[1]) or int(match[2])}/{int(match[2])}"


def _amounts(value: Any) -> tuple[float, ...]:
    """Nothing, unless all are numbers from 0 up."""
    items = value.replace("$", "").split(",") if isinstance(value, str) else value
    try:
        amounts = tuple(float(_not_boolean(item)) for item in items)
    except (TypeError, ValueError, OverflowError):
        return ()
    return amounts if all(0 <= amount < math.inf for amount in amounts) else ()


def _scale(value: Any) -> Any:
    if len(marks := set(_amounts(value))) < 2:
        raise ValueError("must list the marks that the judge may give, such as 0,1,2")
    return tuple(sorted(marks))


def _price(value: Any) -> Any:
    if len(pair := _amounts(value)) != 2:
        raise ValueError("must be IN,OUT: the dollars for a million prompt and reply tokens, such as 0.15,0.60")
    return pair


def _day(value: Any, *, is_last: bool) -> date:
    """A month stands for its first or its last day."""
    match = re.fullmatch(r"(\d{4})-(\d\d)(?:-(\d\d))?", str(value).strip(), re.ASCII)
    with suppress(ValueError):
        if match:
            year, month = int(match[1]), int(match[2])
            return date(year, month, int(match[3] or (monthrange(year, month)[1] if is_last else 1)))
    raise ValueError("must be a day such as 2026-11-30, or a month such as 2026-11")


FirstDay = Annotated[date, BeforeValidator(partial(_day, is_last=False))]
LastDay = Annotated[date, BeforeValidator(partial(_day, is_last=True))]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Location = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text)]
Names = Annotated[list[str], BeforeValidator(_split_names)]
Count = Annotated[int, BeforeValidator(_not_boolean)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
_Positive = Annotated[_Number, Field(gt=0)]


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, protected_namespaces=(), defer_build=True
    )


class DataConfig(Options):
    """Which rows, from where, and the store that keeps them."""

    datasets: Names = Field(min_length=1)
    subsets: Names = []
    data: dict[str, _Location] = {}
    hub: Hub = "huggingface"
    split: Split = "test"
    store: _Location = Field(default_factory=default_store)

    @field_validator("data")
    @classmethod
    def _fold_names(cls, data: dict[str, str]) -> dict[str, str]:
        return {name.strip().lower(): path for name, path in data.items()}

    def with_data_of_its_datasets(self, also: Container[str] = ()) -> Self:
        """A file may say where every dataset is, while a run picks some of them."""
        data = {name: place for name, place in self.data.items() if name in self.datasets or name in also}
        return self.model_copy(update={"data": data})


class RunConfig(DataConfig):
    """The settings of a run. Each field is the flag of `rolleval run` with the same name."""

    model: Annotated[_Text, BeforeValidator(_path_as_text)]
    api_url: Annotated[_Text, AfterValidator(_base_url)] | None = None
    api_key: SecretStr | None = Field(default=None, exclude=True)
    limit: int | float | None = None
    concurrency: Annotated[Count, Field(ge=1, le=4096)] | None = None
    temperature: _Number = Field(default=0.0, ge=0)
    max_tokens: Count = Field(default=DEFAULT_MAX_TOKENS, ge=1, le=10_000_000)
    extra_body: dict[str, Any] = {}
    model_id: _Text | None = None
    fresh: bool = False
    completions: bool = False
    constrain: bool = False
    backend: Backend = "auto"
    dtype: Dtype = "auto"
    tensor_parallel: Count = Field(default=1, ge=1, le=1024)
    server_command: _Text | None = None
    server_args: _Text | None = None
    trust_remote_code: bool = False
    timeout: _Positive | None = None
    max_retries: Count = Field(default=10, ge=0, le=1000)
    rpm: _Positive | None = None
    tpm: _Positive | None = None
    precision: _Number | None = None
    seed: Count = Field(default=0, ge=0, lt=2**63)
    price: Annotated[tuple[float, float], BeforeValidator(_price)] | None = None
    max_cost: Annotated[_Number, Field(ge=0)] | None = None
    batch: bool = False
    protocol: _Location = "standard"
    system_prompt: Annotated[str, StringConstraints(min_length=1)] | None = None
    shots: Count = Field(default=0, ge=0, le=1000)
    rotate: bool = False
    repeats: Count = Field(default=1, ge=1, le=1000)
    judge_model: Annotated[_Text, BeforeValidator(_path_as_text)] | None = None
    judge_api_url: Annotated[_Text, AfterValidator(_base_url)] | None = None
    judge_api_key: SecretStr | None = Field(default=None, exclude=True)
    judge_prompt: _Location | None = None
    judge_scale: Annotated[tuple[float, ...], BeforeValidator(_scale)] | None = None
    judge_max_tokens: Count = Field(default=4096, ge=1, le=10_000_000)
    judge_price: Annotated[tuple[float, float], BeforeValidator(_price)] | None = Field(default=None, exclude=True)
    mlflow: bool = False
    cutoff: LastDay | None = None

    # These two belong to one attempt, so a manifest does not keep them.
    part: Annotated[_Text, AfterValidator(_part)] | None = Field(default=None, exclude=True)
    ray: _Text | None = Field(default=None, exclude=True)

    @property
    def share(self) -> Part | None:
        return Part(*map(int, self.part.split("/"))) if self.part else None

    @field_validator("limit", mode="before")
    @classmethod
    def _count_or_share(cls, limit: Any) -> int | float | None:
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

    @field_validator("precision")
    @classmethod
    def _half_width(cls, precision: float | None) -> float | None:
        if precision is not None and not 0 < precision < 0.5:
            raise ValueError("must be between 0 and 0.5: 0.01 means one percentage point either way")
        return precision

    @field_validator("extra_body", mode="before")
    @classmethod
    def _json_object(cls, body: Any) -> Any:
        try:
            parsed = json.loads(body) if isinstance(body, str) else body
            parsed = json.loads(json.dumps(parsed, allow_nan=False))
            orjson.dumps(parsed)  # the client's own encoder, which has limits on numbers, text and depth
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise ValueError('must be a JSON object, such as {"top_p": 0.9}')
        for field, advice in _RESERVED_FIELDS.items():
            if field in parsed:
                raise ValueError(f"must not set {field}: {advice}")
        return parsed


OptionsT = TypeVar("OptionsT", bound=Options)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def validated(
    kind: type[OptionsT], values: Mapping[str, Any], places: Mapping[str, str] = {}, *, in_file: str | None = None
) -> OptionsT:
    """Build options, or raise one plain message. `places` names the fields that came from a file, if only some did."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    field = str(problem["loc"][0])
    place = f"{in_file}: {'.'.join(map(str, problem['loc']))}" if in_file else places.get(field, flag_of(field))
    if problem["type"] == "extra_forbidden":
        known = kind.model_fields if len(problem["loc"]) == 1 else ()
        raise InputError(f"{place} is not a setting{did_you_mean(field, known)}")
    if problem["type"] in ("missing", "too_short"):
        raise InputError(f"{place} is required")
    words = "must be a table" if problem["type"] == "model_type" else problem["msg"]
    raise InputError(f"{place} {re.sub(r'^(Value error,|Input|String) ', '', words)}")
