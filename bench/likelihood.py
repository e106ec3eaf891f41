"""Scoring by likelihood beside lm-eval, on vLLM or on transformers: the time, and each log-probability.

lm-eval gets the very texts that rolleval has scored, and the same engine settings. Each side is timed as a whole
command, and without its start-up: from the first request to the last reply. The exit status is 1 if the
log-probabilities disagree, or a target is missed without start-up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench.measure import exit_status, run_or_exit
from rolleval.datasets.benchmark import continuations_in
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import open_run
from rolleval.store.answer_files import key_array
from rolleval.store.files import open_store
from testkit import environment
from testkit.model import BASE_MODEL

_MANY_SHOTS = 5
# Each target is a multiple of lm-eval's speed: with fewer shots than `_MANY_SHOTS`, and from there on.
_LEAST_SPEED = {("vllm", "letters"): (3, 3), ("vllm", "text"): (1, 3), ("transformers", "text"): (2, 5)}
_MOST_TIME_FOR_FIVE_SHOTS = 2
# lm-eval logs these words before it tokenizes the requests, and then shows them in its progress bar.
_SCORING_WORDS = "Running loglikelihood requests"

Question = tuple[str, list[str]]
"""A context and its continuations."""


class Side(NamedTuple):
    whole_seconds: float
    scoring_seconds: float
    logprobs: list[float]


def main() -> None:
    options = _options()
    environment.isolate()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.backend == "vllm":
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ.update(environment.VLLM_ON_A_CPU, CUDA_VISIBLE_DEVICES=first_gpu)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    checks: dict[str, bool] = {}
    for method in options.methods or (["letters", "text"] if options.backend == "vllm" else ["text"]):
        ours = {shots: _compare(options, method, shots, checks) for shots in options.shots}
        if options.backend == "transformers" and ours.keys() >= {0, _MANY_SHOTS}:
            whole = ours[_MANY_SHOTS].whole_seconds / ours[0].whole_seconds
            scoring = ours[_MANY_SHOTS].scoring_seconds / ours[0].scoring_seconds
            print(f"{method}: five shots take {whole:.2f} times as long as none, and {scoring:.2f} without start-up.")
            checks[f"{method}: five shots take at most twice the time of none"] = scoring <= _MOST_TIME_FOR_FIVE_SHOTS
    sys.exit(exit_status(checks))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a virtual environment with lm-eval")
    parser.add_argument("data", nargs="+", help="NAME=PATH, as for rolleval's --data")
    parser.add_argument("--backend", choices=["vllm", "transformers"], default="vllm")
    parser.add_argument("--methods", nargs="+", choices=["letters", "text"], help="both on vLLM, and else text")
    parser.add_argument("--shots", nargs="+", type=int, default=[0])
    parser.add_argument("--model", default=BASE_MODEL, help="a folder, or a model that is in the cache")
    parser.add_argument("--limit", type=int, default=1000, help="rows of each subset")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tolerance", type=float, help="in nats: 0.01 on vLLM, and else 0.001; 16 bits need more")
    parser.add_argument("--batch-size", type=int, default=8, help="for lm-eval on transformers")
    parser.add_argument("--vllm", type=Path, help="vLLM's program, if it is in another virtual environment")
    parser.add_argument("--max-model-len", type=int, default=8192, help="for vLLM")
    parser.add_argument("--enforce-eager", action="store_true", help="for vLLM's CPU build")
    options = parser.parse_args()
    options.environment = options.environment.absolute()
    options.vllm = (options.vllm or options.environment / "bin" / "vllm").absolute()
    if options.tolerance is None:
        options.tolerance = 0.01 if options.backend == "vllm" else 0.001
    return options


def _compare(options: argparse.Namespace, method: str, shots: int, checks: dict[str, bool]) -> Side:
    """Run both sides, print their figures, add to `checks`, and return rolleval's side."""
    lm_eval = _lm_eval_on_vllm if options.backend == "vllm" else _lm_eval_on_transformers
    with tempfile.TemporaryDirectory() as scratch:
        ours, rows, questions = _rolleval(options, method, shots, Path(scratch, "store"))
        theirs = lm_eval(options, questions, Path(scratch))
    gap = max(abs(first - second) for first, second in zip(ours.logprobs, theirs.logprobs, strict=True))
    title = f"{method}, {shots} shots"
    print(f"{title}: {rows:,} rows. {len(ours.logprobs):,} log-probabilities differ by at most {gap:.5f}.")
    for span, our_seconds, their_seconds in (
        ("whole command", ours.whole_seconds, theirs.whole_seconds),
        ("without start-up", ours.scoring_seconds, theirs.scoring_seconds),
    ):
        print(
            f"  {span}: rolleval {our_seconds:.1f} s ({rows / our_seconds:.2f} rows/s), lm-eval {their_seconds:.1f} s "
            f"({rows / their_seconds:.2f} rows/s): {their_seconds / our_seconds:.2f} times as fast",
            flush=True,
        )
    checks[f"{title}: the log-probabilities agree within {options.tolerance}"] = gap <= options.tolerance
    if (options.backend, method) in _LEAST_SPEED:
        with_few, with_many = _LEAST_SPEED[options.backend, method]
        least = with_many if shots >= _MANY_SHOTS else with_few
        checks[f"{title}: at least {least} times as fast"] = theirs.scoring_seconds >= least * ours.scoring_seconds
    return ours


def _rolleval(options: argparse.Namespace, method: str, shots: int, store: Path) -> tuple[Side, int, list[Question]]:
    """Return rolleval's side, its number of rows, and what it has scored."""
    server = ["--backend", options.backend]
    if options.backend == "vllm":
        arguments = f"--max-model-len {options.max_model_len}"
        if options.enforce_eager:
            arguments += " --enforce-eager"
        server += ["--server-command", options.vllm, f"--server-args={arguments}"]
    started = time.monotonic()
    run_or_exit(
        *(sys.executable, "-m", "rolleval", "run", "--model", options.model, "--dtype", options.dtype, *server),
        *("--datasets", *(pair.partition("=")[0] for pair in options.data), "--data", *options.data),
        *("--limit", options.limit, "--method", method, "--shots", shots, "--completions", "--store", store),
    )
    whole_seconds = time.monotonic() - started

    run = open_run(open_store(str(store)), "latest")
    prompts = Prompts(run)
    questions: list[Question] = []
    logprobs: list[float] = []
    spans = []
    for shard in shards_of(run.manifest):
        loaded = prompts.load(shard)
        answers = prompts.index(prompts.partition(shard)).load(key_array(prompt.key for prompt in loaded))
        for prompt in loaded:
            answer = answers[prompt.key]
            stored = json.loads(answer.logprobs or "{}")
            if not stored or stored.get("is_cut"):
                sys.exit("A row did not fit, so the work would not be the same. Raise --max-model-len.")
            spans.append((answer.created_at / 1e6 - answer.seconds, answer.created_at / 1e6))
            if "texts" in stored:
                questions += continuations_in(prompt.messages)
                logprobs += stored["texts"]
            else:
                # lm-eval scores one spelling of a letter, which is the one after a space.
                spellings = [f" {letter}" for letter in prompt.row.letters]
                questions.append((prompt.messages[-1]["content"], spellings))
                logprobs += [stored["tokens"][spelling] for spelling in spellings]
    starts, ends = zip(*spans, strict=True)
    return Side(whole_seconds, max(ends) - min(starts), logprobs), len(spans), questions


def _lm_eval_on_vllm(options: argparse.Namespace, questions: list[Question], scratch: Path) -> Side:
    engine = {"dtype": options.dtype, "max_model_len": options.max_model_len, "enforce_eager": options.enforce_eager}
    pairs = [(context, text) for context, texts in questions for text in texts]
    (scratch / "job.json").write_text(json.dumps({"model": options.model, "engine": engine, "pairs": {"all": pairs}}))
    python = python_of(options.vllm.parents[1], borrowing_from=options.environment)
    peer = [*python, Path(__file__).with_name("vllm_peer.py")]
    started = time.monotonic()
    run_or_exit(*peer, "lm-eval-likelihood", scratch / "job.json", scratch / "peer.json")
    whole_seconds = time.monotonic() - started
    scoring_seconds, logprobs = json.loads((scratch / "peer.json").read_text())["all"]
    return Side(whole_seconds, scoring_seconds, logprobs)


def _lm_eval_on_transformers(options: argparse.Namespace, questions: list[Question], scratch: Path) -> Side:
    """Run lm-eval's own command on a task of these questions. It borrows torch and transformers if it has none."""
    rows = [json.dumps({"context": context, "texts": texts, "key": 0}) for context, texts in questions]
    (scratch / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "same_texts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(scratch / "rows.jsonl")}, "cache_dir": str(scratch / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "texts",
        "doc_to_target": "key",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (scratch / "task.yaml").write_text(json.dumps(task))
    command: list[str | Path] = [
        *python_of(options.environment, borrowing_from=Path(sys.prefix)),
        *("-m", "lm_eval", "run", "--tasks", scratch / "task.yaml"),
        *("--model", "hf", "--model_args", f"pretrained={options.model},dtype={options.dtype}", "--device", "cpu"),
        *("--batch_size", str(options.batch_size), "--log_samples", "--output_path", scratch / "results"),
    ]
    started = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as peer:
        assert peer.stdout
        lines = [(time.monotonic(), line) for line in peer.stdout]
    whole_seconds = time.monotonic() - started
    if peer.returncode:
        sys.exit("lm-eval failed:\n" + "".join(line for _, line in lines[-30:]))
    scoring_times = [arrived for arrived, line in lines if _SCORING_WORDS in line]
    (samples,) = scratch.glob("results/**/samples_*.jsonl")
    logged = sorted(map(json.loads, samples.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    logprobs = [float(logprob) for sample in logged for logprob, _ in sample["filtered_resps"]]
    return Side(whole_seconds, scoring_times[-1] - scoring_times[0], logprobs)


def python_of(folder: Path, borrowing_from: Path) -> list[str]:
    """Return the command for a virtual environment's Python, which takes the packages that it lacks from another."""
    packages = [str(path) for root in (folder, borrowing_from) for path in root.glob("lib/python*/site-packages")]
    return ["env", f"PYTHONPATH={os.pathsep.join(packages)}", str(folder / "bin" / "python")]


if __name__ == "__main__":
    main()
