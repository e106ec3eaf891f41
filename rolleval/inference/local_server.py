"""Start, watch and stop `transformers serve` for a local model."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from rolleval.config import DEFAULT_MAX_TOKENS, RunConfig
from rolleval.errors import InputError, install_hint
from rolleval.inference.endpoint import Endpoint
from rolleval.inference.stop import Stop
from rolleval.inference.weights import fingerprint
from rolleval.processes.server import HOST, ChildServer, environment_without_keys
from rolleval.store.manifest import Weights
from rolleval.text import duration, excerpt

log = logging.getLogger(__name__)

# It generates one reply at a time; a second request keeps it from waiting for us.
_CONCURRENCY = 2
_TIMEOUT_SECONDS = 4 * 3600
_REPORT_SECONDS = 20
_NEEDED_MODULES = ("transformers", "torch", "accelerate")


@contextmanager
def local_endpoint(weights: Weights, config: RunConfig, stop: Stop) -> Iterator[Endpoint]:
    if not all(find_spec(module) for module in _NEEDED_MODULES):
        raise InputError(
            f"a local model needs the extra `cpu`. {install_hint('cpu')}\nFor a model behind an API, add --api-url."
        )
    if weights.in_folder and fingerprint(Path(weights.location)) != weights.revision:
        raise InputError(f"the files in {weights.location} have changed since this run began. Start a new run.")
    model = weights.location if weights.in_folder else f"{weights.location}@{weights.revision}"
    with ChildServer() as server:
        log.info("Starting transformers serve for %s.", config.model)
        if config.max_tokens >= DEFAULT_MAX_TOKENS:
            log.warning(
                "On a CPU, one rambling reply of %d tokens can take a quarter of an hour. "
                "Unless the model reasons before it answers, add --max-tokens 32.",
                config.max_tokens,
            )
        program = [sys.executable, "-m", "transformers.cli.transformers", "serve", model]
        options = ["--host", HOST, "--port", str(server.port), "--dtype", config.dtype]
        server.start([*program, *options], {"HF_HUB_DISABLE_TELEMETRY": "1", **environment_without_keys()})
        _wait_until_ready(server, config.model, stop)
        with _watching(server, stop):
            yield Endpoint(
                base_url=f"http://{HOST}:{server.port}/v1",
                model=model,
                api_key=None,
                concurrency=config.concurrency or _CONCURRENCY,
                timeout=config.timeout or _TIMEOUT_SECONDS,
                max_retries=config.max_retries,
                is_local=True,
            )


def _wait_until_ready(server: ChildServer, model: str, stop: Stop) -> None:
    """No deadline: a download may take hours, and the user sees how it goes."""
    started = reported = time.monotonic()
    while not server.answers("/health") and not stop.wait(0.2):
        if server.has_exited:
            raise InputError(f"{model} could not be loaded. {server.last_words()}")
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            latest = excerpt("".join(server.log_lines()[-1:]), 100)
            log.info("Still loading after %s. %s", duration(reported - started), latest)


@contextmanager
def _watching(server: ChildServer, stop: Stop) -> Iterator[None]:
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.2):
            if server.has_exited:
                stop.request(f"The local model server died. {server.last_words()}")
                return

    watcher = threading.Thread(target=watch, name="rolleval-server-watch", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
