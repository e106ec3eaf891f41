"""The commands `prompts`, `import` and `eval`, for answers from elsewhere and for those who come from EvalScope."""

from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rolleval.cli import output
from rolleval.cli.flags import REQUIRED, ConfigFlag, Given, JsonFlag, flag_group, run_config, with_flags
from rolleval.cli.run_commands import DryRunFlag, command_runner, present_card, run_and_print, run_or_preview
from rolleval.command_results import CardResult
from rolleval.config import RunConfig
from rolleval.errors import InputError
from rolleval.exchange.evalscope import as_run_options, with_protocol_note
from rolleval.report.terminal import say
from rolleval.results import ImportSummary
from rolleval.text import byte_size, counted

_EVALSCOPE = "EvalScope's flags"


def _of_evalscope(words: str) -> Parameter:
    return Parameter(help=words, group=flag_group(_EVALSCOPE))


@with_flags(RunConfig)
def prompts(
    *,
    target: Annotated[
        str,
        Parameter(
            name="--output", help="The file to write; - is standard output.", allow_leading_hyphen=True, group=REQUIRED
        ),
    ],
    reasoning_model: Annotated[
        bool | None,
        Parameter(
            negative="--no-reasoning-model",
            help="Write max_completion_tokens and no temperature, as OpenAI's reasoning models need. "
            "Default: by the model's name.",
        ),
    ] = None,
    given: Given,
    config: ConfigFlag = None,
    json: JsonFlag = False,
) -> None:
    """Write the requests that the store lacks, for OpenAI's Batch API or `vllm run-batch`. Nothing is asked."""
    from rolleval.api.running import write_prompts
    from rolleval.models.batch_format import MOST_BYTES, MOST_REQUESTS

    if not target.strip():
        raise InputError("--output is empty")
    settings, as_json = _without_dry_run(config, given, "prompts")
    json = json or as_json
    if json and target == "-":
        raise InputError("--json needs standard output, so give --output a file")
    written = write_prompts(settings, target, reasoning_model=reasoning_model)
    if json:
        output.print_json(written.model_dump(mode="json"))
    else:
        size = byte_size(written.bytes)
        stored = counted(written.reused, "answer")
        words = f"Wrote {counted(written.requests, 'request')} ({size}). The store already has {stored}."
        say(output.notices if target == "-" else output.results, words)
    if written.requests > MOST_REQUESTS or written.bytes > MOST_BYTES:
        say(output.notices, "OpenAI takes 50,000 requests and 200 MB a file. --part I/N writes a share.", "yellow")
    advice = "To score the replies: `rolleval import FILE…`, with all their files and the same flags of the run."
    say(output.notices, advice, "dim")


@with_flags(RunConfig)
def import_(
    *files: Annotated[
        str, Parameter(name="FILE", help="A bundle, a batch's output, or EvalScope's or lm-eval's files or folder.")
    ],
    given: Given,
    config: ConfigFlag = None,
    json: JsonFlag = False,
) -> int:
    """Add a run that came as a bundle, or store and score replies that were got elsewhere. Nothing is asked.

    A bundle takes only --store. Replies need the flags of their run.

    Exit status: 0 complete, 1 some rows lack an answer, 2 bad input or no reply that matches.
    """
    from rolleval.api.running import start_bundle_import, start_import
    from rolleval.exchange.bundles import is_bundle

    if not files:
        raise InputError("say which files to import, before the flags")
    has_flags_of_a_run = bool(config or given.keys() - {"store"})
    if len(files) == 1 and not has_flags_of_a_run:
        with command_runner() as runner:
            imported = start_bundle_import(files[0], given.get("store"), runner)
        if isinstance(imported, CardResult):
            return present_card(imported, as_json=json, advice="The store had these runs before the import.")
        return output.present(imported, as_json=json)
    if any(map(is_bundle, files)):
        raise InputError("a bundle holds its run's settings, so import it alone, with no flag but --store and --json")
    settings, as_json = _without_dry_run(config, given, "import")
    return run_and_print(partial(start_import, settings, files, on_imported=_print_summary), json or as_json)


def _without_dry_run(config: Path | None, given: Given, command: str) -> tuple[RunConfig, bool]:
    """Read the settings of a command that has no dry run, and whether its config file asks for JSON."""
    settings, switches = run_config(config, given)
    if "dry_run" in switches:
        raise InputError(f"{config}: dry_run is set, and `rolleval {command}` has no dry run. Nothing was written")
    return settings, "json" in switches


def _print_summary(summary: ImportSummary) -> None:
    say(
        output.notices, f"Imported {counted(summary.added, 'answer')}. The store already had {summary.known:,}.", "bold"
    )
    for note in (*summary.notes, *(skipped.sentence for skipped in summary.skipped)):
        say(output.notices, note, "yellow")


@with_flags(RunConfig)
def eval(
    *,
    given: Given,
    generation_config: Annotated[str | None, _of_evalscope("JSON, or key=value,key=value.")] = None,
    dataset_args: Annotated[
        str | None, _of_evalscope("JSON by dataset, with subset_list, local_path, few_shot_num or system_prompt.")
    ] = None,
    eval_batch_size: Annotated[int | None, _of_evalscope("As --concurrency.")] = None,
    eval_type: Annotated[str | None, _of_evalscope("openai_api or llm_ckpt.")] = None,
    dataset_hub: Annotated[str | None, _of_evalscope("As --hub.")] = None,
    ignore_errors: Annotated[bool | None, _of_evalscope("As --accept-failed.")] = None,
    work_dir: Annotated[str | None, _of_evalscope("Not used; see --store.")] = None,
    dataset_dir: Annotated[str | None, _of_evalscope("Not used; see --store.")] = None,
    no_timestamp: Annotated[bool | None, _of_evalscope("Not used.")] = None,
    use_cache: Annotated[str | None, _of_evalscope("Not used; see `rolleval import`.")] = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """`run` under EvalScope's name for it, with its flags too. As there, --model-id only names the run."""
    theirs = {name: value for name, value in locals().items() if name not in ("given", "dry_run", "json")}
    return run_or_preview(run_config(None, as_run_options(theirs | given))[0], dry_run, json, with_protocol_note)
