"""Notice that a model's replies hold only thinking, from which no answer is ever read."""

from rolleval.advice import for_the_reader, option_name, way_to_ask_anew
from rolleval.control import Stop
from rolleval.models.model import Model
from rolleval.models.responses import Completion
from rolleval.store.answers import Answer, is_blank

FIRST_REPLIES = 16

_THINKING_SWITCHES = (
    '\'{"chat_template_kwargs": {"enable_thinking": false}}\' (vLLM, SGLang), '
    '\'{"thinking": {"type": "disabled"}}\' (DeepSeek) or \'{"reasoning_effort": "none"}\' (OpenAI)'
)
_PARSER_SWITCH = "start the server with the --reasoning-parser that fits the model, or without one"


class ThinkingCheck:
    """Stops a run whose first replies have no content.

    Until a reply with content has come, the others are in doubt. They are stored as failures, so that no later run
    scores them, and as replies once the doubt is lifted.
    """

    def __init__(self, model: Model, stop: Stop, *, has_stored_replies: bool) -> None:
        self.is_cleared = model.role != "model" or model.settings.method != "generate"
        self._model = model
        self._stop = stop
        self._has_stored_replies = has_stored_replies
        self._doubted = 0
        self._cut = 0

    def doubts(self, reply: Answer | Completion) -> bool:
        if self.is_cleared or not is_blank(reply.reply):
            return False
        has_thought = not is_blank(reply.reasoning) or bool(reply.reasoning_tokens)
        if reply.finish_reason != "length":
            return has_thought
        # Beside stored replies, what is left to ask may be just the rows that need the most thinking.
        if self._has_stored_replies:
            return False
        # Some providers show nothing of the thinking that took the whole limit.
        return has_thought or not reply.reply

    def on_reply(self, reply: Answer | Completion) -> None:
        if self.doubts(reply):
            self._doubted += 1
            if reply.finish_reason == "length":
                self._cut += 1
            if self._doubted == FIRST_REPLIES:
                self._halt()
        elif not is_blank(reply.reply) and self._doubted < FIRST_REPLIES:
            self.is_cleared = True

    def on_finish(self) -> None:
        """Judge a run that has too few replies to have been stopped sooner."""
        if self.is_cleared or not 0 < self._doubted < FIRST_REPLIES:
            return
        if self._has_stored_replies:
            self.is_cleared = True
        else:
            self._halt()

    def _halt(self) -> None:
        if 2 * self._cut > self._doubted:
            max_tokens = option_name("max_tokens")
            cause = f"thinking took all of {max_tokens} (now {self._model.most_reply_tokens}) or of the context"
            remedy = f"raise {max_tokens}"
        else:
            cause = "they end without leaving the field `reasoning`"
            remedy = _PARSER_SWITCH
        self._stop.request(
            f"The first replies have only reasoning and no content: {cause}. {_turn_thinking_off()}, or {remedy}. "
            "Then run again: these replies are not reused.",
            is_bad_input=True,
        )


def refusal_of_stored_thinking(replies: int) -> str:
    """Say why stored replies of thinking alone, which an import or an earlier release has left, get no score."""
    return (
        f"The stored replies have only reasoning and no content ({replies:,} of them), so there is nothing to score. "
        f"{_turn_thinking_off()}, or {_PARSER_SWITCH}. Then run again with {way_to_ask_anew()}."
    )


def _turn_thinking_off() -> str:
    return for_the_reader(
        f"Turn thinking off with --extra-body {_THINKING_SWITCHES}",
        "Turn thinking off with `extra_body` in the watch file: {chat_template_kwargs = {enable_thinking = false}} "
        '(vLLM, SGLang), {thinking = {type = "disabled"}} (DeepSeek) or {reasoning_effort = "none"} (OpenAI)',
    )
