"""The other harnesses: each in an environment of its own, and set up to ask rolleval's prompts."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.runs import CONCURRENCY, questions

_INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import answer

@task
def rows():
    dataset = json_dataset("rows.jsonl", FieldSpec(input="question", target="answer"))
    return Task(dataset=dataset, scorer=answer("letter"))
"""


@dataclass(frozen=True)
class Peer:
    name: str
    requirements: tuple[str, ...]
    scale: float
    """The share of the rows that it gets, since some would take an hour for all."""
    arguments: Callable[[Path, str], list[str]]
    """Given a folder with `rows.jsonl` and the endpoint's URL, writes the task there and gives the command."""

    @property
    def title(self) -> str:
        return f"{self.name} {self.requirements[0].rpartition('==')[2]}"

    def install(self, home: Path) -> None:
        """The one step of a benchmark that needs more than loopback."""
        environment = home / self.name
        if not (environment / ".installed").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
            subprocess.run([environment / "bin/pip", "install", "--quiet", *self.requirements], check=True)
            (environment / ".installed").touch()

    def command(self, home: Path, folder: Path, url: str, counts: Mapping[str, int]) -> list[str]:
        """The prompts are handed over ready-made, so a peer has less to do than rolleval."""
        with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"question": prompt, "answer": key}) + "\n" for prompt, key in questions(counts))
        return self.in_its_environment(home, folder, url, self.arguments(folder, url))

    def in_its_environment(self, home: Path, folder: Path, url: str, command: list[str]) -> list[str]:
        program, *arguments = command
        settings = [f"{name}={folder}" for name in ("HF_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "MODELSCOPE_CACHE")]
        settings += ["HF_HUB_OFFLINE=1", "OPENAI_API_KEY=none", "LOCAL_API_KEY=none", f"LOCAL_BASE_URL={url}"]
        return ["env", f"--chdir={folder}", *settings, str(home.absolute() / self.name / "bin" / program), *arguments]


def _lm_eval(folder: Path, url: str) -> list[str]:
    task = {
        "task": "rows",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "temperature": 0},
        "filter_list": [
            {
                "name": "letter",
                "filter": [{"function": "regex", "regex_pattern": "ANSWER: (.)"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "rows.yaml").write_text(json.dumps(task))
    model = f"model=stand-in,base_url={url}/chat/completions,num_concurrent={CONCURRENCY},tokenized_requests=False"
    return [
        *("lm_eval", "--model", "local-chat-completions", "--model_args", model, "--apply_chat_template"),
        *("--tasks", "rows", "--include_path", str(folder), "--output_path", "results"),
    ]


def _evalscope(folder: Path, url: str) -> list[str]:
    dataset = {
        "general_qa": {
            "local_path": str(folder),
            "subset_list": ["rows"],
        }
    }
    return [
        *("evalscope", "eval", "--model", "stand-in", "--api-url", url, "--eval-type", "openai_api"),
        *("--datasets", "general_qa", "--dataset-args", json.dumps(dataset), "--eval-batch-size", str(CONCURRENCY)),
    ]


def _inspect(folder: Path, _: str) -> list[str]:
    (folder / "task.py").write_text(_INSPECT_TASK)
    model = ("--model", "openai-api/local/stand-in", "--max-connections", str(CONCURRENCY))
    return ["inspect", "eval", "task.py", *model, "--display", "none"]


PEERS = {
    peer.name: peer
    for peer in (
        Peer("lm-eval", ("lm-eval[api]==0.4.13",), 1.0, _lm_eval),
        Peer("evalscope", ("evalscope==1.14.1",), 0.1, _evalscope),
        Peer("inspect", ("inspect-ai==0.3.298", "openai"), 0.02, _inspect),
    )
}
