"""Markdown, notebooks and MLflow."""

import re
from html import unescape

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import rolleval
from rolleval.report.tables import Line, Table, as_markdown
from testkit import servers
from tests.report.conftest import MARKUP
from tests.support import FULL, ROOT, missing_program, samples_of, write_jsonl

pytestmark = pytest.mark.slow

render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
PIECES = [*"\\`*_[]()<>|#!~&$@:-+=. a1", "](x)", "<b>", "&amp;", "http://a.b", "```", "\n"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).filter(str.strip))
def test_text_stays_text_in_markdown(text):
    html = render(as_markdown([Line(text), Table(["h"], [[text]])]))
    assert set(re.findall(r"<(\w+)", html)) - {"code"} == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert unescape(re.search("<td>(.*)</td>", html)[1]) == " ".join(text.split())


def test_markdown_and_a_notebook_have_the_tables(evaluate, cli, store):
    result = evaluate(model=MARKUP)
    acc = result.benchmarks[FULL].metrics["acc"]
    cell = f">{100 * acc.value:.1f} [{100 * acc.low:.1f}, {100 * acc.high:.1f}]</td>"
    markdown = cli("show", "latest", "--store", store, "--format", "markdown").stdout
    loaded = rolleval.load(store=store)
    for html in (render(markdown), loaded._repr_html_()):
        assert (cell in html, "<img" in html, "&lt;img" in html) == (True, False, True)
    assert str(store) not in markdown
    assert (loaded, loaded.samples().to_pylist()) == (result, samples_of(result))


def test_markdown_has_every_group_under_its_whole_name(evaluate, cli, store, tmp_path):
    topics = [f"a topic with a name that runs on, number {number}, and on beyond any column" for number in range(13)]
    rows = [{"question": f"{topic}?", "A": "yes", "B": "no", "answer": "A", "topic": topic} for topic in topics]
    evaluate(datasets="mine", data={"mine": write_jsonl(tmp_path / "mine.jsonl", rows)})
    markdown = cli("show", "latest", "--store", store, "--format", "markdown").stdout
    assert all(f"| {topic} | 1 |" in markdown for topic in topics)
    assert ("tokens in and" in markdown, "--price" in markdown, "--json" in markdown) == (True, False, False)


def test_mlflow_gets_settings_metrics_and_the_report_once(cli, prefect, flags, store, endpoint, monkeypatch):
    done = cli("run", *flags, "--mlflow")
    assert (done.returncode, "MLFLOW_TRACKING_URI" in done.stderr, endpoint.requests) == (2, True, 0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:hunter2@127.0.0.1:9")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    done = cli("run", *flags, "--mlflow")
    assert (done.returncode, "--mlflow" in done.stderr, "hunter2" in done.stderr) == (0, True, False)
    program = ROOT / ".tools" / "mlflow" / "bin" / "mlflow"
    with servers.mlflow_server(program if program.exists() else missing_program("MLflow's server")) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        result = cli("run", *flags, "--mlflow", "--api-key=sk-secret", "--json").json()
        assert cli("report", "--store", store, "--mlflow").returncode == 0
        search = httpx.post(f"{url}/api/2.0/mlflow/runs/search", json={"experiment_ids": ["1"]})
        (run,) = search.json()["runs"]
        report = httpx.get(f"{url}/get-artifact", params={"run_id": run["info"]["run_id"], "path": "report.html"})
    metrics, params = ({own["key"]: own["value"] for own in run["data"][kind]} for kind in ("metrics", "params"))
    figures = result["benchmarks"][FULL]
    assert metrics[f"{FULL}/acc_low"] == figures["metrics"]["acc"]["low"]
    assert metrics[f"{FULL}/task/c/acc"] == figures["groups"]["task"]["c"]["metrics"]["acc"]["value"]
    assert (params["model"], params["max_tokens"], run["info"]["status"]) == ("m", "8192", "FINISHED")
    assert (result["run_id"] in report.text, "sk-secret" in search.text + report.text) == (True, False)
