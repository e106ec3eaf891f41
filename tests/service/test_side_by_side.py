"""A roll's models go on at once, and share an account's limits, the GPUs and the cap."""

import asyncio
import io
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from rolleval.budget import Budget
from rolleval.control import Counts, Progress, combine_progress
from rolleval.report.progress import progress_display
from testkit.endpoint import StandIn, completion, error
from testkit.paid import PRICE, REPLY_TOKENS, PaidStandIn
from testkit.vllm_stand_in import write_checkpoint

ROWS = 60


class Traffic:
    """A behaviour that notes when each request comes, and how many are in flight at most."""

    def __init__(self, seconds=0.0):
        self.arrivals = []
        self.most_in_flight = 0
        self._in_flight = 0
        self._seconds = seconds

    async def __call__(self, call):
        self.arrivals.append((time.monotonic(), call.body["model"]))
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        await asyncio.sleep(self._seconds)
        self._in_flight -= 1
        return completion("ANSWER: A")


@pytest.fixture
def paid():
    with PaidStandIn() as provider:
        yield provider


def priced(name, provider, **settings):
    return {"model": name, "api_url": provider.url, "price": PRICE, "max_tokens": REPLY_TOKENS, **settings}


def bills(provider):
    return Counter(model for model, _ in provider.billed.elements())


def test_models_behind_different_apis_are_asked_at_once_each_within_its_own_limit(cli, watch):
    traffic = Traffic(0.05)
    with ExitStack() as stack:
        urls = [stack.enter_context(StandIn(traffic)).url for _ in range(3)]
        models = [{"model": f"m{number}", "api_url": url} for number, url in enumerate(urls)]
        done = cli("roll", watch(*models, concurrency=2))
    assert done.returncode == 0, done.stderr
    assert traffic.most_in_flight == 6


@pytest.mark.parametrize(("keys", "most_in_flight"), [("111", 2), ("112", 4)])
def test_models_with_one_key_share_its_concurrency_and_take_turns(cli, watch, endpoint, keys, most_in_flight):
    traffic = Traffic(0.02)
    endpoint.behaviour = traffic
    endpoint.probe_behaviour = traffic
    models = [{"model": name, "api_key": f"sk-number-{key}"} for name, key in zip("abc", keys, strict=True)]
    done = cli("roll", watch(*models, concurrency=2))
    assert done.returncode == 0, done.stderr
    assert traffic.most_in_flight == most_in_flight
    first_half = Counter(model for _, model in traffic.arrivals[: 3 * ROWS // 2])
    assert min(first_half[name] for name in "abc") >= 10


def test_models_share_an_accounts_rpm(cli, watch, endpoint):
    traffic = Traffic()
    endpoint.behaviour = traffic
    endpoint.probe_behaviour = traffic
    done = cli("roll", watch("a", "b", "c", rpm=6000))
    assert done.returncode == 0, done.stderr
    seconds = traffic.arrivals[-1][0] - traffic.arrivals[0][0]
    assert seconds > 0.9 * len(traffic.arrivals) / 100


def test_the_throttling_that_one_model_meets_holds_the_others_on_its_account(cli, watch, endpoint):
    traffic = Traffic(0.02)
    throttled_at = []

    async def throttle_once(call):
        has_both = {model for _, model in traffic.arrivals} == {"a", "b"}
        if call.body["model"] == "a" and has_both and not throttled_at:
            throttled_at.append(time.monotonic())
            response = error(429, "Rate limit reached.")
            response.headers.update({"retry-after": "1"})
            response.headers.update({"x-ratelimit-limit-requests": "60000", "x-ratelimit-remaining-requests": "0"})
            return response
        return await traffic(call)

    endpoint.behaviour = throttle_once
    done = cli("roll", watch("a", "b", concurrency=2))
    assert done.returncode == 0, done.stderr
    assert [model for at, model in traffic.arrivals if 0.4 < at - throttled_at[0] < 0.95] == []


def test_a_days_wait_for_one_model_holds_no_other(cli, watch, endpoint):
    def refuse_one(call):
        if call.body["model"] == "b":
            return None
        response = error(429, "Rate limit reached.")
        response.headers["retry-after"] = "86400"
        return response

    endpoint.behaviour = refuse_one
    result = cli("roll", watch("a", "b", concurrency=1), "--json").json()
    assert [model["status"] for model in result["models"]] == ["failed", "evaluated"]


def test_local_models_take_turns_while_an_api_model_goes_on(cli, watch, endpoint, vllm, tmp_path):
    starts_at_first_request = []

    async def wait_for_both_servers(call):
        starts_at_first_request.append(len(vllm.starts()))
        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                while len(vllm.starts()) < 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        return completion("ANSWER: A")

    endpoint.behaviour = wait_for_both_servers
    models = []
    for number in (1, 2):
        write_checkpoint(tmp_path / f"local-{number}", number, percent_right=50)
        models.append({**vllm.settings, "model": tmp_path / f"local-{number}", "api_url": ""})
    done = cli("roll", watch(*models, "api"))
    assert done.returncode == 0, done.stderr
    assert starts_at_first_request[0] < 2
    assert len(vllm.starts()) == 2
    assert "Waiting for run" not in done.stderr


def test_what_one_model_leaves_of_the_cap_goes_to_the_others(cli, watch, paid):
    models = [priced("a", paid), priced("b", paid), priced("small", paid, limit=2)]
    result = cli("roll", watch(*models), "--max-cost", 48, "--json").json()
    assert bills(paid) == {"a": 21, "b": 21, "small": 6}
    assert [failure.partition(". ")[0] for failure in result["failures"]] == [
        "a: The roll has reached its cap of $48.00",
        "b: The roll has reached its cap of $48.00",
    ]


def test_models_that_follow_one_another_divide_the_cap_as_fairly(cli, watch, paid, monkeypatch):
    monkeypatch.setattr("rolleval.pipeline.side_by_side.MOST_AT_ONCE", 1)
    models = [priced("a", paid), priced("small", paid, limit=2), priced("b", paid)]
    result = cli("roll", watch(*models), "--max-cost", 48, "--json").json()
    assert bills(paid) == {"a": 21, "small": 6, "b": 21}
    assert [model["asked"] for model in result["models"]] == [21, 6, 21]


@given(
    cap=st.integers(0, 200),
    runs=st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30)), min_size=1, max_size=6),
    random=st.randoms(use_true_random=True),
)
def test_portions_keep_to_the_cap_use_it_up_and_divide_it_fairly(cap, runs, random):
    """Each run has a number of requests and a speed. A request reserves two dollars, and costs one."""
    whole = Budget(cap)
    portions = whole.divide(len(runs))
    budgets = [portion.share() for portion in portions]
    for budget in budgets:
        budget.begin()
    unsent = [requests for requests, _ in runs]
    in_flight = Counter()
    spent = Counter()
    at_work = list(range(len(runs)))
    for _ in range(100_000):
        if not at_work:
            break
        (run,) = random.choices(at_work, [runs[run][1] for run in at_work])
        budget = budgets[run]
        if unsent[run] and random.random() < 0.6 and budget.reserve("loop", 2, 2):
            unsent[run] -= 1
            in_flight[run] += 1
        elif in_flight[run]:
            budget.settle("loop", 2, 1)
            in_flight[run] -= 1
            spent[run] += 1
        elif not unsent[run] or budget.is_exhausted(2):
            portions[run].close()
            at_work.remove(run)
        assert spent.total() + 2 * in_flight.total() <= cap
    assert at_work == []
    unfinished = [run for run in range(len(runs)) if unsent[run]]
    if unfinished:
        # A run stops only when no portion has enough for a request. A roll's next round spends what is left then.
        assert cap - spent.total() < 2 * len(runs) + 1e-6
        assert max(spent.values(), default=0) - min(spent[run] for run in unfinished) <= 2 * len(runs)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_has_a_line_for_each_model(is_terminal):
    asking = Progress()
    asking.expect("model", 60, is_priced=False)
    asking.add("model", Counts(asked=12))
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=is_terminal, color_system=None, _environ={"TERM": "xterm"})
    with progress_display(console) as show:
        show(combine_progress([("[quick]", asking), ("local", Progress(phase="loading"))]))
    lines = screen.getvalue().splitlines()
    assert any("[quick]" in line and "12/60" in line for line in lines)
    assert any("local" in line and "Loading the model" in line for line in lines)
