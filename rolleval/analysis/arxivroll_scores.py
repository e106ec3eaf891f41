"""ArxivRollBench's own ways to judge a run: its trend over releases, robustness, and its place in a published table."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

from rolleval.advice import how_to_finish
from rolleval.command_results import PublishedLine, PublishedTable
from rolleval.datasets.benchmark import BrokenRowError, RawRow
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.fields import fold, quoted, required_text
from rolleval.datasets.file_formats import read_side_table
from rolleval.errors import InputError
from rolleval.results import BenchmarkResult, Metric, Record, RunResult, accs_of

PublicScores = dict[str, dict[str, float]]
"""Scores on public benchmarks, by the model's name in lower case and then by domain."""

_TASKS = ("s", "c", "p")
_SUBSETS_A_RELEASE = 24


class Robustness(Record):
    releases: dict[str, Metric]
    domains: dict[str, float]
    rs_i: float | None
    """The mean over domains of 2 (public - private) / (public + private)."""
    rs_i_domains: list[str]
    rs_ii: float | None
    """The sample standard deviation over domains."""
    rs_ii_normalised: float | None


def robustness_of(figures: BenchmarkResult, public: Mapping[str, float]) -> Robustness:
    releases = accs_of(figures.groups["release"])
    domains = accs_of(figures.groups["domain"])
    private = {name: acc.value for name, acc in domains.items()}
    gaps = {
        name: 2 * (public[name] - score) / (public[name] + score) if public[name] + score else 0.0
        for name, score in private.items()
        if name in public
    }
    spread = stdev(private.values()) if len(private) > 1 else None
    mean = fmean(private.values())
    return Robustness(
        releases=releases,
        domains=private,
        rs_i=fmean(gaps.values()) if gaps else None,
        rs_i_domains=list(gaps),
        rs_ii=spread,
        rs_ii_normalised=spread / mean if spread is not None and mean else None,
    )


class ScoreReader:
    """Reads the scores of one file, which must be all shares or all percentages."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    @property
    def unit(self) -> int:
        return 100 if "percentage" in self._kinds else 1

    def read(self, cell: str) -> float:
        text = cell.strip()
        try:
            score = float(text.removesuffix("%").replace(",", "."))
        except ValueError:
            score = math.nan
        if not 0 <= score <= 100:
            raise BrokenRowError(f"the score {quoted(text)} is neither a share nor a percentage")
        kind = "percentage" if score > 1 or text.endswith("%") else "share"
        self._kinds.update([kind] if score else [])
        if len(self._kinds) > 1:
            raise BrokenRowError(
                f"{quoted(text)} looks like a {kind}, unlike the scores above. Write % after percentages"
            )
        return score


def read_public_scores(location: str, encoding: str | None = None) -> PublicScores:
    """Read the file of `--public`, and return its scores as shares."""
    scores: PublicScores = {}
    reader = ScoreReader()

    def take(raw: RawRow) -> None:
        model = required_text(raw, "model").strip()
        domain = required_text(raw, "domain").strip()
        text = required_text(raw, "score").strip()
        score = reader.read(text)
        if scores.setdefault(model.lower(), {}).setdefault(fold(domain), score) != score:
            raise BrokenRowError(f"{quoted(model)} has another score for {quoted(domain)} already")

    read_side_table(location, ("model", "domain", "score"), take, encoding)
    if not scores:
        raise InputError(f"{location} has no scores")
    unit = reader.unit
    return {model: {domain: score / unit for domain, score in by_domain.items()} for model, by_domain in scores.items()}


def place_among_published(results: Sequence[RunResult], location: str, encoding: str | None) -> list[PublishedTable]:
    """Return a table for each release that the file and a run both have. A task's score is its mean over domains."""
    published = _read(location, encoding)
    lines = defaultdict(list)
    warnings = defaultdict[str, list[str]](list)
    for result in results:
        if not result.complete:
            raise InputError(f"run {result.run_id} is incomplete, so it has no place. {how_to_finish(result)}")
        placed = [entry for entry in _lines_of(result) if entry[0] in published]
        if not placed:
            releases = ", ".join(sorted(published))
            raise InputError(
                f"run {result.run_id} lacks some of the three tasks in each release of {location}: {releases}"
            )
        for release, line, doubts in placed:
            lines[release].append(line)
            warnings[release] += [f"{result.label} {doubt}" for doubt in doubts]
    tables = []
    for release in sorted(lines):
        every = sorted([*published[release], *lines[release]], key=lambda line: -line.mean)
        ranked = [own.model_copy(update={"rank": 1 + sum(o.mean > own.mean for o in every)}) for own in every]
        tables.append(PublishedTable(release=release, lines=ranked, warnings=warnings[release]))
    return tables


def _lines_of(result: RunResult) -> Iterator[tuple[str, PublishedLine, list[str]]]:
    for name, figures in result.benchmarks.items():
        if not benchmark_named(name).tasks:
            continue
        for release in figures.groups["release"]:
            means = {}
            for task in _TASKS:
                group = figures.groups["release_task"].get(f"{release}_{task}")
                mean = group.metrics["acc_subset_mean"] if group else None
                if mean:
                    means[task] = mean.value
            subsets = sum(subset.startswith(f"{release}_") for subset in figures.groups["subset"])
            doubts = {
                "is contaminated: it has memorised keys of this release.": release in figures.memorised_releases,
                f"was asked under the protocol {result.protocol.name}, which is not the authors'. Its place says "
                "little.": "protocol_score" not in figures.metrics,
                f"has only {subsets} of the {_SUBSETS_A_RELEASE} subsets.": subsets < _SUBSETS_A_RELEASE,
                "has only some of each subset's rows.": bool(result.limit or figures.sample),
            }
            if len(means) == len(_TASKS):
                line = PublishedLine(model=result.label, run_id=result.run_id, tasks=means, mean=fmean(means.values()))
                yield release, line, [doubt for doubt, holds in doubts.items() if holds]


def _read(location: str, encoding: str | None) -> dict[str, list[PublishedLine]]:
    reader = ScoreReader()
    rows = []

    def take(raw: RawRow) -> None:
        model = required_text(raw, "model").strip()
        release = required_text(raw, "release").strip()
        rows.append((model, release.lower(), [reader.read(required_text(raw, task.upper())) for task in _TASKS]))

    read_side_table(location, ("model", "release", *_TASKS), take, encoding)
    if not rows:
        raise InputError(f"{location} has no scores")
    lines = defaultdict(list)
    for model, release, scores in rows:
        tasks = {task: score / reader.unit for task, score in zip(_TASKS, scores, strict=True)}
        lines[release].append(PublishedLine(model=model, tasks=tasks, mean=fmean(tasks.values())))
    return dict(lines)
