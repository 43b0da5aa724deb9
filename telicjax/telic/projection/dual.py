"""The dual of the information projection, maximized by a damped Newton method.

The dual is `Σ_k min(λ_k lower_k, λ_k upper_k) - log Z(λ)`. Each step replaces `log Z` by its quadratic
model and keeps the first term, kinks included, exact. Each multiplier has a radius of its own, which bounds
its step where the Hessian vanishes: for rare events, on the edge of what is achievable, and beyond it.

A small gain proves nothing, since behind an outlier the dual is flat before it climbs again. A solve ends
only when the moments meet the bounds: to rounding, or after a last step too short for the model to be wrong.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.status import Status, verdict
from telicjax.numerics.linear.compensated import Pair, precise_dot
from telicjax.numerics.loop import Outcome, choose, converge
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.quadratic import Covariance, Root, facing, linear_gain, model_step

_FIRST_RADIUS = 32.0
_LEAST_RADIUS = 4.0
_PATIENCE = 12


class Point(NamedTuple):
    """The dual at some multipliers, with the fields of `Precise` for the experiences that they tilt."""

    dual: Float[Array, ""]
    divergence: Float[Array, ""]
    mean: Float[Array, " K"]
    magnitude: Float[Array, " K"]
    curvature: Covariance | Root


class Bounds(NamedTuple):
    """The telic state in the solver's units. `resolution` and `max_distance` are those of `Standard`.

    Attributes:
        rounding: what the bounds lost when they were written in the user's units.
    """

    lower: Float[Array, " K"]
    upper: Float[Array, " K"]
    rounding: Float[Array, " K"]
    resolution: Float[Array, " K"]
    max_distance: Float[ArrayLike, ""]


class DualSolution(NamedTuple):
    """The multipliers, with the distance and the expected features that they give."""

    multipliers: Pair
    distance: Float[Array, ""]
    moments: Float[Array, " K"]


class _Search(NamedTuple):
    multipliers: Pair
    here: Point
    move: Array  # the step to try next,
    gain: Array  # and what the model expects from it
    radius: Array
    ridge: Array
    steady: Array  # whether the last step left each variance about as it was
    resolution: Array
    miss: Array  # the least miss of the bounds lately, in units of rounding,
    idle: Array  # and the steps since
    distance: Array


def maximize_dual(
    evaluate: Callable[[Pair], Point],
    bounds: Bounds,
    initial: Float[Array, " K"],
    settings: Settings,
    *,
    final: bool,
    precise: bool = False,
    estimated: bool = False,
) -> Outcome[DualSolution]:
    """Solve for features of order 1. The residual is the duality gap that the Newton model estimates.

    Unless this is the `final` stage, it stops with `NO_PROGRESS` once the terms of `λ·f` may cancel too many
    digits. A `precise` evaluation reads both parts of the multipliers and gives a `Root`. An `estimated` one
    has an inexact covariance.
    """
    lower, upper = bounds.lower, bounds.upper
    eps = float(jnp.finfo(initial.dtype).eps)
    tolerance = settings.tolerance_in(initial.dtype, 16 * eps, 1e-11)

    def step(search: _Search) -> tuple[_Search, Array, Array]:
        first, last_gain = jnp.isinf(search.gain), search.gain
        search, retry = _try_move(evaluate, search, bounds, precise)
        multipliers, (dual, divergence, mean, magnitude, curvature) = search.multipliers.high, search.here
        variance = curvature.diagonal
        spread = jnp.sqrt(variance)
        resolution = jnp.where(
            first & (spread > 0), jnp.minimum(search.resolution, spread), search.resolution
        )
        target = jnp.where(multipliers == 0, jnp.clip(mean, lower, upper), facing(multipliers, lower, upper))
        violation = jnp.abs(target - mean)

        # A variance that is still falling belongs to outcomes on their way out, not to those that will stay.
        magnitude = jnp.where(search.steady & ~first, magnitude, jnp.abs(mean))
        # Estimates may take the mean before shifting it, and so round it as coarsely as they do a bound.
        rounding = bounds.rounding * (5 if estimated else 1)
        # A mean that falls toward 0 never comes within rounding of it.
        vanished = jnp.where(target == 0, eps * resolution * jnp.clip(divergence, eps, 1), 0)
        met = violation <= 2 * eps * magnitude + jnp.nan_to_num(vanished, posinf=0)
        blur = rounding + 6 * eps * magnitude
        misses = jnp.where(met, 0, violation / blur)
        progress = (misses.max() < 0.9 * search.miss) | (misses.max() > 32)
        idle = jnp.where(progress, 0, search.idle + 1)
        # Rounding can make bounds inconsistent, and then no step brings the moments closer.
        settled = met.all() | (jnp.all(misses <= 1) & ~progress)
        settled |= (idle >= _PATIENCE) & jnp.all(met | (violation <= rounding + 64 * eps * magnitude))

        aim = jnp.where(met, target, mean)
        radius = jnp.where(misses <= 1, _LEAST_RADIUS, jnp.maximum(search.radius, _LEAST_RADIUS))
        # A miss within rounding must not drive a multiplier to where it would act on rounding errors.
        share = jnp.minimum(jnp.abs(multipliers) / 4, jnp.where(misses <= 1, 3e-4 / blur, jnp.inf))
        radius = jnp.maximum(radius / jnp.maximum(spread, 1), share)
        # The root of the damping, since on a feature's smallest scale its square may underflow.
        damping = jnp.sqrt(jnp.where(met, 0, violation)) / jnp.sqrt(radius)
        damping = jnp.hypot(damping, search.ridge * spread)
        move = model_step(curvature.damped(damping), multipliers, aim, lower, upper)
        # Rounding can leave the covariance of collinear features slightly indefinite.
        failed = ~jnp.isfinite(move).all()
        move = jnp.where(retry, search.move, jnp.where(failed, 0, move))
        slope = linear_gain(multipliers, move, aim, lower, upper)
        gain = jnp.maximum(slope - curvature.along(move) / 2, slope / 2)

        noise = _noise(multipliers, search.here)
        # The last step is taken on the model alone. It changes no log-probability by more than about its
        # size, and so leaves that share of each violation, and a gap of third order.
        size = jnp.maximum(jnp.abs(move).sum(), jnp.max(jnp.abs(move) * spread))
        left = size * jnp.fmin(violation / variance, size).max(where=~met, initial=0)
        # An inexact covariance adds its own error, which shows in how little the last step closed the gap.
        error = 2 * jnp.sqrt(jnp.abs(gain / last_gain)) + 0.02 if estimated else 0
        gap = jnp.abs(gain) * jnp.fmin(16 * jnp.maximum(size, jnp.sqrt(jnp.abs(gain))) + error, 1)
        closed = (gap <= tolerance * jnp.maximum(dual, 0)) | ((gain <= noise) & (gain >= last_gain / 2))
        modelled = ~retry & ~failed & jnp.all(met | search.steady) & closed
        modelled &= (left <= jnp.sqrt(tolerance) / 8) & jnp.all(jnp.abs(move) <= radius / 8) & (size < 0.1)

        infeasible = dual - noise - jnp.sum(jnp.abs(multipliers) * rounding) > bounds.max_distance
        terms = jnp.maximum(
            jnp.sum(jnp.abs(multipliers) * (jnp.abs(mean) + spread)), jnp.abs(multipliers).max()
        )
        cancels = jnp.logical_and(not final, terms > eps ** (-1 / 3) * jnp.maximum(jnp.abs(dual), 1))
        # Past this, the answer would rest on how the features and bounds happen to have been rounded.
        sound = eps * jnp.sum(jnp.abs(multipliers) * magnitude) <= 0.05 * jnp.maximum(divergence, 1)
        converged = ~infeasible & ~cancels & sound & (modelled | settled)
        stalled = cancels | ~jnp.isfinite(dual) | (search.ridge > 1)
        # Large multipliers turn even a miss by rounding into a gap between the dual and the answer's own KL.
        reached = divergence + jnp.sum(multipliers * (target - aim)) if precise else dual
        # On the edge of what is achievable the dual is the nearer to the limit, if they differ by rounding.
        own = jnp.where((not precise) & (jnp.abs(dual - divergence) < 256 * eps * dual), dual, divergence)
        distance = jnp.where(converged, jnp.where(settled, own, reached + gain), dual)
        search = search._replace(
            move=jnp.where(settled & converged, 0, move),
            gain=gain,
            ridge=search.ridge * jnp.where(failed, 3, 1),
            resolution=resolution,
            miss=jnp.where(progress, misses.max(), search.miss),
            idle=idle,
            distance=distance,
        )
        gap = jnp.where(settled, jnp.fmin(gap, jnp.abs(dual - divergence)), gap)
        return search, gap, verdict(converged, infeasible=infeasible, stalled=stalled)

    zeros, zero = jnp.zeros_like(initial), jnp.zeros((), initial.dtype)
    start = _Search(
        multipliers=Pair(zeros, zeros),
        here=Point(zero, zero, zeros, zeros, (Root if precise else Covariance)(jnp.diag(zeros))),
        move=jnp.where(jnp.isfinite(initial * facing(initial, lower, upper)), initial, 0),
        gain=zero + jnp.inf,
        radius=zeros + _FIRST_RADIUS,
        ridge=zero + (2 * eps if precise else (2 * eps) ** 0.5),
        steady=zeros == 0,
        resolution=zeros + bounds.resolution,
        miss=zero + jnp.inf,
        idle=jnp.int32(0),
        distance=zero,
    )
    outcome = converge(step, start, max_steps=settings.max_steps, valid=settings.valid)
    search = outcome.state
    # Taking the last Newton step on the model alone doubles the multipliers' digits for nothing.
    move = jnp.where(outcome.status == Status.CONVERGED, search.move, 0)
    multipliers = _moved(search.multipliers, move, precise)
    distance = jnp.where(jnp.any(multipliers.high != 0), jnp.maximum(search.distance, 0), 0)
    solution = DualSolution(multipliers, distance, search.here.mean + search.here.curvature.times(move))
    return Outcome(solution, *outcome[1:])


def _try_move(
    evaluate: Callable[[Pair], Point], search: _Search, bounds: Bounds, precise: bool
) -> tuple[_Search, Array]:
    """Keep the move if it gains, and fit the radii to how well the model did. Else shorten it to retry."""
    old, before, move = search.multipliers, search.here, search.move
    eps = jnp.finfo(move.dtype).eps
    new = _moved(old, move, precise)
    after = evaluate(new)
    shift = after.mean - before.mean
    bend = jnp.sum(move * shift)
    if precise:
        ends = precise_dot(jnp.stack([after.mean, before.mean]), Pair(move, jnp.zeros_like(move)))
        bend = (ends.high[0] - ends.high[1]) + (ends.low[0] - ends.low[1])
    slope_before = linear_gain(old.high, move, before.mean, *bounds[:2])
    gain, slope_after = after.dual - before.dual, slope_before - bend
    # A tiny gain is lost in the rounding of the dual, but the slopes at both ends still measure it.
    noise = _noise(old.high, before)
    gain = jnp.where(jnp.abs(bend) < noise / jnp.sqrt(eps), jnp.maximum(gain, slope_after + bend / 2), gain)
    ratio = (gain + noise) / (search.gain + noise)
    first = jnp.isinf(search.gain)
    keep = first | ((ratio > 1e-3) & jnp.isfinite(after.curvature.matrix).all())

    # Where the tangents at both ends cross; on a sharp kink, that is the kink.
    summit = jnp.nan_to_num((gain - slope_after) / bend, nan=0.1)
    # The foot of a kink is an exponential, on which the tangents would gain only a factor of e each time.
    foot = 1 - jnp.log(bend / slope_before) * bend / after.curvature.along(move)
    summit = jnp.where((gain > -0.02) & (foot > 0.5), jnp.minimum(summit, foot), summit)
    summit = jnp.clip(summit, 1e-3, 1 - 4 * eps)
    length = jnp.abs(move) * jnp.maximum(jnp.sqrt(before.curvature.diagonal), 1)
    shorter = jnp.minimum(search.radius, jnp.max(length / search.radius) * search.radius)
    shorter *= jnp.where(keep, 1 - summit, summit)
    good = keep & ((ratio > 0.5) | (slope_after >= 0))
    radius = jnp.where(good, jnp.maximum(search.radius, 8 * length), jnp.maximum(shorter, _LEAST_RADIUS))

    earlier, later = before.curvature.diagonal, after.curvature.diagonal
    steady = first | ((later <= 2 * earlier) & (earlier <= 2 * later))
    multipliers, here, steady = choose(keep, (new, after, steady), (old, before, search.steady))
    radius = jnp.where(first, search.radius, radius)
    tried = search._replace(
        multipliers=multipliers, here=here, steady=steady, radius=radius, move=summit * move
    )
    return tried, ~keep


def _moved(multipliers: Pair, move: Array, precise: bool) -> Pair:
    if not precise:
        return multipliers._replace(high=multipliers.high + move)
    released = move == -multipliers.high
    return Pair(*(jnp.where(released, 0, part) for part in multipliers.plus(move)))


def _noise(multipliers: Array, point: Point) -> Array:
    """The rounding error of the dual."""
    terms = jnp.abs(multipliers) * (jnp.abs(point.mean) + jnp.sqrt(point.curvature.diagonal))
    return 4 * jnp.finfo(multipliers.dtype).eps * (1 + jnp.abs(point.divergence) + terms.sum())
