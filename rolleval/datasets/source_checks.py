"""Check the sources of an unattended roll: pin the subsets that are whole, and keep the earlier rows of the rest."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rolleval.config import DataConfig
from rolleval.datasets.arxivroll import FULL, RELEASE
from rolleval.datasets.benchmark import Benchmark, split_of
from rolleval.datasets.hub_faults import HUB_TITLES
from rolleval.datasets.pinning import Offer, PinnedBenchmark, checked_pin, pin
from rolleval.datasets.sources import (
    chosen_benchmarks,
    files_of,
    hub_offer,
    matching,
    no_such_subset,
    offer_at,
    separate_home_built,
    source_location,
    warn_of_missing_subsets,
)
from rolleval.errors import HubUnavailableError, InputError
from rolleval.store import datasets
from rolleval.store.files import Store
from rolleval.store.manifest import digest_of


@dataclass
class SourceCheck:
    benchmarks: list[PinnedBenchmark] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """The warnings name subsets that cannot be read yet."""
    failures: list[str] = field(default_factory=list)
    """The failures name sources that cannot be read at all."""
    offered: set[str] = field(default_factory=set)
    """The subsets that `--subsets` could choose from."""

    def unmatched(self, patterns: Iterable[str]) -> list[str]:
        # What a source that has failed offers is not known.
        return [pattern for pattern in patterns if not (self.failures or matching(self.offered, [pattern]))]


def check_sources(store: Store, config: DataConfig, settle_seconds: float, built_folder: str | None) -> SourceCheck:
    """Pin what each source offers now.

    `built_folder` is where rolls build snapshots. Its files are always whole, and it may have none yet.
    """
    sighting = SourceCheck()
    for benchmark in chosen_benchmarks(config):
        failures = len(sighting.failures)
        location = files_of(benchmark, config)
        is_built_here = location is not None and location == built_folder
        if is_built_here and not Store(built_folder or "").list(""):
            continue
        settle = None if is_built_here or benchmark.is_sample else settle_seconds
        pinned = _look_at(store, config, benchmark, settle, sighting)
        if pinned.subsets:
            sighting.benchmarks.append(pinned)
        elif len(sighting.failures) == failures:
            sighting.warnings.append(f"{benchmark.name} has no subset to evaluate yet.")
    for pattern in sighting.unmatched(config.subsets):
        # A watch file may wait for a release, or for a domain of one, but no release will have a misspelt name.
        in_any_release = re.sub(rf"^{RELEASE}|^\d{{1,4}}m?", "*", pattern)
        if not matching({*sighting.offered, *FULL.layout.published_subsets()}, [in_any_release]):
            raise no_such_subset(pattern, sorted(sighting.offered))
        if sighting.benchmarks:
            sighting.warnings.append(f"No subset matches {pattern} yet.")
    sighting.benchmarks = separate_home_built(store, sighting.benchmarks)
    return sighting


def _look_at(
    store: Store, config: DataConfig, benchmark: Benchmark, settle_seconds: float | None, sighting: SourceCheck
) -> PinnedBenchmark:
    split = split_of(benchmark, config.split)
    location = files_of(benchmark, config)
    patterns = config.subsets if benchmark.layout.has_subsets else []
    origin = source_location(location) if location else config.hub
    # A folder has a separate listing, which runs without --data do not see.
    listing_name = f"from-{digest_of(origin, 12)}-{split}" if location else split
    known = datasets.read_listing(store, benchmark.name, listing_name)
    offer: Offer = {}
    try:
        if location:
            offer = offer_at(benchmark, split, location, settle_seconds)
        elif not known or known.origin in HUB_TITLES:
            origin, offer = hub_offer(benchmark, split, config.hub)
    except InputError as error:
        sighting.failures.append(f"{benchmark.name}: {error}")
    earlier = known.pinned if known else {}
    pinned = {}
    for subset, rows in earlier.items():
        try:
            pinned[subset] = checked_pin(store, benchmark, rows, known.origin if known else origin)
        except InputError as error:
            # A source that still offers the subset gives it anew below.
            if subset not in offer:
                sighting.failures.append(f"{benchmark.name}: {error}")
    sighting.offered.update([*offer, *earlier] if benchmark.layout.has_subsets else [])
    for subset in matching(offer, patterns):
        try:
            pinned[subset] = pin(store, benchmark, split, subset, offer[subset](), config.for_benchmark(benchmark.name))
        except HubUnavailableError as error:
            # Each further subset would be waited for just as long.
            sighting.failures.append(f"{benchmark.name}: {error}")
            break
        except InputError as error:
            outcome = "keeps its earlier rows" if subset in pinned else "is left for later"
            sighting.warnings.append(f"{benchmark.name} {subset} {outcome}: {error}")
    if pinned != earlier:
        offered = sorted({*offer, *pinned})
        listing = datasets.Listing(origin=origin, listed_at=datetime.now(UTC), offered=offered, pinned=pinned)
        datasets.save_listing(store, benchmark.name, listing_name, listing)
    found = PinnedBenchmark(benchmark, split, [pinned[name] for name in matching(pinned, patterns)])
    if offer or not known:
        return warn_of_missing_subsets(store, found, origin, [*offer, *pinned], patterns)
    return warn_of_missing_subsets(store, found, known.origin, known.offered, patterns)
