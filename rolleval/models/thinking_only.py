"""Notice that replies hold only thinking, from which no answer is read, or thinking that was turned off."""

from rolleval.advice import option_name, option_with, way_to_ask_anew
from rolleval.control import Stop
from rolleval.models.model import Model
from rolleval.models.responses import Completion
from rolleval.models.thinking_switch import is_turned_off
from rolleval.store.answers import Answer, is_blank

FIRST_REPLIES = 16

# The empty pair of tags in a reply without thinking may be counted as a few tokens of it.
_TOKENS_OF_TAGS = 8
_PARSER_SWITCH = "start the server with the --reasoning-parser that fits the model, or without one"


class ThinkingCheck:
    """Stops a run whose first replies have no content, or have thinking although it is off.

    Until a sound reply has come, the others are in doubt. They are stored as failures, so that no later run
    scores them, and as replies once the doubt is lifted.
    """

    def __init__(self, model: Model, stop: Stop, *, has_stored_replies: bool) -> None:
        self.is_cleared = model.role != "model" or model.settings.method != "generate"
        self._model = model
        self._stop = stop
        self._has_stored_replies = has_stored_replies
        self._doubted = 0
        self._cut = 0
        self._ignoring = 0

    def doubts(self, reply: Answer | Completion) -> bool:
        if self.is_cleared:
            return False
        if not is_blank(reply.reply):
            return self._ignores_the_switch(reply)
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
            if not is_blank(reply.reply):
                self._ignoring += 1
            elif reply.finish_reason == "length":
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

    def _ignores_the_switch(self, reply: Answer | Completion) -> bool:
        has_thought = not is_blank(reply.reasoning) or (reply.reasoning_tokens or 0) > _TOKENS_OF_TAGS
        return has_thought and self._model.settings.thinking == "off"

    def _halt(self) -> None:
        if self._ignoring:
            self._stop.request(
                f"The first replies have reasoning in spite of {option_with('thinking', 'off')}, so this endpoint "
                "ignores the switch. Run again without it.",
                is_bad_input=True,
            )
            return
        if 2 * self._cut > self._doubted:
            max_tokens = option_name("max_tokens")
            cause = f"thinking took all of {max_tokens} (now {self._model.most_reply_tokens}) or of the context"
            remedy = f"raise {max_tokens}"
        else:
            cause = "they end without leaving the field `reasoning`"
            remedy = _PARSER_SWITCH
        if is_turned_off(self._model.settings):
            advice = f"Thinking is turned off already, so {remedy}"
        else:
            advice = f"{_turn_thinking_off()}, or {remedy}"
        self._stop.request(
            f"The first replies have only reasoning and no content: {cause}. {advice}. "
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
    return f"Turn thinking off with {option_with('thinking', 'off')}"
