"""The commands `pick`, `roll`, `serve` and `deploy`, which all take a watch file."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rolleval.cli import output
from rolleval.cli.flags import Given, JsonFlag, with_flags
from rolleval.cli.run_commands import command_runner
from rolleval.command_results import Deployed, Previews
from rolleval.config import PickOptions, RollOptions, validated
from rolleval.errors import InputError
from rolleval.report.checks import previews_blocks
from rolleval.report.rankings import leaderboard_blocks, pick_blocks, roll_blocks, table_of_board
from rolleval.report.tables import Gap
from rolleval.report.terminal import say
from rolleval.store.files import open_store
from rolleval.store.leaderboards import read_leaderboard

_FILE_HELP = "A watch file: the keys of a run's config, a schedule, and a [[models]] table for each model."
_DryRunFlag = Annotated[bool, Parameter(help="Show each model's rows, cached answers and cost; ask nothing.")]
_PORT = validators.Number(gte=1, lte=65535)


def _check_url(_: object, url: str | None) -> None:
    if url and not re.fullmatch(r"https?://[^\s<>@?#]+", url):
        raise ValueError("must be a URL such as http://evals.example:4300")


_ViewerUrlFlag = Annotated[
    str | None, Parameter(help="The viewer's address in people's browsers, for runs' links.", validator=_check_url)
]


@with_flags(PickOptions)
def pick(
    file: Annotated[Path, Parameter(help=_FILE_HELP)],
    /,
    *,
    given: Given,
    dry_run: _DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """Name the best of a watch file's models, for a fraction of what evaluating each would cost.

    Exit status: 0 there is a winner or a tie, 1 stopped, 2 bad input.
    """
    from rolleval.flows import commands
    from rolleval.service.watch_file import read_watch

    options = validated(PickOptions, given)
    watch = read_watch(file)
    if dry_run:
        return _print_previews(commands.preview_pick(watch, options), json)
    with command_runner() as runner:
        result = commands.pick(watch, options, runner)
    if json:
        output.print_json(result.model_dump(mode="json"))
    else:
        output.print_tables(pick_blocks(result))
    return output.COMPLETE if result.complete else output.INCOMPLETE


def _print_previews(previews: Previews, as_json: bool) -> int:
    if as_json:
        output.print_json(previews.model_dump(mode="json"))
    else:
        output.print_tables(previews_blocks(previews))
    return output.INCOMPLETE if previews.failures else output.COMPLETE


@with_flags(RollOptions)
def roll(
    file: Annotated[Path, Parameter(help=_FILE_HELP)],
    /,
    *,
    given: Given,
    dry_run: _DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """Evaluate each model of a watch file on the rows that are new, and update the leaderboard.

    Exit status: 0 all done, 1 a model or a source failed, 2 bad input.
    """
    from rolleval.flows import commands
    from rolleval.pipeline.runner import Runner
    from rolleval.service.roll import Roll
    from rolleval.service.watch_file import read_watch

    watch = read_watch(file)
    options = validated(RollOptions, given)
    if dry_run:
        return _print_previews(Roll(watch, options.models, Runner(), options.max_cost).previews(), json)
    with command_runner() as runner:
        result = commands.roll(watch, options, runner)
    if json:
        output.print_json(result.model_dump(mode="json"))
    else:
        store = open_store(result.store)
        board = read_leaderboard(store, result.watch) if result.leaderboard else None
        if board:
            output.print_tables([*leaderboard_blocks(board, table_of_board(store, board)), Gap()])
        output.print_tables(roll_blocks(result))
    return output.COMPLETE if result.complete else output.INCOMPLETE


def serve(
    file: Annotated[Path | None, Parameter(help=_FILE_HELP)] = None,
    /,
    *,
    host: Annotated[
        str | None, Parameter(help="Default: 127.0.0.1. Any other needs PREFECT_SERVER_API_AUTH_STRING.")
    ] = None,
    port: Annotated[int | None, Parameter(help="Default: 4200.", validator=_PORT)] = None,
    viewer_port: Annotated[int | None, Parameter(help="Default: 4300, or any that is free.", validator=_PORT)] = None,
    viewer_url: _ViewerUrlFlag = None,
) -> None:
    """Run the whole service here: Prefect's server and UI, the schedule, the forms, a worker, and the viewer.

    It makes a login and prints the way in, unless PREFECT_SERVER_API_AUTH_STRING states one.
    With PREFECT_API_URL set, it joins that server instead of starting one.
    """
    from rolleval.cli.login_notice import print_login
    from rolleval.flows import commands

    def announce(ready: commands.Ready) -> None:
        _print_deployed(ready.deployed)
        _print_part_workers(ready.part_pools)
        say(output.results, f"The viewer of runs and answers: {ready.viewer_url}")
        say(output.results, f"Prefect's UI is at {ready.ui_url}. Ctrl-C stops the service.", "bold")
        print_login(ready.viewer.address, ready.viewer.login)

    say(output.notices, "Starting the service…", "dim")
    with suppress(KeyboardInterrupt):
        commands.serve(file, commands.Addresses(host, port, viewer_port, viewer_url), announce)
    say(output.notices, "The service has stopped.", "dim")


def deploy(
    file: Annotated[Path, Parameter(help=_FILE_HELP)],
    /,
    *,
    pool: Annotated[str, Parameter(help="process (the default), kubernetes, or a pool's YAML definition.")] = "process",
    pool_name: Annotated[str | None, Parameter(help="Default: rolleval-NAME, after the watch file.")] = None,
    image: Annotated[str | None, Parameter(help="The image of a Kubernetes pool's jobs.")] = None,
    worker_file: Annotated[str | None, Parameter(help="The watch file's path on the workers, if another.")] = None,
    viewer_url: _ViewerUrlFlag = None,
    json: JsonFlag = False,
) -> None:
    """Create or update a watch file's work pools and deployments on the server at PREFECT_API_URL."""
    from rolleval.flows import commands
    from rolleval.flows.prefect_api import worker_command
    from rolleval.service.pools import read_pool
    from rolleval.service.watch_file import read_watch

    watch = read_watch(file)
    definition = read_pool(pool)
    of_parts = commands.part_pools(watch)
    if image and not any(one.type == "kubernetes" for one in (definition, *of_parts.values())):
        raise InputError("--image applies only to a Kubernetes pool")
    definition = definition.with_flags(image, worker_file)
    of_parts = {name: one.with_flags(image, worker_file) for name, one in of_parts.items()}
    deployed = commands.deploy(watch, definition, pool_name, viewer_url=viewer_url, part_pools=of_parts)
    if json:
        output.print_json(deployed.model_dump(mode="json"))
    else:
        _print_deployed(deployed)
        say(output.results, f"To run them: {worker_command(deployed.work_pool)}")
        _print_part_workers(watch.pools)


def _print_part_workers(pools: list[str]) -> None:
    from rolleval.flows.prefect_api import worker_command

    for name in pools:
        say(output.results, f"To run the parts on {name}: {worker_command(name)}")


def _print_deployed(deployed: Deployed) -> None:
    width = max(map(len, deployed.deployments))
    for name, link in deployed.deployments.items():
        say(output.results, f"{name:{width}}  {link or ''}")
    say(output.results, f"roll's schedule: {deployed.schedule or 'none'}.")
