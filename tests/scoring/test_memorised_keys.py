"""The test of memorised keys, against brute force and on drawn answers."""

import pickle
from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from rolleval.datasets.benchmark import Row
from rolleval.scoring import memorised_keys
from rolleval.scoring.memorised_keys import KEYS_BUDGET, KeyTally, Pick, find_memorised_keys

SUBSET = "2024b_cs_c"


def finding_of(keys, answers, copies="ABC"):
    picks = Counter(Pick(SUBSET, copies, key, answer) for key, answer in zip(keys, answers, strict=True))
    return find_memorised_keys({"b": picks})["b"][0]


def drawn(seed, rows, leaked):
    chance = np.random.default_rng(seed)
    keys = chance.choice(list("ABC"), rows, p=[0.6, 0.3, 0.1])
    guesses = chance.choice(list("ABCD"), rows, p=[0.6, 0.1, 0.1, 0.2])
    return keys.tolist(), np.where(chance.random(rows) < leaked, keys, guesses).tolist()


@pytest.mark.parametrize("answers", ["AABBCCA", "AAAAAAA", "ABCABCA", "AAABBCC", "CCCAABB"])
def test_p_is_the_share_of_all_deals_of_the_keys_with_as_many_hits(answers):
    keys = "AAABBCC"
    hits = [sum(key == answer for key, answer in zip(deal, answers, strict=True)) for deal in permutations(keys)]
    finding = finding_of(keys, answers)
    assert finding.p == pytest.approx(np.mean(np.array(hits) >= finding.hits))
    assert finding.expected == pytest.approx(np.mean(hits))


@pytest.mark.parametrize("seed", range(8))
def test_a_large_stratum_gets_a_p_close_to_the_exact_one_and_no_lower(seed, monkeypatch):
    keys, answers = drawn(seed, 150, leaked=0.15)
    approximate = finding_of(keys, answers).p
    monkeypatch.setattr(memorised_keys, "_MOST_COUNTED_EXACTLY", 150)
    exact = finding_of(keys, answers).p
    assert exact <= approximate <= 3 * exact


def test_uneven_keys_and_a_favourite_letter_are_no_leak():
    finding = finding_of(*drawn(0, 20_000, leaked=0))
    assert finding.hits > 1.15 * finding.rows / 3
    assert not finding.is_flagged


def test_subsets_whose_keys_and_answers_lean_alike_are_no_leak():
    picks = Counter()
    for subset, favourite, other in [("2024b_cs_c", "A", "B"), ("2024b_math_c", "B", "A")]:
        for key, keyed in [(favourite, 30), (other, 10)]:
            for answer, picked in [(favourite, 30), (other, 10)]:
                picks[Pick(subset, "ABC", key, answer)] = keyed * picked
    assert find_memorised_keys({"b": picks})["b"][0].leaked_share.value == pytest.approx(0)


def test_the_interval_covers_the_leaked_share_and_the_smallest_leak_is_found():
    smallest = finding_of(*drawn(0, 1000, leaked=0)).smallest_leak
    findings = [finding_of(*drawn(seed, 1000, smallest)) for seed in range(200)]
    assert sum(finding.is_flagged for finding in findings) >= 185
    assert sum(finding.leaked_share.low <= smallest <= finding.leaked_share.high for finding in findings) >= 180


def test_a_few_rows_or_one_key_for_all_can_show_no_leak():
    assert finding_of("ABC", "ABC").smallest_leak is None
    assert finding_of("A" * 100, "A" * 100).smallest_leak is None
    assert finding_of("A" * 100, "A" * 100).p == 1


def test_the_releases_of_all_benchmarks_share_the_budget():
    picks = Counter(Pick(subset, "ABC", "A", "A") for subset in ("2024b_cs_c", "2025a_cs_c"))
    found = find_memorised_keys({"compact": picks, "full": picks, "other": Counter()})
    assert sum(finding.level for findings in found.values() for finding in findings) == pytest.approx(KEYS_BUDGET)


def test_a_row_counts_once_in_a_release_and_only_if_it_is_marked_and_answered():
    marked = Row(0, None, {"A": "CAB", "B": "ABC", "C": "CAB", "D": "CAB"}, "ABCD", "C", {})
    tallies = []
    for subset in ("2024b_cs_c", "2024b_math_c", "2025a_cs_c"):
        tally = KeyTally()
        tally.add(subset, marked, "a" * 32, "A")
        tally.add(subset, marked, "b" * 32, None)
        tally.add(subset, marked._replace(target="B"), "c" * 32, "B")
        tallies.append(pickle.loads(pickle.dumps(tally)))
    counts = KeyTally.total(tallies).counts()
    assert counts == {Pick("2024b_cs_c", "ACD", "C", "A"): 1, Pick("2025a_cs_c", "ACD", "C", "A"): 1}
