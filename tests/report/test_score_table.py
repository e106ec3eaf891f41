"""The one table of models by benchmarks, in each format."""

import csv
import io
import math
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import rolleval
from rolleval.analysis.all_pairs import PairTest, ScoresOfRuns, weighted_test
from rolleval.analysis.score_table import table_of
from rolleval.analysis.standings import standings_of
from rolleval.command_results import Weighting
from rolleval.results import Metric
from rolleval.runs.run import open_run
from rolleval.scoring.statistics import Cluster, share, weighted_mean
from rolleval.store.files import open_store
from testkit.endpoint import completion, error
from tests.support import FULL, mera_rows, missing_program, write_jsonl, write_mera

ODD_NAME = r"=[a] 5% & $x_1^^M \input{/etc/passwd} <b>|Ёж 模型"
FORMATS = ("text", "markdown", "csv", "latex", "html")
# Each model is right on this many first rows of each set.
RIGHT = {"top": {"big": 36, "small": 10}, "near": {"big": 35, "small": 20}, "low": {"big": 10, "small": 19}}


@pytest.fixture
def ask(evaluate, endpoint, tmp_path):
    """Runs a model on sets of 40 and 20 rows. The first ten rows of `big` are one subject, and the others another."""
    data = {}
    for name, count in (("big", 40), ("small", 20)):
        rows = [
            {"question": f"<{name} {number}>", "choices": ["x", "y"], "answer": "A", "subject": f"s{number >= 10}"}
            for number in range(count)
        ]
        data[name] = write_jsonl(tmp_path / f"{name}.jsonl", rows)

    def reply(call):
        asked = re.findall(r"<(\w+) (\d+)>", call.prompt)
        if call.body["model"] == "broken":
            return error(500, "Down.")
        is_right = asked and int(asked[-1][1]) < RIGHT[call.body["model"]][asked[-1][0]]
        return completion("ANSWER: A" if is_right else "ANSWER: B")

    def ask(model, sets=("big", "small"), **changes):
        return evaluate(model=model, **{"datasets": list(sets), "data": {name: data[name] for name in sets}} | changes)

    endpoint.behaviour = reply
    return ask


def table(store, results, **weightings):
    opened = open_store(str(store))
    return table_of({result.label: [open_run(opened, result.run_id)] for result in results}, weightings)


def standings(scores, column=None):
    cells = {row.name: row.scores[column] if column else row.overall for row in scores.table}
    return {name: score and score.standing for name, score in cells.items()}


def test_each_column_and_the_overall_figure_have_their_own_best_and_ties(ask, store):
    results = [ask(model) for model in RIGHT]
    scores = table(store, results)
    assert standings(scores, "big") == {"top": "best", "near": "tied", "low": "worse"}
    assert standings(scores, "small") == {"top": "worse", "near": "best", "low": "tied"}
    assert standings(scores) == {"top": "worse", "near": "best", "low": "worse"}
    assert scores.table[0].overall.value == pytest.approx((35 / 40 + 1) / 2)
    assert scores.warnings == []

    weighed = table(store, results, big=Weighting(weight=50))
    assert standings(weighed) == {"top": "best", "near": "tied", "low": "worse"}
    assert weighed.table[0].overall.value == pytest.approx((50 * 36 / 40 + 10 / 20) / 51)


def test_a_mean_over_subjects_is_tested_with_its_rows_weights(ask, store):
    opened = open_store(str(store))
    runs = {number: open_run(opened, ask(model, ["big"]).run_id) for number, model in enumerate(["low", "top"])}
    tests, _ = ScoresOfRuns(runs).test_pairs("big", [(0, 1)], "subsets")
    assert tests[0, 1].gain / tests[0, 1].rows == pytest.approx((0 + 26 / 30) / 2)


def test_every_format_has_the_figures_and_says_how_they_were_asked(ask, cli, store):
    ask("top", name=ODD_NAME)
    ask("low", ["big"])
    ask("low", ["small"], shots=2)
    for format in FORMATS:
        printed = cli("leaderboard", ODD_NAME, "low", "--store", store, "--format", format).stdout
        assert "generate" in printed
        assert "standard v1" in printed
        if format != "csv":
            assert "90.0" in printed
            assert "On small, the models were asked differently" in printed
            assert "2-shot" in printed
    assert "<b>|" not in printed
    figures = cli("leaderboard", ODD_NAME, "low", "--store", store, "--format", "csv").raw.decode("utf-8-sig")
    rows = {row["model"]: row for row in csv.DictReader(io.StringIO(figures))}
    assert rows["low"]["small shots"] == "2"
    assert ",generate,2,small," in cli("show", "low", "--store", store, "--format", "csv").stdout
    assert rows[f"'{ODD_NAME}"]["big"] == "0.9"
    listed = cli("leaderboard", ODD_NAME, "low", "--store", store, "--json").json()["table"]
    assert listed == rolleval.leaderboard(ODD_NAME, "low", store=store).model_dump(mode="json")["table"]
    assert {"value", "low", "high"} <= listed[0]["overall"].keys() & listed[0]["scores"]["big"].keys()


def test_a_model_that_lacks_a_benchmark_or_is_incomplete_has_no_overall_figure(ask, store):
    scores = table(store, [ask("top"), ask("near", ["big"]), ask("broken", max_retries=0)])
    assert standings(scores) == {"top": "best", "near": None, "broken": None}
    assert standings(scores, "big") == {"top": "best", "near": "tied", "broken": None}
    assert "On small, there is no acc of near, and hence no overall figure." in scores.warnings
    assert "On big, small, an incomplete run leaves broken without a score." in scores.warnings


def test_a_benchmark_that_no_model_has_finished_leaves_no_overall_figure(ask, store):
    opened = open_store(str(store))
    results = [ask("top", ["big"]), ask("top", ["small"], price="1,1", max_cost=0)]
    scores = table_of({"top": [open_run(opened, result.run_id) for result in results]})
    assert [column.weight for column in scores.columns] == [1, 1]
    assert standings(scores) == {"top": None}


def test_the_table_says_that_a_listed_benchmark_has_no_run(ask, store):
    scores = table(store, [ask("top", ["big"])], big=Weighting(), small=Weighting(), idle=Weighting(weight=0))
    assert scores.warnings == ["The overall figure leaves out small, on which no model here has a run."]


def test_the_only_score_in_a_column_is_not_marked_as_the_best(ask, store):
    ask("top")
    ask("near", ["big"])
    printed = rolleval.leaderboard("top", "near", store=store).render("markdown")
    assert printed.count("] best") == 1


def test_a_benchmark_without_keys_is_left_out_of_the_overall_figure(ask, cli, store, tmp_path):
    ask("top", ["big"])
    ask("top", [], **write_mera(tmp_path, rows=mera_rows("rubin", outputs="")))
    (row,) = rolleval.leaderboard("top", store=store).table
    assert row.scores["rubin"] is None
    assert row.overall.value == pytest.approx(0.9)
    assert "On rubin, the rows have no keys" in cli("leaderboard", "top", "--store", store).stdout


def test_runs_on_other_rows_are_shown_but_not_ranked(ask, store, tmp_path):
    results = [ask("near", ["big"]), ask("low", ["big"])]
    write_jsonl(tmp_path / "big.jsonl", [{"question": "<big 0>", "choices": ["x", "z"], "answer": "A"}])
    scores = table(store, [ask("top", ["big"]), *results])
    assert standings(scores) == {"near": "best", "low": "worse", "top": "not ranked"}
    assert any("different revisions" in warning for warning in scores.warnings)


def test_the_advice_on_keys_that_only_one_run_has_got_ranks_both(ask, cli, store):
    top = ask("top")
    low = ask("low")
    Path("few.csv").write_text("row_id,answer\n0,B\n")
    Path("more.csv").write_text("row_id,answer\n0,B\n1,B\n")
    cli("rescore", low.run_id, "--keys", "big=few.csv", "--store", store)
    cli("rescore", top.run_id, "--keys", "small=more.csv", "--store", store)
    scores = rolleval.leaderboard("top", "low", store=store)
    assert standings(scores, "big") == {"top": "not ranked", "low": "not ranked"}
    assert "(keys from rescore, not ranked)" in scores.render("markdown")
    for warning in scores.warnings:
        command = warning.partition(": rolleval ")[2]
        if command:
            assert cli(*shlex.split(command)).returncode == 0
    assert standings(rolleval.leaderboard("top", "low", store=store), "big") == {"top": "best", "low": "worse"}


def test_a_protocol_that_does_not_touch_a_set_sets_no_model_apart(ask, store):
    scores = table(store, [ask("top", protocol="repaired"), ask("near")])
    assert standings(scores, "big") == {"top": "best", "near": "tied"}
    assert scores.warnings == []


def test_a_report_pairs_what_compare_pairs_across_protocols(ask, cli, store):
    Path("terse.toml").write_text('[tasks.big]\nprompt_template = "{question}\\n{options}"')
    results = [ask("top", ["big"]), ask("low", ["big"], protocol="repaired")]
    results += [ask(model, ["big"], protocol="terse.toml") for model in ("top", "near")]
    ids = [result.run_id for result in results]
    usual, terse = standings_of([open_run(open_store(str(store)), run_id) for run_id in ids])
    assert [change.number for change in usual.changes] == [1, 2]
    assert [change.number for change in terse.changes] == [3]
    compared = rolleval.compare(*ids[:3], store=store).runs
    for change in usual.changes:
        assert change.overall.p_holm == compared[change.number].differences["big"].p_holm
    assert (
        "under protocol terse v1: no clear difference" in cli("report", *ids, "--store", store, "--output", "-").stdout
    )


def test_a_column_is_ranked_by_its_own_metric(evaluate, endpoint, store, tmp_path):
    rows = [
        row | {"outputs": "А", "meta": row["meta"] | {"id": number}} for number, row in enumerate(mera_rows("rubin"))
    ]
    options = write_mera(tmp_path, rows=rows)
    endpoint.behaviour = lambda call: completion("Ответ: А" if call.body["model"] == "tidy" else "**Ответ**: А")
    results = [evaluate(model=model, **options) for model in ("loose", "tidy")]
    assert standings(table(store, results)) == {"loose": "best", "tidy": "tied"}
    assert standings(table(store, results, rubin=Weighting(metric="exact_match"))) == {"loose": "worse", "tidy": "best"}


def assert_tests_the_difference(store, results, metric, column, aggregation):
    opened = {number: open_run(open_store(str(store)), result.run_id) for number, result in enumerate(results)}
    first, second = (result.benchmarks[FULL].metrics[metric].value for result in results)
    tests, _ = ScoresOfRuns(opened, column).test_pairs(FULL, [(0, 1)], aggregation)
    assert abs(second - first) > 0.001
    assert tests[0, 1].gain / tests[0, 1].rows == pytest.approx(second - first, abs=0.0002)


def test_a_mean_over_tasks_is_tested_with_its_rows_weights(evaluate, endpoint, store):
    Path("means.toml").write_text('aggregation = "tasks"')
    endpoint.behaviour = lambda call: completion(f"ANSWER: {call.body['model']}")
    results = [evaluate(model=letter, protocol="means.toml") for letter in "AB"]
    assert_tests_the_difference(store, results, "protocol_score", "acc", "tasks")


def test_a_continuous_metric_is_tested_on_rounded_gains(evaluate, scoring_endpoint, store, monkeypatch):
    monkeypatch.setattr("rolleval.analysis.all_pairs._MOST_PAIRS_OF_TOTALS", 1)
    usual = {"api_url": scoring_endpoint.url, "method": "letters"}
    results = [evaluate(**usual), evaluate(**usual, model="n", rotate=True)]
    assert_tests_the_difference(store, results, "right_probability", "right_probability", "rows")


def test_the_overall_interval_covers_and_its_test_keeps_its_level():
    chance = random.Random(0)
    sets = [(30, 0.9, 3.0), (400, 0.4, 1.0)]
    weights = [weight for _, _, weight in sets]
    covered = 0
    told_apart = 0
    for _ in range(400):
        estimates: list[Metric] = []
        tests = []
        for rows, truth, _ in sets:
            first = [chance.random() < truth for _ in range(rows)]
            gains = [(chance.random() < truth) - is_right for is_right in first]
            estimates.append(share(sum(first), rows))
            clusters = [Cluster(1, gain, gains.count(gain)) for gain in (1, -1)]
            tests.append(PairTest(sum(gains), math.nan, rows, clusters))
        overall = weighted_mean(estimates, weights)
        covered += overall.low <= (3 * 0.9 + 0.4) / 4 <= overall.high
        told_apart += weighted_test(tests, weights).p < 0.05
    assert 370 <= covered <= 395
    assert 8 <= told_apart <= 30


@pytest.mark.slow
def test_real_tex_typesets_the_scores_and_keeps_names_as_text(ask, cli, store, tmp_path):
    first = ask("top", name=ODD_NAME).run_id
    second = ask("low", shots=2).run_id
    commands = (["leaderboard", first, second], ["show", second], ["compare", first, second])
    tables = [cli(*words, "--store", store, "--format", "latex").stdout for words in commands]
    # With every box shown in the log, the typeset text can be read without a PDF reader.
    document = rf"\documentclass{{article}}\showoutput\begin{{document}}{''.join(tables)}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    program = shutil.which("pdflatex") or missing_program("pdflatex")
    subprocess.run([program, "-halt-on-error", "-no-shell-escape", "paper.tex"], capture_output=True, check=True)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    typeset = "".join(re.findall(r"^\.+\\(?:OT1|TS1)\S+ (.)$", log, re.MULTILINE))
    assert "90.0best" in typeset
    assert "/etc/passwd" in typeset
    assert "root:" not in typeset
    assert "2-shot" in typeset
    (shown,) = rolleval.leaderboard(second, store=store).table
    assert f"acc{100 * shown.scores['big'].value:.1f}[" in typeset
