"""Score stored answers, a shard at a time. This never calls the model."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import orjson

from rolleval.benchmarks.catalog import benchmark_named
from rolleval.inference.keys import AnswerKeys
from rolleval.pipeline.bill import Bill
from rolleval.pipeline.shards import Question, Shard, load_questions
from rolleval.scoring.grading import Grade, grade
from rolleval.scoring.tally import Tally
from rolleval.store import parquet, runs, schemas
from rolleval.store.answer_index import AnswerIndex
from rolleval.store.answers import Answer, key_array
from rolleval.store.compaction import compact
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest

_MOST_VALUES = 100


@dataclass
class Findings:
    """What the merge needs from one shelf. Its size does not follow the number of rows."""

    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    bill: Bill = field(default_factory=Bill)
    seen: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Distinct values by answer column, and errors by outcome."""

    def count(self, answer: Answer, run_id: str) -> None:
        if answer.outcome == "reply":
            self._note("served_model", answer.served_model)
            self._note("system_fingerprint", answer.system_fingerprint)
            self._note("sent", answer.sent)
        else:
            self._note(answer.outcome, answer.error)
        self.bill.add(answer, is_own=answer.run_id == run_id)

    def _note(self, name: str, value: str | None) -> None:
        if value and len(self.seen[name]) < _MOST_VALUES:
            self.seen[name].add(value)


def score_shards(store: Store, manifest: Manifest, scoring_id: str | None, shards: list[Shard]) -> Findings:
    """Score shards that share a shelf. Without a `scoring_id`, nothing is written."""
    findings = Findings()
    answer_keys = AnswerKeys(manifest)
    index = AnswerIndex(store, shards[0].shelf, manifest.run_id)
    for shard in shards:
        benchmark, tally = benchmark_named(shard.benchmark), findings.tallies[shard.benchmark]
        questions = load_questions(store, shard, answer_keys)
        keys = key_array(question.key for question in questions)
        answers = index.load(keys)
        for key in index.first_uses(keys):
            findings.count(answers[key], manifest.run_id)
        samples = []
        for question in questions:
            answer = answers.get(question.key)
            groups, result = (benchmark.groups(shard.subset, question.row), grade(benchmark, question.row, answer))
            tally.add(shard.subset, groups, result)
            samples.append(_sample(shard, question, groups, answer, result))
        if scoring_id:
            content = parquet.encode(parquet.table_of(samples, schemas.SAMPLES))
            store.put(runs.samples_path(manifest.run_id, scoring_id, shard.number), content)
    if scoring_id:
        compact(index.parts)
    return findings


def _sample(
    shard: Shard, question: Question, groups: dict[str, str], answer: Answer | None, result: Grade
) -> tuple[Any, ...]:
    """In the order of `schemas.SAMPLES`."""
    return (
        shard.benchmark,
        shard.subset,
        question.row.row_id,
        question.row_hash,
        0,
        orjson.dumps(groups).decode(),
        question.messages[-1]["content"],
        answer and answer.reply,
        answer and answer.reasoning,
        result.answer,
        question.row.target,
        result.status,
        None if result.acc is None else float(result.acc),
        None if result.exact_match is None else float(result.exact_match),
        answer and answer.finish_reason,
        answer and answer.error,
        answer and answer.prompt_tokens,
        answer and answer.completion_tokens,
        answer and answer.reasoning_tokens,
        answer and answer.cached_tokens,
        question.key,
        answer and answer.answer_id,
    )
