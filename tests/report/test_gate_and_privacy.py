"""What leaves a team's store: comparisons under two protocols, a gate's comment, and files that quote no row."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import rolleval
from testkit.endpoint import completion, error
from tests.support import FULL, ROOT, missing_program, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def private(evaluate, tmp_path):
    """Evaluate a set in which every text has the word "secret". Its column `topic` becomes a group."""
    rows = [
        {
            "question": f"secret question {number}",
            "choices": [f"secret option {number} {letter}" for letter in "abcd"],
            "answer": "A",
            "topic": f"secret topic {number % 2}",
        }
        for number in range(20)
    ]
    write_jsonl(tmp_path / "mine.jsonl", rows)
    return lambda **changes: evaluate(datasets=["mine"], data={"mine": tmp_path / "mine.jsonl"}, **changes).run_id


@pytest.fixture
def command(cli, store):
    return lambda *words: cli(*words, "--store", store)


def test_protocols_compare_by_what_they_sent(private, endpoint, command):
    endpoint.behaviour = lambda call: completion("ANSWER: A" if "Think hard" in call.prompt else "ANSWER: B")
    plain = private()
    same = command("compare", plain, private(model="other", protocol="repaired"))
    assert same.returncode == 0
    assert "Its protocol, repaired v1, sent the very same prompts." in same.stdout

    Path("hard.toml").write_text('[tasks.mine]\nprompt_template = "Think hard. {question} {options}"')
    hard = private(protocol="hard.toml")
    reworded = command("compare", plain, hard, "--fail-if-worse", 0)
    assert reworded.returncode == 0
    assert "Its protocol, hard v1, sent another prompt for 20 of 20 shared rows." in reworded.stdout
    assert "Better: +100.0" in reworded.stdout

    both = command("compare", plain, private(model="other", protocol="hard.toml"))
    assert both.returncode == 2
    assert "their models differ too" in both.stderr

    Path("reader.toml").write_text("[tasks.mine]\nanswer_regex = '([A-D])'")
    reread = command("compare", plain, private(protocol="reader.toml")).stdout
    assert "sent the very same prompts, and found the answers by other rules" in reread
    assert "Better: +100.0" in reread


def test_a_bundle_is_the_baseline_of_another_prompt(private, command, cli, tmp_path):
    command("export", private(name="main"), "--format", "bundle", "--output", "main.zip")
    elsewhere = tmp_path / "elsewhere"
    cli("import", "main.zip", "--store", elsewhere)
    Path("hard.toml").write_text('[tasks.mine]\nprompt_template = "Think hard. {question} {options}"')
    hard = private(protocol="hard.toml", store=elsewhere)
    comment = cli("compare", "main", hard, "--fail-if-worse", 0.9, "--format", "markdown", "--store", elsewhere).stdout
    assert comment.startswith("## rolleval: passed")
    assert "sent another prompt for 20 of 20 shared rows" in comment


def test_a_prompt_that_changes_only_some_rows_is_tested(evaluate, store):
    compared = rolleval.compare(evaluate().run_id, evaluate(protocol="evalscope").run_id, store=store)
    overall = compared.runs[1].differences[FULL]
    assert overall.protocol_change.other_prompts == 10
    assert not overall.is_self_comparison


def test_the_gate_needs_enough_rows_and_writes_a_comment(evaluate, command):
    whole = evaluate(name="main").run_id
    few = evaluate(model="new", name="@team", limit=2).run_id
    gate = ["--fail-if-worse", 0.5, "--format", "markdown"]
    for runs in ((whole, few), (few, whole)):
        failed = command("compare", *runs, *gate)
        assert failed.returncode == 1
        assert failed.stdout.startswith("## rolleval: failed")
        assert "share only 6 of 60 rows" in failed.stdout
    assert command("compare", whole, few, *gate, "--min-shared", 7).returncode == 1
    passed = command("compare", whole, few, *gate, "--min-shared", 0.1)
    assert passed.returncode == 0
    assert passed.stdout.startswith("## rolleval: passed")
    assert "| \\@team |" in passed.stdout
    assert len(passed.stdout.splitlines()) < 15
    assert command("compare", whole, few, "--fail-if-worse", 0.5, "--json").json()["gate"]["passed"] is False
    assert command("compare", whole, few, "--min-shared", 5).returncode == 2
    assert command("compare", whole, few, "--fail-if-worse", "nan").returncode == 2


def test_no_samples_leaves_no_word_of_the_rows_or_replies(private, endpoint, command):
    endpoint.behaviour = lambda _: completion("secret reasons. ANSWER: A")
    good = private()
    endpoint.behaviour = lambda call: (
        error(400, f"content_filter: {call.prompt}") if "question 19" in call.prompt else completion("secret refusal")
    )
    bad = private(model="bad")
    endpoint.behaviour = lambda call: error(402, f"No credit for: {call.prompt}")
    stopped = private(model="unpaid")
    reports = [["report", *runs, "--output=-"] for runs in ([bad], [stopped], [good, bad, stopped])]
    comparisons = [["compare", good, bad, "--format", format] for format in ("text", "markdown", "json", "csv")]
    for words in (*reports, *comparisons):
        assert "secret " in command(*words).stdout
        done = command(*words, "--no-samples")
        assert done.returncode == 0
        assert "secret " not in done.stdout + done.stderr
    overall = command("compare", good, bad, "--json", "--no-samples").json()["runs"][1]["differences"]["mine"]
    assert overall["lost"] == 20
    assert overall["flipped"] == []
    assert command("compare", good, bad, "--no-samples", "--flipped", "flips.csv").returncode == 2


def test_every_eval_evers_validator_accepts_an_export(evaluate, command):
    result = evaluate(model="lab/my:model", datasets=[FULL, "sample_rubin"], limit=5)
    flat = evaluate(model="flat", limit=1).run_id
    export = ["--format", "eee", "--output", "out"]
    written = command("export", result.run_id, *export, "--organization", "Lab")
    assert written.stderr.count("Wrote out/data/") == 2
    record = json.loads(next(Path(f"out/data/{FULL}/lab/my_model").glob("*.json")).read_text())
    assert record["source_metadata"]["evaluator_relationship"] == "first_party"
    scores = {own["evaluation_result_id"]: own["score_details"]["score"] for own in record["evaluation_results"]}
    figures = result.benchmarks[FULL]
    assert scores[f"{FULL}/acc"] == figures.metrics["acc"].value
    assert scores[f"{FULL}/2025a/acc"] == figures.groups["release"]["2025a"].metrics["acc"].value
    assert "give --developer" in command("export", flat, *export).stderr
    assert command("export", flat, *export, "--developer", "../Some Lab.").returncode == 0

    installed = shutil.which(ROOT / ".tools/validators/bin/every_eval_ever") or shutil.which("every_eval_ever")
    program = installed or missing_program("every-eval-ever")
    checked = subprocess.run(
        [program, "validate", "--format", "json", "data/*/*/*/*.json"],
        cwd="out",
        check=False,
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert len(json.loads(checked.stdout)) == 3
