"""Limits a minute that an endpoint states in its headers, with no flag given."""

import time

import pytest

from rolleval.models.pacing import FIRST_LIMIT
from rolleval.models.rate_limits import Allowance, Allowances, allowances_in
from rolleval.report.progress import Meter
from testkit.minute_limits import Account, Limit, ask_in_simulated_time
from tests.support import FULL

MINUTES = 10
WINDOWS = ["bucket", "fixed", "sliding"]


def ask(account, rows, temperature=0):
    return ask_in_simulated_time(account, rows, MINUTES, temperature)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("size", "reply_seconds", "first_minute"), [(30, 1, 0), (500, 1, 0), (500, 20, 2)])
def test_a_limit_on_requests_is_used_and_kept(window, size, reply_seconds, first_minute):
    """With slow replies, the requests at a time take some rounds to double up to the rate."""
    account = Account({"requests": (limit := Limit(size, window))}, reply_seconds=reply_seconds)
    ask(account, 2 * MINUTES * size)
    assert limit.used(range(first_minute, MINUTES)) >= 0.9
    assert account.throttled <= 0.05 * account.arrived


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("size", "charges_max_tokens", "temperature"),
    [(30_000, False, 0), (30_000, True, 0), (200_000, False, 0), (200_000, True, 0), (200_000, True, 0.7)],
)
def test_a_limit_on_tokens_is_used_and_kept(window, charges_max_tokens, temperature, size):
    account = Account({"requests": Limit(5000, window), "tokens": (limit := Limit(size, window))}, charges_max_tokens)
    ask(account, MINUTES * size // 300, temperature)
    assert limit.used(range(MINUTES)) >= 0.9
    assert account.throttled <= 0.05 * account.arrived
    assert (account.max_tokens_seen != {8192}) == (charges_max_tokens and not temperature)


@pytest.mark.parametrize("window", WINDOWS)
def test_a_limit_that_holds_three_requests_gets_nearly_three_a_minute(window):
    account = Account({"tokens": Limit(30_000, window)})
    assert len(ask(account, 100, temperature=0.7)) >= 0.9 * 3 * MINUTES
    assert account.throttled <= FIRST_LIMIT


def test_a_smaller_max_tokens_gets_many_times_the_rows_through_and_cuts_none():
    accounts = [Account({"tokens": Limit(200_000)}, long_share=0.01) for _ in range(2)]
    paced, in_full = (ask(account, 6000, temperature) for account, temperature in zip(accounts, (0, 0.7), strict=True))
    kept = [answer for answer in paced if answer.outcome != "discarded"]
    assert len(kept) > 10 * len(in_full)
    assert {(answer.outcome, answer.finish_reason) for answer in kept} == {("reply", "stop")}
    assert sum(answer.completion_tokens == 2000 for answer in kept) >= len(paced) - len(kept) - 1 > 10


@pytest.mark.parametrize(
    ("headers", "allowances"),
    [
        (
            {"x-ratelimit-limit-requests": "60", "x-ratelimit-remaining-requests": "59"}
            | {"x-ratelimit-reset-requests": "1m2.5s"},
            Allowances(requests=Allowance(60, 59, 62.5)),
        ),
        (
            {"anthropic-ratelimit-tokens-limit": "9000", "anthropic-ratelimit-tokens-reset": "2020-01-01T00:00:00Z"},
            Allowances(tokens=Allowance(9000, None, 0)),
        ),
        ({"x-ratelimit-limit-tokens": "-1", "x-ratelimit-limit-requests": "0"}, Allowances()),
    ],
)
def test_the_headers_are_read(headers, allowances):
    assert allowances_in(headers) == allowances


@pytest.mark.slow
def test_a_whole_run_says_what_it_waits_for_and_its_answers_are_reused(evaluate, endpoint, monkeypatch):
    from rolleval.api import running as api
    from rolleval.pipeline.runner import Runner

    lines = set()
    account = Account({"tokens": Limit(200_000)}, reply_seconds=0.05, long_share=0.02)
    endpoint.behaviour = account
    monkeypatch.setattr(api, "Runner", lambda: Runner(lambda now: lines.add(Meter().describe(now, time.monotonic()))))
    result = evaluate(concurrency=2)
    assert (result.benchmarks[FULL].answered, [text for text in result.warnings if "max-tokens" in text]) == (60, [])
    assert (min(account.max_tokens_seen) < 1000, evaluate().asked) == (True, 0)
    assert any("s for the endpoint's limit of 200,000 tokens a minute" in line for line in lines)
