"""Entropy, divergence and mutual information, in nats."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, require, require_distribution, require_shape
from telicjax.core.logspace import normalize, safe_log, weighted, xlogy


def bits(nats: Any) -> Any:
    """Convert nats to bits.

    >>> bits(math.log(8))
    3.0
    """
    return nats / math.log(2)


def entropy(p: Float[ArrayLike, "*batch N"]) -> Float[Array, "*batch"]:
    """`-sum p log p` along the last axis; NaN if traced input is not a distribution."""
    p = as_float(p)
    return _entropy(p, require_distribution("p", p))


def kl(p: Float[ArrayLike, "*batch N"], q: Float[ArrayLike, "*batch N"]) -> Float[Array, "*batch"]:
    """`sum p log(p / q)` along the last axis; `+inf` where `p` has mass and `q` has none.

    >>> float(kl([0.6, 0.4, 0, 0], [0, 0.5, 0.5, 0]))
    inf
    """
    p, q = as_float(p), as_float(q)
    if p.shape[-1:] != q.shape[-1:]:
        raise ValueError(f"p and q must cover the same outcomes, but have shapes {p.shape} and {q.shape}")
    return _kl(p, q, require_distribution("p", p) & require_distribution("q", q))


def mutual_information(joint: Float[ArrayLike, "X Y"]) -> Float[Array, ""]:
    """`I(X;Y)` of a table of probabilities or counts; NaN if traced input is neither."""
    joint = as_float(joint)
    return _mutual_information(joint, require_table("joint", joint))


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
    return jnp.where(jnp.any(escapes, axis), jnp.inf, jnp.sum(jnp.exp(log_p) * ratio, axis))


def conditional_information(joint: Float[Array, "*Z X Y"]) -> Float[Array, ""]:
    """`I(X;Y|Z)` of a normalized joint, unchecked. With no leading axes it is `I(X;Y)`."""
    given_x = safe_log(normalize(joint, -1))
    marginal = safe_log(normalize(joint.sum(-2, keepdims=True), -1))
    return jnp.sum(weighted(joint, given_x) - weighted(joint, marginal))


@jax.jit
def _entropy(p: Array, valid: ArrayLike) -> Array:
    p = normalize(p)
    return jnp.where(valid, -xlogy(p, p).sum(-1), jnp.nan)


@jax.jit
def _kl(p: Array, q: Array, valid: ArrayLike) -> Array:
    p, q = jnp.broadcast_arrays(p, q)
    return jnp.where(valid, relative_entropy(safe_log(normalize(p)), safe_log(normalize(q))), jnp.nan)


@jax.jit
def _mutual_information(joint: Array, valid: ArrayLike) -> Array:
    return jnp.where(valid, conditional_information(normalize(joint, None)), jnp.nan)
