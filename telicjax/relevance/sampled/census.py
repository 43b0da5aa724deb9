"""A first pass, which asks the policy only about each episode's own goal and so can afford many more."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.logspace import logsumexp, normalize
from telicjax.core.random import uniforms
from telicjax.core.sharding import jit
from telicjax.numerics.implicit import detach
from telicjax.policies.distributions import Distribution
from telicjax.relevance.sampled.episodes import Budget, Lane, Turn, Watcher, blank, stream, where_lanes
from telicjax.relevance.sampled.regions import Place, Regions
from telicjax.relevance.sampled.setting import Faults, Setting

LANES = 4096
CONTRASTS = 256
"""How many choices of each goal stand for `p(a|g)` when actions are continuous."""


class Census(NamedTuple):
    """What the episodes showed.

    Attributes:
        counts: the decisions for each goal, in each region and then in none, for each half of the lanes.
        states: one from each lane's decisions.
        decisions: how many each lane made.
        choices: continuous ones, drawn from the decisions for each goal and then from all.
        priorities: by which those were drawn; -1 where there is none.
    """

    counts: Int[Array, "2 K+1 G"]
    states: PyTree
    decisions: Int[Array, " LANES"]
    choices: Distribution | None
    priorities: Int[Array, "G+1 CONTRASTS"] | None

    def shares(self, probs: Float[Array, " G"]) -> Float[Array, "K+1 3 G"]:
        """Each region's `p(g|s)`, from all the lanes and from each half, with half a decision for a goal."""
        counts = jnp.stack([self.counts.sum(0), *self.counts], 1).astype(probs.dtype)
        return normalize(counts + (probs * (len(probs) / 2))[None, None])

    def contrast(self, row: Array | int, action: PyTree, log_prob: Array) -> Float[Array, ""]:
        """`log π(a) / p(a)`, where `p` mixes `π` with a row's choices: a lower bound (InfoNCE)."""
        choices, priorities = jax.tree.map(lambda leaf: leaf[row], (self.choices, self.priorities))
        others = jax.vmap(lambda choice: choice.log_prob(action))(choices).astype(log_prob.dtype)
        ratios = jnp.append(jnp.where(priorities >= 0, others - log_prob, -jnp.inf), 0)
        return jnp.log1p(jnp.sum(priorities >= 0, dtype=ratios.dtype)) - logsumexp(ratios)


@jit
def take_census(
    setting: Setting, regions: Regions, budget: Budget, starts_only: bool, key: PRNGKeyArray
) -> tuple[Census, Faults]:
    """Count the decisions in the regions, and keep a few."""
    setting, regions, lane = detach(setting).tabulated(), detach(regions), np.arange(LANES, dtype=np.int32)
    goals, policy = setting.n_goals, setting.policy

    def begin(index: Array, state: PyTree) -> PyTree:
        return policy.start((setting.goal(index), setting.observe(state)))

    def decide(lane: Lane, keys: PRNGKeyArray) -> tuple:
        goal, seen = setting.goal(lane.index), setting.observe(lane.state)
        choice = setting.choice_at(lane.index, seen, lane.notes)
        move = setting.move(keys, lane.index, lane.state, choice)
        memory = policy.update(lane.notes, (goal, seen), move.action, (goal, setting.observe(move.arrival)))
        return move, memory, (regions.locate(Place.of(seen))[0], choice)

    def record(census: Census, turn: Turn) -> Census:
        (region, choices), index = turn.readings, turn.lanes.index
        draws = uniforms(turn.key, (3, LANES), np.float32)
        counts = census.counts.at[lane % 2, region, index].add(turn.counted.astype(jnp.int32))
        decisions = census.decisions + turn.counted
        states = where_lanes(turn.counted & (draws[0] * decisions < 1), turn.lanes.state, census.states)
        if setting.actions:
            return Census(counts, states, decisions, None, None)
        # The lane breaks ties, so that each slot has one winner.
        priority = jnp.where(turn.counted, (draws[1] * 2**18).astype(jnp.int32) * LANES + lane, -1)[None]
        rows, slot = (
            jnp.stack([index, jnp.full_like(index, goals)]),
            (draws[2:] * CONTRASTS).astype(jnp.int32),
        )
        priorities = jnp.asarray(census.priorities).at[rows, slot].max(jnp.broadcast_to(priority, rows.shape))
        rows = jnp.where((priorities[rows, slot] == priority) & (priority >= 0), rows, goals + 1)
        kept = jax.tree.map(
            lambda old, new: old.at[rows, slot].set(jnp.stack([new, new]), mode="drop"),
            census.choices,
            choices,
        )
        return Census(counts, states, decisions, kept, priorities)

    pool = None, None
    if not setting.actions:
        # Empty slots hold a real choice, whose density is finite.
        choices = setting.first_choices(setting.begin(key, jnp.int32(0)))
        shape = goals + 1, CONTRASTS
        filled = jax.tree.map(
            lambda x: jnp.broadcast_to(x[0], shape + x.shape[1:]), eqx.filter(choices, eqx.is_array)
        )
        pool = filled, jnp.full(shape, -1, jnp.int32)
    counts = jnp.zeros((2, regions.size + 1, goals), jnp.int32)
    empty = Census(counts, blank(setting.state, LANES), jnp.zeros(LANES, jnp.int32), *pool)
    run = stream(setting, Watcher(begin, decide, record), empty, LANES, budget, starts_only, key)
    return run.totals, run.faults
