"""Read and write whole files under one root, which is a folder or an S3 prefix."""

import copy
import gc
import json
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
from pydantic import ValidationError

from rolleval.errors import DamagedFileError, InputError, RollevalError, StoreError
from rolleval.results import Record
from rolleval.store import s3
from rolleval.text import excerpt

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STORE_RETRY_SECONDS = 180
"""How long a request to a remote store is retried during an outage."""
SETTLE_SECONDS = 2.0
"""How long a write that stands in for a create-only write waits for rival writes."""

# A server that has never answered more likely has a wrong address than an outage, so it gets less time.
_FIRST_CONTACT_SECONDS = 2
_NOTICE_SECONDS = 3
_LONGEST_WAIT_SECONDS = 2.0

IMPORTED = "imported"
"""This folder has the rows and the answers of each run that came in a bundle."""
_APART_FOR_AN_IMPORT = ("datasets", "answers", "batches", "audits", "damaged")

_NAME_FORMAT = "%Y%m%d-%H%M%S"

_UPLOAD_BYTES = 8 << 20
_MOST_GARBAGE_BYTES = 16 << 20

T = TypeVar("T")
RecordT = TypeVar("RecordT", bound=Record)


class Store:
    """The files under one root. Paths are relative to that root, and a file appears whole or not at all."""

    def __init__(self, location: str, imported_run: str | None = None) -> None:
        self.uri = absolute_location(location)
        self.imported_run = imported_run
        self.set_aside_paths: list[str] = []
        """The damaged files that this process has moved to `damaged/`."""
        self._is_remote = is_remote(self.uri)
        self._fs = filesystem_of(self.uri)
        self._retry = StoreRetry(self.uri)
        self._garbage_bytes = 0

    def __reduce__(self) -> tuple[type["Store"], tuple[str, str | None]]:
        """Pickle only the location, so that another process makes connections of its own."""
        return Store, (self.uri, self.imported_run)

    def as_seen_by(self, imported_run: str | None) -> "Store":
        """Return the store with an imported run's rows and answers in the place of its own, or with its own again.

        So all code can work on an imported run, and none can mix its answers with those of another.
        """
        if imported_run == self.imported_run:
            return self
        view = copy.copy(self)
        view.imported_run = imported_run
        return view

    def real_path(self, path: str) -> str:
        """Return where a file lies under the root."""
        if self.imported_run and path.partition("/")[0] in _APART_FOR_AN_IMPORT:
            return f"{IMPORTED}/{self.imported_run}/{path}"
        return path

    def locate(self, path: str) -> str:
        return f"{self.uri}/{self.real_path(path)}"

    def check_bucket(self) -> None:
        """Warn once of what a bucket lacks. Call this before any work is paid for."""
        self.has_create_only_writes()

    def has_create_only_writes(self) -> bool:
        """Tell whether only one of several writers can create a file. A process's first call checks a bucket."""
        with self._explained("write", s3.PROBE_FILE):
            return not self._is_remote or s3.check_bucket_once(self.uri, self._fs, self._retry.call)

    def put(self, path: str, content: bytes, *, only_if_absent: bool = False) -> None:
        """Write a file. `only_if_absent` keeps an existing one, so read the file back to see whose it is."""
        if only_if_absent and not self.has_create_only_writes():
            if self.get(path) is None:
                self.put(path, content)
            # Here the last of several writers wins, so the others' writes get time to land before anybody reads back.
            time.sleep(SETTLE_SECONDS)
            return

        def write() -> None:
            try:
                if self._is_remote:
                    self._fs.pipe_file(self.locate(path), content, mode="create" if only_if_absent else "overwrite")
                else:
                    _write_durably(Path(self.locate(path)), BytesIO(content), only_if_absent)
            except OSError:
                # Servers differ in how they refuse the loser of a race, so the outcome is what counts.
                if not (only_if_absent and self._fs.exists(self.locate(path))):
                    raise

        self._do("write", path, write)
        if self._is_remote:
            self._garbage_bytes += len(content)
        if self._garbage_bytes > _MOST_GARBAGE_BYTES:
            # The S3 client leaves each body in a reference cycle, and a run rarely triggers the garbage collector.
            self._garbage_bytes = 0
            gc.collect(1)

    def put_file(self, path: str, source: Path) -> None:
        """Copy a local file into the store without holding it in memory."""

        def write() -> None:
            if self._is_remote:
                self._fs.put_file(str(source), self.locate(path), chunksize=_UPLOAD_BYTES)
            else:
                with source.open("rb") as file:
                    _write_durably(Path(self.locate(path)), file, only_if_absent=False)

        self._do("write", path, write)

    def get(self, path: str) -> bytes | None:
        def read() -> bytes | None:
            try:
                return bytes(self._fs.cat_file(self.locate(path)))
            except FileNotFoundError:
                return None

        return self._do("read", path, read)

    def seconds_since_write(self, path: str) -> float | None:
        """Return a file's age by the store's own clock, whatever the clocks of its writer and of this machine say.

        A missing file has no age.
        """

        def age() -> float | None:
            try:
                if self._is_remote:
                    return s3.seconds_since_write(self._fs, self.locate(path))
                return _time_in(Path(self.uri)) - Path(self.locate(path)).stat().st_mtime
            except FileNotFoundError:
                return None

        return self._do("read", path, age)

    @contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        """Open a large file to read a few ranges of it. Unlike the other methods, this one does not retry."""
        with self._explained("read", path), self._fs.open(self.locate(path), cache_type="none") as file:
            yield file

    def delete(self, paths: Sequence[str]) -> None:
        """Delete files. One that is gone already is no error."""

        def remove() -> None:
            if self._is_remote:
                s3.delete(self._fs, self.uri, [self.real_path(path) for path in paths])
            else:
                for path in paths:
                    Path(self.locate(path)).unlink(missing_ok=True)

        if paths:
            self._do("delete", paths[0], remove)

    def delete_with_folders(self, paths: Sequence[str]) -> None:
        """Delete files, and the folders that this leaves empty. No process may be about to write into those."""
        self.delete(paths)
        if self._is_remote:
            return
        # The folders at the top stay, since any process may be about to write into them.
        folders = {folder for path in paths for folder in Path(self.real_path(path)).parents[:-2]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                Path(self.uri, folder).rmdir()

    def delete_empty_folders(self, top: str) -> None:
        if self._is_remote:
            return
        for folder, _, _ in os.walk(self.locate(top), topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    def set_aside(self, path: str, *, blank: bytes | None = None) -> None:
        """Move a damaged file to where nothing reads it, under a name that no `*.parquet` matches.

        `blank` is a sound file without data, which replaces the damaged one in a store that refuses deletes.
        """
        content = self.get(path)
        if content is not None and content != blank:
            self.put(f"damaged/{path}.damaged", content)
            try:
                self.delete([path])
            except StoreError:
                if blank is None:
                    raise
                self.put(path, blank)
            self.set_aside_paths.append(path)

    def list(self, folder: str) -> dict[str, int]:
        """Return the sizes of a folder's entries, sorted by name. A missing folder counts as an empty one."""

        def sizes_by_name() -> dict[str, int]:
            try:
                if not self._is_remote:
                    return _list_while_changing(Path(self.locate(folder)))
                entries = self._fs.ls(self.locate(folder), detail=True)
            except FileNotFoundError:
                return {}
            return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}

        sizes = self._do("list", folder, sizes_by_name)
        return {name: sizes[name] for name in sorted(sizes) if name and not name.startswith(".")}

    def walk(self) -> Sequence[str]:
        """Return the path of every file in the store, sorted."""
        return sorted(self.sizes(""))

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file under a folder, by its path in the store, sorted."""

        def find() -> dict[str, int]:
            if self._is_remote:
                entries = self._fs.find(self.locate(folder).rstrip("/"), detail=True)
                # Where a server keeps an empty folder, s3fs finds the folder itself.
                return {f"s3://{name}": entry["size"] for name, entry in entries.items() if entry["type"] == "file"}
            found = {}
            for parent, _, names in os.walk(self.locate(folder).rstrip("/")):
                for name in names:
                    # A live run renames and compacts its files meanwhile.
                    with suppress(FileNotFoundError):
                        found[f"{parent}/{name}"] = Path(parent, name).stat().st_size
            return found

        sizes = {name.removeprefix(f"{self.uri}/"): size for name, size in self._do("list", folder, find).items()}
        return {path: sizes[path] for path in sorted(sizes) if path.rpartition("/")[2][:1] not in (".", "")}

    def has_bucket(self) -> bool:
        return not self._is_remote or bool(self._do("read", "", lambda: self._fs.exists(self.uri.split("/")[2])))

    def put_record(self, path: str, record: Record) -> None:
        self.put(path, record.model_dump_json(indent=1).encode() + b"\n")

    def get_record(self, path: str, kind: type[RecordT]) -> RecordT | None:
        content = self.get(path)
        try:
            return None if content is None else kind.model_validate_json(content)
        except ValidationError as error:
            raise DamagedFileError(self.locate(path), error.errors()[0]["msg"], self.uri) from None

    def _do(self, verb: str, path: str, request: Callable[[], T]) -> T:
        with self._explained(verb, path):
            return self._retry.call(request) if self._is_remote else request()

    @contextmanager
    def _explained(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except RollevalError:
            raise
        except Exception as error:  # botocore's and aiohttp's errors share no narrower base
            reason = describe_failure(error, self.uri)
            if self._is_remote and isinstance(error, PermissionError):
                reason += f", which need {s3.PERMISSIONS[verb]} for this"
            raise StoreError(f"cannot {verb} {self.locate(path)}: {reason}") from error


def open_store(location: str, *, create: bool = False) -> Store:
    """Open a store and check its format version. An absent store reads as empty, and only `create` writes anything."""
    store = Store(location)
    content = store.get("format.json")
    if content is not None:
        _check_version(store, content)
    if create:
        store.check_bucket()
        if content is None:
            store.put("format.json", json.dumps({"version": FORMAT_VERSION}).encode() + b"\n")
    elif content is None and not store.has_bucket():
        raise InputError(f"the bucket of {store.uri} does not exist")
    return store


def _check_version(store: Store, content: bytes) -> None:
    try:
        version = json.loads(content)["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if type(version) is not int or version < 1:
        raise InputError(f"{store.locate('format.json')} does not give a rolleval store's format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the store at {store.uri} has format version {version}, which is newer than this rolleval "
            f"reads (up to {FORMAT_VERSION}). Upgrade rolleval; the store was not changed."
        )


def unique_name() -> str:
    """Make a name that sorts by time, to the millisecond, and that no other writer picks."""
    return _name_at(datetime.now(UTC))


def name_after(names: Iterable[str]) -> str:
    """Make a unique name that sorts after these unique names, even if a clock that is ahead has made them."""
    name = unique_name()
    for other in sorted(names, reverse=True):
        if other < name:
            break
        # A file that somebody else has put into the folder has no time in its name.
        with suppress(ValueError, OverflowError):
            second = datetime.strptime(other[: len("20240101-120000")], _NAME_FORMAT).replace(tzinfo=UTC)
            return _name_at(second + timedelta(seconds=1))
    return name


def _name_at(moment: datetime) -> str:
    return f"{moment:{_NAME_FORMAT}}-{moment.microsecond // 1000:03d}{secrets.token_hex(3)}"


def absolute_location(location: str) -> str:
    """Make a location an absolute path or an `s3://` URI, so that it means the same from any working folder."""
    scheme, separator, rest = location.partition("://")
    if not separator or scheme == "file":
        return str(Path(rest if separator else location).expanduser().absolute())
    if "@" in rest.partition("/")[0]:
        raise InputError("an S3 URI must hold no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if scheme.lower() != "s3" or not rest.strip("/"):
        raise InputError(f"{location.partition('?')[0]} is neither a local path nor a URI like s3://bucket/prefix")
    return f"s3://{rest.strip('/')}"


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def filesystem_of(location: str) -> Any:
    return s3.client() if is_remote(location) else fsspec.filesystem("file")


def describe_failure(error: Exception, location: str) -> str:
    reason = excerpt(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    if is_remote(location):
        return f"{reason}. Check the bucket, AWS_ENDPOINT_URL and the AWS credentials"
    return reason


class StoreRetry:
    """Retries requests to a remote store. All threads share it, so one outage is waited for and reported once."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._has_answered = False
        self._away_since: float | None = None
        self._has_warned = False

    def call(self, request: Callable[[], T]) -> T:
        wait = 0.05
        request_start = time.monotonic()
        while True:
            try:
                outcome = request()
            except Exception as error:  # botocore's and aiohttp's errors share no narrower base
                if not s3.is_transient(error):
                    self._has_answered = True
                    self._away_since = None
                    raise
                since = self._away_since or time.monotonic()
                self._away_since = since
                # Other threads' successes end an outage, but must not keep one failing request going for ever.
                away = time.monotonic() - min(since, request_start)
                if wait > 0.1 and away > (STORE_RETRY_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS):
                    raise
                if away > _NOTICE_SECONDS and self._has_answered and not self._has_warned:
                    self._has_warned = True
                    reason = excerpt(str(error), 200).rstrip(".")
                    log.warning("%s is away: %s. Waiting up to %d s for it.", self._uri, reason, STORE_RETRY_SECONDS)
                time.sleep(wait)
                wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
            else:
                self._has_answered = True
                self._away_since = None
                self._has_warned = False
                return outcome


def _time_in(folder: Path) -> float:
    """Return the time that a file written now would get. On a network's file system, that is the server's."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        # Somebody who may only read the store has no clock but their own.
        return time.time()


def _list_while_changing(folder: Path) -> dict[str, int]:
    """List a folder until two passes agree, since one can miss both a compacted file and those that it replaces."""
    earlier: set[str] | None = None
    while True:
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        if earlier is not None and earlier <= names:
            with suppress(FileNotFoundError):
                return {name: (folder / name).lstat().st_size for name in names}
        earlier = names


def _publish_if_absent(temporary: Path, target: Path) -> None:
    try:
        os.link(temporary, target)
    except FileExistsError:
        return
    except OSError:
        # The file system has no hard links, so the last of several writers wins, and is given time to do so.
        if not target.exists():
            temporary.replace(target)
        time.sleep(SETTLE_SECONDS)


def _write_durably(target: Path, content: BinaryIO, only_if_absent: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("wb") as file:
            shutil.copyfileobj(content, file, _UPLOAD_BYTES)
            file.flush()
            os.fsync(file.fileno())
        if only_if_absent:
            _publish_if_absent(temporary, target)
        else:
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
