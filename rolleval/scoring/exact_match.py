"""MERA's official `exact_match`. It also measures formatting, which is why `acc` stands beside it."""

import re
import string

_MARKER = "Ответ:"
_TYPOGRAPHIC = str.maketrans("", "", "«»‹›„“”‟‘’‚‛—–‒―‐‑−…")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def exact_match(reply: str, key: str) -> bool:
    return _normalised(key) in (_normalised(reply), _normalised(reply.rpartition(_MARKER)[2]))


def _normalised(text: str) -> str:
    text = text.translate(_TYPOGRAPHIC).lower().translate(_PUNCTUATION)
    return " ".join(_ARTICLES.sub(" ", text).split())
