"""The real small model behind the batched server."""

import json
import shutil

import psutil
import pytest

import rolleval
from rolleval import InputError
from rolleval.config import ServerOptions
from rolleval.models.identity import identify
from rolleval.models.local import backends
from rolleval.models.local.cpu_model import is_looping
from rolleval.snapshots.generator.building import Build
from rolleval.snapshots.settings import BuildSettings
from testkit.model import BASE_MODEL, SMALL_MODEL
from tests.models.plain_model import PlainModel
from tests.support import FULL, ROOT, finish, is_gone, mera_rows, samples_of, shared, start, wait_until, write_mera

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def local(store, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return lambda **settings: rolleval.run(rolleval.RunConfig(backend="transformers", store=store, **settings))


def run(model, store, *more):
    flags = [
        "--backend",
        "transformers",
        "--datasets",
        "sample",
        "--max-tokens",
        8,
        "--dtype",
        "float32",
        "--store",
        store,
        "--json",
    ]
    return start("run", "--model", model, *flags, *more, env=OFFLINE)


def test_the_small_model_is_evaluated_and_not_started_again(prefect, snapshot, store):
    first = finish(run(SMALL_MODEL, store, "--limit", 1))
    assert first.returncode == 0, first.stderr
    result = json.loads(first.stdout)
    assert [figures["rows"] - figures["failed"] - figures["rejected"] for figures in result["benchmarks"].values()] == [
        6,
        1,
        1,
    ]
    assert result["billed"]["completion_tokens"] > 8
    manifest = json.loads((store / "runs" / result["run_id"] / "manifest.json").read_text())
    assert manifest["model"]["identity"]["weights"] == f"{SMALL_MODEL}@{snapshot.name}"

    second = finish(run(SMALL_MODEL, store, "--limit", 1))
    assert "Starting transformers" in first.stderr
    assert "Starting transformers" not in second.stderr
    assert json.loads(second.stdout)["benchmarks"] == result["benchmarks"]


def test_batches_give_the_replies_of_plain_transformers(snapshot, local):
    usual = {"model": snapshot, "datasets": ["sample_arxivrollbench"], "limit": 1, "max_tokens": 12, "dtype": "float32"}
    # With one token to choose from, sampling is greedy, which shows that the field has arrived.
    samples = samples_of(local(**usual, temperature=2, extra_body={"top_k": 1}))
    reference = PlainModel(snapshot)
    assert [sample["reply"] for sample in samples] == [reference.reply_to(sample["prompt"], 12) for sample in samples]


def test_what_the_cpu_server_does_not_take_is_refused(folder, local):
    with pytest.raises(InputError, match="--server-args needs --backend vllm"):
        local(model=folder, datasets=["sample"], server_args="--log-level warning")
    with pytest.raises(InputError, match="logit_bias needs --backend vllm"):
        local(model=folder, datasets=["sample"], extra_body={"logit_bias": {"1": 2}})


def test_cyrillic_letters_are_scored_whole(snapshot, local, tmp_path):
    rows = write_mera(tmp_path, rows=mera_rows("rubin")[:1])
    (sample,) = samples_of(local(model=snapshot, method="letters", **rows))
    expected = PlainModel(snapshot).of_letters(sample, is_bare=False)
    assert json.loads(sample["option_logprobs"]) == pytest.approx(expected, abs=0.01)


def test_a_reply_that_loops_is_stopped_long_before_the_limit(snapshot, local, tmp_path):
    result = local(model=snapshot, **write_mera(tmp_path, rows=mera_rows("rubin")[:1]))
    (sample,) = samples_of(result)
    assert (sample["status"], sample["completion_tokens"] < 500) == ("truncated", True)
    assert "repeats itself without end" in result.warnings[0]
    assert "--max-tokens" not in result.warnings[0]


def test_prose_and_a_passage_quoted_in_four_orders_are_no_loop():
    pieces = [list(range(start, start + 60)) for start in (0, 100, 200)]
    quoted = [token for order in ("012", "021", "102", "201") for place in order for token in pieces[int(place)]]
    assert not any(is_looping(quoted[:end]) for end in range(len(quoted)))
    assert is_looping(quoted + pieces[0] * 7)


def test_the_demo_is_clearly_above_chance_and_its_likelihoods_are_those_of_transformers(snapshot, local, cli, store):
    words = (ROOT / "Makefile").read_text().partition("/rolleval run ")[2].partition("\n")[0].split()
    done = cli("run", *words, "--store", store)
    demo = rolleval.load(store=store)
    (figures,) = demo.benchmarks.values()
    assert figures.metrics["acc"].low > 2 * figures.chance
    assert len(demo.warnings) == 1
    assert done.stdout.splitlines()[-1].startswith("sample_arxivrollbench: acc ")
    reference = PlainModel(BASE_MODEL)
    reference.check(demo)
    usual = {"model": BASE_MODEL, "datasets": ["sample_arxivrollbench"], "limit": 1, "completions": True}
    reference.check(local(**usual, method="letters"))


def test_a_base_model_answers_after_the_cue(snapshot, local):
    result = local(model=BASE_MODEL, datasets=["sample_arxivrollbench"], subsets="*_cs_s", shots=1, completions=True)
    assert [(sample["status"], sample["finish_reason"]) for sample in samples_of(result)] == [("answered", "stop")] * 2


def test_the_audit_finds_the_generators_keys_inverted_and_sides_with_a_home_built_snapshots(
    snapshot, local, cli, store, tmp_path
):
    settings = BuildSettings(release="2026b")
    with Build(str(shared("data/papers/papers.jsonl")), settings, str(tmp_path / "built")) as build:
        build.read_papers()
        build.cut(build.pile.size)
        build.write()

    def audit(rows):
        done = cli("audit", FULL, "--data", f"{FULL}={rows}", "--model", BASE_MODEL, "--store", store, "--json")
        (check,) = done.json()["key_checks"]
        return check

    assert audit(shared("data/arxivroll"))["verdict"] == "inverted"
    # These few papers give too few rows for a verdict.
    home_built = audit(tmp_path / "built")
    assert home_built["with_key"] > home_built["with_inverse"]


def test_no_server_outlives_a_kill(prefect, snapshot, store):
    process = run(snapshot, store)
    wait_until(lambda: list(store.glob("answers/**/*.parquet")) or process.poll() is not None, timeout=240)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process)
    wait_until(lambda: all(map(is_gone, children)), timeout=30)
    assert len(children) >= 2


def test_a_model_that_cannot_load_is_refused_with_the_cause(prefect, snapshot, store, folder):
    done = finish(run(folder, store))
    assert done.returncode == 2
    assert "could not be loaded" in done.stderr
    assert "Error: " in done.stderr


def test_without_the_extra_the_message_has_the_install_command(evaluate, folder, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'pip install "\.\[cpu\]"'):
        evaluate(model=folder, api_url=None, backend="transformers")


def test_a_folders_identity_is_its_content(folder):
    def identity(model=folder, **options):
        return identify(str(model), None, None, ServerOptions(**options)).folder

    before = identity()
    (folder / "README.md").write_text("notes")
    assert identity(shutil.copytree(folder, folder.with_name("copy"))) == before
    assert identity(dtype="float32") != before
    (folder / "model.safetensors").write_text("two")
    assert identity() != before


@pytest.mark.parametrize("model", ["gpt-4o", "./nowhere", "qwen3:8b"])
def test_a_forgotten_api_url_is_pointed_out(model):
    with pytest.raises(InputError, match="add --api-url"):
        identify(model, None, None, ServerOptions())
