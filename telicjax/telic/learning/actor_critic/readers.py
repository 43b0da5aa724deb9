"""Features of an episode so far. Their changes from step to step sum to the feature, and serve as rewards."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.tracing import Traced, traced
from telicjax.telic.experiences.sampled import Features
from telicjax.telic.learning.actor_critic.collection import Move, Reader
from telicjax.telic.learning.setting import Setting
from telicjax.telic.temporal.automaton import Automaton
from telicjax.worlds.rollouts import Rollouts


class Reading(NamedTuple):
    """The features so far, how near the episode has come to each, and the automaton's state and stage."""

    values: Float[Array, " K"]
    progress: Float[Array, " #K"] | None = None
    contexts: tuple[Int[Array, ""], ...] = ()


class Prefixes(eqx.Module):
    """Any function of an episode, called on the steps so far as if the horizon had ended it there.

    Only the arrays that it reads are kept. Where it is undefined on a prefix, its last value stands.
    """

    function: Callable[[Rollouts], ArrayLike]
    _shapes: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    _structure: PyTree = eqx.field(static=True)
    _used: tuple[bool, ...] = eqx.field(static=True)

    def __init__(self, function: Callable[[Rollouts], ArrayLike], episode: Rollouts) -> None:
        shapes, self._structure = jax.tree.flatten(episode)
        jaxpr = jax.make_jaxpr(lambda episode: function(episode))(episode).jaxpr
        read = {id(atom) for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for atom in atoms}
        self.function, self._used = function, tuple(id(variable) in read for variable in jaxpr.invars)
        self._shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes)

    def start(self, state: PyTree, observation: PyTree) -> PyTree:
        blank = self._episode([None] * len(self._used))
        repeated = jax.tree.map(
            lambda x, rows: jnp.broadcast_to(x, rows.shape).astype(rows.dtype),
            (state, observation),
            (blank.states, blank.observations),
        )
        kept, values = self._measured(eqx.tree_at(lambda e: (e.states, e.observations), blank, repeated))
        return kept, jnp.where(jnp.isfinite(values), values, 0)

    def step(self, record: PyTree, move: Move) -> PyTree:
        old = self._episode(record[0])

        def written(where: Array, new: PyTree, rows: PyTree) -> PyTree:
            def write(x: Array, rows: Array) -> Array:
                return jnp.where(where.reshape(-1, *[1] * x.ndim), x[None].astype(rows.dtype), rows)

            return jax.tree.map(write, new, rows)

        times = jnp.arange(len(old.mask) + 1)
        states, observations = written(times > move.time, move.after, (old.states, old.observations))
        actions = written(times[:-1] == move.time, move.action, old.actions)
        log_probs = (old.log_probs + move.log_prob).astype(old.log_probs.dtype)
        mask = times[:-1] <= move.time
        kept, values = self._measured(Rollouts(states, observations, actions, mask, move.done, log_probs))
        return kept, jnp.where(move.last | jnp.isfinite(values), values, record[1])

    def read(self, record: PyTree) -> Reading:
        return Reading(record[1])

    def _episode(self, kept: list) -> Rollouts:
        pairs = zip(kept, self._shapes, strict=True)
        return self._structure.unflatten([jnp.zeros(s.shape, s.dtype) if x is None else x for x, s in pairs])

    def _measured(self, episode: Rollouts) -> tuple[list, Array]:
        # The mask follows from the time.
        leaves = zip(jax.tree.leaves(episode), self._used, strict=True)
        kept = [x if used and x is not episode.mask else None for x, used in leaves]
        return kept, jnp.atleast_1d(self.function(episode)).astype(episode.log_probs.dtype)


class Sums(eqx.Module):
    """A function that is known to be a sum over steps, and so needs only the last one."""

    function: Callable[[Rollouts], Array]
    zeros: Float[Array, " K"]

    def start(self, state: PyTree, observation: PyTree) -> Array:
        return self.zeros

    def step(self, record: Array, move: Move) -> Array:
        states, observations = jax.tree.map(lambda *pair: jnp.stack(pair), move.before, move.after)
        step = Rollouts(states, observations, move.action[None], jnp.ones(1, bool), move.done, move.log_prob)
        return record + self.function(step).astype(record.dtype)

    def read(self, record: Array) -> Reading:
        return Reading(record)


class Stages(eqx.Module):
    """Temporal goals, whose progress is by fewest stages left and then by how long there was hope."""

    first: Traced
    later: Traced
    holds: Float[Array, "Q K"]
    remaining: Int[Array, "Q K"]
    horizon: int = eqx.field(static=True)

    def __init__(self, automaton: Automaton, observation: PyTree, horizon: int, dtype: jnp.dtype) -> None:
        self.first = traced(automaton.start, observation, name="features")
        self.later = traced(automaton.step, self.first.output, observation, name="features")
        self.holds = jnp.where(automaton.valid(), automaton.holds, jnp.nan).astype(dtype)
        self.remaining, self.horizon = automaton.remaining, horizon

    def start(self, state: PyTree, observation: PyTree) -> PyTree:
        first = self.first(observation)
        return first, self.remaining[first], jnp.zeros_like(self.holds[0])

    def step(self, record: PyTree, move: Move) -> PyTree:
        state = self.later(record[0], move.after[1])
        hopeful = self.remaining[state] < len(self.remaining)
        return state, jnp.minimum(record[1], self.remaining[state]), record[2] + hopeful

    def read(self, record: PyTree) -> Reading:
        state, fewest, hopeful = record
        return Reading(
            self.holds[state], hopeful / (2 * self.horizon) - fewest, (state, self.remaining[state].sum())
        )


class Guided(eqx.Module):
    """Features whose progress is the user's own score of an episode."""

    features: Reader
    progress: Prefixes

    def start(self, state: PyTree, observation: PyTree) -> PyTree:
        return self.features.start(state, observation), self.progress.start(state, observation)

    def step(self, record: PyTree, move: Move) -> PyTree:
        return self.features.step(record[0], move), self.progress.step(record[1], move)

    def read(self, record: PyTree) -> Reading:
        return self.features.read(record[0])._replace(progress=self.progress.read(record[1]).values)


def reader_of(setting: Setting, features: Features) -> Reader:
    """The cheapest one for features in the form that the user gave."""
    episode = setting.stage.episode(setting.actor, setting.horizon)
    dtype, shape = episode.log_probs.dtype, _shape(setting.features, episode)
    if len(shape) > 1:
        raise ValueError(f"features must give one number or a list of them per episode, not shape {shape}")
    if setting.automaton is not None:
        reader = Stages(setting.automaton, setting.stage.observation, setting.horizon, dtype)
    elif callable(features):
        reader = Prefixes(setting.features, episode)
    else:
        reader = Sums(setting.features, jnp.zeros(shape, dtype))
    if setting.progress is None:
        return reader
    if (shape := _shape(setting.progress, episode)) not in ((), (1,)):
        raise ValueError(f"progress must give one number per episode, not shape {shape}")
    return Guided(reader, Prefixes(setting.progress, episode))


def _shape(function: Callable, episode: Rollouts) -> tuple[int, ...]:
    return jax.eval_shape(lambda episode: function(episode), episode).shape
