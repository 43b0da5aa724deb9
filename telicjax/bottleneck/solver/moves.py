"""What an item adds to the relevance by joining a cluster, or by staying in its own."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.bottleneck.solver.source import floored
from telicjax.numerics.linear.dense import einsum, matmul


def _xlogx(x: Array) -> Array:
    return x * jnp.log(floored(x))


class Table(NamedTuple):
    """`p(x, z, y)` as the search reads it: each item's entries in any fixed order, and its two margins."""

    entries: Float[Array, "X ZY"]
    contexts: Float[Array, "X Z"]
    outcomes: Float[Array, "X Y"]

    @classmethod
    def of(cls, joint: Float[Array, "X Z Y"]) -> Self:
        """From the joint in its usual layout."""
        return cls(joint.reshape(len(joint), -1), joint.sum(2), joint.sum(1))


class Moves(eqx.Module):
    """Relevance as a constant plus a weighted sum of `x log x` over each cluster's summed rows.

    Attributes:
        rows: each item's `p(x, y, z)` followed by its margins, times `scale`. Entries near 1 have the
            smallest logarithms and rounding errors.
        weights: how each column counts.
        typical: each column's mean entry, weighted by itself.
        open: the clusters that may be used.
    """

    rows: Float[Array, "X F"]
    weights: Float[Array, " F"]
    typical: Float[Array, " F"]
    open: Bool[Array, " T"]
    scale: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        table: Table,
        synergy: bool,
        width: int,
        size: ArrayLike,
        price: Array | None = None,
    ) -> Self:
        """For `size <= width` clusters; `size` may be traced. Each nat of complexity costs `price`."""
        scale, dtype = table.contexts.size, table.entries.dtype
        terms = [(1, table.entries), (-1, table.contexts)]
        if synergy:
            terms.append((-1, table.outcomes))
        weights = np.concatenate([np.full(part.shape[1], sign, dtype) for sign, part in terms])
        parts = [part for _, part in terms]
        if synergy or price is not None:
            parts.append(table.contexts.sum(1, keepdims=True))
            weights = jnp.append(weights, jnp.asarray(synergy + (0 if price is None else price), dtype))
        rows = jnp.concatenate(parts, axis=1) * scale
        typical = jnp.sum(rows * rows, 0) / floored(rows.sum(0))
        return cls(rows, jnp.asarray(weights), typical, jnp.arange(width) < size, scale)

    def members(self, labels: Int[Array, " X"]) -> Bool[Array, "T X"]:
        """Which items each cluster holds."""
        return np.arange(len(self.open), dtype=np.int32)[:, None] == labels[None]

    def sums(self, labels: Int[Array, " X"]) -> Float[Array, "T F"]:
        """Each cluster's summed rows."""
        return matmul(self.members(labels).astype(self.rows.dtype), self.rows)

    def score(self, sums: Float[Array, "T F"]) -> Float[Array, ""]:
        """The relevance times `scale`, up to a constant."""
        return jnp.sum(self.weights[None] * _xlogx(sums))

    def noise(self, sums: Float[Array, "T F"]) -> Float[Array, ""]:
        """The rounding error in an exact gain, whose terms' errors add in quadrature."""
        squares = jnp.sum((sums + jnp.abs(_xlogx(sums))) ** 2, 1)
        return 8 * jnp.finfo(sums.dtype).eps * jnp.sqrt(squares.max())

    def exact_gains(self, item: Array, label: Array, sums: Float[Array, "T F"]) -> Float[Array, " T"]:
        """What one item adds to each cluster, its own being taken without it."""
        direction = jnp.where(jnp.arange(len(sums)) == label, -1, 1).astype(sums.dtype)
        moved = jnp.maximum(sums + direction[:, None] * self.rows[item][None], 0)
        gains = direction * jnp.sum(self.weights[None] * (_xlogx(moved) - _xlogx(sums)), 1)
        return jnp.where(self.open, gains, -jnp.inf)

    def rough_gains(self, labels: Int[Array, " X"], sums: Float[Array, "T F"]) -> Float[Array, "T X"]:
        """All gains up to a constant for each item, taking each term as linear over a typical entry."""
        near, far = sums[None], _ends(sums, self.typical)
        # The slope of x log x between two points is, but for a constant, nearly the logarithm of this mean.
        slopes = jnp.log(floored(near + far + jnp.sqrt(near * far)))
        return self._choose(labels, self._apply(slopes))

    def regret_bounds(self, labels: Int[Array, " X"], sums: Float[Array, "T F"]) -> Float[Array, " X"]:
        """For each item, at least what its best move would gain.

        The gain of joining is convex in each entry and that of staying concave, so chords bound the positive
        terms and tangents the negative ones.
        """
        positive = self.weights > 0
        near, far = sums[None], _ends(sums, jnp.where(positive, self.rows.max(0), self.typical))
        rise, run = _DIRECTIONS * (_xlogx(far) - _xlogx(near)), jnp.abs(far - near)
        slopes = jnp.where(positive[None, None], rise / floored(run), 1 + jnp.log(floored(far)))
        offsets = jnp.sum(self.weights[None, None] * (rise - slopes * run), 2, keepdims=True)
        gains = self._apply(slopes) + offsets
        own = self.members(labels)
        others = jnp.where(own | ~self.open[:, None], -jnp.inf, gains[0])
        return others.max(0) - jnp.where(own, gains[1], 0).sum(0)

    def _apply(self, slopes: Float[Array, "2 T F"]) -> Float[Array, "2 T X"]:
        return einsum("stf,xf->stx", self.weights[None, None] * slopes, self.rows)

    def _choose(self, labels: Array, gains: Float[Array, "2 T X"]) -> Float[Array, "T X"]:
        return jnp.where(self.open[:, None], jnp.where(self.members(labels), gains[1], gains[0]), -jnp.inf)


_DIRECTIONS = np.array([1, -1], np.float32)[:, None, None]


def _ends(sums: Float[Array, "T F"], step: Float[Array, " F"]) -> Float[Array, "2 T F"]:
    """The sums after a step up, and after as much of one down as fits."""
    return jnp.maximum(sums[None] + _DIRECTIONS * step[None, None], 0)
