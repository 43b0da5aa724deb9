"""Histories drawn backward from a state, which reach it however seldom episodes do.

Given the exact visits `d(g, s)`, a decision was its episode's first with probability `p(g, s) / d(g, s)`, and
otherwise came by each way into the state in proportion to the visits that flow along it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from telicjax.core.logspace import normalize
from telicjax.core.random import draw
from telicjax.mdp.process import Process
from telicjax.relevance.transitions.posterior_walk import Tables, decide

HISTORIES = 256
"""How many are drawn for each state."""


def look_back(
    process: Process, tables: Tables, visits: Float[Array, "S G"], wanted: Bool[Array, " S"], key: Array
) -> tuple[Float[Array, "2 S"], Float[Array, "2 S"]]:
    """New and old information in the wanted states, and their standard errors."""
    (_, actions, states), dtype = process.flow.shape, visits.dtype
    flow = process.flow.ravel()
    targets = jnp.where(flow > 0, process.successors.ravel(), states)
    ways = jnp.argsort(targets).astype(jnp.int32)
    bounds = jnp.cumsum(jnp.zeros(states + 2, jnp.int32).at[targets + 1].add(1), dtype=jnp.int32)

    def draw_way(goal: Array, state: Array, key: PRNGKeyArray) -> Array:
        """One way into each lane's state, or -1 where the episode began there.

        States differ too much in their number of ways for a table to `draw` from, hence reservoir sampling.
        """
        first, count = bounds[state], bounds[state + 1] - bounds[state]

        def consider(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            way = ways[first + index]
            action, origin = way // states % actions, way % states
            weight = flow[way] * visits[origin, goal] * tables.policy[origin * actions + action, goal]
            weight = jnp.where(index < count, weight, 0)
            total = carry[1] + weight
            uniform = jax.random.uniform(jax.random.fold_in(key, index), goal.shape, dtype)
            return jnp.where(uniform * total < weight, way, carry[0]), total

        start = (jnp.full_like(state, -1), process.weights[state, goal])
        return jax.lax.fori_loop(jnp.int32(0), count.max(), consider, start)[0]

    def sample(end: Array) -> Float[Array, "2 HISTORIES"]:
        goal_key, step_key = jax.random.split(jax.random.fold_in(key, end))
        goal = draw(visits[end], jax.random.uniform(goal_key, (HISTORIES,), dtype))

        def step_back(carry: tuple) -> tuple:
            likelihood, state, going, key = carry
            key, way_key = jax.random.split(key)
            way = draw_way(goal, state, way_key)
            going &= way >= 0
            state = jnp.where(going, way % states, state)
            evidence = jnp.where(going[:, None], tables.policy[state * actions + way // states % actions], 1)
            return normalize(likelihood * evidence), state, going, key

        here = jnp.full(HISTORIES, end, jnp.int32)
        start = ((tables.inverse_pooled[here] > 0).astype(dtype), here, jnp.ones(HISTORIES, bool), step_key)
        likelihood, first, *_ = jax.lax.while_loop(lambda carry: carry[2].any(), step_back, start)
        return jnp.stack(decide(tables, normalize(likelihood * tables.prior[first]), here)[2:])

    def estimate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, means, errors = carry
        state = jnp.argmax(left).astype(jnp.int32)
        found = sample(state)
        error = found.std(1, ddof=1) / HISTORIES**0.5
        means, errors = means.at[:, state].set(found.mean(1)), errors.at[:, state].set(error)
        return left.at[state].set(False), means, errors

    blank = jnp.zeros((2, states), dtype)
    return jax.lax.while_loop(lambda carry: carry[0].any(), estimate, (wanted, blank, blank))[1:]
