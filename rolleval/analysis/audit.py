"""`rolleval audit`: count the faults in a dataset's rows, and the bias in a run's replies."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import fsum
from typing import NamedTuple

import orjson

from rolleval.advice import how_to_finish
from rolleval.config import DataConfig
from rolleval.datasets.benchmark import Benchmark, Odds, Row, odds_of, options_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.pinning import PinnedBenchmark
from rolleval.datasets.sources import resolve
from rolleval.pipeline.prepare import check_definitions
from rolleval.results import BenchmarkResult, LetterResult, Metric, ProtocolName, Record, RunResult
from rolleval.runs.prompts import Prompts, Shard, rows_under, shards_of
from rolleval.runs.run import Run
from rolleval.scoring.metrics import in_alphabet_order
from rolleval.scoring.score_warnings import stored_checks
from rolleval.scoring.statistics import Cluster, Rows, holm, mcnemar, mean_of_rows
from rolleval.store.checks import KeyCheck
from rolleval.store.datasets import rows_path
from rolleval.store.files import Store
from rolleval.store.manifest import Protocol, name_of
from rolleval.store.run_tables import sample_tables
from rolleval.text import excerpt

FAULTS = {
    "repeated_options": "repeated options",
    "context_as_option": "option is the context",
    "inverted_key": "inverted key",
    "truth_not_offered": "truth not offered",
    "empty_key": "key names an empty option",
    "repeated_in_release": "repeated row",
    "repeated_across_releases": "row of an earlier release",
}

_EXAMPLES = 3

_Answers = dict[tuple[str, str, int, int, int], dict[int, str | None]]
"""The letters read from a run's replies, by benchmark, subset, repeat, rotation and rewording, then by position."""


class Example(Record):
    subset: str
    row_id: int
    detail: str


class Faults(Record):
    rows: int
    keyed: int
    chance: float | None
    ceiling: float | None
    counts: dict[str, int]
    """The number of rows with each fault, by the names in `FAULTS`."""
    key_letters: dict[str, int]
    examples: dict[str, list[Example]]


@dataclass
class Count:
    rows: int = 0
    odds: Counter[Odds] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    key_letters: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[Example]] = field(default_factory=lambda: defaultdict(list))


class _Sighting(NamedTuple):
    release: str
    subset: str
    row_id: int


def count_faults(benchmark: Benchmark, rows: Iterable[tuple[str, Row]]) -> dict[str, Count]:
    """Count each subset's faults. `rows` must be sorted by subset name, which puts earlier releases first."""
    counts: dict[str, Count] = defaultdict(Count)
    seen: dict[bytes, _Sighting] = {}
    for subset, row in rows:
        count = counts[subset]
        count.rows += 1
        count.key_letters.update({letter: int(letter in (row.target or "")) for letter in row.letters})
        odds = odds_of(benchmark, subset, row)
        if odds:
            count.odds[odds] += 1
        for fault, detail in (*_faults_of(benchmark, subset, row), *_repeats_of(benchmark, subset, row, seen)):
            count.faults[fault] += 1
            if len(count.examples[fault]) < _EXAMPLES:
                count.examples[fault].append(Example(subset=subset, row_id=row.row_id, detail=detail))
    return counts


def sum_counts(counts: Sequence[Count]) -> Faults:
    odds = sum((count.odds for count in counts), Counter[Odds]())
    letters: Counter[str] = Counter()
    for count in counts:
        letters.update(count.key_letters)
    examples = {fault: [e for count in counts for e in count.examples.get(fault, ())][:_EXAMPLES] for fault in FAULTS}
    keyed = odds.total()
    return Faults(
        rows=sum(count.rows for count in counts),
        keyed=keyed,
        chance=fsum(row_odds.chance * times for row_odds, times in odds.items()) / keyed if keyed else None,
        ceiling=fsum(row_odds.ceiling * times for row_odds, times in odds.items()) / keyed if keyed else None,
        counts={fault: sum(count.faults[fault] for count in counts) for fault in FAULTS},
        key_letters={letter: letters[letter] for letter in in_alphabet_order(letters)},
        examples={fault: of_fault for fault, of_fault in examples.items() if of_fault},
    )


def _faults_of(benchmark: Benchmark, subset: str, row: Row) -> Iterator[tuple[str, str]]:
    options = dict(zip(row.letters, options_of(benchmark, row), strict=True))
    commonest, times = Counter(options.values()).most_common(1)[0]
    if times > 1:
        letters = ", ".join(letter for letter, text in options.items() if text == commonest)
        yield (
            "repeated_options",
            f"{letters} are each “{excerpt(commonest, 50)}”; the key is {row.target or 'withheld'}",
        )
    context = (row.inputs.get("context") or row.inputs.get("question") or "").strip()
    letter = next((letter for letter, text in options.items() if text == context), None)
    if letter:
        yield "context_as_option", f"{letter} is the context itself: “{excerpt(context, 50)}”"
    if row.target and not set(row.target.split("; ")) <= set(options):
        yield "empty_key", f"the key is {row.target}, and the row offers {', '.join(options)}"
    elif benchmark.faults:
        truth = benchmark.faults.true_option(subset, row)
        keyed = options[row.target or ""]
        if truth != keyed:
            yield "inverted_key", f"the key is {row.target}) {keyed}, and the true order is inferred to be {truth}"
        if truth not in options.values():
            yield "truth_not_offered", f"{truth} is not among {', '.join(options.values())}"


def _repeats_of(benchmark: Benchmark, subset: str, row: Row, seen: dict[bytes, _Sighting]) -> Iterator[tuple[str, str]]:
    """Yield a fault if an earlier row has the same question and right answer, whatever its distractors."""
    fields = set(map(benchmark.option_field, row.letters))
    question = [row.inputs[name].strip() for name in sorted(row.inputs) if name not in fields]
    options = options_of(benchmark, row)
    keyed = [text for letter, text in zip(row.letters, options, strict=True) if letter in (row.target or "")]
    digest = hashlib.blake2b(orjson.dumps([question, sorted(keyed or options)]), digest_size=12).digest()
    release = benchmark.subset_groups(subset).get("release", "")
    earlier = seen.get(digest)
    if not earlier or earlier.release != release:
        seen[digest] = _Sighting(release, subset, row.row_id)
    if earlier:
        fault = "repeated_in_release" if earlier.release == release else "repeated_across_releases"
        yield fault, f"it repeats {earlier.subset} row {earlier.row_id}"


class LetterBias(LetterResult):
    p: float
    """The p-value, after Holm's correction, of the gap between how often the letter is chosen and is the target."""


class OrderChoice(Record):
    """Whether a model chooses a row's target order or its inverse.

    Only samples count whose target is the order BCA or CAB, and that offer it and its inverse equally often.
    """

    samples: int
    with_key: int
    with_inverse: int
    inverse_share: Metric | None
    """The share that chose the inverse, among the samples that chose one of the two orders."""
    p: float


class Replies(Record):
    letters: dict[str, LetterBias]
    position_bias: float | None
    sidings: dict[str, OrderChoice]
    """The `OrderChoice` of each task."""


class Choice(NamedTuple):
    target: str
    answer: str
    task: str
    side: str | None
    """Which order was chosen: "key", "inverse" or "neither". It is None for a sample that `OrderChoice` leaves out."""


def choice_of(benchmark: Benchmark, subset: str, row: Row, answer: str | None) -> Choice | None:
    if not (row.target and answer and len(row.target) == len(answer) == 1):
        return None
    side = None
    keyed = row.inputs[benchmark.option_field(row.target)]
    inverse = benchmark.faults and benchmark.faults.inverse_of(keyed)
    # A guess would favour whichever of the two orders is offered more often, so such rows are left out.
    if inverse:
        options = options_of(benchmark, row)
        if options.count(keyed) == options.count(inverse):
            side = {keyed: "key", inverse: "inverse"}.get(row.inputs[benchmark.option_field(answer)], "neither")
    return Choice(row.target, answer, benchmark.task_of(subset), side)


def bias_in(clusters: Iterable[list[Choice]], figures: BenchmarkResult) -> Replies:
    """Test choices for bias. A cluster holds the samples of rows with the same prompt, and counts once."""
    distinct = Counter(map(tuple, clusters))
    p_values = holm(
        [
            mcnemar(
                [
                    Cluster(1, sum((c.answer == letter) - (c.target == letter) for c in cluster), times)
                    for cluster, times in distinct.items()
                ]
            )
            for letter in figures.letters
        ]
    )
    sides: dict[str, list[tuple[Counter[str], int]]] = defaultdict(list)
    for cluster, times in distinct.items():
        taken = Counter(choice.side for choice in cluster if choice.side)
        if taken:
            sides[cluster[0].task].append((taken, times))
    return Replies(
        letters={
            name: LetterBias(**dict(counts), p=p)
            for (name, counts), p in zip(figures.letters.items(), p_values, strict=True)
        },
        position_bias=figures.position_bias,
        sidings={task: _siding(of_task) for task, of_task in sides.items()},
    )


def _siding(clusters: list[tuple[Counter[str], int]]) -> OrderChoice:
    rows = []
    for sides, times in clusters:
        both = sides["key"] + sides["inverse"]
        if both:
            rows.append(Rows(sides["inverse"] / both, times, both))
    return OrderChoice(
        samples=sum(sides.total() * times for sides, times in clusters),
        with_key=sum(sides["key"] * times for sides, times in clusters),
        with_inverse=sum(sides["inverse"] * times for sides, times in clusters),
        inverse_share=mean_of_rows(rows) if rows else None,
        p=mcnemar([Cluster(1, sides["inverse"] - sides["key"], times) for sides, times in clusters]),
    )


class BenchmarkAudit(Faults):
    tasks: dict[str, Faults]
    subsets: dict[str, Faults]
    replies: Replies | None = None


class Audit(Record):
    run_id: str | None
    protocol: ProtocolName
    benchmarks: dict[str, BenchmarkAudit]
    key_checks: list[KeyCheck] = []
    """What a model has found about each release's sequencing keys, now or in an earlier audit of these rows."""
    name: str | None = None
    """The name of the audited run."""
    warnings: list[str] = []


def audit_dataset(store: Store, config: DataConfig, protocol: Protocol) -> Audit:
    def rows_of(pinned: PinnedBenchmark) -> Iterator[tuple[str, Row]]:
        for subset in pinned.subsets:
            for part, count in enumerate(subset.part_rows):
                path = rows_path(pinned.benchmark.name, subset.revision, subset.name, part)
                for row, _ in rows_under(protocol, store, pinned.benchmark, subset.name, path, range(count)):
                    yield subset.name, row

    resolved = resolve(store, config)
    benchmarks = {p.benchmark.name: _audit(p.benchmark, rows_of(p)) for p in resolved}
    checks = [check for p in resolved for _, check in stored_checks(store, p.benchmark.name, p.subsets) if check]
    return Audit(run_id=None, protocol=name_of(protocol), benchmarks=benchmarks, key_checks=checks)


def audit_run(run: Run) -> Audit:
    store = run.store
    manifest = run.manifest
    result = run.result
    check_definitions(manifest)
    answers = _answers(store, result)
    prompts = Prompts(run)
    benchmarks = {}
    for name, figures in result.benchmarks.items():
        shards = scored_shards(run, name)
        choices: dict[str, list[Choice]] = defaultdict(list)
        audit = _audit(benchmark_named(name), _rows_noting_choices(prompts, shards, answers, choices))
        replies = bias_in(choices.values(), figures) if result.complete else None
        benchmarks[name] = audit.model_copy(update={"replies": replies})
    checks = [check for b in manifest.benchmarks for _, check in stored_checks(store, b.name, b.subsets) if check]
    warnings = []
    if not result.complete:
        warnings.append(f"Run {run.id} is incomplete, so only its rows are audited. {how_to_finish(result)}")
    return Audit(
        run_id=run.id,
        name=result.name,
        protocol=result.protocol,
        benchmarks=benchmarks,
        key_checks=checks,
        warnings=warnings,
    )


def scored_shards(run: Run, benchmark: str) -> list[Shard]:
    """Return the shards of one benchmark that a run's result rests on, which under `--precision` is its last sample."""
    sizes = {name: figures.rows for name, figures in run.result.benchmarks.items()}
    return [shard for shard in shards_of(run.manifest, sizes) if shard.benchmark == benchmark]


def _answers(store: Store, result: RunResult) -> _Answers:
    answers: _Answers = defaultdict(dict)
    columns = ["benchmark", "subset", "repeat", "rotation", "rewording", "place", "answer"]
    for table in sample_tables(store, result, columns):
        benchmark, subset, repeat, rotation, rewording, positions, letters = table.to_pydict().values()
        of_shard = answers[benchmark[0], subset[0], repeat[0], rotation[0], rewording[0]]
        of_shard.update(zip(positions, letters, strict=True))
    return answers


def _rows_noting_choices(
    prompts: Prompts, shards: list[Shard], answers: _Answers, choices: dict[str, list[Choice]]
) -> Iterator[tuple[str, Row]]:
    """Yield each row once, and add all its samples' choices to `choices`, under the cache key of its first prompt."""
    first_keys: dict[int, str] = {}
    for shard in shards:
        benchmark = benchmark_named(shard.benchmark)
        letters = answers[shard.benchmark, shard.subset, shard.repeat, shard.rotation, shard.rewording]
        for prompt in prompts.load(shard):
            if shard.is_plain:
                first_keys[prompt.index] = prompt.key
                yield shard.subset, prompt.row
            letter = letters.get(shard.position(prompt.index))
            choice = choice_of(benchmark, shard.subset, prompt.row, letter)
            if choice:
                choices[first_keys[prompt.index]].append(choice)


def _audit(benchmark: Benchmark, rows: Iterable[tuple[str, Row]]) -> BenchmarkAudit:
    counts = count_faults(benchmark, rows)
    tasks: dict[str, list[Count]] = defaultdict(list)
    for subset, count in counts.items():
        tasks[benchmark.task_of(subset)].append(count)
    return BenchmarkAudit(
        **dict(sum_counts(list(counts.values()))),
        tasks={task: sum_counts(of_task) for task, of_task in tasks.items()},
        subsets={subset: sum_counts([count]) for subset, count in counts.items()},
    )
