"""Real Ray clusters on loopback."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack
from importlib.util import find_spec

import psutil
import pytest

import rolleval
from rolleval import InputError
from rolleval.pipeline.cluster.ray_pool import LOOPBACK_ONLY
from rolleval.pipeline.cluster.ray_worker import what_a_node_lacks
from testkit.clusters import ray_node
from testkit.paid import PRICE, REPLY_TOKENS, PaidStandIn
from testkit.rows import write_rows
from testkit.servers import moto_server
from tests.support import FULL, finish, is_gone, missing_program, start, toml, wait_until, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    if not find_spec("ray"):
        missing_program("The extra `ray`")
    for name, value in (LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "testkit-token"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows", {f"2024b_{domain}_{task}": 60 for domain in ("cs", "math") for task in "sp"})


def test_likelihoods_on_ray_are_those_of_a_single_process(evaluate, scoring_endpoint, monkeypatch):
    # Ray keeps the first token that a process has used, and other tests here use rolleval's own.
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    usual = {"api_url": scoring_endpoint.url, "method": "text", "limit": 10, "shots": 1}
    assert evaluate(**usual, ray="local").benchmarks == evaluate(**usual, model="single").benchmarks
    assert scoring_endpoint.requests == 80


def test_uneven_workers_use_a_cap_up_and_judge_as_a_single_process_does(prefect, evaluate, store, tmp_path):
    # A worker takes up to three units at once, so the fourth and the later ones go to the other.
    data = {}
    for name in "abcdefgh":
        rows = [{"question": f"{name}{n} key=A?", "A": "x", "B": "y", "answer": "AB"[n % 3 // 2]} for n in range(8)]
        data[name] = write_jsonl(tmp_path / f"{name}.jsonl", rows)
    with ExitStack() as stack:
        provider = stack.enter_context(PaidStandIn())
        serve = provider.behaviour
        asked_by_connection = Counter()

        async def slowly_for_the_first_worker(call):
            # Each worker has one place, and so one connection to the model.
            if call.body["model"] == "m":
                connection = call.request.transport.get_extra_info("peername")
                asked_by_connection[connection] += 1
                if connection == next(iter(asked_by_connection)):
                    await asyncio.sleep(2)
            return await serve(call)

        provider.behaviour = slowly_for_the_first_worker
        settings = {"api_url": provider.url, "price": PRICE, "max_tokens": REPLY_TOKENS, "concurrency": 2}
        settings |= {"judge_model": "judge", "judge_api_url": provider.url, "judge_price": PRICE}
        settings |= {"judge_max_tokens": REPLY_TOKENS, "datasets": list(data), "data": data}
        config = tmp_path / "run.toml"
        config.write_text(toml(settings | {"model": "m", "store": store}))
        head = f"127.0.0.1:{stack.enter_context(ray_node()).port}"
        stack.enter_context(ray_node(head=head))

        capped = finish(start("run", "--config", config, "--ray", head, "--max-cost", 70), timeout=400)
        assert capped.returncode == 1, capped.stderr
        assert "2 workers on 2 nodes" in capped.stderr
        assert provider.dollars == 70
        assert max(asked_by_connection.values()) > min(asked_by_connection.values())

        provider.behaviour = serve
        resumed = finish(start("resume", "latest", "--store", store, "--ray", head, "--max-cost", 200, "--json"))
        assert resumed.returncode == 0, resumed.stderr
        assert provider.paid_twice == 0
        single = evaluate(**settings, store=tmp_path / "single")
    assert json.loads(resumed.stdout)["benchmarks"] == single.model_dump()["benchmarks"]
    assert single.benchmarks["a"].metrics["judge_score"].value == 1


def test_two_nodes_with_one_killed_give_a_single_process_scores(prefect, evaluate, endpoint, flags, store):
    single = evaluate(model="single")
    endpoint.asked.clear()
    endpoint.most_at_once, endpoint.delay = 0, 0.4
    with ExitStack() as stack:
        head = f"127.0.0.1:{stack.enter_context(ray_node()).port}"
        node = stack.enter_context(ray_node(head=head))
        process = start("run", *flags, "--ray", head, "--concurrency", 4, "--json")
        # Each worker has two places, so four at once means that both are asking.
        wait_until(lambda: endpoint.most_at_once == 4 or process.poll() is not None, timeout=300)
        asked_by_then = endpoint.requests
        wait_until(lambda: endpoint.requests > asked_by_then + 50 or process.poll() is not None)
        supervisor = next(c for c in psutil.Process().children() if str(node.scratch) in c.cmdline())
        for member in supervisor.children(recursive=True):
            member.kill()
        endpoint.delay = 0.1
        done = finish(process, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "2 workers on 2 nodes" in done.stderr
    assert "was lost" in done.stderr, done.stderr
    assert json.loads(done.stdout)["benchmarks"] == single.model_dump()["benchmarks"]
    assert endpoint.most_at_once == 4
    # The lost worker answered 5 rows a second, and had 2 in flight.
    assert 240 <= endpoint.requests <= 240 + 5 * 5 + 2


def test_each_group_of_gpus_gets_one_server_and_an_unreachable_store_is_refused(
    prefect, vllm, rows, store, bucket_on_moto, monkeypatch
):
    monkeypatch.setenv("STAND_IN_LOADING", "print('INFO Auto-fit max_model_len: reduced from 8192 to 4096')")
    model = ["--model", vllm.settings["model"], "--server-command", vllm.settings["server_command"]]
    with ray_node(gpus=5) as node:
        command = ["run", *model, "--datasets", FULL, "--data", f"{FULL}={rows}", "--ray", f"127.0.0.1:{node.port}"]
        done = finish(start(*command, "--tensor-parallel", 2, "--store", store, "--json"), timeout=400)
        # Only this command knows where S3 is; the node was started without that.
        refused = finish(start(*command, "--store", "s3://evals/ray", env={"AWS_ENDPOINT_URL": bucket_on_moto}))
    assert json.loads(done.stdout)["benchmarks"][FULL]["answered"] == 240
    assert "only 4,096 of its 8,192 tokens" in " ".join(json.loads(done.stdout)["warnings"])
    groups = [started["environment"]["CUDA_VISIBLE_DEVICES"].split(",") for started in vllm.starts()]
    assert ([len(group) for group in groups], len({gpu for group in groups for gpu in group})) == ([2, 2], 4)
    assert not any(psutil.pid_exists(started["pid"]) for started in vllm.starts())
    assert refused.returncode == 2
    assert "the Ray node 127.0.0.1 cannot read s3://evals/ray" in refused.stderr


@pytest.fixture
def bucket_on_moto():
    with moto_server() as url:
        yield url


def test_ray_local_stops_on_a_signal_and_leaves_nothing_running(endpoint, flags):
    endpoint.delay = 0.2
    process = start("run", *flags, "--ray", "local", "--concurrency", 2, "--json")
    wait_until(lambda: endpoint.requests > 10 or process.poll() is not None, timeout=300)
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    done = finish(process)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["benchmarks"][FULL]["answered"] == endpoint.requests < 240
    wait_until(lambda: all(map(is_gone, children)), timeout=30)


def test_a_wrong_address_is_refused_at_once(evaluate):
    with pytest.raises(InputError, match=r"127\.0\.0\.1:9 does not answer"):
        evaluate(ray="127.0.0.1:9")


def test_a_node_says_what_it_lacks(evaluate, store):
    run_id = evaluate(limit=1).run_id
    assert what_a_node_lacks(rolleval.__version__, str(store), run_id) is None
    assert "not 0.0.1" in what_a_node_lacks("0.0.1", str(store), run_id)
    assert "does not see this run" in what_a_node_lacks(rolleval.__version__, str(store / "other"), run_id)
