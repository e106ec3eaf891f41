"""The bill and the cap follow what the provider charges, which is not always its usual price."""

from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest
from aiohttp import web

import rolleval
from rolleval.models.prices import ListEntry, listed_price
from rolleval.models.responses import Completion, StreamedReply, completion_in
from testkit.batches import BatchStandIn
from testkit.endpoint import completion_document, error
from tests.support import write_mera

OPENAI = "https://api.openai.com/v1"
LISTED = {"model": "gpt-4o-mini", "max_tokens": 1000}
# The usual price of 100 tokens in and 1,000 out.
USUAL = 0.000615


@pytest.fixture
def endpoint():
    with BatchStandIn() as stand_in:
        yield stand_in


def reply(text="ANSWER: A", tier=None, **usage):
    document = completion_document(text, prompt="")
    document["usage"] = {"prompt_tokens": 100, "completion_tokens": 1000, **usage}
    return web.json_response(document | {"service_tier": tier})


def test_the_cap_holds_at_the_reported_cost_over_all_attempts(evaluate, endpoint, store, cli):
    endpoint.behaviour = lambda _: reply(cost=0.002)
    stopped = evaluate(**LISTED, max_cost=0.0495, concurrency=32)
    assert 0.04 < stopped.billed.dollars < 0.0495
    assert stopped.billed.dollars == pytest.approx(0.002 * endpoint.requests)
    asked = endpoint.requests
    assert rolleval.resume(store=store).billed == stopped.billed
    assert endpoint.requests == asked
    assert cli("show", "latest", "--store", store, "--json").json()["billed"]["dollars"] == stopped.billed.dollars
    assert rolleval.resume(store=store, max_cost=1).billed.dollars == pytest.approx(0.12)


def test_the_cap_holds_when_a_dearer_host_takes_over(evaluate, endpoint):
    endpoint.behaviour = lambda _: reply(cost=USUAL if endpoint.requests == 1 else 4 * USUAL)
    stopped = evaluate(**LISTED, max_cost=0.03, concurrency=32)
    assert 0.025 < stopped.billed.dollars <= 0.03


def test_the_cap_holds_in_a_tier_that_only_the_replies_name(evaluate, endpoint):
    endpoint.behaviour = lambda _: reply(tier="default" if endpoint.requests == 1 else "priority")
    stopped = evaluate(**LISTED, max_cost=0.02, concurrency=32)
    assert stopped.billed.dollars == pytest.approx(USUAL + 0.001025 * (endpoint.requests - 1))
    assert stopped.billed.dollars <= 0.02


def test_a_stated_price_comes_before_the_reported_cost(evaluate, endpoint):
    endpoint.behaviour = lambda _: reply(cost=5)
    assert evaluate(price="0,1000", limit=1).billed.dollars == 3


def test_a_reported_cost_needs_no_known_price(endpoint, cli, flags):
    endpoint.behaviour = lambda _: reply(cost=0.5)
    assert "Cost: $1.50" in " ".join(cli("run", *flags, "--limit", 1).stdout.split())


def test_the_judge_is_billed_at_its_reported_cost(evaluate, endpoint, tmp_path):
    endpoint.behaviour = lambda call: reply("SCORE: 1", cost=0.25 if call.body["model"] == "gpt-4o" else 0)
    result = evaluate(**write_mera(tmp_path), judge_model="gpt-4o", judge_api_url=endpoint.url)
    assert result.judge.billed.dollars == 0.25 * result.judge.asked > 0
    assert result.dollars == result.judge.billed.dollars


def test_a_batch_is_billed_at_its_reported_cost_or_at_the_lists_for_batches(evaluate, endpoint):
    endpoint.behaviour = lambda _: error(400, "This deployment takes only batches.")
    endpoint.respond = lambda *_: reply()
    assert evaluate(**LISTED, batch=True, limit=1).billed.dollars == pytest.approx(3 * USUAL / 2)
    endpoint.respond = lambda *_: reply(cost=0.5)
    assert evaluate(**LISTED, batch=True, limit=2).billed.dollars == 1.5


def test_a_lost_reply_counts_at_the_rate_that_was_billed(evaluate, endpoint):
    endpoint.behaviour = lambda _: error(504, "Timed out.") if endpoint.requests == 2 else reply(cost=10 * USUAL)
    assert evaluate(**LISTED, limit=1, concurrency=1).lost.dollars == pytest.approx(10 * USUAL, rel=0.1)


def test_answers_stored_without_a_cost_are_billed_at_the_usual_price(evaluate, endpoint, store):
    endpoint.behaviour = lambda _: reply(cost=1)
    stopped = evaluate(**LISTED, max_cost=0.5)
    for path in store.glob("answers/**/*.parquet"):
        added = ["cache_write_tokens", "service_tier", "reported_dollars", "listed_dollars"]
        pq.write_table(pq.read_table(path).drop_columns(added), path)
    resumed = rolleval.resume(store=store, max_cost=1000)
    earlier = stopped.billed.answers
    assert resumed.billed.dollars == pytest.approx(earlier * USUAL + 60 - earlier)


def at_hour(hour):
    return datetime(2026, 12, 30, hour, tzinfo=UTC)


def test_each_hour_has_its_price_and_the_dearest_is_reserved():
    entry = ListEntry.find("deepseek-v4-pro", "https://api.deepseek.com/v1")
    million = Completion(prompt_tokens=0, completion_tokens=1_000_000)
    assert entry.dollars(million, at_hour(12)) == 1.98
    assert entry.dollars(million, at_hour(2)) == 3.96
    assert entry.most_dollars(0, 1_000_000) >= 3.96


@pytest.mark.parametrize(
    ("completion", "dollars"),
    [
        (Completion(prompt_tokens=100_000), 0.5),
        (Completion(prompt_tokens=100_000, cache_write_tokens=100_000), 0.625),
        (Completion(prompt_tokens=100_000, cached_tokens=100_000, cache_write_tokens=100_000), 0.05),
        (Completion(prompt_tokens=100_000, service_tier="priority"), 1),
        (Completion(prompt_tokens=300_000), 3),
    ],
)
def test_surcharges_are_billed_and_reserved(completion, dollars):
    entry = ListEntry.find("gpt-5.6", OPENAI)
    assert entry.dollars(completion, at_hour(0)) == pytest.approx(dollars)
    assert entry.most_dollars(completion.prompt_tokens, 0) >= dollars


def test_a_tier_that_is_asked_for_applies_unless_the_reply_names_another():
    entry = ListEntry.find("gpt-4o-mini", OPENAI, {"service_tier": "priority"})
    million = Completion(prompt_tokens=1_000_000)
    assert entry.dollars(million, at_hour(0)) == 0.25
    assert entry.dollars(million._replace(service_tier="default"), at_hour(0)) == 0.15


def test_together_has_its_prices_at_its_new_address():
    model = "meta-llama/Llama-3.3-70B-Instruct-Turbo"
    assert listed_price(model, "https://api.together.ai/v1").source.startswith("together's")


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        ({"cost": 0}, 0),
        ({"cost": {"total_cost": 0.5}}, 0.5),
        ({"cost": 0.25, "cost_details": {"upstream_inference_cost": 5}}, 0.25),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
        *(({"cost": unusable}, None) for unusable in (-1, True, "1", float("nan"), float("inf"))),
    ],
)
def test_the_forms_of_a_reported_cost(usage, dollars):
    assert completion_in(completion_document("A", prompt="") | {"usage": usage}).reported_dollars == dollars


def test_a_stream_keeps_all_that_bears_on_its_cost():
    streamed = StreamedReply()
    streamed.feed(
        b'data: {"service_tier": "flex", "choices": [{"delta": {"content": "A"}, "finish_reason": "stop"}]}\n'
    )
    streamed.feed(b'data: {"usage": {"cost": 2, "prompt_tokens_details": {"cache_write_tokens": 7}}}\n')
    expected = Completion("A", None, "stop", cache_write_tokens=7, service_tier="flex", reported_dollars=2)
    assert streamed.outcome(str) == expected
