"""lm-evaluation-harness's tasks for ARC and MMLU, as protocols for a user's own set. They follow its release 0.4.13."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from random import Random

from rolleval.datasets.benchmark import Benchmark, OptionTexts, Row
from rolleval.datasets.own.benchmark import SUBJECT, OwnSet, names_a_split, subject_of
from rolleval.store.manifest import LmEvalTask, PinnedSubset, Protocol

LIKE_ARC = Protocol(name="lm-eval", lm_eval_task="arc", defaults={"method": "text"})
LIKE_MMLU = Protocol(name="lm-eval-mmlu", lm_eval_task="mmlu", defaults={"method": "text"})

_DEFAULT_SEED = 1234


def lm_eval_task_of(benchmark: Benchmark, protocol: Protocol) -> LmEvalTask | None:
    """Return the task whose prompts a benchmark gets. Only a user's own set gets any."""
    return protocol.lm_eval_task if isinstance(benchmark, OwnSet) else None


def lm_eval_texts(task: LmEvalTask, row: Row) -> OptionTexts:
    """Write a row as the task does, which leaves the white space around an option in place."""
    question = row.inputs["question"]
    options = tuple(row.inputs[letter] for letter in row.letters)
    if task == "arc":
        return OptionTexts(f"Question: {question}\nAnswer:", options, "characters")
    listed = [f"{letter}. {option}" for letter, option in zip(row.letters, options, strict=True)]
    return OptionTexts("\n".join([question.strip(), *listed, "Answer:"]), tuple(row.letters), "none")


def mmlu_heading(row: Row, subset: PinnedSubset) -> str | None:
    """Write the sentence that opens a prompt of MMLU, if the row's subject is known."""
    subject = row.meta.get(SUBJECT) or row.meta.get(subset.subject_group or SUBJECT)
    path = PurePosixPath(subset.origin)
    if not subject and names_a_split(path.stem):
        # A single file, such as anatomy_test.csv, gives its rows no group.
        subject = subject_of(PurePosixPath(path.name))
    if not subject:
        return None
    return f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}."


def drawn_shots(
    rows: Iterable[Row], pool: Iterable[Row], group: str | None, count: int, seed: int
) -> list[Sequence[Row]]:
    """Draw the shots of each of `rows`, which must be a subset's from the first on.

    lm-eval goes through a task's rows with one generator, so a row's shots depend on its position. With a `group`,
    each subject is a task. The seed 0 stands for lm-eval's default.
    """

    def subject(row: Row) -> str:
        return row.meta.get(group, "") if group else ""

    pools: dict[str, list[Row]] = defaultdict(list)
    for shot in pool:
        if shot.target:
            pools[subject(shot)].append(shot)
    generators = {name: Random(seed or _DEFAULT_SEED) for name in pools}
    return [generators[subject(row)].sample(pools[subject(row)], count) for row in rows]
