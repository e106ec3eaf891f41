"""The commands `stop`, `delete` and `prune`."""

import sys
import time
from typing import Annotated

from cyclopts import Parameter

from rolleval.advice import command_in, next_step
from rolleval.api.reading import store_at
from rolleval.cli import output
from rolleval.cli.flags import JsonFlag, RunArgument, StoreFlag, Words
from rolleval.command_results import Pruning
from rolleval.errors import InputError
from rolleval.report.states import state_line
from rolleval.report.tables import Table
from rolleval.report.terminal import say
from rolleval.runs.cards import manifests_of
from rolleval.runs.listing import listed_run
from rolleval.runs.run import open_run
from rolleval.store import attempts, runs
from rolleval.store.files import Store
from rolleval.text import byte_size, counted, excerpt

YesFlag = Annotated[bool, Parameter(help="Do not ask first.")]

_POLL_SECONDS = 0.5


def stop(
    run: RunArgument,
    /,
    *,
    no_wait: Annotated[bool, Parameter(help="Return at once, rather than when it has stopped.")] = False,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Stop a run from any machine. It waits for the replies in flight and saves them, and can be resumed."""
    opened = store_at(store)
    manifests = manifests_of(opened, run) if run == "latest" else list(runs.find_runs(opened, run))
    found = ((manifest, attempts.active_heartbeats(opened, manifest.run_id)) for manifest in manifests)
    manifest, active = next((pair for pair in found if pair[1]), (manifests[0], []))
    run_id = manifest.run_id
    if active:
        attempts.request_stop(opened, run_id, active)
        say(output.notices, f"Run {run_id} has been asked to stop, once its replies in flight are saved.", "dim")
    else:
        say(output.notices, f"Run {run_id} is not running.", "dim")
    while active and not no_wait:
        time.sleep(_POLL_SECONDS)
        # A job part may have started meanwhile.
        earlier = {heartbeat.attempt for heartbeat in active}
        active = attempts.active_heartbeats(opened, run_id)
        if any(heartbeat.attempt not in earlier for heartbeat in active):
            everyone = attempts.read_heartbeats(opened, run_id)
            attempts.request_stop(opened, run_id, everyone)
    result = open_run(opened, run_id).result
    if json:
        output.print_json(result.model_dump(mode="json"))
    else:
        say(output.results, state_line(result))
        if not result.complete:
            say(output.results, str(next_step(result)))


def delete(
    *references: Annotated[str, Parameter(name="RUN", help="A run's id, the start of one, its name, or latest.")],
    yes: YesFlag = False,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Delete runs with their samples and reports. Their answers stay, so running them again costs nothing."""
    from rolleval.pipeline.deleting import check_idle, delete_runs, runs_to_delete

    opened = store_at(store)
    if not references:
        raise InputError(f"say which runs to delete; `{command_in(opened.uri, 'runs')}` lists them")
    run_ids = runs_to_delete(opened, references)
    if not yes:
        _list_runs(opened, run_ids)
        if not _is_confirmed(f"Delete {counted(len(run_ids), 'run')}? The paid answers stay."):
            return output.INCOMPLETE
        check_idle(opened, run_ids)
    freed = delete_runs(opened, run_ids)
    if json:
        output.print_json({"deleted": run_ids, "freed_bytes": freed})
    else:
        say(output.results, f"Deleted {counted(len(run_ids), 'run')}, and freed {byte_size(freed)}.")
    return output.COMPLETE


def prune(
    *,
    dry_run: Annotated[bool, Parameter(help="Only say what takes the space, and what would be freed.")] = False,
    answers: Annotated[
        Words, Parameter(help="Also delete these models' paid answers, and the runs that rest on them.")
    ] = None,
    yes: YesFlag = False,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Say what takes a store's space, and free what nothing needs or what can be rebuilt without asking a model."""
    from rolleval.pipeline import deleting, pruning

    opened = store_at(store)
    freed = 0
    if answers:
        named = deleting.answers_to_delete(opened, answers)
        for of_model in named:
            size = byte_size(of_model.bytes)
            users = counted(len(of_model.run_ids), "run")
            say(output.notices, f"The answers of {of_model.model} take {size}. With them would go {users}.", "bold")
            _list_runs(opened, of_model.run_ids)
        if not dry_run:
            if not (yes or _is_confirmed("Delete them? They would have to be paid for again.")):
                return output.INCOMPLETE
            freed = deleting.delete_answers(opened, named)
    result = pruning.prune(opened, dry_run=dry_run).with_freed("the named answers and their runs", freed)
    if json:
        output.print_json(result.model_dump(mode="json"))
    else:
        _print_pruning(result)
    return output.COMPLETE


def _print_pruning(result: Pruning) -> None:
    say(output.results, f"{result.store} holds {byte_size(sum(space.bytes for space in result.space))}:", "bold")
    rows = [[excerpt(space.what, 60), space.folder or "", byte_size(space.bytes)] for space in result.space]
    output.print_tables([Table(["what", "folder", "size"], rows, left=2)])
    for space in result.freed:
        say(output.results, f"{'Would free' if result.dry_run else 'Freed'} {byte_size(space.bytes)}: {space.what}.")
    if not result.freed:
        say(output.results, "There is nothing to free now.")
    if result.waiting_bytes:
        when = "A prune marks them, and one a day later" if result.dry_run else "A prune from tomorrow on"
        say(output.results, f"No run uses {byte_size(result.waiting_bytes)} of the pinned rows. {when} frees them.")


def _list_runs(store: Store, run_ids: list[str]) -> None:
    for run in filter(None, (listed_run(store, run_id) for run_id in run_ids)):
        say(output.notices, f"  {run.run_id}  {excerpt(run.result.label, 60) if run.result else ''}  {run.state}")


def _is_confirmed(question: str) -> bool:
    say(output.notices, f"{question} [y/N]", "bold")
    reply = sys.stdin.readline() if sys.stdin else ""
    if not reply:
        raise InputError("nothing was deleted, since nobody answered. Give --yes to do without the question")
    is_yes = reply.strip().lower() in ("y", "yes")
    if not is_yes:
        say(output.notices, "Nothing was deleted.")
    return is_yes
