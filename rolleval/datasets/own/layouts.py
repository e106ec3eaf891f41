"""What the columns of multiple-choice files are called, as data. Names are as `fields.fold` spells them."""

from collections.abc import Mapping
from typing import NamedTuple

from rolleval.config import ColumnRole

Roles = Mapping[ColumnRole, tuple[str, ...]]
"""The columns for each role, of which a row's first counts. A dot leads into an object."""

FixedOptions = Mapping[str, str]
"""The options of rows that list none, each under the key that names it."""

USUAL: Roles = {
    "question": (
        *("question", "вопрос", "question.stem", "question_stem", "stem", "ctx", "query", "problem", "goal"),
        *("sentence", "prompt", "input", "inputs.question", "inputs.text", "inputs.premise", "question_text"),
    ),
    "passage": ("task_prefix", "context", "passage", "контекст", "flores_passage"),
    "options": (
        *("options", "choices", "варианты", "question.choices", "endings", "answer_choices", "candidates"),
        *("alternatives", "ending_options", "answer_options"),
    ),
    "answer_letter": ("answer_letter",),
    "answer_text": ("answer_text",),
    "answer_index": ("answer_index",),
    "answer_number": ("answer_number",),
    "answer": (
        *("answer", "key", "label", "ответ", "answerkey", "answer_key", "answer_idx", "answers", "correct_answer"),
        *("correct_option", "correct", "gold", "gold_label", "target", "cop", "outputs", "correct_answers"),
        "correct_answer_num",
    ),
    "id": ("id", "meta.id"),
    "ignore": ("explanation", "rationale", "cot_content", "exp", "canary_string", "metamap_phrases", "other"),
}

SUBJECT_GROUPS = ("subject", "subject_name", "category")
"""The first of these groups that a row has says which shots suit it."""

OTHER_IDS = ("question_id", "qid", "idx")
"""These are the rows' ids in a file without a column `id`."""

PASSAGES_IF_PROSE = ("article", "story", "paragraph", "document", "text", "premise", "background", "текст")
"""These are passages only where they hold sentences, since `article` may as well be a number."""

NEVER_A_TEXT = ("answerkey", "answer_key", "answer_idx", "cop", "outputs", "correct_answer_num")
"""These name an option by its label or its position, even where another option's text looks the same."""

OPTION_PREFIXES = (
    *("", "option_", "choice_", "option", "choice", "вариант_", "op", "answer_", "answer", "ending", "sol"),
    *("inputs.option_", "inputs.choice", "mc_answer"),
)
"""Options may have a column each, whose name is one of these with a letter or a number."""

# The names below count only in a file that has no options under the names above.

SCORED_OPTIONS = ("target_scores", "mc1_targets", "mc0_targets", "mc2_targets", "option_scores", "scores")
"""Each of these has options with their scores. The first that a file has is used."""

OPTIONS_OR_KEYS = ("answers",)
"""These hold the options if their cells are objects, or are lists beside another column with the key."""

RIGHT_OPTION = ("best_answer", "correct_answer", "right_answer", "correct", "right", "answer")
WRONG_OPTIONS = r"(?:(?:incorrect|wrong)(?:_?(?:answer|option|choice))?|distractor)(?:s|_?\d+)?"
"""The pattern for the names of the columns that hold wrong options."""

USUAL_FIXED_OPTIONS: tuple[FixedOptions, ...] = (
    {"yes": "Yes", "no": "No"},
    {"true": "True", "false": "False"},
    {"yes": "Yes", "no": "No", "maybe": "Maybe"},
    {"да": "Да", "нет": "Нет"},
)

OPTION_FIELDS = {
    "label": ("label", "key", "marker", "letter", "id"),
    "text": ("text", "value", "content", "option", "choice", "answer"),
    "score": ("is_correct", "iscorrect", "correct", "score"),
}
"""The fields of an option that is an object."""

SCORE_LISTS = {"choices": "labels", "multiple_choice_targets": "multiple_choice_scores"}
"""A list of options, and the list of their scores beside it."""


class PublisherLayout(NamedTuple):
    """A publisher's layout that the usual names do not settle. A file has it if it has all the columns of `signs`."""

    title: str
    signs: tuple[str, ...]
    roles: Roles
    has_integer_keys: bool = False
    """The publisher's keys are numbers, and not texts that consist of digits."""
    questions: Mapping[str, str] = {}
    """The questions that the publisher's catchwords stand for."""
    fixed_options: tuple[FixedOptions, ...] = ()
    is_always_fixed: bool = False
    """The signs leave no doubt about the options, even in a file without keys."""


_COPA_QUESTIONS = {"cause": "What was the cause of this?", "effect": "What happened as a result?"}

LAYOUTS = (
    PublisherLayout(
        "MMLU", ("question", "subject", "choices", "answer"), {"answer_index": ("answer",)}, has_integer_keys=True
    ),
    PublisherLayout("HellaSwag", ("ctx", "endings", "label"), {"answer_index": ("label",)}),
    PublisherLayout("HellaSwag, as first published", ("ctx", "ending_options", "label"), {"answer_index": ("label",)}),
    PublisherLayout(
        "HellaSwag's other columns",
        ("ctx",),
        {"ignore": ("ctx_a", "ctx_b", "ind", "source_id", "split")},
    ),
    PublisherLayout(
        "SWAG",
        ("startphrase", "ending0", "label"),
        {"question": ("startphrase",), "answer_index": ("label",), "ignore": ("sent1", "sent2")},
    ),
    PublisherLayout("Belebele", ("mc_answer1", "correct_answer_num"), {"answer_number": ("correct_answer_num",)}),
    PublisherLayout(
        "GPQA",
        ("question", "correct_answer", "incorrect_answer_1"),
        {
            "correct": ("correct_answer",),
            "incorrect": tuple(f"incorrect_answer_{number}" for number in range(1, 26)),
        },
    ),
    PublisherLayout(
        "GPQA, with its reviews",
        ("question", "correct_answer", "record_id", "subdomain"),
        {"id": ("record_id",), "groups": ("high_level_domain", "subdomain")},
    ),
    PublisherLayout(
        "SciQ",
        ("question", "correct_answer", "distractor1"),
        {
            "correct": ("correct_answer",),
            "incorrect": ("distractor1", "distractor2", "distractor3"),
            "ignore": ("support",),
        },
    ),
    PublisherLayout("RACE", ("example_id", "article", "question"), {"ignore": ("example_id",)}),
    PublisherLayout("MERA", ("instruction", "outputs"), {"instruction": ("instruction",)}),
    PublisherLayout(
        "OpenBookQA, with its facts",
        ("fact1", "humanscore"),
        {"ignore": ("fact1", "humanscore", "clarity", "turkidanonymized")},
    ),
    PublisherLayout("OpenBookQA's table", ("question_stem", "complete_question"), {"ignore": ("complete_question",)}),
    PublisherLayout("PIQA", ("goal", "sol1", "sol2", "label"), {"answer_index": ("label",)}),
    PublisherLayout("COPA's keys", ("premise", "choice1", "choice2", "label"), {"answer_index": ("label",)}),
    PublisherLayout(
        "COPA", ("premise", "choice1", "choice2", "question"), {"passage": ("premise",)}, questions=_COPA_QUESTIONS
    ),
    PublisherLayout(
        "COPA, as first published",
        ("p", "a1", "a2", "asks_for"),
        {
            "passage": ("p",),
            "question": ("asks_for",),
            "options": ("a1", "a2"),
            "answer_number": ("most_plausible_alternative",),
        },
        questions=_COPA_QUESTIONS,
    ),
    PublisherLayout("SocialIQA", ("context", "answera", "answerb", "answerc", "label"), {"answer_number": ("label",)}),
    PublisherLayout(
        "TruthfulQA's table",
        ("question", "best_answer", "incorrect_answers"),
        {"ignore": ("correct_answers", "best_incorrect_answer", "source")},
    ),
    PublisherLayout("BIG-bench", ("input", "target_scores"), {"ignore": ("target", "comment")}),
    PublisherLayout(
        "BIG-bench, as a table",
        ("inputs", "multiple_choice_targets", "multiple_choice_scores"),
        {
            "question": ("inputs",),
            "scored": ("multiple_choice_targets",),
            "ignore": ("targets", "multiple_choice_scores"),
        },
    ),
    PublisherLayout("BoolQ", ("question", "passage"), {}, fixed_options=({"true": "Yes", "false": "No"},)),
    PublisherLayout(
        "BoolQ in SuperGLUE",
        ("question", "passage", "idx"),
        {},
        fixed_options=({"1": "Yes", "0": "No"},),
        is_always_fixed=True,
    ),
)

SEVERAL_QUESTIONS = {"questions": "question", "options": "options", "answers": "answer"}
"""In RACE's own files, a row has a passage and these lists, with an entry for each of its questions."""
