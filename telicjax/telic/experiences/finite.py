"""Experiences that are listed one by one."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, require, require_finite, require_shape
from telicjax.core.information import Cumulants, relative_entropy
from telicjax.core.logspace import log_normalize, logsumexp, safe_log, weighted
from telicjax.numerics.linear.compensated import Pair, precise_dot
from telicjax.numerics.linear.dense import matmul, triangle
from telicjax.telic.experiences.base import (
    AbstractExperiences,
    Precise,
    Refined,
    Standard,
    exponents,
    feature_units,
    from_heaviest,
    resolution_of,
)
from telicjax.telic.experiences.listed import estimated_cumulants, exact_cumulants, subsample

# Log-probabilities from a long sum in float32 miss a total of 1 by more than probabilities do.
_SUM_TOLERANCE = 1e-2
_LONG_LIST = 2**15
_SKETCH_SIZE = 4096
_DRAWS_PER_FEATURE = 1024


class FiniteExperiences(AbstractExperiences):
    """`N` experiences with their log-probabilities and `K` features each; `[N]` features mean `K = 1`.

    The probabilities must sum to 1 within 1% and are renormalized. `-inf` is an experience that never occurs.

    Examples:
        >>> coin = tx.FiniteExperiences(jnp.log(jnp.array([0.25, 0.75])), jnp.array([0.0, 1.0]))
        >>> print(coin.moments.round(4))
        [0.75]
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
        FiniteExperiences.valid(self)  # binding a module's method takes as long as the checks

    @property
    def n_features(self) -> int:
        return self.features.shape[-1]

    @property
    def probs(self) -> Float[Array, " N"]:
        """The probability of each experience."""
        return jnp.exp(log_normalize(self.log_probs))

    @property
    def refinable(self) -> bool:
        return True

    def log_partition(self, multipliers: Float[Array, " K"] | Refined) -> Float[Array, ""]:
        return logsumexp(
            log_normalize(self.log_probs) + exponents(self.features, multipliers, self.log_probs)
        )

    def divergence(self, other: "FiniteExperiences") -> Float[Array, ""]:
        if not isinstance(other, FiniteExperiences) or other.log_probs.shape != self.log_probs.shape:
            raise ValueError(
                f"other must be FiniteExperiences over the same {len(self.log_probs)} experiences"
            )
        return relative_entropy(log_normalize(self.log_probs), log_normalize(other.log_probs))

    def tilted(self, multipliers: Float[Array, " K"] | Refined) -> "FiniteExperiences":
        offset, _ = self._units()
        logits = self.log_probs + exponents(self.features - offset[None], multipliers, self.log_probs)
        return self._with(log_normalize(logits), self.features)

    def standardized(self) -> Standard:
        # The units ignore the probabilities, so that lanes which share features still share them.
        offset, scale = self._units()
        log_probs = jax.lax.stop_gradient(self.log_probs)
        surprise = 2 * _SUM_TOLERANCE - jnp.min(jnp.where(log_probs > -jnp.inf, log_probs, 0))
        given = self._with(self.log_probs, self.features, jax.lax.stop_gradient(self._total()))
        model = _in_units if len(log_probs) < _LONG_LIST else _LongList
        resolution = resolution_of(self.features - offset[None]) / scale
        return Standard(model(given, offset, scale), offset, scale, surprise, resolution)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        value, mean, covariance = exact_cumulants(self.log_probs, self.features, multipliers)
        return Cumulants(value - self._total(), mean, covariance)

    def precisely(self, multipliers: Pair) -> Precise:
        before = log_normalize(self.log_probs)
        peak, tilts = from_heaviest(precise_dot(self.features, multipliers), before)
        after = log_normalize(before + tilts)
        probs = jnp.exp(after)
        rough = matmul(probs, self.features)
        centred = self.features - rough[None]
        rest = matmul(probs, centred)
        root = triangle((centred - rest[None]) * jnp.sqrt(probs)[:, None])
        magnitude = matmul(probs, jnp.abs(self.features))
        return Precise(
            peak.plus(logsumexp(before + tilts)),
            weighted(probs, after - before).sum(),
            rough + rest,
            magnitude,
            root,
        )

    def valid(self) -> Valid:
        return require_finite("features", self.features) & require(
            lambda xp, log_probs: xp.abs(xp.exp(log_probs).sum() - 1) <= _SUM_TOLERANCE,
            self.log_probs,
            message="log_probs must be the logarithms of probabilities that sum to 1, with no NaN",
        )

    def _total(self) -> Array:
        """The logarithm of the probabilities' sum."""
        return jnp.log(jnp.exp(self.log_probs).sum()) if self._log_total is None else self._log_total

    def _units(self) -> tuple[Array, Array]:
        features = jax.lax.stop_gradient(self.features)
        return feature_units(features.min(0), features.max(0))

    def _with(self, log_probs: Array, features: Array, log_total: Array | None = None) -> "FiniteExperiences":
        """A copy that skips the checks. The solver's copy keeps its total, which every step needs."""
        parts = (log_probs, features, log_total)
        return eqx.tree_at(
            lambda e: (e.log_probs, e.features, e._log_total), self, parts, is_leaf=lambda x: x is None
        )


class _LongList(AbstractExperiences):
    """A long list in the solver's units. Its features stay as given, since a copy costs more than a step."""

    given: FiniteExperiences
    offset: Float[Array, " K"]
    scale: Float[Array, " K"]

    @property
    def n_features(self) -> int:
        return len(self.scale)

    @property
    def refinable(self) -> bool:
        return True

    def precisely(self, multipliers: Pair) -> Precise:
        return _in_units(self.given, self.offset, self.scale).precisely(multipliers)

    def log_partition(self, multipliers: Float[Array, " K"] | Refined) -> Float[Array, ""]:
        return _in_units(self.given, self.offset, self.scale).log_partition(multipliers)

    def divergence(self, other: "_LongList") -> Float[Array, ""]:
        return self.given.divergence(other.given)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        return _in_units(self.given, self.offset, self.scale).cumulants(multipliers)

    def sketch(self) -> FiniteExperiences:
        given = self.given
        drawn, masses = subsample(jnp.exp(given.log_probs), min(len(given.log_probs) // _SKETCH_SIZE, 32))
        few = given._with(safe_log(masses), given.features[drawn], given._log_total)
        return _in_units(few, self.offset, self.scale)

    def estimator(self) -> Callable[[Float[Array, " K"]], Cumulants]:
        given, scale, shift = self.given, self.scale, self.offset / self.scale
        stride = min(max(len(given.log_probs) // (_DRAWS_PER_FEATURE * self.n_features), 4), 32)

        def estimate(multipliers: Array) -> Cumulants:
            raw = estimated_cumulants(given.log_probs, given.features, multipliers / scale, stride)
            value = raw.log_partition - matmul(multipliers, shift) - given._total()
            # Features far from 0 lose digits unless they are shifted first, as `cumulants` does.
            value = jnp.where(jnp.all(jnp.abs(shift) <= 4), value, jnp.nan)
            return Cumulants(value, raw.mean / scale - shift, raw.covariance / jnp.outer(scale, scale))

        return estimate


def _in_units(experiences: FiniteExperiences, offset: Array, scale: Array) -> FiniteExperiences:
    features = (experiences.features - offset[None]) * (1 / scale)[None]
    return experiences._with(experiences.log_probs, features, experiences._log_total)
