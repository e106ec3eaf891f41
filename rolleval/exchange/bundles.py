"""Export a run as a bundle, and add a bundle's run to a store, apart from all that the store's own runs use."""

import logging
import pickle
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rolleval.errors import InputError, RollevalError, StoreError
from rolleval.exchange.bundle_format import (
    RUN_FILE,
    BadBundleError,
    Header,
    read_header,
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


def export_bundle(run: Run, target: str) -> None:
    """Write a bundle to a file, to standard output for "-", or to S3."""
    if "://" not in target:
        with sink(target, "--output") as file:
            write_bundle(run, file)
        return
    folder, _, name = target.rpartition("/")
    store = Store(folder)
    with TemporaryDirectory(prefix="rolleval-") as scratch:
        path = Path(scratch, "bundle")
        export_bundle(run, str(path))
        store.put_file(name, path)


def is_bundle(file: str) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(Path(file).expanduser()) as archive:
        return RUN_FILE in archive.namelist()
    return False


def import_bundle(file: str, location: str, runner: Runner) -> RunResult:
    """Add a bundle's run to the store at `location`. One that the store has already is left as it is."""
    with ExitStack() as stack:
        path = stack.enter_context(_local_copy(file))
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{file} is not a bundle, or only part of one. Replies from elsewhere need the flags of their run, "
                "such as --model and --datasets"
            )
        stack.enter_context(_refusing_bad_content(file))
        archive = stack.enter_context(zipfile.ZipFile(path))
        header = read_header(archive, path.stat().st_size)
        manifest = header.manifest.model_copy(update={"bundled_scoring": header.scoring_id})
        check_definitions(manifest)
        store = open_store(location, create=True)

        def add() -> RunResult:
            with runner.exclusively(store, f"import-{manifest.run_id}", "the same bundle"):
                _check_not_stopped(runner)
                return _known_result(store, manifest) or _add(store, manifest, archive, header, runner)

        runner.begin_with("unpacking")
        return runner.supervise(add)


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
    log.info("The store already has run %s, and was not changed.", known.run_id)
    return result


def _taken(store: Store, manifest: Manifest, what: str) -> InputError:
    return InputError(
        f"the store has {what} under the id {manifest.run_id}. Import it into another store, or first: "
        f"{runs.command_for('delete', manifest.run_id, store.uri)}"
    )


def _add(store: Store, manifest: Manifest, archive: zipfile.ZipFile, header: Header, runner: Runner) -> RunResult:
    """Unpack and score a bundle. The manifest comes last, so that a kill leaves no run, and any other end no file."""
    delete_runs(store, [manifest.run_id])
    try:
        run = open_run(store, manifest)
        for _ in unpack(archive, header, run):
            _check_not_stopped(runner)
        if any(rules.answer_pattern for rules in manifest.protocol.tasks.values()):
            _try_patterns(run, PATTERN_SECONDS + sum(member.file_size for member in archive.infolist()) // 10**6)
        result = _score(run, runner)
        runs.save_manifest(store, manifest)
    except BaseException:
        with suppress(StoreError):
            delete_runs(store, [manifest.run_id])
        raise
    log.info("Imported run %s. The store's own runs use neither its rows nor its answers.", run.id)
    here = scores_of(result)
    for name, scores in header.scores.items():
        for metric in scores.keys() & here.get(name, {}).keys():
            if scores[metric] != here[name][metric]:
                words = "The bundle states %.4f as the %s of %s, but its answers give %.4f here."
                log.warning(words, scores[metric], metric, name, here[name][metric])
    return result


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
