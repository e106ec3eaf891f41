"""What checks have found: an API model's fingerprints, and in `audits/` whether a release's keys are inverted."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from rolleval.budget import Role
from rolleval.results import Record
from rolleval.store.answers import Partition
from rolleval.store.files import Store, name_after, unique_name

Verdict = Literal["new", "same", "vouched", "unknown", "changed"]


class ProbeReply(Record):
    """The reply to one of rolleval's own prompts."""

    text: str
    logprobs: list[dict[str, float]] = []
    """The likeliest tokens at each place of the reply, if the endpoint lists them."""
    tokens: list[str] = []
    """The token that was chosen at each of those places."""
    host: str | None = None
    """The provider that a router such as OpenRouter has passed the request to."""


class Fingerprint(Record):
    """What tells the model behind a name from another."""

    taken_at: int
    """In microseconds since 1970, UTC. It is 0 if a user has vouched for all earlier answers."""
    style: int = 0
    """The number of the first style of request that the endpoint accepted."""
    listing: dict[str, str] = {}
    """What `/models` says of the weights, such as their path."""
    served_names: list[str] = []
    replies: dict[str, list[ProbeReply]] = {}
    """The replies to each probe, by its prompt."""
    is_mixed: bool = False
    """Other weights have answered some rows before a check could show that, so no model gave all the answers."""


class CheckRecord(Record):
    """One attempt's check of one model."""

    role: Role
    attempt_started_at: int
    verdict: Verdict
    reason: str | None = None
    covers_since: int = 0
    """The verdict holds for the answers that arrived from this time on, in microseconds since 1970."""
    requests: int = 0
    dollars: float | None = None


class OutageNote(Record):
    """Says that an attempt has stored replies that came after an outage, when other weights may have taken over."""

    run_id: str
    attempt_started_at: int
    is_settled: bool = False
    """A check right after those replies has found the same model, or a user has vouched for it."""


def read_fingerprint(store: Store, partition: Partition) -> Fingerprint | None:
    return store.get_record(_fingerprint_path(partition), Fingerprint)


def save_fingerprint(store: Store, partition: Partition, fingerprint: Fingerprint) -> None:
    store.put_record(_fingerprint_path(partition), fingerprint)


def _fingerprint_path(partition: Partition) -> str:
    # Answers are reused only within one variant, so each variant may rest on other weights without harm.
    return f"answers/{partition.model}/fingerprint-{partition.variant}.json"


def save_outage_note(store: Store, partition: Partition, note: OutageNote) -> None:
    store.put_record(f"answers/{partition.model}/outage-{partition.variant}-{note.attempt_started_at}.json", note)


def unsettled_outages(store: Store, partition: Partition) -> list[OutageNote]:
    folder = f"answers/{partition.model}"
    names = (name for name in store.list(folder) if name.startswith(f"outage-{partition.variant}-"))
    notes = (store.get_record(f"{folder}/{name}", OutageNote) for name in names)
    return [note for note in notes if note and not note.is_settled]


def save_check(store: Store, run_id: str, check: CheckRecord) -> None:
    folder = f"runs/{run_id}/checks"
    store.put_record(f"{folder}/{name_after(store.list(folder))}.json", check)


def read_checks(store: Store, run_id: str, role: Role) -> list[CheckRecord]:
    """Return the checks of a run's model or judge, oldest first."""
    folder = f"runs/{run_id}/checks"
    checks = (store.get_record(f"{folder}/{name}", CheckRecord) for name in store.list(folder))
    return [check for check in checks if check and check.role == role]


class KeyCheck(Record):
    """Whether a model finds a release's sequencing passages likelier in the key's order or in its inverse."""

    release: str
    verdict: Literal["inverted", "sound", "unknown"]
    model: str
    rows: int
    """The number of rows that were asked. Only rows keyed BCA or CAB differ from their inverse."""
    with_key: int
    with_inverse: int
    p: float
    """A p-value that holds although the sampling stops as soon as it is small."""
    declares_sound_keys: bool
    """The rows that were asked say that their keys are sound, so the protocol `repaired` keeps them."""
    revisions: dict[str, str]
    """The revision of each subset that the rows were drawn from."""
    checked_at: datetime

    @property
    def contradicts_repair(self) -> bool:
        return self.verdict == ("inverted" if self.declares_sound_keys else "sound")

    @property
    def evidence(self) -> str:
        if self.verdict == "sound":
            return f"{self.model} preferred the key on {self.with_key:,} of {self.rows:,} rows"
        return f"{self.model} preferred the inverse of the key on {self.with_inverse:,} of {self.rows:,} rows"


def save_key_check(store: Store, check: KeyCheck) -> None:
    store.put_record(f"audits/{check.release}/{unique_name()}.json", check)


def find_key_check(store: Store, release: str, revisions: Mapping[str, str]) -> KeyCheck | None:
    """Return the newest check that drew on any of these subsets at these revisions, and a clear one before others."""
    stored = (store.get_record(f"audits/{release}/{name}", KeyCheck) for name in store.list(f"audits/{release}"))
    fitting = [check for check in stored if check and check.revisions.items() & revisions.items()]
    return max(fitting, key=lambda check: (check.verdict != "unknown", check.checked_at), default=None)
