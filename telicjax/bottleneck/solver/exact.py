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
    subsets, bits = jnp.arange(2**items, dtype=jnp.int32), np.arange(items, dtype=np.int32)
    members = subsets[:, None] >> bits[None] & 1
    pooled = source.pool(members.T.astype(source.joint.dtype))
    mass = pooled.sum((1, 2))
    own = jnp.sum(pooled * source.gain(pooled), (1, 2)) + price * xlogy(mass, mass)

    def add_cluster(best: Array, _: None) -> tuple[Array, Array]:
        first, second = _splits(items)
        splits = gather(own, first) + gather(best, second)
        return best.at[first + second].max(
            splits, mode="promise_in_bounds", wrap_negative_indices=False
        ), best

    # Row k has the most that each subset can score in k clusters.
    tables = [np.where(np.arange(2**items) == 0, 0, -np.inf).astype(own.dtype)[None], own[None]]
    if width > 2:
        last, earlier = jax.lax.scan(add_cluster, own, length=width - 2)
        tables[1:] = earlier, last[None]
    table = jnp.concatenate(tables)

    def take(label: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, labels = carry
        fits = (subsets & ~rest == 0) & (subsets & rest & -rest != 0)
        others = gather(table[jnp.maximum(size - 1 - label, 0)], rest & ~subsets)
        cluster = jnp.argmax(jnp.where(fits, own + others, -jnp.inf)).astype(jnp.int32)
        return rest & ~cluster, labels + label * (cluster >> bits & 1)

    start = (jnp.int32(2**items - 1), jnp.zeros(items, jnp.int32))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(width), take, start)[1]


def _splits(items: int) -> tuple[Int[Array, " N"], Int[Array, " N"]]:
    """Every pair of subsets with no item in common: each item is left out, in the first or in the second."""

    def of(count: int) -> np.ndarray:
        digits = np.arange(3**count)[:, None] // 3 ** np.arange(count) % 3
        return np.array([(digits == part) @ 2 ** np.arange(count) for part in (1, 2)], np.int32)

    # The two halves' tables are small enough to be constants.
    low, high = jnp.asarray(of(items // 2)), jnp.asarray(of(items - items // 2) << items // 2)
    first, second = (high[:, :, None] + low[:, None]).reshape(2, -1)
    return first, second
