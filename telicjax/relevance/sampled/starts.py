"""Information under `p(g, s)` where `p(g|s)` is known: draw states, and at each sum over the goals."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.information import non_negative
from telicjax.core.random import draw
from telicjax.core.widths import step_elements
from telicjax.policies.distributions import Distribution
from telicjax.relevance.sampled.census import CONTRASTS, Census, take_census
from telicjax.relevance.sampled.episodes import Budget, blank
from telicjax.relevance.sampled.estimates import combined, drawn_error, rounding
from telicjax.relevance.sampled.evidence import Evidence, Sums, grouped
from telicjax.relevance.sampled.observer import lanes_for, regions_of
from telicjax.relevance.sampled.setting import Faults, Move, Setting, faults_of

_ACTIONS_AT_A_STATE = 512


def draw_start(setting: Setting, key: PRNGKeyArray) -> tuple[Int[Array, ""], PyTree]:
    """A goal's index and a state, from `p(g, s)`."""
    goal_key, state_key = jax.random.split(key)
    index = draw(setting.probs, jax.random.uniform(goal_key, dtype=setting.probs.dtype))
    return index, setting.begin(state_key, index)


def first_decision(setting: Setting, key: PRNGKeyArray) -> tuple[Array, Array, Distribution, Move]:
    """At a start: the goal's index, `p(g|s)`, every goal's choice, and the move made, with all its faults."""
    index, state = draw_start(setting, key)
    prior, choices = setting.prior(state), setting.first_choices(state)
    keys, choice = jax.random.split(jax.random.fold_in(key, 2)), jax.tree.map(lambda x: x[index], choices)
    move = setting.move(keys, index, state, choice)
    # No step is taken where an episode is already over, so there the reward need not be defined.
    faults = move.faults.at[2].set(move.faults[2] & ~setting.is_over(index, state))
    return index, prior, choices, move._replace(faults=faults | faults_of(prior=jnp.log(prior[index])))


def census_of_starts(setting: Setting, key: PRNGKeyArray) -> Census:
    """Enough to fill nearly all of a typical goal's contrasts."""
    budget = Budget.of(4 * CONTRASTS * max(setting.n_goals, 8))
    return take_census(setting, regions_of(setting, blank(setting.state, 1)), budget, True, key)[0]


def sum_over_starts(
    setting: Setting, census: Census | None, episodes: int, key: PRNGKeyArray
) -> tuple[Sums, Float[Array, " GROUPS"], Faults]:
    """Each group's sums, and how many starts it has."""
    width, dtype = lanes_for(setting), setting.probs.dtype

    def one(key: PRNGKeyArray) -> tuple[tuple[Sums, Array], Faults]:
        index, prior, choices, move = first_decision(setting, key)
        evidence = Evidence.of(choices, prior, move.action)
        sums = Sums.of(evidence, evidence.by_goal(prior), index, move, census)
        return (sums, jnp.ones((), dtype)), move.faults | faults_of(choice=evidence.own) & ~move.faults[3]

    @jax.checkpoint
    def batch(turn: Array) -> tuple[tuple[Sums, Array], Faults]:
        readings, faults = jax.vmap(one)(jax.random.split(jax.random.fold_in(key, turn), width))
        return grouped(readings, turn * width + jnp.arange(width) < episodes), faults.any(0)

    def add(turn: Array, totals: tuple) -> tuple:
        return jax.tree.map(jnp.add, totals, batch(turn))

    empty = blank(jax.eval_shape(batch, jnp.int32(0)))
    (sums, counts), faults = jax.lax.fori_loop(0, -(-episodes // width), add, empty)
    return sums, counts, faults


def at_states(setting: Setting, states: PyTree, key: PRNGKeyArray) -> tuple[Array, Array, Faults]:
    """`I(G;A|s)` at each, and its error. Numbered actions are summed over, and continuous ones drawn."""
    trials = 1 if setting.actions else _ACTIONS_AT_A_STATE

    def one(state: PyTree, key: PRNGKeyArray) -> tuple[Array, Array, Faults]:
        prior, choices = setting.prior(state), setting.first_choices(state)

        def trial(key: PRNGKeyArray) -> Array:
            goal_key, action_key = jax.random.split(key)
            index = draw(prior, jax.random.uniform(goal_key, dtype=prior.dtype))
            action = jax.tree.map(lambda leaf: leaf[index], choices).sample(action_key)
            return Evidence.of(choices, prior, action).by_goal(prior)

        parts = jax.vmap(trial)(jax.random.split(key, trials))
        values, spread = parts.sum(1), drawn_error(parts.mean(0)) * setting.drawn
        mean = values.mean()
        # Goals that are told apart by nearly every action hide the rare one that is in doubt.
        unseen = (trials > 1) * mean / trials
        error = combined(jax.lax.stop_gradient(values).std() / trials**0.5, spread, unseen, rounding(mean))
        return (
            non_negative(mean),
            error,
            faults_of(choice=jnp.where(jnp.isnan(prior).any(), 0, mean), prior=prior),
        )

    count = len(jax.tree.leaves(states)[0])
    width = min(max(step_elements() // (4 * trials * setting.n_goals), 1), count)
    # Whole batches spare compiling a remainder.
    padded = jax.tree.map(lambda leaf: leaf[np.arange(-(-count // width) * width) % count], states)
    keys = jax.random.split(key, len(jax.tree.leaves(padded)[0]))
    values, errors, faults = jax.lax.map(lambda pair: one(*pair), (padded, keys), batch_size=width)
    return values[:count], errors[:count], faults.any(0)
