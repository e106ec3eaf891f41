"""Reduce a reply to its plain words: no thinking, Markdown or TeX."""

import re
import unicodedata

# Private-use characters keep the two things that markup tells a reader.
BOX = "\ue000"
"""Opens `\\boxed{…}` or `<answer>…</answer>`."""
SET_OFF = "\ue001"
"""Follows a letter that markup or quotes set apart from the words after it."""

_THINKING_TAG = re.compile(
    r"(?P<start><(?:seed:)?(?:think|thinking|thought|reasoning)>|\[think\]"
    r"|<\|(?:start_thinking|begin_of_thought)\|>|<\|channel\|>analysis)"
    r"|</(?:seed:)?(?:think|thinking|thought|reasoning)>|\[/think\]"
    r"|<\|(?:end_thinking|end_of_thought)\|>|<\|channel\|>final<\|message\|>",
    re.I,
)
_ARROW = re.compile(r"\\(?:to|rightarrow|Rightarrow)\b|[-=]>|[⇒⟶]|(?<=\b[A-D]) ?[>–—] ?(?=[A-D] ?[>–—] ?[A-D]\b)")
_TEX_FONT = re.compile(r"\\(?:text|math)[a-z]{0,4} ?\{([^{}]{0,200})\}")
_BOXED = re.compile(r"\\(?:boxed|fbox) ?\{([^{}]{0,200})\}|<answer>([^<]{0,200})</answer>", re.I)
_SET_OFF_LETTER = re.compile(r"(?<![^\W_])[^\W\d_](?=[*`»”\"]|[_'’](?![^\W_]))")
_SPACING = re.compile(r"\\[ ,;:!]|\\q?quad|[\t\xa0\u2000-\u200a\u202f\u3000]")
_DECORATION = re.compile(
    r"[*`$#«»„“”\"'‘’✅✔☑👉➡\ufe0f\r\u200b\ufeff]|(?<!\w)_{1,3}|_{1,3}(?!\w)|\\[()\[\]]|</?(?:b|i|u|strong|em|p)>|<\|\w{1,20}\|>"
)
_FULL_WIDTH = str.maketrans("：（）；，", ":();,", BOX + SET_OFF)


def without_thinking(reply: str) -> str:
    """The opening tag may be missing, as when the chat template wrote it; so may the closing one."""
    kept: list[str] = []
    position, is_thinking = 0, False
    for tag in _THINKING_TAG.finditer(reply):
        if not is_thinking:
            kept.append(reply[position : tag.start()])
            if not tag["start"]:
                kept.clear()
        position, is_thinking = tag.end(), bool(tag["start"])
    return "\n".join(kept if is_thinking else [*kept, reply[position:]])


def plain(text: str) -> str:
    text = unicodedata.normalize("NFC", text).translate(_FULL_WIDTH)
    text = _ARROW.sub("→", text)
    for _ in range(2):
        text = _TEX_FONT.sub(r"\1", text)
    text = _BOXED.sub(lambda box: f"{BOX}{(box[1] or box[2] or '').strip()}{SET_OFF}", text)
    text = _SET_OFF_LETTER.sub(rf"\g<0>{SET_OFF}", _SPACING.sub(" ", text))
    return re.sub(" {2,}", " ", _DECORATION.sub("", text)).lstrip()
