"""`learn_goal` with a key, against closed forms and against the same goal learned exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx

ADAM = optax.adam(optax.cosine_decay_schedule(0.05, 600, 0.01))
KEYS = jax.random.split(jax.random.key(0), 20)
PULL, CURVATURE = np.array([1.0, 2.0, 3.0]), np.array([4.0, 1.0, 2.0])


def noisy_ellipsoid(x, key, noise):
    """On average `-PULL·x`, at a cost of `Σ CURVATURE x²`. Both share their noise, as on one batch."""
    shake = 1 + noise * jax.random.normal(key, (3,), x.dtype)
    return -jnp.sum(shake * PULL * x), jnp.sum(shake * CURVATURE * x**2)


def test_a_noisy_budget_is_kept_and_spent_in_any_units_and_too_much_noise_is_reported(dtype):
    def learn(key, budget, noise, unit):
        def objective(x, key):
            loss, cost = noisy_ellipsoid(x, key, noise)
            return loss * unit, cost / unit

        found = tx.learn_goal(objective, jnp.zeros(3), ADAM, steps=600, budget=budget / unit, key=key)
        return found.loss, found

    noise, unit = (
        np.array(17 * [0.03] + [0.5, 2, np.nan], dtype),
        np.resize(np.array([1, 1e-9, 1e9], dtype), 20),
    )
    slope, found = jax.jit(jax.vmap(jax.grad(learn, 1, has_aux=True), (0, None, 0, 0)))(
        KEYS, 2.0, noise, unit
    )
    assert found.converged[:17].all() and not found.converged[17:].any()
    assert found.status[17] == tx.Status.TOO_FEW_SAMPLES and found.status[19] == tx.Status.INVALID_INPUT
    goal, reach = np.asarray(found.goal[:17]), np.sum(PULL**2 / CURVATURE)
    cost = goal**2 @ CURVATURE
    assert np.all((cost <= 2) & (cost >= 0.95 * 2))
    np.testing.assert_allclose(goal / (PULL / CURVATURE * np.sqrt(1.95 / reach)), 1, 0.03)
    np.testing.assert_allclose(slope[:17] / unit[:17], -0.975 * np.sqrt(reach / 1.95) / 2, 0.02)
    unit = unit[:17]
    misses = [(found.cost[:17] * unit - cost) / (found.cost_error[:17] * unit)]
    misses.append((found.loss[:17] / unit + goal @ PULL) / (found.loss_error[:17] / unit))
    assert 0.6 < np.sqrt(np.mean(np.square(misses))) < 1.5


def test_each_step_has_a_new_key_and_a_steep_start_is_not_taken_for_convergence():
    def learn(rate):
        def loss(x, key):
            return jnp.exp(-20 * x) + (x - 3 + 0.1 * jax.random.normal(key)) ** 2

        return tx.learn_goal(loss, -1.0, optax.chain(optax.clip(1), optax.sgd(rate)), steps=200, key=KEYS[0])

    still, slow, quick = map(learn, (0.0, 0.01, 0.05))
    assert len(np.unique(still.losses)) == 200 and not still.converged
    assert slow.status == tx.Status.STEP_LIMIT and slow.goal < 1.1
    assert quick.converged and quick.goal == pytest.approx(3, abs=0.05) and quick.steps == 200


@pytest.mark.long
@pytest.mark.parametrize("budget", [0.1, 100.0])
def test_an_optimum_inside_the_budget_has_no_price(budget):
    def objective(x, key):
        return jnp.sum((x - 1 + 0.1 * jax.random.normal(key, (2,))) ** 2), jnp.sum(x**2)

    found = tx.learn_goal(objective, jnp.full(2, 3.0), ADAM, steps=600, budget=budget, key=KEYS[0])
    best = min(1, np.sqrt(0.975 * budget / 2))
    assert found.converged and found.price == pytest.approx(1 / best - 1, rel=0.05)
    np.testing.assert_allclose(found.goal, best, 0.03)


@pytest.mark.long
def test_a_goal_learned_from_a_networks_episodes_is_the_one_learned_exactly(dtype):
    env, network = tx.GridWorld.from_text("..S...", slip=0.1).environment, tx.MLPPolicy(6, 4, key=KEYS[0])
    sides = np.broadcast_to(np.array([[1.0, 0], [1, 0], [0, 0], [0, 1], [0, 1], [0, 1]])[:, None], (6, 4, 2))
    exact = tx.MarkovExperiences(tx.tabulate(network, 6), env, sides, 8)

    def objective(state, experiences):
        """Demand time on both sides of the start."""
        return -jnp.sum(jnp.log(state.lower)), tx.telic_distance(experiences, state)

    def sampled(lower, key):
        return objective(tx.TelicState(lower), tx.SampledExperiences(network, env, sides, 8, key=key))

    start = jnp.array([2.0, 2.0])
    found = tx.learn_goal(sampled, start, ADAM, steps=600, budget=0.5, key=KEYS[1])
    cost = objective(tx.TelicState(found.goal), exact)[1]
    best = tx.learn_goal(lambda x: objective(tx.TelicState(x), exact), start, ADAM, steps=600, budget=cost)
    assert found.converged and best.converged and 0.95 * 0.5 <= cost <= 0.5
    np.testing.assert_allclose([*found.goal, found.price], [*best.goal, best.price], 0.02)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="key must be"):
        tx.learn_goal(lambda x, key: x**2, 1.0, ADAM, steps=9, key=0)
    with pytest.raises(TypeError, match="objective failed"):
        tx.learn_goal(lambda x: x**2, 1.0, ADAM, steps=9, key=KEYS[0])
