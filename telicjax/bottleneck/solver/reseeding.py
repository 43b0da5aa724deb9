"""Freeing the clusters that an encoder wastes, and trying them elsewhere. `weights` is `p(x)`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from telicjax.core.logspace import normalize, safe_divide
from telicjax.numerics.linear.dense import matmul

_SEED_SHARE = 0.1


def reseed(
    weights: Float[Array, " X"], encoder: Array, beta: Array, key: PRNGKeyArray, most: ArrayLike = jnp.inf
) -> Float[Array, "X T"]:
    """The encoder, blurred, with up to `most` unused clusters given a share of an item without its own.

    The iteration can neither revive a cluster nor leave a zero. Seeds grow only where they lower the
    Lagrangian, which also finds the clusters that appear by a jump and not by a split.
    """
    joint = weights[:, None] * encoder
    unused = joint.sum(0) == 0
    unused &= jnp.cumsum(unused) <= most
    shared = jnp.sum(joint * (1 - normalize(joint, 0)), axis=1)
    ranking = jnp.argsort(-jnp.log(shared) - jax.random.gumbel(key, shared.shape, shared.dtype))
    chosen = ranking[(jnp.cumsum(unused) - 1) % len(ranking)]
    seeds = (jnp.arange(len(ranking))[:, None] == chosen[None]) & unused[None]
    encoder = normalize(jnp.where(seeds, _SEED_SHARE, encoder))
    blur = 0.03 / (1 + beta)
    return (1 - blur) * encoder + blur * matmul(weights, encoder)[None]


def tidy(weights: Float[Array, " X"], encoder: Array, tolerance: Array) -> tuple[Array, Bool[Array, ""]]:
    """The encoder with vanishing clusters dropped and copies merged, and whether it had any.

    Clusters count as copies if an iteration that stopped at this tolerance could not have told them apart.
    """
    closeness = 3 * jnp.sqrt(tolerance)
    joint = weights[:, None] * encoder
    mass = joint.sum(0)
    faint = jnp.where(joint > 0, encoder, 0).max(0) < jnp.minimum(closeness, 0.5 / len(mass))
    amplitudes = jnp.sqrt(normalize(joint, 0))
    alike = (matmul(amplitudes.T, amplitudes) > 1 - closeness) | jnp.eye(len(mass), dtype=bool)
    # The heaviest of each cluster's copies. XLA finds a least rank many times faster than an argmax.
    heaviest = jnp.argsort(-mass)
    ranks = jnp.argsort(heaviest).astype(jnp.float32)
    into = heaviest[jnp.where(alike, ranks[None], len(mass)).min(1).astype(jnp.int32)]
    joins = into[into][:, None] == jnp.arange(len(mass))[None]
    merged_mass = jnp.where(joins & ~faint[:, None], mass[:, None], 0).sum(0)
    # Copies have the same p(x|t), so merging them rescales one. An item left with none joins them all.
    merged = encoder * safe_divide(merged_mass, mass)[None]
    merged = normalize(jnp.where(merged.sum(1, keepdims=True) > 0, merged, merged_mass[None]))
    return merged, jnp.any((mass > 0) & (merged_mass == 0))
