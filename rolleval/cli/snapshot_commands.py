"""The commands `snapshot harvest` and `snapshot build`."""

import shlex
from typing import Annotated

from cyclopts import Parameter

from rolleval.cli import output
from rolleval.cli.flags import REQUIRED, Given, JsonFlag, with_flags
from rolleval.config import validated
from rolleval.datasets.catalog import HOME_BUILT
from rolleval.report.terminal import say
from rolleval.snapshots.settings import BuildSettings, HarvestSettings
from rolleval.text import counted, tallied


@with_flags(HarvestSettings)
def harvest(
    *,
    given: Given,
    target: Annotated[
        str, Parameter(name="--output", help="A .jsonl file or a folder, here or on S3.", group=REQUIRED)
    ],
    json: JsonFlag = False,
) -> int:
    """Fetch the text of the arXiv papers that were first submitted in a window. Run it again to go on.

    Exit status: 0 done, 1 cut short, 2 bad input.
    """
    from rolleval.control import Stop
    from rolleval.snapshots import harvesting
    from rolleval.snapshots.arxiv import HarvestStoppedError

    settings = validated(HarvestSettings, given, {"first": "--from", "last": "--until"})
    try:
        harvested = harvesting.harvest(settings, target, Stop())
    except HarvestStoppedError as error:
        say(output.notices, f"rolleval: {error}. Run the same command again to go on from here.", "yellow")
        return output.INCOMPLETE
    if json:
        output.print_json(harvested.model_dump(mode="json"))
        return output.COMPLETE
    say(
        output.results,
        f"{harvested.output}: {harvested.papers:,} of the {counted(harvested.listed, 'paper')} in the window.",
        "bold",
    )
    for title, counts in (
        ("Domains", harvested.domains),
        ("Licences", harvested.licences),
        ("Skipped", harvested.skipped),
    ):
        say(output.results, f"{title}: {tallied(counts) or 'none'}.")
    return output.COMPLETE


@with_flags(BuildSettings)
def build(
    *,
    papers: Annotated[str, Parameter(help="The file or folder that harvest wrote.", group=REQUIRED)],
    given: Given,
    target: Annotated[str, Parameter(name="--output", help="A folder, here or on S3.", group=REQUIRED)],
    json: JsonFlag = False,
) -> None:
    """Cut sequencing, cloze and prediction questions from papers, in ArxivRollBench's layout."""
    from rolleval.flows.commands import build_snapshot
    from rolleval.snapshots.generator.card import snapshot_blocks

    manifest = build_snapshot(papers, validated(BuildSettings, given), target)
    if json:
        output.print_json(manifest.model_dump(mode="json"))
    else:
        output.print_tables(snapshot_blocks(manifest))
        flags = shlex.join(["--datasets", HOME_BUILT, "--data", f"{HOME_BUILT}={target}"])
        say(output.results, f"\nTo evaluate a model on it: rolleval run {flags} --model …")
