"""The manifest: everything that fixes a run's rows, requests and cache keys. It is written once."""

import hashlib
import json
from collections.abc import Set
from datetime import date, datetime
from typing import Any, Literal

from pydantic import Field

from rolleval.results import Method, Price, Prompting, ProtocolName, Record, Retry, Thinking

Aggregation = Literal["rows", "subsets", "tasks"]
Normalisation = Literal["none", "characters", "unconditional"]
"""An option's log-probability counts as it is, divided by its characters, or less what it has without the context."""
LmEvalTask = Literal["arc", "mmlu"]


def _added_later(default: Any) -> Any:
    """Declare a field that is left out while it has its default, so that digests of earlier releases stay the same."""
    return Field(default=default, exclude_if=lambda value: value == default)


class TaskRules(Record):
    """A protocol's rules for one task. With None, the benchmark's prompt or the tolerant reader stays in use."""

    template: str | None = None
    answer_pattern: str | None = None
    text_template: str | None = _added_later(None)
    """The context of the options under `--method text`."""
    normalisation: Normalisation | None = _added_later(None)


class Protocol(Record):
    name: str
    version: int = 1
    tasks: dict[str, TaskRules] = {}
    """The rules are listed by ArxivRollBench's task letter, or by the name of any other benchmark."""
    repairs_rows: bool = False
    takes_last_match: bool = False
    is_case_sensitive: bool = True
    aggregation: Aggregation = "rows"
    defaults: dict[str, Any] = {}
    """The run settings that apply unless a flag overrides them."""
    lm_eval_task: LmEvalTask | None = _added_later(None)
    """The task of lm-evaluation-harness whose prompts and shots a user's own sets get."""

    def rules_for(self, task: str) -> TaskRules:
        return self.tasks.get(task) or TaskRules()


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def digest_of(value: Any, length: int = 16) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:length]


def name_of(protocol: Protocol) -> ProtocolName:
    digest = digest_of(protocol.model_dump(exclude_defaults=True), 8)
    return ProtocolName(name=protocol.name, version=protocol.version, digest=digest)


class Settings(Record):
    """The generation settings as they were requested. What an endpoint really got is stored with each answer."""

    temperature: float
    max_tokens: int
    extra_body: dict[str, Any]
    constrain: bool = False
    method: Method = _added_later("generate")
    has_cue: bool = _added_later(False)
    """A prompt for `/completions` ends with the answer's marker, and a generated reply stops at a blank line."""
    thinking: Thinking | None = _added_later(None)
    """The fields that this stands for are in `extra_body`, so a cache key is the same as with those written by hand."""

    def as_request(self) -> dict[str, Any]:
        """Return the settings that a cache key covers."""
        # A row's valid answers follow from its prompt, so a constant is enough to mark `constrain`.
        constraint = {"structured_outputs": "valid answers"} if self.constrain else {}
        method = {} if self.method == "generate" else {"method": self.method}
        return {
            **self.extra_fields(),
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            **constraint,
            **method,
        }

    def extra_fields(self) -> dict[str, Any]:
        """Return the further fields that every request has."""
        stops = self.has_cue and self.method == "generate"
        return {"stop": ["\n\n"], **self.extra_body} if stops else dict(self.extra_body)


class Adapter(Record):
    """A folder with a LoRA adapter, and its fingerprint."""

    location: str
    revision: str
    rank: int
    modules: list[str] = []
    """The kinds of layer that it changes. The list is empty if its config gives a pattern instead."""


class Weights(Record):
    """Where a local model's files are: a hub repository and its commit, or a folder and its fingerprint."""

    location: str
    revision: str
    in_folder: bool
    adapter: Adapter | None = _added_later(None)
    """With an adapter, the other fields are its base model's."""


class ModelRecord(Record):
    name: str
    identity: dict[str, Any]
    """Two runs share answers only if these are equal."""
    folder: str
    """The name of the model's folder under `answers/`."""
    weights: Weights | None = None
    step: int | None = _added_later(None)
    """The training step of a checkpoint."""
    series: str | None = _added_later(None)
    """What a checkpoint shares with the others of its training run: a pattern for their folders."""

    @property
    def is_local(self) -> bool:
        """A run that came in a bundle has no weights, so its identity must tell."""
        return self.weights is not None or self.identity.get("kind") == "local"


class PinnedSubset(Record):
    name: str
    revision: str
    """A digest of the normalised rows, so the same rows have the same revision from any source."""
    part_rows: list[int]
    """The number of rows in each of the subset's Parquet files."""
    origin: str
    source_revision: str
    """A hub's commit, or a digest of the files."""
    pinned_at: datetime
    warnings: tuple[str, ...] = ()
    is_home_built: bool = False
    columns: dict[str, str] = _added_later({})
    """For a user's own set, what each column of its files has become."""
    subject_group: str | None = _added_later(None)
    """For a user's own set with a file for each subject, the field of a row's `meta` that names its subject."""
    skipped_rows: int = _added_later(0)
    """The broken rows that `--skip-broken-rows` has left out."""
    own_reader_version: int = _added_later(1)
    """For a user's own set, the version of the reader that made the rows."""
    listed_prompts: tuple[str, ...] = _added_later(())
    """For a MERA set, the prompts of a `dataset_meta.json` beside its file."""

    @property
    def rows(self) -> int:
        return sum(self.part_rows)


class SelectedSubset(PinnedSubset):
    selected: int
    """The run takes this many rows: those of `spans`, or else the first."""
    spans: tuple[tuple[int, int], ...] = _added_later(())
    """The start and the end of each stretch of selected rows, where some rows of each subject are taken."""
    shot_rows: tuple[int, ...] = _added_later(())
    """The positions of the rows that serve as shots. Without `spans`, all of them come after the selected ones."""

    @property
    def scorable(self) -> int:
        """The number of rows that a run without `--limit` takes."""
        if self.spans:
            return self.rows - len(self.shot_rows)
        return min(self.shot_rows, default=self.rows)


class SelectedBenchmark(Record):
    name: str
    version: int
    family: str
    split: str
    subsets: list[SelectedSubset]
    sampled: int | None = None
    """With `--precision`, the run takes at most this many of the selected rows."""
    shots: PinnedSubset | None = None
    rotations: int = 1
    """The largest number of rotations that any of the benchmark's rows is asked under."""
    instructions: tuple[str, ...] = _added_later(())
    """With `--all-prompts`, the instructions that each row is asked under, in the order of their numbers."""

    @property
    def rewordings(self) -> int:
        """The number of instructions that each row is asked under, its own included."""
        return len(self.instructions) or 1

    @property
    def population(self) -> int:
        return sum(subset.selected for subset in self.subsets)


class Sampling(Record):
    precision: float
    seed: int
    is_of_a_pick: bool = _added_later(False)
    """The pick says when the sample is large enough, and its precision is that of the gaps between models."""


class JudgeRecord(Record):
    model: ModelRecord
    settings: Settings
    epoch: int
    prompt: str | None
    scale: tuple[float, ...] | None
    """The prompt and the scale are None for the built-in prompt, which uses each benchmark's scale."""
    price: Price | None
    config: dict[str, Any]
    """The judge's `model`, `api_url`, `max_tokens`, `header` and `stream`, and the options of a local server."""
    sends_no_key: bool = False
    """Later attempts must not fall back on the usual API key for the judge, as with `Manifest.sends_no_key`."""


class ScoringConfig(Record):
    """The settings that `rescore` may change. Each scoring keeps its own, and those of the newest apply."""

    judge: JudgeRecord | None = None
    judge_since: int = 0
    """When a rescoring brought this judge in, in microseconds since 1970. Its cap and its bill start there."""
    keys: dict[str, dict[int, str]] = {}
    """The late targets, by benchmark (as `benchmark/subset`, where ids are positions) and then by row id."""
    corrected_keys: dict[str, int] = _added_later({})
    """How many of each benchmark's late targets replace one that the row came with."""
    cutoff: date | None = None


class Card(Record):
    """The runs that one `rolleval run` has made of its models and benchmarks. Each of them has this record."""

    file: str | None = None
    """The name of the command's config file, as a leaderboard would have it."""
    models: dict[str, str]
    """The name of each run's model, by the run's id. A run that could not begin is not in the store."""
    max_cost: float | None = None
    """The cap of all the runs together."""


class Manifest(Record):
    run_id: str
    created_at: datetime
    versions: dict[str, str]
    model: ModelRecord
    kind: Literal["chat", "completion"] = "chat"
    settings: Settings
    epoch: int
    protocol: Protocol
    prompting: Prompting = Prompting()
    marking: ScoringConfig = ScoringConfig()
    benchmarks: list[SelectedBenchmark]
    sampling: Sampling | None = None
    price: Price | None = None
    config: dict[str, Any]
    """The run's `RunConfig`, without the API keys."""
    sends_no_key: bool = False
    """The run began with no API key, or not with `OPENAI_API_KEY`, so later attempts do not fall back on that."""

    pick_command: str | None = _added_later(None)
    """The command that goes on with the pick which this run is one of."""
    retry: Retry | None = None
    """The run was made by `retry`. Its file `retried.parquet` lists the prompts that have other cache keys."""
    retry_max_tokens: int = 0
    """The highest limit in that file."""
    card: Card | None = _added_later(None)
    bundled_scoring: str | None = _added_later(None)
    """The run came in a bundle of this scoring. It has no endpoint, and its rows and answers lie apart."""

    @property
    def rows(self) -> int:
        return sum(benchmark.sampled or benchmark.population for benchmark in self.benchmarks)

    @property
    def name(self) -> str | None:
        return self.config.get("name")

    @property
    def limit(self) -> int | float | None:
        """The run's `--limit`, if that has left rows out."""
        subsets = (subset for benchmark in self.benchmarks for subset in benchmark.subsets)
        leaves_out = any(subset.selected < subset.scorable for subset in subsets)
        return self.config.get("limit") if leaves_out else None

    @property
    def resuming_pick(self) -> str | None:
        """The command that goes on with this run in place of `resume`, if it is one of a pick."""
        return None if self.retry else self.pick_command

    @property
    def row(self) -> str | None:
        """The name of the run's model in its card. A retry has a copy of the record, but is no part of it."""
        return self.card.models.get(self.run_id) if self.card else None

    def companions(self, reference: str) -> list[str]:
        """Return the ids of the card's other runs that a reference, which has found this run, stands for too."""
        if not (self.card and self.row):
            return []
        others = {run_id: name for run_id, name in self.card.models.items() if run_id != self.run_id}
        if reference.strip() == "latest":
            return list(others)
        is_a_name = reference.strip() in (self.name, self.model.name)
        return [run_id for run_id, name in others.items() if is_a_name and name == self.row]

    @property
    def protocol_name(self) -> ProtocolName:
        return name_of(self.protocol)


_IRRELEVANT_TO_A_SCORE = {"run_id", "created_at", "versions", "price", "config", "sends_no_key", "pick_command", "card"}
_IRRELEVANT_TO_A_ROW = {"origin", "source_revision", "pinned_at", "warnings", "columns", "listed_prompts"}


def run_digest(manifest: Manifest, without: Set[str] = frozenset()) -> str:
    """Hash all that bears on a score. Two manifests with the same digest describe the same run.

    Every field counts unless it is listed above as irrelevant, so a new one cannot be forgotten. `without` leaves out
    more: fields of the manifest, or `step`, `cutoff`, `judge` and `keys`.
    Stores name their claims after this digest, so its bytes must stay.
    """
    model = manifest.model
    marking = manifest.marking
    excluded: dict[str, Any] = {
        "benchmarks": {"__all__": {"subsets": {"__all__": _IRRELEVANT_TO_A_ROW}, "shots": _IRRELEVANT_TO_A_ROW}}
    }
    excluded |= dict.fromkeys({"model", "marking", *_IRRELEVANT_TO_A_SCORE, *without}, True)

    facts: list[Any] = ["roll", model.identity, str(None if "cutoff" in without else marking.cutoff)]
    if model.step is not None and "step" not in without:
        facts.append([model.series, model.step])
    facts.append(manifest.model_dump(mode="json", exclude=excluded, exclude_defaults=True))
    facts.append(None if "judge" in without else judge_facts(marking.judge))
    if marking.keys and "keys" not in without:
        facts.append(marking.model_dump(mode="json", include={"keys"}))
    return digest_of(facts, 32)


def judge_facts(judge: JudgeRecord | None, without: Set[str] = frozenset()) -> list[Any] | None:
    """Return all that bears on a judge's verdicts, but for the fields in `without`."""
    if not judge:
        return None
    return [judge.model.identity, judge.model_dump(mode="json", exclude={"model", *_IRRELEVANT_TO_A_SCORE, *without})]
