"""A server for the extra `cpu`. It has those parts of vLLM's API that rolleval uses, and runs requests in batches."""

import argparse
import asyncio
import os
import secrets
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import TemplateError

from rolleval.models.local.backends import SAMPLING_FIELDS, SERVER_KEY_VARIABLE
from rolleval.models.local.cpu_model import BatchedModel, Generation, Scoring, Work

# Requests that are sent together arrive a little apart, and should share the first batch.
_GATHERING_SECONDS = 0.2


class _RefusalError(Exception):
    pass


class _BatchedServer:
    def __init__(self, load: Callable[[str], BatchedModel], location: str) -> None:
        self._load = load
        self._model = load(location)
        self._tokenizer = self._model.tokenizer
        self._waiting: list[Work] = []
        self._has_work = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    async def tokenize(self, body: dict[str, Any]) -> dict[str, Any]:
        if "messages" in body:
            ids = self._tokenizer.encode(self._templated(body), add_special_tokens=False)
        else:
            ids = self._tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])
        return {"tokens": ids, "max_model_len": self._model.context_length}

    async def tokenize_many(self, body: dict[str, Any]) -> dict[str, Any]:
        return {"tokens": [self._tokenizer.encode(text, add_special_tokens=False) for text in body["prompts"]]}

    async def chat(self, body: dict[str, Any]) -> dict[str, Any]:
        prompt = self._templated(body)
        ids = self._tokenizer.encode(prompt, add_special_tokens=False)
        text, count, reason, listed = await self._continue(ids, body)
        # A template may open the thinking itself, and without the tag a cut reply would pass for the answer.
        text = "<think>" * prompt.rstrip().endswith("<think>") + text
        entries = [{"token": token, "logprob": logprob} for token, logprob in listed.items()]
        choice = {"message": {"content": text}, "logprobs": {"content": [{"top_logprobs": entries}]}}
        return _response(body, [choice | {"finish_reason": reason}], len(ids), count)

    async def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        if "prompt_logprobs" in body:
            return await self._score_prompts(body)
        prompts = body["prompt"]
        if isinstance(prompts, str):
            prompts = [self._tokenizer.encode(prompts)]
        replies = await asyncio.gather(*(self._continue(ids, body) for ids in prompts))
        choices = [
            {"text": text, "logprobs": {"top_logprobs": [listed]}, "finish_reason": reason}
            for text, _, reason, listed in replies
        ]
        return _response(body, choices, sum(map(len, prompts)), sum(count for _, count, _, _ in replies))

    async def reload_weights(self, body: dict[str, Any]) -> dict[str, Any]:
        # The old weights go first, since the memory may not hold both.
        del self._model
        self._model = self._load(body["kwargs"]["weights_path"])
        return {}

    async def load_adapter(self, body: dict[str, Any]) -> dict[str, Any]:
        self._model.load_adapter(body["lora_name"], body["lora_path"])
        return {}

    async def unload_adapter(self, body: dict[str, Any]) -> dict[str, Any]:
        self._model.unload_adapter(body["lora_name"])
        return {}

    async def reset_prefix_cache(self, _: dict[str, Any]) -> dict[str, Any]:
        self._model.forget_texts()
        return {}

    def _templated(self, body: dict[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise _RefusalError("This model has no chat template.")
        variables = body.get("chat_template_kwargs", {})
        prompt: str = self._tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False, **variables
        )
        return prompt

    async def _score_prompts(self, body: dict[str, Any]) -> dict[str, Any]:
        """`first_scored`, which vLLM lacks, says for each prompt from which token on log-probabilities are needed."""
        prompts = body["prompt"]
        starts = body.get("first_scored") or [1] * len(prompts)
        scorings = [Scoring(ids, start) for ids, start in zip(prompts, starts, strict=True)]
        if not all(0 < work.first_scored <= len(work.ids) for work in scorings):
            raise _RefusalError("first_scored must be from 1 to the prompt's length.")
        results = await asyncio.gather(*map(self._submit, scorings))
        choices = []
        for work, logprobs in zip(scorings, results, strict=True):
            entries: list[Any] = [None] * work.first_scored
            scored = work.ids[work.first_scored :]
            entries += [{token: {"logprob": logprob}} for token, logprob in zip(scored, logprobs, strict=True)]
            choices.append({"text": "", "prompt_logprobs": entries, "finish_reason": "length"})
        return _response(body, choices, sum(map(len, prompts)), 0)

    async def _continue(self, ids: list[int], body: dict[str, Any]) -> tuple[str, int, str, dict[str, float]]:
        """Return a reply's text, its number of tokens, its finish reason and the log-probabilities that were asked."""
        context = self._model.context_length
        if len(ids) >= context:
            raise _RefusalError(
                f"The maximum context length is {context} tokens. The prompt has {len(ids)} input tokens."
            )
        wanted = body.get("logprob_token_ids")
        if wanted:
            logprobs = await self._submit(Scoring(ids, len(ids), is_for_next_token=True))
            listed = {f"token_id:{token}": float(logprobs[token]) for token in wanted}
            return self._tokenizer.decode(int(logprobs.argmax())), 1, "length", listed
        limit = min(body.get("max_tokens") or context, context - len(ids))
        stop = body.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        options = {name: body[name] for name in SAMPLING_FIELDS if name in body}
        generation = Generation(ids, limit, body["temperature"], stops, options, body.get("seed"))
        text, count, reason = await self._submit(generation)
        return text, count, reason, {}

    def _submit(self, work: Work) -> Awaitable[Any]:
        work.result.set_running_or_notify_cancel()
        with self._has_work:
            self._waiting.append(work)
            self._has_work.notify()
        return asyncio.wrap_future(work.result)

    def _work(self) -> None:
        while True:
            if not self._waiting:
                with self._has_work:
                    self._has_work.wait_for(lambda: self._waiting)
                time.sleep(_GATHERING_SECONDS)
            with self._has_work:
                batch = list(self._waiting)
            try:
                batch = self._model.next_batch(batch)
                self._model.run(batch)
            except Exception as error:  # A model's own code may raise anything, and its requests must hear of it.
                traceback.print_exc()
                for work in (work for work in batch if not work.result.done()):
                    work.result.set_exception(error)
            with self._has_work:
                self._waiting = [work for work in self._waiting if not work.result.done()]


def _response(body: dict[str, Any], choices: list[dict[str, Any]], prompt: int, completion: int) -> dict[str, Any]:
    return {
        "model": body["model"],
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion},
    }


def _route(answer: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]) -> Callable[[web.Request], Awaitable[Any]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await answer(await request.json()))
        except Exception as error:  # The client shows the words, and tries again unless it is a refusal.
            status = 400 if isinstance(error, _RefusalError | TemplateError) else 500
            return web.json_response({"error": {"message": str(error) or repr(error)}}, status=status)

    return handle


@web.middleware
async def _requiring_the_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    expected = f"Bearer {os.environ[SERVER_KEY_VARIABLE]}"
    if not secrets.compare_digest(request.headers.get("Authorization", "").encode(), expected.encode()):
        return web.json_response({"error": {"message": "The API key is wrong."}}, status=401)
    return await handler(request)


async def _health(_: web.Request) -> web.Response:
    return web.Response()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for flag in ("--revision", "--tokenizer", "--lora-modules", "--host", "--port", "--dtype"):
        parser.add_argument(flag)
    parser.add_argument("--trust-remote-code", action="store_true")
    given = parser.parse_args()
    options = (given.revision, given.tokenizer, given.dtype)
    server = _BatchedServer(
        lambda path: BatchedModel(path, *options, trust_remote_code=given.trust_remote_code), given.model
    )
    if given.lora_modules:
        name, _, folder = given.lora_modules.partition("=")
        asyncio.run(server.load_adapter({"lora_name": name, "lora_path": folder}))
    app = web.Application(client_max_size=1 << 28, middlewares=[_requiring_the_key])
    app.router.add_get("/health", _health)
    routes = {
        "/tokenize": server.tokenize,
        "/rolleval/tokenize": server.tokenize_many,
        "/v1/completions": server.complete,
        "/v1/chat/completions": server.chat,
        "/v1/load_lora_adapter": server.load_adapter,
        "/v1/unload_lora_adapter": server.unload_adapter,
        "/collective_rpc": server.reload_weights,
        "/reset_prefix_cache": server.reset_prefix_cache,
    }
    for path, answer in routes.items():
        app.router.add_post(path, _route(answer))
    web.run_app(app, host=given.host, port=int(given.port), shutdown_timeout=0.1, print=None)


if __name__ == "__main__":
    main()
