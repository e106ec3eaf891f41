"""Whole-file reads and writes under one root, which is a folder or an S3 prefix."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
from pydantic import ValidationError

from rolleval.errors import InputError, RollevalError, StoreError
from rolleval.results import Record
from rolleval.text import excerpt

FORMAT_VERSION = 1

RecordT = TypeVar("RecordT", bound=Record)


def unique_name() -> str:
    """A name that sorts by time, to the millisecond, and that no other writer picks."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(3)}"


def absolute_location(location: str) -> str:
    """An absolute path or an `s3://` URI, which means the same from any working folder."""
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
    if not is_remote(location):
        return fsspec.filesystem("file")
    # s3fs retries too, so botocore's own retries are cut to keep an unreachable server a matter of seconds.
    limits = {"connect_timeout": 5, "read_timeout": 30, "retries": {"total_max_attempts": 1}}
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs={**limits, "max_pool_connections": 32})


def describe_failure(error: Exception, location: str) -> str:
    reason = excerpt(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    if is_remote(location):
        return f"{reason}. Check the bucket, AWS_ENDPOINT_URL and the AWS credentials"
    return reason


class Store:
    """Paths are relative to the root. A file appears whole or not at all."""

    def __init__(self, location: str) -> None:
        self.uri = absolute_location(location)
        self._fs = filesystem_of(self.uri)

    def locate(self, path: str) -> str:
        return f"{self.uri}/{path}"

    def put(self, path: str, content: bytes, *, only_if_absent: bool = False) -> None:
        with self._explained("write", path):
            try:
                if is_remote(self.uri):
                    self._fs.pipe_file(self.locate(path), content, mode="create" if only_if_absent else "overwrite")
                else:
                    _write_durably(Path(self.locate(path)), content, only_if_absent)
            except OSError:
                # Servers differ in how they refuse the loser of a race, so the outcome is what counts.
                if not (only_if_absent and self._fs.exists(self.locate(path))):
                    raise

    def get(self, path: str) -> bytes | None:
        with self._explained("read", path):
            try:
                return bytes(self._fs.cat_file(self.locate(path)))
            except FileNotFoundError:
                return None

    @contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        """For reading a few ranges of a large file."""
        with self._explained("read", path), self._fs.open(self.locate(path), cache_type="none") as file:
            yield file

    def list(self, folder: str) -> dict[str, int]:
        """The sizes of a folder's entries by name, sorted. A missing folder is an empty one."""
        with self._explained("list", folder):
            try:
                entries = self._fs.ls(self.locate(folder), detail=True)
            except FileNotFoundError:
                return {}
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}
        return {name: sizes[name] for name in sorted(sizes) if name and not name.startswith(".")}

    def has_bucket(self) -> bool:
        with self._explained("read", ""):
            return not is_remote(self.uri) or bool(self._fs.exists(self.uri.split("/")[2]))

    def put_record(self, path: str, record: Record) -> None:
        self.put(path, record.model_dump_json(indent=1).encode() + b"\n")

    def get_record(self, path: str, kind: type[RecordT]) -> RecordT | None:
        content = self.get(path)
        try:
            return None if content is None else kind.model_validate_json(content)
        except ValidationError as error:
            raise StoreError(f"{self.locate(path)} is damaged: {error.errors()[0]['msg']}") from None

    @contextmanager
    def _explained(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except RollevalError:
            raise
        except Exception as error:  # botocore's and aiohttp's errors share no narrower base
            reason = describe_failure(error, self.uri)
            raise StoreError(f"cannot {verb} {self.locate(path)}: {reason}") from error


def open_store(location: str, *, create: bool = False) -> Store:
    """Check the format version. Only `create` writes anything; a store that is absent reads as empty."""
    store = Store(location)
    content = store.get("format.json")
    if content is None:
        if create:
            store.put("format.json", json.dumps({"version": FORMAT_VERSION}).encode() + b"\n")
        elif not store.has_bucket():
            raise InputError(f"the bucket of {store.uri} does not exist")
        return store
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
    return store


def _write_durably(target: Path, content: bytes, only_if_absent: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (os.link if only_if_absent else os.replace)(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
