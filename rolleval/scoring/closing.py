"""Find the choice that a reply closes with, where it states no answer in so many words.

A choice is a label on a line of its own, such as `C) BAC`, or a sentence, such as `The closest option is B`. Such
wordings also serve to discuss options, so the words before and after the letter must leave no doubt.
"""

import re

from rolleval.scoring.letters import WINDOW, Letters, labels_of_lines, read_letters
from rolleval.scoring.plain_text import SET_OFF

# An option's text may be a whole passage, so its label can stand far from the reply's end.
_TAIL_CHARS = 3 * WINDOW
_LEAD_CHARS = 300
_VERDICT_CHARS = 60
_MOST_MENTIONS = 60


def _any_word(*alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(alternatives)})\b", re.I)


_MENTION = re.compile(
    rf"(?P<noun>\b(?i:options?|choice|letter|statement|вариант[уыа]?|вариантом|букв[аеуы]) )?(?P<bracket>[(\[])?"
    rf"(?<![\w^\\])(?P<letter>[A-ZА-ЯЁ])(?!\w|-\w|\.\w){SET_OFF}?"
)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|\n")
_CLAUSE_BREAK = re.compile(r"[,;] |\s(?:[—–-] )?(?=(?:so|therefore|hence|поэтому) )")
_LABEL_WITH_TEXT = re.compile(r"(?:[.):\]]| [—–-]) +[^\s.]| \(\w| [ABC]{3}\b")
_ONLY_LETTERS = re.compile(
    rf"[ >•]*(?:(?i:option|вариант) )?(?:[(\[]?[A-ZА-ЯЁ]\b[{SET_OFF}).!\];, ]*(?:и |and )?){{1,9}}"
)
_END_OF_CHOICE = re.compile(
    r" ?(?:[.!](?:\s|$)|\n|$)|,? (?:because|since|as|which|потому|так как|поскольку|ведь)\b|[.):\]] | [—–-] "
    r"| \(\w| [ABC]{3}\b|,? [ABC]{3}\b| (?:here|best)\b"
)

_THEREFORE = (
    r"(?:so|thus|therefore|hence|then|overall|finally|clearly|consequently|in (?:conclusion|short|summary)|and|only"
    r"|I think|I believe|значит|итак|поэтому|следовательно|таким образом|итого?|вывод|только|именно|думаю|conclusion)"
)
_IS = (
    r"(?:(?:is|are|(?:would|must|should|will|has to|appears to|seems to) be|это|будет|является|[—–-](?: это)?)"
    r"(?:,? (?:therefore|thus|clearly|then|definitely|(?:most )?likely|given by|given in|found in|passage),?)?)"
)
_FITS = r"(?:fits|works|matches|makes sense|satisfies|holds)"
_PRAISE = (
    r"best|closest|nearest|likeliest|strongest|correct(?:ly)?|(?<!on the )right|true|valid|matching|remaining"
    r"|next (?:sequence|passage)|(?:follows|continues)(?! [A-D]\b)"
    rf"|{_FITS}|only (?:possible |viable )?(?:option|choice)(?: left)?(?= is)"
    r"|most (?:likely|natural|logical|appropriate|suitable|plausible|coherent|accurate|fitting|reasonable|probable"
    r"|sensible|sense|relevant|consistent|direct|close|smooth|convincing|precise)(?:ly)?"
    r"|(?:правильн|верн|подходящ|лучш|ближайш|истинн|точн|логичн|вероятн|уместн|близк)\w{1,3}"
    r"|(?:ближе|лучше|вернее|точнее) всего"
)
_PRAISING = _any_word(_PRAISE)
_KIND_OF_OPTION = _any_word(
    r"options?|choices?|answers?|one|passage|statements?|order(?:ing)?|sequence|arrangement|continuation|completion",
    r"match|fit|text|candidate|alternative|selection|response|solution|explanation|description|conclusion|ending",
    r"(?:вариант|ответ|утверждени|продолжени|окончани|поряд|последовательност|выбор|решени)\w{0,3}",
)
_ENDS_IN_PRAISE = re.compile(rf"\b(?:{_PRAISE})\Z", re.I)
_ENDS_IN_IS = re.compile(rf"(?:(?<!\w){_IS}|:)\Z", re.I)
_OPENS_WITH_IS = re.compile(rf"{_IS}(?!\w)", re.I)
_ONLY_THEREFORE = re.compile(rf"(?:{_THEREFORE}[,:]? ?){{1,3}}", re.I)
_CHOOSING = re.compile(
    r"(?:\b(?:I|Id|Ill|Im|we)(?: (?:would|will|am|must|should|therefore|thus|have to))*"
    r" (?:choose|chose|select|pick|go with|going with|go for|opt for|settle on|vote for)"
    rf"|\b(?:my (?:final )?(?:choice|pick|selection)) ?{_IS}?|\b(?:Id|I would) say"
    r"|\b(?:this|that|which|elimination) leaves(?: us with)?(?: only)?|\bwe are left with"
    r"|\b(?:подход[ия]т|оста[её]тся|выбира(?:ю|ем)|выберу|выбрала? бы|бы выбрала?|мой выбор(?: [—–-])?|склоняюсь к)"
    r"(?: (?:только|лишь|именно|здесь|лучше всего|больше всего))*):?\Z",
    re.I,
)
_POINTING = re.compile(
    r"(?:\b(?:match(?:es|ing)?|correspond(?:s|ing)? to|agrees with|aligns with|points? to"
    r"|leads(?: us)? to|gives(?: us)?|given (?:by|in)"
    rf"|making (?:it|this)|(?:this|that|it|which) {_IS}|its|thats|соответствует|совпадает с|это)):?\Z",
    re.I,
)
_NAMING_A_RESULT = re.compile(
    r"(?:\b(?:order|sequence|value|result) is|\bwe get| =) [^,]{1,40}(?: \(|,| →|, that is,?)\Z"
)
_HEADING = re.compile(
    r"(?:(?:my|final|selected|chosen) )*(?:option|choice|selection|pick|final|verdict|lösung|выбор):", re.I
)
_SO_IT_IS = re.compile(rf"(?:{_THEREFORE},? (?:it {_IS}|its|это)|it (?:must|has to) be)", re.I)
_CALLED_BEST = re.compile(
    rf"[)\]]?(?: \(?[ABC]{{3}}\)?)? (?:is (?:therefore |thus |clearly )?(?:the |my )"
    rf"(?:{_PRAISE}|answer|choice|(?:only )?(?:one|option|choice) (?:that|which) (?:best \w+|{_FITS}))"
    r"|is (?:therefore |thus )?(?:correct|right|best|closest)(?=[.!,]| because| since| as|\s*$)"
    r"|(?:seems|appears|would be)(?: to be)? (?:the )?(?:best|correct)"
    r"|(?:fits|matches|works|reads|follows|continues|completes)(?: \w+){0,3} (?:best|most \w+ly)|makes the most sense"
    r"|matches (?:this|that|our|my)\b(?: (?:result|value|order|ordering|calculation))?(?: exactly)?(?=[.!]|\s*$)"
    r"|best (?:fits|matches|continues|completes|follows|describes|explains|answers)"
    r"|(?:подходит (?:лучше|больше) всего|(?:лучше|больше) всего подходит)"
    r"|(?:[—–-] |является )(?:самый |самым |наиболее |единственн\w+ )?(?:верн|правильн|подходящ|лучш)\w+|верен)\b"
)
_FITTING = re.compile(rf"[)\]]? {_FITS}\b")
_INITIALS = re.compile(r"[A-ZА-ЯЁ]\. [A-ZА-ЯЁ]\. ?[A-ZА-ЯЁ][a-zа-яё]")
_INITIAL_AND_NAME = re.compile(r"[А-ЯЁ]\. [А-ЯЁ][а-яё]+(?:ов|ев|ёв|ин|ын|кий|кая|ова|ева|ина|ой)\.?")

# These words spoil a choice anywhere in its sentence.
_UNSURE = _any_word(
    r"if|whether|unless|suppos\w+|assum\w+|maybe|perhaps|possibly|might|could|may|either|guess\w*|random\w*|example",
    r"at first|initially|(?:some|many|others|people|students|you) (?:would |often )?(?:say|think|claim|argue|believe)",
    r"(?:not|dont) (?:think|sure|believe|say)|doubt\w*|e\.g",
    r"если|допустим|предположим|возможно|может|либо|наугад|например|на первый взгляд|вряд ли|не (?:думаю|уверен)",
)
# These words spoil it in its own clause, where they reject the letter, only look at it, or place a passage's piece.
_NOT_CHOOSING = _any_word(
    r"not|no|never|neither|nor|none|nothing|hardly|barely|partly|partially|cannot|(?:do|does|did|is|are|ca|wo|would|should)nt|except|than|un\w+(?:ly|able|ed)",
    r"wrong\w*|in(?:correct|valid|accurate|consistent|coherent)\w*|illogical|implausible|irrelevant|false|untrue",
    r"wors[et]|least|less|weak\w*|bad|poor\w*|odd|flaw\w*|mistake\w*|errors?|fails?|contradicts?|repeats?|breaks?",
    r"eliminat\w+|rul\w+ out|exclud\w+|discard\w*|reject\w*|dismiss\w*|drop|avoid|skip|ignore|against",
    r"tempting|trap|distract\w+|misleading|common|popular|also|too|another|other|possib\w+",
    r"runner|next (?:best|closest)",
    r"consider|look|check|evaluate|analy[sz]e|examine|review|try|test|compare|let|lets|each|format",
    r"(?:the|our|given|available|following) (?:options|choices|candidates)(?= are|:)",
    r"first|second|third|fourth|last|piece|start\w*|begin\w*|open(?:s|ing)|before|after [A-D]|followed",
    r"не|нет|ни|кроме|чем|хуже|меньше|менее|наименее|тоже|также|ещ[её]|(?:неверн|неправильн|неподходящ|ошиб|ложн|худш)\w+",
    r"(?:исключ|отбро|отпада|лишн|ловушк|друг|рассмотр|провер|разбер|перв|втор|начн)\w*",
)
_REJECTING = _any_word(r"rul\w+ out|eliminat\w+|discard\w*|worst|wrong one|example|исключ\w+|например")
_GIVING_UP = re.compile(
    r"\b(?:(?:cannot|cant|unable to) (?:choose|decide|tell|answer|determine)|не (?:знаю|могу))\b", re.I
)
_RETRACTION = re.compile(
    r"(?i:\b(?:wait|hmm+|on second thought|not sure|unsure|(?:cannot|cant|unable to) (?:choose|decide|tell|answer|say)"
    r"|стоп|не уверен\w?|не знаю|не могу)\b)"
    rf"|(?<!\b[A-ZА-ЯЁ] )(?<![{SET_OFF})] )(?i:\b(?:(?:is|be|seems|looks) (?:also |clearly )?"
    r"(?:wrong|incorrect|false|ruled out|eliminated|unlikely|a distractor|not (?:correct|right|it|the))"
    r"|(?:does not|doesnt|cannot) (?:fit|follow|work|match)|не подходит|неверн\w+|неправильн\w+)\b)"
    r"|(?:[—–:,(-] ?)(?i:no|нет|wrong|incorrect)\b(?! \w)"
    r"|\b(?i:or|but|although|though|however|maybe|perhaps|или|либо|но|хотя),? (?i:\w+ )?\(?[A-HА-З]\b(?!-)"
)
_CONTRAST = _any_word(
    r"but|however|yet|although|though|also|too|equally|instead|actually|better|if|unless|or|no(?=[,.])|so (?:is|does)",
    r"но|однако|хотя|тоже|также|если|или|нет(?=[,.])",
)
_PRAISING_AN_OPTION = _any_word(
    r"best|closest|closer|correct|right|true|plausible|possible|good|(?:верн|правильн|подход|лучш)\w+"
)
_SIGN_OFF = re.compile(r"\s(?:(?:Please l|L)et me know|(?:I h|H)ope th|Если (?:нужно|хотите)|-{3,}\Z)[^\n]{0,200}\Z")
_SMALL_LAST_LETTER = re.compile(r"(?<=[.!]\n\n)[a-dа-г]\Z")


def closing_choice(text: str, start: int) -> Letters | None:
    """Return the letters that a text chooses after `start`, or None if it chooses none, or several in turn."""
    text = text.rstrip()
    sign_off = _SIGN_OFF.search(text, max(0, len(text) - _LEAD_CHARS))
    if sign_off:
        text = text[: sign_off.start()].rstrip()
    if _SMALL_LAST_LETTER.match(text, len(text) - 1):
        text = text[:-1] + text[-1].upper()
    mentions = list(_MENTION.finditer(text, max(start, len(text) - _TAIL_CHARS)))[-_MOST_MENTIONS:]
    choices = []
    for mention in mentions:
        chosen = _choice_at(text, mention)
        if chosen:
            choices.append((mention, chosen))
    if len({letters.found for _, letters in choices}) != 1:
        return None
    mention, letters = choices[-1]
    return letters if _is_left_standing(text, mention, letters) else None


def _choice_at(text: str, mention: re.Match[str]) -> Letters | None:
    """Return the letters that a mention chooses, if it chooses. Their `end` counts from the mention's start."""
    if mention.start() == 0 and not _CALLED_BEST.match(text, mention.end()):
        return None
    before = text[max(0, mention.start() - _LEAD_CHARS) : mention.start()]
    _, newline, line_so_far = before.rpartition("\n")
    opens_a_line = bool(newline) and not line_so_far.strip(" >•→-")
    lead = before.removesuffix(line_so_far).rstrip() if opens_a_line else before
    sentence = _SENTENCE_BREAK.split(re.sub(r"\.{3}|…", "", lead).replace("i.e.", "that is"))[-1].strip()
    if _INITIALS.match(text, mention.start("letter")):
        return None
    if _CALLED_BEST.match(text, mention.end()) or (sentence.lower() == "only" and _FITTING.match(text, mention.end())):
        is_chosen = _is_called_best(text, mention, "" if opens_a_line else sentence)
        return Letters((mention["letter"],), mention.end() - mention.start(), is_hedged=False) if is_chosen else None
    is_chosen_by = _is_chosen_by_line if opens_a_line else _is_chosen_by_sentence
    if not is_chosen_by(text, mention, sentence):
        return None
    start = mention.start("bracket" if mention["bracket"] else "letter")
    # The space keeps a letter inside a sentence from being read as the first label of a list.
    padding = "" if opens_a_line else " "
    letters = read_letters(padding + text[start : start + WINDOW])
    if not letters:
        return None
    end = start + letters.end - len(padding)
    is_whole = text[end - 1] in ")]" or _END_OF_CHOICE.match(text, end)
    return Letters(letters.found, end - mention.start(), letters.is_hedged) if is_whole else None


def _last_clause(sentence: str) -> str:
    """Return the sentence's last clause, or the whole sentence if an aside parts the verb from its subject."""
    clause = _CLAUSE_BREAK.split(sentence)[-1]
    return sentence if _OPENS_WITH_IS.match(clause) else clause


def _is_spoilt(sentence: str) -> bool:
    return bool(_UNSURE.search(sentence) or _NOT_CHOOSING.search(_last_clause(sentence)))


def _is_called_best(text: str, mention: re.Match[str], sentence: str) -> bool:
    """Accept `Option B fits best`, but neither `Piece B fits best` nor `B fits best at the start`."""
    clause = _last_clause(sentence + " ").strip()
    if (clause and not _ONLY_THEREFORE.fullmatch(clause)) or _UNSURE.search(sentence):
        return False
    if re.search(rf"\b[A-ZА-ЯЁ][{SET_OFF})]?,?(?: and| и)?\Z", sentence):
        return False
    praise = re.split(r"[.!,\n]| because | since | that | which ", text[mention.end() : mention.end() + _LEAD_CHARS])[0]
    return not _NOT_CHOOSING.search(praise) and not _UNSURE.search(praise)


def _is_chosen_by_sentence(text: str, mention: re.Match[str], sentence: str) -> bool:
    """Tell whether the words before a letter choose it. The less it looks like an option, the plainer they must be."""
    if not sentence or _is_spoilt(sentence):
        return False
    clause = _last_clause(sentence)
    if _CHOOSING.search(clause) or _HEADING.fullmatch(sentence) or _SO_IT_IS.fullmatch(clause):
        return True
    if _SO_IT_IS.fullmatch(sentence) or (mention["noun"] and _NAMING_A_RESULT.search(sentence)):
        return not _NOT_CHOOSING.search(sentence)
    if _ONLY_THEREFORE.fullmatch(sentence) and not re.fullmatch("(?i)(?:and )?(?:and|then|finally|only),?", sentence):
        return True
    is_label = not mention["bracket"] and text.startswith(") ", mention.end())
    if (mention["noun"] or is_label) and _POINTING.search(clause):
        return True
    if not _ENDS_IN_IS.search(clause):
        return bool(mention["noun"] and _ENDS_IN_PRAISE.search(clause))
    if _PRAISING.search(clause):
        return bool(mention["noun"] or mention["bracket"] or is_label or _KIND_OF_OPTION.search(clause))
    return is_label and not clause.endswith(":") and not labels_of_lines(text[: mention.start()])


def _is_chosen_by_line(text: str, mention: re.Match[str], sentence: str) -> bool:
    """Tell whether a letter that opens a line is chosen, either by the sentence above it or by ending the reply."""
    line, _, below = text[mention.start() :].partition("\n")
    is_bare = bool(_ONLY_LETTERS.fullmatch(line))
    if not is_bare and not _LABEL_WITH_TEXT.match(text, mention.end()):
        return False
    leads_in = bool(re.search(rf"(?::|\b{_IS}|\bor|\band|\bnot|,|\bили|\bи)\Z", sentence))
    if leads_in and (_is_spoilt(sentence) or not _ENDS_IN_IS.search(sentence)):
        return False
    if leads_in and _introduces_a_choice(_last_clause(sentence), is_bare=is_bare):
        return True
    if below or _INITIAL_AND_NAME.fullmatch(line):
        return False
    return _stands_apart(text[: mention.start()], mention["letter"], sentence, is_bare=is_bare)


def _introduces_a_choice(clause: str, *, is_bare: bool) -> bool:
    if _CHOOSING.search(clause) or _POINTING.search(clause):
        return True
    if _ONLY_THEREFORE.fullmatch(clause) or _HEADING.fullmatch(clause):
        return True
    if is_bare:
        return bool(_PRAISING.search(clause) and _KIND_OF_OPTION.search(clause))
    return bool(_PRAISING.search(clause) or re.search(rf"\b{_IS}:?\Z", clause))


def _stands_apart(above: str, letter: str, sentence: str, *, is_bare: bool) -> bool:
    """Tell whether the last line is a choice, and not the last item of a list or the end of an unfinished sentence."""
    lines = [line for line in above[-_TAIL_CHARS:].split("\n") if line.strip(" >•→-")]
    if any(_ONLY_LETTERS.fullmatch(line.lstrip("-").rstrip()) and letter not in line for line in lines):
        return False
    if _GIVING_UP.search(sentence) or (is_bare and sentence.endswith(":")):
        return False
    if sentence[-1:].isalpha() and not above.rstrip(" ").endswith("\n\n") and not labels_of_lines(sentence):
        return False
    listed = labels_of_lines(above)
    if is_bare:
        return not listed or letter in listed or ord(letter) != ord(listed[-1]) + 1
    return set(listed) <= {letter} and not _REJECTING.search(sentence)


def _is_left_standing(text: str, mention: re.Match[str], letters: Letters) -> bool:
    """Tell whether the rest of the text neither takes the choice back nor turns to another option."""
    end = mention.start() + letters.end
    is_set_apart = re.search(r"(?:\n|: )[ >•-]*\Z", text[max(0, mention.start() - 8) : mention.start()])
    is_label = is_set_apart or (text[end - 1] == ")" and not mention["bracket"])
    own_text = ""
    rest = text[end:]
    if is_label and not _CALLED_BEST.match(text, mention.end()):
        own_text, _, rest = rest.partition("\n")
    # An option's own text may hold any word, so only its two ends are searched for the model's verdict on it.
    ends = (own_text[:_VERDICT_CHARS], own_text[-_VERDICT_CHARS:])
    if any(_RETRACTION.search(part) for part in (*ends, rest)) or rest.endswith(("?", ":")):
        return False
    if own_text.endswith("?") and len(own_text) < _VERDICT_CHARS:
        return False
    same_sentence, *later = _SENTENCE_BREAK.split("\n" + rest if own_text else rest)
    return not _CONTRAST.search(same_sentence) and not any(_turns_away(sentence, letters) for sentence in later)


def _turns_away(sentence: str, letters: Letters) -> bool:
    """Tell whether a later sentence objects, or brings up another option. It may well speak of a passage's pieces."""
    others = [other for other in _MENTION.finditer(sentence) if other["letter"] not in letters.found]
    if _CONTRAST.match(sentence.lstrip(" >•-")):
        return True
    if others and _ONLY_LETTERS.fullmatch(sentence):
        return True
    if any(other["noun"] or sentence.startswith(")", other.end()) for other in others):
        return True
    is_named = any(not _is_a_word(sentence, other) for other in others)
    return is_named and bool(_CONTRAST.search(sentence) or _PRAISING_AN_OPTION.search(sentence))


def _is_a_word(sentence: str, mention: re.Match[str]) -> bool:
    return mention[0] in "AIАВИКОСУЯ" and bool(
        re.match(r" (?!is |fits |seems |could |тоже |также )\w", sentence[mention.end() :])
    )
