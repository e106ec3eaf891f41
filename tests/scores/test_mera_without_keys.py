"""What the Russian sets tell without keys: `well_formed`, departures from MERA's settings, and `--all-prompts`."""

import io
import json
import zipfile

import pytest

import rolleval
from rolleval import InputError
from rolleval.scoring.reply_reader import read_answer
from rolleval.scoring.scorers import exact_match, flaw_of
from testkit.endpoint import completion
from tests.support import FULL, mera_rows, samples_of, write_jsonl, write_mera

OPTIONS = "\nА. {option_a}\nБ. {option_b}\nВ. {option_c}\nГ. {option_d}"
PROMPTS = [f"Задание {name}.\n{{question}}{OPTIONS}" for name in ("один", "два", "три", "четыре", "пять")]


def rubin(count=10, key="Б", prompts=PROMPTS):
    row = mera_rows("rubin")[0]
    return [
        {
            "instruction": prompts[number % len(prompts)],
            "inputs": row["inputs"] | {"question": f"Вопрос №{number}?"},
            "outputs": key,
            "meta": {"id": number},
        }
        for number in range(count)
    ]


def misled_by_the_third_prompt(call):
    """Answer Б, except under the third prompt, where only the first two rows get it."""
    is_misled = "Задание три" in call.prompt and not any(f"№{number}?" in call.prompt for number in (0, 1))
    return completion("**Ответ**: В" if is_misled else "Ответ: Б")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("**Ответ**: Б", "outside the bold"),
        ("Правильный ответ: Б", "letter case"),
        ("Answer: Б", "in place of"),
        ("Ответ: \\boxed{Б}", "boxed"),
        ("Ответ: Б. отрежь", "more text"),
        ("Ответ: вариант Б", "other words"),
        ("Ответ: А;Б", "without a space"),
        ("Ответ: Б; А", "alphabet's order"),
        ("Ответ: A", "Latin"),
        ("Ответ: C", "Latin"),
        ("Б. отрежь", "no `Ответ:`"),
        ("Не знаю", "no single answer"),
    ],
)
def test_each_form_that_loses_points_is_named(reply, words):
    letters = read_answer(reply, "АБВГ", is_cut=False, multiple=True)
    assert not (letters and exact_match(reply, letters, letters))
    assert words in flaw_of(reply, letters)


@pytest.mark.parametrize("key", ["", "Б"], ids=["withheld", "keyed"])
def test_well_formed_needs_no_key_and_its_warning_counts_the_forms(evaluate, endpoint, cli, store, tmp_path, key):
    replies = ["**Ответ**: Б"] * 3 + ["Ответ: \\boxed{Б}", "<think>Ответ: А?</think>**Ответ:** В"] + ["Ответ: Б"] * 5
    endpoint.behaviour = lambda call: completion(replies[int(call.prompt.partition("№")[2][0])])
    result = evaluate(**write_mera(tmp_path, rows=rubin(key=key)))
    assert result.benchmarks["rubin"].well_formed == 0.6
    (warning,) = [text for text in result.warnings if "well_formed is" in text]
    assert "4 of 10 replies" in warning
    assert "3 with `**Ответ**:`" in warning
    assert "1 with `\\boxed{…}`" in warning
    assert "well_formed 60.0" in cli("show", "latest", "--store", store).stdout
    assert "Only 60.0%" in cli("export", "latest", "--store", store, "--format", "mera").stderr


def test_a_submission_says_where_the_run_departs_from_meras_settings(evaluate, endpoint, cli, store, tmp_path):
    endpoint.behaviour = misled_by_the_third_prompt
    data = write_mera(tmp_path, rows=rubin(key=""), shots=mera_rows("rubin"))

    def exported(**settings):
        evaluate(**data, **settings)
        done = cli("export", "latest", "--store", store, "--format", "mera")
        return zipfile.ZipFile(io.BytesIO(done.raw)).read("RUBIN.json"), " ".join(done.stderr.split())

    plain, said = exported()
    assert "departs" not in said
    varied, said = exported(all_prompts=True, rotate=True)
    assert varied == plain
    assert "departs" not in said
    _, said = exported(shots=2, temperature=0.7, max_tokens=64, system_prompt="Кратко.", all_prompts=True)
    assert "by --shots 2, --temperature 0.7, --max-tokens 64, --system-prompt." in said


def test_all_prompts_reuses_the_plain_run_and_tests_the_prompts_once_keys_come(
    evaluate, endpoint, cli, store, tmp_path
):
    endpoint.behaviour = misled_by_the_third_prompt
    data = write_mera(tmp_path, rows=rubin(20, key=""))
    plain = evaluate(**data)
    assert [label[0] for label in plain.benchmarks["rubin"].groups["instruction"]] == list("12345")

    result = evaluate(**data, all_prompts=True)
    assert result.reused == 20
    assert result.asked == 80
    found = result.benchmarks["rubin"].all_prompts
    assert found.instructions == PROMPTS
    assert found.same_answer.value == 0.1
    assert found.gaps == []
    for sample in samples_of(result):
        number = int(json.loads(sample["groups"])["instruction"][0])
        assert sample["prompt"].startswith(PROMPTS[number - 1].partition("\n")[0])

    keys = write_jsonl(tmp_path / "keys.jsonl", [{"id": number, "key": "Б"} for number in range(20)])
    shown = " ".join(cli("rescore", result.run_id, "--keys", keys, "--store", store).stdout.split())
    assert "the same under all 5 prompts in 10.0" in shown
    assert "prompt 1 less prompt 3: +90.0" in shown
    figures = rolleval.load(result.run_id, store=store).benchmarks["rubin"]
    by_prompt = figures.groups["instruction"].values()
    assert [group.metrics["acc"].value for group in by_prompt] == [1, 1, 0.1, 1, 1]
    assert [group.well_formed for group in by_prompt] == [1, 1, 0.1, 1, 1]
    assert figures.metrics["acc"].value == pytest.approx(0.82)
    widest = figures.all_prompts.gaps[0]
    assert widest.p == pytest.approx(2 / 2**18)
    assert widest.p_holm == pytest.approx(10 * widest.p)
    assert cli("verify", "--store", store).returncode == 0
    assert cli("audit", result.run_id, "--store", store, "--json").json()["benchmarks"]["rubin"]["rows"] == 20

    cli("rescore", plain.run_id, "--keys", keys, "--store", store)
    compared = cli("compare", plain.run_id, result.run_id, "--store", store).stdout
    assert "on 20 shared rows" in compared
    assert "Задание" not in compared


def test_all_prompts_goes_with_a_limit_rotations_repeats_a_judge_and_other_benchmarks(
    evaluate, endpoint, rows, tmp_path
):
    endpoint.behaviour = lambda call: completion("SCORE: 1" if call.body["model"] == "judge" else "Ответ: Б")
    data = write_mera(tmp_path, rows=rubin())["data"] | {FULL: rows}
    settings = {"datasets": ["rubin", FULL], "data": data, "subsets": "2025a_cs_p", "limit": 2}
    judge = {"judge_model": "judge", "judge_api_url": endpoint.url}
    result = evaluate(**settings, **judge, all_prompts=True, rotate=True, repeats=2)
    figures = result.benchmarks["rubin"]
    assert figures.samples == 2 * 5 * 4 * 2
    assert figures.verdicts.judged == figures.samples
    assert figures.all_prompts.same_answer.value == 1
    assert {group.metrics["acc"].value for group in figures.groups["instruction"].values()} == {0.25}
    assert result.benchmarks[FULL].samples == 2 * 4 * 2
    assert result.benchmarks[FULL].well_formed is None
    assert any(f"does not apply to {FULL}" in warning for warning in result.warnings)


def test_job_parts_and_a_dry_run_count_every_prompt(endpoint, cli, store):
    command = ["run", "--model", "m", "--api-url", endpoint.url, "--datasets", "sample_rubin", "--all-prompts"]
    command += ["--store", store, "--json"]
    assert cli(*command, "--dry-run").json()["benchmarks"]["sample_rubin"]["to_ask"] == 30
    for part in ("1/2", "2/2"):
        cli(*command, "--part", part)
    assert cli("merge", "latest", "--store", store, "--json").json()["benchmarks"]["sample_rubin"]["samples"] == 30


def test_rows_with_fewer_prompts_get_the_others_from_dataset_meta(evaluate, tmp_path):
    with pytest.raises(InputError, match="only one prompt"):
        evaluate(**write_mera(tmp_path, rows=rubin(2, prompts=PROMPTS[:1])), all_prompts=True)
    data = write_mera(tmp_path, rows=rubin(2, prompts=PROMPTS[3:]))
    assert any("only 2 prompts" in warning for warning in evaluate(**data, all_prompts=True).warnings)

    listing = tmp_path / "rubin" / "dataset_meta.json"
    listing.write_text(json.dumps({"prompts": PROMPTS}))
    assert evaluate(**data, all_prompts=True).asked == 6
    assert [label[0] for label in evaluate(**data).benchmarks["rubin"].groups["instruction"]] == ["4", "5"]

    listing.write_text(json.dumps({"prompts": [*PROMPTS, "{passage} {question}"]}))
    with pytest.raises(InputError, match=r"under prompt 6: .* 'passage'"):
        evaluate(**data, all_prompts=True)


def test_a_prompt_that_was_not_sent_is_no_group_and_is_not_varied(evaluate, tmp_path):
    protocol = tmp_path / "mine.toml"
    protocol.write_text('[tasks.rubin]\nprompt_template = "{question} {option_a}"')
    data = write_mera(tmp_path, rows=rubin())
    assert "instruction" not in evaluate(**data, protocol=protocol).benchmarks["rubin"].groups
    for settings in (data | {"protocol": protocol}, data | {"method": "text"}, {}):
        with pytest.raises(InputError, match="sends none"):
            evaluate(**settings, all_prompts=True)
