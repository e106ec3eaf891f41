"""Build a command's flags from the options, combine them with a config file, and answer a flag that is unknown."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import cache, wraps
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from cyclopts import Group, Parameter

from rolleval.cli.api_keys import KEY_VARIABLES
from rolleval.cli.output import TableFormat
from rolleval.config import DataConfig, Options, RunConfig
from rolleval.errors import InputError

T = TypeVar("T")

Given = dict[str, Any]
"""The options that the user gave as flags, by their names in a config file. Others are absent."""

_REQUEST_FIELDS = (
    *("top-p", "top-k", "min-p", "stop", "reasoning-effort", "frequency-penalty", "presence-penalty"),
    *("repetition-penalty", "logit-bias"),
)
_EQUIVALENTS = {
    "--concurrency": ("eval-batch-size", "batch-size", "max-connections", "num-concurrent", "parallel", "workers"),
    "--datasets": ("dataset", "tasks", "task", "benchmark"),
    "--subsets": ("subset-list",),
    "--shots": ("num-fewshot", "few-shot-num", "fewshot"),
    "--max-tokens": ("max-new-tokens", "max-gen-toks", "max-completion-tokens"),
    "--api-url": ("base-url", "api-base", "model-base-url", "url", "endpoint"),
    "--store": ("work-dir", "output-path", "output-dir", "log-dir", "use-cache"),
    "--hub": ("dataset-hub",),
    "--repeats": ("epochs", "n"),
    "--system-prompt": ("system-instruction", "system-message", "system"),
    "--accept-failed": ("ignore-errors",),
    "--tensor-parallel": ("tensor-parallel-size", "tp"),
    "--judge-model": ("judge", "judge-model-args"),
    "--extra-body": ("gen-kwargs",),
    "--thinking": ("enable-thinking", "think", "no-think", "no-thinking", "reasoning"),
    "--max-cost": ("budget", "cost-limit"),
}
_OF_EVAL = ("generation-config", "dataset-args", "eval-type")


_HEADINGS = (
    *("Arguments", "Required", "Flags", "Slurm", "Model", "Rows", "Prompts", "Generation", "Cost", "Requests"),
    *("Local model", "Judge", "More than one machine", "Name and trackers", "EvalScope's flags", "Store and output"),
)
"""The groups of flags, in the order in which every command's help lists them."""
_NEEDED_FOR_A_RUN = ("model", "datasets")
_OF_TRACKING = ("name", "tag", "mlflow", "tensorboard", "wandb")


@cache
def flag_group(heading: str) -> Group:
    return Group(heading, sort_key=_HEADINGS.index(heading) if heading in _HEADINGS else len(_HEADINGS))


ARGUMENTS = flag_group("Arguments")
REQUIRED = flag_group("Required")
OTHER_FLAGS = flag_group("Flags")
_STORE_AND_OUTPUT = flag_group("Store and output")


def _not_blank(_: type, store: str | None) -> None:
    """An unset variable in a script must not come to mean the default store."""
    if store is not None and not store.strip():
        raise InputError("--store is empty")


StoreFlag = Annotated[
    str | None,
    Parameter(help=DataConfig.model_fields["store"].description, validator=_not_blank, group=_STORE_AND_OUTPUT),
]
JsonFlag = Annotated[bool, Parameter(help="Print only JSON on standard output.", group=_STORE_AND_OUTPUT)]
FormatFlag = Annotated[
    TableFormat,
    Parameter(help="Default: text. csv has each figure as a share, on a row of its own.", group=_STORE_AND_OUTPUT),
]
LeaderboardFlag = Annotated[
    str | None, Parameter(help="Place the scores in a published table: a CSV file with model, release, S, C and P.")
]
ConfigFlag = Annotated[
    Path | None,
    Parameter(help="A TOML file with these flags' names as keys, and perhaps [[models]] and [benchmarks.NAME] tables."),
]
RunArgument = Annotated[str, Parameter(help="A run's id, the start of one, its name, or latest.")]
LatestRunArgument = Annotated[str, Parameter(help="A run's id, the start of one, or its name. Default: latest.")]
Words = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]

ACCESS_FLAGS = ("api_key", "api_key_command", "header", "stream")
JUDGE_ACCESS_FLAGS = tuple(f"judge_{name}" for name in ACCESS_FLAGS)

_Repeatable = Annotated[list[str] | None, Parameter(json_list=False)]
_SPECIAL_SYNTAX: dict[str, Any] = {
    "data": Words,
    "columns": Words,
    "header": _Repeatable,
    "judge_header": _Repeatable,
    "sbatch": Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)],
    "server_args": Annotated[str | None, Parameter(allow_leading_hyphen=True)],
    "system_prompt": Annotated[str | None, Parameter(allow_leading_hyphen=True)],
    "matching": Annotated[str | None, Parameter(allow_leading_hyphen=True)],
    "first": Annotated[str | None, Parameter(name="--from")],
    "last": Annotated[str | None, Parameter(name="--until")],
    "open_licences": Annotated[bool | None, Parameter(name=("--open-licences", "--open-licenses"))],
}


def with_flags(
    *wanted: type[Options] | str, without: type[Options] = Options, several: Collection[str] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give a command a flag for each option of these groups, and for each option of a run that is named.

    The command receives those that the user gave in its argument `given`, and validates them itself.
    The options in `several` take a list of values.
    """
    declared = {
        name: kind
        for item in wanted
        for kind, names in [(RunConfig, [item]) if isinstance(item, str) else (item, list(item.model_fields))]
        for name in names
        if name not in without.model_fields and name != "benchmarks"
    }

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        @wraps(command)
        def with_given(*arguments: Any, **flags: Any) -> T:
            values = {name: flags.pop(name, None) for name in declared}
            # The entry point has moved the API keys out of the arguments, which anyone on the machine can read.
            for name in declared.keys() & KEY_VARIABLES:
                api_key = os.environ.pop(KEY_VARIABLES[name], "") or None
                values[name] = api_key if values[name] is None else values[name]
            given = {name: value for name, value in values.items() if value is not None}
            if "data" in given:
                given["data"] = _data_table(given["data"])
            return command(*arguments, given=given, **flags)

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.name != "given"] + list(
            _parameters(declared, several)
        )
        with_given.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        with_given.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_given

    return decorate


def run_config(path: Path | None, given: Mapping[str, Any]) -> tuple[RunConfig, Collection[str]]:
    """Read the settings of a command that makes a single run. Also return which of `json` and `dry_run` a file sets."""
    from rolleval.runs.division import as_one_run
    from rolleval.service.watch_file import read_file

    watch = read_file(path, given)
    if len(watch.models) > 1:
        raise InputError(
            f"this command takes one model, and {path} has {len(watch.models)}. Choose one with --model or, for "
            "`merge`, give its run's id"
        )
    return as_one_run(watch.models[0].config_with_keys()), watch.switches


def _parameters(declared: Mapping[str, type[Options]], several: Collection[str]) -> Iterator[inspect.Parameter]:
    for name, kind in declared.items():
        field = kind.model_fields[name]
        group = _group_of(name, kind)
        words = field.description or ""
        if type(field.default) in (str, int, float):
            words += f" Default: {field.default}."
        syntax = _SPECIAL_SYNTAX.get(name) or _flag_type(field.annotation)
        if name in several:
            words += " Several are evaluated side by side."
            syntax = Words
        hint = Annotated[syntax, Parameter(help=words, group=group)]  # type: ignore[valid-type]
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)


def _group_of(name: str, kind: type[Options]) -> Group:
    if kind.model_fields[name].is_required() or name in _NEEDED_FOR_A_RUN:
        return REQUIRED
    if name == "store":
        return _STORE_AND_OUTPUT
    if name in _OF_TRACKING:
        return flag_group("Name and trackers")
    declarer = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
    if not issubclass(declarer, Options) or declarer.heading == Options.heading:
        return OTHER_FLAGS
    return flag_group(declarer.heading)


def _flag_type(annotation: Any) -> Any:
    """Choose what the parser makes of a flag's words. Anything that pydantic reads from text stays text."""
    origin = get_origin(annotation)
    members = [member for member in get_args(annotation) if member is not type(None)]
    if origin is Annotated or (origin in (Union, UnionType) and len(members) == 1):
        return _flag_type(members[0])
    if origin is list:
        return Words
    return (annotation if annotation in (bool, int, float) or origin is Literal else str) | None


def _data_table(pairs: list[str]) -> dict[str, str]:
    table: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path:
            raise InputError(f"--data takes NAME=PATH, such as arxivrollbench_full=./rows, not {pair!r}")
        if table.setdefault(name.strip().lower(), path) != path:
            raise InputError(f"--data names {name} twice")
    return table


def unknown_flag(typed: str, offered: Collection[str]) -> str:
    """Say what to use in place of a flag that rolleval lacks. A wrong guess is worse than none."""
    flag = typed.partition("=")[0]
    name = flag.lstrip("-").replace("_", "-")
    opening = f"Unknown option: {flag}."
    if name in _REQUEST_FIELDS and "--extra-body" in offered:
        return f"""{opening} Use --extra-body '{{"{name.replace("-", "_")}": VALUE}}'."""
    if name in _OF_EVAL and "--datasets" in offered:
        return f"{opening} `rolleval eval` takes EvalScope's flags."
    equivalent = next((ours for ours, theirs in _EQUIVALENTS.items() if name in theirs and ours in offered), None)
    if equivalent:
        return f"{opening} Use {equivalent}."
    typos = get_close_matches(name, [own.lstrip("-") for own in offered if own.startswith("--")], n=1, cutoff=0.82)
    return f"{opening} Did you mean --{typos[0]}?" if typos else opening
