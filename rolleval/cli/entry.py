"""The process's entry point. It imports nothing slow before the key is out of the process list."""

import os
import sys

KEY_VARIABLE = "ROLLEVAL_API_KEY"

_KEY_FLAGS = ("--api-key", "--api_key")


def main() -> None:
    arguments, key = without_key(sys.argv[1:])
    if key is not None:
        # Anyone on the machine can read a process's arguments, so it replaces itself with one that has none.
        interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [sys.executable, *interpreter[1:], *arguments], {**os.environ, KEY_VARIABLE: key})

    from rolleval.cli.app import execute

    sys.exit(execute(arguments))


def without_key(arguments: list[str]) -> tuple[list[str], str | None]:
    """Commands that take no key leave the flag for the parser to refuse."""
    if not arguments or arguments[0] not in ("run", "resume", "submit"):
        return arguments, None
    kept, key = [], None
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        flag, equals, value = argument.partition("=")
        if flag in _KEY_FLAGS and equals:
            key = value
        elif argument in _KEY_FLAGS and remaining and not remaining[0].startswith("--"):
            key = remaining.pop(0)
        else:
            kept.append(argument)
    return kept, key
