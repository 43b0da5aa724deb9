"""The self-consistent iteration for a soft encoder, with momentum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.status import Status, verdict
from telicjax.numerics.linear.krylov import Operator
from telicjax.numerics.loop import Outcome, converge
from telicjax.numerics.settings import Settings

# Rival encoders need only be told apart; the winner alone is taken to the final tolerance.
_SEARCH_TOLERANCE = 1e-6
_SHORTEST_STEP = 8.0**-4


class _Iterate(NamedTuple):
    point: Array
    previous: Array
    step: Array
    streak: Array
    damping: Array


def finite_beta(beta: Float[Array, "..."]) -> Float[Array, "..."]:
    """`beta`, held below the value at which it would amplify rounding errors into different clusters."""
    return jnp.minimum(beta, 1 / (64 * jnp.finfo(beta.dtype).eps))


def tolerance_of(settings: Settings, beta: Array, *, searching: ArrayLike = False) -> Float[Array, ""]:
    """The gain of one more update, in nats and in beta's precision, below which an encoder has converged."""
    tolerance = settings.tolerance_in(beta.dtype, 1e-9, 1e-18)
    return jnp.where(searching, jnp.maximum(tolerance, _SEARCH_TOLERANCE), tolerance)


def accelerate(
    update: Operator,
    lower: Callable,
    start: Array,
    beta: Array,
    settings: Settings,
    reach: Array | None = None,
) -> Outcome[Array]:
    """Iterate `update` on an array of probabilities until a step gains no more than the tolerance.

    `lower(at, change)` applies the metric in which half the square of a step is its gain. An update that can
    overshoot is given a `reach`, the largest share of it to take, and is damped further where it swings.

    Near a split of a cluster the plain iteration takes thousands of steps. Nesterov's momentum takes about
    the square root of that and, unlike Newton's method, is repelled by the saddle where nothing splits.
    """
    tolerance = tolerance_of(settings, beta) + (2 * (1 + beta) * jnp.finfo(start.dtype).eps) ** 2
    longest = jnp.ones((), start.dtype) if reach is None else reach

    def step(now: _Iterate) -> tuple[_Iterate, Array, Array]:
        change = update(now.point) - now.point
        slope = lower(now.point + change / 2, change)
        residual = jnp.abs(jnp.sum(slope * change)) / 2
        new = now.point + now.damping * change
        overshot = jnp.sum(slope * (new - now.previous)) < 0
        swings = (reach is not None) & (jnp.sum(slope * now.step) < -residual / 2)
        damping = jnp.where(swings, now.damping / 2, jnp.minimum(longest, now.damping * 1.05))
        streak = jnp.where(overshot | swings, 0, now.streak + 1)
        done = residual <= tolerance
        ahead = _extrapolate(new, now.previous, jnp.where(done, 0, streak / (streak + 2)))
        return _Iterate(ahead, new, change, streak, damping), residual, verdict(done)

    first = _Iterate(start, start, jnp.zeros_like(start), jnp.zeros_like(longest), longest)
    outcome = converge(step, first, max_steps=settings.max_steps, valid=settings.valid)
    return Outcome(outcome.state.previous, *outcome[1:])


def _extrapolate(new: Array, old: Array, momentum: Array) -> Array:
    """`new + momentum * (new - old)` to first order, but within a factor of 2, so that it stays positive."""
    factor = 1 + momentum * jnp.abs(new - old) / floored(jnp.maximum(new, old))
    return jnp.where(new > old, new * factor, new / factor)


def relax(source: Source, beta: Array, encoder: Float[Array, "X T"], settings: Settings) -> Outcome[Array]:
    """The local minimum of `complexity - beta * relevance` that the iteration reaches from an encoder."""

    def lower(at: Array, change: Array) -> Array:
        # Fisher's metric on p(t), plus beta times that on p(y|z,t).
        at = floored(at)

        def growth(axes: tuple[int, ...]) -> Array:
            return change.sum(axes, keepdims=True) / at.sum(axes, keepdims=True)

        return growth((1, 2)) + beta * (change / at - growth((2,)))

    def iterate(reach: Array | None) -> Outcome[Array]:
        start = source.pool(encoder)
        found = accelerate(lambda pooled: source.repool(pooled, beta), lower, start, beta, settings, reach)
        return found._replace(state=source.encode(found.state, beta))

    def lagrangian(encoder: Array) -> Array:
        return source.complexity(encoder) - beta * source.relevance(encoder)

    if not source.synergy:
        return iterate(None)
    # Synergy's Lagrangian has a term that the update does not bound, so a whole step can leap over the
    # nearest minimum to a worse one. A run that ends above its start is repeated with shorter steps.
    noise = 32 * (1 + beta) * jnp.finfo(beta.dtype).eps
    ceiling = lagrangian(encoder) + noise

    def attempt(last: tuple[Outcome, Array, Array]) -> tuple[Outcome, Array, Array]:
        found = iterate(last[1])
        rose = (found.status == Status.CONVERGED) & (lagrangian(found.state) > ceiling)
        found = found._replace(steps=last[0].steps + found.steps)
        return found, last[1] / 8, rose & (last[1] > _SHORTEST_STEP)

    blank = Outcome(encoder, jnp.int32(0), jnp.zeros_like(beta), jnp.int32(0))
    return jax.lax.while_loop(lambda last: last[2], attempt, (blank, jnp.ones_like(beta), jnp.array(True)))[0]
