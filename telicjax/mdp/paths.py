"""Weighted graphs, whose paths are the episodes of a policy."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.core.logspace import normalize
from telicjax.policies.tabular import TabularPolicy
from telicjax.worlds.environment import Environment


class Weights(NamedTuple):
    """The weights `factor * exp(log)`, where `factor` is 1 or 0.

    A weight of 0 has no derivative through its logarithm; the factor carries it.
    """

    log: Float[Array, "*shape"]
    factor: Float[Array, "*shape"]

    @classmethod
    def of(cls, probs: Float[Array, "*shape"], log_scale: Float[ArrayLike, "*shape"] = 0.0) -> Self:
        """`probs * exp(log_scale)`."""
        absent = probs == 0
        return cls(jnp.log(jnp.where(absent, 1, probs)) + log_scale, jnp.where(absent, probs, 1))

    @property
    def exact_log(self) -> Float[Array, "*shape"]:
        """The logarithm of the whole weight."""
        return jnp.where(self.factor == 0, -jnp.inf, self.log)

    def log_ratio(self, other: "Weights") -> Float[Array, "*shape"]:
        """The ratio's logarithm, or 0 where either weight is 0."""
        usable = (self.exact_log > -jnp.inf) & (other.exact_log > -jnp.inf)
        return jnp.where(usable, self.log, 0) - jnp.where(usable, other.log, 0)

    def total(self) -> Self:
        """The sum over the first axis."""
        peak, shares = self.shares()
        return self.of(shares.sum(0), peak)

    def shares(self) -> tuple[Array, Float[Array, "*shape"]]:
        """The greatest logarithm along the first axis, and the weights relative to it."""
        peak = constant(jax.lax.stop_gradient(self.exact_log).max(0))
        return peak, self.relative_to(peak[None])

    def relative_to(self, peak: Array) -> Float[Array, "*shape"]:
        """The weights divided by `exp(peak)`, for a peak near the greatest `exact_log`."""
        # Only a weight of 0 can lie far above the peak; the cap keeps it 0 rather than NaN.
        cap = math.log(jnp.finfo(self.log.dtype).max) / 2
        return self.factor * jnp.exp(jnp.minimum(self.log - peak, cap))


class Paths(NamedTuple):
    """`S` nodes with `J` weighted edges each. A path stops at the horizon, or on reaching node `S`.

    Edges come first in memory so that sums over them vectorize across nodes.
    """

    successors: Int[Array, "J S"]
    edges: Weights
    start: Weights


def edges_first(values: ArrayLike, env: Environment) -> Array:
    """Values per outcome, `[S, A, M]` or broadcastable to it, in the `[A × M, S]` layout of `Paths`."""
    return jnp.broadcast_to(values, env.probs.shape).reshape(env.n_states, -1).T


def policy_paths(
    policy: TabularPolicy, env: Environment, bonus: Float[ArrayLike, "*outcomes"] = 0.0
) -> Paths:
    """The graph whose paths are the policy's episodes, each outcome's weight multiplied by `exp(bonus)`."""
    log_scale = edges_first(policy.log_probs_within(env.legal)[..., None] + bonus, env)
    edges = Weights.of(edges_first(normalize(env.probs), env), log_scale)
    start = Weights.of(normalize(env.initial).astype(edges.log.dtype))
    return Paths(edges_first(jnp.where(env.done, env.n_states, env.successors), env), edges, start)


def whole(shift: Array) -> Array:
    """The shift as a constant whole number, or 0 if infinite. Whole shifts add up without rounding."""
    return jnp.round(constant(shift))


def constant(x: Array) -> Array:
    """The array with no derivative, and 0 where it is not finite."""
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0))
