"""Put the tests of contamination to made-up models: how often they accuse an honest one, and what leaks they find.

Exit status 1 on a miss. `testkit/leaks.py` has the models.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from math import sqrt
from statistics import mean
from typing import NamedTuple

import numpy as np

from bench.measure import exit_status
from rolleval.results import Finding, Metric
from testkit.leaks import COMPACT, RELEASES, SCENARIOS, Leak, Scenario, all_findings, key_findings, random_sample
from testkit.rows import published_counts

_Size = Callable[[np.random.Generator], Mapping[str, int]]

_SIZES: dict[str, _Size] = {
    "sample of 500": lambda random: random_sample(500, random),
    "compact": lambda _: COMPACT,
    "sample of 10,000": lambda random: random_sample(10_000, random),
    "full": lambda _: published_counts(),
}
_WITH_LEAKS = ("strong", "weak", "weak, fond of A, uneven keys")
_MOST_ACCUSED = 0.01
_LEAST_FOUND = 0.95
_SMALL_LEAK = 0.03
_PILOTS = 10


def _standard_error(rate: float, trials: int) -> float:
    return sqrt(rate * (1 - rate) / trials)


def _honest_models(trials: int, random: np.random.Generator) -> dict[str, bool]:
    print(f"Honest models that are accused, of {trials:,}, and by which test")
    accused: dict[str, list[bool]] = defaultdict(list)
    for size_name, size in _SIZES.items():
        for name, scenario in SCENARIOS.items():
            by_test: Counter[str] = Counter()
            for _ in range(trials):
                found = all_findings(scenario, size(random), random)
                accused[size_name].append(found.is_accused)
                accused[name].append(found.is_accused)
                tests: dict[str, Sequence[Finding]] = {"keys": found.keys, "order": found.orders, "gap": found.gaps}
                by_test.update(test for test, findings in tests.items() if any(one.is_flagged for one in findings))
            print(f"  {size_name:<18}{name:<32}{sum(accused[name][-trials:]):>4}  {dict(by_test) or ''}", flush=True)
    everyone = [flag for name in _SIZES for flag in accused[name]]
    checks = {f"{sum(everyone)} of {len(everyone):,} honest models are accused": mean(everyone) <= _MOST_ACCUSED}
    for name in (*_SIZES, *SCENARIOS):
        flags = accused[name]
        most = _MOST_ACCUSED + 2 * _standard_error(_MOST_ACCUSED, len(flags))
        checks[f"{name}: {sum(flags)} of {len(flags):,}"] = mean(flags) <= most
    return checks


def _small_leaks(trials: int, random: np.random.Generator) -> dict[str, bool]:
    checks = {}
    for release in RELEASES:
        leak = Leak(release, _SMALL_LEAK)
        for name in _WITH_LEAKS:
            draws = (key_findings(SCENARIOS[name], published_counts(), random, leak) for _ in range(trials))
            found = mean(findings[RELEASES.index(release)].is_flagged for findings in draws)
            checks[f"{name}: a leak of {_SMALL_LEAK:.0%} of {release} is found in {found:.1%}"] = found >= _LEAST_FOUND
    return checks


class _Trial(NamedTuple):
    finding: Finding
    estimate: Metric
    truth: float
    acc: float


def _trial(
    test: str, scenario: Scenario, counts: Mapping[str, int], share: float, random: np.random.Generator
) -> _Trial:
    """Leak a share of the oldest release, and make one test of it."""
    oldest = RELEASES[0]
    if test == "keys":
        finding = key_findings(scenario, counts, random, Leak(oldest, share))[0]
        # The estimate is of the rows that have an answer, which every leaked row has.
        answered = 1 - (1 - share) * scenario.model.unread
        return _Trial(finding, finding.leaked_share, share / answered, 0.0)
    found = all_findings(scenario, counts, random, Leak(oldest, share))
    of_score = found.orders[0] if test == "order" else found.gaps[0]
    return _Trial(of_score, of_score.inflation, found.inflation[oldest], found.acc[oldest])


def _smallest_leaks(trials: int, random: np.random.Generator) -> dict[str, bool]:
    """Plant the smallest leak that each test says it would have seen, and check its finding and its interval."""
    # These two rates are meant to be 95% and no more, so they are allowed three standard errors of this simulation.
    least = _LEAST_FOUND - 3 * _standard_error(_LEAST_FOUND, trials)
    checks = {}
    for test, size_name, name in product(("keys", "order", "gap"), ("compact", "full"), _WITH_LEAKS):
        scenario = SCENARIOS[name]
        counts = _SIZES[size_name](random)
        pilots = [_trial(test, scenario, counts, 0.0, random) for _ in range(_PILOTS)]
        smallest = mean(pilot.finding.smallest_leak or 1.0 for pilot in pilots)
        # Two tests count in points of the score, which a leak adds only on the rows that were wrong.
        share = smallest if test == "keys" else smallest / (1 - mean(pilot.acc for pilot in pilots))
        draws = [_trial(test, scenario, counts, share, random) for _ in range(trials)]
        found = mean(draw.finding.is_flagged for draw in draws)
        covered = mean(draw.estimate.low <= draw.truth <= draw.estimate.high for draw in draws)
        title = f"{test}, {size_name}, {name}"
        checks[f"{title}: its smallest leak, {smallest:.1%}, is found in {found:.1%}"] = found >= least
        checks[f"{title}: its interval covers that in {covered:.1%}"] = covered >= least
    return checks


def main() -> int:
    parts = {"honest": (_honest_models, 150), "power": (_small_leaks, 200), "smallest": (_smallest_leaks, 100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of trials")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    status = 0
    for name in options.parts:
        simulate, trials = parts[name]
        checks = simulate(max(1, round(trials * options.scale)), np.random.default_rng(options.seed))
        status = max(status, exit_status(checks))
    return status


if __name__ == "__main__":
    sys.exit(main())
