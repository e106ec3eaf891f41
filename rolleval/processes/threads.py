"""Work on a thread of its own, while the calling thread takes signals and shows progress."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def on_a_thread(body: Callable[[], T]) -> Future[T]:
    """Unlike a pool's, the thread does not hold up the interpreter's exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(body())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="rolleval", daemon=True).start()
    return outcome
