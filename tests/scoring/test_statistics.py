"""Intervals and tests, against scipy and statsmodels, and by simulation."""

from collections import Counter
from math import sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm, permutation_test, t, ttest_1samp, ttest_rel
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.contingency_tables import mcnemar as their_mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from rolleval.results import BITS_PER_BYTE, bounded_interval
from rolleval.scoring.statistics import (
    Cluster,
    Rows,
    among_all_pairs,
    continuous_difference,
    continuous_mean,
    difference,
    effective_size,
    gap_between,
    holm,
    mcnemar,
    mean_gap,
    mean_of_rows,
    mean_of_subsets,
    sequential_p,
    share,
    sign_test,
)
from rolleval.service.pick import models_behind

pytestmark = pytest.mark.slow


def clustered_variance(values, clusters):
    fit = OLS(np.array(values, float), np.ones(len(values))).fit(cov_type="cluster", cov_kwds={"groups": clusters})
    return fit.bse[0] ** 2


def single_rows(gained, lost, same):
    return [Cluster(1, 1, gained), Cluster(1, -1, lost), Cluster(1, 0, same)]


def test_repeats_are_clustered_by_row():
    chance = np.random.default_rng(0)
    marks = chance.random((200, 5)) < chance.beta(1, 1, (200, 1))
    rows = [Rows(row.mean(), 1, 5) for row in marks]
    variance = clustered_variance(marks.ravel(), np.repeat(np.arange(200), 5))
    assert marks.var() / effective_size(rows) == pytest.approx(variance)


def test_rows_that_share_an_answer_are_clustered_by_it():
    chance = np.random.default_rng(0)
    answers = chance.integers(0, 80, 300)
    marks = chance.random(300) < chance.beta(0.3, 0.3, 80)[answers]
    rows = [Rows(float(mark), 1, 1, f"key {answer}") for mark, answer in zip(marks, answers, strict=True)]
    assert marks.var() / effective_size(rows) == pytest.approx(clustered_variance(marks, answers))


def test_copies_of_the_same_answers_narrow_no_interval():
    once = [Rows(float(number < 30), 1, 1, f"key {number}") for number in range(100)]
    assert mean_of_rows(once) == share(30, 100)
    assert mean_of_rows(once * 10).low == pytest.approx(share(30, 100).low, abs=0.001)
    assert mean_of_rows([Rows(1.0, 100, 8)]) == share(100, 100)
    assert mean_of_subsets([once] * 4, [1] * 4).low == pytest.approx(mean_of_subsets([once], [1]).low, abs=0.002)


@pytest.mark.parametrize(("count", "repeats"), [(5, 20), (30, 4), (200, 3)])
def test_the_clustered_interval_covers_the_truth(count, repeats):
    chance = np.random.default_rng(count)
    draws = chance.binomial(repeats, chance.beta(0.6, 1.4, (1000, count))) / repeats
    intervals = [mean_of_rows([Rows(value, n, repeats) for value, n in Counter(draw).items()]) for draw in draws]
    assert sum(interval.low <= 0.3 <= interval.high for interval in intervals) >= 935


@given(st.integers(0, 3000), st.integers(0, 3000))
def test_mcnemars_test_is_exact(gained, lost):
    expected = their_mcnemar([[10, gained], [lost, 10]], exact=True).pvalue
    assert mcnemar(single_rows(gained, lost, 20)) == pytest.approx(expected, rel=1e-7, abs=1e-300)


def test_the_sign_test_holds_at_the_full_sets_size():
    assert sign_test(45_800, 46_400) == pytest.approx(binomtest(45_800, 92_200).pvalue)


@given(st.lists(st.integers(-6, 6), min_size=2, max_size=9), st.sampled_from([1, 3, 7]))
def test_gains_of_several_sizes_get_the_exact_permutation_test(gains, samples_each):
    expected = permutation_test([gains], np.sum, permutation_type="samples", n_resamples=np.inf).pvalue
    assert mcnemar([Cluster(1, gain / samples_each, 1) for gain in gains]) == pytest.approx(expected)


def test_with_many_clusters_it_is_the_normal_form():
    expected = their_mcnemar([[0, 600], [540, 0]], exact=False, correction=False).pvalue
    assert mcnemar([Cluster(3, 3, 600), Cluster(3, -3.00001, 540)]) == pytest.approx(expected, rel=1e-3)
    assert mcnemar([Cluster(3, 3, 60), Cluster(3, -3, 40)]) == pytest.approx(binomtest(60, 100).pvalue)


@pytest.mark.parametrize("values", [[0.03], [0.04, 0.01, 0.04, 0.9, 0.011], [0.0, 1.0, 0.3, 0.26]])
def test_holms_correction(values):
    assert holm(values) == pytest.approx(multipletests(values, method="holm")[1])


def test_the_paired_interval_is_agresti_and_mins():
    gained, lost, rows = 30.5, 12.5, 202
    margin = norm.ppf(0.975) * sqrt(gained + lost - (gained - lost) ** 2 / rows) / rows
    assert difference(single_rows(30, 12, 158)) == pytest.approx((0.09, 18 / rows - margin, 18 / rows + margin))


@pytest.mark.parametrize("rows", [10, 300])
def test_the_paired_interval_covers_the_truth(rows):
    draws = np.random.default_rng(rows).multinomial(rows, [0.15, 0.05, 0.8], 2000)
    assert sum(low <= 0.1 <= high for _, low, high in (difference(single_rows(*draw)) for draw in draws)) >= 1870


def false_alarms(p_values):
    return np.mean(np.array(p_values) < 0.05)


def t_test(gains):
    return continuous_difference(np.ones(len(gains), np.int64), np.array(gains, float))


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 10, 30, 1000])
@pytest.mark.parametrize("shift", [0, 0.5, 10])
def test_the_paired_t_test_is_scipys(rows, shift):
    before, after = np.random.default_rng(rows).normal([[0], [shift]], 1, (2, rows))
    expected = ttest_rel(after, before)
    mean, margin, p = t_test(after - before)
    assert p == pytest.approx(expected.pvalue, rel=1e-6, abs=1e-300)
    assert (mean - margin, mean + margin) == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize("clusters", [2, 3, 8])
def test_the_clustered_t_test_is_statsmodels(clusters):
    gains = np.random.default_rng(clusters).normal(0.5, 1, (clusters, 4))
    groups = np.repeat(np.arange(clusters), 4)
    fit = OLS(gains.ravel(), np.ones(gains.size)).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    mean, margin, p = continuous_difference(np.full(clusters, 4), gains.sum(axis=1))
    assert p == pytest.approx(fit.pvalues[0])
    assert (mean - margin, mean + margin) == pytest.approx(fit.conf_int()[0])
    rows = [Rows(gain, 1, cluster=f"paper {group}") for gain, group in zip(gains.ravel(), groups, strict=True)]
    assert continuous_mean(rows) == pytest.approx((mean, margin))


@pytest.mark.parametrize(("gains", "p"), [([0.3], 1), ([0, 0, 0], 1), ([0.1] * 3, 0.25), ([0.1] * 8, 2**-7)])
def test_gains_without_a_spread_get_the_sign_test(gains, p):
    assert t_test(gains)[2] == pytest.approx(p)


@pytest.mark.parametrize("rows", [2, 3, 5, 30])
def test_a_continuous_mean_has_students_interval(rows):
    values = np.random.default_rng(rows).normal(9, 1, rows)
    estimate = continuous_mean([Rows(values.mean(), rows, variance=values.var())])
    assert bounded_interval(BITS_PER_BYTE, *estimate) == pytest.approx(ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("rows", [2, 3, 6])
def test_small_groups_raise_few_false_alarms(rows):
    comparisons = np.random.default_rng(rows).normal(size=(600, 12, rows))
    assert false_alarms([min(holm([t_test(gains)[2] for gains in groups])) for groups in comparisons]) < 0.07


@pytest.mark.parametrize("count", [2, 3, 5, 12])
def test_a_difference_over_few_clusters_covers_the_truth_and_raises_few_false_alarms(count):
    chance = np.random.default_rng(count)
    sizes = chance.integers(1, 30, (600, count))
    before, after = chance.binomial(sizes, chance.random((2, 600, count)))
    draws = [list(map(Cluster, rows, gains, [1] * count)) for rows, gains in zip(sizes, after - before, strict=True)]
    assert np.mean([low <= 0 <= high for _, low, high in map(difference, draws)]) > 0.92
    assert false_alarms(list(map(mcnemar, draws))) < 0.06


@pytest.mark.parametrize("clusters", [3, 5, 40])
def test_a_clustered_share_has_korn_and_graubards_size(clusters):
    marks = np.random.default_rng(4).random((clusters, 2)) < 0.5
    rows = [Rows(row.mean(), 1, 2) for row in marks]
    size = effective_size(rows) * (norm.ppf(0.975) / t.ppf(0.975, clusters - 1)) ** 2
    size = max(size, min(clusters, effective_size(rows)))
    estimate = mean_of_rows(rows)
    assert (estimate.low, estimate.high) == pytest.approx(
        proportion_confint(marks.mean() * size, size, method="wilson")
    )


@pytest.mark.parametrize("counts", [(0, 1, 1, 1), (2, 3, 0, 4), (5, 5, 5, 5), (56, 70, 48, 80)])
def test_the_gap_between_two_shares_is_newcombes(counts):
    gap = gap_between(share(*counts[:2]), share(*counts[2:]))
    assert (gap.low, gap.high) == pytest.approx(confint_proportions_2indep(*counts, method="newcomb"))


def test_the_mean_gap_of_large_subsets_has_walds_interval():
    gap = mean_gap([(share(3000, 10_000), share(2000, 5000))], [1])
    expected = confint_proportions_2indep(3000, 10_000, 2000, 5000, method="wald")
    assert (gap.low, gap.high) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_equal_releases_seldom_show_a_gap(rows):
    draws = np.random.default_rng(rows).binomial(rows, 0.5, (600, 12, 2)).tolist()
    gaps = [mean_gap([(share(new, rows), share(old, rows)) for new, old in draw], [1] * 12) for draw in draws]
    assert np.mean([gap.low <= 0 <= gap.high for gap in gaps]) > 0.91


@pytest.mark.parametrize("checkpoints", [3, 20])
def test_the_best_of_equal_checkpoints_seldom_beats_the_worst(checkpoints):
    p_values = []
    for marks in np.random.default_rng(checkpoints).random((400, checkpoints, 300)) < 0.5:
        best = marks[marks.sum(axis=1).argmax()]
        worst = marks[marks.sum(axis=1).argmin()]
        p_values.append(among_all_pairs(sign_test((best > worst).sum(), (best < worst).sum()), checkpoints))
    assert false_alarms(p_values) < 0.06


def test_the_sequential_test_allows_a_look_after_every_stage():
    draws = np.random.default_rng(0).choice([-1.0, 1.0], (400, 256))
    assert false_alarms([min(sequential_p(draw[:size]) for size in range(4, 257, 12)) for draw in draws]) < 0.06


@pytest.mark.parametrize("models", [2, 5])
def test_a_pick_seldom_drops_a_model_that_is_as_good_as_the_rest(models):
    dropped = []
    for marks in (np.random.default_rng(models).random((200, models, 400)) < 0.5).astype(float):
        rounds = ({str(model): marks[model, :size] for model in range(models)} for size in (8, 24, 48, 130, 400))
        dropped.append(any("0" in models_behind(scores, models) for scores in rounds))
    assert np.mean(dropped) < 0.06
