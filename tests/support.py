"""Helpers that tests import. Fixtures are in conftest.py."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolleval.config import DataConfig
from rolleval.datasets.pinning import load_rows
from rolleval.datasets.sources import resolve
from rolleval.store.answers import Answer, Partition
from rolleval.store.datasets import rows_path
from rolleval.store.files import open_store
from rolleval.store.run_tables import sample_tables

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "rolleval" / "datasets" / "sample"
FULL = "arxivrollbench_full"
COMMAND = [sys.executable, "-m", "rolleval"]
PARTITION = Partition("model", "family", "subset", "variant")


def shared(path):
    """Real data and reference files lie beside the checkout, and are no part of the project."""
    found = ROOT.parent / "shared" / path
    if not found.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/{path} is absent")
    return found


def missing_program(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def write_mera(folder, name="rubin", rows=None, shots=()):
    write_jsonl(folder / name / "test.jsonl", mera_rows(name) if rows is None else rows)
    if shots:
        write_jsonl(folder / name / "shots.jsonl", shots)
    return {"datasets": name, "data": {name: folder / name}}


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(rows)), sink)
    return sink.getvalue()


def mera_rows(name, **changes):
    return [row | changes for row in read_jsonl(SAMPLES / name / "test.jsonl")]


def pinned_rows(store, dataset, source=None, *, refresh=False, **options):
    """The normalised rows by subset, as a run would get them."""
    data = {dataset: source} if source else {}
    opened = open_store(str(store), create=True)
    (pinned,) = resolve(opened, DataConfig(datasets=[dataset], data=data, **options), refresh=refresh)
    return {
        subset.name: [
            row
            for part, count in enumerate(subset.part_rows)
            for row, _ in load_rows(opened, rows_path(dataset, subset.revision, subset.name, part), range(count))
        ]
        for subset in pinned.subsets
    }


def answer(key, outcome="reply", run_id="mine", created_at=0, reply=None):
    given = {"key": key, "outcome": outcome, "run_id": run_id, "created_at": created_at, "reply": reply}
    return Answer(**dict.fromkeys(Answer._fields) | given)


def samples_of(result):
    return [sample for table in sample_tables(open_store(result.store), result) for sample in table.to_pylist()]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments, env=None):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
    )


def finish(process, timeout=240):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_until(condition, timeout=120, every=0.02):
    deadline = time.monotonic() + timeout
    while True:
        asked_at = time.monotonic()
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        # A condition that asks a server must leave the cores to the work that it waits for.
        rest = min(4 * (time.monotonic() - asked_at), 0.5)
        time.sleep(max(every, rest))


def is_gone(process):
    import psutil

    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def toml(settings):
    def value(own):
        if isinstance(own, dict):
            return "{" + ", ".join(f"{name} = {value(inner)}" for name, inner in own.items()) + "}"
        return f"[{', '.join(map(value, own))}]" if isinstance(own, list) else json.dumps(own, default=str)

    return "".join(f"{name} = {value(own)}\n" for name, own in settings.items())


def prefect_call(method, url, body=None, **options):
    """A server on SQLite says 503 while its database is locked."""
    answers = (httpx.request(method, url, json=body, timeout=60, **options) for _ in range(20))
    return next(answer for answer in answers if answer.status_code != 503)


def prefect_records(url, kind, **filters):
    return prefect_call("POST", f"{url}/{kind}/filter", filters).raise_for_status().json()
