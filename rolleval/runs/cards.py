"""Find the runs that belong together, since one `rolleval run` of several models and benchmarks, a card, made them."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime

from rolleval.command_results import Weighting
from rolleval.config import DataConfig
from rolleval.datasets.catalog import DATASETS
from rolleval.runs.run import Run, open_run
from rolleval.store import runs
from rolleval.store.files import Store, open_store
from rolleval.store.manifest import Manifest
from rolleval.text import excerpt

log = logging.getLogger(__name__)


def manifests_named(store: Store, reference: str, beside: Collection[str]) -> Iterator[Manifest]:
    """Yield the manifests that a reference names, newest first. `beside` has the command's other references.

    A run that one of those names is left out, unless no other is found. In `compare my-model warm`, the newest run of
    my-model may be the one that is called warm.
    """
    left_out = []
    is_found = False
    for manifest in runs.find_runs(store, reference):
        if manifest.name != reference and manifest.name in beside:
            left_out.append(manifest)
        else:
            is_found = True
            yield manifest
    if not is_found:
        yield from left_out


def manifests_of(store: Store, reference: str, beside: Collection[str] = ()) -> list[Manifest]:
    """Find all that a reference stands for: a whole card for `latest`, a model's runs for its name, or one run."""
    manifest = next(manifests_named(store, reference, beside))
    others = manifest.companions(reference)
    return list(runs.readable_manifests(store, sorted([manifest.run_id, *others]))) if others else [manifest]


def open_runs(store: Store, reference: str, beside: Collection[str] = ()) -> list[Run]:
    return [open_run(store, manifest.run_id) for manifest in manifests_of(store, reference, beside)]


def runs_of_one_model(store: Store, reference: str, beside: Collection[str] = ()) -> list[Run]:
    """Open a model's runs. If the reference stands for several models, take the last and say so."""
    found = open_runs(store, reference, beside)
    name = found[-1].manifest.row
    others = dict.fromkeys(str(run.manifest.row) for run in found if run.manifest.row != name)
    if others:
        log.warning("This takes one model, %s. For another, give its name: %s.", name, excerpt(", ".join(others), 200))
    return [run for run in found if run.manifest.row == name]


def card_of(store: Store, reference: str, beside: Collection[str] = ()) -> dict[str, list[Run]]:
    """Return the runs of each model that a reference stands for, or nothing if it stands for a single run.

    A model may have none, if its run was deleted or never began.
    """
    manifest = next(manifests_named(store, reference, beside))
    others = manifest.companions(reference)
    if not (manifest.card and others):
        return {}
    wanted = {run_id: name for run_id, name in manifest.card.models.items() if run_id in (manifest.run_id, *others)}
    rows: dict[str, list[Run]] = {name: [] for name in wanted.values()}
    for found in runs.readable_manifests(store, list(wanted)):
        rows[wanted[found.run_id]].append(open_run(store, found.run_id))
    return rows


def rows_of_file(
    stores: Sequence[str], file_name: str, listed_names: Sequence[str], since: datetime | None
) -> dict[str, list[Run]]:
    """Return the models of the newest `run --config` of a file, or nothing if there has been none after `since`.

    A listed model that this command left out comes with the runs of the newest command that had it.
    """
    found: list[tuple[Manifest, Store]] = []
    for store in map(open_store, stores):
        for manifest in runs.readable_manifests(store, runs.own_run_ids(store)):
            if since and manifest.created_at < since and not found:
                break
            if manifest.card and manifest.row and manifest.card.file == file_name:
                found.append((manifest, store))
    found.sort(key=lambda pair: pair[0].run_id, reverse=True)
    owners: dict[str, list[str]] = {}
    for manifest, _ in found:
        assert manifest.card
        is_newest = not owners
        for name in manifest.card.models.values():
            if name not in owners and (is_newest or name in listed_names):
                owners[name] = [run_id for run_id, own in manifest.card.models.items() if own == name]
    homes = {manifest.run_id: store for manifest, store in found}
    return {
        name: [open_run(homes[run_id], run_id) for run_id in run_ids if run_id in homes]
        for name, run_ids in owners.items()
    }


def weightings_of(configs: Iterable[DataConfig]) -> dict[str, Weighting]:
    """Return each benchmark's metric and weight, in the columns' order. The first config that has it decides."""
    weightings: dict[str, Weighting] = {}
    for config in configs:
        is_divided = set(config.datasets) <= set(config.benchmarks)
        for dataset in config.benchmarks if is_divided else config.datasets:
            for name in [benchmark.name for benchmark in DATASETS.get(dataset, ())] or [dataset]:
                stated = config.options_of(name).model_dump(include={"metric", "weight"})
                weightings.setdefault(name, Weighting(**stated))
    return weightings
