"""Delete runs and, where the user names a model, its answers. Nothing that a live process works on is touched."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rolleval.advice import command_in
from rolleval.errors import DamagedFileError, InputError, StoreError, did_you_mean
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run
from rolleval.store import attempts, runs
from rolleval.store.answer_files import AnswerFiles
from rolleval.store.answers import EpochRecord
from rolleval.store.attempts import loss_records
from rolleval.store.batches import BatchLedger
from rolleval.store.files import IMPORTED, Store
from rolleval.store.manifest import Manifest, ScoringConfig
from rolleval.text import counted


@dataclass(frozen=True)
class NamedAnswers:
    """One model's answers, with the runs that rest on them."""

    folder: str
    model: str
    bytes: int
    run_ids: list[str]


def runs_to_delete(store: Store, references: Sequence[str]) -> list[str]:
    """Return the ids that the references name. Unlike elsewhere, a name must belong to only one run."""
    run_ids = []
    known = runs.run_ids(store)
    for reference in references:
        # A damaged run has no manifest to be found by.
        matches = [reference] if reference in known else [found.run_id for found in runs.find_runs(store, reference)]
        if len(matches) > 1 and reference != "latest":
            raise InputError(f"{len(matches)} runs are called {reference}. Give their ids: {' '.join(matches[:20])}")
        run_ids.append(matches[0])
    check_idle(store, run_ids)
    return list(dict.fromkeys(run_ids))


def check_idle(store: Store, run_ids: Sequence[str]) -> None:
    for run_id in run_ids:
        active = attempts.active_heartbeats(store, run_id)
        if active:
            state = "queued" if all(heartbeat.state == "queued" for heartbeat in active) else "running"
            raise InputError(f"run {run_id} is {state}. To stop it: {runs.command_for('stop', run_id, store.uri)}")


def delete_runs(store: Store, run_ids: Collection[str]) -> int:
    """Delete runs, and return the bytes that were freed. Their answers stay for later runs, unless imported."""
    freed = 0
    for path, size in store.sizes("claims").items():
        with suppress(DamagedFileError):
            manifest = store.get_record(path, Manifest)
            if manifest and manifest.run_id in run_ids:
                store.delete_with_folders([path])
                freed += size
    for run_id in run_ids:
        sizes = store.sizes(f"runs/{run_id}")
        # In this order, a deletion that is cut short leaves a run that `verify` accepts, and that can be deleted again.
        store.delete([path for path in sizes if path.endswith("/metrics.json")])
        store.delete_with_folders([path for path in sizes if not path.endswith(("/manifest.json", "/retried.parquet"))])
        store.delete_with_folders(
            [f"runs/{run_id}/{name}" for name in ("manifest.json", "retried.parquet", ".write-check")]
        )
        store.delete_empty_folders(f"runs/{run_id}")
        # These go last, since their folder is what keeps an imported run from passing for one of the store's own.
        imported = store.sizes(f"{IMPORTED}/{run_id}")
        store.delete_with_folders(list(imported))
        store.delete_empty_folders(f"{IMPORTED}/{run_id}")
        freed += sum(sizes.values()) + sum(imported.values())
    return freed


def discard_if_unanswered(run: Run) -> None:
    """Delete a run that has nothing to its name but failures, as after a wrong API key, with the records of those."""
    store = run.store
    prompts = Prompts(run, on_damage="raise")
    partitions = list(prompts.by_partition(shards_of(run.manifest)))
    if (
        run.manifest.bundled_scoring
        or runs.read_result(store, run.manifest).scoring_id
        or any(record.requests for record in loss_records(store, run.id))
        or any(heartbeat.done for heartbeat in attempts.read_heartbeats(store, run.id) if heartbeat.part)
        or any(order.run_id == run.id for order in BatchLedger(store, partitions[0]).open_orders().values())
    ):
        return
    failures = []
    for partition in partitions:
        files = AnswerFiles(store, partition, "raise")
        for path in files.sizes:
            records = files.table(path, ("run_id", "outcome", "prompt_tokens")).to_pylist()
            ours = [record for record in records if record["run_id"] == run.id]
            if any(record["outcome"] == "reply" or record["prompt_tokens"] for record in ours):
                return
            if len(ours) == len(records):
                failures.append(path)
    if not attempts.active_heartbeats(store, run.id):
        delete_runs(store, [run.id])
        store.delete_with_folders([*failures, f"answers/{run.model.record.folder}/.write-check"])


def model_names(store: Store) -> dict[str, str]:
    """Return the name of each model that has answers, by its folder."""
    names = {}
    for folder in store.list("answers"):
        names[folder] = folder.rpartition("-")[0]
        with suppress(StoreError):
            epochs = (name for name in store.list(f"answers/{folder}") if re.fullmatch(r"epoch-\d+\.json", name))
            first = next(epochs, None)
            record = store.get_record(f"answers/{folder}/{first}", EpochRecord) if first else None
            if record:
                names[folder] = record.identity.get("name") or record.identity.get("id") or names[folder]
    return names


def answers_to_delete(store: Store, references: Sequence[str]) -> list[NamedAnswers]:
    """Find the answers that the references name, each by its model's name or by its folder under `answers/`."""
    names = model_names(store)
    listing = command_in(store.uri, "prune", "--dry-run")
    folders: list[str] = []
    for reference in references:
        if not reference.strip():
            raise InputError(f"--answers has an empty name; `{listing}` lists the models")
        matches = [folder for folder, name in names.items() if reference in (folder, name)]
        if not matches:
            hint = did_you_mean(reference, [*names, *names.values()])
            raise InputError(f"the store has no answers of {reference!r}{hint}; `{listing}` lists all")
        if len(matches) > 1:
            raise InputError(
                f"{counted(len(matches), 'model')} are called {reference}. Give one of: {' '.join(matches)}"
            )
        folders += matches
    users = {run_id: set(_folders_used_by(store, run_id)) for run_id in runs.own_run_ids(store)}
    found = [
        NamedAnswers(
            folder,
            names[folder],
            sum(store.sizes(f"answers/{folder}").values()),
            [run_id for run_id, used in users.items() if folder in used],
        )
        for folder in dict.fromkeys(folders)
    ]
    check_idle(store, [run_id for answers in found for run_id in answers.run_ids])
    return found


def delete_answers(store: Store, named: Sequence[NamedAnswers]) -> int:
    """Delete answers with the runs that the user has been shown, and return the bytes that were freed."""
    # The user may have taken long over the question.
    for shown, now in zip(named, answers_to_delete(store, [answers.folder for answers in named]), strict=True):
        new = sorted(set(now.run_ids) - set(shown.run_ids))
        if new:
            raise InputError(f"run {new[0]} has begun to use the answers of {now.model}, so nothing was deleted")
    freed = delete_runs(store, {run_id for answers in named for run_id in answers.run_ids})
    for answers in named:
        sizes = store.sizes(f"answers/{answers.folder}")
        # The epochs go last, or a deletion that is cut short would bring back answers that --fresh has set aside.
        store.delete_with_folders([path for path in sizes if path.endswith(".parquet")])
        store.delete_with_folders([*sizes, f"answers/{answers.folder}/.write-check"])
        freed += sum(sizes.values())
    return freed


def _folders_used_by(store: Store, run_id: str) -> Iterator[str]:
    """Yield the folders of a run's model, and of every judge that it has had."""
    with suppress(DamagedFileError):
        manifest = runs.read_manifest(store, run_id)
        if manifest:
            yield manifest.model.folder
            scorings = (runs.scores_folder(run_id, name) for name in store.list(f"runs/{run_id}/scores"))
            configs = [
                manifest.marking,
                *(store.get_record(f"{path}/marking.json", ScoringConfig) for path in scorings),
            ]
            yield from (config.judge.model.folder for config in configs if config and config.judge)
    yield from (record.model for record in loss_records(store, run_id) if not record.is_final)
