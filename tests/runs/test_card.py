"""`rolleval run` on several models, and on benchmarks with settings of their own."""

import re
from pathlib import Path

import pytest

import rolleval
from rolleval.errors import InputError
from rolleval.service import forms
from rolleval.service.watch_file import read_file, read_watch
from testkit.endpoint import error
from testkit.paid import PRICE, REPLY_TOKENS, PaidStandIn
from testkit.vllm_stand_in import write_checkpoint
from tests.support import read_jsonl, toml, write_jsonl

BENCHMARKS = """
[benchmarks.quiz]
data = "quiz.jsonl"
weight = 3

[benchmarks.fragen]
data = "fragen.csv"
columns = "question=frage answer=richtig"

[benchmarks.worded]
data = "worded.jsonl"
method = "text"
shots = 2
metric = "acc_raw"
"""
WRITTEN_ONLY = BENCHMARKS.replace('method = "text"', "").replace('metric = "acc_raw"', "")
ROWS = {"quiz": 6, "fragen": 4, "worded": 5}
WRITTEN_REPLIES = ROWS["quiz"] + ROWS["fragen"]


@pytest.fixture
def paid():
    with PaidStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def card(paid, tmp_path):
    """Write a file with these models, in another folder than the working one."""
    folder = tmp_path / "jobs"
    folder.mkdir()
    for name, count in (("quiz", ROWS["quiz"]), ("worded", ROWS["worded"] + 2)):
        rows = ({"question": f"{name} {n} key=A", "A": "x", "B": "y", "answer": "A"} for n in range(count))
        write_jsonl(folder / f"{name}.jsonl", rows)
    lines = [f"Frage {n} key={'AB'[n % 2]},x,y,A\n" for n in range(ROWS["fragen"])]
    (folder / "fragen.csv").write_text("frage,A,B,richtig\n" + "".join(lines))

    def write(*models, benchmarks=BENCHMARKS, **top):
        usual = {"api_url": paid.url, "price": PRICE, "max_tokens": REPLY_TOKENS, "store": tmp_path / "rolleval-store"}
        tables = [{"model": model} if isinstance(model, str) else model for model in models]
        listed = "".join(f"[[models]]\n{toml(table)}" for table in tables)
        path = folder / "card.toml"
        path.write_text(toml(usual | top) + listed + benchmarks)
        return path

    return write


def by_name(document):
    return {row["name"]: row for row in document["table"]}


def test_a_file_gives_one_table_and_the_other_commands_follow(cli, card, paid):
    path = card("a", "b")
    done = cli("run", "--config", path, "--json")
    assert done.returncode == 0, done.stderr
    row = by_name(done.json())["a"]
    assert list(row["scores"]) == ["quiz", "fragen", "worded"]
    scores = {name: score["value"] for name, score in row["scores"].items()}
    assert scores["fragen"] == 0.5
    assert row["overall"]["value"] == pytest.approx((3 * 1 + 0.5 + scores["worded"]) / 5)
    assert row["asked"]["worded"]["shots"] == 2
    assert row["asked"]["worded"]["method"] == "text"
    assert row["asked"]["quiz"]["run_id"] == row["asked"]["fragen"]["run_id"]
    assert len(done.json()["runs"]) == 4

    for command in (["leaderboard", path], ["leaderboard"], ["leaderboard", "a", "b"], ["show"]):
        assert by_name(cli(*command, "--json").json()) == by_name(done.json()), command
    assert list(by_name(cli("show", "b", "--json").json())) == ["b"]
    assert list(cli("show", row["asked"]["worded"]["run_id"], "--json").json()["benchmarks"]) == ["worded"]
    assert re.search(r"stands for 2 runs.*give its id: \S+ \(a on ", cli("retry", "a", "--only", "failed").stderr)

    for references in (["a", "b"], ["latest"], ["a", "latest"]):
        compared = cli("compare", *references, "--json").json()
        assert [run["model"] for run in compared["runs"]] == ["a", "b"]
        assert set(compared["runs"][1]["differences"]) == set(ROWS)
    assert cli("compare", "a", "b", "--fail-if-worse", 0.01).returncode == 0
    assert (
        "cannot check worded"
        in cli("compare", "a", by_name(done.json())["b"]["asked"]["quiz"]["run_id"], "--fail-if-worse", 0.01).stderr
    )
    assert len(cli("export", "a").stdout.splitlines()) == sum(ROWS.values())
    assert "This takes one model, b." in cli("export", "latest").stderr
    page = cli("report", "--output", "-").stdout
    assert all(run["run_id"] in page for run in done.json()["runs"])

    spent = paid.dollars
    again = cli("run", "--config", path)
    assert paid.dollars == spent
    assert again.stdout.endswith(cli("leaderboard", path).stdout)

    path.write_text(path.read_text().replace("weight = 3", "weight = 0"))
    reweighted = by_name(cli("leaderboard", path, "--json").json())["a"]
    assert reweighted["overall"]["value"] == pytest.approx((0.5 + scores["worded"]) / 2)


def test_the_columns_are_in_the_files_order_however_the_runs_are_divided(card):
    result = rolleval.run(card("a", benchmarks=WRITTEN_ONLY.replace("weight = 3", "shots = 2")))
    assert [column.name for column in result.columns] == ["quiz", "fragen", "worded"]


@pytest.mark.parametrize("benchmarks", [WRITTEN_ONLY, WRITTEN_ONLY.replace("shots = 2", "")], ids=["two runs", "one"])
def test_a_models_name_does_not_stand_for_the_run_that_is_named_beside_it(cli, card, benchmarks):
    result = rolleval.run(card("a", {"model": "a", "name": "warm", "temperature": 0.7}, benchmarks=benchmarks))
    assert [run.name for run in rolleval.compare("a", "warm").runs] == [None, "warm"]
    assert {row.name for row in rolleval.leaderboard("a", "warm").table} == {"a", "warm"}
    page = cli("report", "a", "warm", "--output", "-").stdout
    assert all(run.run_id in page for run in result.runs)
    assert not any(f"{run.run_id[-6:]} {run.label}" in page for run in result.runs)
    assert "is compared with itself" in cli("compare", *[result.runs[0].run_id] * 2).stderr


def test_a_card_gives_each_benchmarks_cost_and_each_warning_once(cli, card, paid):
    paid.is_unreadable = True
    done = cli("run", "--config", card("a", "b", benchmarks=WRITTEN_ONLY))
    assert "By benchmark: quiz $12.00, fragen $8.00, worded $10.00." in done.stdout
    warnings = [
        re.sub(r"Warning: (\w: )?|\d{8}-\S+", "", line) for line in done.stdout.splitlines() if "Warning" in line
    ]
    assert any("RUN" in warning for warning in warnings)
    assert len(set(warnings)) == len(warnings)


def test_flags_win_over_the_file_and_its_tables(cli, card):
    path = card("a", {"model": "b", "name": "bee"})
    assert cli("run", "--config", path, "--model", "a", "--datasets", "quiz").returncode == 0
    done = cli("run", "--config", path, "--model", "bee", "c", "--datasets", "worded", "--shots", 1, "--json")
    table = by_name(done.json())
    assert set(table) == {"bee", "c"}
    assert list(table["c"]["scores"]) == ["worded"]
    assert table["c"]["asked"]["worded"]["shots"] == 1
    assert set(by_name(cli("leaderboard", path, "--json").json())) == {"a", "bee", "c"}


def test_several_models_and_a_file_of_questions_need_no_config(cli, card, paid):
    questions = card().with_name("quiz.jsonl").rename("My Questions.jsonl")
    done = cli("run", "--model", "a", "b", "--api-url", paid.url, "--datasets", questions, "--json")
    assert by_name(done.json())["b"]["scores"]["my_questions"]["value"] == 1

    result = rolleval.run(model=["a", "b"], api_url=paid.url, datasets=[questions])
    assert result.asked == 0
    assert [row.name for row in result.table] == ["a", "b"]
    single = rolleval.run(rolleval.RunConfig(model="a", api_url=paid.url, datasets=str(questions)))
    assert single.reused == ROWS["quiz"]


def test_a_faulty_model_does_not_sink_the_others(cli, card, endpoint):
    endpoint.behaviour = lambda call: error(401, "Incorrect API key.")
    locked = {"model": "locked", "api_url": endpoint.url}
    done = cli("run", "--config", card("a", locked, {"model": "keyless", "api_key": {"env": "UNSET"}}), "--json")
    assert done.returncode == 1
    table = by_name(done.json())
    assert table["a"]["overall"]
    assert table["locked"]["overall"] is None
    assert "Incorrect API key" in done.stderr
    assert "key in the config file" in done.stderr
    assert "keyless: the environment variable UNSET is not set" in done.stderr
    assert cli("show").returncode == 1
    assert "keyless has no run, and is left out" in cli("report").stderr

    assert cli("run", "--config", card(locked, locked | {"model": "too"})).returncode == 2


def test_resume_finishes_all_runs_under_their_one_cap(cli, card, paid):
    path = card("a", "b", benchmarks=WRITTEN_ONLY)
    stopped = cli("run", "--config", path, "--max-cost", 8)
    assert stopped.returncode == 1
    assert "Incomplete: a, b: " in stopped.stderr
    assert paid.dollars == 8
    assert cli("resume", "latest").returncode == 1
    assert paid.dollars == 8
    assert cli("resume", "latest", "--max-cost", 12).returncode == 1
    assert paid.dollars == 12
    assert cli("resume", "latest", "--max-cost", 100).returncode == 0
    assert paid.dollars == 2 * sum(ROWS.values())
    assert all(row["overall"] for row in cli("leaderboard", path, "--json").json()["table"])


@pytest.mark.parametrize("command", [["run", "--config"], ["roll"]])
def test_a_models_own_cap_holds_for_all_its_runs(cli, card, paid, command):
    path = card({"model": "a", "max_cost": WRITTEN_REPLIES + 2}, benchmarks=WRITTEN_ONLY, settle="0s")
    assert cli(*command, path).returncode == 1
    assert paid.dollars == WRITTEN_REPLIES + 2


def test_a_roll_follows_the_tables_and_a_run_reuses_its_answers(cli, card, paid):
    path = card("a", "b", settle="0s")
    assert cli("roll", path).returncode == 0
    rolled = by_name(cli("leaderboard", path, "--json").json())
    assert set(rolled) == {"a", "b"}
    assert "Nothing is new" in cli("roll", path).stdout
    spent = paid.dollars
    assert by_name(cli("run", "--config", path, "--json").json())["a"]["overall"] == rolled["a"]["overall"]
    assert paid.dollars == spent


def test_a_judge_marks_only_the_written_replies(cli, card, paid):
    judge = {"judge_model": "judge", "judge_api_url": paid.url}
    path = card("a", benchmarks=BENCHMARKS.replace("weight = 3", 'metric = "judge_score"'), **judge)
    result = rolleval.run(path)
    assert [bool(run.judge) for run in result.runs] == [True, False]
    assert result.columns[0].metric == "judge_score"
    assert result.table[0].overall


def test_a_card_announces_each_short_phase_once_and_counts_the_judges_requests(cli, card, paid):
    done = cli("run", "--config", card("a", "b", judge_model="judge", judge_api_url=paid.url))
    phases = [line for line in done.stderr.splitlines() if line.endswith("…")]
    assert phases
    assert len(phases) == len(set(phases))
    assert " to the judge." in done.stdout


def test_a_local_model_is_started_once_for_all_its_runs(card, vllm):
    local = {"model": vllm.settings["model"], "api_url": "", "server_command": vllm.settings["server_command"]}
    result = rolleval.run(card(local | {"price": ""}, "a", benchmarks=WRITTEN_ONLY), max_cost=100)
    assert result.complete, result.failures
    assert len(result.runs) == 4
    assert len(vllm.starts()) == 1


def test_a_dry_run_shows_each_way_of_asking(cli, card, paid):
    done = cli("run", "--config", card("a", "b"), "--dry-run", "--json")
    assert list(done.json()["models"]) == ["a", "a on worded", "b", "b on worded"]
    assert done.json()["models"]["b on worded"]["method"] == "text"
    assert paid.dollars == 0
    assert rolleval.list_runs() == []


def test_what_makes_one_run_follows_a_table_or_refuses_it(cli, card):
    path = card("a", "b", settle="0s")
    assert "a pick asks all its rows in one way" in cli("pick", path).stderr
    assert "takes one model" in cli("submit", "slurm", "--config", path, "--parts", 2, "--dry-run").stderr
    assert "each needs a run of its own" in cli("prompts", "--config", path, "--model", "a", "--output", "-").stderr
    assert "--part divides one run" in cli("run", "--config", path, "--part", "1/2").stderr
    cli("prompts", "--config", path, "--model", "a", "--datasets", "fragen", "--output", "requests.jsonl")
    assert len(read_jsonl(Path("requests.jsonl"))) == ROWS["fragen"]

    watch = read_watch(path)
    assert forms.model_for(forms.EvaluateForm(model="a", datasets=["worded"]), watch).config.shots == 2
    assert forms.model_for(forms.EvaluateForm(model="a", datasets=["worded"], shots=1), watch).config.shots == 1
    with pytest.raises(InputError, match="each needs a run of its own"):
        forms.model_for(forms.EvaluateForm(model="a"), watch)

    weighted = card("a", "b", benchmarks='[benchmarks.quiz]\ndata = "quiz.jsonl"\nweight = 2', settle="0s")
    assert "weight in benchmarks.quiz" in cli("pick", weighted).stderr


def test_a_models_table_overrides_a_benchmarks(card):
    path = card("a", {"model": "b", "shots": 1, "benchmarks": {"worded": {"shots": 0}}})
    shots = {model.name: model.config.shots for model in read_file(path).divided}
    assert shots == {"a": 0, "a on worded": 2, "b": 1, "b on worded": 0}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shots = 2", "shot = 2", "benchmarks.worded.shot is not a setting (did you mean shots?)"),
        ("shots = 2", "shots = -1", "benchmarks.worded.shots should be greater than or equal to 0"),
        ("shots = 2", "limit = 2", "benchmarks.worded.limit belongs above every table"),
        ("weight = 3", 'weight = "much"', "benchmarks.quiz.weight should be a valid number"),
        ('"acc_raw"', '"acc_rew"', "(did you mean acc_raw?)"),
        ('method = "text"', "", 'benchmarks.worded.metric: acc_raw needs method = "text"'),
        ("shots = 2", 'protocol = "repared"', "benchmarks.worded.protocol"),
        ('quiz]\ndata = "quiz.jsonl"', "rubbin]", "benchmarks.rubbin is no built-in dataset (did you mean rubin?)"),
        ("[benchmarks.quiz]", "[benchmark.quiz]", "benchmark is not a setting (did you mean benchmarks?)"),
        ('"acc_raw"', '"accuracy"', "(did you mean acc?)"),
        ("[[models]]", "[[model]]", "each model needs a table [[models]], with an s"),
        ('[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"', 'models = ["a", "b"]', 'and model = "NAME" in it'),
        ("[benchmarks.quiz]", "[benchmarks.overall]", "benchmarks.overall has the name of another column"),
        ('model = "b"', 'modle = "b"', "model 2: modle is not a setting (did you mean model?)"),
        ("max_tokens", 'model_id = "x"\nmax_tokens', "would give all the models the same answers"),
    ],
)
def test_a_mistake_is_one_message_with_its_place(cli, card, paid, old, new, message):
    path = card("a", "b")
    path.write_text(path.read_text().replace(old, new))
    done = cli("run", "--config", path)
    assert done.returncode == 2
    assert message in done.stderr
    assert str(path) in done.stderr
    assert paid.dollars == 0


@pytest.mark.parametrize("command", [["run", "--config"], ["roll"]])
def test_checkpoints_are_rows_and_share_one_server(cli, card, vllm, tmp_path, command):
    for step in (1, 2):
        write_checkpoint(tmp_path / "jobs" / "out" / f"checkpoint-{step}", step, percent_right=100)
    local = {"model": "out/checkpoint-*", "api_url": "", "server_command": vllm.settings["server_command"]}
    path = card(local | {"price": ""}, benchmarks=WRITTEN_ONLY, settle="0s")
    done = cli(*command, path)
    assert done.returncode == 0, done.stderr
    table = by_name(cli("leaderboard", path, "--json").json())
    assert set(table) == {"out/checkpoint-1", "out/checkpoint-2"}
    assert all(row["overall"] for row in table.values())
    # The first swap is checked against a fresh start.
    assert len(vllm.starts()) == 2


def test_each_model_gets_its_own_key_and_none_is_stored(cli, card, endpoint, monkeypatch, tmp_path):
    sent = set()
    endpoint.behaviour = lambda call: sent.add((call.body["model"], call.headers.get("Authorization")))
    monkeypatch.setenv("KEY_OF_B", "key-of-the-second")
    models = [{"model": "a", "api_key": "key-of-the-first"}, {"model": "b", "api_key": {"env": "KEY_OF_B"}}]
    assert cli("run", "--config", card(*models, benchmarks=WRITTEN_ONLY, api_url=endpoint.url)).returncode == 0
    assert sent == {("a", "Bearer key-of-the-first"), ("b", "Bearer key-of-the-second")}
    stored = (path.read_bytes() for path in (tmp_path / "rolleval-store").rglob("*") if path.is_file())
    assert not any(b"key-of-the" in content for content in stored)

    elsewhere = card(*models, {"model": "c", "api_url": endpoint.url})
    assert "would replace the keys" in cli("run", "--config", elsewhere, "--api-key", "one-key-for-all").stderr


def test_fresh_asks_each_model_anew_once(cli, card, paid):
    path = card("a", "b", benchmarks=WRITTEN_ONLY)
    cli("run", "--config", path)
    cli("run", "--config", path, "--fresh", "--name", "anew")
    assert paid.dollars == 4 * sum(ROWS.values())
    assert cli("run", "--config", path, "--json").json()["asked"] == 0
    assert len(cli("show", "anew/a", "--json").json()["runs"]) == 2


@pytest.mark.slow
def test_a_key_in_a_secret_block_is_read_once_prefect_is_up(prefect, card, endpoint):
    from prefect.blocks.system import Secret

    Secret(value="key-in-a-block").save("key-of-a-card", overwrite=True)
    sent = set()
    endpoint.behaviour = lambda call: sent.add(call.headers.get("Authorization"))
    model = {"model": "a", "api_url": endpoint.url, "api_key": {"block": "key-of-a-card"}}
    assert rolleval.run(card(model), datasets="quiz").complete
    assert sent == {"Bearer key-in-a-block"}
