"""Interpret an endpoint's response, streamed or whole, as a completion or as a fault with its cause."""

import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, NamedTuple

import orjson

from rolleval import providers
from rolleval.providers import Finish, finish_of
from rolleval.store.answers import is_blank
from rolleval.text import excerpt

_LONGEST_DAILY_WAIT_SECONDS = 900
_DETAIL_BYTES = 8000
# A prompt may share a few words with an error by chance. But two are enough to say "insufficient funds", and a real
# fault of the account still shows in other rows.
_WORDS_OF_A_QUOTE = 5
_WORDS_OF_A_SHORT_QUOTE = 2

# An error may quote the prompt as JSON, whose escapes are no words. Only English words are ever matched later.
_ESCAPE_OR_WORD = re.compile(r"\\+u[0-9a-f]{4}|\\+[nrt]|([a-z0-9]+)", re.I | re.A)

# vLLM says the first in its engine's log, and the second when it cannot write a log-probability as JSON.
REPORTS_NAN = re.compile(r"NaNs detected in logits|Out of range float values are not JSON compliant")

NAN_OUTPUTS = (
    "The model's outputs are NaN. Either its training has diverged, so take an earlier checkpoint, or it overflows in "
    "float16, so serve it with --dtype bfloat16."
)

_KEPT_FIELDS = ("model", "system_fingerprint", "service_tier", "usage", "error")


class Cause(Enum):
    TRANSIENT = auto()
    THROTTLED = auto()
    OVERLOADED = auto()
    TIMEOUT = auto()
    CUT = auto()
    """A reply began, and never ended."""
    OVERSIZED = auto()
    UNREACHABLE = auto()
    TOO_LONG = auto()
    FILTERED = auto()
    REQUEST = auto()
    """The request was refused for another reason, which may hold for every row."""
    UNFIT_ROW = auto()
    """The row cannot be asked by the run's method, so nothing was sent."""
    KEY = auto()
    QUOTA = auto()
    MODEL = auto()
    URL = auto()
    NO_CHAT_TEMPLATE = auto()
    RESPONSES_ONLY = auto()
    NO_LOGPROBS = auto()
    NOTHING_TO_SCORE = auto()
    """The model's outputs cannot give a score, whatever the row. The message says why, and what to change."""
    KEY_COMMAND = auto()
    SAME_LIMIT = auto()
    """The limit that cut the prompt's stored reply still stands, so the prompt was not sent again."""


_ABOUT_ACCOUNT = (Cause.KEY, Cause.QUOTA, Cause.MODEL, Cause.URL, Cause.NO_CHAT_TEMPLATE, Cause.RESPONSES_ONLY)


class ErrorResponse(NamedTuple):
    """What a fault's cause is read from."""

    status: int
    message: str
    details: str
    wait: float | None
    is_page: bool


@dataclass(frozen=True)
class Fault:
    cause: Cause
    message: str
    retry_after: float | None = None
    aborted: "Completion | None" = None
    """What was generated, and billed, before the request failed."""
    status: int | None = None
    """The HTTP status, if a response came."""
    response: ErrorResponse | None = field(default=None, compare=False, repr=False)

    @property
    def own_words(self) -> str:
        """The message without what it quotes from the prompt, once `reinterpret_without_quotes` has removed that."""
        return self.response.message if self.response else self.message

    @property
    def is_about_account(self) -> bool:
        """Whether the endpoint's response blames the key, the credit, the model or the address."""
        return self.cause in _ABOUT_ACCOUNT and self.status is not None

    @property
    def is_refusal(self) -> bool:
        """Whether sending the same prompt again would not help, though other prompts may pass."""
        return self.cause in (Cause.TOO_LONG, Cause.FILTERED, Cause.REQUEST, Cause.UNFIT_ROW)


class Completion(NamedTuple):
    reply: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    served_model: str | None = None
    system_fingerprint: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    """The provider's words, if it sent a refusal in place of a reply that was cut."""
    logprobs: str | None = None
    cache_write_tokens: int | None = None
    service_tier: str | None = None
    reported_dollars: float | None = None

    @property
    def is_filtered(self) -> bool:
        return finish_of(self.finish_reason) is Finish.FILTERED


def interpret(
    status: int, headers: Mapping[str, str], body: bytes, hide: Callable[[str], str] = str
) -> Completion | Fault:
    """`hide` removes secrets from a message before it is shortened, which could leave a piece of one behind."""
    document = parse_body(body)
    return interpret_document(status, document, headers, hide, page=body if document is None else None)


def interpret_document(
    status: int,
    document: Any,
    headers: Mapping[str, str] = {},
    hide: Callable[[str], str] = str,
    page: bytes | None = None,
) -> Completion | Fault:
    """Interpret a response's JSON, or its `page` if it was not JSON."""
    completion = completion_in(document) if status == 200 else None
    if completion:
        return _checked(completion)
    error = _error_in(document)
    details = hide((_as_json(error) if page is None else page).decode(errors="replace"))[:_DETAIL_BYTES]
    message = f"HTTP {status}: {_providers_words(error, details, hide)}"
    wait = retry_after(headers)
    if providers.LIMIT_USED_UP.search(message):
        return Completion(finish_reason="length", error=message)
    # A gateway that has already sent its 200 puts the real status into the error.
    code = str(field_of(error, "code"))
    real_status = int(code) if status == 200 and re.fullmatch("[45][0-9][0-9]", code) else status
    response = ErrorResponse(real_status, message, details, wait, is_page=page is not None)
    return Fault(_cause(response), message, wait, status=status, response=response)


def reinterpret_without_quotes(prompt: str, outcome: Completion | Fault) -> Completion | Fault:
    """Interpret an error again without the words that it quotes from its prompt, which prove nothing."""
    if isinstance(outcome, Completion):
        if not outcome.error:
            return outcome
        words = without_quotes(outcome.error, prompt, _WORDS_OF_A_QUOTE)
        if providers.LIMIT_USED_UP.search(words):
            return outcome
        return Fault(Cause.REQUEST, outcome.error, response=ErrorResponse(400, words, words, None, is_page=False))
    if not outcome.response:
        return outcome
    response = _unquoted(outcome.response, prompt, _WORDS_OF_A_QUOTE)
    cause = _cause(response)
    if cause in _ABOUT_ACCOUNT:
        cause = _cause(_unquoted(outcome.response, prompt, _WORDS_OF_A_SHORT_QUOTE))
    return replace(outcome, cause=cause, response=response)


def _unquoted(response: ErrorResponse, prompt: str, fewest_words: int) -> ErrorResponse:
    return response._replace(
        message=without_quotes(response.message, prompt, fewest_words),
        details=without_quotes(response.details, prompt, fewest_words),
    )


def _checked(completion: Completion) -> Completion | Fault:
    """Let only a known good finish pass as a reply."""
    finish = finish_of(completion.finish_reason)
    if finish in (Finish.FAILED, Finish.UNKNOWN):
        reason = excerpt(completion.finish_reason or "", 60)
        return Fault(Cause.TRANSIENT, f"the generation ended with {reason}", aborted=completion)
    if finish is Finish.CUT:
        return completion._replace(finish_reason="length")
    if finish is Finish.GOOD and not completion.completion_tokens and is_blank(completion.reply, completion.reasoning):
        return Fault(Cause.TRANSIENT, "a blank reply with no tokens", aborted=completion)
    return completion


def _cause(response: ErrorResponse) -> Cause:
    status, message, details, wait, is_page = response
    if status == 429 and providers.THROTTLED_AS_QUOTA.search(message):
        return Cause.THROTTLED
    if status == 402 or providers.SPENT.search(details if status == 429 else message):
        return Cause.QUOTA
    if providers.NO_CHAT_TEMPLATE.search(message):
        return Cause.NO_CHAT_TEMPLATE
    if providers.RESPONSES_API_ONLY.search(message):
        return Cause.RESPONSES_ONLY
    if providers.OVER_A_MINUTES_TOKENS.search(message):
        return Cause.TOO_LONG
    if status == 429:
        ends_soon = wait is not None and wait <= _LONGEST_DAILY_WAIT_SECONDS
        return Cause.QUOTA if providers.DAILY_LIMIT.search(details) and not ends_soon else Cause.THROTTLED
    if status in (503, 529):
        return Cause.OVERLOADED
    if status == 451 or (status in (200, 400, 403, 422, 446) and providers.FILTERED.search(message) and not is_page):
        return Cause.FILTERED
    if status < 300 or status >= 500 or status in (408, 409, 425, 499):
        return Cause.TRANSIENT
    if status in (401, 407) or providers.BAD_KEY.search(message):
        return Cause.KEY
    if status == 403:
        # A firewall or a gateway's rule may have been set off by one row's text.
        return Cause.KEY if providers.NO_ACCESS.search(message) and not is_page else Cause.REQUEST
    if providers.UNKNOWN_MODEL.search(message):
        return Cause.MODEL
    if status < 400 or status in (404, 405, 410):
        return Cause.URL
    return Cause.TOO_LONG if status == 413 or providers.TOO_LONG.search(message) else Cause.REQUEST


def parse_body(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass
    # A reply cut inside a character has bytes or half a surrogate pair that the strict parser refuses.
    try:
        lenient = json.loads(body.decode(errors="replace"))
        return json.loads(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def first_choice(document: Any) -> Any:
    return first_of(field_of(document, "choices"))


def first_of(values: Any) -> Any:
    return values[0] if isinstance(values, list) and values else None


def _finish_reason(choice: dict[str, Any]) -> str | None:
    """Return the finish reason, or the provider's own where a gateway has kept that beside one that hides a fault."""
    stated = choice.get("finish_reason")
    by_litellm = _text(field_of(choice.get("provider_specific_fields"), "native_finish_reason"))
    native = by_litellm or _text(choice.get("native_finish_reason"))
    if native:
        if finish_of(native) in (Finish.FAILED, Finish.FILTERED):
            return native
        # LiteLLM says `stop` for every reason that it does not know.
        if stated == "stop" and finish_of(by_litellm) is not Finish.GOOD:
            return by_litellm
    return None if stated is None else str(stated)


def text_parts(message: Any) -> tuple[str | None, str | None]:
    """Return the reply and the thinking in a message, or in a piece of a streamed one."""
    fields = _as_object(message)
    content = fields.get("content")
    thinking = fields.get("reasoning") or fields.get("reasoning_content")
    reply = _joined(content, "text") or _text(fields.get("refusal")) or _text(content)
    return reply, _text(thinking) or _joined(content, "thinking")


def completion_in(response: Any) -> Completion | None:
    document = _as_object(response)
    choice = _as_object(first_of(document.get("choices")))
    usage = _as_object(document.get("usage"))
    message = choice.get("message")
    finish_reason = _finish_reason(choice)
    if message is None and isinstance(choice.get("text"), str):
        message = {"content": choice["text"]}
    reply, reasoning = text_parts(message)
    if not (finish_reason or reply) or document.get("error") or choice.get("error"):
        return None
    prompt_tokens = _count(usage.get("prompt_tokens"))
    completion_tokens = _count(usage.get("completion_tokens"))
    total = _count(usage.get("total_tokens"))
    if prompt_tokens is not None and total and total > prompt_tokens:
        # Some providers leave the thinking, which they bill, out of `completion_tokens`.
        completion_tokens = max(completion_tokens or 0, total - prompt_tokens)
    return Completion(
        reply,
        reasoning,
        finish_reason,
        _text(document.get("model")),
        _text(document.get("system_fingerprint")),
        prompt_tokens,
        completion_tokens,
        _count(field_of(usage.get("completion_tokens_details"), "reasoning_tokens")),
        _count(field_of(usage.get("prompt_tokens_details"), "cached_tokens")),
        cache_write_tokens=_cache_writes(usage),
        service_tier=_text(document.get("service_tier")),
        reported_dollars=_reported_dollars(usage),
    )


def _cache_writes(usage: dict[str, Any]) -> int | None:
    written = _count(field_of(usage.get("prompt_tokens_details"), "cache_write_tokens"))
    # LiteLLM passes Anthropic's count on under its own name.
    return _count(usage.get("cache_creation_input_tokens")) if written is None else written


def _reported_dollars(usage: dict[str, Any]) -> float | None:
    cost = usage.get("cost")
    # Perplexity lists the parts of the cost.
    dollars = _amount(cost.get("total_cost") if isinstance(cost, dict) else cost)
    if dollars is not None and usage.get("is_byok") is True:
        # With the user's own key for the host, OpenRouter's cost is only its fee.
        dollars += _amount(field_of(usage.get("cost_details"), "upstream_inference_cost")) or 0
    return dollars


def _amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 2**40 else None


def _joined(content: Any, kind: str) -> str | None:
    """Join the text or the thinking of a content that is a list of blocks. A thinking block may hold a list in turn."""
    if not isinstance(content, list):
        return None
    blocks = (block if kind == "text" and isinstance(block, str) else _block_content(block, kind) for block in content)
    return "".join(_text(block) or _joined(block, "text") or "" for block in blocks) or None


def _block_content(block: Any, kind: str) -> Any:
    is_thinking = field_of(block, "type") in ("thinking", "reasoning")
    if is_thinking != (kind == "thinking"):
        return None
    return field_of(block, "thinking") or field_of(block, "text")


def field_of(document: Any, name: str) -> Any:
    return document.get(name) if isinstance(document, dict) else None


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else None


def _error_in(document: Any) -> Any:
    if isinstance(document, list) and document:
        document = document[0]
    error = field_of(document, "error") or field_of(first_choice(document), "error") or field_of(document, "detail")
    # The text of a reply that came with an error is the model's, and must not be read as the provider's words.
    return error or ("a response without a reply" if first_choice(document) else document)


def _as_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return b"unreadable JSON"


def _providers_words(error: Any, details: str, hide: Callable[[str], str]) -> str:
    words = _text(error) or _text(field_of(error, "message"))
    if words is None:
        return excerpt(re.sub(r"<[^<>]*>", " ", details)) or "an empty body"
    # OpenRouter passes the provider's own error on as text.
    raw = _text(field_of(field_of(error, "metadata"), "raw"))
    if raw:
        inner = _error_in(parse_body(raw.encode()))
        words += f": {_text(inner) or _text(field_of(inner, 'message')) or raw}"
    labels = (_text(field_of(error, name)) for name in ("code", "type", "param"))
    codes = ", ".join(dict.fromkeys(label for label in labels if label))
    return excerpt(hide(words), 600) + (f" [{excerpt(hide(codes), 100)}]" if codes else "")


def retry_after(headers: Mapping[str, str]) -> float | None:
    wait = _wait_in(headers, "")
    return _wait_in(headers, providers.PASSED_ON_PREFIX) if wait is None else wait


def _wait_in(headers: Mapping[str, str], prefix: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(prefix + name, "").strip()
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value):
            return float(value) * unit
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def without_quotes(text: str, prompt: str, fewest_words: int) -> str:
    """Remove each stretch of at least `fewest_words` words that the prompt has too, whatever stands between them."""
    words = [match for match in _ESCAPE_OR_WORD.finditer(text) if match[1]]
    of_prompt = " ".join(["", *filter(None, _ESCAPE_OR_WORD.findall(prompt.lower())), ""])
    kept = []
    position = 0
    for first in range(len(words) - fewest_words + 1):
        stretch = words[first : first + fewest_words]
        if " ".join(["", *(word[1].lower() for word in stretch), ""]) not in of_prompt:
            continue
        if position <= stretch[0].start():
            kept.append(text[position : stretch[0].start()])
        position = stretch[-1].end()
    return "…".join([*kept, text[position:]])


class StreamedReply:
    """Takes server-sent events as they arrive, and keeps only their text, since the framing is many times larger."""

    def __init__(self) -> None:
        self.size = 0
        """The length of what is kept."""
        self._unfinished_line = b""
        # A string for each token would take some fifteen times the memory of its text.
        self._texts = {"content": bytearray(), "reasoning": bytearray()}
        self._document: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._is_done = self._has_gap = False

    def feed(self, chunk: bytes) -> None:
        self.size -= len(self._unfinished_line)
        *lines, self._unfinished_line = (self._unfinished_line + chunk).replace(b"\r", b"\n").split(b"\n")
        self.size += len(self._unfinished_line)
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() == b"[DONE]":
                self._is_done = True
            elif name in (b"data", b"error") and data.strip():
                self._add(parse_body(data) if name == b"data" else {"error": parse_body(data)})

    def outcome(self, hide: Callable[[str], str]) -> Completion | Fault:
        self.feed(b"\n")
        message = {name: kept.decode(errors="surrogatepass") or None for name, kept in self._texts.items()}
        outcome = interpret_document(
            200, self._document | {"choices": [self._choice | {"message": message}]}, hide=hide
        )
        # Some servers send no [DONE]. Their last event is the one with the token counts.
        has_ended = self._choice.get("finish_reason") and (self._is_done or self._document.get("usage"))
        has_error = self._document.get("error") or self._choice.get("error")
        if (has_ended and not self._has_gap) or (has_error and not any(message.values())):
            return outcome
        reason = f": {outcome.message}" if has_error and isinstance(outcome, Fault) else ""
        is_final = isinstance(outcome, Fault) and outcome.cause in (Cause.FILTERED, Cause.QUOTA)
        return outcome if is_final else Fault(Cause.CUT, f"the stream ended before the reply did{reason}")

    def _add(self, event: Any) -> None:
        if not isinstance(event, dict):
            self._has_gap = True
            return
        self._document |= {name: event[name] for name in _KEPT_FIELDS if event.get(name)}
        choices = event.get("choices")
        choice = choices[0] if isinstance(choices, list) and choices else None
        if not isinstance(choice, dict):
            return
        self._choice |= {name: value for name, value in choice.items() if value and name not in ("delta", "text")}
        delta = field_of(choice, "delta") or {"content": choice.get("text")}
        for kept, text in zip(self._texts.values(), text_parts(delta), strict=True):
            if text:
                kept.extend(text.encode(errors="surrogatepass"))
                self.size += len(text)
