"""Answers that 7d3c612 stored with `-pp`, or under a URL with its key, move once and are reused.

`testkit/former_identities.py` had that release write the store.
"""

import json
import os
import shlex
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from rolleval.config import ServerOptions
from rolleval.errors import InputError
from rolleval.models.identity import identify
from rolleval.pipeline.migration import migrate_model
from rolleval.secrets import hidden_url
from rolleval.store.batches import Order
from rolleval.store.files import Store
from rolleval.store.legacy import Move
from testkit.former_identities import KEY, RUNS, URL, gateway
from testkit.release import proxy_variables
from tests.support import ROOT, files_in

ARCHIVE = Path(__file__).with_name("7d3c612") / "former-identities.tar.xz"


@pytest.fixture
def endpoint():
    with gateway() as stand_in:
        yield stand_in


@pytest.fixture(autouse=True)
def printed(tmp_path, store, endpoint, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for name, value in (proxy_variables(endpoint) | {"ROLLEVAL_STORE": str(store)}).items():
        monkeypatch.setenv(name, value)
    return json.loads((tmp_path / "outputs.json").read_text())


def migrate(store, name):
    migrate_model(Store(str(store)), identify(name, hidden_url(URL), None, ServerOptions()), ServerOptions())


def answer_ids(cli, run_id):
    return [json.loads(line)["answer_id"] for line in cli("export", run_id).stdout.splitlines()]


def assert_reuses(cli, flags, earlier):
    result = cli("run", *flags, "--json").json()
    assert result["asked"] == 0
    assert answer_ids(cli, result["run_id"]) == answer_ids(cli, earlier["run_id"])


def test_answers_and_verdicts_are_reused_and_the_key_leaves_the_store(cli, printed, endpoint, store):
    assert_reuses(cli, RUNS["judged"], printed["judged"])
    assert_reuses(cli, RUNS["stale"], printed["fresh"])
    (rolled,) = cli("roll", "team.toml", "--json").json()["models"]
    assert rolled["status"] == "up_to_date"
    assert rolled["run_id"] == printed["roll"]["models"][0]["run_id"]
    assert endpoint.requests == 0

    second_part = cli("run", *RUNS["half"][:-1], "2/2", "--json").json()
    assert second_part["run_id"] == printed["half"]["run_id"]
    assert endpoint.requests == 15
    assert [path for path, content in files_in(store).items() if KEY.encode() in content] == []
    assert cli("verify").returncode == 0


def test_a_stored_run_moves_when_it_is_rescored_and_keeps_its_bills(cli, printed, endpoint, store):
    then = printed["judged"]
    result = cli("rescore", then["run_id"], "--json").json()
    assert endpoint.requests == 0
    assert result["billed"]["dollars"] == pytest.approx(then["billed"]["dollars"])
    assert result["judge"]["billed"]["completion_tokens"] == then["judge"]["billed"]["completion_tokens"]
    assert KEY not in (store / "runs" / then["run_id"] / "manifest.json").read_text()


def test_a_stored_run_moves_when_it_is_resumed(cli, printed, endpoint, store):
    run_id = printed["half"]["run_id"]
    assert cli("resume", run_id).returncode == 0
    assert endpoint.requests == 15
    assert KEY not in (store / "runs" / run_id / "manifest.json").read_text()


def test_answers_under_pp_are_reused_also_without_it(cli, printed, monkeypatch):
    # A model with older answers is loaded once, to check its weights.
    monkeypatch.setenv("STAND_IN_STARTS", os.devnull)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = [*RUNS["pipelined"][:-1], shlex.join([sys.executable, "-m", "testkit.vllm_stand_in"])]
    assert_reuses(cli, flags, printed["pipelined"])
    flags.remove("--server-args=-pp 2")
    assert_reuses(cli, flags, printed["pipelined"])


def test_the_former_answers_join_the_current_epoch_of_the_present_identity(cli, printed, store):
    present = identify("judged", hidden_url(URL), None, ServerOptions())
    Store(str(store)).put(f"answers/{present.folder}/epoch-2.json", b'{"epoch": 2, "identity": {}}')
    assert_reuses(cli, RUNS["judged"], printed["judged"])


def test_the_answers_of_a_deleted_run_move_as_new_runs_need_them(cli, printed, endpoint):
    assert cli("delete", printed["judged"]["run_id"], "--yes").returncode == 0
    assert cli("run", *RUNS["judged"], "--limit", 1).returncode == 0
    assert cli("run", *RUNS["judged"]).returncode == 0
    assert endpoint.requests == 0


def test_a_retry_under_the_former_identity_keeps_its_own_replies(cli, printed, endpoint, store, monkeypatch):
    with monkeypatch.context() as patches:
        # 2a24f3a retried a run under the identity that it had.
        patches.setattr("rolleval.pipeline.retry_run.migrated_run", lambda run: run)
        retried = cli("retry", printed["fresh"]["run_id"], "--matching", "ANSWER", "--json").json()
    assert endpoint.requests > 0
    endpoint.asked.clear()
    before = answer_ids(cli, retried["run_id"])
    assert cli("rescore", retried["run_id"]).returncode == 0
    assert answer_ids(cli, retried["run_id"]) == before
    assert endpoint.requests == 0
    assert len(list(store.glob("answers/renewed-*"))) == 1


def test_the_key_leaves_a_run_with_a_model_id_before_a_retry_can_copy_it(cli, store):
    run_id = cli("run", *RUNS["stale"], "--model-id", "stated", "--json").json()["run_id"]
    manifest = store / "runs" / run_id / "manifest.json"
    manifest.write_text(manifest.read_text().replace(hidden_url(URL), URL))
    retry_id = cli("retry", run_id, "--matching", "ANSWER", "--json").json()["run_id"]
    assert KEY not in manifest.read_text()
    assert KEY not in (store / "runs" / retry_id / "manifest.json").read_text()


@pytest.mark.slow
def test_answers_move_within_a_bucket(cli, printed, endpoint, store, bucket, monkeypatch):
    remote = Store(bucket)
    for path, content in files_in(store).items():
        remote.put(path.relative_to(store).as_posix(), content)
    monkeypatch.setenv("ROLLEVAL_STORE", bucket)

    assert_reuses(cli, RUNS["judged"], printed["judged"])
    assert endpoint.requests == 0
    folders = {path.split("/")[1] for path in remote.sizes("answers") if path.startswith("answers/judged-")}
    assert len(folders) == 1
    assert KEY.encode() not in remote.get(f"runs/{printed['judged']['run_id']}/manifest.json")
    verified = cli("verify", "--json")
    assert verified.returncode == 0
    assert verified.json()["answered_twice"] == 0

    monkeypatch.setattr(Move, "begin", lambda *_: pytest.fail("The answers were moved again."))
    migrate(bucket, "judged")


class Killed(BaseException):
    pass


def test_a_move_that_is_killed_at_every_step_loses_nothing(cli, printed, store, monkeypatch):
    def killing(write, writes, allowed):
        def killed_or_written(*arguments, **options):
            if next(writes) >= allowed:
                raise Killed
            return write(*arguments, **options)

        return killed_or_written

    for allowed in count():
        writes = count()
        with monkeypatch.context() as patches:
            patches.setattr(Store, "put", killing(Store.put, writes, allowed))
            patches.setattr(Store, "delete", killing(Store.delete, writes, allowed))
            try:
                migrate(store, "judged")
                break
            except Killed:
                pass
    assert allowed > 10
    assert cli("verify", "--json").json()["answered_twice"] == 0
    assert_reuses(cli, RUNS["judged"], printed["judged"])


def test_two_moves_at_once_lose_nothing(cli, printed, store):
    with ThreadPoolExecutor() as pool:
        list(pool.map(migrate, [store] * 2, ["renewed"] * 2))
    assert cli("verify").returncode == 0
    assert len(list(store.glob("answers/renewed-*"))) == 1
    assert_reuses(cli, RUNS["stale"], printed["fresh"])


def test_nothing_moves_while_a_batch_is_open(printed, store):
    (folder,) = store.glob("answers/half-*")
    run_id = printed["half"]["run_id"]
    order = Order(base_url=URL, input_file_id="file", run_id=run_id, most_dollars=1, groups=[])
    Store(str(store)).put_record(f"batches/{folder.name}/variant/name.order.json", order)
    before = files_in(store)
    with pytest.raises(InputError, match=f"rolleval resume {run_id}"):
        migrate(store, "half")
    assert files_in(store) == before
