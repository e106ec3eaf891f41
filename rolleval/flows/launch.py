"""Run the `evaluate` flow in this process."""

from importlib import import_module

from rolleval.flows.prefect_api import prefect_api
from rolleval.pipeline.attempt import Attempt
from rolleval.results import RunResult
from rolleval.store import runs
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest


def launch(store: Store, manifest: Manifest, attempt: Attempt) -> RunResult:
    # The flow takes seconds to import, which can pass while the server starts.
    with prefect_api(attempt.stop, meanwhile=lambda: import_module("rolleval.flows.evaluate")):
        from rolleval.flows.evaluate import IncompleteRunError, evaluate
        from rolleval.tasks.context import RunContext, entered

        if attempt.stop.is_set:
            return runs.unscored_result(store, manifest, attempt.stop.reason)
        try:
            with entered(RunContext(store, manifest, attempt)):
                return evaluate(store.uri, manifest.run_id, manifest.model.name)
        except IncompleteRunError as incomplete:
            return incomplete.result
