"""Choose among the listed papers, extract their text from LaTeXML's HTML, and write `papers.jsonl`."""

import logging
import os
import re
import time
from collections import Counter
from datetime import UTC, date, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from lxml import etree, html

from rolleval.control import Stop
from rolleval.datasets.seeded import number_from
from rolleval.errors import InputError
from rolleval.results import Record
from rolleval.snapshots.arxiv import Arxiv, HarvestStoppedError, UnavailableError, listed_papers
from rolleval.snapshots.papers import OPEN_LICENCES, Paper
from rolleval.snapshots.settings import HarvestSettings
from rolleval.store.files import Store, absolute_location
from rolleval.store.manifest import digest_of
from rolleval.text import counted, duration, tallied

log = logging.getLogger(__name__)

FILE_NAME = "papers.jsonl"

_LEAST_CHARS = 1000
_MOST_CHARS = 1_500_000
_MOST_FAILURES_IN_A_ROW = 3
_REPORT_SECONDS = 15

_NOT_RUNNING_TEXT = {
    *("ltx_bibliography", "ltx_figure", "ltx_table", "ltx_tabular", "ltx_float", "ltx_listing", "ltx_picture"),
    *("ltx_note", "ltx_authors", "ltx_abstract", "ltx_keywords", "ltx_classification", "ltx_acknowledgements"),
}
_BACK_MATTER = re.compile(r"acknowledge?ments?\b.*|funding|references|bibliography|(\w+ )?paper checklist", re.I)
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\u2061\u2062\u2063\ufeff"))


class HarvestResult(Record):
    output: str
    listed: int
    """This many papers were first submitted in the window."""
    papers: int
    domains: dict[str, int]
    licences: dict[str, int]
    skipped: dict[str, int]
    """The skipped papers are counted by reason. With `papers`, they add up to `listed`."""


class _Text(Record):
    paragraphs: list[str] | None
    """This is None if arXiv had no HTML version. It may have one on a later day."""
    fetched_on: date


def papers_file(location: str) -> str:
    location = absolute_location(location)
    is_file = location.lower().endswith((".jsonl", ".json", ".ndjson", ".parquet")) or os.path.isfile(location)  # noqa: PTH113
    return location if is_file else f"{location}/{FILE_NAME}"


def work_folder(output: str) -> Store:
    folder, _, name = papers_file(output).rpartition("/")
    return Store(f"{folder}/.{name}.harvest")


def harvest(settings: HarvestSettings, output: str, stop: Stop) -> HarvestResult:
    folder, _, name = papers_file(output).rpartition("/")
    if not name.lower().endswith(".jsonl"):
        raise InputError(f"--output takes a folder or a .jsonl file, not {name}")
    if settings.first > min(settings.last, datetime.now(UTC).date()):
        raise InputError(f"--from {settings.first} is after {'--until' if settings.first > settings.last else 'today'}")
    destination = Store(folder or "/")
    work = work_folder(output)
    window = f"{settings.first} to {settings.last}".encode()
    earlier = work.get("window")
    if earlier != window:
        if name in destination.list(""):
            origin = f"has the papers of {earlier.decode(errors='replace')}" if earlier else "exists already"
            raise InputError(f"{destination.locate(name)} {origin}. Move it, or give another --output")
        work.put("window", window)
    with Arxiv(stop) as arxiv, TemporaryDirectory(prefix="rolleval-") as scratch:
        listed = listed_papers(arxiv, work, settings)
        picker = _Picker(arxiv, work, settings, listed)
        draft = Path(scratch, name)
        with draft.open("w", encoding="utf-8") as file:
            for paper in picker.candidates:
                with_text = picker.take(paper)
                if with_text:
                    print(with_text.model_dump_json(), file=file)
        if not picker.domains:
            reasons = tallied(picker.skipped) or "arXiv lists none in the window"
            raise HarvestStoppedError(f"there is no paper to write: {reasons}")
        destination.put_file(name, draft)
    return HarvestResult(
        output=destination.locate(name),
        listed=len(listed),
        papers=picker.domains.total(),
        domains=dict(sorted(picker.domains.items())),
        licences=dict(picker.licences.most_common()),
        skipped=dict(picker.skipped.most_common()),
    )


class _Picker:
    def __init__(self, arxiv: Arxiv, work: Store, settings: HarvestSettings, listed: list[Paper]) -> None:
        self._arxiv = arxiv
        self._work = work
        self._settings = settings
        self.domains: Counter[str] = Counter()
        self.licences: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.candidates: list[Paper] = []
        # Sorted by hash, a domain's first papers are a random sample of it, and a larger sample includes them.
        for paper in sorted(listed, key=lambda paper: number_from(paper.id, 1 << 62)):
            if paper.domain not in settings.domains:
                self.skipped["in another domain"] += 1
            elif settings.open_licences and not OPEN_LICENCES.fullmatch(paper.license):
                self.skipped["licence not open"] += 1
            else:
                self.candidates.append(paper)
        sizes = Counter(paper.domain for paper in self.candidates).values()
        self._wanted = sum(min(size, settings.per_domain or size) for size in sizes)
        self._failures = 0
        self._reported = time.monotonic()
        log.info("%s in the window. Fetching up to %s.", counted(len(listed), "paper"), self._remaining())

    def take(self, paper: Paper) -> Paper | None:
        domain = paper.domain or ""
        if self.domains[domain] == self._settings.per_domain:
            self.skipped["beyond --per-domain"] += 1
            return None
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            have = counted(self.domains.total(), "paper")
            log.info("Have %s, and skipped %d. To go: up to %s.", have, self.skipped.total(), self._remaining())
        found = self._paragraphs_or_reason(paper)
        if isinstance(found, str):
            self.skipped[found] += 1
            return None
        self.domains[domain] += 1
        self.licences[paper.license] += 1
        return paper.model_copy(update={"paragraphs": found})

    def _remaining(self) -> str:
        left = self._wanted - self.domains.total()
        return f"{left:,}, which takes {duration(left * self._arxiv.page_pause)} or more"

    def _paragraphs_or_reason(self, paper: Paper) -> list[str] | str:
        """Return the paper's paragraphs, or the reason to skip the paper."""
        url = f"{self._arxiv.html_url}/{paper.id}"
        today = datetime.now(UTC).date()
        path = f"texts/{digest_of(url)}.json"
        text = self._work.get_record(path, _Text)
        if not text or (text.paragraphs is None and text.fetched_on < today):
            try:
                page = self._arxiv.get(url)
                if page is not None and b"ltx_" not in page:
                    raise UnavailableError(f"{url} is not a page of LaTeXML's")
            except UnavailableError as error:
                failures = self._failures + 1
                if failures == _MOST_FAILURES_IN_A_ROW:
                    raise HarvestStoppedError(f"{failures} pages in a row failed. The last: {error}") from None
                self._failures = failures
                return "page failed to load"
            self._failures = 0
            text = _Text(paragraphs=None if page is None else paragraphs_of(page), fetched_on=today)
            self._work.put_record(path, text)
        if text.paragraphs is None:
            return "no HTML version"
        size = sum(map(len, text.paragraphs))
        if size < _LEAST_CHARS:
            return "too little text"
        if size > _MOST_CHARS:
            return "too long"
        return text.paragraphs


def paragraphs_of(page: bytes) -> list[str]:
    """Return a page's paragraphs, with formulas as `$TeX$`.

    A displayed formula ends its paragraph, so the sentence around it stays in two pieces.
    """
    try:
        root = html.document_fromstring(page, html.HTMLParser(encoding="utf-8"))
    except etree.ParserError:
        return []
    for element in list(root.iter(etree.Element)):
        if element.getparent() is not None and _is_left_out(element):
            element.drop_tree()
    for formula in list(root.iter("math")):
        tex = re.sub(r"(?<!\\)%\n", "", formula.get("alttext", "\\?")).strip()
        formula.clear(keep_tail=True)
        formula.text = f"${tex}$"
    for line_break in root.iter("br"):
        line_break.text = " "
    texts = (node.text_content().translate(_INVISIBLE) for node in root.iter("p") if "ltx_p" in node.classes)
    return [" ".join(text.split()) for text in texts if text.strip()]


def _is_left_out(element: html.HtmlElement) -> bool:
    if element.tag == "section":
        words = element.xpath(
            "*[contains(@class, 'ltx_title')][1]//text()[not(ancestor::*[contains(@class, 'ltx_tag')])]"
        )
        if _BACK_MATTER.fullmatch(" ".join("".join(words).split()).rstrip(".:")):
            return True
    return element.tag in ("script", "style") or not _NOT_RUNNING_TEXT.isdisjoint(element.get("class", "").split())
