"""The self-consistent iteration for a soft encoder, with momentum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.bottleneck.solver.narrowing import repooling
from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.status import Status, verdict
from telicjax.numerics.loop import Outcome, converge
from telicjax.numerics.settings import Settings

# Rival encoders need only be told apart; the winner alone is taken to the final tolerance.
_SEARCH_TOLERANCE = 1e-6
_SHORTEST_STEP = 8.0**-4
# At 1, rounding errors would never die down.
_BOOST = 0.85


class _Iterate(NamedTuple):
    point: PyTree
    previous: PyTree
    streak: Array
    step: PyTree = None
    damping: Array | None = None


def finite_beta(beta: Float[Array, "..."]) -> Float[Array, "..."]:
    """`beta`, held below the value at which it would amplify rounding errors into different clusters."""
    return jnp.minimum(beta, 1 / (64 * jnp.finfo(beta.dtype).eps))


def tolerance_of(settings: Settings, beta: Array, *, searching: ArrayLike = False) -> Float[Array, ""]:
    """The gain of one more update, in nats and in beta's precision, below which an encoder has converged."""
    tolerance = settings.tolerance_in(beta.dtype, 1e-9, 1e-18)
    return jnp.where(searching, jnp.maximum(tolerance, _SEARCH_TOLERANCE), tolerance)


def accelerate[Point](
    update: Callable[[Point], Point],
    lower: Callable[[Point, Point], Point],
    start: Point,
    beta: Array,
    settings: Settings,
    *,
    reach: Array | None = None,
    boost: float = 0,
) -> Outcome[Point]:
    """Iterate `update` on arrays of probabilities until a step gains no more than the tolerance.

    `lower(at, change)` applies the metric in which half the square of a step is its gain. An update that can
    overshoot is given a `reach`, the largest share of it to take, and is damped further where it swings.
    One that never does can take a `boost`: momentum along the step itself too (Kim and Fessler 2016).

    Near a split of a cluster the plain iteration takes thousands of steps. Nesterov's momentum takes about
    the square root of that and, unlike Newton's method, is repelled by the saddle where nothing splits.
    """
    tolerance = tolerance_of(settings, beta) + (2 * (1 + beta) * jnp.finfo(beta.dtype).eps) ** 2
    each = jax.tree.map

    def step(now: _Iterate) -> tuple[_Iterate, Array, Array]:
        new = update(now.point)
        change = each(jnp.subtract, new, now.point)
        slope = lower(each(lambda a, b: floored((a + b) / 2), new, now.point), change)
        residual = jnp.abs(_dot(slope, change)) / 2
        stalls = done = residual <= tolerance
        if reach is not None and now.damping is not None:
            new = each(lambda at, change: at + now.damping * change, now.point, change)
            swings = _dot(slope, now.step) < -residual / 2
            damping = jnp.where(swings, now.damping / 2, jnp.minimum(reach, now.damping * 1.05))
            now, stalls = now._replace(step=change, damping=damping), done | swings
        drift = each(jnp.subtract, new, now.previous)
        # A boost can swing to and fro for ever, each time losing most of the step but not all.
        overshot = _dot(slope, drift) < (residual if boost else 0)
        streak = jnp.where(stalls | overshot, 0, now.streak + 1)

        def ahead(new: Array, drift: Array, change: Array) -> Array:
            """`new` plus its momentum to first order, but within a small factor, to stay positive."""
            push = drift + boost * change if boost else drift
            scale = floored(new + jnp.maximum(-jnp.minimum(drift, change) if boost else -drift, 0))
            factor = 1 + streak / (streak + 2) * jnp.abs(push) / scale
            return jnp.where(push > 0, new * factor, new / factor)

        point = each(ahead, new, drift, change)
        return now._replace(point=point, previous=new, streak=streak), residual, verdict(done)

    first = _Iterate(start, start, jnp.zeros_like(beta))
    if reach is not None:
        first = first._replace(step=each(jnp.zeros_like, start), damping=reach)
    outcome = converge(step, first, max_steps=settings.max_steps, valid=settings.valid)
    return Outcome(outcome.state.previous, *outcome[1:])


def _dot(first: PyTree, second: PyTree) -> Array:
    return jax.tree.reduce(jnp.add, jax.tree.map(lambda a, b: jnp.sum(a * b), first, second))


def relax(
    source: Source,
    beta: Array,
    start: Float[Array, "T Z Y"],
    ceiling: Callable[[], Array],
    settings: Settings,
) -> Outcome[Float[Array, "X T"]]:
    """The local minimum of `complexity - beta * relevance` that the iteration reaches from pooled clusters.

    It should be no higher than the `ceiling`, which only synergy needs to be told.
    """
    repool = repooling(source, beta, start)

    def lower(at: Array, change: Array) -> Array:
        # Fisher's metric on p(t), plus beta times that on p(y|z,t).
        within = change.sum(2, keepdims=True) / at.sum(2, keepdims=True)
        overall = within
        if at.shape[1] > 1:
            overall = change.sum((1, 2), keepdims=True) / at.sum((1, 2), keepdims=True)
        return overall + beta * (change / at - within)

    def iterate(reach: Array | None) -> Outcome[Array]:
        found = accelerate(repool, lower, start, beta, settings, reach=reach, boost=_BOOST * (reach is None))
        return found._replace(state=source.encode(found.state, beta))

    if not source.synergy:
        return iterate(None)
    # Synergy's Lagrangian has a term that the update does not bound, so a whole step can leap over the
    # nearest minimum to a worse one. A run that ends above its start is repeated with shorter steps.
    highest = ceiling() + 32 * (1 + beta) * jnp.finfo(beta.dtype).eps

    def attempt(last: tuple[Outcome, Array, Array]) -> tuple[Outcome, Array, Array]:
        found = iterate(last[1])
        rose = (found.status == Status.CONVERGED) & (source.lagrangian(found.state, beta) > highest)
        found = found._replace(steps=last[0].steps + found.steps)
        return found, last[1] / 8, rose & (last[1] > _SHORTEST_STEP)

    encoder = jnp.zeros((len(source.mass), len(start)), beta.dtype)
    blank = Outcome(encoder, jnp.int32(0), jnp.zeros_like(beta), jnp.int32(0))
    return jax.lax.while_loop(lambda last: last[2], attempt, (blank, jnp.ones_like(beta), jnp.array(True)))[0]
