import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolleval import InputError
from rolleval.datasets import catalog
from testkit.endpoint import completion
from tests.support import ROOT, parquet, pinned_rows, samples_of, write_jsonl

CSV = "question,A,B,C,answer,topic\nCapital?,Rome,Oslo,Bern,B,maps\n2 + 2?,4,5,,A,sums\n"
RECORDS = [
    {"question": "Capital?", "options": ["Rome", "Oslo", "Bern"], "answer": "oslo", "topic": "maps"},
    {"question": "2 + 2?", "options": ["4", "5"], "answer": "4", "topic": "sums"},
]
FORMS = {
    "columns.csv": CSV,
    "prefixed.tsv": CSV.replace("A,B,C", "Option 1,Option 2,Option 3").replace(",", "\t"),
    "russian.csv": "Вопрос;А;Б;В;Ответ;topic\nCapital?;Rome;Oslo;Bern;б;maps\n2 + 2?;4;5;;А;sums\n",
    "bars.csv": "question,choices,answer_index,topic\nCapital?,Rome | Oslo | Bern,1,maps\n2 + 2?,4|5,0,sums\n",
    "cells.csv": "question,options,answer_number,topic\n"
    'Capital?,"[""Rome"",""Oslo"",""Bern""]",2,maps\n2 + 2?,"[4,5]",1,sums\n',
    "pandas.csv": "question,options,answer_text,topic\n"
    """Capital?,"['Rome' 'Oslo'\n 'Bern']",Oslo,maps\n2 + 2?,"['4', '5']",4,sums\n""",
    "lists.json": json.dumps(RECORDS),
    "lists.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_layout_gives_the_same_rows(store, tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name])
    assert [(row.inputs, row.target, row.meta) for row in pinned_rows(store, "mine", name)["mine"]] == [
        ({"question": "Capital?", "A": "Rome", "B": "Oslo", "C": "Bern"}, "B", {"topic": "maps"}),
        ({"question": "2 + 2?", "A": "4", "B": "5"}, "A", {"topic": "sums"}),
    ]


def test_a_passage_every_option_and_an_id_of_text_are_kept(evaluate, cli, store, tmp_path):
    (tmp_path / "mine.csv").write_text("id,context,question,А,Б,В,Г,Д,Е,Ё,Ж,answer\nq1,Text.,Q?,1,2,3,4,5,6,7,8,\n")
    (tmp_path / "keys.csv").write_text("id,key\nq1,g")
    (sample,) = samples_of(evaluate(datasets="mine", data={"mine": "mine.csv"}))
    assert "Text.\n\nQ?" in sample["prompt"] and sample["prompt"].endswith("G) 7\nH) 8")
    figures = cli("rescore", "latest", "--keys", "keys.csv", "--store", store, "--json").json()["benchmarks"]["mine"]
    assert (sample["groups"], figures["scored"], figures["groups"]) == ('{"id":"q1"}', 1, {})


def test_a_set_runs_with_its_other_columns_as_groups(prefect, endpoint, cli, store, tmp_path):
    (tmp_path / "mine.csv").write_text(CSV)
    endpoint.behaviour = lambda _: completion("ANSWER: B")
    command = ["run", "--model", "m", "--api-url", endpoint.url, "--datasets", "mine", "--store", store, "--json"]
    assert "add --data mine=FILE" in cli(*command).stderr
    figures = cli(*command, "--data", "mine=mine.csv").json()["benchmarks"]["mine"]
    assert {topic: g["metrics"]["acc"]["value"] for topic, g in figures["groups"]["topic"].items()} == {
        "maps": 1,
        "sums": 0,
    }
    assert figures["chance"] == pytest.approx((1 / 3 + 1 / 2) / 2)
    cli("fetch", "mine", "--data", "mine=mine.csv", "--store", store)
    assert cli(*command, "--rotate").json()["benchmarks"]["mine"]["samples"] == 5
    assert cli("audit", "mine", "--store", store).returncode == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("question,A,B,answer\nQ,x,y,1", "line 2: the answer '1' .* answer_index"),
        ("question,A,B,answer\nQ,x,y,C", "line 2: the answer 'C' names none"),
        ("question,choices,answer\nQ,2|3|1|0,1", "line 2: the answer '1' can be read in more than one way"),
        ("question,option_1,option_2,answer\nQ,2,3,2", "line 2: the answer '2' can be read in more than one way"),
        ("question,A,B,answer\nQ,B,A,A", "line 2: the answer 'A' can be read in more than one way"),
        ("question,A,B,D,answer\nQ,x,y,z,A", "line 2: the column d looks like an option"),
        ("question,options,answer\nQ,['x' 'y,A", "line 2: options begins like a list"),
        ("question,A,B,answer_index\nQ,x,y,2", "line 2: the answer '2' names none"),
        ("question,A,B,answer_number\nQ,x,y,0", "line 2: the answer '0' names none"),
        ("question,A,B,C,answer\nQ,x,,z,A", "line 2: option B is empty"),
        ("question,A,B,answer\n,x,y,A", "line 2: the question is empty"),
        ("question,answer\nQ,A", "line 2: the row has no options"),
        ("text,A,B,answer\nQ,x,y,A", "--columns question=text"),
    ],
)
def test_a_broken_row_is_refused_by_its_line(store, tmp_path, text, words):
    (tmp_path / "mine.csv").write_text(text)
    with pytest.raises(InputError, match=f"mine.csv, .*{words}"):
        pinned_rows(store, "mine", "mine.csv")


@pytest.mark.parametrize("name", ["../up", "sample_mine", "моё"])
def test_a_name_must_be_fit_for_a_folder(store, name):
    with pytest.raises(InputError, match="cannot name a set"):
        pinned_rows(store, name, "mine.csv")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text('AB[]{}"|; \n1', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)


@given(st.dictionaries(st.sampled_from(["question", "options", "a", "b", "answer", "answer_index", "id", "x"]), VALUES))
def test_any_row_is_read_or_refused_and_its_key_is_an_option(changes):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        file = write_jsonl(Path(folder, "mine.jsonl"), [{"question": "Q", "a": "x", "b": "y", "answer": "A"} | changes])
        (row,) = pinned_rows(Path(folder, "store"), "mine", file)["mine"]
        assert row.target in (*row.letters, None)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """The example of the docs, installed as pip would."""
    site = tmp_path / "site"
    (site / "claims-1.dist-info").mkdir(parents=True)
    (site / "claims.py").write_text(
        re.search(r"```python\n(# claims.py.*?)```", (ROOT / "docs/own-sets.md").read_text(), re.S)[1]
    )
    (site / "claims-1.dist-info/METADATA").write_text("Name: claims\nVersion: 1\n")
    (site / "claims-1.dist-info/entry_points.txt").write_text(
        "[rolleval.benchmarks]\nclaims = claims:CLAIMS\nbroken = absent:IT\n"
    )
    monkeypatch.syspath_prepend(site)
    catalog._plugins.cache_clear()
    yield
    catalog._plugins.cache_clear()


def test_the_documented_plugin_runs_beside_a_broken_one(plugin, evaluate, cli, store, tmp_path):
    listed = cli("datasets", "--store", store)
    assert ("claims" in listed.stdout, "broken (absent:IT) is left out" in listed.stderr) == (True, True)
    file = write_jsonl(tmp_path / "rows.jsonl", [{"Claim": "Ice floats.", "verdict": "true", "topic": "physics"}])
    result = evaluate(datasets="claims", data={"claims": file})
    (sample,) = samples_of(result)
    assert (sample["target"], "Ice floats.\n\nA) True\nB) False" in sample["prompt"]) == ("A", True)
    write_jsonl(file, [{"claim": "Ice floats."}])
    with pytest.raises(InputError, match=r"rows.jsonl, line 1: claims cannot read the row: KeyError\('verdict'\)"):
        evaluate(datasets="claims", data={"claims": file})
    with pytest.raises(InputError, match="is on no hub"):
        evaluate(datasets="claims", data={})
