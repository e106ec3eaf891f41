"""An error that quotes its row proves nothing about the settings or the account."""

import asyncio
import json

import duckdb
import pytest

import rolleval
from rolleval import InputError
from rolleval.models.responses import without_quotes
from testkit.batches import BatchStandIn
from testkit.endpoint import completion, error
from tests.support import samples_of, write_jsonl

ROWS = 12
MARK = "Puzzle"
ABOUT_SETTINGS = [
    "At what temperature is bathing not allowed?",
    "Why is max_tokens at most 7 in the output?",
    "Which river only supports streaming?",
]
ABOUT_THE_ACCOUNT = [
    "What does a bank do about insufficient funds?",
    "What does invalid API key mean?",
    "Why does this model of the atom not exist?",
    "What if the chat template is not set?",
]
OF_A_CUT_REPLY = "Who could not finish the message because max_tokens ran out?"


@pytest.fixture
def endpoint():
    with BatchStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def ask(evaluate, tmp_path):
    """Run plain rows with some odd ones, which are asked first."""

    def ask(*odd_questions, plain=ROWS, **changes):
        questions = [f"{MARK} {number}. {text}" for number, text in enumerate(odd_questions)]
        questions += [f"Which is number {number}?" for number in range(plain)]
        rows = [{"question": text, "choices": ["this", "that"], "answer": "A"} for text in questions]
        path = write_jsonl(tmp_path / "set.jsonl", rows)
        return evaluate(**{"datasets": ["quiz"], "data": {"quiz": path}, "concurrency": 1} | changes)

    return ask


def counts_of(result):
    (counts,) = result.benchmarks.values()
    return counts


def quoting(prompt):
    return error(400, f"The firewall has blocked: {json.dumps(prompt)}") if MARK in prompt else None


def settings_of_replies(store):
    query = f"SELECT DISTINCT sent FROM '{store}/answers/**/*.parquet' WHERE outcome = 'reply'"
    return [json.loads(sent) for (sent,) in duckdb.sql(query).fetchall()]


@pytest.mark.parametrize("question", [*ABOUT_SETTINGS, *ABOUT_THE_ACCOUNT, OF_A_CUT_REPLY])
def test_rows_whose_errors_quote_them_are_rejected_and_change_nothing(ask, endpoint, store, question):
    endpoint.behaviour = lambda call: quoting(call.prompt)
    result = ask(*[question] * 3)
    assert result.complete
    assert counts_of(result).rejected == 3
    assert endpoint.requests == ROWS + 3
    assert settings_of_replies(store) == [{"temperature": 0, "max_tokens": 8192}]


def test_a_batch_does_not_believe_quotes_either(ask, endpoint, store):
    endpoint.behaviour = lambda call: quoting(call.prompt)
    endpoint.respond = lambda _, line: quoting(line["body"]["messages"][-1]["content"])
    result = ask(*ABOUT_SETTINGS, *ABOUT_THE_ACCOUNT, batch=True)
    assert result.complete
    assert counts_of(result).rejected == 7
    assert len(endpoint.batches) == 1
    assert settings_of_replies(store) == [{"temperature": 0, "max_tokens": 8192}]


def test_credit_that_ends_within_a_batch_makes_no_row_wrong(ask, endpoint):
    def run_out(_, line):
        is_paid = any(f"number {number}?" in line["body"]["messages"][-1]["content"] for number in range(4))
        return None if is_paid else error(400, "Insufficient funds.")

    endpoint.respond = run_out
    result = ask("Any question?", ABOUT_THE_ACCOUNT[0], batch=True)
    assert "quota or credit is spent" in result.stopped
    assert counts_of(result).rejected == 0


def test_a_quote_of_two_words_does_not_blame_the_account(ask, endpoint):
    endpoint.behaviour = lambda call: error(400, "Banned: insufficient funds") if MARK in call.prompt else None
    result = ask(*[ABOUT_THE_ACCOUNT[0]] * 4)
    assert result.complete
    assert counts_of(result).rejected == 4


@pytest.mark.parametrize("words", ["'temperature' is not allowed here", "max_tokens must be at most 7"])
def test_an_adaptation_that_did_not_help_is_forgotten(ask, endpoint, store, words):
    endpoint.behaviour = lambda call: error(400, words) if MARK in call.prompt else None
    result = ask("Any question?", concurrency=4)
    assert counts_of(result).rejected == 1
    assert settings_of_replies(store) == [{"temperature": 0, "max_tokens": 8192}]


def test_a_row_with_the_refusals_words_teaches_no_other_row_even_if_it_passes(ask, endpoint):
    calls = []

    def refuse_once(call):
        calls.append(call)
        return error(400, "Not allowed: At what temperature…") if MARK in call.prompt and call.attempt == 1 else None

    endpoint.behaviour = refuse_once
    ask(ABOUT_SETTINGS[0])
    assert {call.body.get("temperature") for call in calls if MARK not in call.prompt} == {0}


def test_a_real_refusal_is_learned_from_rows_that_all_speak_of_temperature(ask, endpoint):
    refusal = "Unsupported value: 'temperature' does not support 0 with this model."
    endpoint.behaviour = lambda call: error(400, refusal) if "temperature" in call.body else None
    result = ask(*["At what temperature does it boil?"] * ROWS, plain=0)
    assert counts_of(result).rejected == 0
    assert endpoint.requests == ROWS + 3


@pytest.mark.parametrize(("status", "words"), [(400, "Insufficient funds."), (404, "Not here."), (403, "No access.")])
def test_a_fault_of_the_account_that_one_row_alone_gets_is_that_rows(ask, endpoint, status, words):
    endpoint.behaviour = lambda call: error(status, words) if MARK in call.prompt else None
    result = ask("Any question?")
    assert result.complete
    assert counts_of(result).rejected == 1


def test_scattered_faults_that_overtake_slow_replies_do_not_blame_the_account(ask, endpoint):
    async def refuse_some(call):
        if any(f"number {number}?" in call.prompt for number in (0, 3, 6)):
            return error(400, "Insufficient funds.")
        await asyncio.sleep(0.3)
        return completion("ANSWER: A")

    endpoint.behaviour = refuse_some
    result = ask(concurrency=ROWS)
    assert result.complete
    assert counts_of(result).rejected == 3


def test_one_rows_402_neither_stops_the_others_nor_counts_as_wrong(ask, endpoint, store):
    endpoint.behaviour = lambda call: error(402, "This request needs more credits.") if MARK in call.prompt else None
    result = ask("Any question?")
    assert not result.complete
    assert counts_of(result).failed == 1
    assert "--accept-failed" in rolleval.resume(store=store).stopped
    assert rolleval.resume(store=store, accept_failed=True).complete


def test_credit_that_ends_at_the_last_row_makes_it_no_wrong_answer(ask, endpoint, store):
    endpoint.behaviour = lambda _: error(400, "Out of credits.") if len(endpoint.reply_times) == ROWS - 1 else None
    assert "quota or credit is spent" in ask().stopped
    endpoint.behaviour = None
    assert "rejected" not in {sample["status"] for sample in samples_of(rolleval.resume(store=store))}


def test_slow_faults_of_the_account_stop_the_run_at_the_third_row(ask, endpoint):
    async def refuse_slowly(_):
        await asyncio.sleep(0.12)
        return error(400, "Out of credits.")

    endpoint.behaviour = refuse_slowly
    result = ask()
    assert "quota or credit is spent" in result.stopped
    assert len(endpoint.asked) == 3
    assert counts_of(result).rejected == 0


def test_a_wrong_key_is_named_in_a_run_of_one_row(ask, endpoint):
    endpoint.behaviour = lambda _: error(401, "Incorrect API key provided.")
    with pytest.raises(InputError, match="refused the key"):
        ask(plain=1, api_key="sk-the-wrong-key")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("Bad: one two three. Sorry", "Bad: …. Sorry"),
        (r'Bad: "ONE two\nthree \u00e9 four"', 'Bad: "…"'),
        ("one two, or three four", "one two, or three four"),
        ("someone two three", "someone two three"),
    ],
)
def test_quotes_are_found_whatever_their_case_and_escapes(text, left):
    assert without_quotes(text, "Count: one two\nthree é four.", 3) == left
