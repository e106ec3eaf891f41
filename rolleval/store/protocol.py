"""A protocol: how rows become prompts, and replies a score. A manifest holds it whole."""

from typing import Any, Literal

from rolleval.results import Record

Aggregation = Literal["rows", "subsets", "tasks"]


class TaskRules(Record):
    """None leaves the benchmark's own prompt, or the tolerant reading."""

    template: str | None = None
    answer_pattern: str | None = None


class Protocol(Record):
    name: str
    version: int = 1
    tasks: dict[str, TaskRules] = {}
    """By ArxivRollBench's task letter, or by the name of any other benchmark."""
    repairs_rows: bool = False
    takes_last_match: bool = False
    is_case_sensitive: bool = True
    aggregation: Aggregation = "rows"
    defaults: dict[str, Any] = {}
    """Settings of a run, which flags override."""
