"""The errors that reach a user as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from shlex import quote


class RollevalError(Exception):
    """The base of rolleval's errors. The message names the cause and where it lies."""


class InputError(RollevalError):
    """A setting, a file, an API key or an address is wrong. Trying again unchanged will not help."""


class NoSuchRunError(InputError):
    """A store has no run by the given id or name."""


class HubUnavailableError(InputError):
    """A dataset hub stayed throttled, broken or out of reach. Unlike other input errors, this one may pass."""


class NotComparableError(InputError):
    """Two runs cannot be tested against each other."""

    def __init__(self, first_run_id: str, second_run_id: str, reason: str) -> None:
        super().__init__(first_run_id, second_run_id, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"runs {self.args[0]} and {self.args[1]} do not compare: {self.reason}"


class StoreError(RollevalError):
    """The store could not be read or written."""


class MissingFileError(StoreError):
    """A file that the store should hold is not there."""


class DamagedFileError(StoreError):
    """A file in the store was read whole, and its content is not what was written."""

    def __init__(self, location: str, reason: str, store: str = "STORE") -> None:
        super().__init__(location, reason, store)
        self.reason = reason

    def __str__(self) -> str:
        location, reason, store = self.args
        return f"{location} is damaged ({reason}); `rolleval verify --repair --store {quote(store)}` sets it aside"


class WorkerLostError(RollevalError):
    """A worker on a cluster, or its model server, has died. Another can take its work."""


def install_hint(extra: str) -> str:
    return f'In a clone of rolleval, run: pip install ".[{extra}]"'


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""
