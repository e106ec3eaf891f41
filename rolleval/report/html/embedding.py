"""Samples as the page's script takes them."""

from collections.abc import Sequence
from typing import Any

import orjson

from rolleval.analysis.excerpts import Excerpts, Sample, Spot
from rolleval.analysis.runs import Run
from rolleval.analysis.standings import Standings

MOST_CHARS = 6000
MOST_BYTES = 5_000_000

_TEXTS = ("prompt", "reasoning", "reply", "error", "judge_reply")
_FIGURES = ("row_hash", "status", "acc", "exact_match", "answer", "target", "judge_status", "judge_score")


def for_script(document: Any) -> str:
    """JSON that cannot end, or open anything in, the script element that holds it."""
    return orjson.dumps(document).decode().replace("<", "\\u003c")


def row_of(sample: Sample) -> dict[str, Any]:
    return {name: sample[name] for name in ("benchmark", "subset", "row_id", "repeat", "rotation")}


def side_of(sample: Sample, most_chars: int | None = None) -> dict[str, Any]:
    texts = {name: _clipped(sample[name], most_chars) for name in _TEXTS if sample[name] is not None}
    return {name: sample[name] for name in _FIGURES if sample[name] is not None} | texts


def embedded_rows(runs: Sequence[Run], standings: Sequence[Standings], most_bytes: int = MOST_BYTES) -> list[Any]:
    """Each has a side for every run, or None. A prompt that the row has already is left out of a side."""
    excerpts = Excerpts(runs, standings)
    rows: dict[Spot, dict[str, Any]] = {}
    spots = excerpts.spots
    for number in range(len(runs)):
        for spot, sample in excerpts.samples(number, spots):
            side = side_of(sample, MOST_CHARS)
            row = rows.setdefault(spot, {**row_of(sample), "prompt": side["prompt"], "sides": [None] * len(runs)})
            row["sides"][number] = {name: own for name, own in side.items() if (name, own) != ("prompt", row["prompt"])}
        spots = _those_that_fit(spots, rows, most_bytes)
        rows = {spot: rows[spot] for spot in spots if spot in rows}
    return [rows[spot] for spot in sorted(rows, key=lambda spot: (*spot[:2], spot.place, *spot[2:4]))]


def _those_that_fit(spots: list[Spot], rows: dict[Spot, dict[str, Any]], most_bytes: int) -> list[Spot]:
    size = 0
    for place, spot in enumerate(spots):
        size += len(for_script(rows[spot]).encode()) + 1 if spot in rows else 0
        if size > most_bytes:
            return spots[:place]
    return spots


def _clipped(text: str, most: int | None) -> str:
    """The middle goes, since a prompt ends in its options and a reply in its answer."""
    if most is None or len(text) <= most:
        return text
    return f"{text[: most // 2]}\n\n[… {len(text) - most:,} characters left out …]\n\n{text[-most // 2 :]}"
