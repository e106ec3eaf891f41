"""Lay out a run's result as tables and lines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rolleval.advice import for_the_reader, next_step, option_name
from rolleval.datasets.arxivroll import release_dates
from rolleval.datasets.catalog import benchmark_named
from rolleval.models.prices import is_stated
from rolleval.report.cells import (
    METRIC_TITLES,
    finding_note,
    how_asked,
    interval_cells,
    metric_title,
    p_value,
    percent,
    plain_percent,
    points,
    with_finding,
    with_interval,
)
from rolleval.report.states import process_table, state_line
from rolleval.report.tables import Block, Cell, Gap, Heading, Line, Table, warning_lines
from rolleval.results import (
    CONTINUOUS_METRICS,
    INSTRUCTION,
    STATUSES,
    SUBJECT,
    TEXT_METRICS,
    AllPrompts,
    BenchmarkResult,
    GroupResult,
    JudgeResult,
    Price,
    Prompting,
    Retry,
    RunResult,
    Usage,
    Verdicts,
)
from rolleval.store.runs import command_for
from rolleval.text import counted, dollars, duration, excerpt, shortened

NO_PRICE = "unknown; --price IN,OUT states the price."
_MOST_RANGES = 8


def result_blocks(result: RunResult, *, to_publish: bool = False, with_paths: bool = True) -> Iterator[Block]:
    """Lay out a result. `to_publish` is for readers without the store, who get more groups and no paths or bills."""
    yield Heading(f"{result.title}, run {result.run_id}")
    if result.tags:
        yield Line(f"Tags: {', '.join(result.tags)}", "dim")
    is_live = result.state in ("running", "queued") and not result.complete
    has_parts = any(process.part for process in result.processes)
    if has_parts or (result.processes and result.state != "stopped"):
        yield process_table(result)
    if is_live:
        return
    for way in ways_of_asking(result):
        yield Line(way, "bold")
    if result.complete and to_publish:
        yield _units(result)
    for name, benchmark in result.benchmarks.items():
        yield Gap()
        asked = how_asked(result.protocol, result.method, [name])
        heading = f"{name}: {benchmark.title}. {asked[0].upper()}{asked[1:]}"
        if to_publish:
            # In LaTeX this heading is a table's caption, and nothing else says whose score it is.
            asked = f"Protocol {result.protocol.title}, method {result.method}, {result.prompting.shots}-shot"
            heading = f"{result.label} on {name}: {benchmark.title}. {asked}"
        yield Heading(heading)
        if result.complete:
            yield from _benchmark_blocks(name, benchmark, result, to_publish)
        else:
            yield Line(partial_score(benchmark))
            yield Line(_statuses(benchmark))
    yield Gap()
    yield from warning_lines(result.warnings)
    if result.scoring_id and to_publish:
        yield Line(_usage(result))
    elif result.scoring_id:
        yield Line(_costs(result))
        judge = result.judge
        if judge:
            cost = dollars(judge.billed.dollars)
            tokens = f"{judge.billed.prompt_tokens:,} in, {judge.billed.completion_tokens:,} out"
            yield Line(f"The judge was asked {counted(judge.asked, 'time')}. Tokens billed: {tokens}. Cost: {cost}.")
        yield from costs_by_benchmark([result])
        if result.lost.answers:
            yield Line(f"Not in that bill: {lost_in_words(result.lost)}.", "yellow")
        basis = basis_of_cost(result)
        if basis:
            yield Line(basis, "dim")
        if with_paths:
            yield Line(f"Files: {result.store}/runs/{result.run_id}", "dim")
        if with_paths and result.report:
            yield Line(f"Report: {result.report}", "dim")
    elif result.part:
        state = "done" if result.part.complete else "not done"
        yield Line(
            f"Part {result.part.index} of {result.part.count} is {state}: it asked {counted(result.asked, 'row')}.",
        )
        merge = command_for("merge", result.run_id, result.store)
        yield Line(f"When all parts are done: {merge}")
    elif result.missing:
        rows = [[m.benchmark, m.subset, _ranges(m.ranges), f"{m.rows:,}"] for m in result.missing]
        yield Table(["benchmark", "subset", "rows without an answer", "in all"], rows, left=3)
    else:
        yield Line("This run has no scores yet.")
    if result.lost.answers and not result.scoring_id:
        yield Line(f"Not stored so far: {lost_in_words(result.lost)}.", "yellow")
    if result.complete and not to_publish:
        # In a terminal, the eye is on the last lines.
        yield Gap()
        yield _units(result)
        for name, benchmark in result.benchmarks.items():
            headline, _ = _score_lines(benchmark, result)
            yield Line(f"{name}: {headline}", "bold cyan")


def _units(result: RunResult) -> Line:
    but = ", except bits per byte" if result.method == "text" else ""
    return Line(f"Scores are percentages{but}, with their 95% intervals in brackets.", "dim")


def ways_of_asking(result: RunResult) -> Iterator[str]:
    if result.thinking:
        yield f"Thinking was {result.thinking} ({option_name('thinking')})."
    if result.constrained:
        yield f"Replies were constrained to each row's valid answers ({option_name('constrain')})."
    if result.imported:
        yield f"{counted(result.imported, 'answer')} came from `rolleval import`."
    if result.completions:
        yield f"Prompts were sent without a chat template ({option_name('completions')})."
    asked_with = _prompting(result.prompting)
    if asked_with:
        yield f"Asked with {asked_with}."
    if result.retry:
        yield retry_notice(result.retry)
    failed = sum(benchmark.failed for benchmark in result.benchmarks.values())
    if result.accepts_failed and failed:
        yield f"{counted(failed, 'row')} without a reply counted as wrong ({option_name('accept_failed')})."


def retry_notice(retry: Retry) -> str:
    kinds = list(retry.only)
    if retry.matching:
        kinds.append(f"matching “{excerpt(retry.matching, 60)}”")
    asked = f"{counted(retry.samples, 'row')} ({', '.join(kinds)}) asked again"
    if retry.max_tokens:
        asked += f" with --max-tokens {retry.max_tokens}"
    if retry.earlier_samples:
        asked += f", after {retry.earlier_samples:,} in earlier retries"
    return f"A retry of run {retry.run_id}: {asked}. The other answers were kept."


def partial_score(result: BenchmarkResult) -> str:
    """Say what an incomplete run has in place of a score."""
    partial = result.partial
    if not partial:
        return f"No score yet: {result.samples - result.failed:,} of {result.samples:,} have been asked."
    asked = f"No score yet: {partial.rows:,} of {counted(result.rows, 'row')} asked."
    if result.verdicts and result.verdicts.missing:
        asked += f" The judge has {result.verdicts.missing:,} left to mark."
    return f"{asked} Partial accuracy, on those alone: {plain_percent(partial.acc.value)}%." if partial.acc else asked


def lost_in_words(lost: Usage) -> str:
    cost = f", or {dollars(lost.dollars)}" if lost.dollars else ""
    tokens = lost.prompt_tokens + lost.completion_tokens
    return (
        f"up to {counted(lost.answers, 'request')} that may have been billed and lost, of about {tokens:,} tokens{cost}"
    )


def result_with_state(result: RunResult, *, to_publish: bool = False) -> Iterator[Block]:
    yield from result_blocks(result, to_publish=to_publish)
    if not (result.part or result).complete:
        yield Line(incomplete_notice(result), "yellow")


def result_figures(result: RunResult) -> Table:
    """Lay a result out for CSV: one figure to a row, as a share with its interval. An incomplete run has none."""
    header = ["model", "run_id", "protocol", "method", "shots", "benchmark", "dimension", "group", "rows", "metric"]
    header += ["value", "low", "high", "memorised_releases"]
    if not result.complete:
        return Table(header, [])
    run: list[Cell] = [result.label, result.run_id, result.protocol.title, result.method, result.prompting.shots]
    rows: list[list[Cell]] = []
    for name, benchmark in result.benchmarks.items():
        dimensions: dict[str, dict[str, GroupResult]] = {"all": {"all": benchmark}, **benchmark.groups}
        for dimension, groups in dimensions.items():
            for value, group in groups.items():
                for metric, estimate in group.metrics.items():
                    cells = [*interval_cells(estimate), " ".join(benchmark.memorised_releases)]
                    rows.append([*run, name, dimension, value, group.rows, metric, *cells])
    return Table(header, rows)


def incomplete_notice(result: RunResult) -> str:
    return f"{state_line(result)}\n{next_step(result)}"


def extent_note(result: RunResult, figures: BenchmarkResult) -> str:
    """Say, for the place beside a score, that it rests on only some of the rows or on a retry, if it does."""
    notes = []
    limit = result.limit
    if limit:
        first = counted(int(limit), "row") if limit >= 1 else f"{100 * limit:g}%"
        notes.append(f"limited to the first {first} of each {'subject' if SUBJECT in figures.groups else 'subset'}")
    if figures.sample:
        notes.append("a random sample")
    if result.retry:
        notes.append(f"a retry, with {counted(result.retry.all_samples, 'row')} asked again")
    return ", ".join(notes)


def _ranges(ranges: list[tuple[int, int]]) -> str:
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:_MOST_RANGES])
    return shown if len(ranges) <= _MOST_RANGES else f"{shown}, … (--json has all)"


def _costs(result: RunResult) -> str:
    retries = ""
    if result.retries:
        retries = f" with {result.retries:,} {'retry' if result.retries == 1 else 'retries'}"
    asked = (
        f"Reused {counted(result.reused, 'answer')} and asked {result.asked:,}{retries}, in {duration(result.seconds)}."
    )
    tokens = f"{result.billed.prompt_tokens:,} in, {result.billed.completion_tokens:,} out"
    if result.is_local and not result.price:
        return f"{asked} Tokens: {tokens}."
    if not result.price and result.billed.dollars is None:
        cost = for_the_reader(NO_PRICE, "unknown; `price = [IN, OUT]` in the watch file states the price.")
    elif result.billed.dollars is None:
        cost = "unknown, as the endpoint left token counts out."
    elif result.usage.dollars in (None, result.billed.dollars):
        cost = f"{dollars(result.billed.dollars)}."
    else:
        cost = f"{dollars(result.billed.dollars)}, or {dollars(result.usage.dollars)} with the reused answers."
    if result.model_check and result.model_check.dollars:
        cost += f" Checking the model cost {dollars(result.model_check.dollars)} more."
    return f"{asked} Tokens billed to this run: {tokens}. Cost: {cost}"


def costs_by_benchmark(results: Sequence[RunResult]) -> Iterator[Line]:
    """Say what each benchmark's answers and verdicts have cost in these runs, as far as that is known."""
    costs: dict[str, float] = defaultdict(float)
    extras = set()
    for result in results:
        judged = result.judge.usage_by_benchmark if result.judge else {}
        for name, usage in [*result.usage_by_benchmark.items(), *judged.items()]:
            if usage.dollars is not None:
                costs[name] += usage.dollars
        if result.reused:
            extras.add("the reused answers")
        if any(usage.dollars for usage in judged.values()):
            extras.add("the judge")
    if len(costs) > 1:
        included = f", with {' and '.join(sorted(extras))}" if extras else ""
        yield Line(f"By benchmark{included}: {', '.join(f'{name} {dollars(cost)}' for name, cost in costs.items())}.")


def _usage(result: RunResult) -> str:
    usage = result.usage
    cost = f", worth {dollars(usage.dollars)}" if usage.dollars is not None else ""
    return f"The answers took {usage.prompt_tokens:,} tokens in and {usage.completion_tokens:,} out{cost}."


def basis_of_cost(result: RunResult) -> str | None:
    if result.usage.is_reported or result.billed.is_reported:
        return "The cost is what the endpoint reported with its replies."
    return price_line(result.price) if result.price else None


def price_line(price: Price) -> str:
    source = option_name("price") if is_stated(price) else price.source
    return f"A million tokens cost {dollars(price.input)} in and {dollars(price.output)} out, by {source}."


def _scores_table(result: BenchmarkResult, run: RunResult) -> Table:
    """Put a benchmark's scores into a table, since LaTeX prints nothing else."""
    rows = [[metric_title(name, result), with_interval(value, name)] for name, value in result.metrics.items()]
    about = [counted(result.rows, "row"), extent_note(run, result), finding_note(result.memorised_releases)]
    notes = [f"{', '.join(filter(None, about))}.", result.which_acc]
    return Table(["metric", "score"], rows, notes=[Line(note) for note in notes if note])


def _score_lines(result: BenchmarkResult, run: RunResult) -> tuple[str, list[Line]]:
    """Return a benchmark's headline, and the lines with its lesser metrics."""
    figures = {m: f"{metric_title(m, result)} {with_interval(value, m)}" for m, value in result.metrics.items()}
    continuous = [figures.pop(metric) for metric in CONTINUOUS_METRICS[run.method]]
    of_replies = [figures.pop(metric) for metric in ("valid_acc", "coverage") if metric in figures]
    of_texts = [figures.pop(metric) for metric in TEXT_METRICS if metric in figures]
    first = with_finding(figures.pop(headline_metric(result)), result.memorised_releases)
    headline = "   ".join([first, *figures.values()])
    if not result.scored:
        headline = "acc unscored, since the rows have no keys"
    elif extent_note(run, result):
        headline += f"   ({extent_note(run, result)})"
    lesser = []
    if result.which_acc:
        lesser += [Line("   ".join(of_texts)), Line(result.which_acc, "dim")]
    if continuous or of_replies:
        lesser.append(Line("   ".join([*continuous, *of_replies])))
    return headline, lesser


def _benchmark_blocks(name: str, result: BenchmarkResult, run: RunResult, to_publish: bool) -> Iterator[Block]:
    if to_publish:
        yield _scores_table(result, run)
    else:
        _, lesser = _score_lines(result, run)
        yield from lesser
    beside = {"chance": result.chance} if result.scored else {}
    if result.scored and result.ceiling != 1:
        beside["ceiling"] = result.ceiling
    if result.scored and run.prompting.rotate:
        beside["position bias"] = result.position_bias
    if result.well_formed is not None:
        beside["well_formed"] = result.well_formed
    if beside:
        yield Line("   ".join(f"{title} {plain_percent(share)}" for title, share in beside.items()))
    yield Line(_statuses(result))
    if result.verdicts and run.judge and result.scored:
        yield from _verdicts_blocks(result, result.verdicts, run.judge)
    sample = result.sample
    if sample:
        settings = for_the_reader(
            f"--precision {sample.precision:g} --seed {sample.seed}",
            f"precision {sample.precision:g}, seed {sample.seed}",
        )
        yield Line(
            f"They are a random sample of {sample.population:,} ({'a pick' if sample.is_of_a_pick else settings})."
        )
    if result.all_prompts:
        yield from _prompts_blocks(result, result.all_prompts)
    if not result.scored or not result.groups:
        return
    task_names = benchmark_named(name).tasks
    if task_names:
        yield Gap()
        yield from _releases_blocks(result, task_names)
        if headline_metric(result) != "acc":
            yield Line("As the protocol says, these are means over subsets: a task's is its mean over domains.", "dim")
        yield Gap()
        domains = result.groups["domain"].items()
        title = METRIC_TITLES.get(headline_metric(result), "acc")
        yield Table(["domain", "rows", title], [[d, f"{g.rows:,}", _acc(g)] for d, g in domains])
        if result.papers or "cutoff" in result.groups:
            yield from _dates_blocks(result)
    else:
        yield from _groups_blocks(result, run, to_publish)


def _prompts_blocks(result: BenchmarkResult, found: AllPrompts) -> Iterator[Block]:
    metrics = [name for name, value in result.metrics.items() if value]
    rows: list[list[Cell]] = []
    for label, group in result.groups[INSTRUCTION].items():
        scores = (with_interval(group.metrics[name], name) for name in metrics)
        rows.append([label, f"{group.answered:,}", *scores, plain_percent(group.well_formed)])
    yield Gap()
    yield Table(["prompt", "answered", *metrics, "well_formed"], rows)
    yield from map(Line, prompt_findings(found))


def prompt_findings(found: AllPrompts) -> Iterator[str]:
    """Say how much the answers and the score depend on the prompt."""
    prompts = len(found.instructions)
    yield f"The answer is the same under all {prompts} prompts in {percent(found.same_answer)}% of the rows."
    if not found.gaps:
        return
    widest = found.gaps[0]
    if not widest.value:
        yield "All prompts have the same acc."
        return
    yield (
        f"Best less worst acc, prompt {widest.better} less prompt {widest.worse}: {points(widest)} points, "
        f"p {p_value(widest.p_holm)} by a paired test, corrected for {counted(len(found.gaps), 'pair')}."
    )
    # The statistics import NumPy, which a command that only shows a result should not wait for.
    from rolleval.scoring.statistics import SIGNIFICANT

    clear = [f"{gap.better} beats {gap.worse}" for gap in found.gaps if gap.p_holm < SIGNIFICANT]
    yield f"Beyond chance, prompt {', '.join(clear)}." if clear else "No prompt beats another beyond chance."


def _statuses(result: BenchmarkResult) -> str:
    numbers = {status: getattr(result, status) for status in STATUSES}
    if result.unasked:
        numbers |= {"failed": result.failed - result.unasked, "still to ask": result.unasked}
    counts = ", ".join(f"{number:,} {status}" for status, number in numbers.items())
    keyed = f"; {result.scored:,} have a key" if 0 < result.scored < result.rows else ""
    samples = f" in {result.samples:,} samples" if result.samples != result.rows else ""
    skipped = f"; {counted(result.skipped, 'broken row')} skipped" if result.skipped else ""
    return f"{counted(result.rows, 'row')}{samples}: {counts}{keyed}{skipped}"


def _dates_blocks(result: BenchmarkResult) -> Iterator[Block]:
    by_side = result.groups.get("cutoff", {})
    sides = [(f"{side} the cutoff", by_side[side]) for side in ("before", "across", "after") if side in by_side]
    yield Gap()
    rows = [
        [name, f"{group.rows:,}", percent(group.metrics["acc"])]
        for name, group in (*result.groups.get("month", {}).items(), *sides)
    ]
    yield Table(["submitted", "rows", "acc"], rows)
    gap = result.cutoff_gap
    if gap:
        yield Line(f"Papers up to the cutoff, {gap.cutoff}, less later ones: {points(gap)} points.", "bold")
    if not result.papers:
        yield Line(release_dates_in_words(result), "dim")
    elif not result.sample:
        yield Line(f"The intervals are clustered by paper, of which there are {result.papers:,}.", "dim")


def release_dates_in_words(result: BenchmarkResult) -> str:
    """Say what the sides of the cutoff rest on, for published rows, which have no dates."""
    windows = []
    for release in result.groups["release"]:
        dates = release_dates(release)
        assumed = "assumed: " if dates.is_assumed else ""
        windows.append(f"{release} ({assumed}{dates.first:%Y-%m} to {dates.last:%Y-%m})")
    words = f"The rows have no dates, so each counts as dated like its release's papers: {', '.join(windows)}."
    if "across" in result.groups.get("cutoff", {}):
        words += " A release across the cutoff is not known to be unseen, and is on neither side."
    if result.cutoff_gap:
        words += " Releases also differ in difficulty, so a gap alone proves nothing."
    return words


def _prompting(prompting: Prompting) -> str:
    ways = {
        "a system prompt": prompting.system_prompt,
        f"{counted(prompting.shots, 'shot')} (seed {prompting.seed})": prompting.shots,
        "every rotation of the options": prompting.rotate,
        "each of MERA's prompts": prompting.all_prompts,
        f"{prompting.repeats} repeats": prompting.repeats > 1,
    }
    return ", ".join(way for way, is_used in ways.items() if is_used)


def _verdicts_blocks(result: BenchmarkResult, verdicts: Verdicts, judge: JudgeResult) -> Iterator[Block]:
    scale = f" on your prompt's scale ({', '.join(f'{mark:g}' for mark in judge.scale)})" if judge.scale else ""
    yield Line(
        f"The judge {judge.model} marked {verdicts.judged:,}{scale} and failed on {verdicts.judge_failed:,}; "
        f"{verdicts.no_reply:,} had no reply to send.",
    )
    other = "exact_match" if "exact_match" in result.metrics else "acc"
    disputes = verdicts.only_judge_right + verdicts.only_exact_match_right
    if disputes:
        yield Line(
            f"It disagrees with {other} on {verdicts.only_judge_right:,} that only it counts as right, and "
            f"{verdicts.only_exact_match_right:,} that only {other} does: rows "
            f"{', '.join(map(str, verdicts.disputed_rows))}{', …' if disputes > len(verdicts.disputed_rows) else '.'}",
        )
    elif verdicts.judged:
        yield Line(f"It agrees with {other} on all of them.")


def headline_metric(group: GroupResult) -> str:
    """Return the metric that tables show, which is the protocol's own where it has one."""
    return "protocol_score" if "protocol_score" in group.metrics else "acc"


def _acc(group: GroupResult | None) -> str:
    return percent(group.metrics[headline_metric(group)]) if group else "-"


def _releases_blocks(result: BenchmarkResult, task_names: Mapping[str, str]) -> Iterator[Block]:
    groups = result.groups
    tasks = [task for task in task_names if task in groups["task"]]
    rows = [
        [release, *(_acc(groups["release_task"].get(f"{release}_{task}")) for task in tasks), _acc(group)]
        for release, group in groups["release"].items()
    ]
    for row in rows:
        if row[0] in result.memorised_releases:
            row[0] += " (contaminated)"
    if len(rows) > 1:
        rows.append(["all", *(_acc(groups["task"][task]) for task in tasks), _acc(result)])
    columns = [*(groups["task"][task] for task in tasks), result]
    rows += [[name, *(plain_percent(getattr(group, name)) for group in columns)] for name in ("chance", "ceiling")]
    yield Table(["release", *(task_names[task] for task in tasks), "all"], rows)


def _groups_blocks(result: BenchmarkResult, run: RunResult, to_publish: bool) -> Iterator[Block]:
    most_groups = 100 if to_publish else 12
    name_chars = 120 if to_publish else 30
    rows = []
    left_out = []
    metrics = result.metrics_for_groups
    for dimension, groups in result.groups.items():
        if dimension == INSTRUCTION and result.all_prompts:
            continue
        if len(groups) == 1 and not to_publish:
            continue
        title = excerpt(dimension, name_chars)
        if len(groups) > most_groups:
            left_out.append(f"{title} ({len(groups)} values)")
            continue
        for index, (name, group) in enumerate(zip(shortened(list(groups), name_chars), groups.values(), strict=True)):
            figures = (with_interval(group.metrics[metric], metric) for metric in metrics)
            rows.append(["" if index else title, name, f"{group.rows:,}", *figures])
    if rows:
        yield Gap()
        yield Table(["group", "", "rows", *metrics], rows, left=2)
    if left_out:
        json_output = for_the_reader("--json", f"`{command_for('show', run.run_id, run.store)} --json`")
        yield Line(f"{json_output} also has the results by {', '.join(left_out)}.", "dim")
