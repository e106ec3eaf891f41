"""`leaderboards/`: where each model of a watch file stands. These files are replaced as rolls go on."""

from datetime import datetime

from rolleval.results import Metric, ProtocolName, Record
from rolleval.store.files import Store


class Score(Record):
    title: str
    rows: int
    acc: Metric | None
    releases: dict[str, Metric] = {}


class Standing(Record):
    """One complete run."""

    run_id: str
    scoring_id: str
    store: str
    model: str
    model_folder: str
    epoch: int
    protocol: ProtocolName
    finished_at: datetime
    answers_since: datetime
    benchmarks: dict[str, Score]


class Entry(Standing):
    name: str
    is_behind: bool = False
    """Its newest run is incomplete, so this one lacks rows that the others have."""
    history: list[Standing] = []
    """Its earlier runs, oldest first."""


class Leaderboard(Record):
    watch: str
    updated_at: datetime
    entries: list[Entry]
    finished: dict[str, list[str]] = {}
    """By benchmark: each `subset@revision` on which every model has had its turn."""
    failures: list[str] = []
    """Of the last roll, so that the next does not announce them again."""


def leaderboard_path(watch: str, ending: str) -> str:
    return f"leaderboards/{watch}/leaderboard.{ending}"


def read_leaderboard(store: Store, watch: str) -> Leaderboard | None:
    return store.get_record(leaderboard_path(watch, "json"), Leaderboard)
