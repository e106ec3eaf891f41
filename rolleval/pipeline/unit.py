"""The unit of work, which is a run's rows in one pinned file, and the order in which units queue their prompts."""

import threading
from collections import defaultdict
from dataclasses import dataclass

from rolleval.control import Stop
from rolleval.pipeline.answering.plan import Job, Plan
from rolleval.runs.prompts import Shard
from rolleval.scoring.samples import PartialScores

_TICK_SECONDS = 0.25


@dataclass(frozen=True)
class Unit:
    """A reference that is small enough for a task's argument or a message to a Ray worker. It holds no row."""

    store: str
    run_id: str
    shards: tuple[Shard, ...]
    """The rows, once for each rotation and repeat."""
    jobs: tuple[Job, ...] = ()
    """The prompts that are to be asked."""
    shared_keys: frozenset[str] = frozenset()
    """The cache keys that its rows have in common with one another, or with other units' rows."""
    may_ask: bool = False
    """Whether the model may be asked, also for an answer that turns out to be damaged in the store."""
    judges: bool = False
    scores: bool = False
    scoring_id: str | None = None
    """The scoring under which its samples are written, if they are."""
    wave: str = ""
    """A name for the units that run side by side. The store may have changed between two waves."""
    place: int = 0
    """The units of a wave queue their prompts in this order."""

    @property
    def title(self) -> str:
        return self.shards[0].title

    @property
    def number(self) -> int:
        """The position of its samples among the run's."""
        return self.shards[0].number

    @property
    def prompts_to_ask(self) -> int:
        return sum(job.size for job in self.jobs)


@dataclass(frozen=True)
class UnitResult:
    unanswered: int = 0
    """The prompts and verdicts that were to be asked, and have failed or were cut off by a stop."""
    lost_answers: int = 0
    """The stored answers that the plan counted on, and that had to be asked again."""
    scores: PartialScores | None = None


def units_of(plan: Plan) -> list[Unit]:
    """Divide a plan into units that only ask. Those that have something to ask come first, in the plan's order."""
    shards: dict[tuple[str, str], list[Shard]] = defaultdict(list)
    jobs: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in plan.jobs:
        jobs[job.shard.file].append(job)
    for of_partition in plan.prompts.by_partition(plan.shards).values():
        for shard in of_partition:
            shards[shard.file].append(shard)
    run = plan.prompts.run
    return [
        Unit(
            store=run.store.uri,
            run_id=run.id,
            shards=tuple(shards[file]),
            jobs=tuple(jobs.get(file, ())),
            shared_keys=frozenset(plan.shared_keys.get(file, ())),
        )
        for file in dict.fromkeys([*jobs, *shards])
    ]


class Turns:
    """Let the units of a wave queue their prompts in the planned order, however their threads happen to start."""

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._next = 0
        self._passed: set[int] = set()
        self._changed = threading.Condition()

    def wait_for(self, place: int) -> None:
        """Return once all earlier places have passed their turn on, or the run is stopped."""
        with self._changed:
            while self._next < place and not self._stop.is_set:
                self._changed.wait(_TICK_SECONDS)

    def pass_on(self, place: int) -> None:
        with self._changed:
            self._passed.add(place)
            while self._next in self._passed:
                self._next += 1
            self._changed.notify_all()
