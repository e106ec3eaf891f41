"""Tell the owner of `view` or `serve` how to log in."""

import shlex
import sys

from rolleval.cli import output
from rolleval.processes.logins import Login
from rolleval.report.terminal import say
from rolleval.report.viewer.server import entry_link


def print_login(viewer_address: str, login: Login) -> None:
    """Print a login that was made for this start. Any output but a terminal may be a log, and gets only its file."""
    if not login.file:
        say(output.results, "Log in with the user and password that you have set.")
        return
    if sys.stdout.isatty():
        say(output.results, f"This link logs you in: {entry_link(viewer_address, login.text)}", "bold")
    say(output.results, f"The login is new at each start. To see it: cat {shlex.quote(str(login.file))}")
