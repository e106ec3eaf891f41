"""Nobody has to ask: a finding of memorised keys stands beside the score wherever that is shown."""

import csv
import io
import json
import random
import re
from pathlib import Path

import httpx
import pytest

from testkit.endpoint import completion, completion_document
from testkit.rows import generate
from tests.support import FULL, read_jsonl, samples_of, shared, toml, write_jsonl

MARK = "contaminated: 2024b"


@pytest.fixture
def rows(tmp_path, endpoint):
    """Cloze rows that offer the right order three times. The model `leaky` knows the keys of 2024b."""
    chance = random.Random(0)
    known = {}
    for subset in ("2024b_cs_c", "2025a_cs_c"):
        marked = []
        for number, row in enumerate(generate(subset, 60)):
            key, *others, wrong = chance.sample("ABCD", 4)
            known[subset, number] = (key, chance.choice([key, *others]))
            options = dict.fromkeys("ABCD", "BAC") | {wrong: "CBA"}
            marked.append(row | options | {"label": f"Selection {'ABCD'.index(key) + 1}"})
        write_jsonl(tmp_path / "marked" / f"{subset}.jsonl", marked)

    def reply(call):
        found = re.search(r"\[(\d{4}\w+) (\d+)\]", call.prompt)
        if not found:
            return completion("ANSWER: A")
        key, guess = known[found[1], int(found[2])]
        letter = key if call.body["model"] == "leaky" and found[1].startswith("2024b") else guess
        return completion(f"ANSWER: {letter}")

    endpoint.behaviour = reply
    return tmp_path / "marked"


def findings_in(result):
    return result["benchmarks"][FULL]["memorised_keys"]


def test_a_finding_stands_beside_the_score_in_every_format(evaluate, cli, store):
    result = evaluate(model="leaky")
    assert result.benchmarks[FULL].memorised_releases == ["2024b"]
    assert "rolleval contamination" in result.warnings[0]
    for format in ("text", "markdown", "latex"):
        assert MARK in cli("show", "latest", "--store", store, "--format", format).stdout
    figures = cli("show", "latest", "--store", store, "--format", "csv").stdout
    assert next(csv.DictReader(io.StringIO(figures)))["memorised_releases"] == "2024b"
    findings = findings_in(cli("show", "latest", "--store", store, "--json").json())
    assert [finding["is_flagged"] for finding in findings] == [True, False]
    assert "contaminated" in cli("runs", "--store", store).stdout


def test_an_honest_model_is_tested_and_hears_nothing(evaluate, cli, store):
    assert len(evaluate().benchmarks[FULL].memorised_keys) == 2
    assert "contaminat" not in cli("show", "latest", "--store", store).stdout.replace(str(store), "")


@pytest.mark.parametrize("protocol", ["evalscope", "repaired"])
def test_prompts_that_hide_the_marked_rows_allow_no_test(evaluate, protocol):
    assert evaluate(model="leaky", protocol=protocol).benchmarks[FULL].memorised_keys == []


def test_parts_rescoring_rotations_and_repeats_give_the_same_finding(cli, flags, store):
    flags = ["--model", "leaky", *flags[2:], "--json"]
    for part in ("1/2", "2/2"):
        cli("run", *flags, "--part", part)
    findings = findings_in(cli("merge", "latest", "--store", store, "--json").json())
    assert findings[0]["is_flagged"]
    assert findings_in(cli("rescore", "latest", "--store", store, "--json").json()) == findings
    assert findings_in(cli("run", *flags, "--rotate", "--repeats", 2).json()) == findings


def test_imported_replies_are_tested_too(evaluate, cli, flags, tmp_path):
    asked = evaluate(model="leaky")
    replies = {sample["prompt"]: sample["reply"] for sample in samples_of(asked)}
    options = ["--model", "leaky", *flags[4:-1], tmp_path / "other"]
    cli("prompts", *options, "--output", "in.jsonl")
    lines = []
    for request in read_jsonl("in.jsonl"):
        prompt = request["body"]["messages"][-1]["content"]
        body = completion_document(replies[prompt], prompt=prompt)
        lines.append({"custom_id": request["custom_id"], "response": {"status_code": 200, "body": body}})
    imported = cli("import", write_jsonl(tmp_path / "out.jsonl", lines), *options, "--json").json()
    assert findings_in(imported) == findings_in(asked.model_dump(mode="json"))


def test_a_result_that_was_stored_without_the_test_opens_and_gets_it_by_a_rescoring(evaluate, cli, store):
    path = Path(evaluate(model="leaky").report).with_name("metrics.json")
    stored = json.loads(path.read_text())
    del stored["benchmarks"][FULL]["memorised_keys"]
    path.write_text(json.dumps(stored))
    assert findings_in(cli("show", "latest", "--store", store, "--json").json()) == []
    assert MARK in cli("rescore", "latest", "--store", store).stdout


def test_the_authors_protocol_also_scores_the_replies_that_are_not_empty(evaluate, endpoint):
    def reply(call):
        number = int(re.search(r" (\d+)\]", call.prompt)[1])
        return completion([" ", "No idea", "Selection 1"][number % 3])

    endpoint.behaviour = reply
    metrics = evaluate(protocol=str(shared("data/arxivroll_authors_protocol.json"))).benchmarks[FULL].metrics
    assert metrics["coverage"].value == pytest.approx(2 / 3)
    assert metrics["acc"].value > 0
    assert metrics["valid_acc"].value == pytest.approx(metrics["acc"].value * 3 / 2)
    assert "valid_acc" not in evaluate().benchmarks[FULL].metrics


@pytest.mark.slow
def test_a_rolls_leaderboard_the_reports_and_the_viewer_show_it(cli, endpoint, rows, store, viewer):
    models = [{"model": "leaky", "cutoff": "2024-12-01"}, {"model": "honest"}]
    usual = {"store": store, "datasets": [FULL], "data": {FULL: rows}, "settle": "0s", "api_url": endpoint.url}
    Path("team.toml").write_text(toml(usual | {"models": models}))
    assert cli("roll", "team.toml").returncode == 0
    for format in ("text", "markdown", "latex"):
        assert cli("leaderboard", "team.toml", "--format", format).stdout.count(MARK) == 1
    figures = csv.DictReader(io.StringIO(cli("leaderboard", "team.toml", "--format", "csv").stdout.lstrip("\ufeff")))
    assert {row["model"] for row in figures if row[f"{FULL} memorised_releases"]} == {"leaky"}
    for route in ("/", "/report?run=leaky", "/report?leaderboard=team"):
        page = httpx.get(viewer.rstrip("/") + route, auth=("me", "secret")).text
        assert f">{MARK}</a>" in page
        if "report" in route:
            assert ">cutoff</text>" in page
            assert ">memorised keys</text>" in page


def test_a_comparison_shows_the_finding_of_either_run(evaluate, cli, store):
    honest = evaluate().run_id
    leaky = evaluate(model="leaky").run_id
    assert f"This run is {MARK}" in cli("compare", honest, leaky, "--store", store).stdout
    assert f"The baseline is {MARK}" in cli("compare", leaky, honest, "--store", store).stdout
    compared = cli("compare", honest, leaky, "--store", store, "--json").json()
    assert compared["runs"][1]["memorised_releases"] == {FULL: ["2024b"]}
