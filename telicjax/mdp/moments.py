"""The mean and covariance of features summed along a path, by carrying plain moments back through time.

This is several times faster than `path_cumulants`, but it can underflow or cancel, and says if it did.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.core.arrays import gather, rows_of, total_of
from telicjax.core.information import Cumulants
from telicjax.mdp.paths import Paths, whole
from telicjax.mdp.recursions import backward
from telicjax.numerics.linear.dense import solve_positive_definite, symmetric


class _Moments(NamedTuple):
    """Sums of `1`, `x_k` and `x_k x_l` over weighted paths. Lists compile to tighter loops than stacks."""

    mass: Array
    first: list[Array]
    second: list[Array]

    @classmethod
    def at_zero(cls, mass: Array, size: int) -> "_Moments":
        return cls(mass, [jnp.zeros_like(mass)] * size, [jnp.zeros_like(mass)] * len(_pairs(size)))

    def plus(self, change: list[Array]) -> "_Moments":
        """The moments of `x + change`."""
        mass = self.mass
        first = [moment + step * mass for moment, step in zip(self.first, change, strict=True)]
        second = [
            moment + change[k] * first[m] + change[m] * (first[k] - change[k] * mass)
            for moment, (k, m) in zip(self.second, _pairs(len(change)), strict=True)
        ]
        return _Moments(mass, first, second)

    def times(self, factor: Array) -> "_Moments":
        return jax.tree.map(lambda moment: factor * moment, self)


class Moments:
    """The semiring of `_Moments`. One of its steps is a run of the graph's, between two rescalings.

    Features that depend only on the node arrived at are given as `on_arrival` too, which halves the work.
    """

    def __init__(self, paths: Paths, on_edges: Array, on_arrival: Array | None, horizon: int) -> None:
        size, _, nodes = on_edges.shape
        self.paths, self.on_arrival, self.horizon = paths, on_arrival, horizon
        zero = jnp.zeros((), on_edges.dtype)
        ends, weights = paths.successors == nodes, paths.edges.relative_to(zero)
        onward, successors = jnp.where(ends, 0, weights), jnp.where(ends, 0, paths.successors)
        self.start = paths.start.relative_to(zero)
        self.edges = rows_of(successors, onward, *(on_edges if on_arrival is None else ()))
        # Rescaling and recentring cost more than a step, so they wait for as many as the precision allows.
        self.run = jnp.finfo(zero.dtype).bits // 4 - 4
        self.growth = self.run * jnp.log(jnp.maximum(onward.sum(0).max(), 1))
        last = _Moments.at_zero(jnp.ones_like(self.start), size)
        last = last.plus(list(on_arrival)) if on_arrival is not None and horizon else last
        ending = _Moments.at_zero(jnp.where(ends, weights, 0), size).plus(list(on_edges))
        exits = jax.tree.map(lambda moment: moment.sum(0), ending)
        self.first = (last, exits, jnp.int32(0), jnp.zeros(size, zero.dtype), zero + 1, jnp.int32(0))

    def step(self, carry: tuple) -> tuple:
        values, exits, exponent, shift, least, time = carry
        stop = jnp.minimum(time + self.run, self.horizon)
        values = jax.lax.fori_loop(time, stop, lambda time, now: self._earlier(time, now, exits), values)
        peak, mass = values.mass.max(), jnp.sum(self.start * values.mass)
        mantissa, extra = jnp.frexp(peak)
        # Whole shifts add up without rounding, and leave the small mean of a rare event alone.
        centre = whole(jnp.stack([jnp.sum(self.start * moment) for moment in values.first]) / mass)
        least = jnp.minimum(least, jnp.minimum(values.mass.min(), mass))
        values, exits = (part.plus(list(-centre)).times(mantissa / peak) for part in (values, exits))
        return values, exits, exponent + extra, shift + centre, least, stop

    def finish(self, carry: tuple, horizon: int) -> tuple[Cumulants, Bool[Array, ""]]:
        """The cumulants, and whether they are right."""
        values, _, exponent, shift, least, _ = carry
        size, limits = len(shift), jnp.finfo(shift.dtype)
        mass, *sums = (jnp.sum(self.start * moment) for moment in jax.tree.leaves(values))
        mean, squares = jnp.stack(sums[:size]) / mass, symmetric(jnp.stack(sums[size:]), size) / mass
        covariance = squares - jnp.outer(mean, mean)
        noise = 16 * (self.horizon + 1) * limits.eps * jnp.diagonal(squares) - limits.tiny
        resolved = jnp.isfinite(solve_positive_definite(covariance - jnp.diag(noise), 0 * mean)).all()
        # `relative_to` caps a weight, and what underflows may have grown for the rest of its run.
        in_range = (jnp.log(least) - self.growth > math.log(limits.tiny / limits.eps)) & (
            self.paths.edges.exact_log.max() < math.log(limits.max) / 2
        )
        value = jnp.log(mass) + exponent.astype(mass.dtype) * math.log(2)
        return Cumulants(value, mean + shift, covariance), resolved & in_range

    def _earlier(self, time: Array, values: _Moments, exits: _Moments) -> _Moments:
        def along(successors: Array, weights: Array, *features: Array) -> _Moments:
            ahead = jax.tree.map(lambda moment: gather(moment, successors), values)
            return (ahead.plus(list(features)) if features else ahead).times(weights)

        total = jax.tree.map(jnp.add, total_of(along, self.edges), exits)
        if self.on_arrival is None:
            return total
        # A node adds its own features for whoever arrives there, which nobody does at the start.
        return total.plus([jnp.where(time < self.horizon - 1, f, 0) for f in self.on_arrival])


def quick_cumulants(
    paths: Paths, on_edges: Float[Array, "K J S"], on_arrival: Float[Array, "K S"] | None, horizon: int
) -> tuple[Cumulants, Bool[Array, ""]]:
    """`path_cumulants`, and whether it is right."""
    semiring = Moments(paths, on_edges, on_arrival, horizon)
    return backward(semiring, -(-horizon // semiring.run))


def _pairs(size: int) -> list[tuple[int, int]]:
    return [(k, m) for k in range(size) for m in range(k, size)]
