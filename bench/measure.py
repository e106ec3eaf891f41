"""Run a command, and measure its time and the peak memory of each of its processes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    status: int
    seconds: float
    peak_mb: float
    """Of the command's own process."""
    peak_child_mb: float
    stdout: str
    stderr: str

    @property
    def most_mb(self) -> float:
        return max(self.peak_mb, self.peak_child_mb)


def measure(command: Sequence[str], kill_when: Callable[[], bool] = lambda: False) -> Measurement:
    peaks: dict[int, float] = {}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.monotonic()
        process = psutil.Popen(command, stdout=stdout, stderr=stderr, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for member in (process, *process.children(recursive=True)):
                    peaks[member.pid] = max(peaks.get(member.pid, 0), _peak_mb(member))
            if kill_when():
                process.kill()
            time.sleep(0.1)
        seconds = time.monotonic() - started
        stdout.seek(0)
        stderr.seek(0)
        own = peaks.pop(process.pid, 0)
        return Measurement(
            process.returncode, seconds, own, max(peaks.values(), default=0), stdout.read(), stderr.read()
        )


def run_or_exit(*command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[:4]} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}")


def exit_status(checks: Mapping[str, bool]) -> int:
    for check, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'} {check}")
    return 0 if all(checks.values()) else 1


def _peak_mb(process: psutil.Process) -> float:
    """Linux keeps the true peak; elsewhere it is sampled."""
    status = Path(f"/proc/{process.pid}/status")
    peak = (
        [line.split()[1] for line in status.read_text().splitlines() if line.startswith("VmHWM")]
        if status.exists()
        else []
    )
    return float((int(peak[0]) * 1024 if peak else process.memory_info().rss) / 1e6)
