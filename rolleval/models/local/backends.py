"""The servers that rolleval can start: how each is started, and how a running one is given another checkpoint."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rolleval.config import ServerOptions
from rolleval.errors import InputError, install_hint
from rolleval.models.local.server_args import count_in, options_of, split_words
from rolleval.models.local.shape import Shape, shape_of
from rolleval.models.local.sizing import Cards, Layout, gpu_gibibytes, layout_for, sizing_for, visible_gpus
from rolleval.models.local.tensors import EMBEDDING_LAYERS, adapted_layers, tensors_in
from rolleval.models.local.vllm_weight_check import refusal_before_loading
from rolleval.models.local.weights import (
    changes_its_base,
    digest_without_weights,
    long_rope_context,
    model_config,
    tokenizer_digest,
)
from rolleval.models.model import Model
from rolleval.processes.children import HOST
from rolleval.processes.runtime import usable_cores
from rolleval.store.manifest import Adapter, Weights, digest_of
from rolleval.text import counted

log = logging.getLogger(__name__)

SERVER_KEY_VARIABLE = "ROLLEVAL_SERVER_KEY"
BASE_NAME = "local"
"""The name under which vLLM serves a model, or an adapter's base."""
SAMPLING_FIELDS = ("top_p", "top_k", "min_p", "repetition_penalty")
"""The CPU server hands these fields of a request on to transformers."""

_REQUESTS_ON_A_CPU = 64
# Ctrl-C waits for the requests in flight, so there are only as many as fill a batch.
_REQUESTS_IN_BATCHES = {"generate": 32, "letters": 16, "text": 16}
_FIELDS_ON_A_CPU = ("chat_template_kwargs", "stop", "seed", *SAMPLING_FIELDS)
# The last one is the outermost, so the guard covers the others' routes too.
_MIDDLEWARE = (
    "rolleval_architecture.ArchitectureRoute",
    "rolleval_text_routes.TextRoutes",
    "rolleval_key_guard.KeyGuard",
)
# glibc would hand each large tensor back to the system, and fetching it anew takes a third of a pass's time.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_TEXT_BLOCK_TOKENS_ON_A_CPU = 32
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

Call = tuple[str, dict[str, Any]]
"""A route of a server, and the JSON to post to it."""


@dataclass(frozen=True)
class Launch:
    title: str
    command: list[str]
    """The command lacks the port, which is added at the start."""
    served_model: str
    concurrency: int
    key_variable: str
    """The variable from which the server takes its API key."""
    environment: dict[str, str] = field(default_factory=dict)
    swap_digest: str | None = None
    """A digest of all but the checkpoint. A running server can take over another launch that has the same one."""


def choose_backend(server: ServerOptions, *, ray: str | None = None, constrain: bool = False) -> ServerOptions:
    """Settle the backend `auto` once, so that a resume on another machine keeps the same one."""
    backend = server.backend
    if backend == "auto":
        if server.server_command:
            backend = "vllm"
            reason = "--server-command is given"
        elif ray not in (None, "local"):
            backend = "vllm"
            reason = "the model runs on a Ray cluster"
        elif not visible_gpus():
            backend = "transformers"
            reason = "no NVIDIA GPU is visible"
        elif not _installed_vllm():
            backend = "transformers"
            reason = "vLLM is not installed; it would be far faster on this GPU"
        else:
            backend = "vllm"
            reason = "it is installed and a GPU is visible"
        log.info("Backend: %s (%s).", backend, reason)
    if backend == "transformers":
        for flag, is_given in (
            ("--constrain", constrain),
            ("--tensor-parallel", (server.tensor_parallel or 1) > 1),
            ("--server-command", server.server_command),
            ("--server-args", server.server_args),
            ("--deterministic", server.deterministic),
        ):
            if is_given:
                raise InputError(f"{flag} needs --backend vllm")
    return server.model_copy(update={"backend": backend})


def launch_for(model: Model, weights: Weights, *, may_swap: bool) -> Launch:
    """Describe a model's server. With `may_swap`, it gets the routes by which it takes other checkpoints."""
    server = model.server
    shared = ["--host", HOST, "--dtype", server.dtype, *(["--trust-remote-code"] if server.trust_remote_code else [])]
    # The user's arguments come last, so that they override our defaults.
    arguments = [*shared, *split_words(server.server_args, "--server-args")]
    # Quantising changes the weights as they load, which a swap is not known to repeat.
    is_quantised = "--quantization" in options_of(server.server_args)
    if not weights.adapter:
        may_swap &= weights.in_folder and not is_quantised
    elif server.backend != "vllm":
        may_swap &= not changes_its_base(weights.adapter)
    swap_digest = _swap_digest(model, weights) if may_swap else None
    return (_vllm if server.backend == "vllm" else _transformers)(model, weights, arguments, swap_digest)


def swap_calls(running: Launch, weights: Weights) -> Sequence[Call]:
    """List the calls that give a running server these weights, whose swap digest must be the same as its own."""
    if weights.adapter:
        wanted = {"lora_name": _served_name(weights), "lora_path": weights.adapter.location}
        return [("/v1/unload_lora_adapter", {"lora_name": running.served_model}), ("/v1/load_lora_adapter", wanted)]
    reload = {"method": "reload_weights", "kwargs": {"weights_path": weights.location}}
    return [("/collective_rpc", reload), ("/reset_prefix_cache", {})]


def _swap_digest(model: Model, weights: Weights) -> str:
    adapter = weights.adapter
    if adapter:
        shape = [_lora_rank(weights), adapter.modules, adapted_layers(tensors_in(Path(adapter.location)))]
        fixed: list[object] = [weights.location, weights.revision, shape, tokenizer_digest(Path(adapter.location))]
    else:
        # A swap would keep the last checkpoint's values for any tensor that this one lacks.
        fixed = [digest_without_weights(Path(weights.location)), tensors_in(Path(weights.location))]
    return digest_of([model.server.model_dump(), model.settings.method, *fixed])


def _served_name(weights: Weights) -> str:
    # vLLM's prefix cache tells adapters apart by their names.
    return f"adapter-{weights.adapter.revision[:12]}" if weights.adapter else BASE_NAME


def _lora_rank(weights: Weights) -> int | None:
    adapter = weights.adapter
    if not adapter:
        return None
    return next((rank for rank in _LORA_RANKS if rank >= adapter.rank), adapter.rank)


def _weight_options(weights: Weights) -> dict[str, object]:
    """Return the options, of vLLM and of the batched server alike, that say what to load."""
    adapter = weights.adapter
    tokenizer = adapter.location if adapter and Path(adapter.location, "tokenizer_config.json").exists() else None
    return {
        "--revision": None if weights.in_folder else weights.revision,
        "--tokenizer": tokenizer,
        "--lora-modules": adapter and f"{_served_name(weights)}={adapter.location}",
    }


def _as_words(options: dict[str, object]) -> list[str]:
    words = []
    for flag, value in options.items():
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, str(value)]
    return words


def _lora_targets(adapter: Adapter, method: str) -> list[str]:
    """Name an adapter's layers to vLLM, where its own choice would be wrong.

    Some versions skip the embeddings unless they are named. Others prepare the output layer for any adapter, which
    then fails on a prompt's log-probabilities.
    """
    layers = sorted({*adapter.modules, *adapted_layers(tensors_in(Path(adapter.location)))})
    if not layers or not (method == "text" or set(layers) & set(EMBEDDING_LAYERS)):
        return []
    # vLLM knows the layers inside a mixture of experts only by their common name.
    return ["--lora-target-modules", *layers, "experts"]


def _vllm(model: Model, weights: Weights, arguments: list[str], swap_digest: str | None) -> Launch:
    server = model.server
    program = _vllm_program(server)
    refusal = refusal_before_loading(weights, model.settings.method)
    if refusal:
        raise InputError(f"{model.record.name} could not be loaded. {refusal}")
    given = options_of(server.server_args)
    shape = shape_of(weights, server)
    defaults = _weight_options(weights) | {
        "--served-model-name": BASE_NAME,
        "--generation-config": "vllm",
        # vLLM then takes as much of the context as fits. No row has a say in that, so its compile cache stays valid.
        "--max-model-len": long_rope_context(model_config(weights)) or "auto",
        # No row has an image, and a vision tower would take memory and raise the least size of a batch.
        "--language-model-only": shape.is_multimodal,
        "--enable-lora": bool(weights.adapter),
        "--max-lora-rank": _lora_rank(weights),
    }
    if not (defaults["--tokenizer"] or "--tokenizer" in given):
        defaults["--tokenizer-revision"] = defaults["--revision"]
    placement = _on_gpus(model, shape) if visible_gpus() else _without_gpus(model)
    defaults |= placement.options
    environment = _vllm_environment(server, Path(program[0]))
    # vLLM's own key leaves routes such as /tokenize and /invocations open to anyone on the machine.
    for middleware in _MIDDLEWARE:
        arguments = [*arguments, "--middleware", middleware]
    if weights.adapter:
        arguments = [*_lora_targets(weights.adapter, model.settings.method), *arguments]
    if swap_digest and weights.adapter and (count_in(given, "--api-server-count") or 1) > 1:
        swap_digest = None
    if swap_digest:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING" if weights.adapter else "VLLM_SERVER_DEV_MODE"] = "1"
        # Each front end would have to be told of an adapter, so vLLM allows only one.
        defaults |= {"--api-server-count": 1} if weights.adapter else {}
    overridden = {flag.replace("--no-", "--", 1) for flag in given}
    options = _as_words({flag: value for flag, value in defaults.items() if flag not in overridden})
    return Launch(
        title=placement.title,
        command=[*program, "serve", weights.location, *options, *arguments],
        served_model=_served_name(weights),
        concurrency=placement.concurrency,
        key_variable="VLLM_API_KEY",
        environment=environment,
        swap_digest=swap_digest,
    )


def _vllm_program(server: ServerOptions) -> list[str]:
    """Return the words that come before `serve` in vLLM's command."""
    program = split_words(server.server_command, "--server-command") or [_installed_vllm() or ""]
    found = shutil.which(os.path.expanduser(program[0]))  # noqa: PTH111
    if found:
        return [found, *program[1 : -1 if program[-1] == "serve" else None]]
    if server.server_command:
        raise InputError(f"--server-command: there is no program {program[0]!r}")
    raise InputError(f"vLLM is not installed. {install_hint('vllm')}, or name another one with --server-command.")


def _vllm_environment(server: ServerOptions, program: Path) -> dict[str, str]:
    modules = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("guard"))]
    # vLLM turns FlashInfer off unless it finds `ninja`, which is installed beside it.
    programs = [os.environ.get("PATH"), str(program.parent.absolute()), str(program.resolve().parent)]
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": HOST,
        # vLLM would otherwise make a reply of NaN, which passes for a wrong answer.
        "VLLM_RAISE_ON_LOGIT_NANS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, modules)),
        "PATH": os.pathsep.join(dict.fromkeys(filter(None, programs))),
    }
    if server.deterministic:
        environment["VLLM_BATCH_INVARIANT"] = "1"
    return environment


class _Placement(NamedTuple):
    """The part of vLLM's launch that depends on the machine."""

    title: str
    options: dict[str, object]
    concurrency: int


def _on_gpus(model: Model, shape: Shape) -> _Placement:
    cards = Cards(visible_gpus(), gpu_gibibytes())
    layout = layout_for(shape, cards, model.server)
    if layout.gpus < cards.gpus:
        log.warning("Only %d of the %d GPUs will be used.", layout.gpus, cards.gpus)
    sizing = sizing_for(shape, layout, cards.gibibytes, usable_cores(), model.settings.method)
    options = _layout_options(layout)
    if sizing.api_servers != layout.replicas:
        options["--api-server-count"] = sizing.api_servers
    options["--max-num-batched-tokens"] = sizing.batched_tokens
    options["--max-num-seqs"] = sizing.sequences
    # vLLM refuses more sequences than tokens in a batch.
    users_tokens = "".join(options_of(model.server.server_args).get("--max-num-batched-tokens", []))
    if sizing.sequences and users_tokens.isdecimal():
        options["--max-num-seqs"] = min(sizing.sequences, int(users_tokens))
    title = f"vLLM with {counted(layout.replicas, 'replica')} of {counted(layout.gpus_a_replica, 'GPU')}"
    return _Placement(title, options, sizing.requests)


def _without_gpus(model: Model) -> _Placement:
    """Place a vLLM that runs on a CPU, or on devices that `nvidia-smi` does not show."""
    options = _layout_options(Layout(tensor=model.server.tensor_parallel or 1))
    if model.settings.method == "text":
        # The prefix cache shares only whole blocks, and the CPU build's own are half of a prompt with five shots.
        options["--block-size"] = _TEXT_BLOCK_TOKENS_ON_A_CPU
    return _Placement("vLLM", options, _REQUESTS_ON_A_CPU)


def _layout_options(layout: Layout) -> dict[str, object]:
    sizes = {
        "--tensor-parallel-size": layout.tensor,
        "--pipeline-parallel-size": layout.pipeline,
        "--data-parallel-size": layout.replicas,
    }
    options: dict[str, object] = {flag: size for flag, size in sizes.items() if size > 1}
    return options | {"--enable-expert-parallel": layout.has_whole_experts}


def _transformers(model: Model, weights: Weights, arguments: list[str], swap_digest: str | None) -> Launch:
    modules = ["transformers", "torch", "accelerate"]
    if weights.adapter:
        modules.append("peft")
    if not all(find_spec(module) for module in modules):
        raise InputError(
            f"a local model needs the extra `cpu`, or `vllm` for a GPU. {install_hint('cpu')}\n"
            "For a model behind an API, add --api-url."
        )
    if model.server.server_args:
        raise InputError("--server-args needs --backend vllm")
    method = model.settings.method
    # Under the other methods no reply is written, so a field for sampling changes nothing.
    unknown = [name for name in model.settings.extra_body if name not in _FIELDS_ON_A_CPU]
    if unknown and method == "generate":
        raise InputError(
            f"{model.flag('extra_body')}: {unknown[0]} needs --backend vllm. "
            f"The backend transformers takes {', '.join(_FIELDS_ON_A_CPU)}."
        )
    name = weights.location if weights.in_folder else f"{weights.location}@{weights.revision}"
    program = [sys.executable, "-m", "rolleval.models.local.cpu_server", weights.location]
    return Launch(
        title="transformers",
        command=[*program, *_as_words(_weight_options(weights)), *arguments],
        served_model=_served_name(weights) if weights.adapter else name,
        concurrency=_REQUESTS_IN_BATCHES[method],
        key_variable=SERVER_KEY_VARIABLE,
        environment=_KEEPING_MEMORY,
        swap_digest=swap_digest,
    )


def _installed_vllm() -> str | None:
    """Find vLLM's program. vLLM is never imported: its dependencies clash with Prefect's, so it may live elsewhere."""
    return shutil.which("vllm", path=str(Path(sys.executable).parent)) or shutil.which("vllm")
