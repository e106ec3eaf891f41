"""A gain that was planted on an old release must not pass for a better model."""

import re
from datetime import date
from zlib import crc32

import pytest

import rolleval
from rolleval.datasets.arxivroll import release_dates
from testkit.endpoint import completion
from testkit.rows import generate, write_rows
from tests.support import FULL

pytestmark = pytest.mark.slow

COUNTS = {"2024b_cs_p": 300, "2025a_cs_p": 300, "2026a_cs_p": 300}
SKILLS = {
    "honest": {"2024b": 50, "2025a": 50, "2026a": 50},
    "leaked": {"2024b": 70, "2025a": 50, "2026a": 50},
    "traded": {"2024b": 90, "2025a": 50, "2026a": 40},
    "better": {"2024b": 60, "2025a": 60, "2026a": 60},
}
"""The percentage of each release's rows that a model knows."""


@pytest.fixture
def run(evaluate, endpoint, tmp_path):
    keys = {
        (subset, str(number)): row["label"]
        for subset, count in COUNTS.items()
        for number, row in enumerate(generate(subset, count))
    }

    def reply(call):
        tag = re.search(r"\[(\w+) (\d+)\]", call.prompt)
        key = keys[tag[1], tag[2]]
        knows = crc32(tag[0].encode()) % 100 < SKILLS[call.body["model"]][tag[1][:5]]
        return completion(f"ANSWER: {key if knows else 'ABCD'.replace(key, '')[0]}")

    endpoint.behaviour = reply
    data = {FULL: write_rows(tmp_path / "releases", COUNTS)}
    return lambda model, **changes: evaluate(model=model, name=model, data=data, **changes)


def test_the_verdict_goes_by_the_newest_release(run, cli, store):
    for model in SKILLS:
        run(model)

    def compare(*words):
        return cli("compare", *words, "--store", store)

    leaked = compare("honest", "leaked").stdout
    assert "No clear difference: +0.0 [" in leaked
    assert "on 300 shared rows of the newest release, 2026a" in leaked
    assert "The gain lies only in older releases (2024b)" in leaked
    assert "Better" not in leaked
    assert "RS-I" not in leaked
    assert "The loss lies only in older releases (2024b)" in compare("leaked", "honest").stdout
    better = compare("honest", "better").stdout
    assert "Better: +" in better
    assert "older releases" not in better

    page = cli("report", "honest", "leaked", "--store", store, "--output=-").stdout
    assert "leaked leads honest only on older releases" in page
    assert "<b>leaked</b>: no clear difference, +0.0" in page
    assert "The gain lies only in older releases (2024b)" in page

    traded = rolleval.compare("honest", "traded", store=store).runs[1].differences[FULL]
    assert traded.value > 0
    gate = compare("honest", "traded", "--fail-if-worse", 0.02)
    assert gate.returncode == 1
    assert f"worse on release 2026a of {FULL}" in gate.stderr
    assert compare("honest", "leaked", "--fail-if-worse", 0.02).returncode == 0
    assert compare("leaked", "honest", "--fail-if-worse", 0.02).returncode == 1
    assert compare("leaked", "honest", "--fail-if-worse", 0.02, "--subsets", "2026a_*").returncode == 0

    old = rolleval.compare("honest", "leaked", store=store, subsets="2024b_*")
    assert old.runs[1].differences[FULL].rows == 300
    assert old.runs[1].differences[FULL].newest is None
    assert old.warnings == []
    misspelt = compare("honest", "leaked", "--subsets", "2026b_*")
    assert misspelt.returncode == 2
    assert "'2026b_*' matches no subset" in misspelt.stderr


def test_a_few_rows_of_the_newest_release_accuse_nobody(run, store, tmp_path, evaluate):
    data = {FULL: write_rows(tmp_path / "few", {"2024b_cs_p": 300, "2026a_cs_p": 8})}
    ids = [evaluate(model=model, data=data).run_id for model in ("honest", "better")]
    change = rolleval.compare(*ids, store=store).runs[1].differences[FULL].newest.old_change
    assert change.releases == ["2024b"]
    assert not change.is_only_there


def test_a_cutoff_divides_the_published_releases(run, cli, store):
    figures = run("leaked", cutoff="2025-03").benchmarks[FULL]
    accs = {release: group.metrics["acc"].value for release, group in figures.groups["release"].items()}
    assert figures.groups["cutoff"]["across"].rows == 300
    assert figures.cutoff_gap.value == pytest.approx(accs["2024b"] - accs["2026a"])
    shown = " ".join(cli("show", "leaked", "--store", store).stdout.split())
    assert "2024b (2024-04 to 2024-09)" in shown
    assert "not known to be unseen" in shown
    late = cli("rescore", "leaked", "--cutoff", "2025-10", "--store", store, "--json").json()
    assert late["benchmarks"][FULL]["cutoff_gap"] is None
    assert any("no paper is known to be from after it" in warning for warning in late["warnings"])


@pytest.mark.parametrize(
    ("release", "cutoff", "side"),
    [
        ("2024b", "2024-03-31", "after"),
        ("2024b", "2024-04-01", "across"),
        ("2024b", "2024-09-30", "before"),
        ("2026a", "2025-12-31", "across"),
        ("2027a", "2026-10-31", "across"),
        ("2026m02", "2026-02-28", "before"),
        ("0000a", "2020-01-01", "before"),
    ],
)
def test_only_a_release_that_begins_after_the_cutoff_is_unseen(release, cutoff, side):
    assert release_dates(release).side_of(date.fromisoformat(cutoff)) == side
