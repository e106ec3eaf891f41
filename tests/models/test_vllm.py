"""The real CPU build of vLLM for the whole path; a stand-in for GPU layouts and failures."""

import json
import os
import re
import shutil
import signal

import httpx2
import psutil
import pytest

import rolleval
from rolleval import InputError
from rolleval.config import ServerOptions
from rolleval.models import likelihood_client, shared_text
from rolleval.models.identity import identify
from rolleval.models.local import backends
from rolleval.models.local.sizing import visible_gpus
from rolleval.pipeline import prepare
from testkit.endpoint import error
from testkit.environment import VLLM_ON_A_CPU
from tests.models.plain_model import PlainModel
from tests.support import (
    FULL,
    ROOT,
    finish,
    is_gone,
    mera_rows,
    missing_program,
    samples_of,
    start,
    wait_until,
    write_jsonl,
    write_mera,
)

pytestmark = pytest.mark.slow


@pytest.mark.longest
def test_real_vllm_goes_through_the_pipeline_streams_and_survives_a_kill(prefect, snapshot, store, tmp_path):
    program = shutil.which(ROOT / ".tools/vllm/bin/vllm") or missing_program("vLLM's CPU build (.ci/install-tools)")
    process = start(
        *("run", "--model", snapshot, "--server-command", program, "--server-args", "--enforce-eager"),
        *("--dtype", "float32", "--datasets", "sample", "--limit", 2, "--constrain", "--concurrency", 2),
        *("--store", store, "--json"),
        env={"HF_HUB_OFFLINE": "1", **VLLM_ON_A_CPU},
    )
    wait_until(lambda: list(store.glob("answers/**/*.parquet")) or process.poll() is not None, timeout=600)
    children = psutil.Process(process.pid).children(recursive=True)
    server = [child for child in children if "serve" in child.cmdline()][-1]
    # vLLM is slow to start, so the streamed runs borrow this server while its own run stands still.
    process.send_signal(signal.SIGSTOP)
    try:
        port = value_of("--port", {"arguments": server.cmdline()})
        url, api_key = f"http://127.0.0.1:{port}/v1", server.environ()["VLLM_API_KEY"]
        check_that_a_stream_changes_nothing({"model": "local", "api_url": url, "api_key": api_key}, tmp_path)
        check_that_likelihoods_are_those_of_transformers(
            {"model": "local", "api_url": url, "api_key": api_key}, snapshot, tmp_path
        )
        check_that_shared_text_is_read_once({"model": "local", "api_url": url, "api_key": api_key}, tmp_path)
    finally:
        next(child for child in children if "EngineCore" in child.name()).kill()
        process.send_signal(signal.SIGCONT)
    done = finish(process, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Backend: vllm" in done.stderr
    assert re.search("restart 1 of 3.*engine's process had ended without an error", done.stderr, re.S), done.stderr
    result = json.loads(done.stdout)
    assert [(figures["rows"], figures["answered"]) for figures in result["benchmarks"].values()] == [
        (12, 12),
        (2, 2),
        (2, 2),
    ]
    assert result["constrained"]
    assert result["billed"]["answers"] == 16
    assert all(map(is_gone, children))


def check_that_likelihoods_are_those_of_transformers(endpoint, snapshot, folder):
    reference = PlainModel(snapshot)
    usual = {"datasets": ["sample_arxivrollbench"], "subsets": "*_cs_*", "limit": 1, "store": folder / "likelihoods"}
    for changes in ({"method": "text"}, {"method": "letters"}, {"method": "letters", "completions": True}):
        reference.check(rolleval.run(rolleval.RunConfig(**endpoint, **usual, **changes)))
    cyrillic = write_mera(folder / "rubin", rows=mera_rows("rubin")[:1]) | {"store": folder / "likelihoods"}
    (sample,) = samples_of(rolleval.run(rolleval.RunConfig(**endpoint, **cyrillic, method="letters")))
    assert json.loads(sample["option_logprobs"]) == pytest.approx(reference.of_letters(sample, False), abs=0.01)
    # Without the route for tokens, this server is taken for any other API, and lists its 20 likeliest.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(likelihood_client, "_TOKENIZE", "/absent")
        listed = rolleval.run(rolleval.RunConfig(**endpoint, **usual, method="letters", fresh=True))
    for sample in samples_of(listed):
        expected = reference.of_letters(sample, is_bare=False)[sample["answer"]]
        assert json.loads(sample["option_logprobs"])[sample["answer"]] == pytest.approx(expected, abs=0.1)


def check_that_shared_text_is_read_once(endpoint, folder):
    address = endpoint["api_url"].removesuffix("/v1")
    for route in ("/rolleval/tokenize", "/rolleval/score"):
        assert httpx2.post(address + route, json={}).status_code == 401

    def cached_tokens():
        metrics = httpx2.get(f"{address}/metrics", headers={"Authorization": f"Bearer {endpoint['api_key']}"}).text
        return float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", metrics, re.M)[1])

    def logprobs(**changes):
        result = rolleval.run(rolleval.RunConfig(**endpoint, **usual, **changes))
        return [value for sample in samples_of(result) for value in json.loads(sample["option_logprobs"]).values()]

    story = "The old ferry crosses the river twice a day, and in winter only once. " * 9
    options = ["by ferry", "by ferry or on foot"]
    rows = [{"question": f"{story}How does guest {n} cross?", "options": options, "answer": "A"} for n in range(5)]
    data = {"ferry": write_jsonl(folder / "ferry.jsonl", rows)}
    usual = {"datasets": ["ferry"], "data": data, "method": "text", "store": folder / "shared"}
    before = cached_tokens()
    quick = logprobs()
    # Of the ten texts, the last four belong to rows after the check, and only the very first finds nothing cached.
    assert cached_tokens() - before >= 9 * 128
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_text, "_OWN_ROUTE", "/absent")
        patch.setattr(likelihood_client, "_TOKENIZE_ROW", "/absent")
        assert quick == pytest.approx(logprobs(fresh=True), abs=0.001)


def check_that_a_stream_changes_nothing(endpoint, folder):
    usual = {"datasets": ["sample"], "limit": 1, "max_tokens": 8, "concurrency": 1}
    whole, streamed = (
        rolleval.run(rolleval.RunConfig(**endpoint, **usual, stream=streams, store=folder / f"stream-{streams}"))
        for streams in (False, True)
    )

    def replies(result):
        return [(sample["reply"], sample["finish_reason"]) for sample in samples_of(result)]

    assert (streamed.complete, streamed.asked, streamed.retries) == (True, 8, 0)
    assert (streamed.benchmarks, streamed.usage, replies(streamed)) == (whole.benchmarks, whole.usage, replies(whole))
    assert streamed.usage.completion_tokens >= 8


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    def show(count):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\n" + "".join(f"echo 'GPU {n}: H100 (UUID: GPU-{n})'\n" for n in range(count)))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    show(0)
    return show


def value_of(flag, started):
    return started["arguments"][started["arguments"].index(flag) + 1] if flag in started["arguments"] else None


def test_one_server_a_run_fills_the_gpus(evaluate, vllm, gpus, monkeypatch):
    gpus(8)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-the-local-server")
    result = evaluate(**vllm.settings, tensor_parallel=2, server_args="--kv-cache-dtype fp8", max_tokens=100)
    (started,) = vllm.starts()
    assert result.benchmarks[FULL].answered == 60
    flags = ("--tensor-parallel-size", "--data-parallel-size", "--host", "--generation-config", "--kv-cache-dtype")
    assert [value_of(flag, started) for flag in flags] == ["2", "4", "127.0.0.1", "vllm", "fp8"]
    assert value_of("--max-model-len", started) == "auto"
    assert not started["environment"].keys() & {"VLLM_SERVER_DEV_MODE", "VLLM_BATCH_INVARIANT"}
    assert started["arguments"].count("rolleval_key_guard.KeyGuard") == 1
    assert "--trust-remote-code" not in started["arguments"]
    assert len(key := started["environment"]["VLLM_API_KEY"]) > 20
    assert key not in " ".join(started["arguments"])
    assert "OPENAI_API_KEY" not in started["environment"]
    assert not psutil.pid_exists(started["pid"])

    evaluate(**vllm.settings, trust_remote_code=True, deterministic=True, server_args="-pp 4", limit=1)
    second = vllm.starts()[1]
    assert (value_of("--data-parallel-size", second), "--trust-remote-code" in second["arguments"]) == ("2", True)
    assert second["environment"]["VLLM_BATCH_INVARIANT"] == "1"
    with pytest.raises(InputError, match="needs 16 GPUs, and only 8"):
        evaluate(**vllm.settings, tensor_parallel=16)


def test_stored_answers_of_unchecked_weights_are_reused_after_one_start(evaluate, vllm, store):
    evaluate(**vllm.settings, limit=1)
    (mark,) = store.glob("answers/*/weights-loaded")
    mark.unlink()
    assert [evaluate(**vllm.settings, limit=1).reused for _ in range(2)] == [3, 3]
    assert len(vllm.starts()) == 2


def test_a_longrope_model_always_has_its_long_factors(evaluate, vllm, folder, store):
    rope = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 131072, **rope}))
    results = [evaluate(**vllm.settings, limit=1, max_tokens=tokens) for tokens in (16, 8192)]
    assert [value_of("--max-model-len", started) for started in vllm.starts()] == ["32768", "32768"]
    manifests = [json.loads((store / "runs" / result.run_id / "manifest.json").read_text()) for result in results]
    assert [manifest["model"]["identity"].get("rope") for manifest in manifests] == ["long", None]


def test_a_new_model_loads_while_rows_are_pinned_and_a_broken_row_ends_it(evaluate, vllm, monkeypatch):
    def broken(*_):
        wait_until(vllm.starts)
        raise InputError("a broken row")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="a broken row"):
        patch.setattr(prepare, "resolve", broken)
        evaluate(**vllm.settings)
    assert not psutil.pid_exists(vllm.starts()[0]["pid"])
    assert [evaluate(**vllm.settings).asked for _ in range(2)] == [60, 0]
    assert len(vllm.starts()) == 2


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"peft_type": "LORA", "base_model_name_or_path": "./gone"}, "names a base model that cannot be found"),
        ({"peft_type": "IA3", "base_model_name_or_path": "model"}, "not that of a LoRA adapter"),
    ],
)
def test_an_adapter_is_known_by_itself_and_its_base(folder, tmp_path, config, words):
    def identity():
        return identify(str(adapter), None, None, ServerOptions()).folder

    (adapter := tmp_path / "out" / "adapter").mkdir(parents=True)
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 8, "base_model_name_or_path": "model"}')
    seen = {identify(str(folder), None, None, ServerOptions()).folder, identity()}
    for path in (adapter / "adapter_model.safetensors", folder / "model.safetensors"):
        path.write_text("new")
        seen.add(identity())
    assert len(seen) == 4
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=words):
        identity()


@pytest.mark.parametrize(("chosen", "count"), [(None, 4), ("", 0), ("1,3", 2), ("0,-1,2", 1), ("GPU-a,7", 1)])
def test_visible_gpus(gpus, monkeypatch, chosen, count):
    gpus(4)
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert visible_gpus() == count


@pytest.mark.parametrize(
    ("count", "program", "backend"), [(1, "vllm", "vllm"), (0, "vllm", "transformers"), (1, None, "transformers")]
)
def test_auto_takes_vllm_where_it_is_installed_and_a_gpu_is_visible(gpus, monkeypatch, caplog, count, program, backend):
    gpus(count)
    monkeypatch.setattr(backends, "_installed_vllm", lambda: program)
    with caplog.at_level("INFO", "rolleval"):
        assert backends.choose_backend(ServerOptions()).backend == backend
    assert f"Backend: {backend} (" in caplog.text


def test_what_changes_answers_changes_the_identity(folder, tmp_path):
    def identity(**options):
        return identify(str(folder), None, None, ServerOptions(**{"backend": "vllm", **options})).folder

    template = tmp_path / "chat.jinja"
    template.write_text("one")
    first_template = identity(server_args=f"--chat-template {template}")
    template.write_text("two")
    others = [
        identity(backend="transformers"),
        identity(server_args="-q fp8"),
        identity(deterministic=True),
        identity(server_args="--some-new-option"),
        identity(server_args=f"--chat-template {template}"),
    ]
    assert len({identity(), first_template, *others}) == 7
    assert identity(server_args="--quantization=fp8") == others[1]
    assert identity(server_args="--gpu_memory_utilization 0.5 --enforce-eager -pp 2", tensor_parallel=2) == identity()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"server_args": "--host 0.0.0.0"}, "must not hold --host"),
        ({"server_args": "--hf_tok=x"}, "set HF_TOKEN"),
        ({"server_args": "--trust-remote-code"}, "use rolleval's --trust-remote-code"),
        ({"server_args": "--seed 'x"}, "cannot be split"),
        ({"server_command": "/no/vllm"}, "there is no program '/no/vllm'"),
        ({"server_command": None, "backend": "transformers", "constrain": True}, "--constrain needs --backend vllm"),
    ],
)
def test_bad_server_settings(evaluate, vllm, change, message):
    with pytest.raises(InputError, match=message):
        evaluate(**vllm.settings | change)


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB", "raise --tensor-parallel"),
        ("OSError: You are trying to access a gated repo.", "set HF_TOKEN"),
        ("Please pass the argument `trust_remote_code=True` to allow custom code", "add --trust-remote-code"),
        ("(EngineCore pid=1) KeyError: 'something new'", "exited with status 1"),
    ],
)
def test_a_failed_start_shows_its_cause(evaluate, vllm, monkeypatch, cause, advice):
    monkeypatch.setenv(
        "STAND_IN_LOG", f"{cause}\nRuntimeError: Engine core initialization failed. See root cause above."
    )
    with pytest.raises(InputError, match=re.escape(cause.removeprefix("(EngineCore pid=1) "))) as refusal:
        evaluate(**vllm.settings)
    assert advice in str(refusal.value)


def test_restarts_are_bounded_and_lose_no_answer(evaluate, vllm, monkeypatch, store):
    monkeypatch.setenv("STAND_IN_DIE_AFTER", "10")
    stopped = evaluate(**vllm.settings, concurrency=1)
    assert (len(vllm.starts()), stopped.benchmarks[FULL].answered) == (4, 40)
    assert "died 4 times" in stopped.stopped
    assert rolleval.resume(store=store).benchmarks[FULL].answered == 60


def test_completions_are_other_answers_and_a_missing_template_points_to_them(evaluate, endpoint):
    calls = []

    def base_model(call):
        calls.append(call)
        return error(400, "Default chat template is no longer allowed.") if "messages" in call.body else None

    chat = evaluate(model="both")
    endpoint.behaviour = base_model
    with pytest.raises(InputError, match="add --completions"):
        evaluate()
    result = evaluate(model="both", completions=True, bare_prompt=True)
    assert (result.asked, result.completions, result.benchmarks) == (60, True, chat.benchmarks)
    assert calls[-1].request.path == "/v1/completions"
    assert calls[-1].body == {"model": "both", "prompt": calls[-1].prompt, "temperature": 0, "max_tokens": 8192}


def test_constrain_offers_each_rows_own_answers_and_is_shown(evaluate, endpoint, cli, store):
    sample = {"datasets": ["sample"], "data": {}}
    evaluate(**sample)
    calls = []
    endpoint.behaviour = calls.append
    result = evaluate(**sample, constrain=True)
    choices = {call.prompt: call.body["structured_outputs"]["choice"] for call in calls}
    assert len(choices) == 30

    def offered(words):
        return next(choice for prompt, choice in choices.items() if words in prompt)

    assert offered("ArxivRollBench") == ["ANSWER: A", "ANSWER: B", "ANSWER: C", "ANSWER: D"]
    assert (len(offered("Бегун")), len(offered("Бревно"))) == (15, 511)
    assert "Ответ: Е; Ё; Ж" in offered("Бревно")
    assert json.loads((store / "runs" / result.run_id / "manifest.json").read_text())["settings"]["constrain"]
    assert "constrained" in cli("show", "latest", "--store", store).stdout
    assert cli("runs", "--store", store).stdout.count("constrained") == 1


def test_prompts_that_start_alike_are_sent_together(evaluate, endpoint):
    prompts = []
    endpoint.behaviour = lambda call: prompts.append(call.prompt)
    evaluate(subsets=["2024b_cs_s"], concurrency=1)
    assert prompts == sorted(prompts)
