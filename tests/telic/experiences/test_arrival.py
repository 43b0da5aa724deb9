import jax
import numpy as np
import pytest

import telicjax as tx


def test_the_pooled_chance_matches_matrix_powers(dtype):
    env = tx.GridWorld.from_text("..H\n...\n.#.").environment
    tasks = tx.TaskFamily.navigation(env, [0, 7])
    policy = tx.TabularPolicy(np.random.default_rng(0).normal(size=(2, 8, 4)))
    expected = 0
    for goal, probs, weights in zip([0, 7], np.asarray(policy.probs), np.asarray(tasks.weights), strict=True):
        moves = np.einsum("sa,sat->st", probs, np.eye(8)[env.successors[..., 0]])
        moves[goal] = np.eye(8)[goal]
        expected += weights @ np.linalg.matrix_power(moves, 5)[:, goal]
    assert tx.arrival_experiences(policy, tasks, 5).moments[0] == pytest.approx(expected, 1e-5)
    gradient = jax.jit(jax.grad(lambda p: tx.arrival_experiences(p, tasks, 5).probs[1]))(policy)
    assert np.isfinite(gradient.logits).all() and np.any(gradient.logits)
