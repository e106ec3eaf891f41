"""A stored run, opened for reading."""

from typing import NamedTuple

from rolleval.errors import InputError
from rolleval.results import RunResult
from rolleval.store import runs
from rolleval.store.files import Store, open_store
from rolleval.store.leaderboards import Leaderboard
from rolleval.store.manifest import Manifest


class Run(NamedTuple):
    store: Store
    manifest: Manifest
    result: RunResult


def opened_run(store: Store, reference: str, scoring: str = "") -> Run:
    manifest = runs.find_run(store, reference)
    result = runs.read_result(store, manifest, scoring)
    return Run(store, runs.as_scored(store, manifest, result), result)


def has_every_score(result: RunResult, metric: str) -> bool:
    has_every_answer = result.judge and result.benchmarks and not any(b.failed for b in result.benchmarks.values())
    return result.complete or bool(metric != "judge_score" and has_every_answer)


def finished_run(store: Store, reference: str, metric: str) -> Run:
    run = opened_run(store, reference)
    if not has_every_score(run.result, metric):
        raise InputError(
            f"run {run.result.run_id} is incomplete, and what it lacks would bend the scores. "
            f"To finish it: {run.result.resume_command}"
        )
    return run


def leaderboard_runs(store: Store, board: Leaderboard) -> list[Run]:
    """A model may have a store of its own. The leaderboard's is tried first, since it may have been moved."""
    return [
        opened_run(store if runs.read_manifest(store, entry.run_id) else open_store(entry.store), entry.run_id)
        for entry in board.entries
    ]
