"""RUBIN and NewReasoning, two Russian multiple-choice sets of the MERA benchmark."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from rolleval.datasets.benchmark import Benchmark, BrokenRowError, Layout, RawRow, Row
from rolleval.datasets.fields import WHOLE_NUMBER, fold, nested, quoted, required_text, scalar_text
from rolleval.store.manifest import canonical_json

ALPHABET = "АБВГДЕЁЖЗ"
PUBLISHED_PROMPTS = 5
HARNESS_MAX_TOKENS = 8192
"""MERA's harness allows a reply this many tokens. It asks at temperature 0, and without shots."""

_OPTION_FIELDS = {letter: f"option_{suffix}" for letter, suffix in zip(ALPHABET, "abcdefghi", strict=True)}
_PLACEHOLDER = re.compile(r"\{([a-z][a-z0-9_]+)\}")
_SETS = ("rubin", "newreasoning")


@dataclass(frozen=True, kw_only=True)
class Mera(Benchmark):
    alphabet: str

    scorer = "mera"
    answer_marker = "Ответ:"
    letter_request = "Какой бы формат ни был указан выше, напиши в ответе только букву."
    text_context = "Вопрос: {question}\nОтвет:"
    group_titles = {"type": "category", "task_type": "task type"}
    withheld_warning = (
        "MERA withholds the keys of {rows}, so they are unscored. `{export} --format mera --output submission.zip` "
        "writes the file that MERA scores. For a local score, run with {shots}, whose rows have keys."
    )

    def required_fields(self, subset: str) -> tuple[str, ...]:
        return ("instruction", "outputs")

    def read_row(self, subset: str, raw: RawRow, position: int, prompts: Sequence[str]) -> Row:
        inputs = {name: scalar_text(value, f"inputs.{name}") for name, value in nested(raw, "inputs").items()}
        required_text({f"inputs.{name}": text for name, text in inputs.items()}, "inputs.question")
        inputs = dict.fromkeys((_OPTION_FIELDS[letter] for letter in self.alphabet), "") | inputs
        letters = "".join(letter for letter in ALPHABET if inputs.get(_OPTION_FIELDS[letter], "").strip())
        if len(letters) < 2 or not set(letters) <= set(self.alphabet):
            raise BrokenRowError(
                f"the row offers the options [{letters}], but {self.submission_name} has "
                f"two or more of [{self.alphabet}]"
            )
        meta = {name: _group_value(value) for name, value in nested(raw, "meta").items()}
        row_id = meta.pop("id", "")
        if not re.fullmatch(WHOLE_NUMBER, row_id):
            raise BrokenRowError(f"meta.id must be a whole number, not {quoted(row_id)}")
        if "outputs" not in raw:
            raise BrokenRowError('the field outputs is missing (a withheld key is "")')
        instruction = instruction_text(required_text(raw, "instruction"), prompts)
        check_instruction(instruction, inputs)
        meta = {name: value for name, value in meta.items() if value}
        return Row(int(row_id), instruction, inputs, letters, self._target(raw["outputs"]), meta)

    def row_warnings(self, row: Row) -> Iterator[str]:
        if row.target and not set(row.target.split("; ")) <= set(row.letters):
            yield "the key names an empty option, so acc counts every reply as wrong"

    def prompt(self, subset: str, row: Row) -> str:
        # The placeholders are filled in one pass, so that braces in a question are never taken for one.
        return _PLACEHOLDER.sub(lambda match: row.inputs[match[1]], row.instruction or "")

    def groups(self, subset: str, row: Row) -> dict[str, str]:
        return dict(row.meta)

    def option_field(self, letter: str) -> str:
        return _OPTION_FIELDS[letter]

    def read_target(self, row: Row, value: Any) -> str | None:
        return self._target(value)

    def _target(self, outputs: Any) -> str | None:
        items = outputs if isinstance(outputs, list) else [outputs]
        text = " ".join(scalar_text(item, "outputs") for item in items)
        # Latin A is А by shape and by position alike. For other Latin letters the two disagree.
        letters = set(re.findall(r"[^\s,;]+", unicodedata.normalize("NFC", text).upper().replace("A", "А")))
        if not letters <= set(self.alphabet) or (len(letters) > 1 and not self.multiple_answers):
            amount = "one or more" if self.multiple_answers else "one"
            raise BrokenRowError(f"outputs {quoted(text)} is not {amount} of the Cyrillic letters {self.alphabet}")
        return "; ".join(sorted(letters, key=ALPHABET.index)) or None


@dataclass(frozen=True, kw_only=True)
class _MeraLayout(Layout):
    task: str

    splits = ("test", "shots")
    description = "MERA's test.json and shots.json, or a hub download of this dataset"

    def huggingface_repos(self, listed: Sequence[str] | None) -> dict[str, str]:
        return {self.task.lower(): f"MERA-evaluation/{self.task}"}

    def subset_of(self, path: PurePosixPath, split: str) -> str | None:
        subset = self.task.lower()
        owners = (name for part in reversed(path.parts) for name in _SETS if name in _squeezed(part))
        if next(owners, subset) != subset:
            return None
        named = self._split_named(path.stem) or self._split_named(path.parent.name, whole=True)
        if not named and _squeezed(path.stem) == subset:
            named = "test"
        return subset if named == split else None

    def lone_file_subset(self, path: PurePosixPath, split: str) -> str | None:
        return self.task.lower() if self._split_named(path.stem) in (None, split) else None

    def _split_named(self, name: str, *, whole: bool = False) -> str | None:
        words = [fold(name)] if whole else fold(name).split("_")
        return next((split for split in self.splits if split in words), None)


RUBIN = Mera(
    name="rubin",
    title="RUBIN",
    family="rubin",
    summary="MERA: Russian memes, slang, songs and proverbs. Test keys are withheld.",
    layout=_MeraLayout(task="RUBIN"),
    submission_name="RUBIN",
    alphabet=ALPHABET[:4],
    judge_scale=(0, 0.5, 1),
)
NEW_REASONING = Mera(
    name="newreasoning",
    title="NewReasoning",
    family="newreasoning",
    summary="MERA: short Russian reasoning problems with traps. Test keys are withheld.",
    layout=_MeraLayout(task="NewReasoning"),
    submission_name="NewReasoning",
    alphabet=ALPHABET,
    multiple_answers=True,
    judge_scale=(0, 1),
)


def _squeezed(name: str) -> str:
    return fold(name).replace("_", "")


def instruction_text(text: str, prompts: Sequence[str]) -> str:
    """Return an instruction, which may be given as an index into the prompts beside its file."""
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text):
        return text
    if int(text) >= len(prompts):
        raise BrokenRowError(
            f"instruction {int(text)} is an index into the prompts of a dataset_meta.json beside the file, "
            + (f"which has only {len(prompts)}" if prompts else "but there is no such file with prompts")
        )
    return prompts[int(text)]


def check_instruction(text: str, inputs: dict[str, str]) -> None:
    placeholders = _PLACEHOLDER.findall(text)
    unknown = [name for name in placeholders if name not in inputs]
    if unknown:
        raise BrokenRowError(f"the instruction has the placeholder {quoted(unknown[0])}, which inputs lacks")
    if "question" not in placeholders:
        raise BrokenRowError("the instruction has no {question} placeholder")


def _group_value(value: Any) -> str:
    if isinstance(value, dict | list):
        try:
            return canonical_json(value)
        except TypeError:
            return str(value)
    text = scalar_text(value, "meta").strip()
    return text.lower() if text.lower() in ("true", "false") else text
