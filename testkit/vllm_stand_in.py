"""A stand-in for `vllm serve`, for GPU layouts and failures that a CPU cannot produce.

Each start appends its arguments and environment to STAND_IN_STARTS. STAND_IN_LOG is printed before a failed start,
which the arguments in STAND_IN_FITS avert. STAND_IN_LOADING is Python code to run before the port opens.
STAND_IN_DIE_AFTER is a number of requests, and STAND_IN_DELAY the seconds that a reply takes. A checkpoint from
`write_checkpoint` answers its share of the questions that state their key, as in `key=B`, and one with a negative share
computes NaN. With STAND_IN_KEEPS_WEIGHTS, a reload says that it has worked and changes nothing.

`--kv-cache-memory-bytes` is the context in tokens. A prompt with `prompt=N reply=M` then has those numbers of tokens.
"""

import json
import os
import re
import signal
import sys
import zlib
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from aiohttp import web

from testkit.endpoint import Call, StandIn, completion, completion_document, error


def write_checkpoint(folder: Path, step: int, percent_right: int) -> Path:
    """Write a folder as a trainer does, dated a while ago."""
    folder.mkdir(parents=True)
    metadata = {"right": str(percent_right), "step": str(step)}
    header = json.dumps({"__metadata__": metadata, "w": {"shape": [1], "data_offsets": [0, 4]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"1234")
    (folder / "config.json").write_text("{}")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    return folder


def _percent_right(folder: str) -> int:
    with suppress(OSError, TypeError):
        return int(re.search(rb'"right": "(-?\d+)"', Path(folder, "model.safetensors").read_bytes())[1])  # type: ignore[index]
    return 0


def _within_context(call: Call, context: int) -> web.Response:
    """Refuse and cut as vLLM does, in the words of its `renderers/params.py`."""
    prompt_tokens, wanted = map(int, re.findall(r"prompt=(\d+) reply=(\d+)", call.prompt)[0])
    limit = call.body.get("max_tokens", 0)
    if prompt_tokens + limit >= context:
        return error(
            400,
            f"This model's maximum context length is {context} tokens. However, you requested {limit} output tokens "
            f"and your prompt contains {prompt_tokens} input tokens.",
        )
    reply_tokens = min(wanted, limit or context - prompt_tokens)
    is_whole = reply_tokens == wanted
    document = completion_document("ANSWER: A" if is_whole else "Well,", "stop" if is_whole else "length", prompt="")
    return web.json_response(document | {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": reply_tokens}})


def main() -> None:
    with Path(os.environ["STAND_IN_STARTS"]).open("a") as starts:
        print(json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}), file=starts)
    log = os.environ.get("STAND_IN_LOG")
    fits = os.environ.get("STAND_IN_FITS")
    if log and not (fits and fits in " ".join(sys.argv)):
        sys.exit(log.replace("{key}", os.environ["VLLM_API_KEY"]))
    exec(os.environ.get("STAND_IN_LOADING", ""))
    context = int(dict(pairwise(sys.argv)).get("--kv-cache-memory-bytes", 0))
    for flag, value in pairwise(sys.argv):
        if flag == "--middleware":
            __import__(value.rpartition(".")[0])
    percent_right = _percent_right(sys.argv[sys.argv.index("serve") + 1])
    rows = 0

    def behave(call: Call) -> web.Response | None:
        nonlocal rows
        is_row = not str(call.body.get("prompt")).startswith("We train")
        if is_row:
            rows += 1
        if percent_right < 0:
            print("RuntimeError: NaNs detected in logits: {'cmpl-1': 49152}")
            return error(500, "EngineCore encountered an issue. See stack trace (above) for the root cause.")
        if rows > float(os.environ.get("STAND_IN_DIE_AFTER", "inf")):
            os._exit(1)
        if call.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            return error(401, "No.")
        if "prompt_logprobs" in call.body:
            return web.json_response({"choices": [{"prompt_logprobs": [None, {"1": {"logprob": -percent_right}}]}]})
        if context and is_row:
            return _within_context(call, context)
        key = re.search(r"key=([AB])", call.prompt)
        if key:
            is_right = zlib.crc32(call.prompt.encode()) % 100 < percent_right
            return completion(f"ANSWER: {'A' if (key[1] == 'A') == is_right else 'B'}", prompt=call.prompt)
        return None

    async def succeed(_: web.Request) -> web.Response:
        return web.json_response({"success": True})

    async def reload(request: web.Request) -> web.Response:
        nonlocal percent_right
        if not os.environ.get("STAND_IN_KEEPS_WEIGHTS"):
            percent_right = _percent_right((await request.json())["kwargs"]["weights_path"])
        return web.json_response({"results": [None]})

    async def tokenize(_: web.Request) -> web.Response:
        return web.json_response({"tokens": [], "max_model_len": context})

    server = StandIn(behave, float(os.environ.get("STAND_IN_DELAY", "0")))
    server.app.router.add_get("/health", succeed)
    if context:
        server.app.router.add_post("/tokenize", tokenize)
    if os.environ.get("VLLM_SERVER_DEV_MODE"):
        server.app.router.add_post("/collective_rpc", reload)
        server.app.router.add_post("/reset_prefix_cache", succeed)
    server.port = int(sys.argv[sys.argv.index("--port") + 1])
    with server:
        signal.pause()


if __name__ == "__main__":
    main()
