"""`merge --wait` learns from the job parts' status files that they are done."""

from rolleval.pipeline.answering.parts import _all_parts_are_done
from rolleval.runs.run import open_run
from rolleval.store.files import open_store


def test_the_parts_are_done_only_when_each_has_finished_its_share(evaluate, cli, store):
    run_id = evaluate(part="1/2").run_id
    run = open_run(open_store(str(store)), run_id)
    assert not _all_parts_are_done(run)

    assert cli("resume", run_id, "--store", store, "--part", "2/2").returncode == 0
    assert _all_parts_are_done(run)
    assert not (store / "runs" / run_id / "parts").exists()
