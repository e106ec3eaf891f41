"""A store that is away, full, damaged or shared."""

import asyncio
import errno
import io
import json
import os
import threading
import tracemalloc

import pyarrow.parquet as pq
import pytest

import rolleval
from rolleval.errors import StoreError
from rolleval.pipeline import evaluator
from rolleval.pipeline.answering import direct_asker
from rolleval.processes import pool
from rolleval.processes.runtime import rare_garbage_collection
from rolleval.store import files
from rolleval.store.files import open_store
from testkit.relay import Relay
from tests.support import FULL, finish, samples_of, start, wait_until


def cut(content):
    return content[:100]


def spoil_a_reply(content):
    """The index never reads this column, so only scoring finds the damage."""
    column = pq.ParquetFile(io.BytesIO(content)).metadata.row_group(0).column(3)
    place = column.dictionary_page_offset + column.total_compressed_size - 2
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize("damage", [cut, spoil_a_reply, lambda _: b""])
def test_a_damaged_part_is_reported_set_aside_and_asked_again(evaluate, endpoint, store, cli, damage):
    endpoint.delay = 0.1
    before = evaluate(concurrency=60)
    (part,) = store.glob("answers/**/2024b_cs_s/*.parquet")
    spoilt = damage(part.read_bytes())
    part.write_bytes(spoilt)
    after = evaluate()
    assert (after.benchmarks, after.asked, after.reused) == (before.benchmarks, 30, 30)
    assert part.name in after.warnings[0]
    assert (store / "damaged" / f"{part.relative_to(store)}.damaged").read_bytes() == spoilt
    assert (evaluate().warnings, cli("verify", "--store", store).returncode) == ([], 0)


@pytest.mark.slow
def test_a_second_scorer_gives_the_same_samples_and_leaves_damage_to_the_run(evaluate, endpoint, store, monkeypatch):
    endpoint.delay = 0.1
    alone = evaluate(concurrency=60)
    scored_here = []
    score_shards = evaluator.score_shards

    def score_and_count(*arguments):
        scored_here.append(arguments)
        return score_shards(*arguments)

    monkeypatch.setattr(pool, "FEWEST_ROWS", 1)
    monkeypatch.setattr(evaluator, "score_shards", score_and_count)
    beside = evaluate()
    assert (beside.benchmarks, samples_of(beside)) == (alone.benchmarks, samples_of(alone))
    # The patch holds in this process only, so it shows how many of the three subsets were scored here.
    assert len(scored_here) < 3
    parts = list(store.glob("answers/**/*.parquet"))
    for part in parts:
        part.write_bytes(spoil_a_reply(part.read_bytes()))
    mended = evaluate()
    assert (mended.benchmarks, len(mended.warnings)) == (alone.benchmarks, len(parts))


def test_a_dry_run_moves_nothing(evaluate, store, cli, flags):
    evaluate()
    for part in store.glob("answers/**/2024b_cs_s/*.parquet"):
        part.write_bytes(b"")
    assert cli("run", *flags, "--dry-run", "--json").json()["benchmarks"][FULL]["to_ask"] == 30
    assert not (store / "damaged").exists()


def test_a_run_waits_for_s3(evaluate, endpoint, bucket, s3_endpoint, monkeypatch, caplog):
    endpoint.delay = 0.1

    def go_away():
        wait_until(lambda: endpoint.requests >= 5)
        with relay.away():
            wait_until(lambda: f"{bucket} is away" in caplog.text)

    with Relay(s3_endpoint) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.address)
        (thread := threading.Thread(target=go_away)).start()
        result = evaluate(store=bucket, concurrency=2)
        thread.join()
    assert (result.complete, endpoint.requests, f"{bucket} is away" in caplog.text) == (True, 60, True)


@pytest.mark.parametrize("s3_endpoint", ["moto"], indirect=True)
def test_s3_is_not_waited_for_without_end(bucket, s3_endpoint, monkeypatch):
    monkeypatch.setattr(files, "STORE_RETRY_SECONDS", 0.5)
    with Relay(s3_endpoint) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.address)
        opened = open_store(bucket, create=True)
        with relay.away(), pytest.raises(StoreError, match="cannot write"):
            opened.put("part", b"")
        assert opened.get("format.json")


@pytest.mark.parametrize("s3_endpoint", ["moto"], indirect=True)
def test_what_was_written_to_s3_does_not_stay_in_memory(bucket, request):
    opened = open_store(bucket, create=True)
    request.addfinalizer(tracemalloc.stop)
    with rare_garbage_collection():
        tracemalloc.start()
        for number in range(60):
            opened.put(f"part-{number}", os.urandom(2 << 20))
        assert tracemalloc.get_traced_memory()[1] < 80 << 20


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_spoils_nothing(evaluate, endpoint, store, cli, monkeypatch):
    def sync(descriptor, sync=os.fsync):
        if len(list(store.glob("answers/**/*.parquet"))) >= 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    endpoint.delay = 0.1
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        patch.setattr(direct_asker, "SAVE_RETRY_SECONDS", 0)
        stopped = evaluate(concurrency=1)
    assert (stopped.complete, "No space left on device" in stopped.stopped) == (False, True)
    assert (cli("verify", "--store", store).returncode, list(store.rglob(".*"))) == (0, [])
    resumed = rolleval.resume(store=store)
    assert (resumed.complete, resumed.reused > 0) == (True, True)


def test_two_runs_at_once_leave_one_sound_store(prefect, endpoint, flags, bucket, cli):
    endpoint.behaviour = lambda _: asyncio.sleep(2)
    command = ["run", *flags[:-1], bucket, "--concurrency", 60, "--json"]
    first, second = (json.loads(finish(process).stdout) for process in [start(*command), start(*command)])
    assert (first["complete"], first["benchmarks"]) == (True, second["benchmarks"])
    found = cli("verify", "--store", bucket, "--json").json()
    assert (found["ok"], found["runs"], found["answers"], found["answered_twice"]) == (True, 2, 60, 0)
