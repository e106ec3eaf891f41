"""Pin a local model's files without downloading or loading them."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from rolleval.errors import InputError
from rolleval.processes.cache import cache_path
from rolleval.store.manifest import Weights, digest_of
from rolleval.text import excerpt

log = logging.getLogger(__name__)

_FOR_AN_API = "For a model behind an API, add --api-url."
# Documents and a trainer's own state, which no server reads.
_UNREAD_FILES = re.compile(r"\..*|.*\.(md|log|png|jpg)|(optimizer|scheduler|rng_state|train(er|ing)_).*", re.I)
_LARGE_BYTES = 64 << 20


def locate_weights(model: str) -> Weights:
    """`model` is a folder, or a hub name with an optional `@revision`."""
    folder = Path(model).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        return Weights(location=str(folder.absolute()), revision=fingerprint(folder), in_folder=True)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", model):
        raise InputError(f"--model {model} is neither a folder nor a Hugging Face name. {_FOR_AN_API}")
    repo, _, revision = model.partition("@")
    return Weights(location=repo, revision=_commit_of(repo, revision or "main"), in_folder=False)


def fingerprint(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds an adapter. Merge it into its base model and pass that folder.")
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model's folder. {_FOR_AN_API}")
    try:
        files = [path for path in folder.iterdir() if path.is_file() and not _UNREAD_FILES.fullmatch(path.name)]
        return digest_of({path.name: _file_hash(path) for path in files}, 64)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _file_hash(path: Path) -> str:
    """Hashing large weights takes minutes, so the result is remembered until the file is touched."""
    status = path.stat()
    state = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_path("hashes", digest_of(state, 32))
    with suppress(OSError):
        if len(known := memo.read_text()) == 64:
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
    # Slow to import, and an API run never needs it.
    from huggingface_hub import HfApi, try_to_load_from_cache
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    try:
        return str(HfApi().model_info(repo, revision=revision, timeout=20).sha)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise InputError(
            f"--model {repo} is not a folder, and Hugging Face has no such model at the revision {revision} "
            f"(a private one needs HF_TOKEN). {_FOR_AN_API}"
        ) from None
    except Exception as error:  # the client lets its HTTP library's errors through
        with suppress(ValueError):
            if isinstance(cached := try_to_load_from_cache(repo, "config.json", revision=revision), str):
                log.info("Hugging Face cannot be reached, so the downloaded copy of %s is used.", repo)
                return Path(cached).parent.name
        raise InputError(
            f"--model {repo} is not a folder, and cannot be looked up on Hugging Face: "
            f"{excerpt(str(error), 200).rstrip('.')}. {_FOR_AN_API}"
        ) from error
