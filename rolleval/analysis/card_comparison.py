"""Compare models that have several runs each, since a card has asked their benchmarks in different ways."""

import logging
from collections.abc import Callable, Sequence

from rolleval.advice import command_in
from rolleval.analysis.comparison import ComparedRun, Comparison
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import NotComparableError
from rolleval.runs.cards import card_of, manifests_of
from rolleval.runs.run import Run, open_run
from rolleval.store.files import Store

log = logging.getLogger(__name__)

CompareRuns = Callable[[Sequence[str], Sequence[str]], Comparison]
"""Compares the runs with these references, on the subsets with these globs."""


def compare_models(
    store: Store, references: Sequence[str], metric: str, subsets: Sequence[str], compare_runs: CompareRuns
) -> Comparison:
    """Compare each of the baseline's runs with the other models' runs on its benchmarks, and join the results."""
    cards = [card_of(store, reference, references) for reference in references]
    run_ids = [manifests_of(store, reference, references)[0].run_id for reference in references]
    if not any(cards):
        if run_ids[0] in run_ids[1:]:
            listing = command_in(store.uri, "runs")
            log.warning("Run %s is compared with itself. `%s` lists the others.", run_ids[0], listing)
        return compare_runs(run_ids, subsets)
    sides: list[list[Run]] = []
    for run_id, card in zip(run_ids, cards, strict=True):
        known = {run.id for side in sides for run in side}
        of_card = [side for side in card.values() if side and (len(card) == 1 or side[0].id not in known)]
        sides += of_card if card else [[open_run(store, run_id)]]
    baselines = [run for run in sides[0] if _has(run, metric)] or sides[0]
    has_subsets = [run.id for run in baselines if any(_has_subsets(name) for name in _benchmarks_of(run))]
    parts: list[Comparison] = []
    found: list[list[ComparedRun]] = [[] for _ in sides]
    for baseline in baselines:
        partners = [
            (number, run)
            for number, side in enumerate(sides)
            for run in side
            if number and _benchmarks_of(run) & _benchmarks_of(baseline)
        ]
        globs = subsets if baseline.id in has_subsets or not has_subsets else ()
        part = compare_runs([baseline.id, *(run.id for _, run in partners)], globs)
        parts.append(part)
        for number, compared in zip([0, *(number for number, _ in partners)], part.runs, strict=True):
            found[number].append(compared)
    for side, of_side in zip(sides, found, strict=True):
        if not of_side:
            raise NotComparableError(baselines[0].id, side[0].id, "they have no benchmark in common")
    scored = [_scored_rows(side, metric) for side in sides]
    joined = [_joined(of_side, scored[number], scored[0] if number else {}) for number, of_side in enumerate(found)]
    changes = {
        "runs": joined,
        "subsets": list(subsets),
        "further_runs": list(map(_further_part, parts[1:], baselines[1:])),
        "warnings": list(dict.fromkeys(text for part in parts for text in part.warnings)),
    }
    return parts[0].model_copy(update=changes)


def _scored_rows(side: Sequence[Run], metric: str) -> dict[str, int]:
    benchmarks = {name: figures for run in side for name, figures in run.result.benchmarks.items()}
    return {name: figures.scored for name, figures in benchmarks.items() if figures.metrics.get(metric)}


def _joined(parts: Sequence[ComparedRun], own_rows: dict[str, int], baseline_rows: dict[str, int]) -> ComparedRun:
    """Describe a model's runs as one. A benchmark of the baseline that none of them has is wholly unshared."""
    changes: dict[str, object] = {}
    changes["rows"] = own_rows | {name: rows for part in parts for name, rows in part.rows.items()}
    for field in ("differences", "memorised_releases", "robustness"):
        changes[field] = {name: value for part in parts for name, value in getattr(part, field).items()}
    compared = {name for part in parts for name in part.differences}
    unshared = {name: rows for name, rows in baseline_rows.items() if rows and name not in compared}
    unshared |= {name: rows for part in parts for name, rows in part.unshared.items() if name in part.differences}
    changes["unshared"] = unshared
    changes["shares_answers"] = all(part.shares_answers for part in parts)
    return parts[0].model_copy(update=changes)


def _further_part(part: Comparison, baseline: Run) -> str:
    asked = f"method {part.method}, protocol {part.protocol.title}, {baseline.result.prompting.shots}-shot"
    runs = ", ".join(run.run_id for run in part.runs)
    return f"The figures for {', '.join(baseline.result.benchmarks)} ({asked}) are from further runs: {runs}."


def _has(run: Run, metric: str) -> bool:
    """An incomplete run counts as having the metric, so that it is refused rather than passed over."""
    return not run.result.complete or any(metric in figures.metrics for figures in run.result.benchmarks.values())


def _has_subsets(benchmark: str) -> bool:
    return benchmark_named(benchmark).layout.has_subsets


def _benchmarks_of(run: Run) -> set[str]:
    return {benchmark.name for benchmark in run.manifest.benchmarks}
