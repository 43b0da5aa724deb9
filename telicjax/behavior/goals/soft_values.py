"""The causal tilt of a default policy toward rewarded states: soft values, by Newton's method."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from telicjax.core.arrays import gather
from telicjax.core.logspace import log_normalize, logsumexp, normalize
from telicjax.core.status import verdict
from telicjax.numerics.implicit import Rule, detach, implicit
from telicjax.numerics.linear.krylov import solve_matrix_free, stabilized_biconjugate_gradients
from telicjax.numerics.loop import Outcome, converge, when
from telicjax.worlds.layouts import Stack

_MAX_STEPS = 200


class Dynamics(NamedTuple):
    """All layouts side by side as `N = L · S` places, on the last axis so that arithmetic runs along it.

    Attributes:
        successors: the place that each outcome leads to.
        arriving: its probability times the discount.
        continuing: the same, but 0 where the episode ends.
        log_default: `log π₀`, `-inf` for illegal actions.
    """

    successors: Int[Array, "M A N"]
    arriving: Float[Array, "M A N"]
    continuing: Float[Array, "M A N"]
    log_default: Float[Array, "A N"]


def dynamics_of(stack: Stack, discount: Array, log_default: Float[Array, "#L S A"]) -> Dynamics:
    """The layouts in the precision of `discount`."""
    layouts, states, _ = stack.legal.shape
    successors = stack.successors + states * jnp.arange(layouts, dtype=jnp.int32)[:, None, None, None]
    arriving = discount * normalize(stack.probs.astype(discount.dtype))
    log_default = log_normalize(jnp.where(stack.legal, log_default.astype(discount.dtype), -jnp.inf))
    tables = successors, arriving, jnp.where(stack.done, 0, arriving), log_default
    return Dynamics(*(table.reshape(layouts * states, *table.shape[2:]).T for table in tables))


def solve_values(dynamics: Dynamics, rewards: Float[Array, " N"], start: Float[Array, " N"]) -> Outcome:
    """The fixed point `W = log Σ π₀ exp(γ E[r(s') + W(s')])`, with no derivative; `V = r + W`."""
    dynamics, rewards = detach((dynamics, rewards))
    immediate = _immediate(dynamics, rewards)
    sizes = _expected(dynamics, dynamics.arriving, jnp.abs(rewards))
    eps = jnp.finfo(start.dtype).eps

    def step(values: Array) -> tuple[Array, Array, Array]:
        logits = immediate + _expected(dynamics, dynamics.continuing, values)
        error = logsumexp(logits, 0) - values
        policy = jnp.exp(log_normalize(logits, 0))
        # Each place is judged by the terms of its own equation, or one vast reward would excuse all errors.
        terms = sizes + _expected(dynamics, dynamics.continuing, jnp.abs(values))
        residual = jnp.max(jnp.abs(error) / (1 + jnp.abs(values) + jnp.sum(policy * terms, 0)))

        def improve(values: Array) -> Array:
            # Newton's step is the evaluation of the current policy, so it converges from anywhere.
            flow = policy[None] * dynamics.continuing
            change = stabilized_biconjugate_gradients(lambda x: x - sum(_expected(dynamics, flow, x)), error)
            return values + jnp.where(jnp.isfinite(change).all(), change, error)

        return when(residual > 8 * eps, improve, values), residual, verdict(residual <= 8 * eps)

    return converge(step, start, max_steps=_MAX_STEPS)


def soft_log_probs(
    dynamics: Dynamics, rewards: Float[Array, " N"], values: Float[Array, " N"], status: Int[Array, ""]
) -> Float[Array, "A N"]:
    """`log π` given the solved values, with derivatives in the dynamics and the rewards."""
    immediate = _immediate(dynamics, rewards)
    values = implicit(_FIXED_POINT, values, values, (dynamics, immediate), status=status)
    return log_normalize(immediate + _expected(dynamics, dynamics.continuing, values), 0)


def _expected(dynamics: Dynamics, probs: Float[Array, "M A N"], values: Array) -> Float[Array, "A N"]:
    following = gather(values, dynamics.successors)
    return jnp.sum(probs * following, axis=0)


def _immediate(dynamics: Dynamics, rewards: Array) -> Float[Array, "A N"]:
    return dynamics.log_default + _expected(dynamics, dynamics.arriving, rewards)


def _bellman_error(values: Array, args: tuple[Dynamics, Array]) -> Array:
    dynamics, immediate = args
    return values - logsumexp(immediate + _expected(dynamics, dynamics.continuing, values), 0)


_FIXED_POINT = Rule(_bellman_error, solve_matrix_free)
