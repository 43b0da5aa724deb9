"""The best of all partitions of a few items, by dynamic programming over their subsets."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from telicjax.bottleneck.solver.source import Source
from telicjax.core.arrays import gather
from telicjax.core.logspace import xlogy

_MOST_ENTRIES = 2**22
_MOST_SPLITS = 2**23


def is_enumerable(source: Source, width: int) -> bool:
    """Whether the exact search takes only milliseconds."""
    items = len(source.joint)
    fits = 2**items * (source.overall.size + items) <= _MOST_ENTRIES
    return fits and 3**items * (width - 2) <= _MOST_SPLITS


def best_partition(source: Source, width: int, size: ArrayLike, price: ArrayLike) -> Int[Array, " X"]:
    """The partition into at most `size <= width` clusters with the most `relevance - price × complexity`."""
    items = len(source.joint)
    subsets = jnp.arange(2**items, dtype=jnp.int32)
    members = (subsets[:, None] >> jnp.arange(items, dtype=jnp.int32)[None]) & 1
    pooled = source.pool(members.T.astype(source.joint.dtype))
    mass = pooled.sum((1, 2))
    own = jnp.sum(pooled * source.gain(pooled), (1, 2)) + price * xlogy(mass, mass)

    def add_cluster(best: Array, _: None) -> tuple[Array, Array]:
        best = _best_splits(own, best, items)
        return best, best

    # Row k has the most that each subset can score in k clusters.
    tables = jnp.stack([jnp.where(subsets == 0, 0, -jnp.inf), own])
    if width > 2:
        tables = jnp.concatenate([tables, jax.lax.scan(add_cluster, own, length=width - 2)[1]])

    def take(label: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, labels = carry
        fits = (subsets & ~rest == 0) & (subsets & rest & -rest != 0)
        others = gather(tables[jnp.maximum(size - 1 - label, 0)], rest & ~subsets)
        cluster = jnp.argmax(jnp.where(fits, own + others, -jnp.inf)).astype(jnp.int32)
        return rest & ~cluster, labels + label * members[cluster]

    start = (subsets[-1], jnp.zeros(items, jnp.int32))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(width), take, start)[1]


def _best_splits(first: Array, second: Array, items: int) -> Array:
    """For each subset, the most that `first` of one part and `second` of the other add up to."""
    # Each item is left out, in the first part or in the second: an axis of 3, which a maximum then makes 2.
    parts = jnp.zeros((2, 1), jnp.int32)
    for _ in range(items):
        parts = (2 * parts[..., None] + np.array([[[0, 1, 0]], [[0, 0, 1]]], np.int32)).reshape(2, -1)
    best = (gather(first, parts[0]) + gather(second, parts[1]))[None]
    for _ in range(items):
        best = best.reshape(len(best), 3, -1)
        best = jnp.stack([best[:, 0], jnp.maximum(best[:, 1], best[:, 2])], 1).reshape(2 * len(best), -1)
    return best[:, 0]
