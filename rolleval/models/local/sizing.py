"""Find the GPUs without importing a framework, spread a model over them, and size vLLM's front ends and batches.

tests/models/test_sizing.py has the table of what today's models get on each machine.
"""

import logging
import math
import os
import re
import shutil
import subprocess
from typing import NamedTuple

from rolleval.config import ServerOptions
from rolleval.errors import InputError
from rolleval.models.local.server_args import count_in, options_of
from rolleval.models.local.shape import Shape
from rolleval.results import Method
from rolleval.text import counted

log = logging.getLogger(__name__)

# With up to this share of a card for the weights, the cache holds enough rows to keep the card busy.
_ROOMY_SHARE = 0.7
# With more than this share, next to nothing is left for the cache.
_TIGHT_SHARE = 0.87
# vLLM takes about this share of a card for the weights, the activations and the cache together.
_USABLE_SHARE = 0.9
_ACTIVATION_GIBIBYTES = 4
_TENSOR_SIZES = (1, 2, 4, 8, 16)
# With one of these flags, the weights need not all be in this machine's GPUs at the size that we know.
_CHANGES_MEMORY = re.compile(r"offload|quantization|load-format|hf-overrides|nnodes|executor-backend")

# An H100 reads 78 rows a second with an 8B model, and a front end passes about 330. Smaller cards are taken to do half.
_PARAMETER_ROWS_A_SECOND = 78 * 8e9
_ROWS_A_FRONT_END = 330
_LARGE_CARD_GIBIBYTES = 70
_SMALL_CARD_GIBIBYTES = 20
_SMALL_MODEL_PARAMETERS = 3e9
_REQUESTS_A_FRONT_END = 512
_MOST_REQUESTS_A_REPLICA = 2048
_MOST_REQUESTS = 4096
_MOST_FRONT_ENDS = 16
# A block of a hybrid model's cache has about 50 MiB at 27B parameters.
_STATES_A_GIBIBYTE = 16
_SEQUENCE_COUNTS = (16, 32, 64, 128, 256)


def visible_gpus() -> int:
    return len(_visible())


def gpu_gibibytes() -> float:
    """Return the memory of the smallest visible GPU or MIG slice, or 0 if it is unknown."""
    devices = _visible()
    profile = re.search(r"MIG \S*?(\d+)gb", devices[0]) if devices else None
    if profile:
        return float(profile[1])
    sizes = _gibibytes_by_gpu()
    return min((sizes.get(device.partition(":")[0], 0) for device in devices), default=0)


def installed_gpu_gibibytes() -> float:
    """Return the memory of this machine's smallest GPU, even if it is hidden from this process, or 0."""
    return min(_gibibytes_by_gpu().values(), default=0)


def _gibibytes_by_gpu() -> dict[str, float]:
    query = _nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits")
    return {f"GPU {number}": int(line) / 1024 for number, line in enumerate(query) if line.isdecimal()}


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


class Cards(NamedTuple):
    gpus: int
    gibibytes: float
    """The memory of each, or 0 if it is unknown."""

    def __str__(self) -> str:
        return f"{counted(self.gpus, 'GPU')} of {self.gibibytes:.0f} GiB"


class Layout(NamedTuple):
    """The sizes of vLLM's tensor, pipeline and data parallelism, and whether each GPU holds whole experts."""

    tensor: int = 1
    pipeline: int = 1
    replicas: int = 1
    has_whole_experts: bool = False

    @property
    def gpus_a_replica(self) -> int:
        return self.tensor * self.pipeline

    @property
    def gpus(self) -> int:
        return self.gpus_a_replica * self.replicas


def layout_for(shape: Shape, cards: Cards, server: ServerOptions) -> Layout:
    """Spread a model over a machine's GPUs, within what the user has fixed. Refuses weights that cannot fit.

    A replica gets the fewest GPUs that leave room for its cache, since replicas need not wait for each other.
    """
    layouts = _possible_layouts(shape, cards.gpus, server)
    if not (shape.gibibytes and cards.gibibytes):
        return layouts[0]

    def share(layout: Layout) -> float:
        return shape.gibibytes / layout.gpus_a_replica / cards.gibibytes

    # A pipeline leaves its GPUs idle in turn, so it is only for weights that tensor parallelism cannot hold.
    plain = [layout for layout in layouts if layout.pipeline == layouts[0].pipeline]
    for candidates in (plain, layouts):
        roomy = [layout for layout in candidates if share(layout) <= _ROOMY_SHARE]
        chosen = roomy[0] if roomy else min(candidates, key=share)
        if share(chosen) <= _TIGHT_SHARE:
            return chosen
    if any(map(_CHANGES_MEMORY.search, options_of(server.server_args))):
        return chosen
    if _gibibytes_a_card(shape, chosen) > cards.gibibytes:
        raise InputError(_why_it_cannot_fit(shape, cards, chosen))
    if _gibibytes_a_card(shape, chosen) > _TIGHT_SHARE * cards.gibibytes:
        # The files may hold more than vLLM loads, such as a vision tower, so a close case is left for vLLM to try.
        offered = Cards(_gpus_that_share_the_weights(shape, chosen), cards.gibibytes)
        log.warning("The model's weights take %.0f GiB, so they may not fit in %s.", shape.gibibytes, offered)
    return chosen


def least_gpus(server: ServerOptions) -> int:
    """Return how many GPUs the user's own flags ask of one server."""
    given = options_of(server.server_args)
    stages = count_in(given, "--pipeline-parallel-size") or 1
    replicas = count_in(given, "--data-parallel-size") or 1
    return (server.tensor_parallel or 1) * stages * replicas


def gpus_for_a_server(shape: Shape, cards: Cards, server: ServerOptions) -> int:
    """Return how many of a node's GPUs to give each server, where a scheduler starts one for each replica."""
    layout = layout_for(shape, cards, server)
    if "--data-parallel-size" in options_of(server.server_args):
        return layout.gpus
    # Experts are spread over the replicas of one server, so a replica that is alone may need more GPUs.
    alone = layout._replace(replicas=1)
    if cards.gibibytes and _gibibytes_a_card(shape, alone) > cards.gibibytes >= _gibibytes_a_card(shape, layout):
        return layout.gpus
    return alone.gpus


def _possible_layouts(shape: Shape, gpus: int, server: ServerOptions) -> list[Layout]:
    """List the layouts that this model, these GPUs and the user's flags allow, with the smallest replica first."""
    if least_gpus(server) > gpus:
        flag = "--tensor-parallel" if (server.tensor_parallel or 1) > 1 else "--server-args"
        raise InputError(f"{flag}: the server needs {least_gpus(server)} GPUs, and only {gpus} can be seen")
    given = options_of(server.server_args)
    fixed_stages = count_in(given, "--pipeline-parallel-size")
    fixed_replicas = count_in(given, "--data-parallel-size")
    tensor_sizes = [server.tensor_parallel] if server.tensor_parallel else filter(shape.can_split_over, _TENSOR_SIZES)
    layouts = []
    for tensor in tensor_sizes:
        most_stages = 1 if server.tensor_parallel else gpus
        for stages in [fixed_stages] if fixed_stages else range(1, most_stages + 1):
            if tensor * stages * (fixed_replicas or 1) > gpus:
                break
            replicas = fixed_replicas or _most_replicas(shape, tensor, gpus // (tensor * stages))
            has_whole_experts = shape.expert_blocks % (tensor * replicas) != 0
            layouts.append(Layout(tensor, stages, replicas, has_whole_experts))
    return sorted(layouts, key=lambda layout: (layout.gpus_a_replica, layout.pipeline))


def _most_replicas(shape: Shape, tensor: int, room: int) -> int:
    """vLLM spreads a mixture's experts over the GPUs of all replicas, which must divide their width or their number."""
    for replicas in range(room, 1, -1):
        ranks = tensor * replicas
        if shape.expert_blocks % ranks == 0 or shape.experts % ranks == 0:
            return replicas
    return 1


def _gpus_that_share_the_weights(shape: Shape, layout: Layout) -> int:
    return layout.gpus if shape.experts else layout.gpus_a_replica


def _gibibytes_a_card(shape: Shape, layout: Layout) -> float:
    return shape.gibibytes / _gpus_that_share_the_weights(shape, layout)


def _why_it_cannot_fit(shape: Shape, cards: Cards, layout: Layout) -> str:
    offered = Cards(_gpus_that_share_the_weights(shape, layout), cards.gibibytes)
    needed = math.ceil(shape.gibibytes / _TIGHT_SHARE / cards.gibibytes)
    fault = f"the model's weights take {shape.gibibytes:.0f} GiB, which do not fit in {offered}."
    if needed <= cards.gpus:
        return f"{fault} Leave out --tensor-parallel and any parallel size in --server-args, and rolleval will choose."
    return f"{fault} It needs at least {needed} such GPUs in one machine, or a quantised checkpoint."


class Sizing(NamedTuple):
    """A size of None is left to vLLM, whose own defaults adapt to the card and the model."""

    api_servers: int
    batched_tokens: int | None
    sequences: int | None
    requests: int


def sizing_for(shape: Shape, layout: Layout, card_gibibytes: float, cores: int, method: Method) -> Sizing:
    rows_a_second = layout.gpus * _PARAMETER_ROWS_A_SECOND / shape.active_parameters
    if card_gibibytes < _LARGE_CARD_GIBIBYTES:
        rows_a_second /= 2
    # Each GPU's worker spins on a core, rolleval takes two, and a front end has a thread for its tokenizer.
    room = min(_MOST_FRONT_ENDS, (cores - layout.gpus - 2) // 2)
    # A front end that is only half busy keeps its queue short. vLLM's own choice is one for each replica.
    api_servers = max(1, min(max(math.ceil(2 * rows_a_second / _ROWS_A_FRONT_END), layout.replicas), room))
    a_replica = min(_MOST_REQUESTS_A_REPLICA, _REQUESTS_A_FRONT_END * math.ceil(api_servers / layout.replicas))
    # Under `text`, one request holds about four prompts.
    requests = min(_MOST_REQUESTS, a_replica * layout.replicas // (2 if method == "text" else 1))
    tokens = _batched_tokens(shape, layout, card_gibibytes, method)
    return Sizing(api_servers, tokens, _sequences(shape, layout, card_gibibytes), requests)


def _is_crowded(shape: Shape, layout: Layout, card_gibibytes: float) -> bool:
    return bool(card_gibibytes) and _gibibytes_a_card(shape, layout) > _ROOMY_SHARE * card_gibibytes


def _batched_tokens(shape: Shape, layout: Layout, card_gibibytes: float, method: Method) -> int | None:
    is_large_card = card_gibibytes >= _LARGE_CARD_GIBIBYTES
    if _is_crowded(shape, layout, card_gibibytes):
        # The activations of vLLM's 8,192 tokens would take the little that is left for the cache.
        return 4096 if is_large_card else None
    # The log-probabilities of a prompt take a row of the vocabulary's size for each token of a batch.
    if method == "text" or card_gibibytes < _SMALL_CARD_GIBIBYTES:
        return None
    # A small model is through one of vLLM's own batches before the next is ready.
    if shape.active_parameters < _SMALL_MODEL_PARAMETERS and not shape.experts:
        return 32768 if is_large_card else 16384
    return None


def _sequences(shape: Shape, layout: Layout, card_gibibytes: float) -> int | None:
    most = math.inf
    if _is_crowded(shape, layout, card_gibibytes):
        # vLLM warms up with a row of logits for each sequence, and has run out of memory there.
        most = 128
    if shape.is_hybrid and card_gibibytes:
        # vLLM refuses more sequences than its cache has blocks for their states.
        free = _USABLE_SHARE * card_gibibytes - _ACTIVATION_GIBIBYTES - _gibibytes_a_card(shape, layout)
        most = min(most, free * layout.tensor * _STATES_A_GIBIBYTE)
    if most == math.inf:
        return None
    return max((count for count in _SEQUENCE_COUNTS if count <= most), default=_SEQUENCE_COUNTS[0])
