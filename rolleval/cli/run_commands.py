"""The commands `run`, `resume`, `retry`, `rescore`, `merge` and `submit slurm`.

They import the pipeline late, to keep `--help` quick.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    Words,
    run_config,
    with_flags,
)
from rolleval.command_results import CardResult
from rolleval.config import (
    ClusterOptions,
    CostOptions,
    JudgeOptions,
    Limits,
    RetryOptions,
    RunConfig,
    ServerOptions,
    default_store,
    validated,
)
from rolleval.errors import InputError
from rolleval.models.local.checkpoints import SETTLE_SECONDS, check_pattern_options, is_pattern, require_checkpoints
from rolleval.pipeline.cluster.slurm_options import SlurmOptions
from rolleval.report.checks import preview_blocks, previews_blocks
from rolleval.report.run_result import result_blocks
from rolleval.report.tables import Gap
from rolleval.report.terminal import say
from rolleval.results import RunResult
from rolleval.runs.cards import card_of
from rolleval.store.files import open_store
from rolleval.store.runs import command_for

if TYPE_CHECKING:
    from rolleval.pipeline.runner import Runner
    from rolleval.service.watch import Watch

_Annotate = Callable[[RunResult], RunResult]

DryRunFlag = Annotated[bool, Parameter(help="Show rows, cached answers, cost and prompts; ask nothing.")]
_ApiUrlFlag = Annotated[
    str | None, Parameter(help="A new address, for a run started with --model-id; or the same, if its path has a key.")
]


@with_flags(RunConfig, several=["model"])
def run(
    *,
    given: Given,
    config: ConfigFlag = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """Evaluate models on benchmarks, asking only for the answers that the store lacks.

    Exit status: 0 complete, 1 incomplete, 2 bad input.
    """
    from rolleval.service.watch_file import read_file

    watch = read_file(config, given)
    dry_run = dry_run or "dry_run" in watch.switches
    json = json or "json" in watch.switches
    model = watch.only_run
    if model and (dry_run or model.config.part or not watch.is_a_card):
        return run_or_preview(model.config_with_keys(), dry_run, json, listed_as=watch.listing_of(model))
    return _preview_card(watch, json) if dry_run else _run_card(watch, json)


def _run_card(watch: "Watch", as_json: bool) -> int:
    from rolleval.api.running import start_card

    with command_runner() as runner:
        card = start_card(watch, runner)
    advice = "The same command asks only what is missing."
    if any(model.config.max_cost is not None for model in watch.models):
        advice = "The same command asks only what is missing, and may spend its cap anew."
    if any(model.config.fresh or model.config.judge_fresh for model in watch.models):
        advice = f"The same command would ask all anew. To go on: {command_for('resume', 'latest', watch.store)}"
    return present_card(card, as_json=as_json, advice=advice)


def present_card(card: CardResult, *, as_json: bool, advice: str) -> int:
    """Print the runs of several models and their table. A card of one run also has all that a run prints."""
    from rolleval.report.card import card_blocks
    from rolleval.report.score_table import score_table_blocks

    only = card.runs[0] if len(card.runs) == 1 and len(card.table) == 1 else None
    if as_json:
        document = card.model_dump(mode="json")
        if only:
            document = only.model_dump(mode="json") | document | {"warnings": [*only.warnings, *card.warnings]}
        output.print_json(document)
        for warning in dict.fromkeys(text for result in card.runs for text in result.warnings):
            say(output.notices, f"Warning: {warning}", "yellow")
    elif only:
        output.print_tables([*result_blocks(only), Gap(), *score_table_blocks(card)])
    else:
        output.print_tables(card_blocks(card))
    if card.complete:
        return output.COMPLETE
    sys.stdout.flush()
    for failure in card.failures:
        say(output.notices, f"Incomplete: {failure}", "bold yellow")
    say(output.notices, advice, "bold yellow")
    return output.INCOMPLETE


def _preview_card(watch: "Watch", as_json: bool) -> int:
    from rolleval.service.card import draft_card

    plan = draft_card(watch)
    previews = plan.previews()
    if as_json:
        output.print_json(previews.model_dump(mode="json"))
    else:
        first_row = next(job.row for job in plan.jobs if job.run)
        for job in plan.jobs:
            if job.model and job.run and job.row == first_row:
                output.print_tables([*preview_blocks(previews.models[job.model.name]), Gap()])
        output.print_tables(previews_blocks(previews))
    return output.INCOMPLETE if previews.failures else output.COMPLETE


def run_or_preview(
    settings: RunConfig,
    is_dry_run: bool,
    as_json: bool,
    annotated: _Annotate = lambda result: result,
    listed_as: tuple[str, str] | None = None,
) -> int:
    from rolleval.api.running import start
    from rolleval.pipeline.dry_run import preview
    from rolleval.pipeline.prepare import draft_run

    is_series = is_pattern(settings.model, settings.api_url)
    if is_series and not is_dry_run:
        return _run_checkpoints(settings, as_json)
    if not is_dry_run:
        return run_and_print(partial(start, settings, listed_as=listed_as), as_json, annotated)
    if is_series:
        check_pattern_options(settings)
        newest, *others = require_checkpoints(settings.model, SETTLE_SECONDS).whole
        say(output.notices, f"This dry run is for the newest checkpoint. Older ones: {len(others)}.", "yellow")
        planned = preview(
            draft_run(settings.model_copy(update={"model": newest.folder}), checkpoint=newest.training_step)
        )
    else:
        planned = preview(draft_run(settings))
    if as_json:
        output.print_json(planned.model_dump(mode="json"))
    else:
        output.print_tables(preview_blocks(planned))
    return output.COMPLETE


def _run_checkpoints(config: RunConfig, as_json: bool) -> int:
    from rolleval.flows.launch import run_checkpoints
    from rolleval.report.rankings import checkpoints_blocks

    with command_runner() as runner:
        results = run_checkpoints(config, runner)
    if as_json:
        output.print_json(results.model_dump(mode="json"))
    else:
        output.print_tables(checkpoints_blocks(results))
    return output.COMPLETE if results.complete else output.INCOMPLETE


@with_flags(*ACCESS_FLAGS, "same_model", *JUDGE_ACCESS_FLAGS, Limits, CostOptions, ClusterOptions)
def resume(
    run: RunArgument,
    /,
    *,
    given: Given,
    api_url: _ApiUrlFlag = None,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Go on with an incomplete run, on the rows and with the settings that it began with.

    After a run of several models, latest stands for all of them, under their one cap.
    """
    from rolleval.api.running import resume_card, start_resume
    from rolleval.pipeline.prepare import run_to_resume
    from rolleval.report.card import advice_on_a_card

    if api_url:
        given["api_url"] = api_url
    opened = open_store(store or default_store())
    rows = card_of(opened, run)
    if rows:
        with command_runner() as runner:
            card = resume_card(rows, given, runner)
        return present_card(card, as_json=json, advice=advice_on_a_card(card, run, opened.uri))
    stored = run_to_resume(opened, run, given)
    return run_and_print(partial(start_resume, stored), json)


@with_flags(RetryOptions, *ACCESS_FLAGS, "same_model", *JUDGE_ACCESS_FLAGS, Limits, CostOptions)
def retry(
    run: RunArgument, /, *, given: Given, api_url: _ApiUrlFlag = None, store: StoreFlag = None, json: JsonFlag = False
) -> int:
    """Make a new run that asks some rows of a complete one again, and keeps its other answers."""
    from rolleval.api.running import start_retry

    wanted = validated(RetryOptions, {name: given.pop(name) for name in RetryOptions.model_fields if name in given})
    if api_url:
        given["api_url"] = api_url
    return run_and_print(partial(start_retry, run, store, wanted, given), json)


@with_flags(*ACCESS_FLAGS, "same_model", "cutoff", "encoding", JudgeOptions, ServerOptions, Limits, CostOptions)
def rescore(
    run: RunArgument,
    /,
    *more_runs: Annotated[str, Parameter(name="MORE_RUNS", help="Further runs to score in the same way.")],
    keys: Annotated[
        Words, Parameter(help="FILE or NAME=FILE: withheld or corrected keys, by row id. Or RUN: that run's keys.")
    ] = None,
    given: Given,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Score a run again from its stored replies, perhaps with a judge or new keys. The earlier result is kept."""
    from rolleval.api.running import start_rescore, start_rescorings

    if not more_runs:
        return run_and_print(partial(start_rescore, run, store, keys or [], given), json)
    with command_runner() as runner:
        results = start_rescorings([run, *more_runs], store, keys or [], given, runner)
    if json:
        output.print_json([result.model_dump(mode="json") for result in results])
    else:
        for result in results:
            output.present(result, as_json=False)
    is_complete = all(result.complete for result in results) and not runner.stop.is_set
    return output.COMPLETE if is_complete else output.INCOMPLETE


@contextmanager
def command_runner() -> Iterator["Runner"]:
    """Yield the command's runner, with its progress on the terminal."""
    from rolleval.pipeline.runner import Runner
    from rolleval.report.progress import progress_display

    # Ray prints its warnings to standard output, which is for the result alone.
    with redirect_stdout(sys.stderr), progress_display(output.notices) as show:
        yield Runner(show)


def run_and_print(
    start: Callable[["Runner"], RunResult], as_json: bool, annotated: _Annotate = lambda result: result
) -> int:
    """Carry a run out, print its result, and return the exit status."""
    with command_runner() as runner:
        result = start(runner)
    return output.present(annotated(result), as_json=as_json)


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
    from rolleval.pipeline.answering.parts import run_to_merge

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
