"""Evaluate language models on ArxivRollBench, RUBIN and NewReasoning.

The names in `__all__` are the whole public API. The submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolleval.analysis.audit import Audit
    from rolleval.analysis.comparison import Comparison
    from rolleval.analysis.contamination import Contamination
    from rolleval.analysis.doubtful_keys import DoubtfulKeys
    from rolleval.api.leaderboards import ModelTable, leaderboard
    from rolleval.api.reading import audit, compare, contamination, export, list_runs, write_report
    from rolleval.api.running import (
        RunResult,
        import_answers,
        import_bundle,
        load,
        pick,
        rescore,
        resume,
        retry,
        run,
        run_task,
        write_prompts,
    )
    from rolleval.command_results import CardResult, PickResult, WrittenPrompts
    from rolleval.config import RunConfig, TaskConfig
    from rolleval.datasets.multiple_choice import Item, MultipleChoice
    from rolleval.errors import InputError, RollevalError
    from rolleval.results import BenchmarkResult, GroupResult, Metric, RunSummary

__all__ = [
    "Audit",
    "BenchmarkResult",
    "CardResult",
    "Comparison",
    "Contamination",
    "DoubtfulKeys",
    "GroupResult",
    "InputError",
    "Item",
    "Metric",
    "ModelTable",
    "MultipleChoice",
    "PickResult",
    "RollevalError",
    "RunConfig",
    "RunResult",
    "RunSummary",
    "TaskConfig",
    "WrittenPrompts",
    "audit",
    "compare",
    "contamination",
    "export",
    "import_answers",
    "import_bundle",
    "leaderboard",
    "list_runs",
    "load",
    "pick",
    "rescore",
    "resume",
    "retry",
    "run",
    "run_task",
    "write_prompts",
    "write_report",
]

_MODULES = (
    "errors",
    "config",
    "datasets.multiple_choice",
    "api.reading",
    "api.running",
    "results",
    "command_results",
    "api.leaderboards",
    "analysis.audit",
    "analysis.comparison",
    "analysis.contamination",
    "analysis.doubtful_keys",
)


def __getattr__(name: str) -> Any:
    # The names are loaded lazily, so that the command can take an API key out of its arguments before any slow import.
    if name == "__version__":
        from importlib.metadata import version

        return version("rolleval")
    if name in __all__:
        modules = (import_module(f"rolleval.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'rolleval' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
