"""Learn from an endpoint's refusals which settings it accepts, and send later requests with those."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from rolleval import providers
from rolleval.models.model import Prompt, as_one_text
from rolleval.store.answers import BY_CONTEXT, reply_limit_in
from rolleval.store.manifest import Settings

_BYTES_A_TOKEN = 3
_CONFIRMING_ROWS = 3
_TEMPERATURE = re.compile("temperature", re.I)
_STREAM_OPTIONS = re.compile("stream_options|include_usage")


class PromptNeeds(NamedTuple):
    """The fields of a `Prompt` on which its settings depend, for when its messages are no longer at hand."""

    size: int
    choices: tuple[str, ...] = ()
    max_tokens: int = 0
    key: str = ""


class _Adaptation(NamedTuple):
    """How requests depart from the requested settings. The defaults change nothing."""

    drops_temperature: bool = False
    drops_stream_options: bool = False
    needs_stream: bool = False
    renames_limit: bool = False
    stops_thinking: bool = False
    """Under `letters`, OpenAI's models are told not to reason, since they give log-probabilities only then."""
    most_reply_tokens: float = math.inf
    crowded_from: float = math.inf
    """The length, in bytes, of the shortest prompt that left no room for `max_tokens`."""
    context_tokens: int = 0
    room: float = math.inf
    """The tokens that are left at most after one prompt. This says nothing about other prompts."""

    def joined(self, later: "_Adaptation") -> "_Adaptation":
        return _Adaptation(
            self.drops_temperature or later.drops_temperature,
            self.drops_stream_options or later.drops_stream_options,
            self.needs_stream or later.needs_stream,
            self.renames_limit or later.renames_limit,
            self.stops_thinking or later.stops_thinking,
            min(self.most_reply_tokens, later.most_reply_tokens),
            min(self.crowded_from, later.crowded_from),
            later.context_tokens or self.context_tokens,
            min(self.room, later.room),
        )


class _Trial(NamedTuple):
    """An adaptation that is being tried on one prompt."""

    adaptation: _Adaptation = _Adaptation()
    may_be_quoted: bool = False
    """The words that suggested it stand in the prompt too."""


class Dialect:
    """An adaptation is first tried on the prompt that was refused. Other prompts get it only once that has passed."""

    def __init__(self, requested: Settings, kind: str = "chat", *, streams: bool | None = None) -> None:
        """With `streams` None, replies are streamed only once the endpoint has demanded it."""
        self._requested = requested
        self._streams = streams
        self._needs_a_limit = kind == "completion"
        self._proven = _Adaptation()
        self._trials: dict[str, _Trial] = {}
        """The trials under way, by their prompts' cache keys."""
        self._doubtful_passes: Counter[_Adaptation] = Counter()
        self._has_taken_temperature = False

    def limit_for(self, prompt: Prompt | PromptNeeds) -> int | None:
        """Return the `max_tokens` to send, or None to leave it out.

        Given no limit, a chat route allows what is left of its context: an exact clamp that needs no tokenizer.
        `/completions` would allow 16 tokens, so it gets an estimate, which each further refusal lowers.
        """
        return self._limit(prompt, self._adaptation_for(prompt))

    def is_worth_sending(self, prompt: Prompt) -> bool:
        """Return False for a prompt whose stored reply was cut by a limit that still stands."""
        if not prompt.cut_at:
            return True
        limit = self.limit_for(prompt)
        return limit is not None and (prompt.cut_at == BY_CONTEXT or limit > prompt.cut_at)

    def settings_for(self, prompt: Prompt | PromptNeeds, paced_limit: int | None = None) -> dict[str, Any]:
        return self._settings(prompt, self._adaptation_for(prompt), paced_limit)

    def adapt(
        self, refusal: str, sent: dict[str, Any], prompt: Prompt | PromptNeeds, paced_limit: int | None = None
    ) -> bool:
        """Try what a refusal suggests. Return True if the prompt would now go with other settings than were `sent`.

        Otherwise the refusal is final, and what was tried on the prompt is forgotten.
        """
        # Another prompt may have proven the remedy meanwhile.
        if self.settings_for(prompt, paced_limit) != sent:
            return True
        trial = self._trials.get(prompt.key, _Trial())
        for suggested in self._suggestions(refusal, sent, prompt):
            adaptation = trial.adaptation.joined(suggested.adaptation)
            if self._settings(prompt, self._proven.joined(adaptation), paced_limit) != sent:
                self._trials[prompt.key] = _Trial(adaptation, trial.may_be_quoted or suggested.may_be_quoted)
                return True
        self._trials.pop(prompt.key, None)
        return False

    def on_reply(self, key: str, sent: dict[str, Any]) -> None:
        """Note that the prompt with this cache key has passed, and keep the adaptation that made it pass.

        A prompt that has the refusal's words itself may have passed by chance, so several of those must agree.
        """
        if "temperature" in sent:
            self._has_taken_temperature = True
        trial = self._trials.pop(key, None)
        if trial is None:
            return
        adaptation = trial.adaptation._replace(room=math.inf)
        if trial.may_be_quoted:
            self._doubtful_passes[adaptation] += 1
            if self._doubtful_passes[adaptation] < _CONFIRMING_ROWS:
                return
        self._proven = self._proven.joined(adaptation)

    def _adaptation_for(self, prompt: Prompt | PromptNeeds) -> _Adaptation:
        trial = self._trials.get(prompt.key)
        return self._proven.joined(trial.adaptation) if trial else self._proven

    def _limit(self, prompt: Prompt | PromptNeeds, adaptation: _Adaptation) -> int | None:
        limit = int(min(prompt.max_tokens or self._requested.max_tokens, adaptation.most_reply_tokens))
        if prompt.size < adaptation.crowded_from or self._requested.method != "generate":
            return limit
        if not self._needs_a_limit:
            return None
        if adaptation.room < math.inf:
            return min(limit, int(adaptation.room))
        context = adaptation.context_tokens
        return min(limit, max(context - prompt.size // _BYTES_A_TOKEN, context // 8, 1))

    def _settings(
        self, prompt: Prompt | PromptNeeds, adaptation: _Adaptation, paced_limit: int | None
    ) -> dict[str, Any]:
        sent = self._requested.extra_fields()
        if adaptation.stops_thinking:
            sent = providers.NO_REASONING | sent
        if not adaptation.drops_temperature:
            sent["temperature"] = self._requested.temperature
        limit = self._limit(prompt, adaptation)
        if limit:
            name = "max_completion_tokens" if adaptation.renames_limit else "max_tokens"
            sent[name] = min(limit, paced_limit or limit)
        if prompt.choices:
            sent["structured_outputs"] = {"choice": list(prompt.choices)}
        if self._streams or (self._streams is None and adaptation.needs_stream):
            sent["stream"] = True
            if not adaptation.drops_stream_options:
                sent.setdefault("stream_options", {"include_usage": True})
        return sent

    def _suggestions(self, refusal: str, sent: dict[str, Any], prompt: Prompt | PromptNeeds) -> Iterator[_Trial]:
        """Yield what a refusal suggests. The temperature comes last, since dropping it changes the replies most."""
        text = as_one_text(prompt.messages) if isinstance(prompt, Prompt) else ""
        sent_limit = reply_limit_in(sent)
        if _STREAM_OPTIONS.search(refusal):
            yield _Trial(_Adaptation(drops_stream_options=True), bool(_STREAM_OPTIONS.search(text)))
        if providers.STREAM_ONLY.search(refusal):
            yield _Trial(_Adaptation(needs_stream=True), bool(providers.STREAM_ONLY.search(text)))
        if self._requested.method == "letters" and providers.LOGPROBS_NEED_NO_REASONING.search(refusal):
            yield _Trial(_Adaptation(stops_thinking=True), bool(providers.LOGPROBS_NEED_NO_REASONING.search(text)))
        over = providers.OVER_A_MINUTES_TOKENS.search(refusal)
        if over:
            adaptation = _fitting_a_minute(int(over[1]), int(over[2]) - (sent_limit or 0), prompt.size)
            yield _Trial(adaptation, bool(providers.OVER_A_MINUTES_TOKENS.search(text)))
        elif providers.ABOUT_REPLY_LENGTH.search(refusal):
            adaptation = self._fitting_the_length(refusal, sent_limit or math.inf, prompt)
            yield _Trial(adaptation, bool(providers.ABOUT_REPLY_LENGTH.search(text)))
        if _TEMPERATURE.search(refusal) and providers.TEMPERATURE_REFUSED.search(refusal):
            may_be_quoted = bool(_TEMPERATURE.search(text))
            if not (may_be_quoted and self._has_taken_temperature):
                yield _Trial(_Adaptation(drops_temperature=True), may_be_quoted)

    def _fitting_the_length(self, refusal: str, sent_limit: float, prompt: Prompt | PromptNeeds) -> _Adaptation:
        context = _number(providers.CONTEXT_TOKENS, refusal)
        if context:
            adaptation = _Adaptation(context_tokens=context)
            was_crowded = prompt.size >= self._adaptation_for(prompt).crowded_from
            if self._needs_a_limit and was_crowded and sent_limit < context:
                adaptation = adaptation._replace(room=max(1, int(sent_limit) // 2))
            if context <= min(sent_limit, self._requested.max_tokens):
                return adaptation._replace(crowded_from=0)
            if _number(providers.PROMPT_TOKENS, refusal) < context:
                return adaptation._replace(crowded_from=prompt.size)
            return adaptation
        most = _number(providers.MOST_REPLY_TOKENS, refusal)
        if most:
            return _Adaptation(most_reply_tokens=most)
        is_refused = bool(providers.FIELD_REFUSED.search(refusal)) or "max_completion_tokens" in refusal
        return _Adaptation(renames_limit=is_refused)


def _fitting_a_minute(limit: int, prompt_tokens: int, prompt_bytes: int) -> _Adaptation:
    # Half of the limit is left for prompts, so that one long prompt does not shorten all replies.
    if prompt_tokens <= limit // 2:
        return _Adaptation(most_reply_tokens=max(1, limit // 2))
    if prompt_tokens < limit:
        return _Adaptation(crowded_from=prompt_bytes, context_tokens=limit, room=limit - prompt_tokens)
    return _Adaptation()


def _number(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.search(text)
    return int(match[match.lastindex or 0][:12]) if match else 0
