"""A result as compact terminal tables."""

from rich.console import Console

from rolleval.benchmarks.arxivroll import TASK_NAMES
from rolleval.report.terminal import print_table, say
from rolleval.results import STATUSES, BenchmarkResult, GroupResult, Metric, Preview, Price, RunResult, Verification
from rolleval.store.runs import command_for
from rolleval.text import counted, dollars, duration, excerpt

_METRIC_NAMES = {"acc_subset_mean": "mean over subsets"}
_NO_PRICE = "unknown; --price IN,OUT states the price."
_MOST_GROUPS = 12
_MOST_RANGES = 8


def percent(metric: Metric | None) -> str:
    if metric is None:
        return "unscored"
    return f"{100 * metric.value:.1f} [{100 * metric.low:.1f}, {100 * metric.high:.1f}]"


def print_result(console: Console, result: RunResult) -> None:
    say(console, f"{result.model}, run {result.run_id}", "bold")
    if result.constrained:
        say(console, "Replies were constrained to each row's valid answers (--constrain).", "bold")
    if result.completions:
        say(console, "Prompts were sent without a chat template (--completions).", "bold")
    if result.benchmarks:
        say(console, "Scores are percentages, with their 95% intervals in brackets.", "dim")
    for name, benchmark in result.benchmarks.items():
        console.print()
        _print_benchmark(console, name, benchmark)
    console.print()
    for warning in result.warnings:
        say(console, f"Warning: {warning}", "yellow")
    if result.scoring_id:
        say(console, _costs(result))
        if result.price:
            say(console, _price_line(result.price), "dim")
        say(console, f"Files: {result.store}/runs/{result.run_id}", "dim")
    elif result.part:
        state = "done" if result.part.complete else "not done"
        say(
            console,
            f"Part {result.part.index} of {result.part.count} is {state}: it asked {counted(result.asked, 'row')}.",
        )
        merge = command_for("merge", result.run_id, result.store)
        say(console, f"When all parts are done: {merge}")
    elif result.missing:
        rows = [[m.benchmark, m.subset, _ranges(m.ranges), f"{m.rows:,}"] for m in result.missing]
        print_table(console, ["benchmark", "subset", "rows without an answer", "in all"], rows, left=3)
    else:
        say(console, "This run has no scores yet: it was cut short, or is still running.")


def incomplete_notice(result: RunResult) -> str:
    reason = f" {result.stopped}" if result.stopped else ""
    return f"The run is incomplete.{reason}\nTo ask only what is missing: {result.resume_command}"


def print_preview(console: Console, preview: Preview) -> None:
    for kind, prompt in preview.prompts.items():
        say(console, f"── A prompt of {kind} ──", "bold")
        say(console, prompt + "\n")
    say(console, f"Dry run for {preview.model}: nothing was asked.", "bold")
    header = ["benchmark", "subsets", "rows", "cached", "to ask", "prompt tokens, estimated", "reply tokens, at most"]
    rows = []
    for name, b in preview.benchmarks.items():
        counts = (b.subsets, b.rows, b.cached, b.to_ask, b.estimated_prompt_tokens, b.max_completion_tokens)
        rows.append([name, *(f"{count:,}" for count in counts)])
    print_table(console, header, rows)
    if preview.price:
        prompts = sum(b.estimated_prompt_dollars or 0 for b in preview.benchmarks.values())
        replies = sum(b.max_completion_dollars or 0 for b in preview.benchmarks.values())
        say(console, f"Cost: about {dollars(prompts)} for the prompts, and at most {dollars(replies)} for the replies.")
        say(console, _price_line(preview.price), "dim")
    else:
        say(console, f"Cost: {_NO_PRICE}")
    for warning in preview.warnings:
        say(console, warning, "yellow")


def print_verification(console: Console, found: Verification) -> None:
    for problem in found.problems:
        say(console, f"{problem.path}: {problem.problem}{'; moved to damaged/' if problem.set_aside else ''}", "yellow")
    held = ", ".join([counted(found.files, "file"), counted(found.runs, "run"), counted(found.answers, "answer")])
    say(console, f"{found.store}: {held}. {counted(len(found.problems), 'problem')}.", "bold")
    if found.answered_twice:
        say(console, f"Replies that repeat an earlier one's request, and do not count: {found.answered_twice:,}.")
    if found.set_aside:
        say(console, f"damaged/ holds {counted(found.set_aside, 'file')}.")


def _ranges(ranges: list[tuple[int, int]]) -> str:
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:_MOST_RANGES])
    return shown if len(ranges) <= _MOST_RANGES else f"{shown}, … (--json has all)"


def _costs(result: RunResult) -> str:
    retries = f" with {result.retries:,} {'retry' if result.retries == 1 else 'retries'}" if result.retries else ""
    if not result.price:
        cost = _NO_PRICE
    elif result.billed.dollars is None:
        cost = "unknown, as the endpoint left token counts out."
    elif result.usage.dollars in (None, result.billed.dollars):
        cost = f"{dollars(result.billed.dollars)}."
    else:
        cost = f"{dollars(result.billed.dollars)}, or {dollars(result.usage.dollars)} with the reused answers."
    return (
        f"Reused {counted(result.reused, 'answer')} and asked {result.asked:,}{retries}, "
        f"in {duration(result.seconds)}. "
        f"Tokens billed to this run: {result.billed.prompt_tokens:,} in, {result.billed.completion_tokens:,} out. "
        f"Cost: {cost}"
    )


def _price_line(price: Price) -> str:
    return f"A million tokens cost {dollars(price.input)} in and {dollars(price.output)} out, by {price.source}."


def _print_benchmark(console: Console, name: str, result: BenchmarkResult) -> None:
    say(console, f"{name}: {result.title}", "bold")
    figures = (f"{_METRIC_NAMES.get(metric, metric)} {percent(value)}" for metric, value in result.metrics.items())
    say(console, "   ".join(figures), "bold cyan")
    counts = ", ".join(f"{getattr(result, status):,} {status}" for status in STATUSES)
    keyed = f"; {result.scored:,} have a key" if 0 < result.scored < result.rows else ""
    say(console, f"{counted(result.rows, 'row')}: {counts}{keyed}")
    if sample := result.sample:
        settings = f"--precision {sample.precision:g} --seed {sample.seed}"
        say(console, f"They are a random sample of {sample.population:,} ({settings}).")
    if not result.scored or not result.groups:
        return
    console.print()
    if "release_task" in result.groups and "acc_subset_mean" in result.metrics:
        _print_releases(console, result)
        console.print()
        domains = result.groups["domain"].items()
        print_table(console, ["domain", "rows", "acc"], [[d, f"{g.rows:,}", _acc(g)] for d, g in domains])
    else:
        _print_groups(console, result)


def _acc(group: GroupResult | None) -> str:
    return percent(group.metrics["acc"]) if group else "-"


def _print_releases(console: Console, result: BenchmarkResult) -> None:
    groups = result.groups
    tasks = [task for task in TASK_NAMES if task in groups["task"]]
    rows = [
        [release, *(_acc(groups["release_task"].get(f"{release}_{task}")) for task in tasks), _acc(group)]
        for release, group in groups["release"].items()
    ]
    if len(rows) > 1:
        rows.append(["all", *(_acc(groups["task"][task]) for task in tasks), _acc(result)])
    print_table(console, ["release", *(TASK_NAMES[task] for task in tasks), "all"], rows)


def _print_groups(console: Console, result: BenchmarkResult) -> None:
    rows, left_out = [], []
    for dimension, groups in result.groups.items():
        if len(groups) > _MOST_GROUPS:
            left_out.append(f"{excerpt(dimension, 30)} ({len(groups)} values)")
            continue
        for place, (value, group) in enumerate(groups.items()):
            label = "" if place else excerpt(dimension, 30)
            rows.append([label, excerpt(value, 30), f"{group.rows:,}", *map(percent, group.metrics.values())])
    print_table(console, ["group", "", "rows", *result.metrics], rows, left=2)
    if left_out:
        say(console, f"--json also has the results by {', '.join(left_out)}.", "dim")
