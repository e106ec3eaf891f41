"""Replies that hold only thinking give no score, and a thinking DeepSeek has no temperature."""

import json

import duckdb
import pytest

import rolleval
from rolleval import InputError
from rolleval.models.thinking_only import ThinkingCheck
from testkit.batches import BatchStandIn
from testkit.endpoint import completion
from tests.support import FULL

SWITCH = {"thinking": {"type": "disabled"}}


def only_reasoning(*_):
    return completion(None, reasoning="So it is B.")


@pytest.fixture
def endpoint():
    with BatchStandIn() as stand_in:
        yield stand_in


def test_the_run_stops_early_and_the_switch_that_it_names_works(endpoint, cli, flags):
    endpoint.behaviour = lambda call: None if SWITCH.items() <= call.body.items() else only_reasoning()
    flags = [*flags[2:], "--model", "deepseek-flash"]
    stopped = cli("run", *flags, "--concurrency", 1)
    assert stopped.returncode == 2
    assert endpoint.requests == 16
    assert "--thinking off" in " ".join(stopped.stderr.split())
    assert cli("run", *flags, "--thinking", "off").returncode == 0


@pytest.mark.parametrize("limit", [1, None])
def test_neither_a_rerun_nor_a_resume_scores_them_and_a_mended_server_is_asked_anew(evaluate, endpoint, store, limit):
    endpoint.behaviour = only_reasoning
    for attempt in (lambda: evaluate(limit=limit), lambda: evaluate(limit=limit), lambda: rolleval.resume(store=store)):
        with pytest.raises(InputError, match="--reasoning-parser"):
            attempt()
    endpoint.behaviour = None
    counts = rolleval.resume(store=store).benchmarks[FULL]
    assert counts.answered == counts.rows


def test_thinking_that_always_takes_the_whole_limit_names_the_limit(evaluate, endpoint):
    endpoint.behaviour = lambda call: completion("", "length", reasoning="Hm") if call.body["max_tokens"] < 99 else None
    with pytest.raises(InputError, match="raise --max-tokens"):
        evaluate(max_tokens=16)
    assert evaluate(max_tokens=99).benchmarks[FULL].answered == 60


def test_a_few_such_replies_at_the_start_are_kept_and_billed_once(evaluate, endpoint, monkeypatch):
    monkeypatch.setattr("rolleval.pipeline.answering.direct_asker.SAVE_SECONDS", 0)
    endpoint.behaviour = lambda _: only_reasoning() if endpoint.requests <= 12 else None
    endpoint.delay = 0.3
    result = evaluate(concurrency=60, price="0,1e6")
    assert result.complete
    assert result.benchmarks[FULL].unparsed == 12
    assert result.billed.dollars == 180
    assert evaluate().asked == 0


def test_a_batch_of_them_is_no_score(evaluate, endpoint):
    endpoint.behaviour = endpoint.respond = only_reasoning
    with pytest.raises(InputError, match="only reasoning"):
        evaluate(batch=True)
    assert len(endpoint.batches) == 1


def test_those_that_were_stored_as_replies_are_no_score_either(evaluate, endpoint, monkeypatch):
    endpoint.behaviour = only_reasoning
    monkeypatch.setattr(ThinkingCheck, "doubts", lambda *_: False)
    for _ in range(2):
        with pytest.raises(InputError, match="--fresh"):
            evaluate()
    endpoint.behaviour = None
    assert evaluate(fresh=True).benchmarks[FULL].answered == 60


@pytest.mark.parametrize(
    ("model", "reasoning", "temperature"),
    [("deepseek-v4-pro", "Hm.", None), ("deepseek-v4-pro", None, 0), ("deepseek-ai/DeepSeek-R1", "Hm.", 0)],
)
def test_no_temperature_is_recorded_where_deepseek_ignores_it(evaluate, endpoint, store, model, reasoning, temperature):
    endpoint.behaviour = lambda _: completion("ANSWER: A", reasoning_content=reasoning)
    result = evaluate(model=model, limit=1)
    ((sent,),) = duckdb.sql(f"SELECT DISTINCT sent FROM '{store}/answers/**/*.parquet'").fetchall()
    assert json.loads(sent).get("temperature") == temperature
    assert any("temperature" in warning for warning in result.warnings) == (temperature is None)
