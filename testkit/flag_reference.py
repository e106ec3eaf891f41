"""Write `docs/flags.md` from the commands' declarations: python -m testkit.flag_reference > docs/flags.md"""

import inspect
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, get_args, get_origin

from cyclopts import App, Argument

from rolleval.cli.app import app

_OPENING = """# Commands and flags

This page is generated from the commands' declarations, as `--help` is. A [config file](usage.md#config-files) and
`RunConfig` take the flags of `run`, with underscores. Lists take spaces or commas.
"""


def reference() -> str:
    of_run = {argument.name: _help(argument) for argument in _arguments(app["run"])}
    sections = [_OPENING]
    for name, command in commands_of(app):
        arguments = _arguments(command)
        shared = [own.name for own in arguments if name != "run" and of_run.get(own.name) == _help(own)]
        sections.append(f"## {name}\n\n{inspect.cleandoc(command.help)}\n")
        others = [argument for argument in arguments if argument.name not in shared]
        for heading, group in (
            groupby(sorted(others, key=_position), _heading) if name == "run" else [("", iter(others))]
        ):
            rows = [f"| `{argument.name}` | {_help(argument)} |\n" for argument in group]
            if rows:
                sections.append(f"| {heading or 'Flag'} | Meaning |\n| --- | --- |\n{''.join(rows)}")
        if len(shared) > len(of_run) - 5:
            sections.append("It takes the flags of [`run`](#run) too.\n")
        elif shared:
            sections.append(f"As for [`run`](#run): {', '.join(f'`{flag}`' for flag in shared)}.\n")
    return "\n".join(sections)


def commands_of(parent: App, path: tuple[str, ...] = ()) -> Iterator[tuple[str, App]]:
    for name in (name for name in parent if not name.startswith("-")):
        if parent[name].default_command:
            yield " ".join((*path, name)), parent[name]
        else:
            yield from commands_of(parent[name], (*path, name))


def _arguments(command: App) -> list[Argument]:
    return list(command.assemble_argument_collection())


def _heading(argument: Argument) -> str:
    return str(argument.parameter.group[0].name)  # type: ignore[index]


def _position(argument: Argument) -> int:
    return int(argument.parameter.group[0].sort_key)  # type: ignore[index]


def _help(argument: Argument) -> str:
    found = _choices(argument.hint)
    choices = f" One of {', '.join(f'`{own}`' for own in found)}." if found else ""
    return f"{argument.parameter.help or ''}{choices}".strip().replace("|", r"\|").replace("*", r"\*")


def _choices(hint: object) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for member in get_args(hint) for choice in _choices(member)]


if __name__ == "__main__":
    print(reference(), end="")
