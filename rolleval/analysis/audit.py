"""`rolleval audit`: the faults in a dataset's rows, and what a run's replies show."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rolleval.analysis.faults import Count, Faults, added_up, count_faults
from rolleval.benchmarks.arxivroll_repairs import INVERSES
from rolleval.benchmarks.base import Benchmark, Row
from rolleval.benchmarks.catalog import benchmark_named
from rolleval.benchmarks.sources.resolve import PinnedBenchmark, resolve
from rolleval.config import DataConfig
from rolleval.pipeline.prepare import check_definitions
from rolleval.pipeline.questions import Questions, rows_under
from rolleval.pipeline.shards import Shard, shards_by_shelf
from rolleval.results import BenchmarkResult, LetterResult, Metric, ProtocolName, Record, RunResult
from rolleval.scoring.intervals import share
from rolleval.scoring.paired import holm, sign_test
from rolleval.store import runs
from rolleval.store.datasets import rows_path
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, name_of
from rolleval.store.protocol import Protocol
from rolleval.store.samples import sample_tables


class LetterBias(LetterResult):
    p: float
    """That the letter would be chosen so much more or less often than it is keyed by chance, corrected by Holm."""


class Siding(Record):
    """Samples whose keyed order is BCA or CAB, and that offer it and its inverse equally often."""

    samples: int
    with_key: int
    with_inverse: int
    inverse_share: Metric | None
    """Among those that chose one of the two."""
    p: float


class Replies(Record):
    letters: dict[str, LetterBias]
    position_bias: float | None
    sidings: dict[str, Siding]
    """By task."""


class BenchmarkAudit(Faults):
    tasks: dict[str, Faults]
    subsets: dict[str, Faults]
    replies: Replies | None = None


class Audit(Record):
    run_id: str | None
    protocol: ProtocolName
    benchmarks: dict[str, BenchmarkAudit]


def audit_dataset(store: Store, config: DataConfig, protocol: Protocol) -> Audit:
    def rows_of(pinned: PinnedBenchmark) -> Iterator[tuple[str, Row]]:
        for subset in pinned.subsets:
            for part, count in enumerate(subset.part_rows):
                path = rows_path(pinned.benchmark.name, subset.revision, subset.name, part)
                for row, _ in rows_under(protocol, store, pinned.benchmark, subset.name, path, range(count)):
                    yield subset.name, row

    benchmarks = {p.benchmark.name: _audit(p.benchmark, rows_of(p)) for p in resolve(store, config)}
    return Audit(run_id=None, protocol=name_of(protocol), benchmarks=benchmarks)


def audit_run(store: Store, manifest: Manifest) -> Audit:
    check_definitions(manifest)
    result = runs.read_result(store, manifest)
    answers = _answers(store, result)
    manifest = runs.as_scored(store, manifest, result)
    if manifest.sampling:
        manifest = manifest.with_samples({name: figures.rows for name, figures in result.benchmarks.items()})
    questions, benchmarks = Questions(store, manifest), {}
    shards = [shard for own in shards_by_shelf(manifest).values() for shard in own]
    for name, figures in result.benchmarks.items():
        own = sorted((shard for shard in shards if shard.benchmark == name), key=lambda shard: shard.number)
        sides: dict[str, Counter[str]] = defaultdict(Counter)
        audit = _audit(benchmark_named(name), _rows_noting_sides(questions, own, answers, sides))
        benchmarks[name] = audit.model_copy(update={"replies": _replies(figures, sides)})
    return Audit(run_id=manifest.run_id, protocol=result.protocol, benchmarks=benchmarks)


_Answers = dict[tuple[str, str, int, int], dict[int, str | None]]
"""By benchmark, subset, repeat and rotation, then by place."""


def _answers(store: Store, result: RunResult) -> _Answers:
    answers: _Answers = defaultdict(dict)
    for table in sample_tables(store, result, ["benchmark", "subset", "repeat", "rotation", "place", "answer"]):
        benchmark, subset, repeat, rotation, places, letters = table.to_pydict().values()
        answers[benchmark[0], subset[0], repeat[0], rotation[0]].update(zip(places, letters, strict=True))
    return answers


def _rows_noting_sides(
    questions: Questions, shards: list[Shard], answers: _Answers, sides: dict[str, Counter[str]]
) -> Iterator[tuple[str, Row]]:
    for shard in shards:
        benchmark = benchmark_named(shard.benchmark)
        letters = answers[shard.benchmark, shard.subset, shard.repeat, shard.rotation]
        for question in questions.load(shard):
            row, letter = question.row, letters.get(shard.first_row + shard.places[question.place])
            if benchmark.has_subsets and (side := _side_of(benchmark, row, letter)):
                sides[benchmark.task_of(shard.subset)][side] += 1
            if not shard.repeat and not shard.rotation:
                yield shard.subset, row


def _side_of(benchmark: Benchmark, row: Row, letter: str | None) -> str | None:
    options, keyed = benchmark.options(row), row.inputs[row.target or ""]
    # A guess would favour whichever of the two is offered more often.
    if not letter or keyed not in INVERSES or options.count(keyed) != options.count(INVERSES[keyed]):
        return None
    return {keyed: "key", INVERSES[keyed]: "inverse"}.get(row.inputs[letter], "neither")


def _replies(figures: BenchmarkResult, sides: dict[str, Counter[str]]) -> Replies:
    letters = figures.letters
    chances = holm([sign_test(own.chosen - own.right, own.keyed - own.right) for own in letters.values()])
    sidings = {
        task: Siding(
            samples=own.total(),
            with_key=own["key"],
            with_inverse=own["inverse"],
            inverse_share=share(own["inverse"], both) if (both := own["key"] + own["inverse"]) else None,
            p=sign_test(own["key"], own["inverse"]),
        )
        for task, own in sides.items()
    }
    biases = {name: LetterBias(**dict(own), p=p) for (name, own), p in zip(letters.items(), chances, strict=True)}
    return Replies(letters=biases, position_bias=figures.position_bias, sidings=sidings)


def _audit(benchmark: Benchmark, rows: Iterable[tuple[str, Row]]) -> BenchmarkAudit:
    counts = count_faults(benchmark, rows)
    tasks: dict[str, list[Count]] = defaultdict(list)
    for subset, count in counts.items():
        tasks[benchmark.task_of(subset)].append(count)
    return BenchmarkAudit(
        **dict(added_up(list(counts.values()))),
        tasks={task: added_up(own) for task, own in tasks.items()},
        subsets={subset: added_up([count]) for subset, count in counts.items()},
    )
