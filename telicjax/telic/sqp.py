"""Minimization under a few bounds, by sequential quadratic programming with natural gradients.

The model's curvature is L-BFGS on top of a diagonal metric, which for a policy is its Fisher information. So
steps, and the gap that decides convergence, do not depend on how rarely a parameter matters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.core.linear import matmul
from telicjax.core.logspace import safe_divide
from telicjax.core.loop import Outcome, converge, when
from telicjax.core.minimize import _MEMORY, _choose, _Recent
from telicjax.core.status import RUNNING, Status, verdict
from telicjax.telic.dual import model_step

_PATIENCE = 40
_WATCHED = 4
_RADIUS = 2.0


class Point(NamedTuple):
    """The objective and then the `K` bounded values at some parameters, with their gradients.

    `status` is that of any inner solver, and `carry` lets it start warm.
    """

    x: Float[Array, " N"]
    values: Float[Array, " 1+K"]
    jacobian: Float[Array, "1+K N"]
    status: Int[Array, ""]
    carry: Any


class Bounds(NamedTuple):
    """`lower <= values <= upper`.

    Attributes:
        slack: the violation allowed at the end, or 0 for the value's rounding error.
        leeway: the violation allowed on the way. Finite ones are all widened to the loosest, in the metric.
    """

    lower: Float[Array, " K"]
    upper: Float[Array, " K"]
    slack: Float[Array, " K"]
    leeway: Float[Array, " K"]

    def violation(self, values: Array) -> Array:
        """How far each value is outside its bounds."""
        return jnp.abs(values - jnp.clip(values, self.lower, self.upper))


class Search(NamedTuple):
    """The best point with its multipliers, which are positive on a lower bound, and the solver's memory."""

    point: Point
    multipliers: Array
    penalties: Array
    move: Array
    radius: Array
    metric: Array
    drift: Array  # how far the parameters have moved since the metric was measured
    stiffness: Array  # the Lagrangian's curvature as a multiple of the metric
    moves: Array
    changes: Array  # of the Jacobian, so that past steps can be read with the latest multipliers
    leeway: Array
    recent: Array
    initial: Array
    gap: Array
    feasible: Array
    record: Array
    idle: Array


def precision(dtype: Any) -> float:
    """The relative error allowed in a bounded value."""
    return max(32 * float(jnp.finfo(dtype).eps), 1e-11)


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
        ahead = _choose(first & (reach > 0), ahead._replace(stiffness=guess, penalties=held), ahead)
        shrink = jnp.nan_to_num(-slope / (2 * (after - before - slope)), nan=0.2)
        shrink = jnp.clip(jnp.where(excess > 1, jax.lax.rsqrt(1 + excess), shrink), 0.1, 0.5)
        radius = jnp.maximum(search.radius / 4, jnp.minimum(search.radius, jnp.max(jnp.abs(move))))
        search = _choose(accept, _plan(ahead, bounds), search._replace(move=shrink * move, radius=radius))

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
            (jnp.max(jnp.abs(search.move)) < 0.25) | (~first & (rise.max() < 0.2)) | (idle >= _PATIENCE // 2)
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
        moves=jnp.zeros((_MEMORY, *start.shape), start.dtype),
        changes=jnp.zeros((_MEMORY, *jacobian.shape), start.dtype),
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


def _plan(search: Search, bounds: Bounds) -> Search:
    """Solve the quadratic model for the next move and the multipliers."""
    _, values, jacobian, _, _ = search.point
    info, metric = jnp.finfo(values.dtype), search.metric
    # Each row in its own units, since the square of a rare event's gradient would underflow.
    units = jnp.max(jnp.abs(jacobian), axis=1)
    units = units.at[0].max(info.eps * search.stiffness * metric.max())
    units = jnp.where(units > info.tiny / info.eps, units, 1)
    rows, multipliers = jacobian / units[:, None], search.multipliers * units[1:] / units[0]
    weights = jnp.append(1, -search.multipliers) / units[0]
    gradient = rows[0] - matmul(multipliers, rows[1:])

    moves, changes = search.moves, jnp.sum(search.changes * weights[None, :, None], axis=1)
    overlaps, lengths = jnp.sum(moves * changes, 1), jnp.sum(moves**2 * metric[None], 1)
    bends = jnp.sum(changes**2 / metric[None], 1)
    sound = (overlaps > 0.01 * jnp.sqrt(lengths * bends)) & (lengths > 16 * info.eps**2)
    sound &= jnp.arange(_MEMORY) >= _MEMORY - 2 * len(metric)
    # A curvature that is not positive restarts the memory, with a softer model.
    concave = (overlaps <= 0) & (lengths > info.eps)
    sound &= ~(jnp.cumsum(concave[::-1])[::-1] > 0)
    stiffness = search.stiffness / units[0]
    measured = jnp.where(
        sound[-1], safe_divide(bends[-1], overlaps[-1]), stiffness / jnp.where(concave[-1], 2, 1)
    )
    stiffness = jnp.where(stiffness > 0, jnp.clip(measured, stiffness / 30, stiffness * 30), measured)
    # The second term keeps any one parameter from using up the whole trust radius.
    root = jnp.sqrt(stiffness * metric + jnp.abs(gradient) / search.radius + info.tiny / info.eps**2)
    scales = jnp.where(sound, jax.lax.rsqrt(jnp.where(sound, overlaps, 1)), 0)[:, None]
    memory = _Recent(moves * root[None] * scales, changes / root[None] * scales)
    solved = jax.vmap(memory.apply)(jnp.concatenate([gradient[None], rows[1:]]) / root[None]) / root[None]

    coupling = matmul(rows[1:], solved[1:].T)
    coupling += jnp.diag(16 * info.eps * jnp.diagonal(coupling) + info.tiny / info.eps**2)
    lower, upper = ((bound - values[1:]) / units[1:] for bound in bounds[:2])
    increase = model_step(coupling, multipliers, -matmul(rows[1:], solved[0]), lower, upper)
    move = matmul(increase, solved[1:]) - solved[0]
    gap = jnp.abs(jnp.sum(move * (gradient - matmul(increase, rows[1:])))) * units[0] / 2
    released = jnp.abs(multipliers + increase) <= 4 * info.eps * jnp.abs(multipliers)
    multipliers = jnp.where(released, 0, (multipliers + increase) * units[0] / units[1:])

    spread = jnp.linalg.norm(rows[1:] / jnp.sqrt(metric)[None], axis=1) * units[1:]
    slack = precision(values.dtype) * (jnp.abs(values[1:]) + spread)
    # A multiplier on a bound that is not touched shows that there is more to gain.
    facing = jnp.where(multipliers > 0, bounds.lower, jnp.where(multipliers < 0, bounds.upper, values[1:]))
    missed = jnp.maximum(bounds.violation(values[1:]), jnp.abs(values[1:] - facing))
    return search._replace(
        multipliers=multipliers,
        penalties=jnp.maximum(1.5 * jnp.abs(multipliers), (search.penalties + jnp.abs(multipliers)) / 2),
        move=move * jnp.minimum(1, search.radius / jnp.max(jnp.abs(move))),
        stiffness=stiffness * units[0],
        gap=gap,
        feasible=jnp.all(missed <= jnp.where(bounds.slack > 0, bounds.slack, slack)),
    )
