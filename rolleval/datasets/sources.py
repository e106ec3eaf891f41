"""Turn the datasets that a user names into pinned subsets, and choose the rows of them that a run takes."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from pathlib import Path
from string import ascii_uppercase

from rolleval.advice import fetch_command, option_name
from rolleval.config import BUILT_IN_PROTOCOLS, DataConfig, Hub, RunConfig
from rolleval.datasets import catalog, folders
from rolleval.datasets.benchmark import Benchmark, has_shots, rotations_of, split_of
from rolleval.datasets.catalog import HOME_BUILT, benchmark_named, dataset_names
from rolleval.datasets.folders import usual_settle_seconds
from rolleval.datasets.hub_faults import HUB_TITLES, NotOnHubError
from rolleval.datasets.instructions import instructions_to_ask, sends_instructions
from rolleval.datasets.lm_eval import lm_eval_task_of
from rolleval.datasets.own.benchmark import OwnSet
from rolleval.datasets.pinning import FILE_ROWS, Offer, PinnedBenchmark, checked_pin, pin, pinned_rows
from rolleval.datasets.selected_rows import selected_subset
from rolleval.datasets.shots import SubjectShots, count_questions, fetch_own_shots, own_shots, usable_shots
from rolleval.errors import HubUnavailableError, InputError, did_you_mean
from rolleval.processes.pool import ProcessPool, process_pool
from rolleval.store import datasets, leases, parquet
from rolleval.store.datasets import rows_path
from rolleval.store.files import Store, absolute_location
from rolleval.store.manifest import PinnedSubset, Protocol, SelectedBenchmark
from rolleval.text import counted, excerpt, placeholders

log = logging.getLogger(__name__)

_SAMPLES = Path(catalog.__file__).with_name("sample")
_REPORT_SECONDS = 5


def chosen_benchmarks(config: DataConfig) -> list[Benchmark]:
    """Return the benchmarks that a config names. An option that applies to none of them is refused as a mistake."""
    benchmarks = [
        benchmark
        for name in config.datasets
        for benchmark in catalog.benchmarks_of(name, may_be_own_set=is_own_set(config, name))
    ]
    for name in config.data:
        if name in catalog.SAMPLE_SUMMARIES:
            raise InputError(f"--data cannot replace the built-in rows of {name}")
        if name not in config.datasets:
            raise InputError(f"--data names {name!r}, which is not among the datasets: {', '.join(config.datasets)}")
    if config.split != "test" and not any(config.split in benchmark.layout.splits for benchmark in benchmarks):
        raise InputError(f"{option_name('split')} {config.split} applies only to rubin and newreasoning")
    if config.columns and not any(isinstance(benchmark, OwnSet) for benchmark in benchmarks):
        raise InputError("--columns applies only to a set of your own")
    if config.subsets and not any(benchmark.layout.has_subsets for benchmark in benchmarks):
        raise InputError(f"{option_name('subsets')} does not apply: {', '.join(config.datasets)} has no subsets")
    return list({benchmark.name: benchmark for benchmark in benchmarks}.values())


def resolve(store: Store, config: DataConfig, *, refresh: bool = False) -> list[PinnedBenchmark]:
    """Pin the subsets that a config names. A hub is asked only for what the store lacks, unless `refresh` is set.

    With `refresh`, the files that `--data` names also become what later runs use when they have no `--data`.
    """
    for name in config.datasets:
        if name in catalog.DATASETS or name in catalog.dataset_names():
            continue
        hint = did_you_mean(name, catalog.DATASETS)
        if hint:
            log.warning("%s is read as a set of your own%s.", name, hint)
    sources = [_Source(store, config, benchmark, refresh) for benchmark in chosen_benchmarks(config)]
    with ExitStack() as turns:
        # All processes take their turns in the same order, so that no two wait for each other.
        for source in sorted(sources, key=lambda source: source.benchmark.name):
            turns.enter_context(source.turn())
        for source in sources:
            source.find_subsets()
        offered = sorted({name for one in sources if one.benchmark.layout.has_subsets for name in one.offered})
        for pattern in config.subsets:
            if not matching(offered, [pattern]):
                raise no_such_subset(pattern, offered)
        pinned = [_pinned_from(source, config) for source in sources if source.wanted]
    return separate_home_built(store, pinned)


def _pinned_from(source: "_Source", config: DataConfig) -> PinnedBenchmark:
    """Pin a source. Advice about its file names flags, which would reach the command's other sets too."""
    name = source.benchmark.name
    try:
        return source.pin_all()
    except InputError as error:
        own_sets = {*config.datasets, *config.benchmarks}.difference(dataset_names())
        if type(error) is not InputError or name not in own_sets or len(own_sets) < 2:
            raise
        raise InputError(
            f'{error}\nFor this set alone, --columns goes into the config file: columns = "ROLE=COLUMN …" under '
            f"[benchmarks.{name}]."
        ) from None


def resolve_shots(store: Store, config: DataConfig, benchmark: Benchmark) -> PinnedSubset:
    data = {}
    location = config.data.get(benchmark.name)
    if location:
        data[benchmark.name] = location if location.startswith(folders.ON_THE_HUB) else folders.shots_beside(location)
    of_shots = config.model_copy(update={"datasets": [benchmark.name], "subsets": [], "data": data, "split": "shots"})
    source = _Source(store, of_shots, benchmark, refresh=False)
    with source.turn():
        source.find_subsets()
        return source.pin_all().subsets[0]


def files_of(benchmark: Benchmark, config: DataConfig) -> str | None:
    if benchmark.is_sample:
        return str(_SAMPLES / benchmark.name.removeprefix("sample_"))
    return config.data.get(benchmark.name)


def source_location(location: str) -> str:
    """Make what `--data` names mean the same from any working folder."""
    return location if location.startswith(folders.ON_THE_HUB) else absolute_location(location)


def offer_at(benchmark: Benchmark, split: str, location: str, settle_seconds: float | None = None) -> Offer:
    """Offer the subsets at a location that `--data` names."""
    if not location.startswith(folders.ON_THE_HUB):
        return folders.offer(benchmark, split, location, settle_seconds)
    from rolleval.datasets import huggingface

    return huggingface.offer_of_repo(benchmark, split, location)


def hub_offer(benchmark: Benchmark, split: str, hub: Hub) -> tuple[Hub, Offer]:
    """Return the hub that is used and its offer. It may not be the wanted one, as a benchmark may be on only one."""
    if not benchmark.layout.huggingface_repos(None):
        raise InputError(f"{benchmark.name} is on no hub: give --data {benchmark.name}=PATH")
    # Each client is slow to import, and most runs need neither.
    if hub == "modelscope" and benchmark.layout.modelscope_repo:
        from rolleval.datasets import modelscope

        return hub, modelscope.offer(benchmark, split, benchmark.layout.modelscope_repo)
    from rolleval.datasets import huggingface

    return "huggingface", huggingface.offer(benchmark, split)


def is_own_set(config: DataConfig, name: str) -> bool:
    if name in catalog.DATASETS or name in config.data:
        return name in config.data
    return "/" not in name and datasets.read_listing(Store(config.store), name, "test") is not None


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    globs = [pattern.replace("q-", "q_") for pattern in patterns] or ["*"]
    return sorted(name for name in names if any(fnmatchcase(name, glob) for glob in globs))


def no_such_subset(pattern: str, offered: Sequence[str]) -> InputError:
    hint = did_you_mean(pattern, offered)
    return InputError(
        f"{option_name('subsets')} {pattern!r} matches no subset{hint}. There are: {excerpt(', '.join(offered))}"
    )


def warn_of_missing_subsets(
    store: Store, pinned: PinnedBenchmark, origin: str, offered: Iterable[str], patterns: Sequence[str]
) -> PinnedBenchmark:
    """Add a warning if the rows are from a hub that lacks some of the published subsets that the patterns name."""
    published = matching(pinned.benchmark.layout.published_subsets(), patterns)
    missing = sorted(set(published).difference(offered))
    if origin not in HUB_TITLES or not missing or not pinned.subsets:
        return pinned
    name = pinned.benchmark.name
    first = pinned.subsets[0]
    warning = (
        f"{HUB_TITLES[origin]} did not offer {len(missing)} of the {len(published)} published subsets of {name} that "
        f"were asked for: {excerpt(', '.join(missing), 200)}. A score without them does not compare with one on all. "
        f"`{fetch_command(store.uri, name, origin, pinned.split)}` looks for them again."
    )
    # A manifest keeps warnings by subset, so this one travels with the first. The store's pin stays as it is.
    noted = first.model_copy(update={"warnings": (warning, *first.warnings)})
    return replace(pinned, subsets=[noted, *pinned.subsets[1:]])


class _Source:
    """Where one benchmark's rows come from in this run: files, the store's listing, or a hub.

    Within `turn`, call `find_subsets` and then `pin_all`.
    """

    def __init__(self, store: Store, config: DataConfig, benchmark: Benchmark, refresh: bool) -> None:
        self.benchmark = benchmark
        self._store = store
        self._split = split_of(benchmark, config.split)
        self._patterns = config.subsets if benchmark.layout.has_subsets else []
        self._refresh = refresh
        self._options = config.for_benchmark(benchmark.name)
        self._hub = config.hub
        self._location = files_of(benchmark, config)
        self._listing = None if self._location else datasets.read_listing(store, benchmark.name, self._split)
        self._was_in_store = self._listing is not None
        self._offer: Offer = {}
        self._pinned: dict[str, PinnedSubset] = {}
        self._origin: str | None = None
        """The origin is set only if the outcome is to be saved as the store's listing."""

    @property
    def offered(self) -> list[str]:
        return sorted({*self._offer, *self._pinned})

    @property
    def wanted(self) -> list[str]:
        return matching(self.offered, self._patterns)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """If the store lacks rows of a hub, let one process fetch them at a time. Hubs limit an address's requests."""

        def is_done() -> bool:
            self._listing = datasets.read_listing(self._store, name, self._split)
            return not self._lacks_rows()

        def announce(holder: leases.Holder) -> None:
            log.info(
                "%s: waiting for a process on %s that is fetching it. If that one has died, this one goes on in %d s.",
                name,
                holder.machine,
                leases.EXPIRY_SECONDS,
            )

        name = self.benchmark.name
        if self._location or not self.benchmark.layout.huggingface_repos(None) or not self._lacks_rows():
            yield
            return
        with leases.turn(self._store, f"fetch-{name}-{self._split}", is_done=is_done, on_wait=announce):
            yield

    def find_subsets(self) -> None:
        name = self.benchmark.name
        listing = self._listing
        if self._location:
            settle_seconds = None if self.benchmark.is_sample else usual_settle_seconds()
            self._offer = offer_at(self.benchmark, self._split, self._location, settle_seconds)
            self._origin = source_location(self._location) if self._refresh and not self.benchmark.is_sample else None
        # Rows that another process has fetched while this one waited are as new as a refresh would make them.
        elif listing and not self._lacks_rows() and not (self._refresh and self._was_in_store):
            self._pinned = {
                subset: checked_pin(self._store, self.benchmark, pinned, listing.origin)
                for subset, pinned in listing.pinned.items()
            }
            log.info(
                "%s: using the rows fetched from %s on %s. `%s` looks for newer ones.",
                *(name, listing.origin, listing.listed_at.date()),
                fetch_command(self._store.uri, name, listing.origin, self._split),
            )
        else:
            # Rows fetched from files never mix with a hub's.
            self._pinned = dict(listing.pinned) if listing and listing.origin in HUB_TITLES else {}
            self._origin, self._offer = hub_offer(self.benchmark, self._split, self._hub)
            log.info("%s: fetching %s from %s.", name, counted(len(self.wanted), "subset"), self._origin)

    def pin_all(self) -> PinnedBenchmark:
        count_before = len(self._pinned)
        try:
            self._pin_what_is_due()
        except HubUnavailableError:
            # The next try then asks only for the rest. A refresh must not put a part of the rows in place of all.
            if len(self._pinned) > count_before and not (self._refresh and self._was_in_store):
                self._save_listing()
            raise
        self._save_listing()
        if self._origin and isinstance(self.benchmark, OwnSet):
            fetch_own_shots(self._store, self._options, self.benchmark, self._origin)
        pinned = PinnedBenchmark(self.benchmark, self._split, [self._pinned[name] for name in self.wanted])
        origin = self._origin or (self._listing.origin if self._listing else "")
        return warn_of_missing_subsets(self._store, pinned, origin, self.offered, self._patterns)

    def _pin_what_is_due(self) -> None:
        due = [name for name in self.wanted if name in self._offer and (self._refresh or name not in self._pinned)]
        reported = time.monotonic()
        absences: list[NotOnHubError] = []

        def pin_one(subset: str, pool: ProcessPool | None = None) -> PinnedSubset | NotOnHubError:
            try:
                snapshot = self._offer[subset]()
            except NotOnHubError as error:
                return error
            return pin(self._store, self.benchmark, self._split, subset, snapshot, self._options, pool)

        with process_pool() as pool:
            # A hub limits its requests, so only files are read side by side.
            is_parallel = self._location and len(due) > 1
            outcomes = pool.on_threads(partial(pin_one, pool=pool), due) if is_parallel else map(pin_one, due)
            for done, (subset, outcome) in enumerate(zip(due, outcomes, strict=True), 1):
                if isinstance(outcome, NotOnHubError):
                    # Where a mirror cannot list, every published subset is on offer until it has been asked for.
                    absences.append(outcome)
                    del self._offer[subset]
                    continue
                self._pinned[subset] = outcome
                if time.monotonic() - reported > _REPORT_SECONDS:
                    log.info("Read %d of %d subsets of %s.", done, len(due), self.benchmark.name)
                    reported = time.monotonic()
        if absences and (not self.wanted or (self._refresh and len(absences) == len(due))):
            raise absences[0]

    def _save_listing(self) -> None:
        if self._origin:
            listing = datasets.Listing(
                origin=self._origin, listed_at=datetime.now(UTC), offered=self.offered, pinned=self._pinned
            )
            datasets.save_listing(self._store, self.benchmark.name, self._split, listing)

    def _lacks_rows(self) -> bool:
        listing = self._listing
        return listing is None or (listing.origin in HUB_TITLES and not self._has_everything(listing))

    def _has_everything(self, listing: datasets.Listing) -> bool:
        # A pattern that matches nothing may name a release that is newer than the listing.
        all_match = all(matching(listing.offered, [pattern]) for pattern in self._patterns)
        return all_match and set(matching(listing.offered, self._patterns)) <= set(listing.pinned)


def separate_home_built(store: Store, benchmarks: Sequence[PinnedBenchmark]) -> list[PinnedBenchmark]:
    """Move home-built subsets to a benchmark of their own, so that their scores never mix with the published ones."""
    others = []
    home_built: dict[str, PinnedSubset] = {}
    for pinned in benchmarks:
        published = [subset for subset in pinned.subsets if not subset.is_home_built]
        if published:
            others.append(replace(pinned, subsets=published))
        for subset in (subset for subset in pinned.subsets if subset.is_home_built):
            if home_built.setdefault(subset.name, subset).revision != subset.revision:
                raise InputError(f"{subset.origin} and {home_built[subset.name].origin} are both {subset.name}")
            _copy_rows(store, pinned.benchmark.name, subset)
    subsets = [home_built[name] for name in sorted(home_built)]
    return [*others, PinnedBenchmark(benchmark_named(HOME_BUILT), "train", subsets)] if subsets else others


def _copy_rows(store: Store, source: str, subset: PinnedSubset) -> None:
    if source == HOME_BUILT:
        return
    present = datasets.keep_rows(store, HOME_BUILT, subset.revision)
    for file_number in range(len(subset.part_rows)):
        old = rows_path(source, subset.revision, subset.name, file_number)
        new = rows_path(HOME_BUILT, subset.revision, subset.name, file_number)
        if new.rpartition("/")[2] not in present:
            store.put(new, parquet.content_of(store, old))


def check_before_pinning(config: RunConfig, protocol: Protocol) -> None:
    if config.all_prompts and not any(
        sends_instructions(b, protocol, config.method) for b in chosen_benchmarks(config)
    ):
        raise InputError(
            f"{option_name('all_prompts')} varies MERA's prompts, and this run sends none. They are sent for rubin and "
            "newreasoning, except under the method text or a protocol's own prompt_template."
        )
    if config.constrain and any(rules.answer_pattern for rules in protocol.tasks.values()):
        raise InputError(f"--constrain would give replies that the answer patterns of {protocol.name} do not read")
    if not protocol.tasks:
        return
    names = (*dataset_names(), *config.datasets, *config.benchmarks)
    known = (task for name in names for task in benchmark_named(name).tasks or [name])
    unknown = sorted(set(protocol.tasks).difference(known))
    if unknown:
        raise InputError(f"{config.protocol}: tasks.{unknown[0]} is neither s, c or p, nor another dataset's name")


def select(
    store: Store, config: RunConfig, protocol: Protocol, pinned: Sequence[PinnedBenchmark]
) -> list[SelectedBenchmark]:
    shots = [_shots(store, config, of_benchmark) if config.shots else None for of_benchmark in pinned]
    questions: Counter[int] = Counter()
    for of_benchmark, published in zip(pinned, shots, strict=True):
        if config.shots and not published:
            if lm_eval_task_of(of_benchmark.benchmark, protocol):
                raise InputError(
                    f"the protocol {protocol.name} takes its shots from a split dev or train, and "
                    f"{of_benchmark.benchmark.name} has none. Put files named test and train into one folder, and "
                    f"give that as {option_name('data')}."
                )
            for subset in of_benchmark.subsets:
                rows = pinned_rows(store, of_benchmark.benchmark.name, subset)
                questions.update(count_questions(of_benchmark.benchmark, rows))
    benchmarks = [
        _selected(store, config, protocol, of_benchmark, published, questions)
        for of_benchmark, published in zip(pinned, shots, strict=True)
    ]
    _check_templates(store, config, protocol, benchmarks)
    if not config.precision:
        return benchmarks
    for selected in benchmarks:
        if not any(row.target for row in islice(pinned_rows(store, selected.name, selected.subsets[0]), FILE_ROWS)):
            raise InputError(
                f"{option_name('precision')} needs a score to go by, and the keys of {selected.name} are withheld"
            )
    return benchmarks


def _selected(
    store: Store,
    config: RunConfig,
    protocol: Protocol,
    pinned: PinnedBenchmark,
    shots: PinnedSubset | None,
    questions: Counter[int],
) -> SelectedBenchmark:
    benchmark = pinned.benchmark
    is_reworded = config.all_prompts and sends_instructions(benchmark, protocol, config.method)
    spared = 0 if shots else config.shots
    return SelectedBenchmark(
        name=benchmark.name,
        version=benchmark.version,
        family=benchmark.family,
        split=pinned.split,
        subsets=[
            selected_subset(store, benchmark, subset, config.limit, spared, questions) for subset in pinned.subsets
        ],
        shots=shots,
        rotations=_most_rotations(store, pinned) if config.rotate else 1,
        instructions=instructions_to_ask(store, benchmark, pinned.subsets[0]) if is_reworded else (),
    )


def _most_rotations(store: Store, pinned: PinnedBenchmark) -> int:
    benchmark = pinned.benchmark
    # One subset is enough, since only ArxivRollBench has several, and they all have the same letters.
    return max(rotations_of(benchmark, row) for row in pinned_rows(store, benchmark.name, pinned.subsets[0]))


def _shots(store: Store, config: RunConfig, pinned: PinnedBenchmark) -> PinnedSubset | None:
    """Pin the split that a benchmark has for shots, if it has one, and check that it has enough for every row."""
    if isinstance(pinned.benchmark, OwnSet):
        return _own_shots(store, config, pinned)
    if not has_shots(pinned.benchmark):
        return None
    name = pinned.benchmark.name
    shots = resolve_shots(store, config, pinned.benchmark)
    pool = [shot for shot in pinned_rows(store, name, shots) if shot.target]
    if config.shots > len(pool):
        raise InputError(f"{option_name('shots')} {config.shots} is more than {name} has: {len(pool)} with a key")
    for row in pinned_rows(store, name, pinned.subsets[0]):
        usable = len(usable_shots(pool, row))
        if config.shots > usable:
            raise InputError(
                f"{option_name('shots')} {config.shots} is more than {name} has for row {row.row_id}: "
                f"{usable}, besides itself"
            )
    return shots


def _own_shots(store: Store, config: RunConfig, pinned: PinnedBenchmark) -> PinnedSubset | None:
    name = pinned.benchmark.name
    shots = own_shots(store, config.for_benchmark(name), pinned.benchmark)
    if shots is None:
        return None
    scored = pinned.subsets[0]
    pool = SubjectShots(pinned_rows(store, name, shots), shots.subject_group and scored.subject_group, config.shots)
    for row in pinned_rows(store, name, scored):
        # A row that is also among the shots goes without that one, which is no reason to refuse a whole set.
        usable = len(pool.first_of_subject(row))
        if usable < config.shots:
            whose = pool.subject_of(row) or f"row {row.row_id}"
            raise InputError(
                f"{option_name('shots')} {config.shots} is more than {name} has for {whose}: {usable}. "
                f"Its shots are the rows with a key in {shots.origin} and the other files of that split."
            )
    log.info("%s: the shots are from %s and any other files of that split.", name, shots.origin)
    return shots


def _check_templates(store: Store, config: RunConfig, protocol: Protocol, chosen: Sequence[SelectedBenchmark]) -> None:
    examples = {benchmark_named(b.name).task_of(s.name): (b.name, s) for b in chosen for s in b.subsets}
    # The protocol may be meant for a dataset that the same command asks in another run.
    elsewhere = [name for name in config.benchmarks if name not in config.datasets]
    tasks = {*examples, *(task for name in elsewhere for task in benchmark_named(name).tasks or [name])}
    if protocol.tasks and protocol.name not in BUILT_IN_PROTOCOLS and tasks.isdisjoint(protocol.tasks):
        raise InputError(f"{config.protocol} is for {', '.join(protocol.tasks)}, and the run has none of those")
    for task in examples.keys() & protocol.tasks.keys():
        (name, subset) = examples[task]
        rules = protocol.tasks[task]
        if config.method == "text" and rules.template and not rules.text_template:
            raise InputError(
                f"--method text does not use the prompts of the protocol {protocol.name}. "
                f"Take another protocol, or give a protocol file's tasks.{task} a text_template."
            )
        for field_name, template in (("prompt_template", rules.template), ("text_template", rules.text_template)):
            if not template:
                continue
            fields = benchmark_named(name).fields(next(pinned_rows(store, name, subset)))
            # In a user's set, other rows may have more options than the first.
            allowed = {*fields, *(ascii_uppercase if "options" in fields else "")}
            named = placeholders(template)
            unknown = [field for field in named if field not in allowed]
            if unknown or not named:
                problem = f"the placeholder {{{unknown[0]}}}" if unknown else "no placeholder"
                raise InputError(
                    f"{config.protocol}: tasks.{task}.{field_name} has {problem}. Its rows have: {', '.join(fields)}"
                )
