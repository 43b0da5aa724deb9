"""Pooling the decisions sampled in a state, with the exact visits as weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.arrays import gather
from telicjax.core.linear import einsum
from telicjax.core.logspace import normalize, safe_divide
from telicjax.relevance.evaluation import Chain, Links
from telicjax.relevance.posterior_walk import GROUPS
from telicjax.relevance.process import Process, add_up

_LEAST_GROUPS = 8
_GOALS_AT_ONCE = 256


def expected_visits(process: Process, probs: Array) -> Float[Array, "S G"]:
    """Expected visits, a block of goals at a time so that the factors stay small."""
    links, goals = Links.of(process), probs.shape[2]
    blocks = -(-goals // _GOALS_AT_ONCE)
    width = -(-goals // blocks)

    def block(index: Array, visits: Array) -> Array:
        # The last block is moved back to fit, and so repeats a few goals.
        active, weights, policy = (
            jax.lax.dynamic_slice_in_dim(x, index * width, width, -1)
            for x in (process.active, process.weights, probs)
        )
        found = Chain(dataclasses.replace(process, active=active), links, policy).visits(weights)
        return jax.lax.dynamic_update_slice_in_dim(visits, found, index * width, 1)

    return jax.lax.fori_loop(0, blocks, block, process.weights)


def expected_arrivals(process: Process, probs: Array, visits: Array) -> Float[Array, "A+1 S"]:
    """The exact expected number of decisions in each state after each action, and after none."""

    def along(flow: Array, successors: Array) -> Array:
        going = jnp.sum(jnp.where(gather(process.active, successors), visits[None] * probs, 0), 2)
        return jnp.zeros_like(flow).at[jnp.arange(len(flow))[:, None], successors].add(flow * going)

    first = jnp.sum(jnp.where(process.active, process.weights, 0), 1)
    return jnp.concatenate([add_up(along, process.flow, process.successors), first[None]])


def pool(sums: Array, decisions: Array, arrivals: Array) -> tuple[Array, Array]:
    """The mean per decision, and its standard error from leaving out one group of episodes at a time.

    Much of a decision's information is set by the way into the state, so each way counts by its exact
    share rather than its sampled one. Those that few groups took count as one.
    """
    apart, shares = jnp.sum(decisions > 0, 0) >= _LEAST_GROUPS, normalize(arrivals, 0)

    def estimate(sums: Array, decisions: Array) -> Array:
        rare = [jnp.sum(jnp.where(apart, 0, x), 0) for x in (sums, decisions)]
        rest = jnp.where(rare[1] > 0, safe_divide(*rare), safe_divide(sums.sum(0), decisions.sum(0)))
        return jnp.sum(shares * jnp.where(apart, safe_divide(sums, decisions), rest[None]), 0)

    others = 1 - jnp.eye(GROUPS, dtype=sums.dtype)
    without = jax.vmap(estimate)(*(einsum("gh,has->gas", others, x) for x in (sums, decisions)))
    error = jnp.sqrt((GROUPS - 1) * without.var(0))
    missed = jnp.any(arrivals > 0, 0) & (jnp.sum(decisions.sum(1) > 0, 0) < 2)
    return estimate(sums.sum(0), decisions.sum(0)), jnp.where(missed, jnp.inf, error)
