"""Gaussian policies over continuous actions."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import Valid, as_float, require, require_finite, require_shape
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Normal


class GaussianPolicy(AbstractPolicy):
    """Actions drawn from `N(mean, scale²)` whatever the state, independently in each dimension.

    The scale is stored as its logarithm, so that any update keeps it positive.

    Examples:
        >>> print(tx.GaussianPolicy(1.0, 1.0).divergence(tx.GaussianPolicy()))
        0.5
    """

    mean: Float[Array, "*D"]
    log_scale: Float[Array, "*D"]

    def __init__(self, mean: Float[ArrayLike, "*D"] = 0.0, scale: Float[ArrayLike, "*D"] = 1.0) -> None:
        require_shape("scale", scale, (), np.shape(mean))
        self.mean, scale = as_float(mean), as_float(scale)
        require(lambda _, s: (s > 0) & (s < math.inf), scale, message="scale must be positive and finite")
        self.log_scale = jnp.broadcast_to(jnp.log(scale), self.mean.shape)
        self.valid()

    def __call__(self, observation: PyTree = None, memory: PyTree = None) -> Normal:
        return Normal(self.mean, self.log_scale)

    @property
    def scale(self) -> Float[Array, "*D"]:
        """The standard deviation."""
        return jnp.exp(self.log_scale)

    def divergence(self, other: "GaussianPolicy") -> Float[Array, ""]:
        """`KL(self || other)` of one action."""
        return self().divergence(other())

    def valid(self) -> Valid:
        """Whether traced values pass the checks that concrete ones passed on construction."""
        return require_finite("mean", self.mean) & require_finite("scale", self.log_scale)
