"""Minimization under a few bounds, by sequential quadratic programming with natural gradients.

The model's curvature is L-BFGS on top of a diagonal metric, which for a policy is its Fisher information. So
steps, and the gap that decides convergence, do not depend on how rarely a parameter matters.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.core.status import Status, verdict
from telicjax.numerics.line_search import shortening
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import Outcome, choose, converge
from telicjax.numerics.parameters import finite
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import RADIUS, Bounds, Minimum, Point, Search, Shape, blank_search, plan
from telicjax.numerics.sqp.saturation import escape_move, judge_escape

_PATIENCE = 40


def tolerance_of(settings: Settings, like: Array) -> Float[Array, ""]:
    """The search's tolerance in this array's precision."""
    return settings.tolerance_in(like.dtype, 1e-8, 1e-14)


def minimize_within(
    evaluate: Callable, start: Array, bounds: Bounds, shape: Shape, carry: PyTree, settings: Settings
) -> Outcome[Minimum]:
    """A local minimum of the first value within the bounds on the others.

    Each step is one `evaluate(x, carry, with_metric)`, which gives a `Point`. The residual is the gain that
    the model still expects, and the tolerance is relative to the gain so far or, for a nonnegative
    objective, to its value.
    """
    eps, tolerance = float(jnp.finfo(start.dtype).eps), tolerance_of(settings, start)

    def step(old: Search) -> tuple[Search, Array, Array]:
        first, x = old.idle < 0, old.point.x + old.move
        drift = old.drift + jnp.max(jnp.abs(old.move))
        extent = jnp.max(jnp.abs(finite(x)))
        stale = first | old.escaping | (drift > 0.25 * jnp.minimum(1, extent))
        new = evaluate(x, old.point.carry, stale)
        usable = jnp.isfinite(new.values).all() & jnp.isfinite(new.jacobian).all()
        usable &= new.status == Status.CONVERGED
        new = new._replace(metric=jnp.where(stale & usable, new.metric, old.point.metric))

        noise = _noise(old, old.penalties, shape)
        safe, lower, gained, shrink = _judge(old, new, bounds, shape, noise)
        harmless, futile, desaturated = judge_escape(old, new, noise)
        lower, gained = choose(old.escaping, (harmless & ~futile, desaturated), (lower, gained))
        accept = first | (usable & safe & lower)
        ahead = _remember(old._replace(drift=jnp.where(stale, 0, drift)), new, shape)
        ahead = choose(first, _begin(old, new, bounds, shape), ahead)
        radius = jnp.maximum(old.radius / 4, jnp.minimum(old.radius, jnp.max(jnp.abs(old.move))))
        retry = old._replace(move=shrink * old.move, radius=radius)
        search = choose(accept, plan(ahead, bounds, shape), retry)

        value, gap = search.point.values[0], search.gap
        progress = accept & ((gap < 0.7 * search.record) | gained)
        idle = jnp.where(progress, 0, search.idle + 1)
        size = jnp.abs(value)
        if not shape.nonnegative:
            # Shedding an outlier is a vast gain, beside which all that is left would seem nothing.
            gain, left = jnp.abs(value - search.initial), size + jnp.abs(search.point.jacobian[0]).sum()
            size = jnp.minimum(gain, left + eps * gain) + eps**0.5 * size
        target = tolerance * size + 16 * eps**2 * shape.nonnegative
        noise = _noise(search, jnp.minimum(search.penalties, 2 * jnp.abs(search.multipliers)), shape)
        # Where rounding stops the gap from falling, it is enough that it is below the value's own rounding.
        # Multipliers that cancel swell that estimate, and would pass a search that still descends.
        rounding = noise * jnp.minimum(32 * _uncancelled(search), 1)
        target = jnp.maximum(target, jnp.where(idle >= _PATIENCE // 5, rounding, 0))
        flat = search.feasible & (gap <= target) & (accept | old.escaping)
        failed = old.escaping & ~accept
        escape = escape_move(search, shape, noise + tolerance**0.5 * size / 8, failed * old.move)
        escaping = flat & jnp.any(escape != 0) & ~(failed & futile) & (idle < _PATIENCE - 8)
        # A model far stiffer than the divergence may only remember an outlier, and so expect too little.
        price = shape.price(search.multipliers)
        if not shape.nonnegative:
            # Such a model leaves the budget unspent and without a price, so take that of a first step.
            slope = jnp.linalg.norm(search.point.jacobian[0] / jnp.sqrt(search.point.metric))
            price = jnp.where(price > 0, price, slope / jnp.minimum(shape.reach, 1))
        doubted = flat & ~escaping & (price > 0) & (search.stiffness > 100 * price)
        at_stake = jnp.minimum(safe_divide(gap * search.stiffness, price), jnp.abs(value - search.checked))
        doubted &= at_stake > jnp.maximum(target, noise)
        fresh = search._replace(moves=0 * search.moves, stiffness=price, move=0 * search.move, checked=value)
        search, idle = choose(doubted, (fresh, 0), (search, idle))
        search = search._replace(
            idle=idle,
            noise=noise,
            record=jnp.where(progress, gap, search.record),
            move=jnp.where(escaping, escape, search.move),
            escaping=escaping,
        )
        status = verdict(flat & ~escaping & ~doubted, stalled=idle >= _PATIENCE)
        failure = jnp.where(new.status == Status.CONVERGED, Status.INVALID_INPUT, new.status)
        return search, gap, jnp.where(first & ~usable, failure, status)

    blank = blank_search(start, bounds, carry)
    last, *ending = converge(step, blank, max_steps=settings.max_steps, valid=settings.valid)
    return Outcome(Minimum(last.point, last.multipliers, last.initial, last.noise, last.inside), *ending)


def _merit(values: Array, bounds: Bounds, penalties: Array) -> Array:
    return values[0] + jnp.sum(penalties * bounds.violation(values[1:]))


def _noise(search: Search, prices: Array, shape: Shape) -> Array:
    """The rounding error of the objective plus the bounded values at these prices."""
    sizes = jnp.abs(search.point.values)
    total = sizes[0] + jnp.sum(prices * (sizes[1:] + (shape.reach > 0))) + shape.nonnegative
    return 16 * jnp.finfo(sizes.dtype).eps * total


def _uncancelled(search: Search) -> Array:
    """The share of the bounds' pulls on the parameters that is left in their sum."""
    pulls = search.multipliers[:, None] * search.point.jacobian[1:]
    return jnp.fmin(jnp.abs(pulls.sum(0)).sum() / jnp.abs(pulls).sum(), 1)


def _judge(search: Search, new: Point, bounds: Bounds, shape: Shape, noise: Array) -> tuple[Array, ...]:
    """Whether the move is safe, is low enough and made headway, and the share of it to try if it fails."""
    old, penalties = search.point, search.penalties
    expected = old.values + matmul(old.jacobian, search.move)
    points = jnp.concatenate([jnp.stack([old.values, new.values, expected]), search.recent])
    merits = jax.vmap(_merit, (0, None, None))(points, bounds, penalties)
    before, after, slope = merits[0], merits[1], jnp.minimum(merits[2] - merits[0], 0)
    # Judging against the last few points lets full steps follow a curved bound.
    allowed = merits[3:].max() + 1e-2 * slope + noise
    room = jnp.maximum(search.leeway, bounds.violation(old.values[1:]))
    excess = jnp.max(safe_divide(bounds.violation(new.values[1:]), room))
    # A leap to 0 may have gone far past its edge, to where saturated parameters have no gradient left.
    far = old.values[0] > jnp.maximum(1e-3 * search.initial, noise)
    leapt = shape.nonnegative & (shape.reach > 0) & (new.values[0] == 0) & far
    lower, gained = after <= allowed, after < jnp.minimum(before, allowed + slope) - noise
    # Where that does not suffice, the Lagrangian judges, which is blind to a bound's curvature.
    fall = -matmul(search.weights, new.values - old.values)
    rescued = (search.idle >= _PATIENCE // 8) & (fall > jnp.maximum(noise, search.gap / 4))
    # Nearly parallel bounds have vast multipliers that cancel, for which a merit function charges in full.
    cancel = _uncancelled(search) < 0.1
    rescued |= cancel & (fall > jnp.maximum(noise / 8, -matmul(search.weights, expected - old.values) / 10))
    to_leeway = jnp.clip(jax.lax.rsqrt(1 + excess), 0.1, 0.5)
    shrink = jnp.where(excess > 1, to_leeway, shortening(after - before, slope))
    return (excess <= 1) & ~leapt, lower | rescued, gained | rescued, shrink


def _begin(search: Search, new: Point, bounds: Bounds, shape: Shape) -> Search:
    """The search at its first point, with a model whose step is as long as `shape.reach`."""
    rows = new.jacobian / jnp.sqrt(new.metric)[None]
    peaks = jnp.max(jnp.abs(rows), 1)
    norms = peaks * jnp.linalg.norm(safe_divide(rows, peaks[:, None]), axis=1)
    norm, spread, guessing = norms[0], norms[1:], shape.reach > 0
    leeway = jnp.maximum(bounds.leeway, shape.backslide * bounds.violation(new.values[1:]))
    loosest = jnp.max(safe_divide(jnp.where(leeway < jnp.inf, leeway, 0), spread))
    guess = jnp.maximum(norm / shape.reach, safe_divide(norm, 2 * new.values[0]) * norm * shape.nonnegative)
    return search._replace(
        point=new,
        recent=jnp.broadcast_to(new.values, search.recent.shape),
        initial=new.values[0],
        leeway=jnp.maximum(leeway, loosest * spread),
        stiffness=jnp.where(guessing, guess, 1),
        penalties=jnp.where(guessing & jnp.isfinite(bounds.leeway), norm / shape.reach, 0),
    )


def _remember(search: Search, new: Point, shape: Shape) -> Search:
    """The search once it has made its move."""
    old, move = search.point, search.move
    # Only a divergence bends more where the metric has grown.
    growth = safe_divide(jnp.sum(move**2 * new.metric), jnp.sum(move**2 * old.metric))
    # Long steps are trusted only where the metric holds still, as it does not for a saturating softmax.
    shifted = jnp.any((new.metric > jnp.e * old.metric) | (old.metric > jnp.e * new.metric))
    stride = 2 * jnp.max(jnp.abs(move))
    radius = jnp.maximum(search.radius, stride)
    return search._replace(
        point=new,
        moves=jnp.concatenate([search.moves[1:], move[None]]),
        changes=jnp.concatenate([search.changes[1:], (new.jacobian - old.jacobian)[None]]),
        recent=jnp.concatenate([search.recent[1:], new.values[None]]),
        stiffness=search.stiffness / jnp.where(shape.reach > 0, jnp.maximum(growth, 1), 1),
        radius=jnp.where(shifted, jnp.minimum(radius, jnp.maximum(RADIUS, stride / 4)), radius),
    )
