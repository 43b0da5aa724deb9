"""Where the search for clusters starts: well-spread random partitions, and a smaller table to try them on."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.source import Source, table_information
from telicjax.core.logspace import normalize
from telicjax.core.random import draw
from telicjax.numerics.linear.dense import einsum, matmul
from telicjax.numerics.loop import when

_CANDIDATES = 3


def seed_partitions(source: Source, width: int, size: ArrayLike, count: int, key: PRNGKeyArray) -> Array:
    """`count` partitions of the items into `size <= width` clusters; `size` may be traced."""
    draws = jax.random.uniform(key, (count, width, _CANDIDATES), source.joint.dtype)
    table = source.joint.reshape(len(source.joint), -1)
    labels = jax.vmap(lambda draws: _spread(table, size, draws))(draws)
    if source.joint.shape[1] == 1:
        return labels
    # Items met in different contexts, as on a disconnected map, look far apart but can share a cluster.
    apart = table_information(source.joint.sum(2)) > 0.01
    return when(apart, lambda labels: shuffle_half(labels, size, key), labels)


def shuffle_half(labels: Int[Array, "count X"], size: ArrayLike, key: PRNGKeyArray) -> Int[Array, "count X"]:
    """Every other partition replaced by a uniformly random one."""
    shuffled = jax.random.uniform(jax.random.fold_in(key, 1), labels.shape, jnp.float32) * size
    return jnp.where(jnp.arange(len(labels))[:, None] % 2 == 1, shuffled.astype(jnp.int32), labels)


def merge_contexts(source: Source, width: int, key: PRNGKeyArray) -> Source:
    """The source with similar contexts merged, if there are many more than `width` clusters can need.

    Neighbouring states tell goals apart in much the same way, so a few dozen groups of them rank partitions
    nearly as all of them do.
    """
    items, contexts, _ = source.joint.shape
    groups = max(48, 4 * width, 3 * math.isqrt(contexts))
    if contexts <= groups:
        return source
    sampled = min(items, max(128, groups))
    draws = jax.random.uniform(key, (groups + sampled,), source.joint.dtype)
    sample = source.joint if sampled == items else source.joint[draw(source.mass, draws[groups:])]
    labels = _spread(sample.swapaxes(0, 1).reshape(contexts, -1), groups, draws[:groups, None])
    members = jax.nn.one_hot(labels, groups, dtype=source.joint.dtype)
    return Source(einsum("xzy,zg->xgy", source.joint, members), source.synergy)


def _spread(table: Float[Array, "N J"], size: ArrayLike, draws: Float[Array, "width C"]) -> Int[Array, " N"]:
    """Greedy k-means++ on the rows in Hellinger distance, which stays finite where supports differ."""
    mass, points = table.sum(1), jnp.sqrt(normalize(table))

    def add(label: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        labels, nearest = carry
        centres = points[draw(mass * nearest**2, draws[label])]
        distances = jnp.maximum(1 - matmul(centres, points.T), 0)
        costs = jnp.sum(jnp.minimum(distances, nearest[None]) * mass[None], axis=1)
        # The first centre is not chosen greedily, or every partition would start from the middle.
        distance = distances[jnp.where(label == 0, 0, jnp.argmin(costs))]
        closer = (distance < nearest) & (label < size)
        return jnp.where(closer, label, labels), jnp.where(closer, distance, nearest)

    start = (jnp.zeros(len(table), jnp.int32), jnp.full(len(table), 2, table.dtype))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(draws)), add, start)[0]
