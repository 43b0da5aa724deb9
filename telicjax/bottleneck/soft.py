"""The self-consistent iteration for a soft encoder, with momentum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.bottleneck.source import Source, floored
from telicjax.core.loop import Outcome, converge
from telicjax.core.status import verdict

SEARCH_TOLERANCE = 1e-6
"""Rival encoders need only be told apart; the winner alone is taken to the final tolerance."""


class _Iterate(NamedTuple):
    point: Array
    previous: Array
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
    inner: Callable[[Array, Array, Array], Array],
    start: Array,
    *,
    beta: Array,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
) -> Outcome[Array]:
    """Iterate `update` on an array of probabilities until `inner(at, change, change)` is within tolerance.

    Near a split of a cluster the plain iteration takes thousands of steps. Nesterov's momentum takes about
    the square root of that and, unlike Newton's method, is repelled by the saddle where nothing splits.
    """
    tolerance = tolerance + (2 * (1 + beta) * jnp.finfo(start.dtype).eps) ** 2

    def step(now: _Iterate) -> tuple[_Iterate, Array, Array]:
        change = update(now.point) - now.point
        residual = inner(now.point + change / 2, change, change)
        new = now.point + now.damping * change
        overshot = inner(new, change, new - now.previous) < 0
        # Overshooting with no momentum means that the update itself oscillates, as synergy's can.
        swings = (now.streak == 0) & (inner(new, change, now.point - now.previous) < 0)
        damping = jnp.where(swings, now.damping / 2, jnp.minimum(1, now.damping * 1.05))
        streak = jnp.where(overshot, 0, now.streak + 1)
        done = residual <= tolerance
        momentum = jnp.where(done, 0, streak / (streak + 2))
        return (
            _Iterate(_extrapolate(new, now.previous, momentum), new, streak, damping),
            residual,
            verdict(done),
        )

    first = _Iterate(start, start, jnp.zeros((), start.dtype), jnp.ones((), start.dtype))
    outcome = converge(step, first, max_steps=max_steps, valid=valid)
    return outcome._replace(state=outcome.state.previous)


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

    def encode(pooled: Array) -> Array:
        return jax.nn.softmax(source.logits(pooled, beta))

    def inner(at: Array, a: Array, b: Array) -> Array:
        # Fisher's metric on p(t), plus beta times that on p(y|z,t): a step's half square is its gain.
        at = floored(at)

        def fisher(axes: tuple[int, ...]) -> Array:
            return jnp.sum(a.sum(axes) * (b.sum(axes) / at.sum(axes)))

        def within(x: Array) -> Array:
            return x - at * (x.sum(-1, keepdims=True) / at.sum(-1, keepdims=True))

        return (fisher((1, 2)) + beta * jnp.sum(within(a) * (within(b) / at))) / 2

    outcome = accelerate(
        lambda pooled: source.pool(encode(pooled)),
        inner,
        source.pool(encoder),
        beta=beta,
        tolerance=tolerance,
        max_steps=max_steps,
    )
    return outcome._replace(state=encode(outcome.state))
