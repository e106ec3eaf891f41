"""Ask the models in rounds, side by side, and drop those that fall behind."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, nullcontext
from functools import partial

import numpy as np

from rolleval.advice import CHANGED_IN_A_FILE
from rolleval.errors import InputError
from rolleval.pipeline.answering.model_check import ModelChangedError
from rolleval.pipeline.runner import Runner
from rolleval.processes.runtime import on_a_thread
from rolleval.results import PickedModel, PickEnding, PickResult
from rolleval.runs.run import Run
from rolleval.scoring.statistics import share
from rolleval.service.pick import rules
from rolleval.service.pick.contestant import Contestant
from rolleval.text import counted, dollars

log = logging.getLogger(__name__)

_MARGIN = 1.1
_SMALLEST_STEP = 4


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
        self._most = rules.most_rows(self._population, self._precision)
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
        for name, has_targets in self._all[0].has_targets(rules.next_size(0, self._most)).items():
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
        if self._size and rules.are_within(scores, self._precision, self._population):
            return "precision"
        if self._size < self._most:
            return None
        # The most rows are enough only if they all count, and refused ones do not.
        return "precision" if rules.are_known(scores, self._precision, self._population) else "imprecise"

    def _next_round(self) -> bool:
        """Give every model more rows: a whole round or, near the cap, as much of one as all can have."""
        has_local_model = any(contestant.run.model.is_local for contestant in self._left)
        size = rules.next_size(self._size, self._most, has_local_model=has_local_model)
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
        beaten = rules.models_behind({contestant.name: contestant.scores for contestant in self._left}, len(self._all))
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
