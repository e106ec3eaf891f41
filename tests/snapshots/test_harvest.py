import json
import shutil
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import pytest
from aiohttp import web

from rolleval.control import Stop
from rolleval.snapshots.arxiv import Arxiv
from rolleval.snapshots.harvesting import paragraphs_of
from testkit.arxiv import ArxivStandIn, Entry, latexml_page
from testkit.papers import paragraphs
from tests.support import FULL, missing_program, read_jsonl, toml

pytestmark = pytest.mark.slow

HOME_BUILT = "arxivrollbench_homebuilt"
CLOSED = "http://arxiv.org/licenses/nonexclusive-distrib/1.0/"
NOVEMBER = ["--from", "2025-11-01", "--until", "2025-11"]
LATEX = r"""\documentclass{article}\usepackage{amsmath}\title{Title}\author{Author}\begin{document}\maketitle
\begin{abstract}An abstract.\end{abstract}\section{Start}
As G\"odel et al.\ \cite{a} show in Fig.~\ref{f}, $x<\alpha$ holds.\footnote{A note.} It is \emph{good}.

We have \begin{equation}E=mc^2\end{equation} where $c$ is fast.
\begin{figure}\caption{A caption.}\label{f}\end{figure}
\begin{table}\begin{tabular}{p{3cm}}A cell.\end{tabular}\end{table}

BODY
\appendix\section{Acknowledgments and Disclosure of Funding} Thanks.
\begin{thebibliography}{9}\bibitem{a} A book.\end{thebibliography}\end{document}"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    shutil.which("latexmlc") or missing_program("LaTeXML")
    folder = tmp_path_factory.mktemp("latexml")
    return [latexml_page(LATEX.replace("BODY", "\n\n".join(paragraphs(seed, 10))), folder) for seed in "ab"]


@pytest.fixture
def arxiv(pages, monkeypatch):
    day, page = date(2025, 11, 10), pages[0]
    entries = [
        Entry("2511.00001", "cs.LG stat.ML", (date(2025, 11, 1),), page),
        Entry("2511.00002", "cs.CL", (date(2025, 11, 30), date(2026, 3, 1)), page),
        Entry("2401.00003", "cs.CL", (date(2024, 1, 5), day), page),
        Entry("2512.00004", "cs.CL", (date(2025, 12, 1),), page),
        Entry("2511.00005", "hep-th cs.IT", (day,), page, CLOSED),
        Entry("2511.00006", "q-fin.ST", (day,), page, None),
        Entry("2511.00007", "cs.AI", (day,), None),
        Entry("2511.00008", "cs.AI", (day,), b"<html><p class='ltx_p'>Conversion failed.</p></html>"),
        Entry("2511.00009", "cs.AI", (day,), page, is_deleted=True),
    ]
    with ArxivStandIn(entries) as stand_in:
        for name, value in stand_in.environment.items():
            monkeypatch.setenv(name, value)
        yield stand_in


def test_a_page_gives_its_running_text_with_tex(pages):
    start = ["As Gödel et al. [1] show in Fig. 1, $x<\\alpha$ holds. It is good.", "We have", "where $c$ is fast."]
    assert paragraphs_of(pages[0]) == [*start, *paragraphs("a", 10)]
    assert paragraphs_of(b"") == paragraphs_of(b"\xff\0<!-- -->") == []


def test_papers_are_taken_by_their_first_version_and_the_rest_are_counted(cli, arxiv, pages):
    found = cli("snapshot", "harvest", *NOVEMBER, "--output", "papers.jsonl", "--json").json()
    assert (found["listed"], found["skipped"]) == (6, {"no HTML version": 1, "too little text": 1})
    assert found["licences"] == {"CC BY 4.0": 2, "arXiv non-exclusive 1.0": 1, "unknown": 1}
    papers = {paper["id"]: paper for paper in read_jsonl("papers.jsonl")}
    assert list(papers["2511.00002"].items()) == [
        *{"id": "2511.00002", "title": "On 2511.00002 & more", "authors": ["Author One", "Author Two"]}.items(),
        *{"categories": ["cs.CL"], "date": "2025-11-30", "license": "CC BY 4.0"}.items(),
        ("paragraphs", paragraphs_of(pages[0])),
    ]
    asked = len(arxiv.requests)
    again = cli("snapshot", "harvest", *NOVEMBER, "--output", "papers.jsonl", "--open-licences", "--per-domain", 1)
    assert (len(read_jsonl("papers.jsonl")), len(arxiv.requests)) == (1, asked)
    assert "licence not open (2)" in again.stdout


def test_domains_go_by_the_primary_category_also_into_a_bucket(cli, arxiv, bucket):
    found = cli("snapshot", "harvest", *NOVEMBER, "--output", bucket, "--domains", "cs,q-fin,econ", "--json").json()
    assert (found["domains"], found["skipped"]["in another domain"]) == ({"cs": 2, "q_fin": 1}, 1)
    assert found["output"] == f"{bucket}/papers.jsonl"


def test_it_keeps_the_pace_and_obeys_retry_after(cli, arxiv, monkeypatch):
    monkeypatch.setenv("ROLLEVAL_ARXIV_PAUSE", "0.1")
    arxiv.fault = lambda _: web.Response(status=503, headers={"Retry-After": "1"}) if len(arxiv.requests) == 2 else None
    assert cli("snapshot", "harvest", *NOVEMBER, "--output", "out", "--json").json()["papers"] == 4
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(arxiv.requests)]
    assert (min(gaps) >= 0.1, gaps[1] >= 1, arxiv.requests[1][1]) == (True, True, arxiv.requests[2][1])
    monkeypatch.delenv("ROLLEVAL_ARXIV_HTML_URL")
    with Arxiv(Stop()) as unused:
        assert unused.pause == 3


def test_a_harvest_resumes_past_an_expired_token_and_fetches_no_page_twice(cli, arxiv):
    command = ["snapshot", "harvest", *NOVEMBER, "--output", "out", "--json"]
    pages_served = lambda: [path for _, path in arxiv.requests if path.startswith("/html/")]  # noqa: E731
    for fault in (
        lambda request: web.Response(status=500) if "resumptionToken" in request.query else None,
        lambda _: web.Response(status=403) if len(pages_served()) > 3 else None,
    ):
        arxiv.fault = fault
        done = cli(*command)
        assert (done.returncode, "Run the same command again" in done.stderr) == (1, True)
        arxiv.tokens.clear()
    arxiv.fault = lambda _: None
    assert (cli(*command).json()["papers"], len(pages_served()), len(set(pages_served()))) == (4, 7, 6)


def test_a_maintenance_page_is_not_kept_and_no_harvest_replaces_another(cli, arxiv, tmp_path):
    arxiv.fault = lambda request: web.Response(text="Back soon.") if request.path != "/oai" else None
    assert cli("snapshot", "harvest", *NOVEMBER, "--output", "out").returncode == 1
    arxiv.fault = lambda _: None
    empty = cli("snapshot", "harvest", "--from", "2020-01", "--until", "2020-01", "--output", "out")
    assert (empty.returncode, "lists none" in empty.stderr, (tmp_path / "out/papers.jsonl").exists()) == (
        1,
        True,
        False,
    )
    assert cli("snapshot", "harvest", *NOVEMBER, "--output", "out", "--json").json()["papers"] == 4
    other = cli("snapshot", "harvest", "--from", "2025-12", "--until", "2025-12", "--output", "out")
    assert (other.returncode, "has the papers of 2025-11-01 to 2025-11-30" in other.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--from", "2025-12", "--until", "2025-11", "--output", "out"], "--from 2025-12-01 is after --until"),
        (["--from", "2025-02-30", "--until", "2025-11", "--output", "out"], "--from must be a day"),
        ([*NOVEMBER, "--output", "out", "--domains", "biology"], "--domains has 'biology'"),
        ([*NOVEMBER, "--output", "mine.jsonl"], "mine.jsonl exists already"),
    ],
)
def test_bad_input_asks_nothing(cli, arxiv, tmp_path, flags, message):
    (tmp_path / "mine.jsonl").write_text("Mine.")
    done = cli("snapshot", "harvest", *flags)
    assert (done.returncode, message in done.stderr, arxiv.requests) == (2, True, [])


def test_a_roll_builds_each_finished_month_once(cli, prefect, arxiv, pages, endpoint, rows, store, tmp_path):
    today = datetime.now(UTC).date()
    last = today.replace(day=1) - timedelta(days=1)
    earlier = last.replace(day=1) - timedelta(days=1)
    arxiv.entries = [
        Entry(f"{day:%y%m}.00001", "cs.LG", (day,), page)
        for day, page in zip((earlier, last, today), (*pages, pages[0]), strict=True)
    ]
    models = [{"model": "a", "cutoff": f"{earlier:%Y-%m}"}, {"model": "b", "datasets": [HOME_BUILT]}]
    settings = {"store": store, "datasets": [FULL], "data": {FULL: rows}, "api_url": endpoint.url, "models": models}
    (tmp_path / "team.toml").write_text(
        toml(settings | {"settle": "0s", "snapshot": {"from": str(earlier), "lag": "0d"}})
    )
    arxiv.fault = lambda request: web.Response(status=403) if f"{last:%y%m}." in request.path else None
    first = cli("roll", "team.toml", "--json").json()
    assert [failure.split(":")[0] for failure in first["failures"]] == [f"snapshot {last:%Ym%m}"]
    arxiv.fault = lambda _: None
    second = cli("roll", "team.toml", "--json").json()
    months = [json.loads(path.read_text()) for path in sorted(store.glob("snapshots/team/rows/*/manifest.json"))]
    assert [month["release"] for month in months] == [f"{earlier:%Ym%m}", f"{last:%Ym%m}"]
    asked = [[model["asked"] for model in roll["models"]] for roll in (first, second)]
    assert asked == [[60 + months[0]["rows"], months[0]["rows"]], [months[1]["rows"]] * 2]
    result = cli("show", second["models"][0]["run_id"], "--store", store, "--json").json()["benchmarks"]
    assert (result[FULL]["rows"], result[HOME_BUILT]["cutoff_gap"]["cutoff"]) == (60, str(earlier))
    assert "Home-built snapshot" in (store / "leaderboards" / "team" / "leaderboard.md").read_text()
    before = len(arxiv.requests)
    assert ("Nothing is new." in cli("roll", "team.toml").stdout, len(arxiv.requests)) == (True, before)
    assert cli("verify", "--store", store).returncode == 0
