"""Ask an endpoint for log-probabilities: those of the options' letters, or those of the options' texts.

vLLM's route `/tokenize` finds a letter's tokens, and cuts texts into windows that fit the context.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import fsum, isfinite, nan
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import orjson

from rolleval.datasets.benchmark import continuations_in
from rolleval.models.client import ChatClient, Exchange
from rolleval.models.model import Model, Prompt, as_one_text
from rolleval.models.next_tokens import (
    LetterMass,
    ListRequest,
    has_flat_layout,
    list_requests,
    next_tokens,
)
from rolleval.models.rate_limits import Allowances
from rolleval.models.responses import (
    NAN_OUTPUTS,
    REPORTS_NAN,
    Cause,
    Completion,
    Fault,
    completion_in,
    field_of,
    first_choice,
    reinterpret_without_quotes,
)
from rolleval.models.shared_text import Scored, Scores, SharedTextScorer, Window
from rolleval.models.thinking_switch import advice_under_letters, may_take_off
from rolleval.store.answers import are_logprobs, spellings_of, stored_tokens

log = logging.getLogger(__name__)

# The route does not say which token parts a model's documents, so the usual spellings are tried in turn.
_DOCUMENT_MARKS = ("<|endoftext|>", "<|begin_of_text|>", "<s>", "<bos>", "<|end_of_text|>", "</s>")

_MOST_BYTES = 256 << 20
_TOKENIZE = "/tokenize"
_TOKENIZE_ROW = "/rolleval/tokenize"
# Each request in flight holds a connection.
_MOST_TOKENIZE_REQUESTS = 64
_COMPLETIONS = "/v1/completions"
# OpenAI's reasoning models refuse a limit of one token, even with their thinking turned off.
_ROOMY_LIMIT = 16
_CHAT_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs")
_FIELDS_WITHOUT_EFFECT_ON_TEXT = {"temperature", "max_tokens", *_CHAT_TEMPLATE_FIELDS}
_IF_IT_THINKS = "A model that thinks first may have them only with --thinking off"
_FINAL_CAUSES = (Cause.NO_LOGPROBS, Cause.NOTHING_TO_SCORE)

_Spellings = dict[tuple[int, ...], str]
"""The spellings of a row's letters, by their tokens."""


class Tokenized(NamedTuple):
    ids: list[int]
    context_length: int


def tokens_in_response(document: Any) -> Tokenized | None:
    ids = field_of(document, "tokens")
    context_length = field_of(document, "max_model_len")
    is_sound = isinstance(ids, list) and type(context_length) is int and context_length > 4
    return Tokenized(ids, context_length) if is_sound else None


class Tokenizer:
    def __init__(
        self, tokenize: Callable[[str, bool], Awaitable[Tokenized]], prefix: list[int], context_length: int
    ) -> None:
        """`prefix` is what the model expects before any text, which for many models is nothing."""
        self._tokenize = tokenize
        self._prefix = prefix
        # One place in the context is left for the token that the server has to generate.
        self.most_tokens = context_length - 1
        self._spellings: dict[str, dict[tuple[int, ...], str]] = {}
        self._document_mark: list[int] = []
        self._lock = asyncio.Lock()

    @classmethod
    async def open(cls, tokenize: Callable[[str, bool], Awaitable[Tokenized]]) -> "Tokenizer":
        """`tokenize` takes a text, and whether to add the model's special tokens."""
        bare = await tokenize("a", False)
        marked = await tokenize("a", True)
        start = marked.ids.index(bare.ids[0]) if bare.ids and bare.ids[0] in marked.ids else 0
        return cls(tokenize, marked.ids[:start], bare.context_length)

    async def spellings(self, letter: str) -> dict[tuple[int, ...], str]:
        """Return the spellings of a letter by their tokens. One outside the Latin alphabet often takes several."""
        async with self._lock:
            if letter not in self._spellings:
                found: dict[tuple[int, ...], str] = {}
                for spelling in spellings_of(letter):
                    # Some tokenizers put a space before a text, so each spelling is tried after another character.
                    before = ":" if spelling[0] == " " else "\n"
                    start = await self._ids(before)
                    whole = await self._ids(before + spelling)
                    if len(whole) > len(start) and whole[: len(start)] == start:
                        found.setdefault(tuple(whole[len(start) :]), spelling)
                self._spellings[letter] = found
        return self._spellings[letter]

    async def windows(
        self, continuations: Sequence[tuple[str, list[str]]], ids_of: Mapping[str, list[int]]
    ) -> list[list[Window]]:
        """Cut each option, after its context, into the windows whose scored tokens are just the option's.

        A token may span the border between the two. So `ids_of` has the tokens of each whole text, and all options are
        scored from the first place where any of them departs from the context's own tokens.
        """
        texts = []
        for context, options in continuations:
            wholes = [ids_of[context + option] for option in options]
            start = len(commonprefix([ids_of[context], *wholes])) if context else 0  # noqa: RUF071 (not paths)
            # The first token has a probability only if another precedes it.
            prefix = self._prefix or ([] if start else await self._mark())
            texts += [windows_of(prefix, ids, start, self.most_tokens) for ids in wholes]
        return texts

    async def _ids(self, text: str) -> list[int]:
        return (await self._tokenize(text, False)).ids

    async def _mark(self) -> list[int]:
        async with self._lock:
            for mark in () if self._document_mark else (*_DOCUMENT_MARKS, "\n"):
                ids = await self._ids(mark)
                if len(ids) == 1 or mark == "\n":
                    self._document_mark = ids
                    break
        return self._document_mark


def windows_of(prefix: list[int], ids: list[int], start: int, most_tokens: int) -> list[Window]:
    """Cover the tokens from `start` on, each exactly once. A later window has at least half its length as context."""
    room = most_tokens - len(prefix)
    windows = []
    while start < len(ids):
        end = min(len(ids), max(room, start + room // 2))
        begin = max(0, end - room)
        windows.append(Window(prefix + ids[begin:end], len(prefix) + start - begin))
        start = end
    return windows


def client_for(model: Model) -> ChatClient:
    if model.settings.method == "generate":
        return _LocalChatClient(model) if model.is_local else ChatClient(model)
    return LettersClient(model) if model.settings.method == "letters" else TextClient(model)


class _LocalChatClient(ChatClient):
    """Stops the run when a local model computes NaN, which it may do on only some rows."""

    async def _send(self, prompt: Prompt, settings: dict[str, Any]) -> Exchange:
        exchange = await super()._send(prompt, settings)
        if isinstance(exchange.outcome, Fault) and _reports_nan(exchange.outcome, prompt):
            return exchange._replace(outcome=Fault(Cause.NOTHING_TO_SCORE, NAN_OUTPUTS))
        return exchange


class _TokenizeError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class _LikelihoodClient(ChatClient):
    """Sends one request at a time until the replies have shown that the endpoint and its model can be scored."""

    def __init__(self, model: Model) -> None:
        super().__init__(replace(model, streams=False), most_bytes=_MOST_BYTES)
        self._tokenizer: Tokenizer | None = None
        self._first_requests = asyncio.Lock()
        self._has_logprobs = False
        self._final_fault: Fault | None = None

    @property
    def _is_proven(self) -> bool:
        return self._has_logprobs

    async def ask(self, prompt: Prompt, paced_limit: int | None = None) -> Exchange:
        if not self._is_proven:
            async with self._first_requests:
                if self._final_fault:
                    return Exchange(self._final_fault, {}, Allowances())
                if not self._is_proven:
                    return await self._ask_for_logprobs(prompt)
        return await self._ask_for_logprobs(prompt)

    async def _ask_for_logprobs(self, prompt: Prompt) -> Exchange:
        try:
            exchange = await super().ask(prompt)
        except _TokenizeError as error:
            exchange = Exchange(self._credentials.without_secrets(error.fault), {}, Allowances())
        outcome = exchange.outcome
        if isinstance(outcome, Completion) and outcome.logprobs:
            self._has_logprobs = True
        elif isinstance(outcome, Completion) and not outcome.is_filtered:
            outcome = self._without_logprobs(outcome)
        elif isinstance(outcome, Fault) and _reports_nan(outcome, prompt):
            outcome = Fault(Cause.NOTHING_TO_SCORE, NAN_OUTPUTS)
        elif isinstance(outcome, Fault) and _refuses_logprobs(outcome) and not self._has_logprobs:
            outcome = replace(outcome, cause=Cause.NO_LOGPROBS)
            if self._model.settings.method == "letters" and may_take_off(self._model):
                outcome = replace(outcome, message=f"{outcome.message.rstrip('.')}. {_IF_IT_THINKS}")
        if isinstance(outcome, Fault) and outcome.cause in _FINAL_CAUSES:
            self._final_fault = replace(outcome, aborted=None)
        return exchange._replace(outcome=outcome)

    def _without_logprobs(self, completion: Completion) -> Fault:
        words = completion.error or "its reply has none"
        if self._has_logprobs:
            # A gateway may pass some requests to a provider that ignores the field, so a later lack is tried again.
            return Fault(Cause.TRANSIENT, words, aborted=completion)
        if completion.error or completion.reasoning or completion.reasoning_tokens:
            reason = f"{self._model.record.name} thinks before it answers, so no letter comes first."
            return Fault(Cause.NOTHING_TO_SCORE, f"{reason} {advice_under_letters(self._model)}.", aborted=completion)
        return Fault(Cause.NO_LOGPROBS, words, aborted=completion)

    async def _tokenize(self, text: str, adds_special_tokens: bool) -> Tokenized:
        return await self._tokens_of({"prompt": text, "add_special_tokens": adds_special_tokens})

    async def _tokens_of(self, fields: dict[str, Any]) -> Tokenized:
        outcome, _ = await self.post({"model": self._model.name, **fields}, tokens_in_response, root_route=_TOKENIZE)
        if isinstance(outcome, Tokenized):
            return outcome
        raise _TokenizeError(outcome if isinstance(outcome, Fault) else Fault(Cause.URL, "no tokens", status=200))


class LettersClient(_LikelihoodClient):
    """Asks a vLLM for just the letters' tokens, and any other endpoint for its likeliest tokens."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._may_be_vllm = True
        self._list_requests = list_requests(model.kind, model.api_url)
        self._needs_room = False
        self._mass = LetterMass()

    @property
    def _is_proven(self) -> bool:
        return self._mass.is_enough

    async def _ask_for_logprobs(self, prompt: Prompt) -> Exchange:
        exchange = await super()._ask_for_logprobs(prompt)
        outcome = exchange.outcome
        if isinstance(outcome, Completion) and outcome.logprobs and not self._is_proven:
            self._mass.add(prompt.row.letters, orjson.loads(outcome.logprobs)["tokens"], outcome.reply)
            if self._mass.is_too_little(is_finished=False):
                self._final_fault = Fault(Cause.NOTHING_TO_SCORE, self._mass.refusal(self._model))
        return exchange

    async def _send(self, prompt: Prompt, settings: dict[str, Any]) -> Exchange:
        spellings = await self._spellings(prompt.row.letters)
        if any(len(ids) > 1 for ids in spellings):
            return await self._send_for_whole_letters(prompt, settings, spellings)
        if spellings:
            sent = settings | self._list_requests[0].fields() | _fields_for_tokens(spellings)
            names = {f"token_id:{ids[0]}": spelling for ids, spelling in spellings.items()}
            return await self._post_prompt(prompt, sent, partial(_with_next_tokens, names))
        exchange = await self._send_for_a_list(prompt, settings)
        if isinstance(exchange.outcome, Completion) and exchange.outcome.error and not self._needs_room:
            self._needs_room = True
            return await self._send_for_a_list(prompt, settings)
        return exchange

    async def _send_for_a_list(self, prompt: Prompt, settings: dict[str, Any]) -> Exchange:
        """Ask for the likeliest tokens in each way that is left, and keep to the first one that gives them."""
        if self._needs_room:
            limits = settings.keys() & {"max_tokens", "max_completion_tokens"}
            settings = settings | dict.fromkeys(limits, _ROOMY_LIMIT)
        refusals = []
        for request in self._list_requests:
            exchange = await self._post_prompt(prompt, settings | request.fields(), partial(self._read_list, request))
            outcome = reinterpret_without_quotes(as_one_text(prompt.messages), exchange.outcome)
            if isinstance(outcome, Completion) and outcome.logprobs:
                self._list_requests = [request]
            if not (isinstance(outcome, Fault) and _refuses_logprobs(outcome)):
                return exchange
            refusals.append(exchange)
        return refusals[0]

    def _read_list(self, request: ListRequest, document: Any) -> Completion | Fault | None:
        choice = first_choice(document)
        by_number = [other for other in self._list_requests if other.is_a_number]
        if by_number and not request.is_a_number and has_flat_layout(choice) and len(next_tokens(choice)) <= 2:
            # This is Together behind another address, which has taken `true` for a list of one token.
            self._list_requests = by_number
            return Fault(Cause.TRANSIENT, "it takes logprobs as a number", aborted=completion_in(document))
        return _with_next_tokens({}, document)

    async def _post_prompt(
        self, prompt: Prompt, sent: dict[str, Any], read: Callable[[Any], Completion | Fault | None]
    ) -> Exchange:
        outcome, allowances = await self.post(self._model.request_body(prompt.messages, sent), read)
        return Exchange(outcome, sent, allowances)

    async def _send_for_whole_letters(
        self, prompt: Prompt, settings: dict[str, Any], spellings: _Spellings
    ) -> Exchange:
        """Ask in one request for the token after the prompt, and after each beginning of a spelling of several."""
        ids = await self._prompt_ids(prompt, settings)
        beginnings = sorted({spelling[:end] for spelling in spellings for end in range(len(spelling))})
        sent = {name: value for name, value in settings.items() if name not in _CHAT_TEMPLATE_FIELDS}
        sent |= {"logprobs": 1, **_fields_for_tokens(spellings)}
        body = {"model": self._model.name, "prompt": [[*ids, *beginning] for beginning in beginnings], **sent}
        route = _COMPLETIONS if self._model.kind == "chat" else ""
        outcome, allowances = await self.post(body, partial(_with_whole_letters, spellings, beginnings), route)
        return Exchange(outcome, sent, allowances)

    async def _prompt_ids(self, prompt: Prompt, settings: dict[str, Any]) -> list[int]:
        if self._model.kind != "chat":
            return (await self._tokenize(as_one_text(prompt.messages), True)).ids
        template = {name: settings[name] for name in _CHAT_TEMPLATE_FIELDS if name in settings}
        return (await self._tokens_of({"messages": prompt.messages, "add_generation_prompt": True, **template})).ids

    async def _spellings(self, letters: str) -> _Spellings:
        """Return the letters' spellings, or nothing if the endpoint does not tokenize."""
        if self._may_be_vllm and not self._tokenizer:
            try:
                self._tokenizer = await Tokenizer.open(self._tokenize)
            except _TokenizeError as error:
                if error.fault.status is None:
                    raise
                self._may_be_vllm = False
        if not self._tokenizer:
            return {}
        spellings: _Spellings = {}
        for letter in letters:
            of_letter = await self._tokenizer.spellings(letter)
            # Two letters have the same tokens where the vocabulary knows neither.
            if not of_letter or of_letter.keys() & spellings.keys():
                raise _TokenizeError(Fault(Cause.NO_LOGPROBS, f"the model has no tokens for the letter {letter}"))
            spellings |= of_letter
        return spellings


class TextClient(_LikelihoodClient):
    """Sends all the texts of a row as token ids, and adds up the log-probabilities of each option's tokens."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._may_tokenize_rows = True
        self._has_tokenized_a_row = False
        self._tokenize_requests = asyncio.Semaphore(_MOST_TOKENIZE_REQUESTS)
        # The CPU server finds shared text by itself.
        self._is_cpu_server = model.is_local and model.server.backend == "transformers"
        self._shared_text = None if self._is_cpu_server else SharedTextScorer(self, model.name, self._score_plainly)

    @property
    def _is_proven(self) -> bool:
        return self._has_logprobs and (not self._shared_text or self._shared_text.is_settled)

    async def _send(self, prompt: Prompt, settings: dict[str, Any]) -> Exchange:
        sent = settings | {"prompt_logprobs": 0}
        continuations = [pair for pair in continuations_in(prompt.messages) if pair[1]]
        if not continuations:
            fault = Fault(Cause.UNFIT_ROW, "the row's pieces, holes and orders do not fit together as a text")
            return Exchange(fault, sent, Allowances())
        self._give_up_sharing_for_other_fields(settings)
        tokenizer = await self._open_tokenizer()
        texts = await tokenizer.windows(continuations, await self._tokenize_row(continuations))
        windows = [window for of_text in texts for window in of_text]
        score = self._shared_text.score if self._shared_text else self._score_plainly
        outcome, allowances = await score(windows, sent)
        if isinstance(outcome, Scores):
            is_cut = any(len(window.ids) >= tokenizer.most_tokens for window in windows)
            outcome = _with_sums(outcome, texts, is_cut=is_cut)
        return Exchange(outcome, sent, allowances)

    def _give_up_sharing_for_other_fields(self, settings: dict[str, Any]) -> None:
        # The routes that share text would drop such a field, and one like `cache_salt` must not be lost.
        others = sorted(settings.keys() - _FIELDS_WITHOUT_EFFECT_ON_TEXT)
        if others and self._shared_text:
            self._shared_text = None
            log.info("%s: with the field %s, shared text is read again for each option.", self._model.name, others[0])

    async def _score_plainly(self, windows: Sequence[Window], sent: dict[str, Any]) -> Scored:
        body = {"model": self._model.name, "prompt": [window.ids for window in windows], **sent}
        if self._is_cpu_server:
            body["first_scored"] = [window.first_scored for window in windows]
        return await self.post(body, partial(_scores_in, windows))

    async def _tokenize_row(self, continuations: Sequence[tuple[str, list[str]]]) -> dict[str, list[int]]:
        """Return the tokens of each context and each whole text. rolleval's own servers give them in one call."""
        texts = [context for context, _ in continuations if context]
        texts += [context + option for context, options in continuations for option in options]
        if self._may_tokenize_rows:
            body = {"model": self._model.name, "prompts": texts}
            outcome, _ = await self.post(body, partial(_tokens_by_text, texts), _TOKENIZE_ROW)
            if isinstance(outcome, dict):
                self._has_tokenized_a_row = True
                return outcome
        ids_of = {}
        outcomes = await asyncio.gather(*map(self._tokenize_among_others, texts), return_exceptions=True)
        for text, tokenized in zip(texts, outcomes, strict=True):
            if isinstance(tokenized, BaseException):
                raise tokenized
            ids_of[text] = tokenized.ids
        self._may_tokenize_rows = self._has_tokenized_a_row
        return ids_of

    async def _tokenize_among_others(self, text: str) -> Tokenized:
        async with self._tokenize_requests:
            return await self._tokenize(text, False)

    async def _open_tokenizer(self) -> Tokenizer:
        try:
            self._tokenizer = self._tokenizer or await Tokenizer.open(self._tokenize)
        except _TokenizeError as error:
            if error.fault.cause in (Cause.URL, Cause.REQUEST) or error.fault.status == 200:
                reason = f"--method text needs a vLLM, and this endpoint lacks its route {_TOKENIZE}"
                raise _TokenizeError(Fault(Cause.NO_LOGPROBS, reason)) from None
            raise
        return self._tokenizer


def _refuses_logprobs(fault: Fault) -> bool:
    return fault.cause is Cause.REQUEST and "logprob" in fault.own_words.lower()


def _reports_nan(fault: Fault, prompt: Prompt) -> bool:
    # An error may quote its row, and the row's words say nothing about the model.
    return bool(REPORTS_NAN.search(fault.message)) and not REPORTS_NAN.search(as_one_text(prompt.messages))


def _fields_for_tokens(spellings: _Spellings) -> dict[str, Any]:
    wanted = list(dict.fromkeys(token for ids in spellings for token in ids))
    # Tokens are named by id, since two that decode alike would otherwise overwrite each other.
    return {"logprob_token_ids": wanted, "return_tokens_as_token_ids": True, "temperature": 0}


def _with_next_tokens(names: dict[str, str], document: Any) -> Completion | Fault | None:
    listed = next_tokens(first_choice(document))
    completion = completion_in(document)
    if not listed or not completion or completion.is_filtered:
        return None
    values = [value for _, value in listed]
    if not are_logprobs(values):
        highest = ", ".join(f"{value:.3g}" for value in sorted(values, reverse=True)[:3])
        reason = f"it lists the values {highest}, and log-probabilities of several tokens lie below 0"
        return Fault(Cause.NO_LOGPROBS, reason, aborted=completion)
    tokens: dict[str, float] = {}
    for token, logprob in listed:
        name = names.get(token, token)
        tokens[name] = float(np.logaddexp(tokens.get(name, -np.inf), min(0.0, logprob)))
    # The token that was sampled says little, so the reply is the likeliest one.
    reply = completion.reply if names else max(tokens, key=tokens.__getitem__)
    return completion._replace(reply=reply, finish_reason="length", logprobs=stored_tokens(tokens))


def _with_whole_letters(spellings: _Spellings, beginnings: list[tuple[int, ...]], document: Any) -> Completion | None:
    """Add up the log-probabilities of each spelling's tokens. The response has a choice for each of `beginnings`."""
    tokens = {}
    try:
        choices = sorted(document["choices"], key=lambda choice: choice["index"])
        after = {beginning: dict(next_tokens(choice)) for beginning, choice in zip(beginnings, choices, strict=True)}
        for ids, spelling in spellings.items():
            tokens[spelling] = fsum(after[ids[:place]][f"token_id:{token}"] for place, token in enumerate(ids))
    except (KeyError, TypeError, ValueError):
        return None
    completion = completion_in(document | {"choices": choices})
    return completion and completion._replace(finish_reason="length", logprobs=stored_tokens(tokens))


def _tokens_by_text(texts: list[str], document: Any) -> dict[str, list[int]] | None:
    lists = field_of(document, "tokens")
    if not isinstance(lists, list) or len(lists) != len(texts) or not all(isinstance(ids, list) for ids in lists):
        return None
    return dict(zip(texts, lists, strict=True))


def _scores_in(windows: Sequence[Window], document: Any) -> Scores | None:
    try:
        choices = sorted(document["choices"], key=lambda choice: choice["index"])
        sums = [fsum(_scored(window, choices[place])) for place, window in enumerate(windows)]
    except (KeyError, IndexError, TypeError):
        return None
    completion = completion_in(document)
    return Scores(sums, completion) if completion else None


def _with_sums(scores: Scores, texts: list[list[Window]], *, is_cut: bool) -> Completion | Fault:
    if not all(map(isfinite, scores.sums)):
        return Fault(Cause.NOTHING_TO_SCORE, NAN_OUTPUTS)
    of_windows = iter(scores.sums)
    sums = [fsum(islice(of_windows, len(windows))) for windows in texts]
    logprobs = {"texts": sums} | ({"is_cut": True} if is_cut else {})
    return scores.completion._replace(reply=None, finish_reason="length", logprobs=_as_json(logprobs))


def _scored(window: Window, choice: Any) -> list[float]:
    entries = choice["prompt_logprobs"]
    logprobs = [entries[at][str(window.ids[at])]["logprob"] for at in range(window.first_scored, len(window.ids))]
    # JSON has no NaN, so some servers write null for it.
    return [nan if logprob is None else logprob for logprob in logprobs]


def _as_json(value: Any) -> str:
    return orjson.dumps(value).decode()
