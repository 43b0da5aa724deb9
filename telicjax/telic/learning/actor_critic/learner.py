"""One update of the actor-critic toward a telic state, and all that it carries to the next."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.training import Optimizer
from telicjax.policies.acting import acting_in
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.rollouts import World
from telicjax.telic.learning.actor_critic import guide
from telicjax.telic.learning.actor_critic.collection import Lane, Reader, Segment, View, begin, collect
from telicjax.telic.learning.actor_critic.critic import Critic, assign_credit
from telicjax.telic.learning.actor_critic.estimate import Estimate
from telicjax.telic.learning.actor_critic.scaling import Adam, Moments, Standard, first_layer, split
from telicjax.telic.learning.actor_critic.steering import Steering, aim, toward, toward_nearest
from telicjax.telic.learning.actor_critic.updates import EPOCHS, MINIBATCHES, fit_critic, fit_policy
from telicjax.telic.state import TelicState
from telicjax.worlds.environment import Environment

ENVIRONMENTS, SEGMENT = 16, 32
"""How many run side by side by default, and the steps that each takes in an update."""

_POLICY_RATE, _CRITIC_RATE = 5e-3, 1.5e-2
# The critic's width, and its rows for an index of unknown range, which wraps around.
_WIDTH, _ROWS = 64, 256
# The decay of generalized advantages. Noise in them adds divergence, so the nearest policy takes less.
_TRACE, _NEAREST_TRACE = 0.9, 0.6


class Learner(NamedTuple):
    """All that changes in training.

    Attributes:
        updates: how many there have been.
        critic: whose values are the features, the guide and, for the nearest policy, the divergence.
        memories: those of the policy's optimizer and of the critic's.
        moments: those of the critic's inputs, which begin with the observation.
        visits: the guide's counts.
    """

    updates: Int[Array, ""]
    parameters: PyTree
    critic: Critic
    memories: tuple[PyTree, PyTree]
    lanes: Lane
    moments: Moments
    visits: Float[Array, " slots"]
    estimate: Estimate
    steering: Steering

    @property
    def dtype(self) -> jnp.dtype:
        """The precision of its numbers."""
        return self.visits.dtype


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

    def policy(self, parameters: PyTree) -> PyTree:
        """The parameters with the infinite logits that were kept from the optimizer."""
        return jax.tree.map(lambda old, new: jnp.where(jnp.isinf(old), old, new), self.first, parameters)

    def actor(self, parameters: PyTree) -> AbstractPolicy:
        """The policy, ready to act."""
        return acting_in(self.build(self.policy(parameters)), self.env, self.size * SEGMENT // MINIBATCHES)


class _Pace(NamedTuple):
    """As a run gets longer, its averages reach further back, its steps shrink and it looks further ahead.

    A short sight learns quickly at first, and one that has outgrown the horizon leaves no bias.

    Attributes:
        share: the weight of one update in an average.
        slowing: the factor on learning rates.
        history: the scale on the time and the features so far among the critic's inputs. Early on they would
            stand in for the state, since episodes run in step, and so hide what the actions did.
    """

    share: Array
    slowing: Array
    discount: Array
    history: Array

    @classmethod
    def at(cls, updates: Array, horizon: int) -> "_Pace":
        sight = 30 + updates / 2
        discount, history = (
            1 - jnp.maximum(1 / sight - 0.5 / horizon, 0),
            jnp.minimum(sight / horizon, 1) ** 2,
        )
        return cls(1 / (1 + updates / 16), jax.lax.rsqrt(1 + updates / 100), discount, history)


def start(problem: Problem, key: PRNGKeyArray) -> Learner:
    """A learner that has seen nothing."""
    lane_key, critic_key = jax.random.split(key)
    parameters = jax.tree.map(finite, problem.first)
    lanes = begin([problem.actor(parameters)] * 2, problem.env, problem.reader, problem.size, lane_key)
    one = jax.tree.map(lambda leaf: leaf[0], lanes)
    view = View(one.observation, one.memories[0], one.time, problem.reader.read(one.record))
    (numbers, indices), features = _inputs(view), len(view.reading.values)
    if features != len(problem.state.lower):
        raise ValueError(
            f"state has bounds for {len(problem.state.lower)} features, but there are {features}"
        )
    heads, dtype, rows = features + 1 + problem.nearest, numbers.dtype, [_ROWS] * len(indices)
    if isinstance(problem.env, Environment):
        rows[0] = problem.env.n_states
    critic = Critic([len(numbers), *rows], heads, _WIDTH, critic_key, dtype)
    memories = (problem.optimizer or Adam(0)).init(parameters), Adam(0).init(critic.layers)
    seen = Moments.none(len(numbers), dtype), jnp.zeros(guide.SLOTS if indices else 0, dtype)
    found = Estimate.none(features, dtype), Steering.none(features, heads, dtype)
    return Learner(jnp.int32(0), parameters, critic, memories, lanes, *seen, *found)


def update(
    problem: Problem, learner: Learner, left: ArrayLike, key: PRNGKeyArray
) -> tuple[Learner, Bool[Array, ""]]:
    """The learner after one more segment, and whether that was valid. A share of the run is `left`."""
    old, state, pace = (
        learner,
        problem.state,
        _Pace.at(learner.updates.astype(learner.dtype), problem.horizon),
    )
    actors = problem.actor(learner.parameters), problem.actor(problem.first)
    lanes, segment = collect(
        actors, problem.env, problem.reader, learner.lanes, problem.horizon, SEGMENT, key
    )
    numbers, indices = jax.vmap(jax.vmap(_inputs))(segment.views)
    ends = jax.tree.map(_flat, (segment.readings.values, segment.views.time[:-1] + 1, segment.ended))
    # The nearest policy's multipliers sum their errors, and would swing about an estimate that lags.
    estimate = learner.estimate.including(*ends, keep=1 - jnp.maximum(pace.share, 0.25 * problem.nearest))
    moments = learner.moments.including(_flat(numbers[1:]))
    learner = learner._replace(updates=learner.updates + 1, lanes=lanes, moments=moments, estimate=estimate)

    estimate = choose(estimate.weight > 0, estimate, _foreseen(segment, estimate, problem.horizon))
    bounds = (state.lower, state.upper) if problem.nearest else aim(state, estimate, problem.size)
    numbers = (numbers - moments.mean[None, None]) / moments.scale[None, None]
    needs = guide.needs(estimate, bounds)
    guidance, visits = guide.rewards(problem.reader, segment, numbers, learner.visits, needs)
    rewards = [segment.readings.values - segment.views.reading.values[:-1], guidance[..., None]]
    if problem.nearest:
        rewards.append(
            jax.vmap(jax.vmap(lambda ours, first: ours.divergence(first)))(*segment.choices)[..., None]
        )
    learner, advantages = _criticize(problem, learner, segment, (numbers, indices), rewards, pace)

    steering, rate = learner.steering.including(advantages, pace.share), _POLICY_RATE * pace.slowing
    if problem.nearest:
        step, rate = toward_nearest(steering, estimate, bounds, rewards[-1].mean(), left), rate * left
    else:
        step = toward(steering, estimate, bounds, segment.ended.any(), pace.slowing)
    head = len(needs)
    guiding = safe_divide(guide.STRENGTH * jnp.abs(needs).max(), jnp.sqrt(steering.recent[head, head]))
    tilt = matmul(advantages, step.weights.at[head].set(guiding)).reshape(segment.ended.shape)
    learner = _improve(
        problem, learner._replace(visits=visits, steering=step.steering), segment, tilt, step.pull, rate
    )
    return cast_like(learner, old), jnp.isfinite(steering.recent.sum() + segment.log_probs.sum())


def _criticize(
    problem: Problem, learner: Learner, segment: Segment, inputs: tuple, rewards: list[Array], pace: _Pace
) -> tuple[Learner, Array]:
    """The learner with its critic fitted to the segment, and the advantages that the critic then gives."""
    (numbers, indices), critic = inputs, learner.critic
    numbers = numbers.at[..., -1 - len(problem.state.lower) :].multiply(pace.history)
    rows = critic.layers[0].weights[1:]
    inputs = (
        numbers,
        [index.astype(jnp.int32) % len(table) for index, table in zip(indices, rows, strict=True)],
    )
    paid, trace = (
        jnp.concatenate(rewards, -1).astype(learner.dtype),
        _NEAREST_TRACE if problem.nearest else _TRACE,
    )

    def credit(critic: Critic) -> tuple[Array, Array]:
        return assign_credit(jax.vmap(jax.vmap(critic))(inputs), paid, segment.ended, pace.discount, trace)

    targets, before = credit(critic)[1], jax.tree.map(lambda leaf: leaf[:-1], inputs)
    critic, optimizer = critic.rescaled(_flat(targets), pace.share), Adam(_CRITIC_RATE * pace.slowing)
    critic, memory = fit_critic(critic, learner.memories[1], optimizer, before, targets)
    advantages = _flat(credit(critic)[0])
    return learner._replace(
        critic=critic, memories=(learner.memories[0], memory)
    ), advantages - advantages.mean(0)[None]


def _improve(
    problem: Problem, learner: Learner, segment: Segment, tilt: Array, pull: Array, rate: Array
) -> Learner:
    observation = jax.tree.map(lambda leaf: leaf[0], learner.lanes.observation)
    standard, parameters = (
        Standard.of(observation, learner.moments.mean, learner.moments.scale),
        learner.parameters,
    )
    moves = tilt.any() | (pull > 0)
    if (layer := first_layer(parameters)) is not None and not problem.nearest:
        # A network that has never learned has no biases, and weights that were drawn for inputs of unit size.
        parameters = choose(moves & ~layer.bias.any(), standard.folded(parameters), parameters)
    optimizer, (memory, critics) = problem.optimizer or Adam(rate, standard), learner.memories
    parameters, memory = fit_policy(
        problem.actor, parameters, memory, optimizer, segment, tilt, pull, EPOCHS * moves
    )
    return learner._replace(parameters=parameters, memories=(memory, critics))


def cast_like[Tree](tree: Tree, like: Tree) -> Tree:
    """The tree in the other's types, as a loop must carry it."""
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), tree, like)


def _flat(steps: Array) -> Array:
    return steps.reshape(math.prod(steps.shape[:2]), *steps.shape[2:])


def _inputs(view: View) -> tuple[Array, list[Array]]:
    """What the critic sees: numbers, and indices. Both begin with the observation's."""
    dtype = view.reading.values.dtype
    (seen, indices), recalled = split(view.observation, dtype), split(view.memory, dtype)[0]
    numbers = jnp.concatenate([seen, recalled, view.reading.values, view.time[None].astype(dtype)])
    return numbers, [*indices, *view.reading.contexts]


def _foreseen(segment: Segment, estimate: Estimate, horizon: int) -> Estimate:
    """A stand-in until an episode has ended, which takes each to go on as it has begun."""
    time, values = segment.views.time[-1], segment.views.reading.values[-1]
    return estimate.including(values * (horizon / SEGMENT), jnp.full_like(time, horizon), time >= 0, 0)
