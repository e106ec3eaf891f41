"""Each command that rolleval prints works when it is pasted in another folder, and the usual jobs print no noise."""

import ast
import json
import re
import shlex

import pytest

from rolleval.cli.app import app
from testkit.endpoint import completion, error
from testkit.flag_reference import commands_of
from testkit.rows import generate
from tests.support import FULL, ROOT, write_jsonl

COMMANDS = dict(commands_of(app))
FLAGS = {
    name: {flag for argument in command.assemble_argument_collection() for flag in argument.names}
    for name, command in COMMANDS.items()
}
PRINTED_COMMAND = re.compile(r"`(rolleval [^`]+)`|(?:: |^  )(rolleval [a-z]+ .*)$", re.M)
NEED_A_STORE = ("runs", "show", "audit", "verify", "fetch", "rescore", "export", "prune", "merge", "resume", "retry")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "the team's store"


@pytest.fixture
def config(tmp_path, endpoint, store):
    """A config file that alone knows the store and the rows, which have faults, or no keys."""
    folder = tmp_path / "my rows"
    folder.mkdir()
    cloze = [row | dict.fromkeys("BCD", row["A"]) for row in generate("2024b_cs_c", 12)]
    write_jsonl(folder / "2024b_cs_c.jsonl", cloze)
    write_jsonl(folder / "2024b_cs_s.jsonl", generate("2024b_cs_s", 12))
    keyless = [{"id": number, "question": f"Row {number}?", "options": ["x", "y"], "answer": ""} for number in range(3)]
    write_jsonl(tmp_path / "no keys.jsonl", keyless)
    settings = {"model": "m", "api_url": endpoint.url, "store": str(store), "datasets": [FULL]}
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    lines += ["[data]", f'{FULL} = "my rows"', 'mine = "no keys.jsonl"']
    (tmp_path / "run.toml").write_text("\n".join(lines))
    return tmp_path / "run.toml"


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Paste each command of an output in another folder, and return what they did, by their first word."""

    def follow(done, *, adding=(), **placeholders):
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / "elsewhere")
        outcomes = {}
        for quoted, to_the_end in PRINTED_COMMAND.findall(done.stderr + done.stdout):
            words = [placeholders.get(word, word) for word in shlex.split(quoted or to_the_end)[1:]]
            outcome = cli(*words, *(adding if words[0] == "resume" else ()))
            assert outcome.returncode == 0, (words, outcome.stderr)
            outcomes[words[0]] = outcome
        assert not (tmp_path / "elsewhere" / "rolleval-store").exists()
        return outcomes

    return follow


def test_the_advice_on_faulty_rows_and_unreadable_replies(cli, config, endpoint, follow):
    replies = {"0]": ("Well…", "length"), "1]": ("",), "2]": ("No idea.",)}
    endpoint.behaviour = lambda call: next((completion(*replies[end]) for end in replies if end in call.prompt), None)
    done = cli("run", "--config", config, "--datasets", FULL)
    endpoint.behaviour = None
    assert follow(done).keys() == {"audit", "retry", "export"}


def test_the_advice_on_missing_keys_and_on_an_earlier_scoring(cli, config, follow, tmp_path):
    keys = tmp_path / "keys.csv"
    keys.write_text("id,key\n0,A\n1,B\n2,A\n")
    rescored = follow(cli("run", "--config", config, "--datasets", "mine"), FILE=keys)["rescore"]
    assert "3 rows" in follow(rescored)["show"].stdout


def test_the_advice_on_inferred_keys_names_the_runs_rows(cli, config, store, tmp_path):
    done = cli("run", "--config", config, "--datasets", FULL, "--protocol", "repaired")
    ((command, _),) = PRINTED_COMMAND.findall(done.stdout)
    words = shlex.split(command)[1:]
    words.remove("--model")
    words.remove("NAME")
    assert "24" in cli(*words).stdout


def test_the_advice_after_a_cap_names_all_that_a_resume_needs(cli, config, endpoint, follow):
    endpoint.behaviour = lambda call: None if call.headers.get("Authorization") == "Bearer k" else error(401, "No.")
    done = cli(
        "run", "--config", config, "--datasets", FULL, "--api-key", "k", "--price", "1,1", "--max-cost", "0.0001"
    )
    assert "with a higher --max-cost and the same --api-key: rolleval resume" in done.stderr
    done.stdout = ""
    assert follow(done, adding=["--max-cost", "5", "--api-key", "k"]).keys() == {"resume"}


def test_the_advice_of_job_parts_leads_to_the_score(cli, config, follow):
    assert cli("run", "--config", config, "--datasets", FULL, "--part", "1/2").returncode == 0
    assert "acc" in follow(cli("run", "--config", config, "--datasets", FULL, "--part", "2/2"))["merge"].stdout


def test_rows_that_were_fetched_from_files_are_fetched_from_them_again(cli, endpoint, store, tmp_path, rows, follow):
    cli("fetch", FULL, "--data", f"{FULL}={rows}", "--store", store)
    done = cli("run", "--model", "m", "--api-url", endpoint.url, "--datasets", FULL, "--store", store, "--limit", 1)
    assert "60 rows" in follow(done)["fetch"].stdout


def test_the_advice_of_refusals(cli, evaluate, store, follow):
    run = evaluate(limit=1)
    assert run.run_id in follow(cli("show", "nobody", "--store", store))["runs"].stdout
    assert run.run_id in follow(cli("delete", "--store", store))["runs"].stdout
    assert follow(cli("prune", "--answers", "nobody", "--store", store)).keys() == {"prune"}
    next(store.glob("runs/*/scores/*/metrics.json")).write_text("{")
    ((command, _),) = PRINTED_COMMAND.findall(cli("show", "--store", store).stderr)
    assert "moved to damaged/" in cli(*shlex.split(command)[1:]).stdout


def messages():
    """Yield each text in the source that is no docstring, with its file."""
    for path in sorted((ROOT / "rolleval").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
                yield path.name, node.value


def test_every_command_and_flag_in_a_message_exists_and_none_lacks_its_store():
    every_flag = set().union(*FLAGS.values())
    for file, text in messages():
        for words in map(str.split, re.findall(r"`rolleval ([^`]+)`", text)):
            name = words[0] if words[0] in COMMANDS else " ".join(words[:2])
            assert {word for word in words if word.startswith("--")} <= FLAGS[name], (file, text)
            # A form has no terminal beside it, so what is written for one only names the command.
            assert name not in NEED_A_STORE or file in ("advice.py", "forms.py", "model_check.py"), (file, text)
        if file in ("advice.py", "score_warnings.py") and "server's" not in text:
            assert set(re.findall(r"(?<![\w}-])--[a-z][a-z-]+", text)) <= every_flag, (file, text)


def test_an_own_set_gets_each_notice_once_no_protocol_and_its_headline_last(cli, endpoint, tmp_path, store):
    rows = "".join(f"Какой город стоит на реке номер {number}?,Москва,Париж,A\n" for number in range(9))
    (tmp_path / "q.csv").write_bytes(f"question,A,B,answer\n{rows}".encode("cp1251"))
    flags = ["--model", "m", "--api-url", endpoint.url, "--datasets", "q", "--data", "q=q.csv", "--store", store]
    done = cli("run", *flags)
    notices = [line for line in done.stderr.splitlines() if not line.startswith("Asked")]
    assert len(notices) == len(set(notices))
    assert done.stdout.splitlines()[-1].startswith("q: acc ")
    for shown in (done, cli("run", *flags, "--dry-run"), cli("runs", "--store", store)):
        assert "standard" not in shown.stdout


@pytest.mark.slow
def test_a_local_model_has_no_cost_to_speak_of(cli, vllm, store):
    flags = ["--model", vllm.settings["model"], "--server-command", vllm.settings["server_command"]]
    flags += ["--datasets", "sample_rubin", "--store", store]
    for done in (cli("run", *flags, "--dry-run"), cli("run", *flags), cli("show", "--store", store)):
        assert done.returncode == 0
        assert not re.search(r"\b(cost|billed)\b", done.stdout + done.stderr, re.I)
