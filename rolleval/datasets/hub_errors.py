"""Turn whatever goes wrong at a hub into one message, which names the ways around it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rolleval.config import Hub
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.hub_retries import HUB_TITLES, HubOutage, has_answered, outage_of, status_of
from rolleval.errors import HubUnavailableError, InputError, RollevalError
from rolleval.text import duration, excerpt

_TOKEN_VARIABLES: dict[Hub, str] = {"huggingface": "HF_TOKEN", "modelscope": "MODELSCOPE_API_TOKEN"}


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
