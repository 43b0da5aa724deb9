import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from telicjax.core.status import Status
from telicjax.numerics.descent import DENSE_SIZE
from telicjax.numerics.minimize import minimize


def rosenbrock(x, target):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (target - x[:-1]) ** 2)


def exponential(x, target):
    return jnp.sum(jnp.exp(x) - target * x)


def test_lanes_end_on_their_own(dtype):
    targets = jnp.array([1.0, 0.5, jnp.nan, -1.0])
    result = jax.vmap(lambda target: minimize(rosenbrock, jnp.array([-1.2, 1.0]), target))(targets)
    assert result.status.tolist() == [0, 0, Status.INVALID_INPUT, 0]
    assert result.params.dtype == dtype
    assert_allclose(np.delete(result.params, 2, 0), [[1, 1], [0.5, 0.25], [-1, 1]], atol=1e-4)


def test_the_step_limit_is_not_convergence():
    assert minimize(rosenbrock, jnp.array([-1.2, 1.0]), 1.0, max_steps=5).status == Status.STEP_LIMIT


def test_a_kink_is_not_convergence():
    result = minimize(lambda x, _: jnp.sqrt((x - jnp.pi) ** 2 + 1e-60) + 0.5 * x, 0.0)
    assert result.status == Status.NO_PROGRESS
    assert_allclose(result.params, np.pi)


def test_many_parameters_and_their_derivative(dtype):
    target = jnp.linspace(0.1, 10, DENSE_SIZE + 1)

    def total(target):
        result = minimize(lambda x, t: exponential(x, t) / 100, jnp.zeros_like(target), target)
        return result.params.sum(), result

    gradient, result = jax.jit(jax.grad(total, has_aux=True))(target)
    assert result.converged
    assert_allclose(result.params, np.log(target), atol=2e-2 if dtype == np.float32 else 1e-5)
    assert_allclose(gradient, 1 / target, rtol=2e-2 if dtype == np.float32 else 1e-5)


def test_second_derivatives_reach_closed_over_values():
    def solve(target):
        result = minimize(lambda p, _: exponential(p["x"], target), {"x": 0.0, "name": "kept"})
        return jnp.stack([result.params["x"], result.value])

    assert_allclose(jax.jit(jax.jacfwd(jax.jacrev(solve)))(2.0), [-1 / 4, -1 / 2], rtol=1e-6)


def test_backs_away_from_undefined_points():
    result = minimize(lambda x, _: 50 * x - jnp.log(x), 0.5)
    assert result.converged
    assert_allclose(result.params, 0.02)


def test_a_module_is_a_start():
    x = jax.random.normal(jax.random.key(0), (20, 2))
    start = eqx.nn.Linear(2, "scalar", key=jax.random.key(1))
    result = minimize(lambda model, x: jnp.mean((jax.vmap(model)(x) - 3 * x[:, 0] + 1) ** 2), start, x)
    assert_allclose(result.params.weight, [[3, 0]], atol=1e-7)


def test_nothing_to_optimize_is_refused():
    with pytest.raises(ValueError, match="start"):
        minimize(rosenbrock, jnp.array([1, 2]), 1.0)


@pytest.mark.parametrize("height", [1e-10, 1e10])
def test_the_objectives_units_do_not_matter(dtype, height):
    result = minimize(lambda x, t: height * rosenbrock(x, t), jnp.array([-1.2, 1.0]), 0.7)
    assert result.converged
    assert_allclose(result.params, [0.7, 0.49], atol=1e-4)


def test_a_saddle_is_left_and_a_flat_direction_is_not(dtype):
    saddle = minimize(lambda x, _: (x[0] * x[1] - 1) ** 2, jnp.zeros(2))
    assert saddle.converged and saddle.value < 1e-10
    shares = jnp.array([0.2, 0.3, 0.5])
    flat = minimize(lambda x, _: -jnp.sum(shares * jax.nn.log_softmax(x)), jnp.array([40.0, 0, -40]))
    assert flat.converged
    assert_allclose(jax.nn.softmax(flat.params), shares, 1e-5)


def test_a_tolerance_is_in_the_objectives_units():
    result = minimize(exponential, 0.0, 3.0, tolerance=1e-3)
    assert result.converged and 1e-12 < abs(np.exp(result.params) - 3) <= 1e-3


def test_todays_values_are_read_without_compiling_again(monkeypatch):
    target = np.array([1.0, 2])

    def objective(x, _):
        return exponential(x, target)

    for _ in range(2):
        assert_allclose(minimize(objective, jnp.zeros(2)).params, np.log(target), atol=1e-12)
        target += 1
        monkeypatch.setattr(sys.modules[minimize.__module__], "refine", None)
