"""Minimization under a few bounds, by sequential quadratic programming with natural gradients.

The model's curvature is L-BFGS on top of a diagonal metric, which for a policy is its Fisher information. So
steps, and the gap that decides convergence, do not depend on how rarely a parameter matters.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.linear import matmul
from telicjax.core.logspace import safe_divide
from telicjax.core.loop import Outcome, choose, converge, when
from telicjax.core.quasi_newton import MEMORY
from telicjax.core.status import RUNNING, Status, verdict
from telicjax.telic.sqp_model import Bounds, Point, Search, plan

_PATIENCE = 40
_WATCHED = 4
_RADIUS = 2.0


def minimize_within(
    evaluate: Callable[[Array, Any], Point],
    metric_at: Callable[[Array], Array],
    start: Float[Array, " N"],
    bounds: Bounds,
    *,
    carry: Any = None,
    reach: ArrayLike = 0.0,
    nonnegative: bool = False,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    valid: ArrayLike,
) -> Outcome[Search]:
    """A local minimum of the first value within the bounds on the others. Each step is one evaluation.

    `reach` is the first step's length in the metric, or 0 if the metric is the objective's own curvature.
    The residual is the gain that the model still expects, and `tolerance` is relative to the gain so far or,
    for a `nonnegative` objective, to its value.
    """
    eps, reach = float(jnp.finfo(start.dtype).eps), jnp.asarray(reach, start.dtype)

    def merit(values: Array, penalties: Array) -> Array:
        return values[0] + jnp.sum(penalties * bounds.violation(values[1:]))

    def remember(search: Search, new: Point, first: Array) -> Search:
        length, move = jnp.max(jnp.abs(search.move)), search.move
        drift = search.drift + length
        stale = (drift > 0.25 * jnp.minimum(1, _extent(new.x))) & (drift > 0) | first
        change = jnp.where(first, 0, new.jacobian - search.point.jacobian)
        return search._replace(
            point=new,
            drift=jnp.where(stale, jnp.inf, drift),
            moves=jnp.concatenate([search.moves[1:], move[None]]),
            changes=jnp.concatenate([search.changes[1:], change[None]]),
            recent=jnp.where(first, new.values[None], jnp.concatenate([search.recent[1:], new.values[None]])),
            initial=jnp.where(first, new.values[0], search.initial),
        )

    def step(search: Search) -> tuple[Search, Array, Array]:
        old, move, penalties = search.point, search.move, search.penalties
        new = evaluate(old.x + move, old.carry)
        first = search.idle < 0
        usable = jnp.isfinite(new.values).all() & jnp.isfinite(new.jacobian).all()
        usable &= new.status == Status.CONVERGED
        before, after = merit(old.values, penalties), merit(new.values, penalties)
        slope = jnp.minimum(merit(old.values + matmul(old.jacobian, move), penalties) - before, 0)
        noise = 16 * eps * (jnp.abs(before) + jnp.sum(penalties * jnp.abs(old.values[1:])))
        noise += 16 * eps * (penalties.sum() * (reach > 0) + nonnegative)
        # Judging against the last few points lets full steps follow a curved bound.
        allowed = jnp.max(jax.vmap(merit, (0, None))(search.recent, penalties)) + 1e-2 * slope + noise
        room = jnp.maximum(search.leeway, bounds.violation(old.values[1:]))
        excess = jnp.max(safe_divide(bounds.violation(new.values[1:]), room))
        # A leap to 0 may have gone far past its edge, to where saturated parameters have no gradient left.
        leapt = nonnegative & (reach > 0) & (new.values[0] == 0) & (old.values[0] > 1e-3 * search.initial)
        accept = first | (usable & (after <= allowed) & (excess <= 1) & ~leapt)

        ahead = remember(search, new, first)
        metric = when(
            accept & usable & jnp.isinf(ahead.drift), lambda m: metric_at(new.x + 0 * m), ahead.metric
        )
        # Only a divergence bends more where the metric has grown.
        growth = safe_divide(jnp.sum(move**2 * metric), jnp.sum(move**2 * ahead.metric))
        stiffness = ahead.stiffness / jnp.where(reach > 0, jnp.maximum(growth, 1), 1)
        drift = jnp.where(jnp.isinf(ahead.drift), 0, ahead.drift)
        # Long steps are trusted only where the metric holds still, as it does not for a saturating softmax.
        rise = jnp.where(first, 0, jnp.log(metric) - jnp.log(ahead.metric))
        stride = 2 * jnp.max(jnp.abs(move))
        radius = jnp.maximum(search.radius, stride)
        radius = jnp.where(
            jnp.max(jnp.abs(rise)) > 1, jnp.minimum(radius, jnp.maximum(_RADIUS, stride / 4)), radius
        )
        ahead = ahead._replace(metric=metric, drift=drift, stiffness=stiffness, radius=radius)
        norm, spread = jnp.split(jax.vmap(_norm)(new.jacobian / jnp.sqrt(metric)[None]), [1])
        loosest = jnp.max(safe_divide(jnp.nan_to_num(bounds.leeway, posinf=0), spread))
        ahead = ahead._replace(
            leeway=jnp.where(first, jnp.maximum(bounds.leeway, loosest * spread), ahead.leeway)
        )
        norm = norm[0]
        guess = jnp.maximum(norm / reach, safe_divide(norm, 2 * new.values[0]) * norm * nonnegative)
        held = jnp.where(jnp.isfinite(bounds.leeway), norm / reach, 0)
        ahead = choose(first & (reach > 0), ahead._replace(stiffness=guess, penalties=held), ahead)
        shrink = jnp.nan_to_num(-slope / (2 * (after - before - slope)), nan=0.2)
        shrink = jnp.clip(jnp.where(excess > 1, jax.lax.rsqrt(1 + excess), shrink), 0.1, 0.5)
        radius = jnp.maximum(search.radius / 4, jnp.minimum(search.radius, jnp.max(jnp.abs(move))))
        search = choose(accept, plan(ahead, bounds), search._replace(move=shrink * move, radius=radius))

        value, gap = search.point.values[0], search.gap
        progress = accept & (
            (gap < 0.7 * search.record) | (after < jnp.minimum(before, allowed + slope) - noise)
        )
        idle = jnp.where(progress, 0, search.idle + 1)
        search = search._replace(idle=idle, record=jnp.where(progress, gap, search.record))
        size = jnp.abs(value) if nonnegative else jnp.abs(value - search.initial) + eps**0.5 * jnp.abs(value)
        target = tolerance * size + 16 * eps**2 * nonnegative
        # Where rounding stops the gap from falling, it is enough that it is below the value's own rounding.
        target = jnp.maximum(target, jnp.where(idle >= _PATIENCE // 5, noise, 0))
        # A parameter on its way back from saturation promises little now, and much later.
        settled = (
            (jnp.max(jnp.abs(search.move)) < 0.25) | (~first & (rise.max() < 0.2)) | (idle >= _PATIENCE - 8)
        )
        status = verdict(search.feasible & settled & (gap <= target), stalled=idle >= _PATIENCE)
        failure = jnp.where(new.status == Status.CONVERGED, Status.INVALID_INPUT, new.status)
        return (
            search,
            gap,
            jnp.where(first & ~usable, failure, jnp.where(accept | (status > 0), status, RUNNING)),
        )

    zeros, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
    values = jnp.zeros(1 + len(bounds.lower), start.dtype)
    jacobian = jnp.zeros((len(values), len(start)), start.dtype)
    search = Search(
        point=Point(start, values, jacobian, jnp.int32(Status.CONVERGED), carry),
        multipliers=values[1:],
        penalties=values[1:],
        move=zeros,
        radius=_RADIUS * one,
        metric=zeros + 1,
        drift=0 * one,
        stiffness=one,
        moves=jnp.zeros((MEMORY, *start.shape), start.dtype),
        changes=jnp.zeros((MEMORY, *jacobian.shape), start.dtype),
        leeway=bounds.leeway,
        recent=jnp.zeros((_WATCHED, len(values)), start.dtype),
        initial=0 * one,
        gap=jnp.inf * one,
        feasible=jnp.asarray(False),
        record=jnp.inf * one,
        idle=jnp.int32(-1),
    )
    return converge(step, search, max_steps=max_steps, valid=valid)


def _extent(x: Array) -> Array:
    return jnp.max(jnp.where(jnp.isfinite(x), jnp.abs(x), 0))


def _norm(x: Array) -> Array:
    peak = jnp.max(jnp.abs(x))
    return peak * jnp.linalg.norm(safe_divide(x, peak))
