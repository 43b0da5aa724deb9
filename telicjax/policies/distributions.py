"""Distributions over actions, which is what a policy returns. Leading axes are independent decisions."""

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

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        """The log-probability of each decision's action."""
        taken = jax.nn.one_hot(action, self.log_probs.shape[-1], dtype=bool)
        return jnp.where(taken, self.log_probs, 0).sum(-1)

    def divergence(self, other: "Categorical") -> Float[Array, "*batch"]:
        """`KL(self || other)` per decision."""
        return relative_entropy(self.log_probs, other.log_probs)


class Normal(eqx.Module):
    """An action of `D` independent Gaussian components."""

    mean: Float[Array, "*batch D"]
    scale: Float[Array, "*batch D"]

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*batch D"]:
        """One action per decision."""
        return self.mean + self.scale * jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def log_prob(self, action: Float[Array, "*batch D"]) -> Float[Array, "*batch"]:
        """The log-density of each decision's action."""
        squares = ((action - self.mean) / self.scale) ** 2
        return -jnp.sum(jnp.log(self.scale) + (squares + math.log(2 * math.pi)) / 2, -1)

    def divergence(self, other: "Normal") -> Float[Array, "*batch"]:
        """`KL(self || other)` per decision."""
        log_ratio = 2 * jnp.log(self.scale / other.scale)
        return (
            jnp.sum(jnp.expm1(log_ratio) - log_ratio + ((self.mean - other.mean) / other.scale) ** 2, -1) / 2
        )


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
