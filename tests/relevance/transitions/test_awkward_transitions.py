import jax
import numpy as np
import pytest

import telicjax as tx
from tests.relevance.oracles import listed_transitions

STATES, GOALS, ACTIONS = 6, 4, 2


def layered(rng):
    """A policy and tasks whose episodes only move on, so that all histories can be listed. Some are rare."""
    spread = rng.choice([1, 4, 12])
    transitions = np.exp(spread * rng.normal(size=(STATES, ACTIONS, STATES)))
    transitions *= np.triu(np.ones((STATES, STATES)), 1)[:, None]
    transitions[-1, :, -1] = 1
    environment = tx.Environment(
        np.broadcast_to(np.arange(STATES), transitions.shape),
        transitions / transitions.sum(2, keepdims=True),
        np.eye(STATES)[0],
    )
    weights = np.exp(rng.normal(size=(GOALS, STATES)) - rng.choice([0, 8, 20]) * (np.arange(STATES) > 0))
    terminal = rng.random((GOALS, STATES)) < 0.1
    terminal[:, -1] = True
    options = {
        "weights": weights / weights.sum(),
        "terminal": terminal,
        "discount": rng.choice([1, 0.9, 0.05]),
    }
    policy = tx.TabularPolicy(rng.choice([1, 3, 8]) * rng.normal(size=(GOALS, STATES, ACTIONS)))
    return policy, tx.TaskFamily(environment, -np.ones((1, 1, 1)), **options)


@pytest.mark.awkward
def test_errors_cover_the_exact_values_however_seldom_a_state_is_visited(dtype, cases):
    scores = []
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        policy, tasks = layered(rng)
        found = tx.goal_transitions(
            policy, tasks, key=jax.random.key(seed), episodes=rng.choice([64, 2000, 30_000])
        )
        assert found.converged and found.residual < 0.5
        with np.errstate(invalid="ignore"):
            exact = np.nan_to_num(listed_transitions(policy.probs, tasks, STATES))
        missed, errors = np.abs([found.new, found.old] - exact), np.array([found.new_error, found.old_error])
        assert np.all(missed[errors == 0] < 1e-5), seed
        scores += list(missed[errors > 0] / errors[errors > 0])
    beyond = [np.mean(np.array(scores) > count) for count in (1, 2, 3, 5)]
    print(f"of {len(scores)}, beyond 1, 2, 3 and 5 errors: {np.round(beyond, 4)}; at most {max(scores):.1f}")
    assert beyond[0] > 0.03 and beyond[1] < 0.055 and beyond[2] < 0.01
    # Old information has a heavy tail, since an improbable action can single out an improbable goal.
    assert np.sum(np.array(scores) > 5) <= 1 + 5e-4 * len(scores)


def test_a_state_that_no_episode_reaches_has_its_value_in_every_lane(dtype):
    transitions = np.zeros((4, 2, 4))
    transitions[0, :, 1], transitions[0, :, 3], transitions[1:, :, 3] = [1e-9, 3e-9], 1, 1
    environment = tx.Environment.from_dense(transitions, np.eye(4)[0])
    options = {
        "weights": np.outer([0.5, 0.3, 0.2], np.eye(4)[0]),
        "terminal": np.tile(np.arange(4) == 3, (3, 1)),
    }
    tasks = tx.TaskFamily(environment, -np.ones((1, 1, 1)), **options)
    policy = tx.TabularPolicy(2 * np.random.default_rng(5).normal(size=(3, 4, 2)))
    lanes = jax.jit(jax.vmap(lambda key: tx.goal_transitions(policy, tasks, key=key, episodes=640)))
    found = lanes(jax.random.split(jax.random.key(0), 25))
    with np.errstate(invalid="ignore"):
        new, old = listed_transitions(policy.probs, tasks, 2)
    assert found.residual.max() < 0.03 and min(new[1], old[1]) > 0.05
    np.testing.assert_allclose([found.new[:, 1].mean(), found.old[:, 1].mean()], [new[1], old[1]], atol=0.01)
