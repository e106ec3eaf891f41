"""Look for reference cycles less often while a run lasts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python's own 700 is passed by every shard that is loaded, and the search then goes through all of Prefect's modules.
_NEW_OBJECTS = 50_000


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
