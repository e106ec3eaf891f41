"""Find a run that job parts share, and wait for them, so that it can be merged."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rolleval.config import RunConfig
from rolleval.errors import InputError
from rolleval.pipeline.prepare import check_definitions, check_models, draft_run, join_run, latest_shared_run
from rolleval.runs.run import Run, open_run
from rolleval.store import heartbeats, runs
from rolleval.store.files import open_store

log = logging.getLogger(__name__)

_POLL_SECONDS = 5


def run_to_merge(location: str, wanted: str | RunConfig, options: Mapping[str, Any], wait_seconds: float) -> Run:
    """Open the `wanted` run, which is named by its id or by the config that its job parts were started with."""
    deadline = time.monotonic() + wait_seconds
    if isinstance(wanted, str):
        run = open_run(open_store(location), wanted, options)
    else:
        run = _wait_for_first_part(wanted, deadline)
    if not run.result.complete and wait_seconds:
        log.info("Waiting for the parts of run %s.", run.id)
        _wait_until(lambda: _all_parts_are_done(run), deadline)
    check_definitions(run.manifest)
    check_models(run, [run.judge] if run.judge else [])
    run.store.check_bucket()
    # A part may have stopped during the wait, and its reason chooses the advice.
    return replace(run, result=heartbeats.current_result(run.store, run.manifest))


def _wait_for_first_part(config: RunConfig, deadline: float) -> Run:
    draft = draft_run(config, will_ask=False)
    store = draft.store

    def has_begun() -> bool:
        manifest = latest_shared_run(draft, config)[1]
        # A complete run may be left from an earlier launch of these job parts, while the new ones have not started yet.
        # Its answers still hold, so it serves as the result, unless --fresh asks for new ones.
        return manifest is not None and not (config.fresh and runs.read_result(store, manifest).complete)

    _wait_until(has_begun, deadline)
    manifest = latest_shared_run(draft, config)[1]
    if not manifest:
        raise InputError(f"no part with this config has started in {store.uri}")
    return join_run(store, manifest, config)


def _all_parts_are_done(run: Run) -> bool:
    parts = heartbeats.job_parts(run.store, run.id)
    return bool(parts) and all(part.complete and part.count == len(parts) for part in parts)


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    started = time.monotonic()
    while not condition():
        left = deadline - time.monotonic()
        if left <= 0:
            return
        # The pauses grow, since each check reads every job part's status file.
        time.sleep(min(left, 120, _POLL_SECONDS + (time.monotonic() - started) / 20))
