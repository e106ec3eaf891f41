"""The way in: grouped commands, and each command's help with its usage and an example."""

import re
import shlex

import pytest

from rolleval.cli.app import app
from testkit.flag_reference import commands_of

COMMANDS = dict(commands_of(app))


def first_words(panel):
    return re.findall(r"^│ (?:\*  )? ?([^ ]+)", panel, re.M)


def panels(shown):
    return dict(re.findall(r"^╭─ (.*?) ─+╮\n(.*?)^╰", shown, re.M | re.S))


def test_the_five_everyday_commands_come_first(cli):
    groups = panels(cli("--help").stdout)
    assert first_words(next(iter(groups.values()))) == ["run", "show", "runs", "compare", "report"]
    assert max(len(first_words(panel)) for panel in groups.values()) <= 6


@pytest.mark.parametrize("name", COMMANDS)
def test_a_help_opens_with_what_is_required_and_an_example_that_parses(cli, name):
    shown = cli(*name.split(), "--help").stdout
    usage, example = re.match(r"Usage: (.*?)\n\nExample:\n(.*?)\n\n", shown, re.S).groups()
    words = shlex.split(example.replace("\\\n", ""))
    assert words[: 1 + len(name.split())] == ["rolleval", *name.split()]
    assert app.parse_args(words[1:], exit_on_error=False, print_error=False)[0] is COMMANDS[name].default_command

    groups = panels(shown)
    required = first_words(groups.get("Required", ""))
    assert set(required) <= set(usage.split())
    assert set(re.findall(r"--[\w-]+", usage)) <= set(words)
    assert not required or "Required" in list(groups)[:2]
    assert "[required]" not in "".join(groups[title] for title in groups.keys() - {"Arguments", "Required"})


def test_a_missing_argument_gets_the_example(cli):
    done = cli("resume")
    assert done.returncode == 2
    assert "Example:\n  rolleval resume latest" in done.stderr


def test_show_takes_the_latest_run(evaluate, cli, store):
    evaluate(limit=1)
    latest = evaluate(limit=2)
    assert cli("show", "--store", store, "--json").json()["run_id"] == latest.run_id
