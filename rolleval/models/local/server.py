"""Start a local model's server, follow its log, restart it if it dies, and stop or keep it."""

import json
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from rolleval.control import Stop
from rolleval.errors import InputError
from rolleval.models.local.backends import BASE_NAME, Call, Launch, launch_for, swap_calls
from rolleval.models.local.guard.rolleval_architecture import ROUTE as ARCHITECTURE_ROUTE
from rolleval.models.local.tensors import is_trained, special_loading
from rolleval.models.local.vllm_weight_check import Architecture, describe_unfit_weights
from rolleval.models.local.weights import check_unchanged
from rolleval.models.model import Model
from rolleval.models.responses import NAN_OUTPUTS, REPORTS_NAN, field_of, first_choice, parse_body
from rolleval.processes.children import HOST, ChildServer, environment_without_keys, free_port
from rolleval.store.manifest import Weights
from rolleval.text import duration, excerpt

log = logging.getLogger(__name__)

MAX_RESTARTS = 3

# The timeout is long because requests wait in the server's queue, which is no fault of theirs.
_TIMEOUT_SECONDS = 4 * 3600
_SWAP_SECONDS = 600
_HEALTH_SECONDS = 2
_REPORT_SECONDS = 15
# This is shorter than a block of the prefix cache, which could change the last digits of a result.
_SHORT_TEXT = "We train a small model on"
_PROBE_TEXT = "We train a small model on the labelled images, and it then assigns labels to the rest."

_PHASES = (
    (r"Fetching \d+ files|Downloading|\.safetensors: +\d+%", "downloading the weights"),
    (r"Starting to load model|Loading (safetensors|weights)", "reading the weights"),
    (r"Model loading took|Dynamo bytecode|Compiling a graph|torch\.compile|Warming up", "compiling and warming up"),
    (r"Capturing CUDA graph", "capturing CUDA graphs"),
    (r"init engine .* took|Starting vLLM (API )?server", "opening its port"),
)

_CAUSES = (
    (
        r"out of memory|OutOfMemoryError|No available memory for the cache|KV cache is needed|Free memory on device",
        "It does not fit in memory: raise --tensor-parallel, free the GPU, or quantise it.",
    ),
    (
        r"GatedRepoError|gated repo|is restricted",
        "The model is gated: accept its terms on Hugging Face, and set HF_TOKEN.",
    ),
    (
        r"No module named 'rolleval_",
        "vLLM guards only some routes with its key, so it needs rolleval's middleware. Let --server-command pass "
        "PYTHONPATH on, and see the folders that it names.",
    ),
    (
        r"embedding LoRA size|vLLM (does not|only) .*support.*(DoRA|LoRA|modules_to_save|lora_weights)",
        "vLLM cannot run this adapter: use --backend transformers, or merge it into its base.",
    ),
    (r"no module or parameter named|weights were not initialized", "Its weights do not fit its config.json."),
    (r"ModuleNotFoundError|ImportError", "Install what is missing into the server's environment."),
    (
        r"pass the argument `trust_remote_code=True|set the option `trust_remote_code=True",
        "The model brings its own code. If you trust it, add --trust-remote-code.",
    ),
    (r"chat.template.*(not set|no longer allowed)", "It has no chat template: add --completions."),
    (r"must be divisible by tensor parallel", "Choose another --tensor-parallel."),
    (r"unrecognized arguments|invalid choice|No such option", "Check --server-args."),
    (r"Failed to infer device type|No CUDA GPUs", "vLLM finds no GPU: try --backend transformers."),
)

_HEALTHY = re.compile(r"\b(INFO|DEBUG|WARNING)\b|Warning:")
_ERROR = re.compile(r"(^|\s)[\w.]*(Error|Exception):")
# These errors only say that another process, or an earlier step, has failed.
_ECHO = re.compile(r"See (root cause|stack trace) above|EngineDeadError|Failed to load the (model config|tokenizer)")
_ENGINE_GONE = re.compile(r"EngineDeadError|(died|exited) unexpectedly|Engine core initialization failed")
_OFTEN_MEMORY = "The system does that when it runs out of memory, as does a job's or a container's limit."


class _CallError(Exception):
    pass


@dataclass
class _Standby:
    """The one server that is up, or coming up, while no run is asking it."""

    may_swap: bool
    server: "_Server | None" = None
    started_early_for: Model | None = None
    is_swap_verified: bool = False
    """Whether a swap has been seen to give what a fresh start gives."""

    def take(self) -> "_Server | None":
        server = self.server
        self.server = None
        self.started_early_for = None
        return server


_standby: ContextVar[_Standby | None] = ContextVar("standby", default=None)


@contextmanager
def keeping_servers(*, between_runs: bool) -> Iterator[None]:
    """Let a server start before its run asks and, with `between_runs`, go on to the next run's checkpoint."""
    standby = _Standby(may_swap=between_runs)
    token = _standby.set(standby)
    try:
        yield
    finally:
        _standby.reset(token)
        server = standby.take()
        if server:
            server.close()


def start_early(model: Model) -> None:
    """Have a local model load in the background. This does nothing outside `keeping_servers`."""
    standby = _standby.get()
    weights = model.record.weights
    if standby and not standby.server and weights:
        standby.server = _started(model, launch_for(model, weights, may_swap=standby.may_swap))
        standby.started_early_for = model


@contextmanager
def local_server(model: Model, stop: Stop) -> Iterator[tuple[Model, Callable[[], bool]]]:
    """Serve a local model. Yields it with its address and API key, and a test for whether it is being restarted."""
    weights = model.record.weights
    standby = _standby.get() or _Standby(may_swap=False)
    assert weights, "only a local model has a server"
    check_unchanged(weights)
    identity = model.record.identity
    if identity["kind"] == "local" and identity.get("loading") != special_loading(weights, model.server.backend):
        raise InputError(f"this run began without some weights of {model.record.name}. Start a new run.")
    with ExitStack() as stack:
        server = _server_for(model, weights, standby, stop, stack)
        fault = None if stop.is_set else _fault_in_weights(server, model, weights)
        if fault:
            raise InputError(f"{model.record.name} cannot be scored. {fault}")
        defaults = {"concurrency": server.launch.concurrency, "timeout": _TIMEOUT_SECONDS}
        limits = model.limits.model_copy(update=defaults | model.limits.model_dump(exclude_none=True))
        url = f"http://{HOST}:{server.port}/v1"
        name = server.launch.served_model
        with server.watched(stop):
            yield replace(model, api_url=url, api_key=server.api_key, served_name=name, limits=limits), server.is_down
        if standby.may_swap and server.launch.swap_digest and not stop.is_set:
            standby.server = server
            stack.pop_all()


def _server_for(model: Model, weights: Weights, standby: _Standby, stop: Stop, stack: ExitStack) -> "_Server":
    """Take the server on standby if it has these weights or can be given them, and otherwise start one."""
    # Describing a launch asks the GPUs about themselves and may warn, so it is not done twice.
    early = standby.server if standby.started_early_for == model else None
    launch = early.launch if early else launch_for(model, weights, may_swap=standby.may_swap)
    after_swap = None
    server = standby.take()
    if server and stack.enter_context(server).launch != launch:
        has_swapped = server.swap(launch, weights, model.record.name, stop)
        # A vLLM may keep a converted copy of some old weights, without any error. Its CPU build does.
        if has_swapped and model.server.backend == "vllm" and not (weights.adapter or standby.is_swap_verified):
            log.info("Checking this once against a fresh start, before later checkpoints rely on it.")
            after_swap = server.probe()
            has_swapped = False
        if not has_swapped:
            server.close()
            server = None
    server = server or stack.enter_context(_started(model, launch))
    if server.wait_until_up(stop) or stop.is_set:
        if after_swap is not None and not stop.is_set:
            standby.may_swap = standby.is_swap_verified = bool(after_swap) and after_swap == server.probe()
            if not standby.may_swap:
                log.warning("This vLLM gives other results after a swap, so it starts anew for each checkpoint.")
        return server
    reason = server.why_it_exited()
    # A trainer may have deleted the folder meanwhile, which says more than the server's complaint does.
    check_unchanged(weights)
    raise InputError(f"{model.record.name} could not be loaded. {reason}")


def _fault_in_weights(server: "_Server", model: Model, weights: Weights) -> str | None:
    """Say what is wrong with the weights that a server has just taken, at its start or in a swap."""
    # The CPU server refuses by itself the weights that do not fit.
    is_vllm = model.server.backend == "vllm"
    architecture = server.architecture(weights) if is_vllm else None
    fault = describe_unfit_weights(weights, architecture) if architecture else None
    if fault:
        return fault
    try:
        own = server.next_tokens(server.launch.served_model)
        is_compared = is_vllm and own and weights.adapter and is_trained(Path(weights.adapter.location))
        if is_compared and own == server.next_tokens(BASE_NAME):
            return "The adapter changes nothing in vLLM's outputs, so its weights fit none of the model's layers."
    except _CallError as error:
        if REPORTS_NAN.search(str(error)) or server.has_logged_nan():
            return NAN_OUTPUTS
        # Any other fault will meet the rows too, and is reported with them.
        log.debug("The first request to the model failed: %s", error)
    return None


def _started(model: Model, launch: Launch) -> "_Server":
    log.info("Starting %s for %s.", launch.title, model.record.name)
    server = _Server(launch)
    server.start()
    return server


class _Server(ExitStack):
    """Keeps a server up. Every start uses the same port and API key, so the client notices only a pause."""

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.launch = launch
        self.port = free_port()
        self.api_key = secrets.token_urlsafe(24)
        self._running = self.enter_context(ExitStack())
        self._is_ready = False
        self._unwatched = threading.Event()

    def is_down(self) -> bool:
        return not self._is_ready

    def why_it_exited(self) -> str:
        return diagnose(self._child.log_lines())

    def has_logged_nan(self) -> bool:
        return any(map(REPORTS_NAN.search, self._child.log_lines()))

    def start(self) -> None:
        self._running.close()
        self._child = self._running.enter_context(ChildServer(self.port))
        self._started_at = time.monotonic()
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}
        environment = {**quiet, **environment_without_keys(), **self.launch.environment}
        environment[self.launch.key_variable] = self.api_key
        # The progress bars stay on, since the phase of loading is read from the server's log.
        environment.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)
        self._child.start([*self.launch.command, "--port", str(self.port)], environment, cwd=Path.cwd())

    def wait_until_up(self, stop: Stop) -> bool:
        # There is no deadline, since a download may take hours, and the user sees how it goes.
        reported = time.monotonic()
        while not self._is_healthy():
            if self._child.has_exited or self._unwatched.wait(0.2) or stop.is_set:
                return False
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                phase = phase_of(self._child.log_lines())
                log.info("Loading the model: %s, %s so far.", phase, duration(reported - self._started_at))
        self._is_ready = True
        return True

    def swap(self, launch: Launch, weights: Weights, name: str, stop: Stop) -> bool:
        """Give the running server another checkpoint, and tell whether it has it now."""
        if not launch.swap_digest or launch.swap_digest != self.launch.swap_digest or not self.wait_until_up(stop):
            return False
        started = time.monotonic()
        for call in swap_calls(self.launch, weights):
            try:
                self._post(call)
            except _CallError as error:
                log.warning("The running server did not take %s, so it is started anew: %s", name, error)
                return False
        log.info("The running server took %s in %s.", name, duration(time.monotonic() - started))
        self.launch = launch
        return True

    def probe(self) -> list[float]:
        """Return the log-probabilities of a fixed text, or nothing if they cannot be had."""
        body = {"model": self.launch.served_model, "prompt": _PROBE_TEXT, "max_tokens": 1, "prompt_logprobs": 0}
        with suppress(_CallError, LookupError, TypeError, AttributeError):
            entries = self._post(("/v1/completions", body))["choices"][0]["prompt_logprobs"][1:]
            return [token["logprob"] for entry in entries for token in entry.values()]
        return []

    def next_tokens(self, served_model: str) -> Any:
        """Return the log-probabilities after a fixed text, in the server's own layout."""
        body = {"model": served_model, "prompt": _SHORT_TEXT, "max_tokens": 1, "temperature": 0, "logprobs": 5}
        return field_of(first_choice(self._post(("/v1/completions", body))), "logprobs")

    def architecture(self, weights: Weights) -> Architecture | None:
        """Ask a vLLM which tensors the model should have. For some models that is unknown."""
        body = {"location": weights.location, "revision": None if weights.in_folder else weights.revision}
        try:
            document = self._post((ARCHITECTURE_ROUTE, body))
        except _CallError as error:
            document = {"unknown": str(error)}
        if not field_of(document, "shapes"):
            log.debug("The model's tensors are not checked against its config: %s", document)
            return None
        return Architecture(**document)

    @contextmanager
    def watched(self, stop: Stop) -> Iterator[None]:
        watcher = threading.Thread(target=self._keep_up, args=(stop,), name="rolleval-server-watch", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            self._unwatched.set()
            watcher.join()
            self._unwatched.clear()

    def _is_healthy(self) -> bool:
        try:
            status, _ = self._request("GET", "/health", None, _HEALTH_SECONDS)
        except _CallError:
            return False
        return status == 200

    def _request(self, method: str, route: str, body: str | None, timeout: float) -> tuple[int, str]:
        connection = HTTPConnection(HOST, self.port, timeout=timeout)
        try:
            headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
            connection.request(method, route, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise _CallError(repr(error)) from None
        finally:
            connection.close()

    def _post(self, call: Call) -> Any:
        status, text = self._request("POST", call[0], json.dumps(call[1]), _SWAP_SECONDS)
        document = parse_body(text.encode())
        # A prefix cache that could not be emptied would give the last checkpoint's results.
        if status != 200 or field_of(document, "success") is False:
            raise _CallError(f"HTTP {status} at {call[0]}: {excerpt(text, 300)}")
        return document

    def _keep_up(self, stop: Stop) -> None:
        restarts = 0
        while not (self._unwatched.wait(0.1) or stop.is_set):
            if not self._child.has_exited:
                continue
            self._is_ready = False
            if self.has_logged_nan():
                stop.request(NAN_OUTPUTS, is_bad_input=True, is_server_gone=True)
                return
            if restarts == MAX_RESTARTS:
                reason = f"The local model server died {restarts + 1} times. {self.why_it_exited()}"
                stop.request(reason, is_server_gone=True)
                return
            restarts += 1
            log.warning("The model server died; restart %d of %d. %s", restarts, MAX_RESTARTS, self.why_it_exited())
            try:
                self.start()
                self.wait_until_up(stop)
            except OSError as error:
                stop.request(f"The local model server could not be restarted: {error}.", is_server_gone=True)


def phase_of(lines: Sequence[str]) -> str:
    """Name the furthest phase of loading that a log shows."""
    text = "\n".join(lines)
    return next((words for pattern, words in reversed(_PHASES) if re.search(pattern, text)), "starting up")


def diagnose(lines: Sequence[str]) -> str:
    """Explain an exit from the log, whose last line is the supervisor's account of the exit status."""
    *lines, status = lines or ["It left no log."]
    if "ended by signal" in status:
        return f"{status} {_OFTEN_MEMORY}" if status.endswith(" 9.") else status
    if REPORTS_NAN.search("\n".join(lines)):
        return NAN_OUTPUTS
    for line in lines:
        _, is_ours, fault = line.partition("loading.WeightsError: ")
        if is_ours:
            return fault
    faulty = [line for line in lines if not _HEALTHY.search(line)]
    errors = [line for line in faulty if _ERROR.search(line) and not _ECHO.search(line)]
    for pattern, advice in _CAUSES:
        telling = [line for line in faulty if re.search(pattern, line, re.IGNORECASE)]
        if telling:
            return f"{status} Its log says: {excerpt(telling[-1], 500)}\n{advice}"
    if errors:
        return f"{status} Its log says: {excerpt(errors[-1], 600)}"
    if any(map(_ENGINE_GONE.search, lines)):
        return f"{status} Its engine's process had ended without an error, so it was probably killed. {_OFTEN_MEMORY}"
    return " ".join([status, *(f"Its log says: {excerpt(line, 600)}" for line in faulty[-1:] if _ERROR.search(line))])
