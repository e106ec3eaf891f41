"""The method `letters` against the ways in which endpoints list tokens, and models that begin with no letter."""

import json
import re
from math import exp, log

import pytest
from aiohttp import web

from rolleval import InputError
from rolleval.models import likelihood_client
from rolleval.models.next_tokens import FIRST_ROWS, letter_logprobs, list_requests
from rolleval.store import answer_files
from testkit import likelihood
from testkit.endpoint import completion_document, error, reasoning_model
from testkit.likelihood import LikelihoodStandIn, usual_logprob
from tests.support import mera_rows, samples_of, write_jsonl, write_mera

KEYS = {"barks": "A", "purrs": "B", "hoots": "C", "clucks": "D"}


@pytest.fixture
def ask(evaluate, tmp_path):
    options = {"A": "dog", "B": "cat", "C": "owl", "D": "hen"}
    rows = [{"question": f"Which animal {word}?", **options, "answer": key} for word, key in KEYS.items()]
    data = {"animals": write_jsonl(tmp_path / "animals.jsonl", rows)}
    return lambda **changes: evaluate(datasets=["animals"], data=data, method="letters", **changes)


def key_of(call):
    return next(key for word, key in KEYS.items() if word in call.prompt)


def others(key, logprob, mark=""):
    return {mark + letter: logprob for letter in "ABCD" if letter != key}


def reply(call, **fields):
    document = completion_document("x", "length", prompt=call.prompt, completion_tokens=1)
    document["choices"][0] |= fields
    return web.json_response(document)


def listing(first_token):
    """Make an endpoint with OpenAI's layout. `first_token` gives the sampled token, its value and the list."""

    def behaviour(call):
        token, logprob, listed = first_token(key_of(call))
        entries = [{"token": text, "logprob": value} for text, value in listed.items()]
        return reply(call, logprobs={"content": [{"token": token, "logprob": logprob, "top_logprobs": entries}]})

    return behaviour


SOUND = listing(lambda key: (key, -0.1, {key: -0.1} | others(key, -3.5)))
CHOSEN_APART = listing(lambda key: (key, -0.9, others(key, -1.65)))
RAW_TOKENS = listing(lambda key: (f"▁{key}", -0.1, {f"▁{key}": -0.1} | others(key, -3.5, "▁")))
RAW_BYTES = listing(lambda key: (f"Ġ{key}", -0.1, {f"Ġ{key}": -0.1} | others(key, -3.5, "Ġ")))
POSITIVE = listing(lambda key: (key, 0.91, {key: 0.91} | others(key, 0.03)))
CERTAIN = listing(lambda key: (key, 1e-6, {key: 1e-6} | others(key, -9999.0)))
FLOOR = listing(lambda _: ("The", 0.0, {"The": 0.0} | others("", -9999.0)))


@pytest.mark.parametrize("behaviour", [SOUND, CHOSEN_APART, RAW_TOKENS, RAW_BYTES, CERTAIN])
def test_a_model_that_knows_every_answer_scores_100_and_is_asked_once(ask, endpoint, behaviour):
    endpoint.behaviour = behaviour
    assert ask().benchmarks["animals"].metrics["acc"].value == 1
    assert ask().reused == 4


def test_values_above_zero_stop_the_run(ask, endpoint):
    endpoint.behaviour = POSITIVE
    with pytest.raises(InputError, match=r"no log-probabilities.*0\.91"):
        ask()
    assert endpoint.requests == 1


def test_letters_at_the_floor_are_not_listed(ask, endpoint):
    endpoint.behaviour = FLOOR
    assert ask().benchmarks["animals"].unparsed == 4


def test_a_cyrillic_letter_in_raw_bytes_is_that_letter():
    assert letter_logprobs("АВ", {"ĠÐĴ": -1.0, "Ð": -0.5}) == {"А": None, "В": -1.0}


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("place", ["beside", "inside", "inside a list"])
def test_together_gets_a_number_and_its_layout_is_read(ask, endpoint, place, is_strict):
    def together(call):
        wanted = call.body["logprobs"]
        if is_strict and (wanted is True or "top_logprobs" in call.body):
            return error(400, "Input validation error: logprobs must be an integer")
        key = key_of(call)
        table = dict(list(({key: -0.2} | others(key, -3.0)).items())[:wanted])
        sampled = {"tokens": ["A"], "token_logprobs": [-0.2 if key == "A" else -3.0], "token_ids": [32]}
        if place == "beside":
            return reply(call, logprobs=sampled, top_logprobs=table)
        return reply(call, logprobs=sampled | {"top_logprobs": table if place == "inside" else [table]})

    endpoint.behaviour = together
    metrics = ask().benchmarks["animals"].metrics
    assert metrics["acc"].value == 1
    assert metrics["letter_mass"].value == pytest.approx(exp(-0.2) + 3 * exp(-3))
    assert endpoint.requests == (6 if is_strict else 5)


def test_together_is_known_by_its_address():
    assert list_requests("chat", "https://api.together.ai/v1")[0].fields() == {"logprobs": 20}


@pytest.mark.parametrize("thinking", [None, "off"])
def test_openais_current_models_are_scored(ask, endpoint, thinking):
    endpoint.behaviour = reasoning_model(SOUND)
    assert ask(model="gpt-6-luna", thinking=thinking).benchmarks["animals"].metrics["acc"].value == 1
    assert ask(model="gpt-6-luna", thinking=thinking).reused == 4


def test_one_that_cannot_stop_thinking_is_told_to_generate(ask, endpoint):
    endpoint.behaviour = reasoning_model(SOUND, can_stop=False)
    with pytest.raises(InputError, match=r"while this model thinks.*--method generate"):
        ask()


def test_a_stated_effort_is_never_replaced(ask, endpoint):
    endpoint.behaviour = reasoning_model(SOUND)
    with pytest.raises(InputError, match="no log-probabilities"):
        ask(extra_body={"reasoning_effort": "low"})


@pytest.mark.parametrize("is_vllm", [False, True])
def test_a_model_that_thinks_first_is_stopped_and_never_gets_a_score(evaluate, cli, store, is_vllm):
    with LikelihoodStandIn(is_vllm=is_vllm) as endpoint:

        def next_tokens(_):
            is_off = endpoint.bodies[-1].get("chat_template_kwargs") == {"enable_thinking": False}
            return {"A": 0.9} if is_off else {"<think>": 0.999, "A": 0.0001}

        endpoint.next_tokens = next_tokens
        for _ in range(2):
            with pytest.raises(InputError, match=r"on the options' letters.*<think>.*--thinking off"):
                evaluate(method="letters", api_url=endpoint.url)
            assert endpoint.requests == FIRST_ROWS
        with pytest.raises(InputError, match="on the options' letters"):
            evaluate(method="letters", api_url=endpoint.url, limit=1)
        assert cli("merge", "latest", "--store", store).returncode == 2
        switch = {"chat_template_kwargs": {"enable_thinking": False}}
        assert evaluate(method="letters", api_url=endpoint.url, extra_body=switch).complete


def test_a_few_rows_that_begin_with_thinking_get_no_score(ask, endpoint):
    endpoint.behaviour = listing(lambda _: ("<think>", 0.0, {"<think>": 0.0, "Okay": -20.0}))
    with pytest.raises(InputError, match="--thinking off"):
        ask()


@pytest.mark.parametrize("switch", [{"thinking": "off"}, {"extra_body": {"reasoning_effort": "none"}}])
@pytest.mark.parametrize(
    "behaviour",
    [
        listing(lambda _: ("<think>", 0.0, {"<think>": 0.0, "Okay": -20.0})),
        lambda call: reply(call, message={"content": None, "reasoning_content": "We"}),
        lambda _: error(400, "logprobs are not offered"),
    ],
)
def test_thinking_off_is_not_advised_once_it_is_set(ask, endpoint, behaviour, switch):
    endpoint.behaviour = behaviour
    with pytest.raises(InputError, match="--method generate") as refusal:
        ask(model="gpt-6-luna", **switch)
    assert "--thinking off" not in str(refusal.value)


def test_thinking_off_is_not_advised_where_no_chat_template_is_used(ask):
    with LikelihoodStandIn() as endpoint:
        endpoint.next_tokens = lambda _: {"<think>": 0.999, "A": 0.0001}
        with pytest.raises(InputError, match="Use --method generate"):
            ask(api_url=endpoint.url, completions=True)


def test_a_first_reply_with_only_reasoning_names_the_switch(ask, endpoint):
    endpoint.behaviour = lambda call: reply(call, message={"content": None, "reasoning_content": "We"})
    with pytest.raises(InputError, match=r"thinks before it answers.*--thinking off"):
        ask()
    assert endpoint.requests == 1


@pytest.fixture
def rubin(tmp_path):
    return write_mera(tmp_path / "rubin", rows=mera_rows("rubin")[:1]) | {"method": "letters"}


@pytest.mark.parametrize("completions", [False, True])
def test_a_letter_of_several_tokens_is_scored_whole(evaluate, scoring_endpoint, rubin, monkeypatch, completions):
    monkeypatch.setattr(likelihood, "_TOKEN", re.compile(".", re.S))
    (sample,) = samples_of(evaluate(**rubin, api_url=scoring_endpoint.url, completions=completions))
    last = sample["prompt"][-1] if completions else "\n"
    for letter, logprob in json.loads(sample["option_logprobs"]).items():
        bare = [usual_logprob(last, case) for case in (letter, letter.lower())]
        spaced = [usual_logprob(last, " ") + usual_logprob(" ", case) for case in (letter, letter.lower())]
        assert logprob == pytest.approx(log(sum(map(exp, bare + spaced))))
    assert scoring_endpoint.requests == 1


def store_without_a_version(patch, tokens):
    """Have answers stored as those of a release that wrote no version, with `tokens` in place of the true ones."""
    patch.setattr(likelihood_client, "stored_tokens", lambda true: json.dumps({"tokens": tokens(true)}))
    patch.setattr(answer_files, "is_miscounted", lambda *_: False)


@pytest.mark.parametrize(
    ("behaviour", "tokens", "asked_again"),
    [
        (SOUND, dict, 0),
        (RAW_TOKENS, dict, 0),
        (CHOSEN_APART, lambda true: {token: value for token, value in true.items() if value < -1}, 4),
        (SOUND, lambda true: dict.fromkeys(true, 0.0), 4),
    ],
)
def test_only_the_stored_lists_that_were_miscounted_are_asked_again(ask, endpoint, behaviour, tokens, asked_again):
    endpoint.behaviour = behaviour
    with pytest.MonkeyPatch.context() as patch:
        store_without_a_version(patch, tokens)
        ask()
    again = ask()
    assert again.asked == asked_again
    assert again.benchmarks["animals"].metrics["acc"].value == 1


@pytest.mark.parametrize(("lacking", "asked_again"), [("", 0), (" A", 3)])
def test_stored_letters_that_lack_a_spelling_are_asked_again(evaluate, scoring_endpoint, lacking, asked_again):
    settings = {"method": "letters", "api_url": scoring_endpoint.url, "limit": 1}
    with pytest.MonkeyPatch.context() as patch:
        store_without_a_version(patch, lambda true: {token: true[token] for token in true if token != lacking})
        evaluate(**settings)
    assert evaluate(**settings).asked == asked_again


@pytest.mark.parametrize("method", ["letters", "text"])
def test_a_vllm_that_cannot_write_nan_is_named(evaluate, scoring_endpoint, method):
    scoring_endpoint.behaviour = lambda _: error(400, "Out of range float values are not JSON compliant: nan")
    with pytest.raises(InputError, match="outputs are NaN"):
        evaluate(method=method, api_url=scoring_endpoint.url)
