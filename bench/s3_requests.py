"""Count the requests that S3 gets from a run, from its reruns, and from `verify`."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.measure import measure
from bench.runs import ROLLEVAL, run_command
from rolleval.store.files import Store
from testkit import environment, rows, servers
from testkit.endpoint import StandIn
from testkit.relay import Relay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weed", default="weed", help="SeaweedFS's program")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the 245,433 published rows")
    options = parser.parse_args()
    environment.isolate()
    store = f"s3://{servers.BUCKET}/bench"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = rows.write_rows(scratch, rows.published_counts(options.scale))
        s3 = stack.enter_context(Relay(stack.enter_context(servers.seaweedfs_server(options.weed))))
        os.environ["AWS_ENDPOINT_URL"] = s3.address
        run = run_command(stack.enter_context(StandIn()).url, folder, store)
        steps = {"first run": run, "rerun": run, "verify": [*ROLLEVAL, "verify", "--store", store]}
        for title, command in steps.items():
            s3.requests.clear()
            done = measure(command)
            if done.status:
                raise SystemExit(done.stdout + done.stderr)
            counts = "  ".join(f"{method} {count:,}" for method, count in sorted(s3.requests.items()))
            parts = sum(path.startswith("answers/") and path.endswith(".parquet") for path in Store(store).walk())
            print(
                f"{title:<10}{done.seconds:6.1f} s  {done.most_mb:4.0f} MB  {counts}; {parts:,} answer parts",
                flush=True,
            )


if __name__ == "__main__":
    main()
