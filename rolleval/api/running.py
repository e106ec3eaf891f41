"""The public functions that ask a model or score anew. Each has a `start_` twin for the command and its runner."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, overload

import pyarrow as pa

from rolleval import results
from rolleval.api.reading import Location, store_at
from rolleval.command_results import CardResult, PickResult, WrittenPrompts
from rolleval.config import JudgeOptions, PickOptions, RetryOptions, RunConfig, ServerOptions, TaskConfig, validated
from rolleval.errors import InputError
from rolleval.exchange.evalscope import as_run_options, with_protocol_note
from rolleval.flows.card import launch_card
from rolleval.flows.launch import launch_rescorings, launch_run
from rolleval.models.local.server import keeping_servers
from rolleval.pipeline.prepare import ATTEMPT_OPTIONS, new_run, run_to_rescore, run_to_resume
from rolleval.pipeline.retry_run import run_to_retry
from rolleval.pipeline.runner import Runner
from rolleval.report.card import card_result
from rolleval.report.output_files import sink
from rolleval.report.run_result import result_with_state
from rolleval.report.tables import as_html
from rolleval.report.terminal import make_console, print_blocks
from rolleval.results import ImportSummary
from rolleval.runs.run import Run, open_run
from rolleval.service.card import CardPlan, card_to_resume, draft_card, record_card
from rolleval.service.watch import Watch
from rolleval.service.watch_file import read_file, read_watch
from rolleval.store.files import open_store
from rolleval.store.run_tables import sample_tables
from rolleval.text import counted

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_OF_A_RESCORING = (*ATTEMPT_OPTIONS, *JudgeOptions.model_fields, *ServerOptions.model_fields, "cutoff", "encoding")


class LoadedResult(results.RunResult):
    """A run's result, as `--json` prints it. It can also read its samples, and show itself in a notebook."""

    def samples(self) -> pa.Table:
        """Read every row from the store, with its prompt, reply, answer and scores."""
        return pa.concat_tables(sample_tables(open_store(self.store), self))

    def _repr_html_(self) -> str:
        return as_html(result_with_state(self))


RunResult = LoadedResult
"""The name under which the package exports it."""


@overload
def run(config: RunConfig) -> LoadedResult: ...


@overload
def run(config: Location | None = None, **options: Any) -> CardResult: ...


def run(config: RunConfig | Location | None = None, **options: Any) -> LoadedResult | CardResult:
    """Evaluate models, asking only what the store lacks. It works inside a running event loop too.

    A `RunConfig` gives one run's result. A config file, options, or both give the table of models, as in
    `run("card.toml", limit=50)` or `run(model=["a", "b"], api_url=url, datasets=["rubin"])`.

    Bad input raises `InputError`. A run that ends with rows missing returns with `complete` false.
    Ctrl-C saves the answers that have arrived, and then raises `KeyboardInterrupt` as usual.
    """
    if isinstance(config, RunConfig):
        if options or config.benchmarks:
            raise InputError("give options and `benchmarks` as keywords, without a RunConfig: run(model=…, …)")
        return _loaded_result_of(partial(start, config))
    _check_names(options, list(RunConfig.model_fields))
    stated = {name: value for name, value in options.items() if value is not None}
    return _under_a_runner(partial(start_card, read_file(Path(config) if config else None, stated)))


def resume(
    run_id: str = "latest",
    *,
    store: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    max_cost: float | None = None,
    accept_failed: bool = False,
) -> LoadedResult:
    """Go on with a run, named by its id, a prefix of it, or `latest`. `max_cost` replaces its cap."""
    options = {name: value for name, value in (("api_key", api_key), ("max_cost", max_cost)) if value is not None}
    if accept_failed:
        options["accept_failed"] = True
    return _loaded_result_of(partial(start_resume, run_to_resume(store_at(store), run_id, options)))


def load(run_id: str = "latest", *, store: str | os.PathLike[str] | None = None) -> LoadedResult:
    """Return the newest result of a stored run. Nothing is asked or written."""
    return LoadedResult(**dict(open_run(store_at(store), run_id).result))


def rescore(
    run_id: str = "latest", *, store: Location | None = None, keys: Sequence[Location] = (), **options: Any
) -> LoadedResult:
    """Score a run again from its stored replies. `keys` are files with withheld or corrected keys, or runs with such.

    `options` are fields of `RunConfig`: those of a judge, `cutoff`, and those that cannot change an answer.
    """
    _check_names(options, _OF_A_RESCORING)
    files = [keys] if isinstance(keys, str | os.PathLike) else keys
    return _loaded_result_of(partial(start_rescore, run_id, store, [os.fspath(file) for file in files], options))


def retry(
    run_id: str = "latest",
    *,
    store: Location | None = None,
    only: Sequence[str] = (),
    matching: str | None = None,
    max_tokens: int | None = None,
    **options: Any,
) -> LoadedResult:
    """Make a new run that asks some rows of a complete one again. If it has no such rows, return its own result.

    `options` are those fields of `RunConfig` that cannot change an answer, such as `api_key` and `max_cost`.
    """
    _check_names(options, ATTEMPT_OPTIONS)
    wanted = validated(RetryOptions, {"only": only, "matching": matching, "max_tokens": max_tokens})
    return _loaded_result_of(partial(start_retry, run_id, store, wanted, options))


def pick(
    file: Location,
    *,
    precision: float | None = None,
    max_cost: float | None = None,
    models: Sequence[str] = (),
) -> PickResult:
    """Find the best of a watch file's models, in rounds that drop those which are clearly behind."""
    from rolleval.flows import commands

    options = validated(PickOptions, {"precision": precision, "max_cost": max_cost, "models": models})
    return _under_a_runner(partial(commands.pick, read_watch(Path(file)), options))


def write_prompts(config: RunConfig, output: Location, *, reasoning_model: bool | None = None) -> WrittenPrompts:
    """Write the requests whose answers the store lacks, in OpenAI's batch format.

    `reasoning_model` writes what OpenAI's reasoning models accept. By default the model's name decides.
    """
    from rolleval.exchange.request_files import draft_for_files, write_requests

    draft = draft_for_files(config)
    with sink(os.fspath(output), "--output") as file:
        return write_requests(draft, file, reasoning_model=reasoning_model)


def import_answers(config: RunConfig, *files: Location) -> LoadedResult:
    """Store and score the replies in a batch's output, EvalScope's predictions or lm-eval's samples."""
    return _loaded_result_of(partial(start_import, config, [os.fspath(file) for file in files]))


def import_bundle(file: Location, *, store: Location | None = None) -> LoadedResult | CardResult:
    """Add the run in a file from `export(format="bundle")` to a store, whose own runs use nothing of it.

    A bundle of a card's several runs gives the table of models.
    """
    result = _under_a_runner(partial(start_bundle_import, file, store))
    return result if isinstance(result, CardResult) else LoadedResult(**dict(result))


def run_task(task_cfg: TaskConfig | Mapping[str, Any]) -> LoadedResult:
    """Do what EvalScope's function of this name does: evaluate a model, and print its scores."""
    options = as_run_options({name: value for name, value in dict(task_cfg).items() if value not in ({}, [])})
    result = with_protocol_note(run(validated(RunConfig, options, {name: name for name in options})))
    print_blocks(make_console(), result_with_state(result))
    return LoadedResult(**dict(result))


def start_rescore(
    run_id: str, store: Location | None, keys: Sequence[str], options: Mapping[str, Any], runner: Runner
) -> results.RunResult:
    stored = run_to_rescore(open_run(store_at(store), run_id), options, keys)
    return launch_run(runner, lambda: stored, "rescore")


def start_rescorings(
    references: Sequence[str], store: Location | None, keys: Sequence[str], options: Mapping[str, Any], runner: Runner
) -> list[results.RunResult]:
    """Score several runs again. All are checked first, so that bad input changes none of them."""
    opened = store_at(store)
    distinct = {run.id: run for run in (open_run(opened, reference) for reference in references)}
    return launch_rescorings(runner, [run_to_rescore(run, options, keys) for run in distinct.values()])


def start_retry(
    run_id: str, store: Location | None, wanted: RetryOptions, options: Mapping[str, Any], runner: Runner
) -> results.RunResult:
    earlier = open_run(store_at(store), run_id)
    new = run_to_retry(earlier, wanted, options)
    if new:
        return start_resume(new, runner)
    log.warning("Run %s has no such rows, so it stays as it is.", earlier.id)
    return earlier.result


def start_import(
    config: RunConfig,
    files: Sequence[str],
    runner: Runner,
    on_imported: Callable[[ImportSummary], None] = lambda _: None,
) -> results.RunResult:
    from rolleval.exchange.importing import import_replies

    stored, summary = import_replies(config, files)
    on_imported(summary)
    is_unchanged = not summary.added and stored.result.complete
    result = stored.result if is_unchanged else launch_run(runner, lambda: stored, "rescore")
    changes: dict[str, Any] = {"import_summary": summary}
    lacking = sum(figures.failed for figures in result.benchmarks.values())
    if lacking and not result.complete:
        changes["stopped"] = (
            f"The files lack {counted(lacking, 'answer')}. `rolleval prompts` writes their requests, and --limit and "
            "--subsets leave rows out."
        )
    return result.model_copy(update=changes)


def start_bundle_import(file: Location, store: Location | None, runner: Runner) -> results.RunResult | CardResult:
    from rolleval.exchange import bundles

    opened = store_at(store)
    imported = bundles.import_bundle(os.fspath(file), opened.uri, runner)
    if len(imported) == 1:
        return imported[0]
    rows: dict[str, list[Run]] = {}
    for result in imported:
        run = open_run(opened, result.run_id)
        rows.setdefault(run.manifest.row or result.name or result.model, []).append(run)
    return card_result(rows)


def start(config: RunConfig, runner: Runner, listed_as: tuple[str, str] | None = None) -> results.RunResult:
    with keeping_servers(between_runs=False):
        return launch_run(runner, partial(new_run, config, listed_as=listed_as))


def start_card(watch: Watch, runner: Runner) -> CardResult:
    if watch.pools:
        log.warning("`run` asks its models from this machine, whatever their pool.")
    model = watch.only_run
    if model and not model.is_pattern:
        result = start(model.config_with_keys(), runner, watch.listing_of(model))
        stored = open_run(open_store(result.store), result.run_id)
        return card_result({model.row: [replace(stored, result=result)]})

    def prepare() -> CardPlan:
        plan = draft_card(watch)
        record_card(plan, watch.name if watch.path else None)
        return plan

    return launch_card(runner, prepare)


def resume_card(rows: Mapping[str, Sequence[Run]], options: Mapping[str, Any], runner: Runner) -> CardResult:
    plan = card_to_resume(rows, options)
    return launch_card(runner, lambda: plan) if any(job.is_due for job in plan.jobs) else plan.result()


def start_resume(stored: Run, runner: Runner) -> results.RunResult:
    return stored.result if stored.result.complete else launch_run(runner, lambda: stored)


def _check_names(options: Mapping[str, Any], allowed: Sequence[str]) -> None:
    refused = [name for name in options if name not in allowed]
    if refused:
        raise InputError(f"{refused[0]} is not among the options that can be given here")


def _loaded_result_of(start: Callable[[Runner], results.RunResult]) -> LoadedResult:
    return LoadedResult(**dict(_under_a_runner(start)))


def _under_a_runner(start: Callable[[Runner], ResultT]) -> ResultT:
    runner = Runner()
    result = start(runner)
    runner.raise_caught_signal()
    return result
