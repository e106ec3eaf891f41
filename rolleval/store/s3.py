"""Set up the S3 client, find out what a bucket can do, and tell which of its errors may pass."""

import errno
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import fsspec

from rolleval.errors import StoreError
from rolleval.text import excerpt

log = logging.getLogger(__name__)

PERMISSIONS = {
    # Without the right to list, AWS denies access to a missing object instead of saying that it is missing.
    "read": "s3:GetObject and s3:ListBucket",
    "list": "s3:ListBucket",
    "write": "s3:PutObject (and, to replace a file at some providers, s3:DeleteObject)",
    "delete": "s3:DeleteObject",
}
"""These are the permissions that each kind of request needs."""

_MOST_DELETIONS = 1000

# All processes write the same file, so that probes never pile up. None deletes it, since another process would then
# see its create-only write succeed. A server checks the permission to delete a file even if that file is absent.
PROBE_FILE = ".probe"
_ABSENT_FILE = ".probe-absent"
_PROBE_CONTENT = b"rolleval writes this file to find out what the bucket can do.\n"

Retry = Callable[[Callable[[], Any]], Any]
"""A function that makes a request, and makes it again during an outage."""

_has_create_only_writes_by_uri: dict[str, bool] = {}
_lock = threading.Lock()


def client(**settings: str) -> Any:
    """Return an s3fs file system. `settings` are further fields of botocore's `Config`."""
    # s3fs and `StoreRetry` retry too, so botocore's retries are cut to keep a wrong address a matter of seconds.
    limits = {"connect_timeout": 5, "read_timeout": 30, "retries": {"total_max_attempts": 1}}
    config = {**limits, "max_pool_connections": 32, **settings}
    # With more than one stream for a file, s3fs asks for its size before every read.
    return fsspec.filesystem("s3", use_listings_cache=False, max_concurrency=1, config_kwargs=config)


def delete(filesystem: Any, root: str, paths: Sequence[str]) -> None:
    """Delete the objects at these paths under a URI. One that is gone already is no error."""
    # s3fs's own `rm` would take a path for a glob.
    bucket, _, prefix = f"{root}/".removeprefix("s3://").partition("/")
    for start in range(0, len(paths), _MOST_DELETIONS):
        objects = [{"Key": prefix + path} for path in paths[start : start + _MOST_DELETIONS]]
        try:
            reply = filesystem.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
        except OSError as error:
            if is_transient(error):
                raise
            # Some servers lack the request for several objects, or refuse the checksum that it always carries.
            for one in objects:
                with suppress(FileNotFoundError):
                    filesystem.call_s3("delete_object", Bucket=bucket, **one)
        else:
            refusals = [refusal for refusal in reply.get("Errors", ()) if refusal.get("Code") != "NoSuchKey"]
            if refusals:
                raise PermissionError(refusals[0].get("Message") or refusals[0].get("Code"))


def seconds_since_write(filesystem: Any, uri: str) -> float | None:
    """Return an object's age by the server's clock, or None if the server does not give its time."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    reply = filesystem.call_s3("head_object", Bucket=bucket, Key=key)
    now = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    if not now:
        return None
    return float(parsedate_to_datetime(now).timestamp() - reply["LastModified"].timestamp())


def status_of(error: Exception) -> int | None:
    """Return the HTTP status behind an error, or None if the server gave no answer."""
    response = _response_of(error)
    return None if response is None else int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))


def is_transient(error: Exception) -> bool:
    response = _response_of(error)
    if response is not None:
        status = status_of(error) or 500
        # A 501 says that the server lacks a feature, which no wait will change.
        is_server_fault = status >= 500 and status != 501
        return is_server_fault or status in (408, 409, 429) or response["Error"].get("Code") == "RequestTimeout"
    if isinstance(error, FileNotFoundError | FileExistsError | PermissionError | ValueError):
        return False
    # botocore has some thirty errors for a wrong set-up, with no common base but with these words in their names.
    is_setup = any(word in type(error).__name__ for word in ("Credential", "Profile", "Validation", "Config", "SSL"))
    return not is_setup and getattr(error, "errno", None) != errno.EINVAL


def _response_of(error: Exception) -> dict[str, Any] | None:
    # s3fs turns a server's answer into an `OSError`, and leaves botocore's error as its cause.
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else None


def check_bucket_once(uri: str, filesystem: Any, retry: Retry) -> bool:
    """Check a store unless this process has done so before, and return whether it has create-only writes."""
    with _lock:
        if uri not in _has_create_only_writes_by_uri:
            if not _takes_writes(uri, filesystem, retry):
                # A dry run or an audit may need no write. Any other command reports the refusal of its first one.
                return True
            _has_create_only_writes_by_uri[uri] = _has_create_only_writes(uri, filesystem, retry)
            _warn_if_deletes_fail(uri, filesystem, retry)
        return _has_create_only_writes_by_uri[uri]


def _takes_writes(uri: str, filesystem: Any, retry: Retry) -> bool:
    refusal = _refusal_of(retry, lambda: _write(filesystem, uri))
    if not refusal:
        return True
    # Servers refuse a checksum with all kinds of errors, so only a write without one tells the cause.
    if _refusal_of(retry, lambda: _write(client(request_checksum_calculation="when_required"), uri)):
        return False
    raise StoreError(
        f"{uri} refuses the checksums that the S3 client sends by default ({_reason(refusal)}), and takes writes "
        "without them. Set AWS_REQUEST_CHECKSUM_CALCULATION=when_required wherever rolleval runs."
    )


def _has_create_only_writes(uri: str, filesystem: Any, retry: Retry) -> bool:
    def is_overwritten() -> bool:
        try:
            _write(filesystem, uri, mode="create")
        except OSError as error:
            # A 409 is a conflict with another process's probe, which shows just as well that the condition is honoured.
            if status_of(error) in (409, 412):
                return False
            raise
        return True

    try:
        if not retry(is_overwritten):
            return True
        fault = "takes create-only writes for plain ones"
    except OSError as error:
        if is_transient(error):
            raise
        fault = f"refuses create-only writes ({_reason(error)})"
    log.warning(
        "%s %s. A plain run does not need them. Parts, rolls and forms write, wait and read back instead, so two that "
        "start together may on rare occasions not see each other. To rule that out, start one part before the others, "
        "and roll from one place only.",
        uri,
        fault,
    )
    return False


def _warn_if_deletes_fail(uri: str, filesystem: Any, retry: Retry) -> None:
    refusal = _refusal_of(retry, lambda: delete(filesystem, uri, [_ABSENT_FILE]))
    if not refusal:
        return
    # Some providers count the replacing of a file as a delete.
    if _refusal_of(retry, lambda: _write(filesystem, uri)):
        effect = "It also refuses to replace a file, so runs will fail here."
    else:
        effect = (
            "Runs work, but small files pile up, which slows later runs. "
            "`verify --repair` and building a snapshot over an earlier one will fail."
        )
    log.warning("%s refuses deletes (%s). %s To mend that, allow s3:DeleteObject.", uri, _reason(refusal), effect)


def _write(filesystem: Any, uri: str, mode: str = "overwrite") -> None:
    filesystem.pipe_file(f"{uri}/{PROBE_FILE}", _PROBE_CONTENT, mode=mode)


def _refusal_of(retry: Retry, request: Callable[[], None]) -> OSError | None:
    """Make a request, and return the error with which the server refused it. An outage is no refusal, and raises."""
    try:
        retry(request)
    except OSError as error:
        if is_transient(error):
            raise
        return error
    return None


def _reason(refusal: OSError) -> str:
    return excerpt(refusal.strerror or str(refusal), 150).rstrip(".")
