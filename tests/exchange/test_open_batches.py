"""What a Batch API has been given is paid for once, whichever command comes next."""

from types import SimpleNamespace

import pytest

from rolleval.control import Stop
from rolleval.pipeline.answering import batch_asker
from rolleval.store.batches import Group, Order
from testkit.batches import BatchStandIn, Ending
from testkit.endpoint import StandIn, error
from tests.support import read_jsonl

THIRTY_DAYS = 30 * 24 * 3600


@pytest.fixture
def endpoint():
    with BatchStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def submit(evaluate, endpoint):
    """Leave a batch of 15 of the 60 rows open, and return the list that the rows asked directly will go into."""

    def submit(**options):
        endpoint.behaviour = lambda _: error(400, "This deployment takes only batches.")
        endpoint.after = lambda request: error(402, "Pay up.") if "batch_" in request.path else None
        endpoint.ending = lambda *_: None
        evaluate(batch=True, limit=5, **options)
        asked = []
        endpoint.behaviour = lambda call: asked.append(call.prompt) if "ArxivRollBench" in call.prompt else None
        endpoint.after = lambda _: None
        return asked

    return submit


def test_prompts_leaves_out_an_open_batchs_requests(submit, cli, flags, endpoint):
    submit()
    done = cli("prompts", *flags, "--output", "in.jsonl", "--json")
    submitted = [line["body"] for line in endpoint.submitted[0]]
    assert done.json()["requests"] == 45
    assert [line for line in read_jsonl("in.jsonl") if line["body"] in submitted] == []
    assert "15 requests that an open batch has" in done.stderr


def test_a_plain_run_stops_while_the_batch_is_under_way(submit, evaluate):
    asked = submit()
    result = evaluate()
    assert not result.complete
    assert "batch_0" in result.stopped
    assert asked == []


@pytest.mark.parametrize(
    ("ending", "direct"),
    [(Ending(), 45), (Ending("cancelled", executed=10), 50), (Ending("failed", error_code="invalid_request"), 60)],
)
def test_a_plain_run_collects_an_ended_batch_and_asks_the_rest(submit, evaluate, endpoint, ending, direct):
    asked = submit()
    endpoint.ending = lambda *_: ending
    assert evaluate().complete
    assert len(asked) == direct
    assert len(endpoint.batches) == 1


def test_a_batch_that_cannot_be_looked_up_is_not_paid_for_again(submit, evaluate, endpoint, store):
    asked = submit()
    endpoint.after = lambda request: error(404, "No batch found.") if "batch_" in request.path else None
    (order,) = store.glob("batches/**/*.order.json")
    assert f"delete {order}" in evaluate().stopped
    assert asked == []
    order.unlink()
    assert evaluate().complete


def test_a_batch_of_other_rows_holds_nothing_up(submit, evaluate):
    submit(subsets=["2024b_cs_s"])
    assert evaluate(subsets=["2025a_cs_p"]).complete


def test_a_batch_at_another_address_of_the_same_model_is_not_paid_for_again(submit, evaluate, endpoint):
    submit(model_id="same")
    with StandIn() as other:
        assert endpoint.url in evaluate(model_id="same", api_url=other.url).stopped
        assert other.requests == 0


def test_a_batch_of_only_refusals_does_not_complete_a_run_that_has_replies(evaluate, endpoint):
    evaluate(limit=15)
    endpoint.behaviour = lambda call: error(400, "Invalid request.") if "ArxivRollBench" in call.prompt else None
    endpoint.respond = lambda *_: error(400, "Invalid request.")
    result = evaluate(batch=True)
    assert not result.complete
    assert "Invalid request" in result.stopped


def test_input_and_output_files_get_an_expiry(evaluate, endpoint):
    evaluate(batch=True, limit=2)
    (batch,) = endpoint.batches
    assert endpoint.expiries == {batch["input_file_id"]: THIRTY_DAYS}
    assert batch["output_expires_after"] == {"anchor": "created_at", "seconds": THIRTY_DAYS}


def test_a_provider_that_knows_no_expiry_still_gets_its_batch(evaluate, endpoint):
    endpoint.takes_expiry = False
    assert evaluate(batch=True, limit=2).complete
    assert len(endpoint.batches) == 1


@pytest.mark.parametrize("has_open_batches", [True, False])
def test_the_queue_is_waited_for_beyond_a_day_while_a_batch_holds_it(monkeypatch, has_open_batches):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(batch_asker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    stop = Stop()
    monkeypatch.setattr(stop, "wait", lambda _: False)
    queue = batch_asker.BatchQueue(SimpleNamespace(has_open_batches=lambda: has_open_batches), stop)
    group = Group(family="f", subset="s", sent={}, prompt_bytes={"key": 10})
    order = Order(base_url="", input_file_id="file", run_id="run", most_dollars=0, groups=[group])
    for hours in (0, 72):
        clock.now = hours * 3600
        queue.on_refusal(order, "token_limit_exceeded", has_our_batches=False)
    assert stop.is_set != has_open_batches
