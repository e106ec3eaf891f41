"""The shapes of today's open models, written down from their public facts. The files' sizes are rounded."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_MXFP4 = {"quant_method": "mxfp4"}


def _decoder(kind: str, *, layers: int, width: int, heads: tuple[int, int], vocabulary: int, **more: Any) -> Config:
    return {
        "model_type": kind,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        **more,
    }


def _text_model(architecture: str, language: Config, **more: Any) -> Config:
    return {"architectures": [architecture], **language, **more}


def _with_vision(architecture: str, language: Config, **more: Any) -> Config:
    kind = language["model_type"].removesuffix("_text")
    vision = {"hidden_size": 1152}
    return {
        "architectures": [architecture],
        "model_type": kind,
        "text_config": language,
        "vision_config": vision,
        **more,
    }


def _llama(layers: int, width: int, inner: int, heads: tuple[int, int], vocabulary: int = 128256) -> Config:
    language = _decoder("llama", layers=layers, width=width, heads=heads, vocabulary=vocabulary)
    return _text_model("LlamaForCausalLM", language, intermediate_size=inner)


def _qwen3_mixture(layers: int, width: int, heads: int, expert_width: int, **more: Any) -> Config:
    language = _decoder("qwen3_moe", layers=layers, width=width, heads=(heads, 4), vocabulary=151936, head_dim=128)
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_width}
    return _text_model("Qwen3MoeForCausalLM", language, intermediate_size=3 * width, **experts, **more)


def _gpt_oss(layers: int, experts: int) -> Config:
    language = _decoder("gpt_oss", layers=layers, width=2880, heads=(64, 8), vocabulary=201088, head_dim=64)
    mixture = {"num_local_experts": experts, "num_experts_per_tok": 4, "intermediate_size": 2880}
    return _text_model("GptOssForCausalLM", language, sliding_window=128, quantization_config=_MXFP4, **mixture)


def _linear_attention(value_heads: int) -> Config:
    return {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": value_heads}


_QWEN3_32B = _decoder("qwen3", layers=64, width=5120, heads=(64, 8), vocabulary=151936, head_dim=128)
_QWEN2_72B = _decoder("qwen2", layers=80, width=8192, heads=(64, 8), vocabulary=152064, dtype="float16")
_QWEN36_27B = _decoder("qwen3_5_text", layers=64, width=5120, heads=(24, 4), vocabulary=248320)
_QWEN36_27B |= {"intermediate_size": 17408, **_linear_attention(48)}
_QWEN36_35B = _decoder("qwen3_5_moe_text", layers=40, width=2048, heads=(16, 2), vocabulary=248320)
_QWEN36_35B |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_QWEN36_35B |= {"shared_expert_intermediate_size": 512, **_linear_attention(32)}
_QWEN3_NEXT = _QWEN36_35B | {"model_type": "qwen3_next", "num_hidden_layers": 48, "vocab_size": 151936}
_QWEN3_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "intermediate_size": 5120}
_NEMOTRON = _decoder("nemotron_h", layers=56, width=4480, heads=(40, 8), vocabulary=131072, head_dim=128)
_NEMOTRON |= {"intermediate_size": 15680, "mamba_num_heads": 128, "mamba_head_dim": 80, "n_groups": 8}
_NEMOTRON |= {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
_GEMMA: Config = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 1024, "attention_k_eq_v": True}
_GEMMA |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
_GEMMA_31B = _decoder("gemma4_text", layers=60, width=5376, heads=(32, 16), vocabulary=262144, **_GEMMA)
_GEMMA_31B |= {"intermediate_size": 21504, "num_global_key_value_heads": 4}
_GEMMA_26B = _decoder("gemma4_text", layers=30, width=2816, heads=(16, 8), vocabulary=262144, **_GEMMA)
_GEMMA_26B |= {"intermediate_size": 2112, "num_global_key_value_heads": 2, "enable_moe_block": True}
_GEMMA_26B |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}

OPEN_MODELS: dict[str, tuple[float, Config]] = {
    "SmolLM2-135M": (0.27, _llama(30, 576, 1536, (9, 3), vocabulary=49152)),
    "Llama-3.1-8B": (16.1, _llama(32, 4096, 14336, (32, 8))),
    "Qwen3-32B": (65.5, _text_model("Qwen3ForCausalLM", _QWEN3_32B, intermediate_size=25600)),
    "Llama-3.3-70B": (141.1, _llama(80, 8192, 28672, (64, 8))),
    "Qwen2.5-72B-AWQ": (
        41.6,
        _text_model("Qwen2ForCausalLM", _QWEN2_72B, intermediate_size=29696, quantization_config=_AWQ),
    ),
    "Qwen3-30B-A3B": (61.1, _qwen3_mixture(48, 2048, 32, 768)),
    "Qwen3-30B-A3B-FP8": (32.4, _qwen3_mixture(48, 2048, 32, 768, quantization_config=_FP8)),
    "Qwen3-235B-A22B-FP8": (239, _qwen3_mixture(94, 4096, 64, 1536, quantization_config=_FP8)),
    "Qwen3-Next-80B-A3B": (162.7, _text_model("Qwen3NextForCausalLM", _QWEN3_NEXT)),
    "Qwen3.6-27B": (55.6, _with_vision("Qwen3_5ForConditionalGeneration", _QWEN36_27B)),
    "Qwen3.6-35B-A3B-FP8": (
        37.5,
        _with_vision("Qwen3_5MoeForConditionalGeneration", _QWEN36_35B, quantization_config=_FP8),
    ),
    "Nemotron-Nano-9B-v2": (17.8, _text_model("NemotronHForCausalLM", _NEMOTRON)),
    "gemma-4-31B": (62.5, _with_vision("Gemma4ForConditionalGeneration", _GEMMA_31B)),
    "gemma-4-26B-A4B": (51.6, _with_vision("Gemma4ForConditionalGeneration", _GEMMA_26B)),
    "gpt-oss-20b": (13.8, _gpt_oss(24, 32)),
    "gpt-oss-120b": (65.2, _gpt_oss(36, 128)),
}
"""Each model's gigabytes of weights, and its `config.json`."""


def write_open_model(parent: Path, name: str) -> Path:
    """Write a model's folder. Its weights are a sparse file, which takes no room but is far too long to hash."""
    gigabytes, config = OPEN_MODELS[name]
    folder = parent / name
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        header = b"{}"
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(int(gigabytes * 1e9))
    return folder
