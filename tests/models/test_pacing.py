"""The limiter in simulated time, and the whole client against an endpoint with a capacity."""

import time

import pytest

from rolleval.models.rate_limits import Allowances, Rates
from testkit.capacity import Capacity
from testkit.endpoint import error
from testkit.rows import write_rows
from testkit.simulation import Server, simulate
from tests.support import FULL

pytestmark = pytest.mark.slow


def seconds_for(capacity):
    """A small capacity needs more rounds for the same number of replies."""
    return 60 + 4000 / capacity


@pytest.mark.parametrize("queues", [False, True])
@pytest.mark.parametrize("capacity", [4, 13, 100, 1000])
def test_the_capacity_is_found_and_held(capacity, queues):
    outcome = simulate(Server(lambda _: capacity, queues=queues), settled=30, end=seconds_for(capacity))
    assert outcome.busy >= 0.9
    assert outcome.throttled <= 0.03
    assert outcome.most_in_flight <= 20 * capacity


@pytest.mark.parametrize("queues", [False, True])
@pytest.mark.parametrize(("before", "after"), [(200, 20), (20, 200), (8, 4), (100, 120)])
def test_a_change_of_capacity_is_followed(before, after, queues):
    server = Server(lambda now: before if now < 60 else after, queues=queues)
    outcome = simulate(server, settled=160, end=160 + seconds_for(after))
    assert outcome.busy >= 0.9
    assert outcome.throttled <= 0.03
    assert outcome.most_in_flight <= 20 * after


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.2])
def test_refusals_at_random_cause_no_collapse(noise):
    assert simulate(Server(lambda _: 100, noise=noise), settled=60, end=200).busy >= 0.85


def test_it_recovers_after_everything_was_refused():
    assert simulate(Server(lambda _: 100, closed=(40, 70)), settled=120, end=200).busy >= 0.9


def test_replies_that_get_longer_are_not_taken_for_a_queue():
    server = Server(lambda _: 200, queues=True, length=lambda now: 1 if now < 40 else 8)
    assert simulate(server, settled=200, end=500).busy >= 0.9


@pytest.mark.parametrize("rate", [1, 500])
def test_a_limit_on_the_rate_is_found(rate):
    outcome = simulate(Server(lambda _: 10_000, rate=rate), settled=100 + 200 / rate, end=300 + 1000 / rate)
    assert outcome.busy >= 0.9
    assert outcome.throttled <= 0.03


def test_a_stated_concurrency_stays_as_it_is():
    assert simulate(Server(lambda _: 100), settled=0, end=100, fixed=20).most_in_flight == 20
    assert simulate(Server(lambda _: 100, noise=0.6), settled=20, end=100, fixed=100).busy >= 0.9


def test_refusals_that_no_spacing_prevents_do_not_widen_it_without_end():
    assert simulate(Server(lambda _: 1, noise=0.5), settled=500, end=1500).busy >= 0.3


def test_tokens_that_were_guessed_too_low_are_made_up_for():
    rates, now, sent = Rates(None, tpm=60_000, max_tokens=10), 0.0, 0
    while (now := max(now, rates.opens_at)) < 600:
        rates.on_reply(rates.on_send(now, 400, 10), now, 300, 700, Allowances())
        sent += 1000
    assert sent == pytest.approx(600_000, abs=1000)


def test_until_the_first_reply_each_request_counts_as_the_longest():
    rates = Rates(None, tpm=6000, max_tokens=1000)
    counted = rates.on_send(0, 400, 1000)
    assert rates.opens_at == pytest.approx(11, abs=0.1)
    rates.on_reply(counted, 0, 100, 0, Allowances())
    assert rates.opens_at == pytest.approx(1, abs=0.1)


def test_a_run_without_concurrency_finds_the_capacity_across_shards(evaluate, endpoint, tmp_path):
    many = write_rows(tmp_path / "many", {f"202{year}a_cs_s": 150 for year in range(10)})
    endpoint.behaviour = capacity = Capacity(40, 0.2)
    result = evaluate(data={FULL: many})
    assert (result.complete, result.retries) == (True, capacity.load.refused)
    assert 0 < capacity.load.throttled < 0.06


@pytest.mark.parametrize("limit", [{"rpm": 1200}, {"tpm": 1200 * 250}])
def test_rpm_and_tpm_hold(evaluate, endpoint, limit):
    result = evaluate(subsets=["2024b_cs_s"], **limit)
    used = 30 if "rpm" in limit else result.billed.prompt_tokens + result.billed.completion_tokens
    (allowed,) = limit.values()
    assert max(endpoint.reply_times) - min(endpoint.reply_times) >= 0.8 * 60 * used / allowed


def test_under_a_stated_concurrency_a_throttled_row_keeps_its_place(evaluate, endpoint):
    endpoint.behaviour = Capacity(1, 0.05)
    result = evaluate(concurrency=4)
    assert (result.complete, result.retries < 120) == (True, True)


def test_retry_after_holds_every_row_where_all_are_refused(evaluate, endpoint):
    arrivals = []

    def closed_for_a_second(_):
        arrivals.append(time.monotonic())
        return error(429, "Slow down.", headers={"Retry-After": "1"}) if len(arrivals) == 1 else None

    endpoint.behaviour = closed_for_a_second
    assert evaluate(concurrency=1, limit=2).complete
    assert arrivals[1] - arrivals[0] >= 1
