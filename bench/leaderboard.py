"""Time a leaderboard's standings for many models on the full set, from opening the runs to the last test.

One run is made against the stand-in. The others are copies of it under other models' names, with every column kept
and `acc` drawn anew, so that their files are as large as real ones. Exit status 1 if a limit is missed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from bench.measure import exit_status, measure
from bench.runs import DATASET, figures_of, run_command
from rolleval.analysis.all_pairs import ScoresOfRuns
from rolleval.analysis.score_table import table_of
from rolleval.analysis.standings import standings_of
from rolleval.runs.run import Run, open_run
from rolleval.store import parquet, runs
from rolleval.store.files import open_store
from rolleval.store.run_tables import sample_files
from testkit import environment, rows
from testkit.instant import instant_endpoint

MOST_SECONDS = 60
MOST_MB = 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the 245,433 published rows")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for the next time")
    parser.add_argument("--only-time", action="store_true", help="time the runs in --keep, in this process")
    options = parser.parse_args()
    environment.isolate()
    if options.only_time:
        _time(options.keep / "store")
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if not (folder / "store").exists():
            _make_runs(folder, options.models, options.scale)
        timed = measure([sys.executable, "-m", "bench.leaderboard", "--keep", str(folder), "--only-time"])
    print(f"{timed.stdout}{timed.stderr}peak memory: {timed.peak_mb:.0f} MB")
    checks = {
        "the standings are made": timed.status == 0,
        f"the whole process takes less than {MOST_SECONDS} s": timed.seconds < MOST_SECONDS,
        f"it takes less than {MOST_MB} MB": timed.peak_mb < MOST_MB,
    }
    return exit_status(checks)


def _time(location: Path) -> None:
    store = open_store(str(location))
    began = time.monotonic()
    spent = time.process_time()
    opened = [open_run(store, run_id) for run_id in runs.run_ids(store)]
    accs = ScoresOfRuns(dict(enumerate(opened)))
    table_of({run.id: [run] for run in opened}, accs=accs)
    (table,) = standings_of(opened, accs, against_leader=True)
    seconds = time.monotonic() - began
    print(f"{len(opened)} models, {table.placings[0].figures.rows:,} rows each")
    print(f"the table and the standings, with loading: {seconds:.1f} s, of CPU {time.process_time() - spent:.1f} s")
    del table, accs
    began = time.monotonic()
    scores = ScoresOfRuns(dict(enumerate(opened)))
    loaded = time.monotonic()
    tests, _ = scores.test_pairs(DATASET, [(one, other) for other in range(len(opened)) for one in range(other)])
    print(f"again, apart: loading {loaded - began:.1f} s, {len(tests):,} tests {time.monotonic() - loaded:.1f} s")


def _make_runs(folder: Path, models: int, scale: float) -> None:
    source = rows.write_rows(folder / "rows", rows.published_counts(scale))
    with instant_endpoint() as endpoint:
        figures_of(measure(run_command(endpoint.url, source, folder / "store")))
    first = open_run(open_store(str(folder / "store")), "latest")
    files = list(sample_files(first.store, first.result))
    for number in range(1, models):
        _copy(first, files, number, chance=0.2 + 0.5 * number / models)


def _copy(first: Run, files: list[tuple[str, pa.Table]], number: int, chance: float) -> None:
    run_id = f"{first.id[:-4]}{number:04d}"
    model = first.manifest.model.model_copy(update={"name": f"model-{number}", "folder": f"model-{number}"})
    manifest = first.manifest.model_copy(update={"run_id": run_id, "model": model})
    runs.save_manifest(first.store, manifest)
    random = np.random.default_rng(number)
    for path, table in files:
        acc = pa.array((random.random(len(table)) < chance).astype(float))
        drawn = table.set_column(table.column_names.index("acc"), "acc", acc)
        first.store.put(path.replace(first.id, run_id, 1), parquet.encode(drawn))
    result = first.result.model_copy(update={"run_id": run_id, "model": model.name})
    runs.save_result(first.store, first.scoring_config, manifest, result)


if __name__ == "__main__":
    sys.exit(main())
