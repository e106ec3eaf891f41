from datetime import date

import pytest

from rolleval.control import Stop
from rolleval.snapshots.arxiv import Arxiv
from testkit.arxiv import ArxivStandIn, Entry


def test_pages_are_15_s_apart_and_listings_3_s(monkeypatch):
    stop = Stop()
    waits = []
    monkeypatch.setattr(stop, "wait", waits.append)
    with ArxivStandIn([Entry("2511.00001", "cs.CL", (date(2025, 11, 1),), b"page")]) as server:
        for name in ("ROLLEVAL_ARXIV_OAI_URL", "ROLLEVAL_ARXIV_HTML_URL"):
            monkeypatch.setenv(name, server.environment[name])
        with Arxiv(stop) as arxiv:
            arxiv.get(arxiv.oai_url)
            arxiv.get(arxiv.oai_url)
            for paper in ("2511.00001", "no-such-paper", "2511.00001"):
                arxiv.get(f"{arxiv.html_url}/{paper}")
    assert waits == pytest.approx([0, 3, 3, 15, 15], abs=0.5)
