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
from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, verdict
from telicjax.core.tracing import traced
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.dense import matmul, solve_dense
from telicjax.numerics.loop import choose, converge
from telicjax.numerics.parameters import as_parameters, finite, flatten
from telicjax.numerics.training import Optimizer

# How hard a cost away from the budget is pulled back, against the loss's own pull.
_RESTORING = 2.0
_MAX_RETREATS = 6


class LearnedGoal(AbstractResult):
    """A goal after training.

    On the budget's edge, `residual` is the share of the loss's gradient that the cost's does not balance, or
    the share of the budget that is missed if that is more. Elsewhere it is the gradient over its peak. It
    is never under a tenth of the way that the parameters still have to go, as a mean share of their sizes.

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
    goal = as_parameters(goal, "goal")
    updates = Optimizer(optimizer, eqx.filter(goal, eqx.is_inexact_array))
    return train(traced(objective, goal), goal, updates, budget, *options)


class _Training(NamedTuple):
    x: Array
    sizes: Array  # the most that each parameter has been
    gradient: Array
    unit: Array  # of the loss, as the optimizer sees it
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


def _norm(vector: Array) -> Array:
    """The length, without the squares that would underflow or overflow."""
    peak = jnp.max(jnp.abs(vector))
    return peak * jnp.linalg.norm(safe_divide(vector, peak))


def _way_left(old: _Training, new: _Training) -> Array:
    """How far the parameters still have to go by their last secants, as a mean share of their sizes.

    A small gradient does not show this after a steep start, nor for parameters in mixed units.
    """
    eps, change = jnp.finfo(new.x.dtype).eps, new.gradient - old.gradient
    left = jnp.abs(new.gradient / change * (new.x - old.x)) / new.sizes
    rounding = 8 * eps * (jnp.abs(new.values[0]) + eps * jnp.abs(new.losses[0]))
    settled = (jnp.abs(new.gradient) * new.sizes <= rounding) & ((new.sizes > 0) | (new.gradient == 0))
    return jnp.mean(jnp.where(settled, 0, jnp.fmin(jnp.where(old.taken > 0, left, 1), 1)))


def _ignores_scale(optimizer: Optimizer, parameters: PyTree) -> Array:
    """Whether the optimizer's first step is as long for a small gradient as for a large one, as Adam's is."""
    zeros, one = optax.tree.zeros_like(parameters), jnp.ones((), flatten(parameters)[0].dtype)

    def stride(size: Array) -> Array:
        gradient = optax.tree.full_like(zeros, size)
        moved = optimizer.step(zeros, optimizer.init(zeros), one, gradient, lambda _: one)[0]
        return _norm(flatten(moved)[0])

    short, long = jax.lax.map(stride, jnp.stack([one / 1000, one]))
    return jnp.abs(short - long) < long / 10


@jit
def train(
    objective: Callable,
    goal: PyTree,
    optimizer: Optimizer,
    budget: Any,
    tolerance: Array,
    valid: Array,
    steps: int,
    on_failure: OnFailure,
) -> LearnedGoal:
    """`learn_goal` for arguments that have been checked and traced."""
    start, rebuild = flatten(goal)
    zero = jnp.zeros((), start.dtype)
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
    scale_free = _ignores_scale(detach(optimizer), detach(arrays(start)))

    def step(old: _Training) -> tuple[_Training, Array, Array]:
        x = old.x + old.move
        (loss, cost), pull = jax.vjp(frozen, x)
        gradient, price, missed = pull((zero + 1, zero))[0], zero, zero
        size = _norm(gradient)
        largest = jnp.maximum(old.largest, size)
        if budget is not None:
            normal, excess = pull((zero, zero + 1))[0], cost / aim - 1
            length = _norm(normal)
            normal = safe_divide(normal, length)
            force = jnp.where(excess > 0, jnp.where(largest > 0, largest, 1), size)
            push = jnp.maximum(_RESTORING * force * jnp.minimum(excess, 1) - matmul(gradient, normal), 0)
            price, gradient = safe_divide(push, length), gradient + push * normal
            missed = jnp.where(price > 0, jnp.abs(excess), jnp.maximum(excess, 0))
        # Adam's own epsilon and squares would undo its indifference to the loss's units.
        extreme = scale_free & (size > 0) & ((size < 1e-5) | (size > 1e10))
        unit = jnp.where((old.taken == 0) & extreme, size, old.unit)

        def merit(parameters: PyTree) -> Array:
            loss, cost = frozen(flatten(parameters)[0])
            return (loss + price * cost) / unit

        value, values = (loss + price * cost) / unit, jnp.stack([loss, cost])
        moved, memory = optimizer.step(arrays(x), old.memory, value, arrays(gradient / unit), merit)
        sizes, move = jnp.maximum(old.sizes, jnp.abs(finite(x))), finite(flatten(moved)[0] - x)
        new = _Training(
            x, sizes, gradient, unit, values, price, memory, move, largest, zero, count, *old[-2:]
        )
        unbalanced = safe_divide(_norm(gradient), jnp.where(price > 0, size, largest))
        new = new._replace(residual=jnp.stack([unbalanced, missed, _way_left(old, new) / 10]).max())
        usable = jnp.isfinite(values).all() & jnp.isfinite(gradient).all()
        # Staying put in the end gives the optimizer's momentum time to turn.
        shorter = jnp.where(old.retreats < _MAX_RETREATS, old.move / 2, 0)
        new = choose(usable, new, old._replace(move=shorter, retreats=old.retreats + 1))
        new = new._replace(losses=new.losses.at[old.taken].set(new.values[0]), taken=old.taken + 1)
        status = verdict((new.residual <= tolerance) & (budget is None or new.values[1] <= budget))
        failure = jnp.where(jnp.any(values == jnp.inf), Status.INFEASIBLE, Status.INVALID_INPUT)
        return new, new.residual, jnp.where(~usable & (old.taken == 0), failure, status)

    blank, count, zeros = jnp.full(2, jnp.nan, start.dtype), jnp.int32(0), jnp.zeros_like(start)
    memory, losses = optimizer.init(arrays(start)), jnp.zeros(steps, start.dtype)
    training = _Training(
        start, zeros, zeros, zero + 1, blank, zero, memory, zeros, zero, zero + jnp.inf, count, losses, count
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
