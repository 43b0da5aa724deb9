"""What all experiences share whose features are sums over the steps of an episode in a finite environment."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Float

from telicjax.core.information import Cumulants
from telicjax.numerics.linear.compensated import Pair
from telicjax.numerics.linear.dense import matmul, square_root
from telicjax.telic.experiences.base import (
    AbstractTilted,
    Precise,
    Refined,
    Standard,
    accumulated,
    cumulants_of,
    exponents,
    feature_units,
    precision_of,
    resolution_of,
)
from telicjax.worlds.environment import Environment

# Beyond this, differentiating the recursion twice is cheaper than carrying a covariance through it.
_ONE_PASS_FEATURES = 5


class AbstractAdditive(AbstractTilted):
    """A kind gives its recursion for any bonus: `λ·f`, laid out like `features` less their last axis."""

    env: eqx.AbstractVar[Environment]
    features: eqx.AbstractVar[Float[Array, "S K"] | Float[Array, "S A #M K"]]
    horizon: eqx.AbstractVar[int]
    _bonus: eqx.AbstractVar[Array | None]

    @abc.abstractmethod
    def _log_total(self, bonus: Array) -> Float[Array, ""]:
        """`log Z` of the untilted experiences."""

    @abc.abstractmethod
    def _carried(self, bonus: Array, features: Array, quickly: bool) -> Cumulants:
        """`_log_total` and its derivatives in the multipliers of these features, in one pass."""

    @abc.abstractmethod
    def _max_distance(self, bonus: Array) -> Float[Array, ""]:
        """That of `Standard`."""

    @property
    def n_features(self) -> int:
        return self.features.shape[-1]

    @property
    def refinable(self) -> bool:
        return True

    def log_partition(self, multipliers: Float[Array, " K"] | Refined) -> Float[Array, ""]:
        return self._log_total(self._plus(exponents(self.features, multipliers))) - self._log_normalizer()

    def tilted(self, multipliers: Float[Array, " K"] | Refined) -> Self:
        bonus = exponents(self._shifted(self._units()[0]), multipliers)
        tilted = super().tilted(multipliers.high if isinstance(multipliers, Refined) else multipliers)
        return accumulated(lambda e: e._bonus, tilted, bonus)

    def standardized(self) -> Standard:
        offset, scale = self._units()
        features = self._shifted(offset) / jnp.broadcast_to(scale, self.features.shape)
        max_distance = jax.lax.stop_gradient(self._max_distance(self._plus())) + 1
        resolution = resolution_of(features.reshape(-1, self.n_features))
        standard = eqx.tree_at(lambda e: e.features, self, features)
        return Standard(standard, offset * self.horizon, scale, max_distance, resolution)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        bonus = self._plus(exponents(self.features, multipliers))
        value, mean, covariance = self._cumulants(bonus, self.features.astype(bonus.dtype), True)
        return Cumulants(value - self._log_normalizer(), mean, covariance)

    def precisely(self, multipliers: Pair) -> Precise:
        own, size = exponents(self.features, Refined(*multipliers)), self.n_features
        table = self.features.reshape(-1, size).astype(own.dtype)

        def measure(tables: Array, index: Array) -> tuple[Array, tuple]:
            # The mean of the bonus, as one more feature, is `λ·E[f]` with no cancellation.
            features = jnp.column_stack([tables[index], own.reshape(-1)]).reshape(*own.shape, size + 1)
            value, mean, covariance = self._cumulants(self._plus(own), features, False)
            root = square_root(covariance[:size, :size])
            unit = root / jnp.diagonal(root)[:, None]
            apart = jax.scipy.linalg.solve_triangular(unit, table.T, trans=1).T
            return tables.at[1].set(apart), (value, mean, root, unit)

        # A covariance loses half the digits, but its root gives uncorrelated features, whose own loses none.
        tables = jnp.stack([table, table, jnp.abs(table)])
        _, (values, means, roots, units) = jax.lax.scan(measure, tables, jnp.arange(3))
        value, root = values[0] - self._log_normalizer(), matmul(roots[1], units[0])
        return Precise(Pair(value, 0 * value), means[0, size] - value, means[0, :size], means[2, :size], root)

    def _cumulants(self, bonus: Array, features: Array, quickly: bool) -> Cumulants:
        if self.n_features <= _ONE_PASS_FEATURES:
            return self._carried(bonus, features, quickly)
        zeros = jnp.zeros(features.shape[-1], bonus.dtype)
        return cumulants_of(lambda further: self._log_total(bonus + matmul(features, further)), zeros)

    def _plus(self, bonus: Array | None = None) -> Array:
        """The bonus by which the episodes are already tilted, plus another."""
        terms = [term for term in (self._bonus, bonus) if term is not None]
        return sum(terms[1:], terms[0]) if terms else jnp.zeros((), precision_of(self))

    def _log_normalizer(self) -> Array | float:
        return 0.0 if self.tilt is None else self._log_total(self._plus())

    def _by_outcome(self, values: Array) -> Array:
        return values[self.env.successors] if values.ndim == 1 else values

    def _units(self) -> tuple[Array, Array]:
        features = jax.lax.stop_gradient(self.features).reshape(-1, self.n_features)
        low, high = features.min(0), features.max(0)
        # An offset per step is an offset per episode only if every episode has the same length.
        ends = self.env.done.any()
        return feature_units(
            jnp.where(ends, jnp.minimum(low, 0), low), jnp.where(ends, jnp.maximum(high, 0), high)
        )

    def _shifted(self, offset: Array) -> Array:
        return self.features - jnp.broadcast_to(offset, self.features.shape)
