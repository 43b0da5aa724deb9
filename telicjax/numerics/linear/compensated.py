"""Sums and products to twice the working precision, for terms that nearly cancel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Pair(NamedTuple):
    """The numbers `high + low`, where `low` is what rounding them would lose."""

    high: Array
    low: Array

    def plus(self, other: Array) -> "Pair":
        """The sum with plain numbers."""
        high, error = _two_sum(self.high, other)
        return _two_sum(high, error + self.low)


def precise_dot(table: Float[Array, "*rows K"], vector: Pair) -> Pair:
    """`table @ vector`, with no derivative."""

    def add(total: Pair, term: tuple[Array, Pair]) -> tuple[Pair, None]:
        column, (high, low) = term
        (a, b), (c, d) = _halves(column), _halves(high)
        return total.plus(a * c).plus(a * d).plus(b * c).plus(b * d + column * low), None

    zeros = jnp.zeros(table.shape[:-1], jnp.result_type(table, vector.high))
    terms = jax.lax.stop_gradient((jnp.moveaxis(table, -1, 0).astype(zeros.dtype), vector))
    return jax.lax.scan(add, Pair(zeros, zeros), terms)[0]


def _two_sum(a: Array, b: Array) -> Pair:
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def _halves(x: Array) -> tuple[Array, Array]:
    """Two parts with half the digits each, whose products are exact whether or not XLA fuses them."""
    limits = jnp.finfo(x.dtype)
    high = jax.lax.reduce_precision(x, limits.nexp, (limits.nmant - 1) // 2)
    return high, x - high
