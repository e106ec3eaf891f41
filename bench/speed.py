"""Time whole commands of rolleval and its peers against one instant endpoint. Exit status 1 if a target is missed.

Without `--short`, it also tries a failing endpoint and a crowded store. `--peers` takes EvalScope and Inspect too.

Where rolleval's time goes on two cores: before the first request, both are busy with pinning 500 MB of JSON, starting
Prefect and planning. After it, the request loop takes some 30 s of one core, with a flat profile, and building prompts
and saving answers 15 s more. The other core scores, and runs the endpoint. With aiohttp's public API alone, the full
set took 123 s against 70 s, in one run each.
"""

import argparse
import compileall
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import rolleval
from bench.measure import Measurement, exit_status, measure
from bench.peers import PEERS
from bench.runs import MEMORY_LIMIT_MB, figures_of, run_command, true_score
from testkit import environment, rows
from testkit.instant import Instant, instant_endpoint

_OTHER_MODELS = 50
# Two runs of one command differ by up to this much.
_NOISE = 1.15
_FIRST_REQUEST_SECONDS = 7.5
_TIMES_THE_FLOOR = 1.35


class Race:
    def __init__(self, endpoint: Instant, scratch: Path) -> None:
        self._endpoint = endpoint
        self._scratch = scratch
        self.first_request_seconds: dict[str, float] = {}

    def rolleval(self, title: str, scale: float, store: str) -> Measurement:
        counts = rows.published_counts(scale)
        folder = self._scratch / f"rows-{scale}"
        if not folder.exists():
            rows.write_rows(folder, counts)
        command = run_command(self._endpoint.url, folder, self._scratch / store)
        run, _ = self._time(f"rolleval, {title}", sum(counts.values()), command)
        if figures_of(run)["metrics"]["acc"]["value"] != true_score(counts):
            raise SystemExit("The score is not that of the endpoint's replies.")
        return run

    def peer(self, name: str, home: Path) -> Measurement:
        peer = PEERS[name]
        counts = rows.published_counts(peer.scale)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        command = peer.command(home, folder, self._endpoint.url, counts)
        run, replies = self._time(peer.title, sum(counts.values()), command)
        if run.status or replies < sum(counts.values()):
            raise SystemExit(f"{peer.title} did not finish:\n{run.stderr[-2000:]}")
        return run

    def floor(self, script: Path) -> Measurement:
        """Time a script that does the least that a harness must. It takes the rows' folder, the URL and a folder."""
        command = [sys.executable, str(script), str(self._scratch / "rows-1"), self._endpoint.url]
        run, _ = self._time(
            "the floor", sum(rows.published_counts(1).values()), [*command, str(self._scratch / "floor")]
        )
        if run.status:
            raise SystemExit(f"{script} did not finish:\n{run.stderr[-2000:]}")
        return run

    def crowd(self, store: str) -> None:
        """Hard links stand for the other models' answers and runs."""
        for area in ("answers", "runs"):
            own = min((self._scratch / store / area).iterdir())
            for number in range(_OTHER_MODELS):
                shutil.copytree(own, own.with_name(f"{own.name}-{number}"), copy_function=os.link)

    def _time(self, title: str, count: int, command: Sequence[str]) -> tuple[Measurement, int]:
        began = time.time()
        run = measure(command)
        replies, first_at = self._endpoint.served()
        first = f"{first_at - began:.1f} s" if first_at else "none"
        self.first_request_seconds[title] = first_at - began if first_at else math.inf
        print(
            f"{title:<40}{count:>10,} rows {run.seconds:7.1f} s {1000 * run.seconds / count:7.2f} ms a row "
            f"{run.most_mb:6,.0f} MB   first request: {first}",
            flush=True,
        )
        return run, replies


def _under_strain(race: Race, scratch: Path, full: Measurement, cached: Measurement) -> dict[str, bool]:
    tenth = race.rolleval("a tenth", 0.1, "tenth")
    race.crowd("full")
    crowded = race.rolleval(f"all cached, {_OTHER_MODELS} other models", 1, "full")
    with instant_endpoint(fault_share=0.2) as failing:
        faulty = Race(failing, scratch).rolleval("20% of requests failing", 1, "faulty")
    return {
        "at most 1.5 times a tenth's memory": full.most_mb <= 1.5 * tenth.most_mb,
        "other models do not slow a rerun": crowded.seconds <= _NOISE * cached.seconds,
        "faults leave the metrics as they are": figures_of(faulty) == figures_of(full),
        "faults at most treble the time": faulty.seconds <= 3 * full.seconds,
        f"faults stay under {MEMORY_LIMIT_MB} MB": faulty.most_mb < MEMORY_LIMIT_MB,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--home", type=Path, default=Path(".tools/peers"), help="where the peers are installed")
    parser.add_argument("--tenfold", action="store_true", help="also ten times the set, which needs some 10 GB of disk")
    parser.add_argument("--floor", type=Path, help="a script that only sends the rows and writes the replies")
    parser.add_argument("--short", action="store_true", help="only the full set, asked and cached, and the others")
    options = parser.parse_args()
    for name in options.peers:
        PEERS[name].install(options.home)
    environment.isolate()
    # An installation compiles a package, as it has the peers, but an editable one does not.
    compileall.compile_dir(Path(rolleval.__file__).parent, quiet=1)

    with tempfile.TemporaryDirectory() as scratch, instant_endpoint() as endpoint:
        race = Race(endpoint, Path(scratch))
        # The first run on a machine also makes the database that later ones start Prefect's server from.
        race.rolleval("a row of each subset", 1e-6, "least")
        full = race.rolleval("the full set", 1, "full")
        cached = race.rolleval("all cached", 1, "full")
        first_request = race.first_request_seconds["rolleval, the full set"]
        checks = {
            f"the first request within {_FIRST_REQUEST_SECONDS} s": first_request <= _FIRST_REQUEST_SECONDS,
            f"under {MEMORY_LIMIT_MB} MB": max(full.most_mb, cached.most_mb) < MEMORY_LIMIT_MB,
        }
        if options.floor:
            floor = race.floor(options.floor)
            checks[f"at most {_TIMES_THE_FLOOR} times the floor"] = full.seconds <= _TIMES_THE_FLOOR * floor.seconds
        peers = {name: race.peer(name, options.home) for name in options.peers}
        if "lm-eval" in peers:
            checks["at most 40% of lm-eval's time"] = full.seconds <= 0.4 * peers["lm-eval"].seconds
            checks["a rerun in under a sixth of lm-eval's time"] = cached.seconds < peers["lm-eval"].seconds / 6
        if not options.short:
            checks |= _under_strain(race, Path(scratch), full, cached)
        if options.tenfold:
            tenfold = race.rolleval("ten times the set", 10, "tenfold")
            checks["time stays linear"] = tenfold.seconds <= _NOISE * 10 * full.seconds
    return exit_status(checks)


if __name__ == "__main__":
    sys.exit(main())
