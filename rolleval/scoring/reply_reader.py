"""Read the chosen letters from a reply, tolerating its format. A reply that could mean two things is not read.

The reply first loses its thinking and its markup. Then its last statement of an answer is found, such as `So the answer
is`, and the letters after that are read. A reply without one may open with a label, or close with a choice.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from rolleval.scoring.closing import closing_choice
from rolleval.scoring.letters import WINDOW, Letters, labels_of_lines, read_letters
from rolleval.scoring.plain_text import BOX, SET_OFF, with_english_statements, with_latin_labels, without_markup
from rolleval.scoring.thinking import surely_not_thinking

READER_VERSION = 3
"""The version that is recorded with each score, since two versions may score the same replies differently.

Raise it with any change, here or in the modules imported above, after which some reply is read differently.
"""

_CACHED_CHARS = 200


def read_answer(reply: str, offered: str, *, is_cut: bool = False, multiple: bool = False) -> str | None:
    """Return the letters that a reply chooses among those `offered`, joined in that order, or None if it is unclear."""
    read = _read_cached if len(reply) <= _CACHED_CHARS else _read
    return read(reply, is_cut, offered, multiple)


def _read(reply: str, is_cut: bool, offered: str, multiple: bool) -> str | None:
    text = without_markup(surely_not_thinking(reply, is_cut=is_cut))
    text = with_english_statements(with_latin_labels(text, offered))
    letters = _whole_first_line(text, multiple) if is_cut else _chosen_letters(text, multiple)
    return _as_answer(letters, offered, multiple) if letters else None


_read_cached = lru_cache(maxsize=4096)(_read)


def _as_answer(letters: Letters, offered: str, multiple: bool) -> str | None:
    found = {letter.upper() for letter in letters.found}
    if not offered.isascii():
        # Latin A is А by shape and by position alike. For other Latin letters the two disagree.
        found = {"А" if letter == "A" else letter for letter in found}
    if not found <= set(offered) or (len(found) > 1 and (letters.is_hedged or not multiple)):
        return None
    return "; ".join(letter for letter in offered if letter in found)


_SUBJECT = (
    r"(?:answers?|ответ(?:ы|ом)?|(?:correct|right|best|final) (?:option|choice|letter)s?"
    r"|(?:правильны|верны|подходящи)[йем] вариант(?:ы|ом)?(?: ответа)?)\b"
    r"(?: to (?:the|this) question| на (?:этот )?вопрос| на задачу| here)?"
)
_VERB = (
    r"(?: (?:is|are|(?:would|should|must|will) be|это|будет|является)\b"
    r"(?: (?:therefore|clearly|thus|actually|(?:most )?likely))?)"
)
_OTHER_SUBJECT = (
    r"(?:antwort|réponse|respuesta|resposta|risposta|antwoord|odpowiedź|cevap|yanıt|відповідь|jawaban(?:nya)?|svar"
    r"|đáp án|उत्तर|الإجابة|الجواب|คำตอบ"
    r"|(?:richtige|korrekte|beste) (?:option|lösung)|meine wahl|(?:opción|opção|alternativa)(?= corr))"
    r"(?: (?:correcte|correcta|correta|corretta|giusta|esatta|finale?|đúng|yang benar|الصحيحة|الصحيح))?\b"
)
_OTHER_VERB = r"(?: (?:ist|lautet|est|es|é|è|is|to|adalah|là|هي|هو)\b(?: (?:also|daher|somit|donc)\b)?)"
# Chinese and Japanese put no space before a word, so these cannot start at a word's boundary.
_UNSPACED_SUBJECT = (
    r"(?:答案|正解|答え|解答|回答|(?:正确|正確|最佳|最合适)的?(?:选项|選項|选择)|最(?:合适|接近)的"
    r"|\b(?:答|정답|답변|답))\]?"
)
_UNSPACED_VERB = r"(?:(?:应该|应当|應該|应|就)?(?:是|为|為|选择?)|[は은는])"
_MARKER = re.compile(
    # Turning down the inside and the end of each word first makes the search several times as fast.
    r"(?!(?<=[a-zа-я])[a-zа-я ])(?:"
    rf"(?:\b{_SUBJECT}|\b{_OTHER_SUBJECT}|{_UNSPACED_SUBJECT})"
    rf"(?:(?P<colon>(?:{_VERB}|{_OTHER_VERB}|{_UNSPACED_VERB})? ?:)"
    rf"|(?P<verb> ?[=—–-](?: это)?|{_VERB}|{_OTHER_VERB}|{_UNSPACED_VERB})|(?P<heading>(?<=ответ)\.|(?= ?\n)))?"
    r"|\b(?:ich wähle|je choisis|elijo|escolho|scelgo)\b|(?:我们?会?|故|所以|因此|应该?|\b)(?:选择?|選擇?)(?![项項])"
    r"|\b(?:I (?:would |will )?(?:choose|select|pick)|выбираю|(?:which is|corresponds to)(?= option))\b"
    rf"|(?P<whole>(?={BOX})|(?=选项 \w{SET_OFF}? 是?正确的?\.?\s{{0,4}}\Z)"
    rf"|\bcorrect (?:order|sequence) is:?(?=\s{{1,4}}\(?[A-D]{SET_OFF}?\) [ABC]{{3}}\b)"
    rf"|(?:(?<![^.!?\n] )(?<!\S)|\b(?:thus|therefore|hence|so),? (?=option ))"
    rf"(?=(?:option |вариант )?\(?\w[){SET_OFF}]{{0,2}} "
    r"is (?:the )?(?:correct|right|best)(?: answer| option| choice)?(?: because|[.!,\n]|$))))",
    re.I,
)
_QUALIFIERS = (
    r"(?:(?:the|my|our|final|correct|right|only|best|most|likely|I think|I believe"
    r"|appropriate|suitable|fitting|plausible|logical|accurate|reasonable|probable"
    r"|die|meine|richtige|korrekte|endgültige|la|ma|mi|bonne|het|juiste"
    r"|(?:итогов|окончательн|финальн|правильн|верн|единственн)\w{2}|мой|наш) |所以|因此|正确|正確|最终|最終|我|的)*\Z"
)
_LINE_LEAD = re.compile(rf"(?:^|\n)[ >({{\[•-]*{_QUALIFIERS}", re.I)
_CLAUSE_LEAD = re.compile(
    r"(?:^|[\n.!?,;:({\[•>→—–-] ?|\b(?:so|thus|therefore|hence|and|but|actually|поэтому|значит|итак|следовательно) )"
    + _QUALIFIERS,
    re.I,
)
_SUPPOSITION = re.compile(
    r"(?:\b(?:if|whether|unless|suppose|wrong|incorrect|not|dont|thought|than|second|tempting|other|like|example"
    r"|wenn|falls|ob|nicht|falsche|andere|si|se|mauvaise|autre|otra|pas que|no creo que|foute|błędna|yanlış"
    r"|якщо|если|чем|например)|\b(?:неверн|неправильн|интуитивн|остальн|друг)\w{2}) (?:\w+ ){0,2}\Z"
    r"|(?:如果|假[设如]|若|是否|错|錯|誤|不|没|其他|例如|もし)\w{0,5}\Z",
    re.I,
)
_SECOND_THOUGHT = re.compile(
    r"(?i:\b(?:wait|actually|стоп|на самом деле)\b[^\n]{0,40}?\b(?:its|it is|should be|must be|это)) "
    r"(?:option )?\(?([A-ZА-ЯЁ])\b(?! ?\w|,)"
)
_NO_ANSWER = re.compile(r"\s*(?:none|neither|нет|ни один|никакой)\b", re.I)
_NO_CONTENT = re.compile(r"\s*(?:$|[\[<]?(?:letter|буква)\b)", re.I)
_SENTENCE_END = re.compile(r"[.!;)]| ?\n| ?$|,? (?:because|since|потому|так как)\b|, ?因为| 选?项")
_CHANGE_OF_MIND = re.compile(
    r"\b(?:wait|hmm+|actually|but|however|correction|sorry|on reflection|on second thought|(?:no|нет)(?=,)"
    r"|стоп|хотя|но|однако|на самом деле)\b",
    re.I,
)
_SMALL_LABEL = re.compile(r"[(\[]?([a-zа-яё])[.):\]] ")
_WORKING = re.compile(
    r"(?i:\b(?:we|us|let|lets|first|next|then|now|finally|step|find|solve|calculate|compute|using|given|cannot"
    r"|сначала|найд[её]м|мы|пусть)\b)"
    r"|\bI [a-z]|\w\w[.!?:] \w"
)
_FIRST_STEP = re.compile(
    r"\(?[AА][.)] (?:(?:First,? (?:we|lets|let us)|Lets|Let us) (?:find|solve|calculate|compute|determine)"
    r"|To solve this|To find [^,.]{1,40}, we|(?:Сначала )?[Нн]айд[её]м)\b"
)
_SECOND_SMALL_LABEL = re.compile(r"(?:[\n,;.] ?\(?| \()[bб]\) |\n[bб]\. ")
_LINE_END = re.compile(r"\.? ?(?:\n|$)| [ABC]{3}\s*$")
_LABEL_END = re.compile(r"[.:](?:\s|$)|!?\s*$| ?\n| [—–-] | \([^\W\d]| [ABC]{3}\b")


@dataclass(frozen=True)
class _Statement:
    letters: Letters | None
    """The letters are None for a statement that names no letter, which still overrules earlier ones."""
    end: int
    is_outright: bool
    """The statement is made outright, as in `So the answer is B`, and not in passing, as in `A common answer is B`."""
    is_wordy: bool = False
    """Words follow in place of letters, as in `Answer: The closest option is B`, and may yet lead to a choice."""


def _chosen_letters(text: str, multiple: bool) -> Letters | None:
    statement = _last_statement(text)
    stated = statement.letters if statement else _opening_label(text)
    read_to = statement.end if statement else 0
    if statement and not stated and not statement.is_wordy:
        return None
    # Letters that were only listed, as by a reply that goes through the options, leave the choice to its end.
    if not stated or (len(stated.found) > 1 and not multiple):
        return closing_choice(text, read_to) or stated
    if statement and statement.is_outright and not _CHANGE_OF_MIND.search(text, read_to):
        return stated
    closing = closing_choice(text, read_to)
    return stated if not closing or set(closing.found) == {letter.upper() for letter in stated.found} else None


def _last_statement(text: str) -> _Statement | None:
    statements = list(_statements(text))
    candidates = [statement for statement in statements if statement.is_outright] or statements
    if not candidates:
        return None
    last = candidates[-1]
    doubt = _SECOND_THOUGHT.search(text[last.end : last.end + WINDOW])
    return replace(last, letters=None) if doubt and last.letters and doubt[1] not in last.letters.found else last


def _statements(text: str) -> Iterator[_Statement]:
    """Yield each statement of an answer in turn, leaving out those that are only supposed or asked."""
    read_to = 0
    for marker in _MARKER.finditer(text):
        if marker.start() < read_to or _SUPPOSITION.search(_lead_of(text, marker)):
            continue
        content = text[marker.end() : marker.end() + WINDOW]
        is_outright = marker[0] in ("ANSWER:", "Ответ:") or text.startswith(BOX, marker.start())
        is_outright = is_outright or bool(_CLAUSE_LEAD.search(_lead_of(text, marker)))
        letters = read_letters(content)
        # After `Let me weigh each answer:`, the lines below are no answer unless they are only letters.
        if letters and not is_outright and "\n" in content[: letters.end] and not _LINE_END.match(content, letters.end):
            continue
        if letters and _is_asserted(text, marker, letters, content):
            read_to = marker.end() + letters.end
            if len(letters.found) > 1:
                read_to = _end_of_boxes(text, read_to)
            yield _Statement(letters, read_to, is_outright)
        elif ((marker["colon"] or marker["verb"]) and _NO_ANSWER.match(content)) or (
            marker["colon"] and _starts_its_line(text, marker) and not _NO_CONTENT.match(content)
        ):
            yield _Statement(None, marker.end(), is_outright, is_wordy=True)


def _lead_of(text: str, marker: re.Match[str]) -> str:
    start = max(0, marker.start() - 60)
    return ("…" if start else "") + text[start : marker.start()]


def _end_of_boxes(text: str, position: int) -> int:
    """Skip the boxes that follow at once, since together they are one answer and not a series of corrections."""
    boxes = re.match(rf"(?:\W{{0,8}}?{BOX}\w{SET_OFF})*", text[position : position + WINDOW])
    return position + (boxes.end() if boxes else 0)


def _is_asserted(text: str, marker: re.Match[str], letters: Letters, content: str) -> bool:
    """Tell whether the letters after a marker such as `the answer` are stated to be the answer."""
    if content.startswith(("?", "吗"), letters.end):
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
    """Read a cut reply's first line. Nothing else can be trusted, since the rest may be thinking without its tags."""
    line, newline, _ = text[:WINDOW].partition("\n")
    marker = _MARKER.search(line)
    if not marker or not _starts_its_line(line, marker):
        return None
    content = line[marker.end() :]
    letters = read_letters(content)
    if not letters or not _is_asserted(line, marker, letters, content):
        return None
    if not newline:
        # The cut fell inside this line, perhaps inside a list of letters.
        last_letter_end = len(content[: letters.end].rstrip(")]"))
        is_whole = not multiple and re.match(rf"{SET_OFF}?(?:[.)\]!]|$)", content[last_letter_end:])
        return letters if is_whole else None
    statement = _last_statement(line)
    return statement.letters if statement else None


def _opening_label(text: str) -> Letters | None:
    """Read a reply that opens with its choice, as `B) Paris` does."""
    head = text[:WINDOW]
    letters = read_letters(head)
    if not letters or not (head[letters.end - 1] in ")]" or _LABEL_END.match(head, letters.end)):
        return None
    if _opens_a_part_of_the_working(head):
        return None
    # A reply that goes through the options, or repeats the passage's pieces, has chosen none of them.
    others = {*labels_of_lines(text), *re.findall(rf"([A-Z]){SET_OFF}:", text)}
    return letters if others <= {letter.upper() for letter in letters.found} else None


def _opens_a_part_of_the_working(head: str) -> bool:
    """Tell `(a) First we find the speed`, which numbers a step, from `(a) Paris`, which chooses an option."""
    label = _SMALL_LABEL.match(head)
    if not label:
        return bool(_FIRST_STEP.match(head))
    line = head[label.end() :].partition("\n")[0]
    words = len(line.split())
    is_sentence = words > 5 or (words > 3 and line.endswith(".")) or line.endswith(":")
    if label[1] in "aа" and (is_sentence or _SECOND_SMALL_LABEL.search(head) or _WORKING.match(line)):
        return True
    return words > 2 and bool(_WORKING.search(line))
