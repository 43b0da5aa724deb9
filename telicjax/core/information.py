"""Entropy, divergence and mutual information, in nats."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, is_traced, require, require_distribution, require_shape
from telicjax.core.logspace import normalize, safe_log, weighted, xlogy
from telicjax.core.sharding import auto_sharded


class Cumulants(NamedTuple):
    """`log Z` and its first two derivatives: the mean and covariance of the features once tilted."""

    log_partition: Float[Array, ""]
    mean: Float[Array, " K"]
    covariance: Float[Array, "K K"]


def bits(nats: Any) -> Any:
    """Convert nats to bits.

    Examples:
        >>> print(f"{tx.bits(np.log(8)):.1f}")
        3.0
    """
    return nats / math.log(2)


def entropy(p: Float[ArrayLike, "*batch N"]) -> Float[Array, "*batch"]:
    """`-sum p log p` along the last axis; NaN if traced input is not a distribution.

    Examples:
        >>> print(f"{tx.bits(tx.entropy([0.5, 0.25, 0.25])):.4f}")
        1.5000
    """
    p = as_float(p)
    return _entropy(p, require_distribution("p", p))


def kl(p: Float[ArrayLike, "*batch N"], q: Float[ArrayLike, "*batch N"]) -> Float[Array, "*batch"]:
    """`sum p log(p / q)` along the last axis; `+inf` where `p` has mass and `q` has none.

    Examples:
        >>> print(f"{tx.kl([1, 0], [0.5, 0.5]):.4f}", tx.kl([0.5, 0.5], [1, 0]))
        0.6931 inf
    """
    p, q = as_float(p), as_float(q)
    if p.shape[-1:] != q.shape[-1:]:
        raise ValueError(f"p and q must cover the same outcomes, but have shapes {p.shape} and {q.shape}")
    return _kl(p, q, require_distribution("p", p) & require_distribution("q", q))


def mutual_information(joint: Float[ArrayLike, "X Y"]) -> Float[Array, ""]:
    """`Σ p(x, y) log(p(y|x) / p(y))` for a table of probabilities or counts; NaN if traced input is neither.

    Examples:
        >>> print(f"{tx.bits(tx.mutual_information([[5, 0], [0, 5]])):.4f}")
        1.0000
    """
    joint = as_table(joint)
    return _mutual_information(joint, require_table("joint", joint))


def as_table(table: ArrayLike) -> Float[Array, "..."]:
    """Probabilities or counts in float32 or float64, in other units if theirs are beyond that range."""
    if not isinstance(table, jax.Array) and not is_traced(table):
        table = np.asarray(table)
        if table.dtype.kind in "biuO":
            table = table.astype(float)
        exponent = np.frexp(table.max(initial=0))[1]
        table = np.ldexp(table, -exponent) if abs(exponent) > 30 else table
    table = as_float(table)
    return table.astype(jnp.promote_types(table.dtype, jnp.float32))


def normalize_table(table: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Counts as probabilities, even if their sum would overflow."""
    # XLA divides by way of the reciprocal, which for the largest numbers underflows.
    scale = jax.lax.rsqrt(jax.lax.stop_gradient(table.max()))
    return normalize(jax.lax.optimization_barrier(table * scale) * scale, None)


def non_negative(information: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """0 where rounding took an information below it. Unlike a maximum, this keeps every derivative."""
    return information - jax.lax.stop_gradient(jnp.minimum(information, 0))


def require_table(name: str, table: Float[Array, "X Y"]) -> Valid:
    """`require` a two-way table of probabilities or counts."""
    require_shape(name, table, ("X", "Y"))
    return require(
        lambda xp, t: xp.all(xp.isfinite(t) & (t >= 0)) & xp.any(t > 0),
        table,
        message=f"{name} must hold finite, non-negative probabilities or counts, not all zero",
    )


def relative_entropy(
    log_p: Float[Array, "..."], log_q: Float[Array, "..."], axis: int | tuple[int, ...] | None = -1
) -> Float[Array, "..."]:
    """`KL(p || q)` from normalized log-probabilities, unchecked; `+inf` has zero derivative."""
    absent, escapes = log_p == -jnp.inf, (log_q == -jnp.inf) & (log_p > -jnp.inf)
    ratio = jnp.where(absent | escapes, 0, log_p) - jnp.where(absent | escapes, 0, log_q)
    return jnp.where(jnp.any(escapes, axis), jnp.inf, non_negative(jnp.sum(jnp.exp(log_p) * ratio, axis)))


def conditional_information(joint: Float[Array, "*Z X Y"]) -> Float[Array, ""]:
    """`I(X;Y|Z)` of a normalized joint, unchecked. With no leading axes it is `I(X;Y)`."""
    given_x = safe_log(normalize(joint, -1))
    marginal = safe_log(normalize(joint.sum(-2, keepdims=True), -1))
    return non_negative(jnp.sum(weighted(joint, given_x) - weighted(joint, marginal)))


@jax.jit
@auto_sharded
def _entropy(p: Array, valid: ArrayLike) -> Array:
    p = normalize(p)
    return jnp.where(valid, non_negative(-xlogy(p, p).sum(-1)), jnp.nan)


@jax.jit
@auto_sharded
def _kl(p: Array, q: Array, valid: ArrayLike) -> Array:
    p, q = jnp.broadcast_arrays(p, q)
    return jnp.where(valid, relative_entropy(safe_log(normalize(p)), safe_log(normalize(q))), jnp.nan)


@jax.jit
@auto_sharded
def _mutual_information(joint: Array, valid: ArrayLike) -> Array:
    return jnp.where(valid, conditional_information(normalize_table(joint)), jnp.nan)
