"""A walk on the line with Gaussian steps, and the regions that it may end in."""

import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, require, require_count, require_shape
from telicjax.core.logspace import safe_log
from telicjax.core.sharding import auto_sharded

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


class Cells(NamedTuple):
    """The pieces into which the regions' ends cut the line, and the regions that hold each piece."""

    low: Float[Array, " C"]
    high: Float[Array, " C"]
    inside: Float[Array, "C K"]


class GaussianWalk(eqx.Module):
    """`horizon` steps from 0. Each of the `K` regions is an interval `(low, high)`, and they may overlap.

    Examples:
        >>> tx.GaussianWalk.around([-2.0, 2.0], radius=1.0, horizon=30).regions.tolist()
        [[-3.0, -1.0], [1.0, 3.0]]
    """

    regions: Float[Array, "K 2"]
    horizon: int = eqx.field(static=True)

    def __init__(self, regions: Float[ArrayLike, "K 2"], horizon: int) -> None:
        self.regions, self.horizon = as_float(regions), require_count("horizon", horizon)
        require_shape("regions", self.regions, ("K", 2))
        self.valid()

    @classmethod
    def around(cls, centres: Float[ArrayLike, " K"], *, radius: Float[ArrayLike, "*K"], horizon: int) -> Self:
        """With the regions `centres ± radius`."""
        centres, radius = jnp.atleast_1d(as_float(centres)), as_float(radius)
        return cls(jnp.stack([centres - radius, centres + radius], -1), horizon)

    @property
    def cells(self) -> Cells:
        """The partition of the line on which every region's indicator is constant."""
        ends = self.regions.reshape(-1)
        ties = (ends[None] == ends[:, None]) & np.tri(len(ends), k=-1, dtype=bool)
        rank = ((ends[None] < ends[:, None]) | ties).sum(1)
        place = jnp.arange(len(ends) + 1)[:, None]
        edges = ends[jnp.argmax(rank[None] == place[:-1], axis=1)]
        inside = (rank[None, 0::2] < place) & (place <= rank[None, 1::2])
        beyond = jnp.full(1, jnp.inf, ends.dtype)
        return Cells(jnp.append(-beyond, edges), jnp.append(edges, beyond), inside.astype(ends.dtype))

    def valid(self) -> Valid:
        """Whether traced regions pass the check that concrete ones passed on construction."""
        message = "regions must be intervals (low, high) with low below high"
        return require(lambda _, ends: ends[..., 0] < ends[..., 1], self.regions, message=message)


@jax.jit
@auto_sharded
def gaussian_log_mass(
    low: Float[ArrayLike, "..."],
    high: Float[ArrayLike, "..."],
    mean: Float[ArrayLike, "..."] = 0.0,
    scale: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, "..."]:
    """`log P(low <= X <= high)` for `X ~ N(mean, scale²)`, right in value and gradient however far or narrow.

    Examples:
        >>> round(float(tx.gaussian_log_mass(40.0, 41.0)), 2)
        -804.61
    """
    given = jnp.broadcast_arrays(*map(as_float, (low, high, mean, scale)))
    low, high, mean, scale = (x[..., None] for x in given)
    # A difference of distribution functions cancels. So the density is integrated from its highest point in
    # the interval out to where it is below rounding error, which Gauss-Legendre nodes do to full precision.
    info = jnp.finfo(jnp.result_type(low, high, mean, scale))
    nodes, weights = np.polynomial.legendre.leggauss(48 if info.bits == 64 else 28)
    nodes, weights = (x.astype(info.dtype).reshape((1,) * (low.ndim - 1) + (-1,)) for x in (nodes, weights))
    peak = jax.lax.stop_gradient(jnp.clip(mean, low, high))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    depth, drop = (peak - mean) / scale, 4 - 2 * math.log(info.eps)
    reach = jax.lax.stop_gradient(scale * drop / (jnp.sqrt(depth**2 + drop) + jnp.abs(depth)))
    start = jnp.where(low - peak < -reach, -reach, low - peak)
    stop = jnp.where(high - peak > reach, reach, high - peak)
    start, stop = (jnp.where(low < high, end, 0) / scale for end in (start, stop))
    offsets = (start + stop) / 2 + (stop - start) / 2 * nodes
    average = jnp.sum(weights / 2 * jnp.exp(-offsets * (depth + offsets / 2)), -1, keepdims=True)
    return (safe_log((stop - start) * average) + gaussian_log_density(depth))[..., 0]


def gaussian_log_density(z: Float[Array, "..."]) -> Float[Array, "..."]:
    """The standard normal's."""
    return -(z**2) / 2 - _LOG_ROOT_TAU
