"""Helpers for this process: its threads, cores, environment, memory and cache folder."""

import contextvars
import ctypes
import gc
import math
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Loading any shard passes Python's default of 700 new objects, and the collector then walks all of Prefect's modules.
_GC_THRESHOLD = 50_000
_M_ARENA_MAX = -8
"""The number of glibc's option, from `malloc.h`."""
_HAS_ABANDONED_THREADS = threading.Event()

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def cache_path(*parts: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rolleval", *parts)  # noqa: PTH111


@contextmanager
def changed_environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def use_one_heap() -> None:
    """Let all threads and Arrow reuse one another's freed memory. Arrow takes part only if it is imported later.

    By default each keeps a heap of its own, and with long replies these add up to some 250 MB. The change cannot be
    undone, so it is for processes that rolleval owns. MALLOC_ARENA_MAX is not used, as a model server would inherit it.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def abandon_threads() -> None:
    """Note that some threads are left at work, and would hold up the interpreter's exit."""
    _HAS_ABANDONED_THREADS.set()


def has_abandoned_threads() -> bool:
    return _HAS_ABANDONED_THREADS.is_set()


def on_a_thread(body: Callable[[], T]) -> Future[T]:
    """Run `body` on a daemon thread, which unlike a pool's thread does not hold up the interpreter's exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(body())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="rolleval", daemon=True).start()
    return outcome


def usable_cores() -> int:
    """Return the smallest of the process's affinity, its container's CPU quota and its Slurm allocation."""
    limits = [_affinity(), *_quotas()]
    # Slurm does not always enforce what it has allotted.
    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if allotted.isdecimal():
        limits.append(int(allotted))
    return max(1, min(limits))


def _affinity() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas() -> list[int]:
    """Read the CPU quotas of this process's control group and of those above it, in either version of the interface."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path(re.findall(r"^0::/(.*)", _OWN_CGROUPS.read_text(), re.M)[0])
    version_2 = [[_CGROUPS / folder / "cpu.max"] for folder in (own, *own.parents)]
    version_1 = [_CGROUPS / "cpu" / "cpu.cfs_quota_us", _CGROUPS / "cpu" / "cpu.cfs_period_us"]
    quotas = []
    for paths in [*version_2, version_1]:
        # A group without a quota has "max" in version 2, and -1 in version 1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas
