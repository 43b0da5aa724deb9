import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import telicjax as tx

ADAM = optax.adam(optax.cosine_decay_schedule(2.0, 2000, 1e-4))


@pytest.mark.long
def test_gradients_in_weights_bounds_regions_and_a_feature_map_match_finite_differences():
    rng = np.random.default_rng(0)
    observations, log_probs = rng.normal(size=(15, 3)), np.log(rng.dirichlet(np.ones(15)))
    network = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    walk = tx.GaussianWalk([[-1.0, 0.5], [2.0, 3.0]], 4)
    arrays, rest = eqx.partition((network, tx.Goal([-1.0, 2.0]), walk, jnp.array([0.03, 0.8])), eqx.is_array)
    flat, unravel = ravel_pytree(arrays)

    @jax.jit
    @jax.value_and_grad
    def loss(flat):
        network, goal, walk, bounds = eqx.combine(unravel(flat), rest)
        learned = goal(tx.FiniteExperiences(log_probs, jax.vmap(network)(observations)))
        found = tx.project(learned, tx.TelicState(learned.moments + bounds[0]))
        ends = goal(tx.WalkExperiences(tx.GaussianPolicy(), walk))
        return found.distance + found.multipliers[0] + tx.telic_distance(ends, tx.TelicState(bounds[1]))

    expected = [(loss(flat + step)[0] - loss(flat - step)[0]) / 2e-5 for step in 1e-5 * np.eye(flat.size)]
    assert np.all(np.abs(expected[-8:]) > 1e-3)
    np.testing.assert_allclose(loss(flat)[1], expected, rtol=1e-5, atol=1e-6)


def demand_and_cost(state):
    die = tx.FiniteExperiences(np.log(np.full(6, 1 / 6)), np.arange(1, 7))
    return -state.lower[0], tx.telic_distance(die, state)


def test_the_highest_affordable_mean_and_its_derivative_in_the_budget(dtype):
    def learn(budget, start):
        found = tx.learn_goal(demand_and_cost, tx.TelicState(start), ADAM, steps=2000, budget=budget)
        return found.goal.lower[0], found

    # The first update from 5 leaps past 6, where the goal is infeasible, and 3 is met at no cost.
    budgets, starts = np.array([0.17817837, 1.7, 10.0, -1.0, 0.1]), np.array([3.0, 5.0, 5.0, 4.0, 7.0])
    slope, found = jax.jit(jax.vmap(jax.grad(learn, has_aux=True)))(budgets, starts)
    assert found.converged.tolist() == [True, True, False, False, False]
    assert found.status[3:].tolist() == [tx.Status.INVALID_INPUT, tx.Status.INFEASIBLE]
    assert np.all(found.cost[:3] <= budgets[:3]) and np.all(found.cost[:2] >= 0.997 * budgets[:2])
    np.testing.assert_allclose(found.goal.lower[np.array([0, 2]), 0], [4.5, 6], atol=2e-3)
    np.testing.assert_allclose([slope[0], found.price[0]], 1 / 0.371049, rtol=5e-3)


def test_a_loss_alone_is_minimized():
    found = tx.learn_goal(
        lambda goal: (goal.value([1.0, 2.0]) - 1) ** 2, tx.Goal([2.0, 2.0]), optax.sgd(0.05), steps=50
    )
    np.testing.assert_allclose(found.goal.weights, [1, 0], atol=1e-2)
    assert found.converged and found.losses[0] == 25 and np.all(np.diff(found.losses) <= 0)


def test_a_steep_start_is_not_taken_for_convergence():
    def loss(x):
        return jnp.exp(-20 * x) + (x - 3) ** 2

    found = tx.learn_goal(loss, -1.0, optax.chain(optax.clip(1), optax.sgd(0.1)), steps=200)
    assert found.converged and found.goal == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: tx.learn_goal(demand_and_cost, tx.TelicState(4), ADAM, steps=9, budget=0), "budget"),
        (lambda: tx.learn_goal(demand_and_cost, tx.TelicState(4), ADAM, steps=9), "objective"),
        (lambda: tx.learn_goal(demand_and_cost, 4, ADAM, steps=9), "goal"),
        (lambda: tx.place_waypoints(abs, 0.0, tx.TelicState(1), 3, max_waypoints=2), "n_waypoints"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()
