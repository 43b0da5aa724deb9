import jax
import numpy as np
import pytest

import telicjax as tx
from experiments.benchmarks.relevance_peers import blahut_arimoto
from tests.relevance.oracles import family, random_arrays

BETAS = np.array([1, np.inf, 0.03, 10, 0, 0.1, 3, 0.3])


@pytest.mark.parametrize("seed", range(5))
def test_frontiers_are_monotone_and_each_point_is_best_at_its_beta(seed):
    surface = tx.frontier(family(*random_arrays(seed)), BETAS, alpha=[0.3, 0.7])
    assert surface.converged.all() and surface.policy.logits.shape == (2, 8, 3, 5, 3)
    order = np.argsort(BETAS)
    for information, utility in zip(surface.information[:, order], surface.utility[:, order], strict=True):
        assert np.diff(information).min() > -1e-9 and np.diff(utility).min() > -1e-9
        costs = information[None] - BETAS[order][:-1, None] * utility[None]
        assert np.all(np.diagonal(costs) <= costs.min(1) + 1e-9)


@pytest.mark.long
def test_the_inverse_questions_return_to_the_frontier():
    tasks = family(*random_arrays(0))
    point = tx.relevant_information(tasks, beta=2.0, alpha=0.4)
    least = tx.least_information(tasks, utility=point.utility, alpha=0.4)
    assert least.converged and least.utility >= point.utility
    np.testing.assert_allclose([least.information, least.beta], [point.information, 2], 1e-5)
    assert tx.least_information(tasks, utility=100, alpha=0.4).status == tx.Status.INFEASIBLE
    assert tx.least_information(tasks, utility=-100, alpha=0.4).information < 1e-12

    @jax.jit
    def best(information):
        return jax.jvp(
            lambda x: tx.best_utility(tasks, information=x, alpha=0.4).utility, (information,), (1.0,)
        )

    np.testing.assert_allclose(best(float(point.information)), [point.utility, 1 / 2], 1e-5)
    np.testing.assert_allclose(best(10.0), [tx.optimal_values(tasks).utility, 0])


def test_one_step_frontier_agrees_with_blahut_arimoto_and_has_the_limits(dtype):
    for seed in range(5):
        _, rewards, weights = random_arrays(seed)
        states, values, betas = weights.sum(0), rewards[0], np.array([0, 1e-6, 0.5, 2, 8, 1e5, np.inf])
        result = tx.one_step_frontier(states, values, betas)
        assert result.converged.all()
        expected = [(states @ values).max()] * 2 + [*blahut_arimoto(states, values, betas[2:5], 1e-11)]
        np.testing.assert_allclose(result.utility, expected + [states @ values.max(1)] * 2, atol=1e-4)


def test_one_step_information_rises_with_utility_at_the_rate_beta():
    _, rewards, weights = random_arrays(0)

    def point(betas):
        result = tx.one_step_frontier(weights.sum(0), rewards[0], betas)
        return result.information, result.utility

    information, utility = jax.jvp(point, (np.array([1.0, 3.0]),), (np.ones(2),))[1]
    np.testing.assert_allclose(information / utility, [1, 3], 1e-6)


def test_at_discount_0_a_task_is_a_one_step_choice():
    transitions, rewards, weights = random_arrays(0)
    weights, rewards = np.tile(weights.sum(0) / 3, (3, 1)), np.tile(rewards[0], (3, 1, 1))
    result = tx.frontier(family(transitions, rewards, weights, 0), BETAS, alpha=1)
    expected = tx.one_step_frontier(weights.sum(0), rewards[0], BETAS)
    np.testing.assert_allclose(result.information, expected.information, atol=1e-6)
