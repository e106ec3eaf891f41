"""Put the tests of contamination to made-up models: how often they accuse an honest one, and what leaks they find.

Exit status 1 on a miss. `testkit/leaks.py` has the models.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from math import sqrt
from statistics import mean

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


def _trial(
    test: str, scenario: Scenario, counts: Mapping[str, int], amount: float, random: np.random.Generator
) -> tuple[Finding, Metric, float]:
    """Leak the oldest release by an amount in the test's own unit. Return its finding, its estimate and the truth."""
    oldest = RELEASES[0]
    if test == "keys":
        finding = key_findings(scenario, counts, random, Leak(oldest, amount))[0]
        return finding, finding.leaked_share, amount
    share = amount / (1 - _honest_acc(scenario))
    found = all_findings(scenario, counts, random, Leak(oldest, share))
    of_score = found.orders[0] if test == "order" else found.gaps[0]
    return of_score, of_score.inflation, found.inflation[oldest]


@cache
def _honest_acc(scenario: Scenario) -> float:
    random = np.random.default_rng(0)
    return mean(all_findings(scenario, COMPACT, random).acc[RELEASES[0]] for _ in range(2 * _PILOTS))


def _smallest_leaks(trials: int, random: np.random.Generator) -> dict[str, bool]:
    """Plant the smallest leak that each test says it would have seen, and check its finding and its interval."""
    # These two rates are meant to be 95% and no more, so they are allowed three standard errors of this simulation.
    least = _LEAST_FOUND - 3 * _standard_error(_LEAST_FOUND, trials)
    checks = {}
    for test, size_name, name in product(("keys", "order", "gap"), ("compact", "full"), _WITH_LEAKS):
        scenario = SCENARIOS[name]
        counts = _SIZES[size_name](random)
        title = f"{test}, {size_name}, {name}"
        claims = [_trial(test, scenario, counts, 0.0, random)[0].smallest_leak for _ in range(_PILOTS)]
        if claims.count(None) > _PILOTS / 2:
            print(f"{title}: it mostly says that it could see no leak")
            continue
        smallest = mean(filter(None, claims))
        draws = [_trial(test, scenario, counts, smallest, random) for _ in range(trials)]
        found = mean(finding.is_flagged for finding, _, _ in draws)
        covered = mean(estimate.low <= truth <= estimate.high for _, estimate, truth in draws)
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
