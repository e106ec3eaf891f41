"""`--limit` and `--shots` on a set that comes in subjects. All rows here are model-written."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from rolleval import InputError
from testkit.hubs import HuggingFaceStandIn
from tests.support import finish, parquet, samples_of, start, write_jsonl

SUBJECTS = Path(__file__).parents[1] / "datasets/sets/subjects"
SHOTS = {
    "bird": {"Which bird caws?", "Which bird hunts at night?"},
    "planet": {"Which planet is hottest?", "Which planet has Titan?"},
}


def rows_of(name, count, **fields):
    return [{"question": f"{name} {n}?", "options": ["yes", "no"], "answer": "A", **fields} for n in range(count)]


def subjects_in(result):
    return Counter(json.loads(sample["groups"])["subject"] for sample in samples_of(result))


@pytest.fixture
def shots_by_question(evaluate, endpoint):
    def ask(source, **settings):
        calls = []
        endpoint.behaviour = calls.append
        evaluate(datasets="mine", data={"mine": source} if source else {}, **settings)
        asked = [[m["content"].split("\n")[2] for m in call.body["messages"][::2]] for call in calls]
        return {questions[-1]: set(questions[:-1]) for questions in asked}

    return ask


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "set/art.jsonl", rows_of("art", 4))
    write_jsonl(tmp_path / "set/law.jsonl", rows_of("law", 10))
    return tmp_path / "set"


@pytest.mark.parametrize(("limit", "counts"), [(1, [1, 1]), (5, [4, 5]), (0.5, [2, 5])])
def test_a_limit_takes_rows_of_each_subject(evaluate, folder, limit, counts):
    result = evaluate(datasets="mine", data={"mine": folder}, limit=limit)
    assert subjects_in(result) == dict(zip(["art", "law"], counts, strict=True))
    assert result.limit == limit


def test_a_limit_reaches_subjects_in_later_shards_and_a_sample_stays_inside_it(evaluate, folder):
    write_jsonl(folder / "art.jsonl", rows_of("art", 990))
    write_jsonl(folder / "law.jsonl", rows_of("law", 100))
    limited = evaluate(datasets="mine", data={"mine": folder}, limit=25)
    assert [sample["place"] for sample in samples_of(limited)] == [*range(25), *range(990, 1015)]
    sampled = evaluate(datasets="mine", data={"mine": folder}, limit=25, precision=0.2)
    assert sampled.asked == 0
    assert set(subjects_in(sampled)) == {"art", "law"}


def test_a_limit_goes_by_the_column_subject_in_a_folder_all_but_not_in_a_lone_file(evaluate, tmp_path):
    rows = rows_of("art", 3, subject="art") + rows_of("law", 3, subject="law")
    write_jsonl(tmp_path / "set/all/test.jsonl", rows)
    assert subjects_in(evaluate(datasets="mine", data={"mine": "set"}, limit=2)) == {"art": 2, "law": 2}
    write_jsonl(tmp_path / "quiz.jsonl", rows)
    assert subjects_in(evaluate(datasets="mine", data={"mine": "quiz.jsonl"}, limit=2)) == {"art": 2}


@pytest.mark.parametrize(("path", "rows"), [("", 6), ("test", 6), ("test/planets_test.csv", 3)])
def test_each_row_comes_after_its_own_subjects_rows_from_dev(shots_by_question, path, rows):
    asked = shots_by_question(SUBJECTS / path, shots=2)
    assert len(asked) == rows
    for question, shots in asked.items():
        assert shots == SHOTS[question.split()[1]]


def test_fetch_keeps_the_shots(shots_by_question, cli, store, tmp_path):
    shutil.copytree(SUBJECTS, tmp_path / "set")
    cli("fetch", "mine", "--data", "mine=set", "--store", store)
    shutil.rmtree(tmp_path / "set")
    assert shots_by_question(None, shots=2)["Which bird hoots?"] == SHOTS["bird"]


def test_a_subject_with_too_few_shots_is_named(shots_by_question, tmp_path):
    shutil.copytree(SUBJECTS, tmp_path / "set", ignore=shutil.ignore_patterns("planets_dev.csv"))
    with pytest.raises(InputError, match="--shots 2 is more than mine has for planets: 0"):
        shots_by_question("set", shots=2)


def test_a_training_file_without_a_subject_serves_all(shots_by_question, folder):
    write_jsonl(folder / "train.jsonl", rows_of("train", 5))
    asked = shots_by_question(folder, shots=2)
    assert len(asked) == 14
    assert asked["art 0?"] == asked["law 0?"] == {"train 0?", "train 1?"}


def test_a_column_subject_picks_the_shots_and_a_row_is_never_its_own(shots_by_question, tmp_path):
    write_jsonl(tmp_path / "set/dev.jsonl", rows_of("law", 1, subject="law"))
    write_jsonl(tmp_path / "set/train.jsonl", rows_of("art", 3, subject="art") + rows_of("law", 3, subject="law"))
    assert shots_by_question("set", shots=2) == {"law 0?": {"law 1?", "law 2?"}}


def test_a_file_that_names_no_split_takes_no_shots_from_its_neighbours(shots_by_question, folder):
    write_jsonl(folder / "train.jsonl", rows_of("train", 5))
    assert shots_by_question(folder / "art.jsonl", shots=2)["art 0?"] == {"art 2?", "art 3?"}


def test_without_such_a_split_each_subject_gives_up_its_last_rows(shots_by_question, folder):
    asked = shots_by_question(folder, shots=2, limit=3)
    assert sorted(asked) == ["art 0?", "art 1?", "law 0?", "law 1?", "law 2?"]
    assert asked["art 0?"] == {"art 2?", "art 3?"}
    assert asked["law 0?"] == {"law 8?", "law 9?"}


@pytest.mark.slow
def test_shots_come_from_the_hub_too(shots_by_question, store):
    files = {
        f"{subject}/{split}-00000-of-00001.parquet": parquet(rows_of(f"{subject} {split}", 2))
        for subject in ("art", "law")
        for split in ("test", "dev")
    }
    with HuggingFaceStandIn({"owner/set": files}) as hub:
        environment = {"HF_ENDPOINT": hub.address}
        finish(start("fetch", "mine", "--data", "mine=hf://owner/set/law", "--store", store, env=environment))
    assert shots_by_question(None, shots=1) == {"law test 0?": {"law dev 0?"}, "law test 1?": {"law dev 0?"}}


@pytest.mark.parametrize("column", ["category", "subject_name"])
def test_other_names_for_the_subject_pick_the_shots_too(shots_by_question, tmp_path, column):
    shots = rows_of("art", 6, **{column: "art"}) + rows_of("law", 2, **{column: "law"})
    write_jsonl(tmp_path / "set/validation.jsonl", shots)
    write_jsonl(tmp_path / "set/test.jsonl", rows_of("test", 1, **{column: "law"}))
    assert shots_by_question("set", shots=2) == {"test 0?": {"law 0?", "law 1?"}}


def test_in_one_file_each_subject_gives_up_its_own_last_rows(shots_by_question, tmp_path):
    rows = rows_of("art", 3, subject="art") + rows_of("law", 4, subject="law")
    asked = shots_by_question(write_jsonl(tmp_path / "quiz.jsonl", rows), shots=2)
    assert asked == {"art 0?": {"art 1?", "art 2?"}, "law 0?": {"law 2?", "law 3?"}, "law 1?": {"law 2?", "law 3?"}}
    assert set(shots_by_question("quiz.jsonl", shots=1, limit=3)) == {"art 0?", "art 1?", "law 0?"}


def test_in_one_file_all_share_the_last_rows_if_a_subject_is_too_small(shots_by_question, tmp_path):
    rows = rows_of("art", 1, subject="art") + rows_of("law", 2, subject="law")
    asked = shots_by_question(write_jsonl(tmp_path / "quiz.jsonl", rows), shots=1)
    assert asked == {"art 0?": {"law 1?"}, "law 0?": {"law 1?"}}


@pytest.mark.parametrize(
    ("scored", "source", "shots"),
    [("dev.jsonl", "dev.jsonl", "train_xl.jsonl"), ("test/high/1.jsonl", "test/high", "dev/high/2.jsonl")],
)
def test_shots_are_found_where_winogrande_and_race_keep_them(shots_by_question, tmp_path, scored, source, shots):
    write_jsonl(tmp_path / "set" / scored, rows_of("scored", 1))
    write_jsonl(tmp_path / "set" / shots, rows_of("shot", 1))
    write_jsonl(tmp_path / "set/other_train.jsonl", rows_of("other", 1))
    assert shots_by_question(f"set/{source}", shots=1) == {"scored 0?": {"shot 0?"}}


def test_a_subject_keeps_its_whole_name_and_its_shots(evaluate, shots_by_question, tmp_path):
    names = ["data_science", "science", "test_theory", "web_dev"]
    for name in names:
        for split in ("test", "dev"):
            write_jsonl(tmp_path / f"set/{split}/{name}_{split}.jsonl", rows_of(f"{name} {split}", 1))
    assert shots_by_question("set", shots=1) == {f"{name} test 0?": {f"{name} dev 0?"} for name in names}
    assert sorted(subjects_in(evaluate(datasets="mine", data={"mine": "set"}))) == names
