"""Find the answers that the store lacks. Resuming, a higher limit and a new snapshot are all this one step."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rolleval.advice import for_the_reader
from rolleval.control import Control
from rolleval.datasets.pinning import FILE_ROWS
from rolleval.models.model import Prompt
from rolleval.models.retries import RECENT_ROWS, Workload
from rolleval.pipeline.answering.contexts import KnownContext
from rolleval.processes.pool import map_subsets
from rolleval.runs.prompts import Prompts, Shard
from rolleval.runs.run import Run
from rolleval.store.answer_files import Keys, OnDamage, StoredAnswers, key_array, write_answers
from rolleval.store.answers import Partition, State
from rolleval.store.parquet import in_chunks
from rolleval.text import counted, duration

log = logging.getLogger(__name__)

File = tuple[str, str]
"""A benchmark and one of its pinned files, as `Shard.file` gives them."""


@dataclass(frozen=True)
class Job:
    """The prompts of one shard that are to be asked. Bit `n` of a mask stands for the prompt with the index `n`."""

    shard: Shard
    missing: int
    rejected_earlier: int
    """The prompts that the endpoint rejected in another run."""
    prompt_bytes: int
    cut_at: Mapping[int, int] = field(default_factory=dict)
    """The lowered limit that has cut a prompt's stored reply, by the prompt's index. It may be gone by now."""
    contexts: Mapping[int, int] = field(default_factory=dict)
    """The local model's context that has limited a prompt's stored answer, by the prompt's index."""

    def has_cut_reply(self, index: int) -> bool:
        return index in self.cut_at or (index in self.contexts and not self.rejected_earlier >> index & 1)

    @property
    def size(self) -> int:
        return self.missing.bit_count()

    def missing_indices(self) -> list[int]:
        return [index for index in range(self.missing.bit_length()) if self.missing >> index & 1]


@dataclass(frozen=True)
class Copy:
    """Prompts that two subsets share. Each is asked once, and its answer is copied to the other partition."""

    source: Partition
    target: Partition
    keys: bytes


@dataclass(frozen=True)
class Plan:
    """What one model has yet to be asked on a selection of rows."""

    prompts: Prompts
    shards: list[Shard]
    jobs: list[Job]
    copies: list[Copy]
    shared_keys: Mapping[File, set[str]]
    """The cache keys that several rows have, by the pinned files of those rows."""
    linked_files: set[File]
    """The files that have a prompt in common with another."""
    borrowing_files: set[File]
    """The files that lack an answer which is asked, or stored, for another file's row."""
    reused: Counter[str]
    """The number of prompts, by benchmark, whose answer was in the store before this attempt began."""
    reused_prompt_bytes: int
    reused_between: tuple[int, int] | None
    """When the oldest and the newest of those answers arrived, in microseconds since 1970."""

    @property
    def to_ask(self) -> int:
        return sum(job.size for job in self.jobs)

    def count_reused(self, control: Control) -> int:
        """Count the reused answers after the asking, with the cut replies whose limit turned out to stand."""
        rechecking = (job for job in self.jobs if job.cut_at or job.contexts)
        rechecked = sum(job.has_cut_reply(index) for job in rechecking for index in job.missing_indices())
        return self.reused.total() + min(rechecked, control.progress.by_role[self.prompts.model.role].kept)

    def workload(self) -> Workload:
        mean = sum(job.prompt_bytes for job in self.jobs) / max(1, self.to_ask)
        return Workload(self.to_ask, self.reused.total(), self.reused_prompt_bytes, mean)


Planner = Callable[[Prompts, list[Shard]], Plan | None]
"""A function that makes a plan, or returns None if the run is stopped meanwhile."""


@dataclass
class _ShardStatus:
    """What the store holds for one shard, in about 25 bytes a prompt."""

    shard: Shard
    partition: Partition
    indices: NDArray[np.int16]
    keys: Keys
    sizes: NDArray[np.int32]
    states: NDArray[np.int8]
    missing: NDArray[np.bool_]
    cut_at: dict[int, int]
    contexts: dict[int, int]
    is_new: NDArray[np.bool_]
    """These prompts were answered in this very attempt, and so are not reused."""
    reused_between: tuple[int, ...]


@dataclass(frozen=True)
class _Rechecks:
    """Which of the stored answers that had too little room a plan asks again."""

    of_lowered_limits: bool = False
    context: KnownContext | None = None


def _rechecks_for(prompts: Prompts) -> _Rechecks:
    if not prompts.model.is_local:
        return _Rechecks(of_lowered_limits=not prompts.run.manifest.bundled_scoring)
    # A retry keeps the answers that it was not told to ask again.
    if prompts.run.manifest.retry:
        return _Rechecks()
    return _Rechecks(context=KnownContext(prompts.run.store, prompts.model))


def make_plan(
    prompts: Prompts, shards: list[Shard], control: Control, *, read_only: bool = False, to_ask: bool = True
) -> Plan | None:
    """Look each prompt up in the store. Returns None if the run is stopped meanwhile.

    A plan `to_ask` an API also has the prompts whose stored reply was cut by a limit below the requested one. While
    that limit stands, the API refuses them, which costs nothing. One to ask a local model has the prompts whose
    answer was limited by a context that may be smaller than the next server's.
    """
    if control.stop.is_set:
        return None
    control.progress.phase = "planning"
    rechecks = _rechecks_for(prompts) if to_ask else _Rechecks()
    look_up = partial(_look_up, type(prompts), prompts.run.without_options(), control.started_at, rechecks)
    by_partition: list[list[_ShardStatus]] = map_subsets(
        partial(look_up, on_damage="report" if read_only else "set aside"),
        partial(look_up, on_damage="raise"),
        list(prompts.by_partition(shards).values()),
        rows=sum(len(shard.rows) for shard in shards),
        is_stopped=lambda: control.stop.is_set,
    )
    if control.stop.is_set:
        return None
    statuses = [status for of_partition in by_partition for status in of_partition]
    times = [at for status in statuses for at in status.reused_between]
    repeats = _ask_repeats_once(statuses)
    reused: Counter[str] = Counter()
    reused_bytes = 0
    for status in statuses:
        is_reused = (status.states == State.REPLIED) & ~status.is_new
        reused[status.shard.benchmark] += int(is_reused.sum())
        reused_bytes += int(status.sizes[is_reused].sum())
    return Plan(
        prompts=prompts,
        shards=shards,
        jobs=_shortest_first([job for status in statuses for job in _jobs(status)]),
        copies=repeats.copies,
        shared_keys=dict(repeats.shared_keys),
        linked_files=repeats.linked_files,
        borrowing_files=repeats.borrowing_files,
        reused=reused,
        reused_prompt_bytes=reused_bytes,
        reused_between=(min(times), max(times)) if times else None,
    )


def _look_up(
    kind: type[Prompts], run: Run, started_at: int, rechecks: _Rechecks, shards: list[Shard], *, on_damage: OnDamage
) -> list[_ShardStatus]:
    """Look the prompts of one partition's shards up in the store."""
    prompts = kind(run, on_damage=on_damage)
    index = prompts.index(prompts.partition(shards[0]))
    statuses = (_status_of(prompts, shard, index.find, started_at, rechecks) for shard in shards)
    return [status for status in statuses if len(status.keys)]


def jobs_for(
    prompts: Prompts, shards: Sequence[Shard], stored: StoredAnswers, started_at: int, asked: Container[str] = ()
) -> list[Job]:
    """Plan a few shards of one partition, leaving out the cache keys that have just been `asked`."""
    find = partial(stored.find, prompts.partition(shards[0]))
    rechecks = _rechecks_for(prompts)
    statuses = [_status_of(prompts, shard, find, started_at, rechecks) for shard in shards]
    seen: set[str] = set()
    for status in statuses:
        for row in np.flatnonzero(status.missing):
            key = status.keys[row : row + 1].tobytes().hex()
            status.missing[row] = key not in asked and key not in seen
            seen.add(key)
    return [job for status in statuses for job in _jobs(status)]


def _status_of(
    prompts: Prompts, shard: Shard, find: Callable[[Keys], NDArray[np.void]], started_at: int, rechecks: _Rechecks
) -> _ShardStatus:
    # The messages are not kept, since each of a judge's holds a whole reply.
    outlines = [(prompt.index, prompt.size, prompt.key) for prompt in prompts.each(shard)]
    indices = np.array([index for index, _, _ in outlines], np.int16)
    sizes = np.array([size for _, size, _ in outlines], np.int32)
    keys = key_array(key for _, _, key in outlines)
    found = find(keys)
    states = found["state"].copy()
    is_new = found["by_run"] & (found["time"] >= started_at)
    is_cut_short = (found["cut_at"] != 0) & ~is_new & rechecks.of_lowered_limits
    states[is_cut_short] = State.MISSING
    cut_at = dict(zip(indices[is_cut_short].tolist(), found["cut_at"][is_cut_short].tolist(), strict=True))
    manifest = prompts.run.manifest
    if manifest.retry or not prompts.model.is_local:
        # A retry has copies of the rejections that it keeps, and an API that shares a model's id has its own context.
        states[(states == State.REJECTED) & ~found["by_run"]] = State.REJECTED_EARLIER
    is_limited = (found["context"] != 0) & ~is_new
    contexts = {}
    if rechecks.context and is_limited.any():
        is_limited &= rechecks.context.may_exceed(found["context"])
        states[is_limited] = np.where(states[is_limited] == State.REPLIED, State.MISSING, State.REJECTED_EARLIER)
        contexts = dict(zip(indices[is_limited].tolist(), found["context"][is_limited].tolist(), strict=True))
    missing = states < State.REJECTED
    if manifest.retry:
        # The failures that a retry has taken over from the earlier run are older than itself, and stay.
        missing &= ~((states == State.FAILED) & (found["time"] < manifest.created_at.timestamp() * 1e6))
    times = found["time"][(states == State.REPLIED) & ~is_new]
    between = (int(times.min()), int(times.max())) if len(times) else ()
    partition = prompts.partition(shard)
    return _ShardStatus(shard, partition, indices, keys, sizes, states, missing, cut_at, contexts, is_new, between)


def prompts_to_ask(prompts: Prompts, job: Job) -> list[Prompt]:
    """Load a job's prompts, sorted so that those which start alike follow one another and hit a prefix cache."""
    missing = (
        prompt._replace(cut_at=job.cut_at[prompt.index]) if prompt.index in job.cut_at else prompt
        for prompt in prompts.chosen(job.shard, job.missing)
    )
    return sorted(missing, key=lambda prompt: [message["content"] for message in prompt.messages])


def still_missing(prompts: Prompts, job: Job, enough: State = State.REJECTED) -> Job:
    """Narrow a job that was begun before to the prompts whose state in the store is still below `enough`."""
    loaded = prompts.load(job.shard)
    index = prompts.index(prompts.partition(job.shard))
    states = index.states(key_array(prompt.key for prompt in loaded))
    lacking = (prompt.index for prompt, state in zip(loaded, states, strict=True) if state < enough)
    return replace(job, missing=job.missing & mask_of(lacking))


def without_failures(plan: Plan) -> Plan:
    """Narrow a plan to the prompts that this run has not yet tried to the end."""
    jobs = [still_missing(plan.prompts, job, State.FAILED) for job in plan.jobs]
    return replace(plan, jobs=[job for job in jobs if job.size])


def mask_of(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)


def copy_answers(plan: Plan) -> None:
    """Give each subset the answers to the prompts that it shares with another."""
    for copy in plan.copies:
        index = plan.prompts.index(copy.source)
        keys = np.frombuffer(copy.keys, dtype="S16")
        for start in range(0, len(keys), FILE_ROWS):
            answers = index.load(keys[start : start + FILE_ROWS]).values()
            copied = (answer._replace(copied_from=copy.source.folder) for answer in answers)
            write_answers(plan.prompts.run.store, copy.target, copied)


def warn_of_reuse(plan: Plan) -> None:
    notice = reuse_notice(plan)
    if notice:
        log.warning("%s", notice)


def reuse_notice(plan: Plan) -> str | None:
    if not plan.reused_between:
        return None
    oldest, newest = (duration(time.time() - at / 1e6) for at in plan.reused_between)
    age = oldest if oldest == newest else f"{newest} to {oldest}"
    notice = f"Reusing {counted(plan.reused.total(), 'stored answer')}, {age} old."
    if plan.prompts.model.record.identity["kind"] != "stated":
        return notice
    advice = for_the_reader(
        "If the model behind this --model-id has changed since, ask anew with --fresh or a new --model-id.",
        "If the model has changed since, ask anew with a new `model_id` in the watch file.",
    )
    return f"{notice} {advice}"


@dataclass
class _Repeats:
    """The prompts that several rows have. The fields are explained in `Plan`."""

    copies: list[Copy] = field(default_factory=list)
    shared_keys: dict[File, set[str]] = field(default_factory=lambda: defaultdict(set))
    linked_files: set[File] = field(default_factory=set)
    borrowing_files: set[File] = field(default_factory=set)


def _ask_repeats_once(statuses: list[_ShardStatus]) -> _Repeats:
    """Mark all but one of the prompts with the same cache key as not missing, and say who depends on whom."""
    repeats = _Repeats()
    copies: dict[tuple[Partition, Partition], set[bytes]] = defaultdict(set)
    for key, places in _places_of_repeated_keys(statuses).items():
        # A stored reply is the best source, then a rejection, and else the first row, which is asked.
        source, source_row = max(places, key=lambda place: _worth_as_a_source(*place))
        state = State.MISSING if source.missing[source_row] else source.states[source_row]
        files = {status.shard.file for status, _ in places}
        if len(files) > 1:
            repeats.linked_files |= files
        for status, row in places:
            repeats.shared_keys[status.shard.file].add(key.hex())
            if not status.missing[row] or (status is source and row == source_row):
                continue
            status.missing[row] = False
            status.states[row] = state
            if status.shard.file != source.shard.file:
                repeats.borrowing_files.add(status.shard.file)
            if status.partition != source.partition:
                copies[source.partition, status.partition].add(key)
    repeats.copies = [Copy(source, target, b"".join(sorted(keys))) for (source, target), keys in copies.items()]
    return repeats


def _places_of_repeated_keys(statuses: list[_ShardStatus]) -> dict[bytes, list[tuple[_ShardStatus, int]]]:
    # Sorting the keys' first halves finds the candidates without a Python object for each row.
    halves = np.concatenate([np.empty(0, np.uint64), *(status.keys.view(np.uint64)[::2] for status in statuses)])
    halves.sort()
    repeated = np.unique(halves[1:][halves[1:] == halves[:-1]])
    places: dict[bytes, list[tuple[_ShardStatus, int]]] = defaultdict(list)
    for status in statuses:
        for row in np.flatnonzero(np.isin(status.keys.view(np.uint64)[::2], repeated)).tolist():
            places[status.keys[row : row + 1].tobytes()].append((status, row))
    return places


def _worth_as_a_source(status: _ShardStatus, row: int) -> int:
    if status.states[row] >= State.REJECTED:
        return int(status.states[row])
    return 1 if status.missing[row] else 0


def _jobs(status: _ShardStatus) -> Iterator[Job]:
    """Make one job of a shard's missing prompts, or several if they would take up much memory."""
    rejected = mask_of(status.indices[status.states == State.REJECTED_EARLIER].tolist())
    missing = zip(status.indices[status.missing].tolist(), status.sizes[status.missing].tolist(), strict=True)
    for chunk in in_chunks(missing, lambda prompt: prompt[1]):
        prompt_bytes = sum(size for _, size in chunk)
        mask = mask_of(index for index, _ in chunk)
        yield Job(status.shard, mask, rejected, prompt_bytes, status.cut_at, status.contexts)


def _shortest_first(jobs: list[Job]) -> list[Job]:
    """Open with the shortest prompts: if even those are too long, the circuit breaker is right to stop the run."""
    opening: list[Job] = []
    for job in sorted(jobs, key=lambda job: job.prompt_bytes / job.size):
        if sum(chosen.size for chosen in opening) >= RECENT_ROWS:
            break
        opening.append(job)
    return opening + [job for job in jobs if job not in opening]
