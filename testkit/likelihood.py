"""A stand-in for endpoints that give log-probabilities, in the layouts of vLLM 0.32's source and of OpenAI's docs.

Its language model is a function of a token and the one before it, so a test can work any score out by hand.
"""

import asyncio
import base64
import io
import re
import zlib
from collections.abc import Callable, Sequence
from math import log
from typing import Any

import numpy as np
from aiohttp import web

from testkit.endpoint import Call, StandIn, completion_document, error, letter_for

END_OF_TEXT = "<|endoftext|>"

# As in real tokenizers, a space belongs to the word after it, and a run of punctuation is one token.
_TOKEN = re.compile(rf"{re.escape(END_OF_TEXT)}| ?\w+| ?[^\w\s]+|\s")

_BLOCK_TOKENS = 4


def tokens_of(text: str) -> list[str]:
    return _TOKEN.findall(text)


def usual_logprob(before: str, token: str) -> float:
    return -1 - zlib.crc32(f"{before}|{token}".encode()) % 1000 / 250


def usual_next_tokens(prompt: str) -> dict[str, float]:
    """Put 40% on a wrong letter, and 45% on two spellings of the one that `letter_for` picks."""
    letter = "ABCD"["ABCDАБВГ".index(letter_for(prompt)) % 4]
    return {"ABCDA"["ABCD".index(letter) + 1]: 0.4, letter: 0.3, f" {letter}": 0.15, "The": 0.1}


class LikelihoodStandIn(StandIn):
    def __init__(self, *, is_vllm: bool = True, scale_out: str | None = None) -> None:
        """`scale_out` is "0.32" or "0.36", for that vLLM with --enable-scale-out and its second model runner."""
        super().__init__(self._reply)
        self.logprob: Callable[[str, str], float] = usual_logprob
        self.next_tokens: Callable[[str], dict[str, float]] = usual_next_tokens
        self.context_length = 4096
        self.prefix: list[str] = []
        """The tokens that the tokenizer puts before a text."""
        self.bodies: list[dict[str, Any]] = []
        self.computed_tokens = 0
        """The tokens of scored prompts that did not come from the prefix cache."""
        self.error_through_cache = 0.0
        """What is added to each log-probability of a prompt that has read from the cache."""
        self.error_alone = 0.0
        """What is added to each log-probability of a prompt that has a completions request to itself."""
        self._scale_out = scale_out
        self._cached: set[tuple[int, ...]] = set()
        self._ids: dict[str, int] = {}
        self._tokens: list[str] = []
        if is_vllm:
            self.app.router.add_post("/tokenize", self._tokenize)
            self.app.router.add_post("/inference/v1/generate", self._generate)

    def decoded(self, ids: Sequence[int]) -> list[str]:
        return [self._tokens[token] for token in ids]

    def _id(self, token: str) -> int:
        if token not in self._ids:
            self._ids[token] = len(self._tokens)
            self._tokens.append(token)
        return self._ids[token]

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await request.json()
        if "messages" in body:
            tokens = tokens_of("".join(f"{message['content']}\n" for message in body["messages"]))
        else:
            tokens = self.prefix * body["add_special_tokens"] + tokens_of(body["prompt"])
        ids = list(map(self._id, tokens))
        return web.json_response({"count": len(ids), "max_model_len": self.context_length, "tokens": ids})

    async def _generate(self, request: web.Request) -> web.Response:
        """Score named tokens of a prompt, as in vLLM's `entrypoints/scale_out` and `v1/worker/gpu/sample`."""
        if not self._scale_out:
            return error(403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out.")
        body = await request.json()
        ids = body["token_ids"]
        settings = body["sampling_params"]
        start = settings["prompt_logprob_start"]
        wanted = settings["prompt_logprob_token_ids"]
        if len(wanted) != len(ids) - 1 - start:
            return error(400, f"prompt_logprob_token_ids has {len(wanted)} rows")
        # Only 0.36 keeps the cache from reaching past the start.
        reach = start if self._scale_out == "0.36" else len(ids) - 1
        if settings.get("skip_reading_prefix_cache", True):
            reach = 0
        ends = range(_BLOCK_TOKENS, reach + 1, _BLOCK_TOKENS)
        cached = max((end for end in ends if tuple(ids[:end]) in self._cached), default=0)
        # A prompt takes time, and another that arrives meanwhile may go to a replica that has not seen it.
        await asyncio.sleep(0.002)
        self._compute(ids, cached)
        encoded = None
        if cached <= start:
            shift = self.error_through_cache if cached else 0.0
            rows = [
                [self.logprob(self._tokens[ids[place]], self._tokens[token]) + shift for token in row]
                for place, row in enumerate(wanted, start)
            ]
            buffer = io.BytesIO()
            np.save(buffer, np.array(rows, dtype=np.float32), allow_pickle=False)
            encoded = base64.b64encode(buffer.getvalue()).decode()
        choices = [{"index": 0, "finish_reason": "length", "token_ids": [0]}]
        return web.json_response({"model": "stand-in-1", "choices": choices, "prompt_token_id_logprobs": encoded})

    def _compute(self, ids: list[int], cached: int) -> None:
        self.computed_tokens += len(ids) - cached
        if self._scale_out:
            self._cached.update(tuple(ids[:end]) for end in range(_BLOCK_TOKENS, len(ids) + 1, _BLOCK_TOKENS))

    def _reply(self, call: Call) -> web.Response:
        body = call.body
        self.bodies.append(body)
        if "prompt_logprobs" in body:
            return self._score(body["prompt"])
        if isinstance(body.get("prompt"), list):
            return self._list_after_each(body["prompt"], body["logprob_token_ids"])
        listed = {token: log(share) for token, share in self.next_tokens(call.prompt).items()}
        likeliest = max(listed, key=listed.__getitem__)
        wanted = body.get("logprob_token_ids")
        if wanted:
            ids = [self._id(likeliest), *wanted]
            listed = {f"token_id:{token}": listed.get(self._tokens[token], -30.0) for token in ids}
        document = completion_document(likeliest, "length", prompt=call.prompt, completion_tokens=1)
        if "messages" in body:
            entries = [{"token": token, "logprob": logprob, "bytes": None} for token, logprob in listed.items()]
            document["choices"][0]["logprobs"] = {"content": [entries[0] | {"top_logprobs": entries}]}
        else:
            logprobs = {"tokens": [likeliest], "top_logprobs": [listed]}
            document["choices"] = [{"index": 0, "text": likeliest, "finish_reason": "length", "logprobs": logprobs}]
        return web.json_response(document)

    def _list_after_each(self, prompts: list[list[int]], wanted: list[int]) -> web.Response:
        choices = []
        for index, ids in enumerate(prompts):
            last = self._tokens[ids[-1]]
            listed = {f"token_id:{token}": self.logprob(last, self._tokens[token]) for token in wanted}
            logprobs = {"top_logprobs": [listed]}
            choices.append({"index": index, "text": ".", "finish_reason": "length", "logprobs": logprobs})
        usage = {"prompt_tokens": sum(map(len, prompts)), "completion_tokens": len(prompts)}
        return web.json_response({"model": "stand-in-1", "choices": choices, "usage": usage})

    def _score(self, prompts: list[list[int]]) -> web.Response:
        if max(map(len, prompts)) >= self.context_length:
            return error(400, f"This model's maximum context length is {self.context_length} tokens.")
        choices = []
        shift = self.error_alone if len(prompts) == 1 else 0.0
        for index, ids in enumerate(prompts):
            self._compute(ids, cached=0)
            tokens = self.decoded(ids)
            entries = []
            for at in range(1, len(ids)):
                logprob = self.logprob(tokens[at - 1], tokens[at])
                if shift:
                    logprob += shift
                entries.append({ids[at]: {"logprob": logprob, "rank": 2, "decoded_token": tokens[at]}})
            choices.append(
                {"index": index, "text": ".", "finish_reason": "length", "prompt_logprobs": [None, *entries]}
            )
        usage = {"prompt_tokens": sum(map(len, prompts)), "completion_tokens": len(prompts)}
        return web.json_response({"model": "stand-in-1", "choices": choices, "usage": usage})
