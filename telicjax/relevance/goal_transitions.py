"""Goal information transitions: where an agent must fetch goal information, and where it can drop some."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.core.checks import as_setting, is_traced, require_count, require_key, require_shape
from telicjax.core.logspace import safe_divide
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import choose, when
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.measures import require_policy, restrict_policy
from telicjax.relevance.transitions.histories import HISTORIES, look_back
from telicjax.relevance.transitions.pooling import (
    after_rare_moves,
    expected_arrivals,
    expected_visits,
    pool,
    unseen_share,
)
from telicjax.relevance.transitions.posterior_walk import GROUPS, decide, tables_of, walk
from telicjax.worlds.tasks import TaskFamily, require_tasks

MAX_MEAN_LENGTH = 1e5
"""Episodes longer than this on average are refused."""

_COPIES = 8
# A state is sampled backward where one more visit would stand for this share of its decisions.
_SELDOM = 0.1


class GoalTransitions(AbstractResult):
    """Goal information at each state, in nats, pooled over all decisions made there.

    `E` is the episode so far. A state where no decision is made has 0 throughout. The residual is the largest
    standard error, and steps count the decisions of the sampled episodes.

    Attributes:
        new: `I(G; A | E, s)`, what the action needs beyond what earlier ones used.
        old: `I(G; E | A, s)`, what earlier actions used and this one does not.
        new_error: the standard error of `new`.
        old_error: the standard error of `old`.
        visits: the exact expected number of decisions in the state, per episode.
    """

    new: Float[Array, " S"]
    old: Float[Array, " S"]
    new_error: Float[Array, " S"]
    old_error: Float[Array, " S"]
    visits: Float[Array, " S"]


def goal_transitions(
    policy: TabularPolicy, tasks: TaskFamily, *, key: PRNGKeyArray, episodes: ArrayLike | None = None
) -> GoalTransitions:
    """Estimate new and old goal information from episodes that start from `p(g, s)`.

    A discount acts as a chance `1 - γ` of stopping after each step. By default there are enough episodes for
    500 decisions a state, and 300,000 in all; memory does not depend on their number or length. A policy that
    does not end raises an error, or gives `Status.INFEASIBLE` when traced. Being sampled, the estimates have
    no derivative, and asking for one gives NaN.
    """
    require_policy("policy", policy, tasks)
    require_key(key)
    if episodes is not None and not is_traced(episodes):
        require_count("episodes", episodes, GROUPS)
    each = _COPIES * tasks.environment.legal.size * tasks.rewards.dtype.itemsize
    require_memory("goal_transitions", each, tasks.n_goals, "goals")
    result = _goal_transitions(policy, tasks, key, as_setting(0 if episodes is None else episodes, np.int32))
    if not is_traced(result) and result.status == Status.INFEASIBLE:
        raise ValueError(
            f"under this policy episodes last over {MAX_MEAN_LENGTH:,.0f} steps on average, or never end; "
            "set a discount below 1"
        )
    return result


def subgoals(
    transitions: GoalTransitions, tasks: TaskFamily, count: int, *, by: Literal["new", "old", "both"] = "new"
) -> Int[Array, " count"]:
    """The `count` states where the information peaks, highest first.

    A peak is a state at least as high as every state that it leads to. If there are too few, the highest
    other states follow. `by="both"` ranks the sum of new and old information.
    """
    require_tasks(tasks)
    environment = tasks.environment
    require_shape("transitions.new", transitions.new, (environment.n_states,))
    if require_count("count", count) > environment.n_states:
        raise ValueError(f"count must be at most the {environment.n_states} states, not {count}")
    if by not in ("new", "old", "both"):
        raise ValueError(f'by must be "new", "old" or "both", not {by!r}')
    score = transitions.new + transitions.old if by == "both" else getattr(transitions, by)
    around = jnp.where(environment.probs > 0, score[environment.successors], 0).max((1, 2))
    return jnp.lexsort((-score, (score < around) | (score == 0)))[:count]


@jit
def _goal_transitions(
    policy: TabularPolicy, tasks: TaskFamily, key: Array, episodes: Array
) -> GoalTransitions:
    valid = tasks.valid() & policy.valid()
    process, log_probs, stuck = restrict_policy(*detach((policy, tasks)))
    probs = jnp.exp(log_probs)
    visits = jnp.where(process.active, expected_visits(process, probs), 0)
    length = visits.sum()
    endless = (length > MAX_MEAN_LENGTH) | jnp.any(stuck & (visits > 0))
    status = jnp.where(
        endless, Status.INFEASIBLE, jnp.where(jnp.isnan(length), Status.NO_PROGRESS, Status.CONVERGED)
    )
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    usual = jnp.maximum(max(500 * len(visits), 300_000) / jnp.maximum(length, 1), 4 * GROUPS)
    per_group = jnp.ceil(jnp.where(episodes > 0, episodes, usual) / GROUPS).astype(jnp.int32)
    tables, (walk_key, back_key) = tables_of(process, probs, visits), jax.random.split(key)
    totals, steps, finished = walk(
        process, tables, walk_key, jnp.where(status == Status.CONVERGED, per_group, 0)
    )
    status = jnp.where(finished, status, Status.STEP_LIMIT).astype(jnp.int32)

    arrivals = expected_arrivals(process, probs, visits)
    firsts = jnp.stack(decide(tables, tables.prior, jnp.arange(len(visits)))[2:])
    found = jax.vmap(pool, (0, 0, None, None))(jnp.stack(totals[1:]), firsts, totals.decisions, arrivals)
    unseen, reach = unseen_share(totals.decisions, arrivals), _reach(probs, visits)
    seldom = (unseen > _SELDOM) & (reach[1] > 0) & (status == Status.CONVERGED)
    means, errors = when(
        seldom.any(),
        lambda found: choose(seldom[None], look_back(process, tables, visits, seldom, back_key), found),
        found,
    )
    # Where no single move on the way is rare, only a rare run of common ones can hide a history.
    later = per_group * GROUPS * arrivals[:-1].sum(0)
    rare = after_rare_moves(process, probs, visits, per_group * GROUPS)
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
    estimates += _no_derivative(
        [x for x in jax.tree.leaves((policy, tasks)) if eqx.is_inexact_array(x)]
    ).astype(means.dtype)
    return GoalTransitions(status, jnp.max(estimates[2:4]), steps, *estimates)


def _reach(probs: Array, visits: Array) -> Float[Array, "2 S"]:
    """How far an unseen history's new and old information may lie from the mean: a nat, if there is room."""
    goals, actions = jnp.sum(visits > 0, 1), jnp.any(probs * visits[None] > 0, 2).sum(0)
    choices = jnp.stack([jnp.minimum(goals, actions), goals]).astype(visits.dtype)
    return jnp.log(jnp.clip(choices, 1, jnp.e))


@jax.custom_jvp
def _no_derivative(inputs: list[Array]) -> Array:
    """0, with a derivative of NaN where a silent 0 would mislead."""
    return jnp.zeros(())


@_no_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    zero = _no_derivative(*primals)
    return zero, jnp.asarray(sum(jnp.sum(tangent) for tangent in tangents[0]) * jnp.nan).astype(zero.dtype)
