"""`rolleval contamination`, from a stand-in model with planted leaks of each kind to the printed advice."""

import json
import random
import re
import shlex
import tarfile

import pytest

import rolleval
from rolleval.cli.app import app
from rolleval.store.runs import PRUNED_FILE
from testkit.endpoint import completion, error
from testkit.rows import generate
from tests.support import FULL, ROOT

RELEASES = ("2024b", "2025a", "2026a")
TAG = re.compile(r"\[(\w+) (\d+)\]")
OPTION = re.compile(r"^([A-D])\) (.*)$", re.M)


def write_jsonl(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Models:
    """Stand-in models that know some rows and guess A on the others. What else they do is in their names.

    `keys:TEXT` has seen the keyed letters of the subsets with TEXT in their names, and `text:TEXT` their right options.
    """

    def __init__(self):
        self.rows = {}

    def write(self, folder, counts):
        for subset, count in counts.items():
            rows = [self._short(subset, number, row) for number, row in enumerate(generate(subset, count))]
            write_jsonl(folder / f"{subset}.jsonl", rows)
        return folder

    def write_own(self, path, count):
        rows = []
        for number in range(count):
            # Half of the keys are A, which the models prefer.
            key = random.Random(number).choice("AAABCD")
            options = {letter: f"option {letter.lower()}{number}" for letter in "ABCD"}
            self.rows["own", number] = (key, options[key])
            rows.append({"id": number, "question": f"[own {number}] Which?", **options, "answer": key})
        return write_jsonl(path, rows)

    def _short(self, subset, number, row):
        key = row["label"] if subset.endswith("p") else "ABCD"[int(row["label"][-1]) - 1]
        if subset.endswith("c"):
            other = random.Random(f"{subset} {number}").choice([letter for letter in "ABCD" if letter != key])
            row |= {letter: row[key] for letter in "ABCD" if letter != other}
            row["text_with_holes"] = f"[{subset} {number}] " + "word <|MaskedSetence|> " * 3
        else:
            row |= {"context": f"[{subset} {number}]", **{letter: f"passage {letter}{number}" for letter in "ABCD"}}
        self.rows[subset, number] = (key, row[key])
        return row

    def __call__(self, call):
        model = call.body["model"]
        tag = TAG.search(call.prompt)
        letter = self._letter(model, tag[1], int(tag[2]), call.prompt) if tag else "A"
        return completion(f"ANSWER: {letter}", prompt=call.prompt)

    def _letter(self, model, subset, number, prompt):
        key, truth = self.rows[subset, number]
        kind, _, leaked = model.partition(":")
        if kind == "keys" and leaked in subset:
            return key
        skill = 0 if model == "guesser" else {"2024b": 0.5, "2025a": 0.45}.get(subset[:5], 0.4)
        knows = random.Random(f"{model} {subset} {number}").random() < skill or (kind == "text" and leaked in subset)
        return next((letter for letter, text in OPTION.findall(prompt) if knows and text == truth), "A")


@pytest.fixture
def models(endpoint):
    endpoint.behaviour = Models()
    return endpoint.behaviour


@pytest.fixture
def rows(models, tmp_path):
    return models.write(tmp_path / "my rows", {f"{release}_cs_{task}": 120 for release in RELEASES for task in "cp"})


@pytest.fixture
def store(tmp_path):
    return tmp_path / "my store"


@pytest.fixture
def examine(store):
    def examine(run, name=FULL, **options):
        return rolleval.contamination(run.run_id, store=store, **options).benchmarks[name]

    return examine


@pytest.fixture
def follow(cli, endpoint):
    """Run the commands of some advice, and return the last one's JSON."""

    def follow(advice, other_model="honest"):
        before = endpoint.requests
        for command in (advice.command, *advice.then):
            done = cli(*shlex.split(command.replace("OTHER_MODEL", other_model))[1:], "--json")
            assert done.returncode == 0, done.stderr
        assert endpoint.requests - before <= advice.requests
        return done.json()

    return follow


def flagged(findings):
    return [finding.release for finding in findings if finding.is_flagged]


def advice_on(test, found):
    return next(not_run for not_run in found.not_run if not_run.test == test)


def test_leaked_keys_are_found_in_their_release_without_a_request(evaluate, cli, store, endpoint, examine):
    run = evaluate(model="keys:2024b")
    requests = endpoint.requests
    found = examine(run)
    assert flagged(found.memorised_keys) == ["2024b"]
    assert found.memorised_keys[0].leaked_share.value == pytest.approx(1)
    assert found.memorised_keys == run.benchmarks[FULL].memorised_keys
    assert found.clean.releases == ["2025a", "2026a"]
    by_release = run.benchmarks[FULL].groups["release"]
    accs = [by_release[release].metrics["acc"].value for release in found.clean.releases]
    assert found.clean.acc.value == pytest.approx(sum(accs) / 2)
    assert cli("contamination", "latest", "--store", store, "--json").json()["verdict"] == "contaminated"
    shown = cli("contamination", "latest", "--store", store).stdout
    assert "contaminated on 2024b." in shown
    assert shown.endswith("Verdict: contaminated.\n")
    assert endpoint.requests == requests


def test_an_honest_model_passes_all_three_tests_within_one_budget(evaluate, examine):
    reference = evaluate(model="other")
    found = examine(evaluate(model="honest", rotate=True), reference=reference.run_id)
    findings = [*found.memorised_keys, *found.release_gaps, *found.option_order]
    assert found.verdict == "no evidence"
    assert len(findings) == 8
    assert sum(finding.level for finding in findings) == pytest.approx(0.01)
    assert found.clean.acc == found.acc


def test_a_model_that_knows_old_rows_is_suspected_beside_a_fit_reference(evaluate, examine, follow):
    run = evaluate(model="text:2024b")
    alone = examine(run)
    assert alone.verdict == "no evidence"
    assert follow(advice_on("release_gaps", alone))["verdict"] == "suspected"

    stored = advice_on("release_gaps", examine(run))
    assert stored.requests == 0
    assert follow(stored)["verdict"] == "suspected"

    found = examine(run, reference="honest")
    assert flagged(found.release_gaps) == ["2024b"]
    # Prediction rows rise from 62% to 100%, and cloze rows by about 4 points.
    assert 0 < found.release_gaps[0].inflation.low < 0.21 < found.release_gaps[0].inflation.high
    assert found.clean.releases == ["2025a", "2026a"]

    by_cutoff = examine(run, reference="honest", cutoff="2024-12").release_gaps
    assert [(gap.release, gap.against) for gap in by_cutoff] == [("2024b", ["2025a", "2026a"])]
    assert examine(run, reference="honest", cutoff="2023-01").release_gaps == []
    assert flagged(examine(run, reference="honest", cutoff="2030-01").release_gaps) == ["2024b"]


def test_an_unfit_reference_accuses_nobody(evaluate, examine, store):
    run = evaluate(model="honest")
    leaked = evaluate(model="keys:2026a")
    found = rolleval.contamination(run.run_id, reference=leaked.run_id, store=store)
    assert found.verdict == "no evidence"
    assert [gap.against for gap in found.benchmarks[FULL].release_gaps] == [["2025a"]]
    assert "contaminated on 2026a" in found.warnings[0]
    guesser = evaluate(model="guesser")
    assert "no better than chance" in advice_on("release_gaps", examine(run, reference=guesser.run_id)).reason
    again = evaluate(model="honest", limit=100)
    assert "same model" in advice_on("release_gaps", examine(run, reference=again.run_id)).reason
    assert "OTHER_MODEL" in advice_on("release_gaps", examine(run)).command


@pytest.mark.parametrize(("model", "verdict"), [("keys:own", "contaminated"), ("honest", "no evidence")])
def test_an_own_set_is_tested_by_its_order(evaluate, examine, follow, models, tmp_path, model, verdict):
    path = models.write_own(tmp_path / "own" / "own.jsonl", 100)
    found = examine(evaluate(model=model, datasets=["own"], data={"own": path}, price=(1, 2)), "own")
    assert found.verdict == "not testable"
    advice = advice_on("option_order", found)
    assert advice.rows == 100
    assert advice.requests == 300
    tested = follow(advice)["benchmarks"]["own"]
    assert tested["verdict"] == verdict
    # The keys lean to the favourite letter, so even the honest model is far better in the published order.
    assert tested["option_order"][0]["published"] - tested["option_order"][0]["rotated"] > 0.1
    assert (tested["clean"] is None) == (verdict == "contaminated")
    assert advice.dollars == pytest.approx(rolleval.load("latest", store=tmp_path / "my store").dollars, rel=0.4)


@pytest.mark.parametrize(
    "changes", [{"protocol": "repaired"}, {"protocol": "evalscope"}, {"subsets": ["*_p"]}, {"limit": 2}], ids=str
)
def test_the_advice_for_a_run_without_enough_marked_rows_works(evaluate, examine, follow, changes):
    found = examine(evaluate(model="keys:2025a", **changes))
    assert found.verdict == "not testable"
    assert found.clean is None
    assert follow(advice_on("memorised_keys", found))["verdict"] == "contaminated"


def test_the_advice_for_one_release_leads_to_all(evaluate, examine, follow):
    advice = advice_on("release_gaps", examine(evaluate(model="honest", subsets=["2024b_*"])))
    assert follow(advice)["benchmarks"][FULL]["clean"]["releases"] == list(RELEASES)


def test_a_row_counts_once_however_often_it_is_asked(evaluate, examine, rows):
    plain = examine(evaluate(model="honest", subsets=["2024b_*"]))
    for task in "cp":
        (rows / f"2024b_math_{task}.jsonl").write_bytes((rows / f"2024b_cs_{task}.jsonl").read_bytes())
    often = examine(evaluate(model="honest", subsets=["2024b_*"], rotate=True, repeats=2, temperature=1))
    assert often.memorised_keys == plain.memorised_keys
    assert often.option_order[0].rows == 240


def test_keys_that_were_corrected_to_a_models_answers_do_not_accuse_it(evaluate, examine, store, tmp_path):
    run = evaluate(model="guesser", subsets=["2024b_*"], rotate=True)
    before = examine(run)
    keys = [{"id": f"2024b_cs_{task}/{number}", "key": "A"} for task in "cp" for number in range(120)]
    rolleval.rescore(run.run_id, store=store, keys=[write_jsonl(tmp_path / "keys" / "keys.jsonl", keys)])
    after = examine(run)
    assert after.memorised_keys == before.memorised_keys
    assert after.option_order == before.option_order


def test_a_sample_with_shots_is_tested_and_gets_a_reference_on_the_same_rows(evaluate, examine, follow):
    run = evaluate(model="keys:2024b", precision=0.05, seed=3)
    found = examine(run)
    assert flagged(found.memorised_keys) == ["2024b"]
    gaps = follow(advice_on("release_gaps", found))["benchmarks"][FULL]["release_gaps"]
    assert gaps[0]["rows"] > 0.8 * run.benchmarks[FULL].groups["release"]["2024b"].rows
    assert examine(evaluate(model="honest", shots=2, subsets=["*_c"])).verdict == "no evidence"


def test_an_incomplete_run_is_tested_on_what_it_has(evaluate, models, endpoint, store):
    endpoint.behaviour = lambda call: error(500, "No.") if " 7]" in call.prompt else models(call)
    run = evaluate(model="keys:2024b", max_retries=0)
    found = rolleval.contamination(run.run_id, store=store)
    assert found.verdict == "contaminated"
    assert found.benchmarks[FULL].memorised_keys[0].rows == 119
    assert found.benchmarks[FULL].clean is None
    assert "is incomplete" in found.warnings[0]


def test_the_sample_and_bad_input(evaluate, cli, store):
    evaluate(datasets=["sample"], data={})
    assert cli("contamination", "latest", "--store", store).stdout.endswith("Verdict: not testable.\n")
    for flags, words in [
        (["--cutoff", "spring"], "--cutoff must be a day"),
        (["--reference", "latest"], "another model"),
        (["--reference", "nobody"], "no run 'nobody'"),
        (["--reference", ""], "is empty"),
    ]:
        done = cli("contamination", "latest", "--store", store, *flags)
        assert done.returncode == 2
        assert words in done.stderr


@pytest.mark.parametrize(
    "archive", sorted(ROOT.glob("tests/released/*/store.tar.xz")), ids=lambda path: path.parent.name
)
def test_every_scored_run_of_an_earlier_release_is_tested(archive, tmp_path):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    store = tmp_path / "store"
    complete = rolleval.list_runs(store=store, states=["complete"])
    pruned = {path.relative_to(store).parts[1] for path in store.glob(f"runs/*/scores/*/{PRUNED_FILE}")}
    found = [rolleval.contamination(run.run_id, store=store) for run in complete if run.run_id not in pruned]
    assert {one.verdict for one in found} <= {"no evidence", "not testable"}
    benchmarks = [benchmark for one in found for benchmark in one.benchmarks.values()]
    assert any(benchmark.option_order for benchmark in benchmarks)
    for command in filter(None, (not_run.command for benchmark in benchmarks for not_run in benchmark.not_run)):
        app.parse_args(shlex.split(command)[1:], exit_on_error=False)


def test_a_models_name_stands_for_all_the_runs_that_a_card_has_made_of_it(models, rows, endpoint, store, tmp_path, cli):
    own = models.write_own(tmp_path / "own.jsonl", 40)
    tables = {FULL: {"data": rows}, "own": {"data": own, "shots": 1}}
    card = rolleval.run(model=["keys:2024b", "honest"], api_url=endpoint.url, benchmarks=tables, store=store)
    found = rolleval.contamination("keys:2024b", reference="honest", store=store)
    assert found.verdict == "contaminated"
    assert [benchmark.run_id for benchmark in found.benchmarks.values()] == [run.run_id for run in card.runs[:2]]
    assert found.reference == card.runs[2].run_id
    assert found.benchmarks[FULL].release_gaps
    assert " and 1 more" in cli("contamination", "keys:2024b", "--store", store).stdout
    assert list(rolleval.audit("keys:2024b", "honest", store=store).benchmarks) == [FULL, "own"]
