import pytest
from aiohttp import web

import rolleval
from rolleval import InputError, RunConfig
from rolleval.advice import next_step
from rolleval.models.prices import listed_price
from rolleval.results import Price
from rolleval.text import dollars
from testkit.endpoint import FAULTS
from tests.support import samples_of

# A reply costs $3 and may cost $10.
BY_REPLY = {"price": "0,1000000", "max_tokens": 10}


def test_list_prices_are_for_the_provider_that_is_asked():
    listed = listed_price("gpt-4o-mini", "https://api.openai.com/v1")
    assert (listed.input, listed.cached_input, listed.output) == (0.15, 0.075, 0.6)
    assert listed_price("gpt-4o-mini", "http://localhost:4000/v1") == listed
    assert listed_price("no-such-model", "https://api.openai.com/v1") is None
    assert listed_price("deepseek-chat", "http://localhost:8000/v1") is None


def test_a_stated_price_comes_before_the_list(evaluate):
    assert "genai-prices" in evaluate(model="gpt-4o-mini", limit=1).price.source
    assert evaluate(model="gpt-4o-mini", limit=1, price="1,2").price.source == "--price"


def test_cached_tokens_are_among_the_prompts():
    price = Price(input=2, cached_input=1, output=10, source="")
    assert price.of(1_000_000, 250_000, 100_000) == 1.5 + 0.25 + 1


@pytest.mark.parametrize(
    ("amount", "shown"), [(None, "unknown"), (0, "$0.00"), (1234.5, "$1,234.50"), (0.00001234, "$0.000012")]
)
def test_no_amount_reads_as_nothing(amount, shown):
    assert dollars(amount) == shown


@pytest.mark.parametrize("price", ["1", "1,2,3", "-1,2", "a,b", "nan,1", "inf,1", 3, [True, 1]])
def test_a_bad_price(price):
    with pytest.raises(ValueError, match="must be IN,OUT"):
        RunConfig(model="m", datasets="sample", price=price)


def test_dollars_follow_the_reported_tokens_and_reuse_is_free(evaluate):
    first, second = evaluate(price="2,10", limit=5), evaluate(price="2,10")
    whole = sum(2 * s["prompt_tokens"] + 10 * s["completion_tokens"] for s in samples_of(second)) / 1e6
    assert second.usage.dollars == pytest.approx(whole)
    assert first.billed.dollars + second.billed.dollars == pytest.approx(whole)


def test_the_command_shows_dollars_or_says_unknown(prefect, cli, flags):
    assert "Cost: unknown" in cli("run", *flags, "--dry-run").stdout
    assert (
        "at most $600.00 for the replies"
        in cli("run", *flags, "--dry-run", "--price", "0,1e6", "--max-tokens", 10).stdout
    )
    priced = cli("run", *flags, "--price", "0,1e6", "--limit", 1)
    assert ("Cost: $9.00." in priced.stdout, "cost $9.00" in priced.stderr) == (True, True)
    unknown = cli("run", *flags, "--json")
    assert unknown.json()["billed"]["dollars"] is None
    assert "cost $" not in unknown.stderr


@pytest.mark.slow
def test_the_cap_counts_requests_in_flight_and_holds_over_all_attempts(evaluate, endpoint, store):
    endpoint.delay = 0.1
    stopped = evaluate(**BY_REPLY, max_cost=50, concurrency=32)
    assert (endpoint.most_at_once, endpoint.requests, stopped.billed.dollars) == (5, 14, 42)
    assert stopped.stop_reason.kind == "cap"
    assert (rolleval.resume(store=store).complete, endpoint.requests) == (False, 14)
    assert rolleval.resume(store=store, max_cost=100).billed.dollars == 93
    assert (rolleval.resume(store=store, max_cost=200).complete, endpoint.requests) == (True, 60)


def test_a_raised_cap_is_not_forgotten_by_the_command_that_resumes(evaluate, cli, store):
    evaluate(**BY_REPLY, max_cost=20)
    raised = cli("resume", "latest", "--store", store, "--max-cost", 50, "--json")
    assert (raised.returncode, raised.json()["billed"]["dollars"]) == (1, 42)
    assert raised.stderr.endswith("--max-cost 50\n")
    assert cli("show", "latest", "--store", store).stderr.endswith("--max-cost 50\n")


def test_an_aborted_generation_counts_toward_the_cap(evaluate, endpoint):
    endpoint.behaviour = lambda call: FAULTS["abort"](call) if endpoint.requests % 2 else None
    stopped = evaluate(**BY_REPLY, max_cost=50, concurrency=1)
    assert (endpoint.requests, stopped.billed.answers, stopped.billed.dollars) == (14, 7, 42)


def test_parts_share_the_cap(evaluate, endpoint):
    for _ in range(2):
        for part in ("1/2", "2/2"):
            assert not evaluate(**BY_REPLY, max_cost=60, part=part).part.complete
    assert endpoint.requests == 14


def test_a_cap_needs_a_price_and_token_counts(evaluate, endpoint):
    with pytest.raises(InputError, match="--max-cost needs a price"):
        evaluate(max_cost=1)
    choice = {"message": {"content": "ANSWER: A"}, "finish_reason": "stop"}
    endpoint.behaviour = lambda _: web.json_response({"choices": [choice]})
    result = evaluate(price="1,1", max_cost=1, concurrency=1)
    assert ("reports no token counts" in result.stopped, result.billed.dollars, endpoint.requests) == (True, None, 1)
    assert str(next_step(result)).endswith("without: --max-cost")
    assert evaluate(price="1,1").asked == 59
