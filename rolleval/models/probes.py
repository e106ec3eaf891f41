"""Take an API model's fingerprint: read `/models`, and send a few tiny requests that are no benchmark's rows."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from rolleval.control import Control, Stop
from rolleval.datasets.benchmark import Message
from rolleval.models.access import Credentials, KeyCommandError
from rolleval.models.client import ChatClient, certificates_for, proxy_for
from rolleval.models.fingerprints import differing_probes
from rolleval.models.model import Model
from rolleval.models.prices import Bill, CostCap, list_entry_of
from rolleval.models.responses import Cause, Completion, Fault, completion_in, field_of, first_choice, parse_body
from rolleval.models.retries import AnswerMaker
from rolleval.processes.runtime import on_a_thread
from rolleval.store.answers import Answer
from rolleval.store.fingerprints import Fingerprint, ProbeReply
from rolleval.text import excerpt

PROBES = (
    "Invent a name for a lighthouse, and describe it.",
    "Three unusual uses for a walnut shell are",
    "Continue: The committee had barely sat down when",
    "Which is heavier, 17 teaspoons of sand or 23 of salt? Guess, and say why.",
)
"""Each leaves the model much choice, so that other weights show. Stored fingerprints depend on their wording."""

MOST_REQUESTS = 8
REPLY_TOKENS = 16
PAUSES_BEFORE_REUSE = (2.0, 8.0, 20.0)
"""The seconds to wait after each passing fault. More tries would leave too few requests for the probes."""

_LISTED_TOKENS = 5
_STYLES = 3
_FIRST_PAUSES = (1.0, 2.0)
_LONGEST_PAUSE_SECONDS = 20
_LISTING_SECONDS = 10
_MOST_LISTING_BYTES = 8 << 20
_TICK_SECONDS = 0.05
_PASSING = (Cause.TRANSIENT, Cause.THROTTLED, Cause.OVERLOADED, Cause.CUT)
# vLLM and SGLang give the weights' path as `root`, OpenRouter a dated slug, and llama.cpp sizes under `meta`. The field
# `created` is left out, since vLLM puts the present time there.
_LISTED_FIELDS = ("root", "parent", "canonical_slug", "hugging_face_id", "quantization")
_LISTED_SIZES = ("n_params", "size", "n_vocab", "n_embd")


class _Answered(NamedTuple):
    completion: Completion
    document: Any


class Prober:
    """Sends one model at most `MOST_REQUESTS` requests, however often it is asked for a fingerprint.

    The requests go one at a time, since a server's numbers depend on what else is in its batch. Each may take as long
    as a row, since a server that has just been restarted is slow, and is the very one to check.
    """

    def __init__(self, model: Model, stop: Stop) -> None:
        self.requests = 0
        self.fault = "it was not asked"
        """Why the last request brought no reply."""
        self._model = model
        self._stop = stop
        self.billed: list[Answer] = []
        """The latest fingerprint's requests, as a bill takes them. They are not stored."""
        self._dollars_left = math.inf
        self._pauses: list[float] = []
        self._hide: Callable[[str], str] = str
        self._style = 0
        self._next_request_at = 0.0

    def fingerprint(self, earlier: Fingerprint | None, dollars_left: float = math.inf) -> Fingerprint:
        """Ask each probe once, and spend the other requests on repeats, which show the endpoint's noise.

        Beside an `earlier` fingerprint, only the probes that differ from it are repeated.
        """
        found = Fingerprint(taken_at=time.time_ns() // 1000)
        self._style = earlier.style if earlier else 0
        self.billed = []
        self._dollars_left = dollars_left
        # A server that is loading other weights fails for a while, and is the very one to check.
        self._pauses = list(PAUSES_BEFORE_REUSE if earlier else _FIRST_PAUSES)
        # The calling thread may have an event loop of its own, as a notebook's does.
        on_a_thread(lambda: asyncio.run(self._until_stopped(self._fill(found, earlier)))).result()
        return found.model_copy(update={"style": self._style})

    @property
    def dollars(self) -> float | None:
        """What the latest fingerprint has cost, or None if the price is unknown."""
        dollars = Bill(self.billed).dollars(self._model.price)
        return dollars if dollars or self._model.price else None

    def _may_send(self) -> bool:
        """Tell whether another request is allowed, and fits under the cap even if it is as dear as any so far."""
        model = self._model
        if self.requests >= MOST_REQUESTS:
            return False
        if not model.price or self._dollars_left == math.inf:
            return True
        listed = CostCap(model.price, REPLY_TOKENS, Control(), list_entry_of(model)).most_for(max(map(len, PROBES)))
        costs = [Bill([answer]).dollars(model.price) for answer in self.billed]
        if sum(costs) + max([listed, *costs]) <= self._dollars_left:
            return True
        self.fault = "the cap left no room for them"
        return False

    async def _until_stopped(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        while not task.done():
            await asyncio.wait([task], timeout=_TICK_SECONDS)
            if self._stop.is_set:
                task.cancel()
        if not task.cancelled():
            task.result()

    async def _fill(self, found: Fingerprint, earlier: Fingerprint | None) -> None:
        access = self._model.access()
        credentials = Credentials(access, self._model.flag("api_key_command"))
        try:
            if credentials.can_renew:
                await asyncio.to_thread(credentials.renew)
        except KeyCommandError as error:
            self.fault = str(error)
            return
        self._hide = credentials.hidden
        client = ChatClient(replace(self._model, resolved_access=replace(access, api_key=credentials.api_key)))
        async with client:
            found.listing.update(await _listing(self._model, credentials))
            for probe in PROBES:
                if not await self._ask(client, probe, found):
                    return
            repeated = differing_probes(earlier, found) if earlier else PROBES
            for probe in cycle(repeated):
                if not await self._ask(client, probe, found):
                    return

    async def _ask(self, client: ChatClient, probe: str, found: Fingerprint) -> bool:
        """Add a reply to the fingerprint. Return False if none came, and further requests are of no use."""
        while self._may_send():
            outcome = await self._send(client, probe)
            if isinstance(outcome, _Answered):
                self._add(found, probe, outcome)
                return True
            self.fault = excerpt(outcome.message, 200)
            if outcome.is_refusal and self._style + 1 < _STYLES and not found.replies:
                self._style += 1
            elif outcome.cause in _PASSING and self._pauses:
                pause = self._pauses.pop(0)
                await asyncio.sleep(min(outcome.retry_after or pause, _LONGEST_PAUSE_SECONDS))
            else:
                return False
        return False

    async def _send(self, client: ChatClient, probe: str) -> _Answered | Fault:
        await asyncio.sleep(self._next_request_at - time.monotonic())
        if self._model.limits.rpm:
            self._next_request_at = time.monotonic() + 60 / self._model.limits.rpm
        self.requests += 1
        messages: list[Message] = [{"role": "user", "content": probe}]
        outcome, _ = await client.post(self._model.request_body(messages, self._settings()), _answered)
        if isinstance(outcome, Completion):
            outcome = _Answered(outcome, None)
        billed = outcome.aborted if isinstance(outcome, Fault) else outcome.completion
        if billed:
            self.billed.append(AnswerMaker(self._model, run_id="").answer("", 0, 0, billed, {}))
        return outcome

    def _settings(self) -> dict[str, Any]:
        """Return the fields of the present style: with log-probabilities, without, or the least that any API takes."""
        model = self._model
        settings: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}} if model.streams else {}
        if self._style == _STYLES - 1:
            return settings | {"max_completion_tokens" if model.kind == "chat" else "max_tokens": REPLY_TOKENS}
        # A further field may be what chooses the weights, as SGLang's `lora_path` does.
        settings |= model.settings.extra_body
        settings |= {"temperature": 0, "max_tokens": REPLY_TOKENS}
        if self._style == 0 and model.kind == "chat":
            settings |= {"logprobs": True, "top_logprobs": _LISTED_TOKENS}
        elif self._style == 0:
            settings |= {"logprobs": _LISTED_TOKENS}
        return settings

    def _add(self, found: Fingerprint, probe: str, answered: _Answered) -> None:
        hide = self._hide
        completion = answered.completion
        places = _places(field_of(first_choice(answered.document), "logprobs"))
        host = field_of(answered.document, "provider")
        reply = ProbeReply(
            text=hide(f"{completion.reasoning or ''}{completion.reply or ''}")[:500],
            tokens=[token for token, _ in places],
            logprobs=[listed for _, listed in places],
            host=host if isinstance(host, str) else None,
        )
        found.replies.setdefault(probe, []).append(reply)
        if completion.served_model and hide(completion.served_model) not in found.served_names:
            found.served_names.append(hide(completion.served_model))


def _answered(document: Any) -> _Answered | None:
    completion = completion_in(document)
    # Any other ending is left to the client, which tells an aborted generation from a reply.
    if completion and completion.finish_reason in ("stop", "length"):
        return _Answered(completion, document)
    return None


def _places(logprobs: Any) -> list[tuple[str, dict[str, float]]]:
    """Read the chosen token and the likeliest ones at each place, in the form of chat or of `/completions`."""
    places = []
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        if field_of(logprobs, "content"):
            for entry in logprobs["content"][:REPLY_TOKENS]:
                listed = [entry, *(entry.get("top_logprobs") or [])[:_LISTED_TOKENS]]
                places.append((str(entry["token"]), {str(one["token"]): float(one["logprob"]) for one in listed}))
        else:
            for token, top in zip(logprobs["tokens"][:REPLY_TOKENS], logprobs["top_logprobs"], strict=False):
                places.append((str(token), {str(text): float(value) for text, value in top.items()}))
    is_usable = all(listed and all(map(math.isfinite, listed.values())) for _, listed in places)
    return places if is_usable else []


async def _listing(model: Model, credentials: Credentials) -> dict[str, str]:
    """Return what `/models` says of the model's weights. Many endpoints have no such route, which is no fault."""
    access = model.access()
    base = urlsplit(access.url)
    content = b""
    with suppress(aiohttp.ClientError, OSError, ValueError):
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_LISTING_SECONDS)) as session,
            session.get(
                base._replace(path=f"{base.path}/models").geturl(),
                headers=credentials.headers(),
                proxy=proxy_for(model.api_url or ""),
                ssl=certificates_for(access.url),
                allow_redirects=False,
            ) as response,
        ):
            while not response.content.at_eof() and len(content) < _MOST_LISTING_BYTES:
                content += await response.content.readany()
    entries = field_of(parse_body(content), "data")
    for entry in entries if isinstance(entries, list) else []:
        if field_of(entry, "id") == model.name:
            facts = {name: entry.get(name) for name in _LISTED_FIELDS}
            facts |= {name: field_of(entry.get("meta"), name) for name in _LISTED_SIZES}
            return {name: credentials.hidden(str(value))[:1000] for name, value in facts.items() if value}
    return {}
