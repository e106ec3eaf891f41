"""The commands `report` and `view`."""

import html
import os
import signal
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, get_args

from cyclopts import Parameter, validators

from rolleval.api.reading import FigureFormat, write_report
from rolleval.cli import output
from rolleval.cli.flags import StoreFlag
from rolleval.config import default_store
from rolleval.errors import InputError
from rolleval.processes.logins import STATED_VARIABLE, Login, private_file
from rolleval.report.terminal import say
from rolleval.store.files import open_store
from rolleval.text import counted

OpenFlag = Annotated[bool, Parameter(name="--open", help="Open it in the browser.")]


def report(
    *references: Annotated[str, Parameter(name="RUN", help="Default: latest. Of several, the first is the baseline.")],
    target: Annotated[
        str,
        Parameter(
            name="--output", allow_leading_hyphen=True, help="Default: rolleval-report.html; - is standard output."
        ),
    ] = "rolleval-report.html",
    opens: OpenFlag = False,
    figures: Annotated[Path | None, Parameter(help="Also save each figure into this folder.")] = None,
    figure_format: Annotated[
        list[FigureFormat] | None, Parameter(help="Default: all three.", consume_multiple=True)
    ] = None,
    mlflow: Annotated[bool, Parameter(help="Also log each run to the MLflow at MLFLOW_TRACKING_URI.")] = False,
    no_samples: Annotated[bool, Parameter(help="Quote no row, key or reply, as for a private set.")] = False,
    store: StoreFlag = None,
) -> None:
    """Write one HTML file about a run, or about several side by side. It works offline, and can be mailed."""
    if opens and target == "-":
        raise InputError("--open needs a file, not standard output")
    if figure_format and not figures:
        raise InputError("--figure-format needs --figures")
    formats = figure_format or get_args(FigureFormat)
    path, *saved = write_report(
        *references,
        output=target,
        store=store,
        figures=figures,
        figure_formats=formats,
        mlflow=mlflow,
        no_samples=no_samples,
    )
    if target != "-":
        say(output.results, f"Wrote {path}")
    if figures:
        say(output.notices, f"Saved {counted(len(saved), 'file')} of figures into {figures}.")
    if opens:
        _open(path.as_uri())


def view(
    file: Annotated[Path | None, Parameter(help="A watch file, to show its stores.")] = None,
    /,
    *,
    host: Annotated[
        str | None, Parameter(help="Default: 127.0.0.1. Any other needs PREFECT_SERVER_API_AUTH_STRING, as its login.")
    ] = None,
    port: Annotated[
        int | None, Parameter(help="Default: 4300, or any that is free.", validator=validators.Number(gte=0, lte=65535))
    ] = None,
    opens: OpenFlag = False,
    store: StoreFlag = None,
) -> None:
    """Browse a store's runs, their progress and all their rows. It only reads.

    It makes a login and prints the way in, unless PREFECT_SERVER_API_AUTH_STRING states one.
    """
    from rolleval.cli.login_notice import print_login
    from rolleval.report.viewer.pages import Viewer
    from rolleval.report.viewer.server import entry_link, viewer_server
    from rolleval.service.watch_file import read_watch

    if file and store:
        raise InputError("give a watch file or --store, not both")
    stores = read_watch(file).stores if file else [store or default_store()]
    opened = open_store(stores[0])
    is_empty = opened.get("format.json") is None
    stated = os.environ.get(STATED_VARIABLE)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        server = viewer_server(Viewer(stores), host, port, Login(stated) if stated else None)
        address, login = stack.enter_context(server)
        say(output.results, f"{opened.uri} is at {address} until Ctrl-C.")
        print_login(address, login)
        if is_empty:
            say(output.notices, f"Nothing is stored at {opened.uri} yet. Runs are listed as they start.", "yellow")
        if opens and login.file:
            # Anyone can read a browser's command line, so it gets a private page that leads on to the link.
            page = login.file.with_name(f"{login.file.name}.html")
            link = html.escape(entry_link(address, login.text))
            stack.enter_context(private_file(page, f'<meta http-equiv="refresh" content="0; url={link}">'))
            _open(page.as_uri())
        elif opens:
            _open(address)
        while True:
            signal.pause()


def _open(address: str) -> None:
    if not webbrowser.open(address):
        say(output.notices, f"No browser was found. Open {address} yourself.", "yellow")
