"""Pack a run's replies into the zip file that MERA's site scores."""

import json
import logging
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from copy import copy
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from rolleval.advice import how_to_finish, option_name, option_with
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.mera import HARNESS_MAX_TOKENS
from rolleval.errors import InputError
from rolleval.results import RunResult
from rolleval.scoring.score_warnings import LOW_WELL_FORMED
from rolleval.scoring.thinking import reply_proper
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest
from rolleval.store.run_tables import sample_tables
from rolleval.store.runs import command_for

log = logging.getLogger(__name__)

_COLUMNS = ("benchmark", "repeat", "rotation", "rewording", "reply", "row_id", "status")


def write_submission(
    store: Store, manifest: Manifest, result: RunResult, sink: BinaryIO, add_to: Path | None = None
) -> None:
    tasks = _submitted_tasks(manifest, result)
    # The zip is built on disk, since the replies may not fit in memory, and the sink may be a pipe.
    with TemporaryDirectory(prefix="rolleval-") as folder, Path(folder, "submission.zip").open("w+b") as content:
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            inside = _copy_other_files(add_to, archive, tasks.values()) if add_to else PurePosixPath()
            for name, task in tasks.items():
                document = Path(folder, "document.json")
                _write_document(_entries(store, result, name), document)
                archive.write(document, str(inside / f"{task}.json"))
        content.seek(0)
        shutil.copyfileobj(content, sink)
    departures = list(_departures(manifest, result, tasks))
    if departures:
        log.warning(
            "The run departs from MERA's settings by %s. MERA asks its own prompts, 0-shot, at temperature 0 and with "
            "up to %s tokens, so this score may not compare with those on its leaderboard.",
            ", ".join(departures),
            f"{HARNESS_MAX_TOKENS:,}",
        )
    for name in tasks:
        well_formed = result.benchmarks[name].well_formed
        if well_formed is not None and well_formed < LOW_WELL_FORMED:
            shown = command_for("show", result.run_id, result.store)
            log.warning(
                "Only %.1f%% of the replies to %s are well formed. `%s` says why.", 100 * well_formed, name, shown
            )
    if not add_to:
        log.warning(
            "The zip holds only %s. MERA scores it, with 0 for every other task, but does not let it be published. "
            "--add-to FILE adds it to a submission that you have.",
            " and ".join(f"{task}.json" for task in tasks.values()),
        )


def _departures(manifest: Manifest, result: RunResult, benchmarks: Collection[str]) -> Iterator[str]:
    """Name what makes the submitted replies other than those that MERA's harness would have got.

    Further prompts, rotations and repeats are not among them, since their replies are not submitted.
    """
    settings = manifest.settings
    prompting = manifest.prompting
    if prompting.shots:
        yield option_with("shots", str(prompting.shots))
    if result.has_default_temperature:
        yield "the endpoint's own temperature"
    elif settings.temperature:
        yield option_with("temperature", f"{settings.temperature:g}")
    if settings.max_tokens != HARNESS_MAX_TOKENS:
        yield option_with("max_tokens", str(settings.max_tokens))
    if settings.thinking:
        yield option_with("thinking", settings.thinking)
    is_used = {
        "system_prompt": prompting.system_prompt,
        "extra_body": manifest.config["extra_body"],
        "constrain": settings.constrain,
        "completions": manifest.kind == "completion",
    }
    yield from (option_name(option) for option, value in is_used.items() if value)
    if any(manifest.protocol.rules_for(name).template for name in benchmarks):
        yield f"the prompt of the protocol {manifest.protocol.name}"
    if result.retry:
        yield "asking some rows again"


def _copy_other_files(path: Path, archive: zipfile.ZipFile, tasks: Collection[str]) -> PurePosixPath:
    """Copy a submission but for these tasks, and return the folder in it that holds its tasks."""
    ours = {f"{task}.json".lower() for task in tasks}
    folders: Counter[PurePosixPath] = Counter()
    try:
        with zipfile.ZipFile(path) as earlier:
            for entry in earlier.infolist():
                name = PurePosixPath(entry.filename)
                folders[name.parent] += name.suffix == ".json" and not name.name.startswith(".")
                if name.name.lower() in ours:
                    log.warning("%s replaces that of %s.", name.name, path)
                else:
                    with earlier.open(entry) as source, archive.open(copy(entry), "w") as target:
                        shutil.copyfileobj(source, target)
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(f"--add-to {path} is no zip that can be read: {getattr(error, 'strerror', error)}") from None
    if not folders.total():
        raise InputError(f"--add-to {path} is no submission: it holds no task's JSON file")
    return folders.most_common(1)[0][0]


def _entries(store: Store, result: RunResult, benchmark: str) -> Iterator[dict[str, Any]]:
    for table in sample_tables(store, result, _COLUMNS):
        if [table[name][0].as_py() for name in _COLUMNS[:4]] == [benchmark, 0, 0, 0]:
            for sample in table.to_pylist():
                reply = "" if sample["status"] == "rejected" else sample["reply"] or ""
                reply = reply_proper(reply, is_truncated=sample["status"] == "truncated")
                yield {"outputs": reply, "meta": {"id": sample["row_id"]}}


def _write_document(entries: Iterator[dict[str, Any]], path: Path) -> None:
    """Write what `json.dumps` makes of `{"data": {"test": entries}}` with an indent of 1, an entry at a time."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{\n "data": {\n  "test": [')
        for number, entry in enumerate(entries):
            text = "\n" + json.dumps(entry, ensure_ascii=False, indent=1)
            if number:
                file.write(",")
            file.write(text.replace("\n", "\n   "))
        file.write("\n  ]\n }\n}")


def _submitted_tasks(manifest: Manifest, result: RunResult) -> dict[str, str]:
    if result.method != "generate":
        raise InputError(f"a submission holds written replies, so it needs --method generate, not {result.method}")
    tasks = {}
    for selected in manifest.benchmarks:
        benchmark = benchmark_named(selected.name)
        if not benchmark.submission_name or benchmark.is_sample:
            continue
        if selected.split != "test":
            raise InputError(f"run {manifest.run_id} is of --split {selected.split}; a submission needs --split test")
        if (selected.sampled or selected.population) < sum(subset.rows for subset in selected.subsets):
            raise InputError(
                f"run {manifest.run_id} took only part of {selected.name}; a submission needs every row. "
                "Run again without --limit and --precision, which reuses these answers."
            )
        tasks[selected.name] = benchmark.submission_name
    if not tasks:
        raise InputError(f"run {manifest.run_id} has neither rubin nor newreasoning, so there is nothing to submit")
    if not result.complete:
        raise InputError(f"run {manifest.run_id} is incomplete, and so cannot be submitted. {how_to_finish(result)}")
    return tasks
