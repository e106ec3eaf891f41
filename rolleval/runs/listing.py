"""Describe a store's runs for a list, as `rolleval runs` and the viewer show them."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rolleval.errors import RollevalError
from rolleval.results import RunResult, RunState, RunSummary
from rolleval.store import runs
from rolleval.store.attempts import current_result
from rolleval.store.files import IMPORTED, Store
from rolleval.store.manifest import Manifest


@dataclass(frozen=True)
class ListedRun:
    """A run with its state. A damaged one has a `problem`, and lacks what could not be read."""

    run_id: str
    manifest: Manifest | None = None
    result: RunResult | None = None
    problem: str | None = None

    @property
    def state(self) -> RunState:
        return self.result.state if self.result and not self.problem else "damaged"

    @property
    def datasets(self) -> list[str]:
        """The datasets as the user named them, and then the benchmarks that those stand for."""
        if not self.manifest:
            return []
        return list(dict.fromkeys([*self.manifest.config["datasets"], *(b.name for b in self.manifest.benchmarks)]))

    @property
    def summary(self) -> RunSummary:
        manifest = self.manifest
        result = self.result
        is_complete = bool(result and result.complete)
        figures = result.benchmarks if result else {}
        return RunSummary(
            run_id=self.run_id,
            created_at=manifest and manifest.created_at.isoformat(),
            model=manifest and manifest.model.name,
            name=manifest and runs.name_of_run(manifest),
            tags=result.tags if result else [],
            step=manifest and manifest.model.step,
            datasets=manifest.config["datasets"] if manifest else [],
            protocol=manifest and manifest.protocol_name,
            method=manifest and manifest.settings.method,
            constrained=manifest and manifest.settings.constrain,
            thinking=manifest and manifest.settings.thinking,
            limit=manifest and manifest.limit,
            is_sampled=any(benchmark.sample for benchmark in figures.values()),
            retry=manifest and manifest.retry,
            rows=sum(benchmark.rows for benchmark in figures.values()) or (result.rows if result else 0),
            done=result.done if result else 0,
            state=self.state,
            reason=self.problem or (result and result.stopped),
            dollars=result and result.dollars,
            complete=is_complete,
            status="complete" if is_complete else "incomplete",
            metrics={name: benchmark.metrics for name, benchmark in figures.items()},
            memorised_releases={
                name: own.memorised_releases for name, own in figures.items() if own.memorised_releases
            },
        )


@dataclass(frozen=True)
class RunFilter:
    model: str | None = None
    dataset: str | None = None
    tags: tuple[str, ...] = ()
    states: tuple[str, ...] = ()

    def matches(self, run: ListedRun) -> bool:
        result = run.result
        names = [name for name in (result.model, result.name) if name] if result else []
        return (
            (not self.model or any(_is_like(name, self.model) for name in names))
            and (not self.dataset or any(fnmatchcase(name, self.dataset.lower()) for name in run.datasets))
            and set(self.tags) <= set(result.tags if result else ())
            and (not self.states or run.state in self.states)
        )


def listed_run(store: Store, run_id: str) -> ListedRun | None:
    """Read a run for a list, or return None for a folder that a kill or a deletion has left empty."""
    manifest = None
    try:
        manifest = runs.read_manifest(store, run_id)
        if not manifest:
            if store.sizes(f"{IMPORTED}/{run_id}"):
                return ListedRun(run_id, problem="its import has not finished. Unless that is under way, repeat it")
            has_files = store.sizes(f"runs/{run_id}")
            return ListedRun(run_id, problem="its manifest.json is missing") if has_files else None
        result = current_result(store, manifest)
        return ListedRun(run_id, manifest, result, runs.missing_samples(store, result))
    except RollevalError as error:
        return ListedRun(run_id, manifest, runs.unscored_result(store, manifest) if manifest else None, str(error))


def listed_runs(store: Store, wanted: RunFilter) -> Iterator[ListedRun]:
    """Yield the runs that match, newest first. Only a few more are read than are taken."""
    found = runs.in_parallel(lambda run_id: listed_run(store, run_id), runs.run_ids(store))
    return (run for run in found if run and wanted.matches(run))


def _is_like(name: str, pattern: str) -> bool:
    return name.casefold() == pattern.casefold() or fnmatchcase(name.casefold(), pattern.casefold())
