"""Middleware for vLLM with two routes for `--method text`, each of which takes all of a row's texts at once.

vLLM's own routes tokenize one text a call, and its completions never read the prefix cache when they score a prompt.
vLLM imports this file from its own environment.
"""

import asyncio
import json
import uuid
from typing import Any

TOKENIZE = "/rolleval/tokenize"
SCORE = "/rolleval/score"


class TextRoutes:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        answer = {TOKENIZE: _tokenize, SCORE: _score}.get(scope.get("path", ""))
        if not answer:
            await self._app(scope, receive, send)
            return
        from starlette.requests import Request

        status = 200
        try:
            request = Request(scope, receive)
            document = await answer(request, await request.json())
        except Exception as error:  # Another version of vLLM may raise anything, and the client then takes its routes.
            status = 400
            document = {"error": {"message": repr(error)}}
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(document).encode()})


async def _tokenize(request: Any, body: dict[str, Any]) -> dict[str, Any]:
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeCompletionRequest

    # This is the handler of `/tokenize`, so the tokens are the same.
    tokenize = request.app.state.serving_tokenization.create_tokenize
    texts = [
        TokenizeCompletionRequest(model=body["model"], prompt=text, add_special_tokens=False)
        for text in body["prompts"]
    ]
    responses = await asyncio.gather(*(tokenize(text, request) for text in texts))
    return {"tokens": [response.tokens for response in responses]}


async def _score(request: Any, body: dict[str, Any]) -> dict[str, Any]:
    """Return for each prompt the log-probabilities of its tokens from `first_scored` on."""
    state = request.app.state
    models = state.openai_serving_models
    adapter = None if models.is_base_model(body["model"]) else models.lora_requests[body["model"]]
    first, *others = zip(body["prompts"], body["first_scored"], strict=True)
    # The first prompt goes alone, so that the others find the text that they share with it in the cache.
    logprobs = [await _logprobs_of(state, adapter, *first)]
    logprobs += await asyncio.gather(*(_logprobs_of(state, adapter, *other) for other in others))
    return {"model": body["model"], "logprobs": logprobs}


async def _logprobs_of(state: Any, adapter: Any, ids: list[int], first_scored: int) -> list[float]:
    from vllm import SamplingParams
    from vllm.inputs import tokens_input

    if not 0 < first_scored < len(ids):
        raise ValueError("first_scored must be the place of a token after the first")
    # Only the second model runner takes a start. It is the only one in 0.36, which has no such setting.
    has_second_runner = getattr(state.vllm_config, "use_v2_model_runner", True)
    takes_a_start = has_second_runner and hasattr(SamplingParams, "prompt_logprob_start")
    fields: dict[str, Any] = {"prompt_logprobs": 0}
    if takes_a_start:
        wanted = [[token] for token in ids[first_scored:]]
        fields = {"prompt_logprob_start": first_scored - 1, "prompt_logprob_token_ids": wanted}

    async def run(*, reads_cache: bool) -> Any:
        settings = SamplingParams(
            temperature=0, max_tokens=1, detokenize=False, skip_reading_prefix_cache=not reads_cache, **fields
        )
        outputs = state.engine_client.generate(tokens_input(ids), settings, uuid.uuid4().hex, lora_request=adapter)
        return [output async for output in outputs][-1]

    output = await run(reads_cache=True)
    # A token is scored by computing the one before it. Before 0.36, the cache may reach past that one.
    if output.num_cached_tokens >= first_scored:
        output = await run(reads_cache=False)
    if takes_a_start:
        return [float(row[0]) for row in output.prompt_token_id_logprobs]
    # The entries of cached tokens are left out or never filled in, so the others are counted from the end.
    entries = output.prompt_logprobs[first_scored - len(ids) :]
    return [entry[token].logprob for entry, token in zip(entries, ids[first_scored:], strict=True)]
