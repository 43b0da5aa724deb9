import types

import equinox as eqx
import gymnasium
import jax
import numpy as np
import pytest

import telicjax as tx
from experiments.published_task_structure import value_iteration
from tests.relevance.oracles import (
    dense_information,
    dense_lagrangian,
    dense_values,
    entropy,
    family,
    random_arrays,
)


def from_table(*states, **options):
    return tx.TaskFamily.from_gymnasium(types.SimpleNamespace(P=states), **options)


def test_lagrangian_and_its_gradient_match_the_definition():
    tasks, rng = family(*random_arrays(0)), np.random.default_rng(0)
    logits, direction = rng.normal(size=(2, 3, 5, 3))
    cost = jax.jit(jax.value_and_grad(lambda policy: tx.lagrangian(policy, tasks, beta=2, alpha=0.3)))
    value, slope = cost(tx.TabularPolicy(logits))
    before, at, after = (
        dense_lagrangian(tx.TabularPolicy(logits + h * direction).probs, tasks, 2, 0.3)
        for h in (-1e-5, 0, 1e-5)
    )
    np.testing.assert_allclose(value, at)
    np.testing.assert_allclose(np.sum(slope.logits * direction), (after - before) / 2e-5, 1e-6)


def test_information_by_state_and_synergy():
    transitions, rewards, weights = random_arrays(0)
    weights[:, 0] = 0
    tasks = family(transitions, rewards, weights / weights.sum())
    policy = tx.TabularPolicy(3 * rewards)
    found, (state, goal) = tx.policy_information(policy, tasks), dense_information(policy.probs, tasks)
    joint = np.asarray(tasks.weights[..., None] * policy.probs)
    assert found.by_state[0] == 0
    np.testing.assert_allclose(
        [found.by_goal @ tasks.weights.sum(1), found.by_state @ tasks.weights.sum(0)], [state, goal]
    )
    np.testing.assert_allclose(
        found.synergy, state - entropy(joint, 0, 2) - entropy(joint, 0, 1) + entropy(joint, 0)
    )


def test_values_are_right_whether_eliminated_or_iterated(dtype):
    environment, goals = tx.GridWorld.rooms(2, 2, 4, slip=0.1).environment, np.array([0, 30, 67])
    tasks = tx.TaskFamily.navigation(environment, goals)
    untraced = jax.jit(
        lambda environment, policy: tx.policy_values(policy, tx.TaskFamily.navigation(environment, goals))
    )
    for logits in np.random.default_rng(0).normal(size=(3, 68, 4)), 20.0 * tx.optimal_values(tasks).optimal:
        policy = tx.TabularPolicy(logits)
        expected = dense_values(policy.probs, tasks)
        np.testing.assert_allclose(
            tx.policy_values(policy, tasks), expected, 1e-9 if dtype == np.float64 else 1e-3
        )
        np.testing.assert_allclose(
            untraced(environment, policy), expected, 1e-9 if dtype == np.float64 else 1e-3, 1e-5
        )


def test_float32_keeps_its_digits_over_a_billion_steps():
    with jax.enable_x64(False):
        tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("." * 10).environment, [0])
        values = tx.policy_values(
            tx.TabularPolicy.from_probs(np.tile([0, 10 / 11, 0, 1 / 11], (10, 1))), tasks
        )
    np.testing.assert_allclose(values[0, 1], -11 * (10**9 - 1) / 9, 1e-5)


def test_a_policy_that_never_ends_costs_infinity():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
    east = tx.TabularPolicy.from_probs(np.tile([0, 1, 0, 0], (3, 1)))
    assert tx.policy_values(east, tasks)[1].tolist() == [-1, 0, -np.inf]
    assert tx.lagrangian(east, tasks, beta=1) == np.inf


@pytest.mark.parametrize("chance", [0.1, 1e-5])
def test_a_slow_exit_without_discount(chance, dtype):
    result = tx.optimal_values(from_table([[(1 - chance, 0, -10, False), (chance, 0, -10, True)]]))
    assert result.converged
    np.testing.assert_allclose(result.utility, -10 / chance, 1e-5)


def test_two_terminal_outcomes_keep_their_rewards():
    assert tx.optimal_values(from_table([[(0.25, 0, 8, True), (0.75, 0, -4, True)]])).utility == -1


def test_a_free_loop_cannot_put_off_a_cost_and_a_paying_one_is_refused():
    def with_loop(reward):
        loop, lure, end = (1, 0, reward, False), (1, 1, 1, False), (1, 1, -3, True)
        return tx.optimal_values(from_table([[loop], [lure]], [[end], [end]]))

    np.testing.assert_allclose(with_loop(0).values, [[-2, -3]])
    with pytest.raises(ValueError, match="set a discount"):
        with_loop(1)


def test_optimal_utility_has_the_visits_as_its_gradient():
    tasks = tx.TaskFamily.navigation(
        tx.GridWorld.from_text("...").environment, [2], step_costs=np.ones((3, 4))
    )
    slope = eqx.filter_jit(eqx.filter_grad(lambda tasks: tx.optimal_values(tasks).utility))(tasks)
    np.testing.assert_allclose(slope.rewards[0, :, 1], [1 / 3, 2 / 3, 0])


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1"])
@pytest.mark.parametrize("discount", [1, 0.9])
def test_gymnasium_values_match_plain_value_iteration(name, discount):
    environment = gymnasium.make(name)
    result = tx.optimal_values(tx.TaskFamily.from_gymnasium(environment, discount=discount))
    np.testing.assert_allclose(result.values[0], value_iteration(environment, discount), atol=1e-9)
