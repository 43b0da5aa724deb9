"""Iterating on only the clusters in use, which are often few. Shapes are fixed, so there are a few widths."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.bottleneck.solver.source import Source, floored
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import largest_of_lanes

WIDE = 128
"""Narrower encoders take too little time to pay for compiling a step at several widths."""
_LEAST_SEEDS = 12
# The logit of an unused cluster, since a matrix product cannot take -inf.
_UNUSED = -1e30


def repooling(source: Source, beta: Array, start: Float[Array, "T Z Y"]) -> Callable[[Array], Array]:
    """`pool(encode(pooled, beta))` without forming the encoder, for clusters that grew from `start`."""
    total, rows = len(start), source.joint.reshape(len(source.mass), -1)

    def at(width: int, slopes: Array) -> Array:
        odds = source.odds(slopes[:width])
        return jnp.pad(matmul(odds, rows / odds.sum(0)[:, None]), ((0, total - width), (0, 0)))

    step, *wider = (functools.partial(at, width) for width in _widths(total))
    if wider:
        needed = total - jnp.argmax(start.sum((1, 2))[::-1] > 0)
        chosen = largest_of_lanes(jnp.sum(needed > np.array(_widths(total)[:-1], np.int32), dtype=jnp.int32))
        step = functools.partial(jax.lax.switch, chosen, [step, *wider])

    def repool(pooled: Array) -> Array:
        # A profile sums to 1, so the logarithm of a cluster's mass can be added to each of its slopes.
        mass = pooled.sum((1, 2), keepdims=True)
        prior = jnp.log(floored(mass)) + _UNUSED * (1 - jnp.sign(mass))
        return step(prior + beta * source.gain(pooled)).reshape(start.shape)

    return repool


def room_for_seeds(in_use: Array, total: int) -> ArrayLike:
    """How many clusters to try in all: an eighth more and a few, and as many again as then cost nothing."""
    widths = np.array(_widths(total), np.int32)
    return (
        total
        if total < WIDE
        else jnp.where(in_use + (in_use >> 3) + _LEAST_SEEDS <= widths, widths, total).min()
    )


def _widths(total: int) -> list[int]:
    return [total] if total < WIDE else [total * eighths // 8 for eighths in (1, 2, 3, 4, 6, 8)]
