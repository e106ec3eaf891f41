"""The results of the commands that span several runs, or a whole store, as Python and `--json` give them."""

from typing import Literal

from rolleval.results import Method, Metric, Price, ProtocolName, Record, RunResult, TableMetric


class Weighting(Record):
    """How a benchmark counts in the overall figure."""

    metric: TableMetric = "acc"
    weight: float = 1.0


class TableColumn(Weighting):
    """A benchmark in the table of models. Its weight is 0 if its complete runs have no score, as without keys."""

    name: str


class TableScore(Metric):
    standing: Literal["best", "tied", "worse", "not ranked"]
    """A score is tied with the best unless a paired test, corrected for all the column's pairs, tells them apart."""
    ranks: tuple[int, int] | None = None
    """The highest and the lowest rank that the ties allow."""


class Asked(Record):
    """How a model was asked one benchmark, and what else its run has to say beside the score."""

    run_id: str
    complete: bool
    is_behind: bool
    """The model's newest run, or its newest rows, have no scores yet."""
    rows: int
    shots: int
    method: Method
    protocol: ProtocolName
    ways: list[str]
    """What else bears on the score, such as `system prompt` or `limited`."""
    metrics: list[str]
    """The names of the metrics that the run has."""
    memorised_releases: list[str]

    @property
    def in_words(self) -> list[str]:
        return [f"{self.shots}-shot", f"method {self.method}", f"protocol {self.protocol.title}", *self.ways]


class TableRow(Record):
    name: str
    scores: dict[str, TableScore | None]
    """A score is None if the model lacks the benchmark or the metric, or its run is incomplete."""
    overall: TableScore | None
    """The weighted mean is None unless the model has a score on every benchmark that has a weight."""
    asked: dict[str, Asked]


class ScoreTable(Record):
    """Models by benchmarks, with the best model first."""

    columns: list[TableColumn]
    table: list[TableRow]
    warnings: list[str]


class CardResult(ScoreTable):
    """What `rolleval run` gives for several models, or for benchmarks with settings of their own."""

    complete: bool
    runs: list[RunResult]
    """Each model has a run for each way in which its benchmarks are asked."""
    failures: list[str]
    """Why each model that lacks a score does."""
    asked: int
    dollars: float | None
    """What the runs have been billed, as far as that is known."""


class PublishedLine(Record):
    model: str
    run_id: str | None = None
    """This is None for a line of the published table."""
    rank: int = 0
    tasks: dict[str, float]
    mean: float


class PublishedTable(Record):
    release: str
    lines: list[PublishedLine]
    warnings: list[str]


class Drop(Metric):
    """A checkpoint's `acc` less that of the best earlier one, on the rows that they share."""

    from_step: int


class CurvePoint(Record):
    step: int
    run_id: str
    acc: Metric
    tasks: dict[str, Metric]
    """The `acc` on each task by its title, for a benchmark that has several."""
    continuous: dict[str, Metric]
    """The method's continuous metrics."""
    standing: Literal["best", "tied", "worse", "not comparable"]
    """A checkpoint is tied with the best unless a paired test, corrected for all of them, tells the two apart."""
    drop: Drop | None = None
    """This is set only if the drop is more than chance."""
    memorised_releases: list[str] = []


class Curve(Record):
    """A training run's scores on one benchmark, by step."""

    series: str
    benchmark: str
    protocol: ProtocolName
    method: Method
    chance: float | None
    points: list[CurvePoint]

    @property
    def best(self) -> CurvePoint:
        return next(point for point in self.points if point.standing == "best")


class CheckpointResults(Record):
    """What `rolleval run` gives for a pattern of checkpoints."""

    complete: bool
    runs: list[RunResult]
    curves: list[Curve]
    failures: list[str]
    warnings: list[str]
    report: str | None = None


class BenchmarkPreview(Record):
    subsets: int
    rows: int
    cached: int
    to_ask: int
    """Repeated rows are asked once, so this may be less than `rows - cached`."""
    estimated_prompt_tokens: int
    max_completion_tokens: int
    estimated_prompt_dollars: float | None = None
    max_completion_dollars: float | None = None
    columns: dict[str, str] = {}
    """For a user's own set, what each column has become."""


class Preview(Record):
    """What `--dry-run` shows."""

    dry_run: bool = True
    model: str
    protocol: ProtocolName
    method: Method = "generate"
    price: Price | None = None
    is_local: bool = False
    benchmarks: dict[str, BenchmarkPreview]
    prompts: dict[str, str]
    """An example prompt for each kind of question."""
    warnings: list[str]


class Previews(Record):
    """What `--dry-run` shows for the models of a watch file."""

    dry_run: bool = True
    models: dict[str, Preview]
    max_cost: float | None
    warnings: list[str]
    failures: list[str] = []


class WrittenPrompts(Record):
    model: str
    requests: int
    reused: int
    bytes: int


PickEnding = Literal["winner", "precision", "all rows", "imprecise", "cap", "stopped"]


class PickedModel(Record):
    name: str
    run_id: str
    acc: Metric | None
    rows: int
    asked: int
    """The requests of this attempt."""
    dollars: float | None
    """What the pick has spent on the model, over all its attempts."""
    dollars_a_thousand_rows: float | None
    beaten_by: str | None


class PickResult(Record):
    complete: bool
    ending: PickEnding
    stopped: str | None
    best: list[str]
    """The winner, or those that are tied. It is empty unless the pick is complete."""
    cheapest: str | None
    """The one of the best whose rows cost least."""
    precision: float
    max_cost: float | None
    population: int
    asked: int
    dollars: float | None
    models: list[PickedModel]
    warnings: list[str] = []


class ModelRoll(Record):
    name: str
    status: Literal["evaluated", "up_to_date", "failed", "waiting"]
    """A model is waiting if there are no rows yet, or the roll was stopped."""
    run_id: str | None
    asked: int
    reused: int
    probes: int = 0
    """The requests that have checked a model with nothing new to answer. No run's bill has them."""
    probe_dollars: float | None = None


class Notice(Record):
    event: Literal["failure", "snapshot", "drop"]
    subject: str
    text: str


class RollResult(Record):
    watch: str
    store: str
    complete: bool = True
    skipped: bool = False
    """The roll was skipped because another roll of this watch file was at work."""
    models: list[ModelRoll] = []
    warnings: list[str] = []
    failures: list[str] = []
    news: list[Notice] = []
    leaderboard: str | None = None


class Deployed(Record):
    work_pool: str
    deployments: dict[str, str | None]
    """The address of each deployment's page in Prefect's UI, by the deployment's name."""
    schedule: str | None


class Space(Record):
    what: str
    bytes: int
    folder: str | None = None
    """For a model's answers, their folder under `answers/`."""


class Pruning(Record):
    """What `prune` found, and what it freed or, in a dry run, would free."""

    store: str
    dry_run: bool
    space: list[Space]
    freed: list[Space]
    freed_bytes: int
    waiting_bytes: int
    """The size of the unused rows that a later `prune` will free."""

    def with_freed(self, what: str, size: int) -> "Pruning":
        freed = [Space(what=what, bytes=size), *self.freed] if size else self.freed
        return self.model_copy(update={"freed": freed, "freed_bytes": self.freed_bytes + size})


class Problem(Record):
    path: str
    problem: str
    set_aside: bool = False


class Verification(Record):
    """What `verify` found."""

    ok: bool
    store: str
    files: int
    runs: int
    answers: int
    """The number of cache keys that have a reply."""
    answered_twice: int
    """The number of further replies to those cache keys, as when two runs asked at once. The earliest reply counts."""
    set_aside: int
    """The number of files in `damaged/`."""
    problems: list[Problem]
