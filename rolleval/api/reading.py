"""The public functions that read a store: list, compare, audit, export and report. The commands call them too.

Each imports what it needs, since a command that only lists runs should not wait for PyArrow or Matplotlib.
"""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import date
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from rolleval.config import DataConfig, ModelOptions, RunConfig, SourceOptions, default_store, flag_of, validated
from rolleval.control import Progress
from rolleval.errors import InputError
from rolleval.report.output_files import sink
from rolleval.results import RunState, RunSummary
from rolleval.runs.cards import card_of, open_runs, runs_of_one_model, weightings_of
from rolleval.runs.listing import RunFilter, listed_runs
from rolleval.runs.run import Run, open_run
from rolleval.store.files import Store, open_store

if TYPE_CHECKING:
    from rolleval.analysis.audit import Audit
    from rolleval.analysis.comparison import Comparison
    from rolleval.analysis.contamination import Contamination
    from rolleval.analysis.doubtful_keys import DoubtfulKeys

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]
ExportFormat = Literal["jsonl", "csv", "parquet", "mera", "bundle", "eee"]
FigureFormat = Literal["svg", "pdf", "png"]
ComparedMetric = Literal[
    "acc", "acc_norm", "acc_raw", "exact_match", "judge_score", "right_probability", "bits_per_byte"
]

_MIN_SHARED = 0.9
_FORMATS_BY_SUFFIX: dict[str, ExportFormat] = {".csv": "csv", ".parquet": "parquet", ".zip": "mera"}


def store_at(location: Location | None) -> Store:
    return open_store(_store_location(location))


def _store_location(location: Location | None) -> str:
    # An unset shell variable must not stand for the default store.
    if location is not None and not os.fspath(location).strip():
        raise InputError("--store is empty")
    return os.fspath(location or default_store())


def list_runs(
    *,
    store: Location | None = None,
    model: str | None = None,
    dataset: str | None = None,
    tags: Sequence[str] = (),
    states: Sequence[RunState] = (),
    limit: int | None = None,
) -> list[RunSummary]:
    """List a store's runs, newest first. `model` and `dataset` may be globs."""
    wanted_states = _as_tuple(states)
    for state in wanted_states:
        _check_choice("a state", state, RunState)
    listed = listed_runs(store_at(store), RunFilter(model, dataset, _as_tuple(tags), wanted_states))
    return [run.summary for run in islice(listed, limit)]


def _as_tuple(words: Sequence[str]) -> tuple[str, ...]:
    """Take a lone string as one word, although it is a sequence too."""
    return (words,) if isinstance(words, str) else tuple(words)


def compare(
    *runs: str,
    store: Location | None = None,
    metric: ComparedMetric = "acc",
    subsets: Sequence[str] = (),
    public: Location | None = None,
    flipped: Location | None = None,
    no_samples: bool = False,
    fail_if_worse: float | None = None,
    min_shared: float | None = None,
    encoding: str | None = None,
) -> "Comparison":
    """Compare each run with the first, on the rows that they share.

    `subsets` has globs such as `2026a_*`, and `public` is a table of public scores, for RS-I. Every row that has
    flipped is written to the CSV file `flipped`. With `fail_if_worse`, the result's `gate` has the verdict.
    """
    from rolleval.analysis import comparison
    from rolleval.analysis.arxivroll_scores import read_public_scores
    from rolleval.analysis.card_comparison import compare_models
    from rolleval.report.tables import csv_writer

    if len(runs) < (2 if flipped or subsets or fail_if_worse is not None else 1):
        raise InputError("give the baseline's run and then the others, as in: rolleval compare RUN latest")
    if flipped and no_samples:
        raise InputError("--flipped writes rows' keys, which --no-samples keeps back. Give one of the two")
    if fail_if_worse is not None and not 0 <= fail_if_worse < 1:
        raise InputError("--fail-if-worse takes a share from 0 to below 1, such as 0.01 for one point")
    if min_shared is not None and fail_if_worse is None:
        raise InputError("--min-shared needs --fail-if-worse")
    if min_shared is not None and not min_shared >= 0:
        raise InputError("--min-shared takes a number of rows, or a share of them such as 0.9")
    _check_choice("the metric", metric, ComparedMetric)
    options = validated(SourceOptions, {"encoding": encoding, "subsets": list(_as_tuple(subsets))})
    scores = read_public_scores(os.fspath(public), options.encoding) if public else None
    opened = store_at(store)
    with sink(os.fspath(flipped), "--flipped") if flipped else nullcontext() as file:
        write = csv_writer(file, list(comparison.Flip.model_fields)) if file else lambda _: None

        def compare_runs(references: Sequence[str], globs: Sequence[str]) -> "Comparison":
            return comparison.compare(
                opened,
                references,
                metric,
                scores,
                lambda flip: write([dict(flip).values()]),
                globs,
                no_samples=no_samples,
            )

        compared = compare_models(opened, runs, metric, options.subsets, compare_runs)
    if fail_if_worse is None:
        return compared
    return comparison.with_gate(compared, fail_if_worse, _MIN_SHARED if min_shared is None else min_shared)


@overload
def audit(what: str, **options: Any) -> "Audit": ...
@overload
def audit(what: str, second_run: str, /, *more_runs: str, **options: Any) -> "DoubtfulKeys": ...
def audit(  # type: ignore[misc]
    what: str,
    *more_runs: str,
    store: Location | None = None,
    output: Location | None = None,
    protocol: Location | None = None,
    model: str | None = None,
    show: Callable[[Progress], None] = lambda _: None,
    **options: Any,
) -> "Audit | DoubtfulKeys":
    """Count the faults in a dataset's rows and keys or, for a run, also the bias in its replies.

    For several runs, list the rows on which good models agree against the key. `output` is then a CSV file for the
    proposed keys, which `rescore` takes as `keys`.

    With `model`, the sequencing keys are tested too. `options` are fields of `RunConfig`, such as `data` and `api_url`.
    """
    from rolleval.analysis.audit import audit_dataset, audit_run
    from rolleval.analysis.key_audit import check_keys, draft_for_keys
    from rolleval.datasets.protocols import protocol_named
    from rolleval.datasets.sources import chosen_benchmarks
    from rolleval.pipeline.runner import Runner

    if not what.strip():
        raise InputError("give a dataset's name or a run to audit")
    opened = store_at(store)
    if more_runs:
        if options or protocol or model:
            raise InputError("runs are audited on their own rows, so they take only --output, --store and --json")
        return _audit_keys(opened, [what, *more_runs], output)
    if output:
        raise InputError(
            "--output needs the runs of two or more models, as in: rolleval audit RUN RUN --output keys.csv"
        )
    if _names_a_run(opened, what, options):
        if options or protocol or model:
            raise InputError("a run is audited on its own rows and protocol, so it takes only --store and --json")
        return audit_run(open_run(opened, what))
    values = {"datasets": what, "store": _store_location(store), **options}
    of_rows = {name: value for name, value in values.items() if name in DataConfig.model_fields}
    others = [name for name in values if name not in of_rows]
    if others and not model:
        raise InputError(f"{flag_of(others[0])} needs --model")
    config = validated(DataConfig, of_rows, {"datasets": "a dataset's name"})
    chosen_benchmarks(config)
    rules = protocol_named(os.fspath(protocol or "standard"))
    checks = None
    if model:
        run = draft_for_keys(validated(RunConfig, {**values, "model": model, "method": "text"}))
        runner = Runner(show)
        try:
            checks = runner.supervise(lambda: check_keys(run, runner))
        finally:
            runner.raise_caught_signal()
    audited = audit_dataset(open_store(config.store, create=True), config, rules)
    return audited.model_copy(update={"key_checks": checks or audited.key_checks})


def _audit_keys(store: Store, references: Sequence[str], output: Location | None) -> "DoubtfulKeys":
    from rolleval.analysis.doubtful_keys import doubtful_keys
    from rolleval.report.audit import write_proposals

    if output and Path(output).suffix.lower() != ".csv":
        raise InputError("--output takes a file that ends in .csv")
    if output and Path(output).expanduser().exists():
        raise InputError(f"{output} exists, and may hold your edits. Remove it, or give --output another name")
    runs = {run.id: run for name in references for run in _with_scores(open_runs(store, name, references))}
    found = doubtful_keys(list(runs.values()))
    if output:
        with sink(os.fspath(output), "--output") as file:
            write_proposals(found, file)
    return found


def contamination(
    run: str, *, reference: str | None = None, cutoff: date | str | None = None, store: Location | None = None
) -> "Contamination":
    """Test whether a run's model has seen the keys, from stored answers alone.

    `reference` is another model's run on the same rows. `cutoff` is the last day or month of the model's training data.
    """
    from rolleval.analysis.contamination import find_contamination

    last_day = validated(ModelOptions, {"model": "any", "cutoff": cutoff}).cutoff
    opened = store_at(store)
    if reference is None:
        return find_contamination(_runs_to_test(opened, run), [], last_day)
    tested = _runs_to_test(opened, run, beside=[reference])
    return find_contamination(tested, _runs_to_test(opened, reference, beside=[run]), last_day)


def _runs_to_test(store: Store, reference: str, beside: Sequence[str] = ()) -> list[Run]:
    return _with_scores(runs_of_one_model(store, reference, beside))


def export(
    run: str,
    output: Location,
    *,
    store: Location | None = None,
    format: ExportFormat | None = None,
    scoring: str = "",
    add_to: Location | None = None,
    developer: str | None = None,
    organization: str | None = None,
) -> None:
    """Write a run's samples, or a MERA submission. `format` follows from the file's ending unless it is given.

    `add_to` is a submission whose other tasks go into the new one. The format `eee` writes a folder for Every
    Eval Ever, which asks for the model's `developer` and the `organization` that ran it.
    """
    from rolleval.report import export as formats
    from rolleval.report.every_eval_ever import write_records
    from rolleval.report.run_result import incomplete_notice, retry_notice
    from rolleval.report.submission import write_submission
    from rolleval.store.run_tables import sample_tables

    format = format or ("mera" if add_to else _FORMATS_BY_SUFFIX.get(Path(output).suffix.lower(), "jsonl"))
    _check_choice("the format", format, ExportFormat)
    if add_to and format != "mera":
        raise InputError("--add-to needs --format mera")
    if (developer or organization) and format != "eee":
        raise InputError("--developer and --organization need --format eee")
    opened = store_at(store)
    if scoring:
        chosen = [open_run(opened, run, scoring=scoring)]
    elif format == "bundle":
        chosen = open_runs(opened, run)
    else:
        chosen = runs_of_one_model(opened, run)
    if format == "eee":
        for stored in chosen:
            for path in write_records(stored, os.fspath(output), developer, organization):
                log.info("Wrote %s", path)
        return
    if format == "bundle":
        from rolleval.exchange.bundles import export_bundle

        export_bundle(chosen, os.fspath(output))
        return
    with sink(os.fspath(output), "--output") as file:
        if format == "mera":
            stored = _run_to_submit(chosen)
            chosen = [stored]
            write_submission(
                stored.store, stored.manifest, stored.result, file, Path(add_to).expanduser() if add_to else None
            )
        else:
            writers = {"jsonl": formats.write_jsonl, "csv": formats.write_csv, "parquet": formats.write_parquet}
            tables = [sample_tables(stored.store, stored.result) for stored in chosen]
            writers[format](chain.from_iterable(tables), file)
    for stored in chosen:
        if stored.result.retry:
            log.warning("%s", retry_notice(stored.result.retry))
        if not stored.result.complete:
            log.warning("%s", incomplete_notice(stored.result))


def _run_to_submit(of_a_model: Sequence[Run]) -> Run:
    from rolleval.datasets.catalog import benchmark_named

    with_tasks = [
        run for run in of_a_model if any(benchmark_named(b.name).submission_name for b in run.manifest.benchmarks)
    ]
    first, *others = with_tasks or of_a_model[:1]
    for other in others:
        log.warning("Run %s has further tasks. To add them, export it with --add-to and this file.", other.id)
    return first


def write_report(
    *runs: str,
    output: Location = "rolleval-report.html",
    store: Location | None = None,
    figures: Location | None = None,
    figure_formats: Sequence[FigureFormat] = ("svg", "pdf", "png"),
    mlflow: bool = False,
    no_samples: bool = False,
) -> list[Path]:
    """Write the HTML report of a run, or of several side by side, and return the files that were written.

    With `figures`, each of its figures is also saved into that folder. The default run is the latest. With
    `no_samples`, nothing in them quotes a row, a key or a reply.
    """
    from rolleval.pipeline.prepare import check_mlflow
    from rolleval.report.html.charts import collected_figures
    from rolleval.report.html.figure_files import save_figures
    from rolleval.report.html.page import report_page
    from rolleval.report.tracking import log_to_mlflow

    for format in figure_formats:
        _check_choice("a figure's format", format, FigureFormat)
    if mlflow:
        check_mlflow()
    opened = store_at(store)
    chosen = list({run.id: run for name in runs or ["latest"] for run in _runs_to_report(opened, name, runs)}.values())
    with sink(os.fspath(output), "--output") as file, collected_figures() as drawn:
        page = report_page(chosen, weightings=weightings_of(run.config for run in chosen), no_samples=no_samples)
        file.write(page.encode())
    saved = save_figures(drawn, chosen, Path(figures).expanduser(), figure_formats) if figures else []
    if mlflow:
        for run in chosen:
            own_page = page if len(chosen) == 1 else report_page([run], no_samples=no_samples)
            log.info("Run %s is %s in MLflow.", run.id, log_to_mlflow(run, own_page))
    return [Path(output).expanduser().absolute(), *saved]


def _runs_to_report(store: Store, reference: str, beside: Sequence[str]) -> list[Run]:
    found = open_runs(store, reference, beside)
    for name, of_model in card_of(store, reference, beside).items():
        if not of_model:
            log.warning("%s has no run, and is left out.", name)
    return _with_scores(found)


def _with_scores(found: Sequence[Run]) -> list[Run]:
    """Leave out the runs without scores, unless there is no other."""
    scored = [run for run in found if run.result.scoring_id] or list(found)
    for run in found:
        if run not in scored:
            log.warning("Run %s, of %s, has no scores yet, and is left out.", run.id, run.result.label)
    return scored


def _names_a_run(store: Store, what: str, options: dict[str, Any]) -> bool:
    from rolleval.datasets.catalog import dataset_names

    if what.lower() in (*dataset_names(), *options.get("data", ())):
        return False
    return what == "latest" or what[:1].isdigit() or any(listed_runs(store, RunFilter(model=what)))


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
