"""Quasi-Newton descent on the one loop, for a loss whose units are known."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.status import Status, verdict
from telicjax.numerics.line_search import shortening, sufficient
from telicjax.numerics.loop import Outcome, choose, converge
from telicjax.numerics.quasi_newton import RecentSteps, WholeInverse

DENSE_SIZE = 400
"""Up to this many parameters the inverse Hessian is kept whole (BFGS); beyond, as recent steps (L-BFGS)."""

_PATIENCE = 60


class Point(NamedTuple):
    """Parameters, and what `evaluate` gave for them."""

    x: Float[Array, " N"]
    value: Float[Array, ""]
    gradient: Float[Array, " N"]
    carry: PyTree


class _Search(NamedTuple):
    """`record` is the value and the residual at the last progress, which was `idle` steps ago."""

    point: Point
    curvature: PyTree
    move: Float[Array, " N"]
    radius: Float[Array, ""]
    record: Float[Array, " 2"]
    idle: Int[Array, ""]


def descend(
    evaluate: Callable[[Array, PyTree], tuple[Array, Array, PyTree]],
    start: Float[Array, " N"],
    carry: PyTree = None,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
    error: ArrayLike = 0.0,
    settled: Callable[[Point, Array], Array] | None = None,
    work: int = 1,
) -> Outcome[Point]:
    """Lower the largest gradient to `tolerance`, with no derivatives.

    `value, gradient, carry = evaluate(x, carry)` is given the carry of the best point so far, which lets an
    inner solver start warm. Each step is one
    evaluation, whether it searches a line or begins a new one, so lanes of a batch never wait for each other.
    `error` is how far off a value may be beyond rounding, as when an inner solver stops early. `work` is
    as in `converge`. The search gives up once `settled(point, move)` says that its next move is too small.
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
        accept = finite & sufficient(rise, slope, jnp.sum(new.gradient * move), noise)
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
        shrink = jnp.where(finite, shortening(rise, slope), 0.2)

        residual = jnp.max(jnp.abs(point.gradient))
        progress = accept & ((point.value < search.record[0] - noise) | (residual < 0.9 * search.record[1]))
        idle = jnp.where(progress, 0, search.idle + 1)
        record = jnp.where(progress, jnp.stack([point.value, residual]), search.record)
        floor = jnp.where(idle >= _PATIENCE // 5, slack * jnp.maximum(1, jnp.abs(point.value)), 0)
        move = jnp.where(accept, onward, shrink * move)
        # Moves of a few roundings can wander for long, so they count for less the longer nothing is gained.
        stalled = (idle >= _PATIENCE) | (settled is not None and settled(point, move / (1 + idle)))
        status = verdict(residual <= tolerance * jnp.maximum(1, floor), stalled=stalled)
        status = jnp.where(first & ~finite, Status.INVALID_INPUT, status)
        return _Search(point, curvature, move, radius, record, idle), residual, status

    zeros, infinity = jnp.zeros_like(start), jnp.full((), jnp.inf, start.dtype)
    point = Point(start, infinity, zeros, carry)
    record = jnp.stack([infinity, infinity])
    search = _Search(point, kind.identity(start), zeros, jnp.ones((), start.dtype), record, jnp.int32(0))
    outcome = converge(step, search, max_steps=max_steps, valid=valid, work=work)
    return Outcome(outcome.state.point, *outcome[1:])
