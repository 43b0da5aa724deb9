"""Distributions over one action, which is what a policy returns."""

import abc
import math
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.arrays import UNROLLED, entry
from telicjax.core.information import relative_entropy
from telicjax.core.logspace import log_normalize
from telicjax.core.random import draw, pick


class Distribution(Protocol):
    """What a rollout needs of the distribution that a policy returns."""

    def sample(self, key: PRNGKeyArray) -> PyTree: ...
    def log_prob(self, action: PyTree) -> Float[Array, ""]: ...
    def divergence(self, other: Any) -> Float[Array, ""]: ...


class AbstractCategorical(eqx.Module):
    """A choice among `A` actions, drawn from one uniform number where Gumbel noise would need `A`."""

    log_probs: eqx.AbstractVar[Float[Array, " A"]]

    @abc.abstractmethod
    def quantile(self, uniform: Float[Array, ""]) -> Int[Array, ""]:
        """The action that a number in [0, 1) stands for; never one of probability 0."""

    @abc.abstractmethod
    def log_prob(self, action: Int[Array, ""]) -> Float[Array, ""]:
        """The log-probability of the action."""

    @property
    def probs(self) -> Float[Array, " A"]:
        """The probability of each action."""
        return jnp.exp(self.log_probs)

    def sample(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """Draw an action."""
        return self.quantile(jax.random.uniform(key, dtype=self.log_probs.dtype))

    def divergence(self, other: "AbstractCategorical") -> Float[Array, ""]:
        """`KL(self || other)`."""
        return relative_entropy(self.log_probs, other.log_probs)


class Categorical(AbstractCategorical):
    """A choice among `A` actions, given normalized log-probabilities; `from_logits` normalizes.

    Examples:
        >>> print(tx.Categorical.from_logits(jnp.log(jnp.array([1.0, 3.0]))).probs.round(2))
        [0.25 0.75]
    """

    log_probs: Float[Array, " A"]

    @classmethod
    def from_logits(cls, logits: Float[Array, " A"]) -> "Categorical":
        """The softmax of the logits."""
        return cls(log_normalize(logits))

    def quantile(self, uniform: Float[Array, ""]) -> Int[Array, ""]:
        return draw(self.probs, uniform)

    def log_prob(self, action: Int[Array, ""]) -> Float[Array, ""]:
        if len(self.log_probs) > UNROLLED:
            return self.log_probs[action]
        return sum((jnp.where(action == a, value, 0) for a, value in enumerate(self.log_probs)), start=0.0)  # pyright: ignore[reportReturnType]


class TableRow(AbstractCategorical):
    """A row of a table, of which only the entries needed are read. A row of -1 is NaN."""

    table: Float[Array, "R A"]
    edges: Float[Array, "R A"]
    row: Int[Array, ""]

    @property
    def log_probs(self) -> Float[Array, " A"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return jnp.where(self.row < 0, jnp.nan, self.table[self.row])

    def quantile(self, uniform: Float[Array, ""]) -> Int[Array, ""]:
        return pick(self.edges, self.row, uniform)

    def log_prob(self, action: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.where(self.row < 0, jnp.nan, entry(self.table, self.row * self.table.shape[-1] + action))


class Normal(eqx.Module):
    """An action of independent Gaussian components, given their means and log standard deviations.

    Examples:
        >>> print(f"{tx.Normal(jnp.zeros(1), jnp.zeros(1)).log_prob(jnp.zeros(1)):.4f}")  # -log √(2π)
        -0.9189
    """

    mean: Float[Array, "*D"]
    log_scale: Float[Array, "*D"]

    @property
    def scale(self) -> Float[Array, "*D"]:
        """The standard deviation."""
        return jnp.exp(self.log_scale)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*D"]:
        """Draw an action."""
        return self.mean + self.scale * jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def log_prob(self, action: Float[Array, "*D"]) -> Float[Array, ""]:
        """The log-density of the action."""
        squares = ((action - self.mean) / self.scale) ** 2
        return -jnp.sum(self.log_scale + (squares + math.log(2 * math.pi)) / 2)

    def divergence(self, other: "Normal") -> Float[Array, ""]:
        """`KL(self || other)`."""
        log_ratio = 2 * (self.log_scale - other.log_scale)
        return jnp.sum(jnp.expm1(log_ratio) - log_ratio + ((self.mean - other.mean) / other.scale) ** 2) / 2
