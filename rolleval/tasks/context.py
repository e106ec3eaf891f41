"""What tasks share in memory. It reaches them by context, since parameters are readable in Prefect's UI."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from rolleval.pipeline.asking import Asker
from rolleval.pipeline.attempt import Attempt
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest


@dataclass
class RunContext:
    store: Store
    manifest: Manifest
    attempt: Attempt
    asker: Asker | None = None


CURRENT: ContextVar[RunContext] = ContextVar("rolleval_run")


@contextmanager
def entered(context: RunContext) -> Iterator[RunContext]:
    token = CURRENT.set(context)
    try:
        yield context
    finally:
        CURRENT.reset(token)
