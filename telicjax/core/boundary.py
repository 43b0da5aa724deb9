"""Probabilities of exactly 0, whose one-sided derivative is lost in a logarithm or among samples."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.core.logspace import safe_log


def log_of_probs(probs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The logarithm of a user's probabilities. Its derivative in one that is 0 is NaN, not a silent 0."""
    return safe_log(probs) + undefined_slope(probs, probs == 0)


@jax.custom_jvp
def undefined_slope(values: Float[Array, "*shape"], where: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Zeros, whose derivative is NaN in the marked values and 0 in the others."""
    return jnp.zeros_like(values)


@undefined_slope.defjvp
def _undefined_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    where = primals[1]
    # Multiplying by NaN would also spoil the directions that leave these values still. This is JAX's one
    # way to give a linear map its own transpose that also works under `vmap`.
    slope = jax.lax.custom_linear_solve(
        lambda tangent: tangent,
        tangents[0],
        solve=lambda _, tangent: jnp.where(where & (tangent != 0), jnp.nan, jnp.zeros_like(tangent)),
        transpose_solve=lambda _, cotangent: jnp.where(where, jnp.nan, jnp.zeros_like(cotangent)),
    )
    return undefined_slope(*primals), slope
