"""Optimal values for all goals: value iteration, and policy iteration where that is slow or unsafe."""

import dataclasses
from typing import ClassVar, NamedTuple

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
from telicjax.mdp.process import Process, action_gaps, beyond_rounding, max_actions, sum_actions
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
        gaps: `V* - Q*` of each allowed action, which is exactly 0 for the optimal ones.
    """

    values: Float[Array, "S G"]
    offset: Float[Array, "1 G"]
    gaps: Float[Array, "A S G"]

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

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> float(tx.optimal_values(tasks).utility.round(3))
        -1.0
    """

    values: Float[Array, "G S"]
    optimal: Bool[Array, "G S A"]
    utility: Float[Array, ""]
    _advice: ClassVar[dict[Status, str]] = {
        Status.STEP_LIMIT: "Policy iteration did not settle. Use float64 (JAX_ENABLE_X64=1).",
        Status.NO_PROGRESS: "A policy could not be evaluated. Use float64, or a lower discount.",
        Status.INFEASIBLE: "Rewards can be collected for ever. Set a discount below 1.",
    }


def optimal_values(tasks: TaskFamily, *, on_failure: OnFailure = "nan") -> OptimalValues:
    """Solve `V*(g, s) = max_a r(g, s, a) + γ E[V*(g, s')]`, to the precision of the arithmetic.

    The residual is the largest relative Bellman error. Rewards that can be collected for ever without
    discount raise an error, or give `Status.INFEASIBLE` when traced.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> tx.optimal_values(tasks).values.tolist()
        [[0.0, -1.0, -2.0], [-2.0, -1.0, 0.0]]
    """
    require_tasks(tasks)
    return _report(*solve_optimal(tasks), on_failure)


def solve_optimal(tasks: TaskFamily) -> tuple[Process, Outcome[Optimum]]:
    """The tasks in the solvers' layout, which keeps their derivatives, and their optimum, which has none."""
    process, outcome, unfinished = _value_iteration(tasks, tasks.valid())
    # Most eager calls skip this, and so never plan or compile an elimination.
    if is_traced(unfinished) or unfinished:
        outcome = _policy_iteration(process, outcome, unfinished)
    if not is_traced(outcome) and outcome.status == Status.INFEASIBLE:
        raise ValueError("tasks has rewards that can be collected for ever; set a discount below 1")
    stops = (tasks.discount, tasks.environment.done)
    if is_traced(stops) or np.asarray(stops[0]) < 1 or np.asarray(stops[1]).any():
        outcome = _look_further(process, outcome)
    return process, outcome


def _centred(process: Process) -> tuple[Process, Float[Array, "1 G"]]:
    """The process less the reward that all states share, for the goals that only the discount ends."""
    process = detach(process)
    best, leaving = max_actions(process.rewards), process.leaving.max()
    shiftable = process.active.all(0) & (process.leaving.min() == leaving) & (leaving > 0)
    shift = jnp.where(shiftable, jnp.clip(0, best.min(0), best.max(0)), 0)[None]
    return dataclasses.replace(process, rewards=process.rewards - shift[None]), safe_divide(shift, leaving)


def _bellman_error(new: Array, old: Array) -> Array:
    return jnp.max(jnp.abs(new - old) / (jnp.abs(new) + jnp.finfo(new.dtype).tiny))


@jit
def _value_iteration(tasks: TaskFamily, valid: Array) -> tuple[Process, Outcome[Optimum], Array]:
    """The process, the outcome, and whether that leaves work for policy iteration."""
    original = Process.of(tasks)
    (process, offset), (outcomes, _, states) = _centred(original), original.flow.shape
    limits = jnp.finfo(offset.dtype)

    def backup(_: Array, values: Array) -> Array:
        return max_actions(process.action_values(values), process.allowed)

    def step(values: Array) -> tuple[Array, Array, Array]:
        new = jax.lax.fori_loop(0, _SWEEPS, backup, values, unroll=2)
        error = _bellman_error(new, values) / _SWEEPS
        return new, error, verdict(error <= limits.eps)

    # With free loops and rewards of both signs, or free loops that avoid a costly end, value iteration can
    # settle on values that no ending policy has.
    rewards = jnp.where(process.allowed & process.active[None], process.rewards, jnp.nan)
    unsafe = jnp.any((rewards >= 0) & (process.leaving == 0)[..., None]) & jnp.any(rewards < 0)
    sweeps = jnp.where(unsafe, 0, 400 + (states if outcomes == 1 else 2 * states))
    found = converge(step, jnp.zeros_like(process.weights), max_steps=sweeps // _SWEEPS, valid=valid)
    gaps, size = action_gaps(process, found.state), jnp.abs(found.state)
    tied = process.allowed & (gaps == 0)
    worth = max_actions(jnp.abs(process.rewards) + process.leaving[..., None] * size[None], tied)
    coarse = (float(limits.eps) ** 0.8 * size > _COARSE * worth) & (size > limits.tiny**0.5)
    coarse &= sum_actions(tied.astype(jnp.int32)) > 1
    unfinished = (found.status == Status.STEP_LIMIT) | ((found.status == Status.CONVERGED) & coarse.any())
    return original, Outcome(Optimum(found.state, offset, gaps), *found[1:]), unfinished


@jit
def _policy_iteration(process: Process, first: Outcome[Optimum], needed: Array) -> Outcome[Optimum]:
    """Finish what value iteration left. The uniform policy surely ends, and so do its improvements."""
    process, offset = _centred(process)
    links, dtype = Links.of(process), offset.dtype
    endless, eps = endless_value(process), jnp.finfo(dtype).eps
    unrewarded = dataclasses.replace(process, rewards=jnp.zeros((1, 1, 1), dtype))

    def step(state: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array, Array]:
        probs, previous, previous_correction, _ = state
        chain, values = evaluate(process, links, probs)
        # One step of iterative refinement: over a long horizon, values are too large to hold the advantages.
        advantages, sizes = process.advantages(values)
        size = sum_actions(probs * sizes)
        correction = chain.values(sum_actions(probs * advantages))
        advantages += unrewarded.advantages(correction)[0]
        best = max_actions(advantages, process.allowed)
        # Rounding adds up along the way, but two actions share all of it except that before their paths meet.
        rounding = eps * jnp.minimum(2 * chain.values(size), 32 * size.max(0, keepdims=True))
        gaps = jnp.where(process.allowed, best[None] - advantages, 0)
        gaps = beyond_rounding(gaps, rounding[None] + 2 * eps * sizes)
        improvable = sum_actions(probs * gaps) > 0
        probs = jnp.where(improvable[None], _uniform(process.allowed & (gaps == 0), dtype), probs)
        change = jnp.abs(values - previous + (correction - previous_correction))
        settled = ~jnp.any(improvable) | jnp.all(change <= rounding)
        unbounded = jnp.any(values > endless)
        error = jnp.where(jnp.isnan(best + rounding).any(), jnp.nan, _bellman_error(values + best, values))
        status = verdict(settled & ~unbounded & ~jnp.isnan(error), infeasible=unbounded)
        return (probs, values, correction, gaps), error, status

    solved, (values, _, gaps) = first.status == Status.CONVERGED, first.state
    probs = _uniform(process.allowed & ~(solved & (gaps > 0)), dtype)
    start = (probs, jnp.full_like(values, jnp.inf), jnp.zeros_like(values), gaps)
    state, status, residual, steps = converge(step, start, max_steps=_MAX_IMPROVEMENTS, valid=needed)
    _, values, correction, gaps = state
    last = Outcome(Optimum(values + correction, offset, gaps), status, residual, first.steps + steps)
    return choose(needed & (~solved | (last.status == Status.CONVERGED)), last, first)


@jit
def _look_further(process: Process, outcome: Outcome[Optimum]) -> Outcome[Optimum]:
    (process, _), (values, offset, gaps) = _centred(process), outcome.state
    needed = discounted_ties(process, process.allowed & (gaps == 0)).any()
    needed &= outcome.status == Status.CONVERGED
    gaps = when(needed, lambda gaps: break_ties(process, values, gaps), gaps)
    return outcome._replace(state=Optimum(values, offset, gaps))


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
def _report(process: Process, outcome: Outcome[Optimum], on_failure: OnFailure) -> OptimalValues:
    (values, offset, gaps), status, residual, steps = outcome
    args = (process, offset, process.allowed & (gaps == 0))
    values = jnp.where(status == Status.INVALID_INPUT, jnp.nan, values)
    rule = Rule(_bellman_condition, _bellman_solve, _read)
    values, utility = implicit(rule, _read(values, args), values, args, status=status, on_failure=on_failure)
    return OptimalValues(status, residual, steps, process.public(values), args[2].T, utility)
