"""The tolerant reading behind `acc`. Where a reply could mean two things, it is unparsed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from rolleval.scoring.letters import Letters, labels_of_lines, read_letters
from rolleval.scoring.markup import BOX, SET_OFF, plain, without_thinking

# A statement is read from a window of the reply, which keeps the time linear in the reply's length.
_WINDOW = 1000
_CACHED_CHARS = 200

_SUBJECT = (
    r"(?:answers?|ответ(?:ы|ом)?|(?:correct|right|best|final) (?:option|choice|letter)s?"
    r"|(?:правильны|верны|подходящи)[йем] вариант(?:ы|ом)?(?: ответа)?)\b"
    r"(?: to (?:the|this) question| на (?:этот )?вопрос| на задачу| here)?"
)
_VERB = (
    r"(?: (?:is|are|(?:would|should|must|will) be|это|будет|является)\b"
    r"(?: (?:therefore|clearly|thus|actually|(?:most )?likely))?)"
)
_MARKER = re.compile(
    rf"\b{_SUBJECT}(?:(?P<colon>{_VERB}? ?:)|(?P<verb> ?[=—–-](?: это)?|{_VERB})|(?P<heading>(?<=ответ)\.|(?= ?\n)))?"
    r"|\b(?:I (?:would |will )?(?:choose|select|pick)|выбираю|(?:which is|corresponds to)(?= option))\b"
    rf"|(?P<whole>(?={BOX})"
    rf"|\bcorrect (?:order|sequence) is:?(?=\s{{1,4}}\(?[A-D]{SET_OFF}?\) [ABC]{{3}}\b)"
    rf"|(?<![^.!?\n] )(?<!\S)(?=(?:option |вариант )?\(?\w[){SET_OFF}]{{0,2}} "
    r"is (?:the )?(?:correct|right|best)(?: answer| option| choice)?(?: because|[.!,\n]|$)))",
    re.I,
)
_OWN_WORDS = (
    r"(?:(?:the|my|our|final|correct|right|only|best|most|likely|I think|I believe"
    r"|(?:итогов|окончательн|финальн|правильн|верн|единственн)\w{2}|мой|наш) )*\Z"
)
_LINE_LEAD = re.compile(rf"(?:^|\n)[ >({{\[•-]*{_OWN_WORDS}", re.I)
_CLAUSE_LEAD = re.compile(
    r"(?:^|[\n.!?,;:({\[•>→—–-] ?|\b(?:so|thus|therefore|hence|and|but|actually|поэтому|значит|итак|следовательно) )"
    + _OWN_WORDS,
    re.I,
)
_SUPPOSITION = re.compile(
    r"(?:\b(?:if|whether|unless|suppose|wrong|incorrect|not|dont|thought|than|second|tempting|other|like|example"
    r"|если|чем|например)|\b(?:неверн|неправильн|интуитивн|остальн|друг)\w{2}) (?:\w+ ){0,2}\Z",
    re.I,
)
_SECOND_THOUGHT = re.compile(
    r"(?i:\b(?:wait|actually|стоп|на самом деле)\b[^\n]{0,40}?\b(?:its|it is|should be|must be|это)) "
    r"(?:option )?\(?([A-ZА-ЯЁ])\b(?! ?\w|,)"
)
_NO_ANSWER = re.compile(r"\s*(?:none|neither|нет|ни один|никакой)\b", re.I)
_NO_CONTENT = re.compile(r"\s*(?:$|[\[<]?(?:letter|буква)\b)", re.I)
_SENTENCE_END = re.compile(r"[.!;)]| ?\n| ?$|,? (?:because|since|потому|так как)\b")
_LINE_END = re.compile(r"\.? ?(?:\n|$)| [ABC]{3}\s*$")
_LABEL_END = re.compile(r"[.:](?:\s|$)|!?\s*$| ?\n| [—–-] | \([^\W\d]| [ABC]{3}\b")


@dataclass(frozen=True)
class Reading:
    status: Literal["answered", "unparsed", "truncated"]
    answer: str | None = None


def read_answer(reply: str | None, finish_reason: str | None, offered: str, *, multiple: bool = False) -> Reading:
    """`offered` holds the row's own letters, in the order in which several are joined."""
    reply = reply or ""
    read = _read_cached if len(reply) <= _CACHED_CHARS else _read
    return read(reply, finish_reason == "length", offered, multiple)


def _read(reply: str, is_cut: bool, offered: str, multiple: bool) -> Reading:
    text = plain(without_thinking(reply))
    if is_cut:
        letters = _whole_first_line(text, multiple)
    else:
        statement = _last_statement(text)
        letters = statement.letters if statement else _opening_label(text)
    if letters and (answer := _as_answer(letters, offered, multiple)):
        return Reading("answered", answer)
    return Reading("truncated" if is_cut else "unparsed")


_read_cached = lru_cache(maxsize=4096)(_read)


@dataclass(frozen=True)
class _Statement:
    letters: Letters | None
    """None for a statement that names no letter, which still overrules earlier ones."""
    end: int
    is_plain: bool
    """Said outright, as in `So the answer is B`, and not in passing, as in `A common answer is B`."""


def _last_statement(text: str) -> _Statement | None:
    statements = list(_statements(text))
    candidates = [statement for statement in statements if statement.is_plain] or statements
    if not candidates:
        return None
    last = candidates[-1]
    doubt = _SECOND_THOUGHT.search(text[last.end : last.end + _WINDOW])
    return replace(last, letters=None) if doubt and last.letters and doubt[1] not in last.letters.found else last


def _statements(text: str) -> Iterator[_Statement]:
    read_to = 0
    for marker in _MARKER.finditer(text):
        if marker.start() < read_to or _SUPPOSITION.search(_lead_of(text, marker)):
            continue
        content = text[marker.end() : marker.end() + _WINDOW]
        is_plain = marker[0] in ("ANSWER:", "Ответ:") or text.startswith(BOX, marker.start())
        is_plain = is_plain or bool(_CLAUSE_LEAD.search(_lead_of(text, marker)))
        letters = read_letters(content)
        # After `Let me weigh each answer:`, the lines below are no answer unless they are only letters.
        if letters and not is_plain and "\n" in content[: letters.end] and not _LINE_END.match(content, letters.end):
            continue
        if letters and _is_asserted(text, marker, letters, content):
            read_to = marker.end() + letters.end
            if len(letters.found) > 1:
                read_to = _end_of_boxes(text, read_to)
            yield _Statement(letters, read_to, is_plain)
        elif ((marker["colon"] or marker["verb"]) and _NO_ANSWER.match(content)) or (
            marker["colon"] and _starts_its_line(text, marker) and not _NO_CONTENT.match(content)
        ):
            yield _Statement(None, marker.end(), is_plain)


def _lead_of(text: str, marker: re.Match[str]) -> str:
    start = max(0, marker.start() - 60)
    return ("…" if start else "") + text[start : marker.start()]


def _end_of_boxes(text: str, position: int) -> int:
    """Boxes that follow one another are one answer, not a series of corrections."""
    boxes = re.match(rf"(?:\W{{0,8}}?{BOX}\w{SET_OFF})*", text[position : position + _WINDOW])
    return position + (boxes.end() if boxes else 0)


def _is_asserted(text: str, marker: re.Match[str], letters: Letters, content: str) -> bool:
    if content[letters.end : letters.end + 1] == "?":
        return False
    if marker["colon"]:
        return True
    # Without a colon, a small letter is more likely a variable or a word than an option.
    if marker["verb"]:
        return letters.found[0].isupper() or letters.found[0] in "abcdабвгдеёжз"
    if not letters.found[0].isupper():
        return False
    is_heading = marker["heading"] is not None and _starts_its_line(text, marker)
    is_self_contained = marker["whole"] is not None or is_heading
    return is_self_contained or bool(_SENTENCE_END.match(content, letters.end))


def _starts_its_line(text: str, marker: re.Match[str]) -> bool:
    return bool(_LINE_LEAD.search(_lead_of(text, marker)))


def _whole_first_line(text: str, multiple: bool) -> Letters | None:
    """All that can be trusted in a cut reply: the rest may be thinking without its tags."""
    line, newline, _ = text[:_WINDOW].partition("\n")
    marker = _MARKER.search(line)
    if not marker or not _starts_its_line(line, marker):
        return None
    content = line[marker.end() :]
    letters = read_letters(content)
    if not letters or not _is_asserted(line, marker, letters, content):
        return None
    if not newline:
        # The cut fell inside this line, perhaps inside a list of letters.
        is_whole = not multiple and re.match(
            rf"{SET_OFF}?(?:[.)\]!]|$)", content[len(content[: letters.end].rstrip(")]")) :]
        )
        return letters if is_whole else None
    statement = _last_statement(line)
    return statement.letters if statement else None


def _opening_label(text: str) -> Letters | None:
    head = text[:_WINDOW]
    letters = read_letters(head)
    if not letters or not (head[letters.end - 1] in ")]" or _LABEL_END.match(head, letters.end)):
        return None
    # A reply that goes through the options, or repeats the passage's pieces, has chosen none of them.
    others = {*labels_of_lines(text), *re.findall(rf"([A-Z]){SET_OFF}:", text)}
    return letters if others <= {letter.upper() for letter in letters.found} else None


def _as_answer(letters: Letters, offered: str, multiple: bool) -> str | None:
    found = {letter.upper() for letter in letters.found}
    if not offered.isascii():
        # Latin A is А by shape and by position alike. For other Latin letters the two disagree.
        found = {"А" if letter == "A" else letter for letter in found}
    if not found <= set(offered) or (len(found) > 1 and (letters.is_hedged or not multiple)):
        return None
    return "; ".join(letter for letter in offered if letter in found)
