"""Goals learned by gradient, through the derivatives of the projection."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import as_setting, require, require_count, require_shape, require_within
from telicjax.core.implicit import OnFailure, Rule, detach, implicit
from telicjax.core.linear import matmul, solve_dense
from telicjax.core.logspace import safe_divide
from telicjax.core.loop import choose, converge
from telicjax.core.status import AbstractResult, Status, verdict
from telicjax.telic.parameters import as_parameters, flatten

# How hard a cost away from the budget is pulled back, against the loss's own pull.
_RESTORING = 2.0
_MAX_RETREATS = 6


class LearnedGoal(AbstractResult):
    """A goal after training.

    On the budget's edge, `residual` is the share of the loss's gradient that the cost's does not balance, or
    the share of the budget that is missed if that is more. Elsewhere it is the gradient over its peak.

    Attributes:
        goal: the last goal whose objective was finite.
        loss: its loss.
        cost: its cost, or 0 without a budget.
        price: the fall in loss for each further unit of budget.
        losses: the loss at each step; once training has stopped, the last value repeats.
    """

    goal: PyTree
    loss: Float[Array, ""]
    cost: Float[Array, ""]
    price: Float[Array, ""]
    losses: Float[Array, " steps"]


def learn_goal(
    objective: Callable[[PyTree], Any],
    goal: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    budget: ArrayLike | None = None,
    tolerance: ArrayLike = 1e-3,
    on_failure: OnFailure = "nan",
) -> LearnedGoal:
    """Train the floating-point arrays of `goal`, any module or pytree, with any optax optimizer.

    `objective(goal)` gives a loss or, with a `budget`, a loss and a cost that must stay within it, such as a
    telic distance. The optimizer then sees the gradient along the budget's edge plus a pull toward it, and
    aims `tolerance` inside. An update that makes the objective infinite or NaN, as an infeasible goal does,
    is halved. A converged result has implicit derivatives in `budget` and whatever the objective holds.
    """
    valid = require_within("tolerance", tolerance, 0, 0.5)
    if budget is not None:
        require_shape("budget", budget, ())
        valid &= require(lambda _, b: (b > 0) & (b < math.inf), budget, message="budget must be positive")
        budget = as_setting(budget)
    options = (as_setting(tolerance), jnp.asarray(valid), require_count("steps", steps), on_failure)
    return _learn(objective, as_parameters(goal, "goal"), optimizer, budget, *options)


class _Training(NamedTuple):
    x: Array
    values: Array
    price: Array
    memory: Any
    move: Array
    largest: Array
    residual: Array
    retreats: Array
    losses: Array
    taken: Array


class _Problem(NamedTuple):
    values_at: Callable[[Array], tuple[Array, Array]]
    limit: Array
    active: Array


def _lagrangian(solution: tuple[Array, Array], problem: _Problem) -> Array:
    loss, cost = problem.values_at(solution[0])
    return loss + jnp.where(problem.active, solution[1] * (cost - problem.limit), solution[1] ** 2 / 2)


_LOSS = Rule(jax.grad(_lagrangian), solve_dense, _lagrangian, stationary=True)
_GOAL = Rule(
    jax.grad(_lagrangian), solve_dense, lambda found, problem: (*found, problem.values_at(found[0])[1])
)


@eqx.filter_jit
def _learn(
    objective: Callable,
    goal: PyTree,
    optimizer: optax.GradientTransformation,
    budget: Any,
    tolerance: Array,
    valid: Array,
    steps: int,
    on_failure: OnFailure,
) -> LearnedGoal:
    start, rebuild = flatten(goal)
    optimizer, zero = optax.with_extra_args_support(optimizer), jnp.zeros((), start.dtype)
    limit = zero + jnp.inf if budget is None else (budget * (1 - tolerance)).astype(start.dtype)

    def evaluate(x: Array) -> tuple[Array, Array]:
        values = objective(rebuild(x))
        if [jnp.shape(value) for value in jax.tree.leaves(values)] != [()] * (1 if budget is None else 2):
            raise ValueError("objective must return a loss, or a loss and a cost if there is a budget")
        loss, cost = (values, zero) if budget is None else values
        return jnp.asarray(loss, x.dtype), jnp.asarray(cost, x.dtype)

    def arrays(x: Array) -> PyTree:
        return eqx.filter(rebuild(x), eqx.is_inexact_array)

    values_at = eqx.filter_closure_convert(evaluate, start)
    frozen, aim = detach((values_at, limit))

    def step(old: _Training) -> tuple[_Training, Array, Array]:
        x = old.x + old.move
        (loss, cost), pull = jax.vjp(frozen, x)
        gradient, price, missed = pull((zero + 1, zero))[0], zero, zero
        size = jnp.linalg.norm(gradient)
        largest = jnp.maximum(old.largest, size)
        if budget is not None:
            normal, excess = pull((zero, zero + 1))[0], cost / aim - 1
            length = jnp.linalg.norm(normal)
            force = jnp.where(excess > 0, jnp.where(largest > 0, largest, 1), size)
            push = _RESTORING * force * jnp.minimum(excess, 1) - safe_divide(matmul(gradient, normal), length)
            price = safe_divide(jnp.maximum(push, 0), length)
            gradient = gradient + price * normal
            missed = jnp.where(price > 0, jnp.abs(excess), jnp.maximum(excess, 0))
        residual = jnp.maximum(
            safe_divide(jnp.linalg.norm(gradient), jnp.where(price > 0, size, largest)), missed
        )

        def merit(parameters: PyTree) -> Array:
            loss, cost = frozen(flatten(parameters)[0])
            return loss + price * cost

        extra = {"value": loss + price * cost, "grad": arrays(gradient), "value_fn": merit}
        changes, memory = optimizer.update(arrays(gradient), old.memory, arrays(x), **extra)
        values, move = jnp.stack([loss, cost]), flatten(changes)[0]
        new = _Training(x, values, price, memory, move, largest, residual, 0 * old.retreats, *old[-2:])
        usable = jnp.isfinite(values).all() & jnp.isfinite(gradient).all()
        # Staying put in the end gives the optimizer's momentum time to turn.
        shorter = jnp.where(old.retreats < _MAX_RETREATS, old.move / 2, 0)
        new = choose(usable, new, old._replace(move=shorter, retreats=old.retreats + 1))
        new = new._replace(losses=new.losses.at[old.taken].set(new.values[0]), taken=old.taken + 1)
        status = verdict(new.residual <= tolerance)
        failure = jnp.where(jnp.any(values == jnp.inf), Status.INFEASIBLE, Status.INVALID_INPUT)
        return new, new.residual, jnp.where(~usable & (old.taken == 0), failure, status)

    blank, count = jnp.full(2, jnp.nan, start.dtype), jnp.int32(0)
    memory, losses = optimizer.init(arrays(start)), jnp.zeros(steps, start.dtype)
    training = _Training(
        start, blank, zero, memory, jnp.zeros_like(start), zero, zero + jnp.inf, count, losses, count
    )
    outcome = converge(step, training, max_steps=steps, valid=valid)
    last, status = outcome.state, outcome.status
    solution, problem = (
        (last.x, last.price),
        _Problem(values_at, jnp.where(last.price > 0, limit, 0), last.price > 0),
    )
    loss = implicit(_LOSS, last.values[0], solution, problem, status=status, on_failure=on_failure)
    x, price, cost = implicit(
        _GOAL, (*solution, last.values[1]), solution, problem, status=status, on_failure=on_failure
    )
    losses = jnp.where(jnp.arange(steps) < last.taken, last.losses, last.values[0])
    return LearnedGoal(*outcome[1:], rebuild(x), loss, cost, price, losses)
