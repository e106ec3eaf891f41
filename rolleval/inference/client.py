"""One request through the `openai` package. Retries are the pump's business."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import httpx2
import openai
import orjson

from rolleval.benchmarks.base import Message
from rolleval.inference.dialect import Dialect
from rolleval.inference.endpoint import Endpoint
from rolleval.inference.responses import Cause, Completion, Fault, interpret
from rolleval.store.manifest import Settings
from rolleval.text import excerpt

_CONNECT_SECONDS = 5
# Servers that need no key accept any, and the SDK insists on one.
_NO_KEY = "EMPTY"
_SHORTEST_SECRET = 8


class ChatClient:
    """Belongs to one event loop."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._endpoint = endpoint
        self._dialect = Dialect(settings)
        self._route = "/chat/completions" if endpoint.is_chat else "/completions"
        url = urlsplit(endpoint.base_url)
        self._sdk = openai.AsyncOpenAI(
            base_url=url._replace(query="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key=endpoint.api_key or _NO_KEY,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultAioHttpClient(
                limits=httpx2.Limits(max_connections=endpoint.concurrency + 1, keepalive_expiry=4),
                trust_env=not endpoint.is_local,
            ),
        )

    async def close(self) -> None:
        await self._sdk.close()

    async def ask(
        self, messages: Sequence[Message], choices: Sequence[str]
    ) -> tuple[Completion | Fault, dict[str, Any]]:
        """The outcome, and the settings that were really sent."""
        prompt_chars = sum(len(message["content"]) for message in messages)
        constraint = {"structured_outputs": {"choice": choices}} if choices else {}
        if self._endpoint.is_chat:
            question: dict[str, Any] = {"messages": messages}
        else:
            # Left out, this route's limit would be 16 tokens; null means what is left of the context.
            question = {"prompt": "\n\n".join(message["content"] for message in messages), "max_tokens": None}
        while True:
            settings = self._dialect.settings_for(prompt_chars)
            sent = settings | constraint
            outcome = await self._post({"model": self._endpoint.model, **question, **sent})
            if isinstance(outcome, Completion):
                return outcome, sent
            if not (outcome.is_refusal and self._dialect.adapt(outcome.message, settings, prompt_chars)):
                return replace(outcome, message=self._without_key(outcome.message)), sent

    async def _post(self, body: dict[str, Any]) -> Completion | Fault:
        # The raw call skips the SDK's response models, which are slow and hide what gateways really send.
        try:
            async with asyncio.timeout(self._endpoint.timeout) as deadline:
                response = await self._sdk.post(self._route, cast_to=httpx2.Response, content=orjson.dumps(body))
        except openai.APIStatusError as error:
            response = error.response
        except (openai.APIError, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                return Fault(Cause.TIMEOUT, f"no reply within {self._endpoint.timeout:g} s (--timeout)")
            return _connection_fault(error)
        outcome = interpret(response.status_code, response.headers, response.content)
        if isinstance(outcome, Fault) and (key := self._secret):
            # Read again without the key, since shortening the message could leave a part of it behind.
            return interpret(response.status_code, response.headers, response.content.replace(key.encode(), b"[key]"))
        return outcome

    @property
    def _secret(self) -> str | None:
        key = self._endpoint.api_key
        return key if key and len(key) >= _SHORTEST_SECRET else None

    def _without_key(self, message: str) -> str:
        """Providers quote a wrong key back, and messages go to the store and to logs."""
        return message.replace(self._secret, "[key]") if self._secret else message


def _connection_fault(error: BaseException) -> Fault:
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    never_connected = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
    cause = Cause.UNREACHABLE if any(isinstance(link, never_connected) for link in chain) else Cause.TRANSIENT
    clearest = next((link for link in reversed(chain) if isinstance(link, OSError) and str(link)), chain[-1])
    return Fault(cause, excerpt(getattr(clearest, "strerror", None) or str(clearest) or type(clearest).__name__))
