import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import telicjax as tx

RANDOM = np.random.default_rng(0)
STATES, ACTIONS = RANDOM.integers(0, 2, 30), RANDOM.integers(-1, 3, 30)
REWARDS = RANDOM.random(30)
EPISODES = tx.Episodes([STATES], [ACTIONS], rewards=[REWARDS])


def test_the_kalman_learner_holds_the_posterior_of_a_random_walk():
    """Against Gaussian conditioning on all of an arm's earlier rewards at once."""
    latents = jax.tree.map(np.asarray, tx.trial_latents(tx.KalmanLearner(0.3, 2.0, 4.0, -1.5), EPISODES))
    for now in np.flatnonzero(ACTIONS >= 0):
        earlier = np.flatnonzero((STATES[now] == STATES[:now]) & (ACTIONS[:now] >= 0))
        means, deviations = np.zeros((2, 3))
        for arm in range(3):
            times = np.flatnonzero(ACTIONS[earlier] == arm)
            noisy = 2 + 0.3 * np.minimum.outer(times, times) + np.eye(len(times))
            weights = np.linalg.solve(noisy, 2 + 0.3 * times)
            means[arm] = 0.5 + weights @ (REWARDS[earlier[times]] - 0.5)
            deviations[arm] = np.sqrt(2 + 0.3 * len(earlier) - weights @ (2 + 0.3 * times))
        assert_allclose(latents["value"][0, now], means)
        assert_allclose(latents["uncertainty"][0, now], deviations)
        expected = log_softmax(4 * means - 1.5 * deviations)[ACTIONS[now]]
        assert_allclose(latents["log_probability"][0, now], expected)


def test_two_rates_and_perseveration_match_a_plain_loop():
    values, last, expected = np.full((2, 3), 0.5), [-1, -1], []
    for state, action, reward in zip(STATES, ACTIONS, REWARDS, strict=True):
        if action >= 0:
            expected.append(log_softmax(4 * values[state] + 0.7 * (np.arange(3) == last[state]))[action])
            error, last[state] = reward - values[state, action], action
            values[state, action] += (0.6 if error > 0 else 0.1) * error
    found = tx.choice_log_probs(tx.DualRateQLearner(0.6, 0.1, 4.0, 0.7), EPISODES)
    assert_allclose(np.asarray(found)[0, ACTIONS >= 0], expected)
