"""Blahut–Arimoto's problem: the action marginal `q` that maximizes `Σ_n w_n log Σ_a K_na q_a`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.logspace import normalize, safe_divide, xlogy
from telicjax.core.status import verdict
from telicjax.numerics.linear.dense import matmul, solve_positive_definite
from telicjax.numerics.loop import Outcome, converge, when
from telicjax.numerics.settings import Settings

# Where the best marginal is not unique, the plain iteration from the uniform one is what chooses.
_PLAIN_STEPS = 40


def growth(weights: Float[Array, " N"], kernel: Float[Array, "N A"], marginal: Array) -> Float[Array, " A"]:
    """The factor by which one Blahut–Arimoto step multiplies the marginal."""
    return jnp.sum(safe_divide(weights, jnp.sum(kernel * marginal[None], 1))[:, None] * kernel, 0)


def best_marginal(weights: Float[Array, " N"], kernel: Float[Array, "N A"], settings: Settings) -> Outcome:
    """Plain steps, then damped Newton steps, for weights that sum to 1. The residual is the duality gap."""
    limits = jnp.finfo(kernel.dtype)
    least_damping = float(limits.eps) ** 0.6

    def tidy(marginal: Array) -> Array:
        return jnp.maximum(normalize(marginal), float(limits.tiny) ** 0.4)

    def value(marginal: Array) -> Array:
        return jnp.sum(xlogy(weights, jnp.sum(kernel * marginal[None], 1)))

    def step(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array, Array]:
        marginal, damping, steps = state
        factor = growth(weights, kernel, marginal)
        gap = jnp.max(factor) - 1

        def newton(plain: tuple[Array, Array]) -> tuple[Array, Array]:
            root = jnp.sqrt(marginal)
            scaled = safe_divide(kernel * root[None], jnp.sum(kernel * marginal[None], 1, keepdims=True))
            # The slope itself is the curvature, in log q, of an action on its way out of use.
            hessian = matmul(scaled.T, weights[:, None] * scaled) + jnp.diag(jnp.abs(factor - 1) + damping)
            move = solve_positive_definite(hessian, root * (factor - 1)) / root
            trial = tidy(marginal * jnp.exp(jnp.clip(move, -2, 2)))
            better = value(trial) >= value(plain[0]) - 4 * limits.eps * (1 - value(marginal))
            adapted = jnp.maximum(damping * jnp.where(better, 0.3, 10), least_damping)
            return jnp.where(better, trial, plain[0]), adapted

        done = gap <= max(8 * float(limits.eps), 1e-13)
        plain = (jnp.where(done, marginal, tidy(marginal * factor)), damping)
        marginal, damping = when((steps >= _PLAIN_STEPS) & ~done, newton, plain)
        return (marginal, damping, steps + 1), jnp.maximum(gap, 0), verdict(done)

    uniform = jnp.full(kernel.shape[1], 1 / kernel.shape[1], kernel.dtype)
    start = (uniform, jnp.full((), 0.1, kernel.dtype), jnp.int32(0))
    outcome = converge(step, start, max_steps=settings.max_steps, valid=settings.valid)
    return Outcome(outcome.state[0], *outcome[1:])
