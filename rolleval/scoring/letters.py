"""Read the option letters that a piece of plain text opens with, and tell them from words, variables and formulas."""

import re
from dataclasses import dataclass

from rolleval.scoring.plain_text import BOX, SET_OFF, UNSPACED_SCRIPT

WINDOW = 1000
"""Letters are read from at most this many characters, which keeps the time linear in the reply's length."""

_MOST_LETTERS = 20


@dataclass(frozen=True)
class Letters:
    found: tuple[str, ...]
    """The letters as they were written, in any case and any alphabet."""
    end: int
    is_hedged: bool
    """The letters are offered as alternatives, or it is unclear which of them are meant."""


_NOUN = (
    r"(?:(?:options?|choices?|letters?|варианты?|букв[аы]|под буквой"
    r"|(?:la |a |die )?(?:opción|opção|l?opzione|l?option|alternativa|letra)|la|选项|選項) )?"
)
_LETTER = (
    rf"(?P<open>[(\[{{<{BOX} ]{{0,6}}){_NOUN}[(\[{BOX}]?"
    rf"(?!{UNSPACED_SCRIPT})(?P<letter>[^\W\d_])(?!\w|-\w|\.\w)(?P<close>[)\]}}>{SET_OFF}]{{0,6}})"
)
_OR = (
    r"or|maybe|possibly|perhaps|then|или|либо|возможно"
    r"|oder|ou|oppure|of|lub|albo|veya|або|чи|atau|hoặc|أو|या|或者?|还是|または|か|또는|(?-i:o)"
)
_AND = r"and|и|а также|und|et|en|oraz|ve|та|dan|và|和|与|と|(?-i:[ye])"
_JOINER = rf"[,;]\n|[,;/&+|→]|\(?\b(?:{_AND}|{_OR})\b"
_FIRST = re.compile(rf"(?:[\s:=>→•…—–-]|\.(?= ?\.)|(?<=\.)\.|(?<=\. )\.){{0,40}}{_LETTER}", re.I)
_JOINED = re.compile(rf"(?P<joiner>(?: ?(?:{_JOINER})){{1,3}}){_LETTER}", re.I)
_SPACED = re.compile(rf"(?P<joiner> (?:[—–-] )?){_LETTER}", re.I)
_HEDGE = re.compile(rf"\b(?:{_OR})\b|→", re.I)

_ONE_LETTER_WORDS = set("AaIiАаВвИиКкОоСсУуЯябж")
_NEXT_WORD = re.compile(r" (?!(?:and|or|и|или|[A-ZА-ЯЁ])\b)\w")
_AFTER_AN_ANSWER = re.compile(
    r" (?:(?i:because|since|as|is (?:the |my )?(?:correct|right|best|answer|most)|потому|так как|поскольку"
    r"|weil|denn|parce que|car|porque|perché|ist (?:richtig|korrekt))"
    r"|[ABC]{3})\b"
)
_PROSE = re.compile(r" (?!(?:for|given|based|with|which|here|due|in|according|though|but)\b)[a-z不错錯]")
_FORMULA = re.compile(r" ?[=≈≤≥×·](?! ?[ABC]{3}\b)| ?\\(?:cdot|times|approx|frac|sqrt|[lg]eq?)\b|\{|\(\w\)")
# Such letters are numerals, units or variables far more often than they are options.
_UNLIKELY_OPTION = re.compile(r"[IK-Zik-z]")
_DENIAL = re.compile(r" (?:[—–-] )?(?:не\b|неверн|неправильн|is not\b|is wrong|is incorrect)", re.I)
_TWO_INITIALS = re.compile(r"\. [А-ЯЁ]\. ?[А-ЯЁ][а-яё]")
_DOTTED_LIST = re.compile(r"[A-ZА-ЯЁ](?:\. [A-ZА-ЯЁ]){1,8}\.?$", re.M)
_VERDICT = re.compile(r"[—–:.)-] (?:нет|неверн|не подходит|no\b|wrong|incorrect)", re.I)
_LABEL_STYLE = re.compile(rf"{SET_OFF}?(\)|\.|:| \(| [—–-]) ?[^\s.]")
_LABEL_LINE = re.compile(
    rf"[ >•—–-]*(?i:{_NOUN})[(\[{BOX}]?([A-ZА-ЯЁ]){SET_OFF}?(?:[.):\]](?: |$)|[;,]? ?$| [—–-] | \()"
)


def read_letters(text: str) -> Letters | None:
    """Read the letters that a text opens with. Return None if it opens otherwise, as with a word of one letter."""
    first = _FIRST.match(text)
    if not first or _TWO_INITIALS.match(text, first.end()):
        return None
    if text.startswith("^", first.end()) or (not first["close"] and _FORMULA.match(text, first.end())):
        return None
    dotted = _DOTTED_LIST.match(text, first.start("letter"))
    if dotted:
        return Letters(tuple(re.findall(r"\w", dotted[0])), dotted.end(), is_hedged=False)
    found = [first["letter"]]
    is_hedged = False
    last = first
    while len(found) < _MOST_LETTERS:
        following = _following(text, last)
        if not following:
            break
        found.append(following["letter"])
        if _HEDGE.search(following["joiner"]) or _DENIAL.match(text, following.end()):
            is_hedged = True
        last = following
    if len(found) == 1 and _is_prose(text, first):
        return None
    style = _LABEL_STYLE.match(text, last.end("letter"))
    line_end = (text + "\n").index("\n", last.end())
    if style:
        for label in _labels_in_line(text[style.end() - 1 : line_end], style[1], is_bracketed="(" in first[0]):
            found.append(label["letter"])
            if _HEDGE.search(label["joiner"]):
                is_hedged = True
    starts_a_line = first.start("open") == 0 or "\n" in text[: first.start("open")]
    # A reply that goes through all the options starts with the first one, and may give each several lines.
    if style and starts_a_line and found == [first["letter"]] and found[0] in "AА":
        below = text[line_end + 1 :]
        others = labels_of_lines(below)
        if others and not _LABEL_LINE.match(below.partition("\n")[0]):
            return Letters((*found, *others), last.end(), is_hedged=True)
    if style or starts_a_line:
        labels, is_unclear = _labels_below(text[line_end + 1 :], past_gaps=starts_a_line and bool(style))
        found += labels
        is_hedged = is_hedged or is_unclear
    return Letters(tuple(found), last.end(), is_hedged)


def labels_of_lines(text: str) -> list[str]:
    """Return the letter of each line that opens with a label, such as `B) Paris`."""
    labels = (_LABEL_LINE.match(line[:80]) for line in text.split("\n"))
    return [label[1] for label in labels if label]


def _following(text: str, previous: re.Match[str]) -> re.Match[str] | None:
    """Find the next letter of a list such as `A, B and C`."""
    joined = _JOINED.match(text, previous.end())
    if joined:
        is_word = joined["letter"] in _ONE_LETTER_WORDS and (joined["letter"].islower() or joined["letter"] == "I")
        if not (is_word and _runs_on(text, joined)) and not _is_options_text(text, previous, joined):
            return joined
    # After `C)` comes the option's own text, which may well start with a letter.
    spaced = _SPACED.match(text, previous.end())
    if not spaced or _runs_on(text, spaced) or _is_options_text(text, previous, spaced):
        return None
    return spaced if spaced["close"] or not (previous["close"] or spaced["open"]) else None


def _is_options_text(text: str, label: re.Match[str], letter: re.Match[str]) -> bool:
    """Tell whether a letter opens the text of the option before it, as in `D) (S)-ibuprofen` and `B) +x, -x`."""
    joiner = letter["joiner"]
    if re.search(r"\w\w|[,;]", joiner) and (letter["close"] or not label["close"]):
        return False
    after = text[letter.end() : letter.end() + 3]
    if re.match(r"-\w", after):
        return True
    goes_on = bool(re.match(r"\.? ?[^\s.]", after))
    is_other_case = letter["letter"].isupper() != label["letter"].isupper()
    is_unlike = is_other_case or (goes_on and bool(_UNLIKELY_OPTION.match(letter["letter"])))
    if ")" not in label["close"]:
        return is_unlike and not joiner.strip(" —–-") and bool(goes_on or letter["close"] or joiner.strip())
    is_signed = joiner == " +" and not letter["open"]
    is_bracketed_unlike = "(" in letter["open"] and "(" not in label[0] and joiner == " " and goes_on
    return is_unlike or is_signed or is_bracketed_unlike


def _runs_on(text: str, letter: re.Match[str]) -> bool:
    return not letter["close"] and bool(_NEXT_WORD.match(text, letter.end()))


def _is_prose(text: str, letter: re.Match[str]) -> bool:
    """Tell whether a lone letter is the first word of a sentence, as in `A common mistake`."""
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
    return letter["letter"] in _ONE_LETTER_WORDS or bool(_PROSE.match(text, letter.end()))


def _labels_in_line(rest: str, style: str, *, is_bracketed: bool) -> list[re.Match[str]]:
    """Find the later labels in `А. 5 лет; Б. 6 лет`, which are written like the first and stand in its sentence."""
    sentence = re.split(r"(?<=\w\w)[.!?] ", rest, maxsplit=1)[0]
    bare = "|" if style == ")" else ""
    label = rf"(?<!\b[A-ZА-ЯЁ])(?P<joiner>[;,]| (?:и|или|and|or){bare}) \(?(?P<letter>[A-ZА-ЯЁ]){SET_OFF}?"
    labels: list[re.Match[str]] = []
    for found in re.finditer(label + re.escape(style) + r"(?!-\w) ?\S", sentence):
        before = sentence[: found.start()]
        if not _HEDGE.search(before[-12:] + found["joiner"]):
            has_bracket = style == ")" and f"({found['letter']}" in found[0]
            # In `D) Both (A) and (B)`, the brackets show that the later letters belong to the option's text.
            if has_bracket and not (is_bracketed or labels) and (not found["joiner"] or sentence.startswith("(")):
                break
            is_unit = has_bracket and _UNLIKELY_OPTION.match(found["letter"]) and not (is_bracketed and found["joiner"])
            if is_unit or before.count("(") > before.count(")"):
                continue
        labels.append(found)
    return labels


def _labels_below(below: str, *, past_gaps: bool) -> tuple[list[str], bool]:
    """Read the labels that continue a list on the next lines, and tell whether they may be an explanation instead.

    They may be one after a blank line, or if a line calls its option wrong.
    """
    labels = []
    after_gap = False
    for line in below.split("\n", 20)[:20]:
        label = _LABEL_LINE.match(line)
        if label:
            labels.append(label[1])
            if after_gap or _VERDICT.search(line):
                return labels, True
        elif line.strip() or not past_gaps:
            break
        else:
            after_gap = True
    return labels, False
