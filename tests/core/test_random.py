import jax
import numpy as np

from telicjax.core.random import uniforms


def test_uniforms_are_those_of_jax(dtype):
    key = jax.random.key(3)
    found = jax.jit(uniforms, static_argnums=(1, 2))(key, (7, 50), dtype)
    expected = jax.random.uniform(key, (7, 50), np.float32)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if dtype is np.float32 else 2.0**-23)
