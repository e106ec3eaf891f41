"""Stored data keeps opening, and paid answers are reused. `testkit/release.py` wrote each folder beside this file."""

import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import rolleval
from testkit import release
from tests.support import files_in

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/store.tar.xz"))
# The first release had no likelihood methods, and neither `import`, `retry`, `pick` nor `prune`.
RELEASES_WITH_EVERY_KIND = [folder for folder in RELEASES if folder.name != "7d3c612"]
# The releases approximated the t distribution, so these runs get other intervals when they are scored again.
WITH_T_INTERVALS = {"rotated", "letters", "letters-on-vllm", "text-on-vllm"}


@pytest.fixture
def endpoint():
    with release.stand_in_for_all_models() as stand_in:
        yield stand_in


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request, tmp_path, store, endpoint, monkeypatch):
    with tarfile.open(request.param / "store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name, value in (release.proxy_variables(endpoint) | {"ROLLEVAL_STORE": str(store)}).items():
        monkeypatch.setenv(name, value)
    text = (tmp_path / "outputs.json").read_text()
    outputs = json.loads(text.replace(json.loads(text)["store"], str(store)))
    mend(outputs)
    return SimpleNamespace(**outputs)


def mend(outputs):
    """Correct what a release printed wrongly. Everything else must come out as it did."""
    runs = outputs["runs"]
    printed = outputs["printed"]
    listed = {run["run_id"]: run for run in printed["runs --json"]}

    # An incomplete run has no score. The release counted its missing rows as wrong.
    cut_short = runs["cut-short"]
    for benchmark in printed[f"show {cut_short} --json"]["benchmarks"].values():
        benchmark.update(acc_at_most=None, position_bias=None, letters={})
        for figures in (benchmark, *(group for kind in benchmark["groups"].values() for group in kind.values())):
            figures["metrics"] = dict.fromkeys(figures["metrics"])
    if cut_short in listed:
        by_benchmark = listed[cut_short]["metrics"]
        by_benchmark.update({name: dict.fromkeys(metrics) for name, metrics in by_benchmark.items()})
    for sample in printed[f"export {cut_short}"]:
        if sample["status"] == "failed":
            sample.update(acc=None, exact_match=None)
    # Beside the complete run, it differed only by those missing rows.
    for route, document in outputs["viewed"].items():
        if "versus" in route:
            document.update(total=0, rows=[])

    # A retry took its run's name, and so moved a gate's baseline.
    if "retried" in runs:
        listed[runs["retried"]]["name"] = "retry of baseline"
        printed[f"show {runs['retried']} --json"]["name"] = "retry of baseline"

    # The p-values of letter bias in repeated rows came from a normal tail, where an exact test is needed.
    audit = f"audit {runs['rotated']} --json"
    printed[audit] = without(printed[audit], {"p"})


def without(document, names):
    if isinstance(document, dict):
        # A task is called "p" too, so only numbers are left out.
        left_out = {name for name in names if isinstance(document.get(name), float)}
        return {name: without(value, names) for name, value in document.items() if name not in left_out}
    if isinstance(document, list):
        return [without(value, names) for value in document]
    return document


since_2a24f3a = pytest.mark.parametrize("released", RELEASES_WITH_EVERY_KIND, indirect=True, ids=lambda path: path.name)


def assert_same_result(result, released, name, fields=("benchmarks", "usage", "protocol")):
    then = released.printed[f"show {released.runs[name]} --json"]
    if name in WITH_T_INTERVALS:
        then = without(then, {"low", "high"})
    if then.get("method") == "text":
        # The release grouped the rows by a prompt that this method does not send.
        for benchmark in then["benchmarks"].values():
            benchmark["groups"].pop("instruction", None)
    assert_still_holds(result, {field: then[field] for field in fields})


def assert_still_holds(now, then, path=""):
    """A later release may add fields and datasets, and reword the texts that are meant for people."""
    if path.endswith(".groups.instruction") and isinstance(then, dict):
        # The releases labelled a prompt by its digest, where it has a number.
        assert_still_holds(list(now.values()), list(then.values()), f"{path}.values")
    elif isinstance(then, dict):
        assert then.keys() <= now.keys(), path
        for name in then.keys() - {"description", "warnings"}:
            assert_still_holds(now[name], then[name], f"{path}.{name}")
    elif isinstance(then, list):
        if path == "datasets --json":
            now = [dataset for dataset in now if dataset["name"] in {earlier["name"] for earlier in then}]
        assert len(now) == len(then), path
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_still_holds(*pair, f"{path}[{index}]")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), path


def test_the_store_opens_exports_and_verifies_unchanged(released, cli, store):
    before = files_in(store)
    for command, printed in released.printed.items():
        output = cli(*command.split()).stdout
        is_export = command.startswith("export")
        assert_still_holds(
            [*map(json.loads, output.splitlines())] if is_export else json.loads(output), printed, command
        )
    assert released.printed["verify --json"]["ok"]
    assert rolleval.load(released.runs["rotated"]).samples().num_rows > 200
    assert files_in(store) == before


@pytest.mark.slow
def test_the_viewer_keeps_its_routes(released):
    with release.viewer() as viewer:
        for route, document in released.viewed.items():
            reply = viewer.get(route).raise_for_status()
            assert_still_holds(document and reply.json(), document, route)


@pytest.mark.parametrize("model", ["complete", "judged", "rotated", "sampled"])
def test_paid_answers_are_reused_and_give_the_same_result(released, cli, endpoint, model):
    result = cli("run", *release.run_flags(model), "--json").json()
    assert endpoint.requests == 0
    assert result["complete"]
    assert_same_result(result, released, model)


def test_unfinished_runs_resume_and_ask_only_the_rest(released, prefect, cli, endpoint):
    whole = released.printed[f"show {released.runs['complete']} --json"]
    resumed = cli("resume", released.runs["cut-short"], "--json").json()
    assert endpoint.requests == 18
    assert_still_holds(resumed, {name: whole[name] for name in ("benchmarks", "billed", "complete")})

    second_part = cli("run", *release.run_flags("half-of-the-parts")[:-1], "2/2", "--json").json()
    assert (second_part["run_id"], endpoint.requests) == (released.runs["half-of-the-parts"], 18 + 15)
    assert_still_holds(cli("merge", second_part["run_id"], "--json").json()["benchmarks"], whole["benchmarks"])
    assert cli("verify").returncode == 0


def test_a_part_with_another_cutoff_does_not_join_the_released_run(released, cli):
    flags = release.run_flags("half-of-the-parts")
    assert cli("run", *flags, "--cutoff", "2025-01-01", "--json").json()["run_id"] != released.runs["half-of-the-parts"]
    assert cli("run", *flags, "--json").json()["run_id"] == released.runs["half-of-the-parts"]


@pytest.mark.parametrize("model", ["rescored", "in-parts"])
def test_a_rescoring_gives_the_same_scores_and_bills(released, cli, endpoint, model):
    result = cli("rescore", released.runs[model], "--json").json()
    then = released.printed[f"show {released.runs[model]} --json"]
    assert endpoint.requests == 0
    assert_same_result(result, released, model, ("benchmarks", "billed"))
    if then["judge"]:
        assert_still_holds(result["judge"]["billed"], then["judge"]["billed"])


@pytest.mark.slow
def test_a_roll_finds_nothing_new(released, cli, endpoint):
    models = cli("roll", "team.toml", "--json").json()["models"]
    expected = [(name, "up_to_date", released.runs[name]) for name in ("rolled", "rolled-and-judged")]
    assert ([(model["name"], model["status"], model["run_id"]) for model in models], endpoint.requests) == (expected, 0)


@since_2a24f3a
@pytest.mark.parametrize("model", ["letters", "letters-on-vllm", "text-on-vllm", "imported"])
def test_likelihoods_and_imported_replies_are_reused(released, cli, endpoint, model):
    result = cli("run", *release.run_flags(model), "--json").json()
    assert endpoint.requests == 0
    assert result["complete"]
    assert_same_result(result, released, model)


@since_2a24f3a
@pytest.mark.parametrize("name", ["letters", "text-on-vllm", "imported", "imported-offline", "retried", "picked-20"])
def test_each_kind_of_run_is_rescored_alike_and_still_verifies(released, cli, endpoint, name):
    result = cli("rescore", released.runs[name], "--json").json()
    assert endpoint.requests == 0
    assert_same_result(result, released, name)
    assert cli("verify").returncode == 0


@since_2a24f3a
@pytest.mark.parametrize("model", ["imported", "imported-offline"])
def test_importing_the_same_file_again_adds_nothing(released, cli, model):
    result = cli("import", f"{model}.jsonl", *release.run_flags(model), "--json").json()
    assert result["import_summary"]["added"] == 0
    assert_same_result(result, released, model)


@since_2a24f3a
def test_a_run_that_was_retried_asks_again_only_for_its_rejected_rows(released, cli, endpoint):
    then = released.printed[f"show {released.runs['troubled']} --json"]
    result = cli("run", *release.run_flags("troubled"), "--json").json()
    assert endpoint.requests == sum(benchmark["rejected"] for benchmark in then["benchmarks"].values())
    assert_same_result(result, released, "troubled", ["benchmarks"])


@since_2a24f3a
def test_the_same_retry_is_not_paid_for_again(released, cli, endpoint):
    result = cli("retry", released.runs["troubled"], *release.RETRY, "--json").json()
    assert endpoint.requests == 0
    assert_same_result(result, released, "retried")


@since_2a24f3a
@pytest.mark.slow
def test_the_same_pick_names_the_same_model_for_nothing(released, prefect, cli, endpoint):
    result = cli("pick", "field.toml", "--json").json()
    assert endpoint.requests == 0
    assert result["best"] == ["picked-80"]


@since_2a24f3a
def test_a_pruned_run_gets_its_samples_back_from_the_stored_answers(released, cli, endpoint):
    run_id = released.runs["pruned"]
    assert "rolleval rescore" in cli("export", run_id).stderr
    result = cli("rescore", run_id, "--json").json()
    assert endpoint.requests == 0
    assert_same_result(result, released, "pruned")
    rows = sum(benchmark["rows"] for benchmark in result["benchmarks"].values())
    assert len(cli("export", run_id).stdout.splitlines()) == rows
