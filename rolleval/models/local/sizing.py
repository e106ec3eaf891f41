"""Find the GPUs without importing a framework, and size vLLM's front ends and batches so that they never wait.

docs/local-models.md has the figures.
"""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from rolleval.results import Method

# An H100 reads 78 rows a second with an 8B model, and a front end passes about 330. Smaller cards are taken to do half.
_PARAMETER_ROWS_A_SECOND = 78 * 8e9
_ROWS_A_FRONT_END = 330
_LARGE_CARD_GIBIBYTES = 70
_SMALL_MODEL_PARAMETERS = 3e9
_REQUESTS_A_FRONT_END = 512
_MOST_REQUESTS_A_REPLICA = 2048
_MOST_REQUESTS = 4096
_MOST_FRONT_ENDS = 16


def visible_gpus() -> int:
    return len(_visible())


def gpu_gibibytes() -> float:
    """Return the memory of the smallest visible GPU or MIG slice, or 0 if it is unknown."""
    devices = _visible()
    profile = re.search(r"MIG \S*?(\d+)gb", devices[0]) if devices else None
    if profile:
        return float(profile[1])
    query = _nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits")
    sizes = {f"GPU {number}": int(line) / 1024 for number, line in enumerate(query) if line.isdecimal()}
    return min((sizes.get(device.partition(":")[0], 0) for device in devices), default=0)


def _visible() -> list[str]:
    """Return the line that `nvidia-smi -L` has for each device that CUDA would see."""
    lines = _nvidia_smi("-L")
    gpus = [line for line in lines if line.startswith("GPU ")]
    slices = [line for line in lines if line.startswith("MIG ")]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Slices cannot work together, so a process uses only one, and then no whole GPU beside it.
    if chosen is None or not gpus:
        return slices[:1] or gpus
    devices = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.startswith("MIG-"):
            return [next((line for line in slices if entry in line), entry)]
        if entry.startswith("GPU-"):
            devices.append(next((line for line in gpus if entry in line), entry))
        elif entry.isdecimal() and int(entry) < len(gpus):
            devices.append(gpus[int(entry)])
        else:
            # CUDA stops reading the variable at the first entry that names no device, such as -1.
            break
    following = (lines[lines.index(device) + 1 :][:1] for device in devices if device in lines)
    return next((line for line in following if line and line[0] in slices), devices)


def _nvidia_smi(*arguments: str) -> list[str]:
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    try:
        output = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in output.splitlines()]


class Sizing(NamedTuple):
    api_servers: int
    batched_tokens: int
    sequences: int
    requests: int


class Machine(NamedTuple):
    cores: int
    gpu_gibibytes: float
    replicas: int
    gpus_a_replica: int = 1


def sizing_for(machine: Machine, parameters: float, method: Method) -> Sizing:
    is_large_card = machine.gpu_gibibytes >= _LARGE_CARD_GIBIBYTES
    is_small_model = parameters < _SMALL_MODEL_PARAMETERS
    gpus = machine.replicas * machine.gpus_a_replica
    rows_a_second = gpus * _PARAMETER_ROWS_A_SECOND / parameters / (1 if is_large_card else 2)
    # Each GPU's worker spins on a core, rolleval takes two, and a front end has a thread for its tokenizer.
    room = min(_MOST_FRONT_ENDS, (machine.cores - gpus - 2) // 2)
    # A front end that is only half busy keeps its queue short. vLLM's own choice is one for each replica.
    api_servers = max(1, min(max(math.ceil(2 * rows_a_second / _ROWS_A_FRONT_END), machine.replicas), room))
    batched_tokens = 16384 if is_large_card else 8192
    if is_small_model:
        batched_tokens *= 2
    if method == "text" or machine.gpu_gibibytes < 20:
        # The log-probabilities of a prompt take a row of the vocabulary's size for each token of a batch.
        batched_tokens = 8192 if is_large_card else 2048
    a_replica = min(_MOST_REQUESTS_A_REPLICA, _REQUESTS_A_FRONT_END * math.ceil(api_servers / machine.replicas))
    # Under `text`, one request holds about four prompts.
    requests = min(_MOST_REQUESTS, a_replica * machine.replicas // (2 if method == "text" else 1))
    return Sizing(api_servers, batched_tokens, 1024 if is_large_card else 256, requests)


def parameters_of(config: Mapping[str, Any]) -> float:
    """Estimate from a `config.json` the parameters that a token passes. An unknown shape counts as 8B."""
    try:
        width = int(config["hidden_size"])
        layers = int(config["num_hidden_layers"])
        inner = int(config.get("intermediate_size") or 4 * width)
        return max(1, layers * width * (2.5 * width + 3 * inner) + width * int(config.get("vocab_size", 0)))
    except (KeyError, TypeError, ValueError):
        return 8e9
