"""Where the search for clusters starts: well-spread random partitions, and a smaller table to try them on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.moves import Table
from telicjax.bottleneck.solver.source import floored, table_information
from telicjax.core.arrays import gather
from telicjax.core.random import uniforms
from telicjax.numerics.linear.dense import einsum, matmul

CANDIDATES = 3


def draw_once(key: PRNGKeyArray, shapes: list[tuple[int, ...]], dtype: DTypeLike) -> list[Array]:
    """Uniform numbers in each of these shapes, from one copy of the generator, which is slow to compile."""
    ends = np.cumsum([0, *map(math.prod, shapes)])
    draws = jax.lax.optimization_barrier(uniforms(key, (int(ends[-1]),), dtype))
    return [
        draws[start:end].reshape(shape) for start, end, shape in zip(ends, ends[1:], shapes, strict=False)
    ]


def redraw(draws: Float[Array, "*shape"], turn: ArrayLike) -> Float[Array, "*shape"]:
    """Uniform numbers in (0, 1], of which different ones are small at each turn."""
    turned = draws + jnp.asarray(turn, draws.dtype) * (5**0.5 - 1) / 2
    return 1 - (turned - jnp.floor(turned))


def seed_partitions(
    table: Table, size: ArrayLike, draws: Float[Array, "C R X"], *, shuffled: bool
) -> Int[Array, "R X"]:
    """Partitions of the items into `size` clusters, which may be traced. Half may be `shuffled` instead."""
    labels = _spread(table.entries, size, draws)
    if table.contexts.shape[1] == 1 and not shuffled:
        return labels
    # Items met in different contexts, as on a disconnected map, look far apart but can share a cluster.
    odd = (np.arange(len(labels))[:, None] % 2 == 1) & (shuffled or table_information(table.contexts) > 0.01)
    return jnp.where(odd, (draws[0] * size).astype(jnp.int32), labels)


def merge_contexts(joint: Float[Array, "X Z Y"], width: int, draws: Float[Array, " Z"]) -> Table | None:
    """The table with similar contexts merged, or `None` unless they are many for `width` clusters.

    Neighbouring states tell goals apart in much the same way, so a few dozen groups of them rank partitions
    nearly as all of them do. The groups come from one round of k-means in Hellinger distance.
    """
    groups = max(48, 4 * width, 3 * math.isqrt(len(draws)))
    if len(draws) <= groups:
        return None
    columns = joint.swapaxes(1, 2).reshape(-1, len(draws))
    mass = columns.sum(0, keepdims=True)
    points = jnp.sqrt(columns / floored(mass))
    centres = gather(points.T, jax.lax.top_k(mass[0] / (1 - draws), groups)[1])

    def nearest(centres: Float[Array, "G XY"]) -> Float[Array, "Z G"]:
        return jax.nn.one_hot(jnp.argmax(matmul(centres, points), 0), groups, dtype=joint.dtype)

    means = einsum("zg,fz->gf", nearest(centres), columns)
    members = nearest(jnp.sqrt(means / floored(means.sum(1, keepdims=True))))
    merged = matmul(columns, members).reshape(len(joint), -1, groups)
    return Table(merged.reshape(len(joint), -1), merged.sum(1), merged.sum(2))


def _spread(rows: Float[Array, "X F"], size: ArrayLike, draws: Float[Array, "C R X"]) -> Int[Array, "R X"]:
    """Greedy k-means++ on the rows in Hellinger distance, which stays finite where supports differ."""
    mass = rows.sum(1)
    points, weights = jnp.sqrt(rows / floored(mass)[:, None]), mass[None, None]

    def add(label: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        labels, nearest = carry
        chosen = jnp.argmax(weights * nearest[None] ** 2 / redraw(draws, label), axis=2)
        distances = jnp.maximum(1 - einsum("crf,xf->crx", gather(points, chosen), points), 0)
        costs = jnp.sum(jnp.minimum(distances, nearest[None]) * weights, axis=2, keepdims=True)
        # The first centre is not chosen greedily, or every partition would start from the middle.
        distance, cost = distances[0], costs[0]
        for other in range(1, len(draws)):
            distance = jnp.where((costs[other] < cost) & (label > 0), distances[other], distance)
            cost = jnp.minimum(cost, costs[other])
        return jnp.where(distance < nearest, label, labels), jnp.minimum(distance, nearest)

    start = (jnp.zeros(draws.shape[1:], jnp.int32), jnp.full(draws.shape[1:], 2, rows.dtype))
    return jax.lax.fori_loop(jnp.int32(0), jnp.asarray(size, jnp.int32), add, start)[0]
