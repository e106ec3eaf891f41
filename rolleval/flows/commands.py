"""What the commands `roll`, `pick`, `deploy`, `serve` and `snapshot build` do. Each imports Prefect late."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from rolleval.command_results import Deployed, PickResult, Previews, RollResult
from rolleval.config import PickOptions, RollOptions
from rolleval.errors import InputError, RollevalError
from rolleval.flows.launch import launch_flow
from rolleval.flows.prefect_api import configured_api
from rolleval.pipeline.dry_run import preview
from rolleval.pipeline.runner import Runner
from rolleval.processes.runtime import rare_garbage_collection
from rolleval.scoring.score_warnings import protocol_warnings
from rolleval.service.pick import entries_of
from rolleval.service.pools import Pool, definition_for
from rolleval.service.roll import Roll
from rolleval.service.watch import Watch, WatchedModel, without_a_file
from rolleval.service.watch_file import read_watch
from rolleval.snapshots.generator.building import Build
from rolleval.snapshots.generator.card import SnapshotManifest
from rolleval.snapshots.settings import BuildSettings
from rolleval.store.files import open_store

if TYPE_CHECKING:
    from rolleval.report.viewer.server import Listening

log = logging.getLogger(__name__)

_TICK_SECONDS = 1


def roll(watch: Watch, options: RollOptions, runner: Runner) -> RollResult:
    this_roll = Roll(watch, options.models, runner, options.max_cost)

    def in_a_flow() -> RollResult:
        from rolleval.flows.roll import roll_as_flow

        return roll_as_flow(this_roll)

    with this_roll.alone() as skipped, rare_garbage_collection():
        if skipped:
            return skipped
        if this_roll.has_nothing_to_do:
            runner.supervise(lambda: this_roll.check_up_to_date_models(WatchedModel.config_with_keys))
            if runner.stop.is_set or not this_roll.plan.failures or this_roll.has_nothing_to_do:
                return this_roll.result()
        return launch_flow(runner, in_a_flow)


def pick(watch: Watch, options: PickOptions, runner: Runner) -> PickResult:
    entries, warnings = entries_of(watch.without_pools(), options)
    if watch.pools:
        log.warning("A pick asks its models from this machine, whatever their pool.")

    def in_a_flow() -> PickResult:
        from rolleval.flows.pick import pick_as_flow

        return pick_as_flow(runner, watch.name, entries, options.max_cost)

    result = launch_flow(runner, in_a_flow)
    return result.model_copy(
        update={"warnings": list(dict.fromkeys([*warnings, *protocol_warnings(entries[0].draft), *result.warnings]))}
    )


def preview_pick(watch: Watch, options: PickOptions) -> Previews:
    entries, warnings = entries_of(watch, options)
    note = "These are the most rows that a model can get. One that falls clearly behind is dropped sooner."
    models = {model.name: preview(draft) for model, draft in entries}
    return Previews(models=models, max_cost=options.max_cost, warnings=[*warnings, note])


def build_snapshot(papers: str, settings: BuildSettings, output: str) -> SnapshotManifest:
    """Build a snapshot. Its papers are checked before Prefect starts."""
    runner = Runner()

    def in_a_flow() -> SnapshotManifest:
        from rolleval.flows.snapshot import build_as_flow

        return build_as_flow(build, runner.stop)

    with Build(papers, settings, output) as build:
        build.read_papers()
        return launch_flow(runner, in_a_flow)


def part_pools(watch: Watch) -> dict[str, Pool]:
    """Return a definition for each work pool that a watch file names."""
    return {name: definition_for(name, watch.path) for name in watch.pools if watch.path}


def deploy(
    watch: Watch, pool: Pool, pool_name: str | None, *, viewer_url: str | None, part_pools: Mapping[str, Pool] = {}
) -> Deployed:
    from prefect.settings import get_current_settings

    from rolleval.flows import deployments

    url = get_current_settings().api.url
    if not url:
        raise InputError(
            "set PREFECT_API_URL to the server to deploy to. For one machine, use `rolleval serve` instead."
        )
    with configured_api(url, "Start that server, or check its address."):
        name = pool_name or _pool_name(watch)
        return deployments.deploy(watch, pool, name, viewer_url=viewer_url, part_pools=part_pools)


class Addresses(NamedTuple):
    """Where `serve` listens, as far as the user has said."""

    host: str | None
    port: int | None
    viewer_port: int | None
    viewer_url: str | None


class Ready(NamedTuple):
    """What `serve` has started."""

    deployed: Deployed
    ui_url: str
    viewer_url: str
    """The viewer's address in people's browsers, which behind a proxy is not the one that it listens at."""
    viewer: "Listening"
    part_pools: list[str]
    """The work pools of the watch file's models, whose workers run elsewhere."""


def serve(path: Path | None, addresses: Addresses, on_ready: Callable[[Ready], None]) -> NoReturn:
    """Run the Prefect server, the viewer and a worker until a signal raises. A changed watch file is deployed again."""
    watch = read_watch(path) if path else without_a_file()
    open_store(watch.store, create=True)

    from rolleval.flows import deployments, serving, ui
    from rolleval.report.viewer.pages import Viewer
    from rolleval.report.viewer.server import viewer_server

    def apply(current: Watch) -> Deployed:
        viewer.show_stores(current.stores)
        return deployments.deploy(
            current,
            serving.local_pool(),
            _pool_name(watch),
            # Flow runs start in a temporary folder, where a relative default path would name another store.
            {"ROLLEVAL_STORE": watch.store},
            viewer_url=viewer_url,
            part_pools=part_pools(current),
        )

    viewer = Viewer(watch.stores)
    with ExitStack() as stack:
        server, login, entry_link = stack.enter_context(serving.service_server(addresses.host, addresses.port))
        viewing = stack.enter_context(ExitStack())
        listening = viewing.enter_context(
            viewer_server(viewer, addresses.host, addresses.viewer_port, login, entry_link)
        )
        viewer_url = addresses.viewer_url or listening.address
        for store in watch.stores:
            stack.callback(ui.withdraw_viewer, store)
        deployed = apply(watch)
        with serving.worker(deployed.work_pool) as worker:
            on_ready(Ready(deployed, ui.ui_address(), viewer_url, listening, watch.pools))
            modified_at = _modified_at(path)
            while True:
                time.sleep(_TICK_SECONDS)
                if server and server.has_exited:
                    # An open page may send the login to the port's next holder, so it must stop working at once.
                    viewing.close()
                    raise RollevalError(f"the Prefect server has ended. {server.why_it_exited()}")
                if worker.has_exited:
                    raise RollevalError(f"the worker has ended. {worker.why_it_exited()}")
                last_seen = modified_at
                modified_at = _modified_at(path)
                if path and modified_at != last_seen:
                    _apply_again(path, watch, apply)


def _apply_again(path: Path, first: Watch, apply: Callable[[Watch], Deployed]) -> None:
    try:
        watch = read_watch(path)
        if watch.name != first.name:
            raise InputError(f"{path}: another name needs a restart")
        apply(watch)
        log.info("%s has changed, and the forms and the schedule with it.", path)
    except InputError as error:
        log.warning("%s. Runs fail until that is mended.", error)
    except Exception as error:  # Prefect lets the errors of its HTTP client through.
        log.warning("The forms were not updated: %s. Save %s again.", type(error).__name__, path)


def _pool_name(watch: Watch) -> str:
    return f"rolleval-{watch.name}"


def _modified_at(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.expanduser().stat().st_mtime_ns if path else None
    return None
