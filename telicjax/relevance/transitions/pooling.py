"""Pooling the decisions sampled in a state, with the exact visits as weights."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from telicjax.core.arrays import gather
from telicjax.core.boundary import undefined_slope
from telicjax.core.logspace import normalize, safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import Status, worst
from telicjax.mdp.evaluation import Chain, Links
from telicjax.mdp.process import Process, add_up
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import einsum
from telicjax.numerics.loop import choose, when
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import restrict_policy
from telicjax.relevance.transitions.histories import HISTORIES, look_back
from telicjax.relevance.transitions.ledger import sum_by
from telicjax.relevance.transitions.posterior_walk import GROUPS, decide, tables_of, walk
from telicjax.worlds.tasks import TaskFamily

MAX_MEAN_LENGTH = 1e5
"""Episodes longer than this on average are refused."""

# A state is sampled backward where one more visit would stand for this share of its decisions.
_SELDOM = 0.1
_LEAST_GROUPS = 8
_GOALS_AT_ONCE = 256
_MOVES_BACK = 32


@jit
def estimate_transitions(policy: TabularPolicy, tasks: TaskFamily, key: Array, episodes: Array) -> tuple:
    """The fields of `GoalTransitions`; 0 episodes stands for the default number."""
    valid = tasks.valid() & policy.valid()
    process, log_probs, stuck = restrict_policy(*detach((policy, tasks)))
    probs = jnp.exp(log_probs)
    visits = jnp.where(process.active, _expected_visits(process, probs), 0)
    length = visits.sum()
    endless = (length > MAX_MEAN_LENGTH) | jnp.any(stuck & (visits > 0))
    status = worst(
        jnp.isnan(length) * Status.NO_PROGRESS, endless * Status.INFEASIBLE, ~valid * Status.INVALID_INPUT
    )
    usual = jnp.maximum(max(500 * len(visits), 300_000) / jnp.maximum(length, 1), 4 * GROUPS)
    per_group = jnp.ceil(jnp.where(episodes > 0, episodes, usual) / GROUPS).astype(jnp.int32)
    tables, (walk_key, back_key) = tables_of(process, probs, visits), jax.random.split(key)
    totals, steps, ended = walk(process, tables, walk_key, per_group * (status == Status.CONVERGED))
    status = worst(status, ended)

    arrivals = _expected_arrivals(process, probs, visits)
    firsts = jnp.stack(decide(tables, tables.prior, jnp.arange(len(visits)))[2:])
    found = jax.vmap(_pool, (0, 0, None, None))(jnp.stack(totals[1:]), firsts, totals.decisions, arrivals)
    unseen, reach = _unseen_share(totals.decisions, arrivals), _reach(probs, visits)
    seldom = (unseen > _SELDOM) & (reach[1] > 0) & (status == Status.CONVERGED)
    means, errors = when(
        seldom.any(),
        lambda found: choose(seldom[None], look_back(process, tables, visits, seldom, back_key), found),
        found,
    )
    # Where no single move on the way is rare, only a rare run of common ones can hide a history.
    later = per_group * GROUPS * arrivals[:-1].sum(0)
    rare = _after_rare_moves(process, probs, visits, per_group * GROUPS)
    rare += safe_divide(rare, later)
    # A history of probability q can surprise the observer by log(1 / q), which all counts as old.
    surprise = jnp.stack([jnp.ones_like(unseen), 1 - jnp.log(jnp.maximum(unseen, 1e-30))])
    hidden = unseen[None] * jnp.clip(rare[None] * surprise, 0.1, jnp.where(later[None] < 10, surprise, 1))
    behind = np.array([[1], [np.log(HISTORIES)]], unseen.dtype) / HISTORIES
    unseen = jnp.where(seldom[None], behind, hidden) + 16 * jnp.finfo(unseen.dtype).eps
    # With one goal or one action there is exactly no information, whatever rounding has made of it.
    means, errors = (jnp.where(reach > 0, x, 0) for x in (means, jnp.hypot(errors, reach * unseen)))
    estimates = [means, errors, visits.sum(1)[None]]
    estimates = jnp.where(status == Status.CONVERGED, jnp.concatenate(estimates), jnp.nan)
    estimates = without_derivative(estimates, (policy, tasks))
    return status, jnp.max(estimates[2:4]), steps, *estimates


def without_derivative[Tree](estimates: Tree, inputs: PyTree) -> Tree:
    """Sampled numbers whose derivative in the inputs is NaN, where a silent 0 would mislead."""
    arrays = map(jnp.asarray, filter(eqx.is_inexact_array, jax.tree.leaves(inputs)))
    zero = sum((undefined_slope(x, jnp.ones_like(x, bool)).sum() for x in arrays), jnp.zeros(()))
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), estimates)


def _expected_visits(process: Process, probs: Array) -> Float[Array, "S G"]:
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


def _expected_arrivals(process: Process, probs: Array, visits: Array) -> Float[Array, "A+1 S"]:
    """The exact expected number of decisions in each state after each action, and after none."""

    def along(flow: Array, successors: Array) -> Array:
        going = jnp.sum(jnp.where(gather(process.active, successors), visits[None] * probs, 0), 2)
        cells = jnp.arange(len(flow))[:, None] * flow.shape[1] + successors
        return sum_by(cells.ravel(), (flow * going).ravel(), flow.size).reshape(flow.shape)

    first = jnp.sum(jnp.where(process.active, process.weights, 0), 1)
    return jnp.concatenate([add_up(along, process.flow, process.successors), first[None]])


def _pool(sums: Array, first: Array, decisions: Array, arrivals: Array) -> tuple[Array, Array]:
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


def _unseen_share(decisions: Array, arrivals: Array) -> Float[Array, " S"]:
    """The share of a state's decisions that one more independent visit would stand for.

    Histories that together are this rare may well be missing from the sample, whatever its spread.
    """
    counts = decisions[:, :-1].sum(1)
    total = counts.sum(0)
    # An episode that lingers in a state makes many decisions there, but is one visit.
    independent = total / jnp.maximum(safe_divide(GROUPS * counts.var(0), total), 1)
    return normalize(arrivals, 0)[:-1].sum(0) / (1 + independent)


def _after_rare_moves(process: Process, probs: Array, visits: Array, episodes: Array) -> Float[Array, " S"]:
    """About how many of each state's sampled decisions follow a start or move that the sample barely has."""
    moves = episodes * process.flow * jnp.sum(visits[None] * probs, 2)[None]
    starts = episodes * process.weights.sum(1)

    def arriving(flows: Array) -> Array:
        return sum_by(process.successors.ravel(), flows.ravel(), len(starts))

    arrivals = starts + arriving(moves)

    def spread(_: Array, counts: Array) -> Array:
        share = jnp.maximum(jnp.exp(-moves / 4), safe_divide(counts, arrivals)[None, None])
        return starts * jnp.exp(-starts / 4) + arriving(moves * share)

    return jax.lax.fori_loop(0, _MOVES_BACK, spread, jnp.zeros_like(starts))


def _reach(probs: Array, visits: Array) -> Float[Array, "2 S"]:
    """How far an unseen history's new and old information may lie from the mean: a nat, if there is room."""
    goals, actions = jnp.sum(visits > 0, 1), jnp.any(probs * visits[None] > 0, 2).sum(0)
    choices = jnp.stack([jnp.minimum(goals, actions), goals]).astype(visits.dtype)
    return jnp.log(jnp.clip(choices, 1, jnp.e))
