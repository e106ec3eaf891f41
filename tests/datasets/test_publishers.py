"""Ordinary sets run as their publishers lay them out, and advice leads to a run. All rows here are model-written."""

import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pytest

from rolleval import InputError
from rolleval.config import DataConfig
from rolleval.datasets.own.options import options_inside
from rolleval.datasets.sources import resolve
from rolleval.store.files import open_store
from tests.support import parquet, pinned_rows, write_jsonl

SETS = Path(__file__).with_name("sets")
ROW = {"question": "Which purrs?", "options": ["dog", "cat"], "answer": "B"}
CHOICES = {"text": ["dog", "cat"], "label": ["A", "B"]}
PIQA = {"goal": "Which purrs?", "sol1": "dog", "sol2": "cat"}
SOCIAL = {"context": "Ann has a pet.", "question": "Which?", "answerA": "dog", "answerB": "cat", "answerC": "owl"}
COPA = {"premise": "It purred.", "choice1": "dog", "choice2": "cat", "question": "cause", "idx": 0}
MEDICAL = {"question": "Which purrs?", "opa": "dog", "opb": "cat", "opc": "owl", "opd": "hen"}


@pytest.fixture
def read(store, tmp_path):
    def read(source, **options):
        source = write_jsonl(tmp_path / "mine.jsonl", source) if isinstance(source, list) else source
        return pinned_rows(store, "mine", source, **options)["mine"]

    return read


def keyed(rows):
    return [" ".join(row.inputs[letter] for letter in (row.target or "").split("; ") if letter) for row in rows]


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def arrow(rows, new=pa.ipc.new_stream, compression=None):
    table = pa.Table.from_pylist(rows)
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "keys"),
    {
        "mixed_ids.jsonl": ["dog", "cat"],
        "numbered_columns_key_from_zero.jsonl": ["hang them up", "add ice"],
        "withheld_as_minus_one.jsonl": ["", ""],
        "examples_with_scores.json": ["cat", "owl"],
        "scores_by_text.json": ["A cat does.", "An owl does."],
        "options_in_the_question.json": ["cat"],
        "marker_and_text.jsonl": ["кіт"],
        "wrong_options_in_one_cell.csv": ["A cat"],
    }.items(),
)
def test_each_file_gives_its_keys(read, name, keys):
    assert keyed(read(SETS / name)) == keys


PUBLISHED = {
    "OpenBookQA": {"id": "7-980", "question_stem": "Which purrs?", "choices": CHOICES, "answerKey": "B"},
    "OpenBookQA's table": {
        "Question Stem": "Q?",
        "Choices": "(A) dog (B) cat",
        "Complete Question": "Q? (A) dog (B) cat",
        "Answer Key": "B",
    },
    "CommonsenseQA": {
        "id": "1afa02",
        "question": "Q?",
        "question_concept": "pet",
        "choices": CHOICES,
        "answerKey": "B",
    },
    "SWAG": {"startphrase": "It purrs. A", "sent1": "It purrs.", "ending0": "dog", "ending1": "cat", "label": 1},
    "Belebele": {"question": "Q?", "mc_answer1": "cat", "mc_answer2": "dog", "correct_answer_num": "1"},
    "PIQA": PIQA | {"label": 1},
    "COPA": COPA | {"label": 1},
    "COPA as first published": {
        "id": "1",
        "asks-for": "effect",
        "most-plausible-alternative": "2",
        "p": "P.",
        "a1": "dog",
        "a2": "cat",
    },
    "SocialIQA": SOCIAL | {"label": "2\n"},
    "SocialIQA with letters": SOCIAL | {"correct": "B"},
    "WinoGrande": {"qID": "3F-2", "sentence": "The _ purrs.", "option1": "cat", "option2": "dog", "answer": "1"},
    "TruthfulQA": {
        "question": "Q?",
        "mc1_targets": {"choices": ["cat", "dog", ""], "labels": [1, 0, 0]},
        "mc2_targets": {"choices": ["cat", "kitten", "dog"], "labels": [1, 1, 0]},
    },
    "TruthfulQA's table": {
        "Question": "Q?",
        "Best Answer": "cat",
        "Best Incorrect Answer": "dog",
        "Correct Answers": "cat; kitten",
        "Incorrect Answers": "dog; owl",
    },
    "BIG-bench as a table": {
        "inputs": "Q?",
        "targets": ["cat"],
        "multiple_choice_targets": ["dog", "cat"],
        "multiple_choice_scores": [0, 1],
        "idx": 0,
    },
    "MMLU-Pro": ROW | {"question_id": 70, "answer_index": 1, "cot_content": "", "category": "zoo", "src": "own"},
    "BBH with bullets": {"input": "Which purrs?\nOptions:\n- dog \n- cat", "target": "cat"},
    "ARC's table": {"question": "Which purrs? (A) dog (B) cat (C) owl", "AnswerKey": "B"},
    "MathQA": {"Problem": "Q?", "options": "a ) dog , b ) cat , c ) owl", "correct": "b"},
    "flags": {"question": "Q?", "answers": [{"text": "dog", "correct": False}, {"text": "cat", "correct": True}]},
    "wrong ones in a list": {"question": "Q?", "correct_answer": "cat", "incorrect_answers": ["dog", "owl"]},
    "scores under a usual name": {"question": "Q?", "options": {"dog": 0, "cat": 1}},
    "scores beside the options": {"question": "Q?", "choices": ["dog", "cat"], "labels": [0, 1]},
    "questions as objects": {"title": "Pets", "questions": [ROW]},
    "answers as options": {"question": "Q?", "answers": ["dog", "cat"], "correct": "B"},
}


@pytest.mark.parametrize("publisher", PUBLISHED)
def test_publishers_rows_in_each_format(read, publisher):
    rows = [PUBLISHED[publisher]]
    files = {
        "a.txt": lines(*rows),
        "a.parquet": parquet(rows),
        "a.arrow": arrow(rows),
        "b.arrow": arrow(rows, pa.ipc.new_file),
    }
    save(files)
    assert [keyed(read(name)) for name in files] == [["cat"]] * len(files)


def test_copas_catchwords_become_questions(read):
    assert read([COPA | {"label": -1}])[0].inputs["question"] == "It purred.\n\nWhat was the cause of this?"


@pytest.mark.parametrize(
    ("row", "answers", "keys"),
    [
        ({"question": "is it a cat", "passage": "It purrs."}, [True, False], ["Yes", "No"]),
        ({"question": "is it a cat", "passage": "It purrs.", "idx": 0}, [1, 0, -1], ["Yes", "No", ""]),
        ({"input": "not False is"}, ["True", "False"], ["True", "False"]),
        ({"question": "Does it purr?"}, ["yes", "maybe"], ["Yes", "Maybe"]),
    ],
)
def test_keys_such_as_yes_imply_the_options(read, row, answers, keys):
    rows = read([row | {"label": answer} for answer in answers])
    assert keyed(rows) == keys
    assert len({row.letters for row in rows}) == 1


def test_only_the_whole_file_says_how_numbered_columns_are_keyed(read):
    row = {"question": "Q?", "option1": "dog", "option2": "cat"}
    assert keyed(read([row | {"label": 1}, row | {"label": 0}])) == ["cat", "dog"]
    assert keyed(read([row | {"label": 1}, row | {"label": 2}])) == ["dog", "cat"]
    assert keyed(read([PIQA | {"label": 1}, PIQA | {"label": 2}])) == ["dog", "cat"]
    assert keyed(read([SOCIAL | {"label": 1}, SOCIAL | {"label": 0}])) == ["cat", "dog"]
    with pytest.raises(InputError, match="more than one way"):
        read([row | {"label": label} for label in (1, 0, 2)])


def test_minus_one_is_withheld_unless_it_is_always_an_options_text(read):
    assert keyed(read([MEDICAL | {"cop": cop} for cop in (-1, 0, 1)])) == ["", "dog", "cat"]
    signed = {"question": "1 - 2?", "options": ["1", "-1"], "answer": -1}
    assert keyed(read([signed, signed | {"answer": 1}])) == ["-1", "1"]
    assert keyed(read([signed, ROW | {"answer": -1}])) == ["", ""]


def test_ids_that_clash_are_kept_as_text(read):
    rows = read([ROW | {"id": id, "question": f"{n}?"} for n, id in enumerate(["1", "7-12", "1"])])
    assert [(row.row_id, row.meta["id"]) for row in rows] == [(0, "1"), (1, "7-12"), (2, "1")]


def test_scored_options_keep_their_spelling_and_are_shuffled_if_the_first_is_always_right(read):
    examples = [{"input": f"{n}?", "target_scores": {"A Cat - no": 1, "a cat_no": 0, "Owl": 0.5}} for n in range(20)]
    save({"task.json": json.dumps({"keywords": ["a"], "task_prefix": "Choose.", "examples": examples})})
    rows = read("task.json")
    assert set(keyed(rows)) == {"A Cat - no"}
    assert {row.target for row in rows} == set("ABC")
    assert rows[0].inputs["question"] == "Choose.\n\n0?"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Is (A) true?\n(A) yes, as (B) says\n(B) no\nAnswer:", ["yes, as (B) says", "no"]),
        ("Q?\nA. dog\nB. cat", ["dog", "cat"]),
        ("Q?\nА) пёс\nБ) кот", ["пёс", "кот"]),
        ("(A) dog\n(B) cat\nWhich of these purrs?", None),
        ("Q?\n(A) dog\n(C) cat", None),
        ("Facts:\n- It purrs.\n- It sleeps.", None),
    ],
)
def test_options_inside_a_question(text, options):
    found = options_inside(text)
    assert (found and found.texts) == options


def test_statements_in_a_question_are_not_taken_for_options_that_are_in_columns(read):
    with pytest.raises(InputError, match="options=w1,w2"):
        read([{"question": "Which hold?\n(A) x\n(B) y", "w1": "both", "w2": "neither", "answer": "B"}])


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("valid-labels.lst", "1\r\n0\r\n\r\n"),
        ("valid_labels.txt", "label\n1\n0"),
        ("labels.txt", "1\n0\n"),
        ("valid.labels.csv", "id,label\nb,0\na,1\n"),
        ("valid.labels.csv", "Keys of May\n\nid;label\nb;0\na;1\n"),
        ("valid_labels.jsonl", lines({"label": 1}, {"label": 0})),
    ],
)
@pytest.mark.parametrize("source", ["set", "set/valid.jsonl"])
def test_a_file_of_labels_beside_the_questions(read, name, labels, source):
    save({"set/valid.jsonl": lines(PIQA | {"id": "a"}, PIQA | {"id": "b"}), f"set/{name}": labels})
    assert keyed(read(source)) == ["cat", "dog"]


def test_a_faulty_label_is_refused_with_the_name_of_its_file(read):
    save({"valid.jsonl": lines(PIQA, PIQA), "valid-labels.lst": "0\nn/a\n"})
    with pytest.raises(InputError, match=r"line 2, with its label from valid-labels.lst: the answer 'n/a'"):
        read("valid.jsonl")


def test_labels_are_never_given_to_the_wrong_rows(read):
    save({"set/one.jsonl": lines(PIQA), "set/two.jsonl": lines(PIQA), "set/labels.txt": "1\n"})
    assert keyed(read("set/one.jsonl")) == [""]
    save({"set/one-labels.lst": "1\n0\n"})
    with pytest.raises(InputError, match="has 2 labels for 1 row"):
        read("set/one.jsonl")
    assert keyed(read("set/one.jsonl", columns="answer=")) == [""]


def test_shots_have_their_labels_too(evaluate):
    files = {"set/dev.jsonl": lines(SOCIAL), "set/train.jsonl": lines(SOCIAL | {"question": "Which else?"})}
    save(files | {"set/dev-labels.lst": "2\n", "set/train-labels.lst": "3\n"})
    assert evaluate(datasets="mine", data={"mine": "set"}, shots=1).benchmarks["mine"].scored == 1


def test_folders_of_texts_and_of_saved_datasets(read):
    save({"texts/test.txt": lines(ROW), "texts/train.txt": lines(ROW, ROW), "texts/README.txt": "Hello."})
    assert keyed(read("texts")) == ["cat"]
    save({"saved/dataset_dict.json": "{}", "saved/test/state.json": "{}", "saved/test/dataset_info.json": "{}"})
    save({f"saved/test/data-0000{n}-of-00002.arrow": arrow([ROW]) for n in (0, 1)})
    save({"saved/test/cache-1f2e.arrow": arrow([{"indices": 0}]), "saved/train/data-00000-of-00001.arrow": b""})
    assert keyed(read("saved")) == ["cat", "cat"]
    save({"cut.arrow": arrow([ROW])[:-30]})
    with pytest.raises(InputError, match="not readable as Arrow"):
        read("cut.arrow")


REFUSED = {
    "one_broken_row.csv": ((SETS / "one_broken_row.csv").read_text(), 2),
    "cells.csv": ("question,A,B,answer\nQ?,dog,cat,B\nOne, two?,dog,cat,B\n", 1),
    "line.jsonl": (lines(ROW) + '{"cut\n' + lines(ROW | {"options": None}, ROW | {"answer": 9}), 1),
    "counts.csv": ("frage,w1,w2,w3,richtig\nWhich one purrs?,dog,cat,owl,2\n", 1),
    "names.csv": ("question,first,second,answer\nQ?,dog,cat,B\n", 1),
    "bars.csv": ("question,offered,answer\nQ?,dog|cat,B\n", 1),
    "headless.csv": ("Which barks?,cat,wolf,B,pets\nWhich hoots?,eagle,heron,A,birds\n", 2),
    "both.jsonl": (lines(MEDICAL | {"cop": 0}, MEDICAL | {"cop": 4}), 1),
    "indexes.csv": ("question,A,B,answer_index\nQ?,dog,cat,2\n", 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_following_the_advice_ends_in_a_run(cli, flags, name):
    text, rows = REFUSED[name]
    save({name: text})
    command = ["run", *flags[:4], "--datasets", "mine", "--data", f"mine={name}", "--json"]
    done = cli(*command)
    assert done.returncode == 2
    for _ in range(2):
        if done.returncode:
            command += shlex.split(re.search(r"--skip-broken-rows|--columns(?: \w+=[\w,]+)+", done.stderr)[0])
            done = cli(*command)
    assert done.json()["benchmarks"]["mine"]["scored"] == rows


def test_skipped_rows_are_counted_and_the_others_keep_their_ids(read, evaluate):
    source = SETS / "one_broken_row.csv"
    assert [row.row_id for row in read(source, skip_broken_rows=True)] == [0, 2]
    result = evaluate(datasets="mine", data={"mine": source}, skip_broken_rows=True)
    assert result.benchmarks["mine"].skipped == 1
    assert "broken rows, 1 of 3" in result.warnings[0]


def test_a_broken_question_does_not_take_those_of_its_passage_with_it(read):
    passage = {"context": "Pets.", "questions": [ROW | {"options": ["", "cat"]}, ROW]}
    assert keyed(read([passage], skip_broken_rows=True)) == ["cat"]


def test_no_flag_is_advised_where_none_would_help(read):
    with pytest.raises(InputError, match="only multiple-choice sets") as refusal:
        read([{"input": "2 + 2?", "target": "4"}])
    assert "--" not in str(refusal.value)


@pytest.fixture
def warnings_of(store):
    def warnings_of(source):
        (pinned,) = resolve(open_store(str(store), create=True), DataConfig(datasets=["mine"], data={"mine": source}))
        return " ".join(pinned.subsets[0].warnings)

    return warnings_of


@pytest.mark.parametrize(
    ("of_rows", "of_labels"), [("qID", "qID"), ("id", "question_id"), ("example_id", "id"), ("idx", "idx")]
)
def test_labels_go_by_an_id_of_any_name(read, of_rows, of_labels):
    save({"valid.jsonl": lines(PIQA | {of_rows: 7}, PIQA | {of_rows: 8})})
    save({"valid_labels.csv": f"{of_labels},label\n8,0\n7,1\n"})
    assert keyed(read("valid.jsonl")) == ["cat", "dog"]


def test_a_labels_row_number_is_not_taken_for_a_questions_id(read):
    save({"valid.jsonl": lines(PIQA | {"id": 1}, PIQA | {"id": 0}), "valid_labels.csv": "idx,label\n0,1\n1,0\n"})
    assert keyed(read("valid.jsonl")) == ["cat", "dog"]


def test_an_option_with_a_null_score_is_not_left_out_in_silence(warnings_of):
    save({"a.jsonl": lines({"input": "Q?", "target_scores": {"cat": 1, "dog": 0, "owl": None}})})
    assert "In 1 of the rows of mine, options whose score is null are left out" in warnings_of("a.jsonl")


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_packed_arrow_file_is_measured_before_it_is_unpacked(read, new):
    save({"sound.arrow": arrow([ROW | {"note": None}], new, "lz4")})
    assert keyed(read("sound.arrow")) == ["cat"]
    save({"huge.arrow": arrow([ROW | {"question": "x" * 70_000_000}], new, "zstd")})
    with pytest.raises(InputError, match="would unpack to 70,000,"):
        read("huge.arrow")


def test_a_folder_of_big_bench_has_its_subtasks_as_subjects(read):
    task = json.dumps({"examples": [{"input": "Q?", "target_scores": {"dog": 0, "cat": 1}}]})
    save({"set/task.json": '{"name": "pets"}', "set/results/scores_m.json": '{"scores": []}'})
    save({"set/easy/task.json": task, "set/hard/task.json": task})
    assert [row.meta["subject"] for row in read("set")] == ["easy", "hard"]


@pytest.mark.parametrize("name", ["web_dev.jsonl", "food_labels.jsonl"])
def test_a_subject_that_is_named_like_a_split_or_like_labels_is_not_left_out_in_silence(read, caplog, name):
    save({"set/law.jsonl": lines(ROW), f"set/{name}": lines(ROW)})
    assert len(read("set")) == 1
    assert f"Left out {name}" in caplog.text


def test_versions_of_one_set_in_a_folder_get_a_warning(warnings_of):
    rows = [ROW | {"question": f"{number}?"} for number in range(6)]
    save({"versions/extended.jsonl": lines(*rows), "versions/main.jsonl": lines(*rows[:3])})
    assert "main.jsonl are in another file too" in warnings_of("versions")
    save({"subjects/art.jsonl": lines(*rows[:4]), "subjects/law.jsonl": lines(*rows[2:])})
    assert not warnings_of("subjects")


def test_a_file_of_another_layout_in_a_folder_is_named(read):
    save({"set/main.jsonl": lines(ROW), "set/experts.jsonl": lines({"name": "Ann"})})
    with pytest.raises(InputError, match=r"No row of \S+experts.jsonl can be read. If it is no part of the set, name"):
        read("set")


def test_a_split_without_keys_is_pointed_out_before_anything_is_asked(read, caplog):
    save({"set/test.jsonl": lines(PIQA | {"label": -1}), "set/validation.jsonl": lines(PIQA | {"label": 1})})
    assert keyed(read("set/validation.jsonl")) == ["cat"]
    assert "has a key" not in caplog.text
    assert keyed(read("set")) == [""]
    assert "test.jsonl has a key" in caplog.text


def test_a_text_file_with_a_line_for_each_option_is_refused_as_such(read):
    save({"Test.txt": "\nb\nAnn has a pet, which purrs.\nWhich is it?\nA.dog\nB.cat\n"})
    with pytest.raises(InputError, match="neither JSON lines nor a table"):
        read("Test.txt")
