"""A stand-in for an OpenAI-compatible API, for load and for faults. Its reply is a function of the prompt.

python -m testkit.endpoint [--port 8000] [--delay SECONDS]
"""

import argparse
import asyncio
import random
import signal
import time
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

import orjson
from aiohttp import web

from rolleval.models.fingerprints import PROBES
from testkit.web import LoopbackService


@dataclass(frozen=True)
class Call:
    body: dict[str, Any]
    headers: Mapping[str, str]
    attempt: int
    """1 the first time that this prompt is seen."""
    request: web.Request

    @property
    def prompt(self) -> str:
        return _prompt_of(self.body)


Behaviour = Callable[[Call], web.StreamResponse | Awaitable[web.StreamResponse | None] | None]
"""Returns a response to send instead of the usual reply, or None."""


def _prompt_of(body: dict[str, Any]) -> str:
    return str(body["messages"][-1]["content"] if "messages" in body else body["prompt"])


def letter_for(prompt: str) -> str:
    is_english = "ANSWER: [LETTER]" in prompt[:300] or prompt.startswith("Answer with a letter.")
    return ("ABCD" if is_english else "АБВГ")[zlib.crc32(prompt.encode()) % 4]


def reply_to(prompt: str) -> str:
    letter = letter_for(prompt)
    return f"ANSWER: {letter}" if letter.isascii() else f"Ответ: {letter}"


def completion(content: Any, finish_reason: str = "stop", *, prompt: str = "", **message: Any) -> web.Response:
    document = completion_document(content, finish_reason, prompt=prompt, **message)
    return web.Response(body=orjson.dumps(document), content_type="application/json")


def completion_document(
    content: Any, finish_reason: str = "stop", *, prompt: str, completion_tokens: int = 3, **message: Any
) -> dict[str, Any]:
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **message},
        "finish_reason": finish_reason,
    }
    usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": completion_tokens}
    usage["total_tokens"] = sum(usage.values())
    return {
        "id": "chatcmpl-0",
        "object": "chat.completion",
        "created": 0,
        "model": "stand-in-1",
        "system_fingerprint": "fp_0",
        "choices": [choice],
        "usage": usage,
    }


async def stream(
    call: Call, content: str, finish_reason: str = "stop", *, is_cut: bool = False, completion_tokens: int = 3
) -> web.StreamResponse:
    """Send a reply as OpenAI's server-sent events. A cut stream closes in good order, but lacks its last events."""
    whole = completion_document(content, finish_reason, prompt=call.prompt, completion_tokens=completion_tokens)
    usage = whole.pop("usage")
    head = whole | {"object": "chat.completion.chunk"}
    deltas = [{"role": "assistant"}, *({"content": content[at : at + 4]} for at in range(0, len(content), 4))]
    events = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    if not is_cut:
        events.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
        if call.body.get("stream_options", {}).get("include_usage"):
            events.append(head | {"choices": [], "usage": usage})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(call.request)
    for data in [*map(orjson.dumps, events), *[b"[DONE]"] * (not is_cut)]:
        await response.write(b"data: " + data + b"\n\n")
    return response


def probe_reply(prompt: str) -> web.Response:
    """Answer a probe with no tokens to pay for, so that a test's bill is that of its rows."""
    document = completion_document(f"Reply {zlib.crc32(prompt.encode())}", prompt="", completion_tokens=0)
    return web.json_response(document)


def error(status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.json_response({"error": {"message": message, "code": code}}, status=status, headers=headers)


def reasoning_model(then: Behaviour | None = None, *, can_stop: bool = True) -> Behaviour:
    """Refuse what OpenAI's current models refuse, in the words of third parties' recorded responses."""

    def behaviour(call: Call) -> web.StreamResponse | Awaitable[web.StreamResponse | None] | None:
        refusal = _refusal_of_reasoning_model(call.body, can_stop=can_stop)
        if refusal:
            return error(400, refusal)
        return then(call) if then else None

    return behaviour


def _refusal_of_reasoning_model(body: dict[str, Any], *, can_stop: bool) -> str | None:
    thinks = body.get("reasoning_effort") != "none"
    if "max_tokens" in body:
        return (
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        )
    if not isinstance(body.get("logprobs", False), bool):
        return "Invalid type for 'logprobs': expected a boolean, but got an integer instead."
    if not (thinks or can_stop):
        return "Unsupported value: 'reasoning_effort' does not support 'none' with this model."
    if body.get("top_logprobs", 0) > 5:
        return "Invalid value for 'top_logprobs': must be less than or equal to 5."
    if thinks and body.get("temperature", 1) != 1:
        return "Unsupported value: 'temperature' does not support 0 with this model."
    if thinks and body.get("logprobs"):
        return "Unsupported parameter: 'logprobs' is not supported with this model."
    if body.get("max_completion_tokens", 4) < 4:
        return "Could not finish the message because max_tokens or model output limit was reached."
    return None


def reset(call: Call, sent: bytes = b"") -> web.Response:
    """Drop the connection, after `sent` if given."""
    transport = call.request.transport
    if transport:
        transport.write(sent)
        transport.close()
    return web.Response()


FAULTS: dict[str, Behaviour] = {
    "reset": reset,
    "cut body": lambda call: reset(call, b'HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n{"choices": [{"mess'),
    "429": lambda _: error(429, "Rate limit reached.", "rate_limit_exceeded", {"retry-after-ms": "20"}),
    "500": lambda _: error(500, "The server had an error."),
    "HTML 502": lambda _: web.Response(status=502, text="<html><h1>502 Bad Gateway</h1></html>"),
    "HTML 200": lambda _: web.Response(text="<html>Please wait</html>", content_type="text/html"),
    "error in a 200": lambda _: error(200, "Upstream error."),
    "no choices": lambda _: web.json_response({"choices": []}),
    "abort": lambda _: completion("ANSWER: A", "abort"),
}


def failing(share: float) -> Behaviour:
    """Each request fails with this chance, whichever try of its row it is."""
    chance = random.Random(0)
    faults = list(FAULTS.values())
    return lambda call: chance.choice(faults)(call) if chance.random() < share else None


class StandIn(LoopbackService):
    """Keeps a hash of each prompt rather than the prompt, so that it can serve the full set."""

    def __init__(self, behaviour: Behaviour | None = None, delay: float = 0.0) -> None:
        super().__init__()
        self.behaviour = behaviour
        self.delay = delay
        self.asked: Counter[int] = Counter()
        self.probes = 0
        """The requests with which rolleval checks the model's identity. They are kept apart from the rows."""
        self.probe_behaviour: Behaviour | None = None
        self.listing: dict[str, Any] | None = None
        """The model's entry under `/models`."""
        self.reply_times: list[float] = []
        """When each usual reply was sent."""
        self.most_at_once = 0
        self._at_once = 0
        self.app.router.add_post("/v1/chat/completions", self._chat)
        self.app.router.add_post("/v1/completions", self._chat)
        self.app.router.add_get("/v1/models", self._models)

    @property
    def url(self) -> str:
        return f"{self.address}/v1"

    @property
    def requests(self) -> int:
        return sum(list(self.asked.values()))

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self.listing] if self.listing else []})

    async def _probe(self, call: Call) -> web.StreamResponse:
        self.probes += 1
        if self.probe_behaviour:
            response = self.probe_behaviour(call)
            response = await response if isawaitable(response) else response
            if response is not None:
                return response
        return probe_reply(call.prompt)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        prompt = _prompt_of(body)
        if prompt in PROBES:
            return await self._probe(Call(body, request.headers, 1, request))
        self.asked[hash(prompt)] += 1
        call = Call(body, request.headers, self.asked[hash(prompt)], request)
        if self.behaviour:
            response = self.behaviour(call)
            response = await response if isawaitable(response) else response
            if response is not None:
                return response
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            if self.delay:
                await asyncio.sleep(self.delay)
        finally:
            self._at_once -= 1
        self.reply_times.append(time.time())
        reply = reply_to(prompt)
        if request.path == "/v1/completions":
            return web.json_response({"choices": [{"index": 0, "text": reply, "finish_reason": "stop"}]})
        return await stream(call, reply) if body.get("stream") else completion(reply, prompt=prompt)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--delay", type=float, default=0.0, help="seconds before each reply")
    arguments = parser.parse_args()
    stand_in = StandIn(delay=arguments.delay)
    stand_in.port = arguments.port
    with stand_in:
        print(stand_in.url, flush=True)
        signal.pause()
