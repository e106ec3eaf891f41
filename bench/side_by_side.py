"""Time rolls of one model, and of four behind four APIs. Exit status 1 if four take over 1.4 times as long.

Each API is a stand-in that is bound by its latency. The times are those of the whole command, with Prefect's start.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.measure import exit_status, measure
from testkit import environment
from testkit.endpoint import StandIn
from testkit.rows import write_rows

MOST_RATIO = 1.4
CONCURRENCY = 8


def seconds_for(models: int, rows: int, latency: float) -> float:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = write_rows(folder / "rows", {"2024b_cs_s": rows // 2, "2025a_cs_p": rows - rows // 2})
        endpoints = [stack.enter_context(StandIn(delay=latency)) for _ in range(models)]
        watch = {
            "store": str(folder / "store"),
            "datasets": ["arxivrollbench_full"],
            "data": {"arxivrollbench_full": str(source)},
            "settle": "0s",
            "concurrency": CONCURRENCY,
            "models": [{"model": f"m{number}", "api_url": api.url} for number, api in enumerate(endpoints)],
        }
        path = folder / "watch.json"
        path.write_text(json.dumps(watch))
        done = measure([sys.executable, "-m", "rolleval", "roll", str(path)])
        if done.status or any(api.requests != rows for api in endpoints):
            raise SystemExit(f"the roll has not asked each row once:\n{done.stderr}")
    print(f"{models} at once: {done.seconds:.1f} s, {done.peak_mb:.0f} MB", flush=True)
    return done.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=480, help="for each model")
    parser.add_argument("--latency", type=float, default=0.5, help="seconds before each reply")
    arguments = parser.parse_args()
    environment.isolate()
    # The first command fills caches, such as Prefect's empty database, which would count against it alone.
    seconds_for(1, 2, 0)
    one = seconds_for(1, arguments.rows, arguments.latency)
    four = seconds_for(4, arguments.rows, arguments.latency)
    return exit_status({f"four models take {four / one:.2f} times as long as one": four <= MOST_RATIO * one})


if __name__ == "__main__":
    sys.exit(main())
