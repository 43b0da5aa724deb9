"""A policy's information from a simulator's starts, or along its episodes."""

import dataclasses
import math
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import require_count
from telicjax.core.information import non_negative
from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.numerics.linear.dense import einsum
from telicjax.policies.acting import PolicyLike
from telicjax.relevance.sampled.census import Census
from telicjax.relevance.sampled.estimates import (
    AbstractEstimates,
    bias_of,
    combined,
    drawn_error,
    ratio,
    rounding,
    status_of,
    unless_invalid,
)
from telicjax.relevance.sampled.evidence import GROUPS, Sums, floored_log
from telicjax.relevance.sampled.observer import Tally, regions_of, visited_states, watch
from telicjax.relevance.sampled.regions import Regions
from telicjax.relevance.sampled.setting import Faults, Setting, every_state, like, prepare, require_sound
from telicjax.relevance.sampled.starts import at_states, census_of_starts, sum_over_starts
from telicjax.relevance.solver.objective import Weighting
from telicjax.relevance.transitions.pooling import without_derivative
from telicjax.worlds.simulated_tasks import SimulatedTasks

_STARTS = 2**14
_Pair = tuple[Array, Array]


class SampledInformation(AbstractEstimates):
    """`PolicyInformation` of `SimulatedTasks`, in nats. `kinds` says which numbers are only bounds.

    The residual is the larger error of the two totals, and steps count the decisions sampled.

    Attributes:
        state_information: `I(S;A|G)`.
        goal_information: `I(G;A|S)`.
        synergy: `I(S;A|G) - I(S;A)`.
        by_goal: `I(S;A|g)` for each of `goals`.
        by_state: `I(G;A|s)` at each of `states`, if there are any.
        state_information_error: a standard error, as the next four are.
        goals: those listed, or those drawn from the sampler.
        states: those asked for; by default all, if they are numbered and at most 1,024.
        biases: `kinds` as arrays, from 0 to 3 in the order given there.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2]).simulated(9)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3, 3, 3], [1, 1, 1]]])  # west, east
        >>> found = tx.policy_information(policy, tasks, key=jax.random.key(0))
        >>> print(f"{found.goal_information:.3f}", found.kinds["goal_information"])  # ln 2
        0.693 estimate
    """

    state_information: Float[Array, ""]
    goal_information: Float[Array, ""]
    synergy: Float[Array, ""]
    by_goal: Float[Array, " G"]
    by_state: Float[Array, " K"] | None
    state_information_error: Float[Array, ""]
    goal_information_error: Float[Array, ""]
    synergy_error: Float[Array, ""]
    by_goal_error: Float[Array, " G"]
    by_state_error: Float[Array, " K"] | None
    goals: PyTree
    states: PyTree


def sampled_information(
    policy: PolicyLike,
    tasks: SimulatedTasks,
    weighting: Weighting,
    key: PRNGKeyArray | None,
    episodes: int | None,
    states: PyTree,
) -> SampledInformation:
    """`policy_information` for these tasks."""
    episodes = None if episodes is None else require_count("episodes", episodes, GROUPS)
    setting, key = prepare(policy, tasks, key)
    (first_key, key), every, fixed = jax.random.split(key), every_state(setting), weighting == "fixed"
    states = every if states is None else like(tasks.as_states(states), setting.state)
    if fixed and setting.knows_starts:
        census = None if setting.actions else census_of_starts(setting, first_key)
        found, faults = _from_starts(setting, census, states, episodes or _STARTS, key)
        require_sound(faults)
        return found
    anchors = visited_states(setting, fixed, first_key) if every is None else every
    if states is not None and every is None:
        anchors = jax.tree.map(lambda *lists: jnp.concatenate(lists), states, anchors)
    regions = regions_of(setting, anchors)
    tally, faults = watch(setting, regions, episodes, "starts" if fixed else "visits", key)
    asked = None if states is None else regions_of(setting, states)
    return dataclasses.replace(_from_episodes(setting, regions, asked, tally, faults, fixed), states=states)


@jit
def _from_starts(
    setting: Setting, census: Census | None, states: PyTree, episodes: int, key: PRNGKeyArray
) -> tuple[SampledInformation, Faults]:
    setting, (start_key, state_key) = setting.tabulated(), jax.random.split(key)
    sums, counts, faults = sum_over_starts(setting, census, episodes, start_key)
    by_state = None
    if states is not None:
        *by_state, spoiled = at_states(setting, states, state_key)
        faults |= spoiled
    zero = jnp.zeros((), counts.dtype)
    found = _report(setting, sums, counts, (sums.goal.sum(1), zero), by_state, faults, (False, False), False)
    return dataclasses.replace(found, states=states), faults


@jit
def _from_episodes(
    setting: Setting, regions: Regions, asked: Regions | None, tally: Tally, faults: Faults, fixed: bool
) -> SampledInformation:
    _, merged, _, goal, bias = tally.fields
    episodes, by_state, own = tally.episodes.astype(goal.dtype), None, slice(0)
    if asked is not None:
        own = jax.vmap(regions.locate)(asked.anchors)[0]
        reach = math.log(min(setting.n_goals, setting.actions or setting.n_goals))
        by_state = [x[own] for x in tally.pooled(3, reach, biased=True)]
    totals, pooled = (goal.sum(1), bias.sum() / episodes.sum()), (merged.any(), merged[:, own].any())
    found = _report(
        setting,
        cast(Sums, tally.sums),
        episodes,
        totals,
        by_state,
        faults,
        pooled,
        setting.remembers and not fixed,
    )
    arrays, rest = eqx.partition(dataclasses.replace(found, goals=None), eqx.is_inexact_array)
    return dataclasses.replace(eqx.combine(without_derivative(arrays, setting), rest), goals=setting.goals)


def _report(
    setting: Setting,
    sums: Sums,
    episodes: Float[Array, " GROUPS"],
    goal: _Pair,
    by_state: list[Array] | None,
    faults: Faults,
    merged: tuple,
    remembers: bool,
) -> SampledInformation:
    """From each group's `goal` information, and its bias, and whether any or asked states were pooled."""
    count, status = episodes.sum(), status_of(faults)
    (state, overall, by_goal), (state_left, overall_left, by_goal_left) = _jackknife(setting, sums, episodes)
    goal_information, goal_error = ratio(goal[0], episodes)
    goal_left = (goal[0].sum() - goal[0]) / (count - episodes)
    goal_parts, state_parts = sums.goal.sum(0) / count, by_goal * sums.weight.sum(0) / count
    spreads = [drawn_error(x) * setting.drawn for x in (state_parts, goal_parts)]
    # Episodes too rare to be in the sample do not show in its spread. One more could move a mean this far.
    unseen = (
        setting.reach / (1 + jnp.minimum(count * setting.probs, sums.weight.sum(0))) * (setting.probs > 0)
    )
    rare = jnp.maximum(sums.weight.sum() / count, 1) / (1 + count)
    # A state of probability q can call for an action that surprises by log(1 / q).
    rare, surprising = rare * setting.reach, rare * jnp.log1p(count)
    values = (
        non_negative(state),
        non_negative(goal_information),
        goal_information + state - overall,
        non_negative(by_goal),
    )
    errors = [
        combined(_spread(state_left), spreads[0], surprising, rounding(state)),
        combined(goal_error, goal[1], spreads[1], rare, rounding(goal_information)),
        combined(
            _spread(goal_left + state_left - overall_left), goal[1], spreads[1], surprising, rounding(overall)
        ),
        combined(_spread(by_goal_left), unseen, rounding(by_goal)),
    ]
    last, last_error = by_state or (None, None)
    numbers = unless_invalid(status, [jnp.maximum(errors[0], errors[1]), *values, last, *errors, last_error])
    loose, inexact = setting.drawn or remembers, not setting.actions
    of_states = bias_of(over=remembers, under=inexact)
    biases = {
        "state_information": of_states,
        "goal_information": bias_of(over=merged[0] | remembers, under=loose),
        "synergy": bias_of(over=merged[0] | (loose or inexact), under=loose or inexact),
        "by_goal": of_states,
    } | ({"by_state": bias_of(over=merged[1] | remembers, under=loose)} if by_state else {})
    steps = jnp.round(sums.weight.sum()).astype(jnp.int32)
    return SampledInformation(
        status, numbers[0], steps, *numbers[1:], goals=setting.goals, states=None, biases=biases
    )


def _jackknife(setting: Setting, sums: Sums, episodes: Array) -> tuple[tuple, tuple]:
    """`I(S;A|G)`, `I(S,G;A)` and `I(S;A|g)`, less their first-order bias, and with each group left out."""

    def informations(sums: Sums, count: Array) -> tuple[Array, Array, Array]:
        state, overall = sums.own, sums.flows.sum()
        if setting.actions:
            state -= _log_likelihood(sums.flows)
            overall = sums.own.sum() - _log_likelihood(sums.flows.sum(1))
        return state.sum() / count, overall / count, safe_divide(state, sums.weight)

    kept = jnp.concatenate([jnp.ones((1, GROUPS)), 1 - jnp.eye(GROUPS)]).astype(episodes.dtype)
    found = jax.vmap(informations)(
        *jax.tree.map(lambda x: einsum("gh,h...->g...", kept, x), (sums, episodes))
    )
    whole, left = tuple(x[0] for x in found), tuple(x[1:] for x in found)
    return tuple(x + (GROUPS - 1) * (x[None] - y).mean(0) for x, y in zip(whole, left, strict=True)), left


def _log_likelihood(flows: Float[Array, "A ..."]) -> Array:
    """Of actions in these amounts, under their own shares."""
    return jnp.sum(flows * floored_log(safe_divide(flows, flows.sum(0, keepdims=True))), 0)


def _spread(left_out: Float[Array, "GROUPS ..."]) -> Array:
    return jnp.sqrt((GROUPS - 1) * jax.lax.stop_gradient(left_out).var(0))
