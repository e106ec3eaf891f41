"""The list of runs, a run's progress, and the state that the URL holds."""

import json
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

from rolleval.processes.logins import Login
from rolleval.report.viewer import pages
from rolleval.report.viewer.pages import Viewer
from rolleval.report.viewer.server import entry_link, viewer_server
from testkit.endpoint import completion
from testkit.firefox import firefox
from testkit.rows import generate, write_rows
from tests.report.conftest import found
from tests.support import FULL, finish, missing_program, samples_of, start, toml, wait_until, write_jsonl

pytestmark = pytest.mark.slow

LOGIN = ("me", "secret")
CREDENTIALS = {"username": LOGIN[0], "password": LOGIN[1]}

expect.set_options(timeout=30_000)


def follow_every_link(page):
    """Return the number of samples behind each link to some."""
    found(page)
    counts = {}
    for link in page.eval_on_selector_all("main a[href^='#samples?']", "all => all.map(own => own.hash)"):
        page.evaluate("hash => new Promise(go => { addEventListener('hashchange', go); location.hash = hash })", link)
        counts[link] = found(page)
        page.evaluate("new Promise(go => { addEventListener('hashchange', go); location.hash = '' })")
    return counts


@pytest.fixture(params=["chromium", "firefox"])
def tab(request, viewer):
    link = entry_link(viewer, ":".join(LOGIN))
    if request.param == "chromium":
        page = request.getfixturevalue("browser").new_page()
        page.goto(link)
        yield page
    else:
        with firefox(shutil.which("firefox-esr") or missing_program("Firefox")) as tab:
            tab.goto(link)
            yield tab


SHOWN = """document.querySelector("#rows[aria-busy=false]") && !window.isLeaving && [
    [...document.querySelectorAll("#filters [name]")].map((own) => own.value),
    document.querySelector("#found").innerText,
    [...document.querySelectorAll("#rows > *")].map((own) => [own.open, own.firstChild.innerText]),
]"""


def test_a_link_a_reload_and_back_show_the_same_samples(evaluate, models, cli, store, viewer, tab, tmp_path):
    def attempt(expression):
        with suppress(RuntimeError, PlaywrightError):  # A page that is being left answers with an error.
            return tab.evaluate(expression)

    def after(step, expected=None):
        if step.startswith("history."):
            # The page notes the reader's position a moment after each change, and no reader is quicker than that.
            time.sleep(1)
        tab.evaluate(f"void ({step})")
        return wait_until(lambda: (shown := attempt(SHOWN)) and expected in (None, shown) and shown, 60)

    def choose(name, value):
        field = f'document.querySelector("[name={name}]")'
        return after(f'{field}.value = "{value}", {field}.dispatchEvent(new Event("input", {{bubbles: true}}))')

    good, poor = (evaluate(model=name).run_id for name in ("good", "poor"))
    cli("report", good, poor, "--store", store)
    for address in (f"{viewer}report?run={good}&run={poor}", (tmp_path / "rolleval-report.html").as_uri()):
        tab.goto(address)
        first = after("0")
        assert all(words in first[2][0][1] for words in ("good: right", "release: 2024b", "task: sequencing"))
        of_poor = choose("run", poor)
        choose("outcome", "wrong"), choose("search", "ANSWER")
        after('document.querySelector("#next").click()')
        last = after('document.querySelectorAll("#rows summary")[1].click()')
        link = wait_until(lambda: "&open=" in (now := tab.evaluate("location.href")) and now)
        assert (last[1].startswith("21–"), last[2][1][0], "poor: wrong" in last[2][1][1]) == (True, True, True)
        after("window.isLeaving = true, location.reload()", last)
        after("history.go(-3)", of_poor)
        tab.goto(viewer if address.startswith("http") else tmp_path.as_uri())
        after("history.back()", of_poor)
        after("history.back()", first)
        tab.goto("about:blank")
        tab.goto(link)
        after("0", last)


def test_every_group_leads_to_its_wrong_answers_and_no_link_to_none(evaluate, models, cli, store, viewer, visit):
    good, twin, other = evaluate(model="good"), evaluate(model="twin"), evaluate(model="good", limit=2)
    for address in (twin.report, f"{viewer}report?run={twin.run_id}"):
        counts = follow_every_link(visit(address))
        prefix = f"#samples?outcome=wrong&subset={FULL}%2F"
        groups = ("&dimension=domain&value=cs", "&dimension=task&value=c", "&dimension=release&value=2025a", "")
        assert [counts[prefix + group] for group in groups] == [4, 1, 2, 5]
        assert min(counts.values()) > 0
    page = visit(other.report)
    assert not [link for link in follow_every_link(page) if "wrong" in link]
    assert "limited to the first 2 rows of each subset" in page.inner_text(".scores .main")
    counts = follow_every_link(visit(f"{viewer}report?run={good.run_id}&run={twin.run_id}&run={other.run_id}"))
    assert set(counts.values()) == {1, 2}


def test_runs_on_other_rows_are_not_comparable(evaluate, endpoint, tmp_path, viewer, visit):
    ids = []
    for model, last in (("a", "Кто?"), ("b", "Что?")):
        endpoint.behaviour = lambda call: completion(f"ANSWER: {call.body['model'].upper()}")
        questions = [*(f"Берёза {n}?" for n in range(8)), last]
        rows = [{"question": text, "choices": ["x", "y"], "answer": "A", "kind": "tree"} for text in questions]
        del rows[0]["kind"]
        data = {"mine": write_jsonl(tmp_path / f"{model}.jsonl", rows)}
        ids.append((result := evaluate(model=model, datasets="mine", data=data)).run_id)
    page = visit(f"{viewer}report?run={ids[0]}&run={ids[1]}")
    assert page.locator(".rank").all_text_contents() == ["–", "–"]
    assert "tied" not in " ".join(page.locator(".placing").all_text_contents())
    expect(page.locator("body")).to_contain_text("nor ranked: they have different revisions")
    for page in (visit(result.report), visit(f"{viewer}report?run={ids[1]}")):
        assert (found(page, search="береза"), found(page, search="БЕРЁЗА 1"), found(page, search="б.р")) == (8, 1, 0)
        assert sorted(follow_every_link(page).values()) == [1, 8, 9, 9]
        assert found(page, search="береза") == 8
        page.locator("#rows summary").first.click()
        expect(page.locator("#rows mark")).to_have_text("Берёза")


def test_a_search_goes_on_where_it_left_off_and_copies_nothing(evaluate, tmp_path, viewer, monkeypatch):
    subsets = {f"2025a_{domain}_{task}": 3 for domain in ("cs", "math", "stat") for task in "spc"}
    result = evaluate(data={FULL: write_rows(tmp_path / "many", subsets)})
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    query = {"of": f"{result.run_id}/{result.scoring_id}", "search": "_P 1]", "seconds": 1e-9}
    pages = [httpx.get(f"{viewer}samples", params=query, auth=LOGIN).json() for _ in range(4)]
    assert [round(9 * page["searched"]) for page in pages] == [4, 8, 9, 9]
    assert pages[-1]["total"] == sum("_p 1]" in sample["prompt"] for sample in samples_of(result)) == 3


def test_the_list_updates_sorts_searches_and_keeps_ticks(evaluate, models, endpoint, viewer, visit, flags, monkeypatch):
    monkeypatch.setattr(pages, "RUNS_A_PAGE", 2)
    monkeypatch.setattr("rolleval.report.viewer.pages.RUNS_A_PAGE", 2)
    evaluate(model="poor", price="9,9")
    evaluate(model="good", name="Берёза", tag=["night"], limit=2, price="1,1")
    evaluate(model="twin")
    page = visit(viewer)
    names = page.locator(".listed th a")
    expect(names).to_have_text(["twin", "Берёза (good)"])
    assert "limited to the first 2 rows" in page.locator(".listed").last.inner_text()
    page.get_by_role("checkbox").first.check()
    page.get_by_role("link", name="Next").click()
    page.get_by_role("checkbox").check()
    page.get_by_role("link", name="cost").click()
    expect(names).to_have_text(["poor", "Берёза (good)"])
    expect(page.get_by_role("checkbox").first).to_be_checked()
    page.get_by_role("searchbox").fill("NIGHT береза")
    page.get_by_role("searchbox").press("Enter")
    expect(names).to_have_text(["Берёза (good)"])
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".placing th > a")).to_have_text(["twin", "poor"])

    page.goto(viewer)
    endpoint.delay, endpoint.behaviour = 0.5, lambda _: None
    process = start("run", *flags, "--name", "live", "--concurrency", 1)
    try:
        expect(page.locator(".listed .state").first).to_have_text("running", timeout=120_000)
        names.first.click()
        expect(page.locator("#live")).to_contain_text("asking", timeout=60_000)
    finally:
        process.send_signal(signal.SIGINT)
        finish(process)
    expect(page.locator(".state")).to_have_text("stopped")
    assert "rolleval resume" in page.inner_text("#live")


def test_a_damaged_run_and_a_missing_file_are_shown(evaluate, store, viewer, browser, cli):
    lacking, broken = evaluate(), evaluate(model="n")
    min(Path(lacking.report).parent.glob("*.parquet")).unlink()
    (store / "runs" / broken.run_id / "manifest.json").write_text("{")
    page = browser.new_page(http_credentials=CREDENTIALS)
    page.goto(viewer)
    assert page.locator(".state").all_text_contents() == ["damaged", "damaged"]
    page.locator(".listed th a").first.click()
    assert "manifest.json is damaged" in page.get_by_role("alert").inner_text()
    page.goto(f"{viewer}report?run={lacking.run_id}")
    assert "rolleval rescore" in page.get_by_role("alert").inner_text()
    expect(page.locator("#found")).to_contain_text("are missing")
    assert "Not all samples can be read" in cli("report", lacking.run_id, "--store", store, "--output", "-").stdout


def test_capped_behind_and_deleted_models_stay_on_the_leaderboard(
    cli, prefect, models, endpoint, rows, store, tmp_path, viewer, visit
):
    def roll(*tables):
        settings = {"store": store, "datasets": [FULL], "data": {FULL: rows}, "settle": "0s", "api_url": endpoint.url}
        (tmp_path / "team.toml").write_text(toml(settings | {"models": list(tables), "price": "1,1"}))
        return cli("roll", "team.toml")

    roll({"model": "good"}, {"model": "twin"})
    reader = visit(f"{viewer}report?leaderboard=team")
    link = open_sample(reader, 18)
    (replaced,) = cli("runs", "--model", "good", "--store", store, "--json").json()
    write_rows(rows, {"2026a_cs_p": 5})
    endpoint.behaviour = lambda _: None
    done = roll({"model": "good"}, {"model": "twin", "max_cost": 0}, {"model": "poor", "max_cost": 0})
    assert all(words in done.stdout for words in ("so not ranked: twin", "poor is unfinished", "60 of 65 rows"))
    for address in (store / "leaderboards" / "team" / "leaderboard.html", f"{viewer}report?leaderboard=team"):
        page = visit(address)
        names = [text.split("\n")[0] for text in page.locator(".placing th").all_inner_texts()]
        assert (sorted(names), "Stopped at" in page.inner_text("#unfinished")) == (
            ["good", "poor", "twin"],
            True,
        )
    assert "run=good" in link
    for handed_out in (link, link.replace("run=good", f"run={replaced['run_id']}")):
        expect(follow(reader, handed_out)).to_contain_text("2024b_cs_s row 18 ✓ good")
    (good, _) = cli("runs", "--model", "good", "--store", store, "--json").json()
    assert cli("delete", good["run_id"], "--yes", "--store", store).returncode == 0
    assert "good: Its run cannot be read" in visit(f"{viewer}report?leaderboard=team").inner_text("#unfinished")
    asked = endpoint.requests
    assert (roll({"model": "good"}).returncode, endpoint.requests) == (0, asked)


PHONE = {"width": 375, "height": 700}


def open_sample(page, number):
    """Open a sample of the list, and return the link to it."""
    found(page)
    page.locator("#rows summary").nth(number).click()
    page.wait_for_url(lambda url: "open=" in url)
    return page.url


def follow(page, link):
    """Follow a link as from a mail, and return the heading of the sample that it brings on screen."""
    page.goto("about:blank")
    page.goto(link)
    heading = page.locator("#rows details[open] summary")
    expect(heading).to_be_in_viewport(ratio=1)
    expect(page.locator("#rows details[open] pre").first).to_be_in_viewport()
    return heading


def test_a_link_brings_its_sample_on_screen_and_back_returns(evaluate, models, rows, viewer, browser):
    first = evaluate(model="poor")
    lines = [json.dumps(row) for row in generate("2024b_cs_s", 30)]
    (rows / "2024b_cs_s.jsonl").write_text("\n".join(reversed(lines[1:])))
    revised = evaluate(model="poor")
    page = browser.new_page(http_credentials=CREDENTIALS, viewport=PHONE)
    errors = []
    page.on("pageerror", errors.append)
    served = [f"{viewer}report?run={result.run_id}" for result in (first, revised)]
    files = [Path(result.report).as_uri() for result in (first, revised)]
    for address, after_revision in (served, files):
        page.goto(address)
        cell = page.locator(".heat td a[href]").last
        cell.scroll_into_view_if_needed()
        position = page.evaluate("scrollY")
        cell.click()
        expect(page.locator("#filters")).to_be_in_viewport()
        page.go_back()
        wait_until(lambda: page.evaluate("scrollY") == position, 30)  # noqa: B023

        link = open_sample(page, 18)
        position = page.evaluate("scrollY")
        page.goto("about:blank")
        page.go_back()
        wait_until(lambda: page.evaluate("scrollY") == position, 30)  # noqa: B023
        expect(follow(page, link)).to_contain_text("2024b_cs_s row 18")
        without_hash = link.rpartition("%2Fh")[0]
        expect(follow(page, f"{without_hash}&page=2")).to_contain_text("2024b_cs_s row 18")
        expect(follow(page, f"{link}&status=rejected")).to_contain_text("not on this page")
        expect(follow(page, link.replace(address, after_revision))).to_contain_text("2024b_cs_s row 11")

        page.goto(address)
        page.goto(open_sample(page, 0).replace(address, after_revision))
        expect(page.locator("#rows .alarm")).to_be_in_viewport()
        expect(page.locator("#rows details[open]")).to_have_count(0)
    page.goto(f"{served[0]}#details")
    expect(page.locator("#details h2")).to_be_in_viewport()
    assert errors == []


def test_from_an_empty_store_to_a_deleted_run_on_a_phone(evaluate, cli, store, visit):
    process = start("view", "--store", store, "--port", 0, env={"PREFECT_SERVER_API_AUTH_STRING": ":".join(LOGIN)})
    try:
        address = process.stdout.readline().split()[3]
        page = visit(address, viewport=PHONE, permissions=["clipboard-read"])
        expect(page.locator("#live")).to_contain_text("A run appears here")
        assert not store.exists()
        deleted = evaluate(model="meta-llama/Meta-Llama-3.1-70B-Instruct", limit=2)
        evaluate(model="kept", limit=2)
        capped = evaluate(model="capped", price="1,1", max_cost=0.001)
        expect(page.locator(".listed .state")).to_have_text(["stopped", "complete", "complete"])
        for part in (".state", ".score b"):
            shown = page.locator(f".listed {part}").last.bounding_box()
            assert shown["x"] + shown["width"] <= PHONE["width"]

        for box in page.locator(".listed:has(.complete) input").all():
            box.check()
        page.goto(f"{address}?search=kept")
        assert cli("delete", deleted.run_id, "--yes", "--store", store).returncode == 0
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h1")).to_have_text("kept")

        page.goto(f"{address}run?run={capped.run_id}")
        page.get_by_role("button", name="Copy").click()
        command = page.inner_text(".command")
        assert command.startswith(f"rolleval resume {capped.run_id}")
        assert page.evaluate("navigator.clipboard.readText()") == command
        page.evaluate("document.querySelector('.state').innerText = '?'")
        expect(page.locator(".state")).to_have_text("stopped")
        assert page.evaluate("String(getSelection())") == command
        assert cli("resume", capped.run_id, "--store", store, "--max-cost", 9).returncode == 0
        expect(page.locator(".state")).to_have_text("complete")
    finally:
        process.send_signal(signal.SIGINT)
        done = finish(process)
    assert "Nothing is stored" in done.stderr


def test_beyond_loopback_it_needs_a_stated_login(evaluate, store, cli):
    evaluate()
    done = cli("view", "--store", store, "--host", "0.0.0.0")
    assert (done.returncode, "PREFECT_SERVER_API_AUTH_STRING" in done.stderr) == (2, True)
    with viewer_server(Viewer([str(store)]), None, 0, Login("me:пароль")) as (address, _):
        for path in ("", "run", "report?run=latest", "samples?of=latest"):
            logins = (None, ("me", "other"), ("me", "пароль"))
            assert [httpx.get(address + path, auth=login, timeout=60).status_code for login in logins] == [
                401,
                401,
                200,
            ]
