"""The commands `merge` and `submit slurm`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rolleval.cli import output
from rolleval.cli.flags import (
    ACCESS_FLAGS,
    JUDGE_ACCESS_FLAGS,
    ConfigFlag,
    Given,
    JsonFlag,
    RunArgument,
    StoreFlag,
    run_config,
    with_flags,
)
from rolleval.cli.run_commands import run_and_print
from rolleval.config import ClusterOptions, RunConfig, default_store, validated
from rolleval.errors import InputError
from rolleval.pipeline.cluster.slurm_options import SlurmOptions
from rolleval.report.terminal import say


@with_flags(*ACCESS_FLAGS, *JUDGE_ACCESS_FLAGS, "max_cost", "accept_failed")
def merge(
    run: RunArgument = "latest",
    /,
    *,
    given: Given,
    config: Annotated[Path | None, Parameter(help="Instead of RUN: the file that the parts were given.")] = None,
    wait: Annotated[
        float, Parameter(help="Wait up to this many minutes for the parts.", validator=validators.Number(gte=0))
    ] = 0,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Score a run that was divided with --part, or say exactly what is missing. It asks only a judge."""
    from rolleval.flows.launch import launch_run
    from rolleval.pipeline.awaiting_parts import run_to_merge

    if config and run != "latest":
        raise InputError("give RUN or --config, not both")
    wanted: str | RunConfig = run
    if config:
        store_flag = {"store": store} if store else {}
        wanted, _ = run_config(config, given | store_flag)
    divided = run_to_merge(store or default_store(), wanted, given, 60 * wait)
    if divided.result.complete:
        return output.present(divided.result, as_json=json)
    return run_and_print(lambda runner: launch_run(runner, lambda: divided, "merge"), json)


@with_flags(SlurmOptions, RunConfig, without=ClusterOptions)
def slurm(
    *,
    given: Given,
    config: ConfigFlag = None,
    dry_run: Annotated[bool, Parameter(help="Print the scripts; submit and record nothing.")] = False,
    json: JsonFlag = False,
) -> None:
    """Submit a run as a job array, and a job that merges it. Rows and weights are downloaded here first."""
    from rolleval.pipeline.cluster.slurm import submit_to_slurm

    job = validated(SlurmOptions, {name: given.pop(name) for name in SlurmOptions.model_fields if name in given})
    settings, switches = run_config(config, given)
    dry_run = dry_run or "dry_run" in switches
    submission = submit_to_slurm(settings, job, dry_run=dry_run)
    if json or "json" in switches:
        output.print_json(submission.model_dump(mode="json"))
    elif dry_run:
        say(output.results, f"{submission.part_script}\n{submission.merge_script}")
    else:
        say(
            output.results,
            f"Run {submission.run_id}: parts in job {submission.array_job}, merge in job {submission.merge_job}.",
        )
        say(output.results, f"To watch them, and see the scores: {submission.show_command} --follow")
