"""This machine's cache. It only ever saves time, so it may be deleted or unwritable."""

import os
from pathlib import Path


def cache_path(*parts: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rolleval", *parts)  # noqa: PTH111
