"""Select a run's rows as shards, and rebuild their prompts from the pinned rows whenever they are needed."""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, product

import numpy as np
from numpy.typing import NDArray

from rolleval.datasets.benchmark import Benchmark, Row, prompt_bytes, rotated, rotations_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.instructions import instructions_of, reworded, sends_instructions
from rolleval.datasets.late_targets import scope_of, with_late_target
from rolleval.datasets.lm_eval import drawn_shots, lm_eval_task_of
from rolleval.datasets.own.benchmark import OwnSet
from rolleval.datasets.pinning import WHOLE_FILE, load_rows, pinned_rows
from rolleval.datasets.seeded import shuffled
from rolleval.datasets.selected_rows import selected_positions
from rolleval.datasets.shots import SubjectShots, shots_for
from rolleval.datasets.wording import Wording
from rolleval.models.model import CacheKeys, Model, Prompt
from rolleval.runs.run import Run
from rolleval.store.answer_files import AnswerIndex, OnDamage
from rolleval.store.answers import Charge, Partition
from rolleval.store.datasets import rows_path
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, Protocol, SelectedBenchmark, SelectedSubset

_ShotsOfRow = Callable[[Row, str, int], Sequence[Row]]
"""Such a function takes a row, its hash and its position in the subset, and returns the shots that go before it."""


@dataclass(frozen=True)
class Shard:
    """A run's rows in one pinned file, under one rewording, repeat and rotation. It is held in memory whole."""

    number: int
    """The shard's position in the run, which is also the order of the samples."""
    benchmark: str
    family: str
    subset: str
    path: str
    first_row: int
    """The position in the subset of the pinned file's first row."""
    run_row: int
    """The position in the whole run of the shard's first row."""
    rows: Sequence[int]
    """The positions of the shard's rows in the pinned file."""
    repeat: int = 0
    rotation: int = 0
    rewording: int = 0
    """Under `--all-prompts`, each row gets the instruction that comes this many after its own."""

    @property
    def is_plain(self) -> bool:
        """Whether the rows are asked as in a run that asks each only once."""
        return not (self.repeat or self.rotation or self.rewording)

    @property
    def file(self) -> tuple[str, str]:
        """What the shard has in common with the other rewordings, repeats and rotations of its rows."""
        return self.benchmark, self.path

    @property
    def title(self) -> str:
        name = self.benchmark if self.benchmark.endswith(self.subset) else f"{self.benchmark} {self.subset}"
        steps = {"rewording": self.rewording, "repeat": self.repeat, "rotation": self.rotation}
        variant = "".join(f" {kind} {step}" for kind, step in steps.items() if step)
        return f"{name} rows {self.position(0)}-{self.position(-1)}{variant}"

    def position(self, index: int) -> int:
        """Return the position in the subset of the shard's row with this index."""
        return self.first_row + self.rows[index]


class Prompts:
    """The prompts for the model under test, under the run's protocol and flags."""

    def __init__(self, run: Run, model: Model | None = None, on_damage: OnDamage = "set aside") -> None:
        """A given `model` replaces the run's, as for a Ray worker that has only a share of the limits."""
        self.run = run
        self.model = model or run.model
        self._on_damage = on_damage
        self._shots: dict[tuple[str, str], _ShotsOfRow] = {}
        self._instructions: dict[str, Sequence[str]] = {}

    def partition(self, shard: Shard) -> Partition:
        """Return where the answers to a shard's prompts are stored."""
        return CacheKeys(self.model).partition(shard.family, shard.subset)

    def index(self, partition: Partition) -> AnswerIndex:
        """Read which answers a partition holds now."""
        return AnswerIndex(self.run.store, partition, self.run.id, self._on_damage)

    def charges(self, index: AnswerIndex) -> Iterable[Charge]:
        """Return what the run has paid for in a partition."""
        return index.charges()

    def by_partition(self, shards: Iterable[Shard]) -> dict[Partition, list[Shard]]:
        """Group shards by their partition. ArxivRollBench's compact and full set share partitions."""
        groups: dict[Partition, list[Shard]] = defaultdict(list)
        for shard in shards:
            groups[self.partition(shard)].append(shard)
        return dict(groups)

    def rows(self, shard: Shard) -> list[tuple[Row, str]]:
        """Load a shard's rows with their hashes, as the run's protocol offers them."""
        benchmark = benchmark_named(shard.benchmark)
        return rows_under(self.run.manifest.protocol, self.run.store, benchmark, shard.subset, shard.path, shard.rows)

    def instructions(self, shard: Shard) -> Sequence[str]:
        """List the instructions of a shard's benchmark in the order of their numbers, if the run sends them."""
        manifest = self.run.manifest
        benchmark = benchmark_named(shard.benchmark)
        if not sends_instructions(benchmark, manifest.protocol, manifest.settings.method):
            return ()
        if shard.benchmark not in self._instructions:
            selected = self.selected(shard)
            found = selected.instructions or instructions_of(self.run.store, benchmark, selected.subsets[0])
            self._instructions[shard.benchmark] = found
        return self._instructions[shard.benchmark]

    def selected(self, shard: Shard) -> SelectedBenchmark:
        return next(one for one in self.run.manifest.benchmarks if one.name == shard.benchmark)

    def each(self, shard: Shard) -> Iterable[Prompt]:
        """Go through a shard's prompts, for a caller that need not hold them all."""
        return self.load(shard)

    def chosen(self, shard: Shard, mask: int) -> list[Prompt]:
        """Build those of a shard's prompts whose index is a set bit of `mask`."""
        return [prompt for prompt in self.load(shard) if mask >> prompt.index & 1]

    def load(self, shard: Shard) -> list[Prompt]:
        """Build a shard's prompts. A row with too few options for the shard's rotation is left out."""
        manifest = self.run.manifest
        benchmark = benchmark_named(shard.benchmark)
        subset = shard.subset
        wording = Wording(manifest, benchmark, subset)
        late_targets = self._late_targets(shard)
        if (shard.benchmark, subset) not in self._shots:
            self._shots[shard.benchmark, subset] = self._shots_of(shard)
        shots_of_row = self._shots[shard.benchmark, subset]
        keys = CacheKeys(self.model)
        is_constrained = self.model.settings.constrain
        prompts = []
        for index, (pinned, row_hash) in enumerate(self.rows(shard)):
            # Rotations are counted on the pinned row, since a late target must not change what is asked.
            if shard.rotation and shard.rotation >= rotations_of(benchmark, pinned):
                continue
            row = with_late_target(benchmark, pinned, *late_targets[index]) if index in late_targets else pinned
            shots = shots_of_row(row, row_hash, shard.position(index))
            row = rotated(benchmark, row, shard.rotation) if shard.rotation else row
            row = reworded(row, self.instructions(shard), shard.rewording) if shard.rewording else row
            messages = wording.messages(row, shots)
            key = keys.of(messages, shard.repeat)
            choices = wording.valid_replies(row) if is_constrained else ()
            prompt = Prompt(index, row, row_hash, messages, prompt_bytes(messages), shard.repeat, key, choices)
            retry = self.run.retried.get(key)
            if retry:
                prompt = prompt._replace(key=keys.of_retry(key, retry), max_tokens=retry.max_tokens)
            prompts.append(prompt)
        return prompts

    def _late_targets(self, shard: Shard) -> dict[int, tuple[Row, str]]:
        """Return the shard's rows that have a late target, as they were pinned and with that target, by their index."""
        targets = self.run.scoring_config.keys.get(scope_of(benchmark_named(shard.benchmark), shard.subset))
        if not targets:
            return {}
        rows = (row for row, _ in load_rows(self.run.store, shard.path, shard.rows))
        return {index: (row, targets[row.row_id]) for index, row in enumerate(rows) if row.row_id in targets}

    def _shots_of(self, shard: Shard) -> _ShotsOfRow:
        """Load the shots of a shard's subset. But for MERA's, a subject's rows share theirs, for the prefix cache."""
        count = self.run.manifest.prompting.shots
        seed = self.run.manifest.prompting.seed
        if not count:
            return lambda row, row_hash, position: ()
        selected = self.selected(shard)
        subset = next(one for one in selected.subsets if one.name == shard.subset)
        if selected.shots:
            pool = pinned_rows(self.run.store, selected.name, selected.shots)
            if not isinstance(benchmark_named(selected.name), OwnSet):
                published = list(pool)
                return lambda row, row_hash, position: shots_for(published, row, count, f"{seed} {row_hash}")
            group = selected.shots.subject_group and subset.subject_group
            lm_eval_task = lm_eval_task_of(benchmark_named(selected.name), self.run.manifest.protocol)
            if lm_eval_task == "arc":
                rows = islice(pinned_rows(self.run.store, selected.name, subset), selected_positions(subset)[-1] + 1)
                drawn = drawn_shots(rows, pool, group, count, seed)
                return lambda row, row_hash, position: drawn[position]
            by_subject = SubjectShots(pool, group, count)
            if lm_eval_task == "mmlu":
                return lambda row, row_hash, position: by_subject.first_of_subject(row)
        elif subset.spans:
            by_subject = SubjectShots(self._spare_rows(shard, subset), subset.subject_group, count)
        else:
            spare = shuffled(self._spare_rows(shard, subset), f"{seed} order")
            return lambda row, row_hash, position: spare
        return lambda row, row_hash, position: shuffled(by_subject.for_row(row), f"{seed} order")

    def _spare_rows(self, shard: Shard, subset: SelectedSubset) -> list[Row]:
        """Load the rows that a shard's subset has given up as shots."""
        rows = []
        first_row = 0
        for number, file_rows in enumerate(subset.part_rows):
            positions = _in_file(subset.shot_rows, first_row, file_rows)
            if positions:
                path = rows_path(shard.benchmark, subset.revision, subset.name, number)
                rows += self.rows(replace(shard, path=path, rows=positions))
            first_row += file_rows
        return [row for row, _ in rows]


def rows_under(
    protocol: Protocol, store: Store, benchmark: Benchmark, subset: str, path: str, positions: Sequence[int]
) -> list[tuple[Row, str]]:
    """Load rows of a pinned file with their hashes, mended if the protocol says so."""
    if not (protocol.repairs_rows and benchmark.faults):
        return load_rows(store, path, positions)
    # A repair may draw on the whole file, so that it is the same under any --limit.
    rows = load_rows(store, path, WHOLE_FILE)
    return [(benchmark.faults.repaired(subset, rows, position), rows[position][1]) for position in positions]


def shards_of(manifest: Manifest, sample_sizes: Mapping[str, int] = {}) -> list[Shard]:
    """Select all the rows that a run may ask or, under `--precision`, samples of these sizes by benchmark."""
    shards: list[Shard] = []
    numbers = count()
    run_row = 0
    for benchmark in manifest.benchmarks:
        drawn = _sample(manifest, benchmark, sample_sizes.get(benchmark.name, benchmark.sampled))
        counts = (benchmark.rewordings, manifest.prompting.repeats, benchmark.rotations)
        variants = list(product(*map(range, counts)))
        for subset in benchmark.subsets:
            positions = selected_positions(subset)
            if drawn:
                positions = [positions[index] for index in drawn[subset.name].tolist()]
            first_row = 0
            for file_number, file_rows in enumerate(subset.part_rows):
                rows = _in_file(positions, first_row, file_rows)
                if rows:
                    path = rows_path(benchmark.name, subset.revision, subset.name, file_number)
                    where = (benchmark.name, benchmark.family, subset.name, path, first_row, run_row, rows)
                    shards += [
                        Shard(next(numbers), *where, repeat, rotation, rewording)
                        for rewording, repeat, rotation in variants
                    ]
                    run_row += len(rows)
                first_row += file_rows
    return shards


def _in_file(positions: Sequence[int], first_row: int, file_rows: int) -> Sequence[int]:
    """Turn sorted positions in a subset into those in one of its pinned files."""
    inside = positions[bisect_left(positions, first_row) : bisect_left(positions, first_row + file_rows)]
    if isinstance(inside, range):
        return range(len(inside))
    return tuple(position - first_row for position in inside)


def draw(sizes: Mapping[str, int], count: int, seed: int) -> dict[str, NDArray[np.intp]]:
    """Draw `count` rows from subsets of these sizes, and return their sorted positions by subset.

    Each subset is shuffled, and its rows are spread evenly over one order from a random start. So every stretch of
    that order holds each subset in proportion, every row has the same chance, and a larger count only adds rows.
    Stored runs depend on the order, which is why it uses no library's random numbers.
    """
    names = sorted(sizes)
    fraction = count / sum(sizes.values())
    streams = [_random_numbers(f"{seed} {name}", sizes[name] + 1) for name in names]
    sort_keys = [
        (np.arange(min(sizes[name], int(fraction * sizes[name]) + len(names) + 1)) + stream[0] / 2**64) / sizes[name]
        for name, stream in zip(names, streams, strict=True)
    ]
    owners = np.repeat(np.arange(len(names)), [len(of_subset) for of_subset in sort_keys])
    counts = np.bincount(owners[np.argsort(np.concatenate(sort_keys), kind="stable")[:count]], minlength=len(names))
    return {
        name: np.sort(np.argsort(stream[1:], kind="stable")[:taken])
        for name, stream, taken in zip(names, streams, counts, strict=True)
    }


def _sample(manifest: Manifest, benchmark: SelectedBenchmark, size: int | None) -> dict[str, NDArray[np.intp]] | None:
    if not manifest.sampling or not size or size == benchmark.population:
        return None
    return draw({subset.name: subset.selected for subset in benchmark.subsets}, size, manifest.sampling.seed)


def _random_numbers(name: str, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(8 * count), dtype="<u8")
