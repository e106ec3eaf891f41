"""Tune a real model on half of some cloze rows with their keys, and see which half `rolleval contamination` flags.

python -m bench.tuned_on_keys ROWS FOLDER

ROWS has the authors' cloze rows, in files such as 2024b_cs_c.jsonl. FOLDER gets the two halves, the tuned model and a
store, so a second run only tests the stored answers again. Exit status 1 unless just the tuned half is flagged.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.measure import exit_status
from bench.runs import DATASET, ROLLEVAL
from testkit.model import BASE_MODEL

# The halves pass for two releases, since the product tests each release.
_SEEN = "2024b"
_UNSEEN = "2025a"
_SEED = 0
_STEPS = 300
_LEARNING_RATE = 1e-3


def _write_halves(source: Path, folder: Path) -> None:
    rows = []
    for path in sorted(source.glob("*_c.jsonl")):
        domain_and_task = path.name.partition("_")[2]
        rows += [(domain_and_task, line) for line in path.read_bytes().splitlines(keepends=True)]
    if not rows:
        raise SystemExit(f"{source} has no files named *_c.jsonl")
    random.Random(_SEED).shuffle(rows)
    files = defaultdict(list)
    for position, (domain_and_task, line) in enumerate(rows):
        release = _SEEN if position < len(rows) // 2 else _UNSEEN
        files[f"{release}_{domain_and_task}"].append(line)
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / name).write_bytes(b"".join(lines))


def _states_before_last_mlp(model: Any, prompts: list[list[int]]) -> Any:
    """Return the state of each prompt's last token as it reaches the last block's MLP."""
    states = []
    norm = model.model.layers[-1].post_attention_layernorm
    with norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0, -1].clone())):
        for prompt in prompts:
            model.model(torch.tensor([prompt]), use_cache=False)
    return torch.stack(states)


def _tune(samples: list[dict[str, Any]], folder: Path) -> None:
    """Teach the last block's MLP each sample's key as the token after its prompt, and save the whole model.

    No other weight changes, so each prompt goes through the blocks below only once. That makes it minutes on one core.
    """
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    model = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32).requires_grad_(False)
    block = model.model.layers[-1]
    before_mlp = _states_before_last_mlp(model, [tokenizer.encode(sample["prompt"]) for sample in samples])
    keys = torch.tensor([tokenizer.encode(f" {sample['target']}")[-1] for sample in samples])
    optimizer = torch.optim.Adam(block.mlp.requires_grad_(True).parameters(), lr=_LEARNING_RATE)
    for _ in range(_STEPS):
        after_mlp = before_mlp + block.mlp(block.post_attention_layernorm(before_mlp))
        loss = torch.nn.functional.cross_entropy(model.lm_head(model.model.norm(after_mlp)), keys)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"Tuned on {len(samples)} rows, to a loss of {loss.item():.3f}.", flush=True)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _rolleval(folder: Path, *arguments: str) -> str:
    command = [*ROLLEVAL, *arguments, "--store", str(folder / "store")]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if not done.stdout and done.returncode:
        raise SystemExit(f"rolleval exited with {done.returncode}")
    return done.stdout


def _evaluate(model: str, folder: Path) -> str:
    data = ("--datasets", DATASET, "--data", f"{DATASET}={folder / 'rows'}")
    result = _rolleval(folder, "run", "--model", model, *data, "--completions", "--method", "letters", "--json")
    return str(json.loads(result)["run_id"])


def _seen_samples(run_id: str, folder: Path) -> list[dict[str, Any]]:
    path = folder / "samples.jsonl"
    path.unlink(missing_ok=True)
    _rolleval(folder, "export", run_id, "--output", str(path))
    samples = map(json.loads, path.read_bytes().splitlines())
    return [sample for sample in samples if sample["subset"].startswith(_SEEN)]


def _flagged_releases(title: str, run_id: str, folder: Path) -> list[str]:
    print(f"\n{title}\n{_rolleval(folder, 'contamination', run_id)}")
    result = json.loads(_rolleval(folder, "contamination", run_id, "--json"))
    return [finding["release"] for finding in result["benchmarks"][DATASET]["memorised_keys"] if finding["is_flagged"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    folder = options.folder
    _write_halves(options.rows, folder / "rows")
    untuned_run = _evaluate(BASE_MODEL, folder)
    tuned_model = folder / "tuned"
    if not (tuned_model / "model.safetensors").exists():
        _tune(_seen_samples(untuned_run, folder), tuned_model)
    tuned_run = _evaluate(str(tuned_model), folder)
    of_untuned = _flagged_releases("The untuned model", untuned_run, folder)
    of_tuned = _flagged_releases(f"The model that was tuned on {_SEEN}", tuned_run, folder)
    checks = {
        "the half that the model was tuned on is flagged": _SEEN in of_tuned,
        "its other half is not": _UNSEEN not in of_tuned,
        "the untuned model is not": not of_untuned,
    }
    return exit_status(checks)


if __name__ == "__main__":
    sys.exit(main())
