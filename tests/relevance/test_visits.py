import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from tests.relevance.oracles import (
    alternated,
    dense_information,
    dense_lagrangian,
    dense_visits,
    family,
    navigation,
    random_arrays,
)

ENDS = np.eye(3, 5, dtype=bool)


def test_any_policy_is_measured_as_the_dense_definitions_say():
    tasks = family(*random_arrays(0), terminal=ENDS)
    probs = np.random.default_rng(1).dirichlet(np.ones(3), (3, 5))
    policy = tx.TabularPolicy.from_probs(probs)
    visits, found = dense_visits(probs, tasks), tx.policy_information(policy, tasks, weighting="visits")
    np.testing.assert_allclose(tx.policy_visits(policy, tasks), visits, atol=1e-12)
    expected = dense_information(probs, tasks, "visits")
    np.testing.assert_allclose([found.state_information, found.goal_information], expected)
    np.testing.assert_allclose([found.by_goal @ visits.sum(1), found.by_state @ visits.sum(0)], expected)
    total = tx.lagrangian(policy, tasks, beta=0.7, alpha=0.3, weighting="visits")
    assert total == pytest.approx(dense_lagrangian(probs, tasks, 0.7, 0.3, "visits"))


# The best of several runs of plain alternation in NumPy, at betas 0.01, 0.1 and 1: upper bounds.
BEST_KNOWN = {(2, 2, 3): [0.2727, 1.778, 9.225], (2, 3, 5): [0.8001, 3.8836, 17.5212]}


@pytest.mark.parametrize("rooms", [(2, 2, 3), pytest.param((2, 3, 5), marks=pytest.mark.long)])
def test_the_default_is_within_half_a_percent_of_the_best_known(rooms, dtype):
    tasks = navigation(*rooms)
    for beta, best in zip((0.01, 0.1, 1.0), BEST_KNOWN[rooms], strict=True):
        for key in None, jax.random.key(1), jax.random.key(2):
            found = tx.relevant_information(tasks, beta=beta, weighting="visits", key=key)
            assert found.converged and found.lagrangian <= 1.005 * best
        probs = np.asarray(found.policy.probs, float)
        dense = dense_lagrangian(probs / probs.sum(2, keepdims=True), tasks, beta, 0, "visits")
        assert found.lagrangian == pytest.approx(dense, 1e-5)


@pytest.mark.parametrize(
    ("slip", "discount", "alpha", "beta"),
    [(0, 1, 0, 30), (0, 1, 0, 1e-4), (0, 0.9, 0.1, 0.5), (0, 1, 1, 0.1)]
    + [pytest.param(0.2, *rest, marks=pytest.mark.long) for rest in [(1, 0, 0.05), (0.95, 0.5, 2)]],
)
def test_a_round_of_alternation_gains_nothing(slip, discount, alpha, beta, dtype):
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 2, 3, slip=slip).environment, discount=discount)
    found = tx.relevant_information(tasks, beta=float(beta), alpha=float(alpha), weighting="visits")
    reached, after = alternated(found.policy.probs, tasks, beta, alpha)
    assert found.converged and found.lagrangian == pytest.approx(reached, 1e-4, 1e-6)
    assert -1e-9 <= reached - after <= 1e-4 * found.excess


def test_the_iteration_for_fixed_weights_and_unknown_weightings_are_refused():
    tasks = family(*random_arrays(0))
    with pytest.raises(ValueError, match="descent"):
        tx.relevant_information(tasks, beta=1.0, weighting="visits", method="self_consistent")
    with pytest.raises(ValueError, match="weighting must be"):
        tx.frontier(tasks, [1.0], weighting="visit")


@pytest.mark.long
def test_without_a_future_the_weightings_agree():
    tasks = family(*random_arrays(2), discount=0.0)
    fixed, visits = (
        tx.relevant_information(tasks, beta=2.0, alpha=0.3, weighting=w) for w in ("fixed", "visits")
    )
    np.testing.assert_allclose(visits.policy.probs, fixed.policy.probs, atol=1e-6)


@pytest.mark.long
def test_derivatives_match_finite_differences():
    transitions, rewards, weights = random_arrays(3)
    rng = np.random.default_rng(0)
    ways = [rng.normal(size=x.shape) for x in (transitions, rewards, weights)]

    @jax.jit
    def solve(x):
        moves = jax.nn.softmax(np.log(transitions) + x[0] * ways[0])
        starts = jax.nn.softmax(np.log(weights) + x[1] * ways[2], (0, 1))
        tasks = family(moves, rewards + x[2] * ways[1], starts, x[3], terminal=ENDS)
        found = tx.relevant_information(tasks, beta=x[4], alpha=x[5], weighting="visits")
        return jnp.stack([found.lagrangian, found.goal_information, found.state_information, found.utility])

    x = np.array([0, 0, 0, 0.8, 1.5, 0.4])
    expected = [(solve(x + step) - solve(x - step)) / 2e-4 for step in 1e-4 * np.eye(6)]
    np.testing.assert_allclose(jax.jit(jax.jacrev(solve))(x).T, expected, 1e-3, 1e-4)


@pytest.mark.long
def test_mapped_betas_the_frontier_and_its_inverse_agree_in_navigation(dtype):
    tasks, betas = navigation(1, 2, 3), np.array([0, 0.03, 0.3, 3, np.inf], dtype)

    def solve(beta):
        found = tx.relevant_information(tasks, beta=beta, weighting="visits")
        return found.lagrangian, found

    slopes, mapped = jax.jit(jax.vmap(jax.grad(solve, has_aux=True)))(np.append(betas, dtype(-1)))
    curve = tx.frontier(tasks, betas, weighting="visits")
    assert mapped.converged.tolist() == [*5 * [True], False] and curve.converged.all()
    np.testing.assert_allclose(slopes[1:4], -mapped.utility[1:4], 1e-4)
    np.testing.assert_allclose(curve.lagrangian, mapped.lagrangian[:5], 5e-3, 1e-5)
    assert np.all(np.diff(curve.information) > 0) and np.all(np.diff(curve.utility) > 0)
    inverse = tx.least_information(tasks, utility=curve.utility[2], weighting="visits")
    assert inverse.converged and inverse.information == pytest.approx(float(curve.information[2]), 0.03)


@pytest.mark.long
def test_its_policy_serves_sweeps_transitions_and_clusters():
    world, key = tx.GridWorld.rooms(1, 2, 3), jax.random.key(0)
    tasks = tx.TaskFamily.navigation(world.environment)

    def solve(beta):
        return tx.relevant_information(tasks, beta=beta, alpha=0.5, weighting="visits")

    found, swept = solve(3.0), tx.sweep(lambda beta: {"cost": solve(beta).lagrangian}, {"beta": [1.0, 3.0]})
    assert swept.cost.values[1] == pytest.approx(float(found.lagrangian))
    assert tx.goal_transitions(found.policy, tasks, key=key, episodes=2000).new.max() > 0
    visits = tx.policy_visits(found.policy, tasks)
    visited = tx.TaskFamily.navigation(world.environment, weights=visits / visits.sum())
    labels, columns = (
        np.asarray(tx.cluster_goals(found.policy, visited, 2, key=key).labels),
        world.cells[:, 1],
    )
    assert set(labels[columns < columns.mean()]) == {0} and set(labels[columns > columns.mean()]) == {1}
    apart = tx.cluster_goals(found.policy, visited, tasks.n_goals, key=key)
    assert apart.relevance * visits.sum() == pytest.approx(float(found.goal_information))
