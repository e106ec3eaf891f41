"""lm-eval's prompts and metrics. The rows are model-written. `bench.lm_eval_rows` checks against lm-eval itself."""

import json
import shutil
from pathlib import Path

import pytest

from rolleval import InputError
from tests.support import samples_of, write_jsonl

SUBJECTS = Path(__file__).parents[1] / "datasets/sets/subjects"
HEADING = "The following are multiple choice questions (with answers) about birds.\n\n"
BIRDS = "\nA. owl\nB. hen\nC. duck\nD. crow\nAnswer:"


@pytest.fixture
def endpoint(scoring_endpoint):
    return scoring_endpoint


def arc_row(question, options=("yes", "no"), key="A"):
    return {"question": question, "choices": {"text": options, "label": list("ABCD"[: len(options)])}, "answerKey": key}


def sent(endpoint):
    return {"".join(endpoint.decoded(ids)) for body in endpoint.bodies for ids in body["prompt"]}


def test_each_row_of_arc_gets_the_shots_that_lm_eval_draws_for_it(evaluate, endpoint, tmp_path):
    write_jsonl(tmp_path / "arc/train.jsonl", [arc_row(f"T{number}?") for number in range(30)])
    write_jsonl(tmp_path / "arc/test.jsonl", [arc_row("Is ice cold?"), arc_row("Ice is ___.", ["hot", "cold"], "B")])
    settings = {"datasets": "arc", "data": {"arc": "arc"}, "protocol": "lm-eval", "shots": 2}
    assert evaluate(**settings, limit=1).method == "text"
    assert evaluate(**settings).asked == 1
    solved = "Question: T{}?\nAnswer: yes\n\nQuestion: T{}?\nAnswer: yes\n\n"
    assert solved.format(24, 14) + "Question: Is ice cold?\nAnswer: no" in sent(endpoint)
    assert solved.format(3, 0) + "Question: Ice is ___.\nAnswer: cold" in sent(endpoint)


@pytest.mark.parametrize("path", ["", "test/birds_test.csv"])
def test_mmlu_names_the_subject_and_scores_letters_after_its_dev_rows_in_order(evaluate, endpoint, path):
    evaluate(datasets="mmlu", data={"mmlu": SUBJECTS / path}, protocol="lm-eval-mmlu", shots=2)
    shots = f"Which bird caws?{BIRDS} D\n\nWhich bird hunts at night?{BIRDS} A\n\n"
    assert {f"{HEADING}{shots}Which bird hoots?{BIRDS} {letter}" for letter in "ABCD"} <= sent(endpoint)


def test_a_row_that_is_also_a_shot_keeps_that_one_only_under_lm_evals_protocol(evaluate, endpoint, tmp_path):
    shutil.copytree(SUBJECTS / "dev", tmp_path / "set/dev")
    (tmp_path / "set/test").mkdir()
    (tmp_path / "set/test/birds_test.csv").write_text("Which bird caws?,owl,hen,duck,crow,D\n")
    settings = {"datasets": "mmlu", "data": {"mmlu": "set"}, "shots": 2}
    evaluate(**settings, method="text")
    assert "Question: Which bird hunts at night?\nAnswer: owl\n\nQuestion: Which bird caws?\nAnswer: hen" in sent(
        endpoint
    )
    assert evaluate(**settings, protocol="lm-eval-mmlu", rotate=True).asked == 4
    assert any(text.startswith(f"{HEADING}Which bird caws?") for text in sent(endpoint))


def test_acc_raw_and_acc_norm_stand_beside_acc_which_is_the_second(evaluate, cli, store, tmp_path):
    options = ["a", "extraordinarily long words"]
    rows = [arc_row(f"Q{number}?", options, key) for number, key in enumerate("ABB")]
    result = evaluate(datasets="arc", data={"arc": write_jsonl(tmp_path / "arc.jsonl", rows)}, method="text")
    for sample in samples_of(result):
        short, long = json.loads(sample["option_logprobs"]).values()
        assert short > long
        assert short / len(options[0]) < long / len(options[1])
        assert sample["acc_raw"] == (sample["target"] == "A")
        assert sample["acc_norm"] == (sample["target"] == "B")
    figures = result.benchmarks["arc"]
    assert figures.metrics["acc_raw"].value == pytest.approx(1 / 3)
    assert figures.metrics["acc_norm"] == figures.metrics["acc"]
    assert figures.acc_is == {"acc_norm": 3}
    assert "Our acc is acc_norm." in cli("show", "latest", "--store", store).stdout
    assert "33.3" in cli("compare", "latest", "latest", "--metric", "acc_raw", "--store", store).stdout


def test_a_set_with_subjects_gets_the_mean_over_them_unasked(evaluate, cli, store, tmp_path):
    write_jsonl(tmp_path / "set/small.jsonl", [arc_row("Small?", key="A")])
    write_jsonl(tmp_path / "set/large.jsonl", [arc_row(f"Large {number}?", key="B") for number in range(9)])
    metrics = evaluate(datasets="mine", data={"mine": "set"}, method="text").benchmarks["mine"].metrics
    assert metrics["acc"].value in (0.1, 0.9)
    assert metrics["acc_subset_mean"].value == 0.5
    assert "mean over subjects 50.0" in cli("show", "latest", "--store", store).stdout


def test_a_config_file_gives_one_benchmark_lm_evals_protocol_and_metric(endpoint, cli, store, tmp_path):
    table = f'[benchmarks.mmlu]\ndata = "{SUBJECTS}"\nprotocol = "lm-eval-mmlu"\nshots = 2\nmetric = "acc_raw"'
    (tmp_path / "card.toml").write_text(f'[[models]]\nmodel = "m"\napi_url = "{endpoint.url}"\n{table}')
    assert cli("run", "--config", "card.toml", "--store", store).returncode == 0
    assert any(text.startswith(HEADING) for text in sent(endpoint))


@pytest.mark.parametrize(
    ("settings", "words"), [({"method": "generate"}, "needs --method text"), ({"shots": 1}, "split dev or train")]
)
def test_what_would_not_give_lm_evals_prompts_is_refused(evaluate, tmp_path, settings, words):
    path = write_jsonl(tmp_path / "arc.jsonl", [arc_row("One?"), arc_row("Two?")])
    with pytest.raises(InputError, match=words):
        evaluate(datasets="arc", data={"arc": path}, protocol="lm-eval", **settings)
