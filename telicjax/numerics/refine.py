"""Descents to a minimum in unknown units: each is rescaled by the curvature where the last one ended."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.core.status import Status, verdict
from telicjax.numerics.descent import Point, descend
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import Outcome, choose, converge, when

# Up to this many parameters the Hessian is measured whole; beyond, by a few sums of its columns.
_WHOLE, _GROUPS = 128, 16
# A gradient counts as zero if moving the parameters by so many roundings could account for it; and by the
# larger number once a whole descent has failed to lower it.
_ROUNDINGS, _STALLED_ROUNDINGS = 4, 1000
# No parameter is resolved to less than this share of its size at earlier points, or 0 could never be reached.
_RANGE = 1e-27
_ROUND_STEPS = 200
# Where the loss is all but straight, a first step is at most this many times a parameter's size or 1,
# or else the distance over which its slope would use up the loss.
_STRIDE = 1e3
# A downward curvature below this share of the parameters' own is taken for a flat direction.
_FLAT = 1e-3


class _Round(NamedTuple):
    """What the next descent needs.

    Attributes:
        point: the best so far.
        scale, unit: the descent measures parameters in `scale` and the loss in `unit²`.
        excused: the parts of the gradient that are rounding, and would drown out smaller ones that are not.
        nudge: a way off a saddle.
        reach: each parameter's greatest size so far.
        excess: the greatest ratio of a gradient to what rounding accounts for.
    """

    point: Point
    scale: Float[Array, " N"]
    unit: Float[Array, ""]
    excused: Float[Array, " N"]
    nudge: Float[Array, " N"]
    reach: Float[Array, " N"]
    excess: Float[Array, ""]
    steps: Int[Array, ""]


def refine(
    loss_at: Callable[[Array, PyTree], tuple[Callable[[Array], Array], PyTree]],
    start: Float[Array, " N"],
    carry: PyTree = None,
    *,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
) -> Outcome[Point]:
    """`descend` until rounding accounts for the gradient, in any units of the loss and of each parameter.

    `loss, carry = loss_at(x, carry)` gives a function with the right value and two derivatives at `x`. The
    test is the componentwise backward error of Oettli and Prager, `|g| ≤ ε |H| |x|`.
    """
    eps = float(jnp.finfo(start.dtype).eps)

    def evaluate(x: Array, carry: PyTree) -> Point:
        loss, carry = loss_at(x, carry)
        value, gradient = jax.value_and_grad(loss)(x)
        return Point(x, value.astype(x.dtype), gradient, carry)

    def step(now: _Round) -> tuple[_Round, Array, Array]:
        noise = 16 * eps * jnp.abs(now.point.value)
        limit = jnp.minimum(jnp.maximum(now.steps, _ROUND_STEPS), max_steps - now.steps)
        new, steps = _descend(evaluate, now, noise, limit)
        slope, reach = jnp.abs(new.gradient), jnp.maximum(now.reach, jnp.abs(new.x))
        size, length = jnp.abs(new.x) + _RANGE / eps * reach, jnp.maximum(jnp.abs(new.x), 1)

        # At a kink itself the curvature is vast and would excuse any gradient, so measure a little uphill.
        beside = new.x + _ROUNDINGS * eps * jnp.abs(new.x) * jnp.sign(new.gradient)
        root, sway, hessian = _curvature(loss_at(beside, new.carry)[0], beside, size)
        excess = jnp.where(slope > 0, slope / sway / (_ROUNDINGS * eps), 0)
        level = jnp.all(excess <= 1)
        sway += root * (jnp.sqrt(jnp.abs(new.value)) + root * eps * reach)
        nearly = jnp.all(slope <= _STALLED_ROUNDINGS * eps * sway)

        length = jnp.maximum(length, jnp.where(slope > 0, jnp.abs(new.value) / slope / _STRIDE, 0))
        root = jnp.maximum(root, jnp.sqrt(slope) / jnp.sqrt(_STRIDE * length))
        unit = jnp.max(jnp.where(excess > 1, slope / root, 0))
        gained = (
            (new.value < now.point.value - noise) | (excess.max() < now.excess / 2) | (unit < now.unit / 2)
        )
        stalled = (now.steps > 0) & (~gained | level)
        stationary = level | (stalled & nearly)
        # A way down that was tried and led nowhere was rounding in the Hessian.
        tried = now.nudge.any() & ~(new.value < now.point.value - noise)
        nudge = jnp.zeros_like(start) if hessian is None else _way_down(hessian, new, stationary & ~tried)
        unit = jnp.where(nudge.any(), jnp.max(jnp.abs(nudge) * root), unit)
        unit = jnp.where(unit > 0, unit, 1)

        status = verdict(stationary & ~nudge.any(), stalled=stalled & ~stationary)
        status = jnp.where((steps >= max_steps) & ~(level & ~nudge.any()), Status.STEP_LIMIT, status)
        scale, excused = jnp.minimum(unit / root, _STRIDE * length), jnp.where(excess > 1, 0, new.gradient)
        return _Round(new, scale, unit, excused, nudge, reach, excess.max(), steps), slope.max(), status

    first, zeros = evaluate(*detach((start, carry))), jnp.zeros_like(start)
    steepest = jnp.max(jnp.abs(first.gradient))
    valid &= jnp.isfinite(first.value) & jnp.isfinite(first.gradient).all()
    # The first descent takes the parameters as they come, and so stays in the basin where they start.
    unit = jnp.sqrt(jnp.where(steepest > 0, steepest, 1))
    state = _Round(first, zeros + 1, unit, zeros, zeros, jnp.abs(start), jnp.inf + unit, jnp.int32(0))
    state, status, residual, _ = converge(step, state, max_steps=max_steps, valid=valid)
    return Outcome(state.point, status, residual, state.steps)


def _descend(evaluate: Callable, now: _Round, noise: Array, limit: Array) -> tuple[Point, Array]:
    """One descent, until its moves are lost in rounding; and the steps so far."""
    old, eps = now.point, jnp.finfo(noise.dtype).eps

    def rescaled(y: Array, latest: Point) -> tuple:
        new = evaluate(old.x + now.nudge + now.scale * y, latest.carry)
        rise = new.value - old.value - jnp.sum(now.excused * (new.x - old.x))
        return (
            rise / now.unit / now.unit,
            (new.gradient - now.excused) / now.unit * (now.scale / now.unit),
            new,
        )

    def settled(point: Point, move: Array) -> Array:
        return jnp.all(jnp.abs(move) <= eps / 2 * (jnp.abs(point.x) + jnp.abs(point.carry.x) / now.scale))

    zeros, error = jnp.zeros_like(old.x), noise / now.unit / now.unit
    outcome = descend(rescaled, zeros, old, tolerance=0.0, max_steps=limit, error=error, settled=settled)
    new = outcome.state.carry
    # Where the loss is flat, rounding can lead a descent astray at no cost in value.
    flatter = outcome.residual < jnp.max(
        jnp.abs((old.gradient - now.excused) / now.unit * (now.scale / now.unit))
    )
    level = (new.value <= old.value + noise) & (flatter | now.nudge.any())
    kept = (outcome.status != Status.INVALID_INPUT) & ((new.value < old.value - noise) | level)
    return choose(kept, new, old), now.steps + outcome.steps


def _curvature(loss: Callable, x: Array, size: Array) -> tuple[Array, Array, Array | None]:
    """The root of each parameter's curvature, `|H| size`, and `H` if it is small enough to keep."""
    along = jax.linearize(jax.grad(loss), x)[1]

    def columns(directions: Array) -> Array:
        found = jax.lax.map(along, directions, batch_size=min(len(directions), _GROUPS))
        return jnp.where(jnp.isfinite(found), found, 0)

    if x.size <= _WHOLE:
        hessian = columns(jnp.eye(x.size, dtype=x.dtype))
        return jnp.sqrt(jnp.abs(jnp.diag(hessian))), jnp.sum(jnp.abs(hessian) * size[:, None], 0), hessian
    signs = np.random.default_rng(0).choice([-1, 1], x.size).astype(x.dtype)
    groups = (jnp.arange(x.size)[None] % _GROUPS == jnp.arange(_GROUPS)[:, None]) * signs[None]

    def sway(size: Array) -> Array:
        return jnp.sum(jnp.abs(columns(groups * size[None])), 0)

    def balance(_: int, root: Array) -> Array:
        # Each pass halves the orders of magnitude by which rows differ (Ruiz).
        return jnp.sqrt(root) * jnp.sqrt(sway(jnp.where(root > 0, 1 / root, 0)))

    return jax.lax.fori_loop(0, 6, balance, jnp.ones_like(x)), sway(size), None


def _way_down(hessian: Float[Array, "N N"], point: Point, wanted: Bool[Array, ""]) -> Float[Array, " N"]:
    """A short step along which the loss curves downward, or zeros if there is none or none is wanted."""
    diagonal = jnp.abs(jnp.diag(hessian))
    root = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.abs(hessian).max(0)))
    inverse = jnp.where(root > 0, 1 / root, 0)
    scaled = hessian * inverse[None] * inverse[:, None]

    def step(_: Array) -> Array:
        curvatures, directions = jnp.linalg.eigh(scaled)
        room = jnp.min(root * jnp.maximum(jnp.abs(point.x), 1), where=root > 0, initial=jnp.inf)
        room = jnp.where(point.value != 0, jnp.minimum(room, jnp.sqrt(jnp.abs(point.value))), room)
        return jnp.where(curvatures[0] < -_FLAT, 0.01 * room * inverse * directions[:, 0], 0)

    # By Gershgorin's theorem, a matrix whose diagonal dominates has no such direction.
    dominant = jnp.all(2 * jnp.diag(scaled) + _FLAT >= jnp.abs(scaled).sum(0))
    return when(wanted & ~dominant, step, jnp.zeros_like(root))
