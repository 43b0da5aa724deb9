"""What an item adds to the relevance by joining a cluster, or by staying in its own."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import matmul


def _xlogx(x: Array) -> Array:
    return x * jnp.log(floored(x))


class Moves(eqx.Module):
    """Relevance as a constant plus signed sums of `x log x` over margins of each cluster's summed rows.

    Attributes:
        rows: `p(x, y, z)` times `scale`. Entries near 1 have the smallest logarithms and rounding errors.
        open: the clusters that may be used.
        terms: each margin's sign and the axes that it sums over.
        weights: how much each margin counts; only a positive one counts other than once.
        typical: for each margin, the items' mean entry, weighted by itself.
    """

    rows: Float[Array, "X Y Z"]
    open: Bool[Array, " T"]
    typical: tuple[Float[Array, "1 #Y #Z"], ...]
    weights: tuple[ArrayLike, ...]
    terms: tuple[tuple[int, tuple[int, ...]], ...] = eqx.field(static=True)
    scale: int = eqx.field(static=True)

    @classmethod
    def of(cls, source: Source, width: int, size: ArrayLike, price: Array | None = None) -> Self:
        """For `size <= width` clusters; `size` may be traced. Each nat of complexity costs `price`."""
        scale = source.joint.shape[0] * source.joint.shape[1]
        rows = source.joint.swapaxes(1, 2) * scale
        terms = ((1, ()), (-1, (1,))) + ((-1, (2,)), (1, (1, 2))) * source.synergy
        weights = (1,) * len(terms)
        if price is not None:
            terms, weights = (*terms, (1, (1, 2))), (*weights, price)
        margins = [rows.sum(axes, keepdims=True) for _, axes in terms]
        typical = tuple(floored(safe_divide(jnp.sum(x**2, 0), x.sum(0)))[None] for x in margins)
        return cls(rows, jnp.arange(width) < size, typical, weights, terms, scale)

    def members(self, labels: Int[Array, " X"]) -> Float[Array, "T X"]:
        """The partition as zeros and ones."""
        return jax.nn.one_hot(labels, len(self.open), dtype=self.rows.dtype, axis=0)

    def sums(self, labels: Int[Array, " X"]) -> Float[Array, "T Y Z"]:
        """Each cluster's summed rows."""
        flat = matmul(self.members(labels), self.rows.reshape(len(labels), -1))
        return flat.reshape(-1, *self.rows.shape[1:])

    def score(self, sums: Float[Array, "T Y Z"]) -> Float[Array, ""]:
        """The relevance times `scale`, up to a constant."""
        return self._total(_xlogx, sums).sum()

    def noise(self, sums: Float[Array, "T Y Z"]) -> Float[Array, ""]:
        """The rounding error in an exact gain, whose terms' errors add in quadrature."""
        squares = self._total(lambda c: (c + jnp.abs(_xlogx(c))) ** 2, sums, signed=False)
        return 8 * jnp.finfo(sums.dtype).eps * jnp.sqrt(squares.max())

    def exact_gains(self, item: Array, label: Array, sums: Float[Array, "T Y Z"]) -> Float[Array, " T"]:
        """What one item adds to each cluster, its own being taken without it."""
        direction = jnp.where(jnp.arange(len(sums)) == label, -1, 1).astype(sums.dtype)
        moved = jnp.maximum(sums + direction[:, None, None] * self.rows[item][None], 0)
        gains = direction * self._total(lambda new, old: _xlogx(new) - _xlogx(old), moved, sums)
        return jnp.where(self.open, gains, -jnp.inf)

    def rough_gains(self, labels: Int[Array, " X"], sums: Float[Array, "T Y Z"]) -> Float[Array, "T X"]:
        """All gains from two matrix products, taking each term as linear and exact at its typical entry."""
        joining = staying = jnp.zeros_like(sums)
        for (sign, axes), weight, typical in zip(self.terms, self.weights, self.typical, strict=True):
            join, stay, _ = _chords(sums.sum(axes, keepdims=True), typical)
            joining, staying = joining + sign * weight * join, staying + sign * weight * stay
        return self._choose(labels, self._apply(joining), self._apply(staying))

    def regret_bounds(self, labels: Int[Array, " X"], sums: Float[Array, "T Y Z"]) -> Float[Array, " X"]:
        """For each item, at least what its best move would gain.

        The gain of joining is convex in each entry and that of staying concave, so chords bound the positive
        terms and tangents the negative ones.
        """
        slopes, offsets = jnp.zeros((2, *sums.shape), sums.dtype), jnp.zeros((2, len(sums)), sums.dtype)
        for (sign, axes), weight, typical in zip(self.terms, self.weights, self.typical, strict=True):
            margin = sums.sum(axes, keepdims=True)
            if sign > 0:
                largest = floored(self.rows.sum(axes, keepdims=True).max(0, keepdims=True))
                slopes += weight * jnp.stack(_chords(margin, largest)[:2])
            else:
                join, stay, part = _chords(margin, typical)
                tangents = 1 + jnp.log(floored(jnp.stack([margin + typical, jnp.maximum(margin - part, 0)])))
                slopes -= tangents
                intercepts = jnp.stack([typical * (join - tangents[0]), part * (stay - tangents[1])])
                offsets -= intercepts.sum((2, 3))
        gains = self._choose(labels, *(jax.vmap(self._apply)(slopes) + offsets[..., None]))
        own = self.members(labels) > 0
        return jnp.where(own, -jnp.inf, gains).max(0) - jnp.where(own, gains, 0).sum(0)

    def _apply(self, slopes: Float[Array, "T Y Z"]) -> Float[Array, "T X"]:
        return matmul(slopes.reshape(len(slopes), -1), self.rows.reshape(len(self.rows), -1).T)

    def _choose(self, labels: Array, joining: Array, staying: Array) -> Array:
        return jnp.where(self.open[:, None], jnp.where(self.members(labels) > 0, staying, joining), -jnp.inf)

    def _total(self, function: Callable[..., Array], *tables: Array, signed: bool = True) -> Array:
        total = jnp.zeros(len(self.open), self.rows.dtype)
        for (sign, axes), weight in zip(self.terms, self.weights, strict=True):
            values = function(*(table.sum(axes, keepdims=True) for table in tables))
            total += (sign if signed else 1) * weight * values.sum((1, 2))
        return total


def _chords(sums: Array, step: Array) -> tuple[Array, Array, Array]:
    """The slopes of `x log x` over a step up and over as much of one down as fits, and that much."""
    present, part = _xlogx(sums), jnp.minimum(step, floored(sums))
    up, down = _xlogx(sums + step) - present, present - _xlogx(jnp.maximum(sums - part, 0))
    return up / step, down / part, part
