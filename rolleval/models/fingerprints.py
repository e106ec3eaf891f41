"""Take an API model's fingerprint, and tell from two of them whether an endpoint still serves the same model.

A fingerprint is what `/models` says, and the replies to a few tiny requests that are no benchmark's rows.

The same weights do not give the same numbers: log-probabilities move with the batch and the hardware, and a hosted
model's replies may vary even at temperature 0. So a difference counts only where it exceeds the endpoint's own noise.

The model counts as changed if:

- `/models` gives another path or size, unless the log-probabilities are the very same;
- responses carry another model's name;
- the log-probabilities have moved by 0.05 on average, plus three times the noise among repeats; or,
- without log-probabilities, replies that were steady have become steadily other ones.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, cycle, product
from statistics import fmean
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from rolleval import providers
from rolleval.control import Control, Stop
from rolleval.datasets.benchmark import Message
from rolleval.models.access import Credentials, KeyCommandError
from rolleval.models.accounts import account_of
from rolleval.models.client import ChatClient, certificates_for, proxy_for
from rolleval.models.model import Model
from rolleval.models.prices import Bill, CostCap, list_entry_of
from rolleval.models.responses import Cause, Completion, Fault, completion_in, field_of, first_choice, parse_body
from rolleval.models.retries import AnswerMaker
from rolleval.processes.runtime import on_a_thread
from rolleval.store.answers import Answer
from rolleval.store.checks import Fingerprint, ProbeReply
from rolleval.text import excerpt

LOGPROB_TOLERANCE = 0.05
"""The same weights may move the log-probabilities by this much on average, without any noise among repeats."""

_DATE = re.compile(r"20\d\d-?\d\d-?\d\d")
_NOISE_FACTOR = 3
_IDENTICAL = 0.001
_UNLIKE = 10.0
"""This is the distance of two replies whose lists have no token in common."""
_MOST_OF_THE_PROBES = 3
_REPEATS_THAT_SETTLE_ONE_PROBE = 4

_Pair = tuple[list[ProbeReply], list[ProbeReply]]
"""The replies to one probe, then and now."""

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


class Finding(NamedTuple):
    verdict: Literal["same", "changed", "unknown"]
    reason: str = ""


def compare(then: Fingerprint, now: Fingerprint) -> Finding:
    """Weigh what `/models` lists, the name in the responses, and the replies to the probes."""
    pairs = list(_comparable(then, now).values())
    # Weights may be moved or renamed, and then nothing but their very numbers shows that they are the same.
    if _are_identical(pairs):
        return Finding("same")
    for field, earlier in then.listing.items():
        if now.listing.get(field, earlier) != earlier:
            later = excerpt(now.listing[field], 200)
            return Finding("changed", f"/models gave its {field} as {excerpt(earlier, 200)}, and now gives {later}")
    renamed = find_name_change(then.served_names, now.served_names)
    if renamed:
        return renamed
    by_replies = _by_logprobs(pairs) if _have_logprobs(pairs) else _by_text(pairs)
    shared_names = set(then.served_names) & set(now.served_names)
    # A provider that answers under a dated name has told which model it is.
    if by_replies.verdict == "unknown" and any(map(_DATE.search, shared_names)):
        return Finding("same")
    return by_replies


def find_name_change(then: list[str], now: list[str]) -> Finding | None:
    """Find a change in the name that responses carry. A gateway may spread requests over several names."""
    if not then or not now or set(then) & set(now):
        return None
    return Finding("changed", f"it answered as {excerpt(then[0], 200)}, and now answers as {excerpt(now[0], 200)}")


def fill_missing_replies(then: Fingerprint, now: Fingerprint) -> Fingerprint:
    """Fill in the replies that faults have kept out of a fingerprint, from a later one of the same model."""
    replies = dict(then.replies)
    for probe, later in now.replies.items():
        replies[probe] = [*then.replies.get(probe, []), *later][:2]
    return then.model_copy(update={"replies": replies})


def differing_probes(then: Fingerprint, now: Fingerprint) -> list[str]:
    """Return the probes that are worth repeating, since none of their new replies matches an old one."""
    differing = []
    for probe, pair in _comparable(then, now).items():
        if _have_logprobs([pair]):
            matches = _least_distance(pair) <= LOGPROB_TOLERANCE
        else:
            matches = bool(_texts(pair[0]) & _texts(pair[1]))
        if not matches:
            differing.append(probe)
    return differing


def _comparable(then: Fingerprint, now: Fingerprint) -> dict[str, _Pair]:
    """Pair each probe's replies, leaving out those from a host that has answered it at only one of the two times."""
    pairs = {}
    for probe, earlier in then.replies.items():
        later = now.replies.get(probe, [])
        hosts = {reply.host for reply in earlier} & {reply.host for reply in later}
        if hosts:
            pairs[probe] = (
                [reply for reply in earlier if reply.host in hosts],
                [reply for reply in later if reply.host in hosts],
            )
    return pairs


def _have_logprobs(pairs: list[_Pair]) -> bool:
    return bool(pairs) and all(reply.logprobs for earlier, later in pairs for reply in earlier + later)


def _are_identical(pairs: list[_Pair]) -> bool:
    if not _have_logprobs(pairs) or not _depend_on_the_prompt(pairs):
        return False
    return all(_least_distance(pair) <= _IDENTICAL and _texts(pair[0]) & _texts(pair[1]) for pair in pairs)


def _depend_on_the_prompt(pairs: list[_Pair]) -> bool:
    """Tell whether the probes got unlike replies. One reply to everything says nothing about the weights."""
    firsts = [earlier[0] for earlier, _ in pairs]
    return any(reply != firsts[0] for reply in firsts)


def _by_logprobs(pairs: list[_Pair]) -> Finding:
    gap = fmean(_least_distance(pair) for pair in pairs)
    repeats = [distance(*two) for pair in pairs for replies in pair for two in combinations(replies, 2)]
    noise = fmean(repeats) if repeats else 0.0
    if gap > LOGPROB_TOLERANCE + _NOISE_FACTOR * noise:
        return Finding("changed", f"its log-probabilities on rolleval's probes have moved by {gap:.2f} on average")
    by_text = _by_text(pairs)
    if by_text.verdict == "changed" and gap <= _IDENTICAL:
        # Rounding can flip a close choice only where it has moved the numbers.
        return by_text
    if not _depend_on_the_prompt(pairs):
        return Finding("unknown", "it gives every probe the same reply")
    if noise > LOGPROB_TOLERANCE * _NOISE_FACTOR:
        return Finding("unknown", "its log-probabilities vary too much from one request to the next")
    return Finding("same")


def _least_distance(pair: _Pair) -> float:
    return min(distance(earlier, later) for earlier, later in product(*pair))


def distance(first: ProbeReply, second: ProbeReply) -> float:
    """Return the mean difference of the log-probabilities that both replies list, up to where the replies part."""
    differences = []
    for place, (ours, theirs) in enumerate(zip(first.logprobs, second.logprobs, strict=False)):
        shared = ours.keys() & theirs.keys()
        if not shared:
            return _UNLIKE
        differences += [min(abs(ours[token] - theirs[token]), _UNLIKE) for token in shared]
        if first.tokens[place] != second.tokens[place]:
            break
    return fmean(differences)


def _by_text(pairs: list[_Pair]) -> Finding:
    if not pairs:
        return Finding("unknown", "it has not answered the same probes both times")
    matching = 0
    varying = 0
    changed = []
    once_seen = []
    for earlier, later in pairs:
        if len(_texts(earlier)) > 1 or len(_texts(later)) > 1:
            varying += 1
        elif _texts(earlier) == _texts(later):
            matching += 1
        elif len(earlier) > 1 and len(later) > 1:
            changed.append(later)
        elif len(later) > 1:
            once_seen.append(later)
    # An earlier reply that was never repeated may have been chance, but hardly for most of the probes.
    if len(changed) + len(once_seen) >= _MOST_OF_THE_PROBES:
        changed += once_seen
    is_one_settled = len(changed) == 1 and not varying and len(changed[0]) >= _REPEATS_THAT_SETTLE_ONE_PROBE
    if is_one_settled or len(changed) > max(1, varying):
        return Finding("changed", f"its steady replies to {len(changed)} of rolleval's {len(pairs)} probes differ")
    if not _depend_on_the_prompt(pairs):
        return Finding("unknown", "it gives every probe the same reply, and no log-probabilities")
    if changed or once_seen or matching < 2:
        return Finding("unknown", "its replies vary, and it gives no log-probabilities")
    return Finding("same")


def _texts(replies: list[ProbeReply]) -> set[str]:
    return {reply.text for reply in replies}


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
        self._account = account_of(model)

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
            if self._refuses_the_switch(outcome):
                return False
            if outcome.is_refusal and self._style + 1 < _STYLES and not found.replies:
                self._style += 1
            elif outcome.cause in _PASSING and self._pauses:
                pause = self._pauses.pop(0)
                await asyncio.sleep(min(outcome.retry_after or pause, _LONGEST_PAUSE_SECONDS))
            else:
                return False
        return False

    def _refuses_the_switch(self, fault: Fault) -> bool:
        """Tell whether the rows will be refused too, so that plainer probes would be paid for in vain."""
        is_about_thinking = providers.THINKING_REFUSED.search(fault.message) and "temperature" not in fault.message
        return bool(self._model.settings.thinking and fault.is_refusal and is_about_thinking)

    async def _send(self, client: ChatClient, probe: str) -> _Answered | Fault:
        messages: list[Message] = [{"role": "user", "content": probe}]
        async with self._account.one_request(self._model.limits):
            self.requests += 1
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
