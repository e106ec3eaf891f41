"""Find the weights that vLLM would leave out without an error.

It does not miss a linear layer or an embedding that a checkpoint lacks, and it skips an adapter's tensors for layers
that the model does not have.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from rolleval.models.local.tensors import (
    EMBEDDING_LAYERS,
    LORA_TENSOR,
    Shapes,
    abbreviate_names,
    adapted_layers,
    is_compiled,
    mismatch,
    tensors_in,
)
from rolleval.models.local.weights import ADAPTER_CONFIG, local_folder
from rolleval.store.manifest import Weights

_OTHER_BACKEND = "Use --backend transformers"
_MERGE = f"{_OTHER_BACKEND}, or merge the adapter into its base and give that folder."
_NARROWING_SETTINGS = ("layers_to_transform", "exclude_modules", "target_parameters")
# PEFT saves these beside an adapter of the embeddings, although it has not trained them.
_FROZEN_COPY = re.compile(r"(?:base_model\.model\.)?(?P<module>.*(?:embed_tokens|lm_head))\.base_layer\.weight")
# Files keep a mixture's experts one by one, and the model has them in one tensor.
_EXPERT = re.compile(r"experts|moe")
_ROTARY_BUFFER = "rotary_emb."


class Architecture(NamedTuple):
    """The tensors that transformers gives a model with this config."""

    shapes: Shapes
    needed: list[list[str]]
    """The names of each parameter. Tied weights have several, and a file needs only one of them."""


def refusal_before_loading(weights: Weights, method: str) -> str | None:
    """Say why vLLM cannot run these weights, as far as their files tell."""
    base = tensors_in(Path(weights.location)) if weights.in_folder else {}
    adapter = tensors_in(Path(weights.adapter.location)) if weights.adapter else {}
    compiled = [name for name in [*base, *adapter] if is_compiled([name])]
    if compiled:
        return (
            f"It was saved from the wrapper of torch.compile, so vLLM finds no layer for {abbreviate_names(compiled)}. "
            f"{_OTHER_BACKEND}, which reads such names, or save `model._orig_mod` instead."
        )
    whole = [name for name in adapter if not (LORA_TENSOR.fullmatch(name) or _FROZEN_COPY.fullmatch(name))]
    if whole:
        return (
            f"vLLM takes only LoRA matrices from an adapter, and this one also has {abbreviate_names(whole)}. {_MERGE}"
        )
    if method == "text" and "lm_head" in adapted_layers(adapter):
        return f"With an adapter on lm_head, vLLM gives no log-probabilities of a prompt for --method text. {_MERGE}"
    return None


def describe_unfit_weights(weights: Weights, architecture: Architecture) -> str | None:
    """Say which weights do not fit the model's architecture."""
    folder = local_folder(weights)
    fault = _fault_of_base(tensors_in(folder), architecture) if folder else None
    if fault or not weights.adapter:
        return fault
    return _fault_of_adapter(Path(weights.adapter.location), architecture.shapes)


def _fault_of_base(tensors: Shapes, architecture: Architecture) -> str | None:
    needed = [names for names in architecture.needed if not _EXPERT.search(names[0])]
    # A file of the model without its output layer lacks the first part of each name.
    missing = [names[0] for names in needed if not any(_is_among(name, tensors) for name in names)]
    known = {*architecture.shapes, *(name.partition(".")[2] for name in architecture.shapes)}
    others = [name for name in tensors if name not in known and not _EXPERT.search(name) and _ROTARY_BUFFER not in name]
    # Files may name a weight in another way, which vLLM translates, as those of a quantised model do. So only where
    # they have no such names is a missing one sure.
    if others or not tensors:
        return None
    return mismatch([name for name in missing if name.endswith((".weight", ".bias"))], [])


def _is_among(name: str, tensors: Collection[str]) -> bool:
    return name in tensors or name.partition(".")[2] in tensors


def _fault_of_adapter(folder: Path, shapes: Shapes) -> str | None:
    tensors = tensors_in(folder)
    halves: dict[str, set[str]] = {}
    for name, shape in tensors.items():
        copy = _FROZEN_COPY.fullmatch(name)
        if copy and shape and shape != shapes.get(f"{copy['module']}.weight", shape):
            return f"The adapter adds tokens to its base, which vLLM cannot do. {_MERGE}"
        lora = LORA_TENSOR.fullmatch(name)
        if lora and not _EXPERT.search(name):
            halves.setdefault(lora["module"], set()).add(lora["half"])
    layers = {name.removesuffix(".weight") for name, shape in shapes.items() if len(shape) == 2}
    if tensors:
        for layer in _targets(folder, layers):
            halves.setdefault(layer, set())
    unmatched = [module for module in halves if module not in layers]
    missing = [f"{module}.lora_{half}" for module, found in halves.items() for half in "AB" if half not in found]
    return mismatch(missing, unmatched)


def _targets(folder: Path, layers: Collection[str]) -> list[str]:
    """Return the layers that an adapter's config names, or none where further settings narrow them."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    targets = config.get("target_modules") or []
    if any(config.get(setting) not in (None, []) for setting in _NARROWING_SETTINGS):
        return []
    # An embedding that is tied to the other one may be saved only once.
    plain = [layer for layer in layers if not (_EXPERT.search(layer) or layer.endswith(EMBEDDING_LAYERS))]
    if isinstance(targets, str):
        return [layer for layer in plain if re.fullmatch(targets, layer)]
    return [layer for layer in plain if any(f".{layer}".endswith(f".{target}") for target in targets)]
