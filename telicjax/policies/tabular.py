"""Policies given as a table."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.boundary import log_of_probs
from telicjax.core.checks import Valid, as_float, require, require_distribution, require_shape
from telicjax.core.logspace import log_normalize


class TabularPolicy(eqx.Module):
    """A softmax over actions for each state, `[S, A]`, or for each goal and state, `[G, S, A]`.

    A logit of `-inf` is an action never taken.

    >>> TabularPolicy.uniform(3, 2).probs[0].tolist()
    [0.5, 0.5]
    """

    logits: Float[Array, "*G S A"]

    def __init__(self, logits: Float[ArrayLike, "*G S A"]) -> None:
        require_shape("logits", logits, ("S", "A"), ("G", "S", "A"))
        self.logits = as_float(logits)
        self.valid()

    @classmethod
    def uniform(cls, *shape: int) -> Self:
        """The policy that picks every action equally, of shape `S, A` or `G, S, A`."""
        return cls(jnp.zeros(shape))

    @classmethod
    def from_probs(cls, probs: Float[ArrayLike, "*G S A"]) -> Self:
        """From action probabilities; zeros stay zero, and a derivative in one of them is NaN."""
        probs = as_float(probs)
        return cls(jnp.where(require_distribution("probs", probs), log_of_probs(probs), jnp.nan))

    @property
    def log_probs(self) -> Float[Array, "*G S A"]:
        """`log π(a|s)` or `log π(a|s, g)`."""
        return log_normalize(self.logits)

    @property
    def probs(self) -> Float[Array, "*G S A"]:
        """`π(a|s)` or `π(a|s, g)`."""
        return jnp.exp(self.log_probs)

    def log_probs_within(self, legal: Bool[Array, "*G S A"]) -> Float[Array, "*G S A"]:
        """`log_probs`, renormalized over the legal actions."""
        return log_normalize(jnp.where(jnp.broadcast_to(legal, self.logits.shape), self.logits, -jnp.inf))

    def valid(self) -> Valid:
        """Whether traced logits pass the check that concrete ones passed on construction."""
        return require(
            lambda xp, logits: xp.all(logits < xp.inf) & xp.any(logits > -xp.inf, axis=-1),
            self.logits,
            message="logits holds NaN or +inf, or a state whose every action is -inf",
        )
