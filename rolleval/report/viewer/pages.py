"""Answer each of the viewer's routes, from the runs and leaderboards of the stores that it shows."""

import threading
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

import orjson
from aiohttp import web
from pydantic import Field

from rolleval.config import Options, validated
from rolleval.errors import DamagedFileError, InputError, NoSuchRunError
from rolleval.report.html.page import leaderboard_page, render, report_page
from rolleval.report.run_result import extent_note, ways_of_asking
from rolleval.report.viewer.routes import run_link
from rolleval.report.viewer.sample_search import Query, SampleIndex, page_of
from rolleval.results import Metric, RunState
from rolleval.runs.listing import ListedRun, listed_run
from rolleval.runs.run import Run, open_run
from rolleval.store import runs
from rolleval.store.files import Store, open_store
from rolleval.store.leaderboards import Leaderboard, read_leaderboard
from rolleval.text import printable

Column = Literal["name", "date", "state", "rows", "cost", "acc"]

RUNS_A_PAGE = 100

_COMPLETE_RUN_SECONDS = 30

_OPEN_RUNS = 4
_UPDATE_HEADER = "X-Rolleval-Update"


class Stores:
    """Find runs and leaderboards in the stores that a viewer shows."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.all = list(map(open_store, locations))

    def leaderboard_names(self) -> list[str]:
        return list(dict.fromkeys(name for store in self.all for name in store.list("leaderboards")))

    def leaderboard(self, watch: str) -> tuple[Store, Leaderboard]:
        for store in self.all:
            board = read_leaderboard(store, watch) if watch in store.list("leaderboards") else None
            if board:
                return store, board
        raise InputError(f"there is no leaderboard {watch}")

    def run(self, reference: str, scoring: str = "") -> Run:
        first_error = None
        for store in self._candidates(reference):
            try:
                return open_run(store, reference, scoring=scoring)
            except NoSuchRunError as error:
                first_error = first_error or error
        assert first_error
        raise first_error

    def _candidates(self, run_id: str) -> Iterator[Store]:
        """Yield the stores that are shown, and then the one in which a leaderboard says that the run is."""
        yield from self.all
        for name in self.leaderboard_names():
            with suppress(DamagedFileError, InputError):
                board = self.leaderboard(name)[1]
                yield from (open_store(own.store) for own in board.entries if own.run_id == run_id)
                yield from (open_store(own.store) for own in board.unfinished if own.run_id == run_id)


class ListQuery(Options):
    search: str = ""
    sort: Column = "date"
    order: Literal["ascending", "descending"] = "descending"
    page: int = Field(default=0, ge=0)


class ListedScore(NamedTuple):
    benchmark: str
    acc: Metric | None
    extent: str
    memorised_releases: Sequence[str]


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


class ListPage(NamedTuple):
    rows: list[RunLine]
    total: int
    """The number of runs on all pages."""
    comparable: set[str]
    """The ids of the runs, on any page and under any search, that are not known to lack a report."""


class RunList:
    def __init__(self) -> None:
        self._rows: dict[str, RunLine | None] = {}

    def page(self, stores: Sequence[Store], query: ListQuery, *, is_update: bool) -> ListPage:
        """Return a page of the list.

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
        rows = current(ordered[start : start + RUNS_A_PAGE], has_aged)
        without_report = {run_id for run_id, row in self._rows.copy().items() if not row or not row.has_report}
        return ListPage(rows, len(ordered), homes.keys() - without_report)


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
            ListedScore(name, figures.metrics["acc"], extent_note(result, figures), figures.memorised_releases)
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


class Viewer:
    def __init__(self, stores: Sequence[str]) -> None:
        self._stores = Stores(stores)
        self._list = RunList()
        self._index_of = lru_cache(_OPEN_RUNS)(self._index)
        self._indexing = threading.Lock()

    def show_stores(self, stores: Sequence[str]) -> None:
        self._stores = Stores(stores)

    def list_runs(self, request: web.Request) -> web.Response:
        given = {name: value for name, value in request.query.items() if value and name in ListQuery.model_fields}
        query = validated(ListQuery, given, in_file="the query")
        page = self._list.page(self._stores.all, query, is_update=_UPDATE_HEADER in request.headers)

        def link(**changes: object) -> str:
            return "/?" + urlencode(query.model_copy(update={"page": 0, **changes}).model_dump(exclude_defaults=True))

        return _html(
            "runs.html",
            title="Runs",
            stores=[store.uri for store in self._stores.all],
            boards=self._stores.leaderboard_names(),
            rows=page.rows,
            total=page.total,
            gone=[run_id for run_id in request.query.getall("ticked", []) if run_id not in page.comparable],
            query=query,
            link=link,
            has_more=page.total > (query.page + 1) * RUNS_A_PAGE,
        )

    def progress(self, request: web.Request) -> web.Response:
        run = self._stores.run(request.query.get("run") or "latest")
        listed = listed_run(run.store, run.id)
        return _html("progress.html", title=run.result.title, result=run.result, problem=listed and listed.problem)

    def report(self, request: web.Request) -> web.Response:
        watch = request.query.get("leaderboard")
        if watch:
            page = leaderboard_page(*self._stores.leaderboard(watch), samples_url=_samples_url)
            return web.Response(text=page, content_type="text/html")
        references = list(dict.fromkeys(request.query.getall("run", [])))
        chosen = list(map(self._stores.run, sorted(references) if "oldest_first" in request.query else references))
        if not chosen:
            raise InputError("choose at least one run")
        if len(chosen) == 1 and not chosen[0].result.scoring_id:
            return web.Response(status=303, headers={"Location": run_link(chosen[0].id)})
        return web.Response(text=report_page(chosen, samples_url=_samples_url), content_type="text/html")

    def samples(self, request: web.Request) -> web.Response:
        scorings = request.query.getall("of", [])
        given = {name: value for name, value in request.query.items() if value and name != "of"}
        query = validated(Query, given, in_file="the query")
        numbers = [query.run] if query.versus is None else [query.run, query.versus]
        if max(numbers) >= len(scorings):
            raise InputError("the query names a run that its report does not have")
        with self._indexing:
            first, *others = (self._index_of(scorings[number]) for number in numbers)
        page = page_of(query, first, others[0] if others else None)
        return web.Response(body=orjson.dumps(page), content_type="application/json")

    def refusal(self, request: web.Request, message: str) -> web.Response:
        if request.path == "/samples":
            return web.Response(status=400, text=printable(message))
        page = _html("refusal.html", title="This page cannot be shown", problem=message)
        page.set_status(400)
        return page

    def _index(self, scoring: str) -> SampleIndex:
        run_id, _, scoring_id = scoring.partition("/")
        return SampleIndex(self._stores.run(run_id, scoring_id))


def _samples_url(runs: Sequence[Run]) -> str:
    return "/samples?" + urlencode([("of", f"{run.id}/{run.result.scoring_id}") for run in runs])


def _html(template: str, **values: object) -> web.Response:
    return web.Response(text=render(template, is_served=True, **values), content_type="text/html")
