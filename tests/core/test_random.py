import jax
import numpy as np
import pytest

from telicjax.core.random import draw, uniforms


@pytest.mark.parametrize("size", [5, 40])
def test_even_numbers_draw_each_index_in_proportion_and_none_of_weight_zero(size):
    weights = np.random.default_rng(size).integers(4, size=size) * np.float32(1e-20)
    weights[[0, -1]] = 0
    total = round(weights.sum() * 1e20)
    found = draw(weights, np.append((np.arange(total) + 0.5) / total, [0, 1 - 2**-24]).astype(np.float32))
    np.testing.assert_allclose(np.bincount(found[:-2], minlength=size), weights * 1e20, 1e-6)
    assert np.all(weights[found] > 0)


def test_uniforms_are_those_of_jax(dtype):
    key = jax.random.key(3)
    found = jax.jit(uniforms, static_argnums=(1, 2))(key, (7, 50), dtype)
    expected = jax.random.uniform(key, (7, 50), np.float32)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if dtype is np.float32 else 2.0**-23)
