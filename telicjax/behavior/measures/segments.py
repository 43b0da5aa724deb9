"""Sums by group in a fixed order, where a GPU's scatter-add would round differently on every run."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def segment_sums(
    values: Float[Array, "N ..."], segments: Int[Array, " N"], count: int
) -> Float[Array, "count ..."]:
    """The sum of the rows of each segment from 0 to `count - 1`, added pairwise after a sort."""
    places = jnp.arange(len(segments), dtype=jnp.int32)
    segments, order = jax.lax.sort_key_val(segments.astype(jnp.int32), places)
    sizes = jnp.zeros(count, jnp.int32).at[segments].add(1, indices_are_sorted=True)
    ends, spread = jnp.cumsum(sizes), (slice(None), *[None] * (values.ndim - 1))
    rank = (places - (ends - sizes)[segments])[spread]

    def double(power: Array, sums: Array) -> Array:
        reach = jnp.int32(1) << power.astype(jnp.int32)
        return sums + jnp.where(rank >= reach, jnp.roll(sums, reach, 0), 0)

    sums = jax.lax.fori_loop(0, (len(segments) - 1).bit_length(), double, values[order])
    return jnp.where(sizes[spread] > 0, sums[ends - 1], 0)
