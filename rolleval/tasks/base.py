"""What all of rolleval's tasks share: no cache of Prefect's, since the store is theirs, and a readable log."""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import Pause

from rolleval.errors import RollevalError

P = ParamSpec("P")
T = TypeVar("T")

_NAMES: set[str] = set()


def pipeline_task(title: str, **options: Any) -> Callable[[Callable[P, T]], Task[P, T]]:
    """Make a function a task. `title` names each of its runs, and may refer to its arguments."""

    def decorate(function: Callable[P, T]) -> Task[P, T]:
        name = function.__name__.replace("_", " ")
        _NAMES.add(name)
        made: Task[P, T] = task(name=name, task_run_name=title, cache_policy=NO_CACHE, persist_result=False, **options)(
            function
        )
        return made

    return decorate


def _keep_readable(record: logging.LogRecord) -> bool:
    """Keep hundreds of tasks from burying the reason why their flow run has ended. Each has its state to show."""
    if getattr(record, "task_name", None) not in _NAMES:
        return True
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, RollevalError | Pause):
        # The flow run gives the reason, once.
        return False
    if not error:
        record.exc_info = None
    return not record.getMessage().startswith("Finished in state ")


logging.getLogger("prefect.task_runs").addFilter(_keep_readable)
