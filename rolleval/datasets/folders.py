"""Find which files of a folder, an S3 prefix or a hub's repository hold which subset, and whether they are whole."""

import fcntl
import hashlib
import logging
import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from rolleval.datasets.benchmark import SHOTS_SPLIT, Benchmark
from rolleval.datasets.fields import fold
from rolleval.datasets.file_formats import ENDINGS, LocalFile, format_of
from rolleval.datasets.own.benchmark import OwnSet, is_a_split, names_a_split, shot_files
from rolleval.datasets.own.label_files import holds_labels, labels_beside
from rolleval.datasets.pinning import PROMPTS_FILE, Offer, Snapshot
from rolleval.errors import InputError, RollevalError
from rolleval.store.files import absolute_location, describe_failure, filesystem_of, is_remote
from rolleval.store.manifest import digest_of
from rolleval.text import counted, excerpt

log = logging.getLogger(__name__)

CARD_FILE = "README.md"
ON_THE_HUB = "hf://"

_MAX_FILES = 100_000
_MAX_CARD_BYTES = 1 << 20
_UNREAD_FORMATS = (".xlsx", ".xls", ".ods", ".gz", ".zst", ".zip")
_NOT_ROWS = {"dataset_meta", "dataset_info", "dataset_infos", "dataset_dict", "state", "manifest"}
_NOT_ROWS_EITHER = re.compile(r"(readme|licen[cs]e|requirements)\.txt|(cache-\w+|indices)\.arrow", re.I)
_LAST_RESORTS = (".arrow", ".txt")
"""In a folder, these count only if no other file holds rows, since they are mostly copies and notes."""
_TASK_FILE = "task.json"
_NUMBERED = re.compile(r"(.*?)_?(\d+)(?:_of_(\d+)\w*)?")

_Found = tuple[dict[str, list[str]], list[str]]
"""The files of each subset, and all the files that are there."""

_SECONDS_VARIABLE = "ROLLEVAL_SETTLE_SECONDS"
_USUAL_SECONDS = 2.0


def offer(benchmark: Benchmark, split: str, location: str, settle_seconds: float | None = None) -> Offer:
    """Offer the subsets at a location. With `settle_seconds`, a local file is refused while it is being written."""
    location = absolute_location(location)
    with _explained(location):
        is_file = filesystem_of(location).info(location)["type"] != "directory"
        root = location.rpartition("/")[0] if is_file else location
        find = _lone_file if is_file else _folder
        found, paths = find(benchmark, split, location)
    return _offer_of(
        root, found, lambda subset: files_to_read(benchmark, subset, root, found[subset], paths), settle_seconds
    )


def _offer_of(
    root: str, found: dict[str, list[str]], files_to_read: Callable[[str], list[str]], settle_seconds: float | None
) -> Offer:
    settling = None
    if settle_seconds is not None and not is_remote(root):
        settling = Settling((Path(root, path) for files in found.values() for path in files), settle_seconds)

    def snapshot(subset: str) -> Snapshot:
        def confirm() -> None:
            if settling:
                settling.check(Path(root, path) for path in found[subset])

        confirm()
        return replace(_snapshot(root, files_to_read(subset)), confirm=confirm)

    return {subset: partial(snapshot, subset) for subset in found}


def snapshot_of_shots(location: str, settle_seconds: float) -> Snapshot | None:
    """Find the shots of a user's set: in its folder, or beside a file or a folder that is named after a split."""
    location = absolute_location(location)
    parent, _, name = location.rpartition("/")
    grandparent, _, parent_name = parent.rpartition("/")
    is_file = format_of(PurePosixPath(name)) is not None
    may_be_shared = not is_file
    with _explained(location):
        if is_file and is_a_split(parent_name):
            root = grandparent
            scored = [f"{parent_name}/{name}"]
            paths = _paths_in_splits(root)
        elif is_file:
            root = parent
            scored = [name]
            paths = _names_in(root) if names_a_split(PurePosixPath(name).stem) else []
        elif is_a_split(name):
            root = parent
            paths = _paths_in_splits(root)
            scored = [path for path in paths if path.startswith(f"{name}/")]
        else:
            root = location
            filesystem_of(root).info(root)
            paths = _paths_in(root)
            scored = paths
            # RACE has `test/high/`. A folder with splits of its own is a whole set, wherever it lies.
            if is_a_split(parent_name) and not any(map(_is_of_a_split, paths)):
                root = grandparent
                scored = [f"{parent_name}/{name}/{path}" for path in paths]
                paths = _paths_in_splits(root)
                may_be_shared = False
    # A set may come in two formats, side by side.
    formats = {PurePosixPath(path).suffix for path in scored}
    alike = [path for path in paths if PurePosixPath(path).suffix in formats or holds_labels(path)]
    files, has_subjects = files_of_shots(root, scored, alike if is_file else paths, may_be_shared=may_be_shared)
    if not files:
        return None
    offered = _offer_of(root, {SHOTS_SPLIT: files}, lambda _: files + _prompts_beside(files[0], paths), settle_seconds)
    return replace(offered[SHOTS_SPLIT](), has_subject_files=has_subjects)


def _is_of_a_split(path: str) -> bool:
    return any(map(names_a_split, PurePosixPath(path).with_suffix("").parts))


def files_of_shots(
    root: str, scored_among: Sequence[str], paths: Sequence[str], *, may_be_shared: bool
) -> tuple[list[str], bool]:
    """Return the files of shots in order, and whether they are named after subjects."""
    subjects = shot_files(_data_paths(scored_among), _data_paths(paths), may_be_shared=may_be_shared)
    ordered = [path for subject, files in subjects.items() for path in _in_order(subject or "its shots", root, files)]
    return with_labels(ordered, paths), any(subjects)


def shots_beside(location: str) -> str:
    """Return the location of the shots: the folder of the file that `--data` names, or else the location itself."""
    location = absolute_location(location)
    is_file = format_of(PurePosixPath(location)) is not None
    return location.rpartition("/")[0] if is_file else location


def may_hold_rows(path: PurePosixPath) -> bool:
    """Tell whether a file may hold rows. Unreadable formats count too, so that leaving them out gets a warning."""
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)
    is_data = format_of(path) is not None or path.suffix.lower() in _UNREAD_FORMATS
    return not hidden and is_data and fold(path.stem) not in _NOT_ROWS and not _NOT_ROWS_EITHER.fullmatch(path.name)


def files_by_subset(
    benchmark: Benchmark, split: str, root: str, paths: Sequence[str], card: str | None = None
) -> dict[str, list[str]]:
    """Sort the `paths` under `root` into subsets: by a card's `configs`, or else by their names and the root's."""
    data_paths = _data_paths(paths)
    subjects = benchmark.layout.files_by_subject(root, data_paths)
    if subjects is not None:
        ordered: list[str] = []
        for name, files in subjects.items():
            ordered += _in_order(name or benchmark.name, root, files)
        return {benchmark.name: ordered} if ordered else {}
    found: dict[str, list[str]] = defaultdict(list)
    for config, patterns in _card_configs(card or "", split, f"{root}/{CARD_FILE}"):
        subset = benchmark.layout.subset_of(PurePosixPath(root, config, f"{split}.parquet"), split)
        if subset:
            found[subset] = [path for path in data_paths if any(fnmatchcase(path, glob) for glob in patterns)]
    if not any(found.values()):
        for path in data_paths:
            subset = benchmark.layout.subset_of(PurePosixPath(root, path), split)
            if subset:
                found[subset].append(path)
    return {subset: files for subset, files in sorted(found.items()) if files}


def files_to_read(benchmark: Benchmark, subset: str, root: str, files: list[str], paths: Sequence[str]) -> list[str]:
    """Return a subset's files in order, followed by any files of labels and of prompts.

    This is separate from `files_by_subset`, so that a subset whose pieces are still arriving holds up no other.
    """
    is_in_order = benchmark.layout.files_by_subject(root, []) is not None
    ordered = with_labels(files, paths) if is_in_order else _in_order(subset, root, files)
    return [*ordered, *_prompts_beside(files[0], paths)]


def with_labels(files: list[str], paths: Sequence[str]) -> list[str]:
    """Add the files of labels that stand beside the files of a user's set."""
    of_labels = list(filter(holds_labels, paths))
    of_rows = {*_data_paths(paths), *files} if of_labels else ()
    found = (labels_beside(file, of_labels, of_rows) for file in files)
    return [*files, *dict.fromkeys(filter(None, found))]


def _data_paths(paths: Iterable[str]) -> list[str]:
    readable = [path for path in paths if may_hold_rows(PurePosixPath(path)) and format_of(PurePosixPath(path))]
    of_rows = _without_notes_on_tasks(sorted(path for path in readable if not holds_labels(path)))
    usual = [path for path in of_rows if not path.lower().endswith(_LAST_RESORTS)]
    return usual or [path for path in of_rows if path.lower().endswith(_LAST_RESORTS[0])] or of_rows


def _without_notes_on_tasks(paths: list[str]) -> list[str]:
    """Leave out what BIG-bench keeps beside a task's rows: its `results`, and the `task.json` above subtasks."""
    tasks = [path.parent for path in map(PurePosixPath, paths) if path.name == _TASK_FILE]
    if not tasks:
        return paths
    above = {parent for task in tasks for parent in task.parents}
    results = {task / "results" for task in tasks}
    notes = {str(parent / _TASK_FILE) for parent in above}
    return [path for path in paths if path not in notes and PurePosixPath(path).parent not in results]


def _prompts_beside(file: str, paths: Iterable[str]) -> list[str]:
    """Find the file of prompts beside a file of rows, or one folder up, where a hub's layout keeps it."""
    folder = PurePosixPath(file).parent
    by_name = {path.lower(): path for path in paths}
    candidates = (by_name.get(str(parent / PROMPTS_FILE).lower()) for parent in (folder, folder.parent))
    return [path for path in candidates if path][:1]


def _in_order(subset: str, root: str, files: list[str]) -> list[str]:
    """Sort a subset's files. If there are several, they must be all the numbered pieces of one table."""
    # RACE has a numbered file for each passage.
    if all(re.search(r"(^|/)\d+\.txt$", file) for file in files):
        return files
    paths = [PurePosixPath(file) for file in files]
    matches = (_NUMBERED.fullmatch(fold(path.stem)) for path in paths)
    pieces = [match for match in matches if match]
    folders_and_formats = {(path.parent, path.suffix) for path in paths}
    names_and_totals = {(piece[1], piece[3]) for piece in pieces}
    is_one_table = len(pieces) == len(files) and len(folders_and_formats) == 1 and len(names_and_totals) == 1
    if len(files) > 1 and not is_one_table:
        raise InputError(f"{root} holds {subset} more than once: {files[0]} and {files[-1]}. Keep one.")
    if pieces and pieces[0][3] and int(pieces[0][3]) != len(files):
        raise InputError(f"{root}/{files[0]} is one of {int(pieces[0][3])} pieces, but {len(files)} are there")
    if len(files) == 1:
        return files
    return [file for _, file in sorted(zip((int(piece[2]) for piece in pieces), files, strict=True))]


def _card_configs(card: str, split: str, label: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each config in a dataset card, with the globs of its files for `split`."""
    front_matter = re.match(r"\ufeff?\s*---[ \t\r]*\n(.*?)\n---", card, re.DOTALL)
    if not front_matter:
        return
    try:
        for config in (yaml.safe_load(front_matter[1]) or {}).get("configs") or []:
            folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
            globs = _globs(config.get("data_files", "*"), split)
            yield str(config["config_name"]), [folder + glob.removeprefix("./") for glob in globs]
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{label}: cannot read the card's configs: {excerpt(repr(error), 200)}") from None


def _globs(data_files: Any, split: str) -> list[str]:
    if isinstance(data_files, str):
        # A bare path means the split `train`.
        return [data_files] if split == "train" else []
    if isinstance(data_files, list):
        return [glob for entry in data_files[:1000] for glob in _globs(entry, split)]
    paths = data_files["path"] if data_files.get("split") == split else data_files.get(split, [])
    return [paths] if isinstance(paths, str) else list(paths)


def _lone_file(benchmark: Benchmark, split: str, location: str) -> _Found:
    root, _, name = location.rpartition("/")
    if not format_of(PurePosixPath(name)):
        raise InputError(f"{location} must end in {ENDINGS}. Unpack an archive, and save a workbook as CSV")
    subset = benchmark.layout.lone_file_subset(PurePosixPath(location), split)
    if not subset:
        raise InputError(f"by its name, {location} holds no {_wanted(benchmark, split)}")
    beside = [PROMPTS_FILE] if filesystem_of(location).exists(f"{root}/{PROMPTS_FILE}") else []
    # One may be allowed to read a file, and not to list its folder.
    with suppress(PermissionError):
        beside += _names_in(root or "/") if isinstance(benchmark, OwnSet) else []
    return {subset: [name]}, beside


def _folder(benchmark: Benchmark, split: str, root: str) -> _Found:
    filesystem = filesystem_of(root)
    paths = _paths_in(root)
    card = None
    if CARD_FILE in paths:
        card = filesystem.cat_file(f"{root}/{CARD_FILE}", 0, _MAX_CARD_BYTES).decode(errors="replace")
    found = files_by_subset(benchmark, split, root, paths, card)
    used = {path for files in found.values() for path in files}
    unused = sorted(path for path in paths if path not in used and may_hold_rows(PurePosixPath(path)))
    names = excerpt(", ".join(unused[:4]) + (", …" if len(unused) > 4 else ""))
    if not found:
        raise InputError(f"{root} holds no {_wanted(benchmark, split)}" + (f" Found: {names}" if unused else ""))
    if unused and benchmark.layout.has_subsets:
        log.warning(
            "Left out %s, as the name or format is not that of a subset of %s: %s",
            counted(len(unused), "file"),
            benchmark.name,
            names,
        )
    texts = [path for path in unused if path.lower().endswith(".txt") and not holds_labels(path)]
    if texts and isinstance(benchmark, OwnSet) and not any(path.lower().endswith(".txt") for path in used):
        log.warning("Left out %s in %s. If it holds rows, rename it to .jsonl or .csv.", excerpt(texts[0]), root)
    if isinstance(benchmark, OwnSet):
        _warn_of_unused_labels(root, paths)
    return found, paths


def _warn_of_unused_labels(root: str, paths: Sequence[str]) -> None:
    """A subject such as `food_labels.csv` is named like a file of labels, and must not be left out in silence."""
    of_labels = [path for path in paths if holds_labels(path) and may_hold_rows(PurePosixPath(path))]
    used = with_labels(_data_paths(paths), paths) if of_labels else []
    unused = sorted(set(of_labels).difference(used))
    if unused:
        log.warning(
            "Left out %s in %s, as it is named like the labels of a file that is not there. The labels of valid.jsonl "
            "go in valid_labels.txt, and a file of questions must not have `labels` at either end of its name.",
            excerpt(unused[0]),
            root,
        )


def _paths_in(root: str) -> list[str]:
    if is_remote(root):
        return [f"s3://{path}".removeprefix(f"{root}/") for path in filesystem_of(root).find(root)]
    return list(_walk(Path(root)))


def _names_in(folder: str) -> list[str]:
    return [PurePosixPath(path).name for path in filesystem_of(folder).ls(folder, detail=False)]


def _paths_in_splits(root: str) -> list[str]:
    """List only the folders that are named after a split, since `root` may be a whole home folder."""
    return [f"{name}/{path}" for name in filter(is_a_split, _names_in(root)) for path in _paths_in(f"{root}/{name}")]


def _wanted(benchmark: Benchmark, split: str) -> str:
    which = f"rows of {benchmark.name}" + (f" for --split {split}" if len(benchmark.layout.splits) > 1 else "")
    return f"{which}. Expected {benchmark.layout.description}."


def _walk(root: Path) -> Iterator[str]:
    """List a folder's files. Links are followed, as hub caches are made of them, but only to the current snapshot."""
    seen = set()
    count = 0
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        seen.add(folder.resolve())
        folders[:] = [f for f in folders if not f.startswith(".") and (folder / f).resolve() not in seen]
        reference = folder.parent / "refs" / "main"
        if folder.name == "snapshots" and reference.is_file():
            folders[:] = [f for f in folders if f == reference.read_text().strip()]
        count += len(files)
        if count > _MAX_FILES:
            raise InputError(f"{root} holds more than {_MAX_FILES:,} files. Name the dataset's own folder.")
        yield from ((folder / file).relative_to(root).as_posix() for file in files)


def _snapshot(root: str, paths: list[str]) -> Snapshot:
    locations = [f"{root}/{path}" for path in paths]

    def download(scratch: Path) -> list[LocalFile]:
        if not is_remote(root):
            return [LocalFile(Path(location), location) for location in locations]
        files = [LocalFile(scratch / str(number), location) for number, location in enumerate(locations)]
        for file in files:
            with _explained(file.label):
                filesystem_of(root).get_file(file.label, str(file.path))
        return files

    return Snapshot(locations[0], digest_of([_fingerprint(location) for location in locations], 32), download)


def _fingerprint(location: str) -> str:
    with _explained(location):
        if is_remote(location):
            details = filesystem_of(location).info(location)
            return f"{details.get('ETag') or details['LastModified']} {details['size']}"
        if not Path(location).is_file():
            raise InputError(f"{location} is not a regular file")
        with Path(location).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except RollevalError:
        raise
    except FileNotFoundError:
        raise InputError(f"--data: {location} does not exist") from None
    except Exception as error:  # botocore's and aiohttp's errors share no narrower base
        raise InputError(f"--data: cannot read {location}: {describe_failure(error, location)}") from error


def usual_settle_seconds() -> float:
    """Return how long a file must be unchanged before a command reads it. A watch file has a setting of its own."""
    with suppress(ValueError):
        seconds = float(os.environ.get(_SECONDS_VARIABLE, _USUAL_SECONDS))
        if 0 <= seconds <= 3600:
            return seconds
    raise InputError(f"{_SECONDS_VARIABLE} must be a number of seconds, from 0 to 3600")


class Settling:
    """Waits until the newest of some files is `seconds` old. Those that change from now on are refused."""

    def __init__(self, paths: Iterable[Path], seconds: float) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        newest = max((stamp[1] for stamp in self._stamps.values() if stamp), default=0) / 1e9
        # Another machine's clock may date a file in the future.
        time.sleep(max(0.0, min(seconds, newest + seconds - time.time())))

    def check(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if _stamp(path) != self._stamps[path] or _is_open_for_writing(path):
                raise InputError(f"{path} is still being written. It can be read once its writer has closed it.")


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        details = path.stat()
        return details.st_size, details.st_mtime_ns
    return None


def _is_open_for_writing(path: Path) -> bool:
    """Ask Linux for a read lease, which it grants only if nobody has the file open to write. In doubt, say no."""
    if sys.platform != "linux":
        return False
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        # NFS refuses every lease with the same error, whether or not anyone has the file open.
        if os.major(os.fstat(file.fileno()).st_dev) == 0 and not _grants_leases(path.parent):
            return False
        return _refuses_lease(file.fileno())
    return False


def _grants_leases(folder: Path) -> bool:
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    kinds = {mount: kind for _, mount, kind, *_ in mounts if folder.resolve().is_relative_to(mount)}
    return kinds[max(kinds, key=len)] in ("tmpfs", "overlay", "btrfs", "zfs")


def _refuses_lease(descriptor: int) -> bool:
    # A writer that opens the file meanwhile makes Linux signal this process, and the default signal would end it.
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    return False
