"""What vLLM is given for today's open models, on machines that the tests do not have."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from rolleval import InputError
from rolleval.config import RunConfig, ServerOptions
from rolleval.models.local import backends, shape, sizing
from rolleval.models.local.backends import launch_for
from rolleval.models.local.shape import shape_of
from rolleval.models.local.sizing import Cards
from rolleval.models.local.weights import long_rope_context, model_config
from rolleval.models.model import Model
from rolleval.pipeline.cluster.ray_pool import slots_for
from rolleval.pipeline.cluster.slurm import submit_to_slurm
from rolleval.pipeline.cluster.slurm_options import SlurmOptions
from rolleval.pipeline.prepare import draft_run
from rolleval.processes import runtime
from rolleval.store.manifest import Adapter, ModelRecord, Settings, Weights
from testkit.open_models import OPEN_MODELS, write_open_model
from tests.support import ROOT, missing_program

# The columns are machines, as GPUs x GiB. A cell has the sizes of tensor, pipeline and data parallelism, `e` for
# expert parallelism, and a dash for a refusal.
LAYOUTS = """
                     1x24   1x80   2x24   2x80   3x80   4x24   4x48   5x80   6x48   7x24   8x24   8x40   8x80   8x140
SmolLM2-135M         1      1      d2     d2     d3     d4     d4     d5     d6     d7     d8     d8     d8     d8
Llama-3.1-8B         1      1      d2     d2     d3     d4     d4     d5     d6     d7     d8     d8     d8     d8
Qwen3-32B            -      1      -      t2     t2     t4     t2d2   t2d2   t2d3   t4     t4d2   t4d2   t2d4   d8
Llama-3.3-70B        -      -      -      t2     t2     -      t4     t4     t4     p7     t8     t8     t4d2   t2d4
Qwen2.5-72B-AWQ      -      1      t2     d2     d3     t4     t2d2   d5     t2d3   t4     t4d2   t2d4   d8     d8
Qwen3-30B-A3B        -      1      -      t2     t2     t4     t2d2   t2d2   t2d3   t4     t4d2   t4d2   t2d4   d8
Qwen3-30B-A3B-FP8    -      1      t2     d2     d3     t2d2e  d4e    d4e    d6     t2d3   t2d4e  t2d4e  d8e    d8e
Qwen3-235B-A22B-FP8  -      -      -      -      p3     -      -      t4     t2p3   -      -      t8e    t4d2e  t4d2e
Qwen3-Next-80B-A3B   -      -      -      t2     p3     -      t4     t4     t4     p7     t8     t8     t4d2   t2d4
Qwen3.6-27B          -      1      -      d2     d3     t4     t2d2   d5     t2d3   t4     t4d2   t2d4   d8     d8
Qwen3.6-35B-A3B-FP8  -      1      t2     d2     d2     t4     t2d2   d4     t2d2   t4     t4d2e  t2d4e  d8e    d8e
Nemotron-Nano-9B-v2  1      1      d2     d2     d3     d4     d4     d5     d6     d7     d8     d8     d8     d8
gemma-4-31B          -      1      -      t2     t2     t4     t2d2   t2d2   t2d3   t4     t4d2   t4d2   t2d4   d8
gemma-4-26B-A4B      -      1      -      d2     d2     t4     t2d2   d4     t2d2   t4     t4d2   t2d4   d8     d8
gpt-oss-20b          1      1      d2     d2     d3     d4     d4     d5     d6     d6     d8     d8     d8     d8
gpt-oss-120b         -      1      -      t2     t2     t4     t2d2   t2d2   t2d3   t4     t4d2   t4d2   t2d4   d8
"""
MACHINES = LAYOUTS.strip().splitlines()[0].split()
ROWS = {line.split()[0]: line.split()[1:] for line in LAYOUTS.strip().splitlines()[1:]}
PARALLEL_FLAGS = {"t": "--tensor-parallel-size", "p": "--pipeline-parallel-size", "d": "--data-parallel-size"}
ALWAYS_GIVEN = ("--served-model-name", "--generation-config", "--max-model-len", "--host", "--dtype", "--middleware")
COMMIT = "a" * 40


def cards_of(machine):
    gpus, gibibytes = machine.split("x")
    return Cards(int(gpus), int(gibibytes))


@pytest.fixture(scope="module")
def open_models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("open-models")
    yield {name: write_open_model(parent, name) for name in OPEN_MODELS}
    shutil.rmtree(parent)


@pytest.fixture
def local_model(open_models):
    def build(name, method="generate", adapter=None, **options):
        weights = Weights(location=str(open_models[name]), revision="unhashed", in_folder=True, adapter=adapter)
        return Model(
            record=ModelRecord(name=name, identity={}, folder=name, weights=weights),
            settings=Settings(temperature=0, max_tokens=8, extra_body={}, method=method),
            server=ServerOptions(backend="vllm", server_command=sys.executable, **options),
        )

    return build


@pytest.fixture
def launch(local_model, monkeypatch):
    def on(machine, name, *, may_swap=False, **options):
        cards = cards_of(machine)
        listing = [f"GPU {number}: A card (UUID: GPU-{number})" for number in range(cards.gpus)]
        memory = [str(cards.gibibytes * 1024)] * cards.gpus
        monkeypatch.setattr(sizing, "_nvidia_smi", lambda flag, *_: listing if flag == "-L" else memory)
        monkeypatch.setattr(backends, "usable_cores", lambda: 16 * max(1, cards.gpus))
        model = local_model(name, **options)
        return launch_for(model, model.record.weights, may_swap=may_swap)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return on


def cell_of(command):
    sizes = [
        f"{letter}{command[command.index(flag) + 1]}" for letter, flag in PARALLEL_FLAGS.items() if flag in command
    ]
    if "--enable-expert-parallel" in command:
        sizes.append("e")
    return "".join(sizes) or "1"


def further_flags(command):
    """Return the flags that depend on the model or the machine, but for the sizes of parallelism."""
    flags = [f"--{flag}" for flag in " ".join(command).split(" --")[1:]]
    return " ".join(flag for flag in flags if not flag.startswith((*ALWAYS_GIVEN, *PARALLEL_FLAGS.values())))


@pytest.mark.parametrize("name", OPEN_MODELS)
def test_the_layout_of_each_model_on_each_machine(launch, name):
    cells = []
    for machine in MACHINES:
        try:
            cells.append(cell_of(launch(machine, name).command))
        except InputError:
            cells.append("-")
    assert cells == ROWS[name]


@pytest.mark.parametrize(
    ("machine", "name", "options", "flags"),
    [
        ("1x80", "Llama-3.1-8B", {}, ""),
        ("8x80", "Llama-3.1-8B", {"method": "text"}, ""),
        ("1x80", "SmolLM2-135M", {}, "--api-server-count 6 --max-num-batched-tokens 32768"),
        ("1x80", "SmolLM2-135M", {"method": "text"}, "--api-server-count 6"),
        ("0x0", "SmolLM2-135M", {"method": "text"}, "--block-size 32"),
        ("1x80", "gpt-oss-120b", {}, "--max-num-batched-tokens 4096 --max-num-seqs 128"),
        ("1x80", "Qwen3.6-27B", {}, "--language-model-only --max-num-seqs 256"),
        ("1x24", "Nemotron-Nano-9B-v2", {}, "--max-num-seqs 16"),
        ("4x24", "gemma-4-31B", {}, "--language-model-only"),
        ("4x24", "gemma-4-31B", {"server_args": "--no-language-model-only"}, "--no-language-model-only"),
        ("1x80", "Qwen3.6-27B", {"server_args": "--max-num-seqs 500"}, "--language-model-only --max-num-seqs 500"),
        (
            "1x80",
            "Qwen3-32B",
            {"server_args": "--max-num-batched-tokens 64"},
            "--max-num-seqs 64 --max-num-batched-tokens 64",
        ),
    ],
)
def test_a_flag_is_given_only_for_a_reason(launch, machine, name, options, flags):
    assert further_flags(launch(machine, name, **options).command) == flags


@pytest.mark.parametrize(
    ("machine", "name", "options", "cell"),
    [
        ("8x80", "Llama-3.3-70B", {"tensor_parallel": 2}, "t2d4"),
        ("8x80", "Qwen3-32B", {"tensor_parallel": 1}, "d8"),
        ("8x80", "Llama-3.3-70B", {"server_args": "--data-parallel-size 4"}, "t2d4"),
        ("8x80", "Llama-3.3-70B", {"server_args": "--pipeline-parallel-size 2"}, "t2p2d2"),
        ("8x80", "Llama-3.3-70B", {"server_args": "--quantization fp8"}, "t2d4"),
        ("2x24", "Llama-3.1-8B", {"dtype": "float32"}, "t2"),
        ("8x24", "Qwen3-30B-A3B", {"tensor_parallel": 1}, "d8"),
        ("4x80", "Qwen3-30B-A3B-FP8", {"server_args": "--no-enable-expert-parallel"}, "d4"),
        ("1x80", "Llama-3.3-70B", {"server_args": "--cpu-offload-gb 80"}, "1"),
        ("2x0", "Llama-3.3-70B", {}, "d2"),
    ],
)
def test_the_users_flags_win_and_the_rest_is_fitted_to_them(launch, machine, name, options, cell):
    assert cell_of(launch(machine, name, **options).command) == cell


@pytest.mark.parametrize(
    ("machine", "options", "message"),
    [
        ("2x48", {}, "take 131 GiB, which do not fit in 2 GPUs of 48 GiB. It needs at least 4 such GPUs"),
        ("8x80", {"tensor_parallel": 1}, "do not fit in 1 GPU of 80 GiB. Leave out --tensor-parallel"),
        ("4x80", {"tensor_parallel": 8}, "--tensor-parallel: the server needs 8 GPUs, and only 4"),
        ("4x80", {"server_args": "-dp 8"}, "--server-args: the server needs 8 GPUs, and only 4"),
        ("4x80", {"server_args": "-pp two"}, "--pipeline-parallel-size must be a whole number"),
    ],
)
def test_what_cannot_fit_is_refused(launch, machine, options, message):
    with pytest.raises(InputError, match=message):
        launch(machine, "Llama-3.3-70B", **options)


def test_a_close_case_is_tried_with_a_warning(launch, caplog):
    launch("2x80", "Qwen3-Next-80B-A3B")
    assert "take 152 GiB, so they may not fit in 2 GPUs of 80 GiB" in caplog.text


def test_vllm_finds_the_programs_that_are_installed_beside_it(launch, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    folders = launch("1x80", "SmolLM2-135M").environment["PATH"].split(os.pathsep)
    assert folders[:2] == ["/usr/bin", os.path.dirname(sys.executable)]  # noqa: PTH120


@pytest.mark.parametrize("config", [{"num_experts": [8, 8], "hidden_size": "wide"}, {"quantization_config": [4]}, []])
def test_an_odd_config_is_left_for_vllm_to_judge(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    found = shape_of(Weights(location=str(folder), revision="any", in_folder=True), ServerOptions())
    assert replace(found, gibibytes=0) == shape.Shape()


LONG_ROPE = {
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "longrope"},
}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        (LONG_ROPE | {"text_config": None}, 32768),
        ({"llm_config": LONG_ROPE}, 32768),
        ({"language_config": LONG_ROPE}, 32768),
        ({"thinker_config": {"text_config": LONG_ROPE}}, 32768),
        (LONG_ROPE | {"num_attention_heads": "32", "max_position_embeddings": 16384.0}, 16384),
        (LONG_ROPE | {"max_position_embeddings": None}, 4096),
        (LONG_ROPE | {"original_max_position_embeddings": "4k"}, None),
        (LONG_ROPE | {"rope_scaling": "longrope"}, None),
    ],
)
def test_a_config_is_read_however_it_is_nested_and_spelt(folder, config, context):
    (folder / "config.json").write_text(json.dumps(config))
    weights = Weights(location=str(folder), revision="any", in_folder=True)
    assert shape_of(weights, ServerOptions()).split_sizes == (32,)
    assert long_rope_context(model_config(weights)) == context


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The cache has the config of a 70B model and one of its two shards, and the hub lists all its files."""
    snapshot = tmp_path / "hub" / "models--open--70b" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(OPEN_MODELS["Llama-3.3-70B"][1]))
    (snapshot / "model-00001-of-00002.safetensors").write_text("one")
    sizes = {f"model-0000{number}-of-00002.safetensors": 66 << 30 for number in (1, 2)}
    sizes |= {"consolidated.safetensors": 132 << 30, "original/model.safetensors": 132 << 30}
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name, size=size) for name, size in sizes.items()])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: listing)
    return snapshot


def test_the_hub_is_asked_for_the_size_until_the_model_is_downloaded(hub):
    weights = Weights(location="open/70b", revision=COMMIT, in_folder=False)
    assert shape_of(weights, ServerOptions()).gibibytes == 132
    (hub / "model-00002-of-00002.safetensors").write_text("two")
    assert shape_of(weights, ServerOptions()).gibibytes == 6 / 2**30


def test_a_slurm_job_gets_the_gpus_of_one_replica(hub, store):
    def script(**options):
        config = RunConfig(model=f"open/70b@{COMMIT}", datasets="sample", store=store)
        return submit_to_slurm(config, SlurmOptions(**options), dry_run=True).part_script

    assert 'gres="gpu:4"' in script()
    assert 'gres="gpu:8"' in script(gpu_memory=40)
    assert 'gres="gpu:1"' in script(gpus=1)
    with pytest.raises(InputError, match="do not fit in 1 GPU of 80 GiB"):
        script(gpus=1, gpu_memory=80)


def test_each_ray_node_is_cut_into_groups_that_hold_the_model(local_model, store, caplog):
    def node(name, alive=True, **resources):
        return {"NodeID": name, "NodeManagerAddress": name, "Alive": alive, "Resources": resources}

    def slots(model):
        return [(slot.node_id, slot.gpus) for slot in slots_for(nodes, model, {"a": 80, "b": 24})]

    def api(**limits):
        config = RunConfig(model="m", api_url="http://127.0.0.1:9", datasets="sample", store=store, **limits)
        return draft_run(config, will_ask=False).model

    nodes = [node("head"), node("a", CPU=8, GPU=4), node("b", CPU=8, GPU=3), node("dead", False, CPU=8, GPU=8)]
    assert slots(local_model("Qwen3-30B-A3B-FP8")) == [*[("a", 1)] * 4, ("b", 2)]
    assert slots(local_model("Llama-3.1-8B", tensor_parallel=2)) == [("a", 2), ("a", 2), ("b", 2)]
    assert slots(local_model("Llama-3.1-8B", server_args="-pp 3")) == [("a", 3), ("b", 3)]
    assert slots(local_model("Llama-3.3-70B")) == [("a", 4)]
    assert "A Ray node is left out. On b, the model's weights take 131 GiB" in caplog.text
    assert slots(api(concurrency=5)) == [("a", 0), ("b", 0)]
    assert slots(api(concurrency=1)) == [("a", 0)]
    with pytest.raises(InputError, match="needs 8 GPUs, and only 4"):
        slots(local_model("Llama-3.1-8B", tensor_parallel=8))


@pytest.mark.slow
def test_the_newest_vllm_takes_every_command(launch, local_model, tmp_path):
    newest = ROOT / ".tools/vllm-newest"
    installed = next(newest.glob("vllm-*.dist-info"), None) or missing_program("The newest vLLM (.ci/install-tools)")
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    minor = int(installed.name.split(".")[1])
    assert list(Requirement(extra).specifier.filter([f"0.{minor}", f"0.{minor + 1}"])) == [f"0.{minor}"]

    (tmp_path / "adapter").mkdir()
    adapter = Adapter(location=str(tmp_path / "adapter"), revision=COMMIT, rank=16, modules=["q_proj"])
    starts = [
        (machine, name, {}) for name in ROWS for machine, cell in zip(MACHINES, ROWS[name], strict=True) if cell != "-"
    ]
    starts.append(("8x80", "Llama-3.1-8B", {"adapter": adapter, "method": "text", "may_swap": True}))
    starts.append(("1x80", "Llama-3.1-8B", {"deterministic": True, "may_swap": True}))
    # This one shows that the check can fail.
    starts.append(("2x80", "SmolLM2-135M", {"tensor_parallel": 2}))
    cases = []
    for machine, name, options in starts:
        started = launch(machine, name, **options)
        cards = cards_of(machine)._asdict()
        cases.append({"cards": cards, "arguments": started.command[1:], "environment": started.environment})
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    subprocess.run(
        [ROOT / ".tools/vllm/bin/python", "-P", ROOT / "testkit/vllm_check.py", "cases.json", "outcomes.json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(newest), "VLLM_CACHE_ROOT": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        check=True,
    )

    *outcomes, of_the_wrong_command = json.loads((tmp_path / "outcomes.json").read_text())
    assert "must be divisible by tensor parallel size" in of_the_wrong_command["refusal"]
    for (machine, name, _), outcome in zip(starts[:-1], outcomes, strict=True):
        model = local_model(name)
        ours = shape_of(model.record.weights, model.server)
        kind = {"experts": ours.experts, "is_hybrid": ours.is_hybrid, "is_multimodal": ours.is_multimodal}
        if name == "Nemotron-Nano-9B-v2":
            # transformers fills in a default number of experts, although no layer of this model has any.
            kind["experts"] = 8
        assert outcome == kind, (machine, name)


def test_cores_respect_a_containers_quota_and_slurms_allocation(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(runtime, "_CGROUPS", tmp_path)
    monkeypatch.setattr(runtime, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("0::/job/task\n")
    (tmp_path / "job" / "task").mkdir(parents=True)
    (tmp_path / "job" / "task" / "cpu.max").write_text("max 100000\n")
    assert runtime.usable_cores() == 64
    (tmp_path / "job" / "cpu.max").write_text("750000 100000\n")
    assert runtime.usable_cores() == 8
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert runtime.usable_cores() == 3


@pytest.mark.parametrize(
    ("chosen", "expected"), [(None, (1, 20)), ("MIG-b,MIG-a", (1, 10)), ("0", (1, 20)), ("1", (1, 80))]
)
def test_a_process_uses_one_mig_slice(monkeypatch, chosen, expected):
    listing = [
        "GPU 0: H100 (UUID: GPU-0)",
        "MIG 2g.20gb     Device  0: (UUID: MIG-a)",
        "MIG 1g.10gb     Device  1: (UUID: MIG-b)",
        "GPU 1: H100 (UUID: GPU-1)",
    ]
    monkeypatch.setattr(sizing, "_nvidia_smi", lambda flag, *_: listing if flag == "-L" else ["81920", "81920"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if chosen:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert (sizing.visible_gpus(), sizing.gpu_gibibytes()) == expected
