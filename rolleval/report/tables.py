"""A result as compact terminal tables."""

from rich.console import Console

from rolleval.benchmarks.arxivroll import TASK_NAMES
from rolleval.report.figures import percent, plain_percent
from rolleval.report.terminal import print_table, say
from rolleval.results import (
    STATUSES,
    BenchmarkResult,
    GroupResult,
    JudgeResult,
    Preview,
    Price,
    Prompting,
    RunResult,
    Verdicts,
    Verification,
)
from rolleval.store.runs import command_for
from rolleval.text import counted, dollars, duration, excerpt

_METRIC_NAMES = {
    "acc_subset_mean": "mean over subsets",
    "acc_all_rotations": "right under all rotations",
    "protocol_score": "the protocol's score",
}
_NO_PRICE = "unknown; --price IN,OUT states the price."
_MOST_GROUPS = 12
_MOST_RANGES = 8


def print_result(console: Console, result: RunResult) -> None:
    say(console, f"{result.model}, run {result.run_id}", "bold")
    if result.constrained:
        say(console, "Replies were constrained to each row's valid answers (--constrain).", "bold")
    if result.completions:
        say(console, "Prompts were sent without a chat template (--completions).", "bold")
    if asked_with := _prompting(result.prompting):
        say(console, f"Asked with {asked_with}.", "bold")
    if result.benchmarks:
        say(console, "Scores are percentages, with their 95% intervals in brackets.", "dim")
    for name, benchmark in result.benchmarks.items():
        console.print()
        _print_benchmark(console, name, benchmark, result)
    console.print()
    for warning in result.warnings:
        say(console, f"Warning: {warning}", "yellow")
    if result.scoring_id:
        say(console, _costs(result))
        if judge := result.judge:
            cost = dollars(judge.billed.dollars) if judge.price else "unknown"
            tokens = f"{judge.billed.prompt_tokens:,} in, {judge.billed.completion_tokens:,} out"
            say(console, f"The judge was asked {counted(judge.asked, 'time')}. Tokens billed: {tokens}. Cost: {cost}.")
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
    say(console, f"Dry run for {preview.model}, protocol {preview.protocol.title}: nothing was asked.", "bold")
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


def _print_benchmark(console: Console, name: str, result: BenchmarkResult, run: RunResult) -> None:
    say(console, f"{name}: {result.title}. Protocol {run.protocol.title}", "bold")
    figures = (f"{_METRIC_NAMES.get(metric, metric)} {percent(value)}" for metric, value in result.metrics.items())
    say(console, "   ".join(figures), "bold cyan")
    if result.scored:
        bias = f"   position bias {plain_percent(result.position_bias)}" * run.prompting.rotate
        say(console, f"chance {plain_percent(result.chance)}   ceiling {plain_percent(result.ceiling)}{bias}")
    counts = ", ".join(f"{getattr(result, status):,} {status}" for status in STATUSES)
    keyed = f"; {result.scored:,} have a key" if 0 < result.scored < result.rows else ""
    samples = f" in {result.samples:,} samples" if result.samples != result.rows else ""
    say(console, f"{counted(result.rows, 'row')}{samples}: {counts}{keyed}")
    if result.verdicts and run.judge and result.scored:
        _print_verdicts(console, result, result.verdicts, run.judge)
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


def _prompting(prompting: Prompting) -> str:
    ways = {
        "a system prompt": prompting.system_prompt,
        f"{counted(prompting.shots, 'shot')} (seed {prompting.seed})": prompting.shots,
        "every rotation of the options": prompting.rotate,
        f"{prompting.repeats} repeats": prompting.repeats > 1,
    }
    return ", ".join(way for way, is_used in ways.items() if is_used)


def _print_verdicts(console: Console, result: BenchmarkResult, verdicts: Verdicts, judge: JudgeResult) -> None:
    scale = f" on your prompt's scale ({', '.join(f'{mark:g}' for mark in judge.scale)})" if judge.scale else ""
    say(
        console,
        f"The judge {judge.model} marked {verdicts.judged:,}{scale} and failed on {verdicts.judge_failed:,}; "
        f"{verdicts.no_reply:,} had no reply to send.",
    )
    other = "exact_match" if "exact_match" in result.metrics else "acc"
    if disputes := verdicts.only_judge_right + verdicts.only_exact_match_right:
        say(
            console,
            f"It disagrees with {other} on {verdicts.only_judge_right:,} that only it counts as right, and "
            f"{verdicts.only_exact_match_right:,} that only {other} does: rows "
            f"{', '.join(map(str, verdicts.disputed_rows))}{', …' if disputes > len(verdicts.disputed_rows) else '.'}",
        )
    elif verdicts.judged:
        say(console, f"It agrees with {other} on all of them.")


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
    columns = [*(groups["task"][task] for task in tasks), result]
    rows += [[name, *(plain_percent(getattr(group, name)) for group in columns)] for name in ("chance", "ceiling")]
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
