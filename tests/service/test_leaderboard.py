"""A leaderboard is current once a model's run is finished, whichever process has finished it."""

import csv
import json
import subprocess
import sys

import pytest

import rolleval
from rolleval.pipeline.prepare import draft_run
from rolleval.service import leaderboard
from rolleval.service.roll_plan import make_roll_plan, rows_for
from rolleval.service.watch_file import read_watch
from rolleval.store.files import open_store
from rolleval.store.leaderboards import read_leaderboard
from testkit.endpoint import completion, error
from testkit.rows import generate, write_rows
from tests.service.test_forms import desk  # noqa: F401
from tests.service.test_roll import outcomes, solver
from tests.support import FULL

pytestmark = pytest.mark.slow

ADDED_FIELDS = ("announced", "newest_rows", "run_digest", "rows_digest")


def marks(store):
    return {entry.name: entry.is_behind for entry in board_in(store).entries}


def board_in(store):
    return read_leaderboard(open_store(str(store)), "team")


def test_resume_makes_it_current_and_the_next_roll_tells_of_the_drop_once(
    cli, prefect, watch, endpoint, webhook, store, tmp_path, browser
):
    folder = write_rows(tmp_path / "own", {"2025a_cs_p": 30})
    known = [*generate("2025a_cs_p", 30), *generate("2026a_cs_p", 30)]
    top = {"data": {FULL: folder}, "price": "1,1", "notify": {"webhook": webhook.url, "on": ["drop"]}}
    apart = {"model": "b", "store": tmp_path / "apart"}
    endpoint.behaviour = solver(known, lambda call: call.body["model"] == "b" and "[2025a" in call.prompt)
    assert cli("roll", watch("a", apart, **top)).returncode == 0

    write_rows(folder, {"2026a_cs_p": 30})
    path = watch("a", apart | {"max_cost": 0}, **top)
    assert cli("roll", path).returncode == 1
    assert marks(store) == {"a": False, "b": True}
    board = board_in(store)
    for format in ("text", "markdown", "csv", "json"):
        assert f"{board.updated_at:%Y-%m-%d}" in cli("leaderboard", path, "--format", format).stdout
    assert f"as of {board.updated_at:%Y-%m-%d %H:%M} UTC}}" in cli("leaderboard", path, "--format", "latex").stdout
    with browser.new_page() as page:
        page.goto((store / "leaderboards/team/leaderboard.html").as_uri())
        assert f"{board.updated_at:%Y-%m-%d %H:%M} UTC" in page.inner_text("#as-of")
        # The model that is behind has by far the higher score.
        assert page.locator(".placing .rank").all_inner_texts() == ["1", "–"]
        assert "behind" in page.locator(".placing").last.inner_text()

        (capped,) = board.unfinished
        assert cli("resume", capped.run_id, "--store", capped.store, "--max-cost", 5).returncode == 0
        page.reload()
        assert page.locator(".placing .rank").all_inner_texts() == ["1", "2"]
        assert "behind" not in page.inner_text("#scores")
    with (store / "leaderboards/team/leaderboard.csv").open(encoding="utf-8-sig") as file:
        assert {row["state"] for row in csv.DictReader(file)} == {"current"}
    assert webhook.received == []
    for _ in range(2):
        assert cli("roll", path).returncode == 0
        assert [notice["subject"] for notice in webhook.received] == ["rolleval team: b has dropped"]


def test_a_roll_enters_each_model_as_it_ends_and_an_earlier_releases_leaderboard_goes_on(
    cli, prefect, watch, endpoint, rows, store, monkeypatch
):
    at_the_end = []
    end_roll = leaderboard.end_roll

    def watched_end(*arguments):
        at_the_end.append(marks(store))
        return end_roll(*arguments)

    monkeypatch.setattr("rolleval.flows.roll.end_roll", watched_end)
    path = watch("a", "b")
    cli("roll", path)
    assert at_the_end == [{"a": False, "b": False}]

    stored = store / "leaderboards/team/leaderboard.json"
    earlier = json.loads(
        stored.read_text(),
        object_hook=lambda record: {name: value for name, value in record.items() if name not in ADDED_FIELDS},
    )
    stored.write_text(json.dumps(earlier))
    assert cli("leaderboard", path).returncode == 0
    write_rows(rows, {"2026a_cs_p": 5})
    assert cli("roll", path, "--models", "b", "--json").json()["news"] == []
    assert marks(store) == {"a": True, "b": False}


def entered(listed, model):
    """Enter a model's run as a form does."""
    pinned = rows_for(model.config, listed)
    leaderboard.enter_run(listed, model, draft_run(model.config, pinned=pinned).manifest, pinned)


def test_a_roll_that_ends_late_keeps_a_newer_entry_and_finds_its_run(cli, prefect, watch, endpoint, rows, store):
    endpoint.behaviour = lambda _: completion("ANSWER: A")
    path = watch("a", "b")
    cli("roll", path)
    listed = read_watch(path)
    plan = make_roll_plan(listed, listed.models, board_in(store), [])
    leaderboard.begin_roll(listed, plan)
    write_rows(rows, {"2026a_cs_p": 5})
    entered(listed, listed.models[0])
    newer = rolleval.run(listed.models[0].config)
    leaderboard.end_roll(listed, plan, print)
    assert marks(store) == {"a": False, "b": True}
    assert board_in(store).entries[0].run_id == newer.run_id
    assert outcomes(cli("roll", path, "--json").json()) == {"a": ("up_to_date", 0), "b": ("evaluated", 5)}


NOTING = """
import sys
from rolleval.runs.run import open_run
from rolleval.service import leaderboard
from rolleval.store.files import open_store
import time
run = open_run(open_store(sys.argv[1]), sys.argv[2])
leaderboard._save_report = lambda *_: None
leaderboard._save_tables = lambda *_: None
leaderboard._shown = lambda board: time.sleep(0.25) or board.entries
print(flush=True)
input()
leaderboard.note_result(run, run.result)
"""


def test_processes_that_finish_at_once_lose_no_entry(watch, store):
    listed = read_watch(watch("a", "b"))
    run_ids = [rolleval.run(model.config).run_id for model in listed.models]
    for model in listed.models:
        entered(listed, model)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", NOTING, store, run_id], **pipes) for run_id in run_ids]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    for process in processes:
        process.communicate()
    assert marks(store) == {"a": False, "b": False}


def test_a_forms_run_of_a_listed_model_is_entered_also_after_retry(desk, endpoint, store):  # noqa: F811
    def board():
        return read_leaderboard(open_store(str(store)), desk.name)

    desk.deploy("a", "b", max_retries=0, subsets=["*_c"])
    assert desk.run(model="a", limit=3)["type"] == "COMPLETED"
    assert board() is None
    endpoint.behaviour = lambda call: error(500, "Down.") if "c 7]" in call.prompt else None
    flow_run = desk.submit(model="a").json()["id"]
    assert desk.work(flow_run)["type"] == "FAILED"
    assert [(model.name, model.done) for model in board().unfinished] == [("a", 9)]
    endpoint.behaviour = None
    desk.set_state(flow_run, "SCHEDULED", force=True)
    assert desk.work(flow_run)["type"] == "COMPLETED"
    assert [entry.name for entry in board().entries] == ["a"]
    assert board().unfinished == []
