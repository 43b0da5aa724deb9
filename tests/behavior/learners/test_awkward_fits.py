import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import telicjax as tx

pytestmark = pytest.mark.awkward
KEY = jax.random.key(0)


def q_likelihood(points, actions, shares):
    """For `[..., subjects, 2]` parameters; a missed trial has the action -1."""
    values, total = np.full((*points.shape[:-1], 3), 0.5), 0
    for action, share in zip(actions.T, shares.T, strict=True):
        chosen = action[:, None] == np.arange(3)
        total += np.sum(chosen * log_softmax(points[..., 1:] * values, -1), -1)
        values += chosen * points[..., :1] * (share[:, None] - values)
    return total


def test_a_subjects_fit_is_a_maximum_whatever_the_units_and_the_other_subjects(dtype, cases):
    random = np.random.default_rng(0)
    # From guessers to subjects who never leave the first arm that paid.
    model = tx.QLearner(random.random(cases), 50 * random.random(cases) ** 3)
    design = tx.Episodes(None, -(random.random((cases, 60)) < 0.1).astype(int), subject=np.arange(cases))
    played = tx.simulate_choices(model, random.random((cases, 1, 3)), design, key=KEY)
    actions, shares = np.array(played.actions), np.array(played.rewards, float)
    shares *= np.where(random.random((cases, 1)) < 0.5, 1, random.random(shares.shape))
    shares /= np.where(random.random((cases, 1)) < 0.8, 1, 1e6)
    actions[:, -2:], shares[:, -2:] = 0, [0, 1]
    # Rewards that all lie within 0 and 1 are shares of a win as they are, so these straddle 0 or exceed 1.
    scale = 10 ** random.uniform(-10, 10, (cases, 1))
    rewards = scale * (shares + np.where(scale > 1, random.uniform(-100, 100, (cases, 1)), -0.5))

    def fit(rewards, order):
        episodes = tx.Episodes(None, actions[order], rewards=rewards[order], subject=np.arange(cases))
        return jax.tree.map(
            lambda x: np.asarray(x)[np.argsort(order)], tx.fit_model(tx.QLearner(), episodes, key=KEY)
        )

    plain, moved = fit(shares, np.arange(cases)), fit(rewards, random.permutation(cases))
    found = np.stack([moved.model.learning_rate, moved.model.inverse_temperature], 1).astype(float)
    likelihood, slack = q_likelihood(found, actions, shares), 0.01 if dtype == np.float32 else 1e-5
    steps = np.concatenate([size * random.normal(size=(20, 1, 2)) for size in (1e-2, 1e-3, 1e-4)]) * [1, 50]
    gain = q_likelihood(np.clip(found + steps, 0, [1, 50]), actions, shares).max(0) - likelihood
    wrong = moved.converged & ((gain > slack) | (np.abs(moved.log_likelihood - likelihood) > slack))
    apart = np.abs(plain.log_likelihood - moved.log_likelihood) > slack
    print(f"{moved.converged.sum()} of {cases} converged, {wrong.sum()} wrong, {apart.sum()} moved by units")
    assert not wrong.any() and moved.converged.mean() >= 0.99 and not apart.any()


def best_reward(state_probs, values, information):
    """The frontier of two states and two actions. For each first chance, bisection bounds the second."""
    first = np.linspace(0, 1, 401)[:, None]
    inside, outside = np.hstack([first, first]), np.array([[0.0, 1]])

    def joint(second):
        policy = np.stack(np.broadcast_arrays(first, second), -1)
        return state_probs[:, None] * np.stack([policy, 1 - policy], -1)

    for _ in range(12):
        table = joint(middle := (inside + outside) / 2)
        used = scipy.special.rel_entr(table, state_probs[:, None] * table.sum(-2, keepdims=True)).sum(
            (-2, -1)
        )
        inside, outside = np.where(
            used <= information + 1e-12, [middle, outside + 0 * middle], [inside, middle]
        )
    return np.sum(joint(inside) * values, (-2, -1)).max()


def test_complexity_and_its_frontier_hold_in_any_units_and_order(dtype, cases):
    random = np.random.default_rng(0)
    states = (random.random((cases, 200)) < random.uniform(0.05, 0.95, (cases, 1))).astype(int)
    habits = np.clip(random.uniform(-0.2, 1.2, (cases, 2)), 0, 1)
    actions = (random.random(states.shape) < np.take_along_axis(habits, states, 1)).astype(int)
    states[:, :4], actions[:, :4] = [0, 0, 1, 1], [0, 1, 0, 1]
    values = random.integers(0, 5, (cases, 2, 2)) / 4
    values[:, 0, 0] -= 1e4 * (random.random(cases) < 0.2)
    scale, offset = 10 ** random.uniform(-10, 10, (cases, 1)), random.choice([0, 1e3, -1e4], (cases, 1))
    shares = values[np.arange(cases)[:, None], states, actions]
    order = random.permutation(cases)
    episodes = tx.Episodes(
        states[order], actions[order], rewards=(scale * (shares + offset))[order], subject=order
    )
    measures = jax.tree.map(np.asarray, tx.policy_complexity(episodes, method="plug_in"))

    assert measures.converged.mean() >= 0.99
    for i in np.flatnonzero(measures.converged):
        joint = np.bincount(2 * states[i] + actions[i]).reshape(2, 2) / 200
        information = scipy.special.rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum()
        assert_allclose(measures.complexity[i, 0], information, atol=1e-5)
        gap = best_reward(joint.sum(1), values[i], information) - shares[i].mean()
        slack = 0.01 * np.ptp(values[i]) + 8 * np.finfo(dtype).eps * abs(offset[i, 0])
        assert_allclose(measures.gap[i, 0] / scale[i, 0], gap, atol=slack + 1e-12)
    print(f"{measures.converged.sum()} of {cases} converged, 0 wrong")
