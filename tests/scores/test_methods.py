"""The methods `letters` and `text`, against a stand-in whose probabilities can be worked out by hand."""

import json
import re
from itertools import pairwise
from math import exp, log
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rolleval
from rolleval import InputError
from rolleval.analysis.standings import standings_of
from rolleval.datasets.arxivroll import fill_holes
from rolleval.models.likelihood_client import windows_of
from rolleval.runs.run import open_run
from rolleval.store.files import open_store
from testkit import likelihood
from testkit.endpoint import StandIn, completion, error
from testkit.likelihood import END_OF_TEXT, LikelihoodStandIn, tokens_of, usual_logprob
from tests.support import FULL, mera_rows, read_jsonl, samples_of, write_jsonl, write_mera

QUIZ = [
    {"question": "Which is a metal?", "options": ["iron", "a long piece of wood", "glass"], "answer": "A"},
    {"question": "Which swims?", "options": ["a brick", "a fish"], "answer": "B"},
]


@pytest.fixture
def endpoint(scoring_endpoint):
    return scoring_endpoint


@pytest.fixture
def quiz(tmp_path):
    def quiz(rows=QUIZ):
        return {"datasets": ["quiz"], "data": {"quiz": write_jsonl(tmp_path / "quiz.jsonl", rows)}}

    return quiz


def logprob_of(text, after=END_OF_TEXT):
    return sum(usual_logprob(*pair) for pair in pairwise([after, *tokens_of(text)]))


def sent_texts(endpoint):
    return [["".join(endpoint.decoded(ids)) for ids in body["prompt"]] for body in endpoint.bodies]


@pytest.mark.parametrize("completions", [False, True])
@pytest.mark.parametrize("is_vllm", [False, True])
def test_letters_take_one_request_of_one_token_and_add_spellings_up(evaluate, is_vllm, completions):
    with LikelihoodStandIn(is_vllm=is_vllm) as endpoint:
        endpoint.next_tokens = lambda _: {"A": 0.4, "B": 0.2, " B": 0.15, "b": 0.1, "Because": 0.1}
        result = evaluate(method="letters", api_url=endpoint.url, completions=completions)
    assert (result.method, len(endpoint.bodies), {body["max_tokens"] for body in endpoint.bodies}) == (
        "letters",
        60,
        {1},
    )
    assert {"logprob_token_ids" in body for body in endpoint.bodies} == {is_vllm}
    for sample in samples_of(result):
        assert (sample["method"], sample["answer"]) == ("letters", "B")
        assert sample["prompt"].endswith("\n\nANSWER:") == completions
        assert json.loads(sample["option_logprobs"])["B"] == pytest.approx(log(0.45))
        assert sample["right_probability"] == pytest.approx(
            {"A": 8 / 17, "B": 9 / 17}.get(sample["target"], 0), abs=1e-9
        )
    assert result.benchmarks[FULL].metrics["letter_mass"].value == pytest.approx(0.85)
    assert not result.warnings


def test_little_probability_on_the_letters_is_warned_of_and_none_is_no_answer(evaluate):
    with LikelihoodStandIn(is_vllm=False) as endpoint:
        endpoint.next_tokens = lambda prompt: {"The": 0.9} | ({} if "Context" in prompt else {"C": 0.09})
        result = evaluate(method="letters", api_url=endpoint.url)
    assert (result.benchmarks[FULL].answered, result.benchmarks[FULL].unparsed) == (40, 20)
    assert "only 6.0% of the probability fell on the options' letters" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("method", "behaviour", "requests"),
    [
        ("letters", None, 1),
        # Each of the four ways to ask is tried again with the thinking off.
        ("letters", lambda _: error(400, "Unsupported parameter: 'logprobs' is not supported with this model."), 8),
        ("text", None, 0),
    ],
)
def test_an_endpoint_without_logprobs_is_found_out_by_its_first_row(evaluate, method, behaviour, requests):
    with StandIn(behaviour) as plain, pytest.raises(InputError, match=r"no log-probabilities.*--method generate"):
        evaluate(method=method, api_url=plain.url)
    assert plain.requests == requests


def test_a_provider_that_lists_five_tokens_and_a_reply_that_lacks_them_are_survived(evaluate):
    with LikelihoodStandIn(is_vllm=False) as endpoint:
        usual = endpoint.behaviour

        def behaviour(call):
            if call.body["top_logprobs"] > 5:
                return error(400, "Range of top_logprobs should be [0, 5]")
            return completion("A", prompt=call.prompt) if endpoint.bodies and call.attempt == 1 else usual(call)

        endpoint.behaviour = behaviour
        result = evaluate(method="letters", api_url=endpoint.url, limit=2)
    assert (result.benchmarks[FULL].answered, result.retries) == (6, 5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"datasets": ["sample"], "data": {}}, "sample_newreasoning needs --method generate.*several keys"),
        ({"judge_model": "j", "judge_api_url": "http://127.0.0.1:1/v1"}, "--judge-model needs --method generate"),
        ({"max_tokens": 5}, "--max-tokens needs --method generate"),
        ({"repeats": 2}, "--repeats needs --method generate"),
        ({"batch": True}, "--batch needs --method generate"),
        ({"rotate": True}, "--rotate changes nothing"),
        ({"protocol": "evalscope"}, "does not use the prompts of the protocol evalscope"),
    ],
)
def test_what_needs_a_reply_is_refused_before_any_request(evaluate, endpoint, changes, words):
    with pytest.raises(InputError, match=words):
        evaluate(method="text", **changes)
    assert not endpoint.requests


def test_a_mera_submission_needs_generate(evaluate, endpoint, tmp_path, cli, store):
    with pytest.raises(InputError, match="rubin needs --method generate: MERA withholds"):
        evaluate(method="letters", **write_mera(tmp_path / "withheld", rows=mera_rows("rubin", outputs="")))
    assert not endpoint.requests
    keyed = evaluate(method="text", **write_mera(tmp_path / "keyed")).benchmarks["rubin"]
    assert keyed.answered == 6
    assert "instruction" not in keyed.groups
    assert keyed.well_formed is None
    done = cli("export", "latest", "--format", "mera", "--output", "x.zip", "--store", store)
    assert (done.returncode, "needs --method generate" in done.stderr) == (2, True)


def test_an_own_set_is_scored_after_its_question_and_by_characters(evaluate, endpoint, quiz):
    result = evaluate(method="text", **quiz())
    assert ["Question: Which swims?\nAnswer: a brick", "Question: Which swims?\nAnswer: a fish"] in sent_texts(endpoint)
    for row, sample in zip(QUIZ, samples_of(result), strict=True):
        expected = {
            letter: logprob_of(f" {option}", ":") for letter, option in zip("ABC", row["options"], strict=False)
        }
        lengths = dict(zip("ABC", map(len, row["options"]), strict=False))
        assert json.loads(sample["option_logprobs"]) == pytest.approx(expected)
        assert sample["answer"] == max(expected, key=lambda letter: expected[letter] / lengths[letter])
        assert sample["bits_per_byte"] == pytest.approx(
            -expected[row["answer"]] / log(2) / (lengths[row["answer"]] + 1)
        )


def test_a_protocol_file_sets_the_context_and_a_token_across_the_border_counts_for_every_option(
    evaluate, quiz, tmp_path
):
    (tmp_path / "p.toml").write_text('[tasks.quiz]\ntext_template = "{question}\\n "\nnormalisation = "none"')
    (sample,) = samples_of(evaluate(method="text", protocol="p.toml", **quiz(QUIZ[1:])))
    expected = {"A": logprob_of("a brick", "\n"), "B": logprob_of("a fish", "\n")}
    assert json.loads(sample["option_logprobs"]) == pytest.approx(expected)
    total = sum(map(exp, expected.values()))
    assert sample["right_probability"] == pytest.approx(exp(expected["B"]) / total)


def test_the_border_lies_where_any_option_first_departs_from_the_contexts_tokens(evaluate, quiz, monkeypatch):
    monkeypatch.setattr(likelihood, "_TOKEN", re.compile(r": a|.", re.S))
    row = {"question": "Q", "options": ["a", "b"], "answer": "A"}
    (sample,) = samples_of(evaluate(method="text", **quiz([row])))
    expected = {"A": usual_logprob("r", ": a"), "B": logprob_of(": b", "r")}
    assert json.loads(sample["option_logprobs"]) == pytest.approx(expected)


def test_punctuation_and_white_space_do_not_show_the_order():
    marked = "**A**: \nIt opens**B**: It ends.. \n**C**: It  goes\n\n\non"
    assert fill_holes(marked, ["ACB", "BAC"]) == ["It opens. It goes on. It ends.", "It ends. It opens. It goes on."]
    holes = "\nOne.  <|MaskedSetence|> Two. <|MaskedSetence|> <|MaskedSetence|>. "
    assert fill_holes(marked, ["CAB"], holes) == ["One. It goes on. Two. It opens. It ends."]


@pytest.mark.parametrize("prefix", [[], ["<s>"]])
def test_a_passages_first_token_counts_and_equal_orders_are_sent_once(evaluate, endpoint, tmp_path, prefix):
    endpoint.prefix = prefix
    row = {"shuffled_text": "**A**: One**B**: Two.**C**: Three", "A": "BAC", "B": "ACB", "C": "BAC", "D": "ABC"}
    write_jsonl(tmp_path / "few" / "2024b_cs_s.jsonl", [row | {"label": "Selection 2"}])
    (sample,) = samples_of(evaluate(method="text", data={FULL: tmp_path / "few"}))
    start, passages = (prefix or [END_OF_TEXT])[0], ["One. Three. Two.", "One. Two. Three.", "Two. One. Three."]
    assert sent_texts(endpoint) == [[start + passage for passage in passages]]
    logprobs, probabilities = json.loads(sample["option_logprobs"]), json.loads(sample["option_probabilities"])
    assert logprobs["A"] == logprobs["C"] == pytest.approx(logprob_of(passages[2], start))
    total = sum(exp(logprob_of(passage, start)) for passage in passages)
    assert probabilities["A"] + probabilities["C"] == pytest.approx(exp(logprobs["A"]) / total)


def test_a_prediction_is_weighed_against_the_option_alone(evaluate, endpoint, tmp_path):
    likely = {"Common": -0.1, " Common": -0.1, "Rare": -9, " Rare": -2}
    endpoint.logprob = lambda _, token: likely.get(token, -5)
    row = {"context": "Some text", "A": "Common.", "B": "Rare", "C": "Other", "D": "Else", "label": "B"}
    write_jsonl(tmp_path / "few" / "2024b_cs_p.jsonl", [row])
    (sample,) = samples_of(evaluate(method="text", data={FULL: tmp_path / "few"}))
    assert (sample["answer"], json.loads(sample["option_logprobs"])["B"]) == ("B", -7)


def test_a_tie_favours_no_position(evaluate, quiz):
    rows = [{"question": f"Q{number}", "options": ["same"] * 4, "answer": "A"} for number in range(200)]
    letters = evaluate(method="text", **quiz(rows)).benchmarks["quiz"].letters
    assert all(30 < letters[letter].chosen < 70 for letter in "ABCD")


@given(st.integers(0, 2), st.integers(1, 90), st.integers(0, 89), st.integers(6, 40))
def test_windows_score_each_token_once_and_fit(prefix, length, start, most):
    start = max(start % length, not prefix)
    windows = windows_of([-1] * prefix, list(range(length)), start, most)
    assert [token for ids, first in windows for token in ids[first:]] == list(range(start, length))
    assert all(len(ids) <= most and first > 0 and ids[:prefix] == [-1] * prefix for ids, first in windows)
    assert all(first - prefix >= min(ids[first], (most - prefix) // 2) for ids, first in windows)


def test_an_over_long_text_is_scored_in_windows(evaluate, endpoint):
    whole = evaluate(method="text", limit=2)
    endpoint.context_length = 40
    cut = evaluate(method="text", limit=2, model="short")
    assert [json.loads(s["option_logprobs"]) for s in samples_of(cut)] == [
        pytest.approx(json.loads(s["option_logprobs"])) for s in samples_of(whole)
    ]
    assert (len(whole.warnings), "In 6 rows" in cut.warnings[0]) == (0, True)


def test_a_row_that_is_no_text_is_rejected_without_a_request(evaluate, endpoint, rows):
    sound = read_jsonl(path := rows / "2024b_q_fin_c.jsonl")
    write_jsonl(path, [sound[0] | {"text_with_holes": "No hole."}, *sound[1:]])
    result = evaluate(method="text")
    assert (result.complete, result.benchmarks[FULL].rejected, endpoint.requests) == (True, 1, 59)
    assert "do not fit together" in " ".join(result.warnings)


def test_intervals_calibration_and_comparisons_agree_with_the_samples(evaluate, endpoint, cli, store):
    first = evaluate(method="text")
    endpoint.logprob = lambda *pair: 0.9 * usual_logprob(*pair)
    second = evaluate(method="text", model="better")
    before, after = ([sample["bits_per_byte"] for sample in samples_of(result)] for result in (first, second))
    figures = first.benchmarks[FULL]
    bits = figures.metrics["bits_per_byte"]
    assert (bits.low, bits.high) == pytest.approx(stats.ttest_1samp(before, 0).confidence_interval(), rel=1e-4)
    confidences = [max(json.loads(sample["option_probabilities"]).values()) for sample in samples_of(first)]
    bins = figures.calibration.bins
    weights = [one.samples for one in bins]
    assert fmean([one.confidence for one in bins], weights) == pytest.approx(fmean(confidences), abs=1e-3)
    assert fmean([one.acc.value for one in bins], weights) == pytest.approx(figures.metrics["acc"].value)

    flags = ("--metric", "bits_per_byte", "--fail-if-worse", 0.01, "--store", store)
    done = cli("compare", first.run_id, second.run_id, *flags, "--json")
    change = done.json()["runs"][1]["differences"][FULL]
    assert (done.returncode, change["gained"], change["lost"]) == (0, 60, 0)
    assert (change["low"], change["high"]) == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), 1e-3)
    backwards = cli("compare", second.run_id, first.run_id, *flags)
    assert (backwards.returncode, "Worse: +0.0" in backwards.stdout) == (1, True)
    assert (
        cli("compare", first.run_id, second.run_id, "--metric", "right_probability", "--store", store).returncode == 0
    )


def test_methods_share_no_answer_and_no_ranking(evaluate, cli, store):
    results = [evaluate(method=method) for method in ("letters", "text")]
    with StandIn() as plain:
        results.append(evaluate(api_url=plain.url))
    assert [result.asked for result in results] == [60, 60, 60]
    done = cli("compare", results[0].run_id, results[1].run_id, "--store", store)
    assert (done.returncode, "their methods are letters and text" in done.stderr) == (2, True)
    done = cli("compare", results[1].run_id, results[2].run_id, "--metric", "bits_per_byte", "--store", store)
    assert (done.returncode, "bits_per_byte needs --method text" in done.stderr) == (2, True)
    tables = standings_of([open_run(open_store(str(store)), result.run_id) for result in results])
    assert [(table.method, len(table.placings)) for table in tables] == [("letters", 1), ("text", 1), ("generate", 1)]
    assert "method text" in cli("show", results[1].run_id, "--store", store).stdout
    assert "standard v1, letters" in cli("runs", "--store", store).stdout
    assert cli("verify", "--store", store).returncode == 0


@pytest.mark.parametrize("method", ["letters", "text"])
def test_a_cap_parts_and_a_sample_together_ask_nothing_twice(evaluate, endpoint, cli, store, method):
    usual = {"method": method, "price": "1,1", "concurrency": 2}
    capped = evaluate(**usual, max_cost=0.012 if method == "letters" else 0.03)
    assert not capped.complete
    assert 0 < capped.billed.dollars <= (0.012 if method == "letters" else 0.03)
    assert rolleval.resume(store=store, max_cost=1).complete
    assert evaluate(**usual, precision=0.15).asked == 0
    assert (endpoint.requests, max(endpoint.asked.values())) == (60, 1)
    for part in ("1/2", "2/2"):
        evaluate(**usual, model="in parts", part=part)
    merged = cli("merge", "latest", "--store", store, "--json").json()
    assert (merged["benchmarks"], endpoint.requests) == (evaluate(**usual).model_dump(mode="json")["benchmarks"], 120)


def test_arcs_layout_is_read_as_it_is(evaluate, quiz):
    rows = [
        {"id": "a", "question": "Q?", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"},
        {"id": "b", "question": "R?", "choices": {"text": ["B", "A", "x"], "label": list("ABC")}, "answerKey": "A"},
    ]
    assert [sample["target"] for sample in samples_of(evaluate(method="text", **quiz(rows)))] == ["B", "A"]
