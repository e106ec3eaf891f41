"""Pick the best of a watch file's models: ask them in rounds on the same rows, and drop those that fall behind."""

import logging
import math
import shlex
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolleval.advice import CHANGED_IN_A_FILE
from rolleval.command_results import PickedModel, PickEnding, PickResult
from rolleval.config import DataConfig, JudgeOptions, PickOptions, RunConfig, flag_of
from rolleval.control import Control
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.pinning import PinnedBenchmark
from rolleval.errors import InputError
from rolleval.models.prices import Bill, CostCap, list_entry_of
from rolleval.models.rate_limits import tokens_in
from rolleval.pipeline.answering.model_check import ModelChangedError
from rolleval.pipeline.answering.plan import Plan, make_plan
from rolleval.pipeline.answering.spending import read_markup, spent, spent_or_lost
from rolleval.pipeline.prepare import draft_run
from rolleval.pipeline.runner import Runner
from rolleval.pipeline.selection import Selection
from rolleval.processes.runtime import on_a_thread
from rolleval.report.publishing import publish_report
from rolleval.runs.prompts import Prompts, Shard, shards_of
from rolleval.runs.run import Run
from rolleval.scoring.scorers import scorer_for
from rolleval.scoring.statistics import SIGNIFICANT, Z, share
from rolleval.service.roll_plan import rows_for, with_checkpoints
from rolleval.service.watch import Watch, WatchedModel
from rolleval.store.answer_files import AnswerFiles, compact, key_array
from rolleval.store.manifest import Manifest, Sampling
from rolleval.text import counted, dollars

log = logging.getLogger(__name__)

Scores = NDArray[np.float64]
"""A model's score on each row so far, from 0 to 1. All models have the same rows in the same order.

A row that the endpoint has refused or failed is NaN. It says nothing about the model, and is left out of its gaps.
"""

# A gap of g between two models that differ on a share d of the rows is found soonest by a stake of g / d.
_STAKES = np.geomspace(0.03, 0.9, 8)
_FIRST_ROUND = 48
_GROWTH = 1.4
# A local model is loaded anew for each round, which takes longer than thousands of rows.
_FIRST_LOCAL_ROUND = 512
_LOCAL_GROWTH = 4

DEFAULT_PRECISION = 0.01
TAG = "pick"

_Row = tuple[str, int]
"""A pinned file, and a position in it."""

_GUESSED_REPLY_TOKENS = 16
# Threads of one process would take seconds to see that the lease on its GPUs has been given up.
_GPUS = threading.Lock()

_MARGIN = 1.1
_SMALLEST_STEP = 4


def most_rows(population: int, precision: float) -> int:
    """Return the size at which a gap is known to the precision, even between models that differ on half the rows."""
    return min(population, math.ceil((Z / precision) ** 2 / 2))


def next_size(size: int, most: int, *, has_local_model: bool = False) -> int:
    """Return the first size above `size`, of a fixed series, so that a pick which is resumed takes the same rounds."""
    step = _FIRST_LOCAL_ROUND if has_local_model else _FIRST_ROUND
    growth = _LOCAL_GROWTH if has_local_model else _GROWTH
    while step <= size:
        step = math.ceil(step * growth)
    return min(step, most)


def models_behind(scores: dict[str, Scores], contestants: int) -> dict[str, str]:
    """Return the models that are shown to be worse than another, each with the best of those that beat it.

    This is a test by betting, on each row, that the other model gains. Unless it truly does, the wealth ever reaches
    1/p with a chance of at most p, however often we look. The best model can be beaten by any of the others, so they
    share the 5% among them.
    """
    enough = math.log((contestants - 1) / SIGNIFICANT)
    found: dict[str, str] = {}
    best_first = sorted(scores, key=lambda name: -_mean(scores[name]))
    for better, worse in permutations(best_first, 2):
        # Gaps on different rows can form a circle, which must leave one model standing.
        if worse not in found and better not in found and _log_wealth(_gains(scores[better], scores[worse])) >= enough:
            found[worse] = better
    return found


def are_within(scores: dict[str, Scores], precision: float, population: int) -> bool:
    """Tell whether every gap between two of the models is at most the precision, and is known to that precision."""
    if not are_known(scores, precision, population):
        return False
    return all(abs(_gains(first, second).mean()) <= precision for first, second in combinations(scores.values(), 2))


def are_known(scores: dict[str, Scores], precision: float, population: int) -> bool:
    """Tell whether every gap between two of the models is known to the precision."""
    for first, second in combinations(scores.values(), 2):
        gains = _gains(first, second)
        rows = len(gains)
        if not rows:
            return False
        # A row is added for each side, so that models which have agreed so far do not count as known to be equal.
        error = math.sqrt((np.square(gains - gains.mean()).sum() + 2) * (1 - rows / population)) / rows
        if Z * error > precision:
            return False
    return True


def _gains(first: Scores, second: Scores) -> Scores:
    gains = first - second
    return gains[~np.isnan(gains)]


def _mean(scores: Scores) -> float:
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if len(known) else 0.0


def _log_wealth(gains: Scores) -> float:
    values, counts = np.unique(gains, return_counts=True)
    return float(np.logaddexp.reduce(np.log1p(np.outer(_STAKES, values)) @ counts) - math.log(len(_STAKES)))


class PickEntry(NamedTuple):
    model: WatchedModel
    draft: Run


def entries_of(watch: Watch, options: PickOptions) -> tuple[list[PickEntry], list[str]]:
    """Draft each model's run, and return the warnings too."""
    models, warnings = with_checkpoints(watch.chosen(options.models), watch.fields.settle.total_seconds())
    if len(models) < 2:
        raise InputError(f"a pick needs at least two models, and {watch.path} gives {len(models)}")
    models = [_with_its_tables(model, watch) for model in models]
    if any(model.config.judge_model for model in models):
        warnings.append("A pick goes by acc, so the judge is not asked.")
    precision = options.precision or watch.shared.get("precision") or DEFAULT_PRECISION
    sampling = Sampling(precision=precision, seed=models[0].config.seed, is_of_a_pick=True)
    command = _command(watch, options)
    pinned: dict[str, list[PinnedBenchmark]] = {}
    entries = []
    for model in (replace(model, config=_for_a_pick(model.config)) for model in models):
        source = model.config.model_dump_json(include=set(DataConfig.model_fields))
        if source not in pinned:
            pinned[source] = rows_for(model.config, watch)
        draft = draft_run(model.config, pinned=pinned[source], checkpoint=model.training_step)
        if options.max_cost is not None and not (draft.model.price or draft.model.is_local):
            raise InputError(
                f"--max-cost needs a price, and that of {model.name} is unknown. Give it `price = [IN, OUT]`"
            )
        entries.append(PickEntry(model, replace(draft, manifest=_sampled(draft.manifest, sampling, command))))
    for entry in entries[1:]:
        difference = _difference(entries[0].draft.manifest, entry.draft.manifest)
        if difference is not None:
            raise InputError(f"{models[0].name} and {entry.model.name} cannot be compared: their {difference} differ")
    return entries, warnings


def _with_its_tables(model: WatchedModel, watch: Watch) -> WatchedModel:
    first, *others = model.divided()
    if others:
        raise InputError(
            f"{watch.path}: a pick asks all its rows in one way, and {first.config.datasets[0]} and "
            f"{others[0].config.datasets[0]} differ in their shots, method or protocol. "
            "`rolleval run --config` takes that"
        )
    for name in first.config.datasets:
        table = first.config.options_of(name)
        if table.metric != "acc" or table.weight != 1:
            raise InputError(
                f"{watch.path}: a pick goes by acc, with the same weight for each row, so it cannot follow the metric "
                f"or weight in benchmarks.{name}. `rolleval run --config` does"
            )
    return first


def _command(watch: Watch, options: PickOptions) -> str:
    words = ["rolleval", "pick", str(watch.path)]
    for name, value in options.model_dump(exclude_defaults=True).items():
        words += [flag_of(name), *(value if isinstance(value, list) else [f"{value:.15g}"])]
    return shlex.join(words)


def _for_a_pick(config: RunConfig) -> RunConfig:
    no_judge = {name: field.default for name, field in JudgeOptions.model_fields.items()}
    return config.model_copy(update=no_judge | {"precision": None, "tag": [*config.tag, TAG]})


def _sampled(manifest: Manifest, sampling: Sampling, command: str) -> Manifest:
    sizes = sample_sizes(manifest, most_rows(manifest.rows, sampling.precision))
    benchmarks = [benchmark.model_copy(update={"sampled": sizes[benchmark.name]}) for benchmark in manifest.benchmarks]
    return manifest.model_copy(update={"sampling": sampling, "benchmarks": benchmarks, "pick_command": command})


def _difference(first: Manifest, second: Manifest) -> str | None:
    def traits(manifest: Manifest) -> dict[str, object]:
        rows = [
            (b.name, subset.name, subset.revision, subset.selected) for b in manifest.benchmarks for subset in b.subsets
        ]
        return {"protocols": manifest.protocol, "methods": manifest.settings.method, "rows": rows}

    return next((name for name, value in traits(first).items() if traits(second)[name] != value), None)


class Need(NamedTuple):
    """The dollars that a model needs for a round."""

    expected: float
    reserve: float
    """The most that one request can cost. A cap lets no request start with less than this left."""


def sample_sizes(manifest: Manifest, rows: int) -> dict[str, int]:
    """Divide a number of rows among the benchmarks, in proportion to their sizes."""
    population = sum(benchmark.population for benchmark in manifest.benchmarks)
    return {benchmark.name: math.ceil(rows * benchmark.population / population) for benchmark in manifest.benchmarks}


class Contestant:
    def __init__(self, name: str, run: Run, runner: Runner) -> None:
        self.name = name
        self.run = run
        self._runner = runner
        self._stack = ExitStack()
        self.attempt = self._stack.enter_context(runner.attempt(run))
        self.control = self.attempt.control
        self.size = 0
        """The size of the last round that all models have finished."""
        self.beaten_by: str | None = None
        self.usage = Bill()
        """The answers that its scores rest on, whichever run asked for them."""
        self.dollars = spent_or_lost(run)
        """What the pick has spent on it, over all attempts."""
        self._prompts = Prompts(run)
        self._scores: dict[_Row, float | None] = {}

    @property
    def scores(self) -> Scores:
        return np.array([value for value in self._scores.values() if value is not None])

    @property
    def dollars_a_row(self) -> float | None:
        dollars = self.usage.usage(self.run.model.price).dollars
        return dollars / len(self._scores) if dollars is not None and self._scores else None

    def need(self, size: int) -> Need:
        """Estimate a round's cost from what this model's answers have cost so far."""
        plan = self._plan(size)
        price = self.run.model.price
        if not (plan and plan.jobs and price):
            return Need(0, 0)
        model = self.run.model
        bill = self.usage if self._scores else spent(self.run, model)
        known = bill.usage(None)
        reply_tokens = known.completion_tokens / known.answers if known.answers else _GUESSED_REPLY_TOKENS
        prompt_tokens = tokens_in(sum(job.prompt_bytes for job in plan.jobs))
        longest = max(job.prompt_bytes // job.size for job in plan.jobs)
        usual = price.of(known.prompt_tokens, 0, known.completion_tokens, is_batched=model.batch)
        markup = max(1.0, bill.dollars(price) / usual) if usual else 1.0
        expected = price.of(prompt_tokens, 0, math.ceil(plan.to_ask * reply_tokens), is_batched=model.batch)
        control = Control()
        read_markup(self.run, model, control)
        reserve = CostCap(price, model.settings.max_tokens, control, list_entry_of(model)).most_for(longest)
        return Need(markup * expected, reserve)

    def ask(self, size: int) -> None:
        """Ask for the answers that a round lacks. Between rounds, others may have the model and its GPUs."""
        with ExitStack() as stack:
            if self.run.model.is_local and not self.run.model.ray:
                stack.enter_context(_GPUS)
                stack.enter_context(self._runner.holding_gpus(self.run.store, self.control))
            stack.callback(self.attempt.pause)
            self.attempt.evaluate_selection(Selection(sample_sizes(self.run.manifest, size), scoring="none"))
        if self.run.model.price:
            self.dollars = spent_or_lost(self.run)

    def end(self, *error: Any) -> None:
        """End the run's attempt. `error` is the exception that has ended the pick, as a context manager gets it."""
        self._stack.__exit__(*(error or (None, None, None)))

    def read_scores(self, size: int) -> tuple[dict[_Row, float | None], Bill] | None:
        """Score the rows that a round adds, or return None if one lacks its answer."""
        samples: dict[_Row, list[float | None]] = defaultdict(list)
        manifest = self.run.manifest
        usage = Bill()
        for partition, shards in self._prompts.by_partition(self._added_shards(size)).items():
            # Each round leaves a small file in the partition, and later rounds would read them all several times.
            compact(AnswerFiles(self.run.store, partition))
            index = self._prompts.index(partition)
            for shard in shards:
                scorer = scorer_for(
                    benchmark_named(shard.benchmark), shard.subset, manifest.protocol, manifest.settings
                )
                prompts = self._prompts.load(shard)
                answers = index.load(key_array(prompt.key for prompt in prompts))
                for prompt in prompts:
                    answer = answers.get(prompt.key)
                    if not answer or (answer.outcome == "failed" and not self.run.accepts_failed):
                        return None
                    usage.add([answer])
                    score = scorer(prompt.row, answer).values.get("acc")
                    if score is not None and answer.outcome != "reply":
                        score = math.nan
                    samples[shard.path, shard.rows[prompt.index]].append(score)
        return {row: None if None in own else float(np.mean(own)) for row, own in samples.items()}, usage  # type: ignore[arg-type]

    def advance(self, size: int, scores: dict[_Row, float | None], usage: Bill) -> None:
        self.size = size
        self.usage = Bill.total([self.usage, usage])
        self._scores |= scores

    def save_scores(self) -> None:
        """Score the run on its rows so far and write its report, unless an earlier pick has done just that."""
        stored = self.run.result
        if stored.complete and stored.rows == len(self._scores):
            self.attempt.result = stored
            return
        self.attempt.evaluate_selection(Selection(sample_sizes(self.run.manifest, self.size), asks=False))
        publish_report(self.run, self.attempt.merge(), self.control)

    def has_targets(self, size: int) -> dict[str, bool]:
        found: dict[str, bool] = defaultdict(bool)
        for shard in self._shards(size):
            found[shard.benchmark] = found[shard.benchmark] or any(row.target for row, _ in self._prompts.rows(shard))
        return found

    def _plan(self, size: int) -> Plan | None:
        return make_plan(self._prompts, self._shards(size), Control(), to_ask=False)

    def _shards(self, size: int) -> list[Shard]:
        return shards_of(self.run.manifest, sample_sizes(self.run.manifest, size))

    def _added_shards(self, size: int) -> list[Shard]:
        shards = (
            replace(shard, rows=[row for row in shard.rows if (shard.path, row) not in self._scores])
            for shard in self._shards(size)
        )
        return [shard for shard in shards if shard.rows]


class Contest:
    def __init__(
        self, runner: Runner, runs: dict[str, Run], max_cost: float | None, ask: Callable[[Contestant, int], None]
    ) -> None:
        """`ask` has a contestant ask a round of that many rows. It is called on a thread for each."""
        self._runner = runner
        self._runs = runs
        self._max_cost = max_cost
        self._ask_round = ask
        self._all: list[Contestant] = []
        manifest = next(iter(runs.values())).manifest
        assert manifest.sampling
        self._precision = manifest.sampling.precision
        self._population = sum(benchmark.population for benchmark in manifest.benchmarks)
        self._most = most_rows(self._population, self._precision)
        self._size = 0
        self._failure: str | None = None

    @property
    def _left(self) -> list[Contestant]:
        return [contestant for contestant in self._all if not contestant.beaten_by]

    def decide(self) -> PickResult:
        with ExitStack() as stack:
            for name, run in self._runs.items():
                contestant = Contestant(name, run, self._runner)
                stack.push(contestant.end)
                self._all.append(contestant)
            self._runner.set_cap(self._max_cost, spent=sum(contestant.dollars for contestant in self._all))
            ending = self._play()
            if self._size and ending != "stopped":
                for contestant in self._left:
                    contestant.save_scores()
            for contestant in self._left:
                contestant.control.stop.request(self._failure or "The pick has ended.")
        return self._result(ending)

    def _play(self) -> PickEnding:
        for name, has_targets in self._all[0].has_targets(next_size(0, self._most)).items():
            if not has_targets:
                raise InputError(f"the rows of {name} have no keys, so there is no score to pick by")
        while True:
            ending = self._ending()
            if ending:
                return ending
            if not self._next_round():
                return "stopped" if self._failure else "cap"
            self._drop_those_behind()

    def _ending(self) -> PickEnding | None:
        if len(self._left) == 1:
            return "winner"
        if self._size == self._population:
            return "all rows"
        scores = {contestant.name: contestant.scores for contestant in self._left}
        if self._size and are_within(scores, self._precision, self._population):
            return "precision"
        if self._size < self._most:
            return None
        # The most rows are enough only if they all count, and refused ones do not.
        return "precision" if are_known(scores, self._precision, self._population) else "imprecise"

    def _next_round(self) -> bool:
        """Give every model more rows: a whole round or, near the cap, as much of one as all can have."""
        has_local_model = any(contestant.run.model.is_local for contestant in self._left)
        size = next_size(self._size, self._most, has_local_model=has_local_model)
        while not self._can_afford(size):
            size = (self._size + size) // 2
            if size - self._size < max(_SMALLEST_STEP, self._size // 100):
                return False
        self._ask(size)
        added = {contestant.name: contestant.read_scores(size) for contestant in self._left}
        self._failure = self._why_stopped([contestant for contestant in self._left if not added[contestant.name]])
        if self._failure or not all(added.values()):
            return False
        for contestant in self._left:
            scores_and_usage = added[contestant.name]
            assert scores_and_usage
            contestant.advance(size, *scores_and_usage)
        self._size = size
        return True

    def _can_afford(self, size: int) -> bool:
        """Tell whether the cap has room for a round. Near its end, the models take turns with their requests."""
        if self._max_cost is None:
            return True
        needs = [contestant.need(size) for contestant in self._left]
        expected = sum(need.expected for need in needs)
        return not expected or self._runner.budget.left >= _MARGIN * expected + max(need.reserve for need in needs)

    def _ask(self, size: int) -> None:
        # A Ray cluster takes all that is left of the cap with it, so nobody else may spend meanwhile.
        takes_turns = any(contestant.run.model.ray for contestant in self._left)
        turn = threading.Lock() if takes_turns else nullcontext()

        def ask(contestant: Contestant) -> None:
            try:
                with turn:
                    self._ask_round(contestant, size)
            except ModelChangedError as error:
                raise InputError(f"{contestant.name}: {error.reason.text} {CHANGED_IN_A_FILE}") from None
            except InputError as error:
                raise InputError(f"{contestant.name}: {error}") from None

        threads = [on_a_thread(partial(ask, contestant)) for contestant in self._left]
        wait(threads)
        for thread in threads:
            thread.result()

    def _why_stopped(self, unfinished: list[Contestant]) -> str | None:
        """Say what has stopped the pick in this round, unless that was only its cap."""
        if self._runner.stop.is_set:
            return self._runner.stop.reason
        if self._runner.budget.is_spent:
            return None
        for contestant in self._left:
            stop = contestant.control.stop
            if stop.is_set or contestant in unfinished:
                return f"{contestant.name}: {stop.reason or 'Some rows got no reply.'}"
        return None

    def _drop_those_behind(self) -> None:
        beaten = models_behind({contestant.name: contestant.scores for contestant in self._left}, len(self._all))
        for contestant in (contestant for contestant in self._left if contestant.name in beaten):
            contestant.beaten_by = beaten[contestant.name]
            log.info("After %s, %s is behind %s.", counted(self._size, "row"), contestant.name, contestant.beaten_by)
            contestant.save_scores()
            contestant.end()

    def _fault_warnings(self) -> list[str]:
        warnings = []
        for contestant in self._all:
            faults = int(np.isnan(contestant.scores).sum())
            if faults:
                warnings.append(
                    f"{contestant.name}: its endpoint refused or failed {faults:,} of "
                    f"{counted(len(contestant.scores), 'row')}. They are left out of its acc here and of its gaps to "
                    "the others, which are therefore known less precisely. Its own run counts them as wrong."
                )
        return warnings

    def _result(self, ending: PickEnding) -> PickResult:
        is_complete = bool(self._size) and ending != "stopped"
        models = sorted(map(self._picked, self._all), key=lambda own: (-own.rows, -(own.acc.value if own.acc else 0)))
        best = [model for model in models if not model.beaten_by] if is_complete else []
        priced = [model for model in best if model.dollars_a_thousand_rows is not None or len(best) == 1]
        cheapest = min(priced, key=lambda model: model.dollars_a_thousand_rows or 0, default=None)
        known = [model.dollars for model in models if model.dollars is not None]
        too_low = f"--max-cost {dollars(self._max_cost)} is too low to give every model its first rows."
        return PickResult(
            complete=is_complete,
            ending=ending,
            stopped=None if is_complete else self._failure or too_low,
            best=[model.name for model in best],
            cheapest=cheapest and cheapest.name,
            precision=self._precision,
            max_cost=self._max_cost,
            population=self._population,
            asked=sum(model.asked for model in models),
            dollars=sum(known) if known else None,
            models=models,
            warnings=[*self._fault_warnings(), *self._runner.warnings],
        )

    def _picked(self, contestant: Contestant) -> PickedModel:
        run = contestant.run
        a_row = contestant.dollars_a_row
        scores = contestant.scores[~np.isnan(contestant.scores)]
        return PickedModel(
            name=contestant.name,
            run_id=run.id,
            acc=share(float(scores.sum()), len(scores)) if len(scores) else None,
            rows=len(contestant.scores),
            asked=contestant.control.progress.counts.asked,
            dollars=contestant.dollars if run.model.price else None,
            dollars_a_thousand_rows=a_row and 1000 * a_row,
            beaten_by=contestant.beaten_by,
        )
