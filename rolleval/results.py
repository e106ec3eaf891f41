"""The result of a run, as Python returns it, `--json` prints it and the store holds it."""

import math
from collections.abc import Mapping
from datetime import date, datetime
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict

KeyT = TypeVar("KeyT")

STATUSES = ("answered", "unparsed", "truncated", "rejected", "failed")
SUBJECT = "subject"
"""The dimension whose groups are the subsets of a user's own set."""
INSTRUCTION = "instruction"
"""The dimension whose groups are MERA's prompts. Under `--all-prompts`, each of them has every row."""

Method = Literal["generate", "letters", "text"]
"""How a model's choice is found: from a reply that it writes, or from the likelihood of the letters or of the texts."""

Thinking = Literal["on", "off"]

TableMetric = Literal[
    "acc", "acc_norm", "acc_raw", "exact_match", "judge_score", "acc_subset_mean", "protocol_score", "right_probability"
]
"""The metrics that can stand for a benchmark in a table of models: each is a share, and has a paired test."""

RunState = Literal["queued", "running", "stopped", "crashed", "complete", "damaged"]

CONTINUOUS_METRICS: dict[Method, tuple[str, ...]] = {
    "generate": (),
    "letters": ("right_probability", "letter_mass"),
    "text": ("right_probability", "bits_per_byte"),
}
"""Each method's metrics that are means of continuous values, where the others are shares of right answers."""
TEXT_METRICS = ("acc_norm", "acc_raw")
"""Under `text`, the shares of rows whose target is likeliest for each character, and in all. They are lm-eval's
`acc_norm` and `acc`."""
BITS_PER_BYTE = "bits_per_byte"
"""The one metric that is not between 0 and 1, and of which less is better."""


def is_continuous(metric: str) -> bool:
    return any(metric in names for names in CONTINUOUS_METRICS.values())


def better_sign(metric: str) -> int:
    """Return 1 if more of a metric is better, and -1 if less is."""
    return -1 if metric == BITS_PER_BYTE else 1


def bounded_interval(metric: str, value: float, margin: float) -> tuple[float, float]:
    """Return the interval around a continuous metric's value, or a difference in it, within what is possible."""
    if metric != BITS_PER_BYTE:
        bound = 1.0
    elif math.isinf(margin):
        # A single row has no margin, and JSON no infinity. A model that knows nothing spends eight bits on a byte.
        bound = max(8.0, abs(value))
    else:
        bound = math.inf
    return max(-bound, value - margin), min(bound, value + margin)


class Record(BaseModel):
    """A value that is stored as JSON. Unknown fields are ignored, so a release can add some in the same format."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


StopKind = Literal[
    "other",
    "command",
    "cap",
    "no_price",
    "no_usage",
    "server_gone",
    "key",
    "key_or_header",
    "key_not_sent",
    "key_command",
    "forbidden",
    "quota",
    "address",
    "unknown_model",
    "no_route",
    "no_chat_template",
    "no_logprobs",
    "responses_only",
    "thinking_refused",
    "unfit_rows",
    "rejections",
    "last_rows_rejected",
    "outage",
    "long_wait",
    "model_changed",
    "unanswered",
]
"""`command` is `rolleval stop`, and `unanswered` is a rescoring of a run that lacks answers."""


class StopReason(Record):
    """Why work has ended early. Code and advice go by the kind, and the text is only for people."""

    kind: StopKind
    text: str
    """What has happened. `advice.py` adds what to do about it."""
    role: Literal["model", "judge"] = "model"
    may_be_the_rows: bool = False
    """Other rows have their answers, so the fault may lie with the rows that are left."""


class Metric(Record):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class GroupResult(Record):
    """The scores of a group of a benchmark's rows. The five status counts add up to `samples`."""

    rows: int
    samples: int
    """There are more samples than rows under `--rotate`, `--all-prompts` and `--repeats`."""
    answered: int
    unparsed: int
    truncated: int
    rejected: int
    failed: int
    scored: int
    """The number of rows that have a target, whatever their status. It is the denominator of the metrics."""
    metrics: dict[str, Metric | None]
    """A metric is None if no row has a target, and while the run is incomplete."""
    chance: float | None = None
    """The `acc` of one letter picked at random."""
    ceiling: float | None = None
    """The `acc` that a perfect solver can expect against these rows' targets."""
    well_formed: float | None = None
    """The share of replies that `exact_match` would accept if the letters read from them were the target."""


def accs_of(groups: Mapping[KeyT, GroupResult]) -> dict[KeyT, Metric]:
    """Return the `acc` of each group that has one."""
    accs = {key: group.metrics["acc"] for key, group in groups.items()}
    return {key: acc for key, acc in accs.items() if acc}


class Sample(Record):
    """The random sample under `--precision`, whose scores estimate those of all `population` rows."""

    population: int
    precision: float
    seed: int
    is_of_a_pick: bool = False


class LetterResult(Record):
    """How often a letter was chosen, was the target, and was both. Only one-letter targets and answers count."""

    chosen: int
    keyed: int
    right: int


class Verdicts(Record):
    """What the judge made of the samples that have a target. The first four counts add up to those samples."""

    judged: int
    no_reply: int
    """Samples without a reply are not sent to the judge, and score 0."""
    judge_failed: int
    """Samples without a readable verdict are left out of `judge_score`."""
    missing: int
    """The judge has yet to answer on these samples."""
    only_judge_right: int
    """These samples get full marks from the judge, and none from `exact_match` (or `acc`, where that is absent)."""
    only_exact_match_right: int
    disputed_rows: list[int]
    """The ids of the first few rows on which the judge and that metric disagree."""


class CutoffGap(Metric):
    """The `acc` on papers up to a model's cutoff, less that on later ones. It lies between -1 and 1."""

    cutoff: date


class Finding(Record):
    """What one test of contamination has found in one release, or in a whole set that has no releases."""

    release: str | None
    rows: int
    p: float
    level: float
    """The finding's part of the 1% of false accusations that all tests share."""
    is_flagged: bool
    """`p` is at most `level`."""
    smallest_leak: float | None
    """The least leak that is found 95% of the time, in the unit of the estimate. None if the rows show none at all."""


class KeyFinding(Finding):
    """The test of memorised keys. Its rows are those that offer the key's text several times, and have an answer."""

    hits: int
    expected: float
    """The hits that the same answers would get by chance."""
    leaked_share: Metric


class CalibrationBin(Record):
    """The samples in which the model gave its choice about the same probability."""

    samples: int
    confidence: float
    """The mean of those probabilities."""
    acc: Metric


class Calibration(Record):
    bins: list[CalibrationBin]
    error: float
    """The expected calibration error: the mean gap between a bin's confidence and its `acc`."""


class Partial(Record):
    """The rows that have all their answers, while others lack one. They are no random sample."""

    rows: int
    acc: Metric | None


class PromptGap(Metric):
    """The `acc` under one prompt less that under another, on the same rows. Prompts are numbered from 1."""

    better: int
    worse: int
    p: float
    """The p-value of McNemar's test."""
    p_holm: float
    """`p` after Holm's correction among all pairs of prompts."""


class AllPrompts(Record):
    """What `--all-prompts` has found. Each prompt's scores are among the groups, under `instruction`."""

    instructions: list[str]
    same_answer: Metric
    """The share of rows from whose replies the same letters were read under every prompt."""
    gaps: list[PromptGap]
    """One for each pair of prompts, the widest first. There are none without targets."""


class BenchmarkResult(GroupResult):
    title: str
    skipped: int = 0
    """The broken rows that `--skip-broken-rows` has left out of the set. They are not among `rows`."""
    unasked: int = 0
    """The `failed` samples that have not had all their tries."""
    partial: Partial | None = None
    acc_at_most: float | None = None
    """What `acc` would be if every sample without a readable answer were right."""
    sample: Sample | None = None
    papers: int | None = None
    """The number of papers is set for a home-built snapshot, whose intervals are clustered by paper."""
    cutoff_gap: CutoffGap | None = None
    letters: dict[str, LetterResult] = {}
    position_bias: float | None = None
    """The share of answers that would have to move for each letter to be chosen as often as it is the target."""
    verdicts: Verdicts | None = None
    calibration: Calibration | None = None
    all_prompts: AllPrompts | None = None
    acc_is: dict[str, int] = {}
    """Under `text`, the number of samples in which `acc` is each of `TEXT_METRICS`, or is `neither`."""
    memorised_keys: list[KeyFinding] = []
    """The test of memorised keys on each release. It is empty if the run does not allow the test."""
    groups: dict[str, dict[str, GroupResult]]
    """The groups are listed by dimension, such as `task`, and then by value, such as `c`."""

    @property
    def population(self) -> int:
        """The number of rows that the scores stand for."""
        return self.sample.population if self.sample else self.rows

    @property
    def memorised_releases(self) -> list[str]:
        """The releases whose keys the model has been found to know."""
        return [finding.release for finding in self.memorised_keys if finding.is_flagged and finding.release]

    @property
    def has_releases(self) -> bool:
        """Whether the subsets are ArxivRollBench's. Those of any other set are its subjects."""
        return "release_task" in self.groups

    @property
    def metrics_for_groups(self) -> list[str]:
        """The metrics for a table of groups, without those that would mostly repeat `acc`."""
        repeating = {"acc_subset_mean", *(self.acc_is if len(self.acc_is) == 1 else ())}
        return [metric for metric in self.metrics if metric not in repeating]

    @property
    def which_acc(self) -> str | None:
        """A sentence on how the metrics of `--method text` relate to lm-eval's."""
        if not self.acc_is:
            return None
        ways = [f"{metric} in {count:,} of the rows" for metric, count in self.acc_is.items()]
        ours = ", and ".join(ways if len(ways) > 1 else self.acc_is)
        return f"acc_norm and acc_raw are what lm-eval calls acc_norm and acc. Our acc is {ours}."

    def without_scores(self) -> "BenchmarkResult":
        """Return what an incomplete run has: the counts and `partial`, and no figure that stands for all the rows."""
        groups = {
            dimension: {
                value: group.model_copy(update={"metrics": dict.fromkeys(group.metrics), "well_formed": None})
                for value, group in of_dimension.items()
            }
            for dimension, of_dimension in self.groups.items()
        }
        return self.model_copy(
            update={
                "metrics": dict.fromkeys(self.metrics),
                "groups": groups,
                "acc_at_most": None,
                "cutoff_gap": None,
                "letters": {},
                "position_bias": None,
                "calibration": None,
                "memorised_keys": [],
                "well_formed": None,
                "all_prompts": None,
            }
        )


def lack_answers(results: Mapping[str, BenchmarkResult], *, accepts_failed: bool) -> bool:
    return any(result.unasked if accepts_failed else result.failed for result in results.values())


class Price(Record):
    """A model's usual prices, in dollars for a million tokens.

    Unless the user stated them, each answer has its own cost.
    """

    input: float
    cached_input: float
    output: float
    source: str

    def of(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int, *, is_batched: bool = False) -> float:
        """Return what these tokens cost. The cached tokens are among the prompt's, and a batch costs half."""
        cached_tokens = min(cached_tokens, prompt_tokens)
        prompt = (prompt_tokens - cached_tokens) * self.input + cached_tokens * self.cached_input
        dollars = (prompt + completion_tokens * self.output) / 1e6
        return dollars / 2 if is_batched else dollars


class Usage(Record):
    """The tokens that the endpoint reported for some answers. An answer counts once, however many rows share it."""

    answers: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    dollars: float | None = None
    """The cost is None if the price is unknown, or if the endpoint left some token counts out."""
    is_reported: bool = False
    """The endpoint itself has said what some of these answers cost, and `dollars` takes its word."""


class PartResult(Record):
    """A job part's receipt, which says whether its share of the run is done."""

    index: int
    """The part's number runs from 1 to `count`."""
    count: int
    complete: bool


class MissingRows(Record):
    benchmark: str
    subset: str
    rows: int
    ranges: list[tuple[int, int]]
    """Each range is the first and last position, from 0, of a stretch of missing rows in the subset."""
    parts: list[int]
    """The job parts that these rows belong to, at the number of parts that was used last."""


class ProtocolName(Record):
    name: str
    version: int
    digest: str
    """The digest covers the whole definition, so an edited file is another protocol."""

    @property
    def title(self) -> str:
        return f"{self.name} v{self.version}"


class Prompting(Record):
    system_prompt: str | None = None
    shots: int = 0
    seed: int = 0
    rotate: bool = False
    all_prompts: bool = False
    repeats: int = 1


class ModelCheck(Record):
    """Whether an API still served the model whose stored answers were reused."""

    verdict: Literal["new", "same", "vouched", "unknown"]
    """It is `new` if no answer was reused, and `vouched` under `--same-model`."""
    reason: str | None = None
    """Why the verdict is `unknown`."""
    requests: int = 0
    """The requests of rolleval's own that the checks have sent, over all attempts."""
    dollars: float | None = None


class JudgeResult(Record):
    model: str
    prompt_digest: str | None
    scale: tuple[float, ...] | None
    """The digest and the scale are those of `--judge-prompt`, and None for the built-in prompt."""
    asked: int
    usage: Usage
    usage_by_benchmark: dict[str, Usage] = {}
    billed: Usage
    price: Price | None
    model_check: ModelCheck | None = None
    """A local model, and one with a `--model-id`, is not checked."""


class Retry(Record):
    """How `retry` made a run from another. Asking only some rows again favours the model, so scores say so."""

    run_id: str
    only: list[str]
    matching: str | None
    max_tokens: int | None
    samples: int
    """The number of samples that were asked again."""
    earlier_samples: int = 0
    """The same for the retries that led to the other run."""

    @property
    def all_samples(self) -> int:
        return self.samples + self.earlier_samples


def retry_name(label: str) -> str:
    """Name a retry after its run. The name goes wherever a score does, so it also marks the score."""
    return f"retry of {label}"


class WorkerProgress(Record):
    name: str
    asked: int
    rate: float | None
    dollars: float | None


class Heartbeat(Record):
    """What one process last said about its work on a run, or on a job part of it."""

    attempt: str
    state: RunState
    """`complete` means that the process has done its own share."""
    part: str | None = None
    machine: str = ""
    began_at: datetime
    updated_at: datetime
    reason: str | None = None
    """Why the process stopped early."""
    stop_reason: StopReason | None = None
    """The same with its kind."""
    phase: str = "starting"
    role: str = "model"
    done: int = 0
    """The rows of its share that have their answers, reused ones included."""
    asked: int = 0
    to_ask: int = 0
    failed: int = 0
    rate: float | None = None
    """The answers a second, over the last minute."""
    seconds_left: float | None = None
    dollars: float | None = None
    """What this process, and the earlier ones with the same share, have spent."""
    waits_for: str | None = None
    workers: list[WorkerProgress] = []
    """The workers of a run on Ray."""


class Skipped(Record):
    """The lines that `import` has left out for one reason."""

    reason: str
    lines: int
    first: str
    """Where the first of them is."""
    protocol: str | None = None
    """The built-in protocol that has the most of their prompts, if any has."""
    advice: str | None = None

    @property
    def sentence(self) -> str:
        lines = f"{self.lines:,} lines were" if self.lines > 1 else "1 line was"
        return f"{lines} left out: {self.reason}. The first is {self.first}. {self.advice or ''}".rstrip()


class ImportSummary(Record):
    added: int
    known: int
    """The replies whose prompts had an answer in the store already."""
    skipped: list[Skipped]
    notes: list[str]


class RunResult(Record):
    run_id: str
    model: str
    name: str | None = None
    """The run's `--name`. A retry is called `retry of NAME`, or of its model."""
    tags: list[str] = []
    state: RunState = "stopped"
    rows: int = 0
    done: int = 0
    """The rows that have their answers."""
    dollars: float | None = None
    """What the run has been billed for its model and its judge, if their prices are known."""
    processes: list[Heartbeat] = []
    """The processes that are at work on an unfinished run, or that were last."""
    limit: int | float | None = None
    """The run's `--limit`, if that has left rows out."""
    step: int | None = None
    series: str | None = None
    """A checkpoint has a training step, and a pattern that stands for its training run."""
    protocol: ProtocolName
    method: Method = "generate"
    thinking: Thinking | None = None
    """What `--thinking` was set to."""
    prompting: Prompting = Prompting()
    retry: Retry | None = None
    reader_version: int = 1
    """The version of the rules by which letters were read from the replies."""
    judge: JudgeResult | None = None
    complete: bool
    """A run is incomplete while any row has the status `failed`, or a verdict is missing."""
    accepts_failed: bool = False
    """Under `--accept-failed`, rows that have failed every try do not make it so."""
    benchmarks: dict[str, BenchmarkResult]
    constrained: bool = False
    """Replies were limited to each row's valid answers, so the scores do not compare with free ones."""
    completions: bool = False
    """The prompts went to `/completions`, without a chat template."""
    has_default_temperature: bool = False
    """The endpoint refused or ignored the run's temperature for some replies, and sampled them at its own default."""
    reused: int = 0
    """The number of prompts whose answer was in the store when the last attempt began."""
    imported: int = 0
    """The number of the answers which came from `rolleval import`."""
    import_summary: ImportSummary | None = None
    """What the command `import` has just done. It is not stored."""
    reused_oldest: datetime | None = None
    reused_newest: datetime | None = None
    asked: int = 0
    """The number of requests that the last attempt saw to an end, not counting retries."""
    retries: int = 0
    seconds: float = 0.0
    usage: Usage = Usage()
    """The usage covers all the answers that the scores rest on, whichever run asked for them."""
    usage_by_benchmark: dict[str, Usage] = {}
    """An answer that two benchmarks share counts in both."""
    billed: Usage = Usage()
    """The bill covers the answers that this run itself asked for, over all its attempts."""
    lost: Usage = Usage()
    """An estimate of what may have been billed for replies that were never stored, the judge's included."""
    price: Price | None = None
    is_local: bool = False
    """rolleval has served the model itself, so without a price there is no cost to speak of."""
    served_models: list[str] = []
    system_fingerprints: list[str] = []
    model_check: ModelCheck | None = None
    """A local model, and one with a `--model-id`, is not checked."""
    warnings: list[str] = []
    stopped: str | None = None
    """Why the last attempt ended early, if it did."""
    stop_reason: StopReason | None = None
    """The same with its kind. A stored result may lack it."""
    resume_command: str | None = None
    key_options: list[str] = []
    """The options by which the last attempt got its API keys. They are never stored, so a resume needs them again."""
    part: PartResult | None = None
    """The receipt is set only for a job part, which scores nothing."""
    missing: list[MissingRows] = []
    """A `merge` lists here the rows that it finds without an answer."""
    store: str
    scoring_id: str | None = None
    """The id is None for a run that was killed, or is still running, and so has no scores yet."""
    report: str | None = None
    """The location of the scoring's HTML report."""
    finished_at: datetime | None = None

    @property
    def label(self) -> str:
        """What people call the run."""
        return self.name or self.model

    @property
    def title(self) -> str:
        if self.name in (None, self.model, retry_name(self.model)):
            return self.label
        return f"{self.name} ({self.model})"

    @property
    def has_every_answer(self) -> bool:
        """Whether the model under test is done, so that at most the judge's verdicts are missing."""
        return bool(self.benchmarks) and not lack_answers(self.benchmarks, accepts_failed=self.accepts_failed)


class RunSummary(Record):
    """A run in a list. A damaged one lacks what could not be read."""

    run_id: str
    created_at: str | None
    model: str | None
    name: str | None
    tags: list[str]
    step: int | None
    datasets: list[str]
    protocol: ProtocolName | None
    method: Method | None
    constrained: bool | None
    thinking: Thinking | None
    limit: int | float | None
    is_sampled: bool
    retry: Retry | None
    rows: int
    done: int
    state: RunState
    reason: str | None
    """Why the run has stopped, or what is damaged."""
    dollars: float | None
    complete: bool
    status: Literal["complete", "incomplete"]
    metrics: dict[str, dict[str, Metric | None]]
    """Each benchmark's metrics. Those of an incomplete run are None."""
    memorised_releases: dict[str, list[str]] = {}
    """For each benchmark that has any, the releases whose keys the model has been found to know."""
