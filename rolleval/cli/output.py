"""Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rolleval.command_results import PublishedTable
from rolleval.errors import InputError
from rolleval.report.run_result import incomplete_notice, result_blocks
from rolleval.report.tables import Block, Table, as_csv, as_latex, as_markdown
from rolleval.report.terminal import make_console, print_blocks, say
from rolleval.results import RunResult

TableFormat = Literal["text", "markdown", "csv", "latex", "json"]

COMPLETE = 0
INCOMPLETE = 1
BAD_INPUT = 2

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
        print_tables(result_blocks(result))
    if (result.part or result).complete:
        return COMPLETE
    sys.stdout.flush()
    say(notices, incomplete_notice(result), "bold yellow")
    return INCOMPLETE


def print_tables(blocks: Iterable[Block]) -> None:
    print_blocks(results, blocks)


def print_in_format(format: TableFormat, blocks: Iterable[Block], figures: Table) -> None:
    """Print the blocks, which are for people. CSV is for programs, and holds the unrounded `figures` instead."""
    if format == "csv":
        sys.stdout.buffer.write(as_csv(figures))
    elif format == "markdown":
        sys.stdout.buffer.write(as_markdown(blocks).encode())
    elif format == "latex":
        sys.stdout.buffer.write(as_latex(blocks).encode())
    else:
        print_tables(blocks)


def format_of(format: TableFormat, json: bool) -> TableFormat:
    if json and format not in ("text", "json"):
        raise InputError(f"give --json or --format {format}, not both")
    return "json" if json else format


def published_json(tables: Sequence[PublishedTable]) -> dict[str, Any]:
    return {"published": [table.model_dump(mode="json") for table in tables]} if tables else {}
