"""Read the names and shapes of the tensors in a model's or an adapter's folder, without PyTorch."""

import json
import pickletools
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rolleval.store.manifest import Weights

Shapes = dict[str, list[int]]
"""Tensors' shapes by their names. A shape is empty where the file does not tell it."""

COMPILED_PREFIX = "_orig_mod."
"""torch.compile puts this into the name of every tensor of a module that it wraps."""

LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.weight)?")
EMBEDDING_LAYERS = ("embed_tokens", "lm_head")

_WEIGHT_FILE = re.compile(r"(pytorch_|adapter_)?model.*\.(safetensors|bin)")
_PICKLED_NAME = re.compile(r"[\w.]+\.(weight|bias|lora_embedding_[AB])")
_MOST_NAMED = 3


def safetensors_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return a file's entries for its tensors, and the position at which their data begins."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(path.stat().st_size, header_bytes)))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}, 8 + header_bytes


def tensors_in(folder: Path) -> Shapes:
    """List a folder's tensors. A file that cannot be read adds none, since the server will report it better."""
    shapes: Shapes = {}
    for path in _weight_files(folder):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile):
            if path.suffix == ".safetensors":
                shapes |= {name: entry["shape"] for name, entry in safetensors_header(path)[0].items()}
            else:
                shapes |= {name: [] for name in _pickled_names(path)}
    return shapes


def is_trained(adapter: Path) -> bool:
    """Tell whether an adapter is known to change its base. A new one does not, since its matrices B are zero."""
    path = adapter / "adapter_model.safetensors"
    if not path.is_file():
        return False
    entries, data_start = safetensors_header(path)
    with path.open("rb") as file:
        for name, entry in entries.items():
            # In an embedding, it is A that starts at zero.
            if name.endswith((".lora_B.weight", ".lora_embedding_A")):
                start, end = entry["data_offsets"]
                file.seek(data_start + start)
                if file.read(end - start).strip(b"\0"):
                    return True
    return False


def is_compiled(names: Collection[str]) -> bool:
    return any(COMPILED_PREFIX in name for name in names)


def adapted_layers(names: Collection[str]) -> list[str]:
    """Return the kinds of layer that an adapter's tensors are for, such as `q_proj`."""
    matches = filter(None, map(LORA_TENSOR.fullmatch, names))
    return sorted({match["module"].rpartition(".")[2] for match in matches})


def special_loading(weights: Weights, backend: str) -> str | None:
    """Name what these weights need beyond a server's usual loading, which would silently leave some of them out.

    It is part of the model's identity, so that answers which were given without it are not reused.
    """
    base = tensors_in(Path(weights.location)) if weights.in_folder else {}
    adapter = tensors_in(Path(weights.adapter.location)) if weights.adapter else {}
    if backend == "vllm":
        return "embeddings" if set(adapted_layers(adapter)) & set(EMBEDDING_LAYERS) else None
    if is_compiled([*base, *adapter]):
        return "compiled"
    return "dora" if any("lora_magnitude_vector" in name for name in adapter) else None


def mismatch(missing: Collection[str], unmatched: Collection[str]) -> str | None:
    """Say which weights did not load, if any."""
    faults = []
    if unmatched:
        faults.append(f"Its files have weights that fit nothing in the model: {abbreviate_names(unmatched)}.")
    if missing:
        faults.append(f"Its files lack weights that the model needs: {abbreviate_names(missing)}.")
    return " ".join(faults) or None


def abbreviate_names(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_MOST_NAMED])
    return listed if len(names) <= _MOST_NAMED else f"{listed} and {len(names) - _MOST_NAMED:,} more"


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that a server would load, which are those in safetensors where both formats are there."""
    files = [path for path in sorted(folder.glob("*")) if _WEIGHT_FILE.fullmatch(path.name)]
    return [path for path in files if path.suffix == ".safetensors"] or files


def _pickled_names(path: Path) -> Iterator[str]:
    """Yield the tensors' names in a file of `torch.save`. Its pickle is only read, and never run."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith("/data.pkl"):
                for _, argument, _ in pickletools.genops(archive.read(member)):
                    if isinstance(argument, str) and _PICKLED_NAME.fullmatch(argument):
                        yield argument
