"""Draw each distinct figure of runs' stored reports only once.

Drawing is half the work of a small run, and many tests' runs score alike. Every other page draws its figures anew.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from unittest.mock import patch

from markupsafe import Markup

from rolleval.report import publishing
from rolleval.report.html import charts

_IN_A_RUNS_REPORT = ("intervals", "trend", "letters", "calibration")
_is_publishing = ContextVar("is_publishing", default=False)


@contextmanager
def remembered_figures() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(publishing, "_publish", _noted(publishing._publish)))
        for name in _IN_A_RUNS_REPORT:
            stack.enter_context(patch.object(charts, name, _remembering(getattr(charts, name))))
        yield


def _noted(publish: Callable[..., None]) -> Callable[..., None]:
    def note_and_publish(*arguments: object) -> None:
        token = _is_publishing.set(True)
        try:
            publish(*arguments)
        finally:
            _is_publishing.reset(token)

    return note_and_publish


def _remembering(draw: Callable[..., Markup]) -> Callable[..., Markup]:
    drawn: dict[str, Markup] = {}

    def draw_once(*arguments: object, **options: object) -> Markup:
        if not _is_publishing.get():
            return draw(*arguments, **options)
        call = repr((arguments, options))
        if call not in drawn:
            drawn[call] = draw(*arguments, **options)
        return drawn[call]

    return draw_once
