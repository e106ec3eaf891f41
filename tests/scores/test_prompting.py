"""--shots, --system-prompt, --rotate and --repeats."""

import io
import json
import re
import zipfile
from collections import Counter

import duckdb
import pytest

from rolleval import InputError
from rolleval.pipeline.selection import most_rows
from testkit.endpoint import completion
from tests.support import FULL, mera_rows, read_jsonl, samples_of, write_jsonl, write_mera

pytestmark = pytest.mark.slow


def shots(count=16):
    row = mera_rows("newreasoning")[0]
    return [
        row
        | {
            "inputs": row["inputs"] | {"question": f"Shot {n}{'АБВГ'[n % 4]}"},
            "outputs": "А; Б",
            "meta": {"id": n, "task_type": "АБВГ"[n % 4]},
        }
        for n in range(count)
    ]


def conversations(evaluate, endpoint, **settings):
    calls = []
    endpoint.behaviour = calls.append
    evaluate(**settings)
    return sorted((call.body["messages"] for call in calls), key=lambda messages: messages[-1]["content"])


def test_shots_are_laid_out_as_meras_seeded_and_balanced(evaluate, endpoint, tmp_path):
    data = write_mera(tmp_path, "newreasoning", shots=shots())
    first = conversations(evaluate, endpoint, **data, shots=6, system_prompt="Be brief.")
    prompts = {shot["instruction"].format(**shot["inputs"]) for shot in shots()}
    for messages in first:
        assert [message["role"] for message in messages] == ["system", *["user", "assistant"] * 6, "user"]
        assert (messages[0]["content"], {message["content"] for message in messages[2::2]}) == ("Be brief.", {"А; Б"})
        assert len({message["content"] for message in messages[1:-1:2]} & prompts) == 6
        assert sorted(Counter(re.findall(r"Shot \d+(\w)", str(messages))).values()) == [1, 1, 2, 2]
    assert conversations(evaluate, endpoint, **data, shots=6, system_prompt="Be brief.", model="other") == first
    assert conversations(evaluate, endpoint, **data, shots=6, system_prompt="Be brief.", seed=1) not in ([], first)


def test_a_row_is_never_its_own_shot_and_more_than_exist_is_an_error(evaluate, endpoint, tmp_path):
    data = write_mera(tmp_path, "newreasoning", shots=shots(5))
    for messages in conversations(evaluate, endpoint, **data, split="shots", shots=4):
        assert len({message["content"] for message in messages[::2]}) == 5
    with pytest.raises(InputError, match="--shots 5 is more than newreasoning has for row 0: 4"):
        evaluate(**data, split="shots", shots=5)
    with pytest.raises(InputError, match="--shots 6 is more than newreasoning has: 5"):
        evaluate(**data, shots=6)
    assert evaluate(
        datasets="newreasoning", data={"newreasoning": tmp_path / "newreasoning/test.jsonl"}, shots=5
    ).complete


def test_meras_scores_are_broken_down_by_instruction(evaluate, tmp_path):
    rows = [row | {"instruction": row["instruction"] + "!" * (n % 5)} for n, row in enumerate(mera_rows("rubin"))]
    groups = evaluate(**write_mera(tmp_path, rows=rows)).benchmarks["rubin"].groups["instruction"]
    assert sorted(group.rows for group in groups.values()) == [1, 1, 1, 1, 2]


def test_rotation_tells_a_solver_from_a_model_with_a_favourite_letter(evaluate, endpoint, rows, cli, store):
    plain = evaluate()
    right = {row[row["label"]] for row in read_jsonl(rows / "2025a_cs_p.jsonl")}

    def solve_predictions(call):
        letter = next((line[0] for line in call.prompt.split("\n") if line[3:] in right), "A")
        return completion(f"ANSWER: {letter}")

    assert evaluate(rotate=True).asked == 180
    endpoint.behaviour = solve_predictions
    figures = evaluate(rotate=True, model="half").benchmarks[FULL]
    assert (figures.rows, figures.samples, figures.answered, figures.scored) == (60, 240, 240, 60)
    scores = {
        task: [g.metrics[name].value for name in ("acc", "acc_all_rotations")]
        for task, g in figures.groups["task"].items()
    }
    assert scores == {"p": [1, 1], "s": [0.25, 0], "c": [0.25, 0]}
    assert (figures.letters["A"].chosen, figures.letters["A"].keyed, figures.position_bias) == (180, 60, 0.5)
    assert "position bias 50.0" in cli("show", "latest", "--store", store).stdout
    assert ("acc_all_rotations" in plain.benchmarks[FULL].metrics, cli("verify", "--store", store).returncode) == (
        False,
        0,
    )


def test_rows_with_several_answers_are_not_rotated_and_empty_options_stay_empty(evaluate, tmp_path):
    rows = mera_rows("newreasoning")
    samples = samples_of(evaluate(**write_mera(tmp_path, "newreasoning"), rotate=True))
    assert any(";" in row["outputs"] for row in rows)
    for row in rows:
        own = [sample for sample in samples if sample["row_id"] == row["meta"]["id"]]
        offered = sum(bool(text) for name, text in row["inputs"].items() if name.startswith("option_"))
        assert len({sample["target"] for sample in own}) == len(own) == (1 if ";" in row["outputs"] else offered)
        assert len({re.search(rf"^{s['target'][0]}\. (.*)", s["prompt"], re.M)[1] for s in own}) == 1


def test_repeats_are_separate_answers_that_narrow_nothing_where_they_agree(evaluate, endpoint, store):
    once, thrice = evaluate(), evaluate(repeats=3)
    assert (thrice.asked, set(endpoint.asked.values())) == (120, {3})
    assert thrice.benchmarks[FULL].metrics["acc"].low == pytest.approx(
        once.benchmarks[FULL].metrics["acc"].low, abs=0.002
    )
    stored = duckdb.sql(f"SELECT repeat, count(*) FROM '{store}/answers/**/*.parquet' GROUP BY 1 ORDER BY 1").fetchall()
    assert (stored, "At temperature 0" in thrice.warnings[0]) == ([(0, 60), (1, 60), (2, 60)], True)


def test_repeated_rows_count_as_one_answer_in_the_interval(evaluate, rows):
    once = evaluate(subsets=["2024b_cs_s"]).benchmarks[FULL]
    write_jsonl(rows / "2026a_cs_s.jsonl", read_jsonl(rows / "2024b_cs_s.jsonl") * 3)
    repeated = evaluate(subsets=["*_cs_s"]).benchmarks[FULL]
    assert repeated.rows == 120
    assert repeated.metrics["acc"].low == pytest.approx(once.metrics["acc"].low, abs=0.005)


def test_parts_and_samples_take_each_row_with_all_its_variants(evaluate, endpoint, cli, store):
    settings = {"rotate": True, "repeats": 2, "precision": 0.12}
    whole = evaluate(**settings, model="whole")
    for part in ("1/2", "2/2"):
        evaluate(**settings, part=part)
    merged = cli("merge", "--store", store, "--json").json()["benchmarks"]
    assert merged[FULL]["rows"] == most_rows(60, 0.12) >= whole.benchmarks[FULL].rows
    assert merged[FULL]["samples"] == 8 * merged[FULL]["rows"] < 480


def test_a_submission_has_each_row_once_and_unrotated(evaluate, cli, store, tmp_path):
    data = write_mera(tmp_path, rows=mera_rows("rubin", outputs=""))

    def submitted(**settings):
        evaluate(**data, **settings)
        archive = zipfile.ZipFile(io.BytesIO(cli("export", "latest", "--store", store, "--format", "mera").raw))
        return json.loads(archive.read("RUBIN.json"))

    assert submitted(rotate=True, repeats=2) == submitted()
