"""Machines whose clocks are ten minutes apart work on one run."""

import os
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from rolleval.pipeline import runner
from rolleval.results import PartResult
from rolleval.store import attempts, files, runs
from rolleval.store.files import name_after, open_store

AHEAD_AND_BEHIND = pytest.mark.parametrize("minutes", [10, -10])


@pytest.fixture
def clock_off_by(monkeypatch):
    @contextmanager
    def shifted(minutes):
        class WrongClock(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + timedelta(minutes=minutes)

        with monkeypatch.context() as patch:
            for module in (files, attempts, runner):
                patch.setattr(module, "datetime", WrongClock)
            yield

    return shifted


@pytest.fixture
def shown(cli, store):
    return lambda: cli("show", "latest", "--store", store, "--json").json()


def beat(opened, run_id, minutes):
    """Write the heartbeat of a running process whose clock is off by some minutes."""
    now = datetime.now(UTC) + timedelta(minutes=minutes)
    status = attempts.AttemptStatus(attempt="a", state="running", began_at=now, updated_at=now)
    attempts.save_heartbeat(opened, run_id, status)


@AHEAD_AND_BEHIND
def test_a_run_that_another_machine_has_finished_is_complete(evaluate, cli, store, shown, clock_off_by, minutes):
    with clock_off_by(minutes):
        capped = evaluate(price=(0, 1_000_000), max_tokens=10, max_cost=30)
    assert not capped.complete
    with clock_off_by(-minutes):
        assert cli("resume", capped.run_id, "--store", store, "--max-cost", 1000).returncode == 0
    assert shown()["state"] == "complete"


@AHEAD_AND_BEHIND
def test_the_number_of_parts_that_was_used_last_counts(evaluate, cli, store, shown, clock_off_by, minutes):
    with clock_off_by(minutes):
        run_id = evaluate(part="1/3").run_id
    assert cli("resume", run_id, "--store", store, "--part", "2/2").returncode == 0
    assert [process["part"] for process in shown()["processes"]] == ["2/2"]
    assert attempts.job_parts(open_store(str(store)), run_id) == [PartResult(index=2, count=2, complete=True)]


@AHEAD_AND_BEHIND
def test_the_stores_clock_tells_a_live_process_from_a_dead_one(evaluate, store, shown, minutes):
    run_id = evaluate(limit=1).run_id
    beat(open_store(str(store)), run_id, minutes)
    assert shown()["state"] == "running"

    opened = open_store(str(store))
    opened.delete(list(opened.sizes(f"runs/{run_id}/scores")))
    a_minute_ago = time.time() - 60
    os.utime(store / "runs" / run_id / "heartbeats" / "whole.json", (a_minute_ago, a_minute_ago))
    assert shown()["state"] == "crashed"


def test_a_run_that_crashed_long_ago_does_not_revive_in_a_copied_store(store):
    opened = open_store(str(store), create=True)
    beat(opened, "run", minutes=-3 * 24 * 60)
    assert not attempts.active_heartbeats(opened, "run")


@pytest.mark.slow
def test_a_bucket_tells_a_files_age_by_its_own_clock(bucket):
    opened = open_store(bucket, create=True)
    assert 0 <= opened.seconds_since_write("format.json") < 30
    assert opened.seconds_since_write("absent.json") is None


def test_a_scoring_id_sorts_after_all_that_the_run_has(store):
    opened = open_store(str(store), create=True)
    ahead = "29991231-235959-999ffffff"
    opened.put(f"runs/run/scores/{ahead}/metrics.json", b"{}")
    assert runs.new_scoring_id(opened, "run") > ahead


def test_a_stray_file_does_not_decide_the_next_name():
    assert name_after(["29990101-000000-000abcdef", "notes.txt"]).startswith("29990101-000001-")


def test_parts_that_left_only_receipts_count_beside_those_with_a_status_file(evaluate, store):
    run_id = evaluate(part="2/2").run_id
    opened = open_store(str(store))
    receipt = PartResult(index=1, count=2, complete=True)
    opened.put_record(f"runs/{run_id}/parts/20250101-000000-000abcdef.json", receipt)
    assert attempts.job_parts(opened, run_id) == [receipt, PartResult(index=2, count=2, complete=True)]
