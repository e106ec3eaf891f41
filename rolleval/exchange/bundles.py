"""Export runs as a bundle, and add a bundle's runs to a store, apart from all that the store's own runs use."""

import logging
import pickle
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rolleval.errors import InputError, RollevalError, StoreError
from rolleval.exchange.bundle_format import (
    RUN_FILE,
    BadBundleError,
    BundledRun,
    Header,
    read_headers,
    scores_of,
    unpack,
    write_bundle,
)
from rolleval.pipeline.deleting import delete_runs
from rolleval.pipeline.prepare import check_definitions
from rolleval.pipeline.runner import Runner
from rolleval.report.output_files import sink
from rolleval.report.publishing import publish_report
from rolleval.results import RunResult
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run, open_run
from rolleval.scoring.samples import score_stored
from rolleval.store import runs
from rolleval.store.files import Store, open_store
from rolleval.store.manifest import Manifest
from rolleval.text import excerpt

log = logging.getLogger(__name__)

PATTERN_SECONDS = 20
"""A protocol's regular expressions get this long, and a second more for each megabyte that the bundle unpacks to."""


def export_bundle(exported: Sequence[Run], target: str) -> None:
    """Write a bundle to a file, to standard output for "-", or to S3."""
    if "://" not in target:
        with sink(target, "--output") as file:
            write_bundle(exported, file)
        return
    folder, _, name = target.rpartition("/")
    store = Store(folder)
    with TemporaryDirectory(prefix="rolleval-") as scratch:
        path = Path(scratch, "bundle")
        export_bundle(exported, str(path))
        store.put_file(name, path)


def is_bundle(file: str) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(Path(file).expanduser()) as archive:
        return RUN_FILE in archive.namelist()
    return False


def import_bundle(file: str, location: str, runner: Runner) -> list[RunResult]:
    """Add a bundle's runs to the store at `location`. One that the store has already is left as it is."""
    with ExitStack() as stack:
        path = stack.enter_context(_local_copy(file))
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{file} is not a bundle, or only part of one. Replies from elsewhere need the flags of their run, "
                "such as --model and --datasets"
            )
        stack.enter_context(_refusing_bad_content(file))
        archive = stack.enter_context(zipfile.ZipFile(path))
        bundled = read_headers(archive, path.stat().st_size)
        manifests = [_manifest_of(one.header) for one in bundled]
        for manifest in manifests:
            check_definitions(manifest)
        store = open_store(location, create=True)

        def add() -> list[RunResult]:
            with ExitStack() as leases:
                for run_id in sorted(manifest.run_id for manifest in manifests):
                    leases.enter_context(runner.exclusively(store, f"import-{run_id}", "the same bundle"))
                _check_not_stopped(runner)
                known = {manifest.run_id: _known_result(store, manifest) for manifest in manifests}
                new = [one for one in bundled if not known[one.header.manifest.run_id]]
                _check_same_card(store, manifests, adds_runs=bool(new))
                for run_id in filter(known.get, known):
                    log.info("The store already has run %s, which was not changed.", run_id)
                added = _add(store, new, archive, runner)
                return [result or added[run_id] for run_id, result in known.items()]

        runner.begin_with("unpacking")
        return runner.supervise(add)


def _manifest_of(header: Header) -> Manifest:
    return header.manifest.model_copy(update={"bundled_scoring": header.scoring_id})


@contextmanager
def _refusing_bad_content(file: str) -> Iterator[None]:
    try:
        yield
    except (StoreError, _StoppedImportError):
        raise
    except Exception as error:  # A row or an answer that no rolleval has written may break any step of the scoring.
        is_worded = isinstance(error, BadBundleError | RollevalError | zipfile.BadZipFile)
        reason = str(error) if is_worded else f"its content is damaged ({type(error).__name__}: {error})"
        raise InputError(f"cannot import the bundle {file}: {excerpt(reason, 600)}") from error


class _StoppedImportError(RollevalError):
    """A signal has ended an import."""


def _check_not_stopped(runner: Runner) -> None:
    if runner.stop.is_set:
        raise _StoppedImportError(f"{runner.stop.reason} Nothing was imported.")


def _known_result(store: Store, manifest: Manifest) -> RunResult | None:
    """Return the result of this very run if the store has it, and refuse to replace another with the same id."""
    known = runs.read_manifest(store, manifest.run_id)
    if not known:
        if manifest.run_id in runs.own_run_ids(store) and store.sizes(f"runs/{manifest.run_id}"):
            raise _taken(store, manifest, "a damaged run")
        return None
    if (known.created_at, known.model.identity) != (manifest.created_at, manifest.model.identity):
        raise _taken(store, manifest, "another run")
    result = runs.read_result(store, known)
    is_same_scoring = manifest.bundled_scoring in (known.bundled_scoring, *store.list(f"runs/{known.run_id}/scores"))
    if not is_same_scoring:
        raise _taken(store, manifest, "another scoring of this run")
    return result


def _check_same_card(store: Store, manifests: Sequence[Manifest], *, adds_runs: bool) -> None:
    """Refuse to join a bundle's runs with one that came apart from it, since a name would then find only some."""
    for manifest in manifests:
        known = runs.read_manifest(store, manifest.run_id)
        if not (known and manifest.card):
            continue
        is_apart = known.card != manifest.card if known.bundled_scoring else adds_runs
        if is_apart:
            raise _taken(store, manifest, "one of its runs apart from the others,")


def _taken(store: Store, manifest: Manifest, what: str) -> InputError:
    return InputError(
        f"the store has {what} under the id {manifest.run_id}. Import it into another store, or first: "
        f"{runs.command_for('delete', manifest.run_id, store.uri)}"
    )


def _add(store: Store, new: Sequence[BundledRun], archive: zipfile.ZipFile, runner: Runner) -> dict[str, RunResult]:
    """Unpack and score runs. The manifests come last, so that a kill leaves no run, and any other end no file."""
    manifests = [_manifest_of(one.header) for one in new]
    run_ids = [manifest.run_id for manifest in manifests]
    delete_runs(store, run_ids)
    results = {}
    try:
        for bundled, manifest in zip(new, manifests, strict=True):
            run = open_run(store, manifest)
            for _ in unpack(archive, bundled, run):
                _check_not_stopped(runner)
            if any(rules.answer_pattern for rules in manifest.protocol.tasks.values()):
                _try_patterns(run, PATTERN_SECONDS + sum(member.file_size for member in archive.infolist()) // 10**6)
            results[run.id] = _score(run, runner)
        for manifest in manifests:
            runs.save_manifest(store, manifest)
    except BaseException:
        with suppress(StoreError):
            delete_runs(store, run_ids)
        raise
    if new:
        imported = f"run {run_ids[0]}" if len(new) == 1 else f"{len(new)} runs"
        log.info("Imported %s. The store's own runs use neither the bundle's rows nor its answers.", imported)
    for bundled, result in zip(new, results.values(), strict=True):
        _warn_of_other_scores(bundled.header, result)
    return results


def _warn_of_other_scores(header: Header, result: RunResult) -> None:
    here = scores_of(result)
    for name, scores in header.scores.items():
        for metric in scores.keys() & here.get(name, {}).keys():
            if scores[metric] != here[name][metric]:
                words = "The bundle states %.4f as the %s of %s, but its answers give %.4f here."
                log.warning(words, scores[metric], metric, name, here[name][metric])


def _score(run: Run, runner: Runner) -> RunResult:
    with runner.attempt(replace(run, resume_verb="rescore"), "rescore", is_recorded=False) as attempt:
        attempt.evaluate_selection(attempt.first_selection())
        result = attempt.merge()
        _check_not_stopped(runner)
        if not result.complete:
            raise BadBundleError("it lacks answers to some of its rows")
        publish_report(run, result, attempt.control)
    return result


def _try_patterns(run: Run, seconds: int) -> None:
    """Score a run once in another process, since a regular expression can run for years and cannot be interrupted."""
    command = [sys.executable, "-P", "-m", __name__]
    trial = subprocess.run(command, input=pickle.dumps((run, seconds)), capture_output=True, check=False)
    if trial.returncode == -signal.SIGALRM:
        raise BadBundleError(f"its protocol's answer_regex takes over the limit of {seconds} s")
    if trial.returncode:
        raise BadBundleError("its replies could not be read by its protocol's answer_regex")


def _score_before_the_alarm(run: Run, seconds: int) -> None:
    signal.alarm(seconds)
    for shards in Prompts(run).by_partition(shards_of(run.manifest)).values():
        score_stored(run, shards, on_damage="raise")


@contextmanager
def _local_copy(file: str) -> Iterator[Path]:
    if "://" not in file:
        path = Path(file).expanduser()
        if not path.exists():
            raise InputError(f"{file} does not exist")
        yield path
        return
    folder, _, name = file.rpartition("/")
    with TemporaryDirectory(prefix="rolleval-") as scratch:
        path = Path(scratch, "bundle")
        with Store(folder).open(name) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target, 8 << 20)
        yield path


if __name__ == "__main__":
    _score_before_the_alarm(*pickle.load(sys.stdin.buffer))
