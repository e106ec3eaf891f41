"""Assemble a report's HTML page, with some of its runs' samples embedded."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import orjson
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rolleval.advice import next_step
from rolleval.analysis.all_pairs import ScoresOfRuns
from rolleval.analysis.excerpts import Excerpts, Sample, SampleId, groups_of, without_quotations
from rolleval.analysis.score_table import rows_by_label, table_of
from rolleval.analysis.standings import curves_of, standings_of
from rolleval.command_results import Curve, Weighting
from rolleval.datasets.catalog import benchmark_named
from rolleval.report import cells, score_table, states
from rolleval.report.comparison import leading_change, leads_on_old_releases, old_change_in_words, verdict_on_change
from rolleval.report.html import charts, views
from rolleval.report.rankings import leaderboard_runs, rows_of_board, standing_in_words, verdict_on
from rolleval.report.run_result import (
    extent_note,
    partial_score,
    prompt_findings,
    release_dates_in_words,
    ways_of_asking,
)
from rolleval.results import STATUSES
from rolleval.runs.command_line import command_of
from rolleval.runs.run import Run
from rolleval.scoring.statistics import SIGNIFICANT
from rolleval.store.files import Store
from rolleval.store.leaderboards import Leaderboard, Unfinished
from rolleval.store.runs import command_for, missing_samples, require_scores
from rolleval.text import counted, dollars, excerpt, printable, shortened

MOST_CHARS = 6000
MOST_BYTES = 5_000_000

_MOST_PAGE_BYTES = 7_500_000
_FOLDER = Path(__file__).parent
_SCRIPTS = ("buttons.js", "samples.js", "browsing.js", "live.js")
_REPLIES = ("reasoning", "reply", "error", "judge_reply")
_SECOND_LABELS = {"A": "B", "a": "b", "А": "Б", "а": "б", "1": "2"}
_FIRST_OPTION = re.compile(r"^([ (\[*-]{0,4}(?:\w{1,12} )?)([AaАа1])([).:\]*]+)", re.MULTILINE)
"""The start of a line such as `A) `, `(a) ` or `**Selection 1**`, as the label and what stands on either side of it."""
_FIGURES = (
    *("row_hash", "status", "acc", "exact_match", "answer", "target", "judge_status", "judge_score"),
    *("option_logprobs", "option_probabilities"),
)

SamplesUrl = Callable[[Sequence[Run]], str]


def for_script(document: Any) -> str:
    """Return JSON that cannot close the script element that holds it, or open anything inside it."""
    return orjson.dumps(document).decode().replace("<", "\\u003c")


def row_of(run: Run, sample: Sample) -> dict[str, Any]:
    groups = groups_of(run, sample["benchmark"], sample["groups"])
    return {name: sample[name] for name in (*SampleId._fields, "row_id")} | {"groups": groups}


def side_of(sample: Sample, most_chars: int | None = None) -> dict[str, Any]:
    texts = {name: _clipped(sample[name], most_chars) for name in _REPLIES if sample[name] is not None}
    texts["prompt"] = _clipped_prompt(sample["prompt"], most_chars)
    return {name: sample[name] for name in _FIGURES if sample[name] is not None} | texts


def embedded_rows(runs: Sequence[Run], excerpts: Excerpts, most_bytes: int = MOST_BYTES) -> list[Any]:
    """Return the rows that a page embeds. A row's `sides` holds its sample in each run, or None.

    A side omits its prompt where that is the row's own.
    """
    rows: dict[SampleId, dict[str, Any]] = {}
    ids = excerpts.ids
    for number in range(len(runs)):
        for sample_id, sample in excerpts.samples(number, ids):
            side = side_of(sample, MOST_CHARS)
            empty = {**row_of(runs[number], sample), "prompt": side["prompt"], "sides": [None] * len(runs)}
            row = rows.setdefault(sample_id, empty)
            row["sides"][number] = {
                name: value for name, value in side.items() if (name, value) != ("prompt", row["prompt"])
            }
        ids = _those_that_fit(ids, rows, most_bytes)
        rows = {sample_id: rows[sample_id] for sample_id in ids if sample_id in rows}
    in_order = sorted(rows, key=lambda s: (s.benchmark, s.subset, s.place, s.rewording, s.repeat, s.rotation))
    return [rows[sample_id] for sample_id in in_order]


def _those_that_fit(ids: list[SampleId], rows: dict[SampleId, dict[str, Any]], most_bytes: int) -> list[SampleId]:
    size = 0
    for index, sample_id in enumerate(ids):
        size += len(for_script(rows[sample_id]).encode()) + 1 if sample_id in rows else 0
        if size > most_bytes:
            return ids[:index]
    return ids


def _clipped_prompt(prompt: str, most: int | None) -> str:
    """Shorten only what comes before a prompt's options. If they cannot be told from the rest, keep all of it."""
    first = _FIRST_OPTION.search(prompt)
    if not first:
        return prompt
    before, label, after = first.groups()
    options = prompt[first.start() :]
    if before + _SECOND_LABELS[label] + after not in options:
        return prompt
    return _clipped(prompt[: first.start()], most) + options


def _clipped(text: str, most: int | None) -> str:
    """Shorten a text by cutting out its middle, since a passage ends in its question and a reply in its answer."""
    if most is None or len(text) <= most:
        return text
    return f"{text[: most // 2]}\n\n[… {len(text) - most:,} characters left out …]\n\n{text[-most // 2 :]}"


def report_page(
    runs: Sequence[Run],
    *,
    names: Sequence[str] = (),
    unfinished: Sequence[Unfinished] = (),
    title: str | None = None,
    samples_url: SamplesUrl | None = None,
    curves: Sequence[Curve] | None = None,
    behind: Container[str] = (),
    table_rows: Mapping[str, Sequence[Run]] | None = None,
    weightings: Mapping[str, Weighting] = {},
    as_of: datetime | None = None,
    models: Mapping[str, Sequence[str]] | None = None,
    no_samples: bool = False,
) -> str:
    """Return the HTML report of one run, or of several side by side.

    A leaderboard passes `names`, its `unfinished` models, `title`, `curves`, the ids of the runs that are
    `behind`, its table's rows and `weightings`, and its date. With `samples_url` the page fetches samples from there,
    and embeds none.

    A leaderboard also passes `models`, which has the ids of each model's present and earlier runs, in the order of
    `runs`. Its links name models, since each roll replaces the runs.
    """
    for run in runs:
        require_scores(run.result)
    if no_samples:
        runs = [without_quotations(run) for run in runs]
    labels = list(names) or _labels(runs)
    is_of_several = len(runs) != 1 or bool(unfinished)
    standings = []
    scores = None
    if is_of_several:
        ranked = {number: run for number, run in enumerate(runs) if run.result.complete and run.id not in behind}
        accs = ScoresOfRuns(ranked)
        standings = standings_of(runs, accs, against_leader=bool(names))
        scores = table_of(table_rows or rows_by_label([[run] for run in runs]), weightings, behind=behind, accs=accs)
    subsets = sorted({(b.name, s.name) for run in runs for b in run.manifest.benchmarks for s in b.subsets})
    short_labels = shortened(_with_benchmarks(labels, runs), 30)
    if curves is None:
        curves = curves_of(runs)
    values = {
        "runs": runs,
        "labels": labels,
        "short_labels": short_labels,
        "standings": standings,
        "scores": scores,
        "numbers": {run.id: number for number, run in enumerate(runs)},
        "is_of_several": is_of_several,
        "unfinished": unfinished,
        "behind": behind,
        "as_of": as_of,
        "curves": [curve for curve in curves if len(curve.points) > 1],
        "is_served": bool(samples_url),
        "no_samples": no_samples,
    }
    body = render("several.html" if is_of_several else "one.html", **values)
    room = min(MOST_BYTES, _MOST_PAGE_BYTES - len(body.encode()))
    excerpts = None if samples_url or no_samples else Excerpts(runs, standings)
    rows = embedded_rows(runs, excerpts, room) if excerpts else None
    problems = excerpts.problems if excerpts else [missing_samples(run.store, run.result) for run in runs]
    data = {
        "ids": list(models) if models else [run.id for run in runs],
        "models": models,
        "labels": short_labels,
        "subsets": subsets,
        "groups": views.group_choices(runs),
        "url": samples_url and samples_url(runs),
        "rows": rows,
    }
    return render(
        "report.html",
        **values,
        title=title or (_title_of_several(len(scores.table), len(runs)) if scores else labels[0]),
        body=Markup(body),
        problems=list(filter(None, problems)),
        embedded=sum(side is not None for row in rows or () for side in row["sides"]),
        total=sum(figures.samples for run in runs for figures in run.result.benchmarks.values()),
        has_variants=any(figures.samples > figures.rows for run in runs for figures in run.result.benchmarks.values()),
        most_chars=MOST_CHARS,
        data=Markup(for_script(data)),
    )


def leaderboard_page(store: Store, board: Leaderboard, samples_url: SamplesUrl | None = None) -> str:
    runs, lost = leaderboard_runs(store, board.ranked)
    behind = {entry.name for entry in board.entries if entry.is_behind}
    run_ids = {entry.name: [own.run_id for own in (*entry.history, entry)] for entry in board.entries}
    return report_page(
        list(runs.values()),
        names=[f"{name} (behind)" if name in behind else name for name in runs],
        unfinished=[*board.unfinished, *lost],
        title=f"Leaderboard {board.watch}",
        samples_url=samples_url,
        curves=board.curves,
        behind={run.id for name, run in runs.items() if name in behind},
        table_rows=rows_of_board(board, runs),
        weightings=board.weightings,
        as_of=board.updated_at,
        models={name: run_ids[name] for name in runs},
    )


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def _labels(runs: Sequence[Run]) -> list[str]:
    """Label each run as its row in the table of models is, which has the end of its id only if that is needed."""
    rows = rows_by_label([[run] for run in runs])
    label_of = {run.id: label for label, of_row in rows.items() for run in of_row}
    return [label_of[run.id] for run in runs]


def _title_of_several(models: int, runs: int) -> str:
    """A card makes several runs of a model, which the reader takes for one."""
    return f"{runs} runs compared" if models >= runs else f"{counted(models, 'model')}, {runs} runs"


def _with_benchmarks(labels: Sequence[str], runs: Sequence[Run]) -> list[str]:
    """Tell a model's runs apart, for a list that has those of all benchmarks."""
    times = Counter(labels)
    return [
        f"{label} on {', '.join(run.result.benchmarks)}" if times[label] > 1 else label
        for label, run in zip(labels, runs, strict=True)
    ]


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    style, *scripts = ((_FOLDER / "static" / name).read_text("utf-8") for name in ("report.css", *_SCRIPTS))
    script = "\n".join(['"use strict";', *scripts])
    environment.globals.update(
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
        benchmark_named=benchmark_named,
        ways_of_asking=ways_of_asking,
        partial_score=partial_score,
        prompt_findings=prompt_findings,
        standing_in_words=standing_in_words,
        verdict_on=verdict_on,
        verdict_on_change=verdict_on_change,
        leading_change=leading_change,
        leads_on_old_releases=leads_on_old_releases,
        old_change_in_words=old_change_in_words,
        extent_note=extent_note,
        finding_note=cells.finding_note,
        release_dates_in_words=release_dates_in_words,
        command_for=command_for,
        command_of=command_of,
        how_asked=cells.how_asked,
        states=states,
        next_step=next_step,
        charts=charts,
        facts=views,
        views=views,
        layout=score_table,
        STATUSES=STATUSES,
        SIGNIFICANT=SIGNIFICANT,
    )
    environment.filters.update(
        percent=cells.plain_percent,
        points=cells.points,
        figure=cells.figure,
        with_interval=cells.with_interval,
        p_value=cells.p_value,
        number="{:,}".format,
        counted=counted,
        dollars=dollars,
        excerpt=excerpt,
    )
    environment.tests.update(has_wrong_answers=views.has_wrong_answers)
    return environment
