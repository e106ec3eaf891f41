"""The dollars that may still be spent under a cap. One budget serves every model, judge and worker that shares it."""

import math
import threading
from collections import Counter
from typing import Literal

Role = Literal["model", "judge"]


class Budget:
    """A cap, and what is left of it once the requests in flight have cost the most that they can.

    A command has one budget, and each of its runs has a share of that with a cap of its own. Whatever a share spends is
    taken from both, so neither cap can be passed.
    """

    def __init__(self, cap: float | None = None, whole: "Budget | None" = None) -> None:
        self.cap = cap
        self.lost = 0.0
        """What was probably billed for replies that never arrived, and so are not in the store."""
        self.markups: dict[Role, float] = {"model": 1.0, "judge": 1.0}
        """The most that an answer of the run has cost, as a multiple of its model's usual price."""
        self.is_spent = False
        """This very cap has stopped a run."""
        self.refused = 0.0
        """The most that the request could have cost for which this cap has stopped a run."""
        self._left = math.inf if cap is None else cap
        self._levels: list[Budget] = [self, *whole._levels] if whole else [self]
        self._lock: threading.RLock = whole._lock if whole else threading.RLock()
        self._reservations: Counter[str] = Counter()
        """The number of requests in flight, by who has reserved for them."""

    def share(self) -> "Budget":
        """Make the budget of one run, which has no cap of its own until it is opened."""
        return Budget(whole=self)

    def divide(self, count: int) -> list["Portion"]:
        """Divide what is left into equal portions, for runs that go on side by side."""
        portions: list[Portion] = []
        for _ in range(count):
            portions.append(Portion(self, self.left / count, portions))
        return list(portions)

    def begin(self) -> None:
        """Say that a run waits for no other any more, so that others may wait for what it leaves of its portion."""
        for level in self._levels:
            if isinstance(level, Portion):
                level.stage = "at work"

    def open(self, cap: float, left: float) -> None:
        """Set a run's own cap, of which its earlier attempts have left `left`."""
        self.cap = cap
        self._left = left

    @property
    def is_capped(self) -> bool:
        return any(level.cap is not None for level in self._levels)

    @property
    def is_spent_above(self) -> bool:
        """Whether a cap that it shares with other runs has stopped a run, and its own has not."""
        return not self.is_spent and any(level.is_spent for level in self._levels)

    @property
    def left(self) -> float:
        return self.tightest._left

    @property
    def tightest(self) -> "Budget":
        """The budget whose cap will be reached first."""
        return min(self._levels, key=lambda level: level._left)

    def reserve(self, holder: str, wanted: float, least: float) -> float | None:
        """Set `wanted` dollars aside for a request, or what is left if that is at least `least`.

        Returns the amount, or None if there is too little.
        """
        with self._lock:
            if self.left < least:
                return None
            reserved = min(wanted, self.left)
            for level in self._levels:
                level._left -= reserved
                level._reservations[holder] += 1
            return reserved

    def settle(self, holder: str, reserved: float, cost: float, lost: float = 0.0) -> None:
        """Give back what a request has not used. `lost` is the part of its `cost` that was never seen."""
        with self._lock:
            for level in self._levels:
                level._left += reserved - cost
                level._reservations[holder] -= 1
                level.lost += lost

    def spend(self, dollars: float) -> None:
        """Pay for something that had no reservation."""
        with self._lock:
            for level in self._levels:
                level._left -= dollars

    def abandon(self, holder: str) -> None:
        """Stop waiting for a holder's requests to be settled. They may be billed, so their dollars stay taken."""
        with self._lock:
            for level in self._levels:
                del level._reservations[holder]

    def is_exhausted(self, least: float) -> bool:
        """Tell whether less than `least` is left, with no request in flight that could give some back."""
        with self._lock:
            return any(level._left < least and not level._may_get_more() for level in self._levels)

    def _may_get_more(self) -> bool:
        return self._reservations.total() > 0


class Portion(Budget):
    """One run's part of a cap, which no faster run can take. What it does not need goes to the others in equal parts.

    A run that has used its portion up waits while another is at work, since that may leave some. But if any run is
    still queued, which may need its place, it stops and rests until a later attempt.
    """

    def __init__(self, whole: Budget, dollars: float, open_portions: list["Portion"]) -> None:
        super().__init__(whole.cap, whole)
        self.stage: Literal["queued", "at work", "resting"] = "queued"
        self._left = dollars
        self._is_waiting = False
        self._open_portions = open_portions

    def rest(self) -> None:
        """Keep a part of what others will leave. A rest that is too small for a request goes to those still at work."""
        with self._lock:
            self.stage = "resting"
            if self._left < self.refused:
                self._pass_on([other for other in self._open_portions if other.stage != "resting"])

    def queue_again(self) -> None:
        self.stage = "queued"
        self.is_spent = False
        self.refused = 0.0

    def close(self) -> None:
        """Pass what is left on to the portions that are still open."""
        with self._lock:
            self._open_portions.remove(self)
            self._pass_on(self._open_portions)

    def _pass_on(self, others: list["Portion"]) -> None:
        if self.cap is None or not others:
            return
        for other in others:
            other._left += self._left / len(others)
            other._is_waiting = False
        self._left = 0.0

    def _may_get_more(self) -> bool:
        if super()._may_get_more():
            return True
        others = [other for other in self._open_portions if other is not self]
        is_any_queued = any(other.stage == "queued" for other in others)
        # The last run to come here does not wait. It stops, and the others wait for what it leaves.
        is_any_spending = any(other.stage == "at work" and not other._is_waiting for other in others)
        self._is_waiting = is_any_spending and not is_any_queued
        return self._is_waiting
