"""Find and number the prompts that a MERA set spreads over its rows, which it calls instructions."""

from collections.abc import Sequence

from rolleval.advice import option_name
from rolleval.datasets.benchmark import Benchmark, BrokenRowError, Row
from rolleval.datasets.mera import PUBLISHED_PROMPTS, Mera, check_instruction
from rolleval.datasets.pinning import PROMPTS_FILE, pinned_rows
from rolleval.errors import InputError
from rolleval.results import Method
from rolleval.store.files import Store
from rolleval.store.manifest import PinnedSubset, Protocol
from rolleval.text import excerpt

HOW_TO_LIST_PROMPTS = f"MERA's {PROMPTS_FILE} lists all {PUBLISHED_PROMPTS}: put it beside the file of rows."

_MOST_INSTRUCTIONS = 20
_LABEL_CHARS = 26


def sends_instructions(benchmark: Benchmark, protocol: Protocol, method: Method) -> bool:
    """Tell whether a run asks a benchmark's rows under MERA's instructions."""
    if not isinstance(benchmark, Mera) or method == "text":
        return False
    # A MERA set has one subset, which is named like the set.
    return not protocol.rules_for(benchmark.task_of(benchmark.name)).template


def instructions_of(store: Store, benchmark: Benchmark, subset: PinnedSubset) -> tuple[str, ...]:
    """List a subset's instructions in the order of their numbers, which is the same under any `--limit`.

    They are those of the `dataset_meta.json` beside its file, if the rows have no others. Otherwise they are the
    rows' own, in the order in which they first occur.
    """
    of_rows = dict.fromkeys(row.instruction or "" for row in pinned_rows(store, benchmark.name, subset))
    listed = dict.fromkeys(subset.listed_prompts)
    return tuple(listed if of_rows.keys() <= listed.keys() else of_rows)


def instructions_to_ask(store: Store, benchmark: Benchmark, subset: PinnedSubset) -> tuple[str, ...]:
    """List the instructions for `--all-prompts`, and check that each fits every row."""
    instructions = instructions_of(store, benchmark, subset)
    option = option_name("all_prompts")
    if len(instructions) == 1:
        raise InputError(f"{option} finds only one prompt in the rows of {benchmark.name}. {HOW_TO_LIST_PROMPTS}")
    if len(instructions) > _MOST_INSTRUCTIONS:
        raise InputError(
            f"{option} takes at most {_MOST_INSTRUCTIONS} prompts, and {subset.origin} has {len(instructions):,}"
        )
    for row in pinned_rows(store, benchmark.name, subset):
        for number, instruction in enumerate(instructions, 1):
            try:
                check_instruction(instruction, row.inputs)
            except BrokenRowError as error:
                raise InputError(
                    f"{option} cannot ask row {row.row_id} of {subset.origin} under prompt {number}: {error}"
                ) from None
    return instructions


def reworded(row: Row, instructions: Sequence[str], steps: int) -> Row:
    """Give a row the instruction that comes some steps after its own. The first follows the last."""
    position = instructions.index(row.instruction) + steps
    return row._replace(instruction=instructions[position % len(instructions)])


def labels_of(instructions: Sequence[str]) -> dict[str, str]:
    """Label each instruction by its number and its first words."""
    return {text: f"{number}. {excerpt(text, _LABEL_CHARS)}" for number, text in enumerate(instructions, 1)}
