"""The CPU that vLLM's front end spends on a row: as a chat request, as token ids, and with many rows in a request.

The model has one thin layer of random weights, so that the CPU build can keep up. Only the front end's CPU is counted.

On 2 AMD EPYC cores it spends 7.0 ms on a chat request, and 2.7 ms on token ids. Tokenizing in rolleval would take
1.2 ms a row, and hold its one process under 1,000 rows a second, so it starts more front ends instead.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from rolleval.datasets.arxivroll import FULL
from rolleval.models.local.server_log import diagnose
from rolleval.processes.children import HOST, ChildServer
from testkit import environment
from testkit.model import SMALL_MODEL

_ROWS_A_REQUEST = 64
_PASSAGE_FIELDS = ("shuffled_text", "text_with_holes", "context")


def main() -> None:
    from transformers import AutoConfig, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of ArxivRollBench's files, as JSON lines")
    parser.add_argument("--vllm", default="vllm", help="vLLM's program")
    parser.add_argument("--limit", type=int, default=32, help="rows of each subset")
    options = parser.parse_args()
    environment.isolate()
    os.environ.update(environment.VLLM_ON_A_CPU, HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as name, ChildServer() as server:
        shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
        AutoConfig.from_pretrained(
            SMALL_MODEL, num_hidden_layers=1, head_dim=64, max_position_embeddings=32768, **shape
        ).save_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
        tokenizer.save_pretrained(name)
        chats = [
            [{"role": "user", "content": FULL.prompt(path.stem, FULL.read_row(path.stem, row, 0, ()))}]
            for path in sorted(_write_repeated(options.data, Path(name, "rows"), options.limit).iterdir())
            for row in ({key.lower(): value for key, value in json.loads(line).items()} for line in path.open())
        ]
        began = time.process_time()
        ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
        print(f"Tokenizing on the client's side: {1000 * (time.process_time() - began) / len(chats):.2f} ms a row")
        flags = ["--load-format", "dummy", "--enforce-eager", "--dtype", "float32", "--host", HOST]
        server.start([options.vllm, "serve", name, *flags, "--port", str(server.port)], os.environ, Path.cwd())
        while not server.answers("/health"):
            if server.has_exited:
                raise SystemExit(diagnose(server.log_lines()))
            time.sleep(0.5)
        (front_end,) = psutil.Process(server.pid).children()
        many = [{"prompt": ids[start : start + _ROWS_A_REQUEST]} for start in range(0, len(ids), _ROWS_A_REQUEST)]
        ways: dict[str, tuple[str, list[dict[str, Any]]]] = {
            "warming up": ("chat/completions", [{"messages": chat} for chat in chats[:8]]),
            "a chat request a row": ("chat/completions", [{"messages": chat} for chat in chats]),
            "token ids, a request a row": ("completions", [{"prompt": of_row} for of_row in ids]),
            f"token ids, {_ROWS_A_REQUEST} rows a request": ("completions", many),
        }
        for number, (title, (route, bodies)) in enumerate(ways.items()):
            before = sum(front_end.cpu_times()[:2])
            asyncio.run(_post_all(f"http://{HOST}:{server.port}/v1/{route}", bodies))
            if number:
                print(f"{title:<32}{1000 * (sum(front_end.cpu_times()[:2]) - before) / len(chats):6.2f} ms a row")


def _write_repeated(source: Path, folder: Path, rows: int) -> Path:
    """Give each subset this many rows. A number opens each passage, so that no repeat is found in a cache."""
    folder.mkdir()
    for path in sorted(source.glob("*.jsonl")):
        lines = []
        for number, row in zip(range(rows), cycle(map(json.loads, path.read_bytes().splitlines()))):
            field = next(name for name in _PASSAGE_FIELDS if name in row)
            lines.append(json.dumps(row | {field: f"{number}. {row[field]}"}))
        (folder / path.name).write_text("\n".join(lines))
    return folder


async def _post_all(url: str, bodies: list[dict[str, Any]]) -> None:
    async with aiohttp.ClientSession() as session:

        async def post(body: dict[str, Any]) -> None:
            async with session.post(url, json=body | {"max_tokens": 5, "temperature": 0}) as response:
                text = await response.text()
            if response.status != 200:
                raise SystemExit(text)

        await asyncio.gather(*map(post, bodies))


if __name__ == "__main__":
    main()
