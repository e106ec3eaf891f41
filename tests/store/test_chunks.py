"""Long replies are handled in chunks, which must change no result."""

import json
import time

import pytest

from rolleval.models import request_loop
from rolleval.pipeline.answering.direct_asker import DirectAsker
from rolleval.store import parquet
from tests.support import FULL


def test_a_chunk_holds_what_fits_and_an_oversized_item_stands_alone(monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 10)
    assert list(parquet.in_chunks([4, 6, 1, 25, 3, 3], int)) == [[4, 6], [1], [25], [3, 3]]


@pytest.mark.slow
def test_tiny_chunks_give_the_same_figures_and_samples(evaluate, cli, store, tmp_path, monkeypatch):
    def samples_of(result):
        path = tmp_path / f"{result.run_id}.jsonl"
        cli("export", result.run_id, "--store", store, "--output", path)
        return [json.loads(line) | {"run_id": None} for line in path.read_text("utf-8").splitlines()]

    first = evaluate()
    in_one_chunk = samples_of(first)
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 20)
    second = evaluate()
    assert (second.asked, second.benchmarks[FULL].metrics) == (0, first.benchmarks[FULL].metrics)
    assert samples_of(second) == in_one_chunk
    assert len(in_one_chunk) == 60


@pytest.mark.slow
def test_no_request_starts_while_replies_pile_up_unscored(evaluate, endpoint, monkeypatch):
    report, requests_after_the_stall = DirectAsker._report, []

    def stall_once(asker, job, waiting, answers):
        if answers and not requests_after_the_stall:
            time.sleep(2)
            requests_after_the_stall.append(endpoint.requests)
        report(asker, job, waiting, answers)

    monkeypatch.setattr(request_loop, "_MOST_UNSAVED_CHARS", 20)
    monkeypatch.setattr(DirectAsker, "_report", stall_once)
    endpoint.delay = 0.05
    result = evaluate(concurrency=4, subsets=["*_c"])
    assert result.complete
    assert requests_after_the_stall[0] < endpoint.requests
