"""Define a snapshot's manifest, and write its dataset card."""

from collections.abc import Iterator
from datetime import date

import yaml

from rolleval.datasets.arxivroll import GENERATOR, TASK_NAMES
from rolleval.report.cells import plain_percent
from rolleval.report.tables import Block, Gap, Heading, Line, Table, as_markdown, markdown_cell
from rolleval.results import Record
from rolleval.snapshots.generator.baselines import UNBALANCED
from rolleval.snapshots.papers import OPEN_LICENCES, Paper
from rolleval.text import counted, excerpt, tallied

MARK = "home-built-by-rolleval"
"""A build recognises the folder of an earlier build by this tag on the card."""

GENERATOR_NAME = f"{GENERATOR}2"
"""The same papers and seed must give the same bytes, so any change to the rows needs a new number."""

_READING = (
    "Model-labelled: in a blind reading of 60 rows that this generator cut from unarXive's sample, 56 (93%) had "
    "the key as their one defensible answer: 19 of 20 in sequencing and in cloze, and 18 of 20 in prediction. The "
    "rows of this snapshot have not been read. What fixes an answer also helps a solver that is trained on many "
    "shallow measures, which gets about 46% in sequencing, 29% in cloze and 39% in prediction."
)
"""The reading is made with `bench.blind_reading`, and the solver is that of `bench.shortcuts`."""
_NEAR_CHANCE = 0.05
_MOST_AUTHORS = 30


class SubsetFile(Record):
    rows: int
    sha256: str


class SnapshotManifest(Record):
    release: str
    generator: str
    seed: int
    per_paper: int
    papers: int
    """This many papers gave at least one row."""
    skipped: dict[str, int]
    first_date: date
    last_date: date
    licences: dict[str, int]
    rows: int
    subsets: dict[str, SubsetFile]
    baselines: dict[str, dict[str, float]]
    """This is the `acc` that each baseline can expect, by task and then by the baseline's name."""


def card_of(manifest: SnapshotManifest) -> str:
    """Return the dataset card without the lines of its last table, which `credit_of` gives for each paper."""
    configs = [
        {"config_name": name, "data_files": [{"split": "train", "path": f"{name}.jsonl"}]} for name in manifest.subsets
    ]
    front = {"license": "other", "language": ["en"], "task_categories": ["multiple-choice"], "tags": [MARK]}
    blocks = [
        *snapshot_blocks(manifest),
        Heading("Rows"),
        Line(
            "The layout is ArxivRollBench's. In `s` and `c` the keyed order, read left to right, restores the paper. "
            "Each row also has `paper`, `date`, `generator` and `sound_keys`. "
            "The text is the papers' own, under their licences."
        ),
        Heading("How many rows have one defensible answer"),
        Line(_READING),
        Heading("Papers"),
        Table(["arXiv", "submitted", "licence", "title", "authors"], [], left=5),
    ]
    return f"---\n{yaml.safe_dump({**front, 'configs': configs}, sort_keys=False)}---\n\n{as_markdown(blocks)}"


def credit_of(paper: Paper) -> str:
    authors = ", ".join(paper.authors[:_MOST_AUTHORS])
    if len(paper.authors) > _MOST_AUTHORS:
        authors += " et al."
    cells = (paper.id, str(paper.date), paper.license, paper.title, authors)
    return f"| {' | '.join(markdown_cell(excerpt(cell, 2000)) for cell in cells)} |\n"


def snapshot_blocks(manifest: SnapshotManifest) -> Iterator[Block]:
    yield Heading(f"{manifest.release}: a home-built snapshot in the layout of ArxivRollBench")
    yield Line("It is not a published release, and its scores do not compare with theirs.")
    yield Line(
        f"{counted(manifest.rows, 'row')} from {counted(manifest.papers, 'paper')}, first submitted from "
        f"{manifest.first_date} to {manifest.last_date}. Generator {manifest.generator}, seed {manifest.seed}, "
        f"at most {manifest.per_paper} rows of each task from a paper."
    )
    if manifest.skipped:
        yield Line(f"Papers left out: {tallied(manifest.skipped)}.")
    yield Line(f"Licences: {tallied(manifest.licences)}.")
    closed = sum(count for name, count in manifest.licences.items() if not OPEN_LICENCES.fullmatch(name))
    if closed:
        yield Line(f"Do not share these rows: the licence of {counted(closed, 'paper')} may not allow it.", "yellow")
    tasks = [task for task in TASK_NAMES if task in manifest.baselines]
    titles = [TASK_NAMES[task] for task in tasks]
    domains = sorted({name.split("_", 1)[1][:-2] for name in manifest.subsets})
    files = [[manifest.subsets.get(f"{manifest.release}_{domain}_{task}") for task in tasks] for domain in domains]
    yield Gap()
    yield Table(
        ["rows", *titles],
        [
            [domain, *(f"{file.rows:,}" if file else "-" for file in by_task)]
            for domain, by_task in zip(domains, files, strict=True)
        ],
    )
    yield Gap()
    yield Heading("Baselines that do not understand the text")
    names = dict.fromkeys(name for task in tasks for name in manifest.baselines[task])
    rows = [[name, *(plain_percent(manifest.baselines[task].get(name)) for task in tasks)] for name in names]
    yield Table(["acc, percent (chance is 25)", *titles], rows)
    yield Line(f"The generator steers all but {UNBALANCED}, which shows what another measure may still find.", "dim")
    shares = ((task, name, share) for task in tasks for name, share in manifest.baselines[task].items())
    far = [f"{name} on {TASK_NAMES[task]}" for task, name, share in shares if abs(share - 0.25) > _NEAR_CHANCE]
    if far:
        yield Line(f"More than 5 points from chance: {', '.join(far)}.", "yellow")
