import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx
from telicjax.core.checks import as_float
from telicjax.core.tracing import behavior_of, is_users, traced


@pytest.fixture
def solver():
    """Differentiates a user's function under `jit`, and counts how often it compiles."""

    @eqx.filter_jit
    def solve(function, x):
        solve_count.append(1)
        return jax.value_and_grad(function)(x)

    solve_count = []
    return lambda function, x: (*solve(traced(function, x), x), len(solve_count))


def test_new_values_are_seen_and_do_not_recompile(solver, dtype):
    host, x = np.array([1.0, 2.0], dtype), jnp.array([3.0, -4.0])

    def function(x):
        return jnp.sum(jax.nn.relu(x * host) * device) * number + jnp.take(x, index) ** 2

    device, number, index = jnp.ones(2), 2.0, 0
    assert solver(function, x)[::2] == (15, 1)
    host[0], device, number, index = 5, jnp.array([0.5, 7.0]), 4.0, 1
    value, gradient, compiles = solver(function, x)
    assert (value, gradient.tolist(), compiles) == (46, [10, -8], 1)
    assert solver(lambda x: function(x), x)[2] == 1
    assert solver(lambda x: -function(x), x)[::2] == (-46, 2)


def test_values_inside_loops_and_derivative_rules_are_seen(solver):
    @jax.custom_vjp
    def scaled(x):
        return x * table[0]

    scaled.defvjp(lambda x: (scaled(x), None), lambda _, change: (change * slope,))

    @jax.custom_jvp
    def shifted(x):
        return x + jnp.sum(table)

    shifted.defjvp(lambda primals, tangents: (shifted(*primals), tangents[0]))

    def function(x):
        return jax.lax.fori_loop(0, 2, lambda _, y: y * rate, shifted(scaled(x)))

    for table, slope, rate, compiles in [
        (np.ones(2), 1.0, 2.0, 1),
        (np.ones(2), 1.0, 2.0, 1),
        (np.ones(2), 5.0, 2.0, 2),
        (np.array([1.0, 6.0]), 5.0, 2.0, 3),
        (np.ones(2), 1.0, 3.0, 4),
    ]:
        assert solver(function, jnp.array(1.0)) == ((1 + table.sum()) * rate**2, slope * rate**2, compiles)


def test_derivatives_and_maps_reach_what_a_function_closes_over(solver):
    def outer(weight):
        return solver(lambda x: weight**2 * x, jnp.array(3.0))[0]

    assert jax.vmap(jax.grad(outer))(jnp.array([1.0, 2.0])).tolist() == [6, 12]


def test_a_modules_key_follows_its_globals_and_not_its_arrays():
    class Model(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            return self.weight * x * table

    def key(weight):
        return behavior_of(lambda model, x: model(x), Model(jnp.array(weight)), jnp.ones(2))

    table = np.ones(2)
    first = key(1.0)
    assert key(2.0) == first
    table[1] = 2
    assert key(1.0) != first
    assert is_users([Model(jnp.ones(1))]) and is_users(key)
    assert not is_users(tx.MLPPolicy(1, 2, key=jax.random.key(0)))


@pytest.mark.parametrize("make", [lambda rate: optax.sgd(lambda _: rate[0]), lambda rate: optax.lbfgs()])
def test_learn_policy_sees_todays_bandit_and_schedule(make):
    rate = [0.5]
    optimizer = make(rate)

    def pulls(logits):
        return tx.BanditExperiences(jax.nn.softmax(logits), bandit)

    def learn(function, optimizer):
        return tx.learn_policy(function, jnp.zeros(2), tx.TelicState(0.7), optimizer, steps=1)

    bandit = tx.Bandit([0.8, 0.3])
    learn(pulls, optimizer)
    bandit, rate[0] = tx.Bandit([0.3, 0.95]), 0.25
    again = learn(pulls, optimizer)
    wins = 0.625
    assert again.distances[0] == pytest.approx(0.7 * np.log(0.7 / wins) + 0.3 * np.log(0.3 / (1 - wins)))
    slope = (0.7 / wins - 0.3 / (1 - wins)) * 0.65 / 4
    if isinstance(optimizer.init(jnp.zeros(2))[0], optax.EmptyState):
        np.testing.assert_allclose(again.policy, [-0.25 * slope, 0.25 * slope])


def test_a_policy_with_no_arrays_is_refused():
    with pytest.raises(ValueError, match="no floating-point array"):
        tx.learn_policy(lambda policy: policy(), lambda: None, tx.TelicState(0.7), optax.sgd(1), steps=1)


def test_large_integers_do_not_wrap_around(dtype):
    for counts in (np.array([2**33, 1]), [2**33, 1], [[2**70, 1]], np.int64(2**33)):
        assert as_float(counts).dtype == dtype
        np.testing.assert_array_equal(as_float(counts), np.array(counts, dtype))
