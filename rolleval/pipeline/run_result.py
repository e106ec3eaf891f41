"""Build a run's result, with its metrics and its bill."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from rolleval.control import Control
from rolleval.errors import InputError, StoreError
from rolleval.models.thinking_only import refusal_of_stored_thinking
from rolleval.pipeline.answering.lost_answers import lost_usage
from rolleval.pipeline.answering.model_check import check_warnings, model_check_of
from rolleval.pipeline.answering.plan import Plan
from rolleval.pipeline.answering.spending import bill_and_compact
from rolleval.pipeline.selection import next_stage
from rolleval.results import BenchmarkResult, JudgeResult, KeyFinding, Price, RunResult, StopReason, Usage, lack_answers
from rolleval.runs.run import Run
from rolleval.scoring.reply_reader import READER_VERSION
from rolleval.scoring.samples import PartialScores, UsedAnswers, benchmark_results
from rolleval.scoring.score_warnings import Evidence, evidence_in, score_warnings
from rolleval.store import runs
from rolleval.store.manifest import digest_of

_KEY_OPTIONS = ("api_key", "api_key_command", "judge_api_key", "judge_api_key_command")
_UNANSWERED = StopReason(kind="unanswered", text="Some rows have no answer, and a rescoring does not ask the model.")


def unscored_result(run: Run, control: Control, stopped: str | None = None) -> RunResult:
    """Describe an attempt that has no scores."""
    losses = Usage()
    # The store may be the very reason why there are no scores.
    if not stopped:
        with suppress(StoreError):
            losses = lost_usage(run, run.models, run.config.part)
    return runs.unscored_result(run.store, run.manifest).model_copy(
        update={
            "stopped": stopped or control.stop.reason,
            "stop_reason": StopReason(kind="other", text=stopped) if stopped else control.stop.cause,
            "resume_command": run.resume_command,
            "key_options": [option for option in _KEY_OPTIONS if getattr(run.config, option)],
            "asked": control.progress.by_role["model"].asked,
            "retries": control.progress.counts.retries,
            "seconds": control.seconds,
            "lost": losses,
            "done": 0 if run.config.part else control.progress.rows_done or 0,
        }
    )


def save_result(
    plan: Plan, scoring_id: str, scores: list[PartialScores], control: Control, lost_answers: int = 0
) -> RunResult:
    """Add the units' scores up, and write `metrics.json`. `lost_answers` were planned to be reused, and were not."""
    run = plan.prompts.run
    benchmarks = benchmark_results(run, scores)
    evidence = evidence_in(scores)
    used = UsedAnswers.total([of_unit.usage for of_unit in scores])
    _refuse_thinking_alone(benchmarks, evidence)
    # A stop may have cut the last tries short, and a spent quota or an outage is never the rows' fault.
    accepts_failed = run.result.accepts_failed or (run.accepts_failed and not control.stop.is_set)
    lacks_answers = lack_answers(benchmarks, accepts_failed=accepts_failed) or bool(next_stage(run, benchmarks))
    complete = not (lacks_answers or any(result.verdicts and result.verdicts.missing for result in benchmarks.values()))
    if complete:
        benchmarks = {name: result.model_copy(update={"partial": None}) for name, result in benchmarks.items()}
    to_resume = run
    if lacks_answers and run.resume_verb != "resume":
        # Only `resume` asks the model under test, and the cap of a rescoring was not meant for that.
        to_resume = replace(run, resume_verb="resume", options={})
    elif not lacks_answers and run.scoring_config.judge != run.manifest.marking.judge:
        to_resume = replace(run, resume_verb="rescore")
    oldest = None
    newest = None
    if plan.reused_between:
        oldest = datetime.fromtimestamp(plan.reused_between[0] / 1e6, UTC)
        newest = datetime.fromtimestamp(plan.reused_between[1] / 1e6, UTC)
    check = model_check_of(run, run.model, plan.reused_between[0] if plan.reused_between else None)
    judge = _judge_result(run, scores, control)
    warnings = list(_finding_warnings(run, benchmarks)) if complete else []
    warnings += score_warnings(run, benchmarks, evidence, has_every_answer=not lacks_answers, has_scores=complete)
    warnings += check_warnings(run.model, check)
    if run.judge and judge:
        warnings += check_warnings(run.judge, judge.model_check)
    result = unscored_result(to_resume, control).model_copy(
        update={
            "complete": complete,
            "accepts_failed": accepts_failed and not lacks_answers,
            "reader_version": READER_VERSION,
            "benchmarks": benchmarks,
            "judge": judge,
            "constrained": run.model.settings.constrain,
            "completions": run.model.kind == "completion" and run.model.settings.method != "text",
            "has_default_temperature": evidence.has_default_temperature(run.manifest),
            "reused": max(0, plan.count_reused(control) - lost_answers),
            "imported": used.imported,
            "reused_oldest": oldest,
            "reused_newest": newest,
            "usage": used.bill.usage(run.model.price),
            "usage_by_benchmark": _by_benchmark(
                run, [of_unit.usage_by_benchmark for of_unit in scores], run.model.price
            ),
            "billed": bill_and_compact(run, run.model).usage(run.model.price),
            "price": run.model.price,
            "served_models": evidence.seen.get("served_model", []),
            "system_fingerprints": evidence.seen.get("system_fingerprint", []),
            "model_check": check,
            "warnings": warnings,
            "scoring_id": scoring_id,
            "report": run.store.locate(runs.report_path(run.id, scoring_id)),
            "finished_at": datetime.now(UTC),
        }
    )
    if complete:
        result = result.model_copy(
            update={"stopped": None, "stop_reason": None, "resume_command": None, "key_options": []}
        )
    elif lacks_answers and run.resume_verb == "rescore" and not control.stop.is_set:
        result = result.model_copy(update={"stopped": _UNANSWERED.text, "stop_reason": _UNANSWERED})
    result = runs.with_totals(result, run.manifest)
    runs.save_result(run.store, run.scoring_config, run.manifest, result)
    return result


def _finding_warnings(run: Run, benchmarks: Mapping[str, BenchmarkResult]) -> Iterator[str]:
    command = runs.command_for("contamination", run.id, run.store.uri)
    for name, figures in benchmarks.items():
        leaks = [_leak_in_words(finding) for finding in figures.memorised_keys if finding.is_flagged]
        if leaks:
            yield (
                f"The score on {name} is contaminated: the model has memorised the keys of {' and of '.join(leaks)}. "
                f"For the evidence and the score on clean rows: {command}"
            )


def _leak_in_words(finding: KeyFinding) -> str:
    share = finding.leaked_share
    return f"about {share.value:.1%} [{share.low:.1%}, {share.high:.1%}] of the cloze rows in {finding.release}"


def _by_benchmark(run: Run, units: list[dict[str, UsedAnswers]], price: Price | None) -> dict[str, Usage]:
    usages = {}
    for selected in run.manifest.benchmarks:
        used = [of_unit[selected.name] for of_unit in units if selected.name in of_unit]
        usages[selected.name] = UsedAnswers.total(used).bill.usage(price)
    return usages


def _refuse_thinking_alone(benchmarks: Mapping[str, BenchmarkResult], evidence: Evidence) -> None:
    """Raise if the replies hold only reasoning, since their score of 0 would say nothing about the model."""
    only_reasoning = sum(symptoms.only_reasoning for symptoms in evidence.symptoms.values())
    uncut = sum(result.answered + result.unparsed for result in benchmarks.values())
    if only_reasoning and only_reasoning == uncut:
        raise InputError(refusal_of_stored_thinking(only_reasoning))


def _judge_result(run: Run, scores: list[PartialScores], control: Control) -> JudgeResult | None:
    record = run.scoring_config.judge
    if not run.judge or not record:
        return None
    usage = UsedAnswers.total([of_unit.judge_usage for of_unit in scores]).bill.usage(run.judge.price)
    billed = bill_and_compact(run, run.judge).usage(run.judge.price)
    # The age of reused verdicts is not known here, so they count as no older than the judge's first check.
    oldest_reused = time.time_ns() // 1000 if usage.answers > billed.answers else None
    return JudgeResult(
        model=record.model.name,
        prompt_digest=record.prompt and digest_of(record.prompt, 8),
        scale=record.scale,
        asked=control.progress.by_role["judge"].asked,
        usage=usage,
        usage_by_benchmark=_by_benchmark(
            run, [of_unit.judge_usage_by_benchmark for of_unit in scores], run.judge.price
        ),
        billed=billed,
        price=run.judge.price,
        model_check=model_check_of(run, run.judge, oldest_reused),
    )
