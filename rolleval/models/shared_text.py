"""Have a vLLM score only the ends of a row's texts, and take what comes before them from its prefix cache.

The plain way, `prompt_logprobs` on `/v1/completions`, computes every text whole. It remains the reference: the first
rows go both ways, and a server that lacks the quick way, or gives other values by it, is asked plainly.
"""

import asyncio
import base64
import io
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import pairwise
from math import fsum, isfinite
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from rolleval.models.client import ChatClient
from rolleval.models.rate_limits import Allowances
from rolleval.models.responses import Cause, Completion, Fault, field_of

log = logging.getLogger(__name__)

_OWN_ROUTE = "/rolleval/score"
_VLLMS_ROUTE = "/inference/v1/generate"
_CHECKED_ROWS = 3
_TOLERANCE = 0.001
# The noise is known from only a few texts, so others will have more.
_NOISE_MARGIN = 3
# vLLM's route takes one prompt a request, and each request in flight holds a connection.
_MOST_REQUESTS = 256
_SIGNS_OF_LOAD = (Cause.THROTTLED, Cause.OVERLOADED, Cause.TIMEOUT)


class Window(NamedTuple):
    """Tokens to send as one prompt. Those from `first_scored` on count, and the others are their context."""

    ids: list[int]
    first_scored: int


class Scores(NamedTuple):
    sums: list[float]
    """The log-probability of each window's scored tokens."""
    completion: Completion


class _Ends(NamedTuple):
    logprobs: list[list[float]]
    """For each window, those of its scored tokens."""
    served_model: str | None


Scored = tuple[Scores | Completion | Fault, Allowances]
_Way = Callable[[Sequence[Window]], Awaitable[tuple[_Ends | Completion | Fault, Allowances]]]


def ends_of(windows: Sequence[Window]) -> list[Window]:
    """Leave to each window only the tokens that the one before it has not scored, and at least one.

    A row's options are sorted, so those that begin alike are neighbours.
    """
    ends = [windows[0]]
    for before, window in pairwise(windows):
        start = window.first_scored
        if before.first_scored <= start:
            shared = len(commonprefix([before.ids, window.ids]))  # noqa: RUF071 (not paths)
            start = max(start, min(shared, len(window.ids) - 1))
        ends.append(Window(window.ids, start))
    return ends


def sums_from_ends(windows: Sequence[Window], logprobs_of_ends: Sequence[list[float]]) -> list[float]:
    """Add up each window's log-probabilities, given those of the tokens that `ends_of` has left to it."""
    sums = []
    by_place: dict[int, float] = {}
    for window, logprobs in zip(windows, logprobs_of_ends, strict=True):
        length = len(window.ids)
        by_place.update(enumerate(logprobs, start=length - len(logprobs)))
        sums.append(fsum(by_place[place] for place in range(window.first_scored, length)))
    return sums


class SharedTextScorer:
    """Scores a row's windows in the quickest way that the server has proven. Until `is_settled`, one row at a time."""

    def __init__(
        self, client: ChatClient, model_name: str, score_plainly: Callable[[Sequence[Window], Any], Awaitable[Scored]]
    ) -> None:
        """`score_plainly` takes the windows and the request's settings."""
        self._client = client
        self._model_name = model_name
        self._score_plainly = score_plainly
        self._ways: list[_Way] = [self._ask_own_route, self._ask_vllms_route]
        self._requests = asyncio.Semaphore(_MOST_REQUESTS)
        self._gaps: list[float] = []
        self._noise = 0.0
        self._fingerprint: str | None = None

    @property
    def is_settled(self) -> bool:
        return not self._ways or len(self._gaps) >= _CHECKED_ROWS

    async def score(self, windows: Sequence[Window], settings: dict[str, Any]) -> Scored:
        if not (self._ways and windows):
            return await self._score_plainly(windows, settings)
        if not self.is_settled:
            return await self._check(windows, settings)
        outcome, allowances = await self._score_quickly(self._ways[0], windows)
        if isinstance(outcome, Scores) or (isinstance(outcome, Fault) and outcome.cause in _SIGNS_OF_LOAD):
            return outcome, allowances
        # The plain way may still pass, and if not, its faults are the ones that rolleval can explain.
        return await self._score_plainly(windows, settings)

    async def _check(self, windows: Sequence[Window], settings: dict[str, Any]) -> Scored:
        """Score a row both ways, and return what the plain way gave.

        The quick way goes first. After the plain one it would find its scored tokens cached, and so bypass the cache.
        """
        ways = list(self._ways)
        quick: Scores | Completion | Fault | None = None
        while ways:
            quick, allowances = await self._score_quickly(ways[0], windows)
            if isinstance(quick, Scores):
                break
            if isinstance(quick, Fault) and quick.cause in _SIGNS_OF_LOAD:
                return quick, allowances
            del ways[0]
        plain, allowances = await self._score_plainly(windows, settings)
        # Where both ways fail, the row or an outage is to blame.
        if not isinstance(plain, Scores) or not all(map(isfinite, plain.sums)):
            return plain, allowances
        self._ways = ways
        if isinstance(quick, Scores):
            await self._compare(windows, settings, quick, plain)
        else:
            log.info(
                "%s: this server cannot score only the end of a prompt, so it reads shared text again for each option. "
                "vLLM 0.36 can, if it is started with --enable-scale-out.",
                self._model_name,
            )
        return plain, allowances

    async def _compare(self, windows: Sequence[Window], settings: dict[str, Any], quick: Scores, plain: Scores) -> None:
        """Note how far the two ways are apart, and give the quick one up if the server's noise does not explain it.

        In 16 bits a text's value depends on its batch. So the noise is what the plain way differs from itself, when
        each text is sent alone.
        """
        self._fingerprint = plain.completion.system_fingerprint
        gap = max(abs(first - second) for first, second in zip(quick.sums, plain.sums, strict=True))
        if gap > _TOLERANCE:
            for window, together in zip(windows, plain.sums, strict=True):
                alone, _ = await self._score_plainly([window], settings)
                if isinstance(alone, Scores):
                    self._noise = max(self._noise, abs(alone.sums[0] - together))
        self._gaps.append(gap)
        if self.is_settled and max(self._gaps) > max(_TOLERANCE, _NOISE_MARGIN * self._noise):
            self._ways = []
            log.warning(
                "%s: through the prefix cache, log-probabilities differ by %.2g, where the server's own noise is %.2g. "
                "So shared text is read again for each option, which is slower.",
                self._model_name,
                max(self._gaps),
                self._noise,
            )

    async def _score_quickly(self, way: _Way, windows: Sequence[Window]) -> Scored:
        ends, allowances = await way(ends_of(windows))
        if not isinstance(ends, _Ends):
            return ends, allowances
        completion = Completion(
            served_model=ends.served_model,
            system_fingerprint=self._fingerprint,
            prompt_tokens=sum(len(window.ids) for window in windows),
            completion_tokens=len(windows),
        )
        return Scores(sums_from_ends(windows, ends.logprobs), completion), allowances

    async def _ask_own_route(self, windows: Sequence[Window]) -> tuple[_Ends | Completion | Fault, Allowances]:
        """Ask the middleware of a vLLM that rolleval has started, which takes a whole row."""
        body = {
            "model": self._model_name,
            "prompts": [window.ids for window in windows],
            "first_scored": [window.first_scored for window in windows],
        }
        return await self._client.post(body, partial(_ends_in_lists, windows), _OWN_ROUTE)

    async def _ask_vllms_route(self, windows: Sequence[Window]) -> tuple[_Ends | Completion | Fault, Allowances]:
        # The first window goes alone, so that the others find the text that they share with it in the cache.
        first, allowances = await self._ask_for_one(windows[0])
        if not isinstance(first, _Ends):
            return first, allowances
        logprobs = list(first.logprobs)
        for other, allowances in await asyncio.gather(*map(self._ask_for_one, windows[1:])):
            if not isinstance(other, _Ends):
                return other, allowances
            logprobs += other.logprobs
        return _Ends(logprobs, first.served_model), allowances

    async def _ask_for_one(
        self, window: Window, *, reads_cache: bool = True
    ) -> tuple[_Ends | Completion | Fault, Allowances]:
        # 0.36 takes the start with `prompt_logprobs` too, but 0.32 only with the tokens named.
        settings = {
            "temperature": 0,
            "max_tokens": 1,
            "detokenize": False,
            "skip_reading_prefix_cache": not reads_cache,
            "prompt_logprob_start": window.first_scored - 1,
            "prompt_logprob_token_ids": [[token] for token in window.ids[window.first_scored :]],
        }
        body = {"model": self._model_name, "token_ids": window.ids, "sampling_params": settings}
        async with self._requests:
            outcome, allowances = await self._client.post(body, partial(_end_in_array, window), _VLLMS_ROUTE)
        if outcome is _PASSED_BY_THE_CACHE and reads_cache:
            return await self._ask_for_one(window, reads_cache=False)
        return outcome, allowances


_PASSED_BY_THE_CACHE = Fault(Cause.NO_LOGPROBS, "its reply has none", status=200)
"""Before 0.36, vLLM scores nothing where the cache reaches past the start."""


def _ends_in_lists(windows: Sequence[Window], document: Any) -> _Ends | None:
    try:
        logprobs = [[float(logprob) for logprob in of_window] for of_window in document["logprobs"]]
    except (KeyError, TypeError, ValueError):
        return None
    return _checked_ends(windows, logprobs, document)


def _end_in_array(window: Window, document: Any) -> _Ends | Fault | None:
    try:
        encoded = document["prompt_token_id_logprobs"]
        if encoded is None:
            return _PASSED_BY_THE_CACHE
        array = np.lib.format.read_array(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        logprobs = array.astype(float).ravel().tolist()
    except (KeyError, TypeError, ValueError):
        return None
    return _checked_ends([window], [logprobs], document)


def _checked_ends(windows: Sequence[Window], logprobs: list[list[float]], document: Any) -> _Ends | None:
    if list(map(len, logprobs)) != [len(window.ids) - window.first_scored for window in windows]:
        return None
    if not all(isfinite(logprob) for of_window in logprobs for logprob in of_window):
        return None
    name = field_of(document, "model")
    return _Ends(logprobs, name if isinstance(name, str) else None)
