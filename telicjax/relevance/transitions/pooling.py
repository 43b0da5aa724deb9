"""Pooling the decisions sampled in a state, with the exact visits as weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.arrays import gather
from telicjax.core.logspace import normalize, safe_divide
from telicjax.mdp.evaluation import Chain, Links
from telicjax.mdp.process import Process, add_up
from telicjax.numerics.linear.dense import einsum
from telicjax.relevance.transitions.posterior_walk import GROUPS

_LEAST_GROUPS = 8
_GOALS_AT_ONCE = 256
_MOVES_BACK = 32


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


def pool(sums: Array, first: Array, decisions: Array, arrivals: Array) -> tuple[Array, Array]:
    """The mean per decision, and its standard error from leaving out one group of episodes at a time.

    Much of a decision's information is set by the way into the state, so each way counts by its exact
    share rather than its sampled one. Those that few groups took count as one. An episode's `first` decision
    has no history, and so is known exactly.
    """
    sums, decisions, shares = sums[:, :-1], decisions[:, :-1], normalize(arrivals, 0)
    apart = jnp.sum(decisions > 0, 0) >= _LEAST_GROUPS

    def estimate(sums: Array, decisions: Array) -> Array:
        rare = [jnp.sum(jnp.where(apart, 0, x), 0) for x in (sums, decisions)]
        rest = jnp.where(rare[1] > 0, safe_divide(*rare), safe_divide(sums.sum(0), decisions.sum(0)))
        later = jnp.where(apart, safe_divide(sums, decisions), rest[None])
        return jnp.sum(shares[:-1] * later, 0) + shares[-1] * first

    others = 1 - jnp.eye(GROUPS, dtype=sums.dtype)
    without = jax.vmap(estimate)(*(einsum("gh,has->gas", others, x) for x in (sums, decisions)))
    mean = estimate(sums.sum(0), decisions.sum(0))
    # A long sum of like terms rounds the same way in every group, so their spread does not show it.
    rounding = jnp.finfo(sums.dtype).eps * decisions.max((0, 1)) / 8 * mean
    return mean, jnp.hypot(jnp.sqrt((GROUPS - 1) * without.var(0)), rounding)


def unseen_share(decisions: Array, arrivals: Array) -> Float[Array, " S"]:
    """The share of a state's decisions that one more independent visit would stand for.

    Histories that together are this rare may well be missing from the sample, whatever its spread.
    """
    counts = decisions[:, :-1].sum(1)
    total = counts.sum(0)
    # An episode that lingers in a state makes many decisions there, but is one visit.
    independent = total / jnp.maximum(safe_divide(GROUPS * counts.var(0), total), 1)
    return normalize(arrivals, 0)[:-1].sum(0) / (1 + independent)


def after_rare_moves(process: Process, probs: Array, visits: Array, episodes: Array) -> Float[Array, " S"]:
    """About how many of each state's sampled decisions follow a start or move that the sample barely has."""
    moves = episodes * process.flow * jnp.sum(visits[None] * probs, 2)[None]
    starts = episodes * process.weights.sum(1)
    arrivals = starts.at[process.successors].add(moves)

    def spread(_: Array, counts: Array) -> Array:
        share = jnp.maximum(jnp.exp(-moves / 4), safe_divide(counts, arrivals)[None, None])
        return (starts * jnp.exp(-starts / 4)).at[process.successors].add(moves * share)

    return jax.lax.fori_loop(0, _MOVES_BACK, spread, jnp.zeros_like(starts))
