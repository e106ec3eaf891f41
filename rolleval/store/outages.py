"""Wait for an S3 server that is away, and not for one that has said no."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from rolleval.text import excerpt

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 180

# A server that has never answered more likely has a wrong address than an outage.
_FIRST_CONTACT_SECONDS = 2
_NOTICE_SECONDS = 3
_LONGEST_WAIT_SECONDS = 2.0

T = TypeVar("T")


class Patience:
    """Shared by a store's threads, so that one outage is waited for once and reported once."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._has_answered = False
        self._away_since: float | None = None
        self._has_warned = False

    def call(self, request: Callable[[], T]) -> T:
        wait, own_start = 0.05, time.monotonic()
        while True:
            try:
                outcome = request()
            except Exception as error:  # botocore's and aiohttp's errors share no narrower base
                if not _may_pass(error):
                    self._has_answered, self._away_since = True, None
                    raise
                since = self._away_since = self._away_since or time.monotonic()
                # Other threads' successes end an outage, but must not keep one failing request going for ever.
                away = time.monotonic() - min(since, own_start)
                if wait > 0.1 and away > (PATIENCE_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS):
                    raise
                if away > _NOTICE_SECONDS and self._has_answered and not self._has_warned:
                    self._has_warned = True
                    reason = excerpt(str(error), 200).rstrip(".")
                    log.warning("%s is away: %s. Waiting up to %d s for it.", self._uri, reason, PATIENCE_SECONDS)
                time.sleep(wait)
                wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
            else:
                self._has_answered, self._away_since, self._has_warned = True, None, False
                return outcome


def _may_pass(error: Exception) -> bool:
    """s3fs turns a server's answer into an `OSError`, and leaves botocore's error as its cause."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return bool(status >= 500 or status in (408, 409, 429) or response["Error"].get("Code") == "RequestTimeout")
    if isinstance(error, FileNotFoundError | FileExistsError | PermissionError | ValueError):
        return False
    is_setup = any(word in type(error).__name__ for word in ("Credential", "Profile", "Validation", "Config", "SSL"))
    return not is_setup and getattr(error, "errno", None) != errno.EINVAL
