"""`rolleval audit RUN RUN…`: find the rows on which good models agree against the key.

A model is taken to know a share of the rows, its skill, and to guess on the others. Its vote for an option makes that
option likelier by 1 + skill / ((1 - skill) * g), where g is how often its guesses fall on that letter.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import fsum, log, sqrt
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rolleval.datasets.benchmark import Benchmark, Row, options_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.late_targets import KeyNotation, id_of, scope_of
from rolleval.datasets.pinning import load_rows
from rolleval.errors import InputError, NotComparableError
from rolleval.pipeline.prepare import check_definitions
from rolleval.results import Record
from rolleval.runs.prompts import rows_under
from rolleval.runs.run import Run
from rolleval.store.datasets import rows_path
from rolleval.store.manifest import PinnedSubset
from rolleval.store.run_tables import sample_tables
from rolleval.text import excerpt, shortened

_SHARE_OF_WRONG_KEYS = 0.05
"""What is expected of a set before any vote. Reviews of public sets have found a few percent."""
_LEAST_ODDS = 0.25
"""A row is listed from these odds on that the proposed key is right, and not the set's."""
_FEWEST_MODELS = 2
_STANDARD_ERRORS_ABOVE_CHANCE = 2
_MOST_SKILL = 0.99
_QUESTION_CHARS = 1000

Vote = Mapping[str, float]
"""The share of a model's readable answers to a row that went to each answer, in the letters of the pinned row."""


class Voter(Record):
    """One model, with all its runs."""

    name: str
    run_ids: list[str]
    rows: int
    """The rows with a key for which it gave a readable answer."""
    acc: float | None
    skill: float
    """The share of the rows that it knows rather than guesses. At 0, it is not clearly above chance and has no vote."""


class Doubt(Record):
    id: str
    """The row's id in the set's file or, if it has none, its position from 0."""
    row_id: int
    key: str
    proposed: str
    """Both keys are written as the set's file writes them: as a label, as a position, or as the option's text."""
    key_text: str
    proposed_text: str
    is_repeated_option: bool
    """The row offers the proposed text more than once, so no key can mend it."""
    question: str
    evidence: float
    """The logarithm of the odds for the proposed key. It orders the rows, but models err alike, so it overstates."""
    agreeing: list[str]
    """The models that chose the proposed key."""
    with_key: list[str]


class BenchmarkDoubts(Record):
    models: list[Voter]
    doubts: list[Doubt]
    """The likeliest comes first."""


class DoubtfulKeys(Record):
    benchmarks: dict[str, BenchmarkDoubts]
    store: str
    warnings: list[str] = []


class _Ballot(NamedTuple):
    """A row, with the target that it has by now, and the models' votes on it."""

    subset: PinnedSubset
    row: Row
    key: str
    votes: dict[str, Vote]


@dataclass
class VoteCount:
    """How one model's votes relate to the keys, by the number of a row's options."""

    keys: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    answers: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    wrong_answers: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    right: float = 0.0
    rows: int = 0

    def add(self, options: int, key: str, vote: Vote) -> None:
        self.rows += 1
        self.keys[options][key] += 1
        for answer, share in vote.items():
            self.answers[options][answer] += share
            if answer == key:
                self.right += share
            else:
                self.wrong_answers[answer] += share

    def skill(self) -> float:
        """Estimate the share of rows that the model knows, or return 0 if it is not clearly above chance.

        Chance is what the model's own letters would score if they were dealt out to the rows at random. So a model that
        always says A has no skill, even on a set whose keys are mostly A.
        """
        by_chance = 0.0
        room = 0.0
        for options, keys in self.keys.items():
            rows = keys.total()
            if len(keys) == 1:
                # With only one letter keyed, every dealing would score the same.
                by_chance += rows / options
                room += rows - rows / options
            else:
                by_chance += fsum(self.answers[options][key] * count for key, count in keys.items()) / rows
                room += rows - fsum(count**2 for count in keys.values()) / rows
        lead = self.right - by_chance
        if not self.rows or lead <= _STANDARD_ERRORS_ABOVE_CHANCE * sqrt(by_chance * (1 - by_chance / self.rows)):
            return 0.0
        # Two imagined guesses keep a few right answers from passing for certainty.
        return min(_MOST_SKILL, min(1, lead / room) * self.rows / (self.rows + 2))

    def share_of_guesses(self, answer: str, options: int) -> float:
        """Return how often a guess falls on this answer. A favourite letter is weaker evidence than any other."""
        wrong = fsum(self.wrong_answers.values())
        return max(1 / options, (self.wrong_answers.get(answer, 0) + 1) / (wrong + options))


class Jury:
    """Weighs the votes on a row by what all rows have shown about each model."""

    def __init__(self, counts: Mapping[str, VoteCount]) -> None:
        self._counts = counts
        self.skills = {model: count.skill() for model, count in counts.items()}

    def proposal(self, options: int, key: str, votes: Mapping[str, Vote]) -> tuple[str, float] | None:
        """Return the answer that should replace the key, with the logarithm of its odds, or None if there is none."""
        weights: dict[str, float] = defaultdict(float)
        for model, vote in votes.items():
            skill = self.skills[model]
            for answer, share in vote.items():
                by_guessing = (1 - skill) * self._counts[model].share_of_guesses(answer, options)
                weights[answer] += share * log(1 + skill / by_guessing)
        best = max(weights, key=weights.__getitem__)
        has_majority = weights[best] > fsum(weights.values()) / 2
        if best == key or not has_majority or len(self.supporters(best, votes)) < _FEWEST_MODELS:
            return None
        prior = _SHARE_OF_WRONG_KEYS / (options - 1) / (1 - _SHARE_OF_WRONG_KEYS)
        evidence = log(prior) + weights[best] - weights[key]
        return (best, evidence) if evidence >= log(_LEAST_ODDS) else None

    def supporters(self, answer: str, votes: Mapping[str, Vote]) -> list[str]:
        return [model for model, vote in votes.items() if self.skills[model] and vote.get(answer, 0) > 0.5]


def doubtful_keys(runs: Sequence[Run]) -> DoubtfulKeys:
    """List the doubtful keys of each benchmark that runs of two models have."""
    for run in runs:
        check_definitions(run.manifest)
    models = _by_model(runs)
    if len(models) < _FEWEST_MODELS:
        raise InputError(
            f"these runs are all of {next(iter(models))}, and one model has one vote. Add a run of another model"
        )
    benchmarks = {}
    warnings = [
        f"Run {run.id} is incomplete, so it votes only on some rows." for run in runs if not run.result.complete
    ]
    for name in dict.fromkeys(selected.name for run in runs for selected in run.manifest.benchmarks):
        having = {model: [run for run in own if _subsets(run, name)] for model, own in models.items()}
        having = {model: own for model, own in having.items() if own}
        if len(having) < _FEWEST_MODELS:
            warnings.append(f"Only one of the models was run on {name}, so its keys are not audited.")
            continue
        benchmarks[name] = _doubts_in(benchmark_named(name), having)
        voters = benchmarks[name].models
        if not any(voter.rows for voter in voters):
            warnings.append(f"No row of {name} has both a key and a readable answer.")
        elif sum(1 for voter in voters if voter.skill) < _FEWEST_MODELS:
            warnings.append(
                f"Fewer than two of the models are clearly above chance on {name}, so no key can be doubted. Add runs "
                "of stronger models, or on more rows."
            )
    if not benchmarks:
        raise InputError("no two of these models were run on the same dataset")
    return DoubtfulKeys(benchmarks=benchmarks, store=runs[0].store.uri, warnings=warnings)


def _by_model(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group runs under their models' names. Another endpoint, server or setting does not make another model."""
    groups = defaultdict(list)
    for run in runs:
        identity = run.manifest.model.identity
        groups[tuple(identity.get(part) for part in ("id", "name", "weights", "adapter"))].append(run)
    names = shortened([own[0].manifest.config.get("model_id") or own[0].result.model for own in groups.values()], 40)
    return dict(zip(names, groups.values(), strict=True))


def _doubts_in(benchmark: Benchmark, models: Mapping[str, Sequence[Run]]) -> BenchmarkDoubts:
    counts = {model: VoteCount() for model in models}
    disputed = []
    for ballot in _ballots(benchmark, models):
        for model, vote in ballot.votes.items():
            counts[model].add(len(ballot.row.letters), ballot.key, vote)
        chosen = Counter(answer for vote in ballot.votes.values() for answer in vote if answer != ballot.key)
        if max(chosen.values(), default=0) >= _FEWEST_MODELS:
            disputed.append(ballot)
    jury = Jury(counts)
    # A row that a file has twice under one id is listed once.
    doubts = {(doubt.id, doubt.row_id): doubt for ballot in disputed for doubt in _doubt_on(benchmark, ballot, jury)}
    voters = [
        Voter(
            name=model,
            run_ids=[run.id for run in models[model]],
            rows=count.rows,
            acc=count.right / count.rows if count.rows else None,
            skill=jury.skills[model],
        )
        for model, count in counts.items()
    ]
    return BenchmarkDoubts(models=voters, doubts=sorted(doubts.values(), key=lambda doubt: -doubt.evidence))


def _doubt_on(benchmark: Benchmark, ballot: _Ballot, jury: Jury) -> Iterator[Doubt]:
    row = ballot.row
    proposal = jury.proposal(len(row.letters), ballot.key, ballot.votes)
    if not proposal:
        return
    proposed, evidence = proposal
    notation = KeyNotation(benchmark, ballot.subset)
    target = row.target or ballot.key
    options = options_of(benchmark, row)
    texts = dict(zip(row.letters, options, strict=True))
    option_fields = set(map(benchmark.option_field, row.letters))
    passages = (text for name, text in row.inputs.items() if name not in option_fields)
    yield Doubt(
        id=id_of(benchmark, ballot.subset.name, row),
        row_id=row.row_id,
        key=notation.written(row, target),
        proposed=notation.written(row, proposed),
        key_text="; ".join(texts.get(letter, "") for letter in target.split("; ")),
        proposed_text="; ".join(texts[letter] for letter in proposed.split("; ")),
        is_repeated_option=any(options.count(texts[letter]) > 1 for letter in proposed.split("; ")),
        question=row.inputs.get("question") or excerpt(" ".join(passages), _QUESTION_CHARS),
        evidence=evidence,
        agreeing=jury.supporters(proposed, ballot.votes),
        with_key=jury.supporters(ballot.key, ballot.votes),
    )


def _subsets(run: Run, benchmark: str) -> list[PinnedSubset]:
    return [subset for selected in run.manifest.benchmarks if selected.name == benchmark for subset in selected.subsets]


def _ballots(benchmark: Benchmark, models: Mapping[str, Sequence[Run]]) -> Iterator[_Ballot]:
    """Go through the rows that have a key and a vote, a pinned file at a time."""
    runs = [run for own in models.values() for run in own]
    answers = {run.id: _answers_by_subset(run, benchmark.name) for run in runs}
    for subset in _shared_revisions(benchmark, runs):
        late_targets: dict[int, str] = {}
        for run in runs:
            late_targets |= run.scoring_config.keys.get(scope_of(benchmark, subset.name), {})
        first_row = 0
        for number, count in enumerate(subset.part_rows):
            file = _PinnedFile(benchmark, subset, number, first_row, runs[0])
            first_row += count
            votes: list[dict[str, Vote]] = [{} for _ in file.rows]
            for model, own in models.items():
                chosen: dict[int, Counter[str]] = defaultdict(Counter)
                for run in own:
                    for index, answer in file.choices(run, answers[run.id].get(subset.name)):
                        chosen[index][answer] += 1
                for index, times in chosen.items():
                    votes[index][model] = {answer: n / times.total() for answer, n in times.items()}
            for row, of_row in zip(file.rows, votes, strict=True):
                target = late_targets.get(row.row_id) or row.target
                if target and of_row:
                    key = _in_pinned_letters(benchmark, target, row, row, 0) or target
                    yield _Ballot(subset, row._replace(target=target), key, of_row)


def _shared_revisions(benchmark: Benchmark, runs: Sequence[Run]) -> list[PinnedSubset]:
    """Return the runs' subsets, or raise if two runs have different rows under one name."""
    found: dict[str, tuple[Run, PinnedSubset]] = {}
    for run in runs:
        for subset in _subsets(run, benchmark.name):
            first_run, first = found.setdefault(subset.name, (run, subset))
            if first.revision != subset.revision:
                raise NotComparableError(
                    first_run.id,
                    run.id,
                    f"they have different revisions of {subset.name}. Run both models on the same file, which asks "
                    "only the rows that have changed",
                )
    return [subset for _, subset in found.values()]


def _answers_by_subset(run: Run, benchmark: str) -> dict[str, pa.Table]:
    tables = defaultdict(list)
    for table in sample_tables(run.store, run.result, ["benchmark", "subset", "place", "rotation", "answer"]):
        if table["benchmark"][0].as_py() == benchmark:
            readable = table.select(["place", "rotation", "answer"]).filter(table["answer"].is_valid())
            tables[table["subset"][0].as_py()].append(readable)
    return {subset: pa.concat_tables(own) for subset, own in tables.items()}


class _PinnedFile:
    def __init__(self, benchmark: Benchmark, subset: PinnedSubset, number: int, first_row: int, run: Run) -> None:
        self._benchmark = benchmark
        self._subset = subset.name
        self._first_row = first_row
        self._path = rows_path(benchmark.name, subset.revision, subset.name, number)
        self._positions = range(subset.part_rows[number])
        self.rows = [row for row, _ in load_rows(run.store, self._path, self._positions)]

    def choices(self, run: Run, answers: pa.Table | None) -> Iterator[tuple[int, str]]:
        """Yield a run's answers to these rows, each with its row's index and in the letters of the pinned row."""
        if answers is None:
            return
        offered = self.rows
        protocol = run.manifest.protocol
        if protocol.repairs_rows:
            repaired = rows_under(protocol, run.store, self._benchmark, self._subset, self._path, self._positions)
            offered = [row for row, _ in repaired]
        place = pc.field("place")
        inside = answers.filter((place >= self._first_row) & (place < self._first_row + len(self.rows)))
        for position, rotation, answer in zip(*inside.to_pydict().values(), strict=True):
            index = position - self._first_row
            letters = _in_pinned_letters(self._benchmark, answer, offered[index], self.rows[index], rotation or 0)
            if letters:
                yield index, letters


def _in_pinned_letters(benchmark: Benchmark, answer: str, offered: Row, pinned: Row, rotation: int) -> str | None:
    """Translate an answer to a row as it was asked, or return None if the pinned row has no such option.

    Options with the same text count as the first of them.
    """
    offered_texts = options_of(benchmark, offered)
    pinned_texts = offered_texts if offered is pinned else options_of(benchmark, pinned)
    places = set()
    for letter in answer.split("; "):
        if letter not in offered.letters:
            return None
        text = offered_texts[(offered.letters.index(letter) - rotation) % len(offered_texts)]
        if text not in pinned_texts:
            return None
        places.add(pinned_texts.index(text))
    return "; ".join(pinned.letters[place] for place in sorted(places))
