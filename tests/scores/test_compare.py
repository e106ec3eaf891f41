import csv
from statistics import fmean, stdev

import pytest
from scipy.stats import binomtest
from statsmodels.stats.multitest import multipletests

import rolleval
from rolleval.analysis.standings import standings_of
from rolleval.runs.run import open_run
from rolleval.store.files import open_store
from testkit.endpoint import completion, error
from testkit.rows import write_rows
from tests.support import FULL, read_jsonl, samples_of, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(cli, store):
    return lambda *arguments: cli("compare", *(getattr(a, "run_id", a) for a in arguments), "--store", store)


def always(letter):
    return lambda _: completion(f"ANSWER: {letter}")


def test_differences_are_paired_on_the_shared_rows(evaluate, endpoint, compare, tmp_path):
    first = evaluate()
    endpoint.behaviour = always("A")
    second = evaluate(model="other", limit=15, temperature=0.5)
    before = {(sample["subset"], sample["row_id"]): sample["acc"] for sample in samples_of(first)}
    gains = {(s["subset"], s["row_id"]): s["acc"] - before[s["subset"], s["row_id"]] for s in samples_of(second)}
    gained, lost = (list(gains.values()).count(sign) for sign in (1, -1))
    found = compare(first, second, "--json", "--flipped", "flips.csv").json()
    overall = found["runs"][1]["differences"][FULL]
    assert (overall["rows"], overall["gained"], overall["lost"], overall["value"]) == (
        40,
        gained,
        lost,
        (gained - lost) / 40,
    )
    assert overall["p"] == pytest.approx(binomtest(gained, gained + lost).pvalue)
    groups = [group for dimension in overall["groups"].values() for group in dimension.values()]
    assert [g["p_holm"] for g in groups] == pytest.approx(multipletests([g["p"] for g in groups], method="holm")[1])
    with (tmp_path / "flips.csv").open(encoding="utf-8-sig") as file:
        flipped = {(row["subset"], int(row["row_id"])) for row in csv.DictReader(file)}
    assert flipped == {row for row, gain in gains.items() if gain}
    assert found["warnings"][0].endswith(f"left out: 20 of {FULL}.")
    assert found["warnings"][1].endswith("differs from the baseline in temperature.")


def test_a_report_has_the_p_values_of_compare(evaluate, endpoint, store):
    settings = {"datasets": [FULL, "sample"]}
    ids = [evaluate(**settings).run_id]
    for reply in ("No idea.", "ANSWER: A"):
        endpoint.behaviour = lambda _, reply=reply: completion(reply)
        ids.append(evaluate(**settings, model=reply).run_id)
    compared = rolleval.compare(*ids, store=store).runs
    corrected = []
    for table in standings_of([open_run(open_store(str(store)), run_id) for run_id in ids]):
        for change in table.changes:
            expected = compared[change.number].differences[table.benchmark]
            assert change.overall.p_holm == expected.p_holm
            for (dimension, value), difference in change.groups.items():
                assert difference == expected.groups[dimension][value]
                corrected.append(difference.p < difference.p_holm < 1)
    assert any(corrected)


def test_the_gate(evaluate, endpoint, compare):
    good = evaluate()
    endpoint.behaviour = lambda _: completion("No idea.")
    bad, drop = evaluate(model="bad"), good.benchmarks[FULL].metrics["acc"].value
    failed = compare(good, bad, "--fail-if-worse", 0.01)
    assert (failed.returncode, "Worse: " in failed.stdout, f"{bad.run_id} is worse" in failed.stderr) == (1, True, True)
    assert [
        compare(*arguments).returncode
        for arguments in ([good, bad, "--fail-if-worse", drop], [bad, good, "--fail-if-worse", 0], [good, bad])
    ] == [0] * 3
    assert "No clear difference: +0.0" in compare(good, good).stdout
    assert compare(good, "--fail-if-worse", 0).returncode == 2


def test_refusals_give_the_reason(evaluate, endpoint, compare, rows, tmp_path):
    def reason(*arguments):
        done = compare(*arguments)
        assert (done.returncode, done.stdout) == (2, "")
        return done.stderr

    first = evaluate(subsets=["2024b_*"])
    assert "protocols are standard v1 and repaired v1" in reason(first, evaluate(protocol="repaired"))
    assert "no row on which both have acc" in reason(first, evaluate(subsets=["2025a_*"]))
    assert "no row on which both have judge_score" in reason(first, first, "--metric", "judge_score")
    assert "cannot check sample_" in reason(evaluate(datasets=[FULL, "sample"]), first, "--fail-if-worse", 0.5)
    edited = []
    for level in ("rows", "subsets"):
        (tmp_path / "mine.toml").write_text(f'aggregation = "{level}"')
        edited.append(evaluate(protocol="mine.toml"))
    assert "another definition of mine v1, sent the very same prompts" in compare(*edited).stdout
    write_jsonl(rows / "2024b_cs_s.jsonl", read_jsonl(rows / "2024b_cs_s.jsonl")[1:])
    assert f"different revisions of {FULL} 2024b_cs_s" in reason(first, evaluate())
    endpoint.behaviour = lambda _: error(402, "Pay up.")
    assert "is incomplete" in reason(first, evaluate(model="unpaid"))


def test_trend_and_robustness(evaluate, compare, tmp_path):
    counts = {f"{release}_{domain}_s": 25 for release in ("2024b", "2025a") for domain in ("cs", "q_fin", "math")}
    result = evaluate(data={FULL: write_rows(tmp_path / "many", counts)})
    groups = result.benchmarks[FULL].groups
    private = {name: group.metrics["acc"].value for name, group in groups["domain"].items()}
    (tmp_path / "public.csv").write_text("Model;Domain;Score\nM;CS;80,5\nm;q-fin;60%\nother;math;10\n")
    found = compare(result, "--public", "public.csv", "--json").json()
    own = found["runs"][0]["robustness"][FULL]
    assert own["rs_i"] == pytest.approx(
        fmean(2 * (p - private[d]) / (p + private[d]) for d, p in {"cs": 0.805, "q_fin": 0.6}.items())
    )
    assert (own["rs_ii"], own["rs_ii_normalised"]) == pytest.approx(
        (s := stdev(private.values()), s / fmean(private.values()))
    )
    assert own["releases"] == {name: group.metrics["acc"].model_dump() for name, group in groups["release"].items()}
    assert "no score of m in math" in found["warnings"][0]
    assert "RS-II/mean" in compare(result, "--public", "public.csv").stdout
    (tmp_path / "public.csv").write_text("model,domain,score\nm,cs,72\nm,math,0.85\n")
    assert "line 3: '0.85' looks like a share" in compare(result, "--public", "public.csv").stderr
    (tmp_path / "public.csv").write_text("model,domain,score\nm,cs,high\n")
    assert "public.csv, line 2: the score 'high'" in compare(result, "--public", "public.csv").stderr
