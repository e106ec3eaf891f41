"""Where requests go, and how hard to push."""

from collections.abc import Callable
from dataclasses import dataclass, field

API_CONCURRENCY = 32
API_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    model: str
    api_key: str | None = field(repr=False)
    concurrency: int
    timeout: float
    max_retries: int
    is_chat: bool = True
    is_local: bool = False
    is_down: Callable[[], bool] = lambda: False
    """True while a local server is being restarted."""
