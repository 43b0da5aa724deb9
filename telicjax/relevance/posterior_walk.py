"""Episodes as seen by an observer who tracks the posterior over goals.

No goal is drawn: actions come from the observer's prediction, which gives the same episodes, and each
decision's information is then an exact average over the goal and the action.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from telicjax.core.logspace import normalize, safe_divide, xlogy
from telicjax.relevance.elimination import take
from telicjax.relevance.process import Process, sum_actions

GROUPS = 64
"""Independent groups of episodes, whose spread gives the standard errors."""

_MAX_TURNS = 10**7


class Totals(NamedTuple):
    """Sums over each group's decisions in each state."""

    decisions: Float[Array, "GROUPS S"]
    new: Float[Array, "GROUPS S"]
    old: Float[Array, "GROUPS S"]


class _Walkers(NamedTuple):
    belief: Float[Array, "lanes G"]
    state: Int[Array, " lanes"]
    episode: Int[Array, " lanes"]
    ended: Bool[Array, " lanes"]
    started: Int[Array, ""]
    totals: Float[Array, "GROUPS S 3"]
    decisions: Int[Array, ""]
    turn: Int[Array, ""]


def walk(
    process: Process,
    probs: Float[Array, "A S G"],
    visits: Float[Array, "S G"],
    key: PRNGKeyArray,
    per_group: Array,
) -> tuple[Totals, Int[Array, ""], Bool[Array, ""]]:
    """The totals over `per_group` episodes a group, the decisions sampled, and whether all episodes ended."""
    actions, states, goals = probs.shape
    dtype, episodes = probs.dtype, per_group * GROUPS
    tiny = float(jnp.finfo(dtype).tiny) ** 0.9
    lanes = min(max((2**16 if jax.default_backend() == "cpu" else 2**24) // goals, GROUPS), 2**14)
    # Not having stopped is evidence, so every table is 0 for the goals that a state would have ended.
    probs = jnp.where(process.active[None], probs, 0)
    entropy = -sum_actions(xlogy(probs, probs))
    pooled = normalize(visits)
    inverse_pooled = jnp.where(process.active, 1 / jnp.maximum(pooled, tiny), 0)
    pooled_actions = jnp.maximum(jnp.sum(pooled[None] * probs, 2).T, tiny)
    prior, starts = normalize(process.weights), jnp.cumsum(process.weights.sum(1))
    by_state = jnp.concatenate([probs, entropy[None]]).swapaxes(0, 1)
    outcomes, successors = jnp.cumsum(process.flow.T, 2), process.successors.T
    offset_key, key = jax.random.split(key)
    offsets = jax.random.uniform(offset_key, (GROUPS,), dtype)

    def turn(now: _Walkers) -> _Walkers:
        episode = jnp.where(now.ended, now.started + jnp.cumsum(now.ended, dtype=jnp.int32) - 1, now.episode)
        group, live = episode % GROUPS, episode < episodes
        # Each group's starts are spread evenly over p(s), from an offset of its own.
        position = (episode // GROUPS + offsets[group]) / per_group * starts[-1]
        state = jnp.where(
            now.ended, jnp.minimum(jnp.searchsorted(starts, position, side="right"), states - 1), now.state
        )
        belief = jnp.where(now.ended[:, None], take(prior, state), now.belief)

        sums = jnp.sum(belief[:, None] * take(by_state, state), 2)
        going = sums[:, :actions].sum(1)
        sums = safe_divide(sums, going[:, None])
        predicted, ratio = sums[:, :actions], belief * take(inverse_pooled, state)
        divergence = jnp.sum(belief * jnp.log(jnp.where(ratio > 0, ratio, 1)), 1)
        log_predicted = jnp.log(jnp.maximum(predicted, tiny))
        new = -jnp.sum(predicted * log_predicted, 1) - sums[:, actions]
        old = safe_divide(divergence - xlogy(going, going), going)
        old -= jnp.sum(predicted * (log_predicted - jnp.log(pooled_actions[state])), 1)
        counted = jnp.where(live, going, 0)[:, None] * jnp.maximum(
            jnp.stack([jnp.ones_like(new), new, old], 1), 0
        )

        draws = jax.random.uniform(jax.random.fold_in(key, now.turn), (3, lanes), dtype)
        cumulative = jnp.cumsum(predicted, 1)
        action = jnp.sum(cumulative[:, :-1] <= draws[0, :, None] * cumulative[:, -1:], 1)
        outcome = jnp.sum(outcomes[state, action] <= draws[1, :, None], 1)
        ended = live & ((draws[2] >= going) | (outcome == outcomes.shape[2]))
        chance = going * jnp.take_along_axis(predicted, action[:, None], 1)[:, 0]
        belief *= (
            take(by_state.reshape(-1, goals), state * (actions + 1) + action)
            / jnp.maximum(chance, tiny)[:, None]
        )
        started = now.started + now.ended.sum(dtype=jnp.int32)
        totals, decisions = (
            now.totals.at[group, state].add(counted),
            now.decisions + live.sum(dtype=jnp.int32),
        )
        return _Walkers(
            belief,
            successors[state, action, outcome],
            episode,
            ended,
            started,
            totals,
            decisions,
            now.turn + 1,
        )

    def unfinished(now: _Walkers) -> Array:
        return (episodes > 0) & jnp.any(now.episode < episodes)

    zero, index = jnp.int32(0), jnp.zeros(lanes, jnp.int32)
    totals = jnp.zeros((GROUPS, states, 3), dtype)
    start = _Walkers(jnp.zeros((lanes, goals), dtype), index, index, index == 0, zero, totals, zero, zero)
    last = jax.lax.while_loop(lambda now: unfinished(now) & (now.turn < _MAX_TURNS), turn, start)
    return Totals(*jnp.moveaxis(last.totals, 2, 0)), last.decisions, ~unfinished(last)
