"""Policy evaluation: values and expected visits for all goals, from one factorization."""

import functools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from telicjax.core.arrays import gather
from telicjax.mdp.process import Process, add_up, sum_actions
from telicjax.numerics.linear.elimination import factorize, substitute
from telicjax.numerics.linear.elimination_plan import Plan
from telicjax.numerics.linear.graph import Graph
from telicjax.numerics.linear.krylov import Operator, stabilized_biconjugate_gradients
from telicjax.numerics.linear.pattern import Pattern, plan_of

# Up to this many states, an unknown pattern is eliminated as if every state led to every other.
_DENSE_STATES = 48
_SWEEPS = 8


def _leak(dtype: jnp.dtype) -> float:
    """A chance to leave added to every step, far below rounding, so that an endless loop has a pivot."""
    return float(jnp.finfo(dtype).tiny) ** 0.6


class Links(eqx.Module):
    """The dynamics by distinct neighbour, without self-loops, which evaluation never needs."""

    neighbours: Int[Array, "N S"]
    flow: Float[Array, "N A S"]
    graph: Pattern | Graph | None

    @classmethod
    def of(cls, process: Process) -> Self:
        """Merge the outcomes that share a successor."""
        outcomes, actions, states = process.flow.shape
        graph, own = process.graph, np.arange(states)
        flow = jnp.where(process.successors == own[None, None], 0, process.flow)
        if graph is None and states > max(_DENSE_STATES, outcomes * actions):
            apart = flow[:, None] * jnp.eye(actions, dtype=flow.dtype)[None, :, :, None]
            return cls(process.successors.reshape(-1, states), apart.reshape(-1, actions, states), None)
        graph = graph or Graph(np.broadcast_to(own, (states, states)))
        ordered = jnp.where(graph.neighbours == own[:, None], states, graph.neighbours)
        slots = jax.vmap(jnp.searchsorted, (0, 2), 2)(ordered, process.successors)
        # A successor outside the pattern means that the environment was swapped after the family was built.
        flow = jnp.where((flow == 0) | (ordered[own[None, None], slots] == process.successors), flow, jnp.nan)

        # An outcome at a time, no two terms meet, so a GPU adds them in one order.
        def merge(merged: Array, outcome: tuple[Array, Array]) -> tuple[Array, None]:
            places = merged.at[outcome[0], np.arange(actions)[:, None], own[None]]
            return places.add(outcome[1], mode="clip", unique_indices=True), None

        nothing = jnp.zeros((ordered.shape[1], actions, states), flow.dtype)
        merged = jax.lax.scan(merge, nothing, (slots, flow))[0]
        return cls(jnp.asarray(graph.neighbours.T), merged, graph)


class Chain(eqx.Module):
    """The Markov chain that a policy makes of each task, ready to solve `(I - γ P) x = b`."""

    links: Links
    leaving: Float[Array, "S G"]
    moving: Float[Array, "N S G"]
    factors: Float[Array, "rows G"] | None

    def __init__(self, process: Process, links: Links, probs: Float[Array, "A S G"]) -> None:
        self.links = links
        leaving = sum_actions(process.leaving[..., None] * probs) + _leak(probs.dtype)
        moving = add_up(lambda flow, p: flow[..., None] * p[None], links.flow.swapaxes(0, 1), probs)
        self.leaving = jnp.where(process.active, leaving, 1)
        self.moving = jnp.where(process.active[None], moving, 0)
        plan = self._plan
        self.factors = plan and factorize(plan, *jax.lax.stop_gradient((self.leaving, self.moving)))

    def values(self, rewards: Float[Array, "S G"]) -> Float[Array, "S G"]:
        """The expected discounted sum of rewards from each state; NaN if an iterative solve fails."""
        solve, transpose = (functools.partial(self._solve, transposed=flag) for flag in (False, True))
        return jax.lax.custom_linear_solve(self._apply, rewards, solve, transpose)

    def visits(self, weights: Float[Array, "S G"]) -> Float[Array, "S G"]:
        """The expected discounted number of visits to each state, from starts with these weights."""
        return jax.linear_transpose(self.values, weights)(weights)[0]

    def decisions(self, process: Process) -> Float[Array, "S G"]:
        """The visits of an episode that starts from the process's weights, without those to its end."""
        visits = self.visits(process.weights)
        # An iterative solve can round to just below 0. A maximum would halve the derivative at 0 itself.
        return jnp.where(process.active & ~(visits < 0), visits, 0)

    @property
    def _plan(self) -> Plan | None:
        return plan_of(self.links.graph, self.leaving.shape[1])

    def _apply(self, x: Array) -> Array:
        moved = add_up(lambda p, to: p * (x - gather(x, to)), self.moving, self.links.neighbours)
        return self.leaving * x + moved

    def _solve(self, apply: Operator, rhs: Array, *, transposed: bool) -> Array:
        if (plan := self._plan) and self.factors is not None:
            return substitute(plan, self.factors, rhs, transposed=transposed)
        diagonal = self.leaving + self.moving.sum(0)

        def sweeps(b: Array) -> Array:
            start = jnp.zeros_like(b)
            return jax.lax.fori_loop(0, _SWEEPS, lambda _, x: x + (b - apply(x)) / diagonal, start)

        return stabilized_biconjugate_gradients(apply, rhs, precondition=sweeps, axis=0)


def evaluate(process: Process, links: Links | None, probs: Float[Array, "A S G"]) -> tuple[Chain, Array]:
    """A policy's chain and its values. Loops pass the `links`, so as not to merge them in every step."""
    chain = Chain(process, links or Links.of(process), probs)
    return chain, chain.values(jnp.where(process.active, sum_actions(probs * process.rewards), 0))


def endless_steps(dtype: jnp.dtype) -> float:
    """The number of visits beyond which they can only come from a loop that never ends."""
    return _leak(dtype) ** -0.7


def endless_value(process: Process) -> Float[Array, ""]:
    """The size beyond which a value can only come from a loop that never ends."""
    return jnp.max(jnp.abs(process.rewards)) * endless_steps(process.rewards.dtype)
