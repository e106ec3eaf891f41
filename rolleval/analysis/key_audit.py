"""`rolleval audit --model`: test by likelihood whether a release's sequencing keys are the true orders or inverted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from math import tanh
from typing import Literal, NamedTuple

from rolleval.config import RunConfig
from rolleval.datasets.arxivroll import SOUND_KEYS, ArxivRoll
from rolleval.datasets.benchmark import Row
from rolleval.datasets.catalog import DATASETS, SAMPLE, benchmark_named
from rolleval.datasets.pinning import load_rows
from rolleval.datasets.seeded import shuffled
from rolleval.datasets.sources import chosen_benchmarks
from rolleval.errors import InputError, RollevalError
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.prepare import draft_run
from rolleval.pipeline.runner import Runner
from rolleval.runs.prompts import Prompts, Shard, shards_of
from rolleval.runs.run import Run
from rolleval.scoring.score_warnings import sequencing_revisions
from rolleval.scoring.scorers import scorer_for
from rolleval.scoring.statistics import sequential_p
from rolleval.store.answer_files import key_array
from rolleval.store.checks import KeyCheck, save_key_check

CLEAR_BELOW = 0.01
"""A model that guesses gets a verdict other than unknown at most this often."""
MOST_ROWS = 256

_NO_SEQUENCING = "--model tests the keys of ArxivRollBench's sequencing rows, and {} has none"
_STAGE_ROWS = 16
# A wide margin is right more often than a narrow one, so rows count by theirs, up to about this many nats.
_USUAL_MARGIN = 10
# A longer passage takes longer on a CPU and says no more, since the orders differ only where the pieces meet.
_MOST_PASSAGE_CHARS = 2500


class _KeyOrInverse(Prompts):
    """Offers each row with two options: its key's order as A, and the inverse of that as B."""

    def rows(self, shard: Shard) -> list[tuple[Row, str]]:
        def narrowed(row: Row) -> Row:
            order = row.inputs[row.target or ""]
            return row._replace(
                inputs=row.inputs | {"A": order, "B": ArxivRoll.faults.inverse_of(order) or ""},
                letters="AB",
                target="A",
            )

        return [(narrowed(row), row_hash) for row, row_hash in load_rows(self.run.store, shard.path, shard.rows)]


class _Candidate(NamedTuple):
    shard: Shard
    position: int
    """The row's position in the shard's pinned file."""


@dataclass
class _Release:
    name: str
    revisions: dict[str, str]
    candidates: list[_Candidate]
    """The rows that may be asked, in the random order in which they are."""
    declares_sound_keys: bool
    asked: int = 0
    margins: list[float] = field(default_factory=list)
    """For each answered row, the log-probability of the key's order less that of the inverse."""

    @property
    def leanings(self) -> list[float]:
        return [tanh(margin / _USUAL_MARGIN) for margin in self.margins]

    @property
    def p(self) -> float:
        return sequential_p(self.leanings)

    @property
    def verdict(self) -> Literal["unknown", "sound", "inverted"]:
        if self.p >= CLEAR_BELOW:
            return "unknown"
        return "sound" if sum(self.leanings) > 0 else "inverted"


def draft_for_keys(config: RunConfig) -> Run:
    """Draft the run whose model and rows an audit uses. It is never recorded, since it has no scores."""
    if config.datasets == [SAMPLE]:
        config = config.model_copy(update={"datasets": [DATASETS[SAMPLE][0].name]})
    if not all(benchmark.faults for benchmark in chosen_benchmarks(config)):
        raise InputError(_NO_SEQUENCING.format(config.datasets[0]))
    return draft_run(config)


def check_keys(run: Run, runner: Runner) -> list[KeyCheck]:
    """Test each release, and record the verdicts."""
    releases = list(_releases(run))
    if not releases:
        raise InputError(_NO_SEQUENCING.format("this selection"))
    checks: list[KeyCheck] = []
    with runner.attempt(run, is_recorded=False) as attempt:
        for release in releases:
            _ask_until_clear(attempt, release)
            checks.append(_verdict(run, release))
            save_key_check(run.store, checks[-1])
    return checks


def _ask_until_clear(attempt: Attempt, release: _Release) -> None:
    prompts = _KeyOrInverse(attempt.run)
    stop = attempt.control.stop
    while release.p >= CLEAR_BELOW and release.asked < len(release.candidates):
        shards = _shards_for(release.candidates[release.asked :][:_STAGE_ROWS])
        attempt.fill_store(prompts, shards)
        if stop.is_set:
            raise RollevalError(f"{stop.reason} The same command goes on from the answers that are stored.")
        _note_margins(prompts, shards, release)


def _releases(run: Run) -> Iterator[_Release]:
    shards = shards_of(run.manifest)
    for selected in run.manifest.benchmarks:
        for name, revisions in sequencing_revisions(selected.name, selected.subsets).items():
            wanted = {(selected.name, subset) for subset in revisions}
            found = _candidates(run, [shard for shard in shards if (shard.benchmark, shard.subset) in wanted])
            # The protocol `repaired` changes only rows that do not declare their keys sound, so those come first.
            declares = bool(found[True]) and not found[False]
            candidates = shuffled(found[declares], f"{run.manifest.prompting.seed} {name}")[:MOST_ROWS]
            yield _Release(name, revisions, candidates, declares)


def _candidates(run: Run, shards: Sequence[Shard]) -> dict[bool, list[_Candidate]]:
    """Find the rows whose key differs from its inverse, by whether they declare it sound. A passage counts once."""
    found = defaultdict(list)
    seen = set()
    for shard in shards:
        for position, (row, _) in zip(shard.rows, load_rows(run.store, shard.path, shard.rows), strict=True):
            order = row.inputs[row.target or ""]
            if not ArxivRoll.faults.inverse_of(order):
                continue
            keyed = row._replace(inputs=row.inputs | {"A": order}, letters="A")
            texts = benchmark_named(shard.benchmark).option_texts(shard.subset, keyed)
            if not texts or len(texts.options[0]) > _MOST_PASSAGE_CHARS:
                continue
            words = hash(tuple(sorted(texts.options[0].split())))
            if words not in seen:
                found[SOUND_KEYS in row.meta].append(_Candidate(shard, position))
            seen.add(words)
    return found


def _shards_for(stage: Sequence[_Candidate]) -> list[Shard]:
    positions: dict[Shard, list[int]] = defaultdict(list)
    for candidate in stage:
        positions[candidate.shard].append(candidate.position)
    return [replace(shard, rows=tuple(sorted(rows))) for shard, rows in positions.items()]


def _note_margins(source: Prompts, shards: Sequence[Shard], release: _Release) -> None:
    manifest = source.run.manifest
    for shard in shards:
        prompts = source.load(shard)
        answers = source.index(source.partition(shard)).load(key_array(prompt.key for prompt in prompts))
        score = scorer_for(benchmark_named(shard.benchmark), shard.subset, manifest.protocol, manifest.settings)
        for prompt in prompts:
            found = score(prompt.row, answers.get(prompt.key)).likelihoods
            release.asked += 1
            if found:
                release.margins.append((found.logprobs["A"] or 0) - (found.logprobs["B"] or 0))


def _verdict(run: Run, release: _Release) -> KeyCheck:
    return KeyCheck(
        release=release.name,
        verdict=release.verdict,
        model=run.manifest.model.name,
        rows=release.asked,
        with_key=sum(margin > 0 for margin in release.margins),
        with_inverse=sum(margin < 0 for margin in release.margins),
        p=release.p,
        declares_sound_keys=release.declares_sound_keys,
        revisions=release.revisions,
        checked_at=datetime.now(UTC),
    )
