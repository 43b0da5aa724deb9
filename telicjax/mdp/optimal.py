"""Optimal values for all goals: value iteration, and policy iteration where that is slow or unsafe."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from telicjax.core.checks import is_traced
from telicjax.core.logspace import normalize, safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, verdict
from telicjax.mdp.distant import break_ties, discounted_ties
from telicjax.mdp.evaluation import Chain, Links, endless_value, evaluate
from telicjax.mdp.process import Process, beyond_rounding, max_actions, shortfall, sum_actions
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.loop import Outcome, choose, converge, when
from telicjax.worlds.tasks import TaskFamily, require_tasks

_SWEEPS = 8
_MAX_IMPROVEMENTS = 1000
# Ties are looked at again where the rounding of a value is more than this share of one step's worth.
_COARSE = 1e-2


class Optimum(NamedTuple):
    """`V* = values + offset`, kept apart so that a shift of the rewards costs no digits.

    Attributes:
        values: the optimal values of the centred rewards.
        offset: the value of what centring took from every reward.
        lacking: each allowed action's shortfall, which is exactly 0 for the optimal ones.
    """

    values: Float[Array, "S G"]
    offset: Float[Array, "1 G"]
    lacking: Float[Array, "A S G"]

    @property
    def total(self) -> Float[Array, "S G"]:
        """`V*`."""
        return self.values + self.offset


class OptimalValues(AbstractResult):
    """The best that can be done with unlimited information.

    Attributes:
        values: `V*(g, s)`, which is `-inf` where the pair is unsolvable.
        optimal: the actions that attain it, judged by their advantages.
        utility: `E[V*]` under `p(g, s)`.
    """

    values: Float[Array, "G S"]
    optimal: Bool[Array, "G S A"]
    utility: Float[Array, ""]


def optimal_values(tasks: TaskFamily, *, on_failure: OnFailure = "nan") -> OptimalValues:
    """Solve every task, to the precision of the arithmetic.

    The residual is the largest relative Bellman error. Rewards that can be collected for ever without
    discount raise an error, or give `Status.INFEASIBLE` when traced.

    >>> from telicjax import GridWorld
    >>> optimal_values(TaskFamily.navigation(GridWorld.from_text("...").environment, [2])).values.tolist()
    [[-2.0, -1.0, 0.0]]
    """
    return _report(tasks, solve_optimal(tasks), on_failure)


def solve_optimal(tasks: TaskFamily) -> Outcome[Optimum]:
    """`V*` and the shortfalls, without derivatives."""
    require_tasks(tasks)
    outcome, unfinished = _value_iteration(tasks, tasks.valid())
    # Most eager calls skip this, and so never plan or compile an elimination.
    if is_traced(unfinished) or unfinished:
        outcome = _policy_iteration(tasks, outcome, unfinished)
    if not is_traced(outcome) and outcome.status == Status.INFEASIBLE:
        raise ValueError("tasks has rewards that can be collected for ever; set a discount below 1")
    stops = (tasks.discount, tasks.environment.done)
    if is_traced(stops) or np.asarray(stops[0]) < 1 or np.asarray(stops[1]).any():
        outcome = _look_further(tasks, outcome)
    return outcome


def _centred(tasks: TaskFamily) -> tuple[Process, Float[Array, "1 G"]]:
    """The process less the reward that all states share, for the goals that only the discount ends."""
    process = Process.of(detach(tasks))
    best, leaving = max_actions(process.rewards), process.leaving.max()
    shiftable = process.active.all(0) & (process.leaving.min() == leaving) & (leaving > 0)
    shift = jnp.where(shiftable, jnp.clip(0, best.min(0), best.max(0)), 0)[None]
    return dataclasses.replace(process, rewards=process.rewards - shift[None]), safe_divide(shift, leaving)


def _backup(process: Process, values: Array) -> Array:
    return max_actions(jnp.where(process.allowed, process.action_values(values), -jnp.inf))


def _bellman_error(new: Array, old: Array) -> Array:
    return jnp.max(jnp.abs(new - old) / (jnp.abs(new) + jnp.finfo(new.dtype).tiny))


@jit
def _value_iteration(tasks: TaskFamily, valid: Array) -> tuple[Outcome[Optimum], Array]:
    """Its outcome, and whether that leaves work for policy iteration."""
    process, offset = _centred(tasks)
    outcomes, _, states = process.flow.shape

    def step(values: Array) -> tuple[Array, Array, Array]:
        new = jax.lax.fori_loop(0, _SWEEPS, lambda _, v: _backup(process, v), values, unroll=2)
        error = _bellman_error(new, values) / _SWEEPS
        return new, error, verdict(error <= jnp.finfo(values.dtype).eps)

    # With free loops and rewards of both signs, or free loops that avoid a costly end, value iteration can
    # settle on values that no ending policy has.
    rewards = jnp.where(process.allowed & process.active[None], process.rewards, jnp.nan)
    unsafe = jnp.any((rewards >= 0) & (process.leaving == 0)[..., None]) & jnp.any(rewards < 0)
    sweeps = jnp.where(unsafe, 0, 400 + (states if outcomes == 1 else 2 * states))
    found = converge(step, jnp.zeros_like(process.weights), max_steps=sweeps // _SWEEPS, valid=valid)
    lacking, size = shortfall(process, found.state), jnp.abs(found.state)
    tied = process.allowed & (lacking == 0)
    worth = max_actions(
        jnp.where(tied, jnp.abs(process.rewards) + process.leaving[..., None] * size[None], 0)
    )
    coarse = (float(jnp.finfo(size.dtype).eps) ** 0.8 * size > _COARSE * worth) & (
        size > jnp.finfo(size.dtype).tiny ** 0.5
    )
    coarse &= sum_actions(tied.astype(jnp.int32)) > 1
    unfinished = (found.status == Status.STEP_LIMIT) | ((found.status == Status.CONVERGED) & coarse.any())
    return found._replace(state=Optimum(found.state, offset, lacking)), unfinished


@jit
def _policy_iteration(tasks: TaskFamily, first: Outcome[Optimum], needed: Array) -> Outcome[Optimum]:
    """Finish what value iteration left. The uniform policy surely ends, and so do its improvements."""
    process, offset = _centred(tasks)
    links, dtype = Links.of(process), offset.dtype
    endless, eps = endless_value(process), jnp.finfo(dtype).eps

    def step(state: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array, Array]:
        probs, previous, previous_correction, _ = state
        chain, values = evaluate(process, links, probs)
        # One step of iterative refinement: over a long horizon, values are too large to hold the advantages.
        advantages, sizes = process.advantages(values)
        size = sum_actions(probs * sizes)
        correction = chain.values(sum_actions(probs * advantages))
        advantages += dataclasses.replace(process, rewards=jnp.zeros((1, 1, 1), dtype)).advantages(
            correction
        )[0]
        best = max_actions(jnp.where(process.allowed, advantages, -jnp.inf))
        # Rounding adds up along the way, but two actions share all of it except that before their paths meet.
        rounding = eps * jnp.minimum(2 * chain.values(size), 32 * size.max(0, keepdims=True))
        gaps = jnp.where(process.allowed, best[None] - advantages, 0)
        lacking = beyond_rounding(gaps, rounding[None] + 2 * eps * sizes)
        improvable = sum_actions(probs * lacking) > 0
        probs = jnp.where(improvable[None], _uniform(process.allowed & (lacking == 0), dtype), probs)
        change = jnp.abs(values - previous + (correction - previous_correction))
        settled = ~jnp.any(improvable) | jnp.all(change <= rounding)
        unbounded = jnp.any(values > endless)
        error = jnp.where(jnp.isnan(best + rounding).any(), jnp.nan, _bellman_error(values + best, values))
        status = verdict(settled & ~unbounded & ~jnp.isnan(error), infeasible=unbounded)
        return (probs, values, correction, lacking), error, status

    solved, (values, _, lacking) = first.status == Status.CONVERGED, first.state
    probs = _uniform(process.allowed & ~(solved & (lacking > 0)), dtype)
    start = (probs, jnp.full_like(values, jnp.inf), jnp.zeros_like(values), lacking)
    last = converge(step, start, max_steps=_MAX_IMPROVEMENTS, valid=needed)
    _, values, correction, lacking = last.state
    last = last._replace(state=Optimum(values + correction, offset, lacking), steps=first.steps + last.steps)
    return choose(needed & (~solved | (last.status == Status.CONVERGED)), last, first)


@jit
def _look_further(tasks: TaskFamily, outcome: Outcome[Optimum]) -> Outcome[Optimum]:
    (process, _), (values, offset, lacking) = _centred(tasks), outcome.state
    needed = discounted_ties(process, process.allowed & (lacking == 0)).any()
    needed &= outcome.status == Status.CONVERGED
    lacking = when(needed, lambda lacking: break_ties(process, values, lacking), lacking)
    return outcome._replace(state=Optimum(values, offset, lacking))


def _uniform(actions: Array, dtype: jnp.dtype) -> Array:
    return normalize(actions.astype(dtype), 0)


_Args = tuple[Process, Array, Bool[Array, "A S G"]]
"""The process, the offset of its values, and the optimal actions."""


def _bellman_condition(values: Array, args: _Args) -> Array:
    process, offset, optimal = args
    return values - sum_actions(_uniform(optimal, values.dtype) * process.action_values(values, offset))


def _bellman_solve(_: object, rhs: Array, values: Array, args: _Args) -> Array:
    return Chain(args[0], Links.of(args[0]), _uniform(args[2], values.dtype)).values(rhs)


def _read(values: Array, args: _Args) -> tuple[Array, Array]:
    return values + args[1], jnp.sum(args[0].weights * (values + args[1]))


@jit
def _report(tasks: TaskFamily, outcome: Outcome[Optimum], on_failure: OnFailure) -> OptimalValues:
    process, ((values, offset, lacking), status, residual, steps) = Process.of(tasks), outcome
    args = (process, offset, process.allowed & (lacking == 0))
    values = jnp.where(status == Status.INVALID_INPUT, jnp.nan, values)
    rule = Rule(_bellman_condition, _bellman_solve, _read)
    values, utility = implicit(rule, _read(values, args), values, args, status=status, on_failure=on_failure)
    return OptimalValues(
        status, residual, steps, jnp.where(tasks.solvable, values.T, -jnp.inf), args[2].T, utility
    )
