"""The actor-critic's aim of trading information for reward.

A step pays `β r - (1 - α) log π/q(a|s) - α log π/q(a|g)`. The policy is tilted by that reward's advantage,
which is a step of soft policy iteration, and each default `q` is fitted to what the policy did. With the
sampled ratio in place of its mean, the KL, the best policy has no advantages but those of luck.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from telicjax.numerics.linear.dense import matmul
from telicjax.policies.acting import as_policy
from telicjax.policies.base import AbstractPolicy
from telicjax.relevance.learned.actors import SPREAD, Actor, Partly
from telicjax.telic.learning.actor_critic.collection import Move, Segment, View
from telicjax.telic.learning.actor_critic.estimate import Estimate
from telicjax.telic.learning.actor_critic.learner import Batch, Direction, Pace, Problem, Recipe, flat
from telicjax.telic.learning.actor_critic.scaling import Adam, Standard
from telicjax.telic.learning.actor_critic.updates import fit_default
from telicjax.worlds.simulated_tasks import TaskState

# What each default sees of `(goal, observation)`.
_PARTS = 1, 0
# The counts behind a bonus. Observations with one hash share a count.
_SLOTS = 65521
_RATE, _DEFAULT_RATE, _TRACE = 1e-2, 7e-3, 0.7
# The steps ahead that count at first, and the largest standard deviation of a step's tilt, in nats.
_SIGHT, _STRENGTH = 30, 0.7
# The shares of a round for which the defaults wait, and then gather speed. Defaults that follow at once
# settle on one-way circuits before the policy knows the short routes, and slow ones lag at low beta.
_HOLD, _RAMP = 0.15, 0.25


class Payment(NamedTuple):
    """What the last step paid and whether it was a decision. The critic is shown neither."""

    reward: Float[Array, ""]
    decided: Bool[Array, ""]
    values: Float[Array, " 0"]
    contexts: tuple[()] = ()


class Payments(eqx.Module):
    """The reader of a `TaskState`'s episode."""

    def start(self, state: TaskState, observation: PyTree) -> Payment:
        return Payment(jnp.zeros_like(state.reward), jnp.bool_(False), jnp.zeros(0, state.reward.dtype))

    def step(self, record: Payment, move: Move) -> Payment:
        return record._replace(reward=move.after[0].reward, decided=~move.before[0].over)

    def read(self, record: Payment) -> Payment:
        return record


class Course(NamedTuple):
    """The three sums here are the goal's information, the state's information and the return.

    Attributes:
        defaults: the parameters of `q(a|s)` and of `q(a|g)`.
        memories: those of their optimizers.
        sums: each lane's, over its episode so far.
        estimate: their means over recent episodes.
        variance: that of recent advantages.
        visits: how often each observation has been seen, by its hash, if there is a bonus.
        faults: whether the last segment had an invalid observation, choice, reward, default or bonus.
    """

    defaults: tuple[PyTree, ...]
    memories: tuple[PyTree, ...]
    sums: Float[Array, "N 3"]
    estimate: Estimate
    variance: Float[Array, ""]
    visits: Int[Array, " slots"]
    faults: Bool[Array, " 5"]


class TradeOff(NamedTuple):
    """The aim. The first of `defaults` sees the observation, and the second the goal."""

    beta: Float[Array, ""]
    alpha: Float[Array, ""]
    discount: Float[Array, ""]
    defaults: tuple[Actor, Actor]
    learns_default: bool
    bonus: Callable[[PyTree, PyTree], Array] | None
    ranges: tuple[int, ...]
    size: int

    @property
    def recipe(self) -> Recipe:
        return Recipe(_TRACE, 1, ranges=self.ranges, spread=SPREAD, patient=True)

    @property
    def prices(self) -> Float[Array, " 3"]:
        """What each of the three sums adds to the objective."""
        return jnp.stack([1 - self.alpha, self.alpha, -self.beta])

    def pace(self, updates: Array, left: Array, horizon: int) -> Pace:
        """A short sight learns quickly, and by the middle of a round the discount is the tasks' own."""
        early, slowing = jnp.maximum(2 * left - 1, 0), left * jnp.minimum((updates + 1) / 20, 1)
        discount = self.discount * (1 - early**2 / _SIGHT)
        return Pace(1 / (1 + updates / 16), slowing, _RATE * slowing, discount, 1 - early, left)

    def others(self, problem: Problem, course: Course | None) -> tuple[AbstractPolicy, ...]:
        found = [actor.parameters for actor in self.defaults] if course is None else course.defaults
        triples = zip(self.defaults, found, _PARTS, strict=True)
        return tuple(Partly(as_policy(actor.build(parameters)), part) for actor, parameters, part in triples)

    def start(self, view: View, dtype: jnp.dtype) -> tuple[Course, int]:
        sums = jnp.zeros((self.size, 3), dtype)
        visits = jnp.zeros(0 if self.bonus is None else _SLOTS, jnp.int32)
        recent = Estimate.none(3, dtype), jnp.zeros((), dtype)
        return self.restarted(Course((), (), sums, *recent, visits, jnp.zeros(5, bool))), 1

    def restarted(self, course: Course) -> Course:
        """With the defaults as they were given."""
        first = tuple(actor.parameters for actor in self.defaults)
        return course._replace(defaults=first, memories=tuple(map(Adam(0).init, first)))

    def rewards(self, problem: Problem, course: Course, batch: Batch) -> tuple[Course, Array]:
        segment, paid = batch.segment, batch.segment.readings
        usual = [_each(lambda q, a: q.log_prob(a), q, segment.actions) for q in segment.choices[1:]]
        terms = jnp.stack([*(segment.log_probs - log_prob for log_prob in usual), paid.reward], -1)
        terms = jnp.where(paid.decided[..., None], terms, 0).astype(course.sums.dtype)

        def add(sums: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.where(step[1][:, None], 0, sums + step[0]), sums + step[0]

        sums, totals = jax.lax.scan(
            add, course.sums, (terms * self._weights(segment)[..., None], segment.ended)
        )
        ends = jax.tree.map(flat, (totals, segment.views.time[:-1] + 1, segment.ended))
        estimate = course.estimate.including(*ends, keep=1 - jnp.maximum(batch.pace.share, 0.1))
        bonus, visits = self._bonus(segment, course.visits)
        checked = batch.numbers, segment.log_probs, paid.reward, terms, bonus
        faults = jnp.stack([~jnp.isfinite(x).all() for x in checked])
        course = course._replace(sums=sums, estimate=estimate, visits=visits, faults=faults)
        return course, (self.beta * bonus - matmul(terms, self.prices))[..., None]

    def steer(
        self, problem: Problem, course: Course, batch: Batch, rewards: Array, advantages: Array
    ) -> tuple[Course, Direction]:
        segment, pace = batch.segment, batch.pace
        advantages = jnp.where(segment.readings.decided, advantages.reshape(segment.ended.shape), 0)
        variance = course.variance + pace.share * (jnp.mean(advantages**2) - course.variance)
        # A weight of 1 is a whole step of policy iteration, beyond which the policy would overshoot.
        tilt = advantages * jnp.minimum(_STRENGTH * jax.lax.rsqrt(variance), 1)
        valid = ~course.faults.any() & jnp.isfinite(variance)
        rate = _RATE * pace.slowing
        direction = Direction(tilt, segment.choices[0], jnp.zeros_like(variance), rate, valid)
        fitted = [self._fitted(which, course, batch) for which in range(2)]
        defaults, memories = zip(*fitted, strict=True)
        return course._replace(defaults=defaults, memories=memories, variance=variance), direction

    def _weights(self, segment: Segment) -> Float[Array, "L N"]:
        return jnp.where(segment.readings.decided, self.discount ** segment.views.time[:-1], 0)

    def _fitted(self, which: int, course: Course, batch: Batch) -> tuple[PyTree, PyTree]:
        """A default's parameters and its optimizer's memory, once it has been fitted to the segment."""
        parameters, memory, segment = course.defaults[which], course.memories[which], batch.segment
        if which == 0 and not self.learns_default:
            return parameters, memory
        seen, goal_parts = segment.views.observation, len(jax.tree.leaves(segment.views.observation[0]))
        parts = batch.standard.parts
        standard = Standard(parts[:goal_parts] if which else parts[goal_parts:])
        seen = jax.tree.map(lambda leaf: leaf[:-1], seen[_PARTS[which]])
        rate = _DEFAULT_RATE * batch.pace.slowing * jnp.clip((1 - batch.pace.left - _HOLD) / _RAMP, 0, 1) ** 2
        steps, optimizer = (seen, segment.choices[0], self._weights(segment)), Adam(rate, standard)

        def build(parameters: PyTree) -> AbstractPolicy:
            return as_policy(self.defaults[which].build(parameters))

        return fit_default(build, standard.adopted(parameters), memory, optimizer, steps, 1)

    def _bonus(self, segment: Segment, visits: Array) -> tuple[Array, Array]:
        """The bonus at each step's next observation over the root of its visits, and the new counts."""
        if self.bonus is None:
            return jnp.zeros_like(segment.readings.reward), visits
        goals, seen = jax.tree.map(lambda leaf: leaf[1:], segment.views.observation)
        slots = _each(_hashed, seen)
        visits = visits.at[slots].add(1)
        bonus = _each(self.bonus, goals, seen).reshape(slots.shape) / jnp.sqrt(visits[slots])
        return jnp.where(segment.ended, 0, bonus), visits


def _each(function: Callable, *steps: PyTree) -> Array:
    return jax.vmap(jax.vmap(function))(*steps)


def _hashed(observation: PyTree) -> Int[Array, ""]:
    numbers = jnp.concatenate([leaf.reshape(-1).astype(jnp.float32) for leaf in jax.tree.leaves(observation)])
    words = jax.lax.bitcast_convert_type(numbers, jnp.uint32)
    # Round numbers differ only in their high bits, which a product alone would lose.
    odd = np.random.default_rng(0).integers(2**32, size=len(words), dtype=np.uint32) | 1
    return (jnp.sum((words ^ (words >> 15)) * odd, dtype=jnp.uint32) % _SLOTS).astype(jnp.int32)
