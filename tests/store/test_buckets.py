"""Buckets that lack something. A relay in front of a real S3 server plays each provider or policy."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import fsspec
import pytest

from rolleval.store import files, leases, s3
from rolleval.store.attempts import loss_records
from rolleval.store.files import Store, open_store
from testkit.endpoint import error
from testkit.papers import papers
from testkit.relay import FaultyS3
from tests.support import FULL, wait_until, write_jsonl

pytestmark = pytest.mark.slow

WITHOUT_CREATE_ONLY = pytest.mark.parametrize("fault", ["ignores create-only", "refuses create-only"])
LACKING_SOMETHING = pytest.mark.parametrize("fault", ["ignores create-only", "refuses create-only", "refuses deletes"])


@pytest.fixture
def relay(bucket, s3_endpoint, monkeypatch):
    monkeypatch.setattr(files, "SETTLE_SECONDS", 0)
    with FaultyS3(s3_endpoint) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.address)
        yield relay


def test_a_sound_bucket_is_checked_once_in_silence_and_the_probe_is_no_data(relay, bucket, caplog, cli):
    opened = open_store(bucket, create=True)
    assert open_store(bucket, create=True).has_create_only_writes()
    assert (relay.methods, caplog.text) == (["GET", "PUT", "PUT", "POST", "PUT", "GET"], "")
    assert opened.get(s3.PROBE_FILE)
    assert (opened.walk(), list(opened.list(""))) == (["format.json"], ["format.json"])
    assert cli("verify", "--store", bucket).returncode == 0


def test_a_command_that_only_reads_writes_no_probe(relay, bucket, cli):
    assert cli("runs", "--store", bucket).returncode == 0
    assert set(relay.methods) <= {"GET", "HEAD"}


@WITHOUT_CREATE_ONLY
def test_parts_share_a_run_without_create_only_writes_after_one_warning(relay, bucket, evaluate, caplog, fault):
    relay.faults.add(fault)
    first, second = (evaluate(store=bucket, part=f"{index}/2", limit=2) for index in (1, 2))
    assert (first.run_id, first.asked + second.asked) == (second.run_id, 6)
    assert caplog.text.count("start one part before the others") == 1
    assert ("NotImplemented" in caplog.text) == (fault == "refuses create-only")


@WITHOUT_CREATE_ONLY
def test_writers_whose_writes_land_within_the_wait_agree_on_a_winner(relay, bucket, monkeypatch, fault):
    relay.faults.add(fault)
    opened, everybody = open_store(bucket, create=True), threading.Barrier(4, timeout=60)

    def claim(number):
        opened.put("claim", str(number).encode(), only_if_absent=True)
        return opened.get("claim")

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        # The wait lasts until every write has landed, however busy the machine is.
        patch.setattr(files, "time", SimpleNamespace(sleep=lambda _: everybody.wait(), monotonic=time.monotonic))
        seen = set(pool.map(claim, range(4)))
    assert seen == {claim(9)} != {b"9"}


def test_runs_and_leases_work_where_deletes_are_refused(relay, bucket, evaluate, caplog, cli):
    relay.faults.add("refuses deletes")
    results = [evaluate(store=bucket, subsets=["2024b_cs_s"], limit=limit) for limit in (1, 2, 3, 4, 5)]
    assert [(result.complete, result.asked) for result in results] == [(True, 1)] * 5
    assert caplog.text.count("allow s3:DeleteObject") == 1
    for _ in range(2):
        with leases.lease(Store(bucket), "work", waits=lambda _: False, on_loss=pytest.fail) as other:
            assert other is None
    assert cli("verify", "--store", bucket).returncode == 0


@LACKING_SOMETHING
def test_runs_at_once_pay_for_each_answer_once(relay, bucket, evaluate, endpoint, cli, caplog, fault):
    relay.faults.add(fault)
    caplog.set_level("INFO", "rolleval")

    async def answer_once_a_run_waits(_):
        await asyncio.to_thread(wait_until, lambda: "is asking for the same answers" in caplog.text)

    endpoint.behaviour = answer_once_a_run_waits
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: evaluate(store=bucket, limit=4), range(3)))
    assert ([result.complete for result in results], endpoint.requests) == ([True] * 3, 12)
    assert not any(record.requests for result in results for record in loss_records(Store(bucket), result.run_id))
    assert cli("verify", "--store", bucket).returncode == 0


@LACKING_SOMETHING
def test_a_lease_passes_on_from_the_dead_and_after_its_release(relay, bucket, monkeypatch, fault):
    relay.faults.add(fault)
    opened = open_store(bucket, create=True)
    opened.put_record("leases/work/dead.json", leases.Holder(machine="gone"))
    first = leases.Lease(opened, "work", on_loss=pytest.fail)
    second = leases.Lease(opened, "work", on_loss=pytest.fail)
    assert not first.take()
    with monkeypatch.context() as patch:
        patch.setattr(leases, "EXPIRY_SECONDS", 0)
        assert first.take()
    assert not second.take()
    first.release()
    assert second.take()
    second.release()
    assert not any(opened.list("leases/work").values())


@LACKING_SOMETHING
def test_resume_checks_the_bucket_too(relay, bucket, evaluate, endpoint, cli, monkeypatch, fault):
    endpoint.behaviour = lambda _: error(429, "You exceeded your current quota.", "insufficient_quota")
    stopped = evaluate(store=bucket, limit=1)
    endpoint.behaviour = None
    relay.faults.add(fault)
    monkeypatch.setattr(s3, "_has_create_only_writes_by_uri", {})
    done = cli("resume", stopped.run_id, "--store", bucket)
    assert (stopped.complete, done.returncode, done.stderr.count(f"{bucket} ")) == (False, 0, 1), done.stderr


def test_a_first_snapshot_is_built_where_deletes_are_refused(relay, bucket, cli, prefect, tmp_path):
    relay.faults.add("refuses deletes")
    source = write_jsonl(tmp_path / "papers.jsonl", papers(5))
    build = partial(cli, "snapshot", "build", "--papers", source, "--release", "2026b", "--output", bucket)
    first, second = build(), build()
    assert (first.returncode, second.returncode, "need s3:DeleteObject" in second.stderr) == (0, 2, True)


def test_a_bucket_that_cannot_replace_a_file_is_not_said_to_work(relay, bucket, caplog):
    relay.faults.update(["refuses deletes", "refuses replacing"])
    open_store(bucket, create=True)
    assert ("runs will fail here" in caplog.text, "Runs work" in caplog.text) == (True, False)


def test_a_damaged_file_is_asked_again_once_where_deletes_are_refused(relay, bucket, evaluate, cli):
    relay.faults.add("refuses deletes")
    run = partial(evaluate, store=bucket, subsets=["2024b_cs_s"], limit=1)
    before, opened = run(), Store(bucket)
    (path,) = [path for path in opened.walk() if path.startswith("answers/") and path.endswith(".parquet")]
    opened.put(path, b"spoilt")
    after, later = run(), run()
    assert (after.benchmarks, after.asked, later.asked, later.warnings) == (before.benchmarks, 1, 0, before.warnings)
    assert opened.get(f"damaged/{path}.damaged") == b"spoilt"
    assert cli("verify", "--store", bucket).returncode == 0


def test_files_are_deleted_one_by_one_where_the_bulk_request_is_lacking(relay, bucket, caplog):
    relay.faults.add("lacks bulk deletes")
    opened = open_store(bucket, create=True)
    opened.put("a", b"-")
    opened.delete(["a", "never-written"])
    assert (opened.walk(), caplog.text) == (["format.json"], "")


def test_refused_checksums_name_the_setting_that_then_works(relay, bucket, cli, monkeypatch):
    relay.faults.add("refuses checksums")
    refused = cli("fetch", "sample", "--store", bucket)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "Set AWS_REQUEST_CHECKSUM_CALCULATION=when_required" in refused.stderr
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    done = cli("fetch", "sample", "--store", bucket)
    assert (done.returncode, bucket in done.stderr) == (0, False)


def test_a_dry_run_on_pinned_rows_needs_no_write(relay, bucket, cli, rows, monkeypatch):
    assert cli("fetch", FULL, "--data", f"{FULL}={rows}", "--store", bucket).returncode == 0
    relay.faults.add("refuses writes")
    monkeypatch.setattr(s3, "_has_create_only_writes_by_uri", {})
    flags = ["--model", "m", "--api-url", "http://127.0.0.1:9", "--datasets", FULL, "--store", bucket]
    assert cli("run", *flags, "--dry-run", "--json").json()["benchmarks"][FULL]["rows"] == 60
    refused = cli("run", *flags)
    assert (refused.returncode, "AccessDenied" in refused.stderr, "s3:PutObject" in refused.stderr) == (2, True, True)
