import json
import time

import psutil
import pytest

from rolleval import RunConfig
from rolleval.errors import StoreError
from rolleval.pipeline.answering import direct_asker
from rolleval.pipeline.dry_run import preview
from rolleval.pipeline.prepare import draft_run
from tests.support import FULL, finish, shared, start, wait_until


def stored(endpoint, store, rows):
    config = RunConfig(model="m", api_url=endpoint.url, datasets=[FULL], data={FULL: rows}, store=store)
    return preview(draft_run(config)).benchmarks[FULL].cached


@pytest.mark.parametrize("s3_endpoint", ["seaweedfs"], indirect=True)
def test_real_text_reaches_final_metrics_in_a_bucket_through_kills(prefect, evaluate, endpoint, bucket):
    rows = shared("data/arxivroll")
    undisturbed = evaluate(data={FULL: rows}, model="undisturbed")
    endpoint.reply_times.clear()
    endpoint.delay = 0.1
    command = ["run", "--model", "m", "--api-url", endpoint.url, "--datasets", FULL, "--data", f"{FULL}={rows}"]
    command += ["--store", bucket, "--json"]
    saved = 0
    for _ in range(2):
        endpoint.reply_times.clear()
        process = start(*command, "--concurrency", 2)
        wait_until(lambda: len(endpoint.reply_times) >= 130)
        process.kill()
        killed_at = time.time()
        finish(process)
        due = saved + sum(sent < killed_at - 5 for sent in endpoint.reply_times)
        saved = stored(endpoint, bucket, rows)
        assert 821 > saved >= due > 0

    endpoint.delay, before = 0, endpoint.requests
    done = finish(start(*command))
    result = json.loads(done.stdout)
    assert (done.returncode, result["reused"], endpoint.requests - before) == (0, saved, 821 - saved)
    assert f"Reusing {saved} stored answers" in done.stderr
    assert result["benchmarks"] == undisturbed.model_dump()["benchmarks"]
    assert result["benchmarks"][FULL]["answered"] == 821
    assert json.loads(finish(start("show", "latest", "--store", bucket, "--json")).stdout) == result


def test_sigterm_loses_nothing_and_names_the_command_that_resumes(prefect, endpoint, flags, store, rows):
    endpoint.delay = 0.3
    process = start("run", *flags, "--concurrency", 2, "--json")
    wait_until(lambda: len(endpoint.reply_times) >= 5)
    process.terminate()
    done = finish(process)
    result = json.loads(done.stdout)
    assert (done.returncode, result["complete"]) == (1, False)
    assert 60 > stored(endpoint, store, rows) == result["benchmarks"][FULL]["answered"] == endpoint.requests

    endpoint.delay = 0
    command = done.stderr.rpartition("rolleval ")[2].split()
    resumed = json.loads(finish(start(*command, "--json")).stdout)
    assert (resumed["run_id"], resumed["complete"], endpoint.requests) == (result["run_id"], True, 60)


def test_a_killed_run_is_listed_and_resumes_without_its_data_files(
    prefect, endpoint, flags, store, rows, cli, monkeypatch
):
    endpoint.delay = 3600
    process = start("run", *flags, "--api-key", "sk-never-in-a-process-list")
    wait_until(lambda: endpoint.requests)
    assert "sk-never" not in " ".join(psutil.Process(process.pid).cmdline())
    process.kill()
    finish(process)
    with monkeypatch.context() as later:
        later.setattr("rolleval.store.attempts.SILENT_SECONDS", 0)
        shown = cli("show", "latest", "--store", store)
    assert (shown.returncode, "no scores yet" in shown.stdout, "rolleval resume" in shown.stderr) == (1, True, True)
    assert cli("export", "latest", "--store", store).returncode == 2
    rows.rename(rows.with_name("gone"))
    endpoint.delay = 0
    assert cli("resume", "latest", "--store", store, "--json").json()["benchmarks"][FULL]["answered"] == 60


@pytest.mark.slow
def test_while_the_store_is_away_asking_pauses_and_nothing_is_lost(evaluate, endpoint, monkeypatch):
    endpoint.delay = 0.15
    write, requests_at_failures = direct_asker.write_answers, []

    def away_at_first(*arguments):
        if len(requests_at_failures) < 6:
            requests_at_failures.append(endpoint.requests)
            raise StoreError("away")
        write(*arguments)

    monkeypatch.setattr(direct_asker, "write_answers", away_at_first)
    result = evaluate(concurrency=1, subsets=["2024b_cs_s", "2025a_*"])
    assert requests_at_failures[-2] == requests_at_failures[-1] < 50
    assert (result.complete, endpoint.requests) == (True, 50)


@pytest.mark.slow
def test_a_store_that_stays_away_stops_the_run(evaluate, endpoint, monkeypatch):
    def away(*_):
        raise StoreError("the store is away")

    endpoint.delay = 0.2
    monkeypatch.setattr(direct_asker, "write_answers", away)
    monkeypatch.setattr(direct_asker, "SAVE_RETRY_SECONDS", 0)
    result = evaluate(concurrency=1)
    assert (result.complete, result.stopped) == (False, "the store is away.")
    assert endpoint.requests < 30
