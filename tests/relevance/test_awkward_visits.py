"""Converged answers under the weighting by visits, judged by one exact round of alternation."""

import numpy as np
import pytest

import telicjax as tx
from tests.relevance.oracles import alternated
from tests.relevance.test_awkward_relevance import awkward_arrays, family


def shortfall(result, tasks, beta, alpha):
    """How wrong the reported Lagrangian is, or what alternation still gains, as a share of the excess."""
    reached, after = alternated(result.policy.probs, tasks, beta, alpha)
    excess = reached + beta * float(tx.optimal_values(tasks).utility)
    rounding = 50 * np.finfo(result.excess.dtype).eps * abs(reached)
    return max(abs(excess - result.excess) - rounding, reached - after) / (float(result.excess) + 0.01)


@pytest.mark.awkward
@pytest.mark.long
def test_any_rewards_give_a_minimum_whatever_the_units_and_shift(dtype, cases):
    tolerance, solved, wrong = 2e-4 if dtype == np.float32 else 1e-7, 0, {}
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        transitions, rewards, weights, discount = awkward_arrays(rng)
        beta, alpha = 10 ** rng.uniform(-1, 2) * rng.choice([1, 1 - discount]), rng.choice([0, 0.3, 1])
        if rng.random() < 0.3:
            weights = weights * (np.arange(5) == 0) / weights[:, 0].sum()
        unit, shift = 2.0 ** rng.integers(-33, 34), rng.choice([0, 100, -1e4])
        other = family(transitions, unit * (rewards + shift), weights, discount)
        result = tx.relevant_information(other, beta=beta / unit, alpha=alpha, weighting="visits")
        if result.converged:
            solved += 1
            if (
                not (gap := shortfall(result, family(transitions, rewards, weights, discount), beta, alpha))
                <= tolerance
            ):
                wrong[seed] = gap
    print(f"{solved} of {cases} converged")
    assert not wrong and solved >= 0.97 * cases


def awkward_navigation(rng):
    """Six states with one-way moves, traps, illegal actions, uneven costs and pairs of no weight."""
    successors, slip = rng.integers(6, size=(6, 3, 2)), rng.choice([0, 0, 1e-4, 0.3])
    legal = (rng.random((6, 3)) < 0.8) | (np.arange(3) == 0)
    # One state that can lead anywhere gives every case the same shapes.
    successors[:5, 0, 0] = np.arange(1, 6)
    successors[0] = (np.arange(6).reshape(3, 2) + 1) % 6
    environment = tx.Environment(
        successors, np.full((6, 3, 2), [1 - slip, slip]), np.full(6, 1 / 6), legal=legal
    )
    weights = rng.dirichlet(np.full(36, rng.choice([0.3, 5]))).reshape(6, 6)
    weights *= (rng.random((6, 6)) < rng.choice([0.3, 1])) | (np.arange(6) == 0)
    costs = 2.0 ** (rng.integers(-3, 4, (6, 3)) * rng.choice([0, 1, 3]))
    return environment, costs, {"weights": weights / weights.sum(), "discount": rng.choice([1, 1, 0.99, 0.5])}


@pytest.mark.awkward
def test_navigation_gives_a_minimum_whatever_the_units(dtype, cases):
    tolerance, solved, wrong = 2e-4 if dtype == np.float32 else 1e-7, 0, {}
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        environment, costs, options = awkward_navigation(rng)
        beta, alpha, unit = 10 ** rng.uniform(-3, 2), rng.choice([0, 0, 0.1, 1]), 2.0 ** rng.integers(-33, 34)
        tasks, other = (
            tx.TaskFamily.navigation(environment, step_costs=u * costs, **options) for u in (1, unit)
        )
        result = tx.relevant_information(other, beta=beta / unit, alpha=alpha, weighting="visits")
        if result.converged:
            solved += 1
            if not (gap := shortfall(result, tasks, beta, alpha)) <= tolerance:
                wrong[seed] = gap
    print(f"{solved} of {cases} converged")
    assert not wrong and solved >= 0.97 * cases
