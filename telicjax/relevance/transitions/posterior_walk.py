"""Episodes as seen by an observer who tracks the posterior over goals.

No goal is drawn: actions come from the observer's prediction, which gives the same episodes, and each
decision's information is then an exact average over the goal and the action.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from telicjax.core.arrays import entry, gather
from telicjax.core.logspace import normalize, safe_divide, xlogy
from telicjax.core.random import draw, pick, thresholds, uniforms
from telicjax.core.status import verdict
from telicjax.core.widths import step_elements
from telicjax.mdp.process import Process, sum_actions
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import converge
from telicjax.relevance.transitions.ledger import Ledger

GROUPS = 64
"""Independent groups of episodes, whose spread gives the standard errors."""

_MAX_TURNS = 10**7
_PIECES = 5


class Totals(NamedTuple):
    """Sums over each group's decisions in each state, by the action that led there; `A` stands for none."""

    decisions: Float[Array, "GROUPS A+1 S"]
    new: Float[Array, "GROUPS A+1 S"]
    old: Float[Array, "GROUPS A+1 S"]


class Tables(NamedTuple):
    """Rows for each state. Not having stopped is evidence, so they are 0 for the goals that it would end."""

    prior: Float[Array, "S G"]
    policy: Float[Array, "S*A G"]
    pieces: list[Float[Array, "S A+1 width"]]
    inverse_pooled: Float[Array, "S G"]
    log_pooled_actions: Float[Array, "S A"]


class _Walkers(NamedTuple):
    belief: Float[Array, "lanes G"]
    state: Int[Array, " lanes"]
    last_action: Int[Array, " lanes"]
    episode: Int[Array, " lanes"]
    started: Int[Array, ""]
    totals: Ledger
    decisions: Int[Array, ""]
    turn: Int[Array, ""]


def walk(process: Process, tables: Tables, key: Array, per_group: Array) -> tuple[Totals, Array, Array]:
    """The totals over `per_group` episodes a group, the decisions sampled, and the status."""
    actions, states, goals = process.allowed.shape
    dtype, episodes = tables.prior.dtype, per_group * GROUPS
    # However few the goals, a lane has a few dozen numbers of its own.
    lanes = min(max(step_elements() // max(goals, 32), GROUPS), 2**14)
    starts = thresholds(process.weights.sum(1))
    # The last outcome of each state and action is the episode's end.
    outcomes = thresholds(jnp.concatenate([process.flow, process.leaving[None]]).T)
    offset_key, key = jax.random.split(key)
    offsets, groups = jax.random.uniform(offset_key, (GROUPS,), dtype), np.int32(GROUPS)

    def first_state(episode: Array) -> Array:
        # Each group's starts are spread evenly over p(s), from an offset of its own.
        position = (jax.lax.div(episode, groups) + gather(offsets, jax.lax.rem(episode, groups))) / per_group
        return pick(starts, 0, jnp.minimum(position, 1 - jnp.finfo(dtype).epsneg))

    def turn(now: _Walkers) -> tuple[_Walkers, Array, Array]:
        state, live = now.state, now.episode < episodes
        going, predicted, new, old = decide(tables, now.belief, state)
        weight = jnp.where(live, going, 0)
        cell = (jax.lax.rem(now.episode, groups) * (actions + 1) + now.last_action) * states + state
        totals = now.totals.add(cell, jnp.stack([weight, weight * new, weight * old], 1))

        draws = jax.lax.optimization_barrier(uniforms(jax.random.fold_in(key, now.turn), (3, lanes), dtype))
        action = jax.vmap(draw, (1, 0))(predicted, draws[0])
        outcome = pick(outcomes, state * actions + action, draws[1])
        ended = live & ((draws[2] >= going) | (outcome == len(process.flow)))
        scale = safe_divide(
            jnp.ones_like(going), going * entry(predicted, action * lanes + jnp.arange(lanes))
        )
        belief = now.belief * gather(tables.policy, state * actions + action) * scale[:, None]

        episode = jnp.where(ended, now.started + jnp.cumsum(ended, dtype=jnp.int32) - 1, now.episode)
        arrival = entry(process.successors, (outcome * actions + action) * states + state)
        state = jnp.where(ended, first_state(episode), arrival)
        belief = jnp.where(ended[:, None], gather(tables.prior, state), belief)
        started = now.started + ended.sum(dtype=jnp.int32)
        decisions = now.decisions + live.sum(dtype=jnp.int32)
        action = jnp.where(ended, actions, action)
        walkers = _Walkers(belief, state, action, episode, started, totals, decisions, now.turn + 1)
        return walkers, jnp.zeros((), dtype), verdict(jnp.all(episode >= episodes))

    zero, episode = jnp.int32(0), jnp.arange(lanes, dtype=jnp.int32)
    state, totals = first_state(episode), Ledger.empty(GROUPS * (actions + 1) * states, 3, dtype)
    no_action = jnp.full_like(state, actions)
    start = _Walkers(tables.prior[state], state, no_action, episode, zero + lanes, totals, zero, zero)
    last, status, *_ = converge(turn, start, max_steps=_MAX_TURNS, vectorized=True)
    return Totals(*last.totals.sums.T.reshape(3, GROUPS, actions + 1, states)), last.decisions, status


def tables_of(process: Process, probs: Array, visits: Array) -> Tables:
    """What the observer knows of a policy that makes these visits."""
    goals, tiny = probs.shape[2], float(jnp.finfo(probs.dtype).tiny) ** 0.9
    pieces = min(-(-goals // 32), _PIECES)
    width = goals if pieces == 1 else -(-goals // (16 * pieces)) * 16

    def pad(table: Array) -> Array:
        return jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, pieces * width - goals)])

    probs, pooled = jnp.where(process.active[None], probs, 0), normalize(visits)
    rows = pad(jnp.concatenate([probs, -sum_actions(xlogy(probs, probs))[None]]).swapaxes(0, 1))
    return Tables(
        pad(normalize(process.weights)),
        rows[:, :-1].reshape(-1, pieces * width),
        jnp.split(rows, pieces, 2),
        pad(jnp.where(process.active, 1 / jnp.maximum(pooled, tiny), 0)),
        jnp.log(jnp.maximum(jnp.sum(pooled[None] * probs, 2).T, tiny)),
    )


def decide(tables: Tables, belief: Array, state: Array) -> tuple[Array, Array, Array, Array]:
    """The chance that the episode goes on, and if so the predicted action and new and old information."""
    # Adding the pieces first lets XLA fuse the gathers with the products, and leaves little to reduce.
    width = tables.pieces[0].shape[2]
    parts = (
        belief[:, None, at * width : (at + 1) * width] * gather(piece, state)
        for at, piece in enumerate(tables.pieces)
    )
    sums = matmul(sum(parts), jnp.ones(width, belief.dtype)).T
    going = sum_actions(sums[:-1])
    sums = safe_divide(sums, going[None])
    predicted, ratio = sums[:-1], belief * gather(tables.inverse_pooled, state)
    divergence = matmul(belief * jnp.log(jnp.where(ratio > 0, ratio, 1)), jnp.ones_like(belief[0]))
    entropy = -sum_actions(xlogy(predicted, predicted))
    # By the chain rule, what the action does not explain of the posterior's divergence from p(g|s).
    old = safe_divide(divergence - xlogy(going, going), going)
    old += entropy + sum_actions(predicted * gather(tables.log_pooled_actions, state).T)
    return going, predicted, jnp.maximum(entropy - sums[-1], 0), jnp.maximum(old, 0)
