import json
import shlex
import signal
from functools import reduce
from operator import getitem
from pathlib import Path

import httpx
import pytest

from rolleval.analysis import excerpts
from rolleval.report.html import page
from rolleval.runs.run import open_run
from rolleval.store.files import open_store
from testkit.endpoint import completion, error
from testkit.rows import write_rows
from tests.report.conftest import MARKUP, found
from tests.support import FULL, files_in, finish, samples_of, start, toml, write_jsonl

pytestmark = pytest.mark.slow


def check_figures(page, metrics):
    shown = page.eval_on_selector_all("[data-path]", "all => all.map(own => [own.dataset.path, own.textContent])")
    for path, text in shown:
        value = reduce(getitem, json.loads(path), metrics)
        assert text == (f"{value:,}" if isinstance(value, int) else f"{100 * value:.1f}"), path
    return {tuple(json.loads(path)) for path, _ in shown}


def metrics_of(result):
    return json.loads(Path(result.report).with_name("metrics.json").read_text())


def check_filters(page, result):
    samples = samples_of(result)
    assert found(page) == 60
    page.get_by_role("button", name="Next").press("Enter")
    assert found(page) == 60
    assert page.inner_text("#found") == "21–40 of 60"
    assert found(page, outcome="wrong") == sum(not sample["acc"] for sample in samples)
    assert found(page, outcome="right", subset=f"{FULL}/2025a_cs_p") == 19
    assert found(page, outcome="", subset=f"{FULL}/", status="unparsed") == 3
    assert found(page, status="", search="[2024B_cs_s 1") == 11
    assert found(page, search="no such words") == 0
    assert found(page, search="думаю") == 3
    page.locator("#rows summary").first.press("Enter")
    page.wait_for_selector("#rows mark")
    assert page.locator("#rows pre").all_text_contents() == [
        samples[3]["prompt"],
        "ДУМАЮ вслух",
        MARKUP.replace("\u202e", "\\u202e"),
    ]
    assert page.locator("img").count() == 0


def check_side_by_side(page):
    page.locator("[name=run]").select_option(label="twin")
    page.locator("[name=versus]").select_option(label="good")
    assert found(page, search="") == 2
    assert (found(page, outcome="right"), found(page, outcome="wrong", search="cs_p 12")) == (0, 1)
    page.locator("#rows summary").first.click()
    page.wait_for_selector(".sides")
    assert page.locator(".sides b").all_text_contents() == ["twin", "good"]
    assert len(set(page.locator(".sides pre").all_text_contents())) == 2


def test_a_runs_own_report_has_its_figures_and_its_samples(evaluate, models, visit):
    result = evaluate(model=f"good {MARKUP}", price="1,2")
    page = visit(result.report)
    paths = check_figures(page, metrics_of(result))
    for ending in (("ceiling",), ("unparsed",), ("groups", "subset", "2024b_q_fin_c", "metrics", "acc", "low")):
        assert ("benchmarks", FULL, *ending) in paths
    assert page.inner_text("h1").startswith("good </script><img")
    assert page.get_by_role("img").count() == 5
    check_filters(page, result)
    page.get_by_title("2024b_q_fin_c: 10 rows").press("Enter")
    assert found(page) == 1


def test_light_dark_and_narrow_with_a_judge(evaluate, endpoint, visit):
    endpoint.behaviour = lambda call: completion("Верно. SCORE: 1") if call.body["model"] == "judge" else None
    result = evaluate(datasets="sample", data={}, judge_model="judge", judge_api_url=endpoint.url)
    page = visit(result.report, viewport={"width": 340, "height": 700}, color_scheme="dark")
    paths = check_figures(page, metrics_of(result))
    for dimension, value in (("type", "Proverb"), ("year", "Unknown")):
        for metric in ("acc", "exact_match", "judge_score"):
            assert ("benchmarks", "sample_rubin", "groups", dimension, value, "metrics", metric, "value") in paths
    assert {"By task type", "By instruction"} <= set(page.locator("h3").all_text_contents())
    assert found(page, search="верно. score") == 12
    page.locator("#rows summary").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    ink = "getComputedStyle(document.querySelector('svg text')).fill"
    dark = page.evaluate(ink)
    page.get_by_role("button", name="Light or dark").press("Enter")
    assert (dark, page.evaluate(ink)) == ("rgb(230, 233, 237)", "rgb(27, 31, 36)")


def test_several_runs_show_ties_differences_and_rows_side_by_side(evaluate, models, cli, store, visit, tmp_path):
    results = [evaluate(model=name, price=f"{n},1") for n, name in enumerate(["good", "twin", f"_poor {MARKUP}"], 1)]
    results.append(evaluate(model="good", protocol="repaired", limit=2))
    ids = [result.run_id for result in results]
    assert cli("report", *ids[:3], "--store", store).stdout == f"Wrote {tmp_path}/rolleval-report.html\n"
    page = visit(tmp_path / "rolleval-report.html")
    assert check_figures(page, [metrics_of(result) for result in results])
    assert page.locator(".rank").all_text_contents() == ["1–2", "1–2", "3"]
    compared = cli("compare", *ids[:3], "--store", store, "--json").json()["runs"][2]["differences"][FULL]
    cloze = compared["groups"]["task"]["c"]
    row = page.locator(".change").last.locator("tr", has_text="task cloze").locator("td").all_text_contents()
    assert row[:3] == [f"-90.0 [{100 * cloze['low']:+.1f}, {100 * cloze['high']:+.1f}]", "0", "9"]
    assert "_poor </script…><!-- $\\frac{a}{b}$" in page.get_by_label("Accuracy against cost").text_content()
    check_side_by_side(page)
    cli("report", ids[0], ids[3], "--store", store)
    page = visit(tmp_path / "rolleval-report.html")
    assert page.locator(".rank").all_text_contents() == ["–", "–"]
    assert "their protocols are standard v1 and repaired v1" in page.inner_text("#scores")


@pytest.mark.parametrize("s3_endpoint", ["seaweedfs"], indirect=True)
def test_the_viewer_answers_alike_from_s3_and_only_reads(evaluate, models, bucket, visit):
    results = [evaluate(model=name, store=bucket) for name in ("good", "twin")]
    before = open_store(bucket).walk()
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as for a script's background job
    viewer = start("view", "--store", bucket, "--port", 0, env={"PREFECT_SERVER_API_AUTH_STRING": "me:secret"})
    signal.signal(signal.SIGINT, usual)
    try:
        address = viewer.stdout.readline().split()[3]
        page = visit(address)
        page.get_by_role("link", name="good").click()
        assert check_figures(page, results[0].model_dump())
        check_filters(page, results[0])
        page.goto(address)
        for box in page.get_by_role("checkbox").all():
            box.check()
        page.get_by_role("button", name="Compare").click()
        page.wait_for_url(lambda url: "/report?" in url)
        check_side_by_side(page)
        for path in ("report?run=nothing", "report", "report?leaderboard=..", "samples?of=x", "samples?offset=-1"):
            assert httpx.get(address + path, auth=("me", "secret")).status_code == 400, path
        assert httpx.post(address, auth=("me", "secret")).status_code == 405
        assert httpx.get(address, headers={"Host": "rebound.test"}).status_code == 401
    finally:
        viewer.send_signal(signal.SIGINT)
        assert finish(viewer).returncode == 0
    assert open_store(bucket).walk() == before


def test_a_large_run_embeds_every_kind_of_row_within_the_size(evaluate, endpoint, tmp_path, store, monkeypatch):
    folder = write_rows(tmp_path / "many", {"2025a_cs_p": 2100, "2025a_econ_s": 40})
    endpoint.behaviour = lambda call: completion("<" * 20_000 + "end", "length") if "p 2050]" in call.prompt else None
    result = evaluate(data={FULL: folder})
    assert "1,000 of 2,140 samples: equally many from each subset" in Path(result.report).read_text()
    monkeypatch.setattr(excerpts, "MOST_ROWS", 41)
    runs = [open_run(open_store(str(store)), "latest")]
    drawn = excerpts.Excerpts(runs, [])
    rows = page.embedded_rows(runs, drawn)
    kinds = [(row["subset"], row["sides"][0]["status"], row["sides"][0]["acc"]) for row in rows]
    rare, *others = sorted(map(kinds.count, set(kinds)))
    assert (len(rows), rare, len(others), others[0] >= 8) == (41, 1, 4, True)
    (cut,) = (row["sides"][0]["reply"] for row in rows if row["row_id"] == 2050)
    assert ("14,003 characters left out" in cut, cut.endswith("end")) == (True, True)
    assert 30_000 < len(page.for_script(page.embedded_rows(runs, drawn, 60_000))) <= 60_000


@pytest.mark.parametrize(
    ("label", "letters"),
    [("{}) ", "ABCD"), ("({}) ", "abcd"), ("{}. ", "АБВГ"), ("**{}** ", "ABCD"), ("**Selection {}** ", "1234")],
)
def test_the_cut_shortens_a_passage_and_leaves_every_option(label, letters):
    options = "\n".join(label.format(letter) + "words\n" * 900 for letter in letters)
    sample = dict.fromkeys(excerpts.SHOWN) | {"prompt": f"{'passage ' * 2000}\n{options}"}
    prompt = page.side_of(sample, page.MOST_CHARS)["prompt"]
    assert prompt.endswith(options)
    assert "10,001 characters left out" in prompt


def test_a_prompt_whose_options_cannot_be_found_is_not_cut():
    prompt = f"{'passage ' * 900} Is it yes or no? {'passage ' * 900}\nA. Smith"
    assert page.side_of(dict.fromkeys(excerpts.SHOWN) | {"prompt": prompt}, page.MOST_CHARS)["prompt"] == prompt


def test_own_sets_keep_their_names_and_long_names_stay_apart(evaluate, cli, store, tmp_path, visit):
    ids = []
    for size, groups in (("8B", {"task": "s", "release": "v1"}), ("70B", {"task": "s"})):
        rows = [{"question": f"Q{n}?", "choices": ["x", "y"], "answer": "A", **groups} for n in range(9)]
        data = {"mine": write_jsonl(tmp_path / f"{size}.jsonl", rows)}
        ids.append(evaluate(model=f"meta-llama/Meta-Llama-3.1-{size}-Instruct", datasets="mine", data=data, repeats=2))
    assert "sequencing" not in visit(ids[0].report).inner_text("main")
    assert cli("report", *(result.run_id for result in ids), "--store", store).returncode == 0
    page = visit(tmp_path / "rolleval-report.html")
    assert {"…8B-Instruct", "…70B-Instruct"} <= set(page.locator("svg text").all_text_contents())
    assert all(words in page.inner_text("#scores") for words in ("mine: ", "2 repeats"))


def test_the_command_in_a_report_gives_the_same_run(evaluate, cli, visit, endpoint):
    first = evaluate(limit=4, extra_body={"top_p": 0.5}, system_prompt="-be 'brief'", rotate=True, price="1,2")
    asked = endpoint.requests
    command = visit(first.report).inner_text(".command")
    again = cli(*shlex.split(command)[1:], "--json").json()
    assert (again["benchmarks"], endpoint.requests) == (metrics_of(first)["benchmarks"], asked)


def test_an_incomplete_run_says_so_and_is_not_ranked(evaluate, endpoint, cli, store):
    whole = evaluate()
    endpoint.behaviour = lambda call: error(500, "Down.") if "s 1]" in call.prompt else None
    broken = evaluate(model="n", max_retries=0)
    assert "These results are incomplete.</b> The run has stopped" in Path(broken.report).read_text()
    page = cli("report", whole.run_id, broken.run_id, "--store", store, "--output", "-").stdout
    assert ('rank">1<' in page, 'rank">–<' in page) == (True, True)
    before = files_in(store)
    for arguments in (["report", "1999"], ["report", "--output", "/proc/none/x"], ["view", "--port", "-1"]):
        assert cli(*arguments, "--store", store).returncode == 2
    assert files_in(store) == before


def test_a_roll_keeps_the_leaderboards_report_current(cli, prefect, models, endpoint, rows, store, tmp_path):
    settings = {"store": store, "datasets": [FULL], "data": {FULL: rows}, "settle": "0s", "api_url": endpoint.url}
    for listed in (["poor"], ["poor", "good"]):
        (tmp_path / "team.toml").write_text(toml(settings | {"models": [{"model": name} for name in listed]}))
        assert cli("roll", "team.toml").returncode == 0
    page = (store / "leaderboards" / "team" / "leaderboard.html").read_text()
    assert ("<h1>Leaderboard team</h1>" in page, "baseline, <b>good</b>" in page) == (True, True)
