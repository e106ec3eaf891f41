"""The real hub clients against stand-ins that throttle, fail, deny access or lack subsets."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import count
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
from aiohttp import web

from rolleval.datasets import hub_faults
from rolleval.datasets.arxivroll import repo_of
from rolleval.errors import HubUnavailableError
from rolleval.store import leases
from rolleval.store.files import open_store
from testkit.hubs import HuggingFaceStandIn, ModelScopeStandIn
from testkit.rows import generate
from tests.support import FULL, parquet, pinned_rows, wait_until

pytestmark = pytest.mark.slow

SUBSETS = ["2024b_cs_c", "2024b_cs_p", "2024b_cs_s"]
DRY_RUN = ["run", "--model", "m", "--api-url", "http://127.0.0.1:9", "--dry-run", "--datasets", FULL]


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The retries' clock stands still except when they sleep, and each sleep is recorded instead of taken."""
    waits = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr("tenacity.time", SimpleNamespace(monotonic=lambda: sum(waits)))
    monkeypatch.setattr(hub_faults, "_hubs_that_answered", set())
    return waits


@pytest.fixture
def hub(request, monkeypatch):
    repos = {repo_of(s, compact=False): {"data/train.parquet": parquet(generate(s, 2))} for s in SUBSETS}
    with HuggingFaceStandIn(repos, can_list=getattr(request, "param", True)) as hub:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.address)
        template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub


@pytest.fixture
def modelscope(monkeypatch):
    files = {f"{subset}.parquet": parquet(generate(subset, 2)) for subset in SUBSETS}
    with ModelScopeStandIn({"liangzid/arxivrollbench-full": files}) as hub:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", hub.address)
        # The client reads its address once in a process.
        monkeypatch.setattr("modelscope_hub.config._default_config", None)
        yield hub


@pytest.fixture
def fetch(cli, store):
    return lambda *flags: cli("fetch", FULL, "--subsets", "2024b_cs_*", "--store", store, *flags)


def refusing(where, status, times=None, headers=None):
    """Refuse the requests whose address holds `where`: always, or the first `times` of them."""
    seen = count(1)

    def refusal(request):
        is_refused = where in request.path_qs and (times is None or next(seen) <= times)
        return web.Response(status=status, headers=headers) if is_refused else None

    return refusal


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("where", ["author=", "/api/datasets/liangzid/", "/resolve/"])
def test_each_kind_of_request_is_retried(hub, fetch, waits, where, status):
    hub.refusal = refusing(where, status, times=3)
    done = fetch()
    assert (done.returncode, "6 rows of 3 subsets" in done.stdout, waits) == (0, True, [1, 2, 4])
    assert done.stderr.count(f"(HTTP {status}). Asking for") == 3


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "40"}, 40),
        ({"RateLimit": '"api";r=0;t=280'}, 281),
        ({"RateLimit": '"api";r=17;t=280'}, 1),
        ({"Retry-After": formatdate(0, usegmt=True)}, 1),
        ({"Retry-After": "soon"}, 1),
    ],
)
def test_the_wait_is_what_the_hub_asks_for(hub, fetch, waits, headers, wait):
    hub.refusal = refusing("/api/datasets/liangzid/", 429, times=1, headers=headers)
    assert (fetch().returncode, waits) == (0, [wait])


def test_a_wait_of_hours_is_named_and_not_taken(hub, fetch, waits):
    hub.refusal = refusing("/api/", 429, headers={"Retry-After": formatdate(time.time() + 5 * 3600, usegmt=True)})
    done = fetch()
    assert (done.returncode, waits) == (1, [])
    assert "again in 5 hours" in done.stderr
    assert "HF_TOKEN" in done.stderr


@pytest.mark.parametrize(("status", "patience"), [(429, 660), (502, 120)])
def test_a_lasting_outage_exits_with_1_and_the_next_run_asks_only_for_the_rest(
    hub, cli, store, waits, status, patience
):
    hub.refusal = refusing("SCP-s", status)
    done = cli(*DRY_RUN, "--store", store)
    assert (done.returncode, patience - 30 < sum(waits) <= patience) == (1, True)
    assert f"(HTTP {status}). Run the same command again later." in done.stderr
    hub.refusal, hub.paths = lambda _: None, []
    assert cli(*DRY_RUN, "--store", store, "--json").json()["benchmarks"][FULL]["rows"] == 6
    assert not any("SCP-c" in path or "SCP-p" in path for path in hub.paths)


def test_a_refresh_that_is_cut_short_changes_no_rows(hub, fetch, store):
    before = pinned_rows(store, FULL)
    hub.repos[repo_of(SUBSETS[0], compact=False)] = {"data/train.parquet": parquet(generate(SUBSETS[0], 5))}
    hub.refusal = refusing("SCP-s", 500)
    assert (fetch().returncode, pinned_rows(store, FULL)) == (1, before)


def test_a_hub_that_goes_away_after_answering_is_an_outage(hub, fetch):
    hub.refusal = lambda request: request.transport.abort() if "SCP-p" in request.path else None
    done = fetch()
    assert (done.returncode, "it is out of reach" in done.stderr) == (1, True)


@pytest.mark.parametrize(("token", "advice"), [("", "HF_TOKEN is not set"), ("hf_wrong", "HF_TOKEN is set")])
@pytest.mark.parametrize(("dataset", "where"), [(FULL, "author="), (FULL, "SCP-p"), (FULL, "/resolve/"), ("rubin", "")])
def test_a_401_names_the_token_at_once(hub, cli, store, waits, monkeypatch, dataset, where, token, advice):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.refusal = refusing(where, 401)
    done = cli("fetch", dataset, "--store", store)
    assert (done.returncode, waits, advice in done.stderr, "hf_wrong" in done.stderr) == (2, [], True, False)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("where", ["/tree", "FilePath="])
def test_modelscope_is_retried_too(modelscope, fetch, monkeypatch, where, status):
    # The client sleeps between tries of its own.
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr("modelscope_hub._download_control._DownloadControl.sleep", lambda *_: None)
    modelscope.refusal = refusing(where, status)
    failed = fetch("--hub", "modelscope")
    assert (failed.returncode, f"(HTTP {status}). Run the same" in failed.stderr) == (1, True), failed.stderr
    modelscope.refusal = refusing(where, status, times=15)
    assert fetch("--hub", "modelscope").returncode == 0


def test_a_401_from_modelscope_names_its_token(modelscope, fetch):
    modelscope.refusal = refusing("", 401)
    done = fetch("--hub", "modelscope")
    assert (done.returncode, "MODELSCOPE_API_TOKEN is not set" in done.stderr) == (2, True)


@pytest.mark.parametrize("hub", [True, False], ids=["listing", "mirror"], indirect=True)
def test_a_missing_published_subset_is_named_until_it_is_back(hub, fetch, cli, store, evaluate):
    warning = f"did not offer 1 of the 3 published subsets of {FULL} that were asked for: 2024b_cs_c."
    files = hub.repos.pop(repo := repo_of("2024b_cs_c", compact=False))
    done = fetch()
    assert (done.returncode, warning in done.stderr) == (0, True)
    assert any(warning in text for text in evaluate(data={}, subsets=["2024b_cs_*"]).warnings)
    assert "did not offer" not in cli(*DRY_RUN, "--subsets", "2024b_cs_p", "--store", store).stderr
    hub.repos[repo] = files
    assert json.loads(fetch("--json").stdout)[FULL][0]["warnings"] == []


def test_files_may_hold_any_subsets_without_a_warning(evaluate):
    assert not any("did not offer" in text for text in evaluate(limit=1).warnings)


def test_of_eight_parts_one_fetches_and_the_others_wait(hub, store, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.1)
    alone, calls_of_one = pinned_rows(tmp_path / "other", FULL), hub.api_calls
    hub.paths.clear()
    start = threading.Barrier(8)

    def part(_):
        start.wait()
        return pinned_rows(store, FULL)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(part, range(8))) == [alone] * 8
    assert hub.api_calls == calls_of_one


def test_a_waiting_part_takes_over_from_one_that_died(hub, store, monkeypatch, caplog):
    caplog.set_level("INFO", "rolleval")
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.1)
    dead = leases.Holder(machine="pod-3")
    open_store(str(store), create=True).put_record(f"leases/fetch-{FULL}-train/000000001.json", dead)
    with ThreadPoolExecutor(1) as pool:
        rows = pool.submit(pinned_rows, store, FULL)
        wait_until(lambda: "waiting for a process on pod-3" in caplog.text)
        paths_while_waiting = list(hub.paths)
        monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0)
        assert (paths_while_waiting, list(rows.result())) == ([], SUBSETS)


def test_a_part_that_fails_to_fetch_gives_up_its_turn(hub, store):
    hub.refusal = refusing("/api/", 503)
    with pytest.raises(HubUnavailableError):
        pinned_rows(store, FULL)
    assert not open_store(str(store)).list(f"leases/fetch-{FULL}-train")
