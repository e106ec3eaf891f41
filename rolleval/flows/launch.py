"""Run the `evaluate` flow in this process."""

from contextlib import suppress

from rolleval.errors import StoreError
from rolleval.flows.prefect_api import prefect_api
from rolleval.flows.temporary_server import TemporaryServer
from rolleval.pipeline.attempt import Attempt
from rolleval.pipeline.plan import make_plan
from rolleval.results import RunResult
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest


def launch(store: Store, manifest: Manifest, attempt: Attempt, server: TemporaryServer) -> RunResult:
    with prefect_api(server):
        # Both take seconds, which can pass while the server starts.
        from rolleval.flows.evaluate import IncompleteRunError, evaluate
        from rolleval.tasks.context import RunContext, entered

        run = RunContext(store, manifest, attempt)
        if server.is_started:
            # The flow plans again, and reports the fault.
            with suppress(StoreError):
                run.early_plan = make_plan(store, manifest, attempt)
            server.wait_until_ready(attempt.stop)
        if attempt.stop.is_set:
            return attempt.unscored(store, manifest)
        try:
            with entered(run):
                return evaluate(store.uri, manifest.run_id, manifest.model.name)
        except IncompleteRunError as incomplete:
            return incomplete.result
