"""Find what two runs' protocols have really changed on the rows that the runs share."""

from typing import NamedTuple

import pyarrow as pa

from rolleval.analysis.audit import scored_shards
from rolleval.analysis.pairing import Pairs, different_protocols
from rolleval.datasets.benchmark import Benchmark, Row
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.wording import option_texts
from rolleval.errors import NotComparableError
from rolleval.pipeline.prepare import check_definitions
from rolleval.results import Record
from rolleval.runs.prompts import Prompts
from rolleval.runs.run import Run
from rolleval.store.manifest import digest_of
from rolleval.store.run_tables import slots_of


class ProtocolChange(Record):
    other_prompts: int
    """The number of shared rows that were sent other messages."""
    other_reading: bool
    """Replies were read, or options weighed, by other rules."""


class _Asked(NamedTuple):
    """Digests of what one row was asked, and of how its answer was found."""

    row: str
    messages: str
    reading: str


def protocol_change(name: str, baseline: Run, candidate: Run, pairs: Pairs) -> ProtocolChange:
    """Compare what two runs asked on one benchmark, whatever their protocols are called.

    Raises if the rows had other options, or if two models were asked in two ways, so that a difference could be due
    to either.
    """
    before = _asked(baseline, name)
    after = _asked(candidate, name)
    shared = [(before[slot], after[slot]) for slot in pairs.baseline.slot[pairs.before].tolist()]
    protocols = different_protocols(baseline.result.protocol, candidate.result.protocol)
    other_rows = sum(first.row != second.row for first, second in shared)
    if other_rows:
        reason = f"{protocols}, under which {other_rows:,} of the rows of {name} have other options or keys"
        raise NotComparableError(baseline.id, candidate.id, reason)
    change = ProtocolChange(
        other_prompts=sum(first.messages != second.messages for first, second in shared),
        other_reading=any(first.reading != second.reading for first, second in shared),
    )
    if (change.other_prompts or change.other_reading) and not is_one_model(baseline, candidate):
        how = "differ in their prompts" if change.other_prompts else "find the answers by other rules"
        reason = (
            f"{protocols}, which {how} on {name}, and their models differ too. Compare two models under one "
            "protocol, or one model under two"
        )
        raise NotComparableError(baseline.id, candidate.id, reason)
    return change


def is_one_model(first: Run, second: Run) -> bool:
    return first.manifest.model.folder == second.manifest.model.folder or first.result.model == second.result.model


def _asked(run: Run, name: str) -> dict[int, _Asked]:
    """Rebuild the plain prompt of each of a run's rows, and return what it was by the row's slot."""
    check_definitions(run.manifest)
    benchmark = benchmark_named(name)
    prompts = Prompts(run)
    asked = {}
    for shard in scored_shards(run, name):
        if not shard.is_plain:
            continue
        loaded = prompts.load(shard)
        positions = pa.chunked_array([[shard.position(prompt.index) for prompt in loaded]], pa.int64())
        for slot, prompt in zip(slots_of(shard.subset, positions).tolist(), loaded, strict=True):
            reading = _reading(run, benchmark, shard.subset, prompt.row)
            asked[slot] = _Asked(digest_of(prompt.row.inputs), digest_of(prompt.messages), reading)
    return asked


def _reading(run: Run, benchmark: Benchmark, subset: str, row: Row) -> str:
    protocol = run.manifest.protocol
    if run.result.method == "text":
        texts = option_texts(benchmark, subset, protocol, row)
        return texts.normalisation if texts else ""
    rules = protocol.rules_for(benchmark.task_of(subset))
    if run.result.method == "generate" and rules.answer_pattern:
        return digest_of([rules.answer_pattern, protocol.takes_last_match, protocol.is_case_sensitive])
    return ""
