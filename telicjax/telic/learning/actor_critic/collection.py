"""Short segments of experience, from environments that go on from one update to the next."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.numerics.loop import choose
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import AbstractCategorical, Categorical, Distribution, Normal
from telicjax.policies.rollouts import World, dynamics


class Move(NamedTuple):
    """One step of one episode, counted from 0. `before` and `after` are each a state and its observation."""

    time: Int[Array, ""]
    before: tuple[PyTree, PyTree]
    action: PyTree
    log_prob: Float[Array, ""]
    after: tuple[PyTree, PyTree]
    done: Bool[Array, ""]
    last: Bool[Array, ""]


class Reader(Protocol):
    """What follows an episode as it goes, keeping a record from which something can be read at any time."""

    def start(self, state: PyTree, observation: PyTree) -> PyTree: ...
    def step(self, record: PyTree, move: Move) -> PyTree: ...
    def read(self, record: PyTree) -> PyTree: ...


class Lane(NamedTuple):
    """An episode under way, with a memory for each policy."""

    state: PyTree
    observation: PyTree
    memories: tuple
    time: Int[Array, ""]
    record: PyTree


class View(NamedTuple):
    """What is known before an action."""

    observation: PyTree
    memory: PyTree
    time: Int[Array, ""]
    reading: PyTree


class Segment(NamedTuple):
    """`L` steps in each of `N` lanes. Where an episode has `ended`, the next view is of a new one.

    Attributes:
        views: one before each step, and one after the last.
        choices: each policy's distribution.
        readings: those after each step, of the episode that took it.
    """

    views: View
    choices: tuple[Distribution, ...]
    actions: PyTree
    log_probs: Float[Array, "L N"]
    readings: PyTree
    ended: Bool[Array, "L N"]


def begin(actors: Sequence[AbstractPolicy], env: World, reader: Reader, size: int, key: PRNGKeyArray) -> Lane:
    """`size` lanes, each at the start of an episode."""
    (reset, _, observe), noise = dynamics(env, key, (1, size))
    return jax.vmap(lambda noise: _started(actors, reader, state := reset(noise), observe(state)))(noise[0])


def collect(
    actors: Sequence[AbstractPolicy],
    env: World,
    reader: Reader,
    lanes: Lane,
    horizon: int,
    length: int,
    key: PRNGKeyArray,
) -> tuple[Lane, Segment]:
    """Advance every lane by `length` actions of the first policy. The others only say what they would do."""
    shape = (length, len(lanes.time))
    start_key, world_key, action_key = jax.random.split(key, 3)
    (reset, move, observe), world_noise = dynamics(env, world_key, shape)
    # Random numbers are far cheaper all at once, so every step has a new first state ready.
    starts = jax.vmap(jax.vmap(reset))(dynamics(env, start_key, shape)[1])
    one = jax.tree.map(lambda leaf: leaf[0], (lanes.observation, lanes.memories[0]))
    example = eqx.filter_eval_shape(lambda: _compact(actors[0](*one)))

    def step(lane: Lane, inputs: tuple) -> tuple[Lane, Segment]:
        noise, world_noise, start = inputs
        pairs = list(zip(actors, lane.memories, strict=True))
        choices = tuple(_compact(actor(lane.observation, memory)) for actor, memory in pairs)
        action = _action(choices[0], noise)
        arrival, done = move(world_noise, lane.state, action)
        arrival = jax.tree.map(lambda new, old: new.astype(old.dtype), arrival, lane.state)
        seen, log_prob, ended = (
            observe(arrival),
            choices[0].log_prob(action),
            done | (lane.time + 1 >= horizon),
        )
        taken = Move(
            lane.time, (lane.state, lane.observation), action, log_prob, (arrival, seen), done, ended
        )
        record = reader.step(lane.record, taken)
        memories = tuple(actor.update(memory, lane.observation, action, seen) for actor, memory in pairs)
        onward = Lane(arrival, seen, memories, lane.time + 1, record)
        segment = Segment(view(lane), choices, action, log_prob, reader.read(record), ended)
        return choose(ended, _started(actors, reader, start, observe(start)), onward), segment

    def view(lane: Lane) -> View:
        return View(lane.observation, lane.memories[0], lane.time, reader.read(lane.record))

    lanes, segment = jax.lax.scan(
        jax.vmap(step), lanes, (_noise(example, action_key, shape), world_noise, starts)
    )
    views = jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), segment.views, jax.vmap(view)(lanes))
    return lanes, segment._replace(views=views)


def _started(actors: Sequence[AbstractPolicy], reader: Reader, state: PyTree, observation: PyTree) -> Lane:
    memories = tuple(actor.start(observation) for actor in actors)
    return Lane(state, observation, memories, jnp.int32(0), reader.start(state, observation))


def _compact(choice: Distribution) -> Distribution:
    """A row of a table would bring the whole table along."""
    return Categorical(choice.log_probs) if isinstance(choice, AbstractCategorical) else choice


def _noise(example: Distribution, key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
    if isinstance(example, Categorical):
        return jax.random.uniform(key, shape, example.log_probs.dtype)
    if isinstance(example, Normal):
        return jax.random.normal(key, (*shape, *example.mean.shape), example.mean.dtype)
    return jax.random.split(key, shape)


def _action(choice: Distribution, noise: Array) -> PyTree:
    if isinstance(choice, Categorical):
        return choice.quantile(noise)
    return choice.mean + choice.scale * noise if isinstance(choice, Normal) else choice.sample(noise)
