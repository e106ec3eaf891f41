"""Check prompts and scores row by row against lm-eval's own tasks, for ARC with shots and for a set in MMLU's layout.

Both harnesses start from files of rows, and each writes its own prompts. The set in MMLU's layout is made of ARC's
rows, put under three of MMLU's subjects. The exit status is 1 if a prompt, a log-probability or a score differs.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import rolleval
from bench.likelihood import python_of
from bench.measure import exit_status, run_or_exit
from rolleval.datasets.benchmark import continuations_in
from rolleval.pipeline.prepare import draft_run
from rolleval.runs.prompts import Prompts, shards_of
from testkit import environment
from testkit.model import BASE_MODEL

Document = dict[str, Any]

_PROTOCOLS = {"arc": "lm-eval", "mmlu": "lm-eval-mmlu"}
_SUBJECTS = {"anatomy": 3, "college_physics": 2, "high_school_us_history": 1}
"""Each subject's share of the rows. The shares differ, so that the mean over subjects is not that over rows."""
_OUR_METRICS = {"acc": "acc_raw", "acc_norm": "acc_norm"}
_TOLERANCE = 0.001


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a virtual environment with lm-eval")
    parser.add_argument("test", type=Path, help="ARC's rows as JSON lines, to be scored")
    parser.add_argument("train", type=Path, help="other rows of ARC, for the shots")
    parser.add_argument("--rows", type=int, default=24, help="for each of the two sets")
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--model", default=BASE_MODEL, help="a folder, or a model that is in the cache")
    parser.add_argument("--prompts-only", action="store_true", help="load no model, which allows any number of rows")
    options = parser.parse_args()
    environment.isolate()
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    test = _read(options.test)[: options.rows]
    train = _read(options.train)
    checks: dict[str, bool] = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (their_tasks,) = options.environment.absolute().glob("lib/python*/site-packages/lm_eval/tasks")
        tasks = {
            "arc": _write_arc(scratch, their_tasks, test, train),
            "mmlu": _write_mmlu(scratch, their_tasks, test, train, options.shots),
        }
        _run_lm_eval(options, scratch, [*tasks["arc"], *tasks["mmlu"]])
        for dataset, names in tasks.items():
            checks |= _compare(options, scratch, dataset, [_logged(scratch, task) for task in names])
    sys.exit(exit_status(checks))


def _read(path: Path) -> list[Document]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _write(path: Path, rows: list[Document]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _write_task(scratch: Path, name: str, definition: Path, splits: dict[str, Path]) -> str:
    """Define a task that is one of lm-eval's own in everything but where its rows are."""
    files = {split: str(path) for split, path in splits.items()}
    task: Document = {
        "include": str(definition),
        "task": name,
        "tag": [],
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(scratch / "cache")},
        "validation_split": None,
    }
    (scratch / f"{name}.yaml").write_text(json.dumps(task))
    return name


def _write_arc(scratch: Path, their_tasks: Path, test: list[Document], train: list[Document]) -> list[str]:
    splits = {"test": _write(scratch / "arc/test.jsonl", test), "train": _write(scratch / "arc/train.jsonl", train)}
    return [_write_task(scratch, "local_arc", their_tasks / "arc/arc_challenge.yaml", splits)]


def _write_mmlu(scratch: Path, their_tasks: Path, test: list[Document], train: list[Document], shots: int) -> list[str]:
    """Write MMLU's original CSV files for rolleval, and the same rows in the hub's layout for lm-eval."""
    scored = _as_mmlu(test)
    solved = _as_mmlu(train)
    ends = [len(scored) * share // sum(_SUBJECTS.values()) for share in accumulate(_SUBJECTS.values())]
    tasks = []
    for number, (subject, start, end) in enumerate(zip(_SUBJECTS, [0, *ends], ends, strict=False)):
        splits = {}
        for split, rows in (("test", scored[start:end]), ("dev", solved[number :: len(_SUBJECTS)][: shots + 1])):
            splits[split] = _write(scratch / f"hub/{subject}/{split}.jsonl", rows)
            path = scratch / f"mmlu/{split}/{subject}_{split}.csv"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([row["question"], *row["choices"], "ABCD"[row["answer"]]] for row in rows)
        tasks.append(
            _write_task(scratch, f"local_{subject}", their_tasks / f"mmlu/default/mmlu_{subject}.yaml", splits)
        )
    return tasks


def _as_mmlu(rows: list[Document]) -> list[Document]:
    return [
        {
            "question": row["question"],
            "choices": row["choices"]["text"],
            "answer": row["choices"]["label"].index(row["answerKey"]),
        }
        for row in rows
        if len(row["choices"]["text"]) == 4
    ]


def _run_lm_eval(options: argparse.Namespace, scratch: Path, tasks: list[str]) -> None:
    model = ["hf", "--model_args", f"pretrained={options.model},dtype=float32", "--device", "cpu"]
    run_or_exit(
        *python_of(options.environment.absolute(), borrowing_from=Path(sys.prefix)),
        *("-m", "lm_eval", "run", "--tasks", *(scratch / f"{task}.yaml" for task in tasks)),
        *("--model", *(["dummy"] if options.prompts_only else model), "--num_fewshot", options.shots),
        *("--log_samples", "--output_path", scratch / "results"),
    )


def _logged(scratch: Path, task: str) -> list[Document]:
    (path,) = scratch.glob(f"results/**/samples_{task}_*.jsonl")
    return sorted(_read(path), key=lambda sample: sample["doc_id"])


def _compare(options: argparse.Namespace, scratch: Path, dataset: str, tasks: list[list[Document]]) -> dict[str, bool]:
    """Run rolleval on one set, and compare it with the samples that lm-eval has logged for each of its tasks."""
    theirs = [sample for samples in tasks for sample in samples]
    settings = {
        "model": options.model,
        "datasets": [dataset],
        "data": {dataset: scratch / dataset},
        "protocol": _PROTOCOLS[dataset],
        "shots": options.shots,
        "store": scratch / "store",
    }
    config = rolleval.RunConfig.model_validate(settings | {"backend": "transformers", "dtype": "float32"})
    draft = draft_run(config, will_ask=False)
    prompts = Prompts(draft)
    same = 0
    ours = (prompt for shard in shards_of(draft.manifest) for prompt in prompts.load(shard))
    for prompt, sample in zip(ours, theirs, strict=True):
        ((context, texts),) = continuations_in(prompt.messages)
        their_pairs = {(request["arg_0"], request["arg_1"]) for request in sample["arguments"].values()}
        if {(context, text) for text in texts} == their_pairs:
            same += 1
    print(f"{dataset}, {options.shots} shots: {same:,} of {len(theirs):,} prompts are the same.", flush=True)
    checks = {f"{dataset}: every prompt is the same": same == len(theirs)}
    if options.prompts_only:
        return checks

    result = rolleval.load(rolleval.run(config).run_id, store=config.store)
    metrics = {name: metric.value for name, metric in result.benchmarks[dataset].metrics.items() if metric}
    pairs = list(zip(result.samples().to_pylist(), theirs, strict=True))
    gap = max(
        abs(our_logprob - float(their_logprob))
        for own, sample in pairs
        for our_logprob, (their_logprob, _) in zip(
            json.loads(own["option_logprobs"]).values(), sample["filtered_resps"], strict=True
        )
    )
    print(f"  The log-probabilities differ by at most {gap:.5f}.")
    checks[f"{dataset}: the log-probabilities agree within {_TOLERANCE}"] = gap <= _TOLERANCE
    for their_name in theirs[0]["metrics"]:
        name = _OUR_METRICS[their_name]
        mean = fmean(sample[their_name] for sample in theirs)
        print(f"  lm-eval's {their_name} is {mean:.1%}, and our {name} {metrics[name]:.1%}.")
        checks[f"{dataset}: each row has lm-eval's {their_name}"] = all(
            own[name] == one[their_name] for own, one in pairs
        )
    if len(tasks) > 1:
        mean = fmean(fmean(sample["acc"] for sample in samples) for samples in tasks)
        print(f"  The mean over lm-eval's subjects is {mean:.1%}, and ours {metrics['acc_subset_mean']:.1%}.")
        checks[f"{dataset}: the mean over subjects is the same"] = abs(mean - metrics["acc_subset_mean"]) < 1e-9
    return checks


if __name__ == "__main__":
    main()
