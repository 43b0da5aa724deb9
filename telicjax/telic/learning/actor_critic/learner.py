"""One update of the actor-critic toward any aim, and all that it carries to the next."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.training import Optimizer
from telicjax.policies.acting import acting_in
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Distribution
from telicjax.policies.rollouts import World
from telicjax.telic.learning.actor_critic.collection import Lane, Reader, Segment, View, begin, collect
from telicjax.telic.learning.actor_critic.critic import Critic, assign_credit
from telicjax.telic.learning.actor_critic.scaling import Adam, Moments, Standard, split
from telicjax.telic.learning.actor_critic.updates import MINIBATCHES, fit_critic, fit_policy
from telicjax.worlds.environment import Environment

ENVIRONMENTS, SEGMENT = 16, 32
"""How many run side by side by default, and the steps that each takes in an update."""

# The critic's width, and its rows for an index of unknown range, which wraps around.
_WIDTH, _ROWS = 64, 256


class Recipe(NamedTuple):
    """How an aim is learned.

    Attributes:
        trace: the decay of generalized advantages.
        epochs: the passes over each segment.
        fresh: whether a network that has never learned is first fitted to the observations' units.
        ranges: those of the observation's indices, where they are known.
        spread: that of the entries in the critic's rows for an index; by default that of any weight.
        patient: whether an episode that the horizon cuts counts as going on, so far as the critic is not yet
            shown the time. Otherwise a cut would look like an arrival that nothing explains.
    """

    trace: float
    epochs: int
    fresh: bool = True
    ranges: tuple[int, ...] = ()
    spread: float | None = None
    patient: bool = False


class Pace(NamedTuple):
    """What changes as a run goes on.

    Attributes:
        share: the weight of one update in an average.
        slowing: the factor on learning rates.
        history: the scale on the time and the features so far among the critic's inputs. Early on they would
            stand in for the state, since episodes run in step, and so hide what the actions did.
        left: the share of the run that is still to come.
    """

    share: Array
    slowing: Array
    critic_rate: Array
    discount: Array
    history: Array
    left: Array


class Batch(NamedTuple):
    """An update's segment, with the critic's numbers in standard units and those units."""

    segment: Segment
    numbers: Float[Array, "L+1 N D"]
    standard: Standard
    pace: Pace


class Direction(NamedTuple):
    """A step toward `π ∝ π_old^(1 - pull) anchor^pull exp(E[tilt | s, a])`, at a learning rate."""

    tilt: Float[Array, "L N"]
    anchor: Distribution
    pull: Float[Array, ""]
    rate: Float[Array, ""]
    valid: Bool[Array, ""]


class Aim[Course](Protocol):
    """What training is for. Its course is all that it carries from one update to the next."""

    @property
    def recipe(self) -> Recipe: ...
    def pace(self, updates: Array, left: Array, horizon: int) -> Pace: ...

    def others(self, problem: "Problem", course: Course | None) -> tuple[AbstractPolicy, ...]:
        """The policies that say at each step what they would do. At the start there is no course."""
        ...

    def start(self, view: View, dtype: jnp.dtype) -> tuple[Course, int]:
        """The first course, and how many rewards a step has."""
        ...

    def rewards(self, problem: "Problem", course: Course, batch: Batch) -> tuple[Course, Array]: ...

    def steer(
        self, problem: "Problem", course: Course, batch: Batch, rewards: Array, advantages: Array
    ) -> tuple[Course, Direction]: ...


class Learner[Course](NamedTuple):
    """All that changes in training.

    Attributes:
        updates: how many there have been.
        critic: with a value for each of the aim's rewards.
        memories: those of the policy's optimizer and of the critic's.
        moments: those of the critic's inputs, which begin with the observation.
    """

    updates: Int[Array, ""]
    parameters: PyTree
    critic: Critic
    memories: tuple[PyTree, PyTree]
    lanes: Lane
    moments: Moments
    course: Course

    @property
    def dtype(self) -> jnp.dtype:
        """The precision of its numbers."""
        return self.moments.mean.dtype


class Problem[Purpose: Aim](NamedTuple):
    """All that does not. `build` makes a policy of parameters, of which `first` are the starting policy's."""

    first: PyTree
    build: Callable[[PyTree], AbstractPolicy]
    env: World
    reader: Reader
    horizon: int
    size: int
    aim: Purpose
    optimizer: Optimizer | None

    def policy(self, parameters: PyTree) -> PyTree:
        """The parameters with the infinite logits that were kept from the optimizer."""
        return jax.tree.map(lambda old, new: jnp.where(jnp.isinf(old), old, new), self.first, parameters)

    def actor(self, parameters: PyTree) -> AbstractPolicy:
        """The policy, ready to act."""
        return acting_in(self.build(self.policy(parameters)), self.env, self.size * SEGMENT // MINIBATCHES)


def start(problem: Problem, key: PRNGKeyArray) -> Learner:
    """A learner that has seen nothing."""
    (lane_key, critic_key), recipe = jax.random.split(key), problem.aim.recipe
    parameters = jax.tree.map(finite, problem.first)
    actors = problem.actor(parameters), *problem.aim.others(problem, None)
    lanes = begin(actors, problem.env, problem.reader, problem.size, lane_key)
    one = jax.tree.map(lambda leaf: leaf[0], lanes)
    view = View(one.observation, one.memories[0], one.time, problem.reader.read(one.record))
    numbers, indices = _inputs(view)
    course, heads = problem.aim.start(view, numbers.dtype)
    ranges = (problem.env.n_states,) if isinstance(problem.env, Environment) else recipe.ranges
    rows = [*ranges, *[_ROWS] * (len(indices) - len(ranges))]
    critic = Critic([len(numbers), *rows], heads, _WIDTH, critic_key, numbers.dtype)
    if recipe.spread is not None:
        spread = critic.layers[0].with_rows([False, *[True] * len(rows)], recipe.spread)
        critic = eqx.tree_at(lambda c: c.layers[0], critic, spread)
    memories = (problem.optimizer or Adam(0)).init(parameters), Adam(0).init(critic.layers)
    moments = Moments.none(len(numbers), numbers.dtype)
    return Learner(jnp.int32(0), parameters, critic, memories, lanes, moments, course)


def update(
    problem: Problem, learner: Learner, left: ArrayLike, key: PRNGKeyArray
) -> tuple[Learner, Bool[Array, ""]]:
    """The learner after one more segment, and whether that was valid. A share of the run is `left`."""
    old, aim = learner, problem.aim
    pace = aim.pace(learner.updates.astype(learner.dtype), jnp.asarray(left), problem.horizon)
    actors = problem.actor(learner.parameters), *aim.others(problem, learner.course)
    lanes, segment = collect(
        actors, problem.env, problem.reader, learner.lanes, problem.horizon, SEGMENT, key
    )
    numbers, indices = jax.vmap(jax.vmap(_inputs))(segment.views)
    moments = learner.moments.including(flat(numbers[1:]))
    standard = Standard.of(jax.tree.map(lambda leaf: leaf[0], lanes.observation), moments.mean, moments.scale)
    batch = Batch(segment, (numbers - moments.mean[None, None]) / moments.scale[None, None], standard, pace)

    course, rewards = aim.rewards(problem, learner.course, batch)
    critic, critics, advantages = _criticize(problem, learner, batch, indices, rewards)
    course, direction = aim.steer(problem, course, batch, rewards, advantages)
    parameters, memory = _improve(problem, learner, batch, direction)
    learner = Learner(learner.updates + 1, parameters, critic, (memory, critics), lanes, moments, course)
    return cast_like(learner, old), direction.valid & jnp.isfinite(segment.log_probs.sum())


def _criticize(
    problem: Problem, learner: Learner, batch: Batch, indices: list[Array], rewards: Array
) -> tuple[Critic, PyTree, Array]:
    """The critic fitted to the segment, its optimizer's memory, and the advantages that it then gives."""
    (segment, numbers, _, pace), critic, recipe = batch, learner.critic, problem.aim.recipe
    rows = critic.layers[0].weights[1:]
    inputs = (
        numbers.at[..., -1 - segment.readings.values.shape[-1] :].multiply(pace.history),
        [index.astype(jnp.int32) % len(table) for index, table in zip(indices, rows, strict=True)],
    )

    def credit(critic: Critic) -> tuple[Array, Array]:
        values = jax.vmap(jax.vmap(critic))(inputs)
        paid = rewards.astype(values.dtype)
        if recipe.patient:
            cut = segment.views.time[:-1, :, None] + 1 >= problem.horizon
            paid = jnp.where(cut, paid + (1 - pace.history) * (values[:-1] - paid), paid)
        return assign_credit(values, paid, segment.ended, pace.discount, recipe.trace)

    targets, before = credit(critic)[1], jax.tree.map(lambda leaf: leaf[:-1], inputs)
    critic, optimizer = critic.rescaled(flat(targets), pace.share), Adam(pace.critic_rate)
    critic, memory = fit_critic(critic, learner.memories[1], optimizer, before, targets, recipe.epochs)
    advantages = flat(credit(critic)[0])
    return critic, memory, advantages - advantages.mean(0)[None]


def _improve(problem: Problem, learner: Learner, batch: Batch, direction: Direction) -> tuple[PyTree, PyTree]:
    recipe, parameters, moves = (
        problem.aim.recipe,
        learner.parameters,
        direction.tilt.any() | (direction.pull > 0),
    )
    if recipe.fresh:
        parameters = choose(moves, batch.standard.adopted(parameters), parameters)
    optimizer = problem.optimizer or Adam(direction.rate, batch.standard)
    segment = batch.segment._replace(choices=(batch.segment.choices[0], direction.anchor))
    step = segment, direction.tilt, direction.pull, recipe.epochs * moves
    return fit_policy(problem.actor, parameters, learner.memories[0], optimizer, *step)


def cast_like[Tree](tree: Tree, like: Tree) -> Tree:
    """The tree in the other's types, as a loop must carry it."""
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), tree, like)


def flat(steps: Array) -> Array:
    """The axes of time and of lanes as one."""
    return steps.reshape(math.prod(steps.shape[:2]), *steps.shape[2:])


def _inputs(view: View) -> tuple[Array, list[Array]]:
    """What the critic sees: numbers, and indices. Both begin with the observation's."""
    dtype = view.reading.values.dtype
    (seen, indices), recalled = split(view.observation, dtype), split(view.memory, dtype)[0]
    numbers = jnp.concatenate([seen, recalled, view.reading.values, view.time[None].astype(dtype)])
    return numbers, [*indices, *view.reading.contexts]
