import csv
import random
import re
import shlex
from pathlib import Path

import pytest

import rolleval
from rolleval.analysis.doubtful_keys import Jury, VoteCount
from testkit.endpoint import completion
from tests.support import FULL, samples_of, write_jsonl

ROWS = 40
PLANTED = {"q3", "q18", "q29"}


def simulated_list(seed, skills, *, favourite_share=0.25, key_weights=(1, 1, 1, 1)):
    """Return, for each listed row in order, whether its key was planted. A fifth of the rows have a tempting option."""
    rng = random.Random(seed)
    counts = {model: VoteCount() for model in range(len(skills))}
    ballots = []
    for number in range(1000):
        truth = rng.choices("ABCD", key_weights)[0]
        others = [letter for letter in "ABCD" if letter != truth]
        key = rng.choice(others) if number < 50 else truth
        tempting = rng.choice(others) if rng.random() < 0.2 else None
        votes = {}
        for model, skill in enumerate(skills):
            guess = rng.choices("ABCD", [favourite_share, *[(1 - favourite_share) / 3] * 3])[0]
            if skill and tempting and rng.random() < 0.5:
                guess = tempting
            votes[model] = {truth if rng.random() < skill else guess: 1.0}
            counts[model].add(4, key, votes[model])
        ballots.append((key, truth, votes))
    jury = Jury(counts)
    proposals = [(jury.proposal(4, key, votes), truth) for key, truth, votes in ballots]
    # Ties are broken by lot, since the planted rows come first.
    listed = sorted((-found[1], rng.random(), found[0] == truth) for found, truth in proposals if found)
    return [is_planted for _, _, is_planted in listed]


@pytest.mark.parametrize(
    ("skills", "least"), [((0.9, 0.8), 0.72), ((0.9, 0.8, 0.7), 0.85), ((0.9, 0.8, 0.7, 0.6, 0.2, 0, 0, 0), 0.87)]
)
def test_planted_keys_head_the_list(skills, least):
    found = [sum(simulated_list(seed, skills)[:50]) for seed in range(10)]
    assert sum(found) / 500 >= least


@pytest.mark.parametrize("favourite_share", [0.25, 0.7, 1])
def test_models_that_guess_make_no_doubts_even_if_their_letter_is_mostly_right(favourite_share):
    for seed in range(5):
        assert not simulated_list(seed, (0, 0, 0, 0), favourite_share=favourite_share, key_weights=(7, 1, 1, 1))


def knows_the_answers(call):
    if call.body["model"].startswith("lazy"):
        return completion("ANSWER: A")
    return completion("ANSWER: " + re.search(r"^([A-D])\) -?true", call.prompt, re.M)[1])


def write_set(layout, true="true"):
    records = []
    for number in range(ROWS):
        options = [f"false {number} {place}" for place in range(4)]
        options[number % 4] = f"{true} {number}"
        key = (number + 1) % 4 if f"q{number}" in PLANTED else number % 4
        layouts = {
            "letter": {"options": options, "answer": "ABCD"[key]},
            "index": {"options": options, "answer_index": key},
            "cyrillic": {**dict(zip("АБВГ", options, strict=True)), "answer": "АБВГ"[key]},
            "shuffled": {
                "correct_answer": options[key],
                **{f"incorrect_answer_{n}": options[(key + n) % 4] for n in (1, 2, 3)},
            },
        }
        records.append({"id": f"q{number}", "question": f"Question {number}?", **layouts[layout]})
    return {"datasets": "mine", "data": {"mine": write_jsonl(Path("mine.jsonl"), records)}}


def follow(cli, advice):
    return cli(*shlex.split(re.search(r"rolleval (rescore .*)", advice)[1]))


@pytest.mark.parametrize(
    ("layout", "proposed"), [("letter", "D"), ("index", "3"), ("cyrillic", "Г"), ("shuffled", "-true 3")]
)
def test_wrong_keys_are_listed_in_the_terms_of_the_file_and_corrected(evaluate, endpoint, cli, store, layout, proposed):
    endpoint.behaviour = knows_the_answers
    source = write_set(layout, true="-true")
    runs = [evaluate(**source, model="one"), evaluate(**source, model="two", rotate=True)]
    runs += [evaluate(**source, model=f"lazy{number}") for number in range(3)]
    ids = [run.run_id for run in runs]
    found = rolleval.audit(*ids, store=store).benchmarks["mine"]
    assert {doubt.id for doubt in found.doubts} == PLANTED
    assert next(doubt.proposed for doubt in found.doubts if doubt.id == "q3") == proposed
    assert [bool(voter.skill) for voter in found.models] == [True, True, False, False, False]

    requests = endpoint.requests
    advice = cli("audit", *ids[:2], "--output", "keys.csv", "--store", store).stdout
    assert "3 keys of mine" in follow(cli, advice).stdout
    assert [rolleval.load(run, store=store).benchmarks["mine"].metrics["acc"].value for run in ids[:2]] == [1, 1]
    assert endpoint.requests == requests
    assert not rolleval.audit(*ids, store=store).benchmarks["mine"].doubts


def test_runs_compare_again_once_both_are_corrected(evaluate, endpoint, cli, store):
    endpoint.behaviour = knows_the_answers
    one, two = (evaluate(**write_set("letter"), model=model).run_id for model in ("one", "two"))
    Path("keys.csv").write_text("id,key\nq3,D\nq4,A\n")
    rolleval.rescore(two, store=store, keys="keys.csv")
    refused = cli("compare", one, two, "--store", store)
    assert refused.returncode == 2
    assert follow(cli, refused.stderr).returncode == 0
    assert rolleval.compare(one, two, store=store).runs[1].differences["mine"].baseline == 38 / 40
    assert cli("verify", "--store", store).returncode == 0

    Path("keys.csv").write_text("id,key\nq3,A\n")
    restored = rolleval.rescore(two, store=store, keys="keys.csv")
    assert restored.benchmarks["mine"].metrics["acc"].value == 37 / 40
    assert not any("corrected" in warning for warning in restored.warnings)


def test_two_runs_of_one_model_are_one_vote(evaluate, endpoint, cli, store):
    endpoint.behaviour = knows_the_answers
    source = write_set("letter")
    runs = [evaluate(**source).run_id, evaluate(**source, temperature=1).run_id]
    assert "one model has one vote" in cli("audit", *runs, "--store", store).stderr
    found = cli("audit", *runs, evaluate(**source, model="lazy").run_id, "--store", store, "--json").json()
    assert found["benchmarks"]["mine"]["doubts"] == []
    assert "Fewer than two" in found["warnings"][0]


def test_rows_that_share_an_id_need_their_row_id(evaluate, cli, store):
    rows = [{"id": "x", "question": f"{number}?", "options": ["a1", "b1"], "answer": "A"} for number in range(2)]
    evaluate(datasets="mine", data={"mine": write_jsonl(Path("mine.jsonl"), rows)})
    Path("keys.csv").write_text("id,key\nx,B\n")
    assert "Add a column row_id" in cli("rescore", "latest", "--keys", "keys.csv", "--store", store).stderr
    Path("keys.csv").write_text("id,key,row_id\nx,B,1\n")
    assert [sample["target"] for sample in samples_of(rolleval.rescore(store=store, keys="keys.csv"))] == ["A", "B"]


def test_a_published_set_is_audited_across_protocols_and_corrected_by_subset(evaluate, endpoint, store, rows):
    orders = {"A": "BCA", "B": "ABC", "C": "CAB", "D": "CBA"}
    for release in ("2024b", "2026a"):
        records = (
            {"shuffled_text": f"**A**: {release} **B**: {number} **C**: c", **orders, "label": "BDBDBA"[number % 6]}
            for number in range(30)
        )
        write_jsonl(rows / f"{release}_cs_s.jsonl", records)

    def keyed_text(sample):
        return re.search(rf"^{sample['target']}\) (.*)", sample["prompt"], re.M)[1]

    def answers_as(samples):
        keys = {sample["prompt"]: sample["target"] for sample in samples}
        return lambda call: completion(f"ANSWER: {keys[call.prompt]}")

    published = samples_of(evaluate())
    repaired = samples_of(evaluate(protocol="repaired"))
    endpoint.behaviour = answers_as(repaired)
    runs = [evaluate(model=model, protocol="repaired").run_id for model in ("one", "two")]
    found = rolleval.audit(*runs, store=store, output="keys.csv").benchmarks[FULL].doubts
    inverted = {
        f"{old['subset']}/{old['row_id']}": keyed_text(new)
        for old, new in zip(published, repaired, strict=True)
        if keyed_text(old) != keyed_text(new) and f") {keyed_text(new)}" in old["prompt"]
    }
    assert inverted
    assert {doubt.id: doubt.proposed_text for doubt in found} == inverted

    with Path("keys.csv").open(encoding="utf-8-sig") as file:
        proposed = {line["id"] for line in csv.DictReader(file) if line["key"]}
    assert rolleval.rescore(runs[0], store=store, keys="keys.csv").benchmarks[FULL].metrics["acc"].value == 1
    plain = evaluate(protocol="standard").run_id
    corrected = samples_of(rolleval.rescore(plain, store=store, keys="keys.csv"))
    pairs = zip(published, corrected, strict=True)
    assert {f"{old['subset']}/{old['row_id']}" for old, new in pairs if old["target"] != new["target"]} == proposed
