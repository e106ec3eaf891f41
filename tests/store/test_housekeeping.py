import io
from datetime import timedelta

import pytest

import rolleval
from rolleval.pipeline import pruning
from testkit.endpoint import completion, error
from tests.support import files_in, samples_of, write_mera


@pytest.fixture
def command(cli, store):
    def command(*words):
        done = cli(*words, "--store", store)
        assert cli("verify", "--store", store).returncode == 0
        return done

    return command


@pytest.mark.parametrize(("typed", "status"), [("", 2), ("n\n", 1), ("y\n", 0)])
def test_delete_asks_first_and_keeps_the_answers(evaluate, command, endpoint, monkeypatch, store, typed, status):
    first, second = evaluate(name="first"), evaluate(model="n")
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert command("delete", "first").returncode == status
    left = {path.name for path in (store / "runs").iterdir()}
    assert left == {second.run_id, *([first.run_id] if status else [])}
    assert (evaluate().asked, endpoint.requests) == (0, 120)


def test_a_name_of_two_runs_deletes_neither(evaluate, command, store):
    evaluate(name="twice"), evaluate(name="twice")
    before = files_in(store)
    done = command("delete", "twice", "--yes")
    assert (done.returncode, "2 runs are called twice" in done.stderr, files_in(store)) == (2, True, before)


def test_prune_frees_superseded_samples_which_a_rescore_rebuilds(evaluate, command, endpoint, store):
    first, other, last = evaluate(limit=5), evaluate(temperature=0.5), evaluate()
    samples, before = samples_of(first), files_in(store)
    planned = command("prune", "--dry-run", "--json").json()
    assert files_in(store) == before
    assert sum(space["bytes"] for space in planned["space"]) == sum(map(len, before.values()))
    assert command("prune", "--json").json()["freed_bytes"] == planned["freed_bytes"] > 0
    gone = before.keys() - files_in(store).keys()
    assert {(path.parts[-4], path.suffix) for path in gone} == {(first.run_id, ".parquet")}
    assert len(samples_of(other)) == len(samples_of(last)) == 60
    assert command("show", first.run_id).returncode == 0
    assert "rolleval rescore" in command("export", first.run_id).stderr
    asked = endpoint.requests
    assert command("rescore", first.run_id).returncode == 0
    assert (len(command("export", first.run_id).stdout.splitlines()), endpoint.requests) == (len(samples), asked)


def test_unused_rows_go_only_after_a_wait(evaluate, command, store, monkeypatch):
    evaluate(datasets="sample", data={})
    command("delete", evaluate().run_id, "--yes")
    assert command("prune", "--json").json()["freed_bytes"] == 0
    monkeypatch.setattr(pruning, "ROWS_WAIT", timedelta(0))
    assert [space["what"] for space in command("prune", "--json").json()["freed"]] == ["unused rows"]
    assert (command("rescore", "latest").returncode, evaluate().asked) == (0, 0)


def test_paid_answers_go_only_when_named_and_confirmed(evaluate, command, monkeypatch):
    evaluate(), evaluate(model="kept")
    monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
    assert (command("prune", "--answers", "m").returncode, evaluate().asked) == (1, 0)
    assert "did you mean kept?" in command("prune", "--answers", "kep", "--yes").stderr
    assert command("prune", "--answers", "m", "--yes").returncode == 0
    assert [run["model"] for run in command("runs", "--json").json()] == ["kept"]
    assert (evaluate().asked, evaluate(model="kept").asked) == (60, 0)


def reject_one_row(call):
    return error(400, "Too long.", "context_length_exceeded") if "[2024b_cs_s 1]" in call.prompt else None


@pytest.mark.parametrize("is_answered_before_prune", [True, False])
def test_samples_with_a_rejection_stay_since_a_later_reply_takes_its_place(
    evaluate, command, endpoint, is_answered_before_prune
):
    endpoint.behaviour = reject_one_row
    first = evaluate(limit=5)
    samples = samples_of(first)
    if is_answered_before_prune:
        endpoint.behaviour = None
    evaluate(limit=5)
    assert command("prune", "--json").json()["freed_bytes"] == 0
    assert samples_of(first) == samples


def test_samples_whose_answers_are_gone_stay(evaluate, cli, store):
    first = evaluate(limit=5)
    evaluate(limit=5)
    next(store.glob("answers/**/*.parquet")).unlink()
    cli("prune", "--store", store)
    assert len(samples_of(first)) == 15


def test_samples_that_another_reader_has_made_stay(evaluate, command, monkeypatch):
    evaluate(limit=2)
    evaluate(limit=2)
    monkeypatch.setattr(pruning, "READER_VERSION", -1)
    assert command("prune", "--json").json()["freed_bytes"] == 0


def test_an_earlier_scoring_by_a_judge_stays(evaluate, command, endpoint, tmp_path):
    rubin = write_mera(tmp_path / "mera")
    endpoint.behaviour = lambda call: completion("SCORE: 1") if call.body["model"] == "j" else None
    judged = evaluate(**rubin, judge_model="j", judge_api_url=endpoint.url)
    rolleval.rescore(judged.run_id, store=judged.store, judge_model=None)
    evaluate(**rubin)
    assert command("prune", "--json").json()["freed_bytes"] > 0
    assert len(samples_of(judged)) == 6


@pytest.mark.parametrize("moment", ["prune_samples", "_prune_revision", "_free_rows"])
def test_rows_stay_for_a_run_that_starts_during_a_prune(evaluate, command, monkeypatch, moment):
    command("delete", evaluate(limit=1).run_id, "--yes")
    command("prune")
    monkeypatch.setattr(pruning, "ROWS_WAIT", timedelta(seconds=0))
    step = getattr(pruning._Pruner, moment)
    started = []

    def start_a_run_first(*arguments):
        if not started:
            started.append(evaluate(limit=1))
        return step(*arguments)

    monkeypatch.setattr(pruning._Pruner, moment, start_a_run_first)
    assert command("prune", "--json").json()["freed_bytes"] == 0
    assert command("rescore", started[0].run_id).returncode == 0
