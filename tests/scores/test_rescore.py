import json

import pytest

from testkit.endpoint import StandIn, completion, error
from tests.support import FULL, files_in, mera_rows, write_jsonl, write_mera

KEYS = {row["meta"]["id"]: row["outputs"] for row in mera_rows("rubin")}


@pytest.fixture
def rescore(cli, store):
    return lambda *flags: cli("rescore", "latest", "--store", store, *flags)


@pytest.fixture
def withheld(tmp_path):
    return write_mera(tmp_path / "withheld", rows=mera_rows("rubin", outputs=""))


def test_it_reads_the_replies_anew_asks_nothing_and_keeps_the_earlier_result(
    evaluate, endpoint, rescore, cli, store, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("rolleval.scoring.scorers.read_answer", lambda *_, **__: None)
        earlier = evaluate()
    before = files_in(store / "runs" / earlier.run_id / "scores")
    done = rescore("--json")
    assert (done.json()["benchmarks"][FULL]["answered"], done.json()["asked"], endpoint.requests) == (60, 0, 60)
    assert before.items() < files_in(store / "runs").items()
    kept = cli(*done.stderr.partition("stays: rolleval ")[2].partition("\n")[0].split(), "--json")
    assert kept.json() == earlier.model_dump(mode="json")
    assert cli("show", "latest", "--store", store, "--scoring", "1999").returncode == 2


@pytest.mark.parametrize("settings", [{}, {"precision": 0.12}])
def test_an_incomplete_run_is_still_not_asked(evaluate, endpoint, rescore, settings):
    endpoint.behaviour = lambda _: error(500, "Down.") if endpoint.requests % 7 == 0 else None
    evaluate(max_retries=0, **settings)
    requests = endpoint.requests
    done = rescore()
    assert (done.returncode, endpoint.requests, "rolleval resume" in done.stderr) == (1, requests, True)


def test_a_judge_is_added_and_stays(evaluate, endpoint, rescore, cli, store, tmp_path):
    evaluate(**write_mera(tmp_path))
    with StandIn(lambda _: error(402, "Pay up.")) as judge:
        stopped = rescore("--judge-model", "j", "--judge-api-url", judge.url)
        assert (stopped.returncode, "missing: rolleval rescore" in stopped.stderr) == (1, True)
        assert "Run: rolleval rescore" in cli("resume", "latest", "--store", store).stderr
        assert cli("compare", "latest", "latest", "--store", store).returncode == 2
        judge.behaviour = lambda _: completion("SCORE: 0.5")
        assert rescore("--json").json()["benchmarks"]["rubin"]["metrics"]["judge_score"]["value"] == 0.5
    assert (rescore("--json").json()["judge"]["model"], endpoint.requests) == ("j", 6)


@pytest.mark.parametrize("form", ["csv", "spreadsheet", "jsonl", "mera"])
def test_keys_that_come_later_give_the_scores_of_a_keyed_run(evaluate, endpoint, rescore, withheld, tmp_path, form):
    keyed = evaluate(**write_mera(tmp_path), rotate=True)
    assert evaluate(**withheld, rotate=True).benchmarks["rubin"].metrics["acc"] is None
    name, content = {
        "csv": ("keys.csv", ("id,key\n" + "".join(f"{n}.0,{key}\n" for n, key in KEYS.items())).encode()),
        "spreadsheet": (
            "KEYS.CSV",
            ("Ключи\r\nAnswer;Row ID\r\n" + "".join(f" {key.lower()};{n}\r\n" for n, key in KEYS.items())).encode(
                "cp1251"
            ),
        ),
        "jsonl": (
            "keys.jsonl",
            "\n".join(json.dumps({"row_id": n, "target": key}) for n, key in KEYS.items()).encode(),
        ),
        "mera": ("test.json", json.dumps({"access": "private", "data": mera_rows("rubin")}).encode()),
    }[form]
    (tmp_path / name).write_bytes(content)
    assert rescore("--keys", name, "--json").json()["benchmarks"] == keyed.model_dump()["benchmarks"]
    assert (rescore("--json").json()["benchmarks"], endpoint.requests) == (keyed.model_dump()["benchmarks"], 24)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,key\n1,А\n99,Б", "keys.csv, line 3: rubin has no row with the id '99'"),
        ("id,key\n1,B", "keys.csv, line 2: outputs 'B' is not one of the Cyrillic letters"),
        ("id,key\n1,А\n1,Б", "keys.csv, line 3: row 1 of rubin has the key А already"),
        ("number,key\n1,А", "no header names the columns id or row_id"),
        ("id,key\n1,", "keys.csv has no key"),
    ],
)
def test_bad_keys_change_nothing(evaluate, rescore, withheld, store, tmp_path, text, words):
    evaluate(**withheld)
    before = files_in(store)
    (tmp_path / "keys.csv").write_text(text)
    done = rescore("--keys", "keys.csv")
    assert (done.returncode, files_in(store)) == (2, before)
    assert words in done.stderr


@pytest.mark.slow
def test_the_report_knows_of_keys_that_came_later(evaluate, rescore, withheld, cli, store, tmp_path):
    def report():
        return cli("report", "--store", store, "--output", "-").stdout

    evaluate(**withheld)
    assert "later keys" not in report()
    rescore("--keys", write_jsonl(tmp_path / "keys.jsonl", [{"id": 1, "key": "А"}]))
    assert "later keys" in report()


def test_two_datasets_need_their_keys_told_apart(evaluate, rescore, withheld, tmp_path):
    other = write_mera(tmp_path / "withheld", "newreasoning", mera_rows("newreasoning", outputs=""))
    evaluate(datasets="rubin newreasoning", data=withheld["data"] | other["data"])
    write_jsonl(tmp_path / "keys.jsonl", [{"id": 1, "key": "А"}])
    assert "Give --keys NAME=FILE" in rescore("--keys", "keys.jsonl").stderr
    rescore("--keys", "rubin=keys.jsonl")
    write_jsonl(tmp_path / "more.jsonl", [{"dataset": "newreasoning", "id": n, "key": "Б, А"} for n in (1, 2)])
    figures = rescore("--keys", "more.jsonl", "--json").json()["benchmarks"]
    assert {name: own["scored"] for name, own in figures.items()} == {"rubin": 1, "newreasoning": 2}


def test_a_new_prompt_for_the_judge_has_a_cap_and_a_bill_of_its_own(evaluate, rescore, tmp_path):
    (tmp_path / "prompt.txt").write_text("{reference_answer} {answer}\n0: wrong\n1: right")
    with StandIn(lambda _: completion("SCORE: 1")) as judge:
        evaluate(**write_mera(tmp_path), judge_model="j", judge_api_url=judge.url)
        flags = [
            "--judge-model",
            "j",
            "--judge-api-url",
            judge.url,
            "--judge-price",
            "0,1e6",
            "--judge-max-tokens",
            4096,
        ]
        for _ in range(2):
            result = rescore(*flags, "--judge-prompt", "prompt.txt", "--json").json()
            assert (result["complete"], result["judge"]["billed"]["dollars"]) == (True, 3 * judge.requests / 2)


def test_a_resume_that_lacks_only_a_later_judges_verdicts_points_to_rescore(evaluate, endpoint, rescore, cli, tmp_path):
    endpoint.behaviour = lambda _: error(500, "Down.") if endpoint.requests == 3 else None
    store = evaluate(**write_mera(tmp_path), max_retries=0).store
    with StandIn(lambda _: error(402, "Pay up.")) as judge:
        rescore("--judge-model", "j", "--judge-api-url", judge.url)
        for _ in range(2):
            assert ": rolleval rescore" in cli("resume", "latest", "--store", store).stderr
