from pathlib import Path

import pytest
from statsmodels.api import OLS
from statsmodels.stats.proportion import confint_proportions_2indep

from rolleval.scoring.statistics import Z, gap_between, share
from testkit.endpoint import completion
from testkit.papers import papers
from tests.support import FULL, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

HOME_BUILT = "arxivrollbench_homebuilt"


@pytest.fixture
def mixed(build, rows, tmp_path, endpoint):
    """The published rows, beside a snapshot of which the model knows whole papers: most of September's, few later."""
    build(write_jsonl(tmp_path / "papers.jsonl", papers(72)), rows / "own", per_paper=2)
    known = {}
    for row in (row for path in (rows / "own").glob("*.jsonl") for row in read_jsonl(path)):
        key = row["label"] if len(row["label"]) == 1 else "ABCD"[int(row["label"][-1]) - 1]
        is_seen = (int(row["paper"][-5:]) % 4 > 0) == row["date"].startswith("2026-09")
        known[next(iter(row.values()))] = key if is_seen else "B" if key == "A" else "A"

    def reply(call):
        letter = next((known[own] for own in call.prompt.replace("Context:\n", "").split("\n\n") if own in known), "A")
        return completion(f"ANSWER: {letter if call.body['model'] == 'm' else 'none'}")

    endpoint.behaviour = reply
    return rows


def test_home_built_rows_stand_apart_with_intervals_by_paper(evaluate, mixed, cli, store):
    result = evaluate(cutoff="2026-09")
    published, own = result.benchmarks.values()
    assert (list(result.benchmarks), published.rows, published.papers, own.papers) == ([FULL, HOME_BUILT], 60, None, 72)
    assert ("Home-built" in own.title, any("home-built" in warning for warning in result.warnings)) == (True, True)
    table = result.samples().to_pandas().query("benchmark == @HOME_BUILT")
    clusters = table["groups"].str.extract(r'"paper":"(.*?)"')[0].factorize()[0]
    error = OLS(table["acc"].to_numpy(), [1] * len(table)).fit(cov_type="cluster", cov_kwds={"groups": clusters}).bse[0]
    acc, naive = own.metrics["acc"], share(table["acc"].sum(), len(table))
    assert (acc.high - acc.low) / 2 == pytest.approx(Z * error, rel=0.05)
    assert acc.high - acc.low > 2 * (naive.high - naive.low)
    assert list(own.groups["month"]) == ["2026-09", "2026-10", "2026-11"]
    assert not {"paper", "date"} & set(own.groups)

    gap = own.cutoff_gap
    assert (str(gap.cutoff), gap.value, 0.2 < gap.low < 0.35) == ("2026-09-30", pytest.approx(0.5, abs=0.03), True)
    page = Path(result.report).read_text()
    assert all(
        words in page for words in ("Accuracy by month of submission", "papers that it may have seen", "--cutoff")
    )
    other = evaluate(model="silent")
    lost = cli("compare", result.run_id, other.run_id, "--store", store, "--json").json()["runs"][1]["differences"]
    assert lost[HOME_BUILT]["high"] - lost[HOME_BUILT]["low"] == pytest.approx(2 * Z * error, rel=0.05)
    assert "By month of submission" in cli("report", result.run_id, "latest", "--store", store, "--output=-").stdout

    assert (
        "2026-10-14, less later ones"
        in cli("rescore", result.run_id, "--cutoff", "2026-10-14", "--store", store).stdout
    )
    assert "known to be from after it" in cli("rescore", "latest", "--cutoff", "2027-01", "--store", store).stdout


@pytest.mark.parametrize(("first", "second"), [((56, 70), (48, 80)), ((0, 10), (0, 20)), ((10, 10), (1, 30))])
def test_the_gaps_interval_is_newcombes(first, second):
    gap = gap_between(share(*first), share(*second))
    assert (gap.low, gap.high) == pytest.approx(confint_proportions_2indep(*first, *second, method="newcomb"))


def test_published_rows_cannot_pass_for_home_built_or_mix_with_them(cli, flags, rows, build, tmp_path):
    done = cli("run", *flags[:4], "--datasets", HOME_BUILT, "--data", f"{HOME_BUILT}={rows}")
    assert (done.returncode, "the field paper is missing" in done.stderr) == (2, True)
    build(write_jsonl(tmp_path / "papers.jsonl", papers(1)), "own")
    write_jsonl(path := rows / "2025a_cs_p.jsonl", [*read_jsonl(path), *read_jsonl("own/2026b_cs_p.jsonl")])
    assert "line 21: home-built and published rows must not be in one subset" in cli("run", *flags).stderr
