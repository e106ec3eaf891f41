"""Time a roll in 1 part and in 8 on a work pool, and estimate the load of 100 models in 64 parts each.

Prefect on PostgreSQL, its worker and SeaweedFS are real. Each part has an endpoint to itself, which is a stand-in
that takes a fixed time for a reply. No endpoint answers until all parts have called, so start-up is timed apart.

Each further second of asking adds 3.1 requests to the store and 1.3 to Prefect for each part. The scaled figures leave
out that a late part reads the others' answers.
"""

import argparse
import asyncio
import json
import os
import shlex
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from bench.measure import Measurement, exit_status, measure
from bench.runs import DATASET, ROLLEVAL, figures_of, true_score
from testkit import environment, rows, servers
from testkit.clusters import prefect_worker
from testkit.endpoint import Call, StandIn
from testkit.relay import Relay

PARTS = 8
WANTED_SPEED_UP = 6
MANY_PARTS = 64
MANY_MODELS = 100

_POOL = "bench"
_SLOTS = 4
"""An endpoint works on this many requests at once."""
_STORE_REQUESTS = "Requests to the store"
_PREFECT_REQUESTS = "Requests to Prefect"


@dataclass(frozen=True)
class Services:
    """The relays that count the requests, and Prefect's own address, which is not counted."""

    s3: Relay
    prefect: Relay
    api_url: str

    def requests(self) -> Counter[str]:
        return Counter({_STORE_REQUESTS: self.s3.requests.total(), _PREFECT_REQUESTS: self.prefect.requests.total()})

    def load(self) -> Counter[str]:
        """Count all that has happened so far."""
        load = self.requests()
        load["Flow runs"] = httpx.post(f"{self.api_url}/flow_runs/count", timeout=60).json()
        load["Task runs"] = httpx.post(f"{self.api_url}/task_runs/count", timeout=60).json()
        load["Events"] = httpx.post(f"{self.api_url}/events/filter", json={"limit": 1}, timeout=60).json()["total"]
        return load


class Endpoints:
    """The stand-in's behaviour. A part's key tells which endpoint it calls."""

    def __init__(self, services: Services, parts: int, latency: float) -> None:
        self.opened_at = 0.0
        self.last_reply_at = 0.0
        self.requests_while_asking: Counter[str] = Counter()
        self._services = services
        self._parts = parts
        self._latency = latency
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_SLOTS))
        self._is_open = asyncio.Event()
        self._requests_at_opening: Counter[str] = Counter()

    async def __call__(self, call: Call) -> None:
        slots = self._slots[call.headers["Authorization"]]
        if len(self._slots) == self._parts and not self._is_open.is_set():
            self.opened_at = time.monotonic()
            self._requests_at_opening = self._services.requests()
            self._is_open.set()
        await self._is_open.wait()
        async with slots:
            await asyncio.sleep(self._latency)
        self.last_reply_at = time.monotonic()
        self.requests_while_asking = self._services.requests() - self._requests_at_opening


@dataclass(frozen=True)
class Rolled:
    start_up_seconds: float
    asking_seconds: float
    ending_seconds: float
    score: float
    load: Counter[str]
    requests_while_asking: Counter[str]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weed", default="weed", help="SeaweedFS's program")
    parser.add_argument("--postgresql", type=Path, required=True, help="the folder that has initdb and postgres")
    parser.add_argument("--rows", type=int, default=768)
    parser.add_argument("--latency", type=float, default=0.5, help="the seconds that a reply takes")
    options = parser.parse_args()
    environment.isolate()
    counts = {"2025a_cs_p": options.rows}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rows.write_rows(scratch / "rows", counts)
        _define_pool(scratch)
        services = _start_services(stack, options.weed, options.postgresql)
        os.environ["AWS_ENDPOINT_URL"] = services.s3.address
        os.environ["PREFECT_API_URL"] = f"{services.prefect.address}/api"
        os.environ["PREFECT_HOME"] = str(scratch / "prefect")
        one = _roll(services, scratch, 1, options.latency)
        several = _roll(services, scratch, PARTS, options.latency)
    print(f"Measured: {options.rows:,} rows; each endpoint answers {_SLOTS} at once, in {options.latency} s.")
    _print_times({1: one, PARTS: several})
    _print_load(one, several)
    speed_up = one.asking_seconds / several.asking_seconds
    is_right = abs(one.score - true_score(counts)) < 1e-9 and several.score == one.score
    return exit_status(
        {
            f"{PARTS} parts ask {speed_up:.1f} times as fast as one": speed_up >= WANTED_SPEED_UP,
            "both scores are right": is_right,
        }
    )


def _start_services(stack: ExitStack, weed: str, postgresql: Path) -> Services:
    database = stack.enter_context(servers.postgresql_server(postgresql))
    api_url = stack.enter_context(servers.prefect_server({"PREFECT_SERVER_DATABASE_CONNECTION_URL": database}))
    s3_url = stack.enter_context(servers.seaweedfs_server(weed))
    return Services(stack.enter_context(Relay(s3_url)), stack.enter_context(Relay(api_url)), api_url)


def _define_pool(folder: Path) -> None:
    """Define a pool that gives each flow run a key of its own."""
    script = 'PART_KEY="$PREFECT__FLOW_RUN_ID" exec "$0" -m prefect.engine'
    command = shlex.join(["sh", "-c", script, sys.executable])
    definition = {"type": "process", "job_configuration": {"command": command}}
    (folder / f"{_POOL}.yaml").write_text(yaml.safe_dump(definition))


def _roll(services: Services, folder: Path, parts: int, latency: float) -> Rolled:
    store = f"s3://{servers.BUCKET}/in-{parts}"
    endpoints = Endpoints(services, parts, latency)
    with StandIn(endpoints) as stand_in:
        watch = folder / "bench.toml"
        watch.write_text(f"""
            store = "{store}"
            datasets = ["{DATASET}"]
            data.{DATASET} = {json.dumps(str(folder / "rows"))}
            settle = "0s"
            pool = "{_POOL}"
            parts = {parts}
            concurrency = {parts * _SLOTS}
            models = [{{model = "stand-in", api_url = "{stand_in.url}", api_key.env = "PART_KEY"}}]
        """)
        _rolleval("deploy", str(watch))
        with prefect_worker(_POOL) as worker:
            servers.wait_for(worker, lambda: any("started!" in line for line in worker.log_lines()))
            before = services.load()
            started_at = time.monotonic()
            _rolleval("roll", str(watch))
            ended_at = time.monotonic()
    # The server records events and task runs a few seconds late.
    time.sleep(10)
    load = services.load() - before
    figures = figures_of(_rolleval("show", "latest", "--store", store, "--json"))
    return Rolled(
        start_up_seconds=endpoints.opened_at - started_at,
        asking_seconds=endpoints.last_reply_at - endpoints.opened_at,
        ending_seconds=ended_at - endpoints.last_reply_at,
        score=figures["metrics"]["acc"]["value"],
        load=load,
        requests_while_asking=endpoints.requests_while_asking,
    )


def _rolleval(*arguments: str) -> Measurement:
    done = measure([*ROLLEVAL, *arguments])
    if done.status:
        raise SystemExit(done.stdout + done.stderr)
    return done


def _print_times(by_parts: dict[int, Rolled]) -> None:
    print(f"{'Parts':>6}{'Start-up':>12}{'Asking':>12}{'Ending':>12}")
    for parts, rolled in by_parts.items():
        seconds = (rolled.start_up_seconds, rolled.asking_seconds, rolled.ending_seconds)
        print(f"{parts:>6}" + "".join(f"{value:>10.1f} s" for value in seconds))


def _print_load(one: Rolled, several: Rolled) -> None:
    factor = MANY_MODELS * MANY_PARTS // PARTS
    scaled = f"{MANY_MODELS} x {MANY_PARTS} parts"
    print(f"\n{'':<24}{'1 part':>12}{f'{PARTS} parts':>12}{scaled:>18}")
    print(f"{'':<24}{'counted':>12}{'counted':>12}{'scaled':>18}")
    for name, count in several.load.items():
        print(f"{name:<24}{one.load[name]:>12,}{count:>12,}{count * factor:>18,}")
    print(
        f"The last column is {factor} times the one before, so it is for parts that each ask for "
        f"{several.asking_seconds:.0f} s.\nIt repeats the roll's own share too often, and leaves out that a part which "
        "starts late reads the others' answers."
    )
    print("\nLonger parts add this much for each second of asking:")
    for name, count in several.requests_while_asking.items():
        rate = count / several.asking_seconds / PARTS
        print(f"{name:<24}{rate:.2f} a part (counted), {rate * MANY_PARTS:.0f} for {MANY_PARTS} at once (scaled)")


if __name__ == "__main__":
    sys.exit(main())
