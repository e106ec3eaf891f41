"""The folder `leaderboards/` says where each model of a watch file stands. Each update replaces these files."""

from datetime import datetime

from rolleval.command_results import Curve, Weighting
from rolleval.results import Method, Metric, ProtocolName, Record
from rolleval.store.files import Store
from rolleval.store.manifest import digest_of


class Score(Record):
    title: str
    rows: int
    acc: Metric | None
    releases: dict[str, Metric] = {}
    memorised_releases: list[str] = []


class Standing(Record):
    """The scores of one complete run of a model."""

    run_id: str
    scoring_id: str
    store: str
    model: str
    model_folder: str
    epoch: int
    protocol: ProtocolName
    method: Method = "generate"
    finished_at: datetime
    answers_since: datetime
    benchmarks: dict[str, Score]


class Entry(Standing):
    name: str
    row: str | None = None
    """For a model that has several runs, its name in the table."""
    pattern: str | None = None
    """For a checkpoint, the name of the watch file's model that it is one of."""
    run_digest: str | None = None
    rows_digest: str | None = None
    is_behind: bool = False
    """The entry lacks the newest rows, or the model's last run is unfinished."""
    history: list[Standing] = []
    """The model's earlier runs, oldest first."""


class Unfinished(Record):
    """A model whose newest run is not complete, as when it has reached its cap."""

    name: str
    row: str | None = None
    pattern: str | None = None
    reason: str
    run_id: str | None = None
    run_digest: str | None = None
    """Any run with this digest, in the model's store, finishes the model."""
    store: str
    done: int = 0
    rows: int = 0

    @property
    def note(self) -> str:
        if not self.rows:
            return self.reason
        return f"{self.done:,} of {self.rows:,} rows done. {self.reason}"


class Leaderboard(Record):
    watch: str
    updated_at: datetime
    """When a score, a weight or the state of a model last changed."""
    entries: list[Entry]
    unfinished: list[Unfinished] = []
    weightings: dict[str, Weighting] = {}
    """Each benchmark's metric and weight, as the watch file had them at the last roll."""
    curves: list[Curve] = []
    finished: dict[str, list[str]] = {}
    """Each benchmark's subsets, as `subset@revision`, on which every model's job has finished or failed."""
    failures: list[str] = []
    """The failures of the last roll, which are kept so that the next does not announce them again."""
    newest_rows: dict[str, str] = {}
    """For each listed model, the digest of the rows that its sources had when they were last looked at."""
    announced: list[str] | None = None
    """The entries' runs when a roll last sent its notifications. None stands for the present entries' runs."""

    @property
    def announced_runs(self) -> list[str]:
        return [entry.run_id for entry in self.entries] if self.announced is None else self.announced

    @property
    def ranked(self) -> list[Entry]:
        """The entries for a table of ranks. Of a training run, those are its best and its newest checkpoint."""
        left_out = {point.run_id for curve in self.curves for point in curve.points}
        left_out -= {point.run_id for curve in self.curves for point in (curve.best, curve.points[-1])}
        return [entry for entry in self.entries if not (entry.pattern and entry.run_id in left_out)]

    @property
    def without_scores(self) -> list[Unfinished]:
        """The unfinished models that have no earlier run either."""
        return [model for model in self.unfinished if all(entry.name != model.name for entry in self.entries)]


class LeaderboardLink(Record):
    """In the store of a model that has one of its own, this says where a leaderboard that lists the model is."""

    store: str
    watch: str


def save_link(store: Store, link: LeaderboardLink) -> None:
    store.put_record(f"listed/{digest_of([link.store, link.watch])}.json", link)


def read_links(store: Store) -> list[LeaderboardLink]:
    links = [store.get_record(f"listed/{name}", LeaderboardLink) for name in store.list("listed")]
    return [link for link in links if link]


def leaderboard_path(watch: str, ending: str) -> str:
    return f"leaderboards/{watch}/leaderboard.{ending}"


def read_leaderboard(store: Store, watch: str) -> Leaderboard | None:
    return store.get_record(leaderboard_path(watch, "json"), Leaderboard)
