"""`--method text` through a vLLM's prefix cache, against a stand-in. test_vllm.py has the real CPU build."""

import json
import logging
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolleval.models.shared_text import Window, ends_of, sums_from_ends
from testkit.likelihood import LikelihoodStandIn
from tests.support import samples_of, write_jsonl

ROWS = [
    {
        "question": f"Which of these things would a careful person take along on walk {number}{' too' * (number % 4)}?",
        "options": ["a red hat", "a red hat and a coat", "a red shoe", "nothing"],
        "answer": "A",
    }
    for number in range(35)
]


@pytest.fixture
def score(evaluate, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rolleval")
    data = {"quiz": write_jsonl(tmp_path / "quiz.jsonl", ROWS)}
    stores = count()

    def score(server, **changes):
        usual = {"datasets": ["quiz"], "data": data, "shots": 5, "store": tmp_path / f"store-{next(stores)}"}
        with server:
            result = evaluate(method="text", api_url=server.url, **usual | changes)
        assert result.asked == 30
        return [value for sample in samples_of(result) for value in json.loads(sample["option_logprobs"]).values()]

    return score


def notes(caplog):
    return [record.levelname for record in caplog.records if "shared text" in record.message]


@pytest.mark.parametrize(("version", "least_gain"), [("0.32", 3), ("0.36", 6)])
def test_shared_text_is_read_once_and_the_values_stay(score, caplog, version, least_gain):
    plain = LikelihoodStandIn()
    expected = score(plain)
    assert notes(caplog) == ["INFO"]
    caplog.clear()
    quick = LikelihoodStandIn(scale_out=version)
    assert score(quick) == pytest.approx(expected, abs=1e-5)
    assert len(quick.bodies) == 3, "only the checked rows go the plain way"
    assert quick.computed_tokens * least_gain < plain.computed_tokens
    assert not notes(caplog)


@pytest.mark.parametrize(("noise", "is_kept"), [(0.0, False), (0.001, False), (0.01, True)])
def test_the_quick_way_may_differ_only_by_the_servers_own_noise(score, caplog, noise, is_kept):
    expected = score(LikelihoodStandIn())
    caplog.clear()
    server = LikelihoodStandIn(scale_out="0.36")
    server.error_through_cache = -0.01
    server.error_alone = -noise
    assert (score(server) != expected) == is_kept
    assert notes(caplog) == ([] if is_kept else ["WARNING"])


def test_a_field_that_the_quick_way_would_drop_keeps_every_row_plain(score, caplog):
    server = LikelihoodStandIn(scale_out="0.36")
    score(server, extra_body={"cache_salt": "mine"})
    assert [body["cache_salt"] for body in server.bodies] == ["mine"] * 30
    assert notes(caplog) == ["INFO"]


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=6), st.integers(1, 5)), min_size=1))
def test_the_ends_give_each_window_its_whole_sum(drawn):
    def logprobs_of(window):
        return [-float(hash(tuple(window.ids[: at + 1])) % 997) for at in range(window.first_scored, len(window.ids))]

    windows = [Window(ids, min(start, len(ids) - 1)) for ids, start in drawn]
    of_ends = list(map(logprobs_of, ends_of(windows)))
    assert all(of_ends)
    assert sums_from_ends(windows, of_ends) == [sum(logprobs_of(window)) for window in windows]
