"""Time the report and the viewer on two runs of the full set, in Chromium. Exit status 1 if a limit is missed.

A search reads the stored text, so its time grows with that. These rows compress better than real text.
`--inspect` times Inspect's viewer too. Version 0.3.298 took 3.8 s to open a fiftieth of these rows from a folder, on a
Xeon that is some 1.6 times slower than the machine of docs/performance.md.
"""

import argparse
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fsspec
from playwright.sync_api import Browser, Page

from bench.measure import exit_status, measure
from bench.peers import PEERS
from bench.runs import DATASET, ROLLEVAL, figures_of, run_command
from rolleval.processes.children import HOST, ChildServer
from testkit import environment, rows, servers
from testkit.browser import chromium
from testkit.instant import instant_endpoint

MOST_MB = 8
OPEN_SECONDS = 2
FILTER_SECONDS = 1

_UNTIL_READY = """async () => {
    while (document.getElementById("rows").ariaBusy !== "false") await new Promise((go) => setTimeout(go, 5));
}"""
_UNTIL_COUNTED = """async () => {
    while (document.getElementById("found").textContent.endsWith("…")) await new Promise((go) => setTimeout(go, 5));
}"""
_UNTIL_A_PROMPT_SHOWS = """async () => {
    while (!document.body.textContent.includes("Answer the following")) await new Promise((go) => setTimeout(go, 5));
}"""
_FILTERS = (
    *(("outcome", "wrong"), ("subset", f"{DATASET}/2025a_cs_p"), ("status", "answered"), ("subset", "")),
    *(("outcome", ""), ("search", "no such words"), ("search", "e"), ("search", "2026a_stat_p 33"), ("search", "")),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the 245,433 published rows")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the two runs for the next time")
    parser.add_argument("--weed", help="SeaweedFS's program, to time the viewer on S3 too")
    parser.add_argument("--inspect", action="store_true", help="also time Inspect's viewer, on its share of the rows")
    parser.add_argument("--home", type=Path, default=Path(".tools/peers"), help="where the peers are installed")
    options = parser.parse_args()
    if options.inspect:
        PEERS["inspect"].install(options.home)
    environment.isolate()
    with tempfile.TemporaryDirectory() as scratch, chromium(shutil.which("chromium") or "chromium") as browser:
        store = _store_with_two_runs(options.keep or Path(scratch), options.scale)
        ids = sorted(path.name for path in (store / "runs").iterdir())
        checks = {}
        for title, chosen in (("one run", ids[:1]), ("two runs", ids)):
            page = Path(scratch, "report.html")
            written = measure([*ROLLEVAL, "report", *chosen, "--store", str(store), "--output", str(page)])
            size = page.stat().st_size / 1e6
            opening = statistics.median(_seconds_to_open(browser, page.as_uri()) for _ in range(3))
            print(f"{title}: written in {written.seconds:.1f} s and {written.peak_mb:.0f} MB; ", end="")
            print(f"{size:.1f} MB, opens in {opening:.2f} s", flush=True)
            checks[f"the report of {title} is small and opens quickly"] = size < MOST_MB and opening < OPEN_SECONDS
        checks["every filter but the search answers within a second"] = (
            _slowest_filter(browser, str(store), ids) < FILTER_SECONDS
        )
        if options.weed:
            with servers.seaweedfs_server(options.weed) as address:
                os.environ["AWS_ENDPOINT_URL"] = address
                copy = f"s3://{servers.BUCKET}/bench"
                fsspec.filesystem("s3").put(str(store), copy, recursive=True)
                print("on S3:")
                checks["also on S3"] = _slowest_filter(browser, copy, ids) < FILTER_SECONDS
        if options.inspect:
            _time_inspect(browser, options.home, (options.keep or Path(scratch)).absolute() / "inspect")
    return exit_status(checks)


def _store_with_two_runs(folder: Path, scale: float) -> Path:
    """The second gets other answers."""
    store = folder / "store"
    if not store.exists():
        source = rows.write_rows(folder / "rows", rows.published_counts(scale))
        with instant_endpoint() as endpoint:
            for flags in ([], ["--extra-body", '{"user": "second"}']):
                figures_of(measure([*run_command(endpoint.url, source, store), *flags]))
    return store


def _seconds_to_open(browser: Browser, address: str) -> float:
    with browser.new_page() as page:
        return _timed(page, lambda: page.goto(address))


def _timed(page: Page, act: Callable[[], object]) -> float:
    began = time.monotonic()
    act()
    page.evaluate(_UNTIL_READY)
    return time.monotonic() - began


def _slowest_filter(browser: Browser, store: str, ids: list[str]) -> float:
    command = [*ROLLEVAL, "view", "--store", store, "--port", "0"]
    password = secrets.token_hex()
    variables = {**os.environ, "PREFECT_SERVER_API_AUTH_STRING": f"bench:{password}"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as viewer:
        try:
            assert viewer.stdout
            address = viewer.stdout.readline().split()[3]
            page = browser.new_page(http_credentials={"username": "bench", "password": password})
            times: list[float] = []

            def choose(name: str, value: str) -> float:
                field = page.locator(f"#filters [name={name}]")
                return _timed(page, lambda: field.fill(value) if name == "search" else field.select_option(value))

            def until_counted() -> float:
                began = time.monotonic()
                page.evaluate(_UNTIL_COUNTED)
                return time.monotonic() - began

            opening = _timed(page, lambda: page.goto(f"{address}report?run={ids[0]}"))
            print(f"viewer: a run opens in {opening:.1f} s; its first search takes {choose('search', 'x'):.1f} s")
            choose("search", "")
            for versus in ("", ids[1]):
                if versus:
                    page.goto(f"{address}report?run={ids[0]}&run={ids[1]}")
                    first = choose("versus", versus)
                    print(f"  beside the second run, which takes {first:.1f} s to read:")
                for name, value in _FILTERS:
                    shown = choose(name, value)
                    counted = f"{shown:.2f} s, counted in {shown + until_counted():.2f} s"
                    times += [] if name == "search" else [shown]
                    print(f"  {name:<8}{value!r:<36}{counted}  {page.inner_text('#found')}", flush=True)
            return max(times)
        finally:
            viewer.terminate()


def _time_inspect(browser: Browser, home: Path, folder: Path) -> None:
    peer = PEERS["inspect"]
    counts = rows.published_counts(peer.scale)
    if not folder.exists():
        folder.mkdir()
        with instant_endpoint() as endpoint:
            subprocess.run(peer.command(home, folder, endpoint.url, counts), check=True)
    (log,) = (folder / "logs").glob("*.eval")
    with ChildServer() as server, browser.new_page() as page:
        address = f"http://{HOST}:{server.port}/"
        command = ["inspect", "view", "start", "--port", str(server.port)]
        server.start(peer.in_its_environment(home, folder, address, command), os.environ)
        servers.wait_for(server, lambda: server.answers("/"))
        began = time.monotonic()
        page.goto(f"{address}#/logs/{log.name}")
        page.evaluate(_UNTIL_A_PROMPT_SHOWS)
        print(f"{peer.title}: {sum(counts.values()):,} rows open in {time.monotonic() - began:.1f} s", end="")
        print(f", from a log of {log.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    sys.exit(main())
