import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx

pytestmark = pytest.mark.awkward


def bowl(z, kind):
    """Each kind is least where `z` is 0, and nowhere else level: quadratic, saturating, steep and curved."""
    z = jnp.where(kind == 3, z.at[1].set(10 * (z[1] - z[0] ** 2)), z)
    steep = jnp.where(kind == 2, z, 0)
    return jnp.sum(jnp.stack([z**2, jnp.hypot(1, z) - 1, jnp.expm1(steep) - steep, z**2])[kind])


@jax.jit
@jax.vmap
def solve(start, centre, width, mixing, height, offset, kind):
    def objective(x, _):
        return height * (offset + bowl(jnp.sum(mixing * ((x - centre) / width)[None], 1), kind))

    return tx.minimize(objective, start)


def test_the_minimum_is_found_in_any_units_and_beside_any_lanes(dtype, cases):
    random, eps = np.random.default_rng(0), np.finfo(dtype).eps

    def sometimes(values, other):
        return np.where(random.random((cases, *[1] * (values.ndim - 1))) < 0.5, values, other)

    width = 10 ** sometimes(random.uniform(-10, 10, (cases, 4)), random.uniform(-10, 10, (cases, 1)))
    far = sometimes(eps ** -random.uniform(0, 0.5, (cases, 4)), sometimes(random.normal(size=(cases, 4)), 0))
    turns = np.linalg.qr(random.normal(size=(cases, 4, 4)))[0] * 10 ** random.uniform(-1, 0, (cases, 4, 1))
    start = np.where(np.abs(far) < 2, sometimes(far, 0), far + random.normal(size=far.shape))
    start = np.where(start == far, far + 2 * random.normal(size=far.shape), start)
    height, offset = 10 ** random.uniform(-10, 10, cases), sometimes(10 ** random.uniform(0, 10, cases), 0)
    problem = start * width, far * width, width, sometimes(turns, np.eye(4)), height, offset
    problem = [*(x.astype(dtype) for x in problem), random.integers(0, 4, cases)]

    result = solve(*problem)
    error = np.abs(np.asarray(result.params, float) - problem[1]) / width
    close = error.max(1) <= 1000 * eps + 100 * eps * np.abs(far).max(1) * np.linalg.cond(problem[3])
    converged = np.asarray(result.converged)
    print(f"{converged.sum()} of {cases} converged, {np.sum(converged & ~close)} wrong")
    assert close[converged].all() and converged.mean() >= 0.99
    others = solve(*(x[::-1] for x in problem))
    np.testing.assert_array_equal(others.status[::-1], result.status)
    assert np.all(np.abs(others.params[::-1] - result.params) / width <= 1e-3 * (1 + np.abs(far)))
