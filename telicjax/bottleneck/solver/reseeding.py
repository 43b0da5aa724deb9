"""Freeing the clusters that an encoder wastes, and trying them elsewhere. Here a cluster is a row."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from telicjax.bottleneck.solver.narrowing import room_for_seeds
from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.arrays import gather
from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import einsum

BLUR = 0.03
"""About what blurring adds to the Lagrangian, in nats."""
_SEED_SHARE = 0.1


def reseed(
    source: Source,
    encoder: Float[Array, "T X"],
    beta: Array,
    draws: Float[Array, " X"],
    wanted: Array,
    dropped: Array | None,
) -> Float[Array, "T Z Y"]:
    """The pooled clusters; if `wanted`, blurred, with unused ones given a share of an item without its own.

    The iteration can neither revive a cluster nor leave a zero. Seeds grow only where they lower the
    Lagrangian, which also finds the clusters that appear by a jump and not by a split. The cluster that is
    `dropped` counts as unused.
    """
    (total, items), pooled = encoder.shape, source.pool(encoder.T)
    mass, slots = pooled.sum((1, 2)), np.arange(len(encoder), dtype=np.int32)
    joint = encoder * source.mass[None]
    shared = jnp.sum(joint * (1 - joint / floored(mass)[:, None]), axis=0)
    unused = mass == 0 if dropped is None else (mass == 0) | (slots == dropped)
    in_use = jnp.argmax(unused).astype(jnp.int32)
    chosen = gather(jax.lax.top_k(shared / draws, min(total, items))[1], jnp.maximum(slots - in_use, 0))
    seeded = wanted & unused & (slots < room_for_seeds(in_use, total))
    pooled = jnp.where(seeded[:, None, None], _SEED_SHARE * gather(source.joint, chosen), pooled)
    mass = jnp.where(seeded, _SEED_SHARE * gather(source.mass, chosen), mass)
    blur = BLUR * wanted / (1 + beta)
    if dropped is not None:
        # A seed that has to replace a whole cluster starts as heavy as the others, and more or less broad.
        replaced = (slots == dropped)[:, None, None]
        breadth = 0.6 * draws[0]
        heavy = (1 - breadth) * pooled / floored(mass)[:, None, None] + breadth * source.overall
        pooled = jnp.where(replaced, heavy / total, pooled)
    return (1 - blur) * pooled + blur * mass[:, None, None] * source.overall


def tidy(
    weights: Float[Array, " X"], encoder: Float[Array, "T X"], tolerance: Array
) -> tuple[Float[Array, "T X"], Int[Array, ""], Bool[Array, ""]]:
    """The encoder with vanishing clusters dropped, copies merged and the heaviest first.

    With it come how many clusters it uses, and whether it used more. Clusters count as copies if an iteration
    that stopped at this tolerance could not have told them apart.
    """
    closeness, slots = 3 * jnp.sqrt(tolerance), np.arange(len(encoder), dtype=np.int32)
    joint = encoder * weights[None]
    mass = joint.sum(1)
    faint = encoder.max(1) < jnp.minimum(closeness, 0.5 / len(mass))
    amplitudes = jnp.sqrt(joint / (mass[:, None] + jnp.finfo(mass.dtype).tiny))
    alike = (einsum("tx,ux->tu", amplitudes, amplitudes) > 1 - closeness) | (slots[:, None] == slots[None])
    heaviest = jnp.argmax(jnp.where(alike, mass[None], -1), axis=1)
    joins = (gather(heaviest, heaviest)[None] == slots[:, None]) & ~faint[None]
    merged_mass = jnp.where(joins, mass[None], 0).sum(1)
    # Copies have the same p(x|t), so merging them rescales one. An item left with none joins them all.
    kept, order = jax.lax.top_k(merged_mass, len(mass))
    merged = gather(encoder, order) * safe_divide(kept, gather(mass, order))[:, None]
    merged += floored(jnp.zeros((), mass.dtype)) * kept[:, None]
    lost = (mass > 0) & (merged_mass == 0)
    return (
        merged / merged.sum(0, keepdims=True),
        jnp.argmax(jnp.append(kept, 0) == 0).astype(jnp.int32),
        lost[jnp.argmax(lost)],
    )
