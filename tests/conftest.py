import gc
import json
import logging
import os
import shlex
import shutil
import signal
import sys
import tempfile
import uuid
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from subprocess import CompletedProcess
from types import SimpleNamespace

import fsspec
import pytest
import trustme
from hypothesis import settings

import rolleval
from rolleval.store.files import open_store
from testkit import environment, servers
from testkit.endpoint import StandIn
from testkit.likelihood import LikelihoodStandIn
from testkit.model import SMALL_MODEL
from testkit.rows import write_rows
from tests.support import FULL, ROOT, missing_program, read_jsonl

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=20)


SLOW_FILE = "\npytestmark = pytest.mark.slow\n"
SLOW_FIXTURES = {"prefect_url", "s3_endpoint", "browser", "snapshot"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests, and write no HTML reports")


def pytest_ignore_collect(collection_path, config):
    """A file of slow tests is not even imported, since some need PyTorch, Ray or a browser."""
    is_test_file = collection_path.name.startswith("test_") and collection_path.suffix == ".py"
    return (config.getoption("--quick") and is_test_file and SLOW_FILE in collection_path.read_text("utf-8")) or None


def pytest_collection_modifyitems(config, items):
    # If one of these began last, a core would be idle for minutes.
    items.sort(key=lambda item: not item.get_closest_marker("longest"))
    if config.getoption("--quick"):
        slow = [item for item in items if item.get_closest_marker("slow") or SLOW_FIXTURES & set(item.fixturenames)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_configure(config):
    environment.isolate()
    settings.load_profile("quick" if config.getoption("--quick") else "seeded")
    home = tempfile.mkdtemp(prefix="rolleval-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # The model cache stays where it is; everything else that would go to the home folder goes here.
    os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))  # noqa: PTH118
    os.environ.update(PREFECT_HOME=home, XDG_CACHE_HOME=home, MODELSCOPE_HOME=home, MODELSCOPE_API_MAX_RETRIES="1")
    # A test's rows are run as soon as they are written, and need not be watched for growth.
    os.environ.update(XDG_STATE_HOME=home, ROLLEVAL_SETTLE_SECONDS="0")
    spare_the_cpu(Path(home))
    # Prefect's first import replaces the root logger's handlers, which during a test would include caplog's.
    import_module("prefect.main")


def spare_the_cpu(home):
    """Lower the costs that every test pays, in this process and in its children."""
    # OpenMP's threads spin while another test has the second core.
    os.environ["OMP_NUM_THREADS"] = "1"
    # Even with --enforce-eager, vLLM would have some small functions compiled from C++.
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    # Each new HTTP client loads all trusted certificates, although no test reaches a host that has one of them.
    trustme.CA().cert_pem.write_to_path(home / "authority.pem")
    os.environ["SSL_CERT_FILE"] = str(home / "authority.pem")
    import_path = [str(ROOT / "testkit" / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_path))
    import_module("testkit.startup.sitecustomize")


def pytest_collection_finish():
    # The imported modules live on, so later collections of garbage need not look at them.
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def prefect_url():
    with servers.prefect_server() as url:
        yield url


@pytest.fixture
def prefect(prefect_url, monkeypatch):
    """A real Prefect server, for runs in this process and in its children."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    with temporary_settings({PREFECT_API_URL: prefect_url}):
        yield prefect_url


@pytest.fixture(scope="session", params=["moto", "seaweedfs"])
def s3_endpoint(request):
    if request.param == "moto":
        server = servers.moto_server()
    else:
        server = servers.seaweedfs_server(shutil.which("weed") or missing_program("SeaweedFS (weed)"))
    with server as url:
        yield url


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """An empty prefix on a real S3 server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    yield f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def browser():
    from testkit.browser import chromium

    with chromium(shutil.which("chromium") or missing_program("Chromium")) as browser:
        yield browser


@pytest.fixture
def endpoint():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def scoring_endpoint():
    with LikelihoodStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def rows(tmp_path):
    """60 generated rows in three subsets."""
    return write_rows(tmp_path / "rows", {"2024b_cs_s": 30, "2024b_q_fin_c": 10, "2025a_cs_p": 20})


@pytest.fixture(autouse=True)
def _plain_unless_prefect(request, monkeypatch):
    """In a test without the fixture `prefect`, this process's flows and tasks run without Prefect's engine."""
    if "prefect" in request.fixturenames:
        yield
        return
    if request.config.getoption("--quick"):
        monkeypatch.setattr("rolleval.report.publishing._publish", lambda *_: None)
    from testkit.without_prefect import without_prefect

    with without_prefect():
        yield


@pytest.fixture(autouse=True, scope="session")
def _figures_drawn_once(request):
    if request.config.getoption("--quick"):
        yield
        return
    from testkit.figures import remembered_figures

    with remembered_figures():
        yield


@pytest.fixture
def evaluate(endpoint, store, rows, request):
    def evaluate(**changes):
        usual = {"model": "m", "api_url": endpoint.url, "datasets": [FULL], "data": {FULL: rows}, "store": store}
        result = rolleval.run(rolleval.RunConfig(**usual | changes))
        # A report that fails is only a warning, so every kind of run in these tests vouches for its own.
        if result.complete and not request.config.getoption("--quick"):
            assert open_store(result.store).get(result.report.removeprefix(f"{result.store}/"))
        return result

    return evaluate


@pytest.fixture
def flags(endpoint, store, rows):
    return ["--model", "m", "--api-url", endpoint.url, "--datasets", FULL, "--data", f"{FULL}={rows}", "--store", store]


@pytest.fixture
def cli(capfdbinary):
    """The command, run in this process."""
    from rolleval.cli.app import execute

    def cli(*arguments):
        capfdbinary.readouterr()
        status = execute([str(argument) for argument in arguments])
        out, err = capfdbinary.readouterr()
        done = CompletedProcess(arguments, status, out.decode(errors="replace"), err.decode())
        done.raw, done.json = out, lambda: json.loads(out)
        return done

    log, on_sigterm = logging.getLogger("rolleval"), signal.getsignal(signal.SIGTERM)
    yield cli
    log.handlers, log.propagate = [], True
    signal.signal(signal.SIGTERM, on_sigterm)


@pytest.fixture
def snapshot():
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(SMALL_MODEL, "model.safetensors")
    if not find_spec("transformers") or not isinstance(weights, str):
        missing_program("The extra `cpu` with the small model (python -m testkit.model)")
    return Path(weights).parent


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"max_position_embeddings": 131072}')
    (tmp_path / "model" / "model.safetensors").write_text("one")
    return tmp_path / "model"


@pytest.fixture
def vllm(folder, tmp_path, monkeypatch):
    """The settings for a local model behind the stand-in for vLLM, and a record of its starts."""
    starts = tmp_path / "starts.jsonl"
    starts.touch()
    monkeypatch.setenv("STAND_IN_STARTS", str(starts))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    command = shlex.join([sys.executable, "-m", "testkit.vllm_stand_in"])
    return SimpleNamespace(
        settings={"model": folder, "api_url": None, "server_command": command}, starts=lambda: read_jsonl(starts)
    )
