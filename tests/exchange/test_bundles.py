"""A run travels in one file, and changes nothing that the importing store's own runs use."""

import json
import shutil
import stat
import zipfile
from pathlib import Path

import pytest
from aiohttp import web

import rolleval
from rolleval.analysis.verification import verify_store
from rolleval.exchange import bundle_format, bundles
from rolleval.store import runs
from rolleval.store.files import open_store
from rolleval.store.manifest import ModelRecord
from testkit.endpoint import StandIn, completion
from testkit.rows import write_rows
from tests.support import FULL, files_in, pinned_rows, samples_of, write_jsonl

BUNDLE = "run.zip"
TEAM = "team"


def bundled(result, output=BUNDLE):
    rolleval.export(result.run_id, output, store=result.store, format="bundle")
    return output


def members():
    with zipfile.ZipFile(BUNDLE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(contents, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(BUNDLE, "w", compression) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def change_header(path, value):
    contents = members()
    header = json.loads(contents["run.json"])
    *parents, last = (int(step) if step.isdecimal() else step for step in path.split("."))
    place = header
    for step in parents:
        place = place[step]
    place[last] = value
    rewrite(contents | {"run.json": json.dumps(header)})


def change_lines(name, change):
    contents = members()
    lines = change([json.loads(line) for line in contents[name].splitlines()])
    rewrite(contents | {name: "".join(json.dumps(line) + "\n" for line in lines)})


def problems_in(location):
    return verify_store(open_store(str(location)), repair=False).problems


@pytest.fixture
def quiz(tmp_path):
    rows = ({"question": f"Q{number}", "A": "x", "B": "y", "answer": "AB"[number % 2]} for number in range(8))
    return {"datasets": ["quiz"], "data": {"quiz": write_jsonl(tmp_path / "quiz.jsonl", rows)}}


@pytest.fixture
def judge():
    with StandIn(lambda call: completion("SCORE: 1", prompt=call.prompt)) as stand_in:
        yield stand_in


def test_an_imported_run_is_verified_rescored_compared_reported_and_sent_on(evaluate, cli, store):
    sent = evaluate(name="main")
    assert cli("export", "main", "--format", "bundle", "--output", BUNDLE, "--store", store).returncode == 0
    shutil.rmtree(store)
    imported = cli("import", BUNDLE, "--store", TEAM, "--json")
    assert json.loads(imported.stdout)["benchmarks"] == sent.model_dump(mode="json")["benchmarks"]
    own = evaluate(store=TEAM, model="other")
    for words in (
        ["verify"],
        ["rescore", "main"],
        ["compare", "main", own.run_id],
        ["report", "main", own.run_id],
        ["contamination", "main"],
        ["audit", sent.run_id],
        ["leaderboard", "main", own.run_id],
        ["prune"],
        ["export", "main", "--format", "bundle", "--output", "again.zip"],
        ["verify"],
    ):
        done = cli(*words, "--store", TEAM)
        assert done.returncode == 0, (words, done.stderr)
    assert rolleval.import_bundle("again.zip", store="third").benchmarks == sent.benchmarks


@pytest.mark.parametrize(
    "options", [{"rotate": True, "limit": 3}, {"shots": 2, "repeats": 2}, {"protocol": "repaired"}], ids=str
)
def test_the_samples_arrive_as_they_were(evaluate, options):
    sent = evaluate(**options)
    assert samples_of(rolleval.import_bundle(bundled(sent), store=TEAM)) == samples_of(sent)


def test_a_benchmarks_metric_and_weight_travel_but_not_its_paths(endpoint, rows, store):
    tables = {FULL: {"data": rows, "weight": 3}}
    rolleval.run(model="m", api_url=endpoint.url, datasets=[FULL], benchmarks=tables, limit=1, store=store)
    rolleval.export("latest", BUNDLE, store=store, format="bundle")
    table = json.loads(members()["run.json"])["manifest"]["config"]["benchmarks"][FULL]
    assert table["weight"] == 3
    assert table["data"] is None


@pytest.fixture
def card(endpoint, quiz):
    """Evaluate a model on two sets. Their shots differ, so each has a run of its own."""
    tables = {"quiz": {"data": quiz["data"]["quiz"]}, "shown": {"data": quiz["data"]["quiz"], "shots": 2}}
    return lambda **options: rolleval.run(model="m", api_url=endpoint.url, benchmarks=tables, **options)


def test_all_of_a_models_runs_travel_and_are_one_gates_baseline(card, endpoint, store, cli):
    endpoint.behaviour = lambda call: completion("ANSWER: A")
    sent = card(name="baseline", store=store)
    rolleval.export("baseline", BUNDLE, store=store, format="bundle")
    imported = cli("import", BUNDLE, "--store", TEAM, "--json")
    assert imported.json()["table"][0]["overall"] == sent.model_dump(mode="json")["table"][0]["overall"]
    before = files_in(TEAM)
    assert len(rolleval.import_bundle(BUNDLE, store=TEAM).runs) == 2
    assert files_in(TEAM) == before
    endpoint.behaviour = lambda call: completion("ANSWER: A" if len(call.body["messages"]) == 1 else "Hm.")
    shown = card(name="candidate", store=TEAM).runs[1]
    gate = cli("compare", "baseline", "candidate", "--fail-if-worse", 0.03, "--format", "markdown", "--store", TEAM)
    assert gate.returncode == 1
    assert gate.stdout.startswith("## rolleval: failed")
    assert f"Run {shown.run_id} is worse on shown" in gate.stdout
    assert "| candidate | quiz |" in gate.stdout
    assert "Warning" not in gate.stdout
    assert not problems_in(TEAM)


def test_a_baseline_that_lacks_a_benchmark_fails_the_gate(card, store):
    sent = card(name="baseline", store=store)
    rolleval.import_bundle(bundled(sent.runs[0]), store=TEAM)
    card(name="candidate", store=TEAM)
    gate = rolleval.compare("baseline", "candidate", store=TEAM, fail_if_worse=0.5).gate
    assert "none of the 6 rows of shown" in gate.failures[0]
    assert rolleval.compare("baseline", "candidate", store=TEAM, fail_if_worse=0.5, min_shared=0).gate.passed
    rolleval.export("baseline", BUNDLE, store=store, format="bundle")
    with pytest.raises(rolleval.InputError, match=f"apart from the others.*delete {sent.runs[0].run_id}"):
        rolleval.import_bundle(BUNDLE, store=TEAM)


def test_a_fault_in_a_later_run_leaves_none_of_the_bundle(card, store):
    card(store=store)
    rolleval.export("latest", BUNDLE, store=store, format="bundle")
    sound = members()
    change_lines("2/answers.jsonl", lambda lines: lines[1:])
    with pytest.raises(rolleval.InputError, match="lacks answers"):
        rolleval.import_bundle(BUNDLE, store=TEAM)
    rewrite(sound | {"2/run.json": sound["run.json"]})
    with pytest.raises(rolleval.InputError, match="two runs with one id"):
        rolleval.import_bundle(BUNDLE, store=TEAM)
    assert list(files_in(TEAM)) == [Path(TEAM, "format.json")]


def test_a_bundles_card_cannot_claim_a_run_of_the_store(evaluate):
    own = evaluate(store=TEAM, limit=1)
    sent = evaluate(name="main", limit=1)
    bundled(sent)
    change_header("manifest.card", {"models": {sent.run_id: "main", own.run_id: "main"}})
    rolleval.import_bundle(BUNDLE, store=TEAM)
    assert len(rolleval.compare("main", store=TEAM).runs) == 1


def test_no_bundle_is_written_that_an_import_would_refuse(evaluate, monkeypatch):
    monkeypatch.setattr(bundle_format, "MOST_SAMPLES", 10)
    with pytest.raises(rolleval.InputError, match="no store would import"):
        bundled(evaluate())
    assert not Path(BUNDLE).exists()


def test_no_path_of_the_senders_machine_travels(evaluate, store, tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("question,A,B,answer\n" + "".join(f"Q{number},x,y,A\n" for number in range(30)) + "Q,x\n")
    sent = evaluate(datasets=["quiz"], data={"quiz": path}, skip_broken_rows=True)
    assert str(path) in sent.warnings[0]
    opened = open_store(str(store))
    manifest = runs.read_manifest(opened, sent.run_id)
    checkpoint = {"name": f"{tmp_path}/out/step-5", "step": 5, "series": f"{tmp_path}/out/step-*"}
    runs.save_manifest(opened, manifest.model_copy(update={"model": manifest.model.model_copy(update=checkpoint)}))
    imported = rolleval.import_bundle(bundled(sent), store=TEAM)
    assert str(tmp_path).encode() not in b"".join(members().values())
    assert (imported.model, imported.series) == ("step-5", "out/step-*")
    assert "in quiz.csv, line 32" in imported.warnings[0]


def test_a_local_model_is_known_without_its_weights():
    assert ModelRecord(name="m", identity={"kind": "local"}, folder="model").is_local


def test_a_sampled_run_keeps_its_sample(evaluate, tmp_path):
    sent = evaluate(data={FULL: write_rows(tmp_path / "many", {"2024b_cs_s": 600})}, precision=0.06)
    assert sent.rows < 600
    assert rolleval.import_bundle(bundled(sent), store=TEAM).benchmarks == sent.benchmarks


def test_the_stores_own_runs_use_nothing_of_it(evaluate, rows, tmp_path):
    pinned_rows(TEAM, FULL, rows, refresh=True)
    own = evaluate(store=TEAM, name="main", limit=5)
    evaluate(limit=1)
    evaluate(fresh=True, data={FULL: write_rows(tmp_path / "other", {"2024b_cs_s": 40})}, name="main")
    before = files_in(TEAM)
    imported = rolleval.import_bundle(bundled(rolleval.load("main", store=tmp_path / "store")), store=TEAM)
    assert {path: content for path, content in files_in(TEAM).items() if imported.run_id not in str(path)} == before
    for reference in ("latest", "main", own.model):
        assert rolleval.load(reference, store=TEAM).run_id == own.run_id
    whole = evaluate(store=TEAM, data={})
    assert whole.rows == 60
    assert whole.reused == own.rows


def test_its_answers_are_not_served_to_the_very_same_command(evaluate):
    rolleval.import_bundle(bundled(evaluate()), store=TEAM)
    assert evaluate(store=TEAM).reused == 0


def test_it_holds_no_secret_no_way_to_the_model_and_no_other_answers(evaluate, endpoint):
    evaluate()
    sent = evaluate(limit=2, api_key="sk-the-secret-key", header=["X-Team=hidden-team"])
    bundled(sent)
    contents = members()
    assert len(contents["answers.jsonl"].splitlines()) == sent.rows
    assert b"secret" not in b"".join(contents.values())
    assert b"hidden-team" not in contents["run.json"]
    assert json.loads(contents["run.json"])["manifest"]["config"]["api_url"] is None


def test_a_rejection_travels_though_a_later_run_has_a_reply(evaluate, endpoint):
    refusal = {"error": {"message": "This model's maximum context length is 10 tokens"}}
    endpoint.behaviour = lambda call: (
        web.json_response(refusal, status=400) if "[2025a_cs_p 19]" in call.prompt else None
    )
    sent = evaluate()
    assert sent.benchmarks[FULL].rejected == 1
    endpoint.behaviour = None
    evaluate()
    assert rolleval.import_bundle(bundled(sent), store=TEAM).benchmarks == sent.benchmarks


def test_importing_twice_changes_nothing_and_another_scoring_is_refused(evaluate, store):
    sent = evaluate()
    rolleval.import_bundle(bundled(sent), store=TEAM)
    for location in (TEAM, store):
        before = files_in(location)
        assert rolleval.import_bundle(BUNDLE, store=location).complete
        assert files_in(location) == before
    bundled(rolleval.rescore(store=store))
    with pytest.raises(rolleval.InputError, match=r"another scoring .* rolleval delete"):
        rolleval.import_bundle(BUNDLE, store=TEAM)
    change_header("manifest.created_at", "2020-01-01T00:00:00Z")
    with pytest.raises(rolleval.InputError, match="another run"):
        rolleval.import_bundle(BUNDLE, store=store)


def test_an_import_that_was_killed_is_no_run_and_can_be_repeated_or_deleted(evaluate, cli):
    sent = evaluate()
    rolleval.import_bundle(bundled(sent), store=TEAM)
    Path(TEAM, "runs", sent.run_id, "manifest.json").unlink()
    assert cli("show", "latest", "--store", TEAM).returncode == 2
    assert "import its bundle again" in problems_in(TEAM)[0].problem
    assert rolleval.import_bundle(BUNDLE, store=TEAM).benchmarks == sent.benchmarks
    assert not problems_in(TEAM)
    assert cli("delete", sent.run_id, "--yes", "--store", TEAM).returncode == 0
    assert list(files_in(TEAM)) == [Path(TEAM, "format.json")]


def test_nothing_is_sent_to_the_endpoints_that_a_bundle_names(evaluate, endpoint, judge, quiz, cli, monkeypatch):
    sent = evaluate(**quiz, judge_model="judge", judge_api_url=judge.url)
    bundled(sent)
    change_header("manifest.config.api_url", endpoint.url)
    change_header("manifest.config.server_command", "touch started")
    change_header("manifest.marking.judge.config.api_url", judge.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-importer")
    heard = []
    endpoint.behaviour = heard.append
    judge.behaviour = heard.append
    probes = endpoint.probes + judge.probes
    assert rolleval.import_bundle(BUNDLE, store=TEAM).benchmarks == sent.benchmarks
    assert cli("rescore", "latest", "--store", TEAM).returncode == 0
    shutil.rmtree(Path(TEAM, "imported", sent.run_id, "answers", "judge"))
    for words in (["rescore"], ["resume"], ["resume", "--api-url", endpoint.url], ["retry", "--matching", ":"]):
        assert cli(words[0], "latest", *words[1:], "--store", TEAM).returncode == 2, words
    change_lines("answers.jsonl", lambda lines: [line for line in lines if line["role"] == "model"])
    with pytest.raises(rolleval.InputError, match="are missing"):
        rolleval.import_bundle(BUNDLE, store="other")
    assert not heard
    assert endpoint.probes + judge.probes == probes


def test_a_judge_of_the_importers_own_keeps_its_verdicts_apart(evaluate, judge, quiz):
    rolleval.import_bundle(bundled(evaluate(**quiz)), store=TEAM)
    judged = rolleval.rescore(store=TEAM, judge_model="judge", judge_api_url=judge.url)
    assert judged.benchmarks["quiz"].metrics["judge_score"].value == 1
    assert not Path(TEAM, "answers").exists()
    assert not problems_in(TEAM)


def test_keys_can_be_corrected_in_an_imported_run(evaluate, quiz):
    rolleval.import_bundle(bundled(evaluate(**quiz)), store=TEAM)
    Path("keys.csv").write_text("id,key\n0,B\n")
    assert samples_of(rolleval.rescore(store=TEAM, keys=["keys.csv"]))[0]["target"] == "B"


def test_a_stated_score_counts_for_nothing(evaluate, caplog):
    sent = evaluate()
    bundled(sent)
    change_header(f"scores.{FULL}.acc", 0.99)
    assert rolleval.import_bundle(BUNDLE, store=TEAM).benchmarks == sent.benchmarks
    assert "states 0.9900" in caplog.text


def with_a_link():
    link = zipfile.ZipInfo("rows.jsonl")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    contents = members()
    del contents["rows.jsonl"]
    rewrite(contents | {link: "elsewhere"})


def with_first(name, **changes):
    change_lines(name, lambda lines: [lines[0] | changes, *lines[1:]])


def with_first_answer(**changes):
    change_lines("answers.jsonl", lambda lines: [lines[0] | {"answer": lines[0]["answer"] | changes}, *lines[1:]])


SUBSET = "manifest.benchmarks.0.subsets.0"
SPOILT = [
    ("only part of one", lambda: Path(BUNDLE).write_bytes(Path(BUNDLE).read_bytes()[:-100])),
    ("just the files", lambda: rewrite(members() | {"../escaped": "x"})),
    ("plain file", with_a_link),
    ("stored or deflated", lambda: rewrite(members(), zipfile.ZIP_BZIP2)),
    ("unpacks to", lambda: rewrite(members() | {"rows.jsonl": bytes(5_000_000)})),
    ("line 1 is over the limit", lambda: with_first("rows.jsonl", instruction="x" * 200_000)),
    ("run.json: Invalid JSON", lambda: rewrite(members() | {"run.json": "[" * 50_000})),
    ("upgrade", lambda: change_header("bundle", 2)),
    ("not a run's id", lambda: change_header("manifest.run_id", "../../answers")),
    ("name of a file", lambda: change_header(f"{SUBSET}.name", "../2024b_cs_s")),
    ("name of a file", lambda: change_header(f"{SUBSET}.revision", "..")),
    ("does not have", lambda: change_header(f"{SUBSET}.spans", [[0, 10**12]])),
    ("rows or samples", lambda: change_header("manifest.benchmarks.0.rotations", 10**9)),
    ("not installed", lambda: change_header("manifest.benchmarks.0.name", "plugged_in")),
    ("their revision", lambda: with_first("rows.jsonl", target="AB")),
    ("lacks rows", lambda: change_lines("rows.jsonl", lambda lines: lines[:-1])),
    ("more rows", lambda: change_lines("rows.jsonl", lambda lines: [*lines, lines[0]])),
    ("lacks answers", lambda: change_lines("answers.jsonl", lambda lines: lines[1:])),
    ("more answers", lambda: change_lines("answers.jsonl", lambda lines: [lines[0]] * 100)),
    ("placeholders", lambda: change_header("manifest.protocol.tasks.s", {"template": "{A}" * 101})),
    ("out of place", lambda: with_first("answers.jsonl", subset="../../x")),
    ("answers.jsonl, line 1: answer.reply", lambda: with_first_answer(reply=[1])),
    ("damaged", lambda: with_first_answer(created_at=10**30)),
    ("key", lambda: with_first_answer(key="not a key")),
]


def test_a_bad_bundle_is_refused_and_leaves_nothing(evaluate, monkeypatch):
    monkeypatch.setattr(bundle_format, "ALWAYS_ALLOWED_BYTES", 1_000_000)
    monkeypatch.setattr(bundle_format, "MOST_LINE_BYTES", 100_000)
    sound = Path(bundled(evaluate(limit=2))).read_bytes()
    open_store(TEAM, create=True)
    for message, spoil in SPOILT:
        Path(BUNDLE).write_bytes(sound)
        spoil()
        with pytest.raises(rolleval.InputError, match=message):
            rolleval.import_bundle(BUNDLE, store=TEAM)
        assert list(files_in(TEAM)) == [Path(TEAM, "format.json")], message


@pytest.mark.slow
def test_a_protocols_regex_travels_unless_it_never_ends(evaluate, endpoint, monkeypatch):
    endpoint.behaviour = lambda call: completion("a" * 60 + " B", prompt=call.prompt)
    Path("own.json").write_text(json.dumps({"tasks": {"s": {"answer_regex": "([A-D])"}}}))
    sent = evaluate(protocol="own.json", limit=2)
    Path("own.json").unlink()
    assert rolleval.import_bundle(bundled(sent), store=TEAM).benchmarks == sent.benchmarks
    change_header("manifest.protocol.tasks.s.answer_pattern", "(a+)+$")
    monkeypatch.setattr(bundles, "PATTERN_SECONDS", 1)
    with pytest.raises(rolleval.InputError, match="limit of 1 s"):
        rolleval.import_bundle(BUNDLE, store="other")


def test_a_run_goes_from_s3_through_s3_to_s3(evaluate, bucket, cli):
    sent = evaluate(store=f"{bucket}/laptop", limit=2)
    team = f"{bucket}/team"
    assert rolleval.import_bundle(bundled(sent, f"{bucket}/run.zip"), store=team).benchmarks == sent.benchmarks
    assert rolleval.rescore(store=team).benchmarks == sent.benchmarks
    assert not problems_in(team)
    assert cli("delete", sent.run_id, "--yes", "--store", team).returncode == 0
    assert open_store(team).walk() == ["format.json"]


def test_verify_sees_a_store_that_was_copied_over_another_but_not_one_that_has_moved(evaluate, store, rows, tmp_path):
    pinned_rows(TEAM, FULL, rows, refresh=True)
    evaluate(store=TEAM)
    few = write_rows(tmp_path / "few", {"2024b_cs_s": 10})
    evaluate(limit=1)
    pinned_rows(store, FULL, few, refresh=True)
    evaluate(data={}, fresh=True)
    shutil.copytree(store, "moved")
    assert not problems_in("moved")
    shutil.copytree(store, TEAM, dirs_exist_ok=True)
    problems = problems_in(TEAM)
    assert [problem.path.split("/")[0] for problem in problems] == ["answers", "datasets"]
    for problem in problems:
        Path(TEAM, problem.path).unlink()
    assert not problems_in(TEAM)
    assert evaluate(store=TEAM, data={}).reused == 60


def test_verify_accepts_a_store_that_is_used_under_two_paths(evaluate, store, rows, tmp_path):
    pinned_rows(store, FULL, rows, refresh=True)
    evaluate(limit=1)
    elsewhere = Path(store).rename(tmp_path / "elsewhere")
    pinned_rows(elsewhere, FULL, write_rows(tmp_path / "few", {"2024b_cs_s": 10}), refresh=True)
    evaluate(store=elsewhere, data={}, fresh=True)
    elsewhere.rename(store)
    assert not problems_in(store)


def test_verify_still_sees_a_copied_epoch_after_a_run_has_used_it(evaluate, store):
    evaluate(limit=1)
    evaluate(limit=1, fresh=True)
    evaluate(store=TEAM)
    shutil.copytree(store, TEAM, dirs_exist_ok=True)
    assert evaluate(store=TEAM).reused < 60
    assert [Path(problem.path).name for problem in problems_in(TEAM)] == ["epoch-1.json"]


def test_verify_blames_no_epoch_that_both_stores_had_opened(evaluate, store):
    for location in (TEAM, store):
        evaluate(store=location, limit=1)
        evaluate(store=location, limit=1, fresh=True)
    shutil.copytree(store, TEAM, dirs_exist_ok=True)
    assert not problems_in(TEAM)
