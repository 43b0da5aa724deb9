"""Smooth unconstrained minimization of any pytree, by a quasi-Newton method on the one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import require, require_within
from telicjax.core.implicit import OnFailure, Rule, detach, implicit
from telicjax.core.krylov import solve_symmetric
from telicjax.core.linear import solve_dense
from telicjax.core.loop import Outcome, choose, converge
from telicjax.core.quasi_newton import RecentSteps, WholeInverse
from telicjax.core.status import AbstractResult, Status, verdict

DENSE_SIZE = 400
"""Up to this many parameters the inverse Hessian is kept whole (BFGS); beyond, as recent steps (L-BFGS)."""

_DIRECT_SIZE = 64
_PATIENCE = 60


class Minimum(AbstractResult):
    """A local minimum. `residual` is `max |gradient|`, and `steps` counts evaluations.

    Attributes:
        params: where the objective is least, shaped like the start.
        value: the objective there.
    """

    params: PyTree
    value: Float[Array, ""]


def minimize(
    objective: Callable[[Any, Any], Float[Array, ""]],
    start: PyTree,
    args: PyTree = None,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    on_failure: OnFailure = "nan",
) -> Minimum:
    """Minimize `objective(params, args)` over the floating-point arrays of `start`.

    The result has implicit derivatives in `args` and in whatever the objective closes over. An objective
    that is NaN or `+inf` at some point is backed away from there, so it need only be finite at the start.

    Args:
        tolerance: the largest gradient allowed. By default it is 1e-9 in float64 and 1e-5 in float32, or
            up to `100 max(1, |value|)` times that where rounding stops the gradient from falling further.
    """
    if tolerance is not None:
        require(lambda _, t: t > 0, tolerance, message="tolerance must be positive")
    require_within("max_steps", max_steps, 0, 2**31 - 1)
    start, args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, (start, args))
    tolerance = None if tolerance is None else jnp.asarray(tolerance)
    return _minimize(objective, start, args, tolerance, jnp.asarray(max_steps), on_failure)


@eqx.filter_jit
def _minimize(
    objective: Callable, start: PyTree, args: PyTree, tolerance: Any, max_steps: Array, on_failure: OnFailure
) -> Minimum:
    params, rest = eqx.partition(start, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(params)
    if not flat.size:
        raise ValueError("start holds no floating-point array to optimize")
    loss = eqx.filter_closure_convert(lambda x: objective(eqx.combine(unravel(x), rest), args), flat)
    frozen = detach(loss)
    outcome = descend(
        lambda x, _: (*jax.value_and_grad(frozen)(x), None), flat, tolerance=tolerance, max_steps=max_steps
    )
    best, value = at_minimum(loss, outcome, on_failure)
    return Minimum(*outcome[1:], eqx.combine(unravel(best), rest), value)


def at_minimum(
    loss: Callable[[Array], Array], outcome: Outcome, on_failure: OnFailure
) -> tuple[Float[Array, " N"], Float[Array, ""]]:
    """What `descend` found, with derivatives in the leaves of `loss`, a callable pytree."""
    point, status = outcome.state, outcome.status
    rule = Rule(lambda x, loss: jax.grad(loss)(x), solve_hessian)
    best = implicit(rule, point.x, point.x, loss, status=status, on_failure=on_failure)
    rule = rule._replace(read=lambda x, loss: loss(x), stationary=True)
    return best, implicit(rule, point.value, point.x, loss, status=status, on_failure=on_failure)


def solve_hessian(hessian: Callable[[Array], Array], rhs: Array, *_: Any) -> Array:
    """The `Rule.solve` at a minimum: by conjugate gradients for many unknowns, and NaN if they fail."""
    return solve_dense(hessian, rhs) if rhs.size <= _DIRECT_SIZE else solve_symmetric(hessian, rhs)


class Point(NamedTuple):
    """Parameters, and what `evaluate` gave for them."""

    x: Float[Array, " N"]
    value: Float[Array, ""]
    gradient: Float[Array, " N"]
    carry: Any


class _Search(NamedTuple):
    """`record` is the value and the residual at the last progress, which was `idle` steps ago."""

    point: Point
    curvature: Any
    move: Float[Array, " N"]
    radius: Float[Array, ""]
    record: Float[Array, " 2"]
    idle: Int[Array, ""]


def descend(
    evaluate: Callable[[Array, Any], tuple[Array, Array, Any]],
    start: Float[Array, " N"],
    carry: Any = None,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
    error: float = 0.0,
    work: int = 1,
) -> Outcome[Point]:
    """The loop of `minimize`, with no derivatives, given `value, gradient, carry = evaluate(x, carry)`.

    The carry of the best point so far is passed on, which lets an inner solver start warm. Each step is one
    evaluation, whether it searches a line or begins a new one, so lanes of a batch never wait for each other.
    `error` is how far off a value may be beyond rounding, as when an inner solver stops early. `work` is
    as in `converge`.
    """
    slack = 100 if tolerance is None else 0
    if tolerance is None:
        tolerance = 1e-9 if jnp.finfo(start.dtype).bits == 64 else 1e-5
    kind = WholeInverse if start.size <= DENSE_SIZE else RecentSteps

    def step(search: _Search) -> tuple[_Search, Array, Array]:
        old, move = search.point, search.move
        value, gradient, carry = evaluate(old.x + move, old.carry)
        new = Point(old.x + move, value.astype(start.dtype), gradient, carry)
        first, finite = old.value == jnp.inf, jnp.isfinite(new.value) & jnp.isfinite(new.gradient).all()
        slope, rise = jnp.sum(old.gradient * move), new.value - old.value
        noise = error + 16 * jnp.finfo(start.dtype).eps * jnp.maximum(1, jnp.abs(new.value))
        # Near a minimum the decrease is lost in rounding, but the slope still shows it (Hager and Zhang).
        level = (rise <= noise) & (jnp.sum(new.gradient * move) <= -0.8 * slope)
        accept = finite & ((rise <= 1e-4 * slope) | level)
        change = new.gradient - old.gradient
        convex = ~first & finite & (jnp.sum(change * move) > 0)
        curvature = choose(accept & convex, search.curvature.update(move, change), search.curvature)
        point = choose(accept | first, new, old)

        length = jnp.max(jnp.abs(move))
        radius = jnp.where(accept, jnp.maximum(search.radius, 3 * length), search.radius)
        onward = -curvature.apply(point.gradient)
        broken = ~(jnp.sum(onward * point.gradient) < 0)
        curvature = choose(broken, kind.identity(start), curvature)
        onward = jnp.where(broken, -point.gradient, onward)
        size = jnp.max(jnp.abs(onward))
        # Where the objective curves downward, the last estimate of its curvature says nothing: stride out.
        wanted = jnp.where(convex | first, size, jnp.maximum(size, 3 * length))
        onward = onward * (jnp.minimum(wanted, radius) / jnp.where(size > 0, size, 1))
        shrink = jnp.where(finite, jnp.clip(jnp.nan_to_num(-slope / (2 * (rise - slope))), 0.1, 0.5), 0.2)

        residual = jnp.max(jnp.abs(point.gradient))
        progress = accept & ((point.value < search.record[0] - noise) | (residual < 0.9 * search.record[1]))
        idle = jnp.where(progress, 0, search.idle + 1)
        record = jnp.where(progress, jnp.stack([point.value, residual]), search.record)
        floor = jnp.where(idle >= _PATIENCE // 5, slack * jnp.maximum(1, jnp.abs(point.value)), 0)
        status = verdict(residual <= tolerance * jnp.maximum(1, floor), stalled=idle >= _PATIENCE)
        status = jnp.where(first & ~finite, Status.INVALID_INPUT, status)
        move = jnp.where(accept, onward, shrink * move)
        return _Search(point, curvature, move, radius, record, idle), residual, status

    zeros, infinity = jnp.zeros_like(start), jnp.full((), jnp.inf, start.dtype)
    point = Point(start, infinity, zeros, carry)
    record = jnp.stack([infinity, infinity])
    search = _Search(point, kind.identity(start), zeros, jnp.ones((), start.dtype), record, jnp.int32(0))
    outcome = converge(step, search, max_steps=max_steps, valid=valid, work=work)
    return Outcome(outcome.state.point, *outcome[1:])
