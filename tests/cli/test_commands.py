import os
import platform
import pty
import subprocess
import sys

import pytest

import rolleval
from rolleval.cli.api_keys import without_keys
from rolleval.results import STATUSES
from testkit.endpoint import error
from testkit.rows import published_counts, write_rows
from tests.support import COMMAND, FULL, finish, start, write_jsonl

API = ["--model", "m", "--api-url", "http://127.0.0.1:9/v1"]
SAMPLE = [*API, "--datasets", "sample"]


def test_json_is_all_that_standard_output_holds(prefect, flags, cli, store):
    done = cli("run", *flags, "--json")
    result = done.json()
    assert (done.returncode, result["model"], result["complete"]) == (0, "m", True)
    figures = result["benchmarks"][FULL]
    assert sum(figures[status] for status in STATUSES) == figures["rows"] == 60
    assert list(figures["metrics"]["acc"]) == ["value", "low", "high"]
    assert {name: list(groups) for name, groups in figures["groups"].items()}.items() >= {
        "subset": ["2024b_cs_s", "2024b_q_fin_c", "2025a_cs_p"],
        "release": ["2024b", "2025a"],
        "domain": ["cs", "q_fin"],
        "task": ["c", "p", "s"],
    }.items()
    assert cli("show", result["run_id"][:-3], "--store", store, "--json").json() == result
    assert "Asked 60/60" in done.stderr
    assert "\x1b" not in done.stderr


def test_the_tables_of_72_subsets_are_compact(prefect, endpoint, cli, tmp_path):
    folder = write_rows(tmp_path / "all", dict.fromkeys(published_counts(), 1))
    done = cli("run", "--model", "m", "--api-url", endpoint.url, "--datasets", FULL, "--data", f"{FULL}={folder}")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert len(lines) <= 32
    assert ["release", "sequencing", "cloze", "prediction", "all"] in lines
    assert {"2024b", "2025a", "2026a", "all", "q_bio", "eess"} <= {line[0] for line in lines if line}


def test_sample_is_three_benchmarks_and_no_real_score(prefect, endpoint, cli):
    done = cli("run", "--model", "m", "--api-url", endpoint.url, "--datasets", "sample")
    assert done.stdout.count("not a real score") == 4
    benchmarks = cli("show", "latest", "--json").json()["benchmarks"]
    assert {name: figures["rows"] for name, figures in benchmarks.items()} == {
        "sample_arxivrollbench": 18,
        "sample_rubin": 6,
        "sample_newreasoning": 6,
    }
    assert list(benchmarks["sample_arxivrollbench"]["groups"]["task"]) == ["c", "p", "s"]
    assert list(benchmarks["sample_rubin"]["groups"]) == ["is_easy", "is_phrase_ending", "type", "year", "instruction"]


def test_a_terminal_gets_a_progress_bar(prefect, flags, endpoint):
    endpoint.delay = 0.5
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([*COMMAND, "run", *map(str, flags)], stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as reader, pytest.raises((OSError, EOFError)):
        while chunk := reader.read(65536):
            shown += chunk
        raise EOFError
    assert process.wait() == 0
    assert all(words in shown.decode() for words in ("━", "/60", "rows/s", " left", "acc "))


def test_a_dry_run_asks_nothing_and_records_nothing(evaluate, endpoint, flags, cli, store):
    evaluate(limit=5)
    figures = cli("run", *flags, "--dry-run", "--json").json()["benchmarks"][FULL]
    assert (figures["rows"], figures["cached"], figures["to_ask"]) == (60, 15, 45)
    assert cli("run", *flags, "--dry-run", "--fresh", "--json").json()["benchmarks"][FULL]["cached"] == 0
    shown = cli("run", *flags, "--dry-run").stdout
    assert [shown.count(words) for words in ("Answer the following", "<|MaskedSetence|>", "Context:")] == [3, 3, 1]
    assert (endpoint.requests, len(cli("runs", "--store", store, "--json").json())) == (15, 1)
    assert figures["estimated_prompt_tokens"] == pytest.approx(evaluate().billed.prompt_tokens, rel=0.01)


def test_runs_are_found_by_id_prefix_or_latest(evaluate, cli, store):
    first, second = evaluate(limit=1), evaluate(limit=2, model="[red]other\x1b[2J")
    listed = cli("runs", "--store", store)
    assert listed.stdout.index(second.run_id) < listed.stdout.index(first.run_id)
    assert "[red]other\\x1b[2J" in listed.stdout
    assert [cli("show", run, "--store", store, "--json").json()["run_id"] for run in ("latest", first.run_id[:-2])] == [
        second.run_id,
        first.run_id,
    ]
    for run, message in (("20", "is the start of 2 runs' ids"), ("../x", "no run '../x'")):
        done = cli("show", run, "--store", store)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_an_endpoints_words_stay_text_on_the_terminal(prefect, endpoint, flags, cli):
    endpoint.behaviour = lambda _: error(401, "[/bold] \x1b]0;title\x07")
    done = cli("run", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert "[/bold] \\x1b]0;title\\x07" in done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["runs"], ["show", "latest"], ["datasets"]])
@pytest.mark.slow
def test_reading_commands_import_nothing_heavy(evaluate, store, arguments):
    evaluate(limit=1)
    done = finish(start(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1", "ROLLEVAL_STORE": str(store)}))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "rolleval.cli.app" in imported) == (0, True)
    assert not imported & {"prefect", "openai", "pyarrow", "numpy", "huggingface_hub"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--datasets", "sample"], "--model is required"),
        (API, "--datasets is required"),
        ([*API, "--datasets", "rubim"], "did you mean rubin?"),
        ([*SAMPLE, "--limit", "0"], "--limit must be a whole number"),
        ([*SAMPLE, "--limit", "2.5"], "--limit must be a whole number"),
        ([*SAMPLE, "--concurrency", "0"], "--concurrency should be greater than or equal to 1"),
        ([*SAMPLE, "--concurrency", "many"], "--concurrency"),
        ([*SAMPLE, "--temperature", "nan"], "--temperature should be a finite number"),
        ([*SAMPLE, "--extra-body", "{x"], "--extra-body is not valid JSON"),
        ([*SAMPLE, "--extra-body", "[]"], "--extra-body must be a JSON object"),
        ([*SAMPLE, "--extra-body", '{"messages": []}'], "must not set messages"),
        ([*SAMPLE, "--extra-body", '{"seed": 99999999999999999999999}'], "--extra-body is not valid JSON"),
        ([*SAMPLE, "--data", "rows"], "--data takes NAME=PATH"),
        ([*SAMPLE, "--data", "rubin=rows"], "'rubin', which is not among the datasets"),
        ([*SAMPLE, "--store", "gs://bucket"], "neither a local path nor"),
        ([*SAMPLE, "--store", "s3://id:hunter2@bucket"], "must hold no credentials"),
        ([*SAMPLE, "--store", os.devnull], "Not a directory"),
        ([*SAMPLE, "--split", "dev"], "--split"),
        ([*SAMPLE, "--dtype", "float32"], "--dtype applies to a local model"),
        ([*SAMPLE, "--frseh"], "--frseh"),
        ([*SAMPLE, "--config", "none.toml"], "cannot read the config file none.toml"),
        ([*SAMPLE, "--model-id", "bad\udcff"], "--model-id"),
        ([*API, "--datasets", FULL, "--split", "shots"], "applies only to rubin and newreasoning"),
        ([*API, "--datasets", "rubin", "--subsets", "x"], "rubin has no subsets"),
        (["--model", "m", "--datasets", "sample", "--api-url", "localhost:8000"], "--api-url must be a URL"),
        (["--model", "m", "--datasets", "sample", "--api-url", "http://127.0.0.1:9?key=hunter2"], "OPENAI_API_KEY"),
    ],
)
def test_bad_input_is_one_message_and_status_2(cli, arguments, message):
    done = cli("run", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert "hunter2" not in done.stderr


def test_a_broken_row_in_the_last_file_stops_everything_before_any_request(cli, flags, rows, endpoint, store):
    write_jsonl(rows / "2026a_cs_p.jsonl", [{"context": "x"}])
    done = cli("run", *flags)
    assert (done.returncode, endpoint.requests, (store / "runs").exists()) == (2, 0, False)
    assert "2026a_cs_p.jsonl, line 1" in done.stderr


def test_the_key_is_taken_out_of_the_arguments_and_still_sent(prefect, flags, endpoint):
    assert without_keys(["run", "--api-key=a", "--json", "--api-key", "b"]) == (
        ["run", "--json"],
        {"ROLLEVAL_API_KEY": "b"},
    )
    seen = set()
    endpoint.behaviour = lambda call: seen.add(call.headers["Authorization"])
    assert finish(start("run", *flags, "--api-key", "sk-given", env={"OPENAI_API_KEY": "sk-other"})).returncode == 0
    assert seen == {"Bearer sk-given"}


@pytest.mark.slow
def test_the_command_chooses_arrows_heap_before_arrow_starts(monkeypatch):
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    code = """import atexit, rolleval.cli.entry
atexit.register(lambda: print(__import__("pyarrow").default_memory_pool().backend_name))
rolleval.cli.entry.main()"""
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True, check=True)
    assert (done.stdout.split()[-1] == "system") == (platform.libc_ver()[0] == "glibc")


def test_the_public_api():
    assert all(getattr(rolleval, name).__name__ == name for name in set(rolleval.__all__) - {"RunResult"})
    assert hasattr(rolleval.RunResult, "samples")
    printed = subprocess.run(
        [sys.executable, "-m", "rolleval", "--version"], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == rolleval.__version__
