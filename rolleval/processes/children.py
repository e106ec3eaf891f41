"""Start a child server on loopback that never outlives rolleval."""

import ipaddress
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from signal import SIGKILL
from typing import NamedTuple, Self

import psutil

from rolleval.text import printable

HOST = "127.0.0.1"

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_SECRET_VARIABLE = re.compile(
    r"ROLLEVAL_SECRET_.*|ROLLEVAL_.*_COMMAND|(OPENAI|ROLLEVAL|ROLLEVAL_JUDGE)_API_KEY|AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN)"
)
_LOG_TAIL_BYTES = 256 << 10


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def lines_of(output: bytes) -> list[str]:
    return [printable(line.strip()) for line in output.decode(errors="replace").splitlines() if line.strip()]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def environment_without_keys() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _SECRET_VARIABLE.fullmatch(name)}


class Activity(NamedTuple):
    """What a server's processes have done so far."""

    pids: frozenset[int]
    cpu_seconds: float
    moved_bytes: int
    """The bytes that they have read, written or hold in memory."""


class ChildServer:
    """A server under a supervisor. Its port and scratch folder exist before `start`, so its command can name them."""

    def __init__(self, port: int | None = None) -> None:
        self.port = port or free_port()
        self.scratch = Path(tempfile.mkdtemp(prefix="rolleval-"))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._supervisor: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._supervisor:
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.communicate(timeout=15)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._supervisor.pid, SIGKILL)
            self._supervisor.wait()
        else:
            self.scratch.rmdir()
        self._log.close()

    def start(self, command: Sequence[str], environment: Mapping[str, str], cwd: Path | None = None) -> None:
        # In a session of its own, the server is not ended by the terminal's Ctrl-C before the answers are saved.
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-u", str(_SUPERVISOR), str(self.scratch), *command],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=cwd or self.scratch,
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        """The process id of the supervisor, whose descendants are the server's processes."""
        assert self._supervisor
        return self._supervisor.pid

    @property
    def has_exited(self) -> bool:
        return self._supervisor is not None and self._supervisor.poll() is not None

    def answers(self, path: str) -> bool:
        connection = HTTPConnection(HOST, self.port, timeout=2)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def log_lines(self) -> list[str]:
        """Return the last lines of the server's output."""
        return lines_of(self.log_bytes(max(0, self.log_size - _LOG_TAIL_BYTES), _LOG_TAIL_BYTES))

    @property
    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def log_bytes(self, start: int, count: int) -> bytes:
        return os.pread(self._log.fileno(), count, start)

    def activity(self) -> Activity:
        processes = []
        with suppress(psutil.Error):
            processes = psutil.Process(self.pid).children(recursive=True)
        cpu_seconds = 0.0
        moved_bytes = 0
        for process in processes:
            # A process may end meanwhile, and only Linux counts what one reads and writes.
            with suppress(psutil.Error, AttributeError, ValueError):
                cpu_seconds += sum(process.cpu_times()[:2])
                moved_bytes += process.memory_info().rss
                counters = process.io_counters()
                moved_bytes += counters.read_chars + counters.write_chars + counters.read_bytes
        return Activity(frozenset(process.pid for process in processes), cpu_seconds, moved_bytes)

    def why_it_exited(self) -> str:
        """Say why the server exited, with its exit status and the last error in its log."""
        *lines, status = self.log_lines() or ["It left no log."]
        errors = [line for line in lines if re.search(r"(^|\s)[\w.]*(Error|Exception):", line)]
        return " ".join([status, *(line[:600] for line in errors[-1:])])
