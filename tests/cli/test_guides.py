"""The README and each guide are followed from top to bottom, with their commands and files as they are written.

Proxies lead `localhost:8000` and `api.openai.com` to stand-ins, and a stand-in for Hugging Face has a few rows of each
dataset. The real CPU server runs a tiny model with random weights under the names of the small models.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import huggingface_hub
import pytest
import yaml

from rolleval.cli.app import app
from rolleval.datasets.arxivroll import repo_of
from testkit.endpoint import completion_document
from testkit.hubs import HuggingFaceStandIn
from testkit.likelihood import LikelihoodStandIn
from testkit.model import BASE_MODEL, SMALL_MODEL
from testkit.rows import generate
from testkit.tiny_models import write_base
from testkit.tunnel import impersonating
from tests.support import ROOT, mera_rows, missing_program, parquet, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
WITH_LOCAL_MODELS = [page for page in PAGES if page.name in ("local-model.md", "training-run.md")]

ONLY_PARSED = {
    "rolleval run --model Qwen/": "needs a GPU",
    "rolleval submit slurm": "needs Slurm",
    "rolleval show qwen": "follows the job on Slurm",
    "rolleval serve": "runs until it is stopped",
}
"""These commands go through the real parser, and are not run."""

NOT_OURS = ("make ", "python -m venv", "pip install", "vllm serve", "sleep ", "if [ -s comment.md ]; then gh ")
"""These install rolleval, start a model that a stand-in replaces, wait for files that are old here or call GitHub."""

MY_MODEL = "--model my-model --api-url http://localhost:8000/v1"
STATUSES = {
    "rolleval run --config run.toml --name first --max-cost 0.005": 1,
    "rolleval show halves": 1,
    f"rolleval run {MY_MODEL} --datasets quiz.csv --dry-run": 2,
    "rolleval import peers/evalscope --model stand-in --datasets arxivrollbench --data arxivrollbench=peers/rows": 1,
}
"""The guides show these commands stopping, on purpose. Every other must end with status 0."""


def hub_repos():
    repos = {}
    for subset in ("2025a_cs_s", "2025a_cs_c", "2025a_cs_p"):
        for compact in (False, True):
            files = {"data/train-00000-of-00001.parquet": parquet(generate(subset, 4))}
            repos[repo_of(subset, compact=compact)] = files
    for task in ("RUBIN", "NewReasoning"):
        files = {"data/test-00000-of-00001.parquet": parquet(mera_rows(task.lower(), outputs=""))}
        repos[f"MERA-evaluation/{task}"] = files
    row = {"question": "Which is a bird?", "subject": "birds", "choices": ["cat", "owl", "dog", "eel"], "answer": 1}
    repos["cais/mmlu"] = {"all/test-00000-of-00001.parquet": parquet([row])}
    return repos


@pytest.fixture
def stand_ins(scoring_endpoint, monkeypatch, tmp_path_factory):
    with (
        impersonating("api.openai.com", LikelihoodStandIn(), tmp_path_factory.mktemp("tls")) as variables,
        HuggingFaceStandIn(hub_repos()) as hub,
    ):
        for name, value in (variables | {"http_proxy": scoring_endpoint.address, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        # The hub's client has read its address at import, and keeps the proxies that its session began with.
        template = f"{hub.address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.address)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("webbrowser.open", lambda address: True)
        yield
        huggingface_hub.close_session()


@pytest.fixture
def tiny_models(snapshot, tmp_path, monkeypatch):
    """A Hugging Face cache of its own. The real weights would take minutes under `--method text`."""
    cache = tmp_path / "hub"
    commit = "0" * 40
    for repo, is_tied in ((BASE_MODEL, True), (SMALL_MODEL, False)):
        folder = cache / f"models--{repo.replace('/', '--')}"
        for path in write_base(folder / "snapshots" / commit, snapshot, tie_word_embeddings=is_tied).iterdir():
            os.utime(path, (1e9, 1e9))
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # OpenMP's threads spin when another test has the second core.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def follow(cli, monkeypatch):
    def run_command(words):
        command = " ".join(words)
        if command.startswith(tuple(ONLY_PARSED)):
            assert_parses(words)
        elif words[0] == "rolleval" and words[-2] == ">":
            done = cli(*words[1:-2])
            assert done.returncode == 0, f"{command}\n{done.stderr}"
            Path(words[-1]).write_text(done.stdout)
        elif words[0] == "rolleval":
            done = cli(*words[1:])
            assert done.returncode == STATUSES.get(command, 0), f"{command}\n{done.stderr}"
        elif words[0] == "export":
            monkeypatch.setenv(*words[1].split("="))
        elif words[:2] == ["cp", "-r"]:
            source = Path(words[2].replace("$CLONE", str(ROOT)))
            shutil.copytree(source, Path(words[3], source.name))
        elif words[:2] == ["hf", "download"]:
            link_cached_model(words[2], Path(value_of("--local-dir", words)))
        elif words[:2] == ["vllm", "run-batch"]:
            answer_batch(value_of("-i", words), Path(value_of("-o", words)))
        else:
            assert command.startswith(NOT_OURS), f"nothing here follows: {command}"

    def run_workflow(workflow):
        for job in workflow["jobs"].values():
            for name, value in job["env"].items():
                monkeypatch.setenv(name, value)
            for step in job["steps"]:
                if "run" in step:
                    run_command(shlex.split(step["run"]))

    def follow(page):
        for before, language, block in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
            file_names = re.findall(rf"`(\w+\.{language})`", before)
            if file_names:
                Path(file_names[-1]).write_text(block)
            elif language == "yaml":
                run_workflow(yaml.safe_load(block))
            elif language == "python":
                exec(block, {})
            elif language == "sh":
                lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
                for words in filter(None, lines):
                    run_command(words)

    return follow


def assert_parses(words):
    assert app.parse_args(words[1:], exit_on_error=False)[0].__name__.rstrip("_") in words


def value_of(flag, words):
    return words[words.index(flag) + 1]


def link_cached_model(repo, folder):
    folder.mkdir(parents=True)
    for path in Path(huggingface_hub.try_to_load_from_cache(repo, "config.json")).parent.iterdir():
        (folder / path.name).symlink_to(path.resolve())


def answer_batch(requests, replies):
    lines = []
    for request in read_jsonl(requests):
        body = completion_document("ANSWER: A", prompt=json.dumps(request["body"]))
        body["model"] = request["body"]["model"]
        lines.append({"custom_id": request["custom_id"], "response": {"status_code": 200, "body": body}})
    write_jsonl(replies, lines)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in WITH_LOCAL_MODELS], ids=lambda page: page.name)
def test_a_page_can_be_followed(page, stand_ins, follow):
    # The MERA guide's reader may bring a submission of other tasks.
    with zipfile.ZipFile("my-submission.zip", "w") as submission:
        submission.writestr("PARus.json", '{"data": {"test": []}}')
    follow(page)


@pytest.mark.parametrize("page", WITH_LOCAL_MODELS, ids=lambda page: page.name)
def test_a_page_can_be_followed_with_local_models(page, tiny_models, follow):
    follow(page)


def test_the_gates_workflow_passes_actionlint():
    workflow = re.search(r"^```yaml\n(.*?)^```", (ROOT / "docs/guides/ci.md").read_text("utf-8"), re.S | re.M)[1]
    program = shutil.which(ROOT / ".tools/validators/bin/actionlint") or shutil.which("actionlint")
    checked = subprocess.run(
        [program or missing_program("actionlint"), "-"], check=False, input=workflow, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout


def test_the_commands_inside_sentences_parse():
    commands = [found for page in PAGES for found in re.findall(r"`(rolleval \w+ [^`]+)`", page.read_text("utf-8"))]
    assert commands
    for command in commands:
        assert_parses(shlex.split(command))
