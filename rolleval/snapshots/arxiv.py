"""List arXiv's papers through OAI-PMH and fetch them, at the pace that its terms and its robots.txt allow.

Each page of a listing is stored, so that it can resume.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from datetime import UTC, date, datetime
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import httpx2
from lxml import etree

from rolleval.control import Stop
from rolleval.errors import InputError, RollevalError
from rolleval.models.responses import retry_after
from rolleval.processes.children import HOST
from rolleval.results import Record
from rolleval.snapshots.papers import DOMAINS, UNKNOWN_LICENCE, Paper
from rolleval.snapshots.settings import ANNOUNCED_WITHIN, HarvestSettings
from rolleval.store.files import Store
from rolleval.store.manifest import digest_of
from rolleval.text import duration, excerpt

log = logging.getLogger(__name__)

PAUSE_SECONDS = 3.0
"""arXiv's terms ask for this pause between any two requests."""
PAGE_PAUSE_SECONDS = 15.0
"""This is the `Crawl-delay` in the robots.txt of arxiv.org, which serves the papers' pages."""

_OAI_URL = "https://oaipmh.arxiv.org/oai"
_HTML_URL = "https://arxiv.org/html"
_TRIES = 5
_MOST_WAITS = 50
_MOST_REDIRECTS = 5
_LONGEST_WAIT_SECONDS = 6 * 3600
_MOST_BYTES = 64 << 20

_ID = re.compile(r"\d{4}\.\d{4,5}|[a-z-]{2,12}(\.[A-Z]{2})?/\d{7}")

_Entry = dict[str, Any]


class HarvestStoppedError(RollevalError):
    """The harvest ended early. What it fetched is kept, and the same command goes on from there."""


class UnavailableError(HarvestStoppedError):
    """One URL keeps failing, though other URLs may still work."""


class Arxiv(ExitStack):
    def __init__(self, stop: Stop) -> None:
        super().__init__()
        self.oai_url = os.environ.get("ROLLEVAL_ARXIV_OAI_URL", _OAI_URL).rstrip("/")
        self.html_url = os.environ.get("ROLLEVAL_ARXIV_HTML_URL", _HTML_URL).rstrip("/")
        self.pause = PAUSE_SECONDS
        self.page_pause = PAGE_PAUSE_SECONDS
        if {urlsplit(url).hostname for url in (self.oai_url, self.html_url)} == {HOST}:
            self.pause = _pause_for_local_mirror(PAUSE_SECONDS)
            self.page_pause = _pause_for_local_mirror(PAGE_PAUSE_SECONDS)
        self._stop = stop
        self._next_request_at = 0.0
        agent = {"User-Agent": f"rolleval/{version('rolleval')}"}
        self._client = self.enter_context(
            httpx2.Client(headers=agent, timeout=180, limits=httpx2.Limits(max_connections=1))
        )

    def get(self, url: str, query: Mapping[str, str] | None = None) -> bytes | None:
        """Fetch a URL, with retries and redirects. Return None if its status is 404 or 410."""
        failures = 0
        waits = 0
        redirects = 0
        pause = self.pause if url == self.oai_url else self.page_pause
        while True:
            try:
                response, content = self._get_after_pause(url, query, pause)
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                problem = excerpt(str(error) or type(error).__name__, 200)
            else:
                status = response.status_code
                problem = f"status {response.status_code}"
                if status == 200:
                    return content
                if status in (404, 410):
                    return None
                if response.next_request and redirects < _MOST_REDIRECTS:
                    redirects += 1
                    url = str(response.next_request.url)
                    query = None
                    continue
                if status in (401, 403):
                    raise HarvestStoppedError(f"{url} refuses this machine ({problem})")
                seconds = retry_after(response.headers)
                if seconds is not None:
                    waits = waits + 1
                    if waits > _MOST_WAITS or seconds > _LONGEST_WAIT_SECONDS:
                        raise HarvestStoppedError(f"{url} asks to come back in {duration(seconds)}")
                    log.info("arXiv asks to wait %s.", duration(seconds))
                    self._next_request_at = max(self._next_request_at, time.monotonic() + seconds)
                    continue
            failures = failures + 1
            if failures == _TRIES:
                raise UnavailableError(f"{url} failed {_TRIES} times: {problem}")
            self._next_request_at = time.monotonic() + pause * 2**failures

    def _get_after_pause(
        self, url: str, query: Mapping[str, str] | None, pause: float
    ) -> tuple[httpx2.Response, bytes]:
        """Wait out the pause that the last request left, and leave `pause` for the next."""
        if self._stop.wait(max(0.0, self._next_request_at - time.monotonic())):
            raise HarvestStoppedError(self._stop.reason)
        content = bytearray()
        try:
            with self._client.stream("GET", url, params=query) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > _MOST_BYTES:
                        raise UnavailableError(f"{url} is larger than {_MOST_BYTES >> 20} MB")
                return response, bytes(content)
        finally:
            self._next_request_at = time.monotonic() + pause


def _pause_for_local_mirror(usual: float) -> float:
    """Read the pause from the environment, since a mirror on this machine may be asked faster than arXiv."""
    try:
        pause = float(os.environ.get("ROLLEVAL_ARXIV_PAUSE", usual))
        if 0 <= pause < 3600:
            return pause
    except ValueError:
        pass
    raise InputError("ROLLEVAL_ARXIV_PAUSE must be a number of seconds")


class _Page(Record):
    entries: list[_Entry]
    token: str


class _ExpiredTokenError(Exception):
    pass


def listed_papers(arxiv: Arxiv, work: Store, settings: HarvestSettings) -> list[Paper]:
    """List the window's papers, without their text.

    Two formats are read: only `arXivRaw` has each version's date, while `arXiv` has the licence and each author.
    """
    entries: dict[str, _Entry] = {}
    sets = [None] if len(settings.domains) == len(DOMAINS) else [name.replace("_", "-") for name in settings.domains]
    for name in sets:
        found = {
            entry["id"]: entry
            for entry in _entries(arxiv, work, settings, "arXivRaw", name, lambda xml: _entry_in_window(xml, settings))
        }
        if not found:
            continue
        for entry in _entries(arxiv, work, settings, "arXiv", name, lambda xml: _credits(xml, found)):  # noqa: B023
            found.get(entry["id"], {}).update(entry)
        entries |= found
    return [Paper(**entry, paragraphs=[]) for entry in entries.values()]


def _entries(
    arxiv: Arxiv,
    work: Store,
    settings: HarvestSettings,
    prefix: str,
    set_name: str | None,
    read: Callable[[etree._Element], _Entry | None],
) -> Iterator[_Entry]:
    # The query has no `until`, which goes by a record's last change and would drop every paper revised since.
    first_query = {"metadataPrefix": prefix, "from": str(settings.first), **({"set": set_name} if set_name else {})}
    # Until a window's last papers are announced, its stored listing is reused only on the same day.
    as_of = min(datetime.now(UTC).date(), min(settings.last, date.max - ANNOUNCED_WITHIN) + ANNOUNCED_WITHIN)
    folder = f"listings/{digest_of([first_query, str(settings.last), str(as_of), arxiv.oai_url])}"
    query = first_query
    tokens: set[str] = set()
    has_restarted = False
    for number in count(1):
        path = f"{folder}/{number:06d}.json"
        page = work.get_record(path, _Page)
        if not page:
            try:
                page = _fetch(arxiv, query, read)
            except _ExpiredTokenError:
                if has_restarted:
                    raise HarvestStoppedError(f"{arxiv.oai_url} refuses its own resumption tokens") from None
                log.info("The listing's token has expired, so it starts over.")
                page = _fetch(arxiv, first_query, read)
                has_restarted = True
                tokens.clear()
            if page.token in tokens:
                raise HarvestStoppedError(f"{arxiv.oai_url} gives the same page again and again")
            tokens.add(page.token)
            work.put_record(path, page)
            log.info("Listed page %d of %s (%s).", number, set_name or "all domains", prefix)
        yield from page.entries
        if not page.token:
            return
        query = {"resumptionToken": page.token}


def _fetch(arxiv: Arxiv, query: dict[str, str], read: Callable[[etree._Element], _Entry | None]) -> _Page:
    content = arxiv.get(arxiv.oai_url, {"verb": "ListRecords", **query})
    try:
        root = etree.fromstring(content or b"", etree.XMLParser(resolve_entities=False, no_network=True))
    except etree.XMLSyntaxError as error:
        raise HarvestStoppedError(f"{arxiv.oai_url} did not answer in OAI-PMH: {excerpt(str(error), 200)}") from None
    refusal = root.find("{*}error")
    if refusal is not None:
        code = refusal.get("code")
        if code == "noRecordsMatch":
            return _Page(entries=[], token="")
        if code == "badResumptionToken" and "resumptionToken" in query:
            raise _ExpiredTokenError
        raise HarvestStoppedError(f"{arxiv.oai_url} says {excerpt(f'{code}: {refusal.text}', 200)}")
    records = root.find("{*}ListRecords")
    if records is None:
        raise HarvestStoppedError(f"{arxiv.oai_url} did not answer in OAI-PMH: it has no ListRecords")
    # A deleted record has no metadata.
    entries = (read(metadata) for metadata in records.iterfind("{*}record/{*}metadata/*"))
    return _Page(entries=[entry for entry in entries if entry], token=_text(records, "resumptionToken"))


def _entry_in_window(metadata: etree._Element, settings: HarvestSettings) -> _Entry | None:
    try:
        submitted = min(
            parsedate_to_datetime(_text(version, "date")).date() for version in metadata.iterfind("{*}version")
        )
    except ValueError:
        log.warning("The record %s has no readable date, and is left out.", excerpt(_text(metadata, "id"), 40))
        return None
    if not (settings.first <= submitted <= settings.last and _ID.fullmatch(_text(metadata, "id"))):
        return None
    return {
        "id": _text(metadata, "id"),
        "title": _text(metadata, "title"),
        "authors": [_text(metadata, "authors")],
        "categories": _text(metadata, "categories").split(),
        "date": str(submitted),
        "license": licence_of(_text(metadata, "license")),
    }


def _credits(metadata: etree._Element, wanted: dict[str, _Entry]) -> _Entry | None:
    paper_id = _text(metadata, "id")
    if paper_id not in wanted:
        return None
    people = metadata.iterfind("{*}authors/{*}author")
    authors = [
        " ".join(filter(None, (_text(who, part) for part in ("forenames", "keyname", "suffix")))) for who in people
    ]
    licence = _text(metadata, "license")
    return {
        "id": paper_id,
        **({"authors": authors} if authors else {}),
        **({"license": licence_of(licence)} if licence else {}),
    }


def licence_of(url: str) -> str:
    address = re.sub(r"^https?://(www\.)?", "", url).rstrip("/")
    match = re.fullmatch(r"creativecommons\.org/licenses/(by[a-z-]*)/(\d\.\d)", address)
    if match:
        return f"CC {match[1].upper()} {match[2]}"
    names = {
        "creativecommons.org/publicdomain/zero/1.0": "CC0 1.0",
        "creativecommons.org/licenses/publicdomain": "public domain",
        "arxiv.org/licenses/nonexclusive-distrib/1.0": "arXiv non-exclusive 1.0",
    }
    return names.get(address, url or UNKNOWN_LICENCE)


def _text(parent: etree._Element, name: str) -> str:
    return " ".join((parent.findtext(f"{{*}}{name}") or "").split())
