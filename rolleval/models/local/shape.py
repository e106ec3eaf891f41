"""Read what decides how a model is spread over GPUs, from its config and its files' sizes. No weights are fetched."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolleval.config import ServerOptions
from rolleval.models.local.server_args import options_of
from rolleval.models.local.weights import count_in, local_folder, model_config
from rolleval.store.manifest import Weights

log = logging.getLogger(__name__)

_USUAL_PARAMETERS = 8e9
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_A_TOKEN = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk")
_HEADS = ("num_attention_heads", "n_head", "linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads")
_SHARED_HEADS = ("num_key_value_heads", "num_global_key_value_heads")
_SHARED_EXPERT_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
_RECURRENT_SETTINGS = ("linear_num_value_heads", "linear_attn_config", "mamba_num_heads", "mamba_d_state", "state_size")
# A repository may hold the same weights in several formats. vLLM loads one of them.
_FORMATS = (r"model[^/]*\.safetensors", r"[^/]+\.safetensors", r"pytorch_model[^/]*\.bin")
_SHARD = re.compile(r"-of-(\d+)\.")


@dataclass(frozen=True)
class Shape:
    gibibytes: float = 0
    """The size of the weights once they are loaded, or 0 if it is unknown."""
    active_parameters: float = _USUAL_PARAMETERS
    """An estimate of the parameters that a token passes."""
    split_sizes: tuple[int, ...] = ()
    """The numbers of heads and of quantisation blocks, which tensor parallelism must divide evenly."""
    shared_heads: tuple[int, ...] = ()
    """The numbers of key-value heads, which are copied where there are more GPUs than heads."""
    experts: int = 0
    expert_blocks: int = 0
    """An expert's width, counted in quantisation blocks if it has them."""
    is_hybrid: bool = False
    """Whether some layers keep a recurrent state for each sequence, as Mamba and linear attention do."""
    is_multimodal: bool = False

    def can_split_over(self, gpus: int) -> bool:
        if any(size % gpus for size in self.split_sizes):
            return False
        return all(heads % gpus == 0 or gpus % heads == 0 for heads in self.shared_heads)


def shape_of(weights: Weights, server: ServerOptions) -> Shape:
    # This fetches the config of a hub's model, which then has a folder.
    language = model_config(weights)
    folder = local_folder(weights)
    if not (language and folder):
        return Shape()
    whole = json.loads((folder / "config.json").read_bytes())
    quantisation = whole.get("quantization_config") or language.get("quantization_config")
    loaded_bytes: float = _file_bytes(weights, folder)
    if not quantisation:
        loaded_bytes *= _bytes_a_loaded_parameter(server) / _bytes_a_stored_parameter({**whole, **language})

    block = _quantisation_block(quantisation)
    experts = _first_count(language, _EXPERTS)
    widths = _counts(language, _SHARED_EXPERT_WIDTHS)
    if not experts or "moe_intermediate_size" in language:
        widths += _counts(language, ("intermediate_size",))
    return Shape(
        gibibytes=loaded_bytes / 2**30,
        active_parameters=_active_parameters(language),
        split_sizes=(*_counts(language, _HEADS), *(width // block for width in widths)),
        shared_heads=_counts(language, _SHARED_HEADS),
        experts=experts,
        expert_blocks=_expert_width(language) // block if experts else 0,
        is_hybrid=any(language.get(name) for name in _RECURRENT_SETTINGS),
        is_multimodal=bool(whole.get("vision_config") or whole.get("audio_config")),
    )


def _counts(config: Mapping[str, Any], names: tuple[str, ...]) -> tuple[int, ...]:
    """Return the values that a config has for these names. Some models have a list there, which is left out."""
    counts = (count_in(config, name) for name in names)
    return tuple(count for count in counts if count)


def _first_count(config: Mapping[str, Any], names: tuple[str, ...]) -> int:
    return next(iter(_counts(config, names)), 0)


def _expert_width(config: Mapping[str, Any]) -> int:
    return _first_count(config, ("moe_intermediate_size", "intermediate_size"))


def _active_parameters(config: Mapping[str, Any]) -> float:
    width = _first_count(config, ("hidden_size",))
    layers = _first_count(config, ("num_hidden_layers",))
    if not (width and layers):
        return _USUAL_PARAMETERS
    inner = _expert_width(config) * _first_count(config, _EXPERTS_A_TOKEN)
    inner = inner or _first_count(config, ("intermediate_size",)) or 4 * width
    return layers * width * (2.5 * width + 3 * inner) + width * _first_count(config, ("vocab_size",))


def _quantisation_block(quantisation: Any) -> int:
    """Return how many neighbouring weights share a scale, and so must stay on one GPU."""
    sizes = [1]
    with suppress(AttributeError, TypeError):  # vLLM will say better what is wrong with the config.
        groups = (quantisation.get("config_groups") or {}).values()
        for scheme in (quantisation, *(group.get("weights") or {} for group in groups)):
            sizes += _counts(scheme, ("group_size",))
            sizes += scheme.get("weight_block_size") or scheme.get("block_structure") or []
    return max(size for size in sizes if isinstance(size, int))


def _bytes_a_stored_parameter(config: Mapping[str, Any]) -> int:
    return 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2


def _bytes_a_loaded_parameter(server: ServerOptions) -> int:
    if "--quantization" in options_of(server.server_args):
        return 1
    # On a GPU, vLLM's `auto` loads float32 weights in 16 bits.
    return 4 if server.dtype == "float32" else 2


def _file_bytes(weights: Weights, folder: Path) -> int:
    """Add up the weights' files. The hub is asked only if they are not all here."""
    sizes = _weight_files({path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()})
    shards = max((int(match[1]) for match in map(_SHARD.search, sizes) if match), default=1)
    if weights.in_folder or len(sizes) >= shards:
        return sum(sizes.values())

    from huggingface_hub import HfApi

    try:
        listing = HfApi().model_info(weights.location, revision=weights.revision, files_metadata=True, timeout=20)
    except Exception as error:  # The client lets its HTTP library's errors through.
        log.debug("The size of %s is unknown: %s", weights.location, error)
        return 0
    return sum(_weight_files({file.rfilename: file.size or 0 for file in listing.siblings or []}).values())


def _weight_files(sizes: Mapping[str, int]) -> dict[str, int]:
    for pattern in _FORMATS:
        chosen = {name: size for name, size in sizes.items() if re.fullmatch(pattern, name)}
        if chosen:
            return chosen
    return {}
