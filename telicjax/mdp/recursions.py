"""One backward step of a sum over paths, on rescaled weights and on logarithms.

Rescaled weights are several times faster, but one scale cannot span every node of a sharply tilted graph.
That recursion therefore reports whether it may have underflowed.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.arrays import gather, rows_of, total_of
from telicjax.core.logspace import safe_log


class Weights(NamedTuple):
    """The weights `factor * exp(log)`, where `factor` is 1 or 0.

    A weight of 0 has no derivative through its logarithm; the factor carries it.
    """

    log: Float[Array, "*shape"]
    factor: Float[Array, "*shape"]

    @classmethod
    def of(cls, probs: Float[Array, "*shape"], log_scale: Float[ArrayLike, "*shape"] = 0.0) -> Self:
        """`probs * exp(log_scale)`."""
        absent = probs == 0
        return cls(jnp.log(jnp.where(absent, 1, probs)) + log_scale, jnp.where(absent, probs, 1))

    @property
    def exact_log(self) -> Float[Array, "*shape"]:
        """The logarithm of the whole weight."""
        return jnp.where(self.factor == 0, -jnp.inf, self.log)

    def total(self) -> Self:
        """The sum over the first axis."""
        peak, shares = self.shares()
        return self.of(shares.sum(0), peak)

    def shares(self) -> tuple[Array, Float[Array, "*shape"]]:
        """The greatest logarithm along the first axis, and the weights relative to it."""
        peak = _finite(jax.lax.stop_gradient(self.exact_log).max(0))
        return peak, self.relative_to(peak[None])

    def relative_to(self, peak: Array) -> Float[Array, "*shape"]:
        """The weights divided by `exp(peak)`, for a peak near the greatest `exact_log`."""
        # Only a weight of 0 can lie far above the peak; the cap keeps it 0 rather than NaN.
        cap = math.log(jnp.finfo(self.log.dtype).max) / 2
        return self.factor * jnp.exp(jnp.minimum(self.log - peak, cap))


class Paths(NamedTuple):
    """`S` nodes with `J` weighted edges each. A path stops at the horizon, or on reaching node `S`.

    Edges come first in memory so that sums over them vectorize across nodes.
    """

    successors: Int[Array, "J S"]
    edges: Weights
    start: Weights


class Logarithmic:
    """Each node holds the log of its paths' weight, less a shift that keeps float32 from drifting."""

    def __init__(self, paths: Paths, last: Float[Array, " S"]) -> None:
        self.paths, self.first = paths, (last, jnp.zeros((), last.dtype))

    def step(self, carry: tuple) -> tuple[tuple, Float[Array, "J S"]]:
        """The carry one step earlier, and each edge's share of its node's weight, up to a factor."""
        values, shift = carry
        successors, edges, start = self.paths
        values, shares = _log_total(edges, gather(values, successors))
        extra = whole(jnp.max(values + start.exact_log))
        return (values - extra, shift + extra), shares

    def finish(self, carry: tuple, horizon: int) -> tuple[Array, Float[Array, " S"], Bool[Array, ""]]:
        """The log of the total weight, each first node's share of it, and whether it may have underflowed."""
        value, shares = _log_total(self.paths.start, carry[0])
        return value + carry[1], shares, jnp.array(False)


class Scaled:
    """Each node holds its paths' weight, divided by a power of 2 that all nodes share."""

    def __init__(self, paths: Paths, last: Float[Array, " S"]) -> None:
        # The edges are left as they are where possible, since every step repeats the rounding of a shift.
        self.edge_shift = jnp.maximum(whole(paths.edges.exact_log.max()) - 4, 0)
        self.edges = rows_of(paths.successors, paths.edges.relative_to(self.edge_shift))
        start_shift, last_shift = whole(paths.start.exact_log.max()), whole(last.max())
        self.start, self.shift = paths.start.relative_to(start_shift), start_shift + last_shift
        self.least_log_weight = jnp.minimum(
            _least_finite(paths.edges.exact_log - self.edge_shift),
            _least_finite(paths.start.exact_log - start_shift),
        )
        self.least_log_value = _least_finite(last - last_shift)
        # With no structural zeros a value of 0 is an underflow. An unreached sink does not count.
        self.dense = jnp.all(last[:-1] > -jnp.inf) & (
            (last[-1] > -jnp.inf) | ~jnp.any(paths.successors[:, :-1] == len(last) - 1)
        )
        self.watched = last > -jnp.inf
        self.first = (jnp.exp(last - last_shift), jnp.zeros((), jnp.int32), jnp.ones_like(last))

    def step(self, carry: tuple) -> tuple[tuple, None]:
        """The carry one step earlier."""
        values, exponent, least = carry
        totals = total_of(lambda successors, weights: weights * gather(values, successors), self.edges)
        seen = jax.lax.stop_gradient(totals)
        peak = jnp.maximum(seen.max(), jnp.finfo(seen.dtype).tiny ** 0.5)
        mantissa, extra = jnp.frexp(peak)
        least = jnp.minimum(least, jnp.where((seen > 0) | (self.dense & self.watched), seen, 1))
        return (totals * checkpoint_name(mantissa / peak, "scale"), exponent + extra, least), None

    def finish(self, carry: tuple, horizon: int) -> tuple[Array, Float[Array, " S"], Bool[Array, ""]]:
        """As in `Logarithmic`."""
        values, exponent, least = carry
        shares = self.start * values
        total, limits = shares.sum(), jnp.finfo(shares.dtype)
        # Terms that underflow are negligible beside a large enough sum. Where sums may rightly be 0, no
        # term at all may underflow.
        smallest = jnp.minimum(jnp.log(least.min()), self.least_log_value)
        margin = jnp.where(
            self.dense, jnp.minimum(smallest, safe_log(total)), smallest + self.least_log_weight
        )
        underflowed = ~(margin > math.log(limits.tiny / limits.eps))
        value = safe_log(jnp.where(underflowed, 1, total)) + self.shift
        return (
            value + (exponent.astype(total.dtype) * math.log(2) + horizon * self.edge_shift),
            shares,
            underflowed,
        )


def whole(shift: Array) -> Array:
    """The shift as a constant whole number, or 0 if infinite. Whole shifts add up without rounding."""
    return jnp.round(_finite(shift))


def _finite(x: Array) -> Array:
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0))


def _least_finite(logs: Array) -> Array:
    return jnp.minimum(_finite(logs).min(), 0)


def _log_total(weights: Weights, values: Array) -> tuple[Array, Array]:
    peak, shares = weights._replace(log=weights.log + values).shares()
    return peak + safe_log(shares.sum(0)), shares
