"""Lay out what a dry run or `verify` has found."""

from collections.abc import Iterator

from rolleval.command_results import Preview, Previews, Verification
from rolleval.report.cells import how_asked
from rolleval.report.run_result import NO_PRICE, price_line
from rolleval.report.tables import Block, Heading, Line, Table, failure_lines
from rolleval.text import columns_in_words, counted, dollars, excerpt


def preview_blocks(preview: Preview) -> Iterator[Block]:
    for kind, prompt in preview.prompts.items():
        yield Line(f"── A prompt of {kind} ──", "bold")
        yield Line(prompt + "\n")
    for name, benchmark in preview.benchmarks.items():
        if benchmark.columns:
            yield Line(columns_in_words(name, benchmark.columns) + "\n")
    asked = how_asked(preview.protocol, preview.method, preview.benchmarks)
    yield Line(f"Dry run for {preview.model}, {asked}: nothing was asked.", "bold")
    header = ["benchmark", "subsets", "rows", "cached", "to ask", "prompt tokens, estimated", "reply tokens, at most"]
    rows = []
    for name, b in preview.benchmarks.items():
        counts = (b.subsets, b.rows, b.cached, b.to_ask, b.estimated_prompt_tokens, b.max_completion_tokens)
        rows.append([name, *(f"{count:,}" for count in counts)])
    yield Table(header, rows)
    if preview.price:
        prompts, replies = _costs(preview)
        yield Line(f"Cost: about {dollars(prompts)} for the prompts, and at most {dollars(replies)} for the replies.")
        yield Line(price_line(preview.price), "dim")
    elif not preview.is_local:
        yield Line(f"Cost: {NO_PRICE}")
    for warning in preview.warnings:
        yield Line(warning, "yellow")


def previews_blocks(previews: Previews) -> Iterator[Block]:
    """Lay out the dry run of a pick or a roll, with a row for each model."""
    rows = []
    all_prompts = 0.0
    all_replies = 0.0
    for name, preview in previews.models.items():
        benchmarks = preview.benchmarks.values()
        counts = [f"{sum(getattr(b, field) for b in benchmarks):,}" for field in ("rows", "cached", "to_ask")]
        prompts, replies = _costs(preview)
        all_prompts += prompts
        all_replies += replies
        costs = [dollars(prompts), dollars(replies)] if preview.price else ["-", "-"]
        rows.append([excerpt(name, 50), *counts, *costs])
    yield Heading("Dry run: nothing was asked.")
    yield Table(["model", "rows", "cached", "to ask", "prompts, about", "replies, at most"], rows)
    if any(preview.price for preview in previews.models.values()):
        cap = "" if previews.max_cost is None else f" The cap is {dollars(previews.max_cost)}."
        yield Line(
            f"In all: about {dollars(all_prompts)} for prompts, and at most {dollars(all_replies)} for replies.{cap}"
        )
    elif not all(preview.is_local for preview in previews.models.values()):
        yield Line("The cost is unknown. `price = [IN, OUT]` in the file states a model's price.")
    for warning in previews.warnings:
        yield Line(warning, "yellow")
    yield from failure_lines(previews.failures)


def _costs(preview: Preview) -> tuple[float, float]:
    """Return what the prompts are estimated to cost, and the most that the replies can."""
    prompts = sum(b.estimated_prompt_dollars or 0 for b in preview.benchmarks.values())
    replies = sum(b.max_completion_dollars or 0 for b in preview.benchmarks.values())
    return prompts, replies


def verification_blocks(found: Verification) -> Iterator[Block]:
    for problem in found.problems:
        yield Line(f"{problem.path}: {problem.problem}{'; moved to damaged/' if problem.set_aside else ''}", "yellow")
    held = ", ".join([counted(found.files, "file"), counted(found.runs, "run"), counted(found.answers, "answer")])
    yield Line(f"{found.store}: {held}. {counted(len(found.problems), 'problem')}.", "bold")
    if found.answered_twice:
        yield Line(f"Replies that repeat an earlier one's request, and do not count: {found.answered_twice:,}.")
    if found.set_aside:
        yield Line(f"damaged/ holds {counted(found.set_aside, 'file')}.")
