"""The aim of `learn_from_rollouts`: to bring the features' means within the bounds of a telic state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.policies.base import AbstractPolicy
from telicjax.telic.learning.actor_critic import guide
from telicjax.telic.learning.actor_critic.collection import Segment, View
from telicjax.telic.learning.actor_critic.estimate import Estimate
from telicjax.telic.learning.actor_critic.learner import (
    SEGMENT,
    Batch,
    Direction,
    Pace,
    Problem,
    Recipe,
    flat,
)
from telicjax.telic.learning.actor_critic.scaling import is_index
from telicjax.telic.learning.actor_critic.steering import Steering, aim, toward, toward_nearest
from telicjax.telic.state import TelicState

_POLICY_RATE, _CRITIC_RATE, _EPOCHS = 5e-3, 1.5e-2, 4
# Noise in the advantages adds divergence, so the nearest policy takes a shorter trace.
_TRACE, _NEAREST_TRACE = 0.9, 0.6


class Pursuit(NamedTuple):
    """The guide's counts, where the means stand, and what the multipliers are found from."""

    visits: Float[Array, " slots"]
    estimate: Estimate
    steering: Steering


class Bounds(NamedTuple):
    """A step's rewards are the features', the guide's and, for the `nearest` policy, the divergence."""

    state: TelicState
    nearest: bool

    @property
    def recipe(self) -> Recipe:
        return Recipe(_NEAREST_TRACE if self.nearest else _TRACE, _EPOCHS, fresh=not self.nearest)

    def pace(self, updates: Array, left: Array, horizon: int) -> Pace:
        """As a run gets longer, its averages reach further back, its steps shrink and it looks further ahead.

        A short sight learns quickly at first, and one that has outgrown the horizon leaves no bias.
        """
        sight, slowing = 30 + updates / 2, jax.lax.rsqrt(1 + updates / 100)
        discount, history = (
            1 - jnp.maximum(1 / sight - 0.5 / horizon, 0),
            jnp.minimum(sight / horizon, 1) ** 2,
        )
        return Pace(1 / (1 + updates / 16), slowing, _CRITIC_RATE * slowing, discount, history, left)

    def others(self, problem: Problem, course: Pursuit | None) -> tuple[AbstractPolicy]:
        return (problem.actor(problem.first),)

    def start(self, view: View, dtype: jnp.dtype) -> tuple[Pursuit, int]:
        features, bounds = len(view.reading.values), len(self.state.lower)
        if features != bounds:
            raise ValueError(f"state has bounds for {bounds} features, but there are {features}")
        counted = view.reading.contexts or any(map(is_index, jax.tree.leaves(view.observation)))
        visits, heads = jnp.zeros(guide.SLOTS if counted else 0, dtype), features + 1 + self.nearest
        return Pursuit(visits, Estimate.none(features, dtype), Steering.none(features, heads, dtype)), heads

    def rewards(self, problem: Problem, course: Pursuit, batch: Batch) -> tuple[Pursuit, Array]:
        segment = batch.segment
        ends = jax.tree.map(flat, (segment.readings.values, segment.views.time[:-1] + 1, segment.ended))
        # The nearest policy's multipliers sum their errors, and would swing about an estimate that lags.
        estimate = course.estimate.including(
            *ends, keep=1 - jnp.maximum(batch.pace.share, 0.25 * self.nearest)
        )
        needs = guide.needs(*self._standing(problem, estimate, segment))
        guidance, visits = guide.rewards(problem.reader, segment, batch.numbers, course.visits, needs)
        rewards = [segment.readings.values - segment.views.reading.values[:-1], guidance[..., None]]
        if self.nearest:
            divergence = jax.vmap(jax.vmap(lambda ours, first: ours.divergence(first)))(*segment.choices)
            rewards.append(divergence[..., None])
        return course._replace(visits=visits, estimate=estimate), jnp.concatenate(rewards, -1)

    def steer(
        self, problem: Problem, course: Pursuit, batch: Batch, rewards: Array, advantages: Array
    ) -> tuple[Pursuit, Direction]:
        segment, pace = batch.segment, batch.pace
        estimate, bounds = self._standing(problem, course.estimate, segment)
        steering, rate = course.steering.including(advantages, pace.share), _POLICY_RATE * pace.slowing
        if self.nearest:
            step = toward_nearest(steering, estimate, bounds, rewards[..., -1].mean(), pace.left)
            rate *= pace.left
        else:
            step = toward(steering, estimate, bounds, segment.ended.any(), pace.slowing)
        needs = guide.needs(estimate, bounds)
        head = len(needs)
        guiding = safe_divide(guide.STRENGTH * jnp.abs(needs).max(), jnp.sqrt(steering.recent[head, head]))
        tilt = matmul(advantages, step.weights.at[head].set(guiding)).reshape(segment.ended.shape)
        direction = Direction(tilt, segment.choices[1], step.pull, rate, jnp.isfinite(steering.recent.sum()))
        return course._replace(steering=step.steering), direction

    def _standing(
        self, problem: Problem, estimate: Estimate, segment: Segment
    ) -> tuple[Estimate, tuple[Array, Array]]:
        """Where the means are taken to be, and the bounds to aim at."""
        estimate, state = (
            choose(estimate.weight > 0, estimate, _foreseen(segment, estimate, problem)),
            self.state,
        )
        return estimate, (state.lower, state.upper) if self.nearest else aim(state, estimate, problem.size)


def _foreseen(segment: Segment, estimate: Estimate, problem: Problem) -> Estimate:
    """A stand-in until an episode has ended, which takes each to go on as it has begun."""
    time, values, horizon = segment.views.time[-1], segment.views.reading.values[-1], problem.horizon
    return estimate.including(values * (horizon / SEGMENT), jnp.full_like(time, horizon), time >= 0, 0)
