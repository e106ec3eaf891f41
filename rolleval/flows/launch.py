"""Run the `evaluate` flow in this process."""

from rolleval.flows.evaluate import IncompleteRunError, evaluate
from rolleval.flows.prefect_api import prefect_api
from rolleval.pipeline.attempt import Attempt
from rolleval.results import RunResult
from rolleval.store import runs
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest
from rolleval.tasks.context import RunContext, entered


def launch(store: Store, manifest: Manifest, attempt: Attempt) -> RunResult:
    with prefect_api(attempt.stop), entered(RunContext(store, manifest, attempt)):
        if attempt.stop.is_set:
            return runs.unscored_result(store, manifest, attempt.stop.reason)
        try:
            return evaluate(store.uri, manifest.run_id, manifest.model.name)
        except IncompleteRunError as incomplete:
            return incomplete.result
