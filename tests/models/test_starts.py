"""A local server's start: what its log means, a second try, a hang, its context, and a run offline.

The logs have the messages of vLLM 0.36's source, in the layout of its logger.
"""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from aiohttp import web

import rolleval
from rolleval import InputError
from rolleval.models.local import server
from rolleval.models.local.server_log import Refusal, diagnose, phase_of, refusal_in, shrunken_contexts_in, warnings_in
from testkit.web import LoopbackService

STATUS = "The server exited with status 1."
MAMBA = (
    "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (578). Each decode sequence requires one "
    "Mamba cache block, so CUDA graph capture cannot proceed. Please lower max_num_seqs to at most 578 or increase "
    "gpu_memory_utilization."
)
KV_CACHE = (
    "ValueError: To serve at least one request with the model's max seq len (32768), (12.0 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (1.1 GiB). Based on the available memory, the estimated "
    "maximum model length is 3008. Decreasing `max_model_len` also reduces what is needed."
)
IGNORED_LAYERS = (
    "Ignoring weights for disabled embedding modules in LoRA adapter ID 1: lm_head. Enable them with "
    "--enable-lora-embedding-modules."
)


def logged(process, level, *texts):
    return [f"({process} pid={len(process)}) {level} 12-30 08:00:00 [core.py:9] {text}" for text in texts]


def traceback_of(error, statement="raise error"):
    return ["Traceback (most recent call last):", '  File "/vllm/layer.py", line 7, in load', f"    {statement}", error]


def failing_worker(*lines, process="Worker_TP0"):
    return logged(process, "ERROR", "WorkerProc failed to start.", *lines)


HEALTHY = [
    *logged("APIServer", "WARNING", "If the model is custom, pass the argument `trust_remote_code=True`"),
    *logged("APIServer", "ERROR", *traceback_of("ModuleNotFoundError: No module named 'optional'")),
    *logged("Worker_TP0", "INFO", "Free memory on device (78.6/79.2 GiB) on startup.", "Starting to load model m..."),
]
ECHOES = [
    *logged(
        "EngineCore",
        "ERROR",
        "EngineCore failed to start.",
        *traceback_of(
            "Exception: WorkerProc initialization failed due to an exception in a background process. "
            "See stack trace for root cause."
        ),
    ),
    *traceback_of("RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"),
    "Exception ignored in: <function Executor.__del__>",
    *traceback_of("AttributeError: 'NoneType' object has no attribute 'close'"),
]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (failing_worker(*traceback_of("KeyError: 'w13'")), "KeyError: 'w13'"),
        (
            failing_worker(*traceback_of("AssertionError", "assert size % ranks == 0")),
            "AssertionError in layer.py, line 7: assert size % ranks == 0",
        ),
        (
            failing_worker(*traceback_of("RuntimeError: Connection closed by peer"), process="Worker_TP1")
            + failing_worker(*traceback_of("torch._dynamo.exc.Unsupported: a graph break")),
            "torch._dynamo.exc.Unsupported: a graph break",
        ),
        (
            failing_worker(*traceback_of("TypeError: first"))
            + failing_worker(*traceback_of("torch.OutOfMemoryError: CUDA out of memory."), process="Worker_TP1"),
            "TypeError: first",
        ),
        (
            failing_worker(
                *traceback_of("KeyError: 'x'"),
                "During handling of the above exception, another exception occurred:",
                *traceback_of("ValueError: no layer x"),
            ),
            "KeyError: 'x'\nThat led to: ValueError: no layer x",
        ),
        (
            [
                *traceback_of("pydantic_core.ValidationError: 1 validation error for ModelConfig"),
                "Value error, no type",
            ],
            "pydantic_core.ValidationError: 1 validation error for ModelConfig Value error, no type",
        ),
        (
            failing_worker(*traceback_of("torch.OutOfMemoryError: CUDA out of memory.")),
            "torch.OutOfMemoryError: CUDA out of memory.\nIt does not fit in memory: raise --tensor-parallel, free "
            "the GPU, or quantise it.",
        ),
        (
            traceback_of("safetensors.SafetensorError: Error while deserializing header: header too large"),
            "safetensors.SafetensorError: Error while deserializing header: header too large\nA file of its weights "
            "is cut short or damaged: replace it with a whole copy.",
        ),
        (
            ["vllm: error: unrecognized arguments: --new"],
            "vllm: error: unrecognized arguments: --new\nCheck --server-args.",
        ),
    ],
)
def test_the_first_real_error_is_shown(lines, said):
    assert diagnose([*HEALTHY, *lines, *ECHOES, STATUS]) == f"{STATUS} Its log says: {said}"


def test_a_killed_process_is_not_blamed_on_a_healthy_line():
    assert "runs out of memory" in diagnose([*HEALTHY, "The server was ended by signal 9."])
    assert "probably killed" in diagnose([*HEALTHY, *ECHOES, STATUS])


def test_loading_is_told_in_phases():
    log = ["INFO Starting to load model", "INFO Model loading took 0.2 GiB", "Capturing CUDA graphs (FULL): 10%"]
    phases = ["starting up", "reading the weights", "compiling and warming up", "capturing CUDA graphs"]
    assert [phase_of(log[:count]) for count in range(4)] == phases


@pytest.mark.parametrize(
    ("error", "refusal"),
    [
        (MAMBA, Refusal("--max-num-seqs", 1024, 578)),
        (KV_CACHE, Refusal("--max-model-len", 32768, 3008)),
        (
            "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than "
            "max_num_batched_tokens (2048). Please increase max_num_batched_tokens.",
            Refusal("--max-num-batched-tokens", 2048, 2496),
        ),
        (MAMBA.replace("578", "0"), None),
        ("torch.OutOfMemoryError: CUDA out of memory.", None),
    ],
)
def test_a_refusal_names_the_value_that_fits(error, refusal):
    assert refusal_in([*HEALTHY, *failing_worker(*traceback_of(error)), *ECHOES, STATUS]) == refusal


def test_only_what_bears_on_a_score_is_noted():
    log = [
        *HEALTHY,
        *logged("Worker_TP0", "WARNING", "Using default LoRA kernel configs", IGNORED_LAYERS),
        *logged("EngineCore", "INFO", "Auto-fit max_model_len: reduced from 8192 to 4096 to fit in available KV cache"),
        *logged("EngineCore", "WARNING", "--max-model-len auto reduced max_model_len from 8192 to 912 (0.04 GiB)."),
    ]
    assert warnings_in(log) == [IGNORED_LAYERS]
    assert shrunken_contexts_in(log) == [(8192, 4096), (8192, 912)]


def test_a_failed_starts_log_is_kept_private_bounded_and_without_secrets(evaluate, vllm, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", "plainsecretwords")
    monkeypatch.setattr(server, "_KEPT_LOGS", 1)
    monkeypatch.setattr(server, "_LOG_END_BYTES", 2000)
    lines = ["args: {key}", *["noise"] * 5000, "ValueError: plainsecretwords at https://me:password@localhost"]
    monkeypatch.setenv("STAND_IN_LOG", "\n".join(lines))
    for _ in range(2):
        with pytest.raises(InputError, match=r"ValueError: \[key\] at https://me:\[key\]@") as failure:
            evaluate(**vllm.settings)
    path = Path(str(failure.value).rpartition("Its log is kept in ")[2])
    assert list(path.parent.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.stat().st_size < 4100
    assert path.read_text().startswith("args: [key]\n")
    assert "plainsecretwords" not in path.read_text()


def test_a_refused_start_is_repeated_once_with_the_value_that_fits(evaluate, vllm, monkeypatch, folder):
    monkeypatch.setenv("STAND_IN_LOG", KV_CACHE)
    with pytest.raises(InputError, match="Lower --max-model-len"):
        evaluate(**vllm.settings, server_args="--max_model_len=32768")
    assert len(vllm.starts()) == 1
    with pytest.raises(InputError, match="estimated maximum model length"):
        evaluate(**vllm.settings)
    assert len(vllm.starts()) == 3

    monkeypatch.setenv("STAND_IN_FITS", "--max-model-len 3008")
    result = evaluate(**vllm.settings, limit=1)
    assert result.complete
    assert vllm.starts()[-1]["arguments"].count("--max-model-len") == 1
    assert "only 3,008 of its 32,768 tokens" in " ".join(result.warnings)

    rope = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 131072, **rope}))
    with pytest.raises(InputError, match="estimated maximum model length"):
        evaluate(**vllm.settings)


def test_a_silent_download_goes_on_and_a_hung_start_ends(evaluate, vllm, monkeypatch):
    monkeypatch.setattr(server, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(server, "_HUNG_IDLE_SECONDS", 1)
    downloading = "import time\nfor _ in range(20): Path(os.devnull).write_bytes(bytes(9 << 20)); time.sleep(0.1)"
    monkeypatch.setenv("STAND_IN_LOADING", downloading)
    assert evaluate(**vllm.settings, limit=1).complete
    assert int(vllm.starts()[0]["environment"]["VLLM_ENGINE_READY_TIMEOUT_S"]) > 7 * 24 * 3600

    waiting = "import time\nwhile True: print('INFO No block found at', time.time()); time.sleep(0.1)"
    monkeypatch.setenv("STAND_IN_LOADING", waiting)
    with pytest.raises(InputError, match=r"has made no progress.*\nIts log is kept"):
        evaluate(**vllm.settings, limit=2)
    assert not psutil.pid_exists(vllm.starts()[-1]["pid"])


def test_what_the_context_limited_is_asked_again_only_once_it_is_larger(evaluate, vllm, monkeypatch, tmp_path):
    sizes = [*((10 + number, 5) for number in range(8)), (100, 1500), (100, 3000), (1500, 5), (5000, 5)]
    rows = [f"prompt={prompt} reply={reply} {'word ' * (prompt // 5)},yes,no,A" for prompt, reply in sizes]
    (tmp_path / "quiz.csv").write_text("\n".join(["question,A,B,answer", *rows]))
    monkeypatch.setenv("STAND_IN_LOADING", f"print('WARNING', {IGNORED_LAYERS!r})")

    def run(context, more="", **changes):
        quiz = {"datasets": ["quiz"], "data": {"quiz": tmp_path / "quiz.csv"}, "max_tokens": 200_000}
        return evaluate(**vllm.settings, **quiz, server_args=f"--kv-cache-memory-bytes {context} {more}", **changes)

    def limited(result):
        (figures,) = result.benchmarks.values()
        return {"truncated": figures.truncated, "rejected": figures.rejected}

    def shrunken(result):
        return re.findall(r"context of only ([\d,]+) of its 131,072", " ".join(result.warnings))

    for part in ("1/2", "2/2"):
        last_part = run(1000, part=part)
    first = rolleval.resume(last_part.run_id, store=last_part.store)
    assert limited(first) == {"truncated": 2, "rejected": 2}
    assert shrunken(first) == ["1,000"]
    assert f"The model's server warned: {IGNORED_LAYERS}" in first.warnings

    same = run(1000)
    assert len(vllm.starts()) == 2
    assert same.complete
    assert limited(same) == limited(first)
    assert shrunken(same) == ["1,000"]

    # Other options may give another context, which takes one start to find out.
    for _ in range(2):
        unchanged = run(1000, "--enforce-eager")
        assert unchanged.asked == 0
        assert unchanged.reused == 10
        assert limited(unchanged) == limited(first)
    assert len(vllm.starts()) == 3

    larger = run(2000)
    assert larger.asked == 4
    assert larger.reused == 8
    assert limited(larger) == {"truncated": 1, "rejected": 1}
    assert shrunken(larger) == ["2,000"]
    assert limited(run(1000)) == limited(larger)
    assert len(vllm.starts()) == 4

    assert rolleval.retry(larger.run_id, store=larger.store, only=["rejected"]).asked == 1

    whole = run(131072)
    assert whole.asked == 2
    assert limited(whole) == {"truncated": 0, "rejected": 0}
    assert shrunken(whole) == []


def test_a_downloaded_model_has_the_same_commit_offline(tmp_path):
    commit = "c" * 40

    async def info(_):
        return web.json_response({"id": "org/model", "sha": commit})

    async def config(_):
        return web.Response(body=b"{}", headers={"X-Repo-Commit": commit, "ETag": '"1"'})

    hub = LoopbackService()
    hub.app.router.add_get("/api/models/org/model/revision/main", info)
    hub.app.router.add_get("/org/model/resolve/{revision}/config.json", config)
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}

    def locate(name, **variables):
        code = f"from rolleval.models.local.weights import locate_weights; print(locate_weights({name!r}).revision)"
        done = subprocess.run(
            [sys.executable, "-c", code], env=environment | variables, capture_output=True, text=True, check=False
        )
        return done.stdout.strip() or done.stderr

    with hub:
        assert locate("org/model", HF_ENDPOINT=f"http://127.0.0.1:{hub.port}") == commit
    assert locate("org/model", HF_HUB_OFFLINE="1") == commit
    assert f"name the downloaded one: org/model@{commit}" in locate("org/model@other", HF_HUB_OFFLINE="1")
