"""An incomplete run has no score, and its rows without a reply are neither right nor wrong."""

import csv
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rolleval
from rolleval.report.viewer.sample_search import Query, SampleIndex, page_of
from rolleval.runs.run import open_run
from rolleval.store.files import open_store
from testkit.endpoint import StandIn, completion, error
from tests.support import write_jsonl, write_mera

ROWS = 20
ANSWERED = 5


@pytest.fixture
def settings(endpoint, tmp_path):
    """A set on which the endpoint's model is always right."""
    rows = [
        {"question": f"No. {number}?", "options": ["yes", "no"], "answer": "A", "topic": f"topic {number % 2}"}
        for number in range(ROWS)
    ]
    endpoint.behaviour = lambda call: completion("ANSWER: A", prompt=call.prompt)
    return {"datasets": ["mine"], "data": {"mine": write_jsonl(tmp_path / "mine.jsonl", rows)}}


def count_missing_rows_as_wrong(folder):
    """Rewrite a scoring as earlier releases stored it."""
    for path in folder.glob("samples-*.parquet"):
        samples = pq.read_table(path)
        position = samples.column_names.index("acc")
        pq.write_table(samples.set_column(position, "acc", samples["acc"].fill_null(0.0)), path)
    stored = json.loads((folder / "metrics.json").read_text())
    figures = stored["benchmarks"]["mine"]
    figures["acc_at_most"] = 1.0
    for group in [figures, *figures["groups"]["topic"].values()]:
        group["metrics"]["acc"] = {"value": ANSWERED / ROWS, "low": 0.11, "high": 0.47}
    (folder / "metrics.json").write_text(json.dumps(stored))


@pytest.fixture
def capped(evaluate, settings):
    result = evaluate(**settings, price="0,1e6", max_tokens=4, max_cost=3 * ANSWERED + 1)
    assert result.benchmarks["mine"].answered == ANSWERED
    return result


@pytest.fixture(params=["as stored today", "as stored earlier"])
def stored(request, capped, store):
    if request.param == "as stored earlier":
        count_missing_rows_as_wrong(store / "runs" / capped.run_id / "scores" / capped.scoring_id)
    return capped


def test_neither_the_result_nor_the_stored_files_have_a_score(capped, store):
    assert capped.benchmarks["mine"].metrics == {"acc": None}
    assert capped.benchmarks["mine"].partial.acc.value == 1
    folder = store / "runs" / capped.run_id / "scores" / capped.scoring_id
    assert json.loads((folder / "metrics.json").read_text())["benchmarks"]["mine"]["metrics"] == {"acc": None}
    samples = pa.concat_tables(map(pq.read_table, folder.glob("samples-*.parquet")))
    assert samples["acc"].drop_null().to_pylist() == [1] * ANSWERED


def test_no_command_gives_a_score(stored, cli, store):
    figures = cli("show", "latest", "--store", store, "--json").json()["benchmarks"]["mine"]
    assert figures["metrics"] == {"acc": None}
    assert [group["metrics"] for group in figures["groups"]["topic"].values()] == [{"acc": None}] * 2
    assert figures["acc_at_most"] is None
    assert figures["position_bias"] is None
    assert cli("runs", "--store", store, "--json").json()[0]["metrics"] == {"mine": {"acc": None}}
    assert cli("compare", "latest", "--store", store).returncode == 2
    audit = cli("audit", "latest", "--store", store, "--json").json()
    assert audit["benchmarks"]["mine"]["replies"] is None
    assert "rolleval resume" in audit["warnings"][0]
    assert cli("verify", "--store", store).returncode == 0


def test_rows_without_a_reply_are_unscored_in_every_export(stored, cli, store):
    expected = {("answered", True), ("failed", False)}
    lines = map(json.loads, cli("export", "latest", "--store", store).stdout.splitlines())
    table = csv.DictReader(io.StringIO(cli("export", "latest", "--store", store, "--format", "csv").stdout))
    for samples in (lines, table, rolleval.load(store=store).samples().to_pylist()):
        assert {(sample["status"], sample["acc"] not in (None, "")) for sample in samples} == expected


def test_the_report_and_the_viewer_show_no_wrong_answer(stored, evaluate, settings, cli, store):
    page = cli("report", "latest", "--store", store, "--output", "-").stdout
    embedded = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["rows"]
    assert {row["sides"][0].get("acc") for row in embedded} == {1, None}
    index = SampleIndex(open_run(open_store(str(store)), stored.run_id))
    assert page_of(Query(outcome="wrong"), index, None)["total"] == 0
    unscored = page_of(Query(outcome="unscored"), index, None)
    assert [row["sides"][0].get("acc") for row in unscored["rows"]] == [None] * (ROWS - ANSWERED)
    whole = SampleIndex(open_run(open_store(str(store)), evaluate(**settings, model="other").run_id))
    assert page_of(Query(), whole, index)["total"] == 0


def test_the_scores_come_once_it_is_complete(stored, store):
    assert rolleval.resume(store=store, max_cost=1000).benchmarks["mine"].metrics["acc"].value == 1


def test_a_run_that_lacks_only_verdicts_has_no_score_either(evaluate, tmp_path):
    with StandIn(lambda _: error(402, "Pay up.")) as judge:
        result = evaluate(**write_mera(tmp_path), judge_model="judge", judge_api_url=judge.url)
    assert result.has_every_answer
    assert set(result.benchmarks["rubin"].metrics.values()) == {None}
