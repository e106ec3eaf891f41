"""Units ask, judge and score side by side, and the result is that of one pass over all rows."""

from collections import Counter

import pytest

import rolleval
from rolleval.datasets import pinning
from rolleval.errors import StoreError
from rolleval.models.request_loop import RequestLoop
from rolleval.processes.runtime import on_a_thread
from rolleval.store import parquet
from rolleval.store.answer_files import AnswerIndex
from rolleval.store.files import Store
from testkit.endpoint import StandIn, completion
from testkit.rows import write_rows
from tests.support import FULL, wait_until, write_jsonl


@pytest.fixture
def judge():
    with StandIn(lambda call: completion("SCORE: 1", prompt=call.prompt)) as stand_in:
        yield stand_in


@pytest.fixture
def judged(evaluate, judge, tmp_path, monkeypatch):
    """Runs questions of these numbers, which are pinned in files of five."""
    monkeypatch.setattr(pinning, "FILE_ROWS", 5)

    def run(numbers, **changes):
        rows = [{"question": f"Is it {number}?", "options": ["yes", "no"], "answer": "A"} for number in numbers]
        usual = {"datasets": ["mine"], "data": {"mine": write_jsonl(tmp_path / "mine.jsonl", rows)}}
        return evaluate(**usual | {"judge_model": "j", "judge_api_url": judge.url} | changes)

    return run


def test_the_judge_works_while_the_model_is_still_asked(judged, endpoint, judge):
    verdicts_at_the_last_row = []

    def note_progress(call):
        if "Is it 19?" in call.prompt:
            verdicts_at_the_last_row.append(judge.requests)

    endpoint.behaviour = note_progress
    endpoint.delay = 0.05
    assert judged(range(20), concurrency=1).complete
    assert verdicts_at_the_last_row[0] >= 5


@pytest.mark.parametrize("has_a_pass", [False, True], ids=["in the units", "in a pass"])
def test_indexes_are_not_built_for_each_unit(judged, monkeypatch, has_a_pass):
    builds = Counter()
    build = AnswerIndex._build
    monkeypatch.setattr(AnswerIndex, "_build", lambda index: builds.update(["all"]) or build(index))
    # A row that repeats another unit's makes the judge wait for all replies.
    repeated = [0] if has_a_pass else []
    judged([*range(10), *repeated])
    of_two_units = builds.pop("all")
    judged([*range(100), *repeated], model="other")
    assert builds["all"] <= of_two_units + 2


def test_a_row_that_another_unit_has_too_is_asked_judged_and_billed_once(judged, endpoint, judge):
    result = judged([*range(12), 0, 1])
    assert endpoint.requests == 12
    assert judge.requests == 12
    assert result.benchmarks["mine"].failed == 0
    assert result.benchmarks["mine"].verdicts.judged == 14
    assert result.usage.answers == 12
    assert result.judge.usage.answers == 12


def test_long_replies_reach_the_judge_a_chunk_at_a_time(judged, endpoint, judge, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 25_000)
    queued = []
    submit = RequestLoop.submit

    def note_size(loop, prompts, rejected_earlier):
        queued.append(sum(prompt.size for prompt in prompts))
        return submit(loop, prompts, rejected_earlier)

    monkeypatch.setattr(RequestLoop, "submit", note_size)
    endpoint.behaviour = lambda call: completion("Let me think. " * 700 + "ANSWER: A", prompt=call.prompt)
    assert judged(range(10)).complete
    assert judge.requests == 10
    assert 10_000 < max(queued) <= 25_000


def test_units_that_scored_withdrawn_rejections_are_scored_again(evaluate, endpoint, tmp_path):
    rows = write_rows(tmp_path / "many", {"2024b_cs_s": 70, "2024b_math_s": 70, "2025a_cs_s": 70})
    endpoint.behaviour = lambda call: None if endpoint.requests <= 50 else completion("", "content_filter")
    result = evaluate(concurrency=1, data={FULL: rows})
    assert not result.complete
    assert "rejected" not in result.samples()["status"].to_pylist()


def test_a_scoring_that_ends_meanwhile_does_not_hide_the_finished_run(evaluate, endpoint, store):
    endpoint.delay = 0.1
    running = on_a_thread(lambda: evaluate(concurrency=2))
    wait_until(lambda: endpoint.requests > 4)
    assert not rolleval.rescore(store=store).complete
    finished = running.result()
    assert finished.complete
    assert rolleval.load(store=store).scoring_id == finished.scoring_id
    assert finished.samples().num_rows == 60


def test_a_unit_that_fails_every_try_leaves_an_incomplete_run_that_resumes(evaluate, endpoint, store, monkeypatch):
    put = Store.put

    def put_or_fail(opened, path, content, **options):
        if path.endswith("samples-000000.parquet"):
            raise StoreError("cannot write: the store is busy")
        put(opened, path, content, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", put_or_fail)
        result = evaluate()
    assert not result.complete
    assert "the store is busy" in result.stopped
    assert rolleval.resume(store=store).complete
    assert endpoint.requests == 60
