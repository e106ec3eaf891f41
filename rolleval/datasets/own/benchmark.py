"""The benchmark of a user's own set, and the subjects that its files stand for.

Its rows may have several keys, or a prompt of their own as MERA's do.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from string import ascii_uppercase
from typing import Any

from rolleval.datasets.benchmark import BrokenRowError, RawRow, Row
from rolleval.datasets.fields import fold, scalar_text
from rolleval.datasets.mera import instruction_text
from rolleval.datasets.multiple_choice import OneFile, PlainChoice
from rolleval.text import excerpt, filled, placeholders

log = logging.getLogger(__name__)

_SEVERAL = "has_several_keys"
"""If any row has several keys, all have this among their inputs, so that no prompt gives the number away."""
_SEVERAL_TEMPLATE = (
    "Answer this multiple choice question. One or more options are right. End your response with a line of the form "
    "'ANSWER: [LETTERS]', where [LETTERS] are all the right ones of {letters}, parted by commas."
    "\n\n{question}\n\n{options}"
)

SUBJECT = "subject"
ALL_SUBJECTS = "all"

_SPLITS = {"test": 0, "val": 2, "valid": 2, "validation": 2, "dev": 3, "train": 4, "shots": 5}
"""The files of the split with the lowest number are scored. Those that name no split have a 1."""
_NO_SPLIT = 1
_FOR_SHOTS = ("shots", "dev", "train", "validation")
"""The first of these splits that is not scored gives the shots."""
_FILLERS = ("data", "auxiliary", "default")
_NO_SUBJECT = {*_SPLITS, *_FILLERS, "task", "questions"}
"""A name that has only these words says nothing about its rows."""


@dataclass(frozen=True, kw_only=True)
class _Subjects(OneFile):
    description = "one file of rows, or a folder with a file for each subject"

    def files_by_subject(self, root: str, paths: Sequence[str]) -> dict[str, list[str]]:
        return files_by_subject(root, paths)


@dataclass(frozen=True, kw_only=True)
class OwnSet(PlainChoice):
    def required_fields(self, subset: str) -> tuple[str, ...]:
        return ()

    def read_row(self, subset: str, raw: RawRow, position: int, prompts: Sequence[str]) -> Row:
        raise NotImplementedError("`OwnReading` reads these rows, since one cannot be read without the others")

    def takes_several(self, row: Row) -> bool:
        return _SEVERAL in row.inputs

    def read_target(self, row: Row, value: Any) -> str | None:
        if not self.takes_several(row):
            return super().read_target(row, value)
        texts = value if isinstance(value, list) else re.findall(r"\w", scalar_text(value, "the key"))
        letters = {PlainChoice.read_target(self, row, text) for text in texts}
        return "; ".join(letter for letter in row.letters if letter in letters) or None

    def prompt(self, subset: str, row: Row) -> str:
        if not row.instruction:
            return super().prompt(subset, row)
        # A template names an option by its position, whatever the row's labels are.
        options = {
            f"option_{name}": row.inputs[label] for name, label in zip(ascii_uppercase, row.letters, strict=False)
        }
        return filled(row.instruction, {**self.fields(row), **row.inputs, **options})

    def letter_prompt(self, subset: str, row: Row) -> str:
        return self.prompt(subset, row) if row.instruction else super().letter_prompt(subset, row)


@cache
def own_set(name: str) -> OwnSet:
    layout = _Subjects(subset=name, repo=None)
    title = "Your own set"
    return OwnSet(name=name, title=title, summary=title, family=f"own.{name}", layout=layout, judge_scale=(0, 1))


def cyrillic_labels(instruction: str) -> str:
    return "АБВГДЕЁЖЗИК" if "Ё" in instruction else "АБВГДЕЖЗИК"


def with_several_keys(row: Row, target: str | None) -> Row:
    return row._replace(instruction=_SEVERAL_TEMPLATE, inputs=row.inputs | {_SEVERAL: "yes"}, target=target)


def with_own_instruction(row: Row, raw: RawRow, option_columns: Sequence[str], prompts: Sequence[str]) -> Row:
    """Give a row the prompt that its file has, and the labels that this prompt gives the options."""
    template = instruction_text(scalar_text(raw["instruction"], "instruction"), prompts)
    fields = [name.removeprefix("inputs.") for name in option_columns]
    if not fields or f"{{{fields[0]}}}" not in template:
        # The instruction does not list the options, so it can only stand before the usual prompt.
        return row._replace(inputs=row.inputs | {"question": f"{template}\n\n{row.inputs['question']}"})
    before = re.search(r"(?<!\w)([A1А])[.):]?\s*" + re.escape(f"{{{fields[0]}}}"), template)
    if before:
        first = before[1]
    elif fields[0].endswith("1"):
        first = "1"
    else:
        first = "A"
    series = {"A": ascii_uppercase, "А": cyrillic_labels(template), "1": "123456789"}[first]
    if len(fields) > len(series):
        raise BrokenRowError(f"the row has more options than there are labels from {first} on")
    labels = dict(zip(row.letters, series, strict=False))
    inputs = {labels.get(name, name): text for name, text in row.inputs.items()}
    for name in placeholders(template):
        if name in fields:
            continue
        if f"inputs.{name}" not in raw:
            raise BrokenRowError(f"the instruction has the placeholder {{{name}}}, which inputs lacks")
        inputs[name] = scalar_text(raw[f"inputs.{name}"], name)
    for field, label in zip(fields, series, strict=False):
        template = template.replace(f"{{{field}}}", f"{{option_{ascii_uppercase[series.index(label)]}}}")
    target = row.target and "; ".join(labels[letter] for letter in row.target.split("; "))
    return row._replace(instruction=template, inputs=inputs, letters="".join(labels.values()), target=target)


def files_by_subject(root: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """Group the files of the best split there is. Where a folder `all` repeats the other subjects, it alone counts."""
    best = _best_rank(paths)
    subjects = _scored_files(paths)
    if best > _NO_SPLIT:
        log.warning("%s has no test split, so %s and its like are taken.", root, min(subjects.values())[0])
    folders = {PurePosixPath(files[0]).parent for files in subjects.values()}
    beside = (path for path in map(PurePosixPath, paths) if path.parent in folders and _rank(path) != best)
    strays = [str(path) for path in beside if subject_of(path) not in ("", *subjects)]
    if strays and "" not in subjects:
        log.warning(
            "Left out %s in %s, as the name is not of the split that is scored. To score a file, rename it.",
            excerpt(", ".join(strays), 200),
            root,
        )
    return subjects


def shot_files(scored_among: Sequence[str], paths: Sequence[str], *, may_be_shared: bool) -> dict[str, list[str]]:
    """Group the `paths` that hold shots for the files that are scored out of `scored_among`.

    With `may_be_shared`, a file that names no subject, such as `train.csv`, serves all subjects if none has its own.
    """
    scored = _scored_files(scored_among)
    ranks = [_SPLITS[split] for split in _FOR_SHOTS if _SPLITS[split] > _best_rank(scored_among)]
    splits = [_files_of_rank(paths, rank) for rank in ranks]
    for subjects in splits:
        own = {subject: files for subject, files in subjects.items() if subject in scored}
        if own:
            return own
    for subjects in splits:
        if may_be_shared and "" in subjects:
            return {"": subjects[""]}
    # WinoGrande has `dev.jsonl` beside several sizes of one split, such as `train_xl.jsonl`.
    folders = {PurePosixPath(path).parent for path in scored.get("", ())}
    for subjects in splits:
        for files in subjects.values():
            first = PurePosixPath(files[0])
            if first.parent in folders and is_a_split(fold(first.stem).partition("_")[0]):
                return {"": files}
    return {}


def names_a_split(name: str) -> bool:
    return any(word in _SPLITS for word in fold(name).split("_"))


def is_a_split(name: str) -> bool:
    return fold(name) in _SPLITS


def subject_of(path: PurePosixPath) -> str:
    """Return the last name in a path that is more than a split or a piece's number: `law` in `test/law_test.csv`."""
    names = (_stem_without_number(path), *map(fold, path.parts[-2::-1]))
    return next(filter(None, map(_subject_in, names)), "")


def _stem_without_number(path: PurePosixPath) -> str:
    return re.sub(r"(^|_)\d+(_of_\d+\w*)?$", "", fold(path.stem))


def _subject_in(name: str) -> str:
    """Take only the last split out of a name, since `web_dev_test` and `data_science_test` name whole subjects."""
    words = name.split("_")
    if _NO_SUBJECT.issuperset(words):
        return ""
    splits = [place for place, word in enumerate(words) if word in _SPLITS]
    if splits:
        del words[splits[-1]]
    while words[-1] in _FILLERS:
        words.pop()
    return "_".join(words)


def _scored_files(paths: Sequence[str]) -> dict[str, list[str]]:
    subjects = _files_of_rank(paths, _best_rank(paths))
    return {ALL_SUBJECTS: subjects[ALL_SUBJECTS]} if ALL_SUBJECTS in subjects else subjects


def _files_of_rank(paths: Sequence[str], rank: int) -> dict[str, list[str]]:
    subjects = defaultdict(list)
    for path in paths:
        if _rank(PurePosixPath(path)) == rank:
            subjects[subject_of(PurePosixPath(path))].append(path)
    return dict(sorted(subjects.items()))


def _best_rank(paths: Sequence[str]) -> int:
    return min((_rank(PurePosixPath(path)) for path in paths), default=0)


def _rank(path: PurePosixPath) -> int:
    words = _stem_without_number(path).split("_")
    # `web_dev_test` is of the split test, but `train_without_test` is not.
    if words[-1] in _SPLITS and words[0] not in _SPLITS:
        words = words[-1:]
    words += [fold(part).removeprefix("auxiliary_") for part in path.parts[:-1]]
    return max((_SPLITS[word] for word in words if word in _SPLITS), default=_NO_SPLIT)
