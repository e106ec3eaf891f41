"""`bench.gpu` judges only what it has measured on a GPU. The figures here are made up."""

from bench.gpu_results import Machine, Result, Results, verdicts

H100 = Machine(gpu="NVIDIA H100", cores=16, vllm="0.36.0")
NO_GPU = Machine(gpu=None, cores=2, vllm="0.32.0")
MEASURED = [
    Result(name="135m generate", rows=999, seconds=1),
    Result(name="1b generate", rows=970, seconds=10, busy_percent=89),
    Result(name="1b generate, offline", rows=1000, seconds=10),
    Result(name="8b generate", rows=980, seconds=10, busy_percent=90),
    Result(name="8b generate, offline", rows=1000, seconds=10),
    Result(name="8b text", rows=300, seconds=10),
    Result(name="1b between checkpoints", seconds=14),
]


def judged_in_pieces(path, measured_on, judged_on):
    for result in MEASURED:
        Results(path, measured_on).add(result)
    every = verdicts(Results(path, judged_on).by_name, judged_on)
    return {verdict.target: verdict.state for verdict in every if verdict.state != "unmeasured"}


def test_a_target_is_judged_only_if_all_its_figures_are_there(tmp_path):
    assert judged_in_pieces(tmp_path / "results", H100, H100) == {
        "1b generate, at least 98% of offline vLLM": "MISSED",
        "8b generate, at least 98% of offline vLLM": "met",
        "1b generate, at least 90% busy": "MISSED",
        "8b generate, at least 90% busy": "met",
        "135m generate, at least 1,000 rows a second": "MISSED",
        "1b, at most 15 s between checkpoints": "met",
    }


def test_no_figure_counts_without_a_gpu(tmp_path):
    assert judged_in_pieces(tmp_path / "results", NO_GPU, NO_GPU) == {}


def test_no_figure_of_another_card_counts(tmp_path):
    assert judged_in_pieces(tmp_path / "results", H100, H100.model_copy(update={"gpu": "NVIDIA H200"})) == {}
