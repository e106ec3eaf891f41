"""Results go to standard output, and everything else to standard error."""

import json
import sys
from typing import Any

from rolleval.report.tables import incomplete_notice, print_result
from rolleval.report.terminal import make_console, say
from rolleval.results import RunResult

COMPLETE, INCOMPLETE, BAD_INPUT = 0, 1, 2

results = make_console()
notices = make_console(stderr=True)


def print_json(document: Any) -> None:
    text = json.dumps(document, ensure_ascii=False, indent=2)
    escaped = "".join(f"\\u{ord(c):04x}" if "\x7f" <= c <= "\x9f" else c for c in text)
    sys.stdout.buffer.write(escaped.encode(errors="backslashreplace") + b"\n")


def present(result: RunResult, *, as_json: bool) -> int:
    if as_json:
        print_json(result.model_dump(mode="json"))
        for warning in result.warnings:
            say(notices, f"Warning: {warning}", "yellow")
    else:
        print_result(results, result)
    if (result.part or result).complete:
        return COMPLETE
    sys.stdout.flush()
    say(notices, incomplete_notice(result), "bold yellow")
    return INCOMPLETE
