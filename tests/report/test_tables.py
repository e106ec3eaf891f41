import csv
import io

from rich.console import Console

from rolleval.report.rankings import RankedRow, ranking_table
from rolleval.report.tables import Heading, Line, Table, as_csv, as_html, as_latex
from rolleval.report.terminal import print_blocks


def everywhere(text):
    return [Heading(text), Line(text), Table([text], [[text]])]


def test_a_terminal_obeys_nothing_in_a_text():
    screen = io.StringIO()
    print_blocks(Console(file=screen, width=80), everywhere("[red]a\x1b[2J"))
    assert screen.getvalue().count(r"[red]a\x1b[2J") == 4


def test_text_stays_text_in_html():
    assert as_html(everywhere("<img>")).count("&lt;img&gt;") == 4


def test_text_stays_text_in_latex():
    lines = as_latex(everywhere("[a] 5%\n\\input{x}")).splitlines()
    assert lines.count(r"% [a] 5% \input{x}") == 2
    assert r"\caption{[a] 5\% \textbackslash{}input\{x\}}" in lines
    assert lines.count(r"{}[a] 5\% \textbackslash{}input\{x\} \\") == 2


def test_csv_disarms_formulas_and_keeps_numbers():
    content = as_csv(Table(["model", "value", "low"], [["=1+1", -0.25]]))
    rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))
    assert rows == [["model", "value", "low"], ["'=1+1", "-0.25", ""]]


def test_a_ranking_shows_standings_and_missing_figures():
    rows = [RankedRow("a", {"arc": "90.0", "mmlu": "80.0"}, "best"), RankedRow("b", {"mmlu": "70.0"})]
    table = ranking_table("model", ["arc", "mmlu"], rows)
    assert table == Table(["model", "", "arc", "mmlu"], [["a", "best", "90.0", "80.0"], ["b", "", "-", "70.0"]], left=2)


def test_a_ranking_without_standings_has_no_column_for_them():
    assert ranking_table("model", ["arc"], [RankedRow("a", {"arc": "90.0"})]).header == ["model", "arc"]
