"""Optimal values for all goals: value iteration, and policy iteration where that is slow or unsafe."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.core.checks import is_traced
from telicjax.core.implicit import OnFailure, Rule, detach, implicit
from telicjax.core.logspace import normalize
from telicjax.core.loop import Outcome, choose, converge
from telicjax.core.status import AbstractResult, Status, verdict
from telicjax.relevance.evaluation import Chain, Links, endless_value, evaluate
from telicjax.relevance.process import Process, max_actions, shortfall, sum_actions
from telicjax.worlds.tasks import TaskFamily, require_tasks

_SWEEPS = 8
_MAX_IMPROVEMENTS = 1000


class OptimalValues(AbstractResult):
    """The best that can be done with unlimited information.

    Attributes:
        values: `V*(g, s)`, which is `-inf` where the pair is unsolvable.
        optimal: the actions that attain it, up to rounding.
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


def solve_optimal(tasks: TaskFamily) -> Outcome[Float[Array, "S G"]]:
    """`V*`, without derivatives."""
    require_tasks(tasks)
    outcome = _value_iteration(tasks, tasks.valid())
    # Most eager calls end here, and so never plan or compile an elimination.
    if is_traced(outcome) or outcome.status != Status.CONVERGED:
        outcome = _policy_iteration(tasks, outcome)
    if not is_traced(outcome) and outcome.status == Status.INFEASIBLE:
        raise ValueError("tasks has rewards that can be collected for ever; set a discount below 1")
    return outcome


def _backup(process: Process, values: Array) -> Array:
    return max_actions(jnp.where(process.allowed, process.action_values(values), -jnp.inf))


def _bellman_error(new: Array, old: Array) -> Array:
    return jnp.max(jnp.abs(new - old) / (jnp.abs(new) + jnp.finfo(new.dtype).tiny))


@eqx.filter_jit
def _value_iteration(tasks: TaskFamily, valid: Array) -> Outcome:
    process = Process.of(detach(tasks))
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
    return converge(step, jnp.zeros_like(process.weights), max_steps=sweeps // _SWEEPS, valid=valid)


@eqx.filter_jit
def _policy_iteration(tasks: TaskFamily, first: Outcome) -> Outcome:
    """Finish what value iteration left. The uniform policy surely ends, and so do its improvements."""
    process = Process.of(detach(tasks))
    links, dtype = Links.of(process), first.state.dtype
    endless = endless_value(process)

    def step(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array, Array]:
        probs, previous = state
        _, values = evaluate(process, links, probs)
        lacking = shortfall(process, values)
        improvable = sum_actions(probs * lacking) > 0
        probs = jnp.where(improvable[None], _uniform(process.allowed & (lacking == 0), dtype), probs)
        settled = ~jnp.any(improvable) | (_bellman_error(values, previous) <= 4 * jnp.finfo(dtype).eps)
        unbounded = jnp.any(values > endless)
        error = jnp.where(jnp.isnan(values).any(), jnp.nan, _bellman_error(_backup(process, values), values))
        return (probs, values), error, verdict(settled & ~unbounded & ~jnp.isnan(error), infeasible=unbounded)

    needed = first.status == Status.STEP_LIMIT
    start = (_uniform(process.allowed, dtype), jnp.full_like(first.state, jnp.inf))
    last = converge(step, start, max_steps=_MAX_IMPROVEMENTS, valid=needed)
    last = last._replace(state=last.state[1], steps=first.steps + last.steps)
    return choose(needed, last, first)


def _uniform(actions: Array, dtype: jnp.dtype) -> Array:
    return normalize(actions.astype(dtype), 0)


def _greedy(values: Array, process: Process) -> Array:
    process, values = detach((process, values))
    return _uniform(process.allowed & (shortfall(process, values) == 0), values.dtype)


def _bellman_condition(values: Array, process: Process) -> Array:
    return values - sum_actions(_greedy(values, process) * process.action_values(values))


def _bellman_solve(_: object, rhs: Array, values: Array, process: Process) -> Array:
    return Chain(process, Links.of(process), _greedy(values, process)).values(rhs)


@eqx.filter_jit
def _report(tasks: TaskFamily, outcome: Outcome, on_failure: OnFailure) -> OptimalValues:
    process, (values, status, residual, steps) = Process.of(tasks), outcome
    optimal = process.allowed & (shortfall(process, values) == 0)
    values = jnp.where(status == Status.INVALID_INPUT, jnp.nan, values)
    rule = Rule(_bellman_condition, _bellman_solve, lambda v, process: (v, jnp.sum(process.weights * v)))
    values, utility = implicit(
        rule, rule.read(values, process), values, process, status=status, on_failure=on_failure
    )
    return OptimalValues(
        status, residual, steps, jnp.where(tasks.solvable, values.T, -jnp.inf), optimal.T, utility
    )
