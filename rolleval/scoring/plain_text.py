"""Reduce a reply's Markdown, TeX, typography and language to the plain form in which its answer is read.

The reader does not know these languages' words for doubt and denial. So only the plainest form is put over: a word for
"answer" that opens its sentence, and one letter that ends it.
"""

import re
import unicodedata

# Two private-use characters preserve what the removed markup said about the letters.
BOX = "\ue000"
"""This character stands for the opening of `\\boxed{…}` or `<answer>…</answer>`."""
SET_OFF = "\ue001"
"""This character follows a letter that markup or quotes set apart from the words after it."""

_ARROW = re.compile(r"\\(?:to|rightarrow|Rightarrow)\b|[-=]>|[⇒⟶]|(?<=\b[A-D]) ?[>–—] ?(?=[A-D] ?[>–—] ?[A-D]\b)")
_TEX_FONT = re.compile(r"\\(?:text|math)[a-z]{0,4} ?\{([^{}]{0,200})\}")
_BOXED = re.compile(
    r"\\(?:boxed|fbox) ?\{([^{}]{0,200})\}|<answer>([^<]{0,200})</answer>"
    r"|<\|begin_of_box\|>([^<]{0,200})<\|end_of_box\|>",
    re.I,
)
# A box with braces inside holds a formula. It names an option only if it opens with a label, like `\boxed{B) 2^{8}}`.
_BOXED_LABEL = re.compile(
    r"\\(?:boxed|fbox) ?\{[ {]{0,3}(?:\\(?:text|math)[a-z]{0,4} ?\{ ?)?"
    r"(?=(?i:option )?(?:\(?[A-ZА-ЯЁ][)}]|[A-ZА-ЯЁ](?:[.:][ \\~}]|[ \\,;~]{1,6}\()))"
)
_TEX_LEFTOVER = re.compile(r"\\(?:left|right)(?=[()\[\]])|\\(?:displaystyle|bf|rm)\b ?")
_SET_OFF_LETTER = re.compile(r"(?<![^\W_])[^\W\d_](?=[*`»”\"]|[_'’](?![^\W_]))")
_SPACING = re.compile(r"\\[ ,;:!]|\\q?quad|(?<=[).:])~|[\t\xa0\u2000-\u200a\u202f\u3000]")
_DECORATION = re.compile(
    r"[*`$#«»„“”\"'‘’✅✔☑👉➡\ufe0f\r\u200b\u200e\u200f\ufeff]|(?<!\w)_{1,3}|_{1,3}(?!\w)|\\[()\[\]]|</?(?:b|i|u|strong|em|p)>|<\|\w{1,20}\|>"
    r"|</s>|<(?:eos|end_of_turn|turn\|)>|<｜end▁of▁sentence｜>|\[END FINAL RESPONSE\]"
)
_PLAIN_FORMS = {
    **{code: code - 0xFEE0 for code in range(ord("！"), ord("～") + 1)},
    **str.maketrans("、【】「」『』", ",[][][]", BOX + SET_OFF),
    ord("。"): ". ",
    **str.maketrans("،؛؟۔।", ",;?.."),
    # Bold letters from the mathematical block, with and without serifs, and letters in a circle.
    **{code: unicodedata.normalize("NFKC", chr(code)) for code in (*range(0x1D400, 0x1D434), *range(0x1D5D4, 0x1D608))},
    **{code: f"({unicodedata.normalize('NFKC', chr(code))})" for code in range(ord("Ⓐ"), ord("Ⓩ") + 1)},
}
# These scripts put no space around a letter. One is added after it only before words that leave it an option's letter,
# so that `B细胞`, the B cell, stays one word.
UNSPACED_SCRIPT = r"[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]"
_MISSING_SPACE = re.compile(
    rf"(?<={UNSPACED_SCRIPT})(?=[A-Za-z(\[{BOX}])"
    rf"|(?<=[A-Za-z)\]{SET_OFF}])(?=或|和|与|还是|选项|选择|项|是正确|正确|です(?!か)|입니다|번|または|か|と|또는)"
)

_ANSWER = "|".join(
    (
        # These are Greek, Bulgarian, Serbian, Macedonian, Belarusian, Kazakh, Kyrgyz, Tajik and Mongolian.
        "απάντηση|απαντηση|отговор(?:ът)?|одговор|адказ|жауа[пб]ы?|жооп|ҷавоб|хариулт",
        # These are Czech, Slovak, Croatian, Hungarian, Romanian, Finnish, Estonian, Latvian, Lithuanian and Albanian.
        "odpověď|odpoveď|odgovor|válasz|răspuns(?:ul)?|vastaus|vastus|atbilde|atsakymas|përgjigj(?:ja|e)",
        # These are Swedish, Basque, Welsh, Irish, Azerbaijani, Uzbek, Malay, Tagalog and Vietnamese.
        "svaret|erantzuna|ateb|freagra|cavab|javob|jawapan|sagot|(?:câu )?trả lời",
        # These are Swahili, Yoruba, Hausa, Igbo, Zulu, Somali and Amharic.
        "jibu|ìdáhùn|idahun|amsa|azịza|impendulo|jawaab(?:ta)?|መልስ",
        # These are Hebrew, Persian, Urdu, Arabic, Armenian and Georgian.
        "ה?תשובה|پاسخ|جواب|[إا]جابة|الاجابة|պատասխան|პასუხი",
        # These are Bengali, Hindi, Gujarati, Punjabi, Odia, Tamil, Telugu, Kannada, Malayalam and Sinhala.
        "উত্তর|जवाब|જવાબ|ਜਵਾਬ|ਉੱਤਰ|ଉତ୍ତର|பதில்|விடை|సమాధానం|జవాబు|ಉತ್ತರ|ഉത്തരം|පිළිතුර",
        # These are Burmese, Khmer and Lao.
        "အဖြေ|ចម្លើយ|ຄຳຕອບ",
    )
)
_RIGHT_OR_FINAL = (
    "η|σωστή|τελική|правилен|правилният|верен|верният|тачан|дұрыс|správná|správna|točan|tačan|a|helyes|corect|final"
    "|oikea|õige|pareizā|teisingas|rätta?|düzgün|betul|ang|tamang|sahihi|la mwisho|הנכונה|נכונה|صحیح|درست|نهایی"
    "|সঠিক|চূড়ান্ত|सही|સાચો|ਸਹੀ|சரியான|సరైన|ಸರಿಯಾದ|ശരിയായ"
)
_IS = "είναι|е|је|je|este|on|ir|yra|është|är|ialah|ay|ni|waa|היא|হলো|হল"
_STATEMENT = re.compile(
    rf"(?<!\w)(?:(?:{_RIGHT_OR_FINAL}) ){{0,2}}(?:{_ANSWER})(?: (?:{_RIGHT_OR_FINAL}))?"
    rf"(?:(?: (?:{_IS}))? ?[:ঃ፡፦៖՝]\s{{0,4}}| (?:{_IS}) )"
    r"(?=[(\[]?(?P<letter>[^\W\d_])(?!\w))",
    re.I,
)
_SENTENCE_START = re.compile(r"(?:\A|[\n.!?])[ >•-]*\Z")
_LONE_LETTER = re.compile(rf"[(\[]?\w{SET_OFF}?(?:[)\]]?(?: (?:है|ہے|است))? ?(?:[.!](?:\s|$)|\n|$)|[)\]] )")
_FURTHER_LETTER = re.compile(r"\b[A-Z]\b")

# A letter counts by its shape only where its place in its own alphabet is the same, or is that of no option.
_BY_SHAPE = str.maketrans("АВСЕНасΑΒΕ", "ABCEHacABE")
_BY_PLACE = {"В": "C", "Е": "F"}
# These alphabets number options in an order of their own. Each is Arabic, Hebrew, Devanagari, Bengali, Thai or Greek.
_SERIES = ("أبجده", "ا", "אבגדה", "कखगघ", "কখগঘ", "กขคงจ", "ΑΒΓΔ")
_IN_SERIES = {letter: "ABCDE"[place] for series in _SERIES for place, letter in enumerate(series)}
_FOREIGN_LABEL = re.compile(
    rf"(?:\A|(?<=[\s(\[:\ue000]))(?<!\d )(?P<letter>[{''.join(_IN_SERIES)}АВСЕНΕ]|(?<=: )[ас]|الف|هـ)"
    # After a full stop, a capital may begin a surname, and the letter be an initial.
    rf"(?={SET_OFF}?(?:[)\]!]|[.;]? ?(?:\n|$)|\. (?:[a-zа-яё\d]|(?:Это|Потому|Так)\b)"
    r"|[,;] [A-ZАВСЕ]\b|, (?:потому|так как|поскольку)| [—–] | है))"
)
_GREEK_WORD = re.compile("[ά-ώ]{4}")


def without_markup(text: str) -> str:
    """Reduce a reply's Markdown, TeX and typography to plain text, keeping what they said about the letters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_PLAIN_FORMS)
    text = _ARROW.sub("→", text)
    if "\\" in text:
        text = _TEX_LEFTOVER.sub("", text)
        for _ in range(2):
            text = _TEX_FONT.sub(r"\1", text)
    text = _BOXED.sub(lambda box: f"{BOX}{(box[1] or box[2] or box[3] or '').strip()}{SET_OFF}", text)
    text = _SPACING.sub(" ", _BOXED_LABEL.sub(BOX, text))
    text = _DECORATION.sub("", _SET_OFF_LETTER.sub(rf"\g<0>{SET_OFF}", text))
    if not text.isascii():
        text = _MISSING_SPACE.sub(" ", text)
    return re.sub(" {2,}", " ", text).lstrip()


def with_latin_labels(text: str, offered: str) -> str:
    """Write the labels of options in Latin letters, where a reply has them in an alphabet of its own."""

    def in_latin(match: re.Match[str]) -> str:
        letter = match["letter"]
        if letter in _BY_PLACE and _BY_PLACE[letter] in offered:
            return letter
        # Outside Greek prose, these two are symbols.
        if letter in "ΓΔ" and not is_greek:
            return letter
        # The Persian name of the first letter, and the Arabic fifth with its tail, also begin with the letter itself.
        return _IN_SERIES.get(letter[0]) or letter.translate(_BY_SHAPE)

    if text.isascii() or not offered.isascii():
        return text
    is_greek = bool(_GREEK_WORD.search(text))
    return _FOREIGN_LABEL.sub(in_latin, text)


def with_english_statements(text: str) -> str:
    """Turn `Jibu: B` into `Answer: B`. A later statement that is not as plain, and names another letter, cancels it."""
    stated: set[str] = set()

    def in_english(match: re.Match[str]) -> str:
        lead = text[max(0, match.start() - 20) : match.start()]
        line = text[match.end() : match.end() + 200].partition("\n")[0]
        letter = _LONE_LETTER.match(line)
        is_plain = letter and _SENTENCE_START.search(lead) and not _FURTHER_LETTER.search(line, letter.end())
        if is_plain:
            stated.add(match["letter"])
            return "Answer: "
        if stated - {match["letter"]}:
            return "\nAnswer: none "
        return match[0]

    return _STATEMENT.sub(in_english, text)
