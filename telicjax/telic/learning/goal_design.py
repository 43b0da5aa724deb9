"""Goals learned by gradient, through the derivatives of the projection."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting, require, require_count, require_key, require_shape
from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, verdict
from telicjax.core.tracing import traced
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.dense import matmul, solve_dense
from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import as_parameters, finite, flatten
from telicjax.numerics.settings import Settings
from telicjax.numerics.training import Assessment, Optimizer, train
from telicjax.telic.learning.goal_training import Course, Trained, failure_of, norm, train_on_samples

# How hard a cost away from the budget is pulled back, against the loss's own pull.
_RESTORING = 2.0
# The derivatives of a sampled objective's optimum are those of a mean over this many keys.
_DERIVATIVE_DRAWS = 32


class LearnedGoal(AbstractResult):
    """A goal after training.

    On the budget's edge, `residual` is the share of the loss's gradient that the cost's does not balance, or
    the share of the budget that is missed if that is more. Elsewhere it is the gradient over its peak. It
    is never under a tenth of the way that the parameters still have to go, as a mean share of their sizes.
    With a key it is an upper confidence bound from fresh samples, over which `loss` and `cost` are means.

    Attributes:
        goal: the last goal whose objective was finite.
        loss: its loss.
        cost: its cost, or 0 without a budget.
        price: the fall in loss for each further unit of budget.
        losses: the loss at each step; once training has stopped, the last value repeats.
        loss_error: the standard error of `loss`, or 0 without a key.
        cost_error: that of `cost`.

    Examples:
        >>> learned = tx.learn_goal(lambda x: (-x, x**2), 1.0, optax.sgd(0.3), steps=200, budget=4.0)
        >>> print(f"{learned.price:.2f}")  # the slope of √budget
        0.25
    """

    goal: PyTree
    loss: Float[Array, ""]
    cost: Float[Array, ""]
    price: Float[Array, ""]
    losses: Float[Array, " steps"]
    loss_error: Float[Array, ""]
    cost_error: Float[Array, ""]
    _advice: ClassVar = {
        Status.STEP_LIMIT: "Raise steps, let the learning rate decay, or loosen tolerance.",
        Status.INFEASIBLE: "The objective is infinite at the first goal. Start from one that can be met.",
        Status.INVALID_INPUT: "The objective is NaN at the first goal, or a traced argument is out of range.",
        Status.TOO_FEW_SAMPLES: "Draw more samples in the objective, raise steps, or loosen tolerance.",
    }


def learn_goal(
    objective: Callable[..., Array | tuple[Array, Array]],
    goal: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    budget: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
) -> LearnedGoal:
    """Train the floating-point arrays of `goal`, any module or pytree, with any optax optimizer.

    `objective(goal)` gives a loss or, with a `budget`, a loss and a cost that must stay within it, such as a
    telic distance. The optimizer then sees the gradient along the budget's edge plus a pull toward it, and
    aims `tolerance` inside. An update that makes the objective infinite or NaN, as an infeasible goal does,
    is halved. A converged result has implicit derivatives in `budget` and whatever the objective holds.

    With a `key`, `objective(goal, key)` gets a new one at each step, and its mean over keys is minimized. All
    `steps` are taken, and the goal is then judged on fresh keys. `tolerance` is 0.05 then, else 1e-3.

    Examples:
        >>> learned = tx.learn_goal(lambda x: (-x, x**2), 1.0, optax.sgd(0.3), steps=200, budget=4.0)
        >>> print(learned.converged, f"{learned.goal:.2f}")  # the greatest x with x² ≤ 4
        True 2.00
        >>> noisy = lambda x, key: jnp.mean((x - 3 - jax.random.normal(key, (100,))) ** 2)
        >>> learned = tx.learn_goal(noisy, 0.0, optax.sgd(0.02), steps=300, key=jax.random.key(0))
        >>> print(learned.converged, f"{learned.goal:.1f}")
        True 3.0
    """
    steps = require_count("steps", steps)
    settings = Settings.of(tolerance, steps, on_failure, largest=0.5)
    if budget is not None:
        require_shape("budget", budget, ())
        valid = require(lambda _, b: (b > 0) & (b < math.inf), budget, message="budget must be positive")
        budget, settings = as_setting(budget), settings.only_if(valid)
    goal = as_parameters(goal, "goal")
    updates = Optimizer(optimizer, eqx.filter(goal, eqx.is_inexact_array))
    keys = () if key is None else (require_key(key),)
    objective = traced(objective, goal, *keys, name="objective")
    return train_goal(objective, goal, updates, budget, steps, settings, *keys)


class _Training(NamedTuple):
    x: Array
    sizes: Array  # the most that each parameter has been
    gradient: Array
    unit: Array  # of the loss, as the optimizer sees it
    values: Array
    price: Array
    largest: Array
    residual: Array
    first_loss: Array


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


def _way_left(old: _Training, new: _Training, started: Array) -> Array:
    """How far the parameters still have to go by their last secants, as a mean share of their sizes.

    A small gradient does not show this after a steep start, nor for parameters in mixed units.
    """
    eps, change = jnp.finfo(new.x.dtype).eps, new.gradient - old.gradient
    left = jnp.abs(new.gradient / change * (new.x - old.x)) / new.sizes
    rounding = 8 * eps * (jnp.abs(new.values[0]) + eps * jnp.abs(new.first_loss))
    settled = (jnp.abs(new.gradient) * new.sizes <= rounding) & ((new.sizes > 0) | (new.gradient == 0))
    return jnp.mean(jnp.where(settled, 0, jnp.fmin(jnp.where(started, left, 1), 1)))


def _ignores_scale(optimizer: Optimizer, parameters: PyTree) -> Array:
    """Whether the optimizer's first step is as long for a small gradient as for a large one, as Adam's is."""
    zeros, one = optax.tree.zeros_like(parameters), jnp.ones((), flatten(parameters)[0].dtype)

    def stride(size: Array) -> Array:
        gradient = optax.tree.full_like(zeros, size)
        moved = optimizer.step(zeros, optimizer.init(zeros), one, gradient, lambda _: one)[0]
        return norm(flatten(moved)[0])

    short, long = jax.lax.map(stride, jnp.stack([one / 1000, one]))
    return jnp.abs(short - long) < long / 10


@jit
def train_goal(
    objective: Callable,
    goal: PyTree,
    optimizer: Optimizer,
    budget: PyTree,
    steps: int,
    settings: Settings,
    key: PRNGKeyArray | None = None,
) -> LearnedGoal:
    """`learn_goal` for arguments that have been checked and traced."""
    start, rebuild = flatten(goal)
    zero, default = jnp.zeros((), start.dtype), 1e-3 if key is None else 0.05
    tolerance = settings.tolerance_in(start.dtype, default, default)
    inside = tolerance if key is None else tolerance / 2
    limit = zero + jnp.inf if budget is None else (budget * (1 - inside)).astype(start.dtype)

    def evaluate(x: Array, *key: PRNGKeyArray) -> tuple[Array, Array]:
        values = objective(rebuild(x), *key)
        if [jnp.shape(value) for value in jax.tree.leaves(values)] != [()] * (1 if budget is None else 2):
            raise ValueError("objective must return a loss, or a loss and a cost if there is a budget")
        loss, cost = (values, zero) if budget is None else values
        return jnp.asarray(loss, x.dtype), jnp.asarray(cost, x.dtype)

    def arrays(x: Array) -> PyTree:
        return eqx.filter(rebuild(x), eqx.is_inexact_array)

    scale_free = _ignores_scale(detach(optimizer), detach(arrays(start)))
    aim = None if budget is None else detach(limit)
    course = Course(start, arrays, optimizer, scale_free, aim, tolerance, steps, settings.valid)
    if key is None:
        values_at = eqx.filter_closure_convert(evaluate, start)
        found = _train_exactly(detach(values_at), course, budget)
    else:
        training, derivatives = jax.random.split(key)
        found = train_on_samples(detach(eqx.filter_closure_convert(evaluate, start, key)), course, training)

        def averaged(x: Array) -> tuple[Array, Array]:
            keys = jax.random.split(derivatives, _DERIVATIVE_DRAWS)
            return jax.tree.map(jnp.mean, jax.lax.map(functools.partial(evaluate, x), keys))

        values_at = eqx.filter_closure_convert(averaged, start)
    solution, active = (found.x, found.price), found.price > 0
    problem = _Problem(values_at, jnp.where(active, limit, 0), active)
    attach = functools.partial(implicit, status=found.status, on_failure=settings.on_failure)
    loss = attach(_LOSS, found.values[0], solution, problem)
    x, price, cost = attach(_GOAL, (*solution, found.values[1]), solution, problem)
    return LearnedGoal(
        found.status, found.residual, found.steps, rebuild(x), loss, cost, price, found.losses, *found.errors
    )


def _train_exactly(frozen: Callable[[Array], tuple[Array, Array]], course: Course, budget: PyTree) -> Trained:
    start, arrays, optimizer, _, aim, tolerance, steps, valid = course
    zero = jnp.zeros((), start.dtype)

    def assess(parameters: PyTree, old: _Training, trip: Array) -> Assessment[_Training]:
        x = flatten(parameters)[0]
        (loss, cost), pull = jax.vjp(frozen, x)
        gradient, price, missed = pull((zero + 1, zero))[0], zero, zero
        size = norm(gradient)
        largest = jnp.maximum(old.largest, size)
        if aim is not None:
            normal, excess = pull((zero, zero + 1))[0], cost / aim - 1
            length = norm(normal)
            normal = safe_divide(normal, length)
            force = jnp.where(excess > 0, jnp.where(largest > 0, largest, 1), size)
            push = jnp.maximum(_RESTORING * force * jnp.minimum(excess, 1) - matmul(gradient, normal), 0)
            price, gradient = safe_divide(push, length), gradient + push * normal
            missed = jnp.where(price > 0, jnp.abs(excess), jnp.maximum(excess, 0))
        unit = jnp.where(trip == 0, course.unit(size), old.unit)

        def merit(parameters: PyTree) -> Array:
            loss, cost = frozen(flatten(parameters)[0])
            return (loss + price * cost) / unit

        values, sizes = jnp.stack([loss, cost]), jnp.maximum(old.sizes, jnp.abs(finite(x)))
        first_loss = jnp.where(trip == 0, loss, old.first_loss)
        new = _Training(x, sizes, gradient, unit, values, price, largest, zero, first_loss)
        unbalanced = safe_divide(norm(gradient), jnp.where(price > 0, size, largest))
        new = new._replace(residual=jnp.stack([unbalanced, missed, _way_left(old, new, trip > 0) / 10]).max())
        usable = jnp.isfinite(values).all() & jnp.isfinite(gradient).all()
        new = choose(usable, new, old)
        status = verdict((new.residual <= tolerance) & (budget is None or new.values[1] <= budget))
        status = jnp.where(~usable & (trip == 0), failure_of(values), status)
        value = (loss + price * cost) / unit
        return Assessment(value, arrays(gradient / unit), merit, status, new.values[0], new, usable=usable)

    blank, zeros = jnp.full(2, jnp.nan, start.dtype), jnp.zeros_like(start)
    first = _Training(start, zeros, zeros, zero + 1, blank, zero, zero, zero + jnp.inf, zero)
    _, last, losses, status, trips = train(
        assess, arrays(start), optimizer, first, blank[0], length=steps, valid=valid
    )
    return Trained(
        last.x, last.values, jnp.zeros_like(blank), last.price, last.residual, status, trips, losses
    )
