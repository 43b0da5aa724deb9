"""A reward to follow while episodes gain nothing in a feature: progress, or else unfamiliar observations."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import matmul
from telicjax.telic.learning.actor_critic.collection import Reader, Segment
from telicjax.telic.learning.actor_critic.estimate import Estimate
from telicjax.telic.learning.actor_critic.readers import Guided
from telicjax.telic.learning.actor_critic.scaling import split

SLOTS = 4093
"""Visits are counted by a hash of the observation's indices."""
STRENGTH = 3.0
"""The standard deviation of the guide's tilt, in nats. It may be bold, as nothing has been learned yet."""

# The guide fades out as this share of episodes comes to gain, and for good once this many have.
_ENOUGH_SHARE, _ENOUGH = 0.5, 200
# What a standard deviation of novelty is worth in stages of a temporal goal.
_NOVELTY = 0.01


def needs(estimate: Estimate, bounds: tuple[Array, Array]) -> Float[Array, " K"]:
    """How much each feature needs the guide: up to 1 if it must rise, and down to -1 if it must fall."""
    lost = jnp.maximum(1 - estimate.gaining / _ENOUGH_SHARE, 0) * jnp.maximum(1 - estimate.gains / _ENOUGH, 0)
    return jnp.where(estimate.mean < bounds[0], lost[0], jnp.where(estimate.mean > bounds[1], -lost[1], 0))


def rewards(
    reader: Reader, segment: Segment, normalized: Float[Array, "L+1 N D"], visits: Array, needs: Array
) -> tuple[Float[Array, "L N"], Array]:
    """The guide's, and the new counts of visits. `normalized` begins with the observations' numbers."""
    views, progress = segment.views, segment.readings.progress
    if isinstance(reader, Guided):
        return (progress - views.reading.progress[:-1])[..., 0], visits
    numbers, indices = jax.vmap(jax.vmap(lambda seen: split(seen, normalized.dtype)))(views.observation)
    # This is the surprise under a heavy-tailed fit to the observations so far.
    novelty = jnp.log1p(normalized[1:, :, : numbers.shape[-1]] ** 2).sum(-1)
    if indices:
        indices = [index[1:].astype(jnp.int32) for index in (*indices, *views.reading.contexts[1:])]
        slots = functools.reduce(lambda slots, index: slots * 613 + index, indices) % SLOTS
        visits = visits.at[slots].add(1)
        novelty += jax.lax.rsqrt(visits[slots])
    novelty = jnp.where(segment.ended, 0, safe_divide(novelty - novelty.mean(), novelty.std()))
    if progress is None:
        return novelty, visits
    return matmul(progress - views.reading.progress[:-1], jnp.sign(needs)) + _NOVELTY * novelty, visits
