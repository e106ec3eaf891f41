"""A bundle: a run, or a card's runs, in a zip file with the rows and answers. docs/store.md describes it.

A bundle is untrusted. So it has no paths, no Parquet, no samples and no report: only three files of JSON for
each run, which are read line by line. The importing store writes its own files from them.
"""

import hashlib
import re
import stat
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BufferedReader
from itertools import groupby, islice
from operator import itemgetter
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar, cast

import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter, ValidationError

from rolleval.advice import command_in, how_to_finish
from rolleval.config import RunConfig, validated
from rolleval.datasets.benchmark import Row
from rolleval.datasets.pinning import StoredRow, pinned_rows, revision_bytes, to_stored_row
from rolleval.errors import InputError, MissingFileError
from rolleval.models.model import CacheKeys
from rolleval.pipeline.migration import migrated_run
from rolleval.pipeline.selection import first_stage
from rolleval.results import Record, RunResult
from rolleval.runs.prompts import shards_of
from rolleval.runs.run import Run, refuse_stated_secrets
from rolleval.scoring.judge import TRIES, VERDICTS_PREFIX, JudgePrompts
from rolleval.store import parquet
from rolleval.store.answer_files import AnswerFiles, StoredAnswers, answers_in, write_answers
from rolleval.store.answers import Answer, Partition, RetriedPrompt
from rolleval.store.datasets import rows_path
from rolleval.store.manifest import Card, Manifest, ModelRecord, PinnedSubset, SelectedBenchmark
from rolleval.store.run_tables import sample_tables, save_retried
from rolleval.text import byte_size, excerpt

T = TypeVar("T")

VERSION = 1

MOST_UNPACKED_BYTES = 20_000_000_000
MOST_EXPANSION = 100
"""A bundle may unpack to this many times its size, or to `ALWAYS_ALLOWED_BYTES` if that is more."""
ALWAYS_ALLOWED_BYTES = 200_000_000
MOST_LINE_BYTES = 32_000_000
MOST_SAMPLES = 10_000_000
MOST_SUBSETS = 2000
MOST_RUNS = 200

_MOST_ROWS_OF_A_FILE = 1000
_MOST_BYTES_OF_A_FILE = 2 * MOST_LINE_BYTES
_MOST_PLACEHOLDERS = 100
_MOST_TEMPLATE_CHARACTERS = 200_000

RUN_FILE = "run.json"
_ROWS_FILE = "rows.jsonl"
_ANSWERS_FILE = "answers.jsonl"
_FILES_OF_A_RUN = (RUN_FILE, _ROWS_FILE, _ANSWERS_FILE)

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{1,16}", re.ASCII)
_KEY = re.compile(r"[0-9a-f]{32}")
_FILE_NAME = re.compile(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,199}")

_DESCRIBING_OPTIONS = (
    *("model", "model_id", "name", "tag", "cutoff", "split", "limit", "precision", "method", "thinking"),
    *("temperature", "max_tokens", "extra_body", "completions", "bare_prompt", "constrain", "accept_failed"),
)
"""Only these options travel. Any other could name an address, a path, a command or a variable."""

_Role = Literal["model", "judge"]


class _Versioned(Record):
    bundle: int


class Header(_Versioned):
    """The content of `run.json`."""

    manifest: Manifest
    scoring_id: str
    """With the run's id, this tells whether two bundles are the same."""
    scores: dict[str, dict[str, float]]
    """What the sender's rolleval made of the answers, by benchmark and metric."""
    retried: dict[str, RetriedPrompt] = {}


class BundledRun(NamedTuple):
    folder: str
    """What the names of the run's files begin with."""
    header: Header


class _AnswerLine(NamedTuple):
    role: _Role
    family: str
    subset: str
    answer: Answer


class BadBundleError(ValueError):
    """A bundle breaks its format or a limit."""


def _weighting_in(table: object) -> object:
    return {key: table[key] for key in ("metric", "weight") if key in table} if isinstance(table, dict) else table


def _folder_of(number: int) -> str:
    """The first run's files lie at the top of the zip, the second's in `2/`, and so on."""
    return f"{number + 1}/" if number else ""


def _card_of(manifests: Sequence[Manifest]) -> Card | None:
    """Tie a bundle's runs to one another, and to no run of the store that imports them."""
    if len(manifests) == 1:
        return None
    return Card(models={one.run_id: _without_path(one.row or one.name or one.model.name) for one in manifests})


def _portable(manifest: Manifest, card: Card | None) -> Manifest:
    """Keep what fixes a run's prompts and scores, and drop every way to reach its models or its files."""
    options = {name: manifest.config[name] for name in _DESCRIBING_OPTIONS if name in manifest.config}
    options["model"] = _without_path(manifest.model.name)
    options |= manifest.prompting.model_dump()
    options |= {"datasets": [benchmark.name for benchmark in manifest.benchmarks], "store": "."}
    tables = manifest.config.get("benchmarks")
    if isinstance(tables, dict):
        options["benchmarks"] = {name: _weighting_in(table) for name, table in tables.items()}
    config = validated(RunConfig, options).model_dump(mode="json") | {"protocol": manifest.protocol.name}
    judge = manifest.marking.judge
    if judge:
        record = _unreachable(judge.model, "judge")
        of_judge = {"model": record.name, "api_url": None, "max_tokens": judge.settings.max_tokens}
        judge = judge.model_copy(update={"model": record, "config": of_judge})
    changes = {
        "model": _unreachable(manifest.model, "model"),
        "marking": manifest.marking.model_copy(update={"judge": judge}),
        "benchmarks": list(map(_without_folders, manifest.benchmarks)),
        "config": config,
        "sends_no_key": True,
        "pick_command": None,
        "card": card,
        "bundled_scoring": None,
    }
    return manifest.model_copy(update=changes)


def _without_path(location: str, kept_parts: int = 1) -> str:
    path = PurePosixPath(location)
    return "/".join(path.parts[1:][-kept_parts:]) if location.startswith(("/", "~/")) else location


def _without_folders(benchmark: SelectedBenchmark) -> SelectedBenchmark:
    def shortened(subset: PinnedSubset) -> PinnedSubset:
        origin = _without_path(subset.origin)
        folder = subset.origin.removesuffix(origin)
        warnings = tuple(warning.replace(folder, "") if len(folder) > 1 else warning for warning in subset.warnings)
        return subset.model_copy(update={"origin": origin, "warnings": warnings})

    shots = benchmark.shots and shortened(benchmark.shots)
    return benchmark.model_copy(update={"subsets": list(map(shortened, benchmark.subsets)), "shots": shots})


def _unreachable(model: ModelRecord, role: _Role) -> ModelRecord:
    """The identity stays, since the cache keys are made from it. Nothing is ever asked by an identity."""
    # A series keeps the folder above its checkpoints, which tells one training run from another.
    series = model.series and _without_path(model.series, 2)
    changes = {"name": _without_path(model.name), "series": series, "folder": role, "weights": None}
    return model.model_copy(update=changes)


def scores_of(result: RunResult) -> dict[str, dict[str, float]]:
    return {
        name: {metric: round(figure.value, 9) for metric, figure in figures.metrics.items() if figure}
        for name, figures in result.benchmarks.items()
    }


def write_bundle(runs: Sequence[Run], file: BinaryIO) -> None:
    runs = list(map(_checked_for_export, runs))
    card = _card_of([run.manifest for run in runs])
    headers = [_header_of(run, card) for run in runs]
    try:
        _check_manifests([header.manifest for header in headers])
    except BadBundleError as error:
        raise InputError(f"no store would import this bundle: {error}") from None
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        for number, (run, header) in enumerate(zip(runs, headers, strict=True)):
            members: dict[str, Iterable[Any]] = {
                RUN_FILE: [header.model_dump(mode="json")],
                _ROWS_FILE: (row._asdict() for row in _rows_of(run)),
                _ANSWERS_FILE: (line._asdict() | {"answer": line.answer._asdict()} for line in _answers_of(run)),
            }
            for name, records in members.items():
                with archive.open(_folder_of(number) + name, "w", force_zip64=True) as member:
                    lines = (orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)
                    for chunk in parquet.in_chunks(lines, len):
                        member.write(b"".join(chunk))


def _checked_for_export(run: Run) -> Run:
    result = run.result
    if not (result.complete and result.scoring_id):
        raise InputError(f"run {run.id} is incomplete, and a bundle holds only complete runs. {how_to_finish(result)}")
    # Earlier releases may have stored a key in a model's URL, or in a field of its requests.
    moved = migrated_run(run)
    if moved is not run and moved.result.scoring_id != result.scoring_id:
        raise InputError(f"the answers of run {run.id} have just moved within the store. Run the command again")
    refuse_stated_secrets(moved.config)
    return moved


def _header_of(run: Run, card: Card | None) -> Header:
    result = run.result
    assert result.scoring_id
    sizes = first_stage(run)
    changes = {
        "marking": run.scoring_config,
        "benchmarks": [b.model_copy(update={"sampled": sizes.get(b.name, b.sampled)}) for b in run.manifest.benchmarks],
        "config": run.manifest.config | {"accept_failed": result.accepts_failed},
    }
    return Header(
        bundle=VERSION,
        manifest=_portable(run.manifest.model_copy(update=changes), card),
        scoring_id=result.scoring_id,
        scores=scores_of(result),
        retried=dict(run.retried),
    )


def _pinned_subsets(manifest: Manifest) -> Iterator[tuple[str, PinnedSubset]]:
    """Go through the subsets and the shots, in the order of a bundle's rows, each with its benchmark's name."""
    for benchmark in manifest.benchmarks:
        for subset in filter(None, (*benchmark.subsets, benchmark.shots)):
            yield benchmark.name, subset


def _rows_of(run: Run) -> Iterator[Row]:
    """A subset travels whole, even under `--limit`, so that its revision can be checked."""
    for benchmark, subset in _pinned_subsets(run.manifest):
        yield from pinned_rows(run.store, benchmark, subset)


def _answers_of(run: Run) -> Iterator[_AnswerLine]:
    """Yield the answers that the run's samples name, and the verdicts on them. Other runs share their files."""
    families = {benchmark.name: benchmark.family for benchmark in run.manifest.benchmarks}
    wanted: dict[tuple[str, str], set[str]] = defaultdict(set)
    for table in sample_tables(run.store, run.result, ["benchmark", "subset", "answer_id"]):
        for benchmark, subset, answer_id in zip(*table.to_pydict().values(), strict=True):
            if answer_id:
                wanted[families[benchmark], subset].add(answer_id)
    keys = CacheKeys(run.model)
    for (family, subset), answer_ids in wanted.items():
        for answer in _answers_by_id(run, keys.partition(family, subset), answer_ids):
            yield _AnswerLine("model", family, subset, answer)
    if not run.judge:
        return
    verdicts = StoredAnswers(run.store, run.id, "raise")
    prompts = JudgePrompts(run, "raise", verdicts=verdicts)
    for partition, shards in prompts.by_partition(shards_of(run.manifest, first_stage(run))).items():
        for shard in shards:
            for answer in verdicts.load(partition, [prompt.key for prompt in prompts.each(shard)]).values():
                yield _AnswerLine("judge", shard.family, shard.subset, answer)


def _answers_by_id(run: Run, partition: Partition, answer_ids: set[str]) -> Iterator[Answer]:
    lacking = set(answer_ids)
    as_array = pa.array(answer_ids, pa.string())

    def wanted_in(table: pa.Table) -> list[Answer]:
        is_wanted = pc.and_(pc.is_in(table["answer_id"], as_array), pc.not_equal(table["outcome"], "discarded"))
        return list(answers_in(table, pc.indices_nonzero(is_wanted).to_numpy()))

    # Another process may compact the partition meanwhile, so it is listed again if answers are still lacking.
    for _ in range(3):
        files = AnswerFiles(run.store, partition, "raise")
        for path in files.sizes:
            with suppress(MissingFileError):
                for answer in files.read(path, Answer._fields, wanted_in) or ():
                    if answer.answer_id in lacking:
                        lacking.remove(answer.answer_id)
                        yield answer
        if not lacking:
            return
    check = command_in(run.store.uri, "verify")
    raise InputError(f"the store has lost {len(lacking):,} of the answers of run {run.id}. To see why: {check}")


def read_headers(archive: zipfile.ZipFile, packed_bytes: int) -> list[BundledRun]:
    """Check all that can be checked before anything is unpacked, and return the headers with portable manifests."""
    members = archive.infolist()
    folders = [_folder_of(number) for number in range(max(1, len(members) // len(_FILES_OF_A_RUN)))]
    expected = [folder + name for folder in folders for name in _FILES_OF_A_RUN]
    if sorted(member.filename for member in members) != sorted(expected):
        raise BadBundleError(f"it must hold just the files {RUN_FILE}, {_ROWS_FILE} and {_ANSWERS_FILE} of each run")
    for member in members:
        is_plain = stat.S_IFMT(member.external_attr >> 16) in (0, stat.S_IFREG)
        # Python bounds what it unpacks at a time only for these two methods.
        if not is_plain or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadBundleError(f"{member.filename} must be a plain file, stored or deflated")
    unpacked = sum(member.file_size for member in members)
    most = min(MOST_UNPACKED_BYTES, max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed_bytes))
    if unpacked > most:
        raise BadBundleError(f"it unpacks to {byte_size(unpacked)}, and the limit for its size is {byte_size(most)}")
    if sum(archive.getinfo(folder + RUN_FILE).file_size for folder in folders) > MOST_LINE_BYTES:
        raise BadBundleError(f"{RUN_FILE} is over the limit of {byte_size(MOST_LINE_BYTES)}")
    headers = [_read_header(archive, folder + RUN_FILE) for folder in folders]
    manifests = [header.manifest for header in headers]
    _check_manifests(manifests)
    card = _card_of(manifests)
    return [
        BundledRun(folder, header.model_copy(update={"manifest": _portable(header.manifest, card)}))
        for folder, header in zip(folders, headers, strict=True)
    ]


def _read_header(archive: zipfile.ZipFile, name: str) -> Header:
    with archive.open(name) as file:
        content = file.read(MOST_LINE_BYTES)
    if _parsed(TypeAdapter(_Versioned), content, name).bundle != VERSION:
        raise BadBundleError(f"it is not of version {VERSION}. If a newer rolleval has written it, upgrade")
    return _parsed(TypeAdapter(Header), content, name)


def _check_manifests(manifests: Sequence[Manifest]) -> None:
    if len(manifests) > MOST_RUNS:
        raise BadBundleError(f"it is over the limit of {MOST_RUNS} runs")
    if len({manifest.run_id for manifest in manifests}) < len(manifests):
        raise BadBundleError("it has two runs with one id")
    for manifest in manifests:
        _check_manifest(manifest)
    rows = sum(subset.rows for manifest in manifests for _, subset in _pinned_subsets(manifest))
    if max(rows, sum(map(_most_samples, manifests))) > MOST_SAMPLES:
        raise BadBundleError(f"it is over the limit of {MOST_SAMPLES:,} rows or samples")


def _check_manifest(manifest: Manifest) -> None:
    """Refuse names that are not safe in a path, and numbers that would make more work than the limits allow."""
    if not _RUN_ID.fullmatch(manifest.run_id):
        raise BadBundleError(f"{excerpt(manifest.run_id, 60)!r} is not a run's id")
    pinned = list(_pinned_subsets(manifest))
    if not 0 < len(pinned) <= MOST_SUBSETS:
        raise BadBundleError(f"a run must have from 1 to {MOST_SUBSETS:,} subsets")
    names = [name for benchmark in manifest.benchmarks for name in (benchmark.name, benchmark.family)]
    names += [name for _, subset in pinned for name in (subset.name, subset.revision)]
    for name in names:
        if not _FILE_NAME.fullmatch(name):
            raise BadBundleError(f"{excerpt(name, 60)!r} cannot be the name of a file")
    if not all(0 < rows <= _MOST_ROWS_OF_A_FILE for _, subset in pinned for rows in subset.part_rows):
        raise BadBundleError(f"a file of rows must have from 1 to {_MOST_ROWS_OF_A_FILE:,} of them")
    for benchmark in manifest.benchmarks:
        if not _selects_its_own_rows(benchmark):
            raise BadBundleError(f"it selects rows that {benchmark.name} does not have")
    templates = [text for rules in manifest.protocol.tasks.values() for text in (rules.template, rules.text_template)]
    templates += [instruction for benchmark in manifest.benchmarks for instruction in benchmark.instructions]
    templates.append(manifest.marking.judge.prompt if manifest.marking.judge else None)
    if any(template.count("{") > _MOST_PLACEHOLDERS for template in templates if template):
        raise BadBundleError(f"a template is over the limit of {_MOST_PLACEHOLDERS} placeholders")
    if any(len(text) > _MOST_TEMPLATE_CHARACTERS for text in (*templates, manifest.prompting.system_prompt) if text):
        raise BadBundleError(f"a template or a system prompt is over {_MOST_TEMPLATE_CHARACTERS:,} characters")


def _most_samples(manifest: Manifest) -> int:
    asked = sum((b.sampled or b.population) * max(1, b.rotations) * b.rewordings for b in manifest.benchmarks)
    return asked * manifest.prompting.repeats


def _selects_its_own_rows(benchmark: SelectedBenchmark) -> bool:
    for subset in benchmark.subsets:
        bounds = [0, *(bound for span in subset.spans for bound in span), subset.rows]
        if bounds != sorted(bounds) or not 0 < subset.selected <= subset.rows:
            return False
    return bool(benchmark.subsets) and 0 <= (benchmark.sampled or 0) <= benchmark.population


def unpack(archive: zipfile.ZipFile, bundled: BundledRun, run: Run) -> Iterator[None]:
    """Write a bundle's rows and answers into the run's own part of a store. It yields wherever it may be stopped."""
    rows = _records(archive, bundled.folder + _ROWS_FILE, TypeAdapter(Row))
    for benchmark, subset in _pinned_subsets(run.manifest):
        content = hashlib.sha256()
        for number, count in enumerate(subset.part_rows):
            stored = _one_file_of(islice(rows, count))
            if len(stored) < count:
                raise BadBundleError(f"{_ROWS_FILE} lacks rows of {benchmark} {subset.name}")
            content.update(revision_bytes(stored))
            table = parquet.table_of(stored, parquet.ROWS)
            run.store.put(rows_path(benchmark, subset.revision, subset.name, number), parquet.encode(table))
            yield
        if content.hexdigest()[:16] != subset.revision:
            raise BadBundleError(f"its rows of {benchmark} {subset.name} are not those of their revision")
    if next(rows, None):
        raise BadBundleError(f"{_ROWS_FILE} has more rows than {RUN_FILE} says")

    partitions = _partitions(run)
    lines = _records(archive, bundled.folder + _ANSWERS_FILE, TypeAdapter(_AnswerLine))
    # A sample has one answer, and a verdict for each of the judge's tries.
    room = _most_samples(run.manifest) * (1 + TRIES)
    for place, of_partition in groupby(lines, key=itemgetter(0, 1, 2)):
        # Taking it out also refuses a partition that comes twice, which could make a file of every line.
        partition = partitions.pop(place, None)
        if not partition:
            raise BadBundleError(f"{_ANSWERS_FILE} has answers to {excerpt(place[2], 60)!r} out of place")
        for chunk in parquet.in_chunks((line.answer for line in of_partition), _size_in_memory):
            room -= len(chunk)
            if room < 0:
                raise BadBundleError(f"{_ANSWERS_FILE} has more answers than the run can have")
            if not all(_KEY.fullmatch(answer.key) for answer in chunk):
                raise BadBundleError(f"{_ANSWERS_FILE} has a key that is not 32 hex digits")
            write_answers(run.store, partition, chunk)
            yield
    if run.manifest.retry:
        save_retried(run.store, run.id, bundled.header.retried)


def _size_in_memory(answer: Answer) -> int:
    return sum(len(value) if isinstance(value, str) else 8 for value in answer)


def _one_file_of(rows: Iterable[Row]) -> list[StoredRow]:
    stored = []
    size = 0
    for row in rows:
        stored.append(to_stored_row(row))
        size += len(stored[-1].inputs) + len(stored[-1].meta) + len(row.instruction or "")
        if size > _MOST_BYTES_OF_A_FILE:
            raise BadBundleError(f"a file of rows is over the limit of {byte_size(_MOST_BYTES_OF_A_FILE)}")
    return stored


def _partitions(run: Run) -> dict[tuple[str, str, str], Partition]:
    """List the partitions that a bundle may have answers for, by role, family and subset."""
    partitions: dict[tuple[str, str, str], Partition] = {}
    for benchmark in run.manifest.benchmarks:
        for subset in benchmark.subsets:
            for model in run.models:
                family = VERDICTS_PREFIX + benchmark.family if model.role == "judge" else benchmark.family
                partitions[model.role, benchmark.family, subset.name] = CacheKeys(model).partition(family, subset.name)
    return partitions


def _records(archive: zipfile.ZipFile, name: str, kind: TypeAdapter[T]) -> Iterator[T]:
    with archive.open(name) as member, BufferedReader(cast(zipfile.ZipExtFile, member)) as file:
        for number, line in enumerate(iter(partial(file.readline, MOST_LINE_BYTES + 1), b""), 1):
            if len(line) > MOST_LINE_BYTES:
                raise BadBundleError(f"{name}, line {number} is over the limit of {byte_size(MOST_LINE_BYTES)}")
            yield _parsed(kind, line, f"{name}, line {number}")


def _parsed(kind: TypeAdapter[T], content: bytes, place: str) -> T:
    try:
        return kind.validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = excerpt(".".join(map(str, first["loc"])), 80)
        raise BadBundleError(": ".join(filter(None, [place, field, first["msg"]]))) from None
