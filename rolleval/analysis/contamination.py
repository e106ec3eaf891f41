"""`rolleval contamination`: count what the three tests need from stored samples, and put their findings together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, lru_cache
from math import fsum
from typing import NamedTuple

import orjson

from rolleval.advice import how_to_finish
from rolleval.analysis.audit import scored_shards
from rolleval.analysis.contamination_advice import Adviser, NotRun, is_above_chance
from rolleval.analysis.contamination_tests import (
    GapFinding,
    OrderFinding,
    Outcome,
    Releases,
    Rotations,
    Verdict,
    find_order_effects,
    find_release_gaps,
    verdict_of,
)
from rolleval.analysis.pairing import check_comparable
from rolleval.datasets.arxivroll import ArxivRoll
from rolleval.datasets.benchmark import PAPER, rotated
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import InputError
from rolleval.results import SUBJECT, BenchmarkResult, Finding, KeyFinding, Metric, Record
from rolleval.runs.prompts import Prompts
from rolleval.runs.run import Run
from rolleval.scoring.memorised_keys import KeyTally, Pick, find_memorised_keys, shows_marked_rows
from rolleval.scoring.metrics import side_of_cutoff
from rolleval.scoring.statistics import pooled
from rolleval.store.manifest import SelectedBenchmark
from rolleval.store.run_tables import sample_tables

_OF_A_SHARD = ("benchmark", "subset", "repeat", "rewording")
_OF_A_SAMPLE = ("place", "row_hash", "groups", "target", "answer", "status")
_WITHOUT_A_REPLY = ("failed", "rejected")


class CleanScore(Record):
    """The score on the releases that no test has flagged."""

    releases: list[str]
    """It is empty for a set without releases."""
    rows: int
    acc: Metric


class BenchmarkContamination(Record):
    verdict: Verdict
    run_id: str
    """The run that has this benchmark. A card may have made several of one model."""
    acc: Metric | None
    clean: CleanScore | None
    """It is None if every row is flagged, if nothing could be tested, or if the run has no score."""
    memorised_keys: list[KeyFinding]
    release_gaps: list[GapFinding]
    option_order: list[OrderFinding]
    not_run: list[NotRun]


class Contamination(Record):
    verdict: Verdict
    run_id: str
    model: str
    name: str | None
    reference: str | None
    """The id of the reference's run."""
    cutoff: date | None
    benchmarks: dict[str, BenchmarkContamination]
    warnings: list[str]


class _Answer(NamedTuple):
    key: str | None
    letters: str | None
    has_reply: bool

    @property
    def is_right(self) -> bool:
        return self.letters == self.key


# Equal answers share one object, since a rotated run has a million of them.
_shared_answer = cache(_Answer)


class _AskedRow(NamedTuple):
    row_hash: str
    groups: Mapping[str, str]
    answers: list[_Answer]
    """The first answer in the published order, and then the first under each rotation."""


_Rows = dict[tuple[str, int], _AskedRow]
"""A benchmark's rows that have a key, by their subset and their position in it."""


@dataclass(frozen=True)
class _Examined:
    """A model's runs with their rows, and the findings of the two tests that need no other. All are by benchmark."""

    runs: dict[str, Run]
    rows: dict[str, _Rows]
    keys: dict[str, list[KeyFinding]]
    orders: dict[str, list[OrderFinding]]


def find_contamination(runs: Sequence[Run], references: Sequence[Run], cutoff: date | None) -> Contamination:
    """Make every test that a model's runs allow, beside another model's. Without a `cutoff`, the runs' own applies.

    A card may have made several runs of each model. They are tested together, so that they share the risk of a false
    accusation.
    """
    for run in runs:
        if any(reference.id == run.id for reference in references):
            raise InputError(f"--reference must be a run of another model, and {run.id} is the run that is tested")
    cutoff = cutoff or max(filter(None, (run.scoring_config.cutoff for run in runs)), default=None)
    runs = [replace(run, scoring_config=run.scoring_config.model_copy(update={"cutoff": cutoff})) for run in runs]
    references = _with_releases(references) or references[:1]
    examined = _examine(runs)
    pairing = _Pairing(examined, _examine(references) if references else None, cutoff)
    gaps = find_release_gaps(pairing.releases)

    benchmarks = {}
    for run, selected in _benchmarks_of(runs):
        name = selected.name
        figures = run.result.benchmarks[name]
        keys = examined.keys[name]
        orders = examined.orders[name]
        of_releases = gaps.get(name, [])
        verdict = verdict_of(keys, orders, of_releases)
        benchmarks[name] = BenchmarkContamination(
            verdict=verdict,
            run_id=run.id,
            acc=figures.metrics["acc"],
            clean=None if verdict == "not testable" else _clean_score(name, figures, [*keys, *orders, *of_releases]),
            memorised_keys=keys,
            release_gaps=of_releases,
            option_order=orders,
            not_run=list(_not_run(selected, examined, pairing, of_releases)),
        )
    incomplete = [
        f"Run {one.id} is incomplete, so only the answers that it has are tested. {how_to_finish(one.result)}"
        for one in (*runs, *references)
        if not one.result.complete
    ]
    return Contamination(
        verdict=verdict_of(
            [finding for findings in examined.keys.values() for finding in findings],
            [finding for findings in examined.orders.values() for finding in findings],
            [finding for findings in gaps.values() for finding in findings],
        ),
        run_id=runs[0].id,
        model=runs[0].result.model,
        name=runs[0].result.name,
        reference=references[0].id if references else None,
        cutoff=cutoff,
        benchmarks=benchmarks,
        warnings=[*incomplete, *pairing.warnings],
    )


def _benchmarks_of(runs: Sequence[Run]) -> list[tuple[Run, SelectedBenchmark]]:
    return [(run, selected) for run in runs for selected in run.manifest.benchmarks]


def _with_releases(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if any(_has_releases(selected.name) for selected in run.manifest.benchmarks)]


def _examine(runs: Sequence[Run]) -> _Examined:
    rows = {name: of_benchmark for run in runs for name, of_benchmark in _read_rows(run).items()}
    runs_by_benchmark = {}
    picks = {}
    rotations = {}
    for run, selected in _benchmarks_of(runs):
        name = selected.name
        runs_by_benchmark[name] = run
        picks[name] = _picks(run, name, rows[name])
        if name in run.scoring_config.corrected_keys:
            _restore_published_keys(run, name, rows[name])
        rotations[name] = _rotations(run, selected, rows[name])
    return _Examined(runs_by_benchmark, rows, find_memorised_keys(picks), find_order_effects(rotations))


def _read_rows(run: Run) -> dict[str, _Rows]:
    """Read each row's first repeat under its own prompt. Further ones are not independent evidence."""
    rows: dict[str, _Rows] = {selected.name: {} for selected in run.manifest.benchmarks}
    for table in sample_tables(run.store, run.result, [*_OF_A_SHARD, *_OF_A_SAMPLE]):
        if not len(table):
            continue
        benchmark, subset, repeat, rewording = (table[name][0].as_py() for name in _OF_A_SHARD)
        if repeat or rewording:
            continue
        of_benchmark = rows[benchmark]
        columns = (table[name].to_pylist() for name in _OF_A_SAMPLE)
        for place, row_hash, groups, key, letters, status in zip(*columns, strict=True):
            if not key:
                continue
            row = of_benchmark.get((subset, place))
            if not row:
                row = of_benchmark[subset, place] = _AskedRow(row_hash, _parsed(groups), [])
            row.answers.append(_shared_answer(key, letters, status not in _WITHOUT_A_REPLY))
    return rows


@lru_cache(maxsize=4096)
def _parsed(groups: str) -> Mapping[str, str]:
    parsed: dict[str, str] = orjson.loads(groups)
    return parsed


def _picks(run: Run, name: str, rows: _Rows) -> Counter[Pick]:
    benchmark = benchmark_named(name)
    manifest = run.manifest
    prompts = Prompts(run)
    tally = KeyTally()
    for shard in scored_shards(run, name):
        if shard.is_plain and shows_marked_rows(benchmark, shard.subset, manifest.protocol, manifest.settings.method):
            for index, (row, row_hash) in enumerate(prompts.rows(shard)):
                tally.add(shard.subset, row, row_hash, rows[shard.subset, shard.position(index)].answers[0].letters)
    return tally.counts()


def _restore_published_keys(run: Run, name: str, rows: _Rows) -> None:
    """Undo `rescore --keys`. A model can have seen only the published keys, and corrections follow models' answers."""
    benchmark = benchmark_named(name)
    prompts = Prompts(run)
    for shard in scored_shards(run, name):
        if not shard.is_plain:
            continue
        for index, (row, _) in enumerate(prompts.rows(shard)):
            if not row.target:
                continue
            answers = rows[shard.subset, shard.position(index)].answers
            for rotation, answer in enumerate(answers):
                published = rotated(benchmark, row, rotation).target
                answers[rotation] = _shared_answer(published, answer.letters, answer.has_reply)


def _distinct(name: str, rows: _Rows) -> Iterator[tuple[str | None, tuple[str, int], _AskedRow]]:
    """Go through a benchmark's rows with their release and their place. A release has each row only once."""
    has_releases = _has_releases(name)
    seen: dict[str | None, set[str]] = defaultdict(set)
    for place, row in rows.items():
        release = row.groups["release"] if has_releases else None
        if row.row_hash not in seen[release]:
            seen[release].add(row.row_hash)
            yield release, place, row


def _has_releases(name: str) -> bool:
    return isinstance(benchmark_named(name), ArxivRoll)


def _rotations(run: Run, selected: SelectedBenchmark, rows: _Rows) -> dict[str | None, Counter[Rotations]]:
    """Count the rows that were answered in their published order and under every rotation of it, by release."""
    counts: dict[str | None, Counter[Rotations]] = defaultdict(Counter)
    if selected.rotations == 1:
        return counts
    subjects = selected.subsets[0].subject_group or SUBJECT
    published = {subset.name for subset in selected.subsets if _keeps_published_order(run, selected.name, subset.name)}
    for release, (subset, _), row in _distinct(selected.name, rows):
        if subset in published and all(answer.has_reply for answer in row.answers):
            kind = _kind_of_rotations(row.groups.get(subjects, subset), tuple(row.answers))
            if kind:
                counts[release][kind] += 1
    return counts


@lru_cache(maxsize=2**16)
def _kind_of_rotations(stratum: str, answers: tuple[_Answer, ...]) -> Rotations | None:
    """Return None for a row whose key has not stood in every position, as one with several keys has not."""
    by_key = {answer.key or "": answer.is_right for answer in answers}
    if len(by_key) < max(2, len(answers)):
        return None
    letters = sorted(by_key)
    return Rotations(stratum, letters.index(answers[0].key or ""), tuple(by_key[letter] for letter in letters))


def _keeps_published_order(run: Run, name: str, subset: str) -> bool:
    benchmark = benchmark_named(name)
    protocol = run.manifest.protocol
    if not benchmark.faults or benchmark.is_home_built:
        return True
    # A repair deals out the orders of a sequencing or cloze row anew, and leaves a prediction row's key in its place.
    is_dealt_anew = protocol.repairs_rows and benchmark.task_of(subset) != "p"
    return not (is_dealt_anew or benchmark.faults.is_unanswerable(subset, protocol))


class _Pairing:
    """Pairs a run's rows with its reference's, for each benchmark on which the two allow the test of releases."""

    def __init__(self, model: _Examined, reference: _Examined | None, cutoff: date | None) -> None:
        self.releases: dict[str, Releases] = {}
        self.unfit: dict[str, str] = {}
        """Why the reference cannot serve on a benchmark, where another could."""
        self.pointless: dict[str, str] = {}
        """Why no reference would help."""
        self.warnings: list[str] = []
        self._model = model
        self._cutoff = cutoff
        for name in filter(_has_releases, model.rows):
            self._pair(name, reference)

    def _pair(self, name: str, reference: _Examined | None) -> None:
        rows = self._model.rows[name]
        cutoff = self._cutoff
        kinds = {id(row.groups): row.groups for row in rows.values()}.values()
        sides = {side_of_cutoff(groups, cutoff) == "after" for groups in kinds} if cutoff else set()
        if sides == {True}:
            self.pointless[name] = f"All papers are from after the cutoff, {cutoff}, so no release is old."
            return
        if sides == {False}:
            self.warnings.append(f"No release of {name} begins after the cutoff, so the newest may be inflated too.")
            cutoff = None
        if not cutoff and benchmark_named(name).is_home_built and len({groups["release"] for groups in kinds}) == 1:
            self.pointless[name] = "The run has only one release, and no --cutoff within its papers' dates."
            return
        if not reference:
            self.unfit[name] = "It needs a --reference: another model's run on the same rows."
        elif name not in reference.rows:
            self.unfit[name] = f"The reference has no rows of {name}."
        else:
            self._pair_with(name, reference, cutoff)

    def _pair_with(self, name: str, reference: _Examined, cutoff: date | None) -> None:
        run = self._model.runs[name]
        other = reference.runs[name]
        check_comparable(run, other, "acc", only=name)
        if other.manifest.model.identity == run.manifest.model.identity:
            self.unfit[name] = "The reference is the same model."
            return
        if not is_above_chance(other, name):
            self.unfit[name] = "The reference scores no better than chance, so it cannot show which release is harder."
            return
        leaked = _flagged([*reference.keys[name], *reference.orders[name]])
        if leaked:
            left_out = ", ".join(sorted(map(str, leaked)))
            self.warnings.append(f"The reference is contaminated on {left_out} of {name}, which is not compared.")
        releases = _releases(name, self._model.rows[name], reference.rows[name], leaked, cutoff)
        if releases.old and releases.new:
            self.releases[name] = releases
        else:
            self.unfit[name] = "The reference has no clean rows in both an old and a new release of the run."


def _releases(name: str, rows: _Rows, reference: _Rows, left_out: Set[str | None], cutoff: date | None) -> Releases:
    """Count the rows to which both models have replied. A row that was too long for one says nothing of a leak."""
    outcomes: dict[tuple[str, bool], Counter[Outcome]] = defaultdict(Counter)
    papers: dict[tuple[str, bool], dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for release, place, row in _distinct(name, rows):
        if release in left_out or place not in reference:
            continue
        own = row.answers[0]
        other = reference[place].answers[0]
        if not (own.has_reply and other.has_reply):
            continue
        groups = row.groups
        side = (groups["release"], side_of_cutoff(groups, cutoff) == "after" if cutoff else False)
        outcomes[side][Outcome(groups["task"], groups["domain"], own.is_right, other.is_right)] += 1
        if PAPER in groups and own.is_right != other.is_right:
            papers[side][groups[PAPER]].append(own.is_right)
    newest = max((release for release, _ in outcomes), default=None)
    old = {}
    new = {}
    for (release, is_after_cutoff), counts in outcomes.items():
        if is_after_cutoff or (not cutoff and release == newest):
            new[release] = counts
        else:
            old[release] = counts
    return Releases(old, new, _design_effect([list(of_side.values()) for of_side in papers.values()]))


def _design_effect(releases: Sequence[Sequence[Sequence[bool]]]) -> float:
    """Return by what factor the rows of one paper widen the variance. Each paper lists which of them the model won."""
    by_paper = []
    by_row = []
    for papers in releases:
        rows = sum(map(len, papers))
        share = sum(wins.count(True) for wins in papers) / rows
        by_paper += [(wins.count(True) - share * len(wins)) ** 2 for wins in papers]
        by_row.append(rows * share * (1 - share))
    return fsum(by_paper) / fsum(by_row) if any(by_row) else 1.0


def _flagged(findings: Sequence[Finding]) -> set[str | None]:
    return {finding.release for finding in findings if finding.is_flagged}


def _clean_score(name: str, figures: BenchmarkResult, findings: Sequence[Finding]) -> CleanScore | None:
    acc = figures.metrics["acc"]
    flagged = _flagged(findings)
    releases = figures.groups["release"] if _has_releases(name) else {}
    if acc and not flagged:
        return CleanScore(releases=list(releases), rows=figures.scored, acc=acc)
    clean = {release: group for release, group in releases.items() if release not in flagged}
    accs = [of_release for group in clean.values() for of_release in [group.metrics["acc"]] if of_release]
    if not accs:
        return None
    sizes = [group.scored for group in clean.values()]
    return CleanScore(releases=list(clean), rows=sum(sizes), acc=pooled(accs, sizes))


def _not_run(
    selected: SelectedBenchmark, examined: _Examined, pairing: _Pairing, gaps: Sequence[GapFinding]
) -> Iterator[NotRun]:
    name = selected.name
    adviser = Adviser(examined.runs[name], selected)
    keys = examined.keys[name]
    orders = examined.orders[name]
    if not _sees_any_leak(keys):
        yield adviser.on_keys(has_answers=bool(keys))
    if name in pairing.pointless:
        yield NotRun(test="release_gaps", reason=pairing.pointless[name])
    elif not gaps:
        yield adviser.on_gaps(pairing.unfit.get(name, ""))
    elif not _sees_any_leak(gaps):
        yield adviser.on_gaps("The two runs share too few rows on which they differ.", is_for_lack_of_rows=True)
    if not examined.rows[name]:
        yield NotRun(test="option_order", reason="The rows have no keys.")
    elif not _sees_any_leak(orders):
        yield adviser.on_order(has_answers=bool(orders))


def _sees_any_leak(findings: Sequence[Finding]) -> bool:
    return any(finding.is_flagged or finding.smallest_leak for finding in findings)
