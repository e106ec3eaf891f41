"""The commands, in the groups and the order of `--help`, each with the example that opens its own help."""

from collections.abc import Callable
from typing import NamedTuple

from cyclopts import App, Group, Parameter

import rolleval
from rolleval.cli import (
    analysis_commands,
    data_commands,
    exchange_commands,
    report_commands,
    result_commands,
    run_commands,
    service_commands,
    snapshot_commands,
    steering_commands,
)
from rolleval.cli.flags import ARGUMENTS, OTHER_FLAGS


class Command(NamedTuple):
    function: Callable[..., int | None]
    required: str
    """The arguments and the flags that it cannot do without. Brackets mark an argument that may be left out."""
    example: str
    """The words after the command's name."""


class Family(NamedTuple):
    """Commands that share their first word."""

    name: str
    summary: str
    commands: tuple[Command, ...]


_OF_A_RUN = "--model NAME --datasets NAME..."
_THEN = " \\\n    "
_AN_API = f"--model gpt-6-luna --api-url https://api.openai.com/v1{_THEN}--datasets arxivrollbench"
_A_LOCAL_MODEL = f"--model Qwen/Qwen2.5-7B-Instruct{_THEN}--datasets arxivrollbench"

_SUBMIT = Family(
    "submit",
    "Hand a run to a cluster's scheduler.",
    (Command(run_commands.slurm, _OF_A_RUN, f"{_A_LOCAL_MODEL}_full --parts 8"),),
)
_SNAPSHOT = Family(
    "snapshot",
    "Build a fresh snapshot from new arXiv papers.",
    (
        Command(
            snapshot_commands.harvest,
            "--from DAY --until DAY --output FILE",
            f"--from 2026-11-01 --until 2026-11-30{_THEN}--per-domain 100 --output papers.jsonl",
        ),
        Command(
            snapshot_commands.build,
            "--papers FILE --release NAME --output FOLDER",
            f"--papers papers.jsonl --release 2026m11{_THEN}--output snapshot",
        ),
    ),
)
_GROUPS: dict[str, tuple[Command | Family, ...]] = {
    "Every day": (
        Command(run_commands.run, "--model NAME... --datasets NAME...", _AN_API),
        Command(result_commands.show, "[RUN]", "latest --format markdown"),
        Command(result_commands.runs, "", "--model 'gpt*'"),
        Command(analysis_commands.compare, "BASELINE [RUN...]", "gpt-6-luna latest"),
        Command(report_commands.report, "[RUN...]", "latest --open"),
    ),
    "Look closer": (
        Command(result_commands.leaderboard, "FILE | RUN...", "team.toml --format markdown"),
        Command(analysis_commands.contamination, "[RUN]", "latest --reference other-model"),
        Command(analysis_commands.audit, "DATASET | RUN...", "arxivrollbench"),
        Command(report_commands.view, "[FILE]", "--open"),
    ),
    "Go on with a run": (
        Command(run_commands.resume, "RUN", "latest --max-cost 20"),
        Command(run_commands.retry, "RUN --only KIND", "latest --only truncated --max-tokens 32000"),
        Command(run_commands.rescore, "RUN...", "latest --keys keys.csv"),
        Command(steering_commands.stop, "RUN", "latest"),
    ),
    "In and out": (
        Command(result_commands.export, "RUN", "latest --output samples.csv"),
        Command(exchange_commands.import_, f"BUNDLE | FILE... {_OF_A_RUN}", f"replies.jsonl {_A_LOCAL_MODEL}"),
        Command(exchange_commands.prompts, f"{_OF_A_RUN} --output FILE", f"{_A_LOCAL_MODEL} --output requests.jsonl"),
        Command(exchange_commands.eval, _OF_A_RUN, f"{_AN_API} --eval-batch-size 32"),
    ),
    "Datasets and the store": (
        Command(data_commands.datasets, "", "--json"),
        Command(data_commands.fetch, "DATASET...", "arxivrollbench rubin"),
        _SNAPSHOT,
        Command(data_commands.verify, "", "--repair"),
        Command(steering_commands.prune, "", "--dry-run"),
        Command(steering_commands.delete, "RUN...", "latest"),
    ),
    "Teams and clusters": (
        Command(service_commands.pick, "FILE", "team.toml --max-cost 5"),
        Command(service_commands.roll, "FILE", "team.toml --dry-run"),
        Command(service_commands.serve, "[FILE]", "team.toml"),
        Command(service_commands.deploy, "FILE", "team.toml"),
        _SUBMIT,
        Command(run_commands.merge, "[RUN]", "latest --wait 30"),
    ),
}


def _opening(example: str, usage: str) -> str:
    return f"{usage}\n\nExample:\n  {example}"


def _add(parent: App, path: str, entry: Command | Family, position: int, group: Group | None = None) -> None:
    """Register a command, or a family with its commands. `path` has the words that lead to the parent."""
    if isinstance(entry, Family):
        first = entry.commands[0]
        words = f"{path} {entry.name}"
        usage = _opening(f"{words} {first.function.__name__} {first.example}", f"{words} COMMAND")
        family = App(name=entry.name, help=entry.summary, usage=usage, group=group, sort_key=position)
        parent.command(family)
        for number, command in enumerate(entry.commands):
            _add(family, words, command, number)
        return
    name = entry.function.__name__.rstrip("_")
    usage = _opening(f"{path} {name} {entry.example}", " ".join(filter(None, [path, name, entry.required, "[FLAGS]"])))
    parent.command(
        entry.function,
        name=name,
        usage=usage,
        group=group,
        sort_key=position,
        group_arguments=ARGUMENTS,
        group_parameters=OTHER_FLAGS,
    )


def make_app() -> App:
    app = App(
        name="rolleval",
        help="Evaluate language models on ArxivRollBench, RUBIN, NewReasoning and your own sets.",
        usage=_opening(f"rolleval run {_AN_API}", "rolleval COMMAND [--help]"),
        version=lambda: str(rolleval.__version__),
        default_parameter=Parameter(negative=(), show_default=False),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        help_format="plaintext",
    )
    for number, (title, entries) in enumerate(_GROUPS.items()):
        group = Group(title, sort_key=number)
        for position, entry in enumerate(entries):
            _add(app, "rolleval", entry, position, group)
    about = Group("About rolleval", sort_key=len(_GROUPS))
    for flag in ("--help", "--version"):
        app[flag].group = about
    return app
