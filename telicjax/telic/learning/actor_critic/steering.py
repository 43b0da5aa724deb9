"""The multipliers `λ` of one update, from the dual of the causal projection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.sqp.quadratic import Covariance, model_step
from telicjax.telic.learning.actor_critic.estimate import Estimate
from telicjax.telic.state import TelicState

# The trust region: the largest standard deviation of a step's tilt, in nats.
_STRENGTH = 0.7
# Added to the advantages' correlations, so that bounds which conflict give a compromise.
_RIDGE = 0.1
# The largest advantage ever seen is expected again within this many segments.
_RECURRENCE = 8
# A slight pull toward the starting policy, for each nat of tilt, keeps the policy exploring.
_ANCHOR = 0.005
# The share of the way to the nearest policy that an update takes at first.
_PULL = 0.1


class Steering(NamedTuple):
    """What the multipliers are found from. The `H` advantages begin with those of the `K` features.

    Attributes:
        recent: the covariance of recent advantages.
        peaks: the largest advantage of each feature so far.
        multipliers: those of the last update, or for the nearest policy those by which it is tilted so far.
        gain: the share of Newton's step that is taken. It falls whenever the tilt turns back.
    """

    recent: Float[Array, "H H"]
    peaks: Float[Array, " K"]
    multipliers: Float[Array, " K"]
    gain: Float[Array, ""]

    @classmethod
    def none(cls, features: int, heads: int, dtype: jnp.dtype) -> "Steering":
        """Before the first segment."""
        zeros = jnp.zeros(features, dtype)
        return cls(jnp.zeros((heads, heads), dtype), zeros, zeros, jnp.ones((), dtype))

    def including(self, advantages: Float[Array, "N H"], share: ArrayLike) -> "Steering":
        """With a share of the covariance taken from these."""
        recent = self.recent + share * (matmul(advantages.T, advantages) / len(advantages) - self.recent)
        peaks = jnp.abs(advantages[:, : len(self.peaks)]).max(0) / (_RECURRENCE * len(advantages)) ** 0.5
        return self._replace(recent=recent, peaks=jnp.maximum(self.peaks, peaks))

    @property
    def covariance(self) -> Float[Array, "H H"]:
        """That of recent advantages, but mindful of a rare outcome, or steps without it would be longer."""
        least = jnp.pad(self.peaks**2, (0, len(self.recent) - len(self.peaks)))
        return self.recent + jnp.diag(jnp.maximum(least - jnp.diagonal(self.recent), 0))


class Step(NamedTuple):
    """An update's weight on each advantage, and its pull toward the starting policy."""

    steering: Steering
    weights: Float[Array, " H"]
    pull: Float[Array, ""]


def aim(state: TelicState, estimate: Estimate, least: int) -> tuple[Array, Array]:
    """The bounds, moved inward by enough for a test to pass, but no further than to their middle."""
    margin = jnp.sqrt(estimate.variance) * (0.05 + 2 * jax.lax.rsqrt(jnp.maximum(estimate.weight, least)))
    margin = jnp.minimum(margin, (state.upper - state.lower) / 2)
    return state.lower + margin, jnp.maximum(state.upper - margin, state.lower + margin)


def toward(
    steering: Steering, estimate: Estimate, bounds: tuple[Array, Array], news: Bool[Array, ""], slowing: Array
) -> Step:
    """The least tilt of the present policy that meets the bounds, cut to the trust region.

    `news` says whether the estimate has changed since the last update.
    """
    features = len(estimate.mean)
    own = steering.covariance[:features, :features]
    multipliers = _newton(own, jnp.zeros_like(estimate.mean), estimate, bounds)
    turned = matmul(multipliers, matmul(own, steering.multipliers)) < 0
    gain = jnp.where(news, jnp.clip(steering.gain * jnp.where(turned, 0.5, 1.1), 1e-3, 1), steering.gain)
    weights = multipliers * jnp.minimum(gain, _STRENGTH / _spread(own, multipliers))
    pull = _ANCHOR * slowing**2 * _spread(own, weights)
    weights = jnp.pad(weights, (0, len(steering.recent) - features))
    return Step(steering._replace(multipliers=multipliers, gain=gain), weights, pull)


def toward_nearest(
    steering: Steering, estimate: Estimate, bounds: tuple[Array, Array], divergence: Array, left: ArrayLike
) -> Step:
    """A part of the way to the least tilt of the starting policy that meets the bounds.

    The last advantage is that of the divergence from it, which is now `divergence` a step. Steps shrink with
    the share of the run that is `left`, so that the noise in them averages out.
    """
    held, covariance = steering.multipliers, steering.covariance
    own = covariance[: len(held), : len(held)]
    # Much of an advantage is noise, which no tilt can use. The divergence, about `λ·Hλ / 2`, shows how much.
    useful = jnp.where(held.any(), jnp.clip(2 * divergence / _spread(own, held) ** 2, 0.01, 1), 1)
    move = _newton(own * estimate.length * useful, held, estimate, bounds) / 2
    weights = jnp.zeros_like(covariance[0]).at[: len(held)].set(held + move).at[-1].set(-1)
    pull = jnp.minimum(_PULL * left**2, _STRENGTH / _spread(covariance, weights))
    return Step(steering._replace(multipliers=held + pull * move), pull * weights, pull)


def _newton(
    curvature: Float[Array, "K K"], multipliers: Array, estimate: Estimate, bounds: tuple[Array, Array]
) -> Array:
    """Newton's step on the dual. A feature that has never varied has only the critic's errors to offer."""
    spread = jnp.sqrt(jnp.diagonal(curvature))
    movable = estimate.varied & (spread > 0)
    spread = jnp.where(movable, spread, 1)
    correlation = jnp.where(jnp.outer(movable, movable), curvature / jnp.outer(spread, spread), 0)
    model = Covariance(correlation + _RIDGE * jnp.eye(len(spread), dtype=spread.dtype))
    lower = jnp.where(movable, (bounds[0] - estimate.mean) / spread, -jnp.inf)
    upper = jnp.where(movable, (bounds[1] - estimate.mean) / spread, jnp.inf)
    held = jnp.where(movable, multipliers * spread, 0)
    return model_step(model, held, jnp.zeros_like(held), lower, upper) / spread


def _spread(covariance: Array, weights: Array) -> Array:
    return jnp.sqrt(jnp.maximum(matmul(weights, matmul(covariance, weights)), 0))
