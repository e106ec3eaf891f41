import re

import pytest

from rolleval import InputError
from rolleval.cli.flags import run_config
from tests.support import FULL

TEXT = """
model = "модель"
api_url = "HTTP://LocalHost:80/v1/"
datasets = "rubin, arxivrollbench_full"
limit = 5
store = "results"
dry_run = true

[extra_body]
top_k = 3

[data]
rubin = "s3://bucket/rubin"
arxivrollbench_full = "../rows"
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "jobs").mkdir()
    return tmp_path / "jobs" / "run.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_the_flags_and_paths_are_relative_to_the_file(path, encoding):
    path.write_text(TEXT, encoding, newline="\r\n")
    config, switches = run_config(path, {})
    assert (config.model, config.api_url, config.datasets) == ("модель", "http://localhost/v1", ["rubin", FULL])
    assert (config.limit, config.extra_body, switches) == (5, {"top_k": 3}, {"dry_run"})
    assert config.store == f"{path.parent}/results"
    assert config.data == {"rubin": "s3://bucket/rubin", FULL: f"{path.parent}/../rows"}


def test_flags_override_the_file(path):
    path.write_text(TEXT, "utf-8")
    config, _ = run_config(path, {"limit": "7", "data": {FULL: "mine"}})
    assert (config.limit, config.data) == (7, {"rubin": "s3://bucket/rubin", FULL: "mine"})
    assert run_config(path, {"datasets": ["rubin"]})[0].data == {"rubin": "s3://bucket/rubin"}


def test_the_command_reads_it(path, cli, rows):
    path.write_text(TEXT, "utf-8")
    assert cli("run", "--config", path, "--datasets", FULL, "--json").json()["benchmarks"][FULL]["rows"] == 15


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_token = 5", ": max_token is not a setting (did you mean max_tokens?)"),
        ("concurrency = true", ": concurrency must be a number"),
        ('json = "yes"', ": json must be true or false"),
        ("api_key = 12345678", ": api_key must name a secret"),
        ("temperature = ", " is not valid TOML: Invalid value (at line 1"),
        ("x = " + "[" * 5000, " is nested too deeply"),
    ],
)
def test_mistakes_name_the_file_and_the_key(path, line, message):
    path.write_text(line + TEXT, "utf-8")
    with pytest.raises(InputError, match=re.escape(f"{path}{message}")):
        run_config(path, {})
