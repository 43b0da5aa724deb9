"""Distributions over one action, which is what a policy returns.

`sample` also takes the batch that `vmap` returns, with one key, which saves making a key for each decision.
"""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from telicjax.core.information import relative_entropy
from telicjax.core.logspace import log_normalize

# Up to this many choices, separate elementwise operations beat a reduction along the short last axis.
_UNROLLED_CHOICES = 16


class Categorical(eqx.Module):
    """A choice among `A` actions, given normalized log-probabilities; `from_logits` normalizes."""

    log_probs: Float[Array, "*batch A"]

    @classmethod
    def from_logits(cls, logits: Float[Array, "*batch A"]) -> "Categorical":
        """The softmax of the logits."""
        return cls(log_normalize(logits))

    @property
    def probs(self) -> Float[Array, "*batch A"]:
        """The probability of each action."""
        return jnp.exp(self.log_probs)

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*batch"]:
        """One action per decision."""
        return choose(key, self.probs)

    def log_prob(self, action: Int[Array, ""]) -> Float[Array, ""]:
        """The log-probability of the action."""
        taken = jax.nn.one_hot(action, self.log_probs.shape[-1], dtype=bool)
        return jnp.where(taken, self.log_probs, 0).sum(-1)

    def divergence(self, other: "Categorical") -> Float[Array, ""]:
        """`KL(self || other)`."""
        return relative_entropy(self.log_probs, other.log_probs)


class Normal(eqx.Module):
    """An action of independent Gaussian components, given their means and log standard deviations."""

    mean: Float[Array, "*D"]
    log_scale: Float[Array, "*D"]

    @property
    def scale(self) -> Float[Array, "*D"]:
        """The standard deviation."""
        return jnp.exp(self.log_scale)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*D"]:
        """One action per decision."""
        return self.mean + self.scale * jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def log_prob(self, action: Float[Array, "*D"]) -> Float[Array, ""]:
        """The log-density of the action."""
        squares = ((action - self.mean) / self.scale) ** 2
        return -jnp.sum(self.log_scale + (squares + math.log(2 * math.pi)) / 2)

    def divergence(self, other: "Normal") -> Float[Array, ""]:
        """`KL(self || other)`."""
        log_ratio = 2 * (self.log_scale - other.log_scale)
        return jnp.sum(jnp.expm1(log_ratio) - log_ratio + ((self.mean - other.mean) / other.scale) ** 2) / 2


def choose(key: PRNGKeyArray, weights: Float[Array, "*batch A"]) -> Int[Array, "*batch"]:
    """An index in proportion to the weights, from one uniform number, where Gumbel noise would need `A`."""
    *batch, size = weights.shape
    uniform = jax.random.uniform(key, batch, weights.dtype)
    if size <= _UNROLLED_CHOICES:
        *edges, total = itertools.accumulate(weights[..., a] for a in range(size))
        return sum((edge <= uniform * total for edge in edges), jnp.zeros(batch, jnp.int32))
    # A parallel running sum is not monotone, so weights of 0 are ruled out explicitly.
    edges = jnp.where(weights > 0, jnp.cumsum(weights, -1), 0)
    return jnp.argmax(edges > (uniform * edges.max(-1))[..., None], -1).astype(jnp.int32)
