"""Logarithms of probabilities, with values and derivatives that stay finite at probability 0."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def safe_log(p: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log p`, which is `-inf` with zero derivative at 0."""
    zero = p == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, p)))


def safe_divide(numerator: Float[Array, "..."], denominator: Float[Array, "..."]) -> Float[Array, "..."]:
    """The quotient, or 0 where the denominator is 0."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def xlogy(x: Float[Array, "..."], y: Float[Array, "..."]) -> Float[Array, "..."]:
    """`x log y`, which is 0 with zero derivative where `x` is 0."""
    return x * safe_log(jnp.where(x == 0, 1, y))


def weighted(weights: Float[Array, "..."], values: Float[Array, "..."]) -> Float[Array, "..."]:
    """`weights * values`, where a zero weight cancels even an infinite or undefined value."""
    return weights * jnp.where(weights == 0, 0, values)


def logsumexp(
    x: Float[Array, "..."], axis: int | tuple[int, ...] | None = None, keepdims: bool = False
) -> Float[Array, "..."]:
    """`log sum exp x`, which is `-inf` with zero derivative where every term is `-inf`."""
    peak = jax.lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    total = safe_log(jnp.sum(jnp.exp(x - peak), axis, keepdims=True)) + peak
    return total if keepdims else jnp.squeeze(total, axis)


def log_normalize(x: Float[Array, "*shape"], axis: int = -1) -> Float[Array, "*shape"]:
    """`log softmax x`, which leaves a slice that is all `-inf` as it is."""
    # Shifting first keeps the digits that adding the peak back would round away.
    peak = jax.lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    shifted = x - jnp.where(peak == -jnp.inf, 0, peak)
    total = jnp.sum(jnp.exp(shifted), axis, keepdims=True)
    return shifted - jnp.log(jnp.where(total == 0, 1, total))


def normalize(x: Float[Array, "*shape"], axis: int | tuple[int, ...] | None = -1) -> Float[Array, "*shape"]:
    """Non-negative weights scaled to sum to 1; a slice of zeros stays zero."""
    return safe_divide(x, jnp.sum(x, axis, keepdims=True))
