"""Before an API model's stored answers are reused, check that the endpoint still serves that model."""

from contextlib import suppress
from datetime import UTC, datetime

import pyarrow as pa

from rolleval.advice import StoppedError, for_the_reader, way_to_ask_anew
from rolleval.control import Control
from rolleval.errors import DamagedFileError
from rolleval.models.fingerprints import Finding, Prober, compare, fill_missing_replies, find_name_change
from rolleval.models.model import CacheKeys, Model
from rolleval.models.prices import learn_markup
from rolleval.pipeline.answering.plan import Plan
from rolleval.pipeline.answering.spending import spent_or_lost
from rolleval.results import ModelCheck, StopReason
from rolleval.runs.run import Run
from rolleval.store.answer_files import AnswerFiles
from rolleval.store.checks import (
    CheckRecord,
    Fingerprint,
    OutageNote,
    Verdict,
    read_checks,
    read_fingerprint,
    save_check,
    save_fingerprint,
    save_outage_note,
    unsettled_outages,
)


class ModelChangedError(StoppedError):
    """Other weights answer under the name whose answers the store has."""


def is_checked(model: Model) -> bool:
    """A local model is known by its weights, and whoever states a `--model-id` has vouched for it."""
    return bool(model.record.identity["kind"] == "api" and model.api_url)


def note_replies_after_outage(run: Run, model: Model, control: Control) -> None:
    """Call this before such replies are stored, since a stop or a kill may keep their check from ever being made."""
    if is_checked(model):
        note = OutageNote(run_id=run.id, attempt_started_at=control.started_at)
        save_outage_note(run.store, CacheKeys(model).partition("", ""), note)


class ModelChecker:
    """Checks one model of a run, once in each attempt."""

    def __init__(self, run: Run, model: Model, control: Control, *, is_recorded: bool = True) -> None:
        """A check that is not `is_recorded` leaves no trace in the run, as suits one that is complete."""
        self.last_check: CheckRecord | None = None
        self._is_recorded = is_recorded
        self._run = run
        self._model = model
        self._control = control
        self._partition = CacheKeys(model).partition("", "")
        self._prober: Prober | None = None
        self._outages_before = control.progress.by_role[model.role].outages
        self._got_probe_replies = True
        """If the last check got no reply, it is made again after the rows."""

    def before_asking(self, plan: Plan | None = None) -> None:
        """Raise `ModelChangedError` if the model has changed. Without stored answers, note what it is like."""
        if self._prober or not is_checked(self._model) or self._control.stop.is_set:
            return
        earlier_checks = read_checks(self._run.store, self._run.id, self._model.role)
        if any(check.attempt_started_at == self._control.started_at for check in earlier_checks):
            return
        self._prober = Prober(self._model, self._control.stop)
        self._check(self._prober, plan)

    def after_asking(self) -> None:
        """Check again if the endpoint has been away, since it may have come back with other weights.

        Nothing is sent after a stop. The outage's note then stays unsettled, and every later result says so.
        """
        counts = self._control.progress.by_role[self._model.role]
        if not is_checked(self._model) or not counts.replies or self._control.stop.is_set:
            return
        if counts.outages > self._outages_before:
            self._check(Prober(self._model, self._control.stop), None, is_after_rows=True)
        elif self._prober and not self._got_probe_replies:
            self._check(self._prober, None, is_after_rows=True)

    def _dollars_left(self) -> float:
        cap = self._run.config.max_cost
        left = self._control.budget.left
        if cap is not None:
            left = min(left, cap - spent_or_lost(self._run))
        return left

    def _check(self, prober: Prober, plan: Plan | None, *, is_after_rows: bool = False) -> None:
        store = self._run.store
        earlier = self._stored_fingerprint()
        requests_before = prober.requests
        now = prober.fingerprint(earlier, self._dollars_left())
        self._got_probe_replies = bool(now.replies)
        finding = self._finding(earlier, now, plan)
        if finding.verdict != "changed" and not now.replies:
            finding = Finding("unknown", f"the endpoint answered none of rolleval's probes ({prober.fault})")
        verdict: Verdict = finding.verdict
        covers_since = earlier.taken_at if earlier else now.taken_at
        if self._run.config.same_model:
            verdict = "vouched"
            covers_since = 0
            now = now.model_copy(update={"taken_at": 0})
        elif verdict == "changed" and not self._has_stored_answers():
            verdict = "new"
            covers_since = now.taken_at
        is_first = not (earlier and earlier.replies)
        if now.replies and verdict != "changed" and (is_first or verdict in ("new", "vouched")):
            save_fingerprint(store, self._partition, now)
        if earlier and verdict == "same":
            filled_in = fill_missing_replies(earlier, now)
            if filled_in != earlier:
                save_fingerprint(store, self._partition, filled_in)
        outages = unsettled_outages(store, self._partition)
        if earlier and verdict == "changed" and (is_after_rows or outages):
            save_fingerprint(store, self._partition, earlier.model_copy(update={"is_mixed": True}))
        for note in outages:
            # A later attempt's check settles nothing, since the first weights may have been put back meanwhile.
            is_just_past = is_after_rows and note.attempt_started_at == self._control.started_at
            if verdict == "vouched" or (verdict == "same" and is_just_past):
                save_outage_note(store, self._partition, note.model_copy(update={"is_settled": True}))
        check = CheckRecord(
            role=self._model.role,
            attempt_started_at=self._control.started_at,
            verdict=verdict,
            reason=finding.reason or None,
            covers_since=covers_since,
            requests=prober.requests - requests_before,
            dollars=prober.dollars,
        )
        self.last_check = check
        self._control.budget.spend(check.dollars or 0)
        learn_markup(self._control.budget, self._model, prober.billed)
        if self._is_recorded:
            save_check(store, self._run.id, check)
        if verdict == "changed":
            model = self._model
            text = (
                f"{model.record.name} at {model.api_url} is no longer the model whose answers are stored: "
                f"{finding.reason}."
            )
            raise ModelChangedError(StopReason(kind="model_changed", text=text, role=model.role))

    def _stored_fingerprint(self) -> Fingerprint | None:
        # A damaged fingerprint is replaced, and the result then says that the older answers could not be checked.
        with suppress(DamagedFileError):
            return read_fingerprint(self._run.store, self._partition)
        return None

    def _finding(self, earlier: Fingerprint | None, now: Fingerprint, plan: Plan | None) -> Finding:
        if earlier and earlier.is_mixed:
            return Finding("changed", "some of those seem to have come from other weights, after an outage")
        if earlier:
            return compare(earlier, now)
        stored_names = _served_names(plan) if plan and plan.reused.total() else []
        return find_name_change(stored_names, now.served_names) or Finding("same")

    def _has_stored_answers(self) -> bool:
        store = self._run.store
        folder = f"answers/{self._partition.model}"
        # An epoch's file is written with its first reply, so without it the files hold only failures.
        if store.get(f"{folder}/epoch-{self._model.epoch}.json") is None:
            return False
        names = (path.rpartition("/")[2] for path in store.sizes(folder))
        return any(name.startswith(f"{self._partition.variant}-") for name in names)


def _served_names(plan: Plan) -> list[str]:
    """Return the names under which the endpoint sent the stored replies, from the first subset that has any."""

    def names_in(table: pa.Table) -> list[str]:
        # Another harness may have noted the name in a form of its own.
        return [row["served_model"] for row in table.to_pylist() if row["served_model"] and not row["imported_from"]]

    for partition in plan.prompts.by_partition(plan.shards):
        files = AnswerFiles(plan.prompts.run.store, partition)
        by_file = (files.read(path, ("served_model", "imported_from"), names_in) for path in files.sizes)
        names = {name for of_file in by_file for name in of_file or ()}
        if names:
            return sorted(names)
    return []


def model_check_of(run: Run, model: Model, oldest_reused: int | None) -> ModelCheck | None:
    """Sum a run's checks up. `oldest_reused` is when the oldest answer that the run has reused arrived."""
    if not is_checked(model):
        return None
    checks = read_checks(run.store, run.id, model.role)
    if not checks:
        return None
    last = checks[-1]
    costs = [check.dollars for check in checks if check.dollars is not None]
    totals = {"requests": sum(check.requests for check in checks), "dollars": sum(costs) if costs else None}
    if last.verdict == "changed":
        return ModelCheck(verdict="unknown", reason=f"the model has changed since: {last.reason}", **totals)
    outages = unsettled_outages(run.store, CacheKeys(model).partition("", ""))
    if any(oldest_reused is not None or note.run_id == run.id for note in outages):
        reason = "some arrived after an outage, and no check showed which weights had come back"
        return ModelCheck(verdict="unknown", reason=reason, **totals)
    if oldest_reused is None or last.verdict == "new":
        return ModelCheck(verdict="new", **totals)
    if last.verdict == "same" and oldest_reused < last.covers_since:
        day = datetime.fromtimestamp(last.covers_since / 1e6, UTC).date()
        reason = f"some were stored before rolleval first probed this endpoint, on {day}"
        return ModelCheck(verdict="unknown", reason=reason, **totals)
    return ModelCheck(verdict=last.verdict, reason=last.reason if last.verdict == "unknown" else None, **totals)


def check_warnings(model: Model, check: ModelCheck | None) -> list[str]:
    if not check or check.verdict != "unknown":
        return []
    stored = "answers"
    remedy = way_to_ask_anew()
    if model.role == "judge":
        stored = "verdicts"
        remedy = for_the_reader("--judge-fresh", "`rolleval rescore RUN --judge-fresh`")
    return [
        f"This run uses stored {stored} of {model.record.name}, and there is no way to tell whether it is still the "
        f"same model: {check.reason}. If it has changed, {remedy} asks anew."
    ]
