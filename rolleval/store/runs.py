"""`runs/`: manifests, and each scoring's samples and metrics."""

import shlex

from rolleval.config import RunConfig, flag_of
from rolleval.errors import InputError
from rolleval.results import RunResult
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, Marking


def save_manifest(store: Store, manifest: Manifest) -> None:
    store.put_record(f"runs/{manifest.run_id}/manifest.json", manifest)


def read_manifest(store: Store, run_id: str) -> Manifest | None:
    """None for a folder that a kill left without its manifest."""
    return store.get_record(f"runs/{run_id}/manifest.json", Manifest)


def run_ids(store: Store) -> list[str]:
    """Newest first."""
    return [name for name in reversed(store.list("runs")) if name[0].isdigit()]


def find_run(store: Store, reference: str) -> Manifest:
    """`reference` is a run's id, a prefix of it, or `latest`."""
    known = run_ids(store)
    if not known:
        raise InputError(f"the store at {store.uri} has no runs. Is --store right?")
    matches = known if reference == "latest" else [name for name in known if name.startswith(reference)]
    if len(matches) > 1 and reference != "latest":
        shown = ", ".join(matches[:4]) + (", …" if len(matches) > 4 else "")
        raise InputError(f"{reference!r} is the start of {len(matches)} runs' ids: {shown}")
    for run_id in matches:
        if manifest := read_manifest(store, run_id):
            return manifest
    raise InputError(f"no run {reference!r} in {store.uri}; `rolleval runs` lists them")


def scores_folder(run_id: str, scoring_id: str) -> str:
    return f"runs/{run_id}/scores/{scoring_id}"


def samples_path(run_id: str, scoring_id: str, shard_number: int) -> str:
    return f"{scores_folder(run_id, scoring_id)}/samples-{shard_number:06d}.parquet"


def report_path(run_id: str, scoring_id: str) -> str:
    return f"{scores_folder(run_id, scoring_id)}/report.html"


def save_result(store: Store, manifest: Manifest, scoring_id: str, result: RunResult) -> None:
    """Written last: a scoring without `metrics.json` does not count."""
    folder = scores_folder(result.run_id, scoring_id)
    if manifest.marking != Marking():
        store.put_record(f"{folder}/marking.json", manifest.marking)
    store.put_record(f"{folder}/metrics.json", result)


def as_scored(store: Store, manifest: Manifest, result: RunResult) -> Manifest:
    """With the judge and the keys that this result has."""
    path = f"{scores_folder(manifest.run_id, result.scoring_id or '')}/marking.json"
    marking = store.get_record(path, Marking) if result.scoring_id else None
    return manifest.model_copy(update={"marking": marking}) if marking else manifest


def read_result(store: Store, manifest: Manifest, scoring: str = "") -> RunResult:
    """The newest finished scoring whose id starts with `scoring`. A run without any has a result without scores."""
    known = list(store.list(f"runs/{manifest.run_id}/scores"))
    for scoring_id in (name for name in reversed(known) if name.startswith(scoring)):
        path = f"{scores_folder(manifest.run_id, scoring_id)}/metrics.json"
        if result := store.get_record(path, RunResult):
            # The store may have been moved or copied since.
            old, new = (shlex.join(["--store", location]) for location in (result.store, store.uri))
            command = result.resume_command and result.resume_command.replace(old, new, 1)
            report = result.report and store.locate(report_path(manifest.run_id, scoring_id))
            return result.model_copy(update={"store": store.uri, "resume_command": command, "report": report})
    if scoring:
        raise InputError(
            f"run {manifest.run_id} has no finished scoring {scoring!r}. It has: {', '.join(known) or 'none'}"
        )
    return unscored_result(store, manifest)


def unscored_result(
    store: Store, manifest: Manifest, stopped: str | None = None, config: RunConfig | None = None, verb: str = "resume"
) -> RunResult:
    return RunResult(
        run_id=manifest.run_id,
        model=manifest.model.name,
        protocol=manifest.protocol_name,
        prompting=manifest.prompting,
        complete=False,
        benchmarks={},
        stopped=stopped,
        resume_command=command_for(verb, manifest.run_id, store.uri) + changed_cost_flags(manifest, config),
        store=store.uri,
    )


def changed_cost_flags(manifest: Manifest, config: RunConfig | None) -> str:
    """A manifest never changes, so a cap that was given on resuming must be given again."""
    now = config.model_dump(mode="json", include={"price", "max_cost", "batch"}) if config else {}
    flags = ""
    for name, value in now.items():
        if value not in (None, manifest.config.get(name, value)):
            amounts = () if value is True else value if isinstance(value, list) else [value]
            flags += f" {flag_of(name)} {','.join(f'{amount:.15g}' for amount in amounts)}".rstrip()
    return flags


def command_for(verb: str, run_id: str, location: str) -> str:
    """A command about a run, quoted so that a user can paste it."""
    return shlex.join(["rolleval", verb, run_id, "--store", location])
