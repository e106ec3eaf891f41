"""Add scores up into a benchmark's metrics, overall and by group."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import combinations
from math import fsum
from statistics import fmean
from typing import Any, NamedTuple

from rolleval.datasets.arxivroll import release_dates
from rolleval.datasets.benchmark import DATE, PAPER, TEXT_ID, Benchmark, Odds
from rolleval.datasets.instructions import labels_of
from rolleval.results import (
    CONTINUOUS_METRICS,
    INSTRUCTION,
    STATUSES,
    SUBJECT,
    AllPrompts,
    BenchmarkResult,
    Calibration,
    CalibrationBin,
    CutoffGap,
    GroupResult,
    LetterResult,
    Method,
    Metric,
    Partial,
    PromptGap,
    Sample,
    Verdicts,
    bounded_interval,
)
from rolleval.scoring.memorised_keys import KeyTally
from rolleval.scoring.scorers import SampleScore, share_metrics
from rolleval.scoring.statistics import (
    Cluster,
    Rows,
    continuous_mean,
    difference,
    gap_between,
    holm,
    mcnemar,
    mean_of_rows,
    mean_of_subsets,
    share,
)
from rolleval.store.manifest import Aggregation

MISSING_GROUP = "(missing)"
MOST_GROUP_VALUES = 200

_FILE = "file"
"""The dimension of a folder's files, where its rows have a column of subjects too."""
_DISPUTED_ROWS = 10
_CALIBRATION_BINS = 10


class RowScore(NamedTuple):
    """The combined scores of one row's samples."""

    statuses: tuple[int, ...]
    """The number of samples that have each of `STATUSES`."""
    values: tuple[tuple[str, float], ...]
    """Each metric's mean over the samples that have it."""
    well_formed: int = 0
    """The number of samples whose reply is well formed."""


class Cell(NamedTuple):
    """A class of rows that no metric and no group tells apart, so that they need only be counted."""

    subset: str
    groups: tuple[tuple[str, str], ...]
    score: RowScore
    odds: Odds | None
    cluster: str | None
    """What ties these rows to others: the cache key of an answer that they share, or a home-built row's paper."""
    continuous: tuple[tuple[str, float, float], ...] = ()
    """The name, the mean and the variance of each continuous metric. These alone may differ among a cell's rows."""


class RewordedRow(NamedTuple):
    """How a row has fared under `--all-prompts`."""

    same_answer: float
    """Whether the answer is the same under every prompt, as a mean over the row's rotations and repeats."""
    accs: tuple[float, ...]
    """The `acc` under each prompt, in the order of their numbers. A row without a target has none."""
    cluster: str | None


@dataclass
class Tally:
    """The counts for one benchmark's rows. Its size grows with the groups and the repeated rows, not with all rows."""

    cells: Counter[Cell] = field(default_factory=Counter)
    choices: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    """The number of samples with each target and answer."""
    verdicts: Counter[str] = field(default_factory=Counter)
    """The number of samples under each field of `Verdicts`."""
    disputed_rows: list[int] = field(default_factory=list)
    unasked: int = 0
    confidences: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """The number of samples by the probability of the model's choice, in thousandths, and by whether it was right."""
    keys: KeyTally = field(default_factory=KeyTally)
    acc_is: Counter[str] = field(default_factory=Counter)
    prompt_cells: Counter[Cell] = field(default_factory=Counter)
    """Under `--all-prompts`, each row counts here once for each prompt, with its samples under that one alone."""
    reworded_rows: Counter[RewordedRow] = field(default_factory=Counter)


_Cells = list[tuple[Cell, int]]


@dataclass(frozen=True)
class Wanted:
    """What a run reports besides its benchmark's own metrics."""

    method: Method = "generate"
    sample: Sample | None = None
    is_rotated: bool = False
    instructions: Sequence[str] = ()
    """The instructions that every row is asked under, with `--all-prompts`."""
    is_judged: bool = False
    aggregation: Aggregation = "rows"
    cutoff: date | None = None


def summarise(benchmark: Benchmark, tallies: Sequence[Tally], wanted: Wanted) -> BenchmarkResult:
    """Add tallies up into a benchmark's result: its counts and metrics, overall and for each value of each group."""
    cells = [cell for tally in tallies for cell in tally.cells.items()]
    prompt_cells = [cell for tally in tallies for cell in tally.prompt_cells.items()]
    verdicts = _verdicts(tallies) if wanted.is_judged else None
    if verdicts and not verdicts.judged and verdicts.judge_failed + verdicts.missing:
        # Without any verdict, `judge_score` would consist only of the zeros of the rows that have no reply.
        cells = [(_without(cell, "judge_score"), count) for cell, count in cells]
        prompt_cells = [(_without(cell, "judge_score"), count) for cell, count in prompt_cells]
    sampled_share = sum(count for _, count in cells) / wanted.sample.population if wanted.sample else 0.0
    hidden = (TEXT_ID, PAPER, DATE) if benchmark.is_home_built else (TEXT_ID,)
    cutoff = wanted.cutoff if benchmark.tasks else None
    if cutoff:
        cells = [(_with_cutoff_side(cell, cutoff), count) for cell, count in cells]
    by_subject = None if benchmark.layout.has_subsets else _by_subject(cells)
    if by_subject and wanted.aggregation == "rows" and len({cell.subset for cell, _ in by_subject}) == 1:
        by_subject = None
    cells = by_subject or cells
    groups: dict[str, dict[str, GroupResult]] = {}
    for dimension in dict.fromkeys(name for cell, _ in cells for name, _ in cell.groups if name not in hidden):
        members: dict[str, _Cells] = defaultdict(list)
        for cell, count in cells:
            members[dict(cell.groups).get(dimension, MISSING_GROUP)].append((cell, count))
        by_subset = bool(by_subject) or (benchmark.layout.has_subsets and dimension != "subset")
        if benchmark.layout.has_subsets or len(members) <= MOST_GROUP_VALUES:
            groups[dimension] = {
                value: GroupResult(**_figures(benchmark, members[value], wanted, by_subset, sampled_share))
                for value in sorted(members)
            }
    if prompt_cells:
        groups[INSTRUCTION] = _by_prompt(benchmark, prompt_cells, wanted, bool(by_subject), sampled_share)
    letters = letter_results(sum((tally.choices for tally in tallies), Counter()))
    return BenchmarkResult(
        title=benchmark.title,
        unasked=sum(tally.unasked for tally in tallies),
        partial=_partial(cells),
        acc_at_most=_acc_at_most(cells),
        sample=wanted.sample,
        papers=len({cell.cluster for cell, _ in cells}) if benchmark.is_home_built else None,
        cutoff_gap=_cutoff_gap(groups["cutoff"], cutoff) if cutoff else None,
        letters=letters,
        position_bias=position_bias(letters),
        verdicts=verdicts,
        calibration=_calibration(sum((tally.confidences for tally in tallies), Counter()), cells),
        all_prompts=_all_prompts(tallies, wanted.instructions, sampled_share),
        acc_is=dict(sum((tally.acc_is for tally in tallies), Counter[str]()).most_common()),
        groups=groups,
        **_figures(benchmark, cells, wanted, bool(by_subject) or benchmark.layout.has_subsets, sampled_share),
    )


def has_valid_acc(benchmark: Benchmark, aggregation: Aggregation, method: Method) -> bool:
    """Tell whether a run is scored as by ArxivRollBench's authors, whose site leaves out empty replies."""
    return bool(benchmark.tasks) and aggregation == "tasks" and method == "generate"


def row_score(scores: Sequence[SampleScore], repeats: int = 1) -> RowScore:
    """Combine a row's scores, which hold all the rotations of one repeat and then those of the next.

    A rewording counts as further repeats.
    """
    names = dict.fromkeys(name for score in scores for name in score.values)
    values = {name: fmean(score.values[name] for score in scores if name in score.values) for name in names}
    rotations = len(scores) // repeats
    if rotations > 1 and values:
        rounds = (scores[start : start + rotations] for start in range(0, len(scores), rotations))
        values["acc_all_rotations"] = fmean(all(score.values["acc"] for score in of_repeat) for of_repeat in rounds)
    statuses = tuple(sum(score.status == status for score in scores) for status in STATUSES)
    return RowScore(statuses, tuple(values.items()), sum(score.is_well_formed for score in scores))


def reworded_row(by_prompt: Sequence[Sequence[SampleScore]], cluster: str | None) -> RewordedRow:
    """Combine a row's scores under each prompt. A reply without a readable answer is the same as no other."""
    rounds = [{score.answer for score in of_round} for of_round in zip(*by_prompt, strict=True)]
    same_answer = fmean(len(answers) == 1 and None not in answers for answers in rounds)
    accs = tuple(fmean(score.values["acc"] for score in scores) for scores in by_prompt if scores[0].values)
    return RewordedRow(same_answer, accs, cluster)


def _by_prompt(
    benchmark: Benchmark, cells: _Cells, wanted: Wanted, by_subject: bool, sampled_share: float
) -> dict[str, GroupResult]:
    if by_subject:
        cells = _by_subject(cells) or cells
    results = {}
    for label in labels_of(wanted.instructions).values():
        members = [(cell, count) for cell, count in cells if (INSTRUCTION, label) in cell.groups]
        results[label] = GroupResult(**_figures(benchmark, members, wanted, by_subject, sampled_share))
    return results


def _all_prompts(tallies: Sequence[Tally], instructions: Sequence[str], sampled_share: float) -> AllPrompts | None:
    rows = sum((tally.reworded_rows for tally in tallies), Counter[RewordedRow]())
    if not rows:
        return None
    same = [Rows(row.same_answer, count, cluster=None if sampled_share else row.cluster) for row, count in rows.items()]
    scored = {row: count for row, count in rows.items() if row.accs}
    gaps = [_prompt_gap(scored, *pair) for pair in combinations(range(len(instructions)), 2)] if scored else []
    adjusted = holm([gap.p for gap in gaps])
    gaps = [gap.model_copy(update={"p_holm": p}) for gap, p in zip(gaps, adjusted, strict=True)]
    return AllPrompts(
        instructions=list(instructions),
        same_answer=mean_of_rows(same, sampled_share),
        gaps=sorted(gaps, key=lambda gap: (-gap.value, gap.p)),
    )


def _prompt_gap(rows: Mapping[RewordedRow, int], first: int, second: int) -> PromptGap:
    """Test two prompts, given by their positions, against each other. The better one comes first in the result."""
    lead = fsum(count * (row.accs[first] - row.accs[second]) for row, count in rows.items())
    better, worse = (first, second) if lead >= 0 else (second, first)
    clusters = []
    tied: dict[str, list[float]] = defaultdict(list)
    for row, count in rows.items():
        gain = row.accs[better] - row.accs[worse]
        if row.cluster:
            tied[row.cluster] += [gain] * count
        else:
            clusters.append(Cluster(1, gain, count))
    clusters += [Cluster(len(gains), fsum(gains), 1) for gains in tied.values()]
    value, low, high = difference(clusters)
    p = mcnemar(clusters)
    return PromptGap(value=value, low=low, high=high, better=better + 1, worse=worse + 1, p=p, p_holm=p)


def _calibration(confidences: Counter[tuple[int, bool]], cells: _Cells) -> Calibration | None:
    if not confidences:
        return None
    # A row's rotations and repeats are not independent, so together they count as one row in a bin's interval.
    samples_each = fmean([sum(cell.score.statuses) for cell, _ in cells], [count for _, count in cells])
    members: dict[int, list[tuple[float, bool, int]]] = defaultdict(list)
    for (thousandths, is_right), count in sorted(confidences.items()):
        members[min(999, thousandths) * _CALIBRATION_BINS // 1000].append((thousandths / 1000, is_right, count))
    bins = []
    for of_bin in members.values():
        probabilities, rights, counts = zip(*of_bin, strict=True)
        hits = sum(count for count, is_right in zip(counts, rights, strict=True) if is_right)
        acc = share(hits / samples_each, sum(counts) / samples_each)
        bins.append(CalibrationBin(samples=sum(counts), confidence=fmean(probabilities, counts), acc=acc))
    gaps = [abs(one.confidence - one.acc.value) for one in bins]
    return Calibration(bins=bins, error=fmean(gaps, [one.samples for one in bins]))


def _continuous_metric(cells: _Cells, metric: str, sampled_share: float) -> Metric | None:
    rows = [
        Rows(mean, count, cluster=None if sampled_share else cell.cluster, variance=variance)
        for cell, count in cells
        for name, mean, variance in cell.continuous
        if name == metric
    ]
    if not rows:
        return None
    mean, margin = continuous_mean(rows, sampled_share)
    low, high = bounded_interval(metric, mean, margin)
    return Metric(value=mean, low=max(0.0, low), high=high)


def _partial(cells: _Cells) -> Partial:
    asked = [(cell, count) for cell, count in cells if not cell.score.statuses[STATUSES.index("failed")]]
    rows = _metric_rows(asked, "acc", 0.0)
    return Partial(rows=sum(count for _, count in asked), acc=mean_of_rows(rows, 0.0) if rows else None)


def _acc_at_most(cells: _Cells) -> float | None:
    def at_most(score: RowScore) -> float:
        return dict(score.values)["acc"] + 1 - score.statuses[STATUSES.index("answered")] / sum(score.statuses)

    scored = [(at_most(cell.score), count) for cell, count in cells if cell.score.values]
    return min(1.0, fmean(*zip(*scored, strict=True))) if scored else None


def _without(cell: Cell, metric: str) -> Cell:
    values = tuple(pair for pair in cell.score.values if pair[0] != metric)
    return cell._replace(score=cell.score._replace(values=values))


def _by_subject(cells: _Cells) -> _Cells | None:
    """Make the subjects of a set its subsets, or return None if it has none."""
    dimensions = {name.casefold(): name for cell, _ in cells for name, _ in cell.groups}
    dimension = dimensions.get(SUBJECT) or dimensions.get(_FILE)
    if not dimension:
        return None
    return [(cell._replace(subset=dict(cell.groups).get(dimension, MISSING_GROUP)), count) for cell, count in cells]


def subject_of(groups: Mapping[str, str]) -> str:
    """Return the subject of a row in a set that has no subsets."""
    values = {name.casefold(): value for name, value in groups.items()}
    return values.get(SUBJECT) or values.get(_FILE) or MISSING_GROUP


def _with_cutoff_side(cell: Cell, cutoff: date) -> Cell:
    return cell._replace(groups=(*cell.groups, ("cutoff", side_of_cutoff(dict(cell.groups), cutoff))))


def side_of_cutoff(groups: Mapping[str, str], cutoff: date) -> str:
    """Place a row by its paper's date or, as a published row has none, by the dates of its release."""
    if DATE not in groups:
        return release_dates(groups["release"]).side_of(cutoff)
    return "before" if groups[DATE] <= str(cutoff) else "after"


def _cutoff_gap(sides: Mapping[str, GroupResult], cutoff: date) -> CutoffGap | None:
    if "before" not in sides or "after" not in sides:
        return None
    before = sides["before"].metrics["acc"]
    after = sides["after"].metrics["acc"]
    return CutoffGap(**dict(gap_between(before, after)), cutoff=cutoff) if before and after else None


def letter_results(choices: Mapping[tuple[str | None, str | None], int]) -> dict[str, LetterResult]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (target, answer), count in choices.items():
        if target and answer and len(target) == len(answer) == 1:
            counts[answer]["chosen"] += count
            counts[target]["keyed"] += count
            if target == answer:
                counts[target]["right"] += count
    return {
        letter: LetterResult(**{name: counts[letter][name] for name in LetterResult.model_fields})
        for letter in in_alphabet_order(counts)
    }


def in_alphabet_order(letters: Mapping[str, object]) -> list[str]:
    return sorted(letters, key=lambda letter: letter.replace("Ё", "ЕЁ"))


def position_bias(letters: Mapping[str, LetterResult]) -> float | None:
    total = sum(letter.keyed for letter in letters.values())
    return sum(abs(letter.chosen - letter.keyed) for letter in letters.values()) / (2 * total) if total else None


def _verdicts(tallies: Sequence[Tally]) -> Verdicts:
    counts = {name: sum(t.verdicts[name] for t in tallies) for name in Verdicts.model_fields if name != "disputed_rows"}
    disputed = dict.fromkeys(row_id for tally in tallies for row_id in tally.disputed_rows)
    return Verdicts(**counts, disputed_rows=list(disputed)[:_DISPUTED_ROWS])


def _figures(
    benchmark: Benchmark, cells: _Cells, wanted: Wanted, by_subset: bool, sampled_share: float
) -> dict[str, Any]:
    """Return the fields that a benchmark's result and a group's have in common.

    `by_subset` adds the means over subsets. `sampled_share` is how much of the set `--precision` has drawn, or else 0.
    """
    counts = {status: sum(cell.score.statuses[index] * n for cell, n in cells) for index, status in enumerate(STATUSES)}
    with_target = [(cell.odds, count) for cell, count in cells if cell.odds]
    scored = sum(count for _, count in with_target)
    names = share_metrics(benchmark, wanted.method)
    replies = counts["answered"] + counts["unparsed"] + counts["truncated"]
    well_formed = None
    if replies and "exact_match" in names:
        well_formed = sum(cell.score.well_formed * count for cell, count in cells) / replies
    if wanted.is_judged:
        names.append("judge_score")
    if wanted.is_rotated:
        names.append("acc_all_rotations")
    if has_valid_acc(benchmark, wanted.aggregation, wanted.method):
        names += ["valid_acc", "coverage"]
    metrics: dict[str, Metric | None] = {}
    for name in names:
        rows = _metric_rows(cells, name, sampled_share)
        metrics[name] = mean_of_rows(rows, sampled_share) if rows else None
    metrics |= {name: _continuous_metric(cells, name, sampled_share) for name in CONTINUOUS_METRICS[wanted.method]}
    if by_subset:
        metrics["acc_subset_mean"] = _mean_over(benchmark, cells, "subsets", sampled_share)
        if wanted.aggregation != "rows":
            metrics["protocol_score"] = _mean_over(benchmark, cells, wanted.aggregation, sampled_share)
    return {
        "rows": sum(count for _, count in cells),
        "samples": sum(counts.values()),
        **counts,
        "scored": scored,
        "metrics": metrics,
        "chance": fsum(odds.chance * count for odds, count in with_target) / scored if scored else None,
        "ceiling": fsum(odds.ceiling * count for odds, count in with_target) / scored if scored else None,
        "well_formed": well_formed,
    }


def _metric_rows(cells: _Cells, metric: str, sampled_share: float) -> list[Rows]:
    # A sample under --precision has no clusters: its only error is which rows were drawn, and each was drawn alone.
    return [
        Rows(value, count, sum(cell.score.statuses), None if sampled_share else cell.cluster)
        for cell, count in cells
        for name, value in cell.score.values
        if name == metric
    ]


def _mean_over(benchmark: Benchmark, cells: _Cells, level: Aggregation, sampled_share: float) -> Metric | None:
    """Return the mean of the subsets' `acc`. At the level `tasks`, each task weighs the same instead."""
    by_subset: dict[str, _Cells] = defaultdict(list)
    for cell, count in cells:
        by_subset[cell.subset].append((cell, count))
    subsets = {}
    for name, members in by_subset.items():
        rows = _metric_rows(members, "acc", sampled_share)
        if rows:
            subsets[name] = rows
    if not subsets:
        return None
    if len(subsets) == 1 and not benchmark.layout.has_subsets:
        return mean_of_rows(next(iter(subsets.values())), sampled_share)
    weights = [1.0] * len(subsets)
    if level == "tasks" and benchmark.layout.has_subsets:
        sizes = Counter(map(benchmark.task_of, subsets))
        weights = [1 / sizes[benchmark.task_of(name)] for name in subsets]
    return mean_of_subsets(list(subsets.values()), weights)
