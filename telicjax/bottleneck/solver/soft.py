"""The self-consistent iteration for a soft encoder, with momentum."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.status import verdict
from telicjax.numerics.loop import Outcome, converge

SEARCH_TOLERANCE = 1e-6
"""Rival encoders need only be told apart; the winner alone is taken to the final tolerance."""


class _Iterate(NamedTuple):
    point: Array
    previous: Array
    step: Array
    streak: Array
    damping: Array


def finite_beta(beta: Float[Array, "..."]) -> Float[Array, "..."]:
    """`beta`, held below the value at which it would amplify rounding errors into different clusters."""
    return jnp.minimum(beta, 1 / (64 * jnp.finfo(beta.dtype).eps))


def default_tolerance(dtype: jnp.dtype) -> float:
    """The gain of one more update, in nats, below which an encoder has converged."""
    return 1e-18 if jnp.finfo(dtype).bits == 64 else 1e-9


def accelerate(
    update: Callable[[Array], Array],
    lower: Callable[[Array, Array], Array],
    start: Array,
    *,
    beta: Array,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
    may_swing: bool = False,
) -> Outcome[Array]:
    """Iterate `update` on an array of probabilities until a step gains no more than the tolerance.

    `lower(at, change)` applies the metric in which half the square of a step is its gain.

    Near a split of a cluster the plain iteration takes thousands of steps. Nesterov's momentum takes about
    the square root of that and, unlike Newton's method, is repelled by the saddle where nothing splits.
    """
    tolerance = tolerance + (2 * (1 + beta) * jnp.finfo(start.dtype).eps) ** 2

    def step(now: _Iterate) -> tuple[_Iterate, Array, Array]:
        change = update(now.point) - now.point
        slope = lower(now.point + change / 2, change)
        residual = jnp.abs(jnp.sum(slope * change)) / 2
        new = now.point + now.damping * change
        overshot = jnp.sum(slope * (new - now.previous)) < 0
        # Synergy's Lagrangian has a term that the update does not bound, so whole steps can swing for ever.
        swings = may_swing & (jnp.sum(slope * now.step) < -residual / 2)
        damping = jnp.where(swings, now.damping / 2, jnp.minimum(1, now.damping * 1.05))
        streak = jnp.where(overshot | swings, 0, now.streak + 1)
        done = residual <= tolerance
        momentum = jnp.where(done, 0, streak / (streak + 2))
        return (
            _Iterate(_extrapolate(new, now.previous, momentum), new, change, streak, damping),
            residual,
            verdict(done),
        )

    first = _Iterate(
        start, start, jnp.zeros_like(start), jnp.zeros((), start.dtype), jnp.ones((), start.dtype)
    )
    outcome = converge(step, first, max_steps=max_steps, valid=valid)
    return Outcome(outcome.state.previous, *outcome[1:])


def _extrapolate(new: Array, old: Array, momentum: Array) -> Array:
    """`new + momentum * (new - old)` to first order, but within a factor of 2, so that it stays positive."""
    factor = 1 + momentum * jnp.abs(new - old) / floored(jnp.maximum(new, old))
    return jnp.where(new > old, new * factor, new / factor)


def relax(
    source: Source,
    beta: Float[Array, ""],
    encoder: Float[Array, "X T"],
    *,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
) -> Outcome[Float[Array, "X T"]]:
    """The local minimum of `complexity - beta * relevance` that the iteration reaches from an encoder."""

    def lower(at: Array, change: Array) -> Array:
        # Fisher's metric on p(t), plus beta times that on p(y|z,t).
        at = floored(at)

        def growth(axes: tuple[int, ...]) -> Array:
            return change.sum(axes, keepdims=True) / at.sum(axes, keepdims=True)

        return growth((1, 2)) + beta * (change / at - growth((2,)))

    outcome = accelerate(
        lambda pooled: source.repool(pooled, beta),
        lower,
        source.pool(encoder),
        beta=beta,
        tolerance=tolerance,
        max_steps=max_steps,
        may_swing=source.synergy,
    )
    return outcome._replace(state=source.encode(outcome.state, beta))
