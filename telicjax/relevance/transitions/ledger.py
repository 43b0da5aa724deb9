"""Sums by index that have the same bits in whatever order a device adds their terms.

A GPU scatters floats in an order that changes from run to run. Integers add up exactly, so terms are cut
into integer digits, and only whole sums become floats again.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from telicjax.core.arrays import gather
from telicjax.core.logspace import safe_divide

# Above any information in nats that a sample will meet. A turn's own largest term would be slow to find.
_LARGEST = 256.0


def sum_by(index: Int[Array, " N"], values: Float[Array, " N"], size: int) -> Float[Array, " size"]:
    """The sum of the values at each index, to the precision of the largest of them."""
    peaks = jnp.zeros(size, values.dtype).at[index].max(jnp.abs(values))
    return peaks * _exact_sums(index, safe_divide(values, gather(peaks, index))[:, None], size)[:, 0]


class Ledger(NamedTuple):
    """Running sums in many rows, to which adding costs only as much as the rows that it touches.

    Attributes:
        owners: room for each row to name one of the terms that go to it.
    """

    sums: Float[Array, "rows F"]
    owners: Int[Array, " rows"]

    @classmethod
    def empty(cls, rows: int, fields: int, dtype: DTypeLike) -> Self:
        """All zeros."""
        return cls(jnp.zeros((rows, fields), dtype), jnp.zeros(rows, jnp.int32))

    def add(self, rows: Int[Array, " N"], values: Float[Array, "N F"]) -> Self:
        """With each term added to its row. Terms are at most 256 in size, and are kept to 1e-7 or better."""
        size, own = len(self.sums), jnp.arange(len(rows), dtype=jnp.int32)
        # Without the barrier, XLA works the terms out again for each digit.
        values = jax.lax.optimization_barrier(jnp.clip(values / _LARGEST, -1, 1))
        if size <= 2 * len(rows):
            return self._replace(sums=self.sums + _LARGEST * _exact_sums(rows, values, size))
        # Any term may win a row, since all of that row's terms then gather at the winner.
        owners = self.owners.at[rows].set(own, mode="promise_in_bounds", wrap_negative_indices=False)
        owner = gather(owners, rows)
        sums = _LARGEST * _exact_sums(owner, values, len(rows))
        place = self.sums.at[jnp.where(owner == own, rows, size + own)]
        sums = place.add(sums, mode="drop", unique_indices=True, wrap_negative_indices=False)
        return type(self)(sums, owners)


def _exact_sums(index: Int[Array, " N"], values: Float[Array, "N F"], size: int) -> Float[Array, "size F"]:
    """For values from -1 to 1. The digits are short enough that no sum overflows."""
    bits, digits = 30 - (len(index) - 1).bit_length(), []
    for _ in range(-(-(jnp.finfo(values.dtype).nmant + 1) // bits)):
        digits.append(jnp.rint(values := values * 2.0**bits))
        values -= digits[-1]
    terms = jnp.concatenate(digits, 1).astype(jnp.int32)
    sums = jnp.zeros((size, terms.shape[1]), jnp.int32)
    sums = sums.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
    parts = jnp.split(sums.astype(values.dtype), len(digits), 1)
    return sum((part * 2.0 ** (-bits * (k + 1)) for k, part in enumerate(parts)), jnp.zeros((), values.dtype))
