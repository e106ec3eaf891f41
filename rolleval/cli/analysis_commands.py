"""The commands `audit`, `compare` and `contamination`, which look into rows and into finished runs."""

from typing import Annotated

from cyclopts import Parameter

from rolleval.api import reading
from rolleval.cli import output
from rolleval.cli.flags import FormatFlag, Given, JsonFlag, LatestRunArgument, LeaderboardFlag, StoreFlag, with_flags
from rolleval.config import (
    ServerOptions,
    SourceOptions,
)
from rolleval.errors import InputError
from rolleval.report.terminal import say
from rolleval.runs.run import open_run


@with_flags(
    SourceOptions, "api_url", "model_id", "api_key", "api_key_command", "header", ServerOptions, "concurrency", "seed"
)
def audit(
    what: Annotated[str, Parameter(name="DATASET_OR_RUN", help="A dataset's name, or a run's id or latest.")],
    /,
    *more_runs: Annotated[str, Parameter(name="RUN", help="Runs of other models, to find doubtful keys.")],
    given: Given,
    proposals: Annotated[
        str | None, Parameter(name="--output", help="With several runs: a CSV file for the proposed keys.")
    ] = None,
    model: Annotated[
        str | None, Parameter(help="Test the sequencing keys with this model: a local one, or a vLLM at --api-url.")
    ] = None,
    protocol: Annotated[str | None, Parameter(help="Audit a dataset's rows as this protocol offers them.")] = None,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Count the faults in a dataset's rows and keys. For several runs, list the keys that models dispute."""
    from rolleval.analysis.doubtful_keys import DoubtfulKeys
    from rolleval.report.audit import audit_blocks, doubts_blocks
    from rolleval.report.progress import progress_display

    with progress_display(output.notices) as show:
        audited = reading.audit(
            what, *more_runs, store=store, output=proposals, protocol=protocol, model=model, show=show, **given
        )
    if json:
        output.print_json(audited.model_dump(mode="json"))
    elif isinstance(audited, DoubtfulKeys):
        output.print_tables(doubts_blocks(audited, proposals))
    else:
        output.print_tables(audit_blocks(audited))


@with_flags("subsets", "encoding")
def compare(
    *references: Annotated[str, Parameter(name="RUN", help="The baseline, then the runs to compare with it.")],
    given: Given,
    metric: Annotated[reading.ComparedMetric, Parameter(help="Default: acc.")] = "acc",
    fail_if_worse: Annotated[
        float | None,
        Parameter(
            help="Exit with 1 if a run scores worse than the baseline by more than this, such as 0.01. With --format "
            "markdown, print a short comment."
        ),
    ] = None,
    min_shared: Annotated[
        float | None,
        Parameter(
            help="The gate also fails on fewer shared rows: a number, or a share of the larger run. Default: 0.9."
        ),
    ] = None,
    public: Annotated[
        str | None, Parameter(help="Show RS-I and RS-II, from a CSV file of model, domain and score.")
    ] = None,
    flipped: Annotated[str | None, Parameter(help="Write every row that flipped to this CSV file.")] = None,
    no_samples: Annotated[bool, Parameter(help="Quote no row, key or reply.")] = False,
    leaderboard: LeaderboardFlag = None,
    format: FormatFlag = "text",
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> int:
    """Compare runs on the rows that they share, led by the newest release."""
    from rolleval.analysis.arxivroll_scores import place_among_published
    from rolleval.report.comparison import comment_blocks, comparison_blocks, comparison_figures
    from rolleval.report.rankings import published_blocks, published_figures

    format = output.format_of(format, json)
    if flipped == "-":
        raise InputError("--flipped takes a file, since standard output has the comparison")
    compared = reading.compare(
        *references,
        store=store,
        metric=metric,
        public=public,
        flipped=flipped,
        no_samples=no_samples,
        fail_if_worse=fail_if_worse,
        min_shared=min_shared,
        **given,
    )
    results = (open_run(reading.store_at(store), run.run_id).result for run in compared.runs)
    tables = place_among_published(list(results), leaderboard, given.get("encoding")) if leaderboard else []
    gate = compared.gate
    if format == "json":
        output.print_json(compared.model_dump(mode="json") | output.published_json(tables))
    else:
        own = comment_blocks(compared, gate) if gate and format == "markdown" else comparison_blocks(compared)
        blocks = [*own, *published_blocks(tables)]
        output.print_in_format(format, blocks, published_figures(tables) if tables else comparison_figures(compared))
    failures = gate.failures if gate else []
    for failure in failures:
        say(output.notices, failure, "red")
    return output.INCOMPLETE if failures else output.COMPLETE


def contamination(
    run: LatestRunArgument = "latest",
    /,
    *,
    reference: Annotated[
        str | None, Parameter(help="Another model's run on the same rows, to test old against new releases.")
    ] = None,
    cutoff: Annotated[
        str | None, Parameter(help="The last day or month of the model's training data. Default: the run's.")
    ] = None,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Test whether a run's score is inflated because its model has seen the keys. It asks nothing."""
    from rolleval.report.contamination import contamination_blocks

    found = reading.contamination(run, reference=reference, cutoff=cutoff, store=store)
    if json:
        output.print_json(found.model_dump(mode="json"))
    else:
        output.print_tables(contamination_blocks(found))
