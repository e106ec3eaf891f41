"""The process's entry point, which imports nothing slow until the API keys are out of the process list."""

import gc
import os
import sys

from rolleval.cli.api_keys import without_keys
from rolleval.processes.runtime import has_abandoned_threads, rare_garbage_collection, use_one_heap


def main() -> None:
    arguments, keys = without_keys(sys.argv[1:])
    if arguments != sys.argv[1:]:
        # Anyone on the machine can read a process's arguments, so this one replaces itself with one without the keys.
        interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [sys.executable, *interpreter[1:], *arguments], {**os.environ, **keys})

    use_one_heap()
    with rare_garbage_collection():
        from rolleval.cli.app import execute

    status = execute(arguments)
    if has_abandoned_threads():
        os._exit(status)
    # The interpreter's exit would search all modules for garbage, which takes half a second.
    gc.freeze()
    sys.exit(status)
