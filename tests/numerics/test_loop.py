import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from telicjax.core.status import Status, verdict
from telicjax.numerics.implicit import Rule, implicit
from telicjax.numerics.linear.dense import solve_dense
from telicjax.numerics.loop import converge


def count_down(start, stride, padding=1, max_steps=1000):
    def step(left):
        left = left - stride
        return left, left[0], verdict(left[0] <= 0)

    return converge(step, jnp.full(padding, start), max_steps=max_steps, valid=stride > 0)


@pytest.mark.parametrize(("lanes", "padding"), [(0, 1), (3, 1), (1003, 100), (5, 2**18)])
def test_each_lane_of_a_batch_takes_its_own_steps(lanes, padding):
    starts = np.random.default_rng(0).integers(1, 60, lanes).astype(float)
    outcome = jax.jit(jax.vmap(lambda start: count_down(start, 1.0, padding, max_steps=50)))(starts)
    np.testing.assert_array_equal(outcome.steps, np.minimum(starts, 50))
    np.testing.assert_array_equal(outcome.state[:, -1], starts - outcome.steps)
    np.testing.assert_array_equal(outcome.status, np.where(starts > 50, Status.STEP_LIMIT, Status.CONVERGED))


def test_nested_maps_with_an_invalid_lane():
    starts, strides = np.arange(1.0, 41), np.array([1.0, 0.0, 3.0])
    outcome = jax.vmap(lambda a: jax.vmap(lambda b: count_down(a, b, 500))(strides))(starts)
    np.testing.assert_array_equal(outcome.steps, np.stack([starts, 0 * starts, np.ceil(starts / 3)], axis=1))
    assert np.all(outcome.status[:, 1] == Status.INVALID_INPUT)


def cube_root(a, max_steps=50, on_failure="nan", stationary=False):
    def step(x):
        x = x - (x**3 - a) / (3 * x**2)
        return x, abs(x**3 - a), verdict(abs(x**3 - a) < 1e-12)

    outcome = converge(step, 1.0, max_steps=max_steps)
    rule = Rule(lambda x, a: x**3 - a, solve_dense)
    if stationary:
        rule = rule._replace(read=lambda x, a: a * x - x**4 / 4, stationary=True)
    value = rule.read(outcome.state, a)
    return implicit(rule, value, outcome.state, a, status=outcome.status, on_failure=on_failure)


@pytest.mark.parametrize("stationary", [False, True])
def test_implicit_derivatives_to_second_order(stationary):
    check_grads(jax.jit(jax.vmap(lambda a: cube_root(a, stationary=stationary))), (jnp.array([2.0, 9.0]),), 2)


def test_an_unsolved_lane_has_a_nan_gradient_unless_zeroed():
    def total(a, on_failure):
        return jax.jit(jax.vmap(lambda limit: cube_root(a, limit, on_failure)))(jnp.array([50, 1])).sum()

    assert np.isnan(jax.grad(total)(8.0, "nan"))
    assert jax.grad(total)(8.0, "zero") == pytest.approx(1 / 12)


def test_gradients_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "lanes")
    spec = jax.sharding.PartitionSpec("lanes")
    mapped = jax.shard_map(
        jax.vmap(jax.grad(cube_root)), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    a = np.array([1.0, 8.0, 27.0, 64.0])
    np.testing.assert_allclose(jax.jit(mapped)(a), a ** (-2 / 3) / 3)
