"""Find out with a few requests what a bucket can do, and say once what follows from anything that it cannot."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from rolleval.errors import StoreError
from rolleval.store import s3
from rolleval.text import excerpt

log = logging.getLogger(__name__)

# All processes write the same file, so that probes never pile up. None deletes it, since another process would then
# see its create-only write succeed. A server checks the permission to delete a file even if that file is absent.
PROBE_FILE = ".probe"
_ABSENT_FILE = ".probe-absent"
_PROBE_CONTENT = b"rolleval writes this file to find out what the bucket can do.\n"

Retry = Callable[[Callable[[], Any]], Any]
"""A function that makes a request, and makes it again during an outage."""

_has_create_only_writes_by_uri: dict[str, bool] = {}
_lock = threading.Lock()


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
    if _refusal_of(retry, lambda: _write(s3.client(request_checksum_calculation="when_required"), uri)):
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
            if s3.status_of(error) in (409, 412):
                return False
            raise
        return True

    try:
        if not retry(is_overwritten):
            return True
        fault = "takes create-only writes for plain ones"
    except OSError as error:
        if s3.is_transient(error):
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
    refusal = _refusal_of(retry, lambda: s3.delete(filesystem, uri, [_ABSENT_FILE]))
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
        if s3.is_transient(error):
            raise
        return error
    return None


def _reason(refusal: OSError) -> str:
    return excerpt(refusal.strerror or str(refusal), 150).rstrip(".")
