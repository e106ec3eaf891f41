"""The folders `runs/` and `claims/`: manifests, commands' claims on runs, and each scoring's samples and metrics."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from rolleval.advice import command_in, how_to_finish
from rolleval.config import is_run_name
from rolleval.errors import DamagedFileError, InputError, NoSuchRunError
from rolleval.results import ModelCheck, RunResult, Usage, retry_name
from rolleval.store.files import IMPORTED, Store, name_after
from rolleval.store.manifest import Manifest, ScoringConfig
from rolleval.text import excerpt

log = logging.getLogger(__name__)

T = TypeVar("T")

PRUNED_FILE = "pruned.json"
"""This file in a scoring's folder says that `prune` has freed its samples."""

_READERS = 24


def save_manifest(store: Store, manifest: Manifest) -> None:
    store.put_record(f"runs/{manifest.run_id}/manifest.json", manifest)


def read_manifest(store: Store, run_id: str) -> Manifest | None:
    """Read a run's manifest, or return None for a folder that a kill left without one."""
    return store.get_record(f"runs/{run_id}/manifest.json", Manifest)


def run_ids(store: Store) -> list[str]:
    """Return the ids of the store's runs, newest first. An import that a kill has cut short is among them."""
    return sorted({*_ids_in(store, "runs"), *imported_run_ids(store)}, reverse=True)


def imported_run_ids(store: Store) -> list[str]:
    """Return the ids of the runs that came in bundles, newest first."""
    return _ids_in(store, IMPORTED)


def own_run_ids(store: Store) -> list[str]:
    """Return the ids of the runs that were made in this store, newest first."""
    imported = set(imported_run_ids(store))
    return [run_id for run_id in _ids_in(store, "runs") if run_id not in imported]


def _ids_in(store: Store, folder: str) -> list[str]:
    return [name for name in reversed(store.list(folder)) if name[0].isdigit()]


def name_of_run(manifest: Manifest) -> str | None:
    """Return the name that a run is shown and found by. A retry's manifest has that of the run it was made from."""
    if manifest.retry:
        return retry_name(manifest.name or manifest.model.name)
    return manifest.name


def find_run(store: Store, reference: str) -> Manifest:
    """Find the manifest of the newest run that `reference` names, and say so if it stands for others too."""
    manifest = next(find_runs(store, reference))
    others = manifest.companions(reference)
    if others:
        log.warning(
            "%s stands for %d runs, and this takes only %s. For another, give its id: %s.",
            *(reference, len(others) + 1, _id_with_model_and_datasets(manifest)),
            excerpt(", ".join(map(_id_with_model_and_datasets, readable_manifests(store, others))), 600),
        )
    return manifest


def _id_with_model_and_datasets(manifest: Manifest) -> str:
    return f"{manifest.run_id} ({manifest.row} on {', '.join(manifest.config['datasets'])})"


def find_runs(store: Store, reference: str) -> Iterator[Manifest]:
    """Yield the runs that `reference` names, newest first, or raise if there is none.

    It is `latest`, an id or its start, a title that ends in an id, a run's name, or else a model's name.
    A model's name never stands for a retry, or making one would move a gate's baseline.
    For the same reason, an imported run is found only where none of the store's own is.
    """
    if not reference.strip():
        raise InputError(f"a run's id or name is empty. `{command_in(store.uri, 'runs')}` lists them")
    own = own_run_ids(store)
    try:
        yield from _find_among(store, own, reference.strip())
    except NoSuchRunError:
        imported = imported_run_ids(store)
        if not imported:
            raise
        yield from _find_among(store, imported, reference.strip())


def _find_among(store: Store, known: list[str], reference: str) -> Iterator[Manifest]:
    if not known:
        raise NoSuchRunError(f"the store at {store.uri} has no runs. Is --store right?")
    last = reference.rpartition(" ")[2]
    reference = last if last in known else reference
    matches = known if reference == "latest" else [name for name in known if name.startswith(reference)]
    of_model: list[Manifest] = []
    is_named = False
    candidates = known if is_run_name(reference) else []
    for manifest in readable_manifests(store, candidates):
        if name_of_run(manifest) == reference:
            is_named = True
            yield manifest
        elif manifest.model.name == reference and not manifest.retry:
            of_model.append(manifest)
    if is_named:
        return
    if len(matches) > 1 and reference != "latest" and not of_model:
        shown = ", ".join(matches[:4]) + (", …" if len(matches) > 4 else "")
        raise InputError(f"{reference!r} is the start of {len(matches)} runs' ids: {shown}")
    if of_model:
        yield from of_model
        return
    manifests = (read_manifest(store, run_id) for run_id in matches)
    by_id = next((manifest for manifest in manifests if manifest), None)
    if not by_id:
        raise NoSuchRunError(f"no run {reference!r} in the store; `{command_in(store.uri, 'runs')}` lists them")
    yield by_id


def in_parallel(read: Callable[[str], T], ids: Sequence[str]) -> Iterator[T]:
    """Read something of each run, in their order and several at a time, going no further than the caller does."""
    with ThreadPoolExecutor(_READERS) as pool:
        for start in range(0, len(ids), _READERS):
            yield from pool.map(read, ids[start : start + _READERS])


def readable_manifests(store: Store, ids: Sequence[str]) -> Iterator[Manifest]:
    def read(run_id: str) -> Manifest | None:
        # One damaged run must not keep the others from being found.
        with suppress(DamagedFileError):
            return read_manifest(store, run_id)
        return None

    return filter(None, in_parallel(read, ids))


def new_scoring_id(store: Store, run_id: str) -> str:
    """Name a scoring so that it sorts after all that the run has, since the last finished one is the run's result."""
    return name_after(store.list(f"runs/{run_id}/scores"))


def scores_folder(run_id: str, scoring_id: str) -> str:
    return f"runs/{run_id}/scores/{scoring_id}"


def samples_path(run_id: str, scoring_id: str, shard_number: int, chunk_number: int) -> str:
    """Name a file of samples, so that the names sort in the samples' order. Most shards have only one."""
    suffix = f"_{chunk_number:03d}" if chunk_number else ""
    return f"{scores_folder(run_id, scoring_id)}/samples-{shard_number:06d}{suffix}.parquet"


def report_path(run_id: str, scoring_id: str) -> str:
    return f"{scores_folder(run_id, scoring_id)}/report.html"


def save_result(store: Store, config: ScoringConfig, manifest: Manifest, result: RunResult) -> None:
    """Finish a scoring. `metrics.json` is written last, and a scoring without it does not count."""
    folder = require_scores(result)
    # Without this file a scoring has the manifest's config, so an empty one must be written where it replaces that.
    if config != ScoringConfig() or config != manifest.marking:
        store.put_record(f"{folder}/marking.json", config)
    store.put_record(f"{folder}/metrics.json", result)


def has_later_scoring(store: Store, run_id: str, scoring_id: str) -> bool:
    """Tell whether a scoring that began after this one has been finished."""
    later = (name for name in store.list(f"runs/{run_id}/scores") if name > scoring_id)
    return any(store.get(f"{scores_folder(run_id, name)}/metrics.json") for name in later)


def read_scoring_config(store: Store, result: RunResult) -> ScoringConfig | None:
    return store.get_record(f"{require_scores(result)}/marking.json", ScoringConfig) if result.scoring_id else None


def read_result(store: Store, manifest: Manifest, scoring: str = "") -> RunResult:
    """Read the newest finished scoring whose id starts with `scoring`. A run without any has an unscored result."""
    known = list(store.list(f"runs/{manifest.run_id}/scores"))
    for scoring_id in (name for name in reversed(known) if name.startswith(scoring)):
        path = f"{scores_folder(manifest.run_id, scoring_id)}/metrics.json"
        result = store.get_record(path, RunResult)
        if result:
            # The store may have been moved or copied since.
            command = result.resume_command and _in_store(result.resume_command, store.uri)
            report = result.report and store.locate(report_path(manifest.run_id, scoring_id))
            moved = {"store": store.uri, "resume_command": command, "report": report}
            return with_totals(result, manifest).model_copy(update=moved)
    if scoring:
        raise InputError(
            f"run {manifest.run_id} has no finished scoring {scoring!r}. It has: {', '.join(known) or 'none'}"
        )
    return unscored_result(store, manifest)


def _in_store(command: str, location: str) -> str:
    """Point a stored command at the store in which it was found."""
    words = shlex.split(command)
    if "--store" in words:
        words[words.index("--store") + 1] = location
    return shlex.join(words)


def with_totals(result: RunResult, manifest: Manifest) -> RunResult:
    """Fill in what follows from a result's scores and its manifest, and take an incomplete run's scores away.

    This is done on reading too, since the results of earlier releases lack the former and have the latter.
    """
    if not result.complete:
        unscored = {name: benchmark.without_scores() for name, benchmark in result.benchmarks.items()}
        result = result.model_copy(update={"benchmarks": unscored})
    figures = result.benchmarks.values()
    rows = sum(benchmark.rows for benchmark in figures)
    return result.model_copy(
        update={
            "state": "complete" if result.complete else "stopped",
            "rows": rows if result.complete else manifest.rows,
            "done": rows if result.complete else sum(b.rows * (b.samples - b.failed) // b.samples for b in figures),
            "dollars": _dollars_of(result),
            "limit": manifest.limit,
            "is_local": manifest.model.is_local,
            "name": name_of_run(manifest),
        }
    )


def _dollars_of(result: RunResult) -> float | None:
    """Add up what the model, the judge and the checks of both have cost, or return None if none of it is known."""
    bills: list[Usage | ModelCheck | None] = [result.billed, result.model_check]
    if result.judge:
        bills += [result.judge.billed, result.judge.model_check]
    known = [bill.dollars for bill in bills if bill and bill.dollars is not None]
    return sum(known) if known else None


def is_pruned(store: Store, result: RunResult) -> bool:
    return store.get(f"{require_scores(result)}/{PRUNED_FILE}") is not None


def missing_samples(store: Store, result: RunResult) -> str | None:
    """Say that files of a scoring's samples are missing, if their names show that and `prune` is not the cause."""
    if not result.scoring_id:
        return None
    names = store.list(require_scores(result))
    if PRUNED_FILE in names:
        return None
    shards = {int(name[8:14]) for name in names if name.startswith("samples-") and name[8:14].isdecimal()}
    # A rotation that no row of a file has leaves a gap among the numbers.
    has_gap = not result.prompting.rotate and len(shards) <= max(shards, default=0)
    return why_no_samples(store, result) if has_gap or not shards else None


def why_no_samples(store: Store, result: RunResult) -> str:
    again = command_for("rescore", result.run_id, store.uri)
    fate = "have been pruned" if is_pruned(store, result) else "are missing, in whole or in part"
    return f"the samples of run {result.run_id} {fate}. To write them anew from the stored answers: {again}"


def unscored_result(store: Store, manifest: Manifest) -> RunResult:
    verb = "rescore" if manifest.bundled_scoring else "resume"
    return RunResult(
        run_id=manifest.run_id,
        model=manifest.model.name,
        name=name_of_run(manifest),
        tags=manifest.config.get("tag", []),
        rows=manifest.rows,
        limit=manifest.limit,
        is_local=manifest.model.is_local,
        protocol=manifest.protocol_name,
        step=manifest.model.step,
        series=manifest.model.series,
        method=manifest.settings.method,
        thinking=manifest.settings.thinking,
        prompting=manifest.prompting,
        retry=manifest.retry,
        complete=False,
        benchmarks={},
        resume_command=manifest.resuming_pick or command_for(verb, manifest.run_id, store.uri),
        store=store.uri,
    )


def command_for(verb: str, run_id: str, location: str) -> str:
    """Write a command about a run, quoted so that a user can paste it."""
    return command_in(location, verb, run_id)


def latest_claim(store: Store, digest: str) -> tuple[int, Manifest | None]:
    """Return the number for the next run of the command with this digest, and the manifest of its newest."""
    names = [name for name in store.list(f"claims/{digest}") if name[:6].isdecimal()]
    if not names:
        return 0, None
    return int(names[-1][:6]) + 1, store.get_record(f"claims/{digest}/{names[-1]}", Manifest)


def claim(store: Store, digest: str, number: int, manifest: Manifest) -> Manifest:
    """Claim a command's run with this number. The first process to do so wins, and all get the winner's manifest."""
    path = f"claims/{digest}/{number:06d}.json"
    store.put(path, manifest.model_dump_json().encode(), only_if_absent=True)
    return store.get_record(path, Manifest) or manifest


def require_scores(result: RunResult) -> str:
    """Return the folder of a result's scoring, or refuse a result that has no scores."""
    if not result.scoring_id:
        raise InputError(f"run {result.run_id} has no scores yet. {how_to_finish(result)}")
    return scores_folder(result.run_id, result.scoring_id)
