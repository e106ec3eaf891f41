"""The viewer's list of runs: one short row for each, sorted, searched and divided into pages."""

import time
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from rolleval.config import Options
from rolleval.report.run_result import extent_note, ways_of_asking
from rolleval.results import Metric, RunState
from rolleval.runs.listing import ListedRun, listed_run
from rolleval.store import runs
from rolleval.store.files import Store

Column = Literal["name", "date", "state", "rows", "cost", "acc"]

RUNS_A_PAGE = 100

_COMPLETE_RUN_SECONDS = 30


class ListQuery(Options):
    search: str = ""
    sort: Column = "date"
    order: Literal["ascending", "descending"] = "descending"
    page: int = Field(default=0, ge=0)


class ListedScore(NamedTuple):
    benchmark: str
    acc: Metric | None
    extent: str


class RunLine(NamedTuple):
    """What the list shows of a run. A whole result is too large to keep for thousands of runs."""

    run_id: str
    read_at: float
    state: RunState
    reason: str | None
    title: str = "?"
    details: str = ""
    created_at: datetime | None = None
    rows: int = 0
    done: int = 0
    dollars: float | None = None
    scores: Sequence[ListedScore] = ()
    has_report: bool = False

    @property
    def words(self) -> str:
        return _folded(" ".join([self.run_id, self.title, self.details, self.state]))


_SORT_KEYS: dict[Column, Callable[[RunLine], Any]] = {
    "name": lambda row: _folded(row.title),
    "date": lambda row: row.run_id,
    "state": lambda row: row.state,
    "rows": lambda row: row.rows,
    "cost": lambda row: row.dollars,
    "acc": lambda row: next((score.acc.value for score in row.scores if score.acc), None),
}


class RunList:
    def __init__(self) -> None:
        self._rows: dict[str, RunLine | None] = {}

    def page(self, stores: Sequence[Store], query: ListQuery, *, is_update: bool) -> tuple[list[RunLine], int]:
        """Return a page's rows, and the number of runs on all pages.

        A page that updates itself asks every few seconds, and does not have each complete run read that often.
        """
        homes = {run_id: store for store in reversed(stores) for run_id in runs.run_ids(store)}
        began = time.monotonic()
        is_descending = query.order == "descending"

        def current(run_ids: Sequence[str], is_stale: Callable[[RunLine], bool]) -> list[RunLine]:
            def row_of(run_id: str) -> RunLine | None:
                known = self._rows.get(run_id)
                if not known or (known.read_at < began and is_stale(known)):
                    listed = listed_run(homes[run_id], run_id)
                    known = self._rows[run_id] = _row(listed) if listed else None
                return known

            return list(filter(None, runs.in_parallel(row_of, run_ids)))

        def has_aged(row: RunLine) -> bool:
            return row.state != "complete" or not is_update or began - row.read_at > _COMPLETE_RUN_SECONDS

        ordered = sorted(homes, reverse=is_descending)
        if query.search or query.sort != "date":
            words = _folded(query.search).split()
            key = _SORT_KEYS[query.sort]
            every = current(ordered, lambda row: row.state != "complete")
            found = [row for row in every if all(word in row.words for word in words)]
            known = sorted((row for row in found if key(row) is not None), key=key, reverse=is_descending)
            ordered = [row.run_id for row in (*known, *(row for row in found if key(row) is None))]
        start = query.page * RUNS_A_PAGE
        return current(ordered[start : start + RUNS_A_PAGE], has_aged), len(ordered)


def _row(run: ListedRun) -> RunLine:
    row = RunLine(run.run_id, time.monotonic(), run.state, run.problem, created_at=_time_in(run.run_id))
    result = run.result
    if not run.manifest or not result:
        return row
    asked = ", ".join([*run.manifest.config["datasets"], result.protocol.title, result.method])
    tags = [f"Tags: {', '.join(result.tags)}."] if result.tags else []
    return row._replace(
        reason=run.problem or (None if result.complete else result.stopped),
        title=result.title,
        details=" ".join([f"{asked}.", *ways_of_asking(result), *tags]),
        created_at=run.manifest.created_at,
        rows=result.rows,
        done=result.done,
        dollars=result.dollars,
        scores=[
            ListedScore(name, figures.metrics["acc"], extent_note(result, figures))
            for name, figures in result.benchmarks.items()
            if result.complete
        ],
        has_report=bool(result.scoring_id),
    )


def _time_in(run_id: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(run_id[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
    return None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold().replace("ё", "е")
