"""The size of each parameter's Fisher information, from gradients of the divergence between near neighbours.

Second derivatives would triple the compiled code, and in float32 they overflow on probabilities under 1e-19.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import finite

_PROBES = 8


class Measured(NamedTuple):
    """A divergence from the origin with its gradient, and the size of each row of the Fisher information."""

    value: Float[Array, ""]
    gradient: Float[Array, " N"]
    metric: Float[Array, " N"]


def count_probes(policy: PyTree) -> int:
    """Enough to give the diagonal for a few parameters, and each block of a table with a few actions."""
    arrays = [leaf for leaf in jax.tree.leaves(policy) if eqx.is_inexact_array(leaf)]
    size, row = sum(leaf.size for leaf in arrays), max(leaf.shape[-1] if leaf.ndim else 1 for leaf in arrays)
    return size if size <= _PROBES else row if 1 < row <= _PROBES else _PROBES


def measure(
    divergence: Callable[[Array, Array, Array], Array], x: Array, probes: int, with_metric: ArrayLike
) -> Measured:
    """The divergence from the origin, and if asked the metric at `x`. One loop compiles both once.

    `divergence(x, other, from_origin)` is from `other` unless the flag is set.
    """
    size, info = len(x), jnp.finfo(x.dtype)
    owners = np.arange(size, dtype=np.int32) % probes + 1
    signs = np.random.default_rng(0).choice([-1, 1], size).astype(x.dtype)
    units = jnp.maximum(finite(jnp.abs(x)) / 32, 1)

    def probe(carry: tuple[Array, Array, Measured]) -> tuple[Array, Array, Measured]:
        index, length, found = carry
        first, nudge = index == 0, jnp.where(owners == index, signs * length * units, 0)
        value, gradient = jax.value_and_grad(divergence)(x + nudge, x, first)
        # Past the edge of a parameter's range, or too near it, the divergence is no parabola.
        parabola = jnp.abs(jnp.sum(nudge * gradient) - 2 * value) <= value / 4 + 1e3 * info.eps
        usable = first | parabola | (length < 16 * info.eps)
        counted = usable & ~first & ((owners == index) | (size > _PROBES))
        metric = found.metric + jnp.where(counted, jnp.abs(gradient) / (length * units), 0)
        found = Measured(*choose(first, (value, gradient), found[:2]), metric)
        return index + usable, jnp.where(usable, length, length / 16), found

    zeros = jnp.zeros_like(x)
    start = (jnp.int32(0), jnp.asarray(info.eps ** (1 / 3), x.dtype), Measured(zeros[0], zeros, zeros))
    found = jax.lax.while_loop(lambda carry: carry[0] <= probes * with_metric, probe, start)[2]
    # However small a row is, it counts: an action that is all but never taken may yet be the best.
    rows = finite(found.metric)
    known = rows > info.tiny / info.eps
    return found._replace(metric=jnp.where(known, rows, jnp.where(known.any(), rows.max(), 1)))
