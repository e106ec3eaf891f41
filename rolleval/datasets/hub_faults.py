"""Wait for a hub that is throttled, broken or away, and turn what still goes wrong into one message."""

import logging
import os
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from rolleval.config import Hub
from rolleval.datasets.benchmark import Benchmark
from rolleval.errors import HubUnavailableError, InputError, RollevalError
from rolleval.text import duration, excerpt

log = logging.getLogger(__name__)

T = TypeVar("T")

HUB_TITLES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}

THROTTLED_SECONDS = 660.0
"""How long one request is retried while the hub throttles. It covers two of Hugging Face's five-minute windows."""
OUTAGE_SECONDS = 120.0
"""How long one request is retried after a server error or a lost connection."""

# A hub that has never answered is more likely blocked on this network than down, so it gets less time.
_FIRST_CONTACT_SECONDS = 2.0
_BACKOFF = wait_exponential(max=30)
# The clients use three HTTP libraries between their releases, which have no common base but agree on these names.
_CONNECTION_ERRORS = {
    "ConnectionError",
    "NetworkError",
    "ProxyError",
    "RemoteProtocolError",
    "TimeoutError",
    "TimeoutException",
}

_hubs_that_answered: set[str] = set()

_TOKEN_VARIABLES: dict[Hub, str] = {"huggingface": "HF_TOKEN", "modelscope": "MODELSCOPE_API_TOKEN"}


class HubOutage(NamedTuple):
    """An outage is a failure that may pass. Its reason completes a sentence that begins with the hub's name."""

    reason: str
    status: int | None = None
    asked_seconds: float | None = None
    """This is the wait that the hub asked for, if it did."""


def call_with_retries(hub: str, what: str, request: Callable[[], T]) -> T:
    """Make a request to a hub, and make it again during an outage. If that lasts, the last error is raised."""

    def latest(state: RetryCallState) -> HubOutage:
        outage = outage_of(state.outcome.exception()) if state.outcome else None
        assert outage, "only an outage is retried"
        if outage.status:
            _hubs_that_answered.add(hub)
        return outage

    def patience(outage: HubOutage) -> float:
        if outage.status == 429 or outage.asked_seconds:
            return THROTTLED_SECONDS
        return OUTAGE_SECONDS if has_answered(hub) else _FIRST_CONTACT_SECONDS

    def wait(state: RetryCallState) -> float:
        return max(latest(state).asked_seconds or 0, _BACKOFF(state))

    def gives_up(state: RetryCallState) -> bool:
        return (state.seconds_since_start or 0) + state.upcoming_sleep > patience(latest(state))

    def announce(state: RetryCallState) -> None:
        if has_answered(hub):
            outage = latest(state)
            log.warning(
                "%s %s. Asking for %s again in %s, and for up to %s in all.",
                *(HUB_TITLES[hub], outage.reason, what, duration(state.upcoming_sleep), duration(patience(outage))),
            )

    is_outage = retry_if_exception(lambda error: outage_of(error) is not None)
    outcome = Retrying(retry=is_outage, wait=wait, stop=gives_up, before_sleep=announce, reraise=True)(request)
    _hubs_that_answered.add(hub)
    return outcome


def has_answered(hub: str) -> bool:
    return hub in _hubs_that_answered


def is_passing_status(status: int) -> bool:
    # A 501 says that a mirror lacks a route, which no wait will change.
    return status in (408, 429) or (status >= 500 and status != 501)


def outage_of(error: BaseException | None) -> HubOutage | None:
    """Describe a client's error if trying again may help. The clients wrap errors, so the causes count too."""
    causes = list(_causes(error))
    if any(_is_a_setting(cause) for cause in causes):
        return None
    for cause in causes:
        status = _own_status(cause)
        if status:
            if not is_passing_status(status):
                return None
            asked = _asked_seconds(status, getattr(getattr(cause, "response", None), "headers", {}))
            verb = "is limiting requests" if status == 429 else "has a fault"
            return HubOutage(f"{verb} (HTTP {status})", status, asked or getattr(cause, "retry_after", None))
        if any(kind.__name__ in _CONNECTION_ERRORS for kind in type(cause).__mro__):
            detail = excerpt(str(causes[-1]) or type(cause).__name__, 150).rstrip(".")
            return HubOutage(f"is out of reach ({detail})")
    return None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind a client's error, or None if the hub gave none."""
    return next(filter(None, map(_own_status, _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__ or error.__context__


def _is_a_setting(error: BaseException) -> bool:
    """Tell whether a failed connection is due to HF_HUB_OFFLINE, or to a certificate that this machine distrusts."""
    return isinstance(error, ssl.SSLCertVerificationError) or type(error).__name__ == "OfflineModeIsEnabled"


def _own_status(error: BaseException) -> int | None:
    # Once urllib3 has used up its own retries for ModelScope's client, only its message holds the status.
    spent = re.fullmatch(r"too many (\d{3}) error responses", str(getattr(error, "reason", "")))
    if spent:
        return int(spent[1])
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def _asked_seconds(status: int, headers: Mapping[str, str]) -> float | None:
    # Hugging Face sends RateLimit with every response, so it counts only when no request is left. Its time is rounded.
    spent = re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", headers.get("ratelimit", ""))
    if status == 429 and spent:
        return int(spent[1]) + 1
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", value):
        return float(value)
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


class NotOnHubError(InputError):
    """The hub does not show a repository that was asked for by its known name, without a listing."""


@contextmanager
def explain_hub_errors(hub: Hub, benchmark: Benchmark, what: str) -> Iterator[None]:
    try:
        yield
    except RollevalError:
        raise
    except Exception as error:  # Each client lets its HTTP library's errors through.
        failure = f"cannot get {what} from {HUB_TITLES[hub]}"
        ways_around = _ways_around(hub, benchmark)
        outage = outage_of(error)
        # A hub that has never answered is taken to be blocked or wrongly addressed, which the user has to mend.
        if outage and has_answered(hub):
            raise HubUnavailableError(f"{failure}: {_about_outage(hub, outage)} {ways_around}") from error
        status = status_of(error)
        if status in (401, 403):
            raise InputError(
                f"{failure}: it denies access (HTTP {status}). {_about_token(hub)} {ways_around}"
            ) from error
        raise InputError(f"{failure}: {excerpt(str(error) or repr(error), 300).rstrip('.')}. {ways_around}") from error


def _about_outage(hub: Hub, outage: HubOutage) -> str:
    when = f"in {duration(outage.asked_seconds)}, as it asks" if outage.asked_seconds else "later"
    advice = f"it {outage.reason}. Run the same command again {when}."
    if outage.status == 429 and hub == "huggingface" and not os.environ.get("HF_TOKEN"):
        return f"{advice} With HF_TOKEN set, the limit is your account's and not this address's."
    return advice


def _about_token(hub: Hub) -> str:
    variable = _TOKEN_VARIABLES[hub]
    if os.environ.get(variable):
        return f"{variable} is set: check that the token is valid, and that its account may read the dataset."
    return f"{variable} is not set: if the dataset is private or gated, set it to a token that may read it."


def _ways_around(hub: Hub, benchmark: Benchmark) -> str:
    other = next(name for name in HUB_TITLES if name != hub)
    other_hub = f"Try {HUB_TITLES[other]} with --hub {other}, or get"
    if not benchmark.layout.modelscope_repo:
        other_hub = "It has no known copy on ModelScope (--hub modelscope), so set HF_ENDPOINT to a mirror, or get"
    return f"{other_hub} the files another way and pass --data {benchmark.name}=PATH."
