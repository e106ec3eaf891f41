"""What vLLM is given on machines that the tests do not have, and what its log is taken to mean."""

import pytest

from rolleval.models.local import sizing
from rolleval.models.local.server import diagnose, phase_of
from rolleval.models.local.sizing import Machine, Sizing, parameters_of, sizing_for
from rolleval.processes import runtime

H100 = Machine(cores=16, gpu_gibibytes=79.6, replicas=1)
HEALTHY = [
    "(EngineCore pid=7) INFO [gpu_worker.py:1] Free memory on device (78.6/79.2 GiB) on startup.",
    "(APIServer pid=6) WARNING If the model is custom, pass the argument `trust_remote_code=True`",
]


@pytest.mark.parametrize(
    ("machine", "parameters", "method", "expected"),
    [
        (H100, 135e6, "generate", Sizing(6, 32768, 1024, 2048)),
        (H100, 1e9, "letters", Sizing(4, 32768, 1024, 2048)),
        (H100, 8e9, "generate", Sizing(1, 16384, 1024, 512)),
        (H100, 135e6, "text", Sizing(6, 8192, 1024, 1024)),
        (H100._replace(cores=4), 135e6, "generate", Sizing(1, 32768, 1024, 512)),
        (Machine(128, 40, 8), 8e9, "generate", Sizing(8, 8192, 256, 4096)),
        (Machine(8, 10, 1), 8e9, "generate", Sizing(1, 2048, 256, 512)),
    ],
)
def test_sizing(machine, parameters, method, expected):
    assert sizing_for(machine, parameters, method) == expected


def test_parameters_are_estimated_from_the_shape():
    smol = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536, "vocab_size": 49152}
    assert (parameters_of(smol), parameters_of({})) == (pytest.approx(135e6, rel=0.05), 8e9)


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


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (["The server was ended by signal 9."], "signal 9. The system does that when it runs out of memory"),
        (["ERROR vllm.v1.engine.exceptions.EngineDeadError: EngineCore", "Status 0."], "probably killed"),
        (
            [
                "ModuleNotFoundError: No module named 'einops'",
                "RuntimeError: Failed to load the model config. Consider setting `trust_remote_code=True` in LLM",
                "Status 1.",
            ],
            "No module named 'einops'\nInstall what is missing",
        ),
        (["ERROR ValueError: Free memory on device (2/79 GiB) on startup is less", "Status 1."], "does not fit"),
    ],
)
def test_a_crash_is_not_blamed_on_a_healthy_line(ending, words):
    found = diagnose([*HEALTHY, *ending])
    assert (words in found, "78.6" in found, "--trust-remote-code" in found) == (True, False, False)


def test_loading_is_told_in_phases():
    log = ["INFO Starting to load model", "INFO Model loading took 0.2 GiB", "Capturing CUDA graphs (FULL): 10%"]
    phases = ["starting up", "reading the weights", "compiling and warming up", "capturing CUDA graphs"]
    assert [phase_of(log[:count]) for count in range(4)] == phases
