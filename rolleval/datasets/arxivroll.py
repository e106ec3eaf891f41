"""ArxivRollBench: four-option questions cut from recent arXiv papers, and the known faults in their targets.

A subset is named `<release>_<domain>_<task>`, such as `2024b_cs_s`.
"""

import re
from calendar import monthrange
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import MINYEAR, date
from functools import cache, lru_cache
from itertools import chain, product, zip_longest
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from rolleval.datasets.benchmark import (
    DATE,
    PAPER,
    Benchmark,
    BrokenRowError,
    KnownFaults,
    Layout,
    OptionTexts,
    RawRow,
    Row,
)
from rolleval.datasets.fields import fold, quoted, required_day, required_text, scalar_text
from rolleval.datasets.seeded import number_from, shuffled
from rolleval.store.manifest import Protocol, TaskRules

LETTERS = "ABCD"
TASK_NAMES = {"s": "sequencing", "c": "cloze", "p": "prediction"}
ORDERS = ("ABC", "ACB", "BAC", "BCA", "CAB", "CBA")
RELEASE = r"\d{4}(?:[a-z]|m0[1-9]|m1[0-2])"
"""A published release is a year and a letter, and one that a roll builds is a year and a month."""
GENERATOR = "rolleval/"
"""The field `generator` of a home-built row begins with this."""
SOUND_KEYS = "sound_keys"
"""The field by which a row declares that its target is the true order."""

_PASSAGE_FIELDS = {"s": ("shuffled_text",), "c": ("text_with_holes", "text_candidates"), "p": ("context",)}

# These prompts are the benchmark's definition, to the byte.
_FORMAT = (
    "Answer the following ArxivRollBench multiple choice question. The entire content of your response "
    "should be of the following format: 'ANSWER: [LETTER]' (without quotes) where [LETTER] is one of A,B,C,D."
)
_SELECT = "Select the option that correctly completes the sequencing or cloze task."
_QUESTIONS = {
    "s": _SELECT + "\n\n{shuffled_text}",
    "c": _SELECT + "\n\n{text_with_holes}\n\n{text_candidates}",
    "p": "Given the context, select the text that is the next sequence.\n\nContext:\n{context}",
}
_OPTIONS = "A) {A}\nB) {B}\nC) {C}\nD) {D}"
_PROMPTS = {task: f"{_FORMAT}\n\n{question}\n\n{_OPTIONS}" for task, question in _QUESTIONS.items()}
_LETTER_FORMAT = (
    "Answer the following ArxivRollBench multiple choice question. The entire content of your response "
    "should be one letter, which is one of A,B,C,D."
)

EVALSCOPE = Protocol(name="evalscope", tasks={"c": TaskRules(template=_PROMPTS["s"].replace("{shuffled_text}", ""))})
"""EvalScope asks cloze rows with the sequencing prompt, and so without their passage."""

_OWNER = "liangzid"
# The known releases and domains are used where a hub or its mirror cannot list the owner's repositories.
_KNOWN_RELEASES = ("2024b", "2025a", "2026a")
_KNOWN_DOMAINS = ("cs", "q_fin", "math", "physics", "stat", "q_bio", "econ", "eess")
# The authors give these windows in the README of github.com/liangzid/ArxivRoll.
_PAPER_WINDOWS = {
    "2024b": (date(2024, 4, 1), date(2024, 9, 30)),
    "2025a": (date(2025, 1, 1), date(2025, 6, 30)),
    "2026a": (date(2025, 9, 1), date(2026, 4, 30)),
}
_SUBSET = re.compile(f"({RELEASE})" + r"_([a-z][a-z_]{0,40})_([scp])(_50)?(?:_train)?(?:_\d+_of_\d+\w*)?")
_REPO = re.compile(r"robench(\d{4}[a-z])_(?:test_all_category|all)_set([a-z_]{1,40})scp_([scp])(_50)?$")
_OTHER_SPLIT = re.compile(r"(test|validation|dev)(_.*)?")

# Each of the other four orders is its own inverse.
_INVERSES = {"BCA": "CAB", "CAB": "BCA"}
_SUBSTITUTE_DRAWS = 16

_PIECES = re.compile(r"(.*?)\*\*A\*\*:(.*?)\*\*B\*\*:(.*?)\*\*C\*\*:(.*)", re.DOTALL)
# The benchmark spells its mask so.
_MASK = "<|MaskedSetence|>"


class _Faults(KnownFaults):
    def true_option(self, subset: str, row: Row) -> str:
        # The authors' generator gives a sequencing row the inverse of its true order as target. Cloze targets are true.
        target_text = row.inputs[row.target or ""].strip()
        return (
            _INVERSES.get(target_text, target_text) if subset[-1] == "s" and SOUND_KEYS not in row.meta else target_text
        )

    def inverse_of(self, option: str) -> str | None:
        return _INVERSES.get(option)

    def is_unanswerable(self, subset: str, protocol: Protocol) -> bool:
        return subset[-1] == "c" and protocol.name == EVALSCOPE.name

    def repaired(self, subset: str, rows: Sequence[tuple[Row, str]], index: int) -> Row:
        row, row_hash = rows[index]
        truth = self.true_option(subset, row)
        if subset[-1] == "p":
            return _with_distinct_passages(row, row_hash, truth, rows)
        return _with_sound_orders(row, row_hash, truth)


@dataclass(frozen=True, kw_only=True)
class ArxivRoll(Benchmark):
    tasks = TASK_NAMES
    faults = _Faults()
    has_row_ids = False
    may_have_cross_references = False

    def required_fields(self, subset: str) -> tuple[str, ...]:
        return (*_PASSAGE_FIELDS[subset[-1]], *LETTERS, "label")

    def read_row(self, subset: str, raw: RawRow, position: int, prompts: Sequence[str]) -> Row:
        inputs = {name: required_text(raw, name) for name in self.required_fields(subset)}
        target = _letter_of(inputs.pop("label"))
        if subset[-1] != "p":
            inputs |= {letter: _tidy_order(inputs[letter]) for letter in LETTERS}
        is_sound = scalar_text(raw.get(SOUND_KEYS), SOUND_KEYS).strip().lower() in ("true", "1", "yes")
        meta = {SOUND_KEYS: "true"} if is_sound else {}
        if self.is_home_built or str(raw.get("generator")).startswith(GENERATOR):
            meta |= {PAPER: required_text(raw, PAPER).strip(), DATE: str(required_day(raw, DATE))}
        return Row(position, None, inputs, LETTERS, target, meta)

    def prompt(self, subset: str, row: Row) -> str:
        return _PROMPTS[subset[-1]].format_map(row.inputs)

    def letter_prompt(self, subset: str, row: Row) -> str:
        return _LETTER_FORMAT + self.prompt(subset, row).removeprefix(_FORMAT)

    def option_texts(self, subset: str, row: Row) -> OptionTexts | None:
        inputs = row.inputs
        options = [row.inputs[letter] for letter in row.letters]
        if subset[-1] == "p":
            # The options are unrelated passages, and the one that is easiest to predict anywhere must not win by that.
            texts = tuple(map(as_sentences, options))
            return OptionTexts(as_sentences(inputs["context"]), texts, "unconditional")
        if subset[-1] == "s":
            rebuilt = fill_holes(inputs["shuffled_text"], options)
        else:
            rebuilt = fill_holes(inputs["text_candidates"], options, inputs["text_with_holes"])
        return OptionTexts("", tuple(rebuilt), "none") if rebuilt else None

    def groups(self, subset: str, row: Row) -> dict[str, str]:
        if not self.is_home_built:
            return _groups_of(subset)
        return {**_groups_of(subset), "month": row.meta[DATE][:7], PAPER: row.meta[PAPER], DATE: row.meta[DATE]}

    def subset_groups(self, subset: str) -> dict[str, str]:
        return _groups_of(subset)

    def task_of(self, subset: str) -> str:
        return subset[-1]

    def is_home_built_row(self, row: Row) -> bool:
        return PAPER in row.meta

    def warnings(self, subsets: Sequence[str], protocol: Protocol) -> Iterator[str]:
        if self.is_home_built:
            yield f"{self.name} is home-built. Its scores do not compare with those on the published releases."
        if any(self.faults.is_unanswerable(subset, protocol) for subset in subsets):
            yield "Cloze prompts have no passage, as in EvalScope, so their score is a guess. Use it only to compare."


@dataclass(frozen=True, kw_only=True)
class _Layout(Layout):
    compact: bool = False

    splits = ("train",)
    has_subsets = True
    description = "files named after their subset, such as 2024b_cs_s.jsonl, or a hub download of this dataset"

    def huggingface_repos(self, listed: Sequence[str] | None) -> dict[str, str]:
        return repos_by_subset(listed, compact=self.compact) if self.huggingface_owner else {}

    def published_subsets(self) -> Sequence[str]:
        return list(self.huggingface_repos(None))

    def subset_of(self, path: PurePosixPath, split: str) -> str | None:
        if _OTHER_SPLIT.fullmatch(fold(path.stem)):
            return None
        # The nearest name on the path that is a subset's or a repository's decides.
        for name in (path.stem, *reversed(path.parent.parts)):
            match = _REPO.search(fold(name))
            if match:
                return _subset_in(match) if bool(match[4]) == self.compact else None
            match = _SUBSET.fullmatch(fold(name))
            if match:
                return None if match[4] and not self.compact else _subset_in(match)
        return None


COMPACT = ArxivRoll(
    name="arxivrollbench",
    title="ArxivRollBench, compact",
    family="arxivrollbench",
    summary="ArxivRollBench's compact sets: at most 50 rows a subset.",
    layout=_Layout(huggingface_owner=_OWNER, modelscope_repo=f"{_OWNER}/arxivrollbench", compact=True),
)
FULL = ArxivRoll(
    name="arxivrollbench_full",
    title="ArxivRollBench, full",
    family="arxivrollbench",
    summary="Sequencing, cloze and prediction questions from recent arXiv papers.",
    layout=_Layout(huggingface_owner=_OWNER, modelscope_repo=f"{_OWNER}/arxivrollbench-full"),
)
HOME_BUILT = ArxivRoll(
    name="arxivrollbench_homebuilt",
    title="Home-built snapshot, not a published release",
    family="arxivrollbench_homebuilt",
    summary="What `rolleval snapshot build` has cut from papers of your choice.",
    layout=_Layout(),
    is_home_built=True,
)


def split_subset(subset: str) -> tuple[str, str, str]:
    """Return a subset's release, domain and task."""
    release, _, rest = subset.partition("_")
    return release, rest[:-2], rest[-1]


class ReleaseDates(NamedTuple):
    """The first and the last day of a release's papers. Its rows became public later."""

    first: date
    last: date
    is_assumed: bool = False
    """The authors have not said, so the days are a wide guess from the release's name."""

    def side_of(self, cutoff: date) -> Literal["before", "across", "after"]:
        """Place the papers against the end of a model's training data. Only those after it are known to be unseen."""
        if self.last <= cutoff:
            return "before"
        return "after" if self.first > cutoff else "across"


def release_dates(release: str) -> ReleaseDates:
    if release in _PAPER_WINDOWS:
        return ReleaseDates(*_PAPER_WINDOWS[release])
    # The sample's release is named for the year 0, which no calendar has.
    year = max(int(release[:4]), MINYEAR + 1)
    if release[5:]:
        month = int(release[5:])
        return ReleaseDates(date(year, month, 1), date(year, month, monthrange(year, month)[1]))
    # A year's first release may reach back into the year before, as 2026a does.
    first = date(year - 1, 7, 1) if release.endswith("a") else date(year, 1, 1)
    return ReleaseDates(first, date(year, 12, 31), is_assumed=True)


def repo_of(subset: str, *, compact: bool) -> str:
    release, domain, task = split_subset(subset)
    scope = "all" if release == "2024b" else "test_all_category"
    return f"{_OWNER}/robench{release}_{scope}_set{domain.replace('_', '-')}SCP-{task}{'-50' if compact else ''}"


def repos_by_subset(listed: Sequence[str] | None, *, compact: bool) -> dict[str, str]:
    if listed is None:
        subsets = map("_".join, product(_KNOWN_RELEASES, _KNOWN_DOMAINS, TASK_NAMES))
        return {subset: repo_of(subset, compact=compact) for subset in subsets}
    repos: dict[str, str] = {}
    for repo in listed:
        match = _REPO.match(fold(repo.partition("/")[2]))
        if match and bool(match[4]) == compact:
            subset = _subset_in(match)
            # The owner also keeps drafts under similar names, so only a new release may use either pattern.
            if repo == repo_of(subset, compact=compact):
                repos[subset] = repo
            elif match[1] not in _KNOWN_RELEASES:
                repos.setdefault(subset, repo)
    return repos


def _subset_in(match: re.Match[str]) -> str:
    domain = re.sub(r"^q(fin|bio)$", r"q_\1", match[2])
    return f"{match[1]}_{domain}_{match[3]}"


@cache
def _groups_of(subset: str) -> dict[str, str]:
    release, domain, task = split_subset(subset)
    return {"subset": subset, "release": release, "domain": domain, "task": task, "release_task": f"{release}_{task}"}


def _tidy_order(option: str) -> str:
    order = option.strip().upper()
    return order if order in ORDERS else option


@lru_cache(maxsize=64)
def _letter_of(label: str) -> str:
    # A bare digit is refused, since it could count from 0 or from 1.
    match = re.fullmatch(r"selection_?([1-4])|([a-d])", fold(label[:100]))
    if not match:
        raise BrokenRowError(f"the label {quoted(label)} is not one of Selection 1 to 4, or A to D")
    return LETTERS[int(match[1]) - 1] if match[1] else match[2].upper()


def _with_sound_orders(row: Row, row_hash: str, truth: str) -> Row:
    """Offer four different orders, among them the true one as the target."""
    is_sound = SOUND_KEYS in row.meta and len({row.inputs[letter] for letter in row.letters}) == len(row.letters)
    if is_sound or truth not in ORDERS:
        return row
    options = shuffled((order for order in ORDERS if order != truth), row_hash)[: len(row.letters) - 1]
    index = number_from(f"{row_hash} key", len(row.letters))
    options.insert(index, truth)
    inputs = row.inputs | dict(zip(row.letters, options, strict=True))
    return row._replace(inputs=inputs, target=row.letters[index], meta={**row.meta, SOUND_KEYS: "true"})


def _with_distinct_passages(row: Row, row_hash: str, truth: str, rows: Sequence[tuple[Row, str]]) -> Row:
    """Replace each wrong option that repeats another option or the context."""
    inputs = dict(row.inputs)
    seen = {inputs["context"].strip(), truth}
    for letter in row.letters.replace(row.target or "", ""):
        if inputs[letter].strip() in seen:
            inputs[letter] = _substitute(inputs[letter], list(inputs.values()), rows, f"{row_hash} {letter}")
        seen.add(inputs[letter].strip())
    return row._replace(inputs=inputs)


def _substitute(passage: str, taken: list[str], rows: Sequence[tuple[Row, str]], seed: str) -> str:
    """Find another row's option of about the passage's length or, failing that, shuffle the passage's words."""
    texts = [text.strip() for text in taken]
    drawn = (rows[number_from(f"{seed} {draw}", len(rows))][0] for draw in range(_SUBSTITUTE_DRAWS))
    candidates = (other.inputs[other.letters[draw % len(other.letters)]].strip() for draw, other in enumerate(drawn))
    # A passage that overlaps the right one could be right too.
    free = [other for other in candidates if not any(other in text or text in other for text in texts)]
    if free:
        return min(free, key=lambda other: abs(len(other) - len(passage)))
    disordered = " ".join(shuffled(passage.split(), seed))
    while disordered in texts:
        disordered += " …"
    return disordered


def plain_text(text: str) -> str:
    return " ".join(text.split())


def as_sentences(text: str) -> str:
    """Turn a piece of a passage back into running text, for `--method text`.

    The authors' pieces lack their last full stop, except the one that ends the passage, and the one that opens it may
    keep its line break. Either would give the order away, so every piece gets single spaces and exactly one full stop.
    """
    return plain_text(text).rstrip(" .,;:!?…") + "."


def fill_holes(marked_pieces: str, orders: Sequence[str], text_with_holes: str = _MASK * 3) -> list[str] | None:
    """Put three pieces into the holes of a text, once for each order. Returns None if they do not fit."""
    match = _PIECES.fullmatch(marked_pieces)
    around = text_with_holes.split(_MASK)
    if not match or len(around) != 4 or any(sorted(order) != ["A", "B", "C"] for order in orders):
        return None
    pieces = dict(zip("ABC", map(as_sentences, match.groups()[1:]), strict=True))
    around[0] = f"{match[1]} {around[0]}"
    # A full stop that follows a hole belongs to the piece, which has its own by now.
    around[1:] = [re.sub(r"\A\s*\.+(?=\s|\Z)", "", text) for text in around[1:]]
    return [
        plain_text(" ".join(chain(*zip_longest(around, [pieces[name] for name in order], fillvalue=""))))
        for order in orders
    ]
