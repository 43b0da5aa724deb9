"""Experiences that are listed one by one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, require, require_finite, require_shape
from telicjax.core.information import relative_entropy
from telicjax.core.linear import einsum, matmul, symmetric
from telicjax.core.logspace import log_normalize, logsumexp
from telicjax.core.loop import when
from telicjax.telic.experiences import AbstractExperiences, Cumulants, Standard, feature_units

# Log-probabilities from a long sum in float32 miss a total of 1 by more than probabilities do.
_SUM_TOLERANCE = 1e-2
_PRODUCT_TABLE_SIZE = 2**21
_SKETCH_SIZE = 4096


class FiniteExperiences(AbstractExperiences):
    """`N` experiences with their log-probabilities and `K` features each; `[N]` features mean `K = 1`.

    The probabilities must sum to 1 within 1% and are renormalized. `-inf` is an experience that never occurs.
    """

    log_probs: Float[Array, " N"]
    features: Float[Array, "N K"]
    _log_total: Float[Array, ""] | None = eqx.field(repr=False)

    def __init__(self, log_probs: Float[ArrayLike, " N"], features: Float[ArrayLike, "N *K"]) -> None:
        self.log_probs, features = as_float(log_probs), as_float(features)
        require_shape("log_probs", self.log_probs, ("N",))
        require_shape("features", features, (len(self.log_probs), "K"), (len(self.log_probs),))
        self.features = features if features.ndim == 2 else features[:, None]
        self._log_total = None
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
        return self._with(log_normalize(logits), self.features)

    def standardized(self) -> Standard:
        # The units ignore the probabilities, so that lanes which share features still share them.
        offset, scale = self._units()
        log_probs = jax.lax.stop_gradient(self.log_probs)
        surprise = 2 * _SUM_TOLERANCE - jnp.min(jnp.where(log_probs > -jnp.inf, log_probs, 0))
        features = (self.features - offset[None]) * (1 / scale)[None]
        return Standard(self._with(self.log_probs, features, _log_total(log_probs)), offset, scale, surprise)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        value, mean, covariance = _cumulants(self.log_probs, self.features, multipliers)
        total = _log_total(self.log_probs) if self._log_total is None else self._log_total
        return Cumulants(value - total, mean, covariance)

    def sketch(self) -> "FiniteExperiences | None":
        stride = min(len(self.log_probs) // _SKETCH_SIZE, 32)
        return (
            None
            if stride < 8
            else self._with(log_normalize(self.log_probs[::stride]), self.features[::stride])
        )

    def valid(self) -> Valid:
        return require_finite("features", self.features) & require(
            lambda xp, log_probs: xp.abs(xp.exp(log_probs).sum() - 1) <= _SUM_TOLERANCE,
            self.log_probs,
            message="log_probs must be the logarithms of probabilities that sum to 1, with no NaN",
        )

    def _units(self) -> tuple[Array, Array]:
        features = jax.lax.stop_gradient(self.features)
        return feature_units(features.min(0), features.max(0))

    def _with(self, log_probs: Array, features: Array, log_total: Array | None = None) -> "FiniteExperiences":
        """A copy that skips the checks. The solver's copy keeps its total, which every step needs."""
        parts = (log_probs, features, log_total)
        return eqx.tree_at(
            lambda e: (e.log_probs, e.features, e._log_total), self, parts, is_leaf=lambda x: x is None
        )


def _log_total(log_probs: Array) -> Array:
    return jnp.log(jnp.exp(log_probs).sum())


def _careful_cumulants(log_probs: Array, features: Array, multipliers: Array) -> Cumulants:
    logits = log_probs + matmul(features, multipliers)
    peak = jnp.max(logits)
    weights = jnp.exp(logits - peak)
    total = weights.sum()
    mean = matmul(weights, features) / total
    centred = (features - mean[None]) * jnp.sqrt(weights)[:, None]
    return Cumulants(peak + jnp.log(total), mean, einsum("nk,nl->kl", centred, centred) / total)


def _tabled_cumulants(log_probs: Array, features: Array, multipliers: Array) -> Cumulants:
    """The same from one product with a shared table of `1`, `f` and `f fᵀ`, unless that loses digits."""
    padded = jnp.pad(features, ((0, 0), (1, 0)), constant_values=1)
    rows, columns = np.triu_indices(padded.shape[1])
    # Written out, a short product fuses with the exponential, which then stays vectorized.
    size, by_feature = len(multipliers), jax.lax.optimization_barrier(features.T)
    terms = (
        [by_feature[k] * multipliers[k] for k in range(size)]
        if size <= 8
        else [matmul(features, multipliers)]
    )
    weights = jnp.exp(sum(terms, log_probs))
    sums = symmetric(matmul(weights, padded[:, rows] * padded[:, columns]), padded.shape[1])
    total, mean = sums[0, 0], sums[0, 1:] / sums[0, 0]
    quick = Cumulants(jnp.log(total), mean, sums[1:, 1:] / total - jnp.outer(mean, mean))
    limits = jnp.finfo(mean.dtype)
    in_range = jnp.abs(quick.log_partition) < np.log(limits.max) / 3
    exact = in_range & jnp.all(jnp.diagonal(quick.covariance) >= 1e3 * limits.eps * mean**2)
    return when(~exact, lambda _: _careful_cumulants(log_probs, features, multipliers), quick)


_cumulants = custom_vmap(_careful_cumulants)


@_cumulants.def_vmap
def _(_size: int, mapped: list[bool], *arrays: Array) -> tuple[Cumulants, Cumulants]:
    features = arrays[1]
    shared = not mapped[1] and features.size * features.shape[-1] <= _PRODUCT_TABLE_SIZE
    batched = jax.vmap(
        _tabled_cumulants if shared else _careful_cumulants, [0 if used else None for used in mapped]
    )
    return batched(*arrays), jax.tree.map(lambda _: True, Cumulants(*arrays))
