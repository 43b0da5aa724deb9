import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import digamma, rel_entr

import telicjax as tx

COUNTS = np.array([[5, 1, 0, 0], [2, 7, 1, 0], [0, 0, 0, 0]])


def plug_in(counts):
    joint = counts / counts.sum()
    return rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum()


def binary_kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def test_estimators_match_their_definitions(dtype):
    n, seen = COUNTS.sum(), COUNTS[:2, :3] + 0.1
    without = [
        plug_in(COUNTS - (np.arange(12) == i).reshape(3, 4)) for i in np.repeat(range(12), COUNTS.ravel())
    ]
    margins = digamma(seen.sum(0, keepdims=True) + 1) + digamma(seen.sum(1, keepdims=True) + 1)
    expected = {
        "plug_in": plug_in(COUNTS),
        "jackknife": n * plug_in(COUNTS) - (n - 1) * np.mean(without),
        "miller_madow": plug_in(COUNTS) - (5 - 2 - 3 + 1) / (2 * n),
        "hutter": np.sum(seen * (digamma(seen + 1) - margins + digamma(seen.sum() + 1))) / seen.sum(),
    }
    for method, value in expected.items():
        assert_allclose(tx.estimate_information(COUNTS, method=method), value, rtol=1e-5)


def test_the_default_removes_most_of_the_bias():
    counts = np.random.default_rng(0).multinomial(72, np.full(18, 1 / 18), 2000).reshape(-1, 6, 3)
    assert np.mean([plug_in(table) for table in counts]) > 0.07
    assert abs(np.mean(tx.estimate_information(counts))) < 0.015


def test_probabilities_are_not_taken_for_counts():
    with pytest.raises(ValueError, match="counts must be whole"):
        tx.estimate_information(COUNTS / COUNTS.sum())


def test_the_bootstrap_matches_the_standard_error_and_skips_nan():
    values = np.random.default_rng(0).normal(size=(200, 3))
    values[100:, 1] = values[1:, 2] = np.nan
    mean, lower, upper = tx.bootstrap_interval(values, key=jax.random.key(0))
    assert_allclose(mean, np.nanmean(values, 0))
    assert_allclose((upper - lower) / 3.92, np.nanstd(values, 0) / np.sqrt([200, 100, np.nan]), rtol=0.1)


def test_complexity_is_by_block_and_an_optimal_subject_is_on_the_frontier():
    states, right = np.tile([0, 1], 10), np.arange(20) >= 4
    # The rule reverses between the first subject's blocks; the second subject always errs.
    actions = [states ^ ~right, states ^ right, 1 - states]
    episodes = tx.Episodes.from_lists(
        [states] * 3,
        actions,
        rewards=[right, right, 0 * right],
        subject=[0, 0, 1],
        block=[0, 1, 0],
        condition=[0, 0, 1],
    )
    values = np.array([np.eye(2), 1 - np.eye(2), np.eye(2)])
    measures = tx.policy_complexity(episodes, action_values=values, method="plug_in")
    assert measures.converged.all() and measures.n_trials.tolist() == [[40, 0], [0, 20]]
    assert_allclose(measures.complexity, [[binary_kl(0.8, 0.5), np.nan], [np.nan, np.log(2)]])
    assert_allclose(measures.gap, [[0, np.nan], [np.nan, 1]], atol=1e-3)
    assert_allclose(
        measures.frontier_complexity[0, 0], binary_kl(measures.frontier_reward[0, 0], 0.5), atol=1e-9
    )


def test_telic_progress_is_a_binary_divergence():
    rewards = [0, 0, None, 1, 1, 1, 1]
    episodes = tx.Episodes.from_lists(None, [[0] * 7, [0]], rewards=[rewards, [1]])
    progress = tx.telic_progress(episodes, tx.Representation.bins(0.25), window=3)
    wins, trials = np.array([0, 0, np.nan, 1, 2, 3, 3]), np.array([1, 2, 1, 2, 2, 3, 3])
    assert progress.converged.all()
    assert_allclose(progress.moments[0, :, 0], wins / trials)
    assert_allclose(
        progress.distance[0], binary_kl(0.75, np.minimum((wins + 0.5) / (trials + 1), 0.75)), atol=1e-9
    )
    assert progress.state.tolist() == [[0, 0, -1, 2, 3, 3, 3], [3] + [-1] * 6]
    assert_allclose(tx.subject_means(progress.moments[..., 0], episodes)[0, :3], [0.5, 0, np.nan])


def test_counts_beyond_32_bits_do_not_wrap(dtype):
    assert_allclose(tx.estimate_information(COUNTS * 2**32), plug_in(COUNTS), rtol=1e-4)
    assert_allclose(tx.estimate_information((COUNTS * 2**32).tolist()), plug_in(COUNTS), rtol=1e-4)
