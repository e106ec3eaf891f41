"""Start a local model's server, follow its log, restart it if it dies, and stop or keep it."""

import json
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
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
from rolleval.models.local.server_args import options_of
from rolleval.models.local.server_log import Refusal, diagnose, phase_of, refusal_in, shrunken_contexts_in, warnings_in
from rolleval.models.local.tensors import is_trained, special_loading
from rolleval.models.local.vllm_weight_check import Architecture, describe_unfit_weights
from rolleval.models.local.weights import (
    check_unchanged,
    count_in,
    downloaded_bytes,
    long_rope_context,
    model_config,
    short_rope_context,
)
from rolleval.models.model import Model
from rolleval.models.responses import NAN_OUTPUTS, REPORTS_NAN, field_of, first_choice, parse_body
from rolleval.processes.children import HOST, Activity, ChildServer, environment_without_keys, free_port, lines_of
from rolleval.processes.runtime import cache_path
from rolleval.results import Method
from rolleval.secrets import SHORTEST_SECRET, masked
from rolleval.store.answers import ServerReport
from rolleval.store.files import unique_name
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

# vLLM's own limits count a download or a compilation as waiting. The first is the most that its sockets take, and the
# second covers the kernels that the first requests compile. `_HangWatch` ends a start that has really come to a halt.
_DEFAULT_ENVIRONMENT = {
    "VLLM_ENGINE_READY_TIMEOUT_S": "1900000",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3600",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}

_HUNG_IDLE_SECONDS = 30 * 60
# A compiler can work silently for long, but GPUs that wait for one another keep a core busy too.
_HUNG_BUSY_SECONDS = 3 * 3600
_BUSY_SHARE_OF_A_CORE = 0.2
_PROGRESS_BYTES = 16 << 20

_KEPT_LOGS = 50
_LOG_END_BYTES = 1 << 20
_MOST_WARNINGS = 5
_SECRET_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)(_|$)", re.I)


class _CallError(Exception):
    pass


@dataclass
class _Standby:
    """The one server that is up, or coming up, while no run is asking it."""

    may_swap: bool
    methods: Sequence[Method] = ()
    """The method of each run that will ask the server."""
    server: "LocalServer | None" = None
    started_early_for: Model | None = None
    is_swap_verified: bool = False
    """Whether a swap has been seen to give what a fresh start gives."""

    def take(self) -> "LocalServer | None":
        server = self.server
        self.server = None
        self.started_early_for = None
        return server


_standby: ContextVar[_Standby | None] = ContextVar("standby", default=None)


@contextmanager
def keeping_servers(*, between_runs: bool, methods: Sequence[Method] = ()) -> Iterator[None]:
    """Let a server start before its run asks and, with `between_runs`, go on to the next run's checkpoint.

    If `methods` has those of several runs, one server takes all of a model's runs.
    """
    standby = _Standby(may_swap=between_runs, methods=methods)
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
def local_server(model: Model, stop: Stop) -> Iterator[tuple[Model, "LocalServer"]]:
    """Serve a local model. Yields it with its address and API key, and its server."""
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
            yield replace(model, api_url=url, api_key=server.api_key, served_name=name, limits=limits), server
        may_serve_again = len(standby.methods) > 1 or (standby.may_swap and server.launch.swap_digest)
        if may_serve_again and not stop.is_set:
            standby.server = server
            stack.pop_all()


def _server_for(model: Model, weights: Weights, standby: _Standby, stop: Stop, stack: ExitStack) -> "LocalServer":
    """Take the server on standby if it has these weights or can be given them, and otherwise start one."""
    # Describing a launch asks the GPUs about themselves and may warn, so it is not done twice.
    early = standby.server if standby.started_early_for == model else None
    launch = early.launch if early else _launch_for_every_method(model, weights, standby)
    after_swap = None
    server = standby.take()
    if server and replace(server.launch, concurrency=launch.concurrency) == launch:
        server.launch = launch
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
    reason = server.explain_failure()
    # A trainer may have deleted the folder meanwhile, which says more than the server's complaint does.
    check_unchanged(weights)
    raise InputError(f"{model.record.name} could not be loaded. {reason}")


def _launch_for_every_method(model: Model, weights: Weights, standby: _Standby) -> Launch:
    """A vLLM that is sized for the method text can serve the other methods too, but not the reverse."""
    if "text" in standby.methods and model.role == "model" and model.server.backend == "vllm":
        model = replace(model, settings=model.settings.model_copy(update={"method": "text"}))
    return launch_for(model, weights, may_swap=standby.may_swap)


def _fault_in_weights(server: "LocalServer", model: Model, weights: Weights) -> str | None:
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


def _started(model: Model, launch: Launch) -> "LocalServer":
    log.info("Starting %s for %s.", launch.title, model.record.name)
    server = LocalServer(model, launch)
    server.start()
    return server


class LocalServer(ExitStack):
    """Keeps a server up. Every start uses the same port and API key, so the client notices only a pause."""

    def __init__(self, model: Model, launch: Launch) -> None:
        super().__init__()
        assert model.record.weights
        self.launch = launch
        self.port = free_port()
        self.api_key = secrets.token_urlsafe(24)
        self._model = model
        self._weights = model.record.weights
        self._running = self.enter_context(ExitStack())
        self._is_ready = False
        self._unwatched = threading.Event()
        self._refusals: dict[str, Refusal] = {}
        """The refusals whose fitting values have replaced the launch's, by their flags."""
        self._seconds_hung = 0.0
        self._report = ServerReport()
        self._log_position = 0
        self._log_lock = threading.Lock()

    def is_down(self) -> bool:
        return not self._is_ready

    def report(self) -> ServerReport:
        """Describe the server as it is now. Some of its warnings come only with a request."""
        with self._log_lock:
            output = self._child.log_bytes(self._log_position, self._child.log_size - self._log_position)
            whole_lines = output[: output.rfind(b"\n") + 1]
            self._log_position += len(whole_lines)
            found = [excerpt(self._without_secrets(text), 400) for text in warnings_in(lines_of(whole_lines))]
            if found:
                # Each worker repeats a warning, and often once for each layer.
                by_kind: dict[str, str] = {}
                for text in [*self._report.warnings, *found]:
                    by_kind.setdefault(_without_numbers(text), text)
                self._report = self._report.model_copy(update={"warnings": tuple(by_kind.values())[:_MOST_WARNINGS]})
            return self._report

    def explain_failure(self) -> str:
        """Say why the server has exited or hangs, and keep its log."""
        lines = self._whole_log()
        if self._seconds_hung:
            reason = f"The server has made no progress for {duration(self._seconds_hung)} ({phase_of(lines)})."
        else:
            reason = diagnose(lines)
        try:
            path = _keep_log(lines)
        except OSError as error:
            return f"{reason}\nIts log could not be kept: {error}"
        machine = f" on {socket.gethostname()}" if self._model.ray else ""
        return f"{reason}\nIts log is kept{machine} in {path}"

    def has_logged_nan(self) -> bool:
        return any(map(REPORTS_NAN.search, self._child.log_lines()))

    def start(self) -> None:
        with self._log_lock:
            self._running.close()
            self._child = self._running.enter_context(ChildServer(self.port))
            self._log_position = 0
        self._started_at = time.monotonic()
        environment = {**_DEFAULT_ENVIRONMENT, **environment_without_keys(), **self.launch.environment}
        environment[self.launch.key_variable] = self.api_key
        # The progress bars stay on, since the phase of loading is read from the server's log.
        environment.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)
        command = _with_values(self.launch.command, {flag: refusal.fitting for flag, refusal in self._refusals.items()})
        self._child.start([*command, "--port", str(self.port)], environment, cwd=Path.cwd())

    def wait_until_up(self, stop: Stop) -> bool:
        """Wait for the server, and start it once more for each flag to which a refusal gives a fitting value."""
        while not self._wait_for_health(stop):
            refusal = refusal_in(self._whole_log()) if self._child.has_exited and not stop.is_set else None
            if not refusal or not self._may_follow(refusal):
                return False
            log.warning("vLLM has refused %s %d, so it is started once more with %d.", *refusal)
            self._refusals[refusal.flag] = refusal
            self.start()
        if not self._is_ready:
            self._find_context()
        self._is_ready = True
        return True

    def _wait_for_health(self, stop: Stop) -> bool:
        # There is no deadline, since a download may take hours, and the user sees how it goes.
        watch = _HangWatch(self._child, self._weights)
        reported = time.monotonic()
        while not self._is_healthy():
            if self._seconds_hung or self._child.has_exited or self._unwatched.wait(0.2) or stop.is_set:
                return False
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                phase = phase_of(self._child.log_lines())
                log.info("Loading the model: %s, %s so far.", phase, duration(reported - self._started_at))
                self._seconds_hung = watch.seconds_hung()
        return True

    def _may_follow(self, refusal: Refusal) -> bool:
        if refusal.flag in self._refusals or self._is_stated(refusal.flag):
            return False
        # At its original length a LongRoPE model takes other factors, and would give other answers as the same model.
        shortest = short_rope_context(model_config(self._weights)) or 0
        return refusal.flag != "--max-model-len" or refusal.fitting > shortest

    def _is_stated(self, flag: str) -> bool:
        # vLLM takes the start of a flag for the flag.
        return any(map(flag.startswith, options_of(self._model.server.server_args)))

    def _find_context(self) -> None:
        shrinkings = shrunken_contexts_in(self._whole_log())
        refusal = self._refusals.get("--max-model-len")
        if refusal:
            shrinkings.append((refusal.refused, refusal.fitting))
        contexts = [after for _, after in shrinkings]
        with suppress(_CallError):
            body = {"model": self.launch.served_model, "prompt": _SHORT_TEXT, "add_special_tokens": False}
            stated = field_of(self._post(("/tokenize", body)), "max_model_len")
            if isinstance(stated, int):
                contexts.append(stated)
        whole = max((before for before, _ in shrinkings), default=None)
        # The log says nothing of the context at a higher level of logging.
        if contexts and not whole and not self._is_stated("--max-model-len"):
            config = model_config(self._weights)
            whole = long_rope_context(config) or count_in(config, "max_position_embeddings") or None
        with self._log_lock:
            found = {"context_tokens": min(contexts, default=None), "whole_context_tokens": whole}
            self._report = self._report.model_copy(update=found)

    def _whole_log(self) -> list[str]:
        """Return the log without its secrets. A very long one also lacks its middle."""
        size = self._child.log_size
        head = self._child.log_bytes(0, min(size, _LOG_END_BYTES))
        tail_start = max(len(head), size - _LOG_END_BYTES)
        tail = self._child.log_bytes(tail_start, _LOG_END_BYTES)
        if tail_start > len(head):
            # A secret that is cut in two would not be recognised, so the broken lines go too.
            head = head.rpartition(b"\n")[0] + b"\n[Some lines are left out here.]\n"
            tail = tail.partition(b"\n")[2]
        return self._without_secrets("\n".join(lines_of(head + tail))).splitlines()

    def _without_secrets(self, text: str) -> str:
        known = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        for secret in sorted([self.api_key, *known], key=len, reverse=True):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[key]")
        return str(masked(text))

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
                reason = f"The local model server died {restarts + 1} times. {self.explain_failure()}"
                stop.request(reason, is_server_gone=True)
                return
            restarts += 1
            log.warning("The model server died; restart %d of %d. %s", restarts, MAX_RESTARTS, self.explain_failure())
            try:
                self.start()
                if not self.wait_until_up(stop) and self._seconds_hung:
                    reason = f"The local model server could not be restarted. {self.explain_failure()}"
                    stop.request(reason, is_server_gone=True)
            except OSError as error:
                stop.request(f"The local model server could not be restarted: {error}.", is_server_gone=True)


class _HangWatch:
    """Tells a start that hangs from a slow one, which logs something new, moves data or starts compilers."""

    def __init__(self, child: ChildServer, weights: Weights) -> None:
        self._child = child
        self._weights = weights
        self._kinds_of_line: set[str] = set()
        self._at_progress = Activity(frozenset(), 0, 0)
        self._progressed_at = time.monotonic()

    def seconds_hung(self) -> float:
        """Return the time since the last progress if that is too long, and otherwise 0."""
        # A server that waits repeats a line with other times in it.
        kinds = {_without_numbers(line) for line in self._child.log_lines()}
        activity = self._child.activity()
        # The server may be waiting for another process that downloads the same files.
        activity = activity._replace(moved_bytes=activity.moved_bytes + downloaded_bytes(self._weights))
        before = self._at_progress
        has_moved_data = abs(activity.moved_bytes - before.moved_bytes) > _PROGRESS_BYTES
        if has_moved_data or activity.pids != before.pids or not kinds <= self._kinds_of_line:
            self._kinds_of_line |= kinds
            self._at_progress = activity
            self._progressed_at = time.monotonic()
            return 0
        seconds = time.monotonic() - self._progressed_at
        is_busy = activity.cpu_seconds - before.cpu_seconds > _BUSY_SHARE_OF_A_CORE * seconds
        return seconds if seconds > (_HUNG_BUSY_SECONDS if is_busy else _HUNG_IDLE_SECONDS) else 0


def _without_numbers(line: str) -> str:
    return re.sub(r"\d+", "", line)


def _with_values(command: Sequence[str], values: Mapping[str, int]) -> list[str]:
    words = list(command)
    for flag, value in values.items():
        if flag in words:
            words[words.index(flag) + 1] = str(value)
        else:
            words += [flag, str(value)]
    return words


def _keep_log(lines: Sequence[str]) -> Path:
    """Write a log where only this user can read it, and delete the oldest ones."""
    folder = cache_path("logs")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"server-{unique_name()}.log"
    path.touch(mode=0o600, exist_ok=False)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    for old in sorted(set(folder.glob("server-*.log")) - {path}, reverse=True)[_KEPT_LOGS - 1 :]:
        old.unlink(missing_ok=True)
    return path
