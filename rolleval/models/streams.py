"""Join a streamed reply into the document that the endpoint would have sent without a stream."""

from collections.abc import Callable
from typing import Any

from rolleval.models.responses import Cause, Completion, Fault, field_of, interpret_document, parse_body, text_parts

_KEPT_FIELDS = ("model", "system_fingerprint", "service_tier", "usage", "error")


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
