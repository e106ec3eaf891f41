"""Read the option letters that a stretch of plain text opens with."""

import re
from dataclasses import dataclass

from rolleval.scoring.markup import BOX, SET_OFF

_NOUN = r"(?:(?:options?|choices?|letters?|варианты?|букв[аы]|под буквой) )?"
_LETTER = (
    rf"(?P<open>[(\[{{<{BOX} ]{{0,6}}){_NOUN}[(\[{BOX}]?"
    rf"(?P<letter>[^\W\d_])(?!\w|-\w|\.\w)(?P<close>[)\]}}>{SET_OFF}]{{0,6}})"
)
_JOINER = r"[,;]\n|[,;/&+|→]|\(?\b(?:and|or|maybe|possibly|perhaps|then|и|или|либо|возможно|а также)\b"
_FIRST = re.compile(rf"[\s:=>→•—–-]{{0,40}}{_LETTER}", re.I)
_JOINED = re.compile(rf"(?P<joiner>(?: ?(?:{_JOINER})){{1,3}}){_LETTER}", re.I)
_SPACED = re.compile(rf"(?P<joiner> (?:[—–-] )?){_LETTER}", re.I)
_HEDGE = re.compile(r"or|maybe|possibly|perhaps|then|или|либо|возможно|→", re.I)

_WORDS = set("AaIiАаВвИиКкОоСсУуЯябж")
_NEXT_WORD = re.compile(r" (?!(?:and|or|и|или|[A-ZА-ЯЁ])\b)\w")
_AFTER_AN_ANSWER = re.compile(
    r" (?:(?i:because|since|as|is (?:the |my )?(?:correct|right|best|answer|most)|потому|так как|поскольку)"
    r"|[ABC]{3})\b"
)
_LATIN_PROSE = re.compile(r" (?!(?:for|given|based|with|which|here|due|in|according|though|but)\b)[a-z]")
_DENIAL = re.compile(r" (?:[—–-] )?(?:не\b|неверн|неправильн|is not\b|is wrong|is incorrect)", re.I)
_TWO_INITIALS = re.compile(r"\. [А-ЯЁ]\. ?[А-ЯЁ][а-яё]")
_DOTTED_LIST = re.compile(r"[A-ZА-ЯЁ](?:\. [A-ZА-ЯЁ]){1,8}\.?$", re.M)
_VERDICT = re.compile(r"[—–:.)-] (?:нет|неверн|не подходит|no\b|wrong|incorrect)", re.I)
_LABEL_STYLE = re.compile(rf"{SET_OFF}?(\)|\.|:| \(| [—–-]) ?[^\s.]")
_LABEL_LINE = re.compile(
    rf"[ >•—–-]*(?i:{_NOUN})[(\[{BOX}]?([A-ZА-ЯЁ]){SET_OFF}?(?:[.):\]](?: |$)|[;,]? ?$| [—–-] | \()"
)


@dataclass(frozen=True)
class Letters:
    found: tuple[str, ...]
    """As written: any case, any alphabet."""
    end: int
    is_hedged: bool
    """They are offered as alternatives, or it is unclear which of them are meant."""


def read_letters(text: str) -> Letters | None:
    """None where the text opens with anything else, such as a word of one letter."""
    first = last = _FIRST.match(text)
    if not first or not last or _TWO_INITIALS.match(text, first.end()):
        return None
    if dotted := _DOTTED_LIST.match(text, first.start("letter")):
        return Letters(tuple(re.findall(r"\w", dotted[0])), dotted.end(), is_hedged=False)
    found, is_hedged = [first["letter"]], False
    while len(found) < 20 and (following := _following(text, last)):
        found.append(following["letter"])
        is_hedged |= bool(_HEDGE.search(following["joiner"]) or _DENIAL.match(text, following.end()))
        last = following
    if len(found) == 1 and _is_prose(text, first):
        return None
    style = _LABEL_STYLE.match(text, last.end("letter"))
    line_end = (text + "\n").index("\n", last.end())
    if style:
        for label in _labels_in_line(text[style.end() : line_end], style[1]):
            found.append(label["letter"])
            is_hedged |= bool(_HEDGE.search(label["joiner"]))
    starts_a_line = first.start("open") == 0 or "\n" in text[: first.start("open")]
    # Going through the options starts with the first one, and may give each several lines.
    if style and starts_a_line and found == [first["letter"]] and found[0] in "AА":
        below = text[line_end + 1 :]
        if not _LABEL_LINE.match(below.partition("\n")[0]) and (others := labels_of_lines(below)):
            return Letters((*found, *others), last.end(), is_hedged=True)
    if style or starts_a_line:
        labels, is_unclear = _labels_below(text[line_end + 1 :], past_gaps=starts_a_line and bool(style))
        found += labels
        is_hedged |= is_unclear
    return Letters(tuple(found), last.end(), is_hedged)


def labels_of_lines(text: str) -> list[str]:
    return [label[1] for line in text.split("\n") if (label := _LABEL_LINE.match(line[:80]))]


def _following(text: str, previous: re.Match[str]) -> re.Match[str] | None:
    if joined := _JOINED.match(text, previous.end()):
        is_word = joined["letter"] in _WORDS and (joined["letter"].islower() or joined["letter"] == "I")
        if not (is_word and _runs_on(text, joined)):
            return joined
    # After `C)` comes the option's own text, which may well start with a letter.
    spaced = _SPACED.match(text, previous.end())
    if not spaced or _runs_on(text, spaced):
        return None
    return spaced if spaced["close"] or not (previous["close"] or spaced["open"]) else None


def _runs_on(text: str, letter: re.Match[str]) -> bool:
    return not letter["close"] and bool(_NEXT_WORD.match(text, letter.end()))


def _is_prose(text: str, letter: re.Match[str]) -> bool:
    if not re.match(r" \w", text[letter.end() : letter.end() + 2]):
        return False
    if letter["close"]:
        # On a line of its own, `**A** introduces…` speaks of a piece, and `(a) shows…` of a figure.
        opens_a_line = letter.start("open") == 0 or "\n" in text[: letter.start("open")]
        is_doubtful = letter["close"] == SET_OFF or letter["letter"].islower()
        return (
            opens_a_line
            and is_doubtful
            and bool(re.match(r" (?!because|is (the )?correct)[a-z]", text[letter.end() :]))
        )
    if _AFTER_AN_ANSWER.match(text, letter.end()):
        return False
    return letter["letter"] in _WORDS or bool(_LATIN_PROSE.match(text, letter.end()))


def _labels_in_line(rest: str, style: str) -> list[re.Match[str]]:
    """The later labels in `А. 5 лет; Б. 6 лет`: written like the first, within one sentence."""
    sentence = re.split(r"(?<=\w\w)[.!?] ", rest, maxsplit=1)[0]
    bare = "|" if style == ")" else ""
    label = rf"(?<!\b[A-ZА-ЯЁ])(?P<joiner>[;,]| (?:и|или|and|or){bare}) \(?(?P<letter>[A-ZА-ЯЁ]){SET_OFF}?"
    return list(re.finditer(label + re.escape(style) + r" ?\S", sentence))


def _labels_below(below: str, *, past_gaps: bool) -> tuple[list[str], bool]:
    """A list goes on from line to line. After a blank line it may be a list or an explanation."""
    labels, after_gap = [], False
    for line in below.split("\n", 20)[:20]:
        if label := _LABEL_LINE.match(line):
            labels.append(label[1])
            if after_gap or _VERDICT.search(line):
                return labels, True
        elif line.strip() or not past_gaps:
            break
        else:
            after_gap = True
    return labels, False
