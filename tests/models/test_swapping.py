"""Real servers take one checkpoint or adapter after another. The model is a tiny Llama with random weights."""

import os
import shutil

import httpx
import pytest

import rolleval
from rolleval.models.local import server
from testkit.environment import VLLM_ON_A_CPU
from tests.models.plain_model import PlainModel
from tests.support import ROOT, missing_program

pytestmark = pytest.mark.slow


def write_checkpoints(snapshot, folder, *, are_adapters):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    config = AutoConfig.from_pretrained(snapshot, **shape, num_attention_heads=2, num_key_value_heads=2)
    for step in (0, 1, 2):
        torch.manual_seed(step)
        if step and are_adapters:
            lora = LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
            model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), lora)
        else:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for part in (model, AutoTokenizer.from_pretrained(snapshot)):
            part.save_pretrained(folder / (f"checkpoint-{step}" if step else "base"))
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


@pytest.mark.longest
@pytest.mark.parametrize(("backend", "are_adapters"), [("transformers", False), ("transformers", True), ("vllm", True)])
def test_one_server_gives_each_checkpoint_its_own_scores_and_takes_no_call_without_the_key(
    prefect, snapshot, cli, store, tmp_path, monkeypatch, backend, are_adapters
):
    write_checkpoints(snapshot, tmp_path / "out", are_adapters=are_adapters)
    for name, value in {"HF_HUB_OFFLINE": "1", **VLLM_ON_A_CPU}.items():
        monkeypatch.setenv(name, value)
    post, statuses = server.LocalServer._post, []

    def without_the_key_first(self, call):
        address = f"http://127.0.0.1:{self.port}"
        statuses.append(httpx.post(f"{address}{call[0]}", json=call[1]).status_code)
        statuses.append(httpx.post(f"{address}/tokenize", json={"prompt": "a"}).status_code)
        statuses.append(httpx.get(f"{address}/health").status_code)
        return post(self, call)

    monkeypatch.setattr(server.LocalServer, "_post", without_the_key_first)
    flags = ["--backend", backend]
    if backend == "vllm":
        program = shutil.which(ROOT / ".tools/vllm/bin/vllm") or missing_program("vLLM's CPU build")
        flags += ["--server-command", program, "--server-args=--enforce-eager"]
    # vLLM's adapters compute only in 16 bits.
    is_coarse = are_adapters and backend == "vllm"
    done = cli(
        *("run", "--model", "out/checkpoint-*", "--dtype", "bfloat16" if is_coarse else "float32", *flags),
        *("--datasets", "sample_arxivrollbench", "--limit", 1, "--method", "text", "--store", store, "--json"),
    )
    assert done.returncode == 0, done.stderr
    starts = done.stderr.count("Starting vLLM") + done.stderr.count("Starting transformers")
    assert starts == 1
    assert set(statuses) == {401}
    models = {step: PlainModel(tmp_path / "out" / f"checkpoint-{step}", 0.2 if is_coarse else 0.01) for step in (1, 2)}
    for run in done.json()["runs"]:
        models[run["step"]].check(result := rolleval.load(run["run_id"], store=store))
        with pytest.raises(AssertionError):
            models[3 - run["step"]].check(result)
