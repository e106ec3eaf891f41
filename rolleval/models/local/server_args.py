"""Check `--server-args`, and tell which of them can change an answer."""

import hashlib
import os
import re
import shlex
from pathlib import Path

from rolleval.errors import InputError
from rolleval.models.local.weights import folder_digest

_SHORT_FLAGS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
}
_LOOPBACK = "the server binds to a free port on loopback"
_RESERVED_FLAGS = {
    "--host": _LOOPBACK,
    "--port": _LOOPBACK,
    "--uds": _LOOPBACK,
    "--api-key": "the server gets a random key",
    "--hf-token": "set HF_TOKEN, since arguments are stored and show in the process list",
    "--model": "use rolleval's --model",
    "--served-model-name": "rolleval names the served model",
    "--revision": "use --model NAME@REVISION",
    "--dtype": "use rolleval's --dtype",
    "--tensor-parallel-size": "use --tensor-parallel",
    "--trust-remote-code": "use rolleval's --trust-remote-code",
    "--config": "give the options themselves, so that those which change answers are recorded",
    "--lora-modules": "give the adapter's folder as --model",
}
# Any other option is taken to change answers: that may cost a second run, but never gives a wrong score.
_SPEED_ONLY = re.compile(
    r"--(no-)?(gpu-memory-utilization|kv-cache-memory-bytes|max-num-(seqs|batched-tokens)|enforce-eager|block-size"
    r"|cpu-offload-gb|swap-space|enable-(prefix-caching|chunked-prefill|expert-parallel)|async-scheduling"
    r"|(data|pipeline)-parallel-size|api-server-count|distributed-executor-backend|disable-custom-all-reduce"
    r"|download-dir|(dis|en)able-log-[\w-]+|(uvicorn-)?log-level|continuous-batching|cb-[\w-]+|compile)"
)


def split_words(text: str | None, flag: str) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into words: {error}") from None


def options_of(server_args: str | None) -> dict[str, list[str]]:
    """Parse server arguments into each flag, in its long spelling, with its values."""
    options: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in split_words(server_args, "--server-args"):
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            name = _SHORT_FLAGS.get(name, name.replace("_", "-"))
            # argparse takes the start of a flag for the flag.
            reserved = next((flag for flag in _RESERVED_FLAGS if flag.startswith(name) and len(name) > 3), None)
            if reserved:
                raise InputError(f"--server-args must not hold {reserved}: {_RESERVED_FLAGS[reserved]}")
            values = options[name] = [value] if equals else []
        elif values is None:
            raise InputError("--server-args must start with a flag, such as '--gpu-memory-utilization 0.8'")
        else:
            values.append(word)
    return options


def count_in(options: dict[str, list[str]], flag: str) -> int | None:
    """Return the whole number that the user has given to a flag, if any."""
    if flag not in options:
        return None
    value = "".join(options[flag])
    if not value.isdecimal() or not int(value):
        raise InputError(f"--server-args: {flag} must be a whole number from 1 up")
    return int(value)


def answer_changing(server_args: str | None) -> dict[str, str]:
    """Return the options that can change answers. A file or folder, such as a chat template, stands for its content."""
    return {
        name.lstrip("-"): " ".join(map(_by_content, values))
        for name, values in options_of(server_args).items()
        if not _SPEED_ONLY.fullmatch(name)
    }


def _by_content(value: str) -> str:
    try:
        if os.path.isfile(value):  # noqa: PTH113 (Path.is_file raises on an inline template's length)
            return f"sha256:{hashlib.sha256(Path(value).read_bytes()).hexdigest()}"
    except OSError as error:
        raise InputError(f"--server-args: cannot read {value}: {error.strerror}") from None
    return f"sha256:{folder_digest(Path(value))}" if "/" in value and os.path.isdir(value) else value  # noqa: PTH112
