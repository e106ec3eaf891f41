"""Running, resuming and loading from Python."""

import os
import signal

from rolleval.analysis.runs import opened_run
from rolleval.api.execution import Execution, resumed, started
from rolleval.config import RunConfig, default_store
from rolleval.results import RunResult
from rolleval.store.files import open_store


def run(config: RunConfig) -> RunResult:
    """Evaluate a model, asking only what the store lacks. Works inside a running event loop too.

    Bad input raises `InputError`. A run that ends with rows missing returns with `complete` false.
    Ctrl-C saves the answers that have arrived, and then raises `KeyboardInterrupt` as usual.
    """
    return _finish(started(config))


def resume(
    run_id: str = "latest",
    *,
    store: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    max_cost: float | None = None,
) -> RunResult:
    """Go on with a run, named by its id, a prefix of it, or `latest`. `max_cost` replaces its cap."""
    changes = {"api_key": api_key or None, **({} if max_cost is None else {"max_cost": max_cost})}
    return _finish(resumed(os.fspath(store or default_store()), run_id, changes))


def load(run_id: str = "latest", *, store: str | os.PathLike[str] | None = None) -> RunResult:
    """The newest result of a stored run. Nothing is asked or written."""
    return opened_run(open_store(os.fspath(store or default_store())), run_id).result


def _finish(execution: Execution) -> RunResult:
    result = execution.finish()
    if execution.caught_signal:
        signal.raise_signal(execution.caught_signal)
    return result
