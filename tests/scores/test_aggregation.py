"""A protocol's mean over subsets, on a user's own set. The rows are model-written."""

import pytest

from testkit.endpoint import completion
from tests.support import write_jsonl

KEYS = {"small": "A", "large": "B" * 9}


def rows_of(subject, /, **columns):
    return [
        {"question": f"Is {subject} {number} odd?", "options": ["yes", "no"], "answer": key, **columns}
        for number, key in enumerate(KEYS[subject])
    ]


@pytest.fixture
def run(evaluate, endpoint, tmp_path):
    endpoint.behaviour = lambda _: completion("ANSWER: A")

    def run(source, aggregation="subsets"):
        (tmp_path / "by_subject.toml").write_text(f'aggregation = "{aggregation}"')
        return evaluate(datasets=["mine"], data={"mine": source}, protocol="by_subject.toml")

    return run


@pytest.mark.parametrize("aggregation", ["subsets", "tasks"])
def test_each_file_of_a_folder_counts_alike(run, cli, store, tmp_path, aggregation):
    for subject in KEYS:
        write_jsonl(tmp_path / "uneven" / f"{subject}.jsonl", rows_of(subject))
    metrics = run(tmp_path / "uneven", aggregation).benchmarks["mine"].metrics
    assert metrics["acc"].value == pytest.approx(0.1)
    assert metrics["protocol_score"].value == pytest.approx(0.5)
    assert "mean over subjects 50.0" in cli("show", "latest", "--store", store).stdout


@pytest.mark.parametrize("column", ["subject", "Subject"])
def test_so_does_each_value_of_a_column(run, tmp_path, column):
    rows = [row for subject in KEYS for row in rows_of(subject, **{column: subject})]
    metrics = run(write_jsonl(tmp_path / "mine.jsonl", rows)).benchmarks["mine"].metrics
    assert metrics["protocol_score"].value == pytest.approx(0.5)


def test_a_set_without_subjects_says_that_there_is_no_such_mean(run, tmp_path):
    result = run(write_jsonl(tmp_path / "mine.jsonl", rows_of("large")))
    assert list(result.benchmarks["mine"].metrics) == ["acc"]
    assert "no subjects to take a mean over" in result.warnings[0]
