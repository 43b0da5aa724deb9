"""The dual of the information projection, maximized by a damped Newton method.

The dual is `Σ_k min(λ_k lower_k, λ_k upper_k) - log Z(λ)`. Each step replaces `log Z` by its quadratic
model and keeps the first term, kinks included, exact. Damping in proportion to the gradient bounds the step
where the Hessian vanishes: for rare events, on the edge of what is achievable, and beyond it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.linear import matmul, solve_positive_definite
from telicjax.core.loop import Outcome, choose, converge
from telicjax.core.status import verdict
from telicjax.telic.experiences import Cumulants

_FIRST_RADIUS = 32.0


class DualSolution(NamedTuple):
    """The multipliers, with the dual value and the expected features that they give."""

    multipliers: Float[Array, " K"]
    distance: Float[Array, ""]
    moments: Float[Array, " K"]


class _Search(NamedTuple):
    multipliers: Array
    here: Cumulants
    move: Array  # the step to try next,
    gain: Array  # and what the model expects from it
    radius: Array
    ridge: Array


def support(multipliers: Array, lower: Array, upper: Array) -> Array:
    """`Σ_k min(λ_k lower_k, λ_k upper_k)`."""
    return jnp.sum(multipliers * _facing(multipliers, lower, upper))


def maximize_dual(
    cumulants: Callable[[Array], Cumulants],
    lower: Float[Array, " K"],
    upper: Float[Array, " K"],
    *,
    initial: Float[Array, " K"],
    bound_rounding: Float[Array, " K"],
    max_distance: ArrayLike,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    valid: ArrayLike,
    estimated: bool = False,
) -> Outcome[DualSolution]:
    """Solve for features of order 1. The residual is the duality gap that the Newton model estimates.

    A moment within `bound_rounding` of its bound meets it. `estimated` says that the covariance is inexact.
    """
    eps = jnp.finfo(initial.dtype).eps
    # Estimates may take the mean before shifting it, and so round it as coarsely as they do a bound.
    bound_rounding = bound_rounding * (5 if estimated else 1)

    def noise_at(multipliers: Array, point: Cumulants) -> Array:
        return 4 * eps * (1 + jnp.abs(point.log_partition) + jnp.sum(jnp.abs(multipliers * point.mean)))

    def judge(search: _Search) -> _Search:
        """Try the move, keep it if it gains, and fit the radius to how well the model did."""
        old, before, move = search.multipliers, search.here, search.move
        new = old + move
        after = cumulants(new)
        linear = support(new, lower, upper) - support(old, lower, upper)
        slope_before, slope_after = linear - matmul(before.mean, move), linear - matmul(after.mean, move)
        gain = linear - (after.log_partition - before.log_partition)
        # A tiny gain is lost in the rounding of log Z, but the slopes at both ends still measure it.
        noise, bend = noise_at(old, before), slope_before - slope_after
        gain = jnp.where(
            jnp.abs(bend) < noise / jnp.sqrt(eps), jnp.maximum(gain, slope_after + bend / 2), gain
        )
        ratio = (gain + noise) / (search.gain + noise)
        first = jnp.isinf(search.gain)
        keep = first | ((ratio > 1e-3) & jnp.isfinite(after.covariance).all())
        # Where the tangents at both ends cross; on a sharp kink, that is the kink.
        summit = jnp.clip(jnp.nan_to_num((gain - slope_after) / bend, nan=0.1), 1e-2, 0.9)
        length = jnp.linalg.norm(move)
        overshot = jnp.where(keep, 1 - summit, summit) * length
        radius = jnp.where(
            keep & ((ratio > 0.5) | (slope_after >= 0)), jnp.maximum(search.radius, 4 * length), overshot
        )
        radius = jnp.where(first | (length == 0), search.radius, radius)
        multipliers, here = choose(keep, (new, after), (old, before))
        return search._replace(multipliers=multipliers, here=here, radius=radius)

    def step(search: _Search) -> tuple[_Search, Array, Array]:
        search = judge(search)
        multipliers, (log_partition, mean, covariance) = search.multipliers, search.here
        variance = jnp.maximum(jnp.diagonal(covariance), 0)
        target = jnp.where(multipliers == 0, jnp.clip(mean, lower, upper), _facing(multipliers, lower, upper))
        met = jnp.abs(target - mean) <= bound_rounding + 4 * eps * jnp.abs(mean)
        mean = jnp.where(met, target, mean)
        damping = jnp.linalg.norm(target - mean) / search.radius + search.ridge * variance
        hessian = covariance + jnp.diag(damping + jnp.finfo(eps.dtype).tiny / eps)
        move = model_step(hessian, multipliers, mean, lower, upper)
        # Rounding can leave the covariance of collinear features slightly indefinite.
        failed = ~jnp.isfinite(move).all()
        move = jnp.where(failed | met.all(), 0, move)
        slope = _support_change(multipliers, move, mean, lower, upper)
        gain = jnp.maximum(slope - matmul(move, matmul(covariance, move)) / 2, slope / 2)

        dual = support(multipliers, lower, upper) - log_partition
        noise = noise_at(multipliers, search.here)
        unhindered = ~failed & (jnp.linalg.norm(move) <= search.radius / 2)
        # Damping hides the gain from a feature that barely varies, so each must be close in its own units.
        close = jnp.all(met | (jnp.abs(target - mean) <= jnp.sqrt(8 * (jnp.abs(gain) + noise) * variance)))
        floored = (gain <= noise) & (gain >= search.gain / 2)
        # The last step is taken on the model alone, and leaves a gap of third order in its size.
        size = jnp.maximum(jnp.abs(move).sum(), jnp.sqrt(jnp.abs(gain)))
        # An inexact covariance adds its own error, which shows in how little the last step closed the gap.
        error = 2 * jnp.sqrt(jnp.abs(gain / search.gain)) + 0.02 if estimated else 0
        gap = jnp.abs(gain) * jnp.fmin(16 * size + error, 1)
        infeasible = dual - noise > max_distance
        converged = ~infeasible & unhindered & close & ((gap <= tolerance * jnp.maximum(dual, 0)) | floored)
        stalled = ~jnp.isfinite(dual) | (search.ridge > 1) | (search.radius < eps)
        search = search._replace(move=move, gain=gain, ridge=search.ridge * jnp.where(failed, 8, 1))
        return search, gap, verdict(converged, infeasible=infeasible, stalled=stalled)

    zero = jnp.zeros((), initial.dtype)
    blank = Cumulants(zero, jnp.zeros_like(initial), jnp.diag(jnp.zeros_like(initial)))
    initial = jnp.where(jnp.isfinite(initial * _facing(initial, lower, upper)), initial, 0)
    start = _Search(
        jnp.zeros_like(initial), blank, initial, zero + jnp.inf, zero + _FIRST_RADIUS, zero + 2 * eps
    )
    outcome = converge(step, start, max_steps=max_steps, valid=valid)
    return Outcome(_finish(outcome.state, lower, upper), *outcome[1:])


def _facing(multipliers: Array, lower: Array, upper: Array) -> Array:
    """The bound that each multiplier presses on, and 0 for one that presses on none."""
    return jnp.where(multipliers > 0, lower, jnp.where(multipliers < 0, upper, 0))


def _support_change(multipliers: Array, move: Array, mean: Array, lower: Array, upper: Array) -> Array:
    """The model's linear gain, arranged so that large multipliers do not cancel."""
    old, new = _facing(multipliers, lower, upper), _facing(multipliers + move, lower, upper)
    return jnp.sum(move * (new - mean) + multipliers * (new - old))


def _finish(search: _Search, lower: Array, upper: Array) -> DualSolution:
    """Take the last Newton step on the model alone, which doubles the multipliers' digits for nothing."""
    log_partition, mean, covariance = search.here
    trusted = jnp.linalg.norm(search.move) < 0.1
    move = jnp.where(trusted, search.move, 0)
    multipliers = search.multipliers + move
    dual = support(search.multipliers, lower, upper) - log_partition + jnp.where(trusted, search.gain, 0)
    distance = jnp.where(jnp.any(multipliers != 0), jnp.maximum(dual, 0), 0)
    return DualSolution(multipliers, distance, mean + matmul(covariance, move))


def model_step(hessian: Array, multipliers: Array, mean: Array, lower: Array, upper: Array) -> Array:
    """The move that maximizes the model, by an active-set method; with equalities it is one linear solve.

    `signs` says which bound each multiplier presses on. A multiplier that would change sign stops at 0 and
    leaves the set. Once the set is solved, those whose bounds the model now violates join it.
    """
    equal = lower == upper
    identity = jnp.eye(len(mean), dtype=mean.dtype)

    def violations(moments: Array) -> Array:
        return (moments < lower).astype(mean.dtype) - (moments > upper)

    def improve(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        move, signs, rounds, _ = carry
        free = equal | (signs != 0)
        slope = jnp.where(free, jnp.where(signs > 0, lower, upper) - mean - matmul(hessian, move), 0)
        direction = solve_positive_definite(jnp.where(free[:, None] & free[None], hessian, identity), slope)
        shrinks = ~equal & (signs * direction < 0)
        room = jnp.where(shrinks, jnp.abs(multipliers + move) / jnp.abs(direction), jnp.inf)
        length = jnp.minimum(room.min(), 1)
        stopped = room <= length
        move = jnp.where(stopped, -multipliers, move + length * direction)
        joining = jnp.where(free | stopped.any(), 0, violations(mean + matmul(hessian, move)))
        more = (stopped.any() | jnp.any(joining != 0)) & (rounds < 4 * len(mean) + 8)
        return move, jnp.where(stopped, 0, signs) + joining, rounds + 1, more

    signs = jnp.where(multipliers == 0, violations(mean), jnp.sign(multipliers))
    start = (jnp.zeros_like(mean), signs, jnp.int32(0), jnp.bool_(True))
    return jax.lax.while_loop(lambda carry: carry[3], improve, start)[0]
