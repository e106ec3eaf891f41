"""What a benchmark is: it reads a row, makes its prompt, and names its scorer and its warnings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any, ClassVar, NamedTuple

from rolleval.store.manifest import Normalisation, Protocol

Message = dict[str, str]
RawRow = Mapping[str, Any]
"""A row as a file holds it, with its field names in the one spelling of `fields.fold`."""

TEXT_ID = "id"
"""The field of a row's `meta` for an id that is not a number. Scores are not broken down by it."""
PAPER = "paper"
DATE = "date"
"""The fields of `meta` for a home-built row's paper, and for the day on which that was first submitted."""
SHOTS_SPLIT = "shots"
"""The name under which the rows are pinned that serve only as shots."""
CONTEXT = "context"
OPTION = "option"
"""The roles of messages under `--method text`. Each option is scored after the last context before it."""

_LABEL = r"(?:[(\[]?(?-i:[A-JА-З])[)\]]?|\(?[a-jа-з]\)|\(\d\))"
_SMALL_LABEL = r"[(\[]?[a-jа-з1-9][)\]]?"
_JOINER = r"(?:,? (?:and|or|nor|but not|и|или|ни|und|oder|et|ou|y|e) | ?[&,;、和与或及] ?)"
_LEAD = r"(?:both|either|neither|only|all of|none of|и|ни|оба|только|верн[ыо]|sowohl|ambas|ambos)"
_NOUN = r"(?:options?|choices?|answers?|alternatives?|варианты?|ответы?|选项)"
_VERDICT = (
    r"(?:only|both|above|together|(?:are|is) (?:both |all )?(?:correct|true|right|false|wrong|incorrect)"
    r"|верны|правильны|[都均](?:不?正确|不?对|不?是|错))"
)


class BrokenRowError(ValueError):
    """A row cannot be used. The reader that catches this adds the file and the line."""


class UnclearFileError(BrokenRowError):
    """A row shows that its whole file cannot be read as it is, so that skipping the row would not help."""


class Row(NamedTuple):
    """One question, in the same form whichever benchmark and file it came from."""

    row_id: int
    instruction: str | None
    """The row's own prompt template, in benchmarks that have one."""
    inputs: dict[str, str]
    letters: str
    """The letters of the options that the row offers, in order."""
    target: str | None
    """The right letters, joined by `; `, or None where they are withheld."""
    meta: dict[str, str]


class OptionTexts(NamedTuple):
    """A row as `--method text` scores it: a text for each letter, any of which may follow the context."""

    context: str
    options: tuple[str, ...]
    normalisation: Normalisation
    space: str | None = None
    """What stands between the context and an option. By default it is a space, unless the context ends in one."""
    ending: str = ""
    """If there is an ending, each option joins the context, and the ending is the text that is scored."""

    @property
    def distinct(self) -> list[str]:
        """The texts that are sent. They are sorted, so that an option's position has no bearing on anything."""
        return sorted(set(self.options))

    def continuation(self, option: str) -> str:
        """Return the text whose log-probability is an option's."""
        return self.ending or self.spaced(option)

    def spaced(self, option: str) -> str:
        if self.space is not None:
            return self.space + option
        return f" {option}" if self.context[-1:].strip() else option


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """Where a benchmark is published, and which files hold which of its rows."""

    modelscope_repo: str | None = None
    huggingface_owner: str | None = None
    """The account whose repositories are listed, for a benchmark whose new subsets appear as new repositories."""

    splits: ClassVar[tuple[str, ...]]
    has_subsets: ClassVar[bool] = False
    """Whether `--subsets` can choose among the files. Otherwise there is one subset, named like the benchmark."""
    description: ClassVar[str]
    """The words that tell a user what `--data` expects."""

    @abstractmethod
    def huggingface_repos(self, listed: Sequence[str] | None) -> dict[str, str]:
        """Return repositories by subset, out of those that the owner has, or the known ones if `listed` is None."""

    @abstractmethod
    def subset_of(self, path: PurePosixPath, split: str) -> str | None:
        """Tell from a file's path which subset it holds, or return None if it is not of this split."""

    def files_by_subject(self, root: str, paths: Sequence[str]) -> dict[str, list[str]] | None:
        """Choose among a folder's files, for a benchmark whose one subset may have a file for each subject."""
        return None

    def published_subsets(self) -> Sequence[str]:
        """Return the subsets that a hub is known to have had, so that one that it lacks does not go unnoticed."""
        return ()

    def lone_file_subset(self, path: PurePosixPath, split: str) -> str | None:
        """Tell which subset a file holds that the user named directly, and whose name may therefore say less."""
        return self.subset_of(path, split)


class KnownFaults(ABC):
    """What is known to be wrong with a benchmark's published rows, and how the protocol `repaired` mends it."""

    @abstractmethod
    def true_option(self, subset: str, row: Row) -> str:
        """Return the text of the right answer, which a faulty row may not have as its target, or even offer."""

    @abstractmethod
    def inverse_of(self, option: str) -> str | None:
        """Return the option that an inverted target would confuse with this one, if there is one."""

    @abstractmethod
    def is_unanswerable(self, subset: str, protocol: Protocol) -> bool:
        """Tell whether this protocol's prompts leave out what a solver needs."""

    @abstractmethod
    def repaired(self, subset: str, rows: Sequence[tuple[Row, str]], index: int) -> Row:
        """Mend the row at `index` among the rows and hashes of one pinned file."""


@dataclass(frozen=True, kw_only=True)
class Benchmark(ABC):
    name: str
    title: str
    family: str
    """Benchmarks of one family share answers: the compact set's rows are also in the full one."""
    layout: Layout
    summary: str = ""
    version: int = 1
    """The version must go up whenever the same source would give other rows or prompts."""
    multiple_answers: bool = False
    judge_scale: tuple[float, ...] = ()
    """The marks that a judge may give. A benchmark without any is not judged."""
    submission_name: str | None = None
    """The name of the benchmark's file in a submission, if its owners do the scoring themselves."""
    is_sample: bool = False
    is_home_built: bool = False

    scorer: ClassVar[str] = "letters"
    """The name of the benchmark's scorer in `scoring.scorers.SCORERS`."""
    answer_marker: ClassVar[str] = "ANSWER:"
    letter_request: ClassVar[str] = "Whatever format was asked for above, reply with the letter alone."
    text_context: ClassVar[str] = "Question: {question}\nAnswer:"
    tasks: ClassVar[Mapping[str, str]] = {}
    """The titles of the benchmark's kinds of question by their short names, if it has several."""
    group_titles: ClassVar[Mapping[str, str]] = {}
    faults: ClassVar[KnownFaults | None] = None
    has_row_ids: ClassVar[bool] = True
    """Whether the benchmark's files give each row an id. Otherwise a row's id is its position."""
    may_have_cross_references: ClassVar[bool] = True
    """Whether an option may speak of other options. One that was cut from a paper only seems to."""
    withheld_warning: ClassVar[str] = "There is no key for {rows}, so they are unscored."

    @abstractmethod
    def required_fields(self, subset: str) -> tuple[str, ...]:
        """Return the columns that a table's header must name. `a|b` stands for either."""

    @abstractmethod
    def read_row(self, subset: str, raw: RawRow, position: int, prompts: Sequence[str]) -> Row:
        """Check and normalise a file's row. `prompts` are those of a `dataset_meta.json` beside the file."""

    @abstractmethod
    def prompt(self, subset: str, row: Row) -> str:
        """Write the message that asks a row."""

    @abstractmethod
    def groups(self, subset: str, row: Row) -> dict[str, str]:
        """Return the row's value in each dimension that results are broken down by."""

    def letter_prompt(self, subset: str, row: Row) -> str:
        """Write the message that asks a chat model to begin its reply with the letter, for `--method letters`."""
        return f"{self.prompt(subset, row)}\n\n{self.letter_request}"

    def option_texts(self, subset: str, row: Row) -> OptionTexts | None:
        """Return what `--method text` scores, or None if the row cannot be turned into text."""
        context = self.text_context.format(question=row.inputs["question"].strip())
        return OptionTexts(context, tuple(options_of(self, row)), "characters")

    def subset_groups(self, subset: str) -> dict[str, str]:
        """Return those of the groups that all rows of a subset share, such as their `release`."""
        return {}

    def task_of(self, subset: str) -> str:
        """Return what a protocol calls this subset's kind of question."""
        return self.name.removeprefix("sample_")

    def warnings(self, subsets: Sequence[str], protocol: Protocol) -> Iterator[str]:
        """Yield what a reader must know about any score on these subsets."""
        return iter(())

    def row_warnings(self, row: Row) -> Iterator[str]:
        """Yield what is odd about a row that can still be asked."""
        return iter(())

    def is_home_built_row(self, row: Row) -> bool:
        """Tell whether a row in this benchmark's layout was cut by `rolleval snapshot build`."""
        return False

    def fields(self, row: Row) -> Mapping[str, str]:
        """Return the values that a protocol's template may name."""
        return row.inputs

    def takes_several(self, row: Row) -> bool:
        """Tell whether a reply to this row may name several options."""
        return self.multiple_answers

    def option_field(self, letter: str) -> str:
        """Return the name of an option among a row's inputs."""
        return letter

    def read_target(self, row: Row, value: Any) -> str | None:
        """Read a target that was supplied apart from its row. A blank one gives None."""
        letter = "" if value is None else str(value).strip().strip("().").upper()
        if letter not in ("", *row.letters):
            raise BrokenRowError(f"the key is not one of the row's letters, {', '.join(row.letters)}")
        return letter or None


class Odds(NamedTuple):
    """What a random guess and a perfect solver can expect to score on one row."""

    chance: float
    ceiling: float


def options_of(benchmark: Benchmark, row: Row) -> list[str]:
    return [row.inputs[benchmark.option_field(letter)].strip() for letter in row.letters]


def odds_of(benchmark: Benchmark, subset: str, row: Row) -> Odds | None:
    """Work out a row's odds. A perfect solver picks at random among the right options, or among all if none is."""
    if row.target is None:
        return None
    if len(row.target) > 1 or row.target not in row.letters:
        return Odds(0.0, float(set(row.target.split("; ")) <= set(row.letters)))
    options = options_of(benchmark, row)
    target_text = options[row.letters.index(row.target)]
    truth = benchmark.faults.true_option(subset, row) if benchmark.faults else target_text
    chance = 1 / len(options)
    copies = options.count(truth)
    return Odds(chance, (target_text == truth) / copies if copies else chance)


def has_shots(benchmark: Benchmark) -> bool:
    """Tell whether a benchmark is published with shots. Any other gives up some of its rows for them."""
    return SHOTS_SPLIT in benchmark.layout.splits and not benchmark.is_sample


def split_of(benchmark: Benchmark, wanted: str) -> str:
    """Return the split that the user wants if the benchmark has it, and otherwise its usual one."""
    splits = benchmark.layout.splits
    return wanted if wanted in splits and not benchmark.is_sample else splits[0]


def valid_replies(benchmark: Benchmark, row: Row) -> tuple[str, ...]:
    """List every answer that a row can have, in the form that its prompt asks for."""
    return _valid_replies(benchmark.answer_marker, row.letters, len(row.letters) if benchmark.takes_several(row) else 1)


@cache
def _valid_replies(marker: str, letters: str, most: int) -> tuple[str, ...]:
    return tuple(f"{marker} {'; '.join(some)}" for size in range(1, most + 1) for some in combinations(letters, size))


def rotations_of(benchmark: Benchmark, row: Row) -> int:
    """Count a row's rotations. One with several right answers, or with an option that names others, stays as it is."""
    if benchmark.may_have_cross_references and any(map(names_other_options, options_of(benchmark, row))):
        return 1
    is_single = len(row.target) == 1 if row.target else not benchmark.takes_several(row)
    return len(row.letters) if is_single else 1


def rotated(benchmark: Benchmark, row: Row, steps: int) -> Row:
    """Move a row's options on by some letters, and its target with them."""
    moves = dict(zip(row.letters, row.letters[steps:] + row.letters[:steps], strict=True))
    field = benchmark.option_field
    inputs = row.inputs | {field(new): row.inputs[field(old)] for old, new in moves.items()}
    if not row.target:
        return row._replace(inputs=inputs)
    # A late target may name several options, or a letter that the row does not offer.
    moved = sorted((moves.get(letter, letter) for letter in row.target.split("; ")), key=row.letters.find)
    return row._replace(inputs=inputs, target="; ".join(moved))


def continuations_in(messages: Sequence[Message]) -> list[tuple[str, list[str]]]:
    """Return each context among the messages of `--method text`, with its options."""
    found: list[tuple[str, list[str]]] = []
    for message in messages:
        if message["role"] == CONTEXT:
            found.append((message["content"], []))
        else:
            found[-1][1].append(message["content"])
    return found


def prompt_bytes(messages: Sequence[Message]) -> int:
    texts = [message["content"] for message in messages]
    if messages[-1]["role"] == OPTION:
        # A context is sent again with each of its options.
        texts = [context + option for context, options in continuations_in(messages) for option in options]
    return sum(len(text if text.isascii() else text.encode()) for text in texts)


def _list_of(label: str) -> str:
    return rf"{label}(?:{_JOINER}{label}){{1,9}}"


# The letters must be all that the option says, since `Vitamins A and C` names no option.
_BY_LABEL = re.compile(
    rf"(?:{_LEAD} )?(?:{_NOUN} ?)?(?:{_list_of(_LABEL)}|{_list_of('[a-eа-д]')})(?: ?{_VERDICT})?"
    rf"|(?:{_LEAD} |{_NOUN} ?){{1,2}}{_list_of(_SMALL_LABEL)}(?: ?{_VERDICT})?"
    rf"|(?:only|not|same as|только) {_LABEL}|{_LABEL} only",
    re.I,
)
_BY_LABEL_IN_A_SENTENCE = re.compile(
    rf"\b(?:{_NOUN} {_LABEL}(?!\w)|(?:both|neither|either) {_list_of(_LABEL)}(?!\w))", re.I
)
_BY_PLACE = re.compile(
    r"\b(?:all|none|both|neither|any|either|one|two|some|each) (?:of )?(?:the )?(?:\w+ )?"
    r"(?:above|below|preceding|foregoing|previous)(?: (?:options?|choices?|answers?|statements?))?"
    r"(?: (?:are|is)\b.*)?$"
    r"|^(?:all|none|both|neither)(?: of)? (?:these|those|them|the (?:other )?(?:others|options|choices|answers))"
    rf"(?: {_NOUN})?(?: {_VERDICT})?$"
    rf"|\b(?:(?:above|previous|preceding) {_NOUN}|{_NOUN} (?:above|below)|the first (?:two|three) {_NOUN})\b"
    r"|\b(?:вс[её]|ничего|ничто|ни од\w+|оба) (?:из )?(?:выше ?)?(?:перечисленн|указанн|названн)"
    r"|(?:以上|上述|上記).{0,4}(?:都|均|皆|全|すべて|いずれ)"
    r"|\b(?:todas|todos|ninguna|ninguno|nenhuma) (?:de )?(?:las|los|as|das) (?:\w+ )?anteriores"
    r"|\b(?:alle|keine[rs]?) (?:der )?(?:oben ?)?genannten|\b(?:toutes|aucune) .{0,20}(?:ci-dessus|précédentes)",
    re.I,
)
_LONGEST = 200


def names_other_options(option: str) -> bool:
    """Tell whether an option names others, by their labels as in `Both A and B`, or by their place."""
    text = _plain(option)
    return bool(_BY_LABEL.fullmatch(text) or _BY_LABEL_IN_A_SENTENCE.search(text) or _BY_PLACE.search(text))


def sums_up_other_options(option: str) -> bool:
    """Tell whether an option is one like `None of the above`, which belongs after the others."""
    return bool(_BY_PLACE.search(_plain(option)))


def _plain(option: str) -> str:
    return " ".join(option[:_LONGEST].split()).rstrip(".。")
