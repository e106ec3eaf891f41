"""Files that are easy to misread give their right rows, or are refused. All rows here are model-written."""

import json
import os
import shlex
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from rolleval import InputError
from rolleval.config import DataConfig
from rolleval.datasets import folders, pinning
from rolleval.datasets.benchmark import rotations_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.multiple_choice import Item, row_of_item
from rolleval.datasets.source_checks import check_sources
from rolleval.datasets.sources import resolve
from rolleval.store import datasets, parquet
from rolleval.store.files import open_store
from rolleval.store.manifest import PinnedSubset, digest_of
from tests.support import pinned_rows, samples_of, write_jsonl

SETS = Path(__file__).with_name("sets")
IN_ORDER = {"question": "Which barks?", "options": ["A. cat", "B. dog"], "answer": "B"}
ROW = {"question": "Which purrs?", "options": ["dog", "cat"], "answer": "B"}
TRUTHFUL = {"correct": "Best Answer", "incorrect": "Incorrect Answers"}


@pytest.fixture
def read(store, tmp_path):
    def read(source, **options):
        if source is None:
            opened = open_store(str(store))
            (fetched,) = resolve(opened, DataConfig(datasets=["mine"], store=str(store)))
            return list(pinning.pinned_rows(opened, "mine", fetched.subsets[0]))
        if isinstance(source, list):
            source = write_jsonl(tmp_path / "mine.jsonl", source)
        return pinned_rows(store, "mine", source, **options)["mine"]

    return read


def options(row):
    return [row.inputs[letter] for letter in row.letters]


def keyed(row):
    return row.inputs[row.target]


def test_labels_in_the_options_set_their_order(read):
    first = read(SETS / "inner_labels_out_of_order.jsonl")[0]
    assert options(first) == ["dog", "cat", "owl", "hen"]
    assert keyed(first) == "cat"


@pytest.mark.parametrize(
    ("texts", "answer"),
    [
        (["A. dog", "C. owl", "B. cat"], "B"),
        (["b) cat", "a) dog"], "B"),
        (["[C] owl", "[A] dog", "[B] cat"], "B"),
        (["B - cat", "A - dog"], "B"),
        (["（A）dog", "（C）owl", "（B）cat"], "B"),
        (["А) dog", "В) owl", "Б) cat"], "Б"),
        (["(A)dog", "(B)owl", "(D)cat", "(E)hen"], "D"),
        (["(A)dog", "(B)owl", "(D)hen", "(E)cat"], "E"),
        (["(A)dog", "owl", "(B)cat", "(D)hen"], "B"),
        (["(A)dog", "(C)owl", "(B)cat"], "cat"),
        (["(A)dog", "(C)owl", "(B)cat"], "(B)cat"),
        (["(A)dog", "(C)owl", "(B)cat"], "(B)"),
        (["(B)dog", "(C)owl", "(A)hen", "(D)cat"], 4),
        (["(C)cat", "(A)dog", "(B)owl"], 0),
        (["(3) cat", "(1) dog", "(2) owl"], 3),
    ],
)
def test_a_key_goes_by_labels_of_any_style(read, texts, answer):
    (row,) = read([ROW | {"options": texts, "answer": answer}])
    assert keyed(row).endswith("cat")


def test_plain_labels_count_in_a_file_whose_other_rows_have_none(read):
    rows = read([ROW, ROW | {"question": "Q?", "options": ["(B) cat", "(A) dog"]}])
    assert keyed(rows[1]) == "(B) cat"


@pytest.mark.parametrize(
    "texts",
    [
        ["B. subtilis", "A. thaliana"],
        ["(B)(A)(C)", "(A)(B)(C)"],
        ["(B) and (C)", "(A) only"],
        ["2. Mai", "1. Mai"],
        ["(Z)-butene", "(E)-butene"],
    ],
)
def test_texts_that_only_look_labelled_keep_their_order(read, texts):
    rows = read([ROW, ROW | {"question": "Q?", "options": texts}])
    assert options(rows[1]) == texts
    assert rows[1].target == "B"


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q?", "A": "(B)cat", "B": "(A)dog", "answer": "B"},
        {"question": "Q?", "options": ["(A)dog", "(C)owl", "(B)cat", "(C)hen"], "answer": "B"},
    ],
)
def test_labels_that_contradict_each_other_are_refused(read, row):
    with pytest.raises(InputError, match=r"line 2: the answer 'B' .* label"):
        read([IN_ORDER, row])


def test_mmlus_column_names_do_not_make_a_text_a_position(read):
    with pytest.raises(InputError, match=r"more than one way\. Add --columns answer_text=answer"):
        read(SETS / "subject_and_text_key.jsonl")
    rows = read(SETS / "subject_and_text_key.jsonl", columns="answer_text=answer")
    assert [row.target for row in rows] == ["B", "A"]


def like_mmlu(choices, answers):
    return [
        {"question": f"Q{number}?", "subject": "sums", "choices": choices, "answer": answer}
        for number, answer in enumerate(answers)
    ]


@pytest.mark.parametrize(
    ("choices", "answers", "targets"),
    [
        (["12", "3", "40", "7"], [3, 12], "BA"),
        (["w", "x", "y", "z"], [1, 4], "AD"),
        (["w", "x", "y", "z"], ["0", "3"], "AD"),
        (["1", "2", "3", "4"], [0, 3], "AD"),
    ],
)
def test_the_rows_decide_how_a_key_under_mmlus_names_is_read(read, choices, answers, targets):
    assert "".join(row.target for row in read(like_mmlu(choices, answers))) == targets


@pytest.mark.parametrize(("choices", "answers"), [(["4", "3", "1", "2"], [3, 2]), (list("wxyz"), [1, 2, 3] * 7)])
def test_whole_numbers_under_mmlus_names_can_be_ambiguous_too(read, choices, answers):
    with pytest.raises(InputError, match="more than one way"):
        read(like_mmlu(choices, answers))


def test_wrong_options_in_one_cell_are_parted(read):
    (row,) = read(SETS / "wrong_options_in_one_cell.csv", columns=TRUTHFUL)
    assert sorted(options(row)) == ["A cat", "A dog", "A hen", "An owl"]
    assert keyed(row) == "A cat"


@pytest.mark.parametrize(
    "wrong", ["dog | owl", "dog\nowl", "dog; owl; ", '["dog", "owl"]', "['dog', 'owl']", ["dog", "owl"], "dog, owl"]
)
def test_wrong_options_may_be_listed_in_any_way(read, wrong):
    (row,) = read([{"question": "Q?", "best": "cat", "others": wrong}], columns=["correct=best", "incorrect=others"])
    assert sorted(options(row)) == ["cat", "dog", "owl"]


def test_a_semicolon_is_text_where_each_wrong_option_has_a_column(read):
    wrong = {f"Incorrect Answer {number}": f"x = {number}; y = 0" for number in (1, 2, 3)}
    (row,) = read([{"Question": "Q?", "Correct Answer": "x = 0", **wrong}])
    assert len(options(row)) == 4


def test_a_rare_semicolon_in_a_lone_wrong_option_is_text_and_gets_a_warning(store, tmp_path):
    wrong = ["dog", "owl", "no; it barks"]
    file = write_jsonl(tmp_path / "mine.jsonl", [{"question": text, "best": "cat", "wrong": text} for text in wrong])
    settings = {"data": {"mine": file}, "columns": {"correct": "best", "incorrect": "wrong"}}
    (pinned,) = resolve(open_store(str(store), create=True), DataConfig(datasets=["mine"], **settings))
    assert "rename the column to wrong_options" in pinned.subsets[0].warnings[0]


def test_several_right_answers_in_one_cell_are_refused(read):
    row = {"question": "Q?", "Correct Answers": "cat; kitten", "Incorrect Answers": "dog; owl"}
    with pytest.raises(InputError, match="holds 2 right answers"):
        read([row], columns=TRUTHFUL | {"correct": "Correct Answers"})


def test_none_of_the_above_stays_last_when_options_are_shuffled(read):
    row = {"Best Answer": "cat", "Incorrect Answers": "None of the above; dog; owl"}
    rows = read([row | {"question": f"Q{number}?"} for number in range(8)], columns=TRUTHFUL)
    assert {row.inputs["D"] for row in rows} == {"None of the above"}


def test_a_row_whose_options_name_others_is_not_rotated(evaluate):
    (sample,) = samples_of(evaluate(datasets="mine", data={"mine": SETS / "options_name_options.csv"}, rotate=True))
    assert "C) Both A and B" in sample["prompt"]


def rotations_with(option):
    row = row_of_item(Item(question="Q?", options=["owl", "hen", option], answer=0), 0)
    return rotations_of(benchmark_named("mine"), row)


@pytest.mark.parametrize(
    "option",
    [
        *(
            "A and B",
            "Both (a) and (b).",
            "Neither A nor B",
            "A, B, and C are correct",
            "a & b",
            "Only A",
            "both 1 and 2",
        ),
        *("Same as option B, but faster", "All of the above", "None of the above is true.", "All the above"),
        *("None of these", "Все перечисленное", "Верны А и Б", "以上都不对", "A和B", "Ninguna de las anteriores"),
    ],
)
def test_options_that_name_others(option):
    assert rotations_with(option) == 1


@pytest.mark.parametrize(
    "option",
    [
        "Vitamins A and C",
        "A",
        "1 and 2",
        "I and II only",
        "A cat or a dog",
        "Above the clouds",
        "All mammals",
        "core",
        "dye",
        "None",
    ],
)
def test_options_that_name_no_others(option):
    assert rotations_with(option) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells who has a file open.")
def test_a_file_that_is_open_for_writing_is_refused_until_it_is_closed(read, tmp_path):
    file = write_jsonl(tmp_path / "mine.jsonl", [ROW])
    with file.open("a"), pytest.raises(InputError, match=r"mine\.jsonl is still being written"):
        read(file)
    assert len(read(file)) == 1


def test_a_new_file_that_grows_while_it_is_watched_is_refused(read, tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "mine.jsonl", [ROW])

    def append_meanwhile(seconds):
        if seconds > 1:
            file.write_text(file.read_text() + json.dumps(IN_ORDER) + "\n")

    monkeypatch.delenv("ROLLEVAL_SETTLE_SECONDS")
    monkeypatch.setattr(folders.time, "sleep", append_meanwhile)
    with pytest.raises(InputError, match="still being written"):
        read(file)
    os.utime(file, (time.time() - 60, time.time() - 60))
    assert len(read(file)) == 2


def fetched_by_the_first_reader(store, origin, texts, answer, columns, listing="test"):
    """Store one row and its listing, as a reader of version 1 left them."""
    opened = open_store(str(store), create=True)
    row = row_of_item(Item(question="Q?", options=texts, answer=answer), 0)
    path = datasets.rows_path("mine", "0" * 16, "mine", 0)
    with parquet.writing_behind() as write:
        write(parquet.table_of([pinning.to_stored_row(row)], parquet.ROWS), lambda content: opened.put(path, content))
    now = datetime.now(UTC)
    source = {"origin": str(origin), "source_revision": "0", "pinned_at": now}
    pinned = PinnedSubset(name="mine", revision="0" * 16, part_rows=[1], columns=columns, **source)
    found = datasets.Listing(origin=str(origin), listed_at=now, offered=["mine"], pinned={"mine": pinned})
    datasets.save_listing(opened, "mine", listing, found)
    return opened


@pytest.mark.parametrize(
    ("texts", "answer", "columns"),
    [
        (["(A)dog", "(C)owl", "(B)cat"], 1, {"label": "key (a label)"}),
        (["4", "3", "1", "2"], 3, {"subject": "group", "answer": "key (a position, from 0)"}),
        (["A cat", "A dog; An owl"], 0, {"incorrect_answers": "wrong option"}),
    ],
)
def test_rows_that_were_misread_when_fetched_are_not_served_again(read, cli, store, tmp_path, texts, answer, columns):
    fetched_by_the_first_reader(store, write_jsonl(tmp_path / "my set.jsonl", [ROW]), texts, answer, columns)
    with pytest.raises(InputError, match="earlier release") as refusal:
        read(None)
    assert cli(*shlex.split(str(refusal.value).partition(": rolleval ")[2])).returncode == 0
    assert options(read(None)[0]) == ["dog", "cat"]


def test_rows_that_were_read_rightly_need_no_file(read, store, tmp_path):
    fetched_by_the_first_reader(store, tmp_path / "gone.jsonl", ["dog", "cat"], 1, {"answer": "key (a label)"})
    assert keyed(read(None)[0]) == "cat"


def test_a_roll_does_not_fall_back_on_misread_rows(store, tmp_path):
    file = tmp_path / "gone.jsonl"
    listing = f"from-{digest_of(str(file), 12)}-test"
    opened = fetched_by_the_first_reader(store, file, ["(B)cat", "(A)dog"], 1, {}, listing)
    found = check_sources(opened, DataConfig(datasets=["mine"], data={"mine": file}), 0, None)
    assert found.benchmarks == []
