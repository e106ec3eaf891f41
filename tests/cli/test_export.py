import csv
import io
import json
import zipfile

import pyarrow.parquet as pq
import pytest

from testkit.endpoint import completion, error
from tests.support import FULL, finish, mera_rows, samples_of, start, write_jsonl

MERA = ["rubin", "newreasoning"]


@pytest.fixture
def withheld(tmp_path):
    for name in MERA:
        write_jsonl(tmp_path / "mera" / name / "test.json", [{"data": mera_rows(name, outputs="")}])
        write_jsonl(tmp_path / "mera" / name / "shots.json", [{"data": mera_rows(name)[:2]}])
    return {"datasets": MERA, "data": dict.fromkeys(MERA, tmp_path / "mera")}


def test_the_three_formats_hold_the_same_samples(evaluate, cli, store, tmp_path):
    evaluate()
    export = ["export", "latest", "--store", store]
    lines = [json.loads(line) for line in cli(*export, "--format", "jsonl").raw.splitlines()]
    table = list(csv.DictReader(io.StringIO(cli(*export, "--format", "csv").raw.decode("utf-8-sig"), newline="")))
    assert cli(*export, "--output", tmp_path / "new" / "out.parquet").stdout == ""
    assert (tmp_path / "new" / "out.parquet").read_bytes() == cli(*export, "--format", "parquet").raw
    columns = ["benchmark", "subset", "row_id", "prompt", "reply", "answer", "target", "status", "acc", "prompt_tokens"]
    forms = (lines, table, pq.read_table(tmp_path / "new" / "out.parquet").to_pylist())
    as_text = [[[str(sample[column]) for column in columns] for sample in form] for form in forms]
    assert as_text[0] == as_text[1] == as_text[2]
    assert [(s["benchmark"], s["row_id"]) for s in lines] == [(FULL, n) for count in (30, 10, 20) for n in range(count)]
    assert lines[0]["groups"]["release"] == "2024b"


@pytest.mark.parametrize("reply", ["=1+1", " @SUM(1)", "-2", "\t=1"])
def test_a_reply_is_no_formula_in_a_csv_and_is_untouched_in_jsonl(evaluate, endpoint, cli, store, reply):
    endpoint.behaviour = lambda _: completion(f"{reply} Ё\x1b\u2028")
    evaluate(limit=1)
    exported = cli("export", "latest", "--store", store, "--format", "csv").raw
    assert exported.startswith(b"\xef\xbb\xbf")
    assert (
        next(csv.DictReader(io.StringIO(exported.decode("utf-8-sig"), newline="")))["reply"] == f"'{reply} Ё\\x1b\u2028"
    )
    assert (
        json.loads(cli("export", "latest", "--store", store).stdout.splitlines()[0])["reply"] == f"{reply} Ё\x1b\u2028"
    )


@pytest.mark.slow
def test_a_reader_that_leaves_early_causes_no_traceback(evaluate, store):
    evaluate()
    process = start("export", "latest", "--store", store)
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
    assert finish(start("export", "latest", "--store", store, "--output", store)).returncode == 2


def test_withheld_rows_are_asked_unscored_and_exported_for_mera(evaluate, withheld, cli, store):
    result = evaluate(**withheld)
    rubin = result.benchmarks["rubin"]
    assert (result.complete, rubin.answered, rubin.metrics) == (True, 6, {"acc": None, "exact_match": None})
    assert {(sample["target"], sample["acc"]) for sample in samples_of(result)} == {(None, None)}
    shown = cli("show", "latest", "--store", store).stdout
    assert all(words in shown for words in ("acc unscored", "--format mera", "--split shots"))
    assert " 0.0" not in shown

    archive = zipfile.ZipFile(io.BytesIO(cli("export", "latest", "--store", store, "--format", "mera").raw))
    assert archive.namelist() == ["RUBIN.json", "NewReasoning.json"]
    entries = [
        {"outputs": s["reply"], "meta": {"id": s["row_id"]}} for s in samples_of(result) if s["benchmark"] == "rubin"
    ]
    assert json.loads(archive.read("RUBIN.json")) == {"data": {"test": entries}}
    assert [entry["meta"]["id"] for entry in entries] == [1, 2, 3, 4, 5, 6]


def test_shots_have_keys_and_both_metrics(evaluate, endpoint, withheld):
    endpoint.behaviour = lambda call: completion("**Ответ**: Б" if "Семь раз" in call.prompt else "Ответ: Г")
    metrics = evaluate(**withheld, split="shots").benchmarks["rubin"].metrics
    assert (metrics["acc"].value, metrics["exact_match"].value) == (1, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_retries": 0}, "is incomplete"),
        ({"limit": 2}, "without --limit"),
        ({"split": "shots"}, "needs --split test"),
        ({"datasets": ["sample"], "data": {}}, "nothing to submit"),
    ],
)
def test_only_a_whole_test_run_can_be_submitted(evaluate, endpoint, withheld, cli, store, tmp_path, change, message):
    endpoint.behaviour = lambda call: (
        error(500, "Down.") if "max_retries" in change and "кринж" in call.prompt else None
    )
    evaluate(**withheld | change)
    earlier = tmp_path / "submission.zip"
    earlier.write_text("earlier")
    done = cli("export", "latest", "--store", store, "--format", "mera", "--output", earlier)
    assert (done.returncode, message in done.stderr, earlier.read_text()) == (2, True, "earlier")
