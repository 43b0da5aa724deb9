"""Experiences that are listed one by one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.checks import as_float, require, require_finite, require_shape
from telicjax.core.information import relative_entropy
from telicjax.core.linear import einsum, matmul
from telicjax.core.logspace import log_normalize, logsumexp
from telicjax.core.loop import when
from telicjax.telic.experiences import AbstractExperiences, Cumulants, Standard, feature_units

# Log-probabilities from a long sum in float32 miss a total of 1 by more than probabilities do.
_SUM_TOLERANCE = 1e-2
_PRODUCT_TABLE_SIZE = 2**21


class FiniteExperiences(AbstractExperiences):
    """`N` experiences with their log-probabilities and `K` features each; `[N]` features mean `K = 1`.

    The probabilities must sum to 1 within 1% and are renormalized. `-inf` is an experience that never occurs.
    """

    log_probs: Float[Array, " N"]
    features: Float[Array, "N K"]

    def __init__(self, log_probs: Float[ArrayLike, " N"], features: Float[ArrayLike, "N *K"]) -> None:
        self.log_probs, features = as_float(log_probs), as_float(features)
        require_shape("log_probs", self.log_probs, ("N",))
        require_shape("features", features, (len(self.log_probs), "K"), (len(self.log_probs),))
        self.features = features if features.ndim == 2 else features[:, None]
        self.valid()

    @property
    def n_features(self) -> int:
        return self.features.shape[-1]

    @property
    def probs(self) -> Float[Array, " N"]:
        """The probability of each experience."""
        return jnp.exp(log_normalize(self.log_probs))

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        return logsumexp(log_normalize(self.log_probs) + matmul(self.features, as_float(multipliers)))

    def divergence(self, other: "FiniteExperiences") -> Float[Array, ""]:
        if not isinstance(other, FiniteExperiences) or other.log_probs.shape != self.log_probs.shape:
            raise ValueError(
                f"other must be FiniteExperiences over the same {len(self.log_probs)} experiences"
            )
        return relative_entropy(log_normalize(self.log_probs), log_normalize(other.log_probs))

    def tilted(self, multipliers: Float[Array, " K"]) -> "FiniteExperiences":
        offset, _ = self._units()
        logits = self.log_probs + matmul(self.features - offset[None], multipliers)
        return eqx.tree_at(lambda e: e.log_probs, self, log_normalize(logits))

    def standardized(self) -> Standard:
        # The units ignore the probabilities, so that lanes which share features still share them.
        offset, scale = self._units()
        log_probs = jax.lax.stop_gradient(self.log_probs)
        surprise = _SUM_TOLERANCE - jnp.min(jnp.where(log_probs > -jnp.inf, log_probs, 0))
        standard = eqx.tree_at(lambda e: e.features, self, (self.features - offset[None]) / scale[None])
        return Standard(standard, offset, scale, surprise + _SUM_TOLERANCE)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        logits = self.log_probs + matmul(self.features, multipliers)
        peak = jnp.max(logits)
        weights = jnp.exp(logits - peak)
        total, mean, covariance = _weighted_moments(weights, self.features)
        return Cumulants(peak + jnp.log(total) - logsumexp(self.log_probs), mean, covariance)

    def valid(self) -> Bool[ArrayLike, ""]:
        return require_finite("features", self.features) & require(
            lambda xp, log_probs: xp.abs(xp.exp(log_probs).sum() - 1) <= _SUM_TOLERANCE,
            self.log_probs,
            message="log_probs must be the logarithms of probabilities that sum to 1, with no NaN",
        )

    def _units(self) -> tuple[Array, Array]:
        features = jax.lax.stop_gradient(self.features)
        return feature_units(features.min(0), features.max(0))


def _centred_moments(weights: Array, features: Array) -> tuple[Array, Array, Array]:
    total = weights.sum()
    mean = matmul(weights, features) / total
    centred = features - mean[None]
    return total, mean, einsum("nk,nl->kl", centred * weights[:, None], centred) / total


def _tabled_moments(weights: Array, features: Array) -> tuple[Array, Array, Array]:
    """The same from one product with a table of `1`, `f` and `f fᵀ`, which all lanes can share."""
    padded = jnp.pad(features, ((0, 0), (1, 0)), constant_values=1)
    rows, columns = np.triu_indices(padded.shape[1])
    place = np.zeros((padded.shape[1],) * 2, int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    sums = matmul(weights, padded[:, rows] * padded[:, columns])[place]
    total, mean = sums[0, 0], sums[0, 1:] / sums[0, 0]
    covariance = sums[1:, 1:] / total - jnp.outer(mean, mean)
    cancelled = jnp.any(jnp.diagonal(covariance) < 1e3 * jnp.finfo(mean.dtype).eps * mean**2)
    return when(
        cancelled, lambda _: _centred_moments(weights + 0 * _[0], features), (total, mean, covariance)
    )


_weighted_moments = custom_vmap(_centred_moments)


@_weighted_moments.def_vmap
def _(size: int, mapped: list[bool], weights: Array, features: Array) -> tuple[tuple, tuple]:
    shared = not mapped[1] and features.size * features.shape[-1] <= _PRODUCT_TABLE_SIZE
    moments = _tabled_moments if shared else _centred_moments
    return jax.vmap(moments, [0 if used else None for used in mapped])(weights, features), (True, True, True)
