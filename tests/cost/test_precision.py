import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rolleval
from rolleval import InputError
from rolleval.pipeline.selection import most_rows
from rolleval.runs.prompts import draw
from testkit.endpoint import completion, error
from testkit.rows import published_counts, write_rows
from testkit.sampling import full_score, made_up_model, sample_until
from tests.support import FULL, SAMPLES, mera_rows, samples_of, write_jsonl

COUNTS = {"2024b_cs_s": 1500, "2024b_cs_c": 300, "2025a_cs_p": 200}


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows", COUNTS)


def rows_of(result):
    return {(sample["subset"], sample["row_id"]) for sample in samples_of(result)}


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.floats(0, 1), st.integers(0, 5))
def test_a_larger_sample_only_adds_rows_and_each_is_in_proportion(sizes, fraction, seed):
    sizes = {f"subset {number}": size for number, size in enumerate(sizes)}
    total = sum(sizes.values())
    count = int(fraction * (total - 1))
    smaller, larger = draw(sizes, count, seed), draw(sizes, count + 1, seed)
    assert sum(map(len, smaller.values())) == count
    for name, size in sizes.items():
        assert set(smaller[name]) <= set(larger[name]) <= set(range(size))
        assert abs(len(smaller[name]) - count * size / total) <= 1 + len(sizes) * size / total


def test_the_order_is_the_one_that_stored_runs_rest_on():
    drawn = draw(published_counts(), 9000, seed=0)
    text = str({name: places.tolist() for name, places in drawn.items()})
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "a52fd3f7ae82783c"


def test_a_hundredth_needs_about_9000_rows_at_worst():
    assert most_rows(245_433, 0.01) == 9239


@pytest.mark.parametrize(("score", "spread"), [(0.5, 0), (0.3, 0.2), (0.95, 0)])
@pytest.mark.slow
def test_the_interval_covers_the_full_score(score, spread):
    rights = made_up_model({"a": 3000, "b": 1000, "c": 500}, score, spread)
    intervals = [sample_until(rights, 0.03, seed)[1] for seed in range(1000)]
    assert max(interval.high - interval.low for interval in intervals) <= 0.06
    # bench/coverage.py has enough trials to tell 94% from 95%.
    assert sum(interval.low <= full_score(rights) <= interval.high for interval in intervals) >= 930


def test_it_stops_when_the_interval_is_narrow_and_a_finer_one_reuses_the_answers(evaluate, endpoint):
    rough = evaluate(precision=0.06)
    figures = rough.benchmarks[FULL]
    assert figures.metrics["acc"].high - figures.metrics["acc"].low <= 0.12
    assert endpoint.requests == figures.rows == rough.asked < most_rows(2000, 0.06)
    assert (rough.complete, rough.reused, figures.sample.population) == (True, 0, 2000)
    fine = evaluate(precision=0.03)
    assert rows_of(rough) < rows_of(fine)
    assert (fine.reused, endpoint.requests) == (figures.rows, fine.benchmarks[FULL].rows)


@pytest.mark.slow
def test_models_get_the_same_rows_and_seeds_differ(evaluate, endpoint):
    usual = evaluate(precision=0.06)
    assert len(rows_of(evaluate(precision=0.06, seed=1)) & rows_of(usual)) < 50
    endpoint.behaviour = lambda _: completion("No idea.")
    assert rows_of(evaluate(precision=0.06, model="always wrong")) < rows_of(usual)


@pytest.mark.slow
def test_stored_answers_do_not_change_the_sample(evaluate, tmp_path):
    untouched = evaluate(precision=0.06, store=tmp_path / "empty")
    evaluate(subsets=["2024b_cs_c"])
    result = evaluate(precision=0.06)
    assert result.benchmarks == untouched.benchmarks
    assert result.reused == result.benchmarks[FULL].groups["subset"]["2024b_cs_c"].rows


def test_an_interrupted_sample_resumes_to_the_same_result(evaluate, endpoint, store):
    whole = evaluate(precision=0.06, model="whole")
    endpoint.reply_times.clear()
    endpoint.behaviour = lambda _: error(402, "Pay up.") if len(endpoint.reply_times) >= 70 else None
    assert not evaluate(precision=0.06).complete
    endpoint.behaviour = None
    assert rolleval.resume(store=store).benchmarks == whole.benchmarks


def test_parts_ask_the_largest_sample_and_all_of_it_is_scored(evaluate, cli, store):
    whole = evaluate(precision=0.06, model="whole")
    assert sum(evaluate(precision=0.06, part=f"{n}/2").asked for n in (1, 2)) == most_rows(2000, 0.06)
    assert cli("merge", "--store", store).returncode == 0
    merged = rolleval.load(store=store)
    assert merged.benchmarks[FULL].rows == merged.billed.answers == most_rows(2000, 0.06)
    assert rows_of(whole) < rows_of(merged)
    assert (
        cli("rescore", "latest", "--store", store, "--json").json()["benchmarks"] == merged.model_dump()["benchmarks"]
    )


def test_a_set_that_is_too_small_is_taken_whole(evaluate):
    result = evaluate(precision=0.001, limit=10)
    assert (result.benchmarks, "needed every row" in result.warnings[0]) == (evaluate(limit=10).benchmarks, True)


def test_withheld_keys_give_nothing_to_go_by(evaluate, tmp_path):
    withheld = write_jsonl(tmp_path / "test.jsonl", mera_rows("rubin", outputs=""))
    with pytest.raises(InputError, match="the keys of rubin are withheld"):
        evaluate(datasets="rubin", data={"rubin": withheld}, precision=0.1)
    assert evaluate(datasets="rubin", data={"rubin": SAMPLES / "rubin"}, precision=0.1).complete
