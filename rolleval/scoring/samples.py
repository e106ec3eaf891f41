"""Score stored answers a shard at a time, and write them out as samples. This never calls a model."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, groupby
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from rolleval.datasets.benchmark import PAPER, Odds, odds_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.instructions import labels_of
from rolleval.datasets.wording import Wording
from rolleval.models.model import Prompt
from rolleval.models.prices import Bill
from rolleval.results import INSTRUCTION, TEXT_METRICS, BenchmarkResult, Sample
from rolleval.runs.prompts import Prompts, Shard
from rolleval.runs.run import Run
from rolleval.scoring.judge import JudgeOutcome, JudgePrompts
from rolleval.scoring.memorised_keys import KeyTally, find_memorised_keys, shows_marked_rows
from rolleval.scoring.metrics import Cell, Tally, Wanted, has_valid_acc, reworded_row, row_score, summarise
from rolleval.scoring.scorers import SampleScore, scorer_for
from rolleval.scoring.symptoms import Symptoms
from rolleval.store import parquet, runs
from rolleval.store.answer_files import AnswerSource, OnDamage, StoredAnswers
from rolleval.store.answers import Answer, Partition, ServerReport, is_blank, lowered_limit
from rolleval.store.parquet import in_chunks, text_bytes
from rolleval.store.run_tables import unscored_where

_MOST_VALUES = 100
_VALUE_CHARS = 2000
_METRIC_COLUMNS = ("acc", "exact_match", "judge_score", *TEXT_METRICS)
_CONTINUOUS_COLUMNS = ("right_probability", "bits_per_byte", "letter_mass")
_ANSWER_COLUMNS = (
    *("reply", "reasoning", "finish_reason", "error", "answer_id", "imported_from"),
    *("prompt_tokens", "completion_tokens", "reasoning_tokens", "cached_tokens"),
)

_Groups = tuple[tuple[str, str], ...]


@dataclass
class UsedAnswers:
    """The answers that some scores rest on, whichever run asked for them."""

    bill: Bill = field(default_factory=Bill)
    imported: int = 0
    shared: dict[tuple[Partition, str], Answer] = field(default_factory=dict)
    """Those that another unit may rest on too are kept apart, without their text, until `total` counts each once."""

    @classmethod
    def total(cls, parts: Sequence["UsedAnswers"]) -> "UsedAnswers":
        total = cls(Bill.total(part.bill for part in parts), sum(part.imported for part in parts))
        shared = {place: answer for part in parts for place, answer in part.shared.items()}
        total._count(list(shared.values()))
        return total

    def add(self, partition: Partition, answers: Sequence[Answer], shared_keys: Set[str]) -> None:
        self._count([answer for answer in answers if answer.key not in shared_keys])
        for answer in answers:
            if answer.key in shared_keys:
                self.shared[partition, answer.key] = answer._replace(reply=None, reasoning=None, logprobs=None)

    def _count(self, answers: Sequence[Answer]) -> None:
        self.bill.add(answers)
        self.imported += sum(1 for answer in answers if answer.imported_from and not answer.copied_from)


@dataclass
class PartialScores:
    """What the run's result needs from one unit. It holds none of the rows' text."""

    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    symptoms: dict[str, Symptoms] = field(default_factory=lambda: defaultdict(Symptoms))
    usage: UsedAnswers = field(default_factory=UsedAnswers)
    usage_by_benchmark: dict[str, UsedAnswers] = field(default_factory=lambda: defaultdict(UsedAnswers))
    judge_usage: UsedAnswers = field(default_factory=UsedAnswers)
    judge_usage_by_benchmark: dict[str, UsedAnswers] = field(default_factory=lambda: defaultdict(UsedAnswers))
    seen: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The distinct values of some columns of the answers, and examples of the errors under each status."""

    def note(self, name: str, value: str | None) -> None:
        if value and len(self.seen[name]) < _MOST_VALUES:
            self.seen[name].add(value[:_VALUE_CHARS])


class _Asked(NamedTuple):
    """A prompt with what has come of it."""

    prompt: Prompt
    answer: Answer | None
    outcome: JudgeOutcome | None

    def text_bytes(self) -> int:
        return text_bytes(self.answer) + (sum(map(text_bytes, self.outcome.tries)) if self.outcome else 0)


class _ScoredRow(NamedTuple):
    """What is kept of a row while its other samples are scored."""

    groups: _Groups
    odds: Odds | None
    keys: list[str]
    scores: list[SampleScore]
    instructions: list[str | None]
    """The instruction of each sample's prompt."""


def benchmark_results(run: Run, scores: Sequence[PartialScores]) -> dict[str, BenchmarkResult]:
    manifest = run.manifest
    results = {}
    picks = {}
    for selected in manifest.benchmarks:
        benchmark = benchmark_named(selected.name)
        tallies = [of_subset.tallies[selected.name] for of_subset in scores if selected.name in of_subset.tallies]
        sample = None
        if manifest.sampling and sum(tally.cells.total() for tally in tallies) < selected.population:
            sample = Sample(population=selected.population, **manifest.sampling.model_dump())
        wanted = Wanted(
            method=manifest.settings.method,
            sample=sample,
            is_rotated=manifest.prompting.rotate,
            instructions=selected.instructions,
            is_judged=bool(run.judge and benchmark.judge_scale),
            aggregation=manifest.protocol.aggregation,
            cutoff=run.scoring_config.cutoff,
        )
        skipped = sum(subset.skipped_rows for subset in selected.subsets)
        results[selected.name] = summarise(benchmark, tallies, wanted).model_copy(update={"skipped": skipped})
        picks[selected.name] = KeyTally.total([tally.keys for tally in tallies]).counts()
    # The benchmarks are tested together, since they share the chance of a false finding.
    for name, findings in find_memorised_keys(picks).items():
        results[name] = results[name].model_copy(update={"memorised_keys": findings})
    return results


def score_stored(run: Run, shards: Sequence[Shard], on_damage: OnDamage = "set aside") -> PartialScores:
    """Score shards of one partition from the store alone, and write nothing."""
    prompts = Prompts(run, on_damage=on_damage)
    answers = StoredAnswers(run.store, run.id, on_damage)
    judge = JudgePrompts(run, on_damage, answers=answers) if run.judge else None
    return score_shards(prompts, judge, answers, shards, frozenset(), None)


def score_shards(
    prompts: Prompts,
    judge: JudgePrompts | None,
    answers: AnswerSource,
    shards: Sequence[Shard],
    shared_keys: Set[str],
    scoring_id: str | None,
) -> PartialScores:
    """Score shards of one partition. Without a `scoring_id`, no samples are written."""
    run = prompts.run
    is_judged = benchmark_named(shards[0].benchmark).judge_scale
    scorer = _ShardScorer(prompts, judge if is_judged else None, answers, shared_keys)
    # The rewordings, repeats and rotations of one pinned file follow one another.
    for _, variants in groupby(shards, lambda shard: shard.file):
        rows: dict[int, _ScoredRow] = {}
        for shard in variants:
            for number, chunk in enumerate(scorer.chunks(shard)):
                samples = scorer.score(shard, chunk, rows)
                if scoring_id:
                    run.store.put(runs.samples_path(run.id, scoring_id, shard.number, number), parquet.encode(samples))
        tally = scorer.scores.tallies[shard.benchmark]
        selected = prompts.selected(shard)
        repeats = run.manifest.prompting.repeats
        tally.cells.update(_cells(shard, rows.values(), repeats * selected.rewordings, shared_keys))
        if selected.instructions:
            by_prompt = [_split_by_prompt(row, selected.instructions) for row in rows.values()]
            tally.prompt_cells.update(_cells(shard, chain.from_iterable(by_prompt), repeats, shared_keys))
            for row, parts in zip(rows.values(), by_prompt, strict=True):
                cluster = _shared_key(row.keys, shared_keys)
                tally.reworded_rows[reworded_row([part.scores for part in parts], cluster)] += 1
    return scorer.scores


class _ShardScorer:
    def __init__(
        self, prompts: Prompts, judge: JudgePrompts | None, answers: AnswerSource, shared_keys: Set[str]
    ) -> None:
        self.scores = PartialScores()
        self._run = prompts.run
        self._prompts = prompts
        self._judge = judge
        self._answers = answers
        self._shared_keys = shared_keys
        self._used: set[str] = set()
        """The cache keys of the answers and verdicts that have been counted."""
        self._used_by_benchmark: dict[str, set[str]] = defaultdict(set)

    def chunks(self, shard: Shard) -> Iterator[list[_Asked]]:
        """Load a shard's prompts with their answers and verdicts. Only long replies make more than one chunk."""
        prompts = self._prompts.load(shard)
        answers = self._answers.load(self._prompts.partition(shard), [prompt.key for prompt in prompts])
        outcomes: Iterable[JudgeOutcome | None] = [None] * len(prompts)
        if self._judge:
            outcomes = self._judge.outcomes(shard, prompts, answers)
        asked = map(_Asked, prompts, (answers.get(prompt.key) for prompt in prompts), outcomes)
        return in_chunks(asked, _Asked.text_bytes)

    def score(self, shard: Shard, chunk: list[_Asked], rows: dict[int, _ScoredRow]) -> pa.Table:
        """Score one chunk of a shard, add its scores to `rows`, and return its samples."""
        benchmark = benchmark_named(shard.benchmark)
        tally = self.scores.tallies[shard.benchmark]
        prompts, answers, outcomes = zip(*chunk, strict=True)
        manifest = self._run.manifest
        scorer = scorer_for(benchmark, shard.subset, manifest.protocol, manifest.settings)
        scores = [scorer(prompt.row, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        if has_valid_acc(benchmark, manifest.protocol.aggregation, manifest.settings.method):
            scores = list(map(_with_valid_acc, scores, answers))
        self._note_picks(shard, prompts, scores)
        self._note_usage(shard, chunk)
        tally.unasked += answers.count(None)
        self._note_symptoms(shard, prompts, answers, scores)
        _note_likelihoods(tally, scores)
        is_unanswerable = benchmark.faults and benchmark.faults.is_unanswerable(shard.subset, manifest.protocol)
        labels = labels_of(self._prompts.instructions(shard))
        is_reworded = bool(self._prompts.selected(shard).instructions)
        sample_groups = []
        for number, (prompt, outcome) in enumerate(zip(prompts, outcomes, strict=True)):
            if outcome:
                scores[number] = self._with_verdict(tally, prompt.row.row_id, scores[number], outcome)
                if scores[number].status == "answered" and outcome.status == "judged":
                    is_opposite = outcome.score == 1 - scores[number].values["acc"]
                    self.scores.symptoms[shard.benchmark].plain_verdicts[is_opposite] += 1
            tally.choices[prompt.row.target, scores[number].answer] += 1
            of_prompt = ((INSTRUCTION, labels[prompt.row.instruction or ""]),) if labels else ()
            scored_row = rows.get(prompt.index)
            if not scored_row:
                odds = odds_of(benchmark, shard.subset, prompt.row)
                odds = odds._replace(ceiling=odds.chance) if odds and is_unanswerable else odds
                groups = tuple(benchmark.groups(shard.subset, prompt.row).items())
                # A row that is asked under every prompt belongs to none of them.
                scored_row = _ScoredRow(groups if is_reworded else groups + of_prompt, odds, [], [], [])
                rows[prompt.index] = scored_row
            sample_groups.append(scored_row.groups + of_prompt if is_reworded else scored_row.groups)
            scored_row.instructions.append(prompt.row.instruction)
            scored_row.keys.append(prompt.key)
            scored_row.scores.append(scores[number])
        verdicts = [outcome and outcome.last_verdict for outcome in outcomes]
        of_shard = {name: getattr(shard, name) for name in ("benchmark", "subset", "repeat", "rotation", "rewording")}
        of_shard |= {"protocol": manifest.protocol_name.title, "method": manifest.settings.method}
        wording = Wording(manifest, benchmark, shard.subset)
        likelihoods = [score.likelihoods for score in scores]
        columns: dict[str, list[Any]] = {
            **{name: [value] * len(prompts) for name, value in of_shard.items()},
            "place": [shard.position(prompt.index) for prompt in prompts],
            "row_id": [prompt.row.row_id for prompt in prompts],
            "row_hash": [prompt.row_hash for prompt in prompts],
            "groups": [_as_json(groups) for groups in sample_groups],
            "prompt": [wording.shown(prompt.row, prompt.messages) for prompt in prompts],
            "target": [prompt.row.target for prompt in prompts],
            "key": [prompt.key for prompt in prompts],
            **{name: [answer and getattr(answer, name) for answer in answers] for name in _ANSWER_COLUMNS},
            "status": [score.status for score in scores],
            "answer": [score.answer for score in scores],
            **{name: [score.values.get(name) for score in scores] for name in _METRIC_COLUMNS},
            **{name: [score.continuous.get(name) for score in scores] for name in _CONTINUOUS_COLUMNS},
            "option_logprobs": [found and orjson.dumps(found.logprobs) for found in likelihoods],
            "option_probabilities": [found and orjson.dumps(found.probabilities) for found in likelihoods],
            "judge_status": [outcome and outcome.status for outcome in outcomes],
            "judge_reply": [verdict and (verdict.error or verdict.reply) for verdict in verdicts],
            "judge_answer_id": [verdict and verdict.answer_id for verdict in verdicts],
        }
        lacks_reply = pa.array([self._is_still_to_ask(answer) for answer in answers])
        return unscored_where(pa.table(columns, schema=parquet.SAMPLES), lacks_reply)

    def _is_still_to_ask(self, answer: Answer | None) -> bool:
        return answer is None or (answer.outcome == "failed" and not self._run.accepts_failed)

    def _note_picks(self, shard: Shard, prompts: Sequence[Prompt], scores: Sequence[SampleScore]) -> None:
        """Count what the test of memorised keys needs: the first answer to each row in its published order."""
        manifest = self._run.manifest
        benchmark = benchmark_named(shard.benchmark)
        if not shard.is_plain:
            return
        if not shows_marked_rows(benchmark, shard.subset, manifest.protocol, manifest.settings.method):
            return
        rows = [prompt.row for prompt in prompts]
        if self._run.scoring_config.keys:
            # Only the published keys were drawn by lot. A corrected one may have been chosen by this model's answer.
            published = self._prompts.rows(shard)
            rows = [published[prompt.index][0] for prompt in prompts]
        tally = self.scores.tallies[shard.benchmark].keys
        for row, prompt, score in zip(rows, prompts, scores, strict=True):
            tally.add(shard.subset, row, prompt.row_hash, score.answer)

    def _note_usage(self, shard: Shard, chunk: list[_Asked]) -> None:
        """Count each answer and verdict once, however many rows rest on it."""
        partition = self._prompts.partition(shard)
        used = self._used_by_benchmark[shard.benchmark]
        of_benchmark = _not_yet_used((asked.answer for asked in chunk), used)
        self.scores.usage_by_benchmark[shard.benchmark].add(partition, of_benchmark, self._shared_keys)
        answers = _not_yet_used(of_benchmark, self._used)
        self.scores.usage.add(partition, answers, self._shared_keys)
        self._note_answers(answers)
        self._note_servers("model", answers)
        for prompt, _, outcome in chunk:
            if outcome:
                tries = _not_yet_used(outcome.tries, used)
                shared = {verdict.key for verdict in tries} if prompt.key in self._shared_keys else set()
                self.scores.judge_usage_by_benchmark[shard.benchmark].add(partition, tries, shared)
                verdicts = _not_yet_used(tries, self._used)
                self.scores.judge_usage.add(partition, verdicts, shared)
                self._note_servers("judge", verdicts)

    def _note_answers(self, first_used: list[Answer]) -> None:
        for name in ("served_model", "system_fingerprint"):
            for value in {getattr(answer, name) for answer in first_used if answer.outcome == "reply"}:
                self.scores.note(name, value)
        for sent in {answer.sent for answer in first_used if answer.outcome == "reply"}:
            # Only the names are noted, since a setting such as a list of choices can be longer than a note.
            self.scores.note("sent_names", sent and " ".join(sorted(json.loads(sent))))
        for requested, sent in {
            (a.settings, a.sent) for a in first_used if a.outcome == "reply" and not a.is_limit_paced
        }:
            limit = lowered_limit(requested, sent)
            if limit:
                self.scores.note("lowered_limit", str(limit))
        for answer in first_used:
            if answer.outcome != "reply":
                self.scores.note(answer.outcome, answer.error)

    def _note_servers(self, role: str, answers: list[Answer]) -> None:
        for stored, limiting in {(a.server_report, a.limiting_context) for a in answers if a.server_report}:
            report = ServerReport.model_validate_json(stored)
            for warning in report.warnings:
                self.scores.note(f"{role}_server_warning", warning)
            if report.context_tokens:
                name = f"{role}_limiting_context" if limiting else f"{role}_context"
                self.scores.note(name, f"{report.context_tokens} {report.whole_context_tokens or 0}")

    def _note_symptoms(
        self, shard: Shard, prompts: Sequence[Prompt], answers: Sequence[Answer | None], scores: list[SampleScore]
    ) -> None:
        symptoms = self.scores.symptoms[shard.benchmark]
        for prompt, answer, score in zip(prompts, answers, scores, strict=True):
            if answer and answer.logprobs:
                symptoms.cut_texts += '"is_cut":true' in answer.logprobs
            elif answer and answer.outcome == "reply":
                symptoms.add_reply(answer, score.status)
                if score.flaw:
                    symptoms.flaws[score.flaw] += 1
                if answer.prompt_tokens and shard.is_plain:
                    symptoms.add_prompt(prompt.size, answer.prompt_tokens)

    def _with_verdict(self, tally: Tally, row_id: int, score: SampleScore, outcome: JudgeOutcome) -> SampleScore:
        tally.verdicts[outcome.status] += 1
        matches = bool(score.values.get("exact_match", score.values["acc"]))
        if outcome.status == "judged" and (outcome.score == 1) != matches:
            tally.verdicts["only_exact_match_right" if matches else "only_judge_right"] += 1
            tally.disputed_rows += [row_id] if len(tally.disputed_rows) < _MOST_VALUES else []
        elif outcome.score is None and outcome.last_verdict:
            self.scores.note(outcome.status, outcome.last_verdict.error or outcome.last_verdict.reply)
        return score if outcome.score is None else score._replace(values={**score.values, "judge_score": outcome.score})


def _with_valid_acc(score: SampleScore, answer: Answer | None) -> SampleScore:
    """Add `coverage` to a score, and `valid_acc` too if the reply is not empty."""
    if not score.values:
        return score
    if answer is None or is_blank(answer.reply):
        return score._replace(values={**score.values, "coverage": 0.0})
    return score._replace(values={**score.values, "coverage": 1.0, "valid_acc": score.values["acc"]})


def _not_yet_used(answers: Iterable[Answer | None], used: set[str]) -> list[Answer]:
    """Return the answers whose cache keys are not in `used`, and add those to it."""
    by_key = {answer.key: answer for answer in answers if answer and answer.key not in used}
    used.update(by_key)
    return list(by_key.values())


def _note_likelihoods(tally: Tally, scores: Iterable[SampleScore]) -> None:
    for score in scores:
        if score.likelihoods and score.answer and score.values:
            confidence = score.likelihoods.probabilities[score.answer]
            tally.confidences[round(1000 * confidence), bool(score.values["acc"])] += 1
            if score.likelihoods.acc_is:
                tally.acc_is[score.likelihoods.acc_is] += 1


def _split_by_prompt(row: _ScoredRow, instructions: Sequence[str]) -> list[_ScoredRow]:
    """Make a row of its samples under each instruction, in the order of their numbers."""
    parts: dict[str | None, _ScoredRow] = {
        instruction: _ScoredRow((*row.groups, (INSTRUCTION, label)), row.odds, [], [], [])
        for instruction, label in labels_of(instructions).items()
    }
    for instruction, key, score in zip(row.instructions, row.keys, row.scores, strict=True):
        parts[instruction].keys.append(key)
        parts[instruction].scores.append(score)
    return list(parts.values())


def _shared_key(keys: Sequence[str], shared_keys: Set[str]) -> str | None:
    """Return the cache key by which a row's cluster is known, if other rows have the same prompts."""
    first_key = min(keys)
    return first_key if first_key in shared_keys else None


def _cells(shard: Shard, rows: Iterable[_ScoredRow], repeats: int, shared_keys: Set[str]) -> Counter[Cell]:
    """Count the rows that no metric and no group tells apart, working each distinct row score out only once."""
    alike: Counter[tuple[_Groups, Any, Odds | None, str | None]] = Counter()
    examples: dict[Any, list[SampleScore]] = {}
    continuous: dict[Any, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for groups, odds, keys, scores, _ in rows:
        outline = tuple([(one.status, one.is_well_formed, *one.values.items(), *one.continuous) for one in scores])
        examples.setdefault(outline, scores)
        kind = (groups, outline, odds, _shared_key(keys, shared_keys))
        alike[kind] += 1
        for name in {name for score in scores for name in score.continuous}:
            continuous[kind][name].append(fmean(score.continuous[name] for score in scores if name in score.continuous))
    row_scores = {outline: row_score(scores, repeats) for outline, scores in examples.items()}
    is_by_paper = benchmark_named(shard.benchmark).is_home_built
    cells: Counter[Cell] = Counter()
    for (groups, outline, odds, shared_key), count in alike.items():
        cluster = dict(groups)[PAPER] if is_by_paper else shared_key
        of_rows = sorted(continuous.get((groups, outline, odds, shared_key), {}).items())
        moments = tuple((name, fmean(values), float(np.var(values))) for name, values in of_rows)
        cells[Cell(shard.subset, groups, row_scores[outline], odds, cluster, moments)] += count
    return cells


@lru_cache(maxsize=256)
def _as_json(groups: _Groups) -> str:
    return orjson.dumps(dict(groups)).decode()
