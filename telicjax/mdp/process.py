"""A task family laid out for solvers: the goal is the last axis, so that one step serves every goal."""

import functools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from telicjax.core.arrays import UNROLLED, fold, gather
from telicjax.core.logspace import normalize
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.linear.graph import Graph
from telicjax.numerics.linear.pattern import Pattern
from telicjax.worlds.tasks import TaskFamily


class Process(eqx.Module):
    """The arrays of a `TaskFamily`, transposed.

    Attributes:
        successors: the state that each outcome leads to.
        flow: the discounted probability of each outcome that lets the episode go on.
        leaving: the rest of each action's probability, lost to the discount or to the episode's end.
        rewards: expected rewards.
        weights: `p(g, s)`.
        solvable: the pairs that have a finite value.
        active: the pairs that are solvable and not terminal. All others have value 0 here.
        allowed: the actions that a policy may take.
        graph: the sparsity pattern, if known.
    """

    successors: Int[Array, "M A S"]
    flow: Float[Array, "M A S"]
    leaving: Float[Array, "A S"]
    rewards: Float[Array, "#A #S #G"]
    weights: Float[Array, "S G"]
    solvable: Bool[Array, "S G"]
    active: Bool[Array, "S G"]
    allowed: Bool[Array, "A S G"]
    graph: Pattern | Graph | None

    @classmethod
    def of(cls, tasks: TaskFamily) -> Self:
        """From the public layout."""
        environment, dtype = tasks.environment, tasks.rewards.dtype
        probs = normalize(environment.probs.astype(dtype))
        ending = jnp.sum(jnp.where(environment.done, probs, 0), -1)
        return cls(
            environment.successors.T,
            (tasks.discount * jnp.where(environment.done, 0, probs)).T,
            (1 - tasks.discount + tasks.discount * ending).T,
            tasks.rewards.T,
            normalize(tasks.weights, None).T,
            tasks.solvable.T,
            (tasks.solvable & ~tasks.terminal).T,
            tasks.allowed.T,
            tasks.graph,
        )

    def public(self, values: Float[Array, "S G"]) -> Float[Array, "G S"]:
        """Values in the public layout, with `-inf` where the pair is unsolvable."""
        return jnp.where(self.solvable, values, -jnp.inf).T

    def action_values(
        self, values: Float[Array, "S G"], offset: Float[Array, "1 G"] | None = None
    ) -> Float[Array, "A S G"]:
        """`r + γ E[V(s')]`, and 0 where the task is not active. It omits the `offset` that `values` omit."""
        onward = add_up(lambda flow, to: flow[..., None] * gather(values, to), self.flow, self.successors)
        rewards = self.rewards if offset is None else self.rewards - self.leaving[..., None] * offset[None]
        return jnp.where(self.active[None], rewards + onward, 0)

    def advantages(self, values: Float[Array, "S G"]) -> tuple[Float[Array, "A S G"], Float[Array, "A S G"]]:
        """`r + γ E[V(s')] - V(s)`, and the size of its terms, which holds only differences of values."""

        def change(flow: Array, to: Array) -> tuple[Array, Array]:
            term = flow[..., None] * (gather(values, to) - values[None])
            return term, jnp.abs(term)

        onward, size = add_up(change, self.flow, self.successors)
        lost = self.leaving[..., None] * values[None]
        advantage, size = self.rewards - lost + onward, jnp.abs(self.rewards) + jnp.abs(lost) + size
        return jnp.where(self.active[None], advantage, 0), jnp.where(self.active[None], size, 0)


def add_up[Terms](
    term: Callable[..., Terms], *stacks: Array, combine: Callable[..., Array] = jnp.add
) -> Terms:
    """The sum of `term`, a tree of arrays, over the stacks' first axis, without holding all terms at once."""
    add = functools.partial(jax.tree.map, combine)
    if len(stacks[0]) <= UNROLLED:
        return functools.reduce(add, map(term, *stacks))
    first = term(*(stack[0] for stack in stacks))
    rest = [stack[1:] for stack in stacks]
    return jax.lax.scan(lambda total, parts: (add(total, term(*parts)), None), first, rest)[0]


def sum_actions(x: Float[Array, "A ..."]) -> Float[Array, "..."]:
    """The sum over the first axis."""
    return fold(jnp.add, x)


def max_actions(x: Float[Array, "A ..."], among: Bool[Array, "A ..."] | None = None) -> Float[Array, "..."]:
    """The maximum over the first axis, or over the marked actions."""
    return fold(jnp.maximum, x if among is None else jnp.where(among, x, -jnp.inf))


def sum_goals_and_states(x: Float[Array, "A S G"]) -> tuple[Float[Array, "A S 1"], Float[Array, "A 1 G"]]:
    """Both sums, as matrix products: on a CPU, reducing a broadcast is several times slower."""
    actions, states, goals = x.shape
    return matmul(x, jnp.ones(goals, x.dtype))[..., None], matmul(jnp.ones((actions, 1, states), x.dtype), x)


def log_softmax(logits: Float[Array, "A ..."], allowed: Bool[Array, "A ..."]) -> Float[Array, "A ..."]:
    """Log-probabilities over the allowed actions, and `-inf` on the others."""
    logits = jnp.where(allowed, logits, -jnp.inf)
    shifted = logits - jax.lax.stop_gradient(max_actions(logits))[None]
    return shifted - jnp.log(sum_actions(jnp.exp(shifted)))[None]


def mean_action(x: Float[Array, "A ..."], probs: Float[Array, "A ..."]) -> Float[Array, "..."]:
    """The mean of `x` under the policy."""
    # The divisor is 1, but XLA stores a quotient where it would recompute a plain sum for every action.
    return sum_actions(probs * x) / sum_actions(probs)


def centre(x: Float[Array, "A ..."], probs: Float[Array, "A ..."]) -> Float[Array, "A ..."]:
    """`x` less its mean under the policy."""
    return x - mean_action(x, probs)[None]


def action_gaps(process: Process, values: Float[Array, "S G"]) -> Float[Array, "A S G"]:
    """How much each allowed action's value falls short of the best one's; ties within rounding give 0."""
    action_values = process.action_values(values)
    best = max_actions(action_values, process.allowed)[None]
    rounding = float(jnp.finfo(values.dtype).eps) ** 0.8 * (jnp.abs(best) + jnp.abs(process.rewards))
    return beyond_rounding(jnp.where(process.allowed, best - action_values, 0), rounding)


def beyond_rounding(gap: Float[Array, "..."], rounding: Float[Array, "..."]) -> Float[Array, "..."]:
    """The gap, or 0 where rounding or underflow could have made it."""
    limits = jnp.finfo(gap.dtype)
    return jnp.where(gap > rounding + limits.tiny / limits.eps, gap, 0)
