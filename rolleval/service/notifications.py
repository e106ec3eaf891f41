"""Write a roll's notifications of failures, finished snapshots, and drops in score that are more than chance."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from rolleval.analysis.comparison import compare
from rolleval.command_results import Curve, Notice
from rolleval.datasets.catalog import benchmark_named
from rolleval.errors import InputError, MissingFileError
from rolleval.report.cells import percent, points, with_finding
from rolleval.results import BenchmarkResult, Metric, accs_of
from rolleval.runs.run import open_run
from rolleval.scoring.statistics import SIGNIFICANT, mean_gap
from rolleval.store.files import open_store
from rolleval.store.leaderboards import Leaderboard, Standing
from rolleval.text import counted


def notifications_of(board: Leaderboard, announced: Leaderboard) -> list[Notice]:
    """Write what a roll has to say. `board` knows what earlier rolls have said, and `announced` what this one adds."""
    notifications = []
    failures = announced.failures
    if set(failures) - set(board.failures):
        subject = f"The roll had {counted(len(failures), 'failure')}"
        notifications.append(Notice(event="failure", subject=subject, text="\n".join(failures)))
    known = set(board.announced_runs)
    for new in board.entries:
        old = next((standing for standing in reversed(new.history) if standing.run_id in known), None)
        if not old or new.run_id in known:
            continue
        drops = list(_drops(old, new))
        if drops:
            notifications.append(Notice(event="drop", subject=f"{new.name} has dropped", text="\n".join(drops)))
    notifications += _drops_in_training(known, board.curves)
    return [*notifications, *_finished_snapshots(board.finished, announced)]


def _drops(old: Standing, new: Standing) -> Iterator[str]:
    # `compare` refuses runs of different revisions or protocols, and a run may have been pruned or deleted since.
    with suppress(InputError, MissingFileError):
        yield from _drops_on_the_same_rows(old, new)
    with suppress(InputError):
        yield from _drops_on_a_release(old, open_run(open_store(new.store), new.run_id).result.benchmarks)


def _drops_in_training(known: set[str], curves: list[Curve]) -> Iterator[Notice]:
    for curve in curves:
        lines = [
            f"{curve.benchmark}: {points(point.drop)} points at step {point.step:,}, "
            f"from the best so far at {point.drop.from_step:,}."
            for point in curve.points
            if point.drop and point.run_id not in known
        ]
        if lines:
            yield Notice(event="drop", subject=f"{curve.series} has dropped", text="\n".join(lines))


def _finished_snapshots(known: dict[str, list[str]], board: Leaderboard) -> Iterator[Notice]:
    for name, revisions in board.finished.items():
        new = set(revisions) - set(known.get(name, ()))
        if not new:
            continue
        scores = [
            (
                entry.name if entry.method == "generate" else f"{entry.name} (method {entry.method})",
                entry.benchmarks[name],
            )
            for entry in board.ranked
            if name in entry.benchmarks and not entry.is_behind
        ]
        so_far = _subsets_by_release(name, revisions)
        added = _subsets_by_release(name, new)
        if not added:
            lines = [f"{model}: {percent(score.acc)}" for model, score in scores]
            yield Notice(event="snapshot", subject=f"New scores on {name}", text="\n".join(lines))
            continue
        lines = []
        for release in sorted(added):
            lines.append(f"{release}: {counted(so_far[release], 'subset')} so far, {added[release]} new or changed.")
            for model, score in scores:
                if release in score.releases:
                    lines.append(
                        f"  {model}: {with_finding(percent(score.releases[release]), score.memorised_releases)}"
                    )
        subject = f"New scores on {name} {', '.join(sorted(added))}"
        yield Notice(event="snapshot", subject=subject, text="\n".join(lines))


def _subsets_by_release(benchmark: str, revisions: Iterable[str]) -> Counter[str]:
    groups = (benchmark_named(benchmark).subset_groups(revision.partition("@")[0]) for revision in revisions)
    return Counter(of_subset["release"] for of_subset in groups if "release" in of_subset)


def _drops_on_the_same_rows(old: Standing, new: Standing) -> Iterator[str]:
    """Describe significant drops on the rows that two runs share. Only a new model or epoch can change those scores."""
    if (old.model_folder, old.epoch) == (new.model_folder, new.epoch) or old.store != new.store:
        return
    found = compare(open_store(new.store), [old.run_id, new.run_id], "acc", None, lambda _: None)
    for name, change in found.runs[1].differences.items():
        if change.value < 0 and change.p_holm < SIGNIFICANT:
            yield f"{name}: {points(change)} points on the same {change.rows:,} rows as in run {old.run_id}."


def _drops_on_a_release(old: Standing, benchmarks: dict[str, BenchmarkResult]) -> Iterator[str]:
    for name, figures in benchmarks.items():
        if name not in old.benchmarks or not benchmark_named(name).tasks:
            continue
        releases = sorted(figures.groups["release"])
        for previous, release in pairwise(releases):
            is_new = old.benchmarks[name].releases.get(release) != figures.groups["release"][release].metrics["acc"]
            change = change_between(figures, previous, release) if is_new else None
            if change and change.high < 0:
                yield f"{name}: {points(change)} points from {previous} to {release}, on the same domains and tasks."


def change_between(figures: BenchmarkResult, previous: str, release: str) -> Metric | None:
    """Compare two releases subset by subset, so that one with only its hardest task so far is not taken for a drop."""
    groups = figures.groups["subset"]
    subsets = {name: (groups[name].rows, acc) for name, acc in accs_of(groups).items()}
    pairs = []
    weights = []
    for name, (rows, acc) in subsets.items():
        earlier = subsets.get(previous + name.removeprefix(release))
        if name.startswith(f"{release}_") and earlier:
            earlier_rows, earlier_acc = earlier
            pairs.append((acc, earlier_acc))
            weights.append(rows * earlier_rows / (rows + earlier_rows))
    return mean_gap(pairs, weights) if pairs else None
