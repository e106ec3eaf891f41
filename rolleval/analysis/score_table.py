"""Make the table of models by benchmarks, with an overall figure, and find the best and those tied with it.

Two models that compare are tied unless a paired test, corrected for all the pairs in the column, tells them apart.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations

from rolleval.analysis.all_pairs import PairTest, ScoresOfRuns, protocol_for, weighted_test
from rolleval.command_results import Asked, ScoreTable, TableColumn, TableRow, TableScore, Weighting
from rolleval.datasets.catalog import benchmark_named
from rolleval.results import Metric
from rolleval.runs.run import Run
from rolleval.scoring.statistics import SIGNIFICANT, holm, weighted_mean
from rolleval.store.manifest import Aggregation
from rolleval.text import excerpt

_MOST_NAMES = 6
_MEANS_OF_ACC = ("acc_subset_mean", "protocol_score")

_Names = tuple[str, str]


@dataclass
class _Contest:
    """One column's scores and tests, by the models' names."""

    scores: dict[str, Metric] = field(default_factory=dict)
    entrants: list[str] = field(default_factory=list)
    """The models that may be ranked, which leaves out those that are behind."""
    tests: dict[_Names, PairTest] = field(default_factory=dict)
    reasons: dict[_Names, str] = field(default_factory=dict)
    """Why the other pairs do not compare."""


def table_of(
    models: Mapping[str, Sequence[Run]],
    weightings: Mapping[str, Weighting] = {},
    *,
    behind: Container[str] = (),
    accs: ScoresOfRuns | None = None,
) -> ScoreTable:
    """Make the table of some models, in which the best comes first.

    A model's runs have different benchmarks, and it may have none. A benchmark that is not in `weightings` has the
    metric and the weight of its first run. The runs whose ids are in `behind` are shown but not ranked. `accs` saves
    reading the samples again, and must have all the other complete runs.
    """
    by_benchmark: dict[str, dict[str, Run]] = {}
    for name, runs in models.items():
        for run in runs:
            for selected in run.manifest.benchmarks:
                by_benchmark.setdefault(selected.name, {}).setdefault(name, run)
    ranked = [run for runs in models.values() for run in runs if run.result.complete and run.id not in behind]

    @cache
    def scores_in(column: str) -> ScoresOfRuns:
        return accs if accs and column == "acc" else ScoresOfRuns(dict(enumerate(ranked)), column)

    columns = []
    contests = {}
    for benchmark in dict.fromkeys([*(name for name in weightings if name in by_benchmark), *by_benchmark]):
        of_models = by_benchmark[benchmark]
        weighting = weightings.get(benchmark) or _weighting_of(next(iter(of_models.values())), benchmark)
        contest = _contest(benchmark, weighting.metric, of_models, behind, scores_in)
        contests[benchmark] = contest
        # A benchmark that no model has finished still counts, or the mean of the others would pass for the whole.
        cannot_be_scored = not contest.scores and any(run.result.complete for run in of_models.values())
        weight = 0.0 if cannot_be_scored else weighting.weight
        columns.append(TableColumn(name=benchmark, metric=weighting.metric, weight=weight))
    placed = {benchmark: _placed(contest) for benchmark, contest in contests.items()}
    overall = _placed(_overall_contest(columns, contests))
    rows = []
    for name in models:
        asked = {}
        for column in columns:
            own = by_benchmark[column.name].get(name)
            if own:
                asked[column.name] = _asked(own, column, own.id in behind)
        scores = {benchmark: placed[benchmark].get(name) for benchmark in contests}
        rows.append(TableRow(name=name, scores=scores, overall=overall.get(name), asked=asked))
    rows.sort(key=_place)
    warnings = list(_warnings(rows, columns, contests))
    absent = [name for name, weighting in weightings.items() if weighting.weight and name not in by_benchmark]
    if absent and overall:
        warnings.append(f"The overall figure leaves out {_listed(absent)}, on which no model here has a run.")
    return ScoreTable(columns=columns, table=rows, warnings=warnings)


def rows_by_label(groups: Sequence[Sequence[Run]]) -> dict[str, list[Run]]:
    """Name a row for each group of runs. Groups with one label share a row, unless they have a benchmark in common."""
    distinct = {runs[0].id: runs for runs in groups}.values()
    times: Counter[tuple[str, str]] = Counter()
    for runs in distinct:
        times.update({(runs[0].result.label, selected.name) for run in runs for selected in run.manifest.benchmarks})
    repeated = {label for (label, _), count in times.items() if count > 1}
    rows: dict[str, list[Run]] = {}
    for runs in distinct:
        label = runs[0].result.label
        rows.setdefault(f"{runs[0].id[-6:]} {label}" if label in repeated else label, []).extend(runs)
    return rows


def _weighting_of(run: Run, benchmark: str) -> Weighting:
    return Weighting(**run.config.options_of(benchmark).model_dump(include={"metric", "weight"}))


def _contest(
    benchmark: str,
    metric: str,
    runs: Mapping[str, Run],
    behind: Container[str],
    scores_in: Callable[[str], ScoresOfRuns],
) -> _Contest:
    """Gather a column's scores, and test every pair of them. `scores_in` reads one column of all runs' samples."""
    contest = _Contest()
    for name, run in runs.items():
        score = run.result.benchmarks[benchmark].metrics.get(metric) if run.result.complete else None
        if score:
            contest.scores[name] = score
    contest.entrants = [name for name in contest.scores if runs[name].id not in behind]
    if len(contest.entrants) < 2:
        return contest
    samples = scores_in("acc" if metric in _MEANS_OF_ACC else metric)
    numbers = {name: samples.number_of(runs[name]) for name in contest.entrants}
    pairs = {(numbers[first], numbers[second]): (first, second) for first, second in combinations(numbers, 2)}
    tests, reasons = samples.test_pairs(benchmark, pairs, _aggregation(metric, runs[contest.entrants[0]]))
    contest.tests = {pairs[pair]: test for pair, test in tests.items()}
    contest.reasons = {pairs[pair]: reason for pair, reason in reasons.items()}
    return contest


def _aggregation(metric: str, run: Run) -> Aggregation:
    if metric == "protocol_score":
        return run.manifest.protocol.aggregation
    return "subsets" if metric == "acc_subset_mean" else "rows"


def _overall_contest(columns: Sequence[TableColumn], contests: Mapping[str, _Contest]) -> _Contest:
    """Weigh the columns together, for the models that have a score in each that counts."""
    counted = [contests[column.name] for column in columns if column.weight]
    weights = [column.weight for column in columns if column.weight]
    overall = _Contest()
    if not counted:
        return overall
    for name in counted[0].scores:
        if all(name in contest.scores for contest in counted):
            overall.scores[name] = weighted_mean([contest.scores[name] for contest in counted], weights)
    # Every column has the models in the same order, and so the same one first in each pair.
    overall.entrants = [name for name in overall.scores if all(name in contest.entrants for contest in counted)]
    for first, second in combinations(overall.entrants, 2):
        tests = [contest.tests.get((first, second)) for contest in counted]
        known = [test for test in tests if test]
        if len(known) == len(counted):
            overall.tests[first, second] = weighted_test(known, weights)
    return overall


def _comparable(contest: _Contest) -> list[str]:
    """Return the models that are ranked: the one that compares with the most others, and those others."""
    if len(contest.entrants) < 2:
        return contest.entrants
    tests = Counter(name for pair in contest.tests for name in pair)
    centre = max(contest.entrants, key=lambda name: tests[name])
    others = {name for pair in contest.tests if centre in pair for name in pair}
    return [name for name in contest.entrants if name in others]


def _placed(contest: _Contest) -> dict[str, TableScore]:
    """Give each score its standing, and the range of ranks that its ties allow."""
    ranked = _comparable(contest)
    tests = {pair: test for pair, test in contest.tests.items() if set(pair) <= set(ranked)}
    tied: dict[str, list[str]] = {name: [] for name in ranked}
    beaten_by: dict[str, list[str]] = {name: [] for name in ranked}
    for (first, second), p in zip(tests, holm([test.p for test in tests.values()]), strict=True):
        if p >= SIGNIFICANT:
            tied[first].append(second)
            tied[second].append(first)
        elif tests[first, second].gain > 0:
            beaten_by[first].append(second)
        else:
            beaten_by[second].append(first)
    # A higher score on other rows does not make up for a loss on the shared ones.
    best = min(ranked, key=lambda name: (len(beaten_by[name]), -contest.scores[name].value), default="")
    placed = {}
    for name, score in contest.scores.items():
        if name not in ranked:
            placed[name] = TableScore(**dict(score), standing="not ranked")
            continue
        standing = "not ranked"
        if name == best:
            standing = "best"
        elif best in tied[name]:
            standing = "tied"
        elif beaten_by[name]:
            standing = "worse"
        highest_rank = len(beaten_by[name]) + 1
        placed[name] = TableScore(
            **dict(score), standing=standing, ranks=(highest_rank, highest_rank + len(tied[name]))
        )
    return placed


def _place(row: TableRow) -> tuple[bool, bool, float]:
    """Return the key that sorts the best first, then models that are not ranked, and last those without a figure."""
    overall = row.overall
    if not overall:
        return True, True, 0.0
    return False, overall.standing == "not ranked", -overall.value


def _asked(run: Run, column: TableColumn, is_behind: bool) -> Asked:
    benchmark = column.name
    result = run.result
    prompting = result.prompting
    figures = result.benchmarks.get(benchmark)
    selected = next(selected for selected in run.manifest.benchmarks if selected.name == benchmark)
    has_shots = selected.shots or any(subset.shot_rows for subset in selected.subsets)
    judge = result.judge if column.metric == "judge_score" else None
    ways = {
        "system prompt": prompting.system_prompt,
        f"thinking {result.thinking}": result.thinking,
        "constrained": result.constrained,
        "no chat template": result.completions,
        "rotated": prompting.rotate,
        f"{prompting.repeats} repeats": prompting.repeats > 1,
        "all prompts": prompting.all_prompts,
        f"judge {judge and judge.model}": judge,
        f"judge's prompt {judge and judge.prompt_digest}": judge and judge.prompt_digest,
        "limited": result.limit,
        "sampled": figures and figures.sample,
        "retried": result.retry,
        "keys from rescore": run.scoring_config.keys.get(benchmark),
    }
    return Asked(
        run_id=run.id,
        complete=result.complete,
        is_behind=is_behind,
        rows=figures.rows if figures else selected.population,
        shots=prompting.shots if has_shots else 0,
        method=result.method,
        protocol=protocol_for(run, benchmark),
        ways=[way for way, is_used in ways.items() if is_used],
        metrics=[name for name, metric in figures.metrics.items() if metric] if figures else [],
        memorised_releases=figures.memorised_releases if figures else [],
    )


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(excerpt(name, 60) for name in names[:_MOST_NAMES])
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES} more"


def _warnings(
    rows: Sequence[TableRow], columns: Sequence[TableColumn], contests: Mapping[str, _Contest]
) -> Iterator[str]:
    for row in rows:
        for benchmark, asked in row.asked.items():
            if asked.memorised_releases:
                yield (
                    f"{_listed([row.name])} has memorised keys of {benchmark}, which inflates its score. "
                    f"The command `contamination` has the evidence, on run {asked.run_id}."
                )
    benchmarks: dict[str, list[str]] = defaultdict(list)
    for column in columns:
        doubts = [*_differences(rows, column), *_not_comparable(contests[column.name]), *_missing_scores(rows, column)]
        for doubt in doubts:
            benchmarks[doubt].append(column.name)
    for doubt, names in benchmarks.items():
        # A full stop would become part of a command that ends the sentence.
        stop = "" if ": rolleval " in doubt else "."
        yield f"On {', '.join(names)}, {doubt}{stop}"
    behind = [row.name for row in rows if any(asked.is_behind for asked in row.asked.values())]
    if behind:
        yield f"Behind, with the scores of an earlier run, and so not ranked: {_listed(behind)}."
    for column in columns:
        if benchmark_named(column.name).is_home_built:
            yield f"{column.name}: {benchmark_named(column.name).title}."


def _differences(rows: Sequence[TableRow], column: TableColumn) -> Iterator[str]:
    scored = {row.name: row.asked[column.name] for row in rows if row.scores[column.name]}
    models: dict[str, list[str]] = defaultdict(list)
    for name, asked in scored.items():
        own = [words for words in asked.in_words if any(words not in other.in_words for other in scored.values())]
        models[", ".join(own) or "plain"].append(name)
    if len(models) > 1:
        ways = "; ".join(f"{_listed(names)} ({words})" for words, names in models.items())
        yield f"the models were asked differently: {ways}"
    if len({asked.rows for asked in scored.values() if not asked.is_behind}) > 1:
        yield "the models have different rows. Each score is on its own, and each test on the shared ones"


def _not_comparable(contest: _Contest) -> Iterator[str]:
    ranked = _comparable(contest)
    models: dict[str, list[str]] = defaultdict(list)
    for name in contest.entrants:
        reasons = [reason for pair, reason in contest.reasons.items() if name in pair and name not in ranked]
        if reasons:
            models[reasons[0]].append(name)
    for reason, names in models.items():
        yield f"{_listed(names)} cannot be compared with the others, nor ranked: {reason.rstrip('.')}"


def _missing_scores(rows: Sequence[TableRow], column: TableColumn) -> Iterator[str]:
    asked = {row.name: row.asked[column.name] for row in rows if column.name in row.asked}
    incomplete = [name for name, own in asked.items() if not own.complete]
    if incomplete:
        yield f"an incomplete run leaves {_listed(incomplete)} without a score"
    finished = [own for own in asked.values() if own.complete]
    lacking = [row.name for row in rows if row.asked and not row.scores[column.name] and row.name not in incomplete]
    if column.weight and lacking:
        yield f"there is no {column.metric} of {_listed(lacking)}, and hence no overall figure"
    elif finished and not any(row.scores[column.name] for row in rows):
        known = finished[0].metrics
        lack = f"there is no {column.metric}, only {', '.join(known)}" if known else "the rows have no keys"
        yield f"{lack}, so it has no part in the overall figure"
