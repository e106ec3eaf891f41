"""A small, seeded part of `python -m bench.contamination`."""

import numpy as np
import pytest

from testkit.leaks import COMPACT, RELEASES, SCENARIOS, Leak, all_findings, key_findings
from testkit.rows import published_counts

BIASED = SCENARIOS["weak, fond of A, uneven keys"]


def test_honest_models_are_not_accused():
    random = np.random.default_rng(0)
    sizes = [published_counts(), *[COMPACT] * 4]
    draws = [all_findings(scenario, counts, random) for scenario in SCENARIOS.values() for counts in sizes]
    assert sum(found.is_accused for found in draws) <= 1


def test_a_leak_of_3_percent_of_the_smallest_full_release_is_found_and_measured():
    random = np.random.default_rng(0)
    findings = [key_findings(BIASED, published_counts(), random, Leak("2024b", 0.03))[0] for _ in range(20)]
    assert sum(finding.is_flagged for finding in findings) >= 18
    assert sum(finding.leaked_share.low <= 0.03 <= finding.leaked_share.high for finding in findings) >= 17


@pytest.mark.parametrize("test", ["keys", "orders", "gaps"])
def test_each_test_finds_a_large_leak_in_its_release_alone(test):
    found = all_findings(BIASED, COMPACT, np.random.default_rng(0), Leak(RELEASES[1], 0.6))
    assert [finding.release for finding in getattr(found, test) if finding.is_flagged] == [RELEASES[1]]
