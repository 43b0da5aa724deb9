"""One update of the actor-critic toward a telic state, and all that it carries to the next."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.training import Optimizer
from telicjax.policies.acting import acting_in
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.rollouts import World
from telicjax.telic.learning.actor_critic.collection import Lane, Reader, Segment, View, begin, collect
from telicjax.telic.learning.actor_critic.critic import Critic, assign_credit
from telicjax.telic.learning.actor_critic.multipliers import Estimate, dual_step, inside, shortfall
from telicjax.telic.learning.actor_critic.readers import Guided
from telicjax.telic.learning.actor_critic.scaling import Adam, Moments, Standard, first_layer, split
from telicjax.telic.learning.actor_critic.updates import fit_critic, fit_policy
from telicjax.telic.state import TelicState
from telicjax.worlds.environment import Environment

SEGMENT = 32
WIDTH = 64
_ROWS = 256
_COUNTS = 4093


class Tuning(NamedTuple):
    rate: ArrayLike = 5e-3
    critic_rate: ArrayLike = 1.5e-2
    settle: ArrayLike = 100.0
    epochs: ArrayLike = 4
    critic_epochs: ArrayLike = 4
    strength: ArrayLike = 0.7
    clip: ArrayLike = 3.0
    trace: ArrayLike = 0.9
    sight: ArrayLike = 30.0
    growth: ArrayLike = 0.5
    range: ArrayLike = 0.2
    momentum: ArrayLike = 0.9
    values: ArrayLike = 1.0
    time: ArrayLike = 1.0
    patience: ArrayLike = 200.0
    novelty: ArrayLike = 0.01
    eta: ArrayLike = 0.1
    kappa: ArrayLike = 0.5
    window: ArrayLike = 16.0
    floor: ArrayLike = 0.01
    power: ArrayLike = 2.0
    power2: ArrayLike = 1.0
    fresh: ArrayLike = 1.0
    anchor: ArrayLike = 0.005
    lead: ArrayLike = 3.0
    reverse: ArrayLike = 1.0
    fade: ArrayLike = 0.5


class Learner(NamedTuple):
    """All that changes in training.

    Attributes:
        updates: how many there have been.
        memories: those of the policy's optimizer and of the critic's.
        moments: of the critic's inputs, which begin with the observation.
        visits: how often each combination of indices has been observed, by its hash.
        covariance: of recent advantages, whose heads are the features, the guide and perhaps the divergence.
        multipliers: the last tilt's.
        gain: the share of a full step that is taken. It falls whenever the tilt turns back.
    """

    updates: Int[Array, ""]
    parameters: PyTree
    critic: Critic
    memories: tuple[PyTree, PyTree]
    lanes: Lane
    moments: Moments
    visits: Float[Array, " C"]
    estimate: Estimate
    covariance: Float[Array, "H H"]
    multipliers: Float[Array, " K"]
    gain: Float[Array, ""]


class Problem(NamedTuple):
    """All that does not. `build` makes a policy of parameters, of which `first` are the starting policy's."""

    first: PyTree
    build: Callable[[PyTree], AbstractPolicy]
    env: World
    reader: Reader
    horizon: int
    state: TelicState
    size: int
    nearest: bool
    optimizer: Optimizer | None
    tuning: Tuning

    def policy(self, parameters: PyTree) -> PyTree:
        """The parameters with the infinite logits that were kept from the optimizer."""
        return jax.tree.map(lambda old, new: jnp.where(jnp.isinf(old), old, new), self.first, parameters)

    def actor(self, parameters: PyTree) -> AbstractPolicy:
        """The policy, ready to act."""
        return acting_in(self.build(self.policy(parameters)), self.env, self.size * SEGMENT // 4)

    def actors(self, parameters: PyTree) -> list[AbstractPolicy]:
        """It, and the starting policy if it is to stay near that."""
        return [self.actor(p) for p in (parameters, self.first)]


def start(problem: Problem, key: PRNGKeyArray) -> Learner:
    """A learner that has seen nothing."""
    lane_key, critic_key = jax.random.split(key)
    parameters = jax.tree.map(finite, problem.first)
    lanes = begin(problem.actors(parameters), problem.env, problem.reader, problem.size, lane_key)
    one = jax.tree.map(lambda leaf: leaf[0], lanes)
    view = View(one.observation, one.memories[0], one.time, problem.reader.read(one.record))
    (numbers, indices), features = _inputs(view), len(view.reading.values)
    if features != len(problem.state.lower):
        raise ValueError(f"state bounds {len(problem.state.lower)} features, but there are {features}")
    heads, dtype = features + 1 + problem.nearest, numbers.dtype
    rows = [_ROWS] * len(indices)
    if isinstance(problem.env, Environment):
        rows[0] = problem.env.n_states
    critic = Critic([len(numbers), *rows], heads, WIDTH, critic_key, dtype)
    memories = (problem.optimizer or Adam(0)).init(parameters), Adam(0).init(critic.layers)
    seen = (
        Moments.none(len(numbers), dtype),
        jnp.zeros(_COUNTS if indices else 0, dtype),
        Estimate.none(features, dtype),
    )
    tilt = jnp.zeros((heads, heads), dtype), jnp.zeros(features, dtype), jnp.ones((), dtype)
    return Learner(jnp.int32(0), parameters, critic, memories, lanes, *seen, *tilt)


def update(
    problem: Problem, learner: Learner, left: ArrayLike, key: PRNGKeyArray
) -> tuple[Learner, Bool[Array, ""]]:
    """The learner after one more segment, and whether that was valid. `left` is the share of the run to come."""
    tuning, features, dtype = problem.tuning, len(problem.state.lower), learner.gain.dtype
    age = learner.updates.astype(dtype)
    actors = problem.actors(learner.parameters)
    lanes, segment = collect(
        actors, problem.env, problem.reader, learner.lanes, problem.horizon, SEGMENT, key
    )
    # Averages reach further back, and steps get smaller, as the run gets longer.
    share, slowing = 1 / (1 + age / tuning.window), jax.lax.rsqrt(1 + age / tuning.settle)
    ends = jax.tree.map(_flat, (segment.readings.values, segment.views.time[:-1] + 1, segment.ended))
    estimate = learner.estimate.including(*ends, 1 - jnp.maximum(share, 0.25 * problem.nearest))
    current = choose(estimate.weight > 0, estimate, _foreseen(segment, estimate, problem.horizon))

    numbers, indices = jax.vmap(jax.vmap(_inputs))(segment.views)
    moments = learner.moments.including(_flat(numbers[1:]))
    scale = moments.scale(tuning.range)
    numbers = (numbers - moments.mean[None, None]) / scale[None, None]
    sizes = [len(weights) for weights in learner.critic.layers[0].weights[1:]]
    sight = tuning.sight + tuning.growth * age
    damp = jnp.ones(numbers.shape[-1], dtype).at[-1 - features :].set(jnp.minimum(sight / problem.horizon, 1) ** 2)
    inputs = numbers * damp[None, None], [index % size for index, size in zip(indices, sizes, strict=True)]

    margin = jnp.sqrt(current.variance) * (
        0.05 + 2 * jax.lax.rsqrt(jnp.maximum(current.weight, problem.size))
    )
    bounds = inside(problem.state, 0 * margin if problem.nearest else margin)
    lost = jnp.maximum(1 - current.gaining / tuning.fade, 0) * jnp.maximum(1 - current.gains / tuning.patience, 0)
    needs = jnp.where(current.mean < bounds[0], lost[0], jnp.where(current.mean > bounds[1], -lost[1], 0))
    visits, guide = _guide(problem, segment, numbers, learner.visits, needs)
    rewards = [segment.readings.values - segment.views.reading.values[:-1], guide[..., None]]
    if problem.nearest:
        rewards.append(
            jax.vmap(jax.vmap(lambda ours, theirs: ours.divergence(theirs)))(*segment.choices)[..., None]
        )
    rewards = jnp.concatenate(rewards, -1).astype(dtype)

    # A short sight learns quickly at first, and a sight that outgrows the horizon leaves no bias.
    discount = 1 - jnp.maximum(1 / sight - 1 / (2 * problem.horizon), 0)
    credit = assign_credit(
        jax.vmap(jax.vmap(learner.critic))(inputs), rewards, segment.ended, discount, tuning.trace
    )
    critic = learner.critic.rescaled(_flat(credit.targets), share)
    before = jax.tree.map(lambda leaf: leaf[:-1], inputs)
    optimizer = Adam(tuning.critic_rate * slowing, momentum=tuning.momentum)
    critic, critic_memory = fit_critic(
        critic, learner.memories[1], optimizer, before, credit.targets, tuning.critic_epochs
    )
    again = assign_credit(jax.vmap(jax.vmap(critic))(inputs), rewards, segment.ended, discount, tuning.trace)
    advantages = jnp.where(tuning.fresh > 0, again.advantages, credit.advantages)
    advantages = _flat(advantages - advantages.mean((0, 1), keepdims=True))
    covariance = learner.covariance + share * (
        matmul(advantages.T, advantages) / len(advantages) - learner.covariance
    )

    own, movable = covariance[:features, :features], current.varied
    gain, zero = learner.gain, jnp.zeros(1, dtype)
    if problem.nearest:
        held = learner.multipliers
        gain = jnp.clip(2 * rewards[..., -1].mean() / _spread(own, held) ** 2, tuning.floor, 1)
        gain = jnp.where(held.any(), gain, 1)
        move = tuning.kappa * dual_step(own * current.length * gain, held, current.mean, bounds, movable)
        weights = jnp.concatenate([held + move, zero, zero - 1])
        pull = jnp.minimum(tuning.eta * left**tuning.power, tuning.strength / _spread(covariance, weights))
        multipliers = held + pull * move
        weights, anchors, slowing = pull * weights, (1 - pull, pull), slowing * left**tuning.power2
    else:
        multipliers = dual_step(own, 0 * current.mean, current.mean, bounds, movable)
        turn = matmul(multipliers, matmul(own, learner.multipliers))
        gain = jnp.where(segment.ended.any(), jnp.clip(gain * jnp.where(turn < 0, 0.5, 1.1), 1e-3, 1), gain)
        weights = jnp.concatenate([multipliers, zero])
        weights *= jnp.minimum(gain, tuning.strength / _spread(covariance, weights))
        pull = tuning.anchor * slowing * _spread(covariance, weights)
        anchors = 1 - pull, pull
    guiding = safe_divide(tuning.lead * jnp.abs(needs).max(), jnp.sqrt(covariance[features, features]))
    weights = weights.at[features].set(guiding)

    standard = Standard.of(jax.tree.map(lambda leaf: leaf[0], lanes.observation), moments.mean, scale)
    parameters = learner.parameters
    if (layer := first_layer(parameters)) is not None and not problem.nearest:
        # The weights of a new network are drawn for inputs of unit size.
        parameters = choose((age == 0) & ~layer.bias.any(), standard.folded(parameters), parameters)
    optimizer = problem.optimizer or Adam(tuning.rate * slowing, standard, tuning.momentum)
    tilt, epochs = matmul(advantages, weights).reshape(segment.ended.shape), tuning.epochs * weights.any()
    parameters, memory = fit_policy(
        problem.actor, parameters, learner.memories[0], optimizer, segment, tilt, anchors, epochs, (tuning.clip, tuning.reverse)
    )
    valid = jnp.isfinite(covariance.sum() + segment.log_probs.sum())
    changed = parameters, critic, (memory, critic_memory), lanes, moments, visits, estimate, covariance
    return optax.tree.cast_like(Learner(learner.updates + 1, *changed, multipliers, gain), learner), valid


def _flat(steps: Array) -> Array:
    return steps.reshape(math.prod(steps.shape[:2]), *steps.shape[2:])


def _spread(covariance: Array, weights: Array) -> Array:
    return jnp.sqrt(jnp.maximum(matmul(weights, matmul(covariance, weights)), 0))


def _inputs(view: View) -> tuple[Array, list[Array]]:
    """What the critic sees: numbers, and indices. Both begin with the observation's."""
    dtype = view.reading.values.dtype
    (seen, indices), recalled = split(view.observation, dtype), split(view.memory, dtype)[0]
    numbers = jnp.concatenate([seen, recalled, view.reading.values, view.time[None].astype(dtype)])
    return numbers, [*indices, *view.reading.contexts]


def _foreseen(segment: Segment, estimate: Estimate, horizon: int) -> Estimate:
    """A stand-in until an episode has ended, which takes each to go on as it has begun."""
    time = segment.views.time[-1]
    values = (
        segment.views.reading.values[-1]
        * (horizon / jnp.maximum(time, 1)).astype(estimate.mean.dtype)[:, None]
    )
    return estimate.including(values, jnp.full_like(time, horizon), time >= 0, 0)


def _guide(
    problem: Problem, segment: Segment, numbers: Array, visits: Array, needs: Array
) -> tuple[Array, Array]:
    """The new counts of visits, and a reward to follow while features are the same in every episode."""
    views, after = segment.views, segment.readings.progress
    if isinstance(problem.reader, Guided):
        return visits, (after - views.reading.progress[:-1])[..., 0]
    seen, indices = jax.vmap(jax.vmap(lambda x: split(x, numbers.dtype)))(views.observation)
    novelty = jnp.log1p(numbers[1:, :, : seen.shape[-1]] ** 2).sum(-1)
    if len(visits):
        slots = sum(
            index[1:].astype(jnp.int32) * 613**i
            for i, index in enumerate([*indices, *views.reading.contexts[1:]][:3])
        ) % len(visits)
        visits = visits.at[slots].add(1)
        novelty += jax.lax.rsqrt(visits[slots])
    novelty = jnp.where(segment.ended, 0, safe_divide(novelty - novelty.mean(), novelty.std()))
    if after is None:
        return visits, novelty
    return visits, matmul(
        after - views.reading.progress[:-1], jnp.sign(needs)
    ) + problem.tuning.novelty * novelty
