import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nnunetv2_slender.comparison import statistics
from nnunetv2_slender.comparison.statistics import Sample


def sample(scores, groups=None):
    scores = np.reshape(scores, (len(scores), -1)).astype(float)
    return Sample.of(scores, groups or range(len(scores)))


def difference_interval(a, b):
    return statistics.interval(a.mean - b.mean, a.resampled_means() - b.resampled_means(), len(a.sums))


@given(st.integers(0, 1000), st.integers(2, 9))
def test_the_exact_test_agrees_with_scipy(seed, cases):
    a, b = np.random.default_rng(seed).random((2, cases)).round(1)
    expected = stats.permutation_test(
        (a - b,), lambda d, axis: abs(d.mean(axis)) + 1, permutation_type="samples", alternative="greater"
    )
    assert statistics.permutation_p(sample(a), sample(b)) == pytest.approx(expected.pvalue)


def test_many_cases_give_what_the_t_test_and_scipys_bootstrap_give():
    random = np.random.default_rng(1)
    a = random.normal(0.8, 0.1, 200)  # Cases differ far more than the runs do.
    b = a - random.normal(0.002, 0.01, 200)
    assert statistics.permutation_p(sample(a), sample(b)) == pytest.approx(
        stats.ttest_rel(a, b).pvalue, abs=0.005
    )
    expected = stats.bootstrap((a - b,), np.mean, method="percentile", rng=0).confidence_interval
    assert difference_interval(sample(a), sample(b)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cases", [3, 8, 20])
def test_equal_runs_are_seldom_told_apart(cases, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 1024)
    pairs = [[*map(sample, pair)] for pair in np.random.default_rng(0).normal(size=(600, 2, cases, 2))]
    assert np.mean([statistics.permutation_p(*pair) < 0.05 for pair in pairs]) < 0.07
    assert 0.92 < np.mean([np.prod(difference_interval(*pair)) < 0 for pair in pairs]) < 0.98


def test_copies_within_a_group_add_no_evidence():
    a, b = np.random.default_rng(0).random((2, 7))
    alone = sample(a), sample(b)
    twice = [sample(np.repeat(scores, 2), [i // 2 for i in range(14)]) for scores in (a, b)]
    assert statistics.permutation_p(*twice) == statistics.permutation_p(*alone)
    assert difference_interval(*twice) == pytest.approx(difference_interval(*alone))


def test_false_alarms_on_empty_cases_count_although_the_other_run_has_no_score_there():
    quiet, noisy = sample([0.8] * 10 + [math.nan] * 10), sample([0.8] * 10 + [0] * 10)
    assert (quiet.mean, noisy.mean) == pytest.approx((0.8, 0.4))
    assert statistics.permutation_p(quiet, noisy) < 0.01
    assert difference_interval(quiet, noisy)[0] > 0


def test_holm():
    corrected = statistics.holm([0.04, 0.01, math.nan, 0.03, 0.005])
    assert corrected == pytest.approx([0.06, 0.03, math.nan, 0.06, 0.02], nan_ok=True)


@pytest.mark.parametrize("comparisons", [1, 2, 7])
def test_the_fewest_groups_are_just_enough(comparisons):
    def best_p(groups):
        return comparisons * statistics.permutation_p(sample(np.ones(groups)), sample(np.zeros(groups)))

    needed = statistics.fewest_groups(comparisons)
    assert best_p(needed) < 0.05 <= best_p(needed - 1)
