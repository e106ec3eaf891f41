"""Choose the rows of a subset that a run scores, under `--limit` and with some rows given up as shots."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rolleval.datasets.benchmark import Benchmark, Row
from rolleval.datasets.own.benchmark import SUBJECT, OwnSet
from rolleval.datasets.pinning import pinned_rows
from rolleval.datasets.shots import can_be_spared
from rolleval.errors import InputError
from rolleval.store.files import Store
from rolleval.store.manifest import PinnedSubset, SelectedSubset


def selected_subset(
    store: Store, benchmark: Benchmark, subset: PinnedSubset, limit: float | None, shots: int, questions: Counter[int]
) -> SelectedSubset:
    """Take the first rows of a subset, or of each of its subjects, and set the last ones aside as shots.

    `shots` is 0 where the shots come from another split. `questions` counts the questions of the whole run.
    """
    if not shots and not (limit and subset.subject_group):
        return SelectedSubset(**subset.model_dump(), selected=_limited(subset.rows, limit))

    by_subject: dict[str, list[int]] = defaultdict(list)
    by_column: dict[str, list[int]] = defaultdict(list)
    sparable = set()
    for position, row in enumerate(pinned_rows(store, benchmark.name, subset)):
        by_subject[_subject(subset, row)].append(position)
        by_column[row.meta.get(SUBJECT, "")].append(position)
        if shots and can_be_spared(benchmark, row, questions):
            sparable.add(position)

    # One file may hold many subjects. If one of them is too small to spare its own shots, all share the last rows.
    has_subject_column = isinstance(benchmark, OwnSet) and not subset.subject_group and len(by_column) > 1
    if has_subject_column and all(len(sparable.intersection(own[1:])) >= shots for own in by_column.values()):
        spared = {position for own in by_column.values() for position in _last_rows(own, sparable, shots, subset.name)}
        left = [position for position in range(subset.rows) if position not in spared][: _limited(subset.rows, limit)]
        return SelectedSubset(
            **subset.model_dump(), selected=len(left), spans=_spans(left), shot_rows=tuple(sorted(spared))
        )

    scored: list[int] = []
    shot_rows: list[int] = []
    for subject, positions in by_subject.items():
        spare = _last_rows(positions, sparable, shots, f"{subject or subset.name} of {benchmark.name}")
        if subset.subject_group:
            left = [position for position in positions if position not in spare]
        else:
            left = positions[: spare[0]]
        scored += left[: _limited(len(positions), limit)]
        shot_rows += spare

    has_spans = subset.subject_group and len(scored) < subset.rows
    return SelectedSubset(
        **subset.model_dump(),
        selected=len(scored),
        spans=_spans(sorted(scored)) if has_spans else (),
        shot_rows=tuple(sorted(shot_rows)),
    )


def selected_positions(subset: SelectedSubset) -> Sequence[int]:
    if not subset.spans:
        return range(subset.selected)
    return [position for start, end in subset.spans for position in range(start, end)]


def _subject(subset: PinnedSubset, row: Row) -> str:
    return row.meta.get(subset.subject_group, "") if subset.subject_group else ""


def _limited(rows: int, limit: float | None) -> int:
    if limit is None:
        return rows
    if limit >= 1:
        return min(rows, int(limit))
    return max(1, int(rows * limit))


def _last_rows(positions: Sequence[int], sparable: set[int], count: int, title: str) -> list[int]:
    """Choose `count` shots from the end. The first row is never taken, so that something is left to score."""
    if not count:
        return []
    spare = [position for position in positions[1:] if position in sparable][-count:]
    if len(spare) < count:
        raise InputError(
            f"--shots {count} is more than {title} can spare: {len(spare)}. A shot is a row with "
            "a key that is in the run only once, and one row must be left to score."
        )
    return spare


def _spans(positions: Iterable[int]) -> tuple[tuple[int, int], ...]:
    spans: list[tuple[int, int]] = []
    for position in positions:
        if spans and spans[-1][1] == position:
            spans[-1] = (spans[-1][0], position + 1)
        else:
            spans.append((position, position + 1))
    return tuple(spans)
