import csv
import io
import zipfile
from statistics import fmean

import pytest

import rolleval
from testkit.rows import write_rows
from tests.support import FULL, write_mera


def rows_of(done):
    return list(csv.DictReader(io.StringIO(done.stdout.removeprefix("\ufeff"))))


def test_csv_has_the_very_figures(evaluate, cli, store):
    first, second = evaluate(name="=cmd"), evaluate(model="n", system_prompt="Be brief.", limit=9)
    rows = rows_of(cli("show", first.run_id, "--store", store, "--format", "csv"))
    (cloze,) = (row for row in rows if (row["dimension"], row["group"], row["metric"]) == ("task", "c", "acc"))
    acc = first.benchmarks[FULL].groups["task"]["c"].metrics["acc"]
    assert (cloze["model"], float(cloze["value"]), float(cloze["high"])) == ("'=cmd", acc.value, acc.high)
    rows = rows_of(cli("compare", first.run_id, second.run_id, "--store", store, "--format", "csv"))
    overall = rolleval.compare(first.run_id, second.run_id, store=store).runs[1].differences[FULL]
    assert [(row["rows"], float(row["low"])) for row in rows if row["p"] and row["group"] == "all"] == [
        ("27", overall.low)
    ]
    text = cli("compare", first.run_id, second.run_id, "--store", store, "--format", "markdown").stdout
    assert "| all | 27 |" in text
    assert "RS-I" not in text


def test_a_protocols_means_are_shown_and_placed_in_a_published_table(evaluate, cli, store, tmp_path):
    counts = {f"2024b_{domain}_{task}": rows for domain, rows in (("cs", 40), ("econ", 3)) for task in "scp"}
    (tmp_path / "theirs.toml").write_text('aggregation = "tasks"')
    result = evaluate(data={FULL: write_rows(tmp_path / "uneven", counts)}, protocol="theirs.toml")
    subsets = result.benchmarks[FULL].groups["subset"]
    means = [
        fmean(subsets[f"2024b_{domain}_{task}"].metrics["acc"].value for domain in ("cs", "econ")) for task in "scp"
    ]
    line = next(
        line for line in cli("show", "latest", "--store", store).stdout.splitlines() if line.startswith("2024b")
    )
    assert line.split()[1::3] == [f"{100 * mean:.1f}" for mean in (*means, fmean(means))]
    (tmp_path / "table.csv").write_text(
        "Model;Release;S;C;P\ntop;2024b;90;90;90\nlow;2024b;2;2;2,5\nlater;2025a;5;5;5\n"
    )
    done = cli("show", "latest", "--store", store, "--leaderboard", "table.csv")
    assert all(words in done.stdout for words in ("m is number 2 of 3.", "has only 6 of the 24 subsets"))
    (table,) = cli("compare", "latest", "--store", store, "--leaderboard", "table.csv", "--json").json()["published"]
    assert list(table["lines"][1]["tasks"].values()) == pytest.approx(means)
    (tmp_path / "table.csv").write_text("model,release,S,C,P\ntop,2024b,0.9,n/a,0.9\n")
    done = cli("show", "latest", "--store", store, "--leaderboard", "table.csv")
    assert (done.returncode, "table.csv, line 2" in done.stderr) == (2, True)


@pytest.mark.slow
def test_figures_are_saved_in_three_formats(evaluate, store, tmp_path):
    evaluate()
    page, *files = rolleval.write_report(store=store, figures="figures")
    assert {"accuracy-over-releases.pdf", "accuracy-by-domain-and-task-in-2024b.svg"} <= {file.name for file in files}
    assert {(file.suffix, file.read_bytes()[:4]) for file in files} == {
        (".svg", b"<?xm"),
        (".pdf", b"%PDF"),
        (".png", b"\x89PNG"),
    }
    assert not any(b"var(--" in file.read_bytes() for file in files)
    assert ("var(--s0)" in page.read_text(), len(files)) == (True, 18)


def test_a_submission_can_be_added_to_an_earlier_one(evaluate, cli, store, tmp_path):
    evaluate(**write_mera(tmp_path))
    assert "does not let it be published" in cli("export", "latest", "--store", store, "--output", "alone.zip").stderr
    with zipfile.ZipFile("mine.zip", "w") as mine:
        for name in ("sub/PARus.json", "sub/rubin.json", "sub/logs_public.zip"):
            mine.writestr(name, name)
    assert cli("export", "latest", "--store", store, "--add-to", "mine.zip", "--output", "mine.zip").returncode == 0
    with zipfile.ZipFile("mine.zip") as both, zipfile.ZipFile("alone.zip") as alone:
        assert {name: both.read(name) for name in both.namelist()} == {
            "sub/PARus.json": b"sub/PARus.json",
            "sub/logs_public.zip": b"sub/logs_public.zip",
            "sub/RUBIN.json": alone.read("RUBIN.json"),
        }
    done = cli("export", "latest", "--store", store, "--add-to", __file__, "--output", "new.zip")
    assert (done.returncode, (tmp_path / "new.zip").exists()) == (2, False)
