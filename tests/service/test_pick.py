import re
import zlib
from collections import defaultdict

import numpy as np
import pytest

import rolleval
from testkit.endpoint import completion, error
from testkit.picking import simulate
from testkit.rows import generate, write_rows
from tests.support import FULL, mera_rows, write_mera

COUNTS = {"2025a_cs_p": 500, "2025a_math_p": 300}


@pytest.fixture
def field(endpoint, tmp_path, watch):
    """Writes a watch file of models such as `a70`, which is right on 70% of the rows. `asked` has each one's rows."""
    keys = {
        (name, str(n)): row["label"] for name, count in COUNTS.items() for n, row in enumerate(generate(name, count))
    }
    folder = write_rows(tmp_path / "many", COUNTS)

    def reply(call):
        row, model = re.search(r"\[(\d{4}\w+) (\d+)\]", call.prompt).groups(), call.body["model"]
        write.asked[model].append(row)
        is_right = zlib.crc32(str(row).encode()) % 100 < int(model[1:])
        return completion(f"ANSWER: {keys[row] if is_right else 'B' if keys[row] == 'A' else 'A'}", prompt=call.prompt)

    def write(*models, **top):
        return watch(*models, data={FULL: folder}, **{"price": [1, 1], "max_tokens": 8} | top)

    endpoint.behaviour, write.asked, write.folder = reply, defaultdict(list), folder
    return write


def test_by_simulation_the_best_stays_and_a_wide_field_is_cheap():
    alike = [simulate([0.5] * 4, 0.3, seed, 0.03, 2000) for seed in range(100)]
    assert sum(not outcome.keeps_the_best for outcome in alike) <= 5
    wide = [simulate(np.linspace(0.3, 0.7, 8), 0, seed, 0.01, 10_000) for seed in range(10)]
    assert all(outcome.keeps_the_best for outcome in wide)
    assert np.mean([outcome.requests for outcome in wide]) < 8 * 8000 / 3


def test_the_best_is_named_and_nothing_is_asked_twice(field, cli, prefect, endpoint, evaluate, store):
    path = field("a20", "a70", "a62")
    planned = cli("pick", path, "--dry-run", "--json").json()
    assert (list(planned["models"]), endpoint.requests, (store / "runs").exists()) == (["a20", "a70", "a62"], 0, False)
    result = cli("pick", path, "--json").json()
    assert (result["best"], result["ending"], result["asked"]) == (["a70"], "winner", endpoint.requests)
    rows = {model["name"]: model["rows"] for model in result["models"]}
    assert 48 == rows["a20"] < rows["a62"] == rows["a70"] < 400
    assert set(field.asked["a20"]) < set(field.asked["a62"]) == set(field.asked["a70"])
    for model in result["models"]:
        run = rolleval.load(model["run_id"], store=store)
        figures = run.benchmarks[FULL]
        assert (run.state, figures.rows, figures.metrics["acc"].value) == (
            "complete",
            model["rows"],
            model["acc"]["value"],
        )
        assert run.dollars == pytest.approx(model["dollars"])
    again = cli("pick", path)
    assert ("The best is a70." in again.stdout, endpoint.requests) == (True, result["asked"])
    assert cli("rescore", "a20", "--store", store).returncode == cli("verify", "--store", store).returncode == 0
    assert evaluate(model="a70", data={FULL: field.folder}, max_tokens=8).reused == rows["a70"]


def test_models_within_the_precision_are_tied_and_the_cheapest_is_named(field, prefect):
    path = field("a60", {"model": "b60", "price": [0.5, 0.5]}, {"model": "c10", "price": [0.1, 0.1]})
    result = rolleval.pick(path, precision=0.05)
    assert (sorted(result.best), result.cheapest, result.ending) == (["a60", "b60"], "b60", "precision")
    assert result.asked < 300


@pytest.mark.parametrize("max_tokens", [8, 4000])
def test_one_cap_gives_all_the_same_rows_and_a_higher_one_goes_on(field, prefect, endpoint, max_tokens):
    path = field("a61", {"model": "b60", "price": [3, 3]}, "c61", max_tokens=max_tokens)
    low = rolleval.pick(path, max_cost=0.001, precision=0.001)
    assert (low.complete, low.best, "too low" in low.stopped, low.dollars <= 0.001) == (False, [], True, True)
    capped = rolleval.pick(path, max_cost=0.25, precision=0.001)
    assert (capped.ending, len(capped.best), len({model.rows for model in capped.models})) == ("cap", 3, 1)
    assert 0.2 < capped.dollars <= 0.25
    more = rolleval.pick(path, max_cost=0.4, precision=0.001)
    assert (more.models[0].rows > capped.models[0].rows, 0.25 < more.dollars <= 0.4) == (True, True)
    assert all(len(rows) == len(set(rows)) for rows in field.asked.values())


def refusing(behaviour, model):
    """Put a gateway before one model, which refuses 40% of the rows whether or not the model would get them right."""

    def reply(call):
        if call.body["model"] == model and zlib.adler32(call.prompt.encode()) % 100 < 40:
            return error(400, "The prompt was filtered by the content management policy.", "content_filter")
        return behaviour(call)

    return reply


def test_a_perfect_model_wins_although_its_gateway_refuses_rows(field, cli, endpoint):
    endpoint.behaviour = refusing(endpoint.behaviour, "a100")
    result = cli("pick", field("a80", "a100"), "--json").json()
    assert result["best"] == ["a100"]
    assert result["models"][0]["acc"]["value"] == 1
    assert result["warnings"][0].startswith("a100: its endpoint refused or failed")


def test_a_pick_does_not_claim_a_precision_that_refused_rows_have_cost_it(field, cli, endpoint):
    usual = endpoint.behaviour

    def reply(call):
        # The two models are equally good, and differ on half of the rows, so the gap needs the most rows.
        is_right = zlib.crc32(f"{call.prompt} {call.body['model']}".encode()) % 7 < 4
        call.body["model"] = "x100" if is_right else "x0"
        return usual(call)

    endpoint.behaviour = refusing(reply, "a")
    path = field("a", "b")
    result = cli("pick", path, "--precision", 0.1, "--json").json()
    assert result["ending"] == "imprecise"
    assert sorted(result["best"]) == ["a", "b"]
    assert "not known to ±10 points" in " ".join(cli("pick", path, "--precision", 0.1).stdout.split())


def test_a_failing_model_is_not_taken_for_a_poor_one(field, prefect, cli, endpoint, store):
    path, usual = field("a70", "a20", max_retries=0), endpoint.behaviour
    endpoint.behaviour = lambda call: error(401, "Wrong key.") if call.body["model"] == "a70" else usual(call)
    done = cli("pick", path)
    assert (done.returncode, "a70: " in done.stderr, "Wrong key" in done.stderr) == (2, True, True)
    endpoint.behaviour = lambda call: error(500, "Down.") if call.body["model"] == "a70" else usual(call)
    done = cli("pick", path, "--json")
    assert (done.returncode, done.json()["best"], done.json()["stopped"].startswith("a70: ")) == (1, [], True)


def test_what_cannot_be_picked_is_refused_before_any_request(field, watch, prefect, cli, endpoint, tmp_path):
    withheld = write_mera(tmp_path, rows=mera_rows("rubin", outputs=""))
    for write, flags, words in (
        (lambda: field("a70"), [], "at least two models"),
        (lambda: field("a70", {"model": "a20", "protocol": "repaired"}), [], "their protocols differ"),
        (lambda: field("a70", {"model": "a20", "limit": 3}), [], "their rows differ"),
        (lambda: watch("a70", "a20"), ["--max-cost", 1], "that of a70 is unknown"),
        (lambda: watch("a70", "a20", **withheld | {"datasets": ["rubin"]}), [], "have no keys"),
    ):
        done = cli("pick", write(), *flags)
        assert (done.returncode, words in done.stderr, endpoint.requests) == (2, True, 0), done.stderr


def test_a_matrix_stands_for_each_combination(watch, endpoint):
    from rolleval.service.watch_file import read_watch

    matrix = {"model": ["a", {"model": "b", "max_tokens": 9}], "extra_body": {"reasoning_effort": ["low", "high"]}}
    named = {"model": "c", "name": "{model} at {temperature}", "matrix": {"temperature": [0, 0.5]}}
    models = read_watch(watch({"matrix": matrix}, named, {"matrix": {"model": ["d"]}}, extra_body={"top_p": 1})).models
    assert [model.name for model in models] == [
        *(f"{model} reasoning_effort={effort}" for model in "ab" for effort in ("low", "high")),
        *("c at 0", "c at 0.5", "d"),
    ]
    assert (models[3].config.extra_body, models[3].config.max_tokens) == ({"top_p": 1, "reasoning_effort": "high"}, 9)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"matrix": {"model": "a"}}, "matrix.model must be a list"),
        ({"matrix": ["a"]}, "must be a table of lists"),
        ({"model": "a", "matrix": {"temprature": [0]}}, "did you mean temperature"),
        ({"model": "a", "name": "{size}", "matrix": {"seed": [0]}}, "name has {size}"),
        ({"matrix": {"model": ["a"] * 40, "seed": [0] * 40}}, "1,600 combinations"),
    ],
)
def test_a_wrong_matrix_gets_one_message(watch, cli, table, words):
    done = cli("roll", watch(table), "--dry-run")
    assert (done.returncode, "model 1: " in done.stderr, words in done.stderr) == (2, True, True)


def test_a_roll_has_a_dry_run_and_one_cap(watch, cli, prefect, endpoint, store):
    path = watch("a", "b", "c", price=[1, 1], max_tokens=8)
    done = cli("roll", path, "--dry-run", "--json")
    assert [model["benchmarks"][FULL]["to_ask"] for model in done.json()["models"].values()] == [60, 60, 60]
    assert (endpoint.requests, (store / "runs").exists()) == (0, False)
    done = cli("roll", path, "--max-cost", 0.035, "--json")
    assert [model["status"] for model in done.json()["models"]] == ["failed", "failed", "failed"]
    assert all(model["asked"] > 10 for model in done.json()["models"])
    assert "The roll has reached its cap of $0.035" in done.json()["failures"][0]
    assert 0.025 < sum(run.dollars or 0 for run in rolleval.list_runs(store=store)) <= 0.035
    assert (
        cli("roll", watch("a", "b", "c", price=[1, 1], max_tokens=8, roll_max_cost=1)).returncode,
        endpoint.requests,
    ) == (0, 180)
    assert r"\begin{tabular}" in cli("leaderboard", path, "--format", "latex").stdout
    table = cli("leaderboard", "team", "--store", store, "--format", "csv")
    assert table.raw == (store / "leaderboards/team/leaderboard.csv").read_bytes()
    assert len(table.stdout.splitlines()) == 1 + 3
