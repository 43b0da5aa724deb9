import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import telicjax as tx


def test_a_large_normal_sample_gets_students_and_welchs_intervals():
    random = np.random.default_rng(0)
    first, second = random.normal(1, 2, 300), random.normal(0, 1, 200)
    student = stats.ttest_1samp(first, 0).confidence_interval(0.9)
    assert_allclose(tx.mean_interval(first, level=0.9)[1:], student, atol=0.02)
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert_allclose(tx.mean_interval(first, second)[1:], welch, atol=0.02)


@pytest.mark.parametrize("size", [2, 4, 12])
def test_small_groups_are_covered_whatever_their_spreads(size):
    random = np.random.default_rng(size)
    values, others = random.normal(0, 3, (size, 1000)), random.normal(0, 1, (20, 1000))
    for _, lower, upper in (tx.mean_interval(values, minus, n_resamples=300) for minus in (None, others)):
        assert 0.93 < np.mean((lower < 0) & (upper > 0)) < 0.99


def test_skewed_values_are_covered_better_than_by_student():
    values = np.random.default_rng(0).exponential(1, (10, 1000))
    ends = tx.mean_interval(values, n_resamples=500)[1:], stats.ttest_1samp(values, 0).confidence_interval()
    ours, student = (np.mean((lower < 1) & (upper > 1)) for lower, upper in ends)
    assert ours > max(0.925, student + 0.015)


def test_order_units_and_blanks_change_nothing():
    values = np.random.default_rng(0).lognormal(size=7)
    expected = np.array(tx.mean_interval(values))
    assert_allclose(tx.mean_interval([np.nan, *values[::-1]]), expected)
    assert_allclose(tx.mean_interval(5 + 1e-6 * values), 5 + 1e-6 * expected, rtol=1e-13)
    assert_allclose(tx.mean_interval([[2, 1, np.nan], [2, np.nan, np.nan]]).upper, [2, np.nan, np.nan])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"values": []}, "one subject"),
        ({"values": [1, np.inf]}, "infinite"),
        ({"values": [1], "level": 95}, "level"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tx.mean_interval(**arguments)
