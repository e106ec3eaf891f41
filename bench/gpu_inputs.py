"""Write the models, adapters and rows of `bench.gpu`. All are made from one small real model, with no network."""

import json
import os
import random
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from rolleval.datasets.arxivroll import FULL

DATASET = "arxivrollbench_full"

_SUBSET = "2024b_cs_p"
_ADAPTER_RANK = 16
# The length is a prime, so that no two rows of a matrix are alike.
_RANDOM_VALUES = 1_000_003
_LONG_AGO = 1e9


def llama_shape(width: int, inner_width: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(1, heads // 4),
        "head_dim": width // heads,
    }


def write_shape(folder: Path, source: Path, shape: Mapping[str, int], *, is_tied: bool) -> Path:
    """Write a model that has the source's tokenizer, another shape, and no weights."""
    folder.mkdir(parents=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = {**_config_of(source), **shape, "tie_word_embeddings": is_tied}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_checkpoint(folder: Path, source: Path, shape: Mapping[str, int], seed: int) -> Path:
    """Write a model with random weights, dated so that it does not seem to be still in the writing."""
    config = _config_of(write_shape(folder, source, shape, is_tied=True))
    width = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    shapes |= {f"{name}.weight": size for name, size in _projections(config).items()}
    norms = ["model.norm.weight"]
    for layer in range(config["num_hidden_layers"]):
        norms += [f"model.layers.{layer}.{name}_layernorm.weight" for name in ("input", "post_attention")]
    tensors = _random_tensors(shapes, seed, deviation=0.02) | {name: np.ones(width, np.float16) for name in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for path in folder.iterdir():
        os.utime(path, (_LONG_AGO, _LONG_AGO))
    return folder


def write_adapter(folder: Path, base: Path, seed: int) -> Path:
    """Write a LoRA adapter on every projection, which is strong enough to show even on vLLM's dummy weights."""
    projections = _projections(_config_of(base))
    shapes = {}
    for name, (outputs, inputs) in projections.items():
        shapes[f"base_model.model.{name}.lora_A.weight"] = (_ADAPTER_RANK, inputs)
        shapes[f"base_model.model.{name}.lora_B.weight"] = (outputs, _ADAPTER_RANK)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": str(base),
        "r": _ADAPTER_RANK,
        "lora_alpha": _ADAPTER_RANK,
        "target_modules": sorted({name.rpartition(".")[2] for name in projections}),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(_random_tensors(shapes, seed, deviation=0.2), folder / "adapter_model.safetensors")
    return folder


def make_rows(source: Path, seed: str, count: int, mean_words: int) -> list[dict[str, str]]:
    """Make rows of the prediction task, whose five passages are random words of one token each."""
    vocabulary = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    # A byte-level tokenizer spells the space before a word as Ġ.
    words = [token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{3,7}", token)]
    chance = random.Random(seed)

    def passage() -> str:
        length = 1 + int(chance.gammavariate(3, mean_words / 3))
        return " ".join(chance.choices(words, k=length)) + "."

    fields = ("context", "A", "B", "C", "D")
    return [{field: passage() for field in fields} | {"label": chance.choice("ABCD")} for _ in range(count)]


def write_rows(folder: Path, rows: list[dict[str, str]]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / f"{_SUBSET}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def chats_of(rows: list[dict[str, str]], method: str) -> list[list[dict[str, str]]]:
    """Return the messages that rolleval sends for these rows."""
    read = [FULL.read_row(_SUBSET, {name.lower(): value for name, value in row.items()}, 0, ()) for row in rows]
    prompt = FULL.letter_prompt if method == "letters" else FULL.prompt
    return [[{"role": "user", "content": prompt(_SUBSET, row)}] for row in read]


def cache_bytes_a_token(model: Path) -> int:
    """Return the size of one token's keys and values, in 16 bits."""
    config = _config_of(model)
    head_width = config["hidden_size"] // config["num_attention_heads"]
    return int(4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_width)


def _config_of(model: Path) -> dict[str, Any]:
    return dict(json.loads((model / "config.json").read_bytes()))


def _projections(config: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the outputs and inputs of each linear layer of a Llama, by its name."""
    width = config["hidden_size"]
    inner_width = config["intermediate_size"]
    key_width = config["num_key_value_heads"] * config["head_dim"]
    of_a_layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_width, width),
        "self_attn.v_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner_width, width),
        "mlp.up_proj": (inner_width, width),
        "mlp.down_proj": (width, inner_width),
    }
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{layer}.{name}": size for layer in layers for name, size in of_a_layer.items()}


def _random_tensors(shapes: Mapping[str, tuple[int, int]], seed: int, deviation: float) -> dict[str, Any]:
    """Fill the tensors by repeating one block of values, since drawing a billion would take too long."""
    generator = np.random.default_rng(seed)
    values = generator.normal(0, deviation, _RANDOM_VALUES).astype(np.float16)
    return {
        name: np.resize(np.roll(values, generator.integers(_RANDOM_VALUES)), shape) for name, shape in shapes.items()
    }
