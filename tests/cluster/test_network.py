"""Real parts only: Prefect on PostgreSQL, SeaweedFS, and two workers that reach them over a network."""

import asyncio
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from bench.runs import true_score
from rolleval.store.files import open_store
from testkit import servers
from testkit.clusters import network_of_hosts, prefect_worker
from testkit.endpoint import completion, reply_to
from testkit.relay import Relay
from testkit.rows import write_rows
from tests.support import FULL, missing_program, prefect_records, toml, wait_until

pytestmark = pytest.mark.slow

COUNTS = {"2024b_cs_s": 60, "2025a_cs_p": 60}
SILENT_SECONDS = 30
IMPATIENT_ENGINE = f"""
import runpy
from rolleval.store import attempts, leases
attempts.SILENT_SECONDS = {SILENT_SECONDS}
leases.EXPIRY_SECONDS = {SILENT_SECONDS / 2}
runpy.run_module("prefect.engine", run_name="__main__")
"""


@pytest.fixture
def hosts():
    if not shutil.which("ip") or os.geteuid():
        missing_program("iproute2, run as root,")
    with network_of_hosts(2) as hosts:
        yield hosts


@pytest.fixture
def prefect_url():
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or missing_program("PostgreSQL")
    with (
        servers.postgresql_server(initdb.parent) as database,
        servers.prefect_server({"PREFECT_SERVER_DATABASE_CONNECTION_URL": database}) as url,
    ):
        yield url


def stored_requests(location):
    """Return the numbers of the requests whose replies are in the store."""
    store = open_store(location)
    paths = [path for path in store.walk() if path.startswith("answers/") and path.endswith(".parquet")]
    # A file that is listed may have been joined with others since.
    files = filter(None, map(store.get, paths))
    replies = [reply for file in files for reply in pq.read_table(pa.BufferReader(file))["reply"].to_pylist()]
    return {int(number) for number in re.findall(r"Request (\d+)", " ".join(replies))}


@pytest.mark.parametrize("s3_endpoint", ["seaweedfs"], indirect=True)
def test_a_roll_completes_when_one_of_two_workers_is_cut_off(hosts, prefect, bucket, cli, endpoint, monkeypatch):
    monkeypatch.setattr("rolleval.store.attempts.SILENT_SECONDS", SILENT_SECONDS)
    store = f"{bucket}/store"
    lost, survivor = hosts
    requests = []
    stored_at_the_cut = set()

    async def answer(call):
        number = len(requests)
        requests.append((call.headers["Authorization"].removeprefix("Bearer "), call.prompt))
        if not stored_at_the_cut:
            await asyncio.sleep(0.7)
        return completion(f"Request {number}.\n{reply_to(call.prompt)}", prompt=call.prompt)

    def cut_once_it_has_stored_answers():
        wait_until(lambda: requests, 180)
        wait_until(lambda: any(requests[number][0] == lost.name for number in stored_requests(store)), every=0.5)
        lost.cut_off()
        stored_at_the_cut.update(stored_requests(store))

    endpoint.behaviour = answer
    fsspec.filesystem("s3").put(str(write_rows(Path("rows"), COUNTS)), f"{bucket}/source", recursive=True)
    command = shlex.join([sys.executable, "-c", IMPATIENT_ENGINE])
    Path("farm.yaml").write_text(yaml.safe_dump({"type": "process", "job_configuration": {"command": command}}))

    with ExitStack() as stack:

        def on_the_network(url):
            return stack.enter_context(Relay(url, lost.gateway)).address

        model = {"model": "m", "api_url": f"{on_the_network(endpoint.url)}/v1", "api_key": {"env": "TEAM_KEY"}}
        rows = {"datasets": [FULL], "data": {FULL: f"{bucket}/source"}, "settle": "0s"}
        watch = Path("team.toml").resolve()
        watch.write_text(
            toml({"store": store, **rows, "pool": "farm", "parts": 2, "concurrency": 2, "models": [model]})
        )
        assert cli("deploy", watch).returncode == 0
        settings = {
            "PREFECT_API_URL": f"{on_the_network(prefect)}/api",
            "AWS_ENDPOINT_URL": on_the_network(os.environ["AWS_ENDPOINT_URL"]),
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }
        workers = [
            stack.enter_context(prefect_worker("farm", settings | {"TEAM_KEY": host.name}, limit=1, host=host))
            for host in hosts
        ]
        cut = stack.enter_context(ThreadPoolExecutor()).submit(cut_once_it_has_stored_answers)
        rolled = cli("roll", watch)
        logs = "\n".join(line for worker in workers for line in worker.log_lines())
        assert rolled.returncode == 0, rolled.stdout + rolled.stderr + logs
        cut.result()

    figures = cli("show", "latest", "--store", store, "--json").json()["benchmarks"][FULL]
    assert figures["answered"] == sum(COUNTS.values())
    assert figures["metrics"]["acc"]["value"] == pytest.approx(true_score(COUNTS))
    times_asked = Counter(prompt for _, prompt in requests)
    assert {times_asked[requests[number][1]] for number in stored_at_the_cut} == {1}
    by_host = Counter(host for host, _ in requests)
    assert by_host.keys() == {lost.name, survivor.name}
    assert by_host[survivor.name] > sum(COUNTS.values()) / 2

    def states():
        parts = prefect_records(prefect, "flow_runs", work_pools={"name": {"any_": ["farm"]}})
        return [part["state_type"] for part in parts]

    # On a busy machine a part that is slow to begin is started again, and then both of its flow runs complete.
    assert states().count("COMPLETED") >= 2
    wait_until(lambda: "RUNNING" not in states())
