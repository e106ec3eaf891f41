"""The commands `datasets`, `fetch` and `verify`."""

from typing import Annotated, Any

from cyclopts import Parameter

from rolleval.cli import output
from rolleval.cli.flags import Given, JsonFlag, StoreFlag, with_flags
from rolleval.config import (
    DataConfig,
    SourceOptions,
    default_store,
    validated,
)
from rolleval.datasets import catalog
from rolleval.report.checks import verification_blocks
from rolleval.report.tables import Table
from rolleval.report.terminal import say
from rolleval.store.datasets import read_listing
from rolleval.store.files import Store, open_store
from rolleval.text import counted


def datasets(*, store: StoreFlag = None, json: JsonFlag = False) -> None:
    """List the datasets, and what the store holds of each."""
    opened = open_store(store or default_store())
    entries = [_entry(opened, name) for name in catalog.dataset_names()]
    if json:
        output.print_json(entries)
    else:
        rows = [[entry["name"], entry["description"], _holdings(entry)] for entry in entries]
        output.print_tables([Table(["dataset", "what it is", "in the store"], rows, left=3)])


@with_flags(SourceOptions)
def fetch(
    *names: Annotated[str, Parameter(help="The datasets to fetch.")],
    given: Given,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Pin the newest rows of datasets in the store, so that runs need no hub."""
    from rolleval.datasets.sources import chosen_benchmarks, resolve

    values = {"datasets": list(names), "store": store or default_store(), **given}
    config = validated(DataConfig, values, {"datasets": "a dataset's name"})
    chosen_benchmarks(config)
    opened = open_store(config.store, create=True)
    fetched = resolve(opened, config, refresh=True)
    if json:
        output.print_json({p.benchmark.name: [s.model_dump(mode="json") for s in p.subsets] for p in fetched})
        return
    for pinned in fetched:
        rows = counted(sum(subset.rows for subset in pinned.subsets), "row")
        where = (
            counted(len(pinned.subsets), "subset")
            if pinned.benchmark.layout.has_subsets
            else f"the split {pinned.split}"
        )
        say(output.results, f"{pinned.benchmark.name}: pinned {rows} of {where} in {opened.uri}.")
        for warning in (warning for subset in pinned.subsets for warning in subset.warnings):
            say(output.notices, f"Warning: {warning}", "yellow")


def verify(
    *,
    repair: Annotated[bool, Parameter(help="Move damaged files to damaged/, so that runs make them anew.")] = False,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Read every file of a store, and check that they agree.

    Exit status: 0 sound, 1 not.
    """
    from rolleval.analysis.verification import verify_store

    verification = verify_store(open_store(store or default_store()), repair=repair)
    if json:
        output.print_json(verification.model_dump(mode="json"))
    else:
        output.print_tables(verification_blocks(verification))
    return output.COMPLETE if verification.ok else output.INCOMPLETE


def _entry(store: Store, name: str) -> dict[str, Any]:
    if name in catalog.SAMPLE_SUMMARIES:
        return {"name": name, "description": catalog.SAMPLE_SUMMARIES[name], "built_in": True, "fetched": {}}
    (benchmark,) = catalog.benchmarks_of(name)
    listings = {split: read_listing(store, name, split) for split in benchmark.layout.splits}
    fetched = {
        split: {
            "origin": listing.origin,
            "listed_at": listing.listed_at.isoformat(),
            "rows": sum(subset.rows for subset in listing.pinned.values()),
            "subsets": sorted(listing.pinned),
            "offered": listing.offered,
        }
        for split, listing in listings.items()
        if listing
    }
    return {"name": name, "description": benchmark.summary, "built_in": False, "fetched": fetched}


def _holdings(entry: dict[str, Any]) -> str:
    lines = []
    has_subsets = catalog.benchmarks_of(entry["name"])[0].layout.has_subsets
    for split, held in entry["fetched"].items():
        extent = f"{len(held['subsets'])} of {len(held['offered'])} subsets" if has_subsets else split
        lines.append(f"{extent}: {counted(held['rows'], 'row')}, {held['listed_at'][:10]}")
    return "\n".join(lines) or ("built in" if entry["built_in"] else "not fetched")
