"""Processes that want the same answers, and what is lost when one of them ends."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rolleval
from rolleval.errors import StoreError
from rolleval.store import leases
from rolleval.store.files import Store, open_store
from tests.support import FULL, finish, start, wait_until

# Each reply has three tokens, so it costs $3 and could cost $4.
PRICE = ["--price", "0,1e6", "--max-tokens", 4]


def hold_replies(endpoint, *, of_model="m"):
    """Keep one model's requests in flight until the returned event is set."""
    release = threading.Event()

    async def hold(call):
        while call.body["model"] == of_model and not release.is_set():  # noqa: ASYNC110 - Another thread sets it.
            await asyncio.sleep(0.01)

    endpoint.behaviour = hold
    return release


def said(caplog, words):
    return sum(words in record.getMessage() for record in caplog.records)


def test_identical_runs_ask_each_row_once_and_say_that_they_wait(evaluate, endpoint, caplog):
    caplog.set_level("INFO", "rolleval")
    release = hold_replies(endpoint)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(evaluate) for _ in range(3)]
        try:
            wait_until(lambda: said(caplog, "is asking for the same answers") >= 2, timeout=30)
        finally:
            release.set()
        results = [run.result() for run in runs]
    assert (endpoint.requests, sorted(result.billed.answers for result in results)) == (60, [0, 0, 60])
    assert all(result.complete and result.benchmarks == results[0].benchmarks for result in results)


def test_a_resume_of_a_live_run_pays_for_nothing_again(evaluate, endpoint, store, caplog):
    caplog.set_level("INFO", "rolleval")
    release = hold_replies(endpoint)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(evaluate)
        try:
            wait_until(lambda: endpoint.requests)
            resumed = pool.submit(rolleval.resume, store=store)
            wait_until(lambda: said(caplog, "is asking for the same answers"), timeout=30)
        finally:
            release.set()
    assert (endpoint.requests, live.result().billed.answers, resumed.result().billed.answers) == (60, 60, 60)


def test_other_models_and_other_subsets_never_wait(evaluate, endpoint):
    release = hold_replies(endpoint)
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(evaluate, subsets=["2024b_cs_s"])
            wait_until(lambda: endpoint.requests)
            endpoint.behaviour = None
            others = [pool.submit(evaluate, model="other"), pool.submit(evaluate, subsets=["2025a_cs_p"])]
            assert ([run.result(30).complete for run in others], held.done()) == ([True, True], False)
        finally:
            release.set()


def test_the_lease_of_a_dead_process_on_another_machine_passes_on(evaluate, store, monkeypatch, caplog):
    caplog.set_level("INFO", "rolleval")
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 1)
    written, put_record = {}, Store.put_record
    with monkeypatch.context() as spying:
        spying.setattr(Store, "put_record", lambda *given: written.update([given[1:]]) or put_record(*given))
        evaluate(limit=1)
    path, holder = next((path, record) for path, record in written.items() if isinstance(record, leases.Holder))
    open_store(str(store)).put_record(path, holder.model_copy(update={"machine": "elsewhere"}))
    assert (evaluate().complete, said(caplog, "Another process, on elsewhere,")) == (True, 1)


@pytest.mark.parametrize("s3_endpoint", ["seaweedfs"], indirect=True)
def test_three_commands_share_a_bucket_and_outlive_the_one_that_is_killed(prefect, endpoint, flags, bucket):
    flags[-1], release = bucket, hold_replies(endpoint)
    holder = start("run", *flags, "--concurrency", 4)
    wait_until(lambda: endpoint.requests == 4)
    waiting = [start("run", *flags, "--json") for _ in range(2)]
    for process in waiting:
        assert any("is asking for the same answers" in line for line in iter(process.stderr.readline, ""))
    holder.kill()
    finish(holder)
    release.set()
    results = [json.loads(finish(process).stdout) for process in waiting]
    assert ([result["complete"] for result in results], endpoint.requests) == ([True, True], 64)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_slow_replies_and_says_how_many(prefect, endpoint, flags, number):
    release = hold_replies(endpoint)
    process = start("run", *flags, "--concurrency", 7, "--json")
    wait_until(lambda: endpoint.requests == 7)
    threading.Timer(0.5, process.send_signal, [number]).start()
    threading.Timer(5, release.set).start()
    done = finish(process)
    result = json.loads(done.stdout)
    assert (result["benchmarks"][FULL]["answered"], result["lost"]["answers"], endpoint.requests) == (7, 0, 7)
    assert f"waiting {'up to 25 s ' * (number == signal.SIGTERM)}for 7 requests in flight" in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_abandoned_requests_are_shown_and_count_toward_the_cap(
    prefect, endpoint, flags, cli, store, ending, monkeypatch
):
    release = hold_replies(endpoint)
    process = start("run", *flags, *PRICE, "--max-cost", 100, "--concurrency", 10)
    wait_until(lambda: endpoint.requests == 10)
    process.send_signal(signal.SIGINT)
    assert any("Stopping" in line for line in iter(process.stderr.readline, ""))
    process.send_signal(ending)
    finish(process)
    release.set()
    with monkeypatch.context() as later:
        later.setattr("rolleval.store.attempts.SILENT_SECONDS", 0)
        assert "that may have been billed and lost" in " ".join(cli("show", "latest", "--store", store).stdout.split())

    resumed = cli("resume", "latest", "--store", store, "--json")
    assert (resumed.returncode, "Earlier attempts may have been billed" in resumed.stderr) == (1, True)
    assert 10 <= resumed.json()["lost"]["answers"] <= 13
    assert 70 <= 3 * endpoint.requests <= 100


def test_a_resume_that_cannot_write_asks_nothing(evaluate, endpoint, store, monkeypatch):
    evaluate(price="0,1e6", max_tokens=4, max_cost=30)
    before, put = endpoint.requests, Store.put

    def read_only(opened, path, *arguments, **options):
        if path.startswith("answers/"):
            raise StoreError(f"cannot write {path}: permission denied")
        put(opened, path, *arguments, **options)

    monkeypatch.setattr(Store, "put", read_only)
    result = rolleval.resume(store=store, max_cost=1000)
    assert (result.complete, "permission denied" in result.stopped, endpoint.requests) == (False, True, before)


def test_a_new_spelling_of_an_endpoint_gets_a_notice_before_any_request(evaluate, endpoint, caplog):
    evaluate()
    notices = []
    endpoint.behaviour = lambda _: notices.append(said(caplog, "looks like the same endpoint"))
    evaluate(api_url=endpoint.url.replace("127.0.0.1", "localhost"), limit=1)
    assert notices == [1, 1, 1]
