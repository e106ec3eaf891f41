"""The folders `heartbeats/` and `attempts/` of a run: what each attempt reports, and the state that follows from it.

Records of lost replies are kept apart from the status file. They add up over attempts, and must be stored before a
request is sent.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from rolleval.budget import Role
from rolleval.config import Part
from rolleval.errors import DamagedFileError
from rolleval.results import Heartbeat, PartResult, Record, RunResult, RunState, StopReason
from rolleval.store.files import Store, unique_name
from rolleval.store.legacy import part_receipts
from rolleval.store.manifest import Manifest
from rolleval.store.runs import read_result

BEAT_SECONDS = 3.0
SILENT_SECONDS = 45.0
"""A process that has not reported for this long counts as crashed."""
STOPPED_BY_COMMAND = "Stopped by `rolleval stop`."

_MOST_CLOCK_SKEW_SECONDS = 86_400


class AttemptStatus(Heartbeat):
    """The status file of an attempt. The next attempt at the same share of the run replaces it."""

    sequence: int = 0
    """It is higher than that of every attempt which this one replaces, whatever their machines' clocks say."""


class StopRequest(Record):
    attempts: list[str]
    """The attempts that are to stop. A later one has another id, so the request never has to be withdrawn."""


def save_heartbeat(store: Store, run_id: str, status: AttemptStatus) -> None:
    store.put_record(_path(run_id, status.part), status)


def read_heartbeat(store: Store, run_id: str, part: str | None) -> AttemptStatus | None:
    return _read(store, _path(run_id, part))


def read_heartbeats(store: Store, run_id: str) -> list[AttemptStatus]:
    """Return the newest heartbeat of each job part, and of the run as a whole."""
    return _read_all(store, run_id, store.list(_folder(run_id)))


def next_sequence(store: Store, run_id: str, part: str | None) -> int:
    """Return the sequence number for an attempt that begins now, at a job part or at the whole run."""
    names = list(store.list(_folder(run_id)))
    if part:
        # Fellow parts do not replace each other, and a thousand of them should not each read a thousand files.
        names = [name for name in names if not name.endswith(f"-of-{Part.parse(part).count}.json")]
    return 1 + max((status.sequence for status in _read_all(store, run_id, names)), default=0)


def note_queued(store: Store, run_id: str, parts: Sequence[str | None]) -> None:
    """Say that jobs have been handed to a scheduler, so that the run does not look abandoned until they start."""
    now = datetime.now(UTC)
    sequence = next_sequence(store, run_id, None)
    for part in parts:
        status = AttemptStatus(
            attempt=unique_name(), sequence=sequence, state="queued", part=part, began_at=now, updated_at=now
        )
        save_heartbeat(store, run_id, status)


def job_parts(store: Store, run_id: str) -> list[PartResult]:
    """Tell of each job part that has begun whether it is done, for the number of parts that was used last."""
    parts = part_receipts(store, run_id)
    for status in sorted(read_heartbeats(store, run_id), key=_order):
        if status.part:
            part = Part.parse(status.part)
            parts.append(PartResult(index=part.index, count=part.count, complete=status.state == "complete"))
    newest = {part.index: part for part in parts if part.count == parts[-1].count}
    return list(newest.values())


def request_stop(store: Store, run_id: str, heartbeats: Sequence[Heartbeat]) -> None:
    store.put_record(f"runs/{run_id}/stop.json", StopRequest(attempts=[heartbeat.attempt for heartbeat in heartbeats]))


def attempts_to_stop(store: Store, run_id: str) -> list[str]:
    with suppress(DamagedFileError):
        request = store.get_record(f"runs/{run_id}/stop.json", StopRequest)
        if request:
            return request.attempts
    return []


def active_heartbeats(store: Store, run_id: str) -> list[AttemptStatus]:
    """Return the heartbeats of the processes that are at work on a run, or queued for it.

    Deleting a live run would do harm, and some file systems give a file the time of its writer's clock. So a process
    that looks crashed is watched for a while.
    """
    stored = read_heartbeats(store, run_id)
    current = _as_of_now(store, run_id, stored)
    active = [status for status in current if status.state in ("running", "queued")]
    doubtful = {status.part for status in current if status.state == "crashed" and not _is_long_ago(status)}
    if doubtful:
        time.sleep(2 * BEAT_SECONDS)
        for status in read_heartbeats(store, run_id):
            if status.part in doubtful and status.state == "running" and status not in stored:
                active.append(status)
    return active


def current_result(store: Store, manifest: Manifest) -> RunResult:
    """Read a run's newest result, which says only how some attempt ended, and add what is going on now."""
    # The heartbeats are read first, since a process stores its result before it says that it has ended.
    heartbeats = _as_of_now(store, manifest.run_id, read_heartbeats(store, manifest.run_id))
    result = read_result(store, manifest)
    states = {heartbeat.state for heartbeat in heartbeats}
    if not heartbeats or (result.complete and "running" not in states):
        return result
    current = _without_replaced(heartbeats)
    state = _state_of(current)
    by_parts = sum(heartbeat.done for heartbeat in current if heartbeat.part)
    done = max(by_parts, *(heartbeat.done for heartbeat in heartbeats if not heartbeat.part), result.done)
    known = [heartbeat.dollars for heartbeat in heartbeats if heartbeat.dollars is not None]
    return result.model_copy(
        update={
            "state": state,
            "done": min(done, result.rows),
            "dollars": max(sum(known), result.dollars or 0) if known else result.dollars,
            "stopped": _reason(state, current, result),
            "stop_reason": _stop_reason(state, current, result),
            "processes": current,
        }
    )


def _as_of_now(store: Store, run_id: str, stored: list[AttemptStatus]) -> list[AttemptStatus]:
    """Mark the silent processes as crashed, and the queued ones that have been told to stop as stopped."""
    is_any_queued = any(status.state == "queued" for status in stored)
    unwanted = attempts_to_stop(store, run_id) if is_any_queued else []

    def updated(status: AttemptStatus) -> AttemptStatus:
        if status.state == "running" and _is_silent(store, run_id, status):
            return status.model_copy(update={"state": "crashed", "rate": None, "seconds_left": None, "workers": []})
        if status.state == "queued" and status.attempt in unwanted:
            return status.model_copy(update={"state": "stopped", "reason": STOPPED_BY_COMMAND})
        return status

    return [updated(status) for status in stored]


def _is_silent(store: Store, run_id: str, status: AttemptStatus) -> bool:
    """Tell whether a process has ceased to report. Unless its own time says that it has just done so, ask the store."""
    if abs(_age(status)) <= SILENT_SECONDS:
        return False
    if _is_long_ago(status):
        # No clock is that wrong, whereas the files of a store that has been copied are all new.
        return True
    age = store.seconds_since_write(_path(run_id, status.part))
    if age is None:
        age = _age(status)
    return age > SILENT_SECONDS


def _without_replaced(statuses: list[AttemptStatus]) -> list[AttemptStatus]:
    """Leave out the attempts that later ones have replaced, as when a run goes on with another number of parts."""
    newest = max(statuses, key=_order)
    newest_part = max((status for status in statuses if status.part), key=_order, default=newest)
    # A merge asks nothing, and leaves the parts as they stand. Any other attempt at the whole run takes their place.
    parts_stand = bool(newest.part) or not newest.to_ask

    def stands(status: AttemptStatus) -> bool:
        if status is newest or status.state == "running":
            return True
        if not status.part:
            return status.state == "queued"
        return parts_stand and _share(status).count == _share(newest_part).count

    return sorted(filter(stands, statuses), key=lambda status: (not status.part, _share(status).index))


def _state_of(current: list[AttemptStatus]) -> RunState:
    states = {status.state for status in current}
    by_precedence: tuple[RunState, ...] = ("running", "crashed", "queued")
    return next((state for state in by_precedence if state in states), "stopped")


def _reason(state: RunState, current: list[AttemptStatus], result: RunResult) -> str | None:
    if state in ("running", "queued"):
        return None
    if state == "crashed":
        silent = next(heartbeat for heartbeat in current if heartbeat.state == "crashed")
        who = f"Part {silent.part}" if silent.part else "Its process"
        return f"{who} on {silent.machine} has been silent since {silent.updated_at:%Y-%m-%d %H:%M:%S} UTC."
    stopped = _last_stopped(current)
    if stopped:
        return f"Part {stopped.part}: {stopped.reason}" if stopped.part else stopped.reason
    parts = [heartbeat for heartbeat in current if heartbeat.part]
    if parts:
        count = _share(parts[0]).count
        if len(parts) < count:
            return f"Only {len(parts)} of its {count} parts started."
        return "All its parts are done, and it has yet to be merged."
    return result.stopped


def _stop_reason(state: RunState, current: list[AttemptStatus], result: RunResult) -> StopReason | None:
    """Return the kind of stop that goes with `_reason`, so that an earlier attempt's does not choose the advice."""
    if state != "stopped":
        return None
    stopped = _last_stopped(current)
    if stopped:
        return stopped.stop_reason
    if any(status.part for status in current):
        return None
    return result.stop_reason


def _last_stopped(current: list[AttemptStatus]) -> AttemptStatus | None:
    return max((status for status in current if status.reason), key=_order, default=None)


def _order(status: AttemptStatus) -> tuple[int, datetime]:
    """The time decides only between attempts that began side by side, and in stores without sequence numbers."""
    return status.sequence, status.began_at


def _share(status: AttemptStatus) -> Part:
    return Part.parse(status.part) if status.part else Part(1, 1)


def _age(status: AttemptStatus) -> float:
    """Return the seconds since a heartbeat, which are off by as much as the two machines' clocks differ."""
    return (datetime.now(UTC) - status.updated_at).total_seconds()


def _is_long_ago(status: AttemptStatus) -> bool:
    return _age(status) > _MOST_CLOCK_SKEW_SECONDS


def _folder(run_id: str) -> str:
    return f"runs/{run_id}/heartbeats"


def _path(run_id: str, part: str | None) -> str:
    if not part:
        return f"{_folder(run_id)}/whole.json"
    share = Part.parse(part)
    return f"{_folder(run_id)}/part-{share.index}-of-{share.count}.json"


def _read_all(store: Store, run_id: str, names: Iterable[str]) -> list[AttemptStatus]:
    statuses = (_read(store, f"{_folder(run_id)}/{name}") for name in names)
    return [status for status in statuses if status]


def _read(store: Store, path: str) -> AttemptStatus | None:
    # The next heartbeat replaces a damaged one, which must not keep a run from being shown or resumed.
    with suppress(DamagedFileError):
        return store.get_record(path, AttemptStatus)
    return None


class LossRecord(Record):
    """An estimate for one process and one model. It is written ahead of the requests, so that it outlives a kill."""

    role: Role
    model: str
    """The model's folder under `answers/`."""
    part: str | None
    began_at: int
    """When the attempt began, in microseconds since 1970."""
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    markup: float = 1.0
    """The most that an answer had cost by then, as a multiple of the usual price."""
    is_final: bool = False
    """The process has ended in order. Until then the record also covers the requests that are under way."""


def new_loss_path(run_id: str) -> str:
    return f"runs/{run_id}/attempts/{unique_name()}.json"


def loss_records(store: Store, run_id: str) -> list[LossRecord]:
    folder = f"runs/{run_id}/attempts"
    records = (store.get_record(f"{folder}/{name}", LossRecord) for name in store.list(folder))
    return [record for record in records if record]
