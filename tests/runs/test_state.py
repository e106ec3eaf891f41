"""A run's state, its names, and stopping it from elsewhere."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rolleval.store import attempts
from testkit.endpoint import completion, error
from tests.support import FULL, files_in, finish, start, wait_until


@pytest.fixture
def listed(cli, store):
    return lambda *filters: cli("runs", "--store", store, "--json", *filters).json()


@pytest.fixture
def _quick_beats(monkeypatch):
    monkeypatch.setattr(attempts, "BEAT_SECONDS", 0.05)


@pytest.mark.usefixtures("_quick_beats")
def test_a_running_run_says_so_and_stops_cleanly(evaluate, endpoint, cli, store, listed):
    endpoint.delay = 0.1
    with ThreadPoolExecutor() as pool:
        running = pool.submit(evaluate, name="slow", concurrency=2, price="1,1")
        (run,) = wait_until(lambda: [run for run in listed("--state", "running") if run["done"] > 2])
        assert (run["rows"], run["complete"], run["dollars"] > 0) == (60, False, True)
        shown = cli("show", "slow", "--store", store)
        assert ("The run is running" in shown.stdout + shown.stderr, "resume" in shown.stdout + shown.stderr) == (
            True,
            False,
        )
        refused = cli("delete", "slow", "--yes", "--store", store)
        assert (refused.returncode, "rolleval stop" in refused.stderr) == (2, True)
        assert cli("prune", "--store", store).returncode == 0
        stopped = cli("stop", "slow", "--store", store, "--json").json()
    assert (stopped["state"], stopped["stopped"]) == ("stopped", attempts.STOPPED_BY_COMMAND)
    assert (running.result().complete, stopped["done"]) == (False, endpoint.requests)
    endpoint.delay = 0
    assert cli("resume", "slow", "--store", store).returncode == 0
    assert [(run["state"], run["done"]) for run in listed()] == [("complete", endpoint.requests)] == [("complete", 60)]


@pytest.mark.slow
def test_parts_are_followed_and_a_killed_one_has_crashed(flags, prefect, endpoint, cli, store, listed, monkeypatch):
    endpoint.delay = 0.7
    parts = [start("run", *flags, "--part", f"{n}/2", "--concurrency", 2, "--price", "1,1") for n in (1, 2)]
    try:

        def rates():
            shown = cli("show", "latest", "--store", store, "--json")
            assert parts[0].poll() is None, parts[0].stderr.read()
            return [part["rate"] for part in shown.json()["processes"]] if shown.stdout else []

        wait_until(lambda: len(found := rates()) == 2 and all(found), every=0.3)
        parts[0].kill()
        monkeypatch.setattr(attempts, "SILENT_SECONDS", 8)
        threading.Timer(1, lambda: setattr(endpoint, "delay", 0)).start()
        followed = cli("show", "latest", "--follow", "--store", store)
    finally:
        parts[0].kill()
        list(map(finish, parts))
    assert all(words in followed.stderr for words in ("part 1/2", "part 2/2", "rows/s", "time left", "$"))
    (run,) = listed()
    assert (followed.returncode, run["state"], run["reason"].startswith("Part 1/2 on ")) == (1, "crashed", True)


def test_a_run_that_lacks_a_part_names_it(evaluate, cli, store):
    evaluate(part="1/2")
    assert cli("show", "latest", "--store", store).stderr.endswith(" --part 2/2\n")


def test_a_capped_run_tells_unasked_rows_from_failed_ones(evaluate, cli, store):
    result = evaluate(price=(0, 1_000_000), max_tokens=10, max_cost=30)
    shown = cli("show", "latest", "--store", store)
    assert f" 0 failed, {result.rows - result.done} still to ask" in shown.stdout
    assert "with a higher --max-cost" in shown.stderr


def test_names_and_tags_find_and_filter_runs(evaluate, cli, store, listed):
    first = evaluate(name="Базовый", tag=["a", "b"], price="1,1")
    second = evaluate(model="other", datasets="sample", data={}, tag=["a"])
    assert cli("show", "Базовый", "--store", store, "--json").json()["run_id"] == first.run_id
    for filters, wanted in (
        (("--tag", "a"), [second, first]),
        (("--tag", "a", "b"), [first]),
        (("--model", "oth*"), [second]),
        (("--dataset", FULL), [first]),
        (("--state", "crashed", "running"), []),
    ):
        assert [run["run_id"] for run in listed(*filters)] == [result.run_id for result in wanted]
    assert all(words in cli("runs", "--store", store).stdout for words in ("Базовый", "$0.0", "complete"))


def test_a_run_that_got_no_reply_for_bad_input_leaves_nothing(cli, flags, endpoint, store, listed):
    endpoint.behaviour = lambda _: error(401, "Incorrect API key provided.")
    assert cli("run", *flags).returncode == 2
    assert (
        listed(),
        [
            path
            for path in files_in(store)
            if "runs" in path.parts or (path.suffix == ".parquet" and "answers" in path.parts)
        ],
    ) == ([], [])
    endpoint.behaviour = lambda call: completion("ANSWER: A") if "s 0]" in call.prompt else error(401, "Revoked.")
    assert cli("run", *flags, "--concurrency", 1).returncode != 0
    assert [run["state"] for run in listed()] == ["stopped"]
