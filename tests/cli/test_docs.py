"""The manual's commands parse, its files are read, and its links lead somewhere."""

import re
import shlex

import pytest

from rolleval.cli.app import app
from rolleval.cli.flags import run_config
from rolleval.service.watch_file import read_watch
from testkit.flag_reference import reference
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def test_every_command_parses():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rolleval ")]
    assert len(commands) > 25
    for words in commands:
        assert app.parse_args(words, exit_on_error=False)[0].__name__.rstrip("_") in words


def test_the_reference_of_flags_is_current():
    assert (ROOT / "docs/flags.md").read_text("utf-8") == reference()


def test_every_config_and_watch_file_is_read(tmp_path):
    found = [
        block for page in PAGES for block in blocks(page, "toml") if re.search(r"^(matrix\.)?model = ", block, re.M)
    ]
    assert len(found) >= 3
    for block in found:
        (path := tmp_path / "example.toml").write_text(block)
        assert read_watch(path).models if "[[models]]" in block else run_config(path, {})[0].model


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target
