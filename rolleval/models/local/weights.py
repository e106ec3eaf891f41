"""Pin a local model's files without downloading or loading them."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from rolleval.errors import InputError
from rolleval.models.local.checkpoints import is_pattern
from rolleval.models.local.tensors import LORA_TENSOR, tensors_in
from rolleval.processes.runtime import cache_path
from rolleval.store.manifest import Adapter, Weights, digest_of
from rolleval.text import excerpt

log = logging.getLogger(__name__)

_FOR_AN_API = "For a model behind an API, add --api-url."
# These are documents and a trainer's state, which no server reads.
_UNREAD_FILES = re.compile(r"\..*|.*\.(md|log|png|jpg)|(optimizer|scheduler|rng_state|train(er|ing)_).*", re.I)
ADAPTER_CONFIG = "adapter_config.json"
# A multimodal model keeps its language model's settings under one of these. Qwen's Omni has two levels of them.
_LANGUAGE_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_COUNT = TypeAdapter(PositiveInt)
_LONG_ROPE_TOKENS = 32768
_LARGE_BYTES = 64 << 20


class _NoWeightsError(InputError):
    """A name leads to no weights. `reason` says so without advice about `--model`, for an adapter's base."""

    def __init__(self, reason: str, message: str | None = None) -> None:
        super().__init__(message or f"--model {reason} {_FOR_AN_API}")
        self.reason = reason


def locate_weights(model: str) -> Weights:
    """Pin the weights of `model`, which is a folder, or a Hugging Face name with an optional `@revision`."""
    folder = Path(model).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        if (folder / ADAPTER_CONFIG).exists():
            return _with_adapter(folder.absolute())
        return Weights(location=str(folder.absolute()), revision=fingerprint(folder), in_folder=True)
    if is_pattern(model, None):
        reason = f"{model} is a pattern, which only `rolleval run` and a watch file take"
        raise _NoWeightsError(reason, f"--model {reason}")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", model):
        raise _NoWeightsError(f"{model} is neither a folder nor a Hugging Face name.")
    repo, _, revision = model.partition("@")
    return Weights(location=repo, revision=_commit_of(repo, revision or "main"), in_folder=False)


def fingerprint(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        reason = f"{folder} has no config.json, so it is not a model's folder."
        raise _NoWeightsError(reason, f"{reason} {_FOR_AN_API}")
    return folder_digest(folder)


def check_unchanged(weights: Weights) -> None:
    folders: list[Weights | Adapter | None] = [weights if weights.in_folder else None, weights.adapter]
    for pinned in filter(None, folders):
        if not Path(pinned.location).is_dir():
            raise InputError(f"{pinned.location} has been deleted or moved since this run began")
        if folder_digest(Path(pinned.location)) != pinned.revision:
            raise InputError(f"the files in {pinned.location} have changed since this run began. Start a new run.")


def _with_adapter(folder: Path) -> Weights:
    """Pin a LoRA adapter, and the base model that it names."""
    path = folder / ADAPTER_CONFIG
    try:
        config = json.loads(path.read_bytes())
        kind = config.get("peft_type")
        base = config.get("base_model_name_or_path")
        revision = config.get("revision")
        rank = max([int(config.get("r", 0)), *(config.get("rank_pattern") or {}).values()])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {excerpt(str(error), 200)}") from None
    if kind != "LORA" or not base or not isinstance(base, str):
        raise InputError(f"{path} is not that of a LoRA adapter with a base model. Merge it, and pass that folder.")
    # A relative path is from the folder in which the trainer ran, which is mostly above its checkpoints.
    places = (parent / Path(base).expanduser() for parent in (*folder.parents, Path()))
    base_folder = next((place for place in places if (place / "config.json").is_file()), None)
    try:
        weights = locate_weights(str(base_folder or (f"{base}@{revision}" if revision else base)))
    except InputError as error:
        reason = error.reason if isinstance(error, _NoWeightsError) else str(error)
        raise InputError(f"{path} names a base model that cannot be found: {reason}") from None
    names = config["target_modules"] if isinstance(config.get("target_modules"), list) else []
    modules = sorted({str(name).rpartition(".")[2] for name in names})
    adapter = Adapter(location=str(folder), revision=folder_digest(folder), rank=rank, modules=modules)
    return weights.model_copy(update={"adapter": adapter})


def download_weights(weights: Weights) -> None:
    """Fill the Hugging Face cache, for nodes that share it and have no internet."""
    from huggingface_hub import HfApi, snapshot_download

    if weights.in_folder:
        return
    log.info("Downloading %s.", weights.location)
    try:
        files = [
            file.rfilename for file in HfApi().model_info(weights.location, revision=weights.revision).siblings or []
        ]
        # Repositories often hold the same weights in several formats.
        copies = ["*.bin", "*.pt", "*.pth"] if any(name.endswith(".safetensors") for name in files) else []
        unread = ["*/*", "*.gguf", "*.onnx", "*.h5", "*.msgpack", *copies]
        snapshot_download(weights.location, revision=weights.revision, ignore_patterns=unread)
    except Exception as error:  # The client lets its HTTP library's errors through.
        if not _cached_config(weights.location, weights.revision):
            raise InputError(f"cannot download {weights.location}: {excerpt(str(error), 300)}") from error
        log.warning("The download failed (%s), so the jobs will use the copy in the cache.", excerpt(str(error), 100))


def _cached_config(repo: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        cached = try_to_load_from_cache(repo, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached)
    return None


def local_folder(weights: Weights) -> Path | None:
    """Return the folder with the base model's files, which a hub's model has only once it is downloaded."""
    if weights.in_folder:
        return Path(weights.location)
    config = _cached_config(weights.location, weights.revision)
    return config.parent if config else None


def changes_its_base(adapter: Adapter) -> bool:
    """Tell whether loading an adapter overwrites weights of its base, which unloading it would not restore."""
    folder = Path(adapter.location)
    # An initialisation with a name, such as PiSSA, may take the adapter's first values out of the base.
    initialisation = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("init_lora_weights")
    if isinstance(initialisation, str) and initialisation != "gaussian":
        return True
    return not all(map(LORA_TENSOR.fullmatch, tensors_in(folder)))


def model_config(weights: Weights) -> dict[str, Any]:
    """Return the language model's part of `config.json`, or nothing if that cannot be had."""
    with suppress(Exception):  # Whatever keeps us from the file, the server will report it better.
        if weights.in_folder:
            path = Path(weights.location, "config.json")
        else:
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(weights.location, "config.json", revision=weights.revision))
        config = json.loads(path.read_bytes())
        for section in _LANGUAGE_SECTIONS:
            config = config.get(section) or config
        return {name: value for name, value in config.items() if value is not None}
    return {}


def count_in(config: Mapping[str, Any], name: str) -> int:
    """Return a config's whole number, also if it is written as `4096.0` or `"4096"`, or 0 if it has none."""
    try:
        return _COUNT.validate_python(config.get(name))
    except ValidationError:
        return 0


def short_rope_context(config: Mapping[str, Any]) -> int | None:
    """Return the context above which vLLM gives a LongRoPE model its long factors, or None for any other model."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or (rope.get("rope_type") or rope.get("type")) not in ("longrope", "su"):
        return None
    name = "original_max_position_embeddings"
    return count_in(config, name) or count_in(rope, name) or None


def long_rope_context(config: Mapping[str, Any]) -> int | None:
    """Choose a LongRoPE model's context, so that it has its long factors whatever the rows and the memory are."""
    short = short_rope_context(config)
    return short and min(max(_LONG_ROPE_TOKENS, 2 * short), count_in(config, "max_position_embeddings") or short)


def folder_digest(folder: Path, is_wanted: Callable[[str], object] = bool) -> str:
    try:
        files = [path for path in folder.iterdir() if path.is_file() and not _UNREAD_FILES.fullmatch(path.name)]
        return digest_of({path.name: _file_hash(path) for path in files if is_wanted(path.name)}, 64)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def digest_without_weights(folder: Path) -> str:
    return folder_digest(folder, lambda name: not name.endswith((".safetensors", ".bin", ".pt", ".pth")))


def tokenizer_digest(folder: Path) -> str:
    return folder_digest(folder, re.compile("token|vocab|merges|chat_template").search)


def _file_hash(path: Path) -> str:
    """Hash a file. Large weights take minutes, so their hash is remembered until the file is touched."""
    status = path.stat()
    state = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_path("hashes", digest_of(state, 32))
    with suppress(OSError):
        known = memo.read_text()
        if len(known) == 64:
            return known
    is_large = status.st_size > _LARGE_BYTES
    if is_large:
        log.info("Fingerprinting %s.", path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_large:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest


def _commit_of(repo: str, revision: str) -> str:
    # The library is slow to import, and a run against an API never needs it.
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    try:
        commit = str(HfApi().model_info(repo, revision=revision, timeout=20).sha)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise _NoWeightsError(
            f"{repo} is not a folder, and Hugging Face has no such model at the revision {revision} "
            "(a private one needs HF_TOKEN)."
        ) from None
    except Exception as error:  # The client lets its HTTP library's errors through.
        cached = _cached_config(repo, revision)
        if cached:
            log.info("Hugging Face cannot be reached, so the downloaded copy of %s is used.", repo)
            return cached.parent.name
        reason = excerpt(str(error), 200).rstrip(".")
        reason = f"{repo} is not a folder, and cannot be looked up on Hugging Face: {reason}."
        downloaded = sorted(_cache_folder(repo).glob("snapshots/*/config.json"))
        if downloaded:
            names = " or ".join(f"{repo}@{config.parent.name}" for config in downloaded)
            reason += f" The cache does not say which commit {revision} is, so name the downloaded one: {names}."
        raise _NoWeightsError(reason, f"--model {reason}" if downloaded else None) from error
    _note_revision(repo, revision, commit)
    return commit


def _note_revision(repo: str, revision: str, commit: str) -> None:
    """Have the cache learn a revision's commit, for runs offline. A server asks by commit, which teaches it nothing."""
    from huggingface_hub import hf_hub_download

    cached = _cached_config(repo, revision)
    if not cached or cached.parent.name != commit:
        with suppress(Exception):  # Whatever keeps us from the file, the server will report it better.
            hf_hub_download(repo, "config.json", revision=revision)


def _cache_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def downloaded_bytes(weights: Weights) -> int:
    """Return the size of a hub model's files in the cache, with those that some process is still downloading."""
    total = 0
    if not weights.in_folder:
        for path in _cache_folder(weights.location).glob("blobs/*"):
            with suppress(OSError):
                total += path.stat().st_size
    return total
