"""Where the features' means stand, by training's own episodes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import matmul


class Estimate(NamedTuple):
    """The features of recent episodes, the older ones weighing less.

    Attributes:
        weight: how many episodes it rests on; 0 until the first has ended.
        length: their mean number of steps.
        worst: the least of each feature in any episode, and the least of its negative.
        gains: how many episodes have been better than that, for a lower bound and for an upper one.
        gaining: the share of recent ones that have.
    """

    weight: Float[Array, ""]
    mean: Float[Array, " K"]
    variance: Float[Array, " K"]
    length: Float[Array, ""]
    worst: Float[Array, "2 K"]
    gains: Float[Array, "2 K"]
    gaining: Float[Array, "2 K"]

    @classmethod
    def none(cls, features: int, dtype: jnp.dtype) -> "Estimate":
        """Before the first step."""
        zero, zeros, pairs = (jnp.zeros(shape, dtype) for shape in ((), features, (2, features)))
        return cls(zero, zeros, zeros, zero, pairs + jnp.inf, pairs, pairs)

    @property
    def varied(self) -> Bool[Array, " K"]:
        """Whether any two episodes have differed in each feature."""
        return self.worst[0] < -self.worst[1]

    def including(
        self, values: Float[Array, "N K"], lengths: Array, ended: Bool[Array, " N"], keep: ArrayLike
    ) -> "Estimate":
        """With those of these episodes that have ended, and a share of the old weight kept."""
        count = ended.sum(dtype=self.weight.dtype)
        weight = jnp.maximum(keep * self.weight, 1e-6 * (self.weight > 0)) + count
        share, weights = safe_divide(count, weight), safe_divide(ended.astype(count.dtype), count)
        # Measured from one of them, equal values have exactly their own mean.
        origin = values[jnp.argmax(ended)]
        offsets = jnp.where(ended[:, None], values - origin[None], 0)
        mean = matmul(weights, offsets)
        change, variance = origin + mean - self.mean, matmul(weights, (offsets - mean[None]) ** 2)
        signed, counted = jnp.stack([values, -values], 1), ended[:, None, None]
        worst = jnp.minimum(self.worst, jnp.where(counted, signed, jnp.inf).min(0))
        gains = jnp.sum(counted & (signed > worst[None]), 0, count.dtype)
        return Estimate(
            weight,
            self.mean + share * change,
            (1 - share) * (self.variance + share * change**2) + share * variance,
            self.length + share * (matmul(weights, lengths.astype(count.dtype)) - self.length),
            worst,
            self.gains + gains,
            self.gaining + share * (safe_divide(gains, count) - self.gaining),
        )


def shortfall(mean: Float[Array, "... K"], lower: Array, upper: Array) -> Float[Array, "... K"]:
    """How much each mean must rise, or if negative fall, to be within its bounds."""
    return jnp.clip(mean, jnp.broadcast_to(lower, mean.shape), jnp.broadcast_to(upper, mean.shape)) - mean
